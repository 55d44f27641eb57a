"""The cases in which a test does not simply run once: a retry, repeats, and a result from another process."""

from collections import Counter

import pytest

from pytest_gpuflaky.plugin import internals, outcomes
from pytest_gpuflaky.plugin.packing import unpack
from pytest_gpuflaky.plugin.recorder import NEW_PROCESS
from pytest_gpuflaky.plugin.selection import LostItem
from pytest_gpuflaky.plugin.trial import Trial, is_subtest
from pytest_gpuflaky.plugin.warden import Warden
from pytest_gpuflaky.plugin.watcher import Watcher
from pytest_gpuflaky.process.messages import Case, Finding
from pytest_gpuflaky.process.slot import Phase


class Protocols:
    def __init__(self, warden: Warden, watcher: Watcher) -> None:
        self._warden, self._watcher = warden, watcher
        self.companions: list[pytest.Item] = []
        self.retried: Trial | None = None
        self.lost_because = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        watcher = self._watcher
        if self._warden.retrying:
            self._retry(item)
            return True
        repeated = watcher.rules.hold is not None and self._warden.settings.repeat > 1
        if watcher.case is None and not repeated and not isinstance(item, LostItem):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if watcher.case is None and isinstance(item, LostItem):
            self._report_lost(item)
        else:
            case = watcher.case or Case(self._warden.slot.index)
            from_elsewhere = len(case.findings)
            if repeated:
                self._repeat(item, nextitem, case)
            self._report(item, case, from_elsewhere)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _retry(self, item: pytest.Item) -> None:
        watcher = self._watcher
        watcher.trial, watcher.withholding = None, True
        for companion, following in zip(self.companions, [*self.companions[1:], item], strict=False):
            internals.run_phase(companion, "setup")
            self._keep_failure(item, internals.run_phase(companion, "teardown", nextitem=following))
        self.retried = watcher.begin_run(item)
        internals.run_unlogged(item, None)

    def _keep_failure(self, item: pytest.Item, teardown: pytest.TestReport) -> None:
        """A companion's wide fixture can end before the test begins, and its failure is the retry's."""
        if teardown.failed:
            trial = self._watcher.begin_run(item)
            report = outcomes.make_report(item, "teardown", teardown.longreprtext)
            trial.reports += [outcomes.make_report(item, "setup"), outcomes.make_report(item, "call"), report]
            trial.take_failure(report, RuntimeError(teardown.longreprtext), self._warden.settings.patterns)
            self._watcher.leave(trial)

    def _repeat(self, item: pytest.Item, nextitem: pytest.Item | None, case: Case) -> None:
        warden, watcher = self._warden, self._watcher
        watcher.withholding = True
        properties = list(item.user_properties)
        while len(case.findings) < warden.settings.repeat and not warden.slot.stop:
            item.user_properties[:] = properties
            trial = watcher.begin_run(item)
            internals.run_unlogged(item, nextitem)
            if warden.restarts and (trial.ruined or trial.rules.isolated):
                watcher.leave(trial)
            finding = watcher.finding(trial)
            if trial.error:
                finding = finding._replace(attempt=warden.examine(finding.attempt, finding.cards))
            warden.note(finding, whole=True)
            case.findings.append(finding)
            if trial.skipped or watcher.stop_if_ruined(trial):
                break
        watcher.trial, watcher.withholding = None, False

    def _report(self, item: pytest.Item, case: Case, from_elsewhere: int) -> None:
        rules, findings = self._watcher.rules, case.findings
        judgement = case.judgement
        if rules.hold or (case.policy and case.policy.quarantined):
            judgement = outcomes.judge_quarantined(item, findings, rules)
        reports, recorded = outcomes.reports_of(item, findings[judgement.shown], rules)
        if judgement.shown >= from_elsewhere:  # Subtests log themselves as they run.
            reports = [report for report in reports if not is_subtest(report)]
        if hasattr((unpack(findings[0].reports)[0] or [None])[0], NEW_PROCESS):
            setattr(reports[0], NEW_PROCESS, True)
        outcomes.explain(reports, judgement)
        attempts = [finding.attempt for finding in findings]
        if rules.listed or _is_news(findings[0], rules.isolated):
            outcomes.attach_record(reports[-1], item, attempts, judgement)
        self._log(
            item,
            unpack(findings[0].reruns)[0] + reports,
            Counter(findings[0].shown if from_elsewhere else ()),
        )
        for warning in recorded:
            warning.announce(item.ihook, "runtest", item.nodeid)

    def _report_lost(self, item: LostItem) -> None:
        self._watcher.trial, self._warden.slot.phase = None, Phase.REPORTING
        why = self.lost_because or (
            "It was not collected again after a restart. Give it an id and parameters "
            "that are the same in every process."
        )
        failure = outcomes.make_report(item, "setup", f"This test never ran. {why}")
        self._log(item, [failure, outcomes.make_report(item, "teardown")], Counter())

    def _log(
        self, item: pytest.Item, reports: list[pytest.TestReport], shown: Counter[tuple[str, str]]
    ) -> None:
        for report in reports:
            if report.nodeid != item.nodeid:  # An id that differs from process to process.
                internals.rename(report, item)
            key = ("subtest" if is_subtest(report) else str(report.when), report.outcome)
            shown[key] -= 1
            if shown[key] >= 0:
                with self._warden.console.muted():
                    item.ihook.pytest_runtest_logreport(report=report)
            else:
                item.ihook.pytest_runtest_logreport(report=report)


def _is_news(first: Finding, isolated: bool) -> bool:
    attempt = first.attempt
    if isolated and attempt.outcome != "failed":
        return False
    return attempt.error is not None or attempt.matches_raises or attempt.ending != "finished"
