"""The one rule for what is a flake. docs/history.md gives it in words.

A set of runs is an integer here, with a bit for each run, the oldest lowest.
"""

import functools
import math
import operator
import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_gpuflaky.gpu.environment import USUAL_DEFAULT_BRANCHES
from pytest_gpuflaky.history.runs import RunNumbers, failed_alone, first_attempt, whose_fault
from pytest_gpuflaky.records.files import parse_time
from pytest_gpuflaky.records.model import (
    Environment,
    Failure,
    FailureKind,
    ProcessOrder,
    RunRecord,
    TestRecord,
    went_wrong,
)
from pytest_gpuflaky.support.stats import excess_p_value

Proof = Literal["retry", "rerun", "commit", "flips"]
"""It passed a retry or repeat of ours, another plugin's rerun or a run of that commit, or keeps flipping."""

FLIPS = 3
"""One failure on the default branch is a regression, and two may be a change that landed again."""
LONGEST_FLIP = 3
MISS_GROWTH = 10
OUTAGE_FAILURES = 20
SIGNATURES_A_TEST = 20
MISSES_A_SIGNATURE = 200
RECENT_SECONDS = 2 * 24 * 3600
NEARLY_ALL = 0.9
"""A run with fewer than this share of another's tests has left some out, perhaps the cause of a failure."""
_FRAMEWORKS = ("torch", "jax", "cupy", "tensorflow", "paddlepaddle", "triton", "numba", "numpy")
_PER_JOB = re.compile(r"DEVICE|(?:^|_)(?:ID|PORT|ADDR|RANK|DIR|PATH|FILE|HOME|HOST\w*|SEED)(?:_|$)", re.I)
_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Rate(NamedTuple):
    failures: int
    runs: int


@dataclass(frozen=True)
class Flake:
    """Its figures count only the failures that are flaky, in runs that say something about the test."""

    nodeid: str
    kind: FailureKind
    proofs: frozenset[Proof]
    signatures: tuple[str, ...]
    """The ways in which it flakes, latest last. An empty one stands for a failure that 0.1.0 recorded."""
    failed_at: frozenset[str]
    """The `started_at` of those runs."""
    rate: Rate
    passes_since: int
    first_attempts_failed: int
    """In how many of its latest runs in a row the first attempt failed. 0 unless one of them then passed."""
    model: str | None
    """The one GPU model on which it fails, where chance does not explain that."""
    spared_models: frozenset[str]
    """Those on which it has run, and always passed."""
    misses: tuple[float, ...]
    """Of the latest failures that proved it flaky, oldest first."""
    branches: frozenset[str | None]
    """Those on which it proved flaky."""


class Machine(NamedTuple):
    """Like machines are equal. A job matrix varies these, and a test may always fail in one of its cells."""

    model: str
    driver: str
    rest: tuple[object, ...]

    @classmethod
    def of(cls, found: Environment) -> "Machine":
        packages = found.packages.items()
        variables = found.variables.items()
        frameworks = {(name, _minor(version)) for name, version in packages if name.startswith(_FRAMEWORKS)}
        settings = {(name, value) for name, value in variables if not _PER_JOB.search(name)}
        rest = len(found.gpus), found.platform, found.machine, _minor(found.python)
        return cls(model_of(found), found.driver or "", (*rest, frozenset(frameworks | settings)))


@dataclass
class _Run:
    """One pytest run with all of its ranks, or its part on one kind of machine."""

    started_at: str
    branch: str | None
    machine: Machine
    code: tuple[str, Machine, int] | None
    """Equal for runs of one commit with the same packages on like machines."""
    size: int
    """How many tests ran, on all its machines."""
    passes: int
    tests: bytes = b""
    unpassed: bytes = b""


@dataclass(slots=True)
class FailuresOfSignature:
    """One test's failures with one signature."""

    kind: FailureKind
    failed: int = 0
    """The runs in which it failed, and did not pass."""
    recovered: dict[Proof, int] = field(default_factory=dict)
    """The runs in which it did both."""
    misses: list[tuple[int, float]] = field(default_factory=list)


