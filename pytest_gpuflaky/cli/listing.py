"""`gpuflaky list`, `check` and `release`, which survey the whole quarantine, markers included."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from pytest_gpuflaky.cli import format_option, say, warn
from pytest_gpuflaky.cli.project import history_option, registry_option, settings_for_reading
from pytest_gpuflaky.cli.registry import entry_hint, show_details, typed_entry, when_option
from pytest_gpuflaky.history.runs import noted_victims
from pytest_gpuflaky.quarantine.entry import Entry, read_budget, utc_today
from pytest_gpuflaky.quarantine.ledger import ReleaseTally, runner_of
from pytest_gpuflaky.quarantine.registry import Links, Registry, load_registry
from pytest_gpuflaky.quarantine.status import EntryStatus, Threshold
from pytest_gpuflaky.quarantine.survey import (
    Change,
    Listing,
    Survey,
    check_budget,
    check_entries,
    check_matches,
    count_quarantined,
    hidden_by,
    list_quarantine,
    survey_tests,
)
from pytest_gpuflaky.records.files import load_records
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import counted, json_text

_collect_option = click.option(
    "--no-collect", is_flag=True, help="Do not start pytest. This is quicker, but finds no markers."
)
_pytest_arguments = click.argument("arguments", metavar="[-- PYTEST_ARGUMENTS]", nargs=-1)
_DEFAULT = Threshold()
_HEADINGS = {
    "ready": "Ready for release",
    "gathering": "Not enough evidence yet",
    "failing": "Still failing",
    "no_evidence": "No evidence",
    "gone": "No such test",
}
_Rows = list[tuple[Listing, EntryStatus]]


@click.command()
@format_option("json")
@_collect_option
@registry_option
@_pytest_arguments
def list_command(
    output_format: str, no_collect: bool, registry: str | None, arguments: tuple[str, ...]
) -> None:
    """Show the registry's entries and the quarantine markers.

    Arguments after -- go to pytest, which collects the tests to find the markers.
    """
    settings = settings_for_reading(registry)
    loaded = load_registry(settings.registry)
    survey = None
    if not no_collect:
        survey = _survey_if_possible(settings, arguments)
    listings = _list(loaded, survey, settings)
    links = Links(settings.root, loaded.issue_url)
    if output_format == "json":
        today = utc_today()
        rows = [
            _listing_json(listing, links) | {"expired": listing.entry.expired(today)} for listing in listings
        ]
        click.echo(json_text({"entries": rows}))
        return
    for listing in listings:
        say(f"{listing.entry.test}  ({_origin(listing)})")
        show_details(listing.entry, links)
        say()
    markers = len(listings) - len(loaded.entries)
    if listings:
        say(f"{counted(len(loaded.entries), 'entry', 'entries')} and {counted(markers, 'marker')}.")
    else:
        say("Nothing is in quarantine. To add a test: gpuflaky add TEST --issue REF --reason TEXT")


def _list(registry: Registry, survey: Survey | None, settings: Settings) -> list[Listing]:
    """pytest cannot collect another runner's tests, so their entries are left as not looked for."""
    listings = list_quarantine(registry, survey, settings.root)
    unmatched = [listing.entry for listing in listings if listing.tests is not None and not listing.tests]
    foreign = _of_other_runners(unmatched, settings)
    return [replace(listing, tests=None) if listing.entry in foreign else listing for listing in listings]


def _of_other_runners(entries: list[Entry], settings: Settings) -> set[Entry]:
    by_prefix = {entry for entry in entries if runner_of(entry.test, "pytest") != "pytest"}
    unclear = [entry for entry in entries if runner_of(entry.test, "junit") == "junit"]
    ledger = ReleaseTally(unclear, markers_from_records=False)
    for record in load_records([settings.history] if settings.history and unclear else [], warn):
        ledger.add(record)
    recorded = ledger.recorded_runners()
    imported = {entry for entry, runner in recorded.items() if runner != "pytest"}
    # A job that checks the registry may have no history.
    unknown = {entry for entry in unclear if entry not in recorded}
    return by_prefix | imported | {entry for entry in unknown if _looks_imported(entry.test, settings.root)}


