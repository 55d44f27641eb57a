"""A project's tracker, GitHub or GitLab: where it is, which token may go there, and how to ask it.

`find_address` and `find_token` decide with no network. `Client` speaks HTTP, and `Tracker` knows the two
APIs, which differ in little but their words.
"""

import email.utils
import json
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal
from urllib.parse import parse_qsl, quote, unquote, urlencode, urljoin, urlsplit

import urllib3

from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.redaction import redactor

TIMEOUT_SECONDS = 30.0
MAX_WAIT_SECONDS = 300.0
MAX_TRIES = 4
MAX_REDIRECTS = 5
_RETRY_SECONDS = 1.0
_UNSTATED_WAIT_SECONDS = 60.0
# GitHub asks for a second between requests that create something.
_FILING_PAUSE_SECONDS = 1.0

State = Literal["open", "closed", "not_planned", "duplicate", "moved", "gone"]
Kind = Literal["github", "gitlab"]

_PUBLIC_APIS = {"github": "https://api.github.com", "gitlab": "https://gitlab.com/api/v4"}
_PROJECT = r"(?P<project>(?:(?!\.+/)[\w.][\w.-]*/){2,}?)"
_ISSUE_PATH = re.compile(
    rf"/{_PROJECT}(?:-/)?(?:issues|pull|work_items)/(?P<number>[0-9]{{1,12}})(?:/.*)?", re.ASCII
)


@dataclass(frozen=True)
class IssueId:
    project: str
    number: int


@dataclass(frozen=True)
class Address:
    """A project's tracker: where people see it, and where its API is."""

    kind: Kind
    site: str
    """The web root, which may have a path: GitLab can be installed under one."""
    project: str
    api: str
    is_vouched_for: bool
    """Whether `api` came from the user, the CI system or the tracker's maker, not from the checkout."""

    def issue_at(self, link: str) -> IssueId | None:
        """None for a link that is not to an issue on this tracker."""
        return _issue_at(self.site, link)

    def link_to(self, issue: IssueId) -> str:
        page = "-/issues" if self.kind == "gitlab" else "issues"
        return f"{self.site}/{issue.project}/{page}/{issue.number}"


def origin(url: str) -> tuple[str, str, int] | None:
    """Scheme, host and port. None for anything but a plain http or https URL."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        return None
    is_plain = parts.scheme in ("http", "https") and not re.search(r"[@\\\s]", parts.netloc)
    if is_plain and parts.hostname:
        return (parts.scheme, parts.hostname, port)
    return None


def find_address(issue_url: str, api_url: str | None, environ: Mapping[str, str]) -> Address:
    """`issue_url` is the project's link to an issue, with `{id}` in it."""
    if api_url is not None and (origin(api_url) is None or re.search(r"[?#\s]", api_url)):
        raise InputError(
            "--api-url must be like https://HOST/api/v3 or https://HOST/api/v4, with no login in it."
        )
    link = issue_url.replace("{id}", "1")
    api = (api_url or "").rstrip("/")
    if origin(link) is None:
        raise _no_tracker("The project's issue tracker is not known")
    parts = urlsplit(link)
    on_gitlab = "/-/" in parts.path or "gitlab" in parts.netloc.lower() or api.endswith("/api/v4")
    kind: Kind = "github"
    if on_gitlab and not api.endswith("/api/v3"):
        kind = "gitlab"
    site = f"{parts.scheme}://{parts.netloc.lower()}".replace("://www.github.com", "://github.com")
    ci_api = _api_of_ci(kind, site, environ)
    root = (api or ci_api).removesuffix("/api/v4")
    if kind == "gitlab" and root and link.startswith(f"{root}/"):
        site = root
    home = _issue_at(site, link)
    if home is None or (kind == "github" and home.project.count("/") != 1):
        raise _no_tracker(f"{issue_url} is not a GitHub or GitLab project's, and sync knows no other tracker")
    chosen = api or ci_api or _usual_api(kind, site)
    is_vouched_for = bool(api or ci_api) or chosen == _PUBLIC_APIS[kind]
    return Address(kind, site, home.project, chosen, is_vouched_for)


