"""Find the GPU errors in text of any size, in linear time and bounded memory.

A log repeats itself but for its numbers, so the rules are tried once on each new shape of line: the line in
lower case, with digits and test names masked. They run over a whole block of new shapes at a time, and only
those rules run whose first words occur in it.
"""

import re
import sys
import time
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, compress, count
from math import inf
from typing import TYPE_CHECKING, cast, get_args

from pytest_gpuflaky.errors import mentions
from pytest_gpuflaky.errors.backend_messages import BACKEND_RULES
from pytest_gpuflaky.errors.cuda_messages import CUDA_RULES, NVIDIA_DRIVER, OTHER_SPELLINGS
from pytest_gpuflaky.errors.gists import GIST_RULES
from pytest_gpuflaky.errors.kinds import Kind, outlasts_handling
from pytest_gpuflaky.errors.library_messages import LIBRARY_RULES
from pytest_gpuflaky.errors.lines import Evidence, LineMatch, Rule, read_custom, read_line
from pytest_gpuflaky.errors.model import Category, GpuError

if TYPE_CHECKING:
    import regex

# A project's own error messages, from the `patterns` setting.

SECONDS_PER_LINE = 0.5
# A pattern that is slow on every line has this much time, and earns a little more with each line.
SECONDS_IN_ALL = 5.0
_SECONDS_EARNED = 0.001
# What `re` takes literally, and `regex` for a fuzzy match or a POSIX class. The group skips what is escaped.
_LITERAL_IN_RE = r"(\\N\{.*?\}|\\.)|\{(?!\d*,?\d*\})|(?<=\[):"


class CustomPattern:
    """One of the project's regular expressions, with a time limit so that a slow one cannot hang a run."""

    def __init__(self, expression: str, kind: Kind) -> None:
        self.expression = expression
        self.kind = kind
        self._seconds_left = SECONDS_IN_ALL

    @cached_property
    def _regex(self) -> "regex.Pattern[str]":
        import regex  # Unlike `re`, it can end a search that takes too long.

        expression = re.sub(_LITERAL_IN_RE, lambda found: found[1] or f"\\{found[0]}", self.expression)
        return regex.compile(expression, regex.VERSION0)

    def find(self, line: str) -> int | None:
        """Where it matches. Once it has taken too long, it matches nothing in this process."""
        if self._seconds_left <= 0:
            return None
        search = self._regex.search
        start = time.thread_time()
        try:
            match = search(line, timeout=SECONDS_PER_LINE)
            spent = time.thread_time() - start
            self._seconds_left = min(SECONDS_IN_ALL, self._seconds_left + _SECONDS_EARNED - spent)
        except TimeoutError:
            match = None
            self._seconds_left = 0
        if self._seconds_left <= 0:
            sys.stderr.write(
                f"\ngpuflaky: gave up on the pattern {self.expression!r} in gpuflaky_patterns, which is too "
                "slow. Errors that only it names now count as ordinary failures. Rewrite it without a repeat "
                "inside a repeat, such as (a+)+.\n"
            )
        if not match:
            return None
        return match.start()


def compile_patterns(lines: Iterable[str]) -> tuple[CustomPattern, ...]:
    """Read `category: regular expression` lines. Raises ValueError, naming the line and the cure."""
    return tuple(_compile(line.strip()) for line in lines if line.strip())


@cache
def _compile(line: str) -> CustomPattern:
    word, _, expression = line.partition(":")
    category = word.strip().lower()
    expression = expression.strip()
    if category not in get_args(Category) or not expression:
        raise ValueError(
            f"{line!r} is not of the form 'category: regular expression'. "
            f"The categories are {', '.join(get_args(Category))}."
        )
    try:
        matches_anything = re.search(expression, "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{expression!r} is not a regular expression: {error}.") from None
    if matches_anything:
        raise ValueError(
            f"{expression!r} matches empty text, so every failure would count. Make it stricter."
        )
    name = f"CUSTOM_{category.upper()}_{zlib.crc32(ascii(expression).encode()):08X}"
    sticky = category in ("fault", "hardware")
    kind = Kind(name, cast(Category, category), "one of the project's own patterns", sticky)
    return CustomPattern(expression, kind)


# The scan

RULES = (*CUDA_RULES, *LIBRARY_RULES, *NVIDIA_DRIVER, *BACKEND_RULES, *OTHER_SPELLINGS, *GIST_RULES)
_WORDINGS = [rule for rule in RULES if rule.evidence is not Evidence.GIST]
_GISTS = [rule for rule in RULES if rule.evidence is Evidence.GIST]
BLOCK_SIZE = 1 << 18
# A longer line is read in overlapping pieces, each behind the line's head, which says what sort it is.
_PIECE = 4000
_OVERLAP = 500
_HEAD = 100
_CACHED_CHARACTERS = 1 << 22
CLOSE_READINGS = 20_000
_CORE_DUMP_LINES = 60
_COLOUR = r"(?:\x1b|\^\[|␛)\[[\d;?]{0,30}[A-Za-z]"
_MASK_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_ONLY_LETTERS = bytes(byte if 97 <= byte <= 122 else 32 for byte in range(256))

