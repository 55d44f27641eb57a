"""Leave a template just after the suite's own heavy import, before anything can have started CUDA."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.ipc import forking, process_tree
from pytest_gpuflaky.ipc.forking import HEAVY, leave_template
from pytest_gpuflaky.ipc.messages import Job, RunState, TemplateKind
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess


class WarmStarts:
    """An import hook that finds nothing itself: it only learns when a heavy module has been imported."""

    def __init__(self, process: SupervisedProcess) -> None:
        self._process = process
        self._importing = False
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
        sys.meta_path.insert(0, hook)
        if not process.job.templates:  # It was spawned, and the next need not be.
            hook.offer()
        return hook

    def uninstall(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in HEAVY or self._importing:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader = spec.loader if spec else None
        # Only a loader made for this one module can be amended without touching other imports.
        if (
            loader is not None
            and type(loader).__module__ == PathFinder.__module__
            and hasattr(loader, "path")
        ):

            def execute(module: ModuleType) -> None:
                __tracebackhide__ = True
                del loader.exec_module
                self._importing = True
                try:
                    loader.exec_module(module)
                finally:
                    self._importing = False
                if self in sys.meta_path:
                    self.offer()

            loader.exec_module = execute  # type: ignore[method-assign]
        return spec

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
        if isinstance(result, Job):
            other_plugins.after_fork(process.config)
            process.adopt(result)
            self.on_adoption()
        elif result is not None and not process.state.why_no_template:
            after = f" after importing {', '.join(kind.imported)}" if kind.imported else ""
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
            *((each.st_dev, each.st_ino) for each in ours),
        }
