"""The one pytest session that reports a group's run. It runs in the supervisor, and loads no conftest."""

import os
import platform
import shlex
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from pytest_gpuflaky import hookspecs
from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.core.model import SelectedTest
from pytest_gpuflaky.core.proof import NO_TESTS
from pytest_gpuflaky.core.ranks import name_ranks
from pytest_gpuflaky.ipc.messages import ProcessSummary, Role
from pytest_gpuflaky.ipc.rank_channel import Presentation
from pytest_gpuflaky.plugin import outcomes
from pytest_gpuflaky.plugin.evidence import is_subtest
from pytest_gpuflaky.plugin.observing import ObservingProcess, halt_now
from pytest_gpuflaky.plugin.outcomes import revise, with_launcher
from pytest_gpuflaky.plugin.packing import PackedWarning, any_failed, unpack
from pytest_gpuflaky.plugin.quarantining import HOLD, NOTE
from pytest_gpuflaky.plugin.reruns import LostItem
from pytest_gpuflaky.plugin.session import SessionPlugin
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.runners.ranks import RankRunner
from pytest_gpuflaky.supervisor.loop import Supervisor
from pytest_gpuflaky.supervisor.machine import MachineWatch
from pytest_gpuflaky.support import InputError

# nfplugin would make the cache forget the tests that the ranks have found.
_ALONE = ("-c", os.devnull, "--noconftest", "-p", "no:faulthandler", "-p", "no:logging", "-p", "no:nfplugin")


