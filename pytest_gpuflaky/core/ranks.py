"""Make one attempt of what the ranks showed about a test. Pure.

When one rank fails, the others often fail too, since they lose contact with it. Such a failure is an *echo*.
The rank that stands for all is the *cause*.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from typing import Literal, NamedTuple

from pytest_gpuflaky.core.model import AttemptResult
from pytest_gpuflaky.records.model import Attempt

_ECHO = re.compile(
    r"connection (?:was )?(?:closed|reset|refused|aborted)|broken pipe|timed? ?out|by peer|gloo|nccl"
    r"|mpi_err|dist\w+error|eoferror",
    re.IGNORECASE,
)
_COLLECTIVE = re.compile(r"barrier|reduce|bcast|broadcast|gather|scatter|to_?all|recv|send", re.IGNORECASE)
_MESSAGE_CHARACTERS = 120
# A failure is noted only after the test's `finally` clauses, which may have closed the connections.
_NOTING_SECONDS = 2.0


class _Precedence(IntEnum):
    """Which rank stands for all: the one whose result comes first here."""

    OWN_FAILURE = auto()
    ECHO = auto()
    TERMINATED = auto()
    XFAILED = auto()
    WAITING = auto()
    SUSPECT_SKIPPED = auto()
    """In a retry, the skip of the rank that had failed proves nothing, so no other's pass may stand."""
    PASSED = auto()
    SKIPPED = auto()


class RankResult(NamedTuple):
    """What became of one rank in a test."""

    rank: int
    host: str
    result: AttemptResult
    failed_at: float = math.inf
    state: Literal["own", "xfailed", "terminated", "waiting"] = "own"
    """`terminated`: it had SIGTERM. `waiting`: the supervisor ended it, and it had not failed by then."""

    @property
    def attempt(self) -> Attempt:
        return self.result.attempt

    @property
    def is_echo(self) -> bool:
        """Whether another rank's failure is enough to explain this one's."""
        attempt = self.attempt
        if self.state == "terminated" or (attempt.error and attempt.error.category == "collective"):
            return True
        text = attempt.message
        if attempt.ending != "finished":
            # Leave out faulthandler's dump, whose frames may name gloo or nccl for any reason.
            text = attempt.traceback.partition("Fatal Py")[0]
        # An assertion is the rank's own failure, even if its text mentions a time-out.
        if attempt.error or text.lower().startswith("assert"):
            return False
        return bool(_ECHO.search(text))


def merge(
    results: Sequence[RankResult], size: int, suspect: int | None = None
) -> tuple[RankResult, AttemptResult]:
    """The rank that stands for all, and its result. `suspect` is the rank that failed the first attempt."""
    cause, *others = sorted(results, key=lambda result: _precedence(result, suspect))
    scopes = [rank.result.cut_short for rank in results if rank.result.cut_short is not None]
    attempt = replace(
        cause.attempt,
        # A failure of another rank's own, which a retry must not hide.
        ordinary_failure=cause.attempt.ordinary_failure
        or any(failed_by_itself(result, cause) for result in others),
        # A pass counts as one with blocking launches only if every rank had them.
        launch_blocking=all(
            result.attempt.launch_blocking for result in (cause, *filter(_has_passed, others))
        ),
    )
    if size > 1 and (attempt.outcome == "failed" or attempt.error):
        attempt = replace(attempt, rank=cause.rank, host=cause.host, other_ranks=_results_line(others, cause))
    return cause, cause.result._replace(attempt=attempt, cut_short=min(scopes, key=len, default=None))


def failed_by_itself(result: RankResult, cause: RankResult) -> bool:
    """Whether a rank had an ordinary failure that `cause` does not explain. No echo precedes its cause."""
    is_earlier = cause.state == "own" and result.failed_at + _NOTING_SECONDS < cause.failed_at
    return result.attempt.ordinary_failure and (is_earlier or not result.is_echo)


def _has_passed(result: RankResult) -> bool:
    return result.attempt.outcome == "passed"


def _precedence(result: RankResult, suspect: int | None) -> tuple[float, ...]:
    """A sort key. Among failures of one kind, the earliest is the likeliest cause."""
    attempt = result.attempt
    if result.state == "waiting":  # The others usually wait in a collective for the one that hangs.
        in_collective = bool(attempt.blamed and _COLLECTIVE.search(attempt.blamed.text))
        return _Precedence.WAITING, in_collective, result.rank
    if attempt.outcome == "failed":
        if result.state == "terminated":
            return _Precedence.TERMINATED, result.failed_at, result.rank
        if result.is_echo:
            return _Precedence.ECHO, result.failed_at, result.rank
        return _Precedence.OWN_FAILURE, result.failed_at, result.rank
    if result.state == "xfailed":
        return _Precedence.XFAILED, result.rank
    if attempt.outcome == "skipped":
        if result.rank == suspect:
            return _Precedence.SUSPECT_SKIPPED, result.rank
        return _Precedence.SKIPPED, result.rank
    # Among passes, one that met an error or ruined its context says most.
    is_clean = (attempt.error is None, not attempt.context_ruined)
    return _Precedence.PASSED, *is_clean, result.rank != suspect, result.rank


def failed_alike(attempts: Sequence[Attempt | None]) -> bool:
    """Whether every rank failed at the same place, and so skipped the same collectives."""
    return len({attempt and _place_of_failure(attempt) for attempt in attempts}) == 1


def _place_of_failure(attempt: Attempt) -> tuple[object, ...]:
    exception_name = re.findall(r"^[\w.]*", attempt.message)
    lines = re.findall(r"line \d+", attempt.traceback)
    return attempt.phase, *exception_name, *lines


def _results_line(results: Iterable[RankResult], cause: RankResult) -> str:
    ranks = defaultdict(list)
    for result in sorted(results, key=lambda result: result.rank):
        ranks[_in_words(result, cause)].append(result.rank)
    return "; ".join(f"{name_ranks(numbers)} {words}" for words, numbers in ranks.items())


def _in_words(result: RankResult, cause: RankResult) -> str:
    attempt = result.attempt
    if result.state == "waiting":
        if not attempt.blamed:
            return "stood still"
        return f"stood at {attempt.blamed.path}:{attempt.blamed.line}"
    if result.state == "terminated":
        return "had SIGTERM from the launcher"
    if attempt.outcome != "failed":
        return "xfailed" if result.state == "xfailed" else attempt.outcome
    if attempt.ending == "finished" and failed_alike([attempt, cause.attempt]):
        return "failed alike"
    if attempt.ending == "crashed" and not (attempt.error or result.is_echo):
        return "died too"
    if result.is_echo:
        return "lost contact"
    line = attempt.message.partition("\n")[0][:_MESSAGE_CHARACTERS].rstrip(".")
    return f"failed too ({line})"


def name_ranks(numbers: Iterable[int]) -> str:
    """As in "ranks 0, 2-7"."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    words = ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    noun = "rank"
    if sum(map(len, spans)) > 1:
        noun = "ranks"
    return f"{noun} {words}"