_CORE_DUMP_FRAME = r"coredump:\s+#(\d+)\s+0x\w+\s+(\S.*)"
_LONGEST_KERNEL_NAME = 120


def blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE))


def without_colour(text: str) -> str:
    if "\x1b" in text or "^[" in text or "␛" in text:
        return re.sub(_COLOUR, "", text)
    return text


def scan(
    blocks: Iterable[str], patterns: Sequence[CustomPattern] = (), may_skim: bool = False
) -> Iterator[tuple[int, LineMatch]]:
    """Each line that reports a GPU error, with its number. The blocks may be cut anywhere.

    With `may_skim`, once `CLOSE_READINGS` wordings have been read, a line that matches just as an earlier
    error's line did is taken for that error again, unread.
    """
    reader = _Reader(patterns, may_skim)
    previous: tuple[int, str] | None = None
    for lines, numbers in _lines_in(blocks):
        for index, match in reader.read(lines):
            place = numbers[index], match.error.signature
            if place != previous:
                yield numbers[index], match
            previous = place


def _lines_in(blocks: Iterable[str]) -> Iterator[tuple[list[str], Sequence[int]]]:
    number = 1
    text = ""
    for block in blocks:
        if len(text) >= BLOCK_SIZE:
            whole, newline, rest = text.rpartition("\n")
            if len(rest) > _PIECE:
                yield _split(text, number)
                rest = f"{rest[:_HEAD]} {rest[-_OVERLAP:]}"
            else:
                yield _split(whole, number)
            number += whole.count("\n") + len(newline)
            text = rest
        text += block
    yield _split(text, number)


def _split(text: str, first_number: int) -> tuple[list[str], Sequence[int]]:
    text = without_colour(text).replace("\r\n", "\n").replace("\ufeff", "").removesuffix("\r")
    text = text.replace("\xa0", " ")  # In a log that was copied from a web page.
    lines = mentions.with_thrown_types(text).split("\n")
    if "\r" not in text and (_breaks_often(text) or max(map(len, lines)) <= _PIECE):
        return lines, range(first_number, first_number + len(lines))
    pieces: list[str] = []
    numbers: list[int] = []
    for number, line in enumerate(lines, first_number):
        for part in line.split("\r"):  # A progress bar redraws its line.
            pieces.append(part[:_PIECE])
            for start in range(_PIECE - _OVERLAP, len(part) - _OVERLAP, _PIECE - _OVERLAP):
                pieces.append(f"{part[:_HEAD]} {part[start : start + _PIECE]}")
        numbers += [number] * (len(pieces) - len(numbers))
    return pieces, numbers


def _breaks_often(text: str) -> bool:
    """Quicker than measuring every line."""
    step = _PIECE // 2
    return all(text.find("\n", start, start + step) >= 0 for start in range(0, len(text) - step, step))


