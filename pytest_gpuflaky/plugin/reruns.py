"""The cases in which a test does not simply run once: a retry, repeats, and a result from another process."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.core.model import AttemptResult, PendingTest, SelectedTest, never_ran
from pytest_gpuflaky.ipc.messages import Role
from pytest_gpuflaky.ipc.workspace import Phase
from pytest_gpuflaky.plugin import outcomes
from pytest_gpuflaky.plugin.evidence import AttemptEvidence, shown_as
from pytest_gpuflaky.plugin.observing import ObservingProcess, own_imports
from pytest_gpuflaky.plugin.packing import unpack
from pytest_gpuflaky.plugin.recorder import note_rerun
from pytest_gpuflaky.plugin.watcher import Watcher

REPORTING_HOOKS = (
    "pytest_exception_interact",
    "pytest_runtest_logfinish",
    "pytest_runtest_logreport",
    "pytest_runtest_logstart",
)


class LostItem(pytest.Item):
    """Stands for a test that this process did not collect, so that it is still reported."""

    @classmethod
    def of(cls, session: pytest.Session, selected: SelectedTest) -> "LostItem":
        nodeid = selected.nodeid
        path = Path(selected.path)
        return cls.from_parent(session, name=nodeid.rpartition("::")[2], nodeid=nodeid, path=path)

    def runtest(self) -> None:
        pytest.fail("This test was not collected again after a restart.", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.nodeid.partition("::")[2].replace("::", ".")


class RerunPlugin:
    """Takes `pytest_runtest_protocol` over for a test that does not simply run once.

    - In a retry's process, it runs the test and reports nothing.
    - In a successor, it retries the last process's test in place if asked to, and reports its final outcome.
    - With `--gpuflaky-repeat`, it runs each quarantined test several times, and reports the worst.

    A healthy run with no repeats never registers it.
    """

    def __init__(self, process: ObservingProcess, watcher: Watcher) -> None:
        self._process = process
        self._watcher = watcher
        self.fixture_owners: list[pytest.Item] = []
        """For a retry: the tests that had set up the wide fixtures which the failed attempt finalised."""
        self.retried: AttemptEvidence | None = None
        self.lost_because = ""
        """Why the remaining tests cannot be collected any more, if they cannot."""
        self.why_not_in_place = ""
        """Why the test from the last process cannot be retried in this one, if it cannot."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        process = self._process
        watcher = self._watcher
        pending = watcher.pending
        if process.role is Role.RETRY:
            self._retry(item)
            return True
        settings = process.settings
        repeated = watcher.rules.hold is not None and settings.repeat > 1 and settings.quarantined != "skip"
        if pending is None and not repeated and not isinstance(item, LostItem):
            return None  # pytest runs it as usual.
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if pending is None and isinstance(item, LostItem):
            self._report_lost(item)
        else:
            if pending is not None:
                in_place = None
                if pending.in_place:
                    in_place = self._retry_in_place(item, nextitem, pending)
                # The supervisor has every attempt, so the verdict is made there.
                pending = process.judge(in_place)
            pending = pending or PendingTest(process.status.index, results=process.earlier_repeats())
            from_elsewhere = len(pending.results)
            if repeated:
                self._repeat(item, nextitem, pending)
            self._report(item, pending, from_elsewhere)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _retry(self, item: pytest.Item) -> None:
        """Run the test once, in a retry's process. `SessionPlugin.retry` then writes the result."""
        watcher = self._watcher
        watcher.evidence = None
        watcher.withholding = True
        watcher.retrying = True
        # The owners' wide fixtures are set up without their calls, so that this test finalises them again.
        for owner, following in zip(self.fixture_owners, [*self.fixture_owners[1:], item], strict=False):
            pytest_private.run_phase(owner, "setup")
            self._keep_failure(item, pytest_private.run_phase(owner, "teardown", nextitem=following))
        self.retried = watcher.begin_run(item)
        pytest_private.run_unlogged(item, None)

    def _retry_in_place(
        self, item: pytest.Item, nextitem: pytest.Item | None, pending: PendingTest
    ) -> AttemptResult:
        """Retry the test at its own place in the run, unseen by reporters. If it fails, the process ends."""
        process = self._process
        watcher = self._watcher
        if self.why_not_in_place:
            return never_ran(self.why_not_in_place)
        watcher.withholding = True
        watcher.retrying = True
        watcher.printed_error = pending.printed_error
        process.status.retrying = True
        # Reporters hear of the test once, after the verdict.
        with process.console.muted(), pytest_private.heard_only_by(item.config, watcher, REPORTING_HOOKS):
            evidence = watcher.begin_run(item)
            pytest_private.run_unlogged(item, nextitem)
            if evidence.failed or evidence.needs_new_process or evidence.rules.isolated:
                watcher.leave(evidence)
        with own_imports():
            result = watcher.result(evidence, whole=True)
        watcher.evidence = None
        watcher.printed_error = None
        watcher.withholding = False
        watcher.retrying = False
        process.status.phase = Phase.REPORTING
        process.status.retrying = False
        return result

    def _keep_failure(self, item: pytest.Item, teardown: pytest.TestReport) -> None:
        """A fixture owner's wide fixture can end before the test begins, and its failure is the retry's."""
        if teardown.failed:
            evidence = self._watcher.begin_run(item)
            report = outcomes.make_report(item, "teardown", teardown.longreprtext)
            evidence.reports += [
                outcomes.make_report(item, "setup"),
                outcomes.make_report(item, "call"),
                report,
            ]
            evidence.take_failure(report, RuntimeError(teardown.longreprtext))
            self._watcher.leave(evidence)

    def _repeat(self, item: pytest.Item, nextitem: pytest.Item | None, pending: PendingTest) -> None:
        """Run a quarantined test until `pending` has as many results as were asked for."""
        process = self._process
        watcher = self._watcher
        watcher.withholding = True
        properties = list(item.user_properties)
        is_first_here = True
        while len(pending.results) < process.settings.repeat and not process.status.stop:
            item.user_properties[:] = properties  # Or each repeat would add its `record_property` again.
            evidence = watcher.begin_run(item)
            pytest_private.run_unlogged(item, nextitem)
            if process.restarts and (evidence.needs_new_process or evidence.rules.isolated):
                watcher.leave(evidence)
            result = watcher.result(evidence)
            if evidence.error:
                result = result._replace(attempt=process.examine(result.attempt, result.cards))
            result = result._replace(attempt=replace(result.attempt, new_process=is_first_here))
            is_first_here = False
            # The next repeat may crash, and must not take this result with it.
            process.note(result, whole=True)
            pending.results.append(result)
            if evidence.skipped or watcher.stop_if_ruined(evidence):
                break
        watcher.evidence = None
        watcher.withholding = False

    def _report(self, item: pytest.Item, pending: PendingTest, from_elsewhere: int) -> None:
        """Log the one set of reports that stands for all of a test's attempts."""
        with own_imports():
            reports, recorded = outcomes.final_reports(
                item, pending, self._watcher.rules, self._process.nodeid_at, from_elsewhere
            )
        first = pending.results[0]
        if pending.judgement.passed and first.attempt.matches_raises and first.attempt.error is None:
            # The history knows a flake by its signature, which only the failure's report has.
            note_rerun(reports[0], unpack(first.reports)[0])
        self._log(item, reports, Counter(first.shown if from_elsewhere else ()))
        for warning in recorded:
            warning.announce(item.ihook, "runtest", item.nodeid)

    def _report_lost(self, item: LostItem) -> None:
        """Fail a selected test that this process could not find, so that the run never loses one silently."""
        self._watcher.evidence = None
        self._process.status.phase = Phase.REPORTING
        why = self.lost_because or (
            "It was not collected again after a restart, or could not be told from its other cases. Give it "
            "an id and parameters that are the same in every process: take them from a list, not from a set."
        )
        failure = outcomes.make_report(item, "setup", f"This test never ran. {why}")
        self._log(item, [failure, outcomes.make_report(item, "teardown")], Counter())

    def _log(
        self, item: pytest.Item, reports: list[pytest.TestReport], shown: Counter[tuple[str, str]]
    ) -> None:
        """Give these reports to every reporter. The terminal is muted for those that it has `shown`."""
        for report in reports:
            if report.nodeid != item.nodeid:  # An id that differs from process to process.
                pytest_private.rename(report, item)
            key = shown_as(report)
            shown[key] -= 1
            if shown[key] >= 0:
                with self._process.console.muted():
                    item.ihook.pytest_runtest_logreport(report=report)
            else:
                item.ihook.pytest_runtest_logreport(report=report)
