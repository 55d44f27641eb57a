"""A project's own error messages, from the `patterns` setting."""

import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple, cast, get_args

from pytest_gpuflaky.errors.kinds import Kind
from pytest_gpuflaky.errors.model import Category


class CustomPattern(NamedTuple):
    regex: re.Pattern[str]
    kind: Kind


def compile_patterns(lines: Iterable[str]) -> tuple[CustomPattern, ...]:
    """Read `category: regular expression` lines. Raises ValueError, naming the line and the cure."""
    return tuple(_compile(line.strip()) for line in lines if line.strip())


def _compile(line: str) -> CustomPattern:
    word, _, expression = line.partition(":")
    category, expression = word.strip().lower(), expression.strip()
    if category not in get_args(Category) or not expression:
        raise ValueError(
            f"{line!r} is not of the form 'category: regular expression'. "
            f"The categories are {', '.join(get_args(Category))}."
        )
    try:
        regex = re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{expression!r} is not a regular expression: {error}.") from None
    if regex.search(""):
        raise ValueError(
            f"{expression!r} matches empty text, so every failure would count. Make it stricter."
        )
    name = f"CUSTOM_{category.upper()}_{zlib.crc32(ascii(expression).encode()):08X}"
    sticky = category in ("fault", "hardware")
    return CustomPattern(
        regex, Kind(name, cast(Category, category), "one of the project's own patterns", sticky)
    )
