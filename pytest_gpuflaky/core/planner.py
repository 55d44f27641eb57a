"""Decide what a run does next, from what has happened so far."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_gpuflaky.core import ladder, proof
from pytest_gpuflaky.core.incident import Incident, Step, describe_leaks
from pytest_gpuflaky.core.ladder import Judgement, KnownFailures, Policy, Stop
from pytest_gpuflaky.core.model import (
    Afterword,
    AttemptEnded,
    AttemptResult,
    Deadlines,
    EarlierTest,
    Event,
    FirstRun,
    LaunchEnded,
    PendingTest,
    RepeatsWanted,
    Replay,
    ReplayEnded,
    ReplayFailed,
    Resume,
    Retry,
    RunFinished,
    SelectedTest,
    Stopped,
    Task,
    TestsEnded,
    never_ran,
)
from pytest_gpuflaky.core.proof import RunFacts
from pytest_gpuflaky.core.replay import Replays, Revisions
from pytest_gpuflaky.records.model import Attempt, Notice, card_is_at_fault
from pytest_gpuflaky.settings import Settings

# After this many launches in a row that got nothing done, the next does not collect. It only reports.
_LAUNCHES_WITHOUT_PROGRESS = 3
# A kill from outside says little about the next launch, so this many in a row do not count.
_FORGIVEN_KILLS = 12
_CASES_THAT_CONFIRM_A_FAMILY = 2
_FAILS_FIRST = (
    "Its first attempt has failed in each of its last 5 runs too, so it is no flake: that attempt changes "
    "something outside the process, such as a kernel cache. To accept it, mark it gpu_flaky or quarantine it."
)


class RunPlanner:
    """Decides for one run, or for one xdist worker. It lives in the supervisor.

    The loop calls `next_task`, runs that task, and passes each event to `add`, until there is no task. A
    successor that has replayed asks for the `verdict` on the pending test, and the last for the `afterword`.

    Two questions need the world outside. `may_retry` spends one test of a budget that xdist's workers share,
    and `always_fails_first` looks a node id up in the history.
    """

    def __init__(
        self,
        settings: Settings,
        selection: Callable[[], Sequence[SelectedTest]],
        notices: list[Notice],
        may_retry: Callable[[], bool] | None = None,
        always_fails_first: Callable[[str], bool] = lambda nodeid: False,
    ) -> None:
        self._settings = settings
        self._selection = selection
        self._notices = notices
        self._may_retry = may_retry or self._spend_own_budget
        self._always_fails_first = always_fails_first
        self.known_failures = KnownFailures()
        self.tests_status: int | None = None
        """Set when a process has finished the run."""
        self._task: Task | None = None
        self._incident: Incident | None = None
        self._replays = Replays(settings.replay)
        self._repeats = Repeats(settings.repeat)
        self._stop: Stop | None = None
        self._lost_because = ""
        self._any_failed = False
        self._wants_proof = False
        self._retried = 0
        self._launches_without_progress = 0
        self._forgiven_kills = 0
        self._last_position = -1
        self._revisions = Revisions(
            self._replays, Policy.of(settings), self._name_of, notices, self._spend_retry
        )
        self._families: dict[tuple[object, ...], list[int]] = {}

    @property
    def pending(self) -> PendingTest | None:
        """The test that cost the last process, until a successor has reported it."""
        return self._incident.test if self._incident else None

    @property
    def facts(self) -> RunFacts:
        # A test that was never cleared has failed, even if no process lived to report it.
        is_uncleared = bool(self._revisions.faulted or (self.pending and self.pending.in_place))
        any_failed = self._has_failure or is_uncleared
        return RunFacts(any_failed, self._notices, self._revisions.gap, self._replays.owes_proof)

    @property
    def _has_failure(self) -> bool:
        pending_failed = self._incident is not None and self._incident.is_red
        return self._any_failed or self._revisions.any_failed or pending_failed

    @property
    def _is_red(self) -> bool:
        """Whether nothing that is still to come could make the run green."""
        # A proof that is still owed does not count: the last replay may yet give it.
        facts = RunFacts(self._has_failure, self._notices, self._revisions.gap)
        return bool(proof.why_not_green(facts) or self._replays.in_the_way())

    def _name_of(self, position: int) -> str:
        return self._selection()[position].nodeid

    def _policy_of(self, test: PendingTest) -> Policy:
        return test.policy or Policy.of(self._settings)

    def _spend_own_budget(self) -> bool:
        self._retried += 1
        return self._retried <= self._settings.max_retried

    # What comes next

    def next_task(self) -> Task | None:
        """None when the run is finished, or when no process can be started to finish it."""
        if self.tests_status is not None or self._launches_without_progress > _LAUNCHES_WITHOUT_PROGRESS:
            return None
        if self._task is None:
            self._task = FirstRun(Deadlines(self._settings.timeout))
        else:
            # An open incident comes first, since the successor must report its verdict.
            self._task = self._next_retry() or self._next_repeats() or self._resume()
        return self._task

    def _next_retry(self) -> Retry | None:
        """The open incident's next attempt in a process of its own, if it has one."""
        incident = self._incident
        if incident is None:
            return None
        stop = self._stop
        if not stop and self._lost_because:
            stop = Stop(self._lost_because)
        run_is_red = self._any_failed or self._revisions.any_failed or bool(self._revisions.gap)
        step = incident.next_step(self._replays, run_is_red, stop)
        if step is None:
            if not incident.test.in_place:
                self._learn_from(incident)
            return None
        return self._retry_for(incident.test, step)

    def _retry_for(self, test: PendingTest, step: Step) -> Retry:
        replay = Replay(step.after)
        # A replay sets the wide fixtures up by itself.
        fixture_owners = [] if step.after else test.suspects
        return Retry(
            test.index, step.rung, self._deadlines(replay), fixture_owners, test.printed_error, replay
        )

    def _next_repeats(self) -> Retry | None:
        """One more process for the repeats of quarantined tests. It runs all but the last as a replay."""
        if self._stop or not (positions := self._repeats.next_round()):
            return None
        *others, last = positions
        replay = Replay(tuple(EarlierTest(position, 0.0, "") for position in others), as_repeats=True)
        # These are first attempts, which have no deadline but the user's.
        timeout = self._settings.timeout
        return Retry(last, "plain", Deadlines(timeout, None, timeout, timeout), replay=replay)

    def _resume(self) -> Resume:
        """A successor, which takes the run over."""
        # It runs no test. It is started only so that the summary, JUnit and the record get written.
        if self._stop or self._lost_because:
            deadlines = self._deadlines(Replay())
            return Resume(deadlines, self.pending, stop=self._stop, lost_because=self._lost_because)
        replay = self._plan_replay()
        return Resume(
            self._deadlines(replay),
            self.pending,
            replay,
            owes_proof=self._replays.is_left_out,
            repeats=self._repeats.results,
        )

    def _plan_replay(self) -> Replay:
        """Which earlier tests the next successor runs again, unreported."""
        replays = self._replays
        incident = self._incident
        is_red = self._is_red
        in_place = incident is not None and incident.test.in_place
        # A failure after these tests is in question, and a pass after any others would not clear it.
        if self._revisions.faulted or (incident and in_place and incident.has_failed_in_place):
            return replays.plan_again(is_red)

        # Where the replay cannot be whole, the tests of the same file are the likeliest to matter.
        selection = self._selection()
        position = incident.test.index if incident else self._last_position
        path = None
        if 0 <= position < len(selection):
            path = selection[position].path
        same_module = {earlier for earlier in replays.earlier if selection[earlier].path == path}
        must_be_whole = self._wants_proof or bool(incident and incident.needs_whole_replay)
        replay = replays.plan(is_red, same_module, must_be_whole)

        # Where the last process finalised its fixtures in good order, as for an isolated test, their
        # checks have all run.
        has_failure = incident is not None and incident.test.attempts[0].outcome == "failed"
        optional = is_red or not (has_failure or replays.owes_proof or replays.unchecked)
        return replay._replace(optional=optional and self._settings.replay != "all")

    def _deadlines(self, replay: Replay) -> Deadlines:
        """For a process that makes this replay. A first attempt has no deadline but the user's."""
        timeout = self._settings.timeout
        retry_timeout = self._settings.retry_timeout
        retry = None
        if self._incident is not None:
            first_seconds = self._incident.test.attempts[0].duration_seconds
            retry = ladder.retry_seconds(first_seconds, timeout, retry_timeout)
        longest = max((test.seconds for test in replay.tests), default=0.0)
        limit = ladder.retry_seconds(longest, timeout, retry_timeout)
        # The user has given the replays a budget, which one hung test must not break.
        if self._replays.user_accepts_gaps:
            limit = min(limit, replay.seconds + 1)
        # A limit that was meant for quick retries must not cut off a slow, healthy test.
        limit = min(max(limit, 2 * longest), timeout or float("inf"))
        return Deadlines(timeout, retry_seconds=retry, replay_seconds=limit)

    # What has happened

    def add(self, event: Event) -> None:
        """Take in what has happened. The same event means something else in a retry than in a successor."""
        match event:
            case TestsEnded():
                self._tests_ended(event)
            case AttemptEnded() if isinstance(self._task, Retry):
                self._retry_ended(self._task, event.result, event.seconds)
            case AttemptEnded():
                self._attempt_ended(event)
            case ReplayEnded() if isinstance(self._task, Resume):
                self._replay_ended(event)
            case ReplayFailed() if isinstance(self._task, Retry):
                self._replay_failed_in_retry(self._task, event)
            case ReplayFailed():
                self._replay_failed(event)
            case RepeatsWanted():
                self._repeats.want(event.positions)
                self._made_progress()
            case LaunchEnded():
                self._launch_ended(event)
            case Stopped():
                self._stop = self._stop or event.stop
            case RunFinished():
                self.tests_status = event.status

    def _made_progress(self) -> None:
        self._launches_without_progress = 0
        self._forgiven_kills = 0

    def _tests_ended(self, event: TestsEnded) -> None:
        """A process has ended. These are the tests that it finished."""
        self._any_failed |= event.any_failed
        self._replays.add(event.earlier)
        if event.earlier:
            self._last_position = event.earlier[-1].position
        if event.reported:
            # A successor reports the pending test before any other.
            self._any_failed |= self._incident is not None and self._incident.is_red
            self._incident = None
            self._made_progress()

    def _launch_ended(self, event: LaunchEnded) -> None:
        """A process has ended with no test to blame. Counting these is what keeps a run from going on for
        ever.
        """
        # Asking for the whole replay is no failure, but only once: asking again gets nowhere.
        if event.wants_proof and not self._wants_proof:
            self._wants_proof = True
            return
        if event.killed_from_outside and self._forgiven_kills < _FORGIVEN_KILLS:
            self._forgiven_kills += 1
        else:
            self._launches_without_progress += 1
        if self._stop is not None:
            return
        if event.problem:
            self._fail_run(event.problem, event.details)
        if self._launches_without_progress >= _LAUNCHES_WITHOUT_PROGRESS and not self._lost_because:
            self._lost_because = event.why_lost or "No new process got as far as a test."
            self._fail_run(self._lost_because, event.details)

    def _fail_run(self, text: str, details: str = "") -> None:
        self._notices.append(Notice(f"{text}\n{details}".strip(), "error"))

    def _attempt_ended(self, event: AttemptEnded) -> None:
        """A test has cost the first process, or a successor. It opens an incident, or adds to one."""
        test = event.test
        replays = self._replays
        self._made_progress()
        self._last_position = test.index
        replays.drop(test.index)
        # A wide fixture's teardown may check what all its tests did. This one never got that far, so those
        # tests must meet it again in a replay.
        if (scope := event.result.cut_short) is not None:
            selection = self._selection()
            replays.unchecked |= {
                position
                for position in replays.restored
                if ladder.is_within(selection[position].nodeid, scope)
            }
        incident = self._incident
        if incident is None or incident.test.index != test.index:
            earlier_results = self._repeats.results.get(test.index, [])
        elif incident.test.in_place:
            incident.add_in_place(event.result, event.seconds, replays)
            return
        else:  # A quarantined test has gone on with its repeats.
            earlier_results = incident.test.results
        test.results = [*earlier_results, *test.results, event.result]
        self._incident = self._open_incident(test)

    def _open_incident(self, test: PendingTest) -> Incident:
        first = test.attempts[0]
        policy = self._policy_of(test)
        refusal = ladder.refusal(first, policy, self.known_failures)
        incident = Incident(test, policy, refusal, self._settings.confirm)
        family = self._families.get(self._family_of(test), [])
        # Once the run is red, it is not worth a whole replay to learn whether the gap was the cause.
        incident.is_behind_gap = self._replays.is_left_out and not self._any_failed
        if refusal is not None:
            return incident
        # One broken kernel can fail hundreds of cases, each of which would cost several processes.
        if len(family) >= _CASES_THAT_CONFIRM_A_FAMILY and not card_is_at_fault(first):
            cause = "Other cases of this function are broken at the same line, so it was not retried."
            incident.fixed_judgement = Judgement("broken", cause=cause, family=family[0])
        else:
            incident.stopped_by = self._spend_retry(first, policy)
        return incident

    def _spend_retry(self, first: Attempt, policy: Policy) -> str | None:
        """Returns why not, if the run has retried enough tests."""
        if self._stop is None and not self._may_retry():
            self.known_failures.budget_spent = True
        return ladder.refusal(first, policy, self.known_failures)

    def _family_of(self, test: PendingTest) -> tuple[object, ...]:
        """Equal for cases of one function that fault at one line, with one signature."""
        first = test.attempts[0]
        function, is_case, _ = self._name_of(test.index).partition("[")
        if not is_case or first.error is None or first.obstacle:
            return (test.index,)
        return function, first.blamed, first.error.signature or first.error.name

    def _learn_from(self, incident: Incident) -> None:
        """The test has had all its attempts. What they settle need not be tried for later tests."""
        test = incident.test
        judgement = test.judgement
        first = test.attempts[0]
        last = test.results[-1]
        name = self._name_of(test.index)
        self._replays.leakers |= {position for position, _ in test.leaks}
        if judgement.verdict not in ("broken", "environment") or judgement.passed:
            return
        # With no usable GPU, every later test would fail its retries in the same way.
        if first.error is not None and first.error.category == "setup":
            self.known_failures.setup_failures[first.error.signature] = name
        if judgement.verdict != "broken" or incident.fixed_judgement:
            return
        # pytest tries a failed wide fixture once for all its tests. Each successor would try it again.
        if last.fixture is not None and all(retry.fixture == last.fixture for retry in test.results[1:]):
            self.known_failures.broken_fixtures[last.fixture] = (name, test.attempts[judgement.shown])
            if not judgement.confirmed:
                self.known_failures.unconfirmed.add(name)
        if judgement.confirmed:
            family = self._families.setdefault(self._family_of(test), [])
            if test.index not in family:
                family.append(test.index)

    def _retry_ended(self, task: Retry, result: AttemptResult, seconds: float) -> None:
        # A repeat that does not pass ends its process, so all those before the last have passed.
        if task.replay.as_repeats:
            if result.attempt.ending != "never_ran":
                self._repeats.add_passes([test.position for test in task.replay.tests])
            self._repeats.add(task.position, result)
        elif self._incident is not None:
            self._incident.add(result, seconds, self._replays)

    def _replay_failed_in_retry(self, task: Retry, event: ReplayFailed) -> None:
        """A repeat has failed, or an earlier test has in a trial for culprits, which then shows nothing."""
        position = event.test.index
        if task.replay.as_repeats:
            positions = [test.position for test in task.replay.tests]
            self._repeats.add_passes(positions[: positions.index(position)])
            self._repeats.add(position, event.result)
            return
        if error := event.result.attempt.error:
            name = self._name_of(position)
            self._notices.append(Notice(f"In the search for a culprit, {name} met {error.label}."))
        self._retry_ended(task, never_ran("an earlier test failed first"), event.seconds)

    # Replays

    def _replay_ended(self, event: ReplayEnded) -> None:
        replays = self._replays
        # The next test is an isolated one, or there is none, so the successor needed no state.
        if event.put_off:
            replays.is_put_off = True
            return
        replays.spend(event.replayed, event.seconds)
        self._revisions.replay_ended(event)
        if not replays.owes_proof:
            self._wants_proof = False

    def _replay_failed(self, event: ReplayFailed) -> None:
        """A replayed test has ended its successor."""
        replays = self._replays
        order = [test.position for test in replays.latest.tests]
        if event.test.index not in order:  # Only its wide fixtures were being set up, for a retry in place.
            assert self._incident is not None
            self._incident.add_in_place(never_ran("a wider fixture failed first"), event.seconds, replays)
            return
        before = order[: order.index(event.test.index)]
        replays.spend(len(before) + 1, event.seconds)
        self._revisions.passed(set(before))
        # The kernel's OOM killer, say. That is no evidence against the test, so the same replay is tried
        # again.
        if event.killed_from_outside and self._forgiven_kills < _FORGIVEN_KILLS:
            self._forgiven_kills += 1
            return
        # This cannot go on for ever: the test is dropped from the replays, or uses up one of its retries.
        self._launches_without_progress = 0
        self._revisions.replay_failed(event.test, event.result)

    # What a waiting process asks

    def verdict(self, is_last: bool = False) -> PendingTest | None:
        """A successor has replayed, and has made the attempt in place if there was to be one.

        `is_last`: the run has ended with no such successor.
        """
        incident = self._incident
        if incident is None:
            return None
        if is_last and incident.test.in_place:
            incident.next_step(self._replays, True, Stop("The tests' processes ended early."))
        test = incident.test
        replays = self._replays
        incident.conclude(None)
        judgement = test.judgement
        if judgement.passed:
            replayed, not_replayed = replays.counts()
            # The test that is missing from the replay may be this one's culprit.
            if (gap := self._revisions.gap) and not replays.is_put_off:
                incident.conclude(gap)
                judgement = test.judgement._replace(gaps=self._revisions.gaps)
            judgement = judgement._replace(confirmed=not not_replayed)
        else:
            in_place = [attempt for attempt in test.attempts if attempt.replayed or attempt.not_replayed]
            replayed = in_place[-1].replayed if in_place else 0
            not_replayed = in_place[-1].not_replayed if in_place else 0
        test.judgement = self._complete(incident, judgement)._replace(
            replayed=replayed, not_replayed=not_replayed
        )
        if incident.is_red:
            self._any_failed = True
        else:
            # A later replay can still show something new about it.
            self._revisions.cleared[test.index] = test
        return test

    def _complete(self, incident: Incident, judgement: Judgement) -> Judgement:
        """Add what the history, the memory readings and other tests know."""
        test = incident.test
        name = self._name_of(test.index)
        # This suite's tests depend on each other, so each replay that is left out would cost more than it
        # saves.
        if incident.is_behind_gap and judgement.passed and judgement.verdict is None:
            self._replays.never_leave_out = True
            text = f"{name} needs the tests before it. It failed without them, and passed after a replay."
            self._notices.append(Notice(text, "info"))
        # A test that always fails first and then passes has left something on disk, such as a compiled
        # kernel.
        if judgement.verdict == "flaky" and judgement.passed and not incident.policy.marked_flaky:
            has_gpu_error = test.attempts[0].error is not None
            if has_gpu_error and self._always_fails_first(name):
                return Judgement("inconclusive", cause=_FAILS_FIRST)
        if judgement.verdict == "victim" and test.leaks:
            culprits = tuple(position for position, _ in test.leaks)
            return judgement._replace(cause=describe_leaks(test.leaks, self._name_of), culprits=culprits)
        family = self._families.get(self._family_of(test), [])
        if judgement.verdict == "broken" and test.index in family[1:]:
            return judgement._replace(family=family[0])
        return judgement

    def afterword(self, any_failed: bool) -> Afterword:
        """The run is about to be reported. `any_failed` is what the reporting process knows."""
        self._revisions.close_faults("It met this error in a replay, and the run ended there.")
        self._any_failed |= any_failed
        facts = self.facts
        is_explained = proof.why_not_green(facts._replace(gap=None, owes_proof=False)) or self._stop
        # Where no failure would say why the run is red, a notice must.
        if not is_explained:
            for reason in proof.why_not_green(facts):
                self._fail_run(reason)
        return Afterword(list(self._revisions.made.values()), self._replays.cost)


