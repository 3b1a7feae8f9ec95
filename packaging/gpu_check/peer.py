"""Times a model in PyTorch, with what makes it fastest in bf16. Prints one line of JSON.

Usage: peer.py llama|gpt2|resnet50 eager|compiled cuda|cpu BATCH PASSES LENGTH SMALL
"""

import json
import statistics
import sys
import time

import torch
from peer_models import Gpt, Llama, ResNet50
from torch import nn

WARM_UP_STEPS = 5


def main() -> None:
    name, mode, device = sys.argv[1:4]
    samples, passes, length, small = (int(word) for word in sys.argv[4:])
    size = samples // passes
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    model: nn.Module
    optimizer: torch.optim.Optimizer
    if name == "llama":
        with torch.device(device):
            model = Llama(32, 2, 2, 1, 64, length, 131) if small else Llama(context=length)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        batch = [torch.randint(len(model.table), (size, length), device=device) for _ in range(2)]
    elif name == "gpt2":
        # Like Lockstep's, its vocabulary is padded to a multiple of 64.
        width, depth, heads, tokens = (32, 1, 2, 192) if small else (768, 12, 12, 50304)
        model = Gpt(width, depth, heads, length, tokens).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        batch = [torch.randint(tokens, (size, length), device=device) for _ in range(2)]
    else:
        model = ResNet50().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, fused=True)
        images = torch.randint(256, (size, length, length, 3), dtype=torch.uint8, device=device)
        batch = [images, torch.randint(1000, (size,), device=device)]
    if mode == "compiled":
        # As in torchtitan, one compiled block serves them all, which saves minutes.
        for part in [*model.blocks, model.head] if isinstance(model, Llama) else [model]:
            part.compile()

    def seconds_of(steps: int) -> float:
        """The host waits only at the end, so that it can run ahead of the GPU."""
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(passes):
                with torch.autocast(device, torch.bfloat16):
                    loss = model(*batch)
                loss.backward()
            if name != "resnet50":
                nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    seconds_of(1 if small else WARM_UP_STEPS)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # Searching for the fastest kernels takes more.
    seconds = statistics.median(seconds_of(1 if small else 5) for _ in range(3))
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    print(json.dumps({"step_ms": 1000 * seconds, "bytes": memory, "torch": torch.__version__}))


if __name__ == "__main__":
    main()
