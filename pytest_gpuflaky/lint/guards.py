"""Tell whether code runs only once a check has found a CUDA device."""

import ast
import re
from collections import defaultdict
from functools import cached_property
from itertools import takewhile

from pytest_gpuflaky.source.python import Mentions, PythonSource, assignments, last_name

_CHECK = re.compile(
    r".*\bcuda\.(?:is_available|is_initialized|device_count)|.*\bis_nccl_available"
    r"|(?:.*\.)?_?(?:is_)?(?:torch_)?cuda_(?:is_)?available|(?:.*\.)?(?:has|have|test)_cuda",
    re.IGNORECASE,
)
_LEAVES = frozenset({"exit", "skip", "skipTest", "xfail"})
_SKIPS_WHEN = {"skipif": True, "skipIf": True, "skipUnless": False}


class Guards:
    def __init__(self, source: PythonSource, mentions: Mentions) -> None:
        self._source, self._parents = source, mentions.parents
        self._first_gates: dict[int, int | None] = {}

    def cover(self, node: ast.AST) -> bool:
        while node in self._parents:
            child, node = node, self._parents[node]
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
            self._first_gates[id(block)] = next((each.lineno for each in block if self._is_gate(each)), None)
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
                enough = any if isinstance(operator, ast.And) == outcome else all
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
