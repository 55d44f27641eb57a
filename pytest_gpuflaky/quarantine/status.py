"""Judge an entry by the runs of its tests: is it ready for release, or rotting? `ledger` gathers the runs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import pairwise, takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

from pytest_gpuflaky.history.flakes import NEARLY_ALL
from pytest_gpuflaky.history.runs import failed_alone, passed_in_place, retries_of
from pytest_gpuflaky.quarantine.entry import Entry, read_date
from pytest_gpuflaky.records.model import TestRecord
from pytest_gpuflaky.records.reproduce import Invocation, shell_line, split_shell_line
from pytest_gpuflaky.support.nodeids import EXEC_PREFIX
from pytest_gpuflaky.support.stats import excess_p_value
from pytest_gpuflaky.support.text import counted
from pytest_gpuflaky.values.mismatch import Misses, summarise_misses

# A test that has been absent for this long from its entry's runs was renamed or deleted.
GONE_AFTER = timedelta(days=30)
# Either many failures in a row, with no pass between, show that a test is no longer a flake.
ROTTEN_ATTEMPTS = 10
ROTTEN_RUNS = 5
VICTIM_P_VALUE = 0.1
RUNS_IN_PLACE = 3
"""A test that failed after other tests must pass after them in so many runs."""
IN_THE_SUITE = "--gpuflaky-quarantined=run"

State = Literal["ready", "gathering", "failing", "no_evidence", "gone"]
Runner = Literal["pytest", "exec", "ctest", "junit"]
_time = attrgetter("started_at")


@dataclass(frozen=True)
class Threshold:
    """What a test must show, since its last failure, to be released."""

    max_rate: float = 0.01
    confidence: float = 0.95
    runs: int = 3
    processes: int = 20
    """A flake in first-call work, such as compiling a kernel, has only one chance in each process."""

    @property
    def passes(self) -> int:
        """The fewest passes in a row that a test failing at `max_rate` would reach only by a fluke."""
        return math.ceil(math.log(1 - self.confidence) / math.log1p(-self.max_rate))


@dataclass(frozen=True)
class ReleaseEvidence:
    """What one test has shown since its last failure."""

    nodeid: str
    passes: int = 0
    runs: int = 0
    last_failure: str | None = None
    """The `started_at` of that run; likewise `last_run`, the latest run in which the test ran."""
    last_run: str | None = None
    not_counted: str = ""
    """Why further passes prove nothing, if there were such."""
    processes: int = 0
    missing_processes: int = 0
    missing_in_place: int = 0
    """In how many more runs it must pass after the tests that it failed after."""
    failed_in_quarantine: bool = False
    """Whether `last_failure` came after the test was quarantined."""

    @property
    def was_tried(self) -> bool:
        """Whether it has run since it was quarantined."""
        return bool(self.passes or self.not_counted or self.failed_in_quarantine)

    @property
    def still_fails(self) -> bool:
        return self.failed_in_quarantine and not (self.passes or self.not_counted)


@dataclass(frozen=True)
class EntryStatus:
    entry: Entry
    state: State
    summary: str
    """The evidence, or how much is missing, or that there is none."""
    expired: bool
    expires_soon: bool
    tests: tuple[ReleaseEvidence, ...]
    """Every test seen under the entry, the one furthest from release first."""
    missing_passes: int
    missing_runs: int
    missing_processes: int
    missing_in_place: int
    gather: str
    """The command that brings the missing evidence."""
    first_seen: str | None
    run_ids: frozenset[str]
    """The records that the evidence rests on: retention must keep them."""
    always_failing: tuple[str, ...]
    """The tests that now fail every time that they run, on some GPU model."""
    misses: Misses | None
    former_ids: Mapping[str, str]
    """After a rename, each test's new node id by its old one."""


class Place(NamedTuple):
    """Where a test stood in a run."""

    earlier_tests: int = 0
    """How many ran before it in its process. 0 where only the quarantined tests ran."""
    all_tests: int = 0
    after_culprits: bool = True
    """False if a test that is known to break it did not run before it."""

    def is_like(self, failure: "Place") -> bool:
        """Whether the tests before that failure probably ran here too, though shards and workers vary."""
        if not (self.earlier_tests and self.after_culprits):
            return False
        as_many_before = self.earlier_tests >= NEARLY_ALL * failure.earlier_tests
        return as_many_before or self.all_tests >= NEARLY_ALL * failure.all_tests


