"""Is this failure mine? Judge each failure of a run by the runs before it."""

import json
import re
import statistics
from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import get_args

from pytest_gpuflaky.history.flakes import Flake, FlakeTally, Machine, is_far_larger
from pytest_gpuflaky.history.runs import RunNumbers, first_attempt, whose_fault
from pytest_gpuflaky.records.files import find_records, load_records, read_records, skim_record
from pytest_gpuflaky.records.model import (
    FORMAT_VERSION,
    Environment,
    Failure,
    RunRecord,
    Standing,
    TestRecord,
)
from pytest_gpuflaky.support.text import counted

READ_BYTES = 70_000_000
"""Of a history, so that judging takes well under a second."""
MOST_RECORDS = 1500
DETAIL_COST = 4
"""A byte of a record's failures and attempts takes this many times as long as one of its node ids."""
UNLIKELY = 0.01
EVERY_RUN = 5
"""A test whose first attempt failed in so many runs in a row is no flake, whatever its retries do."""
_NEIGHBOURS = 3
_COMMIT = re.compile(rb'"commit":"(\w+)"')
_LAUNCH = re.compile(rb'"rank":(\d+),"launch_id":"([^"]+)"')


def judge_failures(record: RunRecord, history: Path) -> RunRecord:
    """The record with each failure's standing, new ones first, and with each verdict's earlier flakes."""
    nodeids = {failure.nodeid for failure in record.failures}
    nodeids.update(test.nodeid for test in record.tests if test.verdict)
    return with_standings(record, *_tally_before(record, nodeids, history))


def is_known_flake(
    failure: Failure, environment: Environment, history: Path, max_miss: float | None = None
) -> bool:
    """Whether this failure would get the standing `known-flake`. `max_miss` is its quarantine's bound."""
    record = RunRecord(FORMAT_VERSION, run_id="", started_at="", environment=environment)
    tally, share_read = _tally_before(record, {failure.nodeid}, history)
    standing, _ = _judge(failure, None, max_miss, record, tally, share_read)
    return standing == "known-flake"


def fails_first_in_every_run(nodeid: str, history: Path) -> bool:
    """Whether the test's first attempt met a GPU error in each of its last `EVERY_RUN` recorded runs.

    Runs that skipped it, lacked it, or in which the machine was at fault are passed over.
    """
    files = _newest_files(history)
    name = _as_written(nodeid)
    # Most incidents end here, without the cost of parsing a record.
    if sum(name in skim_record(file)[1] for file in files) < EVERY_RUN:
        return False
    with_test = (file for file in reversed(find_records(files)) if _mentions(file, name))
    records = read_records(with_test, on_problem=lambda _: None)
    failed_runs = 0
    for _, ranks in groupby(records, key=RunNumbers().number):
        results = {_first_attempt_failed(nodeid, record) for record in ranks}
        if True in results:
            failed_runs += 1
        elif results == {False}:
            return False
        if failed_runs == EVERY_RUN:
            return True
    return False


def _first_attempt_failed(nodeid: str, record: RunRecord) -> bool | None:
    """With a GPU error. None if this record says nothing about the test."""
    for test in record.tests:
        if test.nodeid == nodeid and (attempt := first_attempt(test)):
            if whose_fault(test) == "machine" or attempt.outcome == "skipped":
                return None
            return attempt.error is not None
    for process in record.processes:
        if nodeid in process.nodeids and process.outcomes[process.nodeids.index(nodeid)] != "s":
            return False
    return None


def _mentions(file: Path, name: bytes) -> bool:
    try:
        return name in file.read_bytes()
    except OSError:  # Another run may be pruning the history.
        return False


def _as_written(nodeid: str) -> bytes:
    return json.dumps(nodeid, ensure_ascii=False).encode(errors="replace")


def _newest_files(history: Path) -> list[Path]:
    # Names begin with a time.
    return sorted(history.rglob("*.json"), key=lambda file: file.name)[-MOST_RECORDS:]


def _tally_before(record: RunRecord, nodeids: set[str], history: Path) -> tuple[FlakeTally, float]:
    """What the earlier runs show of these tests, and the share of the history that was read."""
    files = _newest_files(history)
    if record.launch_id:
        files = _without_other_ranks(record, files)
    chosen = _worth_reading(files, nodeids)
    tally = FlakeTally(nodeids, record.environment.default_branch)
    for earlier in load_records(chosen, on_problem=lambda _: None):
        tally.add(earlier)
    return tally, len(chosen) / max(1, len(files))


def _without_other_ranks(record: RunRecord, files: list[Path]) -> list[Path]:
    """The ranks of this very run that ended sooner have stored their records already."""
    numbers = RunNumbers()
    runs = {}
    for file in find_records(files):
        if found := _LAUNCH.search(skim_record(file)[1]):
            runs[file] = numbers.number_of_rank(found[2].decode(errors="replace"), int(found[1]))
    this_run = numbers.number(record)
    return [file for file in files if runs.get(file) != this_run]


def with_standings(record: RunRecord, tally: FlakeTally, share_read: float = 1) -> RunRecord:
    record = replace(record, tests=[_with_earlier_flakes(test, tally) for test in record.tests])
    tests = {test.nodeid: test for test in record.tests}
    failures = []
    for failure in record.failures:
        test = tests.get(failure.nodeid)
        bound = None
        if test and test.quarantine:
            bound = test.quarantine.max_miss
        standing, grounds = _judge(failure, test, bound, record, tally, share_read)
        failures.append(replace(failure, standing=standing, grounds=grounds))
    if not tally.default_branch_runs() and all(failure.standing == "new" for failure in failures):
        return record  # The history has nothing to compare with.
    failures.sort(key=lambda failure: get_args(Standing).index(failure.standing))
    return replace(record, failures=failures)


