"""Delete run records that are old and no longer needed."""

import os
import re
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path

from pytest_gpuflaky.records.writing import DRAFT_NAME, RECORD_NAME, write_atomically

KEPT_LIST = ".kept"
DRAFT_SECONDS = 24 * 3600


def prune(folder: Path, days: int, today: date, still_needed: Callable[[list[Path]], set[Path]]) -> None:
    """Delete the records of more than `days` ago, except those that `still_needed` picks from them.

    Only names that `store_record` makes are touched. They carry the date, because copying resets mtimes.
    """
    cutoff = date.fromordinal(max(1, today.toordinal() - days)).isoformat().replace("-", "")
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
