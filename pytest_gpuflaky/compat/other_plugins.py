"""The private names of Python, coverage.py and other plugins, and which of those plugins we know."""

import atexit
import contextlib
import copy
import faulthandler
import functools
import json
import os
import pathlib
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import pytest
from pluggy import HookImpl

# Saving after every test is free for this long. After that it may take a twentieth of the time.
_FREE_SECONDS = 0.5
_SHARE = 0.05


def _current() -> Any:
    coverage = sys.modules.get("coverage")
    if coverage and hasattr(coverage, "Coverage"):
        return coverage.Coverage.current()
    return None


class CoverageKeeper:
    """Keeps what a process measured, though it never reaches the end of the session."""

    def __init__(self) -> None:
        self.active = _current() is not None
        self._began = time.perf_counter()
        self._spent_seconds = 0.0

    def is_due(self) -> bool:
        return self._spent_seconds < _FREE_SECONDS + _SHARE * (time.perf_counter() - self._began)

    def save(self) -> str | None:
        """Returns the data file."""
        began = time.perf_counter()
        path = None
        # Coverage's own failures are for the last process to report.
        with contextlib.suppress(Exception):
            current = _current()
            # Its `save` would also warn, and search the whole source tree for files that have not run.
            current._collector.flush_data()
            path = str(current._data.data_filename())
        self._spent_seconds += time.perf_counter() - began
        return path


def merge_coverage(paths: list[Path]) -> None:
    current = _current()
    if not current:
        return
    for path in paths:
        with contextlib.suppress(Exception):
            earlier = sys.modules["coverage"].CoverageData(str(path))
            earlier.read()
            CoverageKeeper().save()
            current._data.update(earlier)
            path.unlink()


def stop_pytest_cov(config: pytest.Config) -> None:
    """In a process that runs no test: pytest-cov starts before a conftest can switch this plugin on."""
    if has_pytest_cov(config):
        config.pluginmanager.getplugin("_cov").cov_controller.cov.stop()


def measurement_into(path: Path) -> bytes | None:
    """What another process needs to measure as this one does. None if this one is not measured."""
    if (current := _current()) is None:
        return None
    settings = copy.copy(current.config)
    settings.data_file = str(path)
    settings.parallel = False
    return pickle.dumps(settings)


def stop_measuring() -> None:
    """In a fork, whose data would replace its parent's."""
    if current := _current():
        current.stop()


def has_pytest_cov(config: pytest.Config) -> bool:
    return getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None) is not None


@contextlib.contextmanager
def measuring(measurement: bytes | None) -> Iterator[None]:
    """Coverage's own support for subprocesses may have started already, and then nothing is needed."""
    if measurement is None or _current() is not None:
        yield
        return
    settings = pickle.loads(measurement)
    coverage = sys.modules["coverage"].Coverage(config_file=False)
    coverage.config = settings
    coverage.start()
    try:
        yield
    finally:
        CoverageKeeper().save()
        coverage.stop()


def keep_real_file_system() -> None:
    """pyfakefs replaces `os` in every module that it is not told to skip. The journal is a real file."""
    patcher = getattr(sys.modules.get("pyfakefs.fake_filesystem_unittest"), "Patcher", None)
    if patcher is not None:
        ours = [module for name, module in sys.modules.items() if name.startswith("pytest_gpuflaky.")]
        patcher.SKIPMODULES.update(ours)


def idle_threads(config: pytest.Config) -> int:
    """With xdist installed, rerunfailures waits for workers in every run. A fork can do without it."""
    database = getattr(config, "failures_db", None)
    owners = (getattr(getattr(thread, "_target", None), "__self__", None) for thread in threading.enumerate())
    if not database:
        return 0
    return sum(owner is database for owner in owners)


def shared_descriptors(config: pytest.Config) -> list[int]:
    """rerunfailures' socket, which one test process after another may use."""
    connection = getattr(getattr(config, "failures_db", None), "sock", None)
    if not connection:
        return []
    return [connection.fileno()]


def after_fork(config: pytest.Config) -> None:
    """A worker that died while it asked rerunfailures' controller has left the answer in their socket."""
    if hasattr(config, "workerinput") and shared_descriptors(config):
        import socket

        with contextlib.suppress(OSError):
            config.failures_db.sock.recv(1 << 16, socket.MSG_DONTWAIT)  # type: ignore[attr-defined]


