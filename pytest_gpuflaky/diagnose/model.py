"""An experiment, what one run of it showed, and the tally of its runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pytest_gpuflaky.errors.model import GpuError

Variables = tuple[tuple[str, str | None], ...]
"""Names and values; None means unset."""
Status = Literal["passed", "failed", "skipped", "never_ran"]
FailureKind = Literal["raised", "ruined_context", "crashed", "timed_out"]

# An experiment whose test is skipped or lost this often, and more often than not, is given up.
MAX_VOID_RUNS = 2


class Stopped(Exception):
    """The budget is spent or the user interrupted. The message says which."""


@dataclass(frozen=True)
class Experiment:
    blocking: bool = False
    before: tuple[str, ...] = ()
    """The tests to run first, in the same process."""
    mode: Variables = ()


@dataclass(frozen=True)
class Observation:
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

    @property
    def failed(self) -> bool:
        return self.status == "failed"


Run = Callable[[Experiment], Observation]


@dataclass
class Series:
    """The runs of one experiment. A run in which the test neither passed nor failed counts for nothing."""

    name: str
    experiment: Experiment
    observations: list[Observation] = field(default_factory=list)

    def extend(self, run: Run) -> Observation:
        self.observations.append(run(self.experiment))
        return self.observations[-1]

    @property
    def failed(self) -> list[Observation]:
        return [seen for seen in self.observations if seen.failed]

    @property
    def failures(self) -> int:
        return len(self.failed)

    @property
    def runs(self) -> int:
        return sum(seen.status in ("passed", "failed") for seen in self.observations)

    @property
    def rate(self) -> float:
        return self.failures / max(self.runs, 1)

    @property
    def void(self) -> list[Observation]:
        return [seen for seen in self.observations if seen.status in ("skipped", "never_ran")]

    @property
    def futile(self) -> bool:
        return len(self.void) >= MAX_VOID_RUNS and len(self.void) > self.runs

    @property
    def overwritten(self) -> list[str]:
        return list(dict.fromkeys(note for seen in self.observations for note in seen.overwritten))

    @property
    def blocking_as_asked(self) -> bool:
        return all(seen.blocking_as_asked for seen in self.observations)

    @property
    def tally(self) -> str:
        return f"{self.failures} of {self.runs}"


def describe_mode(mode: Variables) -> str:
    return ", ".join(f"{name} unset" if value is None else f"{name}={value}" for name, value in mode)
