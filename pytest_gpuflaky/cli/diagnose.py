"""`gpuflaky diagnose` and `diff`, and the layout of their results."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from pytest_gpuflaky.cli import format_option
from pytest_gpuflaky.cli.project import history_option, project_settings
from pytest_gpuflaky.diagnose.causes import Cause
from pytest_gpuflaky.diagnose.diagnosis import Diagnosis, Evidence, Failure
from pytest_gpuflaky.diagnose.drift import Change
from pytest_gpuflaky.diagnose.model import DEFAULT_RUNS, MIN_RUNS
from pytest_gpuflaky.diagnose.sanitizer import Check
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.report.document import Block, Bullets, Code, Heading, Listing, Paragraph, Span, Table
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import counted, json_text, parse_duration, plain_line, shorten

LOG_INTERVAL_SECONDS = 30


def _seconds(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 0 < (seconds := parse_duration(text)) < math.inf:
            return seconds
    raise click.BadParameter(f"expected a time above 0, such as 90, 15m or 2h, not {text!r}")


@click.command("diagnose")
@click.argument("test", required=False)
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- PYTEST_ARGUMENTS]")
@click.option("--command", metavar="COMMAND", help="Diagnose this command line, in place of a pytest test.")
@click.option(
    "--env",
    "variables",
    metavar="NAME=A,B",
    multiple=True,
    help="Compare these values of a variable; the word unset removes it. Repeatable.",
)
@click.option("--launcher", metavar="COMMAND", help='Run each attempt under this, as in "mpirun -n 2".')
@click.option(
    "--budget",
    metavar="TIME",
    default="10m",
    callback=_seconds,
    help="Stop after this long: 90, 15m or 2h. Default: 10m.",
)
@click.option(
    "--timeout",
    metavar="TIME",
    callback=_seconds,
    help="Deadline for one test. Default: 10 x its slowest pass, or half the budget; at least 30 s.",
)
@click.option(
    "--runs",
    metavar="N",
    type=click.IntRange(min=MIN_RUNS),
    default=DEFAULT_RUNS,
    help=f"Repeat each experiment at most this often. Default: {DEFAULT_RUNS}.",
)
@click.option("--no-sanitizer", is_flag=True, help="Do not run compute-sanitizer.")
@history_option
@format_option("markdown", "json")
def diagnose_command(
    test: str | None,
    pytest_arguments: tuple[str, ...],
    command: str | None,
    variables: tuple[str, ...],
    launcher: str | None,
    budget: float,
    timeout: float | None,
    runs: int,
    no_sanitizer: bool,
    history: str | None,
    output_format: str,
) -> None:
    """Find why a test fails, by experiments in fresh processes.

    TEST is a node id. It is repeated with and without blocking launches, after the tests that ran before it,
    with fixed and varied seeds, and under compute-sanitizer, until the evidence is clear. For a wrong value
    it looks for the cause: a setting, uninitialised memory, a tight tolerance or a bug.

    Ctrl-C gives the result so far. Exits 0 only if the failure could not be reproduced and nothing was found.
    """
    if not process_tree.AVAILABLE:
        raise InputError("gpuflaky diagnose runs only on Linux.")
    from pytest_gpuflaky.diagnose.diagnosis import Request, diagnose
    from pytest_gpuflaky.diagnose.model import parse_modes
    from pytest_gpuflaky.diagnose.runner import Subject, parse_command, parse_launcher
    from pytest_gpuflaky.report.document import as_markdown, as_text

    if test is not None and command is None:
        subject = Subject(test, launcher=parse_launcher(launcher), arguments=pytest_arguments)
    elif test is None and command is not None:
        subject = Subject(command, parse_command(command), parse_launcher(launcher))
    else:
        raise InputError(
            "Give either a test, such as tests/test_a.py::test_save, or one quoted command line, "
            "such as --command 'python solve.py'."
        )
    request = Request(subject, parse_modes(variables), runs, budget, not no_sanitizer)
    settings = project_settings(history=history)
    if timeout:
        settings = settings._replace(timeout=timeout)
    with _progress() as progress:
        diagnosis = diagnose(request, settings, progress)
    if output_format == "json":
        click.echo(json_text(diagnosis))
    else:
        render = as_text if output_format == "text" else as_markdown
        click.echo(render(diagnosis_blocks(diagnosis)), nl=False)
    raise SystemExit(1 if diagnosis.has_findings else 0)


@contextmanager
def _progress() -> Iterator[Callable[[str, int], None]]:
    """One changing line on a terminal; in a log, a line now and then."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its thread would make starting processes unsafe.
    layout = "{elapsed}, {n} runs done; now: {desc}"
    live = os.isatty(2)
    with tqdm(bar_format=layout, leave=False, miniters=0, delay=0 if live else math.inf) as bar:
        logged = 0.0

        def show(activity: str, runs: int) -> None:
            nonlocal logged
            bar.set_description_str(plain_line(activity), refresh=False)
            bar.update(runs - bar.n)
            if not live and bar.format_dict["elapsed"] >= logged + LOG_INTERVAL_SECONDS:
                logged = bar.format_dict["elapsed"]
                click.echo(str(bar), err=True)

        yield show


