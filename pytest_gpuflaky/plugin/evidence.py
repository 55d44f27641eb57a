"""The evidence from one run of one test."""

from __future__ import annotations

import builtins
import linecache
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pytest

from pytest_gpuflaky import errors
from pytest_gpuflaky.records.model import Attempt, Evidence, SourceLine, project_path

if TYPE_CHECKING:
    from pytest_gpuflaky.errors.model import GpuError
    from pytest_gpuflaky.gpu.probe import Ruin
    from pytest_gpuflaky.plugin.markers import Rules

_CONTEXT_DESTROYED = 709
_RUNNER_MODULES = ("_pytest.", "pluggy.", "pytest_", "unittest.")
_FRAMES = 40
_MESSAGE_CHARACTERS = 1000
_TRACEBACK_CHARACTERS = 20_000


class KnownBrokenFixture(Exception):
    """Raised in place of a fixture whose setup has already failed every retry."""

    def __init__(self, fixture: str, nodeid: str, attempt: Attempt) -> None:
        self.cause = f"Its fixture {fixture} failed every retry for {nodeid}, so it was not set up again."
        self.attempt = attempt
        super().__init__(f"{self.cause}\n{attempt.message}")


class AttemptEvidence:
    # Defaults on the class, so that a healthy test pays for none of them.
    error: GpuError | None = None
    found_in: Evidence | None = None
    ruin: Ruin | None = None
    failed = False
    unexcused = False
    skipped = False
    ordinary = False
    matches_raises = False
    own_teardown_failed = False
    leaving = False
    fixture: str | None = None
    known_broken: KnownBrokenFixture | None = None
    _message = ""
    _traceback = ""
    _miss: float | None = None
    _blamed: SourceLine | None = None

    def __init__(self, item: pytest.Item, rules: Rules) -> None:
        self.item, self.rules = item, rules
        self.reports: list[pytest.TestReport] = []

    @property
    def ruined(self) -> bool:
        """Whether this process may be unfit for another test. Not every stack has a probe to say for sure."""
        error = self.error if self.found_in == "exception" and not self.known_broken else None
        return self.ruin is not None or bool(
            error and (error.sticky or error.category in ("fault", "hardware"))
        )

    @property
    def lost_its_context(self) -> bool:
        return (
            self.found_in == "exception"
            and self.ruined
            and getattr(self.error, "code", 0) == _CONTEXT_DESTROYED
        )

    def take_skip(self, exception: BaseException | None, patterns: tuple[str, ...], subtest: bool) -> None:
        self.skipped |= not subtest
        if exception is not None and (
            exception.__context__ or not isinstance(exception, pytest.skip.Exception)
        ):
            self._note(errors.classify(exception, patterns), "exception")

    def take_failure(
        self,
        report: pytest.TestReport,
        exception: BaseException | None,
        patterns: tuple[str, ...],
        excusable: bool = True,
    ) -> None:
        """`excusable`: the failure is this test's own, so its quarantine may cover it."""
        if isinstance(exception, KnownBrokenFixture):
            self.known_broken = exception
            self._note(exception.attempt.error, "exception")
            self._fail(report, exception.attempt.message, exception.attempt.blamed, exception.attempt.error)
            return
        leaves = list(_leaves(exception))
        found = [errors.classify(leaf, patterns) for leaf in leaves]
        error = errors.root_cause(found)
        plain = [leaf for leaf, each in zip(leaves, found, strict=True) if len(leaves) > 1 and each is None]
        found_in: Evidence = "exception"
        if error is None:
            error, found_in = errors.classify_output(_output_of(report), patterns), "output"
            plain = plain if error else leaves
        ordinary = not leaves or any(not isinstance(leaf, self.rules.raises) for leaf in plain)
        if report.when == "teardown" and self.ruined and not (ordinary or self.own_teardown_failed):
            # Any cleanup that touches a ruined context fails, which says nothing new.
            report.outcome, report.longrepr = "passed", None
            return
        self._note(error, found_in)
        self.ordinary |= ordinary
        self.matches_raises |= any(isinstance(leaf, self.rules.raises) for leaf in leaves)
        blamed = _blamed_line(exception, self.item)
        miss = _worst_miss(leaves) if error is None else None
        text = _traceback(leaves[0] if len(leaves) == 1 else exception) if exception else report.longreprtext
        self._fail(
            report, _summary(exception, report), blamed, None if plain else error, text, excusable, miss
        )

    def take_unreported(self, exceptions: list[BaseException], patterns: tuple[str, ...]) -> None:
        failure = next((report for report in self.reports if report.failed), None)
        for each in exceptions:
            if (
                failure
                and not isinstance(each, self.rules.raises)
                and errors.classify(each, patterns) is None
            ):
                self.ordinary = True
                failure.sections.append(("It also failed with", _traceback(each)))

    def take_ruin(self, ruin: Ruin, report: pytest.TestReport, may_pass: bool) -> None:
        """`may_pass`: blocking launches were in force, so the test has seen the error and caught it."""
        self.ruin = ruin
        if self.rules.isolated:
            return
        error = errors.error_from_code(ruin.code)
        self._note(error, "probe")
        self.skipped |= hasattr(report, "wasxfail")  # Its marker expects it to go wrong.
        if report.passed and not (self.failed or self.skipped or may_pass):
            part = "test" if report.when == "call" else "test's teardown"
            message = f"The {part} returned normally, but left its CUDA context ruined: {error.label}."
            report.outcome = "failed"
            report.longrepr = (
                f"{message}\nA kernel faulted after its launch had returned, or the error was caught."
            )
            self.found_in = "probe"
            self._fail(report, message, None, error)

    def attempt(self, launch_blocking: bool) -> Attempt:
        outcome: Literal["passed", "failed", "skipped"] = "skipped" if self.skipped else "passed"
        return Attempt(
            outcome="failed" if self.failed else outcome,
            launch_blocking=launch_blocking,
            error=self.error,
            found_in=self.found_in,
            context_ruined=self.ruin is not None
            or bool(self.ruined and self.error and self.error.sticky)
            or self.lost_its_context,
            ordinary_failure=self.ordinary,
            matches_raises=self.matches_raises,
            duration_seconds=sum(report.duration for report in self.reports if not is_subtest(report)),
            message=self._message[:_MESSAGE_CHARACTERS],
            traceback=self._traceback[-_TRACEBACK_CHARACTERS:],
            blamed=self._blamed,
            miss=self._miss,
            gpu=self.ruin.uuid if self.ruin else None,
        )

    def _note(self, error: GpuError | None, found_in: Evidence) -> None:
        if error is not None:
            self.error = errors.root_cause([self.error, error]) if self.error else error
            self.found_in = self.found_in or found_in

    def _fail(
        self,
        report: pytest.TestReport,
        message: str,
        blamed: SourceLine | None,
        error: GpuError | None,
        text: str = "",
        excusable: bool = True,
        miss: float | None = None,
    ) -> None:
        """`error` is what this one failure is due to."""
        if not self.failed:
            self.failed, self._message, self._blamed = True, message, blamed
            self._traceback, self._miss = text, miss
        hold = self.rules.hold
        if excusable and hold is not None and hold.excuses(error, miss):
            excuse(report, hold.skip_reason)
        else:
            self.unexcused = True


