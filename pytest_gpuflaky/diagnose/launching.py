"""Run one command to its end or its deadline, and leave none of its processes behind."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Literal

from pytest_gpuflaky.diagnose.model import Stopped
from pytest_gpuflaky.supervisor.group import Group

POLL_SECONDS = 0.05
# Once a rank has failed, its peers may wait for it for ever. They get this long, or as long again as it took.
STRAGGLER_SECONDS = 2.0
# A launcher needs a moment to end its ranks on other machines.
TERMINATE_SECONDS = 3.0


@dataclass(frozen=True)
class Ending:
    status: int | None
    """None if the process could not be killed."""
    seconds: float
    cut_short: Literal["deadline", "stragglers"] | None = None


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.reserved_seconds = 0.0
        """The last part of the budget, kept for a later experiment."""
        self.interrupted = False
        self._start = time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.reserved_seconds - self.spent

    def check(self) -> None:
        if self.interrupted:
            raise Stopped("interrupted")
        if self.left <= 0:
            raise Stopped(f"the time budget of {self.seconds:g} s ran out")

    @contextlib.contextmanager
    def ending_on_signals(self) -> Iterator[None]:
        """A signal only sets a flag, so that no Ctrl-C can land in the middle of cleaning up."""

        def interrupt(number: int, frame: FrameType | None) -> None:
            self.interrupted = True

        heeded = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            heeded.append(signal.SIGHUP)
        previous = {number: signal.signal(number, interrupt) for number in heeded}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    environ: Mapping[str, str]
    results: Path
    output: Path
    timeout_seconds: float
    """Counted from the last entry in a journal, so each test of a replay has its own."""
    startup_seconds: float
    """The deadline until the first test begins."""
    end_stragglers: bool

    def run(self, budget: Budget, tick: Callable[[], None]) -> Ending:
        budget.check()
        started = time.monotonic()
        with self.output.open("ab") as output:
            group = Group(self.command, self.environ, stdout=output, stderr=output)
        try:
            cut_short = self._wait(group, budget, tick)
            seconds = time.monotonic() - started
        finally:
            status = group.end(TERMINATE_SECONDS)
        return Ending(status, seconds, cut_short)

    def _wait(
        self, group: Group, budget: Budget, tick: Callable[[], None]
    ) -> Literal["deadline", "stragglers"] | None:
        started = progressed = time.monotonic()
        written, give_up = 0, None
        while True:
            if group.wait(POLL_SECONDS) is not None:
                return None
            budget.check()
            tick()
            now = time.monotonic()
            if (size := sum(path.stat().st_size for path in self.results.glob("*.events"))) != written:
                written, progressed = size, now
            if give_up is None and self.end_stragglers and (self.results / "failed").exists():
                give_up = now + max(STRAGGLER_SECONDS, now - started)
            if give_up is not None and now > give_up:
                return "stragglers"
            begun = (self.results / "start").exists()
            if now - progressed > (self.timeout_seconds if begun else self.startup_seconds):
                return "deadline"
