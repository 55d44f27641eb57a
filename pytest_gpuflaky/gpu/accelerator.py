"""What a run asks of its hardware. Another accelerator is a module with these methods, named in `MODULES`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from pytest_gpuflaky.gpu.probe import CardUsage, ContextProbe, Ruin, driver_started

if TYPE_CHECKING:
    from pytest_gpuflaky.errors.model import GpuError
    from pytest_gpuflaky.gpu.cards import Inventory
    from pytest_gpuflaky.gpu.health import CardMemory, Health

MODULES: list[str] = []
"""Each has `find() -> Accelerator | None`, which must be quick and start no driver."""


class Probe(Protocol):
    """In the test process. It never starts the driver, and leaves what the test left as it was."""

    def check(self) -> Ruin | None: ...
    def cards_in_use(self) -> tuple[str, ...]: ...
    def read_memory(self, read_pools: Callable[[int], tuple[int, int]]) -> tuple[CardUsage, ...]: ...


class Monitor(Protocol):
    """Outside the test process, where there is a supervisor. No method raises or waits without end."""

    def start(self) -> None: ...
    def lost(self) -> str | None: ...
    def examine(
        self, uuids: Iterable[str], error: "GpuError | None", own_pids: Collection[int], since: float
    ) -> "Health": ...
    def memory(self, uuids: Iterable[str] = ()) -> tuple["CardMemory", ...]: ...
    def memory_at_start(self) -> tuple["CardMemory", ...]: ...
    def close(self) -> None: ...


class Accelerator(Protocol):
    def probe(self) -> Probe: ...
    def monitor(self, environ: Mapping[str, str]) -> Monitor: ...
    def inventory(self, environ: Mapping[str, str]) -> "Inventory": ...
    def driver_started(self) -> bool: ...


class Nvidia:
    """CUDA's driver and NVML. Without them it finds nothing, and says nothing."""

    def probe(self) -> Probe:
        return ContextProbe()

    def monitor(self, environ: Mapping[str, str]) -> Monitor:
        from pytest_gpuflaky.gpu.health import HealthMonitor

        return HealthMonitor(environ)

    def inventory(self, environ: Mapping[str, str]) -> "Inventory":
        from pytest_gpuflaky.gpu.cards import inventory

        return inventory(environ, wait=False)

    def driver_started(self) -> bool:
        return driver_started()


@cache
def accelerator() -> Accelerator:
    found: Iterable[Accelerator | None] = (import_module(name).find() for name in MODULES)
    return next(filter(None, found), Nvidia())
