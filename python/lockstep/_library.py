"""liblockstep, as lockstep.h declares it."""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

CODECS = ("fp32", "fp16", "bf16", "4bit", "2bit", "1bit")  # In the order of lockstep_codec.
HOST = -1

AllToAll = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_void_p, POINTER(c_size_t), c_void_p, POINTER(c_size_t), c_void_p
)


class LockstepError(RuntimeError):
    pass


class Group(ctypes.Structure):
    _fields_ = (
        ("rank", c_int),
        ("size", c_int),
        ("all_to_all", AllToAll),
        ("context", c_void_p),
        ("takes_device_memory", c_int),
    )


class Tensor(ctypes.Structure):
    _fields_ = (("values", c_void_p), ("count", c_size_t), ("codec", c_int), ("key", c_uint64))


library = ctypes.CDLL(str(Path(__file__).with_name("liblockstep.so")))
library.lockstep_last_error.restype = ctypes.c_char_p
library.lockstep_create.argtypes = (POINTER(Group), c_int, POINTER(c_void_p))
library.lockstep_destroy.argtypes = (c_void_p,)
library.lockstep_destroy.restype = None
library.lockstep_allreduce.argtypes = (c_void_p, POINTER(Tensor), c_size_t, c_void_p)
library.lockstep_codec_for.argtypes = (c_int, c_size_t, c_size_t, c_int)
library.lockstep_key.argtypes = (c_uint64, c_uint64, c_uint64)
library.lockstep_key.restype = c_uint64
library.lockstep_bytes_sent.argtypes = (c_void_p,)
library.lockstep_bytes_sent.restype = c_uint64


def check(status: int) -> None:
    if status != 0:
        raise LockstepError(library.lockstep_last_error().decode())


def codec_number(name: str) -> int:
    if name not in CODECS:
        raise ValueError(f"there is no codec {name!r}: choose from {', '.join(CODECS)}")
    return CODECS.index(name)
