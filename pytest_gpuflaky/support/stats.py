"""How far a failure rate can be trusted."""

import math

Z_95 = 1.959963984540054


def wilson_interval(failures: int, runs: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays honest for few runs and for rates near 0 or 1."""
    if runs == 0:
        return 0.0, 1.0
    weight = Z_95**2
    centre = (failures + weight / 2) / (runs + weight)
    radius = Z_95 * math.sqrt(failures * (runs - failures) / runs + weight / 4) / (runs + weight)
    # Rounding would leave the ends just beside 0 and 1.
    low = 0.0
    if failures != 0:
        low = centre - radius
    high = 1.0
    if failures != runs:
        high = centre + radius
    return low, high


def excess_p_value(failures: int, runs: int, other_failures: int, other_runs: int) -> float:
    """Fisher's exact test, one-sided: the chance of this many failures here if both rates were the same."""
    all_failures = failures + other_failures
    scale = _log_choose(runs + other_runs, all_failures)
    tail = range(failures, min(runs, all_failures) + 1)
    terms = (_log_choose(runs, here) + _log_choose(other_runs, all_failures - here) for here in tail)
    return min(1.0, sum(math.exp(term - scale) for term in terms))


def _log_choose(size: int, chosen: int) -> float:
    return math.lgamma(size + 1) - math.lgamma(chosen + 1) - math.lgamma(size - chosen + 1)
