"""Read other tools' skip lists, and skips in source, and merge what they hold into the registry."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.editing import edit_registry
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.importers.lists import (
    FORMATS,
    Note,
    Outcome,
    Refused,
    Taken,
    read_disabled_tests,
    read_list,
)
from pytest_gpuflaky.quarantine.importers.python import read_python
from pytest_gpuflaky.quarantine.importers.tables import read_yaml
from pytest_gpuflaky.source.python import python_files
from pytest_gpuflaky.text import plain_line

MAX_LIST_BYTES = 4 * 2**20


@dataclass
class Harvest:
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
    text, is_yaml = _read_text(path), suffix in (".yaml", ".yml")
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
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LIST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save the file as UTF-8.") from None
    if len(text) > MAX_LIST_BYTES:
        raise InputError(f"{path} is larger than {MAX_LIST_BYTES >> 20} MiB, the limit for a list. Split it.")
    return text
