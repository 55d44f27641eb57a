"""What makes several processes one pytest session: the frozen selection, and the handover."""

import contextlib
import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import pytest

from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.compat.other_plugins import dismiss_xdist_worker, judges_the_session, merge_coverage
from pytest_gpuflaky.core.model import PendingTest, ReplayEnded, Resume, Retry, never_ran
from pytest_gpuflaky.ipc import forking
from pytest_gpuflaky.ipc.messages import NO_TEST, Role, RunState
from pytest_gpuflaky.ipc.workspace import Phase
from pytest_gpuflaky.plugin.observing import halt_now, own_imports
from pytest_gpuflaky.plugin.outcomes import revise
from pytest_gpuflaky.plugin.packing import pack, unpack
from pytest_gpuflaky.plugin.reruns import LostItem
from pytest_gpuflaky.plugin.session import SessionPlugin
from pytest_gpuflaky.support.text import counted
from pytest_gpuflaky.testprocess import replay
from pytest_gpuflaky.testprocess.replay import SilentReplay
from pytest_gpuflaky.testprocess.schedule import marked_to_skip
from pytest_gpuflaky.testprocess.selection import CollectedTests, Match, Narrowing, names_a_test
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess
from pytest_gpuflaky.testprocess.warm import WarmStarts

# Options that a plugin fills with a random value, and that decide the order or the data of the tests.
_SEED_OPTIONS = ("randomly_seed", "random_order_seed")
_ORDER_MARKERS = ("dependency", "order", "run")
_LEFT_OUT = (
    "After a restart, a pytest_runtestloop hook left out {} of the remaining tests, so the run fails. "
    "Choose the tests in pytest_collection_modifyitems instead."
)
_NOW_SKIPPED = (
    "After a restart, a marker skips or xfails {} that it did not at first, such as {}, so the run fails. "
    "Its condition must come out the same in every process."
)


