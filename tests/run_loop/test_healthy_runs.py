"""Where a supervised run without an incident could differ from plain pytest."""

import os
import signal
import subprocess
import sys

import pytest

from harness import DEADLINE_SECONDS, finish

WAITS = """
    import time
    def test_waits():
        with open("started", "w"): pass
        for _ in range(6000): time.sleep(0.05)
"""
GUARD = """
    #include <signal.h>
    #include <sys/mman.h>
    static char *page;
    static void mend(int number) { mprotect(page, 4096, PROT_READ | PROT_WRITE); }
    void start(void) {
        page = mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        signal(SIGSEGV, mend);
    }
    int touch(void) { return page[0] = 7; }
"""


def signalled(suite, number):
    os.mkfifo(suite.root / "started")
    suite.write_tests(WAITS)
    process = suite.start_pytest()
    (suite.root / "started").read_text()
    process.send_signal(number)
    return finish(process)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN + 2])
def test_a_signal_reaches_the_suites_own_handler(suite, number):
    suite.write(
        "conftest.py", f"import os, signal\nsignal.signal({number:d}, lambda got, _: os._exit(got + 30))"
    )
    assert signalled(suite, number).status == number + 30


def test_sigabrt_shows_where_the_test_hangs(suite):
    result = signalled(suite, signal.SIGABRT)
    assert (result.status, "in test_waits" in result.stderr) == (128 + signal.SIGABRT, True), result


def test_a_runtime_keeps_its_handler_for_segmentation_faults(suite):
    subprocess.run(
        ["cc", "-shared", "-fPIC", suite.write("guard.c", GUARD), "-o", suite.root / "guard.so"], check=True
    )
    suite.write_tests("""
        runtime = __import__("ctypes").CDLL("./guard.so"); runtime.start()
        def test_it(): assert runtime.touch() == 7
    """)
    assert suite.pytest("-p", "no:faulthandler").counts == {"passed": 1}


@pytest.mark.parametrize("arguments", ["--no-gpuflaky", "", "--gpuflaky-start=cold", "-p xdist -n1"])
def test_what_the_session_holds_is_finalised_while_its_module_is_whole(suite, arguments):
    conftest = """
        import os
        class Lease:
            def __del__(self): os.makedirs("released", exist_ok=True)
        def pytest_collection_finish(session): session.config.lease = Lease()
    """
    suite.write("conftest.py", conftest)
    suite.write_tests("def test_it(): pass")
    result = suite.pytest(*arguments.split(), env={"PYTHONWARNINGS": "always::ResourceWarning"})
    assert (suite.root / "released").is_dir(), result
    assert "ResourceWarning" not in result.output


def test_nothing_in_python_or_pytest_is_patched(suite):
    suite.write_tests("""
        import pickle, sys, threading
        def test_it():
            pickle.dumps(os.putenv)
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in {"_pytest", "pluggy", *sys.stdlib_module_names} - {"__main__"}:
                    owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
                    for value in (value for owner in owners for value in list(vars(owner).values())):
                        # That hook is there to be chained, as pytest does too.
                        if type(value) is type(test_it) and value is not threading.excepthook:
                            assert "gpuflaky" not in value.__code__.co_filename, value
    """)
    result = suite.pytest("-W", "ignore")
    assert result.counts == {"passed": 1}, result


def test_uncaptured_streams_stay_the_files_that_they_were(suite):
    suite.write_tests(
        "def test_it(): assert all(os.path.samestat(os.fstat(n), os.stat('log')) for n in (1, 2))"
    )
    result = suite.run("sh", "-c", f"{sys.executable} -m pytest -p pytest_gpuflaky -s > log 2>&1")
    assert result.status == 0, (suite.root / "log").read_text()


def test_a_daemon_that_outlives_the_run_can_still_write(suite):
    os.mkfifo(suite.root / "go")
    suite.write_tests("def test_it(): __import__('subprocess').Popen('cat go >&2', shell=True)")
    process = suite.start_pytest("-s")
    assert process.wait(DEADLINE_SECONDS) == 0
    (suite.root / "go").write_text("still here")
    assert finish(process).stderr == "still here"


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist", "-n1")])
def test_a_suite_that_blocks_imports(suite, arguments):
    suite.write_tests("""
        import builtins
        @pytest.fixture(scope="module", autouse=True)
        def without_packages():
            real = builtins.__import__
            def refusing(name, *rest, **options):
                if name.startswith(("cupy", "pytest_gpuflaky", "regex")): raise ImportError(name)
                return real(name, *rest, **options)
            builtins.__import__ = refusing
            yield
            builtins.__import__ = real
        def test_passes(): gpu.run()
        def test_skips(): pytest.skip("no CuPy")
        def test_fails(): assert False
        def test_flaky(): gpu.flake()
        def test_last(): pass
    """)
    result = suite.pytest(*arguments)
    assert (result.counts, suite.verdicts) == (
        {"passed": 3, "skipped": 1, "failed": 1},
        {"test_flaky": "flaky"},
    ), result


def test_a_test_that_empties_the_temporary_folder(suite):
    suite.write_tests("""
        import glob, shutil, tempfile
        def test_tidies():
            for path in glob.glob(tempfile.gettempdir() + "/*"): shutil.rmtree(path, ignore_errors=True)
        def test_bug(): assert False
        def test_flaky(): gpu.flake()
    """)
    result = suite.pytest()
    assert (result.counts, suite.verdicts) == ({"passed": 2, "failed": 1}, {"test_flaky": "flaky"}), result


def test_the_journal_leaves_a_small_temporary_folder_to_the_tests(suite):
    mounted = f"mount -t tmpfs -o size=8m none {suite.temporary}"
    if suite.run("unshare", "-rm", "sh", "-c", mounted).status:
        pytest.skip("needs a mount namespace")
    suite.write_tests("""
        import tempfile
        @pytest.mark.parametrize("n", range(60))
        def test_chatty(n):
            print(os.urandom(100_000).hex())
            with tempfile.TemporaryFile() as file: file.write(bytes(4 << 20)); file.flush()
    """)
    result = suite.run(
        "unshare", "-rm", "sh", "-c", f"{mounted} && {sys.executable} -m pytest -p pytest_gpuflaky --tb=no"
    )
    assert result.counts == {"passed": 60}, result
