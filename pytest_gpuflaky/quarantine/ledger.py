"""Gather from run records what each quarantined test has shown, also under a former name."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from itertools import chain, compress, count
from pathlib import Path

from pytest_gpuflaky.history.flakes import count_ran, is_default_branch
from pytest_gpuflaky.history.runs import (
    RunNumbers,
    failed_alone,
    first_attempt,
    passed_in_place,
    whose_fault,
)
from pytest_gpuflaky.quarantine.entry import ALWAYS, Entry, Matcher, read_issue, utc_today
from pytest_gpuflaky.quarantine.registry import load_registry
from pytest_gpuflaky.quarantine.status import (
    GONE_AFTER,
    EntryRuns,
    EntryStatus,
    Log,
    Place,
    RecordedResult,
    RetryEvidence,
    Runner,
    Threshold,
    Victimhood,
    day_of,
    judge,
)
from pytest_gpuflaky.records.files import find_records, parse_time, read_record
from pytest_gpuflaky.records.model import (
    Environment,
    ProcessOrder,
    QuarantineNote,
    RunRecord,
    TestRecord,
    card_is_at_fault,
    went_wrong,
)
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.nodeids import CTEST_PREFIX, EXEC_PREFIX, identity, without_group

LEFT_OUT_FOR = timedelta(days=7)
"""A test whose file has run without it for so long is gone, and not merely in another shard."""
_AFTER_ALL_TIMES = "9999"
"""Times are compared as their ISO 8601 text."""


@dataclass
class _History:
    """What is known of a test, whichever entry covers it now."""

    log: Log = field(default_factory=Log)
    note: QuarantineNote | None = None
    first_met: str = _AFTER_ALL_TIMES
    last_met: str = ""
    runner: Runner = "pytest"
    reproduce: str | None = None
    runs: int = 0
    """Outside quarantine, like `failures`."""
    failures: int = 0
    retries: RetryEvidence = field(default_factory=RetryEvidence)
    culprits: tuple[str, ...] | None = None
    """Of its latest `victim` verdict. None if it never had one that stood."""
    retried_in: set[str] = field(default_factory=set)
    failed_in: Place | None = None
    """Where it last failed, until it passes there outside quarantine."""
    pass_in_place: RecordedResult | None = None

    @property
    def victim(self) -> Victimhood | None:
        run_ids = frozenset(self.retried_in)
        if self.culprits is not None:
            words = f"a victim of {' and '.join(self.culprits) or 'earlier tests'}"
            return Victimhood(words, fails_every_time=True, has_culprits=bool(self.culprits), run_ids=run_ids)
        if self.retries.is_likely_victim(self.failures, self.runs):
            words = "a likely victim of earlier tests"
            return Victimhood(words, fails_every_time=False, has_culprits=False, run_ids=run_ids)
        return None


class _Worker:
    """One worker's part of a record, which is the whole of it without xdist."""

    def __init__(self, record: RunRecord, run: int, worker: str | None) -> None:
        self.record = record
        self.environment = record.environment_of(worker)
        self.day = day_of(record.started_at)
        models = frozenset(card.name for card in self.environment.gpus if card.name)
        self.blank = RecordedResult(
            record.started_at, record.run_id, run, record.rank, models, could_restart=record.mode != "observe"
        )
        # A later process begins with a replay, so the worker's tests are as good as one sequence.
        processes = [process for process in record.processes if process.worker == worker]
        if len(processes) == 1:
            self.order = processes[0]
        else:
            self.order = _joined_order(processes)
        self._all_tests = count_ran(record)

    def place(self, position: int | None, culprits: tuple[str, ...] | None) -> Place:
        if position is None:
            return Place()
        earlier = position - self.order.outcomes.count("s", 0, position)
        if culprits:
            ran = compress(self.order.nodeids[:position], (letter != "s" for letter in self.order.outcomes))
            return Place(earlier, self._all_tests, set(culprits).issubset(map(without_group, ran)))
        return Place(0 if self.record.quarantined == "only" else earlier, self._all_tests)


