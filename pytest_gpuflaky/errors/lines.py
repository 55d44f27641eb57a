"""Read one line that some rule has matched."""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_gpuflaky.errors import mentions
from pytest_gpuflaky.errors.custom import CustomPattern
from pytest_gpuflaky.errors.kinds import Kind
from pytest_gpuflaky.errors.model import GpuError, spoils_process
from pytest_gpuflaky.errors.rules import Evidence, Rule

MESSAGE_LENGTH = 240
_LOOK_BACK = 300
# Checking a match's surroundings is the costly step, so a line of near-matches gets only a few checks.
_CHECKS_PER_RULE = 3
_CATEGORY_ORDER = ("hardware", "fault", "memory", "setup", "usage", "library", "collective")
# Errors that mostly follow another one, or that say only that something failed.
_CONSEQUENCES = ("CUDA_ERROR_DEINITIALIZED", "GPU_KERNEL_FAILED", "GPU_INIT_FAILED")
_CALL = r"\b(?:cu(?:da|blas|dnn|fft|solver|sparse)?|hip)(?!Error|Success|Status)[A-Z][a-z][A-Za-z]{2,40}"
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


class Finding(NamedTuple):
    error: GpuError
    evidence: Evidence
    line: str
    """In lower case."""


class _Hit(NamedTuple):
    kind: Kind
    evidence: Evidence
    match: re.Match[str]


def distance_from_cause(error: GpuError | Kind) -> tuple[int, bool]:
    """Sorts the likeliest root cause first: a fault explains the library error that follows it."""
    if error.name in _CONSEQUENCES:
        return len(_CATEGORY_ORDER), False
    return _CATEGORY_ORDER.index(error.category), not (error.sticky or spoils_process(error))


def outlasts_handling(error: GpuError | Kind) -> bool:
    """No `except` block can mend a ruined context or a bad card."""
    return error.category in ("fault", "hardware") and error.name != "GPU_KERNEL_FAILED"


def read_line(line: str, rules: Iterable[Rule]) -> Finding | None:
    lower = line.lower()
    searched = mentions.without_test_names(lower)
    statement = mentions.statement_of(searched)
    if mentions.is_mention(statement):
        return None
    hits = [hit for rule in rules if (hit := _first_hit(rule, searched))]
    if not hits or mentions.is_handled(statement):
        return None
    hits.sort(key=lambda hit: hit.match.start())
    before, after = _before(hits[0].match), searched[hits[0].match.end() :]
    if mentions.is_quoted(before) or mentions.is_talked_about(before) or mentions.is_denied(after):
        return None
    best = min(_trusted(hits, lower), key=lambda hit: (distance_from_cause(hit.kind), hit.evidence))
    if not outlasts_handling(best.kind) and mentions.is_python_warning(statement):
        return None
    error = best.kind.error(_message(line, statement, best.match.start()), _detail(best, line))
    return Finding(error, best.evidence, lower)


def read_custom(line: str, patterns: Iterable[CustomPattern]) -> Finding | None:
    for regex, kind in patterns:
        if match := regex.search(line):
            lower = line.lower()
            statement = mentions.statement_of(lower)
            if mentions.is_mention(statement) or mentions.is_quoted(_before(match).lower()):
                return None
            return Finding(kind.error(_message(line, statement, match.start())), Evidence.NAME, lower)
    return None


def _first_hit(rule: Rule, lower: str) -> _Hit | None:
    checks = 0
    for match in rule.regex.finditer(lower):
        if (kind := rule.read(match)) and _stands_alone(rule, match):
            if not rule.after or re.search(rule.after, _before(match)):
                return _Hit(kind, rule.evidence, match)
            checks += 1
            if checks == _CHECKS_PER_RULE:
                break
    return None


def _before(match: re.Match[str]) -> str:
    # GitHub puts the job's name, which often has "GPU" in it, before a tab.
    return match.string[max(0, match.start() - _LOOK_BACK) : match.start()].rpartition("\t")[2]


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
    (start, end), (inner_start, inner_end) = outer.match.span(), inner.match.span()
    longer = start <= inner_start and inner_end <= end and end - start > inner_end - inner_start
    return longer and outer.evidence is Evidence.DESCRIPTION


def _message(line: str, statement: str, position: int) -> str:
    start = min(position, max(0, len(line.rstrip()) - len(statement)))
    if position - start > MESSAGE_LENGTH // 2:
        text = "..." + line[position - MESSAGE_LENGTH // 4 :]
    else:
        text = line[start:]
    text = text.strip()
    return text if len(text) <= MESSAGE_LENGTH else text[: MESSAGE_LENGTH - 3] + "..."


def _detail(hit: _Hit, line: str) -> str:
    """What tells causes apart: a device assertion's condition, or the call that refused its arguments.

    Faults and exhausted memory surface in whichever call comes next, so there the call says nothing.
    """
    if hit.match.lastgroup == "detail":
        condition = re.sub(r"0x\w+|\d+| failed.*", "", hit.match["detail"])
        return f"{zlib.crc32(ascii(condition).encode()):08x}"
    call = re.search(_CALL, line) if hit.kind.category in ("usage", "library") else None
    return call[0] if call else ""
