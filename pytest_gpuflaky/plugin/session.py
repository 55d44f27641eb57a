"""The parts of a run that are the same with and without a supervisor: its start, and its record."""

import json
import os
import pickle
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.core.ladder import Stop
from pytest_gpuflaky.core.proof import RunFacts, exit_status
from pytest_gpuflaky.gpu.ranks import current_rank
from pytest_gpuflaky.ipc.messages import ProcessSummary, Role
from pytest_gpuflaky.plugin.inherited import WideFixtures
from pytest_gpuflaky.plugin.markers import RuleBook
from pytest_gpuflaky.plugin.observing import ObservingProcess, halt_now, own_imports
from pytest_gpuflaky.plugin.outcomes import with_revisions
from pytest_gpuflaky.plugin.quarantining import Quarantining
from pytest_gpuflaky.plugin.recorder import Recorder, ruin_in_collection
from pytest_gpuflaky.plugin.reruns import RerunPlugin
from pytest_gpuflaky.plugin.watcher import Watcher
from pytest_gpuflaky.records.model import Failure, Notice, ReplayCost, RunRecord, TestRecord
from pytest_gpuflaky.report.publish import JUnitFile, has_news, publish
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support.redaction import redactor

if TYPE_CHECKING:
    from pytest_gpuflaky.report.summary import Line

OUTPUT_KEY = "gpuflaky"
_MOST_LEAKS = 10


