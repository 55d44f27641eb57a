"""Coverage comes from every process, those that never reach the end of the session too."""

import json
import sys

import pytest

pytest.importorskip("pytest_cov")


@pytest.fixture
def covered(twins):
    """Each test is the only one to run one function of `model.py`, and no test runs the last."""
    names = ("before", "fault", "between", "abort", "after", "never")
    twins.write("model.py", "".join(f"def {name}():\n    return 1\n" for name in names))
    twins.write_tests("""
        import model
        @pytest.mark.parametrize("name", ["before", "fault", "between", "abort", "after"])
        def test_it(name):
            getattr(model, name)()
            getattr(hiccups, name, int)()
    """)
    return twins


def measured(suite):
    found = json.loads((suite.root / "coverage.json").read_text())["files"]["model.py"]
    return found["missing_lines"], found["summary"]["percent_covered"]


def data_files(suite):
    return sorted(path.name for path in suite.root.glob(".coverage*") if path.name != ".coveragerc")


@pytest.mark.parametrize(
    "arguments", [["--cov-branch", "--gpuflaky-start=spawn"], ["-p", "xdist", "-n2"]], ids=" ".join
)
def test_pytest_cov(covered, arguments):
    suite = covered.faulty
    report = ["--cov-report=json", "--cov-report=term", "--cov-fail-under=90"]
    result = suite.plain_pytest("-p", "pytest_cov", "--cov=model", *report, *arguments)
    assert (result.status, result.counts, result.stderr) == (0, {"passed": 5}, ""), result
    assert measured(suite)[0] == [12]
    assert result.stdout.count("TOTAL") == 1
    assert data_files(suite) == [".coverage"]
    assert len(covered.flaky) == 2


def test_pytest_cov_switched_on_from_a_conftest_with_contexts_and_append(covered):
    suite = covered.faulty
    del suite.env["PYTEST_ADDOPTS"]
    suite.write("conftest.py", "pytest_plugins = ['pytest_gpuflaky']")
    suite.write(".coveragerc", "[json]\nshow_contexts = true")
    suite.write_tests("import model\ndef test_earlier(): model.never()", "earlier.py")
    options = ["-p", "pytest_cov", "--cov=model", "--cov-report=json", "--cov-context=test"]
    assert suite.plain_pytest(*options, "earlier.py").status == 0
    result = suite.plain_pytest(*options, "--cov-append")
    assert (result.status, measured(suite)[0], len(covered.flaky)) == (0, [], 2), result
    contexts = json.loads((suite.root / "coverage.json").read_text())["files"]["model.py"]["contexts"]
    assert contexts["2"] == ["test_it.py::test_it[before]|run"]
    assert contexts["10"] == ["test_it.py::test_it[after]|run"]


@pytest.mark.parametrize("parallel", [False, True])
def test_coverage_run(covered, parallel):
    suite, coverage = covered.faulty, (sys.executable, "-m", "coverage")
    result = suite.run(*coverage, "run", *["-p"] * parallel, "--source=model", "-m", "pytest")
    assert (result.status, result.counts, result.stderr) == (0, {"passed": 5}, ""), result
    if parallel:
        suite.run(*coverage, "combine")
    suite.run(*coverage, "json")
    assert (measured(suite)[0], data_files(suite), len(covered.flaky)) == ([12], [".coverage"], 2)


def test_what_child_processes_measured_outlives_a_restart(covered):
    pytest.importorskip("coverage", minversion="7.10", reason="`patch` is new in coverage 7.10")
    suite = covered.faulty
    suite.write(".coveragerc", "[run]\npatch = subprocess")
    suite.write_tests(
        """
        import subprocess, sys
        def test_child(): subprocess.run([sys.executable, "-c", "import model; model.never()"], check=True)
        """,
        "test_child.py",
    )
    result = suite.plain_pytest("-p", "pytest_cov", "--cov=model", "--cov-report=json")
    assert (result.status, measured(suite)[0], data_files(suite)) == (0, [], [".coverage"]), result


def test_a_measured_program_that_calls_pytest_main(covered):
    suite, coverage = covered.faulty, (sys.executable, "-m", "coverage")
    suite.write(
        "host.py", "import model, pytest\nstatus = pytest.main([])\nmodel.never()\nraise SystemExit(status)"
    )
    result = suite.run(*coverage, "run", "--branch", "--source=model", "host.py")
    assert (result.status, result.counts, result.stderr) == (0, {"passed": 5}, ""), result
    suite.run(*coverage, "json")
    assert (measured(suite)[0], data_files(suite), len(covered.flaky)) == ([], [".coverage"], 2)


def test_pytest_cov_under_pytest_main_leaves_no_tracer_in_the_host(covered):
    suite = covered.faulty
    del suite.env["PYTEST_ADDOPTS"]
    suite.write("conftest.py", "pytest_plugins = ['pytest_gpuflaky']")
    suite.write(
        "host.py",
        """
        import coverage, pytest
        assert pytest.main(["-p", "pytest_cov", "--cov=model", "--cov-report=json"]) == 0
        assert coverage.Coverage.current() is None
        """,
    )
    result = suite.run(sys.executable, "host.py")
    assert (result.status, result.stderr) == (0, ""), result
    assert (measured(suite)[0], data_files(suite), len(covered.flaky)) == ([12], [".coverage"], 2)
