"""Two ranks under a real launcher: nothing restarts, and each rank keeps its own record."""

import importlib.util
import json
import shutil
import sys

import pytest

# Open MPI's switches, for a container that runs as root on one core. MPICH ignores them.
MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# A launcher kills every rank once one has failed, so here each waits for the other before it exits.
CONFTEST = """
    import os, time, pathlib
    RANK = int(os.getenv("RANK") or os.getenv("OMPI_COMM_WORLD_RANK") or os.getenv("PMI_RANK"))
    def pytest_unconfigure():
        pathlib.Path(f"done.{RANK}").touch()
        while not os.path.exists(f"done.{1 - RANK}"):
            time.sleep(0.01)
"""


@pytest.fixture(params=["mpirun", "torchrun"])
def launch(request, suite):
    if request.param == "mpirun":
        if not shutil.which("mpirun"):
            pytest.skip("needs mpirun")
        command = ["mpirun", "-n", 2, sys.executable]
    else:
        if not importlib.util.find_spec("torch"):
            pytest.skip("needs torch")
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    suite.write("conftest.py", CONFTEST)
    return lambda *arguments: suite.run(
        *command, "-m", "pytest", "-p", "pytest_gpuflaky", *arguments, env=MPI
    )


def records(suite):
    found = [json.loads(path.read_text()) for path in (suite.root / ".gpuflaky").rglob("*.json")]
    return sorted(found, key=lambda record: record["rank"])


def test_every_rank_skips_the_same_quarantined_tests(suite, launch):
    suite.write(
        "gpuflaky.toml",
        'version = 1\n[[quarantine]]\ntest = "test_it.py::test_listed"\nissue = "#1"\nreason = "hangs"',
    )
    suite.write_tests("""
        def test_listed(): gpu.attempt("quarantined")
        @pytest.mark.gpu_quarantine("#2")
        def test_marked(): gpu.attempt("quarantined")
        def test_healthy(): gpu.attempt("healthy"); gpu.run()
    """)
    result = launch()
    assert (result.status, suite.calls("quarantined"), suite.calls("healthy")) == (0, 0, 2), result
    first, second = records(suite)
    assert [(each["rank"], each["mode"]) for each in (first, second)] == [(0, "observe"), (1, "observe")]
    assert first["launch_id"] == second["launch_id"]
    assert [test["outcome"] for each in (first, second) for test in each["tests"]] == ["skipped"] * 4


def test_a_rank_whose_context_is_ruined_stops_and_says_why(suite, launch):
    suite.write_tests("""
        from conftest import RANK
        def test_faults(): gpu.attempt("faults"); gpu.launch("fault_700" if RANK == 1 else "ok")
        def test_after(): gpu.attempt(f"after{RANK}"); gpu.run()
    """)
    result = launch("--gpuflaky-json=record.json")
    assert result.status != 0
    assert [suite.calls(name) for name in ("faults", "after0", "after1")] == [2, 1, 0]
    assert "test_it.py::test_faults ruined the CUDA context" in result.stdout
    assert "this is rank 1 of 2, and a restart would hang the others" in result.stdout
    healthy, ruined = records(suite)
    assert (healthy["exit_status"], healthy["tests"], ruined["exit_status"]) == (0, [], 1)
    assert [attempt["error"]["code"] for attempt in ruined["tests"][0]["attempts"]] == [700]
    assert len(list(suite.root.glob("record.rank*.json"))) == 2
