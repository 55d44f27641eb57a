"""The pytest entry point: options, markers, and the decision to switch on."""

import os
from pathlib import Path

import pytest

from pytest_gpuflaky.options import OPTIONS

MARKERS = (
    "gpu_quarantine(issue, reason='', error=None, expires=None, when=None): skip, linking the issue",
    "gpu_flaky(retries=None, raises=None, launch_blocking=True): change how this test is retried",
    "gpu_isolated: this test ruins its CUDA context on purpose, so give it a process of its own",
)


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


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.no_gpuflaky or not (
        config.option.gpuflaky or config.pluginmanager.has_plugin("pytest_gpuflaky")
    ):
        return
    from pytest_gpuflaky.problems import InputError
    from pytest_gpuflaky.settings import resolve_settings

    ini = {option.key: config.getini(option.key) for option in OPTIONS}
    try:
        resolve_settings(vars(config.option), os.environ, ini, config.rootpath, Path.cwd())
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
