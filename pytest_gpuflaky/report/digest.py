"""Boil a history down, one record at a time, to the little that a report needs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import repeat
from typing import Literal, NamedTuple

from pytest_gpuflaky.history.flakes import SIGNATURES_A_TEST, is_default_branch, model_of, pack, unpack
from pytest_gpuflaky.history.runs import RunNumbers, retries_of
from pytest_gpuflaky.quarantine.status import RetryEvidence
from pytest_gpuflaky.records.files import parse_time
from pytest_gpuflaky.records.model import (
    Environment,
    Failure,
    FailureKind,
    Notice,
    RunRecord,
    TestRecord,
    went_wrong,
)
from pytest_gpuflaky.report.findings import (
    Finding,
    Kind,
    collection_error,
    finding_for,
    losses_in,
    retry_seconds,
)
from pytest_gpuflaky.report.model import Label
from pytest_gpuflaky.support.nodeids import is_pytest_test

Site = tuple[str, str]
"""A dimension and a value, such as `("host", "gpu-3")`. A fact's dimension is its name with `=`."""
ABSENT = " "
RUNS_THAT_SHOW_A_FAILURE = 64
"""Enough to hold the latest run of every shard, and of every cell of a job matrix."""
_CARD_UUID = re.compile(r"GPU-[\w-]+")


class Machine(NamedTuple):
    host: str
    model: str
    driver: str


@dataclass
class Run:
    """One run, with all of its ranks."""

    started: datetime
    machine: Machine
    commit: str | None
    edited: bool | None
    branch: str | None
    on_side_branch: bool
    ci_job_url: str | None
    seconds: float = 0.0
    test_hashes: bytes = b""
    unpassed_hashes: dict[str, bytes] = field(default_factory=dict)
    """By outcome letter."""
    elsewhere: list[tuple[Machine, bytes]] = field(default_factory=list)
    """The tests of workers that had another machine."""
    sites: set[Site] = field(default_factory=set)
    spare_sites: set[Site] = field(default_factory=set)
    """Cards that were visible, but perhaps never used."""
    verdicts: Counter[Label] = field(default_factory=Counter)
    has_error: bool = False
    """Whether a notice says that the run itself went wrong."""
    lost_card: bool = False

    @property
    def time(self) -> str:
        return self.started.isoformat(timespec="seconds")


class Sighting(NamedTuple):
    kind: Label
    red: bool
    """Whether the test failed in the end."""
    rank: int | None = None
    host: str | None = None
    """That rank's."""


@dataclass
class TestHistory:
    __test__ = False

    sightings: dict[int, Sighting] = field(default_factory=dict)
    """By run."""
    examples: dict[Label, Finding | Failure] = field(default_factory=dict)
    """The latest of each kind."""
    environment: Environment = field(default_factory=Environment)
    """That of the latest failure."""
    codes: set[int | None] = field(default_factory=set)
    """Of the errors that passed on retry."""
    retry_seconds: float = 0.0
    retries: RetryEvidence = field(default_factory=RetryEvidence)
    predecessors: Counter[str] = field(default_factory=Counter)


@dataclass
class SignatureHistory:
    example: Finding
    example_run: int
    runs: int = 0
    verdicts: dict[str, Counter[Kind]] = field(default_factory=lambda: defaultdict(Counter))
    """By test, with the latest verdict last."""
    runs_by_site: dict[Site, int] = field(default_factory=lambda: defaultdict(int))
    tests_by_site: dict[Site, set[str]] = field(default_factory=lambda: defaultdict(set))


@dataclass
class MachineHistory:
    """The trouble of one card, or of one host where the card is not known."""

    runs: int = 0
    lost: int = 0
    """The runs in which the card fell off the bus."""
    stopped: int = 0
    hosts: dict[str, int] = field(default_factory=dict)
    evidence: dict[str, int] = field(default_factory=dict)
    """Each of the two with the latest run that showed it."""
    tests: Counter[str] = field(default_factory=Counter)

    def add(self, number: int, host: str, evidence: list[str]) -> None:
        self.runs |= 1 << number
        if any(map(losses_in, evidence)):
            self.lost |= 1 << number
        self.hosts[host] = number
        self.evidence |= dict.fromkeys(evidence, number)


@dataclass
class KnownCard:
    model: str
    hosts: set[str] = field(default_factory=set)


