"""What an attempt shows, what may excuse it, and what the record keeps of it."""

import subprocess

import pytest

from pytest_gpuflaky.plugin.evidence import tells_of_a_lost_child

QUICK = ("--gpuflaky-retries=1", "--gpuflaky-confirm=0")
SETTINGS = """
    def test_sets(): os.environ["NVIDIA_TF32_OVERRIDE"] = "1"
    def test_ordinary(): assert False
    def test_faults(): gpu.run("fault_700")
    def test_sets_another(): os.environ["CUPY_TF32"] = "1"
    def test_crashes(): os.abort()
    def test_last(monkeypatch): monkeypatch.setenv("JAX_ENABLE_X64", "1"); assert False
"""


def failures(suite):
    return {failure["nodeid"].rpartition("::")[2]: failure for failure in suite.record["failures"]}


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist", "-n", "1")], ids=["alone", "xdist"])
def test_every_kind_of_failure_names_the_settings_that_it_began_with(suite, arguments):
    suite.write_tests(SETTINGS)
    suite.pytest(*QUICK, *arguments)
    one = [("NVIDIA_TF32_OVERRIDE", "unset", "1", "test_it.py::test_sets")]
    both = [*one, ("CUPY_TF32", "unset", "1", "test_it.py::test_sets_another")]
    changed = {
        name: [tuple(setting.values()) for setting in failure["changed"]]
        for name, failure in failures(suite).items()
    }
    assert changed == {"test_ordinary": one, "test_faults": one, "test_crashes": both, "test_last": both}


def test_only_a_test_that_catches_its_error_is_a_polluter(suite):
    suite.write(
        "helpers.py",
        """
        import pytest, simframe as gpu
        def refuses(kernel):
            with pytest.raises(RuntimeError): gpu.run(kernel)
        def with_fallback(kernel):
            try: gpu.run(kernel)
            except RuntimeError: pass
        """,
    )
    suite.write_tests("""
        import helpers, unittest
        def test_except():
            try: gpu.run("fault_710")
            except RuntimeError: pass
        def test_helper(): helpers.refuses("fault_710")
        class TestCase(unittest.TestCase):
            def test_call(self): self.assertRaises(RuntimeError, gpu.run, "fault_710")
        def test_expects_something_else():
            with pytest.raises(ZeroDivisionError): helpers.with_fallback("fault_700"); 1 / 0
    """)
    result = suite.pytest(*QUICK, "--gpuflaky-replay=none")
    polluters = dict.fromkeys(("test_except", "test_helper", "TestCase::test_call"), "polluter")
    assert suite.verdicts == polluters | {"test_expects_something_else": "broken"}, result
    assert result.counts == {"passed": 3, "failed": 1}


def test_a_skip_or_xfail_excuses_its_own_fixtures_but_no_wider_one(suite):
    suite.write_tests("""
        def faults_at_the_end():
            gpu.run(); yield; gpu.run("fault_700") if gpu.attempt("ends") % 2 else gpu.launch("fault_700")
        shared = pytest.fixture(faults_at_the_end, scope="class", name="shared")
        own = pytest.fixture(faults_at_the_end, name="own")

        @pytest.fixture(scope="class")
        def healthy(): yield

        class TestXfail:
            @pytest.mark.xfail
            def test_it(self, shared): assert False
        class TestSkip:
            def test_it(self, shared): pytest.skip("needs two cards")
        class TestQuarantine:
            @pytest.mark.gpu_quarantine("#1")
            def test_it(self, shared): pass
        class TestOwn:
            @pytest.mark.xfail
            def test_it(self, healthy, own): assert False
    """)
    suite.pytest("--gpuflaky-retries=0", "--gpuflaky-replay=none", "--gpuflaky-quarantined=run")
    red = [failure["nodeid"].split("::")[1] for failure in suite.record["failures"]]
    assert red == ["TestXfail", "TestSkip", "TestQuarantine"]


def test_a_printed_error_excuses_only_the_loss_of_the_child_in_quarantine(suite):
    suite.write_tests("""
        import subprocess
        pytestmark = pytest.mark.gpu_quarantine("#1", error=719, max_miss=3)
        def child(): return subprocess.run("echo 'CUDA error: unspecified launch failure'; false", shell=True)
        def test_child_died(): assert child().returncode == 0
        def test_small_miss(): child(); assert 1.002 == pytest.approx(1.0, abs=1e-3)
        def test_wild_miss(): child(); assert 500.0 == pytest.approx(1.0, abs=1e-3)
        def test_wrong_count(): child(); assert len([1]) == 2
        def test_other_bug(): child(); {}["weight"]
    """)
    suite.pytest("--gpuflaky-quarantined=run", "--gpuflaky-replay=none")
    assert list(failures(suite)) == ["test_wild_miss", "test_wrong_count", "test_other_bug"]


