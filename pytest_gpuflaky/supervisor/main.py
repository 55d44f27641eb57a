"""The supervisor's process for one pytest, or one xdist worker: its signals, its front, and its exit."""

import os
import queue
import shutil
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

from pytest_gpuflaky.core import proof
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.link import Link, in_background
from pytest_gpuflaky.ipc.messages import JOB_VARIABLE, RELAYED_SIGNALS, Plan, TemplateKind
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.runners.launcher import Abandoned, Template
from pytest_gpuflaky.runners.process import ProcessRunner
from pytest_gpuflaky.runners.xdist_queue import WorkerQueue
from pytest_gpuflaky.supervisor.loop import Supervisor
from pytest_gpuflaky.supervisor.machine import MachineWatch

_RELAY_SECONDS = 0.2


class FrontListener:
    """Passes the supervisor's own signals, and the front's messages, on to the runner.

    The front relays signals. Under xdist it also brings the controller's commands. A thread listens to it.
    """

    def __init__(self, front: Link, runner: ProcessRunner) -> None:
        self._front = front
        self._runner = runner
        self._grants: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """The controller's answers to `may_retry`."""

    def start(self) -> None:
        watchdog = self._runner.watchdog
        for number in RELAYED_SIGNALS:
            # One that is ignored, as under nohup, must stay so for the test processes to inherit that.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: watchdog.post("signal", number))
        if sys.platform != "win32":
            signal.signal(signal.SIGCHLD, lambda *_: watchdog.post("child"))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
        in_background(self._listen)

    def _listen(self) -> None:
        self._front.each(lambda message: self._hear(*message))
        # The front is gone, and `may_retry` must not wait for its answer.
        self._grants.put(False)
        self._runner.watchdog.post("abandoned")

    def _hear(self, subject: str, value: Any) -> None:
        runner = self._runner
        if subject == "signal":
            # Late on purpose: if the whole group was signalled, our own copy must be counted first.
            threading.Timer(_RELAY_SECONDS, runner.watchdog.post, ("relayed", value)).start()
        elif subject == "grant":
            self._grants.put(value)
        elif subject == "command" and runner.queue is not None:
            runner.queue.command(value)
        else:  # xdist's controller has hung up.
            runner.is_unwanted = True
            self._grants.put(False)
            runner.watchdog.post("unwanted")

    def may_retry(self) -> bool:
        """Ask xdist's controller, which keeps the budget of retries for all its workers."""
        self._front.offer(("budget", None))
        return not self._runner.is_unwanted and self._grants.get()


def _run(plan: Plan, runner: ProcessRunner, front: Link) -> int:
    """Run the supervisor's loop, and return the run's exit status."""
    listener = FrontListener(front, runner)
    machine = MachineWatch(plan.settings, runner, plan.worker, runner.workspace.folder)
    may_retry = listener.may_retry if plan.worker else None
    supervisor = Supervisor(plan.settings, runner, machine, may_retry)
    listener.start()
    machine.start()
    in_background(runner.workspace.claim)
    tests_status = supervisor.run()

    if tests_status is None:
        journal = runner.journal
        counts = f"{sum(journal.done)} tests had ended, and {len(journal.failure_offsets)} had failed."
        notices = "\n".join(notice.text for notice in runner.notices)
        runner.say(f"No process could be started to finish the run. {counts}", notices)
        return proof.INTERNAL_ERROR
    if runner.ended_whole:
        machine.mention_holders(runner.launcher.leftovers())
    if plan.worker is not None:  # The controller has the last word.
        return tests_status
    # The last process's status is not enough: a conftest there may have turned a failure into 0.
    facts = supervisor.planner.facts
    status = proof.exit_status(tests_status, facts)
    if status != tests_status:
        runner.say(
            "The exit status is 1, whatever the last process made of it.", proof.why_not_green(facts)[0]
        )
    return status


def supervise(
    plan: Plan, workspace: Workspace, front: Link, first: tuple[TemplateKind, Template] | None = None
) -> NoReturn:
    """Be the supervisor until the run ends, then exit. `first` is a template forked beside this process."""
    status = proof.INTERNAL_ERROR
    runner = None
    try:
        runner = ProcessRunner(plan, workspace, WorkerQueue(front) if plan.worker else None)
        if first is not None:
            runner.launcher.add_original(*first)
        status = _run(plan, runner, front)
        if plan.journal_copy:
            shutil.copyfile(workspace.journal, plan.journal_copy)
    except Abandoned:
        pass
    except BaseException:
        traceback.print_exc()
        status = proof.INTERNAL_ERROR
    finally:
        try:
            if runner is not None:
                runner.close()
            workspace.remove()
        finally:
            # This may be a fork of the user's process, whose exit handlers are not ours to run.
            os._exit(status)


def main() -> NoReturn:
    """The entry point of a supervisor that could not be forked."""
    front = Link.connect(os.environ.pop(JOB_VARIABLE))
    plan, folder = front.receive()
    if process_tree.AVAILABLE and plan.settings.start != "spawn":
        process_tree.adopt_orphans()
    supervise(plan, Workspace(folder), front)
