"""Write the report as text, Markdown, HTML or JSON."""

import base64
import hashlib
from collections.abc import Iterator, Sequence, Sized
from itertools import groupby
from pathlib import Path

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
    as_markdown,
    as_text,
    issue_link,
)
from pytest_gpuflaky.report.findings import KINDS, counted, duration
from pytest_gpuflaky.report.model import ACTION_TITLES, MARKS, Incident, QuarantineRow, Report, TestSummary
from pytest_gpuflaky.text import is_web_link, json_text, plain_block, plain_line, shorten

# These formats are read from top to bottom. HTML and JSON hold everything.
MOST_ROWS = 100
MOST_ENTRIES = 1000
MOST_INCIDENTS = 20
TESTS_AN_INCIDENT = 10
TRACEBACK_CHARACTERS = 4000
PAGE_TRACEBACK_CHARACTERS = 20_000
PAGE = Path(__file__).with_name("page")
MARK_CLASSES = {".": "pass", "r": "error", "F": "red", "f": "other"}


def render(report: Report, format_name: str) -> str:
    if format_name == "json":
        return json_text(report) + "\n"
    if format_name == "html":
        return _page(report)
    return (as_markdown if format_name == "markdown" else as_text)(_outline(report))


def _outline(report: Report) -> Iterator[Block]:
    yield Heading(["GPU test report"], 1)
    yield Paragraph([report.guidance or coverage(report)])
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
        yield Paragraph([retry_cost(report)])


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
    yield Paragraph([quarantine_size(report)])
    rows: list[Sequence[Span]] = [
        [
            Code(row.test),
            reason(row),
            issue_link(row.issue),
            age(row),
            expiry(row),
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
    seen = span(incident.first_seen, incident.last_seen)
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
            f"{percent(test.rate)} ({interval(test)})",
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
    key: list[Span] = [part for mark, words in MARKS.items() for part in (Code(f"[{mark}]"), words)]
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


def _page(report: Report) -> str:
    """One file that needs no network."""
    import jinja2
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_printable,
    )
    environment.filters.update(
        counted=counted,
        duration=duration,
        issue_link=issue_link,
        percent=percent,
        stretches=_stretches,
        traceback=lambda text: Markup.escape(plain_block(shorten(text, PAGE_TRACEBACK_CHARACTERS))),
    )
    environment.tests["web_link"] = is_web_link
    script, style = ((PAGE / name).read_text(encoding="utf-8") for name in ("report.js", "report.css"))
    return environment.get_template("report.html").render(
        report=report,
        phrases={
            f.__name__: f
            for f in (age, coverage, expiry, interval, quarantine_size, reason, retry_cost, span)
        },
        action_titles=ACTION_TITLES,
        marks={MARK_CLASSES[mark]: words for mark, words in MARKS.items()},
        kinds=[kind for kind in KINDS if any(kind in period.verdicts for period in report.trend)],
        tallest=max([1, *(sum(period.verdicts.values()) for period in report.trend)]),
        style=Markup(style),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _printable(value: object) -> object:
    return plain_line(value) if type(value) is str else value


def _stretches(marks: str) -> list[tuple[str, int]]:
    """One element for each stretch of equal runs keeps a page of thousands of tests small."""
    return [(MARK_CLASSES[mark], len(list(group))) for mark, group in groupby(marks)]


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def interval(test: TestSummary) -> str:
    return " to ".join(map(percent, test.interval))


def span(first: str, last: str) -> str:
    return f"on {first[:10]}" if first[:10] == last[:10] else f"from {first[:10]} to {last[:10]}"


def coverage(report: Report) -> str:
    errors = sum(incident.count for incident in report.incidents)
    found = (
        f"{counted(errors, 'incident')} in {counted(len(report.tests), 'test')}"
        if errors
        else "no GPU errors"
    )
    return (
        f"{counted(report.runs, 'run')} {span(report.first_run or '', report.last_run or '')}, with {found}."
    )


def quarantine_size(report: Report) -> str:
    if not report.quarantine:
        return "The quarantine is empty. To add a test: gpuflaky add TEST --issue REF --reason TEXT"
    entries = counted(len(report.quarantine), "entry", "entries")
    if report.quarantined_share is None:
        return f"{entries}. Their share of the suite will show after a recorded run."
    return (
        f"{entries}, covering {report.quarantined_tests:,} of {counted(report.suite_size, 'test')} "
        f"({percent(report.quarantined_share)} of the suite)."
    )


def retry_cost(report: Report) -> str:
    if not report.retried_tests:
        return "No test was retried."
    cost = f"Retrying {counted(report.retried_tests, 'failure')} took {duration(report.retry_seconds)}"
    return cost + (
        f", in runs that took {duration(report.run_seconds)} in all." if report.run_seconds else "."
    )


def reason(row: QuarantineRow) -> str:
    remarks = ["marker"] * (row.source == "marker") + [f"only with {row.when}"] * bool(row.when)
    return f"{row.reason} ({', '.join(remarks)})".strip() if remarks else row.reason


def age(row: QuarantineRow) -> str:
    return "unknown" if row.age_days is None else counted(row.age_days, "day")


def expiry(row: QuarantineRow) -> str:
    return f"{row.expires} (expired)" if row.expired else row.expires or "never"
