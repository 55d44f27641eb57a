"""What is replayed, what that costs, and when a run may be green. `model_run.RESULTS` has the letters."""

import random

import pytest

from model_run import Call, Case, ModelRun, run, script
from pytest_gpuflaky.core import model
from pytest_gpuflaky.core.ladder import Policy
from pytest_gpuflaky.core.planner import Repeats
from pytest_gpuflaky.core.proof import RunFacts, exit_status
from pytest_gpuflaky.records.model import Attempt, Notice

SLOW = 1000.0


def flake(**details):
    return script("F.", **details)


def sets(**details):
    return Case(lambda call: call.state.add("key") or ".", **details)


def if_set(letter, otherwise=".", **details):
    return Case(lambda call: letter if call.state else otherwise, **details)


def texts(result):
    return "\n".join(notice.text for notice in result.notices)


def test_one_flake_repeats_the_tests_before_it_once():
    result = run(Case(seconds=SLOW), Case(seconds=SLOW), flake(), Case(seconds=SLOW))
    assert (result.status, list(result.executions.values())) == (0, [2, 2, 3, 1])


def test_a_culprit_is_replayed_however_slow():
    assert run(sets(seconds=SLOW), Case(), if_set("F")).verdicts == {2: "victim"}


@pytest.mark.parametrize("incident", ["F.", "UR"])
@pytest.mark.parametrize("first_seconds", [1.0, 3000.0])
def test_thirty_incidents_in_an_hour_cost_about_three_suites(incident, first_seconds):
    cases = [script(incident, seconds=3.6) if n % 33 == 32 else Case(seconds=3.6) for n in range(1000)]
    result = run(Case(seconds=first_seconds), *cases)
    assert (result.status, len(result.verdicts)) == (0, 30)
    assert all(judgement.confirmed for judgement in result.judgements.values()) == (incident == "F.")
    assert result.cost <= 3.2


def test_isolated_tests_repeat_nothing():
    result = run(*[Case(), script("R", isolated=True)] * 20)
    assert (result.status, set(result.executions.values())) == (0, {1})


def behind_gap(*cases):
    """The second flake finds the budget spent, so these first run without the state."""
    return run(sets(seconds=SLOW), flake(), flake(), *cases)


def test_the_last_replay_finds_a_failure_that_a_gap_hid():
    result = behind_gap(if_set("O"), Case())
    assert (result.status, result.letters) == (1, "...F.")


def test_the_last_replay_runs_a_test_that_a_gap_skipped():
    assert behind_gap(if_set(".", otherwise="s")).letters == "...."


def test_a_test_that_the_last_replay_cannot_run_gets_the_state_first():
    result = behind_gap(if_set("O", replayable=False))
    assert (result.letters, result.executions[3]) == ("...F", 1)


def test_a_test_that_fails_only_for_the_gap_is_cleared_and_ends_the_saving():
    result = behind_gap(if_set(".", otherwise="O"), flake(), if_set(".", otherwise="O"))
    assert (result.status, result.executions[5]) == (0, 1)


@pytest.mark.parametrize("without_state", "FMW")
def test_a_test_that_meets_a_gpu_error_only_for_the_gap_is_not_broken(without_state):
    result = behind_gap(if_set(".", otherwise=without_state), Case())
    assert (result.status, result.judgements[3].verdict) == (0, None)
    assert "test_3 needs the tests before it" in texts(result)


@pytest.mark.parametrize(
    ("letters", "verdict"),
    [("F", "broken"), ("FFFF.", "flaky"), ("W", "inconclusive"), ("W.", "inconclusive")],
)
def test_a_gpu_error_that_the_gap_did_not_cause_stays_red(letters, verdict):
    result = behind_gap(script(letters), Case())
    assert (result.letters, result.verdicts[3], result.judgements[3].confirmed) == ("...F.", verdict, True)


@pytest.mark.parametrize("failures", range(1, 7))
def test_a_real_failure_behind_a_gap_gets_no_second_chance(failures):
    assert behind_gap(script("O" * failures + ".")).letters == "...F"


def test_a_flake_whose_proof_can_never_be_had_is_inconclusive():
    result = run(script("..O", seconds=SLOW), flake(), flake())
    assert (result.letters, result.verdicts) == ("..F", {1: "flaky", 2: "inconclusive"})
    assert result.judgements[2].gaps == (0,)


def test_a_run_that_is_red_anyway_makes_no_last_replay():
    result = behind_gap(script("O"))
    assert (result.status, result.judgements[2].verdict) == (1, "flaky")


@pytest.mark.parametrize("second_time", "OHCs")
@pytest.mark.parametrize(("setting", "status"), [("auto", 1), ("all", 1), (30.0, 0)])
def test_a_test_that_cannot_run_twice_is_a_gap(second_time, setting, status):
    result = run(script(f".{second_time}"), flake(), Case(), replay=setting)
    assert (result.status, result.executions[0]) == (status, 2)
    assert result.verdicts == {1: "inconclusive" if status else "flaky"}
    assert not result.judgements[1].confirmed
    assert "t.py::test_0" in texts(result)


def test_a_gap_fails_the_run_where_no_flake_does():
    result = run(script(".O"), script("R"), Case())
    assert (result.status, result.letters) == (1, "...")
    assert "gpu_no_replay" in texts(result)


