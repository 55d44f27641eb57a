"""The hooks that a `conftest.py` or a plugin can implement."""

from typing import Any

from pluggy import HookspecMarker

hookspec = HookspecMarker("pytest")


@hookspec(firstresult=True)
def pytest_gpuflaky_probe(item: Any) -> str | None:
    """After each test, beside the CUDA probe: why this process is spoiled, if it is.

    A reason counts as a sticky, retryable `fault`.
    """


@hookspec
def pytest_gpuflaky_environment(config: Any) -> dict[str, str] | None:
    """Once a run: more facts for the record, for `gpuflaky diff` and for the report's clusters."""


@hookspec
def pytest_gpuflaky_verdict(test: dict[str, Any]) -> None:
    """Once for each test with a verdict, in the process that reports. `test` is its entry in the record."""
