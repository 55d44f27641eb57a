"""From an investigation's evidence to its verdict. The first rule that matches wins."""

from dataclasses import dataclass
from typing import Literal

from pytest_gpuflaky.diagnose.investigation import Investigation
from pytest_gpuflaky.diagnose.model import (
    MIN_RUNS,
    Series,
    alike,
    blocking_harms,
    contrast,
    deciding_variables,
    describe_mode,
    fails_more,
    p_value,
    rate_ruled_out,
    steadies,
)

Verdict = Literal[
    "hardware",
    "mode-dependent",
    "victim",
    "polluter",
    "broken",
    "race",
    "seed-dependent",
    "nondeterministic",
    "flaky",
    "not-reproduced",
    "inconclusive",
]


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    summary: str
    culprits: tuple[str, ...] = ()
    p_value: float | None = None
    witness: Series | None = None
    """The experiment that shows the failure best."""


def conclude(found: Investigation) -> Conclusion:
    rules = (
        _hardware,
        _uninitialised,
        _mode,
        _victim,
        _no_evidence,
        _never_fails,
        _polluter,
        _broken,
        _blocking,
        _seed_dependent,
        _nondeterministic,
    )
    for rule in rules:
        if conclusion := rule(found):
            return conclusion
    return _flaky(found)


def _alone(found: Investigation) -> list[Series]:
    return [series for series in (found.plain, found.blocking, *found.modes) if series.runs]


def _hardware(found: Investigation) -> Conclusion | None:
    for series in found.series:
        for seen in series.failed:
            if seen.blames_card:
                summary = f"The card is at fault, not the test: {' '.join(seen.health)}"
            elif seen.error and seen.error.category == "hardware" and not series.experiment.before:
                summary = f"The error blames the card ({seen.error.label})."
            else:
                continue
            if "gpuflaky doctor" not in summary:
                summary += " Run gpuflaky doctor."
            return Conclusion("hardware", summary, witness=series)
    return None


def _uninitialised(found: Investigation) -> Conclusion | None:
    if found.memory.cause is None:
        return None
    plain = found.plain
    summary = f"It failed {plain.tally} runs alone. Its result depends on what new memory happens to hold."
    always = plain.runs >= MIN_RUNS and plain.rate == 1
    return Conclusion("broken" if always else "nondeterministic", summary, witness=found.memory.witness)


def _mode(found: Investigation) -> Conclusion | None:
    if extremes := contrast(found.modes):
        worst, best = extremes
        summary = f"It failed {worst.tally} runs with {worst.name}, and {best.tally} with {best.name}."
        deciding = deciding_variables(found.modes)
        if deciding and set(deciding) != set(worst.experiment.mode):
            summary += f" The failing modes share {describe_mode(deciding)}."
        return Conclusion("mode-dependent", summary, p_value=p_value(worst, best), witness=worst)
    if any(series.overwritten for series in found.series):
        summary = "A value given with --env was not in force in the test, so that mode was never tested."
        return Conclusion("inconclusive", summary)
    if {0, 1} <= {series.rate for series in found.modes if series.runs}:
        summary = "It always failed in one mode and never in another, but in too few runs to be sure."
        return Conclusion("inconclusive", summary, witness=max(found.modes, key=lambda series: series.rate))
    return None


def _victim(found: Investigation) -> Conclusion | None:
    order = found.order
    guilty = order.guilty
    if guilty is None:
        return None
    summary = f"It failed {found.plain.tally} runs alone, and {guilty.tally} {guilty.name}."
    if not order.minimal:
        summary += " The search was cut short, so some of the tests named may be innocent."
    if ruiner := guilty.failed[0].ruined_by:
        summary += f" {ruiner} leaves the context ruined."
    return Conclusion("victim", summary, order.culprits, p_value(guilty, found.plain), guilty)


def _no_evidence(found: Investigation) -> Conclusion | None:
    if _alone(found):
        return None
    void = [seen for series in found.series for seen in series.void]
    if not void:
        return Conclusion("inconclusive", "No run finished.")
    what = "never ran"
    if void[0].status == "skipped":
        what = "was skipped"
    return Conclusion("inconclusive", f"The test {what}: {void[0].message}")


def _never_fails(found: Investigation) -> Conclusion | None:
    if any(series.failures for series in _alone(found)):
        return None
    passes = max(series.runs for series in (found.plain, *found.modes))
    summary = (
        f"It passed all {passes} runs alone, which rules out a failure rate of "
        f"{rate_ruled_out(passes):.1%} or more (95% confidence)."
    )
    worst = max(found.order.series, key=lambda series: series.failures, default=None)
    if worst and worst.failures:
        summary += f" It failed {worst.tally} runs {worst.name}: too few to blame the order."
        return Conclusion("inconclusive", summary, witness=worst)
    return Conclusion("inconclusive" if found.stopped else "not-reproduced", summary)


def _polluter(found: Investigation) -> Conclusion | None:
    """With blocking launches an error is raised at its launch, so a test that still passes has caught it."""
    blocking = found.blocking
    failures = [*found.plain.failed, *blocking.failed]
    if blocking.failures < 2 or not blocking.blocking_as_asked:
        return None
    if any(seen.kind != "ruined_context" for seen in failures):
        return None
    summary = (
        f"It passes, but left its CUDA context ruined in {blocking.tally} runs with blocking launches, so it "
        "catches its own error. If that is on purpose, mark it gpu_isolated."
    )
    return Conclusion("polluter", summary, witness=found.plain)


