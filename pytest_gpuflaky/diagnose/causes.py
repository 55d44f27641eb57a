"""The cause of a wrong value: a setting, uninitialised memory, a tolerance that is too tight, or an outlier.

Each search holds its evidence as it goes, so that it can be stopped at any run.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from pytest_gpuflaky.core.shrinking import Shrinker
from pytest_gpuflaky.diagnose.model import MIN_RUNS, Run, Series
from pytest_gpuflaky.ipc.experiments import Experiment, Observation
from pytest_gpuflaky.values.experiments import LARGEST_USE, Bound, Comparison, Fill

CURE_SIGNIFICANCE = 0.005
# A flake with another cause must not pass for cured by zeros. Ten passes rule out a rate of 26%.
ZERO_FILLED_RUNS = 10
FILL_WORDS: dict[Fill, str] = {"nan": "NaN", "large": "large numbers", "zero": "zeros"}

SAMPLE_RUNS = 40
SAMPLE_FAILURES = 3
MAX_SAMPLE_RUNS = 100
FEWEST_TO_JUDGE = 15
CHECK_RUNS = 60
# Rounding gives one continuous spread. A gap this wide in it is a bug, whatever the spread.
CLEAR_GAP = 10
# A smaller gap counts where the values below it lie close together, but never one that two bits explain.
SMALLEST_GAP = 2.5
GAP_SURPRISE = 8
# The tail index of a normal error is about 0.3. That of an error divided by a value near zero is 1.
HEAVY_TAIL = 0.55
TAIL_SHARE = 0.2
HEADROOM = 2
TARGET_FAILURE_RATE = 0.004
LARGEST_FACTOR = 100


@dataclass(frozen=True)
class Cause:
    kind: Literal["setting", "uninitialised", "tolerance", "outlier"]
    where: str | None
    """A setting's name, or `FILE:LINE`. None if the search for that line was cut short."""
    summary: str
    widen: float | None = None
    uses: list[float] = field(default_factory=list)
    """For a comparison, how many times its tolerance it used in each run, in ascending order."""


def _repeat_while(series: Series, run: Run, failed: bool, runs: int) -> bool:
    """Whether the series reaches this many runs, all with this result. It stops at the first other one."""
    wanted = "failed" if failed else "passed"
    while len(series.observations) < runs:
        if series.extend(run).status != wanted:
            return False
    return True


class SettingSearch:
    """Which of the settings that its culprits leave changed breaks a victim."""

    def __init__(self, run: Run, max_runs: int) -> None:
        self.series: list[Series] = []
        self.cause: Cause | None = None
        self._run = run
        self._max_runs = max_runs

    def search(self, guilty: Series) -> None:
        changed = {setting.name: setting for seen in guilty.failed for setting in seen.changed}
        needed = tuple(changed)
        cured = None
        if needed:
            cured = self._put_back(needed, guilty)
        if cured is None:
            return
        # Leaving out one at a time also finds two settings, each of which is enough to break the test.
        for name in changed:
            fewer = tuple(other for other in needed if other != name)
            if fewer and (series := self._put_back(fewer, guilty)):
                needed = fewer
                cured = series
        self.series = [cured]
        changes = (
            f"{setting.by} leaves {setting.name} changed from {setting.was} to {setting.now}."
            for setting in map(changed.__getitem__, needed)
        )
        summary = f"{' '.join(changes)} With that put back first, the test passed all {cured.runs} runs."
        self.cause = Cause("setting", ", ".join(needed), summary)

    def _put_back(self, names: tuple[str, ...], guilty: Series) -> Series | None:
        """The runs that show a cure, or None."""
        series = Series(
            f"{guilty.name}, {', '.join(names)} put back", replace(guilty.experiment, restore=names)
        )
        self.series.append(series)
        while series.runs < self._max_runs and series.extend(self._run).status == "passed":
            # The chance of so many passes if it still failed as often as it has, with a pass added for doubt.
            luck = (1 - guilty.failures / (guilty.runs + 1)) ** series.runs
            if luck < CURE_SIGNIFICANCE:
                return series
        return None


