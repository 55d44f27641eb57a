"""One run's summary: in pytest's terminal, and as GitHub's job summary and annotations."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from pytest_gpuflaky.history.runs import retries_of
from pytest_gpuflaky.records.model import RunRecord
from pytest_gpuflaky.report.document import (
    Block,
    Bullets,
    Code,
    Heading,
    Listing,
    Paragraph,
    Span,
    Table,
    as_markdown,
    issue_link,
)
from pytest_gpuflaky.report.findings import Finding, duration, findings_of, retry_seconds, tally
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support.text import annotation, counted, plain_line, printable, printable_block, shorten

# One fault can fail a thousand tests. Only a verbose run shows more than this many in full.
IN_FULL = 20
QUOTED_LINES = 20
NOTICE_COLOURS = {"info": None, "warning": "yellow", "error": "red"}

SUMMARY_BYTES = 1024 * 1024
"""GitHub drops a step's whole summary if it is larger."""
ANNOTATIONS_A_LEVEL = 10
TABLE_ROWS = 100
CELL_CHARACTERS = 300
TRACEBACK_CHARACTERS = 6000
_CODE_FACTS = ("culprit", "kernel", "blamed", "raised at")


class Line(NamedTuple):
    text: str
    colour: str | None = None
    is_title: bool = False


@dataclass
class Entry:
    """One finding, shown in full, and the others that would only repeat it."""

    finding: Finding
    alike: list[Finding] = field(default_factory=list)

    @property
    def also(self) -> str:
        if not self.alike:
            return ""
        if any(finding.test.family for finding in (self.finding, *self.alike)):
            return f"{counted(len(self.alike), 'more case')} of this test faulted at the same line"
        more = f"{counted(len(self.alike), 'more test')} failed the same way"
        if self.finding.error:
            return f"{more}, with no retry"
        return more


def entries_of(record: RunRecord) -> list[Entry]:
    """Most urgent first."""
    entries: list[Entry] = []
    by_cause: dict[object, Entry] = {}
    for finding in findings_of(record):
        own_causes, shared_causes = _causes_of(finding)
        entry = next((by_cause[cause] for cause in shared_causes if cause in by_cause), None)
        if entry:
            entry.alike.append(finding)
        else:
            entry = Entry(finding)
            entries.append(entry)
        for cause in own_causes:
            by_cause.setdefault(cause, entry)
    return entries


def _causes_of(finding: Finding) -> tuple[list[object], list[object]]:
    """The causes under which later findings may join this one, and those under which it may join others."""
    test = finding.test
    error = finding.error
    if finding.heading in ("wrong-value", "failure"):
        # Each function gets its own command, but a setting that fails a hundred tests is named once.
        function = finding.is_wrong_value and test.nodeid.partition("[")[0]
        lead = finding.heading, function, finding.changed
        return [lead], [lead]
    family: list[object] = [(test.family or test.nodeid, finding.kind, test.outcome)]
    # A GPU or fixture that cannot be set up fails test after test, and only the first is retried.
    if error and test.outcome == "failed" and (error.category == "setup" or finding.kind == "broken"):
        causes = [*family, error.signature]
        return causes, causes if len(test.attempts) == 1 else family
    return family, family


def _tally_of(entries: list[Entry]) -> str:
    return tally(entry.finding.heading for entry in entries for _ in range(1 + len(entry.alike)))


def terminal_lines(
    record: RunRecord,
    settings: Settings,
    *,
    verbose: bool = False,
    only_notices: bool = False,
    name_registry: bool = False,
) -> list[Line]:
    """All that a run prints. With `name_registry`, suggested commands say which registry to change."""
    entries = entries_of(record)
    title = "GPU summary"
    if record.rank is not None:
        title = f"GPU summary, rank {record.rank}"
    if entries:
        title += f": {_tally_of(entries)}"
    if only_notices:
        lines = _titled(title, notice_lines(record))
    else:
        registry = None
        if name_registry:
            registry = str(settings.registry)
        lines = _titled(title, section_lines(record, entries, registry, verbose))
        standings = tally(failure.standing for failure in record.failures)
        lines += _titled(f"Is this failure mine? {standings}", standing_lines(record, verbose))
    if os.environ.get("GITHUB_ACTIONS", "").lower() == "true":
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or settings.root)
        lines += map(Line, annotations(record, entries, settings.root, workspace))
    return lines


def _titled(title: str, lines: list[Line]) -> list[Line]:
    if not lines:
        return []
    return [Line(title, "cyan", is_title=True), *lines]


