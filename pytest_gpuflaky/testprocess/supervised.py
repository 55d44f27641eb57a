"""A test process's side of being supervised: its job, its journal, and its exit."""

import contextlib
import faulthandler
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.compat.other_plugins import CoverageKeeper
from pytest_gpuflaky.core.ladder import Policy, Stop
from pytest_gpuflaky.core.model import (
    Afterword,
    AttemptResult,
    PendingTest,
    ReplayEnded,
    Resume,
    SelectedTest,
)
from pytest_gpuflaky.gpu.cards import CardCensus, cards_seen, why_no_gpu
from pytest_gpuflaky.gpu.memory import Reading
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.journal import JournalWriter, Kind
from pytest_gpuflaky.ipc.link import dumps
from pytest_gpuflaky.ipc.messages import (
    NO_TEST,
    STACK_SIGNAL,
    DrainOutput,
    Examine,
    GetAfterword,
    GetOutputPaths,
    GetStop,
    GetSummary,
    GetVerdict,
    Job,
    NewSecrets,
    OutOfMemory,
    ProcessSummary,
    Request,
    Role,
    RunFailed,
    RunState,
    ShareMemory,
)
from pytest_gpuflaky.ipc.output import Source
from pytest_gpuflaky.ipc.workspace import Phase, SharedStatus, Workspace, open_status
from pytest_gpuflaky.plugin.markers import Rules
from pytest_gpuflaky.plugin.observing import ObservingProcess, own_imports
from pytest_gpuflaky.plugin.outcomes import NEW_PROCESS
from pytest_gpuflaky.plugin.packing import PackedWarning, any_failed
from pytest_gpuflaky.plugin.quarantining import HOLD
from pytest_gpuflaky.records.model import Attempt, Environment, Notice
from pytest_gpuflaky.support.redaction import looks_secret
from pytest_gpuflaky.testprocess.channels import BoundedJournal, Streams, SupervisorLink
from pytest_gpuflaky.testprocess.ending import OrderlyEnd, SessionJudges
from pytest_gpuflaky.testprocess.schedule import Schedule, marked_to_skip

# Every test uses these, and a plain integer is several times quicker to look up than a member.
_RAN = int(Kind.RAN)
_SETUP = int(Phase.SETUP)
_REPORTING = int(Phase.REPORTING)
_CURRENT_TEST = b"PYTEST_CURRENT_TEST" if os.supports_bytes_environ else "PYTEST_CURRENT_TEST"
# Taken now: a test that is handed over may have left these patched.
_exit = os._exit
_stat = os.stat


