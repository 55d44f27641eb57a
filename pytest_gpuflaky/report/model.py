"""The report. Text, Markdown and HTML show this, and the JSON format is exactly this."""

from dataclasses import dataclass
from typing import Literal

from pytest_gpuflaky.report.findings import Kind

REPORT_VERSION = 1

ActionKind = Literal[
    "broken",
    "race",
    "likely_bug",
    "machine",
    "expired",
    "no_issue",
    "release",
    "victim",
    "inconclusive",
    "crashed",
    "polluter",
    "flaky",
]
ACTION_TITLES: dict[ActionKind, str] = {
    "broken": "Real bug",
    "race": "Race",
    "likely_bug": "Likely bug",
    "machine": "Suspect machine",
    "expired": "Expired entry",
    "no_issue": "Entry with no issue",
    "release": "Ready for release",
    "victim": "Likely victim",
    "inconclusive": "Inconclusive",
    "crashed": "Crash or time-out",
    "polluter": "Polluter",
    "flaky": "Flaky",
}
"""Most urgent first."""

MARKS = {
    ".": "passed",
    "r": "GPU error, retried or excused",
    "F": "GPU error or crash, failed",
    "f": "other failure",
}
"""The letters of `TestSummary.recent`."""


@dataclass(frozen=True)
class Action:
    kind: ActionKind
    subject: str
    """A test, a quarantine entry or a machine."""
    detail: str
    command: str | None = None


@dataclass(frozen=True)
class QuarantineRow:
    test: str
    source: Literal["registry", "marker"]
    reason: str
    when: str
    issue: str | None
    age_days: int | None
    expires: str | None
    expired: bool
    ready: bool
    evidence: str
    tests_held: int


@dataclass(frozen=True)
class Affected:
    nodeid: str
    verdict: Kind
    count: int


@dataclass(frozen=True)
class Incident:
    """Every error with one signature. The fields from `nodeid` on describe its best example."""

    signature: str
    error: str
    count: int
    first_seen: str
    last_seen: str
    tests: list[Affected]
    nodeid: str
    message: str
    blamed: str | None
    launch_blocking: bool
    traceback: str
    reproduce: str | None
    ci_job_url: str | None


@dataclass(frozen=True)
class TestSummary:
    __test__ = False

    nodeid: str
    verdict: Kind
    """The latest."""
    error: str | None
    failures: int
    """First attempts that met a GPU error or took their process down."""
    runs: int
    """First attempts that were not skipped. Each repeat of a quarantined test is one."""
    rate: float
    interval: tuple[float, float]
    trend: Literal["worse", "better"] | None
    first_seen: str
    last_seen: str
    recent: str
    """One of `MARKS` for each of its latest runs, oldest first. Skips are left out."""
    retry_seconds: float
    issue: str | None


@dataclass(frozen=True)
class Cluster:
    dimension: Literal["host", "card", "driver"]
    value: str
    error: str
    failures: int
    runs: int
    failures_elsewhere: int
    runs_elsewhere: int
    p_value: float
    ongoing: bool
    """False once the machine has had many clean runs since, or has long been unused."""

    @property
    def evidence(self) -> str:
        return (
            f"{self.error} in {self.failures:,} of {self.runs:,} runs there, "
            f"against {self.failures_elsewhere:,} of {self.runs_elsewhere:,} elsewhere."
        ) + ("" if self.ongoing else " Not seen lately.")


@dataclass(frozen=True)
class Victim:
    nodeid: str
    failures_in_suite: int
    runs_in_suite: int
    passes_alone: int
    usually_after: str

    @property
    def evidence(self) -> str:
        return (
            f"Failed {self.failures_in_suite:,} of {self.runs_in_suite:,} runs in the suite, "
            f"and passed all {self.passes_alone:,} attempts alone."
        )


@dataclass(frozen=True)
class Period:
    """One bar of the trend: a run, a day or a week."""

    start: str
    runs: int
    verdicts: dict[Kind, int]


@dataclass(frozen=True)
class Report:
    version: int
    generated_at: str
    runs: int
    first_run: str | None
    last_run: str | None
    guidance: str | None
    """What to do about a missing history."""
    problems: list[str]
    """Files that were passed over."""
    actions: list[Action]
    quarantine: list[QuarantineRow]
    quarantined_tests: int
    suite_size: int
    quarantined_share: float | None
    incidents: list[Incident]
    tests: list[TestSummary]
    clusters: list[Cluster]
    victims: list[Victim]
    trend_unit: Literal["run", "day", "week"]
    trend: list[Period]
    retried_tests: int
    retry_seconds: float
    run_seconds: float
