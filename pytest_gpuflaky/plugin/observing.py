"""The process that runs the tests, as the `Watcher` sees it: here, one that has no supervisor."""

import builtins
import contextlib
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import pytest

from pytest_gpuflaky.compat.pytest_private import Console
from pytest_gpuflaky.core.ladder import KnownFailures, Stop
from pytest_gpuflaky.core.model import AttemptResult, PendingTest
from pytest_gpuflaky.gpu.blocking import BlockingWatch
from pytest_gpuflaky.gpu.memory import MemoryMeter, Reading, Series, shows_use
from pytest_gpuflaky.gpu.monitor import GPU_LOST, MachineMonitor
from pytest_gpuflaky.gpu.probe import ContextProbe
from pytest_gpuflaky.ipc.messages import ProcessSummary, Role, Worker
from pytest_gpuflaky.ipc.output import LogMarks, Source, mark_logs, read_logs
from pytest_gpuflaky.ipc.workspace import SharedStatus
from pytest_gpuflaky.plugin.inherited import ChangedSettings, RandomNumbers
from pytest_gpuflaky.plugin.markers import Rules
from pytest_gpuflaky.plugin.packing import PackedWarning
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.settings import Settings

_RECHECK_SECONDS = 0.5
"""A test that begins this soon after the one before it does not wait for a look at the machine."""
# The import system as it was before any test, for `own_imports`.
_IMPORT = builtins.__import__
_META_PATH = list(sys.meta_path)
_PATH = list(sys.path)
if sys.platform == "linux":
    import resource

    _waitid = os.waitid  # Taken now: a test may replace it.


