"""`gpuflaky add`, `renew`, `remove` and `import`, which edit the registry."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_gpuflaky.cli import format_option, say, warn
from pytest_gpuflaky.cli.project import project_settings, registry_option
from pytest_gpuflaky.quarantine.entry import (
    Entry,
    Matcher,
    is_placeholder,
    read_entry,
    read_issue,
    read_text,
    utc_today,
)
from pytest_gpuflaky.quarantine.registry import Links
from pytest_gpuflaky.records.files import find_records, read_records
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.nodeids import is_pytest_test
from pytest_gpuflaky.support.text import DAY_SECONDS, json_text, parse_duration, plain_line, shorten

if TYPE_CHECKING:
    from pytest_gpuflaky.quarantine.importers import Harvest

_RECENT_RUNS = 10
_MOST_BARE_DAYS = 999
_MOST_DAYS = 99_999
_ISSUE_CURE = "Give --issue a URL or a number, or add the test with --no-issue for now."
_EXPIRES_HELP = "The last day: 2027-03-01, or 30d from today, or never."
when_option = click.option(
    "--when",
    multiple=True,
    metavar="KEY=VALUE",
    help="A condition, such as gpu=A30, 'driver<550', 'packages.torch<2.5' or env.UCX_TLS=cuda. Repeatable.",
)


@click.command()
@click.argument("test")
@click.option("--issue", metavar="REF", help="A URL, '#12' or 'org/repo#12'. A new entry needs one.")
@click.option("--no-issue", is_flag=True, help="Add it with no issue yet. `gpuflaky sync --write` files one.")
@click.option("--reason", metavar="TEXT", help="Why the test is in quarantine.")
@click.option(
    "--error", multiple=True, metavar="ERROR", help="Excuse only this code, name or category. Repeatable."
)
@click.option(
    "--max-miss",
    metavar="N",
    help="Keep running it, and excuse only numerical misses of up to N times the tolerance.",
)
@click.option("--expires", metavar="DATE", help=_EXPIRES_HELP)
@click.option("--no-collect", is_flag=True, help="Do not check that TEST matches a test.")
@when_option
@registry_option
def add_command(
    test: str,
    issue: str | None,
    no_issue: bool,
    reason: str | None,
    error: tuple[str, ...],
    max_miss: str | None,
    expires: str | None,
    no_collect: bool,
    when: tuple[str, ...],
    registry: str | None,
) -> None:
    """Put a test in quarantine, or update its entry.

    TEST is a node id, a class, file or folder, or a pattern with *. Other runners' tests are exec::NAME,
    ctest::NAME and a JUnit file's CLASSNAME::NAME.
    """
    from pytest_gpuflaky.quarantine.editing import edit_registry
    from pytest_gpuflaky.quarantine.survey import why_unmatched

    settings = project_settings(registry)
    if issue and issue.strip() and is_placeholder(issue):
        raise InputError(f"--issue: {issue} is no issue. {_ISSUE_CURE}")
    never = _is_never(expires)
    entry = typed_entry(
        settings.root,
        test,
        when,
        issue=issue,
        reason=reason,
        error=error or None,
        max_miss=max_miss,
        expires=_last_day(expires),
    )
    if entry.expired(utc_today()):
        warn(f"{entry.expires} is in the past, so this entry quarantines nothing.")
    signature = _recent_signature(entry, settings.history)
    with edit_registry(settings.registry) as editor:
        namesakes = [other for other in editor.entries if other.test == entry.test]
        old = editor.find(entry)
        if old is None and len(namesakes) == 1 and not when:
            [old] = namesakes
        if not (entry.issue or old or no_issue):
            raise InputError(f"An entry needs an issue. {_ISSUE_CURE} (A shell drops a bare #12.)")
        if old and entry.expires is None and (never or old.expired(utc_today())):
            editor.update(old, expires=None)
        entry = replace(entry, when=(old or entry).when, signature=(old and old.signature) or signature)
        entry = editor.put(entry)
    say(f"{'Updated' if old else 'Added'} {entry.test} in {settings.registry.name}")
    show_details(entry, Links(settings.root, editor.registry.issue_url))
    if entry.issue is None:
        warn("`gpuflaky check` fails until it has an issue. `gpuflaky sync --write` files one.")
    if not no_collect and (problem := why_unmatched(entry, settings.root)):
        warn(problem)


@click.command()
@click.argument("test")
@click.option("--expires", metavar="DATE", help=f"{_EXPIRES_HELP} Default: 30d.")
@click.option("--error", multiple=True, metavar="ERROR", help="Excuse this error too. Repeatable.")
@when_option
@registry_option
def renew_command(
    test: str, expires: str | None, error: tuple[str, ...], when: tuple[str, ...], registry: str | None
) -> None:
    """Give an entry more time, and keep its issue and reason.

    TEST is written as in its entry. If it has several entries, those that have expired are renewed.
    """
    from pytest_gpuflaky.quarantine.editing import LIFETIME, edit_registry

    settings = project_settings(registry)
    today = utc_today()
    wanted = typed_entry(settings.root, test, when, expires=_last_day(expires), error=error or None)
    if wanted.expired(today):
        raise InputError(
            f"--expires: {wanted.expires} is in the past. Give a later day, or a time such as 30d."
        )
    _require_registry(settings, wanted)
    renewed = []
    with edit_registry(settings.registry) as editor:
        found = _entries_for(wanted, editor.entries, settings, "change `expires` there")
        for entry in [entry for entry in found if entry.expired(today)] or found:
            last_day = wanted.expires
            if not expires and entry.expires:
                last_day = max(entry.expires, today + LIFETIME)  # One with longer to run is not cut short.
            renewed.append(editor.renew(entry, last_day, wanted.error))
    links = Links(settings.root, editor.registry.issue_url)
    for entry in renewed:
        if entry.expires:
            until = f"until {entry.expires}"
        else:
            until = "with no last day"
        say(f"{entry.test} stays in {settings.registry.name} {until}")
        show_details(entry, links)


@click.command()
@click.argument("test")
@when_option
@registry_option
def remove_command(test: str, when: tuple[str, ...], registry: str | None) -> None:
    """Take a test out of quarantine.

    TEST is written as in its entry. Without --when, all of its entries go.
    """
    from pytest_gpuflaky.quarantine.editing import edit_registry

    settings = project_settings(registry)
    wanted = typed_entry(settings.root, test, when)
    _require_registry(settings, wanted)
    with edit_registry(settings.registry) as editor:
        removed = _entries_for(wanted, editor.entries, settings, "delete that from its source")
        for entry in removed:
            editor.remove(entry)
    for entry in removed:
        say(f"Removed {_name(entry)} from {settings.registry.name}")
    for entry in Matcher(editor.entries).covering(wanted.test):
        say(f"It is still covered by the entry {_name(entry)}")


def _require_registry(settings: Settings, wanted: Entry) -> None:
    if not os.path.lexists(settings.registry):
        raise InputError(f"{settings.registry} does not exist, so there is no entry for {wanted.test}.")


def _entries_for(
    wanted: Entry, entries: Sequence[Entry], settings: Settings, for_a_marker: str
) -> list[Entry]:
    """Those for the same test, and for the same conditions if `wanted` has any. Raises InputError if none."""
    found = [entry for entry in entries if entry.test == wanted.test]
    if str(wanted.when):
        found = [entry for entry in found if entry.identity == wanted.identity]
    if not found:
        hint = entry_hint(wanted.test, entries) or f"If it has a gpu_quarantine marker, {for_a_marker}."
        raise InputError(f"{settings.registry} has no such entry for {wanted.test}. {hint}")
    return found


def _recent_signature(entry: Entry, history: Path | None) -> str:
    """That of the test's latest GPU error, so that tests which flake from the same cause share its issue."""
    matcher = Matcher([entry])
    files = find_records([history] if history else [])[-_RECENT_RUNS:]
    for record in read_records(reversed(files), on_problem=lambda _: None):
        for test in record.tests:
            error = next((attempt.error for attempt in test.attempts if attempt.error), None)
            if error and matcher.covering(test.nodeid) and entry.excuses(error):
                return read_text(error.signature)
    return ""


