"""Judge a process's output, where a program may print an error that it then survives."""

import re
from bisect import bisect_left
from functools import cached_property, lru_cache

from pytest_gpuflaky.errors import mentions
from pytest_gpuflaky.errors.lines import Finding, outlasts_handling

_FATAL = (
    r"what\(\):|terminate called|check failed|fatal|abort(?:ing|ed)|panic|gpuassert|watchdog"
    r"|(?:^|[ \[])f\d{0,4} "  # glog's level
)
# TensorFlow logs the last two as errors, and then goes on without the GPU or with less memory.
_CALM = (
    r"\b(?:info|debug|(?<!nccl )warn|warning|note|caught)\b|(?:^|[:\]] |\[)[iw]\d{0,4}[ \]]"
    r"|failed call to cuinit|failed to allocate .{1,60} from device"
)
_TRACEBACK = "traceback (most recent call last)"
# The traceback of an exception that nobody caught starts in one of these frames.
_OUTERMOST = ("in <module>", "in _run_module_as_main", "in _bootstrap", "in _bootstrap_inner")
_OTHER_PROCESS = r"\[rank\d+\]|pid=\d"
# Python's fault handler writes every thread's stack after the last words.
_STACK_DUMP = "fatal python error"
_LAST_LINES = 8
_LONGEST_TRACEBACK = 400
_TAIL_SIZE = 1 << 20


class Output:
    """Each method takes a finding and the number of its line. Context is read only in the tail."""

    def __init__(self, text: str) -> None:
        self._text = text

    def is_fatal(self, number: int, finding: Finding) -> bool:
        """Whether the process that printed this cannot have gone on using the GPU."""
        fatal, exception, calm = _tone(finding.line)
        if fatal:
            return True
        if not exception and (calm or not outlasts_handling(finding.error)):
            return False
        index = number - self._first_number
        if index < 0:
            return outlasts_handling(finding.error)
        if self._went_on(index):
            return False
        uncaught = self._uncaught(index) if exception else None
        if uncaught is None or (not uncaught and re.search(_OTHER_PROCESS, finding.line)):
            return outlasts_handling(finding.error)
        return uncaught

    def explains_death(self, number: int, finding: Finding) -> bool:
        if finding.error.sticky or self.is_fatal(number, finding):
            return True
        index = number - self._first_number
        _, exception, calm = _tone(finding.line)
        if index < self._start_of_last_words or calm or self._went_on(index):
            return False
        return outlasts_handling(finding.error) or not exception or self._uncaught(index) is not False

    @cached_property
    def _lines(self) -> list[str]:
        return self._text[-_TAIL_SIZE:].lower().split("\n")

    @cached_property
    def _first_number(self) -> int:
        return self._text.count("\n") + 2 - len(self._lines)

    @cached_property
    def _start_of_last_words(self) -> int:
        end = next((index for index, line in enumerate(self._lines) if _STACK_DUMP in line), len(self._lines))
        spoken = [index for index in range(end) if self._lines[index].strip()]
        return spoken[-_LAST_LINES:][0] if spoken else 0

    @cached_property
    def _tracebacks(self) -> list[int]:
        return [index for index, line in enumerate(self._lines) if _TRACEBACK in line]

    def _uncaught(self, index: int) -> bool | None:
        """Whether nobody caught the exception on this line; None if it has no traceback."""
        position = bisect_left(self._tracebacks, index)
        start = self._tracebacks[position - 1] if position else None
        if start is None or index - start > _LONGEST_TRACEBACK:
            return None
        frame = self._lines[start + 1].rstrip()
        if frame.endswith(_OUTERMOST) or ", in " not in frame:
            return True
        return any("was the direct cause" in line for line in self._lines[index + 1 : index + _LAST_LINES])

    def _went_on(self, index: int) -> bool:
        return any(map(mentions.says_it_went_on, self._lines[index + 1 : index + 3]))


@lru_cache(maxsize=256)
def _tone(line: str) -> tuple[bool, bool, bool]:
    """Whether the line is that of a dying program, names an exception, and is logged below error level."""
    exception = bool(mentions.exception_named(mentions.statement_of(line)))
    calm = not exception and bool(re.search(_CALM, line))
    return bool(re.search(_FATAL, line)), exception, calm
