"""Whether a run's code was its commit's, and which branch is the default."""

import json
import os
import subprocess

import pytest

from pytest_gpuflaky.gpu.environment import ci_job_url, commit_and_branch, default_branch, is_edited


def git(folder, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
    subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path):
    for name in ("tests/test_a.py", "kernel.cu", "gpuflaky.toml", "tests/__pycache__/a.pyc"):
        write(tmp_path / "origin" / name, "committed")
    for words in (["init", "-b", "develop"], ["add", "."], ["commit", "-m", "First"]):
        git(tmp_path / "origin", *words)
    return tmp_path / "origin"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("name", "edited"),
    [
        *((name, True) for name in ("kernel.cu", "tests/test_a.py", "tests/test_é.py", "new/test_b.py")),
        *((name, False) for name in ("junit.xml", ".gpuflaky/r.json", ".pytest_cache/v", "gpuflaky.toml")),
        *((name, False) for name in ("tests/__pycache__/a.pyc", "venv/lib/site.py")),
    ],
)
def test_code_is_an_edit_and_what_runs_leave_is_not(repository, name, edited):
    write(repository / name, "written later")
    assert is_edited(repository / "tests", {}) is edited


def test_edits_are_unknown_where_git_is_not_asked_or_cannot_answer(repository, tmp_path):
    assert is_edited(repository, {"CI_JOB_URL": "https://ci.example/1"}) is None
    write(tmp_path / "broken/.git", "gitdir: gone")
    assert is_edited(tmp_path / "broken", {}) is None


def test_the_default_branch_comes_from_ci_or_the_remote(repository, tmp_path):
    git(tmp_path, "clone", "origin", "clone")
    write(event := tmp_path / "event.json", '{"repository": {"default_branch": "stable"}}')
    assert default_branch(repository, {}) is None
    assert default_branch(tmp_path / "clone", {"GITHUB_EVENT_PATH": "gone"}) == "develop"
    assert default_branch(tmp_path / "clone", {"GITHUB_EVENT_PATH": str(event)}) == "stable"
    assert default_branch(tmp_path / "clone", {"CI_DEFAULT_BRANCH": "next"}) == "next"


MAIN, OTHER = "a" * 40, "b" * 40
GITHUB = {"GITHUB_SHA": MAIN, "GITHUB_REF_NAME": "main"}
GITLAB = {"CI_COMMIT_SHA": MAIN, "CI_COMMIT_REF_NAME": "develop", "CI_DEFAULT_BRANCH": "develop"}
FORKS_MAIN = {"GITHUB_HEAD_REF": "main", "GITHUB_BASE_REF": "release"}
COMMENT = {"issue": {"number": 7, "pull_request": {"url": "x"}}}
BUILT = {"workflow_run": {"event": "push", "head_sha": OTHER, "head_branch": "main"}}


def github(event_name, **more):
    return GITHUB | {"GITHUB_EVENT_NAME": event_name} | more


@pytest.mark.parametrize(
    ("environ", "event", "head", "on_branch", "branch"),
    [
        (github("push"), {}, MAIN, None, "main"),
        (github("push"), {}, OTHER, "main", "main"),
        (github("push"), {}, None, None, "main"),
        (github("workflow_dispatch"), {}, MAIN, "main", "main"),
        (github("workflow_run"), BUILT, OTHER, None, "main"),
        (github("workflow_dispatch"), {}, OTHER, None, "commit/bbbbbbbbbbbb"),
        (github("workflow_dispatch"), {}, OTHER, "main", "commit/bbbbbbbbbbbb"),
        (github("issue_comment"), COMMENT, OTHER, "main", "pull/7"),
        (github("issue_comment"), COMMENT, OTHER, "fix", "fix"),
        (github("issue_comment"), COMMENT, None, None, "pull/7"),
        (github("pull_request", GITHUB_REF_NAME="7/merge", **FORKS_MAIN), {}, MAIN, None, "7/merge"),
        (github("pull_request", GITHUB_HEAD_REF="fix"), {}, MAIN, None, "fix"),
        (github("pull_request_target", **FORKS_MAIN), {"pull_request": {"number": 7}}, OTHER, None, "pull/7"),
        (GITLAB, {}, MAIN, None, "develop"),
        (GITLAB | {"CI_MERGE_REQUEST_IID": "7"}, {}, MAIN, None, "pull/7"),
        ({"BUILDKITE_BRANCH": "main", "BUILDKITE_PULL_REQUEST": "false"}, {}, MAIN, None, "main"),
        ({"BUILDKITE_BRANCH": "main", "BUILDKITE_PULL_REQUEST": "7"}, {}, MAIN, None, "pull/7"),
        ({"GIT_BRANCH": "origin/master", "ghprbPullId": "7"}, {}, MAIN, None, "pull/7"),
    ],
)
def test_a_pull_request_is_never_the_default_branch(tmp_path, environ, event, head, on_branch, branch):
    write(tmp_path / "event.json", json.dumps(event))
    if head:
        write(tmp_path / ".git/HEAD", f"ref: refs/heads/{on_branch}" if on_branch else head)
        write(tmp_path / f".git/refs/heads/{on_branch}", head)
    environ = environ | {"GITHUB_EVENT_PATH": str(tmp_path / "event.json")}
    assert commit_and_branch(tmp_path, environ)[1] == branch


def test_a_jobs_address_tells_attempts_and_shards_apart():
    job = {"GITHUB_REPOSITORY": "o/r", "GITHUB_RUN_ID": "7", "GITHUB_RUN_ATTEMPT": "2", "GITHUB_JOB": "test"}
    address = "https://github.com/o/r/actions/runs/7/attempts/2#test/gpu%203"
    assert ci_job_url(job | {"RUNNER_NAME": "gpu 3"}) == address
    assert ci_job_url(job | {"CI_JOB_URL": "https://ci.example/job/9"}) == "https://ci.example/job/9"
    circle = {"CIRCLE_BUILD_URL": "https://ci.example/5", "CIRCLE_NODE_INDEX": "0"}
    assert ci_job_url(circle) == "https://ci.example/5#0"


def test_a_fix_in_the_checkout_is_no_flake(suite):
    suite.write_tests("def test_it(): assert False")
    for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "First"]):
        git(suite.root, *words)
    edits = []
    for body in ("assert False", "assert False", "pass"):
        suite.write_tests(f"def test_it(): {body}")
        suite.pytest("--junitxml=junit.xml")
        edits.append(suite.record["environment"]["edited"])
    assert edits == [False, False, True]
    report = suite.gpuflaky("report", "--format=json").json
    assert (report["tests"], [action["kind"] for action in report["actions"]]) == ([], ["failing"])
