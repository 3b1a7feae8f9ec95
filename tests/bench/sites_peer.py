"""One of two workers that train a PyTorch model over a slow link. Worker 0 prints a line of JSON.

Usage: sites_peer.py llama|resnet alone|store|torchft|powersgd EVERY DELAY SEED STEPS [CODEC]
"""

import copy
import datetime
import json
import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack

import hook
import lockstep
import torch
import torch.distributed as dist
import torchvision
import transformers
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

FIRST_HOST = "10.77.0.1"
BATCHES = {"llama": 8, "resnet": 32}
LONG_WAIT = datetime.timedelta(minutes=10)


def build(name: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    if name == "resnet":
        model = torchvision.models.resnet18(num_classes=10)
        return model, torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, fused=True)
    sizes = {"hidden_size": 160, "intermediate_size": 448, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(
        vocab_size=256, num_attention_heads=4, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    return model, torch.optim.AdamW(model.parameters(), 0.002, fused=True)


def start_torchft(
    model: nn.Module, optimizer: torch.optim.Optimizer, every: int, delay: int, stack: ExitStack
) -> None:
    """It gets Lockstep's outer step. Its quantized allreduce needs a GPU."""
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    rank = dist.get_rank()
    host = f"10.77.0.{rank + 1}"
    if rank == 0:
        stack.callback(LighthouseServer(f"{host}:29510", 2, quorum_tick_ms=10).shutdown)
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    dist.barrier()
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(LONG_WAIT),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        use_async_quorum=False,
        timeout=LONG_WAIT,
        quorum_timeout=LONG_WAIT,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{FIRST_HOST}:29510",
        replica_id=str(rank),
        hostname=host,
        init_sync=False,
    )
    stack.callback(lambda: (dist.barrier(), manager.shutdown(wait=False), store))
    outer = torch.optim.SGD(model.parameters(), 1)
    options = {"pin_memory": False, "use_bucketization": True, "fragment_sync_delay": delay}
    stack.enter_context(DiLoCo(manager, [model], optimizer, outer, every, **options))


def start_lockstep(
    model: nn.Module, optimizer: torch.optim.Optimizer, every: int, delay: int, codec: str
) -> Callable[[], None]:
    names = [f"s3://runs/{uuid.uuid4()}"]
    dist.broadcast_object_list(names)
    return lockstep.torch.LocalSteps(
        model, optimizer, every, codec, store=names[0], sites=2, site=dist.get_rank(), delay=delay
    ).finish


def main() -> None:
    name, way = sys.argv[1:3]
    every, delay, seed, steps = map(int, sys.argv[3:7])
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", f"tcp://{FIRST_HOST}:29517", LONG_WAIT, 2, rank)
    torch.manual_seed(seed)
    network, optimizer = build(name)
    model, finish, stack = network, None, ExitStack()
    if way == "torchft":
        start_torchft(model, optimizer, every, delay, stack)
    elif way == "powersgd":
        model = DistributedDataParallel(network, bucket_cap_mb=1000, init_sync=False)
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif way == "store":
        finish = start_lockstep(model, optimizer, every, delay, sys.argv[7])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    chance = torch.Generator().manual_seed(100 * seed + rank)
    hook.draw(name, "train", 1, torch.Generator())  # It reads the data.
    dist.barrier()
    began, sent = time.perf_counter(), hook.bytes_on_link()
    snapshots, ends = [], []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        hook.loss_of(model, hook.draw(name, "train", BATCHES[name], chance)).backward()
        optimizer.step()
        schedule.step()
        ends.append(time.perf_counter() - began)
        if step == steps and finish:
            finish()
        if step % (steps // 10) == 0:  # They are scored later, so that no exchange gains time.
            snapshots.append((time.perf_counter() - began, copy.deepcopy(network.state_dict())))
    sent = hook.bytes_on_link() - sent
    stack.close()
    if rank == 0:
        batch = hook.draw(
            name, "t10k", 500 if name == "resnet" else 100, torch.Generator().manual_seed(0)
        )
        curve = []
        for seconds, weights in snapshots:
            network.eval().load_state_dict(weights)
            with torch.no_grad():
                curve.append((seconds, hook.loss_of(network, batch).item()))
        mean_ms = 1000 * (ends[-1] - ends[4]) / (steps - 5)
        print(json.dumps({"step_ms": mean_ms, "bytes": sent, "curve": curve}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
