"""When two failure rates differ, when they are alike, and what a run of passes rules out."""

from math import comb

from pytest_gpuflaky.diagnose.model import Series

# The tests are repeated after every run, which gives chance more openings than one test would. This level
# keeps false races near 1% over a whole investigation; tests/benchmarks/bench_diagnose.py measures that.
SIGNIFICANCE = 0.01
# A victim is tested twice, before and after shrinking, so each test can be laxer.
ORDER_SIGNIFICANCE = 0.02
# Blocking launches seldom cause a failure, so that claim needs stronger evidence.
BLOCKING_HARM_SIGNIFICANCE = 0.001
MIN_RUNS = 5
DEFAULT_RUNS = 30
MIN_FAILURES_TO_BE_ALIKE = 3


def p_value(worse: Series, better: Series) -> float:
    """Fisher's exact test, one-sided: the chance of so uneven a split if both had one failure rate."""
    failures = worse.failures + better.failures
    as_uneven = sum(
        comb(worse.runs, share) * comb(better.runs, failures - share)
        for share in range(worse.failures, failures + 1)
    )
    return as_uneven / comb(worse.runs + better.runs, failures)


def fails_more(worse: Series, better: Series, significance: float = SIGNIFICANCE) -> bool:
    return p_value(worse, better) <= significance


def blocking_harms(plain: Series, blocking: Series) -> bool:
    clear_cut = blocking.rate == 1 and not plain.failures
    return fails_more(blocking, plain, SIGNIFICANCE if clear_cut else BLOCKING_HARM_SIGNIFICANCE)


def alike(*group: Series) -> bool:
    """Whether all have failed repeatedly, at rates within a factor of two, so that more runs are a waste."""
    rates = [series.rate for series in group]
    seen_enough = all(s.runs >= MIN_RUNS and s.failures >= MIN_FAILURES_TO_BE_ALIKE for s in group)
    return seen_enough and 2 * min(rates) >= max(rates)


def rate_ruled_out(passes: int) -> float:
    """The failure rate at which this many passes in a row would have only a 5% chance."""
    return float(1 - 0.05 ** (1 / passes))
