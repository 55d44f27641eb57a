"""What one test's attempts mean, in plain words. Every format says it the same way."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from pytest_gpuflaky.errors import xids
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.history.runs import retries_of
from pytest_gpuflaky.records.model import (
    Attempt,
    ChangedSetting,
    Failure,
    RunRecord,
    SourceLine,
    TestRecord,
    card_is_at_fault,
    went_wrong,
)
from pytest_gpuflaky.records.reproduce import diagnose_line
from pytest_gpuflaky.support.text import counted

Kind = Literal[
    "broken",
    "race",
    "victim",
    "inconclusive",
    "crashed",
    "hardware",
    "environment",
    "flaky",
    "polluter",
    "excused",
    "noted",
]
"""A verdict, or one of three cases that have none.

`crashed`: a process was lost with no GPU error. `excused`: a quarantined test failed as expected.
`noted`: the error decided nothing, as behind a skip, or the test failed with no GPU error.
"""
KINDS: tuple[Kind, ...] = get_args(Kind)
"""Most urgent first."""

_MEANINGS = {
    "broken": "It failed every retry in a fresh process, so this is a real bug",
    "race": "It passes only with blocking launches, which points to a missing stream synchronisation",
    "inconclusive": "Nothing shows whether this is a flake or a bug, so it stays failed",
    "hardware": "The card is at fault, not the test",
    "victim": "It passes alone, but fails after the tests that ran before it",
    "excused": "It is in quarantine, which excuses this failure",
    "polluter": "It passes, but ruins the CUDA context for the tests after it",
}
_UNCONFIRMED_MEANINGS = {
    "broken": "It failed its retries, so it is probably broken. A frequent flake can do that too",
    "race": "It passed with blocking launches and failed without, so it is probably a race",
    "victim": "It passed alone and failed in its place, so an earlier test probably breaks it",
}
_PLACEHOLDER = "with its number or link for ISSUE:"


@dataclass(frozen=True)
class Finding:
    """What there is to say about one test of one run."""

    test: TestRecord
    kind: Kind
    witness: Attempt
    """The attempt that says most about the cause: a blocking one, if one met the error."""
    failure: Failure | None = None
    """The record's entry for the test, if it ended as failed."""

    @property
    def error(self) -> GpuError | None:
        return self.witness.error

    @property
    def heading(self) -> str:
        if self.is_unconfirmed:
            return f"probably {self.kind}"
        if self.in_collection:
            return "collection-error"
        if self.kind != "noted" or self.error:
            return self.kind
        if self.witness.rank is not None:
            return "rank-failure"
        return "wrong-value" if self.is_wrong_value else "failure"

    @property
    def label(self) -> str:
        if self.error:
            return self.error.label
        ending = {"timed_out": "Time-out", "crashed": "Crash"}.get(self.witness.ending, "Failure")
        return f"{ending} with no GPU error"

    @property
    def blamed(self) -> SourceLine | None:
        return self.witness.blamed

    @property
    def is_exact(self) -> bool:
        """Whether `blamed` is the guilty launch, not just where an asynchronous error was raised."""
        return self.witness.launch_blocking and self.error is not None

    @property
    def is_unconfirmed(self) -> bool:
        """Whether this is a red verdict that more attempts might have refuted."""
        if self.kind not in _UNCONFIRMED_MEANINGS:
            return False
        if self.test.confirmed is None:  # Before 0.3.0, only the history could cast doubt.
            return self.kind == "broken" and self.test.earlier_flakes > 0
        return not self.test.confirmed

    @property
    def culprits(self) -> tuple[str, ...]:
        """An unconfirmed verdict would often name an innocent test."""
        return () if self.is_unconfirmed else self.test.culprits

    @property
    def is_likely_bug(self) -> bool:
        return self.kind == "flaky" and self.error is not None and self.error.breaks_memory_safety

    @property
    def is_out_of_memory(self) -> bool:
        return self.error is not None and self.error.category == "memory"

    @property
    def is_wrong_value(self) -> bool:
        return self.failure is not None and self.failure.kind == "mismatch"

    @property
    def in_collection(self) -> bool:
        """Whether this is a GPU error in a file, not in a test."""
        return self.error is not None and not self.test.attempts and "::" not in self.test.nodeid

    @property
    def blames_card(self) -> bool:
        """Quarantine excuses such a failure and gives it no verdict, yet the card is no better for that."""
        return self.kind == "hardware" or any(map(card_is_at_fault, self.test.attempts))

    @property
    def changed(self) -> tuple[ChangedSetting, ...]:
        return self.failure.changed if self.failure else ()

    @property
    def health(self) -> list[str]:
        """What NVML said, each fact once, except that the card is fine."""
        notes = [note for attempt in self.test.attempts for note in attempt.health]
        facts = (fact for note in notes if not _clears_the_card(note) for fact in losses_in(note) or [note])
        return list(dict.fromkeys(facts))

    @property
    def kernel(self) -> str | None:
        errors = (attempt.error for attempt in self.test.attempts if attempt.error)
        return next((error.kernel for error in errors if error.kernel), None)

    @property
    def spoken(self) -> Attempt | None:
        """An attempt whose error came from a child process or a log file."""
        return next((attempt for attempt in (self.witness, *self.test.attempts) if attempt.speaker), None)

    @property
    def counts(self) -> str:
        """As in "3 failed after earlier tests; 2 passed alone". Empty for a lone attempt."""
        if len(self.test.attempts) < 2:
            return ""
        results: dict[str, list[str]] = defaultdict(list)
        for attempt in self.test.attempts:
            results[self._conditions_of(attempt)].append(self._result_of(attempt))
        return "; ".join(f"{tally(words, ' and ')} {conditions}" for conditions, words in results.items())

    @property
    def earlier_flakes(self) -> str:
        if not self.test.earlier_flakes:
            return ""
        return (
            f"it flaked in {self.test.earlier_flakes:,} of {counted(self.test.earlier_runs, 'earlier run')}"
        )

    def _conditions_of(self, attempt: Attempt) -> str:
        if attempt.rung == "replay":
            return "in a replay"
        if self.kind == "victim":
            if attempt.rung == "first" or attempt.replayed:
                return "after earlier tests"
            return "alone"
        if attempt.launch_blocking:
            return "with blocking launches"
        return "with normal launches"

    def _result_of(self, attempt: Attempt) -> str:
        if not went_wrong(attempt):
            return attempt.outcome
        if self.kind == "polluter":
            return "ruined the context"
        return "failed"

    @property
    def facts(self) -> list[tuple[str, str]]:
        """What is known of the failure, each under a short label."""
        test = self.test
        error = self.error.label if self.error else ""
        if self.spoken:
            error = f"{self.label}, printed by {self.spoken.speaker}"
        line = self.blamed if self.kind != "environment" else None
        facts = [
            *(("culprit", culprit) for culprit in self.culprits),
            ("attempts", self.counts),
            ("history", self.earlier_flakes),
            ("replay", _replay_words(test)),
            ("error", error),
            ("kernel", self.kernel),
            ("blamed" if self.is_exact else "raised at", line and place(line)),
            *(("changed", describe_change(setting)) for setting in self.changed),
            *_rank_facts(test),
            *(("card", note) for note in self.health),
            ("worker", test.worker and " on ".join(filter(None, (test.worker, test.host)))),
        ]
        return [(label, text) for label, text in facts if text]

    @property
    def explanation(self) -> str:
        """Empty for a failure that pytest's own report explains."""
        sentences = [self.meaning, self.test.cause.strip().removesuffix(".")]
        if self.witness.rung == "replay" and "replay" not in self.test.cause:
            sentences.insert(0, "It met the error in a replay, which ran it again for the tests after it")
        return " ".join(f"{sentence}." for sentence in sentences if sentence)

    @property
    def meaning(self) -> str:
        """Empty where the test's `cause` says the same."""
        if self.is_unconfirmed:
            return _UNCONFIRMED_MEANINGS[self.kind]
        match self.kind:
            case "victim" if self.is_out_of_memory and self.test.cause:
                return ""
            case "victim" if self.is_out_of_memory:
                return "It ran out of GPU memory that earlier tests had kept"
            case "inconclusive" if self.test.cause:
                return "It stays failed, since nothing proves it a flake"
            case "broken" if self.test.cause and len(self.test.attempts) == 1:
                return ""  # It was not retried, and shares the verdict of the test that the cause names.
            case "broken" if self.test.earlier_flakes:
                return "It used to pass on retry, but this time it failed every attempt"
            case "hardware" if "at fault" in self.test.cause:
                return ""
            case "environment":
                return self._meaning_of_environment()
            case "flaky":
                return self._meaning_of_flake()
            case "crashed":
                ending = "died"
                if self.witness.ending == "timed_out":
                    ending = "timed out"
                return f"Its process {ending} with no GPU error, so it was not retried"
            case "noted":
                return self._meaning_without_verdict()
        return _MEANINGS[self.kind]

    def _meaning_of_environment(self) -> str:
        lack = "It found no usable GPU"
        if self.is_out_of_memory:
            lack = "Something else held the GPU's memory"
        meaning = f"{lack}, so the test is not at fault"
        if self.test.outcome == "passed":
            return f"{meaning}. It passed on retry"
        return meaning

    def _meaning_of_flake(self) -> str:
        if self.is_likely_bug:
            return "It passed on retry, but this is a memory-safety fault, so it is likely a real bug"
        if self.test.outcome == "failed":
            return "It is flaky, but counts as failed"
        if self.test.confirmed is False:
            return "It passed on retry, but without some of the earlier tests, so it is only probably a flake"
        return "It passed on retry in a fresh process"

    def _meaning_without_verdict(self) -> str:
        outcome = self.test.outcome
        if self.in_collection:
            return "It met a GPU error while pytest imported it, where nothing can be retried"
        if not self.error:
            on_a_rank = self.witness.rank is not None
            if on_a_rank:
                return "It failed on a rank with no GPU error, so it was not retried"
            return ""
        if self.spoken and outcome == "passed":
            return "It passed, although another process reported a GPU error meanwhile"
        if any(attempt.ordinary_failure for attempt in self.test.attempts):
            return f"It met a GPU error and another failure, and is reported as {outcome}"
        return f"It met a GPU error, and is reported as {outcome}"

    @property
    def diagnose_command(self) -> str:
        if self.test.first_failed_rank is None:
            launcher = []
        else:
            launcher = ["--launcher", "LAUNCHER"]
        return diagnose_line(self.test.nodeid, launcher, self.test.reproduce)

    @property
    def next_step(self) -> str:
        """One line, which ends with its command, if it has one."""
        diagnose = self.diagnose_command
        if self.is_unconfirmed:
            return f"Confirm it before you mend anything: {diagnose}"
        match self.kind:
            case "broken":
                where = "in the code that it runs"
                if self.is_exact and self.blamed:
                    where = "at the blamed line"
                return f"Fix the fault {where}. To dig deeper: {diagnose}"
            case "race":
                return f"Look for a missing stream or event synchronisation. To measure it: {diagnose}"
            case "victim" if self.culprits:
                cure = "undo what they leave behind"
                if self.is_out_of_memory:
                    cure = "free the memory"
                return f"Mend the culprits, not this test: make them {cure}"
            case "victim":
                return f"No culprit was named in time. To find it: {diagnose}"
            case "inconclusive":
                return self._step_for_inconclusive()
            case "crashed":
                return "Read its last output in the failure report, and run it alone"
            case "hardware":
                return "Do not quarantine it. Check the machine: gpuflaky doctor"
            case "environment" if self.is_out_of_memory:
                return "Give the run a card to itself, or more time to wait for one with --gpuflaky-wait"
            case "environment":
                return "Check the machine: gpuflaky doctor"
            case "flaky":
                return self._step_for_flake()
            case "polluter":
                marker = "@pytest.mark.gpu_isolated"
                return f"If it faults on purpose, mark it {marker}; if not, stop catching the error"
        return self._step_without_verdict()

    def _step_for_inconclusive(self) -> str:
        if self.test.gaps or "launch_blocking=False" in self.test.cause:
            return ""  # The cause names the cure.
        if self.error and not self.error.sticky:
            from pytest_gpuflaky.errors.advice import advice_for

            return advice_for(self.error)
        return self.diagnose_command

    def _step_for_flake(self) -> str:
        if self.test.issue:
            return f"Follow it up in {self.test.issue}"
        if self.is_likely_bug:
            return (
                f"Look for an access out of bounds, or after a free. To dig deeper: {self.diagnose_command}"
            )
        if self.test.outcome == "failed":
            return f"Look for the cause: {self.diagnose_command}"
        if self.test.earlier_flakes:
            return f"It has come back. File an issue and quarantine it, {_PLACEHOLDER}"
        return f"If it comes back, file an issue and quarantine it, {_PLACEHOLDER}"

    def _step_without_verdict(self) -> str:
        if self.kind == "excused":
            return ""
        if self.in_collection:
            return "Move the GPU work out of the import, into a fixture or a test"
        if self.spoken and self.test.outcome == "passed":
            return "Unless the test provokes that error, make it check how its child processes end"
        if self.is_wrong_value or self.changed:
            return f"Find the cause: {self.diagnose_command}"
        return ""

    def steps(self, registry: str | None = None) -> tuple[list[tuple[str, str]], str | None]:
        """What to do, each under a short label, and the `gpuflaky add` command that the last one leads to.

        `registry` is for a file that the command would not find by itself.
        """
        steps = [("next", self.next_step)] if self.next_step else []
        if self.kind != "flaky" or self.test.issue:
            return steps, None
        if self.is_likely_bug or self.test.outcome == "failed":
            steps.append(("meanwhile", f"You can file an issue and quarantine it, {_PLACEHOLDER}"))
        return steps, self._add_command(registry)

    def _add_command(self, registry: str | None) -> str:
        from pytest_gpuflaky.quarantine.entry import literal_test

        words = ["gpuflaky", "add", literal_test(self.test.nodeid)]
        if registry:
            words += ["--registry", registry]
        if self.error and self.error.code is not None:
            words += ["--error", str(self.error.code)]
        reason = "flaky on the GPU"
        if self.error:
            reason = f"flaky: {self.error.name}"
        return shlex.join([*words, "--reason", reason, "--issue", "ISSUE"])


