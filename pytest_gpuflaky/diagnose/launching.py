"""Run one command to its end or its deadline, and leave none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Literal

from pytest_gpuflaky.diagnose.model import Stopped
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.problems import InputError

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
        process_tree.adopt_orphans()
        spared = process_tree.descendants(os.getpid())  # Such as a shell's `>(tee log)`.
        started = time.monotonic()
        process = self._start()
        try:
            cut_short = self._wait(process, budget, tick)
            seconds = time.monotonic() - started
        finally:
            _end_descendants(spared)
            status = process.poll()
            _reap_orphans()
        return Ending(status, seconds, cut_short)

    def _start(self) -> "subprocess.Popen[bytes]":
        """In a session of its own, so that Ctrl-C does not reach it and get taken for a failure."""
        with self.output.open("ab") as output:
            try:
                return subprocess.Popen(
                    self.command,
                    env=self.environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    preexec_fn=process_tree.die_with_parent,
                )
            except OSError as error:
                raise InputError(f"{self.command[0]} cannot be run: {error.strerror}.") from None

    def _wait(
        self, process: "subprocess.Popen[bytes]", budget: Budget, tick: Callable[[], None]
    ) -> Literal["deadline", "stragglers"] | None:
        started = progressed = time.monotonic()
        written, give_up = 0, None
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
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


def _end_descendants(spared: list[int]) -> None:
    """A process group would miss some: mpirun gives each rank a group of its own, and torchrun a session."""

    def living() -> set[int]:
        return set(process_tree.descendants(os.getpid())).difference(spared)

    told = living()
    if not told:
        return
    for pid in told:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + TERMINATE_SECONDS
    while living() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    process_tree.end_descendants(spared)


def _reap_orphans() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
