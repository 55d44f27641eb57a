"""From an exception or from text to the GPU errors in it, the likeliest root cause first."""

import dis
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from mmap import mmap
from types import TracebackType
from typing import NamedTuple, TypeVar, cast

from pytest_gpuflaky.errors.kinds import distance_from_cause, kind_of_code, outlasts_handling
from pytest_gpuflaky.errors.lines import Evidence, LineMatch
from pytest_gpuflaky.errors.model import GpuError, Quotation
from pytest_gpuflaky.errors.output import TAIL_CHARACTERS, Output, condense
from pytest_gpuflaky.errors.scanning import blocks_of, compile_patterns, scan, without_colour

# Past this many signatures, further ones are counted with the other errors of their name.
MOST_GROUPS = 500

_MOST_EXCEPTIONS = 10_000
# How the messages of pytest.raises and of unittest's comparisons of text begin.
_COMPARISONS = ("Regex ", "Pattern ", "'", '"', "b'", "{'", "['")

_Value = TypeVar("_Value")

Mask = Callable[[str], str]
_Judge = Callable[[Output, int, LineMatch], bool]


class _Found(NamedTuple):
    error: GpuError
    output: Output
    number: int


class _Link(NamedTuple):
    text: str
    handled: bool
    """Whether it was caught, and what was raised meanwhile does not name it as its cause."""
    from_child: bool = False
    """Whether the text is the output of a child process that failed."""
    quoted: str = ""
    """The part of the text that the test took from elsewhere, such as an assertion's `child.stderr`."""


@dataclass
class Group:
    error: GpuError
    """The first occurrence."""
    first_line: int
    count: int = 0
    """The lines that report it."""


def classify(
    exception_or_text: BaseException | str | bytes, patterns: Sequence[str] = (), *, mask: Mask = str
) -> GpuError | None:
    """The GPU error that an exception, its chain and its groups report, or that a text does; else None.

    `patterns` are more messages to recognise, each as `category: regular expression`. `mask` hides the
    secrets in a text, before any part of it is cut out for the error's message.
    """
    if not isinstance(exception_or_text, BaseException):
        text = exception_or_text
        if isinstance(text, bytes):
            text = text.decode(errors="replace")
        else:
            text = str(text)
        return root_cause(found.error for found in _read(text, patterns, mask))
    found = [
        (error, link.handled)
        for link in _links_of(exception_or_text)
        if (error := _error_in(link, patterns, mask))
    ]
    if all(handled for _, handled in found):
        found = [(error, handled) for error, handled in found if outlasts_handling(error)]
    return root_cause(error for error, _ in reversed(found))


def quotes_output(exception: BaseException, patterns: Sequence[str] = ()) -> bool:
    """Whether an exception has a GPU error only in text that it quotes, such as a child's output.

    That is no better evidence than printed text: the child may write the same in every run.
    """
    links = [link for link in _links_of(exception) if _error_in(link, patterns, str)]
    if not links or not all(link.from_child or link.quoted for link in links):
        return False
    # A test that catches an error and repeats its words in an assertion has met that error itself.
    caught = _attribute(exception, "__context__")
    is_own = isinstance(caught, BaseException) and any(
        _error_in(link, patterns, str) for link in _links_of(caught) if not (link.from_child or link.quoted)
    )
    return not is_own


