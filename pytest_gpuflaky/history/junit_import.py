"""Read the JUnit files of one run, and turn them into an ordinary record, for `gpuflaky history add`.

There is no standard. This knows the ways of pytest, ctest, gtest, Surefire, Bazel and unittest-xml-reporting.
"""

import hashlib
import io
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from pytest_gpuflaky.errors import GpuError, classify, classify_last_words, classify_output
from pytest_gpuflaky.records.files import TIME_IN_NAME, load_records, parse_time, skim_record
from pytest_gpuflaky.records.model import (
    FORMAT_VERSION,
    OUTCOME_LETTERS,
    Attempt,
    Environment,
    Failure,
    FailureKind,
    Notice,
    ProcessOrder,
    RunRecord,
    TestRecord,
    Verdict,
)
from pytest_gpuflaky.records.reproduce import Invocation
from pytest_gpuflaky.records.signatures import text_signature
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.nodeids import CTEST_PREFIX
from pytest_gpuflaky.support.redaction import redactor
from pytest_gpuflaky.support.text import counted, shorten

MAX_FILE_BYTES = 64 * 1024 * 1024
_FIRST_REAL_YEAR = 2000
"""Runners write year 1 or 1970 for a test that did not run."""
_PYTEST_ATTRIBUTES = {"name", "errors", "failures", "skipped", "tests", "time", "timestamp", "hostname"}
_CLASS_FIXTURE = re.compile(r"((?:setUp|tearDown)(?:Class|Module)) \((.+)\)")
_SUBTEST = re.compile(r"(\w+) [(\[].*", re.DOTALL)
_BAZEL_ATTEMPT = re.compile(r"attempt_\d+\.xml")

Writer = Literal["pytest", "ctest", "unittest", "other"]

RUINED_AFTER = 5
"""So many more tests of one file with the same sticky error are taken to have met a ruined context."""
DESCRIBED_FAILURES = 100
_MESSAGE_CHARACTERS = 500
_TRACEBACK_CHARACTERS = 6000
_SEARCHED_CHARACTERS = 200_000
_RUN_PREFIX = "junit-"
_START_UP = timedelta(minutes=10)
"""The plugin's record of a run begins at most so long before pytest's own file says that it did."""
_GTEST_PLACE = re.compile(r"\A(?:unknown file|\S+:\d+)\n")
_COMPARISON = re.compile(
    r"are not close|Mismatched elements|Not equal to tolerance|Obtained: |The difference between .* exceeds"
)


@dataclass(frozen=True)
class FailureText:
    """What a file says of one failed attempt."""

    message: str = ""
    details: str = ""
    output: str = ""


@dataclass
class Case:
    nodeid: str
    result: Literal["passed", "failed", "skipped", "xfailed"]
    failures: list[FailureText] = field(default_factory=list)
    """One for each failed attempt, in order. A case that passed has them if a rerun saved it."""
    seconds: float = 0.0
    reproduce: str | None = None
    """The command that runs it, where the file tells enough."""


@dataclass(frozen=True)
class JUnitFile:
    """What one file holds: its tests, and when and where they ran."""

    path: Path
    digest: str
    """Of its content, so that it is known again under any name."""
    writer: Writer
    cases: list[Case]
    started: datetime | None
    host: str

    @property
    def is_earlier_attempt(self) -> bool:
        """Bazel moves each failed attempt at a flaky target to a file of its own."""
        return bool(_BAZEL_ATTEMPT.fullmatch(self.path.name))


def read_junit(path: Path, root: Path, classname: str | None = None) -> JUnitFile:
    """`root` is the project, where pytest's files are looked for. `classname` replaces each test's own."""
    content = _read(path)
    top = _parse(path, content)
    suites = [suite for suite in top.iter() if suite.tag == "testsuite" or suite is top]
    writer = _writer(top, suites)
    ids = _Ids(writer, root, classname)
    cases = [case for suite in suites for case in _cases_of(suite, writer, ids)]
    started = min(filter(None, map(_start_of, suites)), default=None)
    host = next((suite.get("hostname", "") for suite in suites if suite.get("hostname")), "")
    return JUnitFile(path, hashlib.sha256(content).hexdigest()[:32], writer, cases, started, host)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a JUnit file. "
            "Have the runner leave out the output of passing tests."
        )
    return content


