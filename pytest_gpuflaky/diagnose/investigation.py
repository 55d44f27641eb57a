"""Choose the experiments, one run at a time, until the evidence is clear."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_gpuflaky.diagnose.model import Experiment, Run, Series, Stopped, Variables, describe_mode
from pytest_gpuflaky.diagnose.modes import contrast, in_force
from pytest_gpuflaky.diagnose.order import OrderSearch
from pytest_gpuflaky.diagnose.statistics import DEFAULT_RUNS, MIN_RUNS, alike, blocking_harms, fails_more
from pytest_gpuflaky.shrinking import Tests


class Investigation:
    """Holds its evidence as it goes, so that it can be judged wherever it was stopped."""

    def __init__(self, run: Run, modes: Sequence[Variables] = ((),), max_runs: int = DEFAULT_RUNS) -> None:
        self.modes = [Series(describe_mode(mode), Experiment(mode=mode)) for mode in modes if len(modes) > 1]
        self.plain = Series("alone", Experiment(mode=modes[0]))
        self.blocking = Series("alone, blocking launches", Experiment(blocking=True, mode=modes[0]))
        self.order = OrderSearch(run, self.plain, max_runs)
        self.stopped: str | None = None
        self._run, self._max_runs = run, max_runs
        self._random = random.Random(0)

    @property
    def series(self) -> list[Series]:
        everything = [*self.modes, self.plain, self.blocking, *self.order.series]
        return [series for series in everything if series.observations]

    def conduct(self, orders: Iterable[Tests] = ()) -> None:
        """`orders` are lists of earlier tests, the likeliest first. They are read only if needed."""
        try:
            if self.modes and not self._choose_mode():
                return
            self._repeat([self.plain], lambda: self.plain.failures > 0 or self.plain.runs >= MIN_RUNS)
            if self.plain.runs and not self.plain.failures:
                self._search(orders)
            if self.plain.runs and not self.order.culprits:
                self._repeat([self.plain, self.blocking], self._rates_are_clear)
        except Stopped as reason:
            self.stopped = str(reason)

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
        plain, blocking = self.plain, self.blocking
        if blocking.futile:
            return alike(plain)
        if min(plain.runs, blocking.runs) < MIN_RUNS:
            return False
        return alike(plain, blocking) or fails_more(plain, blocking) or blocking_harms(plain, blocking)

    def _repeat(self, group: list[Series], clear: Callable[[], bool]) -> None:
        """Run in rounds, each shuffled, so that a fault that comes and goes cannot favour one experiment."""
        while not clear():
            unfinished = [s for s in group if s.runs < self._max_runs and not (s.futile or s.overwritten)]
            if not unfinished:
                return
            fewest = min(series.runs for series in unfinished)
            behind = [series for series in unfinished if series.runs == fewest]
            for series in self._random.sample(behind, len(behind)):
                series.extend(self._run)
