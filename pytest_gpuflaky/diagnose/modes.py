"""Read `--env NAME=A,B`, and compare the modes that it makes."""

import csv
import itertools
import math
import re
from collections.abc import Iterable

from pytest_gpuflaky.diagnose.model import Series, Variables
from pytest_gpuflaky.diagnose.statistics import SIGNIFICANCE, fails_more
from pytest_gpuflaky.problems import InputError

MAX_MODES = 64
UNSET = "unset"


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
    worst, best = max(ranked, key=lambda series: series.rate), ranked[0]
    return (worst, best) if fails_more(worst, best, SIGNIFICANCE / math.comb(len(ranked), 2)) else None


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
