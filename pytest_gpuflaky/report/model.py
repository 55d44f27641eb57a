"""The report. Text, Markdown and HTML show this, and the JSON format is exactly this."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_gpuflaky.report.findings import KINDS, Kind
from pytest_gpuflaky.support.text import counted

REPORT_VERSION = 1

Label = Kind | Literal["mismatch", "other"]
"""A verdict, or the kind of a flake that is never retried: wrong values, or any other failure."""
UNRETRIED: tuple[Label, ...] = ("mismatch", "other")
LABELS: tuple[Label, ...] = (*KINDS, *UNRETRIED)
Dimension = Literal["host", "card", "driver", "fact"]

ActionKind = Literal[
    "broken",
    "race",
    "likely_bug",
    "failing",
    "machine",
    "environment",
    "run",
    "victim",
    "unconfirmed",
    "rotting",
    "growing",
    "expired",
    "gone",
    "no_issue",
    "release",
    "expiring",
    "inconclusive",
    "crashed",
    "polluter",
    "flaky",
    "leak",
]
"""Most urgent first."""

MARKS = {
    ".": "passed",
    "r": "error, retried or excused",
    "F": "error, failed",
    "f": "unrelated failure",
}
"""The letters of `TestSummary.recent`."""


@dataclass(frozen=True)
class Action:
    kind: ActionKind
    title: str
    subject: str
    """A test, a quarantine entry, a machine or a notice."""
    detail: str
    command: str | None = None
    first_seen: str | None = None
    last_seen: str | None = None
    verdict: Label | None = None
    tests: list[str] = field(default_factory=list)
    """A victim's culprits, the tests that a machine hurt, or other tests that fail in the same way."""
    url: str | None = None
    """The latest CI job that showed it; for an entry with no issue, a link that opens one."""
    side_branches: list[str] = field(default_factory=list)
    """Where it was seen, latest first, if the default branch does not have it."""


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
    max_miss: float | None
    largest_miss: float | None
    suggested_max_miss: float | None


@dataclass(frozen=True)
class Affected:
    nodeid: str
    verdict: Kind
    """The latest."""
    count: int
    verdicts: dict[Kind, int]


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
    kernel: str | None
    hosts: list[str]
    models: list[str]


@dataclass(frozen=True)
class Share:
    """A test's failures on one GPU model, driver or host."""

    value: str
    failures: int
    runs: int


@dataclass(frozen=True)
class FailedRun:
    time: str
    verdict: Label
    host: str
    model: str
    commit: str | None
    ci_job_url: str | None
    first_failed_rank: int | None
    miss: float | None
    branch: str | None


@dataclass(frozen=True)
class TestSummary:
    __test__ = False

    nodeid: str
    verdict: Label
    """The latest."""
    error: str | None
    failures: int
    """First attempts that met a GPU error, took their process down, or flaked in another way."""
    runs: int
    """First attempts that were not skipped and had a usable GPU. Each repeat of a quarantined test is one."""
    rate: float
    interval: tuple[float, float]
    trend: Literal["worse", "better"] | None
    """It leaves out the runs in which a card was at fault."""
    first_seen: str
    last_seen: str
    recent: str
    """One of `MARKS` for each of its latest runs, oldest first. Skips are left out."""
    retry_seconds: float
    issue: str | None
    verdicts: dict[Label, int]
    """How many runs ended with each, the commonest first."""
    last_run: str
    gone: bool
    """Whether it seems to have been deleted or renamed."""
    by_model: list[Share]
    by_driver: list[Share]
    by_host: list[Share]
    """Each of the three lists all that had a failure, and the most used of the rest."""
    failures_by_period: list[int]
    runs_by_period: list[int]
    """Both follow `Report.trend`."""
    failed_runs: list[FailedRun]
    """The latest few, newest first."""
    message: str
    traceback: str
    kernel: str | None
    """These three are of the latest failure."""
    entries: list[QuarantineRow]
    commands: dict[str, str]
    """By what they do."""