class MemorySearch:
    """Whether the test reads memory that nothing has written, and which line allocates it."""

    def __init__(self, run: Run) -> None:
        self.series: list[Series] = []
        self.cause: Cause | None = None
        self.witness: Series | None = None
        self._run = run
        self._needs_nan = False

    def search(self, alone: Experiment) -> None:
        fills: tuple[Fill, ...] = ("nan", "large")
        for fill in fills:
            filled = self._begin(replace(alone, fill=fill))
            seen = filled.extend(self._run)
            if not seen.allocations:
                return
            if seen.failed:
                self._compare_with_zeros(filled)
                return

    def _begin(self, experiment: Experiment) -> Series:
        assert experiment.fill
        name = f"new memory filled with {FILL_WORDS[experiment.fill]}"
        if experiment.fill_at:
            name = f"only {', '.join(experiment.fill_at)} filled with {FILL_WORDS[experiment.fill]}"
        if experiment.blocking:
            name += ", blocking launches"
        self.series.append(Series(name, experiment))
        return self.series[-1]

    def _shows(self, seen: Observation) -> bool:
        return seen.failed and (seen.shows_nan or not self._needs_nan)

    def _compare_with_zeros(self, filled: Series) -> None:
        zeros = self._begin(replace(filled.experiment, fill="zero"))
        # Where the unwritten element should not be zero, zeros fail too. The NaN must then reach the message.
        self._needs_nan = zeros.extend(self._run).failed
        while filled.runs < MIN_RUNS and self._shows(filled.observations[-1]):
            filled.extend(self._run)
        if not self._shows(filled.observations[-1]):
            return
        runs = MIN_RUNS if self._needs_nan else ZERO_FILLED_RUNS
        if zeros.void or not _repeat_while(zeros, self._run, self._needs_nan, runs):
            return
        if any(seen.shows_nan for seen in zeros.failed):
            return
        # A race reads new memory too, before its kernel has written it. Blocking launches cure only that.
        blocking = self._begin(replace(filled.experiment, blocking=True))
        if self._shows(blocking.extend(self._run)):
            self._name_line(filled, zeros)

    def _name_line(self, filled: Series, zeros: Series) -> None:
        assert filled.experiment.fill
        summary = (
            "The test reads memory that nothing has written. With new memory filled with "
            f"{FILL_WORDS[filled.experiment.fill]} it failed {filled.tally} runs"
        )
        if self._needs_nan:
            summary += ", each with a NaN. With zeros it failed too, but never with a NaN."
        else:
            summary += f", and with zeros {zeros.tally}."
        self.witness = filled
        self.cause = Cause("uninitialised", None, summary)

        def breaks(lines: tuple[str, ...]) -> bool:
            return self._shows(self._run(replace(filled.experiment, fill_at=lines)))

        every_line = tuple(dict.fromkeys(line for seen in filled.failed for line in seen.allocations))
        lines = Shrinker(every_line, breaks, [True] * filled.runs).shrink()
        check = self._begin(replace(filled.experiment, fill_at=lines))
        if self._shows(check.extend(self._run)):
            self.witness = check
            self.cause = Cause(
                "uninitialised", lines[0], f"{summary} It is allocated at {' and '.join(lines)}."
            )


def has_gap(uses: Sequence[float]) -> bool:
    """Whether some failures lie far above the rest, as a bug's do. `uses` are in ascending order."""
    for below, (lower, upper) in enumerate(pairwise(uses), start=1):
        above = len(uses) - below
        at_the_bound = lower <= 1 < upper
        # One far value is also what a heavy tail gives. Low in the spread, a gap only means a lucky run.
        if not at_the_bound and (above < 2 or (upper <= 1 and below < len(uses) / 2) or lower == 0):
            continue
        if upper > CLEAR_GAP * lower:
            return True
        if upper > SMALLEST_GAP * lower and below >= MIN_RUNS:
            # In a tail of this index, the left side is about 1 on average, with an exponential distribution.
            index = tail_index(uses[:below], share=0.5)
            if min(above, SAMPLE_FAILURES) * math.log(upper / lower) > GAP_SURPRISE * index:
                return True
    return False


