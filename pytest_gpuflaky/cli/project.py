"""Find a project's settings the way the plugin does, without running pytest."""

import json
import os
import sys
from pathlib import Path

import click
import pytest

from pytest_gpuflaky import plugin
from pytest_gpuflaky.cli import warn
from pytest_gpuflaky.compat.pytest_private import ini_table, ini_value, read_configuration
from pytest_gpuflaky.options import OPTIONS
from pytest_gpuflaky.settings import DEFAULT_REGISTRY, Settings, misspelt_settings, resolve_settings
from pytest_gpuflaky.support import InputError

registry_option = click.option(
    "--registry", metavar="PATH", help="The registry. Default: the plugin's, usually gpuflaky.toml."
)
history_option = click.option(
    "--history", metavar="PATH", help="The folder of run records. Default: the plugin's, usually .gpuflaky."
)


def project_settings(registry: str | None = None, history: str | None = None) -> Settings:
    """`registry` and `history` are the command's own options, which come before the project's."""
    try:
        config = read_configuration(plugin)
        ini = {option.key: ini_value(config, option.key) for option in OPTIONS}
    except (pytest.UsageError, pytest.fail.Exception, ValueError, TypeError, OSError) as error:
        raise InputError(f"The pytest configuration cannot be read: {error}") from None
    given = {"gpuflaky_registry": registry, "gpuflaky_history": history}
    flags = vars(config.known_args_namespace) | {key: value for key, value in given.items() if value}
    for notice in misspelt_settings(os.environ, ini_table(config), config.rootpath):
        warn(notice)
    return resolve_settings(flags, os.environ, ini, config.rootpath, Path.cwd())


def settings_for_reading(registry: str | None, history: str | None = None) -> Settings:
    """A misspelt path would otherwise pass for an empty quarantine, or for a clean history."""
    settings = project_settings(registry, history)
    if settings.registry != settings.root / DEFAULT_REGISTRY and not os.path.exists(settings.registry):
        warn(f"the registry {settings.registry} does not exist, so it has no entries.")
    if history and settings.history and not os.path.exists(settings.history):
        warn(f"the history {settings.history} does not exist, so it has no runs.")
    return settings


def _print_retention(folders: list[str]) -> None:
    """For `quarantine.retention`, which runs this module on a copy of the default branch's configuration."""
    for folder in folders:
        os.chdir(folder)
        settings = project_settings()
        is_default = settings.registry == settings.root / DEFAULT_REGISTRY
        registry = None
        if not is_default:
            registry = str(settings.registry)
        print(json.dumps({"days": settings.history_days, "registry": registry}))


if __name__ == "__main__":
    _print_retention(sys.argv[1:])
