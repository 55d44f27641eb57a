"""The plugin that `gpuflaky diagnose` loads into each of its pytest processes, beside `--no-gpuflaky`.

It runs the chosen tests once each, in the chosen order, quarantined or not. The last one is the subject: it
fails if it ruins its context. Without a plan the tests are the node ids on the command line, which is what
makes a pasted command the same experiment.
"""

import contextlib
import gc
import inspect
import os
import re
import resource
import sys
import traceback
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Generator, Iterator, Mapping
from ctypes import CDLL, c_char_p
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import pytest

from pytest_gpuflaky import errors
from pytest_gpuflaky.compat import other_plugins
from pytest_gpuflaky.gpu.blocking import BlockingWatch
from pytest_gpuflaky.gpu.probe import ContextProbe
from pytest_gpuflaky.ipc import forking, process_tree
from pytest_gpuflaky.ipc.experiments import (
    CORE_DUMP_VARIABLES,
    Event,
    EventWriter,
    Experiment,
    ExperimentPlan,
    Observation,
    Survey,
    WarmJob,
    last_line,
)
from pytest_gpuflaky.ipc.link import Link
from pytest_gpuflaky.records.model import ChangedSetting, project_path
from pytest_gpuflaky.support.imports import after_import, inside_watched_import
from pytest_gpuflaky.support.nodeids import identity, tag_in
from pytest_gpuflaky.support.redaction import looks_secret
from pytest_gpuflaky.values.experiments import (
    FILL_BYTES,
    FILLABLE,
    WITH_DETERMINISTIC_MODE,
    ComparisonMeter,
    MemoryFiller,
    Seeder,
    calling_lines,
    use_deterministic_mode,
)
from pytest_gpuflaky.values.framework_settings import SettingsTracker
from pytest_gpuflaky.values.mismatch import measure_miss, shows_nan

pytest_plugins = ["pytest_gpuflaky"]

# A project's own options that would move the tests to other processes, stop before the subject, repeat
# it, or overwrite a real run's report.
OVERRIDES: dict[str, object] = {
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "maxfail": 0,
    "lf": False,
    "stepwise": False,
    "stepwise_skip": False,
    "continue_on_collection_errors": True,
    "xmlpath": None,
    "reruns": 0,
    "force_reruns": None,
    "gpuflaky_quarantined": "ignore",
}
IGNORED_MARKS = ("gpu_quarantine", "flaky")
UNATTENDED: dict[str, object] = {"usepdb": False, "trace": False}

NOT_THE_AUTHOR = (
    "os",
    "_collections_abc",
    "collections.abc",
    "_pytest.monkeypatch",
    "unittest.mock",
    __name__,
)


