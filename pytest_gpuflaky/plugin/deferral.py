"""A successor that imports every module at once, but builds a file's tests only when it reaches them."""

import contextlib
import io
import warnings
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

import pytest

from pytest_gpuflaky.plugin.deferrable import Deferrable, fingerprint
from pytest_gpuflaky.plugin.ingredients import Ingredients
from pytest_gpuflaky.plugin.packing import PackedWarning
from pytest_gpuflaky.plugin.quarantining import Quarantining
from pytest_gpuflaky.plugin.selection import Frozen, Pool, Unbuilt
from pytest_gpuflaky.plugin.supervised import Supervised

_CHANGED = "New processes build every test at once, because those of {} came out differently when built late."


class Deferral:
    def __init__(self, process: Supervised, quarantining: Quarantining, deferrable: Deferrable) -> None:
        self._process, self._quarantining, self._deferrable = process, quarantining, deferrable
        self.modules: dict[str, pytest.Module] = {}
        """By path, those whose tests were left out of the collection."""
        self._ingredients: dict[str, Ingredients] = {}
        self._selection: Sequence[Frozen] = ()
        self._positions: dict[str, list[int]] = defaultdict(list)
        self._built: dict[int, pytest.Item] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> None:
        if type(collector) is pytest.Module and str(collector.path) in self._deferrable.fingerprints:
            # In place of its method, so that pytest handles a failed import as ever.
            collector.collect = partial(self._only_import, collector)  # type: ignore[method-assign]

    def _only_import(self, module: pytest.Module) -> Any:
        __tracebackhide__ = True
        del module.collect
        module.obj  # noqa: B018
        if not module.config.pluginmanager.is_registered(self):
            return module.collect()  # The import left a template, and this copy of it has another job.
        self._ingredients[str(module.path)] = Ingredients(module)
        self.modules[str(module.path)], self._process.collects_partly = module, True
        return []

    def take_over(self, selection: Sequence[Frozen], heard: Sequence[PackedWarning]) -> None:
        """Make up for what a whole collection would have told the user. `heard` is what this one did."""
        self._selection = selection
        for position, frozen in enumerate(selection):
            self._positions[frozen.path].append(position)
        self._quarantining.notices[:] = self._deferrable.notices
        # Not by their text, which may hold an address.
        known = Counter(warning._replace(text="") for warning in heard)
        for warning in self._deferrable.warnings:
            known[key := warning._replace(text="")] -= 1
            if known[key] < 0:
                warning.announce(self._process.config.hook, "collect", "")

    def item_at(self, position: int) -> pytest.Item:
        if position not in self._built:
            self._build(self._selection[position].path)
        return self._built[position]

    def _build(self, path: str) -> None:
        module, found = self.modules[path], {}
        with contextlib.suppress(Exception, pytest.skip.Exception, pytest.fail.Exception), _quietly():
            items = list(_items_of(module))
            self._quarantining.hold(items)
            alike = fingerprint(items, Pool()) == self._deferrable.fingerprints[path]
            if alike and self._ingredients.pop(path).are_unchanged_for(items):
                found = {item.nodeid: item for item in items}
        if not found:
            self._process.carry(deferrable=None, building=_CHANGED.format(module.nodeid))
        for position in self._positions[path]:
            frozen = self._selection[position]
            self._built[position] = found.get(frozen.nodeid) or Unbuilt.of(module.session, frozen)
            self._process.place(self._built[position], position)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """`--nf` would take the tests that pytest did not see in collection for new ones."""
        yield
        cache = getattr(session.config, "cache", None)
        if cache and self.modules and not hasattr(session.config, "workerinput"):
            ids = (frozen.nodeid for frozen in self._selection if frozen.path in self.modules)
            cache.set("cache/nodeids", sorted({*cache.get("cache/nodeids", []), *ids}))


def _items_of(collector: pytest.Collector) -> Iterator[pytest.Item]:
    for node in list(collector.collect()):
        if isinstance(node, pytest.Item):
            yield node
        else:
            yield from _items_of(node)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The first process has shown all of this."""
    nowhere = io.StringIO()
    with warnings.catch_warnings(), contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        warnings.simplefilter("ignore")
        yield
