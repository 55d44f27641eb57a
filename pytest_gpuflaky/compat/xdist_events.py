"""What pytest-xdist's controller and workers say to each other. All of it is private to xdist."""

from typing import Any

Event = tuple[str, dict[str, Any]]

RUN = "runtests"
RUN_ALL = "runtests_all"
SHUTDOWN = "shutdown"
STEAL = "steal"
READY = "workerready"
COLLECTING = "collectionstart"
COLLECTED = "collectionfinish"
TEST_BEGAN = "logstart"
REPORT = "testreport"
WARNING = "warning_recorded"
TEST_ENDED = "logfinish"
TEST_COMPLETE = "runtest_protocol_complete"
STOLEN = "unscheduled"
FINISHED = "workerfinished"
INTERNAL_ERROR = "internal_error"
_WORDS = [word for name, word in globals().items() if name.isupper()]
_MAJOR_VERSION = "3"


def unknown_dialect(version: str, worker_source: str) -> str | None:
    """Why a worker of this xdist cannot be restarted, if it cannot."""
    if version.partition(".")[0] != _MAJOR_VERSION:
        return f"this release knows the workers of pytest-xdist {_MAJOR_VERSION}, not {version}"
    # An older worker waits for each command in turn, which neither the relay nor a successor can serve.
    if version.startswith(("3.0.", "3.1.")):
        return f"workers can be restarted only from pytest-xdist 3.2 on, and this is {version}"
    missing = [word for word in (*_WORDS, "__channelexec__") if f'"{word}"' not in worker_source]
    if not missing:
        return None
    return f"the worker of pytest-xdist {version} no longer says {missing[0]}"