class SessionHandover:
    """The plugin of a supervised process that takes up its job, once pytest has collected.

    The first process writes down its selection. A retry runs one test of it, and ends. A successor finds the
    selection again, replays, and goes on; the last one lets its reporters hear the earlier processes' tests.
    """

    def __init__(self, process: SupervisedProcess, run: SessionPlugin, warm: WarmStarts | None) -> None:
        self._process = process
        self._run = run
        self._config = process.config
        self._warm = warm
        self._collected = CollectedTests()
        self._unhealthy_collection: dict[str, pytest.CollectReport] = {}
        self._narrowing: Narrowing | None = None
        self._dependencies: Dependencies | None = None
        self._resumed = False
        self._replay: replay.ReportReplay | None = None
        # Or a plugin such as pytest-randomly would give this process another order and other data.
        vars(self._config.option).update(process.state.seed_options)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._dependencies = Dependencies.install(self._process)
        self._take_up_job()
        if self._warm is not None:
            # A copy of a template wakes up in the middle of collection, with another job.
            self._warm.on_adoption = self._take_up_job
        yield
        self._process.ending.session = session

    def _take_up_job(self) -> None:
        """Set this process up for its job. In a copy of a template, this runs a second time."""
        process = self._process
        options = vars(self._config.option)
        process.status.phase = Phase.COLLECTING
        if pytest_private.is_xdist_controller(self._config):
            process.status.phase = Phase.FINISHING  # A conftest has asked for xdist, whose workers restart.
        if self._narrowing is not None:
            self._config.pluginmanager.unregister(self._narrowing)
        self._narrowing = None
        task = process.job.task
        if task is None:
            process.carry(
                RunState(seed_options={name: options[name] for name in _SEED_OPTIONS if name in options})
            )
            return
        # The header and the collection have been shown by the first process.
        process.console.mute()
        self._config.option.continue_on_collection_errors = True  # The first process went on.
        if folder := process.state.basetemp:
            # xdist's workers share files through the parent of theirs.
            if process.worker:
                apart = f"-{process.job.number}"
            else:
                apart = f"{os.sep}process-{process.job.number}"
            os.makedirs(folder, exist_ok=True)
            pytest_private.set_basetemp(self._config, Path(folder + apart))
        # Building every test is most of what a retry costs in a large suite.
        if isinstance(task, Retry) and task.narrow and not self._needs_every_item():
            self._narrowing = Narrowing(process, [process.selection[position] for position in task.positions])
            self._config.pluginmanager.register(self._narrowing)

    def _needs_every_item(self) -> bool:
        return names_a_test(self._config) or bool(self._process.state.dependencies)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        """A successor that only reports collects nothing: collection may be what kills each process."""
        task = self._process.job.task
        if isinstance(task, Resume) and (task.stop or task.lost_because):
            return True
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        self._collected.add(items)
        yield
        self._put_isolated_last(items)

    def _put_isolated_last(self, items: list[pytest.Item]) -> None:
        """The other tests then keep one process, and need no replay."""
        with contextlib.suppress(ValueError):  # A bad marker, which the run is about to refuse.
            rules_for = self._run.rule_book.rules_for
            isolated = [item for item in items if rules_for(item).isolated]
            # Other tests may need these to have run.
            moved = {id(item) for item in isolated if not any(map(item.get_closest_marker, _ORDER_MARKERS))}
            if moved:
                items.sort(key=lambda item: id(item) in moved)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        # Kept for the last process, whose reporters must hear of it even if it does not happen again.
        if not report.passed:
            self._unhealthy_collection[report.nodeid] = report
        forking.freeze_collected()

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self) -> None:
        """Or a later process, whose terminal is muted, would end without a word."""
        self._process.console.unmute()

    def pytest_enter_pdb(self) -> None:
        """The supervisor stops the deadline's clock meanwhile."""
        self._process.status.debugging = 1

    def pytest_leave_pdb(self) -> None:
        self._process.status.debugging = 0

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Collection is over, so this is where a retry or a successor parts from an ordinary run."""
        process = self._process
        task = process.job.task
        # A template that was made from here on would hold the state of some tests.
        if self._warm is not None:
            self._warm.uninstall()
        if pytest_private.is_xdist_controller(self._config):
            return (yield)
        forking.thaw()
        # A hook may have added tests of its own.
        self._collected.add(session.items)
        self._run.watch_fixtures()
        if task is None:
            self._begin(session)
        else:
            if ruin := self._run.collection_ruin:
                process.carry(RunState(collection_ruin=ruin))
                self._leave_without_running(ruin)
            if isinstance(task, Retry):
                # This never returns.
                self._retry(session, task)
            self._resume(session, task)
        try:
            result = yield
        finally:
            process.schedule.show_all()
        if isinstance(task, Resume) and not (session.shouldfail or session.shouldstop):
            # A hook that takes every second test, say, would now drop others than at first. No test may be
            # lost.
            if process.schedule.left_out > 0:
                process.fail_run(_LEFT_OUT.format(process.schedule.left_out))
            elif process.restarts and self._needs_last_replay(session, task):
                process.exit_between_tests(process.schedule.items[process.status.index], wants_proof=True)
        return result

    def _needs_last_replay(self, session: pytest.Session, task: Resume) -> bool:
        """Every test has run. Whether another process must still replay them, and end the run."""
        process = self._process
        if process.behind_gap and not session.testsfailed:
            return True
        return process.owes_replay and self._is_needed_at_end(task)

    def _is_needed_at_end(self, task: Resume) -> bool:
        """A plugin that judges the whole session, such as a gate on benchmarks, needs the tests' state."""
        return not task.replay.optional or judges_the_session(self._config)

    def _begin(self, session: pytest.Session) -> None:
        """In the first process: write down what later ones must find the same, and start to watch."""
        process = self._process
        process.journal.write_selection(self._collected.freeze(session.items))
        quarantining = self._run.quarantining
        process.carry(
            RunState(
                collection_reports=pack(list(self._unhealthy_collection.values()), []),
                quarantine=quarantining.snapshot if quarantining.entry_count else None,
                collected=quarantining.collected,
                marked_to_skip=marked_to_skip(session.items),
            )
        )
        # Plain pytest frees the deselected tests, with their parameters, so they must not be kept here.
        self._collected = CollectedTests()
        process.schedule.plan(session.items, range(len(session.items)))
        if process.worker is None:
            process.schedule.follow(session)
        process.prepare_for_tests()
        self._run.start(session)

    def _resume(self, session: pytest.Session, task: Resume) -> None:
        """In a successor: find the selection again, replay, and leave the rest to pytest's loop."""
        process = self._process
        pending = task.pending
        done = process.job.progress.done.ljust(len(process.selection), b"\0")
        matches = self._find_all([not finished for finished in done], pending.index if pending else NO_TEST)
        self._take_over(session, matches, done)
        to_run = [position for position, finished in enumerate(done) if not finished]
        # The test that ended the last process comes first, whatever its place.
        to_run.sort(key=lambda position: pending is None or position != pending.index)
        process.schedule.plan(session.items, to_run)
        if process.worker is None:  # Under xdist, the controller says which tests to run.
            process.schedule.follow(session, to_run, list(process.state.added))
        process.prepare_for_tests()
        if task.stop is not None:
            # With a pending test, the loop must first report that one.
            if pending is None:
                halt_now(session, task.stop)
            process.status.stop = 1
        why_not = ""
        if pending and pending.in_place:
            why_not = _why_not_retried(matches[pending.index])
        if not (task.stop or task.lost_because):
            self._check_skips(session, done)
            upcoming = process.job.progress.queued if process.worker else to_run
            self._put_state_back(task, upcoming, why_not)
        process.schedule.show_remaining()
        self._run.start(session, task.lost_because, may_stop=pending is None, why_not_in_place=why_not)
        # The earlier processes' failures have used up `--maxfail`.
        if pending is None and (session.shouldfail or session.shouldstop):
            halt_now(session, None)

    def _find_all(self, to_run: list[bool], retried: int) -> list[Match | None]:
        process = self._process
        collected = len(process.selection) - len(process.state.added)
        matches = self._collected.find(process.selection[:collected], to_run, retried)
        return [*matches, *map(self._collected.find_added, process.selection[collected:])]

    def _check_skips(self, session: pytest.Session, done: bytes) -> None:
        """Each process works `skipif` out anew, and a crash may have left a lock or a busy card behind."""
        process = self._process
        collected = len(process.selection) - len(process.state.added)
        news = set(marked_to_skip(session.items[:collected])).difference(process.state.marked_to_skip)
        if skipped := sorted(position for position in news if not done[position]):
            process.fail_run(
                _NOW_SKIPPED.format(counted(len(skipped), "test"), process.nodeid_at(skipped[0]))
            )

    def _put_state_back(self, task: Resume, to_run: Sequence[int], why_not_in_place: str) -> None:
        """Replay the earlier tests, unless nothing that is still to run here needs their state."""
        process = self._process
        pending = task.pending
        in_place = bool(pending and pending.in_place and not why_not_in_place)
        if pending is not None and not (in_place or self._has_repeats_left(pending)):
            to_run = [position for position in to_run if position != pending.index]  # It is only reported.
        following = to_run[0] if to_run else None

        if following is None:
            is_needed = self._is_needed_at_end(task)
        else:
            is_needed = not self._run.rule_book.rules_for(process.schedule.items[following]).isolated
        if not is_needed:
            process.owes_replay = bool(task.replay.tests)
            process.end_replay(ReplayEnded(0, put_off=True))
            return
        if following is None and task.replay.optional:
            # It is only for the session's hooks, so no result stands behind it.
            process.end_replay(ReplayEnded(0, put_off=True))
        interrupted = ""
        if pending:
            interrupted = process.nodeid_at(pending.index)
        fixture_owners = []
        if pending and in_place:
            fixture_owners = pending.fixture_owners
        replay = SilentReplay(process, self._run, interrupted)
        process.end_replay(replay.run(task.replay, fixture_owners, following))

    def _has_repeats_left(self, pending: PendingTest) -> bool:
        is_quarantined = pending.policy is not None and pending.policy.quarantined
        return is_quarantined and len(pending.results) < self._process.settings.repeat

    def _take_over(self, session: pytest.Session, matches: list[Match | None], done: bytes) -> None:
        """Give pytest the tests, the failures and the progress line that the last process had."""
        process = self._process
        selected = process.selection
        progress = process.job.progress
        self._collected = CollectedTests()
        self._resumed = True
        # A test that was not found again gets a stand-in, which fails. It must not just vanish.
        session.items = [
            match.item if match else LostItem.of(session, test)
            for match, test in zip(matches, selected, strict=True)
        ]
        session.testscollected = len(selected) - len(process.state.added)
        if self._dependencies is not None:
            self._dependencies.restore(matches)
        self._run.quarantining.collected = process.state.collected
        if process.worker is None:
            for report in unpack(process.state.collection_reports)[0]:
                if report.nodeid not in self._unhealthy_collection:
                    self._config.hook.pytest_collectreport(report=report)
            replay.count_failures(session, process.workspace.journal, progress.failure_offsets)
            session.testsfailed = max(session.testsfailed, process.state.failures)
            ordered = self._run.ordered_results
            self._replay = replay.ReportReplay(process.workspace.journal, progress.journal_bytes, ordered)
        last = None
        if progress.last_shown is not None:
            last = session.items[progress.last_shown]
        reported = len({entry.nodeid for entry, finished in zip(selected, done, strict=True) if finished})
        process.streams.unhush()
        process.console.take_over(last, progress.column, reported, failed=bool(progress.failure_offsets))
        merge_coverage(process.workspace.all_coverage())

    def _retry(self, session: pytest.Session, task: Retry) -> NoReturn:
        """In a retry's process: find the one test, run it, and end."""
        process = self._process
        selected = process.selection
        if self._narrowing is None:
            matches = self._find_all([False] * len(selected), task.position)
        else:
            matches = self._find_some(task.positions)
        match = matches[task.position]
        if match is None or any(matches[position] is None for position in task.fixture_owners):
            errors = [report.longreprtext for report in self._unhealthy_collection.values() if report.failed]
            self._leave_without_running(_why_not_retried(None) + _last_line(errors))
        if why_not := _why_not_retried(match):
            self._leave_without_running(why_not)
        # A hook may have done that only because it saw so few tests. The runner then tries again with all.
        if self._narrowing is not None and match.item.get_closest_marker("skip"):
            self._leave_without_running("it was marked to be skipped")
        if self._dependencies is not None:
            self._dependencies.restore(matches)
        # Only those at its positions are ever looked at.
        items = [found.item if found else match.item for found in matches]
        replay = task.replay._replace(
            tests=tuple(test for test in task.replay.tests if matches[test.position])
        )
        session.items = [items[position] for position in task.positions if matches[position]]
        process.streams.unhush()
        process.schedule.plan(items, [task.position])
        process.prepare_for_tests()
        SilentReplay(process, self._run).run(replay, (), task.position)
        fixture_owners = [items[position] for position in task.fixture_owners]
        dismiss_xdist_worker(self._config)
        with other_plugins.allure_muted(self._config):
            self._run.retry(match.item, fixture_owners, task.printed_error)

    def _find_some(self, positions: list[int]) -> list[Match | None]:
        selected = self._process.selection
        found = self._collected.find(
            [selected[position] for position in positions], [False] * len(positions), len(positions) - 1
        )
        by_position = dict(zip(positions, found, strict=True))
        return [by_position.get(position) for position in range(len(selected))]

    def _leave_without_running(self, reason: str) -> NoReturn:
        """Leave without running a test."""
        process = self._process
        process.note(never_ran(reason), whole=True)
        process.leave()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """The last process lets its reporters hear the whole run. Any other that gets here ends at once."""
        process = self._process
        task = process.job.task
        if not process.status.begun and isinstance(task, Retry):
            self._leave_without_running(f"pytest ended first, with exit status {int(session.exitstatus)}")
        # The test that the last process handed over has not been reported yet.
        was_cut_short = isinstance(task, Resume) and (process.status.replaying or process.status.retrying)
        if was_cut_short:
            with contextlib.suppress(Exception):  # pytest's own hook finalises the fixtures.
                self._config.pluginmanager.getplugin("runner").pytest_sessionfinish(session)
        if isinstance(task, Retry) or was_cut_short or (task and not self._resumed):
            # The supervisor knows whether this was Ctrl-C, and starts a process that can report.
            process.end_in_order(int(session.exitstatus))
        process.status.phase = Phase.FINISHING
        self._run.stop_watching()
        process.stop_teeing()
        process.console.unmute()
        new_reports = self._take_afterword(session)
        if self._replay is not None:
            # The terminal has shown these tests already, but its summary must count them.
            with process.console.muted():
                self._replay.run(session, new_reports)
            properties = pytest_private.suite_properties(self._config)
            earlier = process.state.suite_properties
            properties[:] = [*earlier, *(pair for pair in properties if pair not in earlier)]
            # So that the summary and JUnit give the time of the whole run.
            pytest_private.backdate(self._config, process.started_at)
        if task is not None:
            process.judges.conclude()
        yield
        if task is not None and (folder := process.state.basetemp) and not self._config.option.basetemp:
            pytest_private.release_basetemp(self._config, Path(folder), passed=session.exitstatus == 0)
        process.status.phase = Phase.FINISHED

    def _take_afterword(self, session: pytest.Session) -> dict[int, list[pytest.TestReport]]:
        """Returns the reports that replace those of earlier processes."""
        process = self._process
        afterword = process.afterword(bool(session.testsfailed))
        self._run.replay_cost = afterword.replay_cost
        with own_imports():
            revised = revise(
                afterword.revisions,
                process.schedule.items.__getitem__,
                self._run.rule_book,
                reports_are_sent=process.worker is not None,
            )
        self._run.revised = revised.records
        process.notices += revised.notices
        process.failed_earlier |= revised.any_failed
        return revised.reports