class FlakeTally:
    """Find the flakes of a history. Add all its records, oldest first, and then ask.

    `only` names the tests of interest, if not all are.
    """

    def __init__(self, only: set[str] | None = None, default_branch: str | None = None) -> None:
        self._only = only
        self._default_branch = default_branch
        self._run_numbers = RunNumbers()
        self._runs: list[_Run] = []
        self._ways: dict[str, dict[str, FailuresOfSignature]] = defaultdict(dict)
        self._blameless: dict[str, int] = defaultdict(int)
        """For each test, the runs in which a machine or another test was at fault."""
        self._failed_later: dict[str, int] = defaultdict(int)
        """For each test, the runs in which it failed only after its first attempt had passed."""
        self._fails_alone: set[str] = set()
        """The tests that have failed without the suite's earlier tests."""
        self._parts: dict[tuple[int, Machine], int] = {}
        """The place in `_runs` of each run's part on one kind of machine."""
        self._on_machine: dict[Machine, int] = defaultdict(int)
        self._of_code: dict[object, int] = defaultdict(int)
        self._on_branch: dict[str | None, int] = defaultdict(int)
        self._outages = 0
        self._edited = 0
        self._maybe_edited = 0
        self._without_suite = 0
        """The runs of one test, or of the quarantined ones only."""
        self._passes: dict[str, int] | None = None

    def add(self, record: RunRecord, hashes: list[bytes] | None = None) -> None:
        """`hashes` are the node ids of each process, if the caller has packed them already."""
        self._default_branch = record.environment.default_branch or self._default_branch
        self._passes = None
        usual = Machine.of(record.environment)
        machines = {worker: Machine.of(found) for worker, found in record.worker_environments.items()}
        parts: dict[Machine, list[tuple[ProcessOrder, bytes]]] = defaultdict(list)
        for process, tests in zip(record.processes, hashes or map(self._pack, record.processes), strict=True):
            parts[machines.get(process.worker or "", usual)].append((process, tests))
        run = self._run_numbers.number(record)
        for machine, processes in parts.items():
            if (run, machine) not in self._parts:  # Every rank runs the same tests.
                self._parts[run, machine] = self._add_run(record, machine, processes)
            self._add_failures(record, [process for process, _ in processes], self._parts[run, machine])

    def flakes(self) -> dict[str, Flake]:
        return {nodeid: flake for nodeid in self._ways if (flake := self.flake(nodeid))}

    def is_default(self, branch: str | None) -> bool:
        return is_default_branch(branch, self._default_branch)

    def default_branch_runs(self) -> int:
        named = _union(runs for branch, runs in self._on_branch.items() if self.is_default(branch))
        return named & ~self._edited

    def branch_runs(self, branch: str | None) -> int:
        return self._on_branch.get(branch, 0)

    def streak(self, failure: Failure, bound: float | None, machine: Machine, runs: int) -> int:
        """How many times in a row the test has failed this way, at the end of these runs."""
        nodeid = failure.nodeid
        ways = self._ways.get(nodeid, {})
        failed = 0
        for way in filter(None, map(ways.get, (failure.signature, ""))):
            smaller = (number for number, miss in way.misses if is_far_larger(failure.miss, miss, bound))
            failed |= way.failed & ~_union(1 << number for number in smaller)
        runs &= self._passed(nodeid) | _union(way.failed for way in ways.values())
        runs &= failed | ~(self._blameless.get(nodeid, 0) | self._outages)
        if not runs & failed:
            return 0
        # Of the machines that have run it lately, the most like this one speak.
        newest = parse_time(self._latest(runs).started_at)
        same_model = _union(on for other, on in self._on_machine.items() if other.model == machine.model)
        for alike in (runs & self._on_machine.get(machine, 0), runs & same_model, runs):
            if (
                alike
                and (newest - parse_time(self._latest(alike).started_at)).total_seconds() < RECENT_SECONDS
            ):
                break
        return (alike >> (alike & ~failed).bit_length()).bit_count()

    def _pack(self, process: ProcessOrder) -> bytes:
        if self._only is None:
            return pack(process.nodeids)
        return pack(list(self._only.intersection(process.nodeids)))

    def _add_run(self, record: RunRecord, machine: Machine, part: list[tuple[ProcessOrder, bytes]]) -> int:
        found = record.environment
        code = None
        if found.commit:
            code = (found.commit, machine, hash(frozenset(found.packages.items())))
        tests = b"".join(hashes for _, hashes in part)
        unpassed = pack([nodeid for process, _ in part for nodeid in _with_letters(process, "[^.]")])
        size = count_ran(record)
        passes = sum(process.outcomes.count(".") for process in record.processes)
        number = len(self._runs)
        self._runs.append(_Run(record.started_at, found.branch, machine, code, size, passes, tests, unpassed))
        run = 1 << number
        self._on_machine[machine] |= run
        self._on_branch[found.branch] |= run
        if found.edited:
            self._edited |= run
        elif code:
            self._of_code[code] |= run
        if found.edited is None and not found.ci_job_url:
            self._maybe_edited |= run
        if record.quarantined == "only" or size == 1:
            self._without_suite |= run
        return number

    def _add_failures(self, record: RunRecord, processes: list[ProcessOrder], number: int) -> None:
        undescribed = {nodeid for process in processes for nodeid in _with_letters(process, "F")}
        passes = sum(process.outcomes.count(".") for process in processes)
        if len(undescribed) >= max(OUTAGE_FAILURES, passes):
            self._outages |= 1 << number
        if record.quarantined == "only":
            self._fails_alone |= undescribed
        self._fails_alone |= undescribed.intersection(_first_tests(processes))
        workers = {process.worker for process in processes}
        for failure in record.failures:
            if failure.nodeid in undescribed:
                undescribed.remove(failure.nodeid)
                self._note(failure.nodeid, failure.signature, failure.kind, number, [failure.miss])
        for failure in record.rescued:
            if failure.worker in workers:
                self._note(failure.nodeid, failure.signature, failure.kind, number, [failure.miss], "rerun")
        for test in record.tests:
            if test.worker in workers and any(attempt.outcome == "failed" for attempt in test.attempts):
                self._add_attempts(test, record, number)
                undescribed.discard(test.nodeid)
        # Release 0.1.0 kept only the letter of an ordinary failure.
        for nodeid in sorted(undescribed):
            self._note(nodeid, "", "other", number, [])

    def _add_attempts(self, test: TestRecord, record: RunRecord, number: int) -> None:
        """Retries and repeats may show both results in one run."""
        if whose_fault(test) != "test" or test.verdict == "polluter":
            self._blameless[test.nodeid] |= 1 << number
        elif failed_alone(test) or record.quarantined == "only":
            self._fails_alone.add(test.nodeid)
        start = first_attempt(test)
        if start is None or not went_wrong(start):
            self._failed_later[test.nodeid] |= 1 << number
        repeated = any(attempt.outcome == "passed" and attempt.rung == "first" for attempt in test.attempts)
        # A test can be both `flaky` and failed: its verdict was refuted, or its fault broke memory safety.
        proof: Proof | None = None
        if repeated or test.verdict == "flaky":
            proof = "retry"
        if not proof and test.outcome == "failed" and record.failures:
            return  # It is among those, and has been noted.
        failures = [attempt for attempt in test.attempts if attempt.outcome == "failed"]
        error = failures[0].error
        if error and not failures[0].ordinary_failure:
            self._note(test.nodeid, error.signature or error.name, "gpu", number, [], proof)
        else:
            misses = [attempt.miss for attempt in failures]
            self._note(test.nodeid, "", "mismatch" if any(misses) else "other", number, misses, proof)

    def _note(
        self,
        nodeid: str,
        signature: str,
        kind: FailureKind,
        number: int,
        misses: list[float | None],
        proof: Proof | None = None,
    ) -> None:
        if self._only is not None and nodeid not in self._only:
            return
        ways = self._ways[nodeid]
        way = ways[signature] = ways.pop(signature) if signature in ways else FailuresOfSignature(kind)
        if len(ways) > SIGNATURES_A_TEST:
            del ways[next(iter(ways))]
        if proof:
            way.recovered[proof] = way.recovered.get(proof, 0) | 1 << number
        else:
            way.failed |= 1 << number
        if any(misses):
            way.misses += [(number, miss) for miss in misses if miss]
            del way.misses[:-MISSES_A_SIGNATURE]

    def _passed(self, nodeid: str) -> int:
        if self._passes is None:
            # The table of tests by runs is filled and turned in C: it can have ten million cells.
            nodeids = list(self._ways)
            hashes = list(map(hash, nodeids))
            wanted = set(hashes)
            runs = reversed(self._runs)
            found = (wanted.intersection(unpack(run.tests)).difference(unpack(run.unpassed)) for run in runs)
            table = b"".join(bytes(map(row.__contains__, hashes)) for row in found).translate(_DIGITS)
            self._passes = {name: int(table[n :: len(hashes)] or "0", 2) for n, name in enumerate(nodeids)}
        # A test has not passed if it failed on another rank.
        failed = _union(way.failed for way in self._ways.get(nodeid, {}).values())
        passed = self._passes.get(nodeid, 0) & ~failed
        if failed and nodeid not in self._fails_alone:
            passed &= ~self._smaller_runs(failed, passed)
        return passed

    def _smaller_runs(self, failed: int, passed: int) -> int:
        """The runs that lacked tests which the failed ones had. A victim passes there, and is no flake."""
        smaller = self._without_suite
        sizes: dict[object, int] = {}
        for run in map(self._runs.__getitem__, numbers(failed)):
            # The other red tests are left out: a rerun often drops them, and a restart does not replay them.
            size = run.passes + 1
            sizes[run.code] = min(size, sizes.get(run.code, size))
        for code, size in sizes.items():
            for number in numbers(passed & self._of_code[code]):
                if self._runs[number].size < NEARLY_ALL * size:
                    smaller |= 1 << number
        return smaller

    def flake(self, nodeid: str) -> Flake | None:
        counts = ~(self._blameless.get(nodeid, 0) | self._outages)
        passed = self._passed(nodeid) & counts
        proven: dict[Proof, int] = defaultdict(int)
        ways: dict[str, FailuresOfSignature] = {}
        for signature, way in self._ways.get(nodeid, {}).items():
            evidence = {proof: runs & counts for proof, runs in way.recovered.items()}
            if passed and (failed := way.failed & counts & ~self._edited):
                evidence |= {
                    "commit": self._on_one_commit(failed, passed),
                    "flips": self._flips(failed, passed),
                }
            for proof in filter(evidence.__getitem__, evidence):
                proven[proof] |= evidence[proof]
                ways[signature] = way
        if not ways:
            return None
        return self._describe(nodeid, ways, proven, passed, counts)

    def _on_one_commit(self, failed: int, passed: int) -> int:
        """The failures that have a pass of the same code beside them."""
        proven = 0
        for code in {self._runs[number].code for number in numbers(failed)}:
            red = failed & self._of_code[code]
            green = passed & self._of_code[code]
            certain = red & ~self._maybe_edited and green & ~self._maybe_edited
            # Where edits were not recorded, a single change of result may be a fix.
            if certain or (red and green and _spread(red) & _spread(green)):
                proven |= red
        return proven

    def _flips(self, failed: int, passed: int) -> int:
        """Short failures on the default branch, if it would take too many regressions to explain them."""
        default = self.default_branch_runs()
        if (failed & default).bit_count() < FLIPS:
            return 0
        spells = []
        for on in (runs & default for runs in self._on_machine.values()):
            red = failed & on
            green = passed & on
            while red and green:
                first = red & -red
                after = green & -first
                spell = red & ((after & -after) - 1)
                red &= ~spell
                if spell.bit_count() <= LONGEST_FLIP:
                    end = (after & -after).bit_length() or math.inf
                    spells.append((end, (green & (first - 1)).bit_length(), spell))
        # One regression shows on every machine, so spells count as two only if a pass lies between them.
        needed = 0
        mended = 0.0
        for end, start, _ in sorted(spells):
            if start >= mended:
                needed += 1
                mended = end
        if needed >= FLIPS:
            return _union(spell for _, _, spell in spells)
        return 0

    def _describe(
        self,
        nodeid: str,
        ways: dict[str, FailuresOfSignature],
        proven: dict[Proof, int],
        passed: int,
        counts: int,
    ) -> Flake:
        failed = counts & _union(
            way.failed & ~self._edited | _union(way.recovered.values()) for way in ways.values()
        )
        ran = failed | passed
        models = defaultdict[str, int](int)
        for machine, runs in self._on_machine.items():
            models[machine.model] |= runs & ran
        by_model = {
            model: Rate((runs & failed).bit_count(), runs.bit_count()) for model, runs in models.items()
        }
        rate = Rate(failed.bit_count(), ran.bit_count())
        shown = _union(proven.values())
        began_well = ran & ~failed | ran & self._failed_later.get(nodeid, 0)
        since_good_start = began_well.bit_length()
        recovered = proven.get("retry", 0) | proven.get("rerun", 0)
        misses = sorted(miss for way in ways.values() for miss in way.misses if shown >> miss[0] & 1)
        first_attempts_failed = 0
        if recovered >> since_good_start:
            first_attempts_failed = (ran >> since_good_start).bit_count()
        return Flake(
            nodeid,
            kind=next((way.kind for way in reversed(ways.values()) if way.kind != "other"), "other"),
            proofs=frozenset(proven),
            signatures=tuple(ways),
            failed_at=frozenset(self._runs[number].started_at for number in numbers(failed)),
            rate=rate,
            passes_since=(ran >> failed.bit_length()).bit_count(),
            first_attempts_failed=first_attempts_failed,
            model=_explaining(by_model, rate),
            spared_models=frozenset(
                model for model, tally in by_model.items() if tally.runs > tally.failures == 0
            ),
            misses=tuple(miss for _, miss in misses),
            branches=frozenset(branch for branch, runs in self._on_branch.items() if runs & shown),
        )

    def _latest(self, runs: int) -> _Run:
        return self._runs[runs.bit_length() - 1]


