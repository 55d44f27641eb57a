"""Read run records: one file, or any mix of files and folders."""

import codecs
import functools
import json
import mmap
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.records.model import FORMAT_VERSION, OUTCOME_LETTERS, RunRecord

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

MAX_RECORD_BYTES = 256 * 1024 * 1024
_START = re.compile(rb'"started_at"\s*:\s*"([^"]{1,64})"')
_HEAD_BYTES = 512
_LETTERS = set(OUTCOME_LETTERS.values())
_NEVER = datetime.max.replace(tzinfo=timezone.utc)


def parse_time(text: str) -> datetime:
    """A record's `started_at`, in UTC."""
    moment = datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 does not read the Z.
    return moment.astimezone(timezone.utc) if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def find_records(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the JSON files at any depth in the given folders, oldest run first."""
    files: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            files += [file for file in path.rglob("*.json") if file.is_file()]
        elif path.exists():
            files.append(path)
    return sorted(set(files), key=lambda file: (_peek_start(file), file))


def load_records(paths: Iterable[Path], on_problem: Callable[[str], None]) -> Iterator[RunRecord]:
    """Each record once, oldest first. A file that is no record goes to `on_problem` and is passed over."""
    return read_records(find_records(paths), on_problem)


def read_records(files: Iterable[Path], on_problem: Callable[[str], None]) -> Iterator[RunRecord]:
    seen = set()
    for file in files:
        try:
            record = read_record(file)
        except InputError as error:
            on_problem(str(error))
            continue
        if (record.run_id, record.rank) not in seen:
            seen.add((record.run_id, record.rank))
            yield record


def read_record(path: Path) -> RunRecord:
    from pydantic import ValidationError

    content = _read(Path(path))
    try:
        record = _adapter().validate_json(content)
    except ValidationError as error:
        raise InputError(_explain(path, content, error)) from None
    if record.version != FORMAT_VERSION:
        raise InputError(_other_version(path, record.version))
    try:
        parse_time(record.started_at)
    except (ValueError, OverflowError):
        raise InputError(_no_record(path, "started_at", "expected an ISO 8601 time")) from None
    for process in record.processes:
        if len(process.nodeids) != len(process.outcomes) or not set(process.outcomes) <= _LETTERS:
            raise InputError(_no_record(path, "processes", "expected one outcome letter for each node id"))
    return record


def skim_record(path: Path) -> tuple[int, bytes]:
    """A record's size, and its text without the order of its tests, which is most of it and stays unread."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            start, end = text.find(b'"processes":'), text.rfind(b'"notices":')
            return len(text), text[:start] + text[end:] if 0 < start < end else b""
    except (OSError, ValueError):  # Reading it in full will say what is wrong.
        return 0, b""


def record_schema() -> dict[str, Any]:
    """The JSON Schema that is published as docs/schemas/record.json."""
    from pydantic import ConfigDict

    # pydantic applies a configuration to plain dataclasses only through a wrapper type.
    wrapped = _type_adapter(list[RunRecord], ConfigDict(use_attribute_docstrings=True)).json_schema()
    definitions = wrapped["$defs"]
    schema: dict[str, Any] = definitions.pop("RunRecord")
    schema["properties"]["version"]["const"] = FORMAT_VERSION
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return head | schema | {"title": "pytest-gpuflaky run record", "$defs": definitions}


@functools.cache
def _adapter() -> "TypeAdapter[RunRecord]":
    return _type_adapter(RunRecord, None)


def _type_adapter(kind: Any, config: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind, config=config)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_RECORD_BYTES >> 20} MiB, the limit for a run record."
            )
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _peek_start(path: Path) -> datetime:
    """When the run began. The writer puts that first, so sorting a history need not parse it."""
    try:
        if not path.is_file():  # A pipe can be read only once.
            return _NEVER
        with path.open("rb") as file:
            found = _START.search(file.read(_HEAD_BYTES))
        return parse_time(found[1].decode() if found else read_record(path).started_at)
    except (OSError, ValueError, OverflowError, InputError):
        return _NEVER


def _explain(path: Path, content: bytes, error: "ValidationError") -> str:
    first = error.errors(include_input=False)[0]
    if first["type"] == "json_invalid":
        return f"{path} is torn, or is not JSON ({first['msg']}). Copy it again, or delete it."
    data = json.loads(content.decode(errors="replace"))
    if isinstance(data, dict) and isinstance(data.get("version"), int) and data["version"] > FORMAT_VERSION:
        return _other_version(path, data["version"])
    return _no_record(path, ".".join(map(str, first["loc"])) or "top level", first["msg"])


def _other_version(path: Path, version: int) -> str:
    return (
        f"{path} uses record format {version}, but this release reads format {FORMAT_VERSION}. "
        "Upgrade pytest-gpuflaky to open it."
    )


def _no_record(path: Path, place: str, problem: str) -> str:
    return f"{path} is not a run record ({place}: {problem}). Use the files that the plugin wrote."
