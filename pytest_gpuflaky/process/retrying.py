"""Take one failed test up the ladder, each attempt in a process of its own."""

import time
from collections.abc import Callable
from dataclasses import replace

from pytest_gpuflaky.process.last_words import examine_death, finding_from
from pytest_gpuflaky.process.messages import Case, Finding, Retry
from pytest_gpuflaky.process.runner import Runner
from pytest_gpuflaky.process.slot import Phase
from pytest_gpuflaky.process.vigil import Deadlines, End
from pytest_gpuflaky.retry.attempt import Attempt, Rung
from pytest_gpuflaky.retry.ladder import judge, next_rung, retry_seconds
from pytest_gpuflaky.retry.policy import Policy, refusal


def last_finding(runner: Runner, end: End) -> Finding:
    """What the process that has just ended showed about the test that it was running."""
    slot, ledger, settings = runner.slot, runner.ledger, runner.plan.settings
    if slot.phase != Phase.LEAVING:
        death = examine_death(end, runner.workspace, settings)
        finding = finding_from(death, end, slot, ledger.so_far, settings.root)
    elif ledger.so_far is not None:
        finding = ledger.so_far  # Its cleanup hung or crashed, which only a GPU error excuses.
        if not (end.killed or finding.attempt.error or finding.attempt.context_ruined):
            death = examine_death(end, runner.workspace, settings)
            finding = finding if death.error else finding_from(death, end, slot, finding, settings.root)
    else:
        assert ledger.case is not None
        finding = ledger.case.findings.pop()
    if finding.attempt.error is None and finding.attempt.ending == "finished":
        return finding
    return finding._replace(attempt=runner.services.examine(finding.attempt, finding.cards))


def climb(runner: Runner, case: Case, policy: Policy, name: str, may_retry: Callable[[], bool]) -> None:
    """Adds the retries and their judgement to `case`. `may_retry` spends one test of the run's budget."""
    attempts = [case.findings[0].attempt]
    stopped_by = refusal(attempts[0], policy, runner.experience)
    if stopped_by is None and runner.vigil.stop is None and not may_retry():
        runner.experience.budget_spent = True
        stopped_by = refusal(attempts[0], policy, runner.experience)
    while stopped_by is None and (rung := next_rung(attempts, policy)):
        finding = None if runner.vigil.stop else _attempt(runner, case, rung)
        if finding is not None:
            case.findings.append(finding)
            attempts.append(finding.attempt)
        if stop := runner.services.stop():
            stopped_by = f"{stop.reason} Nothing more was retried."
    case.judgement = judge(attempts, policy, stopped_by)
    if case.judgement.verdict == "broken":
        _learn(runner, case, name)


def _attempt(runner: Runner, case: Case, rung: Rung) -> Finding | None:
    began = time.monotonic()
    finding = _run(runner, case, Retry(case.index, rung, case.companions, narrow=True))
    if finding and finding.attempt.ending == "never_ran" and runner.ledger.carried.pop("narrowed", False):
        # A hook may need the whole collection to keep this test, or not to skip it.
        finding = _run(runner, case, Retry(case.index, rung, case.companions, narrow=False))
    if finding is None:
        return None
    return finding._replace(
        attempt=replace(finding.attempt, rung=rung, duration_seconds=time.monotonic() - began)
    )


def _run(runner: Runner, case: Case, retry: Retry) -> Finding | None:
    """None if the run was stopped meanwhile."""
    settings = runner.plan.settings
    limit = retry_seconds(case.findings[0].attempt, settings.timeout, settings.retry_timeout)
    end = runner.run(retry, Deadlines(limit, start_seconds=10 * runner.start_seconds + max(limit, 30)))
    runner.clear_up()
    if runner.vigil.stop and runner.vigil.stop.interrupted:
        return None
    if runner.slot.journal_failed:
        return Finding(
            Attempt("failed", False, ending="never_ran", message="its result could not be written")
        )
    if runner.slot.begun or runner.slot.phase == Phase.LEAVING:
        return last_finding(runner, end)
    death = examine_death(end, runner.workspace, settings)
    message = f"its process {death.headline} while starting"
    return Finding(Attempt("failed", False, ending="never_ran", message=message, traceback=death.details))


def _learn(runner: Runner, case: Case, name: str) -> None:
    first, last = case.findings[0].attempt, case.findings[-1]
    if first.error is not None and first.error.category == "setup":
        runner.experience.setup_failures[first.error.signature] = name
    if last.fixture is not None and all(retry.fixture == last.fixture for retry in case.findings[1:]):
        runner.experience.broken_fixtures[last.fixture] = (name, last.attempt)
