"""Lockstep's compressed allreduce. `lockstep.torch` gives it to PyTorch."""

import importlib
from types import ModuleType

from lockstep._library import CODECS, LockstepError

__all__ = ["CODECS", "LockstepError"]


def __getattr__(name: str) -> ModuleType:
    """Imports PyTorch only when `lockstep.torch` is first used."""
    if name == "torch":
        return importlib.import_module("lockstep.torch")
    raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