class SupervisedProcess(ObservingProcess):
    """A pytest process that a supervisor can replace: the first, a retry, or a successor.

    It may die at any moment, so whatever a later process needs is written as soon as it is known: where it
    is in `status`, and what it has found in `journal`. A test passes through `begin`, `begin_run` and
    `commit`, or else ends in `leave`.
    """

    current: "SupervisedProcess | None" = None

    def __init__(self, config: pytest.Config, job: Job) -> None:
        # These were changed only to start this process. The tests must see the user's own values.
        for name, value in job.plan.restore.items():
            if os.environ.get(name) != job.plan.environ[name]:
                continue
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
        super().__init__(config, job.plan.settings, job.plan.environ)
        self.collects_partly = False
        """Whether it has left tests out, so that a copy of it would be of no use for another job."""
        self.schedule = Schedule(self.carry)
        self.owes_replay = False
        """Whether it has put the replay off, and so may run no test but an isolated one."""
        self.worker = job.plan.worker
        self._usual = Policy.of(self.settings)
        self._coverage = CoverageKeeper()
        self._properties: list[tuple[str, str]] = []
        self._properties_noted = 0
        self._asked_to_block = False
        self._uncaptured = False
        self._awaits_logstart = False
        self._reports_pending = False
        """Whether the current test is one that an earlier process handed over."""
        self._variables: dict[object, object] = {}
        self._secrets = {pair for pair in self.environ.items() if looks_secret(pair[0])}
        self._census: CardCensus | None = None
        self._began_with_cuda = bool(cards_seen())
        self._real_files: dict[str, str] = {}
        self.workspace = Workspace(job.workspace)
        self.streams = Streams(config, self.workspace)
        self.supervisor = SupervisorLink()
        self.journal = BoundedJournal(self.workspace, self._observe_without_journal)
        self.ending = OrderlyEnd(config, self._give_up_templates)
        self.judges = SessionJudges(self)
        self.has_begun: set[int] = set()
        """The positions of the tests whose code has run here."""
        process_tree.after_each_fork(self._disown)
        self.adopt(job)
        config.add_cleanup(self._ended_in_order)
        config.add_cleanup(self.supervisor.leave_open)

    def _ended_in_order(self) -> None:
        """pytest skips `pytest_sessionfinish` when a hook ends the run early. That is no crash."""
        if self.job.task is None and self.status.phase < Phase.REPORTING:
            self.status.phase = Phase.FINISHED

    def adopt(self, job: Job) -> None:
        """Take up a job: at start-up, or part of the way through collection in a copy of a template."""
        self.job = job
        self.known_failures = job.known_failures
        self.restarts = True
        self.role = job.role
        resume = None
        if isinstance(job.task, Resume):
            resume = job.task
        self.pending = resume.pending if resume else None
        # A copy of a template still has the state of the template's job, so all of this is set anew.
        self.behind_gap = bool(resume and resume.owes_proof)
        if resume:
            self._repeats = dict(resume.repeats or {})
        else:
            self._repeats = {}
        self._earlier_fixtures = set(job.state.wide_fixtures)
        self._noted_fixtures = set(job.state.wide_fixtures)
        self.state = job.state
        self.failed_random_state = job.state.random_state or None
        vars(self).pop("selection", None)
        self._is_new = self.role is Role.SUCCESSOR
        self.failed_earlier = bool(resume and (job.progress.failure_offsets or job.state.failures))
        self.started_at = self.state.started_at or self.started_at
        if job.blocking and not self._asked_to_block:  # Only once: a conftest may have overwritten it since.
            os.environ.update(job.variables)
            self._asked_to_block = True
            self.blocking.watch_changes()
        self.status = open_status(self.workspace.status)
        self._attach()
        if job.number:
            # A later process adds to what the earlier ones wrote, and repeats none of their start-up
            # messages.
            pytest_private.append_to_log_file(self.config)
            self.streams.hush()
            self.before_configure()
            self.config.known_args_namespace.cov_append = True  # Or pytest-cov erases this run's files.
        else:
            self.carry(RunState(started_at=self.started_at))
        self.kept = self.state.kept
        self.random_numbers.follow()
        self.capture_where_known()

    def before_configure(self) -> None:
        """Also called on adoption: a template is left either before or after the options are read."""
        if self.job.number:
            other_plugins.keep_allure_results(self.config)

    def _attach(self) -> None:
        SupervisedProcess.current = self
        # If the supervisor is killed, this process must not live on and keep the GPU.
        if process_tree.AVAILABLE and self.settings.start != "spawn":
            process_tree.die_with_parent()
        self.journal.writer = JournalWriter(self.workspace.journal)
        self.supervisor.open(self.job.address)

    def _disown(self) -> None:
        """A test's forked child must not speak for the run."""
        self.restarts = False
        self.status = SharedStatus()
        self.supervisor.close()
        self.journal.close()

    def ask(self, request: Request) -> Any:
        return self.supervisor.ask(request)

    def capture_where_known(self) -> None:
        self.streams.capture_where_known(keep=not self.job.number)
        self.status.capturing = self.streams.captured

    @cached_property
    def selection(self) -> list[SelectedTest]:
        """As the processes before this one left it."""
        return [*self.workspace.read_selection(), *self.job.state.added]

    def nodeid_at(self, position: int) -> str:
        return self.selection[position].nodeid

    def prepare_for_tests(self) -> None:
        """Call this after collection, and before any replay or test."""
        status = self.status
        state = self.state
        self._coverage = CoverageKeeper()
        self._properties = pytest_private.suite_properties(self.config)
        status.blocking = self.blocking.in_force()
        status.column = status.column if self.job.number else self.console.column
        status.retrying = self.role is Role.RETRY
        self._census = CardCensus(state.cards, state.cards_in_collection)
        # A later process that sees fewer cards would skip its tests, or run them on the CPU.
        if self.role is Role.FIRST and (cards := cards_seen()):
            self.carry(RunState(cards=cards, cards_in_collection=0 if self._began_with_cuda else cards))
        other_plugins.keep_real_file_system()
        self._listen()
        self._has_had_children()  # Those before the tests do not count.
        self.journal.measure_space()
        if self.role is not Role.RETRY:
            # The first memory reading, against which the first test's leak shows.
            self.note_ran("", None)
            self.judges.begin()
        status.phase = Phase.REPORTING

    def _listen(self) -> None:
        """Put stacks and uncaptured output where the supervisor can read them."""
        self._uncaptured = not self.streams.captured
        # Even under capture, faulthandler and a dying library write to the real stderr.
        descriptors = [1, 2] if self._uncaptured else [2]
        self.streams.start_teeing(self.ask(GetOutputPaths(descriptors)) or {})
        offsets = zip(("stdout_offset", "stderr_offset"), self.workspace.streams, strict=True)
        self._real_files = {
            name: os.readlink(path) for name, path in offsets if self.workspace.is_real_file(path)
        }
        if process_tree.AVAILABLE:
            process_tree.admit_tracers_of(self.job.supervisor_pid)
        with contextlib.suppress(OSError):
            stacks = os.open(self.workspace.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            # Once it is on, this only changes the file. Switching it on would replace a JVM's handlers.
            if faulthandler.is_enabled():
                faulthandler.enable(stacks)
            if STACK_SIGNAL is not None:
                faulthandler.register(STACK_SIGNAL, stacks)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Around a replay. Its tests have been reported once, so nothing that they print or log is shown."""
        output_paths = {}
        if self._uncaptured:
            output_paths = self.ask(GetOutputPaths([1, 2], for_replay=True))
        self.mark_output()  # An error that the last process printed is no replayed test's.
        self.ask(DrainOutput())
        self.status.phase = Phase.REPLAYING
        with (
            self.console.muted(),
            self.streams.silenced(output_paths),
            other_plugins.allure_muted(self.config),
        ):
            yield
        self.ask(DrainOutput())
        self.status.replaying = 0
        self.status.phase = Phase.REPORTING

    def begin_replayed(self, position: int, seconds_so_far: float) -> None:
        status = self.status
        status.index = position
        status.replaying = 1
        self.has_begun.add(position)
        self.judges.has_state_of.add(position)
        status.replay_milliseconds = int(1000 * seconds_so_far)
        # This starts the deadline anew.
        status.runs += 1
        if self.settings.logs:
            self._mark_logs()

    def note_replayed(self) -> None:
        """A replayed test has ended, and the replay can go on."""

    def leave_replay(self, result: AttemptResult, seconds: float) -> NoReturn:
        """End this process, because of what became of the replayed test."""
        status = self.status
        self.note_leaving()
        self.note(result, whole=False)  # First, since the fixtures may hang on a ruined context.
        status.replay_milliseconds = int(1000 * seconds)
        status.failing = 1
        status.phase = Phase.LEAVING
        pytest_private.finalise_within(self.schedule.items[status.index], None)
        self.note(result, whole=True)
        self.exit()

    def end_replay(self, ended: ReplayEnded) -> None:
        self.ask(ended)

    def stop_teeing(self) -> None:
        self.streams.stop_teeing()
        self.ask(DrainOutput())

    def watch_machine(self) -> Stop | None:
        return self.stop()

    def stop(self) -> Stop | None:
        stop: Stop | None = self.ask(GetStop())
        return stop

    def examine(self, attempt: Attempt, cards: tuple[str, ...]) -> Attempt:
        return self.ask(Examine(attempt, cards)) or attempt

    def conclusion(self) -> ProcessSummary:
        self.why_gpu_is_gone()
        theirs = self.ask(GetSummary(dict(os.environ), self._telling_series())) or ProcessSummary(
            Environment(), [], []
        )
        return theirs._replace(notices=[*theirs.notices, *self.state.notices, *self.notices])

    def judge(self, result: AttemptResult | None) -> PendingTest:
        pending: PendingTest = self.ask(GetVerdict(result))
        return pending

    def afterword(self, any_failed: bool) -> Afterword:
        """Only a restart gives the supervisor anything to add."""
        return (self.job.number and self.ask(GetAfterword(any_failed))) or Afterword()

    def earlier_repeats(self) -> list[AttemptResult]:
        return list(self._repeats.get(self.status.index, ()))

    def note_wide_fixture(self, key: str, skipped: bool) -> None:
        """Fail the run if a restart has turned this fixture's tests into skips."""
        if not skipped and key not in self._noted_fixtures:
            self._noted_fixtures.add(key)
            self.carry(RunState(wide_fixtures=[key]))
        # In a replay or a retry, a skip has its own consequences.
        is_first_attempt = self.role is Role.SUCCESSOR and not (self.status.replaying or self.status.retrying)
        if skipped and is_first_attempt and key in self._earlier_fixtures:
            self.fail_run(
                f"The fixture {key.partition(' for ')[0]} worked before a restart, and skips its tests after "
                "it, so the run fails. A crash may have left its lock or its server behind."
            )

    def fail_run(self, text: str) -> None:
        """For a problem that is no test's. It is written to the journal, so it outlives this process."""
        if (notice := Notice(text, "error")) not in self.state.notices:
            self.carry(RunState(notices=[notice]))
            self.ask(RunFailed())

    def why_gpu_is_gone(self) -> str:
        # It is what the later processes are compared with.
        if self.role is Role.FIRST or self._census is None:
            return ""
        gone = self._census.why_fewer()
        if gone and self.role is Role.SUCCESSOR:
            self.fail_run(f"{gone} Tests may have skipped, or run on the CPU, so the run fails.")
        if not gone and self.status.retrying and self.state.lacked_gpu:
            return why_no_gpu(os.environ)
        return gone

    def _note_cards(self) -> None:
        if not self.state.cards and (cards := cards_seen()):
            self.carry(RunState(cards=cards))

    def note_ran(self, nodeid: str, earlier: tuple[int, float, str, bool] | None) -> Reading:
        reading = super().note_ran(nodeid, earlier)
        position = self.status.index if nodeid else NO_TEST
        if earlier is not None:
            self.judges.note_state(position, is_replayable=earlier[3])
        self.journal.write(_RAN, position, dumps((earlier, reading.as_plain_values())))
        # Another worker may run out of what this one keeps, and must not blame the machine for that.
        if self.worker and self.worker.has_peers and self.role is not Role.RETRY:
            self.meter.report_change(reading, lambda held: self.ask(ShareMemory(position, nodeid, held)))
        if reading.cards:
            self._note_cards()
        return reading

    def note_shortage(self, cards: tuple[str, ...]) -> None:
        self.ask(OutOfMemory(cards, os.getpid()))

    def begin(self, item: pytest.Item, rules: Rules) -> PendingTest | None:
        status = self.status
        # Before the test counts as begun, so that leaving here blames no test.
        if self.pending is None and self.restarts and self.role is not Role.RETRY:
            self._exit_if_unfit_for(item, rules)
        elif self.pending is not None and self.pending.in_place and self._could_never_be_proven(rules):
            self.exit_between_tests(item, wants_proof=True)
        status.index = self.schedule.begin(item)
        status.begun += 1
        status.debugging = 0
        self._awaits_logstart = self.role is not Role.RETRY
        if rules.policy is not self._usual:
            self.note_policy(rules.policy)
        # This is the test that ended the last process.
        if self.pending is not None and self.pending.index == status.index:
            pending = self.pending
            self.pending = None
            self._reports_pending = True
            other_plugins.AllureBridge.install(
                item, lambda text: self.carry(RunState(notices=[Notice(text)]))
            )
            return pending
        return None

    def _exit_if_unfit_for(self, item: pytest.Item, rules: Rules) -> None:
        """Leave the test to a new process, if this one has state that it must not meet, or lacks some."""
        if rules.isolated:
            if self.has_begun:
                # If only isolated tests are left, a test here that cannot run twice is no gap.
                self.judges.alone_has_state = True
                self.exit_between_tests(item)
        elif self.owes_replay:
            # It skipped the replay for an isolated test, and this test is an ordinary one.
            self.exit_between_tests(item)
        elif self._could_never_be_proven(rules) and not item.session.testsfailed:
            self.exit_between_tests(item, wants_proof=True)
        elif rules.hold and (positions := self._to_repeat_elsewhere(item)):
            self.carry(RunState(repeats_wanted=positions))
            self.exit_between_tests(item)

    def _could_never_be_proven(self, rules: Rules) -> bool:
        """The last replay will not run such a test again, so it must have the earlier tests' state now."""
        return self.behind_gap and not (rules.replayable or rules.isolated)

    def _to_repeat_elsewhere(self, item: pytest.Item) -> tuple[int, ...]:
        """Under `only`, the quarantined tests whose repeats are still to be spread over new processes."""
        if self.settings.quarantined != "only" or self.settings.repeat < 2:
            return ()
        waiting = self.schedule.waiting()
        if any(self.schedule.items[position] is item for position in self._repeats):
            return ()
        skipped = set(marked_to_skip(self.schedule.items))
        positions = [
            position
            for position in waiting
            if position not in self._repeats
            and HOLD in (other := self.schedule.items[position]).stash
            and (other is item or position not in skipped)
            and not other.get_closest_marker("gpu_isolated")
        ]
        if not any(self.schedule.items[position] is item for position in positions):
            return ()
        return tuple(positions)

    def note_policy(self, policy: Policy) -> None:
        """The supervisor assumes the usual one, so a test with no marker costs no entry."""
        if policy == self._usual:
            self._usual = policy  # The next comparison is then by identity.
        else:
            self._write(Kind.POLICY, policy)

    def exit_between_tests(self, item: pytest.Item, wants_proof: bool = False) -> NoReturn:
        """End this process with no test to hand over. `item` is the next test, or the last."""
        self.status.between_tests = 1
        self.status.wants_proof = wants_proof
        call = pytest_private.finalise_within(item, None)
        if call.excinfo is not None:
            text = f"A fixture failed in its teardown, before {item.nodeid} got a process of its own:"
            self.fail_run(f"{text}\n{call.excinfo.exconly()}")
        self.leave()

    def begin_run(self) -> None:
        status = self.status
        self.has_begun.add(status.index)
        # This starts the deadline anew.
        status.runs += 1
        status.phase = _SETUP
        if self.blocking.touched:
            status.blocking = self.blocking.in_force()
        # Otherwise that happens after the terminal has printed the test's id, which may spell an error.
        if not self._awaits_logstart:
            self.mark_output()
        if self.settings.logs:
            self._mark_logs()

    def _mark_logs(self) -> None:
        before = self._log_marks
        super().begin_run()
        if self._log_marks != before:
            self._write(Kind.LOG_MARKS, self._log_marks)

    def mark_output(self) -> None:
        self._awaits_logstart = False
        if self._uncaptured:
            self.streams.flush()
            self.ask(DrainOutput(forget=True))
        for name, path in self._real_files.items():
            try:
                setattr(self.status, name, _stat(path).st_size)
            except OSError:  # Its output is then not read, so that it is not taken for a later test's.
                setattr(self.status, name, -1)

    def uncaptured_output(self) -> list[Source]:
        logs = super().uncaptured_output()
        if not self._uncaptured:
            return logs
        self.streams.flush()
        self.ask(DrainOutput())
        return [*self.workspace.read_streams(self.status, self.worker, self.settings.patterns), *logs]

    def output_worth_reading(self, report: pytest.TestReport) -> bool:
        return super().output_worth_reading(report) or (self._uncaptured and self._has_had_children())

    def set_up(self, report: pytest.TestReport) -> None:
        # The record splits the tests by process at this mark.
        if self._is_new and not self.status.retrying:
            self._is_new = False
            setattr(report, NEW_PROCESS, True)
        self._note_basetemp()
        variables = other_plugins.raw_environment()
        self._variables[_CURRENT_TEST] = variables.get(_CURRENT_TEST)  # It changes with every test.
        # A fixture may have set a secret, which the supervisor must mask if this process dies with it in its
        # output.
        if variables != self._variables:
            self._variables = dict(variables)
            if news := {pair for pair in os.environ.items() if looks_secret(pair[0])} - self._secrets:
                self._secrets |= news
                self.ask(NewSecrets(dict(news)))

    def _note_basetemp(self) -> None:
        """Later processes must keep pytest's temporary folder, which each would otherwise empty."""
        if not self.state.basetemp and (folder := pytest_private.used_basetemp(self.config)):
            self.carry(RunState(basetemp=str(folder)))

    def _note_properties(self) -> None:
        if len(self._properties) != self._properties_noted:
            self._properties_noted = len(self._properties)
            earlier = self.state.suite_properties
            # Session fixtures run in every process, and record the same again.
            self.carry(RunState(suite_properties=[pair for pair in self._properties if pair not in earlier]))

    def note(self, result: AttemptResult, whole: bool) -> None:
        self._note_cards()
        if result.attempt.obstacle:
            self.carry(RunState(lacked_gpu=True))
        self._write(Kind.RESULT if whole else Kind.SO_FAR, result)

    def keep(self, key: str, value: object) -> None:
        self.carry(RunState(kept={key: value}))

    def save_random_state(self, state: bytes) -> None:
        # Every retry must start from the first attempt's numbers.
        if not (self.status.retrying or self.status.replaying):
            self.journal.write(Kind.RANDOM_STATE, self.status.index, state)

    def save_fixture_owners(self, fixture_owners: list[int], scope: str) -> None:
        if not self.status.replaying:
            self._write(Kind.FIXTURE_OWNERS, (fixture_owners, scope))

    def carry(self, news: RunState) -> None:
        """Leave something for the processes after this one."""
        self.state.add(news)
        self._write(Kind.STATE, news)

    def commit(self, reports: list[pytest.TestReport], recorded: list[PackedWarning], failures: int) -> None:
        if failures > self.state.failures:
            self.carry(RunState(failures=failures))
        if self._properties:
            self._note_properties()
        # coverage.py writes only at the exit, which a crash never reaches.
        if self._coverage.active and self._coverage.is_due():
            self._save_coverage()
        self.judges.save(self.status.index)
        self.schedule.end(repeated=self._reports_pending)
        if self.worker is None:  # Under xdist, the controller keeps the reports.
            # From here on the test is done, and no later process runs it for a result.
            self._write_reports(reports, recorded)
            self.status.phase = _REPORTING
        if self._reports_pending:
            self._has_had_children()  # One may have been ours, to count the cards.
        self._reports_pending = False

    def _write_reports(self, reports: list[pytest.TestReport], recorded: list[PackedWarning]) -> None:
        failed = any_failed(reports)
        # It failed in another process, so a conftest here that keeps its own tally has not seen that.
        if failed and self._reports_pending:
            self.failed_earlier = True
            self.ask(RunFailed())
        self.journal.write_reports(self.status.index, reports, recorded, failed)

    def sent(self) -> None:
        """xdist's controller has been sent the test's reports."""
        if Phase.SETUP <= self.status.phase <= Phase.TEARDOWN:
            self.status.phase = _REPORTING

    def leave(self) -> NoReturn:
        self.status.phase = Phase.LEAVING
        # A retry leaves nothing for later processes but its result.
        if self.role is not Role.RETRY:
            with own_imports():
                self.schedule.absorb(repeated=self._reports_pending)
                self._note_cards()
                self.why_gpu_is_gone()
                self._save_for_judges()
        self.exit()

    def _save_for_judges(self) -> None:
        status = self.status
        if status.index not in self.has_begun:
            return
        if not (status.failing or status.between_tests or status.replaying):
            # It has passed, and yet it ends its process, so no replay will have it.
            self.judges.note_state(status.index, is_replayable=False)
        self.judges.save(status.index, is_leaving=True)

    def exit(self) -> NoReturn:
        self._note_basetemp()
        self._note_properties()
        if self._coverage.active:
            self._save_coverage()
        self.streams.flush()
        self._end()

    def _end(self) -> NoReturn:
        self.end_in_order()

    def end_in_order(self, exit_status: int = 0) -> NoReturn:
        """The journal has all that this process has found, and what happens from here on changes nothing."""
        self.status.ending = 1
        try:
            self.console.mute()
            self.streams.silence_for_good()
            self.ending.prepare_to_exit()
            self.run_last_hooks()
            self.ending.exit(lambda: self._exit_now(exit_status))
        finally:
            _exit(exit_status)

    def run_last_hooks(self, but: Sequence[object] = ()) -> None:
        """`but` are plugins that stay in this process until the run's end."""
        is_retry = self.role is Role.RETRY
        is_green = not (self.failed_earlier or self.state.failures or is_retry)
        objectors = self.ending.run_hooks(self.started_at, is_green and self.judges.alone_has_state, but)
        if objectors and is_green:
            self.judges.note_objections(objectors)
        if not is_retry:
            self.judges.note_unused_files(self.ending.undeleted)

    def _exit_now(self, exit_status: int) -> NoReturn:
        # Not through C's exit: the destructors of GPU libraries abort or hang on a ruined context.
        _exit(exit_status)

    def _give_up_templates(self) -> None:
        self.status.gave_back = 1

    def _save_coverage(self) -> None:
        path = self._coverage.save()
        if path and path != self.state.coverage_file:
            self.carry(RunState(coverage_file=path))

    def _write(self, kind: Kind, value: object) -> None:
        self.journal.write(kind, self.status.index, dumps(value))

    def _observe_without_journal(self, why: str | None) -> None:
        """The tests go on here, but no successor could tell which of them are done."""
        self.restarts = False
        self.status.journal_failed = 1
        self.why_no_restart = "the journal could not be written"
        folder = Path(self.job.workspace).parent
        self.notices.append(
            Notice(f"Could not write the journal in {folder}: {why}. Free some space, or set TMPDIR.")
        )
