"""The run's private folder, and the status that its test process shares through it."""

import contextlib
import ctypes
import mmap
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

from pytest_gpuflaky.core.model import SelectedTest
from pytest_gpuflaky.ipc.messages import Worker
from pytest_gpuflaky.ipc.output import Source, read_since

# A few shared integers that say what the test process is doing. They cost no system call, and outlive it.

_FIELDS = (
    *("phase", "index", "begun", "runs", "column", "blocking", "capturing", "debugging", "journal_failed"),
    *("stop", "retrying", "failing", "replaying", "replay_milliseconds", "between_tests", "wants_proof"),
    *("stdout_offset", "stderr_offset", "ending", "gave_back"),
)

ENDING_SECONDS = 30.0
"""How long a process may be `ending`."""


class Phase(IntEnum):
    """Where a test process is. The runners compare these, so they are in the order of its life."""

    STARTING = 0
    COLLECTING = 1
    REPLAYING = 2
    REPORTING = 3
    """In the test loop, but in no test's own code."""
    SETUP = 4
    CALL = 5
    TEARDOWN = 6
    LEAVING = 7
    """It has handed its test over, and is only cleaning up."""
    FINISHING = 8
    FINISHED = 9


class SharedStatus(ctypes.Structure):
    """A mapped file that the test process writes, and its supervisor reads, also after a crash.

    Every field is a 64-bit integer, and is listed in `_FIELDS` too. With no supervisor it is plain memory.
    """

    phase: int
    index: int
    """The position, in the run's selection, of the test that began last. `NO_TEST` if it has none."""
    begun: int
    """How many tests this process has begun."""
    runs: int
    """Goes up whenever a deadline starts anew."""
    column: int
    """Where the terminal's cursor is."""
    blocking: int
    """Whether blocking launches are in force."""
    capturing: int
    """Whether what it prints would be lost, if it died now, unless the supervisor shows it."""
    debugging: int
    journal_failed: int
    stop: int
    """Whether the run may have to stop. The supervisor sets it, so a healthy test need not ask."""
    retrying: int
    """Whether the current run is a retry."""
    failing: int
    """Whether the test that it hands over has failed."""
    replaying: int
    """Whether `index` is a replayed test. It stays set while the process leaves because of that test."""
    replay_milliseconds: int
    between_tests: int
    """Whether it is leaving of its own accord, with no test to hand over."""
    wants_proof: int
    """Whether it is leaving so that a successor makes the whole replay that is owed."""
    stdout_offset: int
    stderr_offset: int
    """Where the current test's output begins, in streams that are regular files. Negative if unknown."""
    ending: int
    """Whether its results are final, and it is only running other plugins' hooks and the exit handlers."""
    gave_back: int
    """Whether those hooks may have given back something on which a template counts."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS)

    def reset(self) -> None:
        """For a new process. The terminal's cursor and a failed journal outlive the old one."""
        for name in set(_FIELDS) - {"index", "column", "journal_failed"}:
            setattr(self, name, 0)


def create_status(path: Path) -> None:
    # Real bytes, not a hole: on a full disk, writing to a mapped hole is a bus error.
    path.write_bytes(bytes(ctypes.sizeof(SharedStatus)))


def open_status(path: Path) -> SharedStatus:
    with path.open("r+b") as file:
        return SharedStatus.from_buffer(mmap.mmap(file.fileno(), 0))


# The folder

_PREFIX = "gpuflaky-run-"


class Workspace:
    """The files that a supervisor shares with its test processes, in a folder that is removed at the end.

    One process calls `create`. Any other makes its own object from the folder's path.
    """

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.journal = self.folder / "journal"
        self.status = self.folder / "status"
        self.selection = self.folder / "selection"
        self.stdout = self.folder / "stdout"
        self.stderr = self.folder / "stderr"
        self.start_up = (self.folder / "start-up-stdout", self.folder / "start-up-stderr")
        self.streams = (self.folder / "stream-1", self.folder / "stream-2")
        """Where to read what pytest does not capture: a link to the real file, or a copy of what went by."""
        self.pipes = (self.folder / "pipe-1", self.folder / "pipe-2")
        self.stacks = self.folder / "stacks"
        self.captures = (*self.start_up, self.stdout, self.stderr)
        self._held: dict[Path, int] = {}
        """An open descriptor for each file that `mend` can put back."""
        self._own: list[int] = []
        """The descriptors that `remove` must close."""

    @classmethod
    def create(cls) -> "Workspace":
        workspace = cls(tempfile.mkdtemp(prefix=_PREFIX))
        try:
            workspace.journal.touch()
            create_status(workspace.status)
        except OSError:
            workspace.remove()
            raise
        return workspace

    def claim(self) -> None:
        """Hold a lock for as long as this process lives, and sweep up after runs that were killed whole."""
        if sys.platform == "win32":
            return
        import fcntl

        with contextlib.suppress(OSError):
            # Locked before it gets the name that other runs look for.
            descriptor = os.open(self.folder / "new", os.O_CREAT | os.O_RDWR, 0o600)
            self._own.append(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            (self.folder / "new").rename(self.folder / "lock")
        for other in self.folder.parent.glob(_PREFIX + "*"):
            with contextlib.suppress(OSError):
                if other != self.folder and other.lstat().st_uid == os.getuid():
                    with (other / "lock").open("r+b") as lock:
                        # This raises while the other run lives, which spares its folder.
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(other)

    def coverage(self, number: int) -> Path:
        return self.folder / f"coverage-{number}"

    def all_coverage(self) -> list[Path]:
        return sorted(self.folder.glob("coverage-*"))

    def hold_all(self) -> None:
        for path in (self.journal, self.status, self.selection, self.stacks, *self.captures):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
            self._own.append(descriptor)
            self.hold(path, descriptor)

    def hold(self, path: Path, descriptor: int) -> None:
        """Keep a file within reach of `mend`."""
        self._held[path] = descriptor

    def mend(self) -> None:
        """Put back the files of a folder that a test has emptied, as links to our open descriptors."""
        for path, descriptor in self._held.items():
            if not os.path.lexists(path) and os.path.isdir("/proc/self/fd"):
                with contextlib.suppress(OSError):
                    self.folder.mkdir(0o700, parents=True, exist_ok=True)
                    path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")

    def clear_output(self) -> None:
        for path in (*self.captures, self.stacks):
            with contextlib.suppress(FileNotFoundError):
                os.truncate(path, 0)

    def read_selection(self) -> list[SelectedTest]:
        try:
            return list(map(SelectedTest, *pickle.loads(self.selection.read_bytes())))
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):
            return []  # The first process died in collection.

    def read_streams(
        self, status: SharedStatus, worker: Worker | None, patterns: Sequence[str]
    ) -> list[Source]:
        """What has reached the real streams during the current test."""
        offsets = (status.stdout_offset, status.stderr_offset)
        return [
            Source(text, shared=bool(worker and worker.has_peers and self.is_real_file(path)))
            for path, offset in zip(self.streams, offsets, strict=True)
            if offset >= 0 and (text := read_since(path, offset, patterns))
        ]

    def is_real_file(self, stream: Path) -> bool:
        """Whether this is the file to which the user sent the stream, and not our copy of what went by."""
        return stream.is_symlink() and os.readlink(stream).endswith(("/fd/1", "/fd/2"))

    def remove(self) -> None:
        self._held.clear()
        while self._own:
            with contextlib.suppress(OSError):
                os.close(self._own.pop())
        shutil.rmtree(self.folder, ignore_errors=True)
