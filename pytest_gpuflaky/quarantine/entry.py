"""One quarantine, whether it comes from the registry or from a marker, and how its fields are read.

First come the readers of single values as people type them, each of which raises ValueError with the cure.
Then an entry's `when`: all of its keys must hold, each for any one of its values. Then come the entry itself,
and the search for the entries that cover a test.
"""

import difflib
import math
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import date, datetime, timedelta, timezone
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.records.model import Card
from pytest_gpuflaky.support.nodeids import MASK, identity, is_pytest_test, split_case, tag_in, without_group
from pytest_gpuflaky.support.text import SWALLOWED_BACKSLASHES

_TIDY_TEST = re.compile(r"[\w*][\w*.-]*(?:/[\w*][\w*.-]*)*(?:(?:::[\w*]+)+(?:\[[ -~]*\])?)?")
_ISSUE_NUMBER = re.compile(r"(?P<project>[\w.-]+(?:/[\w.-]+)+)? *#? *(?P<number>[0-9]+)")
_PLACEHOLDERS = ("", "fixme", "issue", "n/a", "none", "number", "ref", "tbd", "todo", "url")
_DATE = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})(?:[T ][0-9:.+Z-]+)?")

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

Values = tuple[str, ...]
NamedValues = tuple[tuple[str, Values], ...]

PLATFORMS = {
    **dict.fromkeys(("linux",), "linux"),
    **dict.fromkeys(("windows", "win", "win32"), "windows"),
    **dict.fromkeys(("macos", "mac", "darwin", "osx"), "macos"),
    **dict.fromkeys(("x86_64", "amd64"), "x86_64"),
    **dict.fromkeys(("aarch64", "arm64"), "aarch64"),
    **dict.fromkeys(("ppc64le",), "ppc64le"),
}
_SWITCHES = {**dict.fromkeys(("true", "yes", "on"), "1"), **dict.fromkeys(("false", "no", "off"), "0")}
_DIFFERS_BY_RANK = re.compile(r"(?:.*_)?(?:RANK|RANKID|PROCID|LOCALID|NODEID|VISIBLE_DEVICES)")


def utc_today() -> date:
    """Dates are in UTC, so that machines in different time zones agree on what has expired."""
    return datetime.now(timezone.utc).date()


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Expected one of: {', '.join(known)}."


def read_table(value: object, keys: Collection[str]) -> dict[str, object]:
    """The table with its keys in lower case, all of them known."""
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a table with keys such as {next(iter(keys))}, not {value!r}")
    table = {}
    for typed, item in value.items():
        if typed in keys:
            key = typed
        else:
            key = str(typed).strip().lower().replace("-", "_")
        if key not in keys:
            raise ValueError(f"unknown key {typed!r}. {suggestion(key, keys)}")
        if key in table:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")
        table[key] = item
    return table


def read_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, not {value!r}")
    return " ".join(value.split())


def read_words(value: object) -> tuple[str, ...]:
    """One value or a list of them, as text."""
    items: Iterable[object]
    if isinstance(value, list | tuple | set | frozenset):
        items = value
    else:
        items = [value]
    words = set()
    for item in items:
        if not isinstance(item, str | int | float):
            raise ValueError(f"expected text, a number or a list of them, not {item!r}")
        words.add(str(item).strip())
    if not words:
        raise ValueError("the list is empty. Give a value, or leave the key out.")
    return tuple(sorted(words))


def read_test(value: object) -> str:
    """A node id, prefix or pattern. What stands between a parameter's brackets is left as it is."""
    if not isinstance(value, str):
        raise ValueError(f"expected a node id in quotes, not {value!r}")
    if _TIDY_TEST.fullmatch(value):
        return value
    if not is_pytest_test(value.strip()):
        return value.strip()  # A command's words, or ctest's name, are no path.
    path, _, rest = value.strip().translate(SWALLOWED_BACKSLASHES).partition("::")
    names, bracket, parameters = rest.partition("[")
    folders = [part.strip() for part in path.replace("\\", "/").split("/")]
    test = "/".join(part for part in folders if part not in ("", "."))
    if not test:
        raise ValueError(f"{value!r} names no file or folder. Write it like tests/test_a.py::test_b.")
    if path.startswith("/") or re.match(r"[A-Za-z]:/", test):
        raise ValueError(f"{value!r} is an absolute path. Write it from pytest's rootdir, like a node id.")
    test = "::".join([test, *filter(None, map(str.strip, names.split("::")))])
    if parameters:
        return test + bracket + parameters
    return test


