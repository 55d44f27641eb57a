"""The machine's cards, and which of them CUDA would show to a process. Nothing here starts CUDA."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from pytest_gpuflaky.gpu.nvml import (
    DEADLINE_SECONDS,
    PATIENT_SECONDS,
    Nvml,
    NvmlStuck,
    NvmlUnavailable,
    consult,
    wait_for_late_call,
)
from pytest_gpuflaky.gpu.probe import ASCEND, HIP, loaded_cuda_driver, mapped
from pytest_gpuflaky.records.model import Card


class Inventory(NamedTuple):
    cards: tuple[Card, ...] = ()
    driver: str | None = None
    cuda: str | None = None
    unanswered: str | None = None
    """A clause, if NVML gave no answer in time. The machine may then have cards all the same."""


@dataclass(frozen=True)
class Device:
    """A physical card as NVML lists it."""

    index: int
    handle: Any
    """None for a card that NVML counts but cannot reach."""
    card: Card
    lost: bool = False
    instances: Mapping[str, Any] = field(default_factory=dict)
    """The handles of its MIG instances, by UUID."""

    @property
    def label(self) -> str:
        details = ", ".join(filter(None, (self.card.name, self.card.uuid)))
        if details:
            return f"GPU {self.index} ({details})"
        return f"GPU {self.index}"

    @property
    def memories(self) -> dict[str, Any]:
        """The handles that have memory of their own, by the UUID that CUDA gives them."""
        instances = {f"GPU-{_digits(uuid)}": handle for uuid, handle in self.instances.items()}
        return instances or ({} if self.handle is None else {self.card.uuid: self.handle})

    def answers_to(self, identifier: str) -> bool:
        """For a UUID or its start. CUDA does not say whether its UUID is a card's or a MIG instance's."""
        wanted = _digits(identifier)
        return bool(wanted) and any(
            _digits(uuid).startswith(wanted) for uuid in (self.card.uuid, *self.instances)
        )


def inventory(environ: Mapping[str, str], every_card: bool = False, wait: bool = True) -> Inventory:
    """Empty without NVML. `wait` for a slow one wherever the answer changes what runs."""

    def take(nvml: Nvml) -> Inventory:
        devices = list_devices(nvml)
        if every_card:
            chosen = devices
        else:
            chosen = visible_devices(devices, environ)
        return Inventory(tuple(device.card for device in chosen if device.card.uuid), *versions(nvml))

    try:
        if wait:
            wait_for_late_call()
        return consult(take, PATIENT_SECONDS if wait else DEADLINE_SECONDS)
    except NvmlStuck as problem:
        return Inventory(unanswered=str(problem))
    except NvmlUnavailable:
        return Inventory()


def visible_device_ids(environ: Mapping[str, str], unanswered: Callable[[str], object] = str) -> list[str]:
    """One value for CUDA_VISIBLE_DEVICES for each GPU that a process with this environment can use.

    Without NVML, these are the values that the variable lists. `unanswered` hears if it was too slow.
    """
    listed = _listed_ids(environ)
    try:
        wait_for_late_call()
        devices = consult(list_devices, PATIENT_SECONDS)
    except NvmlUnavailable as problem:
        if isinstance(problem, NvmlStuck):
            unanswered(str(problem))
        return listed or []
    if listed is not None:
        ordered = _in_cuda_order(devices, environ)
        return list(takewhile(lambda identifier: _resolve(identifier, ordered), listed))
    instances = [uuid for device in devices for uuid in device.instances]
    return instances or [str(number) for number in range(len(devices))]


def versions(nvml: Nvml) -> tuple[str | None, str | None]:
    """The driver's version, and the newest CUDA that it supports."""
    cuda = nvml.ask("nvmlSystemGetCudaDriverVersion")
    return nvml.ask("nvmlSystemGetDriverVersion"), f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None


def list_devices(nvml: Nvml) -> list[Device]:
    return [_describe(nvml, index) for index in range(nvml.ask("nvmlDeviceGetCount") or 0)]


def visible_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    ordered = _in_cuda_order(devices, environ)
    listed = _listed_ids(environ)
    if listed is None:
        return ordered
    found: dict[int, Device] = {}
    for identifier in listed:
        device = _resolve(identifier, ordered)
        if device is None:
            break
        found[device.index] = device
    return list(found.values())


def _describe(nvml: Nvml, index: int) -> Device:
    handle = nvml.ask("nvmlDeviceGetHandleByIndex", index)
    if handle is None:
        return Device(index, None, Card("", ""), lost=nvml.says_lost("nvmlDeviceGetHandleByIndex", index))
    capability = nvml.ask("nvmlDeviceGetCudaComputeCapability", handle)
    memory = nvml.ask("nvmlDeviceGetMemoryInfo", handle)
    card = Card(
        uuid=nvml.ask("nvmlDeviceGetUUID", handle) or "",
        name=nvml.ask("nvmlDeviceGetName", handle) or "",
        compute_capability="{}.{}".format(*capability) if capability else None,
        memory_bytes=memory.total if memory else None,
    )
    lost = memory is None and nvml.says_lost("nvmlDeviceGetMemoryInfo", handle)
    return Device(index, handle, card, lost, _mig_instances(nvml, handle))


