"""Decide which old run records may go, and delete them from a folder.

A history belongs to the whole team, so a record goes only on the word of the default branch: its committed
settings say how long records stay, and its registry says which of them are still evidence. The checkout's own
settings and registry can keep more, and never less. Where anything cannot be read, nothing is deleted.
"""

import json
import os
import posixpath
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timezone
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpuflaky.gpu.environment import default_branch_names, top_of_checkout
from pytest_gpuflaky.records.files import DRAFT_NAME, RECORD_NAME, read_unmasked_record
from pytest_gpuflaky.settings import CONFIGURATION_FILES, DEFAULT_REGISTRY, Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import write_file
from pytest_gpuflaky.support.git import run_git
from pytest_gpuflaky.support.text import DAY_SECONDS

if TYPE_CHECKING:
    from pytest_gpuflaky.history.git_branch import Branch

MAX_SHARED_RECORDS = 20_000
KEPT_LIST = ".kept"
# So many of the branch's newest records are read, to learn which tests have a marker now.
_RECENT_RECORDS = 20
_TIMEOUT_SECONDS = 30

Git = Callable[..., str]
"""`run_git` for one repository."""


@dataclass(frozen=True)
class Retention:
    """What one commit, or the working tree, wants kept."""

    days: int
    registries: frozenset[bytes]
    """The content of each."""
    uses_gpuflaky: bool = True
    """False for a commit with no sign of this plugin, which may be another project's."""


def prune_history(settings: Settings, today: date | None = None) -> None:
    """Delete the folder's old records, unless a release rests on them. May raise OSError."""
    folder = settings.history
    if folder is None:
        return
    today = today or datetime.now(timezone.utc).date()
    names = os.listdir(folder)
    for name in filter(DRAFT_NAME.fullmatch, names):
        _delete_if_abandoned(folder / name)
    old = set(_older_than(settings.history_days, today, filter(RECORD_NAME.fullmatch, names)))
    if old <= _kept_today(folder, today):
        return
    try:
        retention = _local_retention(settings)
    except InputError:
        return
    candidates = [folder / name for name in _older_than(retention.days, today, sorted(old))]
    gone = _expendable(candidates, retention, today)
    # Oldest first: if this is cut short, no pass outlives the failure that came after it.
    for name in sorted(gone):
        (folder / name).unlink(missing_ok=True)
    if kept := old - gone:
        # Deciding may read the whole history, so do it once a day and not after every run.
        write_file(folder / KEPT_LIST, "\n".join([today.isoformat(), *sorted(kept)]).encode())
    else:
        (folder / KEPT_LIST).unlink(missing_ok=True)


class BranchRetention:
    """Picks the records that a push may take off the shared branch."""

    def __init__(self, settings: Settings, branch: "Branch", today: date) -> None:
        self._settings = settings
        self._branch = branch
        self._today = today
        self.doubt = ""
        """Why old records had to stay, if they did."""

    def expired(self, names: list[str], obtain: Callable[[list[str]], list[Path]]) -> set[str]:
        """`names` are all the records, oldest first. `obtain` puts those that it can into one folder."""
        too_many = names[:-MAX_SHARED_RECORDS]
        if not too_many and not _older_than(self._settings.history_days, self._today, names):
            return set()
        retention = self._retention
        if retention is None:
            return set()
        old = max(too_many, _older_than(retention.days, self._today, names), key=len)
        paths = obtain(old)
        gone = _expendable(paths, retention, self._today)
        # A test may have got its marker only after the failure that is about to go.
        if gone and obtain(names[len(old) :][-_RECENT_RECORDS:]):
            gone &= _expendable(paths, retention, self._today)
        return gone

    @cached_property
    def _retention(self) -> Retention | None:
        try:
            return _combined(self._of_default_branch(), self._settings)
        except InputError as error:
            self.doubt = str(error)
            return None

    def _of_default_branch(self) -> list[Retention]:
        """Asks the remotes, since the checkout may be older than an entry, or a fork's."""
        from pytest_gpuflaky.history.git_branch import open_branch

        branch = self._branch
        settings = self._settings
        found = [*_of_remote(branch, settings), *_of_local_references(settings)]
        if branch.is_on_main_remote:
            return found
        if branch.main_remote:
            with open_branch(settings.root, branch.main_remote, branch.name, to_push=False) as of_project:
                found += _of_remote(of_project, settings)
        # The history is kept apart from this checkout, so neither need be the project that wrote it.
        return [retention for retention in found if retention.uses_gpuflaky]


