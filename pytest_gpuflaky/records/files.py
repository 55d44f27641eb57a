"""Read and write run records. A reader sees a whole file or none."""

import functools
import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpuflaky.records.model import FORMAT_VERSION, OUTCOME_LETTERS, RunRecord
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import write_file
from pytest_gpuflaky.support.redaction import Spellings, redactor
from pytest_gpuflaky.support.text import decode_text

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

MAX_RECORD_BYTES = 256 * 1024 * 1024
_START = re.compile(rb'"started_at"\s*:\s*"([^"]{1,64})"')
_HEAD_BYTES = 512
# Parsing takes up to a hundred times a file's size. A larger file must first be seen to have these keys.
_PARSED_UNSEEN_BYTES = 64 * 1024
_KEYS_OF_EVERY_RECORD = ("run_id", "started_at", "version", "tests", "exit_status", "processes")
_LETTERS = set(OUTCOME_LETTERS.values())
_NEVER = datetime.max.replace(tzinfo=timezone.utc)

TIME_IN_NAME = "%Y%m%dT%H%M%SZ"
RECORD_NAME = re.compile(r"(\d{8}T\d{6}Z)-[\w-]*\.json")
DRAFT_NAME = re.compile(rf"\.{RECORD_NAME.pattern}\.[0-9a-f]+\.tmp")


def parse_time(text: str) -> datetime:
    """A record's `started_at`, in UTC."""
    moment = datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 does not read the Z.
    if moment.tzinfo is None:
        return moment.replace(tzinfo=timezone.utc)
    return moment.astimezone(timezone.utc)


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
    spellings = Spellings()
    for file in files:
        try:
            stored = read_unmasked_record(file)
        except InputError as error:
            on_problem(str(error))
            continue
        if (stored.run_id, stored.rank) in seen:
            continue
        seen.add((stored.run_id, stored.rank))
        mask = redactor()
        # `spellings` is only ever given masked ids, so one that it has seen holds no secret.
        new_ids = spellings.unseen([process.nodeids for process in stored.processes])
        masked_ids = mask.test_ids(new_ids)
        record = mask.record(stored, order_is_clean=masked_ids == new_ids)
        yield spellings.unify(record, masked_ids)


def read_record(path: Path) -> RunRecord:
    """Masked, since an older release or another machine may have stored a secret in it."""
    return redactor().record(read_unmasked_record(path))


def shareable_content(path: Path) -> bytes:
    """The record's file as it may leave this machine: unchanged, unless it holds a secret."""
    stored = read_unmasked_record(path)
    masked = redactor().record(stored)
    if masked is stored:
        return path.read_bytes()
    return _serialise(masked)


def read_unmasked_record(path: Path) -> RunRecord:
    """For a caller that shows none of it. Raises InputError for a file that is no record of this format."""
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
            start = text.find(b'"processes":')
            end = text.rfind(b'"notices":')
            return len(text), text[:start] + text[end:] if 0 < start < end else b""
    except (OSError, ValueError):  # Reading it in full will say what is wrong.
        return 0, b""


@functools.cache
def _adapter() -> "TypeAdapter[RunRecord]":
    from pydantic import TypeAdapter

    return TypeAdapter(RunRecord)


def _read(path: Path) -> str:
    try:
        content = _read_within_limit(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _PARSED_UNSEEN_BYTES:
        for key in _KEYS_OF_EVERY_RECORD:
            if not _has_key(content, key):
                raise InputError(_no_record(path, key, "missing, so it is another kind of file, or torn"))
    return decode_text(content, str(path))


def _read_within_limit(path: Path) -> bytes:
    size = path.stat().st_size if path.is_file() else MAX_RECORD_BYTES  # A pipe has no size.
    if size <= MAX_RECORD_BYTES:
        with path.open("rb") as file:
            content = file.read(size + 1)
        if len(content) <= MAX_RECORD_BYTES:
            return content
    raise InputError(f"{path} is larger than {MAX_RECORD_BYTES >> 20} MiB, the limit for a run record.")


def _has_key(content: bytes, key: str) -> bool:
    """Without decoding, which could take four times the file's size."""
    quoted = f'"{key}"'
    in_either_utf16 = "\0".join(quoted)
    return quoted.encode() in content or in_either_utf16.encode() in content


def _peek_start(path: Path) -> datetime:
    """When the run began. The writer puts that first, so sorting a history need not parse it."""
    try:
        if not path.is_file():  # A pipe can be read only once.
            return _NEVER
        with path.open("rb") as file:
            found = _START.search(file.read(_HEAD_BYTES))
        return parse_time(found[1].decode() if found else read_unmasked_record(path).started_at)
    except (OSError, ValueError, OverflowError, InputError):
        return _NEVER


def _explain(path: Path, content: str, error: "ValidationError") -> str:
    first = error.errors(include_input=False)[0]
    if first["type"] == "json_invalid":
        return f"{path} is torn, or is not JSON ({first['msg']}). Copy it again, or delete it."
    data = json.loads(content)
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


def write_record(record: RunRecord, path: Path) -> None:
    write_file(path, _serialise(record))


def _serialise(record: RunRecord) -> bytes:
    # A file name that is not UTF-8 puts lone surrogates in node ids, and strict JSON readers refuse those.
    text = json.dumps(record, default=vars, ensure_ascii=False, separators=(",", ":"))
    return (text + "\n").encode("utf-8", "replace")


def store_record(record: RunRecord, folder: Path) -> Path:
    """Add a record to a history, under a name that no other run, shard or rank will use."""
    prepare_history(folder)
    run = re.sub(r"[^\w-]", "_", record.run_id, flags=re.ASCII)
    if record.rank is None:
        rank = ""
    else:
        rank = f"-rank{record.rank}"
    path = folder / f"{parse_time(record.started_at):{TIME_IN_NAME}}-{run}{rank}.json"
    write_record(record, path)
    return path


def prepare_history(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    ignore = folder / ".gitignore"
    if ignore.exists():
        return
    # A folder that also holds the user's files must not vanish from git.
    if all(RECORD_NAME.fullmatch(name) or DRAFT_NAME.fullmatch(name) for name in os.listdir(folder)):
        ignore.write_text("# Run records of pytest-gpuflaky.\n*\n", encoding="utf-8")
