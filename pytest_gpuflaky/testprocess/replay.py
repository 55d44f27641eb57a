"""Bring a new process up to date: run earlier tests again for their state, and log their first reports."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.core.ladder import is_within
from pytest_gpuflaky.core.model import AttemptResult, EarlierTest, Replay, ReplayEnded, never_ran
from pytest_gpuflaky.gpu.probe import Ruin
from pytest_gpuflaky.ipc.journal import Kind, entries, payload_at
from pytest_gpuflaky.ipc.messages import Role
from pytest_gpuflaky.plugin.evidence import AttemptEvidence, shown_as
from pytest_gpuflaky.plugin.observing import own_imports
from pytest_gpuflaky.plugin.outcomes import make_report
from pytest_gpuflaky.plugin.packing import pack, unpack
from pytest_gpuflaky.plugin.recorder import note_failure
from pytest_gpuflaky.plugin.reruns import REPORTING_HOOKS, LostItem
from pytest_gpuflaky.plugin.session import SessionPlugin
from pytest_gpuflaky.plugin.watcher import how_it_ended
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess


class SilentReplay:
    """Runs in a successor before its first test, and in a retry that looks for a culprit.

    It only says what happened. A test that fails has stopped half-way, and may have left a lock or an open
    process group behind, so the process then ends, and the supervisor decides about the next.
    """

    def __init__(self, process: SupervisedProcess, plugin: SessionPlugin, interrupted: str = "") -> None:
        """`interrupted` is the node id of the test in which the last process ended."""
        self._process = process
        self._plugin = plugin
        self._interrupted = interrupted
        self._evidence: AttemptEvidence | None = None
        self._reports: list[pytest.TestReport] = []
        self._ended_differently: list[tuple[int, AttemptResult]] = []
        self._count = 0
        self._clock = time.perf_counter  # Taken now, as the watcher's is: a test may replace it.
        self._began = 0.0

    def run(self, replay: Replay, fixture_owners: Sequence[int], following: int | None) -> ReplayEnded:
        """`following` runs next. Of `fixture_owners` that are not replayed, only the fixtures are set up."""
        process = self._process
        config = process.config
        replayed = {test.position for test in replay.tests}
        owners = [position for position in fixture_owners if position not in replayed]
        if not (replay.tests or owners):
            return ReplayEnded(0)
        self._began = self._clock()
        config.pluginmanager.register(self, "gpuflaky-silent-replay")
        hooks = (*REPORTING_HOOKS, "pytest_warning_recorded")
        with process.replaying(), pytest_private.heard_only_by(config, self, hooks):
            self._replay(replay, owners[0] if owners else following)
            for position, after in zip(owners, (*owners[1:], following), strict=False):
                self._set_up_only(position, after)
        config.pluginmanager.unregister(self)
        return ReplayEnded(self._count, self._clock() - self._began, self._ended_differently)

    def _item(self, position: int | None) -> pytest.Item | None:
        if position is None:
            return None
        return self._process.schedule.items[position]

    def _replay(self, replay: Replay, following: int | None) -> None:
        status = self._process.status
        afters = [*(test.position for test in replay.tests[1:]), following]
        for test, after in zip(replay.tests, afters, strict=False):
            item = self._begin(test.position)
            self._run(item, test, self._item(after), replay.as_repeats, is_last=after == following)
            self._count += 1
            self._process.note_replayed()
            # Out of time. The test's teardown has kept fixtures for a next test that will not run.
            if after != following and (self._clock() - self._began > replay.seconds or status.stop):
                call = pytest_private.finalise_within(item, self._item(following))
                self._check_teardown(item, call.excinfo.exconly() if call.excinfo else "")
                return

    def _begin(self, position: int) -> pytest.Item:
        self._process.begin_replayed(position, self._clock() - self._began)
        self._reports = []
        self._plugin.fixtures.widest = None
        return self._process.schedule.items[position]

    def _run(
        self,
        item: pytest.Item,
        test: EarlierTest,
        nextitem: pytest.Item | None,
        as_repeat: bool,
        is_last: bool,
    ) -> None:
        """Replay one test. The process ends here if the test fails, or leaves it unfit for another."""
        process = self._process
        if isinstance(item, LostItem):
            self._ended_differently.append((test.position, never_ran("it was not collected again")))
            return
        rules = self._plugin.rule_book.rules_for(item)
        process.note_policy(rules.policy)
        self._evidence = AttemptEvidence(item, rules, process)
        process.changed_settings.begin_test()
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except pytest.exit.Exception as stop:
            self._take_exit(self._evidence, stop)
        process.changed_settings.end_test(item.nodeid)
        evidence, self._evidence = self._evidence, None
        self._probe(evidence)

        failures = [report for report in self._reports if report.failed]
        if evidence.needs_new_process or (evidence.error and failures):
            self._leave(evidence)
        # Only a plain pass needs no result of its own.
        if as_repeat and (evidence.failed or evidence.skipped):
            self._leave(evidence)
        only_teardown_failed = [report.when for report in failures] == ["teardown"]
        if is_last and only_teardown_failed and self._check_teardown(item, failures[0].longreprtext):
            return
        if failures:
            self._leave(evidence)
        # The test may add tests to the session, as it did the first time.
        process.schedule.absorb(repeated=True)
        process.note_ran(item.nodeid, None)
        if test.outcomes and test.outcomes != how_it_ended(self._reports):
            self._ended_differently.append((test.position, self._result(evidence)))

    def _take_exit(self, evidence: AttemptEvidence, stop: BaseException) -> NoReturn:
        """The test did not end the run the first time, so it must not now."""
        self._evidence = None
        report = make_report(evidence.item, "call", f"It called pytest.exit(): {stop}")
        self._reports.append(report)
        self._probe(evidence)
        with own_imports():
            evidence.take_failure(report, stop)
        self._leave(evidence)

    def _probe(self, evidence: AttemptEvidence) -> None:
        """A replayed test can ruin the context too, and the next test must not be blamed for that."""
        item = evidence.item
        ruin = self._process.probe.check(after_teardown=True)
        reason = None
        if not ruin:
            reason = item.ihook.pytest_gpuflaky_probe(item=item)
        if (ruin or reason) and self._reports:
            with own_imports():
                evidence.take_ruin(ruin or Ruin(0, None), self._reports[-1], False, str(reason or ""))

    def _result(self, evidence: AttemptEvidence) -> AttemptResult:
        process = self._process
        with own_imports():
            attempt = evidence.attempt(process.blocking.in_force())
            if attempt.error:
                cards = process.probe.cards_in_use()
            else:
                cards = ()
            return AttemptResult(attempt, pack(self._reports, []), cards=cards)

    def _leave(self, evidence: AttemptEvidence) -> NoReturn:
        self._process.leave_replay(self._result(evidence), self._clock() - self._began)

    def _set_up_only(self, position: int, after: int | None) -> None:
        """Set a test's wide fixtures up without running it, so that the retry finalises them again."""
        item = self._begin(position)
        pytest_private.run_phase(item, "setup")
        report = pytest_private.run_phase(item, "teardown", nextitem=self._item(after))
        self._check_teardown(item, report.longreprtext if report.failed else "")

    def _check_teardown(self, item: pytest.Item, failure: str) -> bool:
        """Fail the run for a fixture that the restart had cut short, and that only now could fail."""
        scope = self._plugin.fixtures.widest
        if not failure or scope is None or self._process.role is Role.RETRY:
            return False
        if not is_within(self._interrupted, scope):
            return False
        self._process.fail_run(f"A fixture failed in its teardown, after {item.nodeid}:\n{failure}")
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        evidence = self._evidence
        if evidence is None or evidence.item is not item:
            return report
        if call.when == "setup" and evidence.reports and evidence.error is None:
            # Another plugin is running it again, as it may have the first time.
            self._evidence = evidence = AttemptEvidence(item, evidence.rules, self._process)
            self._reports = []
        evidence.reports.append(report)
        exception = call.excinfo.value if call.excinfo else None
        if report.failed:
            with own_imports():
                note_failure(report, exception)
                evidence.take_failure(report, exception)
        elif report.skipped:
            with own_imports():
                evidence.take_skip(exception, subtest=False)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) != "rerun":
            self._reports.append(report)


