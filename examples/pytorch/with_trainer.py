"""torchrun --nproc-per-node 2 with_trainer.py STEPS. A second start goes on from the first."""

import sys
from pathlib import Path
from typing import Any

import lockstep
import torch
import transformers


class Lockstep(transformers.TrainerCallback):
    def __init__(self, trainer: transformers.Trainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.state = lockstep.torch.register(self.trainer.model_wrapped)
        self.state.step = state.global_step


transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=64, n_layer=2, n_head=2)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (64, 16))]
arguments = transformers.TrainingArguments(
    "out", max_steps=int(sys.argv[1]), use_cpu=not torch.cuda.is_available(), report_to="none"
)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=texts)
callback = Lockstep(trainer)
trainer.add_callback(callback)
trainer.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*")))
if trainer.is_world_process_zero():
    print(f"step {callback.state.step}, {callback.state.bytes_sent} bytes sent")
