"""GPU memory: a reading after each test, and what a series of them says about who kept it."""

import os
import re
import sys
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from math import inf, isclose
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_gpuflaky.gpu.probe import CardUsage, ContextProbe, Pool

if TYPE_CHECKING:
    from pytest_gpuflaky.errors.model import GpuError
    from pytest_gpuflaky.gpu.monitor import CardMemory
    from pytest_gpuflaky.gpu.nvml import Holder

# Readings may take this long, and this share of the run beyond that.
_ALLOWANCE_SECONDS = 0.1
_SHARE_OF_RUN = 0.01
_SMALLEST_LEAK_BYTES = 1 << 20
# A context, and the kernels that load at first use, take some hundreds of MiB that no test can free.
_CONTEXT_BYTES = 1 << 30
# PyTorch counts cuBLAS's workspaces as live: 32 MiB for each thread and stream on an H100.
_WORKSPACES_BYTES = 300 << 20
# Tests that go on passing with this much of the card gone are living off it: it is a pool.
_WHOLE_CARD_SHARE = 0.9
_UNCOUNTED_POOLS = ("tensorflow", "rmm", "onnxruntime", "mxnet", "taichi")

_SIZE = r"([0-9][0-9,]{0,26}(?:\.[0-9]{1,9})?) ?(?:([KMGT])(?:i?B)?|bytes|B)\b"
_REQUEST = (
    r"(?:(?:\bto|cannot) allocate|allocating|alloc(?:ation)? of|requested|\bneeds?|\brequires?)\b"
    rf"[a-z (]{{0,40}}?{_SIZE}"
)
# PyTorch's words, then CuPy's.
_LIMIT = (rf"{_SIZE} allowed;", rf"limit set to: {_SIZE}")
_IN_USE = (rf"{_SIZE} is allocated by PyTorch", rf"allocated so far: {_SIZE}")
_OWN_CACHE = rf"{_SIZE} is reserved by PyTorch but unallocated"
_XLA_POOL_IS_FULL = "while trying to allocate"
_WANT_OF_MEMORY = (
    r"(?is)^(?!.*\b(?:cpu|host|system|shared|ram)\b).*?"
    r"\b(?:OOM|VRAM|(?:insufficient|enough|out of|needs?|requires?|free|low|little)\b.{0,40}\bmemory)\b"
)
_REASON_CHARACTERS = 1000

Moment = tuple[float, int]
"""The clock ticks since boot and the newest pid, or 0 in a process with no child. A process's start tick and
pid compare with it."""
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 0


class Reading(NamedTuple):
    """The cards' memory between two tests."""

    moment: Moment
    cards: tuple[CardUsage, ...] | None
    """Those that have a context. None where the reading was left out to save time."""
    fixtures: tuple[int, ...] = ()
    """A number for each wide fixture that took much memory, and has not ended yet."""
    skipped_with: str = ""
    """The error or the reason, if the test was skipped or xfailed for want of memory."""

    def as_plain_values(self) -> tuple[Any, ...]:
        """For the journal. Every test pays for this, and pickle is slow to name a class."""
        moment, cards, fixtures, skipped_with = self
        return moment, cards and tuple(map(tuple, cards)), fixtures, skipped_with

    @classmethod
    def restore(cls, values: tuple[Any, ...]) -> "Reading":
        moment, cards, fixtures, skipped_with = values
        return cls(moment, cards and tuple(map(CardUsage._make, cards)), fixtures, skipped_with)


Series = Sequence[tuple[str, Reading]]
"""One process's tests, each with the reading after its teardown. The first entry, whose name is not used,
is from before the first test."""


class Kept(NamedTuple):
    """Memory that was left behind on a card."""

    nodeids: tuple[str, ...]
    """One test, or all those between two readings where some were left out."""
    kept_bytes: int