class _TreeWithoutDoctype(ElementTree.TreeBuilder):
    """Entities can only be declared in a DOCTYPE, which no test runner writes."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def doctype(self, name: str, public_id: str | None, system_id: str | None) -> None:
        raise InputError(
            f"{self._path} has a DOCTYPE, which can declare entities, so it is not read. "
            "Give the file as the test runner wrote it."
        )


def _parse(path: Path, content: bytes) -> Element:
    parser = ElementTree.XMLParser(target=_TreeWithoutDoctype(path))
    try:
        top = ElementTree.parse(io.BytesIO(content.lstrip()), parser).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:  # The last two are about encodings.
        raise InputError(
            f"{path} is torn, or is not XML ({error}). A runner that crashes can leave such a file: "
            "copy it again, or leave it out."
        ) from None
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2]  # Some writers add a namespace.
    if top.tag not in ("testsuites", "testsuite"):
        raise InputError(
            f"{path} is not a JUnit file: it begins with <{top.tag[:40]}>, not <testsuite> or <testsuites>. "
            "Use the file from pytest's --junitxml, ctest's --output-junit or gtest's --gtest_output=xml."
        )
    return top


def _writer(top: Element, suites: list[Element]) -> Writer:
    if top.get("name") == "pytest tests" or any(suite.get("name") == "pytest" for suite in suites):
        return "pytest"
    # `junit_suite_name` renames the suite, and older versions of pytest do not name the root.
    if not top.attrib and len(suites) == 2 and set(suites[1].attrib) == _PYTEST_ATTRIBUTES:
        names = [case.get("classname", "") for case in suites[1].findall("testcase")]
        if any(re.search(r"(^|\.)test_|_test(\.|$)", name) for name in names):
            return "pytest"
    cases = top.findall("testcase")
    if cases and all("status" in case.attrib and case.get("classname") == case.get("name") for case in cases):
        return "ctest"
    # gtest also gives each case a time and a line, but with a status.
    first = top.find(".//testcase")
    if first is not None and {"timestamp", "line"} <= set(first.attrib) and "status" not in first.attrib:
        return "unittest"
    return "other"


def _start_of(suite: Element) -> datetime | None:
    # Python 3.10 reads neither a Z nor every length of fraction.
    found = re.fullmatch(r"(.{19})(?:\.(\d+))?(.*)", suite.get("timestamp", "").replace("Z", "+00:00"))
    with suppress(ValueError, OverflowError, OSError):
        if found and int(found[1][:4]) >= _FIRST_REAL_YEAR:
            fraction = (found[2] or "").ljust(6, "0")[:6]
            # With no zone it is the writer's local time, for which ours is the best guess.
            return datetime.fromisoformat(f"{found[1]}.{fraction}{found[3]}").astimezone(timezone.utc)
    return None


def _cases_of(suite: Element, writer: Writer, ids: "_Ids") -> Iterator[Case]:
    elements = [element for element in suite.findall("testcase") if element.get("name")]
    # Bazel describes a whole target as one case, with its log in the suite.
    suite_output = ""
    if len(elements) == 1:
        suite_output = _output_of(suite)
    cases = [_case(element, ids.of(element, suite), suite_output) for element in elements]
    for case, element in zip(cases, elements, strict=True):
        if case.failures:
            case.reproduce = _command(case.nodeid, element, writer)
    tests = suite.get("tests", "")
    has_reruns = writer == "pytest" and tests.isdecimal() and int(tests) < len(cases)
    reruns = 0
    for case, following in zip(cases, [*cases[1:], None], strict=False):
        if has_reruns and case.result == "passed" and following and following.nodeid == case.nodeid:
            # pytest-rerunfailures leaves an empty, uncounted case for each failed attempt.
            reruns += 1
            continue
        if case.result == "passed":
            case.failures[:0] = [FailureText()] * reruns
        reruns = 0
        yield case


def _command(nodeid: str, element: Element, writer: Writer) -> str | None:
    if writer == "ctest":
        return Invocation([CTEST_PREFIX + element.get("name", "")]).shell()
    if writer == "unittest" and element.get("classname"):
        name = nodeid.partition("::")[2]
        return shlex.join(["python", "-m", "unittest", f"{element.get('classname')}.{name}"])
    return None


def _case(element: Element, nodeid: str, suite_output: str) -> Case:
    seconds = _seconds(element)
    final = [child for child in element if child.tag in ("failure", "error")]
    skipped = element.find("skipped")
    status = element.get("status")
    output = _output_of(element) or suite_output
    if final or status == "fail":
        reruns = [child for child in element if child.tag in ("rerunFailure", "rerunError")]
        failures = [_failure(final, output), *(_failure([rerun], _output_of(rerun)) for rerun in reruns)]
        return Case(nodeid, "failed", failures, seconds)
    if skipped is not None:
        # ctest fails a test that it cannot start, and then writes that it was skipped.
        if status == "notrun" and skipped.get("message", "").startswith(("Unable to find", "Required Files")):
            return Case(nodeid, "failed", [_failure([skipped], output)])
        is_expected_failure = "xfail" in skipped.get("type", "").lower()
        return Case(nodeid, "xfailed" if is_expected_failure else "skipped")
    if status in ("notrun", "disabled") or element.get("result") in ("skipped", "suppressed"):
        return Case(nodeid, "skipped")
    flakes = [child for child in element if child.tag in ("flakyFailure", "flakyError")]
    return Case(nodeid, "passed", [_failure([flake], _output_of(flake)) for flake in flakes], seconds)


def _failure(elements: list[Element], output: str) -> FailureText:
    """gtest writes an element for each failed check of one attempt."""
    messages = []
    for element in elements:
        kind = element.get("type", "")
        message = element.get("message", "")
        messages.append(message if kind in message else f"{kind}: {message}")
    details = [element.findtext("stackTrace") or element.text or "" for element in elements]
    return FailureText("\n".join(messages).strip(), "\n".join(details).strip(), output)


def _output_of(element: Element) -> str:
    streams = [child.text or "" for child in element if child.tag in ("system-out", "system-err")]
    return "\n".join(streams).strip()


def _seconds(element: Element) -> float:
    try:
        seconds = float(element.get("time", "0"))
    except ValueError:
        return 0.0
    if 0 <= seconds < math.inf:
        return seconds
    return 0.0


class _Ids:
    """Give each case its id: pytest's own where pytest wrote the file, else `CLASSNAME::NAME`."""

    def __init__(self, writer: Writer, root: Path, classname: str | None) -> None:
        self._writer = writer
        self._root = root
        self._classname = classname
        self._owners: dict[str, str] = {}

    def of(self, case: Element, suite: Element) -> str:
        name = case.get("name", "")
        classname = case.get("classname", "")
        if self._classname:
            return f"{self._classname}::{name}"
        if self._writer == "pytest":
            if not classname:  # A file that could not be collected.
                return name.replace(".", "/") + ".py"
            if classname not in self._owners:
                self._owners[classname] = self._owner(classname, case.get("file", ""))
            return f"{self._owners[classname]}::{name}"
        if fixture := _CLASS_FIXTURE.fullmatch(name):
            return f"{classname or fixture[2]}::{fixture[1]}"
        # A failed subtest is named `test_a (i=1)`, and the same test `test_a` when it passes.
        if self._writer == "unittest" and (subtest := _SUBTEST.fullmatch(name)):
            name = subtest[1]
        return f"{classname or suite.get('name') or name}::{name}"

    def _owner(self, classname: str, file: str) -> str:
        """pytest writes `tests/test_a.py::TestB` as `tests.test_a.TestB`, so the file's end must be found."""
        file = file.replace("\\", "/")
        dotted = file.removesuffix(".py").replace("/", ".")
        # An inherited test's `file` is that of its base class.
        if file and f"{classname}.".startswith(f"{dotted}."):
            return file + classname[len(dotted) :].replace(".", "::")
        names = classname.split(".")
        return self._in_checkout(self._root, names) or _by_convention(names)

    def _in_checkout(self, folder: Path, names: list[str]) -> str | None:
        """Folders and files may have dots in their own names."""
        for length in range(1, len(names) + 1):
            name = ".".join(names[:length])
            rest = names[length:]
            with suppress(OSError):  # A name too long for a path.
                if (
                    rest
                    and name
                    and (folder / name).is_dir()
                    and (found := self._in_checkout(folder / name, rest))
                ):
                    return f"{name}/{found}"
                for file in (f"{name}.py", name):
                    if (folder / file).is_file():
                        return "::".join([file, *rest])
        return None


