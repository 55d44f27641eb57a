"""Compare each entry with its issue, and file one issue for each cause among the entries that have none."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Literal

import filelock

from pytest_gpuflaky.quarantine.editing import edit_registry
from pytest_gpuflaky.quarantine.entry import Entry, Matcher, utc_today
from pytest_gpuflaky.quarantine.registry import Links
from pytest_gpuflaky.records.model import Attempt, Environment, RunRecord, TestRecord
from pytest_gpuflaky.records.reproduce import Invocation, reproduce_line
from pytest_gpuflaky.report.findings import span
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.nodeids import is_pytest_test
from pytest_gpuflaky.support.redaction import redactor
from pytest_gpuflaky.support.text import (
    markdown_block,
    markdown_code,
    markdown_link,
    markdown_text,
    printable,
    shorten,
)
from pytest_gpuflaky.sync.tracker import IssueId, IssueStatus, State, Tracker

LOCK_TIMEOUT_SECONDS = 120.0
# How far back to look for a closed issue when an entry does not say when it was added.
_UNDATED_AGE = timedelta(days=90)
# A comment that the trackers do not show, by which a later run knows an issue as already filed.
STAMP = re.compile(r"<!-- gpuflaky [0-9a-f]{20} -->")
# GitHub takes 256 characters in a title and 65,536 in a body; escaping can make a text five times as long.
_TITLE_CHARACTERS = 200
_LINE_CHARACTERS = 200
_BLOCK_CHARACTERS = 3000
_LISTED_TESTS = 15
_STAMPS = 200


@dataclass(frozen=True)
class Sighting:
    """One run in which a test met a GPU error."""

    started_at: str
    environment: Environment
    test: TestRecord
    attempt: Attempt
    signature: str


@dataclass
class Cause:
    """Entries whose tests fail in one way, and so share an issue."""

    signature: str
    """Empty for a test whose error is not known; it is a cause by itself."""
    entries: list[Entry] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    issue: str | None = None
    """That of another entry with the same signature."""

    @property
    def stamps(self) -> list[str]:
        # A signature that only the history gave may differ on the next run, so such tests are stamped too.
        keys = []
        if self.signature:
            keys = [f"signature {self.signature}"]
        keys += [f"test {entry.test}" for entry in self.entries if not entry.signature]
        digests = (hashlib.sha256(key.encode(errors="replace")).hexdigest()[:20] for key in keys)
        return [f"<!-- gpuflaky {digest} -->" for digest in dict.fromkeys(digests)]


def find_causes(
    needy: Sequence[Entry], everyone: Sequence[Entry], records: Iterable[RunRecord]
) -> list[Cause]:
    """`records` come oldest first."""
    sightings = _sightings(everyone, records)

    def signature_of(entry: Entry) -> str:
        if entry.signature or not sightings[entry]:
            return entry.signature
        return sightings[entry][-1].signature

    issues = {signature_of(entry): entry.issue for entry in reversed(everyone) if entry.issue}
    causes: dict[tuple[str, str], Cause] = {}
    for entry in needy:
        signature = signature_of(entry)
        if signature:
            cause = causes.setdefault(("signature", signature), Cause(signature, issue=issues.get(signature)))
        else:
            cause = causes.setdefault(("test", entry.test), Cause(signature))
        cause.entries.append(entry)
        cause.sightings += [seen for seen in sightings[entry] if seen.signature == signature]
    return list(causes.values())


def _sightings(entries: Sequence[Entry], records: Iterable[RunRecord]) -> dict[Entry, list[Sighting]]:
    matcher = Matcher(entries)
    sightings = defaultdict(list)
    for record in records:
        for test in record.tests:
            attempt = next((attempt for attempt in test.attempts if attempt.error), None)
            if attempt is None or attempt.error is None:
                continue
            environment = record.environment_of(test.worker)
            signature = " ".join(attempt.error.signature.split())
            sighting = Sighting(record.started_at, environment, test, attempt, signature)
            for entry in matcher.covering(test.nodeid):
                if entry.excuses(attempt.error):
                    sightings[entry].append(sighting)
    return sightings


def draft_issue(cause: Cause) -> tuple[str, str]:
    """Its title and its text. Everything is masked before it is cut, which could leave half a secret."""
    latest = max(cause.sightings, key=lambda seen: seen.started_at, default=None)
    tests = [_describe(entry) for entry in cause.entries[:_LISTED_TESTS]]
    if len(cause.entries) > _LISTED_TESTS:
        tests.append(f"- and {len(cause.entries) - _LISTED_TESTS} more")
    if latest:
        evidence = _evidence(cause, latest)
    else:
        evidence = ["The run history holds no record of it."]
    first = cause.entries[0]
    command = redactor().command(_command(first, latest))
    if is_pytest_test(first.test):
        nightly = "pytest with `--gpuflaky-quarantined=only`"
    else:
        nightly = "it through `gpuflaky` with `GPUFLAKY_QUARANTINED=only`"
    parts = [
        "In GPU quarantine:",
        "\n".join(tests),
        "### Evidence",
        *evidence,
        "### Reproduce",
        markdown_block(shorten(command, _BLOCK_CHARACTERS), "sh"),
        f"After a fix, run {nightly} until `gpuflaky release` lists it.",
        "\n".join(cause.stamps[:_STAMPS]),
    ]
    return _title(cause, latest), "\n\n".join(parts)


def _title(cause: Cause, latest: Sighting | None) -> str:
    first, *others = cause.entries
    function = redactor().test_id(first.test).partition("[")[0]
    title = f"Quarantined GPU test: {function}"
    if others:
        title += f" and {len(others)} more"
    if latest and latest.attempt.error:
        label = latest.attempt.error.label
    else:
        label = first.error_label
    if label:
        title += f" ({label})"
    # GitLab notifies whoever a title mentions.
    return shorten(printable(redactor().text(title)).replace("@", " "), _TITLE_CHARACTERS)


def _describe(entry: Entry) -> str:
    when = ""
    if str(entry.when):
        when = f"with {entry.when}"
    if entry.expires:
        until = f"until {entry.expires}"
    else:
        until = ""
    facts = "; ".join(filter(None, (entry.reason, entry.error_label, when, until)))
    test = _line(redactor().test_id(entry.test))
    return f"- {markdown_code(test)} {markdown_text(_line(facts))}".rstrip()


def _evidence(cause: Cause, latest: Sighting) -> list[str]:
    runs = sorted({seen.started_at for seen in cause.sightings})
    machine = latest.environment
    message = latest.attempt.error.message if latest.attempt.error else ""
    verdict: str | None = latest.test.verdict
    if verdict and latest.test.confirmed is False:
        verdict = f"probably {verdict}"
    facts = {
        "Runs with this error": f"{len(runs)}, {span(runs[0], runs[-1])}",
        "Message": message,  # The traceback lacks it if a child process printed it.
        "Latest verdict": verdict,
        "Attempts": ", ".join(map(_outcome_of, latest.test.attempts)),
        "GPU": ", ".join(sorted({card.name for card in machine.gpus})),
        "Driver": machine.driver,
        "CUDA": machine.cuda,
        "Commit": machine.commit,
    }
    lines = [f"- {name}: {markdown_text(_line(value))}" for name, value in facts.items() if value]
    if machine.ci_job_url:
        lines.append(f"- {markdown_link('CI job', redactor().text(machine.ci_job_url)[:1000])}")
    parts = ["\n".join(lines)]
    if shown := latest.attempt.traceback or latest.attempt.message or message:
        parts.append(markdown_block(shorten(redactor().text(shown), _BLOCK_CHARACTERS), "text"))
    return parts


def _outcome_of(attempt: Attempt) -> str:
    if attempt.launch_blocking:
        return f"{attempt.outcome} (blocking)"
    return attempt.outcome


def _command(entry: Entry, latest: Sighting | None) -> str:
    if latest:
        test = latest.test
        return reproduce_line([*test.culprits, test.nodeid], test.reproduce, in_quarantine=True)
    if "*" in entry.test.replace(r"\*", "") and is_pytest_test(entry.test):  # pytest takes no pattern.
        return Invocation(options=["-p", "pytest_gpuflaky", "--gpuflaky-quarantined=only"]).shell()
    return reproduce_line([entry.test.replace(r"\*", "*")], in_quarantine=True)


def _line(text: str) -> str:
    return shorten(redactor().text(text), _LINE_CHARACTERS)


@dataclass(frozen=True)
class Row:
    """An entry, and what has become of its issue."""

    entry: Entry
    state: State | Literal["no_issue", "unchecked"]
    issue: str | None = None
    detail: str = ""
    new_link: str | None = None

    @property
    def needs_attention(self) -> bool:
        return self.state not in ("open", "unchecked")


@dataclass(frozen=True)
class Change:
    """A link that `--write` has stored in the registry."""

    action: Literal["filed", "linked", "relinked"]
    issue: str
    tests: tuple[str, ...]


class Comparison:
    """Asks about each issue once, however many entries name it."""

    def __init__(self, tracker: Tracker, links: Links) -> None:
        self._tracker = tracker
        self._links = links
        self._known: dict[IssueId, IssueStatus] = {}

    def row(self, entry: Entry) -> Row:
        link = self._links.resolve(entry.issue)
        if link is None:
            expired = entry.expired(utc_today())
            detail = "`gpuflaky sync --write` files one"
            if expired:
                detail = "it has expired; renew or remove it"
            return Row(entry, "no_issue", detail=detail)
        issue = self._tracker.address.issue_at(link)
        if issue is None:
            return Row(entry, "unchecked", link, f"not an issue on {self._tracker.address.site}")
        if issue not in self._known:
            self._known[issue] = self._tracker.status(issue)
        status = self._known[issue]
        return Row(entry, status.state, link, status.detail, status.new_link)


def lacking_issues(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.issue is None and not entry.expired(utc_today())]


@contextmanager
def one_writer(registry: Path) -> Iterator[None]:
    """Two runs at once would both find no issue. The registry's own lock must not wait on the network."""
    lock = registry.with_name(f"{registry.name}.sync.lock")
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(lock, timeout=LOCK_TIMEOUT_SECONDS, mode=0o666))
        except filelock.Timeout:
            raise InputError(f"Another sync holds the lock {lock}. Try again when it has ended.") from None
        except OSError as error:
            raise InputError(f"Nothing was filed: cannot take the lock {lock}: {error.strerror}.") from None
        yield


