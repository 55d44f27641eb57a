"""Users' text: decode it, read durations in it, and make it inert in each place where it is shown."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from pytest_gpuflaky.support import InputError

# Control characters, line separators, text-direction overrides, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
COLOUR = r"\x1b\[[0-9;]*m"
ANNOTATION_CHARACTERS = 4096
# In TOML's and Python's ordinary strings, "tests\test_a.py" holds a tab. No node id does.
SWALLOWED_BACKSLASHES = str.maketrans(
    {"\t": r"\t", "\n": r"\n", "\r": r"\r", "\b": r"\b", "\f": r"\f", "\x1b": r"\e"}
)

DAY_SECONDS = 24 * 3600
_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), DAY_SECONDS),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY_SECONDS),
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?"
_SAMPLE_CHARACTERS = 4096


def decode_blocks(chunks: Iterable[bytes], name: str, errors: str = "replace") -> Iterator[str]:
    """The text of a user's file: UTF-8, or UTF-16 behind a byte-order mark. Line endings stay as they are.

    By default a stray byte becomes U+FFFD, as suits a log. Raises InputError, with `name` in its message, if
    the file does not begin as text.
    """
    import webencodings

    blocks, _ = webencodings.iter_decode(chunks, "utf-8", errors)
    first = next(blocks, "")
    # Logs do hold the odd NUL, or a run of them where they were truncated. Archives are dense with noise.
    sample = re.sub("\0+", "\0", first[:_SAMPLE_CHARACTERS])
    noise = re.findall("[\0-\x06\x0e-\x1a\ufffd\udc80-\udcff]", sample)
    if "\0" in sample and len(noise) > max(2, len(sample) // 8):
        raise InputError(
            f"{plain_line(name)} is not text. If it is compressed or an archive, unpack it. "
            "If it is UTF-32, or UTF-16 with no byte-order mark, save it as UTF-8."
        )
    if first:
        yield first
    yield from blocks


def decode_text(content: bytes, name: str) -> str:
    """Like `decode_blocks`, for a file in which every character counts, so that a stray byte is refused."""
    try:
        text = "".join(decode_blocks([content], name, errors="surrogateescape"))
    except UnicodeDecodeError:
        raise InputError(f"{plain_line(name)} is damaged UTF-16. Save the file again, as UTF-8.") from None
    # An ASCII text is known to be so without a search, which matters for a record of many megabytes.
    if not text.isascii() and (stray := re.search("[\udc80-\udcff]", text)):
        line = text.count("\n", 0, stray.start()) + 1
        raise InputError(f"{plain_line(name)}, line {line}: this is not UTF-8. Save the file as UTF-8.")
    return text


def parse_duration(text: str, bare_unit: str = "s") -> float:
    """Seconds, zero or more, from `90`, `10m`, `1h30m` or `30 days`. A bare number counts in `bare_unit`.

    Raises ValueError with the cure.
    """
    typed = text.strip().lower().removeprefix("+")
    seconds = math.inf
    if len(typed) < 100:
        if re.fullmatch(_NUMBER, typed):
            typed += bare_unit
        part = rf"({_NUMBER}) *({'|'.join(_UNIT_SECONDS)})(?![a-z]) *"
        if re.fullmatch(f"(?:{part})+", typed):
            seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(part, typed))
    if not math.isfinite(seconds):
        raise ValueError(f"expected a duration such as 90, 10m, 2h or 30d, not {text!r}")
    return seconds


def printable(text: str) -> str:
    """One line, with each unprintable character spelt as in Python."""
    return re.sub(_UNPRINTABLE, lambda found: ascii(found[0])[1:-1], text)


def printable_block(text: str) -> str:
    """Like `printable` for a traceback: line breaks stay, and colours go."""
    lines = re.sub(COLOUR, "", text).replace("\r\n", "\n").split("\n")
    return "\n".join(printable(line.expandtabs()) for line in lines)


def plain_line(text: str) -> str:
    """One line that neither a terminal nor a CI runner will take as a command."""
    return _defuse(printable(text))


def plain_block(text: str) -> str:
    return _defuse(printable_block(text))


def _defuse(text: str) -> str:
    # GitHub's runner obeys `::name::` after leading space, and it and Azure's obey `##[` anywhere.
    return re.sub(r"##(vso)?\[", r"##\1\\[", re.sub(r"(?m)^([^\S\n]*)::", r"\1\\::", text))


def json_text(data: object) -> str:
    """Indented JSON that is as harmless in a CI log as `plain_block`. Dataclasses become objects."""
    return re.sub(r"##(vso)?\[", r"#\\u0023\1[", json.dumps(data, indent=2, default=vars))


def is_web_link(url: str | None) -> bool:
    return bool(url and re.fullmatch(r"https?://[^\s/]\S*", url, re.IGNORECASE) and url.isprintable())


def markdown_text(text: str) -> str:
    """Text for a paragraph or a table cell."""
    escaped = re.sub(r"[\\`*_\[\]|~$!#@]|^[-+=:]|:(?=//)", r"\\\g<0>", printable(text).strip())
    escaped = re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # Not a numbered list.
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_code(text: str, in_table: bool = False) -> str:
    text = plain_line(text)
    if re.search(r"[<`]|\]\(", text) or (in_table and "|" in text):
        # Renderers disagree about code spans that hold these, so rely on none of them.
        return f"<code>{markdown_text(text)}</code>"
    if not text:
        return ""
    return f"`{text}`"


def markdown_block(text: str, language: str = "text") -> str:
    text = plain_block(text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def markdown_link(label: str, url: str | None) -> str:
    """A link if `url` is http or https, and otherwise just the label."""
    if url is None or not is_web_link(url):
        return markdown_text(label)
    return f"[{markdown_text(label)}]({quote(url, safe='%/:?#@!$&*+,;=')})"


def annotation(level: str, message: str, **properties: object) -> str:
    """A GitHub workflow command. `level` is error, warning or notice."""
    pairs = ",".join(
        f"{name}=" + _workflow_data(printable(str(value))).replace(":", "%3A").replace(",", "%2C")
        for name, value in properties.items()
        if value is not None
    )
    return f"::{level} {pairs}::{_workflow_data(shorten(plain_block(message), ANNOTATION_CHARACTERS // 2))}"


def _workflow_data(text: str) -> str:
    return text.replace("%", "%25").replace("\n", "%0A")


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters. The middle goes, since a traceback ends with its point."""
    gap = " [...] "
    half = (limit - len(gap)) // 2
    if len(text) <= limit:
        return text
    return text[:half] + gap + text[-half:]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
