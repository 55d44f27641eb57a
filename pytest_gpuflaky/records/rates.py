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
    return (0.0 if failures == 0 else centre - radius), (1.0 if failures == runs else centre + radius)
