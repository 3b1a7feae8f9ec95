"""A model's weights as whole fp32 tensors on the host, however its ranks wrap or divide them."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.parallel import DistributedDataParallel

from lockstep import _library
from lockstep._ranks import Ranks, ranks_of

_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
# A larger buffer is more likely a mask or a table of positions than a running statistic.
_LARGEST_STATISTIC = 1 << 16
_PIECE = 1 << 20

Block = tuple[tuple[int, int], ...]  # A start and an end on each axis.


def unwrap(model: nn.Module) -> tuple[nn.Module, list[int] | None]:
    """Returns the model itself, and the ranks that train it together, if it shows them."""
    ranks = None
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        if isinstance(model, DistributedDataParallel):
            ranks = ranks_of(model.process_group)
        model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise TypeError("the first FSDP flattens its parameters. Use fully_shard.")
    reshard(model)
    meshes = [one.device_mesh for one in model.parameters() if isinstance(one, DTensor)]
    divided = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    return model, sorted(divided.union(ranks or ())) or None


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def embedding_ids(model: nn.Module) -> set[int]:
    """The `id` of each weight that is looked up."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    return {id(module.weight) for module in model.modules() if isinstance(module, tables)}


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 may keep whole copies, which would hide a change of the shards."""
    for module in model.modules():
        if is_fsdp(module):
            module.reshard()


def _block_of(tensor: torch.Tensor) -> Block:
    if not isinstance(tensor, DTensor):
        return tuple((0, size) for size in tensor.shape)
    if any(getattr(placement, "split_factor", 1) != 1 for placement in tensor.placements):
        raise TypeError("FSDP2 and tensor parallelism must not cut the same axis of a parameter")
    shape, starts = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple((start, start + size) for start, size in zip(starts, shape, strict=True))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _checksum(tensor: torch.Tensor) -> int:
    """The sum of the values' bits in fp32, which does not depend on how ranks divide them."""
    pieces = local_part(tensor).reshape(-1).split(_PIECE)
    return sum(int(piece.cpu().float().view(torch.int32).sum()) for piece in pieces)


@dataclass
class Entry:
    name: str
    shape: torch.Size
    role: int
    get: Callable[[], torch.Tensor]  # A module may replace its buffer with a new tensor.
    first: int = 0  # Its place in the flat arrays.
    blocks: list[Block] = field(default_factory=list)  # What each rank has of it.