def _joined_order(processes: list[ProcessOrder]) -> ProcessOrder:
    nodeids = list(chain.from_iterable(process.nodeids for process in processes))
    return ProcessOrder(nodeids, "".join(process.outcomes for process in processes))


class ReleaseTally:
    """Follow the tests of these entries through a history. Add its records oldest first, then ask `statuses`.

    With `markers_from_records`, markers are learnt from the records, for callers that do not collect.
    Those that do give the `collected` node ids. `victims` has the culprits that `diagnose` found.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        markers_from_records: bool = True,
        collected: Iterable[str] = (),
        victims: Mapping[str, tuple[str, ...]] | None = None,
    ) -> None:
        self._entries = list(entries)
        self._learn_markers = markers_from_records
        self._collected = {identity(without_group(nodeid)) for nodeid in collected}
        self._matcher = Matcher(dict.fromkeys(self._entries))  # A duplicate must not count passes twice.
        self._run_numbers = RunNumbers()
        self._followed: set[str] = set()
        self._matched: set[str] = set()
        self._entry_files = {_file_of(entry.test) for entry in self._entries}
        self._selections: dict[int, set[str]] = {}
        """Which of the entries' files each selection of tests ran."""
        self._file_last_run: dict[str, str] = {}
        self._runner_last_run: dict[Runner, str] = {}
        self._first_expiry = min((entry.expires or date.max for entry in self._entries), default=date.max)
        self._logs: dict[Entry, dict[str, Log]] = defaultdict(lambda: defaultdict(Log))
        self._covering: dict[str, tuple[Entry, ...]] = {}
        self._histories: dict[str, _History] = defaultdict(_History)
        for nodeid, culprits in (victims or {}).items():
            self._histories[nodeid].culprits = culprits
        self._notes: dict[tuple[str, str], QuarantineNote] = {}
        """The latest, by source and `test`."""
        self._noted: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._uncollected: set[Entry] = set()
        self._not_for_pytest: set[Entry] = set()

    def add(self, record: RunRecord) -> None:
        run = self._run_numbers.number(record)
        self._follow_new_tests(record)
        self._runner_last_run[record.runner] = record.started_at
        detailed = {test.nodeid for test in record.tests}
        misses = {failure.nodeid: failure.miss for failure in (*record.rescued, *record.failures)}
        names = {process.worker for process in record.processes} | {test.worker for test in record.tests}
        workers = {name: _Worker(record, run, name) for name in names}
        positions: dict[str, int] = {}
        for worker in workers.values():
            for position in self._positions(worker.order):
                nodeid = worker.order.nodeids[position]
                if nodeid in detailed:
                    positions[nodeid] = position
                else:
                    self._add_letter(worker, position, misses)
        for test in record.tests:
            self._add_test(test, workers[test.worker], positions.get(test.nodeid))

    def _follow_new_tests(self, record: RunRecord) -> None:
        self._followed.update(test.nodeid for test in record.tests if test.quarantine)
        if not self._entries:
            return
        # Most runs have the tests of an earlier one, and a sum is far quicker than looking each up.
        selection = sum(sum(map(hash, process.nodeids)) for process in record.processes)
        if selection not in self._selections:
            nodeids = set[str]().union(*(process.nodeids for process in record.processes))
            self._selections[selection] = self._entry_files.intersection(map(_file_of, nodeids))
            new = nodeids - self._matched
            self._matched |= new
            self._followed.update(filter(self._matcher.covering, new))
        self._file_last_run |= dict.fromkeys(self._selections[selection], record.started_at)

    def _positions(self, order: ProcessOrder) -> list[int]:
        """Of the tests that are followed, and of those that failed, which may be quarantined later."""
        is_followed = map(self._followed.__contains__, order.nodeids if self._followed else ())
        failed = (found.start() for found in re.finditer("F", order.outcomes))
        size = min(len(order.nodeids), len(order.outcomes))
        return [position for position in {*compress(count(), is_followed), *failed} if position < size]

    def _meet(self, nodeid: str, record: RunRecord) -> _History:
        history = self._histories[without_group(nodeid)]
        history.first_met = min(history.first_met, record.started_at)
        history.last_met = max(history.last_met, record.started_at)
        history.runner = record.runner
        return history

    def _add_letter(self, worker: _Worker, position: int, misses: dict[str, float | None]) -> None:
        """A test that ran outside quarantine, with no GPU error, is in the record only as a letter.

        `misses` has every test that failed, also those that another plugin's rerun then passed.
        """
        nodeid = worker.order.nodeids[position]
        letter = worker.order.outcomes[position]
        history = self._meet(nodeid, worker.record)
        history.runs += letter in ".F"
        is_imported = worker.record.runner == "junit"
        # In a JUnit file, a failure that the quarantine excused is an expected one.
        failed = letter == "F" or (letter == "x" and is_imported)
        if failed or nodeid in misses:
            place = worker.place(position, history.culprits)
            needed_place = failed and place.earlier_tests > 0
            result = worker.blank._replace(
                failed=True, place=place, needed_place=needed_place, miss=misses.get(nodeid)
            )
            self._enter(nodeid, result, worker)
        elif letter == "." and (history.failed_in or is_imported or worker.day > self._first_expiry):
            place = worker.place(position, history.culprits)
            self._enter(nodeid, worker.blank._replace(passes=1, processes=1, place=place), worker)

    def _add_test(self, test: TestRecord, worker: _Worker, position: int | None) -> None:
        history = self._meet(test.nodeid, worker.record)
        history.reproduce = test.reproduce or history.reproduce
        note = test.quarantine
        if note:
            history.note = note
            self._notes[note.source, note.test] = note
            self._noted[note.source, note.test].add(without_group(test.nodeid))
        result = worker.blank
        if test.attempts or test.outcome == "failed":
            if _only_the_machine_failed(test):
                return
            result = _result_of(test, worker, worker.place(position, history.culprits))
        if not note:
            history.runs += 1
            history.failures += result.failed
        if test.verdict:
            history.retries.add(test, ran_first=position == 0)
            history.retried_in.add(worker.record.run_id)
            if whose_fault(test) == "earlier test":
                history.culprits = tuple(map(without_group, test.culprits)) or history.culprits or ()
        self._enter(test.nodeid, result, worker, note)

    def _enter(
        self, nodeid: str, result: RecordedResult, worker: _Worker, note: QuarantineNote | None = None
    ) -> None:
        if nodeid not in self._covering:
            self._covering[nodeid] = self._matcher.covering(nodeid)
        plain = without_group(nodeid)
        # Another runner knows nothing of the quarantine, so its results bear no note.
        is_held = note is not None or worker.record.runner == "junit"
        for entry in self._covering[nodeid]:
            # Passes from before the quarantine prove nothing: it was quarantined in spite of them.
            counts = (is_held or entry.expired(worker.day)) and worker.day >= (entry.added or worker.day)
            if (counts or result.failed) and _applied(entry, note, worker.environment):
                is_later = entry.expired(worker.day) or worker.day > (entry.added or worker.day)
                _write(self._logs[entry][plain], result, held=note is not None, after_entry=is_later)
        history = self._histories[plain]
        if note or (result.failed and not (history.note and history.note.when)):
            _write(history.log, result, held=note is not None)
        if result.failed:
            history.failed_in = result.place if result.needed_place else None
        elif result.passes and not is_held and history.failed_in and result.place.is_like(history.failed_in):
            history.failed_in = None
            history.pass_in_place = result

    def expect(self, entry: Entry, nodeids: Iterable[str]) -> None:
        """After the records: tests that the entry covers now need evidence even if no run has met them.

        By function, since parameters often depend on the machine that collects.
        """
        logs = self._logs[entry]
        met = {nodeid.partition("[")[0] for nodeid in logs}
        for nodeid in nodeids:
            if nodeid in logs or nodeid.partition("[")[0] not in met:
                logs[nodeid].exists = True

    def note_uncollected(self, entry: Entry) -> None:
        """pytest looked for the entry's tests here, and found none."""
        self._uncollected.add(entry)

    def note_other_runner(self, entry: Entry) -> None:
        """The entry's tests are not pytest's, even if no run has met them."""
        self._not_for_pytest.add(entry)

    def statuses(
        self, threshold: Threshold | None = None, today: date | None = None, root: Path | None = None
    ) -> list[EntryStatus]:
        """In the order of the entries, and then the markers that were learnt.

        `root` is the project's checkout, if this is one. It shows sooner that a test has been deleted.
        """
        renames = self._renames()
        latest = self._latest_meetings()
        logs = [(entry, self._logs[entry]) for entry in self._entries]
        for (source, test), note in sorted(self._notes.items()):
            if source == "marker" and self._learn_markers:
                own = {nodeid: self._histories[nodeid].log for nodeid in self._noted[source, test]}
                logs.append((_marker(note), own))
        statuses = []
        for entry, own in logs:
            met = latest.get(entry, _History())
            runner = runner_of(entry.test, "junit" if entry in self._not_for_pytest else met.runner)
            gone = entry.source == "registry" and self._is_gone(entry, met, runner, root)
            runs = EntryRuns(
                self._joined(entry, own, renames[entry]), renames[entry], runner, met.reproduce, gone
            )
            statuses.append(judge(entry, runs, threshold or Threshold(), today or utc_today()))
        return statuses

    def _latest_meetings(self) -> dict[Entry, _History]:
        """Of each entry's tests, the one that a run met last."""
        met = {nodeid: history for nodeid, history in self._histories.items() if history.last_met}
        in_order = sorted(met, key=lambda nodeid: met[nodeid].last_met)
        return {entry: met[nodeid] for nodeid in in_order for entry in self._matcher.covering(nodeid)}

    def recorded_runners(self) -> dict[Entry, Runner]:
        """Who runs each entry's tests, for the entries that some run has met."""
        return {entry: runner_of(entry.test, met.runner) for entry, met in self._latest_meetings().items()}

    def _is_gone(self, entry: Entry, met: _History, runner: Runner, root: Path | None) -> bool:
        """Every run that selects a quarantined test records it, even as skipped."""
        if any(log.exists for log in self._logs[entry].values()):
            return False
        file = _file_of(entry.test)
        file_last_run = self._file_last_run.get(file, "")
        if root and runner == "pytest" and "*" not in file:
            if file.endswith(".py") and not (root / file).exists():
                return True
            # Neither sign is enough alone: tests can be generated, and some exist only where there is a GPU.
            looked_for = entry in self._uncollected or file_last_run > met.last_met
            if looked_for and not _may_be_defined(entry.test, root / file):
                return True
        if not met.last_met or (root and runner == "pytest"):
            return False
        last_met = day_of(met.last_met)
        if runner == "pytest" and day_of(file_last_run) - last_met > LEFT_OUT_FOR:
            return True
        return day_of(self._runner_last_run[met.runner]) - last_met > GONE_AFTER

    def _joined(self, entry: Entry, logs: dict[str, Log], former_ids: dict[str, str]) -> dict[str, Log]:
        """With what each test did under its former ids, and what it did outside quarantine."""
        joined = {nodeid: replace(log) for nodeid, log in logs.items()}
        since = (entry.added or date.min).isoformat()
        for old, new in former_ids.items():
            log = joined.setdefault(new, Log())
            earlier = self._histories[old].log
            kept = [result for result in earlier.results if result.failed or result.started_at >= since]
            log.results = kept + log.results
            log.first_seen = min(filter(None, [log.first_seen, earlier.first_seen]), default=None)
            log.last_seen = max(log.last_seen, earlier.last_seen)
            log.skips_itself |= earlier.skips_itself
        for nodeid in (*former_ids, *logs):
            log = joined[former_ids.get(nodeid, nodeid)]
            log.victim = self._histories[nodeid].victim or log.victim
            log.pass_in_place = self._histories[nodeid].pass_in_place or log.pass_in_place
        return joined

    def _renames(self) -> dict[Entry, dict[str, str]]:
        """An entry follows an earlier one with its issue, whose tests vanished before its own appeared."""
        first_met = dict.fromkeys(self._entries, _AFTER_ALL_TIMES)
        for nodeid, history in self._histories.items():
            for entry in self._matcher.covering(nodeid):
                first_met[entry] = min(first_met[entry], history.first_met)
        renames: dict[Entry, dict[str, str]] = defaultdict(dict)
        taken = set()
        for last_met, _, key, entry in sorted(
            self._likely_renames(first_met), key=lambda pair: pair[:2], reverse=True
        ):
            if key not in taken and last_met < first_met[entry]:
                taken.add(key)
                for old in self._noted[key]:
                    new = old.replace(key[1].partition("*")[0], entry.test.partition("*")[0], 1)
                    if new != old and entry in self._matcher.covering(new):
                        renames[entry][old] = new
                    first_met[entry] = min(first_met[entry], self._histories[old].first_met)
        return renames

    def _likely_renames(
        self, first_met: dict[Entry, str]
    ) -> Iterator[tuple[str, float, tuple[str, str], Entry]]:
        """When the old tests were last met, how alike the names are, the old note's key, and the entry."""
        by_cause = defaultdict(list)
        for entry in self._entries:
            by_cause[_cause(entry.issue, entry.reason), str(entry.when)].append(entry)
        present = {identity(entry.test) for entry in self._entries}
        for key, note in self._notes.items():
            if identity(note.test) in present or self._collected.intersection(
                map(identity, self._noted[key])
            ):
                continue
            last_met = max(self._histories[nodeid].last_met for nodeid in self._noted[key])
            for entry in by_cause[_cause(note.issue, note.reason), note.when]:
                if last_met < first_met[entry] and day_of(last_met) >= (entry.added or date.min):
                    yield last_met, difflib.SequenceMatcher(None, note.test, entry.test).ratio(), key, entry


