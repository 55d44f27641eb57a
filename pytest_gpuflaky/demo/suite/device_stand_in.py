"""A stand-in for a GPU, in plain Python. It computes nothing of worth, but fails as CUDA does.

A launch returns before its kernel has run, unless CUDA_LAUNCH_BLOCKING was 1 at the start, and after a fault
every call fails until the process ends.
"""

import os
from collections.abc import Callable

Array = list[int]

_BLOCKING = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
_TABLE = [1] * 8
_queued: list[Callable[[], None]] = []
_faults: list[str] = []


def sum_of_ones(size: int) -> int:
    total: Array = []
    _launch(lambda: total.append(size))
    return read(total)


def index(row: int) -> Array:
    return [row]


def index_filled_on_side_stream() -> Array:
    # The side stream is slow: it finishes in time only if launches wait for their kernels.
    return index(0 if _BLOCKING else 10**12)


def gather(rows: Array) -> Array:
    found: Array = []

    def kernel() -> None:
        if rows[0] < len(_TABLE):
            found.append(_TABLE[rows[0]])
        else:
            _faults.append("CUDA error: an illegal memory access was encountered")

    _launch(kernel)
    return found


def read(array: Array) -> int:
    _synchronize()
    return array[0]


def meet_passing_fault() -> None:
    _faults.append("(External) CUDA error(709), context is destroyed.")
    _synchronize()


def _launch(kernel: Callable[[], None]) -> None:
    _queued.append(kernel)
    if _BLOCKING or _faults:
        _synchronize()


def _synchronize() -> None:
    while _queued and not _faults:
        _queued.pop(0)()
    if _faults:
        raise RuntimeError(_faults[0])
