"""`gpuflaky history add`. The samples have the shapes that each runner writes."""

import json
import os
import shutil
import subprocess
from datetime import datetime, timedelta, timezone

import pytest
from click.testing import CliRunner

from pytest_gpuflaky.cli import main
from pytest_gpuflaky.cli.history import add_command
from pytest_gpuflaky.history import junit_import
from pytest_gpuflaky.history.flakes import FlakeTally
from pytest_gpuflaky.records.files import load_records
from pytest_gpuflaky.support import InputError

FAULT = "CUDA error: an illegal memory access was encountered"
PASSES = '<testcase classname="Rows" name="Tall"/>'
FAULTS = f'<testcase classname="Rows" name="Tall"><failure message="{FAULT}"/></testcase>'


def xml(cases, attributes=""):
    return f'<testsuite name="Rows" {attributes}>{cases}</testsuite>'


class Project:
    def __init__(self, suite):
        self.suite = suite
        self.root = suite.root

    def invoke(self, command, *arguments, **variables):
        env = dict.fromkeys(os.environ) | self.suite.environment() | variables
        return CliRunner().invoke(command, arguments, env=env, catch_exceptions=False)

    def add(self, files, *options, **variables):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            if content is not None:
                (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.invoke(add_command, *files, *options, **variables)

    def records(self):
        return list(load_records([self.root / ".gpuflaky"], pytest.fail))

    def flakes(self):
        tally = FlakeTally()
        for record in self.records():
            tally.add(record)
        return set(tally.flakes())

    def commit(self):
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
        for command in (["init", "-qb", "main"], ["add", "-A"], ["commit", "-qm", "a", "--allow-empty"]):
            subprocess.run([*git, *command], cwd=self.root, check=True)


@pytest.fixture
def project(suite, monkeypatch):
    monkeypatch.chdir(suite.root)
    return Project(suite)


def results(record):
    """Each test's letter, then its verdict or `rescued`."""
    [order] = record.processes
    more = {test.nodeid: f" {test.verdict}" for test in record.tests}
    more |= {failure.nodeid: " rescued" for failure in record.rescued}
    return {
        nodeid: letter + more.get(nodeid, "")
        for nodeid, letter in zip(order.nodeids, order.outcomes, strict=True)
    }


GTEST = f"""<testsuites name="AllTests"><testsuite name="Rows" timestamp="1970-01-01T00:00:00.000">
  <testcase name="Tall" line="4" status="run" result="completed" classname="Rows">
    <failure message="unknown file&#x0A;C++ exception with description &quot;{FAULT}&quot;"/></testcase>
  <testcase name="DISABLED_Off" status="notrun" result="suppressed" classname="Rows"/>
  <testcase name="Skips" status="run" result="skipped" classname="Rows"><skipped message="g.cc:7"/></testcase>
  </testsuite><testsuite name="Few/P"><testcase name="Is/0" status="run" classname="Few/P"/></testsuite>
</testsuites>"""
UNITTEST = f"""<testsuite name="test_u.T-20260101084545">
  <testcase classname="test_u.T" name="test_sub (i=1)" timestamp="0001-01-01T00:00:00" line="5">
    <failure type="AssertionError" message="1 != 0"/></testcase>
  <testcase classname="test_u.T" name="test_sub [odd] (i=2)"><failure message="2 != 0"/></testcase>
  <testcase classname="test_u.T" name="test_gpu"><error type="RuntimeError" message="{FAULT}"/></testcase>
  <testcase classname="test_u.T" name="test_x"><skipped type="XFAIL" message="expected failure"/></testcase>
  <testcase classname="" name="setUpClass (test_u.U)"><error type="OSError" message="no"/></testcase>
</testsuite>"""
SUREFIRE = f"""<testsuite xmlns="urn:example" name="a.RowTest" time="1,200.5">
  <testcase classname="a.RowTest" name="gpu" time="1,200.5">
    <flakyError type="a.CudaException"><stackTrace>{FAULT}</stackTrace></flakyError></testcase>
  <testcase classname="a.RowTest" name="port"><flakyFailure message="in use"/></testcase>
  <testcase classname="a.RowTest" name="bug (large)"><failure message="no"/>
    <rerunError message="died"><system-err>RuntimeError: {FAULT}</system-err></rerunError></testcase>
  <testcase classname="a.RowTest" name="card">
    <error message="CUDA error: uncorrectable ECC error encountered"/></testcase>
  <testcase classname="a.RowTest" name="none"><error message="no CUDA-capable device is detected"/></testcase>
</testsuite>"""
TARGET = """<testsuites><testsuite name="pkg/rows"><testcase name="pkg/rows" status="run">{}</testcase>
  <system-out>{}</system-out></testsuite></testsuites>"""
CRASH = TARGET.format(
    '<error message="exited with error code 134"/>',
    f"terminate called after throwing an instance of 'c10::Error'\n  what():  {FAULT}",
)
ATTEMPT = "rows/test_attempts/attempt_1.xml"
RERUNS = """<testsuites><testsuite name="pytest" tests="2">
  <testcase classname="t.test_a" name="test_port"/><testcase classname="t.test_a" name="test_port"/>
  <testcase classname="t.test_a.TestB" name="test_bug"/>
  <testcase classname="t.test_a.TestB" name="test_bug"><failure message="no"/></testcase>
</testsuite></testsuites>"""
SAMPLES = {
    "gtest": (
        {"a.xml": GTEST},
        {"Rows::Tall": "F inconclusive", "Rows::DISABLED_Off": "s", "Rows::Skips": "s", "Few/P::Is/0": "."},
    ),
    "unittest": (
        {"a.xml": UNITTEST},
        {
            "test_u.T::test_sub": "F",
            "test_u.T::test_gpu": "F inconclusive",
            "test_u.T::test_x": "x",
            "test_u.U::setUpClass": "F",
        },
    ),
    "surefire": (
        {"a.xml": SUREFIRE},
        {
            "a.RowTest::gpu": ". flaky",
            "a.RowTest::port": ". rescued",
            "a.RowTest::bug (large)": "F inconclusive",
            "a.RowTest::card": "F hardware",
            "a.RowTest::none": "F environment",
        },
    ),
    "a bazel target": ({"test.xml": CRASH}, {"pkg/rows::pkg/rows": "F inconclusive"}),
    "a bazel attempt": ({"rows/test.xml": xml(PASSES), ATTEMPT: xml(FAULTS)}, {"Rows::Tall": ". flaky"}),
    "a bazel attempt that crashed": (
        {"rows/test.xml": xml(PASSES), ATTEMPT: CRASH},
        {"Rows::Tall": ".", "pkg/rows::pkg/rows": ". flaky"},
    ),
    "a bazel attempt alone": ({ATTEMPT: xml(FAULTS)}, {"Rows::Tall": "F inconclusive"}),
    "a pass that only mentions an error": ({"a.xml": TARGET.format("", FAULT)}, {"pkg/rows::pkg/rows": "."}),
    "a pass in another file is no rerun": (
        {"a.xml": xml(FAULTS), "b.xml": xml(PASSES)},
        {"Rows::Tall": "F inconclusive"},
    ),
    "pytest-rerunfailures, with no checkout": (
        {"a.xml": RERUNS},
        {"t/test_a.py::test_port": ". rescued", "t/test_a.py::TestB::test_bug": "F"},
    ),
    "utf-16": ({"a.xml": xml(PASSES).encode("utf-16")}, {"Rows::Tall": "."}),
    "nested suites after an empty line": (
        {"a.xml": f'\r\n<?xml version="1.0"?><testsuites>{xml(xml(PASSES))}</testsuites>'},
        {"Rows::Tall": "."},
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_runners_file(project, name):
    files, expected = SAMPLES[name]
    project.add(files)
    [record] = project.records()
    assert results(record) == expected
    assert {failure.nodeid for failure in record.failures} == {n for n in expected if expected[n][0] == "F"}


PYTEST_TESTS = f"""
    class TestRows:
        @pytest.mark.parametrize("text", ["a.b", "c::d"])
        def test_text(self, text): assert text == "a.b"
    def test_gpu(): raise RuntimeError("{FAULT}")
    def test_mentions():
        message = "{FAULT}"
        assert 1.5 == pytest.approx(1)
    @pytest.fixture
    def spoilt():
        yield
        raise ValueError
    def test_twice(spoilt): assert False
    @pytest.mark.xfail
    def test_expected(): assert False
"""


def test_pytests_own_file_gives_the_ids_that_the_plugin_records(project):
    project.suite.write_tests(PYTEST_TESTS, "v1.2/Test_it.py")
    arguments = ["v1.2/Test_it.py", "--junitxml=a.xml", "-o", "junit_suite_name=gpu"]
    project.suite.pytest(*arguments, "--gpuflaky-retries=0")
    [recorded] = project.records()
    assert "Nothing was added" in project.add({"a.xml": None}).stdout
    shutil.rmtree(project.root / ".gpuflaky")
    project.add({"a.xml": None})
    [imported] = project.records()
    letters = {
        n: c for order in recorded.processes for n, c in zip(order.nodeids, order.outcomes, strict=True)
    }
    assert {nodeid: result[0] for nodeid, result in results(imported).items()} == letters
    kinds = {failure.nodeid.rpartition("::test_")[2]: failure.kind for failure in imported.failures}
    assert kinds == {"text[c::d]": "other", "gpu": "gpu", "mentions": "mismatch", "twice": "other"}


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs ctest")
def test_ctests_own_file(project):
    (project.root / "CTestTestfile.cmake").write_text(f"""
        add_test(passes true)
        add_test(faults sh -c "echo '{FAULT}'; exit 1")
        add_test(missing ./no-such-program)
        add_test(off true)
        add_test(skips sh -c "exit 77")
        set_tests_properties(off PROPERTIES DISABLED TRUE)
        set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 77)
    """)
    subprocess.run(["ctest", "--output-junit", "a.xml"], cwd=project.root, capture_output=True)
    project.add({"a.xml": None}, "--classname", "ctest")
    [record] = project.records()
    expected = {"passes": ".", "faults": "F inconclusive", "missing": "F", "off": "s", "skips": "s"}
    assert results(record) == {f"ctest::{name}": result for name, result in expected.items()}
    assert record.tests[0].reproduce.endswith("-R '^faults$'")


def test_a_file_counts_once_under_any_name_and_beside_any_other(project):
    project.commit()
    project.add({"1.xml": xml(FAULTS), "copy.xml": xml(FAULTS)})
    again = json.loads(project.add({"renamed.xml": xml(FAULTS)}, "--format=json").stdout)
    assert (again["record"], again["left_out"]) == (None, ["renamed.xml"])
    project.add({"1.xml": None, "2.xml": xml(PASSES)})
    assert [record.processes[0].outcomes for record in project.records()] == ["F", "."]
    assert project.flakes() == {"Rows::Tall"}


def test_old_files_are_not_laid_to_todays_commit(project):
    project.commit()
    for days, cases in ((20, PASSES), (19, FAULTS), (18, PASSES)):
        then = datetime.now(timezone.utc) - timedelta(days=days)
        added = project.add({"a.xml": xml(cases, f'timestamp="{then:%Y-%m-%dT%H:%M:%S.12Z}"')})
        assert "Give --commit" in added.stderr
    assert project.records()[-1].started_at == then.replace(microsecond=120_000).isoformat()
    assert project.flakes() == set()


def test_options_say_what_was_tested_and_when(project):
    project.commit()
    options = ["--commit", "HEAD", "--branch", "dev", "--time", "2001-03-01T14:30+02:00", "--gpu", "A30"]
    assert "gpuflaky_history_days" in project.add({"a.xml": xml(PASSES)}, *options).stderr
    [record] = project.records()
    where = record.environment
    assert record.started_at == "2001-03-01T12:30:00+00:00"
    assert (len(where.commit), where.branch, where.edited, where.gpus[0].name) == (40, "dev", False, "A30")


def test_the_tests_after_a_sticky_error_are_no_flakes(project):
    project.add({"a.xml": xml("".join(FAULTS.replace("Tall", f"n{number}") for number in range(6)))})
    [record] = project.records()
    assert record.processes[0].outcomes == "Fsssss"
    assert "After Rows::n0, 5 tests" in record.notices[0].text


def test_no_secret_reaches_the_record(project):
    secret = "hunter2-0123456789"
    case = (
        f'<testcase classname="A" name="b"><failure message="{FAULT} {secret}">{secret}</failure></testcase>'
    )
    project.add({"a.xml": xml(case)}, DB_PASSWORD=secret)
    [path] = (project.root / ".gpuflaky").glob("*.json")
    assert "hunter" not in path.read_text()


REFUSED = {
    "torn": (xml(PASSES)[:-9], [], "b.xml is torn.*line 1"),
    "empty": ("", [], "b.xml is torn"),
    "missing": (None, [], "b.xml cannot be read"),
    "an entity": ('<!DOCTYPE a [<!ENTITY a "b">]>' + xml("&a;"), [], "b.xml has a DOCTYPE"),
    "an unknown encoding": (
        '<?xml version="1.0" encoding="x"?>' + xml(""),
        [],
        "b.xml is torn, or is not XML",
    ),
    "another format": ("<Site/>", [], "b.xml is not a JUnit file"),
    "huge": (xml(PASSES * 100), [], "b.xml is larger"),
    "no time": (xml(""), ["--time", "03/01/2026"], "--time: expected"),
    "a future time": (xml(""), ["--time", "2999-01-01"], "in the future"),
    "no commit": (xml(""), ["--commit", "latest"], "--commit: git knows no"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_adds_nothing(project, monkeypatch, name):
    content, options, message = REFUSED[name]
    monkeypatch.setattr(junit_import, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match=message):
        project.add({"a.xml": xml(PASSES), "b.xml": content}, *options)
    assert project.records() == []


def test_other_runners_entries_are_not_looked_for_by_pytest(project):
    project.suite.write_tests("def test_a(): pass")
    (project.root / "rows").mkdir()
    project.add({"a.xml": xml(PASSES.replace("Rows", "rows"))})
    ours = ["test_it::test_a", "test_it.py::test_deleted", "gone/folder"]
    others = ["exec::python a.py", "ctest::rows*", "rows::Tall", "org.example.RowTest::neverImported"]
    tables = [f"[[quarantine]]\ntest = '{test}'\nissue = 1\n" for test in ours + others]
    (project.root / "gpuflaky.toml").write_text("".join(tables))
    checked = json.loads(project.invoke(main, "check", "--format=json").stdout)
    assert [finding["test"] for finding in checked["findings"]] == ours
    assert checked["quarantined"] == len(others)
    advice = project.invoke(main, "release").stdout
    assert advice.count("gpuflaky remove") == len(ours)
    for command in ("remove test_it.py::test_deleted", "history add", "ctest", "exec --name"):
        assert f"gpuflaky {command}" in advice
