"""`gpuflaky check`."""

from dataclasses import asdict

import click

from pytest_gpuflaky.cli.listing import collect_option, pytest_arguments
from pytest_gpuflaky.cli.output import format_option, say, warn
from pytest_gpuflaky.cli.project import registry_option, settings_for_reading
from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine import checks
from pytest_gpuflaky.quarantine.registry import load_registry
from pytest_gpuflaky.quarantine.survey import Listing, Survey, list_quarantine, survey_tests
from pytest_gpuflaky.quarantine.values import read_budget, utc_today
from pytest_gpuflaky.report.findings import counted
from pytest_gpuflaky.text import json_text


@click.command()
@click.option(
    "--budget", metavar="N", help="The most tests in quarantine: 40, or 2%. Default: the registry's."
)
@format_option("json")
@collect_option
@registry_option
@pytest_arguments
def check_command(
    budget: str | None, output_format: str, no_collect: bool, registry: str | None, arguments: tuple[str, ...]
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
    survey = None if no_collect else survey_tests(settings.root, arguments)
    listings = list_quarantine(loaded, survey, settings.root)
    findings = list(checks.check_entries(listings, utc_today()))
    quarantined = checks.count_quarantined(listings, utc_today())
    collected = len(survey.nodeids) if survey else None
    if survey:
        findings += checks.check_matches(listings, survey)
        _mention_unchecked(listings, survey)
    if budget:
        findings += checks.check_budget(budget, quarantined, collected or 0, settings.registry.name)
    if output_format == "json":
        totals = {
            "entries": len(listings),
            "quarantined": quarantined,
            "collected": collected,
            "budget": budget,
        }
        click.echo(json_text({"findings": list(map(asdict, findings)), **totals}))
    else:
        for finding in findings:
            say(f"{finding.place}: {finding.rule}: {finding.message}")
        result = counted(len(findings), "problem") if findings else "No problems"
        size = f", which quarantine {quarantined} of {counted(collected, 'test')}" if collected else ""
        say(f"{result} in {counted(len(listings), 'entry or marker', 'entries and markers')}{size}.")
    click.get_current_context().exit(1 if findings else 0)


def _usable_budget(text: str | None, no_collect: bool) -> str | None:
    try:
        budget = None if text is None else read_budget(text)
    except ValueError as error:
        raise InputError(f"--budget: {error}") from None
    if budget and budget.endswith("%") and no_collect:
        raise InputError(
            f"A budget of {budget} needs the tests. Drop --no-collect, or give --budget a number."
        )
    return budget


def _mention_unchecked(listings: list[Listing], survey: Survey) -> None:
    for listing in listings:
        if not listing.tests and (module := checks.hidden_by(listing.entry.test, survey.skipped)):
            warn(f"{listing.entry.test} was not looked for: {module} skips itself on this machine.")
