"""A template is used only where a fork is provably safe, and `-v` says which and why."""

import gc
import re

import pytest

FLAKY = """
import torch
pytestmark = pytest.mark.skipif(not gpu.is_available(), reason="no GPU")
def test_flaky(): gpu.run("fault_709" if gpu.attempt("flaky") == 1 else "ok")
def test_after(): gpu.run(); assert not gpu.blocking()
"""


def run(suite):
    result = suite.pytest("-v", env={"SIMGPU_EXCLUSIVE": 1})
    assert result.counts == {"passed": 2}, result
    assert [attempt["launch_blocking"] for attempt in suite.recorded("test_flaky")["attempts"]] == [
        False,
        True,
        False,
    ]
    return result.stdout


def test_every_process_is_forked_after_the_heavy_import(suite, heavy_import):
    suite.write_tests(FLAKY)
    assert "Processes with blocking launches start warm, from a template with torch imported." in run(suite)
    assert heavy_import() == 1


def test_the_blocking_rung_starts_cold_once_the_driver_is_loaded(suite, heavy_import):
    suite.write("conftest.py", "")
    suite.write_tests(FLAKY)
    output = run(suite)
    assert "New processes start warm" in output
    assert "blocking launches start cold, because the template may already have read" in output
    assert heavy_import() == 2


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("import simframe; simframe.is_available()", "CUDA has started"),
        (
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            "other threads are running",
        ),
        (
            "import ctypes as c; l = c.CDLL(None); l.pthread_create(c.pointer(c.c_ulong()), 0, l.pause, 0)",
            "native threads are running",
        ),
        ("import subprocess; child = subprocess.Popen(['true'])", "the process has children"),
        ("data = open(__file__)", "torch.py is open"),
    ],
)
def test_an_unsafe_fork_is_not_made(suite, heavy_import, statement, reason):
    suite.write("torch.py", f"open('imports', 'a').write('.')\n{statement}\n")
    suite.write_tests(FLAKY)
    assert f"{reason} after importing torch." in run(suite)
    assert heavy_import() == 4


def test_a_template_is_dropped_with_a_daemon_that_it_counts_on(suite, heavy_import):
    suite.write(
        "conftest.py",
        """
        import subprocess
        daemon = int(subprocess.check_output("tail -f /dev/null >/dev/null 2>&1 & echo $!", shell=True))
        import torch
        """,
    )
    suite.write_tests("""
        from conftest import daemon
        def test_faults(): gpu.run("fault_700")
        def test_stops_the_daemon(): os.kill(daemon, 9)
    """)
    result = suite.pytest("-v", "--gpuflaky-retries=0")
    assert result.counts == {"failed": 1, "passed": 1}
    assert "start cold, because a daemon" in result.stdout


def test_a_seeded_generator_survives_the_fork_and_an_unseeded_one_moves_on(suite, heavy_import):
    suite.write_tests("""
        import random

        def test_draws():
            open("drawn", "a").write(f"{random.random()} ")
            gpu.run("fault_700")
    """)
    drawn = suite.root / "drawn"
    for conftest, different in (("import random\nrandom.seed(1)\nimport torch", 1), ("import torch", 3)):
        suite.write("conftest.py", conftest)
        drawn.unlink(missing_ok=True)
        suite.pytest()
        assert len(set(drawn.read_text().split())) == different


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_a_healthy_run_finds_the_garbage_collector_as_it_left_it(suite, heavy_import, before):
    suite.write(
        "test_it.py",
        f"""
        import gc
        {before}
        state = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 1000
        import torch
        def test_it(): assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 1000) == state
        """,
    )
    assert suite.pytest().counts == {"passed": 1}


@pytest.mark.skipif(not gc.get_threshold()[2], reason="this Python's collector makes no full passes")
@pytest.mark.parametrize(("start", "put_off"), [("pass", True), ("gpu.run()", False)])
def test_full_passes_are_put_off_in_a_heavy_import_only_before_cuda_starts(suite, start, put_off):
    suite.write("torch.py", "import gc\nthreshold = gc.get_threshold()")
    suite.write_tests(
        f"{start}\nimport gc, torch\ndef test_it(): print(torch.threshold != gc.get_threshold())"
    )
    assert str(put_off) in suite.pytest("-s").stdout


@pytest.mark.skipif(not gc.get_threshold()[2], reason="this Python's collector makes no full passes")
@pytest.mark.parametrize(("start", "put_off"), [("gpu.is_available()", True), ("gpu.run()", False)])
def test_full_passes_are_put_off_in_collection_only_while_there_is_no_context(suite, start, put_off):
    suite.write(
        "conftest.py", f"import gc, simframe as gpu\n{start}\ngc.collect()\nbefore = gc.get_stats()\n"
    )
    for name in range(12):
        suite.write(f"test_{name}.py", "import gc\nkept = [[] for _ in range(gc.get_threshold()[0] * 40)]\n")
    suite.write(
        "test_it.py",
        """
        import gc, conftest
        def test_it(): print("passes", gc.get_stats()[2]["collections"] - conftest.before[2]["collections"])
        """,
    )
    assert (re.search(r"passes (\d+)", suite.pytest("-s").stdout)[1] == "0") == put_off