class ObservingProcess:
    """What the `Watcher` needs from its process: the probe, the machine, and a place for its findings.

    This class serves a run that only observes, so it watches the machine itself and keeps nothing for a later
    process. Subclasses in `testprocess` ask the supervisor instead, and fill in the empty methods.

    For each test the order is `begin`, then `begin_run` and `set_up` for each attempt, then `note_ran` and
    `commit`. A test that is handed over ends with `note_leaving`, `note` and `leave` instead.
    """

    role = Role.OBSERVER
    restarts = False
    """Whether a test can be handed over to a new process. A full disk ends that, whatever the role."""
    failed_earlier = False
    """Whether a test has failed in an earlier process, of which this one's conftest knows nothing."""

    behind_gap = False
    """Whether it has skipped a replay, so that any failure must be tried again after one."""
    failed_random_state: bytes | None = None
    """In a retry, what `save_random_state` had last been given when the first attempt failed."""

    def __init__(self, config: pytest.Config, settings: Settings, environ: Mapping[str, str]) -> None:
        self.config = config
        self.settings = settings
        self.environ = environ
        self.notices: list[Notice] = []
        self.why_no_restart = "the run only observes"
        self.status = SharedStatus()
        self.console = Console(config)
        self.known_failures = KnownFailures()
        self.blocking = BlockingWatch(watch_changes=False)
        self.started_at = time.time()
        self._machine: MachineMonitor | None = None
        self._test_began_at = 0.0
        self.worker: Worker | None = None
        if given := getattr(config, "workerinput", None):
            self.worker = Worker(given["workerid"], given["workercount"] > 1)
        self.kept: Mapping[str, Any] = {}
        self.changed_settings = ChangedSettings(self)
        self.random_numbers = RandomNumbers(self)
        self.probe = ContextProbe()
        self.meter = MemoryMeter(self.probe)
        self._series: list[tuple[str, Reading]] = []
        self._log_marks: LogMarks = {}
        self._children_faults = 0

    def watch_machine(self) -> Stop | None:
        """Call this before the first test."""
        self._machine = MachineMonitor(self.settings, self.environ, self.notices)
        self._machine.watch()
        self.config.add_cleanup(self._machine.close)
        return self.stop()

    def stop(self) -> Stop | None:
        """Why the run must stop, if it must."""
        if self._machine and self._machine.has_lost_a_gpu():
            return GPU_LOST
        return None

    def examine(self, attempt: Attempt, cards: tuple[str, ...]) -> Attempt:
        """Add what NVML saw on these cards while the test ran."""
        assert self._machine is not None
        return self._machine.examine(attempt, cards, self._test_began_at, [os.getpid()])

    def conclusion(self) -> ProcessSummary:
        self.stop()
        machine = self._machine or MachineMonitor(self.settings, self.environ, self.notices)
        leaks = machine.leaks(self._telling_series(), bool(self.worker and self.worker.has_peers))
        return ProcessSummary(machine.describe(os.environ), self.notices, leaks)

    def _telling_series(self) -> Series:
        """The memory readings after each test, or none if they cannot show a leak."""
        if not shows_use(reading for _, reading in self._series):
            return []
        return self._series

    def note_ran(self, nodeid: str, earlier: tuple[int, float, str, bool] | None) -> Reading:
        """Read the memory in use, after each test that has run here and once before the first.

        `earlier` has the fields of an `EarlierTest`, if the test can be replayed.
        """
        reading = self.meter.read(always=not self._series)
        if reading.cards != () or not self._series or self._series[-1][1].cards != ():  # Else it is no news.
            self._series.append((nodeid, reading))
        return reading

    def note_shortage(self, cards: tuple[str, ...]) -> None:
        """The test has just run out of memory on these cards."""

    def uncaptured_output(self) -> list[Source]:
        """What the current test's processes have written where pytest does not capture it."""
        return list(read_logs(self.settings.logs, self._log_marks, self.worker, self.settings.patterns))

    def output_worth_reading(self, report: pytest.TestReport) -> bool:
        """Whether a test's output is worth reading, though the test has not failed."""
        return bool(self.settings.logs) or (bool(report.sections) and self._has_had_children())

    def _has_had_children(self) -> bool:
        """Whether this process has a child now, or has waited for one since the last call."""
        if sys.platform != "linux":
            return "subprocess" in sys.modules or "multiprocessing" in sys.modules
        # Every child has page faults, which are added to this count when it is waited for.
        before = self._children_faults
        self._children_faults = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        try:
            _waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return before != self._children_faults
        return True

    def begin(self, item: pytest.Item, rules: Rules) -> PendingTest | None:
        """Returns what an earlier process has found out about this test."""
        now = time.time()
        if now - self._test_began_at > _RECHECK_SECONDS:
            self.status.stop = self.stop() is not None  # Also dates any Xid as older than this test.
            now = time.time()
        self._test_began_at = now
        return None

    def begin_run(self) -> None:
        """The test's own code is about to run."""
        if self.settings.logs:
            self._log_marks = mark_logs(self.settings.logs)

    def mark_output(self) -> None:
        """What the streams hold so far is not the current test's."""

    def why_gpu_is_gone(self) -> str:
        """A sentence, if this process lacks a card that an earlier one had."""
        return ""

    def nodeid_at(self, position: int) -> str:
        """The id of the test at this position in the run's selection."""
        raise NotImplementedError

    def judge(self, result: AttemptResult | None) -> PendingTest:
        """Get the verdict on a test from another process, given its attempt in place if it had one."""
        raise NotImplementedError

    def earlier_repeats(self) -> list[AttemptResult]:
        """What other processes have shown about the current test, which is in quarantine."""
        return []

    def set_up(self, report: pytest.TestReport) -> None:
        """The test's fixtures are ready."""

    def keep(self, key: str, value: object) -> None:
        """Put this in `kept`, here and in every later process."""

    def save_random_state(self, state: bytes) -> None:
        """Keep the state from which the current test draws its numbers, in case it must be retried."""

    def note(self, result: AttemptResult, whole: bool) -> None:
        """Keep a finding where the death of this process cannot lose it."""

    def note_wide_fixture(self, key: str, skipped: bool) -> None:
        """A wide fixture's setup has succeeded, or has skipped."""

    def save_fixture_owners(self, fixture_owners: list[int], scope: str) -> None:
        """Save which tests set up the fixtures now ending, so that a retry can set them up again."""

    def commit(self, reports: list[pytest.TestReport], recorded: list[PackedWarning], failures: int) -> None:
        """The test is done. `failures` is the session's count, which a hook can raise with no report."""

    def note_leaving(self) -> None:
        """This process will run no further test, and is about to finalise its fixtures."""

    def leave(self) -> NoReturn:
        """End this process, and leave the rest to the next."""
        raise NotImplementedError


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """Run our own code with the import system as it was before the tests, and with no warnings.

    A test that blocks imports, to see how its code does without a package, must not block ours.

    Nor are warnings from our code the test's, whose filters may make them errors.
    """
    theirs = builtins.__import__, sys.meta_path, sys.path
    builtins.__import__ = _IMPORT
    # Python's own finders are classes. They come first, so that a test's finder cannot refuse our imports.
    pythons_own = [finder for finder in _META_PATH if isinstance(finder, type)]
    sys.meta_path = [*pythons_own, *sys.meta_path, *_META_PATH]
    sys.path = list(dict.fromkeys((*_PATH, *sys.path)))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        builtins.__import__, sys.meta_path, sys.path = theirs


def halt(session: pytest.Session, stop: Stop) -> None:
    """Make pytest stop after the current test. xdist takes an interrupted worker for a crashed one."""
    if session.shouldfail or session.shouldstop:
        return
    if stop.interrupted and not hasattr(session.config, "workerinput"):
        session.shouldstop = stop.reason
    else:
        session.shouldfail = stop.reason


def halt_now(session: pytest.Session, stop: Stop | None) -> NoReturn:
    """Leave the test loop at once, as pytest itself does between two tests."""
    if stop is not None:
        halt(session, stop)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
    raise session.Failed(session.shouldfail)
