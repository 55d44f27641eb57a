"""Share a history through a branch of the project's git remote.

Records never change and have unique names, so two jobs' additions always merge. The work is done in a scratch
repository that borrows the checkout's credentials: a shallow fetch would make the checkout itself shallow.
"""

import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pytest_gpuflaky.records.files import (
    RECORD_NAME,
    prepare_history,
    read_unmasked_record,
    shareable_content,
)
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import write_file
from pytest_gpuflaky.support.git import GitError, mask_logins, run_git

# GitHub refuses a whole push for one file of twice this size.
MAX_SHARED_BYTES = 50 * 2**20
GIT_TIMEOUT_SECONDS = 600
RACING_SECONDS = 300
# A branch that has not moved may still have been locked for another job's push.
_TRIES_ON_ONE_TIP = 3
_MARKER = "GPUFLAKY.md"
_MARKER_TEXT = (
    "Run records of pytest-gpuflaky. To read them: `gpuflaky history pull`, then `gpuflaky report`.\n"
)
_ACCESS_SETTING = re.compile(
    r"(?:credential|http|protocol|ssh|url)\..*|core\.(?:askpass|gitproxy|sshcommand)"
)
_IDENTITY = {"NAME": "gpuflaky", "EMAIL": "gpuflaky@example.invalid"}

_LOOKS_LIKE_URL = r"[:/\\.]"

ChooseExpired = Callable[[list[str], Callable[[list[str]], list[Path]]], set[str]]
"""Given all records' names, oldest first, and a way to obtain their files, picks those that may go."""


@dataclass
class Transfer:
    """What one push or pull did."""

    copied: int = 0
    on_branch: int = 0
    dropped: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    """By file name."""


@dataclass(frozen=True)
class _File:
    """One entry of a git tree."""

    mode: str
    object_id: str
    path: str


def pull(branch: "Branch", folder: Path) -> Transfer:
    """Adds the records that the folder lacks. It changes and deletes none."""
    branch.fetch()
    transfer = Transfer(on_branch=len(branch.records))
    wanted = branch.records.keys() - _local_records(folder).keys()
    for path in branch.download(sorted(wanted), transfer.problems):
        try:
            read_unmasked_record(path)
        except InputError as error:
            transfer.problems[path.name] = str(error).replace(str(path), f"{branch.name}:{path.name}")
        else:
            if not transfer.copied:
                prepare_history(folder)
            write_file(folder / path.name, path.read_bytes())
            transfer.copied += 1
        path.unlink()
    return transfer


def push(branch: "Branch", folder: Path, choose_expired: ChooseExpired) -> Transfer:
    """Adds the folder's records, and drops the expired ones. If another job is quicker, it starts again."""
    local = _local_records(folder)
    transfer = Transfer()
    deadline = time.monotonic() + RACING_SECONDS
    tips: list[str] = []
    while True:
        branch.fetch()
        if branch.others and _MARKER not in branch.others:
            raise InputError(f"{branch} holds other files, and no history. Name a new branch with --branch.")
        new = {
            name: path
            for name, path in local.items()
            if name not in branch.records and _is_shareable(name, path, transfer.problems)
        }
        names = sorted({*branch.records, *new})
        for left_by_an_earlier_try in branch.downloads.iterdir():
            left_by_an_earlier_try.unlink()
        kept = set(names) - choose_expired(names, partial(_obtain, branch, new))
        transfer.on_branch = len(kept)
        transfer.copied = len(kept & new.keys())
        transfer.dropped = len(branch.records.keys() - kept)
        if kept == branch.records.keys():
            return transfer
        try:
            # Only a commit with no parent frees what was dropped. A remote may forbid one, so try it once.
            branch.publish(kept, new, keep_parent=bool(tips) or not transfer.dropped)
            return transfer
        except GitError as error:
            if error.status is None:
                raise
            tips.append(branch.tip)
            if tips.count(branch.tip) == _TRIES_ON_ONE_TIP or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0, min(0.2 * 2 ** len(tips), 8)))