def read_issue(value: object) -> str | None:
    """`#12`, `org/repo#12`, or any other reference as typed. A placeholder is none."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f'expected a URL or a reference such as "#12", not {value!r}')
    text = " ".join(str(value).split())
    if (text.isdigit() or "#" in text) and len(text) < 300 and (found := _ISSUE_NUMBER.fullmatch(text)):
        return f"{found['project'] or ''}#{int(found['number'])}"
    if is_placeholder(text):
        return None
    return text


def is_placeholder(issue: str | None) -> bool:
    """Such as the ISSUE of a suggested command that was pasted as it stood."""
    return issue is not None and issue.strip("#<>?-. ").lower() in _PLACEHOLDERS


def read_max_miss(value: object) -> float:
    with suppress(ValueError):
        bound = float(str(value).strip().lower().rstrip("x\N{MULTIPLICATION SIGN}"))
        if 1 <= bound < math.inf:
            if bound.is_integer() and bound < 1e9:
                return int(bound)
            return bound
    raise ValueError(f"expected a multiple of the test's tolerance, at least 1, such as 3, not {value!r}")


def read_errors(value: object) -> tuple[str, ...]:
    return _selectors(read_words(value))


@cache
def _selectors(typed: tuple[str, ...]) -> tuple[str, ...]:
    from pytest_gpuflaky.errors.kinds import normalise_selector

    words = [word.strip() for words in typed for word in words.split(",")]
    return tuple(sorted(set(map(normalise_selector, words))))


def read_date(value: object) -> date:
    if isinstance(value, date):
        if isinstance(value, datetime):
            return value.date()
        return value
    if isinstance(value, str) and (found := _DATE.fullmatch(value.strip())):
        try:
            return date(*map(int, found.groups()))
        except ValueError as error:
            raise ValueError(f"{value!r} is not a date: {error}") from None
    raise ValueError(f"expected a date as year-month-day, such as 2027-03-01, not {value!r}")


def read_budget(value: object) -> str:
    """A number of tests, or a share of the suite such as `2%`."""
    text = str(value).replace(" ", "")
    if not re.fullmatch(r"[0-9]{1,9}|[0-9]{1,3}(\.[0-9]+)?%", text):
        raise ValueError(f'expected a number of tests, or a share such as "2%", not {value!r}')
    return text


def read_issue_url(value: object) -> str:
    text = read_text(value).replace("{ID}", "{id}")
    if not re.match(r"(?i)https?://[^/\s]", text) or "{id}" not in text:
        raise ValueError(f"expected a URL like https://github.com/org/repo/issues/{{id}}, not {value!r}")
    return text


class Machine(Protocol):
    """What conditions are judged against: this machine, or the `Environment` of a recorded run."""

    @property
    def gpus(self) -> Sequence[Card]: ...
    @property
    def driver(self) -> str | None: ...
    @property
    def cuda(self) -> str | None: ...
    @property
    def platform(self) -> str: ...
    @property
    def machine(self) -> str: ...
    @property
    def packages(self) -> Mapping[str, str]: ...
    @property
    def variables(self) -> Mapping[str, str]: ...


@dataclass(frozen=True)
class Conditions:
    """An entry's `when`: the machines on which it applies."""

    gpu: Values = ()
    compute_capability: Values = ()
    driver: Values = ()
    cuda: Values = ()
    platform: Values = ()
    packages: NamedValues = ()
    env: NamedValues = ()

    def hold_on(self, machine: Machine) -> bool:
        """The cheap facts come first: asking NVML or listing packages takes time."""
        return (
            all(_variable_is(machine.variables.get(name, ""), values) for name, values in self.env)
            and (not self.platform or _platform_is(machine, self.platform))
            and all(_package_is(machine.packages.get(name), ranges) for name, ranges in self.packages)
            and (not self.driver or _version_is(machine.driver, self.driver))
            and (not self.cuda or _version_is(machine.cuda, self.cuda))
            and (not (self.gpu or self.compute_capability) or any(map(self._fit, machine.gpus)))
        )

    def _fit(self, card: Card) -> bool:
        return (not self.gpu or any(_words(model) <= _words(card.name) for model in self.gpu)) and (
            not self.compute_capability or _version_is(card.compute_capability, self.compute_capability)
        )

    def as_table(self) -> dict[str, Any]:
        """The inverse of `read_conditions`."""
        table: dict[str, Any] = {}
        for key in KEYS:
            if values := getattr(self, key):
                named = key in ("packages", "env")
                if named:
                    table[key] = {name: _brief(condition) for name, condition in values}
                else:
                    table[key] = _brief(values)
        return table

    def __str__(self) -> str:
        plain = [(key, getattr(self, key)) for key in KEYS if key not in ("packages", "env")]
        parts = [f"{key} {' or '.join(values)}" for key, values in (*plain, *self.packages) if values]
        return ", ".join(parts + [f"{name}={' or '.join(values)}" for name, values in self.env])

    @property
    def identity(self) -> str:
        """Equal for conditions that differ only in spelling."""
        return str(self).casefold().replace(" ", "")


