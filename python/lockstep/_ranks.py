"""Some ranks of the job, joined by Gloo whatever backend the job itself has."""

import collections
import datetime
import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_made: collections.Counter[tuple[int, ...]] = collections.Counter()


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks_of(group: dist.ProcessGroup | None) -> list[int]:
    """Those of the whole job if there is no group."""
    if not dist.is_initialized():
        return [0]
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the process group")
    return list(dist.get_process_group_ranks(dist.group.WORLD if group is None else group))


class Ranks:
    """Only its members make it, and its messages never mix with the job's own."""

    def __init__(self, members: Sequence[int], seconds: float) -> None:
        self.members = tuple(members)
        self.rank = self.members.index(own_rank())
        self.size = len(self.members)
        if self.size == 1:
            return
        _made[self.members] += 1
        prefix = f"lockstep/{hash(self.members)}/{_made[self.members]}"
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self.gloo: Any = dist.ProcessGroupGloo(
            store, self.rank, self.size, datetime.timedelta(seconds=seconds)
        )

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self.gloo.send([tensor], peer, 0).wait()

    def receive(self, tensor: torch.Tensor, peer: int) -> torch.Tensor:
        self.gloo.recv([tensor], peer, 0).wait()
        return tensor

    def broadcast(self, value: Any, root: int = 0) -> Any:
        """For a value that JSON can hold."""
        if self.size == 1:
            return value
        text = torch.frombuffer(bytearray(json.dumps(value), "ascii"), dtype=torch.uint8)
        length = torch.tensor([len(text)])
        self.gloo.broadcast(length, root).wait()
        if self.rank != root:
            text = torch.empty(int(length), dtype=torch.uint8)
        self.gloo.broadcast(text, root).wait()
        return json.loads(bytes(text.tolist()))

    def all_gather(self, value: Any) -> list[Any]:
        return [self.broadcast(value, root) for root in range(self.size)]
