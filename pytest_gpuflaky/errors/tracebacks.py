"""What only the neighbouring lines can tell: that a line is source, a diff, or an error that was handled."""

import re
from collections.abc import Iterator

from pytest_gpuflaky.errors.mentions import body_of, exception_named, statement_of

_HANDLING = "during handling of the above exception"
_LONGEST_MESSAGE = 12
_UNCAUGHT = r"(instance of '(?:thrust::[\w:]{1,60}|[\w:]{0,60}(?i:cuda_?error))')(\n.{0,200}?what\(\):)"


def with_thrown_types(text: str) -> str:
    """With the type of a GPU library's uncaught C++ exception moved to the line that has its message."""
    return re.sub(_UNCAUGHT, r"\2 \1:", text) if "what():" in text else text


def listed_source(lines: list[str]) -> set[int]:
    """The indexes of the source lines that Python and pytest show in a traceback."""
    listed: set[int] = set()
    for index in [index for index, line in enumerate(lines[:-1]) if "def " in line or 'file "' in line]:
        if index in listed:
            continue
        body = body_of(lines[index])
        if body.startswith(("    def ", "    async def ")):
            listed.update(_indented_after(lines, index))
        elif 'file "' in body and _indentation(body_of(lines[index + 1])) > _indentation(body):
            listed.add(index + 1)
    return listed


def _indented_after(lines: list[str], start: int) -> Iterator[int]:
    for index in range(start + 1, len(lines)):
        body = body_of(lines[index])
        if body.strip() and not body.startswith(("    ", ">   ")):
            return
        yield index


def explained_comparisons(lines: list[str]) -> set[int]:
    """The indexes of the lines in which pytest and unittest show how two values differ."""
    explained: set[int] = set()
    for start in [index for index, line in enumerate(lines) if "assert " in line or " element " in line]:
        statement = "" if start in explained else statement_of(lines[start])
        if statement.startswith(("first differing element ", "first extra element ")):
            explained.update((start + 1, start + 2))
        elif statement.startswith(("assert ", "assertionerror: assert ")) or " - assert" in statement:
            explained.update(_deeper_than(lines, start))
    return explained


def _deeper_than(lines: list[str], start: int) -> Iterator[int]:
    margin = body_of(lines[start]).startswith("e ")
    # A source line explains nothing; what is indented below it belongs to a traceback.
    if not margin and body_of(lines[start]).startswith((" ", ">")):
        return
    depth = _indentation(body_of(lines[start])[margin:])
    for index in range(start + 1, len(lines)):
        body = body_of(lines[index])[margin:]
        if not body or (body.strip() and _indentation(body) <= depth):
            return
        yield index


def _indentation(body: str) -> int:
    return len(body) - len(body.lstrip(" |"))


def handled_errors(lines: list[str]) -> dict[int, str]:
    """The lines of each exception that was being handled when another was raised, with that other's type."""
    markers = [index for index, line in enumerate(lines) if _HANDLING in line]
    handled = {}
    for marker, end in zip(markers, [*markers[1:], len(lines)], strict=False):
        raised = next(filter(None, (_exception_on(lines[index]) for index in range(marker + 1, end))), "")
        for index in range(marker - 1, max(-1, marker - _LONGEST_MESSAGE), -1):
            handled[index] = raised
            if _exception_on(lines[index]) or _HANDLING in lines[index]:
                break
    return handled


def _exception_on(line: str) -> str:
    if "error" not in line and "exception" not in line and "assert " not in line:
        return ""
    statement = statement_of(line)
    failed_assert = statement.startswith("assert ") and body_of(line).startswith("e ")
    return "assertionerror" if failed_assert else exception_named(statement)
