"""What `list`, `check` and `release` share: finding the whole quarantine, and showing an entry."""

from collections.abc import Sequence
from typing import Any

import click

from pytest_gpuflaky.cli.output import warn
from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.links import Links
from pytest_gpuflaky.quarantine.survey import Listing, Survey, survey_tests
from pytest_gpuflaky.settings import Settings

collect_option = click.option(
    "--no-collect", is_flag=True, help="Do not collect the tests: quicker, but blind to markers."
)
pytest_arguments = click.argument("arguments", metavar="[-- PYTEST_ARGUMENTS]", nargs=-1)


def survey_if_possible(settings: Settings, arguments: Sequence[str]) -> Survey | None:
    """The registry is worth showing even on a machine that cannot import the tests."""
    try:
        survey = survey_tests(settings.root, arguments)
    except InputError as error:
        warn(f"markers are left out, because {error}")
        return None
    if survey.broken:
        warn(f"markers in these are left out, as pytest could not collect them: {', '.join(survey.broken)}")
    return survey


def listing_json(listing: Listing, links: Links) -> dict[str, Any]:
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
        "added": table.get("added"),
        "expires": table.get("expires"),
        "when": table.get("when", {}),
        "matches": None if listing.tests is None else len(listing.tests),
    }
