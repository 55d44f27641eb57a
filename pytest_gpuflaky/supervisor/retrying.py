"""Take one failed test up the ladder, each attempt in a process of its own."""

import time
from collections.abc import Callable
from dataclasses import replace

from pytest_gpuflaky.ipc.messages import AttemptResult, PendingTest, Retry
from pytest_gpuflaky.ipc.status import Phase
from pytest_gpuflaky.ladder import Policy, judge, next_rung, refusal, retry_seconds
from pytest_gpuflaky.records.model import Attempt, Rung
from pytest_gpuflaky.supervisor.crashes import examine_death, result_from
from pytest_gpuflaky.supervisor.runner import Runner
from pytest_gpuflaky.supervisor.watchdog import Deadlines, End


def last_result(runner: Runner, end: End) -> AttemptResult:
    """What the process that has just ended showed about the test that it was running."""
    status, journal, settings = runner.status, runner.journal, runner.plan.settings
    if status.phase != Phase.LEAVING:
        death = examine_death(end, runner.workspace, settings)
        result = result_from(death, end, status, journal.so_far, settings.root)
    elif journal.so_far is not None:
        result = journal.so_far  # Its cleanup hung or crashed, which only a GPU error excuses.
        if not (end.killed or result.attempt.error or result.attempt.context_ruined):
            death = examine_death(end, runner.workspace, settings)
            result = result if death.error else result_from(death, end, status, result, settings.root)
    else:
        assert journal.pending is not None
        result = journal.pending.results.pop()
    if result.attempt.error is None and result.attempt.ending == "finished":
        return result
    return result._replace(attempt=runner.services.examine(result.attempt, result.cards))


def climb(
    runner: Runner, pending: PendingTest, policy: Policy, name: str, may_retry: Callable[[], bool]
) -> None:
    """Adds the retries and their judgement to `case`. `may_retry` spends one test of the run's budget."""
    attempts = [pending.results[0].attempt]
    stopped_by = refusal(attempts[0], policy, runner.experience)
    if stopped_by is None and runner.watchdog.stop is None and not may_retry():
        runner.experience.budget_spent = True
        stopped_by = refusal(attempts[0], policy, runner.experience)
    while stopped_by is None and (rung := next_rung(attempts, policy)):
        result = None if runner.watchdog.stop else _attempt(runner, pending, rung)
        if result is not None:
            pending.results.append(result)
            attempts.append(result.attempt)
        if stop := runner.services.stop():
            stopped_by = f"{stop.reason} Nothing more was retried."
    pending.judgement = judge(attempts, policy, stopped_by)
    if pending.judgement.verdict == "broken":
        _learn(runner, pending, name)


def _attempt(runner: Runner, pending: PendingTest, rung: Rung) -> AttemptResult | None:
    began = time.monotonic()
    result = _run(runner, pending, Retry(pending.index, rung, pending.companions, narrow=True))
    if result and result.attempt.ending == "never_ran" and runner.journal.state.narrowed:
        # A hook may need the whole collection to keep this test, or not to skip it.
        result = _run(runner, pending, Retry(pending.index, rung, pending.companions, narrow=False))
    if result is None:
        return None
    return result._replace(
        attempt=replace(result.attempt, rung=rung, duration_seconds=time.monotonic() - began)
    )


def _run(runner: Runner, pending: PendingTest, retry: Retry) -> AttemptResult | None:
    """None if the run was stopped meanwhile."""
    settings = runner.plan.settings
    limit = retry_seconds(pending.results[0].attempt, settings.timeout, settings.retry_timeout)
    end = runner.run(retry, Deadlines(limit, start_seconds=10 * runner.start_seconds + max(limit, 30)))
    runner.clear_up()
    if runner.watchdog.stop and runner.watchdog.stop.interrupted:
        return None
    if runner.status.journal_failed:
        return AttemptResult(
            Attempt("failed", False, ending="never_ran", message="its result could not be written")
        )
    if runner.status.begun or runner.status.phase == Phase.LEAVING:
        return last_result(runner, end)
    death = examine_death(end, runner.workspace, settings)
    message = f"its process {death.headline} while starting"
    return AttemptResult(
        Attempt("failed", False, ending="never_ran", message=message, traceback=death.details)
    )


def _learn(runner: Runner, pending: PendingTest, name: str) -> None:
    first, last = pending.results[0].attempt, pending.results[-1]
    if first.error is not None and first.error.category == "setup":
        runner.experience.setup_failures[first.error.signature] = name
    if last.fixture is not None and all(retry.fixture == last.fixture for retry in pending.results[1:]):
        runner.experience.broken_fixtures[last.fixture] = (name, last.attempt)
