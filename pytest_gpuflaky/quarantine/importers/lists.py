"""Lists of tests that other tools keep.

Text has a node id on each line. TensorRT-LLM's waives.txt is its richest kind:

    [full:GPU/]nodeid [SKIP [(reason or URL)]] [# comment]

A line may also be pytest's `--deselect nodeid`, or its `FAILED nodeid - message`.

PyTorch's disabled tests are JSON: {"test_x (__main__.TestFoo)": [issue_url, [platform, ...]]}.

Python and YAML spell tables of tests in these shapes:

    [nodeid, ...]
    {nodeid: reason, ...}
    {file: [name, ...], ...}
    [{reason: ..., tests: [nodeid, ...]}, ...]
"""

import ast
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from pytest_gpuflaky.quarantine import reasons
from pytest_gpuflaky.quarantine.entry import Entry, literal_test, read_entry
from pytest_gpuflaky.support.source import PythonSource, UnreadableSource
from pytest_gpuflaky.support.text import COLOUR

MAX_LINE_CHARACTERS = 8192
_COMMENT_CHARACTERS = 1000
_PLATFORM = re.compile(r"full: *([^/\\\[]*)[/\\]", re.IGNORECASE)
_ID_END = re.compile(r"\s(?:#|(?P<word>SKIP|XFAIL|UNSTABLE|TIMEOUT|ISOLATION)(?![^\s(#]))", re.IGNORECASE)
_NAMES = re.compile(r"(?:\s*::\s*[^\s:,;#]+)*\s*")
# After a closing bracket: a second id, or the rest of a line of `pytest -v`.
_RUNS_ON = re.compile(r"\][\s,;]+(?:\S+\.py::|(?:PASSED|FAILED|ERROR|SKIPPED)\b)")
_EXPRESSION = re.compile(r"""\[r?["'](.*)["']\]@regexp""")
_COMMENTED_OUT = re.compile(r"#+\s*(?:- |--deselect[= ])?[\"']?(?:\S+\.py::|test_\w+[\"'])")
_DESELECT = re.compile(r"--deselect(?:=|\s+)")
_FAILED_FIRST = re.compile(r"(?:\[gw\d+\] (?:\[[ \d%/]+\] )?)?(?:FAILED|ERROR)\s+(?:\[[\d.]+s\] )?")
_FAILED_LAST = re.compile(r" (?:FAILED|ERROR)(?: +\[[ \d%/]+\])?$")
_SUMMARY_HEADING = re.compile(r"=+ short test summary info =+")
FORMATS = (
    "node ids, --deselect options or pytest's FAILED lines, one a line; "
    "TensorRT-LLM's waives.txt; PyTorch's disabled-tests JSON; "
    "YAML lists of tests with a reason; and skip decorators, lists and dictionaries in Python"
)
_NOT_AN_ID = "expected a node id such as tests/test_a.py::test_b, then perhaps SKIP (reason)"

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

_SKIPS = re.compile(
    r"skip|fail|flak|broken|disabl|quarantin|waive|known|exclu|ignor|deselect|crash|unstable|unsupported"
    r"|(?:black|block|deny)_?list|(?<![a-z])hang",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"(?<![a-z])(?:(?:no|not|non|never|dont)[_ -]|un(?=skip)|collect_ignore)", re.IGNORECASE)
_NAMES_TESTS = re.compile(r"\S*(?:[^\s:]::\w|\.py$)")
_TEST_KEYS = ("tests", "test", "nodeids", "nodeid", "id", "name")
_ISSUE_KEYS = ("issue", "bug", "link", "ticket", "url")
_REASON_KEYS = ("reason", "comment", "description", "note")
# Any other key may say where the skip applies, and an entry that ignored it would apply everywhere.
_IDLE_KEYS = ("added", "date", "marker", "owner", "run", "since", "strict")
_NOT_A_REASON = "expected a node id and at most a reason; for a condition, use `gpuflaky add --when`"
_COMPUTED = "it is computed, and the file is never run"


