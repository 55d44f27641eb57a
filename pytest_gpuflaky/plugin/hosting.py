"""`pytest.main()`: the caller keeps its pid and threads, and the tests run in new processes."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import pytest

from pytest_gpuflaky.plugin import internals, replay
from pytest_gpuflaky.plugin.worker import fetch_job
from pytest_gpuflaky.process.front import attend, entry_command, spawn_supervisor
from pytest_gpuflaky.process.link import in_background
from pytest_gpuflaky.process.messages import Plan
from pytest_gpuflaky.process.workspace import Workspace

_LISTENING_HOOKS = (
    "pytest_configure",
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
        if not isinstance(plugin, str) and not internals.is_importable_plugin(plugin):
            acts = (name.startswith("pytest_") and name not in _LISTENING_HOOKS for name in dir(plugin))
            if any(acts) or internals.has_fixtures(plugin):
                return f"pytest.main() was given a {type(plugin).__name__} object, which acts on the tests"
    return None


def host_command() -> list[str]:
    executable, *rest = entry_command(__name__)
    return [executable, *subprocess._args_from_interpreter_flags(), *rest]  # type: ignore[attr-defined]


def host_arguments(config: pytest.Config) -> object:
    plugins = [
        plugin if isinstance(plugin, str) else plugin.__name__  # type: ignore[attr-defined]
        for plugin in config.invocation_params.plugins or ()
        if isinstance(plugin, str) or internals.is_importable_plugin(plugin)
    ]
    return list(map(str, config.invocation_params.args)), plugins, list(sys.path), list(sys.argv)


def main() -> None:
    arguments, plugins, sys.path[:], sys.argv[:] = fetch_job().plan.arguments
    sys.exit(pytest.main(arguments, plugins))


class Host:
    """Runs in the caller's process, and replays the run to the plugin objects that the caller gave."""

    def __init__(self, config: pytest.Config, plan: Plan, workspace: Workspace) -> None:
        self._config, self._plan, self._workspace = config, plan, workspace
        given = config.invocation_params.plugins or ()
        self._listeners = [
            p for p in given if not isinstance(p, str) and not internals.is_importable_plugin(p)
        ]

    def run(self) -> int:
        if not self._listeners:
            return self._run_tests(self._plan)
        with tempfile.TemporaryDirectory(prefix="gpuflaky-") as folder:
            journal = Path(folder, "journal")
            journal.touch()
            status = self._run_tests(replace(self._plan, journal_copy=str(journal)))
            return internals.run_listening_session(
                self._config, self._listeners, status, lambda session: replay.replay_all(session, journal)
            )

    def _run_tests(self, plan: Plan) -> int:
        internals.stop_capturing(self._config)
        sys.stdout.flush()
        sys.stderr.flush()
        redirected = sys.stdout is not sys.__stdout__
        link, process = spawn_supervisor(plan, self._workspace, subprocess.PIPE if redirected else None)
        if process.stdout is None:
            return attend(link, process.wait, self._workspace)
        with open(os.dup(process.stdout.fileno()), errors="replace") as output, process.stdout:
            copier = in_background(_copy_lines, output)
            status = attend(link, process.wait, self._workspace)
            copier.join()
        return status


def _copy_lines(output: TextIO) -> None:
    with contextlib.suppress(ValueError):
        shutil.copyfileobj(output, sys.stdout, 256)
