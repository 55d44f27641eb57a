"""Run each task in one new pytest process, and read from its journal, or its death, what became of it."""

import contextlib
import os
import shutil
import time
from functools import cached_property
from typing import Any

from pytest_gpuflaky.core.ladder import Stop
from pytest_gpuflaky.core.model import (
    AttemptEnded,
    AttemptResult,
    Deadlines,
    Event,
    FirstRun,
    LaunchEnded,
    PendingTest,
    RepeatsWanted,
    ReplayFailed,
    Resume,
    Retry,
    RunFinished,
    SelectedTest,
    Task,
    TestsEnded,
    never_ran,
)
from pytest_gpuflaky.core.proof import INTERNAL_ERROR
from pytest_gpuflaky.ipc.journal import JournalReader
from pytest_gpuflaky.ipc.link import Link, Listener
from pytest_gpuflaky.ipc.messages import (
    DrainOutput,
    GetOutputPaths,
    GetStop,
    GetSummary,
    Job,
    NewSecrets,
    Plan,
    Progress,
    Request,
)
from pytest_gpuflaky.ipc.output import Source, read_logs, read_since
from pytest_gpuflaky.ipc.process_tree import shell_status
from pytest_gpuflaky.ipc.workspace import Phase, Workspace, open_status
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.runners.base import Runner
from pytest_gpuflaky.runners.crashes import Death, examine_death, result_of
from pytest_gpuflaky.runners.launcher import KILL, End, Launcher, Watchdog
from pytest_gpuflaky.runners.output import Output
from pytest_gpuflaky.runners.xdist_queue import WorkerQueue
from pytest_gpuflaky.support.text import counted

_QUIET_SECONDS = 5.0
_PROGRESS_SECONDS = 15.0
_LEAST_START_SECONDS = 30.0
_UNFINISHED_END = Notice(
    "Before a restart, a session hook, a thread or an exit handler did not end in time, and its process was "
    "killed. What it would have released may be left behind."
)


