"""A successor builds a file's tests when it reaches them, and no result shows it."""

import json

import pytest

# Lets a suite of a few tests stand for a large one.
CONFTEST = """
from pytest_gpuflaky.plugin import succession
succession.WORTH_DEFERRING = 0
open("starts", "a").write(".")
"""
FAULT = """
def test_flaky(): gpu.run("fault_709" if gpu.attempt("flaky") == 1 else "ok")
def test_after(): open("events", "a").write("after ")
def test_last(): pass
"""
WATCHED = """
open("events", "a").write("import ")
@pytest.mark.parametrize("case", [1], ids=lambda _: open("events", "a").write("build "))
def test_watched(case): pass
"""
LATE, EARLY = ["import", "after", "build"], ["import", "build", "after"]


@pytest.fixture
def suite(suite):
    suite.write("conftest.py", CONFTEST)
    suite.write_tests("def test_first(): pass", "test_a.py")
    suite.write_tests(FAULT, "test_b.py")
    return suite


def last_events(suite):
    return (suite.root / "events").read_text().split()[-3:]


def processes(suite):
    return (suite.root / "starts").stat().st_size


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist", "-n1", "-p", "anyio.pytest_plugin")])
def test_a_large_suite_is_imported_at_once_and_built_late(suite, arguments):
    suite.write("conftest.py", "")
    suite.write_tests(WATCHED, "test_c.py")
    suite.write_tests("@pytest.mark.skip\n@pytest.mark.parametrize('n', range(1000))\ndef test_n(n): pass")
    result = suite.pytest("-v", *arguments)
    assert result.counts == {"passed": 5, "skipped": 1000}
    assert last_events(suite) == LATE
    assert "New processes build tests only as they reach them, in 4 of the files." in result.stdout


def test_async_tests_and_shuffling_leave_the_other_files_late(suite):
    pytest.importorskip("pytest_asyncio", minversion="1")
    suite.write_tests("@pytest.mark.asyncio\nasync def test_asyncio(): assert False", "test_c.py")
    suite.write_tests("@pytest.mark.anyio\nasync def test_anyio(): assert False", "test_d.py")
    plugins = ("-p", "anyio.pytest_plugin", "-p", "pytest_asyncio.plugin", "-p", "pytest_randomly")
    result = suite.pytest("-v", *plugins, "--randomly-seed=1")
    assert (result.counts["passed"], result.counts["failed"]) == (4, 2)
    assert "New processes build tests only as they reach them" in result.stdout


@pytest.mark.parametrize(
    ("code", "where", "arguments"),
    [
        ("def pytest_collection_modifyitems(items): pass", "conftest.py", ()),
        ("def pytest_itemcollected(item): pass", "test_d/conftest.py", ()),
        ("def pytest_generate_tests(metafunc): pass", "test_c.py", ()),
        ("@pytest.mark.parametrize('n', iter([1]))\ndef test_n(n): pass", "test_c.py", ()),
        (
            "import unittest\nclass TestIt(unittest.TestCase):\n"
            "    def __init__(self, *a): super().__init__(*a)\n    def test_it(self): pass",
            "test_c.py",
            (),
        ),
        ("", "test_c.py", ("--gpuflaky-start=cold",)),
    ],
)
def test_code_that_could_tell_has_every_test_built_at_once(suite, code, where, arguments):
    suite.write_tests(WATCHED, "test_c.py")
    path = suite.root / where
    suite.write(where, f"{path.read_text() if path.exists() else ''}{code}\n")
    result = suite.pytest("-v", *arguments)
    assert result.status == 0, result
    assert last_events(suite) == EARLY
    assert ("conftest has a pytest_" in result.stdout) == ("conftest" in where)


