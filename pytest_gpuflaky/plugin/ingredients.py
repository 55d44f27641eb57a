"""The very objects that a module's tests are built from. A fingerprint cannot tell them from lookalikes."""

import operator
import re
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import pytest

from pytest_gpuflaky.plugin import internals

# pytest makes fixtures of these.
_XUNIT_NAME = re.compile(r"(set_?up|tear_?down)_?(module|function|class|method)", re.IGNORECASE)
# pytest 8.0 stores those fixtures on the module or class as it builds the tests.
_PYTESTS_OWN = re.compile(r"_(Module|Class|UnitTestCase)__pytest_\w+")
_ABSENT = object()


class Ingredients:
    """Take these just after the import, which is when pytest would have built the tests."""

    def __init__(self, module: pytest.Module) -> None:
        self._module = module
        self._namespaces = list(_namespaces(module))
        self._marks = _parts_of_marks(self._namespaces)

    def are_unchanged_for(self, items: Sequence[Any]) -> bool:
        """Other globals may change: a needless restart would hide the failures that this causes."""
        names = {item.originalname for item in items}
        names.update(node.name for parent in {item.parent for item in items} for node in parent.listchain())
        namespaces = list(_namespaces(self._module))
        return (
            _same([owner for owner, _ in self._namespaces], [owner for owner, _ in namespaces])
            and _same(self._marks, _parts_of_marks(namespaces))
            and not any(
                name in names or _XUNIT_NAME.fullmatch(name) or any(map(internals.is_fixture, values))
                for (_, before), (_, now) in zip(self._namespaces, namespaces, strict=True)
                for name, values in _changes(before, now)
            )
        )


def _namespaces(module: pytest.Module) -> Iterator[tuple[object, dict[str, Any]]]:
    """Copies of those of the module, its test classes, and their bases."""
    test_case = getattr(sys.modules.get("unittest"), "TestCase", ())
    owners, seen = [module.obj], {id(object)}
    for owner in owners:
        if id(owner) not in seen:
            seen.add(id(owner))
            yield owner, (namespace := dict(vars(owner)))
            for name, value in namespace.items():
                if issubclass(type(value), type) and (
                    issubclass(value, test_case) or module.istestclass(value, name)
                ):
                    owners += value.__mro__


def _parts_of_marks(namespaces: list[tuple[object, dict[str, Any]]]) -> list[object]:
    """Every mark, and all that is in it, down to the values in a list of cases."""
    parts: list[Any] = []
    for _, namespace in namespaces:
        parts.append(namespace.get("pytestmark"))
        for value in namespace.values():
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is FunctionType and hasattr(function, "pytestmark"):
                parts.append(function.pytestmark)
    seen = set()
    for part in parts:
        kind = type(part)
        if id(part) in seen:
            continue
        seen.add(id(part))
        if kind in (list, tuple, set):
            parts += part
        elif kind is dict:
            parts += (*part, *part.values())
        elif kind in (pytest.Mark, pytest.MarkDecorator):
            parts += (part.args, part.kwargs)
    return parts


def _changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, tuple[object, object]]]:
    for name in {*before, *now}:
        values = before.get(name, _ABSENT), now.get(name, _ABSENT)
        if operator.is_not(*values) and not _PYTESTS_OWN.fullmatch(name):
            yield name, values


def _same(before: Sequence[object], now: Sequence[object]) -> bool:
    return len(before) == len(now) and all(map(operator.is_, before, now))
