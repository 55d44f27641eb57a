"""Hard-wired devices and backends.

A string such as "cuda" is followed to where it ends up: used as a device, or only compared or shown.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from pytest_gpuflaky.lint.rules import Hit, Rule
from pytest_gpuflaky.support.source import Mentions, PythonSource, assignments, last_name

_TORCH_CUDA = re.compile(r"(?:^|\.)torch\.cuda(?:\.(?P<member>[\w.]+))?$")
# A computed part of a string is written {}.
_DEVICE = re.compile(r"cuda(?::(?:\d*|\{[^{}]*\}|%[dis]))?|cuda\{\}")
_BACKEND = re.compile(r"(?:[\w{}]+:[\w{}]+, ?)*(?:[\w{}]+:)?(?:nccl|NCCL)(?:, ?[\w{}]+:[\w{}]+)*")
_DOTTED_PATH = re.compile(r"[\w.]+\.cuda(?:\.[\w.]+)?")

_AVAILABILITY = frozenset(
    {
        "device_count",
        "get_arch_list",
        "get_device_capability",
        "is_available",
        "is_bf16_supported",
        "is_initialized",
        "is_tf32_supported",
        "nccl.is_available",
    }
)
_DESCRIPTIONS = ("get_device_name", "get_device_properties", "nccl.version")
_INSPECTORS = frozenset({"hasattr", "getattr", "setattr", "object", "isinstance"})

_ADVICE = {
    Rule.CUDA_METHOD: "use `.to(device)`",
    Rule.TORCH_CUDA: "use `torch.accelerator` or `torch.get_device_module()`",
    Rule.DEVICE_STRING: "choose the device in one place and pass it in",
    Rule.NCCL_BACKEND: "choose the backend from the device",
    Rule.STRICT: "keep such code in one device module",
}


WORDS = ("cuda", "nccl", "NCCL")

_CHECK = re.compile(
    r".*\bcuda\.(?:is_available|is_initialized|device_count)|.*\bis_nccl_available"
    r"|(?:.*\.)?_?(?:is_)?(?:torch_)?cuda_(?:is_)?available|(?:.*\.)?(?:has|have|test)_cuda",
    re.IGNORECASE,
)
_LEAVES = frozenset({"exit", "skip", "skipTest", "xfail"})
_SKIPS_WHEN = {"skipif": True, "skipIf": True, "skipUnless": False}


@dataclass(frozen=True)
class Role:
    """How to tell that a string is used as a device, or as a backend."""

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


def hard_wired_devices(source: PythonSource, device_module: str | None) -> Iterator[Hit]:
    aliases = [name for name, target in source.aliases.items() if _TORCH_CUDA.search(target)]
    mentions = Mentions(source, [*WORDS, *aliases])
    judge = _Judge(source, mentions)
    guards = Guards(source, mentions)
    for node in mentions:
        if isinstance(node, ast.expr | ast.Import | ast.ImportFrom) and (verdict := judge.judge(node)):
            rule, subject = verdict
            if rule is not Rule.STRICT and guards.cover(node):
                rule = Rule.STRICT
            if device_module:
                advice = f"use {device_module} instead"
            else:
                advice = _ADVICE[rule]
            kind = "device"
            if _BACKEND.search(subject):
                kind = "backend"
            yield Hit(rule, node, f"`{subject}` hard-wires the {kind}; {advice}")


class _Judge:
    """Decides which device rule, if any, a node of one file breaks."""

    def __init__(self, source: PythonSource, mentions: Mentions) -> None:
        self.source = source
        self.mentions = mentions
        self.parents = mentions.parents
        self.destinations = Destinations(source, mentions)

    def judge(self, node: ast.AST) -> tuple[Rule, str] | None:
        """The rule that the node breaks, and how to name it. What only strict mode minds is `STRICT`."""
        if isinstance(node, ast.Constant | ast.JoinedStr):
            return self.judge_string(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            return _judge_import(node)
        if not isinstance(node, ast.Attribute | ast.Name):
            return None
        return self.judge_name(node)

    def judge_name(self, node: ast.Attribute | ast.Name) -> tuple[Rule, str] | None:
        parent = self.parents[node]
        # A dotted name is judged once, as a whole.
        if isinstance(parent, ast.Attribute) and last_name(node) not in ("cuda", "NCCL"):
            return None
        name = self.source.dotted_name(node)
        if found := _TORCH_CUDA.search(name):
            if isinstance(parent, ast.Attribute) or (isinstance(node, ast.Name) and self.is_shadowed(node)):
                return None
            harmless = self.only_asks(node, found["member"]) or self.destinations.is_in_gate(node)
            return Rule.STRICT if harmless else Rule.TORCH_CUDA, found[0].lstrip(".")
        if isinstance(node, ast.Name):
            return None
        if node.attr == "cuda":
            called = isinstance(parent, ast.Call) and parent.func is node
            if called:
                return (Rule.CUDA_METHOD, ".cuda()")
            return (Rule.STRICT, name.lstrip("?"))
        if name.endswith("Backend.NCCL"):
            is_backend = self.destinations.is_used_as(node, BACKEND)
            rule = Rule.NCCL_BACKEND if is_backend else Rule.STRICT
            return rule, "Backend.NCCL"
        return None

    def judge_string(self, node: ast.Constant | ast.JoinedStr) -> tuple[Rule, str] | None:
        is_text = isinstance(node, ast.JoinedStr) or isinstance(node.value, str)
        if not is_text or isinstance(self.parents[node], ast.JoinedStr | ast.Expr):
            return None
        if isinstance(node, ast.JoinedStr):
            parts = node.values
        else:
            parts = [node]
        text = "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in parts)
        if _DEVICE.fullmatch(text):
            used = self.destinations.is_used_as(node, DEVICE, certain=":" in text)
            return Rule.DEVICE_STRING if used else Rule.STRICT, ast.unparse(node)
        if _BACKEND.fullmatch(text):
            if self.destinations.is_used_as(node, BACKEND, certain=":" in text):
                return Rule.NCCL_BACKEND, ast.unparse(node)
            if text == "NCCL":
                return None
            return (Rule.STRICT, ast.unparse(node))
        if not _DOTTED_PATH.fullmatch(text):
            return None
        return (Rule.STRICT, ast.unparse(node))

    def is_shadowed(self, name: ast.Name) -> bool:
        node: ast.AST = name
        while node in self.parents:
            node = self.parents[node]
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and any(
                isinstance(argument, ast.arg) and argument.arg == name.id for argument in ast.walk(node.args)
            ):
                return True
        return not isinstance(name.ctx, ast.Load)

    def only_asks(self, node: ast.expr, member: str | None) -> bool:
        if member is None:
            parent = self.parents[node]
            return isinstance(parent, ast.Call) and last_name(parent.func) in _INSPECTORS
        if member.startswith(_DESCRIPTIONS):
            return any(isinstance(parent, ast.Compare) for _, parent in self.mentions.lineage(node))
        return member in _AVAILABILITY or member.endswith(("Error", "Exception"))


def _judge_import(node: ast.Import | ast.ImportFrom) -> tuple[Rule, str] | None:
    prefix = ""
    if isinstance(node, ast.ImportFrom):
        prefix = f"{node.module or ''}."
    for name in (prefix + alias.name for alias in node.names):
        if name == "torch.cuda.*":
            # What it brings in cannot be traced from here.
            return Rule.TORCH_CUDA, name
        if "cuda" in name.split("."):
            return Rule.STRICT, name
    return None


class Destinations:
    """Tells where a value goes, since only some uses of it tie a test to CUDA."""

    def __init__(self, source: PythonSource, mentions: Mentions) -> None:
        self.source = source
        self.lineage = mentions.lineage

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
            called = ""
            if isinstance(parent, ast.Call):
                called = last_name(parent.func)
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
            if child is not value:
                return []
            return [last_name(target)]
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


class Guards:
    """Tells whether code runs only behind a check that CUDA is there."""

    def __init__(self, source: PythonSource, mentions: Mentions) -> None:
        self._source = source
        self._parents = mentions.parents
        self._first_gates: dict[int, int | None] = {}

    def cover(self, node: ast.AST) -> bool:
        while node in self._parents:
            child = node
            node = self._parents[node]
            if self._guards(node, child):
                return True
        return False

    def _guards(self, parent: ast.AST, child: ast.AST) -> bool:
        match parent:
            case ast.IfExp(test=test, body=body) if child is not test:
                return self._proves(test, child is body)
            case ast.BoolOp(op=operator, values=values):
                earlier = takewhile(lambda value: value is not child, values)
                return any(self._proves(value, isinstance(operator, ast.And)) for value in earlier)
            case ast.If(test=test, body=body) if child is not test and self._proves(
                test, _is_in(child, body)
            ):
                return True
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if isinstance(child, ast.stmt):
                if any(map(self._skips_without_cuda, parent.decorator_list)):
                    return True
        blocks = (getattr(parent, field, None) for field in ("body", "orelse", "finalbody"))
        return isinstance(child, ast.stmt) and any(
            isinstance(block, list) and _is_in(child, block) and self._follows_a_gate(child, block)
            for block in blocks
        )

    def _follows_a_gate(self, statement: ast.stmt, block: list[ast.stmt]) -> bool:
        if id(block) not in self._first_gates:
            self._first_gates[id(block)] = next(
                (statement.lineno for statement in block if self._is_gate(statement)), None
            )
        line = self._first_gates[id(block)]
        return line is not None and line < statement.lineno

    def _is_gate(self, statement: ast.stmt) -> bool:
        """Whether, with no CUDA device, the rest of the block is left out."""
        if isinstance(statement, ast.If):
            return _leaves(statement.body[-1]) and self._proves(statement.test, False)
        marks = [value for name, value in assignments(statement) if name == "pytestmark"]
        return any(
            self._skips_without_cuda(mark) for value in marks for mark in getattr(value, "elts", [value])
        )

    def _skips_without_cuda(self, mark: ast.expr) -> bool:
        match self._source.resolve(mark):
            case ast.Call(func=function, args=[condition, *_]) if last_name(function) in _SKIPS_WHEN:
                return self._proves(condition, not _SKIPS_WHEN[last_name(function)])
        return False

    def _proves(self, test: ast.expr, outcome: bool, through_variables: bool = True) -> bool:
        """Whether this outcome of the test means that there is a CUDA device."""
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._proves(operand, not outcome, through_variables)
            case ast.BoolOp(op=operator, values=values):
                if isinstance(operator, ast.And) == outcome:
                    enough = any
                else:
                    enough = all
                return enough(self._proves(value, outcome, through_variables) for value in values)
            case ast.Compare(left=left, ops=[operator], comparators=[ast.Constant(value=int(limit))]):
                # With no device, a check gives 0 or False.
                without = {ast.Gt: limit < 0, ast.GtE: limit <= 0, ast.Lt: limit > 0, ast.LtE: limit >= 0}
                without |= {
                    ast.Eq: not limit,
                    ast.Is: not limit,
                    ast.NotEq: bool(limit),
                    ast.IsNot: bool(limit),
                }
                return without.get(type(operator), outcome) != outcome and self._proves(
                    left, True, through_variables
                )
            case ast.Call(func=function):
                return outcome and bool(_CHECK.fullmatch(self._source.dotted_name(function)))
            case ast.Name() | ast.Attribute() if through_variables and (
                values := self._values[last_name(test)]
            ):
                return all(self._proves(value, outcome, False) for value in values)
            case ast.Name() | ast.Attribute():
                # A flag from another file. `torch.cuda.is_available` with no call is always true.
                name = self._source.dotted_name(test)
                return outcome and ".cuda." not in name and bool(_CHECK.fullmatch(name))
        return False

    @cached_property
    def _values(self) -> defaultdict[str, list[ast.expr]]:
        """What the file assigns to each name or attribute, but for a plain False."""
        values = defaultdict(list)
        for statement in self._source.statements:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                    if getattr(statement.value, "value", True) is not False:
                        values[last_name(target)].append(statement.value)
        return values


def _is_in(node: ast.AST, block: list[ast.stmt]) -> bool:
    """By its line, since searching the block for each finding would be quadratic."""
    return isinstance(node, ast.stmt) and bool(block) and block[0].lineno <= node.lineno <= block[-1].lineno


def _leaves(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=function)):
            return last_name(function) in _LEAVES
    return isinstance(statement, ast.Return | ast.Raise | ast.Continue | ast.Break)
