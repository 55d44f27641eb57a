"""From an exception or from text to the one GPU error that most likely caused the rest."""

from collections.abc import Callable, Iterable, Sequence

from pytest_gpuflaky.errors.cuda import kind_of_code
from pytest_gpuflaky.errors.custom import compile_patterns
from pytest_gpuflaky.errors.exceptions import links_of
from pytest_gpuflaky.errors.lines import Finding, distance_from_cause, outlasts_handling
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.errors.output import Output
from pytest_gpuflaky.errors.rules import Evidence
from pytest_gpuflaky.errors.scanning import blocks_of, scan


def classify(exception_or_text: BaseException | str | bytes, patterns: Sequence[str] = ()) -> GpuError | None:
    """The GPU error that an exception, its chain and its groups report, or that a text does; else None.

    `patterns` are more messages to recognise, each as `category: regular expression`.
    """
    if not isinstance(exception_or_text, BaseException):
        text = exception_or_text
        return _best(text.decode(errors="replace") if isinstance(text, bytes) else str(text), patterns)
    found = [
        (error, link.handled)
        for link in links_of(exception_or_text)
        if (error := (classify_last_words if link.from_child else _best)(link.text, patterns))
    ]
    if all(handled for _, handled in found):
        found = [(error, handled) for error, handled in found if outlasts_handling(error)]
    return root_cause(error for error, _ in reversed(found))


def classify_output(text: str, patterns: Sequence[str] = ()) -> GpuError | None:
    """The fatal GPU error in a failed test's captured output, such as a child process's last words."""
    return _best(text, patterns, Output(text).is_fatal)


def classify_last_words(text: str, patterns: Sequence[str] = ()) -> GpuError | None:
    """The GPU error of which a process died, given its output."""
    return _best(text, patterns, Output(text).explains_death)


def root_cause(errors: Iterable[GpuError | None]) -> GpuError | None:
    """The error that best explains the others; among equals, the first."""
    return min(filter(None, errors), key=distance_from_cause, default=None)


def error_from_code(code: int) -> GpuError:
    """The error that a driver call returned."""
    return kind_of_code(code).error()


def _best(
    text: str, patterns: Sequence[str], counts: Callable[[int, Finding], bool] | None = None
) -> GpuError | None:
    best, best_rank = None, None
    for number, finding in scan(blocks_of(text), compile_patterns(patterns), may_skim=counts is None):
        rank = distance_from_cause(finding.error), finding.evidence is Evidence.WORDING
        if (best_rank is None or rank < best_rank) and (counts is None or counts(number, finding)):
            best, best_rank = finding.error, rank
    return best
