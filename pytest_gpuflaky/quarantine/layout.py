"""Where each entry stands in the registry's text."""

import re
from dataclasses import dataclass
from itertools import pairwise

_HEADER = re.compile(r"""[ \t]*\[\[[ \t]*(["']?)quarantine\1[ \t]*\]\]""")
# Strings and comments are matched only to be stepped over: they may hold what looks like a header.
_TOKEN = re.compile(
    rf"""^{_HEADER.pattern}|\"\"\"(?:\\.|[^\\])*?\"{{3,5}}|'''.*?'{{3,5}}|"(?:\\.|[^"\\])*"|'[^']*'|\#[^\n]*""",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Block:
    before: str
    """The blank lines and comments between the previous block and this one."""
    text: str
    line: int = 0


def split_blocks(text: str) -> tuple[str, list[Block], str]:
    """Valid TOML as its top-level keys, a block for each `[[quarantine]]`, and its closing comments."""
    starts = [token.start() for token in _TOKEN.finditer(text) if token[1] is not None]
    head, gap = _split_off_comments(text[: starts[0]] if starts else text)
    blocks = []
    line = (head + gap).count("\n") + 1
    for start, end in pairwise([*starts, len(text)]):
        body, following = _split_off_comments(text[start:end])
        blocks.append(Block(gap, body, line))
        gap, line = following, line + text.count("\n", start, end)
    return head, blocks, gap


def _split_off_comments(text: str) -> tuple[str, str]:
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    kept = len(lines)
    while kept and lines[kept - 1].strip()[:1] in ("", "#"):
        kept -= 1
    if kept and kept < len(lines) and ('"""' in text or "'''" in text):
        # A line that starts with # may be the end of a string.
        strings = [token for token in _TOKEN.finditer(text) if token[0][0] in "\"'"]
        kept = max(kept, text.count("\n", 0, strings[-1].end()) + 1 if strings else 0)
    return "".join(lines[:kept]), "".join(lines[kept:])