def _by_convention(names: list[str]) -> str:
    """Classes are capitalised, and modules are not."""
    end = len(names)
    while end > 1 and names[end - 1][:1].isupper():
        end -= 1
    return "::".join(["/".join(names[:end]) + ".py", *names[end:]])


def not_yet_added(files: Iterable[JUnitFile], history: Path) -> list[JUnitFile]:
    """Without those that the history holds, under any name, or whose run the plugin has recorded itself."""
    imported = b"".join(skim_record(path)[1] for path in history.rglob(f"*-{_RUN_PREFIX}*.json"))
    distinct = {file.digest: file for file in files if file.digest.encode() not in imported}
    return [file for file in distinct.values() if not _recorded_by_the_plugin(file, history)]


def _recorded_by_the_plugin(file: JUnitFile, history: Path) -> bool:
    if file.writer != "pytest" or file.started is None:
        return False
    first = f"{file.started - _START_UP:{TIME_IN_NAME}}"
    last = f"{file.started + timedelta(seconds=2):{TIME_IN_NAME}}"
    nearby = [path for path in history.rglob("*.json") if first <= path.name <= last]
    nodeids = {case.nodeid for case in file.cases}
    for record in load_records(nearby, on_problem=lambda _: None):
        after_start = (file.started - parse_time(record.started_at)).total_seconds()
        during = 0 <= after_start <= record.duration_seconds
        ran = (nodeid for process in record.processes for nodeid in process.nodeids)
        same_run = during and record.runner == "pytest" and record.environment.host == file.host
        if same_run and not nodeids.isdisjoint(ran):
            return True
    return False


