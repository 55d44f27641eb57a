"""Find the skips and xfails in a Python file that apply whatever the machine."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_gpuflaky.source.python import PythonSource, assignments, inner_statements

Form = Literal["mark", "parameter", "call"]
Function = ast.FunctionDef | ast.AsyncFunctionDef

# The value that the first argument must have for the skip to be unconditional; None if it takes no condition.
_MARKS = {
    "pytest.mark.skip": None,
    "pytest.mark.skipif": True,
    "pytest.mark.xfail": True,
    "unittest.skip": None,
    "unittest.skipIf": True,
    "unittest.skipUnless": False,
}
_CALLS = frozenset(
    {"pytest.skip", "pytest.xfail", "self.skipTest", "unittest.SkipTest", "unittest.case.SkipTest"}
)
_RUN_BY_PYTEST = re.compile(r"test|set[uU]p")


@dataclass(frozen=True)
class Skip:
    node: ast.expr
    kind: Literal["skip", "xfail"]
    form: Form
    scope: tuple[str, ...]
    """The names of the classes and the function that it applies to; empty for the whole module."""
    reason: str

    @property
    def lines(self) -> range:
        return range(self.node.lineno, (self.node.end_lineno or self.node.lineno) + 1)

    def comments(self, source: PythonSource) -> str:
        """Those on its own lines, and the block of them just above."""
        first = self.node.lineno
        while first > 1 and source.lines[first - 2].lstrip().startswith("#"):
            first -= 1
        lines = range(first, self.lines.stop)
        if not any("#" in source.lines[line - 1] for line in lines):
            return ""
        return "\n".join(source.comments.get(line, "")[1:] for line in lines)


def may_have_skips(text: str) -> bool:
    uses_a_framework = "pytest" in text or "unittest" in text
    return "skipTest" in text or (
        uses_a_framework and any(word in text for word in ("skip", "Skip", "xfail"))
    )


def unconditional_skips(source: PythonSource) -> list[Skip]:
    return list(_Finder(source).in_block(source.tree.body, (), always_runs=True))


class _Finder:
    def __init__(self, source: PythonSource) -> None:
        self.source = source
        self.has_parameter_marks = "marks" in source.text

    def in_block(self, block: Sequence[ast.AST], scope: tuple[str, ...], always_runs: bool) -> Iterator[Skip]:
        for position, statement in enumerate(block):
            if isinstance(statement, ast.ClassDef | Function):
                yield from self.in_definition(statement, (*scope, statement.name))
            elif always_runs and (skip := self.as_call(statement, scope)):
                if not any(map(_may_return, block[:position])):
                    yield skip
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                for name, value in assignments(statement) if always_runs else ():
                    if name == "pytestmark":
                        yield from self.as_marks(value, "mark", scope)
                    yield from self.in_parameters(value, scope)
            elif not isinstance(statement, ast.Expr):
                yield from self.in_block(inner_statements(statement), scope, always_runs=False)

    def in_definition(self, definition: ast.ClassDef | Function, scope: tuple[str, ...]) -> Iterator[Skip]:
        for decorator in definition.decorator_list:
            yield from self.as_marks(decorator, "mark", scope)
            yield from self.in_parameters(decorator, scope)
        # A helper that skips is called on some condition; a test or its set-up is not.
        if isinstance(definition, ast.ClassDef) or _RUN_BY_PYTEST.match(definition.name):
            yield from self.in_block(definition.body, scope, always_runs=True)

    def in_parameters(self, expression: ast.expr, scope: tuple[str, ...]) -> Iterator[Skip]:
        for node in ast.walk(expression) if self.has_parameter_marks else ():
            if isinstance(node, ast.keyword) and node.arg == "marks":
                yield from self.as_marks(node.value, "parameter", scope)

    def as_marks(self, node: ast.expr, form: Form, scope: tuple[str, ...]) -> Iterator[Skip]:
        value = self.source.resolve(node)
        for site in value.elts if isinstance(value, ast.List | ast.Tuple) else [node]:
            call = self.source.resolve(site)
            if not isinstance(call, ast.Call) or (name := self.source.dotted_name(call.func)) not in _MARKS:
                continue
            arguments, kind = list(call.args), _kind(name)
            if _MARKS[name] is not None:
                condition = arguments.pop(0) if arguments else _keyword(call, "condition")
                if condition and not (
                    isinstance(condition, ast.Constant)
                    and isinstance(condition.value, int)
                    and bool(condition.value) is _MARKS[name]
                ):
                    continue
            yield Skip(site, kind, form, scope, self.reason(call, arguments))

    def as_call(self, statement: ast.AST, scope: tuple[str, ...]) -> Skip | None:
        match statement:
            case ast.Expr(value=ast.Call() as call) | ast.Raise(exc=ast.Call() as call):
                if (name := self.source.dotted_name(call.func)) in _CALLS:
                    return Skip(call, _kind(name), "call", scope, self.reason(call, call.args))
        return None

    def reason(self, call: ast.Call, arguments: list[ast.expr]) -> str:
        given = _keyword(call, "reason") or _keyword(call, "msg") or next(iter(arguments), None)
        return self.source.text_of(given) if given else ""


def _kind(name: str) -> Literal["skip", "xfail"]:
    return "xfail" if name.endswith("xfail") else "skip"


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _may_return(statement: ast.AST) -> bool:
    if isinstance(statement, ast.ClassDef | Function):
        return False
    return isinstance(statement, ast.Return) or any(map(_may_return, inner_statements(statement)))
