"""A rule for one way to word an error, and the reading of a line that some rule has matched."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from pytest_gpuflaky.errors import mentions
from pytest_gpuflaky.errors.kinds import BY_CODE, NAMED, Kind, distance_from_cause, outlasts_handling
from pytest_gpuflaky.errors.mentions import Prefixes
from pytest_gpuflaky.errors.model import GpuError

Meaning = int | str | Callable[[str], Kind | None]

# What stands by the name of a successful status when a C++ program finds that it got another.
FAILED_CHECK = (
    r"check failed|assert(?:ion|:) [`'\"]|assert(?:ion)? fail|assertion \S+ == \w+ failed"
    r"|enforce fail|to be true, but"
)

_LITERAL_START = re.compile(r"(?:[^\\.()\[?*+{|^$]+(?![?*{])|\\\W(?![?*{]))*")
_WORD = re.compile("[a-z]+")

MESSAGE_LENGTH = 240
_UNKNOWN_ERROR = 999
_LOOK_BACK = 300
# Checking a match's surroundings is the costly step, so a line of near-matches gets only a few checks.
_MATCHES_PER_RULE = 8
_CHECKS_PER_RULE = 3
_CALL = r"\b(?:cu(?:da|blas|dnn|fft|solver|sparse)?|hip)(?!Error|Success|Status)[A-Z][a-z][A-Za-z]{2,40}"
_FOLDERS = r"(?<!\S)\S*[/\\]"
_CLAUSE_OPENERS = (
    "error ",
    "with ",
    "due to ",
    "failure ",
    "failed ",
    "returned ",
    "was ",
    "is ",
    "cuda ",
    "code ",
    " an ",
)


class Evidence(IntEnum):
    """How a line identifies its error, the most trusted first."""

    NAME = 0
    DESCRIPTION = 1
    NUMBER = 2
    WORDING = 3
    GIST = 4
    """Nobody listed this wording, but it says that a piece of GPU work failed."""


class Rule:
    """One way in which a library words an error.

    `pattern` is matched against lower-case lines. It must start with literal text, by which it is looked
    up, and must spell digits as `\\d`, since lines are first compared with their digits masked.
    `meaning` is a CUDA number, the name of a kind, or a reader for the pattern's last group (for the
    whole match, if it has none). `after` is a pattern that must come shortly before on the same line. Each
    pattern of `near` must be found nearby on the line, on either side, and `unless` must not.
    With `starts_a_clause`, the match must follow punctuation or a word such as "error", not just any word.
    """

    def __init__(
        self,
        pattern: str,
        meaning: Meaning,
        evidence: Evidence = Evidence.WORDING,
        after: str = "",
        starts_a_clause: bool = False,
        near: tuple[str, ...] = (),
        unless: str = "",
    ) -> None:
        self.pattern = pattern
        self.meaning = meaning
        self.evidence = evidence
        self.after = after
        self.starts_a_clause = starts_a_clause
        self.near = near
        self.unless = unless
        start = _LITERAL_START.match(pattern)
        self.key = ""
        if start:
            self.key = start[0].replace("\\", "")
        self.has_reader = callable(meaning)
        self.reads_digits = evidence is Evidence.NUMBER or (self.has_reader and "\\d" in pattern)

    @cached_property
    def words(self) -> list[str]:
        """Words that every match has, the longest first."""
        words = _WORD.findall(self.key)
        if (last := self.pattern.rpartition(" ")[2]).isalpha():
            words.append(last)
        return sorted(words, key=len, reverse=True)

    @property
    def settles(self) -> bool:
        """Whether a match says what the error is, whatever else is on the line."""
        return not (self.after or self.near or self.has_reader or self.meaning == "GPU_KERNEL_FAILED")

    @cached_property
    def regex(self) -> re.Pattern[str]:
        # Compiling every rule would take many times longer than all the rest of a first call.
        return re.compile(self.pattern, re.MULTILINE | re.ASCII)

    def read(self, match: re.Match[str]) -> Kind | None:
        if isinstance(self.meaning, int):
            return BY_CODE[self.meaning]
        if isinstance(self.meaning, str):
            return NAMED[self.meaning]
        return self.meaning(match[match.lastindex or 0])


class LineMatch(NamedTuple):
    error: GpuError
    evidence: Evidence
    line: str
    """In lower case."""
    raised: bool
    """Whether the line names an exception, as the last line of a traceback does."""


class _Hit(NamedTuple):
    kind: Kind
    evidence: Evidence
    match: re.Match[str]


def read_line(line: str, rules: Iterable[Rule], prefixes: Prefixes) -> LineMatch | None:
    """The rules for a line's gist must come after the others."""
    lower = line.lower()
    searched = mentions.without_test_names(lower)
    start = len(lower) - len(prefixes.remove(lower))
    statement = mentions.statement_of(searched[start:])
    if mentions.is_mention(statement):
        return None
    head = len(lower) - len(mentions.body_of(searched[start:]))
    if head:
        nameless = mentions.without_names(searched[:head]) + searched[head:]
    else:
        nameless = searched
    hits: list[_Hit] = []
    for rule in rules:
        if rule.evidence is Evidence.GIST and any(map(_needs_no_gist, hits)):
            break
        if hit := _first_hit(rule, nameless):
            hits.append(hit)
    if not hits:
        return None
    hits.sort(key=lambda hit: hit.match.start())
    first = hits[0].match
    before = _before(searched, first.start(), start)
    after = searched[first.end() :]
    if mentions.is_quoted(before) or mentions.is_talked_about(before) or mentions.is_denied(after):
        return None
    best = min(_trusted(hits, lower), key=lambda hit: (distance_from_cause(hit.kind), hit.evidence))
    ruinous = best.kind.sticky or best.kind.category == "hardware" or best.kind.code == _UNKNOWN_ERROR
    if mentions.is_remark(searched, ruinous):
        return None
    raised = bool(mentions.exception_named(statement))
    nearby = max(0, first.start() - 2 * _LOOK_BACK)
    if not raised and _is_survived(
        best.kind, searched[nearby : first.end() + 2 * _LOOK_BACK], first.start() - nearby
    ):
        return None
    error = best.kind.error(_message(line, statement, best.match.start()), _detail(best, line))
    return LineMatch(error, best.evidence, lower, raised)