def section_lines(
    record: RunRecord, entries: list[Entry], registry: str | None = None, verbose: bool = False
) -> list[Line]:
    """Lines are never wrapped, so that each command can be pasted."""
    if verbose:
        shown = len(entries)
    else:
        shown = IN_FULL
    lines = [line for entry in entries[:shown] for line in _in_full(entry, registry)]
    lines += _in_brief([entry.finding for entry in entries[shown:]])
    lines += map(Line, run_totals(record))
    return [Line(plain_line(line.text), line.colour) for line in lines] + notice_lines(record)


def standing_lines(record: RunRecord, verbose: bool = False) -> list[Line]:
    """Empty where there was no history to judge by."""
    lines = []
    judged = [failure for failure in record.failures if failure.grounds]
    for standing, group in groupby(judged, lambda failure: failure.standing):
        failures = list(group)
        colour = "red" if standing == "new" else "yellow"
        if verbose:
            shown = failures
        else:
            shown = failures[:IN_FULL]
        lines += [
            Line(plain_line(f"{standing}: {failure.nodeid} ({failure.grounds})"), colour) for failure in shown
        ]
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
    retried = [test for test in record.tests if retries_of(test)]
    if retried:
        yield f"Retrying {counted(len(retried), 'test')} took {duration(sum(map(retry_seconds, retried)))}."
    if (cost := record.replay_cost).tests:
        yield (
            f"Replaying {counted(cost.tests, 'earlier test')}, so that no restart hides a failure, "
            f"took {duration(cost.seconds)}. To trade that proof for speed: --gpuflaky-replay=SECONDS or none"
        )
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


def _headline(finding: Finding) -> Line:
    colour = "red" if finding.test.outcome == "failed" else "yellow"
    return Line(f"{finding.heading}: {finding.test.nodeid} ({finding.test.outcome})", colour)


def _in_full(entry: Entry, registry: str | None) -> Iterator[Line]:
    finding = entry.finding
    yield _headline(finding)
    if finding.explanation:
        yield Line(f"  {finding.explanation}")
    steps, add_command = finding.steps(registry)
    details = [*finding.facts, ("also", entry.also), ("reproduce", finding.test.reproduce), *steps]
    yield from (Line(f"  {label + ':':<11}{text}") for label, text in details if text)
    if add_command:
        yield Line(" " * 13 + add_command)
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
            headline = _headline(finding)
            yield Line(f"{headline.text} {finding.label}", headline.colour)
    if findings:
        yield Line(f"Run with -v, or run gpuflaky report, for the details of {len(findings):,} more.")


