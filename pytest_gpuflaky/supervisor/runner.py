"""Run one job in one new process, from its start to the moment that the card is free again."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any

from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.ipc.journal import JournalReader
from pytest_gpuflaky.ipc.link import Link, Listener, in_background
from pytest_gpuflaky.ipc.messages import Job, Plan, Resume, Retry
from pytest_gpuflaky.ipc.status import open_status
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.ladder import Experience, Stop
from pytest_gpuflaky.monitor import GPU_LOST, MachineMonitor
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.supervisor.launcher import Launcher
from pytest_gpuflaky.supervisor.output import Tee
from pytest_gpuflaky.supervisor.watchdog import Deadlines, End, Watchdog


class Runner:
    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        self.plan, self.workspace = plan, workspace
        self.status = open_status(workspace.status)
        self.journal = JournalReader(workspace.journal)
        self.launcher = Launcher(plan)
        self.watchdog = Watchdog(self.launcher, self.status, workspace)
        self.services = Services(plan, workspace, self.launcher, self.watchdog)
        self.experience = Experience()
        self.on_channel: Callable[[Link], None] = Link.close
        self.start_seconds = 0.0
        """How long the first process took to reach its tests."""
        self._listener = Listener(self.launcher.portable)
        self._job: Job | None = None

    def run(self, task: Resume | Retry | None, deadlines: Deadlines) -> End:
        first = self._job is None
        if first:
            self._listener.serve(self._greet)
        self._job = job = Job(
            self.plan,
            number=self._job.number + 1 if self._job else 0,
            workspace=str(self.workspace.folder),
            address=self._listener.address,
            task=task,
            experience=self.experience,
            state=self.journal.state,
            templates=self.launcher.kinds,
        )
        self.journal.state.narrowed = False
        self.status.reset()
        self.workspace.clear_output()
        process = self.launcher.start(job)
        self.services.prepare()
        if not first:
            self._note_start(job, process.start)
        end = self.watchdog.watch(process, deadlines, self.services.check_health)
        self.start_seconds = end.start_seconds if first else self.start_seconds
        self.services.drain()
        return end

    def clear_up(self) -> None:
        """After a process that did not finish the run."""
        assert self._job is not None
        self.launcher.end_leftovers()
        self.journal.catch_up(self.status.index)
        if coverage := self.journal.state.coverage_file:
            self.journal.state.coverage_file = ""
            # The next process would erase it, taking it for an earlier run's.
            with contextlib.suppress(OSError):
                shutil.move(coverage, self.workspace.coverage(self._job.number))
        self.watchdog.catch_up()

    def _note_start(self, job: Job, how: str) -> None:
        text = f"{'Processes with blocking launches' if job.blocking else 'New processes'} start {how}."
        if (self.plan.verbose or how.startswith("cold")) and Notice(
            text, "info"
        ) not in self.services.notices:
            self.services.notices.append(Notice(text, "info"))

    def _greet(self, link: Link, role: str, *details: Any) -> None:
        if role == "test":
            self.services.answer(link)
        elif role == "channel":
            self.on_channel(link)
        elif role == "template":
            self.launcher.add_template(details[0], link, details[1])
        elif role == "spare":
            self.launcher.spare(details[0])
            link.offer(None)
        else:
            link.offer(self._job)


class Services:
    def __init__(self, plan: Plan, workspace: Workspace, launcher: Launcher, watchdog: Watchdog) -> None:
        self._plan, self._workspace, self._launcher, self._watchdog = plan, workspace, launcher, watchdog
        self.notices = list(plan.notices)
        self._tee: Tee | None = None
        self._watching = threading.Event()
        self._nvml = threading.Lock()
        self._preparation: threading.Thread | None = None

    def prepare(self) -> None:
        """Runs beside the first process's collection, so a healthy run does not wait for it."""
        self._preparation = self._preparation or in_background(self._prepare)

    def _prepare(self) -> None:
        try:
            self._machine = MachineMonitor(self._plan.settings, self._plan.environ, self.notices)
            self._machine.watch()
        finally:
            self._watching.set()
        self._workspace.claim()
        self._machine.describe(self._plan.environ)

    def answer(self, link: Link) -> None:
        """Each request names one of the public methods below."""
        try:
            link.each(lambda request: link.offer(getattr(self, request[0])(*request[1:])))
        finally:
            link.close()

    def stop(self) -> Stop | None:
        """Why the run must stop, if it must. The first answer waits until Xids are being watched."""
        self._watching.wait()
        self.check_health()
        return self._watchdog.stop

    def check_health(self) -> None:
        if self._watching.is_set() and self._watchdog.stop is None:
            with self._nvml:
                if self._machine.has_lost_a_gpu():
                    self._watchdog.request_stop(GPU_LOST)

    def examine(self, attempt: Attempt, cards: tuple[str, ...]) -> Attempt:
        self._watching.wait()
        out_of_memory = attempt.error is not None and attempt.error.category == "memory"
        own_pids = self._launcher.own_pids() if out_of_memory else ()
        with self._nvml:
            attempt = self._machine.examine(attempt, cards, self._watchdog.test_began_after, own_pids)
        self.check_health()
        return attempt

    def conclusion(self, environ: dict[str, str]) -> tuple[Environment, list[Notice]]:
        assert self._preparation is not None
        self._launcher.dismiss_templates()
        self._preparation.join()
        self.check_health()
        return self._machine.describe(environ), self.notices

    def tee(self) -> str | None:
        """Where a test process should send the standard error that pytest does not capture."""
        if self._tee is None and os.name == "posix":
            try:
                self._tee = Tee(self._workspace.pipe, self._workspace.uncaptured, self._watchdog.status)
            except OSError:
                return None
        return self._tee.path if self._tee else None

    def drain(self, forget: bool = False) -> None:
        if self._tee is not None:
            self._tee.drain(forget)
