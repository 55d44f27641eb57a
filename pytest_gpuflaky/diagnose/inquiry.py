"""One diagnosis from start to end: find the test, investigate, run the sanitizer, and gather the result."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pytest_gpuflaky.diagnose.commands import Commands
from pytest_gpuflaky.diagnose.diagnosis import Diagnosis, evidence_of, first_ranks
from pytest_gpuflaky.diagnose.investigation import Investigation
from pytest_gpuflaky.diagnose.launching import Budget
from pytest_gpuflaky.diagnose.model import Experiment, Observation, Stopped, Variables, describe_mode
from pytest_gpuflaky.diagnose.past import Past
from pytest_gpuflaky.diagnose.runner import Runner
from pytest_gpuflaky.diagnose.sanitizer import MISSING, Check, find_sanitizer, sanitize
from pytest_gpuflaky.diagnose.verdicts import Conclusion, conclude
from pytest_gpuflaky.diagnose.workspace import Workspace
from pytest_gpuflaky.records.history import load_records
from pytest_gpuflaky.records.redaction import Redactor
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.shrinking import Tests

SANITIZER_SHARE = 0.3
STEADY_VERDICTS = ("broken", "polluter")


@dataclass(frozen=True)
class Request:
    test: str
    commands: Commands
    modes: Sequence[Variables]
    max_runs: int
    budget_seconds: float
    timeout_seconds: float | None
    sanitizer: bool


Progress = Callable[[str, int], None]
"""Hears, many times a second, what is running and how many runs have ended."""


def diagnose(request: Request, settings: Settings, progress: Progress) -> Diagnosis:
    budget = Budget(request.budget_seconds)
    with budget.ending_on_signals():
        given = ({name: value or "" for name, value in mode} for mode in request.modes)
        workspace = Workspace(settings.history, Redactor(os.environ, *given))
        try:
            return Inquiry(request, settings, workspace, budget, progress).hold().redacted(workspace.redactor)
        finally:
            workspace.close()


class Inquiry:
    def __init__(
        self, request: Request, settings: Settings, workspace: Workspace, budget: Budget, progress: Progress
    ) -> None:
        self._request, self._settings, self._budget = request, settings, budget
        self._activity = "collecting"
        timeout = request.timeout_seconds or settings.timeout
        self._runner = Runner(request.commands, workspace, budget, timeout, settings.patterns)
        self._runner.tick = lambda: progress(workspace.redactor.text(self._activity), self._runner.runs)
        self._found = Investigation(self._run, request.modes, request.max_runs)
        self._notes: list[str] = []

    def hold(self) -> Diagnosis:
        request, history = self._request, self._settings.history
        try:
            self._runner.find(request.test, self._settings.root, request.modes)
        except Stopped as reason:
            return Diagnosis(request.test, "inconclusive", "No run finished.", stopped=str(reason))
        past = Past(load_records([history] if history else [], self._notes.append), self._runner.nodeid)
        program = find_sanitizer(os.environ) if request.sanitizer else None
        self._budget.reserved_seconds = SANITIZER_SHARE * request.budget_seconds if program else 0
        self._found.conduct(self._orders(past))
        self._budget.reserved_seconds = 0
        conclusion = conclude(self._found)
        checks = self._sanitize(program, conclusion) if request.sanitizer else []
        return self._result(conclusion, checks, past)

    def _run(self, experiment: Experiment) -> Observation:
        place = f"replaying {len(experiment.before):,}" if experiment.before else "alone"
        parts = [place, "blocking" if experiment.blocking else "", describe_mode(experiment.mode)]
        self._activity = ", ".join(filter(None, parts))
        return self._runner.run(experiment)

    def _orders(self, past: Past) -> Iterator[Tests]:
        if past.predecessors:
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

    def _sanitize(self, program: str | None, conclusion: Conclusion) -> list[Check]:
        checks: list[Check] = []
        if program is None:
            self._notes.append(MISSING)
        elif any(series.runs for series in self._found.series):
            self._activity = "compute-sanitizer"
            try:
                for check in sanitize(
                    program, self._runner, (conclusion.witness or self._found.plain).experiment
                ):
                    checks.append(check)
            except Stopped as reason:
                self._notes.append(f"Not every compute-sanitizer tool was run: {reason}.")
        passing = [check.tool for check in checks if check.test == "passed" and check.status != "refused"]
        if passing and conclusion.witness:
            self._notes.append(_passes_under_sanitizer(passing, conclusion.witness.rate))
        return checks

    def _result(self, conclusion: Conclusion, checks: list[Check], past: Past) -> Diagnosis:
        found, runner = self._found, self._runner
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
            culprits=list(conclusion.culprits),
            p_value=conclusion.p_value,
            first_failed_rank=ranks[0][0] if ranks else None,
            warnings=_warnings(found),
            notes=[*notes, *self._notes],
            experiments=[evidence_of(s, runner.pasteable(s.experiment)) for s in found.series],
            sanitizer=checks,
            drift=past.drift(intermittent=conclusion.verdict not in STEADY_VERDICTS),
            stopped=found.stopped,
            runs=runner.runs,
            seconds=round(self._budget.spent, 1),
        )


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
    return list(dict.fromkeys(warnings))


def _passes_under_sanitizer(tools: list[str], rate: float) -> str:
    sentence = f"The test passes under the sanitizer ({', '.join(tools)})"
    if (1 - rate) ** len(tools) > 0.05:
        return f"{sentence}, though at its failure rate that may be chance."
    return (
        f"{sentence}, which changes timing and memory layout and has the pools off. That points to a missing "
        "synchronisation or to uninitialised memory."
    )