def append_summary(path: Path, record: RunRecord) -> None:
    with path.open("ab") as file:
        # Other commands in the step write here too, before us and after us, so take half of what is left.
        file.write(job_summary(record, (SUMMARY_BYTES - file.tell()) // 2).encode())


def job_summary(record: RunRecord, room_bytes: int) -> str:
    ending = as_markdown([Paragraph(["The rest did not fit. See", Code("gpuflaky report")])])
    text = "\n"
    room_bytes -= len(text) + len(ending)
    if room_bytes < 0:
        return ""
    for blocks in _summary_parts(record, entries_of(record)):
        part = as_markdown(blocks)
        room_bytes -= len(part.encode())
        if room_bytes < 0:
            return text + ending
        text += part
    return text


def _summary_parts(record: RunRecord, entries: list[Entry]) -> Iterator[list[Block]]:
    if record.rank is None:
        rank = ""
    else:
        rank = f" (rank {record.rank})"
    judged = [failure for failure in record.failures if failure.grounds]
    if judged:
        rows: list[list[Span]] = [
            [failure.standing, _cell(failure.nodeid), failure.grounds] for failure in judged
        ]
        title = f"Is this failure mine?{rank} {tally(failure.standing for failure in judged)}"
        yield [Heading([title]), *_table(["Standing", "Test", "Why"], rows)]
    if entries or record.tests or record.notices:
        yield [Heading([f"GPU tests{rank}: {_tally_of(entries) or 'no errors'}"])]
    for notice in record.notices:
        yield [Paragraph([f"{notice.level.capitalize()}:", notice.text])]
    if entries:
        yield _table(["Verdict", "Test", "Outcome", "Error"], [_entry_row(entry) for entry in entries])
    yield [Paragraph([total]) for total in run_totals(record)]
    held: list[list[Span]] = [
        [_cell(test.nodeid), test.outcome, shorten(note.reason, CELL_CHARACTERS), issue_link(note.issue)]
        for test in record.tests
        if (note := test.quarantine)
    ]
    if held:
        yield [Heading(["In quarantine"], 3), *_table(["Test", "Outcome", "Reason", "Issue"], held)]
    for entry in entries[:TABLE_ROWS]:
        yield list(_details(entry))


def _table(columns: list[str], rows: list[list[Span]]) -> list[Block]:
    if len(rows) > TABLE_ROWS:
        more = [Paragraph([f"And {len(rows) - TABLE_ROWS:,} more."])]
    else:
        more = []
    return [Table(columns, rows[:TABLE_ROWS]), *more]


def _entry_row(entry: Entry) -> list[Span]:
    finding = entry.finding
    label = finding.error.label if finding.error else ""
    outcome: str = finding.test.outcome
    if entry.alike:
        outcome += f", like {len(entry.alike):,} more"
    return [finding.heading, _cell(finding.test.nodeid), outcome, _cell(label)]


def _cell(text: str) -> Code:
    return Code(shorten(text, CELL_CHARACTERS))


def _details(entry: Entry) -> Iterator[Block]:
    finding = entry.finding
    yield Heading([f"{finding.heading}:", _cell(finding.test.nodeid)], 3)
    if finding.explanation:
        yield Paragraph([finding.explanation])
    steps, add_command = finding.steps()
    facts: list[list[Span]] = [
        [f"{label.capitalize()}:", _cell(text) if label in _CODE_FACTS else text]
        for label, text in (*finding.facts, ("also", entry.also), *steps)
        if text
    ]
    if add_command:
        facts[-1].append(Code(add_command))
    yield Bullets(facts)
    if finding.test.reproduce:
        yield Listing(finding.test.reproduce)
    if finding.spoken and finding.spoken.quotation:
        yield Listing(shorten(finding.spoken.quotation, TRACEBACK_CHARACTERS), "What that process printed")
    if finding.witness.traceback:
        caption = "Traceback"
        if finding.is_exact:
            caption = "Traceback with blocking launches"
        yield Listing(shorten(finding.witness.traceback, TRACEBACK_CHARACTERS), caption)


def annotations(record: RunRecord, entries: list[Entry], root: Path, workspace: Path) -> list[str]:
    """Workflow commands. Findings with one cause at one line share one, so that ten go further."""
    by_level: dict[str, list[str]] = defaultdict(list)
    for notice in record.notices:
        if notice.level == "error":
            by_level["error"].append(annotation("error", notice.text, title="pytest-gpuflaky"))
    groups: dict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        found = entry.finding
        # A wrong value that nothing explains has no place in the code, and would take a GPU error's.
        if found.heading not in ("excused", "noted", "wrong-value") or found.changed:
            # One machine fails tests all over the suite.
            where = found.kind == "environment" or found.blamed or found.test.location or found.test.nodeid
            groups[found.heading, found.test.outcome, found.label, where, found.culprits].append(entry)
    for group in groups.values():
        first = group[0].finding
        others = sum(1 + len(entry.alike) for entry in group) - 1
        level = "error" if first.test.outcome == "failed" else "warning"
        by_level[level].append(_annotate(level, first, others, root, workspace))
    commands = [command for level in by_level.values() for command in level[:ANNOTATIONS_A_LEVEL]]
    if left_out := sum(map(len, by_level.values())) - len(commands):
        message = f"GitHub has no room for {counted(left_out, 'more GPU annotation')}. See the job summary."
        commands.append(annotation("notice", message, title="pytest-gpuflaky"))
    return commands


def _annotate(level: str, finding: Finding, others: int, root: Path, workspace: Path) -> str:
    test = finding.test
    steps, add_command = finding.steps()
    # The title names the error, but not who printed it.
    facts = [(label, text) for label, text in finding.facts if label != "error" or finding.spoken]
    details = [*facts, ("reproduce", test.reproduce), *steps]
    lines = [
        test.nodeid + (f" and {counted(others, 'other test')}" if others else ""),
        finding.explanation,
        *(f"{label.capitalize()}: {text}" for label, text in details if text),
        add_command,
    ]
    position: dict[str, object] = {}
    for source in filter(None, (finding.blamed, test.location)):
        # GitHub counts paths from the top of the repository, which may lie above pytest's rootdir.
        path = Path(os.path.realpath(root / printable(source.path)))
        top = os.path.realpath(workspace)
        if path.is_relative_to(top):
            position = {"file": path.relative_to(top).as_posix(), "line": source.line}
            break
    title = f"GPU {finding.heading}" + (f": {finding.error.label}" if finding.error else "")
    return annotation(level, "\n".join(filter(None, lines)), **position, title=shorten(title, 200))
