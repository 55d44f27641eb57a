"""The journal: an append-only file. A test is done once its entry is there, whole.

An entry is a header (its kind, a test's position and the payload's length) and then the payload. The test
process writes as it goes, and the supervisor reads once that process has ended, however it ended.
"""

import os
import pickle
import struct
from collections.abc import Iterator
from enum import IntEnum
from mmap import ALLOCATIONGRANULARITY, mmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pytest_gpuflaky.core.model import AttemptResult, EarlierTest, PendingTest
from pytest_gpuflaky.gpu.memory import Reading
from pytest_gpuflaky.ipc.messages import NO_TEST, Ran, RunState
from pytest_gpuflaky.ipc.output import LogMarks

_HEADER = struct.Struct("<BiQ")
_UNWRITTEN = 0
_WINDOW_BYTES = 1 << 17


class Kind(IntEnum):
    """What an entry's payload is."""

    DONE = 1
    """The reports of a test, none of them failed."""
    FAILED = 2
    """The reports of a test, some of them failed."""
    POLICY = 3
    """The `Policy` of a test that does not have the run's usual one."""
    FIXTURE_OWNERS = 4
    """The tests that set up the wide fixtures which this test finalises, and the scope that is ending."""
    SO_FAR = 5
    """What a test has shown up to now, in case its process dies."""
    RESULT = 6
    """One whole run of a test that is not done yet."""
    STATE = 7
    """A `RunState` with what this process has to add."""
    RAN = 8
    """How to replay a test that has ended, and the memory in use after it."""
    LOG_MARKS = 9
    """Where the log files ended when the current test began."""
    RANDOM_STATE = 10
    """The state of the random generators, for a retry."""


class Entry(NamedTuple):
    """An entry's header, and the offsets at which the entry begins and ends."""

    kind: int
    test: int
    offset: int
    end: int


class JournalWriter:
    """The test process's end of the journal.

    It writes through a mapped window of the file, which outlives a crash as a write does, and costs no system
    call. The window is filled with zeros, so a reader stops where the entries end.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = self._open()
        self._identity = os.fstat(self._file.fileno())
        self._abandoned: list[object] = []
        self._window: Any = None
        self._window_offset = self._file.seek(0, os.SEEK_END)
        self._used = 0
        self._room = 0

    def _open(self) -> BinaryIO:
        """It stays open until the process ends, of which Python must not warn."""
        return open(os.open(self._path, os.O_RDWR), "r+b", buffering=0, closefd=False)

    @property
    def size(self) -> int:
        return self._window_offset + self._used

    def append(self, kind: int, index: int, payload: bytes) -> None:
        """`index` is the position of the test that the entry is about."""
        data = _HEADER.pack(_UNWRITTEN, index, len(payload)) + payload
        size = len(data)
        if self._used + size > self._room:
            self._move_window(size)
        # The kind comes last, and makes the entry count. With no call from here on, Ctrl-C cannot cut in.
        start = self._used
        self._window[start : start + size] = data
        self._window[start], self._used = kind, start + size  # One line, so that no tracer runs in between.

    def _move_window(self, needed: int) -> None:
        """Map the next stretch of the file, with room for an entry of `needed` bytes."""
        if not self._is_still_open():
            # Never closed: its descriptor may now be that of a test's own file.
            self._abandoned.append(self._window)
            self._file = self._open()
            self._window = None
        self._unmap()
        position = self._window_offset + self._used
        end = position + max(needed, _WINDOW_BYTES)
        # Real bytes, not a hole: on a full disk, writing to a mapped hole is a bus error.
        while (missing := end - self._file.seek(0, os.SEEK_END)) > 0:
            self._file.write(bytes(missing))
        # A mapping must begin at a page's boundary.
        used = position % ALLOCATIONGRANULARITY
        offset = position - used
        window = mmap(self._file.fileno(), end - offset, offset=offset)
        # All at once: after Ctrl-C between two of these, the next entry would be written at the wrong place.
        self._window, self._window_offset, self._used, self._room = window, offset, used, len(window)

    def _is_still_open(self) -> bool:
        """A test may have closed every descriptor."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._identity)
        except (OSError, ValueError):
            return False

    def _unmap(self) -> None:
        self._room = 0
        if self._window is not None:
            self._window.close()

    def close(self) -> None:
        self._unmap()
        if self._is_still_open():
            os.close(self._file.fileno())
        self._file.close()


