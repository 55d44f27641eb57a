"""Each verdict, earned on rank 1 while rank 0 waits in a collective.

ROUNDS=10 repeats the table, and gives torchrun the whole of it.
"""

import os
import subprocess
import sys

import pytest

ROUNDS = int(os.environ.get("ROUNDS", 0))
PLANTED = """
state = []
def on_rank_1(kernel): gpu.run(kernel if RANK == 1 else "ok"); assert total(1) == SIZE
def is_first(name): return RANK == 1 and gpu.attempt(name) == 1
def healthy(number): gpu.run(); assert not gpu.blocking() and total(number) == SIZE * number

def test_sets_up(): state.append("ready"); healthy(1)
def test_flaky(): on_rank_1("fault_719" if is_first("flaky") else "ok")
def test_after_flaky(): healthy(2); assert state == ["ready"]
def test_abort():
    if is_first("abort"):
        os.write(2, b"terminate called after throwing an instance of 'c10::Error'\\n")
        os.write(2, b"  what():  CUDA error: unspecified launch failure\\n")
        os.abort()
    on_rank_1("ok")
def test_after_abort(): healthy(3)
def test_hardware(): on_rank_1("fault_214" if is_first("hardware") else "ok")
def test_polluter():
    if RANK == 1:
        with pytest.raises(RuntimeError, match="device-side assert"):
            gpu.run("fault_710")
    total(0)
def test_after_polluter(): healthy(4); assert state == ["ready"]
def test_ordinary(): assert not is_first("ordinary"); total(5)
def test_after_ordinary(): healthy(6)
def test_broken(): on_rank_1("fault_700")
def test_race(): on_rank_1("ok" if gpu.blocking() else "fault_700")
def test_culprit(): state.append("corrupt"); healthy(7)
def test_victim(): on_rank_1("fault_700" if "corrupt" in state else "ok")
def test_crowded(): RANK == 1 and gpu.Buffer(40); total(0)
def test_last(): healthy(8)
"""
TABLE = {
    "test_flaky": ("flaky", "passed"),
    "test_abort": ("flaky", "passed"),
    "test_hardware": ("hardware", "passed"),
    "test_polluter": ("polluter", "passed"),
    "test_ordinary": (None, "failed"),
    "test_broken": ("broken", "failed"),
    "test_race": ("race", "failed"),
    "test_victim": ("victim", "failed"),
    "test_crowded": ("environment", "failed"),
}
# A launch costs torchrun several seconds.
SHORT = "sets_up or flaky or ordinary"


@pytest.fixture
def neighbour(suite):
    """Holds 60 of the card's 80 GiB."""
    script = "import simframe; held = simframe.Buffer(60); print(flush=True); open(0).read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=suite.environment(), **pipes) as process:
        process.stdout.readline()
        yield


@pytest.mark.usefixtures("neighbour")
@pytest.mark.parametrize("round_number", range(ROUNDS or 1))
@pytest.mark.parametrize("ranks", ["mpirun", "torchrun"], indirect=True)
def test_the_planted_suite_gives_its_table(suite, hasty, round_number):
    hasty.write_tests(PLANTED)
    hasty.deadline_seconds *= 5  # The whole table takes some twenty launches.
    is_short = hasty.launcher == "torchrun" and not ROUNDS
    table = {name: row for name, row in TABLE.items() if not is_short or name[5:] in SHORT}
    result = hasty.pytest("--gpuflaky-retries=1", "--gpuflaky-wait=0", *(["-k", SHORT] if is_short else []))
    tests = {test["nodeid"].partition("::")[2]: test for test in suite.record["tests"]}
    assert {name: (test["verdict"], test["outcome"]) for name, test in tests.items()} == table, result
    assert {test["first_failed_rank"] for test in tests.values()} == {1}
    assert all(hasty.python[0] in test["reproduce"] for test in tests.values())
    failed = {name for name, outcome in hasty.outcomes.items() if outcome != "passed"}
    assert failed == {name for name, (_, outcome) in table.items() if outcome == "failed"}
    assert len(hasty.outcomes) == (5 if is_short else 16)
    assert (result.status, result.stdout.count("test session starts"), suite.calls("ordinary")) == (1, 1, 1)
    assert is_short or tests["test_victim"]["culprits"] == ["test_it.py::test_culprit"]
    assert len(list((suite.root / ".gpuflaky").rglob("*.json"))) == 1
    assert not list(suite.root.glob(".gpuflaky-run*"))
