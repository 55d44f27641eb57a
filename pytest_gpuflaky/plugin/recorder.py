"""Gather every test's final outcome, wherever it ran, into the run record.

A failure is described where it happens, while its frames are alive. The description rides on its report as
plain data, through xdist and the journal, to the `Recorder` of the process that ends the run.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from typing import Any

import pytest

from pytest_gpuflaky import errors
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.plugin.evidence import is_subtest
from pytest_gpuflaky.plugin.inherited import CHANGED
from pytest_gpuflaky.plugin.observing import own_imports
from pytest_gpuflaky.plugin.outcomes import NEW_PROCESS, attached_record
from pytest_gpuflaky.records.model import (
    FORMAT_VERSION,
    OUTCOME_LETTERS,
    ChangedSetting,
    Failure,
    FailureKind,
    Outcome,
    ProcessOrder,
    RunRecord,
    TestRecord,
    project_path,
)
from pytest_gpuflaky.settings import Settings

_FAILURE = "gpuflaky_failure"
_EARLIER_FAILURE = "gpuflaky_earlier_failure"
_RERUN_OUTCOMES = ("rerun", "retried")  # Of pytest-rerunfailures and pytest-retry.
_SUBTESTS_FAILED = "contains N failed subtest"
_MESSAGE_CHARACTERS = 500
_TRACEBACK_CHARACTERS = 6000
_IN_FULL = 100
_IN_FULL_ALIKE = 10
_PHASES = ("setup", "call", "teardown")

Report = pytest.TestReport | pytest.CollectReport


def note_failure(report: pytest.TestReport, exception: BaseException | None) -> None:
    """Call this where a test failed, while its frames and its variables are as they were."""
    # An exception's own methods may raise. The report's text then stands in for it.
    with suppress(Exception):
        setattr(report, _FAILURE, asdict(_describe(report, exception)))


def note_rerun(report: pytest.TestReport, earlier: list[pytest.TestReport]) -> None:
    """`report` opens another plugin's rerun. Some plugins never log the failure that led to it."""
    if failed := next((old for old in earlier if hasattr(old, _FAILURE)), None):
        note_earlier_failure(report, failure_in(failed))


def note_earlier_failure(report: pytest.TestReport, failure: Failure) -> None:
    """If the attempt that `report` opens passes, the record lists `failure` as rescued."""
    setattr(report, _EARLIER_FAILURE, asdict(replace(failure, changed=())))


def failure_in(report: Report) -> Failure:
    noted = getattr(report, _FAILURE, None)
    with own_imports():
        if noted:
            failure = Failure(**noted)
        else:
            failure = _describe(report, None)
    changed = tuple(ChangedSetting(*fields) for fields in getattr(report, CHANGED, ()))
    return replace(failure, changed=changed)


def _describe(report: Report, exception: BaseException | None) -> Failure:
    from pytest_gpuflaky.records.signatures import exception_signature, text_signature, traceback_text
    from pytest_gpuflaky.support.redaction import Redactor, passing_secrets
    from pytest_gpuflaky.support.text import shorten
    from pytest_gpuflaky.values.mismatch import is_mismatch, measure_miss

    mask = Redactor(os.environ, passing_secrets(exception)).text
    crash = getattr(report.longrepr, "reprcrash", None)
    message = mask(str(crash.message if crash else report.longreprtext)).strip()
    failure = Failure(report.nodeid, text_signature(message), message=shorten(message, _MESSAGE_CHARACTERS))
    if exception is None:
        # xdist makes a report of no phase for a worker that died.
        kind: FailureKind = "crash"
        if report.when in (*_PHASES, "collect"):
            kind = "other"
        return replace(failure, kind=kind, traceback=shorten(message, _TRACEBACK_CHARACTERS))
    return replace(
        failure,
        signature=exception_signature(exception, report.location[0], mask),  # type: ignore[index]
        kind="mismatch" if is_mismatch(exception) else "other",
        miss=measure_miss(exception),
        traceback=shorten(mask(traceback_text(exception)), _TRACEBACK_CHARACTERS),
    )


