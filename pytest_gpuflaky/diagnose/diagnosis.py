"""One diagnosis from start to end. Its JSON form is `Diagnosis`, field for field."""

import os
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from pytest_gpuflaky.diagnose.causes import FILL_WORDS, Cause
from pytest_gpuflaky.diagnose.drift import Drift, Past
from pytest_gpuflaky.diagnose.investigation import Investigation
from pytest_gpuflaky.diagnose.model import Series, Stopped, describe_mode
from pytest_gpuflaky.diagnose.runner import (
    Budget,
    CommandRunner,
    DiagnosisFolder,
    ExperimentRunner,
    PytestRunner,
    Subject,
)
from pytest_gpuflaky.diagnose.sanitizer import MISSING, Check, find_sanitizer, sanitize
from pytest_gpuflaky.diagnose.verdicts import Conclusion, Verdict, conclude
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.gpu.monitor import MachineMonitor
from pytest_gpuflaky.history.runs import note_victim, read_history
from pytest_gpuflaky.ipc.experiments import Experiment, Observation, Tests, Variables
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support.nodeids import split_case
from pytest_gpuflaky.support.redaction import Redactor, redactor
from pytest_gpuflaky.support.stats import wilson_interval

SANITIZER_SHARE = 0.3
STEADY_VERDICTS = ("broken", "polluter")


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
    health: list[str]
    """What NVML reported meanwhile."""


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
    seed: int | None
    """The one in the command."""
    deterministic: bool
    misses: list[float]


@dataclass(frozen=True)
class Spread:
    """Of the misses of numerical comparisons, as multiples of their tolerance."""

    count: int
    smallest: float
    median: float
    largest: float


@dataclass(frozen=True)
class Diagnosis:
    test: str
    verdict: Verdict
    summary: str
    cause: Cause | None = None
    culprits: list[str] = field(default_factory=list)
    p_value: float | None = None
    first_failed_rank: int | None = None
    kernel: str | None = None
    seed: int | None = None
    """One that always fails."""
    misses: Spread | None = None
    reproduce: str | None = None
    """The command of the experiment that shows the failure best."""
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

    def redacted(self, masker: Redactor) -> "Diagnosis":
        """Only a test's parameters can hold a secret: PASSWORD=postgres must not rename test_postgres.py."""
        names = "|".join(re.escape(split_case(nodeid)[0]) for nodeid in (self.test, *self.culprits))

        def mask(key: str, text: str) -> str:
            if key in ("test", "culprits"):
                return masker.test_id(text)
            if key in ("reproduce", "command"):
                return masker.command(text)
            pieces = re.split(f"({names})", text)
            pieces[::2] = map(masker.text, pieces[::2])
            return "".join(pieces)

        safe: Diagnosis = _masked("", self, mask)
        return safe


def _masked(key: str, value: Any, mask: Callable[[str, str], str]) -> Any:
    if isinstance(value, str):
        return mask(key, value)
    if isinstance(value, list):
        return [_masked(key, item, mask) for item in value]
    if isinstance(value, dict):
        return {name: _masked(name, item, mask) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_masked(key, vars(value), mask))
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
        seed=series.experiment.seed,
        deterministic=series.experiment.deterministic,
        misses=[seen.miss for seen in series.failed if seen.miss is not None],
    )


def _spread(found: Investigation) -> Spread | None:
    """A fixed seed would count one input many times."""
    drawn = (s for s in found.series if s.experiment.seed is None or s is found.varied_seeds)
    drawn = (series for series in drawn if not series.experiment.fill)
    misses = sorted(seen.miss for series in drawn for seen in series.failed if seen.miss is not None)
    if not misses:
        return None
    return Spread(len(misses), misses[0], statistics.median(misses), misses[-1])


def first_ranks(everything: list[Series]) -> list[tuple[int, int]]:
    """Each rank that has failed first, and how often; the most frequent first."""
    ranks = [seen.first_rank for series in everything for seen in series.failed]
    return Counter(rank for rank in ranks if rank is not None).most_common()


def _failure(seen: Observation, count: int) -> Failure:
    ranks = [RankFate(*rank) for rank in seen.ranks]
    return Failure(count, seen.kind or "raised", seen.message, seen.error, ranks, seen.log, list(seen.health))


@dataclass(frozen=True)
class Request:
    subject: Subject
    modes: Sequence[Variables]
    max_runs: int
    budget_seconds: float
    sanitizer: bool


Progress = Callable[[str, int], None]
"""Hears, many times a second, what is running and how many runs have ended."""


