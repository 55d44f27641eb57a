import random
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from report.histories import NOW, attempt, incident, machine, quarantined, run

from pytest_gpuflaky.quarantine.entry import Entry, read_entry
from pytest_gpuflaky.quarantine.links import Links
from pytest_gpuflaky.records.model import Attempt, ProcessOrder, TestRecord
from pytest_gpuflaky.report.building import build_report

A, B, C = "t.py::a", "t.py::b", "u.py::c"
ORDER = [A, B, C]
TODAY = NOW.date()


def report_of(records, *entries):
    return build_report(records, entries, Links(Path(), "https://tracker.example/{id}"), NOW, [])


def series(letters, test=None, **fields):
    """A run an hour, in which `test` is met at each `x`."""
    tests = [test or incident(B)]
    return [
        run((len(letters) - n) / 24, tests * (letter == "x"), ORDER, **fields)
        for n, letter in enumerate(letters)
    ]


def actions_of(records, *entries):
    return [(action.kind, action.subject) for action in report_of(records, *entries).actions]


def test_a_rate_counts_only_the_runs_in_which_the_test_ran():
    skipped, ordinary = (
        run(age, processes=[ProcessOrder([B], letter)]) for age, letter in ((5, "s"), (4, "F"))
    )
    met = [run(3, [incident(B)], ORDER), run(2, order=ORDER), run(1, [incident(B, "race")], ORDER)]
    [test] = report_of([run(6, order=[C]), skipped, ordinary, *met]).tests
    assert (test.failures, test.runs, test.rate, test.recent, test.verdict) == (2, 4, 0.5, "fr.F", "race")
    assert test.interval == pytest.approx((0.15, 0.85), abs=0.001)
    assert (test.first_seen, test.last_seen) == (met[0].started_at, met[2].started_at)


def test_each_repeat_of_a_quarantined_test_is_a_trial():
    [test] = report_of(
        [run(2, [quarantined(A, 7, 3)]), run(1, [quarantined(A, 10)]), run(0, [quarantined(A)])]
    ).tests
    assert (test.failures, test.runs, test.verdict) == (3, 20, "excused")


def test_the_ranks_of_a_launch_are_one_run():
    ranks = [
        run(age, [incident(B, "inconclusive")], ORDER, rank=rank, launch_id="job")
        for age in (2, 1)
        for rank in (0, 1)
    ]
    report = report_of(ranks)
    assert (report.runs, report.tests[0].failures, report.incidents[0].count, report.run_seconds) == (
        2,
        2,
        2,
        1200,
    )


def test_incidents_group_by_signature_and_show_the_blocking_traceback():
    records = [run(2, [incident(A, "broken", 700), incident(C)]), run(1, [incident(B, "flaky", 700)])]
    report = report_of(records)
    bug, flake = report.incidents
    assert [(test.nodeid, test.verdict) for test in bug.tests] == [(A, "broken"), (B, "flaky")]
    assert (bug.launch_blocking, bug.blamed) == (True, "t.py:41: out = kernel(q, k, v)")
    assert (bug.traceback, bug.reproduce) == (
        records[0].tests[0].attempts[-1].traceback,
        records[0].tests[0].reproduce,
    )
    assert (flake.count, flake.launch_blocking) == (1, False)
    assert (report.retried_tests, report.retry_seconds) == (3, 24)


def test_actions_come_most_urgent_first():
    crash = TestRecord("t.py::crash", "failed", attempts=(Attempt("failed", False, ending="crashed"),))
    tests = [incident(A), crash, incident("t.py::oob", code=700), incident(B, "race"), incident(C, "broken")]
    nights = [run(age, [quarantined("t.py::well", 100)]) for age in (4, 3, 2)]
    entries = (
        Entry("t.py::well", "#1"),
        Entry("t.py::lone"),
        Entry("t.py::old", "#2", expires=TODAY - timedelta(1)),
    )
    assert actions_of([*nights, run(1, [*tests, incident("t.py::ecc", "hardware", 214)])], *entries) == [
        ("broken", C),
        ("race", B),
        ("likely_bug", "t.py::oob"),
        ("machine", "host gpu-1"),
        ("expired", "t.py::old"),
        ("no_issue", "t.py::lone"),
        ("release", "t.py::well"),
        ("crashed", "t.py::crash"),
        ("flaky", A),
    ]


@pytest.mark.parametrize(
    ("verdict", "passes", "stands"),
    [
        ("broken", 0, True),
        ("broken", 1, False),
        ("race", 19, True),
        ("race", 20, False),
        ("hardware", 19, True),
        ("hardware", 20, False),
    ],
)
def test_a_finding_stands_until_passes_clear_it(verdict, passes, stands):
    assert bool(actions_of(series("x" + "." * passes, incident(B, verdict)))) == stands


def test_a_pass_on_another_driver_does_not_clear_a_bug():
    records = [run(2, [incident(B, "broken")]), run(1, order=ORDER, environment=machine(driver="580.1"))]
    assert actions_of(records) == [("broken", B)]


def test_a_bad_card_is_named_though_quarantine_excused_the_failure():
    excused = replace(quarantined(A, failures=1), attempts=(attempt("first", 214),))
    assert actions_of([run(1, [excused])], Entry(A, "#1")) == [("machine", "host gpu-1")]


def test_a_deleted_test_stops_needing_action():
    assert actions_of([run(40, [incident(B, "broken")]), run(1, order=[A])]) == []


@pytest.mark.parametrize(("driver", "expected"), [("580", []), ("<550", [("flaky", A)])])
def test_an_entry_deals_with_a_flake_only_where_it_applies(driver, expected):
    entry = read_entry({"test": A, "issue": 1, "when": {"driver": driver}})
    assert actions_of([run(1, [incident(A)], environment=machine(driver="580.1"))], entry) == expected


