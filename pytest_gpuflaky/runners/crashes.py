"""Work out why a test process died, from what it printed, and what that means for its test.

This runs in the supervisor, once the process has ended.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from pytest_gpuflaky.core.ladder import SHARED_OUTPUT
from pytest_gpuflaky.core.model import AttemptResult
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.ipc.journal import JournalReader
from pytest_gpuflaky.ipc.output import UNNAMED, Source, quote
from pytest_gpuflaky.ipc.workspace import Phase, SharedStatus
from pytest_gpuflaky.records.model import Attempt, SourceLine, project_path
from pytest_gpuflaky.runners.launcher import End

if TYPE_CHECKING:
    from pytest_gpuflaky.errors import Quotation
    from pytest_gpuflaky.ipc.output import Mask

_SHOWN_CHARACTERS = 8000
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.*)', re.MULTILINE)
_CLEANUPS = ("__exit__", "__aexit__", "_callTearDown", "_callCleanup")  # The last two are unittest's.
_PYTEST_FRAMES = re.compile(
    r'(?:^  File ".*[/\\](?:_pytest|pluggy)[/\\].*\n)(?:^  File .*\n?)*', re.MULTILINE
)
_PHASES: dict[int, Literal["setup", "teardown"]] = {
    Phase.SETUP: "setup",
    Phase.TEARDOWN: "teardown",
    Phase.LEAVING: "teardown",
}
_PHASES_IN_WORDS = {
    Phase.SETUP: " in this test's setup",
    Phase.TEARDOWN: " in this test's teardown",
    Phase.LEAVING: " while its fixtures were finalised",
}


class Death(NamedTuple):
    """How a process ended, and what it left to read. Its secrets are masked."""

    how: str
    """Completes "The test process ..."."""
    error: GpuError | None
    output: str
    stacks: str
    all_stacks: str = ""
    """The stacks of the process and its descendants, where a deadline ended it."""
    quoted: Quotation | None = None
    may_hide: str = ""
    """As in `AttemptResult`."""

    @property
    def headline(self) -> str:
        if self.error:
            return f"{self.how} after {self.error.label}"
        return self.how

    @property
    def details(self) -> str:
        parts = []
        if self.output:
            parts.append(f"Its last output:\n{self.output}")
        if stacks := self.all_stacks or self.stacks:
            parts.append(stacks)
        return "\n\n".join(parts)


def examine_death(
    end: End, sources: Sequence[Source], stacks: str, patterns: Sequence[str], mask: Mask
) -> Death:
    """The first source is the process's own output. `stacks` is what faulthandler wrote."""
    from pytest_gpuflaky.errors import classify_last_words

    own_texts = [source.text for source in sources if not (source.name or source.shared)]
    output = mask("\n".join(own_texts).strip())
    stacks = _PYTEST_FRAMES.sub("", mask(stacks).partition("\nExtension modules:")[0]).strip()
    quoted = quote(sources, patterns, mask)
    # A process that hangs has no last words, and may have printed any error long before.
    error = None
    if not end.missed_deadline:
        error = classify_last_words(output, patterns)
    if error and quoted:
        # Beside the last words, a quotation is only worth keeping if it says who reported that same error.
        names_speaker = quoted.error.name == error.name and quoted.speaker not in (SHARED_OUTPUT, UNNAMED)
        if not names_speaker:
            quoted = None
    all_stacks = mask(end.stacks)
    if all_stacks and "most recent call first" not in all_stacks:
        # py-spy gave no stack, so faulthandler's is the only one of Python's.
        all_stacks = f"{stacks[:_SHOWN_CHARACTERS]}\n\n{all_stacks}"
    if quoted and not error:
        error = quoted.error
    may_hide = ""
    if error and not end.missed_deadline:
        may_hide = _unheard_failure(stacks)
    output = output[-_SHOWN_CHARACTERS:]
    stacks = stacks[:_SHOWN_CHARACTERS]
    return Death(_how(end), error, output, stacks, all_stacks, quoted, may_hide)