def findings_of(record: RunRecord) -> list[Finding]:
    """Most urgent first, and otherwise in the order of the run."""
    failures = {failure.nodeid: failure for failure in record.failures}
    findings = []
    for test in record.tests:
        if finding := finding_for(test) or rank_failure(test):
            failure = None
            if test.outcome == "failed":
                failure = failures.pop(test.nodeid, None)
            findings.append(replace(finding, failure=failure))
    tests = {test.nodeid: test for test in record.tests}
    for failure in failures.values():
        if finding := collection_error(failure):
            findings.append(finding)
        elif failure.kind == "mismatch" or failure.changed:
            test = tests.get(failure.nodeid) or TestRecord(failure.nodeid, "failed", worker=failure.worker)
            findings.append(Finding(test, "noted", Attempt("failed", False), failure))
    return sorted(findings, key=_urgency)


def _urgency(finding: Finding) -> tuple[int, bool, bool, bool]:
    is_green = finding.test.outcome != "failed"
    return KINDS.index(finding.kind), not finding.is_likely_bug, is_green, finding.is_unconfirmed


def finding_for(test: TestRecord) -> Finding | None:
    """None for a test that had neither a GPU error nor a crash, such as one that is merely quarantined."""
    with_error = [attempt for attempt in test.attempts if attempt.error]
    lost = [attempt for attempt in test.attempts if attempt.ending in ("crashed", "timed_out")]
    failed = [attempt for attempt in test.attempts if attempt.outcome == "failed"]
    suspects = with_error or lost or (test.verdict and (failed or list(test.attempts)))
    if not suspects:
        if not test.verdict:
            return None
        return Finding(test, test.verdict, Attempt("failed", False))
    witness = next((attempt for attempt in reversed(with_error) if attempt.launch_blocking), suspects[0])
    if test.verdict == "hardware":
        witness = next(filter(card_is_at_fault, with_error), witness)
    return Finding(test, test.verdict or _kind_without_verdict(test, witness), witness)