def _name(entry: Entry) -> str:
    if str(entry.when):
        return f"{entry.test} (when {entry.when})"
    return entry.test


def show_details(entry: Entry, links: Links) -> None:
    details = {
        "reason": entry.reason,
        "issue": links.resolve(entry.issue) or "none yet",
        "error": entry.error_label,
        "max_miss": entry.max_miss and f"{entry.max_miss:g} times the tolerance",
        "when": str(entry.when),
        "expired" if entry.expired(utc_today()) else "expires": entry.expires,
    }
    for name, value in details.items():
        if value:
            say(f"  {name}: {value}")


def entry_hint(test: str, entries: Sequence[Entry]) -> str:
    if covering := Matcher(entries).covering(test):
        return f"It is covered by the entry {_name(covering[0])}."
    if close := difflib.get_close_matches(test, [entry.test for entry in entries], n=1):
        return f"Did you mean {close[0]}?"
    return ""


def typed_entry(root: Path, test: str, when: Sequence[str], **table: object) -> Entry:
    try:
        return read_entry({"test": _from_root(root, test), "when": _conditions(when), **table})
    except ValueError as error:
        key, _, problem = str(error).partition(":")
        raise InputError(f"{key if key == 'test' else '--' + key.replace('_', '-')}:{problem}") from None


def _from_root(root: Path, test: str) -> str:
    """pytest prints node ids from the current folder, but matches them from the rootdir."""
    if not is_pytest_test(test.strip()):
        return test
    file, colons, names = test.strip().partition("::")
    path = os.path.abspath(file.strip().replace("\\", "/"))
    if file and (os.path.isabs(file) or os.path.exists(path)):
        for candidate in (Path(path), Path(os.path.realpath(path))):
            if candidate.is_relative_to(root):
                return candidate.relative_to(root).as_posix() + colons + names
    return test


