"""Group the entries that need an issue by cause, with what the history knows of each. Pure."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.matching import Matcher
from pytest_gpuflaky.records.model import Attempt, RunRecord, TestRecord

# A comment that the trackers do not show, by which a later run knows an issue as already filed.
STAMP = re.compile(r"<!-- gpuflaky [0-9a-f]{20} -->")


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
    signature: str
    """Empty for a test whose error is not known; it is a cause by itself."""
    entries: list[Entry] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    issue: str | None = None
    """That of another entry with the same signature."""

    @property
    def stamps(self) -> list[str]:
        # A signature that only the history gave may differ on the next run, so such tests are stamped too.
        keys = [f"signature {self.signature}"] if self.signature else []
        keys += [f"test {entry.test}" for entry in self.entries if not entry.signature]
        digests = (hashlib.sha256(key.encode(errors="replace")).hexdigest()[:20] for key in keys)
        return [f"<!-- gpuflaky {digest} -->" for digest in dict.fromkeys(digests)]


def find_causes(
    needy: Sequence[Entry], everyone: Sequence[Entry], records: Iterable[RunRecord]
) -> list[Cause]:
    """`records` come oldest first."""
    sightings = _sightings(everyone, records)

    def signature_of(entry: Entry) -> str:
        return entry.signature or next((seen.signature for seen in reversed(sightings[entry])), "")

    issues = {signature_of(entry): entry.issue for entry in reversed(everyone) if entry.issue}
    causes: dict[tuple[str, str], Cause] = {}
    for entry in needy:
        signature = signature_of(entry)
        key = (signature, "" if signature else entry.test)
        cause = causes.setdefault(key, Cause(signature, issue=issues.get(signature) if signature else None))
        cause.entries.append(entry)
        cause.sightings += [seen for seen in sightings[entry] if seen.signature == signature]
    return list(causes.values())


def _sightings(entries: Sequence[Entry], records: Iterable[RunRecord]) -> dict[Entry, list[Sighting]]:
    matcher, sightings = Matcher(entries), defaultdict(list)
    for record in records:
        for test in record.tests:
            attempt, error = next(((each, each.error) for each in test.attempts if each.error), (None, None))
            if attempt is None or error is None:
                continue
            environment = record.worker_environments.get(test.worker or "", record.environment)
            signature = " ".join(error.signature.split())
            for entry in matcher.covering(test.nodeid):
                if entry.excuses(error):
                    sightings[entry].append(
                        Sighting(record.started_at, environment, test, attempt, signature)
                    )
    return sightings
