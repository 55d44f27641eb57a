"""The ladder: which attempt of a failed test comes next, and what its attempts show.

A flake climbs it like this:

    failed in the suite -> passed alone, with blocking launches -> passed in its place

Anything else ends red, and further attempts then try to refute the red verdict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from pytest_gpuflaky.records.model import Attempt, Verdict, card_is_at_fault
from pytest_gpuflaky.settings import Settings

MINIMUM_RETRY_SECONDS = 300.0
CONFIRMING_ATTEMPTS = 6
"""With this many, about 1% of a random flake's incidents get a wrong verdict, at any rate up to a half."""
SHARED_OUTPUT = "a file that other workers write to"
"""The speaker of an error that may be another test's."""
_NO_BLOCKING = "mark it gpu_flaky(launch_blocking=False)"
_OVERWRITTEN = "Blocking launches were not in force: something overwrote CUDA_LAUNCH_BLOCKING."

RetryRung = Literal["blocking", "plain"]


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
    allow_memory_faults: bool = False
    marked_flaky: bool = False
    """Whether it has the `gpu_flaky` marker, by which its owner accepts that it comes and goes."""

    @classmethod
    def of(cls, settings: Settings) -> "Policy":
        return cls(
            settings.retries,
            settings.retry_on,
            settings.fail_on,
            allow_memory_faults=settings.allow_memory_faults,
        )

    def covers(self, attempt: Attempt) -> bool:
        """Whether this is a kind of failure that a retry is for."""
        if not has_failed(attempt) or attempt.ordinary_failure:
            return False
        if attempt.matches_raises:
            return True
        if attempt.error is None:
            return False
        # A wrong call, or a build for another card, fails the same way in any process.
        if self.retry_on is None:
            return attempt.error.category != "usage" and not attempt.error.permanent
        from pytest_gpuflaky.errors.kinds import selects

        return selects(self.retry_on, attempt.error)


@dataclass
class KnownFailures:
    """What earlier tests of the run have settled, so that it is not tried again for each."""

    budget_spent: bool = False
    setup_failures: dict[str, str] = field(default_factory=dict)
    """The signature of each failure to set up the GPU that no retry cured, and the test that met it."""
    broken_fixtures: dict[str, tuple[str, Attempt]] = field(default_factory=dict)
    """Each fixture wider than a test that failed every retry: the test that met it, and how it failed."""
    unconfirmed: set[str] = field(default_factory=set)
    """Those of these tests whose verdict was not confirmed."""


class Judgement(NamedTuple):
    """What a test's attempts show, and whether it ends as passed. A verdict of None means no GPU error."""

    verdict: Verdict | None
    passed: bool = False
    shown: int = 0
    """The position of the attempt whose reports stand for the test."""
    cause: str = ""
    culprits: tuple[int, ...] = ()
    """For a victim, their positions in the run's selection."""
    replayed: int = 0
    not_replayed: int = 0
    confirmed: bool = True
    family: int | None = None
    """The position of the first case of its function that broke in the same way."""
    gaps: tuple[int, ...] = ()
    """The positions of the earlier tests that could not be replayed."""


def has_failed(attempt: Attempt) -> bool:
    """A retry that returns normally has failed too, if it ruined its context and never noticed."""
    if attempt.outcome == "passed" and attempt.rung != "first":
        return attempt.context_ruined and attempt.error is not None and not attempt.expects_error
    return attempt.outcome == "failed"


def has_passed(attempt: Attempt) -> bool:
    return attempt.outcome == "passed" and not has_failed(attempt)


def refusal(first: Attempt, policy: Policy, known_failures: KnownFailures) -> str | None:
    """Why a failed test is not retried, or None if it is."""
    if policy.quarantined:
        return "It is in quarantine, which does not excuse this failure, so it was not retried."
    if first.speaker == SHARED_OUTPUT:
        return f"The error stands in {SHARED_OUTPUT}, so it may be another test's, and excuses nothing."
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
    if first.error is not None and first.error.signature in known_failures.setup_failures:
        earlier = known_failures.setup_failures[first.error.signature]
        return f"The GPU could not be set up, as for {earlier}, where retries did not help."
    if known_failures.budget_spent:
        return "The run has retried as many tests as --gpuflaky-max-retried allows."
    return None


def retry_seconds(first_seconds: float, timeout: float | None, retry_timeout: float | None) -> float:
    """A retry always has a deadline, since blocking launches can deadlock."""
    # Blocking launches can be many times slower, and a retry pays for its own imports too.
    limit = retry_timeout or max(10 * first_seconds, MINIMUM_RETRY_SECONDS)
    return min(limit, timeout or limit)


# Which attempt comes next