def _older_than(days: int, today: date, names: Iterable[str]) -> list[str]:
    """By the date in a record's name, because copying resets a file's times."""
    first_day_kept = date.fromordinal(max(1, today.toordinal() - days))
    cutoff = first_day_kept.isoformat().replace("-", "")
    return [name for name in names if name < cutoff]


def _expendable(old: list[Path], retention: Retention, today: date) -> set[str]:
    """The names of those that have been read as records, and that hold no evidence for a release."""
    records = []
    may_be_evidence = bool(retention.registries)
    for path in old:
        with suppress(InputError):  # Somebody else's file, or a newer release's.
            record = read_unmasked_record(path)
            records.append(path)
            may_be_evidence |= bool(record.tests or record.failures)
    needed: set[Path] = set()
    if records and may_be_evidence:
        from pytest_gpuflaky.quarantine.ledger import needed_for_release

        with tempfile.TemporaryDirectory(prefix="gpuflaky-") as scratch:
            registry = Path(scratch, DEFAULT_REGISTRY)
            for content in retention.registries or [b""]:  # Markers need no registry.
                registry.write_bytes(content)
                needed |= needed_for_release(records, registry, today)
    return {path.name for path in records if path not in needed}


def _local_retention(settings: Settings) -> Retention:
    if top_of_checkout(settings.root) is None:
        return _of_working_tree(settings)
    return _combined(_of_local_references(settings), settings)


def _combined(committed: Sequence[Retention], settings: Settings) -> Retention:
    """Keeps whatever one of them, or the working tree, would keep."""
    if not committed:
        raise InputError("The project's default branch was not found. Push from a checkout of the project.")
    everyone = [*committed, _of_working_tree(settings)]
    return Retention(
        days=max(retention.days for retention in everyone),
        registries=frozenset(content for retention in everyone for content in retention.registries),
    )


def _of_working_tree(settings: Settings) -> Retention:
    if not os.path.lexists(settings.registry) and settings.registry == settings.root / DEFAULT_REGISTRY:
        return Retention(settings.history_days, frozenset())
    from pytest_gpuflaky.quarantine.registry import read_registry_text

    if not os.path.exists(settings.registry):
        raise InputError(f"The registry {settings.registry} does not exist.")
    return Retention(settings.history_days, frozenset([read_registry_text(settings.registry).encode()]))


def _of_local_references(settings: Settings) -> list[Retention]:
    """The default branch as this checkout knows it. A test run must not reach for the network."""
    top = top_of_checkout(settings.root)
    if top is None:
        return []
    environ = {**os.environ, "GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0"}
    git = partial(run_git, folder=top, timeout=_TIMEOUT_SECONDS, environ=environ)
    names = default_branch_names(top, os.environ)
    patterns = [f"refs/{place}/{name}" for place in ("heads", "remotes/*") for name in names]
    commits = git("for-each-ref", "--format=%(objectname)", *patterns).split()
    return [_of_commit(git, commit, settings) for commit in set(commits)]


def _of_remote(branch: "Branch", settings: Settings) -> list[Retention]:
    commits = branch.fetch_default_branch(default_branch_names(settings.root, os.environ))
    return [_of_commit(branch.git, commit, settings, branch.fetch_files) for commit in commits]


