"""What the supervisor does for a running test process. NVML stays out of that process this way."""

import os
import threading

from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.ipc.link import Link, in_background
from pytest_gpuflaky.ipc.messages import Plan, Stop
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.monitor import GPU_LOST, MachineMonitor
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.supervisor.launcher import Launcher
from pytest_gpuflaky.supervisor.output import Tee
from pytest_gpuflaky.supervisor.watchdog import Watchdog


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
