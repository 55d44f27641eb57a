"""What one run of one test showed."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from pytest_gpuflaky.errors.model import GpuError

Verdict = Literal["hardware", "broken", "polluter", "race", "flaky", "inconclusive"]
Rung = Literal["first", "blocking", "plain"]
Ending = Literal["finished", "crashed", "timed_out", "never_ran"]
Evidence = Literal["exception", "output", "probe"]


@dataclass(frozen=True)
class SourceLine:
    path: str
    """Relative to the rootdir, with forward slashes, if the file is under it."""
    line: int
    text: str = ""


@dataclass(frozen=True)
class Attempt:
    outcome: Literal["passed", "failed", "skipped"]
    launch_blocking: bool
    """Whether blocking launches really were in force, whatever the rung asked for."""
    error: GpuError | None = None
    rung: Rung = "first"
    """`plain` is a retry with the run's own settings. Repeats of a quarantined test are all `first`."""
    ending: Ending = "finished"
    found_in: Evidence | None = None
    context_ruined: bool = False
    ordinary_failure: bool = False
    """Whether some part of the test failed with no GPU error behind it."""
    matches_raises: bool = False
    """Whether it raised an exception that the test's `gpu_flaky` marker asks to retry."""
    duration_seconds: float = 0.0
    """For a retry, this includes starting its process."""
    message: str = ""
    traceback: str = ""
    blamed: SourceLine | None = None
    """The innermost line of the project's own code that the failure passed through."""
    gpu: str | None = None
    """The card's UUID."""
    blames_card: bool = False
    """Whether NVML reported a hardware problem."""
    health: tuple[str, ...] = ()
    """What NVML had to say: Xids, ECC counts, other holders of memory."""


def card_is_at_fault(attempt: Attempt) -> bool:
    """By NVML's word, or by the error's own."""
    return attempt.blames_card or (attempt.error is not None and attempt.error.category == "hardware")


def project_path(filename: str, root: PurePath) -> str | None:
    """`filename` as `SourceLine` holds it, or None if it is not the project's own code."""
    path = PurePath(filename)
    if not path.is_relative_to(root):
        return None
    relative = path.relative_to(root)
    return None if {"site-packages", "dist-packages"} & set(relative.parts) else relative.as_posix()
