"""Contain, retry and quarantine GPU errors in pytest.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

    from pytest_gpuflaky.errors import GpuError, classify

__all__ = ["GpuError", "classify"]


def __getattr__(name: str) -> object:
    # Every pytest run imports this package, and a healthy one never needs the error tables.
    if name in __all__:
        from pytest_gpuflaky import errors

        return getattr(errors, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Load the plugin proper when this package is named with `-p` and entry points are not loaded."""
    from pytest_gpuflaky import plugin

    if not pluginmanager.is_registered(plugin):
        pluginmanager.register(plugin, "gpuflaky")