def test_a_flake_in_quarantine_is_dealt_with():
    assert actions_of(series("x"), Entry("t.py", "#1")) == []


@pytest.mark.parametrize(
    ("letters", "trend"),
    [("." * 40 + "x.x" * 8, "worse"), ("x.x" * 8 + "." * 40, "better"), ("x..." * 16, None), ("x", None)],
)
def test_the_direction_of_a_rate(letters, trend):
    assert report_of(series(letters)).tests[0].trend == trend


@pytest.mark.parametrize(
    ("ages", "unit", "bars"), [((2, 1), "run", 2), ((9, 0, 0), "day", 10), ((3000, 700, 0), "week", 120)]
)
def test_the_trend_has_a_readable_number_of_bars(ages, unit, bars):
    report = report_of([run(age, [incident(A)]) for age in ages])
    assert (report.trend_unit, len(report.trend)) == (unit, bars)
    assert report.trend[-1].verdicts == {"flaky": ages.count(ages[-1])}


def test_the_quarantine_is_measured_against_all_shards():
    shards = [
        run(3, order=[f"t.py::a[{n}]" for n in range(4)]),
        run(2.9, order=[f"u.py::c[{n}]" for n in range(15)]),
    ]
    marked = run(2, [quarantined("v.py::M::d", source="marker", test="v.py::M", issue="#5")])
    one_file = run(1, order=[C], environment=machine(commit="later"))
    report = report_of([*shards, marked, one_file], Entry(A, "#1", "why", added=TODAY - timedelta(12)))
    assert (report.quarantined_tests, report.suite_size, report.quarantined_share) == (5, 20, 0.25)
    assert [(row.test, row.issue, row.age_days, row.tests_held) for row in report.quarantine] == [
        (A, "https://tracker.example/1", 12, 4),
        ("v.py::M", "https://tracker.example/5", 2, 1),
    ]


def test_a_removed_marker_leaves_the_report():
    assert (
        report_of([run(2, [quarantined(A, source="marker", issue="#5")]), run(1, order=ORDER)]).quarantine
        == []
    )


def test_an_expired_marker_needs_action_until_it_has_long_been_unseen():
    def history(age):
        held = quarantined(A, source="marker", issue="#5", expires=str(TODAY - timedelta(age)))
        return [run(age, [held]), run(0, order=ORDER)]

    assert (actions_of(history(5)), actions_of(history(31))) == ([("expired", A)], [])


def test_a_test_that_fails_only_after_others_is_a_likely_victim():
    [victim] = report_of(series("xx.x")).victims
    assert (victim.nodeid, victim.usually_after, victim.failures_in_suite, victim.passes_alone) == (
        B,
        A,
        3,
        6,
    )


@pytest.mark.parametrize(
    "records",
    [
        series("x"),
        series("x" + "." * 30 + "x.x"),
        series("xxxx", incident(A)),
        series("xxxx", incident(B, "stubborn")),
    ],
    ids=["once", "rare", "runs first", "fails alone too"],
)
def test_what_is_no_victim(records):
    assert report_of(records).victims == []


def fleet(rate_on, seed=0, runs=120, environment=lambda n: machine(f"gpu-{n % 4}"), always=()):
    chance = random.Random(seed).random
    for number in range(runs):
        where = environment(number)
        tests = [
            incident(nodeid, code=code) for nodeid, code in ((B, 709), (C, 719)) if chance() < rate_on(where)
        ]
        yield run((runs - number) / 24, [*tests, *always], ORDER, environment=where)


def test_a_sick_host_stands_out_even_beside_a_test_that_fails_everywhere():
    report = report_of(
        fleet(lambda where: 0.4 if where.host == "gpu-2" else 0.02, always=[incident(A, "broken", 700)])
    )
    assert [cluster.value for cluster in report.clusters] == ["gpu-2", "GPU-gpu-2 (NVIDIA A30 in gpu-2)"]
    assert [action.subject for action in report.actions if action.kind == "machine"] == ["host gpu-2"]


def test_a_bad_driver_stands_out_on_throwaway_hosts():
    def runner(number):
        return machine(f"runner-{number}", driver="550.1" if number % 3 else "570.2")

    [cluster] = report_of(fleet(lambda where: 0.5 * (where.driver == "570.2"), environment=runner)).clusters
    assert (cluster.dimension, cluster.value, cluster.runs, cluster.failures_elsewhere) == (
        "driver",
        "570.2",
        40,
        0,
    )


def test_a_bad_card_stands_out_among_the_workers_of_one_host():
    workers = {f"gw{n}": machine(cards=[f"GPU-{n}"]) for n in range(2)}
    processes = [ProcessOrder([A], ".", "gw0"), ProcessOrder([B], ".", "gw1")]
    records = series("xx.xxx", incident(B, worker="gw1"), worker_environments=workers, processes=processes)
    assert [cluster.value for cluster in report_of(records).clusters] == ["GPU-1 (NVIDIA A30 in gpu-1)"]


def test_idle_cards_do_not_make_the_one_in_use_look_sick():
    assert report_of(series("x." * 20, environment=machine(cards=["GPU-0", "GPU-1"]))).clusters == []


def test_a_host_is_not_blamed_for_the_shard_that_it_runs():
    other = [
        replace(record, environment=machine("gpu-2"), processes=[ProcessOrder([C], ".")])
        for record in series("." * 9)
    ]
    assert report_of(series("x" * 9) + other).clusters == []


def test_equal_machines_seldom_raise_an_alarm():
    assert sum(bool(report_of(fleet(lambda _: 0.15, seed, 80)).clusters) for seed in range(60)) <= 3
