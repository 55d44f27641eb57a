"""What a run needs to know about its machine. It lives in the supervisor, or in a run that has none."""

import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from ctypes import c_void_p, cast
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from pytest_gpuflaky.core.ladder import Stop
from pytest_gpuflaky.errors import xids
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.gpu.cards import Device, list_devices, visible_devices
from pytest_gpuflaky.gpu.memory import Kept, Series, largest_leaks, starved_skips
from pytest_gpuflaky.gpu.nvml import (
    Damage,
    Holder,
    Nvml,
    NvmlStuck,
    NvmlUnavailable,
    gibibytes,
    import_pynvml,
    is_taken,
    read_damage,
    read_holders,
    wait_for_late_call,
    within_deadline,
)
from pytest_gpuflaky.records.model import Attempt, Environment, Leak, Notice
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support.text import counted

GPU_LOST = Stop("A GPU is lost: the machine is at fault, not the tests.")
_SLOW_SECONDS = 0.9
_MOST_NAMED = 3


class MachineMonitor:
    """The cards' health and memory, for any thread. Call `watch` before the first test."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], notices: list[Notice]) -> None:

        self._settings = settings
        self._environ = environ
        self._notices = notices
        self._monitor = HealthMonitor(environ)
        self._lock = threading.Lock()
        self._examined_at = 0.0
        self._lost = False
        self._started_slowly = False
        self._starved: set[str] = set()
        self._starvation: Notice | None = None
        self._starvers: dict[str, int] = {}
        self._described: Environment | None = None

    def watch(self) -> None:
        began = time.monotonic()
        self._monitor.start()
        self._started_slowly = time.monotonic() - began > _SLOW_SECONDS

    def has_lost_a_gpu(self) -> bool:
        with self._lock:
            if not self._lost and (loss := self._monitor.lost()):
                self._lost = True
                self._notices.append(Notice(loss, "error"))
            return self._lost

    def examine(
        self, attempt: Attempt, cards: tuple[str, ...], since: float, own_pids: Collection[int]
    ) -> Attempt:
        """The attempt, with what NVML saw while it ran."""
        with self._lock:
            health = self._monitor.examine(cards, attempt.error, own_pids, max(since, self._examined_at))
            self._examined_at = time.time()
        return replace(attempt, blames_card=health.blames_card, health=health.notes)

    def memory(self, cards: tuple[str, ...] = ()) -> tuple["CardMemory", ...]:
        with self._lock:
            return self._monitor.memory(cards)

    def memory_at_start(self) -> dict[str, "CardMemory"]:
        return {card.uuid: card for card in self._monitor.memory_at_start()}

    def free_at_start(self) -> dict[str, int]:
        return {
            uuid: free
            for uuid, card in self.memory_at_start().items()
            if (free := card.free_bytes) is not None
        }

    def leaks(
        self, series: Series, shared: bool, own_pids: Callable[[], Collection[int]] = lambda: [os.getpid()]
    ) -> list[Leak]:
        """`shared`: other processes of the run may use the same cards. Skips due to a leak get a notice."""
        free = self.free_at_start()
        if not (largest_leaks(series, free, shared) or any(reading.skipped_with for _, reading in series)):
            return []
        ours = {}
        pids = own_pids()
        # A healthy run does not wait for an NVML that was slow to start.
        if free:
            for card in self.memory():
                # A process that has ended is no longer listed, which says nothing of what it held.
                is_listed = any(holder.pid in pids for holder in card.holders or ())
                if is_listed and (held := card.held_by(pids)) is not None:
                    ours[card.uuid] = held
        if not shared:
            for nodeid, culprits in starved_skips(series, free, ours):
                self.note_starved(nodeid, culprits)
        return [Leak(*leak) for leak in largest_leaks(series, free, shared, ours=ours)]

    def note_starved(self, nodeid: str, culprits: Sequence[Kept]) -> None:
        """This test was skipped or xfailed for want of what those had kept. The run has one such notice."""
        from pytest_gpuflaky.gpu.nvml import gibibytes

        self._starved.add(nodeid)
        for kept in culprits:
            name = kept.nodeids[-1]
            if len(kept.nodeids) > 1:
                name = f"the tests from {kept.nodeids[0]} to {name}"
            self._starvers[name] = kept.kept_bytes
        largest = heapq.nlargest(_MOST_NAMED, self._starvers, key=self._starvers.__getitem__)
        amounts = [f"{name} kept {gibibytes(self._starvers[name])}" for name in largest]
        if len(self._starvers) > _MOST_NAMED:
            amounts.append(f"{len(self._starvers) - _MOST_NAMED} more kept less")
        if len(self._starved) == 1:
            skipped = nodeid
        else:
            skipped = f"{len(self._starved)} tests, such as {nodeid},"
        if self._starvation in self._notices:
            self._notices.remove(self._starvation)
        self._starvation = Notice(
            f"A leak left {skipped} skipped or xfailed for want of GPU memory: {', '.join(amounts)}. "
            "Free that, so that the tests after it can run."
        )
        self._notices.append(self._starvation)

    def describe(self, environ: Mapping[str, str]) -> Environment:
        """`environ` is what the tests saw, which a conftest may have changed."""
        from pytest_gpuflaky.gpu.environment import describe_environment, gpu_variables

        settings = self._settings
        known = self._described
        same_cards = environ.get("CUDA_VISIBLE_DEVICES") == self._environ.get("CUDA_VISIBLE_DEVICES")
        # A slow NVML may have answered since.
        if known is None or not same_cards or (not known.gpus and self._started_slowly):
            known = describe_environment(settings.root, environ, settings.variables)
            self._described = known if same_cards else self._described
        return replace(known, variables=gpu_variables(environ, settings.variables))

    def close(self) -> None:
        self._monitor.close()


# Tell a bad test from a bad machine, from what NVML saw while the test ran.

# The tests do not wait for a slow NVML, which goes on starting beside them.
_START_SECONDS = 1.0
# An Xid can reach NVML a moment after CUDA has returned the error.
_XID_DELAY_MILLISECONDS = 20
# A failing card can raise Xids without end.
_MOST_FINDINGS = 1000
_MOST_HOLDERS = 5
_DAMAGE_INTERVAL_SECONDS = 1.0
LEAST_SHARE = 0.05
"""A smaller share of a card explains nothing: a test that allocates without end would fail anyway."""


class Health(NamedTuple):
    blames_card: bool = False
    lost: bool = False
    notes: tuple[str, ...] = ()


class CardMemory(NamedTuple):
    """One card or MIG instance at one moment. None where NVML refuses to say."""

    uuid: str
    label: str
    used_bytes: int | None
    total_bytes: int | None
    holders: tuple[Holder, ...] | None
    """The largest first."""
    taken: bool = False
    """Whether it is exclusive and held, so that a new process would get error 46."""

    @property
    def free_bytes(self) -> int | None:
        if self.used_bytes is None or self.total_bytes is None:
            return None
        return self.total_bytes - self.used_bytes

    @property
    def unlisted_bytes(self) -> int | None:
        """In use, but by no listed process. NVML leaves out those of other containers."""
        amounts = [holder.memory_bytes for holder in self.holders or ()]
        if self.used_bytes is None or None in amounts:
            return None
        return max(0, self.used_bytes - sum(filter(None, amounts)))

    def held_by(self, pids: Collection[int]) -> int | None:
        """None where NVML gives no amounts, or may be listing the host's pids."""
        holders = self.holders or ()
        amounts = [holder.memory_bytes for holder in holders if holder.pid in pids]
        pids_are_local = bool(amounts) or any(holder.is_local for holder in holders)
        if pids_are_local and None not in amounts:
            return sum(filter(None, amounts))
        return None

    def is_much(self, amount: int | None) -> bool:
        return (amount or 0) > LEAST_SHARE * (self.total_bytes or 0)


