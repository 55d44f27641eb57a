"""Freeze the tests that the first process selected, and find them again in a later one."""

import contextlib
import enum
import functools
import inspect
import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

import pytest

from pytest_gpuflaky.ipc.messages import RunState, SelectedTest
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess

_DEPTH, _WIDTH, _LONG = 3, 24, 80
# pytest only numbers these in an id, and a set orders them by address.
_TORCH_CONSTANTS = ("dtype", "layout", "memory_format", "qscheme")


class Match(NamedTuple):
    item: pytest.Item
    same_parameters: bool


class CollectedTests:
    """Every test that was collected, before a hook could shard, sample or shuffle them."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[pytest.Item, str, int]] = {}
        self._counts: Counter[str] = Counter()
        self._digests: dict[int, str] = {}

    def add(self, items: Sequence[pytest.Item]) -> None:
        known, counts = self._items, self._counts
        for item in items:
            if id(item) not in known:
                nodeid = item.nodeid
                occurrence = counts.get(nodeid, 0)
                known[id(item)], counts[nodeid] = (item, nodeid, occurrence), occurrence + 1

    def freeze(self, selected: Sequence[pytest.Item]) -> list[tuple[str, int, str, str]]:
        """Tests that were added, as plain tuples, which the supervisor can read without pytest."""
        return [(*self._items[id(item)][1:], self.parameters(item), str(item.path)) for item in selected]

    def find(self, selection: Sequence[SelectedTest], to_run: Sequence[bool]) -> list[Match | None]:
        by_id = {(nodeid, occurrence): item for item, nodeid, occurrence in self._items.values()}
        matches: list[Match | None] = []
        unsettled = defaultdict(list)
        for position, selected in enumerate(selection):
            item = by_id.get(selected[:2])
            if item is not None and self.parameters(item) == selected.parameters:
                matches.append(Match(item, True))
            else:
                matches.append(None)
                unsettled[_family(selected.nodeid)].append(position)
        if unsettled:
            taken = {id(match.item) for match in matches if match}
            free = defaultdict(list)
            for key, (item, nodeid, _) in self._items.items():
                if key not in taken:
                    free[_family(nodeid)].append(item)
            for family, positions in unsettled.items():
                cases = {position: selection[position] for position in positions}
                for position, match in self._pair(cases, free[family], to_run).items():
                    matches[position] = match
        return matches

    def _pair(
        self, cases: dict[int, SelectedTest], free: list[pytest.Item], to_run: Sequence[bool]
    ) -> dict[int, Match]:
        """The cases of one function whose ids or parameters came out differently this time."""
        found: dict[int, Match] = {}
        for same_parameters in (True, False):
            waiting = defaultdict(list)
            for item in reversed(free):
                waiting[self.parameters(item) if same_parameters else self._items[id(item)][1]].append(item)
            for position, selected in cases.items():
                candidates = waiting[selected.parameters if same_parameters else selected.nodeid]
                if position not in found and candidates:
                    found[position] = Match(candidates.pop(), same_parameters)
            used = {id(match.item) for match in found.values()}
            free = [item for item in free if id(item) not in used]
        rest = [position for position in cases if position not in found]
        # If none of them has run, running each of the new cases is what a plain run would do.
        if len(rest) == len(free) and all(to_run[position] for position in rest):
            found.update({position: Match(item, False) for position, item in zip(rest, free, strict=True)})
        return found

    def parameters(self, item: pytest.Item) -> str:
        callspec = getattr(item, "callspec", None)
        return ",".join([self.digest(value) for value in callspec.params.values()]) if callspec else ""

    def digest(self, value: object) -> str:
        digest = self._digests.get(id(value))
        if digest is None:
            try:
                digest = _describe(value, _DEPTH)
            except Exception:  # A proxy, say, whose `__dict__` is a property.
                digest = type(value).__name__
            if len(digest) > _LONG:
                digest = f"{zlib.crc32(digest.encode(errors='replace')):x}"
            self._digests[id(value)] = digest
        return digest


def _family(nodeid: str) -> str:
    path, _, name = nodeid.partition("::")
    return f"{path}::{name.partition('[')[0]}"


def names_a_test(config: pytest.Config) -> bool:
    """pytest then builds that file's tests to find it, so none can be left out."""
    return any("::" in argument for argument in config.args)


def _is_torch_constant(kind: type) -> bool:
    return kind.__name__ in _TORCH_CONSTANTS and kind.__module__ == "torch"


def _describe(value: Any, depth: int) -> str:
    """Runs none of the project's code: the repr of a tensor would wait for the GPU."""
    kind: Any = type(value)
    if kind in (str, bytes):
        return repr(value[:4096])
    if kind is int:
        return hex(value)
    if kind in (float, bool, complex) or value is None:
        return repr(value)
    if issubclass(kind, enum.Enum):
        return str(value._name_)
    if issubclass(kind, type):
        return str(value.__qualname__)
    if kind is type(_describe):
        return f"{value.__qualname__}:{value.__code__.co_firstlineno}"
    if _is_torch_constant(kind):
        return repr(value)
    if depth and kind is functools.partial:
        return _describe((value.func, value.args, value.keywords), depth)
    if depth and kind in (tuple, list):
        return f"({','.join(_describe(each, depth - 1) for each in value[:_WIDTH])})"
    if depth and kind is dict:
        return _describe([part for pair in itertools.islice(value.items(), _WIDTH) for part in pair], depth)
    if depth == _DEPTH and kind.__getattribute__ is object.__getattribute__:
        return f"{kind.__name__}{_describe(_fields(value), 1)}"
    return str(kind.__name__)


def _fields(value: Any) -> list[object]:
    kind: Any = type(value)
    fields = dict(vars(value)) if kind.__dictoffset__ else {}
    public = [each for name, each in fields.items() if not str(name).startswith("_")]
    if public or kind.__hash__ is not object.__hash__:
        return public
    # A set orders these by address, so only what they hide can tell them apart in another process.
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    slots = [getattr(value, name, None) for name, each in members if type(each) is MemberDescriptorType]
    return [*fields.values(), *slots]


class Narrowing:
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
