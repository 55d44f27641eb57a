"""Freeze the tests that the first process selected, and find them again in a later one."""

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.core.model import SelectedTest
from pytest_gpuflaky.ipc.messages import NO_TEST, RunState
from pytest_gpuflaky.testprocess.parameters import Digests, family, may_have_swapped, parameters_of
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess

_DIFFERENT = "its parameters were different in the new process"
_ALIKE = "its cases come from a set and look alike, so the new process could not tell which one it was"


class Match(NamedTuple):
    item: pytest.Item
    doubt: str = ""
    """Why it may be another case than the selected one, if it may."""


class CollectedTests:
    """Every test that was collected, before a hook could shard, sample or shuffle them."""

    def __init__(self) -> None:
        # All by `id(item)`. A tuple for each test would bring on further full garbage collections.
        self._items: dict[int, pytest.Item] = {}
        self._first_ids: dict[int, str] = {}
        """Its node id before any hook changed that."""
        self._occurrences: dict[int, int] = {}
        """How many earlier tests had the same."""
        self._counts: Counter[str] = Counter()
        self._digests = Digests()

    def add(self, items: Sequence[pytest.Item]) -> None:
        counts = self._counts
        for item in items:
            key = id(item)
            if key not in self._items:
                nodeid = item.nodeid
                self._items[key] = item
                self._first_ids[key] = nodeid
                self._occurrences[key] = occurrence = counts.get(nodeid, 0)
                counts[nodeid] = occurrence + 1

    def freeze(self, selected: Sequence[pytest.Item]) -> list[list[object]]:
        """A list for each field of `SelectedTest`. The supervisor can read these without pytest."""
        return [
            [self._first_ids[id(item)] for item in selected],
            [self._occurrences[id(item)] for item in selected],
            [self.parameters(item) for item in selected],
            [str(item.path) for item in selected],
        ]

    def find(
        self, selection: Sequence[SelectedTest], to_run: Sequence[bool], retried: int = NO_TEST
    ) -> list[Match | None]:
        """`retried` is the place in `selection` of a test that has run, and that is to run again."""
        by_id = {(self._first_ids[key], self._occurrences[key]): item for key, item in self._items.items()}
        matches: list[Match | None] = []
        unsettled = defaultdict(list)
        # Nearly every test comes back with the same id and the same parameters.
        for position, selected in enumerate(selection):
            item = by_id.get(selected[:2])
            if item is not None and self.parameters(item) == selected.parameters:
                matches.append(Match(item))
            else:
                matches.append(None)
                unsettled[family(selected.nodeid, selected.parameters)].append(position)
        # The others are looked for among the cases of their own function that nothing has matched yet.
        if unsettled:
            taken = {id(match.item) for match in matches if match}
            free = defaultdict(list)
            for key, item in self._items.items():
                if key not in taken:
                    free[family(self._first_id(item), self.parameters(item))].append(item)
            for name, positions in unsettled.items():
                cases = {position: selection[position] for position in positions}
                for position, match in self._pair(cases, free[name], to_run).items():
                    matches[position] = match
        self._doubt_look_alikes(matches, to_run, retried)
        if retried != NO_TEST:
            matches[retried] = self._under_its_first_id(matches[retried], selection[retried].nodeid)
        return matches

    def _under_its_first_id(self, match: Match | None, nodeid: str) -> Match | None:
        """A failure must stand under the id with which it ran, which may hold a seed."""
        if match is None:
            return None
        collected_as = self._first_id(match.item)
        if collected_as == nodeid:
            return match
        if match.doubt:
            return None
        # xdist may have added its group to the id.
        pytest_private.set_nodeid(match.item, match.item.nodeid.replace(collected_as, nodeid, 1))
        return match

    def find_added(self, selected: SelectedTest) -> Match | None:
        """For a test that the suite added as it ran: the collected one, if it only added that again."""
        items = (item for item in self._items.values() if self._first_id(item) == selected.nodeid)
        return next((Match(item, "the suite had added it to the run") for item in items), None)

    def _doubt_look_alikes(self, matches: list[Match | None], to_run: Sequence[bool], retried: int) -> None:
        """A set orders opaque objects by address, so a numbered id may now stand for another of them."""
        alike = defaultdict(list)
        for item in self._items.values():
            if parameters := self.parameters(item):
                alike[family(self._first_id(item), parameters), parameters].append(item)
        positions = {id(match.item): position for position, match in enumerate(matches) if match}
        for items in (items for items in alike.values() if len(items) > 1):
            found = [positions[id(item)] for item in items if id(item) in positions]
            waiting = [position for position in found if to_run[position] and position != retried]
            # If all of them are still to run, their order does not matter.
            if (retried in found or 0 < len(waiting) < len(items)) and may_have_swapped(items):
                for position in found:
                    match = matches[position]
                    if position == retried and match is not None:
                        matches[position] = match._replace(doubt=_ALIKE)
                    else:  # Not even replayed: it may be the faulty case now, and be blamed for that.
                        matches[position] = None

    def _pair(
        self, cases: dict[int, SelectedTest], free: list[pytest.Item], to_run: Sequence[bool]
    ) -> dict[int, Match]:
        """The cases of one function whose ids or parameters came out differently this time."""
        found: dict[int, Match] = {}
        # The same parameters make the same case, whatever its id. The same id alone leaves a doubt.
        for key_of, field, doubt in (
            (self.parameters, "parameters", ""),
            (self._first_id, "nodeid", _DIFFERENT),
        ):
            waiting = defaultdict(list)
            for item in reversed(free):
                waiting[key_of(item)].append(item)
            for position, selected in cases.items():
                candidates = waiting[getattr(selected, field)]
                if position not in found and candidates:
                    found[position] = Match(candidates.pop(), doubt)
            used = {id(match.item) for match in found.values()}
            free = [item for item in free if id(item) not in used]
        rest = [position for position in cases if position not in found]
        # If none of them has run, running each of the new cases is what a plain run would do.
        if len(rest) == len(free) and all(to_run[position] for position in rest):
            found.update(
                {position: Match(item, _DIFFERENT) for position, item in zip(rest, free, strict=True)}
            )
        return found

    def _first_id(self, item: pytest.Item) -> str:
        return self._first_ids[id(item)]

    def parameters(self, item: pytest.Item) -> str:
        parameters = parameters_of(item)
        if not parameters:
            return ""
        return ",".join(map(self._digests.of, parameters.values()))


def names_a_test(config: pytest.Config) -> bool:
    """pytest then builds that file's tests to find it, so none can be left out."""
    return any("::" in argument for argument in config.args)


class Narrowing:
    """Builds only the items that a retry needs. Every module is still imported, for its side effects."""

    def __init__(self, process: SupervisedProcess, wanted: Sequence[SelectedTest]) -> None:
        self._process = process
        self._paths = {selected.path for selected in wanted}
        self._names = {
            name
            for selected in wanted
            for name in selected.nodeid.partition("::")[2].partition("[")[0].split("::")
        }

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.Module) or str(collector.path) in self._paths:
            return None
        self._note()
        with contextlib.suppress(Exception, pytest.skip.Exception, pytest.fail.Exception):
            if collector.path.suffix == ".py":
                collector.obj  # noqa: B018
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str, obj: object) -> list[pytest.Item] | None:
        if name in self._names or not inspect.isfunction(obj):
            return None
        self._note()
        return []

    def _note(self) -> None:
        self._process.collects_partly = True
        if not self._process.state.narrowed:
            self._process.carry(RunState(narrowed=True))
