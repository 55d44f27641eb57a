"""Boil a history down, one record at a time, to the little that a report needs."""

import re
import struct
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import repeat

from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.records.history import parse_time
from pytest_gpuflaky.records.model import RunRecord, TestRecord
from pytest_gpuflaky.report.findings import Finding, Kind, finding_for, retry_seconds, went_wrong

Site = tuple[str, str]
"""A dimension and a value, such as `("host", "gpu-3")`."""
ABSENT = " "
# A finding stops needing action after this many clean runs, or this long before the newest run.
RUNS_TO_CLEAR = 20
STALE_AFTER = timedelta(days=30)


@dataclass
class Run:
    """One pytest run, with all of its ranks."""

    started: datetime
    setup: tuple[object, ...]
    """The GPU models and the driver."""
    seconds: float = 0.0
    ranks: set[int | None] = field(default_factory=set)
    # Node ids are kept as hashes: ten million strings would not fit in memory.
    test_hashes: bytes = b""
    unpassed_hashes: dict[str, bytes] = field(default_factory=dict)
    """By outcome letter."""
    sites: set[Site] = field(default_factory=set)
    spare_sites: set[Site] = field(default_factory=set)
    """Cards that were visible, but perhaps never used."""
    verdicts: Counter[Kind] = field(default_factory=Counter)

    @property
    def time(self) -> str:
        return self.started.isoformat(timespec="seconds")


@dataclass(frozen=True)
class Sighting:
    finding: Finding
    run: int
    ci_job_url: str | None
    environment: Environment


@dataclass
class TestHistory:
    __test__ = False

    latest: Sighting
    red_by_run: dict[int, bool] = field(default_factory=dict)
    """The runs with a finding, and whether the test failed in the end."""
    latest_by_kind: dict[Kind, Sighting] = field(default_factory=dict)
    retry_seconds: float = 0.0
    passes_alone: int = 0
    failures_alone: int = 0
    predecessors: Counter[str] = field(default_factory=Counter)


@dataclass
class SignatureHistory:
    example: Sighting
    first_run: int
    last_run: int
    verdicts: dict[str, Kind] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    runs_by_site: dict[Site, int] = field(default_factory=lambda: defaultdict(int))
    """Sets of runs are integers here, with a bit for each run."""


