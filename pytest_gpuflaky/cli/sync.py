"""`gpuflaky sync`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

import click

from pytest_gpuflaky.cli import format_option, say, warn
from pytest_gpuflaky.cli.project import history_option, registry_option, settings_for_reading
from pytest_gpuflaky.quarantine.registry import Links, load_registry
from pytest_gpuflaky.records.files import load_records
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.redaction import redactor
from pytest_gpuflaky.support.text import json_text, plain_line
from pytest_gpuflaky.sync.issues import (
    Change,
    Comparison,
    Row,
    file_issues,
    find_causes,
    follow_moves,
    lacking_issues,
    one_writer,
)
from pytest_gpuflaky.sync.tracker import Client, Tracker, find_address, find_token


@click.command("sync")
@click.option("--write", is_flag=True, help="File the missing issues, and store new and moved links.")
@click.option("--api-url", metavar="URL", help="The tracker's API. Default: the usual one for issue_url.")
@format_option("json")
@registry_option
@history_option
def sync_command(
    write: bool, api_url: str | None, output_format: str, registry: str | None, history: str | None
) -> None:
    """Compare the registry with GitHub or GitLab, and file issues.

    Reports the entries whose issue is closed, moved, gone or missing, and exits 1 if there are any. It never
    removes an entry: `gpuflaky release` does that, on evidence. The token comes from GPUFLAKY_TOKEN.
    """
    settings = settings_for_reading(registry, history)
    loaded = load_registry(settings.registry)
    rows: list[Row] = []
    changes: list[Change] = []
    if loaded.entries:
        links = Links(settings.root, loaded.issue_url)
        address = find_address(links.template, api_url, os.environ)
        token = find_token(address, os.environ)
        with closing(Client(address.api, token, on_wait=warn)) as client:
            tracker = Tracker(address, client)
            comparison = Comparison(tracker, links)
            made = _write(settings, tracker, comparison, bool(token)) if write else ()
            for change in made:
                changes.append(change)
                if output_format == "text":
                    say(f"{change.action} {change.issue} for {', '.join(change.tests)}")
            rows = [comparison.row(entry) for entry in load_registry(settings.registry).entries]
    if output_format == "json":
        click.echo(json_text({"entries": list(map(_as_data, rows)), "changes": changes}))
    else:
        click.echo("\n".join(map(plain_line, _as_lines(rows))))
    raise SystemExit(1 if any(row.needs_attention for row in rows) else 0)


def _write(settings: Settings, tracker: Tracker, comparison: Comparison, has_token: bool) -> Iterator[Change]:
    with one_writer(settings.registry):
        entries = load_registry(settings.registry).entries
        if needy := lacking_issues(entries):
            records = load_records([settings.history] if settings.history else [], on_problem=warn)
            causes = find_causes(needy, entries, records)
            if not has_token and not all(cause.issue for cause in causes):
                raise InputError(f"To file issues, set GPUFLAKY_TOKEN to a token for {tracker.address.api}.")
            yield from file_issues(causes, tracker, settings.registry)
        rows = map(comparison.row, load_registry(settings.registry).entries)
        yield from follow_moves(rows, settings.registry)


def _as_data(row: Row) -> dict[str, object]:
    return {
        "test": redactor().test_id(row.entry.test),
        "when": row.entry.when.as_table(),
        "issue": row.issue,
        "state": row.state,
        "detail": row.detail,
        "moved_to": row.new_link,
    }


def _as_lines(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if row.state != "open":
            when = ""
            if str(row.entry.when):
                when = f" (with {row.entry.when})"
            issue = ""
            if row.issue:
                issue = f" {row.issue}"
            test = redactor().test_id(row.entry.test)
            yield f"{test}{when}: {row.state.replace('_', ' ')}{issue}: {row.detail}"
    counts = Counter(row.state.replace("_", " ") for row in rows)
    yield f"Entries: {', '.join(f'{count} {state}' for state, count in counts.most_common()) or 'none'}."
