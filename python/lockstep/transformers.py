"""Callbacks for the Hugging Face Trainer."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import TrainerControl, TrainerState, TrainingArguments

from lockstep._library import LockstepError
from lockstep.torch import LocalSteps, State, register

__all__ = ["HookCallback", "LocalStepsCallback"]

_STATE_FILE = "lockstep.pt"


class HookCallback(transformers.TrainerCallback):
    """Compresses the Trainer's gradients. The options are those of `lockstep.torch.register`."""

    def __init__(self, trainer: transformers.Trainer, **options: Any) -> None:
        self._trainer = trainer
        self._options = options
        self.state: State | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        self.state = register(self._trainer.model_wrapped, **self._options)
        self.state.step = state.global_step  # The Trainer exchanges once in each of its steps.


class LocalStepsCallback(transformers.TrainerCallback):
    """Makes the Trainer's job one site. The options are those of `lockstep.torch.LocalSteps`.

    Its state goes into each of the Trainer's checkpoints, and the last step ends with the average.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self.local: LocalSteps | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        if args.world_size > 1 and self._options.get("store") is None:
            raise ValueError("the Trainer's ranks sum in every step, so local steps need a store")
        if args.load_best_model_at_end:
            raise ValueError(
                "load_best_model_at_end would give each site its own weights from before the end"
            )
        group = torch.distributed.group.WORLD if args.world_size > 1 else None
        self.local = LocalSteps(others["model"], others["optimizer"], group=group, **self._options)
        if state.global_step == 0:
            return
        paths = [_folder(args, state) / _STATE_FILE, _early_path(args, state)]
        if not (found := [path for path in paths if path.exists()]):
            raise LockstepError(
                f"{paths[0]} is missing. Resume from a checkpoint in output_dir that was saved with "
                "this callback, or start a new run from that model."
            )
        self.local.load_state_dict(torch.load(found[0], weights_only=True, mmap=True))
        if state.global_step >= state.max_steps:
            self.local.finish()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        if self.local is not None and state.global_step >= state.max_steps:
            self.local.finish()
            self.local._write_shared()  # The Trainer takes a step even if it resumes a finished run.
        if control.should_save:  # A kill just after the Trainer's own files must find ours too.
            self._save(args, state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        if control.should_save:
            self._save(args, state)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        if args.process_index != 0:
            return
        if not _early_path(args, state).exists():
            self._save(args, state)
        _early_path(args, state).replace(_folder(args, state) / _STATE_FILE)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        """A job that stops early may be resumed, so the other sites still count on it."""
        if self.local is not None and state.global_step >= state.max_steps:
            self.local.finish()

    def _save(self, args: TrainingArguments, state: TrainerState) -> None:
        if self.local is None or args.process_index != 0:
            return
        temporary = _early_path(args, state).with_name(".lockstep.tmp")
        temporary.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            torch.save(self.local.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(_early_path(args, state))


def _folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir or ".") / f"checkpoint-{state.global_step}"


def _early_path(args: TrainingArguments, state: TrainerState) -> Path:
    return _folder(args, state).with_name(f".lockstep-{state.global_step}.pt")
