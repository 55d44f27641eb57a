"""Read a project's Python source without running it, and find the skips that apply on every machine."""

import ast
import bisect
import importlib.util
import io
import linecache
import os
import re
import symtable
import tokenize
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pytest_gpuflaky.support import InputError

MAX_SOURCE_BYTES = 8 * 2**20
_BLOCK_FIELDS = ("body", "handlers", "cases", "orelse", "finalbody")
_FOREIGN_FOLDERS = frozenset(
    {".git", ".hg", ".eggs", ".nox", ".tox", ".venv", "__pycache__", "node_modules", "site-packages", "venv"}
)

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


class UnreadableSource(Exception):
    """Python cannot read the file. It says where."""

    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        super().__init__(message)
        self.line = line
        self.column = column


@contextmanager
def _reading() -> Iterator[None]:
    try:
        # Python warns about the file's own habits, such as a "\d" in a string.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except SyntaxError as error:
        raise UnreadableSource(error.msg, error.lineno or 1, max(error.offset or 1, 1)) from None
    except OSError as error:
        raise UnreadableSource(error.strerror or str(error)) from None
    except (ValueError, LookupError) as error:
        raise UnreadableSource(str(error)) from None
    except (RecursionError, MemoryError):
        raise UnreadableSource("it is nested too deeply") from None


class PythonSource:
    """Raises `UnreadableSource` when it is made, or when its syntax is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(), path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_SOURCE_BYTES:
                raise UnreadableSource(f"it is larger than {MAX_SOURCE_BYTES // 2**20} MiB")
            self.text = importlib.util.decode_source(file.read())

    @cached_property
    def tree(self) -> ast.Module:
        with _reading():
            return ast.parse(self.text)

    def check_syntax(self) -> None:
        """Much cheaper than `tree`, which makes a Python object of every node."""
        with _reading():
            symtable.symtable(self.text, self.path.name, "exec")

    @cached_property
    def lines(self) -> list[str]:
        # Not `splitlines`: Python does not end a line at a form feed or U+2028.
        return self.text.split("\n")

    def column(self, line: int, byte_offset: int) -> int:
        """In characters, from 1. The tree counts UTF-8 bytes, from 0."""
        return len(self.lines[line - 1].encode()[:byte_offset].decode(errors="ignore")) + 1

    @cached_property
    def comments(self) -> dict[int, str]:
        tokens = tokenize.generate_tokens(io.StringIO(self.text).readline)
        return {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}

    @cached_property
    def statements(self) -> list[ast.AST]:
        """At every depth, outermost first."""
        found: list[ast.AST] = list(self.tree.body)
        for statement in found:
            if hasattr(statement, "body") or isinstance(statement, ast.Match):
                found.extend(inner_statements(statement))
        return found

    @cached_property
    def aliases(self) -> dict[str, str]:
        """What imported names stand for, as in {"th": "torch"}."""
        aliases = {}
        for statement in self.statements:
            if isinstance(statement, ast.Import):
                aliases.update({name.asname: name.name for name in statement.names if name.asname})
            elif isinstance(statement, ast.ImportFrom):
                module = "." * statement.level + (statement.module or "")
                aliases.update(
                    {name.asname or name.name: f"{module}.{name.name}" for name in statement.names}
                )
            elif isinstance(statement, ast.Assign):
                match statement:
                    case ast.Assign(
                        targets=[ast.Name(id=name)],
                        value=ast.Call(
                            func=ast.Attribute(attr="importorskip" | "import_module"),
                            args=[ast.Constant(value=str(module)), *_],
                        ),
                    ):
                        aliases[name] = module
        return aliases

    def dotted_name(self, node: ast.AST) -> str:
        """The name behind an expression, through import aliases: "torch.cuda.Stream" for `th.cuda.Stream`."""
        attributes = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        head = "?"
        if isinstance(node, ast.Name):
            head = self.aliases.get(node.id, node.id)
        return ".".join([head, *reversed(attributes)])

    @cached_property
    def constants(self) -> dict[str, ast.expr]:
        return {name: value for statement in self.tree.body for name, value in assignments(statement)}

    def resolve(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name):
            return self.constants.get(node.id, node)
        return node

    def text_of(self, node: ast.expr, depth: int = 0) -> str:
        """Where part of it is computed, that part's source stands in braces."""
        # The limit is for constants that are defined through each other.
        if depth > 8:
            return ""
        match self.resolve(node):
            case ast.Constant(value=value):
                return str(value)
            case ast.JoinedStr(values=parts):
                return "".join(self.text_of(part, depth + 1) for part in parts)
            case ast.FormattedValue(value=inner):
                return self.text_of(inner, depth + 1)
            case ast.BinOp(left=left, right=right, op=operator):
                gap = " "
                if isinstance(operator, ast.Add):
                    gap = ""
                return self.text_of(left, depth + 1) + gap + self.text_of(right, depth + 1)
            case ast.Call(func=ast.Attribute(attr="format", value=template), args=values):
                return " ".join(self.text_of(part, depth + 1) for part in (template, *values))
        return f"{{{ast.unparse(node)}}}"