ALWAYS = Conditions()
KEYS = tuple(field.name for field in fields(Conditions))


def read_conditions(value: object) -> Conditions:
    values = {}
    for key, item in read_table(value, KEYS).items():
        try:
            values[key] = _READERS[key](item)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return Conditions(**values)


def _brief(values: Values) -> str | list[str]:
    if len(values) == 1:
        return values[0]
    return list(values)


def _read_models(value: object) -> Values:
    models = {model.strip() for text in read_words(value) for model in re.split(r"[,|/]| or ", text)}
    # Only words are compared, so "!=A30" would hold on exactly the card that it means to leave out.
    if any(not _words(model) or re.search(r"(?i)[!<>*]|\bnot ", model) for model in models):
        raise ValueError(f'expected a model such as "A30", or a list such as ["A30", "L4"], not {value!r}')
    return tuple(sorted(models))


def _read_ranges(value: object) -> Values:
    ranges = read_words(value)
    for text in ranges:
        _specifiers(text)
    return ranges


def _read_capabilities(value: object) -> Values:
    """Compilers write 8.6 as `sm_86`, and people drop the `sm_`."""
    compact = re.compile(
        r"(?i)(?:sm_?|(?<![\w.])(?=[3-9][0-9]|1[0-9][0-9]))([0-9]{1,2})([0-9])[af]?(?![\w.])"
    )
    return _read_ranges([compact.sub(r"\1.\2", text) for text in read_words(value)])


def _read_platforms(value: object) -> Values:
    for word in (words := read_words(value)):
        if word.lower() not in PLATFORMS:
            raise ValueError(f"unknown platform {word!r}. {suggestion(word, PLATFORMS)}")
    return tuple(sorted({PLATFORMS[word.lower()] for word in words}))


def _read_packages(value: object) -> NamedValues:
    if not isinstance(value, Mapping):
        raise ValueError(f'expected a table such as {{ torch = "<2.5" }}, not {value!r}')
    named = ((re.sub(r"[-_.]+", "-", str(name).strip()).lower(), ranges) for name, ranges in value.items())
    return tuple(sorted((name, _read_ranges(ranges)) for name, ranges in named))


def _read_variables(value: object) -> NamedValues:
    if not isinstance(value, Mapping):
        raise ValueError(f'expected a table such as {{ UCX_TLS = "cuda" }}, not {value!r}')
    return tuple(sorted((str(name).strip(), read_words(values)) for name, values in value.items()))


_READERS: dict[str, Callable[[object], Any]] = {
    "gpu": _read_models,
    "compute_capability": _read_capabilities,
    "driver": _read_ranges,
    "cuda": _read_ranges,
    "platform": _read_platforms,
    "packages": _read_packages,
    "env": _read_variables,
}


@cache
def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", name.casefold()))


def _platform_is(machine: Machine, wanted: Values) -> bool:
    return any(PLATFORMS.get(word.lower()) in wanted for word in (machine.platform, machine.machine))


