"""Lockstep's local steps and compressed allreduce. `lockstep.torch` gives them to PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from lockstep._library import CODECS, AbsentError, LockstepError

if TYPE_CHECKING:
    from lockstep import lightning, torch, transformers  # noqa: F401

__all__ = ["CODECS", "AbsentError", "LockstepError"]


def __getattr__(name: str) -> ModuleType:
    """Imports a framework only when its module is first used."""
    if name in ("torch", "transformers", "lightning"):
        return importlib.import_module(f"lockstep.{name}")
    raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