def file_issues(causes: Sequence[Cause], tracker: Tracker, registry: Path) -> Iterator[Change]:
    """Each link is stored as soon as it is known. One that a crash kept out is found again by its stamp."""
    filed_before = _filed_before([cause for cause in causes if not cause.issue], tracker)
    for cause in causes:
        known = cause.issue or next(filter(None, map(filed_before.get, cause.stamps)), None)
        issue = known or tracker.file(*draft_issue(cause))
        _store(registry, [(entry, issue) for entry in cause.entries])
        tests = tuple(redactor().test_id(entry.test) for entry in cause.entries)
        yield Change("linked" if known else "filed", issue, tests)


def follow_moves(rows: Iterable[Row], registry: Path) -> list[Change]:
    moves = [(row.entry, row.new_link) for row in rows if row.new_link]
    if moves:
        _store(registry, moves)
    return [Change("relinked", link, (redactor().test_id(entry.test),)) for entry, link in moves]


def _filed_before(causes: Sequence[Cause], tracker: Tracker) -> dict[str, str]:
    """Links by stamp. The reading stops once every cause is found."""
    found: dict[str, str] = {}
    if not causes:
        return found
    wanted = [set(cause.stamps) for cause in causes]
    oldest = min(entry.added or utc_today() - _UNDATED_AGE for cause in causes for entry in cause.entries)
    for link, text in tracker.texts(closed_since=oldest - timedelta(days=1)):
        if stamps := STAMP.findall(text):
            found = dict.fromkeys(stamps, link) | found
            if all(own & found.keys() for own in wanted):
                break
    return found


def _store(registry: Path, issues: Sequence[tuple[Entry, str]]) -> None:
    with edit_registry(registry) as editor:
        for entry, issue in issues:
            # Somebody may have removed the entry or given it an issue meanwhile; theirs stands.
            for current in list(editor.entries):
                if current.test == entry.test and (current.when, current.issue) == (entry.when, entry.issue):
                    editor.update(current, issue=issue)