def _with_earlier_flakes(test: TestRecord, tally: FlakeTally) -> TestRecord:
    flake = None
    if test.verdict:
        flake = tally.flake(test.nodeid)
    errors = {attempt.error.signature or attempt.error.name for attempt in test.attempts if attempt.error}
    if flake is None or errors.isdisjoint(flake.signatures):
        return test
    return replace(test, earlier_flakes=flake.rate.failures, earlier_runs=flake.rate.runs)


def _judge(
    failure: Failure,
    test: TestRecord | None,
    bound: float | None,
    record: RunRecord,
    tally: FlakeTally,
    share_read: float,
) -> tuple[Standing, str]:
    branch = record.environment.branch
    machine = Machine.of(record.environment_of(failure.worker))
    on_default = tally.default_branch_runs()
    streak = tally.streak(failure, bound, machine, on_default)
    flake = tally.flake(failure.nodeid)
    doubt = flake and _unlike(failure, test, bound, flake, machine, share_read)
    never_starts_well = flake is not None and flake.first_attempts_failed >= EVERY_RUN
    if streak and (doubt or not flake or never_starts_well or not _is_bad_luck(streak, flake)):
        if streak == 1:
            runs = "run"
        else:
            runs = f"{streak:,} runs"
        return "failing-on-main", f"it failed this way in the default branch's last {runs}"
    if test and whose_fault(test) == "machine":
        return "new", "but the machine is at fault"
    if flake is None:
        return "new", "not failing this way on the default branch"
    if doubt:
        return "new", f"it is a flake, but {doubt}"
    if never_starts_well:
        in_each = f"its first attempt failed in each of its last {flake.first_attempts_failed:,} runs"
        return "failing-on-main" if any(map(tally.is_default, flake.branches)) else "new", in_each
    if on_default and flake.branches == {branch} and not tally.is_default(branch):
        return "new", "it comes and goes, but only on this branch"
    here = tally.streak(failure, bound, machine, tally.branch_runs(branch)) + 1
    if not _is_bad_luck(here, flake):
        return "new", f"it is a flake, but has now failed {here} times in a row"
    runs = counted(flake.rate.runs, "run")
    if share_read < 1:
        runs += " looked at"
    return "known-flake", f"it failed this way in {flake.rate.failures:,} of {runs}"


def _unlike(
    failure: Failure,
    test: TestRecord | None,
    bound: float | None,
    flake: Flake,
    machine: Machine,
    share_read: float,
) -> str:
    """How this failure differs from the test's flakes, if it does."""
    if failure.signature not in flake.signatures:
        return "was not seen to fail in this way"
    # A flake too can fail its few retries, so only a verdict that withstood more attempts counts.
    fails_for_a_cause = test and test.verdict in ("broken", "race", "victim") and test.confirmed is not False
    if fails_for_a_cause and flake.proofs == {"retry"}:
        return "used to pass on retry"
    if flake.model and machine.model in flake.spared_models:
        return f"so far only on {flake.model}"
    # Not the largest: a short regression on the default branch looks like one more flip.
    usual = None
    if flake.misses:
        usual = statistics.median_low(flake.misses)
    if usual and is_far_larger(failure.miss, usual, bound):
        return f"it usually misses by only {usual:.3g} times the tolerance"
    # The part of a large history that is read is rich in failures.
    if (1 - share_read * flake.rate.failures / flake.rate.runs) ** flake.passes_since < UNLIKELY:
        return f"it had stopped, for {counted(flake.passes_since, 'run')}"
    return ""


def _is_bad_luck(streak: int, flake: Flake) -> bool:
    """Whether the flake's rate before so many failures in a row can explain those after the first."""
    failures, runs = (max(0, count - streak) for count in flake.rate)
    return ((failures + 1) / (runs + 2)) ** (streak - 1) > UNLIKELY


def _worth_reading(files: list[Path], nodeids: set[str]) -> list[Path]:
    """All of a small history. Of a large one, the newest runs and those around each test's last failures."""
    wanted = set(map(_as_written, nodeids))
    costs = [0] * len(files)
    commits = [b""] * len(files)
    # The lower a file's priority, the sooner it is read.
    priorities = [(len(files) - number) / _NEIGHBOURS for number in range(len(files))]
    by_commit: dict[bytes, float] = {}
    failures_seen: dict[bytes, int] = defaultdict(int)
    skimmed = 0
    for number in reversed(range(len(files))):
        if skimmed < READ_BYTES // 2:
            size, details = skim_record(files[number])
        else:
            size, details = (READ_BYTES, b"")
        costs[number] = size + DETAIL_COST * len(details)
        skimmed += len(details)
        if found := _COMMIT.search(details):
            commits[number] = found[1]
        else:
            commits[number] = str(number).encode()
        for nodeid in wanted.intersection(re.findall(rb'"nodeid":("[^"\\]*(?:\\.[^"\\]*)*")', details)):
            failures_seen[nodeid] += 1
            by_commit[commits[number]] = min(
                by_commit.get(commits[number], len(files)), failures_seen[nodeid]
            )
    for number, commit in enumerate(commits):
        if commit in by_commit:
            for near in range(max(0, number - _NEIGHBOURS), min(len(files), number + _NEIGHBOURS + 1)):
                priorities[near] = min(priorities[near], by_commit[commit] * (1 + abs(near - number)))
    chosen: list[int] = []
    left = READ_BYTES
    for number in sorted(range(len(files)), key=lambda number: (priorities[number], -number)):
        if costs[number] <= left or not chosen:
            chosen.append(number)
            left -= costs[number]
    return [files[number] for number in sorted(chosen)]
