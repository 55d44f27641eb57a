"""Add verdicts and earlier attempts to the JUnit file that pytest wrote."""

import shlex
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from pytest_gpuflaky.records.model import Attempt, TestRecord
from pytest_gpuflaky.report.findings import finding_for, rank_failure
from pytest_gpuflaky.support.files import write_file
from pytest_gpuflaky.support.text import printable, printable_block

Identity = tuple[str, str]
"""A test case's `classname` and `name`."""
# In the order of Surefire's schema, which has them before `system-out` and `system-err`.
RESULT_TAGS = (
    "properties",
    "failure",
    "rerunFailure",
    "flakyFailure",
    "skipped",
    "error",
    "rerunError",
    "flakyError",
)


def amend_junit(path: Path, tests: list[TestRecord], identify: Callable[[str], Identity]) -> None:
    root = ElementTree.parse(path).getroot()
    waiting: dict[Identity, list[TestRecord]] = defaultdict(list)
    for test in tests:
        waiting[identify(test.nodeid)].append(test)
    for suite in root.iter("testsuite"):
        for identity, cases in _cases_of(suite, waiting).items():
            for test in waiting[identity]:
                # Ids can be duplicated, and then the outcome tells the cases apart.
                case = next((c for c in cases if _is_red(c) == (test.outcome == "failed")), None)
                if case is None and cases:
                    case = cases[0]
                if case is not None:
                    cases.remove(case)
                    _add_properties(case, test)
                    _add_attempts(case, test)
    write_file(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _cases_of(suite: Element, wanted: dict[Identity, list[TestRecord]]) -> dict[Identity, list[Element]]:
    found: dict[Identity, list[Element]] = defaultdict(list)
    merged = set()
    for case in suite.findall("testcase"):
        identity = case.get("classname", ""), case.get("name", "")
        if identity not in wanted:
            continue
        earlier = found[identity]
        if earlier and _is_teardown_of(case, earlier[-1]):
            _insert_results(earlier[-1], case.findall("error"))
            merged.add(case)
        else:
            earlier.append(case)
    suite[:] = [child for child in suite if child not in merged]
    return found


def _is_teardown_of(case: Element, earlier: Element) -> bool:
    """pytest opens a second case when a test and its teardown both fail, as they do after a fault."""
    return (
        earlier.find("failure") is not None
        and earlier.find("error") is None
        and case.find("failure") is None
        and any(error.get("message", "").startswith("failed on teardown") for error in case.findall("error"))
    )


def _is_red(case: Element) -> bool:
    return any(child.tag in ("failure", "error") for child in case)


def _add_properties(case: Element, test: TestRecord) -> None:
    finding = finding_for(test) or rank_failure(test)
    facts = {}
    if finding:
        facts = dict(finding.facts)
    values = {
        "verdict": test.verdict,
        "confirmed": test.confirmed is False and "false",
        "issue": test.issue,
        "error": finding and finding.error and finding.error.label,
        "reproduce": finding and test.reproduce,
        "quarantined": test.quarantine and "true",
        "culprits": finding and shlex.join(finding.culprits),
        "replay": facts.get("replay"),
        "kernel": facts.get("kernel"),
        "speaker": finding and finding.spoken and finding.spoken.speaker,
        "rank": facts.get("rank"),
        "other_ranks": facts.get("others"),
    }
    properties = case.find("properties")
    if properties is None and any(values.values()):
        properties = Element("properties")
        case.insert(0, properties)
    for name, value in values.items():
        if value and properties is not None:
            SubElement(properties, "property", name=f"gpuflaky_{name}", value=printable(value))


def _add_attempts(case: Element, test: TestRecord) -> None:
    # An attempt that only checked the verdict could not have cleared the test, so it is no rerun.
    failures = [
        attempt for attempt in test.attempts if attempt.outcome == "failed" and not attempt.confirming
    ]
    if _is_red(case):
        if failures:  # The case's own failure stands for one of them.
            failures.pop(-1 if test.verdict == "broken" else 0)
        _insert_results(case, [_attempt_element("rerun", attempt) for attempt in failures])
    elif case.find("skipped") is None:
        _insert_results(case, [_attempt_element("flaky", attempt) for attempt in failures])


def _attempt_element(prefix: str, attempt: Attempt) -> Element:
    tag = prefix + ("Failure" if attempt.phase == "call" else "Error")
    error = attempt.error
    message = attempt.message or (error.label if error else attempt.ending)
    element = Element(
        tag, message=printable_block(message), type=printable(error.name) if error else "failure"
    )
    SubElement(element, "stackTrace").text = printable_block(attempt.traceback or message)
    if attempt.quotation:
        SubElement(element, "system-err").text = printable_block(attempt.quotation)
    return element


def _insert_results(case: Element, elements: list[Element]) -> None:
    order = {tag: position for position, tag in enumerate(RESULT_TAGS)}
    case[:] = sorted([*case, *elements], key=lambda child: order.get(child.tag, len(order)))
