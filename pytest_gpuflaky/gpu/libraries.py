"""Which GPU libraries this process has loaded. Nothing here loads one."""

import os
import sys
from collections.abc import Callable
from ctypes import CDLL, CFUNCTYPE, POINTER, PyDLL, Structure, c_int, c_ulonglong, c_ushort, c_void_p
from functools import cache, partial
from operator import attrgetter

HIP = b"/libamdhip64"
ASCEND = b"/libascendcl"
CUDA_RUNTIME = b"/libcudart"


class _LoadedObject(Structure):
    """The start of `struct dl_phdr_info`."""

    _fields_ = (
        ("address", c_void_p),
        ("name", c_void_p),
        ("headers", c_void_p),
        ("header_count", c_ushort),
        ("loads", c_ulonglong),
    )


# Chosen now: a test may have `sys.platform` patched when the probe runs.
if sys.platform == "win32":
    from ctypes import WinDLL

    def loaded_cuda_driver() -> CDLL | None:
        find = WinDLL("kernel32").GetModuleHandleW
        find.restype = c_void_p
        handle = find("nvcuda.dll")
        return WinDLL("nvcuda.dll", handle=handle) if handle else None

else:

    def loaded_cuda_driver() -> CDLL | None:
        try:
            return CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        except OSError:
            return None


def mapped(*names: bytes) -> bool:
    """Whether a file whose path holds one of these names is mapped. Always false without /proc."""
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except OSError:
        return False
    return any(name in maps for name in names)


@cache
def load_counter() -> Callable[[], int] | None:
    """A function that counts the shared libraries loaded so far, where the system keeps that count.

    Looking for a library that is absent searches the disk; this says when it is worth looking again.
    """
    if sys.platform != "linux":
        return None
    # The callback runs under the loader's lock. If it gave up the GIL, a thread that imports an extension
    # would deadlock with it: hence PyDLL, and a callback with no bytecode. Its result ends the iteration.
    callback = CFUNCTYPE(c_int, POINTER(_LoadedObject))(attrgetter("contents.loads"))
    return partial(PyDLL(None).dl_iterate_phdr, callback, None)
