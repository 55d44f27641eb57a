"""Which earlier tests a successor replays, and which gaps that leaves.

A gap is an earlier test that was left out of a replay, or that ended differently in it. The user consents to
gaps with `gpu_no_replay`, or with a number or `none` for `--gpuflaky-replay`. Under `auto`:

- While the run can be green, replays are whole, until together they would take longer than the tests have.
- After that they are left out, and a proof is owed: one last process replays every test, in order.
- Once the run is red, a replay takes the nearest tests that fit a small budget.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from pytest_gpuflaky.core import ladder, proof
from pytest_gpuflaky.core.ladder import Judgement, KnownFailures, Policy
from pytest_gpuflaky.core.model import AttemptResult, EarlierTest, PendingTest, Replay, ReplayEnded, Revision
from pytest_gpuflaky.records.model import Attempt, Notice, ReplayCost
from pytest_gpuflaky.settings import ReplaySetting

FREE_SECONDS = 60.0
"""Replays that take this long in all are never worth saving."""
_RED_SHARE = 0.1
# Each costs a process and a new replay, and the next test may well be another of them.
_MOST_FAILED_REPLAYS = 5


class Replays:
    """The supervisor's account of the earlier tests. `plan` precedes each successor, and `ended` follows."""

    def __init__(self, setting: ReplaySetting) -> None:
        self._setting = setting
        self.earlier: dict[int, EarlierTest] = {}
        """By position, in the order in which they ran."""
        self.latest = Replay()
        self.restored: set[int] = set()
        """The earlier tests whose state the latest process has."""
        self.unfit: dict[int, str] = {}
        """The tests that cannot run twice, each with what it did in a replay."""
        self.unproven: set[int] = set()
        """The tests that have run only behind a replay that was left out to save time."""
        self.unchecked: set[int] = set()
        """Those that had used a wide fixture whose teardown a restart cut short."""
        self.leakers: set[int] = set()
        self.is_left_out = False
        """Whether the latest replay was left out to save time."""
        self.is_put_off = False
        self.never_leave_out = False
        """Set once a test has been seen to need the earlier ones."""
        self.cost = ReplayCost()
        self._failed_replays = 0
        self._test_seconds = 0.0
        self._seconds_while_red = 0.0
        self._is_red = False

    @property
    def owes_proof(self) -> bool:
        """Whether the run cannot be green until one process has replayed every test."""
        return self.is_left_out or bool(self.unproven)

    @property
    def user_accepts_gaps(self) -> bool:
        return self._setting not in ("auto", "all")

    def add(self, tests: Iterable[EarlierTest]) -> None:
        """The latest process has run these for the first time."""
        for test in tests:
            self.earlier[test.position] = test
            self.restored.add(test.position)
            self._test_seconds += test.seconds
            if self.is_left_out:
                self.unproven.add(test.position)

    def drop(self, position: int) -> None:
        """The test is red, or ruins its context, so no later test is owed its state."""
        self.earlier.pop(position, None)
        self.restored.discard(position)
        self.unproven.discard(position)
        self.unchecked.discard(position)

    def mark_unfit(self, position: int, how: str, cost_a_process: bool) -> None:
        """The test cannot run twice. `how` says what it did in the replay."""
        if self.is_put_off:  # No result stands behind this replay, so that is no gap.
            self.earlier[position] = self.earlier[position]._replace(replayable=False)
        else:
            self.unfit[position] = how
        self.restored.discard(position)
        self._failed_replays += cost_a_process

    def seconds_left(self, is_red: bool) -> float:
        """For replays that need not be whole."""
        if self._setting == "none":
            return 0.0
        if isinstance(self._setting, float):
            return self._setting - self.cost.seconds
        if self._setting == "auto" and is_red:
            return FREE_SECONDS + _RED_SHARE * self._test_seconds - self._seconds_while_red
        return math.inf

    def plan(self, is_red: bool, same_module: Collection[int], must_be_whole: bool) -> Replay:
        """`same_module` are the earlier tests in the file of the test that runs next."""
        tests = self._fit(self.earlier.values())
        seconds = self.seconds_left(is_red)
        left_out = False
        if self._setting == "auto" and is_red:
            # They have been named, and would only make more tests run out of memory.
            tests = [test for test in tests if test.position not in self.leakers]
        elif self._setting == "auto" and not (must_be_whole or self.never_leave_out):
            # The tests' time so far, and no guess at the rest: that bounds the run at three times the suite.
            allowance = max(FREE_SECONDS, self._test_seconds)
            left_out = self.cost.seconds + seconds_of(tests) > allowance
        chosen = () if left_out else _nearest(tests, same_module, seconds)
        return self._begin(Replay(chosen, seconds), is_red, left_out)

    def plan_again(self, is_red: bool) -> Replay:
        """The same tests as last time, since a failure after them is in question."""
        tests = self._fit(test for test in self.latest.tests if test.position in self.earlier)
        return self._begin(Replay(tuple(tests)), is_red, left_out=False)

    def _fit(self, tests: Iterable[EarlierTest]) -> list[EarlierTest]:
        """Those of these tests that can be replayed."""
        if self._failed_replays >= _MOST_FAILED_REPLAYS:
            return []
        return [test for test in tests if test.replayable and test.position not in self.unfit]

    def _begin(self, replay: Replay, is_red: bool, left_out: bool) -> Replay:
        self.latest = replay
        self.restored = set()
        self.is_left_out = left_out
        self.is_put_off = False
        self._is_red = is_red
        return replay

    def spend(self, count: int, seconds: float, is_red: bool | None = None) -> None:
        """Count a replay's cost. Only the time while the run is red comes out of the small budget."""
        self.cost = ReplayCost(self.cost.tests + count, self.cost.seconds + seconds)
        if is_red is None:
            is_red = self._is_red
        if is_red:
            self._seconds_while_red += seconds

    def ended(self, count: int) -> None:
        """The first `count` tests of the latest replay have run."""
        ran = [test.position for test in self.latest.tests[:count]]
        self.restored = {position for position in ran if position not in self.unfit}
        self.unchecked -= self.restored
        # Only a whole replay proves anything. A red run's is not meant to be whole.
        if count == len(self.latest.tests) and not (self._is_red or self.unfit or self.is_left_out):
            self.unproven.clear()

    def counts(self) -> tuple[int, int]:
        """How many earlier tests the latest process has replayed, and how many not."""
        if self.is_put_off:  # An isolated test wants none.
            return 0, 0
        return len(self.restored), len(self.earlier) - len(self.restored)

    def in_the_way(self) -> dict[int, str]:
        """The gaps to which the user has not consented, each with what became of that test."""
        if self.user_accepts_gaps:
            return {}
        gaps = dict(self.unfit)
        if self._setting == "all":
            marked = (position for position, test in self.earlier.items() if not test.replayable)
            gaps |= dict.fromkeys(marked, "is marked gpu_no_replay")
        return gaps

    def never_checked(self) -> list[int]:
        """The tests whose wide fixture's teardown was cut short, and that no replay is going to make up."""
        if self.is_left_out or self.is_put_off or (self._is_red and self._setting == "auto"):
            return []
        return sorted(self.unchecked)


