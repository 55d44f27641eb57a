"""What the supervisor and the test processes tell each other.

A process is given one `Job`. It answers through the journal, and sends a `Request` where it must wait for
the supervisor.
"""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from pytest_gpuflaky.core.ladder import KnownFailures
from pytest_gpuflaky.core.model import (
    AttemptResult,
    EarlierTest,
    ReplayEnded,
    Resume,
    Retry,
    SelectedTest,
)
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.gpu.memory import Reading, Series
from pytest_gpuflaky.gpu.probe import CardUsage
from pytest_gpuflaky.ipc.link import Link
from pytest_gpuflaky.records.model import Attempt, Environment, Failure, Leak, Notice, ReplayCost, TestRecord
from pytest_gpuflaky.settings import Settings

NO_TEST = -1
"""In place of a test's position. The journal and the shared status hold only integers, so it is not None."""
JOB_VARIABLE = "_GPUFLAKY_JOB"
"""Tells a spawned process where to ask for its job. The process removes it at once."""
STACK_SIGNAL: int | None = signal.SIGRTMIN + 7 if sys.platform == "linux" else None
"""Makes a test process write its stacks, even while a kernel holds the GIL."""
_NAMED_SIGNALS = ("INT", "TERM", "HUP", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "XCPU", "PWR", "WINCH")
RELAYED_SIGNALS = (
    *(getattr(signal, f"SIG{name}") for name in _NAMED_SIGNALS if hasattr(signal, f"SIG{name}")),
    *(set(range(signal.SIGRTMIN, signal.SIGRTMAX + 1)) - {STACK_SIGNAL} if sys.platform == "linux" else ()),
)
"""The signals that are meant for the tests, whichever process of the run they are sent to."""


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
    """What a template can be used for. See `ipc.forking`."""

    imported: tuple[str, ...]
    """The heavy modules that a process forked from this template need not import."""
    blocking: bool | None
    """Whether its processes have blocking launches added, or None if each can still choose."""


class Worker(NamedTuple):
    """The xdist worker on whose behalf a process runs."""

    name: str
    has_peers: bool
    run_id: str = ""
    """Shared by all the workers of one run."""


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
    worker: Worker | None = None
    journal_copy: str | None = None
    """Where to leave the journal, for a program that called `pytest.main()`."""
    apart_from_caller: bool = False
    """Whether the test processes lack the memory of the program that called `pytest.main()`."""


class Ran(NamedTuple):
    """A test that this process has run to its end."""

    position: int
    earlier: EarlierTest | None
    """None for one that is never replayed, since it is red or none of its code ran."""
    memory: Reading | None


class ProcessSummary(NamedTuple):
    """What the process that ran the last tests adds to the record."""

    environment: Environment
    notices: list[Notice]
    leaks: list[Leak]
    collected: int = 0
    replay_cost: ReplayCost = ReplayCost()
    revised: Sequence[TestRecord] = ()
    """Entries that a replay has changed since their tests were reported."""
    ruinous_imports: tuple[Failure, ...] = ()


class MemoryEvidence(NamedTuple):
    """The cards' memory at three moments of an attempt. A moment that was not measured is empty."""

    ready: tuple[CardUsage, ...] = ()
    """What a retry held once its wide fixtures were set up."""
    at_failure: tuple[CardUsage, ...] = ()
    at_end: tuple[CardUsage, ...] = ()


class Progress(NamedTuple):
    """How far the processes before a successor have come."""

    done: bytes = b""
    """A byte a test: whether the journal holds its reports."""
    failure_offsets: Sequence[int] = ()
    journal_bytes: int = 0
    last_shown: int | None = None
    """The position of the test at which the terminal's progress line stands."""
    column: int = 0
    queued: tuple[int, ...] = ()
    """Under xdist, the first tests in the worker's queue."""