class Digest:
    """Takes records oldest first. A set of runs is an integer, with a bit for each run."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.default_runs: list[int] = []
        """Those of the default branch as it was committed, and those that name no branch."""
        self.tests: dict[str, TestHistory] = defaultdict(TestHistory)
        self.failures: dict[str, dict[str, tuple[Failure, Environment]]] = defaultdict(dict)
        """The latest by test and signature, whether or not they prove to be flakes."""
        self.excused: dict[str, int] = defaultdict(int)
        """The runs in which a test failed, but was rerun or in quarantine."""
        self.signatures: dict[str, SignatureHistory] = {}
        self.repeats: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        """Failures and attempts, by test and run, where a quarantined test was repeated."""
        self.misses: dict[str, dict[int, float | None]] = defaultdict(dict)
        """By test and run. None is a mismatch that could not be measured."""
        self.leaks: dict[str, dict[int, int]] = defaultdict(dict)
        self.without_gpu: dict[str, int] = defaultdict(int)
        """The runs in which a test had the verdict `environment`."""
        self.commands: dict[str, str] = {}
        """For each test that plain pytest would not run, the recorded command: a launcher's, or its own."""
        self.imported: set[str] = set()
        """Failed tests from another runner's JUnit files, whose ids mean nothing to pytest."""
        self.cards: dict[str, KnownCard] = {}
        self.machines: dict[tuple[Site, Literal["hardware", "environment"]], MachineHistory] = defaultdict(
            MachineHistory
        )
        self.notices: dict[str, tuple[Notice, int]] = {}
        """The latest of those that differ only in their numbers, and the runs of all."""
        self.retried_tests = 0
        self.retry_seconds = 0.0
        self.replayed_tests = 0
        self.replay_seconds = 0.0
        self._numbers = RunNumbers()
        self._last_lost_card: dict[str, str] = {}
        """By host."""

    def add(self, record: RunRecord, hashes: list[bytes]) -> None:
        """`hashes` are the packed node ids of each process."""
        number = self._numbers.number(record)
        if number == len(self.runs):  # Every rank runs the same tests, so the first speaks for all.
            self.runs.append(_run_of(record, hashes))
            if not (self.runs[number].on_side_branch or record.environment.edited):
                self.default_runs.append(number)
        run = self.runs[number]
        run.seconds = max(run.seconds, record.duration_seconds)
        self.replayed_tests += record.replay_cost.tests
        self.replay_seconds += record.replay_cost.seconds
        self._add_commands(record)
        self._add_sites(run, record)
        self._add_notices(record, number)
        self._add_failures(record, number)
        for leak in record.leaks:
            self.leaks[leak.nodeid][number] = leak.kept_bytes
        for test in record.tests:
            if not (test.attempts or test.verdict):
                continue
            environment = record.environment_of(test.worker)
            self._add_attempts(test, environment, number)
            if found := finding_for(test):
                predecessor = None
                if found.kind == "flaky":
                    predecessor = _predecessor(record, hashes, test.nodeid)
                self._add_finding(found, number, environment, predecessor)

    def failed_lately(self) -> set[str]:
        """The tests that failed in one of the default branch's latest runs."""
        latest = (self.runs[number] for number in self.default_runs[-RUNS_THAT_SHOW_A_FAILURE:])
        hashes = {test for run in latest for test in unpack(run.unpassed_hashes.get("F", b""))}
        return {nodeid for nodeid in self.failures if hash(nodeid) in hashes}

    def columns(self, nodeids: Iterable[str]) -> dict[str, tuple[str, dict[int, Machine]]]:
        """Each test's outcome letter in every run, or `ABSENT`; and its machine, where not the run's own."""
        nodeids = list(nodeids)
        hashes = list(map(hash, nodeids))
        wanted = set(hashes)
        rows = []
        moved: dict[int, dict[int, Machine]] = defaultdict(dict)
        for number, run in enumerate(self.runs if hashes else ()):
            letters: dict[int, str] = {}
            for letter, packed in {".": run.test_hashes, **run.unpassed_hashes}.items():
                letters |= dict.fromkeys(wanted.intersection(unpack(packed)), letter)
            rows.append("".join(map(letters.get, hashes, repeat(ABSENT))))
            for machine, packed in run.elsewhere:
                for test in wanted.intersection(unpack(packed)):
                    moved[test][number] = machine
        table = "".join(rows)
        return {name: (table[at :: len(hashes)], moved[hash(name)]) for at, name in enumerate(nodeids)}

    def _add_commands(self, record: RunRecord) -> None:
        if record.runner == "junit":
            nodeids = [test.nodeid for test in record.tests]
            nodeids += [failure.nodeid for failure in (*record.failures, *record.rescued)]
            self.imported.update(name for name in nodeids if is_pytest_test(name) and ".py::" not in name)
        for test in record.tests:
            is_plain = is_pytest_test(test.nodeid) and test.nodeid not in self.imported
            if test.reproduce and (test.first_failed_rank is not None or not is_plain):
                self.commands[test.nodeid] = test.reproduce

    def _add_sites(self, run: Run, record: RunRecord) -> None:
        for worker in {order.worker for order in record.processes} or {None}:
            environment = record.environment_of(worker)
            first_card = environment.gpus[0].uuid if environment.gpus else ""
            run.sites |= _sites(environment, environment.host, first_card)
        for environment in (record.environment, *record.worker_environments.values()):
            for card in (card for card in environment.gpus if card.uuid):
                run.spare_sites.add(("card", card.uuid))
                self.cards.setdefault(card.uuid, KnownCard(card.name)).hosts.add(environment.host)

    def _add_notices(self, record: RunRecord, number: int) -> None:
        for notice in record.notices:
            headline = notice.text.strip().partition("\n")[0]
            if notice.level == "error" and (losses := losses_in(headline)):
                for loss in losses:
                    self._add_loss(loss, record.environment.host, number)
            elif notice.level != "info":
                self._add_notice(Notice(headline, notice.level), number)
        for found in filter(None, map(collection_error, record.failures)):
            environment = record.environment_of(found.test.worker)
            self._add_to_signature(found, number, True, _sites(environment, environment.host, ""))
            if not self.runs[number].has_error:
                text = f"{found.test.nodeid} met a GPU error while pytest imported it: {found.label}."
                self._add_notice(Notice(text, "error"), number)

    def _add_notice(self, notice: Notice, number: int) -> None:
        self.runs[number].has_error |= notice.level == "error"
        key = re.sub(r"\d+", "", notice.text)
        runs = self.notices[key][1] if key in self.notices else 0
        self.notices[key] = notice, runs | 1 << number

    def _add_loss(self, loss: str, host: str, number: int) -> None:
        # NVML cannot name a card that was lost before the run began, but the run that lost it could.
        if named := _CARD_UUID.search(loss):
            self._last_lost_card[host] = named[0]
        card = self._last_lost_card.get(host, "")
        history = self.machines[_machine_site(host, card), "hardware"]
        history.add(number, host, [loss] if named or not card else [])
        history.lost |= 1 << number
        history.stopped |= 1 << number
        self.runs[number].has_error = True
        self.runs[number].lost_card = True

    def _add_failures(self, record: RunRecord, number: int) -> None:
        for failure in (*record.failures, *record.rescued):
            self._add_failure(failure, record.environment_of(failure.worker), number)
        for failure in record.rescued:
            self.excused[failure.nodeid] |= 1 << number

    def _add_failure(self, failure: Failure, environment: Environment, number: int) -> None:
        latest = self.failures[failure.nodeid]
        earlier, _ = latest.pop(failure.signature, (failure, None))
        if not failure.traceback:  # A run with very many failures keeps few.
            failure = replace(failure, message=earlier.message, traceback=earlier.traceback)
        latest[failure.signature] = failure, environment
        if len(latest) > SIGNATURES_A_TEST:
            del latest[next(iter(latest))]
        if failure.kind == "mismatch":
            self.misses[failure.nodeid][number] = failure.miss

    def _add_attempts(self, test: TestRecord, environment: Environment, number: int) -> None:
        firsts = [went_wrong(a) for a in test.attempts if a.rung == "first" and a.outcome != "skipped"]
        if len(firsts) > 1:
            self.repeats[test.nodeid][number] = sum(firsts), len(firsts)
        ordinary = [attempt for attempt in test.attempts if attempt.outcome == "failed" and not attempt.error]
        if ordinary and test.outcome != "failed":
            worst = max(ordinary, key=lambda attempt: attempt.miss or 0)
            kind: FailureKind = "mismatch" if worst.miss else "other"
            failure = Failure(
                test.nodeid, "", kind=kind, miss=worst.miss, message=worst.message, traceback=worst.traceback
            )
            self._add_failure(failure, environment, number)
            self.excused[test.nodeid] |= 1 << number
        self.retried_tests += bool(retries_of(test))
        self.retry_seconds += retry_seconds(test)

    def _add_finding(
        self, found: Finding, number: int, environment: Environment, predecessor: str | None
    ) -> None:
        test = found.test
        bit = 1 << number
        host = found.witness.host or test.host or environment.host
        card = found.witness.gpu or next((card.uuid for card in environment.gpus), "")
        if found.kind == "environment":
            is_new = not self.without_gpu[test.nodeid] & bit
            self.without_gpu[test.nodeid] |= bit
        else:
            history = self.tests[test.nodeid]
            earlier = history.sightings.get(number)  # From another rank.
            is_new = earlier is None
            red = test.outcome == "failed" or bool(earlier and earlier.red)
            history.sightings[number] = Sighting(found.kind, red, test.first_failed_rank, host)
            history.examples[found.kind] = found
            history.environment = environment
            _add_retries(history, found, predecessor)
        self.runs[number].verdicts[found.kind] += is_new
        if found.kind == "environment" or found.blames_card:
            self._add_to_machine(found, number, host, card)
        self._add_to_signature(found, number, is_new, _sites(environment, host, card))

    def _add_to_machine(self, found: Finding, number: int, host: str, card: str) -> None:
        evidence = found.health or [f"{found.label}."]
        verdict: Literal["hardware", "environment"] = "hardware"
        if found.kind == "environment":
            verdict = "environment"
            evidence = [found.test.cause] if found.test.cause else evidence
        elif (named := _CARD_UUID.findall(" ".join(evidence))) and card not in named:
            card = named[0]  # A bad card also ruins the contexts on its neighbours.
        machine = self.machines[_machine_site(host, card), verdict]
        machine.add(number, host, evidence)
        machine.tests[found.test.nodeid] += 1

    def _add_to_signature(self, found: Finding, number: int, is_new: bool, sites: set[Site]) -> None:
        if found.error:
            signature = found.error.signature or found.error.label
        else:
            signature = found.witness.ending
        history = self.signatures.setdefault(signature, SignatureHistory(found, number))
        if _worth(found) >= _worth(history.example):
            history.example = found
            history.example_run = number
        history.runs |= 1 << number
        verdicts = history.verdicts[found.test.nodeid]
        if is_new or not verdicts:
            verdicts[found.kind] = verdicts.pop(found.kind, 0) + 1
        self.runs[number].spare_sites |= sites
        for site in sites:
            history.runs_by_site[site] |= 1 << number
            history.tests_by_site[site].add(found.test.nodeid)