def diagnose(request: Request, settings: Settings, progress: Progress) -> Diagnosis:
    budget = Budget(request.budget_seconds)
    masker = redactor(*({name: value or "" for name, value in mode} for mode in request.modes))
    runner_type = CommandRunner if request.subject.command else PytestRunner
    with (
        budget.ending_on_signals(),
        closing(DiagnosisFolder(settings.history, masker)) as folder,
        closing(runner_type(request.subject, settings, folder, budget)) as runner,
        closing(Diagnoser(request, settings, runner, progress)) as diagnoser,
    ):
        diagnosis = diagnoser.diagnose().redacted(masker)
    if diagnosis.verdict == "victim" and settings.history:
        with suppress(OSError):  # A history that cannot be written must not cost the diagnosis.
            note_victim(settings.history, diagnosis.test, diagnosis.culprits)
    return diagnosis


class Diagnoser:
    """Joins the investigation, which chooses the runs, to the runner, the machine and the history."""

    def __init__(
        self, request: Request, settings: Settings, runner: ExperimentRunner, progress: Progress
    ) -> None:
        self._request = request
        self._settings = settings
        self._runner = runner
        self._budget = runner.budget
        self._activity = "collecting"
        self._found = Investigation(self._run, request.modes, request.max_runs, not request.subject.command)
        self._notes: list[str] = []
        self._notices: list[Notice] = []
        self._machine = MachineMonitor(settings, os.environ, self._notices)
        runner.tick = lambda: progress(runner.folder.redactor.text(self._activity), runner.runs)

    def diagnose(self) -> Diagnosis:
        request = self._request
        try:
            self._runner.find(request.modes)
        except Stopped as reason:
            return Diagnosis(request.subject.test, "inconclusive", "No run finished.", stopped=str(reason))
        self._machine.watch()
        folders = [self._settings.history] if self._settings.history else []
        past = Past(read_history(folders, self._notes.append), self._runner.nodeid)
        program = None
        if request.sanitizer:
            program = find_sanitizer(os.environ)
        if program:
            self._budget.reserved_seconds = SANITIZER_SHARE * request.budget_seconds
        else:
            self._budget.reserved_seconds = 0
        self._found.conduct(self._orders(past))
        conclusion = conclude(self._found)
        if conclusion.witness and not request.subject.command:
            self._find_cause(conclusion.verdict, conclusion.witness)
            self._budget.reserved_seconds /= 2
            self._name_kernel(conclusion.witness)
        self._budget.reserved_seconds = 0
        checks = []
        if request.sanitizer:
            checks = self._sanitize(program, conclusion)
        return self._result(conclusion, checks, past)

    def close(self) -> None:
        self._machine.close()

    def _run(self, experiment: Experiment) -> Observation:
        # This also dates the Xids so far, so that none of an earlier run is laid to this one.
        if self._machine.has_lost_a_gpu():
            raise Stopped("a GPU is lost")
        self._activity = _describe(experiment)
        began = time.time()
        seen = self._runner.run(experiment)
        if not seen.failed or (seen.error is None and seen.kind == "raised"):
            return seen  # As in a run, the card is not blamed for an ordinary failure.
        attempt = Attempt("failed", experiment.blocking, seen.error)
        attempt = self._machine.examine(attempt, seen.cards, began, ())
        return replace(seen, blames_card=attempt.blames_card, health=attempt.health)

    def _orders(self, past: Past) -> Iterator[Tests]:
        if not isinstance(self._runner, PytestRunner):
            return
        if past.culprits:
            self._notes.append("The culprits that a run in the history had named were tried first.")
            yield past.culprits
        if past.predecessors and past.predecessors != past.culprits:
            self._notes.append("The earlier tests were replayed in the order of a run in the history.")
            yield past.predecessors
        if not past.failed_after_predecessors:
            self._activity = "collecting"
            order = self._runner.collection_order(self._found.plain.experiment.mode)
            if not order:
                self._notes.append("No test comes before it in collection order.")
            elif order != past.predecessors:
                self._notes.append("The earlier tests were replayed in collection order.")
                yield order

    def _find_cause(self, verdict: Verdict, witness: Series) -> None:
        try:
            self._found.find_cause(verdict, witness)
        except Stopped as reason:
            self._notes.append(f"The search for a cause did not finish: {reason}.")

    def _name_kernel(self, witness: Series) -> None:
        try:
            self._found.name_kernel(witness)
        except Stopped as reason:
            self._notes.append(f"The experiment that names the faulting kernel did not finish: {reason}.")
        if self._found.core_dumps.failures and not self._found.kernel:
            self._notes.append("With CUDA core dumps on it failed too, but the driver named no kernel.")

    def _sanitize(self, program: str | None, conclusion: Conclusion) -> list[Check]:
        if program is None:
            self._notes.append(MISSING)
            return []
        if not any(series.runs for series in self._found.series):
            return []
        witness = conclusion.witness
        if witness is None or witness.experiment.fill:  # A fill would hide the read from initcheck.
            witness = self._found.plain
        self._activity = "compute-sanitizer"
        checks = []
        try:
            for check in sanitize(program, self._runner, witness.experiment):
                checks.append(check)
        except Stopped as reason:
            self._notes.append(f"Not every compute-sanitizer tool was run: {reason}.")
        passing = [check.tool for check in checks if check.test == "passed" and check.status != "refused"]
        if passing and witness.failures:
            self._notes.append(_passes_under_sanitizer(passing, witness.rate))
        return checks

    def _result(self, conclusion: Conclusion, checks: list[Check], past: Past) -> Diagnosis:
        found = self._found
        runner = self._runner
        witness = conclusion.witness
        ranks = first_ranks(found.series)
        failures = sum(series.failures for series in found.series)
        notes = [f"Rank {rank} failed first in {count} of {failures} failed runs." for rank, count in ranks]
        notes += [
            f"{test} {habit}, so it was left out of the replay."
            for test, habit in found.order.left_out.items()
            if test not in conclusion.culprits
        ]
        return Diagnosis(
            test=runner.nodeid,
            verdict=conclusion.verdict,
            summary=conclusion.summary,
            cause=found.cause,
            culprits=list(conclusion.culprits),
            p_value=conclusion.p_value,
            first_failed_rank=ranks[0][0] if ranks else None,
            kernel=found.kernel,
            seed=witness.experiment.seed if witness else None,
            misses=_spread(found),
            reproduce=runner.pasteable(witness.experiment) if witness else None,
            warnings=[*(notice.text for notice in self._notices), *_warnings(found)],
            notes=[*notes, *self._notes],
            experiments=[evidence_of(s, runner.pasteable(s.experiment)) for s in found.series],
            sanitizer=checks,
            drift=past.drift(intermittent=conclusion.verdict not in STEADY_VERDICTS),
            stopped=found.stopped,
            runs=runner.runs,
            seconds=round(self._budget.spent, 1),
        )