PROCESSES = 20
"""The most processes over which a quarantined test's repeats are spread."""


class Repeats:
    """Spreads the repeats of quarantined tests over new processes, which all of those tests share.

    Many flakes are in work that a process does once, such as compiling a kernel. A hundred repeats in one
    process are then a single trial. So each process runs each test once. The successor then makes the repeats
    that are left, and reports.
    """

    def __init__(self, repeat: int) -> None:
        self._rounds = min(repeat, PROCESSES) - 1
        self.results: dict[int, list[AttemptResult]] = {}
        self._passing: list[int] = []

    def want(self, positions: Sequence[int]) -> None:
        self._passing = list(positions)
        for position in positions:
            self.results[position] = []

    def next_round(self) -> list[int]:
        """The tests for the next process. Those that an earlier one did not reach come first."""
        fewest = min((len(self.results[position]) for position in self._passing), default=self._rounds)
        if fewest >= self._rounds:
            return []
        return [position for position in self._passing if len(self.results[position]) == fewest]

    def add_passes(self, positions: Sequence[int]) -> None:
        for position in positions:
            self.add(position, AttemptResult(Attempt("passed", False)))

    def add(self, position: int, result: AttemptResult) -> None:
        attempt = result.attempt
        if attempt.ending != "never_ran" and attempt.outcome != "skipped":
            self.results[position].append(result._replace(attempt=replace(attempt, new_process=True)))
        # Once it has failed, further processes could not release it.
        if attempt.outcome != "passed" or attempt.error:
            self._passing.remove(position)
