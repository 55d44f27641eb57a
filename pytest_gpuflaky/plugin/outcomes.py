"""Turn a test's attempts into the one outcome that everybody sees, and into its part of the record.

A later replay can show something new about a test. `revise` then makes its outcome again.
"""

import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.core.ladder import Judgement, KnownFailures, judge, refusal
from pytest_gpuflaky.core.model import AttemptResult, PendingTest, Revision
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.plugin.evidence import excuse, is_subtest
from pytest_gpuflaky.plugin.markers import RuleBook, Rules
from pytest_gpuflaky.plugin.packing import PackedWarning, any_failed, unpack
from pytest_gpuflaky.plugin.quarantining import NOTE
from pytest_gpuflaky.records.model import (
    OUTCOME_LETTERS,
    Attempt,
    Failure,
    Notice,
    ProcessOrder,
    QuarantineNote,
    RunRecord,
    SourceLine,
    TestRecord,
)
from pytest_gpuflaky.records.reproduce import (
    Invocation,
    diagnose_line,
    failing_variables,
    shell_line,
    split_shell_line,
)

NEW_PROCESS = "gpuflaky_new_process"
"""Set on a report of the first test that a successor runs itself."""
Phase = Literal["setup", "call", "teardown"]
_OUTCOMES = {letter: outcome for outcome, letter in OUTCOME_LETTERS.items()}


def make_report(
    item: pytest.Item, when: Phase, failure: str | None = None, seconds: float = 0
) -> pytest.TestReport:
    now = time.time()
    outcome: Literal["passed", "failed"] = "failed" if failure else "passed"
    timing: dict[str, Any] = {"duration": seconds, "start": now - seconds, "stop": now}
    return pytest.TestReport(
        item.nodeid, item.location, dict.fromkeys(item.keywords, 1), outcome, failure, when, **timing
    )


def final_reports(
    item: pytest.Item,
    pending: PendingTest,
    rules: Rules,
    nodeid_at: Callable[[int], str],
    from_elsewhere: int,
) -> tuple[list[Any], list[PackedWarning]]:
    """What stands for a test with several attempts. The first `from_elsewhere` were not logged here."""
    results = pending.results
    judgement = pending.judgement
    # Its attempts were repeats, on which the ladder has no say.
    if rules.hold or (pending.policy and pending.policy.quarantined):
        judgement = judge_quarantined(item, results, rules)
    reports, recorded = reports_of(item, results[judgement.shown], rules)
    if judgement.shown >= from_elsewhere:  # Subtests log themselves as they run.
        reports = [report for report in reports if not is_subtest(report)]
    first_reports, _ = unpack(results[0].reports)
    # The record places the test in the process of its first attempt, whichever attempt is shown.
    if first_reports and hasattr(first_reports[0], NEW_PROCESS):
        setattr(reports[0], NEW_PROCESS, True)
    explain(reports, judgement, tuple(map(nodeid_at, judgement.culprits)))
    if rules.listed or _is_news(results[0], rules.isolated):
        attach_record(reports[-1], item, pending.attempts, judgement, nodeid_at)
    earlier_reruns, _ = unpack(results[0].reruns)
    return earlier_reruns + reports, recorded


def _is_news(first: AttemptResult, isolated: bool) -> bool:
    """Whether the record should list a test that began with this attempt."""
    attempt = first.attempt
    if isolated and attempt.outcome != "failed":
        return False
    return (
        attempt.error is not None
        or attempt.matches_raises
        or attempt.ending != "finished"
        or attempt.rank is not None
    )


def reports_of(
    item: pytest.Item, result: AttemptResult, rules: Rules
) -> tuple[list[Any], list[PackedWarning]]:
    """A whole set of reports, also where the process did not live to make one."""
    reports, recorded = unpack(result.reports)
    attempt = result.attempt
    # It crashed or hung, so pytest never made a report of the failure.
    if attempt.ending != "finished":
        failure = next((report for report in reports if report.failed and not is_subtest(report)), None)
        if failure is None:
            failure = make_report(
                item, "call", attempt.traceback or attempt.message, attempt.duration_seconds
            )
            reports = [*filter(is_subtest, reports), failure]
            if rules.hold and rules.hold.excuses(attempt.error):
                excuse(failure, rules.hold.skip_reason)
        else:
            failure.sections.append(("Then its process ended", attempt.traceback))
    if failed := next((report for report in reports if report.failed), None):
        failed.sections += result.sections
    # Reporters count on both: JUnit, for one, closes a test's case at its teardown.
    if not reports or reports[0].when != "setup":
        reports.insert(0, make_report(item, "setup"))
    if reports[-1].when != "teardown":
        reports.append(make_report(item, "teardown"))
    return reports, recorded