@pytest.mark.parametrize(
    ("meddling", "arguments"),
    [
        ("pytest.mark.xfail(test_c.test_broken)", ()),
        ("test_c.CASES[:] = [2]", ("-p", "xdist", "-n1")),
        ("test_c.test_broken = lambda case: None; test_c.test_broken.pytestmark = [test_c.MARK]", ()),
        ("request.config.pluginmanager.import_plugin('forgiving')", ()),
    ],
)
def test_a_failure_survives_what_an_earlier_test_does_to_its_file(suite, meddling, arguments):
    suite.write("forgiving.py", "import pytest\n@pytest.fixture(autouse=True)\ndef it(): pytest.skip()")
    meddler = f"def test_meddles(request):\n    import test_c\n    {meddling}\n"
    suite.write_tests(FAULT + meddler + "def test_end(): pass", "test_b.py")
    suite.write_tests(
        """
        CASES = [1]
        MARK = pytest.mark.parametrize("case", CASES, ids=["same"])
        @MARK
        def test_broken(case): assert case == 2
        """,
        "test_c.py",
    )
    result = suite.pytest("-v", *arguments)
    assert result.counts == {"passed": 6, "failed": 1}, result
    assert "because those of test_c.py came out differently when built late" in result.stdout


LOOKALIKES = """
import unittest
def make(good): return lambda *_: good or pytest.fail("a real bug")
def fixture(good): return pytest.fixture(name="it")(lambda: make(good)())
def checker(good):
    def test_it(*_): make(good)()
    return test_it
"""


@pytest.mark.parametrize(
    ("broken", "swap"),
    [
        ("test_it = checker(False)", "c.test_it = c.checker(True)"),
        ("given = fixture(False)\ndef test_it(it): pass", "c.given = c.fixture(True)"),
        ("setup_function = make(False)\ndef test_it(): pass", "c.setup_function = c.make(True)"),
        (
            "class Base: test_it = checker(False)\nclass TestOuter:\n    class TestIt(Base): pass",
            "c.Base.test_it = c.checker(True)",
        ),
        (
            "class It(unittest.TestCase):\n    setUpClass, test_it = classmethod(make(False)), checker(True)",
            "c.It.setUpClass = classmethod(c.make(True))",
        ),
        (
            "CASES = [[make(False), 1]]\n@pytest.mark.parametrize('op,n', CASES)\ndef test_it(op, n): op()",
            "c.CASES[0][0] = c.make(True)",
        ),
    ],
    ids=["function", "fixture", "setup", "inherited method", "setUpClass", "case"],
)
def test_a_failure_survives_a_lookalike_that_a_later_import_swaps_in(suite, broken, swap):
    suite.write_tests(LOOKALIKES + broken, "test_c.py")
    suite.write_tests(f"import test_c as c\n{swap}", "test_d.py")
    result = suite.pytest("-v")
    assert (result.status, result.counts["passed"]) == (1, 4), result
    assert "because those of test_c.py came out differently when built late" in result.stdout


def test_a_failure_survives_a_fixture_overridden_for_every_test_of_a_file_alike(suite):
    """With ids that differ in a few bits, such a change cancels out in a sum of checksums."""
    suite.write("strict.py", "import pytest\n@pytest.fixture\ndef it(): return False")
    suite.write("lenient.py", "import pytest\n@pytest.fixture\ndef it(): return True")
    meddler = "def test_meddles(pytestconfig): pytestconfig.pluginmanager.import_plugin('lenient')\n"
    suite.write_tests(FAULT + meddler + "def test_end(): pass", "test_b.py")
    suite.write_tests(
        """
        @pytest.mark.parametrize("case", [f"{number:03o}" for number in range(128)])
        def test_case(it, case): assert it or case != "000"
        """,
        "test_c.py",
    )
    assert suite.pytest("-p", "strict").counts == {"passed": 133, "failed": 1}


def test_a_failure_survives_when_an_earlier_test_has_replaced_its_helper(suite):
    spoiler = "def test_spoils(): __import__('test_c').helper = lambda: 0\ndef test_end(): pass"
    suite.write_tests(FAULT + spoiler, "test_b.py")
    suite.write_tests("def helper(): return 1\ndef test_spoilt(): assert helper()", "test_c.py")
    assert suite.pytest().counts == {"passed": 6, "failed": 1}