def _variable_is(found: str, wanted: Values) -> bool:
    def meaning(text: str) -> str:
        return _SWITCHES.get(text.casefold(), text.casefold())

    return any(bool(found) if text == "*" else meaning(text) == meaning(found.strip()) for text in wanted)


@cache
def _specifiers(text: str) -> "SpecifierSet":
    """A bare version stands for its whole series: `550` is `==550.*`."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    series = re.fullmatch(r"=?\s*([0-9]+(?:\.[0-9]+)*)(?:\.[*xX])?", text)
    if series:
        spelt_out = f"=={series[1]}.*"
    elif text[:1].isdigit():
        spelt_out = f"=={text}"
    else:
        spelt_out = text
    # PEP 440 would read the span "535-550" as one post-release, which nothing has.
    if not re.fullmatch(r"[0-9.]+-[0-9]+", text):
        with suppress(InvalidSpecifier):
            return SpecifierSet("" if text == "*" else spelt_out or "?")
    raise ValueError(f'expected a version or a range such as ">=12.1,<12.4", not {text!r}')


@cache
def _package_is(found: str | None, ranges: Values) -> bool:
    from packaging.version import InvalidVersion, Version

    try:
        return found is not None and any(
            text == "*" or _specifiers(text).contains(Version(found), prereleases=True) for text in ranges
        )
    except InvalidVersion:
        return False


@cache
def _version_is(found: str | None, ranges: Values) -> bool:
    """Compare only as many parts as the condition gives: driver 550.54 is `<=550`, and is not `>550`."""
    parts = re.findall(r"[0-9]+", found or "")
    return bool(parts) and any(
        all(bound.contains(".".join(parts[: bound.version.count(".") + 1])) for bound in _specifiers(text))
        for text in ranges
    )


class ThisMachine:
    """The facts that conditions ask about, for the machine that this process runs on."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self.variables: Mapping[str, str] = os.environ if variables is None else variables
        self.platform: str = sys.platform
        self.unanswered: str | None = None
        """A clause, once a condition has asked NVML in vain."""

    def meets(self, conditions: Conditions) -> bool:
        if conditions.env and self._is_a_rank:
            # A rank that skipped a test alone would leave the others waiting in a collective.
            shared = tuple(pair for pair in conditions.env if not _DIFFERS_BY_RANK.fullmatch(pair[0]))
            conditions = replace(conditions, env=shared)
        return conditions.hold_on(self)

    @cached_property
    def _is_a_rank(self) -> bool:
        from pytest_gpuflaky.gpu.ranks import current_rank

        return current_rank(self.variables) is not None

    @cached_property
    def _inventory(self) -> tuple[Sequence[Card], str | None, str | None]:
        from pytest_gpuflaky.gpu.cards import inventory

        # Ranks are often given one card each, and must still agree.
        found = inventory(self.variables, every_card=self._is_a_rank)
        self.unanswered = found.unanswered
        return found.cards, found.driver, found.cuda

    @property
    def gpus(self) -> Sequence[Card]:
        return self._inventory[0]

    @property
    def driver(self) -> str | None:
        return self._inventory[1]

    @property
    def cuda(self) -> str | None:
        return self._inventory[2]

    @property
    def machine(self) -> str:
        return platform.machine()

    @cached_property
    def packages(self) -> Mapping[str, str]:
        from pytest_gpuflaky.gpu.environment import installed_packages

        return installed_packages()


EXPIRY_WARNING = timedelta(days=7)
READERS: dict[str, Callable[[object], Any]] = {
    "test": read_test,
    "issue": read_issue,
    "reason": read_text,
    "error": read_errors,
    "max_miss": read_max_miss,
    "expires": read_date,
    "when": read_conditions,
    "added": read_date,
    "signature": read_text,
}


