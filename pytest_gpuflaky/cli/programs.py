"""`gpuflaky exec` and `gpuflaky ctest`: join their runner to the supervisor, and publish its record."""

import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from pytest_gpuflaky.records.model import (
    FORMAT_VERSION,
    OUTCOME_LETTERS,
    Failure,
    ProcessOrder,
    RunRecord,
    TestRecord,
)
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError

if TYPE_CHECKING:
    from pytest_gpuflaky.runners.programs import ProgramRunner, ProgramTest

MakeRunner = Callable[[Settings, Path], "ProgramRunner"]
_DESCRIBED_FAILURES = 100


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--name", metavar="NAME", help="The test's id is exec::NAME. Default: the command's words.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_command(name: str | None, command: tuple[str, ...]) -> None:
    """Run a script, a binary or a launcher as one test.

    It is retried only after a GPU error. The exit status is 0 if it passed or was cleared, else its own.
    Settings come from GPUFLAKY_ variables and from the pytest configuration.

    \b
      gpuflaky exec --name ops -- python test_ops.py
      gpuflaky exec -- mpirun -n 2 build/solver_test
    """
    _check_can_run(command[0])
    from pytest_gpuflaky.runners.programs import ExecRunner

    # The command's stdout may be somebody's input.
    sys.exit(_run(lambda settings, scratch: ExecRunner(settings, scratch, command, name), sys.stderr))


class _RawArguments(click.Command):
    """click would drop a `--`, and take the `h` in an option of ctest's for its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args in (["-h"], ["--help"]) else ["--", *args])


@click.command("ctest", cls=_RawArguments)
@click.argument("words", nargs=-1, metavar="[CTEST'S OPTIONS]", type=click.UNPROCESSED)
def ctest_command(words: tuple[str, ...]) -> None:
    """Run ctest, and retry the tests that met a GPU error.

    It takes ctest's own options, and --output-junit has the final results. Test ids are ctest::NAME.
    Settings come from GPUFLAKY_ variables and from the pytest configuration.

    \b
      gpuflaky ctest --test-dir build -j8 --output-junit results.xml
    """
    _check_can_run("ctest")
    from pytest_gpuflaky.runners.ctest import Arguments, CtestRunner

    arguments = Arguments(words)
    if arguments.only_informs:
        os.execvp("ctest", ["ctest", *words])
    sys.exit(_run(lambda settings, scratch: CtestRunner(settings, scratch, arguments), sys.stdout))


def _check_can_run(program: str) -> None:
    if sys.platform != "linux":
        raise InputError("This command needs Linux, to find and end every process of a test.")
    if not shutil.which(program):
        raise InputError(f"{program} is not a program that can be run. Check its name, its mode and PATH.")


def _run(make_runner: MakeRunner, stream: TextIO) -> int:
    from pytest_gpuflaky.cli.project import settings_for_reading
    from pytest_gpuflaky.ipc.link import in_background
    from pytest_gpuflaky.runners.programs import STOPPING
    from pytest_gpuflaky.supervisor.rank_front import run_behind_front

    settings = settings_for_reading(None)
    if settings.mode == "observe":
        settings = settings._replace(retries=0)
    scratch = Path(tempfile.mkdtemp(prefix="gpuflaky-"))
    runner = make_runner(settings, scratch)
    front = os.getpid()

    def follow_front() -> None:
        while os.getppid() == front:
            time.sleep(0.2)
        runner.abandon()

    def supervise() -> int:
        in_background(follow_front)
        return _supervise(runner, stream)

    return run_behind_front(
        supervise, runner.take_signal, [*STOPPING, signal.SIGUSR1, signal.SIGUSR2], scratch
    )


def _supervise(runner: "ProgramRunner", stream: TextIO) -> int:
    from pytest_gpuflaky.core import proof
    from pytest_gpuflaky.report.publish import print_summary, publish
    from pytest_gpuflaky.supervisor.loop import Supervisor
    from pytest_gpuflaky.supervisor.machine import MachineWatch

    settings = runner.settings
    started_at = time.time()
    machine = MachineWatch(settings, runner)
    supervisor = Supervisor(settings, runner, machine)
    machine.start()
    tests_status = supervisor.run()
    junit = runner.finish()
    environment = machine.describe(runner.environ)
    record = _record(runner, started_at)
    facts = supervisor.planner.facts
    facts = facts._replace(any_failed=facts.any_failed or bool(record.failures))
    status = 0
    if runner.signal_number:
        status = 128 + runner.signal_number
    elif tests_status is None or proof.exit_status(tests_status, facts):
        status = runner.failure_status
    record = replace(record, exit_status=status, environment=environment)
    if settings.auto_quarantine:
        from pytest_gpuflaky.quarantine.editing import auto_quarantine

        record.notices.extend(auto_quarantine(record, settings))
    print_summary(publish(record, settings, junit), settings, stream)
    return status


def _record(runner: "ProgramRunner", started_at: float) -> RunRecord:
    ended = [test for test in runner.tests if test.outcome]
    letters = "".join(OUTCOME_LETTERS[test.outcome] for test in ended if test.outcome)
    failures = [_failure(test) for test in ended if test.outcome == "failed"]
    failures[_DESCRIBED_FAILURES:] = [
        replace(failure, traceback="") for failure in failures[_DESCRIBED_FAILURES:]
    ]
    return RunRecord(
        FORMAT_VERSION,
        os.urandom(16).hex(),
        datetime.fromtimestamp(started_at, timezone.utc).isoformat(),
        tests=[_test_record(runner, test) for test in ended if _is_news(test)],
        duration_seconds=time.time() - started_at,
        mode="observe" if runner.settings.mode == "observe" else "restart",
        quarantined=runner.settings.quarantined,
        collected=len(runner.tests),
        processes=[ProcessOrder([test.nodeid for test in ended], letters)],
        notices=list(dict.fromkeys(runner.notices)),
        failures=failures,
        rescued=[Failure(nodeid, "It failed, and passed in ctest's repeat.") for nodeid in runner.rescued],
        runner=runner.kind,
    )


def _is_news(test: "ProgramTest") -> bool:
    return bool(test.note or test.judgement.verdict or test.outcome == "failed")


def _test_record(runner: "ProgramRunner", test: "ProgramTest") -> TestRecord:
    import platform

    from pytest_gpuflaky.records.reproduce import failing_variables

    assert test.outcome is not None
    attempts = tuple(result.attempt for result in test.results)
    judgement = test.judgement
    return TestRecord(
        test.nodeid,
        test.outcome,
        judgement.verdict,
        issue=test.note.issue if test.note else None,
        reproduce=replace(runner.invocation(test), variables=failing_variables(attempts)).shell(),
        attempts=attempts,
        cause=judgement.cause,
        quarantine=test.note,
        host=platform.node(),
        confirmed=judgement.confirmed if judgement.verdict else None,
        family=None if judgement.family is None else runner.tests[judgement.family].nodeid,
    )


def _failure(test: "ProgramTest") -> Failure:
    from pytest_gpuflaky.records.signatures import text_signature

    first = next(result.attempt for result in test.results if result.attempt.outcome == "failed")
    # A program's last line is the nearest thing to an exception's message.
    last_line = first.traceback.rpartition("\n")[2]
    failure = Failure(
        test.nodeid,
        text_signature(last_line or first.message),
        message=first.message,
        traceback=first.traceback,
    )
    if first.error and not first.ordinary_failure:
        return replace(failure, signature=first.error.signature or first.error.name, kind="gpu")
    if first.ending in ("crashed", "timed_out"):
        return replace(failure, signature=text_signature(first.message), kind="crash")
    return failure
