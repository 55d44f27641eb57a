"""pytest's own options mean what they always did, though the process is replaced on the way."""

import json
import re
from xml.etree import ElementTree

import pytest

BOTH = ["test_aborts", "test_faults"]


@pytest.mark.parametrize(
    "arguments",
    [
        "-q -rA",
        "-v --color=yes",
        "-s -W error -o console_output_style=count",
    ],
)
def test_the_output_is_that_of_a_healthy_run(mixed, arguments):
    mixed.assert_same_output(*arguments.split())
    assert mixed.flaky == BOTH


def test_only_final_outcomes_count_for_exitfirst(twins):
    twins.write_tests("""
        def test_faults(): hiccups.fault()
        def test_fails(): assert 0
        def test_never(): gpu.attempt("never")
    """)
    assert twins.assert_same_output("-x").counts == {"passed": 1, "failed": 1}
    assert twins.faulty.calls("never") == 0


def test_maxfail_counts_the_failures_of_earlier_processes(mixed):
    assert mixed.assert_same_output("--maxfail=2").counts["failed"] == 1
    assert mixed.flaky == BOTH


def test_last_failed_keeps_its_selection_through_a_restart(twins):
    twins.write_tests("""
        def test_always_passed(): pass
        def test_mended(): assert "MENDED" in os.environ
        def test_mended_and_faults(): assert "MENDED" in os.environ; hiccups.fault()
        def test_still_fails(): assert 0
    """)
    twins.pytest()
    assert twins.assert_same_output("--lf", env={"MENDED": 1}).counts["passed"] == 2
    assert twins.flaky == ["test_mended_and_faults"]
    cache = json.loads((twins.faulty.root / ".pytest_cache/v/cache/lastfailed").read_text())
    assert cache == {"test_it.py::test_still_fails": True}


def test_stepwise_stops_at_a_real_failure_and_goes_on_from_it(twins):
    twins.write_tests("""
        def test_faults(): hiccups.fault()
        def test_mended(): assert "MENDED" in os.environ
        def test_aborts(): hiccups.abort()
        def test_fails(): assert 0
        def test_last(): pass
    """)
    assert twins.faulty.plain_pytest("--sw").counts == {"passed": 1, "failed": 1}
    assert twins.faulty.plain_pytest("--sw", env={"MENDED": 1}).counts == {
        "passed": 2,
        "failed": 1,
        "deselected": 1,
    }
    assert twins.faulty.plain_pytest("--sw").counts == {"failed": 1, "deselected": 3}


def test_durations_cache_and_junit_cover_the_whole_run(mixed):
    mixed.write_tests(
        """
        import time
        def test_slow(record_property, record_testsuite_property):
            record_property("loss", 0.25)
            record_testsuite_property("card", "A30")
            time.sleep(0.3)
        """,
        "test_0.py",
    )
    result = mixed.pytest("--durations=0", "-vv", "--junitxml=junit.xml", "-o", "junit_family=xunit1")
    timed = [
        sorted(re.findall(r"^[\d.]+s (\w+ +\S+)$", each.stdout, re.M)) for each in (result, mixed.expected)
    ]
    assert timed[0] == timed[1] != []
    for name in ("lastfailed", "nodeids"):
        cached = [json.loads((suite.root / ".pytest_cache/v/cache" / name).read_text()) for suite in mixed]
        assert cached[0] == cached[1]
    assert mixed.faulty.junit_outcomes() == mixed.healthy.junit_outcomes()
    healthy, faulty = (ElementTree.parse(suite.root / "junit.xml").find("testsuite") for suite in mixed)
    for count in ("tests", "errors", "failures", "skipped"):
        assert faulty.get(count) == healthy.get(count)
    assert float(faulty.get("time")) >= float(faulty.find("testcase").get("time")) >= 0.3
    assert faulty.find("testcase/properties/property").attrib == {"name": "loss", "value": "0.25"}
    assert {"name": "card", "value": "A30"} in [each.attrib for each in faulty.findall("properties/property")]


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_log_file_and_basetemp_keep_what_every_process_wrote(twins, start):
    twins.write_tests("""
        import logging
        @pytest.mark.parametrize("name", ["before", "fault", "between", "abort", "after"])
        def test_it(name, tmp_path):
            assert not os.listdir(tmp_path)
            (tmp_path / f"{name}.out").touch()
            logging.warning("ran %s", name)
            getattr(hiccups, name, int)()
    """)
    suite = twins.faulty
    suite.write("run.log", "ran yesterday\n")
    suite.write("base/yesterday.out", "")
    assert (
        suite.plain_pytest("--log-file=run.log", "--basetemp=base", f"--gpuflaky-start={start}").status == 0
    )
    ran = ["before", *["fault"] * 3, "between", *["abort"] * 3, "after"]
    assert re.findall(r"ran (\w+)", (suite.root / "run.log").read_text()) == ran
    replayed = ["before", "before", "fault", "between"]
    assert sorted(path.stem for path in (suite.root / "base").rglob("*.out")) == sorted(ran + replayed)


def test_collection_errors_and_warnings_are_shown_once(mixed):
    mixed.write("test_c.py", "import no_such_module")
    mixed.write("test_d.py", "import warnings; warnings.warn('on import')")
    assert mixed.assert_same_output().status == pytest.ExitCode.INTERRUPTED
    assert mixed.assert_same_output("--continue-on-collection-errors").counts["error"] == 2
    assert mixed.flaky == BOTH


def test_collect_only_runs_nothing_and_leaves_no_record(mixed):
    mixed.assert_same_output("--collect-only", "-q")
    assert not list(mixed.faulty.root.glob("*gpuflaky*")) + list(mixed.faulty.root.glob("*.json"))


@pytest.mark.parametrize(
    ("last", "status"),
    [("pytest.exit('enough', returncode=7)", 7), ("raise KeyboardInterrupt", 2)],
)
def test_exit_status_after_a_restart(twins, last, status):
    twins.write_tests(f"def test_faults(): hiccups.fault()\ndef test_last(): {last}")
    assert twins.assert_same_output().status == status


@pytest.mark.parametrize(("argument", "status"), [("-knothing", 5), ("missing.py", 4), ("--no-such-flag", 4)])
def test_exit_status_when_no_test_runs(mixed, argument, status):
    assert mixed.faulty.plain_pytest(argument).status == status


def test_a_conftest_hears_each_test_once_and_has_the_last_word_on_the_status(twins):
    twins.write(
        "conftest.py",
        """
        heard = []
        def pytest_runtest_logreport(report):
            heard.append(f"{report.head_line} {report.when} {report.outcome}")
        def pytest_sessionfinish(session):
            print("", *sorted(heard), session.testscollected, session.testsfailed, sep="\\n")
            session.exitstatus = 9
        """,
    )
    twins.write_tests("def test_fails(): assert 0\ndef test_faults(): hiccups.fault()\ndef test_last(): pass")
    assert twins.assert_same_output().status == 9


def test_unittest_classes_and_doctests(twins):
    twins.write_tests('''
        import unittest
        def documented():
            """
            >>> hiccups.fault("doctest")
            >>> 1 + 1
            2
            """
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.model = 1
            def tearDown(self): gpu.synchronize()
            def setUp(self): gpu.run()
            def test_a(self): hiccups.fault()
            def test_b(self): self.assertEqual(self.model, 1)
            @unittest.expectedFailure
            def test_c(self): self.assertEqual(self.model, 2)
    ''')
    twins.assert_same_output("--doctest-modules", "-v", "test_it.py")
    assert twins.flaky == ["Case::test_a", "test_it.documented"]
