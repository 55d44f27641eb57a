"""One failed test, from its first attempt to its verdict. `ladder` has the rules."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from pytest_gpuflaky.core import ladder
from pytest_gpuflaky.core.ladder import Judgement, Policy, RetryRung, Stop
from pytest_gpuflaky.core.model import AttemptResult, EarlierTest, PendingTest
from pytest_gpuflaky.core.replay import Replays, seconds_of
from pytest_gpuflaky.records.model import Attempt

CULPRIT_TRIES = 3
"""A culprit is named only if the victim fails after it this many times, and never passes."""
_GIBIBYTE = 1 << 30
_Tests = tuple[EarlierTest, ...]


class Step(NamedTuple):
    """An attempt in a process of its own."""

    rung: RetryRung
    purpose: Literal["retry", "check", "search"] = "retry"
    """A check tries to refute the verdict, and a search looks for a victim's culprits."""
    after: _Tests = ()


class _TrialNeeded(Exception):
    """Breaks off the search for culprits, which must know whether the victim fails after these tests."""

    def __init__(self, tests: _Tests) -> None:
        self.tests = tests


class Incident:
    """Keeps one failed test's attempts, and says which comes next. The planner has one at a time.

    Call `next_step` and `add` in turn, until there is no step. If `test.in_place` is then set, the successor
    makes the next attempt. `conclude` comes last, when that successor has replayed.

    The steps come in three kinds, in this order. Retries can clear the failure. Checks can only refute a red
    verdict. Searches shrink a victim's earlier tests to its culprits.
    """

    def __init__(self, test: PendingTest, policy: Policy, refusal: str | None, check_seconds: float) -> None:
        self.test = test
        self.policy = policy
        self.stopped_by = refusal
        """Why the ladder was cut short, or never begun."""
        self.is_behind_gap = False
        """Whether it failed in a process whose replay was left out, so that it may only lack that state."""
        self.fixed_judgement: Judgement | None = None
        """Set where other tests have settled this one."""
        self._is_refused = refusal is not None
        self._check_seconds = check_seconds
        self._step: Step | None = None
        self._trials: list[tuple[_Tests, bool]] = []
        self._failed_after: _Tests = ()
        self._culprits: tuple[int, ...] = ()

    @property
    def is_red(self) -> bool:
        """Whether the failure stands. Quarantine has the last word on its own tests."""
        # An attempt in place is still to come, and may clear it.
        may_pass = self.test.in_place or self.test.judgement.passed or self.policy.quarantined
        return self.test.attempts[0].outcome == "failed" and not may_pass

    @property
    def blames_gap(self) -> bool:
        """Whether it has a failure that gets no retry, and that a gap may have caused."""
        first = self.test.attempts[0]
        is_ordinary = first.error is None or first.error.category == "usage"
        return self.is_behind_gap and is_ordinary and first.outcome == "failed" and self._is_refused

    @property
    def needs_whole_replay(self) -> bool:
        """Whether the attempt in place is to show if the gap was the cause."""
        return self.test.in_place and (self.blames_gap or bool(self._checks))

    @property
    def has_failed_in_place(self) -> bool:
        """Whether it has had an attempt after a replay. A pass there would have ended the incident."""
        return any(attempt.replayed for attempt in self.test.attempts)

    def next_step(self, replays: Replays, run_is_red: bool, stop: Stop | None) -> Step | None:
        """The next attempt in a process of its own, or None if the successor's turn has come."""
        self.test.in_place = False
        # Its attempts are repeats, which are evidence for a release, and clear nothing.
        if self.policy.quarantined:
            return None
        if self.blames_gap:
            self._step = self._test_the_gap(stop)
        else:
            self._step = self._next_retry(replays, run_is_red, stop)
        # The retries are over. The checks and the search both depend on what they showed.
        if self._step is None and not self.test.in_place:
            self.test.judgement = self._judge()
            if stop is None and not self.blames_gap:
                self._step = self._check() or self._search(replays)
                # A whole replay is dear, and of no use to a run that is red anyway.
                self.test.in_place = not run_is_red and self._may_only_lack_state()
        return self._step

    def add(self, result: AttemptResult, seconds: float, replays: Replays) -> None:
        """The result of the step that was asked for last."""
        step = self._step
        assert step is not None
        # A trial says something about the earlier tests, so it is not among this test's attempts.
        if step.purpose == "search":
            breaks = result.attempt.ending != "never_ran" and self.policy.covers(result.attempt)
            self._trials.append((step.after, breaks))
            replays.spend(len(step.after), seconds, is_red=True)
            return
        is_check = step.purpose == "check"
        attempt = replace(result.attempt, rung=step.rung, duration_seconds=seconds, confirming=is_check)
        self.test.results.append(result._replace(attempt=attempt))

    def add_in_place(self, result: AttemptResult, seconds: float, replays: Replays) -> None:
        """The result of the successor's attempt, after its replay."""
        replayed, not_replayed = replays.counts()
        attempt = replace(
            result.attempt,
            rung="plain",
            duration_seconds=seconds,
            replayed=replayed,
            not_replayed=not_replayed,
            confirming=bool(self._checks) and not self.blames_gap,
        )
        self.test.results.append(result._replace(attempt=attempt))
        self.test.in_place = False
        self._failed_after = replays.latest.tests if replayed else self._failed_after

    def conclude(self, doubt: str | None) -> None:
        """`doubt` says why the replay behind a pass would not do."""
        if not self.policy.quarantined:
            self.test.judgement = self._judge(doubt)

    @property
    def _retries(self) -> list[Attempt]:
        """With the first attempt."""
        return [attempt for attempt in self.test.attempts if not attempt.confirming]

    @property
    def _checks(self) -> list[Attempt]:
        return [attempt for attempt in self.test.attempts if attempt.confirming]

    def _next_retry(self, replays: Replays, run_is_red: bool, stop: Stop | None) -> Step | None:
        """The ladder's next rung. For an attempt in place, it sets `test.in_place` and returns None."""
        attempts = self._retries
        if self.stopped_by or self.fixed_judgement or not (rung := ladder.next_rung(attempts, self.policy)):
            return None
        if stop is not None:
            self.stopped_by = f"{stop.reason} Nothing more was retried."
        elif not ladder.runs_in_place(attempts, self.policy):
            return Step(rung)
        elif self.has_failed_in_place and seconds_of(self._failed_after) > replays.seconds_left(run_is_red):
            # Only a pass after the very same tests could clear it, and there is no time for those.
            self.stopped_by = (
                "It passes alone, and failed after the earlier tests. "
                "--gpuflaky-replay had no time left to try that again."
            )
        else:
            self.test.in_place = True
        return None

    def _test_the_gap(self, stop: Stop | None) -> Step | None:
        """A real failure gets no second chance: the test must fail alone each time, and pass in its place."""
        alone = self._checks
        has_run_in_place = len(self._retries) > 1
        fails_alone = all(attempt.outcome == "failed" and attempt.ending != "never_ran" for attempt in alone)
        if stop is not None or has_run_in_place or not fails_alone:
            return None
        if len(alone) < ladder.CONFIRMING_ATTEMPTS:
            return Step("plain", "check")
        self.test.in_place = True
        return None

    def _may_only_lack_state(self) -> bool:
        """It has failed every attempt, but none of them had the earlier tests before it."""
        judgement = self.test.judgement
        is_broken = judgement.verdict == "broken" and judgement.confirmed
        return self.is_behind_gap and is_broken and len(self._checks) == ladder.CONFIRMING_ATTEMPTS

    def _judge(self, doubt: str | None = None) -> Judgement:
        """The verdict on the attempts so far. `doubt` says why a pass would not do."""
        results = self.test.results
        if self.fixed_judgement is not None:
            return self.fixed_judgement
        # One attempt on other data, or one crash that may have hidden a failure, spoils any pass.
        for result in results:
            doubt = doubt or result.may_hide
        last = results[-1].attempt
        has_tested_gap = self.blames_gap or len(self._checks) > ladder.CONFIRMING_ATTEMPTS
        # It fails alone every time and passes in its place, so the failure was our doing, and is no flake.
        if has_tested_gap and ladder.has_passed(last) and last.replayed and not doubt:
            return Judgement(None, passed=True, shown=len(results) - 1)
        # The gap was not the cause, so the first failure stands as it would under plain pytest.
        if self.blames_gap:
            return ladder.judge([results[0].attempt], self.policy, self.stopped_by)
        judgement = ladder.judge(self._retries, self.policy, self.stopped_by, doubt)
        judgement = ladder.weigh_checks(judgement, self._retries, self._checks, self.policy)
        return judgement._replace(culprits=self._culprits)

    def _check(self) -> Step | None:
        """An attempt that could refute the verdict, if `--gpuflaky-confirm` has time left for one."""
        attempts = self._retries
        checks = self._checks
        judgement = ladder.judge(attempts, self.policy, self.stopped_by)
        rung = ladder.next_check(judgement, attempts, checks, self.policy)
        if self.fixed_judgement or rung is None:
            return None
        spent = sum(check.duration_seconds for check in checks)
        # A check runs alone, so the last such attempt says best how long it will take.
        alone = [attempt for attempt in (*attempts[1:], *checks) if not attempt.replayed]
        expected = (alone or attempts)[-1].duration_seconds
        if not self._check_seconds or spent + expected > self._check_seconds:
            return None
        return Step(rung, "check")

    def _search(self, replays: Replays) -> Step | None:
        """The next trial in the search for a victim's culprits. With none left, it names them."""
        judgement = self.test.judgement
        # The memory readings have already named the culprits of a leak.
        if judgement.verdict != "victim" or not judgement.confirmed or self.test.attempts[0].leaked_bytes:
            return None
        outcome = self._find_culprits()
        if isinstance(outcome, _TrialNeeded):
            has_time = seconds_of(outcome.tests) <= replays.seconds_left(is_red=True)
            if not has_time:
                return None
            return Step("plain", "search", outcome.tests)
        self._culprits = tuple(test.position for test in outcome)
        self.test.judgement = self._judge()
        return None

    def _find_culprits(self) -> _Tests | _TrialNeeded:
        """The culprits, or the trial that is needed first.

        `Shrinker` wants each answer at once, but a trial takes a process. So the search starts over each
        time, is fed the answers so far, and is broken off at its first new question.
        """
        from pytest_gpuflaky.core.shrinking import Shrinker

        answers = iter(self._trials)
        in_place = [True for attempt in self.test.attempts if attempt.replayed]
        results: dict[_Tests, list[bool]] = {self._failed_after: list(in_place)}

        def breaks(tests: _Tests) -> bool:
            if (answer := next(answers, None)) is None:
                raise _TrialNeeded(tests)
            results.setdefault(tests, []).append(answer[1])
            return answer[1]

        try:
            culprits = Shrinker(self._failed_after, breaks, in_place).shrink()
            while all(results[culprits]) and len(results[culprits]) < CULPRIT_TRIES:
                breaks(culprits)
        except _TrialNeeded as needed:
            return needed
        # The victim has also passed after them, so naming them could blame healthy tests.
        if not all(results[culprits]):
            return ()
        return culprits


def describe_leaks(leaks: Sequence[tuple[int, int]], name_of: Callable[[int], str]) -> str:
    """`leaks` as in `PendingTest`."""
    largest = sorted(leaks, key=lambda leak: -leak[1])
    amounts = [f"{name_of(position)} kept {size / _GIBIBYTE:.1f} GiB" for position, size in largest[:3]]
    if rest := largest[3:]:
        amounts.append(f"{len(rest)} more kept {sum(size for _, size in rest) / _GIBIBYTE:.1f} GiB")
    return f"It ran out of GPU memory that earlier tests had left behind: {', '.join(amounts)}."
