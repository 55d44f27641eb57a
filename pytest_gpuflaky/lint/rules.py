"""The rules, and which apply to a file under `[tool.gpuflaky.lint]` in pyproject.toml."""

import ast
import difflib
import os
import posixpath
import re
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pytest_gpuflaky.quarantine.registry import parse_toml
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import SWALLOWED_BACKSLASHES, decode_text

_KEYS = ("device-module", "exclude", "ignore", "per-file-ignores", "select", "strict")


class Rule(Enum):
    """The lint rules, each with its code."""

    UNREADABLE = "GPU001"
    CUDA_METHOD = "GPU101"
    TORCH_CUDA = "GPU102"
    DEVICE_STRING = "GPU103"
    NCCL_BACKEND = "GPU104"
    STRICT = "GPU105"
    UNTRACKED_SKIP = "GPU201"
    LAUNCH_BLOCKING = "GPU202"


DEVICE_RULES = frozenset(rule for rule in Rule if rule.value.startswith("GPU1"))


@dataclass(frozen=True)
class Hit:
    """A rule's complaint about a node, before exemptions."""

    rule: Rule
    node: ast.expr | ast.stmt | ast.keyword
    message: str


@dataclass(frozen=True, order=True)
class LintViolation:
    """One finding, as it is printed."""

    path: str
    line: int
    column: int
    rule: str
    message: str


def rules_named(words: list[str]) -> frozenset[Rule]:
    """Each word is a code or the start of one. Raises ValueError for one that names no rule."""
    named: set[Rule] = set()
    for word in " ".join(words).replace(",", " ").split():
        matching = {rule for rule in Rule if rule.value.startswith(word.upper())}
        if not matching:
            raise ValueError(f"{word!r} names no rule. The rules are {', '.join(r.value for r in Rule)}.")
        named |= matching
    return frozenset(named)


@dataclass(frozen=True)
class Flags:
    """The command line's say, which beats the file's. `ignore` adds to it."""

    select: frozenset[Rule] | None = None
    ignore: frozenset[Rule] = frozenset()
    strict: bool | None = None


@dataclass(frozen=True)
class Configuration:
    """One `[tool.gpuflaky.lint]` table, with its folder as `root`."""

    root: Path
    select: frozenset[Rule] | None = None
    ignore: frozenset[Rule] = frozenset()
    strict: bool = False
    device_module: str | None = None
    exemptions: list[tuple[str, frozenset[Rule]]] = field(default_factory=list)
    """Path patterns, each with the rules that do not apply under it."""

    def rules_for(self, path: Path, flags: Flags) -> frozenset[Rule]:
        select = flags.select or self.select
        rules = set(select or Rule) | {Rule.UNREADABLE}
        strict = self.strict if flags.strict is None else flags.strict
        # Selecting the strict rule without the ones that it extends can only mean to have it.
        if not strict and (not select or select >= DEVICE_RULES):
            rules.discard(Rule.STRICT)
        rules -= flags.ignore | (frozenset() if flags.select else self.ignore)
        if self.exemptions:
            relative = Path(os.path.relpath(path, self.root)).as_posix()
            rules.difference_update(*(off for pattern, off in self.exemptions if _covers(pattern, relative)))
        return frozenset(rules)