# Python's audit events for what leaves something behind, which the end of a session may then remove.
LEAVES_TRACES = frozenset(
    (
        "open",
        "os.link",
        "os.mkdir",
        "os.rename",
        "os.symlink",
        "os.system",
        "socket.connect",
        "subprocess.Popen",
    )
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpuflaky").addoption
    add("--experiment-plan", metavar="PATH", help="A plan that `gpuflaky diagnose` wrote")
    add("--experiment-seed", metavar="N", type=int, help="Seed Python, NumPy and the framework")
    add("--experiment-deterministic", action="store_true", help="Use the framework's deterministic mode")
    add("--experiment-fill", choices=list(FILL_BYTES), help="Fill the memory of new arrays with this")
    add(
        "--experiment-fill-at",
        metavar="FILE:LINE",
        action="append",
        default=[],
        help="Fill only what this line allocates, and the rest with zeros",
    )
    add("--experiment-measure", action="store_true", help="Print how much tolerance each comparison uses")
    add(
        "--experiment-widen",
        metavar="FILE:LINE=FACTOR",
        type=_widening,
        action="append",
        default=[],
        help="Make the comparisons on this line more tolerant",
    )
    add(
        "--experiment-restore",
        metavar="NAME",
        action="append",
        default=[],
        help="Put this setting back before the last test",
    )


def _widening(text: str) -> tuple[str, float]:
    if match := re.fullmatch(r"(.+:\d+)=(\d+(?:\.\d*)?)", text):
        return match[1], float(match[2])
    raise ArgumentTypeError(f"expected FILE:LINE=FACTOR, such as test_a.py:12=4, not {text!r}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Start watching before any conftest.py can change a variable or start CUDA."""
    options = early_config.known_args_namespace
    if options.experiment_plan:
        plan = ExperimentPlan.read(Path(options.experiment_plan))
    else:
        plan = ExperimentPlan()
    if os.environ.get("CUDA_COREDUMP_FILE") == CORE_DUMP_VARIABLES["CUDA_COREDUMP_FILE"]:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The driver's abort would dump the host's memory.
    plugin = ExperimentPlugin(early_config, plan, _experiment_in(options))
    early_config.pluginmanager.register(plugin, "gpuflaky-experiment")
    plugin.start()
    return (yield)


def _experiment_in(options: Namespace) -> Experiment:
    return Experiment(
        seed=options.experiment_seed,
        deterministic=options.experiment_deterministic,
        fill=options.experiment_fill,
        fill_at=tuple(options.experiment_fill_at),
        measure=options.experiment_measure or bool(options.experiment_widen),
        widen=tuple(options.experiment_widen),
        restore=tuple(options.experiment_restore),
    )


class ExperimentPlugin:
    """Sets up one experiment in a pytest process, and writes what happens to a journal.

    During start-up the process may become a template. Each copy of it then calls `_adopt`, and goes on from
    there with another plan and experiment.
    """

    def __init__(self, config: pytest.Config, plan: ExperimentPlan, experiment: Experiment) -> None:
        self._config = config
        self._plan = plan
        self._experiment = experiment
        self._events = EventWriter(plan)
        self._overwritten: list[str] = []
        self._variables = VariableWatch(plan.variables, self._note_overwritten)
        self._blocking = BlockingWatch()
        self._probe = ContextProbe()
        self._meter = ComparisonMeter()
        self._seeder: Seeder | None = None
        self._templates: TemplateMaker | None = None
        self._since_start: SettingsTracker | None = None
        self._since_collection: SettingsTracker | None = None
        self._subject: pytest.Item | None = None
        self._session_started = False
        self._ruined = False

    def start(self) -> None:
        """Actions after an import run in the order given here, so a template has all the others behind it."""
        experiment = self._experiment
        address = self._plan.template_address
        self._variables.check("before pytest started, by the launcher or a start-up script")
        if experiment.seed is not None or address:
            self._seeder = Seeder(experiment.seed)
        if experiment.deterministic:
            use_deterministic_mode()
        if experiment.measure:
            self._meter.start(type(pytest.approx(1.0)))
        self._fill_memory()
        if address and experiment.measure:
            after_import("torch", _import_what_assert_close_needs)
        if self._seeder and address and not experiment.fill:
            self._templates = TemplateMaker(self._plan, self._config, self._seeder, self._adopt)
            self._templates.start()

    def _adopt(self, job: WarmJob) -> None:
        self._plan = job.plan
        self._experiment = job.experiment
        self._config.option.experiment_seed = job.experiment.seed
        self._events = EventWriter(job.plan)
        for sentence in self._overwritten:
            self._events.write(Event.OVERWRITTEN, sentence)
        if self._session_started:
            self._events.record_fatal_signals()
        if self._seeder:
            self._seeder.reseed(job.experiment.seed)
        self._fill_memory()

    def _fill_memory(self) -> None:
        if fill := self._experiment.fill:
            filler = MemoryFiller(
                fill, self._experiment.fill_at, lambda line: self._events.write(Event.ALLOCATED, line)
            )
            filler.start()

    def _note_overwritten(self, sentence: str) -> None:
        self._overwritten.append(sentence)
        self._events.write(Event.OVERWRITTEN, sentence)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        overrides = OVERRIDES | (UNATTENDED if self._plan.results else {})
        vars(config.option).update({name: overrides[name] for name in overrides if name in config.option})
        config.option.experiment_seed = self._experiment.seed  # A copy has its template's command line.
        if self._seeder:
            self._seeder.seed_plugins(vars(config.option))
        return (yield)

    def pytest_sessionstart(self) -> None:
        self._session_started = True
        self._events.record_fatal_signals()
        self._since_start = SettingsTracker(self._plan.settings_variables)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        report = yield
        if self._since_start and isinstance(collector, pytest.File):
            self._since_start.note(collector.nodeid)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        around = (f"{report.nodeid}::", f"{report.nodeid}/")
        if not self._plan.order or not self._plan.order[-1].startswith(around):
            return
        if report.failed:
            error = errors.classify(report.longreprtext, self._plan.patterns)
            message = f"Its file could not be collected: {last_line(report.longreprtext)}"
            self._events.write(Event.FAILED, Observation("failed", "raised", message, error))
        elif report.skipped and isinstance(report.longrepr, tuple):
            self._events.write(Event.SKIPPED, Observation("skipped", message=report.longrepr[2]))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Have the last word on selection and order, after -k, -m and every plugin."""
        collected = list(items)
        for node in {node for item in items for node in item.listchain()}:
            node.own_markers[:] = [mark for mark in node.own_markers if mark.name not in IGNORED_MARKS]
        yield
        if self._plan.survey:
            self._survey(config, collected, items)
            items.clear()
            return
        by_id = {item.nodeid: item for item in [*collected, *items]}
        order = self._plan.order or _named_on_command_line(config, collected)
        if any(map(tag_in, order)):  # A record or a kept plan has masked a secret in these ids.
            real_ids = {identity(nodeid): nodeid for nodeid in by_id}
            order = [real_ids.get(identity(nodeid), nodeid) for nodeid in order]
        if order:
            self._subject = by_id.get(order[-1])
        else:
            self._subject = None
        if self._subject:
            items[:] = [by_id[nodeid] for nodeid in order if nodeid in by_id]
        else:
            items[:] = []

    def _survey(self, config: pytest.Config, collected: list[pytest.Item], chosen: list[pytest.Item]) -> None:
        files = {item.nodeid: str(item.path) for item in [*collected, *chosen]}
        order = [item.nodeid for item in chosen if not item.get_closest_marker("gpu_isolated")]
        self._events.write(Event.SURVEY, Survey(config.rootpath, files, order))

    def pytest_collection_finish(self) -> None:
        if self._templates:
            self._templates.stop()
        self._variables.check("while tests were being collected")
        self._since_collection = SettingsTracker(self._plan.settings_variables)
        if self._plan.pools_off and (cupy := sys.modules.get("cupy")):
            cupy.cuda.set_allocator(None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._events.write(Event.START, item.nodeid)
        if item is self._subject:
            self._prepare_subject()
            result = yield
            self._events.write(Event.FINISH)
            return result
        result = yield
        if not self._ruined and self._check_process(item):
            self._ruined = True
            self._events.write(Event.RUINED, item.nodeid)
        if self._since_collection:
            self._since_collection.note(item.nodeid)
        return result

    def _prepare_subject(self) -> None:
        self._meter.begin_test(dict(self._experiment.widen))
        for setting, tracker in self._changed_settings().items():
            if setting.name in self._experiment.restore:
                # Some cannot be changed a second time. The test then fails as before, which blames nothing.
                with contextlib.suppress(Exception):
                    tracker.put_back(setting.name)

    def _changed_settings(self) -> dict[ChangedSetting, SettingsTracker]:
        """What earlier tests have left changed, or else the import of their files; with who can undo it."""
        if not (self._since_start and self._since_collection and self._subject):
            return {}
        by_tests = self._since_collection.changed
        changed = dict.fromkeys(by_tests, self._since_collection)
        for setting in self._since_start.changed:
            is_its_own = self._subject.nodeid.startswith(f"{setting.by}::")
            if not is_its_own and all(setting.name != other.name for other in by_tests):
                changed[setting] = self._since_start
        return changed

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for comparison in self._meter.comparisons:
            terminalreporter.line(f"{comparison.lines[0]} used {comparison.use:.3g} times its tolerance")

    def pytest_sessionfinish(self) -> None:
        if self._templates:
            gc.freeze()  # The last collections would copy every page that the template has handed down.

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if item is not self._subject:
            return (yield)
        if self._plan.results:
            os.write(2, b"\n")  # Or its last words would continue pytest's line of progress.
        with self._variables.throughout():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item is self._subject:
            self._judge(item, call, report)
        return report

    def _judge(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        raised = call.excinfo.value if call.excinfo else None
        # An xfail mark is a kind of quarantine: the failure behind it is what the user asks about.
        excused = hasattr(report, "wasxfail") and not isinstance(raised, pytest.xfail.Exception)
        if call.when != "setup" or not report.passed:
            self._events.write(Event.BLOCKING, self._blocking.in_force())
        if raised and (report.failed or (report.skipped and excused)):
            error = errors.classify(raised, self._plan.patterns) or errors.classify_output(
                report.capstdout + report.capstderr, self._plan.patterns
            )
            # NumPy's messages begin with a new line.
            seen = Observation("failed", "raised", f"{type(raised).__name__}: {str(raised).strip()}", error)
            if isinstance(raised, AssertionError) and not error:
                seen = replace(seen, asserted=True, miss=measure_miss(raised))
            self._failed(report, replace(seen, shows_nan=shows_nan(raised)))
        elif report.failed and not _is_strict_xpass(report):  # Another plugin may have failed it.
            self._failed(report, Observation("failed", "raised", report.longreprtext))
        elif report.skipped:
            if isinstance(report.longrepr, tuple):
                reason = report.longrepr[2]
            else:
                reason = report.wasxfail
            self._events.write(
                Event.SKIPPED, Observation("skipped", message=reason.removeprefix("Skipped: "))
            )
        elif call.when == "call":
            self._events.write(Event.PASSED, self._with_context(Observation("passed")))
        if report.passed and call.when != "setup" and not item.get_closest_marker("gpu_isolated"):
            self._fail_if_ruined(item, report)

    def _fail_if_ruined(self, item: pytest.Item, report: pytest.TestReport) -> None:
        if not self._ruined and (seen := self._check_process(item)):
            report.outcome = "failed"
            report.longrepr = seen.message
            self._failed(report, seen)

    def _check_process(self, item: pytest.Item) -> Observation | None:
        if ruin := self._probe.check():
            error = errors.error_from_code(ruin.code)
            message = f"The test left its context ruined: {error.label}"
            return Observation("failed", "ruined_context", message, error)
        if reason := item.ihook.pytest_gpuflaky_probe(item=item):
            # Never a polluter: blocking launches say nothing about another accelerator.
            return Observation("failed", "raised", f"The test left its process spoiled: {reason}")
        return None

    def _failed(self, report: pytest.TestReport, seen: Observation) -> None:
        self._ruined = True  # One failure is enough; the probe would only repeat it.
        first_line = next(iter(seen.message.strip().splitlines()), "")
        if seen.error:
            cards = self._probe.cards_in_use()
        else:
            cards = ()
        self._events.write(Event.FAILED, replace(self._with_context(seen), message=first_line, cards=cards))
        self._events.write(Event.TRACEBACK, report.longreprtext)

    def _with_context(self, seen: Observation) -> Observation:
        """Add what tells the diagnosis which further experiments are worth running."""
        return replace(
            seen,
            has_deterministic_mode=any(name in sys.modules for name in WITH_DETERMINISTIC_MODE),
            fillable=any(name in sys.modules for name in FILLABLE),
            comparisons=self._meter.comparisons,
            changed=tuple(self._changed_settings()),
        )


def _import_what_assert_close_needs(torch: object) -> None:
    """Its first call imports SymPy, which would take half of each of a hundred short runs."""
    with contextlib.suppress(ImportError):
        import_module("sympy")


def _is_strict_xpass(report: pytest.TestReport) -> bool:
    return report.longreprtext.startswith("[XPASS(strict)]")


def _named_on_command_line(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    """A function with parameters stands for all its cases."""
    by_place: dict[tuple[str, str], list[str]] = {}
    for item in items:
        name = item.nodeid.partition("::")[2]
        for spelling in {name, name.partition("[")[0]}:
            by_place.setdefault((str(item.path), spelling), []).append(item.nodeid)
    named = []
    for argument in config.args:
        path, _, name = argument.partition("::")
        named += by_place.get((os.path.abspath(config.invocation_params.dir / path), name), [])
    return named


class TemplateMaker:
    """Turns an experiment's process into a template: at its start, and again after each heavy import.

    The process then only forks, and the diagnosis runs even the first experiment in a copy. It does so only
    while a copy would be as good as a new process.
    """

    def __init__(
        self, plan: ExperimentPlan, config: pytest.Config, seeder: Seeder, adopt: Callable[[WarmJob], None]
    ) -> None:
        assert plan.template_address
        assert plan.results
        self._address = plan.template_address
        self._results = os.path.realpath(plan.results)
        self._config = config
        self._seeder = seeder
        self._adopt = adopt
        self._folder = os.getcwd()
        self._shared_files = set(forking.open_files())
        self._possible = True

    def start(self) -> None:
        sys.addaudithook(self._audit)
        for name in {*forking.HEAVY, "numpy"} - sys.modules.keys():
            after_import(name, lambda module: self._offer(module.__name__))
        self._offer("")

    def stop(self) -> None:
        """Before the first test."""
        self._possible = False
        forking.thaw()

    def _offer(self, just_imported: str) -> None:
        if not self._possible or inside_watched_import() or not self._seeder.can_reseed(just_imported):
            return
        if not self._is_safe_to_fork():
            return
        self._possible = False  # Our own socket and journal are not the project's traces.
        job = cast(WarmJob, forking.serve(Link.connect(self._address)))
        os.setsid()  # A test that signals its process group must not reach the template.
        process_tree.die_with_parent()
        self._adopt(job)
        self._possible = job.experiment.fill is None  # A fill cannot be taken back.

    def _is_safe_to_fork(self) -> bool:
        idle_threads = other_plugins.idle_threads(self._config)
        shared = {*self._shared_files, *map(forking.file_id, other_plugins.shared_descriptors(self._config))}
        # Each copy opens its own journal and stack files.
        shared.update(file for file, name in forking.open_files().items() if name.startswith(self._results))
        if forking.fork_hazard(shared, idle_threads) or forking.module_that_knows_the_pid(
            self._config.rootpath
        ):
            return False
        # Only a trial shows whether native threads would outlive a fork.
        trial = forking.fork_if_alone(idle_threads)
        if trial == 0:
            os._exit(0)
        if trial is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(trial, 0)
        return trial is not None

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A folder that a conftest has made would be removed by the first copy, and missed by the next."""
        if not self._possible or event not in LEAVES_TRACES or inside_watched_import():
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        # Python and pytest write compiled modules, partly through descriptors.
        if isinstance(arguments[0], int) or "__pycache__" in str(arguments[0]):
            return
        # Other plugins ask git for the commit, or write to pytest's cache, in every run and to no harm.
        lines = (os.path.join(self._folder, line) for line in calling_lines(self._folder))
        if any(project_path(line, self._config.rootpath) for line in lines):
            self._possible = False


class VariableWatch:
    """Checks that a mode's variables hold the values that were asked for."""

    def __init__(self, wanted: Mapping[str, str | None], complain: Callable[[str], None]) -> None:
        """`complain` hears of each variable once."""
        self._wanted = dict(wanted)
        self._complain = complain
        self._authors: dict[str, str] = {}
        self._start = os.getcwd() + os.sep
        self._strict = False
        # os.environ is a copy, which misses what a C library or os.putenv sets.
        self._getenv = CDLL(None).getenv
        self._getenv.restype = c_char_p
        if wanted:
            sys.addaudithook(self._audit)

    def check(self, when: str) -> None:
        for name in list(self._wanted):
            self._compare(name, self._getenv(os.fsencode(name)), self._authors.get(name, when))

    @contextlib.contextmanager
    def throughout(self) -> Iterator[None]:
        """Around the test itself, where even a change that is undone again counts."""
        self.check("before the test began")
        self._strict = True
        try:
            yield
        finally:
            self._strict = False
            self.check("while the test ran")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("os.putenv", "os.unsetenv"):
            return
        name = os.fsdecode(arguments[0])
        if name not in self._wanted:
            return
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_globals.get("__name__") not in NOT_THE_AUTHOR:
                self._authors[name] = f"at {frame.f_code.co_filename.removeprefix(self._start)}:{line}"
                break
        if self._strict:
            self._compare(name, arguments[1] if event == "os.putenv" else None, self._authors[name])

    def _compare(self, name: str, raw: bytes | None, where: str) -> None:
        wanted = self._wanted[name]
        found = None
        if raw is not None:
            found = os.fsdecode(raw)
        if found != wanted:
            del self._wanted[name]
            self._complain(
                f"{name} should have been {_show(name, wanted)} but was {_show(name, found)}: "
                f"it was overwritten {where}."
            )


def _show(name: str, value: str | None) -> str:
    if value is None:
        return "unset"
    if looks_secret(name):
        return "***"
    return repr(value)