@dataclass(frozen=True)
class Taken:
    """A line that became an entry."""

    line: int
    entry: Entry


@dataclass(frozen=True)
class Refused:
    """A line that could not become an entry, and why."""

    line: int
    text: str
    why: str


@dataclass(frozen=True)
class Note:
    """What is left for the user to do."""

    line: int
    text: str


Outcome = Taken | Refused | Note


def unknown_format(line: int, text: str) -> Refused:
    return Refused(line, text, f"the file is in no format that import reads ({FORMATS})")


def take(line: int, text: str, table: Mapping[str, object]) -> Taken | Refused:
    """`table` has the registry's keys, and is checked as the registry would check it."""
    try:
        entry = read_entry(table)
        # JSON and Python can spell a lone surrogate, which the registry could not be saved with.
        for value in (entry.test, entry.reason, entry.issue or ""):
            value.encode()
    except ValueError as error:
        return Refused(line, text, str(error))
    return Taken(line, entry)


def group_comments(lines: Sequence[str]) -> dict[int, tuple[int, str]]:
    """By line number, the place and text of the comment above that line's group.

    A group ends at a blank line, at the next comment, and where the indentation falls.
    """
    comments = {}
    above: list[str] = []
    heading = None
    depth = 0
    for number, typed in enumerate(lines, 1):
        line = typed.strip()
        indentation = len(typed) - len(typed.lstrip())
        if line.startswith("#"):
            if not _COMMENTED_OUT.match(line):
                above.append(line.lstrip("#").strip())
            continue
        if above:
            heading = (number, " ".join(above).strip()[:_COMMENT_CHARACTERS])
            depth = indentation
            above = []
        if not line or indentation < depth:
            heading = None
        if heading:
            comments[number] = heading
    return comments


def read_list(text: str, root: Path) -> list[Taken | Refused]:
    lines = _without_the_rest_of_a_log(re.sub(COLOUR, "", text).split("\n"))
    # A stray space before an id does not start a group here.
    comments = group_comments([line.strip() for line in lines])
    outcomes: list[Taken | Refused] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        try:
            tables = _read_line(line, root, comments.get(number, (0, ""))[1])
        except ValueError as error:
            outcomes.append(Refused(number, line, str(error)))
        else:
            outcomes += [take(number, line, table) for table in tables]
    # In another format a few lines pass for paths by chance, so none is taken.
    strange = [outcome for outcome in outcomes if isinstance(outcome, Refused) and outcome.why == _NOT_AN_ID]
    others = len(outcomes) - len(strange)
    if len(strange) > max(2 * others, 2) or (strange and not others and "::" not in text):
        return [unknown_format(strange[0].line, strange[0].text)]
    return outcomes


def _without_the_rest_of_a_log(lines: list[str]) -> list[str]:
    """Of pytest's output, only the summary's FAILED and ERROR lines count. The others are left blank."""
    headings = (number for number, line in enumerate(lines) if _SUMMARY_HEADING.fullmatch(line.strip()))
    start = next(headings, None)
    if start is None:
        return lines
    return [line if number > start and _FAILED_FIRST.match(line) else "" for number, line in enumerate(lines)]


def _read_line(line: str, root: Path, comment: str) -> list[dict[str, object]]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"a line may have {MAX_LINE_CHARACTERS} characters at most")
    when = None
    if platform := _PLATFORM.match(line):
        when = _conditions(platform[1].strip())
        line = line[platform.end() :]
    ids, word, remark = _split(_failed_test(line) or line)
    if word not in ("", "SKIP"):
        raise ValueError(f"{word} does not skip a test, and quarantine would")
    reason = _without_punctuation(remark)
    fields = reasons.fields(reason, reasons.issue_in(reason) or reasons.issue_in(remark))
    # A comment with no issue is as likely to be the file's title.
    if not fields["issue"] and (issue := reasons.issue_in(comment)):
        fields = reasons.fields(reason or reasons.without_link(comment), issue)
    tests = [test for typed in _deselected(ids) for test in node_ids(typed, root, is_waiver=bool(word))]
    return [{"test": test, "when": when, **fields} for test in tests]


