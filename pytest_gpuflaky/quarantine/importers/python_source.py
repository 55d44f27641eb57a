"""A Python file as a syntax tree, with its imports and comments. It is never run."""

import ast
import importlib.util
import io
import os
import symtable
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from pytest_gpuflaky.problems import InputError

MAX_SOURCE_BYTES = 8 * 2**20
_BLOCK_FIELDS = ("body", "handlers", "cases", "orelse", "finalbody")
_FOREIGN_FOLDERS = frozenset(
    {".git", ".hg", ".eggs", ".nox", ".tox", ".venv", "__pycache__", "node_modules", "site-packages", "venv"}
)


class UnreadableSource(Exception):
    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        super().__init__(message)
        self.line, self.column = line, column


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
        head = self.aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "?"
        return ".".join([head, *reversed(attributes)])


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