def count_ran(record: RunRecord) -> int:
    return sum(len(process.outcomes) - process.outcomes.count("s") for process in record.processes)


def _with_letters(process: ProcessOrder, pattern: str) -> list[str]:
    """The tests whose outcome letters match."""
    return [process.nodeids[found.start()] for found in re.finditer(pattern, process.outcomes)]


def _first_tests(processes: list[ProcessOrder]) -> list[str]:
    """The first test that each worker ran. Its later processes began with a replay, which records omit."""
    first: dict[str | None, str] = {}
    for process in processes:
        if found := re.search("[^s]", process.outcomes):
            first.setdefault(process.worker, process.nodeids[found.start()])
    return list(first.values())


def numbers(runs: int) -> list[int]:
    """The runs in a set of them, oldest first."""
    return [found.start() for found in re.finditer("1", f"{runs:b}"[::-1])]


def pack(nodeids: list[str]) -> bytes:
    """As hashes: ten million strings would not fit in memory."""
    return struct.pack(f"{len(nodeids)}q", *map(hash, nodeids))


def unpack(hashes: bytes) -> "memoryview[int]":
    return memoryview(hashes).cast("q")


def model_of(environment: Environment) -> str:
    return " + ".join(sorted({card.name for card in environment.gpus}))


def is_default_branch(branch: str | None, default: str | None) -> bool:
    name = (branch or "").removeprefix("origin/")  # As Jenkins spells it.
    if default:
        return name == default
    return name in USUAL_DEFAULT_BRANCHES


def is_far_larger(miss: float | None, usual: float, bound: float | None) -> bool:
    """A miss of None is a NaN, an infinity or another shape. `bound` is the test's `max_miss`."""
    return miss is None or miss > MISS_GROWTH * usual or usual <= (bound or 0) < miss


def _explaining(by_model: dict[str, Rate], whole: Rate) -> str | None:
    model, rate = max(by_model.items(), key=lambda pair: pair[1].failures)
    alone = model and rate.failures == whole.failures > 1
    if alone and excess_p_value(*rate, 0, whole.runs - rate.runs) < 0.05:
        return model
    return None


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _spread(runs: int) -> int:
    """All runs from the first of these to the last."""
    return (1 << runs.bit_length()) - (runs & -runs)