def _failed_test(line: str) -> str | None:
    """The id in a line of pytest's output. Its message is left: it is cut short, and may hold a secret."""
    outcome = _FAILED_FIRST.match(line)
    if outcome is None:
        verbose = _FAILED_LAST.search(line)
        has_remark = _ID_END.search(line) is not None
        if verbose and "::" in line and not has_remark:
            return line[: verbose.start()]
        return None
    test = line[outcome.end() :]
    for dash in re.finditer(" - ", test):
        before = test[: dash.start()]
        if "[" not in before or before.endswith("]"):  # Parameters may hold a dash too.
            test = before
            break
    if "::" not in test:
        raise ValueError("the file failed as a whole, in collection, which quarantine cannot prevent")
    return test


def _deselected(ids: str) -> list[str]:
    """The values of the `--deselect` options on a line of a script, or of a file for pytest's `@`."""
    if not _DESELECT.match(ids):
        return [ids]
    values = [value.strip() for value in _DESELECT.split(ids.removesuffix("\\"))[1:]]
    # A shell script may escape a parameter's brackets.
    return [re.sub(r"\\([][])", r"\1", value) for value in values]


def _conditions(platform: str) -> dict[str, str]:
    if re.fullmatch(r"sm_?\d+", platform, re.IGNORECASE):
        return {"compute_capability": platform}
    # DGX is the machine's name; its cards do not bear it.
    return {"gpu": re.sub(r"(?i)^DGX[_-](?=[A-Z]+\d)", "", platform)}


def _split(line: str) -> tuple[str, str, str]:
    """The ids, the word after them, and the rest. Parameters may hold a `#`, a space or the word SKIP."""
    for end in _ID_END.finditer(line):
        ids = line[: end.start()].strip()
        if "[" not in ids or ids.endswith(("]", "]'", ']"', "]@regexp")):
            word = end["word"] or ""
            return ids, word.upper(), line[end.end() if word else end.start() :].strip()
    return line, "", ""


def _without_punctuation(remark: str) -> str:
    """From `(reason)`, `# (reason)`, `(reason) # comment` and `# comment`."""
    remark = re.sub(r"^#+(?!\d)\s*", "", remark)
    if wrapped := re.fullmatch(r"\((.*?)\)(?:\s*#\s*(.*))?", remark):
        return wrapped[1].strip() or wrapped[2] or ""
    return remark


def node_ids(ids: str, root: Path, is_waiver: bool) -> list[str]:
    """As entries write them. Raises ValueError."""
    head, bracket, parameters = ids.partition("[")
    expression = _EXPRESSION.fullmatch(bracket + parameters)
    if expression is None:
        return list(map(_as_entry, _tests(ids, root, is_waiver)))
    pattern = expression[1].removeprefix("^").removesuffix("$").replace(".*", "\0")
    if re.search(r"[][(){}|?*+.\\^$]", pattern):
        raise ValueError("an entry has `*`, but no regular expressions; list the node ids instead")
    return [f"{test}[{pattern}]".replace("\0", "*") for test in _tests(head, root, is_waiver)]


def _tests(ids: str, root: Path, is_waiver: bool) -> list[str]:
    if len(ids) > 1 and ids[0] == ids[-1] and ids[0] in "'\"":
        ids = ids[1:-1]
    head, bracket, parameters = ids.partition("[")
    if re.search(r"(?:^|\s)-{1,2}[a-z]", head):
        raise ValueError("an entry cannot select with an option such as -k; list the node ids instead")
    path, separator, names = head.partition("::")
    runs_on = bracket and (not parameters.endswith("]") or _RUNS_ON.search(parameters))
    if runs_on or not _NAMES.fullmatch(separator + names):
        raise ValueError(_NOT_AN_ID)
    if path.strip() and os.path.exists(root / path.strip().replace("\\", "/")):
        return [ids]
    words = path.split()
    if len(words) == 1 and re.fullmatch(r"[\w./\\*+@~-]+", words[0]):
        if re.search(r"[/\\]|\.\w+$", words[0]) or (is_waiver and not separator):
            return [ids]
    elif is_waiver and words and not (separator or bracket) and all("/" in word for word in words):
        return words
    raise ValueError(_NOT_AN_ID)


