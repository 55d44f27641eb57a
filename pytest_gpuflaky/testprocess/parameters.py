"""Tell a test's parameters from those of its other cases, in a way that holds in another process."""

import ast
import contextlib
import enum
import functools
import gc
import itertools
import re
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import pytest

_DEPTH, _WIDTH = 3, 24
_NUMBER = re.compile(r"_\d+$")
# pytest only numbers these in an id, and a set orders them by address.
_TORCH_CONSTANTS = ("dtype", "layout", "memory_format", "qscheme")


def parameters_of(item: Any) -> Mapping[str, object]:
    """A loop or `parameterized.expand` makes `test_0`, `test_1` and so on, which hold their own."""
    if callspec := getattr(item, "callspec", None):
        params: Mapping[str, object] = callspec.params
        return params
    if not (isinstance(item, pytest.Function) and _NUMBER.search(item.name)):
        return {}
    function = getattr(getattr(item.parent, "obj", None), item.name, None)
    if type(function) is not FunctionType or not (function.__defaults__ or function.__closure__):
        return {}
    cells = gc.get_referents(*function.__closure__ or ())
    held: list[Any] = [*(function.__defaults__ or ()), *cells, function.__code__.co_firstlineno]
    for _ in range(2):  # As far as a case's arguments, in `(args, kwargs)`.
        held = [
            part for each in held for part in (each[:_WIDTH] if issubclass(type(each), tuple) else [each])
        ]
    return {str(position): each for position, each in enumerate(held)}


def family(nodeid: str, parameters: str) -> str:
    """What the cases of one function have in common. `parameters` is empty if the test has none."""
    path, _, name = nodeid.partition("::")
    name, bracket, _ = name.partition("[")
    return f"{path}::{_NUMBER.sub('[', name) if parameters and not bracket else name}"


def _is_torch_constant(kind: type) -> bool:
    return kind.__name__ in _TORCH_CONSTANTS and kind.__module__ == "torch"


def describe(value: Any, depth: int = _DEPTH) -> str:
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
    if kind is FunctionType:
        code, cells = value.__code__, value.__closure__ or ()
        held = (code.co_consts, code.co_names, value.__defaults__, [cell.cell_contents for cell in cells])
        return f"{value.__qualname__}:{code.co_firstlineno}{describe(held, depth) if depth else ''}"
    if depth and kind is MethodType:
        return f"{value.__name__}{describe(value.__self__, depth)}"
    if kind is BuiltinFunctionType:
        return str(value.__name__)
    if _is_torch_constant(kind):
        return repr(value)
    if depth and kind is functools.partial:
        return describe((value.func, value.args, value.keywords), depth)
    if depth and kind in (tuple, list):
        return f"({','.join(describe(each, depth - 1) for each in value[:_WIDTH])})"
    if depth and kind is dict:
        return describe([part for pair in itertools.islice(value.items(), _WIDTH) for part in pair], depth)
    if depth == _DEPTH and kind.__getattribute__ is object.__getattribute__:
        return f"{kind.__name__}{describe(_fields(value), 1)}"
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


def may_have_swapped(items: Sequence[Any]) -> bool:
    """Whether cases that look alike have come out of a set. Those from a list keep their order."""
    first, *others = map(parameters_of, items)
    # Those with an id of their own are told apart by it.
    names = [name for name in first if any(each.get(name) is not first[name] for each in others)]
    numbered = all(any(re.search(rf"{name}\d", item.name) for name in names) for item in items)
    if not numbered and not all(item.name.rstrip("]")[-1:].isdigit() for item in items):
        return False
    values = [
        first[name] for name in names if type(first[name]) not in (str, bytes, int, float, bool, type(None))
    ]
    if not values:
        return False
    holders = gc.get_referrers(*values)
    holders += gc.get_referrers(*(each for each in holders if isinstance(each, tuple)))
    return any(type(each) in (set, frozenset) for each in holders) or _is_made_from_a_set(items[0])


def _is_made_from_a_set(item: pytest.Item) -> bool:
    """For a set that is gone, as after `list(set(...))`: follow the names in its decorators or loop."""
    statements: list[ast.stmt] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        statements = ast.parse(item.path.read_bytes()).body
    names = {node.name.partition("[")[0] for node in item.listchain()}
    names |= {_NUMBER.sub("", item.name), *getattr(item, "fixturenames", ())}
    definitions = (node for statement in statements for node in ast.walk(statement))
    todo: list[ast.AST] = [
        decorator
        for node in definitions
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name in names
        for decorator in node.decorator_list
    ]
    if not hasattr(item, "callspec"):
        todo += [statement.iter for statement in statements if isinstance(statement, ast.For)]
    for node in todo:
        called = getattr(getattr(node, "func", None), "id", None)
        if isinstance(node, ast.Set | ast.SetComp) or called in ("set", "frozenset"):
            return True
        if isinstance(node, ast.Name):
            defining = [statement for statement in statements if _defines(statement, node.id)]
            statements = [statement for statement in statements if statement not in defining]
            todo += defining
        elif called != "sorted":
            todo += ast.iter_child_nodes(node)
    return False


def _defines(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.FunctionDef):
        return statement.name == name
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    return any(getattr(target, "id", None) == name for target in targets)
