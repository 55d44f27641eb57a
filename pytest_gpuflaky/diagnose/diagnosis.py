"""The result of `gpuflaky diagnose`. Its JSON form is these classes, field for field."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from pytest_gpuflaky.diagnose.model import Observation, Series
from pytest_gpuflaky.diagnose.past import Drift
from pytest_gpuflaky.diagnose.sanitizer import Check
from pytest_gpuflaky.diagnose.verdicts import Verdict
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.records.redaction import Redactor
from pytest_gpuflaky.stats import wilson_interval


@dataclass(frozen=True)
class RankFate:
    rank: int
    outcome: str


@dataclass(frozen=True)
class Failure:
    """One way in which an experiment failed, described by its first occurrence."""

    count: int
    kind: str
    message: str
    error: GpuError | None
    ranks: list[RankFate]
    log: str | None


@dataclass(frozen=True)
class Evidence:
    name: str
    launch_blocking: bool
    variables: dict[str, str | None]
    in_force: bool
    """Whether the variables and the blocking mode were what the experiment asked for, in every run."""
    runs: int
    failed: int
    rate: float | None
    interval: tuple[float, float]
    failures: list[Failure]
    command: str


@dataclass(frozen=True)
class Diagnosis:
    test: str
    verdict: Verdict
    summary: str
    culprits: list[str] = field(default_factory=list)
    p_value: float | None = None
    first_failed_rank: int | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    experiments: list[Evidence] = field(default_factory=list)
    sanitizer: list[Check] = field(default_factory=list)
    drift: Drift | None = None
    stopped: str | None = None
    runs: int = 0
    seconds: float = 0.0
    version: int = 1

    @property
    def has_findings(self) -> bool:
        return self.verdict != "not-reproduced" or any(check.findings for check in self.sanitizer)

    def redacted(self, redactor: Redactor) -> "Diagnosis":
        """Only a test's parameters can hold a secret: PASSWORD=postgres must not rename test_postgres.py."""
        names = "|".join(re.escape(nodeid.partition("[")[0]) for nodeid in (self.test, *self.culprits))

        def scrub(text: str) -> str:
            pieces = re.split(f"({names})", text)
            pieces[::2] = map(redactor.text, pieces[::2])
            return "".join(pieces)

        safe: Diagnosis = _redacted(self, scrub)
        return safe


def _redacted(value: Any, scrub: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return scrub(value)
    if isinstance(value, list):
        return [_redacted(item, scrub) for item in value]
    if isinstance(value, dict):
        return {key: _redacted(item, scrub) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_redacted(vars(value), scrub))
    return value


def evidence_of(series: Series, command: str) -> Evidence:
    ways: dict[object, list[Observation]] = {}
    for seen in series.failed:
        way = (
            seen.kind,
            seen.error.name if seen.error else seen.message.partition(":")[0].rstrip(" 0123456789s"),
        )
        ways.setdefault(way, []).append(seen)
    return Evidence(
        name=series.name,
        launch_blocking=series.experiment.blocking,
        variables=dict(series.experiment.mode),
        in_force=not series.overwritten and series.blocking_as_asked,
        runs=series.runs,
        failed=series.failures,
        rate=series.rate if series.runs else None,
        interval=wilson_interval(series.failures, series.runs),
        failures=[_failure(group[0], len(group)) for group in sorted(ways.values(), key=len, reverse=True)],
        command=command,
    )


def first_ranks(everything: list[Series]) -> list[tuple[int, int]]:
    """Each rank that has failed first, and how often; the most frequent first."""
    ranks = [seen.first_rank for series in everything for seen in series.failed]
    return Counter(rank for rank in ranks if rank is not None).most_common()


def _failure(seen: Observation, count: int) -> Failure:
    ranks = [RankFate(*rank) for rank in seen.ranks]
    return Failure(count, seen.kind or "raised", seen.message, seen.error, ranks, seen.log)
