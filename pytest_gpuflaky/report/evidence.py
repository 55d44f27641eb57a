"""The quarantine as the history shows it: each entry's status, and the records that it rests on."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from datetime import date, timedelta
from itertools import chain
from pathlib import Path

from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.ledger import Ledger
from pytest_gpuflaky.quarantine.matching import Matcher
from pytest_gpuflaky.quarantine.registry import load_registry
from pytest_gpuflaky.quarantine.status import GONE_AFTER, EntryStatus
from pytest_gpuflaky.records.history import find_records, parse_time, read_record
from pytest_gpuflaky.records.model import QuarantineNote, RunRecord

RECORDS_FOR_SUITE_SIZE = 64
NODEIDS_FOR_SUITE_SIZE = 500_000
WHOLE_SUITE = 0.9


class Quarantine:
    """Takes records oldest first. Markers are learnt from them, since nothing is collected here."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._ledger = Ledger(entries)
        self._marked: dict[str, tuple[QuarantineNote, date]] = {}
        self._newest = date.min

    def add(self, record: RunRecord) -> None:
        self._ledger.add(record)
        self._newest = day = parse_time(record.started_at).date()
        notes = {test.nodeid: test.quarantine for test in record.tests if test.quarantine}
        if unnoted := self._marked.keys() - notes.keys():
            for nodeid in unnoted.intersection(chain(*(process.nodeids for process in record.processes))):
                # It ran as an ordinary test, so its marker is gone, unless the marker explains that.
                note, _ = self._marked[nodeid]
                if not note.when and not (note.expires and note.expires < day.isoformat()):
                    del self._marked[nodeid]
        self._marked.update(
            (nodeid, (note, day)) for nodeid, note in notes.items() if note.source == "marker"
        )

    def statuses(self, today: date, markers_seen_within: timedelta = GONE_AFTER) -> list[EntryStatus]:
        markers = {
            note.test for note, day in self._marked.values() if self._newest - day <= markers_seen_within
        }
        statuses = self._ledger.statuses(today=today)
        return [
            found for found in statuses if found.entry.source == "registry" or found.entry.test in markers
        ]


class Suite:
    """The tests of the whole suite, though a run may be one shard or one file."""

    def __init__(self) -> None:
        self._latest: deque[tuple[str | None, int, int, list[str]]] = deque(maxlen=RECORDS_FOR_SUITE_SIZE)

    def add(self, record: RunRecord) -> None:
        lists = [[test.nodeid for test in record.tests], *(process.nodeids for process in record.processes)]
        # Joined, so that the next record's ids reuse memory that is still in the processor's cache.
        joined = ["\0".join(part) for part in lists if part]
        self._latest.append((record.environment.commit, record.collected, sum(map(len, lists)), joined))
        while sum(count for _, _, count, _ in self._latest) > NODEIDS_FOR_SUITE_SIZE:
            if len(self._latest) == 1:
                break
            self._latest.popleft()

    def measure(self, entries: list[Entry], today: date) -> tuple[int, int, Counter[Entry]]:
        """The suite's size, how many of its tests are in quarantine, and how many each entry covers."""
        nodeids: dict[str | None, set[str]] = defaultdict(set)
        sizes: dict[str | None, int] = {}
        for commit, collected, _, joined in reversed(self._latest):
            nodeids[commit].update(*(part.split("\0") for part in joined))
            sizes[commit] = max(sizes.get(commit, 0), collected, len(nodeids[commit]))
        if not sizes:
            return 0, 0, Counter()
        latest = next(commit for commit, size in sizes.items() if size >= WHOLE_SUITE * max(sizes.values()))
        covering = list(filter(None, map(Matcher(entries).covering, nodeids[latest]))) if entries else []
        held = sum(any(not entry.expired(today) for entry in own) for own in covering)
        return sizes[latest], held, Counter(chain(*covering))


def needed_for_release(old: list[Path], registry: Path, today: date) -> set[Path]:
    """Which of these records of one history hold evidence about a test that is still in quarantine."""
    try:
        quarantine = Quarantine(load_registry(registry).entries)
    except InputError:
        return set(old)
    run_ids: dict[Path, str] = {}
    for path in find_records([old[0].parent]):
        try:
            record = read_record(path)
        except InputError:
            continue
        run_ids[path] = record.run_id
        quarantine.add(record)
    statuses = quarantine.statuses(today, markers_seen_within=timedelta.max)
    needed = {run_id for status in statuses for run_id in status.run_ids}
    # A record that cannot be read may be from a newer release, so it stays.
    return {path for path in old if path not in run_ids or run_ids[path] in needed}
