"""Make the report from run records and the registry."""

from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime

from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.links import Links
from pytest_gpuflaky.quarantine.matching import Matcher
from pytest_gpuflaky.quarantine.status import EntryStatus
from pytest_gpuflaky.records.history import parse_time
from pytest_gpuflaky.records.model import RunRecord
from pytest_gpuflaky.report import actions, patterns
from pytest_gpuflaky.report.digest import Digest
from pytest_gpuflaky.report.evidence import Quarantine, Suite
from pytest_gpuflaky.report.findings import KINDS, place
from pytest_gpuflaky.report.model import (
    REPORT_VERSION,
    Action,
    Affected,
    Incident,
    QuarantineRow,
    Report,
    TestSummary,
    Victim,
)

NO_HISTORY = (
    "There is no history yet: no runs are recorded. Run your tests with pytest -p pytest_gpuflaky, "
    "which keeps a record of each run, or name records from CI: gpuflaky report FILE_OR_FOLDER"
)


def build_report(
    records: Iterable[RunRecord], entries: Iterable[Entry], links: Links, now: datetime, problems: list[str]
) -> Report:
    """`records` come oldest first, and only one is held at a time. Reading them may add to `problems`."""
    digest, quarantine, suite = Digest(), Quarantine(entries), Suite()
    for record in records:
        digest.add(record)
        quarantine.add(record)
        suite.add(record)
    standings = quarantine.statuses(now.date())
    suite_size, held, sizes = suite.measure([standing.entry for standing in standings], now.date())
    rows = [_row(standing, links, sizes, now.date()) for standing in standings]
    marks = patterns.marks_by_test(digest)
    tests = [patterns.summarise_test(digest, nodeid, own) for nodeid, own in marks.items()]
    tests.sort(key=lambda test: (test.trend != "worse", -test.interval[0], test.nodeid))
    clusters, victims = patterns.find_clusters(digest, marks), patterns.find_victims(digest, tests)
    to_do = _test_actions(digest, tests, marks, standings, victims)
    to_do += actions.for_machines(digest, clusters)
    to_do += (action for row in rows for action in actions.for_entry(row))
    unit, periods = patterns.trend(digest.runs)
    return Report(
        version=REPORT_VERSION,
        generated_at=now.isoformat(timespec="seconds"),
        runs=len(digest.runs),
        first_run=digest.runs[0].time if digest.runs else None,
        last_run=digest.runs[-1].time if digest.runs else None,
        guidance=None if digest.runs else NO_HISTORY,
        problems=problems,
        actions=actions.in_order(to_do),
        quarantine=rows,
        quarantined_tests=held,
        suite_size=suite_size,
        quarantined_share=held / suite_size if suite_size else None,
        incidents=_incidents(digest),
        tests=tests,
        clusters=clusters,
        victims=victims,
        trend_unit=unit,
        trend=periods,
        retried_tests=digest.retried_tests,
        retry_seconds=sum(test.retry_seconds for test in tests),
        run_seconds=sum(run.seconds for run in digest.runs),
    )


def _row(standing: EntryStatus, links: Links, sizes: Counter[Entry], today: date) -> QuarantineRow:
    entry = standing.entry
    since = entry.added or (standing.first_seen and parse_time(standing.first_seen).date())
    return QuarantineRow(
        test=entry.test,
        source=entry.source,
        reason=entry.reason,
        when=str(entry.when),
        issue=links.resolve(entry.issue),
        age_days=max(0, (today - since).days) if since else None,
        expires=entry.expires.isoformat() if entry.expires else None,
        expired=standing.expired,
        ready=standing.state == "ready",
        evidence=standing.summary,
        tests_held=sizes[entry],
    )


def _test_actions(
    digest: Digest,
    tests: list[TestSummary],
    marks: dict[str, str],
    standings: list[EntryStatus],
    victims: list[Victim],
) -> list[Action]:
    matcher = Matcher(standing.entry for standing in standings if not standing.expired)
    by_nodeid = {victim.nodeid: victim for victim in victims}
    found = (actions.for_test(digest, t, marks[t.nodeid], matcher, by_nodeid.get(t.nodeid)) for t in tests)
    return list(filter(None, found))


def _incidents(digest: Digest) -> list[Incident]:
    incidents = []
    for signature, history in digest.signatures.items():
        found = history.example.finding
        affected = [
            Affected(nodeid, history.verdicts[nodeid], n) for nodeid, n in history.counts.most_common()
        ]
        incidents.append(
            Incident(
                signature=signature,
                error=found.label,
                count=history.counts.total(),
                first_seen=digest.runs[history.first_run].time,
                last_seen=digest.runs[history.last_run].time,
                tests=affected,
                nodeid=found.test.nodeid,
                message=(found.error and found.error.message) or found.witness.message,
                blamed=place(found.blamed) if found.blamed else None,
                launch_blocking=found.is_exact,
                traceback=found.witness.traceback,
                reproduce=found.test.reproduce,
                ci_job_url=history.example.ci_job_url,
            )
        )
    return sorted(incidents, key=lambda i: (min(KINDS.index(test.verdict) for test in i.tests), -i.count))
