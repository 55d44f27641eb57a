"""Write run records so that a reader sees a whole file or none."""

import json
import os
import re
from pathlib import Path

from pytest_gpuflaky.records.history import parse_time
from pytest_gpuflaky.records.model import RunRecord

TIME_IN_NAME = "%Y%m%dT%H%M%SZ"
RECORD_NAME = re.compile(r"(\d{8}T\d{6}Z)-[\w-]*\.json")
DRAFT_NAME = re.compile(rf"\.{RECORD_NAME.pattern}\.[0-9a-f]+\.tmp")


def write_record(record: RunRecord, path: Path) -> None:
    # A file name that is not UTF-8 puts lone surrogates in node ids, and strict JSON readers refuse those.
    text = json.dumps(record, default=vars, ensure_ascii=False, separators=(",", ":"))
    content = (text + "\n").encode("utf-8", "replace")
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # A pipe or /dev/null must not be replaced.
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def store_record(record: RunRecord, folder: Path) -> Path:
    """Add a record to a history, under a name that no other run, shard or rank will use."""
    folder.mkdir(parents=True, exist_ok=True)
    _ignore_in_git(folder)
    run = re.sub(r"[^\w-]", "_", record.run_id, flags=re.ASCII)
    rank = "" if record.rank is None else f"-rank{record.rank}"
    path = folder / f"{parse_time(record.started_at):{TIME_IN_NAME}}-{run}{rank}.json"
    write_record(record, path)
    return path


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _ignore_in_git(folder: Path) -> None:
    ignore = folder / ".gitignore"
    if ignore.exists():
        return
    # A folder that also holds the user's files must not vanish from git.
    if all(RECORD_NAME.fullmatch(name) or DRAFT_NAME.fullmatch(name) for name in os.listdir(folder)):
        ignore.write_text("# Run records of pytest-gpuflaky.\n*\n", encoding="utf-8")