def _local_records(folder: Path) -> dict[str, Path]:
    """At any depth, as `gpuflaky report` reads them."""
    return {path.name: path for path in folder.rglob("*.json") if path.is_file()}


def _is_record_name(name: str) -> bool:
    return len(name) <= 200 and name.isascii() and RECORD_NAME.fullmatch(name) is not None


def _is_shareable(name: str, path: Path, problems: dict[str, str]) -> bool:
    try:
        if not _is_record_name(name):
            raise InputError(f"{path} is not named as the plugin names the records of a history.")
        if path.stat().st_size > MAX_SHARED_BYTES:
            raise InputError(_too_large(str(path)))
        read_unmasked_record(path)
    except (InputError, FileNotFoundError) as error:  # A run that ends meanwhile prunes the folder.
        problems[name] = str(error)
    return name not in problems


def _too_large(file: str) -> str:
    return f"{file} is larger than {MAX_SHARED_BYTES >> 20} MiB, the limit for a shared record."


def _obtain(branch: "Branch", new: Mapping[str, Path], names: list[str]) -> list[Path]:
    """Puts these records side by side, whether they are on the branch or about to be."""
    paths = list(branch.download([name for name in names if name not in new], {}))
    for name in new.keys() & names:
        copy = branch.downloads / name
        copy.write_bytes(new[name].read_bytes())
        paths.append(copy)
    return sorted(paths)


@contextmanager
def open_branch(checkout: Path, remote: str | None, name: str, to_push: bool) -> Iterator["Branch"]:
    """`remote` is a remote's name, or a URL."""
    with tempfile.TemporaryDirectory(prefix="gpuflaky-history-") as scratch:
        yield Branch(Path(scratch), checkout, remote, name, to_push)