def _of_commit(
    git: Git, commit: str, settings: Settings, fetch_files: Callable[[list[str]], None] | None = None
) -> Retention:
    """Every folder's configuration counts, so it does not matter where in a monorepo the caller stands."""
    listing = git("ls-tree", "-r", "-z", "--full-tree", commit)
    wanted = (*CONFIGURATION_FILES, DEFAULT_REGISTRY)
    object_ids = {
        path: object_id
        for object_id, path in re.findall(r"\d+ blob (\w+)\t([^\0]*)\0", listing)
        if posixpath.basename(path) in wanted
    }
    if fetch_files and object_ids:
        fetch_files(list(object_ids.values()))
    files = _read_files(git, commit, list(object_ids))
    registries = {path for path in files if posixpath.basename(path) == DEFAULT_REGISTRY}
    folders = {posixpath.dirname(path) for path, content in files.items() if b"gpuflaky" in content}
    uses_gpuflaky = bool(registries or folders)

    top = top_of_checkout(settings.root) or settings.root
    days, configured = _ask_pytest(files, {*folders, settings.root.relative_to(top).as_posix()})
    registries |= configured
    if settings.registry.is_relative_to(top):
        registries.add(settings.registry.relative_to(top).as_posix())
    contents = _read_files(git, commit, sorted(registries))
    if missing := configured - contents.keys():
        raise InputError(f"The default branch names the registry {min(missing)}, and does not hold it.")
    return Retention(days, frozenset(contents.values()), uses_gpuflaky)


def _read_files(git: Git, commit: str, paths: list[str]) -> dict[str, bytes]:
    """Those that the commit has, with links followed."""
    questions = "".join(f"{commit}:{path}\n" for path in paths)
    answers = os.fsencode(git("cat-file", "--batch", "--follow-symlinks", stdin=questions) + "\n")
    files = {}
    position = 0
    for path in paths:
        start = answers.index(b"\n", position) + 1
        header = answers[position:start]
        if blob := re.fullmatch(rb"\w+ blob (\d+)\n", header):
            end = start + int(blob[1])
            files[path] = answers[start:end]
            position = end + 1
        elif header.endswith(b" missing\n"):
            position = start
        else:
            raise InputError(f"{path} on the default branch is no file of the repository.")
    return files


def _ask_pytest(files: dict[str, bytes], folders: set[str]) -> tuple[int, set[str]]:
    """The longest retention that these folders' configurations give, and the registries that they name.

    In another process, since this one may be in the middle of a pytest run, with its user's own variables.
    """
    environ = {
        name: value for name, value in os.environ.items() if not name.startswith(("GPUFLAKY_", "PYTEST_"))
    }
    with tempfile.TemporaryDirectory(prefix="gpuflaky-") as scratch:
        tree = Path(scratch, "tree").resolve()
        Path(scratch, "pytest.ini").touch()  # Ends pytest's search for a configuration.
        for path, content in files.items():
            if ".." not in path.split("/"):
                write_file(tree / path, content)
        for folder in folders:
            (tree / folder).mkdir(parents=True, exist_ok=True)
        places = [str(tree / folder) for folder in folders]
        command = [sys.executable, "-m", "pytest_gpuflaky.cli.project", *places]
        try:
            done = subprocess.run(
                command,
                cwd=scratch,
                env=environ,
                input=b"",
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=True,
            )
            answers = [json.loads(line) for line in done.stdout.splitlines()]
        except (OSError, ValueError, subprocess.SubprocessError):
            raise InputError("The default branch's pytest configuration cannot be read.") from None
    registries = set()
    for registry in (Path(answer["registry"]) for answer in answers if answer["registry"]):
        if not registry.is_relative_to(tree):
            raise InputError("The default branch's registry is outside the repository.")
        registries.add(registry.relative_to(tree).as_posix())
    return max(answer["days"] for answer in answers), registries


def _kept_today(folder: Path, today: date) -> set[str]:
    try:
        day, *names = (folder / KEPT_LIST).read_text(encoding="utf-8", errors="replace").split("\n")
    except FileNotFoundError:
        return set()
    if day == today.isoformat():
        return set(names)
    return set()


def _delete_if_abandoned(draft: Path) -> None:
    with suppress(FileNotFoundError):  # Its writer has just finished.
        if time.time() - draft.stat().st_mtime > DAY_SECONDS:
            draft.unlink()
