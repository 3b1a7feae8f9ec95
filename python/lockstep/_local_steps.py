"""Local steps for any PyTorch model. liblockstep does the arithmetic and the exchange."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep import _library
from lockstep._library import AbsentError, LockstepError
from lockstep._outer import Outer
from lockstep._ranks import Ranks, own_rank, ranks_of
from lockstep._weights import Weights, unwrap

_SPARSE_SHARE = 1 / 16
_LEAST_PATIENCE = 600  # Of the ranks of one worker with each other, in seconds.


@dataclass
class _Position:
    step: int = 0
    steps_in_round: int = 0
    merges_at: int = 0  # The step after which the last update is merged, or 0.
    sent_steps: int = 0  # These two are of that update.
    sent_last: bool = False
    sent_round: int = 0
    round: int = 0  # The last that has moved the shared weights.
    has_ended: bool = False  # That was the last round of all workers.
    run: str = ""  # The digest of the run, once it has begun.


class LocalSteps:
    """Averages `model` with other workers' after every so many calls of `optimizer.step()`.

    The workers are the ranks of `group`, or under DDP and FSDP2 the sets of them that share a model.
    With `store` they are `sites` separate jobs, and this one is number `site`. docs/pytorch.md
    describes the arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        every: int = 20,
        codec: str = "2bit",
        group: dist.ProcessGroup | None = None,
        store: str | os.PathLike[str] | None = None,
        sites: int | Sequence[int] | None = None,
        site: int | None = None,
        *,
        delay: int | None = None,
        outer_lr: float | None = None,
        outer_momentum: float = 0,
        sparse_share: float = _SPARSE_SHARE,
        min_sites: int | None = None,
        wait: float = 1800,
        seed: int = 0,
        buffers: Collection[str] = (),
        take_over: bool = False,
    ) -> None:
        self._every = every
        self._delay = delay if delay is not None else every // (4 if store is None else 2)
        shares = [1] * sites if isinstance(sites, int) else list(sites or ())
        _check_arguments(every, self._delay, codec, sparse_share, wait)
        if outer_lr is not None and not outer_lr > 0:
            raise ValueError(f"outer_lr must be above 0, not {outer_lr}")
        _check_sites(store, shares, site, min_sites)
        self._site = site
        self._take_over = take_over
        self._at = _Position()
        self._has_joined = self._shows_shared = self._is_finished = self._is_just_loaded = False
        # Of the first rank's own weights: when the run began, and when the loaded state was saved.
        self._checksums = {"first": 0, "saved": 0}

        model, together = unwrap(model)
        if together is None:
            together = ranks_of(group) if store is not None and group is not None else [own_rank()]
        self._ranks = Ranks(together, max(wait, _LEAST_PATIENCE))
        self._worker = site if site is not None else together[0]
        self._weights = Weights(model, self._ranks, buffers)
        self._share = len(together) if site is None else shares[site]
        workers = None if store is not None else _first_ranks(group, self._ranks.rank == 0, wait)
        options = _library.OuterOptions(
            codec=0 if codec == "sparse" else _library.codec_number(codec),
            sparse_share=sparse_share if codec == "sparse" else 0,
            rate=outer_lr or 0,
            momentum=outer_momentum,
            seed=seed,
            store=None if store is None else os.fsencode(store),
            sites=len(shares),
            site=site or 0,
            min_sites=min_sites or 0,
            wait=wait,
            threads=1 if self._weights.entries[0].get().is_cpu else torch.get_num_threads(),
        )
        self._settings = {"every": str(every), "delay": str(self._delay), "sites": str(shares)}
        self._outer: Outer | None = None

        def create() -> None:
            settings = self._weights.settings | self._settings
            self._outer = Outer(self._weights, settings, options, workers)

        self._on_first_rank(create)
        self._weights.read(self._array("shared"))
        self._follow(optimizer)

    def _follow(self, optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer]) -> None:
        given = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = [_innermost(one) for one in given]
        self._stepped: set[int] = set()
        self._hooks = [
            hook
            for one in self._optimizers
            for hook in (
                one.register_step_pre_hook(torch.compiler.disable(self._before_step)),
                one.register_step_post_hook(torch.compiler.disable(self._after_step)),
            )
        ]

    @property
    def step(self) -> int:
        """The optimizer's steps so far. Under `min_sites` it jumps past those that were missed."""
        return self._at.step

    @property
    def round(self) -> int:
        """The rounds that are known to have moved the shared weights."""
        return self._at.round

    @property
    def bytes_sent(self) -> int:
        """To other workers or to the store, since this process began. Only a first rank sends."""
        return int(self._outer.state.bytes_sent) if self._outer else 0

    @property
    def bytes_received(self) -> int:
        return int(self._outer.state.bytes_received) if self._outer else 0

    def finish(self) -> None:
        """Takes the last average, and leaves the shared weights in the model. Every rank calls it.

        It waits until all workers have called it, so they may take different numbers of steps.
        After that, the optimizer's steps are no longer followed.
        """
        if self._is_finished:
            return
        self._check_not_shown()
        self._join()
        if self._at.merges_at > 0:
            self._merge()
        while not self._at.has_ended:
            self._send(self._at.step + 1, is_last=True)
            self._merge()
        self._write_shared()
        self._is_finished = True
        for hook in self._hooks:
            hook.remove()

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Puts the shared weights into the model for a while. All ranks of a worker enter it.

        It waits for a round that is under way, and changes no bit of the training.
        """
        if self._is_finished or self._shows_shared or not self._has_joined:
            yield
            return
        self._wait()
        own = [tensor.to("cpu", copy=True) for tensor in self._weights.local_tensors()]
        self._shows_shared = True
        try:
            self._write_shared()
            yield
        finally:
            self._shows_shared = False
            for tensor, kept in zip(self._weights.local_tensors(), own, strict=True):
                tensor.copy_(kept)

    def state_dict(self) -> dict[str, Any]:
        """Save it with the model's own. A worker's first rank has all of it, and may call it alone.

        As with a module's, its tensors are no copies. It never waits for another site.
        """
        self._check_not_shown()
        # torch.distributed.checkpoint keeps one rank's copy of what all have, so those must agree.
        state: dict[str, Any] = {"settings": self._identity(), "position": asdict(self._at)}
        if self._outer is not None:
            # What goes wrong here is met again when the round is next needed.
            with contextlib.suppress(LockstepError):
                if self._site is None:
                    while not self._outer.wait(1):
                        pass
                elif not self._outer.wait(0.5):
                    self._outer.cancel()
            outcome = self._outcome()
            known = {name: state["position"][name] for name in outcome}
            state |= self._outer.arrays() | {"outcome": outcome if self._has_joined else known}
            state["checksums"] = self._checksums | {"saved": self._weights.checksum()}
        return state

    def _identity(self) -> dict[str, str]:
        return self._settings | {"worker": str(self._worker)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank calls it, after the model has got its own state."""
        for name, value in self._identity().items():
            if state["settings"][name] != value:
                raise ValueError(
                    f"the state has {name}={state['settings'][name]}, not {value}. Each worker "
                    "saves and loads a checkpoint of its own, with the same settings."
                )

        def load() -> Any:
            assert self._outer is not None
            self._outer.cancel()
            for name, array in self._outer.arrays().items():
                if name not in state or state[name].shape != array.shape:
                    raise LockstepError(
                        f"the state has no {name} array that suits this model and codec. Load "
                        "what the worker's first rank has saved."
                    )
                array.copy_(state[name])
            self._checksums = dict(state["checksums"])
            return {**state["position"], **state["outcome"]}

        self._at = _Position(**self._on_first_rank(load))
        self._has_joined = False
        if self._at.run:
            self._join()
            self._is_just_loaded = True
            self._keep_up()

    def _check_model_was_loaded(self) -> None:
        def check() -> None:
            if self._checksums["saved"] != self._checksums["first"] == self._weights.checksum():
                raise LockstepError(
                    f"LocalSteps resumes after step {self.step}, but the model has its first "
                    "weights. Load the model's own state too, before that of LocalSteps."
                )

        if self._is_just_loaded:
            self._on_first_rank(check)
            self._is_just_loaded = False

    def _before_step(self, *_: Any) -> None:
        self._check_not_shown()
        if self._at.has_ended or self._at.sent_last:
            raise LockstepError(
                "the run has ended, and cannot be made longer. Take its weights with finish(), and "
                "begin another run from them, with a new store."
            )
        self._check_model_was_loaded()
        self._join()

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._stepped.add(id(optimizer))
        if len(self._stepped) < len(self._optimizers):
            return
        self._stepped.clear()
        self._at.step += 1
        self._at.steps_in_round += 1
        self._keep_up()

    def _keep_up(self) -> None:
        """Does what is due by now, which includes what an error has put off."""
        at = self._at
        if 0 < at.merges_at <= at.step:
            self._merge()
        if at.merges_at == 0 and at.step >= (at.round + 1) * self._every and not at.has_ended:
            self._send(at.step + self._delay, is_last=False)
            if self._delay == 0:
                self._merge()
        self._resend()

    def _join(self) -> None:
        """It waits until the first step, when the model is sure to have its first weights."""
        if self._has_joined:
            return
        at = self._at
        self._weights.check_unchanged()
        if not at.run:  # The first forward pass has already changed batchnorm's statistics.
            self._weights.read(self._array("shared"), with_statistics=False)
            self._checksums["first"] = self._weights.checksum()
        if self._outer is not None:
            self._outer.join(at.run, at.round, self._take_over or bool(at.run))
        self._poll()
        self._has_joined = True

    def _send(self, merges_at: int, is_last: bool) -> None:
        at = self._at
        self._check_model_was_loaded()
        self._weights.check_unchanged()
        self._weights.read(self._array("sent"))
        at.sent_steps, at.steps_in_round = at.steps_in_round, 0
        at.merges_at, at.sent_last, at.sent_round = merges_at, is_last, at.round + 1
        self._resend()

    def _resend(self) -> None:
        """Starts the open round, unless it is under way: a save or an error may have ended it."""
        at, outer = self._at, self._outer
        if outer is not None and not outer.state.is_busy and outer.state.round < at.sent_round:
            outer.start(at.sent_steps * self._share, at.sent_last)

    def _wait(self) -> None:
        self._resend()
        if self._at.round < self._at.sent_round:
            self._poll()

    def _merge(self) -> None:
        at, outer = self._at, self._outer
        self._wait()
        if at.round > at.sent_round:  # The other sites have gone on without this one.
            self._write_shared()
            at.step, at.steps_in_round = max(at.step, at.round * self._every), 0
        else:
            self._check_model_was_loaded()

            def merge(first: int, values: torch.Tensor) -> None:
                if outer is not None:
                    outer.merge(first, values)

            self._weights.change(merge)
        at.merges_at = 0

    def _poll(self) -> None:
        """Waits in short turns, so that Ctrl-C works and the worker's other ranks hear of it."""

        def look() -> Any:
            assert self._outer is not None
            return self._outcome() if self._outer.wait(0.2) else None

        while (outcome := self._on_first_rank(look)) is None:
            pass
        vars(self._at).update(outcome)

    def _outcome(self) -> dict[str, Any]:
        assert self._outer is not None
        state = self._outer.state
        has_ended = self._at.has_ended or bool(state.has_ended)
        return {"round": state.round, "has_ended": has_ended, "run": state.run.decode()}

    def _on_first_rank(self, work: Callable[[], Any]) -> Any:
        """All ranks of the worker get its result, or its error."""
        result, error = None, None
        if self._ranks.rank == 0:
            try:
                result = work()
            except LockstepError as caught:
                error = isinstance(caught, AbsentError), str(caught)
        result, error = self._ranks.broadcast((result, error))
        if error is not None:
            raise (AbsentError if error[0] else LockstepError)(error[1])
        return result

    def _write_shared(self) -> None:
        self._weights.write(self._array("shared"))

    def _array(self, name: str) -> torch.Tensor | None:
        return None if self._outer is None else self._outer.arrays()[name]

    def _check_not_shown(self) -> None:
        if self._shows_shared:
            raise LockstepError("leave shared_weights() first: the model lacks its own weights")


