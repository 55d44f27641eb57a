"""The report as one HTML file that needs no network."""

import base64
import hashlib
from itertools import groupby
from pathlib import Path

import jinja2
from markupsafe import Markup

from pytest_gpuflaky.report import findings, phrases
from pytest_gpuflaky.report.document import issue_link
from pytest_gpuflaky.report.model import ACTION_TITLES, MARKS, Report
from pytest_gpuflaky.text import is_web_link, plain_block, plain_line, shorten

PAGE = Path(__file__).with_name("page")
TRACEBACK_CHARACTERS = 20_000
MARK_CLASSES = {".": "pass", "r": "error", "F": "red", "f": "other"}


def as_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_printable,
    )
    environment.filters.update(
        counted=findings.counted,
        duration=findings.duration,
        issue_link=issue_link,
        percent=phrases.percent,
        stretches=_stretches,
        traceback=lambda text: Markup.escape(plain_block(shorten(text, TRACEBACK_CHARACTERS))),
    )
    environment.tests["web_link"] = is_web_link
    script, style = ((PAGE / name).read_text(encoding="utf-8") for name in ("report.js", "report.css"))
    return environment.get_template("report.html").render(
        report=report,
        phrases=phrases,
        action_titles=ACTION_TITLES,
        marks={MARK_CLASSES[mark]: words for mark, words in MARKS.items()},
        kinds=[kind for kind in findings.KINDS if any(kind in period.verdicts for period in report.trend)],
        tallest=max([1, *(sum(period.verdicts.values()) for period in report.trend)]),
        style=Markup(style),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _printable(value: object) -> object:
    return plain_line(value) if type(value) is str else value


def _stretches(marks: str) -> list[tuple[str, int]]:
    """One element for each stretch of equal runs keeps a page of thousands of tests small."""
    return [(MARK_CLASSES[mark], len(list(group))) for mark, group in groupby(marks)]
