"""Keep a copy of a test process's standard error, where pytest does not capture it."""

import contextlib
import os
import sys
import threading
from pathlib import Path

from pytest_gpuflaky.ipc.link import in_background
from pytest_gpuflaky.ipc.status import SharedStatus

_KEPT_BYTES = 4 << 20


class Tee:
    """Lives in the supervisor, so that it gets what a process writes in its last moment."""

    def __init__(self, pipe: Path, copy: Path, status: SharedStatus) -> None:
        assert sys.platform != "win32"
        if os.isatty(2):
            import fcntl
            import termios
            import tty

            # Still a terminal for the tests, so their progress bars and colours do not change.
            self._source, self._inlet = os.openpty()
            tty.setraw(self._inlet)
            fcntl.ioctl(self._inlet, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))
            self.path = os.ttyname(self._inlet)
        else:
            os.mkfifo(pipe)
            self._source = self._inlet = os.open(pipe, os.O_RDWR)
            self.path = str(pipe)
        os.set_blocking(self._source, False)
        self._copy = copy.open("ab", buffering=0)
        self._status, self._run = status, 0
        self._lock = threading.Lock()
        in_background(self._pump)

    def _pump(self) -> None:
        import select

        while select.select([self._source], [], []):
            self._forward()

    def drain(self, forget: bool = False) -> None:
        """Returns once all that was written before the call has been passed on."""
        for _ in range(64):
            if not self._forward():
                break
        if forget or self._run != self._status.runs:  # What an earlier test printed explains no death.
            self._copy.truncate(0)

    def _forward(self) -> bool:
        with self._lock:
            try:
                data = os.read(self._source, 1 << 16)
            except BlockingIOError:
                return False
            with contextlib.suppress(OSError):
                if self._run != self._status.runs or os.fstat(self._copy.fileno()).st_size > _KEPT_BYTES:
                    self._run = self._status.runs
                    self._copy.truncate(0)
                self._copy.write(data)
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]
            return True
