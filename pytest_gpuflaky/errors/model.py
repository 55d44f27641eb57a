"""What the rest of the package knows about one GPU error."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Category = Literal["fault", "memory", "hardware", "setup", "collective", "library", "usage"]


@dataclass(frozen=True)
class GpuError:
    """One recognised GPU error."""

    code: int | None
    """The modern CUDA number, or None for an error that has none."""
    name: str
    sticky: bool
    """Whether the process that met it can no longer use its context."""
    category: Category
    message: str = ""
    """The line that named it, shortened."""
    signature: str = ""
    """Equal for errors with one cause, whatever their addresses, pids, ranks and paths."""
    permanent: bool = False
    """Whether a new process would meet it again for certain, as with "no kernel image"."""
    kernel: str | None = None
    """The faulting kernel, where the driver named it."""

    @property
    def label(self) -> str:
        if self.code is None:
            return self.name
        return f"CUDA error {self.code}, {self.name}"

    @property
    def breaks_memory_safety(self) -> bool:
        return self.code in (700, 710, 714, 715, 716, 717, 718)


class Quotation(NamedTuple):
    """A GPU error in what a test's processes wrote."""

    error: GpuError
    speaker: str | None
    """Who wrote it, where the output says: "Core pid=7", "rank 1", "Process SpawnProcess-1"."""
    text: str
    """Its traceback, or the lines around it."""