def _kind_without_verdict(test: TestRecord, witness: Attempt) -> Kind:
    if test.quarantine and test.outcome == "xfailed":
        return "excused"
    if test.outcome == "failed" and not witness.error:
        return "crashed"
    return "noted"


def rank_failure(test: TestRecord) -> Finding | None:
    """No GPU incident, but pytest's own report does not say where it happened."""
    failed = _on_a_rank(test)
    if failed and test.outcome == "failed":
        return Finding(test, "noted", failed)
    return None


def collection_error(failure: Failure) -> Finding | None:
    """A GPU error that a file met while it was imported. The record has it as text, with no attempt."""
    if failure.kind != "gpu" or "::" in failure.nodeid:
        return None
    from pytest_gpuflaky.errors import classify

    error = classify(failure.message) or classify(failure.traceback)
    if error is None:  # Recognised by the project's own patterns, which a record does not hold.
        error = GpuError(None, failure.signature, False, "fault", failure.message, failure.signature)
    witness = Attempt("failed", False, error, message=failure.message, traceback=failure.traceback)
    return Finding(TestRecord(failure.nodeid, "failed", worker=failure.worker), "noted", witness, failure)


def _on_a_rank(test: TestRecord) -> Attempt | None:
    return next((attempt for attempt in test.attempts if attempt.rank is not None), None)