def reports_of_interrupted(nodeid: str, attempt: Attempt) -> list[pytest.TestReport]:
    """For xdist's controller, which has no item: a test that failed, and whose retries were cut short."""
    path, _, name = nodeid.partition("::")
    location = (path, None, name)
    failure = f"{attempt.message}\n\n{attempt.traceback}".strip()
    reports = [
        pytest.TestReport(nodeid, location, {}, "passed", None, "setup"),
        pytest.TestReport(nodeid, location, {}, "failed", failure, "call", duration=attempt.duration_seconds),
        pytest.TestReport(nodeid, location, {}, "passed", None, "teardown"),
    ]
    if attempt.error is not None:
        record = TestRecord(
            nodeid,
            "failed",
            "inconclusive",
            reproduce=Invocation([nodeid], {}, []).shell(),
            attempts=(attempt,),
            cause="The run was stopped before its retries had ended.",
            confirmed=False,
        )
        reports[-1].gpuflaky = asdict(record)  # type: ignore[attr-defined]
    return reports


def judge_quarantined(item: pytest.Item, results: Sequence[AttemptResult], rules: Rules) -> Judgement:
    """Of its repeats, the worst stands for a quarantined test."""
    failures = [position for position, result in enumerate(results) if result.attempt.outcome == "failed"]
    for position in failures:
        reports, _ = reports_of(item, results[position], rules)
        if any_failed(reports):  # Quarantine has not excused it.
            attempt = results[position].attempt
            verdict = judge([attempt], rules.policy, refusal(attempt, rules.policy, KnownFailures()))
            return verdict._replace(shown=position)
    # A pass in another process has left no reports.
    reported = [position for position, result in enumerate(results) if result.reports]
    return Judgement(None, shown=(failures or reported or [0])[0])


def explain(reports: Sequence[pytest.TestReport], judgement: Judgement, culprits: Sequence[str]) -> None:
    """Say under the traceback why the failure stands."""
    failure = next((report for report in reports if report.failed), None)
    if failure is None or judgement.verdict is None:
        return
    cause = judgement.cause
    if culprits and not cause:
        cause = f"It fails after {', '.join(culprits)}."
    is_open = not judgement.confirmed and judgement.verdict != "inconclusive"
    if is_open:
        verdict = f"probably {judgement.verdict}"
    else:
        verdict = judgement.verdict
    failure.sections.append(("gpuflaky", f"Verdict: {verdict}. {cause}".strip()))


def attach_record(
    report: pytest.TestReport,
    item: pytest.Item,
    attempts: Sequence[Attempt],
    judgement: Judgement,
    nodeid_at: Callable[[int], str] = str,
) -> None:
    """Put a test's entry on its last report, as plain data, so it passes through xdist and the journal."""
    note = item.stash.get(NOTE, None)
    path, line, _ = item.location
    culprits = tuple(map(nodeid_at, judgement.culprits))
    record = TestRecord(
        nodeid=item.nodeid,
        outcome="passed",  # The `Recorder` puts in what the reports say.
        verdict=judgement.verdict,
        issue=note.issue if note else None,
        reproduce=reproduce_command(item, attempts, judgement, culprits),
        culprits=culprits,
        confirmed=judgement.confirmed if judgement.verdict else None,
        family=None if judgement.family is None else nodeid_at(judgement.family),
        gaps=tuple(map(nodeid_at, judgement.gaps)),
        replayed=judgement.replayed,
        not_replayed=judgement.not_replayed,
        first_failed_rank=attempts[0].rank if attempts else None,
        attempts=tuple(attempts),
        cause=judgement.cause,
        quarantine=note,
        location=SourceLine(path.replace("\\", "/"), (line or 0) + 1),
    )
    report.gpuflaky = asdict(record)  # type: ignore[attr-defined]


def attached_record(report: pytest.TestReport) -> TestRecord | None:
    """The entry that `attach_record` put on this report, if any."""
    fields = getattr(report, "gpuflaky", None)
    if fields is None:
        return None
    attempts = tuple(
        _build(Attempt, attempt, error=GpuError, blamed=SourceLine) for attempt in fields["attempts"]
    )
    record: TestRecord = _build(TestRecord, fields, quarantine=QuarantineNote, location=SourceLine)
    return replace(record, attempts=attempts, culprits=tuple(record.culprits), gaps=tuple(record.gaps))


