"""Make the report from run records and the registry."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pytest_gpuflaky.history.flakes import FlakeTally, numbers, pack
from pytest_gpuflaky.quarantine.entry import Entry, Matcher
from pytest_gpuflaky.quarantine.ledger import RecordedQuarantine
from pytest_gpuflaky.quarantine.registry import Links
from pytest_gpuflaky.quarantine.status import EntryStatus
from pytest_gpuflaky.records.files import parse_time
from pytest_gpuflaky.records.model import Failure, RunRecord
from pytest_gpuflaky.report import actions, rates
from pytest_gpuflaky.report.actions import Commands, TestAdvice
from pytest_gpuflaky.report.digest import ABSENT, Digest
from pytest_gpuflaky.report.findings import KINDS, Finding, place
from pytest_gpuflaky.report.machines import Fleet
from pytest_gpuflaky.report.model import (
    REPORT_VERSION,
    Action,
    Affected,
    FailedRun,
    Incident,
    QuarantineRow,
    Report,
    TestSummary,
)
from pytest_gpuflaky.report.rates import Track
from pytest_gpuflaky.support.nodeids import is_pytest_test
from pytest_gpuflaky.support.redaction import Redactor, redactor
from pytest_gpuflaky.support.stats import wilson_interval

MOST_FAILED_RUNS = 8
RECORDS_FOR_SUITE_SIZE = 64
NODEIDS_FOR_SUITE_SIZE = 500_000
WHOLE_SUITE = 0.9
FIRST_STEPS = {
    "Run your tests with the plugin, which keeps a record of each run:": "pytest -p pytest_gpuflaky",
    "Or fetch the records that CI has pushed:": "gpuflaky history pull",
    "Or read records that you have downloaded:": "gpuflaky report FILE_OR_FOLDER",
}
NO_HISTORY = "There is no history yet: no runs are recorded."


class Suite:
    """The tests of the whole suite, though a run may be one shard or one file."""

    def __init__(self) -> None:
        self._latest: deque[tuple[str | None, int, int, list[str]]] = deque(maxlen=RECORDS_FOR_SUITE_SIZE)

    def add(self, record: RunRecord) -> None:
        lists = [[test.nodeid for test in record.tests], *(process.nodeids for process in record.processes)]
        # Joined, so that the next record's ids reuse memory that is still in the processor's cache.
        joined = ["\0".join(part) for part in lists if part]
        self._latest.append((record.environment.commit, record.collected, sum(map(len, lists)), joined))
        while sum(count for _, _, count, _ in self._latest) > NODEIDS_FOR_SUITE_SIZE:
            if len(self._latest) == 1:
                break
            self._latest.popleft()

    def measure(self, entries: list[Entry], today: date) -> tuple[int, int, Counter[Entry]]:
        """The suite's size, how many of its tests are in quarantine, and how many each entry covers."""
        nodeids: dict[str | None, set[str]] = defaultdict(set)
        sizes: dict[str | None, int] = {}
        for commit, collected, _, joined in reversed(self._latest):
            nodeids[commit].update(*(part.split("\0") for part in joined))
            sizes[commit] = max(sizes.get(commit, 0), collected, len(nodeids[commit]))
        if not sizes:
            return 0, 0, Counter()
        latest = next(commit for commit, size in sizes.items() if size >= WHOLE_SUITE * max(sizes.values()))
        covering = []
        if entries:
            covering = list(filter(None, map(Matcher(entries).covering, nodeids[latest])))
        held = sum(any(not entry.expired(today) for entry in own) for own in covering)
        return sizes[latest], held, Counter(chain(*covering))


class _Test(NamedTuple):
    """All that the report has to say of one test."""

    advice: TestAdvice
    summary: TestSummary | None
    """None for a test that has had no incident and no flake."""
    action: Action | None
    covering: Sequence[Entry]

    def order(self) -> tuple[bool, bool, bool, float]:
        is_worsening = self.summary is not None and self.summary.trend == "worse"
        lowest_rate = self.summary.interval[0] if self.summary else 0
        return self.advice.track.gone, self.action is None, not is_worsening, -lowest_rate


