"""The shape of one row in the table of messages."""

import re
from collections.abc import Callable
from enum import IntEnum

from pytest_gpuflaky.errors.cuda import BY_CODE
from pytest_gpuflaky.errors.kinds import NAMED, Kind

Meaning = int | str | Callable[[str], Kind | None]

# What comes before the name of a successful status when a C++ program finds that it got another.
FAILED_CHECK = r"check failed|assertion [`'\"]|assertion failed|enforce fail"

_LITERAL_START = re.compile(r"(?:[^\\.()\[?*+{|^$]+(?![?*{])|\\\W(?![?*{]))*")
_WORD = re.compile("[a-z]+")


class Evidence(IntEnum):
    """How a line identifies its error, the most trusted first."""

    NAME = 0
    DESCRIPTION = 1
    NUMBER = 2
    WORDING = 3


class Rule:
    """One way in which a library words an error.

    `pattern` is matched against lower-case lines. It must start with literal text, by which it is looked
    up, and must spell digits as `\\d`, since lines are first compared with their digits masked.
    `meaning` is a CUDA number, the name of a kind, or a reader for the pattern's last group (for the
    whole match, if it has none). `after` is a pattern that must come shortly before on the same line.
    With `starts_a_clause`, the match must follow punctuation or a word such as "error", not just any word.
    """

    def __init__(
        self,
        pattern: str,
        meaning: Meaning,
        evidence: Evidence = Evidence.WORDING,
        after: str = "",
        starts_a_clause: bool = False,
    ) -> None:
        self.pattern, self.meaning, self.evidence = pattern, meaning, evidence
        self.after, self.starts_a_clause = after, starts_a_clause
        start = _LITERAL_START.match(pattern)
        self.key = start[0].replace("\\", "") if start else ""
        self.word: str = max(_WORD.findall(self.key), key=len)
        self.has_reader = callable(meaning)
        self.reads_digits = evidence is Evidence.NUMBER or (self.has_reader and "\\d" in pattern)
        self._regex: re.Pattern[str] | None = None

    @property
    def regex(self) -> re.Pattern[str]:
        # Compiling every rule would take many times longer than all the rest of a first call.
        if self._regex is None:
            self._regex = re.compile(self.pattern, re.MULTILINE | re.ASCII)
        return self._regex

    def read(self, match: re.Match[str]) -> Kind | None:
        if isinstance(self.meaning, int):
            return BY_CODE[self.meaning]
        if isinstance(self.meaning, str):
            return NAMED[self.meaning]
        return self.meaning(match[match.lastindex or 0])
