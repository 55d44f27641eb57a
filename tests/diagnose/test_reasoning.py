"""The statistics, the shrinking and the verdicts, with no processes."""

import itertools
import random

import pytest
from diagnose.planted_cases import KINDS, PREDECESSORS, diagnose_model, make_case

from pytest_gpuflaky import classify
from pytest_gpuflaky.core.shrinking import Shrinker
from pytest_gpuflaky.diagnose.investigation import Investigation
from pytest_gpuflaky.diagnose.model import (
    Series,
    Stopped,
    p_value,
    parse_modes,
    rate_ruled_out,
)
from pytest_gpuflaky.diagnose.verdicts import conclude
from pytest_gpuflaky.ipc.experiments import Experiment, Observation
from pytest_gpuflaky.support import InputError

PASSED, FAILED = Observation("passed"), Observation("failed", "raised")
WRONG = Observation("failed", "raised", asserted=True, has_deterministic_mode=True)
EARLIER = tuple("abcdefgh")


def series(failures, runs):
    return Series("", Experiment(), [FAILED] * failures + [PASSED] * (runs - failures))


def investigate(behaviour, order=EARLIER, env=(), budget=None, max_runs=30):
    """`behaviour` gives an Observation, or whether the run fails."""
    counter = itertools.count()

    def run(experiment):
        if next(counter) == budget:
            raise Stopped("interrupted")
        seen = behaviour(experiment)
        return seen if isinstance(seen, Observation) else FAILED if seen else PASSED

    investigation = Investigation(run, parse_modes(env), max_runs)
    investigation.conduct([order])
    return conclude(investigation)


@pytest.mark.parametrize(
    ("worse", "better", "expected"),
    [((5, 5), (0, 5), 1 / 252), ((3, 4), (1, 4), 17 / 70), ((0, 9), (0, 9), 1), ((0, 3), (3, 3), 1)],
)
def test_p_value_is_fishers(worse, better, expected):
    assert p_value(series(*worse), series(*better)) == pytest.approx(expected)


def test_passes_rule_out_the_rate_that_would_give_them_one_time_in_twenty():
    assert (1 - rate_ruled_out(30)) ** 30 == pytest.approx(0.05)


@pytest.mark.parametrize("kind", [*KINDS, "two culprits", "50% victim", "50%, two culprits", "healthy"])
def test_seeded_cases_get_the_right_diagnosis(kind):
    cases = [make_case(kind, seed) for seed in range(20)]
    assert sum(diagnose_model(case)[:2] == (case.verdict, case.culprits) for case in cases) >= 19


@pytest.mark.parametrize("place", [0, 1, 500, 998, 999])
def test_one_culprit_among_a_thousand_takes_about_twenty_runs(place):
    case = make_case("victim", 0)
    case.culprits = [PREDECESSORS[place]]
    verdict, culprits, runs = diagnose_model(case)
    assert (verdict, culprits) == ("victim", case.culprits)
    assert runs <= 22


@pytest.mark.parametrize("seed", range(20))
def test_shrinking_finds_exactly_the_culprits_in_their_order(seed):
    dice = random.Random(seed)
    order = tuple(map(str, range(dice.randint(4, 60))))
    culprits = tuple(sorted(dice.sample(order, dice.randint(1, 4)), key=int))
    assert Shrinker(order, lambda tests: set(culprits) <= set(tests), [True]).shrink() == culprits


def test_a_test_that_cleans_up_after_a_polluter_does_not_hide_it():
    def dirty(experiment):
        return [test for test in experiment.before if test in "bcf"][-1:] in (["b"], ["f"])

    assert investigate(dirty).culprits in (("b",), ("f",))


@pytest.mark.parametrize("period", [2, 3, 4, 5, 7, 10])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_failure_on_every_nth_run_is_neither_a_race_nor_a_victim(period, offset):
    counter = itertools.count(offset)
    assert investigate(lambda _: next(counter) % period == 0).verdict == "flaky"


@pytest.mark.parametrize(("period", "offset"), [(n, offset) for n in range(2, 11) for offset in range(n)])
def test_wrong_values_on_every_nth_run_are_blamed_on_neither_a_seed_nor_a_race(period, offset):
    counter = itertools.count(offset)
    verdict = investigate(lambda _: next(counter) % period == 0 and WRONG, order=()).verdict
    assert verdict == "nondeterministic" or (verdict == "flaky" and period > 5)


def ruined_by(ruiner, otherwise):
    return lambda e: Observation("failed", "raised", ruined_by=ruiner) if ruiner in e.before else otherwise(e)


def test_a_test_that_ruins_the_context_is_the_culprit_only_if_there_is_no_other_cause():
    counter = itertools.count(1)
    assert investigate(ruined_by("b", lambda _: False)).culprits == ("b",)
    assert investigate(ruined_by("b", lambda e: "f" in e.before)).culprits == ("f",)
    assert investigate(ruined_by("b", lambda _: next(counter) % 16 == 0)).verdict == "flaky"


def test_an_earlier_test_that_crashes_is_left_out():
    def behaviour(experiment):
        return (
            Observation("never_ran", ended_by="a") if "a" in experiment.before else "d" in experiment.before
        )

    assert investigate(behaviour).culprits == ("d",)