class ProcessRunner(Runner):
    """For a single pytest, and for one xdist worker, whose `queue` outlives its processes.

    A test process says where it is through shared memory, and what it has found through the journal. Both
    survive a crash, so nothing here depends on a last message.
    """

    def __init__(self, plan: Plan, workspace: Workspace, queue: WorkerQueue | None) -> None:
        super().__init__(plan.environ, list(plan.notices))
        self.plan = plan
        self.workspace = workspace
        self.queue = queue
        self.is_unwanted = False
        """Whether xdist's controller has hung up."""
        workspace.hold_all()
        self.status = open_status(workspace.status)
        self.journal = JournalReader(workspace.journal)
        self.launcher = Launcher(plan)
        self.watchdog = Watchdog(self.launcher, self.status, workspace)
        self._output = Output(workspace, self.status, plan.settings.patterns)
        self._listener = Listener(self.launcher.portable)
        self._job: Job | None = None
        self._first_start_seconds = 0.0
        self._last_shown: int | None = None
        self._column = 0
        self._progress_at = 0.0

    def run(self, task: Task) -> list[Event]:
        """Run one process to its end, and return what became of it."""
        self.ran = ()
        if isinstance(task, Retry):
            return self._retry(task)
        is_first = isinstance(task, FirstRun)
        if is_first and self.status.phase == Phase.LEAVING:
            # The caller of pytest.main() was the first test process, and has handed over already.
            end = End(0, False, None, 0, 0)
        else:
            end = self._launch(task, task.deadlines)
        # A healthy run ends here, and its journal is never read.
        if self._ended_the_run(end, is_first):
            self._note_last_exit(end)
            return [RunFinished(shell_status(end.status))]

        self._clean_up()
        tests = self._tests_ended()
        # The same signal would have ended plain pytest, so nothing is restarted.
        if self.watchdog.ended_by_signal(end):
            self.say("The test process ended on a signal from outside.", self._death(end).stacks)
            return [tests, RunFinished(shell_status(end.status))]
        if self.is_unwanted:
            return [RunFinished(INTERNAL_ERROR)]
        self.watchdog.before_restart()
        # The successor goes on with the progress line where this process left it.
        self._column = self.status.column
        if self.status.begun:
            self._last_shown = self.status.index
        return [tests, *self._how_it_ended(end, tests.reported, is_first)]

    def _retry(self, task: Retry) -> list[Event]:
        limit = task.deadlines.retry_seconds
        # A ruined card can make a new process hang as it starts, so unlike the first, a retry has a deadline
        # for that.
        start_seconds = 10 * self._first_start_seconds + max(limit or 0, _LEAST_START_SECONDS)
        end = self._launch(task, task.deadlines._replace(test_seconds=limit, start_seconds=start_seconds))
        self._clean_up()
        if self.watchdog.ended_by_signal(end):
            self.request_stop(Stop("The run was stopped by a signal.", interrupted=True))
        # An attempt that the user has cut short is no evidence.
        if self.watchdog.stop and self.watchdog.stop.interrupted:
            return []

        if self.status.journal_failed:
            result = never_ran("its result could not be written")
        elif self.status.replaying:
            return [self._replay_failed(end)]
        elif self.status.begun or self.status.phase == Phase.LEAVING:
            result = self._last_result(end)
            if result.attempt.ending == "never_ran" and self.journal.state.narrowed:
                # A hook may need the whole collection to keep this test, or not to skip it.
                return self._retry(task._replace(narrow=False))
        else:
            death = self._death(end)
            result = never_ran(f"its process {death.headline} while starting", death.details)
        return [AttemptEnded(PendingTest(task.position), result, time.monotonic() - self.began)]

    # One process

    def _launch(self, task: Task, deadlines: Deadlines) -> End:
        """Start a process for the task, and wait until it has ended."""
        if self._job is None:
            self._listener.serve(self._greet)
        self._job = job = self._job_for(task)
        # What the last process left in these must not be taken for the new one's.
        self.journal.state.narrowed = False
        self.journal.state.repeats_wanted = ()
        self.status.reset()
        self.status.column = self._column  # A retry's terminal is not the user's.
        self.workspace.clear_output()
        self._output.forget()
        self.began = time.monotonic()
        process = self.launcher.start(job)
        if job.task is not None and self.plan.verbose:
            which = "New processes"
            if job.blocking:
                which = "Processes with blocking launches"
            self.notices.append(Notice(f"{which} start {process.start}.", "info"))

        end = self.watchdog.watch(process, deadlines, lambda: self.ask(GetStop(wait=False)), self._tick)
        if job.task is None:
            self._first_start_seconds = end.start_seconds
        # A test may have emptied the temporary folder.
        self.workspace.mend()
        self._output.drain()
        if self.status.ending:
            return self._after_orderly_end(end)
        return end

    def _after_orderly_end(self, end: End) -> End:
        """Its results were final by then, so an abort or a hang in a hook says nothing about any test."""
        if self.status.gave_back:
            self.launcher.drop_templates()
        if end.missed_deadline and _UNFINISHED_END not in self.notices:
            self.notices.append(_UNFINISHED_END)
        if self.status.phase != Phase.LEAVING:
            return end
        return end._replace(status=0, killed=False, missed_deadline=None, stacks="")

    def _job_for(self, task: Task) -> Job:
        if isinstance(task, FirstRun):
            number = 0
        else:  # The caller of pytest.main() may have been the first, with no job from here.
            number = 1
            if self._job:
                number = self._job.number + 1
        progress = Progress(
            bytes(self.journal.done),
            self.journal.failure_offsets,
            self.journal.size,
            self._last_shown,
            self._column,
            self.queue.first_pending() if self.queue else (),
        )
        return Job(
            self.plan,
            number=number,
            workspace=str(self.workspace.folder),
            address=self._listener.address,
            supervisor_pid=os.getpid(),
            task=None if isinstance(task, FirstRun) else task,
            progress=progress,
            known_failures=self.known_failures,
            state=self.journal.state,
            templates=self.launcher.kinds,
        )

    def _tick(self) -> None:
        """A long replay is silent, and would look like a hang."""
        self._output.glimpse()
        task = self._job.task if self._job else None
        now = time.monotonic()
        if task is None or (isinstance(task, Resume) and self.status.begun):
            self._progress_at = now + _QUIET_SECONDS
        elif self.status.phase == Phase.REPLAYING and now >= self._progress_at and not task.replay.as_repeats:
            self._progress_at = now + _PROGRESS_SECONDS
            why = "to put their state back"
            if isinstance(task, Retry):
                why = "to find the culprit"
            total = len(task.replay.tests)
            finished = max(0, min(self.status.runs, total) - 1)
            self.say(f"Replaying {counted(total, 'earlier test')} {why}. Finished so far: {finished}.")

    def _clean_up(self) -> None:
        """After a process that did not finish the run."""
        # A server that a test has started would keep its port and its GPU memory from the next process.
        self.launcher.end_leftovers()
        self.journal.catch_up(self.status.index)
        self.ran = self.journal.ran
        if coverage := self.journal.state.coverage_file:
            self.journal.state.coverage_file = ""
            # The next process would erase it, taking it for an earlier run's.
            with contextlib.suppress(OSError):
                shutil.move(coverage, self.workspace.coverage(self._job.number if self._job else 0))
        self.watchdog.catch_up()

    @property
    def ended_whole(self) -> bool:
        return self.status.phase == Phase.FINISHED and not self.watchdog.stop

    def close(self) -> None:
        self.launcher.end_everything(self.ended_whole)
        self._output.close()

    # What became of it

    def _ended_the_run(self, end: End, is_first: bool) -> bool:
        """Whether this process got far enough that no successor has anything to add."""
        phase = self.status.phase
        if phase == Phase.FINISHING:
            # If it was killed before its summary, a successor can still write that.
            return end.status != -KILL and not (self.watchdog.stop and end.status < 0)
        # A usage error, say, which the first process has shown.
        return phase == Phase.FINISHED or (is_first and phase == Phase.STARTING and end.status >= 0)

    def _note_last_exit(self, end: End) -> None:
        """Explain a death before or after the tests, of which pytest itself has said nothing."""
        notice = None
        if end.status < 0 and not (self.watchdog.stop and self.status.phase == Phase.FINISHED):
            death = self._death(end)
            notice = f"The test process {death.headline} as it exited, after the tests. Nothing was retried."
            self.say(notice, death.stacks)
        elif self.status.phase == Phase.STARTING and self.status.capturing:
            death = self._death(end)
            self.say(f"The test process {death.headline} while starting.", death.details)
        if self.queue is not None:
            self.queue.finish(notice)

    def _tests_ended(self) -> TestsEnded:
        journal = self.journal
        if self.queue:
            # Under xdist a test is done once the controller has its reports, which the journal does not show.
            count = self.queue.detach()
        else:
            count = journal.commits
        earlier = [ran.earlier for ran in journal.ran if ran.earlier]
        has_problem = any(notice.level == "error" for notice in journal.state.notices)
        return TestsEnded(
            count, earlier, bool(journal.failure_offsets or journal.state.failures or has_problem)
        )

    def _how_it_ended(self, end: End, commits: int, is_first: bool) -> list[Event]:
        """Why a process ended before the run did. The first case that matches wins."""
        status = self.status
        stop = self.watchdog.stop
        # A successor would not know which tests are done, and could lose one.
        if status.journal_failed:
            self.fail_and_stop("The journal could not be written, so the run cannot go on in a new process.")
            return [LaunchEnded()]
        if status.replaying:
            if stop:
                return []
            return [self._replay_failed(end)]
        # It began a test that it never finished: it handed that over, crashed in it, or was killed.
        if status.begun > commits and Phase.SETUP <= status.phase <= Phase.LEAVING and status.index >= 0:
            if stop and stop.interrupted and status.phase != Phase.LEAVING and not self.journal.so_far:
                name = self.selection()[status.index].nodeid
                self.notices.append(Notice(f"{name} was killed before it ended."))
                return []
            result = self._last_result(end)
            test = self.journal.pending or PendingTest(status.index)
            is_quarantined = test.policy is not None and test.policy.quarantined
            # If the run is stopped during the retries, the controller must still report this failure.
            if self.queue is not None and result.attempt.outcome == "failed" and not is_quarantined:
                self.queue.announce_failure(self.selection()[status.index].nodeid, result.attempt)
            return [AttemptEnded(test, result, time.monotonic() - self.began)]
        if wanted := self.journal.state.repeats_wanted:
            return [
                RepeatsWanted(
                    [position for position in wanted if self.queue is None or self.queue.holds(position)]
                )
            ]
        # It left by itself, for an isolated test or for a whole replay.
        if status.between_tests and status.phase == Phase.LEAVING:
            if commits and not status.wants_proof:
                return []
            return [LaunchEnded(bool(status.wants_proof))]
        return [self._died_outside_tests(end, is_first)]

    def _died_outside_tests(self, end: End, is_first: bool) -> LaunchEnded:
        if self.watchdog.stop is not None:
            return LaunchEnded(killed_from_outside=_was_killed_from_outside(end))
        death = self._death(end)
        problem = ""
        # In a hook between two tests, say. No test can be retried for it, and it must not pass unseen.
        if Phase.REPORTING <= self.status.phase != Phase.LEAVING:
            problem = f"The test process {death.headline} outside any test, so the run fails."
        elif is_first:
            # A successor would only die the same way. Later processes that die while starting are tried
            # again.
            self.fail_and_stop(f"The test process {death.headline} during collection.", death.details)
        return LaunchEnded(
            killed_from_outside=_was_killed_from_outside(end),
            problem=problem,
            why_lost=self.journal.state.collection_ruin
            or f"Each new process {death.headline} while starting.",
            details=death.details,
        )

    def _replay_failed(self, end: End) -> ReplayFailed:
        result = self._last_result(end)
        test = self.journal.pending or PendingTest(self.status.index)
        seconds = self.status.replay_milliseconds / 1000 + (end.missed_deadline or 0)
        return ReplayFailed(test, result, seconds, _was_killed_from_outside(end))

    def _last_result(self, end: End) -> AttemptResult:
        """What the process that has just ended showed about the test that it was running."""
        return result_of(self.journal, self.status, end, lambda: self._death(end), self.plan.settings.root)

    def _death(self, end: End) -> Death:
        """What the process that has just ended left to read."""
        plan = self.plan
        settings = plan.settings
        # Before the first test, the logs hold only what earlier processes caused.
        log_files = settings.logs if self.status.runs else ()
        logs = read_logs(log_files, self.journal.log_marks, plan.worker, settings.patterns)
        sources = [
            Source(self._output.captured()),
            *self.workspace.read_streams(self.status, plan.worker, settings.patterns),
            *logs,
        ]
        return examine_death(
            end, sources, read_since(self.workspace.stacks), plan.settings.patterns, self.mask
        )

    # What running processes ask, each on a thread of its own

    def _greet(self, link: Link, role: str, *details: Any) -> None:
        """A process has connected. `role` says what for."""
        if role == "template":  # The launcher keeps this link, to send jobs.
            self.launcher.add_template(details[0], link, details[1])
            return
        with contextlib.closing(link):
            if role == "test":
                link.each(lambda request: link.offer(self._answer(request)))
            elif role == "channel" and self.queue is not None:
                self.queue.serve(link)
            elif role == "spare":
                self.launcher.spare(details[0])
                link.offer(None)
            else:
                link.offer(self._job)

    def _answer(self, request: Request) -> object:
        match request:
            case GetOutputPaths():
                self.workspace.mend()
                return self._output.output_paths(request.descriptors, request.for_replay)
            case DrainOutput():
                self.workspace.mend()
                self._output.drain(request.forget)
                return None
            case NewSecrets():
                from pytest_gpuflaky.support.redaction import redactor

                redactor(request.variables)
                return None
            case GetSummary():
                self.launcher.dismiss_templates()
        return self.ask(request)

    # What the loop asks

    @cached_property
    def _selected(self) -> list[SelectedTest]:
        return self.workspace.read_selection()

    def selection(self) -> list[SelectedTest]:
        added = self.journal.state.added
        if added:
            return [*self._selected, *added]
        return self._selected

    def stop(self) -> Stop | None:
        return self.watchdog.stop

    def request_stop(self, stop: Stop) -> None:
        self.watchdog.request_stop(stop)

    def pause(self, seconds: float) -> bool:
        return self.watchdog.pause(seconds)

    def own_pids(self) -> list[int]:
        return self.launcher.own_pids()

    def test_began_at(self) -> float:
        return self.watchdog.test_began_after

    def note_gpu_was_there(self) -> None:
        self.journal.state.cards = self.journal.state.cards or 1


def _was_killed_from_outside(end: End) -> bool:
    return end.status == -KILL and not end.killed