def find_token(address: Address, environ: Mapping[str, str]) -> str | None:
    """A pull request can change `issue_url`, so tokens that were set for other programs do not follow it."""
    names = ["GPUFLAKY_TOKEN"]
    if address.is_vouched_for and address.kind == "gitlab":
        names.append("GITLAB_TOKEN")
    elif address.is_vouched_for:
        # In one GitHub's CI, the job's token is not for another GitHub.
        jobs_api = environ.get("GITHUB_API_URL") or address.api
        if origin(jobs_api) == origin(address.api):
            names += ["GH_TOKEN", "GITHUB_TOKEN"]
    for name in names:
        if token := environ.get(name, "").strip():
            if not re.fullmatch(r"[!-~]+", token):
                raise InputError(f"{name} holds a space or a character that no token has. Set it again.")
            _refuse_clear_text(address)
            return token
    return None


def _refuse_clear_text(address: Address) -> None:
    parts = urlsplit(address.api)
    is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    if parts.scheme == "http" and not is_local and not address.is_vouched_for:
        raise InputError(
            f"The token would go to {address.api} unencrypted. "
            "Use https in issue_url, or confirm with --api-url."
        )


def _issue_at(site: str, link: str) -> IssueId | None:
    site_origin = origin(site)
    link_origin = origin(link)
    if site_origin is None or link_origin is None:
        return None
    _, site_host, site_port = site_origin
    _, link_host, link_port = link_origin
    if link_host not in (site_host, f"www.{site_host}"):
        return None
    # People write http for a site that redirects to https.
    if site_port != link_port and {site_port, link_port} != {80, 443}:
        return None
    root = urlsplit(site).path
    path = urlsplit(link).path
    found = None
    if path.startswith(root):
        found = _ISSUE_PATH.fullmatch(path.removeprefix(root))
    if not found:
        return None
    return IssueId(found["project"].rstrip("/"), int(found["number"]))


def _api_of_ci(kind: Kind, site: str, environ: Mapping[str, str]) -> str:
    """The API that the CI job was told of, if the job runs on this very tracker."""
    if kind == "github":
        api = environ.get("GITHUB_API_URL", "")
        server = environ.get("GITHUB_SERVER_URL") or "https://github.com"
    else:
        api = environ.get("CI_API_V4_URL", "")
        server = environ.get("CI_SERVER_URL") or api
    if origin(api) and origin(server) == origin(site):
        return api.rstrip("/")
    return ""


def _usual_api(kind: Kind, site: str) -> str:
    if kind == "gitlab":
        return f"{site}/api/v4"
    host = urlsplit(site).netloc
    if host == "github.com" or host.endswith(".ghe.com"):
        return f"https://api.{host}"
    return f"{site}/api/v3"


def _no_tracker(problem: str) -> InputError:
    return InputError(
        f"{problem}. At the top of the registry, write "
        'issue_url = "https://github.com/ORG/REPO/issues/{id}", '
        'or "https://HOST/GROUP/PROJECT/-/issues/{id}" for GitLab.'
    )


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    """By their names in lower case."""
    text: str
    method: str = "GET"
    url: str = ""


