"""Every private pytest API that this package depends on.

When a new pytest drops a name, `missing_name` finds that out before the tests, and the run only observes.
"""

import atexit
import contextlib
import importlib
import inspect
import io
import itertools
import os
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import pytest

PYTEST_9 = pytest.version_tuple >= (9,)
# What a restart or a verdict needs, by owner. Observing needs none of it.
_NEEDED = {
    "pluggy:PluginManager.__init__": "_inner_hookexec",
    "_pytest.unittest:TestCaseFunction": "_excinfo",
    "_pytest.runner:": "call_and_report runtestprotocol",
    "_pytest.runner:SetupState": "teardown_exact",
    "_pytest.main:Session.__init__": "testsfailed",
    "_pytest.runner:pytest_sessionstart": "_setupstate",
    "_pytest.nodes:Item.__init__": "_report_sections",
    "_pytest.fixtures:": "getfixturemarker",
    "_pytest.fixtures:FixtureDef.__init__": "func",
    "_pytest.config:Config": "_ensure_unconfigure",
    "_pytest.capture:CaptureManager": "item_capture stop_global_capturing",
    "_pytest.capture:CaptureManager.__init__": "_global_capturing",
    "_pytest.capture:FDCaptureBase.__init__": "targetfd targetfd_save tmpfile",
    "_pytest.junitxml:": "xml_key",
    "_pytest.junitxml:LogXML.__init__": "logfile global_properties node_reporters_ordered",
    "_pytest.logging:": "_FileHandler",
    "_pytest.logging:LoggingPlugin.__init__": "log_file_handler",
    "_pytest.pathlib:": "cleanup_numbered_dir rm_rf",
    "_pytest.tmpdir:TempPathFactory.__init__": "_basetemp _given_basetemp _retention_count _retention_policy",
    "_pytest.terminal:TerminalReporter": "_set_main_color",
    "_pytest.terminal:TerminalReporter.__init__": "_tw _progress_nodeids_reported currentfspath",
    "_pytest._io.terminalwriter:TerminalWriter.__init__": "_current_line _file",
}


def missing_name() -> str | None:
    """The first needed name that this pytest lacks. An attribute is looked for in the code that sets it."""
    for place, names in _NEEDED.items():
        module, _, path = place.partition(":")
        owner: Any = _module(module)
        for part in filter(None, path.split(".")):
            owner = getattr(owner, part, None)
        known = owner.__code__.co_names if inspect.isfunction(owner) else dir(owner)
        if missing := [name for name in names.split() if name not in known]:
            return ".".join(filter(None, (module, path.removesuffix(".__init__"), missing[0])))
    return None


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _junit_writer(config: pytest.Config) -> Any:
    return config.stash.get(getattr(_module("_pytest.junitxml"), "xml_key", pytest.StashKey()), None)


class _ConfigurationRead(Exception):
    """Stops pytest once it has read its configuration."""


def read_configuration(plugin: object) -> pytest.Config:
    """What a bare `pytest` would know in this folder: its rootdir, ini values and `known_args_namespace`.

    No other plugin and no conftest is loaded, since those may import a GPU framework.
    """
    from _pytest.config import get_config

    def stop_before_plugins(*args: object, **kwargs: object) -> None:
        raise _ConfigurationRead

    config: Any = get_config([])
    config.pluginmanager.register(plugin)
    config.pluginmanager.consider_preparse = stop_before_plugins
    config._checkversion = lambda: None  # No test runs, so the project's `minversion` does not matter.
    try:
        with contextlib.suppress(_ConfigurationRead):
            config.parse(["--assert=plain"])
    finally:
        config._ensure_unconfigure()  # Takes the project's `pythonpath` off `sys.path` again.
    return cast(pytest.Config, config)


def junit_path(config: pytest.Config) -> Path | None:
    """The file that `--junitxml` names, if this process writes it."""
    path = getattr(_junit_writer(config), "logfile", None)
    if not path:
        return None
    return Path(path)


def discard_junit(config: pytest.Config) -> None:
    if writer := _junit_writer(config):
        writer.logfile = os.devnull


def junit_identity(config: pytest.Config, nodeid: str) -> tuple[str, str]:
    """The `classname` and `name` of a test's JUnit case."""
    from _pytest.junitxml import bin_xml_escape, mangle_test_address

    *classes, name = mangle_test_address(nodeid)
    prefix = config.getoption("junitprefix", None)
    if prefix:
        classes.insert(0, prefix)
    return ".".join(classes), bin_xml_escape(name)


def ini_value(config: pytest.Config, key: str) -> object:
    """As typed: pytest 9's `getini` refuses a TOML number for an option that is declared as text."""
    if not PYTEST_9:
        return config.getini(key)
    return ini_table(config).get(key)