def _why_not_retried(match: Match | None) -> str:
    if match is None:
        return "it was not collected again with the same id"
    return match.doubt


def _last_line(texts: list[str]) -> str:
    if not texts:
        return ""
    return ": " + texts[0].strip().rpartition("\n")[2].removeprefix("E ").strip()


class Dependencies:
    """Carries each marked test's outcomes to later test processes, and tells their pytest-dependency."""

    def __init__(self, process: SupervisedProcess, plugin: Any) -> None:
        self._process = process
        self._plugin = plugin
        self._item: pytest.Item | None = None
        self._outcomes: dict[str, str] = {}

    @classmethod
    def install(cls, process: SupervisedProcess) -> "Dependencies | None":
        plugin = sys.modules.get("pytest_dependency")
        manager = process.config.pluginmanager
        if plugin is None or not manager.is_registered(plugin):
            return None
        dependencies = cls(process, plugin)
        manager.register(dependencies, "gpuflaky-dependencies")
        return dependencies

    def restore(self, matches: Sequence[Match | None]) -> None:
        for position, outcomes in self._process.state.dependencies.items():
            if position >= 0 and (match := matches[position]):
                self._tell(match.item, outcomes)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item = item
        self._outcomes = {}
        try:
            return (yield)
        finally:
            self._item = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        item = self._item
        if item is None or self._process.role is Role.RETRY:
            return
        if item.get_closest_marker("dependency") or item.config.getini("automark_dependency"):
            self._outcomes[str(report.when)] = report.outcome
            if report.when == "teardown":
                self._tell(item, self._outcomes)  # It has not heard of a test that ran in another process.
                self._process.carry(RunState(dependencies={self._process.status.index: self._outcomes}))

    def _tell(self, item: pytest.Item, outcomes: dict[str, str]) -> None:
        managers = self._plugin.DependencyManager
        marker = item.get_closest_marker("dependency")
        if marker:
            name = marker.kwargs.get("name")
        else:
            name = None
        for scope in managers.ScopeCls:
            if manager := managers.getManager(item, scope=scope):
                for when, outcome in outcomes.items():
                    manager.addResult(item, name, SimpleNamespace(when=when, outcome=outcome))