def build_record(
    files: Sequence[JUnitFile], started: datetime, environment: Environment, patterns: Sequence[str] = ()
) -> RunRecord:
    """`patterns` are the project's own messages that mean a GPU error."""
    digests = sorted(file.digest for file in files)
    run_id = _RUN_PREFIX + hashlib.sha256("".join(digests).encode()).hexdigest()[:26]
    record = RunRecord(FORMAT_VERSION, run_id, started.isoformat(), mode="observe", runner="junit")
    errors: dict[FailureText, GpuError | None] = {}
    for file in files:
        texts = {text for case in file.cases for text in case.failures}
        errors |= {text: _gpu_error(text, file.writer == "pytest", patterns) for text in texts}
        record.notices.extend(_set_aside_ruined(file, errors))
    cases = _one_case_a_test(files)
    for position, case in enumerate(cases):
        if case.failures:
            _add_failure(record, case, [errors[text] for text in case.failures], position)
    order = ProcessOrder([case.nodeid for case in cases], "".join(OUTCOME_LETTERS[c.result] for c in cases))
    record = replace(
        record,
        processes=[order],
        collected=len(cases),
        duration_seconds=sum(case.seconds for file in files for case in file.cases),
        exit_status=1 if record.failures else 0,
        environment=environment,
        imported_files=digests,
    )
    return redactor().record(record)


def _gpu_error(text: FailureText, by_pytest: bool, patterns: Sequence[str]) -> GpuError | None:
    details = text.details
    if by_pytest and (raised := re.findall(r"^E   (.*)", details, re.MULTILINE)):
        # The rest is the test's source, which may only mention an error.
        details = "\n".join(raised)
    mask = redactor().text
    output = shorten(text.output, _SEARCHED_CHARACTERS)
    said = shorten(f"{text.message}\n{details}", _SEARCHED_CHARACTERS)
    if error := classify(said, patterns, mask=mask) or classify_output(output, patterns, mask=mask):
        return error
    if details and details != text.message:
        return None
    # The output is all that the runner has to say, as for a whole program.
    return classify_last_words(output, patterns, mask=mask)


def _set_aside_ruined(file: JUnitFile, errors: dict[FailureText, GpuError | None]) -> list[Notice]:
    """Without restarts, one sticky error fails every later GPU test of its process. Those are no flakes."""
    if file.writer == "ctest":  # Each of its tests is a process.
        return []
    by_error: dict[str, list[Case]] = {}
    for case in file.cases:
        error = None
        if case.result == "failed":
            error = errors[case.failures[0]]
        if error and error.sticky:
            by_error.setdefault(error.name, []).append(case)
    notices = []
    for first, *others in by_error.values():
        later = [case for case in others if case.nodeid != first.nodeid]
        count = len({case.nodeid for case in later})
        if count >= RUINED_AFTER:
            for case in later:
                case.result = "skipped"
                case.failures = []
            notices.append(
                Notice(
                    f"After {first.nodeid}, {counted(count, 'test')} failed with the same GPU error, "
                    "which ruins a process's context. They count as not run."
                )
            )
    return notices


