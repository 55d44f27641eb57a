"""The run record.

These are plain dataclasses so that writing a record needs no pydantic, which only validates them on reading.
"""

from dataclasses import dataclass, field
from typing import Literal

from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.retry.attempt import Attempt, SourceLine, Verdict

FORMAT_VERSION = 1

Outcome = Literal["passed", "failed", "skipped", "xfailed", "xpassed"]
OUTCOME_LETTERS: dict[Outcome, str] = {
    "passed": ".",
    "failed": "F",
    "skipped": "s",
    "xfailed": "x",
    "xpassed": "X",
}


@dataclass(frozen=True)
class QuarantineNote:
    """Why a test was in quarantine during a run."""

    source: Literal["registry", "marker"]
    test: str
    """The entry's `test`; for a marker, the node id of the function, class or module that bears it."""
    reason: str = ""
    issue: str | None = None
    """The full link where one can be made, else the reference as typed."""
    errors: tuple[str, ...] = ()
    expires: str | None = None
    when: str = ""
    """The entry's conditions, in words."""


@dataclass(frozen=True)
class TestRecord:
    """A test that had a GPU error, took its process down, or is quarantined."""

    __test__ = False

    nodeid: str
    outcome: Outcome
    """The final outcome. An error in setup or teardown is `failed`."""
    verdict: Verdict | None = None
    """None without a GPU error, for a skip or xfail that stands, and for an excused quarantined test."""
    issue: str | None = None
    reproduce: str | None = None
    attempts: tuple[Attempt, ...] = ()
    """Empty for a test that quarantine skipped."""
    cause: str = ""
    """One sentence, where the verdict needs one: why it is inconclusive, or why a pass fails the run."""
    quarantine: QuarantineNote | None = None
    location: SourceLine | None = None
    """Where the test is defined."""
    worker: str | None = None
    host: str | None = None


@dataclass(frozen=True)
class ProcessOrder:
    """The tests that one process ran, in order. Retries are not among them."""

    nodeids: list[str]
    outcomes: str
    """A letter a test: `.` passed, `F` failed, `s` skipped, `x` xfailed, `X` xpassed."""
    worker: str | None = None


@dataclass(frozen=True)
class Notice:
    """Something about the run as a whole, such as a lost GPU or a crash at exit."""

    text: str
    level: Literal["info", "warning", "error"] = "warning"


@dataclass(frozen=True)
class RunRecord:
    version: int
    run_id: str
    started_at: str
    """ISO 8601, in UTC."""
    tests: list[TestRecord] = field(default_factory=list)
    duration_seconds: float = 0.0
    exit_status: int = 0
    mode: Literal["restart", "observe"] = "restart"
    quarantined: Literal["skip", "run", "only", "ignore"] = "skip"
    rank: int | None = None
    launch_id: str | None = None
    """Shared by the ranks of one launch, which count as one run."""
    collected: int = 0
    """The size of the selection, before `--gpuflaky-quarantined=only` narrowed it."""
    environment: Environment = field(default_factory=Environment)
    worker_environments: dict[str, Environment] = field(default_factory=dict)
    """By xdist worker id, for workers whose machine or cards differ from `environment`."""
    processes: list[ProcessOrder] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
