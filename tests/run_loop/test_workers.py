"""pytest-xdist: a worker stays itself through restarts."""

import json
import shutil
import subprocess
import sys

import pytest

from harness import finish

XDIST = ("-p", "xdist")
FLAKES = """
@pytest.mark.parametrize("case", range(8))
def test_it(case, worker_id, tmp_path_factory):
    seen = [worker_id, os.environ.get("CUDA_VISIBLE_DEVICES"), str(tmp_path_factory.getbasetemp().parent)]
    open("seen", "a").write(__import__("json").dumps([*seen, os.environ.get("LEAK")]) + "\\n")
    if case % 2 and gpu.attempt(f"case{case}") == 1:
        os.environ["LEAK"] = "from a test"
        gpu.run("fault_709")
"""


def test_a_worker_keeps_its_id_gpu_and_environment(suite, each_start):
    suite.write_tests(FLAKES)
    env = {"SIMGPU_COUNT": 4, "CUDA_VISIBLE_DEVICES": "3,1,2"}
    result = suite.pytest(*XDIST, "-n2", "--gpuflaky-devices=0,2", env=env)
    assert result.counts == {"passed": 8}
    seen = {tuple(json.loads(line)) for line in (suite.root / "seen").read_text().splitlines()}
    assert {(worker, gpu, leak) for worker, gpu, _, leak in seen} == {("gw0", "3", None), ("gw1", "2", None)}
    assert len({folder for _, _, folder, _ in seen}) == 1
    assert {test["worker"] for test in suite.record["tests"]} == {"gw0", "gw1"}


def test_the_retry_budget_is_the_whole_runs(suite):
    suite.write_tests(FLAKES)
    assert suite.pytest(*XDIST, "-n2", "--gpuflaky-max-retried=1").counts == {"passed": 5, "failed": 3}


def test_a_gpu_that_is_not_there_is_a_usage_error(suite):
    suite.write_tests(FLAKES)
    result = suite.pytest(*XDIST, "-n2", "--gpuflaky-devices=0,5")
    assert result.status == 4
    assert "--gpuflaky-devices names GPU 5" in result.stderr


def test_observe_mode_pins_and_stops(suite):
    suite.write_tests(FLAKES)
    result = suite.pytest(
        *XDIST, "-n1", "--gpuflaky-mode=observe", "--gpuflaky-devices=1", env={"SIMGPU_COUNT": 2}
    )
    assert result.status != 0
    assert result.counts == {"passed": 1, "failed": 1}
    assert json.loads((suite.root / "seen").read_text().splitlines()[0])[:2] == ["gw0", "1"]


def test_a_fault_in_a_workers_collection_is_red_and_named(suite):
    suite.write_tests("os.abort()\ndef test_it(): pass")
    result = suite.pytest(*XDIST, "-n2")
    assert result.status != 0
    assert "SIGABRT during collection" in result.stdout


@pytest.fixture
def other_machine(suite, tmp_path):
    """A socket gateway on loopback, in a folder of its own."""
    folder = tmp_path / "remote"
    folder.mkdir()
    code = (
        "from execnet import gateway_base; from execnet.script import socketserver as server\n"
        "server.execmodel = gateway_base.get_execmodel('thread')\n"
        "socket = server.bind_and_listen('127.0.0.1:0', server.execmodel)\n"
        "print(socket.getsockname()[1], flush=True); server.startserver(socket)"
    )
    environment = suite.environment({"CUDA_VISIBLE_DEVICES": "0"})
    server = subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, env=environment, stdout=subprocess.PIPE
    )
    yield folder, int(server.stdout.readline())
    server.kill()
    finish(server)


def test_a_worker_on_another_machine_shares_no_files(suite, other_machine):
    folder, port = other_machine
    suite.write_tests("""
        def test_quarantined(): assert False
        def test_flaky(): gpu.run("fault_709" if gpu.attempt("flaky") == 1 else "ok")
        def test_after(): gpu.run(); open("ran-here", "w").close()
    """)
    shutil.copytree(suite.root, folder, dirs_exist_ok=True)
    entry = 'test = "test_it.py::test_quarantined"\nissue = "https://example.org/issues/1"\nreason = "later"'
    suite.write("gpuflaky.toml", f"version = 1\n[[quarantine]]\n{entry}\n")
    result = suite.pytest(*XDIST, "--dist=load", f"--tx=socket=127.0.0.1:{port}//chdir=.", "-rs")
    assert result.counts == {"passed": 2, "skipped": 1}, result
    assert suite.verdicts == {"test_quarantined": None, "test_flaky": "flaky"}
    assert "see https://example.org/issues/1" in result.stdout
    assert (folder / "ran-here").exists()
    assert not (folder / ".gpuflaky").exists()
