"""Apply quarantine markers and the registry to the collected tests.

The `quarantine` package is imported only once there is a marker or a registry.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpuflaky.support import InputError

if TYPE_CHECKING:
    from pytest_gpuflaky.quarantine.decision import AppliedQuarantine, Quarantine
    from pytest_gpuflaky.quarantine.entry import Entry
    from pytest_gpuflaky.records.model import Notice, QuarantineNote
    from pytest_gpuflaky.settings import Settings

MARKER = "gpu_quarantine"
HOLD: pytest.StashKey[AppliedQuarantine] = pytest.StashKey()
"""On each item that quarantine applies to, except under `ignore`."""
NOTE: pytest.StashKey[QuarantineNote] = pytest.StashKey()
"""On each item that quarantine applies to, under `ignore` too: what the record says of it."""

_USAGE_ERROR = "gpuflaky_usage_error"
_Marks = list[tuple[pytest.Mark, str]]


class Quarantining:
    """Skips the quarantined tests at the end of collection, or marks them for the `Watcher` to excuse.

    Every process that collects has one. Given the `snapshot` of the first, it reads no file, so all reach the
    same decisions even if the registry changes during the run.
    """

    def __init__(self, config: pytest.Config, settings: Settings, snapshot: Mapping[str, Any] | None = None):
        self.notices: list[Notice] = []
        self.collected = 0
        """The size of the selection, before `only` narrowed it."""
        self._settings = settings
        self._given = snapshot
        self._worker_refused = False
        self._worker_died = False
        if snapshot:
            has_entries = snapshot["entries"]
        else:
            has_entries = os.path.lexists(settings.registry)
        self.entry_count = 0
        if has_entries:
            self.entry_count = len(self._quarantine.entries)
        if not (snapshot or has_entries or settings.auto_quarantine):
            self._mention_missing_registry()

    @cached_property
    def _quarantine(self) -> Quarantine:
        from pytest_gpuflaky.quarantine.decision import Quarantine

        if self._given:
            return Quarantine.restore(self._settings.root, self._given)
        try:
            return Quarantine.load(self._settings.root, self._settings.registry)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None

    @cached_property
    def snapshot(self) -> Mapping[str, Any]:
        """Plain builtins, from which another process reaches the same decisions."""
        return self._given or self._quarantine.snapshot()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        # After the other hooks, which may add markers and deselect.
        yield
        self.collected = len(items)
        try:
            listed = self.hold(items)
        except InputError as error:
            _refuse(config, items, error)
            return
        if "_quarantine" in vars(self):  # It was needed, and so loaded.
            self.notices += self._quarantine.notices()
        if self._settings.quarantined == "only":
            _keep_only_held(config, items, listed)

    def hold(self, items: list[pytest.Item]) -> set[pytest.Item]:
        """Apply quarantine to these items.

        Under `only`, returns those with an unexpired entry, whether or not it applies on this machine.
        """
        marked = dict(marker_entries(items))
        if not marked and not self.entry_count:
            return set()
        quarantine = self._quarantine
        mode = self._settings.quarantined
        covering = quarantine.matcher.covering
        listed = set()
        for item in items:
            entries = covering(item.nodeid)
            if marked and item in marked:
                entries = marked[item] + entries
            if not entries:
                continue
            if mode == "only" and not all(entry.expired(quarantine.today) for entry in entries):
                listed.add(item)
            if hold := quarantine.hold(entries):
                self.apply(item, hold)
        return listed

    def apply(self, item: pytest.Item, hold: AppliedQuarantine) -> None:
        mode = self._settings.quarantined
        item.stash[NOTE] = hold.note
        if mode != "ignore":
            item.stash[HOLD] = hold
        if not hold.lets_run(mode):
            _skip(item, hold.skip_reason)

    def _mention_missing_registry(self) -> None:
        registry = self._settings.registry
        # A project need not have the default one, but a path that somebody typed may be a mistake.
        if registry != self._settings.root / "gpuflaky.toml":
            from pytest_gpuflaky.records.model import Notice

            self.notices.append(Notice(f"The registry {registry} does not exist, so it quarantines nothing."))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._worker_refused |= hasattr(report, _USAGE_ERROR)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        # When every worker dies before collecting, xdist too reports that there are no tests.
        self._worker_died |= error is not None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        no_tests = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and not self._worker_died
        if self._worker_refused:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif no_tests and self._settings.quarantined == "only":
            session.exitstatus = pytest.ExitCode.OK  # An empty quarantine is no error.


def apply_markers(config: pytest.Config, items: list[pytest.Item]) -> None:
    """All that the plugin does when it is installed but not switched on."""
    from pytest_gpuflaky.quarantine.decision import Quarantine

    quarantine = Quarantine.of_markers_alone(config.rootpath)
    try:
        for item, entries in marker_entries(items):
            hold = quarantine.hold(entries)
            if not hold:
                continue
            if hold.lets_run("skip"):
                item.stash[HOLD] = hold
            else:
                _skip(item, hold.skip_reason)
    except InputError as error:
        _refuse(config, items, error)
    notices = quarantine.notices()
    if notices or any(HOLD in item.stash for item in items):
        config.pluginmanager.register(_MarkersAlone(notices))


class _MarkersAlone:
    """While the plugin is off: honours `max_miss`, and says why a marker does not apply, or soon will not."""

    def __init__(self, notices: list[Notice]) -> None:
        from pytest_gpuflaky.values.mismatch import measure_miss  # Now: a test may block imports.

        self._notices = notices
        self._measure = measure_miss

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        from pytest_gpuflaky.support.text import plain_line

        for notice in self._notices:
            terminalreporter.write_line(f"gpuflaky: {plain_line(notice.text)}", yellow=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        hold = item.stash.get(HOLD, None)
        # A failure in plain text is another plugin's, such as pytest-check's list of soft assertions.
        own = report.failed and not isinstance(report.longrepr, str)
        if hold and own and call.excinfo and hold.excuses(None, self._measure(call.excinfo.value)):
            report.outcome = "skipped"
            report.wasxfail = hold.skip_reason
        return report


def marker_entries(items: list[pytest.Item]) -> Iterator[tuple[pytest.Item, tuple[Entry, ...]]]:
    """Each marked item with its markers as entries, the closest first."""
    inherited: dict[object, _Marks] = {None: []}
    parsed: dict[tuple[int, str], Entry] = {}
    for item in items:
        parent = item.parent
        marks = inherited.get(parent)
        if marks is None:
            found = parent.iter_markers_with_node(MARKER) if parent else ()
            marks = inherited[parent] = [(mark, node.nodeid) for node, mark in found]
        for mark in item.own_markers:
            if mark.name == MARKER:
                marks = [(mark, _bearer(item, mark)), *marks]
        if marks:
            for mark, bearer in marks:
                if (id(mark), bearer) not in parsed:
                    parsed[id(mark), bearer] = _read_mark(mark, bearer)
            yield item, tuple(parsed[id(mark), bearer] for mark, bearer in marks)


def _bearer(item: pytest.Item, mark: pytest.Mark) -> str:
    """The node id on which a marker was written. A function's is copied to its cases, yet counts once."""
    from pytest_gpuflaky.support.nodeids import without_group

    if isinstance(item, pytest.Function) and item.parent:
        on_function = getattr(item.function, "pytestmark", ())
        if isinstance(on_function, list) and any(mark is other for other in on_function):
            return f"{item.parent.nodeid}::{item.originalname}"
    return without_group(item.nodeid)


