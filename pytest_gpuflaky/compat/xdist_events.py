"""What pytest-xdist's controller and workers say to each other. All of it is private to xdist."""

from typing import Any

Event = tuple[str, dict[str, Any]]

RUN, RUN_ALL, SHUTDOWN, STEAL = "runtests", "runtests_all", "shutdown", "steal"
READY, COLLECTING, COLLECTED = "workerready", "collectionstart", "collectionfinish"
TEST_BEGAN, REPORT, WARNING, TEST_ENDED = "logstart", "testreport", "warning_recorded", "logfinish"
TEST_COMPLETE, STOLEN = "runtest_protocol_complete", "unscheduled"
FINISHED, INTERNAL_ERROR = "workerfinished", "internal_error"
_WORDS = [word for name, word in globals().items() if name.isupper()]
_MAJOR_VERSION = "3"


def unknown_dialect(version: str, worker_source: str) -> str | None:
    """Why a worker of this xdist cannot be restarted, if it cannot."""
    if version.partition(".")[0] != _MAJOR_VERSION:
        return f"this release knows the workers of pytest-xdist {_MAJOR_VERSION}, not {version}"
    # Early releases of version 3 had no stealing.
    needed = [word for word in _WORDS if word not in (STEAL, STOLEN) or f'"{STEAL}"' in worker_source]
    missing = [word for word in (*needed, "__channelexec__") if f'"{word}"' not in worker_source]
    return f"the worker of pytest-xdist {version} no longer says {missing[0]}" if missing else None