def _check_arguments(every: int, delay: int, codec: str, sparse_share: float, wait: float) -> None:
    if not (isinstance(every, int) and isinstance(delay, int) and 0 <= delay < every):
        raise ValueError(f"every={every} must be a whole number above delay={delay}, from 0 on")
    if codec not in (*_library.CODECS, "sparse"):
        raise ValueError(
            f"there is no codec {codec!r}: choose from {', '.join(_library.CODECS)}, sparse"
        )
    if not 0 < sparse_share <= 1 or (codec != "sparse" and sparse_share != _SPARSE_SHARE):
        raise ValueError('sparse_share lies above 0 and up to 1, and needs codec="sparse"')
    if not 0 < wait < 1e9:
        raise ValueError(f"wait must be a number of seconds above 0, not {wait}")


def _check_sites(store: Any, shares: list[int], site: int | None, min_sites: int | None) -> None:
    if store is None:
        if shares or site is not None or min_sites is not None:
            raise ValueError("sites, site and min_sites need a store")
    elif not shares or not isinstance(site, int):
        raise ValueError(
            "a store needs sites, which is their number, and site, which is this one's"
        )
    elif not 0 <= site < len(shares):
        raise ValueError(f"there is no site {site} among {len(shares)}: they count from 0")
    elif not all(isinstance(share, int) and share > 0 for share in shares):
        raise ValueError(f"the sites' shares must be whole numbers above 0, not {shares}")


def _first_ranks(group: dist.ProcessGroup | None, is_first: bool, wait: float) -> Ranks | None:
    """Joins the first rank of each worker in the group. Any other rank gets nothing."""
    members = ranks_of(group)
    firsts = [is_first]
    if len(members) > 1:
        firsts *= len(members)
        dist.all_gather_object(firsts, is_first, group)
    if not is_first:
        return None
    return Ranks([rank for rank, first in zip(members, firsts, strict=True) if first], wait)


def _innermost(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate's and Lightning's wrappers are also called for steps that they do not take."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"LocalSteps needs an optimizer, not a {type(optimizer).__name__}")
    return optimizer