def _cause(issue: str | None, reason: str) -> str:
    """Records hold an issue's full link, and the registry perhaps only its number."""
    words = re.findall(r"[\w-]+", read_issue(issue or "") or "")
    return words[-1] if words else reason


def _marker(note: QuarantineNote) -> Entry:
    expires = None
    if note.expires:
        expires = day_of(note.expires)
    issue = read_issue(note.issue or "")
    return Entry(note.test, issue, note.reason, note.errors, expires, source="marker", max_miss=note.max_miss)


def runner_of(test: str, recorded: Runner) -> Runner:
    """Who runs the tests of this id or pattern. `recorded` made the latest record that holds one."""
    if test.startswith(EXEC_PREFIX):
        return "exec"
    if test.startswith(CTEST_PREFIX):
        return "ctest"
    if _file_of(test).endswith(".py"):
        return "pytest"  # Even if its results came from a JUnit file.
    return recorded


def _file_of(test: str) -> str:
    return test.partition("::")[0]


def _may_be_defined(test: str, file: Path) -> bool:
    """Whether the file names the test, or a function from which it may be generated with a suffix."""
    *_, name = test.partition("[")[0].split("::")
    if name == _file_of(test) or "*" in name or file.suffix != ".py":
        return file.exists()
    try:
        words = set(re.findall(r"\w+", file.read_text(encoding="utf-8", errors="replace")))
    except OSError:
        return True
    is_method = test.partition("[")[0].count("::") > 1
    if is_method:
        # PyTorch makes `test_add_cuda_float32` of `test_add`.
        return any(f"{name}_".startswith(f"{word}_") for word in words if word != "test")
    return name in words