def _rank_facts(test: TestRecord) -> list[tuple[str, str]]:
    first = _on_a_rank(test)
    if first is None:
        return []
    where = [
        f"{first.rank} failed first",
        first.host and f"on {first.host}",
        first.gpu and f"card {first.gpu}",
    ]
    return [("rank", ", ".join(filter(None, where))), ("others", first.other_ranks)]


def _replay_words(test: TestRecord) -> str:
    if not (test.replayed or test.not_replayed or test.gaps):
        return ""
    words = f"{counted(test.replayed, 'earlier test was', 'earlier tests were')} replayed"
    missing = max(test.not_replayed, len(test.gaps))
    if not test.replayed:
        words = f"{counted(missing, 'earlier test was', 'earlier tests were')} not replayed"
    elif missing:
        words += f", {counted(missing, 'was', 'were')} not"
    if test.gaps:
        words += ", such as " if missing > len(test.gaps) else ": "
        words += ", ".join(test.gaps)
    return words


def _clears_the_card(note: str) -> bool:
    """Every fault in a kernel raises an Xid that blames the program, which the error has said already."""
    reported = re.search(r"reported Xid (\d+)", note)
    if reported is None:
        return False
    xid = int(reported[1])
    return xids.ruins_context(xid) and not xids.concerns_card(xid)


def losses_in(note: str) -> list[str]:
    """A short sentence for each card that a notice or a note of NVML's calls lost, without its advice."""
    if "Xid 79" not in note:
        return []
    cards = re.findall(r"GPU \d+(?: \(.*?GPU-[\w-]+\))?", note) or ["A GPU"]
    return [f"{card} fell off the bus (Xid 79)." for card in cards]


def describe_change(setting: ChangedSetting) -> str:
    return f"{setting.name} from {setting.was} to {setting.now}, by {setting.by}"


def tally(words: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"{count} {word}" for word, count in Counter(words).items())


def retry_seconds(test: TestRecord) -> float:
    return sum(attempt.duration_seconds for attempt in retries_of(test))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def span(first: str, last: str) -> str:
    """The days of two times in ISO 8601."""
    if first[:10] == last[:10]:
        return f"on {first[:10]}"
    return f"from {first[:10]} to {last[:10]}"


def place(line: SourceLine) -> str:
    where = f"{line.path}:{line.line}"
    if line.text.strip():
        return f"{where}: {line.text.strip()}"
    return where
