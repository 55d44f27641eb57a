"""Run each task as a new start of the user's launcher, and make one result of what its ranks showed."""

import contextlib
import math
import os
import platform
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from pytest_gpuflaky.core import proof
from pytest_gpuflaky.core.ladder import MINIMUM_RETRY_SECONDS, Stop
from pytest_gpuflaky.core.model import (
    AttemptEnded,
    AttemptResult,
    Deadlines,
    EarlierTest,
    Event,
    FirstRun,
    LaunchEnded,
    PendingTest,
    RepeatsWanted,
    ReplayEnded,
    ReplayFailed,
    Resume,
    Retry,
    RunFinished,
    SelectedTest,
    Task,
    TestsEnded,
    never_ran,
)
from pytest_gpuflaky.core.ranks import RankResult, failed_alike, failed_by_itself, merge, name_ranks
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc import rank_channel as channel
from pytest_gpuflaky.ipc.journal import JournalReader
from pytest_gpuflaky.ipc.messages import Examine, GetStop, GetVerdict, Progress, RunState
from pytest_gpuflaky.ipc.workspace import Phase, Workspace
from pytest_gpuflaky.options import OPTIONS
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.runners.base import Runner
from pytest_gpuflaky.runners.crashes import Death
from pytest_gpuflaky.runners.rank_command import Command
from pytest_gpuflaky.runners.rank_launch import GRACE_SECONDS, PATIENCE_SECONDS, Launch, RankState
from pytest_gpuflaky.settings import Settings

if TYPE_CHECKING:
    from pytest_gpuflaky.quarantine.decision import AppliedQuarantine

_HEALTH_SECONDS = 0.5
_IMPATIENT = (
    "A rank that had left its session waited {:g} s for the others. --gpuflaky-timeout sets how long."
)
_OBSERVING = (
    "`gpuflaky run` cannot see every rank, so they only observe: no deadline holds, nothing is retried, and "
    "each reports for itself. Start it once, outside the launcher, in a folder that every machine shares."
)
_Requests = dict[int, Any]
"""By rank, and all of one type."""


