"""The evidence from one attempt of one test: its GPU error, and whether anything else failed too."""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

import pytest

from pytest_gpuflaky import errors
from pytest_gpuflaky.core.ladder import SHARED_OUTPUT
from pytest_gpuflaky.ipc.messages import MemoryEvidence
from pytest_gpuflaky.ipc.output import Source, find_in, quote
from pytest_gpuflaky.records.model import Attempt, Evidence, SourceLine, project_path

if TYPE_CHECKING:
    from pytest_gpuflaky.errors.model import GpuError
    from pytest_gpuflaky.gpu.probe import Ruin
    from pytest_gpuflaky.plugin.markers import Rules
    from pytest_gpuflaky.plugin.observing import ObservingProcess
    from pytest_gpuflaky.plugin.unprinted import UnprintedText

CONTEXT_DESTROYED = 709
_MESSAGE_CHARACTERS = 1000
_TRACEBACK_CHARACTERS = 20_000


class KnownBrokenFixture(Exception):
    """Raised in place of a fixture whose setup has already failed every retry."""

    def __init__(self, fixture: str, nodeid: str, attempt: Attempt) -> None:
        self.cause = f"Its fixture {fixture} failed every retry for {nodeid}, so it was not set up again."
        self.attempt = attempt
        self.nodeid = nodeid
        super().__init__(f"{self.cause}\n{attempt.message}")


