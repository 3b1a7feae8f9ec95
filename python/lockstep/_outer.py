"""One lockstep_outer, on the first rank of a worker."""

import atexit
import ctypes
import logging
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from lockstep import _library
from lockstep._exchange import parts_by_peer
from lockstep._library import check, library
from lockstep._ranks import Ranks
from lockstep._weights import Weights

_LOG = logging.getLogger("lockstep")
_alive: weakref.WeakSet["Outer"] = weakref.WeakSet()


class Outer:
    def __init__(
        self,
        weights: Weights,
        settings: Mapping[str, str],
        options: _library.OuterOptions,
        workers: Ranks | None,
    ) -> None:
        """`workers` joins the first ranks of all workers, unless the options have a store."""
        self.size = weights.size
        self.workers = workers
        self.state = _library.OuterState()
        self.failures: list[str] = []
        parameters = [
            _library.Parameter(
                entry.name.encode(),
                (ctypes.c_int64 * len(entry.shape))(*entry.shape),
                len(entry.shape),
                entry.role,
            )
            for entry in weights.entries
        ]
        pairs = [_library.Setting(key.encode(), value.encode()) for key, value in settings.items()]
        options.parameters = (_library.Parameter * len(parameters))(*parameters)
        options.parameter_count = len(parameters)
        options.settings = (_library.Setting * len(pairs))(*pairs)
        options.setting_count = len(pairs)
        if workers is not None:
            callback = _all_to_all(workers, self.failures)
            options.group = ctypes.pointer(_library.Group(workers.rank, workers.size, callback))
        self.handle = ctypes.c_void_p()
        check(library.lockstep_outer_create(options, self.handle))
        # The options keep the callback alive for as long as the library may call it.
        weakref.finalize(self, _destroy, self.handle, options).atexit = False
        _alive.add(self)

    def arrays(self) -> dict[str, torch.Tensor]:
        """Views of the library's memory, which they keep alive."""
        found = {}
        for number, name in enumerate(_library.ARRAYS):
            if address := library.lockstep_outer_array(self.handle, number):
                memory: Any = (ctypes.c_float * self.size).from_address(address)
                memory.owner = self
                with torch.inference_mode(False):
                    found[name] = torch.frombuffer(memory, dtype=torch.float32)
        return found

    def join(self, run: str, round_: int, repeats: bool) -> None:
        check(library.lockstep_outer_join(self.handle, run.encode() or None, round_, repeats))
        self.state.is_busy = True

    def start(self, samples: int, is_last: bool) -> None:
        check(library.lockstep_outer_start(self.handle, samples, is_last))
        self.state.is_busy = True

    def wait(self, seconds: float) -> bool:
        """Returns whether nothing is under way any more."""
        status = library.lockstep_outer_wait(self.handle, seconds, self.state)
        if self.state.note:
            _LOG.warning("lockstep: %s", self.state.note.decode(errors="replace"))
        if status != 0 and self.failures:
            raise _library.AbsentError(self.failures[0])
        check(status)
        return not self.state.is_busy

    def cancel(self) -> None:
        library.lockstep_outer_cancel(self.handle)
        self.wait(0)

    def merge(self, first: int, values: torch.Tensor) -> None:
        check(library.lockstep_outer_merge(self.handle, first, values.data_ptr(), values.numel()))


def _destroy(handle: ctypes.c_void_p, _options: _library.OuterOptions) -> None:
    library.lockstep_outer_destroy(handle)


def _all_to_all(workers: Ranks, failures: list[str]) -> Any:
    def call(_: int, send: int, send_bytes: Any, receive: int, receive_bytes: Any, __: int) -> int:
        peer = 0
        try:
            requests = []
            for move, address, sizes in (
                (workers.gloo.recv, receive, receive_bytes),
                (workers.gloo.send, send, send_bytes),
            ):
                for peer, part in parts_by_peer(address, sizes[: workers.size]):
                    requests.append((peer, move([part], peer, 0)))
            for peer, request in requests:  # noqa: B007  (A failure names it.)
                request.wait()
        except BaseException as error:  # noqa: BLE001  (It cannot pass through C.)
            failures.append(f"worker {peer} (rank {workers.members[peer]}) is lost: {error}")
            return 1
        return 0

    return _library.AllToAll(call)


@atexit.register
def _stop_threads() -> None:
    """A thread that is still at work as Python ends could crash it."""
    for outer in _alive:
        library.lockstep_outer_wait(outer.handle, 2, outer.state)
        if outer.workers is None:
            if outer.state.run and not outer.state.has_ended:
                _LOG.warning(
                    "lockstep: this site ends without finish(), so the others wait for it."
                )
            library.lockstep_outer_cancel(outer.handle)
