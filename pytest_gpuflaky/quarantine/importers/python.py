"""The skips of a Python file: tables of tests, and unconditional decorators for a GPU error."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_gpuflaky.quarantine.importers.lists import Note, Outcome, Refused, Taken, take
from pytest_gpuflaky.quarantine.importers.tables import TableReader, from_python, names_skips
from pytest_gpuflaky.source import reasons
from pytest_gpuflaky.source.python import PythonSource, UnreadableSource, last_name
from pytest_gpuflaky.source.skips import Skip, unconditional_skips

_NODE_ID = re.compile(r"\S*\.py::\w")
_TEST = re.compile(r"(?:(?:\S*/)?test_\w+(?:\.py)?|\S*\.\w+(?:::\w+)+)(?:\[|$)")
# The last words are left only in a denial, such as NEVER_SKIP.
_TESTS_THAT_RUN = re.compile(r"(?i)run|smoke|only|allow|white|includ|enabl|pass|keep|select|skip|flak|fail")


def read_python(path: Path, root: Path, was_named: bool) -> list[Outcome]:
    """`was_named`: the user gave this very file, and not its folder."""
    try:
        source = PythonSource(path)
        outcomes = [*_decorators(source, root), *_tables(source, root, was_named)]
    except (UnreadableSource, RecursionError) as error:
        return [Refused(getattr(error, "line", 1), "", f"Python cannot read the file: {error}")]
    if was_named and not outcomes:
        return [Note(1, "it has no table of skipped tests, and no unconditional skip for a GPU error")]
    return outcomes


def _tables(source: PythonSource, root: Path, was_named: bool) -> Iterator[Outcome]:
    stem, top_level, reader = source.path.stem, set(source.tree.body), None
    is_skip_file = was_named and names_skips(stem) and not stem.startswith("test_")
    for statement in source.statements:
        name, table = _filled_variable(statement)
        says_so = names_skips(name) or (is_skip_file and not _TESTS_THAT_RUN.search(name))
        # In a folder of tests, a function's `failed = [...]` is that test's own data.
        is_worth_a_look = was_named or (
            says_so and (statement in top_level or name.isupper() or stem == "conftest")
        )
        if not (table and is_worth_a_look and _holds(_TEST if names_skips(name) else _NODE_ID, table)):
            continue
        if not says_so:
            yield Refused(
                table.lineno, name, "its name does not say that these tests are skipped, as SKIPS would"
            )
        elif statement not in top_level:
            why = "it is inside a block, which may run on a condition; use `gpuflaky add --when`"
            yield Refused(table.lineno, name, why)
        else:
            reader = reader or TableReader(source.path, root, source.lines, source.comments)
            yield from reader.read(from_python(table, source), name)


def _holds(pattern: re.Pattern[str], table: ast.expr) -> bool:
    return any(isinstance(node, ast.Constant) and pattern.match(str(node.value)) for node in ast.walk(table))


def _filled_variable(statement: ast.AST) -> tuple[str, ast.expr | None]:
    match statement:
        case ast.Assign(targets=[ast.Subscript(value=target, slice=key)], value=value):
            return last_name(target), ast.copy_location(ast.Dict([key], [value]), value)
        case (
            ast.Assign(targets=[target], value=value)
            | ast.AugAssign(target=target, op=ast.Add() | ast.BitOr(), value=value)
        ):
            return last_name(target), None if isinstance(value, ast.Constant) else value
        case ast.AnnAssign(target=target, value=table):
            return last_name(target), table
        case ast.Expr(ast.Call(ast.Attribute(target, "add" | "append" | "extend" | "update"), [value])):
            return last_name(target), value
    return "", None


def _decorators(source: PythonSource, root: Path) -> Iterator[Outcome]:
    file = _from_root(source.path, root)
    for skip in unconditional_skips(source):
        if not reasons.names_gpu_error(skip.reason):
            continue
        line, text = skip.node.lineno, source.lines[skip.node.lineno - 1].strip()
        if obstacle := _obstacle(skip) or (not file and f"the file is outside pytest's rootdir, {root}"):
            yield Refused(line, text, obstacle)
            continue
        table = {
            "test": "::".join((file, *skip.scope)),
            "issue": reasons.issue_in(skip.reason) or reasons.issue_in(skip.comments(source)),
            "reason": skip.reason,
            "error": reasons.error_code(skip.reason),
        }
        yield (outcome := take(line, text, table))
        if isinstance(outcome, Taken):
            yield Note(line, f"delete this skip, or {outcome.entry.test} cannot run and be released")


def _from_root(path: Path, root: Path) -> str:
    for spelling in (Path(os.path.abspath(path)), path.resolve()):
        if spelling.is_relative_to(root):
            return spelling.relative_to(root).as_posix()
    return ""


def _obstacle(skip: Skip) -> str:
    if skip.kind == "xfail":
        return (
            "an xfail still runs its test, and quarantine would skip it; use `gpuflaky add` if you want that"
        )
    if skip.form == "parameter":
        return "a parameter's id is not known before collection; give it the gpu_quarantine marker"
    if skip.form == "call":
        return "it is a call, not a decorator; replace it with the gpu_quarantine marker"
    return ""
