"""Keep what a test's processes write within reach, and leave the streams the kind of file that they were."""

import contextlib
import os
import stat
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from pytest_gpuflaky.ipc.link import in_background
from pytest_gpuflaky.ipc.output import checksum_before, read_since
from pytest_gpuflaky.ipc.workspace import Phase, SharedStatus, Workspace

_UNREAD_BYTES = 1 << 24
"""A copy of a test's output is condensed when it passes this size. A healthy test's seldom does."""
_MOST_READS_IN_A_DRAIN = 64
"""A child that never stops writing must not hold a drain up."""


class Output:
    """Lets the supervisor read what a test wrote, also when its process has died.

    A standard stream that is a regular file is read back. Any other gets a `Tee`, which also hears a
    process's last moment. A `standard` is a stream's descriptor: 1 or 2.
    """

    def __init__(self, workspace: Workspace, status: SharedStatus, patterns: Sequence[str] = ()) -> None:
        self._workspace = workspace
        self._status = status
        self._patterns = patterns
        self._tees: dict[int, Tee | None] = {}
        """None for a stream that needs no tee, or cannot have one."""
        self._replay_tees: dict[int, Tee] = {}
        """For the streams that have no other: a tee drops what a replay writes."""
        self._glimpsed_run: int | None = None
        """The value of `status.runs` to which the glimpses belong."""
        self._glimpses: dict[Path, _Glimpse] = {}

    def output_paths(self, standards: list[int], for_replay: bool = False) -> dict[int, str]:
        """For each of these streams that needs a tee, where a test process is to write in its place."""
        if os.name != "posix":
            return {}
        for standard in standards:
            if standard not in self._tees:
                # One tee for both keeps their order.
                twin = next((other for other in self._tees if os.path.sameopenfile(other, standard)), None)
                if twin is None:
                    self._tees[standard] = self._watch(standard)
                else:
                    self._tees[standard] = self._tees[twin]
            if for_replay and not (self._tees[standard] or standard in self._replay_tees):
                with contextlib.suppress(OSError):
                    self._replay_tees[standard] = Tee(standard, self._workspace, self._status, keep=False)
        if for_replay:
            tees = self._tees | self._replay_tees
        else:
            tees = self._tees
        return {standard: tee.path for standard in standards if (tee := tees.get(standard))}

    def _watch(self, standard: int) -> "Tee | None":
        workspace = self._workspace
        with contextlib.suppress(OSError):
            if not stat.S_ISREG(os.fstat(standard).st_mode) or not os.path.isdir("/proc/self/fd"):
                return Tee(standard, workspace, self._status, self._patterns)
            # This makes the workspace's path a link to the user's own file.
            workspace.hold(workspace.streams[standard - 1], standard)
            workspace.mend()
        return None

    @property
    def _all_tees(self) -> "set[Tee]":
        return {tee for tee in (*self._tees.values(), *self._replay_tees.values()) if tee}

    def drain(self, forget: bool = False) -> None:
        for tee in self._all_tees:
            tee.drain(forget)

    def glimpse(self) -> None:
        """pytest-timeout empties pytest's capture before it ends the process, so look while a test waits."""
        if self._glimpsed_run != self._status.runs:
            self._glimpsed_run = self._status.runs
            captures = (self._workspace.stdout, self._workspace.stderr)
            self._glimpses = {path: _Glimpse(path, self._patterns) for path in captures}
            return
        for glimpse in self._glimpses.values():
            with contextlib.suppress(OSError):
                glimpse.catch_up()

    def captured(self) -> str:
        """What pytest had captured when the process ended."""
        texts = []
        for path in self._workspace.captures:
            text = read_since(path, 0, self._patterns)
            if not text and path in self._glimpses and self._glimpsed_run == self._status.runs:
                text = self._glimpses[path].content.decode(errors="replace")
            texts.append(text)
        return "\n".join(filter(None, texts))

    def forget(self) -> None:
        self._glimpsed_run = None
        self.drain(forget=True)

    def close(self) -> None:
        for tee in self._all_tees:
            tee.close()


