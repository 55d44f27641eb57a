"""A small document model, so that text and Markdown say the same thing and escape it in one place."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_gpuflaky.support.text import (
    is_web_link,
    markdown_block,
    markdown_code,
    markdown_link,
    markdown_text,
    plain_block,
    printable,
    printable_block,
)

# A longer cell pushes the rest of its own row along, not the whole column.
WIDEST_COLUMN = 72


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Link:
    text: str
    url: str | None


Span = str | Code | Link


@dataclass(frozen=True)
class Heading:
    spans: Sequence[Span]
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    spans: Sequence[Span]


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Sequence[Span]]


@dataclass(frozen=True)
class Item:
    """Something to do: a title, a sentence, and perhaps a command and a remark."""

    spans: Sequence[Span]
    detail: str
    command: str | None
    remark: str = ""


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Span]]


@dataclass(frozen=True)
class Listing:
    text: str
    folded_under: str | None = None
    """A caption. Markdown shows only this until the reader opens it."""


Block = Heading | Paragraph | Bullets | Item | Table | Listing


def as_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(plain_block(_text_block(block)) for block in blocks) + "\n"


def as_markdown(blocks: Iterable[Block]) -> str:
    return "".join(_markdown_block(block) + "\n\n" for block in blocks)


def _text_block(block: Block) -> str:
    match block:
        case Heading(spans, level):
            title = _text(spans)
            if level > 2:
                return title
            underline = "=" if level == 1 else "-"
            return f"{title}\n{underline * len(title)}"
        case Paragraph(spans):
            return _text(spans)
        case Bullets(items):
            return "\n".join(f"  - {_text(item)}" for item in items)
        case Item(spans, detail, command, remark):
            lines = [_text(spans), f"  {_text([detail])}", command and f"  $ {_text([command])}"]
            lines.append(remark and f"  {_text([remark])}")
            return "\n".join(filter(None, lines))
        case Table(columns, rows):
            cells = [list(columns), *([_text([cell]) for cell in row] for row in rows)]
            widths = [min(WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
            return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        case Listing(text, None):
            return textwrap.indent(text, "    ")
        case Listing(text, caption):
            return f"  {caption}:\n" + textwrap.indent(printable_block(text), "  | ", lambda _: True)


def _text(spans: Sequence[Span]) -> str:
    def written(span: Span) -> str:
        if isinstance(span, Link):
            return span.url or span.text
        if isinstance(span, Code):
            return span.text
        return span

    return printable(" ".join(filter(None, map(written, spans))))


def _markdown_block(block: Block) -> str:
    match block:
        case Heading(spans, level):
            return f"{'#' * level} {_markdown(spans)}"
        case Paragraph(spans):
            return _markdown(spans)
        case Bullets(items):
            return "\n".join(f"- {_markdown(item)}" for item in items)
        case Item(spans, detail, command, remark):
            lines = [_markdown(spans), _markdown([detail]), command and _markdown([Code(command)])]
            lines.append(_markdown([remark]))
            return "- " + "  \n  ".join(filter(None, lines))
        case Table(columns, rows):
            body = ([_markdown([cell], in_table=True) for cell in row] for row in rows)
            return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *body))
        case Listing(text, None):
            return markdown_block(text, "sh")
        case Listing(text, caption):
            return f"<details><summary>{caption}</summary>\n\n{markdown_block(text)}\n\n</details>"


def _markdown(spans: Sequence[Span], in_table: bool = False) -> str:
    def written(span: Span) -> str:
        if isinstance(span, Link):
            return markdown_link(span.text, span.url)
        if isinstance(span, Code):
            return markdown_code(span.text, in_table)
        return markdown_text(span)

    return " ".join(filter(None, map(written, spans)))


def issue_link(issue: str | None) -> Link:
    """A link labelled `#4439`, where the address ends in a number."""
    number = (issue or "").rstrip("/").rpartition("/")[2]
    short = is_web_link(issue) and number.isdigit()
    return Link(f"#{number}" if short else issue or "none", issue)
