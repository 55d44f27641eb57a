"""What makes several processes one pytest session: the frozen selection, the handover, and the replay."""

import os
import pickle
import random
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.compat.other_plugins import merge_coverage
from pytest_gpuflaky.ipc.messages import AttemptResult, Resume, Retry, RunState, SelectedTest
from pytest_gpuflaky.ipc.status import Phase
from pytest_gpuflaky.plugin.observing import halt_now
from pytest_gpuflaky.plugin.packing import pack, unpack
from pytest_gpuflaky.plugin.protocols import LostItem
from pytest_gpuflaky.plugin.run import Run
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.testprocess import report_replay
from pytest_gpuflaky.testprocess.dependencies import Dependencies
from pytest_gpuflaky.testprocess.selection import CollectedTests, Match, Narrowing, names_a_test
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess
from pytest_gpuflaky.testprocess.warm import WarmStarts

# Options that a plugin fills with a random value, and that decide the order or the data of the tests.
_SEED_OPTIONS = ("randomly_seed", "random_order_seed")
_LEFT_OUT = (
    "After a restart, a pytest_runtestloop hook left out {} of the remaining tests, so the run fails. "
    "Choose the tests in pytest_collection_modifyitems instead."
)


class SessionHandover:
    def __init__(self, process: SupervisedProcess, run: Run, warm: WarmStarts | None) -> None:
        self._process, self._run, self._config = process, run, process.config
        self._warm = warm
        self._collected = CollectedTests()
        self._unhealthy_collection: dict[str, pytest.CollectReport] = {}
        self._selection: list[pytest.Item] | None = None
        self._narrowing: Narrowing | None = None
        self._dependencies: Dependencies | None = None
        self._resumed = False
        self._replay: report_replay.Replay | None = None
        vars(self._config.option).update(process.state.seed_options)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None]:
        self._dependencies = Dependencies.install(self._process)
        self._take_up_job()
        if self._warm is not None:
            self._warm.on_adoption = self._take_up_job
        yield

    def _take_up_job(self) -> None:
        process, options = self._process, vars(self._config.option)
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
        process.console.mute()
        self._config.option.continue_on_collection_errors = True  # The first process went on.
        if folder := process.state.basetemp:
            # xdist's workers share files through the parent of theirs.
            apart = (
                f"-{process.job.number}"
                if process.job.plan.xdist
                else f"{os.sep}process-{process.job.number}"
            )
            os.makedirs(folder, exist_ok=True)
            pytest_private.set_basetemp(self._config, Path(folder + apart))
        if isinstance(task, Retry) and task.narrow and not self._needs_every_item():
            selection = self._selected()
            self._narrowing = Narrowing(
                process, [selection[index] for index in (*task.companions, task.index)]
            )
            self._config.pluginmanager.register(self._narrowing)

    def _needs_every_item(self) -> bool:
        return names_a_test(self._config) or bool(self._process.state.dependencies)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        task = self._process.job.task
        return True if isinstance(task, Resume) and (task.stop or task.lost_because) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        self._collected.add(items)
        yield

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._unhealthy_collection[report.nodeid] = report

    def pytest_enter_pdb(self) -> None:
        self._process.status.debugging = 1

    def pytest_leave_pdb(self) -> None:
        self._process.status.debugging = 0

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        process, task = self._process, self._process.job.task
        if self._warm is not None:
            self._warm.uninstall()
        if pytest_private.is_xdist_controller(self._config):
            return (yield)
        self._collected.add(session.items)
        if task is None:
            self._begin(session)
        else:
            if random.getstate() == process.random_state == process.job.plan.random_state:
                random.seed()  # It was the same in every process only for the sake of collection.
            if ruin := self._run.collection_ruin:
                process.carry(RunState(collection_ruin=ruin))
                self._decline(ruin)
            self._retry(session, task) if isinstance(task, Retry) else self._resume(session, task)
        expected = len(session.items)
        try:
            result = yield
        finally:
            if self._selection is not None:
                session.items = self._selection
        stopped = session.shouldfail or session.shouldstop
        if self._selection is not None and process.status.begun < expected and not stopped:
            process.notices.append(Notice(_LEFT_OUT.format(expected - process.status.begun), "error"))
        return result

    def _begin(self, session: pytest.Session) -> None:
        process = self._process
        process.write_selection(self._collected.freeze(session.items))
        quarantining = self._run.quarantining
        process.carry(
            RunState(
                collection_reports=pack(list(self._unhealthy_collection.values()), []),
                quarantine=quarantining.snapshot if quarantining.entry_count else None,
                collected=quarantining.collected,
            )
        )
        self._collected = CollectedTests()
        for position, item in enumerate(session.items):
            process.place(item, position)
        process.prepare_for_tests()
        self._run.start(session)

    def _resume(self, session: pytest.Session, task: Resume) -> None:
        process = self._process
        done = task.done.ljust(len(self._selected()), b"\0")
        matches = self._collected.find(self._selected(), [not finished for finished in done])
        self._take_over(session, task, matches, done)
        items = session.items
        to_run = [index for index, finished in enumerate(done) if not finished]
        if not process.job.plan.xdist:  # There, the controller says which tests to run.
            if task.pending is not None:
                to_run.sort(key=lambda index: index != task.pending.index)  # type: ignore[union-attr]
            self._selection, session.items = session.items, [items[index] for index in to_run]
        for position in to_run:
            process.place(items[position], position)
        process.prepare_for_tests()
        if task.stop is not None:
            if task.pending is None:
                halt_now(session, task.stop)
            process.status.stop = 1
        self._run.start(session, task.lost_because, may_stop=task.pending is None)
        if task.pending is None and (session.shouldfail or session.shouldstop):
            halt_now(session, None)

    def _take_over(
        self, session: pytest.Session, task: Resume, matches: list[Match | None], done: bytes
    ) -> None:
        process, selected = self._process, self._selected()
        self._collected, self._resumed = CollectedTests(), True
        session.items = [
            match.item if match else LostItem.of(session, test)
            for match, test in zip(matches, selected, strict=True)
        ]
        session.testscollected = len(selected)
        if self._dependencies is not None:
            self._dependencies.restore(matches)
        self._run.quarantining.collected = process.state.collected
        if not process.job.plan.xdist:
            for report in unpack(process.state.collection_reports)[0]:
                if report.nodeid not in self._unhealthy_collection:
                    self._config.hook.pytest_collectreport(report=report)
            report_replay.count_failures(session, process.workspace.journal, task.failure_offsets)
            session.testsfailed = max(session.testsfailed, process.state.failures)
            ordered = self._run.ordered_results
            self._replay = report_replay.Replay(process.workspace.journal, task.journal_bytes, ordered)
        last = session.items[task.last_index] if task.last_index >= 0 else None
        reported = len({entry.nodeid for entry, finished in zip(selected, done, strict=True) if finished})
        process.streams.unhush()
        process.console.take_over(last, task.column, reported, failed=bool(task.failure_offsets))
        process.notices += [Notice(text, "error") for text in process.state.errors]
        merge_coverage(process.workspace.all_coverage())

    def _retry(self, session: pytest.Session, task: Retry) -> NoReturn:
        process, selected = self._process, self._selected()
        wanted = [*task.companions, task.index]
        *companions, match = self._collected.find(
            [selected[index] for index in wanted], [False] * len(wanted)
        )
        if match is None or None in companions:
            errors = [report.longreprtext for report in self._unhealthy_collection.values() if report.failed]
            self._decline(f"it was not collected again with the same id{_last_line(errors)}")
        if not match.same_parameters:
            self._decline("its parameters were different in the new process")
        if self._narrowing is not None and match.item.get_closest_marker("skip"):
            self._decline("it was marked to be skipped")
        if self._dependencies is not None and process.state.dependencies:
            self._dependencies.restore(self._collected.find(selected, [False] * len(selected)))
        session.items = [each.item for each in (*companions, match) if isinstance(each, Match)]
        process.streams.unhush()
        for item, position in zip(session.items, wanted, strict=True):
            process.place(item, position)
        process.prepare_for_tests()
        self._run.retry(match.item, session.items[:-1])

    def _decline(self, reason: str) -> NoReturn:
        """Leave without running a test."""
        process = self._process
        process.note(AttemptResult(Attempt("failed", False, ending="never_ran", message=reason)), whole=True)
        process.leave()

    def _selected(self) -> list[SelectedTest]:
        return _read_selection(self._process.workspace.selection)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        process, task = self._process, self._process.job.task
        if not process.status.begun and isinstance(task, Retry):
            self._decline(f"pytest ended first, with exit status {int(session.exitstatus)}")
        if isinstance(task, Retry) or (task and not self._resumed):
            # The supervisor knows whether this was Ctrl-C, and starts a process that can report.
            os._exit(int(session.exitstatus))
        process.status.phase = Phase.FINISHING
        self._run.stop_watching()
        process.stop_teeing()
        process.console.unmute()
        if self._replay is not None:
            with process.console.muted():
                self._replay.run(session)
            properties = pytest_private.suite_properties(self._config)
            earlier = process.state.suite_properties
            properties[:] = [*earlier, *(each for each in properties if each not in earlier)]
            pytest_private.backdate(self._config, process.started_at)
        yield
        if task is not None and (folder := process.state.basetemp) and not self._config.option.basetemp:
            pytest_private.release_basetemp(self._config, Path(folder), passed=session.exitstatus == 0)
        process.status.phase = Phase.FINISHED


@cache
def _read_selection(path: Path) -> list[SelectedTest]:
    try:
        return list(map(SelectedTest._make, pickle.loads(path.read_bytes())))
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return []  # The first process died in collection.


def _last_line(texts: list[str]) -> str:
    return ": " + texts[0].strip().rpartition("\n")[2].removeprefix("E ").strip() if texts else ""
