"""What an importer makes of one line."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_gpuflaky.quarantine.entry import Entry, read_entry


@dataclass(frozen=True)
class Taken:
    line: int
    entry: Entry


@dataclass(frozen=True)
class Refused:
    line: int
    text: str
    why: str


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
