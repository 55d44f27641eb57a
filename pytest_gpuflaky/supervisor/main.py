"""The supervisor: it never touches CUDA, and sees the run through however many processes that takes."""

import contextlib
import itertools
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from functools import cached_property
from typing import Any, NoReturn

from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.link import Link, in_background
from pytest_gpuflaky.ipc.messages import JOB_VARIABLE, PendingTest, Plan, Resume, TemplateKind
from pytest_gpuflaky.ipc.status import Phase
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.ladder import Policy, Stop
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.supervisor.crashes import Death, examine_death
from pytest_gpuflaky.supervisor.launcher import KILL, Template
from pytest_gpuflaky.supervisor.retrying import climb, last_result
from pytest_gpuflaky.supervisor.runner import Runner
from pytest_gpuflaky.supervisor.watchdog import Abandoned, Deadlines, End
from pytest_gpuflaky.supervisor.xdist_queue import WorkerQueue

INTERNAL_ERROR = 3
# After this many processes in a row that got nothing done, the next does not collect. It only reports.
_FRUITLESS_STARTS = 3
# A kill from outside says little about the next process, so this many in a row do not count as such.
_FORGIVEN_KILLS = 12


class Supervisor:
    def __init__(self, runner: Runner, front: Link) -> None:
        self._runner, self._front = runner, front
        self._settings = runner.plan.settings
        self._queue = WorkerQueue(front) if runner.plan.xdist else None
        self._grants: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._retried = itertools.count()
        self._pending: PendingTest | None = None
        self._last_shown = -1
        self._fruitless = self._forgiven = 0
        self._lost_because = ""
        self._unwanted = False
        if self._queue is not None:
            runner.on_channel = self._queue.serve

    def run(self) -> int:
        self._listen()
        runner, task = self._runner, None
        while True:
            end = runner.run(task, Deadlines(self._settings.timeout))
            if self._ended_the_run(end, first=task is None):
                return self._final_status(end)
            runner.clear_up()
            self._take_stock(end, first=task is None)
            if self._fruitless > _FRUITLESS_STARTS or self._unwanted:
                return self._give_up()
            task = self._resume()

    def _listen(self) -> None:
        watchdog = self._runner.watchdog
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: watchdog.post("signal", number))
        if sys.platform != "win32":
            signal.signal(signal.SIGCHLD, lambda *_: watchdog.post("child"))
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                signal.signal(signal.SIGHUP, lambda *_: None)  # It outlives the front, to clean up.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))

        def hear_front() -> None:
            self._front.each(lambda message: self._hear(*message))
            self._grants.put(False)
            watchdog.post("abandoned")

        in_background(hear_front)

    def _hear(self, subject: str, value: Any) -> None:
        if subject == "signal":
            # Late on purpose: if the whole group was signalled, our own copy must be counted first.
            threading.Timer(
                0.2 * (value == signal.SIGINT), self._runner.watchdog.post, ("relayed", value)
            ).start()
        elif subject == "grant":
            self._grants.put(value)
        elif subject == "command" and self._queue is not None:
            self._queue.command(value)
        else:  # xdist's controller has hung up.
            self._unwanted = True
            self._grants.put(False)
            self._runner.watchdog.post("relayed", signal.SIGTERM)

    def _ended_the_run(self, end: End, first: bool) -> bool:
        phase = self._runner.status.phase
        if phase == Phase.FINISHING:
            return end.status != -KILL and not (self._runner.watchdog.stop and end.status < 0)
        # A usage error, say, which the first process has shown.
        return phase == Phase.FINISHED or (first and phase == Phase.STARTING and end.status >= 0)

    def _final_status(self, end: End) -> int:
        runner, notice = self._runner, None
        if end.status < 0 and not (runner.watchdog.stop and runner.status.phase == Phase.FINISHED):
            death = examine_death(end, runner.workspace, self._settings)
            notice = f"The test process {death.headline} as it exited, after the tests. Nothing was retried."
            self._say(notice, death.stacks)
        elif runner.status.phase == Phase.STARTING and runner.status.capturing:
            death = examine_death(end, runner.workspace, self._settings)
            self._say(f"The test process {death.headline} while starting.", death.details)
        if self._queue is not None:
            self._queue.finish(notice)
        return end.status if end.status >= 0 else 128 - end.status

    def _take_stock(self, end: End, first: bool) -> None:
        runner, status = self._runner, self._runner.status
        commits = self._queue.detach() if self._queue else runner.journal.commits
        if commits:
            self._pending, self._fruitless, self._forgiven = None, 0, 0
        if status.begun:
            self._last_shown = status.index
        if status.journal_failed:
            self._stop("The journal could not be written, so the run cannot go on in a new process.")
        elif status.begun > commits and Phase.SETUP <= status.phase <= Phase.LEAVING and status.index >= 0:
            self._fruitless = 0
            self._settle(end)
        elif not (commits and status.phase == Phase.LEAVING):
            if end.status == -KILL and not end.killed and self._forgiven < _FORGIVEN_KILLS:
                self._forgiven += 1
            else:
                self._fruitless += 1
            if runner.watchdog.stop is None:
                self._note_death(examine_death(end, runner.workspace, self._settings), first)

    def _settle(self, end: End) -> None:
        """Decide about the test that the process was running."""
        runner, index = self._runner, self._runner.status.index
        stop = runner.watchdog.stop
        if stop and stop.interrupted and runner.status.phase != Phase.LEAVING and not runner.journal.so_far:
            runner.services.notices.append(Notice(f"{self._names[index]} was killed before it ended."))
            return
        result = last_result(runner, end)
        pending = runner.journal.pending or PendingTest(index)
        earlier = self._pending.results if self._pending and self._pending.index == index else []
        pending.results = [*earlier, *pending.results, result]
        self._pending, settings = pending, self._settings
        policy = pending.policy or Policy(settings.retries, settings.retry_on, settings.fail_on)
        if not policy.quarantined:
            column = runner.status.column
            climb(runner, pending, policy, self._names[index], self._may_retry)
            runner.status.column = column

    def _note_death(self, death: Death, first: bool) -> None:
        phase = self._runner.status.phase
        if Phase.REPORTING <= phase != Phase.LEAVING:
            text = f"The test process {death.headline} outside any test, so the run fails."
            self._runner.services.notices.append(Notice(f"{text}\n{death.details}".strip(), "error"))
        elif first:
            self._stop(f"The test process {death.headline} during collection.", death.details)
        elif self._fruitless >= _FRUITLESS_STARTS:
            ruin = self._runner.journal.state.collection_ruin
            self._lost_because = ruin or f"Each new process {death.headline} while starting."
            text = f"{self._lost_because}\n{death.details}".strip()
            self._runner.services.notices.append(Notice(text, "error"))

    def _stop(self, reason: str, details: str = "") -> None:
        if self._runner.watchdog.stop is None:
            self._runner.services.notices.append(Notice(f"{reason}\n{details}".strip(), "error"))
            self._runner.watchdog.request_stop(Stop(reason))
        self._fruitless += 1

    def _resume(self) -> Resume:
        runner = self._runner
        return Resume(
            done=bytes(runner.journal.done),
            failure_offsets=runner.journal.failure_offsets,
            journal_bytes=runner.journal.size,
            pending=self._pending,
            last_index=self._last_shown,
            column=runner.status.column,
            lost_because=self._lost_because,
            stop=runner.watchdog.stop,
        )

    def _give_up(self) -> int:
        if not self._unwanted:
            journal = self._runner.journal
            counts = f"{sum(journal.done)} tests had ended, and {len(journal.failure_offsets)} had failed."
            notices = "\n".join(notice.text for notice in self._runner.services.notices)
            self._say(f"No process could be started to finish the run. {counts}", notices)
        return INTERNAL_ERROR

    def _may_retry(self) -> bool:
        if self._queue is None:
            return next(self._retried) < self._settings.max_retried
        self._front.offer(("budget", None))
        return not self._unwanted and self._grants.get()

    @cached_property
    def _names(self) -> list[str]:
        return [entry[0] for entry in pickle.loads(self._runner.workspace.selection.read_bytes())]

    def _say(self, text: str, details: str = "") -> None:
        from pytest_gpuflaky.records.redaction import Redactor
        from pytest_gpuflaky.text import plain_block

        with contextlib.suppress(OSError):
            text = Redactor(self._runner.plan.environ).text(f"\ngpuflaky: {text}\n{details}".rstrip())
            print(plain_block(text), file=sys.stderr, flush=True)


def supervise(
    plan: Plan, workspace: Workspace, front: Link, first: tuple[TemplateKind, Template] | None = None
) -> NoReturn:
    status, runner = INTERNAL_ERROR, None
    try:
        runner = Runner(plan, workspace)
        if first is not None:
            runner.launcher.add_template(first[0], *first[1])
        status = Supervisor(runner, front).run()
        if plan.journal_copy:
            shutil.move(workspace.journal, plan.journal_copy)
    except Abandoned:
        pass
    except BaseException:
        traceback.print_exc()
        status = INTERNAL_ERROR
    finally:
        try:
            if runner is not None:
                runner.launcher.end_everything(
                    runner.status.phase == Phase.FINISHED and not runner.watchdog.stop
                )
            workspace.remove()
        finally:
            os._exit(status)


def main() -> NoReturn:
    """The entry point of a supervisor that could not be forked."""
    front = Link.connect(os.environ.pop(JOB_VARIABLE))
    plan, folder = front.receive()
    if process_tree.AVAILABLE and plan.settings.start != "spawn":
        process_tree.adopt_orphans()
    supervise(plan, Workspace(folder), front)