def _import_failure(nodeid: str, exception: BaseException, patterns: Sequence[str]) -> Failure:
    """For a test file or conftest that could not be collected."""
    from pytest_gpuflaky.records.signatures import text_signature, traceback_text
    from pytest_gpuflaky.support.redaction import Redactor, passing_secrets
    from pytest_gpuflaky.support.text import shorten

    if type(exception).__name__ in ("CollectError", "ConftestImportFailure"):
        # pytest's own wrappers, whose text holds absolute paths.
        exception = exception.__cause__ or exception
    mask = Redactor(os.environ, passing_secrets(exception)).text
    message = mask(f"{type(exception).__name__}: {exception}").strip()
    failure = Failure(
        nodeid,
        text_signature(message),
        message=shorten(message, _MESSAGE_CHARACTERS),
        traceback=shorten(mask(traceback_text(exception)), _TRACEBACK_CHARACTERS),
    )
    error = errors.classify(exception, patterns, mask=mask)
    if error:
        return _due_to(error, failure)
    return failure


def ruin_in_collection(nodeid: str, error: GpuError, message: str) -> Failure:
    """For a file whose import raised nothing, but left the context ruined."""
    return _due_to(error, Failure(nodeid or ".", "", message=message))


def _due_to(error: GpuError, failure: Failure) -> Failure:
    return replace(failure, signature=error.signature or error.name, kind="gpu", miss=None)


def record_conftest_failure(exception: BaseException, settings: Settings, environ: Mapping[str, str]) -> None:
    """pytest ends before its session if a first conftest fails. If a GPU error did it, keep a record."""
    from pytest_gpuflaky.gpu.environment import describe_environment
    from pytest_gpuflaky.report.publish import publish

    path = str(exception.path)  # type: ignore[attr-defined]
    failure = _import_failure(project_path(path, settings.root) or path, exception, settings.patterns)
    if failure.kind == "gpu":
        record = Recorder().record(
            time.time(),
            [failure],
            exit_status=int(pytest.ExitCode.USAGE_ERROR),
            environment=describe_environment(settings.root, environ, settings.variables),
        )
        publish(record, settings)


def _as_one(failures: list[Failure], record: TestRecord | None) -> Failure:
    """What a test failed with, from all of its phases and subtests."""
    from pytest_gpuflaky.records.signatures import joined

    # pytest fails a test once more for its subtests, in words that vary with their number.
    failures = [part for part in failures if not part.signature.startswith(_SUBTESTS_FAILED)] or failures
    failure = failures[0]
    attempts = record.attempts if record else ()
    first = next((attempt for attempt in attempts if attempt.outcome == "failed"), None)
    if first and first.error and not first.ordinary_failure:
        return _due_to(first.error, failure)
    if first and first.ending in ("crashed", "timed_out"):
        failure = replace(failure, kind="crash")
    misses = [part.miss for part in failures if part.miss is not None]
    return replace(
        failure,
        signature=joined([part.signature for part in failures]),
        miss=max(misses) if len(misses) == len(failures) else None,
    )


def _bounded(failures: list[Failure]) -> list[Failure]:
    """One mistake can fail thousands of tests. All are listed, and the first of each signature in full."""
    kept = []
    in_full = Counter[str]()
    for failure in failures:
        if in_full.total() < _IN_FULL and in_full[failure.signature] < _IN_FULL_ALIKE:
            in_full[failure.signature] += 1
            kept.append(failure)
        else:
            kept.append(replace(failure, message="", traceback=""))
    return kept


