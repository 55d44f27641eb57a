"""Watch each test run natively, and step in only when a GPU error shows."""

import sys
import warnings
from collections.abc import Generator
from dataclasses import replace
from typing import NoReturn

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.gpu.probe import ContextProbe, Ruin
from pytest_gpuflaky.ipc.messages import AttemptResult, PendingTest, Role
from pytest_gpuflaky.ipc.status import Phase
from pytest_gpuflaky.ladder import Judgement, Stop, judge, refusal
from pytest_gpuflaky.plugin import outcomes
from pytest_gpuflaky.plugin.evidence import AttemptEvidence, is_subtest
from pytest_gpuflaky.plugin.markers import RuleBook
from pytest_gpuflaky.plugin.observing import ObservingProcess, halt
from pytest_gpuflaky.plugin.packing import PackedWarning, pack
from pytest_gpuflaky.plugin.quarantining import HOLD
from pytest_gpuflaky.plugin.recorder import Recorder, note_failure
from pytest_gpuflaky.plugin.wide_fixtures import WideFixtures
from pytest_gpuflaky.records.model import Notice

_NEXT_PHASE = {"setup": int(Phase.CALL), "call": int(Phase.TEARDOWN), "teardown": int(Phase.TEARDOWN)}
_AFTER_RUIN = "gpuflaky-after-ruin"


