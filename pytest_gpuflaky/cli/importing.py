"""`gpuflaky import`."""

import os
from pathlib import Path

import click

from pytest_gpuflaky.cli.output import format_option
from pytest_gpuflaky.cli.project import project_settings, registry_option
from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.importers import Harvest, merge, read_files
from pytest_gpuflaky.quarantine.values import is_placeholder, read_issue, read_text
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.text import json_text, plain_line, shorten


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

    Reads lists of node ids, TensorRT-LLM's waives.txt, PyTorch's disabled-tests JSON, YAML lists of tests,
    and in Python files and folders the tables of skips and the unconditional skips for GPU errors. It adds
    them to the registry and changes no other file. Exits 1 if it left a line out, and names each one.
    """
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


def _as_data(harvest: Harvest, merged: list[tuple[Entry, bool]]) -> dict[str, object]:
    return {
        "entries": [
            {"path": path.as_posix(), "line": taken.line, "new": is_new, **entry.as_table()}
            for (path, taken), (entry, is_new) in zip(harvest.taken, merged, strict=True)
        ],
        "refused": [{"path": path.as_posix(), **vars(refused)} for path, refused in harvest.refused],
        "notes": [{"path": path.as_posix(), **vars(note)} for path, note in harvest.notes],
    }


def _as_lines(harvest: Harvest, merged: list[tuple[Entry, bool]], settings: Settings) -> list[str]:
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
    files = {entry.test.partition("::")[0] for entry in entries}
    if absent := sorted(
        file for file in files if "*" not in file and not os.path.exists(settings.root / file)
    ):
        lines.append(
            f"Paths not found under pytest's rootdir, {settings.root}: {len(absent)}, such as {absent[0]}. "
            "`gpuflaky check` lists the entries that match no test."
        )
    return lines
