"""The report as a document, for the text and Markdown formats."""

from collections.abc import Iterator, Sequence, Sized

from pytest_gpuflaky.report import phrases
from pytest_gpuflaky.report.document import (
    Block,
    Bullets,
    Code,
    Heading,
    Item,
    Link,
    Listing,
    Paragraph,
    Span,
    Table,
    issue_link,
)
from pytest_gpuflaky.report.findings import counted
from pytest_gpuflaky.report.model import ACTION_TITLES, MARKS, Incident, Report
from pytest_gpuflaky.text import shorten

# These formats are read from top to bottom. HTML and JSON hold everything.
MOST_ROWS = 100
MOST_ENTRIES = 1000
MOST_INCIDENTS = 20
TESTS_AN_INCIDENT = 10
TRACEBACK_CHARACTERS = 4000


def outline(report: Report) -> Iterator[Block]:
    yield Heading(["GPU test report"], 1)
    yield Paragraph([report.guidance or phrases.coverage(report)])
    if report.problems:
        yield Heading(["Files passed over"])
        yield Bullets([[problem] for problem in report.problems[:MOST_ROWS]])
        yield from _rest(report.problems, MOST_ROWS)
    if report.runs or report.quarantine:
        yield from _actions(report)
    yield from _quarantine(report)
    yield from _incidents(report)
    yield from _rates(report)
    yield from _patterns(report)
    if report.runs:
        yield Heading(["Cost of retries"])
        yield Paragraph([phrases.retry_cost(report)])


def _rest(rows: Sized, shown: int) -> Iterator[Block]:
    if len(rows) > shown:
        yield Paragraph([f"And {len(rows) - shown:,} more, which the HTML and JSON formats list."])


def _actions(report: Report) -> Iterator[Block]:
    yield Heading(["Needs action"])
    if not report.actions:
        yield Paragraph(["Nothing needs action."])
    for action in report.actions[:MOST_ROWS]:
        yield Item([f"{ACTION_TITLES[action.kind]}:", Code(action.subject)], action.detail, action.command)
    yield from _rest(report.actions, MOST_ROWS)


def _quarantine(report: Report) -> Iterator[Block]:
    yield Heading(["Quarantine"])
    yield Paragraph([phrases.quarantine_size(report)])
    rows: list[Sequence[Span]] = [
        [
            Code(row.test),
            phrases.reason(row),
            issue_link(row.issue),
            phrases.age(row),
            phrases.expiry(row),
            row.evidence,
        ]
        for row in report.quarantine[:MOST_ENTRIES]
    ]
    if rows:
        yield Table(["Test", "Reason", "Issue", "Age", "Expires", "Evidence"], rows)
    yield from _rest(report.quarantine, MOST_ENTRIES)


def _incidents(report: Report) -> Iterator[Block]:
    if report.incidents:
        yield Heading(["Incidents by cause"])
    for incident in report.incidents[:MOST_INCIDENTS]:
        yield Heading([incident.error], 3)
        yield Bullets(list(_incident_facts(incident)))
        if incident.reproduce:
            yield Listing(incident.reproduce)
        if incident.traceback:
            caption = "Traceback with blocking launches" if incident.launch_blocking else "Traceback"
            yield Listing(shorten(incident.traceback, TRACEBACK_CHARACTERS), caption)
    yield from _rest(report.incidents, MOST_INCIDENTS)


def _incident_facts(incident: Incident) -> Iterator[list[Span]]:
    seen = phrases.span(incident.first_seen, incident.last_seen)
    yield [f"Seen {counted(incident.count, 'time')} in {counted(len(incident.tests), 'test')}, {seen}"]
    for test in incident.tests[:TESTS_AN_INCIDENT]:
        yield [Code(test.nodeid), f"({test.verdict}, {counted(test.count, 'time')})"]
    if len(incident.tests) > TESTS_AN_INCIDENT:
        yield [f"and {counted(len(incident.tests) - TESTS_AN_INCIDENT, 'more test')}"]
    if incident.message:
        yield ["Message:", Code(incident.message)]
    if incident.blamed:
        yield ["Blamed:" if incident.launch_blocking else "Surfaced:", Code(incident.blamed)]
    if incident.ci_job_url:
        yield ["CI job:", Link(incident.ci_job_url, incident.ci_job_url)]


def _rates(report: Report) -> Iterator[Block]:
    if not report.tests:
        return
    rows: list[Sequence[Span]] = [
        [
            Code(test.nodeid),
            test.verdict + (f", getting {test.trend}" if test.trend else ""),
            f"{test.failures:,} of {test.runs:,}",
            f"{phrases.percent(test.rate)} ({phrases.interval(test)})",
            test.first_seen[:10],
            test.last_seen[:10],
            Code(test.recent),
        ]
        for test in report.tests[:MOST_ROWS]
    ]
    yield Heading(["Flake rates"])
    yield Table(
        ["Test", "Verdict", "Errors", "Rate (95% interval)", "First seen", "Last seen", "Latest runs"], rows
    )
    yield from _rest(report.tests, MOST_ROWS)
    key: list[Span] = [span for mark, words in MARKS.items() for span in (Code(f"[{mark}]"), words)]
    yield Paragraph(["Latest runs, oldest first:", *key])


def _patterns(report: Report) -> Iterator[Block]:
    if report.clusters:
        yield Heading(["Failures that cluster on a machine"])
        yield Bullets([[c.dimension, Code(c.value), "had", c.evidence] for c in report.clusters[:MOST_ROWS]])
        yield from _rest(report.clusters, MOST_ROWS)
    if report.victims:
        yield Heading(["Likely victims of earlier tests"])
        victims = report.victims[:MOST_ROWS]
        yield Bullets(
            [[Code(v.nodeid), "-", v.evidence, "Usually after", Code(v.usually_after)] for v in victims]
        )
        yield from _rest(report.victims, MOST_ROWS)