class AttemptEvidence:
    """Collects what one attempt shows, phase by phase, and sums it up as an `Attempt`.

    Each `take_` method is given one finding, and may change the report that goes with it: it fails a test
    that left its context ruined, and excuses a failure that the test's quarantine covers.
    """

    # Defaults on the class, so that a healthy test pays for none of them.
    error: GpuError | None = None
    found_in: Evidence | None = None
    ruin: Ruin | None = None
    failed = False
    unexcused = False
    """Whether it has a failure that no quarantine covers."""
    skipped = False
    ordinary = False
    """Whether some part of it failed with no GPU error behind it."""
    matches_raises = False
    """Whether it failed in a way that the user asked to retry, though that is no GPU error."""
    expects_error = False
    """Whether it ruined its context on purpose: it caught the error, or destroyed the context itself."""
    own_teardown_failed = False
    """While this is set, a teardown's failure counts, though the context is ruined."""
    whole_before_wide_teardown = False
    """Whether the context still worked when wider fixtures began to end. Only known where it matters."""
    leaving = False
    """Whether it is being handed over to the next process."""
    fixture: str | None = None
    cut_short: str | None = None
    """These two are as in `AttemptResult`."""
    known_broken: KnownBrokenFixture | None = None
    memory = MemoryEvidence()
    _quoted: errors.Quotation | None = None
    _message = ""
    _traceback = ""
    _miss: float | None = None
    _phase: Literal["setup", "call", "teardown"] = "call"
    _blamed: SourceLine | None = None

    def __init__(
        self,
        item: pytest.Item,
        rules: Rules,
        process: ObservingProcess,
        unprinted: UnprintedText | None = None,
    ) -> None:
        self._unprinted = unprinted
        self.item = item
        self.rules = rules
        self._process = process
        self.reports: list[pytest.TestReport] = []

    @property
    def _patterns(self) -> tuple[str, ...]:
        return self._process.settings.patterns

    def _masker(self, exception: BaseException | None = None) -> Callable[[str], str]:
        """With the variables as they are now, which a fixture is about to take back."""
        from pytest_gpuflaky.support.redaction import Redactor, passing_secrets

        return Redactor(self._process.environ, os.environ, passing_secrets(exception)).text

    @property
    def needs_new_process(self) -> bool:
        """Whether the tests after this one need a new process, or at least new fixtures."""
        if self.ruined:
            return True
        if self.error is None or self.known_broken:
            return False
        if self.found_in == "output":  # A server may have died of it, or live on with a ruined context.
            return self.failed and (_is_ruinous(self.error) or errors.spoils_process(self.error))
        return errors.spoils_process(self.error)

    @property
    def ruined(self) -> bool:
        """Whether this process may be unfit for another test. Not every stack has a probe to say for sure."""
        if self.ruin is not None:
            return True
        if self.error is None or self.found_in != "exception" or self.known_broken:
            return False
        return _is_ruinous(self.error)

    @property
    def lost_its_context(self) -> bool:
        """Whether its context was destroyed. The probe cannot tell: the driver would make it a new one."""
        if self.error is None or self.found_in != "exception":
            return False
        return self.ruined and self.error.code == CONTEXT_DESTROYED

    def take_skip(self, exception: BaseException | None, subtest: bool) -> None:
        """For a skip or an xfail, either of which may have a GPU error behind it."""
        self.skipped |= not subtest
        # A skip's own reason may name an error that never happened. One raised from an `except` clause has a
        # real one behind it.
        is_bare_skip = isinstance(exception, pytest.skip.Exception) and not exception.__context__
        if exception is not None and not is_bare_skip:
            self._note(errors.classify(exception, self._patterns, mask=self._masker(exception)), "exception")

    def take_failure(
        self,
        report: pytest.TestReport,
        exception: BaseException | None,
        excusable: bool = True,
        soft_failure: bool = False,
    ) -> bool:
        """Returns False for a teardown that failed only because the context was ruined.

        `excusable`: the failure is this test's own, so its quarantine may cover it.
        `soft_failure`: a check has failed too, which raised nothing.
        """
        if isinstance(exception, KnownBrokenFixture):
            self.known_broken = exception
            self._note(exception.attempt.error, "exception")
            self._fail(report, exception.attempt.message, exception.attempt.blamed)
            self._apply_quarantine(report, exception.attempt.error)
            return True

        # An exception group, or a chain, can hold a GPU error and an ordinary failure side by side.
        mask = self._masker(exception)
        leaves = list(leaves_of(exception))
        error, unexplained = self._classify(leaves, mask)
        # With no error in the exception, a child process or a library may have printed the real cause.
        quoted = None
        if not error:
            quoted = quote(self._sources(report), self._patterns, mask)
        if error is None and (quoted is None or quoted.speaker == SHARED_OUTPUT):
            unexplained = leaves
        if self.ruined:
            # Many suites stop themselves once the GPU is unusable, which a new process cures.
            unexplained = [leaf for leaf in unexplained if not isinstance(leaf, pytest.exit.Exception)]
        soft_failure = soft_failure or self._failed_a_check_first(exception)
        unasked = [leaf for leaf in unexplained if not isinstance(leaf, self.rules.raises)]
        # A retry may clear a GPU error, but never an ordinary failure that came with it.
        ordinary = soft_failure or not leaves or bool(unasked)
        if report.when == "teardown" and self.ruined and not (ordinary or self.own_teardown_failed):
            # Any cleanup that touches a ruined context fails, which says nothing new.
            report.outcome = "passed"
            report.longrepr = None
            return False

        # Text that an exception only quotes is weaker evidence: a passing retry must then be free of it.
        is_quoted = error is not None and self._only_quote(leaves)
        self._note(error, "output" if is_quoted else "exception")
        self._note_quotation(quoted)
        self.ordinary |= ordinary
        self.matches_raises |= any(isinstance(leaf, self.rules.raises) for leaf in leaves)
        # `max_miss` excuses a test only where the mismatch is all that went wrong.
        if (error and not is_quoted) or soft_failure:
            miss = None
        else:
            miss = _worst_miss(leaves)
        if exception is None or has_own_format(self.item, report):
            text = report.longreprtext
        else:
            text = _traceback(leaves[0] if len(leaves) == 1 else exception)
        message = mask(_summary(exception, report))
        self._fail(report, message, blamed_line(exception, self.item), mask(text), miss)

        # What is left is the question of quarantine, which excuses only a failure that its error has caused.
        if unexplained or soft_failure:
            cause = None
        elif quoted:
            # No retry will show whether the child prints it in every run, so the failure itself must say so.
            is_the_childs = has_own_format(self.item, report) or all(map(tells_of_a_lost_child, leaves))
            cause = None
            if is_the_childs and miss is None:
                cause = quoted.error
        elif is_quoted and any(map(_is_mismatch, leaves)):
            cause = None
        else:
            cause = error
        self._apply_quarantine(report, cause, miss, excusable)
        return True

    def _classify(
        self, leaves: list[BaseException], mask: Callable[[str], str]
    ) -> tuple[GpuError | None, list[BaseException]]:
        """The root GPU error among these, and the ordinary failures beside or behind it."""
        found = []
        beside: list[BaseException] = []
        for leaf in leaves:
            if error := errors.classify(leaf, self._patterns, mask=mask):
                found.append(error)
                beside += filter(None, [failure_behind(leaf, self._patterns)])
            elif len(leaves) > 1:
                beside.append(leaf)
        return errors.root_cause(found), beside

    def _only_quote(self, leaves: list[BaseException]) -> bool:
        """Whether the exceptions merely repeat another program's output, as a `CalledProcessError` does."""
        with_error = [leaf for leaf in leaves if errors.classify(leaf, self._patterns)]
        return all(errors.quotes_output(leaf, self._patterns) for leaf in with_error)

    def _failed_a_check_first(self, exception: BaseException | None) -> bool:
        """A gtest case goes on after a failed `EXPECT`, and pytest-cpp raises all its failures as one."""
        if type(exception).__name__ != "CppFailureError":
            return False
        failures = getattr(exception, "failures", ())
        texts = ["\n".join(line for line, _ in failure.get_lines()) for failure in failures]
        return len(texts) > 1 and errors.classify_output(texts[0], self._patterns) is None

    def take_known_flake(self) -> None:
        """Its only failure so far is one that `--gpuflaky-retry-known` retries."""
        self.ordinary = False
        self.matches_raises = True

    def take_output(self, report: pytest.TestReport, wanted: str | None) -> None:
        """An error that failed nothing. `wanted` names the one that an earlier attempt was excused for."""
        sources = [source for source in self._sources(report) if wanted or not source.shared]
        if not sources:
            return
        mask = self._masker()
        self._note_quotation(quote(sources, self._patterns, mask))
        if wanted and (printed := find_in(sources, wanted, self._patterns, mask)):
            self.error = printed
            self.found_in = self.found_in or "output"

    def _sources(self, report: pytest.TestReport) -> list[Source]:
        """The texts in which a printed GPU error may stand."""
        # A log record is how a program tells of an error that it has dealt with.
        texts = [text for title, text in report.sections if not title.startswith("Captured log")]
        if has_own_format(self.item, report):
            texts.append(report.longreprtext)
        unprinted = self._unprinted.sources if self._unprinted else []
        return [*map(Source, texts), *self._process.uncaptured_output(), *unprinted]

    def _note_quotation(self, quoted: errors.Quotation | None) -> None:
        if quoted is not None:
            self._quoted = self._quoted or quoted
            self._note(quoted.error, "output")

    def take_unreported(self, exceptions: list[BaseException]) -> None:
        """Failures of a unittest case that pytest drops, and that a retry must not hide."""
        failure = next((report for report in self.reports if report.failed), None)
        if failure is None:
            return
        for exception in exceptions:
            if isinstance(exception, self.rules.raises) or errors.classify(exception, self._patterns):
                continue
            self.ordinary = True
            failure.sections.append(("It also failed with", _traceback(exception)))

    def take_ruin(self, ruin: Ruin, report: pytest.TestReport, may_pass: bool, reason: str = "") -> None:
        """The probe has found the context ruined after this report's phase.

        `may_pass`: the test was seen to catch the error, or to destroy the context itself.
        `reason` is a `pytest_gpuflaky_probe` hook's, if that found it.
        """
        self.ruin = ruin
        # That is what the marker is for.
        if self.rules.isolated:
            return
        if reason:
            error = _fault(self._masker()(reason))
            harm = f"its process spoiled: {error.message}"
        else:
            error = errors.error_from_code(ruin.code)
            harm = f"its CUDA context ruined: {error.label}"
        only_missed = self._miss is not None and not (self.unexcused or self.error)
        self._note(error, "probe")

        if self.whole_before_wide_teardown and not reason and not self.unexcused:
            # The test that happens to come last has no say over a fixture that others share.
            _make_failed(report, f"The teardown of a fixture that is wider than this test left {harm}.")
            self._fail(report, report.longreprtext, None)
            self.unexcused = True
            return
        # A fault that nothing checked can be the very cause of the wrong values.
        if only_missed and self.rules.hold and not self.rules.hold.excuses(error):
            _make_failed(
                report, f"{self._traceback}\nIts quarantine excuses that miss, but not {error.label}."
            )
            self.unexcused = True
        self.skipped |= hasattr(report, "wasxfail")  # Its marker expects it to go wrong.
        # The phase has an outcome of its own already, which the error only explains.
        if not report.passed or self.failed or self.skipped:
            return
        if may_pass:
            self.expects_error = True
            return
        # Under plain pytest it would pass, and the next test would be blamed.
        part = "test" if report.when == "call" else "test's teardown"
        message = f"The {part} returned normally, but left {harm}."
        hint = "\nA kernel faulted after its launch had returned, or the error was caught."
        if reason:
            hint = ""
        _make_failed(report, message + hint)
        self.found_in = "probe"
        self._fail(report, message, None)
        self._apply_quarantine(report, error)

    def attempt(self, launch_blocking: bool) -> Attempt:
        """The evidence so far, as the record and the core take it."""
        outcome: Literal["passed", "failed", "skipped"] = "passed"
        if self.failed:
            outcome = "failed"
        elif self.skipped:
            outcome = "skipped"
        raised_sticky = self.ruined and self.error is not None and self.error.sticky
        return Attempt(
            outcome=outcome,
            launch_blocking=launch_blocking,
            error=self.error,
            found_in=self.found_in,
            context_ruined=self.ruin is not None or raised_sticky or self.lost_its_context,
            ordinary_failure=self.ordinary,
            matches_raises=self.matches_raises,
            duration_seconds=sum(report.duration for report in self.reports if not is_subtest(report)),
            message=self._message[:_MESSAGE_CHARACTERS],
            traceback=self._traceback[-_TRACEBACK_CHARACTERS:],
            blamed=self._blamed,
            miss=self._miss,
            phase=self._phase,
            speaker=self._quoted.speaker if self._quoted else None,
            quotation=self._quoted.text if self._quoted else "",
            gpu=self.ruin.uuid if self.ruin else None,
            expects_error=self.expects_error and not self.failed,
        )

    def _note(self, error: GpuError | None, found_in: Evidence) -> None:
        """Keep the likeliest root cause of all the errors so far, and where the first was found."""
        if error is not None:
            if self.error:
                self.error = errors.root_cause([self.error, error])
            else:
                self.error = error
            self.found_in = self.found_in or found_in

    def _fail(
        self,
        report: pytest.TestReport,
        message: str,
        blamed: SourceLine | None,
        traceback: str = "",
        miss: float | None = None,
    ) -> None:
        """The first failure is the one that the attempt is described by."""
        if self.failed:
            return
        self.failed = True
        self._message = message
        self._blamed = blamed
        self._traceback = traceback
        self._miss = miss
        if report.when in ("setup", "teardown"):
            self._phase = report.when
        else:
            self._phase = "call"

    def _apply_quarantine(
        self,
        report: pytest.TestReport,
        cause: GpuError | None,
        miss: float | None = None,
        excusable: bool = True,
    ) -> None:
        """`cause` is what this one failure is due to."""
        hold = self.rules.hold
        if excusable and hold is not None and hold.excuses(cause, miss):
            excuse(report, hold.skip_reason)
        else:
            self.unexcused = True


