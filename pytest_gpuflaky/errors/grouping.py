"""Group a log's GPU errors by signature."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_gpuflaky.errors.custom import compile_patterns
from pytest_gpuflaky.errors.lines import distance_from_cause
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.errors.scanning import scan

# Past this many signatures, further ones are counted with the other errors of their name.
MOST_GROUPS = 500


@dataclass
class Group:
    error: GpuError
    """The first occurrence."""
    first_line: int
    count: int = 0
    """The lines that report it."""


def group_errors(blocks: Iterable[str], patterns: Sequence[str] = ()) -> list[Group]:
    """The likeliest root cause comes first. The blocks are the log's text, cut anywhere."""
    groups: dict[str, Group] = {}
    for number, (error, _, _) in scan(blocks, compile_patterns(patterns), may_skim=True):
        key = error.signature if error.signature in groups or len(groups) < MOST_GROUPS else error.name
        if key not in groups:
            groups[key] = Group(error, number)
        groups[key].count += 1
    return sorted(groups.values(), key=lambda group: distance_from_cause(group.error))
