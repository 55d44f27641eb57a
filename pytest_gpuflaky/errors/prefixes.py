"""Learn what a log puts before its lines from the log itself."""

import re
from collections.abc import Iterator

from pytest_gpuflaky.errors.mentions import (
    body_of,
    exception_named,
    is_mention,
    is_talked_about,
    statement_of,
)

# How Python and pytest begin some of their lines. Whatever stands before is a prefix.
_LANDMARK = (
    r"traceback \(most recent call last\)|  file \"|(?:skipped|xfail) \[\d+\] |xfail \S+::|(?<!\w)[e>]   "
    r"|    (?:def|raise|with|assert|if|except|return|#) "
)
# One field of a prefix, such as a time or a host, with the words before it.
_FIELD = r".*?(?:\d[^ \t\a]*[ \t\a]|[\]):|>][ \t\a]|[\t\a])"
# A host or a job, such as gpu-box, "[Test GPU]" or "cuda_tests | ".
_NAME = (
    r"\b[a-z][\w.]*(?:(?:-[\w.]+)+(?<!\.cu)(?![\w.])| +\|)|\b[a-z]*host\b"
    r"|\[(?![^\]]*error)[a-z]+(?: [a-z]+)+\]"
)
_LONGEST = 160
_FEWEST_ALIKE = 4
_NEIGHBOURS = 6
_MOST_PREFIXES = 32
# Learning is slow, and a log seldom changes its prefixes.
_FIRST_LESSONS, _LESSONS_PER_BLOCK = 100, 2


class Prefixes:
    """A prefix is kept as its shape: in lower case, with a 0 for each number."""

    def __init__(self) -> None:
        self._shapes: list[str] = []
        self._regex: re.Pattern[str] | None = None
        self._lessons_left = _FIRST_LESSONS
        self._seen: set[int] = set()

    def begin_block(self) -> None:
        self._lessons_left += _LESSONS_PER_BLOCK
        self._seen.clear()

    def learn(self, lines: list[str], index: int) -> None:
        """Look at one line and its neighbours."""
        if not self._lessons_left or index in self._seen:
            return
        self._lessons_left -= 1
        self._seen.update(range(index, index + _NEIGHBOURS // 2))
        near = [_shape(line) for line in lines[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS]]
        found = dict.fromkeys([*map(_before_landmark, near), *_shared(near), _before_all(near)])
        # The usual prefixes are known without any lesson.
        new = [shape for shape in found if shape not in self._shapes and body_of(shape).strip()]
        if new:
            self._shapes = [*self._shapes, *new][-_MOST_PREFIXES:]
            longest_first = sorted(self._shapes, key=len, reverse=True)
            self._regex = re.compile(f"\n(?:{'|'.join(map(_pattern, longest_first))})", re.MULTILINE)

    def remove(self, text: str) -> str:
        """From each line of a text in lower case."""
        return self._regex.sub("\n", f"\n{text}")[1:] if self._regex else text


def without_names(prefix: str) -> str:
    """With names blanked out, since a job's "GPU" or "test" says nothing about its lines."""
    return re.sub(_NAME, lambda name: " " * len(name[0]), prefix)


def _shape(line: str) -> str:
    return re.sub(r"(?:(?<=[\[( ]) (?=\d))?\d+", "0", line[:_LONGEST].lower())


def _pattern(shape: str) -> str:
    # Numbers are padded to a width, and an empty line may have lost its last space.
    return re.escape(shape.removesuffix(" ")).replace("0", r" *\d+") + "(?: |$)" * shape.endswith(" ")


def _before_landmark(line: str) -> str:
    landmark = re.search(_LANDMARK, line)
    return _as_prefix(line[: landmark.start()] if landmark else "")


def _before_all(lines: list[str]) -> str:
    """The words with which every line begins, if there are enough lines to tell."""
    distinct = list(set(filter(None, lines)))
    common = _shared_start(distinct) if len(distinct) >= _FEWEST_ALIKE else ""
    head = re.split(_LANDMARK, common[: common.rfind(" ") + 1])[0]
    if re.search("^ |error|fail", head) or _says_something(f"{head}x") or is_talked_about(head):
        return ""
    return _as_prefix(head)


def _as_prefix(head: str) -> str:
    # Indentation comes in pairs of spaces, so an odd space is the prefix's.
    prefix = head.rstrip(" ") + " " * ((len(head) - len(head.rstrip(" "))) % 2)
    return "" if _says_something(prefix) else prefix


def _shared(lines: list[str]) -> Iterator[str]:
    """The fields with which at least half of the lines begin: the first, the first two, and so on."""
    ordered = sorted(set(filter(None, lines)))
    quarter = len(ordered) // 4
    if len(ordered) < 2:
        return
    common = _shared_start([ordered[quarter], ordered[-1 - quarter]])
    end = len(common) - len(body_of(common))
    while (field := re.match(_FIELD, common[end:])) and not field[0].startswith(("  ", "e  ")):
        if _says_something(field[0]) or re.search("error|fail", field[0]):
            return
        end += field.end()
        if common.count("(", 0, end) + common.count("[", 0, end) == sum(map(common[:end].count, ")]")):
            yield common[:end]


def _says_something(text: str) -> bool:
    statement = statement_of(text)
    return bool(exception_named(statement)) or is_mention(statement) or "\\n" in text


def _shared_start(texts: list[str]) -> str:
    """As `os.path.commonprefix`, which Python 3.15 deprecates."""
    first, last = min(texts, default=""), max(texts, default="")
    return first[: next((at for at, letter in enumerate(first) if letter != last[at]), len(first))]