def report(supervisor: Supervisor, runner: RankRunner, started_at: float) -> int:
    """Runs the tests too. Returns the exit status."""
    if versions := {rank.hello.pytest_version for rank in runner.launch.ranks} - {pytest.__version__}:
        raise InputError(
            f"The ranks run pytest {min(versions)}, and `gpuflaky run` has {pytest.__version__}. "
            "Start it from the tests' own environment."
        )
    reporter = Reporter(supervisor, runner, started_at)
    # Not as arguments, which would find their way into a command to reproduce.
    options = shlex.join([*_ALONE, *reporter.presentation.arguments])
    os.environ.update(PYTEST_ADDOPTS=options, PYTEST_PLUGINS="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    status = pytest.main([], [reporter])
    runner.launch.show_the_rest()
    return int(status)


class _Group(ObservingProcess):
    """Stands for the ranks in the run's record."""

    role = Role.FIRST
    restarts = True

    def __init__(
        self, config: pytest.Config, runner: RankRunner, machine: MachineWatch, presentation: Presentation
    ) -> None:
        super().__init__(config, runner.settings, runner.environ)
        self._runner = runner
        self._machine_watch = machine
        self._presentation = presentation

    def conclusion(self) -> ProcessSummary:
        runner = self._runner
        summaries = [rank_exit.conclusion for rank_exit in runner.exits]
        environment = self._machine_watch.describe(runner.environ)
        environment = replace(environment, variables=self._presentation.variables)
        if summaries and summaries[0] and summaries[0].environment.host:  # Rank 0 is on another machine.
            environment = summaries[0].environment
        environment = replace(environment, facts={**environment.facts, **self._presentation.facts})
        notices = [
            *runner.notices,
            *(notice for journal in runner.journals for notice in journal.state.notices),
        ]
        notices += [notice for summary in summaries if summary for notice in summary.notices]
        return ProcessSummary(environment, notices, self._machine_watch.leaks)


class Reporter:
    """The plugin of that session. Its test loop is the supervisor's loop.

    The terminal shows each test as the ranks end it. The other reporters hear of it only at the end, since
    a later replay can still change its result.
    """

    def __init__(self, supervisor: Supervisor, runner: RankRunner, started_at: float) -> None:
        self._supervisor = supervisor
        self._runner = runner
        self._started_at = started_at
        presentation = runner.collections[0].presentation
        assert presentation is not None
        self.presentation = presentation
        self._status: int | None = None
        self._results: list[tuple[int, Sequence[pytest.TestReport]]] = []

    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        pluginmanager.add_hookspecs(hookspecs)

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        vars(config.option).update(self.presentation.options)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        self._group = _Group(config, self._runner, self._supervisor.machine, self.presentation)
        self._group.started_at = self._started_at
        self._run = run = SessionPlugin(self._group, {"entries": ()})
        run.quarantining.collected = self.presentation.collected
        config.pluginmanager.register(run.recorder)
        config.pluginmanager.register(run)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, object, list[str]]:
        yield
        return self.presentation.header

    def pytest_collection(self, session: pytest.Session) -> bool:
        hook = self._config.hook
        collections = self._runner.collections
        pytest_private.backdate(self._config, self._started_at)
        # Reporters only count the items, so one stands for all.
        item = self._stand_in(session, "test")
        count = len(self._runner.agreed.nodeids)
        session.items = [item] * count
        session.testscollected = count
        deselected = self.presentation.deselected - (count - len(collections[0].nodeids))
        unhealthy: dict[str, pytest.CollectReport] = {}
        for collection in reversed(collections):  # So that the lowest rank's report of a file is shown.
            unhealthy |= {report.nodeid: report for report in unpack(collection.reports)[0]}
        collected = pytest.CollectReport("", "passed", None, [item] * (count + deselected))
        for report in (*unhealthy.values(), collected):
            hook.pytest_collectreport(report=report)
        if deselected:
            hook.pytest_deselected(items=[item] * deselected)
        for warning in unpack(self.presentation.warnings)[1]:
            warning.announce(hook, "collect", "")
        hook.pytest_collection_finish(session=session)
        return True

    def _stand_in(self, session: pytest.Session, nodeid: str) -> LostItem:
        path = self._runner.settings.root / nodeid.partition("::")[0]
        item = LostItem.of(session, SelectedTest(nodeid, 0, "", str(path)))
        if hold := self._runner.agreed.holds.get(nodeid):
            item.stash[HOLD] = hold
            item.stash[NOTE] = hold.note
        return item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        runner = self._runner
        runner.report = self._show_merged
        self._supervisor.run()
        self._show_the_rest(session)
        self._tell_the_others(session)
        if stop := runner.stop():
            halt_now(session, stop)
        self._end_as_the_ranks_did(session)
        return True

    def _show_merged(self, position: int, packed: list[bytes]) -> bool:
        """One rank's reports stand for the test. Returns whether it is red."""
        everyones = [unpack(data) for data in packed]
        reports = max((reports for reports, _ in everyones), key=_weight)
        self._show(
            position, reports, list(dict.fromkeys(warning for _, found in everyones for warning in found))
        )
        return any_failed(reports)

    def _show(
        self, position: int, reports: Sequence[pytest.TestReport], recorded: Sequence[PackedWarning] = ()
    ) -> None:
        if not reports:
            return
        self._results.append((position, reports))
        test = {"nodeid": reports[0].nodeid, "location": reports[0].location}
        self._config.hook.pytest_runtest_logstart(**test)
        for report in reports:
            self._terminal.pytest_runtest_logreport(report)
        self._config.hook.pytest_runtest_logfinish(**test)
        for warning in recorded:
            warning.announce(self._config.hook, "runtest", reports[0].nodeid)

    @property
    def _terminal(self) -> Any:
        return self._config.pluginmanager.get_plugin("terminalreporter")

    def _show_the_rest(self, session: pytest.Session) -> None:
        """What no launch is left to report."""
        runner = self._runner
        planner = self._supervisor.planner
        done = {position for position, _ in self._results}
        if (
            planner.pending
            and planner.pending.index not in done
            and (pending := planner.verdict(is_last=True))
        ):
            item = self._item_at(session, pending.index)
            rules = self._run.rule_book.rules_for(item)
            names = [test.nodeid for test in runner.selection()]
            reports = outcomes.final_reports(item, pending, rules, names.__getitem__, len(pending.results))
            self._show(pending.index, *reports)
            done.add(pending.index)
        if runner.last_task is None or not (why := runner.last_task.lost_because):
            return
        for position, nodeid in enumerate(runner.agreed.nodeids):
            if position not in done:
                item = self._stand_in(session, nodeid)
                setup = outcomes.make_report(item, "setup", f"This test never ran. {why}")
                self._show(position, [setup, outcomes.make_report(item, "teardown")])

    def _item_at(self, session: pytest.Session, position: int) -> LostItem:
        return self._stand_in(session, self._runner.selection()[position].nodeid)

    def _tell_the_others(self, session: pytest.Session) -> None:
        is_red = any(any_failed(reports) for _, reports in self._results)
        afterword = self._supervisor.planner.afterword(is_red)
        item_at = partial(self._item_at, session)
        revised = revise(afterword.revisions, item_at, self._run.rule_book, reports_are_sent=False)
        self._run.replay_cost = afterword.replay_cost
        self._run.revised = [
            replace(test, reproduce=self._with_launcher(test.reproduce)) for test in revised.records
        ]
        log = self._config.pluginmanager.subset_hook_caller("pytest_runtest_logreport", [self._terminal])
        for position, reports in self._results:
            if position in revised.reports:
                self._replace_in_terminal(reports, revised.reports[position])
            for report in revised.reports.get(position, reports):
                if record := getattr(report, "gpuflaky", None):
                    record["reproduce"] = self._with_launcher(record["reproduce"])
                log(report=report)

    def _with_launcher(self, reproduce: str | None) -> str | None:
        return reproduce and with_launcher(reproduce, self._runner.command.words)

    def _replace_in_terminal(
        self, old: Sequence[pytest.TestReport], new: Sequence[pytest.TestReport]
    ) -> None:
        stats = self._terminal.stats
        for category in list(stats):
            stats[category] = [
                report for report in stats[category] if not any(report is earlier for earlier in old)
            ]
            if not stats[category]:
                del stats[category]
        with self._group.console.muted():
            for report in new:
                self._terminal.pytest_runtest_logreport(report)

    def _end_as_the_ranks_did(self, session: pytest.Session) -> None:
        exits = self._runner.exits
        worst = max(
            exits,
            key=lambda rank_exit: (rank_exit.status not in (0, NO_TESTS), rank_exit.status),
            default=None,
        )
        if worst is None:
            return
        if worst.status == pytest.ExitCode.TESTS_FAILED and not session.testsfailed:
            ranks = name_ranks(n for n, rank_exit in enumerate(exits) if rank_exit.status == worst.status)
            self._runner.notices.append(Notice(f"No test failed, but pytest failed on {ranks}.", "error"))
        if worst.status == pytest.ExitCode.TESTS_FAILED:
            session.shouldfail = worst.reason
        elif worst.status == pytest.ExitCode.INTERRUPTED:
            raise session.Interrupted(worst.reason or "pytest was interrupted")
        elif worst.reason:
            pytest.exit(worst.reason, worst.status or int(session.testsfailed > 0))
        elif not session.testsfailed:
            self._status = worst.status

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._status is not None:  # As a hook has set it.
            session.exitstatus = self._status
        earlier = (pair for journal in self._runner.journals for pair in journal.state.suite_properties)
        pytest_private.suite_properties(self._config).extend(dict.fromkeys(earlier))
        for number, rank_exit in enumerate(self._runner.exits):
            theirs = rank_exit.conclusion
            if theirs and theirs.environment.host not in ("", platform.node()):
                self._run.from_workers[f"rank {number}"] = theirs._replace(
                    collected=self.presentation.collected
                )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._runner.exits and (summary := self._runner.exits[0].summary):
            terminalreporter.ensure_newline()
            terminalreporter.write(summary)


def _weight(reports: Sequence[pytest.TestReport]) -> tuple[bool, ...]:
    """A failure outweighs an xfail, that a pass, and that a skip. Of equals, one with more to tell."""
    records = [report.gpuflaky for report in reports if hasattr(report, "gpuflaky")]
    skips = [report for report in reports if report.outcome == "skipped" and not is_subtest(report)]
    return (
        any_failed(reports),
        any(hasattr(skip, "wasxfail") for skip in skips),
        not skips,
        any(record["first_failed_rank"] is not None for record in records),
        any(attempt["error"] for record in records for attempt in record["attempts"]),
    )