class Weights:
    """All ranks of a worker call each method. Only the first rank's arrays count."""

    def __init__(self, model: nn.Module, ranks: Ranks, buffers: Collection[str]) -> None:
        self.model = model
        self.ranks = ranks
        self.entries: list[Entry] = []
        self.settings: dict[str, str] = {}  # What else must agree between workers.
        self._frozen: dict[str, torch.Tensor] = {}
        self._constants: dict[str, tuple[Callable[[], torch.Tensor], int]] = {}
        self._add_parameters()
        self._add_buffers(buffers)
        own = [_block_of(entry.get()) for entry in self.entries]
        blocks = ranks.all_gather(own)
        if any(len(theirs) != len(own) for theirs in blocks):
            raise ValueError("the ranks of one worker must have the same parameters")
        self.size = 0
        for number, entry in enumerate(self.entries):
            entry.blocks = [tuple(map(tuple, theirs[number])) for theirs in blocks]
            entry.first = self.size
            self.size += entry.shape.numel()
        self._describe_frozen()

    def _add_parameters(self) -> None:
        embeddings = embedding_ids(self.model)
        names: dict[int, str] = {}
        for path, parameter in self.model.named_parameters(remove_duplicate=False):
            name = _WRAPPERS.sub("", path)
            if names.setdefault(id(parameter), name) != name:
                self.settings[f"{name} is tied to"] = names[id(parameter)]
            elif not parameter.requires_grad:
                self._frozen[name] = parameter
            elif parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise TypeError(f"{name} is {parameter.dtype}, and local steps average in fp32")
            else:
                role = _library.EMBEDDING if id(parameter) in embeddings else _library.WEIGHT
                self.entries.append(Entry(name, parameter.shape, role, _constant(parameter)))
        if not self.entries:
            raise ValueError("the model has no parameter that requires a gradient")

    def _add_buffers(self, asked: Collection[str]) -> None:
        unknown = set(asked)
        for path, module in self.model.named_modules():
            for own, buffer in module.named_buffers(recurse=False):
                name = _WRAPPERS.sub("", f"{path}.{own}".lstrip("."))
                is_saved = own not in module._non_persistent_buffers_set
                if not buffer.is_floating_point() or not (is_saved or name in asked):
                    continue
                unknown.discard(name)
                get = _attribute(module, own)
                if name in asked or (
                    buffer.numel() <= _LARGEST_STATISTIC
                    and buffer.dtype != torch.float64
                    and bool((local_part(buffer).float().abs() < 1e9).all())
                ):
                    self.entries.append(Entry(name, buffer.shape, _library.STATISTICS, get))
                else:
                    self._constants[name] = get, _checksum(buffer)
        if unknown:
            raise ValueError(f"the model has no floating-point buffer {min(unknown)}")

    def _describe_frozen(self) -> None:
        own = {name: (_block_of(one), _checksum(one)) for name, one in self._frozen.items()}
        everyone = self.ranks.all_gather(own)
        for name, tensor in self._frozen.items():
            total = sum({str(theirs[name][0]): theirs[name][1] for theirs in everyone}.values())
            self.settings[f"the frozen tensor {name}"] = (
                f"{list(tensor.shape)} with checksum {total:x}"
            )

    def check_unchanged(self) -> None:
        """What is not averaged must stay as it is, or the workers would drift apart in silence."""
        reshard(self.model)
        known = {id(entry.get()) for entry in self.entries} | set(map(id, self._frozen.values()))
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and id(parameter) not in known:
                raise _library.LockstepError(
                    f"{name} was added or replaced after LocalSteps was made, so it is not "
                    "averaged. Make LocalSteps once the model has its final parameters."
                )
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise _library.LockstepError(
                    f"{name} was frozen when LocalSteps was made, so it is not averaged. Leave it "
                    "unfrozen until then, or finish() and begin another run."
                )
        for name, (get, checksum) in self._constants.items():
            if _checksum(get()) != checksum:
                raise _library.LockstepError(
                    f"the buffer {name} changes in training, and is not averaged. Give "
                    f"LocalSteps buffers=[{name!r}]."
                )

    def checksum(self) -> int:
        """Of this rank's part of the trained weights. A rank may call it alone."""
        return sum(_checksum(one.get()) for one in self.entries if one.role != _library.STATISTICS)

    def read(self, flat: torch.Tensor | None, with_statistics: bool = True) -> None:
        for entry, whole in self._views(flat):
            if with_statistics or entry.role != _library.STATISTICS:
                self._gather(entry, whole)

    def write(self, flat: torch.Tensor | None) -> None:
        for entry, whole in self._views(flat):
            self._scatter(entry, whole)

    def change(self, visit: Callable[[int, torch.Tensor], None]) -> None:
        """On the first rank, `visit` gets the place and the values of each tensor to change."""
        reshard(self.model)
        for entry in self.entries:
            whole = _empty(entry.shape) if self.ranks.rank == 0 else None
            self._gather(entry, whole)
            if whole is not None:
                visit(entry.first, whole)
            self._scatter(entry, whole)

    def local_tensors(self) -> list[torch.Tensor]:
        reshard(self.model)
        return [local_part(entry.get()) for entry in self.entries]

    def _views(self, flat: torch.Tensor | None) -> Iterator[tuple[Entry, torch.Tensor | None]]:
        reshard(self.model)
        for entry in self.entries:
            end = entry.first + entry.shape.numel()
            yield entry, None if flat is None else flat[entry.first : end].view(entry.shape)

    def _gather(self, entry: Entry, whole: torch.Tensor | None) -> None:
        own = local_part(entry.get())
        for rank, block in enumerate(entry.blocks):
            if entry.blocks.index(block) < rank or any(start == end for start, end in block):
                continue
            if whole is not None:
                part = whole[_slices(block)]
                part.copy_(own if rank == 0 else self.ranks.receive(_empty(part.shape), rank))
            elif rank == self.ranks.rank:
                self.ranks.send(_empty(own.shape).copy_(own), 0)

    def _scatter(self, entry: Entry, whole: torch.Tensor | None) -> None:
        own = local_part(entry.get())
        if whole is None:
            if own.numel() > 0:
                own.copy_(self.ranks.receive(_empty(own.shape), 0))
            return
        for rank, block in enumerate(entry.blocks):
            part = whole[_slices(block)]
            if part.numel() > 0:
                own.copy_(part) if rank == 0 else self.ranks.send(part.contiguous(), rank)


def _empty(shape: torch.Size) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _slices(block: Block) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in block)


def _constant(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: tensor


def _attribute(module: nn.Module, name: str) -> Callable[[], Any]:
    return lambda: getattr(module, name)