def excuse(report: pytest.TestReport, reason: str) -> None:
    """Turn a failure into an xfail."""
    report.outcome = "skipped"
    report.wasxfail = reason


def _make_failed(report: pytest.TestReport, text: str) -> None:
    report.outcome = "failed"
    report.longrepr = text
    vars(report).pop("wasxfail", None)


def is_subtest(report: pytest.TestReport) -> bool:
    return type(report).__name__.lower() == "subtestreport"


def shown_as(report: pytest.TestReport) -> tuple[str, str]:
    if is_subtest(report):
        return "subtest", report.outcome
    return str(report.when), report.outcome


def has_own_format(item: pytest.Item, report: pytest.TestReport) -> bool:
    """Whether another plugin's item wrote this failure's text, from what its program had said.

    pytest's own texts quote source code, in which the words of an error prove nothing.
    """
    if isinstance(item, pytest.Function | pytest.DoctestItem) or hasattr(report.longrepr, "reprcrash"):
        return False
    return report.failed


def _is_ruinous(error: GpuError) -> bool:
    return error.sticky or error.category in ("fault", "hardware")


def _fault(reason: str) -> GpuError:
    from pytest_gpuflaky.errors.model import GpuError
    from pytest_gpuflaky.records.signatures import text_signature

    line = reason.strip().partition("\n")[0][:_MESSAGE_CHARACTERS].removesuffix(".")
    signature = text_signature(line)
    return GpuError(None, signature, sticky=True, category="fault", message=line, signature=signature)