def _describe(experiment: Experiment) -> str:
    """For the line of progress."""
    parts = [f"replaying {len(experiment.before):,}" if experiment.before else "alone"]
    if experiment.blocking:
        parts.append("blocking")
    if experiment.mode:
        parts.append(describe_mode(experiment.mode))
    if experiment.seed is not None:
        parts.append(f"seed {experiment.seed}")
    if experiment.fill:
        parts.append(f"memory filled with {FILL_WORDS[experiment.fill]}")
    if experiment.measure:
        parts.append("measuring comparisons")
    if experiment.core_dumps:
        parts.append("core dumps")
    return ", ".join(parts)


def _warnings(found: Investigation) -> list[str]:
    warnings = [sentence for series in found.series for sentence in series.overwritten]
    if not found.blocking.blocking_as_asked:
        warnings.append(
            "CUDA_LAUNCH_BLOCKING=1 was not in force in the test: something overwrote it, or the launcher "
            "did not pass it on. A race cannot be told from other failures."
        )
    if not found.plain.blocking_as_asked:
        warnings.append(
            "Launches were blocking even in the runs that did not ask for it, which can hide a race: "
            "something else sets CUDA_LAUNCH_BLOCKING=1."
        )
    for series in found.series:
        if void := series.void:
            warnings.append(
                f"{len(void)} of the runs ({series.name}) gave no result and are not counted: "
                f"{void[0].message.rstrip('.')}. The output is in {void[0].log}."
            )
    if exits := [seen for series in found.series for seen in series.observations if seen.bad_exit]:
        warnings.append(
            f"In {len(exits)} of the runs that count as passes, the process {exits[0].bad_exit} after the "
            f"test had passed. The output is in {exits[0].log}."
        )
    return list(dict.fromkeys(warnings))


def _passes_under_sanitizer(tools: list[str], rate: float) -> str:
    sentence = f"The test passes under the sanitizer ({', '.join(tools)})"
    if (1 - rate) ** len(tools) > 0.05:
        return f"{sentence}, though at its failure rate that may be chance."
    return (
        f"{sentence}, which changes timing and memory layout and has the pools off. That points to a missing "
        "synchronisation or to uninitialised memory."
    )