def _only_the_machine_failed(test: TestRecord) -> bool:
    if whose_fault(test) != "machine":
        return False
    # One repeat on a bad card does not excuse the failures of the others.
    repeats = [attempt for attempt in test.attempts if attempt.rung == "first" and went_wrong(attempt)]
    return len(repeats) < 2 or all(map(card_is_at_fault, repeats))


def _result_of(test: TestRecord, worker: _Worker, place: Place) -> RecordedResult:
    wrong = list(filter(went_wrong, test.attempts))
    if not wrong and test.outcome != "failed":
        passed = [attempt for attempt in test.attempts if attempt.outcome == "passed"]
        if worker.record.runner in ("exec", "ctest"):
            processes = len(passed)
        else:
            # Records from before 0.3.0 do not tell, and their repeats shared one process.
            processes = sum(attempt.new_process for attempt in passed) or min(1, len(passed))
        return worker.blank._replace(
            passes=len(passed), processes=processes, skipped_itself=not passed, place=place
        )
    first = first_attempt(test)
    failed_at_once = first is None or went_wrong(first)
    explained = failed_alone(test) or passed_in_place(test)
    straight = test.quarantine is not None and all(attempt.outcome == "failed" for attempt in test.attempts)
    cards = {attempt.gpu for attempt in wrong}
    models = frozenset(card.name for card in worker.environment.gpus if card.uuid in cards)
    return worker.blank._replace(
        failed=True,
        place=place,
        needed_place=place.earlier_tests > 0 and failed_at_once and not explained,
        models=models or worker.blank.models,
        straight_failures=len(test.attempts) if straight else 0,
        miss=max((attempt.miss for attempt in wrong if attempt.miss), default=None),
    )


