"""What `gpuflaky check` holds against a quarantine."""

import bisect
import difflib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from functools import cached_property
from typing import Literal

from pytest_gpuflaky.quarantine.survey import Listing, Survey
from pytest_gpuflaky.quarantine.values import is_placeholder

Rule = Literal["expired", "no-issue", "duplicate", "unmatched", "over-budget", "not-collected"]
_NEIGHBOURS = 10


@dataclass(frozen=True)
class Finding:
    rule: Rule
    place: str
    message: str
    test: str | None = None


def check_entries(listings: Sequence[Listing], today: date) -> Iterator[Finding]:
    first: dict[tuple[str, str], Listing] = {}
    for listing in listings:
        entry, place, test = listing.entry, listing.place, listing.entry.test
        if entry.expired(today):
            message = f"{test} expired on {entry.expires}. Remove it, or give it a later date."
            yield Finding("expired", place, message, test)
        if entry.issue is None:
            message = f"{test} has no issue. Give it one with `gpuflaky add`, or `gpuflaky sync --write`."
            yield Finding("no-issue", place, message, test)
        elif is_placeholder(entry.issue):
            message = f"{test} has {entry.issue!r} in place of an issue. Give it a number or a link."
            yield Finding("no-issue", place, message, test)
        earlier = first.setdefault(entry.identity, listing)
        if earlier is not listing:
            yield Finding("duplicate", place, f"{test} is a duplicate of {earlier.place}. Keep one.", test)


def check_matches(listings: Sequence[Listing], survey: Survey) -> Iterator[Finding]:
    for module, error in survey.broken.items():
        yield Finding("not-collected", module, f"pytest could not collect this, so it is unchecked: {error}")
    nearest = _Nearest(survey.nodeids)
    for listing in listings:
        test = listing.entry.test
        if not listing.tests and not hidden_by(test, [*survey.skipped, *survey.broken]):
            guess = nearest.to(test)
            cure = f"Did you mean {guess}?" if guess else "Remove it, or correct it."
            yield Finding("unmatched", listing.place, f"{test} matches no collected test. {cure}", test)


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


def check_budget(budget: str, quarantined: int, collected: int, place: str) -> Iterator[Finding]:
    allowed = Fraction(budget[:-1]) * collected // 100 if budget.endswith("%") else int(budget)
    if quarantined > allowed:
        limit = f"{budget} of {collected}, which is {allowed}" if budget.endswith("%") else budget
        message = (
            f"the number of tests in quarantine is {quarantined}, and the budget is {limit}. "
            "`gpuflaky release` shows which can leave."
        )
        yield Finding("over-budget", place, message)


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
        return close[0] if close else moved[0] if moved else None


def _last_name(nodeid: str) -> str:
    function, bracket, parameters = nodeid.partition("[")
    return function.rpartition("::" if "::" in function else "/")[2] + bracket + parameters
