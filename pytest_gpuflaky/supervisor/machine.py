"""What the machine has to say about an attempt: Xids, missing cards, and who holds the memory."""

import contextlib
import json
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from pytest_gpuflaky.core.model import AttemptResult, PendingTest
from pytest_gpuflaky.gpu.cards import look_in_new_process, why_no_gpu
from pytest_gpuflaky.gpu.memory import (
    Kept,
    Moment,
    Reading,
    Series,
    Shortage,
    explaining,
    find_culprits,
    kept_so_far,
    shows_use,
    split_holders,
    without_pool,
)
from pytest_gpuflaky.gpu.monitor import GPU_LOST, LEAST_SHARE, CardMemory, MachineMonitor
from pytest_gpuflaky.gpu.nvml import Holder, gibibytes
from pytest_gpuflaky.gpu.probe import CardUsage
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.link import in_background
from pytest_gpuflaky.ipc.messages import MemoryEvidence, OutOfMemory, Ran, ShareMemory, Worker
from pytest_gpuflaky.records.model import Attempt, Environment, Leak
from pytest_gpuflaky.runners.base import Runner
from pytest_gpuflaky.settings import Settings


class MachineWatch:
    """Every supervised attempt passes through it, whatever the runner. NVML stays out of the tests this way.

    Call `start` before the first launch, `wait_for_room` before each later one, and `explain` after it.
    """

    def __init__(
        self, settings: Settings, runner: Runner, worker: Worker | None = None, folder: Path | None = None
    ) -> None:
        """`folder` is where an xdist worker's peers can read what it holds."""
        self._folder = folder
        self.settings = settings
        self.shares_cards = bool(worker and worker.has_peers)
        """Whether other processes of this run may use the same cards."""
        self._runner = runner
        self._run_id = worker.run_id if worker else ""
        self._leaks: dict[str, Leak] = {}
        self._is_watching = threading.Event()
        self._preparation: threading.Thread | None = None

    def start(self) -> None:
        """The work goes on beside the first process's collection, so a healthy run does not wait for it."""
        self._preparation = in_background(self._prepare)

    def _prepare(self) -> None:
        try:
            self._monitor = MachineMonitor(self.settings, self._runner.environ, self._runner.notices)
            self._monitor.watch()
        finally:
            self._is_watching.set()
        self._monitor.describe(self._runner.environ)

    @cached_property
    def _memory(self) -> "MemoryKeeper":

        self._is_watching.wait()
        runner = self._runner
        return MemoryKeeper(
            self._monitor,
            runner.environ,
            self.settings.wait,
            runner.own_pids,
            runner.pause,
            runner.say,
            self._run_id,
            self._folder,
        )

    def check_cards(self, wait: bool) -> None:
        """Stop the run if a GPU is lost."""
        if wait:
            self._is_watching.wait()
        if self._is_watching.is_set() and self._runner.stop() is None and self._monitor.has_lost_a_gpu():
            self._runner.request_stop(GPU_LOST)

    def examine(self, attempt: Attempt, cards: tuple[str, ...]) -> Attempt:
        """The attempt, with what NVML saw while it ran."""
        self._is_watching.wait()
        out_of_memory = attempt.error is not None and attempt.error.category == "memory"
        if out_of_memory:
            own_pids = self._runner.own_pids()
        else:
            own_pids = ()
        attempt = self._monitor.examine(attempt, cards, self._runner.test_began_at(), own_pids)
        self.check_cards(wait=False)
        return attempt

    def explain(self, result: AttemptResult, ran: Sequence[Ran] | None) -> AttemptResult:
        """After the attempt's process has ended. `ran` is what it ran before, unless this was a retry."""
        attempt = result.attempt
        # The caller of pytest.main() has examined the card itself, before there was a supervisor.
        is_examined = bool(attempt.health or attempt.blames_card)
        if not is_examined and (attempt.error is not None or attempt.ending in ("crashed", "timed_out")):
            result = result._replace(attempt=self.examine(attempt, result.cards))
        if attempt.ending == "crashed" and attempt.context_ruined and self._monitor.memory_at_start():
            self._runner.note_gpu_was_there()
        return self._memory.explain(result, ran)

    def look_at_memory(self, shortage: OutOfMemory) -> None:
        self._memory.look(shortage.cards, shortage.pid)

    def share_memory(self, news: ShareMemory) -> None:
        self._memory.share(news.position, news.nodeid, news.reading)

    def find_leaks_behind(self, test: PendingTest) -> None:
        self._memory.find_leaks(test)

    def wait_for_room(self) -> None:
        self._memory.wait_for_room()

    def mention_holders(self, pids: Sequence[int]) -> None:
        """These processes are about to outlive the run, as they would outlive plain pytest."""
        pids = [pid for pid in pids if process_tree.uses_gpu(pid)]
        if not pids:
            return
        self._is_watching.wait()
        holders = [(card, holder) for card in self._monitor.memory() for holder in card.holders or ()]
        for card, holder in holders:
            if holder.pid in pids:
                self._runner.say(f"The tests have left a process running on {card.label}: {holder}.")
        if holders and not any(holder.is_local for _, holder in holders):  # NVML lists a host's pids.
            names = ", ".join(f"pid {pid}" for pid in pids)
            self._runner.say(f"The tests have left running what may hold GPU memory: {names}.")

    def end_turn(self) -> None:
        """Another xdist worker that waits for the same memory may now have it."""
        self._memory.end_turn()

    def note_readings(self, readings: Series) -> None:
        """Of one process. A test that leaks in a replay too counts once."""
        if not shows_use(reading for _, reading in readings):
            return
        self._is_watching.wait()
        for leak in self._monitor.leaks(readings, self.shares_cards, self._runner.own_pids):
            self._leaks.setdefault(leak.nodeid, leak)

    @property
    def leaks(self) -> list[Leak]:
        return list(self._leaks.values())

    def describe(self, environ: Mapping[str, str]) -> Environment:
        """`environ` is what the tests saw."""
        assert self._preparation is not None
        self._preparation.join()
        self.check_cards(wait=False)
        return self._monitor.describe(environ)