def without_superseded(reports: list[pytest.TestReport]) -> list[pytest.TestReport]:
    """A test's reports, less those of subtests that pytest-rerunfailures has taken back for a rerun."""
    if not hasattr(sys.modules.get("pytest_rerunfailures"), "_remove_failed_subtest_reports_from_stats"):
        return reports
    reruns = [number for number, report in enumerate(reports) if str(report.outcome) == "rerun"]
    if not reruns:
        return reports
    kept = [report for report in reports[: reruns[-1]] if not hasattr(report, "context")]
    return kept + reports[reruns[-1] :]


def dismiss_xdist_worker(config: pytest.Config) -> None:
    """For a retry. A subtest logs itself, and xdist's worker raises for a test that it did not start."""
    for hook in config.hook.pytest_runtest_logreport.get_hookimpls():
        if hook.function.__module__ == "__channelexec__":
            config.pluginmanager.unregister(hook.plugin)


def has_reruns_left(item: pytest.Item) -> bool:
    """Whether pytest-rerunfailures may run this test again, if its current attempt fails."""
    plugin = sys.modules.get("pytest_rerunfailures")
    attempts = getattr(item, "execution_count", None)
    return bool(plugin and attempts and attempts <= (plugin.get_reruns_count(item) or 0))


def has_failed_checks(excinfo: pytest.ExceptionInfo[BaseException] | None) -> bool:
    """Whether a soft assertion of pytest-check or pytest-assume failed before this exception."""
    if excinfo is None:
        return False
    log = sys.modules.get("pytest_check.check_log")
    return excinfo.typename == "FailedAssumption" or bool(log and log.get_failures())


_END_OF_SESSION_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
# These take nothing outside their process. They work from the reports, which the last process's reporters
# hear, or keep nothing about the tests, or have what they keep carried by a `Keeper`.
_KNOWN_PACKAGES = frozenset(
    (
        "__channelexec__",
        "_hypothesis_pytestplugin",
        "_pytest",
        "allure_pytest",
        "pyfakefs",
        "pytest_asyncio",
        "pytest_benchmark",
        "pytest_cov",
        "pytest_gpuflaky",
        "pytest_html",
        "pytest_rerunfailures",
        "pytest_split",
        "pytest_timeout",
        "syrupy",
        "xdist",
    )
)


def is_unknown(function: Callable[..., object]) -> bool:
    """Whether it is the project's code, or that of a plugin of which we know nothing."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0] not in _KNOWN_PACKAGES


def unknown_hooks(config: pytest.Config, name: str) -> list[HookImpl]:
    """In the order in which they would end: wrappers last, the outermost of them last of all."""
    caller = getattr(config.hook, name, None)
    hooks = []
    if caller:
        hooks = [hook for hook in caller.get_hookimpls() if is_unknown(hook.function)]
    wrappers = [hook for hook in hooks if hook.wrapper or hook.hookwrapper]
    return [hook for hook in reversed(hooks) if hook not in wrappers] + wrappers


def judges_the_session(config: pytest.Config) -> bool:
    """Whether a conftest or a plugin may look, as the session ends, at what the tests left in memory."""
    return any(unknown_hooks(config, name) for name in _END_OF_SESSION_HOOKS)


def run_within(hook: HookImpl, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """From now on. A wrapper is left alone, since other plugins' hooks run inside it."""
    function = hook.function

    @functools.wraps(function)
    def within(*arguments: object) -> object:
        with context():
            return function(*arguments)

    if not (hook.wrapper or hook.hookwrapper):
        hook.function = within  # type: ignore[misc]


def forget_reports(listener: HookImpl) -> None:
    """Empty the collections that a `pytest_runtest_logreport` hook names, as far as they hold tests."""
    owned = getattr(listener.plugin, "__dict__", {})
    for name in getattr(getattr(listener.function, "__code__", None), "co_names", ()):
        _forget_tests(owned.get(name), depth=2)


def _forget_tests(collection: object, depth: int) -> None:
    if isinstance(collection, list | set):
        collection.clear()
    elif isinstance(collection, dict) and depth:
        for key, value in list(collection.items()):
            if isinstance(key, str) and "::" in key:
                del collection[key]
            else:
                _forget_tests(value, depth - 1)


def stop_timers() -> None:
    """The deadlines that pytest and pytest-timeout have set for a test whose protocol will never end."""
    faulthandler.cancel_dump_traceback_later()
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_REAL, 0)
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and not is_unknown(thread.function):
            thread.cancel()


def replace_deletion(unlink: Callable[..., None], rmdir: Callable[..., None]) -> None:
    vars(os).update(unlink=unlink, remove=unlink, rmdir=rmdir)
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 has copies of its own.
        vars(accessor).update(unlink=unlink, rmdir=rmdir)


