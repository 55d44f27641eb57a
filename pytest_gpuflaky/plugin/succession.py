"""What makes several processes one pytest session: the frozen selection, the handover, and the replay."""

import os
import pickle
import random
import warnings
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

from pytest_gpuflaky.plugin import internals, replay
from pytest_gpuflaky.plugin.coverage_data import merge_coverage
from pytest_gpuflaky.plugin.dependencies import Dependencies
from pytest_gpuflaky.plugin.narrowing import Narrowing
from pytest_gpuflaky.plugin.packing import PackedWarning, pack, unpack
from pytest_gpuflaky.plugin.roster import Roster
from pytest_gpuflaky.plugin.running import Running
from pytest_gpuflaky.plugin.selection import Frozen, Match, Pool, names_a_test
from pytest_gpuflaky.plugin.supervised import Supervised
from pytest_gpuflaky.plugin.warden import halt_now
from pytest_gpuflaky.plugin.warm import WarmStarts
from pytest_gpuflaky.process.messages import Finding, Resume, Retry
from pytest_gpuflaky.process.slot import Phase
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.retry.attempt import Attempt

if TYPE_CHECKING:
    from pytest_gpuflaky.plugin.deferral import Deferral

# Fewer tests than this are built in a moment.
WORTH_DEFERRING = 1000
# Options that a plugin fills with a random value, and that decide the order or the data of the tests.
_SEED_OPTIONS = ("randomly_seed", "random_order_seed")
_LEFT_OUT = (
    "After a restart, a pytest_runtestloop hook left out {} of the remaining tests, so the run fails. "
    "Choose the tests in pytest_collection_modifyitems instead."
)


