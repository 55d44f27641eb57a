"""The commit, branch and CI job of a run. Every run pays for this, so git is asked as little as may be."""

import json
import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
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
_DEFAULT_BRANCH_VARIABLES = ("CI_DEFAULT_BRANCH", "BUILDKITE_PIPELINE_DEFAULT_BRANCH")
# What runs leave behind, and the registry, which changes no test's code.
_NO_EDIT = r"(^|/)(__pycache__/|\.\w+_cache/|\.gpuflaky/|\.hypothesis/|\.coverage[^/r]*$|gpuflaky\.toml$)"
_GIT_SECONDS = 2


def commit_and_branch(root: Path, environ: Mapping[str, str]) -> tuple[str | None, str | None]:
    """CI checks out a detached head, or copies the sources without `.git`; its variables fill the gaps."""
    try:
        commit, branch = _read_head(root)
    except (OSError, UnicodeError):
        commit = branch = None
    candidates = (commit, *map(environ.get, _COMMIT_VARIABLES))
    commit = next((text for text in candidates if text and re.fullmatch(r"[0-9a-f]{7,64}", text)), None)
    if (head := environ.get("GITHUB_HEAD_REF")) and head == environ.get("GITHUB_BASE_REF"):
        return commit, environ.get("GITHUB_REF_NAME")  # A fork's `main` is not the project's.
    return commit, branch or next(filter(None, map(environ.get, _BRANCH_VARIABLES)), None)


def default_branch(root: Path, environ: Mapping[str, str]) -> str | None:
    if named := next(filter(None, map(environ.get, _DEFAULT_BRANCH_VARIABLES)), None):
        return named
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(_text(Path(environ["GITHUB_EVENT_PATH"])))["repository"]["default_branch"])
    with suppress(OSError, UnicodeError):
        if top := _top(root):
            head = _text(_git_folders(top)[1] / "refs/remotes/origin/HEAD")
            return head.partition("ref: refs/remotes/origin/")[2] or None
    return None


def is_edited(root: Path, environ: Mapping[str, str]) -> bool | None:
    """Whether the code differs from the commit. CI is not asked: a job changes it the same way each time."""
    top = _top(root)
    if top is None or ci_job_url(environ):
        return None
    status = _git(top, "status", "--porcelain", "-z", "--no-renames", "-unormal", "--ignore-submodules=dirty")
    if status is None:
        return None
    return any(_is_edit(top, entry[:2], entry[3:]) for entry in status.split("\0") if entry)


def _is_edit(top: Path, state: str, path: str) -> bool:
    if re.search(_NO_EDIT, path):
        return False
    if state != "??":
        return True
    # Of the files that git does not know, only code counts: the rest are logs and results.
    if path.endswith("/"):
        return not (top / path / ".git").exists() and any((top / path).glob("*.py"))
    return path.endswith(".py")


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


def _top(root: Path) -> Path | None:
    return next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), None)


def _git_folders(top: Path) -> tuple[Path, Path]:
    """The checkout's own, and the one that it shares with other worktrees."""
    git = top / ".git"
    if git.is_file():  # A worktree or submodule.
        git = top / _text(git).removeprefix("gitdir: ")
    return git, git / _text(git / "commondir") if (git / "commondir").exists() else git


def _read_head(root: Path) -> tuple[str | None, str | None]:
    top = _top(root)
    if top is None:
        return None, None
    own, shared = _git_folders(top)
    head = _text(own / "HEAD")
    if not head.startswith("ref: "):
        return head, None
    if (shared / "reftable").exists():
        answer = _git(top, "rev-parse", "HEAD", "--abbrev-ref", "HEAD") or ""
        commit, _, branch = answer.strip().partition("\n")
        return commit, None if branch in ("", "HEAD") else branch
    reference = head.removeprefix("ref: ")
    return _resolve(shared, reference), reference.removeprefix("refs/heads/")


def _resolve(git: Path, reference: str) -> str | None:
    if (git / reference).exists():
        return _text(git / reference)
    if not (git / "packed-refs").exists():
        return None
    before, found, _ = f"{_text(git / 'packed-refs')}\n".partition(f" {reference}\n")
    return before.rpartition("\n")[2] if found else None


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        # Without the lock, so that the user's own git commands never fail beside a run.
        command = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()
