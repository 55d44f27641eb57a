"""The causes of wrong values, decided on models of tests, with no processes."""

import contextlib
import itertools
import random
from dataclasses import replace

import pytest

from pytest_gpuflaky.cli.diagnose import histogram
from pytest_gpuflaky.diagnose.causes import has_gap
from pytest_gpuflaky.diagnose.investigation import Investigation
from pytest_gpuflaky.diagnose.model import Stopped
from pytest_gpuflaky.diagnose.verdicts import conclude
from pytest_gpuflaky.ipc.experiments import Observation
from pytest_gpuflaky.records.model import ChangedSetting
from pytest_gpuflaky.values.experiments import LARGEST_USE, Comparison

LINES = tuple(f"ops.py:{number}" for number in range(1, 40))
GUILTY = "ops.py:7"


def investigate(behaviour, budget=None):
    """The verdict and the cause."""
    counter = itertools.count()

    def run(experiment):
        if budget is not None and next(counter) >= budget:
            raise Stopped("interrupted")
        return behaviour(experiment)

    found = Investigation(run)
    found.conduct([("culprit", "innocent")])
    conclusion = conclude(found)
    with contextlib.suppress(Stopped):
        if conclusion.witness:
            found.find_cause(conclusion.verdict, conclusion.witness)
    return conclusion.verdict, found.cause


def result(fails, **more):
    return Observation("failed", "raised", asserted=True, **more) if fails else Observation("passed", **more)


def reading_memory(fails):
    """`fails` gets the experiment, and what the guilty line's memory holds: a fill, or None."""

    def behaviour(experiment):
        held = "zero" if experiment.fill_at and GUILTY not in experiment.fill_at else experiment.fill
        failed = fails(experiment, held)
        lines = LINES if experiment.fill else ()
        return result(failed, fillable=True, allocations=lines, shows_nan=failed and held == "nan")

    return behaviour


@pytest.mark.parametrize(
    ("fails", "verdict"),
    [
        (lambda e, held: held == "nan" or (held is None and "culprit" in e.before), "nondeterministic"),
        (lambda e, held: held != "zero", "broken"),
        (lambda e, held: held == "large", "nondeterministic"),
        (lambda e, held: True, "broken"),
    ],
    ids=["a neighbour leaves the garbage", "always garbage", "NaN goes unseen", "zeros are wrong too"],
)
def test_the_line_whose_memory_is_read_unwritten_is_named(fails, verdict):
    found, cause = investigate(reading_memory(fails))
    assert (found, cause.kind, cause.where, cause.widen) == (verdict, "uninitialised", GUILTY, None)


def test_a_race_that_reads_new_memory_is_a_race():
    assert investigate(reading_memory(lambda e, held: not e.blocking and held != "zero")) == ("race", None)


@pytest.mark.parametrize("shows_nan", [False, True])
def test_a_test_that_fails_alike_with_every_fill_does_not_read_it(shows_nan):
    seen = result(True, fillable=True, allocations=LINES, shows_nan=shows_nan)
    assert investigate(lambda _: seen) == ("broken", None)


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.8])
def test_a_random_flake_is_not_laid_to_its_memory(rate):
    dice = random.Random(1)
    for _ in range(50):
        _, cause = investigate(lambda _: result(dice.random() < rate, fillable=True, allocations=LINES))
        assert cause is None


@pytest.mark.parametrize(
    ("breaks", "where"),
    [
        (lambda left: "b" in left, "b"),
        (lambda left: {"a", "c"} <= left, "c"),
        (lambda left: bool({"a", "c"} & left), "a, c"),
        (lambda left: True, None),
    ],
    ids=["one", "only both together", "either", "something else that the culprit does"],
)
def test_the_setting_whose_restoring_cures_the_victim(breaks, where):
    changed = tuple(ChangedSetting(name, "old", "new", "culprit") for name in "abc")

    def behaviour(experiment):
        if "culprit" not in experiment.before:
            return result(False)
        return result(breaks(set("abc") - set(experiment.restore)), changed=changed)

    verdict, cause = investigate(behaviour)
    assert (verdict, cause and cause.where) == ("victim", where)


def comparing(draw, salt=0, step=0.0):
    """A test with one comparison. `draw` gets a seeded generator, and gives the tolerance that it uses."""
    unseeded = itertools.count(10**6)

    def behaviour(experiment):
        use = draw(random.Random(f"{salt} {experiment.seed or next(unseeded)}"))
        comparison = Comparison(("t.py:4",), "float32", use, step, (("rtol", 1e-3), ("atol", 0)))
        allowed = dict(experiment.widen).get("t.py:4", 1)
        return result(use > allowed, comparisons=(comparison,) if experiment.measure else ())

    return behaviour


