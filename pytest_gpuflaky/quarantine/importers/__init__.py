"""Read other tools' skip lists, and skips in source, and merge what they hold into the registry."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_gpuflaky.quarantine import reasons
from pytest_gpuflaky.quarantine.editing import edit_registry
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.importers.lists import (
    FORMATS,
    Note,
    Outcome,
    Refused,
    TableReader,
    Taken,
    from_python,
    names_skips,
    read_disabled_tests,
    read_list,
    read_yaml,
    take,
)
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import read_input
from pytest_gpuflaky.support.source import (
    PythonSource,
    Skip,
    UnreadableSource,
    last_name,
    python_files,
    unconditional_skips,
)
from pytest_gpuflaky.support.text import plain_line

MAX_LIST_BYTES = 4 * 2**20

_NODE_ID = re.compile(r"\S*\.py::\w")
_TEST = re.compile(r"(?:(?:\S*/)?test_\w+(?:\.py)?|\S*\.\w+(?:::\w+)+)(?:\[|$)")
# The last words are left only in a denial, such as NEVER_SKIP.
_TESTS_THAT_RUN = re.compile(r"(?i)run|smoke|only|allow|white|includ|enabl|pass|keep|select|skip|flak|fail")


@dataclass
class Harvest:
    """What an import found, each item with its file."""

    taken: list[tuple[Path, Taken]] = field(default_factory=list)
    refused: list[tuple[Path, Refused]] = field(default_factory=list)
    notes: list[tuple[Path, Note]] = field(default_factory=list)


def read_files(paths: Sequence[Path], root: Path) -> Harvest:
    """Raises InputError for a list that cannot be read at all, before anything is written."""
    harvest = Harvest()
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist. Name skip lists, Python files or folders of tests.")
        for file in python_files(path) if path.is_dir() else [path]:
            for outcome in _read_file(file, root, was_named=file == path):
                if isinstance(outcome, Taken):
                    harvest.taken.append((file, outcome))
                elif isinstance(outcome, Refused):
                    harvest.refused.append((file, outcome))
                else:
                    harvest.notes.append((file, outcome))
    return harvest


def merge(
    entries: Sequence[Entry], registry: Path, issue: str | None, reason: str
) -> list[tuple[Entry, bool]]:
    """Each entry as it now stands, and whether it is new. What the registry already says is kept."""
    if not entries:
        return []
    merged = []
    with edit_registry(registry) as editor:
        for found in entries:
            entry = replace(found, issue=found.issue or issue, reason=found.reason or reason)
            if old := editor.find(entry):
                filled = editor.update(old, issue=old.issue or entry.issue, reason=old.reason or entry.reason)
                merged.append((filled, False))
            else:
                merged.append((editor.put(entry), True))
    return merged


def _read_file(path: Path, root: Path, was_named: bool) -> Sequence[Outcome]:
    suffix = path.suffix.lower()
    if suffix == ".py":
        return read_python(path, root, was_named)
    text = _read_text(path)
    is_yaml = suffix in (".yaml", ".yml")
    if not (is_yaml or suffix == ".json" or text.lstrip().startswith("{")):
        return read_list(text, root)
    try:
        return list(read_yaml(text, path, root) if is_yaml else read_disabled_tests(text))
    except (ValueError, RecursionError) as error:
        kind = "YAML" if is_yaml else "JSON of PyTorch's disabled tests"
        raise InputError(
            plain_line(f"{path} is not {kind}: {' '.join(str(error).split())}. The formats are {FORMATS}.")
        ) from None


def _read_text(path: Path) -> str:
    too_large = f"{path} is larger than {MAX_LIST_BYTES >> 20} MiB, the limit for a list. Split it."
    return re.sub(r"\r\n?", "\n", read_input(path, MAX_LIST_BYTES, too_large))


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
    stem = source.path.stem
    top_level = set(source.tree.body)
    reader = None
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
        line = skip.node.lineno
        text = source.lines[line - 1].strip()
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