@dataclass(frozen=True)
class Entry:
    """Which tests are excused, for what, where and until when."""

    test: str
    """A node id, a prefix of one, or a pattern."""
    issue: str | None = None
    reason: str = ""
    error: tuple[str, ...] = ()
    """Normalised selectors for what is excused. Empty excuses any, unless there is a `max_miss`."""
    expires: date | None = None
    when: Conditions = ALWAYS
    added: date | None = None
    signature: str = ""
    """The `GpuError.signature` of the failure that led to it."""
    source: Literal["registry", "marker"] = "registry"
    max_miss: float | None = None
    """Keeps the tests running, and excuses a mismatch of up to this many times its tolerance."""

    @property
    def identity(self) -> tuple[str, str]:
        """A registry should have one entry for each of these."""
        return self.test, self.when.identity

    def expired(self, today: date) -> bool:
        return self.expires is not None and today > self.expires

    def expires_soon(self, today: date) -> bool:
        return self.expires is not None and today <= self.expires <= today + EXPIRY_WARNING

    def excuses(self, error: GpuError | None, miss: float | None = None) -> bool:
        if self.max_miss and miss is not None:
            return round(miss, 9) <= self.max_miss
        if not self.error:
            return self.max_miss is None
        from pytest_gpuflaky.errors.kinds import selects

        return error is not None and selects(self.error, error)

    @property
    def error_label(self) -> str:
        if not self.error:
            return ""
        return _describe(self.error)

    def as_table(self) -> dict[str, Any]:
        """The keys that are set, as plain builtins with dates as text: the inverse of `read_entry`."""
        errors = [int(selector) if selector.isdigit() else selector for selector in self.error]
        table = {
            "test": self.test,
            "issue": self.issue,
            "reason": self.reason,
            "error": errors[0] if len(errors) == 1 else errors,
            "max_miss": self.max_miss,
            "expires": self.expires and self.expires.isoformat(),
            "when": self.when.as_table(),
            "added": self.added and self.added.isoformat(),
            "signature": self.signature,
        }
        return {key: value for key, value in table.items() if value not in (None, "", [], {})}


@cache
def _describe(selectors: tuple[str, ...]) -> str:
    from pytest_gpuflaky.errors.kinds import describe_selector

    return "; ".join(map(describe_selector, selectors))