def _mig_instances(nvml: Nvml, handle: Any) -> dict[str, Any]:
    mode = nvml.ask("nvmlDeviceGetMigMode", handle)
    if not mode or not mode[0]:
        return {}
    slots = range(nvml.ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
    instances = (nvml.ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots)
    return {
        uuid: instance
        for instance in instances
        if instance is not None and (uuid := nvml.ask("nvmlDeviceGetUUID", instance))
    }


def _listed_ids(environ: Mapping[str, str]) -> list[str] | None:
    """None if every card is visible. As in CUDA, the first invalid entry ends the list."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return None
    entries = (entry.strip() for entry in environ["CUDA_VISIBLE_DEVICES"].split(","))
    return list(takewhile(re.compile(r"[0-9]{1,9}|(?:GPU|MIG)-\S+").fullmatch, entries))


def _in_cuda_order(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """NVML counts in bus order. CUDA puts the fastest card first, which among unlike cards is a guess."""
    if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or not all(
        d.card.compute_capability for d in devices
    ):
        return list(devices)
    return sorted(devices, key=lambda device: -float(device.card.compute_capability or 0))


def _resolve(identifier: str, ordered: Sequence[Device]) -> Device | None:
    if identifier.isdecimal():
        if int(identifier) < len(ordered):
            return ordered[int(identifier)]
        return None
    matches = [device for device in ordered if device.answers_to(identifier)]
    if not matches:
        # A lost card no longer tells its UUID, so it is the one that nothing else accounts for.
        matches = [device for device in ordered if device.lost and not device.card.uuid][:1]
    if len(matches) != 1:
        return None
    return matches[0]


def _digits(identifier: str) -> str:
    """Older drivers name a MIG instance MIG-GPU-<the card's UUID>/<number>/<number>."""
    return identifier.partition("/")[0].removeprefix("MIG-").removeprefix("GPU-").lower()


# What CUDA shows this process, and what it would show a new one.

_ASK = """
import ctypes as c, sys
cuda = c.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, context, free, total = c.c_int(), c.c_void_p(), c.c_size_t(), c.c_size_t()
code = cuda.cuInit(0) or cuda.cuDeviceGetCount(c.byref(count))
if not code and sys.argv[1:]:
    code = cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0) or cuda.cuCtxSetCurrent(context)
    code = code or cuda.cuMemGetInfo_v2(c.byref(free), c.byref(total))
print(count.value, code, total.value - free.value)
"""
_STUB_LIBRARY = 34
_ANSWER_SECONDS = 60
_Popen = subprocess.Popen  # Taken now: the test that failed may have replaced it.


class VisibleCards(NamedTuple):
    """What CUDA shows a new process."""

    cards: int
    code: int
    """The driver's answer."""
    used_bytes: int
    """On the first card, if a context was asked for."""


def cards_seen() -> int:
    """By this process. 0 if it has not started the driver, which this does not do either."""
    cuda = loaded_cuda_driver()
    count = c_int()
    started = (
        cuda is not None and hasattr(cuda, "cuDeviceGetCount") and not cuda.cuDeviceGetCount(byref(count))
    )
    return count.value if started else 0


def look_in_new_process(environ: Mapping[str, str], with_context: bool = False) -> VisibleCards | None:
    """None where no NVIDIA driver is installed."""
    command = [sys.executable, "-I", "-S", "-c", _ASK]
    if with_context:
        command.append("context")
    with _Popen(
        command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        with contextlib.suppress(subprocess.TimeoutExpired):
            words = child.communicate(timeout=_ANSWER_SECONDS)[0].split()
            sight = None
            if child.returncode == 0:
                sight = VisibleCards(*map(int, words[-3:]))
            if sight and sight.code == _STUB_LIBRARY:
                return None
            return sight
        child.kill()
    return VisibleCards(0, 0, 0)


def why_no_gpu(environ: Mapping[str, str]) -> str:
    """A sentence, if a process with these variables has no usable GPU. Other makers' cards are not judged."""
    if cards_seen() or mapped(HIP, ASCEND) or ((sight := look_in_new_process(environ)) and sight.cards):
        return ""
    if sight is None:
        return "No NVIDIA driver is installed."
    hidden = environ.get("CUDA_VISIBLE_DEVICES")
    return "CUDA finds no usable GPU" + (
        "." if hidden is None else f", with CUDA_VISIBLE_DEVICES={hidden!r}."
    )


class CardCensus:
    """Whether a new process has the cards that earlier ones had. Make it just after collection."""

    def __init__(self, had: int, had_in_collection: int) -> None:
        self._had = had
        self._environ = dict(os.environ)
        # What was skipped for want of a card stays skipped, even if the card has come back since.
        self._count = None
        if had_in_collection and (seen := cards_seen()) < had_in_collection:
            self._count = seen

    def why_fewer(self) -> str:
        if self._count is None and self._had and cards_seen() < self._had:
            sight = look_in_new_process(self._environ)
            self._count = sight.cards if sight else self._had
        if self._count is None or self._count >= self._had:
            return ""
        had = "1 GPU"
        if self._had != 1:
            had = f"{self._had} GPUs"
        return f"After a restart, CUDA shows {self._count} of the {had} that the run began with."
