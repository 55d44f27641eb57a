"""Work out why a test process died, from what it printed."""

import contextlib
import linecache
import os
import re
import signal
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.ipc.messages import AttemptResult
from pytest_gpuflaky.ipc.status import Phase, SharedStatus
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.records.model import Attempt, SourceLine, project_path
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.supervisor.watchdog import End

_READ_BYTES = 1 << 20
_SHOWN_CHARACTERS = 8000
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
_PYTEST_FRAMES = re.compile(
    r'(?:^  File ".*[/\\](?:_pytest|pluggy)[/\\].*\n)(?:^  File .*\n?)*', re.MULTILINE
)


class Death(NamedTuple):
    how: str
    """Completes "The test process ..."."""
    error: GpuError | None
    output: str
    stacks: str

    @property
    def headline(self) -> str:
        return self.how + (f" after {self.error.label}" if self.error else "")

    @property
    def details(self) -> str:
        parts = ("Its last output:\n" + self.output if self.output else "", self.stacks)
        return "\n\n".join(filter(None, parts))


def examine_death(end: End, workspace: Workspace, settings: Settings) -> Death:
    from pytest_gpuflaky.errors import classify_last_words

    output = "\n".join(map(_tail, workspace.outputs)).strip()
    stacks = _PYTEST_FRAMES.sub("", _tail(workspace.stacks).partition("\nExtension modules:")[0]).strip()
    error = classify_last_words(output, settings.patterns)
    return Death(_how(end), error, output[-_SHOWN_CHARACTERS:], stacks[:_SHOWN_CHARACTERS])


def result_from(
    death: Death, end: End, status: SharedStatus, so_far: AttemptResult | None, root: Path
) -> AttemptResult:
    """`so_far` is what the test had shown before: dying later must not erase a failure."""
    from pytest_gpuflaky.errors import root_cause

    where = {Phase.SETUP: " in this test's setup", Phase.TEARDOWN: " in this test's teardown"}
    message = f"The test process {death.headline}{where.get(Phase(status.phase), '')}."
    shown = (("call", "passed"),) if status.phase == Phase.TEARDOWN else ()
    before = so_far or AttemptResult(Attempt("passed", bool(status.blocking)), shown=shown)
    earlier = before.attempt
    error = root_cause([earlier.error, death.error])
    attempt = replace(
        earlier,
        outcome="failed",
        ending="timed_out" if end.missed_deadline else "crashed",
        error=error,
        found_in=earlier.found_in if error is earlier.error else "output",
        context_ruined=earlier.context_ruined or bool(error and error.sticky),
        duration_seconds=end.test_seconds,
        message=message,
        traceback=f"{message}\n\n{death.details}".strip(),
        blamed=earlier.blamed or _blamed(death.stacks, root),
    )
    return before._replace(attempt=attempt)


def _how(end: End) -> str:
    if end.missed_deadline:
        return f"timed out after {end.missed_deadline:g} s and was killed"
    if end.status >= 0:
        return f"exited with status {end.status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-end.status).name}"
    return f"was killed by signal {-end.status}"


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _READ_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _blamed(stacks: str, root: Path) -> SourceLine | None:
    for name, line in _FRAME.findall(stacks.rpartition("Current thread")[2]):
        if path := project_path(name, root):
            return SourceLine(path, int(line), linecache.getline(name, int(line)).strip())
    return None
