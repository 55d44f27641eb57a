"""Read the registry. To change it, see `editing`."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.conditions import KEYS
from pytest_gpuflaky.quarantine.entry import Entry, read_entry
from pytest_gpuflaky.quarantine.values import read_budget, read_issue_url, suggestion

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Registry:
    path: Path
    entries: tuple[Entry, ...] = ()
    issue_url: str | None = None
    budget: str | None = None
    text: str = ""

    @cached_property
    def lines(self) -> list[int | None]:
        """The line on which each entry starts. Entries written as an inline array have none."""
        from pytest_gpuflaky.quarantine.layout import split_blocks

        return [block.line for block in split_blocks(self.text)[1]] or [None] * len(self.entries)


def load_registry(path: Path) -> Registry:
    """A missing file is an empty registry. Raises InputError."""
    return parse_registry(path, read_registry_text(path), quickly=True)


def read_registry_text(path: Path) -> str:
    """With its byte-order mark and line endings as they are."""
    try:
        if not os.path.isfile(path):
            path.stat()
            raise InputError(f"{path} is not a file. The registry is a TOML file, such as gpuflaky.toml.")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(too_large(path))
        return content.decode("utf-8")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def too_large(path: Path) -> str:
    return (
        f"{path}: a registry may hold {MAX_BYTES >> 20} MiB at most. "
        "One entry can cover a whole class, file or folder."
    )


def parse_registry(path: Path, text: str, quickly: bool = False) -> Registry:
    """`quickly` imports pydantic only to explain a fault: the import would slow every pytest run."""
    text = text.removeprefix("\ufeff")
    if not text:
        return Registry(path)
    document = _parse_toml(path, text)
    _check_top_level(path, text, document)
    if quickly:
        with suppress(ValueError):
            return _read_directly(path, text, document)
    from pydantic import ValidationError

    from pytest_gpuflaky.quarantine.schema import RegistryFile

    try:
        file = RegistryFile.model_validate(document)
    except ValidationError as error:
        raise InputError(_explain(path, text, error.errors()[0])) from None
    entries = tuple(table.entry() for table in file.quarantine)
    return Registry(path, entries, file.issue_url, file.budget, text)


def _read_directly(path: Path, text: str, document: dict[str, Any]) -> Registry:
    """With the same readers as the models in `schema`."""
    tables = document.get("quarantine", [])
    if not isinstance(tables, list):
        raise ValueError("not an array")
    return Registry(
        path,
        tuple(map(read_entry, tables)),
        read_issue_url(document["issue_url"]) if "issue_url" in document else None,
        read_budget(document["budget"]) if "budget" in document else None,
        text,
    )


def _parse_toml(path: Path, text: str) -> dict[str, Any]:
    # Compiled, it is nearly three times as fast as tomllib, and it reads the same TOML on every Python.
    import tomli

    try:
        # As a float, version 12.10 would become 12.1.
        return tomli.loads(text, parse_float=str)
    except RecursionError:
        raise InputError(f"{path}: its arrays or tables are nested too deeply.") from None
    except ValueError as error:
        problem = str(error)
    if conflict := re.search(r"^(<{7}|={7}|>{7})(\s|$)", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        raise InputError(
            f"{path}, line {line}: an unresolved merge conflict. "
            "Keep the entries of both sides, and delete the conflict's marks."
        )
    place = re.search(r"at line (\d+)", problem)
    source = text.split("\n")[int(place[1]) - 1].strip() if place else ""
    cure = "Text goes in quotes, and each entry starts with [[quarantine]]."
    if problem.startswith("Cannot overwrite"):
        cure = "The key is given twice: keep one, or start a new entry above it with [[quarantine]]."
    elif re.match(r"(?i)(expires|added) *= *[0-9]", source):
        cure = "Write a day that exists as year-month-day, such as 2027-03-01."
    elif "\\" in source:
        cure = "Write paths with /, or put text that has a backslash in 'single quotes'."
    if unusual := next((c for c in source if c != "\t" and not c.isprintable()), None):
        cure = f"The line has the invisible character {unusual!a}: type it again with plain spaces."
        source = ""
    raise InputError(
        f"{path} is not valid TOML: {problem}. {cure}" + (f"\n    {source[:200]}" if source else "")
    )


def _check_top_level(path: Path, text: str, document: dict[str, Any]) -> None:
    """The version comes first: a newer format may have keys that this one lacks."""
    version = str(document.get("version", FORMAT_VERSION)).strip().removesuffix(".0")
    if version != str(FORMAT_VERSION):
        cure = f"Write version = {FORMAT_VERSION}."
        if re.fullmatch(r"[1-9][0-9.]*", version):
            cure = "Upgrade pytest-gpuflaky to open it."
        raise InputError(
            f"{_place(path, text, 'version')}: this is format version {version}, "
            f"but this release reads version {FORMAT_VERSION}. {cure}"
        )
    document["version"] = FORMAT_VERSION
    known = ("version", "issue_url", "budget", "quarantine")
    for key in document:
        if key not in known:
            cure = suggestion(key, known)
            if key.lower() in ("test", "issue", "reason", "error", "expires", "when"):
                cure = "It belongs to an entry, below a line that says [[quarantine]]."
            raise InputError(f"{_place(path, text, key)}: unknown key {key!r}. {cure}")


def _explain(path: Path, text: str, problem: "ErrorDetails") -> str:
    from pytest_gpuflaky.quarantine.layout import split_blocks

    key, *inner = problem["loc"]
    message = problem["msg"].removeprefix("Value error, ")
    if not inner:
        message = (
            "start each entry with [[quarantine]], in double brackets." if key == "quarantine" else message
        )
        return f"{_place(path, text, str(key))}: {key}: {message}"
    number, field = int(inner[0]), "".join(map(str, inner[1:]))
    if problem["type"] == "missing":
        message = 'this key is required, as in test = "tests/test_a.py::test_b".'
    named = re.match(r"unknown key '(.+?)'", message)
    if named and named[1] in ("version", "issue_url", "budget"):
        message = f"{named[1]} belongs at the top of the file, above the first [[quarantine]]."
    elif named and not field and named[1].lower() in KEYS:
        message = f"{named[1]} is a condition. Write it as when = {{ {named[1]} = ... }}."
    place = str(path)
    if blocks := split_blocks(text)[1]:
        place = _place(path, blocks[number].text, field or (named[1] if named else ""), blocks[number].line)
    return f"{place} (entry {number + 1}): {field + ': ' if field else ''}{message}"


def _place(path: Path, text: str, key: str, first_line: int = 1) -> str:
    found = re.search(
        rf"""^[ \t\["']*(quarantine\.)?{re.escape(key)}\b""", text, re.MULTILINE | re.IGNORECASE
    )
    line = first_line + (text.count("\n", 0, found.start()) if found else 0)
    return f"{path}, line {line}"
