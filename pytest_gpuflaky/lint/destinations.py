"""Follow a string such as "cuda" to where it ends up: used as a device, or only compared or shown."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from pytest_gpuflaky.lint.mentions import Mentions
from pytest_gpuflaky.quarantine.importers.python_source import PythonSource

WORDS = ("cuda", "nccl", "NCCL")


@dataclass(frozen=True)
class Role:
    names: re.Pattern[str]
    """Of the variables, parameters and keys that hold one."""
    calls: re.Pattern[str]
    """That take one by position."""


DEVICE = Role(
    names=re.compile(r"(?:\w*_)?(?:dev|devices?\d*|device_(?:type|name|map|str|id)|map_location)"),
    calls=re.compile(
        r"to|to_empty|autocast|GradScaler|Generator|init_device_mesh|DeviceMesh|get_device_module"
        r"|(?:\w*_)?device"
    ),
)
BACKEND = Role(
    names=re.compile(r"\w*backend(?:_name)?"),
    calls=re.compile(r"\w*(?:process_group|collective_group|backend)|new_(?:sub)?groups?|Backend"),
)

_ASKS_AVAILABILITY = re.compile(r"availab|cuda|(?:has|have)_?(?:gpu|nccl)", re.IGNORECASE)
_GATES = frozenset({"skipif", "skipIf", "skipUnless", "xfail"})
_SKIPS = frozenset({"skip", "skipTest", "SkipTest", "xfail"})
_LOOKUPS = frozenset({"get", "getattr", "getenv", "pop", "setdefault"})
_COMPARES = re.compile(r"assert(?:Not)?(?:Equal|In|Is)|(?:starts|ends)with|_?is_\w+")
_HANDLES_TEXT = re.compile(
    r"\w*(?:Error|Exception)|print|debug|info|warn(?:ing)?|error|write"
    r"|replace|split|removeprefix|l?strip|partition|find|count|len|match|search"
)


class Destinations:
    def __init__(self, source: PythonSource, mentions: Mentions) -> None:
        self.source, self.lineage = source, mentions.lineage

    def is_in_gate(self, node: ast.AST) -> bool:
        """Whether it is part of the condition for a skip."""
        return any(
            (isinstance(parent, ast.Call) and last_name(parent.func) in _GATES)
            or (isinstance(parent, ast.If) and child is parent.test and _skips(parent.body[-1]))
            for child, parent in self.lineage(node)
        )

    def is_used_as(self, node: ast.expr, role: Role, certain: bool = False) -> bool:
        """`certain`: the string can mean nothing else, as "cuda:0", so any call or variable will do."""
        if self.is_in_gate(node) or self._is_compared_or_guarded(node):
            return False
        for child, parent in self.lineage(node):
            if _passes_on(child, parent):
                continue
            if not isinstance(parent, ast.Call):
                return any(
                    role.names.fullmatch(name.lower())
                    or (certain and not isinstance(parent, ast.keyword))
                    or (name, role) in self._passed_variables
                    for name in _receivers(child, parent)
                )
            if (taken := _takes(parent, child, role, certain)) is not None:
                return taken
        return False

    def _is_compared_or_guarded(self, node: ast.AST) -> bool:
        for child, parent in self.lineage(node):
            if isinstance(parent, ast.Compare):
                return True
            if isinstance(parent, ast.IfExp) and _ASKS_AVAILABILITY.search(ast.unparse(parent.test)):
                return True
            if _passes_on(child, parent):
                continue
            called = last_name(parent.func) if isinstance(parent, ast.Call) else ""
            if called != "device":
                return bool(_COMPARES.fullmatch(called))
        return False

    @cached_property
    def _passed_variables(self) -> set[tuple[str, Role]]:
        """The variables that the file passes as a device or a backend."""
        passed: set[tuple[str, Role]] = set()
        for node in Mentions(self.source, ("device", ".to(", "backend", "group(")):
            match node:
                case ast.keyword(arg=str(name), value=ast.Name(id=variable)):
                    passed.update(
                        (variable, role) for role in (DEVICE, BACKEND) if role.names.fullmatch(name)
                    )
                case ast.Call(func=function, args=[ast.Name(id=variable), *_]):
                    name = last_name(function)
                    passed.update(
                        (variable, role) for role in (DEVICE, BACKEND) if role.calls.fullmatch(name)
                    )
        return passed


def last_name(node: ast.AST) -> str:
    """The word "device" for `device`, `self.device`, `options["device"]` and `"device"`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(key))) | ast.Constant(value=str(key)):
            return key
    return ""


def _skips(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=function)) | ast.Raise(exc=ast.Call(func=function)):
            return last_name(function) in _SKIPS
    return False


def _passes_on(child: ast.AST, parent: ast.AST) -> bool:
    """Whether the parent's value is, or is built from, the child's."""
    match parent:
        case ast.IfExp(test=test):
            return child is not test
        case ast.BinOp(left=source) | ast.ListComp(elt=source) | ast.Call(func=source):
            return child is source
        case ast.Attribute(attr="format") | ast.BoolOp() | ast.keyword(arg="default"):
            return True
        case ast.List(elts=items) | ast.Tuple(elts=items):
            # A list with other devices in it offers a choice.
            return all(any(word in ast.unparse(item) for word in WORDS) for item in items)
    return False


def _takes(call: ast.Call, argument: ast.AST, role: Role, certain: bool) -> bool | None:
    """Whether the call takes the argument in this role. None where it may return it, as `get` a default."""
    called = last_name(call.func)
    if isinstance(argument, ast.keyword) or (called in _LOOKUPS and argument in call.args[1:]):
        keys = (re.sub(r"\W", "_", last_name(key)).lower() for key in call.args if key is not argument)
        return any(map(role.names.fullmatch, keys)) or None
    if called == "load" and role is DEVICE:
        return argument in call.args[1:]
    return bool(role.calls.fullmatch(called)) or (certain and not _HANDLES_TEXT.fullmatch(called))


def _receivers(child: ast.AST, parent: ast.AST) -> list[str]:
    """The names of the variables, parameters or keys that get the child as their value."""
    match parent:
        case ast.keyword(arg=str(name)):
            return [name]
        case ast.Assign(targets=targets, value=value) if child is value:
            return [last_name(target) for target in targets]
        case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
            return [last_name(target)] if child is value else []
        case ast.For(target=target):
            return [last_name(target)]
        case ast.Dict(keys=keys, values=values):
            return [last_name(key) for key, value in zip(keys, values, strict=True) if key and value is child]
        case ast.arguments():
            positional = reversed([*parent.posonlyargs, *parent.args])
            pairs = [
                *zip(positional, reversed(parent.defaults), strict=False),
                *zip(parent.kwonlyargs, parent.kw_defaults, strict=True),
            ]
            return [argument.arg for argument, default in pairs if default is child]
    return []
