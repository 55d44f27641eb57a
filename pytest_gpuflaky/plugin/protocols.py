"""The cases in which a test does not simply run once: a retry, repeats, and a result from another process."""

from collections import Counter
from pathlib import Path

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.ipc.messages import AttemptResult, PendingTest, Role, SelectedTest
from pytest_gpuflaky.ipc.status import Phase
from pytest_gpuflaky.plugin import outcomes
from pytest_gpuflaky.plugin.evidence import AttemptEvidence, is_subtest
from pytest_gpuflaky.plugin.observing import ObservingProcess
from pytest_gpuflaky.plugin.packing import unpack
from pytest_gpuflaky.plugin.recorder import NEW_PROCESS
from pytest_gpuflaky.plugin.watcher import Watcher


class LostItem(pytest.Item):
    """Stands for a test that this process did not collect, so that it is still reported."""

    @classmethod
    def of(cls, session: pytest.Session, selected: SelectedTest) -> "LostItem":
        nodeid, path = selected.nodeid, Path(selected.path)
        return cls.from_parent(session, name=nodeid.rpartition("::")[2], nodeid=nodeid, path=path)

    def runtest(self) -> None:
        pytest.fail("This test was not collected again after a restart.", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.nodeid.partition("::")[2].replace("::", ".")


class Protocols:
    def __init__(self, process: ObservingProcess, watcher: Watcher) -> None:
        self._process, self._watcher = process, watcher
        self.companions: list[pytest.Item] = []
        self.retried: AttemptEvidence | None = None
        self.lost_because = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        watcher = self._watcher
        if self._process.role is Role.RETRY:
            self._retry(item)
            return True
        settings = self._process.settings
        repeated = watcher.rules.hold is not None and settings.repeat > 1 and settings.quarantined != "skip"
        if watcher.pending is None and not repeated and not isinstance(item, LostItem):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if watcher.pending is None and isinstance(item, LostItem):
            self._report_lost(item)
        else:
            pending = watcher.pending or PendingTest(self._process.status.index)
            from_elsewhere = len(pending.results)
            if repeated:
                self._repeat(item, nextitem, pending)
            self._report(item, pending, from_elsewhere)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _retry(self, item: pytest.Item) -> None:
        watcher = self._watcher
        watcher.evidence, watcher.withholding = None, True
        for companion, following in zip(self.companions, [*self.companions[1:], item], strict=False):
            pytest_private.run_phase(companion, "setup")
            self._keep_failure(item, pytest_private.run_phase(companion, "teardown", nextitem=following))
        self.retried = watcher.begin_run(item)
        pytest_private.run_unlogged(item, None)

    def _keep_failure(self, item: pytest.Item, teardown: pytest.TestReport) -> None:
        """A companion's wide fixture can end before the test begins, and its failure is the retry's."""
        if teardown.failed:
            evidence = self._watcher.begin_run(item)
            report = outcomes.make_report(item, "teardown", teardown.longreprtext)
            evidence.reports += [
                outcomes.make_report(item, "setup"),
                outcomes.make_report(item, "call"),
                report,
            ]
            evidence.take_failure(
                report, RuntimeError(teardown.longreprtext), self._process.settings.patterns
            )
            self._watcher.leave(evidence)

    def _repeat(self, item: pytest.Item, nextitem: pytest.Item | None, pending: PendingTest) -> None:
        process, watcher = self._process, self._watcher
        watcher.withholding = True
        properties = list(item.user_properties)
        while len(pending.results) < process.settings.repeat and not process.status.stop:
            item.user_properties[:] = properties
            evidence = watcher.begin_run(item)
            pytest_private.run_unlogged(item, nextitem)
            if process.restarts and (evidence.ruined or evidence.rules.isolated):
                watcher.leave(evidence)
            result = watcher.result(evidence)
            if evidence.error:
                result = result._replace(attempt=process.examine(result.attempt, result.cards))
            process.note(result, whole=True)
            pending.results.append(result)
            if evidence.skipped or watcher.stop_if_ruined(evidence):
                break
        watcher.evidence, watcher.withholding = None, False

    def _report(self, item: pytest.Item, pending: PendingTest, from_elsewhere: int) -> None:
        rules, results = self._watcher.rules, pending.results
        judgement = pending.judgement
        if rules.hold or (pending.policy and pending.policy.quarantined):
            judgement = outcomes.judge_quarantined(item, results, rules)
        reports, recorded = outcomes.reports_of(item, results[judgement.shown], rules)
        if judgement.shown >= from_elsewhere:  # Subtests log themselves as they run.
            reports = [report for report in reports if not is_subtest(report)]
        if hasattr((unpack(results[0].reports)[0] or [None])[0], NEW_PROCESS):
            setattr(reports[0], NEW_PROCESS, True)
        outcomes.explain(reports, judgement)
        attempts = [result.attempt for result in results]
        if rules.listed or _is_news(results[0], rules.isolated):
            outcomes.attach_record(reports[-1], item, attempts, judgement)
        self._log(
            item,
            unpack(results[0].reruns)[0] + reports,
            Counter(results[0].shown if from_elsewhere else ()),
        )
        for warning in recorded:
            warning.announce(item.ihook, "runtest", item.nodeid)

    def _report_lost(self, item: LostItem) -> None:
        self._watcher.evidence, self._process.status.phase = None, Phase.REPORTING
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
                pytest_private.rename(report, item)
            key = ("subtest" if is_subtest(report) else str(report.when), report.outcome)
            shown[key] -= 1
            if shown[key] >= 0:
                with self._process.console.muted():
                    item.ihook.pytest_runtest_logreport(report=report)
            else:
                item.ihook.pytest_runtest_logreport(report=report)


def _is_news(first: AttemptResult, isolated: bool) -> bool:
    attempt = first.attempt
    if isolated and attempt.outcome != "failed":
        return False
    return attempt.error is not None or attempt.matches_raises or attempt.ending != "finished"
