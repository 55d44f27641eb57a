"""Run tests that are whole programs. With no replay or probe, output, status and NVML are the evidence."""

import mmap
import os
import shlex
import signal
import time
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pytest_gpuflaky.core import ladder
from pytest_gpuflaky.core.ladder import Judgement, Policy, Stop
from pytest_gpuflaky.core.model import (
    AttemptEnded,
    AttemptResult,
    Event,
    FirstRun,
    PendingTest,
    Resume,
    Retry,
    RunFinished,
    SelectedTest,
    Task,
    TestsEnded,
    never_ran,
)
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.ipc.messages import Examine, GetStop, GetVerdict
from pytest_gpuflaky.ipc.output import mark_logs, read_logs, read_since
from pytest_gpuflaky.ipc.process_tree import shell_status
from pytest_gpuflaky.records.model import Attempt, Ending, Notice, Outcome, QuarantineNote
from pytest_gpuflaky.records.reproduce import Invocation
from pytest_gpuflaky.runners.base import Runner
from pytest_gpuflaky.runners.passthrough import Inputs, Passthrough
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support.nodeids import EXEC_PREFIX

if TYPE_CHECKING:
    from pytest_gpuflaky.quarantine.decision import AppliedQuarantine
    from pytest_gpuflaky.report.publish import JUnitFile

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SECONDS_TO_OBEY = 10.0
_SHOWN_CHARACTERS = 8000


@dataclass
class ProgramTest:
    """One test, and what has become of it."""

    nodeid: str
    environ: Mapping[str, str]
    """What its own definition sets, over the run's variables."""
    note: QuarantineNote | None = None
    hold: "AppliedQuarantine | None" = None
    outcome: Outcome | None = None
    results: Sequence[AttemptResult] = ()
    judgement: Judgement = Judgement(None)  # noqa: RUF009 (a tuple)
    first_output: str = ""
    """Of a failure with a GPU error, to which a passing retry is compared."""


