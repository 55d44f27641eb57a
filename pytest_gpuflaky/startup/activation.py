"""Decide what this process is, and split off a supervisor if it needs one."""

from __future__ import annotations

import os
import pickle
import random
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.gpu.ranks import current_rank
from pytest_gpuflaky.ipc import forking, process_tree
from pytest_gpuflaky.ipc.messages import JOB_VARIABLE, Job, Plan, TemplateKind, fetch_job
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.options import OPTIONS, RUN_VARIABLES
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.settings import Settings, misspelt_settings, resolve_settings
from pytest_gpuflaky.supervisor import front
from pytest_gpuflaky.supervisor.front import make_plan
from pytest_gpuflaky.support import InputError

if TYPE_CHECKING:
    from pytest_gpuflaky.plugin.observing import ObservingProcess
    from pytest_gpuflaky.testprocess.rank import RankSession
    from pytest_gpuflaky.testprocess.supervised import SupervisedProcess
    from pytest_gpuflaky.testprocess.warm import WarmStarts

# What only a test process needs is imported beside the supervisor's own start-up.
_import_the_rest = partial(import_module, "pytest_gpuflaky.testprocess.handover")
# With any of these, pytest runs no test.
_IDLE = (
    "collectonly",
    "help",
    "version",
    "markers",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
    "looponfail",
)
_USE_RUN = "deadlines and retries need `gpuflaky run`"
_HINT = "Add `-p pytest_gpuflaky` to addopts, so that conftest.py need not be loaded twice: {}."


