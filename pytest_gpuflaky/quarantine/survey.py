"""A project's whole quarantine, with its markers and the tests covered, and what `check` holds against it."""

import ast
import bisect
import difflib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Literal

from pytest_gpuflaky.quarantine.entry import Entry, Matcher, read_fields, utc_today
from pytest_gpuflaky.quarantine.registry import Registry, parse_registry
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.git import GitError, run_git
from pytest_gpuflaky.support.nodeids import is_pytest_test
from pytest_gpuflaky.support.source import Function, PythonSource, UnreadableSource
from pytest_gpuflaky.support.text import decode_text

_OUTPUT_LINES_SHOWN = 12
Rule = Literal["expired", "expiring", "no-issue", "duplicate", "unmatched", "over-budget", "not-collected"]
_NEIGHBOURS = 10
_GIT_SECONDS = 600
_ONE_FILE_SECONDS = 60
_COLLECTED_SUFFIXES = (".py", ".ipynb", ".md", ".rst", ".txt", ".yaml", ".yml")


@dataclass(frozen=True)
class Listing:
    """An entry or a marker, with where it stands and what it covers."""

    entry: Entry
    place: str
    """The file, and the line where it is known."""
    tests: Sequence[str] | None = None
    """The node ids that it covers; None if the tests were not collected."""


@dataclass(frozen=True)
class Survey:
    """What pytest collected."""

    nodeids: list[str]
    markers: list[Listing]
    skipped: list[str] = field(default_factory=list)
    """Modules and folders that skipped themselves at collection, as `importorskip` does."""
    broken: dict[str, str] = field(default_factory=dict)
    """Those that could not be collected, each with its error."""


def survey_tests(root: Path, pytest_arguments: Sequence[str] = (), timeout: float | None = None) -> Survey:
    """Collects in another process: markers can be computed, inherited or added by a hook."""
    with tempfile.TemporaryDirectory(prefix="gpuflaky-") as folder:
        output = Path(folder, "survey.json")
        plugins = ["-p", "pytest_gpuflaky", "--no-gpuflaky", "-p", "pytest_gpuflaky.plugin.surveying"]
        options = [f"--gpuflaky-survey={output}", "--collect-only", "-qq"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *plugins, *options, *pytest_arguments],
            cwd=None if pytest_arguments else root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
        # 1 and 2: some modules are broken, and the survey names them. 5: there are no tests.
        if done.returncode not in (0, 1, 2, 5) or not output.exists():
            lines = (done.stderr.strip() or done.stdout.strip()).splitlines()[-_OUTPUT_LINES_SHOWN:]
            raise InputError("\n  ".join(["pytest could not collect the tests:", *lines]))
        found = json.loads(output.read_text(encoding="utf-8"))
    markers = [
        Listing(_marker(**marker["table"]), marker["place"], marker["tests"]) for marker in found["markers"]
    ]
    return Survey(found["nodeids"], markers, found["skipped"], found["broken"])


def _marker(test: str, **table: object) -> Entry:
    return Entry(test, source="marker", **read_fields(table))


def list_quarantine(registry: Registry, survey: Survey | None, root: Path) -> list[Listing]:
    if registry.path.is_relative_to(root):
        file = os.path.relpath(registry.path, root)
    else:
        file = str(registry.path)
    listings = [
        Listing(entry, f"{file}:{line}" if line else file)
        for entry, line in zip(registry.entries, registry.lines, strict=True)
    ]
    if survey is None:
        return listings
    matcher = Matcher(dict.fromkeys(registry.entries))
    covered = defaultdict(list)
    for nodeid in survey.nodeids:
        for entry in matcher.covering(nodeid):
            covered[entry].append(nodeid)
    return [replace(listing, tests=covered[listing.entry]) for listing in listings] + survey.markers


@dataclass(frozen=True)
class RegistryProblem:
    """One finding of `gpuflaky check`."""

    rule: Rule
    place: str
    message: str
    test: str | None = None