def _as_entry(test: str) -> str:
    """A `*` among parameters is part of the id; elsewhere it can only be meant as a pattern."""
    head, bracket, parameters = test.partition("[")
    return head + bracket + parameters.replace("*", r"\*")


def read_disabled_tests(text: str) -> Iterator[Taken | Refused]:
    """Raises ValueError if the text as a whole is not of this form."""
    document = json.loads(text)
    if not isinstance(document, dict):
        raise ValueError('expected an object such as {"test_x (__main__.TestFoo)": ["URL", ["linux"]]}')
    if document and not any(len(name) < 2000 and _NAME.fullmatch(name) for name in document):
        yield unknown_format(1, "")
        return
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
    named = None
    if len(name) < 2000:
        named = _NAME.fullmatch(name)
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


@dataclass(frozen=True)
class Value:
    """A text, a list or a mapping. With none of them it is empty, or computed."""

    line: int
    text: str = ""
    items: "list[Value]" = field(default_factory=list)
    pairs: "list[tuple[Value, Value]]" = field(default_factory=list)
    is_computed: bool = False

    def texts(self) -> Iterator[str]:
        yield self.text
        for inner in (*self.items, *(part for pair in self.pairs for part in pair)):
            yield from inner.texts()


def names_skips(name: str) -> bool:
    """Whether a table's name says that its tests are skipped. Tests that must run are listed the same way."""
    return bool(_SKIPS.search(name)) and not _DENIAL.search(name)


def from_python(node: ast.expr, source: PythonSource) -> Value:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return Value(node.lineno, items=[from_python(item, source) for item in items])
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return Value(
                node.lineno, pairs=[(from_python(k or v, source), from_python(v, source)) for k, v in pairs]
            )
        case ast.Call(func=ast.Name(id="dict" | "frozenset" | "list" | "set" | "tuple"), args=[inner]):
            return from_python(inner, source)
        case ast.BinOp(left=left, op=ast.Add() | ast.BitOr(), right=right):
            sides = [from_python(left, source), from_python(right, source)]
            if any(side.items or side.pairs for side in sides):
                return Value(node.lineno, items=[item for side in sides for item in side.items or [side]])
        case ast.Constant(value=value):
            return Value(node.lineno, "" if value is None else str(value))
    text = source.text_of(node)
    return Value(node.lineno, text, is_computed="{" in text)


def read_yaml(text: str, path: Path, root: Path) -> Iterator[Outcome]:
    """Raises ValueError if it is not YAML."""
    import yaml

    text = text.replace("\xa0", " ")  # Pasted from a web page. YAML would take it for part of a word.
    lines = text.split("\n")
    seen = set()
    remarks: dict[int, str] = {}

    def convert(node: Any) -> Value:
        line = node.start_mark.line + 1
        if isinstance(node, yaml.ScalarNode):
            rest = "".join(lines[node.end_mark.line : node.end_mark.line + 1])[node.end_mark.column :]
            if remark := re.match(r"[\s,:\]}]*(#.*)", rest) if node.end_mark.column else None:
                remarks[line] = remark[1]
            return Value(line, "" if node.tag.endswith(":null") else node.value)
        # An alias repeats what was read already, and a few nested ones would stand for billions of values.
        if id(node) in seen:
            return Value(line, is_computed=True)
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            return Value(line, items=list(map(convert, node.value)))
        return Value(line, pairs=[(convert(key), convert(value)) for key, value in node.value])

    try:
        documents = list(map(convert, list(yaml.compose_all(text, yaml.SafeLoader))))
    except yaml.YAMLError as error:
        raise ValueError(re.sub(r'\s*in "<unicode string>"|:\n.*\n *\^', "", str(error))) from None
    table = Value(1, items=[item for document in documents for item in document.items or [document]])
    if any(document.text for document in documents):
        yield from read_list(text, root)
    elif any(map(_NAMES_TESTS.match, table.texts())):
        yield from TableReader(path, root, lines, remarks).read(table, path.name)
    elif any(table.texts()):
        yield unknown_format(1, "")


