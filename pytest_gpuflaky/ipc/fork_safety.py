"""Whether a copy of this process would be as good as a new one."""

import os
import stat
import sys
import threading
from collections.abc import Collection

from pytest_gpuflaky.gpu.probe import driver_started
from pytest_gpuflaky.ipc import process_tree

FileId = tuple[int, int]
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


def file_id(descriptor: int) -> FileId:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def open_files() -> dict[FileId, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            if not stat.S_ISDIR(os.fstat(int(name)).st_mode):
                found[file_id(int(name))] = os.readlink(f"/proc/self/fd/{name}")
        except OSError:
            continue  # The descriptor of the listing itself.
    return found


def inherited_files() -> set[FileId]:
    """The files that a new process would share with this one as well."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        try:
            if os.get_inheritable(int(name)):
                found.add(file_id(int(name)))
        except OSError:
            continue
    return found


def has_native_threads() -> bool:
    """Meaningful just after a fork: libraries that are safe to fork, such as OpenBLAS, end theirs for it."""
    return len(os.listdir("/proc/self/task")) > 1


def fork_hazard(shared_files: Collection[FileId]) -> str | None:
    """What makes a fork unsafe now, native threads aside. `shared_files` are the open files that do not."""
    if not process_tree.AVAILABLE or not os.path.isdir("/proc/self/task"):
        return "this system cannot show that a fork is safe"
    if driver_started():
        return "CUDA has started"
    if threading.active_count() > 1 or len(sys._current_frames()) > 1:
        return "other threads are running"
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        pass
    else:
        return "the process has children"
    for identity, name in open_files().items():
        if identity not in shared_files and name not in _HARMLESS_DEVICES:
            return f"{name} is open"
    return None
