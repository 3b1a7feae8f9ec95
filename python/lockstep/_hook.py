"""The compressed allreduce: as a hook for DDP and for FSDP2, and as a plain collective."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lockstep._exchange import Exchange, Part
from lockstep._library import codec_number, library
from lockstep._weights import embedding_ids, is_fsdp, local_part

_COMPRESSED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_FP32 = codec_number("fp32")
# These spread their noise over a block of values, whichever of them had a gradient.
_BLOCK_CODECS = tuple(map(codec_number, ("4bit", "2bit", "1bit")))
# Every row of their weights gets a gradient. Any other matrix may be a table that is looked up.
_DENSE_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
# Each row's mark takes two bytes. A last axis shorter than this is more likely that of a kernel.
_NARROWEST_ROW = 16


class State:
    """What `register` returns. Only `step` must be saved for a resume to give the same bits."""

    def __init__(
        self, model: torch.nn.Module, group: dist.ProcessGroup | None, codec: str, seed: int
    ) -> None:
        """With no group, there is nothing to exchange."""
        self.step = 0
        self._seed = seed
        self._in_backward = False
        self._group = group
        self._model = weakref.ref(model)
        self._exchanges: dict[torch.device, Exchange] = {}
        asked = codec_number(codec)
        embeddings = embedding_ids(model)
        dense = {
            id(weight)
            for module in model.modules()
            if isinstance(module, _DENSE_LAYERS)
            for weight in module.parameters(recurse=False)
        } - embeddings
        # DDP rebuilds its buckets, so random numbers go by a parameter's place in the model.
        self._plans: dict[int, tuple[int, int, int]] = {}
        for number, parameter in enumerate(model.parameters()):
            chosen = library.lockstep_codec_for(
                asked, parameter.dim(), parameter.numel(), id(parameter) in embeddings
            )
            is_table = id(parameter) in embeddings or (
                id(parameter) not in dense
                and parameter.dim() > 1
                and parameter.shape[-1] >= _NARROWEST_ROW
            )
            has_rows = is_table and chosen in _BLOCK_CODECS
            self._plans[id(parameter)] = number, chosen, parameter.shape[-1] if has_rows else 0
            if group and parameter.requires_grad and parameter.device not in self._exchanges:
                self._exchanges[parameter.device] = Exchange(group, parameter.device)

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent through Lockstep, without the gradients that it passes on."""
        return sum(exchange.bytes_sent for exchange in self._exchanges.values())

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.step = int(state["step"])

    def _parts_of(self, bucket: dist.GradBucket) -> list[Part]:
        parts: list[Part] = []
        start = bucket.buffer().storage_offset()
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            number, codec, row_length = self._plans[id(parameter)]
            offset, length = int(gradient.storage_offset() - start), gradient.numel()
            last = parts[-1] if parts else None
            # An exact sum has the same bits however it is cut, so neighbours can share a message.
            if last and last.codec == codec == _FP32 and last.offset + last.length == offset:
                parts[-1] = last._replace(length=last.length + length)
            else:
                key = library.lockstep_key(self._seed, self.step, number)
                parts.append(Part(offset, length, codec, key, row_length))
        return parts

    def _divisor(self, device: torch.device) -> int:
        """All ranks, or under `join(divide_by_initial_world_size=False)` those that still train."""
        if getattr(self._model(), "_divide_by_initial_world_size", True):
            return dist.get_world_size(self._group)
        # A rank that has joined calls the hook from outside any backward pass.
        trains = torch._C._current_graph_task_id() != -1
        count = torch.tensor([float(trains)], device=device)
        dist.all_reduce(count, group=self._group)
        return int(count.item())


def _hook(state: State, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    flat = bucket.buffer()
    ranks = state._divisor(flat.device)
    if flat.layout == torch.strided and flat.dtype in _COMPRESSED_TYPES:
        future = state._exchanges[flat.device].start(flat, state._parts_of(bucket), ranks)
    else:
        work = dist.all_reduce(flat.div_(ranks), group=state._group, async_op=True)
        future = work.get_future().then(lambda done: done.value()[0])
    state.step += bucket.is_last()
    return future


def _fsdp_hook(state: State, fsdp_group: Any, flat: torch.Tensor) -> None:
    """`flat` has this rank's slice of each gradient of one module, padded to the first rank's."""
    parts: list[Part] = []
    offset = 0
    for one in fsdp_group.fsdp_params:
        if not one.sharded_param.requires_grad:
            continue
        number, codec, row_length = state._plans[id(one.sharded_param)]
        length = one.padded_sharded_param_size.numel()
        key = library.lockstep_key(state._seed, state.step, number)
        parts.append(
            Part(offset, length, codec, key, row_length if one.fsdp_placement.dim == 0 else 0)
        )
        offset += length
    if offset != flat.numel():  # Some had no gradient, and FSDP2 does not say which.
        parts = [Part(0, flat.numel(), _FP32, 0)]
    if not state._in_backward:
        state._in_backward = True
        torch.autograd.Variable._execution_engine.queue_callback(partial(_end_backward, state))
    state._exchanges[flat.device].start(flat, parts, dist.get_world_size(state._group)).wait()


def _end_backward(state: State) -> None:
    """FSDP2 reduces the last gradients in a callback of its own, so this one goes to the back."""

    def count() -> None:
        state._in_backward = False
        state.step += 1

    torch.autograd.Variable._execution_engine.queue_callback(count)


def _register_fsdp(model: torch.nn.Module, state: State, group: dist.ProcessGroup) -> None:
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor):
            raise TypeError(f"{name} is not sharded. Apply fully_shard to the whole model too.")
        if parameter.device_mesh.ndim > 1:
            raise ValueError(
                "on a mesh of two dimensions FSDP2 reduces across replicas itself. Give fully_shard "
                'only mesh["shard"], and register the group of mesh["replicate"].'
            )
        shared = set(parameter.device_mesh.mesh.tolist()) & set(dist.get_process_group_ranks(group))
        if len(shared) > 1:
            raise ValueError("the group must join replicas, and not the ranks that share one")
    # As under DDP, all replicas start from the first one's weights.
    for tensor in (*model.parameters(), *model.buffers()):
        dist.broadcast(local_part(tensor), dist.get_global_rank(group, 0), group)
    for module in model.modules():
        fsdp_group = module._get_fsdp_state()._fsdp_param_group if is_fsdp(module) else None
        if fsdp_group is not None:
            module.set_all_reduce_hook(partial(_fsdp_hook, state, fsdp_group))


