"""Send a finished run to its readers: the history, the JSON and JUnit files, GitHub and the terminal.

Every healthy run comes through here, so whatever only a troubled run needs is imported late.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TextIO

from pytest_gpuflaky.quarantine.retention import prune_history
from pytest_gpuflaky.records.files import store_record, write_record
from pytest_gpuflaky.records.model import Notice, RunRecord
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support.redaction import redactor


class JUnitFile(NamedTuple):
    """A file that the test runner has already written."""

    path: Path
    identify: Callable[[str], tuple[str, str]]
    """Gives the `classname` and `name` under which the file has a test id."""


def publish(record: RunRecord, settings: Settings, junit: JUnitFile | None = None) -> RunRecord:
    """Write the run's files, and return the record as written: without secrets, and judged by the history.

    Nothing here can change the run's result: what cannot be written becomes a notice.
    Secrets that `os.environ` does not hold must have been shown to `redactor()` first.
    """
    record = redactor().record(record)
    record = replace(record, notices=list(record.notices))
    record = _with_history(record, settings)
    _amend_junit(record, junit)
    _write_job_summary(record)
    _keep_history(record, settings)
    _write_json(record, settings.json)
    return record


def has_news(record: RunRecord) -> bool:
    """Whether there is anything to say that the test runner has not said itself."""
    if record.tests or record.notices or record.replay_cost.tests:
        return True
    return any(
        failure.grounds or failure.changed or failure.kind in ("gpu", "mismatch")
        for failure in record.failures
    )


def print_summary(record: RunRecord, settings: Settings, stream: TextIO, verbose: bool = False) -> None:
    """Show a published record, for a runner that has no pytest terminal."""
    if not has_news(record):
        return
    import shutil

    import click

    from pytest_gpuflaky.report.summary import terminal_lines

    width = shutil.get_terminal_size().columns
    for line in terminal_lines(record, settings, verbose=verbose):
        if line.is_title:
            text = f" {line.text} ".center(width, "=")
        else:
            text = line.text
        click.echo(click.style(text, fg=line.colour) if line.colour else text, file=stream)


@contextmanager
def _trying(record: RunRecord, task: str, cure: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Even a bug here must not cost the run its result.
        reason = getattr(error, "strerror", None) or error
        record.notices.append(Notice(redactor().text(f"Could not {task}: {reason}.{cure}")))


def _with_history(record: RunRecord, settings: Settings) -> RunRecord:
    folder = settings.history
    has_trouble = record.failures or any(test.verdict for test in record.tests)
    if has_trouble and folder is not None and os.path.isdir(folder):
        from pytest_gpuflaky.history.standing import judge_failures

        with _trying(record, f"compare the failures with the history in {folder}"):
            return judge_failures(record, folder)
    return record


def _amend_junit(record: RunRecord, junit: JUnitFile | None) -> None:
    if junit is None or not record.tests or not junit.path.is_file():
        return
    from pytest_gpuflaky.report.junit import amend_junit

    with _trying(record, f"add the GPU verdicts to {junit.path}"):
        # The record's ids are masked, and the file has the real ones.
        amend_junit(junit.path, record.tests, lambda nodeid: junit.identify(redactor().real_id(nodeid)))


def _write_job_summary(record: RunRecord) -> None:
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path or not has_news(record):
        return
    from pytest_gpuflaky.report.summary import append_summary

    with _trying(record, f"write the job summary to {path}"):
        append_summary(Path(path), record)


def _keep_history(record: RunRecord, settings: Settings) -> None:
    folder = settings.history
    if folder is None:
        return
    cure = " Set --gpuflaky-history to a writable folder, or to none."
    with _trying(record, f"keep the history in {folder}", cure):
        store_record(record, folder)
        prune_history(settings)


def _write_json(record: RunRecord, path: Path | None) -> None:
    if path is None:
        return
    with _trying(record, f"write the run record to {path}"):
        write_record(record, path)
        if record.rank is not None and path.is_file():  # Ranks are usually all given the same path.
            write_record(record, path.with_name(f"{path.stem}.rank{record.rank}{path.suffix}"))
