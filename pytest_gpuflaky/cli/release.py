"""`gpuflaky release`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pytest_gpuflaky.cli.listing import collect_option, listing_json, pytest_arguments, survey_if_possible
from pytest_gpuflaky.cli.output import format_option, say, warn
from pytest_gpuflaky.cli.project import history_option, registry_option, settings_for_reading
from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.links import Links
from pytest_gpuflaky.quarantine.registry import load_registry
from pytest_gpuflaky.quarantine.status import Ledger, Standing, Threshold
from pytest_gpuflaky.quarantine.survey import Listing, list_quarantine
from pytest_gpuflaky.records.history import load_records
from pytest_gpuflaky.report.findings import counted
from pytest_gpuflaky.text import json_text

_DEFAULT = Threshold()
_HEADINGS = {
    "ready": "Ready for release",
    "gathering": "Not enough evidence yet",
    "failing": "Still failing",
    "no_evidence": "No evidence",
}
_Rows = list[tuple[Listing, Standing]]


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
@format_option("json")
@collect_option
@registry_option
@history_option
@pytest_arguments
def release_command(
    write: bool,
    max_rate: float,
    confidence: float,
    min_runs: int,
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
    survey = None if no_collect else survey_if_possible(settings, arguments)
    threshold = Threshold(max_rate, confidence, min_runs)
    rows = _weigh(list_quarantine(loaded, survey, settings.root), settings.history, threshold)
    ready = [each.entry for each, standing in rows if standing.state == "ready"]
    removed = _remove(settings.registry, ready) if write else []
    if output_format == "json":
        links = Links(settings.root, loaded.issue_url)
        entries = [
            listing_json(each, links) | _standing_json(standing) | {"removed": each.entry in removed}
            for each, standing in rows
        ]
        click.echo(
            json_text({"threshold": asdict(threshold) | {"passes": threshold.passes}, "entries": entries})
        )
    elif rows:
        _show(rows, threshold)
        _advise(rows, removed, write, settings.registry)
    else:
        say("Nothing is in quarantine.")


def _weigh(listings: list[Listing], history: Path | None, threshold: Threshold) -> _Rows:
    ledger = Ledger((listing.entry for listing in listings), markers_from_records=False)
    for record in load_records([history] if history and listings else [], warn):
        ledger.add(record)
    for listing in listings:
        if listing.tests:
            ledger.expect(listing.entry, listing.tests)
    return list(zip(listings, ledger.standings(threshold), strict=True))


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


def _standing_json(standing: Standing) -> dict[str, Any]:
    return {
        "state": standing.state,
        "summary": standing.summary,
        "missing_passes": standing.missing_passes,
        "missing_runs": standing.missing_runs,
        "evidence": list(map(asdict, standing.tests)),
    }


def _show(rows: _Rows, threshold: Threshold) -> None:
    say(
        f"A test needs {counted(threshold.passes, 'pass', 'passes')} since its last failure, over at least "
        f"{counted(threshold.runs, 'run')}: a failure rate under {threshold.max_rate * 100:g}% "
        f"at {threshold.confidence * 100:g}% confidence."
    )
    for state, heading in _HEADINGS.items():
        if group := [(listing, standing) for listing, standing in rows if standing.state == state]:
            say()
            say(f"{heading}:")
        for listing, standing in group:
            say(f"  {listing.entry.test} ({listing.place})")
            say(f"    {standing.summary}")
    say()


def _advise(rows: _Rows, removed: list[Entry], write: bool, registry: Path) -> None:
    ready = [listing for listing, standing in rows if standing.state == "ready"]
    if removed:
        say(f"Removed {counted(len(removed), 'entry', 'entries')} from {registry.name}.")
    elif not write and any(listing.entry.source == "registry" for listing in ready):
        say("To remove the entries that are ready: gpuflaky release --write")
    for listing in ready:
        if listing.entry.source == "marker":
            say(f"Delete the gpu_quarantine marker at {listing.place} by hand.")
    if any(standing.state in ("gathering", "no_evidence") for _, standing in rows):
        say("To gather evidence: pytest -p pytest_gpuflaky --gpuflaky-quarantined=only --gpuflaky-repeat=100")
