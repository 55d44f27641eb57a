"""What a maintainer should do next, most urgent first."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pytest_gpuflaky.quarantine.matching import Matcher
from pytest_gpuflaky.report.digest import RUNS_TO_CLEAR, Digest, Sighting
from pytest_gpuflaky.report.findings import Finding, counted, place
from pytest_gpuflaky.report.model import ACTION_TITLES, Action, Cluster, QuarantineRow, TestSummary, Victim


def in_order(actions: Iterable[Action]) -> list[Action]:
    order = list(ACTION_TITLES)
    return sorted(actions, key=lambda action: order.index(action.kind))


def for_test(
    digest: Digest, test: TestSummary, marks: str, quarantine: Matcher, victim: Victim | None
) -> Action | None:
    """The most urgent of a test's findings that still stands."""
    actions = []
    for kind, sighting in digest.tests[test.nodeid].latest_by_kind.items():
        dealt_with = kind in ("flaky", "polluter") and any(
            entry.when.hold_on(sighting.environment) for entry in quarantine.covering(test.nodeid)
        )
        if not dealt_with and _stands(digest, sighting, marks):
            actions.append(_for_finding(sighting.finding, test, victim))
    return next(iter(in_order(filter(None, actions))), None)


def _stands(digest: Digest, sighting: Sighting, marks: str) -> bool:
    since = marks[sighting.run + 1 :]
    if digest.is_stale(sighting.run) or since.count(".") >= RUNS_TO_CLEAR:
        return False
    if sighting.finding.kind in ("broken", "polluter"):
        # These happen every time, so one pass on the same kind of machine shows a fix.
        later = zip(digest.runs[sighting.run + 1 :], since, strict=True)
        return not any(mark == "." and run.setup == digest.runs[sighting.run].setup for run, mark in later)
    return True


def _for_finding(found: Finding, test: TestSummary, victim: Victim | None) -> Action | None:
    nodeid, reproduce = test.nodeid, found.test.reproduce
    diagnose = shlex.join(["gpuflaky", "diagnose", nodeid])
    error = found.label + (f", at {place(found.blamed)}" if found.blamed and found.is_exact else ".")
    trend = f", getting {test.trend}" if test.trend else ""
    rate = f"Failed {test.failures:,} of {counted(test.runs, 'run')}{trend}."
    match found.kind:
        case "broken":
            return Action("broken", nodeid, f"Fails every retry. {error}", reproduce or diagnose)
        case "race":
            return Action("race", nodeid, f"{found.meaning}. {rate} {error}", diagnose)
        case "flaky" if victim:
            return Action(
                "victim", nodeid, f"{victim.evidence} Usually after {victim.usually_after}", diagnose
            )
        case "flaky" if found.is_likely_bug:
            return Action("likely_bug", nodeid, f"{found.meaning}. {rate} {error}", diagnose)
        case "flaky":
            return Action("flaky", nodeid, f"{rate} {error}", found.add_command() or diagnose)
        case "inconclusive":
            return Action("inconclusive", nodeid, f"{found.explanation} {error}", diagnose)
        case "crashed":
            return Action("crashed", nodeid, f"{found.meaning}. {rate}", reproduce)
        case "polluter":
            return Action("polluter", nodeid, f"{found.meaning}. {found.next_step}.")
    return None


def for_machines(digest: Digest, clusters: list[Cluster]) -> Iterator[Action]:
    """One action a machine, though its host, its card and a hardware verdict may all point at it."""
    details: dict[str, list[str]] = defaultdict(list)
    for host, runs in digest.blamed_hosts.items():
        if not digest.has_recovered(("host", host), max(runs)):
            details[f"host {host or 'unknown'}"].append(f"A GPU was at fault in {counted(len(runs), 'run')}.")
    said = set()
    for cluster in clusters:
        if cluster.ongoing and (cluster.dimension == "host" or cluster.evidence not in said):
            said.add(cluster.evidence)
            details[f"{cluster.dimension} {cluster.value}"].append(cluster.evidence)
    for machine, sentences in details.items():
        yield Action("machine", machine, " ".join(sentences), "gpuflaky doctor")


def for_entry(row: QuarantineRow) -> Iterator[Action]:
    by_hand = row.source == "marker"
    if row.ready:
        advice = " Remove its gpu_quarantine marker." if by_hand else ""
        yield Action(
            "release", row.test, f"{row.evidence}.{advice}", None if by_hand else "gpuflaky release --write"
        )
    if row.expired:
        detail = f"It expired on {row.expires}, so it holds nothing now. Remove it, or give it a new date."
        yield Action(
            "expired", row.test, detail, None if by_hand else shlex.join(["gpuflaky", "remove", row.test])
        )
    if not row.issue:
        yield Action(
            "no_issue", row.test, "Nobody is tracking it. File an issue and link it.", "gpuflaky sync --write"
        )
