"""Turn issue references into links."""

import os
import re
import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit

from pytest_gpuflaky.quarantine.entry import Entry

_PROJECT_ISSUES = re.compile(r"(?P<site>https?://[^/]+)/.+?(?P<issues>(?:/-)?/issues)/\{id\}/?")
_TRACKER_KEY = re.compile(r"[A-Za-z][A-Za-z0-9_]*-[0-9]+")
# Browsers and trackers refuse very long links.
_PREFILLED_CHARACTERS = 200


class Links:
    """`issue_url` is the registry's. Without it, git is asked once, when a link is first needed."""

    def __init__(self, root: Path, issue_url: str | None = None) -> None:
        self._root = root
        self._configured = issue_url

    @cached_property
    def template(self) -> str:
        """A URL with `{id}` in it, or empty if the project has no known tracker."""
        return issue_url_of_checkout(self._root, os.environ) if self._configured is None else self._configured

    def resolve(self, issue: str | None) -> str | None:
        """The full link where one can be made, else the reference as it is."""
        if issue is None or "://" in issue:
            return issue
        project, hash_sign, number = issue.rpartition("#")
        if hash_sign and number.isdigit() and not project:
            return self.template.replace("{id}", number) or issue
        if hash_sign and number.isdigit() and re.fullmatch(r"[\w.-]+(/[\w.-]+)+", project):
            home = _PROJECT_ISSUES.fullmatch(self.template)
            site, issues = (home["site"], home["issues"]) if home else ("https://github.com", "/issues")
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
        names = ("issue[title]", "issue[description]") if on_gitlab else ("title", "body")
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
    return f"{environ['CI_PROJECT_URL']}/-/issues/{{id}}" if environ.get("CI_PROJECT_URL") else ""


def _remotes(root: Path) -> dict[str, str]:
    command = ["git", "-C", str(root), "config", "--get-regexp", r"^remote\..*\.url$"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(re.findall(r"^remote\.(.+?)\.url (.+)$", done.stdout, re.MULTILINE))


def _web_address(remote: str) -> str | None:
    """CI checkouts keep a token in the remote's URL; it is left behind here."""
    if scp_style := re.fullmatch(r"(?:[^@/]+@)?([^:/]{2,}):(?!//)(.+)", remote):
        remote = f"ssh://{scp_style[1]}/{scp_style[2]}"
    try:
        url = urlsplit(remote)
        on_the_web = url.scheme in ("http", "https")
        port = f":{url.port}" if on_the_web and url.port else ""
    except ValueError:
        return None
    project = url.path.strip("/").removesuffix(".git")
    if not url.hostname or not project or url.scheme == "file":
        return None
    return f"{url.scheme if on_the_web else 'https'}://{url.hostname}{port}/{project}"