class RecordedResult(NamedTuple):
    """One test in one record."""

    started_at: str
    run_id: str
    run: int
    """Its number in the history, which the ranks of one launch share."""
    rank: int | None
    models: frozenset[str]
    """Of the cards that it may have used. Empty if they are unknown."""
    could_restart: bool
    place: Place = Place()
    passes: int = 0
    processes: int = 0
    """Those in which it passed."""
    failed: bool = False
    needed_place: bool = False
    """Whether it failed after other tests, and neither failed without them nor then passed after them."""
    in_quarantine: bool = False
    skipped_itself: bool = False
    straight_failures: int = 0
    """Its attempts in quarantine, if every one of them failed."""
    miss: float | None = None


@dataclass
class RetryEvidence:
    """Whether a test that was called flaky without a replay needs earlier tests to fail."""

    passes_alone: int = 0
    flakes_after_others: int = 0
    cleared: bool = False

    def add(self, test: TestRecord, ran_first: bool) -> None:
        """`ran_first`: nothing ran before it in its process."""
        self.passes_alone += sum(retry.outcome == "passed" for retry in retries_of(test))
        self.cleared |= failed_alone(test)
        if test.verdict == "flaky":
            self.cleared |= ran_first or passed_in_place(test)
            self.flakes_after_others += 1

    def is_likely_victim(self, failures: int, runs: int) -> bool:
        """Of its runs outside quarantine. A rare flake passes its few retries too, by luck."""
        if self.cleared or self.flakes_after_others < 2:
            return False
        return excess_p_value(failures, runs, 0, self.passes_alone) < VICTIM_P_VALUE


@dataclass(frozen=True)
class Victimhood:
    """Why a test is taken to fail only after other tests."""

    words: str
    fails_every_time: bool
    """If so, a few passes in its place show a cure. Otherwise every pass must be made there."""
    has_culprits: bool
    run_ids: frozenset[str]


@dataclass
class Log:
    """One test under one entry."""

    results: list[RecordedResult] = field(default_factory=list)
    first_seen: str | None = None
    """In quarantine."""
    last_seen: str = ""
    skips_itself: bool = False
    exists: bool = False
    victim: Victimhood | None = None
    pass_in_place: RecordedResult | None = None
    """Outside quarantine, the first after its last failure there."""


@dataclass(frozen=True)
class EntryRuns:
    """All that the history shows of one entry."""

    logs: Mapping[str, Log]
    """By node id."""
    former_ids: Mapping[str, str]
    runner: Runner
    reproduce: str | None
    """The latest recorded line that runs one of its tests."""
    gone: bool


def day_of(started_at: str) -> date:
    try:
        return read_date(started_at[:10])
    except ValueError:
        return date.min


def judge(entry: Entry, runs: EntryRuns, threshold: Threshold, today: date) -> EntryStatus:
    newest = day_of(max((log.last_seen for log in runs.logs.values()), default=""))
    current = {
        nodeid: log
        for nodeid, log in runs.logs.items()
        if (log.exists or newest - day_of(log.last_seen) <= GONE_AFTER)
        and (log.results or not log.skips_itself)
    }
    weighed = [_weigh(nodeid, log, runs.runner, threshold) for nodeid, log in current.items()]
    tests = sorted((test for test, _ in weighed), key=lambda test: _progress(test, threshold))
    missing = _Missing(
        passes=max(0, threshold.passes - min((test.passes for test in tests), default=0)),
        runs=max(0, threshold.runs - min((test.runs for test in tests), default=0)),
        processes=max((test.missing_processes for test in tests), default=threshold.processes),
        in_place=max((test.missing_in_place for test in tests), default=0),
    )
    always_failing = tuple(sorted(nodeid for nodeid, log in current.items() if _always_fails(log.results)))
    state = _state(tests, missing, bool(always_failing))
    if runs.gone and state != "ready":
        state = "gone"
        always_failing = ()
    summary = _summarise(entry, state, tests, missing)
    if always_failing:
        summary += f". {always_failing[0] if len(tests) > 1 else 'It'} now fails every time"
    has_victim = any(log.victim for log in current.values())
    return EntryStatus(
        entry=entry,
        state=state,
        summary=summary,
        expired=entry.expired(today),
        expires_soon=entry.expires_soon(today),
        tests=tuple(tests),
        missing_passes=missing.passes,
        missing_runs=missing.runs,
        missing_processes=missing.processes,
        missing_in_place=missing.in_place,
        gather=_gathering_command(entry, runs, missing, has_victim),
        first_seen=min((log.first_seen for log in runs.logs.values() if log.first_seen), default=None),
        run_ids=frozenset(run_id for _, own in weighed for run_id in own),
        always_failing=always_failing,
        misses=_misses(current.values()),
        former_ids=runs.former_ids,
    )


