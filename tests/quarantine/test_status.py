"""The evidence for release."""

import random
from dataclasses import replace
from datetime import date, timedelta

import pytest

from pytest_gpuflaky.errors import error_from_code
from pytest_gpuflaky.gpu.model import Card, Environment
from pytest_gpuflaky.quarantine.entry import Entry, read_entry
from pytest_gpuflaky.quarantine.status import Ledger, Threshold
from pytest_gpuflaky.records.model import Attempt, ProcessOrder, QuarantineNote, RunRecord, TestRecord

TEST, OTHER = "a.py::test_one", "a.py::test_two"
ENTRY = Entry(TEST)
NOTE = QuarantineNote("registry", TEST)
PASS, SKIP = Attempt("passed", False), Attempt("skipped", False)
FAIL = Attempt("failed", False, error_from_code(709))


def day(number):
    return date(2026, 1, 1) + timedelta(days=number)


def held(attempts, nodeid=TEST, note=NOTE, **more):
    outcome = "xfailed" if FAIL in attempts else attempts[0].outcome if attempts else "skipped"
    return TestRecord(nodeid, outcome, attempts=tuple(attempts), quarantine=note, **more)


def run(number, *tests, **more):
    return RunRecord(1, f"run{number}", f"{day(number)}T03:00:00+00:00", list(tests), **more)


def ordinary(number, letter):
    return run(number, processes=[ProcessOrder([OTHER, TEST], "." + letter)])


def nights(*passes, first=1, **more):
    return [run(number, held([PASS] * count), **more) for number, count in enumerate(passes, first)]


def judge(records, entry=ENTRY, collected=()):
    ledger = Ledger([entry])
    for record in records:
        ledger.add(record)
    ledger.expect(entry, collected)
    [status] = ledger.statuses()
    return status


@pytest.mark.parametrize(
    ("rate", "confidence", "passes"), [(0.01, 0.95, 299), (0.05, 0.95, 59), (0.01, 0.99, 459)]
)
def test_the_threshold_is_the_fewest_passes_that_bound_the_rate(rate, confidence, passes):
    assert Threshold(rate, confidence).passes == passes
    assert (1 - rate) ** passes <= 1 - confidence < (1 - rate) ** (passes - 1)


@pytest.mark.parametrize(
    ("records", "state", "summary"),
    [
        (nights(100, 100, 99), "ready", "299 passes in 3 runs"),
        (nights(100, 100, 98), "gathering", "298 passes in 3 runs; needs 1 more pass"),
        (nights(500, 500), "gathering", "1000 passes in 2 runs; needs 1 more run"),
        ([], "no_evidence", "no evidence: it has not run in quarantine"),
        (
            [run(1, held([])), run(2, held([SKIP]))],
            "no_evidence",
            "no evidence: it has not run in quarantine",
        ),
        (
            [ordinary(number, ".") for number in range(300)],
            "no_evidence",
            "no evidence: it has not run in quar",
        ),
        ([*nights(100, 100, 100), run(4, held([FAIL, PASS]))], "failing", "since it failed on 2026-01-05"),
        ([*nights(100, 100, 100), ordinary(4, "F")], "failing", "needs 299 more passes and 3 more runs"),
        ([*nights(100, 100, 100), run(4, held([replace(FAIL, outcome="passed")]))], "failing", "0 passes"),
        ([run(0, held([FAIL])), *nights(100, 100, 100)], "ready", "300 passes in 3 runs since it failed"),
    ],
)
def test_an_entrys_status(records, state, summary):
    status = judge(records)
    assert status.state == state
    assert summary in status.summary


def test_the_order_of_records_does_not_matter_and_the_evidence_names_its_runs():
    records = [*nights(300, 300), run(3, held([FAIL])), *nights(10, 20, first=4), run(6, held([]))]
    expected = judge(records)
    assert (expected.tests[0].passes, expected.run_ids) == (30, {"run3", "run4", "run5"})
    for seed in range(10):
        assert judge(random.Random(seed).sample(records, len(records))) == expected


def test_passes_from_before_the_entry_was_added_are_no_evidence():
    assert judge(nights(100, 100, 100), replace(ENTRY, added=day(2))).tests[0].passes == 200


def test_ordinary_passes_count_once_the_entry_has_expired():
    status = judge([ordinary(number, ".") for number in range(10)], replace(ENTRY, expires=day(5)))
    assert (status.tests[0].passes, status.expired) == (4, True)


def test_only_runs_that_met_the_conditions_count():
    entry = read_entry({"test": TEST, "when": {"gpu": "A30"}})
    a30, h100 = (Environment(gpus=(Card("GPU-0", name),)) for name in ("NVIDIA A30", "NVIDIA H100"))
    assert judge(nights(100, 100, 100, environment=h100), entry).state == "no_evidence"
    assert (
        judge([*nights(100, 100, 100, environment=a30), run(4, held([FAIL]), environment=h100)], entry).state
        == "ready"
    )
    on_a_worker = run(1, held([PASS], worker="gw1"), environment=h100, worker_environments={"gw1": a30})
    assert judge([on_a_worker], entry).state == "gathering"


def test_a_variable_that_records_leave_out_is_judged_by_the_runs_own_decision():
    entry = read_entry({"test": TEST, "when": {"env": {"MY_FLAG": 1}}})
    assert judge([run(1, held([PASS], note=replace(NOTE, when=str(entry.when))))], entry).state == "gathering"
    assert judge([run(1, held([PASS], note=replace(NOTE, when="MY_FLAG=0")))], entry).state == "no_evidence"


def test_the_ranks_of_one_launch_are_one_run_and_fail_together():
    ranks = [run(rank, held([PASS] * 100), launch_id="launch", rank=rank) for rank in range(1, 5)]
    assert judge(ranks).summary.startswith("100 passes in 1 run;")
    assert judge([run(0, held([FAIL]), launch_id="launch", rank=0), *ranks]).state == "failing"


def test_an_entry_for_many_tests_waits_for_its_weakest():
    whole_file, healthy = Entry("a.py"), nights(100, 100, 100, first=50)
    assert judge([*healthy, run(49, held([PASS], OTHER))], whole_file).summary.endswith(f"2 tests: {OTHER})")
    assert judge([*healthy, run(49, held([], OTHER))], whole_file).state == "gathering"
    assert judge(healthy, whole_file, collected=[TEST, OTHER]).state == "gathering"
    assert judge([*healthy, run(49, held([SKIP], OTHER))], whole_file, collected=[OTHER]).state == "ready"
    long_ago = run(1, held([FAIL], OTHER))
    assert judge([*healthy, long_ago], whole_file).state == "ready"
    assert judge([*healthy, long_ago], whole_file, collected=[OTHER]).state == "failing"


def test_a_duplicate_entry_does_not_double_the_evidence():
    ledger = Ledger([ENTRY, ENTRY])
    ledger.add(run(1, held([PASS])))
    assert [status.tests[0].passes for status in ledger.statuses()] == [1, 1]


def test_markers_are_learnt_from_the_records():
    ledger = Ledger([])
    for number in range(3):
        ledger.add(run(number, held([PASS] * 100, note=QuarantineNote("marker", TEST, issue=f"#{number}"))))
    [status] = ledger.statuses()
    assert (status.entry, status.state) == (Entry(TEST, "#2", source="marker"), "ready")