@click.command("diff")
@click.argument("good", type=click.Path(path_type=Path))
@click.argument("bad", type=click.Path(path_type=Path))
@format_option("markdown", "json")
def diff_command(good: Path, bad: Path, output_format: str) -> None:
    """Show what changed in the environment between two runs.

    GOOD and BAD are run records, from the history or --gpuflaky-json. Changes to the driver, CUDA, cards,
    packages, variables, the project's own facts and commit are listed, GPU-related ones first. Exits 1 if
    there are any.
    """
    from pytest_gpuflaky.diagnose.drift import compare
    from pytest_gpuflaky.records.files import read_record
    from pytest_gpuflaky.report.document import as_markdown, as_text

    before = read_record(good)
    after = read_record(bad)
    changes = compare(before.environment, after.environment)
    if output_format == "json":
        click.echo(json_text({"version": 1, "good": before.run_id, "bad": after.run_id, "changes": changes}))
    else:
        render = as_text if output_format == "text" else as_markdown
        click.echo(render(change_blocks(changes)), nl=False)
    raise SystemExit(1 if changes else 0)


# Lay out a diagnosis or a list of changes, for the terminal and for Markdown alike.

MAX_LISTED = 20
MAX_CHARACTERS = 200
MAX_BARS = 10
LONGEST_BAR = 30
# Each bar of the histogram spans one of these factors. Uses outside this range join the outermost bars.
BAR_FACTORS = (2**0.25, 2**0.5, 2.0, 10**0.5, 10.0, 100.0)
SMALLEST_USE_DRAWN = 1e-6
LARGEST_USE_DRAWN = 1e9


def diagnosis_blocks(diagnosis: Diagnosis) -> Iterator[Block]:
    yield Heading([f"{diagnosis.verdict}:", Code(diagnosis.test)], level=1)
    yield Paragraph(
        [diagnosis.summary, "" if diagnosis.p_value is None else f"(p = {diagnosis.p_value:.2g})"]
    )
    if diagnosis.cause:
        yield from _cause(diagnosis.cause)
    if diagnosis.kernel:
        yield Paragraph(["The kernel that faulted:", Code(diagnosis.kernel)])
    if misses := diagnosis.misses:
        low, median, high = (f"{miss:.3g}" for miss in (misses.smallest, misses.median, misses.largest))
        if low == high:
            size = low
        else:
            size = f"{low} to {high} (median {median})"
        failed = counted(misses.count, "failure")
        yield Paragraph([f"In {failed}, the worst element was off by {size} times its tolerance."])
    if diagnosis.seed is not None and diagnosis.reproduce:
        yield Paragraph([f"To fail with seed {diagnosis.seed}:"])
        yield Listing(diagnosis.reproduce)
    for warning in diagnosis.warnings:
        yield Paragraph(["WARNING:", warning])
    if diagnosis.stopped:
        yield Paragraph([f"Stopped early: {diagnosis.stopped}."])
    if diagnosis.culprits:
        yield Heading(["Culprits"])
        yield _some([[Code(culprit)] for culprit in diagnosis.culprits])
    if diagnosis.experiments:
        yield Heading(["Experiments"])
        yield Table(["Experiment", "Failed", "Rate", "95% interval"], list(map(_row, diagnosis.experiments)))
    if failures := [_failure(e, failure) for e in diagnosis.experiments for failure in e.failures]:
        yield _some(failures)
    if diagnosis.sanitizer:
        yield from _sanitizer(diagnosis.sanitizer)
    if drift := diagnosis.drift:
        yield Heading(["Drift"])
        good, bad = (f"({run.run_id}, {run.started_at})" for run in (drift.good, drift.bad))
        yield Paragraph([f"From the last good run {good} to the first bad one {bad}:"])
        yield from change_blocks(drift.changes)
    if diagnosis.notes:
        yield Heading(["Notes"])
        yield _some([[note] for note in diagnosis.notes])
    yield from _commands(diagnosis)
    yield Paragraph([f"{counted(diagnosis.runs, 'run')} in {diagnosis.seconds:.0f} s."])