def build_report(
    records: Iterable[RunRecord],
    entries: Iterable[Entry],
    links: Links,
    now: datetime,
    problems: list[str],
    commands: Commands | None = None,
    root: Path | None = None,
    victims: Mapping[str, tuple[str, ...]] | None = None,
) -> Report:
    """`records` come oldest first, and only one is held at a time. Reading them may add to `problems`.

    `victims` are those that `gpuflaky diagnose` has found.
    """
    digest = Digest()
    tally = FlakeTally()
    quarantine = RecordedQuarantine(entries, victims=victims)
    suite = Suite()
    commands = commands or Commands()
    today = now.date()
    a_test = ""
    for record in records:
        hashes = [pack(process.nodeids) for process in record.processes]
        digest.add(record, hashes)
        tally.add(record, hashes)
        quarantine.add(record)
        suite.add(record)
        first_test = next((order.nodeids[0] for order in record.processes if order.nodeids), "")
        if first_test and is_pytest_test(first_test) and (record.runner != "junit" or ".py::" in first_test):
            a_test = first_test
    # The report may be made anywhere. Only a folder that has the tests can show that one has been deleted.
    checkout = None
    if root and os.path.isfile(root / a_test.partition("::")[0]):
        checkout = root

    statuses = quarantine.statuses(today, root=checkout)
    entries = [status.entry for status in statuses]
    matcher = Matcher(entries)
    suite_size, held, sizes = suite.measure(entries, today)
    mask = redactor()  # Records are masked as they are read, but the registry is not.
    rows = {status.entry: _row(status, links, sizes, today, mask) for status in statuses}

    new_ids = {old: new for status in statuses for old, new in status.former_ids.items()}
    tracks = rates.follow_tests(digest, tally.flakes(), new_ids)
    rates.mark_gone(tracks.values(), digest.runs, checkout)
    unit, periods, positions = rates.trend(digest.runs)
    tests = []
    for track in tracks.values():
        covering = matcher.covering(track.nodeid)
        in_force = [entry for entry in covering if not entry.expired(today)]
        advice = TestAdvice(track, in_force, track.as_victim(), commands)
        summary = None
        if track.history.sightings:
            summary = _summary(advice, [rows[entry] for entry in covering], positions, len(periods))
        tests.append(_Test(advice, summary, advice.action(now), covering))
    tests.sort(key=_Test.order)
    still_flaking = _flakes_of_expired_entries(tests, today)
    renewable = {action.subject for flakes in still_flaking.values() for action in flakes}

    fleet = Fleet(digest, now)
    machines = fleet.machines()
    clusters = fleet.clusters(tracks)
    suspects = fleet.suspects(machines, clusters)
    notices = fleet.notices()
    leaking = (
        track.as_leak() for track in tracks.values() if track.nodeid in digest.leaks and not track.gone
    )
    leaks = sorted(filter(None, leaking), key=lambda leak: -leak.kept_bytes)

    to_do = actions.for_tests(
        (test.advice, test.action) for test in tests if test.action and test.action.subject not in renewable
    )
    # A rare finding stands for long, but must not bury this week's.
    lately = [run.time for run in digest.runs if digest.runs[-1].started - run.started < rates.LATELY]
    to_do.sort(key=lambda action: (action.last_seen or "") < lately[0])
    to_do += (actions.for_suspect(suspect) for suspect in suspects if suspect.ongoing)
    to_do += (actions.for_notice(notice) for notice in notices if notice.ongoing and notice.level == "error")
    to_do += map(actions.for_leak, leaks)
    judged = [(status, rows[status.entry]) for status in statuses]
    to_do += actions.for_entries(judged, still_flaking, digest, commands, links)
    return Report(
        version=REPORT_VERSION,
        generated_at=now.isoformat(timespec="seconds"),
        runs=len(digest.runs),
        first_run=digest.runs[0].time if digest.runs else None,
        last_run=digest.runs[-1].time if digest.runs else None,
        guidance=None if digest.runs else " ".join([NO_HISTORY, *map(" ".join, FIRST_STEPS.items())]),
        problems=problems,
        actions=actions.in_order(to_do),
        quarantine=[row for _, row in judged],
        quarantined_tests=held,
        suite_size=suite_size,
        quarantined_share=held / suite_size if suite_size else None,
        incidents=_incidents(digest, matcher),
        tests=[test.summary for test in tests if test.summary],
        clusters=clusters,
        victims=[test.advice.victim for test in tests if test.advice.victim and not test.advice.track.gone],
        trend_unit=unit,
        trend=periods,
        retried_tests=digest.retried_tests,
        retry_seconds=digest.retry_seconds,
        run_seconds=sum(run.seconds for run in digest.runs),
        idle_days=max(0, (now - digest.runs[-1].started).days) if digest.runs else None,
        machines=machines,
        notices=notices,
        leaks=leaks,
        suspects=suspects,
        trend_summary=rates.describe_trend(digest.runs),
        replayed_tests=digest.replayed_tests,
        replay_seconds=digest.replay_seconds,
    )


def _flakes_of_expired_entries(tests: list[_Test], today: date) -> dict[Entry, list[Action]]:
    """The flakes that would need no action if an entry were renewed, by that entry."""
    flakes = defaultdict(list)
    for test in tests:
        if test.action is None or test.action.kind != "flaky" or test.action.verdict is None:
            continue
        for entry in test.covering:
            if entry.expired(today) and replace(test.advice, entries=[entry]).is_held(test.action.verdict):
                flakes[entry].append(test.action)
                break
    return flakes


def _row(
    status: EntryStatus, links: Links, sizes: Counter[Entry], today: date, mask: Redactor
) -> QuarantineRow:
    entry = status.entry
    since = entry.added or (status.first_seen and parse_time(status.first_seen).date())
    issue = links.resolve(entry.issue)
    return QuarantineRow(
        test=mask.test_id(entry.test),
        source=entry.source,
        reason=mask.text(entry.reason),
        when=str(entry.when),
        issue=issue and mask.text(issue),
        age_days=max(0, (today - since).days) if since else None,
        expires=entry.expires.isoformat() if entry.expires else None,
        expired=status.expired,
        ready=status.state == "ready",
        evidence=status.summary,
        tests_held=sizes[entry],
        max_miss=entry.max_miss,
        largest_miss=status.misses.largest if status.misses else None,
        suggested_max_miss=status.misses.suggested_bound if status.misses else None,
    )


