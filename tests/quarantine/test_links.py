import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest

from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.registry import Links, issue_url_of_checkout

GITHUB = "https://github.com/org/repo/issues/{id}"
GITLAB = "https://git.example.org/group/sub/repo/-/issues/{id}"
JIRA = "https://jira.example.org/browse/{id}"


def checkout(folder, **remotes):
    subprocess.run(["git", "init", "-q", folder], check=True)
    for name, url in remotes.items():
        subprocess.run(["git", "-C", folder, "remote", "add", name, url], check=True)
    return folder


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("git@github.com:org/repo.git", GITHUB),
        ("https://x-access-token:s3cret@github.com/org/repo", GITHUB),
        ("ssh://git@github.com:22/org/repo.git/", GITHUB),
        ("https://gitlab.example.org:8443/a/b/c.git", "https://gitlab.example.org:8443/a/b/c/-/issues/{id}"),
        ("/srv/git/repo.git", ""),
        ("file://localhost/srv/repo.git", ""),
    ],
)
def test_the_default_link_comes_from_the_remote_without_its_token(tmp_path, remote, expected):
    assert issue_url_of_checkout(checkout(tmp_path, origin=remote), {}) == expected


def test_a_fork_links_upstream(tmp_path):
    checkout(tmp_path, origin="git@github.com:me/repo.git", upstream="git@github.com:org/repo.git")
    assert issue_url_of_checkout(tmp_path, {}) == GITHUB


def test_with_no_remote_the_ci_service_names_the_project(tmp_path):
    environ = {"GITHUB_SERVER_URL": "https://github.com", "GITHUB_REPOSITORY": "org/repo"}
    assert issue_url_of_checkout(checkout(tmp_path), environ) == GITHUB


@pytest.mark.parametrize(
    ("template", "issue", "expected"),
    [
        (GITHUB, "#12", "https://github.com/org/repo/issues/12"),
        (GITHUB, "other/lib#12", "https://github.com/other/lib/issues/12"),
        (GITLAB, "a/b/c#12", "https://git.example.org/a/b/c/-/issues/12"),
        ("", "other/lib#12", "https://github.com/other/lib/issues/12"),
        ("", "#12", "#12"),
        (GITHUB, "https://example.org/bug#12", "https://example.org/bug#12"),
        (JIRA, "GPU-12", "https://jira.example.org/browse/GPU-12"),
        (GITHUB, "GPU-12", "GPU-12"),
    ],
)
def test_references_become_links(tmp_path, template, issue, expected):
    assert Links(tmp_path, template).resolve(issue) == expected


@pytest.mark.parametrize(("template", "title"), [(GITHUB, "title"), (GITLAB, "issue[title]")])
def test_the_new_issue_link_is_prefilled(tmp_path, template, title):
    link = Links(tmp_path, template).new_issue(Entry("a.py::test_b[x&y #1]", error=("709",)))
    assert link.startswith(template.replace("{id}", "new?"))
    assert parse_qs(urlsplit(link).query)[title] == ["Flaky GPU test: a.py::test_b[x&y #1]"]
    assert "CUDA_ERROR_CONTEXT_IS_DESTROYED" in link
    assert Links(tmp_path, JIRA).new_issue(Entry("a.py")) is None