@dataclass(frozen=True)
class _Shared:
    """What a test inherits from the groups around it."""

    reason: str = ""
    issue: str | None = None
    when: Mapping[str, object] | None = None


class TableReader:
    """Turns the lists and mappings of one Python or YAML file into entries."""

    def __init__(self, path: Path, root: Path, lines: list[str], remarks: Mapping[int, str]) -> None:
        """`remarks` are the comments at the ends of lines."""
        self._path = path
        self._root = root
        self._remarks = remarks
        self._comments = group_comments(lines)
        self._first_reasons: dict[tuple[int, str], str] = {}
        self._functions_in: Callable[[Path], set[str] | None] = cache(_plain_functions)

    def read(self, table: Value, name: str) -> list[Outcome]:
        outcomes: list[Outcome] = list(self._any(table, _Shared()))
        refused = [outcome for outcome in outcomes if isinstance(outcome, Refused)]
        if len(refused) == len(outcomes) > 1:
            return [replace(refused[0], why=f"nor is the rest of {name}: {refused[0].why}")]
        if len(refused) < len(outcomes):
            advice = f"remove these tests from {name}, or they cannot run and be released"
            advice += ". If only some runs used it, add `when` to the entries"
            if re.search(r"(?i)fail", name):
                advice += ". Tests that ran as xfails are now skipped"
            outcomes.append(Note(table.line, advice))
        return outcomes

    def _any(self, value: Value, shared: _Shared) -> Iterator[Taken | Refused]:
        keys = {key.text.strip().lower(): inner for key, inner in value.pairs}
        if tests := next((key for key in _TEST_KEYS if key in keys), None):
            yield from self._described(keys.pop(tests), keys, shared)
        elif value.text or value.is_computed:
            yield from self._test(value, shared)
        else:
            for item in value.items:
                yield from self._row(item, shared) if item.items else self._any(item, shared)
            for key, inner in value.pairs:
                yield from self._pair(key, inner, shared)

    def _row(self, row: Value, shared: _Shared) -> Iterator[Taken | Refused]:
        """A list within a list: more tests, or a test and its reason."""
        names_tests = [bool(_NAMES_TESTS.match(item.text)) for item in row.items]
        if all(names_tests):
            yield from self._any(row, shared)
        elif names_tests == [True, False]:
            yield from self._pair(row.items[0], row.items[1], shared)
        else:
            yield Refused(row.line, " ".join(filter(None, row.texts())), _NOT_A_REASON)

    def _pair(self, key: Value, value: Value, shared: _Shared) -> Iterator[Taken | Refused]:
        is_file = key.text.endswith(".py")
        if not (key.is_computed or _NAMES_TESTS.match(key.text) or key.text.startswith("test")):
            if names_skips(key.text):
                yield from self._any(value, replace(shared, reason=key.text) if " " in key.text else shared)
            elif any(map(_NAMES_TESTS.match, value.texts())):
                yield Refused(
                    key.line, key.text, "this heading may be a condition; use `gpuflaky add --when`"
                )
        elif value.pairs:
            yield from self._described(key, {k.text.strip().lower(): v for k, v in value.pairs}, shared)
        elif is_file and (not value.text or re.match(r"test|\w*_\w*$", value.text)):
            # A file with no names beside it has no skips. One name is often a tuple that lacks its comma.
            names = value.items
            if value.text and not names:
                names = [value]
            for name in names:
                yield from self._name(key, name, shared)
        elif value.items or re.fullmatch(r"(?i)false|no|\{.*\}", value.text):
            yield Refused(key.line, key.text, _NOT_A_REASON)
        else:
            yield from self._test(key, replace(shared, reason=value.text or shared.reason))

    def _described(self, tests: Value, keys: dict[str, Value], shared: _Shared) -> Iterator[Taken | Refused]:
        for key, value in keys.items():
            try:
                if key in _REASON_KEYS:
                    shared = replace(
                        shared, reason=value.text if key == "reason" else shared.reason or value.text
                    )
                elif key in _ISSUE_KEYS:
                    shared = replace(shared, issue=value.text or None)
                elif key == "condition":
                    shared = replace(shared, when={"packages": _package_ranges(value.text)})
                elif key not in _IDLE_KEYS:
                    raise ValueError(key)
            except ValueError:
                why = f"no condition matches its {key!r}; use `gpuflaky add`, with --when if it needs one"
                yield Refused(value.line, next(filter(None, tests.texts()), ""), why)
                return
        yield from self._any(tests, shared)

    def _name(self, file: Value, name: Value, shared: _Shared) -> Iterator[Taken | Refused]:
        if file.is_computed or name.is_computed:
            yield Refused(name.line, f"{file.text}::{name.text}", _COMPUTED)
        elif not re.fullmatch(r"(?i:test)\w*(?:::\w+)*(?:\[.*\])?", name.text):
            yield Refused(name.line, name.text, "expected a test's name; an entry cannot select as -k does")
        else:
            yield from self._test(replace(name, text=self._in_file(file.text, name.text)), shared)

    def _in_file(self, file: str, name: str) -> str:
        """Such lists leave out the class, and may count paths from their own folder."""
        beside = Path(os.path.abspath(self._path.parent / file))
        if (
            not os.path.exists(self._root / file)
            and os.path.exists(beside)
            and beside.is_relative_to(self._root)
        ):
            file = beside.relative_to(self._root).as_posix()
        functions = self._functions_in(self._root / file)
        in_any_class = functions is not None and re.split(r"\W", name)[0] not in functions
        if in_any_class:
            return f"{file}*::{name}"
        return f"{file}::{name}"

    def _test(self, value: Value, shared: _Shared) -> Iterator[Taken | Refused]:
        text = value.text.strip()
        if (dotted := re.fullmatch(r"(\w+(?:\.\w+)+)::(.+)", text)) and not dotted[1].endswith(".py"):
            text = self._in_file(dotted[1].replace(".", "/") + ".py", dotted[2])
        try:
            if value.is_computed:
                raise ValueError(_COMPUTED)
            if text.startswith(".."):
                raise ValueError(f"the file is outside pytest's rootdir, {self._root}")
            [test] = node_ids(text, self._root, is_waiver=False)
        except ValueError as error:
            yield Refused(value.line, value.text, str(error).partition(", then")[0])
            return
        remark = self._remarks.get(value.line, "").lstrip("# ")
        above = self._comments.get(value.line, (0, ""))
        # Where each test has a reason, a comment's group ends with the reason that it began with.
        first_reason = self._first_reasons.setdefault(above, shared.reason)
        comment = above[1] if first_reason == shared.reason else ""
        reason = shared.reason or remark or reasons.without_link(comment)
        issue = shared.issue or next(filter(None, map(reasons.issue_in, (reason, remark, comment))), None)
        yield take(
            value.line, value.text, {"test": test, "when": shared.when, **reasons.fields(reason, issue)}
        )


def _package_ranges(condition: str) -> dict[str, str]:
    """From `scipy>=1.6,<1.9 and numpy<2`. Raises ValueError."""
    ranges: dict[str, str] = {}
    for requirement in map(Requirement, condition.split(" and ")):
        if requirement.marker or not requirement.specifier:
            raise ValueError(condition)
        ranges[requirement.name] = f"{ranges.get(requirement.name, '')},{requirement.specifier}".lstrip(",")
    return ranges


def _plain_functions(path: Path) -> set[str] | None:
    """What a file defines outside its classes. None if it cannot be read."""
    try:
        return {getattr(statement, "name", "") for statement in PythonSource(path).tree.body}
    except UnreadableSource:
        return None