def _read_mark(mark: pytest.Mark, bearer: str) -> Entry:
    from pytest_gpuflaky.quarantine.entry import read_marker

    try:
        return read_marker(bearer, mark.args, mark.kwargs)
    except ValueError as error:
        raise InputError(f"{bearer}: bad {MARKER} marker: {error}") from None


def _skip(item: pytest.Item, reason: str) -> None:
    # Not `add_marker`: with "skip" among a test's keywords, `-rs` leaves out its line number.
    item.own_markers.insert(0, pytest.mark.skip(reason=reason).mark)
    if not isinstance(item, pytest.Function):
        path, line, name = item.reportinfo()
        if line is None:
            # pytest stops with an internal error on a skip mark for an item that has no line.
            item.reportinfo = lambda: (path, 0, name)  # type: ignore[method-assign]


def _keep_only_held(config: pytest.Config, items: list[pytest.Item], listed: set[pytest.Item]) -> None:
    # xdist's workers must collect the same tests, though a condition may hold on only some of their cards.
    kept = listed
    if not hasattr(config, "workerinput"):
        kept = {item for item in listed if HOLD in item.stash}
    for item in kept:
        if HOLD not in item.stash:
            _skip(item, "not in GPU quarantine on this worker")
    if dropped := [item for item in items if item not in kept]:
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item in kept]


def _refuse(config: pytest.Config, items: list[pytest.Item], error: InputError) -> None:
    items.clear()
    if not hasattr(config, "workerinput"):
        raise pytest.UsageError(str(error)) from None
    # xdist would show a worker's UsageError as a crash, with a traceback.
    extra: dict[str, Any] = {_USAGE_ERROR: True}
    config.hook.pytest_collectreport(report=pytest.CollectReport(MARKER, "failed", str(error), [], **extra))
