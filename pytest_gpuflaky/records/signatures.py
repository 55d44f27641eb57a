"""A failure in a record: its traceback, and words that stay the same from one occurrence to the next."""

import linecache
import re
import traceback
from collections.abc import Callable
from pathlib import PurePath
from types import FrameType

SIGNATURE_CHARACTERS = 300
_STATEMENT_LINES = 5
_VALUES = r"""\B'[^']*'?|"[^"]*"?|[\[{].*|\b(?:True|False|None|nan|inf)\b"""
_RUNNER_MODULES = ("_pytest.", "pluggy.", "pytest_", "unittest.")
_FRAMES = 40


def traceback_text(exception: BaseException) -> str:
    """In Python's own form, so that the record depends on neither `--tb` nor `--showlocals`."""
    rest = exception.__traceback__
    while rest and rest.tb_next and rest.tb_frame.f_globals.get("__name__", "").startswith(_RUNNER_MODULES):
        rest = rest.tb_next
    return "".join(traceback.format_exception(type(exception), exception, rest, limit=-_FRAMES))


def text_signature(text: str) -> str:
    """The first line, with N for each number, address or path."""
    line = text.lstrip().partition("\n")[0]
    line = re.sub(r"[\w.+/\\-]+", lambda word: "N" if re.search(r"[\d/]", word[0]) else word[0], line)
    return " ".join(re.sub(r"\bN(?:[\s,:;]+N\b)+", "N", line).split())[:SIGNATURE_CHARACTERS]


def exception_signature(exception: BaseException, test_file: str, mask: Callable[[str], str]) -> str:
    """`mask` hides secrets, which could no longer be recognised once their digits were gone."""
    members = getattr(exception, "exceptions", None)
    if members and isinstance(members, tuple) and type(exception).__name__.endswith("Group"):
        return joined([exception_signature(member, test_file, mask) for member in members])
    name = re.sub(r"\d+", "N", type(exception).__name__)
    message = mask(str(exception)).lstrip()
    if message and not isinstance(exception, AssertionError):
        return f"{name}: {text_signature(message)}"
    # An assertion's message is mostly the values that it compared. Its source tells it from the next one.
    if not message.startswith("assert "):
        line = message[:SIGNATURE_CHARACTERS].partition("\n")[0]
        if words := text_signature(re.sub(_VALUES, "0", line)):
            name += f": {words}"
    frames = list(traceback.walk_tb(exception.__traceback__))
    file_name = PurePath(test_file).name
    own = [
        (frame, number) for frame, number in frames if PurePath(frame.f_code.co_filename).name == file_name
    ]
    if own:
        telling = [own[0], own[-1]]
    else:
        telling = frames[-1:]
    statements = dict.fromkeys(_statement(frame, number, mask) for frame, number in telling)
    return f"{name} at {' in '.join(reversed(statements))}"[:SIGNATURE_CHARACTERS]


def joined(signatures: list[str]) -> str:
    """For a test that failed in several ways at once."""
    return " + ".join(sorted(set(signatures))[:4])


def _statement(frame: FrameType, number: int, mask: Callable[[str], str]) -> str:
    def source(number: int) -> str:
        return re.sub(r"\d+", "N", mask(linecache.getline(frame.f_code.co_filename, number)).strip())

    text = first = source(number)
    for following in range(number + 1, number + _STATEMENT_LINES):
        if text.count("(") > text.count(")"):
            text += " " + source(following)
    # Statements that differ only in their numbers are told apart by a letter.
    alike = sum(source(earlier) == first for earlier in range(frame.f_code.co_firstlineno, number))
    if alike:
        text += f" ({chr(ord('a') + alike % 26)})"
    return text
