"""Proxies and certificates, as the environment sets them."""

import shutil
import ssl
import subprocess

import pytest

from pytest_gpuflaky.sync.tracker import proxy_for

only_github = pytest.mark.parametrize("tracker", ["github"], indirect=True)


@pytest.mark.parametrize(
    ("api", "proxies", "expected"),
    [
        ("https://git.example", {"https": "a:1", "all": "b"}, "http://a:1"),
        ("https://git.example", {"http": "a", "all": "https://b"}, "https://b"),
        ("https://git.example", {"http": "a"}, None),
        *(
            ("https://git.example/api", {"all": "a", "no": f"other, {name}"}, None)
            for name in ("*", "GIT.example", "example", ".example", "git.example:443", "https://git.example")
        ),
        *(
            ("https://git.example/api", {"all": "a", "no": name}, "http://a")
            for name in ("", "it.example", ".git.example", "git.example:8443", "http://git.example")
        ),
        ("http://[::1]:80", {"all": "a", "no": "::1"}, None),
    ],
)
def test_which_proxy_serves(api, proxies, expected):
    assert proxy_for(api, proxies) == expected


@only_github
def test_a_proxy_gets_the_request_and_its_own_login(tracker, stranger, registry, sync):
    registry({"issue": stranger.add()})
    result = sync(no_proxy=None, NO_PROXY=None, http_proxy=stranger.site.replace("//", "//me:p%40ss@"))
    assert (result.exit_code, tracker.requests) == (0, [])
    assert [request.proxy_authorization for request in stranger.requests] == ["Basic bWU6cEBzcw=="]


@only_github
@pytest.mark.parametrize(
    "variables", [{"SSL_CERT_FILE": "gone.pem"}, {"http_proxy": "http://me:hunter2@127.0.0.1:port"}]
)
def test_an_unusable_variable_is_named_without_its_password(tracker, registry, sync, variables):
    registry({"issue": 1})
    result = sync(no_proxy=None, NO_PROXY=None, **variables)
    assert (result.exit_code, tracker.requests) == (2, [])
    assert "proxy and SSL_CERT" in result.output
    assert "hunter2" not in result.output


@only_github
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_private_certificate_is_trusted_only_on_request(suite, tracker, registry, sync):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=tracker "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out own.pem"
    )
    subprocess.run(command.split(), cwd=suite.root, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(suite.root / "own.pem", suite.root / "key.pem")
    accept = tracker.get_request

    def accept_with_tls():
        connection, address = accept()
        connection.settimeout(30)
        return context.wrap_socket(connection, server_side=True), address

    tracker.get_request, tracker.api = accept_with_tls, tracker.api.replace("http:", "https:")
    registry({"issue": tracker.add()})
    result = sync()
    assert (result.exit_code, tracker.requests) == (2, [])
    assert "CERTIFICATE_VERIFY_FAILED" in result.output
    assert sync(SSL_CERT_FILE="own.pem").exit_code == 0