# Who holds the card: the owner of an out-of-memory error, and the wait for room before a new process.

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 1.0
# With the host's pids, a new holder may be our dead process or a neighbour that has come to stay.
_STRANGER_SECONDS = 15.0
# Enough is free, but a neighbour may still be letting go.
_SETTLING_SECONDS = 3.0
_BUSY = 46  # cudaErrorDevicesUnavailable
_UNLISTED = "processes that NVML does not list, such as those of another container"
_CACHE_ADVICE = (
    "{} was in a framework's cache, which no other process or allocator can use. "
    "Empty it after a large test, as with torch.cuda.empty_cache()."
)


class _Scene(NamedTuple):
    """The cards at an out-of-memory error."""

    cards: tuple[CardMemory, ...]
    own_pids: Collection[int] = ()
    children: Sequence[Moment] = ()
    kept_by_peers: Mapping[str, Sequence[Kept]] = {}


class _Leaked(NamedTuple):
    """What is needed to look for a leak behind a test's first failure."""

    shortage: Shortage
    series: Series
    children: Sequence[Moment]
    ours: Sequence[Holder] | None


class _Room(NamedTuple):
    """What the next process waits for."""

    words: str
    has_come: Callable[[], bool]


class _WorkerLeaks:
    """What the tests of each xdist worker have left behind. Each keeps its list in its own private folder.

    The driver's figure is the whole card's, so it is replaced by NVML's for this worker's processes, read
    between two tests. A test that is still running thus never counts as a leak.
    """

    def __init__(self, folder: Path, run_id: str) -> None:
        self._file = folder / f"leaks-{run_id}.json"
        self._series: list[tuple[str, Reading]] = []
        self._nodeids: dict[str, str] = {}

    def add(self, position: int, nodeid: str, reading: Reading) -> None:
        """`reading` has what this worker uses, not what all do."""
        if self._series:
            _, last = self._series[-1]
            if (last.cards, last.fixtures) == (reading.cards, reading.fixtures):
                return
        elif position >= 0:
            # A series must begin with a reading from before the first test, when this process held nothing.
            self._series.append(("", Reading((0, 0), ())))
        self._series.append((str(position), reading))
        self._nodeids[str(position)] = nodeid
        whole_cards = {card.uuid: card.total_bytes for card in reading.cards or ()}
        rows = [
            [uuid, int(kept.nodeids[-1]), self._nodeids[kept.nodeids[-1]], kept.kept_bytes]
            for uuid, leaks in kept_so_far(self._series, whole_cards).items()
            for kept in leaks
        ]
        with contextlib.suppress(OSError):
            # Written aside and renamed, so that a peer never reads half a file.
            new = self._file.with_suffix(".new")
            new.write_text(json.dumps(rows), encoding="utf-8")
            new.replace(self._file)

    def clear(self) -> None:
        """The process has ended, and its leaks with it."""
        self._series = []
        with contextlib.suppress(OSError):
            self._file.unlink()

    def of_peers(self) -> dict[str, list[Kept]]:
        """By card. Tests go by their positions, which are the same on every worker."""
        found: dict[str, list[Kept]] = {}
        for file in self._files():
            if file != self._file:
                for uuid, position, _, size in _rows(file):
                    found.setdefault(uuid, []).append(Kept((str(position),), size))
        return found

    def of_everyone(self, uuid: str) -> list[Kept]:
        """On one card, by node id."""
        rows = [row for file in self._files() for row in _rows(file)]
        return [Kept((nodeid,), size) for card, _, nodeid, size in rows if card == uuid]

    def _files(self) -> list[Path]:
        folder = self._file.parent
        files = []
        with contextlib.suppress(OSError):
            for other in folder.parent.iterdir():
                with contextlib.suppress(OSError):
                    file = other / self._file.name
                    # The temporary folder may be shared with other users.
                    if file.lstat().st_uid == folder.stat().st_uid:
                        files.append(file)
        return sorted(files)