def check_entries(listings: Sequence[Listing], today: date) -> Iterator[RegistryProblem]:
    first: dict[tuple[str, str], Listing] = {}
    for listing in listings:
        entry = listing.entry
        place = listing.place
        test = entry.test
        if entry.expired(today):
            message = f"{test} expired on {entry.expires}. Remove it, or {_how_to_renew(entry)}."
            yield RegistryProblem("expired", place, message, test)
        elif entry.expires_soon(today):
            message = f"{test} expires on {entry.expires}. Release it, or {_how_to_renew(entry)}."
            yield RegistryProblem("expiring", place, message, test)
        if entry.issue is None:
            message = f"{test} has no issue. Give it one with `gpuflaky add`, or `gpuflaky sync --write`."
            yield RegistryProblem("no-issue", place, message, test)
        earlier = first.setdefault(entry.identity, listing)
        if earlier is not listing:
            yield RegistryProblem(
                "duplicate", place, f"{test} is a duplicate of {earlier.place}. Keep one.", test
            )


def _how_to_renew(entry: Entry) -> str:
    if entry.source == "marker":
        return "give its marker a later date"
    return "renew it with `gpuflaky renew`"


def check_matches(listings: Sequence[Listing], survey: Survey) -> Iterator[RegistryProblem]:
    for module, error in survey.broken.items():
        yield RegistryProblem(
            "not-collected", module, f"pytest could not collect this, so it is unchecked: {error}"
        )
    nearest = _Nearest(survey.nodeids)
    files = {nodeid.partition("::")[0] for nodeid in survey.nodeids}
    for listing in listings:
        test = listing.entry.test
        if listing.tests or hidden_by(test, [*survey.skipped, *survey.broken]):
            continue
        if not is_of_another_runner(test, files.__contains__):
            guess = nearest.to(test)
            cure = "Remove it, or correct it."
            if guess:
                cure = f"Did you mean {guess}?"
            yield RegistryProblem(
                "unmatched", listing.place, f"{test} matches no collected test. {cure}", test
            )


def is_of_another_runner(test: str, is_file: Callable[[str], bool]) -> bool:
    """Whether it is a command's or ctest's test, or a JUnit file's `CLASSNAME::NAME`."""
    if not is_pytest_test(test):
        return True
    file, colons, _ = test.partition("::")
    if not colons or "*" in file or file.endswith(_COLLECTED_SUFFIXES):
        return False
    return not (is_file(file) or is_file(f"{file}.py"))


def why_unmatched(entry: Entry, root: Path) -> str | None:
    """A warning if the entry covers no test. Only its own file is collected, and only if need be."""
    if is_of_another_runner(entry.test, lambda name: os.path.isfile(root / name)):
        return None
    file, _, names = entry.test.partition("::")
    if "*" in file:
        # As in an entry, and unlike in a glob, a `*` also crosses folders.
        folder = root / file.partition("*")[0].rpartition("/")[0]
        return _why_uncollected(entry, root, folder)
    if not os.path.exists(root / file):
        return f"there is no {file} under {root}, so {entry.test} matches no test."
    if not names or _defines(root / file, names.split("::")):
        return None
    return _why_uncollected(entry, root, root / file)


def _defines(file: Path, names: list[str]) -> bool:
    """Spares the usual `add` a collection, which imports the project's frameworks."""
    try:
        body = PythonSource(file).tree.body
    except UnreadableSource:
        return False
    for name in names:
        definitions = (node for node in body if isinstance(node, ast.ClassDef | Function))
        definition = next((node for node in definitions if node.name == name), None)
        if definition is None:
            return False
        body = definition.body
    return names[-1].lower().startswith("test")


def _why_uncollected(entry: Entry, root: Path, place: Path) -> str | None:
    if not os.path.exists(place):
        return f"there is no {place}, so {entry.test} matches no test."
    try:
        survey = survey_tests(root, [] if place == root else [str(place)], _ONE_FILE_SECONDS)
    except (InputError, subprocess.TimeoutExpired):
        return None  # This machine may lack what the tests need.
    listings = list_quarantine(Registry(root, (entry,)), survey, root)[:1]
    for problem in check_matches(listings, survey):
        if problem.rule == "unmatched":
            return problem.message
    return None


def hidden_by(test: str, uncollected: Sequence[str]) -> str | None:
    """A module that was not collected here and may hold tests that the entry covers."""
    start, star, _ = test.partition("*")
    for module in uncollected:
        inside = start == module or start.startswith((f"{module}::", f"{module}/"))
        if inside or module.startswith(start if star else f"{start}/"):
            return module
    return None


