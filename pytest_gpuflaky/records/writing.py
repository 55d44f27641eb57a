"""Write run records, so that a reader sees a whole file or none, and delete those no longer needed."""

import json
import os
import re
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path

from pytest_gpuflaky.records.history import parse_time
from pytest_gpuflaky.records.model import RunRecord

TIME_IN_NAME = "%Y%m%dT%H%M%SZ"
RECORD_NAME = re.compile(r"(\d{8}T\d{6}Z)-[\w-]*\.json")
DRAFT_NAME = re.compile(rf"\.{RECORD_NAME.pattern}\.[0-9a-f]+\.tmp")
KEPT_LIST = ".kept"
DRAFT_SECONDS = 24 * 3600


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
    prepare_history(folder)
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


def prepare_history(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    ignore = folder / ".gitignore"
    if ignore.exists():
        return
    # A folder that also holds the user's files must not vanish from git.
    if all(RECORD_NAME.fullmatch(name) or DRAFT_NAME.fullmatch(name) for name in os.listdir(folder)):
        ignore.write_text("# Run records of pytest-gpuflaky.\n*\n", encoding="utf-8")


def first_name_kept(days: int, today: date) -> str:
    """Records of more than `days` ago have names that sort before this."""
    return date.fromordinal(max(1, today.toordinal() - days)).isoformat().replace("-", "")


def prune(folder: Path, days: int, today: date, still_needed: Callable[[list[Path]], set[Path]]) -> None:
    """Delete the records of more than `days` ago, except those that `still_needed` picks from them.

    Only names that `store_record` makes are touched. They carry the date, because copying resets mtimes.
    """
    cutoff = first_name_kept(days, today)
    names = os.listdir(folder)
    for name in filter(DRAFT_NAME.fullmatch, names):
        _delete_if_abandoned(folder / name)
    old = {name for name in names if name < cutoff and RECORD_NAME.fullmatch(name)}
    if old <= _kept_today(folder, today):
        return
    kept = {path.name for path in still_needed([folder / name for name in sorted(old)])}
    # Oldest first: if this is cut short, no pass outlives the failure that came after it.
    for name in sorted(old - kept):
        (folder / name).unlink(missing_ok=True)
    if kept:
        # Deciding may read the whole history, so do it once a day and not after every run.
        write_atomically(folder / KEPT_LIST, "\n".join([today.isoformat(), *sorted(kept)]).encode())
    else:
        (folder / KEPT_LIST).unlink(missing_ok=True)


def mentions_quarantine(record: Path) -> bool:
    """Whether some test was in quarantine during that run, without the cost of parsing its record."""
    try:
        return re.search(rb'"quarantine"\s*:\s*\{', record.read_bytes()) is not None
    except FileNotFoundError:
        return False  # Another process is pruning too.


def _kept_today(folder: Path, today: date) -> set[str]:
    try:
        day, *names = (folder / KEPT_LIST).read_text(encoding="utf-8", errors="replace").split("\n")
    except FileNotFoundError:
        return set()
    return set(names) if day == today.isoformat() else set()


def _delete_if_abandoned(draft: Path) -> None:
    try:
        if time.time() - draft.stat().st_mtime > DRAFT_SECONDS:
            draft.unlink()
    except FileNotFoundError:
        pass  # Its writer has just finished.
