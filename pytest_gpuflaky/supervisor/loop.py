"""The one loop, which sees a run through however many launches it takes."""

import contextlib
import threading
import time
from collections.abc import Callable

from pytest_gpuflaky.core.model import (
    AttemptEnded,
    Event,
    FirstRun,
    ReplayEnded,
    ReplayFailed,
    Retry,
    Stopped,
    Task,
    TestsEnded,
)
from pytest_gpuflaky.core.planner import RunPlanner
from pytest_gpuflaky.ipc.messages import (
    Examine,
    GetAfterword,
    GetStop,
    GetSummary,
    GetVerdict,
    LoopRequest,
    OutOfMemory,
    ProcessSummary,
    RunFailed,
    ShareMemory,
)
from pytest_gpuflaky.runners.base import Runner
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.supervisor.machine import MachineWatch


class Supervisor:
    """Joins a planner, which decides, to a runner, which acts, and adds the machine's evidence on the way.

    It never touches CUDA, so it survives every fault. It serves a single process, an xdist worker, a group
    of ranks and a command alike.
    """

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        machine: MachineWatch,
        may_retry: Callable[[], bool] | None = None,
    ) -> None:
        self._settings = settings
        self.runner = runner
        self.machine = machine
        self.planner = RunPlanner(
            settings, runner.selection, runner.notices, may_retry, self._always_fails_first
        )
        # A runner may pass a request on from another thread, just as the process that made it dies.
        self._planning = threading.Lock()
        runner.ask = self.answer
        runner.known_failures = self.planner.known_failures

    def run(self) -> int | None:
        """Returns what the tests' own process made of the run, or None if none could finish it."""
        while (task := self._next_task()) is not None:
            if not isinstance(task, FirstRun):
                # The driver frees a dead process's memory a moment after its exit.
                self.machine.wait_for_room()
            events = self.runner.run(task)
            # Each process starts with no GPU memory, so its readings are judged by themselves.
            self._note_leaks(task)
            for event in events:
                self._take(event, task)
        return self.planner.tests_status

    def _next_task(self) -> Task | None:
        # If the fault has taken the card with it, retries would only blame the test.
        if self.planner.tests_status is None and self.planner.pending is not None:
            self.machine.check_cards(wait=True)
        with self._planning:
            if stop := self.runner.stop():
                self.planner.add(Stopped(stop))
            return self.planner.next_task()

    def _note_leaks(self, task: Task) -> None:
        if isinstance(task, Retry) or not self.runner.ran:
            return
        # The reading from before the first test has the position `NO_TEST`, and so the empty name.
        names = [*(test.nodeid for test in self.runner.selection()), ""]
        self.machine.note_readings(
            [(names[ran.position], ran.memory) for ran in self.runner.ran if ran.memory]
        )

    def _take(self, event: Event, task: Task) -> None:
        """Pass an event on to the planner, with what the machine knows about the attempt in it."""
        # NVML here says nothing about a rank on another machine.
        if isinstance(event, AttemptEnded | ReplayFailed) and self.runner.is_local:
            pending = self.planner.pending
            in_place = pending is not None and pending.in_place and pending.index == event.test.index
            # Only a first attempt can have been starved by what the tests before it leaked.
            is_first_attempt = isinstance(event, AttemptEnded) and not (isinstance(task, Retry) or in_place)
            ran = self.runner.ran if is_first_attempt else None
            event = event._replace(result=self.machine.explain(event.result, ran))
        with self._planning:
            self.planner.add(event)
            if isinstance(event, AttemptEnded) and (pending := self.planner.pending):
                self.machine.find_leaks_behind(pending)

    def answer(self, request: LoopRequest) -> object:
        """For a test process that is running, and waits."""
        match request:
            case GetStop():
                self.machine.check_cards(request.wait)
                return self.runner.stop()
            case Examine():
                return self.machine.examine(request.attempt, request.cards)
            case OutOfMemory():
                self.machine.look_at_memory(request)
            case ShareMemory():
                self.machine.share_memory(request)
            case GetSummary():
                environment = self.machine.describe(request.environ)
                self.machine.note_readings(request.readings)
                return ProcessSummary(environment, self.runner.notices, self.machine.leaks)
            case _:
                with self._planning:
                    return self._ask_planner(request)
        return None

    def _ask_planner(self, request: ReplayEnded | GetVerdict | RunFailed | GetAfterword) -> object:
        planner = self.planner
        match request:
            case ReplayEnded():
                planner.add(request)
            case RunFailed():
                planner.add(TestsEnded(0, any_failed=True))
            case GetAfterword():
                return planner.afterword(request.any_failed)
            case GetVerdict():
                # The attempt in place is over, so another worker may have the memory that it waited for.
                self.machine.end_turn()
                if request.in_place is not None and (pending := planner.pending):
                    planner.add(AttemptEnded(pending, request.in_place, time.monotonic() - self.runner.began))
                    self.machine.find_leaks_behind(pending)
                return planner.verdict()
        return None

    def _always_fails_first(self, nodeid: str) -> bool:
        """The planner's one question to the history, which it cannot read itself."""
        history = self._settings.history
        if history is None or not history.is_dir():
            return False
        from pytest_gpuflaky.history.standing import fails_first_in_every_run

        with contextlib.suppress(OSError):
            return fails_first_in_every_run(nodeid, history)
        return False
