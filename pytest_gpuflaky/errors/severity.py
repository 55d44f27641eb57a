"""Judge a process's output, where a program may print an error that it then survives."""

import re

from pytest_gpuflaky.errors import mentions
from pytest_gpuflaky.errors.lines import Finding
from pytest_gpuflaky.errors.scanning import outlasts_handling

_FATAL = (
    r"what\(\):|terminate called|check failed|fatal|abort|panic|gpuassert|watchdog|(?:^|[ \[])f(?:\d{4})? "
)
_CALM = r"\b(?:info|debug|warn|warning|note|expected|caught(?! \w+ (?:in|op)))\b|(?:^|[:\] ] |\[)[iw](?:\d{3,4})? "
_LOG_RECORD = r"\b(?:error|warning|info|debug)\b"
_TRACEBACK = "traceback (most recent call last)"
_STACK_DUMP = "Fatal Python error"
# How close to the end of its output a process must have printed an error to have died of it.
_LAST_LINES = 8
_TAIL_SIZE = 1 << 20


def is_fatal(finding: Finding) -> bool:
    """Whether the process that printed this line cannot have gone on using the GPU."""
    if re.search(_FATAL, finding.line) or is_exception(finding):
        return True
    return outlasts_handling(finding.error) and not is_calm(finding)


def is_exception(finding: Finding) -> bool:
    return bool(mentions.exception_named(mentions.statement_of(finding.line)))


def is_calm(finding: Finding) -> bool:
    """Whether the line was logged below the level of an error. NCCL logs its errors as warnings."""
    return "nccl warn" not in finding.line and bool(re.search(_CALM, finding.line))


class Tail:
    """The end of a process's output, by line number."""

    def __init__(self, text: str) -> None:
        self._lines = text[-_TAIL_SIZE:].lower().split("\n")
        self._first_number = text.count("\n") + 2 - len(self._lines)
        # Python's fault handler writes every thread's stack after the last words.
        marker = _STACK_DUMP.lower()
        end = next((index for index, line in enumerate(self._lines) if marker in line), len(self._lines))
        spoken = [index for index in range(end) if self._lines[index].strip()]
        self._last_words_start = spoken[-_LAST_LINES:][0] if spoken else 0

    def is_among_last_words(self, number: int) -> bool:
        index = number - self._first_number
        return index >= self._last_words_start and not self._went_on(index)

    def was_survived(self, number: int) -> bool:
        """Whether this line ends a traceback that was logged, or after which the program said it went on."""
        index = number - self._first_number
        if index < 0:
            return False
        for start in range(index - 1, max(0, index - 200), -1):
            if _TRACEBACK in self._lines[start]:
                heading = self._lines[start - 1]
                if mentions.says_it_went_on(heading) or re.search(_LOG_RECORD, heading[:60]):
                    return True
                break
        return self._went_on(index)

    def _went_on(self, index: int) -> bool:
        return any(map(mentions.says_it_went_on, self._lines[index + 1 : index + 3]))
