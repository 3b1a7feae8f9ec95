"""python site_of_lightning.py STORE SITE STEPS"""

import sys
from pathlib import Path

import lightning
import lockstep
import torch
from torch import nn


class Mirror(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    def training_step(self, inputs):
        return nn.functional.mse_loss(self.network(inputs), inputs.flip(1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


store, site, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
lightning.seed_everything(0)
model = Mirror()
saver = lightning.pytorch.callbacks.ModelCheckpoint(f"out-{site}", save_top_k=-1)
callback = lockstep.lightning.LocalStepsCallback(store=store, sites=2, site=site, wait=120)
# Under max_steps, Lightning 2.6 repeats a batch at a resume, so the killed site counts epochs.
length = {"max_steps": steps} if site else {"max_epochs": 5}
trainer = lightning.Trainer(
    accelerator="cpu",
    **length,
    callbacks=[saver, callback],
    logger=False,
    enable_progress_bar=False,
)
data = torch.utils.data.DataLoader(torch.randn(2, steps // 5 * 8, 64)[site], batch_size=8)
trainer.fit(model, data, ckpt_path=max(Path(f"out-{site}").glob("epoch*.ckpt"), default=None))
print(f"the weights sum to {sum(one.double().sum().item() for one in model.parameters())}")