def _applied(entry: Entry, note: QuarantineNote | None, environment: Environment) -> bool:
    if entry.when is ALWAYS or entry.when == ALWAYS:
        return True
    # A record holds only some variables, so the run's own decision is the better witness.
    if note and note.when == str(entry.when) and identity(note.test) == identity(entry.test):
        return True
    return entry.when.hold_on(environment)


def _write(log: Log, result: RecordedResult, held: bool, after_entry: bool = False) -> None:
    if held:
        log.first_seen = min(log.first_seen or result.started_at, result.started_at)
    log.last_seen = max(log.last_seen, result.started_at)
    log.skips_itself |= result.skipped_itself
    if result.failed:
        log.results.append(result._replace(in_quarantine=held or after_entry))
    elif result.passes:
        log.results.append(result)


class RecordedQuarantine:
    """A `ReleaseTally` for callers that collect no tests: it also learns which markers have been removed."""

    def __init__(
        self, entries: Iterable[Entry], victims: Mapping[str, tuple[str, ...]] | None = None
    ) -> None:
        self._ledger = ReleaseTally(entries, victims=victims)
        self._marked: dict[str, tuple[QuarantineNote, date]] = {}
        self._newest = date.min

    def add(self, record: RunRecord) -> None:
        self._ledger.add(record)
        day = parse_time(record.started_at).date()
        self._newest = day
        notes = {test.nodeid: test.quarantine for test in record.tests if test.quarantine}
        unnoted = self._marked.keys() - notes.keys()
        if unnoted and _speaks_for_the_project(record.environment):
            for nodeid in unnoted.intersection(chain(*(process.nodeids for process in record.processes))):
                # It ran as an ordinary test, so its marker is gone, unless the marker explains that.
                note, _ = self._marked[nodeid]
                if not note.when and not (note.expires and note.expires < day.isoformat()):
                    del self._marked[nodeid]
        self._marked.update(
            (nodeid, (note, day)) for nodeid, note in notes.items() if note.source == "marker"
        )

    def statuses(
        self, today: date, markers_seen_within: timedelta = GONE_AFTER, root: Path | None = None
    ) -> list[EntryStatus]:
        markers = {
            note.test for note, day in self._marked.values() if self._newest - day <= markers_seen_within
        }
        statuses = self._ledger.statuses(today=today, root=root)
        return [
            found for found in statuses if found.entry.source == "registry" or found.entry.test in markers
        ]


def _speaks_for_the_project(where: Environment) -> bool:
    """An older branch, or somebody's edit, may lack a marker that the default branch still has."""
    return where.commit is None or (
        is_default_branch(where.branch, where.default_branch) and not where.edited
    )


def needed_for_release(old: list[Path], registry: Path, today: date) -> set[Path]:
    """Which of these records of one history hold evidence about a test that is still in quarantine."""
    try:
        quarantine = RecordedQuarantine(load_registry(registry).entries)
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
