"""Read the registry, place each entry in its text, and link its issues. To change it, see `editing`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from pytest_gpuflaky.options import OPTIONS
from pytest_gpuflaky.quarantine.entry import (
    KEYS,
    READERS,
    Entry,
    read_budget,
    read_entry,
    read_issue_url,
    suggestion,
)
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import read_input
from pytest_gpuflaky.support.git import GitError, run_git

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**20
_HEADER = re.compile(r"""[ \t]*\[\[[ \t]*(["']?)quarantine\1[ \t]*\]\]""")
# Strings and comments are matched only to be stepped over: they may hold what looks like a header.
_TOKEN = re.compile(
    rf"""^{_HEADER.pattern}|\"\"\"(?:\\.|[^\\])*?\"{{3,5}}|'''.*?'{{3,5}}|"(?:\\.|[^"\\])*"|'[^']*'|\#[^\n]*""",
    re.MULTILINE | re.DOTALL,
)

_PROJECT_ISSUES = re.compile(r"(?P<site>https?://[^/]+)/.+?(?P<issues>(?:/-)?/issues)/\{id\}/?")
_TRACKER_KEY = re.compile(r"[A-Za-z][A-Za-z0-9_]*-[0-9]+")
# Browsers and trackers refuse very long links.
_PREFILLED_CHARACTERS = 200


@dataclass(frozen=True)
class Registry:
    """The quarantine file as it was read: its entries, its top-level keys and its text."""

    path: Path
    entries: tuple[Entry, ...] = ()
    issue_url: str | None = None
    budget: str | None = None
    text: str = ""

    @cached_property
    def lines(self) -> list[int | None]:
        """The line on which each entry starts. Entries written as an inline array have none."""

        return [block.line for block in split_blocks(self.text)[1]] or [None] * len(self.entries)


def load_registry(path: Path) -> Registry:
    """A missing file is an empty registry. Raises InputError."""
    return parse_registry(path, read_registry_text(path))


def read_registry_text(path: Path) -> str:
    """With its line endings as they are. A missing file is empty."""
    try:
        path.stat()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if not path.is_file():
        raise InputError(f"{path} is not a file. The registry is a TOML file, such as gpuflaky.toml.")
    return read_input(path, MAX_BYTES, too_large(path))


def too_large(path: Path) -> str:
    return (
        f"{path}: a registry may hold {MAX_BYTES >> 20} MiB at most. "
        "One entry can cover a whole class, file or folder."
    )


def parse_registry(path: Path, text: str) -> Registry:
    text = text.removeprefix("\ufeff")
    if not text:
        return Registry(path)
    document = parse_toml(path, text, "Text goes in quotes, and each entry starts with [[quarantine]].")
    _check_top_level(path, text, document)
    settings: dict[str, Any] = {}
    for key, read in (("issue_url", read_issue_url), ("budget", read_budget), ("quarantine", _read_array)):
        try:
            if key in document:
                settings[key] = read(document[key])
            else:
                settings[key] = None
        except ValueError as error:
            raise InputError(f"{_place(path, text, key)}: {key}: {error}") from None
    entries: list[Entry] = []
    for table in settings.pop("quarantine") or ():
        try:
            entries.append(read_entry(table))
        except ValueError as error:
            raise InputError(_explain(path, text, len(entries), str(error))) from None
    return Registry(path, tuple(entries), text=text, **settings)


def _read_array(value: object) -> list[object]:
    if not isinstance(value, list):
        raise ValueError("start each entry with [[quarantine]], in double brackets.")
    return value


def parse_toml(path: Path, text: str, usual_cure: str) -> dict[str, Any]:
    """Raises InputError, with `usual_cure` unless the line shows what is wrong."""
    # Compiled, it is nearly three times as fast as tomllib, and it reads the same TOML on every Python.
    import tomli

    try:
        # As a float, version 12.10 would become 12.1.
        return tomli.loads(text, parse_float=str)
    except RecursionError:
        raise InputError(f"{path}: its arrays or tables are nested too deeply.") from None
    except ValueError as error:
        problem = str(error)
    if conflict := re.search(r"^(<{7}|={7}|>{7})(\s|$)", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        raise InputError(
            f"{path}, line {line}: an unresolved merge conflict. "
            "Keep the entries of both sides, and delete the conflict's marks."
        )
    place = re.search(r"at line (\d+)", problem)
    source = ""
    if place:
        source = text.split("\n")[int(place[1]) - 1].strip()
    cure = usual_cure
    if problem.startswith("Cannot overwrite") and _HEADER.search(text):
        cure = "The key is given twice: keep one, or start a new entry above it with [[quarantine]]."
    elif re.match(r"(?i)(expires|added) *= *[0-9]", source):
        cure = "Write a day that exists as year-month-day, such as 2027-03-01."
    elif "\\" in source:
        cure = "Write paths with /, or put text that has a backslash in 'single quotes'."
    if unusual := next((c for c in source if c != "\t" and not c.isprintable()), None):
        cure = f"The line has the invisible character {unusual!a}: type it again with plain spaces."
        source = ""
    raise InputError(
        f"{path} is not valid TOML: {problem}. {cure}" + (f"\n    {source[:200]}" if source else "")
    )


def _check_top_level(path: Path, text: str, document: dict[str, Any]) -> None:
    """The version comes first: a newer format may have keys that this one lacks."""
    version = str(document.get("version", FORMAT_VERSION)).strip().removesuffix(".0")
    if version != str(FORMAT_VERSION):
        cure = f"Write version = {FORMAT_VERSION}."
        if re.fullmatch(r"[1-9][0-9.]*", version):
            cure = "Upgrade pytest-gpuflaky to open it."
        raise InputError(
            f"{_place(path, text, 'version')}: this is format version {version}, "
            f"but this release reads version {FORMAT_VERSION}. {cure}"
        )
    known = ("version", "issue_url", "budget", "quarantine")
    for key in document:
        if key not in known:
            cure = suggestion(key, known)
            setting = "gpuflaky_" + key.removeprefix("gpuflaky_")
            if key.lower() in READERS:
                cure = "It belongs to an entry, below a line that says [[quarantine]]."
            elif setting in {option.key for option in OPTIONS} and not isinstance(document[key], list):
                cure = f"It is a setting: write it as {setting} in the pytest configuration."
            raise InputError(f"{_place(path, text, key)}: unknown key {key!r}. {cure}")


def _explain(path: Path, text: str, number: int, message: str) -> str:
    """`message` is `read_entry`'s, which starts with the key at fault."""
    unknown = re.match(r"unknown key '(.+?)'", message)
    if unknown:
        key = unknown[1]
    else:
        key = message.partition(":")[0]
    if unknown and key in ("version", "issue_url", "budget"):
        message = f"{key} belongs at the top of the file, above the first [[quarantine]]."
    elif unknown and key.lower() in KEYS:
        message = f"{key} is a condition. Write it as when = {{ {key} = ... }}."
    blocks = split_blocks(text)[1]
    place = _place(path, blocks[number].text, key, blocks[number].line) if blocks else path
    return f"{place} (entry {number + 1}): {message}"


def _place(path: Path, text: str, key: str, first_line: int = 1) -> str:
    found = re.search(
        rf"""^[ \t\["']*(quarantine\.)?{re.escape(key)}\b""", text, re.MULTILINE | re.IGNORECASE
    )
    line = first_line + (text.count("\n", 0, found.start()) if found else 0)
    return f"{path}, line {line}"


@dataclass
class Block:
    """The text of one `[[quarantine]]`."""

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
        gap = following
        line += text.count("\n", start, end)
    return head, blocks, gap


def comments_in(text: str) -> list[str]:
    """Those of valid TOML, each from its `#`."""
    return [token[0].rstrip() for token in _TOKEN.finditer(text) if token[0].startswith("#")]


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


class Links:
    """`issue_url` is the registry's. Without it, git is asked once, when a link is first needed."""

    def __init__(self, root: Path, issue_url: str | None = None) -> None:
        self._root = root
        self._configured = issue_url

    @cached_property
    def template(self) -> str:
        """A URL with `{id}` in it, or empty if the project has no known tracker."""
        if self._configured is not None:
            return self._configured
        return issue_url_of_checkout(self._root, os.environ)

    def resolve(self, issue: str | None) -> str | None:
        """The full link where one can be made, else the reference as it is."""
        if issue is None or "://" in issue:
            return issue
        project, hash_sign, number = issue.rpartition("#")
        if hash_sign and number.isdigit() and not project:
            return self.template.replace("{id}", number) or issue
        if hash_sign and number.isdigit() and re.fullmatch(r"[\w.-]+(/[\w.-]+)+", project):
            home = _PROJECT_ISSUES.fullmatch(self.template)
            if home:
                site, issues = (home["site"], home["issues"])
            else:
                site, issues = ("https://github.com", "/issues")
            return f"{site}/{project}{issues}/{number}"
        if _TRACKER_KEY.fullmatch(issue) and self.template and not _PROJECT_ISSUES.fullmatch(self.template):
            return self.template.replace("{id}", issue)
        return issue

    def new_issue(self, entry: Entry) -> str | None:
        """A link that opens a prefilled issue on GitHub or GitLab."""
        home = _PROJECT_ISSUES.fullmatch(self.template)
        if home is None:
            return None
        title = f"Flaky GPU test: {entry.test}"
        body = "\n\n".join(filter(None, (entry.reason, entry.error_label))) or "In quarantine."
        on_gitlab = home["issues"].startswith("/-") or "gitlab" in home["site"]
        if on_gitlab:
            names = ("issue[title]", "issue[description]")
        else:
            names = ("title", "body")
        query = {name: text[:_PREFILLED_CHARACTERS] for name, text in zip(names, (title, body), strict=True)}
        return f"{self.template.rstrip('/').replace('{id}', 'new')}?{urlencode(query, quote_via=quote)}"


def issue_url_of_checkout(root: Path, environ: Mapping[str, str]) -> str:
    remotes = _remotes(root)
    # In a fork, the issues are upstream's.
    for remote in (remotes.get("upstream"), remotes.get("origin"), *remotes.values()):
        if remote and (project := _web_address(remote)):
            host = urlsplit(project).hostname or ""
            on_gitlab = "gitlab" in host or host == environ.get("CI_SERVER_HOST")
            return project + ("/-/issues/{id}" if on_gitlab else "/issues/{id}")
    # A container often has the sources without git.
    if environ.get("GITHUB_SERVER_URL") and environ.get("GITHUB_REPOSITORY"):
        return f"{environ['GITHUB_SERVER_URL']}/{environ['GITHUB_REPOSITORY']}/issues/{{id}}"
    if not environ.get("CI_PROJECT_URL"):
        return ""
    return f"{environ['CI_PROJECT_URL']}/-/issues/{{id}}"


def _remotes(root: Path) -> dict[str, str]:
    try:
        urls = run_git("config", "--get-regexp", r"^remote\..*\.url$", folder=root, timeout=10)
    except GitError:
        return {}
    return dict(re.findall(r"^remote\.(.+?)\.url (.+)$", urls, re.MULTILINE))


def _web_address(remote: str) -> str | None:
    """CI checkouts keep a token in the remote's URL; it is left behind here."""
    if scp_style := re.fullmatch(r"(?:[^@/]+@)?([^:/]{2,}):(?!//)(.+)", remote):
        remote = f"ssh://{scp_style[1]}/{scp_style[2]}"
    try:
        url = urlsplit(remote)
        on_the_web = url.scheme in ("http", "https")
        port = ""
        if on_the_web and url.port:
            port = f":{url.port}"
    except ValueError:
        return None
    project = url.path.strip("/").removesuffix(".git")
    if not url.hostname or not project or url.scheme == "file":
        return None
    return f"{url.scheme if on_the_web else 'https'}://{url.hostname}{port}/{project}"
