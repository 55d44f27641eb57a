"""A tracker on loopback that answers as the REST docs of GitHub and GitLab say."""

import json
import re
import threading
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import pytest
from click.testing import CliRunner

from pytest_gpuflaky.cli import main

TOKEN = "s3cret-t0ken"
PAGE_SIZE = 3


@dataclass
class Request:
    method: str
    path: str
    query: dict
    authorization: str | None
    content: dict | None
    proxy_authorization: str | None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(
            self.command,
            url.path,
            dict(parse_qsl(url.query)),
            self.headers.get("Authorization"),
            json.loads(body or "null"),
            self.headers.get("Proxy-Authorization"),
        )
        self.server.requests.append(request)
        answer = self.server.intercept(request) or self.server.answer(request)
        if answer == "hang up":
            return
        status, content, headers = answer
        payload = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(payload), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class FakeTracker(ThreadingHTTPServer):
    token = TOKEN

    def __init__(self, kind):
        super().__init__(("127.0.0.1", 0), Handler)
        self.on_gitlab = kind == "gitlab"
        self.site = f"http://127.0.0.1:{self.server_port}"
        self.api = self.site + ("/api/v4" if self.on_gitlab else "/api/v3")
        self.project = "group/sub/repo" if self.on_gitlab else "org/repo"
        self.text_key = "description" if self.on_gitlab else "body"
        self.issues, self.requests = {}, []
        self.intercept = lambda request: None
        """May give a request another answer: (status, content, headers), or "hang up"."""

    def link(self, number, project=None):
        return f"{self.site}/{project or self.project}{'/-' if self.on_gitlab else ''}/issues/{number}"

    def add(self, state="open", text=None, **fields):
        number = len(self.issues) + 1
        self.issues[number] = {
            "id": 9000 + number,
            "iid" if self.on_gitlab else "number": number,
            "web_url" if self.on_gitlab else "html_url": self.link(number),
            "state": "opened" if self.on_gitlab and state == "open" else state,
            "updated_at": datetime.now(timezone.utc).isoformat(),
            self.text_key: text,
            **fields,
        }
        return number

    def answer(self, request):
        route = r"/api/v4/projects/([^/]+)" if self.on_gitlab else r"/api/v3/repos/([^/]+/[^/]+)"
        found = re.fullmatch(rf"{route}/issues(?:/(\d+))?", request.path)
        if request.authorization not in (f"Bearer {TOKEN}", None if request.method == "GET" else ""):
            return 401, {"message": f"Bad credentials: {request.authorization}"}, {}
        if not found or unquote(found[1]) != self.project or (found[2] and int(found[2]) not in self.issues):
            return 404, {"message": "Not Found"}, {}
        if found[2]:
            return 200, self.issues[int(found[2])], {}
        if request.method == "GET":
            return self.page(request)
        title, text = request.content["title"], request.content[self.text_key]
        if len(title) > 255 or len(text) > 65536:
            return 422, {"message": "Validation Failed"}, {}
        return 201, self.issues[self.add(text=text, title=title)], {}

    def page(self, request):
        query = request.query
        since, page = query.get("updated_after" if self.on_gitlab else "since", ""), int(query.get("page", 1))
        chosen = [
            i for i in self.issues.values() if i["state"] == query["state"] and i["updated_at"] >= since
        ]
        following = f"{self.site}{request.path}?{urlencode(query | {'page': page + 1})}"
        headers = {"Link": f'<{following}>; rel="next"'} if len(chosen) > page * PAGE_SIZE else {}
        if self.on_gitlab:
            headers["X-Next-Page"] = page + 1 if headers else ""
        return 200, chosen[::-1][(page - 1) * PAGE_SIZE : page * PAGE_SIZE], headers

    @property
    def filed(self):
        return [(issue["title"], issue[self.text_key]) for issue in self.issues.values() if "title" in issue]


def serve(kind):
    with FakeTracker(kind) as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.005})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(params=["github", "gitlab"])
def tracker(request):
    yield from serve(request.param)


@pytest.fixture
def stranger():
    """Another server, which must hear nothing."""
    yield from serve("github")


@pytest.fixture
def waits(monkeypatch):
    """The pauses that would have been made."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def registry(suite, tracker):
    def write(*entries):
        tables = [
            "\n[[quarantine]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
            for table in ({"test": f"test_it.py::test_{n}"} | entry for n, entry in enumerate(entries))
        ]
        return suite.write(
            "gpuflaky.toml", f'# Ours.\nissue_url = "{tracker.link("{id}")}"\n' + "".join(tables)
        )

    return write


@pytest.fixture
def sync(suite, tracker, waits, monkeypatch):
    monkeypatch.chdir(suite.root)
    unset = dict.fromkeys(
        [
            "GH_TOKEN",
            "GITHUB_TOKEN",
            "GITLAB_TOKEN",
            "GPUFLAKY_REGISTRY",
            "GPUFLAKY_HISTORY",
            "PYTEST_ADDOPTS",
        ]
    )

    def run(*arguments, token=TOKEN, **variables):
        env = unset | {"GPUFLAKY_TOKEN": token, "no_proxy": "*"} | variables
        command = ["sync", "--api-url", tracker.api, *arguments]
        return CliRunner().invoke(main, command, env=env, catch_exceptions=False)

    return run
