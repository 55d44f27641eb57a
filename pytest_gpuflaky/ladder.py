"""The ladder: which attempt comes next, and what the attempts prove."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from pytest_gpuflaky.records.model import Attempt, Rung, Verdict, card_is_at_fault

MINIMUM_RETRY_SECONDS = 300.0


class Stop(NamedTuple):
    """Why a run ends early."""

    reason: str
    interrupted: bool = False
    """Whether pytest's exit status is that of an interruption, not of failed tests."""


class Policy(NamedTuple):
    """The run's settings, with one test's markers applied."""

    retries: int
    retry_on: tuple[str, ...] | None = None
    fail_on: tuple[str, ...] = ()
    launch_blocking: bool = True
    quarantined: bool = False

    def covers(self, attempt: Attempt) -> bool:
        """Whether this is a kind of failure that a retry is for."""
        if attempt.outcome != "failed" or attempt.ordinary_failure:
            return False
        if attempt.matches_raises:
            return True
        if attempt.error is None:
            return False
        if self.retry_on is None:
            return attempt.error.category != "usage" and not attempt.error.permanent
        from pytest_gpuflaky.errors.selectors import selects

        return selects(self.retry_on, attempt.error)


@dataclass
class Experience:
    """What earlier tests of the run have settled, so that it is not tried again for each."""

    budget_spent: bool = False
    setup_failures: dict[str, str] = field(default_factory=dict)
    """The signature of each failure to set up the GPU that no retry cured, and the test that met it."""
    broken_fixtures: dict[str, tuple[str, Attempt]] = field(default_factory=dict)
    """Each fixture wider than a test that failed every retry: the test that met it, and how it failed."""


def refusal(first: Attempt, policy: Policy, experience: Experience) -> str | None:
    """Why a failed test is not retried, or None if it is."""
    if policy.quarantined:
        return "It is in quarantine, which does not excuse this failure, so it was not retried."
    if first.ordinary_failure:
        return "It also failed with no GPU error behind it, and a retry must not hide that."
    if not policy.covers(first):
        if first.error is None:
            return "A failure with no GPU error is never retried."
        if policy.retry_on is None:
            return "A new process would not cure this error, so it was not retried."
        return "This error is not in --gpuflaky-retry-on, so it was not retried."
    if policy.retries == 0:
        return "Retries are off."
    if first.error is not None and first.error.signature in experience.setup_failures:
        earlier = experience.setup_failures[first.error.signature]
        return f"The GPU could not be set up, as for {earlier}, where retries did not help."
    if experience.budget_spent:
        return "The run has retried as many tests as --gpuflaky-max-retried allows."
    return None


class Judgement(NamedTuple):
    verdict: Verdict | None
    passed: bool = False
    shown: int = 0
    """The position of the attempt whose reports stand for the test."""
    cause: str = ""


def retry_seconds(first: Attempt, timeout: float | None, retry_timeout: float | None) -> float:
    limit = retry_timeout or max(10 * first.duration_seconds, MINIMUM_RETRY_SECONDS)
    return min(limit, timeout or limit)


def next_rung(attempts: Sequence[Attempt], policy: Policy) -> Rung | None:
    """`attempts` begins with the failure in the suite. None means that the ladder is over."""
    first, last = attempts[0], attempts[-1]
    if last is first:
        return "blocking" if policy.launch_blocking and not first.launch_blocking else "plain"
    if _pollutes(attempts) is not None:
        return None
    if last.outcome == "passed":
        return "plain" if last.rung == "blocking" else None
    tried = sum(attempt.rung == last.rung for attempt in attempts)
    return last.rung if _failed_alike(last, policy) and tried < policy.retries else None


def judge(attempts: Sequence[Attempt], policy: Policy, stopped_by: str | None = None) -> Judgement:
    """`stopped_by` says why the ladder was cut short or never begun, if it was."""
    first = attempts[0]
    if first.outcome != "failed":
        return Judgement(None)
    if stopped_by is None:
        judgement = _weigh(attempts, policy)
    elif first.error is None and not first.matches_raises:
        judgement = Judgement(None)
    else:
        judgement = Judgement("inconclusive", cause=stopped_by)
    if any(map(card_is_at_fault, attempts)):
        judgement = judgement._replace(verdict="hardware")
    if judgement.passed and (word := _failed_on(judgement, attempts, policy)):
        return Judgement(judgement.verdict, cause=f"A retry passed, but --gpuflaky-fail-on lists {word}.")
    return judgement


def _weigh(attempts: Sequence[Attempt], policy: Policy) -> Judgement:
    last, end = attempts[-1], len(attempts) - 1
    if (position := _pollutes(attempts)) is not None:
        return Judgement("polluter", passed=True, shown=position)
    if last.outcome == "passed":
        return Judgement("flaky", passed=True, shown=end)
    if not _failed_alike(last, policy):
        return Judgement("inconclusive", cause=_why_unlike(last))
    passed = next((attempt for attempt in attempts if attempt.outcome == "passed"), None)
    ignored = any(attempt.rung == "blocking" and not attempt.launch_blocking for attempt in attempts)
    overwritten = "Blocking launches were not in force: something overwrote CUDA_LAUNCH_BLOCKING."
    if passed is None:
        return Judgement("broken", shown=end, cause=overwritten if ignored else "")
    if passed.launch_blocking and not last.launch_blocking:
        return Judgement("race")
    return Judgement("inconclusive", cause="It passed once, then failed again. " + overwritten * ignored)


def _pollutes(attempts: Sequence[Attempt]) -> int | None:
    """The position of the attempt that shows that the test catches its own error."""
    # A test that raises under the run's own settings has really failed, whatever it catches when blocking.
    if any(a.rung != "blocking" and (a.found_in == "probe" or a.outcome == "passed") for a in attempts):
        for position, attempt in enumerate(attempts):
            if attempt.outcome == "passed" and attempt.context_ruined and attempt.error is not None:
                return position
    return None


def _failed_alike(attempt: Attempt, policy: Policy) -> bool:
    return attempt.ending in ("finished", "crashed") and policy.covers(attempt)


def _why_unlike(attempt: Attempt) -> str:
    retry = "The retry with blocking launches" if attempt.rung == "blocking" else "The retry"
    detail = attempt.message.partition("\n")[0].rstrip(".")
    if attempt.ending == "never_ran":
        return f"{retry} never ran the test: {detail}."
    if attempt.ending == "timed_out":
        return f"{retry} hung: {detail}."
    if attempt.outcome == "skipped":
        return f"{retry} skipped the test, which proves nothing."
    return f"{retry} failed in another way, so the test may need the ones before it: {detail}."


def _failed_on(judgement: Judgement, attempts: Sequence[Attempt], policy: Policy) -> str | None:
    from pytest_gpuflaky.errors.selectors import selects

    errors = [attempt.error for attempt in attempts if attempt.error is not None]
    for word in policy.fail_on:
        if word in get_args(Verdict):
            if word == judgement.verdict:
                return word
        elif any(selects((word,), error) for error in errors):
            return word
    return None
