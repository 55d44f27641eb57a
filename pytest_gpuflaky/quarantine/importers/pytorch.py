"""PyTorch's disabled tests: {"test_x (__main__.TestFoo)": [issue_url, [platform, ...]]}."""

import json
import re
from collections.abc import Iterator

from pytest_gpuflaky.quarantine.importers.outcomes import Refused, Taken, take
from pytest_gpuflaky.quarantine.matching import literal_test

_NAME = re.compile(r"\s*(?P<test>[^\s(]\S*?)\s*\(\s*(?P<owner>[\w.]*\w)\s*\)\s*")
_SYSTEMS = ("linux", "mac", "macos", "win", "windows")
# PyTorch's other "platforms" are modes, which its CI switches on with these variables.
_MODES = {
    "asan": "PYTORCH_TEST_WITH_ASAN",
    "dynamo": "PYTORCH_TEST_WITH_DYNAMO",
    "dynamo_wrapped": "PYTORCH_TEST_WITH_DYNAMO",
    "inductor": "PYTORCH_TEST_WITH_INDUCTOR",
    "rocm": "PYTORCH_TEST_WITH_ROCM",
    "slow": "PYTORCH_TEST_WITH_SLOW",
}


def read_disabled_tests(text: str) -> Iterator[Taken | Refused]:
    """Raises ValueError if the text as a whole is not of this form."""
    document = json.loads(text)
    if not isinstance(document, dict):
        raise ValueError('expected an object such as {"test_x (__main__.TestFoo)": ["URL", ["linux"]]}')
    lines = _lines_of_strings(text)
    for name, value in document.items():
        yield from _read_test(lines[name], name, value)


def _lines_of_strings(text: str) -> dict[str, int]:
    return {
        json.loads(string): number
        for number, line in enumerate(text.split("\n"), 1)
        for string in re.findall(r'"[^"\\]*(?:\\.[^"\\]*)*"', line)
    }


def _read_test(line: int, name: str, value: object) -> Iterator[Taken | Refused]:
    named = _NAME.fullmatch(name) if len(name) < 2000 else None
    if named is None:
        yield Refused(line, name, "expected a name such as test_x (__main__.TestFoo)")
        return
    match value:
        # Some versions of the file put the issue's number first.
        case [*_, str(issue), list(typed)]:
            platforms = sorted({str(platform).strip().lower() for platform in typed} - {""})
        case _:
            yield Refused(line, name, 'expected a value such as ["URL", ["linux"]]')
            return
    # Since Python 3.11, unittest repeats the test's name after its class.
    owner = named["owner"].removesuffix(f".{named['test']}").rpartition(".")[2]
    table = {"test": f"*::{owner}::{literal_test(named['test'])}", "issue": issue, "reason": "disabled test"}
    # Any one platform is enough for PyTorch, while all the keys of one `when` must hold.
    conditions: list[object] = [{"env": {_MODES[mode]: "1"}} for mode in platforms if mode in _MODES]
    if systems := [platform for platform in platforms if platform in _SYSTEMS]:
        conditions.insert(0, {"platform": systems})
    for when in conditions if platforms else [None]:
        yield take(line, name, {**table, "when": when})
    for platform in sorted(set(platforms) - {*_SYSTEMS, *_MODES}):
        yield Refused(line, name, f"no condition matches the platform {platform!r}; write its `when` by hand")
