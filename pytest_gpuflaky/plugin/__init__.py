"""The pytest entry point: options, markers, and the decision to switch on.

Every pytest run imports this, so the rest is imported only once it is needed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_gpuflaky.options import OPTIONS, RUN_VARIABLES

if TYPE_CHECKING:
    from pytest_gpuflaky.startup.activation import Activation

MARKERS = (
    "gpu_quarantine(issue, reason='', error=None, max_miss=None, expires=None, when=None): "
    "skip, linking the issue; with max_miss, run and excuse small numerical misses",
    "gpu_flaky(retries=None, raises=None, launch_blocking=True): change how this test is retried",
    "gpu_isolated: this test ruins its CUDA context on purpose, so give it a process of its own",
    "gpu_no_replay: never run this test again to put its state back after a restart",
)
_ACTIVATION: pytest.StashKey[Activation] = pytest.StashKey()
_ENVIRON: pytest.StashKey[dict[str, str]] = pytest.StashKey()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    from pytest_gpuflaky import hookspecs

    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpuflaky", "contain, retry and quarantine GPU errors")
    group.addoption("--gpuflaky", action="store_true", help="Switch pytest-gpuflaky on")
    group.addoption("--no-gpuflaky", action="store_true", help="Switch it off, however it was switched on")
    for option in OPTIONS:
        if option.metavar is None:
            group.addoption(option.flag, action="store_const", const="true", help=option.help)
        else:
            group.addoption(option.flag, metavar=option.metavar, help=option.help)
        parser.addini(option.key, option.help)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None]:
    early_config.stash[_ENVIRON] = dict(os.environ)  # Before any conftest can change it.
    if activation := _activation(early_config, early_config.known_args_namespace):
        activation.before_conftests(args)
    try:
        yield
    except Exception as error:
        if activation and type(error).__name__ == "ConftestImportFailure":
            activation.conftest_failed(error)
        raise


@pytest.hookimpl(tryfirst=True, specname="pytest_load_initial_conftests")
def pytest_once_capturing(early_config: pytest.Config) -> None:
    """The same hook again, but no wrapper: it runs after pytest's capture has begun, and before conftests."""
    if _ACTIVATION in early_config.stash:
        early_config.stash[_ACTIVATION].once_capturing()


def pytest_cmdline_main(config: pytest.Config) -> int | None:
    activation = _activation(config, config.option)
    if not activation:
        return None
    return activation.before_session()


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if activation := _activation(config, config.option):
        activation.configure()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Quarantine markers count even while the plugin is off. When it is on, `Quarantining` applies them."""
    if _ACTIVATION in config.stash:
        return
    parents = {item.parent for item in items}
    nodes = {*items, *(node for parent in parents if parent for node in parent.listchain())}
    if any(mark.name == "gpu_quarantine" for node in nodes for mark in node.own_markers):
        from pytest_gpuflaky.plugin.quarantining import apply_markers

        apply_markers(config, items)


def _activation(config: pytest.Config, options: object) -> Activation | None:
    """The run's `Activation`, made by the first hook that finds the plugin on. None while it is off."""
    if _ACTIVATION not in config.stash:
        asked = getattr(options, "gpuflaky", False) or config.pluginmanager.has_plugin("pytest_gpuflaky")
        asked = asked or any(name in os.environ for name in RUN_VARIABLES)
        if not asked or getattr(options, "no_gpuflaky", False):
            return None
        from pytest_gpuflaky.compat.pytest_private import stop_rewriting_package

        stop_rewriting_package(config)
        from pytest_gpuflaky.startup.activation import Activation

        if _ENVIRON in config.stash:
            environ = config.stash[_ENVIRON]
        else:
            environ = _first_environ()
        config.stash[_ACTIVATION] = Activation(config, environ)
    return config.stash[_ACTIVATION]


def _first_environ() -> dict[str, str]:
    """The variables with which the process began, where a conftest loaded us and may have changed some."""
    from pytest_gpuflaky.compat.pytest_private import entry_point

    if sys.platform != "linux" or entry_point() != "command":
        return dict(os.environ)
    with open("/proc/self/environ", "rb") as file:
        pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    return {name: value for name, equals, value in pairs if name and equals}