class Configurations:
    """Each file is ruled by the nearest table above it, so the result is the same from any folder."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, Configuration] = {}

    def in_folder(self, folder: Path) -> Configuration:
        if folder not in self._by_folder:
            found = _read(folder / "pyproject.toml")
            is_top = folder.parent == folder or os.path.exists(folder / ".git")
            self._by_folder[folder] = found or (
                Configuration(folder) if is_top else self.in_folder(folder.parent)
            )
        return self._by_folder[folder]


def _read(path: Path) -> Configuration | None:
    if not os.path.isfile(path):
        return None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    # Another project's file, such as a template or a fixture, need not be valid. UTF-16 spaces a word out.
    if b"gpuflaky" not in content.replace(b"\0", b""):
        return None
    cure = "Put text in quotes, and write paths with /."
    table: Any = parse_toml(path, decode_text(content, str(path)), cure)
    if stray := _misplaced_table(table.get("tool")):
        raise InputError(f"{path}: [tool.{stray}] is not read. Lint's keys go under [tool.gpuflaky.lint].")
    for key in ("tool", "gpuflaky", "lint"):
        if isinstance(table, dict):
            table = table.get(key)
        else:
            table = None
    try:
        if table is None:
            return None
        return _from_table(_table(table, "it"), path.parent)
    except ValueError as error:
        raise InputError(f"{path}, [tool.gpuflaky.lint]: {error}") from None


def _misplaced_table(tools: object) -> str | None:
    """Lint would otherwise go on with its defaults, and pass what `strict` was meant to stop."""
    if not isinstance(tools, dict):
        return None
    for name, table in tools.items():
        if re.fullmatch(r"gpuflaky[-_]lint", name):
            return str(name)
        if "gpuflaky" not in name or not isinstance(table, dict):
            continue
        for key in table:
            if key.replace("_", "-") in _KEYS:
                return str(name)
            if (name, key) != ("gpuflaky", "lint") and difflib.get_close_matches(key.lower(), ["lint"]):
                return f"{name}.{key}"
    return None


def _from_table(typed: dict[str, Any], root: Path) -> Configuration:
    table = {key.strip().lower().replace("_", "-"): value for key, value in typed.items()}
    for key in table.keys() - _KEYS:
        nearest = difflib.get_close_matches(key, _KEYS, n=1)
        if nearest:
            cure = f"Did you mean {nearest[0]}?"
        else:
            cure = f"The keys are {', '.join(_KEYS)}."
        raise ValueError(f"unknown key {key!r}. {cure}")
    strict = table.get("strict", False)
    module = table.get("device-module", "")
    if str(strict).lower() not in ("true", "false"):
        raise ValueError(f"strict must be true or false, not {strict!r}")
    if not isinstance(module, str):
        raise ValueError(f"device-module must be one path or dotted name in quotes, not {module!r}")
    exemptions = [(_pattern(path), frozenset(Rule)) for path in _texts(table.get("exclude", []), "exclude")]
    for path, codes in _table(table.get("per-file-ignores", {}), "per-file-ignores").items():
        exemptions.append((_pattern(path), rules_named(_texts(codes, f"per-file-ignores for {path!r}"))))
    exemptions += [(pattern, DEVICE_RULES) for pattern in _module_patterns(module.strip())]
    return Configuration(
        root,
        select=rules_named(_texts(table.get("select", []), "select")) or None,
        ignore=rules_named(_texts(table.get("ignore", []), "ignore")),
        strict=str(strict).lower() == "true",
        device_module=module.strip() or None,
        exemptions=exemptions,
    )


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a table, not {value!r}")
    return value


def _texts(value: object, name: str) -> list[str]:
    items: list[Any]
    if isinstance(value, list):
        items = value
    else:
        items = [value]
    if not all(isinstance(item, str) and item.strip() for item in items):
        raise ValueError(f"{name} must be a list of quoted strings, none of them empty, not {value!r}")
    return items


def _pattern(typed: str) -> str:
    return posixpath.normpath(typed.translate(SWALLOWED_BACKSLASHES).strip().replace("\\", "/")).lstrip("/")


def _module_patterns(module: str) -> list[str]:
    if not module:
        return []
    if module.endswith(".py") or "/" in module or "\\" in module:
        return [_pattern(module)]
    path = module.replace(".", "/")
    return [f"{folder}{path}{ending}" for folder in ("", "*/") for ending in ("", ".py")]


def _covers(pattern: str, path: str) -> bool:
    if pattern == "." or f"{path}/".startswith(f"{pattern}/"):
        return True
    # `*` crosses folders already; `**/` may also stand for no folder at all.
    spellings = {pattern, pattern.replace("**/", "")}
    return any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*") for glob in spellings)
