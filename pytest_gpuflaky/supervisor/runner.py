"""Run one job in one new process, from its start to the moment that the card is free again."""

import contextlib
import shutil
from collections.abc import Callable
from typing import Any

from pytest_gpuflaky.ipc.journal import JournalReader
from pytest_gpuflaky.ipc.link import Link, Listener
from pytest_gpuflaky.ipc.messages import Job, Plan, Resume, Retry
from pytest_gpuflaky.ipc.status import open_status
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.ladder import Experience
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.supervisor.launcher import Launcher
from pytest_gpuflaky.supervisor.services import Services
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
            carried=self.journal.carried,
            templates=self.launcher.kinds,
        )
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
        if coverage := self.journal.carried.pop("coverage", None):
            # The next process would erase it, taking it for an earlier run's.
            with contextlib.suppress(OSError):
                shutil.move(coverage, self.workspace.coverage(self._job.number))
        self.watchdog.catch_up()

    def _note_start(self, job: Job, how: str) -> None:
        text = f"{'Processes with blocking launches' if job.blocking else 'New processes'} start {how}."
        if self.plan.verbose and Notice(text, "info") not in self.services.notices:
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
