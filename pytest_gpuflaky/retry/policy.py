"""Which failures of a test may be retried."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpuflaky.retry.attempt import Attempt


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