def count_quarantined(listings: Sequence[Listing], today: date) -> int:
    """Under any conditions, so that every machine counts alike. Uncollected, an entry counts as one test."""
    return len(
        {
            nodeid
            for listing in listings
            if not listing.entry.expired(today)
            for nodeid in ([listing.entry.test] if listing.tests is None else listing.tests)
        }
    )


def check_budget(budget: str, quarantined: int, collected: int, place: str) -> Iterator[RegistryProblem]:
    if budget.endswith("%"):
        allowed = Fraction(budget[:-1]) * collected // 100
    else:
        allowed = int(budget)
    if quarantined > allowed:
        if budget.endswith("%"):
            limit = f"{budget} of {collected}, which is {allowed}"
        else:
            limit = budget
        message = (
            f"the number of tests in quarantine is {quarantined}, and the budget is {limit}. "
            "`gpuflaky release` shows which can leave."
        )
        yield RegistryProblem("over-budget", place, message)


class Change:
    """What the checkout has changed since it left the commit `base`, as a pull request has."""

    def __init__(self, base: str, root: Path, registry: Registry, listings: Sequence[Listing]) -> None:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}").strip()
        if not commit:
            raise InputError(
                f"--base: git knows no commit {base} in {root}. A shallow clone must fetch it first."
            )
        commit = _git(root, "merge-base", commit, "HEAD").strip() or commit
        diff = ("diff", "--name-only", "--no-renames", "--relative", "-z")
        self._files = _git(root, *diff, commit).split("\0")[:-1]
        marked = _git(root, *diff, "-Ggpu_quarantine|expires", commit).split("\0")
        before = Registry(registry.path)
        with suppress(InputError):  # Then every entry is the change's own.
            shown = _git(registry.path.parent, "show", f"{commit}:./{registry.path.name}")
            before = parse_registry(registry.path, decode_text(os.fsencode(shown), registry.path.name))
        added = Counter(registry.entries) - Counter(before.entries)
        self._tests = {entry.test for entry in added} | {
            listing.entry.test
            for listing in listings
            if listing.entry.source == "marker" and listing.entry.test.partition("::")[0] in marked
        }
        held_before = {entry.test for entry in before.entries if not entry.expired(utc_today())}
        self._grew = bool(self._tests - held_before) or before.budget != registry.budget

    def caused(self, problem: RegistryProblem) -> bool:
        if problem.rule == "over-budget":
            return self._grew
        if problem.rule in ("unmatched", "not-collected") and hidden_by(
            problem.test or problem.place, self._files
        ):
            return True
        return problem.test in self._tests


def _git(folder: Path, *arguments: str) -> str:
    """Empty if git does not know what it is asked about."""
    try:
        return run_git(*arguments, folder=folder, timeout=_GIT_SECONDS)
    except GitError as error:
        if error.status is None or error.distrusts_checkout:
            raise InputError(f"--base needs git.\n{error}") from None
        return ""


class _Nearest:
    """difflib over a whole suite takes seconds for each entry, so it is shown only the likely ids."""

    def __init__(self, nodeids: Sequence[str]) -> None:
        self._nodeids = nodeids

    @cached_property
    def _known(self) -> list[str]:
        known = set(self._nodeids)
        for function in {nodeid.partition("[")[0] for nodeid in known}:
            while function:
                known.add(function)
                function = function.rpartition("::" if "::" in function else "/")[0]
        return sorted(known)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for nodeid in self._known:
            by_name[_last_name(nodeid)].append(nodeid)
        return by_name

    def to(self, test: str) -> str | None:
        """A renamed test sorts near its old id, and a moved one keeps its name."""
        index = bisect.bisect(self._known, test)
        nearby = self._known[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS]
        moved = self._by_name.get(_last_name(test), [])
        file = test.partition("::")[0] + "::"
        same_file = self._known[
            bisect.bisect(self._known, file) : bisect.bisect(self._known, file + "\U0010ffff")
        ]
        candidates = {*nearby, *moved[:200], *[other for other in same_file if "[" not in other][:200]}
        close = difflib.get_close_matches(test, candidates, n=1)
        return next(iter(close or moved), None)


def _last_name(nodeid: str) -> str:
    function, bracket, parameters = nodeid.partition("[")
    return function.rpartition("::" if "::" in function else "/")[2] + bracket + parameters