@dataclass
class RunState:
    """What earlier processes leave for later ones. Each writes only what it has to add."""

    started_at: float = 0.0
    seed_options: dict[str, object] = field(default_factory=dict)
    collection_reports: bytes = b""
    """The packed reports of collection that did not pass."""
    collection_ruin: str = ""
    quarantine: Mapping[str, Any] | None = None
    collected: int = 0
    basetemp: str = ""
    suite_properties: list[tuple[str, str]] = field(default_factory=list)
    failures: int = 0
    """The session's count, which a hook can raise with no report."""
    notices: list[Notice] = field(default_factory=list)
    added: list[SelectedTest] = field(default_factory=list)
    """What the suite added to `session.items` as it ran. Their positions follow the selection's."""
    cards_in_collection: int = 0
    cards: int = 0
    """How many cards CUDA has shown to a process of this run."""
    lacked_gpu: bool = False
    """Whether a test has failed on a machine with no usable GPU."""
    coverage_file: str = ""
    dependencies: dict[int, dict[str, str]] = field(default_factory=dict)
    """For pytest-dependency: each phase's outcome, by the test's position."""
    narrowed: bool = False
    """Whether the latest retry left tests out of its collection."""
    why_no_template: str = ""
    marked_to_skip: list[int] = field(default_factory=list)
    """The positions of the tests that a marker skipped or xfailed in the first process's collection."""
    wide_fixtures: list[str] = field(default_factory=list)
    """The fixtures wider than a test that some process has set up."""
    repeats_wanted: tuple[int, ...] = ()
    """The quarantined tests that the latest process wants repeated in others."""
    kept: dict[str, Any] = field(default_factory=dict)
    """As given to `keep`: the changed settings, and earlier states of the random generators."""
    random_state: bytes = b""
    """The generators' state as last saved in a first attempt: the one from which a failed test began."""

    def add(self, news: "RunState") -> None:
        """Extend the lists, update the dictionaries, and replace any other value that `news` sets."""
        for name, value in vars(news).items():
            if isinstance(value, list):
                getattr(self, name).extend(value)
            elif isinstance(getattr(self, name), dict) and name != "quarantine":
                getattr(self, name).update(value)
            elif value:
                setattr(self, name, value)


@dataclass(frozen=True)
class Job:
    """All that a new test process is told: its task, and what the earlier processes have left."""

    plan: Plan
    number: int
    """Counts the run's processes from 0."""
    workspace: str
    address: str
    supervisor_pid: int
    task: Resume | Retry | None = None
    """None for the first process."""
    progress: Progress = field(default_factory=Progress)
    known_failures: KnownFailures = field(default_factory=KnownFailures)
    state: RunState = field(default_factory=RunState)
    templates: frozenset[TemplateKind] = frozenset()

    @property
    def role(self) -> Role:
        if self.task is None:
            return Role.FIRST
        if isinstance(self.task, Retry):
            return Role.RETRY
        return Role.SUCCESSOR

    @property
    def blocking(self) -> bool:
        return isinstance(self.task, Retry) and self.task.rung == "blocking"

    @property
    def variables(self) -> dict[str, str]:
        return BLOCKING_VARIABLES if self.blocking else {}


# What a test process asks its supervisor. A healthy test asks nothing.


class GetStop(NamedTuple):
    """Asks whether the run must stop. The answer is a `Stop`, or None."""

    wait: bool = True
    """Whether to wait until the cards are being watched, so that no Xid of the first test is missed."""


class Examine(NamedTuple):
    """The answer is the attempt, with what NVML saw meanwhile."""

    attempt: Attempt
    cards: tuple[str, ...]


class OutOfMemory(NamedTuple):
    """Who holds the cards must be seen while this process still lives."""

    cards: tuple[str, ...]
    pid: int


class ShareMemory(NamedTuple):
    """What an xdist worker holds after a test, for a peer that may run out."""

    position: int
    nodeid: str
    reading: Reading


class GetVerdict(NamedTuple):
    """The answer is the `PendingTest`, judged."""

    in_place: AttemptResult | None


class RunFailed(NamedTuple):
    """The process has shown a failure that its own hooks did not see happen."""


class GetAfterword(NamedTuple):
    """Asks what replays have shown about tests that were already reported. The answer is an `Afterword`."""

    any_failed: bool


class GetSummary(NamedTuple):
    """The answer is a `ProcessSummary`."""

    environ: dict[str, str]
    readings: Series


class NewSecrets(NamedTuple):
    """Variables that fixtures have set, which a dead process can no longer mask."""

    variables: dict[str, str]


class GetOutputPaths(NamedTuple):
    """The answer says, for each stream that the supervisor cannot read back, where to write instead."""

    descriptors: list[int]
    for_replay: bool = False


class DrainOutput(NamedTuple):
    """Returns once the supervisor has passed on all that this process has written so far."""

    forget: bool = False
    """Whether to drop the supervisor's copy too, so that it is not taken for the next test's output."""


RunnerRequest = NewSecrets | GetOutputPaths | DrainOutput
"""The requests that a runner answers by itself. It passes each `LoopRequest` on to the supervisor's loop."""
LoopRequest = (
    GetStop
    | Examine
    | OutOfMemory
    | ShareMemory
    | ReplayEnded
    | GetVerdict
    | RunFailed
    | GetAfterword
    | GetSummary
)
Request = RunnerRequest | LoopRequest


def fetch_job() -> Job:
    """For a process that was spawned. A forked one is handed its job by its template."""
    link = Link.connect(os.environ[JOB_VARIABLE], "job")
    job: Job = link.receive()
    link.close()
    return job
