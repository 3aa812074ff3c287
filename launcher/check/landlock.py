"""Forbids this process and its descendants to write outside some folders, with Linux's Landlock.

It needs no privilege and no namespace, so it works in most containers, from Linux 5.13 on.
"""

import ctypes
import os
import struct
from contextlib import suppress

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER, _TRUNCATE = 1 << 13, 1 << 14  # from versions 2 and 3 of the interface on


def _call(number: int, *arguments: bytes | int | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    if (result := int(ctypes.CDLL(None, use_errno=True).syscall(*words))) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def restrict(scratch: str) -> None:
    """Raises `OSError` if the kernel has no Landlock."""
    version = _call(_CREATE_RULESET, None, 0, 1)
    writing = _WRITE_FILE | _TRUNCATE * (version >= 3)
    everything = writing | _REMOVE_AND_MAKE | _REFER * (version >= 2)
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", everything), 8, 0)
    # CUDA writes to its devices and to its threads' names, and torch shares tensors through /dev/shm.
    for folder, rights in {
        scratch: everything,
        "/dev/shm": everything,
        "/dev": writing,
        "/proc": writing,
    }.items():
        with suppress(FileNotFoundError):
            handle = os.open(folder, os.O_PATH)
            _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