def excuse(report: pytest.TestReport, reason: str) -> None:
    report.outcome, report.wasxfail = "skipped", reason


def is_subtest(report: pytest.TestReport) -> bool:
    return type(report).__name__.lower() == "subtestreport"


def _leaves(exception: BaseException | None) -> Iterator[BaseException]:
    group = getattr(builtins, "BaseExceptionGroup", ())
    if isinstance(exception, group) or type(exception).__module__.startswith("exceptiongroup"):
        for member in getattr(exception, "exceptions", ()):
            yield from _leaves(member)
    elif type(exception).__name__ == "MultipleDoctestFailures":
        for member in getattr(exception, "failures", ()):
            yield from _leaves(member)
    elif type(exception).__module__ == "doctest" and hasattr(exception, "exc_info"):
        yield from _leaves(exception.exc_info[1])  # type: ignore[union-attr]
    elif exception is not None:
        yield exception


def _worst_miss(leaves: list[BaseException]) -> float | None:
    from pytest_gpuflaky.mismatch import measure_miss

    misses = [measure_miss(leaf) for leaf in leaves]
    return None if None in misses else max(filter(None, misses), default=None)


def _output_of(report: pytest.TestReport) -> str:
    ours = (f"Captured stdout {report.when}", f"Captured stderr {report.when}")
    return "\n".join(text for title, text in report.sections if title in ours)


def _summary(exception: BaseException | None, report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext or type(exception).__name__).strip()


def _traceback(exception: BaseException) -> str:
    """In Python's own form, so that the record depends on neither `--tb` nor `--showlocals`."""
    rest = exception.__traceback__
    while rest and rest.tb_next and rest.tb_frame.f_globals.get("__name__", "").startswith(_RUNNER_MODULES):
        rest = rest.tb_next
    return "".join(traceback.format_exception(type(exception), exception, rest, limit=-_FRAMES))


def _blamed_line(exception: BaseException | None, item: pytest.Item) -> SourceLine | None:
    """The last line in a test file or conftest, or else in the project, that the error passed through."""
    root = item.config.rootpath
    lines: list[tuple[bool, int, SourceLine]] = []
    for frame, number in traceback.walk_tb(_origin(exception).__traceback__) if exception else ():
        name = frame.f_code.co_filename
        if path := project_path(name, root):
            in_tests = Path(name) == item.path or Path(name).name == "conftest.py"
            lines.append(
                (in_tests, len(lines), SourceLine(path, number, linecache.getline(name, number).strip()))
            )
    return max(lines)[2] if lines else None


def _origin(exception: BaseException) -> BaseException:
    """The GPU error itself, where a group or a wrapping exception hides it."""
    origin = next((leaf for leaf in _leaves(exception) if errors.classify(leaf)), exception)
    for _ in range(100):
        behind = origin.__cause__ or origin.__context__
        if behind is None or behind.__traceback__ is None or errors.classify(behind) is None:
            break
        origin = behind
    return origin