# Let the reporters of the last process hear the tests that earlier processes ran.


def count_failures(session: pytest.Session, journal: Path, offsets: Sequence[int]) -> None:
    """Only this much is repeated at every restart. Replaying all each time would be quadratic."""
    with journal.open("rb") as file:
        for offset in offsets:
            for report in unpack(payload_at(file, offset))[0]:
                if report.failed:
                    pytest_private.count_early(session, report)


class ReportReplay:
    """Logs the journal's reports at the end of the last process, as if its tests had run here first.

    Make it before the process runs its own tests. `ordered` gives the reporters' lists that grow with each
    report, which are put back in the order of the run.
    """

    def __init__(self, journal: Path, size: int, ordered: Callable[[], list[list[Any]]]) -> None:
        self._journal = journal
        self._size = size
        self._ordered = ordered
        self._from_collection = self._lengths()

    def run(self, session: pytest.Session, new_reports: Mapping[int, list[pytest.TestReport]]) -> None:
        """`new_reports` take the place of the journal's, for the tests at those positions."""
        lengths = self._lengths()
        # `count_failures` has told the plugins that count them.
        log_failure = session.config.pluginmanager.subset_hook_caller(
            "pytest_runtest_logreport", pytest_private.early_counters(session)
        )
        _replay(session, self._journal, self._size, log_failure, new_reports=new_reports)
        pytest_private.drop_empty_categories(session.config)
        for results in self._ordered():  # The replayed tests ran before this process's own.
            early = self._from_collection.get(id(results), 0)
            live = lengths.get(id(results), 0)
            results[early:] = results[live:] + results[early:live]

    def _lengths(self) -> dict[int, int]:
        return {id(results): len(results) for results in self._ordered()}