def find_printed(text: str, name: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> GpuError | None:
    """The error of this name, if the text reports it at all.

    For a passing retry. Its output goes on where the failed attempt's stopped, so a line that was among that
    one's last words is not among this one's, and must be found all the same.
    """
    for _, match in scan(blocks_of(text), compile_patterns(patterns)):
        if match.error.name == name:
            # The message is cut from its line, which may have left half a secret that no mask would know.
            if mask(text) != text:
                return replace(match.error, message="")
            return match.error
    return None


def quote_output(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> Quotation | None:
    """The GPU error that stopped one of a test's processes or its work, given what they wrote."""
    found = _read(text, patterns, mask, Output.counts)
    if not found:
        return None
    return Quotation(found[0].error, *found[0].output.quote(found[0].number))


def errors_in_output(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> list[GpuError]:
    """Every error that `quote_output` could quote, one for each signature, the likeliest root cause first."""
    return [found.error for found in _read(text, patterns, mask, Output.counts)]


def classify_output(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> GpuError | None:
    """The error that `quote_output` quotes."""
    return root_cause(errors_in_output(text, patterns, mask=mask))


def classify_last_words(text: str, patterns: Sequence[str] = (), *, mask: Mask = str) -> GpuError | None:
    """The GPU error of which a process died, given its output."""
    return root_cause(found.error for found in _read(text, patterns, mask, Output.explains_death))


def group_errors(blocks: Iterable[str], patterns: Sequence[str] = ()) -> list[Group]:
    """The likeliest root cause comes first. The blocks are the log's text, cut anywhere."""
    groups: dict[str, Group] = {}
    for number, (error, _, _, _) in scan(blocks, compile_patterns(patterns), may_skim=True):
        key = error.signature
        if key not in groups and len(groups) >= MOST_GROUPS:
            key = error.name  # Signatures can be countless, and names are few.
        if key not in groups:
            groups[key] = Group(error, number)
        groups[key].count += 1
    return sorted(groups.values(), key=lambda group: distance_from_cause(group.error))


def root_cause(errors: Iterable[GpuError | None]) -> GpuError | None:
    """The error that best explains the others; among equals, one that names its kernel, then the first."""
    return min(
        filter(None, errors), key=lambda error: (distance_from_cause(error), not error.kernel), default=None
    )


def error_from_code(code: int) -> GpuError:
    """The error that a driver call returned."""
    return kind_of_code(code).error()


def _error_in(link: _Link, patterns: Sequence[str], mask: Mask) -> GpuError | None:
    found = _read(link.text, patterns, mask, Output.explains_death if link.from_child else None)
    # Behind an exception's name, even a line that was only logged looks raised.
    if not found or (link.quoted and not _read(link.quoted, patterns, str)):
        return None
    return found[0].error


def _read(text: str, patterns: Sequence[str], mask: Mask, judge: _Judge | None = None) -> list[_Found]:
    if judge and len(text) > TAIL_CHARACTERS:
        text = condense(blocks_of(text), patterns)
    found = _distinct(text, patterns, judge)
    if not found or (masked := mask(text)) == text:
        return found
    again = _distinct(masked, patterns, judge)
    if again and again[0].error.name == found[0].error.name:
        return again
    # A secret such as "700" took the error's own words with it. The error stands, with none of the text.
    bare = (replace(one.error, message="", signature=one.error.name, kernel=None) for one in found)
    return [_Found(error, Output(""), 1) for error in bare]


def _distinct(text: str, patterns: Sequence[str], judge: _Judge | None) -> list[_Found]:
    """The best line for each signature, the likeliest root cause first."""
    output = Output(text)
    best: dict[str, tuple[tuple[object, ...], _Found]] = {}
    blocks = [text] if judge else blocks_of(text)
    for number, match in scan(blocks, compile_patterns(patterns), may_skim=judge is None):
        error = match.error
        rank = distance_from_cause(error), not error.kernel, max(match.evidence, Evidence.NUMBER), number
        is_better = error.signature not in best or rank < best[error.signature][0]
        if is_better and (judge is None or judge(output, number, match)):
            best[error.signature] = rank, _Found(error, output, number)
    return [found for _, found in sorted(best.values(), key=lambda pair: pair[0])]


def _links_of(exception: object) -> Iterator[_Link]:
    """The texts in which a GPU error may be named, the latest first. No test's exception is trusted."""
    seen: dict[int, object] = {}
    waiting = deque([(exception, False)])
    while waiting and len(seen) < _MOST_EXCEPTIONS:
        current, handled = waiting.pop()
        if id(current) in seen or not _is_a(current, "BaseException"):
            continue
        seen[id(current)] = current
        is_outcome = _is_a(current, "Skipped", "XFailed", "SkipTest")
        if _is_a(current, "CalledProcessError", "TimeoutExpired"):
            # Its own message quotes the command line, which is not evidence.
            for stream in ("output", "stderr"):
                yield _Link(_text(_attribute(current, stream)), handled, from_child=True)
        elif not is_outcome:
            yield _Link(_report(current), handled, quoted=_quoted_by(current))
        waiting.extend((inner, handled) for inner in _causes(current))
        if _follows_from_context(current):
            # Last in line, so that an exception which is also someone's cause is reached as that first.
            waiting.appendleft((_attribute(current, "__context__"), handled or not is_outcome))


def _causes(exception: object) -> list[object]:
    # Ray keeps the task's exception in `cause`, and torch.compile in `inner_exception`.
    inner = [_attribute(exception, name) for name in ("__cause__", "cause", "inner_exception")]
    arguments = []
    if not _is_a(exception, "AssertionError"):
        arguments = _items(exception, "args")
    return [*inner, *_items(exception, "exceptions"), *arguments]


def _follows_from_context(exception: object) -> bool:
    """An assertion in an `except` block, like a `pytest.raises` mismatch, is the test's own judgement."""
    return not _is_a(exception, "AssertionError") and _attribute(exception, "__suppress_context__") is False


def _report(exception: object) -> str:
    """The exception as the last lines of a traceback show it."""
    message = _text(exception)
    if _is_a(exception, "AssertionError"):
        message = _without_comparison(message)
    kind = type(exception)
    if kind.__module__ == "builtins":
        name = kind.__name__
    else:
        name = f"{kind.__module__}.{kind.__name__}"
    return "\n".join([f"{name}: {message}", *map(_text, _items(exception, "__notes__"))])


def _quoted_by(exception: object) -> str:
    """The message, if the test made it of other text, and no library worded it."""
    place = _attribute(exception, "__traceback__")
    if not isinstance(place, TracebackType) or _items(exception, "__notes__"):
        return ""
    while place.tb_next:
        place = place.tb_next
    frame = place.tb_frame
    if frame.f_code.co_code[place.tb_lasti] != dis.opmap["RAISE_VARARGS"]:
        return ""  # It came out of compiled code.
    message = _text(exception)
    if _is_a(exception, "AssertionError"):
        if "__unittest" in frame.f_globals:
            return message.partition(" : ")[2] or message
        own, is_rewritten, _ = f"\n{message}".partition("\nassert ")
        if is_rewritten:
            return own
    is_beside_a_child = any(_is_a(value, "CompletedProcess", "Popen") for value in frame.f_locals.values())
    # pytest's rewriting marks the modules of tests.
    has_own_heading = "@pytest_ar" in frame.f_globals and message.partition("\n")[0].rstrip().endswith(":")
    if is_beside_a_child or has_own_heading or _is_a(exception, "Failed"):
        return message
    return ""


def _without_comparison(message: str) -> str:
    """Keep an assertion's own message, as in `assert child.returncode == 0, child.stderr`."""
    if message.startswith(_COMPARISONS) or " differ: " in message[:20]:
        return ""
    own, found, comparison = f"\n{message}".partition("\nassert ")
    if not found:
        return message
    comparison = comparison.partition("\n")[0]
    if not own:
        return f"assert {comparison}"
    compares_text = comparison.startswith(("'", '"')) or comparison.endswith(("'", '"'))
    if compares_text:
        return ""
    return own[1:]


def _is_a(value: object, *names: str) -> bool:
    """By name, which needs no import of pytest or subprocess, and runs none of the value's own code."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _items(exception: object, name: str) -> list[object]:
    value = _attribute(exception, name)
    if type(value) not in (tuple, list):
        return []
    return list(cast("list[object]", value))


def _attribute(exception: object, name: str) -> object:
    return _attempt(lambda: getattr(exception, name, None))


def _text(value: object) -> str:
    if type(value) is bytes:
        return value.decode(errors="replace")
    return _attempt(lambda: str(value)) or ""


def _attempt(read: Callable[[], _Value]) -> _Value | None:
    try:
        return read()
    except KeyboardInterrupt:
        raise
    except BaseException:  # Such as pytest.fail, which is not an Exception.
        return None


# Judge the output of a program that is one test, and may hold cases of unittest, gtest or pytest. A retry
# runs all of those cases again, so it must not be granted where one of them failed by itself.

_COLOUR = rb"(?:\x1b\[[\d;]*m)*"
_LANDMARK = re.compile(
    rb"(?P<gtest>\[ RUN      \] )|(?P<gtest_failed>\[  FAILED  \] )"
    rb"|(?P<gtest_end>\[(?:       OK|  SKIPPED) \] )"
    rb"|(?P<unittest>={70}\r?\n" + _COLOUR + rb"(?:FAIL|ERROR))|(?P<unittest_end>-{70}\r?\nRan \d)"
)
_GTEST_CHECK = re.compile(r"^.*: Failure$", re.MULTILINE)
_SKIP_COUNT = re.compile(
    r"^(?:OK|FAILED) \(.*\bskipped=(\d+)|^\[  SKIPPED \] (\d+) test|^[= \w,]*?(\d+) skipped.* in \d",
    re.MULTILINE,
)
_SUMMARY = re.compile(
    r"^Ran \d+ tests? in|^\[=+\] \d+ tests? from .* ran|^[= ]*\d+ (?:passed|failed).* in \d", re.MULTILINE
)
_NO_GPU = re.compile(
    r"\bno (?:usable |available |cuda[- ]capable |cuda )?(?:gpu|cuda device)s?\b"
    r"|\bfalling back to (?:the )?cpu"
    r"|\b(?:cuda|gpu) (?:is )?(?:not available|not found|unavailable)|\bno cuda-capable device",
    re.IGNORECASE,
)
_CASE_BYTES = 1 << 18


class ProgramFailure(NamedTuple):
    """Why a program failed."""

    error: GpuError | None
    other_failure: str = ""
    """The text of a case that failed with no GPU error behind it."""


def read_failure(text: str, raw: bytes | mmap, patterns: Sequence[str], mask: Mask) -> ProgramFailure:
    """For a program that ended by itself. `text` may be condensed, so its cases are sought in `raw`."""
    quoted = quote_output(text, patterns, mask=mask)
    errors = [quoted.error if quoted else None]
    other_failure = ""
    for case in _failed_cases(without_colour(text), raw):
        error = classify(case, patterns, mask=mask)
        errors.append(error)
        if error is None:
            other_failure = other_failure or case
    # An exception that ended the program has said why, whatever was printed before it.
    if not (any(errors) or other_failure or "Traceback (most recent call last)" in text[-_CASE_BYTES:]):
        # Last words count any sticky error, even one that was said to be expected. `quoted` has judged those.
        last = classify_last_words(text, patterns, mask=mask)
        errors.append(None if last is None or last.sticky else last)
    return ProgramFailure(root_cause(errors), other_failure)


def _failed_cases(text: str, raw: bytes | mmap) -> Iterator[str]:
    """What each failed case has to say for itself, without source code, which may only mention an error."""
    opened = None
    for mark in _LANDMARK.finditer(raw):
        if opened is not None:
            start = opened.start()
            case = without_colour(
                raw[start : min(mark.start(), start + _CASE_BYTES)].decode(errors="replace")
            )
            case = case.replace("\r\n", "\n")
            if opened.lastgroup == "unittest":
                yield _exceptions_in(case)
            elif opened.lastgroup == "gtest" and mark.lastgroup == "gtest_failed":
                yield _first_check_in(case)
        opened = mark
    if opened is not None and opened.lastgroup == "gtest":
        # It died in this case, perhaps after a failed check.
        case = raw[opened.start() : opened.start() + _CASE_BYTES].decode(errors="replace")
        if check := re.search(r"^.*: Failure\r?\n.*\n(?: .*\n)*", case, re.MULTILINE):
            yield case[: check.end()]
    for section in re.split(r"(?m)^_{3,} \S.* _{3,}$", text)[1:]:
        if raised := re.findall(r"(?m)^E   (.*)", section):  # pytest's.
            yield "\n".join(raised)


def _exceptions_in(case: str) -> str:
    lines = case.splitlines()[3:]
    # A comparison of texts quotes them, and they may be an error's words.
    return "\n".join(line for line in lines if not line.startswith(("  ", "- ", "+ ", "AssertionError: '")))


def _first_check_in(case: str) -> str:
    """gtest goes on after a failed `EXPECT`, and a fault that follows is not what failed that."""
    checks = list(_GTEST_CHECK.finditer(case))
    if len(checks) > 1:
        return case[: checks[1].start()]
    return case


def ends_in_own_assertion(text: str, patterns: Sequence[str]) -> bool:
    """Whether the last exception is an assertion that names no GPU error."""
    raised = re.findall(r"(?m)^\w*Error\b.*", text)
    return bool(raised) and raised[-1].startswith("AssertionError") and not classify(raised[-1], patterns)


def why_pass_is_hollow(first: str, retry: str) -> str:
    """A sentence, if the output of a passing retry shows that it left out what the first attempt ran."""
    first = without_colour(first)
    retry = without_colour(retry)
    if (said := _NO_GPU.search(retry)) and said[0] not in first:
        return f"But it said {said[0]!r}, which the first attempt had not."
    ran = set(re.findall(r"\[ RUN      \] ([^\s,]+)", first))
    skipped_before, skipped = (set(re.findall(r"\[  SKIPPED \] ([^\s,]+)", text)) for text in (first, retry))
    # After a crash there is no count to compare with, and some skips are ordinary.
    all_ran = re.findall(r"(?m)^Ran (\d+) tests? in", retry)
    if _SUMMARY.search(first):
        allowed = _skips_in(first)
    else:
        allowed = sum(map(int, all_ran)) - 1
    if (ran & skipped) - skipped_before or _skips_in(retry) > allowed >= 0:
        return "But it skipped cases that the first attempt had not."
    return ""


def _skips_in(text: str) -> int:
    return sum(int("".join(groups)) for groups in _SKIP_COUNT.findall(text))