class _Finding(NamedTuple):
    seen_at: float
    card_index: int
    text: str
    blames_card: bool


class HealthMonitor:
    """No method raises, and each has a deadline. No thread runs between calls, once NVML has started."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = dict(environ)
        self._watch: _Watch | None = None
        self._started_late = False

    def start(self) -> None:
        """Call this before the tests: NVML keeps no Xids from before."""

        def begin() -> None:
            # Assigned here, so that an NVML that starts after its deadline is still put to use.
            self._watch = _Watch(Nvml(api), self._environ)

        try:
            api = import_pynvml()
            within_deadline(begin, _START_SECONDS)
        except NvmlUnavailable as problem:
            self._started_late = isinstance(problem, NvmlStuck)

    def examine(
        self, uuids: Iterable[str], error: GpuError | None, own_pids: Collection[int], since: float
    ) -> Health:
        """What happened since then on these cards; with none named, on all that the run can see."""
        watch = self._await_watch()
        if watch is None and self._started_late:
            return Health(notes=("The card's health is unknown: NVML has not started.",))
        if watch is None:
            return Health()
        out_of_memory = error is not None and error.category == "memory"
        try:
            return within_deadline(
                lambda: watch.examine(list(uuids), since, own_pids if out_of_memory else None)
            )
        except NvmlStuck as problem:
            return Health(notes=(f"The card's health is unknown: {problem}.",))
        except NvmlUnavailable:
            return Health()

    def memory(self, uuids: Iterable[str] = ()) -> tuple[CardMemory, ...]:
        """These cards now; with none named, all that the run can see. Empty where NVML does not answer."""
        if watch := self._await_watch():
            with suppress(NvmlUnavailable):
                return within_deadline(lambda: watch.read_memory(uuids))
        return ()

    def memory_at_start(self) -> tuple[CardMemory, ...]:
        """Empty if NVML started late, when the tests may already have taken some."""
        if self._watch and not self._started_late:
            return self._watch.memory_at_start
        return ()

    def lost(self) -> str | None:
        """A sentence, if a card of this run is gone. Xids bear no time, so each call also dates new ones."""
        watch = self._watch
        if watch is None:
            return None
        with suppress(NvmlUnavailable):
            within_deadline(watch.poll)
        return watch.describe_loss()

    def close(self) -> None:
        watch = self._watch
        self._watch = None
        if watch is not None:
            with suppress(NvmlUnavailable):
                within_deadline(watch.close)

    def _await_watch(self) -> "_Watch | None":
        """After a GPU error, the answer is worth waiting for."""
        if self._watch is None and self._started_late:
            wait_for_late_call()
        return self._watch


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
        self.memory_at_start = self.read_memory(())

    def read_memory(self, uuids: Iterable[str]) -> tuple[CardMemory, ...]:
        wanted = list(uuids)
        return tuple(
            self._read_memory(uuid, device.label, handle)
            for device in self._choose(wanted).values()
            for uuid, handle in device.memories.items()
            if uuid in wanted or device.memories.keys().isdisjoint(wanted)
        )

    def examine(self, uuids: Sequence[str], since: float, own_pids: Collection[int] | None) -> Health:
        devices = self._choose(uuids)
        self.poll(thorough=True)
        findings = [
            found for found in self._findings if found.card_index in devices and found.seen_at >= since
        ]
        notes = list(dict.fromkeys(finding.text for finding in findings))
        if own_pids is not None:
            notes += filter(None, (_describe_memory(card, own_pids) for card in self.read_memory(uuids)))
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
        before = self._damage[device.index]
        now = read_damage(self._nvml, device.handle)
        if now == Damage():
            return
        self._damage[device.index] = now
        if errors := _growth(before.ecc_errors, now.ecc_errors):
            self._note(device, f"counted {counted(errors, 'new uncorrectable ECC error')}")
        if _growth(before.remapped_rows, now.remapped_rows):
            self._note(device, "remapped a memory row after an uncorrectable error")
        if _growth(before.repair_failed, now.repair_failed):
            self._note(device, "failed to remap a damaged memory row")

    def _note(self, device: Device, text: str, blames_card: bool = True) -> None:
        self._findings.append(_Finding(time.time(), device.index, f"{device.label} {text}.", blames_card))

    def _choose(self, uuids: Iterable[str]) -> dict[int, Device]:
        named = {d.index: d for uuid in uuids for d in self._devices if d.answers_to(uuid)}
        self._ours.update(named)
        return named or {device.index: device for device in self._visible}

    def _read_memory(self, uuid: str, label: str, handle: Any) -> CardMemory:
        memory = self._nvml.ask("nvmlDeviceGetMemoryInfo", handle)
        holders = read_holders(self._nvml, handle)
        taken = is_taken(self._nvml.ask("nvmlDeviceGetComputeMode", handle), holders or ())
        used = None
        if memory:
            used = memory.total - memory.free
        total = memory.total if memory else None
        return CardMemory(uuid, label, used, total, None if holders is None else tuple(holders), taken)


def _describe_memory(card: CardMemory, own_pids: Collection[int]) -> str | None:
    clauses = []
    if card.used_bytes is not None and card.total_bytes:
        clauses.append(f"had {gibibytes(card.used_bytes)} of {gibibytes(card.total_bytes)} in use")
    if others := [holder for holder in card.holders or () if holder.pid not in own_pids]:
        if len(others) > _MOST_HOLDERS:
            more = f" and {len(others) - _MOST_HOLDERS} more"
        else:
            more = ""
        clauses.append(f"was shared with {', '.join(map(str, others[:_MOST_HOLDERS]))}{more}")
    elif card.holders is not None and card.is_much(card.unlisted_bytes):
        clauses.append("listed no other process, though it leaves out those of other containers")
    elif card.holders is not None:
        clauses.append("listed no other process")
    if not clauses:
        return None
    return f"After the failure, {card.label} {', and '.join(clauses)}."


def _growth(before: int | None, now: int | None) -> int:
    if before is None or now is None:
        return 0
    return max(0, now - before)


def _address(handle: Any) -> int | None:
    """A lost card answers no question, so its events are matched by handle."""
    return cast(handle, c_void_p).value