def read_fields(table: Mapping[str, object]) -> dict[str, Any]:
    """`Entry`'s arguments from values as typed. None stands for a key that was left out."""
    arguments = {}
    for key, value in table.items():
        try:
            if value is not None:
                arguments[key] = READERS[key](value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return arguments


def read_entry(table: Mapping[str, object]) -> Entry:
    """An entry from the registry's keys and values as typed. Raises ValueError."""
    arguments = read_fields(read_table(table, READERS))
    if "test" not in arguments:
        raise ValueError('test: this key is required, as in test = "tests/test_a.py::test_b".')
    return Entry(**arguments)


def read_marker(bearer: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Entry:
    """The entry that `gpu_quarantine(*args, **kwargs)` makes on the node `bearer`. Raises ValueError."""
    table = read_table(kwargs, ("issue", "reason", "error", "max_miss", "expires", "when"))
    if len(args) + ("issue" in table) > 1:
        raise ValueError('give the issue once, and the rest by name: gpu_quarantine("#12", reason="...").')
    if args:
        table["issue"] = args[0]
    entry = Entry(bearer, source="marker", **read_fields(table))
    if not str(table.get("issue") or "").strip():  # A placeholder is left to `check`.
        raise ValueError('it needs an issue, as in gpu_quarantine(issue="#12", reason="...").')
    return entry


# Find the entries that cover a test, without trying each entry on each test.

_WILDCARD = re.compile(r"(?<!\\)\*")
_BOUNDARIES = ("/", "::", "[", "@")
_GRAM = 6


def literal_test(nodeid: str) -> str:
    """The `test` of an entry for just this node id, whose parameters may hold a `*`."""
    from pytest_gpuflaky.support.redaction import redactor

    # The registry is committed, so it is no place for a secret either.
    return without_group(redactor().test_id(nodeid)).replace("*", r"\*")


def _parent(nodeid: str) -> str:
    """The function of a parametrised test, the class or file of a function, the folder of a file."""
    names = nodeid.find("::")
    if names < 0:
        return nodeid.rpartition("/")[0]
    bracket = nodeid.find("[", names)
    return nodeid[: bracket if bracket > 0 else nodeid.rfind("::")]


def _grams(name: str) -> list[str]:
    return [name[start : start + _GRAM] for start in range(len(name) - _GRAM + 1)]


def _fits(pieces: list[str], nodeid: str) -> bool:
    """Like a prefix, a pattern may end at a boundary. No regular expression: many `*` would backtrack."""
    if not nodeid.startswith(pieces[0]):
        return False
    position = len(pieces[0])
    for piece in pieces[1:-1]:
        position = nodeid.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    last = pieces[-1]
    if nodeid.endswith(last, position):
        return True
    return last in nodeid and any(nodeid.find(last + boundary, position) >= 0 for boundary in _BOUNDARIES)


def _pieces(entry: Entry) -> list[str]:
    """The text between an entry's wildcards."""
    if "*" not in entry.test or entry.source != "registry":
        return [entry.test]
    unescaped = entry.test.replace(r"\*", "*")
    if tag_in(unescaped):  # A masked id, as pasted from a report: its mask is no wildcard.
        return [unescaped]
    return [piece.replace(r"\*", "*") for piece in _WILDCARD.split(entry.test)]


class Matcher:
    """Says which entries cover a test: by its id, by a folder, file, class or function, or by a pattern.

    An id with a secret in it matches whether the entry, the id, both or neither are masked.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_test: dict[str, tuple[Entry, ...]] = {}
        self._patterns: list[tuple[list[str], Entry]] = []
        for entry in entries:
            pieces = _pieces(entry)
            if len(pieces) > 1:
                self._patterns.append((pieces, entry))
            else:
                self._by_test[pieces[0]] = (*self._by_test.get(pieces[0], ()), entry)
        self._masked_functions = tuple({split_case(test)[0] for test in self._by_test if tag_in(test)})
        self._by_gram = _index([pieces for pieces, _ in self._patterns])
        self._by_name: dict[str, tuple[int, ...]] = {}
        # For a folder, file, class or function: the entries that cover it, and the patterns that may fit.
        self._inherited: dict[str, tuple[tuple[Entry, ...], tuple[int, ...]]] = {
            "": ((), tuple(self._by_gram.pop("", ())))
        }

    def covering(self, nodeid: str) -> tuple[Entry, ...]:
        """The narrowest entry comes first, and patterns last."""
        spelt = nodeid
        if "@" in nodeid and nodeid not in self._by_test:
            nodeid = without_group(nodeid)
        found, candidates = self._look_up(nodeid)
        if MASK in spelt or spelt.startswith(self._masked_functions):
            same_test = self._by_identity.get(identity(spelt), [])
            found = (*(entry for entry in same_test if entry not in found), *found)
        if candidates:
            fitting = [number for number in candidates if _fits(self._patterns[number][0], nodeid)]
            if fitting:
                found += tuple(self._patterns[number][1] for number in sorted(set(fitting)))
        return found

    @cached_property
    def _by_identity(self) -> dict[tuple[str, str], list[Entry]]:
        entries: dict[tuple[str, str], list[Entry]] = {}
        for test, own in self._by_test.items():
            entries.setdefault(identity(test), []).extend(own)
        return entries

    def _look_up(self, nodeid: str) -> tuple[tuple[Entry, ...], tuple[int, ...]]:
        parent = _parent(nodeid)
        inherited = self._inherited.get(parent)
        if inherited is None:
            inherited = self._inherited[parent] = self._look_up(parent)
        found, candidates = inherited
        if nodeid in self._by_test:
            found = self._by_test[nodeid] + found
        if self._by_gram:
            name = nodeid[len(parent) :]
            own = self._by_name.get(name)
            if own is None:
                shared = self._by_gram.keys() & _grams(name)
                own = self._by_name[name] = tuple([n for gram in shared for n in self._by_gram[gram]])
            candidates += own
        return found, candidates


def _index(patterns: list[list[str]]) -> dict[str, list[int]]:
    """Files each pattern under its rarest run of characters, which any id that it fits must contain."""
    grams = [
        sorted({gram for piece in pieces for name in re.split(r"[/:[]", piece) for gram in _grams(name)})
        for pieces in patterns
    ]
    popularity = Counter(gram for own in grams for gram in own)
    by_gram: dict[str, list[int]] = {}
    for number, own in enumerate(grams):
        by_gram.setdefault(min(own, key=popularity.__getitem__, default=""), []).append(number)
    return by_gram
