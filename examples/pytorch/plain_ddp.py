"""torchrun --nproc-per-node 2 plain_ddp.py STEPS. A second start goes on from the first."""

import os
import sys

import lockstep
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).to(device)
optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)

model = DistributedDataParallel(network)
state = lockstep.torch.register(model)
parts = {"model": model, "optimizer": optimizer, "lockstep": state}
if os.path.exists("checkpoint.pt"):
    for name, saved in torch.load("checkpoint.pt", device, weights_only=True).items():
        parts[name].load_state_dict(saved)

for step in range(state.step, int(sys.argv[1])):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(32, 64, device=device)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
    optimizer.step()

if dist.get_rank() == 0:
    torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.pt")
    print(f"step {state.step}, {state.bytes_sent} bytes sent")
dist.destroy_process_group()
