"""One quarantine, whether it comes from the registry or from a marker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import Any, Literal

from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.quarantine import values
from pytest_gpuflaky.quarantine.conditions import ALWAYS, Conditions, read_conditions

READERS: dict[str, Callable[[object], Any]] = {
    "test": values.read_test,
    "issue": values.read_issue,
    "reason": values.read_text,
    "error": values.read_errors,
    "expires": values.read_date,
    "when": read_conditions,
    "added": values.read_date,
    "signature": values.read_text,
}


@dataclass(frozen=True)
class Entry:
    test: str
    """A node id, a prefix of one, or a pattern."""
    issue: str | None = None
    reason: str = ""
    error: tuple[str, ...] = ()
    """Normalised selectors: the failures that are excused. Empty excuses any."""
    expires: date | None = None
    when: Conditions = ALWAYS
    added: date | None = None
    signature: str = ""
    """The `GpuError.signature` of the failure that led to it."""
    source: Literal["registry", "marker"] = "registry"

    @property
    def identity(self) -> tuple[str, str]:
        """A registry should have one entry for each of these."""
        return self.test, self.when.identity

    def expired(self, today: date) -> bool:
        return self.expires is not None and today > self.expires

    def excuses(self, error: GpuError | None) -> bool:
        if not self.error:
            return True
        from pytest_gpuflaky.errors.selectors import selects

        return error is not None and selects(self.error, error)

    @property
    def error_label(self) -> str:
        return _describe(self.error) if self.error else ""

    def as_table(self) -> dict[str, Any]:
        """The keys that are set, as plain builtins with dates as text: the inverse of `read_entry`."""
        errors = [int(selector) if selector.isdigit() else selector for selector in self.error]
        table = {
            "test": self.test,
            "issue": self.issue,
            "reason": self.reason,
            "error": errors[0] if len(errors) == 1 else errors,
            "expires": self.expires and self.expires.isoformat(),
            "when": self.when.as_table(),
            "added": self.added and self.added.isoformat(),
            "signature": self.signature,
        }
        return {key: value for key, value in table.items() if value not in (None, "", [], {})}


@cache
def _describe(selectors: tuple[str, ...]) -> str:
    from pytest_gpuflaky.errors.selectors import describe_selector

    return "; ".join(map(describe_selector, selectors))


def read_fields(table: Mapping[str, object]) -> dict[str, Any]:
    """`Entry`'s arguments from values as typed. None stands for a key that was left out."""
    fields = {}
    for key, value in table.items():
        try:
            if value is not None:
                fields[key] = READERS[key](value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return fields


def read_entry(table: Mapping[str, object]) -> Entry:
    """An entry from the registry's keys and values as typed. Raises ValueError."""
    fields = read_fields(values.read_table(table, READERS))
    if "test" not in fields:
        raise ValueError('test: this key is required, as in test = "tests/test_a.py::test_b".')
    return Entry(**fields)


def read_marker(bearer: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Entry:
    """The entry that `gpu_quarantine(*args, **kwargs)` makes on the node `bearer`. Raises ValueError."""
    table = values.read_table(kwargs, ("issue", "reason", "error", "expires", "when"))
    if len(args) + ("issue" in table) > 1:
        raise ValueError('give the issue once, and the rest by name: gpu_quarantine("#12", reason="...").')
    entry = Entry(bearer, source="marker", **read_fields(table | ({"issue": args[0]} if args else {})))
    if entry.issue is None:
        raise ValueError('it needs an issue, as in gpu_quarantine(issue="#12", reason="...").')
    return entry
