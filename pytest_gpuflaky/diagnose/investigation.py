"""Choose the experiments, one run at a time, until the evidence is clear."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_gpuflaky.core.shrinking import Shrinker
from pytest_gpuflaky.diagnose.causes import Cause, MemorySearch, SettingSearch, ToleranceSearch
from pytest_gpuflaky.diagnose.model import (
    DEFAULT_RUNS,
    MIN_RUNS,
    ORDER_SIGNIFICANCE,
    Run,
    Series,
    Stopped,
    alike,
    blocking_harms,
    contrast,
    describe_mode,
    fails_more,
    in_force,
    steadies,
)
from pytest_gpuflaky.ipc.experiments import Experiment, Observation, Tests, Variables
from pytest_gpuflaky.support.text import counted

MAX_REPLAYS = 12
MAX_REPLAYS_BESIDE_A_RUINER = 4
# A flake must not pass for the victim of a test that breaks everything. 15 passes rule out a rate of 18%.
PASSES_BEFORE_BLAMING_A_RUINER = 15
MIN_FAILURES = 3


class OrderSearch:
    """Which earlier tests break a test that passes alone."""

    def __init__(self, run: Run, alone: Series, max_runs: int) -> None:
        self.series: list[Series] = []
        self.guilty: Series | None = None
        """The shortest replay that is known to fail more often than the test alone."""
        self.culprits: Tests = ()
        self.minimal = False
        self.left_out: dict[str, str] = {}
        """Earlier tests that were dropped from the replay, each with what it does."""
        self._run = run
        self._alone = alone
        self._max_runs = max_runs
        self._ruinous: list[Tests] = []

    def search(self, order: Tests) -> None:
        """A test that ruins the context would hide a subtler culprit, so it is tried last."""
        replay = self._replay_until_failure(order)
        if replay.failures:
            self._shrink(replay)
        for start in self._ruinous:
            while self._open and self._alone.runs < min(PASSES_BEFORE_BLAMING_A_RUINER, self._max_runs):
                self._alone.extend(self._run)
            if self._open:
                self._shrink(self._begin(start), suspect=start[-1])
        self._ruinous.clear()

    @property
    def _open(self) -> bool:
        return not (self.culprits or self._alone.failures or self._alone.futile)

    def _begin(self, tests: Tests, name: str | None = None) -> Series:
        name = name or f"after {counted(len(tests), 'earlier test')}"
        self.series.append(Series(name, replace(self._alone.experiment, before=tests)))
        return self.series[-1]

    def _replay_until_failure(self, order: Tests) -> Series:
        replay = self._begin(order)
        while order and self._open and not replay.failures and not replay.futile:
            if self._ruinous:
                limit = MAX_REPLAYS_BESIDE_A_RUINER
            else:
                limit = MAX_REPLAYS
            if replay.runs >= min(limit, self._max_runs):
                break
            seen = replay.extend(self._run)
            spoiler = seen.ruined_by if seen.failed else seen.ended_by
            if spoiler in order:
                if seen.failed:
                    self._ruinous.append(order[: order.index(spoiler) + 1])
                self.left_out[spoiler] = "ruins the context" if seen.failed else "crashes or hangs"
                order = tuple(test for test in order if test != spoiler)
                self.series.pop()
                replay = self._begin(order)
            elif not seen.failed and self._alone.runs < self._max_runs:
                # Far cheaper than a replay, and one failure alone ends the search.
                self._alone.extend(self._run)
        return replay

    def _shrink(self, replay: Series, suspect: str | None = None) -> None:
        if not self._worse_than_alone(replay):
            return
        self.guilty = replay
        known = [seen.failed for seen in replay.observations]
        shrinker = Shrinker(replay.experiment.before, self._breaks, known)
        try:
            shrinker.shrink(suspect)
        finally:
            self.culprits = shrinker.smallest
        if self.culprits != replay.experiment.before:
            # The runs that chose these tests cannot also vouch for them.
            name = "after the culprits"
            if len(self.culprits) == 1:
                name = "after the culprit"
            check = self._begin(self.culprits, name)
            if not self._worse_than_alone(check):
                self.guilty = None
                self.culprits = ()
                return
            self.guilty = check
        self.minimal = True

    def _breaks(self, tests: Tests) -> bool:
        return self._run(replace(self._alone.experiment, before=tests)).failed

    def _worse_than_alone(self, replay: Series) -> bool:
        alone = self._alone
        while replay.failures < MIN_FAILURES or not fails_more(replay, alone, ORDER_SIGNIFICANCE):
            if replay.failures:
                limit = self._max_runs
            else:
                limit = min(MAX_REPLAYS, self._max_runs)
            if replay.runs >= limit or replay.futile or alike(replay, alone):
                return False
            passed = not replay.extend(self._run).failed
            if (passed or alone.runs < replay.runs) and alone.runs < self._max_runs:
                alone.extend(self._run)
        return True


class Investigation:
    """Holds its evidence as it goes, so that it can be judged wherever it was stopped."""

    def __init__(
        self,
        run: Run,
        modes: Sequence[Variables] = ((),),
        max_runs: int = DEFAULT_RUNS,
        can_seed: bool = True,
    ) -> None:
        self.modes = [Series(describe_mode(mode), Experiment(mode=mode)) for mode in modes if len(modes) > 1]
        self.plain = Series("alone", Experiment(mode=modes[0]))
        self.blocking = Series("alone, blocking launches", Experiment(blocking=True, mode=modes[0]))
        self.order = OrderSearch(run, self.plain, max_runs)
        self.varied_seeds = Series("a new seed in each run", Experiment())
        self.fixed_seeds: list[Series] = []
        """A seed that has failed and one that has passed, each run again."""
        self.seeded_blocking = Series("blocking launches", Experiment())
        self.deterministic = Series("deterministic mode", Experiment())
        self.core_dumps = Series("CUDA core dumps on", Experiment())
        self.memory = MemorySearch(run)
        self.setting = SettingSearch(run, max_runs)
        self.tolerance = ToleranceSearch(run)
        self.stopped: str | None = None
        self._run = run
        self._max_runs = max_runs
        self._can_seed = can_seed
        # This seed's shuffles keep step with no failure that comes on every nth run, up to 10.
        self._random = random.Random(2)

    @property
    def series(self) -> list[Series]:
        everything = [
            *self.modes,
            self.plain,
            self.blocking,
            *self.memory.series,
            *self.order.series,
            *self.setting.series,
            self.varied_seeds,
            *self.fixed_seeds,
            self.seeded_blocking,
            self.deterministic,
            *self.tolerance.series,
            self.core_dumps,
        ]
        return [series for series in everything if series.observations]

    @property
    def cause(self) -> Cause | None:
        return self.memory.cause or self.setting.cause or self.tolerance.cause

    @property
    def unsteady_seed(self) -> Series | None:
        """The runs of a seed that has both passed and failed, counting the run that chose it."""
        pairs = zip(self.fixed_seeds, ("passed", "failed"), strict=False)
        return next((s for s, other in pairs if any(seen.status == other for seen in s.observations)), None)

    @property
    def seed_decides(self) -> bool:
        return (
            bool(self.fixed_seeds)
            and not self.unsteady_seed
            and fails_more(self.fixed_seeds[0], self.fixed_seeds[1])
        )

    @property
    def values_vary(self) -> bool:
        """Whether one seed gives both results, and the failures are wrong values."""
        failures = [seen for series in (self.varied_seeds, *self.fixed_seeds) for seen in series.failed]
        return self.unsteady_seed is not None and all(seen.wrong_values for seen in failures)

    @property
    def kernel(self) -> str | None:
        """The one that the driver has blamed for a failure."""
        errors = (seen.error for series in self.series for seen in series.failed)
        return next((error.kernel for error in errors if error and error.kernel), None)

    def conduct(self, orders: Iterable[Tests] = ()) -> None:
        """`orders` are lists of earlier tests, the likeliest first. They are read only if needed."""
        try:
            if self.modes and not self._choose_mode():
                return
            self._repeat([self.plain], lambda: self.plain.failures > 0 or self.plain.runs >= MIN_RUNS)
            # What unwritten memory holds depends on the neighbours and the inputs, which would get the blame.
            if any(seen.fillable for seen in self.plain.observations):
                self.memory.search(self.plain.experiment)
            if self.memory.cause:
                self._repeat([self.plain], lambda: self.plain.runs >= MIN_RUNS)
                return
            if self.plain.runs and not self.plain.failures:
                self._search(orders)
            if self.plain.runs and not self.order.culprits:
                self._compare_alone()
        except Stopped as reason:
            self.stopped = str(reason)

    def find_cause(self, verdict: str, witness: Series) -> None:
        """The causes that explain a verdict. A race's misses are not measured: no tolerance is its cure."""
        if self.memory.cause:
            return
        if verdict == "victim":
            self.setting.search(witness)
        elif verdict in ("seed-dependent", "nondeterministic", "flaky") and any(
            seen.wrong_values for seen in witness.failed
        ):
            self.tolerance.search(self.plain.experiment)

    def name_kernel(self, witness: Series) -> None:
        """Repeat a GPU fault until the driver aborts on it. That is no evidence for a verdict."""
        # A library's error is often the echo of a fault.
        faults = any(seen.error and seen.error.category in ("fault", "library") for seen in witness.failed)
        if faults and not self.kernel:
            self.core_dumps.experiment = replace(witness.experiment, core_dumps=True)
            self._repeat([self.core_dumps], lambda: self.core_dumps.failures > 0, self._run_to_abort)

    def _run_to_abort(self, experiment: Experiment) -> Observation:
        """A culprit's fault now ends the process before its victim begins."""
        seen = self._run(experiment)
        if seen.ended_by and seen.error:
            return replace(seen, status="failed", kind="crashed")
        return seen

    def _compare_alone(self) -> None:
        """A seed is the likeliest cause of wrong values, and the quickest to test. For others it is last."""
        plain = self.plain
        blocking = self.blocking

        def wrong_values() -> bool:
            failures = [*plain.failed, *blocking.failed]
            return (plain.mixed or blocking.mixed) and all(seen.wrong_values for seen in failures)

        self._repeat([plain, blocking], lambda: wrong_values() or self._rates_are_clear())
        if wrong_values():
            self._try_seeds()
        if self.seed_decides:
            return
        self._repeat([plain, blocking], self._rates_are_clear)
        mixed = 0 < plain.failures + blocking.failures < plain.runs + blocking.runs
        explained = plain.overwritten or fails_more(plain, blocking) or blocking_harms(plain, blocking)
        if mixed and not explained and self._can_seed:
            if not self.varied_seeds.observations:
                self._try_seeds()
            self._try_deterministic_mode()

    def _try_seeds(self) -> None:
        varied = self.varied_seeds
        seeds: dict[str, Experiment] = {}

        def with_new_seed(_: Experiment) -> Observation:
            experiment = replace(self.plain.experiment, seed=len(varied.observations) + 1)
            seen = self._run(experiment)
            seeds.setdefault(seen.status, experiment)
            varied.experiment = seeds.get("failed", experiment)  # For its command.
            return seen

        self._repeat([varied], lambda: varied.mixed, with_new_seed)
        if varied.mixed:
            # The runs that chose these seeds cannot also vouch for them.
            self.fixed_seeds = [Series(f"seed {seeds[s].seed}", seeds[s]) for s in ("failed", "passed")]
            self._repeat(self.fixed_seeds, lambda: self.seed_decides or self.unsteady_seed is not None)
        if self.seed_decides:  # A race, too, may need certain inputs.
            failing = self.fixed_seeds[0]
            blocking = self.seeded_blocking
            blocking.name = f"{failing.name}, blocking launches"
            blocking.experiment = replace(failing.experiment, blocking=True)
            self._repeat([blocking], lambda: blocking.failures > 0 or fails_more(failing, blocking))

    def _try_deterministic_mode(self) -> None:
        unsteady = self.unsteady_seed
        series = self.deterministic
        if unsteady and self.values_vary and self.varied_seeds.failed[0].has_deterministic_mode:
            series.name = f"{unsteady.name}, deterministic mode"
            series.experiment = replace(unsteady.experiment, deterministic=True)
            self._repeat(
                [unsteady, series], lambda: series.mixed or series.futile or steadies(series, unsteady)
            )

    def _choose_mode(self) -> bool:
        """False if the modes settle the matter, or could not be set. Otherwise go on in the worst of them."""
        self._repeat(self.modes, self._modes_are_clear)
        usable = in_force(self.modes)
        if not usable or contrast(self.modes) or any(series.overwritten for series in self.modes):
            return False
        worst = max(usable, key=lambda series: series.rate).experiment.mode
        for series in (self.plain, self.blocking):
            series.experiment = replace(series.experiment, mode=worst)
        return True

    def _modes_are_clear(self) -> bool:
        usable = in_force(self.modes)
        if len(usable) < 2:
            return all(series.runs >= MIN_RUNS for series in usable)
        return alike(*usable) or contrast(self.modes) is not None

    def _search(self, orders: Iterable[Tests]) -> None:
        for order in orders:
            self.order.search(order)
            if self.order.culprits or self.plain.failures:
                return

    def _rates_are_clear(self) -> bool:
        plain = self.plain
        blocking = self.blocking
        if blocking.futile:
            return alike(plain)
        if min(plain.runs, blocking.runs) < MIN_RUNS:
            return False
        return alike(plain, blocking) or fails_more(plain, blocking) or blocking_harms(plain, blocking)

    def _repeat(self, group: list[Series], clear: Callable[[], bool], run: Run | None = None) -> None:
        """Run in rounds, each shuffled, so that a fault that comes and goes cannot favour one experiment."""
        while not clear():
            unfinished = [s for s in group if s.runs < self._max_runs and not (s.futile or s.overwritten)]
            if not unfinished:
                return
            fewest = min(series.runs for series in unfinished)
            behind = [series for series in unfinished if series.runs == fewest]
            for series in self._random.sample(behind, len(behind)):
                series.extend(run or self._run)