def _summary(
    advice: TestAdvice, rows: list[QuarantineRow], positions: Sequence[int], periods: int
) -> TestSummary:
    track = advice.track
    history = track.history
    runs = track.digest.runs
    failed = sorted(history.sightings)
    verdict = history.sightings[failed[-1]].kind
    latest = history.examples[verdict]
    finding = None
    if isinstance(latest, Finding):
        finding = latest
    error = finding and finding.error
    witness = latest.witness if isinstance(latest, Finding) else latest
    label = error.label if error else ""
    if isinstance(latest, Failure):
        label = actions.message_of(latest)
    verdicts = Counter(sighting.kind for sighting in history.sightings.values())
    verdicts["environment"] = track.digest.without_gpu.get(track.nodeid, 0).bit_count()
    failures, tried = track.total()
    shares = track.shares()
    by_period = [[counts.get(at, 0) for at in range(periods)] for counts in track.tally(positions)]
    commands = {"Reproduce": advice.reproduce(latest), "Look for the cause": advice.diagnose()}
    return TestSummary(
        nodeid=track.nodeid,
        verdict=verdict,
        error=label or None,
        failures=failures,
        runs=tried,
        rate=failures / tried,
        interval=wilson_interval(failures, tried),
        trend=None if track.gone else track.direction(),
        first_seen=runs[failed[0]].time,
        last_seen=runs[failed[-1]].time,
        recent=track.marks.replace(ABSENT, "")[-rates.RECENT_RUNS :],
        retry_seconds=history.retry_seconds,
        issue=next((row.issue for row in rows if row.issue), finding.test.issue if finding else None),
        verdicts=dict((+verdicts).most_common()),
        last_run=runs[track.last_run].time,
        gone=track.gone,
        by_model=shares["model"],
        by_driver=shares["driver"],
        by_host=shares["host"],
        failures_by_period=by_period[0],
        runs_by_period=by_period[1],
        failed_runs=_failed_runs(track, failed[::-1][:MOST_FAILED_RUNS]),
        message=(error and error.message) or witness.message,
        traceback=_traceback(finding) if finding else witness.traceback,
        kernel=finding.kernel if finding else None,
        entries=rows,
        commands={purpose: command for purpose, command in commands.items() if command and not track.gone},
    )


def _traceback(found: Finding) -> str:
    """With a child process's own, since the test's then says only that the child died."""
    quoted = ""
    if found.spoken:
        quoted = f"\n\n{found.spoken.speaker} printed:\n{found.spoken.quotation}"
    return found.witness.traceback + quoted


def _failed_runs(track: Track, failed: list[int]) -> list[FailedRun]:
    machines = track.machines
    misses = track.digest.misses.get(track.nodeid, {})
    rows = []
    for number in failed:
        run = track.digest.runs[number]
        sighting = track.history.sightings[number]
        rows.append(
            FailedRun(
                time=run.time,
                verdict=sighting.kind,
                host=machines[number].host,
                model=machines[number].model,
                commit=run.commit,
                ci_job_url=run.ci_job_url,
                first_failed_rank=sighting.rank,
                miss=misses.get(number),
                branch=run.branch,
            )
        )
    return rows


def _incidents(digest: Digest, quarantine: Matcher) -> list[Incident]:
    incidents = []
    for signature, history in digest.signatures.items():
        found = history.example
        test = found.test
        runs = numbers(history.runs)
        affected = [
            Affected(nodeid, next(reversed(verdicts)), verdicts.total(), dict(verdicts.most_common()))
            for nodeid, verdicts in history.verdicts.items()
        ]
        incidents.append(
            Incident(
                signature=signature,
                error=found.label,
                count=sum(test.count for test in affected),
                first_seen=digest.runs[runs[0]].time,
                last_seen=digest.runs[runs[-1]].time,
                tests=sorted(affected, key=lambda test: -test.count),
                nodeid=found.test.nodeid,
                message=(found.error and found.error.message) or found.witness.message,
                blamed=place(found.blamed) if found.blamed else None,
                launch_blocking=found.is_exact,
                traceback=_traceback(found),
                reproduce=actions.reproduce(
                    digest,
                    [*found.culprits, test.nodeid],
                    test.reproduce,
                    bool(quarantine.covering(test.nodeid)),
                ),
                ci_job_url=digest.runs[history.example_run].ci_job_url,
                kernel=found.kernel,
                hosts=sorted(value for dimension, value in history.runs_by_site if dimension == "host"),
                models=sorted({digest.runs[number].machine.model for number in runs} - {""}),
            )
        )
    return sorted(incidents, key=lambda i: (min(KINDS.index(test.verdict) for test in i.tests), -i.count))
