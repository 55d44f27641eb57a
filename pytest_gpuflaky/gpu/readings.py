"""What NVML can say about one card's memory: its damage, and who holds it."""

import os
from typing import Any, NamedTuple

from pytest_gpuflaky.gpu.nvml import Nvml

_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0


class Damage(NamedTuple):
    """None where the card does not say."""

    ecc_errors: int | None = None
    """Uncorrectable ones, since the driver was loaded."""
    remapped_rows: int | None = None
    """Rows replaced after an uncorrectable error, in the card's whole life."""
    repair_pending: bool | None = None
    repair_failed: bool | None = None


class Holder(NamedTuple):
    pid: int
    name: str | None
    memory_bytes: int | None

    def __str__(self) -> str:
        name = f" ({self.name})" if self.name else ""
        amount = "" if self.memory_bytes is None else f" with {gibibytes(self.memory_bytes)}"
        return f"pid {self.pid}{name}{amount}"


def read_damage(nvml: Nvml, handle: Any) -> Damage:
    errors = nvml.ask("nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _SINCE_DRIVER_LOAD)
    if rows := nvml.ask("nvmlDeviceGetRemappedRows", handle):
        _, uncorrected, pending, failed = rows
        return Damage(errors, uncorrected, bool(pending), bool(failed))
    # Before Ampere, cards retire pages instead.
    pending = nvml.ask("nvmlDeviceGetRetiredPagesPendingStatus", handle)
    return Damage(errors, repair_pending=None if pending is None else bool(pending))


def read_holders(nvml: Nvml, handle: Any) -> list[Holder] | None:
    """The largest first. None where the driver does not list processes."""
    processes = nvml.ask("nvmlDeviceGetComputeRunningProcesses", handle)
    if processes is None:
        return None
    holders = [Holder(each.pid, _program(nvml, each.pid), each.usedGpuMemory) for each in processes]
    return sorted(holders, key=lambda holder: -(holder.memory_bytes or 0))


def gibibytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"


def _program(nvml: Nvml, pid: int) -> str | None:
    """Only the program's name: a process can put its arguments, secrets and all, into its title."""
    words = (nvml.ask("nvmlSystemGetProcessName", pid) or "").split()
    return os.path.basename(words[0]) if words else None