@pytest.mark.parametrize(
    ("exception", "expected"),
    [
        (subprocess.CalledProcessError(1, "worker"), True),
        (RuntimeError("The server did not start."), True),
        (RuntimeError("DataLoader worker (pid 7) exited unexpectedly"), True),
        (ConnectionRefusedError(), True),
        (AssertionError("assert 9 == 10"), False),
        (ValueError("shapes (2,) and (3,) are not aligned"), False),
    ],
    ids=repr,
)
def test_failures_that_tell_of_a_lost_child(exception, expected):
    assert tells_of_a_lost_child(exception) is expected


STOPPERS = {
    "fixture": """
        @pytest.fixture(autouse=True)
        def guard():
            yield
            try: gpu.run()
            except RuntimeError: pytest.exit("unusable")
        def run(): gpu.run("fault_700")
    """,
    "test": """
        def run():
            try: gpu.run("fault_700")
            except RuntimeError: pytest.exit("unusable")
    """,
    "hook": """
        def pytest_runtest_makereport(call):
            if call.excinfo: pytest.exit("unusable")
        def run(): gpu.run("fault_700")
    """,
}


@pytest.mark.parametrize("mode", ["restart", "observe"])
@pytest.mark.parametrize("stopper", STOPPERS)
def test_pytest_exit_after_a_fault_loses_no_test(suite, stopper, mode):
    suite.write_tests(STOPPERS[stopper], "conftest.py")
    suite.write_tests("from conftest import run\ndef test_bad(): run()\ndef test_next(): gpu.run()")
    result = suite.pytest(*QUICK, f"--gpuflaky-mode={mode}")
    assert result.status in (1, 2), result
    assert suite.recorded("test_bad")["attempts"][0]["error"]["code"] == 700
    assert [(name, each["kind"]) for name, each in failures(suite).items()] == [("test_bad", "gpu")]
    if mode == "restart":
        assert result.counts == {"failed": 1, "passed": 1}


def test_pytest_exit_with_no_gpu_error_ends_the_run_as_usual(suite):
    suite.write_tests("""
        @pytest.fixture
        def stops(): yield; pytest.exit("enough", returncode=7)
        def test_bad(stops): assert False
        def test_next(): gpu.attempt("next")
    """)
    assert (suite.pytest().status, suite.calls("next"), list(failures(suite))) == (7, 0, ["test_bad"])


@pytest.mark.parametrize(
    ("name", "text", "nodeid", "kind", "arguments"),
    [
        ("test_it.py", "gpu.run('fault_719')", "test_it.py", "gpu", ()),
        ("test_it.py", "gpu.launch('fault_719')", "test_it.py", "gpu", ()),
        ("test_it.py", "gpu.run('fault_719')", "test_it.py", "gpu", ("-p", "xdist", "-n", "1")),
        ("test_it.py", "import nothing_of_the_kind", "test_it.py", "other", ()),
        ("conftest.py", "gpu.run('fault_719')", "conftest.py", "gpu", ()),
        ("deeper/conftest.py", "gpu.run('fault_719')", "deeper", "gpu", ()),
    ],
)
def test_a_file_that_fails_in_collection_is_in_the_record(suite, name, text, nodeid, kind, arguments):
    suite.write_tests(text, name)
    suite.write("test_other.py", "def test_other(): pass")
    result = suite.pytest(*arguments)
    assert result.status != 0
    [failure] = suite.record["failures"]
    assert (failure["nodeid"], failure["kind"]) == (nodeid, kind)
    assert ("LAUNCH_FAILED" if kind == "gpu" else "nothing_of_the_kind") in str(failure), failure


def test_only_a_known_flake_is_retried_and_only_on_request(suite):
    suite.write_tests("""
        def close(name):
            miss = float(os.environ[name]) if gpu.attempt(name) == 1 else 0
            assert 1 + miss == pytest.approx(1, abs=1e-3)
        def test_small(): close("SMALL")
        def test_large(): close("LARGE")
        def test_new(): close("NEW")
    """)
    git = ("git", "-c", "user.name=ci", "-c", "user.email=ci@example.invalid")
    for command in (("init", "-qb", "main"), ("add", "."), ("commit", "-qm", "first")):
        suite.run(*git, *command)

    def run(*arguments, **misses):
        for counter in suite.gpu_state.iterdir():
            counter.unlink()
        return suite.pytest(*arguments, env={"SMALL": 0, "LARGE": 0, "NEW": 0} | misses)

    for miss in (0, 0.002, 0, 0.003):
        assert run(SMALL=miss, LARGE=miss).status == (1 if miss else 0)
    result = run("--gpuflaky-retry-known", SMALL=0.002, LARGE=5, NEW=0.002)
    assert (list(failures(suite)), suite.verdicts) == (["test_large", "test_new"], {"test_small": "flaky"}), (
        result
    )
    assert [failure["nodeid"] for failure in suite.record["rescued"]] == ["test_it.py::test_small"]
