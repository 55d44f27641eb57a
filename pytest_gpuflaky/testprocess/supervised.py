"""A test process's side of being supervised: its job, its journal, and its exit."""

import contextlib
import faulthandler
import os
import pickle
import random
import sys
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.compat.other_plugins import CoverageKeeper
from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.ipc import forking, process_tree
from pytest_gpuflaky.ipc.journal import JournalWriter, Kind
from pytest_gpuflaky.ipc.link import Link
from pytest_gpuflaky.ipc.messages import (
    STACK_SIGNAL,
    AttemptResult,
    Job,
    PendingTest,
    Resume,
    Role,
    RunState,
)
from pytest_gpuflaky.ipc.status import Phase, SharedStatus, open_status
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.ladder import Policy, Stop
from pytest_gpuflaky.plugin.markers import Rules
from pytest_gpuflaky.plugin.observing import ObservingProcess
from pytest_gpuflaky.plugin.packing import PackedWarning, pack
from pytest_gpuflaky.plugin.recorder import NEW_PROCESS
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.testprocess.streams import Streams

_SETUP, _REPORTING, _DONE = int(Phase.SETUP), int(Phase.REPORTING), int(Kind.DONE)
# Taken now: a test that is handed over may have left these patched.
_exit, _dumps = os._exit, pickle.dumps