class Branch:
    """The history's branch on a remote, seen through a scratch repository.

    `fetch` lists its files. Then `download` reads some of them, and `publish` replaces the list.
    """

    def __init__(self, scratch: Path, checkout: Path, remote: str | None, name: str, to_push: bool) -> None:
        self.name = name
        self.tip = ""
        """Empty while the branch does not exist."""
        self.downloads = scratch / "downloads"
        self.records: dict[str, _File] = {}
        self.others: dict[str, _File] = {}
        self.main_remote: str | None = None
        """The checkout's `origin`, or its only remote."""
        self._scratch = scratch
        self._folder = checkout
        self._reference = f"refs/heads/{name}"
        self._environ = dict(os.environ)
        self._urls = [remote or ""]
        self.downloads.mkdir()
        self._check_name()
        self._find_checkout(remote)
        self._connect(remote, to_push)

    def __str__(self) -> str:
        return mask_logins(f"the branch {self.name} of {self._remote}", self._urls)

    @property
    def is_on_main_remote(self) -> bool:
        return self._remote == self.main_remote

    def fetch(self) -> None:
        """The newest commit's list of files. Their contents come too only if the server cannot filter."""
        try:
            self._fetch("--depth=1", f"+{self._reference}:refs/tip")
        except GitError as error:
            if "couldn't find remote ref" not in str(error):
                raise
            self.tip = ""
        else:
            self.tip = self.git("rev-parse", "refs/tip")
        self.records = {}
        self.others = {}
        listing = ""
        if self.tip:
            listing = self.git("ls-tree", "-r", "-z", "--full-tree", self.tip)
        for mode, object_id, path in re.findall(r"(\d+) \w+ (\w+)\t([^\0]*)\0", listing):
            name = path.rpartition("/")[2]
            if mode.startswith("100") and _is_record_name(name) and name not in self.records:
                self.records[name] = _File(mode, object_id, path)
            else:
                self.others[path] = _File(mode, object_id, path)

    def fetch_default_branch(self, likely_names: Iterable[str]) -> set[str]:
        """The commit of the remote's HEAD. Where that names no branch of code, those of `likely_names`."""
        likely = [f"refs/heads/{name}" for name in likely_names]
        listing = self.git("ls-remote", "--symref", "history", "HEAD", *likely)
        present = re.findall(r"^\w+\t(\S+)$", listing, re.MULTILINE)
        # In a repository that holds only the history, that branch was the first, and so the default.
        if "HEAD" in present and f"ref: {self._reference}\tHEAD" not in listing:
            references = ["HEAD"]
        else:
            references = [reference for reference in likely if reference in present]
        commits = set()
        for reference in references:
            self._fetch("--depth=1", f"+{reference}:refs/default")
            commits.add(self.git("rev-parse", "refs/default"))
        return commits

    def fetch_files(self, object_ids: Iterable[str]) -> None:
        # Negotiating would tell the server that we have the commit, and so all of its files.
        self._fetch("--stdin", stdin=_lines(object_ids), negotiate=False)

    def download(self, names: list[str], problems: dict[str, str]) -> Iterator[Path]:
        """Writes these records, unchecked but for their size, to `downloads`."""
        if not names:
            return
        self.fetch_files(self.records[name].object_id for name in names)
        # In the pack's order, a record's delta base is still in git's cache.
        listing = self.git("cat-file", "--batch-all-objects", "--unordered", "--batch-check")
        blobs = re.findall(r"(\w+) blob (\d+)", listing)
        places = {object_id: (place, int(size)) for place, (object_id, size) in enumerate(blobs)}
        with subprocess.Popen(
            ["git", "cat-file", "--batch"], env=self._environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as reader:
            assert reader.stdin
            assert reader.stdout
            for (_, size), name in sorted((places[self.records[name].object_id], name) for name in names):
                if size > MAX_SHARED_BYTES:
                    problems[name] = _too_large(f"{self.name}:{name}")
                    continue
                reader.stdin.write(f"{self.records[name].object_id}\n".encode())
                reader.stdin.flush()
                reader.stdout.readline()
                (self.downloads / name).write_bytes(reader.stdout.read(size + 1)[:-1])
                yield self.downloads / name

    def publish(self, names: set[str], new: Mapping[str, Path], keep_parent: bool) -> None:
        """Leaves just these records on the branch. Raises GitError if it has moved since `fetch`."""
        (self._scratch / _MARKER).write_text(_MARKER_TEXT, encoding="utf-8")
        # A folder for each day keeps the trees that a push sends small.
        added = {}
        for name in names & new.keys():
            copy = self.downloads / name
            copy.write_bytes(shareable_content(new[name]))
            added[f"{name[:8]}/{name}"] = copy
        added[_MARKER] = self._scratch / _MARKER
        ids = self.git("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=_lines(added.values()))
        files = [*self.others.values(), *(self.records[name] for name in names - new.keys())]
        files += [_File("100644", *pair) for pair in zip(ids.split(), added, strict=True)]
        entries = "".join(f"{file.mode} {file.object_id}\t{file.path}\0" for file in files)
        self.git("read-tree", "--empty")
        self.git("update-index", "-z", "--index-info", stdin=entries)
        tree = self.git("write-tree", "--missing-ok")
        parent = []
        if self.tip and keep_parent:
            parent = ["-p", self.tip]
        commit = self.git("commit-tree", tree, *parent, "-m", "Update the run records [skip ci]")
        lease = f"--force-with-lease={self._reference}:{self.tip}"
        self.git("push", "--quiet", "--no-follow-tags", lease, "history", f"{commit}:{self._reference}")

    def git(self, *arguments: str, stdin: str = "") -> str:
        return run_git(
            *arguments,
            folder=self._folder,
            timeout=GIT_TIMEOUT_SECONDS,
            environ=self._environ,
            stdin=stdin,
            urls=self._urls,
        )

    def _check_name(self) -> None:
        try:
            self.git("check-ref-format", self._reference)
        except GitError as error:
            if error.status is None:
                raise InputError(str(error)) from None
            raise InputError(f"--branch: {self.name!r} is not a name that git allows for a branch.") from None

    def _find_checkout(self, remote: str | None) -> None:
        try:
            # A remote's relative path counts from there.
            self._folder = Path(self.git("rev-parse", "--show-toplevel"))
        except GitError as error:
            if error.distrusts_checkout and not re.search(_LOOKS_LIKE_URL, remote or ""):
                raise InputError(str(error)) from None
            if remote is None:
                raise InputError(f"{error}\nRun this in a checkout, or give --remote URL.") from None

    def _connect(self, remote: str | None, to_push: bool) -> None:
        """Turns from the checkout to the scratch repository, with the settings that reach the remote."""
        settings = self._settings()
        remotes = {key[7:-4] for key, _ in settings if re.fullmatch(r"remote\..+\.url", key)}
        if len(remotes) == 1:
            [self.main_remote] = remotes
        elif "origin" in remotes:
            self.main_remote = "origin"
        self._remote = remote or self.main_remote or "origin"
        prefix = f"remote.{self._remote}."
        own = {key.removeprefix(prefix): value for key, value in reversed(settings) if key.startswith(prefix)}
        url = (to_push and own.get("pushurl")) or own.get("url") or self._remote
        self._urls += [url, *(key for key, _ in settings if key.startswith("url."))]
        if self._remote not in remotes and not re.search(_LOOKS_LIKE_URL, url):
            raise InputError(f"The checkout has no remote {url!r}. Give --remote a remote's name, or a URL.")
        for variable in self.git("rev-parse", "--local-env-vars").split():
            self._environ.pop(variable, None)
        self._environ["GIT_DIR"] = str(self._scratch / "repository")
        object_format = dict(settings).get("extensions.objectformat", "sha1")
        self.git("init", "--quiet", "--bare", "--template=", f"--object-format={object_format}")
        # The user's own settings are read again, and a header that is sent twice is refused.
        for setting in self._settings():
            if setting in settings:
                settings.remove(setting)
        carried = [(key, value) for key, value in settings if _ACCESS_SETTING.fullmatch(key)]
        carried += [
            (f"remote.history.{k}", own[k]) for k in own.keys() & {"proxy", "receivepack", "uploadpack"}
        ]
        carried += [
            ("remote.history.url", url),
            ("core.hooksPath", os.devnull),
            ("maintenance.auto", "false"),
        ]
        # In variables, a token is neither on the disk nor in the list of processes.
        self._environ["GIT_CONFIG_COUNT"] = str(len(carried))
        for number, (key, value) in enumerate(carried):
            self._environ |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        for part, value in _IDENTITY.items():
            if f"user.{part.lower()}" not in dict(self._settings()):
                self._environ.setdefault(f"GIT_AUTHOR_{part}", value)
                self._environ.setdefault(f"GIT_COMMITTER_{part}", value)
        if not os.isatty(0):
            self._environ.setdefault("GIT_TERMINAL_PROMPT", "0")

    def _settings(self) -> list[tuple[str, str]]:
        entries = (entry.partition("\n") for entry in self.git("config", "--list", "-z").split("\0") if entry)
        return [(key, value if has_value else "true") for key, has_value, value in entries]

    def _fetch(self, *arguments: str, stdin: str = "", negotiate: bool = True) -> None:
        how = []
        if not negotiate:
            how = ["-c", "fetch.negotiationAlgorithm=noop"]
        options = ["--quiet", "--no-tags", "--no-recurse-submodules", "--filter=blob:none"]
        self.git(*how, "fetch", *options, "history", *arguments, stdin=stdin)


def _lines(items: Iterable[object]) -> str:
    return "".join(f"{item}\n" for item in items)
