"""python two_sites.py STORE SITE STEPS, for sites 0 and 1. A second start goes on from the first."""

import os
import sys

import lockstep
import torch
from torch import nn

store, site, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)  # Both sites must start from the same weights.
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).to(device)
optimizer = torch.optim.AdamW(model.parameters())

local = lockstep.torch.LocalSteps(model, optimizer, every=20, store=store, sites=2, site=site)
parts = {"model": model, "optimizer": optimizer, "lockstep": local}
checkpoint = f"site-{site}.pt"
if os.path.exists(checkpoint):
    for name, saved in torch.load(checkpoint, "cpu", weights_only=True).items():
        parts[name].load_state_dict(saved)

for step in range(local.step, steps):
    torch.manual_seed(2 * step + site)
    inputs = torch.randn(32, 64, device=device)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
    optimizer.step()
    if local.step % 50 == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint + ".tmp")
        os.replace(checkpoint + ".tmp", checkpoint)
local.finish()

print(f"step {local.step}, {local.bytes_sent} bytes sent")
print(f"the weights sum to {sum(one.double().sum().item() for one in model.parameters())}")