class Succession:
    def __init__(self, process: Supervised, running: Running, warm: WarmStarts | None) -> None:
        self._process, self._running, self._config = process, running, process.config
        self._warm = warm
        self._pool = Pool()
        self._unhealthy_collection: dict[str, pytest.CollectReport] = {}
        self._selection: list[pytest.Item] | None = None
        self._narrowing: Narrowing | None = None
        self._deferral: Deferral | None = None
        self._warnings: list[PackedWarning] = []
        self._dependencies: Dependencies | None = None
        self._resumed = False
        self._replay: replay.Replay | None = None
        vars(self._config.option).update(process.carried.get("options", {}))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None]:
        self._dependencies = Dependencies.install(self._process)
        self._take_up_job()
        if self._warm is not None:
            self._warm.on_adoption = self._take_up_job
        yield

    def _take_up_job(self) -> None:
        process, options = self._process, vars(self._config.option)
        process.slot.phase = Phase.COLLECTING
        if self._config.pluginmanager.has_plugin("dsession"):
            process.slot.phase = Phase.FINISHING  # A conftest has asked for xdist, whose workers restart.
        for shortcut in filter(None, (self._narrowing, self._deferral)):
            self._config.pluginmanager.unregister(shortcut)
        self._narrowing = self._deferral = None
        task = process.job.task
        if task is None:
            process.carry(options={name: options[name] for name in _SEED_OPTIONS if name in options})
            return
        process.console.mute()
        self._config.option.continue_on_collection_errors = True  # The first process went on.
        if folder := process.carried.get("basetemp"):
            # xdist's workers share files through the parent of theirs.
            apart = (
                f"-{process.job.number}"
                if process.job.plan.xdist
                else f"{os.sep}process-{process.job.number}"
            )
            os.makedirs(folder, exist_ok=True)
            internals.set_basetemp(self._config, Path(folder + apart))
        if isinstance(task, Retry) and task.narrow and not self._needs_every_item():
            selection = self._frozen()
            self._narrowing = Narrowing(
                process, [selection[index] for index in (*task.companions, task.index)]
            )
            self._config.pluginmanager.register(self._narrowing)
        if isinstance(task, Resume) and process.carried.get("deferrable") and not self._needs_every_item():
            from pytest_gpuflaky.plugin.deferral import Deferral

            self._deferral = Deferral(
                process, self._running.quarantining, pickle.loads(process.carried["deferrable"])
            )
            self._config.pluginmanager.register(self._deferral)

    def _needs_every_item(self) -> bool:
        return names_a_test(self._config) or bool(self._dependencies and self._dependencies.positions)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        task = self._process.job.task
        return True if isinstance(task, Resume) and (task.stop or task.lost_because) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        self._pool.add(items)
        yield

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._unhealthy_collection[report.nodeid] = report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "collect":
            self._warnings.append(PackedWarning.of(warning_message))

    def pytest_enter_pdb(self) -> None:
        self._process.slot.debugging = 1

    def pytest_leave_pdb(self) -> None:
        self._process.slot.debugging = 0

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        process, task = self._process, self._process.job.task
        if self._warm is not None:
            self._warm.uninstall()
        if self._config.pluginmanager.has_plugin("dsession"):
            return (yield)
        self._pool.add(session.items)
        if task is None:
            self._begin(session)
        else:
            if random.getstate() == process.random_state == process.job.plan.random_state:
                random.seed()  # It was the same in every process only for the sake of collection.
            if ruin := self._running.collection_ruin:
                self._decline(ruin, collection_ruin=ruin)
            self._retry(session, task) if isinstance(task, Retry) else self._resume(session, task)
        expected = len(session.items)
        try:
            result = yield
        finally:
            if self._selection is not None:
                session.items = self._selection
        stopped = session.shouldfail or session.shouldstop
        if self._selection is not None and process.slot.begun < expected and not stopped:
            process.notices.append(Notice(_LEFT_OUT.format(expected - process.slot.begun), "error"))
        return result

    def _begin(self, session: pytest.Session) -> None:
        process = self._process
        process.write_selection(self._pool.freeze(session.items))
        quarantining = self._running.quarantining
        process.carry(
            collection=pack(list(self._unhealthy_collection.values()), []),
            quarantine=quarantining.snapshot if quarantining.entry_count else None,
            collected=quarantining.collected,
        )
        if len(session.items) >= WORTH_DEFERRING and process.settings.start == "auto":
            from pytest_gpuflaky.plugin.deferrable import survey

            said = self._warnings, quarantining.notices
            process.carry(**survey(session, self._pool, self._unhealthy_collection, *said))
        self._pool = Pool()
        for position, item in enumerate(session.items):
            process.place(item, position)
        process.prepare_for_tests()
        self._running.start(session)

    def _resume(self, session: pytest.Session, task: Resume) -> None:
        process = self._process
        done = task.done.ljust(len(self._frozen()), b"\0")
        roster = Roster(session, self._frozen(), done, self._pool, self._deferral)
        self._take_over(session, task, roster, done)
        to_run = [index for index, finished in enumerate(done) if not finished]
        if not process.job.plan.xdist:  # There, the controller says which tests to run.
            if task.case is not None:
                to_run.sort(key=lambda index: index != task.case.index)  # type: ignore[union-attr]
            self._selection, session.items = session.items, roster.items_at(to_run)
        for position in filter(roster.built.__contains__, to_run):
            process.place(roster.built[position], position)
        process.prepare_for_tests()
        if task.stop is not None:
            if task.case is None:
                halt_now(session, task.stop)
            process.slot.stop = 1
        self._running.start(session, task.lost_because, may_stop=task.case is None)
        if task.case is None and (session.shouldfail or session.shouldstop):
            halt_now(session, None)

    def _take_over(self, session: pytest.Session, task: Resume, roster: Roster, done: bytes) -> None:
        process, frozen = self._process, self._frozen()
        self._pool, self._resumed = Pool(), True
        session.items, session.testscollected = roster.items_at(range(len(frozen))), len(frozen)
        if self._dependencies is not None:
            self._dependencies.restore(roster.matches)
        if self._deferral is not None:
            self._deferral.take_over(frozen, self._warnings)
        if process.job.plan.verbose and "building" in process.carried:
            process.notices.append(Notice(process.carried["building"], "info"))
        self._running.quarantining.collected = process.carried.get("collected", 0)
        if not process.job.plan.xdist:
            for report in unpack(process.carried.get("collection", b""))[0]:
                if report.nodeid not in self._unhealthy_collection:
                    self._config.hook.pytest_collectreport(report=report)
            replay.count_failures(session, process.workspace.journal, task.failure_offsets)
            session.testsfailed = max(session.testsfailed, process.carried.get("failures", 0))
            ordered = self._running.ordered_results
            self._replay = replay.Replay(process.workspace.journal, task.journal_bytes, ordered)
        last = session.items[task.last_index] if task.last_index >= 0 else None
        reported = len({entry.nodeid for entry, finished in zip(frozen, done, strict=True) if finished})
        process.streams.unhush()
        process.console.take_over(last, task.column, reported, failed=bool(task.failure_offsets))
        process.notices += [Notice(text, "error") for text in process.carried.get("errors", ())]
        merge_coverage(process.workspace.all_coverage())

    def _retry(self, session: pytest.Session, task: Retry) -> NoReturn:
        process, frozen = self._process, self._frozen()
        wanted = [*task.companions, task.index]
        *companions, match = self._pool.find([frozen[index] for index in wanted], [False] * len(wanted))
        if match is None or None in companions:
            errors = [report.longreprtext for report in self._unhealthy_collection.values() if report.failed]
            self._decline(f"it was not collected again with the same id{_last_line(errors)}")
        if not match.same_parameters:
            self._decline("its parameters were different in the new process")
        if self._narrowing is not None and match.item.get_closest_marker("skip"):
            self._decline("it was marked to be skipped")
        if self._dependencies is not None and self._dependencies.positions:
            self._dependencies.restore(self._pool.find(frozen, [False] * len(frozen)))
        session.items = [each.item for each in (*companions, match) if isinstance(each, Match)]
        process.streams.unhush()
        for item, position in zip(session.items, wanted, strict=True):
            process.place(item, position)
        process.prepare_for_tests()
        self._running.retry(match.item, session.items[:-1])

    def _decline(self, reason: str, **carried: object) -> NoReturn:
        """Leave without running a test."""
        process = self._process
        process.carry(**carried)
        process.note(Finding(Attempt("failed", False, ending="never_ran", message=reason)), whole=True)
        process.leave()

    def _frozen(self) -> list[Frozen]:
        return _read_selection(self._process.workspace.selection)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        process, task = self._process, self._process.job.task
        if not process.slot.begun and isinstance(task, Retry):
            self._decline(f"pytest ended first, with exit status {int(session.exitstatus)}")
        if isinstance(task, Retry) or (task and not self._resumed):
            # The supervisor knows whether this was Ctrl-C, and starts a process that can report.
            os._exit(int(session.exitstatus))
        process.slot.phase = Phase.FINISHING
        self._running.stop_watching()
        process.stop_teeing()
        process.console.unmute()
        if self._replay is not None:
            with process.console.muted():
                self._replay.run(session)
            properties = internals.suite_properties(self._config)
            earlier = process.carried.get("properties", [])
            properties[:] = [*earlier, *(each for each in properties if each not in earlier)]
            internals.backdate(self._config, process.started_at)
        yield
        if (
            task is not None
            and (folder := process.carried.get("basetemp"))
            and not self._config.option.basetemp
        ):
            internals.release_basetemp(self._config, Path(folder), passed=session.exitstatus == 0)
        process.slot.phase = Phase.FINISHED


@cache
def _read_selection(path: Path) -> list[Frozen]:
    try:
        return list(map(Frozen._make, pickle.loads(path.read_bytes())))
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return []  # The first process died in collection.


def _last_line(texts: list[str]) -> str:
    return ": " + texts[0].strip().rpartition("\n")[2].removeprefix("E ").strip() if texts else ""