@dataclass(frozen=True)
class SuspectMachine:
    """A card or a host that failed tests through no fault of theirs."""

    host: str
    """The latest name under which it had trouble."""
    verdict: Literal["hardware", "environment"]
    cards: list[str]
    evidence: list[str]
    """The latest few things that NVML or the errors said."""
    runs: int
    stopped_runs: int
    """How many of `runs` a lost GPU ended."""
    first_seen: str
    last_seen: str
    tests: list[str]
    """Those that it hurt, the most often hurt first."""
    ci_job_url: str | None
    ongoing: bool
    name: str
    """Its host, or its card where that has had many host names, as in containers."""
    hosts: list[str]
    clean_runs: int
    """Since its last trouble."""
    runs_without_card: int
    """Since its card was last seen, if they are too many for chance. Else 0."""
    needs_reboot: bool

    @property
    def summary(self) -> str:
        runs = counted(self.runs, "run")
        if self.verdict == "environment":
            found = f"Tests had no usable GPU, or no room on it, in {runs}"
        elif self.stopped_runs == self.runs:
            found = f"A GPU stopped {runs}"
        elif self.stopped_runs:
            found = f"A GPU was at fault in {runs}, and stopped {self.stopped_runs:,}"
        else:
            found = f"A GPU was at fault in {runs}"
        named = " ".join([self.name, *self.evidence])
        if unnamed := [card for card in self.cards if card.split()[0] not in named]:
            found += f": {'; '.join(unnamed)}"
        return " ".join(filter(None, [f"{found}.", *self.evidence, self._since()]))

    def _since(self) -> str:
        if self.runs_without_card:
            return f"The card is no longer seen: the last {self.runs_without_card:,} runs had others."
        if self.clean_runs:
            return f"It has had {counted(self.clean_runs, 'clean run')} since."
        if not self.ongoing:
            return "Not seen lately."
        return "Reboot the machine." if self.needs_reboot else ""


@dataclass(frozen=True)
class RunNotice:
    """A warning or an error about whole runs."""

    text: str
    level: str
    runs: int
    first_seen: str
    last_seen: str
    hosts: list[str]
    ci_job_url: str | None
    ongoing: bool

    @property
    def summary(self) -> str:
        if len(self.hosts) < 4:
            hosts = ", ".join(self.hosts)
        else:
            hosts = counted(len(self.hosts), "host")
        runs = counted(self.runs, "run")
        if hosts:
            return f"In {runs} on {hosts}."
        return f"In {runs}."


@dataclass(frozen=True)
class LeakingTest:
    nodeid: str
    leaks: int
    runs: int
    """Its latest runs, in `leaks` of which it left GPU memory behind."""
    kept_bytes: int
    """The median."""
    first_seen: str
    last_seen: str


@dataclass(frozen=True)
class Cluster:
    """An error that comes more often with one host, card, driver or fact than without it."""

    dimension: Dimension
    value: str
    error: str
    failures: int
    runs: int
    failures_elsewhere: int
    runs_elsewhere: int
    p_value: float
    ongoing: bool
    """False once the machine has had many clean runs since, or has long been unused."""
    first_seen: str
    last_seen: str
    tests: list[str]

    @property
    def name(self) -> str:
        return f"{self.dimension} {self.value}"

    @property
    def evidence(self) -> str:
        return (
            f"{self.error} in {self.failures:,} of {self.runs:,} runs there, "
            f"against {self.failures_elsewhere:,} of {self.runs_elsewhere:,} elsewhere."
        ) + ("" if self.ongoing else " Not seen lately.")


@dataclass(frozen=True)
class Suspect:
    """One machine or set-up, with all that `SuspectMachine` and `Cluster` say of it."""

    kind: Literal["hardware", "environment", "cluster", "set-up"]
    """`cluster` is a machine that only the count of its errors accuses; `set-up` is a driver or a fact."""
    name: str
    detail: str
    first_seen: str
    last_seen: str
    tests: list[str]
    ongoing: bool
    aliases: list[str]
    """The names of its hosts, and the UUIDs of its cards."""
    ci_job_url: str | None = None
    bad_card: str = ""
    """For `hardware`, the card and its Xids in a few words."""


@dataclass(frozen=True)
class Victim:
    """A test that fails after earlier tests, and passes alone."""

    nodeid: str
    failures_in_suite: int
    runs_in_suite: int
    passes_alone: int
    usually_after: str
    culprits: list[str]
    """Empty unless a run has named them."""

    @property
    def evidence(self) -> str:
        if self.culprits:
            where = f"after {' and '.join(self.culprits)}"
        elif self.usually_after:
            where = f"in the suite, usually after {self.usually_after}"
        else:
            where = "in the suite"
        if self.passes_alone:
            alone = f", and passed {counted(self.passes_alone, 'attempt')} alone"
        else:
            alone = ""
        runs = counted(self.runs_in_suite, "run")
        return f"Failed {self.failures_in_suite:,} of {runs} {where}{alone}."


@dataclass(frozen=True)
class Period:
    """One bar of the trend: a run, a day or a week."""

    start: str
    runs: int
    verdicts: dict[Label, int]
    run_errors: int
    """Runs that had an error of their own, such as a lost GPU that no test met."""
    rate: float | None
    """Incidents and run errors, per run."""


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
    idle_days: int | None
    """Since the newest run."""
    machines: list[SuspectMachine]
    notices: list[RunNotice]
    leaks: list[LeakingTest]
    suspects: list[Suspect]
    """`machines` and `clusters`, with each machine once."""
    trend_summary: str
    replayed_tests: int
    replay_seconds: float
