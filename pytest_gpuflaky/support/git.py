"""Run git, and pass on its complaints with no secret in them."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote

from pytest_gpuflaky.support import InputError

_LINES_SHOWN = 10
_LINE_CHARACTERS = 300


class GitError(InputError):
    """Git refused, could not be started, or did not finish. A refusal has git's own words, with its cure."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """Git's exit status, or None if it gave no answer."""

    @property
    def distrusts_checkout(self) -> bool:
        """Git refuses a checkout that another user owns, as a container job's often is."""
        return "safe.directory" in str(self)


def run_git(
    *arguments: str,
    folder: Path,
    timeout: float,
    environ: Mapping[str, str] | None = None,
    stdin: str = "",
    urls: Iterable[str] = (),
) -> str:
    """Git's output, without its last line break. Raises GitError, in which the logins of `urls` are masked.

    The output is decoded as file names are, so `os.fsencode` gives its bytes back.
    """
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            # Callers recognise some of git's messages, so those must be in English.
            env={**(os.environ if environ is None else environ), "LC_ALL": "C"},
            input=os.fsencode(stdin),
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"git did not finish in {timeout:g} s.") from None
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.isdir(folder):
            raise GitError("git is not on the PATH. Install git 2.31 or newer.") from None
        raise GitError(f"git cannot be run in {folder}: {error.strerror}.") from None
    if done.returncode:
        complaint = mask_logins(done.stderr.decode(errors="replace"), urls)
        raise GitError(_quote(complaint) or f"git: status {done.returncode}", done.returncode)
    return os.fsdecode(done.stdout).removesuffix("\n")


def mask_logins(text: str, urls: Iterable[str]) -> str:
    """Git may print any part of a URL's login or query, as when a password holds an `@`."""
    from pytest_gpuflaky.support.nodeids import MASK
    from pytest_gpuflaky.support.redaction import redactor

    private = " ".join(part for url in urls for part in re.findall(r"(?<=://).*@|\?.*", url))
    words = re.findall(r"[^\s:@/?&=#]{4,}", f"{private} {unquote(private)}")
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, MASK)
    return redactor().text(text)


def _quote(complaint: str) -> str:
    lines = [line.strip() for line in complaint.splitlines()]
    worth_showing = [line for line in lines if line and not line.startswith(("hint:", "warning:"))]
    return "\n".join(f"git: {line[:_LINE_CHARACTERS]}" for line in worth_showing[:_LINES_SHOWN])
