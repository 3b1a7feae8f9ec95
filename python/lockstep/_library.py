"""liblockstep, as lockstep.h declares it."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

CODECS = ("fp32", "fp16", "bf16", "4bit", "2bit", "1bit")  # In the order of lockstep_codec.
HOST = -1
WEIGHT, EMBEDDING, TABLE, STATISTICS = range(4)  # lockstep_role
ARRAYS = ("shared", "momentum", "sent", "remainder")  # In the order of lockstep_array.
_ABSENT, _IN_USE = 3, 4

AllToAll = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_void_p, POINTER(c_size_t), c_void_p, POINTER(c_size_t), c_void_p
)


class LockstepError(RuntimeError):
    pass


class AbsentError(LockstepError):
    """A site, a worker or the store has not answered in time. The state can still be saved."""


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


class Parameter(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("shape", POINTER(c_int64)),
        ("axes", c_size_t),
        ("role", c_int),
    )


class Setting(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


class OuterOptions(ctypes.Structure):
    _fields_ = (
        ("parameters", POINTER(Parameter)),
        ("parameter_count", c_size_t),
        ("settings", POINTER(Setting)),
        ("setting_count", c_size_t),
        ("codec", c_int),
        ("sparse_share", c_double),
        ("rate", c_double),
        ("momentum", c_double),
        ("seed", c_uint64),
        ("group", POINTER(Group)),
        ("store", c_char_p),
        ("sites", c_int),
        ("site", c_int),
        ("min_sites", c_int),
        ("wait", c_double),
        ("threads", c_int),
    )


class OuterState(ctypes.Structure):
    _fields_ = (
        ("is_busy", c_int),
        ("round", c_int64),
        ("has_ended", c_int),
        ("run", ctypes.c_char * 33),
        ("bytes_sent", c_uint64),
        ("bytes_received", c_uint64),
        ("note", c_char_p),
    )


library = ctypes.CDLL(str(Path(__file__).with_name("liblockstep.so")))
library.lockstep_last_error.restype = c_char_p
library.lockstep_create.argtypes = (POINTER(Group), c_int, POINTER(c_void_p))
library.lockstep_destroy.argtypes = (c_void_p,)
library.lockstep_destroy.restype = None
library.lockstep_allreduce.argtypes = (c_void_p, POINTER(Tensor), c_size_t, c_void_p)
library.lockstep_codec_for.argtypes = (c_int, c_size_t, c_size_t, c_int)
library.lockstep_key.argtypes = (c_uint64, c_uint64, c_uint64)
library.lockstep_key.restype = c_uint64
library.lockstep_bytes_sent.argtypes = (c_void_p,)
library.lockstep_bytes_sent.restype = c_uint64

library.lockstep_outer_create.argtypes = (POINTER(OuterOptions), POINTER(c_void_p))
library.lockstep_outer_destroy.argtypes = (c_void_p,)
library.lockstep_outer_destroy.restype = None
library.lockstep_outer_array.argtypes = (c_void_p, c_int)
library.lockstep_outer_array.restype = c_void_p
library.lockstep_outer_join.argtypes = (c_void_p, c_char_p, c_int64, c_int)
library.lockstep_outer_start.argtypes = (c_void_p, c_int64, c_int)
library.lockstep_outer_wait.argtypes = (c_void_p, c_double, POINTER(OuterState))
library.lockstep_outer_cancel.argtypes = (c_void_p,)
library.lockstep_outer_cancel.restype = None
library.lockstep_outer_merge.argtypes = (c_void_p, c_size_t, c_void_p, c_size_t)


def check(status: int) -> None:
    if status != 0:
        message = library.lockstep_last_error().decode(errors="replace")
        if status == _IN_USE:
            message += (
                " Each run needs a store of its own, and each job a site. To start a site of this"
                " run again from scratch, give take_over=True."
            )
        raise (AbsentError if status == _ABSENT else LockstepError)(message)


def codec_number(name: str) -> int:
    if name not in CODECS:
        raise ValueError(f"there is no codec {name!r}: choose from {', '.join(CODECS)}")
    return CODECS.index(name)