def _cause(cause: Cause) -> Iterator[Block]:
    where: list[Span] = []
    if cause.where:
        where = [Code(cause.where)]
    yield Paragraph([f"Cause: {cause.kind}", *where])
    yield Paragraph([cause.summary])
    if cause.uses:
        yield Paragraph(["Runs, by the share of the tolerance that they used:"])
        yield Listing(histogram(cause.uses))


def histogram(uses: Sequence[float]) -> str:
    """On a logarithmic scale, on which a gap shows. No bar straddles the tolerance."""
    # The lowest tenth, often exact, would stretch the scale and say nothing.
    floor = max(sorted(uses)[len(uses) // 10], SMALLEST_USE_DRAWN)
    drawn = [min(max(use, min(floor, 1)), LARGEST_USE_DRAWN) for use in uses]
    for factor in BAR_FACTORS:
        counts = Counter(math.ceil(math.log(use, factor)) for use in drawn)
        if max(counts) - min(counts) < MAX_BARS:
            break
    lines = []
    for power in range(min(counts), max(counts) + 1):
        if power == 1:
            lines.append(f"{'':-<18} tolerance")
        if factor**power >= LARGEST_USE_DRAWN:
            label = "above that"
        else:
            label = f"up to {factor**power:.3g}"
        bar = "#" * math.ceil(LONGEST_BAR * counts[power] / max(counts.values()))
        lines.append(f"{label:<15}{counts[power]:>3} {bar}".rstrip())
    return "\n".join(lines)


def change_blocks(changes: Sequence[Change]) -> Iterator[Block]:
    if not changes:
        yield Paragraph(["Nothing that the records hold has changed."])
    for title, related in (("GPU-related", True), ("Other", False)):
        if rows := [_change(change) for change in changes if change.gpu_related == related]:
            yield Table([title, "Good", "Bad"], rows)


def _change(change: Change) -> list[Span]:
    absent = {"package": "not installed", "variable": "unset"}.get(change.kind, "unknown")
    good, bad = (absent if value is None else Code(value or '""') for value in (change.good, change.bad))
    return [Code(change.name) if change.kind in ("package", "variable", "fact") else change.name, good, bad]


def _row(evidence: Evidence) -> list[Span]:
    low, high = evidence.interval
    name = evidence.name + ("" if evidence.in_force else " (NOT IN FORCE)")
    if evidence.rate is None:
        return [name, "no result", "", ""]
    return [name, f"{evidence.failed} of {evidence.runs}", f"{evidence.rate:.0%}", f"{low:.0%} to {high:.0%}"]


def _failure(evidence: Evidence, failure: Failure) -> list[Span]:
    spans: list[Span] = [
        f"{evidence.name}, {failure.count}x:",
        Code(shorten(failure.message, MAX_CHARACTERS)),
    ]
    spans += failure.health
    if failure.ranks:
        fates: dict[str, list[str]] = {}
        for rank in failure.ranks:
            fates.setdefault(rank.outcome, []).append(str(rank.rank))
        spans.append(
            "(" + "; ".join(f"rank {', '.join(ranks)} {fate}" for fate, ranks in fates.items()) + ")"
        )
    if failure.log:
        return [*spans, "Log:", Code(failure.log)]
    return spans


def _sanitizer(checks: list[Check]) -> Iterator[Block]:
    yield Heading(["compute-sanitizer"])
    rows: list[list[Span]] = [[c.tool, c.status, c.test.replace("_", " "), Code(c.log or "")] for c in checks]
    yield Table(["Tool", "Result", "Test", "Log"], rows)
    for check in checks:
        items: list[list[Span]] = []
        if check.note:
            items = [[f"{check.tool}: {check.note}"]]
        for finding in check.findings:
            kernel: list[Span] = []
            if finding.kernel:
                kernel = ["in", Code(shorten(finding.kernel, MAX_CHARACTERS))]
            source: list[Span] = []
            if finding.source:
                source = ["at", Code(finding.source)]
            items.append([f"{check.tool}: {finding.kind}", *kernel, *source, f"({finding.count:,}x)"])
        if items:
            yield _some(items)


def _commands(diagnosis: Diagnosis) -> Iterator[Block]:
    commands = [(evidence.name, evidence.command) for evidence in diagnosis.experiments]
    commands += [(check.tool, check.command) for check in diagnosis.sanitizer]
    if commands:
        yield Heading(["Commands"])
    for name, command in commands:
        yield Paragraph([f"{name}:"])
        yield Listing(command)


def _some(items: list[list[Span]]) -> Bullets:
    if len(items) <= MAX_LISTED:
        return Bullets(items)
    rest: list[Span] = [f"and {len(items) - MAX_LISTED:,} more; --format json lists all"]
    return Bullets([*items[:MAX_LISTED], rest])