class SessionPlugin:
    """Starts the `Watcher` before the first test, and makes the record after the last.

    It is registered in every pytest that has the plugin on, xdist's controller included. Without a supervisor
    it calls `start` itself. In a supervised process, `testprocess` calls `start` or `retry`.
    """

    def __init__(self, process: ObservingProcess, snapshot: Mapping[str, Any] | None) -> None:
        self._process = process
        self._config = process.config
        self._settings = process.settings
        self.quarantining = Quarantining(self._config, self._settings, snapshot)
        self.recorder = Recorder(self._settings.patterns)
        self.mode = "restart" if process.restarts else "observe"
        self.detail = "" if process.restarts else process.why_no_restart
        """Why the run only observes, if it does."""
        self.from_workers: dict[str, ProcessSummary] = {}
        self.collection_ruin = ""
        """A sentence, if the context was ruined before any test."""
        self.replay_cost = ReplayCost()
        self.revised: Sequence[TestRecord] = ()
        self._ruinous_imports: tuple[Failure, ...] = ()
        self.conclude: Callable[[pytest.Session, ProcessSummary], None] = self._publish
        """What becomes of this process's summary. A rank replaces it, since it publishes nothing itself."""
        self.rule_book = RuleBook(self._settings)
        self._probe = process.probe
        self.fixtures = WideFixtures(process)

    def register(self) -> None:
        self._plug(self.quarantining, self.recorder, self)

    def observe_only(self, why: str) -> None:
        self.mode = "observe"
        self.detail = why
        self._process.notices.append(Notice(f"This run could not restart or retry: {why}."))

    def pytest_report_header(self) -> str:
        settings = self._settings
        count = self.quarantining.entry_count
        parts = [f"{self.mode} mode"]
        if self.detail:
            parts[0] += f" ({self.detail})"
        if self.mode == "restart":
            parts.append(f"retries {settings.retries}")
        if settings.timeout and self.mode == "restart":
            parts.append(f"timeout {settings.timeout:g} s")
        if settings.fail_on:
            parts.append(f"fail on {','.join(settings.fail_on)}")
        if count:
            parts.append(f"{count} {'entry' if count == 1 else 'entries'} in {settings.registry.name}")
        if settings.repeat > 1:
            parts.append(f"quarantined tests: {settings.quarantined} x{settings.repeat}")
        else:
            parts.append(f"quarantined tests: {settings.quarantined}")
        if settings.auto_quarantine:
            parts.append("auto-quarantine")
        return "gpuflaky: " + ", ".join(parts)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if self._config.option.collectonly or isinstance(collector, pytest.Class):
            return report
        if isinstance(collector, pytest.File):
            self._probe_collection(f"Importing {collector.nodeid}", collector.nodeid)
        else:
            self._probe_collection("A conftest or plugin", collector.nodeid)
        return report

    def _probe_collection(self, culprit: str, nodeid: str = "") -> None:
        """Name the import that ruined the context, so that the first test is not blamed for it."""
        if not self.collection_ruin and (ruin := self._probe.check_before_tests()):
            from pytest_gpuflaky.errors import error_from_code

            error = error_from_code(ruin.code)
            self.collection_ruin = f"{culprit} ruined the CUDA context during collection: {error.label}."
            self._ruinous_imports = (ruin_in_collection(nodeid, error, self.collection_ruin),)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        runs_tests = not (self._config.option.collectonly or pytest_private.is_xdist_controller(self._config))
        if runs_tests:
            self._probe_collection("A collection hook")
            if self._process.role is Role.OBSERVER:
                self._process.note_ran("", None)
                self.watch_fixtures()
                self.start(session)
        return (yield)

    def start(
        self,
        session: pytest.Session,
        lost_because: str = "",
        may_stop: bool = True,
        why_not_in_place: str = "",
    ) -> None:
        """Check the markers and the machine, and begin to watch. Call this just before the first test.

        `lost_because` and `why_not_in_place` are a successor's, as in `RerunPlugin`.
        """
        problem = None
        if self._process.role is not Role.SUCCESSOR:  # The first process has checked a successor's markers.
            problem = self.rule_book.check(session.items)
        # xdist would show a worker's UsageError as a crash.
        if problem and not hasattr(self._config, "workerinput"):
            raise pytest.UsageError(problem)
        if problem := problem or self.collection_ruin:
            self._process.notices.append(Notice(f"{problem} No test was run.", "error"))
            halt_now(session, Stop(problem))
        if (stop := self._process.watch_machine()) and may_stop:
            halt_now(session, stop)
        self._process.status.stop |= stop is not None
        watcher = self._watch()
        repeats = self._settings.repeat > 1 and not pytest_private.missing_name()
        # Only then, so that a healthy run keeps pytest's own protocol.
        if self._process.role is Role.SUCCESSOR or repeats:
            reruns = self._add_reruns(watcher)
            reruns.lost_because = lost_because
            reruns.why_not_in_place = why_not_in_place

    def retry(
        self, item: pytest.Item, fixture_owners: list[pytest.Item], printed_error: str | None
    ) -> NoReturn:
        """Run one test again, write the result to the journal, and end the process."""
        watcher = self._watch()
        watcher.printed_error = printed_error
        reruns = self._add_reruns(watcher)
        reruns.fixture_owners = fixture_owners
        # Through the hook, so that warning filters, time-outs and other wrappers apply as they did at first.
        self._config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        assert reruns.retried is not None
        watcher.leave(reruns.retried)

    def watch_fixtures(self) -> None:
        self._plug(self.fixtures)

    def _watch(self) -> Watcher:
        watcher = Watcher(self._process, self.rule_book, self.fixtures, self.recorder)
        # The watcher passes the reports on, which spares each test three hook calls.
        self._unplug("recorder")
        self._plug(watcher)
        return watcher

    def _add_reruns(self, watcher: Watcher) -> RerunPlugin:
        reruns = RerunPlugin(self._process, watcher)
        self._plug(reruns)
        return reruns

    def stop_watching(self) -> None:
        self._unplug("rerunplugin")
        if self._unplug("watcher"):
            self._plug(self.recorder)

    def _plug(self, *plugins: object) -> None:
        for plugin in plugins:
            self._config.pluginmanager.register(plugin, f"gpuflaky-{type(plugin).__name__.lower()}")

    def _unplug(self, name: str) -> bool:
        return self._config.pluginmanager.unregister(name=f"gpuflaky-{name}") is not None

    def ordered_results(self) -> list[list[Any]]:
        return [*pytest_private.ordered_results(self._config), self.recorder.order, self.recorder.tests]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Last, so that it runs after JUnit is written. The terminal's summary comes later still."""
        if self._config.option.collectonly:
            return
        with own_imports():
            ours = self._process.conclusion()
            ours = ours._replace(
                notices=[*ours.notices, *self.quarantining.notices],
                collected=self.quarantining.collected,
                replay_cost=self.replay_cost,
                revised=self.revised,
                ruinous_imports=self._ruinous_imports,
            )
            # An xdist worker publishes nothing. Its controller makes one record for all.
            if hasattr(self._config, "workeroutput"):
                self._config.workeroutput[OUTPUT_KEY] = pickle.dumps(ours, protocol=4)
            else:
                self.conclude(session, ours)

    def _publish(self, session: pytest.Session, ours: ProcessSummary) -> None:

        record = self.record(session, ours)
        if self._settings.auto_quarantine:
            from pytest_gpuflaky.quarantine.editing import auto_quarantine

            record.notices.extend(auto_quarantine(record, self._settings))
        Publishing(self._config, self._settings).publish(record, self._process.environ)
        self.announce_verdicts(record)

    def record(self, session: pytest.Session, ours: ProcessSummary) -> RunRecord:
        """Make the run's record from this process's summary and the workers', and settle the exit status."""
        environment = ours.environment
        workers = dict(sorted(self.from_workers.items()))
        everyone = [ours, *workers.values()]
        notices = [notice for summary in everyone for notice in summary.notices]
        facts = {**environment.facts, **environment_facts(self._config, notices)}
        # A conftest may have set the status to 0, knowing nothing of the earlier processes.
        status = exit_status(session.exitstatus, RunFacts(self._process.failed_earlier, notices))
        if status != session.exitstatus:
            session.exitstatus = pytest.ExitCode(status)
        rank = current_rank(self._process.environ)
        machine = attrgetter("host", "gpus", "variables")
        leaks = [leak for summary in everyone for leak in summary.leaks]
        leaks.sort(key=lambda leak: -leak.kept_bytes)
        costs = [summary.replay_cost for summary in everyone]
        record = self.recorder.record(
            self._process.started_at,
            [failure for summary in everyone for failure in summary.ruinous_imports],
            duration_seconds=time.time() - self._process.started_at,
            exit_status=int(session.exitstatus),
            mode=self.mode,
            quarantined=self._settings.quarantined,
            rank=rank.number if rank else None,
            launch_id=rank.launch_id if rank else None,
            collected=everyone[-1].collected,  # A worker's, if there is one: a controller collects nothing.
            environment=replace(environment, facts=facts),
            worker_environments={
                name: replace(summary.environment, facts=facts)
                for name, summary in workers.items()
                if machine(summary.environment) != machine(environment)
            },
            notices=list(dict.fromkeys(notices)),
            leaks=leaks[:_MOST_LEAKS],
            replay_cost=ReplayCost(sum(cost.tests for cost in costs), sum(cost.seconds for cost in costs)),
        )
        revised = [
            replace(test, worker=name) for name, summary in workers.items() for test in summary.revised
        ]
        return with_revisions(record, [*ours.revised, *revised])

    def announce_verdicts(self, record: RunRecord) -> None:
        """Call `pytest_gpuflaky_verdict` for each test that has one, with plain data and no secrets."""
        hook = self._config.hook.pytest_gpuflaky_verdict
        if hook.get_hookimpls():
            from pytest_gpuflaky.support.redaction import redactor

            for test in redactor(self._process.environ, os.environ).record(record).tests:
                if test.verdict is not None:
                    hook(test=json.loads(json.dumps(test, default=vars)))


