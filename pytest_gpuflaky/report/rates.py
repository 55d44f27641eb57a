"""What only many runs can show of a test: its rates and trend, and whether a finding still stands."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cache, cached_property
from itertools import compress, pairwise
from pathlib import Path
from statistics import median_low
from typing import Literal, TypeVar

from pytest_gpuflaky.history.flakes import Flake, numbers, unpack
from pytest_gpuflaky.records.files import parse_time
from pytest_gpuflaky.records.model import Failure
from pytest_gpuflaky.report.digest import ABSENT, Digest, Machine, Run, Sighting, TestHistory
from pytest_gpuflaky.report.findings import Finding
from pytest_gpuflaky.report.model import LABELS, UNRETRIED, Label, LeakingTest, Period, Share, Victim
from pytest_gpuflaky.support.nodeids import is_pytest_test
from pytest_gpuflaky.support.stats import excess_p_value
from pytest_gpuflaky.support.text import counted

RECENT_RUNS = 30
MOST_PERIODS = 120
MOST_CLEAN_SHARES = 5
TREND_P_VALUE = 0.01
FEWEST_CLUSTERED_RUNS = 3
LAPSE_CHANCE = 0.05
# Failures come in bursts, so even a high rate needs this many passes.
FEWEST_PASSES = 20
LAPSE_NOT_BEFORE = timedelta(days=5)
# One failure in one run is no rate of 100%, so a rate counts this many more passes.
ASSUMED_PASSES = 20
UNUSED_AFTER = timedelta(days=30)
MISSED_AFTER = timedelta(days=3)
RUNS_THAT_SHOW_THE_SUITE = 64
RUNS_THAT_SHOW_A_LEAK = 10
LATELY = timedelta(days=7)

_TO_MARKS = str.maketrans({"F": "f", "s": ABSENT, "x": ABSENT, "X": "."})
_TO_RAN = bytes(byte != ord(ABSENT) for byte in range(256))
_Key = TypeVar("_Key", bound=Hashable)


def has_lapsed(failures: int, runs: int, passes_since: int, age: timedelta) -> bool:
    """Whether the passes since the last failure would be unlikely at the rate of the `runs` up to it."""
    rate = failures / (max(runs, failures) + ASSUMED_PASSES)
    return (
        age >= LAPSE_NOT_BEFORE
        and passes_since >= FEWEST_PASSES
        and (1 - rate) ** passes_since < LAPSE_CHANCE
    )


@dataclass
class Track:
    """One test, run by run. `adopt` and `follow` complete it, and must come before any question."""

    nodeid: str
    digest: Digest = field(repr=False)
    letters: str
    moved: dict[int, Machine]
    flake: Flake | None = None
    gone: bool = False
    _shares: dict[Label | None, dict[str, list[Share]]] = field(default_factory=dict, repr=False)

    @property
    def history(self) -> TestHistory:
        return self.digest.tests[self.nodeid]

    def adopt(self, flake: Flake) -> None:
        """Count the flake's failures that had no GPU error, and so no verdict."""
        self.flake = flake
        digest = self.digest
        history = self.history
        misses = digest.misses.get(self.nodeid, {})
        excused = digest.excused.get(self.nodeid, 0)
        times = set(map(parse_time, flake.failed_at))
        for number, (run, letter) in enumerate(zip(digest.runs, self.letters, strict=True)):
            if (
                (letter == "F" or excused >> number & 1)
                and run.started in times
                and number not in history.sightings
            ):
                kind: Label = "mismatch" if number in misses else "other"
                history.sightings[number] = Sighting(kind, letter == "F")
                run.verdicts[kind] += 1
        known = [seen for way, seen in digest.failures[self.nodeid].items() if way in flake.signatures]
        for kind in filter(self.runs_with, UNRETRIED):
            alike = [seen for seen in known if (seen[0].kind == "mismatch") == (kind == "mismatch")]
            if alike:
                history.examples[kind], where = alike[-1]
            else:
                history.examples[kind], where = (Failure(self.nodeid, ""), None)
            if where and self.runs_with(kind)[-1] == max(history.sightings):
                history.environment = where

    def follow(self, old: "Track") -> None:
        """Take over the history that the test had under its former name."""
        history = self.history
        past = old.history
        digest = self.digest
        self.letters = "".join(
            b if a == ABSENT else a for a, b in zip(self.letters, old.letters, strict=True)
        )
        self.moved = old.moved | self.moved
        self.flake = self.flake or old.flake
        if not history.sightings:
            history.environment = past.environment
            history.retries = past.retries
        history.sightings = past.sightings | history.sightings
        history.codes |= past.codes
        history.predecessors += past.predecessors
        history.retry_seconds += past.retry_seconds
        for kind, found in past.examples.items():
            if isinstance(found, Failure):
                history.examples.setdefault(kind, replace(found, nodeid=self.nodeid))
            else:
                renamed = replace(found.test, nodeid=self.nodeid, reproduce=None)
                history.examples.setdefault(kind, replace(found, test=renamed))
        digest.repeats[self.nodeid] |= digest.repeats[old.nodeid]
        digest.misses[self.nodeid] |= digest.misses[old.nodeid]

    @cached_property
    def marks(self) -> str:
        """One of `MARKS` for every run, or `ABSENT` where it did not run, or had no GPU."""
        marks = bytearray(self.letters.translate(_TO_MARKS), "ascii")
        for number in numbers(self.digest.without_gpu.get(self.nodeid, 0)):
            marks[number] = ord(ABSENT)
        for number, sighting in self.history.sightings.items():
            marks[number] = ord("F" if sighting.red else "r")
        return marks.decode()

    @property
    def last_run(self) -> int:
        """The latest run that had it, if only to skip it."""
        return max(len(self.letters.rstrip(ABSENT)) - 1, *self.history.sightings, 0)

    def runs_with(self, kind: Label) -> list[int]:
        return sorted(number for number, seen in self.history.sightings.items() if seen.kind == kind)

    @cached_property
    def machines(self) -> list[Machine]:
        machines = [run.machine for run in self.digest.runs]
        for number, machine in self.moved.items():
            machines[number] = machine
        for number, sighting in self.history.sightings.items():
            if sighting.host and sighting.host != machines[number].host:
                machines[number] = machines[number]._replace(host=sighting.host)
        return machines

    def tally(self, keys: Sequence[_Key], kind: Label | None = None) -> tuple[Counter[_Key], Counter[_Key]]:
        """Failures and runs by key, given each run's key. Each repeat of a quarantined test is a run."""
        ran = self.marks.encode().translate(_TO_RAN)
        repeats = self.digest.repeats.get(self.nodeid, {})
        failures = Counter[_Key]()
        runs = Counter(compress(keys, ran))
        for number in self.runs_with(kind) if kind else self.history.sightings:
            failures[keys[number]] += repeats.get(number, (1,))[0] or 1
        for number, (_, attempts) in repeats.items():
            runs[keys[number]] += attempts - ran[number]
        return failures, runs

    def total(self, kind: Label | None = None) -> tuple[int, int]:
        failures, runs = self.tally(self.marks, kind)
        return failures.total(), runs.total()

    def shares(self, kind: Label | None = None) -> dict[str, list[Share]]:
        """By `model`, `driver` and `host`."""
        if kind in self._shares:
            return self._shares[kind]
        failures, runs = self.tally(self.machines, kind)
        shares = self._shares[kind] = {}
        for position, dimension in enumerate(Machine._fields):
            sums: dict[str, list[int]] = defaultdict(lambda: [0, 0])
            for machine, count in runs.items():
                sums[machine[position]][0] += failures.get(machine, 0)
                sums[machine[position]][1] += count
            ordered = sorted(sums.items(), key=lambda pair: (-pair[1][0], -pair[1][1], pair[0]))
            kept = sum(failed > 0 for failed, _ in sums.values()) + MOST_CLEAN_SHARES
            shares[dimension] = [Share(value or "unknown", *counts) for value, counts in ordered[:kept]]
        return shares

    def only_host(self, kind: Label) -> Share | None:
        """The one host that has all of these failures, unless chance or its GPU model explains that."""
        shares = self.shares(kind)
        worst = shares["host"][0]
        same_model = shares["model"][0]
        failures = self.total(kind)[0]
        if worst.failures < max(failures, FEWEST_CLUSTERED_RUNS):
            return None
        is_unlikely = (
            excess_p_value(failures, worst.runs, 0, max(0, same_model.runs - worst.runs)) < TREND_P_VALUE
        )
        return worst if is_unlikely else None

    def direction(self) -> Literal["worse", "better"] | None:
        """Compare its latest runs with all that came before them."""
        own_marks = list(self.marks)
        for number, sighting in self.history.sightings.items():
            # Neither a bad card nor somebody's unmerged bug is the test's own course.
            is_unmerged = sighting.kind == "broken" and self.digest.runs[number].on_side_branch
            if sighting.kind == "hardware" or is_unmerged:
                own_marks[number] = ABSENT
        marks = "".join(own_marks).replace(ABSENT, "")
        split = len(marks) - min(RECENT_RUNS, len(marks) // 2)
        before = _errors_and_runs(marks[:split])
        after = _errors_and_runs(marks[split:])
        if after[0] > 1 and excess_p_value(*after, *before) < TREND_P_VALUE:
            return "worse"
        if excess_p_value(*before, *after) < TREND_P_VALUE:
            return "better"
        return None

    def standing_runs(self, kind: Label, now: datetime) -> list[int]:
        """The runs behind a finding that still stands: only side branches', if the default one is cured."""
        runs = self.digest.runs
        failed = self.runs_with(kind)
        on_default = [number for number in failed if not runs[number].on_side_branch]
        if kind in ("flaky", *UNRETRIED):
            # A flake is the same one on every branch.
            if not self._stands(kind, failed, now):
                return []
            return failed
        if on_default and self._stands(kind, on_default, now):
            if kind == "broken":
                return self._since_last_fix(on_default)
            return on_default
        on_side = [number for number in failed if runs[number].on_side_branch]
        if on_side and self._stands(kind, on_side, now):
            return on_side
        return []

    def _since_last_fix(self, failed: list[int]) -> list[int]:
        """A test that was mended and has broken again is broken since the later commit."""
        machine = self.machines[failed[-1]]
        passes = (
            number
            for number in self.digest.default_runs
            if number < failed[-1] and self.marks[number] == "." and self.machines[number][1:] == machine[1:]
        )
        last_pass = max(passes, default=None)
        return [number for number in failed if last_pass is None or number > last_pass]

    def _stands(self, kind: Label, failed: list[int], now: datetime) -> bool:
        """Only runs on a GPU model on which it has failed count for or against a finding."""
        runs = self.digest.runs
        machines = self.machines
        models = {machines[number].model for number in failed}
        last = failed[-1]
        tried = [n for n, mark in enumerate(self.marks) if mark != ABSENT and machines[n].model in models]
        if self.gone or runs[-1].started - runs[tried[-1]].started > UNUSED_AFTER:
            return False
        before = tried.index(last) + 1
        passes = [number for number in tried[before:] if self.marks[number] == "."]
        if kind in ("broken", "polluter"):
            # These happen every time, so one pass of other code on the same kind of machine shows a fix.
            alike = (runs[number] for number in passes if machines[number][1:] == machines[last][1:])
            if any(_may_have_fixed(run, runs[last]) for run in alike):
                return False
            passes = [n for n in passes if runs[n].on_side_branch <= runs[last].on_side_branch]
        return not has_lapsed(len(failed), before, len(passes), now - runs[last].started)

    def failing_runs(self) -> list[int]:
        """The default branch's latest runs, if it has failed them all with no GPU error. Oldest first."""
        runs = self.digest.runs
        machines = self.machines
        ended: set[tuple[str, str]] = set()
        streaks: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number in reversed(self.digest.default_runs):
            if runs[-1].started - runs[number].started > UNUSED_AFTER:
                break
            # A job matrix may be red in just one of its cells.
            cell = machines[number].model, machines[number].driver
            if self.letters[number] == ABSENT or cell in ended or self._machine_failed(number):
                continue
            sighting = self.history.sightings.get(number)
            if self.letters[number] == "F" and (sighting is None or sighting.kind in ("noted", *UNRETRIED)):
                streaks[cell].append(number)
            else:
                ended.add(cell)
        red = sorted(number for streak in streaks.values() for number in streak)
        if not red or self.gone or self._passes_on_a_newer_driver(red[-1]):
            return []
        return red

    def _machine_failed(self, number: int) -> bool:
        sighting = self.history.sightings.get(number)
        without_gpu = self.digest.without_gpu.get(self.nodeid, 0) >> number & 1
        return bool(without_gpu) or (sighting is not None and sighting.kind == "hardware")

    def _passes_on_a_newer_driver(self, last_failure: int) -> bool:
        """A driver that is no longer in use must not keep a test red for a month."""
        runs = self.digest.runs
        return any(
            self.letters[number] == "."
            and self.machines[number].model == self.machines[last_failure].model
            and runs[number].started - runs[last_failure].started > MISSED_AFTER
            for number in self.digest.default_runs
        )

    def as_victim(self) -> Victim | None:
        """By a run's verdict, or else by what many runs suggest."""
        history = self.history
        named = history.examples.get("victim")
        failures, runs = self.total("victim" if named else None)
        if isinstance(named, Finding) and named.is_unconfirmed:
            return None
        if isinstance(named, Finding):
            culprits = list(named.test.culprits)
            return Victim(
                self.nodeid, failures, runs, history.retries.passes_alone, "".join(culprits[-1:]), culprits
            )
        # Passes in quarantine, where it runs alone, say nothing against it.
        alone = sum(attempts for _, attempts in self.digest.repeats.get(self.nodeid, {}).values())
        runs = max(failures, runs - alone)
        if not (history.predecessors and history.retries.is_likely_victim(failures, runs)):
            return None
        [(predecessor, _)] = history.predecessors.most_common(1)
        return Victim(self.nodeid, failures, runs, history.retries.passes_alone, predecessor, [])

    def as_leak(self) -> LeakingTest | None:
        """A test that left memory behind in most of its latest runs, and still does."""
        kept = self.digest.leaks[self.nodeid]
        runs = self.digest.runs
        tried = [n for n, mark in enumerate(self.marks) if (mark != ABSENT and n > min(kept)) or n in kept]
        latest = tried[-RUNS_THAT_SHOW_A_LEAK:]
        amounts = [kept[number] for number in latest if number in kept]
        if len(amounts) < max(2, len(latest) / 2) or kept.keys().isdisjoint(latest[-3:]):
            return None
        seen = runs[min(kept)].time, runs[max(kept)].time
        return LeakingTest(self.nodeid, len(amounts), len(latest), median_low(amounts), *seen)


def _errors_and_runs(marks: str) -> tuple[int, int]:
    return marks.count("F") + marks.count("r"), len(marks)


def _may_have_fixed(passed: Run, failed: Run) -> bool:
    same_code = passed.commit == failed.commit and passed.edited is False and failed.edited is False
    return not same_code and passed.on_side_branch <= failed.on_side_branch


def follow_tests(digest: Digest, flakes: Mapping[str, Flake], new_ids: Mapping[str, str]) -> dict[str, Track]:
    """A track for each test with a finding, flake, leak or recent failure. `new_ids` follows renames."""
    nodeids = {*digest.tests, *digest.leaks, *flakes, *digest.failed_lately()}
    renamed = {old: new for old, new in new_ids.items() if old in nodeids or new in nodeids}
    columns = digest.columns(sorted(nodeids.union(renamed, renamed.values())))
    tracks = {nodeid: Track(nodeid, digest, *column) for nodeid, column in columns.items()}
    for nodeid, flake in flakes.items():
        tracks[nodeid].adopt(flake)
    for old, new in renamed.items():
        if new in tracks:
            tracks[new].follow(tracks.pop(old))
    return tracks


def mark_gone(tracks: Collection[Track], runs: list[Run], root: Path | None) -> None:
    """A test is gone once its companions have run without it, unless it may just run less often than they.

    `root` is the checkout, if the report is made in one.
    """
    latest: dict[int, int] = {}
    for number in range(max(0, len(runs) - RUNS_THAT_SHOW_THE_SUITE), len(runs)):
        latest |= dict.fromkeys(unpack(runs[number].test_hashes), number)

    @cache
    def ran_again(number: int) -> float:
        hashes = unpack(runs[number].test_hashes)
        sample = hashes[:: len(hashes) // 200 + 1]
        return sum(latest.get(test, 0) > number for test in sample) / max(1, len(sample) - 1)

    for track in tracks:
        last = track.last_run
        if last == len(runs) - 1:
            continue
        absence = runs[-1].started - runs[last].started
        times = [run.started for run, letter in zip(runs, track.letters, strict=True) if letter != ABSENT]
        usual = max((later - earlier for earlier, later in pairwise(times)), default=timedelta())
        overdue = absence > max(MISSED_AFTER, 2 * usual)
        unnamed = (
            root is not None
            and track.nodeid not in track.digest.imported
            and left_the_source(track.nodeid, root)
        )
        track.gone = absence > UNUSED_AFTER or ((overdue or unnamed) and ran_again(last) >= 0.5)


def left_the_source(nodeid: str, root: Path) -> bool:
    """Whether the checkout lacks the test's file, or that file its function."""
    if not is_pytest_test(nodeid):
        return False
    file, *names = nodeid.partition("[")[0].partition("@")[0].split("::")
    try:
        source = (root / file).read_text(encoding="utf-8", errors="replace")
    except (OSError, ValueError):
        return True
    # A class may inherit its tests, and a module import or generate them, under names that its file lacks.
    if len(names) != 1 or re.search(r"import \*|globals\(\)", source):
        return False
    return not re.search(rf"\b{re.escape(names[0])}\b", source)


def trend(runs: list[Run]) -> tuple[Literal["run", "day", "week"], list[Period], list[int]]:
    """The unit, the periods, and each run's period, which is negative for a run from before the first."""
    days = [run.started.date() for run in runs]
    span = 0
    if runs:
        span = (max(days) - min(days)).days + 1
    if span < 7 and len(runs) <= MOST_PERIODS:
        return "run", [_period(run.time, [run]) for run in runs], list(range(len(runs)))
    step = 1 if span <= MOST_PERIODS else 7
    first = max(days) - timedelta(step * min(MOST_PERIODS, -(-span // step)) - 1)
    positions = [(day - first).days // step for day in days]
    groups = defaultdict(list)
    for position, run in zip(positions, runs, strict=True):
        groups[position].append(run)
    periods = [_period(str(first + timedelta(step * at)), groups[at]) for at in range(max(positions) + 1)]
    return "day" if step == 1 else "week", periods, positions


def _period(start: str, runs: list[Run]) -> Period:
    counts = Counter[Label]()
    errors = 0
    for run in runs:
        verdicts = +run.verdicts
        if run.lost_card and verdicts["hardware"]:
            verdicts["hardware"] = 1  # One event, though it fails a test on each worker and then the run.
        else:
            errors += run.has_error
        counts += verdicts
    rate = None
    if runs:
        rate = (counts.total() + errors) / len(runs)
    return Period(start, len(runs), {kind: counts[kind] for kind in LABELS if counts[kind]}, errors, rate)


def describe_trend(runs: list[Run]) -> str:
    """Counts runs, not incidents, so that one commit that breaks many tests is one bad run."""
    if len(runs) < 2:
        return ""
    split = sum(runs[-1].started - run.started >= LATELY for run in runs)
    lately = f"runs of the last {LATELY.days} days"
    if not split:
        split = len(runs) // 2
        lately = "latest runs"
    before, after = (
        (sum(run.has_error or run.verdicts.total() > 0 for run in part), len(part))
        for part in (runs[:split], runs[split:])
    )
    if not before[0] and not after[0]:
        return ""
    if excess_p_value(*after, *before) < TREND_P_VALUE:
        course = "Getting worse"
    elif excess_p_value(*before, *after) < TREND_P_VALUE:
        course = "Getting better"
    else:
        course = "No clear change"
    return (
        f"{course}: {after[0]:,} of the {after[1]:,} {lately} had an incident, "
        f"against {before[0]:,} of {counted(before[1], 'earlier run')}."
    )