def whole_entry(kind: int, index: int, payload: bytes) -> bytes:
    """For a writer that appends. A reader passes over an entry until the file holds all of it."""
    return _HEADER.pack(kind, index, len(payload)) + payload


def entries(file: BinaryIO, offset: int = 0) -> Iterator[Entry]:
    """Every whole entry from `offset` on. A process that is killed can leave a torn one at the end."""
    size = os.fstat(file.fileno()).st_size
    while offset + _HEADER.size <= size:
        file.seek(offset)
        kind, index, length = _HEADER.unpack(file.read(_HEADER.size))
        end = offset + _HEADER.size + length
        if kind == _UNWRITTEN or end > size:
            return
        yield Entry(kind, index, offset, end)
        offset = end


def payload_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    _, _, length = _HEADER.unpack(file.read(_HEADER.size))
    return file.read(length)


class JournalReader:
    """What the supervisor knows from the journal. Reports stay on disk, so its memory does not grow."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = 0
        self.done = bytearray()
        """A byte a test: whether the journal holds its reports."""
        self.failure_offsets: list[int] = []
        self.state = RunState()
        self.commits = 0
        """How many tests the latest process finished."""
        self.pending: PendingTest | None = None
        """What the latest process said about a test that it did not finish."""
        self.so_far: AttemptResult | None = None
        """What that test's unfinished attempt had shown."""
        self.ran: list[Ran] = []
        """The tests that the latest process ran to their end."""
        self.log_marks: LogMarks = {}

    def catch_up(self, last_test: int = NO_TEST) -> None:
        """Read what the process that has just ended wrote. `last_test` is the last one that it began."""
        self.commits = 0
        self.ran = []
        self._forget_pending()
        with self._path.open("r+b") as file:
            for entry in entries(file, self.size):
                self.size = entry.end
                if entry.kind in (Kind.DONE, Kind.FAILED):
                    self._commit(entry)
                elif entry.kind == Kind.RANDOM_STATE:
                    self.state.random_state = payload_at(file, entry.offset)
                else:
                    self._note(entry, pickle.loads(payload_at(file, entry.offset)))
            # The next writer begins at the file's end, so the window's zeros and any torn entry must go.
            file.truncate(self.size)
        # Under xdist no entry closes a test, so what is pending may be about one that has ended.
        if self.pending is not None and self.pending.index != last_test:
            self._forget_pending()

    def _forget_pending(self) -> None:
        self.pending = None
        self.so_far = None

    def _commit(self, entry: Entry) -> None:
        self.commits += 1
        self._forget_pending()
        if entry.kind == Kind.FAILED:
            self.failure_offsets.append(entry.offset)
        if entry.test >= 0:
            self.done.extend(bytes(max(0, entry.test + 1 - len(self.done))))
            self.done[entry.test] = 1

    def _note(self, entry: Entry, value: Any) -> None:
        if entry.kind == Kind.STATE:
            self.state.add(value)
        elif entry.kind == Kind.RAN:
            earlier, reading = value
            self.ran.append(Ran(entry.test, earlier and EarlierTest(*earlier), Reading.restore(reading)))
        elif entry.kind == Kind.LOG_MARKS:
            self.log_marks.update(value)
        else:
            self._note_about_test(entry, value)

    def _note_about_test(self, entry: Entry, value: Any) -> None:
        # Only the latest test can be unfinished.
        if self.pending is None or self.pending.index != entry.test:
            self.pending = PendingTest(entry.test)
            self.so_far = None
        if entry.kind == Kind.POLICY:
            self.pending.policy = value
        elif entry.kind == Kind.FIXTURE_OWNERS:
            self.pending.fixture_owners, self.pending.finalising = value
            # A fixture that begins to end after the failure cannot have caused it.
            if self.so_far is None or self.so_far.attempt.outcome != "failed":
                self.pending.suspects = self.pending.fixture_owners
        elif entry.kind == Kind.SO_FAR:
            self.so_far = value
        else:
            # The whole result replaces what was known so far.
            self.pending.results.append(value)
            self.so_far = None
