"""Wait for one test process, and enforce deadlines and stops from outside it."""

import contextlib
import math
import os
import queue
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from pytest_gpuflaky.ipc.link import in_background
from pytest_gpuflaky.ipc.messages import STACK_SIGNAL
from pytest_gpuflaky.ipc.status import Phase, SharedStatus
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.ladder import Stop
from pytest_gpuflaky.supervisor.launcher import KILL, Launcher, Process

_TICK_SECONDS = 0.1
_HEALTH_SECONDS = 0.5
# CI systems follow SIGTERM with SIGKILL after as little as ten seconds, and the summary must fit in those.
_STOP_GRACE_SECONDS = 3.0
_FINISHING_GRACE_SECONDS = 60.0
_CLEANUP_SECONDS = 30.0
_HINT_SECONDS = 1.5
_RUNNING = (Phase.SETUP, Phase.CALL, Phase.TEARDOWN)


class Deadlines(NamedTuple):
    test_seconds: float | None
    start_seconds: float | None = None


class End(NamedTuple):
    status: int
    """Negative for a signal."""
    killed: bool
    """By the supervisor."""
    missed_deadline: float | None
    test_seconds: float
    start_seconds: float


class Abandoned(Exception):
    """The process that the user started is gone, so nobody is left to report to."""


class Watchdog:
    def __init__(self, launcher: Launcher, status: SharedStatus, workspace: Workspace) -> None:
        self._launcher, self.status, self._workspace = launcher, status, workspace
        self._events: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
        self._interrupts = self._relayed_interrupts = 0
        self._kill_at = self._hint_at = math.inf
        self._process: Process | None = None
        self.stop: Stop | None = None
        self.test_began_after = time.time()

    def post(self, event: str, value: int = 0) -> None:
        """Safe from any thread or signal handler."""
        self._events.put((event, value))

    def request_stop(self, stop: Stop, grace_seconds: float = _STOP_GRACE_SECONDS) -> None:
        if self.stop is None:
            self.stop = stop
        self.status.stop = 1
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def catch_up(self) -> None:
        """Act on the signals that came while no process ran."""
        while not self._events.empty():
            self._handle(*self._events.get())

    def watch(self, process: Process, deadlines: Deadlines, check_health: Callable[[], object]) -> End:
        self._process, self._kill_at, self._hint_at = process, math.inf, math.inf
        in_background(lambda: self.post("exit", process.wait()))
        clock = _Clock(self.status, deadlines)
        self.test_began_after = last_tick = time.time()
        next_check, killed, missed = 0.0, False, None
        while (status := self._next_status()) is None:
            if clock.advance():
                self.test_began_after = last_tick
            last_tick, now = time.time(), time.monotonic()
            if now >= next_check:
                next_check = now + _HEALTH_SECONDS
                check_health()
            if now >= self._hint_at and self.status.phase < Phase.FINISHING and not killed:
                self._hint_at = math.inf
                with contextlib.suppress(OSError):
                    os.write(2, b"\ngpuflaky: the test has not stopped. Press Ctrl-C again to kill it.\n")
            if not killed and ((missed := clock.missed()) or self._out_of_grace(now)):
                self._ask_for_stacks(process)
                process.signal(KILL)
                killed = True
        self._process = None
        clock.advance()
        return End(status, killed, missed, clock.test_seconds, clock.start_seconds)

    def _next_status(self) -> int | None:
        with contextlib.suppress(queue.Empty):
            event, value = self._events.get(timeout=_TICK_SECONDS)
            if event == "exit":
                return value
            self._handle(event, value)
        return None

    def _out_of_grace(self, now: float) -> bool:
        finishing = self.status.phase >= Phase.FINISHING and self._interrupts < 2
        return now >= self._kill_at + _FINISHING_GRACE_SECONDS * finishing

    def _handle(self, event: str, value: int) -> None:
        if event == "abandoned":
            self._signal(KILL)
            raise Abandoned
        if event == "child":
            self._launcher.reap_orphans()
        elif value == signal.SIGINT:
            self._interrupt(relayed=event == "relayed")
        elif self.stop is None:
            self.request_stop(Stop("The run was stopped by SIGTERM.", interrupted=True))
            if self.status.phase < Phase.FINISHING:
                self._signal(signal.SIGINT)
        else:
            self.request_stop(self.stop)

    def _interrupt(self, relayed: bool) -> None:
        """A terminal signals every process of the run, but `kill` only the one that the user started."""
        if self.status.debugging:
            return
        if relayed:
            self._relayed_interrupts += 1
            if self._relayed_interrupts <= self._interrupts:
                return
            self._signal(signal.SIGINT)
        self._interrupts += 1
        grace = math.inf if self._interrupts == 1 else 0
        self._hint_at = time.monotonic() + _HINT_SECONDS
        self.request_stop(Stop("The run was stopped by Ctrl-C.", interrupted=True), grace)

    def _signal(self, number: int) -> None:
        if self._process is not None:
            self._process.signal(number)

    def _ask_for_stacks(self, process: Process) -> None:
        if STACK_SIGNAL is None or self.status.phase not in _RUNNING:
            return
        process.signal(STACK_SIGNAL)
        size = 0
        for _ in range(25):
            time.sleep(0.02)
            with contextlib.suppress(OSError):
                size, before = self._workspace.stacks.stat().st_size, size
                if 0 < size == before:
                    return


class _Clock:
    """Counts the time of the current test. It stands still in a debugger, and while the job is suspended."""

    def __init__(self, status: SharedStatus, deadlines: Deadlines) -> None:
        self._status, self._deadlines = status, deadlines
        self._last = time.monotonic()
        self._stage = (0, False, False)
        self._stage_seconds = self.test_seconds = self.start_seconds = 0.0

    def advance(self) -> bool:
        """Returns whether a new test has begun."""
        now, status = time.monotonic(), self._status
        step, self._last = min(now - self._last, 5.0), now
        stage = (status.runs, status.phase == Phase.LEAVING, status.phase == Phase.FINISHED)
        new_test = stage[0] != self._stage[0]
        if stage != self._stage:
            self._stage, self._stage_seconds = stage, 0.0
        elif not status.debugging:
            self._stage_seconds += step
        if status.phase in _RUNNING:
            self.test_seconds = self._stage_seconds
        elif status.phase < Phase.REPORTING:
            self.start_seconds += step
        return new_test

    def missed(self) -> float | None:
        phase, deadlines = self._status.phase, self._deadlines
        if phase in _RUNNING:
            limit = deadlines.test_seconds
        elif phase == Phase.FINISHED:  # Exit handlers can hang too, but may well outlast a short test.
            limit = deadlines.test_seconds and max(deadlines.test_seconds, _FINISHING_GRACE_SECONDS)
        elif phase == Phase.LEAVING:
            limit = min(_CLEANUP_SECONDS, deadlines.test_seconds or math.inf)
        else:
            limit = deadlines.start_seconds if phase < Phase.REPORTING else None
        return limit if limit is not None and self._stage_seconds > limit else None