class Client:
    """Sends requests to one API, waits out its rate limit, and takes the token to no other host.

    Raises InputError when the tracker cannot be used. `on_wait` hears of each pause for a rate limit.
    """

    def __init__(self, api: str, token: str | None, on_wait: Callable[[str], None]) -> None:
        self.api = api
        self._token = token
        self._on_wait = on_wait
        self._headers = urllib3.make_headers(accept_encoding=True, user_agent="pytest-gpuflaky")
        self._headers["Accept"] = "application/json"
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        try:
            self._http = _connections(proxy_for(api, urllib.request.getproxies()))
        except (OSError, ValueError, ImportError) as error:
            # The others' messages may quote the proxy's URL, with its password.
            why = error if isinstance(error, OSError | ImportError) else "the proxy's URL cannot be used"
            raise InputError(f"Check the proxy and SSL_CERT variables: {why}") from None

    def close(self) -> None:
        self._http.clear()

    def get(self, path: str) -> Response:
        """Any answer, a redirect to another host included."""
        return self._request("GET", self.api + path)

    def post(self, path: str, content: Mapping[str, str]) -> dict[str, Any]:
        created: dict[str, Any] = self.json_of(self._request("POST", self.api + path, content), dict)
        return created

    def pages(self, path: str, query: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        """Every item, or an InputError: a list that ended early could get an issue filed twice."""
        url: str | None = _with_query(self.api + path, {**query, "per_page": "100"})
        seen = set()
        while url is not None:
            if url in seen or not self._is_ours(url):
                raise InputError(f"The pages of {self.api}{path} lead in a circle, or to another host.")
            seen.add(url)
            response = self._request("GET", url)
            yield from (item for item in self.json_of(response, list) if isinstance(item, dict))
            url = _next_page(response)

    def json_of(self, response: Response, kind: type[Any]) -> Any:
        if not 200 <= response.status < 300:
            raise self._refusal(response)
        try:
            content = json.loads(response.text)
        except ValueError:
            content = None
        if not isinstance(content, kind):
            raise self.not_the_api()
        return content

    def not_the_api(self) -> InputError:
        return InputError(f"{self.api} does not answer as GitHub's or GitLab's API does. Check --api-url.")

    def _is_ours(self, url: str) -> bool:
        return origin(url) == origin(self.api)

    def _request(self, method: str, url: str, content: Mapping[str, str] | None = None) -> Response:
        # After a 301, 302 or 303 a POST would become a GET, which files nothing.
        redirects = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
        for _ in range(MAX_REDIRECTS + 1):
            response = self._send(method, url, content)
            if response.status in redirects:
                location = response.headers.get("location")
            else:
                location = None
            if not location:
                return response
            url = _joined(url, location)
            if not self._is_ours(url):
                return response
        raise InputError(f"{self.api} redirects in a circle. Check --api-url.")

    def _send(self, method: str, url: str, content: Mapping[str, str] | None) -> Response:
        tries = 0
        while True:
            tries += 1
            # A POST that failed may still have filed its issue. The next run looks before it files.
            may_repeat = method == "GET" and tries < MAX_TRIES
            try:
                response = self._exchange(method, url, content)
            except urllib3.exceptions.HTTPError as error:
                if not (may_repeat and isinstance(error, urllib3.exceptions.ProtocolError)):
                    raise InputError(
                        f"{self.api} did not answer: {self._safe(str(error) or type(error).__name__)}. "
                        "It is safe to run this again."
                    ) from None
            else:
                if (seconds := throttled_for(response, time.time())) is not None:
                    self._wait_out(seconds, tries)
                    continue
                if not (response.status >= 500 and may_repeat):
                    return response
            time.sleep(_RETRY_SECONDS * tries)

    def _exchange(self, method: str, url: str, content: Mapping[str, str] | None) -> Response:
        answer = self._http.request(
            method,
            # The host is spelt as in `api`, so no quirk of urllib3's parser can lead the token elsewhere.
            urlsplit(url)._replace(netloc=urlsplit(self.api).netloc, fragment="").geturl(),
            body=json.dumps(content).encode() if content else None,
            headers=self._headers | ({"Content-Type": "application/json"} if content else {}),
            timeout=TIMEOUT_SECONDS,
            retries=False,
            redirect=False,
        )
        headers = {name.lower(): answer.headers[name] for name in answer.headers}
        return Response(answer.status, headers, answer.data.decode(errors="replace"), method, url)

    def _wait_out(self, seconds: float, tries: int) -> None:
        if seconds > MAX_WAIT_SECONDS or tries >= MAX_TRIES:
            cure = ", or set GPUFLAKY_TOKEN for a higher limit"
            if self._token:
                cure = ""
            raise InputError(f"The rate limit of {self.api} is used up. Try again in {seconds:.0f} s{cure}.")
        self._on_wait(f"Waiting {seconds:.0f} s for the tracker's rate limit.")
        time.sleep(seconds)

    def _refusal(self, response: Response) -> InputError:
        said = re.search(r'"(?:message|error)"\s*:\s*"([^"]*)"', response.text)
        cure = "It is safe to run this again."
        if response.status in (401, 403, 404):
            cure = (
                "Check issue_url, and that GPUFLAKY_TOKEN holds a token that may read and write its issues."
            )
        elif 300 <= response.status < 400:
            cure = "The project has moved, or the address is wrong: update issue_url or --api-url."
        url = self._safe(response.url.partition("?")[0])
        reason = ""
        if said:
            reason = f" ({self._safe(said[1])})"
        return InputError(f"{response.method} {url} was answered with {response.status}{reason}. {cure}")

    def _safe(self, text: str) -> str:
        """The server's words, fit for a terminal and a CI log."""
        # A CI system obeys a line that begins with `##`.
        return re.sub(r"[^ -~]|#", " ", redactor().text(text))[:300]


def throttled_for(response: Response, now: float) -> float | None:
    """How many seconds the tracker wants us to wait, or None if this answer is not about a rate limit."""
    headers = response.headers
    spent = "0" in (headers.get("x-ratelimit-remaining"), headers.get("ratelimit-remaining"))
    says_so = spent or "retry-after" in headers or "rate limit" in response.text[:1000].lower()
    if response.status != 429 and not (response.status == 403 and says_so):
        return None
    after = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    # The reset time is on the tracker's clock, which a CI machine's need not agree with.
    now = _timestamp(headers.get("date", "")) or now
    reset = headers.get("x-ratelimit-reset") or headers.get("ratelimit-reset") or ""
    until = _timestamp(after)
    if until is None and spent and reset.isdecimal():
        until = float(reset)
    if until is None:
        return _UNSTATED_WAIT_SECONDS
    return max(until - now, 0) + 1


def _timestamp(http_date: str) -> float | None:
    parts = email.utils.parsedate_tz(http_date)
    if not parts:
        return None
    return email.utils.mktime_tz(parts)


def _next_page(response: Response) -> str | None:
    # Behind a proxy, GitLab's Link can name another host than the one asked; its page number is as good.
    if page := response.headers.get("x-next-page"):
        return _with_query(response.url, {"page": page})
    link = re.search(r"""<([^<>]*)>[^<]*\brel=["']?next\b""", response.headers.get("link", ""))
    if not link:
        return None
    return _joined(response.url, link[1])


def _with_query(url: str, query: Mapping[str, str]) -> str:
    parts = urlsplit(url)
    return parts._replace(query=urlencode({**dict(parse_qsl(parts.query)), **query})).geturl()


def _joined(url: str, link: str) -> str:
    try:
        return urljoin(url, link)
    except ValueError:
        return link  # It has no origin, so it is not followed.


def proxy_for(api: str, proxies: Mapping[str, str]) -> str | None:
    """`proxies` has the values of HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, by their first words."""
    scheme, host, port = origin(api) or ("", "", 0)
    for entry in proxies.get("no", "").lower().split(","):
        name = re.sub(rf"^(?:{scheme}|all)://|:{port}/?$|/\d*$|[][]", "", entry.strip())
        if name in ("*", host) or (name and host.endswith("." + name.lstrip("*."))):
            return None
    proxy = proxies.get(scheme) or proxies.get("all")
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy


def _connections(proxy: str | None) -> urllib3.PoolManager:
    file = os.environ.get("SSL_CERT_FILE") or None
    folder = os.environ.get("SSL_CERT_DIR") or None
    trust = ssl.create_default_context(cafile=file, capath=None if file else folder)
    if not proxy:
        return urllib3.PoolManager(ssl_context=trust)
    if proxy.startswith("socks"):
        from urllib3.contrib.socks import SOCKSProxyManager

        return SOCKSProxyManager(proxy, ssl_context=trust)
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
    return urllib3.ProxyManager(proxy, proxy_headers=headers, ssl_context=trust, proxy_ssl_context=trust)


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
    """Reads and files a project's issues, in GitHub's words or GitLab's."""

    def __init__(self, address: Address, client: Client) -> None:
        self.address = address
        self._client = client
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
        now = self._issue_in(found)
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
        if self._on_gitlab:
            return f"/projects/{quote(project, safe='')}/issues"
        return f"/repos/{project}/issues"

    def _issue_in(self, found: dict[str, Any]) -> IssueId | None:
        return self.address.issue_at(str(found.get("html_url") or found.get("web_url")))

    def _link(self, found: dict[str, Any]) -> str:
        number = found.get("iid" if self._on_gitlab else "number")
        if not isinstance(number, int):
            raise self._client.not_the_api()
        return self.address.link_to(self._issue_in(found) or IssueId(self.address.project, number))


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
