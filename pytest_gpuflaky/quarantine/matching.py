"""Find the entries that cover a test, without trying each entry on each test."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_gpuflaky.quarantine.entry import Entry

_WILDCARD = re.compile(r"(?<!\\)\*")
_BOUNDARIES = ("/", "::", "[", "@")
_GRAM = 5


def without_group(nodeid: str) -> str:
    """Drop the `@group` that some versions of xdist append under `--dist loadgroup`."""
    at = nodeid.rfind("@")
    return nodeid[:at] if at > nodeid.rfind("]") and at > nodeid.find("::") > 0 else nodeid


def literal_test(nodeid: str) -> str:
    """The `test` of an entry for just this node id, whose parameters may hold a `*`."""
    return without_group(nodeid).replace("*", r"\*")


def _parent(nodeid: str) -> str:
    """The function of a parametrised test, the class or file of a function, the folder of a file."""
    names = nodeid.find("::")
    if names < 0:
        return nodeid.rpartition("/")[0]
    bracket = nodeid.find("[", names)
    return nodeid[: bracket if bracket > 0 else nodeid.rfind("::")]


def _segments(text: str) -> list[str]:
    return text.replace("[", "::").split("::")


def _grams(segment: str) -> set[str]:
    return {segment[start : start + _GRAM] for start in range(len(segment) - _GRAM + 1)}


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


class Matcher:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_test: dict[str, tuple[Entry, ...]] = {}
        self._by_parent: dict[str, tuple[Entry, ...]] = {"": ()}
        patterns = []
        for entry in entries:
            test = entry.test
            if "*" in test and entry.source == "registry":
                pieces = [piece.replace(r"\*", "*") for piece in _WILDCARD.split(test)]
                if len(pieces) > 1:
                    patterns.append((pieces, entry))
                    continue
                test = pieces[0]
            self._by_test[test] = (*self._by_test.get(test, ()), entry)
        self._patterns = _Patterns(patterns) if patterns else None

    def covering(self, nodeid: str) -> tuple[Entry, ...]:
        """The narrowest entry comes first, and patterns last."""
        if "@" in nodeid and nodeid not in self._by_test:
            nodeid = without_group(nodeid)
        found = self._by_test.get(nodeid, ()) + self._above(nodeid)
        return found + self._patterns.fitting(nodeid) if self._patterns else found

    def _above(self, nodeid: str) -> tuple[Entry, ...]:
        parent = _parent(nodeid)
        found = self._by_parent.get(parent)
        if found is None:
            found = self._by_parent[parent] = self._by_test.get(parent, ()) + self._above(parent)
        return found


class _Patterns:
    """Files each pattern under its rarest run of five characters, which any id that it fits must contain."""

    def __init__(self, patterns: list[tuple[list[str], Entry]]) -> None:
        self._patterns = patterns
        grams = [
            {gram for piece in pieces for segment in _segments(piece) for gram in _grams(segment.strip(":"))}
            for pieces, _ in patterns
        ]
        popularity = Counter(gram for own in grams for gram in own)
        self._by_gram: dict[str, list[int]] = defaultdict(list)
        for number, own in enumerate(grams):
            self._by_gram[min(own, key=popularity.__getitem__, default="")].append(number)
        self._too_short = self._by_gram.pop("", [])
        self._by_segment: dict[str, list[int]] = {}

    def fitting(self, nodeid: str) -> tuple[Entry, ...]:
        candidates = list(self._too_short)
        for segment in _segments(nodeid):
            numbers = self._by_segment.get(segment)
            if numbers is None:
                shared = self._by_gram.keys() & _grams(segment)
                numbers = self._by_segment[segment] = [n for gram in shared for n in self._by_gram[gram]]
            candidates += numbers
        if not candidates:
            return ()
        fits = {number for number in candidates if _fits(self._patterns[number][0], nodeid)}
        return tuple(self._patterns[number][1] for number in sorted(fits))
