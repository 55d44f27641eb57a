"""Change the registry: locked, atomic and durable, with everything else in the file left as it was.

    with edit_registry(path) as editor:
        editor.put(read_entry({"test": "tests/test_a.py", "issue": 12}))

tomlkit rewrites only the entries that change. Given the whole file, it would hold the lock ten times as
long, and would take a comment above one entry for the end of the previous one.
"""

import bisect
import codecs
import glob
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import filelock
import tomlkit

from pytest_gpuflaky.errors.kinds import normalise_selector, selects
from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.quarantine.entry import READERS, Entry, literal_test, read_text, utc_today
from pytest_gpuflaky.quarantine.registry import (
    FORMAT_VERSION,
    MAX_BYTES,
    Block,
    Links,
    comments_in,
    parse_registry,
    read_registry_text,
    split_blocks,
    too_large,
)
from pytest_gpuflaky.records.model import Notice, RunRecord, TestRecord
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import write_file

LOCK_TIMEOUT_SECONDS = 30.0
NEW_FILE = (
    "# Tests in GPU quarantine. Edit this by hand or with `gpuflaky add`.\n"
    "# The tags after some lines only keep git from mixing two entries in a merge.\n"
    f"version = {FORMAT_VERSION}\n"
)
# git keeps a conflict in one piece unless both sides have this many lines in a row in common.
_SHARED_LINES = 4
_TAG = re.compile(r"# tag [0-9a-f]{6}\b\s*")

MAX_FLAKES = 10
LIFETIME = timedelta(days=30)


class Editor:
    """The registry's entries and their text, kept in step. By itself it touches no file."""

    def __init__(self, path: Path, text: str) -> None:
        self.registry = parse_registry(path, text)
        """As it was before any change."""
        self.entries = list(self.registry.entries)
        self.changed = False
        self._bom = ""
        if text.startswith("\ufeff"):
            self._bom = "\ufeff"
        self._newline = "\n"
        if text.partition("\n")[0].endswith("\r"):
            self._newline = "\r\n"
        if self.registry.text.strip():
            text = self.registry.text
        else:
            text = NEW_FILE.replace("\n", self._newline)
        self._head, self._blocks, self._tail = split_blocks(
            text if text[-1] == "\n" else text + self._newline
        )
        if not self._blocks:
            self._unfold_inline_array()
        self._by_identity = {entry.identity: entry for entry in reversed(self.entries)}

    def find(self, entry: Entry) -> Entry | None:
        """The entry for the same test under the same conditions."""
        return self._by_identity.get(entry.identity)

    def put(self, entry: Entry) -> Entry:
        """Add the entry, or set its values on the one that `find` gives. Returns it as it now stands."""
        if old := self.find(entry):
            given = {key: getattr(entry, key) for key in entry.as_table() if key not in ("added", "when")}
            return self.update(old, **given)
        entry = replace(entry, added=entry.added or utc_today())
        # In sorted order, two branches seldom add to the same spot.
        index = bisect.bisect(self.entries, entry.test, key=lambda other: other.test)
        self.entries.insert(index, entry)
        self._blocks.insert(index, Block(self._newline, self._render(entry)))
        if index == 0:
            self._keep_opening_comments_on_top()
        self._by_identity[entry.identity] = entry
        self.changed = True
        return entry

    def update(self, entry: Entry, **changes: Any) -> Entry:
        """Set some of `Entry`'s fields on one of `entries`. An empty value deletes its key."""
        updated = replace(entry, **changes)
        if updated != entry:
            index = self.entries.index(entry)
            block = self._blocks[index]
            try:
                block.text = self._with_newlines(_rewrite(block.text, entry, updated))
            except tomlkit.exceptions.TOMLKitError as error:
                raise InputError(
                    f"{self.registry.path}: the entry for {entry.test} must be changed by hand: {error}"
                ) from None
            self.entries[index] = updated
            self.changed = True
            self._by_identity.pop(entry.identity, None)
            self._by_identity[updated.identity] = updated
        return updated

    def renew(self, entry: Entry, expires: date | None, errors: Iterable[str] = ()) -> Entry:
        """Move its last day, and have it excuse these errors too. Its issue, reason and the rest stay."""
        excuses_any = not entry.error and entry.max_miss is None
        excused = () if excuses_any else tuple(sorted({*entry.error, *errors}))
        return self.update(entry, expires=expires, error=excused)

    def remove(self, entry: Entry) -> None:
        """The comments above it and in it stay: they may be about its neighbours too."""
        index = self.entries.index(entry)
        del self.entries[index]
        block = self._blocks.pop(index)
        comments = block.before + self._with_newlines(_lost_comments(block.text, ""))
        if comments.strip() and index < len(self._blocks):
            self._blocks[index].before = comments + (self._blocks[index].before or self._newline)
        elif comments.strip():
            self._tail = comments + self._tail
        self._by_identity.pop(entry.identity, None)
        self.changed = True

    @property
    def text(self) -> str:
        return (
            self._bom + self._head + "".join(block.before + block.text for block in self._blocks) + self._tail
        )

    def _keep_opening_comments_on_top(self) -> None:
        """Comments before the first entry are about the file, unless they touch that entry."""
        first = self._blocks[0]
        if len(self._blocks) == 1:
            first.before = self._tail + self._newline
            self._tail = ""
            return
        second = self._blocks[1]
        blank_line = self._newline * 2
        opening, found, own = second.before.rpartition(blank_line)
        if found:
            first.before = opening + blank_line
            second.before = self._newline + own
        elif not self._head:
            first.before = own
            second.before = self._newline

    def _unfold_inline_array(self) -> None:
        """Some TOML writers give `quarantine = [{...}]`, to which no `[[quarantine]]` can be added."""
        document: Any = tomlkit.parse(self._head)
        if "quarantine" not in document:
            return
        del document["quarantine"]
        rest = document.as_string()
        self._head = rest + self._with_newlines(_lost_comments(self._head, rest))
        self._blocks = [Block(self._newline, self._render(entry)) for entry in self.entries]

    def _render(self, entry: Entry) -> str:
        """A conflict leaves out the lines that both sides begin or end with. Tags make those differ."""
        lines = [
            "[[quarantine]]",
            *(f"{key} = {value.as_string()}" for key, value in _toml_values(entry).items()),
        ]
        tag = f"  # tag {zlib.crc32(ascii(lines).encode()) >> 8:06x}"
        for position in {*range(0, len(lines), _SHARED_LINES), len(lines) - 1}:
            lines[position] += tag
        return self._with_newlines("\n".join([*lines, ""]))

    def _with_newlines(self, text: str) -> str:
        return text.replace("\r\n", "\n").replace("\n", self._newline)