class MemoryMeter:
    """Takes the readings, in the test process. It starts nothing, imports no framework and never raises."""

    def __init__(self, probe: ContextProbe) -> None:
        self._probe = probe
        self._clock = time.perf_counter  # Before a test can freeze it.
        self._due = 0.0
        self._last_cost = 0.0
        self._children_due = 0.0
        self._latest: tuple[CardUsage, ...] = ()
        self._latest_pid = 0
        self._reported = Reading((0, 0), ())
        self._fixtures: tuple[int, ...] = ()
        self._fixtures_seen = 0
        self._skipped_with = ""

    def read(self, always: bool = False) -> Reading:
        """Unless `always` is set, quick tests go without the cards' figures once those prove slow."""
        moment = self._now()
        self._latest_pid = moment[1]
        began = self._clock()
        skipped_with = self._skipped_with
        self._skipped_with = ""
        if began < self._due and not (always or skipped_with):
            return Reading(moment, None, self._fixtures)
        cards = self._read_cards()
        cost = self._clock() - began
        # One slow reading is a busy machine, and two are a slow driver.
        self._due = _next_due(self._due, began, min(cost, self._last_cost))
        self._last_cost = cost
        return Reading(moment, cards, self._fixtures, skipped_with)

    def note_fixture(self) -> Callable[[], None]:
        """A fixture that outlives the test has been set up. Call the result when it ends."""
        self._fixtures_seen += 1
        before = self._latest
        # A server that it has started holds memory which this process may have no context to see.
        may_serve = self._now()[1] not in (0, self._latest_pid)
        if _differ(before, self._read_cards() or (), share=0.05) or may_serve:
            self._fixtures = (*self._fixtures, self._fixtures_seen)
        return partial(self._forget_fixture, self._fixtures_seen)

    def note_skip(self, error: "GpuError | None", reason: str) -> None:
        """The test has been skipped or xfailed. Some suites look at the free memory, and meet no error."""
        reason = reason[:_REASON_CHARACTERS]
        if error is not None:
            self._skipped_with = error.message if error.category == "memory" else ""
        elif re.search(_WANT_OF_MEMORY, reason):
            self._skipped_with = reason

    def report_change(self, reading: Reading, report: Callable[[Reading], object]) -> None:
        """Pass a reading on if the memory that this process or its children hold may have changed."""
        if reading.cards is None:
            return
        last = self._reported
        began = self._clock()
        changed = reading.fixtures != last.fixtures or _differ(last.cards or (), reading.cards, share=0.01)
        has_children = bool(reading.moment[1])
        if changed or reading.skipped_with or has_children != bool(last.moment[1]):
            report(reading)
            self._due = _next_due(self._due, began, min(self._clock() - began, _ALLOWANCE_SECONDS / 10))
        elif has_children and not reading.cards and began >= self._children_due:
            report(reading)
            self._children_due = _next_due(self._children_due, began, self._clock() - began)
        else:
            return
        self._reported = reading

    def _read_cards(self) -> tuple[CardUsage, ...] | None:
        try:
            self._latest = self._probe.read_memory(_add_pools)
        except Exception:
            return None
        return self._latest

    def _forget_fixture(self, ended: int) -> None:
        self._fixtures = tuple(number for number in self._fixtures if number != ended)

    def _now(self) -> Moment:
        try:
            try:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                newest_pid = _newest_pid()
            except ChildProcessError:  # With no child, no pid needs placing within the tick.
                newest_pid = 0
            ticks = time.clock_gettime_ns(time.CLOCK_BOOTTIME) * _TICKS_A_SECOND // 10**9
        except Exception:  # Not Linux, or a fixture has replaced these functions.
            return 0, 0
        return ticks, newest_pid


def _next_due(due: float, began: float, cost_seconds: float) -> float:
    """When work that has just cost this much may be done again."""
    return max(due, began - _ALLOWANCE_SECONDS / _SHARE_OF_RUN) + cost_seconds / _SHARE_OF_RUN


def _newest_pid() -> int:
    file = os.open("/proc/loadavg", os.O_RDONLY)
    try:
        return int(os.read(file, 128).split()[-1])
    finally:
        os.close(file)


