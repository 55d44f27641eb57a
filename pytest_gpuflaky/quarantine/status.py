"""Each entry's status, and the evidence for its release.

ledger = Ledger(registry.entries)
for record in records:  # in any order
    ledger.add(record)
for status in ledger.statuses(): ...
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Literal, NamedTuple

from pytest_gpuflaky.quarantine.conditions import ALWAYS
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.matching import Matcher, without_group
from pytest_gpuflaky.quarantine.values import read_date, utc_today
from pytest_gpuflaky.records.model import QuarantineNote, RunRecord, TestRecord

# A test that has been absent for this long from its entry's runs was renamed or deleted.
GONE_AFTER = timedelta(days=30)


@dataclass(frozen=True)
class Threshold:
    max_rate: float = 0.01
    confidence: float = 0.95
    runs: int = 3

    @property
    def passes(self) -> int:
        """The fewest passes in a row that a test failing at `max_rate` would reach only by a fluke."""
        return math.ceil(math.log(1 - self.confidence) / math.log1p(-self.max_rate))


@dataclass(frozen=True)
class ReleaseEvidence:
    """What one test has shown since its last failure."""

    nodeid: str
    passes: int = 0
    runs: int = 0
    last_failure: str | None = None
    """The `started_at` of that run; likewise `last_run`, the latest run in which the test ran."""
    last_run: str | None = None


@dataclass(frozen=True)
class EntryStatus:
    entry: Entry
    state: Literal["ready", "gathering", "failing", "no_evidence"]
    summary: str
    """The evidence, or how much is missing, or that there is none."""
    expired: bool
    tests: tuple[ReleaseEvidence, ...]
    """Every test seen under the entry, the one furthest from release first."""
    missing_passes: int
    missing_runs: int
    first_seen: str | None
    run_ids: frozenset[str]
    """The records that the evidence rests on: retention must keep them."""


class _Trial(NamedTuple):
    started_at: str
    run_id: str
    launch: str
    rank: int | None
    passes: int
    failed: bool


@dataclass
class _Log:
    trials: list[_Trial] = field(default_factory=list)
    first_seen: str = "~"
    last_seen: str = ""
    skips_itself: bool = False
    exists: bool = False


class Ledger:
    """With `markers_from_records`, markers are learnt from the records, for callers that do not collect."""

    def __init__(self, entries: Iterable[Entry], markers_from_records: bool = True) -> None:
        self._entries = list(entries)
        self._matcher = Matcher(dict.fromkeys(self._entries))  # A duplicate must not count passes twice.
        self._logs: dict[Entry, dict[str, _Log]] = defaultdict(lambda: defaultdict(_Log))
        self._covering: dict[str, tuple[tuple[Entry, dict[str, _Log]], ...]] = {}
        self._first_expiry = min(
            (entry.expires for entry in self._entries if entry.expires), default=date.max
        )
        self._learn_markers = markers_from_records
        self._markers: dict[str, tuple[str, QuarantineNote]] = {}
        self._marker_logs: dict[str, dict[str, _Log]] = defaultdict(lambda: defaultdict(_Log))

    def add(self, record: RunRecord) -> None:
        day = _day(record.started_at)
        for test in record.tests:
            note = test.quarantine
            passes, failed = _tally(test)
            for entry, logs in self._entries_for(test.nodeid):
                if _applied(entry, note, record, test.worker):
                    counts = _passes_count(entry, day, held=note is not None)
                    if counts or failed:
                        _enter(
                            logs, record, test.nodeid, passes if counts else 0, failed, _skipped_itself(test)
                        )
            if note and note.source == "marker" and self._learn_markers:
                if record.started_at >= self._markers.get(note.test, ("",))[0]:
                    self._markers[note.test] = record.started_at, note
                _enter(
                    self._marker_logs[note.test], record, test.nodeid, passes, failed, _skipped_itself(test)
                )
        if self._entries:
            self._add_ordinary_tests(record, day)

    def _add_ordinary_tests(self, record: RunRecord, day: date) -> None:
        """A test that ran outside quarantine is in the record only as a letter."""
        letters = ".F" if day > self._first_expiry else "F"
        detailed = {test.nodeid for test in record.tests}
        for process in record.processes:
            for nodeid, letter in _with_letters(process.nodeids, process.outcomes, letters):
                for entry, logs in self._entries_for(nodeid):
                    relevant = nodeid not in detailed and (
                        letter == "F" or _passes_count(entry, day, held=False)
                    )
                    if relevant and _applied(entry, None, record, process.worker):
                        _enter(logs, record, nodeid, int(letter == "."), letter == "F", False)

    def _entries_for(self, nodeid: str) -> tuple[tuple[Entry, dict[str, _Log]], ...]:
        found = self._covering.get(nodeid)
        if found is None:
            found = tuple((entry, self._logs[entry]) for entry in self._matcher.covering(nodeid))
            self._covering[nodeid] = found
        return found

    def expect(self, entry: Entry, nodeids: Iterable[str]) -> None:
        """After the records: tests that the entry covers now need evidence even if no run has met them.

        By function, since parameters often depend on the machine that collects.
        """
        logs = self._logs[entry]
        met = {nodeid.partition("[")[0] for nodeid in logs}
        for nodeid in nodeids:
            if nodeid in logs or nodeid.partition("[")[0] not in met:
                logs[nodeid].exists = True

    def statuses(self, threshold: Threshold | None = None, today: date | None = None) -> list[EntryStatus]:
        """In the order of the entries, and then the markers that were learnt."""
        logs = [(entry, self._logs[entry]) for entry in self._entries]
        logs += [
            (_marker(note), self._marker_logs[test]) for test, (_, note) in sorted(self._markers.items())
        ]
        return [_judge(entry, own, threshold or Threshold(), today or utc_today()) for entry, own in logs]


def _day(started_at: str) -> date:
    try:
        return read_date(started_at[:10])
    except ValueError:
        return date.min


def _marker(note: QuarantineNote) -> Entry:
    expires = _day(note.expires) if note.expires else None
    return Entry(note.test, note.issue, note.reason, note.errors, expires, source="marker")


def _with_letters(nodeids: list[str], outcomes: str, letters: str) -> Iterator[tuple[str, str]]:
    for letter in letters:
        index = outcomes.find(letter)
        while 0 <= index < len(nodeids):
            yield nodeids[index], letter
            index = outcomes.find(letter, index + 1)


def _tally(test: TestRecord) -> tuple[int, bool]:
    """The passes, and whether anything went wrong. A pass that left a GPU error behind is a failure."""
    failed = test.outcome == "failed" or any(
        attempt.outcome == "failed" or attempt.error or attempt.context_ruined for attempt in test.attempts
    )
    return (0 if failed else sum(attempt.outcome == "passed" for attempt in test.attempts)), failed


def _skipped_itself(test: TestRecord) -> bool:
    return bool(test.attempts) and all(attempt.outcome == "skipped" for attempt in test.attempts)


def _applied(entry: Entry, note: QuarantineNote | None, record: RunRecord, worker: str | None) -> bool:
    if entry.when is ALWAYS or entry.when == ALWAYS:
        return True
    # A record holds only some variables, so the run's own decision is the better witness.
    if note and (note.test, note.when) == (entry.test, str(entry.when)):
        return True
    return entry.when.hold_on(record.worker_environments.get(worker or "", record.environment))


def _passes_count(entry: Entry, day: date, held: bool) -> bool:
    """Passes from before the quarantine prove nothing: it was quarantined in spite of them."""
    return (held or entry.expired(day)) and (entry.added is None or day >= entry.added)


def _enter(
    logs: dict[str, _Log], record: RunRecord, nodeid: str, passes: int, failed: bool, skipped_itself: bool
) -> None:
    log = logs[without_group(nodeid)]
    log.first_seen = min(log.first_seen, record.started_at)
    log.last_seen = max(log.last_seen, record.started_at)
    log.skips_itself |= skipped_itself
    if passes or failed:
        launch = record.launch_id or record.run_id
        log.trials.append(_Trial(record.started_at, record.run_id, launch, record.rank, passes, failed))


def _weigh(nodeid: str, log: _Log) -> tuple[ReleaseEvidence, set[str]]:
    """The ranks of one launch are one run, and pass or fail together."""
    failures = [trial for trial in log.trials if trial.failed]
    last = max(failures, default=None)
    spoilt = {trial.launch for trial in failures}
    by_launch: dict[str, dict[int | None, int]] = defaultdict(lambda: defaultdict(int))
    run_ids = {last.run_id} if last else set()
    for trial in log.trials:
        if trial.launch not in spoilt and (last is None or trial.started_at > last.started_at):
            by_launch[trial.launch][trial.rank] += trial.passes
            run_ids.add(trial.run_id)
    passes = sum(max(by_rank.values()) for by_rank in by_launch.values())
    last_run = max((trial.started_at for trial in log.trials), default=None)
    return ReleaseEvidence(
        nodeid, passes, len(by_launch), last.started_at if last else None, last_run
    ), run_ids


def _judge(entry: Entry, logs: dict[str, _Log], threshold: Threshold, today: date) -> EntryStatus:
    newest = _day(max((log.last_seen for log in logs.values()), default=""))
    weighed = [
        _weigh(nodeid, log)
        for nodeid, log in logs.items()
        if (log.exists or newest - _day(log.last_seen) <= GONE_AFTER) and (log.trials or not log.skips_itself)
    ]
    tests = sorted((test for test, _ in weighed), key=lambda test: _progress(test, threshold))
    missing_passes = max(0, threshold.passes - min((test.passes for test in tests), default=0))
    missing_runs = max(0, threshold.runs - min((test.runs for test in tests), default=0))
    state: Literal["ready", "gathering", "failing", "no_evidence"] = "gathering"
    if not any(test.last_run for test in tests):
        state = "no_evidence"
    elif tests[0].last_failure and not tests[0].passes:
        state = "failing"
    elif not missing_passes and not missing_runs:
        state = "ready"
    summary = _summarise(entry, state, tests, missing_passes, missing_runs)
    first_seen = min((log.first_seen for log in logs.values() if log.last_seen), default=None)
    run_ids = frozenset(run_id for _, own in weighed for run_id in own)
    return EntryStatus(
        entry,
        state,
        summary,
        entry.expired(today),
        tuple(tests),
        missing_passes,
        missing_runs,
        first_seen,
        run_ids,
    )


def _progress(test: ReleaseEvidence, threshold: Threshold) -> tuple[float, bool, int, str]:
    share = min(test.passes / threshold.passes, test.runs / threshold.runs)
    return share, test.last_failure is None, test.passes, test.nodeid


def _summarise(
    entry: Entry, state: str, tests: list[ReleaseEvidence], missing_passes: int, missing_runs: int
) -> str:
    if state == "no_evidence":
        return "no evidence: it has not run in quarantine" + (
            f" with {entry.when}" if str(entry.when) else ""
        )
    weakest = tests[0]
    text = f"{_count(weakest.passes, 'pass', 'passes')} in {_count(weakest.runs, 'run', 'runs')}"
    if not weakest.passes:
        text = "0 passes"
    if weakest.last_failure:
        text += f" since it failed on {weakest.last_failure[:10]}"
    missing = [_count(missing_passes, "more pass", "more passes")] if missing_passes else []
    missing += [_count(missing_runs, "more run", "more runs")] if missing_runs else []
    if missing:
        text += f"; needs {' and '.join(missing)}"
    return text if len(tests) == 1 else f"{text} (the weakest of {len(tests)} tests: {weakest.nodeid})"


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
