"""Let ctest run its suite, read its results, and ask it for one test again at each retry."""

import contextlib
import json
import mmap
import re
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from pytest_gpuflaky.core.model import AttemptResult, never_ran
from pytest_gpuflaky.ipc.output import read_since
from pytest_gpuflaky.ipc.process_tree import shell_status
from pytest_gpuflaky.records.model import Ending, Notice
from pytest_gpuflaky.records.reproduce import Invocation
from pytest_gpuflaky.report.publish import JUnitFile
from pytest_gpuflaky.runners.programs import ProgramRunner, ProgramTest
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import write_file
from pytest_gpuflaky.support.nodeids import CTEST_PREFIX
from pytest_gpuflaky.support.text import counted, printable_block

_TESTS_FAILED = 8
_LONG_NAMES = {
    "-C": "--build-config",
    "-D": "--dashboard",
    "-E": "--exclude-regex",
    "-I": "--tests-information",
    "-L": "--label-regex",
    "-LE": "--label-exclude",
    "-M": "--test-model",
    "-N": "--show-only",
    "-O": "--output-log",
    "-R": "--tests-regex",
    "-S": "--script",
    "-SP": "--script-new-process",
    "-T": "--test-action",
}
_FILTERS = {"--tests-regex", "--exclude-regex", "--label-regex", "--label-exclude", "--tests-information"}
_FILTERS |= {"--tests-from-file", "--exclude-from-file"}
_SELECTING = {*_FILTERS, "-U", "--union", "--rerun-failed"}
_LOCATING = {"--test-dir", "--preset", "--build-config", "--resource-spec-file"}
_REPORTING = {"--output-log", "--test-action", "--test-model"}
_ONCE_A_RUN = {*_REPORTING, "-F"}
_QUIET = {"-Q", "--quiet"}
_NOT_FOR_LISTING = {*_ONCE_A_RUN, *_QUIET, "-V", "--verbose", "-VV", "--extra-verbose", "--debug"}
_NOT_ONLY_TESTS = {"--dashboard", "--script", "--script-new-process", "--build-and-test"}
_TAKING_A_VALUE = {*_FILTERS, *_LOCATING, *_REPORTING, "--output-junit", "--repeat", "--timeout"}
_INFORMING = ("--show-only", "--print-labels", "--list-presets", "--version", "--help")
_ENDINGS: dict[str, tuple[str, Ending]] = {
    "Failed": ("failed", "finished"),
    "Timeout": ("timed out", "timed_out"),
    "Exception": ("crashed", "crashed"),
}
_CUT = "test output was removed since it exceeds the threshold"
_BLOCKED = "Fixture dependency failed"
_LOGGED = re.compile(
    rb"\n(\d+)/\d+ Test: (.*)\n(?s:.*?)\nOutput:\n-{58}\n((?s:.*?))<end of output>\nTest time = "
)
_FAILED_LINE = re.compile(r"Test +#\d+: (.*?) \.*[A-Za-z ]*\*\*\*(Failed|Timeout|Exception)")


class Option(NamedTuple):
    name: str
    """The long one, if it has two."""
    value: str
    words: Sequence[str]


class Arguments:
    """ctest's command line. The options that bear on a retry are understood, and the rest pass through."""

    def __init__(self, words: Sequence[str]) -> None:
        self._options = list(_parse(words))
        for option in self._options:
            is_other_step = option.name == "--test-action" and option.value.lower() != "test"
            if option.name in _NOT_ONLY_TESTS or is_other_step:
                raise InputError(
                    f"`ctest {' '.join(option.words)}` does more than run tests, which a retry could not "
                    "repeat. Give that step to ctest itself."
                )

    @property
    def only_informs(self) -> bool:
        return any(option.name.startswith(_INFORMING) for option in self._options)

    def value(self, name: str) -> str | None:
        return next((option.value for option in reversed(self._options) if option.name == name), None)

    def only(self, names: Collection[str]) -> list[str]:
        return [word for option in self._options if option.name in names for word in option.words]

    def without(self, names: Collection[str]) -> list[str]:
        """Also without `--output-junit`, since that file is written only when the results are final."""
        return self.only({option.name for option in self._options} - {*names, "--output-junit"})