class _Reader:
    """Reads one text, a block of lines at a time, and remembers its readings, since logs repeat lines."""

    def __init__(self, patterns: Sequence[CustomPattern], may_skim: bool) -> None:
        self._patterns = patterns
        self._rules: dict[bytes, tuple[Rule, ...]] = {}
        self._matches: dict[object, LineMatch | None] = {}
        self._prefixes = mentions.Prefixes()
        self._cached_characters = 0
        self._readings_left = CLOSE_READINGS if may_skim else inf
        self._precedents: dict[object, LineMatch] = {}

    def read(self, lines: list[str]) -> Iterator[tuple[int, LineMatch]]:
        lower = "\n".join(lines).lower()
        shapes = _shapes(lower)
        distinct = set(shapes)
        self._learn(distinct)
        self._prefixes.begin_block()
        found = self._built_in(lines, shapes, distinct) | self._custom(lines)
        if not found:
            return
        around = mentions.Surroundings(self._prefixes.remove(lower), shapes, distinct)
        for index, match in sorted(found.items()):
            error = match.error
            later = around.handled.get(index)
            if index in around.quoted or (
                later and (later == "assertionerror" or not outlasts_handling(error))
            ):
                continue
            if not error.sticky and around.went_on_after(index, match.raised, error.category == "setup"):
                continue
            if "cudbg_exception_" in match.line:
                following = lines[index + 1 : index + _CORE_DUMP_LINES]
                yield index, match._replace(error=_with_kernel(error, following))
            else:
                yield index, match

    def _custom(self, lines: list[str]) -> dict[int, LineMatch]:
        found = {}
        for pattern in reversed(self._patterns):
            places = {line: place for line in set(lines) if (place := pattern.find(line)) is not None}
            for index in compress(count(), map(places.__contains__, lines)):
                self._prefixes.learn(lines, index)
                if match := read_custom(lines[index], pattern.kind, places[lines[index]], self._prefixes):
                    found[index] = match
        return found

    def _built_in(self, lines: list[str], shapes: list[bytes], distinct: set[bytes]) -> dict[int, LineMatch]:
        matched = {shape: rules for shape in distinct if (rules := self._rules[shape])}
        if not matched:
            return {}
        numeric = {
            rules: [rule.regex for rule in rules if rule.reads_digits] for rules in set(matched.values())
        }
        found = {}
        for index in compress(count(), map(matched.__contains__, shapes)):
            key: object = shapes[index]
            rules = matched[shapes[index]]
            # Lines of one shape mean the same, except where a rule reads a number.
            for reader in numeric[rules]:
                key = (key, *reader.findall(lines[index].lower()))
            if key not in self._matches:
                self._prefixes.learn(lines, index)
                self._matches[key] = self._read(lines[index], rules)
                self._cached_characters += len(lines[index])
            if match := self._matches[key]:
                found[index] = match
        return found

    def _read(self, line: str, rules: tuple[Rule, ...]) -> LineMatch | None:
        self._readings_left -= 1
        if self._readings_left > 0:
            return read_line(line, rules, self._prefixes)
        key: object = rules
        for rule in rules:
            if rule.has_reader:
                key = (key, *map(rule.read, rule.regex.finditer(line.lower())))
        if key in self._precedents:
            return self._precedents[key]
        match = read_line(line, rules, self._prefixes)
        if match and len(self._precedents) < CLOSE_READINGS:
            self._precedents[key] = match
        return match

    def _learn(self, shapes: set[bytes]) -> None:
        """Work out which rules match each shape that has not been seen."""
        if self._cached_characters > _CACHED_CHARACTERS:
            self._rules = {}
            self._matches = {}
            self._cached_characters = 0
        if not (new := list(shapes.difference(self._rules))):
            return
        self._rules.update(dict.fromkeys(new, ()))
        self._cached_characters += sum(map(len, new)) + 32 * len(new)
        words = b" ".join(set(b" ".join(new).translate(_ONLY_LETTERS).split())).decode()
        occurs = cache(words.__contains__)
        settled = self._try(_WORDINGS, new, occurs)
        self._try(_GISTS, [shape for shape in new if shape not in settled], occurs)

    def _try(self, rules: list[Rule], shapes: list[bytes], occurs: Callable[[str], bool]) -> set[bytes]:
        """Note the rules that match each shape. Returns the shapes whose error is settled."""
        text = b"\n".join(shapes).decode()
        if len(text) > _PIECE:
            rules = [rule for rule in rules if all(map(occurs, rule.words))]
        starts = [0, *accumulate(len(shape) + 1 for shape in shapes)]
        settled: set[bytes] = set()
        for rule in [rule for rule in rules if rule.key in text]:
            search = rule.regex.search
            position = 0
            matched = []
            while match := search(text, position):
                index = bisect_right(starts, match.start())
                matched.append(shapes[index - 1])
                position = starts[index]
            for shape in matched:
                self._rules[shape] += (rule,)
            settled.update(matched if rule.settles else ())
        return settled


def _shapes(lower: str) -> list[bytes]:
    masked = lower.encode("ascii", "replace")
    if b"0x" in masked:
        masked = re.sub(rb"0x[0-9a-f]+", b"0x0", masked)
    if b"test_" in masked:
        masked = re.sub(rb"test_(?<!\wtest_)\w+", b"test_", masked)
    return masked.translate(_MASK_DIGITS).split(b"\n")


def _with_kernel(error: GpuError, following: list[str]) -> GpuError:
    """In a core dump's stack, the outermost frame is the kernel; the others are functions that it called."""
    symbol = ""
    for line in following:
        frame = re.search(_CORE_DUMP_FRAME, line)
        if frame and symbol and frame[1] == "0":
            break
        symbol = frame[2] if frame else symbol
    name = _readable(symbol.strip())[:_LONGEST_KERNEL_NAME]
    if name:
        return replace(error, kernel=name, signature=f"{error.name}:{name}")
    return error


def _readable(symbol: str) -> str:
    """The qualified name in a C++ symbol, without template arguments or parameters (Itanium C++ ABI, 5.1)."""
    start = re.match(r"_Z(N?)", symbol)
    if not start:
        plain = re.match(r"(?:void )?([\w:$.]*)", symbol.replace("(anonymous namespace)::", ""))
        return plain[1] if plain else ""
    parts = list[str]()
    rest = symbol[start.end() :]
    while (length := re.match(r"L?(\d{1,4})", rest)) and (start[1] or not parts):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    # An anonymous namespace's name differs from one build to the next.
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol
