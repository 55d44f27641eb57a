"""One command and every process that it starts, such as a launcher and its ranks."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.support import InputError

_POLL_SECONDS = 0.01

Stream = int | IO[Any] | None
"""As for `subprocess.Popen`; None is this process's own."""


class Group:
    """Every descendant that this process gains from now on is a member, so run one group at a time.

    A process group would miss some: mpirun gives each rank a group of its own, and torchrun a session.
    """

    def __init__(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        folder: Path | str | None = None,
        *,
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
        inherit: bool = False,
    ) -> None:
        """The command dies with the calling thread. The terminal's Ctrl-C does not reach it.

        `inherit` passes on the other files that this process was started with, as a shell would.
        """
        process_tree.adopt_orphans()
        self._spared = set(process_tree.descendants(os.getpid()))  # Such as a shell's `>(tee log)`.
        try:
            self._leader = subprocess.Popen(
                command,
                env=environ,
                cwd=folder,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                close_fds=not inherit,
                start_new_session=True,
                preexec_fn=process_tree.die_with_parent,
            )
        except OSError as error:
            raise InputError(f"{command[0]} cannot be run: {error.strerror}.") from None
        self.pid = self._leader.pid

    def poll(self) -> int | None:
        """The command's exit status, negative for a signal; None while it runs. Others may outlive it."""
        return self._leader.poll()

    def wait(self, timeout_seconds: float | None = None) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._leader.wait(timeout_seconds)
        return self._leader.returncode

    def members(self) -> list[int]:
        """The pids of those that still run on this machine."""
        return [pid for pid in process_tree.descendants(os.getpid()) if pid not in self._spared]

    def end(self, grace_seconds: float) -> int | None:
        """SIGTERM first, since a launcher needs a moment to end its ranks on other machines; then SIGKILL.

        Returns the command's exit status as soon as no member is left, or None if it could not be killed.
        """
        if members := self.members():
            for pid in members:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGTERM)
            deadline = time.monotonic() + grace_seconds
            while self.members() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            process_tree.end_descendants(self._spared)
        self._reap()
        return self.poll()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in self._spared:  # Its status belongs to whoever started it.
                    return
                if ended.si_pid == self.pid and self._leader.returncode is None:
                    self._leader.wait()
                else:
                    os.waitpid(ended.si_pid, 0)
