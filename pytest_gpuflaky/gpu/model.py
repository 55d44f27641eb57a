"""Plain descriptions of a machine, as they are stored in run records."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    compute_capability: str | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Environment:
    host: str = ""
    platform: str = ""
    """Python's `sys.platform`."""
    machine: str = ""
    python: str = ""
    commit: str | None = None
    branch: str | None = None
    ci_job_url: str | None = None
    gpus: tuple[Card, ...] = ()
    """The cards that the run could see."""
    driver: str | None = None
    cuda: str | None = None
    """The newest CUDA version that the driver supports."""
    packages: dict[str, str] = field(default_factory=dict)
    """Installed versions by normalised distribution name."""
    variables: dict[str, str] = field(default_factory=dict)
    """GPU-related variables as the tests saw them. Never secrets."""
    facts: dict[str, str] = field(default_factory=dict)
    """What `pytest_gpuflaky_environment` hooks returned."""
    edited: bool | None = None
    """Whether the checkout differed from `commit`. None where that is not known."""
    default_branch: str | None = None
