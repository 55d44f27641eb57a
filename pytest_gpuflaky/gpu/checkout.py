"""The commit, branch and CI job of a run. Read from files and variables: every run pays for this."""

import re
from collections.abc import Mapping
from pathlib import Path

_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")
_BRANCH_VARIABLES = (
    *("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME"),
    *("BUILDKITE_BRANCH", "CIRCLE_BRANCH", "BRANCH_NAME", "GIT_BRANCH"),
)
_JOB_URLS = (
    "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}",
    "{CI_JOB_URL}",
    "{BUILDKITE_BUILD_URL}#{BUILDKITE_JOB_ID}",
    "{BUILDKITE_BUILD_URL}",
    "{CIRCLE_BUILD_URL}",
    "{SYSTEM_COLLECTIONURI}{SYSTEM_TEAMPROJECTID}/_build/results?buildId={BUILD_BUILDID}",
    "{BUILD_URL}",
)


def commit_and_branch(root: Path, environ: Mapping[str, str]) -> tuple[str | None, str | None]:
    """CI checks out a detached head, or copies the sources without `.git`; its variables fill the gaps."""
    try:
        commit, branch = _read_head(root)
    except (OSError, UnicodeError):
        commit = branch = None
    candidates = (commit, *map(environ.get, _COMMIT_VARIABLES))
    commit = next((text for text in candidates if text and re.fullmatch(r"[0-9a-f]{7,64}", text)), None)
    return commit, branch or next(filter(None, map(environ.get, _BRANCH_VARIABLES)), None)


def ci_job_url(environ: Mapping[str, str]) -> str | None:
    values = {"GITHUB_SERVER_URL": "https://github.com"} | {k: v for k, v in environ.items() if v}
    for template in _JOB_URLS:
        try:
            url = template.format_map(values)
        except KeyError:
            continue
        if url.startswith(("https://", "http://")):
            return url
    return None


def _read_head(root: Path) -> tuple[str | None, str | None]:
    git = next((folder / ".git" for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if git is None:
        return None, None
    if git.is_file():  # A worktree or submodule.
        git = git.parent / _text(git).removeprefix("gitdir: ")
    head = _text(git / "HEAD")
    if not head.startswith("ref: "):
        return head, None
    reference = head.removeprefix("ref: ")
    if (git / "commondir").exists():
        git = git / _text(git / "commondir")
    if (git / "reftable").exists():
        return _ask_git(root)
    return _resolve(git, reference), reference.removeprefix("refs/heads/")


def _resolve(git: Path, reference: str) -> str | None:
    if (git / reference).exists():
        return _text(git / reference)
    if not (git / "packed-refs").exists():
        return None
    before, found, _ = f"{_text(git / 'packed-refs')}\n".partition(f" {reference}\n")
    return before.rpartition("\n")[2] if found else None


def _ask_git(root: Path) -> tuple[str | None, str | None]:
    import subprocess

    command = ["git", "rev-parse", "HEAD", "--abbrev-ref", "HEAD"]
    answer = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout
    commit, _, branch = answer.strip().partition("\n")
    return commit, None if branch in ("", "HEAD") else branch


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()
