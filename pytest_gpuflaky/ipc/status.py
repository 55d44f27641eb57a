"""A few shared integers that say what the test process is doing. They cost no system call, and outlive it."""

import ctypes
import mmap
from enum import IntEnum
from pathlib import Path


class Phase(IntEnum):
    STARTING = 0
    COLLECTING = 1
    REPORTING = 2
    """In the test loop, but in no test's own code."""
    SETUP = 3
    CALL = 4
    TEARDOWN = 5
    LEAVING = 6
    """It has handed its test over, and is only cleaning up."""
    FINISHING = 7
    FINISHED = 8


class SharedStatus(ctypes.Structure):
    phase: int
    index: int
    """The position, in the run's selection, of the test that began last."""
    begun: int
    """How many tests this process has begun."""
    runs: int
    """Goes up whenever a deadline starts anew."""
    column: int
    """Where the terminal's cursor is."""
    blocking: int
    capturing: int
    """Whether what it prints would be lost, if it died now, unless the supervisor shows it."""
    debugging: int
    journal_failed: int
    stop: int
    """Set by the supervisor."""

    _fields_ = tuple(
        (name, ctypes.c_int32)
        for name in "phase index begun runs column blocking capturing debugging journal_failed stop".split()  # noqa: SIM905
    )

    def reset(self) -> None:
        self.phase = self.begun = self.runs = self.blocking = self.capturing = self.debugging = self.stop = 0


def create_status(path: Path) -> None:
    # Real bytes, not a hole: on a full disk, writing to a mapped hole is a bus error.
    path.write_bytes(bytes(ctypes.sizeof(SharedStatus)))


def open_status(path: Path) -> SharedStatus:
    with path.open("r+b") as file:
        return SharedStatus.from_buffer(mmap.mmap(file.fileno(), 0))