def _looks_imported(test: str, root: Path) -> bool:
    """Whether it is `CLASSNAME::NAME`, and not a node id whose path is mistyped or gone."""
    classname, separator, _ = test.partition("::")
    if not separator or re.search(r"\.py\b|\.(rst|md|txt|ipynb|ya?ml)$", classname):
        return False
    paths = [classname, f"{classname}.py", f"{classname.replace('.', '/')}.py", classname.partition("/")[0]]
    return not any(os.path.exists(root / path) for path in paths)


def _origin(listing: Listing) -> str:
    if listing.entry.source == "marker":
        place = f"marker at {listing.place}"
    else:
        place = listing.place
    if listing.tests is None:
        return place
    return f"{place}, {counted(len(listing.tests), 'test')}"


@click.command()
@click.option(
    "--budget", metavar="N", help="The most tests in quarantine: 40, or 2%. Default: the registry's."
)
@click.option("--base", metavar="COMMIT", help="Fail only on what has changed since, and warn of the rest.")
@format_option("json")
@_collect_option
@registry_option
@_pytest_arguments
def check_command(
    budget: str | None,
    base: str | None,
    output_format: str,
    no_collect: bool,
    registry: str | None,
    arguments: tuple[str, ...],
) -> None:
    """Fail if the quarantine is stale, unlinked or too large.

    Finds entries and markers that have expired, have no issue, are duplicates or match no test, and
    exits 1 if there are any. Arguments after -- go to pytest, which collects the tests.
    """
    settings = settings_for_reading(registry)
    if registry and not settings.registry.exists():
        raise InputError(f"--registry: {settings.registry} does not exist.")
    loaded = load_registry(settings.registry)
    budget = _usable_budget(budget or loaded.budget, no_collect)
    survey = None
    if not no_collect:
        survey = survey_tests(settings.root, arguments)
    listings = _list(loaded, survey, settings)
    findings = list(check_entries(listings, utc_today()))
    quarantined = count_quarantined(listings, utc_today())
    collected = None
    if survey:
        collected = len(survey.nodeids)
        looked_for = [listing for listing in listings if listing.tests is not None]
        findings += check_matches(looked_for, survey)
        _mention_unchecked(listings, survey)
    if budget:
        findings += check_budget(budget, quarantined, collected or 0, settings.registry.name)
    change = None
    if base:
        change = Change(base, settings.root, loaded, listings)
    warnings = [
        finding
        for finding in findings
        if finding.rule == "expiring" or (change and not change.caused(finding))
    ]
    findings = [finding for finding in findings if finding not in warnings]
    if output_format == "json":
        totals = {
            "entries": len(listings),
            "quarantined": quarantined,
            "collected": collected,
            "budget": budget,
        }
        click.echo(
            json_text(
                {"findings": list(map(asdict, findings)), "warnings": list(map(asdict, warnings)), **totals}
            )
        )
    else:
        for warning in warnings:
            say(f"{warning.place}: warning: {warning.rule}: {warning.message}")
        for finding in findings:
            say(f"{finding.place}: {finding.rule}: {finding.message}")
        result = "No problems"
        if findings:
            result = counted(len(findings), "problem")
        if warnings:
            result += f" and {counted(len(warnings), 'warning')}"
        size = ""
        if collected:
            size = f", which quarantine {quarantined} of {counted(collected, 'test')}"
        say(f"{result} in {counted(len(listings), 'entry or marker', 'entries and markers')}{size}.")
    click.get_current_context().exit(1 if findings else 0)


def _usable_budget(text: str | None, no_collect: bool) -> str | None:
    try:
        budget = None
        if text is not None:
            budget = read_budget(text)
    except ValueError as error:
        raise InputError(f"--budget: {error}") from None
    if budget and budget.endswith("%") and no_collect:
        raise InputError(
            f"A budget of {budget} needs the tests. Drop --no-collect, or give --budget a number."
        )
    return budget


def _mention_unchecked(listings: list[Listing], survey: Survey) -> None:
    for listing in listings:
        test = listing.entry.test
        if not listing.tests and (module := hidden_by(test, survey.skipped)):
            warn(f"{test} was not looked for: {module} skips itself on this machine.")


