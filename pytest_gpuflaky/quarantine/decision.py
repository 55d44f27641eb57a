"""Decide which entries hold a test in this run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.quarantine.entry import (
    ALWAYS,
    Entry,
    Matcher,
    ThisMachine,
    read_entry,
    read_issue_url,
    utc_today,
)
from pytest_gpuflaky.quarantine.registry import Links, load_registry, read_registry_text
from pytest_gpuflaky.records.model import Notice, QuarantineNote
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import plain_line

_EXPIRIES_NAMED = 3


@dataclass(frozen=True)
class AppliedQuarantine:
    """The entries that apply to one test. The first is the narrowest, and speaks for them."""

    entries: tuple[Entry, ...]
    skip_reason: str
    note: QuarantineNote

    def lets_run(self, mode: str) -> bool:
        """Whether the test runs under this value of `--gpuflaky-quarantined`."""
        return mode != "skip" or all(entry.max_miss for entry in self.entries)

    def excuses(self, error: GpuError | None, miss: float | None = None) -> bool:
        """`error` is None for a failure with no GPU error behind it."""
        return any(entry.excuses(error, miss) for entry in self.entries)


class Quarantine:
    """Decides which entries apply to each test of one run."""

    def __init__(self, entries: Sequence[Entry], links: Links) -> None:
        self.entries = entries
        self.matcher = Matcher(entries)
        self._links = links
        self.today = utc_today()
        self._blocking = {name: os.environ.get(name, "") for name in BLOCKING_VARIABLES}
        self._holds: dict[tuple[Entry, ...], AppliedQuarantine | None] = {}
        self._expiring: dict[Entry, None] = {}

    @classmethod
    def load(cls, root: Path, path: Path) -> "Quarantine":
        registry = load_registry(path)
        return cls(registry.entries, Links(root, registry.issue_url))

    @classmethod
    def of_markers_alone(cls, root: Path) -> "Quarantine":
        """Takes only `issue_url` from the registry, and does not mind a broken one."""
        import tomli

        issue_url = None
        with suppress(InputError, ValueError, KeyError, RecursionError):
            text = read_registry_text(root / "gpuflaky.toml").removeprefix("\ufeff")
            issue_url = read_issue_url(tomli.loads(text.partition("\n[[")[0] + "\n")["issue_url"])
        return cls((), Links(root, issue_url))

    def snapshot(self) -> dict[str, Any]:
        """Neither midnight nor a retry's blocking launches may change a decision in the middle of a run."""
        return {
            "entries": [entry.as_table() for entry in self.entries],
            "issue_url": self._links.template,
            "today": self.today.isoformat(),
            "blocking": self._blocking,
        }

    @classmethod
    def restore(cls, root: Path, snapshot: Mapping[str, Any]) -> "Quarantine":
        quarantine = cls(
            [read_entry(table) for table in snapshot["entries"]], Links(root, snapshot["issue_url"])
        )
        quarantine.today = date.fromisoformat(snapshot["today"])
        quarantine._blocking = snapshot["blocking"]
        return quarantine

    @cached_property
    def _machine(self) -> ThisMachine:
        return ThisMachine({**os.environ, **self._blocking})

    def hold(self, covering: tuple[Entry, ...]) -> AppliedQuarantine | None:
        if covering not in self._holds:
            applying = tuple(filter(self._applies, covering))
            if applying:
                self._holds[covering] = self._describe(applying)
            else:
                self._holds[covering] = None
        return self._holds[covering]

    def _applies(self, entry: Entry) -> bool:
        if entry.when is not ALWAYS and not self._machine.meets(entry.when):
            return False
        if entry.expired(self.today) or entry.expires_soon(self.today):
            self._expiring[entry] = None
        return not entry.expired(self.today)

    def _describe(self, entries: tuple[Entry, ...]) -> AppliedQuarantine:
        entry = entries[0]
        link = self._links.resolve(entry.issue)
        expires = None
        if entry.expires:
            expires = entry.expires.isoformat()
        note = QuarantineNote(
            entry.source,
            entry.test,
            entry.reason,
            link,
            entry.error,
            expires,
            str(entry.when),
            entry.max_miss,
        )
        reason = f"GPU quarantine: {entry.reason or 'no reason given'}"
        if entry.error:
            reason += f" ({entry.error_label})"
        if entry.max_miss:
            reason += f" (misses of up to {entry.max_miss:g} times the tolerance)"
        if link:
            reason += f", see {link}"
        elif form := self._links.new_issue(entry):
            reason += f", no issue yet: file one at {form}"
        else:
            reason += ", no issue yet"
        # pytest prints a reason as it is, to a terminal or a CI runner that obeys what is in it.
        return AppliedQuarantine(entries, plain_line(reason), note)

    def _expiry_notice(self, entry: Entry) -> str:
        if entry.expired(self.today):
            return f"The quarantine of {entry.test} expired on {entry.expires} and no longer applies."
        return f"The quarantine of {entry.test} expires on {entry.expires}. Release or extend it."

    def notices(self) -> list[Notice]:
        """About the entries that `hold` has met."""
        expiring = sorted(self._expiring, key=lambda entry: entry.expires or date.max)
        texts = [self._expiry_notice(entry) for entry in expiring[:_EXPIRIES_NAMED]]
        if more := expiring[_EXPIRIES_NAMED:]:
            texts.append(f"{len(more)} more have expired or will within a week; `gpuflaky check` lists them.")
        if unanswered := self._machine.unanswered:
            texts.append(
                f"Quarantines that depend on the GPU, the driver or CUDA were not applied: {unanswered}. "
                "NVML starts faster in persistence mode (nvidia-smi -pm 1)."
            )
        return [Notice(text) for text in texts]