def join_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """All but that of coverage.py, whose data the last process saves."""
    if current := _current():
        atexit.unregister(getattr(current, "_atexit", print))
    atexit._run_exitfuncs()


def finaliser_mark() -> int:
    """`weakref.finalize` numbers its finalisers, and later ones get higher numbers than this."""
    return int(next(weakref.finalize._index_iter))  # type: ignore[attr-defined]


def run_finalisers_since(mark: int) -> None:
    registry = list(weakref.finalize._registry.items())  # type: ignore[attr-defined]
    for finaliser, details in reversed(registry):
        if details.atexit and details.index > mark:
            with contextlib.suppress(Exception):
                finaliser()


def raw_environment() -> Mapping[Any, Any]:
    """`os.environ` undecoded, which is a hundred times quicker to compare."""
    return getattr(os.environ, "_data", os.environ)


@contextlib.contextmanager
def own_exit_handlers() -> Iterator[None]:
    """For a fork that must not return to its parent's code: end what it starts, as Python's exit would."""
    atexit._clear()
    try:
        yield
    finally:
        join_threads()
        atexit._run_exitfuncs()
        if workers := sys.modules.get("multiprocessing.util"):
            workers._exit_function()


# What pytest-benchmark, syrupy, Allure and pytest-timeout keep in memory, carried from process to process.
# Each class does nothing unless its plugin is in use.


class Keeper:
    """Stands for a plugin that judges the whole session by what each test has left with it.

    Every process calls `take` after each test. The last calls `restore` for each test that it has not run or
    replayed, and `lacks` where that test's process died first. The data must be plain, since it is pickled.
    """

    name: ClassVar[str]
    attribute: ClassVar[str]
    """Of the `Config`, where the plugin keeps its session."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._taken = 0

    def take(self, item: pytest.Item) -> object:
        """What the plugin has gained since the last call, or None."""
        raise NotImplementedError

    def flush(self) -> None:
        """Write what the plugin would have written at the session's end."""

    def restore(self, item: pytest.Item, data: Any, has_run_here: bool) -> None:
        raise NotImplementedError

    def lacks(self, item: pytest.Item) -> None:
        """No process has left data for this test."""

    def delete_nothing(self) -> None:
        """Some data could not be restored."""

    def _new_in(self, entries: list[Any]) -> list[Any]:
        new = entries[self._taken :]
        self._taken = len(entries)
        return new


class Benchmarks(Keeper):
    name = "pytest-benchmark"
    attribute = "_benchmarksession"
    _DESCRIPTION = ("name", "fullname", "group", "param", "params", "extra_info")

    def take(self, item: pytest.Item) -> object:
        taken = []
        for benchmark in self._new_in(self._session.benchmarks):
            if benchmark.fullname == item.nodeid:
                data = {name: getattr(benchmark, name) for name in self._DESCRIPTION}
                data["options"] = benchmark.as_dict(stats=False)["options"]
                data["has_error"] = benchmark.has_error
                # Parameters may be tensors.
                description = json.dumps(data, default=str, skipkeys=True)
                taken.append((description, benchmark.iterations, benchmark.stats.data))
        return taken or None

    def restore(self, item: pytest.Item, data: Any, has_run_here: bool) -> None:
        if has_run_here:
            return
        for description, iterations, durations in data:
            fixture = SimpleNamespace(cprofile_stats=None, **json.loads(description))
            benchmark = sys.modules["pytest_benchmark.stats"].Metadata(fixture, iterations, fixture.options)
            benchmark.stats.data.extend(durations)
            self._session.benchmarks.append(benchmark)