ROUNDING = {
    "one normal error": lambda dice: abs(dice.gauss(0, 1)),
    "the worst of many": lambda dice: max(abs(dice.gauss(0, 0.4)) for _ in range(20)),
    "a product": lambda dice: abs(dice.gauss(0, 1) * dice.gauss(1, 0.5)),
}
BUGS = {
    "far off": lambda dice: 3 if dice.random() < 0.3 else dice.random() / 1000,
    "just above a narrow spread": lambda dice: 1.5 if dice.random() < 0.2 else dice.uniform(0.3, 0.4),
    "of any size": lambda dice: abs(dice.gauss(0, 3 if dice.random() < 0.3 else 0.001)),
    "beside a tight tolerance": lambda dice: 500 if dice.random() < 0.1 else abs(dice.gauss(0, 0.7)),
    "a NaN": lambda dice: LARGEST_USE if dice.random() < 0.2 else dice.random(),
}


def causes_of(draw):
    return [investigate(comparing(draw, salt))[1] for salt in range(20)]


@pytest.mark.parametrize("draw", ROUNDING.values(), ids=ROUNDING)
def test_rounding_is_offered_a_factor_that_holds(draw):
    factors = [cause.widen for cause in causes_of(draw) if cause and cause.widen]
    dice = random.Random(0)
    assert len(factors) >= 17
    assert sum(draw(dice) > min(factors) for _ in range(1000)) <= 10


@pytest.mark.parametrize("draw", BUGS.values(), ids=BUGS)
def test_a_bug_is_never_offered_a_wider_tolerance(draw):
    causes = [cause for cause in causes_of(draw) if cause]
    assert sum(cause.kind == "outlier" for cause in causes) >= 17
    assert not any(cause.widen for cause in causes)


def test_no_factor_cures_a_relative_bound_on_values_near_zero():
    causes = [cause for cause in causes_of(lambda dice: abs(0.3 / dice.gauss(0, 1))) if cause]
    assert sum("No factor would do" in cause.summary for cause in causes) >= 16
    assert not any(cause.widen for cause in causes)


def test_an_error_of_one_bit_in_half_precision_is_no_gap_and_the_wider_bound_is_spelt_out():
    _, cause = investigate(comparing(lambda dice: 1.2 * (dice.random() < 0.3), step=1.2))
    assert (cause.kind, cause.widen) == ("tolerance", 3)
    assert "rtol=0.003, atol=0" in cause.summary


def test_a_comparison_that_only_failing_runs_reach_is_not_widened():
    compare = comparing(lambda dice: dice.choice([0.5, 2]))

    def behaviour(experiment):
        seen = compare(experiment)
        elsewhere = tuple(comparison._replace(lines=("t.py:9",)) for comparison in seen.comparisons)
        return replace(seen, comparisons=elsewhere) if seen.failed else seen

    assert investigate(behaviour) == ("seed-dependent", None)


def test_no_factor_is_offered_before_it_has_been_checked():
    causes = [investigate(comparing(ROUNDING["one normal error"]), budget)[1] for budget in range(0, 200, 5)]
    unchecked = [cause for cause in causes if cause and "raise --budget" in cause.summary]
    assert unchecked
    assert not any(cause.widen for cause in unchecked)
    assert causes[-1].widen


@pytest.mark.parametrize(
    ("uses", "expected"),
    [
        ([0.01, 0.02, 0.02, 0.03, 0.03, 2], True),
        ([0, 0, 0, 0, 0, 1.1], True),
        ([0.1, 0.3, 0.5, 0.7, 0.9, 1.4], False),
        ([1e-9, 0.3, 0.5, 0.7, 0.9, 1.4], False),
        ([0.1, 0.3, 0.5, 0.9, 1.4, 40], False),
    ],
)
def test_what_counts_as_a_gap(uses, expected):
    assert has_gap(uses) == expected


def test_the_histogram_shows_the_gap_and_the_tolerance():
    lines = histogram([0.002] * 6 + [1.0] + [3] * 3).splitlines()
    assert [line.split()[2:] for line in lines if "#" in line] == [
        ["0.00316", "6", "#" * 30],
        ["1", "1", "#" * 5],
        ["3.16", "3", "#" * 15],
    ]
    assert lines[-2].endswith("- tolerance")
    assert len(histogram([0, 0, LARGEST_USE]).splitlines()) <= 11