class RankRunner(Runner):
    """For `gpuflaky run`. The settings are the ranks', so the first launch begins before there is a loop.

    Call `collect`, then `start_tests`; `run` then follows that launch as its first task. The ranks report
    nothing themselves: each test's reports go to `report`, in the supervisor's own pytest session.
    """

    settings: Settings

    def __init__(self, command: Command, stopped_by: Callable[[], str | None]) -> None:
        """`command` has had its first start. `stopped_by` names the signal that has come, if one has."""
        super().__init__(command.environ, [])
        self.command = command
        self.journals: list[JournalReader] = []
        self.collections: list[channel.Collection] = []
        self.agreed = channel.Selection([], {})
        self.exits: list[channel.RankExit] = []
        """By rank, once all have reached the end of their sessions."""
        self.done = bytearray()
        self.last_task: Resume | None = None
        """Set if the run ended with tests that no launch was left to report."""
        self.report: Callable[[int, list[bytes]], bool] = lambda position, reports: False
        """Takes each rank's reports of one test, and returns whether it is red."""
        self._stopped_by = stopped_by
        self._stop: Stop | None = None
        self._stopped_at = 0.0
        self._checked_at = 0.0
        self._first_start_seconds = 0.0
        self._pids: list[int] = []
        self._red: set[int] = set()
        self._commits = 0
        self._is_running = False
        self._cause = 0
        """The rank whose result stood for all in the latest attempt."""
        self._suspect: int | None = None
        """The rank that failed the first attempt of the test on the ladder."""
        self._outcomes: dict[tuple[int, int], str] = {}
        """By rank and position, where the ranks did not all end a test alike."""

    # The first launch

    def collect(self, on_settings: Callable[[Settings], object]) -> int | None:
        """Wait until the ranks have collected. Returns the exit status if no test will run."""
        self.collections = self._start(None, Deadlines(None), on_settings) or []
        if not self.collections:
            return self._end_without_tests()
        self.settings = self.collections[0].settings
        self.agreed = self._agree(self.collections)
        return None

    def start_tests(self) -> None:
        """Tell the ranks which tests to run, once the supervisor is ready for their reports."""
        self._set_deadlines(Deadlines(self.settings.timeout))
        if not self.ask(GetStop()):
            self.launch.answer(self.agreed)
            self._is_running = True

    def _end_without_tests(self) -> int:
        """Say why the first launch never got as far as a test, and return the exit status."""
        launch = self.launch
        if launch.cannot_see_all:
            self.say(_OBSERVING)
            launch.answer(channel.OBSERVE)
            status = launch.wait_for_exit(math.inf, self._is_interrupted)
            if status is None:
                return proof.INTERRUPTED
            return process_tree.shell_status(status)
        exits = [rank.exit for rank in launch.ranks if rank.exit]
        if exits and len(exits) == len(launch.ranks) and not self._is_interrupted():
            launch.answer(None)  # Such as for a wrong argument, which they are about to name.
            launch.wait_for_exit(GRACE_SECONDS, self._is_interrupted)
            return int(max(rank_exit.status for rank_exit in exits)) or proof.TESTS_FAILED
        self._clean_up()
        if stop := self.stop():
            self.say(stop.reason)
            if stop.interrupted:
                return proof.INTERRUPTED
            return proof.TESTS_FAILED
        how, details = self._why_it_ended()
        self.say(f"No test was run: {how}.", details if launch.is_whole else "")
        return proof.USAGE_ERROR if launch.problem else proof.TESTS_FAILED

    def _agree(self, collections: Sequence[channel.Collection]) -> channel.Selection:
        """Rank 0 decides the order. A test that is in quarantine on any rank's machine is so on all."""
        mode = self.settings.quarantined
        holds: dict[str, AppliedQuarantine] = {}
        nodeids = collections[0].nodeids
        pairings = [channel.counterparts(nodeids, collection.nodeids) for collection in collections]
        for collection, own_ids in zip(collections, pairings, strict=True):
            on_rank_0 = {}
            if own_ids and mode != "only":
                on_rank_0 = dict(zip(own_ids, nodeids, strict=True))
            for own_id, hold in collection.holds.items():
                nodeid = on_rank_0.get(own_id, own_id)
                # A test that one rank skips would leave the others waiting in a collective, so a skip wins.
                if nodeid not in holds or (holds[nodeid].lets_run(mode) and not hold.lets_run(mode)):
                    holds[nodeid] = hold
        if mode == "only":  # Each has kept what is in quarantine on its own machine.
            everyones = (nodeid for collection in collections for nodeid in collection.nodeids)
            return channel.Selection(list(dict.fromkeys(everyones)), holds)

        if odd := [number for number, own_ids in enumerate(pairings) if own_ids is None]:
            first = Counter(nodeids)
            theirs = Counter(collections[odd[0]].nodeids)
            if lacking := first - theirs:
                example = f"lacks {next(iter(lacking))}"
            else:
                example = f"has {next(iter(theirs - first))}"
            self.fail_and_stop(
                f"No test was run: {name_ranks(odd)} collected other tests than rank 0: "
                f"rank {odd[0]} {example}. Every rank must select the same tests."
            )
        return channel.Selection(nodeids, holds)

    # Tasks

    def run(self, task: Task) -> list[Event]:
        """Follow one launch of all the ranks to its end, and return what became of it."""
        self.ran = ()
        if isinstance(task, Retry):
            return self._retry(task)
        if isinstance(task, Resume):
            if task.stop or task.lost_because:  # The supervisor's own session reports what is left.
                self.last_task = task
                return [RunFinished(proof.TESTS_FAILED)]
            self._commits = 0
            self._is_running = self._start(task, task.deadlines) is not None
            if self._is_running:
                self.launch.answer(self.agreed)
        if self._is_running and (exits := self._watch()) is not None:
            return [self._finish(exits)]

        self._clean_up()
        self._report_commits(at_end=True)
        if self.launch.problem:
            self.fail_and_stop(self.launch.problem)
        if self.settings.mode == "observe":
            self.fail_and_stop("The run needs a new process, and --gpuflaky-mode is observe.")
        return [self._tests_ended(), *self._how_it_ended(task)]

    def _retry(self, task: Retry) -> list[Event]:
        deadlines = task.deadlines._replace(test_seconds=task.deadlines.retry_seconds)
        # Each rank builds all its tests, so that the ranks agree on the selection as they first did.
        has_started = self._start(task._replace(narrow=False), deadlines) is not None
        if has_started:
            self.launch.answer(self.agreed)
            self._watch()
        self._clean_up()
        if self._is_interrupted():
            return []
        ranks = self.launch.ranks
        if has_started and any(rank.status.replaying for rank in ranks):
            return [self._replay_failed()]
        if has_started and any(rank.status.phase >= Phase.SETUP for rank in ranks):
            _, result = self._last_result(is_retry=True)
        else:
            result = never_ran(*self._why_it_ended())
        return [AttemptEnded(PendingTest(task.position), result, time.monotonic() - self.began)]

    def _finish(self, exits: list[channel.RankExit]) -> RunFinished:
        """Every rank has reached the end of its session. What is left is the command's own exit."""
        launch = self.launch
        self.exits = exits
        statuses = {rank_exit.status for rank_exit in exits}
        if statuses & {proof.TESTS_FAILED, proof.INTERRUPTED} and len(exits) > 1:
            launch.shown = (1,)  # The launcher is about to complain of an exit status that we explain.
        launch.is_held_back = True  # What a script prints after pytest belongs after the summary.
        launch.answer(None)
        self._report_commits(at_end=True)
        self._read_journals()
        status = launch.wait_for_exit(
            launch.limits["finish"] or math.inf, self._is_interrupted, is_whole=True
        )
        problem = launch.problem
        if not problem and any(rank.status.journal_failed for rank in launch.ranks):
            problem = "A rank could not write its journal, so some results may be missing."
        # A script around pytest, or the launcher, has failed by itself. That must not pass as green.
        if not problem and statuses == {0} and status != 0 and not self._is_interrupted():
            how = "did not exit in time"
            if status is not None:
                how = f"exited with status {status}"
            problem = f"The command {how} after every rank had passed."
        if problem:
            self.notices.append(Notice(problem, "error"))
        return RunFinished(max(statuses))

    # One launch

    def _start(
        self,
        task: Resume | Retry | None,
        deadlines: Deadlines,
        on_settings: Callable[[Settings], object] | None = None,
    ) -> list[channel.Collection] | None:
        """Returns once every rank has collected its tests, or None if that will not be."""
        if task is not None:
            is_blocking = isinstance(task, Retry) and task.rung == "blocking"
            self.command.start(BLOCKING_VARIABLES if is_blocking else {})
        self.launch = launch = Launch(self.command, self.say)
        self.began = launch.began
        if task is None:
            launch.shown = (1, 2)  # What it prints as it starts is shown once.
        else:
            launch.limits["start"] = max(10 * self._first_start_seconds, MINIMUM_RETRY_SECONDS)
        self._set_deadlines(deadlines)
        if launch.requests(self._can_go_on) is None or not self._send_setup(task):
            return None
        if on_settings is not None and (settings := launch.ranks[0].hello.settings):
            self.settings = settings
            on_settings(settings)
        requests = launch.requests(self._can_go_on)
        self._first_start_seconds = self._first_start_seconds or time.monotonic() - launch.began
        collections = [
            request for request in (requests or {}).values() if isinstance(request, channel.Collection)
        ]
        if requests is None or len(collections) < len(requests):
            return None
        launch.shown = (1, 2)
        return collections

    def _set_deadlines(self, deadlines: Deadlines) -> None:
        test = deadlines.test_seconds
        self.launch.limits |= {
            "test": test,
            "retry": deadlines.retry_seconds,
            "replay": deadlines.replay_seconds,
            "finish": test and max(test, PATIENCE_SECONDS),
        }

    def _send_setup(self, task: Resume | Retry | None) -> bool:
        """Answer the ranks' greeting with their jobs. Returns False if their number has changed."""
        launch = self.launch
        self.journals = self.journals or [JournalReader(rank.workspace.journal) for rank in launch.ranks]
        if len(launch.ranks) != len(self.journals):
            launch.problem = f"The command started {len(launch.ranks)} ranks, not {len(self.journals)}."
            return False
        host = platform.node()
        setup = channel.RankSetup(
            self.command.number,
            host,
            os.getpid(),
            self.command.seed,
            {
                option.variable: self.environ[option.variable]
                for option in OPTIONS
                if option.variable in self.environ
            },
            {name: (ours, self.environ.get(name)) for name, ours in self.command.changes.items()},
            # Digests, since the folder may be shared. A rank sends back only the secrets that we lack.
            frozenset(map(channel.digest, self.environ.values())),
            self.known_failures,
            {number: self._job_for(number, task) for number in range(len(self.journals))},
        )
        launch.answer(setup)
        self._pids += [rank.hello.pid for rank in launch.ranks if rank.hello.host == host]
        return True

    def _job_for(
        self, rank: int, task: Resume | Retry | None
    ) -> tuple[Resume | Retry | None, Progress, RunState]:
        journal = self.journals[rank]
        journal.state.repeats_wanted = ()
        if task is not None:
            tests = tuple(
                test._replace(outcomes=self._outcomes.get((rank, test.position), test.outcomes))
                for test in task.replay.tests
            )
            # With a budget, each rank would run out of time at another test.
            task = task._replace(replay=task.replay._replace(tests=tests, seconds=math.inf))
        return task, Progress(bytes(self.done), journal.failure_offsets, journal.size), journal.state

    def _watch(self) -> list[channel.RankExit] | None:
        """Let the tests run. Returns None if the ranks do not all reach the end of their sessions."""
        while (requests := self.launch.requests(self._can_go_on)) is not None:
            exits = [request for request in requests.values() if isinstance(request, channel.RankExit)]
            if len(exits) == len(self.journals):
                return exits
            if (order := self._order_for(requests)) == channel.LEAVE:
                break
            self.launch.answer(order)
        return None

    def _can_go_on(self) -> bool:
        """Called at each look at the ranks. After a lost GPU, the running test gets a moment to fail."""
        self._report_commits()
        for rank in self.launch.ranks:
            if rank.shortage is not None and rank.hello.host == platform.node():
                self.ask(rank.shortage)
            rank.shortage = None
        now = time.monotonic()
        if now > self._checked_at + _HEALTH_SECONDS:
            self._checked_at = now
            self.ask(GetStop(wait=False))
        if (stop := self.stop()) is None:
            return True
        is_finishing = all(rank.stage == "finish" for rank in self.launch.ranks)
        return not stop.interrupted and (is_finishing or now < self._stopped_at + GRACE_SECONDS)

    def _report_commits(self, at_end: bool = False) -> None:
        """A rank that was killed just after a test may lack its commit. Its draft, if any, stands in."""
        ranks = self.launch.ranks
        # While they run, a test is reported only once every rank has committed it.
        enough = any if at_end else all
        drafts_of = cache(channel.read_drafts)
        while ranks and enough(rank.commits for rank in ranks):
            drafts = [drafts_of(rank.files.messages).get(self._commits) for rank in ranks if not rank.commits]
            positions, reports = zip(*(rank.commits.popleft() for rank in ranks if rank.commits), strict=True)
            if len(set(positions)) > 1:
                self.fail_and_stop(
                    "The ranks ran different tests at once. A hook must have changed their order."
                )
            if (position := positions[0]) >= 0:
                self.done.extend(bytes(max(0, position + 1 - len(self.done))))
                self.done[position] = 1
            self._commits += 1
            if self.report(position, [*reports, *filter(None, drafts)]):
                self._red.add(position)

    def _clean_up(self) -> None:
        """After a launch that did not finish the run."""
        self.launch.shut_down(lambda: bool(self.stop() or self.launch.problem))
        self._read_journals()
        for rank, journal in zip(self.launch.ranks, self.journals, strict=False):
            if coverage := journal.state.coverage_file:
                journal.state.coverage_file = ""
                # The next launch would erase it, taking it for an earlier run's.
                with contextlib.suppress(OSError):
                    shutil.move(coverage, rank.workspace.coverage(self.command.number))

    def _read_journals(self) -> None:
        ranks = self.launch.ranks
        if not (self.launch.is_whole and len(ranks) == len(self.journals)):
            return
        furthest = max((rank.status for rank in ranks), key=lambda status: status.begun)
        for rank, journal in zip(ranks, self.journals, strict=True):
            # What a rank showed in a test that the others have left behind says nothing about theirs.
            is_behind = rank.status.begun < furthest.begun
            if is_behind and rank.status.phase == Phase.TEARDOWN:
                rank.status.phase = Phase.REPORTING
            status = furthest if is_behind else rank.status
            journal.catch_up(status.index)
        self.ran = self.journals[0].ran

    # What the ranks ask

    def _order_for(self, requests: _Requests) -> object:
        """The one answer for all the ranks that have asked something at this step."""
        kinds = set(map(type, requests.values()))
        if kinds == {channel.Ended}:
            return self._after_test(requests)
        if len(requests) == len(self.journals) and kinds == {ReplayEnded}:
            differing = dict(pair for request in requests.values() for pair in request.ended_differently)
            return self.ask(requests[0]._replace(ended_differently=list(differing.items())))
        if len(requests) == len(self.journals) and kinds == {GetVerdict}:
            ranks = self.launch.ranks
            results = [
                RankResult(number, ranks[number].hello.host, request.in_place)
                for number, request in requests.items()
                if request.in_place
            ]
            if not results:
                return self.ask(GetVerdict(None))
            _, in_place = merge(results, len(ranks), self._suspect)
            return self.ask(GetVerdict(in_place))
        return channel.LEAVE  # They are no longer in step.

    def _after_test(self, ended: dict[int, channel.Ended]) -> object:
        """Some rank has failed the test, or wants to stop. Decide whether all can go on as they are."""
        ranks = self.launch.ranks
        stop = next((request.stop for request in ended.values() if request.stop), None) or self.stop()
        attempts = [ended[rank.number].attempt if rank.number in ended else None for rank in ranks]
        go_on = channel.GoOn(None, stop, any(rank.letter == channel.SKIPPED for rank in ranks))
        if not any(attempts):
            return go_on
        # Unless all have made the same calls, a message may be under way, which the next test would get.
        made_every_call = all(request.made_every_call for request in ended.values() if request.attempt)
        if not (made_every_call or failed_alike(attempts)):
            return channel.LEAVE
        results = [_result_in_step(rank, attempt) for rank, attempt in zip(ranks, attempts, strict=True)]
        cause, result = merge(results, len(ranks))
        failure = result.attempt
        if failure.error and cause.host == platform.node():
            failure = self.ask(Examine(failure, (failure.gpu,) if failure.gpu else ()))
        return go_on._replace(failure=failure, cause=cause.rank, stop=stop or self.stop())

    # What became of a launch

    def _tests_ended(self) -> TestsEnded:
        states = [journal.state for journal in self.journals]
        has_problem = any(notice.level == "error" for state in states for notice in state.notices)
        any_failed = bool(self._red) or has_problem or any(state.failures for state in states)
        return TestsEnded(self._commits, self._earlier_tests(), any_failed)

    def _earlier_tests(self) -> list[EarlierTest]:
        """A test is replayed if it ran on any rank and was red on none."""
        found = []
        journals = self.journals if self.ran else []
        for everyones in zip(*(journal.ran for journal in journals), strict=False):
            position = everyones[0].position
            ran = [on_rank.earlier for on_rank in everyones if on_rank.earlier]
            if not ran or not self._is_done(position) or position in self._red:
                continue
            found.append(max(ran, key=lambda test: test.seconds))
            for number, on_rank in enumerate(everyones):
                outcomes = on_rank.earlier.outcomes if on_rank.earlier else ""
                if outcomes != found[-1].outcomes:
                    self._outcomes[number, position] = outcomes
        return found

    def _how_it_ended(self, task: FirstRun | Resume) -> list[Event]:
        """Why a launch ended before the run did. The first case that matches wins."""
        ranks = self.launch.ranks
        in_test = [rank for rank in ranks if self._is_in_a_test(rank)]
        has_quit = any(rank.exit for rank in ranks)
        if self.stop() and not any(map(self._has_result, in_test)):
            if in_test:
                name = self.selection()[in_test[0].status.index].nodeid
                self.notices.append(Notice(f"{name} was killed before it ended."))
            return []
        if any(rank.status.replaying for rank in ranks):
            return [self._replay_failed()]
        # If a rank left its session before anything failed, the others' failures are only the result of that.
        if in_test and (self.stop() or not has_quit or _failed_before_any_left(in_test)):
            return [self._attempt_ended(in_test, task)]
        if ranks and all(rank.status.between_tests and rank.has_left for rank in ranks):
            if wanted := self.journals[0].state.repeats_wanted:
                return [RepeatsWanted(wanted)]
            wants_proof = bool(ranks[0].status.wants_proof)
            if self._commits and not wants_proof:
                return []
            return [LaunchEnded(wants_proof)]
        return [self._ended_outside_tests(has_quit)]

    def _is_done(self, position: int) -> bool:
        return 0 <= position < len(self.done) and bool(self.done[position])

    def _is_in_a_test(self, rank: RankState) -> bool:
        status = rank.status
        if status.index < 0 or status.phase < Phase.SETUP or self._is_done(status.index):
            return False
        return bool(rank.missed and status.begun) or status.begun > self.journals[rank.number].commits

    def _has_result(self, rank: RankState) -> bool:
        """Whether this rank had failed its test by itself before the run was stopped."""
        journal = self.journals[rank.number]
        results = journal.pending.results if journal.pending else []
        if journal.so_far:
            results = [journal.so_far]
        is_lost = bool(rank.missed or rank.died_at) and not self._is_interrupted()
        return is_lost or any(result.attempt.outcome == "failed" for result in results)

    def _attempt_ended(self, in_test: Sequence[RankState], task: FirstRun | Resume) -> AttemptEnded:
        position = in_test[0].status.index
        pending = None
        if isinstance(task, Resume):
            pending = task.pending
        is_retry = pending is not None and pending.index == position and pending.in_place
        rank, result = self._last_result(is_retry)
        if rank.was_cut and rank.missed and not (is_retry or self.settings.timeout):
            self.notices.append(Notice(_IMPATIENT.format(rank.missed)))
        if rank not in in_test:
            rank = in_test[0]
        test = self.journals[rank.number].pending
        return AttemptEnded(test or PendingTest(position), result, time.monotonic() - self.began)

    def _replay_failed(self) -> ReplayFailed:
        ranks = self.launch.ranks
        rank, result = self._last_result(is_retry=True)
        test = self.journals[rank.number].pending or PendingTest(rank.status.index)
        seconds = max(member.status.replay_milliseconds for member in ranks) / 1000 + (rank.missed or 0)
        return ReplayFailed(test, result, seconds, rank.seems_killed and result.attempt.error is None)

    def _ended_outside_tests(self, has_quit: bool) -> LaunchEnded:
        ranks = self.launch.ranks
        how, details = self._why_it_ended()
        has_begun = any(rank.stage != "start" for rank in ranks)
        problem = ""
        if (has_quit and has_begun) or (ranks and not ranks[0].workspace.read_selection()):
            self.fail_and_stop(f"The run ended early: {how}.", details)
        elif has_begun:
            problem = f"Outside any test, {how}, so the run fails."
        return LaunchEnded(
            killed_from_outside=any(rank.seems_killed for rank in ranks),
            problem=problem,
            why_lost=f"The command could not be started again: {how}.",
            details=details,
        )

    def _last_result(self, is_retry: bool) -> tuple[RankState, AttemptResult]:
        """The rank that stands for all, and what they showed about the test that they were running."""
        ranks = self.launch.ranks
        results = [
            rank.result(self.journals[rank.number], partial(self._death, rank), self.settings.root)
            for rank in ranks
        ]
        policies = [journal.pending.policy for journal in self.journals if journal.pending]
        if any(policy and policy.quarantined for policy in policies):
            # A failure that quarantine excuses must not stand for one that it does not.
            results = [
                on_rank._replace(failed_at=0) if on_rank.result.unexcused and not on_rank.is_echo else on_rank
                for on_rank in results
            ]
        cause, result = merge(results, len(ranks), self._suspect if is_retry else None)
        if other := next(
            (on_rank for on_rank in results if on_rank is not cause and failed_by_itself(on_rank, cause)),
            None,
        ):
            result = result._replace(sections=((f"Rank {other.rank} failed too", other.attempt.traceback),))

        self.ran = self.journals[cause.rank].ran
        cards = next((ran.memory.cards for ran in self.ran[::-1] if ran.memory and ran.memory.cards), ())
        if result.attempt.rank is not None and not result.attempt.gpu and len(cards) == 1:
            result = result._replace(attempt=replace(result.attempt, gpu=cards[0].uuid))
        if not is_retry:
            self._suspect = cause.rank
        self.is_local = cause.host == platform.node()
        self._cause = cause.rank
        return ranks[cause.rank], result

    def _death(self, rank: RankState) -> Death:
        if self.journals:
            journal = self.journals[rank.number]
        else:
            journal = JournalReader(rank.workspace.journal)
        return rank.death(journal, getattr(self, "settings", None), self.mask)

    def _why_it_ended(self) -> tuple[str, str]:
        """A clause and its details, for a launch that ended outside any test."""
        launch = self.launch
        if launch.problem or not launch.is_whole:
            text = launch.problem or launch.why_not_whole()
            return text[0].lower() + text[1:].rstrip("."), self.mask(launch.last_output)
        rank = min(launch.ranks, key=_blame)
        name = "the test process"
        if launch.ranks[1:]:
            name = f"rank {rank.number} on {rank.hello.host}"
        death = self._death(rank)
        if rank.exit is None:
            return f"{name} {death.headline}", death.details
        reason, _, details = rank.exit.reason.partition("\n")
        if reason:
            reason = f" ({reason.rstrip('.:')})"
        return f"{name} left pytest with status {rank.exit.status}{reason}", details or death.details

    # What the loop asks

    @cached_property
    def _selected(self) -> list[SelectedTest]:
        return Workspace(self.launch.folder.workspace(0)).read_selection()

    def selection(self) -> list[SelectedTest]:
        added = self.journals[0].state.added
        if added:
            return [*self._selected, *added]
        return self._selected

    def _is_interrupted(self) -> bool:
        return self._stopped_by() is not None

    def stop(self) -> Stop | None:
        if name := self._stopped_by():
            return Stop(f"The run was stopped by {name}.", interrupted=True)
        return self._stop

    def request_stop(self, stop: Stop) -> None:
        if self._stop is None:
            self._stop = stop
            self._stopped_at = time.monotonic()

    def pause(self, seconds: float) -> bool:
        time.sleep(seconds)
        return self.stop() is None

    def own_pids(self) -> list[int]:
        return [*self._pids, *process_tree.descendants(os.getpid())]

    def test_began_at(self) -> float:
        return self.launch.step_began_at

    def note_gpu_was_there(self) -> None:
        state = self.journals[self._cause].state
        state.cards = state.cards or 1


def _blame(rank: RankState) -> tuple[bool, ...]:
    """A death says most, unless it was the launcher's doing. A rank that ended in good order says least."""
    rank_exit = rank.exit
    has_quit = rank_exit is not None and bool(rank.failed_at or rank_exit.reason)
    has_died = rank.died_at is not None and not (rank_exit or rank.was_terminated)
    return not has_died, not has_quit, not rank.was_cut, rank.died_at is None, rank_exit is None


def _failed_before_any_left(ranks: Sequence[RankState]) -> bool:
    first = min(ranks, key=lambda rank: rank.failed_at or rank.died_at or math.inf)
    return not first.exit and bool(first.failed_at or first.died_at)


def _result_in_step(rank: RankState, failure: Attempt | None) -> RankResult:
    """For a rank that has ended the test and lives. Only one that failed has sent its attempt."""
    if rank.letter in (channel.PASSED, channel.ASKING):
        other = Attempt("passed", launch_blocking=True)
    else:
        other = Attempt("skipped", launch_blocking=True)
    return RankResult(
        rank.number, rank.hello.host, AttemptResult(failure or other), rank.failed_at or math.inf
    )
