"""python site_of_trainer.py STORE SITE STEPS"""

import sys
from pathlib import Path

import lockstep
import torch
import transformers

store, site, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=64, n_layer=1, n_head=2)
model = transformers.GPT2LMHeadModel(config)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (2, 64, 16))[site]]
arguments = transformers.TrainingArguments(
    f"out-{site}", max_steps=steps, save_steps=45, use_cpu=True, report_to="none", disable_tqdm=True
)
callback = lockstep.transformers.LocalStepsCallback(store=store, sites=2, site=site, wait=120)
trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[callback])
trainer.train(resume_from_checkpoint=any(Path(f"out-{site}").glob("checkpoint-*")))
print(f"the weights sum to {sum(one.double().sum().item() for one in model.parameters())}")
