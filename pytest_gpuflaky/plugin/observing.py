"""Who looks after the process that runs the tests."""

import os
import time
from collections.abc import Mapping
from typing import NoReturn

import pytest

from pytest_gpuflaky.compat.pytest_private import Console
from pytest_gpuflaky.gpu.blocking import BlockingWatch
from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.ipc.messages import AttemptResult, PendingTest, Role
from pytest_gpuflaky.ipc.status import SharedStatus
from pytest_gpuflaky.ladder import Experience, Stop
from pytest_gpuflaky.monitor import GPU_LOST, MachineMonitor
from pytest_gpuflaky.plugin.markers import Rules
from pytest_gpuflaky.plugin.packing import PackedWarning
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.settings import Settings


class ObservingProcess:
    """The process itself, under `observe`. A supervised process overrides what the supervisor does for it."""

    role = Role.OBSERVER
    restarts = False
    """Whether a test can be handed over to a new process. A full disk ends that, whatever the role."""

    def __init__(self, config: pytest.Config, settings: Settings, environ: Mapping[str, str]) -> None:
        self.config, self.settings, self.environ = config, settings, environ
        self.notices: list[Notice] = []
        self.why_no_restart = "the run only observes"
        self.status = SharedStatus()
        self.console = Console(config)
        self.experience = Experience()
        self.blocking = BlockingWatch(watch_changes=False)
        self.started_at = time.time()
        self._machine: MachineMonitor | None = None
        self._test_began_at = 0.0

    def watch_machine(self) -> Stop | None:
        """Call this before the first test."""
        self._machine = MachineMonitor(self.settings, self.environ, self.notices)
        self._machine.watch()
        self.config.add_cleanup(self._machine.close)
        return self.stop()

    def stop(self) -> Stop | None:
        return GPU_LOST if self._machine and self._machine.has_lost_a_gpu() else None

    def examine(self, attempt: Attempt, cards: tuple[str, ...]) -> Attempt:
        assert self._machine is not None
        return self._machine.examine(attempt, cards, self._test_began_at, [os.getpid()])

    def conclusion(self) -> tuple[Environment, list[Notice]]:
        self.stop()
        machine = self._machine or MachineMonitor(self.settings, self.environ, self.notices)
        return machine.describe(os.environ), self.notices

    def begin(self, item: pytest.Item, rules: Rules) -> PendingTest | None:
        """Returns what an earlier process has found out about this test."""
        now = time.time()
        if now - self._test_began_at > 0.5:
            self.status.stop = self.stop() is not None  # Also dates any Xid as older than this test.
            now = time.time()
        self._test_began_at = now
        return None

    def begin_run(self) -> None:
        """The test's own code is about to run."""

    def set_up(self, report: pytest.TestReport) -> None:
        """The test's fixtures are ready."""

    def note(self, result: AttemptResult, whole: bool) -> None:
        """Keep a finding where the death of this process cannot lose it."""

    def note_companions(self, companions: list[int]) -> None:
        """The same for the tests whose wide fixtures the current one finalises."""

    def commit(self, reports: list[pytest.TestReport], recorded: list[PackedWarning], failures: int) -> None:
        """The test is done. `failures` is the session's count, which a hook can raise with no report."""

    def leave(self) -> NoReturn:
        """End this process, and leave the rest to the next."""
        raise NotImplementedError


def halt(session: pytest.Session, stop: Stop) -> None:
    """Make pytest stop after the current test. xdist takes an interrupted worker for a crashed one."""
    if session.shouldfail or session.shouldstop:
        return
    if stop.interrupted and not hasattr(session.config, "workerinput"):
        session.shouldstop = stop.reason
    else:
        session.shouldfail = stop.reason


def halt_now(session: pytest.Session, stop: Stop | None) -> NoReturn:
    if stop is not None:
        halt(session, stop)
    raise (
        session.Interrupted(session.shouldstop) if session.shouldstop else session.Failed(session.shouldfail)
    )
