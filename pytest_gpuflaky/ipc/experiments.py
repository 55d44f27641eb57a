"""What passes between a diagnosis and its pytest processes: an experiment and a plan in, a journal out.

No file's name ends in `.json`, which in the history folder would mean a run record.
"""

import faulthandler
import json
import os
import pickle
import signal
import socket
import time
from dataclasses import asdict, dataclass, field
from enum import IntEnum, auto
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.gpu.ranks import current_rank
from pytest_gpuflaky.ipc.journal import JournalWriter
from pytest_gpuflaky.ipc.messages import NO_TEST
from pytest_gpuflaky.records.model import ChangedSetting
from pytest_gpuflaky.values.experiments import Comparison, Fill

Variables = tuple[tuple[str, str | None], ...]
"""Names and values; None means unset."""
Tests = tuple[str, ...]
"""Node ids, in the order in which they run."""
Status = Literal["passed", "failed", "skipped", "never_ran"]
FailureKind = Literal["raised", "ruined_context", "crashed", "timed_out"]

# The driver then names a faulting kernel and aborts. Only the newest drivers have a flag to write no dump, so
# a small one goes down a pipe. skip_abort is left out, since it can hide the fault.
CORE_DUMP_VARIABLES = {
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
    "CUDA_COREDUMP_SHOW_PROGRESS": "1",
    "CUDA_COREDUMP_GENERATION_FLAGS": "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,"
    "skip_local_memory,skip_constbank_memory",
    "CUDA_COREDUMP_FILE": "| cat > /dev/null",
}


@dataclass(frozen=True)
class Experiment:
    """The conditions of one run of the test."""

    blocking: bool = False
    before: Tests = ()
    """The tests to run first, in the same process."""
    mode: Variables = ()
    seed: int | None = None
    deterministic: bool = False
    core_dumps: bool = False
    fill: Fill | None = None
    """What new memory is filled with."""
    fill_at: tuple[str, ...] = ()
    """If any are given, only these lines get that fill, and all others zeros."""
    measure: bool = False
    """Whether to measure how much of its tolerance each comparison uses."""
    widen: tuple[tuple[str, float], ...] = ()
    """Lines of comparisons, each with the factor by which it is more tolerant in this run."""
    restore: tuple[str, ...] = ()
    """The settings to put back before the test."""


@dataclass(frozen=True)
class Observation:
    """What one run of an `Experiment` showed."""

    status: Status
    kind: FailureKind | None = None
    message: str = ""
    error: GpuError | None = None
    overwritten: tuple[str, ...] = ()
    """A sentence for each of the mode's variables that was not in force."""
    blocking_as_asked: bool = True
    ruined_by: str | None = None
    """The earlier test that left the context ruined."""
    ended_by: str | None = None
    """The earlier test that crashed or hung, so that the test was never reached."""
    first_rank: int | None = None
    ranks: tuple[tuple[int, str], ...] = ()
    """Each rank's number and fate, under a launcher."""
    log: str | None = None
    bad_exit: str | None = None
    """What went wrong with the process after the test had passed."""
    asserted: bool = False
    """Whether an assertion failed."""
    miss: float | None = None
    """The worst element of a failed comparison, as a multiple of its tolerance."""
    shows_nan: bool = False
    """Whether a NaN is in the failure's message, or in the comparison that failed."""
    has_deterministic_mode: bool = False
    """Whether a framework with such a mode was loaded."""
    fillable: bool = False
    """Whether a library was loaded whose new memory can be filled."""
    allocations: tuple[str, ...] = ()
    """With a fill, each `FILE:LINE` that allocated memory."""
    comparisons: tuple[Comparison, ...] = ()
    """Where they were measured. The one that was made last comes last."""
    changed: tuple[ChangedSetting, ...] = ()
    """The settings that earlier tests had left changed."""
    cards: tuple[str, ...] = ()
    """The UUIDs of those that a failed test had used."""
    blames_card: bool = False
    health: tuple[str, ...] = ()
    """These two are NVML's word on the time in which it ran."""

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @property
    def wrong_values(self) -> bool:
        return self.asserted and not self.error


@dataclass(frozen=True)
class ExperimentPlan:
    """What a diagnosis tells a pytest process, as a JSON file.

    Printed commands name such files, so a field is never removed or renamed.
    """

    order: list[str] = field(default_factory=list)
    """Node ids; the last is the subject."""
    results: str | None = None
    """The folder for journals."""
    survey: bool = False
    """List the tests, and run none."""
    variables: dict[str, str | None] = field(default_factory=dict)
    patterns: list[str] = field(default_factory=list)
    pools_off: bool = False
    remote: bool = False
    """Whether the process may be on another machine than the diagnosis."""
    settings_variables: list[str] = field(default_factory=list)
    """The project's `gpuflaky_variables`, which count as settings too."""
    template_address: str | None = None
    """Where to offer this process as a template for warm starts."""

    def write(self, path: Path) -> Path:
        path.write_text(json.dumps(asdict(self)), encoding="utf-8")
        return path

    @classmethod
    def read(cls, path: Path) -> "ExperimentPlan":
        return cls(**json.loads(path.read_text(encoding="utf-8")))


class WarmJob(NamedTuple):
    """What a template's next copy is to do."""

    number: int
    plan: ExperimentPlan
    experiment: Experiment


class Survey(NamedTuple):
    root: Path
    files: dict[str, str]
    """By node id."""
    order: list[str]


class Event(IntEnum):
    HELLO = auto()
    """With the process's `Rank`, or None."""
    SURVEY = auto()
    START = auto()
    """With a node id."""
    RUINED = auto()
    """With the node id of an earlier test that left the context ruined."""
    BLOCKING = auto()
    """With whether launches block."""
    OVERWRITTEN = auto()
    """With a sentence about a variable."""
    PASSED = auto()
    SKIPPED = auto()
    FAILED = auto()
    """These three are the subject's, each with an `Observation`."""
    TRACEBACK = auto()
    ALLOCATED = auto()
    """With a `FILE:LINE` whose new memory was filled."""
    FINISH = auto()
    """The subject has been torn down."""


class EventWriter:
    """Writes an experiment's events for the diagnosis, from the pytest process that runs it.

    Each pytest has a folder. In it each process has a journal, since a test or a plugin may fork.
    """

    def __init__(self, plan: ExperimentPlan) -> None:
        self._folder = None
        if plan.results:
            self._folder = Path(plan.results, f"{socket.gethostname()}-{os.getpid()}")
        self._remote = plan.remote
        self._journals: dict[Path, JournalWriter] = {}
        self.write(Event.HELLO, current_rank(os.environ))

    def write(self, event: Event, value: object = None) -> None:
        if self._folder is None:
            return
        path = self._folder / f"{os.getpid()}.events"
        if path not in self._journals:
            self._folder.mkdir(exist_ok=True)
            path.touch()
            self._journals[path] = JournalWriter(path)
        self._journals[path].append(event, NO_TEST, pickle.dumps((time.time(), value)))
        if self._remote:  # A mapping's pages would stay on this machine.
            with path.open("r+b") as file:
                os.fsync(file)

    def record_fatal_signals(self) -> None:
        """These stacks tell a rank that crashed from one that was stopped, and show where a hang is."""
        if self._folder:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            crash, stop = (os.open(self._folder / name, flags, 0o666) for name in ("crash", "stop"))
            faulthandler.enable(crash)
            faulthandler.register(signal.SIGTERM, stop, chain=True)


def last_line(text: str) -> str:
    return next((line.removeprefix("E ").strip() for line in reversed(text.splitlines()) if line.strip()), "")
