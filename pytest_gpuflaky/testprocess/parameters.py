"""Tell a test's parameters from those of its other cases, in a way that holds in another process.

A retry on other parameters is another test, so they are compared by content. None of the project's code
runs for that: the `repr` of a tensor would wait for the GPU.
"""

import ast
import contextlib
import ctypes
import enum
import functools
import gc
import marshal
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import pytest

_MOST_ARGUMENTS = 24
_LONGEST_DIGEST = 80
# What bounds the cost of one parameter. Objects lead to much that is no part of a test's data, such as
# loggers and clocks, so they are not followed far.
_MOST_PARTS = 20_000
_CONTAINER_DEPTH = 12
_OBJECT_DEPTH = 2
_WHOLE_BYTES = 1 << 24
_SAMPLES = 1 << 16
_PLAIN = frozenset((str, bytes, int, float, bool, complex, type(None)))
_TENSOR_MODULES = ("torch", "torch.nn.parameter")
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
            part
            for value in held
            for part in (value[:_MOST_ARGUMENTS] if issubclass(type(value), tuple) else [value])
        ]
    return {str(position): value for position, value in enumerate(held)}


def family(nodeid: str, parameters: str) -> str:
    """What the cases of one function have in common. `parameters` is empty if the test has none."""
    path, _, name = nodeid.partition("::")
    name, bracket, _ = name.partition("[")
    if parameters and not bracket:
        name = _NUMBER.sub("[", name)
    return f"{path}::{name}"


class Digests:
    """Gives each parameter a short text that is equal for equal content."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}
        """Parameters and arrays, since one is often part of many cases. Held, so that no id is used again."""
        self._parts_left = 0

    def of(self, value: object) -> str:
        if id(value) not in self._known:
            self._parts_left = _MOST_PARTS
            digest = self._describe(value, _CONTAINER_DEPTH, _OBJECT_DEPTH)
            if len(digest) > _LONGEST_DIGEST:
                digest = _checksum(digest.encode(errors="replace"))
            self._known[id(value)] = (value, digest)
        return self._known[id(value)][1]

    def _describe(self, value: Any, depth: int, objects: int) -> str:
        """`depth` more containers may be opened, and `objects` more objects."""
        kind: Any = type(value)
        self._parts_left -= 1
        # A proxy, say, whose `__dict__` is a property, is known by its type alone.
        with contextlib.suppress(Exception):
            if (text := _describe_constant(value)) is not None:
                return text
            if _is_array(kind):
                if id(value) not in self._known:
                    self._known[id(value)] = (value, _checksum(self._describe_array(value).encode()))
                return self._known[id(value)][1]
            if depth and self._parts_left > 0:
                return self._describe_parts(value, depth - 1, objects)
        return str(kind.__name__)

    def _describe_parts(self, value: Any, depth: int, objects: int) -> str:
        kind: Any = type(value)
        # With the base's own methods, since a subclass may have others.
        if issubclass(kind, tuple):
            return self._describe_all(list(tuple.__iter__(value)), depth, objects)
        if issubclass(kind, list):
            return self._describe_all(list.copy(value), depth, objects)
        if issubclass(kind, dict):
            return self._describe_all([*dict.keys(value), *dict.values(value)], depth, objects)
        if kind in (set, frozenset):
            return str(sorted(self._describe(member, depth, objects) for member in value))
        if kind is functools.partial:
            return self._describe_all([value.func, value.args, value.keywords], depth, objects)
        if kind is MethodType:
            return f"{value.__name__}{self._describe(value.__self__, depth, objects)}"
        if kind is FunctionType:
            code = value.__code__
            cells = gc.get_referents(*value.__closure__ or ())
            held = []
            if objects:
                held = [code.co_consts, code.co_names, value.__defaults__, cells]
            # A closure holds whatever its maker had at hand, such as a cache.
            inside = self._describe_all(held, min(depth, 2), 0)
            return f"{value.__qualname__}:{code.co_firstlineno}{inside}"
        if objects and kind.__getattribute__ is object.__getattribute__:
            return f"{kind.__name__}{self._describe_all(_fields(value), depth, objects - 1)}"
        return str(kind.__name__)

    def _describe_all(self, parts: list[Any], depth: int, objects: int) -> str:
        if _PLAIN.issuperset(map(type, parts)):
            # Version 2 is the last whose bytes depend on the values alone.
            return _checksum(marshal.dumps(parts, 2))
        described = (self._describe(part, depth, objects) for part in parts[: max(self._parts_left, 0)])
        return f"({','.join(described)})"

    def _describe_array(self, value: Any) -> str:
        if type(value).__module__ in _TENSOR_MODULES:
            return _describe_tensor(value)
        array = content = sys.modules["numpy"].asarray(value)
        if array.nbytes > _WHOLE_BYTES:
            content = array.flat[:: array.size // _SAMPLES + 1]
        if array.dtype.hasobject or array.dtype.names:  # Their bytes hold addresses, or padding.
            digest = self._describe_all(content.ravel().tolist(), _CONTAINER_DEPTH, 1)
        elif array.dtype.char in "gG":  # So do those of a long double.
            digest = _checksum(content.astype(complex).tobytes())
        else:
            digest = _checksum(content.tobytes())
        return f"{array.dtype.str}{array.shape}{digest}"


def _describe_constant(value: Any) -> str | None:
    kind: Any = type(value)
    if kind is int:
        return hex(value)  # `repr` refuses a very long one.
    if kind in _PLAIN or kind in (range, bytearray):
        return repr(value)
    if issubclass(kind, enum.Enum):
        return str(value._name_)
    if issubclass(kind, type):
        return str(value.__qualname__)
    if kind is BuiltinFunctionType:
        return str(value.__name__)
    if kind.__name__ in _TORCH_CONSTANTS and kind.__module__ == "torch":
        return repr(value)
    return None


def _is_array(kind: type) -> bool:
    """A tensor's subclass is left out, since it may compute its attributes."""
    if kind.__module__ in _TENSOR_MODULES:
        return kind.__name__ in ("Tensor", "Parameter")
    return any(
        base.__module__ == "numpy" and base.__name__ in ("ndarray", "generic") for base in kind.__mro__
    )


