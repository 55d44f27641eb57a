"""Tell a bad test from a bad machine, from what NVML saw while the test ran."""

import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from ctypes import c_void_p, cast
from math import inf
from typing import Any, NamedTuple

from pytest_gpuflaky.errors import xids
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.gpu.cards import Device, list_devices, visible_devices
from pytest_gpuflaky.gpu.nvml import (
    Damage,
    Nvml,
    NvmlStuck,
    NvmlUnavailable,
    gibibytes,
    import_pynvml,
    read_damage,
    read_holders,
    within_deadline,
)

# An Xid can reach NVML a moment after CUDA has returned the error.
_XID_DELAY_MILLISECONDS = 20
# A failing card can raise Xids without end.
_MOST_FINDINGS = 1000
_MOST_HOLDERS = 5
_DAMAGE_INTERVAL_SECONDS = 1.0


class Health(NamedTuple):
    blames_card: bool = False
    lost: bool = False
    notes: tuple[str, ...] = ()


class _Finding(NamedTuple):
    seen_at: float
    card_index: int
    text: str
    blames_card: bool


class HealthMonitor:
    """No method raises, and none waits longer than NVML's deadline. No thread runs between calls."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = dict(environ)
        self._watch: _Watch | None = None

    def start(self) -> None:
        """Call this before the tests: NVML keeps no Xids from before."""

        def begin() -> None:
            # Assigned here, so that an NVML that starts after its deadline is still put to use.
            self._watch = _Watch(Nvml(api), self._environ)

        with suppress(NvmlUnavailable):
            api = import_pynvml()
            within_deadline(begin)

    def examine(
        self, uuids: Iterable[str], error: GpuError | None, own_pids: Collection[int], since: float
    ) -> Health:
        """What happened since then on these cards; with none named, on all that the run can see."""
        watch = self._watch
        if watch is None:
            return Health()
        out_of_memory = error is not None and error.category == "memory"
        try:
            return within_deadline(lambda: watch.examine(uuids, since, own_pids if out_of_memory else None))
        except NvmlStuck as problem:
            return Health(notes=(f"The card's health is unknown: {problem}.",))
        except NvmlUnavailable:
            return Health()

    def lost(self) -> str | None:
        """A sentence, if a card of this run is gone. Xids bear no time, so each call also dates new ones."""
        watch = self._watch
        if watch is None:
            return None
        with suppress(NvmlUnavailable):
            within_deadline(watch.poll)
        return watch.describe_loss()

    def close(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            with suppress(NvmlUnavailable):
                within_deadline(watch.close)


class _Watch:
    def __init__(self, nvml: Nvml, environ: Mapping[str, str]) -> None:
        self._nvml = nvml
        self._devices = list_devices(nvml)
        self._visible = visible_devices(self._devices, environ)
        self._ours = {device.index for device in self._visible}
        self._lost = {device.index for device in self._devices if device.lost}
        self._findings: deque[_Finding] = deque(maxlen=_MOST_FINDINGS)
        # Every card is watched, since a conftest may yet choose other cards than the environment did.
        reachable = [device for device in self._devices if device.handle is not None]
        self._by_address = {_address(device.handle): device for device in reachable}
        self._events = nvml.ask("nvmlEventSetCreate")
        if self._events is not None:
            for device in reachable:
                kind = nvml.api.nvmlEventTypeXidCriticalError
                nvml.ask("nvmlDeviceRegisterEvents", device.handle, kind, self._events)
        self._damage = {device.index: read_damage(nvml, device.handle) for device in reachable}
        self._damage_read_at = time.monotonic()

    def examine(self, uuids: Iterable[str], since: float, own_pids: Collection[int] | None) -> Health:
        named = {d.index: d for uuid in uuids for d in self._devices if d.answers_to(uuid)}
        self._ours.update(named)
        devices = named or {device.index: device for device in self._visible}
        self.poll(thorough=True)
        findings = [each for each in self._findings if each.card_index in devices and each.seen_at >= since]
        notes = list(dict.fromkeys(finding.text for finding in findings))
        if own_pids is not None:
            notes += filter(None, (self._describe_memory(device, own_pids) for device in devices.values()))
        if loss := self.describe_loss():
            notes.append(loss)
        return Health(bool(loss) or any(found.blames_card for found in findings), bool(loss), tuple(notes))

    def poll(self, thorough: bool = False) -> None:
        self._drain_events(_XID_DELAY_MILLISECONDS if thorough else 0)
        ours = [device for device in self._by_address.values() if device.index in self._ours]
        self._lost.update(d.index for d in ours if self._nvml.says_lost("nvmlDeviceGetMemoryInfo", d.handle))
        if thorough or time.monotonic() - self._damage_read_at >= _DAMAGE_INTERVAL_SECONDS:
            self._damage_read_at = time.monotonic()
            for device in ours:
                self._compare_damage(device)

    def describe_loss(self) -> str | None:
        labels = [self._devices[index].label for index in sorted(self._lost & self._ours)]
        if not labels:
            return None
        return (
            f"{' and '.join(labels)} {'is' if len(labels) == 1 else 'are'} lost (Xid 79, off the bus): "
            "the machine is at fault, not the tests. Reboot it, then run `gpuflaky doctor`."
        )

    def close(self) -> None:
        if self._events is not None:
            self._nvml.ask("nvmlEventSetFree", self._events)
        self._nvml.close()

    def _drain_events(self, wait_milliseconds: int) -> None:
        if self._events is None:
            return
        for _ in range(_MOST_FINDINGS):
            event = self._nvml.ask("nvmlEventSetWait_v2", self._events, wait_milliseconds)
            if event is None:
                return
            wait_milliseconds = 0
            if device := self._by_address.get(_address(event.device)):
                xid = event.eventData
                # Now, so that the ECC error behind an Xid is dated like the Xid itself.
                self._damage_read_at = -inf
                self._note(device, f"reported {xids.describe_xid(xid)}", xids.blames_card(xid))
                if xid == xids.LOST:
                    self._lost.add(device.index)

    def _compare_damage(self, device: Device) -> None:
        before, now = self._damage[device.index], read_damage(self._nvml, device.handle)
        if now == Damage():
            return
        self._damage[device.index] = now
        if errors := _growth(before.ecc_errors, now.ecc_errors):
            self._note(device, f"counted {errors} new uncorrectable ECC error{'s' * (errors > 1)}")
        if _growth(before.remapped_rows, now.remapped_rows):
            self._note(device, "remapped a memory row after an uncorrectable error")
        if _growth(before.repair_failed, now.repair_failed):
            self._note(device, "failed to remap a damaged memory row")

    def _note(self, device: Device, text: str, blames_card: bool = True) -> None:
        self._findings.append(_Finding(time.time(), device.index, f"{device.label} {text}.", blames_card))

    def _describe_memory(self, device: Device, own_pids: Collection[int]) -> str | None:
        if device.handle is None:
            return None
        memory = self._nvml.ask("nvmlDeviceGetMemoryInfo", device.handle)
        holders = read_holders(self._nvml, device.handle)
        clauses = [f"had {gibibytes(memory.used)} of {gibibytes(memory.total)} in use"] if memory else []
        if others := [holder for holder in holders or () if holder.pid not in own_pids]:
            more = f" and {len(others) - _MOST_HOLDERS} more" if len(others) > _MOST_HOLDERS else ""
            clauses.append(f"was shared with {', '.join(map(str, others[:_MOST_HOLDERS]))}{more}")
        elif holders is not None:
            clauses.append("listed no other process")
        return f"After the failure, {device.label} {', and '.join(clauses)}." if clauses else None


def _growth(before: int | None, now: int | None) -> int:
    return 0 if before is None or now is None else max(0, now - before)


def _address(handle: Any) -> int | None:
    """A lost card answers no question, so its events are matched by handle."""
    return cast(handle, c_void_p).value