class Activation:
    """Runs in every pytest that has the plugin on, from its first hooks until `configure`.

    `before_conftests` comes first, unless a conftest is what switched the plugin on; then `before_session`
    does its work, late. Either may turn this process into the front, and return only in a test process.
    """

    def __init__(self, config: pytest.Config, environ: Mapping[str, str]) -> None:
        self._config = config
        self._environ = environ
        self._process: SupervisedProcess | None = None
        self._warm: WarmStarts | None = None
        self._rank: RankSession | None = None
        self._host: Any = None
        self._obstacle: str | None = None
        self._detail = ""

    def before_conftests(self, arguments: list[str]) -> None:
        """The earliest hook. A fork from here holds nothing of the project yet, and least of all a CUDA
        context.
        """
        options = self._config.known_args_namespace
        # A supervisor has spawned this process.
        if JOB_VARIABLE in os.environ:
            job = fetch_job()
            del os.environ[JOB_VARIABLE]
            if job.plan.random_state is not None:
                random.setstate(job.plan.random_state)
            self._take(job, is_forked=False)
        elif not os.environ.keys().isdisjoint(RUN_VARIABLES):
            self._join(options)
        elif not _wants_workers(options):
            # The user has started it. Under xdist it stays the controller, and each worker gets a supervisor.
            self._split(options, late=False)
            if self._host is not None:  # The conftests belong to the test processes.
                arguments.clear()
                vars(options).update(noconftest=True, cov_source=[])

    def _join(self, options: Any) -> None:
        """Become a rank of `gpuflaky run`."""
        from pytest_gpuflaky.testprocess.rank import RankProcess, RankSession, join

        if any(getattr(options, name, None) for name in _IDLE):
            return
        if _wants_workers(options) or getattr(options, "usepdb", False) or getattr(options, "trace", False):
            raise pytest.UsageError(
                "xdist's workers and --pdb do not work under `gpuflaky run`. Drop either."
            )
        joined = self._incompatibility or join(self._config, self._settings(options))
        if isinstance(joined, str):
            self._obstacle = joined
        else:  # Joining may have added settings.
            self._process = RankProcess(self._config, self._settings(options), *joined)
            self._rank = RankSession(self._process)

    def conftest_failed(self, exception: Exception) -> None:
        """Only in the process that the user started. For a later one, the supervisor tells what happened."""
        is_later = self._process is not None and self._process.job.number > 0
        if not is_later and self._rank is None and "PYTEST_XDIST_WORKER" not in self._environ:
            from pytest_gpuflaky.plugin.recorder import record_conftest_failure

            settings = self._settings(self._config.known_args_namespace)
            record_conftest_failure(exception, settings, self._environ)

    def once_capturing(self) -> None:
        if self._process is not None:
            self._process.capture_where_known()

    def before_session(self) -> int | None:
        """Returns the exit status of a run that took place in other processes."""
        options = self._config.option
        if self._process is None and self._host is None and not _wants_workers(options):
            self._split(options, late=True)
        if self._process is not None:
            self._process.before_configure()
        return self._host.run() if self._host is not None else None

    def _split(self, options: Any, late: bool) -> None:
        """Put a supervisor between this process and the tests, unless the run only observes.

        `late` says that conftests have been loaded already, so that a fork may no longer be safe.
        """
        entry = pytest_private.entry_point()
        settings = self._settings(options)
        if (
            entry is None
            or any(getattr(options, name, None) for name in _IDLE)
            or self._why_observe(settings, options)
        ):
            return
        if entry == "host":
            from pytest_gpuflaky.startup import pytest_main

            self._obstacle = pytest_main.bound_to_host(self._config)
        try:
            workspace = None
            if not self._obstacle:
                workspace = Workspace.create()
        except OSError as error:
            workspace = None
            self._obstacle = f"no temporary folder could be made: {error.strerror}"
        if workspace is None:
            return
        front.occupy_standard_descriptors()
        folder = str(self._config.invocation_params.dir)
        verbose = getattr(options, "verbose", 0) > 0
        plan = make_plan(
            settings, [sys.executable, *sys.orig_argv[1:]], self._environ, folder, verbose=verbose
        )
        if entry == "host":
            self._stay_with_caller(plan, workspace, late)
        else:
            self._take(self._become_front(plan, workspace, late))

    def _stay_with_caller(self, plan: Plan, workspace: Workspace, late: bool) -> None:
        from pytest_gpuflaky.startup import pytest_main
        from pytest_gpuflaky.startup.pytest_main import CallerProcess

        config = self._config
        settings = plan.settings
        plan = replace(plan, command=pytest_main.host_command(), arguments=pytest_main.host_arguments(config))
        hazard = (
            "--gpuflaky-mode is restart" if settings.mode == "restart" else self._fork_hazard(settings, late)
        )
        if late and (pytest_main.listeners(config) or pytest_main.is_redirected()):
            hazard = hazard or "a conftest switched the plugin on"
        if not hazard and not forking.can_fork():
            hazard = forking.THREADS_HAZARD
        go_on = None
        if late and hazard is None:
            go_on = self._go_on
        caller = pytest_main.PytestMainCaller(config, plan, workspace, hazard, go_on)
        if hazard is None or settings.mode == "restart" or settings.timeout:
            self._host = caller
        else:
            self._process = CallerProcess(config, plan, workspace, pytest_main.listeners(config))
            self._detail = f"in the caller of pytest.main() until an incident, since {hazard}"
            caller.run_after_incident(self._process.console)

    def _go_on(self, job: Job) -> int:
        self._host = None
        self._take(job)
        return int(self._config.hook.pytest_cmdline_main(config=self._config))

    def _become_front(self, plan: Plan, workspace: Workspace, late: bool) -> Job:
        """Returns only in a test process."""
        hazard = self._fork_hazard(plan.settings, late)
        if hazard is None:
            decided = late and self._conftest_mentions_blocking()
            # A conftest may have seeded the generator, which must then not be seeded anew.
            if late:
                forked = replace(plan, random_state=None)
            else:
                forked = plan
            kind = TemplateKind(forking.heavy_modules(), False if decided else None)
            result = front.split(forked, workspace, kind, _import_the_rest)
            if isinstance(result, Job):
                return result
            if result is not None:
                # Exit handlers belong to the last test process, which has the results.
                os._exit(result())
        if late and plan.settings.start == "auto" and process_tree.AVAILABLE:
            plan.notices.append(Notice(_HINT.format(hazard or "native threads are running"), "info"))
        # No fork is safe, so this process replaces itself with a fresh one, which spawns the supervisor.
        pytest_private.clean_up(self._config)
        os.chdir(plan.folder)
        front.start_over(plan, workspace)

    def _fork_hazard(self, settings: Settings, late: bool) -> str | None:
        """Why a fork of this process could behave otherwise than the process itself, or None."""
        if settings.start == "spawn" or (late and settings.start == "cold"):
            return "warm starts are off"
        if not process_tree.AVAILABLE or not os.path.isdir("/proc/self/fd"):
            return "this system cannot show that a fork is safe"
        if late and (module := forking.module_that_knows_the_pid(self._config.rootpath)):
            return f"{module} may have noted which process it is in"
        return forking.fork_hazard(
            {
                *forking.inherited_files(),
                *map(forking.file_id, pytest_private.capture_descriptors(self._config)),
            }
        )

    def _conftest_mentions_blocking(self) -> bool:
        """What it read or set has happened already, and a process forked from this one cannot redo it."""
        files = (
            getattr(plugin, "__file__", None) or "" for plugin in self._config.pluginmanager.get_plugins()
        )
        return any(
            b"LAUNCH_BLOCKING" in Path(name).read_bytes() for name in files if name.endswith("conftest.py")
        )

    def _take(self, job: Job, is_forked: bool = True) -> None:
        """`is_forked`: from the process that the user started, whose exit handlers this one has inherited."""
        from pytest_gpuflaky.testprocess.supervised import SupervisedProcess
        from pytest_gpuflaky.testprocess.warm import WarmStarts

        _import_the_rest()  # Before a template is left.
        self._process = SupervisedProcess(self._config, job)
        if is_forked:
            self._process.ending.mark_template(is_permanent=True)
        self._warm = WarmStarts.install(self._process)

    def configure(self) -> None:
        """Register the plugins that this process needs for its role."""
        from pytest_gpuflaky.plugin.session import SessionPlugin
        from pytest_gpuflaky.testprocess.handover import SessionHandover

        config = self._config
        supervised = self._process
        # What xdist's controller has sent, if this is one of its workers.
        given = getattr(config, "workerinput", {}).get("gpuflaky", {})
        process = supervised or self._observer(given)
        snapshot = given.get("quarantine") or None
        if not snapshot and supervised:
            snapshot = supervised.state.quarantine
        run = SessionPlugin(process, snapshot)
        if not given:
            process.notices += map(
                Notice, misspelt_settings(self._environ, pytest_private.ini_table(config), config.rootpath)
            )
        if supervised is not None:
            handover = SessionHandover(supervised, run, self._warm)
            config.pluginmanager.register(handover, "gpuflaky-handover")
            run.detail = self._detail
            if supervised.job.plan.apart_from_caller:
                run.detail = "the tests do not share memory with the caller of pytest.main()"
        run.register()
        if self._rank is not None:
            self._rank.take_part_in(run)
        if not given and _wants_workers(config.option):
            from pytest_gpuflaky.xdist.controller import Controller

            restart = self._why_observe(process.settings, config.option) is None
            if restart:
                run.mode = "restart"
                run.detail = ""
            else:
                run.mode = "observe"
            config.pluginmanager.register(Controller(process, run, restart), "gpuflaky-controller")

    def _observer(self, given: dict[str, Any]) -> ObservingProcess:
        """For a process with no supervisor. It says why nothing is retried, where that may surprise."""
        from pytest_gpuflaky.plugin.observing import ObservingProcess

        config = self._config
        if given:
            settings = pickle.loads(given["settings"])
        else:
            settings = self._settings(config.option)
        process = ObservingProcess(config, settings._replace(root=config.rootpath), self._environ)
        why = given.get("why_no_restart") or self._why_observe(settings, config.option)
        process.why_no_restart = (
            why or self._obstacle or "pytest was not started in a way that can be repeated"
        )
        if config.option.collectonly:
            process.why_no_restart = "only collecting"
        if obstacle := self._obstacle or (why == self._incompatibility and why):
            process.notices.append(Notice(f"This run could not restart or retry: {obstacle}."))
        elif settings.timeout and why and why.endswith(_USE_RUN) and not config.option.collectonly:
            process.notices.append(Notice(f"--gpuflaky-timeout was not enforced, since {why}."))
        return process

    def _why_observe(self, settings: Settings, options: Any) -> str | None:
        """Why a restart would do harm here, or None."""
        if settings.mode == "observe":
            return "--gpuflaky-mode is observe"
        if self._incompatibility or settings.mode == "restart":
            return self._incompatibility
        if rank := current_rank(self._environ):
            return (
                f"this is rank {rank.number} of {rank.size}, and a restart would hang the others: {_USE_RUN}"
            )
        debugger = getattr(sys.gettrace(), "__module__", None) == "bdb" or "pydevd" in sys.modules
        if debugger or getattr(options, "usepdb", False) or getattr(options, "trace", False):
            return "a debugger is in use"
        return None

    @cached_property
    def _incompatibility(self) -> str | None:
        name = pytest_private.missing_name()
        return (
            name
            and f"pytest {pytest.__version__} has no {name}. Upgrade pytest-gpuflaky, or use an older pytest"
        )

    def _settings(self, options: Any) -> Settings:
        config = self._config
        ini = {option.key: pytest_private.ini_value(config, option.key) for option in OPTIONS}
        try:
            return resolve_settings(
                vars(options), os.environ, ini, config.rootpath, config.invocation_params.dir
            )
        except InputError as error:
            raise pytest.UsageError(str(error)) from None


def _wants_workers(options: Any) -> bool:
    distributed = getattr(options, "dist", "no") != "no" or getattr(options, "distload", False)
    return bool(getattr(options, "numprocesses", None) or (distributed and getattr(options, "tx", None)))
