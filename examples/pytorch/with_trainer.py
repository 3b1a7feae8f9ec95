"""torchrun --nproc-per-node 2 with_trainer.py STEPS. A second start goes on from the first."""

import sys
from pathlib import Path

import lockstep
import torch
import transformers

transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=64, n_layer=2, n_head=2)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (64, 16))]
arguments = transformers.TrainingArguments(
    "out", max_steps=int(sys.argv[1]), use_cpu=not torch.cuda.is_available(), report_to="none"
)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=texts)
callback = lockstep.transformers.HookCallback(trainer)
trainer.add_callback(callback)
trainer.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*")))
if callback.state and trainer.is_world_process_zero():
    print(f"step {callback.state.step}, {callback.state.bytes_sent} bytes sent")