def ini_table(config: pytest.Config) -> dict[str, Any]:
    """The values as typed, also of the keys that no plugin declares."""
    table: Any
    if hasattr(config, "_inicfg"):
        table = config._inicfg
    else:
        table = config.inicfg
    return {key: value.value if PYTEST_9 else value for key, value in table.items()}


def stop_rewriting_package(config: pytest.Config) -> None:
    """pytest would compile each of our modules anew wherever it cannot cache the result."""
    marked: set[str] = getattr(getattr(config.pluginmanager, "rewrite_hook", None), "_must_rewrite", set())
    marked -= {name for name in marked if name.partition(".")[0] == "pytest_gpuflaky"}


def stop_rewriting(config: pytest.Config) -> None:
    """Before another pytest run takes this one's place in the process."""
    hook = getattr(config.pluginmanager, "rewrite_hook", None)
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not hook]


def entry_point() -> Literal["command", "host"] | None:
    """Whether the innermost pytest run began as a command, or as a call of `pytest.main()`."""
    pytest_globals = vars(sys.modules[pytest.main.__module__])
    # A function of the user's may be called `main` too.
    names = [
        frame.f_code.co_name if frame.f_globals is pytest_globals else ""
        for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    for name, caller in itertools.pairwise([*names, ""]):
        if name in ("main", "_main"):
            if caller.endswith("console_main"):
                return "command"
            return "host"
    return None


def clean_up(config: pytest.Config) -> None:
    """What the end of pytest would do, for a process that is about to be replaced."""
    config._ensure_unconfigure()
    atexit._run_exitfuncs()


def cleanups(config: pytest.Config) -> list[Callable[[], object]]:
    """What `add_cleanup` was given, in the order in which pytest would call it."""
    if stack := getattr(config, "_cleanup_stack", None):
        callbacks = (callback for _, callback in reversed(stack._exit_callbacks))
        return [callback.__wrapped__ for callback in callbacks if hasattr(callback, "__wrapped__")]
    return getattr(config, "_cleanup", [])[::-1]


def call_alone(config: pytest.Config, name: str, hook: Any, arguments: Mapping[str, object]) -> None:
    """Call one implementation of a hook, which may be a wrapper."""
    config.pluginmanager._inner_hookexec(name, [hook], arguments, False)


def stop_capturing(config: pytest.Config) -> None:
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.stop_global_capturing()


def is_importable_plugin(plugin: object) -> bool:
    return (
        isinstance(plugin, types.ModuleType) and plugin.__spec__ is not None and plugin.__name__ != "__main__"
    )


def is_fixture(value: object) -> bool:
    return _module("_pytest.fixtures").getfixturemarker(value) is not None


def has_fixtures(plugin: object) -> bool:
    return any(is_fixture(inspect.getattr_static(plugin, name, None)) for name in dir(plugin))


def project_options(config: pytest.Config) -> dict[str, bool]:
    """The flags that the project's conftest files define, and whether each takes a value."""
    ungrouped = getattr(getattr(config, "_parser", None), "_anonymous", None)
    return {
        name: option.attrs().get("action", "store") in ("store", "append")
        for option in getattr(ungrouped, "options", ())
        for name in option.names()
    }


def _captures(config: pytest.Config) -> list[Any]:
    """pytest's captures that work on descriptors. Those of `--capture=sys` do not."""
    capturing = getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None)
    captures = (capturing.in_, capturing.out, capturing.err) if capturing else ()
    return [capture for capture in captures if hasattr(capture, "targetfd")]


def capture_files(config: pytest.Config) -> dict[int, tuple[int, int]]:
    """For standard output and error, if captured: the descriptors of the capture and of the real stream."""
    return {
        capture.targetfd: (capture.tmpfile.fileno(), capture.targetfd_save)
        for capture in _captures(config)
        if capture.targetfd != 0
    }


def capture_descriptors(config: pytest.Config) -> list[int]:
    descriptors = []
    for capture in _captures(config):
        descriptors += [capture.tmpfile.fileno(), capture.targetfd_save]
    return descriptors


def log_file_stream(config: pytest.Config) -> Any:
    handler = getattr(config.pluginmanager.get_plugin("logging-plugin"), "log_file_handler", None)
    return getattr(handler, "stream", None)