def _run_of(record: RunRecord, hashes: list[bytes]) -> Run:
    where = record.environment
    usual = _machine(where)
    machines = (_machine(record.environment_of(order.worker)) for order in record.processes)
    return Run(
        started=parse_time(record.started_at),
        machine=usual,
        commit=where.commit,
        edited=where.edited,
        branch=where.branch,
        on_side_branch=bool(where.branch) and not is_default_branch(where.branch, where.default_branch),
        ci_job_url=where.ci_job_url,
        test_hashes=b"".join(hashes),
        unpassed_hashes=_unpassed_hashes(record),
        elsewhere=[
            (machine, tests) for machine, tests in zip(machines, hashes, strict=True) if machine != usual
        ],
    )


def _machine_site(host: str, card: str) -> Site:
    """A card keeps its UUID under every host name that its containers are given."""
    return ("card", card) if card else ("host", host)


def _add_retries(history: TestHistory, found: Finding, predecessor: str | None) -> None:
    history.retry_seconds += retry_seconds(found.test)
    history.retries.add(found.test, ran_first=not predecessor)
    if predecessor:
        history.predecessors[predecessor] += 1
    if found.kind == "flaky":
        history.codes.add(found.error.code if found.error else None)


def _worth(finding: Finding) -> tuple[bool, bool]:
    """As the example of its error."""
    return finding.is_exact, bool(finding.witness.traceback)


def _machine(environment: Environment) -> Machine:
    return Machine(environment.host, model_of(environment), environment.driver or "")


def _sites(environment: Environment, host: str, card: str) -> set[Site]:
    facts = {f"{name}=": value for name, value in environment.facts.items()}
    sites = {"host": host, "card": card, "driver": environment.driver, **facts}
    return {(name, value) for name, value in sites.items() if value}


def _unpassed_hashes(record: RunRecord) -> dict[str, bytes]:
    """Failures come last, so that they count where an id is duplicated."""
    by_letter = defaultdict(list)
    for order in record.processes:
        for found in re.finditer(r"[^.]", order.outcomes):
            by_letter[found[0]].append(order.nodeids[found.start()])
    return {letter: pack(by_letter[letter]) for letter in sorted(by_letter, reverse=True)}


def _predecessor(record: RunRecord, hashes: list[bytes], nodeid: str) -> str | None:
    """The test that ran just before this one, in its own process."""
    wanted = pack([nodeid])
    for order, packed in zip(record.processes, hashes, strict=True):
        if (position := packed.rfind(wanted) // len(wanted)) > 0:
            return order.nodeids[position - 1]
    return None