def _share(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = 0
    if not 1e-9 <= share < 1:
        raise click.BadParameter(f"expected a share between 0 and 1, such as 0.01 or 1%, not {text!r}")
    return share


@click.command()
@click.option("--write", is_flag=True, help="Remove the entries that are ready from the registry.")
@click.option(
    "--only", metavar="TEST", help="Judge only this test's entry. If it has several, pick one with --when."
)
@when_option
@click.option(
    "--max-rate",
    metavar="SHARE",
    default=f"{_DEFAULT.max_rate:.0%}",
    callback=_share,
    help=f"The failure rate to rule out. Default: {_DEFAULT.max_rate:.0%}.",
)
@click.option(
    "--confidence",
    metavar="SHARE",
    default=f"{_DEFAULT.confidence:.0%}",
    callback=_share,
    help=f"How surely to rule it out. Default: {_DEFAULT.confidence:.0%}.",
)
@click.option(
    "--min-runs",
    metavar="N",
    type=click.IntRange(1),
    default=_DEFAULT.runs,
    help=f"The fewest runs that the passes must come from. Default: {_DEFAULT.runs}.",
)
@click.option(
    "--min-processes",
    metavar="N",
    type=click.IntRange(1),
    default=_DEFAULT.processes,
    help=f"The fewest processes that the passes must come from. Default: {_DEFAULT.processes}.",
)
@format_option("json")
@_collect_option
@registry_option
@history_option
@_pytest_arguments
def release_command(
    write: bool,
    only: str | None,
    when: tuple[str, ...],
    max_rate: float,
    confidence: float,
    min_runs: int,
    min_processes: int,
    output_format: str,
    no_collect: bool,
    registry: str | None,
    history: str | None,
    arguments: tuple[str, ...],
) -> None:
    """List quarantined tests that have proved healthy.

    The evidence comes from runs with --gpuflaky-quarantined=only or run, and --gpuflaky-repeat. Arguments
    after -- go to pytest, which collects the tests to find the markers.
    """
    settings = settings_for_reading(registry, history)
    if history and settings.history and not settings.history.exists():
        raise InputError(f"--history: {settings.history} does not exist.")
    loaded = load_registry(settings.registry)
    survey = None
    if not no_collect:
        survey = _survey_if_possible(settings, arguments)
    threshold = Threshold(max_rate, confidence, min_runs, min_processes)
    listings = _list(loaded, survey, settings)
    if when and only is None:
        raise InputError("--when picks one of a test's entries, so it needs --only TEST.")
    if only is None:
        chosen = listings
    else:
        chosen = _only(typed_entry(settings.root, only, when), listings)
    rows = _weigh(listings, survey, settings, threshold)
    if only is not None:
        rows = [row for row in rows if row[0] in chosen]
    ready = [each.entry for each, status in rows if status.state == "ready"]
    removed = []
    if write:
        removed = _remove(settings.registry, ready)
    if output_format == "json":
        links = Links(settings.root, loaded.issue_url)
        entries = [
            _listing_json(each, links) | _status_json(status) | {"removed": each.entry in removed}
            for each, status in rows
        ]
        click.echo(
            json_text({"threshold": asdict(threshold) | {"passes": threshold.passes}, "entries": entries})
        )
    elif rows:
        _show(rows, threshold)
        picked = []
        if only is not None:
            picked = ["--only", only, *(f"--when={condition}" for condition in when)]
        command = shlex.join(["gpuflaky", "release", "--write", *picked])
        _advise(rows, removed, None if write else command, settings.registry)
    else:
        say("Nothing is in quarantine.")


def _only(wanted: Entry, listings: list[Listing]) -> list[Listing]:
    namesakes = [listing for listing in listings if listing.entry.test == wanted.test]
    exact = [listing for listing in namesakes if listing.entry.identity == wanted.identity]
    if chosen := exact or ([] if str(wanted.when) else namesakes):
        return chosen
    hint = (
        entry_hint(wanted.test, [listing.entry for listing in listings]) or "`gpuflaky list` shows them all."
    )
    raise InputError(f"--only: there is no such entry for {wanted.test}. {hint}")


def _weigh(listings: list[Listing], survey: Survey | None, settings: Settings, threshold: Threshold) -> _Rows:
    history = settings.history
    ledger = ReleaseTally(
        [listing.entry for listing in listings],
        markers_from_records=False,
        collected=survey.nodeids if survey else (),
        victims=noted_victims(history),
    )
    for record in load_records([history] if history and listings else [], warn):
        ledger.add(record)
    for listing in listings:
        if listing.tests:
            ledger.expect(listing.entry, listing.tests)
        elif survey and listing.tests is None:
            ledger.note_other_runner(listing.entry)
        elif survey and not hidden_by(listing.entry.test, [*survey.skipped, *survey.broken]):
            ledger.note_uncollected(listing.entry)
    # Where pytest finds no test at all, this folder may hold only the registry and the history.
    checkout = None
    if survey and (survey.nodeids or survey.skipped):
        checkout = settings.root
    return list(zip(listings, ledger.statuses(threshold, root=checkout), strict=True))


def _remove(registry: Path, ready: list[Entry]) -> list[Entry]:
    from pytest_gpuflaky.quarantine.editing import edit_registry

    removed: list[Entry] = []
    if any(entry.source == "registry" for entry in ready):
        with edit_registry(registry) as editor:
            for entry in ready:
                # An entry that somebody has changed meanwhile is not the one that was judged.
                if entry in editor.entries:
                    editor.remove(entry)
                    removed.append(entry)
    return removed


def _status_json(status: EntryStatus) -> dict[str, Any]:
    return {
        "state": status.state,
        "summary": status.summary,
        "missing_passes": status.missing_passes,
        "missing_runs": status.missing_runs,
        "missing_processes": status.missing_processes,
        "missing_in_place": status.missing_in_place,
        "gather": status.gather,
        "always_failing": status.always_failing,
        "misses": status.misses and asdict(status.misses),
        "evidence": list(map(asdict, status.tests)),
    }


def _show(rows: _Rows, threshold: Threshold) -> None:
    enough = min(threshold.processes, threshold.passes)
    processes = counted(enough, "process", "processes")
    say(
        f"A test needs {counted(threshold.passes, 'pass', 'passes')} since its last failure, over at least "
        f"{counted(threshold.runs, 'run')} and {processes}: a failure rate under "
        f"{threshold.max_rate * 100:g}% at {threshold.confidence * 100:g}% confidence."
    )
    for state, heading in _HEADINGS.items():
        if group := [(listing, status) for listing, status in rows if status.state == state]:
            say()
            say(f"{heading}:")
        for listing, status in group:
            say(f"  {listing.entry.test} ({listing.place})")
            say(f"    {status.summary}")
            if state == "ready" and min(test.processes for test in status.tests) < enough:
                say("    Fewer processes are enough for a victim, and in observe mode, which cannot restart.")
    say()


def _advise(rows: _Rows, removed: list[Entry], command: str | None, registry: Path) -> None:
    ready = [listing for listing, status in rows if status.state == "ready"]
    if removed:
        say(f"Removed {counted(len(removed), 'entry', 'entries')} from {registry.name}.")
    elif command and any(listing.entry.source == "registry" for listing in ready):
        say(f"To remove the entries that are ready: {command}")
    for listing in ready:
        if listing.entry.source == "marker":
            say(f"Delete the gpu_quarantine marker at {listing.place} by hand.")
    for test in dict.fromkeys(listing.entry.test for listing, status in rows if status.state == "gone"):
        say(f"To remove the entry of a deleted test: {shlex.join(['gpuflaky', 'remove', test])}")
    waiting = [status for _, status in rows if status.state in ("gathering", "no_evidence")]
    for gather in dict.fromkeys(status.gather for status in waiting):
        say(f"To gather evidence: {gather}")


def _survey_if_possible(settings: Settings, arguments: Sequence[str]) -> Survey | None:
    """The registry is worth showing even on a machine that cannot import the tests."""
    try:
        survey = survey_tests(settings.root, arguments)
    except InputError as error:
        warn(f"markers are left out, because {error}")
        return None
    if survey.broken:
        warn(f"markers in these are left out, as pytest could not collect them: {', '.join(survey.broken)}")
    return survey


def _listing_json(listing: Listing, links: Links) -> dict[str, Any]:
    entry = listing.entry
    table = entry.as_table()
    return {
        "test": entry.test,
        "source": entry.source,
        "place": listing.place,
        "issue": entry.issue,
        "link": link if "://" in (link := links.resolve(entry.issue) or "") else None,
        "reason": entry.reason,
        "error": [int(selector) if selector.isdigit() else selector for selector in entry.error],
        "max_miss": entry.max_miss,
        "added": table.get("added"),
        "expires": table.get("expires"),
        "when": table.get("when", {}),
        "matches": None if listing.tests is None else len(listing.tests),
    }