def _one_case_a_test(files: Sequence[JUnitFile]) -> list[Case]:
    """A test comes again for a failed teardown or subtest, and in shards that overlap. Any failure stands."""
    final: dict[str, Case] = {}
    green_targets = set()
    for file in files:
        if not file.is_earlier_attempt:
            for case in file.cases:
                final[case.nodeid] = max(final.get(case.nodeid, case), case, key=_badness)
            if not any(case.result == "failed" for case in file.cases):
                green_targets.add(file.path.parent)
    # Newest first, since each goes before those already added.
    for file in sorted(files, key=lambda file: file.path, reverse=True):
        if not file.is_earlier_attempt:
            continue
        for case in file.cases:
            if case.result != "failed":
                continue
            last = final.get(case.nodeid)
            if last and last.result in ("passed", "failed"):
                final[case.nodeid] = replace(last, failures=case.failures + last.failures)
            else:
                # An attempt that crashes is written as one case for the whole target, which a good one lacks.
                passed_later = file.path.parent.parent in green_targets
                final[case.nodeid] = replace(case, result="passed" if passed_later else "failed")
    return list(final.values())


def _badness(case: Case) -> tuple[int, bool]:
    return ("skipped", "passed", "xfailed", "failed").index(case.result), bool(case.failures)


def _add_failure(record: RunRecord, case: Case, errors: list[GpuError | None], position: int) -> None:
    in_full = len(record.failures) + len(record.rescued) < DESCRIBED_FAILURES
    attempts = [_attempt(text, error, in_full) for text, error in zip(case.failures, errors, strict=True)]
    failure = _describe(case, attempts[0])
    error = next(filter(None, errors), None)
    if case.result == "failed":
        record.failures.append(failure)
    elif error is None:
        record.rescued.append(failure)
    if error is None:
        return
    if case.result == "passed":
        attempts.append(Attempt("passed", launch_blocking=False, duration_seconds=case.seconds))
    # Another runner's reruns follow the same earlier tests.
    attempts[1:] = [replace(attempt, rung="plain", replayed=position) for attempt in attempts[1:]]
    verdict, cause = _verdict(case, error)
    confirmed = verdict != "inconclusive"
    record.tests.append(
        TestRecord(
            case.nodeid,
            case.result,
            verdict,
            reproduce=case.reproduce,
            attempts=tuple(attempts),
            cause=cause,
            confirmed=confirmed,
        )
    )


def _attempt(text: FailureText, error: GpuError | None, in_full: bool) -> Attempt:
    # Mask first: a secret that has been cut in two may no longer be recognised.
    mask = redactor().text
    message = _GTEST_PLACE.sub("", text.message) or (error.message if error else "")
    traceback = ""
    if in_full:
        traceback = text.details or text.output
    return Attempt(
        "failed",
        launch_blocking=False,
        error=error,
        ordinary_failure=error is None,
        message=shorten(mask(shorten(message, _SEARCHED_CHARACTERS)), _MESSAGE_CHARACTERS),
        traceback=shorten(mask(shorten(traceback, _SEARCHED_CHARACTERS)), _TRACEBACK_CHARACTERS),
    )


def _describe(case: Case, first: Attempt) -> Failure:
    kind: FailureKind
    if first.error:
        kind = "gpu"
        signature = first.error.signature or first.error.name
    else:
        kind = "other"
        if _COMPARISON.search(first.message):
            kind = "mismatch"
        signature = text_signature(first.message) or "Failed"
    return Failure(case.nodeid, signature, kind=kind, message=first.message, traceback=first.traceback)


def _verdict(case: Case, error: GpuError) -> tuple[Verdict, str]:
    if error.category == "hardware":
        return "hardware", ""
    if error.category == "setup" and not error.permanent:
        return "environment", "The machine had no usable GPU."
    if case.result == "passed":
        return "flaky", ""
    # Even its failed reruns may have shared a ruined context.
    return "inconclusive", "Its JUnit file shows no retry in a new process."
