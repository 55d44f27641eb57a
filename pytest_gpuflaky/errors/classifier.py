"""From an exception or from text to the one GPU error that most likely caused the rest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_gpuflaky.errors.cuda import kind_of_code
from pytest_gpuflaky.errors.custom import compile_patterns
from pytest_gpuflaky.errors.exceptions import links_of
from pytest_gpuflaky.errors.lines import Finding, distance_from_cause, outlasts_handling
from pytest_gpuflaky.errors.model import GpuError, Quotation
from pytest_gpuflaky.errors.output import Output
from pytest_gpuflaky.errors.rules import Evidence
from pytest_gpuflaky.errors.scanning import blocks_of, scan

Mask = Callable[[str], str]
_Judge = Callable[[Output, int, Finding], bool]


class _Found(NamedTuple):
    error: GpuError
    output: Output
    number: int


def classify(
    exception_or_text: BaseException | str | bytes, patterns: Sequence[str] = (), *, mask: Mask = str
) -> GpuError | None:
    """The GPU error that an exception, its chain and its groups report, or that a text does; else None.

    `patterns` are more messages to recognise, each as `category: regular expression`. `mask` hides the
    secrets in a text, before any part of it is cut out for the error's message.
    """
    if not isinstance(exception_or_text, BaseException):
        text = exception_or_text
        text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
        return root_cause(each.error for each in _read(text, patterns, mask))
    found = [
        (each.error, link.handled)
        for link in links_of(exception_or_text)
        for each in _read(link.text, patterns, mask, Output.explains_death if link.from_child else None)[:1]
    ]
    if all(handled for _, handled in found):
        found = [(error, handled) for error, handled in found if outlasts_handling(error)]
    return root_cause(error for error, _ in reversed(found))


def quote_output(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> Quotation | None:
    """The GPU error that stopped one of a test's processes or its work, given what they wrote."""
    found = _read(text, patterns, mask, Output.counts)
    return Quotation(found[0].error, *found[0].output.quote(found[0].number)) if found else None


def errors_in_output(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> list[GpuError]:
    """Every error that `quote_output` could quote, one for each signature, the likeliest root cause first."""
    return [each.error for each in _read(text, patterns, mask, Output.counts)]


def classify_output(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> GpuError | None:
    """The error that `quote_output` quotes."""
    return root_cause(errors_in_output(text, patterns, mask=mask))


def classify_last_words(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> GpuError | None:
    """The GPU error of which a process died, given its output."""
    return root_cause(each.error for each in _read(text, patterns, mask, Output.explains_death))


def root_cause(errors: Iterable[GpuError | None]) -> GpuError | None:
    """The error that best explains the others; among equals, one that names its kernel, then the first."""
    return min(
        filter(None, errors), key=lambda each: (distance_from_cause(each), not each.kernel), default=None
    )


def error_from_code(code: int) -> GpuError:
    """The error that a driver call returned."""
    return kind_of_code(code).error()


def _read(text: str, patterns: Sequence[str], mask: Mask, judge: _Judge | None = None) -> list[_Found]:
    found = _distinct(text, patterns, judge)
    if not found or (masked := mask(text)) == text:
        return found
    again = _distinct(masked, patterns, judge)
    if again and again[0].error.name == found[0].error.name:
        return again
    # A secret such as "700" took the error's own words with it. The error stands, with none of the text.
    bare = (replace(each.error, message="", signature=each.error.name, kernel=None) for each in found)
    return [_Found(error, Output(""), 1) for error in bare]


def _distinct(text: str, patterns: Sequence[str], judge: _Judge | None) -> list[_Found]:
    """The best line for each signature, the likeliest root cause first."""
    output = Output(text)
    best: dict[str, tuple[tuple[object, ...], _Found]] = {}
    blocks = [text] if judge else blocks_of(text)
    for number, finding in scan(blocks, compile_patterns(patterns), may_skim=judge is None):
        error = finding.error
        rank = distance_from_cause(error), not error.kernel, finding.evidence is Evidence.WORDING, number
        is_better = error.signature not in best or rank < best[error.signature][0]
        if is_better and (judge is None or judge(output, number, finding)):
            best[error.signature] = rank, _Found(error, output, number)
    return [found for _, found in sorted(best.values(), key=lambda each: each[0])]