def _toml_values(entry: Entry) -> dict[str, Any]:
    dates = ("expires", "added")
    return {
        key: _inline(getattr(entry, key) if key in dates else value)
        for key, value in entry.as_table().items()
    }


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return tomlkit.item(value)
    table = tomlkit.inline_table()
    table.update({key: _inline(item) for key, item in value.items()})
    return table


def _rewrite(text: str, old: Entry, new: Entry) -> str:
    document: Any = tomlkit.parse(text)
    table = document["quarantine"][0]
    as_typed = {key.strip().lower().replace("-", "_"): key for key in table}
    values = _toml_values(new)
    for key in READERS:
        if getattr(old, key) == getattr(new, key):
            continue
        typed_key = as_typed.get(key, key)
        if key not in values:
            del table[typed_key]
        elif key == "error" and isinstance(table.get(typed_key), list) and set(old.error) < set(new.error):
            # In place, so that each error keeps the comment beside it.
            for selector in sorted(set(new.error) - set(old.error)):
                table[typed_key].append(int(selector) if selector.isdigit() else selector)
        else:
            table[typed_key] = values[key]
    rewritten = tomlkit.dumps(document)
    header, _, keys = rewritten.partition("\n")
    return f"{header}\n{_lost_comments(text, rewritten)}{keys}"


def _lost_comments(before: str, after: str) -> str:
    """The user's comments that an edit would take away with a value, each on a line of its own."""
    lost = Counter(comments_in(before)) - Counter(comments_in(after))
    untagged = (_TAG.sub("# ", comment).rstrip() for comment in lost.elements())
    return "".join(f"{comment}\n" for comment in untagged if comment != "#")


@contextmanager
def edit_registry(path: Path, timeout_seconds: float = LOCK_TIMEOUT_SECONDS) -> Iterator[Editor]:
    """Hold the lock for the block, and write the changes if it ends without an exception."""
    target = Path(os.path.realpath(path))
    with _locked(target, timeout_seconds):
        text = read_registry_text(path)
        editor = Editor(path, "\ufeff" + text if _has_utf8_mark(target) else text)
        yield editor
        if editor.changed:
            _save(target, editor)