class Snapshots(Keeper):
    name = "syrupy"
    attribute = "_syrupy"
    _RESULT = ("snapshot_location", "snapshot_name", "created", "updated", "success")

    def take(self, item: pytest.Item) -> object:
        assertions = []
        for assertion in self._new_in(self._session._assertions):
            if assertion.test_location.item is item:
                extension = type(assertion.extension)
                results = [
                    {name: getattr(result, name) for name in self._RESULT}
                    for result in assertion.executions.values()
                ]
                assertions.append((extension.__module__, extension.__qualname__, results))
        status = self._session._selected_items.get(item.nodeid)
        outcome = getattr(status, "value", None)
        if assertions or outcome == "skipped":
            return outcome, assertions
        return None

    def flush(self) -> None:
        self._session.flush_snapshot_write_queue()

    def restore(self, item: pytest.Item, data: Any, has_run_here: bool) -> None:
        outcome, assertions = data
        if hasattr(item.config, "workerinput"):  # No reporter of a worker hears the earlier tests again.
            self._session.ran_item(item.nodeid, outcome or "passed")
        if has_run_here:
            return
        location = sys.modules["syrupy.location"].PyTestLocation(item)
        for module, class_name, results in assertions:
            extension = reduce(getattr, class_name.split("."), sys.modules[module])
            executions = {
                number: SimpleNamespace(final_data=None, test_location=location, **result)
                for number, result in enumerate(results)
            }
            self._session.register_request(
                SimpleNamespace(
                    extension=extension(),  # type: ignore[operator]
                    test_location=location,
                    session=self._session,
                    executions=executions,
                )
            )

    def lacks(self, item: pytest.Item) -> None:
        if "snapshot" in getattr(item, "fixturenames", ()):
            self._session.ran_item(item.nodeid, "skipped")  # syrupy keeps a skipped test's snapshots.

    def delete_nothing(self) -> None:
        self._session.remove_unused_snapshots = lambda *_, **__: None


def keepers(config: pytest.Config) -> list[Keeper]:
    kinds = (Benchmarks, Snapshots)
    return [kind(getattr(config, kind.attribute)) for kind in kinds if hasattr(config, kind.attribute)]


def session_deadline(config: pytest.Config) -> float:
    """When pytest-timeout ends the session, by the wall clock. 0 for never."""
    key = getattr(sys.modules.get("pytest_timeout"), "SESSION_EXPIRE_KEY", None)
    if not key:
        return 0.0
    return float(config.stash.get(key, 0))


def set_session_deadline(config: pytest.Config, deadline: float) -> None:
    config.stash[sys.modules["pytest_timeout"].SESSION_EXPIRE_KEY] = deadline


def keep_allure_results(config: pytest.Config) -> None:
    """Call this in a later process, before it is configured."""
    if getattr(config.option, "clean_alluredir", False):
        config.option.clean_alluredir = False


@contextlib.contextmanager
def allure_muted(config: pytest.Config) -> Iterator[None]:
    """Allure writes a result for every run of a test, whether or not any reporter hears of it."""
    if not config.pluginmanager.has_plugin("allure_listener"):
        yield
        return
    manager = sys.modules["allure_commons"].plugin_manager
    writers = [plugin for plugin in manager.get_plugins() if hasattr(plugin, "report_result")]
    for writer in writers:
        manager.unregister(writer)
    try:
        yield
    finally:
        for writer in writers:
            manager.register(writer)


class AllureBridge:
    """A plugin that gives Allure the result of a test that ran in other processes.

    Allure reads `pytest_runtest_makereport`, which a successor does not call for such a test.
    """

    def __init__(self, item: pytest.Item, on_problem: Callable[[str], object]) -> None:
        self._item = item
        self._on_problem = on_problem
        self._reports: list[pytest.TestReport] = []

    @classmethod
    def install(cls, item: pytest.Item, on_problem: Callable[[str], object]) -> None:
        """Call this before the test's protocol."""
        if item.config.pluginmanager.has_plugin("allure_listener"):
            item.config.pluginmanager.register(cls(item, on_problem))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self) -> None:
        self._item.config.pluginmanager.unregister(self)
        try:
            _tell_allure(self._item, self._reports)
        except Exception as error:  # A version that we do not know must not end the run.
            self._on_problem(f"Allure could not be given the result of {self._item.nodeid}: {error!r}")


def _tell_allure(item: pytest.Item, reports: Sequence[pytest.TestReport]) -> None:
    listener: Any = item.config.pluginmanager.get_plugin("allure_listener")
    result = listener.allure_logger.get_test(listener._cache.get(item.nodeid))
    if result.status is None:
        # These wrappers describe the test: its name, its labels, and the id by which its history is kept.
        list(listener.pytest_runtest_setup(item))
        list(listener.pytest_runtest_teardown(item))
    model = sys.modules["allure_commons.model2"]
    if failure := next((report for report in reports if report.failed), None):
        crash = getattr(failure.longrepr, "reprcrash", None)
        if crash:
            message = crash.message
        else:
            message = failure.longreprtext.partition("\n")[0]
        is_assertion = message.startswith(("assert", "AssertionError", "Failed"))
        result.status = model.Status.FAILED if is_assertion else model.Status.BROKEN
        result.statusDetails = model.StatusDetails(message=message, trace=failure.longreprtext)
    elif any(report.skipped for report in reports):
        result.status = model.Status.SKIPPED
    else:
        result.status = model.Status.PASSED
