"""Two sites of lockstep.torch.LocalSteps on one device. Usage: local_sites.py DEVICE"""

import copy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

# isort: split
# The first to be imported chooses the libstdc++, and the bundle's may be too old for PyTorch.
import lockstep


def train(model: torch.nn.Module, site: int, store: str, device: str) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    local = lockstep.torch.LocalSteps(model, optimizer, 6, store=store, sites=2, site=site, wait=30)
    for _ in range(80):
        inputs = torch.randn(64, 128, device=device, dtype=torch.bfloat16)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
    local.finish()
    return loss.item()


def check_takes_no_gpu_memory(model: torch.nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    local = lockstep.torch.LocalSteps(model, optimizer, 1)
    optimizer.step()
    local.finish()
    if (taken := torch.cuda.max_memory_allocated() - before) > 1 << 14:
        sys.exit(f"error: local steps took {taken} bytes of the GPU")


def main(device: str) -> None:
    first = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.BatchNorm1d(128))
    models = [copy.deepcopy(first).to(device, torch.bfloat16) for _ in range(2)]
    with tempfile.TemporaryDirectory(dir=".") as store, ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(lambda site: train(models[site], site, store, device), range(2)))
    one, other = (model.state_dict().values() for model in models)
    if not all(map(torch.equal, one, other)):
        sys.exit("error: the sites end with different weights")
    if not all(loss < 0.9 for loss in losses):  # From 2, one worker alone gets to about 0.7.
        sys.exit(f"error: losses of {losses} show no learning")
    if device == "cuda":
        check_takes_no_gpu_memory(copy.deepcopy(first).to(device))


if __name__ == "__main__":
    main(sys.argv[1])
