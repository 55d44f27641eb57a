"""The commands on the history: `gpuflaky report`, and `gpuflaky history` with `push`, `pull` and `add`."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_gpuflaky.cli import format_option, say, warn
from pytest_gpuflaky.cli.project import (
    history_option,
    project_settings,
    registry_option,
    settings_for_reading,
)
from pytest_gpuflaky.gpu import environment
from pytest_gpuflaky.history.git_branch import Transfer, open_branch, pull, push
from pytest_gpuflaky.quarantine.entry import utc_today
from pytest_gpuflaky.quarantine.retention import BranchRetention
from pytest_gpuflaky.records.files import find_records, read_records, store_record
from pytest_gpuflaky.records.model import Card, Environment, RunRecord
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import refuse_to_replace, write_output
from pytest_gpuflaky.support.git import GitError, run_git
from pytest_gpuflaky.support.text import counted, json_text, plain_block, plain_line

if TYPE_CHECKING:
    from pytest_gpuflaky.report.actions import Commands
    from pytest_gpuflaky.report.model import Report

SHOWN_PROBLEMS = 10

_CLOCKS_DIFFER_BY = timedelta(days=1)
"""JUnit files often give a local time with no zone."""


@click.group("history")
def history_command() -> None:
    """Add JUnit files to the history, or share it through a git branch.

    push and pull use git's own credentials, and change nothing in the checkout.
    """


def _options(command: Callable[..., Any]) -> Callable[..., Any]:
    remote = click.option("--remote", metavar="NAME|URL", help="Default: origin, or the only remote.")
    branch = click.option(
        "--branch", "name", metavar="NAME", default="gpuflaky-history", help="Default: gpuflaky-history."
    )
    return remote(branch(format_option("json")(history_option(command))))


@history_command.command("push")
@_options
@registry_option
def push_command(
    remote: str | None, name: str, output_format: str, history: str | None, registry: str | None
) -> None:
    """Add this folder's records to the branch.

    Any number of jobs may push at once. Old records leave the branch only if the default branch's committed
    settings and registry allow it. Exits 2 if the remote cannot be reached or refuses. The folder is never
    changed.
    """
    settings = settings_for_reading(registry, history)
    folder = _folder(settings)
    failure = f"Nothing was pushed, and the records stay in {folder} for the next push"
    with _explained(failure, "push to"), open_branch(settings.root, remote, name, to_push=True) as branch:
        retention = BranchRetention(settings, branch, utc_today())
        done = push(branch, folder, retention.expired)
    if retention.doubt:
        warn(f"no old record was dropped. {retention.doubt}")
    dropped = ""
    if done.dropped:
        dropped = f" Dropped {counted(done.dropped, 'old record')}."
    summary = f"Pushed {counted(done.copied, 'record')} to {branch}, which holds {done.on_branch:,}.{dropped}"
    _show_transfer(done, summary, output_format)


@history_command.command("pull")
@_options
def pull_command(remote: str | None, name: str, output_format: str, history: str | None) -> None:
    """Add the branch's records to this folder.

    A branch that does not exist yet is an empty history. Exits 2 if the remote cannot be reached.
    """
    settings = project_settings(history=history)
    folder = _folder(settings)
    failure = f"The history was not pulled, and the records in {folder} are kept"
    with _explained(failure, "read"), open_branch(settings.root, remote, name, to_push=False) as branch:
        done = pull(branch, folder)
    if branch.tip:
        holds = f"holds {done.on_branch:,}"
    else:
        holds = "`gpuflaky history push` has yet to create"
    _show_transfer(
        done, f"Pulled {counted(done.copied, 'record')} from {branch}, which {holds}.", output_format
    )


def _folder(settings: Settings) -> Path:
    if settings.history is None:
        raise InputError("The history is set to none. Name its folder with --history.")
    return settings.history


@contextmanager
def _explained(failure: str, right: str) -> Iterator[None]:
    try:
        yield
    except GitError as error:
        cure = f"Check the network, and that git may {right} the remote."
        raise InputError(plain_block(f"{failure}. {cure}\n{error}")) from None
    except (InputError, OSError) as error:
        raise InputError(plain_block(f"{failure}.\n{error}")) from None


def _show_transfer(done: Transfer, summary: str, output_format: str) -> None:
    for problem in list(done.problems.values())[:SHOWN_PROBLEMS]:
        warn(f"left out: {problem}")
    if output_format == "json":
        click.echo(json_text(done))
    else:
        say(summary + (f" Left out {counted(len(done.problems), 'file')}." if done.problems else ""))


@history_command.command("add")
@click.argument("paths", metavar="FILE.xml...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--commit", metavar="HASH", help="The commit that was tested. Default: the checkout's.")
@click.option(
    "--branch", metavar="NAME", help="Its branch. Default: the checkout's, unless --commit is given."
)
@click.option(
    "--time", metavar="TIME", help="When it ran, as 2026-03-01T14:30Z. Default: the files', else now."
)
@click.option("--gpu", metavar="MODEL", help="The card's model, so that unlike machines are kept apart.")
@click.option(
    "--classname", metavar="NAME", help="Use it for every test. `ctest` gives the ids of `gpuflaky ctest`."
)
@format_option("json")
@history_option
def add_command(
    paths: tuple[Path, ...],
    commit: str | None,
    branch: str | None,
    time: str | None,
    gpu: str | None,
    classname: str | None,
    output_format: str,
    history: str | None,
) -> None:
    """Add JUnit files to the history, as one run.

    Reads the files of pytest, ctest, gtest, Surefire, Bazel and unittest-xml-reporting. A file that has
    been added before is left out. If any file cannot be read, nothing is added.
    """
    from pytest_gpuflaky.history.junit_import import build_record, not_yet_added, read_junit

    settings = project_settings(history=history)
    folder = _folder(settings)
    given_time = None
    if time:
        given_time = _read_time(time)
    if commit:
        commit = _read_commit(commit, settings.root)
    else:
        commit = None
    given = [read_junit(path, settings.root, classname) for path in paths]
    if not any(file.cases for file in given):
        raise InputError(f"{paths[0]} holds no test, so nothing was added. Check that the run selected some.")
    files = not_yet_added([file for file in given if file.cases], folder)
    left_out = [str(file.path) for file in given if not any(file is new for new in files)]
    if not files:
        _show_added(None, None, left_out, output_format)
        return
    now = datetime.now(timezone.utc)
    started = given_time or min([now, *(file.started for file in files if file.started)])
    host = next((file.host for file in files if file.host), "")
    environment = _checkout(settings.root, commit, branch, started)
    environment = replace(environment, host=host, gpus=(Card("", gpu),) if gpu else ())
    record = build_record(files, started, environment, settings.patterns)
    try:
        stored = store_record(record, folder)
    except OSError as error:
        cure = "Name a writable folder with --history."
        raise InputError(f"{folder} cannot be written: {error.strerror}. {cure}") from None
    if (now - started).days >= settings.history_days:
        kept = counted(settings.history_days, "day")
        warn(f"the history keeps only {kept}, and this run is older. Raise gpuflaky_history_days.")
    if not classname and any(file.writer == "ctest" for file in files):
        warn(
            "`gpuflaky ctest` names these tests ctest::NAME. For one history of both, use --classname ctest."
        )
    _show_added(record, stored, left_out, output_format)


def _read_time(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().replace("Z", "+00:00")).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise InputError(f"--time: expected a time such as 2026-03-01T14:30Z, not {text!r}.") from None
    if moment > datetime.now(timezone.utc) + _CLOCKS_DIFFER_BY:
        raise InputError(f"--time: {text} is in the future. Give the time at which the tests ran.")
    return moment


def _read_commit(text: str, root: Path) -> str:
    """In full where git knows it, since runs are compared by their commits."""
    if found := _ask_git(root, "rev-parse", "--verify", "--end-of-options", f"{text.strip()}^{{commit}}"):
        return found
    if not re.fullmatch(r"[0-9a-f]{7,64}", text.strip().lower()):
        raise InputError(f"--commit: git knows no commit {text!r} in {root}. Give its hash.")
    return text.strip().lower()


def _ask_git(root: Path, *arguments: str) -> str | None:
    try:
        return run_git(*arguments, folder=root, timeout=30)
    except GitError:
        return None


def _checkout(root: Path, commit: str | None, branch: str | None, started: datetime) -> Environment:
    default = environment.default_branch(root, os.environ)
    if commit:
        return Environment(commit=commit, branch=branch, edited=False, default_branch=default)
    committed = _ask_git(root, "log", "-1", "--no-show-signature", "--format=%ct")
    if committed and (started + _CLOCKS_DIFFER_BY).timestamp() < int(committed):
        # Laid to today's commit, an old failure and its fix would look like a flake.
        warn(
            "these tests ran before the checkout's commit was made. Give --commit and --branch for old runs."
        )
        return Environment(branch=branch, default_branch=default)
    commit, current = environment.commit_and_branch(root, os.environ)
    return Environment(
        commit=commit,
        branch=branch or current,
        ci_job_url=environment.ci_job_url(os.environ),
        edited=environment.is_edited(root, os.environ),
        default_branch=default,
    )


def _show_added(
    record: RunRecord | None, stored: Path | None, left_out: list[str], output_format: str
) -> None:
    figures = {"tests": 0, "failed": 0, "gpu_errors": 0}
    if record:
        figures = {"tests": record.collected, "failed": len(record.failures), "gpu_errors": len(record.tests)}
    if output_format == "json":
        click.echo(json_text({"record": str(stored) if stored else None, **figures, "left_out": left_out}))
        return
    for path in left_out:
        say(f"Left out {path}: it is empty, or the history has its run already.")
    if record is None:
        say("Nothing was added.")
        return
    for notice in record.notices:
        say(notice.text)
    say(
        f"Added a run of {counted(figures['tests'], 'test')} to the history: {figures['failed']:,} failed, "
        f"and {figures['gpu_errors']:,} met a GPU error."
    )


# `gpuflaky report`

FORMAT_BY_SUFFIX = {".txt": "text", ".md": "markdown", ".html": "html", ".htm": "html", ".json": "json"}
RECORDS_WORTH_A_BAR = 100


@click.command("report")
@click.argument("records", nargs=-1, metavar="[RECORD]...", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "markdown", "html", "json"], case_sensitive=False),
    help="The form of the output. Default: that of the output file's extension, or text.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Write to this file, not to standard output.",
)
@registry_option
@history_option
def report_command(
    records: tuple[Path, ...],
    format_name: str | None,
    output: Path | None,
    registry: str | None,
    history: str | None,
) -> None:
    """Show what flaked, what is a real bug, and what to do next.

    Reads the history, or the given records and folders of records.
    """
    from pytest_gpuflaky.report.formats import render

    settings = settings_for_reading(registry, history)
    files = find_records(records or filter(None, [settings.history]))
    if output:
        refuse_to_replace(output, [*files, settings.registry])
    gc.disable()  # Records hold no cycles, and searching them for some took 7% of the time.
    try:
        report = _build(files, settings, _commands(settings, registry, history, records))
    finally:
        gc.enable()
    if records and report.problems and not report.runs:
        raise InputError("None of the given files is a run record that can be read.")
    format_name = format_name or FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    content = render(report, format_name).encode("utf-8")
    if output is None or str(output) == "-":
        click.echo(content, nl=False)
        return
    write_output(output, content)
    click.echo(plain_line(f"Wrote {output}"), err=True)


def _commands(
    settings: Settings, registry: str | None, history: str | None, records: tuple[Path, ...]
) -> "Commands":
    from pytest_gpuflaky.report.actions import Commands

    def flag(name: str, path: Path | None) -> tuple[str, ...]:
        if path is None:
            return ()
        path = Path(os.path.abspath(path))
        return name, str(path.relative_to(settings.root) if path.is_relative_to(settings.root) else path)

    folder = settings.history if history else None
    if records:
        folder = records[0]
    in_one_folder = len(records) < 2 and all(path.is_dir() for path in records)
    return Commands(
        flag("--registry", settings.registry if registry else None),
        flag("--history", folder) if in_one_folder else None,
    )


def _build(files: list[Path], settings: Settings, commands: "Commands") -> "Report":
    from tqdm import tqdm

    from pytest_gpuflaky.history.runs import noted_victims
    from pytest_gpuflaky.quarantine.registry import Links, load_registry
    from pytest_gpuflaky.report.building import build_report

    registry = load_registry(settings.registry)
    problems: list[str] = []
    quiet = len(files) < RECORDS_WORTH_A_BAR or not sys.stderr.isatty()
    with tqdm(files, "Reading records", unit="", disable=quiet) as progress:
        records = read_records(progress, problems.append)
        links = Links(settings.root, registry.issue_url)
        now = datetime.now(timezone.utc)
        victims = noted_victims(settings.history)
        report = build_report(
            records, registry.entries, links, now, problems, commands, settings.root, victims
        )
    for problem in problems:
        click.echo(plain_line(f"Passed over: {problem}"), err=True)
    return report
