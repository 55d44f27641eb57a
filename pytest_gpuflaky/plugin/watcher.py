"""Watch each test run natively, and step in only when a GPU error shows."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NoReturn

import pytest

from pytest_gpuflaky import errors
from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.core.ladder import Judgement, Stop, judge, refusal
from pytest_gpuflaky.core.model import AttemptResult, PendingTest
from pytest_gpuflaky.gpu.cards import why_no_gpu
from pytest_gpuflaky.gpu.probe import Ruin
from pytest_gpuflaky.ipc.messages import NO_TEST, Role
from pytest_gpuflaky.ipc.workspace import Phase
from pytest_gpuflaky.plugin import outcomes
from pytest_gpuflaky.plugin.evidence import (
    CONTEXT_DESTROYED,
    AttemptEvidence,
    CatchWatch,
    has_own_format,
    shown_as,
)
from pytest_gpuflaky.plugin.inherited import WideFixtures
from pytest_gpuflaky.plugin.markers import RuleBook
from pytest_gpuflaky.plugin.observing import ObservingProcess, halt, own_imports
from pytest_gpuflaky.plugin.packing import PackedWarning, any_failed, pack
from pytest_gpuflaky.plugin.quarantining import HOLD
from pytest_gpuflaky.plugin.recorder import (
    Recorder,
    failure_in,
    note_earlier_failure,
    note_failure,
    note_rerun,
)
from pytest_gpuflaky.plugin.unprinted import UnprintedText
from pytest_gpuflaky.records.model import Attempt, Environment, Notice

_NEXT_PHASE = {"setup": int(Phase.CALL), "call": int(Phase.TEARDOWN), "teardown": int(Phase.TEARDOWN)}
_AFTER_RUIN = "gpuflaky-after-ruin"
_NO_CODE = 0
# Keys of `process.kept`, by which a first attempt speaks to its retries.
_LEFT_A_RUIN = "position of the last test that left a ruin"
_KNOWN_FLAKE = "position and failure of the last known flake"


class Watcher:
    """Gathers the evidence of each attempt, and hands a test that needs a new process over to the next one.

    It runs in every process that runs tests. Register it after every conftest, so that its wrappers are
    outermost and see the final reports. Take a test whose call raises an illegal address:

    1. `pytest_runtest_protocol` begins the test, and `begin_run` its attempt.
    2. `pytest_runtest_makereport` gives the call's failure to the `AttemptEvidence`, and probes the context.
    3. `_react` finds that the test must leave. No reporter has heard of the failure yet.
    4. `_hand_over` runs the test's teardown, and `leave` that of the wider fixtures.
    5. `leave` writes the `AttemptResult` to the journal and ends the process. The supervisor takes over.

    Where nothing can restart, step 3 gives the verdict at once, in `_conclude_here`. A healthy test only
    passes through steps 1 and 2, so those are kept short.
    """

    def __init__(
        self, process: ObservingProcess, rule_book: RuleBook, fixtures: WideFixtures, recorder: Recorder
    ) -> None:
        self._process = process
        self._rule_book = rule_book
        self._recorder = recorder
        self._probe = process.probe
        self._clock = time.perf_counter  # Taken now: a test may replace it.
        self._has_probe_hooks = bool(process.config.hook.pytest_gpuflaky_probe.get_hookimpls())
        self._has_deadline = process.restarts and bool(process.settings.timeout)
        self._usual = rule_book.usual
        self._unprinted = UnprintedText()
        self._unprinted.watch_threads(process.config)
        self.fixtures = fixtures

        # The current test.
        self.rules = rule_book.usual
        self.pending: PendingTest | None = None
        """What an earlier process has found out about it."""
        self.recorded: list[PackedWarning] = []
        self._logged: list[pytest.TestReport] = []
        self._shown: tuple[tuple[str, str], ...] | None = None
        """The reports that the terminal had shown when it was muted, once the test must leave."""
        self._nextitem: pytest.Item | None = None

        # Its current attempt.
        self.evidence: AttemptEvidence | None = None
        self.withholding = False
        """Whether its reports go unlogged, so that there is nothing to hand over early."""
        self.retrying = False
        self.printed_error: str | None = None
        """In a retry, as `PendingTest.printed_error`."""
        self._in_call = False
        """A report that is made meanwhile is a subtest's."""
        self._began: float | None = None
        self._catch_watch: CatchWatch | None = None
        self._unreported_call: pytest.CallInfo[None] | None = None
        self._has_left = False

    # Every test.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        process = self._process
        self.rules = self._rule_book.rules_for(item)
        self.pending = process.begin(item, self.rules)
        process.changed_settings.begin_test()
        self._logged = []
        self.recorded = []
        self._nextitem = nextitem
        self._began = None
        # For a test from an earlier process, `RerunPlugin` begins an attempt only if one is still wanted.
        if self.pending is None:
            self.begin_run(item)
        try:
            result = yield
        except pytest.exit.Exception as stop:
            if self.evidence is not None and not self._has_left:
                self._take_exit(self.evidence, stop)
            raise
        self.evidence = None
        process.changed_settings.end_test(item.nodeid)
        self._logged = other_plugins.without_superseded(self._logged)
        if process.role is not Role.RETRY:
            if self._began is not None:
                self._note_ran(item, self._clock() - self._began)
            process.commit(self._logged, self.recorded, item.session.testsfailed)
            # The flag costs nothing to read. Only when it is set is the supervisor asked why.
            if process.status.stop and (reason := process.stop()):
                halt(item.session, reason)
        return result

    def _note_ran(self, item: pytest.Item, seconds: float) -> None:
        """Tell the supervisor how to replay this test, if it is to be replayed."""
        process = self._process
        letters = how_it_ended(self._logged)
        # A test that a marker skipped has left no state, so there is nothing to replay.
        never_began = letters[:1] == "s" and _has_skip_marker(item)
        # Behind a gap, a fixture may have skipped it for want of the earlier tests' state.
        if any_failed(self._logged) or (never_began and not process.behind_gap):
            process.note_ran(item.nodeid, None)
            return
        if self.rules.hold:
            # Quarantine's excuse is not given in a replay, so such a test may end in any way.
            letters = ""
        process.note_ran(item.nodeid, (process.status.index, seconds, letters, self.rules.replayable))

    def begin_run(self, item: pytest.Item) -> AttemptEvidence:
        """Begin an attempt: the first, a retry, a repeat, or another plugin's rerun."""
        process = self._process
        fixtures = self.fixtures
        self._unprinted.forget()
        self.evidence = evidence = AttemptEvidence(item, self.rules, process, self._unprinted)
        fixtures.failed = None
        fixtures.widest = None
        fixtures.before_own_fixtures = self._read_ready_memory if self.retrying else None
        fixtures.before_finalising = self._probe_before_wide_teardown
        process.begin_run()
        process.changed_settings.begin_attempt()
        process.random_numbers.begin_attempt(self.retrying)
        # Its first attempt returned normally, but ruined the context. Only a test that is seen to catch the
        # error is a polluter. One that never notices is broken.
        if (
            self.retrying
            and self._catch_watch is None
            and process.kept.get(_LEFT_A_RUIN) == process.status.index
        ):
            self._catch_watch = CatchWatch(item, process.settings.patterns)
        self._began = self._clock()
        return evidence

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logstart(self) -> None:
        """Last, so that the terminal has printed the test's id by now."""
        self._process.status.column = self._process.console.column
        self._process.mark_output()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._in_call = True
        try:
            # The first error was only printed. A pass clears it only if this attempt does not print it too.
            if self.printed_error:
                with self._unprinted.overhearing(item, self._process.settings.patterns):
                    return (yield)
            return (yield)
        finally:
            self._in_call = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """The one place where a phase's result is seen before any reporter hears of it."""
        # Before the other plugins, which clear their failed checks as they report them.
        soft_failure = other_plugins.has_failed_checks(call.excinfo)
        try:
            report = yield
        except pytest.exit.Exception:
            # A conftest stops the run from this hook. `_take_exit` needs the failure that made it do so.
            self._unreported_call = call
            raise
        evidence = self.evidence
        # A fixture owner's phase in a retry, or another plugin's own item.
        if evidence is None or evidence.item is not item:
            return report
        if call.when == "setup":
            evidence = self._after_setup(evidence, report)
        if not self._in_call:
            evidence.reports.append(report)

        passed = report.outcome == "passed"
        if not passed:
            with own_imports():
                self._take_outcome(evidence, report, call, soft_failure)
        # A setup that passed is followed by the call, whose probe will do for both.
        if (call.when != "setup" or not passed) and not (self._in_call or evidence.ruin):
            self._check_process(evidence, report)
        # A child process may have faulted without failing the test.
        if call.when == "teardown" and not evidence.error:
            self._check_output(evidence, report)

        # Comparing by identity keeps this short for the many tests that have no marker of ours.
        is_eventful = evidence.error or evidence.matches_raises or evidence.rules is not self._usual
        if is_eventful or (evidence.failed and self._process.behind_gap):
            self._react(evidence, report)
        if not (self._in_call or evidence.leaving):
            # If the process dies, this tells the supervisor in which phase.
            self._process.status.phase = _NEXT_PHASE[call.when]
        return report

    def _after_setup(self, evidence: AttemptEvidence, report: pytest.TestReport) -> AttemptEvidence:
        """Returns the evidence of the attempt that this setup belongs to."""
        if evidence.reports:  # Another plugin is running it again.
            note_rerun(report, evidence.reports)
            evidence = self.begin_run(evidence.item)
        self._process.set_up(report)
        if self.retrying:
            self._read_ready_memory()
            position, failure = self._process.kept.get(_KNOWN_FLAKE, (None, None))
            if position == self._process.status.index:
                # Its signature must stay in the history, though the test ends as passed.
                note_earlier_failure(report, failure)
        return evidence

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A subtest's report, which pytest makes anew after `pytest_runtest_makereport` has seen it.
        if self._in_call and self.evidence is not None:
            self.evidence.reports.append(report)
        # A retry's reports are no result yet: the verdict decides which attempt is shown.
        if not self.retrying:
            self._logged.append(report)
            self._recorder.pytest_runtest_logreport(report)
            if report.when == "call" or report.outcome != "passed":
                self._process.status.column = self._process.console.column

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self.recorded.append(PackedWarning.of(warning_message))

    # Gathering evidence.

    def _take_outcome(
        self,
        evidence: AttemptEvidence,
        report: pytest.TestReport,
        call: pytest.CallInfo[None],
        soft_failure: bool,
    ) -> None:
        """For a phase that did not pass."""
        process = self._process
        exception = call.excinfo.value if call.excinfo else None
        if report.outcome == "failed":
            self._take_failure(evidence, report, exception, soft_failure)
        else:
            evidence.take_skip(exception, subtest=self._in_call)
            # A skip marker's reason was settled at collection, before any test could leak.
            process.meter.note_skip(evidence.error, str(exception) if report.when == "call" else "")
            if report.when == "setup" and self.fixtures.widest is not None:
                # A wide fixture has just ended, so that it can be set up with its next parameter.
                evidence.whole_before_wide_teardown = True
            process.why_gpu_is_gone()  # It fails the run if a restart has cost this test its GPU.
        # A lost card makes tests fail or skip. Ask now, so that the rest of the suite does not follow.
        if not _is_skipped_by_quarantine(evidence):
            process.status.stop |= process.stop() is not None

    def _take_failure(
        self,
        evidence: AttemptEvidence,
        report: pytest.TestReport,
        exception: BaseException | None,
        soft_failure: bool = False,
    ) -> None:
        process = self._process
        is_first_failure = not evidence.failed
        # Another plugin's exception may say nothing, and its text all.
        note_failure(report, None if has_own_format(evidence.item, report) else exception)
        excusable = not evidence.whole_before_wide_teardown
        if not evidence.take_failure(report, exception, excusable, soft_failure):
            evidence.cut_short = self.fixtures.widest
        evidence.fixture = evidence.fixture or self.fixtures.failed
        # Who holds the memory must be seen now. The teardown is about to free it.
        if evidence.error and evidence.error.category == "memory" and not evidence.memory.at_failure:
            evidence.memory = evidence.memory._replace(at_failure=process.meter.read(True).cards or ())
            process.note_shortage(self._probe.cards_in_use())
        if process.settings.retry_known and is_first_failure and evidence.ordinary and not evidence.error:
            self._look_up_in_history(evidence, report)
        # Now, since the probe or the teardown may not return.
        self._note_so_far(evidence)

    def _look_up_in_history(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        from pytest_gpuflaky.history.standing import is_known_flake

        process = self._process
        history = process.settings.history
        if history is None or not process.restarts or evidence.rules.hold:
            return
        failure = failure_in(report)
        try:
            is_known = is_known_flake(failure, self._environment, history)
        except Exception as error:  # The failure then stands, as it would without the option.
            process.notices.append(Notice(f"Could not read the history in {history}: {error}."))
            return
        if is_known:
            evidence.take_known_flake()
            process.keep(_KNOWN_FLAKE, (process.status.index, failure))

    @cached_property
    def _environment(self) -> Environment:
        from pytest_gpuflaky.gpu.environment import describe_environment

        settings = self._process.settings
        return describe_environment(settings.root, self._process.environ, settings.variables)

    def _check_process(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        """Probe the context. A kernel's fault shows only at a later call, which may be another test's."""
        ruin = None
        # Asking about a destroyed context could make the driver create a new one.
        if not (evidence.error and evidence.lost_its_context):
            ruin = self._probe.check(report.when == "teardown", self._has_deadline)
        if ruin:
            self._take_ruin(evidence, report, ruin)
        elif self._has_probe_hooks and (
            reason := evidence.item.ihook.pytest_gpuflaky_probe(item=evidence.item)
        ):
            self._take_ruin(evidence, report, Ruin(_NO_CODE, None), str(reason))

    def _take_ruin(
        self, evidence: AttemptEvidence, report: pytest.TestReport, ruin: Ruin, reason: str = ""
    ) -> None:
        process = self._process
        if report.passed and not self.retrying:
            # Its retries will watch whether it catches the error, or never notices it.
            process.keep(_LEFT_A_RUIN, process.status.index)
        caught_it = self._stop_catch_watch() and not reason
        # No kernel can destroy a context, so under blocking launches the test has done that itself.
        meant_it = self.retrying and ruin.code == CONTEXT_DESTROYED and process.blocking.in_force()
        with own_imports():
            evidence.take_ruin(ruin, report, caught_it or meant_it, reason)
            self._note_so_far(evidence)
        if process.restarts and not process.config.pluginmanager.has_plugin(_AFTER_RUIN):
            process.config.pluginmanager.register(_AfterRuin(self), _AFTER_RUIN)

    def _stop_catch_watch(self) -> bool:
        """Returns whether a ruinous error has reached the test's own code."""
        watch = self._catch_watch
        if watch is None:
            return False
        watch.stop()
        self._catch_watch = None
        return watch.saw_error

    def _probe_before_wide_teardown(self) -> None:
        """A skip, an xfail or a quarantine excuses what has happened up to here, and nothing later."""
        evidence = self.evidence
        if evidence is None or not (evidence.skipped or evidence.rules.hold):
            return
        is_teardown = bool(evidence.reports) and not self._in_call
        if is_teardown and not evidence.ruined:
            self.fixtures.before_finalising = None
            evidence.whole_before_wide_teardown = self._probe.check() is None

    def _check_output(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        if self.printed_error or self._process.output_worth_reading(report):
            with own_imports():
                evidence.take_output(report, self.printed_error)

    def _read_ready_memory(self) -> None:
        """What a retry holds with its wide fixtures alone is nobody's leak."""
        if self.evidence is not None and self.fixtures.before_own_fixtures is not None:
            ready = self._process.meter.read(True).cards or ()
            self.evidence.memory = self.evidence.memory._replace(ready=ready)
        self.fixtures.before_own_fixtures = None

    def _note_so_far(self, evidence: AttemptEvidence) -> None:
        """Put the attempt in the journal as it stands, so that a later crash cannot erase its failure."""
        if self._process.restarts:
            with own_imports():
                self._process.note(self.result(evidence), whole=False)

    # Deciding what comes next.

    def _react(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        """Decide what a GPU error, or one of our markers, means for this process. It may never return."""
        if hasattr(evidence.item, "execution_count") and (evidence.error or evidence.matches_raises):
            # pytest-rerunfailures would run it again in this process, or keep its fixtures for that.
            evidence.item.execution_count = sys.maxsize
        if evidence.leaving or self.withholding:
            return
        with own_imports():
            must_leave = self._must_leave(evidence, report)
            if not must_leave and report.when == "teardown":
                self._conclude_here(evidence, report)
        if must_leave:
            # The process that reports this test must not print again what the terminal has already shown.
            self._shown = self._shown or self._shown_so_far()
            self._process.console.mute()
            if not self._in_call:  # After a subtest, the rest of the call comes first.
                self._hand_over(evidence, report)

    def _must_leave(self, evidence: AttemptEvidence, report: pytest.TestReport) -> bool:
        """Whether this process must end with this test: for a retry, or because it cannot run another."""
        process = self._process
        # A test that is not in the selection could not be found again by another process.
        if not process.restarts or process.status.index == NO_TEST:
            return False
        if evidence.needs_new_process or self._shown is not None:
            return True
        # It ends its process only if its own code has run.
        if evidence.rules.isolated:
            return report.when == "teardown" and any(earlier.when == "call" for earlier in evidence.reports)
        if not evidence.failed or evidence.known_broken:
            return False
        if process.behind_gap and not (evidence.rules.hold or other_plugins.has_reruns_left(evidence.item)):
            # The failure may be the doing of the replay that this process skipped.
            return True
        # The context still works. A new process is worth its cost only if the test gets a retry there.
        return refusal(evidence.attempt(False), evidence.rules.policy, process.known_failures) is None

    def _take_exit(self, evidence: AttemptEvidence, stop: BaseException) -> None:
        """`pytest.exit()` has cut the test short. Returns unless a new process is to take the test over."""
        process = self._process
        when = _phase_after(evidence.reports)
        call = self._unreported_call
        if call is None or call.excinfo is None:
            call = pytest.CallInfo.from_call(lambda: _throw(stop), when)
        assert call.excinfo is not None
        with own_imports():
            ruin = evidence.ruin or self._probe.check()
            error = evidence.error or errors.classify(call.excinfo.value, process.settings.patterns)
            if not (ruin or error or self.retrying) or evidence.rules.isolated:
                return  # The suite's own decision, with no GPU error behind it.
            evidence.ruin = ruin
            report = pytest.TestReport.from_item_and_call(evidence.item, call)
            # A conftest that stops the run on a GPU error must not make this test vanish from it.
            if not evidence.failed:
                evidence.reports.append(report)
                evidence.own_teardown_failed = True
                self._take_failure(evidence, report, call.excinfo.value)
                evidence.own_teardown_failed = False
            if ruin and not evidence.error:
                evidence.take_ruin(ruin, report, may_pass=False)
        if process.restarts and process.status.index != NO_TEST:
            self.leave(evidence)
        with own_imports():
            self._record_unfinished(evidence)

    def _record_unfinished(self, evidence: AttemptEvidence) -> None:
        """pytest's own reporters hear no more of this test, but the record must have it."""
        teardown = outcomes.make_report(evidence.item, "teardown")
        self._conclude_here(evidence, teardown)
        for report in (*evidence.reports, teardown):
            if report not in self._logged:
                self._recorder.pytest_runtest_logreport(report)

    # Handing a test over.

    def _hand_over(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        """Never returns, so that no reporter hears of a failure that a retry may overturn."""
        self._start_leaving(evidence)
        if report.when != "teardown":
            # A fixture may stop the run for want of a GPU, which the next process will have.
            with contextlib.suppress(pytest.exit.Exception):
                # Wider fixtures wait for `leave`: here, this test's xfail marker would excuse their failures.
                pytest_private.run_phase(evidence.item, "teardown", nextitem=self._nextitem)
        self.leave(evidence)

    def _start_leaving(self, evidence: AttemptEvidence) -> None:
        self._note_so_far(evidence)
        evidence.leaving = True
        status = self._process.status
        status.failing = evidence.failed
        status.retrying = self._process.role is Role.RETRY
        status.phase = Phase.LEAVING
        self._process.note_leaving()

    def leave(self, evidence: AttemptEvidence) -> NoReturn:
        """Finalise every fixture, since sessions hold servers and files, and end the process."""
        with own_imports():
            evidence.take_unreported(pytest_private.unreported_exceptions(evidence.item))
            self._start_leaving(evidence)
        if not self.retrying:
            self._process.random_numbers.hand_over()
        # One scope at a time, narrowest first, so that a failure in one does not keep the others from ending.
        for scope in (*reversed(evidence.item.listchain()[:-1]), None):
            self.fixtures.widest = None
            call = pytest_private.finalise_within(evidence.item, scope)
            if call.excinfo is not None:
                with own_imports():
                    self._take_wide_failure(evidence, call)
        with own_imports():
            self._process.note(self.result(evidence, whole=True), whole=True)
        self._has_left = True
        self._process.leave()

    def _take_wide_failure(self, evidence: AttemptEvidence, call: pytest.CallInfo[None]) -> None:
        """A wide fixture has failed in its teardown. No marker of this test excuses that."""
        assert call.excinfo is not None
        report = pytest.TestReport.from_item_and_call(evidence.item, call)
        note_failure(report, call.excinfo.value)
        if not evidence.take_failure(report, call.excinfo.value, excusable=False):
            # Only the ruined context failed it, so whatever it checks has not been checked.
            if self.fixtures.widest is not None:
                evidence.cut_short = self.fixtures.widest
        elif evidence.reports[-1].failed:
            evidence.reports[-1].sections.append(("Then a wider fixture failed", report.longreprtext))
        else:
            evidence.reports[-1] = report
        self._note_so_far(evidence)

    def result(self, evidence: AttemptEvidence, whole: bool = False) -> AttemptResult:
        """The attempt as far as it has come. `whole` says that it is over."""
        process = self._process
        cards: tuple[str, ...] = ()
        if evidence.ruin and evidence.ruin.uuid:
            cards = (evidence.ruin.uuid,)
        elif evidence.error:
            cards = self._probe.cards_in_use()

        memory = evidence.memory
        may_hide = ""
        # What a retry still holds at its end is its own need, and no earlier test's leak.
        if whole and self.retrying:
            self._stop_catch_watch()
            if not evidence.failed:
                memory = memory._replace(at_end=process.meter.read(True).cards or ())
            if not (evidence.failed or evidence.expects_error):
                may_hide = process.random_numbers.why_other_data(evidence.item)
            process.random_numbers.end_retry()

        reruns = [report for report in self._logged if str(report.outcome) == "rerun"]
        return AttemptResult(
            self._attempt(evidence, cards),
            reports=pack(evidence.reports, self.recorded),
            shown=self._shown_so_far() if self._shown is None else self._shown,
            fixture=evidence.fixture,
            cards=cards,
            reruns=pack(reruns, []),
            cut_short=evidence.cut_short,
            memory=memory,
            may_hide=may_hide,
        )

    def _attempt(self, evidence: AttemptEvidence, cards: tuple[str, ...]) -> Attempt:
        attempt = evidence.attempt(self._process.blocking.in_force())
        if len(cards) == 1:
            attempt = replace(attempt, gpu=cards[0])
        if attempt.error and attempt.error.category == "setup":
            return replace(attempt, obstacle=self._why_no_gpu)
        if self.retrying and not evidence.failed and (gone := self._process.why_gpu_is_gone()):
            # It fell back to the CPU, or skipped, which proves nothing about its kernels.
            return replace(
                attempt, outcome="failed", ending="never_ran", message="it had no GPU", obstacle=gone
            )
        return attempt

    @cached_property
    def _why_no_gpu(self) -> str:
        return why_no_gpu(os.environ)

    def _shown_so_far(self) -> tuple[tuple[str, str], ...]:
        return tuple(map(shown_as, self._logged))

    # Ending a test that is not handed over.

    def _conclude_here(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        """Give the verdict in this process, and put the test's entry on its last report."""
        ruins_on_purpose = evidence.rules.isolated and not evidence.failed
        if evidence.rules.listed or (evidence.error and not ruins_on_purpose):
            result = self.result(evidence)
            if evidence.error:
                attempt = self._process.examine(result.attempt, result.cards)
            else:
                attempt = result.attempt
            attempts = []
            if not _is_skipped_by_quarantine(evidence):
                attempts = [attempt]
            outcomes.attach_record(report, evidence.item, attempts, self._judge_alone(evidence, attempt))
        self.stop_if_ruined(evidence)

    def _judge_alone(self, evidence: AttemptEvidence, attempt: Attempt) -> Judgement:
        """The verdict on a test that gets no retry."""
        if not evidence.unexcused:
            return Judgement(None)
        if evidence.known_broken:
            confirmed = evidence.known_broken.nodeid not in self._process.known_failures.unconfirmed
            return Judgement("broken", cause=evidence.known_broken.cause, confirmed=confirmed)
        policy = evidence.rules.policy
        cause = refusal(attempt, policy, self._process.known_failures)
        return judge([attempt], policy, cause or f"Nothing is retried: {self._process.why_no_restart}.")

    def stop_if_ruined(self, evidence: AttemptEvidence) -> bool:
        """For a process that cannot be replaced. With no probe to ask, an error that is sticky decides."""
        sticky = evidence.ruined and evidence.error is not None and evidence.error.sticky
        if not (evidence.ruin or evidence.lost_its_context or (sticky and not self._probe.cards_in_use())):
            return False
        if self._nextitem is not None:
            reason = (
                f"{evidence.item.nodeid} ruined the CUDA context, so no further test can run in this process"
            )
            self._process.notices.append(Notice(f"{reason}, and {self._process.why_no_restart}.", "error"))
            halt(evidence.item.session, Stop(reason))
        return True


def how_it_ended(reports: Sequence[pytest.TestReport]) -> str:
    """What a replay must repeat: a letter for each phase, as in "ppp", and then where the test skipped.

    An xfail that stops elsewhere, or a skipped subtest, leaves other state.
    """
    letters = ""
    details = ""
    for report in reports:
        is_subtest = type(report) is not pytest.TestReport
        if not is_subtest:
            if report.when == "setup":  # Another plugin has run it again, and only the last run counts.
                letters = details = ""
            letters += report.outcome[0]
        if report.outcome == "skipped" and (is_subtest or hasattr(report, "wasxfail")):
            details += " s"
            if crash := getattr(report.longrepr, "reprcrash", None):
                # The message's first word is the kind of exception. The rest may hold values that vary.
                details += f"{crash.lineno} {crash.message.partition(':')[0].partition(' ')[0]}"
    return letters + details


def _has_skip_marker(item: pytest.Item) -> bool:
    return any(mark.name in ("skip", "skipif") for mark in item.iter_markers())


def _is_skipped_by_quarantine(evidence: AttemptEvidence) -> bool:
    return HOLD in evidence.item.stash and not evidence.rules.hold


def _phase_after(reports: Sequence[pytest.TestReport]) -> Literal["setup", "call", "teardown"]:
    letters = how_it_ended(reports).partition(" ")[0]
    if not letters:
        return "setup"
    if letters == "p":
        return "call"
    return "teardown"


def _throw(exception: BaseException) -> None:
    __tracebackhide__ = True
    raise exception


class _AfterRuin:
    """Fails a test that caught its error, if its own fixtures cannot clean up after it: that is no polluter.

    It is a plugin of its own, so that healthy tests do not pay for its hook.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def pytest_runtest_teardown(self) -> None:
        evidence = self._watcher.evidence
        if evidence is None or not (evidence.ruin and evidence.error) or evidence.failed or evidence.skipped:
            return
        evidence.own_teardown_failed = True
        pytest_private.finalise_own_fixtures(evidence.item)
        evidence.own_teardown_failed = False