def _differ(before: Iterable[CardUsage], after: Iterable[CardUsage], share: float) -> bool:
    """Whether the memory in use has changed by that share of some card."""
    earlier = {card.uuid: card for card in before}
    for card in after:
        was = earlier.get(card.uuid) or CardUsage(card.uuid, 0, card.total_bytes)
        change = max(abs(card.used_bytes - was.used_bytes), abs(card.live_bytes - was.live_bytes))
        if change >= share * card.total_bytes:
            return True
    return False


def _torch_pool(torch: Any, number: int) -> Pool | None:
    if not torch.cuda.is_initialized():
        return None
    # memory_allocated and memory_reserved would each flatten and sort all of these statistics.
    stats = torch.cuda.memory_stats_as_nested_dict(number)
    return Pool(stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"])


def _cupy_pool(cupy: Any, number: int) -> Pool:
    pool = cupy.get_default_memory_pool()  # It answers for the current context's card.
    return Pool(pool.used_bytes(), pool.total_bytes())


def _paddle_pool(paddle: Any, number: int) -> Pool:
    return Pool(paddle.device.cuda.memory_allocated(number), paddle.device.cuda.memory_reserved(number))


def _jax_pool(jax: Any, number: int) -> Pool | None:
    # Listing the devices would start JAX, which then takes most of the card.
    if not sys.modules["jax._src.xla_bridge"].backends_are_initialized():
        return None
    [stats] = [device.memory_stats() for device in jax.local_devices() if device.local_hardware_id == number]
    in_use = stats["bytes_in_use"]
    return Pool(in_use, stats.get("pool_bytes") or in_use, int(stats.get("bytes_limit") or 0) or None)


_POOLS: dict[str, Callable[[Any, int], Pool | None]] = {
    "torch": _torch_pool,
    "cupy": _cupy_pool,
    "paddle": _paddle_pool,
    "jax": _jax_pool,
}


def _add_pools(card: CardUsage, number: int) -> CardUsage:
    """The card's figures, with those of the frameworks that are loaded."""
    modules = sys.modules
    for name, read in _POOLS.items():
        if name not in modules:
            continue
        try:
            pool = read(modules[name], number)
        except Exception:  # A build for the CPU, or a card that the framework has not used.
            continue
        if pool and type(pool.live_bytes) is type(pool.pooled_bytes) is int:  # Not a mock's answer.
            card = card._replace(
                live_bytes=card.live_bytes + pool.live_bytes,
                pooled_bytes=card.pooled_bytes + pool.pooled_bytes,
                xla_pool=pool if name == "jax" else card.xla_pool,
            )
    if not modules.keys().isdisjoint(_UNCOUNTED_POOLS):
        return card._replace(has_uncounted_pool=True)
    return card


def requested_bytes(message: str) -> int | None:
    """The size of the allocation that failed, where an error's text gives one."""
    return _size_in(message, _REQUEST)


def _size_in(message: str, *patterns: str) -> int | None:
    for pattern in patterns:
        if found := re.search(pattern, message, re.IGNORECASE):
            power = " KMGT".index((found[2] or " ").upper())
            return int(float(found[1].replace(",", "")) * (1 << 10 * power))
    return None


class Shortage(NamedTuple):
    """An out-of-memory error."""

    card: CardUsage
    """The fullest card at the failure."""
    requested_bytes: int | None
    room_in_pool_bytes: int | None = None
    """Set if the allocation met its pool's own limit, which no room on the card would have lifted."""
    own_cache_bytes: int = 0
    """What the failed allocator had cached itself, and so did not lack."""
    in_child: bool = False

    @classmethod
    def among(
        cls, cards: Iterable["CardUsage | CardMemory"], message: str, in_child: bool = False
    ) -> "Shortage | None":
        """Give the test process's figures, or NVML's where it has none. None if no card has any."""
        known = [
            card if isinstance(card, CardUsage) else CardUsage(card.uuid, card.used_bytes, card.total_bytes)
            for card in cards
            if card.used_bytes is not None and card.total_bytes
        ]
        if not known:
            return None
        card = min(known, key=lambda card: card.free_bytes)
        requested = requested_bytes(message)
        room = _room_in_full_pool(message, requested or 0, None if in_child else card.xla_pool)
        own_cache = None
        if not in_child:
            own_cache = _size_in(message, _OWN_CACHE)
        return cls(card, requested, room, own_cache or 0, in_child)

    @property
    def is_capped(self) -> bool:
        return self.room_in_pool_bytes is not None

    @property
    def may_lack_cache(self) -> bool:
        """A large cache is normal, so it takes more to blame one than to blame a leak."""
        if self.is_capped:
            return False
        free = self.card.free_bytes
        return self.in_child or (self.requested_bytes or 0) > free or free < self.card.total_bytes // 20

    def is_explained_by(self, held_bytes: int) -> bool:
        """Whether the allocation would have fitted with that much more room."""
        if self.room_in_pool_bytes is None:
            free = self.card.free_bytes
        else:
            free = self.room_in_pool_bytes
        if self.requested_bytes is not None and self.requested_bytes > free:
            # A test that fills the card by itself ends on a small request, which any trifle would explain.
            return held_bytes >= max(self.requested_bytes - free, self.card.total_bytes // 100)
        # The size is unknown, or the test has let go of memory since. Only a large share is evidence.
        return held_bytes > min(free, self.card.total_bytes // 4)

    def is_pool_sized(self, amount: int) -> bool:
        """Whether a retry that ends with that much has filled a pool, and not just leaked its request."""
        if amount >= _WHOLE_CARD_SHARE * self.card.total_bytes:
            return True
        return amount > _CONTEXT_BYTES and not _are_alike(amount, self.requested_bytes or 0)


def _room_in_full_pool(message: str, requested: int, xla_pool: Pool | None) -> int | None:
    limit = _size_in(message, *_LIMIT)
    in_use = _size_in(message, *_IN_USE)
    if limit is not None and in_use is not None:
        held = in_use + (_size_in(message, _OWN_CACHE) or 0)
        if held + requested > limit:
            return max(0, limit - held)
        return None
    if xla_pool and xla_pool.limit_bytes and _XLA_POOL_IS_FULL in message:
        room = xla_pool.limit_bytes - xla_pool.live_bytes
        # A pool that has all it may ever have asks nothing more of the card.
        if requested > room or xla_pool.pooled_bytes >= xla_pool.limit_bytes * 0.99:
            return room
    return None


def _are_alike(one: int, other: int) -> bool:
    """Whether two amounts could be the same piece of memory, with or without a context."""
    return isclose(one, other, rel_tol=0.02, abs_tol=_CONTEXT_BYTES)


def split_holders(
    at_failure: "CardMemory",
    at_start: "CardMemory | None",
    later: Iterable["CardMemory"],
    own: Collection[int],
) -> tuple[tuple["Holder", ...] | None, tuple["Holder", ...]]:
    """The holders that may be this run's, or None where NVML has no list; and those that are not.

    `own` are the pids of the test process and its descendants, `at_start` is from the start of the run
    and `later` from after they were ended. With the host's pids, a holder is another's if it was there
    before, if it stays, or if its amount changes, as a dead process's cannot.
    """
    if (holders := at_failure.holders) is None:
        return None, ()
    listings = [{holder.pid: holder.memory_bytes for holder in card.holders or ()} for card in later]
    earlier = {holder.pid for holder in (at_start and at_start.holders) or ()}
    pids_are_local = any(holder.pid in own or holder.is_local for holder in holders)

    def may_be_ours(holder: "Holder") -> bool:
        if pids_are_local:
            return holder.pid in own
        stays = bool(listings) and holder.pid in listings[-1]
        amounts = {listing.get(holder.pid, holder.memory_bytes) for listing in listings}
        changes = bool(amounts - {holder.memory_bytes})
        return not (holder.pid in earlier or stays or changes)

    ours = tuple(filter(may_be_ours, holders))
    return ours, tuple(holder for holder in holders if holder not in ours)


def find_culprits(
    series: Series,
    shortage: Shortage,
    free_before: Mapping[str, int],
    *,
    retry: Iterable[CardUsage] = (),
    retry_at_end: Iterable[CardUsage] = (),
    children: Sequence[Moment] = (),
    ours: Sequence["Holder"] | None = None,
) -> list[Kept]:
    """The earlier tests whose memory explains a shortage, in their order. Empty if they do not explain it.

    `free_before` gives each card's free bytes without the run. `retry` is what a new process holds with the
    test's wide fixtures, and `retry_at_end` what it holds after the test: neither is anybody's leak.
    `children` are the start ticks and pids of the descendants that use a GPU, and `ours` the first half of
    `split_holders`.
    """
    card = shortage.card
    readings = [*series, ("", Reading((inf, 0), (card,)))]
    idle = card.total_bytes - free_before.get(card.uuid, card.total_bytes)
    live, cached, rest, first = _follow(readings, card.uuid, idle)
    amounts = {holder.pid: holder.memory_bytes for holder in ours or ()}
    moments = [reading.moment for _, reading in readings]
    for child in sorted(children):
        born = bisect_left(moments, child)
        # Without its amount, a child answers for what was there when this process first looked.
        amount = amounts.get(child[1]) or (rest.amount_at(first) if born < first else 0)
        rest.move(amount, born)

    before_tests = idle + rest.amount_at(0)
    ready = _card_named(card.uuid, retry) or CardUsage(card.uuid, before_tests, card.total_bytes)
    live.release(ready.live_bytes, oldest_first=True)
    rest.release(ready.outside_pools_bytes - before_tests, oldest_first=True)
    cached.release(shortage.own_cache_bytes)
    if at_end := _card_named(card.uuid, retry_at_end):
        # What the test takes once, even alone, it had found already taken by an earlier one.
        live.excuse(shortage, at_end.live_bytes, at_end.live_bytes - ready.live_bytes)
        outside = at_end.outside_pools_bytes
        rest.excuse(shortage, outside - before_tests, outside - ready.outside_pools_bytes)
        cached.release(at_end.pooled_bytes - card.live_bytes, oldest_first=True)

    for growth in (live, cached, rest):
        growth.steps = [step for step in growth.steps if 0 < step.last < len(series)]
    rest.steps = [step for step in rest.steps if step.last != first or step.size >= _CONTEXT_BYTES]
    if ours is not None and None not in amounts.values():
        # The card's figure also grows with what a neighbour takes.
        rest.release(live.total + cached.total + rest.total - sum(filter(None, amounts.values())))

    # A child's pool has a limit of its own, in which nothing of this process lies.
    if shortage.is_capped and shortage.in_child:
        steps = []
    else:
        steps = live.steps
    if not shortage.is_capped and (children or not card.has_uncounted_pool):
        steps += rest.steps
    culprits = explaining(_by_test(series, steps), shortage)
    if not culprits and shortage.may_lack_cache:
        return explaining(_by_test(series, [*steps, *cached.steps]), shortage)
    return culprits


def explaining(suspects: Sequence[Kept], shortage: Shortage) -> list[Kept]:
    """Those that are no trifle, if together they explain the shortage."""
    sizes = sorted(kept.kept_bytes for kept in suspects)
    if not sizes or not shortage.is_explained_by(sum(sizes)):
        return []
    typical = sizes[bisect_left(list(accumulate(sizes)), sum(sizes) / 2)]
    return [kept for kept in suspects if kept.kept_bytes * 20 >= typical]


def without_pool(suspects: Sequence[Kept], shortage: Shortage, retry_at_end: int) -> list[Kept]:
    """The suspects but for one whose amount the test, alone, has taken for good too."""
    if shortage.is_pool_sized(retry_at_end):
        for position, kept in enumerate(suspects):
            if _are_alike(kept.kept_bytes, retry_at_end):
                return [*suspects[:position], *suspects[position + 1 :]]
    return list(suspects)


def shows_use(readings: Iterable[Reading | None]) -> bool:
    """Whether a process's readings could show a leak. Most need not be sent or judged."""
    distinct = {reading.cards for reading in readings if reading and reading.cards}
    return len(distinct) > 1 or any(card.used_bytes > _CONTEXT_BYTES for cards in distinct for card in cards)


def largest_leaks(
    series: Series,
    free_before: Mapping[str, int],
    shared: bool = False,
    most: int = 10,
    ours: Mapping[str, int] | None = None,
) -> list[tuple[str, int]]:
    """Tests and the bytes that they left behind. On a `shared` card, only the frameworks' counts say.

    Nobody has been hurt by these, so whatever a library might have taken once is left out. `ours` is
    what the run holds of each card after the series, where NVML says.
    """
    steps: list[_Step] = []
    for card in _latest_cards(series):
        live, rest = _lasting(series, card, free_before, ours)
        steps += _beyond_libraries(series, live, _WORKSPACES_BYTES)
        if not shared:
            # Beside a framework that counts its tensors, what is left is nearly all its libraries'.
            least = max(_CONTEXT_BYTES, card.total_bytes // 20 if card.pooled_bytes else 0)
            pool_bytes = _WHOLE_CARD_SHARE * free_before.get(card.uuid, card.total_bytes)
            steps += _beyond_libraries(series, [step for step in rest if step.size < pool_bytes], least)
    leaks = [(kept.nodeids[0], kept.kept_bytes) for kept in _by_test(series, steps)]
    return sorted(leaks, key=lambda leak: -leak[1])[:most]


def kept_so_far(series: Series, free_before: Mapping[str, int]) -> dict[str, list[Kept]]:
    """For each card, what the tests have left behind at the last reading."""
    return {
        card.uuid: _by_test(series, chain(*_lasting(series, card, free_before)))
        for card in _latest_cards(series)
    }


def starved_skips(
    series: Series, free_before: Mapping[str, int], ours: Mapping[str, int] | None = None
) -> Iterator[tuple[str, list[Kept]]]:
    """Tests that were skipped for want of memory that earlier tests never freed, each with those tests."""
    if not any(reading.skipped_with for _, reading in series):
        return
    steps = {
        card.uuid: sorted(chain(*_lasting(series, card, free_before, ours)), key=lambda step: step.last)
        for card in _latest_cards(series)
    }
    totals = {uuid: [0, *accumulate(step.size for step in steps[uuid])] for uuid in steps}
    for position, (nodeid, reading) in enumerate(series):
        if reading.skipped_with and (shortage := Shortage.among(reading.cards or (), reading.skipped_with)):
            uuid = shortage.card.uuid
            earlier = bisect_left(steps[uuid], position, key=lambda step: step.last)
            if shortage.is_explained_by(totals[uuid][earlier]):
                yield nodeid, explaining(_by_test(series, steps[uuid][:earlier]), shortage)


def _card_named(uuid: str, cards: Iterable[CardUsage]) -> CardUsage | None:
    return next((card for card in cards if card.uuid == uuid), None)


def _latest_cards(series: Series) -> Iterable[CardUsage]:
    return {card.uuid: card for _, reading in series for card in reading.cards or ()}.values()


def _lasting(
    series: Series, latest: CardUsage, free_before: Mapping[str, int], ours: Mapping[str, int] | None = None
) -> tuple[list["_Step"], list["_Step"]]:
    """What tests have kept to the last reading: as the frameworks count it, and outside their pools."""
    uuid = latest.uuid
    first = next(filter(None, (_card_named(uuid, reading.cards or ()) for _, reading in series)))
    idle = latest.total_bytes - free_before.get(uuid, 0)
    if first.outside_pools_bytes - idle < _CONTEXT_BYTES:
        idle = first.outside_pools_bytes
    live, _, rest, _ = _follow(series, uuid, idle)
    if ours and uuid in ours:
        # The card's figure also grows with what a neighbour takes.
        rest.release(rest.total + latest.pooled_bytes - ours[uuid])
    unfinished = set(series[-1][1].fixtures)

    def is_a_tests(step: _Step) -> bool:
        if step.last == 0:
            return False
        before = series[max(step.first - 1, 0)][1].fixtures
        return unfinished.isdisjoint(set(series[step.last][1].fixtures) - set(before))

    outside = [] if latest.has_uncounted_pool else rest.steps
    return list(filter(is_a_tests, live.steps)), list(filter(is_a_tests, outside))


def _beyond_libraries(series: Series, steps: Iterable["_Step"], least_bytes: int) -> list["_Step"]:
    """A library takes its memory once, so small amounts count only where case after case keeps one."""
    certain = [(series[step.last][0].partition("[")[0], step) for step in steps if step.first == step.last]
    by_function = Counter[str]()
    for function, step in certain:
        by_function[function] += step.size
    much = max(least_bytes, _CONTEXT_BYTES)
    return [step for function, step in certain if step.size >= least_bytes or by_function[function] > much]


class _Step(NamedTuple):
    """One rise of a figure."""

    first: int
    last: int
    """With `first`, the positions in the series of the tests that may have kept it."""
    size: int


class _Growth:
    """The rises of one figure that have not been taken back."""

    def __init__(self, level: int) -> None:
        self.steps: list[_Step] = []
        self._level = level

    @property
    def total(self) -> int:
        return sum(step.size for step in self.steps)

    def amount_at(self, position: int) -> int:
        return sum(step.size for step in self.steps if step.last == position)

    def follow(self, level: int, first: int, last: int) -> None:
        change = level - self._level
        self._level = level
        if change > 0:
            self.steps.append(_Step(first, last, change))
        elif change:
            self.release(-change)

    def release(self, amount: int, oldest_first: bool = False) -> None:
        """A figure does not say whose bytes were freed. Memory usually goes in the pieces that it came in."""
        in_order: Callable[[list[_Step]], Iterable[_Step]] = iter if oldest_first else reversed
        totals = accumulate(step.size for step in in_order(self.steps))
        run = next((total for total in totals if total >= amount * 0.98), 0)
        if amount >= _SMALLEST_LEAK_BYTES and not isclose(run, amount, rel_tol=0.02):
            whole = set()
            for step in sorted(in_order(self.steps), key=lambda step: -step.size):
                if step.size <= amount * 1.02:
                    whole.add(step)
                    amount -= step.size
            self.steps = [step for step in self.steps if step not in whole]
        end = 0 if oldest_first else -1
        while amount > 0 and self.steps:
            step = self.steps[end]
            if step.size > amount:
                self.steps[end] = step._replace(size=step.size - amount)
            else:
                del self.steps[end]
            amount -= step.size

    def excuse(self, shortage: Shortage, *amounts: int) -> None:
        """Drop the oldest step that matches one of these, which a retry has taken for good too."""
        pools = list(filter(shortage.is_pool_sized, amounts))
        for step in self.steps:
            if any(_are_alike(step.size, amount) for amount in pools):
                self.steps.remove(step)
                return

    def move(self, amount: int, position: int) -> None:
        """Give the test there that much of what has come since."""
        earlier = [step for step in self.steps if step.last < position]
        self.steps = [step for step in self.steps if step.last >= position]
        amount = min(amount, self.total)
        self.release(amount, oldest_first=True)
        self.steps = [*earlier, _Step(position, position, amount), *self.steps]


def _follow(series: Series, uuid: str, idle_bytes: int) -> tuple[_Growth, _Growth, _Growth, int]:
    """What the frameworks kept in use and in their caches, the rest, and the position of the first reading.

    A pool hides both leaks and frees from the driver, so these are followed apart.
    """
    live = _Growth(0)
    cached = _Growth(0)
    rest = _Growth(idle_bytes)
    since = 0
    positions = []
    for position, (_, reading) in enumerate(series):
        if reading.cards is None:
            continue
        for card in reading.cards:
            if card.uuid == uuid:
                live.follow(card.live_bytes, since, position)
                cached.follow(card.cached_bytes, since, position)
                rest.follow(card.outside_pools_bytes, since, position)
                positions.append(position)
        since = position + 1
    return live, cached, rest, positions[0]


def _by_test(series: Series, steps: Iterable[_Step]) -> list[Kept]:
    totals: dict[tuple[str, ...], int] = {}
    for step in sorted(steps):
        nodeids = tuple(nodeid for nodeid, _ in series[max(step.first, 1) : step.last + 1])
        totals[nodeids] = totals.get(nodeids, 0) + step.size
    return [Kept(nodeids, size) for nodeids, size in totals.items() if size >= _SMALLEST_LEAK_BYTES]