def _nearest(
    tests: Sequence[EarlierTest], same_module: Collection[int], seconds: float
) -> tuple[EarlierTest, ...]:
    """What fits, in its first order. The nearest tests are taken first, the same module's before all."""
    chosen = set()
    nearest_first = tests[::-1]
    for test in sorted(nearest_first, key=lambda test: test.position not in same_module):
        if test.seconds < seconds:
            chosen.add(test.position)
            seconds -= test.seconds
    return tuple(test for test in tests if test.position in chosen)


def seconds_of(tests: Iterable[EarlierTest]) -> float:
    return sum(test.seconds for test in tests)


# What a replay shows about tests that already have a result, and what that does to those results.

_FAILED_WHEN_PROVEN = (
    "It had passed in a process that lacked the earlier tests' state, and failed when it ran after them "
    "all. If it only cannot run twice, mark it gpu_no_replay."
)


class Revisions:
    """The planner's judge of replays. A replayed test can do three things that matter:

    - It meets a GPU error. That is an incident of the test, and the next replay is its retry.
    - It fails, where it had passed only behind a gap. Then this result is the true one.
    - It ends differently, and so cannot run twice. It keeps its result, and is a gap from now on.
    """

    def __init__(
        self,
        replays: Replays,
        usual_policy: Policy,
        name_of: Callable[[int], str],
        notices: list[Notice],
        spend_retry: Callable[[Attempt, Policy], str | None],
    ) -> None:
        """`spend_retry` returns why not, if the run has retried enough tests."""
        self._replays = replays
        self._usual_policy = usual_policy
        self._name_of = name_of
        self._notices = notices
        self._spend_retry = spend_retry
        self.made: dict[int, Revision] = {}
        self.any_failed = False
        self.gap: str | None = None
        """Why no result from now on can be proven, with the cure."""
        self.cleared: dict[int, PendingTest] = {}
        """The tests that have had an incident, and are not red."""
        self.faulted: dict[int, PendingTest] = {}
        """Those that met a GPU error in a replay, and have not passed in one since."""

    @property
    def gaps(self) -> tuple[int, ...]:
        positions = self._replays.in_the_way() or self._replays.never_checked()
        return tuple(positions)[: proof.MOST_NAMED]

    def replay_ended(self, event: ReplayEnded) -> None:
        """The replay has run to its end, though some of its tests may have ended differently."""
        replays = self._replays
        for position, result in event.ended_differently:
            earlier = replays.earlier[position]
            is_new_skip = result.attempt.outcome == "skipped" and "s" not in earlier.outcomes
            # A test that is missing, or skips now, has not left the state that it first did.
            if result.attempt.ending == "never_ran":
                self._cannot_run_twice(position, "could not be found again", False)
            elif is_new_skip:
                self._cannot_run_twice(position, "was skipped or xfailed, which it was not at first", False)
            elif position in replays.unproven:
                # It had skipped for want of the earlier tests' state, so this result is the true one.
                self.made[position] = Revision(PendingTest(position, results=[result]), replaces_skip=True)
                replays.earlier[position] = earlier._replace(outcomes="")
            else:
                self._cannot_run_twice(position, "did not pass, skip or xfail as it had at first", False)
        owed_proof = replays.owes_proof
        replays.ended(event.replayed)
        self.passed(replays.restored)
        self.close_faults("It met this error in a replay, and has not passed in one since.")
        self._note_gap(replays.never_checked())
        if owed_proof and not replays.owes_proof:
            self._confirm_flakes()

    def replay_failed(self, test: PendingTest, result: AttemptResult) -> None:
        """The replay has ended at this test. What that means depends on what is known of the test."""
        position = test.index
        if result.attempt.error is not None:
            self._faulted(test, result)
        elif position in self.faulted:
            self._close_fault(position, "It met this error in a replay, and failed in the next.")
        elif position in self._replays.unproven:
            self._fail_unproven(test, result)
        else:
            self._cannot_run_twice(position, _how_it_failed(result.attempt), True)

    def passed(self, positions: Collection[int]) -> None:
        """These have ended in a replay as they first did."""
        for position in [position for position in self.faulted if position in positions]:
            self.faulted[position].results.append(AttemptResult(Attempt("passed", False, rung="replay")))
            self._close_fault(position, None)

    def close_faults(self, why: str) -> None:
        for position in list(self.faulted):
            self._close_fault(position, why)

    def _faulted(self, news: PendingTest, result: AttemptResult) -> None:
        """The test has met a GPU error in a replay. Unless that is refused, the next replay retries it."""
        position = news.index
        is_new = position not in self.faulted
        test = self.faulted.setdefault(position, self.cleared.get(position, PendingTest(position)))
        test.policy = news.policy
        attempt = replace(result.attempt, rung="replay")
        test.results.append(result._replace(attempt=attempt))
        policy = test.policy or self._usual_policy

        refusal = result.may_hide or None
        if attempt.outcome == "failed" and not policy.quarantined:
            refusal = refusal or ladder.refusal(attempt, policy, KnownFailures())
            # The run's budget counts tests, not attempts.
            if refusal is None and is_new:
                refusal = self._spend_retry(attempt, policy)
        faults = sum(attempt.rung == "replay" and attempt.error is not None for attempt in test.attempts)
        if refusal is not None:
            self._close_fault(position, f"It met this error when it was replayed. {refusal}")
        elif faults > policy.retries:
            self._close_fault(position, f"It met a GPU error in {faults} replays of the earlier tests.")

    def _close_fault(self, position: int, stopped_by: str | None) -> None:
        """`stopped_by` says why it was not cleared, if it was not."""
        test = self.faulted.pop(position)
        policy = test.policy or self._usual_policy
        test.judgement = ladder.judge_replay_faults(test.attempts, policy, stopped_by)
        self.cleared[position] = test
        self.made[position] = Revision(test)
        # Only the test's own process can tell whether its quarantine excuses the error.
        is_red = not (test.judgement.passed or policy.quarantined)
        self.any_failed |= is_red
        if stopped_by is None:
            return
        if is_red:
            self._replays.drop(position)
        else:  # Its xfail or its quarantine excuses the error, but later tests have met its state.
            self._cannot_run_twice(position, "met a GPU error, which it had not at first", False)

    def _fail_unproven(self, news: PendingTest, result: AttemptResult) -> None:
        """The test had passed only without its earlier tests, and has failed after them."""
        test = self.cleared.pop(news.index, news)
        attempt = replace(result.attempt, rung="replay")
        shown = len(test.results)
        if test.judgement.verdict is None:
            result = result._replace(sections=(("gpuflaky", _FAILED_WHEN_PROVEN),))
            test.judgement = Judgement(None, shown=shown)
        else:
            test.judgement = Judgement("inconclusive", shown=shown, cause=_FAILED_WHEN_PROVEN)
        test.results.append(result._replace(attempt=attempt))
        self._fail(test)
        self._replays.drop(test.index)

    def _fail(self, test: PendingTest) -> None:
        self.made[test.index] = Revision(test)
        self.any_failed = True

    def _cannot_run_twice(self, position: int, how: str, cost_a_process: bool) -> None:
        self._replays.mark_unfit(position, how, cost_a_process)
        self._notices.append(
            Notice(
                f"In a replay, {self._name_of(position)} {how}. It keeps its first result, and is not "
                "replayed again. Mark a test that cannot run twice gpu_no_replay."
            )
        )
        self._note_gap()

    def _note_gap(self, never_checked: Sequence[int] = ()) -> None:
        replays = self._replays
        in_the_way = {self._name_of(position): how for position, how in replays.in_the_way().items()}
        # The first gap stays, since results have been reported behind it.
        self.gap = self.gap or proof.describe_gap(in_the_way, list(map(self._name_of, never_checked)))
        if self.gap is None:
            return
        # A flake that still waits for its proof will now never have it.
        for test in list(self.cleared.values()):
            if test.judgement.verdict and test.judgement.passed and test.index in replays.unproven:
                cause = f"A retry passed. {self.gap}"
                test.judgement = Judgement("inconclusive", cause=cause, confirmed=False, gaps=self.gaps)
                self._fail(self.cleared.pop(test.index))

    def _confirm_flakes(self) -> None:
        """A whole replay has settled every flake that had passed only behind a gap."""
        order = list(self._replays.earlier)
        for test in self.cleared.values():
            judgement = test.judgement
            if judgement.verdict is None or judgement.confirmed or not judgement.passed:
                continue
            if test.index not in order:  # A polluter cannot be replayed, so its own gap stays.
                continue
            before = order[: order.index(test.index)]
            replayed = len(self._replays.restored.intersection(before))
            missing = len(before) - replayed
            test.judgement = judgement._replace(
                replayed=replayed, not_replayed=missing, confirmed=not missing
            )
            self.made[test.index] = Revision(test)


def _how_it_failed(attempt: Attempt) -> str:
    if attempt.ending == "timed_out":
        return "hung"
    if attempt.ending == "crashed":
        return "ended its process"
    line = attempt.message.partition("\n")[0][:200].rstrip(".")
    return f"failed ({line})"
