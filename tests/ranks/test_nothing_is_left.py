"""However the run ends, no rank, launcher or child of theirs outlives it."""

import os
import signal
import time

import pytest

from harness import DEADLINE_SECONDS, finish, is_running

STUCK = """
    import signal, subprocess, time
    @pytest.fixture(scope="session")
    def server(): yield; gpu.attempt("finalised")
    def test_first(): total(1)
    def test_stuck(server):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "999"], start_new_session=True)
        os.symlink(f"{os.getpid()} {os.getppid()} {child.pid}", f"pids.{RANK}")
        time.sleep(999)
"""


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("ranks", "target", "number"),
    [
        ("quick", "group", signal.SIGINT),
        ("mpirun", "front", signal.SIGTERM),
        ("quick", "group", signal.SIGKILL),
        ("quick", "supervisor", signal.SIGKILL),
    ],
    indirect=["ranks"],
)
def test_a_signal_ends_every_process(suite, ranks, target, number):
    ranks.write_tests(STUCK)
    process = ranks.start(*ranks.python, "-m", "pytest")
    try:
        wait_until(lambda: len(list(suite.root.glob("pids.*"))) == 2)
        with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
            supervisor = int(children.read())
        os.kill({"group": -process.pid, "front": process.pid, "supervisor": supervisor}[target], number)
        result = finish(process)
    finally:
        process.kill()
    pids = [pid for path in suite.root.glob("pids.*") for pid in os.readlink(path).split()]
    assert [pid for pid in pids if is_running(pid)] == []
    assert not list(suite.root.glob(".gpuflaky-run*"))
    if number == signal.SIGKILL:
        assert result.status in (-number, 128 + number)
    else:
        assert (result.status, result.counts, suite.record["exit_status"]) == (2, {"passed": 1}, 2), result
        assert "test_stuck was killed before it ended" in result.stdout


def test_a_relaunch_finds_its_port_free_and_fixtures_finalised(suite, patient):
    patient.write_tests("""
        import socket, subprocess
        @pytest.fixture(scope="session", autouse=True)
        def server():
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"\\0{os.getcwd()[-80:]}{RANK}")
            subprocess.Popen(["sleep", "999"], pass_fds=[listener.fileno()], start_new_session=True)
            yield
            gpu.attempt("finalised")
        def test_flaky(): RANK and gpu.flake()
    """)
    result = patient.pytest()
    assert (result.status, suite.verdicts, suite.calls("finalised")) == (0, {"test_flaky": "flaky"}, 6), (
        result
    )
