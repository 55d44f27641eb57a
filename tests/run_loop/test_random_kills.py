"""SIGKILL at seeded random moments. Set KILLS=200 for the full count."""

import os
import random

import pytest

KILLS_A_RUN = 10
# The first seed kills several processes in a row before they finish a test.
SEEDS = range(4, 4 + int(os.environ.get("KILLS", KILLS_A_RUN)) // KILLS_A_RUN)
# Counts the calls that pytest and the plugin make from its first test on, and dies at a chosen one.
KILLER = """
import json, os, signal, sys, pytest, simframe

@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if session.config.pluginmanager.has_plugin("dsession"):
        return
    plan, number = json.loads(os.environ["MOMENTS"]), simframe.attempt("loops")
    if number <= len(plan):
        left = [plan[number - 1]]
        def count(*_):
            left[0] -= 1
            if not left[0]:
                simframe.attempt("kills")
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count)
"""
TESTS = """
@pytest.mark.parametrize("case", range(150))
def test_it(case):
    assert case % 10 != 3
    gpu.run("fault_700" if case == 6 else "ok")
"""


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_test_is_lost_or_doubled_and_no_failure_turns_green(suite, seed, arguments):
    suite.write("conftest.py", KILLER)
    suite.write_tests(TESTS)
    moments = random.Random(seed).choices(range(1, 40_000), k=KILLS_A_RUN + 2)
    result = suite.pytest("--junitxml=junit.xml", "--tb=line", *arguments, env={"MOMENTS": moments})
    assert (suite.root / "junit.xml").exists(), result
    cases = suite.junit_outcomes()
    assert result.status == 1
    assert [name for _, name, _ in cases] == [f"test_it[{case}]" for case in range(150)]
    assert sum(result.counts.values()) == 150
    failed = {case for case, (*_, outcome) in enumerate(cases) if outcome != "passed"}
    expected = {6, *range(3, 150, 10)}
    assert expected <= failed
    assert len(failed - expected) <= suite.calls("kills") >= KILLS_A_RUN