def _rows(file: Path) -> list[tuple[str, int, str, int]]:
    try:
        rows: list[tuple[str, int, str, int]] = json.loads(file.read_text(encoding="utf-8"))
    except OSError:  # Its worker has just ended.
        return []
    return rows


class MemoryKeeper:
    """Decides whose fault an out-of-memory error is, and holds a new process back until there is room.

    It lives in the supervisor. For each failure: `look` while the process lives, `explain` once it has ended,
    then `wait_for_room` before each retry and `find_leaks` after it, and `end_turn` at the verdict.

    `pause` sleeps, and returns whether the run goes on. `own_pids` has the dead ones too. `run_id` is that of
    xdist's workers, which take turns, and read each other's leaks from beside their own `folder`.
    """

    def __init__(
        self,
        monitor: MachineMonitor,
        environ: Mapping[str, str],
        wait_seconds: float,
        own_pids: Callable[[], Collection[int]],
        pause: Callable[[float], bool],
        say: Callable[[str], None],
        run_id: str = "",
        folder: Path | None = None,
    ) -> None:
        self._monitor = monitor
        self._environ = environ
        self._wait_seconds = wait_seconds
        self._own_pids = own_pids
        self._pause = pause
        self._say = say
        self._run_id = run_id
        self._workers = None
        if folder and run_id:
            self._workers = _WorkerLeaks(folder, run_id)
        self._leaked_by_peers: tuple[Shortage, list[Kept]] | None = None
        """What other workers had left behind at the test's first failure, if that explains it."""
        self._still_leaked = False
        """Whether the latest attempt lacked such memory too."""
        self._cards: tuple[str, ...] = ()
        self._scene: _Scene | None = None
        self._leaked: _Leaked | None = None
        self._room: _Room | None = None
        self._outlasted: set[object] = set()
        """The pids, and the causes, that a whole wait has not cured."""
        self._settled = {uuid: card.unlisted_bytes for uuid, card in monitor.memory_at_start().items()}
        """What others use of each card without being listed by NVML."""
        self._turn: socket.socket | None = None

    def look(self, cards: tuple[str, ...], test_pid: int) -> None:
        """Call this while the process that ran out of memory lives."""
        pids = []
        if process_tree.AVAILABLE:
            pids = process_tree.descendants(test_pid)
        children = [(process_tree.start_tick(pid), pid) for pid in pids if process_tree.uses_gpu(pid)]
        self._scene = self._survey(cards)._replace(own_pids=self._own_pids(), children=children)

    def _survey(self, cards: tuple[str, ...]) -> _Scene:
        kept = {}
        if self._workers:
            kept = self._workers.of_peers()
        return _Scene(self._monitor.memory(cards), kept_by_peers=kept)

    def share(self, position: int, nodeid: str, reading: Reading) -> None:
        """Under xdist, after a test that changed the memory in use. The test process waits meanwhile."""
        if self._workers is None:
            return
        at_start = self._monitor.memory_at_start()
        uuids = tuple(card.uuid for card in reading.cards or ())
        # A healthy run does not wait for an NVML that was slow to start.
        listed = {}
        if at_start:
            listed = {card.uuid: card for card in self._monitor.memory(uuids)}
        cards = reading.cards or tuple(
            # With no context of its own, it may still have children that hold memory.
            CardUsage(card.uuid, card.used_bytes, card.total_bytes)
            for card in listed.values()
            if card.used_bytes is not None and card.total_bytes
        )
        shortage = None
        if reading.skipped_with:
            shortage = Shortage.among(cards, reading.skipped_with)
        if shortage and (culprits := explaining(self._workers.of_everyone(shortage.card.uuid), shortage)):
            self._monitor.note_starved(nodeid, culprits)

        pids = self._own_pids()
        own = []
        for card in cards:
            now = listed.get(card.uuid)
            held = None
            if now:
                held = now.held_by(pids)
            if held is None and (card.pooled_bytes or not reading.cards):
                held = card.pooled_bytes
            elif held is None:
                # Nothing tells this worker's memory from the others', and a leak must not pass for theirs.
                before = at_start.get(card.uuid)
                used = (now and now.used_bytes) or card.used_bytes
                held = max(0, used - ((before and before.used_bytes) or 0))
            own.append(card._replace(used_bytes=held))
        self._workers.add(position, nodeid, reading._replace(cards=tuple(own)))

    def explain(self, result: AttemptResult, ran: Sequence[Ran] | None) -> AttemptResult:
        """Add to a failure what stood in its way, such as a neighbour's memory, once its process has ended.

        `ran` is what that process ran before, unless this was a retry.
        """
        attempt = result.attempt
        scene = self._scene
        self._scene = None
        self._cards = result.cards or self._cards
        self._still_leaked = False
        # A first attempt, so what is known about the last test's shortage no longer holds.
        if ran is not None:
            self._leaked = None
            self._leaked_by_peers = None
        if self._workers:
            self._workers.clear()
        if attempt.outcome != "failed" or attempt.error is None or attempt.obstacle:
            return result
        if attempt.error.category == "memory":
            obstacle = self._crowding(result, scene or self._survey(result.cards), ran)
        elif attempt.error.code == _BUSY:
            obstacle = self._exclusion()
        else:  # A process that lived has looked for itself.
            died = attempt.error.category == "setup" and attempt.ending != "finished"
            obstacle = ""
            if died:
                obstacle = why_no_gpu(self._environ)
        return result._replace(attempt=replace(attempt, obstacle=obstacle))

    def _crowding(self, result: AttemptResult, scene: _Scene, ran: Sequence[Ran] | None) -> str:
        """A sentence, if other processes held the memory that the test lacked."""
        # The test process's own figures are from the very moment. NVML's serve for a child, or after a crash.
        measured = (result.memory or MemoryEvidence()).at_failure
        in_child = result.attempt.found_in == "output" and result.attempt.ending == "finished"
        shortage = Shortage.among(measured or scene.cards, _text_of(result.attempt), in_child)
        if shortage is None:
            return ""
        uuid = shortage.card.uuid
        total = shortage.card.total_bytes
        # In a container NVML has the host's pids, so ours are known only by vanishing with our process.
        later = [card for cards in self._wait_for_our_dead() for card in cards if card.uuid == uuid]
        card = next(
            (card for card in scene.cards if card.uuid == uuid), CardMemory(uuid, uuid, None, None, None)
        )
        at_start = self._monitor.memory_at_start().get(uuid)
        ours, others = split_holders(card, at_start, later, scene.own_pids or self._own_pids())
        if ran is not None:
            series = [(str(test.position), test.memory) for test in ran if test.memory]
            self._leaked = _Leaked(shortage, series, scene.children, ours)
        # It met its own pool's limit, so no neighbour is to blame.
        if shortage.is_capped:
            return ""

        holders = [str(holder) for holder in others[:3]]
        amounts = [holder.memory_bytes for holder in others]
        if ours is None or None in amounts:
            held = self._held_by_others(uuid)
        else:
            # Unless a process of ours was listed, what was unlisted then may have been ours.
            listing = card
            if later and not ours:
                listing = later[-1]
            unlisted = listing.unlisted_bytes or 0
            held = sum(filter(None, amounts))
            if card.is_much(unlisted):
                held += unlisted
                holders.append(_UNLISTED)
        # A neighbour is blamed only if the test would have fitted without it. Or a real leak would pass as
        # the machine's.
        if held < LEAST_SHARE * total or not shortage.is_explained_by(held):
            return ""
        # The neighbour may be another worker of this suite, whose leak is the suite's own fault.
        if leaks := explaining(scene.kept_by_peers.get(uuid, ()), shortage):
            self._still_leaked = True
            if ran is not None:
                self._leaked_by_peers = (shortage, leaks)
        # The retry waits until the others hold no more than this.
        lacking = (shortage.requested_bytes or 0) - shortage.card.free_bytes
        if lacking > 0:
            enough = held - lacking
        else:
            enough = held // 2
        names = ", ".join(holders) or "other processes"
        self._room = _Room(f"GPU memory that others hold: {names}", self._falls_to(uuid, enough, total))
        return (
            f"Others held {gibibytes(held)} of {card.label}, and it would have fitted without them: {names}."
        )

    def _held_by_others(self, uuid: str) -> int:
        """Call this when no process of ours is left."""
        for card in self._monitor.memory((uuid,)):
            amounts = [holder.memory_bytes for holder in card.holders or ()]
            if card.holders is not None and None not in amounts and not card.is_much(card.unlisted_bytes):
                return sum(filter(None, amounts))
            if card.used_bytes is not None:
                return card.used_bytes
        # NVML does not say. A throw-away process asks CUDA, which the supervisor itself must never start.
        seen = look_in_new_process({**self._environ, "CUDA_VISIBLE_DEVICES": uuid}, with_context=True)
        return seen.used_bytes if seen else 0

    def _falls_to(self, uuid: str, enough: int, total: int) -> Callable[[], bool]:
        """A check to poll: whether what others hold of this card has fallen to `enough`, and settled."""
        since: float | None = None

        def has_come() -> bool:
            nonlocal since
            held = self._held_by_others(uuid)
            if held > enough:
                since = None
                return False
            since = since or time.monotonic()
            return held < LEAST_SHARE * total or time.monotonic() - since > _SETTLING_SECONDS

        return has_come

    def _exclusion(self) -> str:
        """A sentence, if another process holds a card that is in exclusive mode."""

        def is_free() -> bool:
            seen = look_in_new_process(self._environ, with_context=True)
            return seen is None or seen.code != _BUSY

        self._wait_for_our_dead()
        if is_free():
            return ""
        holders = [holder for card in self._monitor.memory(self._cards) for holder in card.holders or ()]
        names = ", ".join(map(str, holders[:3])) or "another process"
        self._room = _Room(f"an exclusive GPU, which {names} holds", is_free)
        return f"The GPU is in exclusive mode, and {names} held it."

    def find_leaks(self, pending: PendingTest) -> None:
        """Once a retry has passed alone, it shows what the test needs, and so what was leaked."""
        first = pending.results[0]
        last = pending.results[-1]
        if self._leaked_by_peers is not None:
            self._blame_peers(pending, *self._leaked_by_peers)
            return
        leaked = self._leaked
        passed_alone = last.attempt.outcome == "passed" and not last.attempt.replayed
        if leaked is None or not passed_alone or first.attempt.obstacle:
            return
        self._leaked = None
        memory = last.memory or MemoryEvidence()
        free = self._monitor.free_at_start() or {card.uuid: card.free_bytes for card in memory.at_end}
        found = find_culprits(
            leaked.series,
            leaked.shortage,
            free,
            retry=memory.ready,
            retry_at_end=memory.at_end,
            children=leaked.children,
            ours=leaked.ours,
        )
        _blame(pending, found, attempts=[0])
        cached = leaked.shortage.card.cached_bytes - leaked.shortage.own_cache_bytes
        if found and leaked.shortage.may_lack_cache and leaked.shortage.is_explained_by(cached):
            attempt = pending.results[0].attempt
            notes = (*attempt.health, _CACHE_ADVICE.format(gibibytes(cached)))
            pending.results[0] = first._replace(attempt=replace(attempt, health=notes))

    def _blame_peers(self, pending: PendingTest, shortage: Shortage, leaks: Sequence[Kept]) -> None:
        """The worker that leaked may outlast every retry, so this does not wait for one to pass."""
        last = pending.results[-1]
        if last.attempt.outcome == "passed":
            self._leaked_by_peers = None
            for card in (last.memory or MemoryEvidence()).at_end:
                if card.uuid == shortage.card.uuid:
                    idle = card.total_bytes - self._monitor.free_at_start().get(card.uuid, card.total_bytes)
                    kept_again = card.used_bytes - card.cached_bytes - idle
                    leaks = explaining(without_pool(leaks, shortage, kept_again), shortage)
            _blame(pending, leaks, attempts=range(len(pending.results) - 1))
        elif self._still_leaked:
            _blame(pending, leaks, attempts=range(len(pending.results)))

    def wait_for_room(self) -> None:
        """Before each process but the first. Ours hold nothing now, so no two workers wait for each other."""
        if self._workers:
            self._workers.clear()
        self._wait_for_our_dead()
        room = self._room
        self._room = None
        if room is not None and room.words not in self._outlasted:
            # Workers that crowded each other out would otherwise all try again at once.
            self._wait(
                "another worker's retry, which needs the same GPU memory", self._take_turn, self._wait_seconds
            )
            if not self._wait(room.words, room.has_come, self._wait_seconds):
                # A neighbour that has stayed through one whole wait must not cost every later test another.
                self._outlasted.add(room.words)

    def _wait_for_our_dead(self) -> list[tuple[CardMemory, ...]]:
        """A driver frees a dead process's memory late. Returns the cards as they were seen meanwhile."""
        own = cache(self._own_pids)
        seen: list[tuple[CardMemory, ...]] = []
        began = time.monotonic()
        at_start = self._monitor.memory_at_start().values()
        known = {holder.pid for card in at_start for holder in card.holders or ()}

        def lingering() -> set[int]:
            seen.append(self._monitor.memory(self._cards))
            strangers_count = time.monotonic() - began < _STRANGER_SECONDS
            pids = set()
            for card in seen[-1]:
                for holder in card.holders or ():
                    if holder.pid in own() or (card.taken and holder.pid not in known):
                        pids.add(holder.pid)
                    elif holder.is_local or holder.pid in known or not card.is_much(holder.memory_bytes):
                        continue
                    elif strangers_count:
                        pids.add(holder.pid)
                    else:
                        self._outlasted.add(holder.pid)
            return pids - self._outlasted

        if not self._wait(
            "the GPU, which a process that has just ended may still hold",
            lambda: not (lingering() or self._is_fuller(seen[-1], time.monotonic() - began)),
            self._wait_seconds,
        ):
            self._outlasted |= lingering()
        return seen

    def _is_fuller(self, cards: Sequence[CardMemory], waited_seconds: float) -> bool:
        """Whether a card has more unlisted memory in use than before, which may be our dead process's.

        What is still there after a while is a neighbour's, and delays no later restart.
        """
        for card in cards:
            unlisted = card.unlisted_bytes
            settled = self._settled.get(card.uuid)
            if unlisted is not None and settled is not None:
                may_be_ours = waited_seconds < min(_STRANGER_SECONDS, self._wait_seconds)
                if card.is_much(unlisted - settled) and may_be_ours:
                    return True
                self._settled[card.uuid] = unlisted
        return False

    def _wait(self, what: str, has_come: Callable[[], bool], seconds: float) -> bool:
        """Poll until `has_come`, and return False if it never does. A long wait is announced."""
        began = time.monotonic()
        said = False
        while not has_come():
            waited = time.monotonic() - began
            if waited >= seconds or not self._pause(_POLL_SECONDS + min(waited / 10, 0.5)):
                return False
            if waited > _QUIET_SECONDS and not said:
                self._say(f"Waiting up to {seconds:g} s for {what}.")
                said = True
        return True

    def _take_turn(self) -> bool:
        """Whether this worker may retry now, since no other worker of the run is retrying on these cards.

        An abstract socket's name is a lock that leaves no file, and that dies with its holder.
        """
        if self._run_id and self._turn is None and sys.platform == "linux":
            turn = socket.socket(socket.AF_UNIX)
            with contextlib.suppress(OSError):
                turn.bind(f"\0gpuflaky-room-{self._run_id}-{''.join(self._cards)}"[:100])
                self._turn = turn
                return True
            turn.close()
            return False
        return True

    def end_turn(self) -> None:
        if self._turn is not None:
            self._turn.close()
            self._turn = None


def _blame(pending: PendingTest, leaks: Sequence[Kept], attempts: Sequence[int]) -> None:
    """Lay these attempts' shortage to the tests that leaked, and not to the machine."""
    pending.leaks = [
        (int(position), kept.kept_bytes // len(kept.nodeids)) for kept in leaks for position in kept.nodeids
    ]
    leaked_bytes = sum(kept.kept_bytes for kept in leaks)
    for number in attempts:
        result = pending.results[number]
        obstacle = "" if leaks else result.attempt.obstacle
        attempt = replace(result.attempt, leaked_bytes=leaked_bytes, obstacle=obstacle)
        pending.results[number] = result._replace(attempt=attempt)


def _text_of(attempt: Attempt) -> str:
    assert attempt.error is not None
    return f"{attempt.error.message}\n{attempt.quotation}\n{attempt.message}"
