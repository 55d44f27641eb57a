"""NVML, whose every call may be unsupported, missing or stuck."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from ctypes import CDLL
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

DEADLINE_SECONDS = 3.0
# Without persistence mode, NVML takes seconds for each card that it wakes.
PATIENT_SECONDS = 30.0
PROHIBITED = 2
EXCLUSIVE = 3
_UNCORRECTED = 1
_SINCE_DRIVER_LOAD = 0

# A call that missed its deadline. It may hold NVML's lock, so no other is made until it returns.
_stuck: threading.Thread | None = None
_stuck_since = 0.0


class NvmlUnavailable(Exception):
    """Its text completes the sentence "Nothing is known about the cards: ..."."""


class NvmlStuck(NvmlUnavailable):
    pass


class Nvml:
    """An initialised NVML. Open and use it only inside `within_deadline`."""

    def __init__(self, api: Any) -> None:
        self.api = api
        try:
            api.nvmlInit()
        except api.NVMLError as error:
            raise NvmlUnavailable(f"NVML did not start ({error})") from None

    def ask(self, function: str, *arguments: object) -> Any:
        """The answer, or None if there is none."""
        try:
            answer = getattr(self.api, function)(*arguments)
        except (self.api.NVMLError, AttributeError, UnicodeError):
            return None
        if isinstance(answer, bytes):
            return answer.decode(errors="replace")
        return answer

    def says_lost(self, function: str, *arguments: object) -> bool:
        try:
            getattr(self.api, function)(*arguments)
        except self.api.NVMLError as error:
            return bool(error.value == self.api.NVML_ERROR_GPU_IS_LOST)
        return False

    def close(self) -> None:
        self.ask("nvmlShutdown")


def import_pynvml() -> Any:
    try:
        if sys.platform != "win32":
            # Far cheaper than the import, which a machine with no driver is thus spared.
            CDLL("libnvidia-ml.so.1")
    except OSError:
        raise NvmlUnavailable("no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)") from None
    try:
        with warnings.catch_warnings():
            # The deprecated distribution named pynvml warns on import, which `-W error` would make fatal.
            warnings.simplefilter("ignore")
            import pynvml
    except Exception as error:
        raise NvmlUnavailable(f"pynvml cannot be imported ({error}); install nvidia-ml-py") from None
    return pynvml


def within_deadline(work: Callable[[], T], seconds: float = DEADLINE_SECONDS) -> T:
    """Run `work` on a thread that is gone on return, unless it is stuck. Raises only NvmlUnavailable."""
    global _stuck, _stuck_since
    if _stuck and _stuck.is_alive():
        raise NvmlStuck("NVML is not answering")
    results: list[T] = []
    failures: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run, name="gpuflaky-nvml", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise NvmlUnavailable(f"no thread could be started to ask NVML ({error})") from None
    thread.join(seconds)
    if results:
        return results[0]
    if not failures:
        _stuck = thread
        _stuck_since = time.monotonic() - seconds
        raise NvmlStuck(f"NVML did not answer within {seconds:g} seconds")
    [failure] = failures
    raise failure if isinstance(failure, NvmlUnavailable) else NvmlUnavailable(f"NVML failed ({failure!r})")


def wait_for_late_call() -> None:
    """Give a call that has missed a short deadline the rest of the long one."""
    if _stuck:
        _stuck.join(max(0.0, _stuck_since + PATIENT_SECONDS - time.monotonic()))


def consult(work: Callable[[Nvml], T], seconds: float = DEADLINE_SECONDS) -> T:
    """Open NVML, run `work` and close it again, all within the deadline."""
    api = import_pynvml()

    def session() -> T:
        nvml = Nvml(api)
        try:
            return work(nvml)
        finally:
            nvml.close()

    return within_deadline(session, seconds)


class Damage(NamedTuple):
    """None where the card does not say."""

    ecc_errors: int | None = None
    """Uncorrectable ones, since the driver was loaded."""
    remapped_rows: int | None = None
    """Rows replaced after an uncorrectable error, in the card's whole life."""
    repair_pending: bool | None = None
    repair_failed: bool | None = None


class Holder(NamedTuple):
    """A process that NVML lists as using a card."""

    pid: int
    name: str | None
    memory_bytes: int | None
    is_local: bool = False
    """Whether a process here has that pid and uses CUDA. In a container, NVML may list the host's pids."""

    def __str__(self) -> str:
        name = ""
        if self.name:
            name = f" ({self.name})"
        amount = ""
        if self.memory_bytes is not None:
            amount = f" with {gibibytes(self.memory_bytes)}"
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
    holders = [
        Holder(process.pid, _program(nvml, process.pid), process.usedGpuMemory, _uses_cuda(process.pid))
        for process in processes
    ]
    return sorted(holders, key=lambda holder: -(holder.memory_bytes or 0))


def gibibytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"


def _program(nvml: Nvml, pid: int) -> str | None:
    """Only the program's name: a process can put its arguments, secrets and all, into its title."""
    words = (nvml.ask("nvmlSystemGetProcessName", pid) or "").split()
    if not words:
        return None
    return os.path.basename(words[0])


def _uses_cuda(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return b"/libcuda.so" in maps.read()
    except OSError:
        return False


def is_taken(mode: int | None, holders: Sequence[Holder]) -> bool:
    """Whether an exclusive card would refuse a new process. An MPS server holds one in order to share it."""
    is_shared = any("mps-server" in (holder.name or "") for holder in holders)
    return mode == EXCLUSIVE and bool(holders) and not is_shared
