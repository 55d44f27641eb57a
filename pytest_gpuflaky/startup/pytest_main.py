"""`pytest.main()`: the caller keeps its pid and threads, however many processes the run takes.

The tests run in a fork where that is safe. Otherwise they run in the caller until an incident, and then in
spawned processes, which lack its memory.
"""

import codecs
import contextlib
import io
import locale
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TextIO

import pytest

from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.core.model import AttemptResult, PendingTest
from pytest_gpuflaky.ipc import forking
from pytest_gpuflaky.ipc.journal import JournalReader, JournalWriter
from pytest_gpuflaky.ipc.link import in_background
from pytest_gpuflaky.ipc.messages import JOB_VARIABLE, Job, Plan, ProcessSummary, TemplateKind, fetch_job
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.plugin.markers import Rules
from pytest_gpuflaky.plugin.observing import ObservingProcess
from pytest_gpuflaky.plugin.packing import unpack
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.supervisor.front import entry_command, spawn_supervisor, split, wait_for_supervisor
from pytest_gpuflaky.testprocess import replay
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess


class HandedOver(pytest.exit.Exception):  # type: ignore[name-defined, misc]
    """Takes the place of the process's exit. `shown` is as in `AttemptResult`."""

    def __init__(self, journal_bytes: int, shown: tuple[tuple[str, str], ...]) -> None:
        super().__init__("A new process takes the run over")
        self.journal_bytes = journal_bytes
        self.shown = shown


class CallerProcess(SupervisedProcess):
    """It keeps a journal, but looks after its machine as an observer does, and leaves its streams alone."""

    watch_machine = ObservingProcess.watch_machine
    stop = ObservingProcess.stop
    examine = ObservingProcess.examine

    def __init__(
        self, config: pytest.Config, plan: Plan, workspace: Workspace, listeners: Sequence[object]
    ) -> None:
        """`listeners` are the caller's plugin objects, whose session goes on to the run's end."""
        self._listeners = listeners
        self._shown: tuple[tuple[str, str], ...] = ()
        super().__init__(config, Job(plan, 0, str(workspace.folder), address="", supervisor_pid=0))
        self.workspace = workspace
        workspace.hold_all()
        workspace.claim()
        config.add_cleanup(workspace.remove)
        config.add_cleanup(self._disown)

    def _attach(self) -> None:
        self.journal.writer = JournalWriter(self.workspace.journal)

    def capture_where_known(self) -> None:
        pass

    def _listen(self) -> None:
        # The caller's own measurement goes on, and needs no keeping.
        self._coverage.active &= other_plugins.has_pytest_cov(self.config)

    def begin(self, item: pytest.Item, rules: Rules) -> PendingTest | None:
        ObservingProcess.begin(self, item, rules)
        return super().begin(item, rules)

    def note(self, result: AttemptResult, whole: bool) -> None:
        if whole and result.attempt.error is not None:
            result = result._replace(attempt=self.examine(result.attempt, result.cards))
        self._shown = result.shown
        super().note(result, whole)

    def exit_between_tests(self, item: pytest.Item, wants_proof: bool = False) -> NoReturn:
        self._shown = ()
        super().exit_between_tests(item, wants_proof)

    def conclusion(self) -> ProcessSummary:
        ours = ObservingProcess.conclusion(self)
        return ours._replace(notices=[*self.state.notices, *ours.notices])

    def _end(self) -> NoReturn:
        quiet = io.StringIO()
        with self.console.muted(), contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            self.run_last_hooks(but=self._listeners)
        journal_bytes = self.journal.size
        self.journal.close()
        self.workspace.mend()
        raise HandedOver(journal_bytes, self._shown)


_COPY_SECONDS = 0.05
# All that a session needs when it only replays: the listeners may read the terminal reporter's `stats`.
_ESSENTIAL_PLUGINS = ("fixtures", "main", "mark", "pytestconfig", "runner", "terminal")
# Of a session that has begun: its reporter, and those that put back what they changed in the caller.
_SESSION_PLUGINS = ("assertion", "faulthandler", "logging-plugin", "session", "terminalreporter")
_LACKING = (
    "The new processes lack the memory of the program that called pytest.main(), since {}. Move what the "
    "tests need to conftest.py, or start the program with `gpuflaky run`."
)
_LISTENING_HOOKS = (
    "pytest_runtest_logfinish",
    "pytest_runtest_logreport",
    "pytest_runtest_logstart",
    "pytest_sessionfinish",
    "pytest_sessionstart",
    "pytest_terminal_summary",
    "pytest_unconfigure",
    "pytest_warning_recorded",
)


def bound_to_host(config: pytest.Config) -> str | None:
    """Why the tests cannot leave this process: a plugin object that does more than listen cannot follow."""
    for plugin in listeners(config):
        acts = (name.startswith("pytest_") and name not in _LISTENING_HOOKS for name in dir(plugin))
        if any(acts) or pytest_private.has_fixtures(plugin):
            return f"pytest.main() was given a {type(plugin).__name__} object, which acts on the tests"
    return None