def next_rung(attempts: Sequence[Attempt], policy: Policy) -> RetryRung | None:
    """`attempts` begins with the failure in the suite. None means that the ladder is over."""
    first = attempts[0]
    last = attempts[-1]
    # Blocking launches come first, since their traceback names the line that faulted.
    if len(attempts) == 1:
        if policy.launch_blocking and not first.launch_blocking:
            return "blocking"
        return "plain"
    # Each of these is a verdict already, which more attempts could not change.
    if _pollutes(attempts) is not None or _prints_it_anyway(attempts) or _lacked_leaked_memory(attempts):
        return None
    # A hang, a skip or another kind of failure says nothing about the first error.
    if not (has_passed(last) or _failed_alike(last, policy)):
        return None

    if last.rung == "blocking":
        if has_passed(last):
            # Blocking launches can hide a race, so it must also pass without them.
            return "plain"
        if sum(attempt.rung == "blocking" for attempt in attempts) < policy.retries:
            return "blocking"
        return None

    failures_in_place = _failures_in_place(attempts)
    was_in_place = bool(last.replayed or last.not_replayed)
    # After a failure in place, a pass alone is not the end: that is how a victim looks.
    if has_passed(last) and (was_in_place or not failures_in_place):
        return None
    # Once it has passed alone, only its place can still say anything.
    if _passes_alone(attempts):
        tries = failures_in_place
    else:
        tries = _alone(attempts)
    if len(tries) < policy.retries:
        return "plain"
    return None


def runs_in_place(attempts: Sequence[Attempt], policy: Policy) -> bool:
    """Whether the next attempt is the successor's, after a replay. Only such a pass makes a flake."""
    if next_rung(attempts, policy) != "plain":
        return False
    return not _failures_in_place(attempts) or _passes_alone(attempts)