def _build(kind: type, fields: dict[str, Any], **parts: type) -> Any:
    """Undo `asdict`. `parts` gives the class of each field that is a dataclass too."""
    return kind(**fields | {name: part(**fields[name]) for name, part in parts.items() if fields[name]})


class Revised(NamedTuple):
    """The changes to tests that already had a result when a replay showed something new about them."""

    reports: dict[int, list[pytest.TestReport]]
    """By position, the reports that take the place of a test's old ones."""
    records: list[TestRecord]
    """The entries of tests whose reports stay."""
    notices: list[Notice]

    @property
    def any_failed(self) -> bool:
        return any(map(any_failed, self.reports.values()))


def revise(
    revisions: Sequence[Revision],
    item_at: Callable[[int], pytest.Item],
    rule_book: RuleBook,
    reports_are_sent: bool,
) -> Revised:
    """Work out the new reports and entries of the tests that a replay has revised.

    With `reports_are_sent`, xdist's controller has the old reports, so a new failure can only fail the run.
    """
    revised = Revised({}, [], [])

    def nodeid_at(position: int) -> str:
        return item_at(position).nodeid

    for test, replaces_skip in revisions:
        item = item_at(test.index)
        reports, _ = final_reports(item, test, rule_book.rules_for(item), nodeid_at, len(test.results))
        failure = next((report for report in reports if report.failed), None)
        record = attached_record(reports[-1])
        if (failure or replaces_skip) and not reports_are_sent:
            revised.reports[test.index] = reports
        elif failure:
            record = record or TestRecord(item.nodeid, "failed", attempts=tuple(test.attempts))
            revised.records.append(replace(record, outcome="failed"))
            why = test.judgement.cause or "It failed when it ran after all the earlier tests."
            text = f"{item.nodeid} was reported as passed, but has failed, so the run fails. {why}"
            # An attempt's text is masked already. Cutting the report's could leave half of a secret.
            traceback = test.attempts[test.judgement.shown].traceback
            revised.notices.append(Notice(f"{text}\n{traceback[-2000:]}", "error"))
        elif record:
            revised.records.append(record)
    return revised


def with_revisions(record: RunRecord, entries: Sequence[TestRecord]) -> RunRecord:
    """Put `Revised.records`, each with its worker, in the run's record. Only a failure changes an outcome."""
    if not entries:
        return record
    from pytest_gpuflaky.records.signatures import text_signature

    letters = {
        nodeid: letter
        for process in record.processes
        for nodeid, letter in zip(process.nodeids, process.outcomes, strict=True)
    }
    tests = list(record.tests)
    failures = list(record.failures)
    for entry in entries:
        entry = replace(entry, host=record.environment_of(entry.worker).host)
        if entry.outcome == "failed":
            attempt = next(attempt for attempt in entry.attempts if attempt.outcome == "failed")
            if attempt.error:
                signature = attempt.error.signature
            else:
                signature = text_signature(attempt.message)
            failure = Failure(entry.nodeid, signature, message=attempt.message, traceback=attempt.traceback)
            failures.append(replace(failure, kind="gpu" if attempt.error else "other", worker=entry.worker))
        else:
            entry = replace(entry, outcome=_OUTCOMES[letters.get(entry.nodeid, ".")])
        place = next((n for n, test in enumerate(tests) if test.nodeid == entry.nodeid), len(tests))
        tests[place : place + 1] = [entry]
    failed = {entry.nodeid for entry in entries if entry.outcome == "failed"}
    processes = [_with_failed(process, failed) for process in record.processes]
    return replace(record, tests=tests, failures=failures, processes=processes)


def _with_failed(process: ProcessOrder, failed: set[str]) -> ProcessOrder:
    pairs = zip(process.nodeids, process.outcomes, strict=True)
    return replace(process, outcomes="".join("F" if nodeid in failed else letter for nodeid, letter in pairs))


# Choose the tests, settings and launcher with which a pytest test's failure can be reproduced.

_MOST_CULPRITS_IN_A_COMMAND = 20
# pytest's flags that decide how a test is found and imported, and whether each takes a value.
_COLLECTION_FLAGS = {"-c": True, "--rootdir": True, "--import-mode": True, "--doctest-modules": False}
# These change how memory is laid out, which kernels run or in what order, and mean the same on any machine.
_SETTINGS = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
_RUN = ("gpuflaky", "run", "--")