def append_to_log_file(config: pytest.Config) -> None:
    """Keep what earlier processes wrote to `--log-file`, whether or not this one has opened it yet."""
    from _pytest import logging

    class Appending(logging._FileHandler):
        """Ignores the mode that pytest asks for, which would empty the file."""

        def __init__(self, filename: str, mode: str = "a", encoding: str | None = None) -> None:
            super().__init__(filename, "a", encoding)

    logging._FileHandler = Appending  # type: ignore[misc, assignment]
    if stream := log_file_stream(config):
        with contextlib.suppress(OSError):
            stream.seek(0, os.SEEK_END)


def used_basetemp(config: pytest.Config) -> Path | None:
    return getattr(getattr(config, "_tmp_path_factory", None), "_basetemp", None)


def basetemp_lock(config: pytest.Config) -> Path | None:
    folder = used_basetemp(config)
    if not folder:
        return None
    return folder / ".lock"


def spare_basetemp(config: pytest.Config) -> None:
    """Keep this process's exit from applying pytest's retention to a folder that the run still uses."""
    from _pytest.pathlib import cleanup_numbered_dir

    atexit.unregister(cleanup_numbered_dir)
    if stack := getattr(getattr(config, "_tmp_path_factory", None), "_exit_stack", None):
        stack.pop_all()


def set_basetemp(config: pytest.Config, folder: Path) -> None:
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._given_basetemp = folder
        factory._basetemp = None


def release_basetemp(config: pytest.Config, folder: Path, passed: bool) -> None:
    """Apply pytest's retention to a numbered temporary folder whose maker did not live to."""
    from _pytest.pathlib import cleanup_numbered_dir, rm_rf

    factory = config._tmp_path_factory  # type: ignore[attr-defined]
    with contextlib.suppress(OSError):
        (folder / ".lock").unlink()
        if passed and factory._retention_policy == "failed":
            rm_rf(folder)
        keep = 0
        if factory._retention_policy != "none":
            keep = factory._retention_count
        cleanup_numbered_dir(
            root=folder.parent, prefix="pytest-", keep=keep, consider_lock_dead_if_created_before=0
        )


def run_unlogged(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Run a test's setup, call and teardown, and tell no reporter."""
    item._report_sections.clear()  # Or its reports would show an earlier attempt's output too.
    _module("_pytest.runner").runtestprotocol(item, log=False, nextitem=nextitem)


def run_phase(item: pytest.Item, when: Literal["setup", "teardown"], **arguments: Any) -> pytest.TestReport:
    report: pytest.TestReport = _module("_pytest.runner").call_and_report(item, when, log=False, **arguments)
    return report


def finalise_own_fixtures(item: pytest.Item) -> None:
    item.session._setupstate.teardown_exact(item.parent)  # type: ignore[arg-type]


def finalise_within(item: pytest.Item, scope: Any) -> pytest.CallInfo[None]:
    """Finalise the fixtures of whatever is narrower than that node; with None, all of them."""
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        return pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(scope), "teardown")


def unreported_exceptions(item: pytest.Item) -> list[BaseException]:
    """Of a unittest case's errors, pytest reports one in the call and one in teardown, and drops the rest."""
    return [excinfo.value for excinfo in vars(item).get("_excinfo") or ()]


def fixture_place(fixturedef: Any) -> str:
    """The node id under which a fixture is visible."""
    if getattr(fixturedef, "node", None):
        return str(fixturedef.node.nodeid)
    return str(getattr(fixturedef, "baseid", ""))


@contextlib.contextmanager
def fixture_replaced(fixturedef: Any, function: object) -> Iterator[None]:
    original = fixturedef.func
    fixturedef.func = function
    try:
        yield
    finally:
        fixturedef.func = original


@contextlib.contextmanager
def heard_only_by(config: pytest.Config, listener: object, hooks: Sequence[str]) -> Iterator[None]:
    """Keep these hooks from every other plugin."""
    manager: Any = config.pluginmanager
    call = manager._inner_hookexec

    def filtered(name: str, methods: Sequence[Any], arguments: Any, first_only: bool) -> Any:
        if name in hooks:
            methods = [hook for hook in methods if hook.plugin is listener or _only_pauses(hook)]
        return call(name, methods, arguments, first_only)

    manager._inner_hookexec = filtered
    try:
        yield
    finally:
        manager._inner_hookexec = call


def _only_pauses(hook: Any) -> bool:
    """pyfakefs reports nothing. Its hook puts the real file system back between tests, where we need it."""
    return bool(hook.function.__module__ == "pyfakefs.pytest_plugin")