class ProgramRunner(Runner):
    """Makes every first attempt, and then hands the failures to the planner, one at a time.

    It lives in the supervisor. A subclass fills `tests` in `_find_tests`, and knows how to start them.
    """

    kind: Literal["exec", "ctest"]

    def __init__(self, settings: Settings, scratch: Path) -> None:
        super().__init__(dict(os.environ), [])
        self.settings = settings
        self.tests: list[ProgramTest] = []
        self.rescued: list[str] = []
        """The ids of those that failed, and then passed in their own runner's repeat."""
        self.signal_number = 0
        """Of the signal that stopped the run."""
        self.failure_status = 1
        self._scratch = scratch
        self._passthrough = Passthrough(scratch / "output", self._must_end)
        self._waiting: list[tuple[int, AttemptResult]] = []
        self._stop: Stop | None = None
        self._obey_by = 0.0
        self._began_at = time.time()

    @abstractmethod
    def _find_tests(self) -> None: ...

    @abstractmethod
    def _run_first(self, positions: Sequence[int]) -> dict[int, AttemptResult]:
        """These tests' first attempts, as the user asked for them."""

    @abstractmethod
    def _run_again(
        self, position: int, environ: Mapping[str, str], limit: float | None
    ) -> tuple[AttemptResult, str]:
        """One more attempt, and all that the test wrote in it."""

    @abstractmethod
    def invocation(self, test: ProgramTest) -> Invocation: ...

    def _left_over(self) -> Sequence[int]:
        """The tests that a failure kept from running, and that can run now that it is cleared or excused."""
        return ()

    def finish(self) -> "JUnitFile | None":
        """Leave the runner's own files with the final results."""
        return None

    def run(self, task: Task) -> list[Event]:
        """There is no test process to succeed, so a `Resume` only settles a test and takes up the next."""
        self.began = time.monotonic()
        if isinstance(task, Retry):
            return [self._retry(task.position, task.rung, task.deadlines.retry_seconds, task.printed_error)]
        if isinstance(task, FirstRun):
            self._find_tests()
            positions = self._apply_quarantine()
            self.ask(GetStop())  # From here on, no Xid is missed.
            self._begin(positions)
        elif isinstance(task, Resume) and (pending := task.pending):
            # Tests share no process, so a test's place needs no replay: it is one more plain retry.
            if pending.in_place:
                return [
                    self._retry(pending.index, "plain", task.deadlines.retry_seconds, pending.printed_error)
                ]
            self._settle(self.ask(GetVerdict(None)))
        # A fixture's flake, now cleared, may have kept other tests from running. None may be lost.
        while not self._waiting and not self._stop and (positions := list(self._left_over())):
            self._begin(positions)
        any_failed = any(test.outcome == "failed" for test in self.tests)
        ended = TestsEnded(1, any_failed=any_failed)
        if not self._waiting:
            return [ended, RunFinished(int(any_failed or self._stop is not None))]
        position, result = self._waiting.pop(0)
        return [ended, AttemptEnded(PendingTest(position), result)]

    def _apply_quarantine(self) -> list[int]:
        """Returns the positions of the tests that are to run."""
        settings = self.settings
        if os.path.lexists(settings.registry):
            from pytest_gpuflaky.quarantine.decision import Quarantine

            quarantine = Quarantine.load(settings.root, settings.registry)
            for test in self.tests:
                entries = quarantine.matcher.covering(test.nodeid)
                if entries and (hold := quarantine.hold(entries)):
                    test.note = hold.note
                    test.hold = None if settings.quarantined == "ignore" else hold
            self.notices += quarantine.notices()
        for test in self.tests:
            if test.hold and not test.hold.lets_run(settings.quarantined):
                test.outcome = "skipped"
                self.say(f"{test.nodeid} is skipped. {test.hold.skip_reason}")
        if settings.quarantined != "only":
            return [position for position, test in enumerate(self.tests) if test.outcome is None]
        positions = [position for position, test in enumerate(self.tests) if test.hold]
        if not positions:
            self.say("Only quarantined tests were asked for, and there is none here.")
        return positions

    def _begin(self, positions: Sequence[int]) -> None:
        """Make these tests' first attempts, and queue the failures for the planner."""
        self._began_at = time.time()
        results = {}
        if not self._stop:
            results = self._run_first(positions)
        for position, result in sorted(results.items()):
            test = self.tests[position]
            attempt = result.attempt
            # A fixture's test can come again, with the tests that need it. Only a failure is news then.
            is_repeated = bool(test.results)
            if is_repeated and (attempt.outcome != "failed" or test.outcome == "failed"):
                continue
            if test.hold:
                self._run_in_quarantine(position, test.hold, result)
            elif attempt.outcome != "failed":
                test.outcome = attempt.outcome
                test.results = [result]
            elif test.judgement.verdict:
                self._waiting.append((position, result._replace(may_hide="It failed twice in this run.")))
            else:
                self._waiting.append((position, result))

    def _settle(self, judged: PendingTest) -> None:
        """Give a test the planner's verdict."""
        test = self.tests[judged.index]
        earlier = test.results if test.judgement.verdict else ()
        test.results = [*earlier, *judged.results]
        test.judgement = judged.judgement._replace(shown=len(earlier) + judged.judgement.shown)
        test.outcome = "passed" if test.judgement.passed else "failed"
        test.first_output = ""

    def _run_in_quarantine(self, position: int, hold: "AppliedQuarantine", first: AttemptResult) -> None:
        """Its repeats are evidence for a release. None is retried, and the worst stands for the test."""
        test = self.tests[position]
        results = [self._examined(first)]
        repeats = 1
        if self.settings.quarantined != "skip":
            repeats = self.settings.repeat
        while len(results) < repeats and results[-1].attempt.outcome == "passed" and not self._stop:
            self._began_at = time.time()
            result, _ = self._run_again(position, self.environ, self.settings.timeout)
            if self._stop:
                break
            if result.attempt.ending == "never_ran":
                self.notices.append(Notice(f"{test.nodeid} was not repeated: {result.attempt.message}."))
                break
            results.append(self._examined(result))
        test.results = [*test.results, *results]
        test.judgement = Judgement(None, shown=len(test.results) - 1)
        last = results[-1].attempt
        excusable_error = None if results[-1].unexcused else last.error
        if last.outcome != "failed":
            test.outcome = last.outcome
        elif last.ending != "never_ran" and hold.excuses(excusable_error):
            test.outcome = "xfailed"
        else:
            test.outcome = "failed"
            policy = Policy.of(self.settings)._replace(quarantined=True)
            judgement = ladder.judge([last], policy, ladder.refusal(last, policy, self.known_failures))
            test.judgement = judgement._replace(shown=test.judgement.shown)
            if hold.note.max_miss:
                text = f"max_miss cannot excuse {test.nodeid}: only pytest's mismatches can be measured."
                self.notices.append(Notice(text))

    def _examined(self, result: AttemptResult) -> AttemptResult:
        attempt = replace(result.attempt, new_process=True)
        if attempt.error:
            attempt = self.ask(Examine(attempt, ()))
        return result._replace(attempt=attempt)

    def _retry(
        self, position: int, rung: str, limit: float | None, printed_error: str | None
    ) -> AttemptEnded:
        from pytest_gpuflaky.errors import find_printed
        from pytest_gpuflaky.errors.classifier import why_pass_is_hollow
        from pytest_gpuflaky.gpu.cards import look_in_new_process

        test = self.tests[position]
        is_blocking = rung == "blocking"
        self.say(f"Running {test.nodeid} again{' with blocking launches' if is_blocking else ''}.")
        self._began_at = time.time()
        environ = {**self.environ, **BLOCKING_VARIABLES} if is_blocking else self.environ
        result, output = self._run_again(position, environ, limit)
        seconds = time.monotonic() - self.began
        attempt = result.attempt
        if self.signal_number:
            result = never_ran("a signal stopped it")
        elif attempt.outcome == "passed":
            # Exit status 0 is weak evidence. The program may print the same error, find no GPU, or run fewer
            # cases.
            printed = printed_error and find_printed(
                output, printed_error, self.settings.patterns, mask=self.mask
            )
            cards = look_in_new_process({**self.environ, **test.environ})
            if printed:
                attempt = replace(attempt, error=printed, found_in="output")
            elif cards is not None and not cards.cards:
                obstacle = "CUDA finds no usable GPU, so a pass proves nothing."
                attempt = replace(attempt, outcome="failed", message=obstacle, obstacle=obstacle)
            doubt = result.may_hide or why_pass_is_hollow(test.first_output, output)
            result = result._replace(attempt=attempt, may_hide=doubt)
        return AttemptEnded(PendingTest(position), result, seconds)

    def _attempt(self, test: ProgramTest, environ: Mapping[str, str], seconds: float) -> Attempt:
        """A pass, from which other results are made."""
        is_blocking = {**environ, **test.environ}.get("CUDA_LAUNCH_BLOCKING") == "1"
        return Attempt("passed", is_blocking, duration_seconds=seconds)

    def _failure(
        self, test: ProgramTest, attempt: Attempt, how: str, ending: Ending, text: str, raw: bytes | mmap.mmap
    ) -> AttemptResult:
        """`how` completes "It ...". `raw` is all of the output, and `text` that as `read_since` gives it."""
        from pytest_gpuflaky.errors import classify_last_words, quote_output
        from pytest_gpuflaky.errors.classifier import ends_in_own_assertion, read_failure
        from pytest_gpuflaky.support.redaction import redactor

        mask = redactor(self.environ, test.environ).text
        patterns = self.settings.patterns
        error, other_failure = read_failure(text, raw, patterns, mask)
        quoted = quote_output(text, patterns, mask=mask)
        if ending == "crashed":
            error = error or classify_last_words(text, patterns, mask=mask)
        elif ending == "timed_out":  # A program that hangs has no last words.
            error = quoted.error if quoted else None
        if error and not test.first_output:
            test.first_output = text
        if error:
            message = f"It {how} after {error.label}."
        else:
            message = f"It {how}."
        # Masked before it is cut, since half a secret would not be recognised.
        tail = mask(text[-4 * _SHOWN_CHARACTERS :]).strip()[-_SHOWN_CHARACTERS:]
        attempt = replace(
            attempt,
            outcome="failed",
            ending=ending,
            error=error,
            found_in="output" if error else None,
            ordinary_failure=bool(other_failure) or (error is None and ending == "finished"),
            message=message,
            traceback=f"{message}\n\nIts last output:\n{tail}" if tail else message,
            speaker=quoted.speaker if quoted else None,
            quotation=quoted.text if quoted else "",
        )
        # In quarantine no retry shows whether it always prints that error, so the failure must be its.
        return AttemptResult(
            attempt, unexcused=attempt.ordinary_failure or ends_in_own_assertion(text, patterns)
        )

    def take_signal(self, number: int) -> None:
        """The command gets it too, and some time to obey. A second one leaves it none."""
        if number in STOPPING:
            if self.signal_number:
                self._obey_by = 0.0
            else:
                self._obey_by = time.monotonic() + _SECONDS_TO_OBEY
            self._stop_by_signal(number)
        self._passthrough.send(number)

    def abandon(self) -> None:
        """Nobody is left to report to. The command gets one SIGTERM, as its group is ended."""
        self._obey_by = 0.0
        self._stop_by_signal(signal.SIGTERM)

    def _stop_by_signal(self, number: int) -> None:
        self.signal_number = self.signal_number or number
        self.request_stop(Stop(f"The run was stopped by {signal.Signals(number).name}.", interrupted=True))

    def _must_end(self) -> bool:
        return self.ask(GetStop(wait=False)) is not None and time.monotonic() > self._obey_by

    def selection(self) -> list[SelectedTest]:
        return [SelectedTest(test.nodeid) for test in self.tests]

    def stop(self) -> Stop | None:
        return self._stop

    def request_stop(self, stop: Stop) -> None:
        self._stop = self._stop or stop

    def pause(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._stop and time.monotonic() < deadline:
            time.sleep(min(seconds, 0.1))
        return self._stop is None

    def own_pids(self) -> Collection[int]:
        return self._passthrough.pids

    def test_began_at(self) -> float:
        return self._began_at


class ExecRunner(ProgramRunner):
    """One command is the one test. Every attempt's output passes through."""

    kind = "exec"

    def __init__(self, settings: Settings, scratch: Path, command: Sequence[str], name: str | None) -> None:
        super().__init__(settings, scratch)
        self._command = command
        self._name = name or shlex.join(command)
        self._inputs = Inputs()
        self._has_failed = False

    def _find_tests(self) -> None:
        self.tests.append(ProgramTest(EXEC_PREFIX + self._name, {}))

    def invocation(self, test: ProgramTest) -> Invocation:
        return Invocation([test.nodeid], program=self._command)

    def _run_first(self, positions: Sequence[int]) -> dict[int, AttemptResult]:
        if not positions:
            return {}
        result, _ = self._execute(self.environ, self.settings.timeout, needs_output=False)
        # What a signal cut short has neither passed nor failed.
        if self.signal_number:
            return {}
        return {0: result}

    def _run_again(
        self, position: int, environ: Mapping[str, str], limit: float | None
    ) -> tuple[AttemptResult, str]:
        if not self._inputs.rewind():
            why = "its input is a pipe that cannot be read twice. Give it a file, or </dev/null"
            return never_ran(why), ""
        return self._execute(environ, limit, needs_output=True)

    def _execute(
        self, environ: Mapping[str, str], limit: float | None, needs_output: bool
    ) -> tuple[AttemptResult, str]:
        settings = self.settings
        test = self.tests[0]
        marks = mark_logs(settings.logs)
        end = self._passthrough.run(self._command, environ, limit)
        attempt = self._attempt(test, environ, end.seconds)
        has_passed = end.status == 0 and not end.timed_out and not self._stop
        # A healthy first attempt ends here, and its output is never read.
        if has_passed and not needs_output:
            return AttemptResult(attempt), ""
        copy = self._passthrough.copy
        logs = [log.text for log in read_logs(settings.logs, marks, None, settings.patterns)]
        text = "\n".join([*logs, read_since(copy, 0, settings.patterns)])
        doubt = ""
        if end.lost_output:
            doubt = "But not all of the output could be kept, to be read."
        if has_passed:
            return AttemptResult(attempt, may_hide=doubt), text

        # A run that stays red exits as the bare command would have.
        if not self._has_failed and end.status:
            self.failure_status = shell_status(end.status)
        self._has_failed = True
        ending: Ending = "finished"
        how = f"exited with status {end.status}"
        if end.timed_out:
            ending = "timed_out"
            how = f"timed out after {limit:g} s and was killed"
            self.say(f"{test.nodeid} {how}.", end.stacks)
        elif end.status < 0:
            ending = "crashed"
            how = f"was killed by signal {-end.status} ({signal.strsignal(-end.status)})"
        with copy.open("rb") as file:
            raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if copy.stat().st_size else b""
        result = self._failure(test, attempt, how, ending, text, raw)
        traceback = f"{result.attempt.traceback}\n\n{self.mask(end.stacks)}".strip()
        return result._replace(attempt=replace(result.attempt, traceback=traceback), may_hide=doubt), text