def _parse(words: Sequence[str]) -> Iterator[Option]:
    rest = iter(words)
    for word in rest:
        if word == "--":  # What follows is for the tests.
            yield Option(word, "", [word, *rest])
            return
        spelt = re.fullmatch(r"(--[\w-]+(?==|$)|-(?:LE|SP|VV|F[ASC]|[A-Z]))=?(.*)", word, re.DOTALL)
        if spelt:
            name, value = (_LONG_NAMES.get(spelt[1], spelt[1]), spelt[2])
        else:
            name, value = (word, "")
        if name in _TAKING_A_VALUE and spelt and word == spelt[1]:
            value = next(rest, "")
            yield Option(name, value, [word, value])
        else:
            yield Option(name, value, [word])


class Definition(NamedTuple):
    """A test as ctest lists it."""

    name: str
    command: list[str]
    properties: Mapping[str, list[str]]

    def fixtures(self, *roles: str) -> set[str]:
        return {fixture for role in roles for fixture in self.properties.get(f"FIXTURES_{role}", ())}

    @property
    def identity(self) -> tuple[object, ...]:
        """Two folders may each have a test of one name."""
        return self.name, tuple(self.command), self.properties.get("WORKING_DIRECTORY")


class CtestRunner(ProgramRunner):
    """With nothing in quarantine, the first ctest has the user's own selection.

    Any other selection is given by number. A pattern could not tell two tests of one name apart, and
    an added `-E` would shift the numbers of the user's `-I`.
    """

    kind = "ctest"

    def __init__(self, settings: Settings, scratch: Path, arguments: Arguments) -> None:
        super().__init__(settings, scratch)
        self.failure_status = _TESTS_FAILED
        self._arguments = arguments
        self._definitions: list[Definition] = []
        self._folder = Path(arguments.value("--test-dir") or ".")
        self._junit = scratch / "results.xml"
        self._suite: Element | None = None
        self._unrun: set[int] = set()
        self._blocked: dict[int, AttemptResult] = {}
        """The tests that did not run since a fixture's setup failed."""
        self._has_failure = False
        self._results_seen = 0
        self._launches = 0
        self._logs: dict[Path, bytes] = defaultdict(bytes)
        """What ctest's own logs said of the first attempts."""
        self._outputs: dict[int, str] = {}

    def _list(self, words: Sequence[str]) -> list[Definition]:
        """Empty where ctest objects to something, which it then says again when it is to run."""
        try:
            # A warning may come before the JSON.
            _, _, body = self._ask_ctest("--show-only=json-v1", *words).partition("{\n")
            listed = json.loads("{" + body)["tests"]
        except (ValueError, KeyError):
            return []
        return [
            Definition(
                test.get("name", ""),
                test.get("command", []),
                {pair["name"]: pair["value"] for pair in test.get("properties", ())},
            )
            for test in listed
        ]

    def _ask_ctest(self, *words: str) -> str:
        done = subprocess.run(
            ["ctest", *words], env=self.environ, stdin=subprocess.DEVNULL, capture_output=True
        )
        return done.stdout.decode(errors="replace")

    def _add(self, definition: Definition) -> int:
        variables = [assignment.partition("=") for assignment in definition.properties.get("ENVIRONMENT", ())]
        self._definitions.append(definition)
        self.tests.append(
            ProgramTest(CTEST_PREFIX + definition.name, {parts[0]: parts[2] for parts in variables})
        )
        return len(self.tests) - 1

    def _find_tests(self) -> None:
        # Before any test, since a listing empties ctest's log, and a run changes what --rerun-failed selects.
        words = self._arguments.without(_NOT_FOR_LISTING)
        for definition in self._list(words):
            self._add(definition)
        if self._arguments.value("--preset"):
            if said := re.search(r"(?m)^Test project (.*)", self._ask_ctest("-N", *words)):
                self._folder = Path(said[1])
            presets = read_since("CMakePresets.json") + read_since("CMakeUserPresets.json")
            if "outputJUnitFile" in presets and not self._arguments.value("--output-junit"):
                self.notices.append(Notice("A preset's outputJUnitFile is not written. Give --output-junit."))

    @cached_property
    def _numbers(self) -> dict[int, int]:
        """By position, what `-I` calls each test. It counts those that a preset's filters let through."""
        words = self._arguments.without(_SELECTING | _NOT_FOR_LISTING)
        numbers = defaultdict(list)
        for number, definition in enumerate(self._list(["-I", "1,", "-FA", ".*", *words]), 1):
            numbers[definition.identity].append(number)
        return {
            position: numbers[definition.identity].pop(0)
            for position, definition in enumerate(self._definitions)
            if numbers[definition.identity]
        }

    def _selecting(self, positions: Collection[int]) -> list[str]:
        """Empty if none of them can be selected. A file, since there may be more than an argument holds."""
        numbers = [str(self._numbers[position]) for position in positions if position in self._numbers]
        path = self._scratch / "numbers"
        # ctest 3 drops the file's last character.
        path.write_text(f"0,0,0,{','.join(numbers)}\n", encoding="ascii")
        if not numbers:
            return []
        return ["-I", str(path)]

    def invocation(self, test: ProgramTest) -> Invocation:
        return Invocation(
            [test.nodeid], program=["ctest", *self._arguments.only(_LOCATING), "--output-on-failure"]
        )

    def _run_first(self, positions: Sequence[int]) -> dict[int, AttemptResult]:
        # A healthy run is then exactly the user's own ctest.
        is_as_typed = self._launches == 0 and len(positions) == len(self.tests)
        self._unrun.update(positions)
        if is_as_typed:
            words = self._arguments.without(())
        elif selection := self._selecting(positions):
            if self._launches:
                left_out = _SELECTING | _ONCE_A_RUN
            else:
                left_out = _SELECTING
            words = [*selection, *self._arguments.without(left_out)]
        else:
            return {}
        status, results = self._launch(words, positions, self.environ, self.settings.timeout, is_retry=False)
        self._has_failure = any(result.attempt.outcome == "failed" for result in results.values())
        # Such as for a bad option, or with no tests. That must not pass as green.
        if status and not self._has_failure and not self._stop:
            self.failure_status = shell_status(status)
            self.notices.append(Notice(f"ctest ended with status {status}, though no test failed.", "error"))
        # Where ctest is content with its own selection, as under -F, what it left out is not missed.
        if is_as_typed and results and not status:
            self._unrun -= set(positions)
        else:
            self._unrun -= results.keys()
        if status or self._launches > 1 or self.settings.repeat > 1:
            logs = ["LastTest.log"]
            if status:
                logs.append("LastTestsFailed.log")
            for name in logs:
                with contextlib.suppress(OSError):
                    path = self._folder / "Testing/Temporary" / name
                    content = path.read_bytes()
                    self._logs[path] += content
        # A test whose fixture failed has not had its attempt yet. It gets one if that failure is cleared.
        for position, result in list(results.items()):
            self._blocked.pop(position, None)
            if result.attempt.message == _BLOCKED:
                self._blocked[position] = results.pop(position)
        return results

    def _left_over(self) -> Sequence[int]:
        seen_before = self._results_seen
        self._results_seen = sum(len(test.results) for test in self.tests)
        # The last launch got no further, so another would not either.
        if self._results_seen == seen_before:
            return ()
        unready = set()
        for definition, test in zip(self._definitions, self.tests, strict=True):
            if test.outcome != "passed":
                unready |= definition.fixtures("SETUP")
        ready = {
            position
            for position in self._blocked
            if not self._definitions[position].fixtures("REQUIRED") & unready
        }
        # Under --stop-on-failure, the rest are wanted only if that failure was cleared.
        if self._has_failure and not any(test.outcome == "failed" for test in self.tests):
            ready |= self._unrun
        return sorted(ready)

    def _run_again(
        self, position: int, environ: Mapping[str, str], limit: float | None
    ) -> tuple[AttemptResult, str]:
        if position not in self._numbers:
            return never_ran("ctest does not list it by itself"), ""
        # ctest adds the fixtures that a test requires, but not the other half of one that it belongs to.
        own = self._definitions[position].fixtures("SETUP", "CLEANUP")
        positions = {position}
        for other, definition in enumerate(self._definitions):
            if definition.fixtures("SETUP", "CLEANUP") & own:
                positions.add(other)
        left_out = {*_SELECTING, *_ONCE_A_RUN, *_QUIET, "--stop-on-failure"}
        # ctest's own second chances would hide an attempt's failure.
        if not (self._arguments.value("--repeat") or "").startswith("until-fail"):
            left_out.add("--repeat")
        words = [*self._selecting(positions), *self._arguments.without(left_out)]
        status, results = self._launch(words, positions, environ, limit, is_retry=True)
        result = results.get(position, never_ran("ctest gave no result for it"))
        if status and result.attempt.outcome == "passed":
            result = result._replace(may_hide="But a test of its fixtures then failed.")
        return result, self._outputs.get(position, "")

    def _launch(
        self,
        words: Sequence[str],
        wanted: Collection[int],
        environ: Mapping[str, str],
        limit: float | None,
        is_retry: bool,
    ) -> tuple[int, dict[int, AttemptResult]]:
        """Returns ctest's status, and the results by position, with those of the fixtures that it added."""
        self._junit.unlink(missing_ok=True)
        self._outputs.clear()
        deadline = []
        if limit and not self._arguments.value("--timeout"):
            deadline = ["--timeout", f"{limit:g}"]
        command = ["ctest", "--output-junit", str(self._junit), *deadline, *words]
        status = self._passthrough.run(command, environ, None, shown=not is_retry).status
        self._launches += 1
        try:
            suite = ElementTree.parse(self._junit).getroot()
        except (OSError, ElementTree.ParseError):
            return status, {}
        if self._suite is None:
            self._suite = suite
        # That file has only the last of ctest's repeats, and before CMake 4 not how a test ended.
        with self._passthrough.copy.open(encoding="utf-8", errors="replace") as lines:
            failed = (_FAILED_LINE.search(line[:1000]) for line in lines if "***" in line)
            endings = {found[1]: found[2] for found in failed if found}

        cases_named = defaultdict(list)
        for case in suite.iter("testcase"):
            cases_named[case.get("name", "")].append(case)
        positions_named = defaultdict(list)
        for position, definition in enumerate(self._definitions):
            positions_named[definition.name].append(position)
        results = {}
        for name, cases in cases_named.items():
            positions = positions_named[name]
            if len(cases) < len(positions):
                positions = [position for position in positions if position in wanted] or positions
            while len(positions) < len(cases):  # A test that ctest had not listed counts all the same.
                positions.append(self._add(Definition(name, [], {})))
            for occurrence, (position, case) in enumerate(zip(positions, cases, strict=False)):
                ended = endings.get(name, "Failed")
                result = self._result(position, case, occurrence, environ, ended, is_retry)
                results[position] = result._replace(reports=ElementTree.tostring(case))
            if name in endings and all(case.get("status") == "run" for case in cases):
                self.rescued.append(CTEST_PREFIX + name)
        return status, results

    def _result(
        self,
        position: int,
        case: Element,
        occurrence: int,
        environ: Mapping[str, str],
        ended: str,
        is_retry: bool,
    ) -> AttemptResult:
        """One test's attempt, from its case in ctest's JUnit file. `ended` is ctest's word for a failure."""
        test = self.tests[position]
        attempt = self._attempt(test, environ, float(case.get("time", 0)))
        status = case.get("status")
        why = next((child.get("message", "") for child in case if child.tag in ("skipped", "failure")), "")
        if status == "disabled" or (status == "notrun" and why.startswith("SKIP_")):
            return AttemptResult(replace(attempt, outcome="skipped"))
        if status == "notrun":  # ctest fails such a test, and yet writes that it was skipped.
            return never_ran(why, case.findtext("system-out", ""))
        if status == "run" and not is_retry:
            return AttemptResult(attempt)

        output = case.findtext("system-out", "").replace("[NON-XML-CHAR-0x1B]", "\x1b")
        if _CUT in output:
            whole = self._logged(case.get("name", ""), occurrence)
        else:
            whole = output.encode()
        if whole is None:
            raw = output.encode()
            doubt = "But ctest cut its output, and its log lacks the rest."
        else:
            raw = whole
            doubt = ""
        path = self._scratch / "test-output"
        path.write_bytes(raw)
        text = self._outputs[position] = read_since(path, 0, self.settings.patterns)
        if status == "run":
            return AttemptResult(attempt, may_hide=doubt)
        how, ending = _ENDINGS[ended]
        result = self._failure(test, attempt, how, ending, text, raw)._replace(may_hide=doubt)
        if self._definitions[position].properties.get("WILL_FAIL"):
            # Any failure of a retry would count as a pass, even a second fault.
            return result._replace(attempt=replace(result.attempt, ordinary_failure=True), unexcused=True)
        return result

    def _logged(self, name: str, occurrence: int) -> bytes | None:
        """A test's whole output. No option lifts JUnit's limit for sure: CTestCustom.cmake overrules them."""
        logs = (self._folder / "Testing/Temporary").glob("LastTest*.log")
        with contextlib.suppress(OSError, ValueError, IndexError):
            newest = max(
                (path for path in logs if "LastTests" not in path.name), key=lambda path: path.stat().st_mtime
            )
            with newest.open("rb") as file:
                log = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            spans = {
                int(found[1]): found.span(3) for found in _LOGGED.finditer(log) if found[2] == name.encode()
            }
            start, end = spans[sorted(spans)[occurrence]]
            return log[start:end]
        return None

    def finish(self) -> JUnitFile | None:
        for position, result in self._blocked.items():
            self.tests[position].outcome = "failed"
            self.tests[position].results = [result]
        # A test that was selected and has no result must not pass unseen.
        if self._unrun and not any(test.outcome == "failed" for test in self.tests):
            first = self.tests[min(self._unrun)].nodeid
            text = f"ctest gave no result for {counted(len(self._unrun), 'test')}, such as {first}."
            self.notices.append(Notice(text, "error"))
        # Retries have replaced them, and `ctest --rerun-failed` would then forget the real failures.
        if self._launches > 1:
            for path, content in self._logs.items():
                with contextlib.suppress(OSError):
                    path.write_bytes(content)
        if self._launches > 1 or any(test.outcome == "xfailed" for test in self.tests):
            self._tell_final_results()
        target = self._arguments.value("--output-junit")
        if not target or (self._suite is None and not self.tests):
            return None
        path = self._folder / target
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, ElementTree.tostring(self._final_suite(), "UTF-8", xml_declaration=True))
        except OSError as error:
            self.notices.append(Notice(f"Could not write {path}: {error.strerror}.", "error"))
        return JUnitFile(path, lambda nodeid: (nodeid.removeprefix(CTEST_PREFIX),) * 2)

    def _tell_final_results(self) -> None:
        """ctest's own summary has only the first attempts."""
        outcomes = [test.outcome for test in self.tests]
        counts = [f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes) if outcome]
        failed = [f"  FAILED {test.nodeid}" for test in self.tests if test.outcome == "failed"]
        self.say(f"In the end, {', '.join(counts)}.", "\n".join(failed))

    def _final_suite(self) -> Element:
        if self._suite is None:
            suite = Element("testsuite")
        else:
            suite = self._suite
        suite[:] = [_final_case(test) for test in self.tests if test.outcome]
        statuses = [case.get("status") for case in suite]
        suite.set("tests", str(len(statuses)))
        for attribute, status in (("failures", "fail"), ("disabled", "disabled"), ("skipped", "notrun")):
            suite.set(attribute, str(statuses.count(status)))
        return suite


def _final_case(test: ProgramTest) -> Element:
    name = test.nodeid.removeprefix(CTEST_PREFIX)
    shown = test.results[test.judgement.shown] if test.results else None
    if shown and shown.reports:
        case = ElementTree.fromstring(shown.reports)
    else:
        case = Element("testcase", name=name, classname=name, time="0")
    is_excused = test.outcome == "xfailed" or shown is None
    if test.hold and is_excused:
        _set_result(case, "notrun", "skipped", test.hold.skip_reason)
    elif shown and test.outcome == "failed" and case.find("failure") is None:
        _set_result(case, "fail", "failure", shown.attempt.message)
    return case


def _set_result(case: Element, status: str, tag: str, message: str) -> None:
    others = [child for child in case if child.tag not in ("skipped", "failure")]
    case[:] = []
    case.set("status", status)
    SubElement(case, tag, message=printable_block(message))
    case.extend(others)
