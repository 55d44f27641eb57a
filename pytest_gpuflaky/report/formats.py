"""Write the report as text, Markdown, HTML or JSON."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_gpuflaky.report.building import FIRST_STEPS, NO_HISTORY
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
from pytest_gpuflaky.report.findings import duration, span
from pytest_gpuflaky.report.model import (
    LABELS,
    MARKS,
    UNRETRIED,
    Action,
    FailedRun,
    Incident,
    Period,
    QuarantineRow,
    Report,
    Share,
    Suspect,
    TestSummary,
)
from pytest_gpuflaky.support.text import counted, is_web_link, json_text, plain_block, plain_line, shorten

STALE_DAYS = 7

# Text and Markdown are read from top to bottom. HTML and JSON hold everything.
MOST_ROWS = 100
MOST_ENTRIES = 1000
MOST_INCIDENTS = 20
TESTS_AN_INCIDENT = 10
TRACEBACK_CHARACTERS = 4000
TESTS_AN_ACTION = 5

PAGE = Path(__file__).with_name("page")
PAGE_TRACEBACK_CHARACTERS = 20_000
MOST_SHARES = 6
MARK_CLASSES = {".": "pass", "r": "error", "F": "red", "f": "unrelated"}
TOWERING = 3
"""A bar that is this many times as high as the usual high ones is cut off, lest it flatten all the rest."""


def render(report: Report, format_name: str) -> str:
    if format_name == "json":
        return json_text(report) + "\n"
    if format_name == "html":
        return render_page(report)
    return (as_markdown if format_name == "markdown" else as_text)(_outline(report))


# The phrases that all formats share.


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    if 0 < share < 0.1 or 0.99 < share < 1:
        return f"{share:.1%}"
    return f"{share:.0%}"


def interval(test: TestSummary) -> str:
    return " to ".join(map(percent, test.interval))


def coverage(report: Report) -> str:
    tests = {test.nodeid for test in report.tests}.union(
        *((t.nodeid for t in i.tests) for i in report.incidents)
    )
    errors = sum(incident.count for incident in report.incidents)
    errors += sum(test.verdicts.get(kind, 0) for test in report.tests for kind in UNRETRIED)
    if errors:
        found = f"{counted(errors, 'incident')} in {counted(len(tests), 'test')}"
    else:
        found = "no incident in any test"
    return (
        f"{counted(report.runs, 'run')} {span(report.first_run or '', report.last_run or '')}, with {found}."
    )


def is_stale(report: Report) -> bool:
    return (report.idle_days or 0) >= STALE_DAYS


def staleness(report: Report) -> str:
    return (
        f"This is not current: the newest run is {report.idle_days} days old. "
        "Check that CI still runs the tests, and keeps their records."
    )


def all_clear(report: Report) -> str:
    if is_stale(report):
        return f"Nothing needed action by {(report.last_run or '')[:10]}."
    return "Nothing needs action."


def course(test: TestSummary) -> str:
    if test.gone:
        return f"not run since {test.last_run[:10]}"
    if not test.trend:
        return ""
    return f"getting {test.trend}"


def quarantine_size(report: Report) -> str:
    if not report.quarantine:
        return "The quarantine is empty."
    entries = counted(len(report.quarantine), "entry", "entries")
    if report.quarantined_share is None:
        return f"{entries}. Their share of the suite will show after a recorded run."
    return (
        f"{entries}, covering {report.quarantined_tests:,} of {counted(report.suite_size, 'test')} "
        f"({percent(report.quarantined_share)} of the suite)."
    )


def retry_cost(report: Report) -> str:
    costs = []
    if report.retried_tests:
        costs.append(
            f"retrying {counted(report.retried_tests, 'failure')} took {duration(report.retry_seconds)}"
        )
    if report.replayed_tests:
        replayed = counted(report.replayed_tests, "earlier test")
        costs.append(f"replaying {replayed} took {duration(report.replay_seconds)}")
    if not costs:
        return "No test was retried."
    cost = " and ".join(costs).capitalize()
    if report.run_seconds:
        return f"{cost}, in runs that took {duration(report.run_seconds)} in all."
    return f"{cost}."


def reason(row: QuarantineRow) -> str:
    remarks = []
    if row.source == "marker":
        remarks.append("marker")
    if row.when:
        remarks.append(f"only with {row.when}")
    if row.max_miss:
        remarks.append(f"max_miss {row.max_miss:g}")
    if row.largest_miss:
        remarks.append(f"largest miss {row.largest_miss:.3g}")
    if row.suggested_max_miss and not row.max_miss:
        remarks.append(f"max_miss {row.suggested_max_miss:g} would keep it running")
    if remarks:
        return f"{row.reason} ({', '.join(remarks)})".strip()
    return row.reason


def age(row: QuarantineRow) -> str:
    if row.age_days is None:
        return "unknown"
    return counted(row.age_days, "day")


def expiry(row: QuarantineRow) -> str:
    if row.expired:
        return f"{row.expires} (expired)"
    return row.expires or "never"


def bad_cards(report: Report) -> dict[str, list[Suspect]]:
    """By test, the machines whose cards have failed it."""
    hurt = {test.nodeid for test in report.tests if "hardware" in test.verdicts}
    by_test = defaultdict(list)
    for suspect in report.suspects:
        if not suspect.bad_card:
            continue
        for nodeid in hurt.intersection(suspect.tests):
            by_test[nodeid].append(suspect)
    return by_test


def suspects_by_heading(report: Report) -> dict[str, list[Suspect]]:
    """So that the count of suspect machines is the same wherever it stands."""
    ongoing = [suspect for suspect in report.suspects if suspect.ongoing]
    return {
        "Suspect machines": [suspect for suspect in ongoing if suspect.kind != "set-up"],
        "Suspect set-ups": [suspect for suspect in ongoing if suspect.kind == "set-up"],
        "Past trouble with machines": [suspect for suspect in report.suspects if not suspect.ongoing],
    }


def others_phrase(action: Action) -> str:
    """The words before `action.tests`. Empty for a victim, whose text names its culprits."""
    if action.kind == "victim":
        return ""
    if action.kind in ("machine", "environment"):
        return "It hurt"
    return "The same goes for"


# Text and Markdown.


def _outline(report: Report) -> Iterator[Block]:
    yield Heading(["GPU test report"], 1)
    if report.runs:
        yield Paragraph([coverage(report), report.trend_summary])
    else:
        yield Paragraph([NO_HISTORY])
        for words, command in FIRST_STEPS.items():
            yield Paragraph([words])
            yield Listing(command)
    if is_stale(report):
        yield Paragraph([staleness(report)])
    yield from _list("Files passed over", [[problem] for problem in report.problems])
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
        yield Paragraph([all_clear(report)])
    for _, group in groupby(report.actions, lambda action: action.kind):
        actions = list(group)
        yield from map(_item, actions[:MOST_ROWS])
        yield from _rest(actions, MOST_ROWS)


def _item(action: Action) -> Item:
    seen = ""
    if action.last_seen:
        seen = f"({span(action.first_seen or action.last_seen, action.last_seen)})"
    label = "File an issue" if action.kind == "no_issue" else "CI job"
    link = Link(label, action.url) if is_web_link(action.url) else ""
    others = _name_tests(others_phrase(action), action.tests)
    return Item([f"{action.title}:", Code(action.subject), seen, link], action.detail, action.command, others)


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
            caption = "Traceback"
            if incident.launch_blocking:
                caption = "Traceback with blocking launches"
            yield Listing(shorten(incident.traceback, TRACEBACK_CHARACTERS), caption)
    yield from _rest(report.incidents, MOST_INCIDENTS)


def _incident_facts(incident: Incident) -> Iterator[list[Span]]:
    seen = span(incident.first_seen, incident.last_seen)
    yield [f"Seen {counted(incident.count, 'time')} in {counted(len(incident.tests), 'test')}, {seen}"]
    for test in incident.tests[:TESTS_AN_INCIDENT]:
        yield [Code(test.nodeid), f"({_tally(test.verdicts)})"]
    if len(incident.tests) > TESTS_AN_INCIDENT:
        yield [f"and {counted(len(incident.tests) - TESTS_AN_INCIDENT, 'more test')}"]
    if incident.message:
        yield ["Message:", Code(incident.message)]
    if incident.kernel:
        yield ["Kernel:", Code(incident.kernel)]
    if incident.blamed:
        yield ["Blamed:" if incident.launch_blocking else "Raised at:", Code(incident.blamed)]
    if incident.ci_job_url:
        yield ["CI job:", Link(incident.ci_job_url, incident.ci_job_url)]


def _rates(report: Report) -> Iterator[Block]:
    if not report.tests:
        return
    cards = bad_cards(report)
    rows: list[Sequence[Span]] = [
        [
            Code(test.nodeid),
            ", ".join(filter(None, (_tally(test.verdicts), course(test)))),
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
        ["Test", "Verdicts", "Errors", "Rate (95% interval)", "First seen", "Last seen", "Latest runs"], rows
    )
    yield from _rest(report.tests, MOST_ROWS)
    key: list[Span] = [part for mark, words in MARKS.items() for part in (Code(f"[{mark}]"), words)]
    yield Paragraph(["Latest runs, oldest first:", *key])
    hurt: list[list[Span]] = [
        [Code(test.nodeid), f"was hurt by a bad card: {suspect.bad_card}"]
        for test in report.tests[:MOST_ROWS]
        for suspect in cards.get(test.nodeid, ())
    ]
    if hurt:
        yield Bullets(hurt)


def _patterns(report: Report) -> Iterator[Block]:
    for heading, suspects in suspects_by_heading(report).items():
        # Those that need action have been described there.
        if not any(suspect.ongoing for suspect in suspects):
            yield from _list(heading, list(map(_past_suspect, suspects)))
    victims: list[list[Span]] = [[Code(victim.nodeid), "-", victim.evidence] for victim in report.victims]
    yield from _list("Victims of earlier tests", victims)
    notices: list[list[Span]] = [
        [f"{notice.level} ({span(notice.first_seen, notice.last_seen)}):", notice.text, notice.summary]
        for notice in report.notices
    ]
    yield from _list("Notices about whole runs", notices)


def _past_suspect(suspect: Suspect) -> list[Span]:
    seen = span(suspect.first_seen, suspect.last_seen)
    return [Code(suspect.name), f"({seen}):", suspect.detail, _name_tests("It hurt", suspect.tests)]


def _list(heading: str, items: Sequence[Sequence[Span]]) -> Iterator[Block]:
    if items:
        yield Heading([heading])
        yield Bullets(items[:MOST_ROWS])
        yield from _rest(items, MOST_ROWS)


def _name_tests(phrase: str, nodeids: list[str]) -> str:
    if not (phrase and nodeids):
        return ""
    names = ", ".join(nodeids[:TESTS_AN_ACTION])
    if len(nodeids) > TESTS_AN_ACTION:
        names += f" and {len(nodeids) - TESTS_AN_ACTION:,} more"
    return f"{phrase} {names}."


def _tally(verdicts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items())


# The HTML page, from the files in `page/`.


_PAGE_PHRASES = (
    age, all_clear, course, coverage, expiry, interval, others_phrase, quarantine_size, reason, retry_cost,
    span, staleness,
)  # fmt: skip


def render_page(report: Report) -> str:
    """One file that needs no network."""
    import jinja2
    from markupsafe import Markup

    plain = cache(plain_line)  # The same few words fill most of a long page.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    environment.filters.update(
        counted=counted,
        duration=duration,
        fragment=lambda nodeid: quote(plain_line(nodeid), safe="/:"),
        issue_link=issue_link,
        minute=lambda time: time[:16].replace("T", " "),
        parts=_parts,
        per_run=lambda rate: f"{rate:.2g}" if rate < 10 else f"{rate:,.0f}",
        percent=percent,
        recent_errors=lambda test: test.recent.count("r") + test.recent.count("F"),
        # One element for each stretch of equal runs keeps a page of thousands of tests small.
        stretches=lambda marks: [(MARK_CLASSES[mark], len(list(group))) for mark, group in groupby(marks)],
        traceback=lambda text: Markup.escape(plain_block(shorten(text, PAGE_TRACEBACK_CHARACTERS))),
    )
    environment.tests["web_link"] = is_web_link
    script, style = ((PAGE / name).read_text(encoding="utf-8") for name in ("report.js", "report.css"))
    actions_on = defaultdict(list)
    for action in report.actions:
        actions_on[action.subject].append(action)
        if action.kind in ("broken", "unconfirmed", "failing"):
            for nodeid in action.tests:
                actions_on[nodeid].append(action)
    charted = {kind for period in report.trend for kind, _ in _parts(period)}
    return environment.get_template("report.html").render(
        report=report,
        words={phrase.__name__: phrase for phrase in _PAGE_PHRASES},
        stale_days=STALE_DAYS,
        no_history=NO_HISTORY,
        first_steps=FIRST_STEPS,
        suspects=suspects_by_heading(report),
        bad_cards=bad_cards(report),
        highest_rate=_top_of_scale([period.rate or 0 for period in report.trend]),
        highest_count=_top_of_scale([sum(count for _, count in _parts(period)) for period in report.trend]),
        tests={test.nodeid: test for test in report.tests},
        worsening={test.nodeid for test in report.tests if test.trend == "worse"},
        actions_on=actions_on,
        names_of=_names(report),
        aliases={suspect.name: suspect.aliases for suspect in report.suspects},
        labels=LABELS,
        kinds=[kind for kind in (*LABELS, "run error") if kind in charted],
        marks={MARK_CLASSES[mark]: words for mark, words in MARKS.items()},
        timeline=_timeline,
        fold=_fold,
        whereabouts=_whereabouts,
        style=Markup(style),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _names(report: Report) -> dict[str, list[str]]:
    """By test or entry: the hosts, models and drivers on which it failed, and its issue."""
    names = defaultdict(list)
    for test in report.tests:
        names[test.nodeid] = [s.value for s in (*test.by_host, *test.by_model, *test.by_driver) if s.failures]
    issues = [(test.nodeid, test.issue) for test in report.tests]
    issues += [(row.test, row.issue) for row in report.quarantine]
    for subject, issue in dict.fromkeys(issues):
        names[subject] += [issue_link(issue).text, issue] if issue else []
    return names


def _parts(period: Period) -> list[tuple[str, int]]:
    parts: list[tuple[str, int]] = list(period.verdicts.items())
    if period.run_errors:
        parts.append(("run error", period.run_errors))
    return parts


def _top_of_scale(heights: Sequence[float]) -> float:
    """The highest bar, but for a few that tower over the rest."""
    ordered = sorted(filter(None, heights), reverse=True)
    if len(ordered) < 3:
        return max(ordered, default=1)
    usual_high = ordered[max(1, len(ordered) // 5)]
    return next(height for height in ordered if height <= TOWERING * usual_high)


def _timeline(test: TestSummary) -> tuple[float, str, str]:
    """The highest rate, and SVG paths for the rates and for the periods in which it ran, each 1 wide."""
    rates = [
        runs and failures / runs
        for failures, runs in zip(test.failures_by_period, test.runs_by_period, strict=True)
    ]
    peak = max(rates) or 1
    bars = "".join(f"M{at}.15 98v-{98 * rate / peak:.0f}h.7V98" for at, rate in enumerate(rates) if rate)
    stretches = ((has_runs, len(list(group))) for has_runs, group in groupby(test.runs_by_period, bool))
    ran = "".join(
        f"h{width}v-2h-{width}zm{width} 0" if has_runs else f"m{width} 0" for has_runs, width in stretches
    )
    return peak, bars, f"M0 100{ran}"


def _fold(shares: list[Share], test: TestSummary) -> list[Share]:
    shown = shares[:MOST_SHARES]
    failures = test.failures - sum(s.failures for s in shown)
    runs = test.runs - sum(s.runs for s in shown)
    if runs:
        return [*shown, Share("all others", failures, runs)]
    return shown


def _whereabouts(run: FailedRun) -> str:
    facts = (
        run.host,
        run.model,
        run.first_failed_rank is not None and f"first on rank {run.first_failed_rank}",
        run.branch,
        run.commit and f"commit {run.commit[:8]}",
        run.miss and f"{run.miss:.3g} times its tolerance",
    )
    return ", ".join(str(fact) for fact in facts if fact)
