"""Linux's view of a process tree: adopting orphans, and ending the run's own descendants and no others."""

import contextlib
import ctypes
import math
import os
import re
import signal
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

AVAILABLE = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_GPU_LIBRARIES = (b"libcuda.so", b"libamdhip64", b"libascendcl", b"libze_loader")
# The driver can keep a killed process for ever. The next one then says why it cannot have the card.
_DEATH_SECONDS = 30


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def shell_status(status: int) -> int:
    """An exit status as a shell gives it. Python's is negative for a process that a signal has ended."""
    if status < 0:
        return 128 - status
    return status


def after_each_fork(method: Callable[[], None]) -> None:
    """Call `method` in each child that this process forks, for as long as its object lives.

    Python keeps such callbacks until its very end. A strong reference would keep every test alive as long,
    so that their objects were finalised later than under plain pytest, and collected twice more.
    """
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def admit_tracers_of(pid: int) -> None:
    """Under Yama, py-spy may otherwise read only its own descendants."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def handles(pid: int, number: int) -> bool:
    """Whether the process catches or ignores a signal."""
    with contextlib.suppress(OSError):
        masks = re.findall(
            r"Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace")
        )
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return False


def flush_c_streams() -> None:
    ctypes.CDLL(None).fflush(None)


def _stat_fields(pid: int | str) -> list[bytes]:
    """Those after the command's name, which may hold spaces and brackets."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def descendants(root: int) -> list[int]:
    """Those that still run. A zombie holds no card, unless some of its threads are still ending."""
    children = defaultdict(list)
    ended = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = _stat_fields(name)
            children[int(fields[1])].append(int(name))
            if fields[0] == b"Z" and int(fields[17]) <= 1:
                ended.add(int(name))
    found = list(children[root])
    for pid in found:
        found.extend(children[pid])
    return [pid for pid in found if pid not in ended]


def detached_children() -> list[int]:
    """The children of this process, adopted ones too, that have left its process group."""
    found = []
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError, IndexError):
            parent, group = map(int, _stat_fields(pid)[1:3])
            if parent == os.getpid() and group != os.getpgrp():
                found.append(pid)
    return found


def start_tick(pid: int) -> float:
    """When the process started, in the kernel's clock ticks; infinity for one that is gone."""
    try:
        return int(_stat_fields(pid)[19])
    except (OSError, IndexError):
        return math.inf


def has_open(pid: int, path: Path) -> bool:
    """Whether the process has this file open. False also where that cannot be seen."""
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if descriptor.samefile(path):
                    return True
    return False


def uses_gpu(pid: int) -> bool:
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
    return any(library in maps for library in _GPU_LIBRARIES)


def end_descendants(spared: Collection[int] = (), only: Callable[[int], bool] = lambda pid: True) -> None:
    """Returns when they are gone. Looks again each time, since one may have forked meanwhile."""
    deadline = time.monotonic() + _DEATH_SECONDS
    untouchable = set(spared)
    while time.monotonic() < deadline:
        doomed = [pid for pid in descendants(os.getpid()) if pid not in untouchable and only(pid)]
        if not doomed:
            return
        for pid in doomed:
            try:
                os.kill(pid, signal.SIGKILL)
            except (ProcessLookupError, PermissionError):
                untouchable.add(pid)
        time.sleep(0.002)
