"""Judge the output of a test's processes, where a program may print an error that it then survives."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from pytest_gpuflaky.errors import mentions
from pytest_gpuflaky.errors.kinds import outlasts_handling
from pytest_gpuflaky.errors.lines import LineMatch
from pytest_gpuflaky.errors.scanning import compile_patterns, scan, without_colour

_FATAL = (
    r"what\(\):|terminate called|terminating (?:due to|with) uncaught|check failed|fatal|abort(?:ing|ed)"
    r"|panic|gpuassert|watchdog|(?:^|[ \[])f\d{0,4} "  # glog's level
    r"|test suite early termination|(?<!warning: )deepep [^,]{0,60}timeout"
)
_ERROR_LEVEL = r"\b(?:ERROR|CRITICAL|SEVERE)\b|(?:^|[:\]] |\[)E\d{0,4}[ \]]|(?i:[\[\"=]error[\]\" ])"
# Native code that cannot pass an exception to its caller prints it so, and returns a status.
_BARE_ERROR = r"error: |warp (?:cuda )?error\b"
# TensorFlow logs this as an error, and then tries again with less.
_SURVIVED = r"failed to allocate .{1,60} from device"
# A test tells of an error that it provoked. pytest's log format names the file that logged.
_FROM_THE_TEST = r"\bexpected\b|\b(?:test_\w+|\w+_test|conftest)\.py:\d+ "
_GIVES_UP = r"\bfailed\b|\bdied\b|\bcrashed\b|\bexiting\b|\.(?:cuh?|cpp|cc|c|h|hpp)[:( ]+\d"
_TRACEBACK = "Traceback (most recent call last)"
# The traceback of an exception that nobody caught starts in one of these frames.
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap", "_bootstrap_inner")
# What PyTorch adds to each CUDA error.
_STOCK_ADVICE = ("errors might be asynchronously", "for debugging consider", "compile with `", "search for `")
# Python's fault handler writes every thread's stack after the last words.
_STACK_DUMP = "Fatal Python error"
_NAMED_IN_A_PREFIX = (
    r"\(([^()]{0,60}pid=\d[^()]{0,40})\)"
    r"|(?:\[(?i:rank|default) ?|\[\d+,(?=\d+\]<))(?P<rank>\d+)\]"
    r"|\[((?i:[\w-]{0,20}(?:worker|engine|server|process|replica|node)[\w -]{0,20}))\]"
    r"|^([\w.-]{1,40}) +\| "
)
_NAMED_IN_A_HEADING = (
    r"(Process [\w:-]{1,60}?)(?::$| terminated with| exited with)|(worker process \d+|thread .{1,60}(?=:$))"
)
_MASK_DIGITS = str.maketrans("123456789", "0" * 9)
_LAST_LINES = 8
_LONGEST_TRACEBACK = 2000
_LONGEST_MESSAGE = 40
_QUOTED_LINES = 60
_QUOTED_CHARACTERS = 400

TAIL_CHARACTERS = 1 << 20
"""How much of the end of a long output `condense` keeps whole."""
_WINDOW_CHARACTERS = 1 << 20
_MARGIN_CHARACTERS = 1 << 16
_PASSAGE_LINES = 60
_PASSAGE_LINE_CHARACTERS = 2000
_GAP = "[...]"


@dataclass
class _Traceback:
    """Lines are given by their indexes, since other processes may have written in between."""

    speaker: str | None
    heading: str
    """The line before it."""
    frames: list[int] = field(default_factory=list)
    message: list[int] = field(default_factory=list)
    first_function: str = ""


class Output:
    """What processes wrote, in which to tell an error that ended some work from one that was survived.

    The methods take a match and the number of its line.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._tracebacks: dict[int, _Traceback] = {}

    def counts(self, number: int, match: LineMatch) -> bool:
        """Whether the error ended the process that printed it, or the work that it was asked for."""
        index = number - 1
        ruinous = outlasts_handling(match.error)
        if _is_fatal(match.line):
            return True
        if _is_excused(match.line):
            return False
        if traceback := self._traceback_of(index):
            return self._traceback_counts(traceback, index, ruinous)
        return (ruinous or self._is_said_as_a_failure(index, match)) and not self._went_on(index)

    def _is_said_as_a_failure(self, index: int, match: LineMatch) -> bool:
        if _has_error_level(match.line, self._lines[index][:200].translate(_MASK_DIGITS)):
            return True
        if match.raised and _speaker(self._lines[index]):
            return True
        return index >= self._start_of_last_words and bool(re.search(_GIVES_UP, match.line))

    def explains_death(self, number: int, match: LineMatch) -> bool:
        if match.error.sticky or self.counts(number, match):
            return True
        index = number - 1
        if index < self._start_of_last_words or _is_calm(match.line) or self._went_on(index):
            return False
        return outlasts_handling(match.error) or not self._traceback_of(index)

    def quote(self, number: int) -> tuple[str | None, str]:
        """Who wrote this line, and the traceback or the few lines to which it belongs."""
        index = number - 1
        if traceback := self._traceback_of(index):
            speaker = traceback.speaker
            shown = [*traceback.frames, *traceback.message]
            shown = shown[: shown.index(index) + _LAST_LINES]
        else:
            speaker = _speaker(self._lines[index])
            near = range(max(0, index - _LAST_LINES // 2), min(len(self._lines), index + _LAST_LINES))
            shown = [number for number in near if not speaker or _speaker(self._lines[number]) == speaker]
        lines = [self._lines[number] for number in shown]
        if len(lines) > _QUOTED_LINES:
            lines[1 : 2 - _QUOTED_LINES] = ["..."]
        return speaker, "\n".join(map(_cut, lines)).strip("\n")

    def passage(self, number: int) -> str:
        """This line, with as much around it as it takes to judge and quote it."""
        index = number - 1
        lines = self._raw_lines
        kept = set(range(max(0, index - _PASSAGE_LINES), min(len(lines), index + _PASSAGE_LINES)))
        if traceback := self._traceback_of(index):
            # Its heading and its first frame say whether anybody caught it.
            kept.update([max(0, traceback.frames[0] - 1), *traceback.frames[:_LAST_LINES]])
        # A long line is left out whole, since half a secret could no longer be masked.
        shown = (
            number
            for number in sorted(kept)
            if number == index or len(lines[number]) < _PASSAGE_LINE_CHARACTERS
        )
        return "\n".join(lines[number] for number in shown)

    def _traceback_counts(self, traceback: _Traceback, index: int, ruinous: bool) -> bool:
        if traceback.first_function in _OUTERMOST:
            # A script may also catch an error at its top level.
            return ruinous or traceback.first_function != "<module>" or not self._went_on(index)
        if traceback.first_function.startswith("test") and not traceback.speaker:
            return False
        heading = traceback.heading.lower()
        excused = _is_calm(heading) or mentions.says_it_went_on(heading) or "exception ignored" in heading
        return not (self._went_on(index) or re.search(r"\bexpected\b", heading) or (excused and not ruinous))

    def _went_on(self, index: int) -> bool:
        speaker = _speaker(self._lines[index])
        later = [line for line in self._lines[index + 1 : index + _LAST_LINES] if _speaker(line) == speaker]
        said = [line for line in map(str.lower, later) if line and not any(map(line.count, _STOCK_ADVICE))]
        return any(map(mentions.says_it_went_on, said[:2]))

    @cached_property
    def _raw_lines(self) -> list[str]:
        return without_colour(self._text).split("\n")

    @cached_property
    def _lines(self) -> list[str]:
        # A progress bar redraws its line, of which only the last state shows.
        return [line.rstrip().rpartition("\r")[2] for line in self._raw_lines]

    @cached_property
    def _start_of_last_words(self) -> int:
        end = next((index for index, line in enumerate(self._lines) if _STACK_DUMP in line), len(self._lines))
        spoken = [index for index in range(end) if self._lines[index]]
        if not spoken:
            return 0
        return spoken[-_LAST_LINES:][0]

    @cached_property
    def _starts(self) -> list[int]:
        return [index for index, line in enumerate(self._lines) if _TRACEBACK in line and "C++ " not in line]

    def _traceback_of(self, index: int) -> _Traceback | None:
        """The traceback in whose message this line is. Several processes may be writing theirs at once."""
        position = bisect_left(self._starts, index)
        for start in reversed(self._starts[max(0, position - _LAST_LINES) : position]):
            if start not in self._tracebacks:
                self._tracebacks[start] = self._read_traceback(start)
            if index in self._tracebacks[start].message:
                return self._tracebacks[start]
        return None

    def _read_traceback(self, start: int) -> _Traceback:
        # Whatever stands before the first line stands before the others too, but for its numbers.
        prefix = re.split(f"(?:Original |Exception Group )?{re.escape(_TRACEBACK)}", self._lines[start])[0]
        shape = re.sub(r"\d+", "0", prefix).replace("+", "|")
        voice = _speaker(prefix)
        heading = ""
        if start:
            heading = self._lines[start - 1]
        named = re.search(_NAMED_IN_A_HEADING, heading[-200:])
        traceback = _Traceback(voice or (named and (named[1] or named[2])), heading, [start])
        room = _LAST_LINES
        for index in range(start + 1, min(len(self._lines), start + _LONGEST_TRACEBACK)):
            line = re.sub(r"\d+", "0", self._lines[index][:_QUOTED_CHARACTERS])
            if _speaker(self._lines[index]) != voice:
                continue
            body = line.removeprefix(shape)
            if len(traceback.message) == room or (traceback.message and _TRACEBACK in body):
                break
            if traceback.message or not body.startswith(" "):
                if not traceback.message:
                    room = _lines_in_message(body)
                traceback.message.append(index)
            else:
                traceback.frames.append(index)
                if not traceback.first_function:
                    traceback.first_function = self._lines[index].rpartition(", in ")[2]
        return traceback


def condense(blocks: Iterable[str], patterns: Sequence[str] = ()) -> str:
    """Output of any size, as a few megabytes that are judged alike: a passage for each error, then its end.

    All of it is read, in linear time and bounded memory. The blocks may be cut anywhere.
    """
    passages: dict[tuple[str, bool], str] = {}
    tail = ""
    length = kept_length = 0
    for before, middle, after in _windows(blocks):
        tail = (tail + middle)[-TAIL_CHARACTERS:]
        length += len(middle)
        text = before + middle + after
        output = Output(text)
        first = before.count("\n") + 1
        last = first + middle.count("\n")
        for number, match in scan([text], compile_patterns(patterns)):
            kind = _distinction(match, kept_length)
            if not first <= number <= last or (kind, True) in passages:
                continue
            # One that does not count is kept too: it may explain a death, or show in a passing retry.
            key = (kind, output.counts(number, match))
            if key not in passages:
                passages[key] = output.passage(number)
                kept_length += len(passages[key])
    if length == len(tail):
        return tail
    return f"\n{_GAP}\n".join([*passages.values(), tail.partition("\n")[2] or tail])


def _distinction(match: LineMatch, kept_length: int) -> str:
    """What sets an error apart from those kept already. It grows coarser as they take more room."""
    if kept_length < TAIL_CHARACTERS:
        return match.error.signature
    if kept_length < 4 * TAIL_CHARACTERS:
        return match.error.name
    return match.error.category


def _windows(blocks: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Each stretch of the text, between what stands just before it and what stands just after."""
    before = waiting = ""
    for block in blocks:
        waiting += block
        while len(waiting) > _WINDOW_CHARACTERS + _MARGIN_CHARACTERS:
            middle = waiting[:_WINDOW_CHARACTERS]
            waiting = waiting[_WINDOW_CHARACTERS:]
            yield before, middle, waiting[:_MARGIN_CHARACTERS]
            before = _lead_in(before + middle)
    yield before, waiting, ""


def _lead_in(text: str) -> str:
    """The end of a text, as far back as it bears on the lines that follow: to a traceback that may go on."""
    *lines, unfinished = text.rsplit("\n", _LONGEST_TRACEBACK)[-_LONGEST_TRACEBACK:]
    start = next((index - 1 for index, line in enumerate(lines) if _TRACEBACK in line), len(lines))
    start = max(0, min(start, len(lines) - _PASSAGE_LINES))
    short = (line for line in lines[start:] if len(line) < _PASSAGE_LINE_CHARACTERS)
    return "\n".join([*short, unfinished[-_MARGIN_CHARACTERS:]])


def _cut(line: str) -> str:
    if len(line) <= _QUOTED_CHARACTERS:
        return line
    return f"{line[:_QUOTED_CHARACTERS]}..."


def _lines_in_message(first: str) -> int:
    """Nothing marks the end of an exception's message. Paddle and XLA name the error far into theirs."""
    if first.endswith(":"):
        return _LONGEST_MESSAGE
    if not re.match(r"RuntimeError|OSError|Exception|\w+\.", first):
        return 1
    return _LAST_LINES


# A flood repeats one line but for its numbers, and the scanner gives all of those the same `line`.
@lru_cache
def _is_fatal(line: str) -> bool:
    return bool(re.search(_FATAL, line))


@lru_cache
def _is_excused(line: str) -> bool:
    return _is_calm(line) or bool(re.search(_FROM_THE_TEST, line))


@lru_cache
def _has_error_level(line: str, start_in_own_case: str) -> bool:
    return bool(
        re.search(_ERROR_LEVEL, start_in_own_case) or re.match(_BARE_ERROR, mentions.statement_of(line))
    )


def _is_calm(line: str) -> bool:
    """Whether the line is logged below the level of an error. A message's own words set no level."""
    before_message = re.split(r"\w(?:error|exception): ", line, maxsplit=1)[0]
    return bool(
        (mentions.calm_level(before_message) and "ccl warn" not in line) or re.search(_SURVIVED, line)
    )


def _speaker(line: str) -> str | None:
    found = re.search(_NAMED_IN_A_PREFIX, line[:160])
    if not found:
        return None
    if found["rank"]:
        return f"rank {found['rank']}"
    return found[found.lastindex or 0]
