"""One rank of a Llama under FSDP2 or ZeroRedundancyOptimizer. It prints its step and its peak."""

import json
import resource
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig


def main(kind: str, config: str, goal: str, steps: str) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo")
    settings = LlamaConfig(**json.loads(config))
    model = AutoModelForCausalLM.from_config(settings)
    optimizer: torch.optim.Optimizer
    if kind == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module, reshard_after_forward=goal == "memory")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    times = []
    for ids in torch.randint(
        settings.vocab_size, (int(steps), 1, settings.max_position_embeddings)
    ):
        start = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(1000 * (time.perf_counter() - start))
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps([statistics.median(times[2:]), peak.item()]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
