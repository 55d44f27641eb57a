"""Our sections of pytest's summary."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pytest_gpuflaky.records.model import RunRecord
from pytest_gpuflaky.report.findings import Finding, counted, duration, retry_seconds
from pytest_gpuflaky.text import plain_line, printable_block

# One fault can fail a thousand tests. Only a verbose run shows more than this many in full.
IN_FULL = 20
QUOTED_LINES = 20
NOTICE_COLOURS = {"info": None, "warning": "yellow", "error": "red"}


class Line(NamedTuple):
    text: str
    colour: str | None = None


def section_lines(
    record: RunRecord, findings: list[Finding], registry: str | None = None, verbose: bool = False
) -> list[Line]:
    """Lines are never wrapped, so that each command can be pasted."""
    findings, echoes = _without_echoes(findings)
    shown = len(findings) if verbose else IN_FULL
    lines = [line for finding in findings[:shown] for line in _in_full(finding, registry, echoes)]
    lines += _in_brief(findings[shown:])
    lines += map(Line, run_totals(record))
    return [Line(plain_line(line.text), line.colour) for line in lines] + notice_lines(record)


def standing_lines(record: RunRecord, verbose: bool = False) -> list[Line]:
    """Empty where there was no history to judge by."""
    lines = []
    for standing, group in groupby(
        filter(lambda each: each.grounds, record.failures), lambda each: each.standing
    ):
        failures, colour = list(group), "red" if standing == "new" else "yellow"
        shown = failures if verbose else failures[:IN_FULL]
        lines += [Line(plain_line(f"{standing}: {each.nodeid} ({each.grounds})"), colour) for each in shown]
        if len(failures) > len(shown):
            lines.append(Line(f"{standing}: {len(failures) - len(shown):,} more, which -v lists", colour))
    return lines


def notice_lines(record: RunRecord) -> list[Line]:
    return [
        Line(
            plain_line(f"{notice.level}: {text}" if number == 0 else f"  {text}"),
            NOTICE_COLOURS[notice.level],
        )
        for notice in record.notices
        for number, text in enumerate(notice.text.split("\n"))
    ]


def run_totals(record: RunRecord) -> Iterator[str]:
    retried = [test for test in record.tests if any(attempt.rung != "first" for attempt in test.attempts)]
    if retried:
        yield f"Retrying {counted(len(retried), 'test')} took {duration(sum(map(retry_seconds, retried)))}."
    held = [test for test in record.tests if test.quarantine]
    attempts = [attempt for test in held for attempt in test.attempts]
    if record.quarantined == "skip" and (skipped := sum(not test.attempts for test in held)):
        yield f"The quarantine kept {counted(skipped, 'test')} from running. List them with: gpuflaky list"
    if attempts and record.quarantined != "ignore":
        passes = sum(attempt.outcome == "passed" and not attempt.error for attempt in attempts)
        yield (
            f"Quarantined tests passed {passes:,} of {counted(len(attempts), 'attempt')}. "
            "See which are ready to come out with: gpuflaky release"
        )


def _without_echoes(findings: list[Finding]) -> tuple[list[Finding], Counter[str]]:
    """A GPU or fixture that cannot be set up fails test after test. Counts those behind each first."""
    kept, echoes, firsts = [], Counter[str](), dict[str, str]()
    for finding in findings:
        test, error = finding.test, finding.error
        cause_is_shared = error is not None and (error.category == "setup" or finding.kind == "broken")
        if error and cause_is_shared and test.outcome == "failed":
            if len(test.attempts) == 1 and error.signature in firsts:
                echoes[firsts[error.signature]] += 1
                continue
            firsts[error.signature] = test.nodeid
        kept.append(finding)
    return kept, echoes


def _headline(finding: Finding) -> Line:
    colour = "red" if finding.test.outcome == "failed" else "yellow"
    return Line(f"{finding.heading}: {finding.test.nodeid} ({finding.test.outcome})", colour)


def _in_full(finding: Finding, registry: str | None, echoes: Counter[str]) -> Iterator[Line]:
    others = echoes[finding.test.nodeid]
    yield _headline(finding)
    yield Line(f"  {finding.explanation}")
    details = [
        *finding.facts,
        ("also", f"{counted(others, 'more test')} failed the same way, with no retry" if others else None),
        ("reproduce", finding.test.reproduce),
        ("next", finding.next_step),
    ]
    yield from (Line(f"  {label + ':':<11}{text}") for label, text in details if text)
    if command := finding.add_command(registry):
        yield Line(" " * 13 + command)
    if (spoken := finding.spoken) and spoken.quotation:
        yield Line(f"  {spoken.speaker} printed:")
        quoted = printable_block(spoken.quotation.strip("\n")).split("\n")
        if len(quoted) > QUOTED_LINES:
            quoted[QUOTED_LINES // 4 : -QUOTED_LINES * 3 // 4] = ["[...]"]
        yield from (Line(f"  | {text}") for text in quoted)
    yield Line("")


def _in_brief(findings: list[Finding]) -> Iterator[Line]:
    """pytest lists the failures itself, but a test that passed is listed nowhere else."""
    for finding in findings:
        if finding.test.outcome != "failed":
            text, colour = _headline(finding)
            yield Line(f"{text} {finding.label}", colour)
    if findings:
        yield Line(f"Run with -v, or run gpuflaky report, for the details of {len(findings):,} more.")