class _Missing(NamedTuple):
    """What an entry still needs. Each figure is that of the test which is shortest of it."""

    passes: int
    runs: int
    processes: int
    in_place: int


def _state(tests: list[ReleaseEvidence], missing: _Missing, rotten: bool) -> State:
    if not any(test.was_tried for test in tests):
        return "no_evidence"
    if rotten or any(test.still_fails for test in tests):
        return "failing"
    if any(missing):
        return "gathering"
    return "ready"


def _weigh(nodeid: str, log: Log, runner: Runner, threshold: Threshold) -> tuple[ReleaseEvidence, set[str]]:
    """A test's evidence, and the ids of the records that it rests on."""
    failures = sorted((result for result in log.results if result.failed), key=_time)
    last = failures[-1] if failures else None
    # The ranks of one launch pass or fail together.
    red_runs = {failure.run for failure in failures}
    since = last.started_at if last else ""
    passes = [result for result in log.results if result.run not in red_runs and result.started_at > since]

    not_counted = []
    failed_on = {model: failure.run_id for failure in failures for model in failure.models}
    on_those_models = [result for result in passes if not failed_on or result.models & failed_on.keys()]
    if len(on_those_models) < len(passes):
        not_counted.append(f"Only passes on {' or '.join(sorted(failed_on))} count, where it failed")
    passes = on_those_models

    run_ids = {*failed_on.values(), *(failure.run_id for failure in failures[-1:])}
    missing_in_place = 0
    if runner == "pytest" and _must_pass_in_place(log, last):
        # Where the culprits are known, no other test matters.
        if last and not (log.victim and log.victim.has_culprits):
            place = last.place
        else:
            place = Place()
        in_place = [result for result in passes if result.place.is_like(place)]
        missing_in_place = max(0, RUNS_IN_PLACE - len({result.run for result in in_place}))
        victim = log.victim
        if victim and len(in_place) < len(passes) and (missing_in_place or not victim.fails_every_time):
            not_counted.append(f"Passes alone do not count for {victim.words}: use {IN_THE_SUITE}")
            passes = in_place
    elif log.pass_in_place:
        run_ids.add(log.pass_in_place.run_id)
    run_ids.update(result.run_id for result in passes)
    run_ids.update(log.victim.run_ids if log.victim else ())

    evidence = ReleaseEvidence(
        nodeid,
        passes=_total(passes, "passes"),
        runs=len({result.run for result in passes}),
        last_failure=since or None,
        last_run=max(map(_time, log.results), default=None),
        not_counted=". ".join(not_counted),
        processes=_total(passes, "processes"),
        missing_processes=_missing_processes(passes, log, threshold),
        missing_in_place=missing_in_place,
        failed_in_quarantine=last is not None and (last.in_quarantine or since > (log.first_seen or since)),
    )
    return evidence, run_ids


def _must_pass_in_place(log: Log, last_failure: RecordedResult | None) -> bool:
    if log.victim:
        return True
    if last_failure is None or not last_failure.needed_place:
        return False
    return log.pass_in_place is None or log.pass_in_place.started_at < last_failure.started_at


def _total(results: list[RecordedResult], figure: Literal["passes", "processes"]) -> int:
    """Ranks run the same attempts side by side, so a run counts for one of them."""
    by_run: dict[int, dict[int | None, int]] = defaultdict(lambda: defaultdict(int))
    for result in results:
        by_run[result.run][result.rank] += getattr(result, figure)
    return sum(max(by_rank.values()) for by_rank in by_run.values())


def _missing_processes(passes: list[RecordedResult], log: Log, threshold: Threshold) -> int:
    if log.victim:
        return 0  # Its retries in new processes passed, so first-call work is not what breaks it.
    # A project whose runs only observe cannot spread its repeats, so the passes of those runs suffice.
    observed = _total([result for result in passes if not result.could_restart], "passes")
    if observed and observed >= min(_total(passes, "passes"), threshold.passes):
        return 0
    return max(0, min(threshold.processes, threshold.passes) - _total(passes, "processes"))