class _Glimpse:
    """What one of pytest's capture files last held, before it was emptied. Each byte is read once."""

    def __init__(self, path: Path, patterns: Sequence[str]) -> None:
        self.content = bytearray()
        self._path = path
        self._patterns = patterns
        self._offset = 0
        self._checksum = 0

    def catch_up(self) -> None:
        if self._path.stat().st_size in (0, self._offset):
            return
        if checksum_before(self._path, self._offset) != self._checksum:
            self._offset = 0
            self.content.clear()
        with self._path.open("rb") as file:
            file.seek(self._offset)
            # No more at a time, since the deadlines are not watched meanwhile.
            self.content += file.read(_UNREAD_BYTES)
            self._offset = file.tell()
        self._checksum = checksum_before(self._path, self._offset)
        if len(self.content) > _UNREAD_BYTES:
            from pytest_gpuflaky.errors.output import condense

            self.content[:] = condense([self.content.decode(errors="replace")], self._patterns).encode()


class Tee:
    """Stands in for one standard stream: a thread of the supervisor passes on all that is written to it.

    With `keep`, the workspace has a copy of what the current test wrote.
    """

    def __init__(
        self,
        standard: int,
        workspace: Workspace,
        status: SharedStatus,
        patterns: Sequence[str] = (),
        keep: bool = True,
    ) -> None:
        assert sys.platform != "win32"
        if os.isatty(standard):
            import fcntl
            import termios
            import tty

            # Still a terminal for the tests, so their progress bars and colours do not change.
            self._source, self._inlet = os.openpty()
            tty.setraw(self._inlet)
            fcntl.ioctl(self._inlet, termios.TIOCSWINSZ, fcntl.ioctl(standard, termios.TIOCGWINSZ, bytes(8)))
            self.path = os.ttyname(self._inlet)
        else:
            pipe = workspace.pipes[standard - 1]
            self.path = str(pipe)
            os.mkfifo(pipe)
            # The reading end first: opening a named pipe for writing waits until it has a reader.
            self._source = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
            self._inlet = os.open(pipe, os.O_WRONLY)
            workspace.hold(pipe, self._inlet)
        os.set_blocking(self._source, False)
        self._copy_path = workspace.streams[standard - 1]
        self._copy = None
        if keep:
            self._copy = self._copy_path.open("a+b", buffering=0)
        if self._copy:
            workspace.hold(self._copy_path, self._copy.fileno())
        self._standard = standard
        self._status = status
        self._patterns = patterns
        self._run = 0
        self._lock = threading.Lock()
        in_background(self._pump)

    def _pump(self) -> None:
        import select

        while select.select([self._source], [], []):
            self._forward()

    def drain(self, forget: bool) -> None:
        """Returns once all that was written before the call has been passed on."""
        for _ in range(_MOST_READS_IN_A_DRAIN):
            if not self._forward():
                break
        # What an earlier test printed explains nothing.
        if self._copy and (forget or self._run != self._status.runs):
            self._copy.truncate(0)

    def _forward(self) -> bool:
        """Pass on one read's worth. Returns False if nothing was waiting."""
        with self._lock:
            try:
                data = os.read(self._source, 1 << 16)
            except BlockingIOError:
                return False
            with contextlib.suppress(OSError):
                self._keep(data)
            with contextlib.suppress(OSError):
                while data and self._status.phase != Phase.REPLAYING:
                    data = data[os.write(self._standard, data) :]
            return True

    def _keep(self, data: bytes) -> None:
        if self._copy is None:
            return
        if self._run != self._status.runs:
            self._run = self._status.runs
            self._copy.truncate(0)
        elif os.fstat(self._copy.fileno()).st_size > _UNREAD_BYTES:
            data = read_since(self._copy_path, 0, self._patterns).encode() + data
            self._copy.truncate(0)
        self._copy.write(data)

    def close(self) -> None:
        """If a daemon that outlives the run still writes here, `cat` takes the pump's place."""
        import select

        self.drain(forget=False)
        self._lock.acquire()  # For good: the pump has done its work.
        os.close(self._inlet)
        waiting = select.poll()
        waiting.register(self._source)
        if not any(events & select.POLLHUP for _, events in waiting.poll(0)):
            os.set_blocking(self._source, True)
            with contextlib.suppress(OSError):
                subprocess.Popen(
                    ["cat"], stdin=self._source, stdout=self._standard, stderr=subprocess.DEVNULL, cwd="/"
                )
