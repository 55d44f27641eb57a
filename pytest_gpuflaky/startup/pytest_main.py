"""`pytest.main()`: the caller keeps its pid and threads, and the tests run in new processes."""

import codecs
import contextlib
import locale
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NoReturn, TextIO

import pytest

from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.ipc.journal import JournalReader
from pytest_gpuflaky.ipc.link import in_background
from pytest_gpuflaky.ipc.messages import Plan, fetch_job
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.plugin.packing import unpack
from pytest_gpuflaky.supervisor.front import attend, entry_command, spawn_supervisor
from pytest_gpuflaky.testprocess import report_replay

_COPY_SECONDS = 0.05
# All that a session needs when it only replays: the listeners may read the terminal reporter's `stats`.
_ESSENTIAL_PLUGINS = ("fixtures", "main", "mark", "pytestconfig", "runner", "terminal")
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
    for plugin in config.invocation_params.plugins or ():
        if not isinstance(plugin, str) and not pytest_private.is_importable_plugin(plugin):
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


def main() -> None:
    (arguments, plugins, sys.path[:], sys.argv[:]), measurement = fetch_job().plan.arguments
    with other_plugins.measuring(measurement):
        sys.exit(pytest.main(arguments, plugins))


class PytestMainCaller:
    """Runs in the caller's process, and replays the run to the plugin objects that the caller gave."""

    def __init__(self, config: pytest.Config, plan: Plan, workspace: Workspace) -> None:
        self._config, self._plan, self._workspace = config, plan, workspace
        self._console = pytest_private.Console(config)
        given = config.invocation_params.plugins or ()
        self._listeners = [
            p for p in given if not isinstance(p, str) and not pytest_private.is_importable_plugin(p)
        ]

    def run(self) -> int | None:
        """Returns None if pytest is to go on, into a session that only the listeners hear."""
        other_plugins.stop_pytest_cov(self._config)
        pytest_private.stop_capturing(self._config)
        if not self._listeners:
            return self._run_tests(None)
        manager = self._config.pluginmanager
        kept = [manager, *self._listeners, *map(manager.get_plugin, _ESSENTIAL_PLUGINS)]
        for plugin in manager.get_plugins():
            if plugin is not None and not any(plugin is each for each in kept):
                manager.unregister(plugin)
        self._config.option.durations = None
        self._config.add_cleanup(self._workspace.remove)  # A listener may end the session before the tests.
        manager.register(self)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        self._console.mute()  # The test processes have the terminal.
        before = dict(os.environ)
        yield
        changed = {name: value for name, value in os.environ.items() if before.get(name) != value}
        removed = before.keys() - os.environ.keys()
        kept = {name: value for name, value in self._plan.environ.items() if name not in removed}
        self._plan = replace(self._plan, environ=kept | changed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> NoReturn:
        status = self._run_tests(session)
        pytest.exit(
            "The tests ran in other processes", next((c for c in pytest.ExitCode if c == status), status)
        )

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

    def _run_tests(self, listening: pytest.Session | None) -> int:
        with tempfile.TemporaryDirectory(prefix="gpuflaky-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            journal, coverage = folder / "journal", folder / "coverage"
            plan = replace(
                self._plan,
                arguments=(self._plan.arguments, other_plugins.measurement_into(coverage)),
                journal_copy=str(journal),
            )
            with (
                _leading_to(sys.stdout, sys.__stdout__, folder / "stdout") as stdout,
                _leading_to(sys.stderr, sys.__stderr__, folder / "stderr") as stderr,
            ):
                link, process = spawn_supervisor(plan, self._workspace, stdout, stderr)
                status = attend(link, process.wait, self._workspace)
            if coverage.exists():
                other_plugins.merge_coverage([coverage])
            if listening is not None and journal.exists():
                _replay(listening, journal)
        return status


def _replay(session: pytest.Session, journal: Path) -> None:
    reader = JournalReader(journal)
    reader.catch_up(last_test=-1)
    for report in unpack(reader.state.collection_reports)[0]:
        session.config.hook.pytest_collectreport(report=report)
    report_replay.replay_all(session, journal)


@contextlib.contextmanager
def _leading_to(stream: TextIO, standard: TextIO | None, path: Path) -> Iterator[int | None]:
    """A descriptor whose output reaches `stream`, or None if the inherited one does.

    It is a file and not a pipe, whose end would never come while a test's daemon held it.
    """
    stream.flush()
    if stream is standard:
        yield None
        return
    ended = threading.Event()
    with path.open("ab") as inlet, path.open("rb", buffering=0) as outlet:
        copier = in_background(_follow, outlet, stream, ended)
        try:
            yield inlet.fileno()
        finally:
            ended.set()
            copier.join()


def _follow(source: BinaryIO, stream: TextIO, ended: threading.Event) -> None:
    decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))("replace")
    last = False
    while not last:
        last = ended.wait(_COPY_SECONDS)
        if text := decoder.decode(source.read(), final=last):
            stream.write(text)
            stream.flush()