def _broken(found: Investigation) -> Conclusion | None:
    group = _alone(found)
    runs = sum(series.runs for series in group)
    if runs < MIN_RUNS or any(series.failures < series.runs for series in group):
        return None
    both = found.plain.runs and found.blocking.runs and found.blocking.blocking_as_asked
    how = ", with and without blocking launches" if both else ""
    if all(seen.kind == "timed_out" for series in group for seen in series.failed):
        summary = f"It reached its deadline in all {runs} runs{how}. If it is only slow, raise --timeout."
    else:
        summary = f"It failed all {runs} runs{how}."
    if all(seen.error and seen.error.category == "setup" for series in group for seen in series.failed):
        summary += " The error is about this machine's set-up, not the test. Run gpuflaky doctor."
    return Conclusion("broken", summary, witness=group[0])


def _blocking(found: Investigation) -> Conclusion | None:
    plain = found.plain
    blocking = found.blocking
    if not (plain.blocking_as_asked and blocking.blocking_as_asked):
        return None
    if fails_more(plain, blocking):
        summary = f"It failed {_both_rates(found)}. Look for a missing stream synchronisation."
        return Conclusion("race", summary, p_value=p_value(plain, blocking), witness=plain)
    if blocking_harms(plain, blocking):
        summary = f"Blocking launches break it: it failed {_both_rates(found)}."
        return Conclusion("mode-dependent", summary, p_value=p_value(blocking, plain), witness=blocking)
    return None


def _seed_dependent(found: Investigation) -> Conclusion | None:
    if not found.seed_decides:
        return None
    failing, passing = found.fixed_seeds
    blocking = found.seeded_blocking
    if failing.blocking_as_asked and blocking.blocking_as_asked and fails_more(failing, blocking):
        summary = (
            f"With {failing.name} it failed {failing.tally} runs without blocking launches and "
            f"{blocking.tally} with them. Look for a missing stream synchronisation."
        )
        return Conclusion("race", summary, p_value=p_value(failing, blocking), witness=failing)
    if found.stopped and not blocking.failures:
        return Conclusion(
            "inconclusive", f"It fails with {failing.name}, but a race is not ruled out.", witness=failing
        )
    summary = (
        f"Its random numbers decide the result: it failed {failing.tally} runs with {failing.name}, and "
        f"{passing.tally} with {passing.name}."
    )
    return Conclusion("seed-dependent", summary, p_value=p_value(failing, passing), witness=failing)


def _nondeterministic(found: Investigation) -> Conclusion | None:
    unsteady = found.unsteady_seed
    mode = found.deterministic
    blocking = found.blocking
    may_be_a_race = blocking.runs and blocking.blocking_as_asked and not blocking.failures
    cut_short = found.stopped and not alike(found.plain, blocking)
    if unsteady is None or not found.values_vary or may_be_a_race or cut_short:
        return None
    summary = f"Its values come and go: with {unsteady.name} it both passed and failed."
    if blocking.failures and blocking.blocking_as_asked:
        summary += " Blocking launches do not stop that."
    if steadies(mode, unsteady):
        summary += (
            f" In the framework's deterministic mode it {'failed' if mode.failures else 'passed'} all "
            f"{mode.runs} runs, so look for an operation whose order varies, such as an atomic sum."
        )
    elif mode.runs and not mode.mixed:
        summary += f" In the framework's deterministic mode it failed {mode.tally} runs, which may be chance."
    else:
        if mode.mixed:
            summary += " The framework's deterministic mode does not help."
        summary += " Look for threads, uninitialised memory, or random numbers that the seed does not reach."
    return Conclusion("nondeterministic", summary, witness=max(_alone(found), key=lambda s: s.failures))


def _flaky(found: Investigation) -> Conclusion:
    group = _alone(found)
    plain = found.plain
    blocking = found.blocking
    worst = max(group, key=lambda series: series.failures)
    failures = sum(series.failures for series in group)
    runs = sum(series.runs for series in group)
    if failures == runs or (found.stopped and not blocking.failures):
        summary = f"It failed {failures} of {runs} runs: too few to tell why."
        return Conclusion("inconclusive", summary, witness=worst)
    if found.modes:
        summary = f"It failed {failures} of {runs} runs, and no mode is significantly worse."
    elif blocking.runs and plain.blocking_as_asked and blocking.blocking_as_asked:
        summary = f"It failed {_both_rates(found)}, which is no significant difference."
    else:
        return Conclusion("flaky", f"It failed {failures} of {runs} runs.", witness=worst)
    if found.unsteady_seed:
        summary += " One seed gave both results."
    elif found.stopped:
        summary += " A seed has not been ruled out as the cause."
    if plain.failures and not blocking.failures:
        summary += " A rare race would look the same; raise --runs to tell."
    return Conclusion("flaky", summary, p_value=p_value(plain, blocking), witness=worst)


def _both_rates(found: Investigation) -> str:
    return f"{found.plain.tally} runs without blocking launches and {found.blocking.tally} with them"
