"""Healthy suites that do unusual things to their process end as under plain pytest."""

import sys

import pytest

from pytest_gpuflaky.ipc.workspace import Phase, SharedStatus
from pytest_gpuflaky.runners.launcher import Clock, Deadlines


@pytest.mark.parametrize(
    ("statement", "status"), [("pytest.exit('no GPU', 0)", 0), ("raise pytest.UsageError('no GPU')", 4)]
)
def test_a_conftest_that_ends_the_session_as_it_starts(suite, statement, status):
    suite.write("conftest.py", f"import pytest\ndef pytest_sessionstart(): {statement}")
    result = suite.pytest()
    assert (result.status, result.stderr.count("no GPU"), "gpuflaky" in result.stderr) == (status, 1, False)


def test_patches_odd_objects_and_closed_descriptors(suite):
    suite.write(
        "test_it.py",
        """
        import os, pytest

        def test_another_platform(monkeypatch):
            import _lsprof  # A new library makes the probe look for the driver again.
            monkeypatch.setattr("sys.platform", "win32")

        @pytest.mark.xfail
        def test_no_pickling(monkeypatch):
            monkeypatch.setattr("pickle.dumps", None)
            monkeypatch.setattr("pickle.loads", None)
            assert False

        class Lazy:
            __dict__ = property(lambda self: 1 / 0)

        class Unreadable(dict):
            __iter__ = keys = lambda self: 1 / 0

        @pytest.mark.parametrize("lazy", [Lazy()])
        def test_objects(lazy, record_property): record_property("odd", Unreadable())

        def test_closes_descriptors():
            global files
            os.closerange(3, 64)
            files = [open(f"file{n}", "w+") for n in range(20)]

        def test_fills_a_window_of_the_journal(record_property): record_property("long", "." * 200_000)
        def test_its_files_are_untouched(): assert not any(os.fstat(f.fileno()).st_size for f in files)
        """,
    )
    result = suite.pytest("-s", "-p", "no:faulthandler")
    assert (result.status, result.counts) == (0, {"passed": 5, "xfailed": 1}), result


def test_started_with_no_standard_input_and_sigchld_ignored(suite):
    suite.write_tests("""
        import signal
        def test_long_output(): print("." * 200_000)
        def test_faults(): gpu.run("fault_700")
        def test_after(): assert signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN; pytest.exit("done", 7)
    """)
    command = (sys.executable, "-m", "pytest", "-p", "pytest_gpuflaky", "--gpuflaky-retries=0")
    result = suite.run("bash", "-c", 'trap "" CHLD; exec "$@" <&-', "-", *command)
    assert (result.status, result.counts) == (7, {"passed": 1, "failed": 1}), result


def test_exit_handlers_may_outlast_a_short_deadline(monkeypatch):
    monkeypatch.setattr("pytest_gpuflaky.runners.launcher.time", Ticking())
    clock = Clock(SharedStatus(phase=Phase.FINISHED), Deadlines(2))
    missed = [clock.advance() or clock.missed() for _ in range(70)]
    assert (missed[30], missed[-1]) == (None, 60)


class Ticking:
    seconds = 0

    def monotonic(self):
        self.seconds += 1
        return self.seconds