def _unheard_failure(stacks: str) -> str:
    """A sentence, if the crash may have hidden a failure: pytest hears of one only when the test returns."""
    from pytest_gpuflaky.support.source import handler_around

    main_thread = stacks.rpartition("(most recent call first):\n  File")  # faulthandler lists it last.
    for name, line, function in _FRAME.findall("  File" + main_thread[2]):
        handler = handler_around(name, int(line))
        # An `except` clause that raises nothing has dealt with its exception, and hides no failure.
        if isinstance(handler, ast.ExceptHandler):
            handler = next((node for node in ast.walk(handler) if isinstance(node, ast.Raise)), None)
        if handler or function in _CLEANUPS:
            return "The first attempt crashed in the test's own cleanup, so the test may have failed before."
        soft_checks = rf"pytest_check|pytest\.assume\(|def {re.escape(function)}\([^)]*\bcheck\b"
        if function.startswith("test") and re.search(soft_checks, "".join(linecache.getlines(name))):
            return "The first attempt crashed, and the results of its soft assertions were lost."
    return ""


def result_of(
    journal: JournalReader, status: SharedStatus, end: End, death: Callable[[], Death], root: Path
) -> AttemptResult:
    """What a process that has ended showed about the test that it was running."""
    so_far = journal.so_far
    pending = journal.pending
    # It never got as far as handing the test over.
    if status.phase != Phase.LEAVING or pending is None:
        return _result_of_death(death(), end, status, so_far, root)
    if so_far is None:  # It left in good order, with the whole attempt in its journal.
        return pending.results.pop()
    # Its cleanup hung or crashed.
    attempt = so_far.attempt
    so_far = so_far._replace(cut_short=pending.finalising)
    if end.missed_deadline:
        # After a failure or a clean pass with blocking launches, a later attempt makes up for it.
        is_made_up = attempt.outcome == "failed" or (status.retrying and not attempt.context_ruined)
        if is_made_up:
            return so_far
        return _result_of_death(death(), end, status, so_far, root)
    if end.killed or attempt.error or attempt.context_ruined or death().error:
        return so_far
    # Neither we nor a GPU error ended it, so the crash is a failure of its own.
    return _result_of_death(death(), end, status, so_far, root)


def _result_of_death(
    death: Death, end: End, status: SharedStatus, so_far: AttemptResult | None, root: Path
) -> AttemptResult:
    """`so_far` is what the test had shown before: dying later must not erase a failure."""
    from pytest_gpuflaky.errors import root_cause

    message = f"The test process {death.headline}{_PHASES_IN_WORDS.get(Phase(status.phase), '')}."
    # By the teardown, the terminal has shown the call's dot.
    shown = (("call", "passed"),) if status.phase == Phase.TEARDOWN else ()
    before = so_far or AttemptResult(Attempt("passed", bool(status.blocking)), shown=shown)
    earlier = before.attempt
    # The test's own error comes first: an abort after it is usually only its consequence.
    error = root_cause([earlier.error, death.error])
    quoted = None if earlier.error else death.quoted
    speaker = quoted.speaker if quoted else earlier.speaker
    attempt = replace(
        earlier,
        outcome="failed",
        ending="timed_out" if end.missed_deadline else "crashed",
        error=error,
        found_in=earlier.found_in if error is earlier.error else "output",
        context_ruined=earlier.context_ruined or bool(error and error.sticky),
        duration_seconds=end.test_seconds,
        # The error may be another worker's, and must not excuse this crash.
        ordinary_failure=earlier.ordinary_failure or speaker == SHARED_OUTPUT,
        speaker=speaker,
        quotation=quoted.text if quoted and speaker else earlier.quotation,
        phase=earlier.phase if earlier.outcome == "failed" else _PHASES.get(status.phase, "call"),
        message=message,
        traceback=f"{message}\n\n{death.details}".strip(),
        blamed=earlier.blamed or _blamed(death.stacks, root),
    )
    return before._replace(attempt=attempt, may_hide=death.may_hide if status.phase == Phase.CALL else "")


def _how(end: End) -> str:
    if end.missed_deadline:
        return f"timed out after {end.missed_deadline:g} s and was killed"
    if end.status >= 0:
        return f"exited with status {end.status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-end.status).name}"
    return f"was killed by signal {-end.status}"


def _blamed(stacks: str, root: Path) -> SourceLine | None:
    """The project's innermost line in faulthandler's stacks, from the thread that crashed on."""
    for name, line, _ in _FRAME.findall(stacks.rpartition("Current thread")[2]):
        if path := project_path(name, root):
            return SourceLine(path, int(line), linecache.getline(name, int(line)).strip())
    return None
