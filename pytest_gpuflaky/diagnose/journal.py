"""The files through which an experiment's processes get their plan and give their results.

Each process appends to files of its own, unbuffered, so ranks need no lock and a crash loses nothing. No name
ends in `.json`, which in the history folder would mean a run record.
"""

import faulthandler
import json
import os
import signal
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pytest_gpuflaky.gpu.ranks import current_rank

# Events that also leave an empty file of their name, for whoever waits to see at a glance.
FLAGS = ("start", "failed")
Event = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    order: list[str] = field(default_factory=list)
    """Node ids; the last is the subject."""
    results: str | None = None
    """The folder for journals."""
    survey: bool = False
    """List the tests, and run none."""
    variables: dict[str, str | None] = field(default_factory=dict)
    patterns: list[str] = field(default_factory=list)
    pools_off: bool = False

    def write(self, path: Path) -> Path:
        path.write_text(json.dumps(asdict(self)), encoding="utf-8")
        return path

    @classmethod
    def read(cls, path: Path) -> "Plan":
        return cls(**json.loads(path.read_text(encoding="utf-8")))


class JournalWriter:
    def __init__(self, folder: str | None) -> None:
        self._stem = folder and Path(folder, f"{socket.gethostname()}-{os.getpid()}")
        rank = current_rank(os.environ)
        self.write("hello", rank=rank.number if rank else None, size=rank.size if rank else None)

    def write(self, event: str, **details: object) -> None:
        if self._stem:
            descriptor = self._open("events")
            os.write(
                descriptor, json.dumps({"event": event, "time": time.time(), **details}).encode() + b"\n"
            )
            os.close(descriptor)
            if event in FLAGS:
                self._stem.with_name(event).touch()

    def record_fatal_signals(self) -> None:
        """These stacks tell a rank that crashed from one that was stopped, and show where a hang is."""
        if self._stem:
            faulthandler.enable(self._open("crash"))
            faulthandler.register(signal.SIGTERM, self._open("stop"), chain=True)

    def _open(self, suffix: str) -> int:
        return os.open(f"{self._stem}.{suffix}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)


class Journal:
    """What one process wrote."""

    def __init__(self, path: Path) -> None:
        # A process may have been killed in the middle of its last line.
        self.events: list[Event] = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
        self._crash, self._stop = path.with_suffix(".crash"), path.with_suffix(".stop")
        self.crash_stack, self.stop_stack = (
            file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
            for file in (self._crash, self._stop)
        )

    def every(self, name: str) -> list[Event]:
        return [event for event in self.events if event["event"] == name]

    def first(self, name: str) -> Event:
        return next(iter(self.every(name)), {})

    @property
    def stacks(self) -> str:
        """What pytest's own output lacks if the process did not live to print it."""
        if not (stack := self.crash_stack or self.stop_stack):
            return ""
        rank = self.first("hello")["rank"]
        who = "The process" if rank is None else f"Rank {rank}"
        failure = self.first("failed").get("traceback", "")
        return f"{who} {'crashed' if self.crash_stack else 'was stopped'} here:\n{stack}\n{failure}"

    @property
    def last_sign_of_life(self) -> float:
        return self._crash.stat().st_mtime if self.crash_stack else self.events[-1]["time"]


def read_journals(folder: Path) -> list[Journal]:
    journals = [journal for path in sorted(folder.glob("*.events")) if (journal := Journal(path)).events]
    return sorted(journals, key=lambda journal: journal.first("hello").get("rank") or 0)