def host_command() -> list[str]:
    executable, *rest = entry_command(__name__)
    return [executable, *subprocess._args_from_interpreter_flags(), *rest]  # type: ignore[attr-defined]


def host_arguments(config: pytest.Config) -> object:
    plugins = [
        plugin if isinstance(plugin, str) else plugin.__name__  # type: ignore[attr-defined]
        for plugin in config.invocation_params.plugins or ()
        if isinstance(plugin, str) or pytest_private.is_importable_plugin(plugin)
    ]
    return list(map(str, config.invocation_params.args)), plugins, list(sys.path), list(sys.argv)


def main() -> NoReturn:
    (arguments, plugins, sys.path[:], sys.argv[:]), measurement = fetch_job().plan.arguments
    with other_plugins.measuring(measurement):
        sys.exit(pytest.main(arguments, plugins))


def listeners(config: pytest.Config) -> list[object]:
    given = config.invocation_params.plugins or ()
    return [
        plugin
        for plugin in given
        if not isinstance(plugin, str) and not pytest_private.is_importable_plugin(plugin)
    ]


def is_redirected() -> bool:
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__


class PytestMainCaller:
    """Runs in the caller's process, and replays the run to the plugin objects that the caller gave.

    `hazard` says why the tests cannot run in a fork. `go_on` takes a job in a fork that already has the
    conftests, and runs the rest of this pytest.
    """

    def __init__(
        self,
        config: pytest.Config,
        plan: Plan,
        workspace: Workspace,
        hazard: str | None,
        go_on: Callable[[Job], int] | None = None,
    ) -> None:
        self._config = config
        self._plan = plan
        self._workspace = workspace
        self._hazard = hazard
        self._go_on = go_on
        self._console = pytest_private.Console(config)
        self._listeners = listeners(config)

    def run(self) -> int | None:
        """Returns None if pytest is to go on, into a session that only the listeners hear."""
        if not self._listeners:
            status = self._run_tests(None)
            if status == pytest.ExitCode.NO_TESTS_COLLECTED:
                return self._look_in_caller()
            return status
        self._dismiss_plugins()
        self._config.add_cleanup(self._workspace.remove)  # A listener may end the session before the tests.
        self._config.pluginmanager.register(self)
        return None

    def _look_in_caller(self) -> int:
        """PyTorch's runner collects from the calling script's memory, and takes "no tests" for success."""
        given = self._config.invocation_params
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        paths = (os.path.realpath(given.dir / str(word).partition("::")[0]) for word in given.args)
        if self._hazard is None or script is None or os.path.realpath(script) not in paths:
            return pytest.ExitCode.NO_TESTS_COLLECTED
        print(
            "gpuflaky: a new process found no tests, so they are looked for in the caller.", file=sys.stderr
        )
        return pytest.main([*map(str, given.args), "--gpuflaky-mode=observe"], given.plugins)

    def run_after_incident(self, console: pytest_private.Console) -> None:
        """The tests run here first."""
        self._console = console
        self._config.pluginmanager.register(_AfterIncident(self._take_over), "gpuflaky-caller")

    def _take_over(self, session: pytest.Session, handed: HandedOver) -> NoReturn:
        """The caller's own context is spent, so a supervisor runs the rest, and this process only listens."""
        self._console.mute()
        self._dismiss_plugins()
        self._config.pluginmanager.register(self)
        self._plan.notices.append(Notice(_LACKING.format(self._hazard)))
        _end_session(self._run_tests(session, handed))

    def _dismiss_plugins(self) -> None:
        """Keep only the listeners and what they need. The others have their say in the test processes."""
        self._stand_aside()
        manager = self._config.pluginmanager
        kept = [manager, *self._listeners, *map(manager.get_plugin, _ESSENTIAL_PLUGINS)]
        if manager.has_plugin("session"):
            kept += map(manager.get_plugin, _SESSION_PLUGINS)
        for plugin in manager.get_plugins():
            if plugin is not None and not any(plugin is other for other in kept):
                manager.unregister(plugin)
        self._config.option.durations = None

    def _stand_aside(self) -> None:
        """Stop measuring and capturing here, which would get in the way of the test processes' own."""
        other_plugins.stop_pytest_cov(self._config)
        pytest_private.stop_capturing(self._config)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        """A listener may set variables for the tests, which the test processes must then have too."""
        self._console.mute()  # The test processes have the terminal.
        before = dict(os.environ)
        yield
        changed = {name: value for name, value in os.environ.items() if before.get(name) != value}
        removed = before.keys() - os.environ.keys()
        kept = {name: value for name, value in self._plan.environ.items() if name not in removed}
        self._plan = replace(self._plan, environ=kept | changed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> NoReturn:
        _end_session(self._run_tests(session))

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self) -> None:
        self._console.unmute()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self) -> Generator[None]:
        """Inside the reporter's own summary, so only what the listeners add is shown."""
        self._console.unmute()
        try:
            yield
        finally:
            self._console.mute()

    def _run_tests(self, listening: pytest.Session | None, handed: HandedOver | None = None) -> int:
        """Run the tests under a supervisor, and then let the `listening` session hear their reports."""
        if listening is None and self._go_on is None:
            self._stand_aside()
        with tempfile.TemporaryDirectory(prefix="gpuflaky-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            journal = folder / "journal"
            coverage = folder / "coverage"
            measurement = other_plugins.measurement_into(coverage)
            plan = replace(
                self._plan, arguments=(self._plan.arguments, measurement), journal_copy=str(journal)
            )
            with (
                _Outlet(sys.stdout, sys.__stdout__, folder / "stdout") as stdout,
                _Outlet(sys.stderr, sys.__stderr__, folder / "stderr") as stderr,
            ):
                wait_for_run = None
                if self._hazard is None:
                    wait_for_run = self._fork(plan, stdout.inlet, stderr.inlet)
                if wait_for_run is None:
                    plan = replace(plan, apart_from_caller=True)
                    link, process = spawn_supervisor(plan, self._workspace, stdout.inlet, stderr.inlet)
                    wait_for_run = partial(wait_for_supervisor, link, process.wait, self._workspace)
                if self._go_on is not None:
                    self._stand_aside()
                stdout.follow()
                stderr.follow()
                status = wait_for_run()
            if coverage.exists():
                other_plugins.merge_coverage([coverage])
            if listening is not None and self._listeners and journal.exists():
                _replay(listening, journal, handed)
        return status

    def _fork(self, plan: Plan, *inlets: int | None) -> Callable[[], int] | None:
        def use_inlets() -> None:
            for standard, inlet in enumerate(inlets, start=1):
                if inlet is not None:
                    os.dup2(inlet, standard)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__

        # The caller may have seeded the generator, which must then not be seeded anew.
        plan = replace(plan, random_state=None)
        kind = TemplateKind(forking.heavy_modules(), None)
        result = split(plan, self._workspace, kind, lambda: None, use_inlets)
        if isinstance(result, Job):
            return self._run_in_fork(result)
        return result

    def _run_in_fork(self, job: Job) -> NoReturn:
        """The caller's own code must not run on here."""
        status: object = pytest.ExitCode.INTERNAL_ERROR
        try:
            with other_plugins.own_exit_handlers():
                status = self._run_pytest(job)
        except SystemExit as leaving:
            status = leaving.code or 0
        except pytest.UsageError as error:
            print(*(f"ERROR: {text}\n" for text in error.args), sep="\n", file=sys.stderr)
            status = pytest.ExitCode.USAGE_ERROR
        except BaseException:
            traceback.print_exc()
        finally:
            forking.flush_output()
            os._exit(status if isinstance(status, int) else 1)

    def _run_pytest(self, job: Job) -> int:
        if self._go_on is not None:
            return self._go_on(job)
        other_plugins.stop_measuring()
        pytest_private.stop_rewriting(self._config)
        os.environ[JOB_VARIABLE] = job.address
        main()


class _AfterIncident:
    """Catches the hand-over of a run whose tests began in the caller of `pytest.main()`."""

    def __init__(self, take_over: Callable[[pytest.Session, HandedOver], NoReturn]) -> None:
        self._take_over = take_over

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Out here, other plugins have ended what they do around a test, such as a time-out."""
        try:
            return (yield)
        except HandedOver as handed:
            self._take_over(session, handed)


def _end_session(status: int) -> NoReturn:
    pytest.exit("The tests ran in other processes", next((c for c in pytest.ExitCode if c == status), status))


def _replay(session: pytest.Session, journal: Path, handed: HandedOver | None) -> None:
    if handed is not None:
        replay.replay_all(session, journal, handed.journal_bytes, handed.shown)
        return
    reader = JournalReader(journal)
    reader.catch_up()
    for report in unpack(reader.state.collection_reports)[0]:
        session.config.hook.pytest_collectreport(report=report)
    replay.replay_all(session, journal, 0, ())


class _Outlet(contextlib.ExitStack):
    """`inlet` is a descriptor whose output reaches `stream`, or None if the inherited one does.

    It is a file and not a pipe, whose end would never come while a test's daemon held it.
    """

    def __init__(self, stream: TextIO, standard: TextIO | None, path: Path) -> None:
        super().__init__()
        stream.flush()
        self._stream = stream
        self._path = path
        self._ended = threading.Event()
        self.inlet = None
        if stream is not standard:
            self.inlet = self.enter_context(path.open("ab")).fileno()

    def follow(self) -> None:
        """Call this after the fork, which a thread would rule out."""
        if self.inlet is not None:
            self.callback(in_background(self._copy).join)
            self.callback(self._ended.set)

    def _copy(self) -> None:
        decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))("replace")
        last = False
        with self._path.open("rb", buffering=0) as source:
            while not last:
                last = self._ended.wait(_COPY_SECONDS)
                if text := decoder.decode(source.read(), final=last):
                    self._stream.write(text)
                    self._stream.flush()
