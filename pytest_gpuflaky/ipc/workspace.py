"""The run's private folder."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from pytest_gpuflaky.ipc.status import create_status

_PREFIX = "gpuflaky-run-"


class Workspace:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.journal = self.folder / "journal"
        self.status = self.folder / "slot"
        self.selection = self.folder / "selection"
        self.stdout = self.folder / "stdout"
        self.stderr = self.folder / "stderr"
        self.start_up = (self.folder / "start-up-stdout", self.folder / "start-up-stderr")
        self.uncaptured = self.folder / "uncaptured"
        self.outputs = (*self.start_up, self.stdout, self.stderr, self.uncaptured)
        self.stacks = self.folder / "stacks"
        self.pipe = self.folder / "pipe"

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
            fcntl.flock(os.open(self.folder / "new", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
            (self.folder / "new").rename(self.folder / "lock")
        for other in self.folder.parent.glob(_PREFIX + "*"):
            with contextlib.suppress(OSError):
                if other != self.folder and other.lstat().st_uid == os.getuid():
                    with (other / "lock").open("r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(other)

    def coverage(self, number: int) -> Path:
        return self.folder / f"coverage-{number}"

    def all_coverage(self) -> list[Path]:
        return sorted(self.folder.glob("coverage-*"))

    def clear_output(self) -> None:
        for path in (*self.outputs, self.stacks):
            with contextlib.suppress(FileNotFoundError):
                os.truncate(path, 0)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
