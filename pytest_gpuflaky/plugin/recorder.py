"""Gather every test's final outcome, wherever it ran, into the run record."""

import os
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

import pytest

from pytest_gpuflaky.plugin.evidence import is_subtest
from pytest_gpuflaky.plugin.outcomes import attached_record
from pytest_gpuflaky.records.model import (
    FORMAT_VERSION,
    OUTCOME_LETTERS,
    Outcome,
    ProcessOrder,
    RunRecord,
    TestRecord,
)

NEW_PROCESS = "gpuflaky_new_process"
"""Set on a report of the first test that a successor runs itself."""


def note_failure(report: pytest.TestReport, exception: BaseException | None) -> None:
    """Called where a test failed, while its frames and its variables are as they were."""


class Recorder:
    def __init__(self) -> None:
        self.tests: list[TestRecord] = []
        self.order: list[tuple[str | None, str, str, bool]] = []
        """For each test: its worker, id and outcome letter, and whether it was first in a new process."""
        self._outcomes: dict[str | None, Outcome] = {}
        self._restarted: set[str | None] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        fields = report.__dict__
        worker = fields["node"].gateway.id if "node" in fields else None
        if NEW_PROCESS in fields:
            self._restarted.add(worker)
        if report.outcome != "passed" or "wasxfail" in fields:
            self._weigh(report, worker)
        if report.when in ("setup", "call"):
            return
        outcome = self._outcomes.pop(worker, "passed")
        self.order.append((worker, report.nodeid, OUTCOME_LETTERS[outcome], worker in self._restarted))
        self._restarted.discard(worker)
        if "gpuflaky" in fields and (record := attached_record(report)):
            self.tests.append(replace(record, nodeid=report.nodeid, outcome=outcome, worker=worker))

    def _weigh(self, report: pytest.TestReport, worker: str | None) -> None:
        expected = hasattr(report, "wasxfail")
        if report.failed:
            self._outcomes[worker] = "failed"
        elif report.skipped and (expected or not is_subtest(report)):
            self._outcomes.setdefault(worker, "xfailed" if expected else "skipped")
        elif report.passed and not is_subtest(report):
            self._outcomes.setdefault(worker, "xpassed")

    def record(self, started_at: float, **details: Any) -> RunRecord:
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
        return replace(record, tests=tests)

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
