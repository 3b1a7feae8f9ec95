"""Lockstep for PyTorch: local steps, a compressing hook for DDP and FSDP2, and a collective."""

from lockstep._hook import State, all_reduce, register
from lockstep._local_steps import LocalSteps

__all__ = ["LocalSteps", "State", "all_reduce", "register"]
