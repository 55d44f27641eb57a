"""The hooks that a conftest can implement."""

import json

import pytest

CONFTEST = """
    import json, os
    SPOILED = []
    def pytest_gpuflaky_probe(item): return "the NPU's queue is wedged" if SPOILED else None
    def pytest_gpuflaky_environment(config): return {"firmware": "7.1"}
    def pytest_gpuflaky_verdict(test): print(json.dumps(test), file=open("verdicts", "a"), flush=True)
"""


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist", "-n1")])
def test_each_hook(suite, arguments):
    suite.write("conftest.py", CONFTEST)
    suite.write_tests("""
        from conftest import SPOILED
        def test_once(): SPOILED.extend([1] * (gpu.attempt("once") == 1))
        def test_always(): SPOILED.append(1)
        def test_after(): assert not SPOILED
    """)
    result = suite.pytest(*arguments)
    heard = [json.loads(line) for line in (suite.root / "verdicts").read_text().splitlines()]
    assert (result.counts, suite.verdicts) == (
        {"passed": 2, "failed": 1},
        {"test_once": "flaky", "test_always": "broken"},
    ), result
    assert "the NPU's queue is wedged" in result.stdout
    assert heard == suite.record["tests"]
    assert suite.record["environment"]["facts"] == {"firmware": "7.1"}


def test_a_conftest_with_the_hooks_loads_while_the_plugin_is_off(suite):
    suite.write("conftest.py", CONFTEST)
    suite.write_tests("def test_it(): pass")
    assert suite.plain_pytest("-p", "gpuflaky").counts == {"passed": 1}


def test_a_failing_environment_hook_costs_only_a_notice(suite):
    suite.write("conftest.py", "def pytest_gpuflaky_environment(): return 1 / 0")
    suite.write_tests("def test_it(): pass")
    result = suite.pytest()
    assert (result.status, "pytest_gpuflaky_environment hook failed" in result.stdout) == (0, True)