def is_xdist_controller(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("dsession")


def rename(report: pytest.TestReport, item: pytest.Item) -> None:
    """Make a report, which may be from another process, that of this item."""
    fields = vars(report)
    if "_id" in fields:
        fields["_id"] = item._id
    else:
        fields["nodeid"] = item.nodeid
    fields["location"] = item.location


def set_nodeid(item: pytest.Item, nodeid: str) -> None:
    node: Any = item
    if hasattr(node, "_id"):
        node._id = _module("_pytest.nodes").coerce_node_id(nodeid)
    else:
        node._nodeid = nodeid


def report_fields(report: pytest.TestReport) -> dict[str, Any]:
    """A report's attributes, with its id as text. pytest 9.2 keeps the id as an object."""
    fields = report.__dict__.copy()
    if "_id" in fields:
        fields["nodeid"] = str(fields.pop("_id"))
    return fields


def report_from_fields(fields: dict[str, Any]) -> pytest.TestReport:
    report = pytest.TestReport.__new__(pytest.TestReport)
    report.nodeid = fields.pop("nodeid")
    report.__dict__.update(fields)
    return report


def count_early(session: pytest.Session, report: pytest.TestReport) -> None:
    """Tell those who decide when to stop, `--maxfail` and `--stepwise`, of an earlier process's failure."""
    for plugin in early_counters(session):
        plugin.pytest_runtest_logreport(report)


def early_counters(session: pytest.Session) -> list[Any]:
    stepwise = session.config.pluginmanager.get_plugin("stepwiseplugin")
    return [session, stepwise] if stepwise else [session]


def ordered_results(config: pytest.Config) -> list[list[Any]]:
    """The lists in which pytest's own reporters keep the tests, in the order that they heard of them."""
    reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
    lists = []
    if reporter:
        lists += reporter.stats.values()
    if writer := _junit_writer(config):
        lists.append(writer.node_reporters_ordered)
    return lists


def suite_properties(config: pytest.Config) -> list[tuple[str, str]]:
    """JUnit's own list of what `record_testsuite_property` was given."""
    writer = _junit_writer(config)
    return writer.global_properties if writer else []


def drop_empty_categories(config: pytest.Config) -> None:
    """Remove the empty list of failures that `Console.take_over` adds for the progress line's colour."""
    stats = getattr(config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
    if stats.get("failed") == []:
        del stats["failed"]


def backdate(config: pytest.Config, started: float) -> None:
    """Make the summary's and JUnit's time cover the whole run."""
    seconds = time.time() - started
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    for owner in (reporter, _junit_writer(config)):
        for name in ("_session_start", "suite_start", "_sessionstarttime", "suite_start_time"):
            instant: Any = None
            if owner:
                instant = vars(owner).get(name)
            if isinstance(instant, float):
                setattr(owner, name, started)
            elif instant is not None:  # pytest's frozen `Instant`.
                object.__setattr__(instant, "perf_count", time.perf_counter() - seconds)
                object.__setattr__(instant, "time", started)


class Console:
    """pytest's terminal, which several processes take turns at."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._muted: tuple[Any, str] | None = None
        """While it is muted: the real file, and the line that the terminal shows."""

    @cached_property
    def _reporter(self) -> Any:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if not hasattr(getattr(reporter, "_tw", None), "_current_line"):
            return None
        return reporter

    @property
    def column(self) -> int:
        if self._muted:
            return len(self._muted[1])
        if not self._reporter:
            return 0
        return len(self._reporter._tw._current_line)

    def mute(self) -> None:
        if self._reporter and not self._muted:
            writer = self._reporter._tw
            writer.flush()
            self._muted = (writer._file, writer._current_line)
            writer._file = _Nowhere()

    def unmute(self) -> None:
        if self._muted:
            self._reporter._tw._file, self._reporter._tw._current_line = self._muted
            self._muted = None

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        already = self._muted
        self.mute()
        try:
            yield
        finally:
            if not already:
                self.unmute()

    @contextlib.contextmanager
    def recorded(self) -> Iterator[io.StringIO]:
        """What is written to a muted console meanwhile."""
        self._reporter._tw._file = written = io.StringIO()
        try:
            yield written
        finally:
            self._reporter._tw._file = _Nowhere()

    def take_over(self, last: pytest.Item | None, column: int, reported: int, failed: bool) -> None:
        """Carry on the progress line where the last process left it."""
        if self._reporter is None:
            return
        self._reporter.currentfspath = None
        if last is not None:
            self._reporter.pytest_runtest_logstart(nodeid=last.nodeid, location=last.location)
        self._reporter._progress_nodeids_reported.update(range(reported))
        if failed:  # The progress stays red.
            self._reporter.stats.setdefault("failed", [])
            self._reporter._set_main_color()
        self.unmute()
        self._reporter._tw._current_line = " " * column


class _Nowhere(io.TextIOBase):
    """Takes the terminal's place while it is muted."""

    def write(self, text: str) -> int:
        return len(text)