def read_custom(line: str, kind: Kind, position: int, prefixes: Prefixes) -> LineMatch | None:
    """Read a line that one of the project's own patterns matches."""
    lower = line.lower()
    statement = mentions.statement_of(prefixes.remove(lower))
    if mentions.is_mention(statement) or mentions.is_quoted(prefixes.remove(lower[:position][-_LOOK_BACK:])):
        return None
    raised = bool(mentions.exception_named(statement))
    return LineMatch(kind.error(_message(line, statement, position)), Evidence.NAME, lower, raised)


def _needs_no_gist(hit: _Hit) -> bool:
    return hit.evidence is not Evidence.GIST and hit.kind.name != "GPU_KERNEL_FAILED"


def _is_survived(kind: Kind, line: str, position: int) -> bool:
    """Whether the way in which the error at `position` is logged shows that the program goes on."""
    if mentions.says_it_went_on(line):
        return True
    if kind.sticky:
        return False
    if mentions.is_failed_try(line):
        return True
    # Destructors that run at exit are told that the driver is shutting down.
    if outlasts_handling(kind) and kind.code != 4 and not mentions.is_about_starting(line):
        return False
    if mentions.names_a_way_round(line[position:]):
        return True
    level = mentions.calm_level(line[:position])
    if kind.code == 4:
        return bool(level)
    # Libraries for collectives log their errors as warnings.
    return bool(level) and not (mentions.is_grave(line) or (kind.category == "collective" and level == "w"))


def _first_hit(rule: Rule, lower: str) -> _Hit | None:
    checks = 0
    for match in islice(rule.regex.finditer(lower), _MATCHES_PER_RULE):
        if (kind := rule.read(match)) and _stands_alone(rule, match):
            if _fits_context(rule, match):
                return _Hit(kind, rule.evidence, match)
            checks += 1
            if checks == _CHECKS_PER_RULE:
                break
    return None


def _fits_context(rule: Rule, match: re.Match[str]) -> bool:
    before = _before(match.string, match.start())
    if rule.after and not re.search(rule.after, before):
        return False
    around = before + match.string[match.start() : match.end() + _LOOK_BACK]
    if not all(re.search(cue, around) for cue in rule.near):
        return False
    # A folder named "build" or "tests" says nothing about the failure.
    return not (rule.unless and re.search(rule.unless, re.sub(_FOLDERS, "", around)))


def _before(line: str, position: int, start: int = 0) -> str:
    # GitHub puts the job's name, which often has "GPU" in it, before a tab.
    return line[max(start, position - _LOOK_BACK) : position].rpartition("\t")[2]


def _stands_alone(rule: Rule, match: re.Match[str]) -> bool:
    """Whether the match is not the end of a longer word, a path, a comparison or a sentence."""
    # In a repr or in JSON, a line break is spelt with a letter.
    before = match.string[max(0, match.start() - 10) : match.start()].replace("\\n", ":")
    if rule.evidence is Evidence.NAME and before.endswith(("_", "/", "== ", "!= ")):
        return False
    if rule.starts_a_clause and not before.endswith(_CLAUSE_OPENERS):
        before = before.rstrip()
    return not ("a" <= before[-1:] <= "z" and rule.key[0].isalpha())


def _trusted(hits: list[_Hit], lower: str) -> Iterator[_Hit]:
    """Without the numbers that words contradict, and the descriptions that are part of longer wordings."""
    if len(hits) == 1:
        yield hits[0]
        return
    worded = any(hit.evidence < Evidence.NUMBER for hit in hits)
    for hit in hits:
        if hit.evidence is Evidence.NUMBER and worded:
            if hit.kind.description and hit.kind.description.lower() in lower:
                yield hit._replace(evidence=Evidence.NAME)
        elif hit.evidence is not Evidence.DESCRIPTION or not any(_contains(other, hit) for other in hits):
            yield hit


def _contains(outer: _Hit, inner: _Hit) -> bool:
    (start, end) = outer.match.span()
    (inner_start, inner_end) = inner.match.span()
    longer = start <= inner_start and inner_end <= end and end - start > inner_end - inner_start
    return longer and outer.evidence is Evidence.DESCRIPTION


def _message(line: str, statement: str, position: int) -> str:
    start = min(position, max(0, len(line.rstrip()) - len(statement)))
    if position - start > MESSAGE_LENGTH // 2:
        text = "..." + line[position - MESSAGE_LENGTH // 4 :]
    else:
        text = line[start:]
    text = text.strip()
    if len(text) <= MESSAGE_LENGTH:
        return text
    return text[: MESSAGE_LENGTH - 3] + "..."


def _detail(hit: _Hit, line: str) -> str:
    """What tells causes apart: a device assertion's condition, or the call that refused its arguments.

    Faults and exhausted memory surface in whichever call comes next, so there the call says nothing.
    """
    if hit.match.lastgroup == "detail":
        condition = re.sub(r"0x\w+|\d+| failed.*", "", hit.match["detail"])
        return f"{zlib.crc32(ascii(condition).encode()):08x}"
    call = None
    if hit.kind.category in ("usage", "library"):
        call = re.search(_CALL, line)
    return call[0] if call else ""
