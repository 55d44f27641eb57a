"""`gpuflaky explain`."""

import os
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import click

from pytest_gpuflaky.cli import format_option
from pytest_gpuflaky.cli.project import project_settings
from pytest_gpuflaky.errors.advice import effect_on_context, explain
from pytest_gpuflaky.errors.classifier import Group, group_errors
from pytest_gpuflaky.errors.kinds import find_kind, suggest_selector
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.errors.scanning import BLOCK_SIZE
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import decode_blocks, json_text, plain_line


@click.command("explain")
@click.argument("log", required=False)
@format_option("json")
@click.pass_context
def explain_command(context: click.Context, log: str | None, output_format: str) -> None:
    """Name and explain the GPU errors in a log, or one error code.

    LOG is a file; without it, or with -, standard input is read. Exits 1 if the log has a GPU error.
    In place of a log, give an error's number or name, such as 709 or cudaErrorAssert.
    """
    if log is None and sys.stdin.isatty():
        raise click.UsageError("Give a log file or an error code, or pipe a log in.")
    if log and not os.path.exists(log) and (kind := find_kind(log)):
        error = kind.error()
        as_json = json_text({"errors": [_entry(error)]})
        click.echo(as_json if output_format == "json" else "\n".join(_code_lines(log, error)))
        return
    groups = group_errors(_blocks(log or "-"), project_settings().patterns)
    if output_format == "json":
        entries = [
            _entry(group.error) | {"count": group.count, "first_line": group.first_line} for group in groups
        ]
        click.echo(json_text({"errors": entries}))
    else:
        click.echo("\n".join(_log_lines(groups)))
    context.exit(1 if groups else 0)


def _blocks(log: str) -> Iterator[str]:
    try:
        if log == "-":
            source = sys.stdin.fileno()
        else:
            source = log
        with open(source, "rb", closefd=log != "-") as file:
            chunks = iter(partial(file.read, BLOCK_SIZE), b"")
            yield from decode_blocks(chunks, "The input" if log == "-" else log)
    except FileNotFoundError:
        if "." in log or os.sep in log:
            hint = ""
        else:
            hint = f" {suggest_selector(log, categories=False)}"
        raise InputError(f"{log!r} is neither a file nor a known error's number or name.{hint}") from None
    except OSError as error:
        raise InputError(f"{log!r} cannot be read: {error.strerror}. Give one log file.") from None


def _entry(error: GpuError) -> dict[str, object]:
    meaning, remedy = explain(error)
    return asdict(error) | {"meaning": meaning, "context": effect_on_context(error), "advice": remedy}


def _code_lines(asked: str, error: GpuError) -> Iterator[str]:
    if asked.isdigit() and int(asked) != error.code:
        yield f"{asked} is the number from before CUDA 10.1 for this error."
    yield _title(error)
    if error.code and error.message:
        yield f"  {error.message}"
    yield from _explanation(error)


def _log_lines(groups: list[Group]) -> Iterator[str]:
    if not groups:
        yield "No GPU error found."
    elif len(groups) > 1:
        yield f"{len(groups)} different GPU errors, the likeliest root cause first."
    for group in groups:
        if len(groups) > 1:
            yield ""
        yield _title(group.error)
        where = "On line"
        if group.count != 1:
            where = f"{group.count} times, first on line"
        yield f"  {where} {group.first_line}: {plain_line(group.error.message)}"
        yield from _explanation(group.error)


def _title(error: GpuError) -> str:
    return f"{click.style(error.label, bold=True)} ({error.category})"


def _explanation(error: GpuError) -> Iterator[str]:
    meaning, remedy = explain(error)
    for heading, text in (("Meaning", meaning), ("Context", effect_on_context(error)), ("Try", remedy)):
        yield textwrap.fill(
            text,
            100,
            initial_indent=f"  {heading + ':':9}",
            subsequent_indent=" " * 11,
            break_on_hyphens=False,
        )