def tail_index(uses: Sequence[float], share: float = TAIL_SHARE) -> float:
    """Hill's estimate: the mean logarithm of how far the largest values exceed the next one below them."""
    positive = [use for use in uses if use > 0]
    count = min(max(2, int(len(uses) * share)), len(positive) - 1)
    if count < 1:
        return 0.0
    return sum(math.log(use / positive[-count - 1]) for use in positive[-count:]) / count


def wide_enough(uses: Sequence[float]) -> int:
    """Twice the worst miss, or more if the tail, carried on, says that failures would still be too common."""
    tail_start = uses[-1 - int(len(uses) * TAIL_SHARE)]
    rare_miss = tail_start * (TAIL_SHARE / TARGET_FAILURE_RATE) ** min(tail_index(uses), HEAVY_TAIL)
    return math.ceil(max(HEADROOM * uses[-1], rare_miss))


def _missed(seen: Observation) -> Comparison | None:
    """The comparison that failed this run."""
    if seen.failed and seen.wrong_values and seen.comparisons and seen.comparisons[-1].missed:
        return seen.comparisons[-1]
    return None


class ToleranceSearch:
    """Whether a comparison that sometimes fails is too tight for the rounding, or has caught a bug."""

    def __init__(self, run: Run) -> None:
        self.cause: Cause | None = None
        self._run = run
        self._sample = Series("comparisons measured, a new seed in each run", Experiment())
        self._check = Series("", Experiment())

    @property
    def series(self) -> list[Series]:
        return [self._sample, self._check]

    def search(self, alone: Experiment) -> None:
        self._sample.experiment = replace(alone, measure=True, seed=1)
        try:
            while not self._sample_is_enough():
                self._extend(self._sample)
        finally:
            self._judge_sample()
        if self.cause is None or self.cause.kind != "tolerance":
            return
        comparison = self._failing_comparisons()[0]
        factor = min(wide_enough(self._uses(comparison)), LARGEST_FACTOR)
        self._check.name = f"tolerance {factor} times as wide, fresh seeds"
        self._check.experiment = replace(
            self._sample.experiment, seed=MAX_SAMPLE_RUNS + 1, widen=((comparison.lines[0], factor),)
        )
        while self._check.runs < CHECK_RUNS and not self._check.futile:
            self._extend(self._check)
        if self._check.runs >= CHECK_RUNS:
            self.cause = self._outlier() or self._tolerance(comparison, factor)

    def _extend(self, series: Series) -> None:
        seed = (series.experiment.seed or 0) + len(series.observations)
        series.observations.append(self._run(replace(series.experiment, seed=seed)))

    def _sample_is_enough(self) -> bool:
        sample = self._sample
        misses = sum(_missed(seen) is not None for seen in sample.observations)
        nothing_to_measure = any(
            seen.status == "passed" and not seen.comparisons for seen in sample.observations
        )
        fails_elsewhere = sample.failures >= SAMPLE_FAILURES and not misses
        if (
            nothing_to_measure
            or fails_elsewhere
            or sample.futile
            or len(sample.observations) >= MAX_SAMPLE_RUNS
        ):
            return True
        return sample.runs >= SAMPLE_RUNS and misses >= SAMPLE_FAILURES and sample.runs - misses >= MIN_RUNS

    def _judge_sample(self) -> None:
        failing = self._failing_comparisons()
        if not failing or not self._sample.mixed or self._sample.runs < FEWEST_TO_JUDGE:
            return
        summary = (
            f"The comparison's errors form one spread, with no gap. It failed {self._sample.tally} runs. "
            "No wider tolerance has been checked on fresh seeds yet: raise --budget."
        )
        unchecked = Cause("tolerance", failing[0].lines[0], summary, uses=self._uses(failing[0]))
        self.cause = self._outlier() or unchecked

    def _failing_comparisons(self) -> list[Comparison]:
        """One example of each, the most frequent first."""
        missed = list(filter(None, map(_missed, [*self._sample.observations, *self._check.observations])))
        counts = Counter((comparison.lines, comparison.dtype) for comparison in missed)
        examples = {(comparison.lines, comparison.dtype): comparison for comparison in missed}
        # One that misses in passing runs too is a branch of the test, or is meant to miss.
        passes = (seen for seen in self._sample.observations if seen.status == "passed")
        harmless = {(c.lines, c.dtype) for seen in passes for c in seen.comparisons if c.use > 1.02}
        failing = (examples[key] for key, _ in counts.most_common() if key not in harmless)
        # One that never passes has no spread to judge by: only the runs that go wrong come to it.
        return [comparison for comparison in failing if self._uses(comparison)[0] <= 1]

    def _measured(self, wanted: Comparison) -> list[Comparison]:
        runs = (seen for series in self.series for seen in series.observations)
        everything = (comparison for seen in runs for comparison in seen.comparisons)
        return [c for c in everything if (c.lines, c.dtype) == (wanted.lines, wanted.dtype)]

    def _uses(self, wanted: Comparison) -> list[float]:
        return sorted(comparison.use for comparison in self._measured(wanted))

    def _outlier(self) -> Cause | None:
        for comparison in self._failing_comparisons():
            uses = self._uses(comparison)
            # In half precision an error is often either none or one bit, which is no gap.
            coarse = sorted(max(c.use, min(c.step, 1)) for c in self._measured(comparison))
            if uses[-1] < LARGEST_USE and not has_gap(coarse):
                continue
            misses = [use for use in uses if use > 1] or uses[-1:]
            passes = [use for use in uses if use <= 1]
            if misses[0] >= LARGEST_USE:
                size = "has a NaN or an infinity, or no tolerance at all"
            elif misses[-1] >= LARGEST_USE:
                size = f"uses {misses[0]:.3g} times its tolerance or more, or has a NaN"
            else:
                size = f"uses {_span(misses)} times its tolerance"
            summary = (
                f"When the comparison passes it uses {_span(passes or [0])} of its tolerance, and when it "
                f"fails it {size}. Rounding leaves no such gap. "
                "Look for a bug, and do not widen the tolerance."
            )
            return Cause("outlier", comparison.lines[0], summary, uses=uses)
        return None

    def _tolerance(self, comparison: Comparison, checked: int) -> Cause:
        where = comparison.lines[0]
        uses = self._uses(comparison)
        summary = (
            f"The comparison's errors form one spread, which reaches {uses[-1]:.3g} times its tolerance."
        )
        still_missed = any(c.lines[0] == where for c in filter(None, map(_missed, self._check.observations)))
        factor = max(checked, wide_enough(uses))
        if still_missed or tail_index(uses) > HEAVY_TAIL or factor > LARGEST_FACTOR:
            summary += (
                " No factor would do: the spread has a long tail, as with a relative bound on values near "
                "zero or an ill-conditioned input. Add an absolute bound, or fix the input."
            )
            return Cause("tolerance", where, summary, uses=uses)
        summary += f" Make the tolerance {factor} times as wide"
        if len({c.bound for c in self._measured(comparison)}) == 1:
            summary += f": {_widened(comparison.bound, factor)}"
        summary += f". So widened, the comparison passed with all {self._check.runs} fresh seeds."
        if others := sorted({c.lines[0] for c in self._failing_comparisons()} - {where}):
            summary += f" The test also fails at {' and '.join(others)}: diagnose it again afterwards."
        return Cause("tolerance", where, summary, factor, uses)


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (values[0], values[-1])))


def _widened(bound: Bound, factor: int) -> str:
    return ", ".join(f"{name}={value * factor:.3g}" for name, value in bound)
