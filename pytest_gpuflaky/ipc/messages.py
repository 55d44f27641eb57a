"""What the supervisor and the test processes tell each other."""

import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.ipc.link import Link
from pytest_gpuflaky.ladder import Experience, Judgement, Policy, Stop
from pytest_gpuflaky.records.model import Attempt, Notice, Rung
from pytest_gpuflaky.settings import Settings

JOB_VARIABLE = "_GPUFLAKY_JOB"
"""Tells a spawned process where to ask for its job. The process removes it at once."""
STACK_SIGNAL: int | None = signal.SIGRTMIN + 7 if sys.platform == "linux" else None
"""Makes a test process write its stacks, even while a kernel holds the GIL."""


class Role(Enum):
    """What a process that runs tests is for. A template's copy is given one during collection."""

    OBSERVER = auto()
    """It has no supervisor."""
    FIRST = auto()
    RETRY = auto()
    """It runs one test again, and ends."""
    SUCCESSOR = auto()
    """It takes the run over from a process that has ended."""


class TemplateKind(NamedTuple):
    imported: tuple[str, ...]
    """The heavy modules that a process forked from this template need not import."""
    blocking: bool | None
    """Whether its processes have blocking launches added, or None if each can still choose."""


@dataclass(frozen=True)
class Plan:
    """How to start the run's test processes."""

    settings: Settings
    command: list[str]
    environ: dict[str, str]
    folder: str
    random_state: Any
    restore: dict[str, str | None] = field(default_factory=dict)
    """The user's values of the variables that were changed only to start a process."""
    notices: list[Notice] = field(default_factory=list)
    arguments: Any = None
    """What `command` needs, where it is one of our own entry points."""
    verbose: bool = False
    xdist: bool = False
    journal_copy: str | None = None
    """Where to leave the journal, for a program that called `pytest.main()`."""


class SelectedTest(NamedTuple):
    nodeid: str
    """As collected, before any hook changed it."""
    occurrence: int
    """Ids can be duplicated."""
    parameters: str
    path: str


class AttemptResult(NamedTuple):
    """One run of one test."""

    attempt: Attempt
    reports: bytes = b""
    """Empty if the process died before it had a failure to report."""
    shown: tuple[tuple[str, str], ...] = ()
    """The phase and outcome of each report that the terminal has already shown."""
    fixture: str | None = None
    """The fixture wider than a test whose setup failed, if one did."""
    cards: tuple[str, ...] = ()
    reruns: bytes = b""
    """The reports of earlier failures that a rerun plugin had already retried."""


@dataclass
class PendingTest:
    """Everything known about a test that one process began and another must report."""

    index: int
    policy: Policy | None = None
    results: list[AttemptResult] = field(default_factory=list)
    companions: list[int] = field(default_factory=list)
    """The tests that had set up the wider fixtures which this one finalised."""
    judgement: Judgement = field(default_factory=lambda: Judgement(None))


class Resume(NamedTuple):
    """Where a successor takes up the run."""

    done: bytes
    """A byte a test: whether the journal holds its reports."""
    failure_offsets: list[int]
    journal_bytes: int
    pending: PendingTest | None
    last_index: int
    column: int
    lost_because: str = ""
    """If set, collection is given up for this reason."""
    stop: Stop | None = None


@dataclass(frozen=True)
class Retry:
    index: int
    rung: Rung
    companions: list[int]
    narrow: bool
    """Whether to build only the items that it needs. Every module is imported either way."""


@dataclass
class RunState:
    """What earlier processes leave for later ones. Each writes only what it has to add."""

    started_at: float = 0.0
    seed_options: dict[str, object] = field(default_factory=dict)
    collection_reports: bytes = b""
    """Those that did not pass."""
    collection_ruin: str = ""
    quarantine: Mapping[str, Any] | None = None
    collected: int = 0
    basetemp: str = ""
    suite_properties: list[tuple[str, str]] = field(default_factory=list)
    failures: int = 0
    """The session's count, which a hook can raise with no report."""
    errors: list[str] = field(default_factory=list)
    """Failures that belong to no test."""
    coverage_file: str = ""
    dependencies: dict[int, dict[str, str]] = field(default_factory=dict)
    """For pytest-dependency: each phase's outcome, by the test's position."""
    narrowed: bool = False
    """Whether the latest retry left tests out of its collection."""
    why_no_template: str = ""

    def add(self, news: "RunState") -> None:
        for name, value in vars(news).items():
            if isinstance(value, list):
                getattr(self, name).extend(value)
            elif isinstance(getattr(self, name), dict) and name != "quarantine":
                getattr(self, name).update(value)
            elif value:
                setattr(self, name, value)


@dataclass(frozen=True)
class Job:
    plan: Plan
    number: int
    """Counts the run's processes from 0."""
    workspace: str
    address: str
    task: Resume | Retry | None = None
    experience: Experience = field(default_factory=Experience)
    state: RunState = field(default_factory=RunState)
    templates: frozenset[TemplateKind] = frozenset()

    @property
    def role(self) -> Role:
        if self.task is None:
            return Role.FIRST
        return Role.RETRY if isinstance(self.task, Retry) else Role.SUCCESSOR

    @property
    def blocking(self) -> bool:
        return isinstance(self.task, Retry) and self.task.rung == "blocking"

    @property
    def variables(self) -> dict[str, str]:
        return BLOCKING_VARIABLES if self.blocking else {}


def fetch_job() -> Job:
    link = Link.connect(os.environ[JOB_VARIABLE], "job")
    job: Job = link.receive()
    link.close()
    return job
