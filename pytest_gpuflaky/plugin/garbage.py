"""Spare collection the garbage collector's full passes, which wins back much of what the plugin costs.

Importing and collecting make little garbage and much to look through, and a pass makes the kernel copy
every page that is shared with a template. Tests find the collector set as they would without the plugin.
"""

import contextlib
import gc
from collections.abc import Iterator

# Python 3.12 starts with a few hundred immortal objects frozen. More than this are the project's own.
_FROZEN_BY_PYTHON = 1000
_NEVER = 1_000_003


@contextlib.contextmanager
def without_full_passes() -> Iterator[None]:
    youngest, middle, oldest = gc.get_threshold()
    gc.set_threshold(youngest, middle, _NEVER)
    try:
        yield
    finally:
        youngest, middle, now = gc.get_threshold()
        if now == _NEVER:
            gc.set_threshold(youngest, middle, oldest)
        if full_pass_is_near():
            put_off_full_pass()


def full_pass_is_near() -> bool:
    youngest, _, oldest = gc.get_threshold()
    return gc.isenabled() and youngest > 0 and 0 < oldest <= 2 * gc.get_count()[2]


def put_off_full_pass() -> None:
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        gc.collect(1)
        gc.freeze()  # Together, these begin the count to the next full pass anew.
        gc.unfreeze()
