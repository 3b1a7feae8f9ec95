"""Callbacks for Lightning."""

from typing import Any

import lightning

from lockstep._library import LockstepError
from lockstep.torch import LocalSteps, State, register

__all__ = ["HookCallback", "LocalStepsCallback"]


class HookCallback(lightning.Callback):
    """Compresses the Trainer's gradients. The options are those of `lockstep.torch.register`."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._saved: dict[str, Any] = {}
        self.state: State | None = None

    def on_train_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        self.state = register(trainer.strategy.model or module, **self._options)
        self.state.load_state_dict(self._saved or {"step": trainer.global_step})

    def state_dict(self) -> dict[str, Any]:
        return self._saved if self.state is None else self.state.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict


class LocalStepsCallback(lightning.Callback):
    """Makes the Trainer's job one site. The options are those of `lockstep.torch.LocalSteps`.

    Its state goes into each of the Trainer's checkpoints, and the last step ends with the average.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._saved: dict[str, Any] = {}
        self.local: LocalSteps | None = None

    def on_train_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        if trainer.world_size > 1 and self._options.get("store") is None:
            raise ValueError("the Trainer's ranks sum in every step, so local steps need a store")
        if trainer.global_step > 0 and not self._saved:
            raise LockstepError(
                "the checkpoint was saved without this callback. Start a new run from its weights."
            )
        model = trainer.strategy.model or module
        self.local = LocalSteps(model, trainer.optimizers, **self._options)
        if self._saved:
            self.local.load_state_dict(self._saved)
            self._saved = {}

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        """So that the last validation and the last checkpoint have the shared weights."""
        in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        ends_epoch = trainer.is_last_batch or (
            trainer.fit_loop.epoch_loop.batch_idx + 1 == trainer.num_training_batches
        )
        if self.local and (
            0 < trainer.max_steps <= trainer.global_step or (in_last_epoch and ends_epoch)
        ):
            self.local.finish()

    def state_dict(self) -> dict[str, Any]:
        return self._saved if self.local is None else self.local.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
