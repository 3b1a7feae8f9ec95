"""Runs liblockstep's allreduce over a PyTorch process group."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lockstep import _library
from lockstep._library import library

# Gloo matches messages by their tag, apart from the collectives that other threads start meanwhile.
TAG = 0x4C6F636B
# One thread for all groups, so that every rank starts its exchanges in the same order.
WORKER = ThreadPoolExecutor(1, "lockstep")
# The most values that go to the library at once, which bounds the fp32 copy of 16-bit gradients.
PIECE = 1 << 23
_BF16 = _library.codec_number("bf16")


class Part(NamedTuple):
    """Some consecutive values of a flat tensor."""

    offset: int
    length: int
    codec: int
    key: int
    # If not 0, a row of this many values that is zero on all ranks stays zero.
    row_length: int = 0


def _batches(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Cuts and groups the parts, so that each group spans at most PIECE values."""
    batch: list[Part] = []
    for part in sorted(parts):
        step = PIECE - PIECE % part.row_length if 0 < part.row_length <= PIECE else PIECE
        for start in range(0, part.length, step):
            key = library.lockstep_key(part.key, start, 0) if start else part.key
            row_length = part.row_length if part.row_length <= PIECE else 0
            length = min(step, part.length - start)
            piece = Part(part.offset + start, length, part.codec, key, row_length)
            if batch and piece.offset + length - batch[0].offset > PIECE:
                yield batch
                batch = []
            batch.append(piece)
    if batch:
        yield batch


class Exchange:
    """One lockstep_comm, for the tensors of one device."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"Lockstep has codecs for CPU and CUDA tensors, not for {device.type}")
        # A destroyed group must be free to go, or Gloo's threads would outlive it.
        self.weak_group = weakref.ref(group)
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(self.group)
        self.device = device
        on_gpu = device.type == "cuda"
        self.uses_nccl = on_gpu and "cuda:nccl" in dist.get_backend_config(self.group)
        self.stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None
        self.failure: BaseException | None = None

        # A strong reference would make a cycle, and keep the GPU's memory until it is collected.
        me = weakref.proxy(self)
        self.callback = _library.AllToAll(lambda _, *arguments: me.try_all_to_all(*arguments))
        described = _library.Group(self.rank, self.size, self.callback, None, self.uses_nccl)
        self.handle = ctypes.c_void_p()
        number = device.index if on_gpu else _library.HOST
        with torch.cuda.device(number):  # A negative number selects nothing.
            _library.check(library.lockstep_create(described, number, self.handle))
        # At exit the worker or the GPU may still be busy, and the system frees it anyway.
        weakref.finalize(self, library.lockstep_destroy, self.handle).atexit = False

    @property
    def group(self) -> dist.ProcessGroup:
        group = self.weak_group()
        if group is None:
            raise _library.LockstepError("the process group has been destroyed")
        return group

    @property
    def bytes_sent(self) -> int:
        return int(library.lockstep_bytes_sent(self.handle))

    def start(
        self, flat: torch.Tensor, parts: Sequence[Part], divisor: int
    ) -> torch.futures.Future[torch.Tensor]:
        """Sums the parts over the ranks and divides them, in place and behind the caller's work."""
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=[self.device] if self.stream else None
        )
        ready = torch.cuda.current_stream(self.device).record_event() if self.stream else None
        in_inference_mode = torch.is_inference_mode_enabled()

        def work() -> None:
            try:
                with torch.inference_mode(in_inference_mode), torch.no_grad():
                    if self.stream is None:
                        self.reduce(flat, parts, divisor)
                        future.set_result(flat)
                        return
                    with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                        self.stream.wait_event(ready)
                        self.reduce(flat, parts, divisor)
                        future.set_result(flat)  # Whoever waits for it follows this stream.
            except Exception as error:  # noqa: BLE001  (It is raised where the future is awaited.)
                future.set_exception(error)

        # NCCL only queues work, and needs all of a group's calls in one order, so from one thread.
        if self.uses_nccl:
            work()
        else:
            WORKER.submit(work)
        # DDP sees the exception of a Python future only if a callback raises it.
        return future.then(lambda done: done.value())

    def reduce(self, flat: torch.Tensor, parts: Sequence[Part], divisor: int) -> None:
        for batch in _batches(parts):
            start = batch[0].offset
            span = flat[start : batch[-1].offset + batch[-1].length]
            values = span.float()
            pieces = [values[part.offset - start :][: part.length] for part in batch]
            sums = [
                (piece, part.codec, part.key) for piece, part in zip(pieces, batch, strict=True)
            ]
            tables = [
                piece.view(-1, part.row_length)
                for piece, part in zip(pieces, batch, strict=True)
                if part.row_length
            ]
            used_rows = [table.any(dim=1, keepdim=True).float() for table in tables]
            self.sum(sums + [(used, _BF16, 0) for used in used_rows])
            for table, used in zip(tables, used_rows, strict=True):
                table.masked_fill_(used == 0, 0)
            if divisor != 1:
                values.div_(divisor)
            if values is not span:
                span.copy_(values)

    def sum(self, sums: Sequence[tuple[torch.Tensor, int, int]]) -> None:
        """Sums each fp32 tensor in place, with its codec and its key."""
        tensors = (_library.Tensor * len(sums))(
            *(_library.Tensor(values.data_ptr(), values.numel(), *rest) for values, *rest in sums)
        )
        stream = self.stream.cuda_stream if self.stream else None
        status = library.lockstep_allreduce(self.handle, tensors, len(sums), stream)
        if self.failure is not None:
            raise self.failure
        _library.check(status)

    def try_all_to_all(
        self, send: int, send_bytes: Any, receive: int, receive_bytes: Any, stream: int
    ) -> int:
        try:
            out, back = send_bytes[: self.size], receive_bytes[: self.size]
            if self.uses_nccl:
                with torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device)):
                    buffers = self.on_gpu(receive, sum(back)), self.on_gpu(send, sum(out))
                    dist.all_to_all_single(*buffers, back, out, self.group)
            else:
                group = self.group
                requests = [
                    group.recv([part], peer, TAG) for peer, part in parts_by_peer(receive, back)
                ]
                requests += [
                    group.send([part], peer, TAG) for peer, part in parts_by_peer(send, out)
                ]
                for request in requests:
                    request.wait()
        except BaseException as error:  # noqa: BLE001  (It cannot pass through C.)
            self.failure = error
            return 1
        return 0

    def on_gpu(self, address: int, size: int) -> torch.Tensor:
        if size == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        array = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=self.device)


def parts_by_peer(address: int, sizes: list[int]) -> list[tuple[int, torch.Tensor]]:
    """The host memory of an all_to_all, for each peer that has any."""
    return [
        (peer, on_host(address + end - size, size))
        for peer, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True))
        if size > 0
    ]


def on_host(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_ubyte * size).from_address(address), dtype=torch.uint8)