def _has_utf8_mark(target: Path) -> bool:
    """Windows editors write one, and taking it away would show as a change to the first line."""
    with suppress(OSError), target.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    return False


@contextmanager
def _locked(target: Path, timeout_seconds: float) -> Iterator[None]:
    lock = target.with_name(target.name + ".lock")
    with ExitStack() as held:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            # The lock file stays, and the next writer may be another user.
            held.enter_context(filelock.FileLock(lock, timeout=timeout_seconds, mode=0o666))
        except filelock.Timeout:
            raise InputError(
                f"{target} was not changed: another process has held the lock {lock} "
                f"for {timeout_seconds:g} seconds. Try again when it has ended."
            ) from None
        except OSError as error:
            raise InputError(
                f"{target} was not changed: cannot take the lock {lock}: {error.strerror}."
            ) from None
        yield


def _save(target: Path, editor: Editor) -> None:
    try:
        content = editor.text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{target} was not changed: the new entry is not valid Unicode.") from None
    if len(content) > MAX_BYTES:
        raise InputError(too_large(target))
    # A registry that does not load would stop everybody's tests.
    if len(parse_registry(target, editor.text).entries) != len(editor.entries):
        raise InputError(f"{target} was not changed: its layout is too unusual. Make this change by hand.")
    for left_by_a_kill in target.parent.glob(f".{glob.escape(target.name)}.*.tmp"):
        with suppress(OSError):
            left_by_a_kill.unlink()
    try:
        write_file(target, content, durable=True)
    except OSError as error:
        raise InputError(f"{target} was not changed: {error.strerror}.") from None


def auto_quarantine(record: RunRecord, settings: Settings) -> list[Notice]:
    """Never raises: a registry that cannot be written must not change the run's result."""
    flaky = {test.nodeid: test for test in record.tests if test.verdict == "flaky"}
    if len(flaky) > MAX_FLAKES:
        text = (
            f"Nothing was added to the quarantine: {len(flaky)} tests flaked, and more than {MAX_FLAKES} "
            "in one run points to the machine or to a shared cause. `gpuflaky doctor` checks the machine."
        )
        return [Notice(text)]
    entries = []
    notices = []
    for test in flaky.values():
        if test.quarantine is not None:
            continue
        # Quarantine would turn the next run green, which only a person may decide for these.
        if test.outcome == "failed":
            notices.append(Notice(f"{test.nodeid} was not quarantined, since it failed in this run.", "info"))
        elif test.confirmed is False:
            notices.append(
                Notice(f"{test.nodeid} was not quarantined, since it is only probably flaky.", "info")
            )
        else:
            entries.append(_entry_for(test))
    try:
        if entries:
            notices += _add(entries, settings)
    except InputError as error:
        notices.append(Notice(f"Nothing was added to the quarantine. {error}"))
    return notices


def _entry_for(test: TestRecord) -> Entry:
    errors = [attempt.error for attempt in test.attempts if attempt.error]
    return Entry(
        test=literal_test(test.nodeid),
        reason="flaky: failed, then passed in a fresh process",
        error=tuple(dict.fromkeys(map(_selector_for, errors))),
        expires=utc_today() + LIFETIME,
        signature=read_text(errors[0].signature) if errors else "",
    )


def _selector_for(error: GpuError) -> str:
    """The narrowest selector that the registry accepts for this error."""
    try:
        selector = normalise_selector(error.name if error.code is None else str(error.code))
    except ValueError:
        return error.category
    if selects((selector,), error):
        return selector
    return error.category


def _add(entries: list[Entry], settings: Settings) -> list[Notice]:
    added = []
    with edit_registry(settings.registry) as editor:
        issues = {entry.signature: entry.issue for entry in editor.entries if entry.signature and entry.issue}
        for entry in entries:
            old = editor.find(entry)
            if old is None:
                added.append(editor.put(replace(entry, issue=issues.get(entry.signature))))
            elif old.expired(utc_today()):
                added.append(editor.renew(old, entry.expires, entry.error))
    links = Links(settings.root, editor.registry.issue_url)
    return [Notice(_announce(entry, links, settings), "info") for entry in added]


def _announce(entry: Entry, links: Links, settings: Settings) -> str:
    text = f"Quarantined {entry.test} in {settings.registry.name} until {entry.expires}"
    if entry.issue:
        return f"{text}, under {links.resolve(entry.issue)}"
    form = links.new_issue(entry)
    return f"{text}. It has no issue yet" + (f": file one at {form}" if form else ".")