def register(
    model: torch.nn.Module,
    codec: str = "4bit",
    seed: int = 0,
    group: dist.ProcessGroup | None = None,
) -> State:
    """Makes `model` average its gradients through Lockstep. Every rank calls it, before training.

    The model is under DDP, or under FSDP2, and then `group` joins the ranks that have the same shard
    of each replica. In a job of one process it may be any model, and nothing changes.

    `codec` is one of `lockstep.CODECS`. `seed` picks the codec's random numbers. Both must be the
    same on all ranks. Sparse, float64 and complex gradients are averaged uncompressed.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile wraps it.
    if isinstance(model, DistributedDataParallel):
        if group is not None and group is not model.process_group:
            raise ValueError("DistributedDataParallel has a group of its own. Leave `group` out.")
        group = model.process_group
    elif not dist.is_initialized() or dist.get_world_size() == 1:
        return State(model, None, codec, seed)
    elif not any(map(is_fsdp, model.modules())):
        raise TypeError(
            f"register needs a DistributedDataParallel or fully_shard, not a {type(model).__name__}"
        )
    elif group is None:
        raise ValueError("under FSDP2, register needs the group that joins the replicas")
    state = State(model, group, codec, seed)
    _check_same(group, next(model.parameters()).device, codec, seed)
    if isinstance(model, DistributedDataParallel):
        model.register_comm_hook(state, _hook)
    else:
        _register_fsdp(model, state, group)
    return state


def _check_same(group: dist.ProcessGroup, device: torch.device, codec: str, seed: int) -> None:
    """Ranks that differed would decode each other's bytes wrongly, and drift apart in silence."""
    mine = torch.tensor([codec_number(codec), seed % 2**63], device=device)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group)
    for rank, theirs in enumerate(everyone):
        if not torch.equal(theirs, everyone[0]):
            raise ValueError(f"rank {rank} has another codec or seed than rank 0")


class _PlainGroup:
    def __init__(self) -> None:
        self.calls = 0
        self.exchanges: dict[torch.device, Exchange] = {}


_plain_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, _PlainGroup] = (
    weakref.WeakKeyDictionary()
)


def all_reduce(
    tensor: torch.Tensor,
    codec: str = "4bit",
    group: dist.ProcessGroup | None = None,
    key: int | None = None,
) -> torch.Tensor:
    """Sums `tensor` over the ranks in place, as `torch.distributed.all_reduce` does, and returns it.

    All ranks get the same bits. Fewer than 4,096 values travel exactly, whatever the codec.

    `key` picks the codec's random numbers, and by default counts the
    group's calls. Give one of your own, new for each call, for the same bits after a resume.
    """
    number = library.lockstep_codec_for(codec_number(codec), 2, tensor.numel(), False)
    if tensor.layout != torch.strided or tensor.dtype not in _COMPRESSED_TYPES:
        raise TypeError(
            f"all_reduce takes dense float32, bfloat16 and float16, not {tensor.layout} "
            f"{tensor.dtype}. Use torch.distributed.all_reduce for it."
        )
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the process group")
    group = dist.group.WORLD if group is None else group
    plain = _plain_groups.setdefault(group, _PlainGroup())
    if tensor.device not in plain.exchanges:
        plain.exchanges[tensor.device] = Exchange(group, tensor.device)
    plain.calls += 1
    # No parameter has this number, so the hook's keys differ from these.
    mixed = library.lockstep_key(0, plain.calls if key is None else key, 2**63)
    flat = tensor.detach().contiguous().view(-1)
    has_rows = number in _BLOCK_CODECS and tensor.dim() > 1 and tensor.shape[-1] >= _NARROWEST_ROW
    part = Part(0, flat.numel(), number, mixed, tensor.shape[-1] if has_rows else 0)
    plain.exchanges[tensor.device].start(flat, [part], 1).wait()
    if not tensor.is_contiguous():
        tensor.detach().copy_(flat.view(tensor.shape))
    return tensor
