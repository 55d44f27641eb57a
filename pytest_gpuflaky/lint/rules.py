"""The rules' codes, and what a finding is."""

import ast
from dataclasses import dataclass
from enum import Enum


class Rule(Enum):
    UNREADABLE = "GPU001"
    CUDA_METHOD = "GPU101"
    TORCH_CUDA = "GPU102"
    DEVICE_STRING = "GPU103"
    NCCL_BACKEND = "GPU104"
    STRICT = "GPU105"
    UNTRACKED_SKIP = "GPU201"
    LAUNCH_BLOCKING = "GPU202"


DEVICE_RULES = frozenset(rule for rule in Rule if rule.value.startswith("GPU1"))


@dataclass(frozen=True)
class Hit:
    """A rule's complaint about a node, before exemptions."""

    rule: Rule
    node: ast.expr | ast.stmt | ast.keyword
    message: str


@dataclass(frozen=True, order=True)
class Finding:
    path: str
    line: int
    column: int
    rule: str
    message: str


def rules_named(words: list[str]) -> frozenset[Rule]:
    """Each word is a code or the start of one. Raises ValueError for one that names no rule."""
    named: set[Rule] = set()
    for word in " ".join(words).replace(",", " ").split():
        matching = {rule for rule in Rule if rule.value.startswith(word.upper())}
        if not matching:
            raise ValueError(f"{word!r} names no rule. The rules are {', '.join(r.value for r in Rule)}.")
        named |= matching
    return frozenset(named)