def assignments(statement: ast.AST) -> list[tuple[str, ast.expr]]:
    if isinstance(statement, ast.Assign):
        return [(target.id, statement.value) for target in statement.targets if isinstance(target, ast.Name)]
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name) and statement.value:
        return [(statement.target.id, statement.value)]
    return []


def inner_statements(statement: ast.AST) -> list[ast.AST]:
    return [inner for field in _BLOCK_FIELDS for inner in getattr(statement, field, ())]


def python_files(folder: Path) -> Iterator[Path]:
    """Not those of virtual or conda environments inside it. Folder links are not followed."""
    for parent, folders, files in os.walk(folder, onerror=_refuse_folder):
        folders[:] = sorted(name for name in folders if not _is_foreign(parent, name))
        paths = (Path(parent, name) for name in sorted(files) if name.endswith(".py"))
        yield from filter(os.path.isfile, paths)


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}. Name the other folders instead.")


def _is_foreign(parent: str, name: str) -> bool:
    return name in _FOREIGN_FOLDERS or any(
        os.path.exists(os.path.join(parent, name, sign)) for sign in ("pyvenv.cfg", "conda-meta")
    )


class Mentions:
    """The nodes whose lines hold one of the words, outermost first, each with its ancestors.

    Visiting every node would cost more than parsing.
    """

    def __init__(self, source: PythonSource, words: Iterable[str]) -> None:
        self._lines = sorted(
            {number for word in words for number, line in enumerate(source.lines, 1) if word in line}
        )
        self.parents: dict[ast.AST, ast.AST] = {}
        pending: list[ast.AST] = [source.tree] if self._lines else []
        for parent in pending:
            for child in filter(self._is_mentioned, ast.iter_child_nodes(parent)):
                self.parents[child] = parent
                pending.append(child)

    def __iter__(self) -> Iterator[ast.AST]:
        return iter(self.parents)

    def lineage(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """(child, parent) pairs, from the node up to its statement."""
        while not isinstance(node, ast.stmt):
            yield node, self.parents[node]
            node = self.parents[node]

    def _is_mentioned(self, node: Any) -> bool:
        last = getattr(node, "end_lineno", None)
        if last is None:
            return bool(node._fields)
        # A definition's own lines begin after its decorators.
        first = (getattr(node, "decorator_list", None) or [node])[0].lineno
        position = bisect.bisect_left(self._lines, first)
        return position < len(self._lines) and self._lines[position] <= last


def last_name(node: ast.AST) -> str:
    """The word "device" for `device`, `self.device`, `options["device"]` and `"device"`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(key))) | ast.Constant(value=str(key)):
            return key
    return ""


@dataclass(frozen=True)
class Skip:
    """A skip or xfail in the source that applies on every machine."""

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
    """Walks one file's blocks for its unconditional skips."""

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
                if not always_runs:
                    continue
                for name, value in assignments(statement):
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
        if not self.has_parameter_marks:
            return
        for node in ast.walk(expression):
            if isinstance(node, ast.keyword) and node.arg == "marks":
                yield from self.as_marks(node.value, "parameter", scope)

    def as_marks(self, node: ast.expr, form: Form, scope: tuple[str, ...]) -> Iterator[Skip]:
        value = self.source.resolve(node)
        for site in value.elts if isinstance(value, ast.List | ast.Tuple) else [node]:
            call = self.source.resolve(site)
            if not isinstance(call, ast.Call) or (name := self.source.dotted_name(call.func)) not in _MARKS:
                continue
            arguments = list(call.args)
            kind = _kind(name)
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
        if not given:
            return ""
        return self.source.text_of(given)


def _kind(name: str) -> Literal["skip", "xfail"]:
    if name.endswith("xfail"):
        return "xfail"
    return "skip"


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _may_return(statement: ast.AST) -> bool:
    if isinstance(statement, ast.ClassDef | Function):
        return False
    return isinstance(statement, ast.Return) or any(map(_may_return, inner_statements(statement)))


def handler_around(filename: str, line: int) -> ast.AST | None:
    """The innermost `except` clause that holds a frame's line, or the `try` whose `finally` does."""
    try:
        with _reading():
            tree = ast.parse("".join(linecache.getlines(filename)))
    except UnreadableSource:
        return None
    blocks: list[tuple[int, ast.AST]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler) and node.lineno <= line <= (node.end_lineno or 0):
            blocks.append((node.lineno, node))
        elif (last := getattr(node, "finalbody", None)) and last[0].lineno <= line <= last[-1].end_lineno:
            blocks.append((last[0].lineno, node))
    if not blocks:
        return None
    return max(blocks, key=lambda block: block[0])[1]