def _is_never(expires: str | None) -> bool:
    return (expires or "").strip().lower() == "never"


def _last_day(expires: str | None) -> date | str | None:
    """What is no duration is left to be read as a date."""
    if expires is None or _is_never(expires):
        return None
    try:
        days = parse_duration(expires, bare_unit="d") / DAY_SECONDS
    except ValueError:
        return expires
    # 3m would be minutes, and a bare 2027 or 20270301 is more likely to be part of a date.
    if not days.is_integer() or (expires.strip().isdigit() and days > _MOST_BARE_DAYS) or days > _MOST_DAYS:
        raise InputError(
            f"--expires: expected a date or whole days, as in 2027-03-01 or 30d, not {expires!r}"
        )
    return utc_today() + timedelta(days=days)


def _conditions(pairs: Sequence[str]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for pair in pairs:
        found = re.fullmatch(r"\s*([\w-]+)(?:\.([\w.-]+))?\s*(?:=(?!=)|(?=[<>=!~]))(.*)", pair)
        if not found or bool(found[2]) != (found[1].lower() in ("packages", "env")):
            examples = "gpu=A30, 'driver<550', 'packages.torch<2.5' or env.UCX_TLS=cuda"
            raise ValueError(f"when: expected a condition such as {examples}, not {pair!r}")
        key = found[1].lower()
        name, value = found.group(2, 3)
        if key == "env" and value.startswith(("!=", "<", ">")):
            raise ValueError(
                f"when: a variable can only be equal to a value, as in env.{name}=1, not {pair!r}"
            )
        if name:
            values = table.setdefault(key, {}).setdefault(name, [])
        else:
            values = table.setdefault(key, [])
        values.append(value)
    return table


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--issue", metavar="REF", default="", help="The issue for entries that name none.")
@click.option("--reason", metavar="TEXT", default="", help="The reason for entries that give none.")
@format_option("json")
@registry_option
def import_command(
    files: tuple[str, ...], issue: str, reason: str, output_format: str, registry: str | None
) -> None:
    """Take over skip lists and skip decorators.

    Reads lists of node ids, --deselect options, pytest's FAILED lines, TensorRT-LLM's waives.txt, PyTorch's
    disabled-tests JSON, YAML lists of tests, and in Python files and folders the tables of skips and the
    unconditional skips for GPU errors. It adds them to the registry and changes no other file. Exits 1 if it
    left a line out, and names each one.
    """
    from pytest_gpuflaky.quarantine.importers import merge, read_files

    if issue.strip() and is_placeholder(issue):
        raise InputError(f"--issue: put the issue's number or link in place of {issue!r}.")
    settings = project_settings(registry)
    paths = [Path(file if os.path.exists(file) else file.replace("\\", "/")) for file in files]
    harvest = read_files(paths, settings.root)
    entries = [taken.entry for _, taken in harvest.taken]
    merged = merge(entries, settings.registry, read_issue(issue), read_text(reason))
    if output_format == "json":
        click.echo(json_text(_as_data(harvest, merged)))
    else:
        click.echo("\n".join(map(plain_line, _as_lines(harvest, merged, settings))))
    raise SystemExit(1 if harvest.refused else 0)


def _as_data(harvest: "Harvest", merged: list[tuple[Entry, bool]]) -> dict[str, object]:
    return {
        "entries": [
            {"path": path.as_posix(), "line": taken.line, "new": is_new, **entry.as_table()}
            for (path, taken), (entry, is_new) in zip(harvest.taken, merged, strict=True)
        ],
        "refused": [{"path": path.as_posix(), **vars(refused)} for path, refused in harvest.refused],
        "notes": [{"path": path.as_posix(), **vars(note)} for path, note in harvest.notes],
    }


def _as_lines(harvest: "Harvest", merged: list[tuple[Entry, bool]], settings: Settings) -> list[str]:
    lines = [
        f"{path.as_posix()}:{refused.line}: not taken, {refused.why.rstrip('.')}"
        + (f": {shorten(refused.text, 200)}" if refused.text else "")
        for path, refused in harvest.refused
    ]
    lines += [f"{path.as_posix()}:{note.line}: {note.text}" for path, note in harvest.notes]
    new = sum(is_new for _, is_new in merged)
    lines.append(
        f"{settings.registry.name}: {new} added, {len(merged) - new} already there, "
        f"{len(harvest.refused)} not taken."
    )
    entries = {entry.identity: entry for entry, _ in merged}.values()
    if untracked := sum(entry.issue is None for entry in entries):
        lines.append(f"With no issue: {untracked}. Import again with --issue REF, or see `gpuflaky sync`.")
    files = {entry.test.partition("::")[0] for entry in entries if is_pytest_test(entry.test)}
    if absent := sorted(
        file for file in files if "*" not in file and not os.path.exists(settings.root / file)
    ):
        lines.append(
            f"Paths not found under pytest's rootdir, {settings.root}: {len(absent)}, such as {absent[0]}. "
            "`gpuflaky check` lists the entries that match no test."
        )
    return lines