@pytest.mark.parametrize(("setting", "status"), [("auto", 0), ("all", 1)])
def test_the_marker_is_consent(setting, status):
    result = run(script(".O", replayable=False), flake(), replay=setting)
    assert (result.status, result.executions[0], result.judgements[1].not_replayed) == (status, 1, 1)


@pytest.mark.parametrize(
    ("letters", "options", "outcome", "verdict"),
    [
        (".F.", {}, ".", "flaky"),
        (".FF.", {}, ".", "flaky"),
        (".FFF.", {}, "F", "inconclusive"),
        (".M.", {}, "F", "flaky"),
        (".F.", {"fail_on": ("709", "flaky")}, "F", "flaky"),
        (".FO", {}, "F", "inconclusive"),
        (".E.", {}, ".", "hardware"),
    ],
)
def test_a_gpu_error_in_a_replay_is_an_incident_of_that_test(letters, options, outcome, verdict):
    result = run(script(letters), flake(), Case(), **options)
    assert (result.letters[0], result.verdicts[0], result.status) == (outcome, verdict, int(outcome == "F"))


@pytest.mark.parametrize(("letters", "verdict"), [(".F.", "victim"), (".F", "inconclusive")])
def test_a_quarantined_culprit_that_faults_in_a_replay_clears_no_victim(letters, verdict):
    ends = script(letters).run
    culprit = Case(lambda call: call.state.add("key") or ends(call), policy=Policy(2, quarantined=True))
    result = run(culprit, if_set("F"))
    assert (result.status, result.verdicts[1]) == (1, verdict)


def test_a_failure_that_no_replay_was_needed_for_is_not_blamed_on_the_gap():
    assert behind_gap(script("OO.", isolated=True)).letters == "...F"


def test_after_a_red_result_the_nearest_tests_are_replayed():
    result = run(Case(seconds=SLOW), sets(), script("F"), if_set("O"))
    assert (result.letters, result.executions[0]) == ("..FF", 1)


def test_a_suite_of_tests_that_cannot_run_twice_ends_soon():
    result = run(*[script(".C") for _ in range(200)], flake(), Case())
    assert (result.status, result.launches < 15) == (1, True)


def test_launches_that_get_nothing_done_end_the_run():
    planner = ModelRun([Case()]).planner
    planner.tests_status = None
    tasks = []
    while task := planner.next_task():
        tasks.append(task)
        planner.add(model.LaunchEnded(killed_from_outside=True, why_lost="It died."))
    assert [task.lost_because for task in tasks] == [*[""] * 15, "It died."]


@pytest.mark.parametrize(
    ("tests_status", "facts", "status"),
    [
        (0, RunFacts(), 0),
        (0, RunFacts(notices=[Notice("Look.")]), 0),
        (0, RunFacts(notices=[Notice("A GPU is lost.", "error")]), 1),
        (5, RunFacts(any_failed=True), 1),
        (0, RunFacts(gap="A gap."), 1),
        (0, RunFacts(owes_proof=True), 1),
        (2, RunFacts(any_failed=True), 2),
    ],
)
def test_exit_status(tests_status, facts, status):
    assert exit_status(tests_status, facts) == status


def test_repeats_share_their_processes_and_stop_at_a_failure():
    repeats, rounds = Repeats(100), []
    repeats.want([3, 5, 8])
    while positions := repeats.next_round():
        rounds.append(positions)
        if len(rounds) == 2:
            repeats.add_passes([3])
            repeats.add(5, model.AttemptResult(Attempt("failed", False)))
        else:
            repeats.add_passes(positions)
    assert rounds == [[3, 5, 8], [3, 5, 8], [8], *[[3, 8]] * 17]
    assert [len(results) for results in repeats.results.values()] == [19, 2, 19]


def random_case(choose):
    """Returns the test without its flakes, and whether it can run twice."""
    key = choose.choice("abc")
    steady = choose.choice(
        [
            *[lambda call: "."] * 3,
            *[lambda call: call.state.add(key) or "."] * 3,
            lambda call: call.state.discard(key) or ".",
            lambda call: "O" if len(call.state) == 3 else ".",
            lambda call: "F" if {"a", "b", key} <= call.state else ".",
            lambda call: "." if key in call.state else "s",
        ]
    )
    return steady, choose.random() > 0.03


def test_green_only_if_a_plain_run_without_the_flakes_is():
    for seed in range(1000):
        choose = random.Random(seed)
        cases, plain, state, is_clearable = [], "", set(), True
        for _ in range(choose.randint(2, 12)):
            steady, runs_twice = random_case(choose)
            faults = choose.choices([(), (1,), (2,), (1, 3)], [12, 4, 1, 1])[0]

            def run_case(call, steady=steady, faults=faults, runs_twice=runs_twice):
                if call.number in faults:
                    return "F"
                return steady(call) if runs_twice or call.number == 1 else "O"

            cases.append(Case(run_case, seconds=choose.choice([1.0, 1.0, 100.0])))
            plain += steady(Call(state, 1, False))
            # A retry that skips proves nothing, and alone this test may.
            is_clearable &= runs_twice and not (faults and steady(Call(set(), 1, False)) == "s")
        result = ModelRun(cases)
        assert "?" not in result.letters, seed
        if set(plain) <= set(".s"):
            assert result.status == 0 or not is_clearable, seed
            assert result.status == 1 or result.letters == plain, seed
        else:
            assert result.status == 1, seed