@pytest.mark.parametrize(
    ("behaviour", "verdict", "words"),
    [
        (lambda e: False, "not-reproduced", "rules out a failure rate of 9.5%"),
        (lambda e: e.blocking, "mode-dependent", "Blocking launches break it"),
        (lambda e: Observation("skipped", message="needs a GPU"), "inconclusive", "skipped: needs a GPU"),
        (lambda e: Observation("skipped") if e.blocking else True, "broken", "failed all 5 runs."),
        (
            lambda e: Observation("failed", error=classify("CUDA error: no CUDA-capable device is detected")),
            "broken",
            "set-up",
        ),
        (lambda e: Observation("failed", "timed_out"), "broken", "raise --timeout"),
        (lambda e: Observation("failed", "ruined_context"), "polluter", "catches its own error"),
        (lambda e: e.blocking or Observation("failed", "ruined_context"), "broken", "failed all 10"),
        (
            lambda e: Observation("passed", blocking_as_asked=False) if e.blocking else True,
            "flaky",
            "5 of 10",
        ),
        (
            lambda e: Observation(
                "failed", error=classify("CUDA error: uncorrectable ECC error encountered")
            ),
            "hardware",
            "214",
        ),
    ],
)
def test_verdicts(behaviour, verdict, words):
    conclusion = investigate(behaviour)
    assert conclusion.verdict == verdict
    assert words in conclusion.summary


@pytest.mark.parametrize(
    ("behaviour", "truth"),
    [
        (lambda e: not e.blocking, "race"),
        (lambda e: True, "broken"),
        (lambda e: "f" in e.before, "victim"),
        (lambda e: False, "not-reproduced"),
    ],
)
def test_wherever_it_is_stopped_it_says_the_truth_or_nothing(behaviour, truth):
    conclusions = [investigate(behaviour, budget=budget) for budget in range(80)]
    assert {conclusion.verdict for conclusion in conclusions} == {"inconclusive", truth}
    assert all("f" in c.culprits for c in conclusions if c.verdict == "victim")


def wrong_values(fails):
    """`fails` gets the experiment, the seed or what stands in for none, and the number of the run."""
    counter = itertools.count(1)

    def behaviour(experiment):
        run = next(counter)
        return fails(experiment, experiment.seed or run, run) and WRONG

    return behaviour


WRONG_VALUES = {
    "seed-dependent": lambda e, seed, run: seed % 3 == 0,
    "race": lambda e, seed, run: seed % 3 == 0 and not e.blocking,
    "nondeterministic": lambda e, seed, run: run % 3 == 0,
}


@pytest.mark.parametrize("truth", WRONG_VALUES)
def test_wrong_values_get_their_verdict_or_a_weaker_one_if_stopped(truth):
    verdicts = [investigate(wrong_values(WRONG_VALUES[truth]), budget=n).verdict for n in range(80)]
    assert verdicts[-1] == truth
    assert set(verdicts) <= {"inconclusive", "flaky", truth}


@pytest.mark.parametrize(
    ("in_that_mode", "words"),
    [
        (lambda run: False, "deterministic mode it passed all"),
        (lambda run: True, "deterministic mode it failed all"),
        (lambda run: run % 3 == 0, "deterministic mode does not help"),
    ],
)
def test_what_deterministic_mode_does_is_said(in_that_mode, words):
    behaviour = wrong_values(lambda e, seed, run: in_that_mode(run) if e.deterministic else run % 3 == 0)
    conclusion = investigate(behaviour)
    assert conclusion.verdict == "nondeterministic"
    assert words in conclusion.summary


def test_a_race_too_rare_to_prove_is_not_called_nondeterministic():
    conclusion = investigate(wrong_values(lambda e, seed, run: run % 11 == 0 and not e.blocking))
    assert conclusion.verdict == "flaky"
    assert "A rare race would look the same" in conclusion.summary


def test_the_variable_that_decides_is_named():
    conclusion = investigate(lambda e: ("A", None) in e.mode, env=["A=1,unset", "B=x,y"])
    assert conclusion.verdict == "mode-dependent"
    assert conclusion.summary.endswith("The failing modes share A unset.")


def test_modes_that_look_different_after_too_few_runs_are_not_called_flaky():
    conclusion = investigate(lambda e: ("A", "1") in e.mode, env=["A=0,1,2,3"], max_runs=5)
    assert conclusion.verdict == "inconclusive"


def test_a_race_is_still_found_when_no_mode_matters():
    assert investigate(lambda e: not e.blocking, env=["A=0,1"]).verdict == "race"


@pytest.mark.parametrize(
    ("options", "values"),
    [
        (["A=0, 1,UNSET"], ["0", "1", None]),
        (['A="rc,sm",tcp'], ["rc,sm", "tcp"]),
        (["A=x=y,"], ["x=y", ""]),
        (["A="], [""]),
        (["A=0", "A=1,0"], ["0", "1"]),
    ],
)
def test_env_values_as_people_type_them(options, values):
    assert parse_modes(options) == [(("A", value),) for value in values]


@pytest.mark.parametrize("options", [["A"], ["=1"], ["A B=1"], ['A="1'], [f"V{n}=0,1" for n in range(40)]])
def test_bad_env_is_refused(options):
    with pytest.raises(InputError, match="--env"):
        parse_modes(options)
