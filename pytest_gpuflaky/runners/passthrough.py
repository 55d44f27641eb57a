"""Run a command on the user's own streams, keep a copy of what it writes, and pass signals on to it."""

import contextlib
import fcntl
import os
import select
import signal
import stat
import termios
import time
import tty
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pytest_gpuflaky.ipc.link import in_background
from pytest_gpuflaky.runners.group import Group
from pytest_gpuflaky.runners.stacks import take_stacks

_TICK_SECONDS = 0.5
_GRACE_SECONDS = 5.0
_FLUSH_SECONDS = 0.5


class Exit(NamedTuple):
    status: int
    """Negative for a signal."""
    seconds: float
    timed_out: bool = False
    stacks: str = ""
    lost_output: bool = False
    """Whether the copy lacks a part, as on a full disk."""


class Passthrough:
    """Runs one command at a time, and ends every process that it leaves. `copy` has the latest's output."""

    def __init__(self, copy: Path, must_end: Callable[[], bool]) -> None:
        """`must_end` is asked now and then while a command runs."""
        self.copy = copy
        self.pids: set[int] = set()
        """Those seen of the latest command."""
        self._must_end = must_end
        self._group: Group | None = None
        self._lost_output = False

    def send(self, number: int) -> None:
        if self._group is not None:
            with contextlib.suppress(OSError):
                os.killpg(self._group.pid, number)

    def run(
        self, command: Sequence[str], environ: Mapping[str, str], limit: float | None, shown: bool = True
    ) -> Exit:
        """Run the command until it ends, or for `limit` seconds. Unless `shown`, its output is only kept."""
        began = time.monotonic()
        self._lost_output = False
        with contextlib.ExitStack() as stack:
            copy = stack.enter_context(self.copy.open("wb", buffering=0))
            # One channel for both keeps the order of their lines.
            if os.path.sameopenfile(1, 2) or not shown:
                targets = [1]
            else:
                targets = [1, 2]
            channels = [_channel_like(target) for target in targets]
            readers = [
                in_background(self._relay, source, target if shown else None, copy)
                for (source, _), target in zip(channels, targets, strict=True)
            ]
            try:
                group = Group(
                    command, environ, stdin=None, stdout=channels[0][1], stderr=channels[-1][1], inherit=True
                )
            finally:
                for _, sink in channels:
                    os.close(sink)
            self._group = group
            self.pids = {group.pid}
            try:
                timed_out = self._wait(group, None if limit is None else began + limit)
                seconds = time.monotonic() - began
                stacks = ""
                if timed_out:
                    stacks = take_stacks(dict.fromkeys(group.members(), ""))
                # A child such as `tee` may have a little left to write.
                for reader in readers:
                    reader.join(_FLUSH_SECONDS)
            finally:
                status = group.end(_GRACE_SECONDS)
                self._group = None
            # A slow reader of our output, such as a pager, must get all of it.
            for reader, (source, _) in zip(readers, channels, strict=True):
                # A writer that is still there is out of our reach, such as a service.
                while reader.is_alive() and _events_of(source) & select.POLLHUP:
                    reader.join(_TICK_SECONDS)
        return Exit(
            -signal.SIGKILL if status is None else status, seconds, timed_out, stacks, self._lost_output
        )

    def _wait(self, group: Group, deadline: float | None) -> bool:
        """Returns whether the deadline passed first."""
        while group.wait(_TICK_SECONDS) is None and not self._must_end():
            self.pids.update(group.members())
            if deadline is not None and time.monotonic() > deadline:
                return True
        return False

    def _relay(self, source: int, target: int | None, copy: BinaryIO) -> None:
        # A terminal's end is an error. If our reader has gone, closing tells the command so.
        with contextlib.suppress(OSError, ValueError), open(source, "rb", buffering=0) as stream:
            while data := stream.read(1 << 16):
                try:
                    self._lost_output |= copy.write(data) < len(data)
                except OSError:
                    self._lost_output = True
                while data and target is not None:
                    select.select([], [target], [])  # Another program may have made it non-blocking.
                    data = data[os.write(target, data) :]


def _channel_like(target: int) -> tuple[int, int]:
    """Its reading and writing ends. Programs buffer and colour their output by whether it is a terminal."""
    if not os.isatty(target):
        return os.pipe()
    source, sink = os.openpty()
    tty.setraw(sink)
    fcntl.ioctl(sink, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return source, sink


def _events_of(descriptor: int) -> int:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN | select.POLLRDHUP)
    return sum(events for _, events in poller.poll(0))


class Inputs:
    """The command's stdin, and files such as a shell's `<(...)`. A retry must read the same data.

    A pipe is left as it is: what we took from one would be lost to `while read name; do ...; done`. So only
    one whose writer has finished, as for a here-document, can be read again.
    """

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._pipes: dict[int, tuple[int, bytes]] = {}
        self._contents: dict[int, bytes] = {}
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
                if descriptor == 0 or (is_read_only and os.get_inheritable(descriptor)):
                    self._note(descriptor)

    def _note(self, descriptor: int) -> None:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode):
            self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            self._pipes[descriptor] = _state_of(descriptor)
            if _events_of(descriptor) == select.POLLIN | select.POLLHUP:
                self._contents[descriptor] = _refill(descriptor, None)

    def rewind(self) -> bool:
        """Returns False if a pipe may have been read for good."""
        for descriptor, offset in self._offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)
        for descriptor, content in self._contents.items():
            _refill(descriptor, content)
        for descriptor, before in self._pipes.items():
            # A writer that is still there tops the pipe up, so that it looks the same.
            is_being_filled = before[0] == select.POLLIN
            if is_being_filled or _state_of(descriptor) != before:
                return False
        return True


def _refill(pipe: int, content: bytes | None) -> bytes:
    """Replace what waits in a pipe, by default with itself. Returns what was there."""
    with open(f"/proc/self/fd/{pipe}", "wb") as writer:
        has_data = _events_of(pipe) & select.POLLIN
        waiting = b""
        if has_data:
            waiting = os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        writer.write(waiting if content is None else content)
    return waiting


def _state_of(pipe: int) -> tuple[int, bytes]:
    """Its events, and how much waits in it."""
    return _events_of(pipe), fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))
