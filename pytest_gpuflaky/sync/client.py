"""HTTP for one API: pages, rate limits and redirects, and no request to any other host."""

import email.utils
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import httpx

from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.sync.address import origin

TIMEOUT_SECONDS = 30.0
MAX_WAIT_SECONDS = 300.0
MAX_TRIES = 4
MAX_REDIRECTS = 5
_RETRY_SECONDS = 1.0
_UNSTATED_WAIT_SECONDS = 60.0


class Client:
    """Raises InputError when the tracker cannot be used. `on_wait` hears of each pause for a rate limit."""

    def __init__(self, api: str, token: str | None, on_wait: Callable[[str], None]) -> None:
        self.api, self._token, self._on_wait = api, token, on_wait
        headers = {"User-Agent": "pytest-gpuflaky", "Accept": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            self._http = httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=False)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"Check the proxy and SSL_CERT variables: {error}") from None

    def close(self) -> None:
        self._http.close()

    def get(self, path: str) -> httpx.Response:
        """Any answer, a redirect to another host included. `history` has the redirects that were followed."""
        return self._request("GET", self.api + path)

    def post(self, path: str, content: Mapping[str, str]) -> dict[str, Any]:
        created: dict[str, Any] = self.json_of(self._request("POST", self.api + path, content), dict)
        return created

    def pages(self, path: str, query: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        """Every item, or an InputError: a list that ended early could get an issue filed twice."""
        url: httpx.URL | None = httpx.URL(self.api + path, params={**query, "per_page": "100"})
        seen = set()
        while url is not None:
            if url in seen or not self._is_ours(url):
                raise InputError(f"The pages of {self.api}{path} lead in a circle, or to another host.")
            seen.add(url)
            response = self._request("GET", url)
            yield from (item for item in self.json_of(response, list) if isinstance(item, dict))
            url = _next_page(response)

    def json_of(self, response: httpx.Response, kind: type[Any]) -> Any:
        if not response.is_success:
            raise self._refusal(response)
        try:
            content = response.json()
        except ValueError:
            content = None
        if not isinstance(content, kind):
            raise self.not_the_api()
        return content

    def not_the_api(self) -> InputError:
        return InputError(f"{self.api} does not answer as GitHub's or GitLab's API does. Check --api-url.")

    def _is_ours(self, url: httpx.URL) -> bool:
        return origin(str(url)) == origin(self.api)

    def _request(
        self, method: str, url: httpx.URL | str, content: Mapping[str, str] | None = None
    ) -> httpx.Response:
        history: list[httpx.Response] = []
        while len(history) <= MAX_REDIRECTS:
            response = self._send(method, url, content)
            response.history = list(history)
            following = response.next_request
            # After a 301 or 302 a POST would become a GET, which files nothing.
            if following is None or following.method != method or not self._is_ours(following.url):
                return response
            history.append(response)
            url = following.url
        raise InputError(f"{self.api} redirects in a circle. Check --api-url.")

    def _send(self, method: str, url: httpx.URL | str, content: Mapping[str, str] | None) -> httpx.Response:
        tries = 0
        while True:
            tries += 1
            # A POST that failed may still have filed its issue. The next run looks before it files.
            may_repeat = method == "GET" and tries < MAX_TRIES
            try:
                response = self._http.request(method, url, json=content)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                if not may_repeat or isinstance(error, httpx.ConnectError | httpx.TimeoutException):
                    raise InputError(
                        f"{self.api} did not answer: {self._safe(str(error) or type(error).__name__)}. "
                        "It is safe to run this again."
                    ) from None
            else:
                if (seconds := throttled_for(response, time.time())) is not None:
                    self._wait_out(seconds, tries)
                    continue
                if not (response.is_server_error and may_repeat):
                    return response
            time.sleep(_RETRY_SECONDS * tries)

    def _wait_out(self, seconds: float, tries: int) -> None:
        if seconds > MAX_WAIT_SECONDS or tries >= MAX_TRIES:
            cure = "" if self._token else ", or set GPUFLAKY_TOKEN for a higher limit"
            raise InputError(f"The rate limit of {self.api} is used up. Try again in {seconds:.0f} s{cure}.")
        self._on_wait(f"Waiting {seconds:.0f} s for the tracker's rate limit.")
        time.sleep(seconds)

    def _refusal(self, response: httpx.Response) -> InputError:
        said = re.search(r'"(?:message|error)"\s*:\s*"([^"]*)"', response.text)
        cure = "It is safe to run this again."
        if response.status_code in (401, 403, 404):
            cure = (
                "Check issue_url, and that GPUFLAKY_TOKEN holds a token that may read and write its issues."
            )
        elif response.is_redirect:
            cure = "The project has moved, or the address is wrong: update issue_url or --api-url."
        return InputError(
            f"{response.request.method} {self._safe(str(response.url.copy_with(query=None)))} "
            f"was answered with {response.status_code}{f' ({self._safe(said[1])})' if said else ''}. {cure}"
        )

    def _safe(self, text: str) -> str:
        """The server's words, fit for a terminal and a CI log."""
        text = text.replace(self._token, "***") if self._token else text
        return re.sub(r"[^ -~]|#", " ", text)[:300]


def throttled_for(response: httpx.Response, now: float) -> float | None:
    """How many seconds the tracker wants us to wait, or None if this answer is not about a rate limit."""
    headers = response.headers
    spent = "0" in (headers.get("x-ratelimit-remaining"), headers.get("ratelimit-remaining"))
    says_so = spent or "retry-after" in headers or "rate limit" in response.text[:1000].lower()
    if response.status_code != 429 and not (response.status_code == 403 and says_so):
        return None
    after = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    # The reset time is on the tracker's clock, which a CI machine's need not agree with.
    now = _timestamp(headers.get("date", "")) or now
    reset = headers.get("x-ratelimit-reset") or headers.get("ratelimit-reset") or ""
    until = _timestamp(after) or (float(reset) if spent and reset.isdecimal() else None)
    return _UNSTATED_WAIT_SECONDS if until is None else max(until - now, 0) + 1


def _timestamp(http_date: str) -> float | None:
    parts = email.utils.parsedate_tz(http_date)
    return email.utils.mktime_tz(parts) if parts else None


def _next_page(response: httpx.Response) -> httpx.URL | None:
    # Behind a proxy, GitLab's Link can name another host than the one asked; its page number is as good.
    if page := response.headers.get("x-next-page"):
        return response.url.copy_set_param("page", page)
    link = response.links.get("next", {}).get("url")
    return response.url.join(link) if link else None