def replay_all(session: pytest.Session, journal: Path, start: int, heard: Sequence[tuple[str, str]]) -> None:
    """The tests from that offset on. `heard` is what the reporters know of the first, as `shown` has it."""
    log = session.config.hook.pytest_runtest_logreport
    count = _replay(session, journal, journal.stat().st_size, log, start, list(heard))
    session.testscollected = session.testscollected or count


def _replay(
    session: pytest.Session,
    journal: Path,
    size: int,
    log_failure: Callable[..., object],
    start: int = 0,
    heard: list[tuple[str, str]] | None = None,
    new_reports: Mapping[int, list[pytest.TestReport]] | None = None,
) -> int:
    hook = session.config.hook
    count = 0
    with journal.open("rb") as file:
        for entry in entries(file, start):
            if entry.end > size:
                break
            if entry.kind not in (Kind.DONE, Kind.FAILED):
                continue
            reports, recorded = unpack(payload_at(file, entry.offset))
            if new_reports and entry.test in new_reports:
                reports = new_reports[entry.test]
            if not reports:
                continue
            count += 1
            test = {"nodeid": reports[0].nodeid, "location": reports[0].location}
            if not heard:
                hook.pytest_runtest_logstart(**test)
            for report in reports:
                if heard and (key := shown_as(report)) in heard:
                    heard.remove(key)
                elif report.failed:
                    log_failure(report=report)
                else:
                    hook.pytest_runtest_logreport(report=report)
            heard = None
            hook.pytest_runtest_logfinish(**test)
            for warning in recorded:
                warning.announce(hook, "runtest", test["nodeid"])
    return count