def reproduce_command(
    item: pytest.Item, attempts: Sequence[Attempt], judgement: Judgement, culprits: Sequence[str]
) -> str:
    config = item.config
    test = _argument_for(item.nodeid, item.path, config)
    if judgement.verdict == "victim" and not 0 < len(culprits) <= _MOST_CULPRITS_IN_A_COMMAND:
        return diagnose_line(test)
    earlier = [
        _argument_for(culprit, config.rootpath / culprit.partition("::")[0], config) for culprit in culprits
    ]
    blocking = failing_variables(attempts)
    settings = {name: os.environ[name] for name in _SETTINGS if name in os.environ}

    options = []
    in_quarantine = NOTE in item.stash
    reproduced = [attempt for attempt in attempts if attempt.launch_blocking == bool(blocking)]
    # Plain pytest would pass a test whose error only the probe finds, and skip one in quarantine.
    if in_quarantine or any(attempt.found_in == "probe" for attempt in reproduced):
        options += ["-p", "pytest_gpuflaky", "--gpuflaky-retries=0"]
    if isinstance(seed := config.getoption("randomly_seed", None), int):
        options.append(f"--randomly-seed={seed}")  # It seeds the test's data.
        if culprits:
            options.append("--randomly-dont-reorganize")
    if in_quarantine:
        options.append("--gpuflaky-quarantined=ignore")
    return Invocation([*earlier, test], blocking | settings, options + _project_arguments(config)).shell()


def _argument_for(nodeid: str, path: Path, config: pytest.Config) -> str:
    """A node id is relative to the rootdir, and an argument to the folder where pytest was started."""
    _, separator, name = nodeid.partition("::")
    folder = config.invocation_params.dir
    if path.is_relative_to(folder):
        path = path.relative_to(folder)
    return path.as_posix() + separator + name


def _project_arguments(config: pytest.Config) -> list[str]:
    """The run's arguments that a test may need, such as a conftest's `--runslow`."""
    from pytest_gpuflaky.support.redaction import is_secret

    takes_value = _COLLECTION_FLAGS | pytest_private.project_options(config)
    kept = []
    arguments = iter(map(str, config.invocation_params.args))
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag not in takes_value:
            continue
        words = [argument]
        if takes_value[flag] and not equals:
            value = next(arguments, "")
            words.append(value)
        # What other options hold, such as a header, is masked with the rest of the record.
        if not (value and is_secret(flag, value)):
            kept += words
    return kept


def with_launcher(reproduce: str, command: Sequence[str]) -> str:
    """Turn the command that reproduces a test in one process into one that does so under `command`."""
    variables, words = split_shell_line(reproduce)
    through_pytest = _words_through_pytest(command)
    if words[:2] == ["gpuflaky", "diagnose"]:
        if through_pytest is None:
            return shlex.join([*_RUN, *command])
        launcher = _launcher_in(through_pytest)
        return diagnose_line(words[2], ["--launcher", shlex.join(launcher)] if launcher else [])

    arguments = words[words.index("pytest") + 1 :]
    variables["GPUFLAKY_RETRIES"] = "0"
    if through_pytest is not None:
        return shell_line(variables, [*_RUN, *through_pytest, *arguments])
    # A script chooses its own arguments, so the tests can only be narrowed by name.
    names = [_keyword_for(word) for word in arguments if "::" in word]
    flags = [word for word in arguments if word.startswith(("--gpuflaky-quarantined", "--randomly"))]
    narrowing = {"PYTEST_ADDOPTS": shlex.join(["-k", " or ".join(names), *flags])}
    return shell_line(narrowing | variables, [*_RUN, *command])


def _words_through_pytest(command: Sequence[str]) -> list[str] | None:
    """The command up to and with the word that starts pytest. None for a script."""
    for position, word in enumerate(command):
        if Path(word).name in ("pytest", "py.test"):
            return list(command[: position + 1])
    return None


def _launcher_in(through_pytest: list[str]) -> list[str]:
    """`diagnose` adds its own `python -m pytest`."""
    launcher = through_pytest[:-1]
    if launcher and launcher[-1] == "-m":
        launcher.pop()
    if launcher and Path(launcher[-1]).name.startswith("python"):
        launcher.pop()
    return launcher


def _keyword_for(nodeid: str) -> str:
    """As much of a test's name as `-k` can take."""
    function, _, case = nodeid.partition("[")
    name = function.rpartition("::")[2]
    if re.fullmatch(r"[\w:+.\-\[\]/]+", case):
        return f"{name}[{case}"
    return name
