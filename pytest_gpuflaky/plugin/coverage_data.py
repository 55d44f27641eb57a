"""Keep the coverage that a process measured, though it never reaches the end of the session."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

# Saving after every test is free for this long. After that it may take a twentieth of the time.
_FREE_SECONDS = 0.5
_SHARE = 0.05


def _current() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage and hasattr(coverage, "Coverage") else None


class CoverageKeeper:
    def __init__(self) -> None:
        self.active = _current() is not None
        self._began = time.perf_counter()
        self._spent_seconds = 0.0

    def is_due(self) -> bool:
        return self._spent_seconds < _FREE_SECONDS + _SHARE * (time.perf_counter() - self._began)

    def save(self) -> str | None:
        """Returns the data file."""
        began, path = time.perf_counter(), None
        # Coverage's own failures, and its warnings under `-W error`, are for the last process to report.
        with contextlib.suppress(Exception):
            current = _current()
            for warning in {"no-data-collected", "module-not-imported", "module-not-measured"}:
                current.config.disable_warnings.append(warning)
            try:
                path = str(current.get_data().data_filename())
            finally:
                del current.config.disable_warnings[-3:]
        self._spent_seconds += time.perf_counter() - began
        return path


def merge_coverage(paths: list[Path]) -> None:
    current = _current()
    for path in paths if current else ():
        with contextlib.suppress(Exception):
            earlier = sys.modules["coverage"].CoverageData(str(path))
            earlier.read()
            CoverageKeeper().save()
            current._data.update(earlier)
            path.unlink()
