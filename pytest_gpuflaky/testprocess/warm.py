"""Leave a template just after the suite's own heavy import, before anything can have started CUDA."""

import os
import sys
from collections.abc import Callable
from types import ModuleType

from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.ipc import forking, process_tree
from pytest_gpuflaky.ipc.forking import HEAVY, leave_template
from pytest_gpuflaky.ipc.messages import Job, RunState, TemplateKind
from pytest_gpuflaky.support.imports import after_import, inside_watched_import
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess


class WarmStarts:
    """Offers a template after each heavy module that the suite imports, until its tests begin."""

    def __init__(self, process: SupervisedProcess) -> None:
        self._process = process
        self._is_installed = True
        self._inherited = forking.inherited_files()
        self.on_adoption: Callable[[], None] = lambda: None

    @classmethod
    def install(cls, process: SupervisedProcess) -> "WarmStarts | None":
        if (
            not process_tree.AVAILABLE
            or process.settings.start != "auto"
            or not os.path.isdir("/proc/self/fd")
        ):
            return None
        hook = cls(process)
        for name in HEAVY - sys.modules.keys():
            after_import(name, hook._after_heavy_import)
        if not process.job.templates:  # It was spawned, and the next need not be.
            hook.offer()
        return hook

    def uninstall(self) -> None:
        self._is_installed = False

    def _after_heavy_import(self, module: ModuleType) -> None:
        if self._is_installed and not inside_watched_import():
            self.offer()

    def offer(self) -> None:
        """Returns twice or more: here, and in each process that is later forked from the template."""
        process = self._process
        # A driver that is only loaded has read no variable. One that has started rules out any template.
        untouched = all(os.environ.get(name) == process.environ.get(name) for name in BLOCKING_VARIABLES)
        undecided = untouched and not process.job.blocking
        kind = TemplateKind(forking.heavy_modules(), None if undecided else process.job.blocking)
        if kind in process.job.templates or kind._replace(blocking=None) in process.job.templates:
            return
        if not process.restarts or process.collects_partly:
            return
        idle = other_plugins.idle_threads(process.config)
        result = forking.fork_hazard(self._shared_files(), idle) or leave_template(
            process.job.address, kind, idle
        )
        if not isinstance(result, str):
            process.ending.mark_template(serves_every_job=kind.blocking is None)
        if isinstance(result, Job):
            other_plugins.after_fork(process.config)
            process.adopt(result)
            self.on_adoption()
        elif result is not None and not process.state.why_no_template:
            if kind.imported:
                after = f" after importing {', '.join(kind.imported)}"
            else:
                after = ""
            process.carry(RunState(why_no_template=result + after))

    def _shared_files(self) -> set[forking.FileId]:
        """Those that every process has anyway, and those that a new process opens anew."""
        process = self._process
        descriptors = [
            *pytest_private.capture_descriptors(process.config),
            *other_plugins.shared_descriptors(process.config),
            *process.streams.descriptors,
            *(link.fileno() for link in process.supervisor.links),
        ]
        if log := pytest_private.log_file_stream(process.config):
            descriptors.append(log.fileno())
        ours = (os.stat(path) for path in (process.workspace.journal, process.workspace.status))
        return {
            *self._inherited,
            *map(forking.file_id, descriptors),
            *((status.st_dev, status.st_ino) for status in ours),
        }
