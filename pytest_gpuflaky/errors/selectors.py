"""The words by which settings, markers and the registry pick errors: codes, names and categories."""

import re
from collections.abc import Iterable
from typing import get_args

from pytest_gpuflaky.errors.kinds import BY_CODE, BY_NAME, NAMED, RENUMBERED, Kind, xid
from pytest_gpuflaky.errors.model import Category, GpuError

CATEGORIES: tuple[str, ...] = get_args(Category)


def normalise_selector(word: str | int) -> str:
    """One spelling for each meaning: a category, a modern CUDA number, or a name in capitals.

    Raises ValueError, with a suggestion, for a word that can select nothing.
    """
    text = str(word).strip()
    if text.lower() in CATEGORIES:
        return text.lower()
    if re.fullmatch("custom_[a-z]+_[0-9a-f]{8}", text.lower()):
        return text.upper()
    if kind := find_kind(text):
        return str(kind.code or kind.name)
    raise ValueError(f"{text!r} is not a GPU error's code, name or category. {suggest_selector(text)}")


def find_kind(word: str) -> Kind | None:
    """The error with this number, old or new, or with this name, in any letter case."""
    lower = word.lower()
    if re.fullmatch("[0-9]{1,6}", lower):
        return BY_CODE.get(int(lower)) or BY_CODE.get(RENUMBERED.get(int(lower), 0))
    if re.fullmatch("xid_[0-9]{1,3}", lower):
        return xid(lower[4:])
    known = BY_NAME.get(lower) or BY_NAME.get(f"cuda_error_{lower}") or NAMED.get(word.upper())
    return known or _status_named(lower)


def _status_named(name: str) -> Kind | None:
    # Loaded here because most selectors are numbers and categories, and are read in healthy runs too.
    from pytest_gpuflaky.errors.lines import Evidence
    from pytest_gpuflaky.errors.scanning import RULES

    for rule in RULES:
        if (
            rule.evidence is Evidence.NAME
            and name.startswith(rule.key)
            and (match := rule.regex.fullmatch(name))
        ):
            return rule.read(match)
    return None


def selects(selectors: Iterable[str], error: GpuError | None) -> bool:
    """Whether any of these normalised selectors picks the error."""
    return error is not None and not {str(error.code), error.name, error.category}.isdisjoint(selectors)


def describe_selector(selector: str) -> str:
    """As in "CUDA error 709, CUDA_ERROR_CONTEXT_IS_DESTROYED" or "any memory error"."""
    if selector in CATEGORIES:
        return "any fault" if selector == "fault" else f"any {selector} error"
    kind = find_kind(selector)
    return kind.error().label if kind else selector


def suggest_selector(word: str, categories: bool = True) -> str:
    import difflib

    names = [*NAMED, *(name for kind in BY_CODE.values() for name in (kind.name, *kind.aliases))]
    spellings = {name.lower(): name for name in (*names, *(CATEGORIES if categories else ()))}
    if close := difflib.get_close_matches(word.lower()[:80], spellings, n=1, cutoff=0.7):
        return f"Did you mean {spellings[close[0]]}?"
    others = f", or a category: {', '.join(CATEGORIES)}" if categories else ""
    return f"Give a number such as 700 or a name such as cudaErrorAssert{others}."
