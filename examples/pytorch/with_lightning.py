"""torchrun --nproc-per-node 2 with_lightning.py STEPS. A second start goes on from the first."""

import os
import sys

import lightning
import lockstep
import torch
from torch import nn


class Mirror(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.network(inputs), inputs.flip(1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


lightning.seed_everything(0)
callback = lockstep.lightning.HookCallback()
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    max_steps=int(sys.argv[1]),
    callbacks=[callback],
    logger=False,
)
data = torch.utils.data.DataLoader(torch.randn(256, 64), batch_size=32)
trainer.fit(Mirror(), data, ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None)
trainer.save_checkpoint("last.ckpt")
if callback.state:
    trainer.print(f"step {callback.state.step}, {callback.state.bytes_sent} bytes sent")