class SupervisedProcess(ObservingProcess):
    current: "SupervisedProcess | None" = None

    def __init__(self, config: pytest.Config, job: Job) -> None:
        for name, value in job.plan.restore.items():
            if os.environ.get(name) == job.plan.environ[name]:
                os.environ.pop(name) if value is None else os.environ.update({name: value})
        super().__init__(config, job.plan.settings, job.plan.environ)
        SupervisedProcess.current = self
        self.random_state = random.getstate()
        self._link: Link | None = None
        self._journal: JournalWriter | None = None
        self.collects_partly = False
        """Whether it has left tests out, so that a copy of it would be of no use for another job."""
        self._positions: dict[int, tuple[int, ...]] = {}
        self._usual = Policy(self.settings.retries, self.settings.retry_on, self.settings.fail_on)
        self._coverage = CoverageKeeper()
        self._properties: list[tuple[str, str]] = []
        self._properties_noted = 0
        self._has_run = self._asked_to_block = self._uncaptured = False
        self.workspace = Workspace(job.workspace)
        self.streams = Streams(config, self.workspace)
        self.links: list[Link] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)
        self.adopt(job)
        config.add_cleanup(self._ended_in_order)

    def _ended_in_order(self) -> None:
        """pytest skips `pytest_sessionfinish` when a hook ends the run early. That is no crash."""
        if self.job.task is None and self.status.phase < Phase.REPORTING:
            self.status.phase = Phase.FINISHED

    def adopt(self, job: Job) -> None:
        """Take up a job: at start-up, or part of the way through collection in a copy of a template."""
        self.job, self.experience = job, job.experience
        self.restarts, self.role = True, job.role
        self.pending = job.task.pending if isinstance(job.task, Resume) else None
        self.state = job.state
        self.started_at = self.state.started_at or self.started_at
        if process_tree.AVAILABLE and self.settings.start != "spawn":
            process_tree.die_with_parent()
        if job.blocking and not self._asked_to_block:  # Only once: a conftest may have overwritten it since.
            os.environ.update(job.variables)
            self._asked_to_block = True
            self.blocking.watch_changes()
        self.status = open_status(self.workspace.status)
        self._journal = JournalWriter(self.workspace.journal)
        self._link = self.connect("test")
        if job.number:
            pytest_private.append_to_log_file(self.config)
            self.streams.hush()
            self.config.known_args_namespace.cov_append = True  # Or pytest-cov erases this run's files.
        else:
            self.carry(RunState(started_at=self.started_at))
        self.capture_where_known()

    def connect(self, role: str) -> Link:
        self.links.append(Link.connect(self.job.address, role))
        return self.links[-1]

    def _disown(self) -> None:
        """A test's forked child must not speak for the run."""
        self.restarts, self.status = False, SharedStatus()
        while self.links:
            self.links.pop().close()
        if self._journal is not None:
            self._journal.close()
        self._link = self._journal = None

    def ask(self, *request: object) -> Any:
        if self._link is None:
            return None
        try:
            self._link.send(request)
            return self._link.receive()
        except KeyboardInterrupt:
            self._link = self.connect("test")  # The answer may still come, and would be taken for the next.
            raise
        except (OSError, EOFError):
            # A test has closed every descriptor. Or the supervisor is gone, and connecting fails.
            self._link = self.connect("test")
            self._link.send(request)
            return self._link.receive()

    def capture_where_known(self) -> None:
        self.streams.capture_where_known(keep=not self.job.number)
        self.status.capturing = self.streams.captured

    def place(self, item: pytest.Item, position: int) -> None:
        """Note where in the run's selection a test is that this process may run."""
        self._positions[id(item)] = (*self._positions.get(id(item), ()), position)

    def prepare_for_tests(self) -> None:
        self._coverage, self._properties = CoverageKeeper(), pytest_private.suite_properties(self.config)
        self.status.blocking = self.blocking.in_force()
        self.status.column = self.status.column if self.job.number else self.console.column
        forking.thaw()
        with contextlib.suppress(OSError):
            stacks = os.open(self.workspace.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.enable(stacks)
            if STACK_SIGNAL is not None:
                faulthandler.register(STACK_SIGNAL, stacks)
        if path := self.ask("tee"):
            self.streams.start_teeing(path)
            self._uncaptured = not self.streams.captured
        self.status.phase = Phase.REPORTING

    def stop_teeing(self) -> None:
        if self.streams.teeing:
            self.streams.stop_teeing()
            self.ask("drain")

    def watch_machine(self) -> Stop | None:
        return self.stop()

    def stop(self) -> Stop | None:
        stop: Stop | None = self.ask("stop")
        return stop

    def examine(self, attempt: Attempt, cards: tuple[str, ...]) -> Attempt:
        return self.ask("examine", attempt, cards) or attempt

    def conclusion(self) -> tuple[Environment, list[Notice]]:
        environment, notices = self.ask("conclusion", dict(os.environ)) or (Environment(), [])
        return environment, [*notices, *self.notices]

    def begin(self, item: pytest.Item, rules: Rules) -> PendingTest | None:
        status = self.status
        if rules.isolated and self._has_run and self.restarts and self.role is not Role.RETRY:
            self._make_way_for(item)
        positions = self._positions.get(id(item), (-1,))
        status.index = positions[0]
        if len(positions) > 1:  # A hook has selected it more than once.
            self._positions[id(item)] = positions[1:]
        status.begun += 1
        status.debugging = 0
        if rules.policy is not self._usual and rules.policy != self._usual:
            self._write(Kind.POLICY, _dumps(rules.policy))
        else:
            self._usual = rules.policy
        if self.pending is not None and self.pending.index == status.index:
            pending, self.pending = self.pending, None
            return pending
        return None

    def _make_way_for(self, item: pytest.Item) -> None:
        call = pytest_private.finalise_everything(item)
        if call.excinfo is not None:
            text = f"A fixture failed in its teardown, before {item.nodeid} got a process of its own:"
            self.carry(RunState(errors=[f"{text}\n{call.excinfo.exconly()}"]))
        self.leave()

    def begin_run(self) -> None:
        status = self.status
        self._has_run = True
        status.runs += 1
        status.phase = _SETUP
        if self.blocking.touched:
            status.blocking = self.blocking.in_force()
        if self._uncaptured:
            self.ask("drain", True)

    def set_up(self, report: pytest.TestReport) -> None:
        if self.job.number and self.status.runs == 1 and self.role is not Role.RETRY:
            setattr(report, NEW_PROCESS, True)
        self._note_basetemp()

    def _note_basetemp(self) -> None:
        if not self.state.basetemp and (folder := pytest_private.used_basetemp(self.config)):
            self.carry(RunState(basetemp=str(folder)))

    def _note_properties(self) -> None:
        if len(self._properties) != self._properties_noted:
            self._properties_noted, earlier = len(self._properties), self.state.suite_properties
            # Session fixtures run in every process, and record the same again.
            self.carry(RunState(suite_properties=[each for each in self._properties if each not in earlier]))

    def note(self, result: AttemptResult, whole: bool) -> None:
        self._write(Kind.RESULT if whole else Kind.SO_FAR, _dumps(result))

    def note_companions(self, companions: list[int]) -> None:
        self._write(Kind.COMPANIONS, _dumps(companions))

    def carry(self, news: RunState) -> None:
        """Leave something for the processes after this one."""
        self.state.add(news)
        self._write(Kind.STATE, _dumps(news))

    def commit(self, reports: list[pytest.TestReport], recorded: list[PackedWarning], failures: int) -> None:
        if failures > self.state.failures:
            self.carry(RunState(failures=failures))
        if self._properties:
            self._note_properties()
        if self._coverage.active and self._coverage.is_due():
            self._save_coverage()
        if not self.job.plan.xdist:  # There, the controller keeps the reports.
            failed = any(report.outcome == "failed" for report in reports)
            self._write(Kind.FAILED if failed else Kind.DONE, pack(reports, recorded))
            self.status.phase = _REPORTING
        if self._uncaptured:  # Keeps the test's standard error beside its line of progress.
            self.ask("drain")

    def sent(self) -> None:
        """xdist's controller has been sent the test's reports."""
        if Phase.SETUP <= self.status.phase <= Phase.TEARDOWN:
            self.status.phase = _REPORTING

    def leave(self) -> NoReturn:
        self.status.phase = Phase.LEAVING
        self._note_basetemp()
        self._note_properties()
        if self._coverage.active:
            self._save_coverage()
        self.streams.flush()
        _end_children()
        # No exit handlers: those of GPU libraries abort or hang on a ruined context.
        _exit(0)

    def _save_coverage(self) -> None:
        path = self._coverage.save()
        if path and path != self.state.coverage_file:
            self.carry(RunState(coverage_file=path))

    def write_selection(self, selected: object) -> None:
        try:
            self.workspace.selection.write_bytes(_dumps(selected))
        except OSError as error:
            self._give_up_journal(error)

    def _write(self, kind: int, payload: bytes) -> None:
        if self._journal is not None:
            try:
                self._journal.append(kind, self.status.index, payload)
            except OSError as error:
                self._give_up_journal(error)

    def _give_up_journal(self, error: OSError) -> None:
        self._journal, self.restarts, self.status.journal_failed = None, False, 1
        self.why_no_restart = "the journal could not be written"
        folder = Path(self.job.workspace).parent
        self.notices.append(
            Notice(
                f"Could not write the journal in {folder}: {error.strerror}. Free some space, or set TMPDIR."
            )
        )


def _end_children() -> None:
    """Where the supervisor cannot find a process's descendants, at least its workers must not outlive it."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()