def _failures_in_place(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The retries that failed after a replay of earlier tests."""
    return [attempt for attempt in attempts if attempt.replayed and has_failed(attempt)]


def _alone(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Those with the run's own settings. With nothing replayed, one in place is alone too."""
    return [attempt for attempt in attempts if attempt.rung == "plain" and not attempt.replayed]


def _passes_alone(attempts: Sequence[Attempt]) -> bool:
    return any(map(has_passed, _alone(attempts)))


def _lacked_leaked_memory(attempts: Sequence[Attempt]) -> bool:
    """Whether it ran out of memory that earlier tests had kept, and a retry has borne that out."""
    last = attempts[-1]
    passed_alone = has_passed(last) and not last.replayed
    # Another worker's leak is still there for the retry.
    lacked_it_again = len(attempts) > 1 and bool(last.leaked_bytes)
    return bool(attempts[0].leaked_bytes) and (passed_alone or lacked_it_again)


def _prints_it_anyway(attempts: Sequence[Attempt]) -> bool:
    """Output is weaker evidence than an exception: a child's fault may be just what the test wants."""
    printed = {
        attempt.error.name
        for attempt in attempts
        if attempt.error and attempt.found_in == "output" and attempt.outcome == "failed"
    }
    return any(
        attempt.outcome == "passed" and attempt.error and attempt.error.name in printed
        for attempt in attempts
    )


def _pollutes(attempts: Sequence[Attempt]) -> int | None:
    """The position of the attempt that shows that the test expects its error, and catches it."""
    # A test that raises under the run's own settings has really failed, whatever it catches when blocking.
    if any(attempt.found_in != "probe" for attempt in _failures_in_place(attempts)):
        return None
    unblocked = [attempt for attempt in attempts if attempt.rung != "blocking"]
    if not any(attempt.found_in == "probe" or attempt.outcome == "passed" for attempt in unblocked):
        return None
    for position, attempt in enumerate(attempts):
        if has_passed(attempt) and attempt.context_ruined and attempt.error is not None:
            return position
    return None


def _failed_alike(attempt: Attempt, policy: Policy) -> bool:
    """Whether a retry failed in a way that counts as the same trouble, so that the ladder goes on."""
    waited_for_a_dead_child = attempt.ending == "timed_out" and attempt.found_in == "output"
    ran_to_its_failure = attempt.ending in ("finished", "crashed") or waited_for_a_dead_child
    return ran_to_its_failure and policy.covers(attempt)


# What the attempts show


def judge(
    attempts: Sequence[Attempt], policy: Policy, stopped_by: str | None = None, doubt: str | None = None
) -> Judgement:
    """`stopped_by` says why the ladder was cut short or never begun, and `doubt` why a pass would not do."""
    first = attempts[0]
    # A skip, an xfail or an isolated test that only ended its process.
    if first.outcome != "failed":
        return Judgement(None)
    if stopped_by is None:
        judgement = _weigh(attempts, policy)
    elif first.error is None and not first.matches_raises:
        # An ordinary failure, about which we have nothing to say.
        judgement = Judgement(None)
    else:
        judgement = Judgement("inconclusive", cause=stopped_by)
    if judgement.passed and doubt:
        judgement = Judgement("inconclusive", cause=f"A retry passed. {doubt}")
    return apply_policy(_blame_machine(judgement, attempts), attempts, policy)


def judge_replay_faults(attempts: Sequence[Attempt], policy: Policy, stopped_by: str | None) -> Judgement:
    """For a test that met GPU errors while it was replayed. Its last attempt passed, unless `stopped_by`."""
    faults = [position for position, attempt in enumerate(attempts) if attempt.rung == "replay"]
    failures = [position for position in faults if attempts[position].outcome == "failed"]
    if not failures:  # Its own skip or xfail stands, as it would have the first time.
        return Judgement(None, passed=True)
    if stopped_by is None:
        judgement = Judgement("flaky", passed=True, shown=len(attempts) - 1)
    else:
        judgement = Judgement("inconclusive", cause=stopped_by)
    judgement = apply_policy(_blame_machine(judgement, attempts), attempts, policy)
    if judgement.passed:
        return judgement
    return judgement._replace(shown=failures[0])


def _weigh(attempts: Sequence[Attempt], policy: Policy) -> Judgement:
    """The verdict of a ladder that was climbed to its end. The first rule that matches wins."""
    last = attempts[-1]
    if _prints_it_anyway(attempts):
        cause = "A retry that passed printed the same error, so that was not the cause."
        return Judgement("inconclusive", cause=cause)
    if (position := _pollutes(attempts)) is not None:
        return Judgement("polluter", passed=True, shown=position)
    if _lacked_leaked_memory(attempts):
        return Judgement("victim")
    if not (has_passed(last) or _failed_alike(last, policy)):
        return Judgement("inconclusive", cause=_why_unlike(last))

    if has_passed(last):
        failed_after = max((attempt.replayed for attempt in _failures_in_place(attempts)), default=0)
        # A pass after fewer earlier tests may only have lacked the culprit.
        if last.replayed >= failed_after:
            return Judgement("flaky", passed=True, shown=len(attempts) - 1)
        if last.replayed or last.not_replayed:
            cause = "It failed after the earlier tests, and passed only after fewer of them."
            return Judgement("inconclusive", cause=cause)
    # From here on the test is red. `confirmed` stays False until the checks have been made.
    if _passes_alone(attempts):
        return Judgement("victim", confirmed=False)

    first_pass = next(filter(has_passed, attempts), None)
    blocking_was_ignored = any(
        attempt.rung == "blocking" and not attempt.launch_blocking for attempt in attempts
    )
    warning = _OVERWRITTEN if blocking_was_ignored else ""
    if first_pass is None:
        # The last traceback is the one under blocking launches, which names the right line.
        shown = max(position for position, attempt in enumerate(attempts) if attempt.outcome == "failed")
        return Judgement("broken", shown=shown, cause=warning, confirmed=False)
    # Blocking launches put the kernels in order, which is what a race lacks.
    if first_pass.launch_blocking and not last.launch_blocking:
        return Judgement("race", confirmed=False)
    return Judgement("inconclusive", cause=f"It passed once, then failed again. {warning}".strip())


def _why_unlike(attempt: Attempt) -> str:
    """A sentence on a retry that neither passed nor failed as the test first did."""
    is_blocking = attempt.rung == "blocking"
    if is_blocking:
        retry = "The retry with blocking launches"
    else:
        retry = "The retry"
    detail = attempt.message.partition("\n")[0].rstrip(".")
    if attempt.ending == "never_ran":
        return f"{retry} never ran the test: {detail}."
    if attempt.outcome == "skipped":
        return f"{retry} skipped the test, which proves nothing."
    if attempt.ending != "timed_out":
        return f"{retry} failed in another way: {detail}."
    if is_blocking:
        return f"{retry} hung: {detail}. If it cannot run with them, {_NO_BLOCKING}."
    return f"{retry} hung: {detail}."


def _blame_machine(judgement: Judgement, attempts: Sequence[Attempt]) -> Judgement:
    """A bad card or a busy machine overrides the verdict, but never turns a failure into a pass."""
    if any(map(card_is_at_fault, attempts)):
        return judgement._replace(verdict="hardware", confirmed=True)
    # A failure that stands is the machine's only if the machine still stood in the way at the end.
    if not judgement.passed:
        attempts = attempts[-1:]
    for attempt in attempts:
        if attempt.obstacle:
            return judgement._replace(verdict="environment", cause=attempt.obstacle, confirmed=True)
    return judgement


def apply_policy(judgement: Judgement, attempts: Sequence[Attempt], policy: Policy) -> Judgement:
    """Keep red a test that has passed its retries, where that is not enough."""
    if not judgement.passed:
        return judgement
    from pytest_gpuflaky.errors.kinds import selects

    errors = [attempt.error for attempt in attempts if attempt.error is not None]
    # A word is a verdict, such as `flaky`, or picks errors, such as `709` or `memory`.
    for word in policy.fail_on:
        if word in get_args(Verdict):
            is_listed = word == judgement.verdict
        else:
            is_listed = any(selects((word,), error) for error in errors)
        if is_listed:
            return Judgement(judgement.verdict, cause=f"A retry passed, but --gpuflaky-fail-on lists {word}.")

    # An error that a passing attempt only printed, or caught, is not what the retry cleared.
    cleared = [attempt.error for attempt in attempts if attempt.error and has_failed(attempt)]
    is_allowed = policy.allow_memory_faults or policy.marked_flaky
    # An illegal address that comes and goes is nearly always a real bug that depends on the memory's layout.
    if (
        judgement.verdict == "flaky"
        and not is_allowed
        and any(error.breaks_memory_safety for error in cleared)
    ):
        cause = (
            "To accept such a fault, mark the test gpu_flaky, quarantine it, "
            "or set --gpuflaky-allow-memory-faults."
        )
        return Judgement("flaky", cause=cause)
    return judgement


# Trying to refute a red verdict


def next_check(
    judgement: Judgement, attempts: Sequence[Attempt], checks: Sequence[Attempt], policy: Policy
) -> RetryRung | None:
    """The next attempt that could refute the verdict. `checks` are those made so far; each runs alone."""
    if _failed_only_alone_and_blocking(judgement, attempts):
        return None if checks else "plain"
    if judgement.confirmed or len(checks) >= CONFIRMING_ATTEMPTS:
        return None
    # One check against the verdict is enough.
    if not all(_supports(judgement, check, policy) for check in checks):
        return None
    # A race must pass with blocking launches every time. A victim must pass alone, and a broken test fail.
    return "blocking" if judgement.verdict == "race" else "plain"


def weigh_checks(
    judgement: Judgement, attempts: Sequence[Attempt], checks: Sequence[Attempt], policy: Policy
) -> Judgement:
    """Checks are evidence, not further chances: the test stays red whatever they show."""
    if not checks:
        return judgement
    if any(map(card_is_at_fault, checks)):
        return judgement._replace(verdict="hardware", confirmed=True)
    last = checks[-1]
    if _failed_only_alone_and_blocking(judgement, attempts):
        if has_passed(last):
            advice = f"It passes alone without them, so {_NO_BLOCKING}."
        else:
            advice = "It fails alone without them too, so it may need the tests before it."
        return judgement._replace(cause=f"{judgement.cause} {advice}")
    if _supports(judgement, last, policy):
        return judgement._replace(confirmed=len(checks) >= CONFIRMING_ATTEMPTS)

    # A check has contradicted the verdict. The test both passes and fails, so it is a flake, though a red
    # one.
    if judgement.verdict == "broken" and has_passed(last):
        cause = "It failed its retries, and then passed."
        if any(attempt.rung == "blocking" for attempt in attempts):
            cause += f" If blocking launches are what makes it fail, {_NO_BLOCKING}."
    elif judgement.verdict == "race" and _failed_alike(last, policy):
        cause = "It both passes and fails with blocking launches."
    elif judgement.verdict == "victim" and _failed_alike(last, policy):
        cause = "It both passes and fails alone."
    else:
        return judgement  # The check hung, skipped or failed in another way, which shows nothing.
    return Judgement("flaky", shown=judgement.shown, cause=cause)


def _supports(judgement: Judgement, check: Attempt, policy: Policy) -> bool:
    """Whether a check came out as the verdict predicts."""
    if check.obstacle or card_is_at_fault(check):
        return False
    if judgement.verdict == "broken":
        return _failed_alike(check, policy)
    return has_passed(check)


def _failed_only_alone_and_blocking(judgement: Judgement, attempts: Sequence[Attempt]) -> bool:
    """Either the blocking launches or the lack of earlier tests may be why. One more attempt tells which."""
    last = attempts[-1]
    failed_otherwise = last.rung == "blocking" and last.ending == "finished" and last.ordinary_failure
    return judgement.verdict == "inconclusive" and failed_otherwise


def is_within(nodeid: str, scope: str) -> bool:
    """Whether the test lies in the class, file or folder that has the node id `scope`."""
    return scope in ("", ".") or nodeid.startswith((f"{scope}::", f"{scope}/"))