def test_a_failure_survives_when_an_earlier_test_has_spoilt_its_parameter(suite):
    suite.write("shared.py", "OPTIONS = {}")
    spoiler = "def test_spoils(): __import__('shared').OPTIONS['spoilt'] = 1\ndef test_end(): pass"
    suite.write_tests(FAULT + spoiler, "test_b.py")
    suite.write_tests(
        """
        from shared import OPTIONS
        @pytest.mark.parametrize("options", [OPTIONS])
        def test_spoilt(options): assert not options
        """,
        "test_c.py",
    )
    assert suite.pytest().counts == {"passed": 6, "failed": 1}


def test_a_failure_survives_a_mark_that_a_later_import_adds(suite):
    suite.write_tests(FAULT + "def test_broken(): assert False", "test_b.py")
    suite.write_tests("import test_b\ntest_again = pytest.mark.xfail(test_b.test_broken)", "test_c.py")
    assert suite.pytest().counts == {"passed": 4, "failed": 1, "xfailed": 1}
    assert suite.verdicts == {"test_flaky": "flaky"}


def test_everything_that_the_user_sees_is_as_with_a_whole_collection(suite):
    suite.write("pytest.ini", "[pytest]\nmarkers = slow\n")
    suite.write(
        "gpuflaky.toml",
        """
        version = 1
        [[quarantine]]
        test = "test_c.py::test_listed"
        [[quarantine]]
        test = "test_c.py::test_fails"
        expires = 2001-01-01
        """,
    )
    suite.write_tests(
        """
        import unittest
        @pytest.fixture(scope="module", params=[1, 2])
        def model(request): return request.param
        def test_fails(model): assert model == 1
        def test_listed(): assert False
        @pytest.mark.gpu_quarantine("https://example.org/1")
        def test_marked(): assert False
        class TestWarnsInCollection:
            def __init__(self): pass
        class TestUnit(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.ready = True
            def test_it(self): assert self.ready
        """,
        "test_c.py",
    )
    suite.write_tests("@pytest.mark.slow\ndef test_slow(): pass\ndef test_quick(): pass", "test_d.py")
    suite.write_tests("pytest.skip('no', allow_module_level=True)", "test_e.py")
    suite.write_tests(
        """
        def test_looks(request):
            items = request.session.items
            assert [item.name for item in items][-1] == items[-1].name == "test_other"
            assert request.node in items[:] and len(list(items)) == len(items)
        """,
        "test_f.py",
    )
    suite.write_tests("def test_other(): pass", "test_g.py")

    def seen(start):
        for path in (*suite.gpu_state.iterdir(), suite.root / "starts"):
            path.unlink(missing_ok=True)
        result = suite.pytest("-m", "not slow", "--junitxml=junit.xml", "--cache-clear", start)
        cache = suite.root / ".pytest_cache/v/cache"
        return (
            result.counts,
            suite.junit_outcomes(),
            [json.loads((cache / name).read_text()) for name in ("nodeids", "lastfailed")],
            [suite.record[key] for key in ("notices", "collected", "processes")],
            [line for line in result.stdout.splitlines() if line.endswith("%]")],
            processes(suite),
        )

    late = seen("--gpuflaky-start=auto")
    assert late[0] == {"passed": 9, "failed": 1, "skipped": 3, "deselected": 1, "warning": 1}
    assert late == seen("--gpuflaky-start=cold")


def test_a_template_is_not_left_by_a_process_that_has_put_tests_off(suite):
    suite.write("torch.py", "import os\nif not os.path.exists('events'): held = open(__file__)\n")
    suite.write_tests(
        """
        import torch
        def test_flaky(): gpu.run("fault_700" if gpu.attempt("again") == 1 else "ok")
        """,
        "test_c.py",
    )
    suite.write_tests(
        FAULT.replace("def test_flaky():", "def test_flaky(): open('events', 'a');"), "test_b.py"
    )
    assert suite.pytest().counts == {"passed": 5}