def _always_fails(results: list[RecordedResult]) -> bool:
    if not any(result.straight_failures for result in results):
        return False
    latest_first = sorted(results, key=_time, reverse=True)
    recent = day_of(latest_first[0].started_at)
    for models in {result.models for result in results if result.straight_failures}:
        there = (result for result in latest_first if result.models == models)
        streak = list(takewhile(lambda result: result.straight_failures, there))
        by_run = {result.run: result.straight_failures for result in streak}
        enough = sum(by_run.values()) >= ROTTEN_ATTEMPTS or len(by_run) >= ROTTEN_RUNS
        if enough and recent - day_of(streak[0].started_at) <= GONE_AFTER:
            return True
    return False


def _misses(logs: Iterable[Log]) -> Misses | None:
    """Of the worst miss in each run."""
    worst: dict[int, float] = {}
    for result in sorted((result for log in logs for result in log.results if result.miss), key=_time):
        worst[result.run] = max(worst.get(result.run, 0), result.miss or 0)
    return summarise_misses(list(worst.values()))


def _progress(test: ReleaseEvidence, threshold: Threshold) -> tuple[object, ...]:
    share = min(1, test.passes / threshold.passes, test.runs / threshold.runs)
    shortfalls = -test.missing_in_place, -test.missing_processes
    return not test.still_fails, share, *shortfalls, test.last_failure is None, test.passes, test.nodeid


def _summarise(entry: Entry, state: State, tests: list[ReleaseEvidence], missing: _Missing) -> str:
    if state == "gone":
        return "its test has been deleted or renamed: remove the entry, or give it the new name"
    if state == "no_evidence":
        conditions = ""
        if str(entry.when):
            conditions = f" with {entry.when}"
        return f"no evidence: it has not run in quarantine{conditions}"
    weakest = tests[0]
    text = counted(weakest.passes, "pass", "passes")
    if weakest.passes:
        text += f" in {counted(weakest.runs, 'run')}"
    if weakest.last_failure:
        text += f" since it failed on {weakest.last_failure[:10]}"
    if weakest.passes:
        text += f", over {counted(weakest.processes, 'process', 'processes')}"
    if needs := _needs(missing):
        text += f"; needs {needs}"
    if len(tests) > 1:
        text += f" (the weakest of {len(tests)} tests: {weakest.nodeid})"
    if any(missing) and weakest.not_counted:
        text += f". {weakest.not_counted}"
    if missing.in_place and IN_THE_SUITE not in text:
        more = counted(missing.in_place, "more run")
        text += f". It failed after other tests, so it must pass after them in {more}: use {IN_THE_SUITE}"
    return text


def _needs(missing: _Missing) -> str:
    amounts = []
    if missing.passes:
        amounts.append(counted(missing.passes, "more pass", "more passes"))
    if missing.runs:
        amounts.append(counted(missing.runs, "more run"))
    text = " and ".join(amounts)
    if not missing.processes:
        return text
    processes = counted(missing.processes, "more process", "more processes")
    if text:
        return f"{text}, over {processes}"
    return f"passes in {processes}"


def _gathering_command(entry: Entry, runs: EntryRuns, missing: _Missing, has_victim: bool) -> str:
    if runs.runner == "junit":
        return "gpuflaky history add FILE.xml"
    if runs.runner == "pytest":
        needs_only_place = missing.in_place and not (missing.passes or missing.processes)
        if needs_only_place:
            return f"pytest -p pytest_gpuflaky {IN_THE_SUITE}"
        mode = "--gpuflaky-quarantined=only"
        if has_victim:
            mode = IN_THE_SUITE
        return f"pytest -p pytest_gpuflaky {mode} --gpuflaky-repeat=100"
    variables = {"GPUFLAKY_QUARANTINED": "only", "GPUFLAKY_REPEAT": "100"}
    recorded = []
    if runs.reproduce:
        recorded = split_shell_line(runs.reproduce)[1]
    if runs.runner == "ctest":
        # Without the selection, the rest says where the tests are: --test-dir, --preset and the like.
        options = [
            word
            for previous, word in pairwise(recorded)
            if "-R" not in (previous, word) and word != "--output-on-failure"
        ]
        return shell_line(variables, ["gpuflaky", "ctest", *options])
    test = next(iter(runs.logs), entry.test)
    name = test.removeprefix(EXEC_PREFIX)
    # By default the name is the command. A single plain word is more likely one that --name gave.
    is_command = " " in name or "/" in name
    command = recorded or (Invocation([test]).words() if is_command else ["COMMAND"])
    return shell_line(variables, ["gpuflaky", "exec", "--name", name, "--", *command])
