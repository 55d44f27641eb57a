import pytest

from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.sync.tracker import IssueId, find_address, find_token

GITHUB = "https://github.com/o/r/issues/{id}"
ENTERPRISE = "https://git.example/o/r/issues/{id}"
GITLAB = "https://gitlab.com/g/s/r/-/issues/{id}"
UNDER_A_PATH = "https://git.example/lab/g/r/-/issues/{id}"
ACTIONS = {"GITHUB_SERVER_URL": "https://git.example", "GITHUB_API_URL": "https://api.git.example"}


@pytest.mark.parametrize(
    ("issue_url", "api_url", "environ", "expected"),
    [
        (GITHUB, None, {}, "github o/r https://api.github.com"),
        ("https://WWW.GitHub.com/o/r/issues/{id}/", None, {}, "github o/r https://api.github.com"),
        (GITHUB, None, ACTIONS, "github o/r https://api.github.com"),
        (ENTERPRISE, None, {}, "github o/r https://git.example/api/v3"),
        (ENTERPRISE, None, ACTIONS, "github o/r https://api.git.example"),
        (ENTERPRISE, "https://git.example/api/v4/", {}, "gitlab o/r https://git.example/api/v4"),
        ("https://x.ghe.com/o/r/issues/{id}", None, {}, "github o/r https://api.x.ghe.com"),
        (GITLAB, None, {}, "gitlab g/s/r https://gitlab.com/api/v4"),
        (UNDER_A_PATH, "https://git.example/lab/api/v4", {}, "gitlab g/r https://git.example/lab/api/v4"),
        (
            UNDER_A_PATH,
            None,
            {"CI_API_V4_URL": "https://git.example/lab/api/v4"},
            "gitlab g/r https://git.example/lab/api/v4",
        ),
    ],
)
def test_the_address(issue_url, api_url, environ, expected):
    address = find_address(issue_url, api_url, environ)
    assert f"{address.kind} {address.project} {address.api}" == expected


@pytest.mark.parametrize(
    ("issue_url", "api_url"),
    [
        ("", None),
        ("https://jira.example/browse/{id}", None),
        ("https://github.com@other.example/o/r/issues/{id}", None),
        (GITHUB, "git.example/api/v3"),
        (GITHUB, "https://me:hunter2@git.example/api/v3"),
        (GITHUB, "https://git.example:port"),
    ],
)
def test_an_unusable_address_is_refused(issue_url, api_url):
    with pytest.raises(InputError, match=r"issue_url|--api-url") as raised:
        find_address(issue_url, api_url, {})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("https://github.com/o/r/issues/7#issuecomment-1", IssueId("o/r", 7)),
        ("http://www.GitHub.com/other/.repo/pull/7/files?w=1", IssueId("other/.repo", 7)),
        ("https://github.com.other.example/o/r/issues/7", None),
        ("https://github.com@other.example/o/r/issues/7", None),
        ("https://github.com:8443/o/r/issues/7", None),
        ("https://github.com/../../user/issues/7", None),
        ("https://github.com/o/%2e%2e/issues/7", None),
        ("https://github.com/o/r/discussions/7", None),
        ("OPS-7", None),
    ],
)
def test_which_links_are_the_trackers(link, expected):
    assert find_address(GITHUB, None, {}).issue_at(link) == expected


@pytest.mark.parametrize(
    ("issue_url", "api_url", "environ", "expected"),
    [
        (GITHUB, None, {}, "hub"),
        (GITHUB, None, {"GPUFLAKY_TOKEN": " own\n"}, "own"),
        (GITHUB, None, ACTIONS, None),
        (ENTERPRISE, None, {}, None),
        (ENTERPRISE, None, {"GPUFLAKY_TOKEN": "own"}, "own"),
        (ENTERPRISE, None, ACTIONS, "hub"),
        (ENTERPRISE, "https://git.example/api/v3", {}, "hub"),
        (GITLAB, None, {}, "lab"),
        (UNDER_A_PATH, None, {}, None),
    ],
)
def test_a_customary_token_does_not_follow_the_registry_elsewhere(issue_url, api_url, environ, expected):
    environ = {"GITHUB_TOKEN": "hub", "GITLAB_TOKEN": "lab"} | environ
    assert find_token(find_address(issue_url, api_url, environ), environ) == expected


@pytest.mark.parametrize(
    ("issue_url", "token"), [(GITHUB, "hun\nter2"), (ENTERPRISE.replace("s:", ":"), "ter2")]
)
def test_a_token_that_cannot_be_sent_safely_is_refused_unshown(issue_url, token):
    with pytest.raises(InputError) as raised:
        find_token(find_address(issue_url, None, {}), {"GPUFLAKY_TOKEN": token})
    assert "ter2" not in str(raised.value)
