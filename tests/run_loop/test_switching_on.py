"""Ways to switch it on, its settings, and a healthy run that it leaves alone."""

import json
import re

import pytest

FLAKY = """
def test_flaky(): gpu.run("fault_709" if gpu.attempt("flaky") == 1 else "ok")
def test_after(): gpu.run(); assert not gpu.blocking()
"""
CONFTEST = "pytest_plugins = ['pytest_gpuflaky']\n"


@pytest.mark.parametrize("autoload", [False, True])
@pytest.mark.parametrize("conftest", [CONFTEST, CONFTEST + "import simframe\nsimframe.run()\n"])
def test_from_a_conftest_even_one_that_has_made_a_context(suite, conftest, autoload):
    suite.write("conftest.py", conftest)
    suite.write_tests(FLAKY)
    result = suite.plain_pytest("--gpuflaky-json=record.json", autoload=autoload, env={"SIMGPU_EXCLUSIVE": 1})
    assert (result.counts["passed"], suite.verdicts) == (2, {"test_flaky": "flaky"}), result
    assert [attempt["launch_blocking"] for attempt in suite.recorded("test_flaky")["attempts"]] == [
        False,
        True,
        False,
    ]
    assert ("`-p pytest_gpuflaky` to addopts" in result.stdout) == ("simframe" in conftest)
    assert result.stdout.count("gpuflaky: restart mode") == 1


@pytest.mark.parametrize(
    ("arguments", "on"),
    [
        ((), False),
        (("--gpuflaky",), True),
        (("--gpuflaky", "-p", "pytest_gpuflaky"), True),
        (("-p", "pytest_gpuflaky", "--no-gpuflaky"), False),
    ],
)
def test_flags(suite, arguments, on):
    suite.write_tests(FLAKY)
    result = suite.plain_pytest("-p", "gpuflaky", *arguments)
    assert result.counts == ({"passed": 2} if on else {"failed": 2})
    assert (suite.root / ".gpuflaky").exists() == on


def test_merely_installed_it_imports_next_to_nothing(suite):
    suite.write_tests("""
        def test_it():
            watched = ("pytest_gpuflaky", "pydantic", "filelock", "pynvml")
            loaded = {name for name in __import__("sys").modules if name.startswith(watched)}
            assert loaded == {"pytest_gpuflaky" + part for part in ("", ".plugin", ".options", ".hookspecs")}
    """)
    assert suite.plain_pytest("-p", "gpuflaky").counts == {"passed": 1}


def test_flag_beats_variable_beats_ini(suite):
    suite.write(
        "pytest.ini", "[pytest]\ngpuflaky_retries = 5\ngpuflaky_timeout = 50\ngpuflaky_quarantined = 'RUN'\n"
    )
    suite.write_tests("def test_it(): pass")
    result = suite.pytest(
        "--gpuflaky-retries=7", env={"GPUFLAKY_RETRIES": 6, "GPUFLAKY_TIMEOUT": 60, "GPUFLAKY_RETIRES": 1}
    )
    assert "gpuflaky: restart mode, retries 7, timeout 60 s, quarantined tests: run\n" in result.stdout
    assert "Did you mean GPUFLAKY_RETRIES?" in result.stdout


def test_an_ini_key_in_another_letter_case_gets_a_notice(suite):
    suite.write("pytest.ini", "[pytest]\nGPUFLAKY_Retries = 5\n")
    suite.write_tests("def test_it(): pass")
    assert "Did you mean gpuflaky_retries?" in suite.pytest("-q").stdout


@pytest.mark.parametrize(
    ("noted", "asked"),
    [
        ("os.getpid()", "os.getpid()"),
        ("helper.MAIN", "helper.who()"),
        ("installed.main_pid", "installed.now()"),
    ],
)
def test_a_conftest_that_switches_it_on_stays_in_the_process_that_it_noted(suite, noted, asked):
    if "helper" in noted:
        suite.write(
            "helper.py",
            "import multiprocessing\nwho = lambda: multiprocessing.current_process().pid\nMAIN = who()",
        )
    suite.write(
        "../site/installed.py", "from os import getpid as now\nmain_pid = now()" * ("installed" in noted)
    )
    suite.env["PYTHONPATH"] += f":{suite.root.parent / 'site'}"
    gate = f"def pytest_sessionfinish(session):\n    if {asked} == MAIN: session.exitstatus = 7"
    suite.write("conftest.py", f"import {noted.partition('.')[0]}\n{CONFTEST}MAIN = {noted}\n{gate}")
    suite.write_tests("def test_it(): pass")
    assert suite.plain_pytest().status == 7


def test_a_bad_value_is_a_usage_error_that_names_it(suite):
    result = suite.pytest(env={"GPUFLAKY_RETRIES": "many"})
    assert result.status == 4
    assert (
        result.stderr.strip() == "ERROR: GPUFLAKY_RETRIES: expected a whole number of at least 0, not 'many'"
    )


def test_a_healthy_run_is_plain_pytest(suite, each_start, heavy_import):
    suite.write_tests("""
        import gc, json, random, signal, sys, threading, warnings

        def test_surroundings():
            with pytest.raises(ChildProcessError):
                os.wait()
            seen = [dict(os.environ), sys.path, threading.active_count(), gc.isenabled()]
            seen += [list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), len(sys.meta_path)]
            seen += [gc.get_threshold(), gc.get_freeze_count() > 1000]  # Python 3.12 freezes a few itself.
            seen += [str(signal.getsignal(number)) for number in signal.valid_signals()]
            seen.append([name for name in ("pydantic", "filelock", "pynvml") if name in sys.modules])
            json.dump(seen, open("seen.json", "w"))

        def test_fails(): print("output"); assert 1 == 2
        def test_skips(): pytest.skip("why")
        def test_warns(): warnings.warn("old")
    """)

    def observe(run):
        result = run("-ra", "--no-header")
        return (
            result.status,
            re.sub(r"in \d+\.\d+s", "", result.output),
            json.loads((suite.root / "seen.json").read_text()),
        )

    assert observe(suite.pytest) == observe(suite.plain_pytest)
    assert heavy_import() == 2
    assert not list(suite.gpu_state.glob("init.*"))


def test_with_no_driver_everything_else_works(suite):
    suite.write(
        "test_it.py",
        """
        import os

        def test_flaky():
            if not os.path.exists("seen"):
                open("seen", "w").close()
                raise OSError("(External) CUDA error(709), context is destroyed.")
    """,
    )
    assert suite.pytest(env={"LD_LIBRARY_PATH": None}).counts == {"passed": 1}
    assert (suite.verdicts, suite.record["environment"]["gpus"]) == ({"test_flaky": "flaky"}, [])


def test_observe_mode_stops_once_the_context_is_ruined(suite):
    suite.write_tests("def test_unsynchronised(): gpu.launch('fault_700')\ndef test_after(): gpu.run()")
    result = suite.pytest("--gpuflaky-mode=observe")
    assert (result.status, result.counts) == (1, {"failed": 1})
    assert "test_it.py::test_unsynchronised ruined the CUDA context" in result.stdout
    assert (suite.record["mode"], suite.verdicts) == ("observe", {"test_unsynchronised": "inconclusive"})