def _worst_miss(leaves: list[BaseException]) -> float | None:
    from pytest_gpuflaky.values.mismatch import measure_miss

    misses = [measure_miss(leaf) for leaf in leaves]
    if None in misses:
        return None
    return max(filter(None, misses), default=None)


def _is_mismatch(exception: BaseException) -> bool:
    from pytest_gpuflaky.values.mismatch import is_mismatch

    return is_mismatch(exception)


def _summary(exception: BaseException | None, report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash:
        return str(crash.message).strip()
    return (report.longreprtext or type(exception).__name__).strip()


def _traceback(exception: BaseException) -> str:
    from pytest_gpuflaky.records.signatures import traceback_text

    return traceback_text(exception)


# What an exception's chain and frames say: where it began, what it hides, and who caught it.

_LONGEST_CHAIN = 100
# Where `pytest.raises`, `assertRaises` and their like catch what a test expects.
_EXPECTING_MODULES = ("_pytest.raises", "_pytest.python_api", "unittest.case", "torch.testing", "doctest")
_LOST_CHILD = (
    r"(?i)ProcessError|Process\w*Exception|BrokenProcessPool|DeadError|BrokenPipe|EOFError|Connect\w*Error"
    r"|Timeout|timed out|queue\.Empty|(not|failed to) (start|come up)|(start-?up|initiali[sz]ation) failed"
    r"|return_?code|exit[_ ]?(code|status)|waitpid|\.(wait|poll)\(|subprocess\.call"
    r"|\b(exited|died|dead|killed|crashed|terminated|is_alive)\b"
)


def leaves_of(exception: BaseException | None) -> Iterator[BaseException]:
    """The single exceptions in a group, or in what doctest wraps around them."""
    group = getattr(builtins, "BaseExceptionGroup", ())
    if isinstance(exception, group) or type(exception).__module__.startswith("exceptiongroup"):
        for member in getattr(exception, "exceptions", ()):
            yield from leaves_of(member)
    elif type(exception).__name__ == "MultipleDoctestFailures":
        for member in getattr(exception, "failures", ()):
            yield from leaves_of(member)
    elif type(exception).__module__ == "doctest" and hasattr(exception, "exc_info"):
        yield from leaves_of(exception.exc_info[1])  # type: ignore[union-attr]
    elif exception is not None:
        yield exception


def blamed_line(exception: BaseException | None, item: pytest.Item) -> SourceLine | None:
    """The last line in a test file or conftest, or else in the project, that the error passed through."""
    if exception is None:
        return None
    root = item.config.rootpath
    lines: list[tuple[bool, int, SourceLine]] = []
    for frame, number in traceback.walk_tb(_origin(exception).__traceback__):
        name = frame.f_code.co_filename
        if path := project_path(name, root):
            in_tests = Path(name) == item.path or Path(name).name == "conftest.py"
            lines.append(
                (in_tests, len(lines), SourceLine(path, number, linecache.getline(name, number).strip()))
            )
    if not lines:
        return None
    return max(lines)[2]


def _origin(exception: BaseException) -> BaseException:
    """The GPU error itself, where a group or a wrapping exception hides it."""
    origin = next((leaf for leaf in leaves_of(exception) if errors.classify(leaf)), exception)
    for _ in range(_LONGEST_CHAIN):
        behind = origin.__cause__ or origin.__context__
        if behind is None or behind.__traceback__ is None or errors.classify(behind) is None:
            break
        origin = behind
    return origin


def failure_behind(exception: BaseException, patterns: tuple[str, ...]) -> BaseException | None:
    """An ordinary failure that was on its way out when this GPU error took its place, as in a `finally`."""
    for _ in range(_LONGEST_CHAIN):
        earlier = exception.__context__
        if earlier is None:
            break
        if errors.classify(earlier, patterns) is None:
            is_failure = isinstance(earlier, Exception | pytest.fail.Exception)
            if is_failure and not _was_handled(earlier, exception):
                return earlier
        exception = earlier
    return None


def _was_handled(earlier: BaseException, later: BaseException) -> bool:
    """Whether `later` came from an `except` that would have swallowed `earlier`, or that translates it."""
    from pytest_gpuflaky.support.source import handler_around

    if earlier.__traceback__ is None or later.__cause__ is earlier or later.__suppress_context__:
        return True
    frame = earlier.__traceback__.tb_frame
    frames = list(traceback.walk_tb(later.__traceback__))
    number = next((line for other, line in reversed(frames) if other is frame), 0)
    block = handler_around(frame.f_code.co_filename, number)
    if not isinstance(block, ast.ExceptHandler):
        # Compiled code, such as Cython's, has no source to ask, and catches its own exceptions all the time.
        return not frame.f_code.co_filename.endswith(".py") and not isinstance(earlier, AssertionError)
    raises = [node for node in ast.walk(block) if isinstance(node, ast.Raise)]
    if any(node.lineno <= number <= (node.end_lineno or 0) for node in raises) and frames[-1][0] is frame:
        return True
    return not (raises or isinstance(earlier, AssertionError | pytest.fail.Exception))


def tells_of_a_lost_child(exception: BaseException) -> bool:
    """Whether its type, its message or the line that raised it says that another process ended or is mute."""
    frames = traceback.extract_tb(exception.__traceback__)
    kind = f"{type(exception).__module__.lstrip('_')}.{type(exception).__name__}"
    message = str(exception).partition("\n")[0]
    last_line = frames[-1].line if frames else ""
    return re.search(_LOST_CHILD, f"{kind}\n{message}\n{last_line}") is not None


class CatchWatch:
    """Sees whether an error that ruins the context reaches the test's own code, or a `raises` of its own.

    If the test then passes, it has caught that error. This traces every call, so it is only for the retries
    of a test that left a ruined context behind.
    """

    def __init__(self, item: pytest.Item, patterns: tuple[str, ...]) -> None:
        self.saw_error = False
        self._patterns = patterns
        function_code = getattr(getattr(item, "function", None), "__code__", None)
        self._own_files = {str(item.path), getattr(function_code, "co_filename", "")}
        self._earlier_tracer = sys.gettrace()
        self._earlier_thread_tracer = threading.gettrace()
        sys.settrace(self._on_call)
        threading.settrace(self._on_call)

    def stop(self) -> None:
        sys.settrace(self._earlier_tracer)
        threading.settrace(self._earlier_thread_tracer)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        file = frame.f_code.co_filename
        if str(frame.f_globals.get("__name__")).startswith(_EXPECTING_MODULES):
            if frame.f_code.co_name == "__exit__":
                # A helper's `with pytest.raises(...)`, in a file that is not traced.
                self._look_at(*frame.f_locals.values())
        elif file not in self._own_files and not file.endswith("conftest.py"):
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self._look_at(argument[1])
        return self._on_event

    def _look_at(self, *values: object) -> None:
        for value in values:
            if issubclass(type(value), Exception) and not self.saw_error:
                error = errors.classify(value, self._patterns)  # type: ignore[arg-type]
                self.saw_error = error is not None and (error.sticky or error.category == "fault")