def _describe_tensor(tensor: Any) -> str:
    """Only a tensor on the CPU is read. One on a GPU is known by its type and shape."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        shape = tuple(tensor.shape)
        head = f"{tensor.dtype}{shape}"
        if tensor.device.type != "cpu" or tensor.layout is not torch.strided or not tensor.numel():
            return head
        last = sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
        length = (last + 1) * tensor.element_size()
        address = tensor.data_ptr()
        # A storage that was resized or never allocated no longer holds what the shape promises.
        offset = tensor.storage_offset() * tensor.element_size()
        if not address or offset + length > tensor.untyped_storage().nbytes():
            return head
        content = memoryview((ctypes.c_char * length).from_address(address)).cast("B")
    if length > _WHOLE_BYTES:
        # An odd step reaches every byte of the elements, and not only the same one of each.
        content = content[:: length // _SAMPLES | 1]
    return f"{head}{_checksum(content.tobytes())}"


def _checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):x}"


def _fields(value: Any) -> list[object]:
    kind: Any = type(value)
    fields = {}
    if kind.__dictoffset__:
        fields = dict(vars(value))
    public = [field for name, field in fields.items() if not str(name).startswith("_")]
    if public or kind.__hash__ is not object.__hash__:
        return public
    # A set orders these by address, so only what they hide can tell them apart in another process.
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    slots = [getattr(value, name, None) for name, member in members if type(member) is MemberDescriptorType]
    return [*fields.values(), *slots]


def may_have_swapped(items: Sequence[Any]) -> bool:
    """Whether cases that look alike have come out of a set. Those from a list keep their order."""
    first, *others = map(parameters_of, items)
    # Those with an id of their own are told apart by it.
    names = [name for name in first if any(other.get(name) is not first[name] for other in others)]
    numbered = all(any(re.search(rf"{name}\d", item.name) for name in names) for item in items)
    if not numbered and not all(item.name.rstrip("]")[-1:].isdigit() for item in items):
        return False
    values = [first[name] for name in names if type(first[name]) not in _PLAIN]
    if not values:
        return False
    holders = gc.get_referrers(*values)
    holders += gc.get_referrers(*(holder for holder in holders if isinstance(holder, tuple)))
    return any(type(holder) in (set, frozenset) for holder in holders) or _is_made_from_a_set(items[0])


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