class Digest:
    """Takes records oldest first."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.tests: dict[str, TestHistory] = {}
        self.signatures: dict[str, SignatureHistory] = {}
        self.repeats: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        """Failures and attempts, by test and run, where a quarantined test was repeated."""
        self.card_names: dict[str, str] = {}
        self.blamed_hosts: dict[str, set[int]] = defaultdict(set)
        """The runs in which an error or NVML blamed a card."""
        self.retried_tests = 0
        self._launches: dict[str, int] = {}

    def add(self, record: RunRecord) -> None:
        number = self._run_number(record)
        run = self.runs[number]
        run.ranks.add(record.rank)
        run.seconds = max(run.seconds, record.duration_seconds)
        hashes = [_hashes(order.nodeids) for order in record.processes]
        if len(run.ranks) == 1:  # Every rank runs the same tests.
            run.test_hashes, run.unpassed_hashes = b"".join(hashes), _unpassed_hashes(record)
        self._add_sites(run, record)
        findings: list[Finding] = []
        for test in record.tests:
            if test.attempts or test.verdict:
                self._add_repeats(test, number)
                findings += filter(None, [finding_for(test)])
        for found in findings:
            predecessor = _predecessor(record, hashes, found.test.nodeid) if found.kind == "flaky" else None
            environment = record.worker_environments.get(found.test.worker or "", record.environment)
            sighting = Sighting(found, number, record.environment.ci_job_url, environment)
            is_new = self._add_to_test(sighting, predecessor)
            self._add_to_signature(sighting, is_new)

    def outcome_columns(self) -> dict[str, str]:
        """For each test with a finding, its outcome letter in every run, or `ABSENT`."""
        hashes = list(map(hash, self.tests))
        wanted = set(hashes)
        rows = []
        for run in self.runs if hashes else ():
            letters: dict[int, str] = {}
            for letter, packed in {".": run.test_hashes, **run.unpassed_hashes}.items():
                letters |= dict.fromkeys(wanted.intersection(memoryview(packed).cast("q")), letter)
            rows.append("".join(map(letters.get, hashes, repeat(ABSENT))))
        table = "".join(rows)
        return {nodeid: table[position :: len(hashes)] for position, nodeid in enumerate(self.tests)}

    def is_stale(self, run: int) -> bool:
        return self.runs[-1].started - self.runs[run].started > STALE_AFTER

    def has_recovered(self, site: Site, last_bad_run: int) -> bool:
        since = sum(site in run.sites or site in run.spare_sites for run in self.runs[last_bad_run + 1 :])
        return since >= RUNS_TO_CLEAR or self.is_stale(last_bad_run)

    def _run_number(self, record: RunRecord) -> int:
        number = self._launches.get(record.launch_id or "")
        # A rank that comes again means that the launcher has used its id again.
        if number is None or record.rank in self.runs[number].ranks:
            number, environment = len(self.runs), record.environment
            setup = (*sorted({card.name for card in environment.gpus}), environment.driver)
            self.runs.append(Run(parse_time(record.started_at), setup))
            if record.launch_id:
                self._launches[record.launch_id] = number
        return number

    def _add_sites(self, run: Run, record: RunRecord) -> None:
        workers = {order.worker or "" for order in record.processes} or {""}
        for worker in workers:
            environment = record.worker_environments.get(worker, record.environment)
            first, *others = [card.uuid for card in environment.gpus] or [""]
            run.sites |= _sites(environment.host, first, environment.driver)
            run.spare_sites.update(("card", uuid) for uuid in others)
            for card in environment.gpus:
                self.card_names[card.uuid] = " in ".join(filter(None, (card.name, environment.host)))

    def _add_repeats(self, test: TestRecord, number: int) -> None:
        firsts = [went_wrong(a) for a in test.attempts if a.rung == "first" and a.outcome != "skipped"]
        if len(firsts) > 1:
            self.repeats[test.nodeid][number] = sum(firsts), len(firsts)

    def _add_to_test(self, sighting: Sighting, predecessor: str | None) -> bool:
        """False if another rank has already reported this."""
        found, number = sighting.finding, sighting.run
        test = found.test
        history = self.tests.setdefault(test.nodeid, TestHistory(sighting))
        is_new = number not in history.red_by_run
        history.latest = history.latest_by_kind[found.kind] = sighting
        history.red_by_run[number] = history.red_by_run.get(number, False) or test.outcome == "failed"
        history.retry_seconds += retry_seconds(test)
        retries = [attempt for attempt in test.attempts if attempt.rung != "first"]
        self.retried_tests += bool(retries)
        history.failures_alone += sum(map(went_wrong, retries))
        history.passes_alone += sum(attempt.outcome == "passed" for attempt in retries)
        if predecessor:
            history.predecessors[predecessor] += 1
        elif found.kind == "flaky":
            history.failures_alone += 1  # Nothing ran before it in its process.
        self.runs[number].verdicts[found.kind] += is_new
        return is_new

    def _add_to_signature(self, sighting: Sighting, is_new: bool) -> None:
        found, number, environment = sighting.finding, sighting.run, sighting.environment
        signature = found.error.signature or found.error.label if found.error else found.witness.ending
        history = self.signatures.setdefault(signature, SignatureHistory(sighting, number, number))
        if _worth(found) >= _worth(history.example.finding):
            history.example = sighting
        history.last_run = max(history.last_run, number)
        history.verdicts[found.test.nodeid] = found.kind
        history.counts[found.test.nodeid] += is_new or found.test.nodeid not in history.counts
        card = found.witness.gpu or next((card.uuid for card in environment.gpus), "")
        host = found.test.host or environment.host
        if found.blames_card:
            self.blamed_hosts[host].add(number)
        sites = _sites(host, card, environment.driver)
        self.runs[number].spare_sites |= sites
        for site in sites:
            history.runs_by_site[site] |= 1 << number


def _worth(finding: Finding) -> tuple[bool, bool]:
    return finding.is_exact, bool(finding.witness.traceback)


def _sites(host: str, card: str, driver: str | None) -> set[Site]:
    return {(name, value) for name, value in (("host", host), ("card", card), ("driver", driver)) if value}


def _hashes(nodeids: list[str]) -> bytes:
    return struct.pack(f"{len(nodeids)}q", *map(hash, nodeids))


def _unpassed_hashes(record: RunRecord) -> dict[str, bytes]:
    """Failures come last, so that they count where an id is duplicated."""
    by_letter = defaultdict(list)
    for order in record.processes:
        for found in re.finditer(r"[^.]", order.outcomes):
            by_letter[found[0]].append(order.nodeids[found.start()])
    return {letter: _hashes(by_letter[letter]) for letter in sorted(by_letter, reverse=True)}


def _predecessor(record: RunRecord, hashes: list[bytes], nodeid: str) -> str | None:
    """The test that ran just before this one, in its own process."""
    wanted = _hashes([nodeid])
    for order, packed in zip(record.processes, hashes, strict=True):
        if (position := packed.rfind(wanted) // len(wanted)) > 0:
            return order.nodeids[position - 1]
    return None
