"""Series of runs, when two of them differ, and the modes that `--env` asks for."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pytest_gpuflaky.ipc.experiments import Experiment, Observation, Variables
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.stats import excess_p_value

# An experiment whose test is skipped or lost this often, and more often than not, is given up.
MAX_VOID_RUNS = 2

# The tests are repeated after every run, which gives chance more openings than one test would. This level
# keeps false races near 1% over a whole investigation; tests/benchmarks/bench_diagnose.py measures that.
SIGNIFICANCE = 0.01
# A victim is tested twice, before and after shrinking, so each test can be laxer.
ORDER_SIGNIFICANCE = 0.02
# Blocking launches seldom cause a failure, so that claim needs stronger evidence.
BLOCKING_HARM_SIGNIFICANCE = 0.001
# The effect of deterministic mode decides a sentence, not the verdict.
DETERMINISM_SIGNIFICANCE = 0.05
MIN_RUNS = 5
DEFAULT_RUNS = 30
MIN_FAILURES_TO_BE_ALIKE = 3

MAX_MODES = 64
UNSET = "unset"


class Stopped(Exception):
    """The budget is spent or the user interrupted. The message says which."""


Run = Callable[[Experiment], Observation]


@dataclass
class Series:
    """The runs of one experiment. A run in which the test neither passed nor failed counts for nothing."""

    name: str
    experiment: Experiment
    observations: list[Observation] = field(default_factory=list)

    def extend(self, run: Run) -> Observation:
        self.observations.append(run(self.experiment))
        return self.observations[-1]

    @property
    def failed(self) -> list[Observation]:
        return [seen for seen in self.observations if seen.failed]

    @property
    def failures(self) -> int:
        return len(self.failed)

    @property
    def runs(self) -> int:
        return sum(seen.status in ("passed", "failed") for seen in self.observations)

    @property
    def rate(self) -> float:
        return self.failures / max(self.runs, 1)

    @property
    def mixed(self) -> bool:
        return 0 < self.failures < self.runs

    @property
    def void(self) -> list[Observation]:
        return [seen for seen in self.observations if seen.status in ("skipped", "never_ran")]

    @property
    def futile(self) -> bool:
        return len(self.void) >= MAX_VOID_RUNS and len(self.void) > self.runs

    @property
    def overwritten(self) -> list[str]:
        return list(dict.fromkeys(note for seen in self.observations for note in seen.overwritten))

    @property
    def blocking_as_asked(self) -> bool:
        return all(seen.blocking_as_asked for seen in self.observations)

    @property
    def tally(self) -> str:
        return f"{self.failures} of {self.runs}"


def describe_mode(mode: Variables) -> str:
    return ", ".join(f"{name} unset" if value is None else f"{name}={value}" for name, value in mode)


def p_value(worse: Series, better: Series) -> float:
    return excess_p_value(worse.failures, worse.runs, better.failures, better.runs)


def fails_more(worse: Series, better: Series, significance: float = SIGNIFICANCE) -> bool:
    return p_value(worse, better) <= significance


def blocking_harms(plain: Series, blocking: Series) -> bool:
    clear_cut = blocking.rate == 1 and not plain.failures
    return fails_more(blocking, plain, SIGNIFICANCE if clear_cut else BLOCKING_HARM_SIGNIFICANCE)


def steadies(deterministic: Series, unsteady: Series) -> bool:
    """Whether deterministic mode gives one result, pass or fail, in more runs than chance would."""
    if deterministic.mixed:
        return False
    if deterministic.failures:
        return fails_more(deterministic, unsteady, DETERMINISM_SIGNIFICANCE)
    return fails_more(unsteady, deterministic, DETERMINISM_SIGNIFICANCE)


def alike(*group: Series) -> bool:
    """Whether all have failed repeatedly, at rates within a factor of two, so that more runs are a waste."""
    rates = [series.rate for series in group]
    seen_enough = all(s.runs >= MIN_RUNS and s.failures >= MIN_FAILURES_TO_BE_ALIKE for s in group)
    return seen_enough and 2 * min(rates) >= max(rates)


def rate_ruled_out(passes: int) -> float:
    """The failure rate at which this many passes in a row would have only a 5% chance."""
    return float(1 - 0.05 ** (1 / passes))


def parse_modes(options: Iterable[str]) -> list[Variables]:
    """Every combination of the values. With no options there is one mode, which sets nothing."""
    choices: dict[str, list[str | None]] = {}
    for option in options:
        name, equals, text = option.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_][\w.]*", name.strip()):
            raise InputError(f"--env {option}: expected NAME=A,B, such as UCX_MEMTYPE_CACHE=y,n,{UNSET}")
        try:
            words = next(csv.reader([text], skipinitialspace=True, strict=True)) or [""]
        except csv.Error as error:
            raise InputError(f'--env {option}: {error}. Quote a value as in NAME="a,b",c') from None
        values = [None if word.strip().lower() == UNSET else word.strip() for word in words]
        choices[name.strip()] = list(dict.fromkeys([*choices.get(name.strip(), []), *values]))
    if (count := math.prod(map(len, choices.values()))) > MAX_MODES:
        raise InputError(f"--env makes {count:,} combinations; the limit is {MAX_MODES}. Give fewer values.")
    return [tuple(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def in_force(modes: list[Series]) -> list[Series]:
    """The modes whose runs say something about them."""
    return [series for series in modes if not series.overwritten and not series.futile]


def contrast(modes: list[Series]) -> tuple[Series, Series] | None:
    """The worst and the best mode, if they differ by more than the extremes of so many would by chance."""
    ranked = sorted((series for series in in_force(modes) if series.runs), key=lambda series: series.rate)
    if len(ranked) < 2:
        return None
    worst = max(ranked, key=lambda series: series.rate)
    best = ranked[0]
    if not fails_more(worst, best, SIGNIFICANCE / math.comb(len(ranked), 2)):
        return None
    return (worst, best)


def deciding_variables(modes: list[Series]) -> Variables:
    """What the failing modes share and the others do not all have."""
    counted = [series for series in in_force(modes) if series.runs]
    threshold = (max(series.rate for series in counted) + min(series.rate for series in counted)) / 2
    failing = [set(series.experiment.mode) for series in counted if series.rate > threshold]
    others = [set(series.experiment.mode) for series in counted if series.rate <= threshold]
    shared = set.intersection(*failing)
    if any(shared <= mode for mode in others):
        return ()
    everywhere = set.intersection(*failing, *others)
    return tuple(sorted(shared - everywhere, key=lambda variable: variable[0]))
