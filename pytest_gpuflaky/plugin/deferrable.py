"""Which files' tests a successor may build late, and how it tells that they came out the same."""

import inspect
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_gpuflaky.plugin import internals
from pytest_gpuflaky.plugin.packing import PackedWarning
from pytest_gpuflaky.plugin.quarantining import NOTE
from pytest_gpuflaky.plugin.selection import Pool, is_constant, names_a_test
from pytest_gpuflaky.records.model import Notice

# Code in these could change a test, or keep something about all of them that a fixture needs.
_HOOKS_THAT_SEE_TESTS = (
    "pytest_collection",
    "pytest_collectstart",
    "pytest_make_collect_report",
    "pytest_pycollect_makeitem",
    "pytest_generate_tests",
    "pytest_make_parametrize_id",
    "pytest_itemcollected",
    "pytest_collectreport",
    "pytest_collection_modifyitems",
    "pytest_collection_finish",
    "pytest_report_collectionfinish",
)
# xdist's worker runs as `__channelexec__`.
_KNOWN_PACKAGES = ("_pytest", "pytest_gpuflaky", "xdist", "__channelexec__")
# These keep nothing. They reorder tests, or change them in a way that rules their file out.
_KNOWN_HOOKS = {
    "anyio": ("pytest_pycollect_makeitem", "pytest_collection_finish"),
    "_hypothesis_pytestplugin": ("pytest_collection_modifyitems",),
    "pytest_asyncio": ("pytest_pycollect_makeitem", "pytest_generate_tests"),
    "pytest_randomly": ("pytest_collection_modifyitems",),
}
_OPTIONS_THAT_SEE_TESTS = ("lf", "stepwise", "stepwise_skip", "stepwise_reset")
_INERT_COLLECTIONS = (list, tuple, range, set, frozenset, dict, str)


class Deferrable(NamedTuple):
    fingerprints: dict[str, int]
    """By path."""
    warnings: list[PackedWarning]
    """Those of the whole collection, like the quarantine's notices."""
    notices: list[Notice]


def survey(
    session: pytest.Session,
    pool: Pool,
    unhealthy: Iterable[str],
    warnings: list[PackedWarning],
    notices: list[Notice],
) -> dict[str, object]:
    """What the first process leaves to its successors. `unhealthy` collectors failed or were skipped."""
    try:
        reason = _obstacle(session.config)
        files = {} if reason else _fingerprint_files(session, pool, unhealthy)
    except Exception as error:  # It looks at the project's objects, and must not fail a healthy run.
        reason, files = f"looking at the tests raised {type(error).__name__}", {}
    if not files:
        reason = reason or "no file's tests are sure to come out the same later"
        return {"building": f"New processes build every test at once, because {reason}."}
    return {
        "building": f"New processes build tests only as they reach them, in {len(files)} of the files.",
        "deferrable": pickle.dumps(Deferrable(files, warnings, notices)),  # Reading it needs pytest.
    }


def _obstacle(config: pytest.Config) -> str | None:
    """Why every process has to build all the tests before it runs one."""
    if names_a_test(config):
        return "an argument names a test"
    if any(getattr(config.option, name, False) for name in _OPTIONS_THAT_SEE_TESTS):
        return "--lf and --sw choose from them all"
    for hook in _HOOKS_THAT_SEE_TESTS:
        for implementation in getattr(config.pluginmanager.hook, hook).get_hookimpls():
            module = str(getattr(implementation.function, "__module__", implementation.plugin_name))
            package = module.partition(".")[0]
            if package not in _KNOWN_PACKAGES and hook not in _KNOWN_HOOKS.get(package, ()):
                return f"{module} has a {hook} hook"
    return None


def _fingerprint_files(session: pytest.Session, pool: Pool, unhealthy: Iterable[str]) -> dict[str, int]:
    """Of the files whose tests were all selected, and are built with no project code but `ids` functions."""
    by_parent = defaultdict(list)
    for item in session.items:
        by_parent[item.parent].append(item)
    cache = getattr(session.config, "cache", None)
    # The cache turns a file that failed to import into its tests, once it is collected.
    unusual = {
        *(nodeid.partition("::")[0] for nodeid in unhealthy),
        *(cache.get("cache/lastfailed", {}) if cache else ()),
    }
    refused = {item.path for item in pool.not_simply_among(session.items)}
    by_file: dict[Path, list[pytest.Item]] = defaultdict(list)
    for parent, items in by_parent.items():
        if parent and parent.nodeid.partition("::")[0] not in unusual and _is_inert(parent, items):
            by_file[parent.path] += items
        else:
            refused.update(item.path for item in items)
    return {str(path): fingerprint(items, pool) for path, items in by_file.items() if path not in refused}


def _is_inert(parent: Any, items: Sequence[pytest.Item]) -> bool:
    chain = [node for node in parent.listchain() if not isinstance(node, pytest.Session | pytest.Directory)]
    for node in chain:
        if not internals.is_standard_python_node(node) or hasattr(node.obj, "pytest_generate_tests"):
            return False
        if inspect.isclass(node.obj) and _has_own_constructor(node.obj):
            return False
    marks = (mark for node in (*chain, *items) for mark in node.own_markers)
    # A test may change any other value. The restart that followed would hide the failures that this causes.
    values = (value for item in items if hasattr(item, "callspec") for value in item.callspec.params.values())
    return (
        all(map(internals.is_standard_python_node, items))
        and all(map(_is_inert_mark, marks))
        and all(map(is_constant, values))
    )


def _is_inert_mark(mark: pytest.Mark) -> bool:
    if mark.name == "parametrize":
        return (
            type(mark.args[1] if len(mark.args) > 1 else mark.kwargs.get("argvalues")) in _INERT_COLLECTIONS
        )
    # Hypothesis adds its mark in a hook.
    return mark.name != "hypothesis" and is_constant((*mark.args, *mark.kwargs.values()))


def _has_own_constructor(kind: Any) -> bool:
    """pytest makes the instances as it builds the tests."""
    return (
        kind.__init__ is not object.__init__ and getattr(kind.__init__, "__module__", "") != "unittest.case"
    )


def fingerprint(items: Iterable[Any], pool: Pool) -> int:
    """Of one file's tests, in any order: what a later import or test could change."""
    inherited, tests = {}, []
    for item in items:
        parent = item.parent
        if parent not in inherited:
            inherited[parent] = _marks(parent.iter_markers(), pool)
        traits = (
            item.nodeid,
            pool.parameters(item),
            item.own_markers and _marks(item.own_markers, pool),
            item.fixturenames and internals.fixture_definitions(item),
            NOTE in item.stash and item.stash[NOTE],
        )
        tests.append(ascii(traits))
    parents = sorted((parent.nodeid, marks) for parent, marks in inherited.items())
    # Not a sum of checksums, in which the same change to every test can cancel out.
    return zlib.crc32("".join([ascii(parents), *sorted(tests)]).encode())


def _marks(marks: Iterable[pytest.Mark], pool: Pool) -> list[tuple[str, ...]]:
    return [
        (mark.name, pool.digest(mark.args), pool.digest(mark.kwargs))
        for mark in marks
        if mark.name != "parametrize"
    ]