def environment_facts(config: pytest.Config, notices: list[Notice]) -> dict[str, str]:
    """What the project's `pytest_gpuflaky_environment` hooks say. A failure is added to `notices`."""
    try:
        answers = config.hook.pytest_gpuflaky_environment(config=config)
        return {str(name): str(value) for answer in reversed(answers) for name, value in answer.items()}
    except Exception as error:  # It must not cost the run its record.
        notices.append(
            Notice(f"A pytest_gpuflaky_environment hook failed: {error!r}. It must return a dictionary.")
        )
        return {}


class Publishing:
    """Publishes a session's record, and holds its summary until pytest prints its own."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._lines: list[Line] = []

    def publish(self, record: RunRecord, environ: Mapping[str, str] | None = None) -> None:
        """Call this after pytest has written its JUnit file, and before its terminal summary."""
        redactor(environ or {})
        record = publish(record, self._settings, self._junit_file())
        if not has_news(record):
            return
        from pytest_gpuflaky.report.summary import terminal_lines

        no_summary = getattr(self._config.option, "no_summary", False)
        self._lines = terminal_lines(
            record,
            self._settings,
            verbose=getattr(self._config.option, "verbose", 0) > 0,
            only_notices=no_summary,
            name_registry=self._registry_was_chosen(),
        )
        # pytest prints no summary after an internal error or a plugin's own exit status.
        usual_status = record.exit_status in set(pytest.ExitCode) - {pytest.ExitCode.INTERNAL_ERROR}
        if usual_status and not no_summary:
            self._config.pluginmanager.register(self, "gpuflaky-publishing")
        else:
            self.pytest_terminal_summary()

    def pytest_terminal_summary(self) -> None:
        reporter: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None:
            return
        for line in self._lines:
            markup = {}
            if line.colour:
                markup = {line.colour: True}
            if line.is_title:
                reporter.write_sep("=", line.text, bold=True, **markup)
            else:
                reporter.write_line(line.text, **markup)

    def _junit_file(self) -> JUnitFile | None:
        path = pytest_private.junit_path(self._config)
        if path is None:
            return None
        return JUnitFile(path, partial(pytest_private.junit_identity, self._config))

    def _registry_was_chosen(self) -> bool:
        """Whether in a way that a `gpuflaky add` typed later might not see."""
        return bool(self._config.getoption("gpuflaky_registry", None) or os.environ.get("GPUFLAKY_REGISTRY"))
