"""Whether a run's code was its commit's, and which branch is the default."""

import os
import subprocess

import pytest

from pytest_gpuflaky.gpu.checkout import commit_and_branch, default_branch, is_edited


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


def test_a_pull_request_from_a_forks_main_is_not_on_main(tmp_path):
    environ = {"GITHUB_HEAD_REF": "main", "GITHUB_BASE_REF": "main", "GITHUB_REF_NAME": "7/merge"}
    assert commit_and_branch(tmp_path, environ)[1] == "7/merge"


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
    assert "test_it" not in suite.gpuflaky("report").stdout