class Watcher:
    """Register it after every conftest, so that its wrappers are outermost and see the final reports."""

    def __init__(
        self, process: ObservingProcess, rule_book: RuleBook, probe: ContextProbe, recorder: Recorder
    ) -> None:
        self._process, self._rule_book, self._probe, self._recorder = process, rule_book, probe, recorder
        self.fixtures = WideFixtures(process)
        self.evidence: AttemptEvidence | None = None
        self.rules = self._usual = rule_book.usual
        self.pending: PendingTest | None = None
        self.withholding = False
        """Whether the current run's reports go unlogged, so that there is nothing to hand over early."""
        self.recorded: list[PackedWarning] = []
        self._logged: list[pytest.TestReport] = []
        self._shown: tuple[tuple[str, str], ...] | None = None
        self._nextitem: pytest.Item | None = None
        self._in_call = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        process = self._process
        self.rules = self._rule_book.rules_for(item)
        self.pending = process.begin(item, self.rules)
        self._logged, self.recorded, self._nextitem = [], [], nextitem
        if self.pending is None:
            self.begin_run(item)
        result = yield
        self.evidence = None
        if process.role is not Role.RETRY:
            process.commit(self._logged, self.recorded, item.session.testsfailed)
            if process.status.stop and (stop := process.stop()):
                halt(item.session, stop)
        return result

    def begin_run(self, item: pytest.Item) -> AttemptEvidence:
        self.evidence, self.fixtures.failed = AttemptEvidence(item, self.rules), None
        self._process.begin_run()
        return self.evidence

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._in_call = True  # A report made meanwhile is a subtest's.
        try:
            return (yield)
        finally:
            self._in_call = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        evidence, when = self.evidence, call.when
        if evidence is None or evidence.item is not item:
            return report
        if when == "setup":
            if evidence.reports:  # Another plugin is running it again.
                evidence = self.begin_run(item)
            self._process.set_up(report)
        if not self._in_call:
            evidence.reports.append(report)
        if unhealthy := report.outcome != "passed":
            self._take_outcome(evidence, report, call)
        if (
            (when != "setup" or unhealthy)
            and not (self._in_call or evidence.ruin or (evidence.error and evidence.lost_its_context))
            and (ruin := self._probe.check())
        ):
            self._take_ruin(evidence, report, ruin)
        if evidence.error or evidence.matches_raises or evidence.rules is not self._usual:
            self._react(evidence, report)
        if not (self._in_call or evidence.leaving):
            self._process.status.phase = _NEXT_PHASE[when]
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logstart(self) -> None:
        self._process.status.column = self._process.console.column

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._logged.append(report)
        self._recorder.pytest_runtest_logreport(report)
        if self._in_call and self.evidence is not None:
            self.evidence.reports.append(report)
        if (report.when == "call" or report.outcome != "passed") and self._process.role is not Role.RETRY:
            self._process.status.column = self._process.console.column

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self.recorded.append(PackedWarning.of(warning_message))

    def _take_outcome(
        self, evidence: AttemptEvidence, report: pytest.TestReport, call: pytest.CallInfo[None]
    ) -> None:
        process = self._process
        exception = call.excinfo.value if call.excinfo else None
        if report.outcome == "failed":
            note_failure(report, exception)
            evidence.take_failure(report, exception, process.settings.patterns)
            evidence.fixture = evidence.fixture or self.fixtures.failed
            # Now, since the probe or the teardown may not return.
            self._note_so_far(evidence)
        else:
            evidence.take_skip(exception, process.settings.patterns, subtest=self._in_call)
        if HOLD not in evidence.item.stash or evidence.rules.hold:
            process.status.stop |= process.stop() is not None

    def _take_ruin(self, evidence: AttemptEvidence, report: pytest.TestReport, ruin: Ruin) -> None:
        process = self._process
        evidence.take_ruin(ruin, report, may_pass=process.role is Role.RETRY and process.blocking.in_force())
        self._note_so_far(evidence)
        if process.restarts and not process.config.pluginmanager.has_plugin(_AFTER_RUIN):
            process.config.pluginmanager.register(_AfterRuin(self), _AFTER_RUIN)

    def _note_so_far(self, evidence: AttemptEvidence) -> None:
        if self._process.restarts:
            self._process.note(self.result(evidence), whole=False)

    def _react(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        if hasattr(evidence.item, "execution_count") and (evidence.error or evidence.matches_raises):
            # pytest-rerunfailures would run it again in this process, or keep its fixtures for that.
            evidence.item.execution_count = sys.maxsize
        if evidence.leaving or self.withholding:
            return
        if self._must_leave(evidence, report):
            self._shown = self._shown or self._shown_so_far()
            self._process.console.mute()
            if not self._in_call:
                self._hand_over(evidence, report)
        elif report.when == "teardown":
            self._conclude_here(evidence, report)

    def _must_leave(self, evidence: AttemptEvidence, report: pytest.TestReport) -> bool:
        process = self._process
        if not process.restarts or process.status.index < 0:
            return False
        if evidence.ruined or self._shown is not None:
            return True
        if evidence.rules.isolated:
            return report.when == "teardown" and any(each.when == "call" for each in evidence.reports)
        if not evidence.failed or evidence.known_broken:
            return False
        return refusal(evidence.attempt(False), evidence.rules.policy, process.experience) is None

    def _hand_over(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        """Never returns, so that no plugin hears of a failure that a retry may overturn."""
        self._note_so_far(evidence)
        self._start_leaving(evidence)
        if report.when != "teardown":
            # Wider fixtures wait for `leave`: here, this test's xfail marker would excuse their failures.
            pytest_private.run_phase(evidence.item, "teardown", nextitem=self._nextitem)
        self.leave(evidence)

    def _start_leaving(self, evidence: AttemptEvidence) -> None:
        evidence.leaving, self._process.status.phase = True, Phase.LEAVING

    def leave(self, evidence: AttemptEvidence) -> NoReturn:
        """Finalise every fixture, since sessions hold servers and files, and end the process."""
        evidence.take_unreported(
            pytest_private.unreported_exceptions(evidence.item), self._process.settings.patterns
        )
        self._note_so_far(evidence)
        self._start_leaving(evidence)
        call = pytest_private.finalise_everything(evidence.item)
        if call.excinfo is not None:
            report = pytest.TestReport.from_item_and_call(evidence.item, call)
            evidence.take_failure(
                report, call.excinfo.value, self._process.settings.patterns, excusable=False
            )
            if not report.passed and not evidence.reports[-1].failed:
                evidence.reports[-1] = report
            elif not report.passed:
                evidence.reports[-1].sections.append(("Then a wider fixture failed", report.longreprtext))
        self._process.note(self.result(evidence), whole=True)
        self._process.leave()

    def result(self, evidence: AttemptEvidence) -> AttemptResult:
        cards: tuple[str, ...] = (evidence.ruin.uuid,) if evidence.ruin and evidence.ruin.uuid else ()
        cards = cards or (self._probe.cards_in_use() if evidence.error else ())
        attempt = evidence.attempt(self._process.blocking.in_force())
        if len(cards) == 1:
            attempt = replace(attempt, gpu=cards[0])
        shown = self._shown_so_far() if self._shown is None else self._shown
        reruns = pack([report for report in self._logged if str(report.outcome) == "rerun"], [])
        return AttemptResult(
            attempt, pack(evidence.reports, self.recorded), shown, evidence.fixture, cards, reruns
        )

    def _shown_so_far(self) -> tuple[tuple[str, str], ...]:
        return tuple(
            ("subtest" if is_subtest(each) else str(each.when), each.outcome) for each in self._logged
        )

    def _conclude_here(self, evidence: AttemptEvidence, report: pytest.TestReport) -> None:
        process, policy = self._process, evidence.rules.policy
        if evidence.rules.listed or (evidence.error and (evidence.failed or not evidence.rules.isolated)):
            result = self.result(evidence)
            attempt = process.examine(result.attempt, result.cards) if evidence.error else result.attempt
            if not evidence.unexcused:
                judgement = Judgement(None)
            elif evidence.known_broken:
                judgement = Judgement("broken", cause=evidence.known_broken.cause)
            else:
                cause = refusal(attempt, policy, process.experience)
                judgement = judge(
                    [attempt], policy, cause or f"Nothing is retried: {process.why_no_restart}."
                )
            skipped_by_quarantine = HOLD in evidence.item.stash and not evidence.rules.hold
            outcomes.attach_record(
                report, evidence.item, [] if skipped_by_quarantine else [attempt], judgement
            )
        self.stop_if_ruined(evidence)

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


class _AfterRuin:
    """A plugin of its own, so that healthy tests do not pay for its hook."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def pytest_runtest_teardown(self) -> None:
        evidence = self._watcher.evidence
        if (
            evidence is not None
            and evidence.ruin
            and evidence.error
            and not (evidence.failed or evidence.skipped)
        ):
            # A test is no mere polluter if its own fixtures cannot clean up after it.
            evidence.own_teardown_failed = True
            pytest_private.finalise_own_fixtures(evidence.item)
            evidence.own_teardown_failed = False