class Recorder:
    """Hears every report of the run, and makes the record from them.

    xdist's controller hears several workers at once, so what is known of an unfinished test is kept by
    worker. Without xdist that key is None. `patterns` are the project's own GPU errors.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = patterns
        self.tests: list[TestRecord] = []
        self.order: list[tuple[str | None, str, str, bool]] = []
        """For each test: its worker, id and outcome letter, and whether it was first in a new process."""
        self._outcomes: dict[str | None, Outcome] = {}
        self._restarted: set[str | None] = set()
        self._failing: dict[str | None, list[Failure]] = defaultdict(list)
        self._failures: list[Failure] = []
        self._uncollected: dict[str, Failure] = {}
        self._rerun: dict[str, Failure] = {}
        self._rerunning: set[str | None] = set()

    def pytest_exception_interact(self, call: pytest.CallInfo[object], report: Report) -> None:
        if isinstance(report, pytest.CollectReport) and call.excinfo is not None:
            with own_imports(), suppress(Exception):
                failure = _import_failure(report.nodeid, call.excinfo.value, self._patterns)
                setattr(report, _FAILURE, asdict(failure))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._uncollected[report.nodeid] = replace(failure_in(report), nodeid=report.nodeid or ".")

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        fields = report.__dict__
        worker = fields["node"].gateway.id if "node" in fields else None
        if NEW_PROCESS in fields:
            self._restarted.add(worker)
        if _EARLIER_FAILURE in fields:
            self._rerun.setdefault(report.nodeid, Failure(**fields[_EARLIER_FAILURE] | {"worker": worker}))
        if report.outcome != "passed" or "wasxfail" in fields:
            if report.outcome in _RERUN_OUTCOMES:
                self._rerun.setdefault(report.nodeid, replace(failure_in(report), worker=worker))
                self._rerunning.add(worker)
                return
            self._weigh(report, worker)
        if worker in self._rerunning:
            self._rerunning.discard(worker)
            if report.when == "teardown" and not report.failed:
                return  # Only the attempt has ended, not the test.
        if report.when not in ("setup", "call"):
            record = None
            if "gpuflaky" in fields:
                record = attached_record(report)
            self._end_test(report.nodeid, worker, record)

    def _end_test(self, nodeid: str, worker: str | None, record: TestRecord | None) -> None:
        outcome = self._outcomes.pop(worker, "passed")
        self.order.append((worker, nodeid, OUTCOME_LETTERS[outcome], worker in self._restarted))
        self._restarted.discard(worker)
        if record:
            self.tests.append(replace(record, nodeid=nodeid, outcome=outcome, worker=worker))
        if outcome == "failed":
            with own_imports():
                failure = _as_one(self._failing.pop(worker), record)
            self._failures.append(replace(failure, nodeid=nodeid, worker=worker))

    def _weigh(self, report: pytest.TestReport, worker: str | None) -> None:
        expected = hasattr(report, "wasxfail")
        if report.failed:
            self._outcomes[worker] = "failed"
            self._failing[worker].append(failure_in(report))
        elif report.skipped and (expected or not is_subtest(report)):
            self._outcomes.setdefault(worker, "xfailed" if expected else "skipped")
        elif report.passed and not is_subtest(report):
            self._outcomes.setdefault(worker, "xpassed")

    def record(self, started_at: float, ruinous_imports: Sequence[Failure] = (), **details: Any) -> RunRecord:
        """`details` are the record's other fields."""
        for worker, unfinished in list(self._failing.items()):
            # `pytest.exit()` or Ctrl-C came between its failure and its last report.
            self._end_test(unfinished[0].nodeid, worker, None)
        record = RunRecord(
            version=FORMAT_VERSION,
            run_id=os.urandom(16).hex(),
            started_at=datetime.fromtimestamp(started_at, timezone.utc).isoformat(),
            processes=self._processes(),
            **details,
        )
        hosts = {worker: environment.host for worker, environment in record.worker_environments.items()}
        tests = [
            replace(test, host=hosts.get(test.worker or "", record.environment.host)) for test in self.tests
        ]
        # A file that raised a GPU error has ruined the context too, and its own failure says more.
        before_tests = {
            failure.nodeid: failure for failure in (*ruinous_imports, *self._uncollected.values())
        }
        if not (self._failures or self._rerun or before_tests):
            return replace(record, tests=tests)
        # After a restart, earlier tests are reported last.
        last = {nodeid: (position, letter) for position, (_, nodeid, letter, _) in enumerate(self.order)}
        failures = [*before_tests.values(), *sorted(self._failures, key=lambda failure: last[failure.nodeid])]
        passed = {nodeid for nodeid, (_, letter) in last.items() if letter == "."}
        rescued = [
            replace(failure, nodeid=nodeid) for nodeid, failure in self._rerun.items() if nodeid in passed
        ]
        return replace(record, tests=tests, failures=_bounded(failures), rescued=_bounded(rescued))

    def _processes(self) -> list[ProcessOrder]:
        processes: list[tuple[str | None, list[str], list[str]]] = []
        latest = {}
        for worker, nodeid, letter, first in self.order:
            if first or worker not in latest:
                processes.append((worker, [], []))
                latest[worker] = processes[-1]
            latest[worker][1].append(nodeid)
            latest[worker][2].append(letter)
        return [ProcessOrder(nodeids, "".join(letters), worker) for worker, nodeids, letters in processes]
