"""Watch each test run natively, and step in only when a GPU error shows."""

import sys
import warnings
from collections.abc import Generator
from dataclasses import replace
from typing import NoReturn

import pytest

from pytest_gpuflaky.gpu.probe import ContextProbe, Ruin
from pytest_gpuflaky.plugin import internals, outcomes
from pytest_gpuflaky.plugin.packing import PackedWarning, pack
from pytest_gpuflaky.plugin.quarantining import HOLD
from pytest_gpuflaky.plugin.recorder import Recorder
from pytest_gpuflaky.plugin.rules import RuleBook
from pytest_gpuflaky.plugin.trial import Trial, is_subtest
from pytest_gpuflaky.plugin.warden import Warden, halt
from pytest_gpuflaky.plugin.wide_fixtures import WideFixtures
from pytest_gpuflaky.process.messages import Case, Finding, Stop
from pytest_gpuflaky.process.slot import Phase
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.retry.ladder import Judgement, judge
from pytest_gpuflaky.retry.policy import refusal

_NEXT_PHASE = {"setup": int(Phase.CALL), "call": int(Phase.TEARDOWN), "teardown": int(Phase.TEARDOWN)}
_AFTER_RUIN = "gpuflaky-after-ruin"


class Watcher:
    """Register it after every conftest, so that its wrappers are outermost and see the final reports."""

    def __init__(self, warden: Warden, rule_book: RuleBook, probe: ContextProbe, recorder: Recorder) -> None:
        self._warden, self._rule_book, self._probe, self._recorder = warden, rule_book, probe, recorder
        self.fixtures = WideFixtures(warden)
        self.trial: Trial | None = None
        self.rules = self._usual = rule_book.usual
        self.case: Case | None = None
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
        warden = self._warden
        self.rules = self._rule_book.rules_for(item)
        self.case = warden.begin(item, self.rules)
        self._logged, self.recorded, self._nextitem = [], [], nextitem
        if self.case is None:
            self.begin_run(item)
        result = yield
        self.trial = None
        if not warden.retrying:
            warden.commit(self._logged, self.recorded, item.session.testsfailed)
            if warden.slot.stop and (stop := warden.stop()):
                halt(item.session, stop)
        return result

    def begin_run(self, item: pytest.Item) -> Trial:
        self.trial, self.fixtures.failed = Trial(item, self.rules), None
        self._warden.begin_run()
        return self.trial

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
        trial, when = self.trial, call.when
        if trial is None or trial.item is not item:
            return report
        if when == "setup":
            if trial.reports:  # Another plugin is running it again.
                trial = self.begin_run(item)
            self._warden.set_up(report)
        if not self._in_call:
            trial.reports.append(report)
        if unhealthy := report.outcome != "passed":
            self._take_outcome(trial, report, call)
        if (
            (when != "setup" or unhealthy)
            and not (self._in_call or trial.ruin or (trial.error and trial.lost_its_context))
            and (ruin := self._probe.check())
        ):
            self._take_ruin(trial, report, ruin)
        if trial.error or trial.matches_raises or trial.rules is not self._usual:
            self._react(trial, report)
        if not (self._in_call or trial.leaving):
            self._warden.slot.phase = _NEXT_PHASE[when]
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logstart(self) -> None:
        self._warden.slot.column = self._warden.console.column

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._logged.append(report)
        self._recorder.pytest_runtest_logreport(report)
        if self._in_call and self.trial is not None:
            self.trial.reports.append(report)
        if (report.when == "call" or report.outcome != "passed") and not self._warden.retrying:
            self._warden.slot.column = self._warden.console.column

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self.recorded.append(PackedWarning.of(warning_message))

    def _take_outcome(self, trial: Trial, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        warden = self._warden
        exception = call.excinfo.value if call.excinfo else None
        if report.outcome == "failed":
            trial.take_failure(report, exception, warden.settings.patterns)
            trial.fixture = trial.fixture or self.fixtures.failed
            # Now, since the probe or the teardown may not return.
            self._note_so_far(trial)
        else:
            trial.take_skip(exception, warden.settings.patterns, subtest=self._in_call)
        if HOLD not in trial.item.stash or trial.rules.hold:
            warden.slot.stop |= warden.stop() is not None

    def _take_ruin(self, trial: Trial, report: pytest.TestReport, ruin: Ruin) -> None:
        warden = self._warden
        trial.take_ruin(ruin, report, may_pass=warden.retrying and warden.blocking.in_force())
        self._note_so_far(trial)
        if not warden.config.pluginmanager.has_plugin(_AFTER_RUIN):
            warden.config.pluginmanager.register(_AfterRuin(self), _AFTER_RUIN)

    def _note_so_far(self, trial: Trial) -> None:
        if self._warden.restarts:
            self._warden.note(self.finding(trial), whole=False)

    def _react(self, trial: Trial, report: pytest.TestReport) -> None:
        if hasattr(trial.item, "execution_count") and (trial.error or trial.matches_raises):
            # pytest-rerunfailures would run it again in this process, or keep its fixtures for that.
            trial.item.execution_count = sys.maxsize
        if trial.leaving or self.withholding:
            return
        if self._must_leave(trial, report):
            self._shown = self._shown or self._shown_so_far()
            self._warden.console.mute()
            if not self._in_call:
                self._hand_over(trial, report)
        elif report.when == "teardown":
            self._conclude_here(trial, report)

    def _must_leave(self, trial: Trial, report: pytest.TestReport) -> bool:
        warden = self._warden
        if not warden.restarts or warden.slot.index < 0:
            return False
        if trial.ruined or self._shown is not None:
            return True
        if trial.rules.isolated:
            return report.when == "teardown" and any(each.when == "call" for each in trial.reports)
        if not trial.failed or trial.known_broken:
            return False
        return refusal(trial.attempt(False), trial.rules.policy, warden.experience) is None

    def _hand_over(self, trial: Trial, report: pytest.TestReport) -> None:
        """Never returns, so that no plugin hears of a failure that a retry may overturn."""
        self._note_so_far(trial)
        self._start_leaving(trial)
        if report.when != "teardown":
            # Wider fixtures wait for `leave`: here, this test's xfail marker would excuse their failures.
            internals.run_phase(trial.item, "teardown", nextitem=self._nextitem)
        self.leave(trial)

    def _start_leaving(self, trial: Trial) -> None:
        trial.leaving, self._warden.slot.phase = True, Phase.LEAVING

    def leave(self, trial: Trial) -> NoReturn:
        """Finalise every fixture, since sessions hold servers and files, and end the process."""
        trial.take_unreported(internals.unreported_exceptions(trial.item), self._warden.settings.patterns)
        self._note_so_far(trial)
        self._start_leaving(trial)
        call = internals.finalise_everything(trial.item)
        if call.excinfo is not None:
            report = pytest.TestReport.from_item_and_call(trial.item, call)
            trial.take_failure(report, call.excinfo.value, self._warden.settings.patterns, excusable=False)
            if not report.passed and not trial.reports[-1].failed:
                trial.reports[-1] = report
            elif not report.passed:
                trial.reports[-1].sections.append(("Then a wider fixture failed", report.longreprtext))
        self._warden.note(self.finding(trial), whole=True)
        self._warden.leave()

    def finding(self, trial: Trial) -> Finding:
        cards: tuple[str, ...] = (trial.ruin.uuid,) if trial.ruin and trial.ruin.uuid else ()
        cards = cards or (self._probe.cards_in_use() if trial.error else ())
        attempt = trial.attempt(self._warden.blocking.in_force())
        if len(cards) == 1:
            attempt = replace(attempt, gpu=cards[0])
        shown = self._shown_so_far() if self._shown is None else self._shown
        reruns = pack([report for report in self._logged if str(report.outcome) == "rerun"], [])
        return Finding(attempt, pack(trial.reports, self.recorded), shown, trial.fixture, cards, reruns)

    def _shown_so_far(self) -> tuple[tuple[str, str], ...]:
        return tuple(
            ("subtest" if is_subtest(each) else str(each.when), each.outcome) for each in self._logged
        )

    def _conclude_here(self, trial: Trial, report: pytest.TestReport) -> None:
        warden, policy = self._warden, trial.rules.policy
        if trial.rules.listed or (trial.error and (trial.failed or not trial.rules.isolated)):
            finding = self.finding(trial)
            attempt = warden.examine(finding.attempt, finding.cards) if trial.error else finding.attempt
            if not trial.unexcused:
                judgement = Judgement(None)
            elif trial.known_broken:
                judgement = Judgement("broken", cause=trial.known_broken.cause)
            else:
                cause = refusal(attempt, policy, warden.experience)
                judgement = judge([attempt], policy, cause or f"Nothing is retried: {warden.why_no_restart}.")
            skipped_by_quarantine = HOLD in trial.item.stash and not trial.rules.hold
            outcomes.attach_record(report, trial.item, [] if skipped_by_quarantine else [attempt], judgement)
        self.stop_if_ruined(trial)

    def stop_if_ruined(self, trial: Trial) -> bool:
        """For a process that cannot be replaced. With no probe to ask, an error that is sticky decides."""
        sticky = trial.ruined and trial.error is not None and trial.error.sticky
        if not (trial.ruin or trial.lost_its_context or (sticky and not self._probe.cards_in_use())):
            return False
        if self._nextitem is not None:
            reason = (
                f"{trial.item.nodeid} ruined the CUDA context, so no further test can run in this process"
            )
            self._warden.notices.append(Notice(f"{reason}, and {self._warden.why_no_restart}.", "error"))
            halt(trial.item.session, Stop(reason))
        return True


class _AfterRuin:
    """A plugin of its own, so that healthy tests do not pay for its hook."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def pytest_runtest_teardown(self) -> None:
        trial = self._watcher.trial
        if trial is not None and trial.ruin and trial.error and not (trial.failed or trial.skipped):
            # A test is no mere polluter if its own fixtures cannot clean up after it.
            trial.own_teardown_failed = True
            internals.finalise_own_fixtures(trial.item)
            trial.own_teardown_failed = False
