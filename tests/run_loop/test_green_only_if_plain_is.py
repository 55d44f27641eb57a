"""Seeded suites with shared state: we are green only if plain pytest is, on the same suite without flakes.

SUITES=2000 runs that many.
"""

import json
import os
import random
import sys

import pytest

from harness import Suite

BATCH = 10
SUITES = int(os.environ.get("SUITES", 3 * BATCH))
STATE = """
    import os, simframe as gpu
    KEYS = set()

    def harm(how):
        gpu.launch("fault_700")
        if how == "abort":
            os.write(2, b"CUDA error: an illegal memory access was encountered\\n")
            os.abort()
        if how == "raise":
            gpu.synchronize()

    def flake(name, how):
        if "FLAKES" in os.environ and gpu.attempt(name) == 1:
            harm(how)
"""
# Forks each run from one process that has imported everything, which makes it several times quicker.
RUNNER = """
    import importlib, json, os, pkgutil, sys, pytest, pytest_gpuflaky as ours
    for each in pkgutil.walk_packages(ours.__path__, "pytest_gpuflaky."):
        if each.name.split(".")[1] in ("errors", "plugin", "supervisor", "testprocess", "startup", "records"):
            importlib.import_module(each.name)
    for folder, variables, arguments in json.load(sys.stdin):
        if os.fork() == 0:
            os.chdir(folder)
            os.environ.update(variables)
            sys.argv[1:] = ["--assert=plain", "--tb=no", "-pno:cacheprovider", *arguments]
            os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)
            sys.exit(pytest.console_main())
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def make_test(choose, name):
    key, how = repr(choose.choice("abc")), repr(choose.choice(["raise", "raise", "leave", "abort"]))
    change = choose.choice([f"KEYS.add({key})", f"KEYS.add({key})", f"KEYS.discard({key})"])
    flake = f"flake({name!r}, {how})"
    weights = {
        f"def {name}(): gpu.run()": 2,
        f"def {name}(): {change}": 6,
        f"def {name}(): assert {key} not in KEYS": 3,
        f"def {name}(): assert len(KEYS) != 2": 1,
        f"def {name}(): assert False": 0.2,
        f"@pytest.mark.xfail\ndef {name}(): {change}; assert False": 1,
        f"@pytest.mark.xfail(strict=True)\ndef {name}(): assert {key} in KEYS": 1,
        f"def {name}(): {change}; pytest.skip()": 1,
        f"@pytest.mark.skip\ndef {name}(): {change}": 0.5,
        f"def {name}(): {flake}": 3,
        f"def {name}(): {change}; {flake}": 1,
        f"def {name}(): {flake}; {change}": 1,
        f"def {name}(): {flake}; assert {key} not in KEYS": 1,
        f"@pytest.fixture\ndef own_{name}(): {flake}; yield\ndef {name}(own_{name}): {change}": 1,
        f"@pytest.fixture\ndef own_{name}(): yield; {flake}\ndef {name}(own_{name}): {change}": 1,
        f"def {name}(): {key} in KEYS and harm({how}); gpu.run()": 2,
    }
    return choose.choices(list(weights), list(weights.values()))[0]


def make_check(choose, scope):
    """A fixture that looks at the state as it ends, perhaps after a call that a ruined context fails."""
    ending = choose.choice(
        ["KEYS.clear()", "KEYS.add('a')", "assert 'c' not in KEYS", "assert len(KEYS) < 2"]
    )
    head = f"@pytest.fixture(scope={scope!r}, autouse=True)\ndef check_{scope}():"
    return f"{head} yield; {choose.choice(['gpu.run(); ', ''])}{ending}" * (choose.random() < 0.3)


def write_suite(suite, seed):
    choose, head = random.Random(seed), "import pytest\nfrom state import KEYS, flake, gpu, harm"
    gate = "def pytest_sessionfinish(session): session.exitstatus = session.exitstatus or 'b' in KEYS"
    suite.write("state.py", STATE)
    suite.write(
        "conftest.py", "\n".join([head, make_check(choose, "session"), gate * (choose.random() < 0.15)])
    )
    for module in "ab"[: choose.randint(1, 2)]:
        tests = [make_test(choose, f"test_{module}{n}") for n in range(choose.randint(2, 4))]
        suite.write(f"test_{module}.py", "\n".join([head, make_check(choose, "module"), *tests]))


def has_wide_check(suite):
    """A restart or a lone retry brings it forward. It may fail there, which keeps a flake red."""
    return any("def check_" in path.read_text() for path in suite.root.glob("*.py"))


@pytest.mark.parametrize("first", range(0, SUITES, BATCH))
def test_green_only_if_plain_pytest_is(suite, tmp_path, simulated_driver, first):
    runs, pairs = [], {}
    for seed in range(first, first + BATCH):
        plain, ours = pairs[seed] = [Suite(tmp_path / f"{seed}-{each}", simulated_driver) for each in "ab"]
        settings = {
            "FLAKES": "1",
            "GPUFLAKY_REPLAY": "all",
            "GPUFLAKY_RETRIES": "1",
            "GPUFLAKY_HISTORY": "none",
        }
        for each, variables, arguments in ((plain, {}, []), (ours, settings, ["-p", "pytest_gpuflaky"])):
            write_suite(each, seed)
            runs.append((str(each.root), each.environment(variables), ["--junitxml=junit.xml", *arguments]))
    result = suite.run(sys.executable, suite.write("runner.py", RUNNER), stdin=json.dumps(runs))
    statuses = iter(map(int, result.stdout.split()))
    wrong = []
    for seed, (plain, ours) in pairs.items():
        plain_status, our_status = next(statuses), next(statuses)
        outcomes = ours.junit_outcomes()
        written = sum(path.read_text().count("def test_") for path in ours.root.glob("test_*.py"))
        if our_status not in (0, 1) or len({case[:2] for case in outcomes}) != written:
            wrong.append((seed, "lost a test"))
        elif plain_status and not our_status:
            wrong.append((seed, "green, and plain pytest is red"))
        elif not our_status and outcomes != plain.junit_outcomes():
            wrong.append((seed, "other outcomes"))
        elif our_status and not plain_status and not has_wide_check(ours):
            wrong.append((seed, "red, and plain pytest is green"))
    assert wrong == []
