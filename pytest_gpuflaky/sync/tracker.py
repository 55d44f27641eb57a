"""Issues on GitHub and GitLab, whose APIs differ in little but their words."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal
from urllib.parse import quote

from pytest_gpuflaky.sync.address import Address, IssueId
from pytest_gpuflaky.sync.client import Client

State = Literal["open", "closed", "not_planned", "duplicate", "moved", "gone"]

# GitHub asks for a second between requests that create something.
_FILING_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class IssueStatus:
    state: State
    detail: str = ""
    new_link: str | None = None


_CLOSED = IssueStatus("closed", "run the test in quarantine, and let `gpuflaky release` judge the fix")
_NOT_PLANNED = IssueStatus("not_planned", "closed with no fix; keep the entry under an open issue")
_DUPLICATE = IssueStatus("duplicate", "closed with no fix; point the entry at the original issue")
_MOVED_OUT_OF_SIGHT = IssueStatus("moved", "open the link, and put the new one in the entry")
_MISSING = {
    403: IssueStatus("gone", "the token may not read it, which says nothing of a fix"),
    404: IssueStatus("gone", "not found, or private to this token, which says nothing of a fix"),
    410: IssueStatus("gone", "deleted, which says nothing of a fix"),
    451: IssueStatus("gone", "taken down, which says nothing of a fix"),
}


class Tracker:
    def __init__(self, address: Address, client: Client) -> None:
        self.address, self._client = address, client
        self._on_gitlab = address.kind == "gitlab"
        self._text_key = "description" if self._on_gitlab else "body"
        self._has_filed = False

    def status(self, issue: IssueId) -> IssueStatus:
        response = self._client.get(f"{self._issues_of(issue.project)}/{issue.number}")
        if response.status in _MISSING:
            return _MISSING[response.status]
        if response.status in (301, 308):
            return _MOVED_OUT_OF_SIGHT
        found = self._client.json_of(response, dict)
        if found.get("state") not in ("open", "opened", "closed"):
            raise self._client.not_the_api()
        status = _status_of(found)
        now = self.address.issue_at(str(found.get("html_url") or found.get("web_url")))
        if now and (now.project.lower(), now.number) != (issue.project.lower(), issue.number):
            link = self.address.link_to(now)
            return IssueStatus("moved", f"now {link}, which is {status.state.replace('_', ' ')}", link)
        return status

    def texts(self, closed_since: date) -> Iterator[tuple[str, str]]:
        """The link and text of each open issue, newest first, then of those closed of late.

        Not through the search API: its index lags, so it would miss an issue filed just before a crash.
        """
        since = {"updated_after" if self._on_gitlab else "since": f"{closed_since}T00:00:00Z"}
        for query in ({"state": "opened" if self._on_gitlab else "open"}, {"state": "closed", **since}):
            for found in self._client.pages(self._issues_of(self.address.project), query):
                if "pull_request" not in found:
                    yield self._link(found), str(found.get(self._text_key) or "")

    def file(self, title: str, text: str) -> str:
        """Returns the new issue's link."""
        if self._has_filed and not self._on_gitlab:
            time.sleep(_FILING_PAUSE_SECONDS)
        self._has_filed = True
        content = {"title": title, self._text_key: text}
        return self._link(self._client.post(self._issues_of(self.address.project), content))

    def _issues_of(self, project: str) -> str:
        return (
            f"/projects/{quote(project, safe='')}/issues" if self._on_gitlab else f"/repos/{project}/issues"
        )

    def _link(self, found: dict[str, Any]) -> str:
        number = found.get("iid" if self._on_gitlab else "number")
        if not isinstance(number, int):
            raise self._client.not_the_api()
        issue = self.address.issue_at(str(found.get("html_url") or found.get("web_url")))
        return self.address.link_to(issue or IssueId(self.address.project, number))


def _status_of(found: dict[str, Any]) -> IssueStatus:
    match found:
        case {"state": "open" | "opened"}:
            return IssueStatus("open")
        case {"moved_to_id": int()}:
            return _MOVED_OUT_OF_SIGHT
        case {"state_reason": "duplicate"} | {"_links": {"closed_as_duplicate_of": str()}}:
            return _DUPLICATE
        # GitHub serves a pull request as an issue. One that was never merged fixed nothing.
        case {"state_reason": "not_planned"} | {"pull_request": {"merged_at": None}}:
            return _NOT_PLANNED
    return _CLOSED
