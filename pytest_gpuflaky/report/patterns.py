"""What only many runs can show: rates, trends, victims, and failures that follow a machine."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import timedelta
from itertools import product
from typing import Literal

from pytest_gpuflaky.report.digest import ABSENT, Digest, Run, Site
from pytest_gpuflaky.report.findings import KINDS, Kind
from pytest_gpuflaky.report.model import MARKS, Cluster, Period, TestSummary, Victim
from pytest_gpuflaky.stats import excess_p_value, wilson_interval

DIMENSIONS: tuple[Literal["host", "card", "driver"], ...] = ("host", "card", "driver")
RECENT_RUNS = 30
MOST_PERIODS = 120
FEWEST_CLUSTERED_RUNS = 3
CLUSTER_FALSE_ALARM = 0.0501  # 5%, with room for rounding.
TREND_P_VALUE = 0.01
VICTIM_P_VALUE = 0.1

_TO_MARKS = str.maketrans({"F": "f", "s": ABSENT, "x": ABSENT, "X": "."})
_TO_BITS = str.maketrans(dict.fromkeys(MARKS, "1") | {ABSENT: "0"})


def marks_by_test(digest: Digest) -> dict[str, str]:
    """For each test with a finding, one of `MARKS` for every run, or `ABSENT` where it did not run."""
    marks = {}
    for nodeid, column in digest.outcome_columns().items():
        letters = bytearray(column.translate(_TO_MARKS), "ascii")
        for number, red in digest.tests[nodeid].red_by_run.items():
            letters[number] = ord("F" if red else "r")
        marks[nodeid] = letters.decode()
    return marks


def summarise_test(digest: Digest, nodeid: str, marks: str) -> TestSummary:
    history = digest.tests[nodeid]
    latest = history.latest.finding
    ran = marks.replace(ABSENT, "")
    failures, runs = len(history.red_by_run), len(ran)
    for number, (failed, attempts) in digest.repeats.get(nodeid, {}).items():
        failures += max(0, failed - 1) if number in history.red_by_run else 0
        runs += attempts - (marks[number] != ABSENT)
    return TestSummary(
        nodeid=nodeid,
        verdict=latest.kind,
        error=latest.error.label if latest.error else None,
        failures=failures,
        runs=runs,
        rate=failures / runs,
        interval=wilson_interval(failures, runs),
        trend=_direction(ran),
        first_seen=digest.runs[min(history.red_by_run)].time,
        last_seen=digest.runs[max(history.red_by_run)].time,
        recent=ran[-RECENT_RUNS:],
        retry_seconds=history.retry_seconds,
        issue=latest.test.issue,
    )


def _direction(marks: str) -> Literal["worse", "better"] | None:
    """Compare a test's latest runs with all that came before them."""
    split = len(marks) - min(RECENT_RUNS, len(marks) // 2)
    before, after = (
        (part.count("F") + part.count("r"), len(part)) for part in (marks[:split], marks[split:])
    )
    if after[0] > 1 and excess_p_value(*after, *before) < TREND_P_VALUE:
        return "worse"
    return "better" if excess_p_value(*before, *after) < TREND_P_VALUE else None


def find_victims(digest: Digest, tests: list[TestSummary]) -> list[Victim]:
    """A rare flake also passes its few retries, so those passes must be more than luck explains."""
    victims = []
    for test in tests:
        history = digest.tests[test.nodeid]
        if history.failures_alone or history.predecessors.total() < 2:
            continue
        if excess_p_value(test.failures, test.runs, 0, history.passes_alone) < VICTIM_P_VALUE:
            [(predecessor, _)] = history.predecessors.most_common(1)
            victims.append(Victim(test.nodeid, test.failures, test.runs, history.passes_alone, predecessor))
    return victims


def find_clusters(digest: Digest, marks: dict[str, str]) -> list[Cluster]:
    """Count runs, not incidents, since the incidents of one run are seldom independent."""
    used: dict[Site, int] = defaultdict(int)
    visible: dict[Site, int] = defaultdict(int)
    for number, run in enumerate(digest.runs):
        for site in run.sites:
            used[site] |= 1 << number
        for site in run.sites | run.spare_sites:
            visible[site] |= 1 << number
    causes = list(_causes(digest, marks))
    strongest: dict[Site, Cluster] = {}
    for (error, exposed, hits), dimension in product(causes, DIMENSIONS):
        rivals = {site: runs & exposed for site, runs in used.items() if site[0] == dimension}
        # Looking at many errors on many machines must not turn luck into a finding.
        candidates = sum(runs.bit_count() >= FEWEST_CLUSTERED_RUNS for runs in rivals.values())
        limit = CLUSTER_FALSE_ALARM / (len(causes) * max(1, candidates - 1))
        for site, counts in _contrasts(dimension, hits, rivals, visible, exposed):
            p_value = excess_p_value(*counts)
            if p_value < limit and (site not in strongest or p_value < strongest[site].p_value):
                name = digest.card_names.get(site[1]) if dimension == "card" else None
                value = f"{site[1]} ({name})" if name else site[1]
                ongoing = not digest.has_recovered(site, hits[site].bit_length() - 1)
                strongest[site] = Cluster(dimension, value, error, *counts, p_value, ongoing)
    return sorted(strongest.values(), key=lambda cluster: (cluster.p_value, cluster.dimension != "host"))


def _causes(digest: Digest, marks: dict[str, str]) -> Iterator[tuple[str, int, dict[Site, int]]]:
    """Each frequent error, the runs that could have met it, and those that did; then the errors pooled."""
    pooled: dict[Site, int] = defaultdict(int)
    pooled_exposure = pooled_errors = 0
    for history in digest.signatures.values():
        exposed = 0
        for nodeid in history.counts:
            exposed |= int(marks[nodeid].translate(_TO_BITS)[::-1], 2)
        if history.counts.total() >= FEWEST_CLUSTERED_RUNS:
            yield history.example.finding.label, exposed, history.runs_by_site
        # A broken test fails on every machine, which would hide the one that has all the other errors.
        if "broken" not in history.verdicts.values():
            pooled_errors += 1
            pooled_exposure |= exposed
            for site, runs in history.runs_by_site.items():
                pooled[site] |= runs
    if pooled_errors > 1:
        yield "GPU errors of several kinds", pooled_exposure, pooled


def _contrasts(
    dimension: str, hits: dict[Site, int], rivals: dict[Site, int], visible: dict[Site, int], exposed: int
) -> Iterator[tuple[Site, tuple[int, int, int, int]]]:
    """Failures and runs at each site that had several, then the same at all other sites in use."""
    counts = {
        site: ((hits.get(site, 0) & runs).bit_count(), runs.bit_count()) for site, runs in rivals.items()
    }
    all_failures, all_runs = (
        sum(pair[0] for pair in counts.values()),
        sum(pair[1] for pair in counts.values()),
    )
    for site, failed in hits.items():
        if site[0] == dimension and failed.bit_count() >= FEWEST_CLUSTERED_RUNS:
            own_failures, own_runs = counts.get(site, (0, 0))
            here = failed.bit_count(), (visible[site] & exposed).bit_count()
            yield site, (*here, all_failures - own_failures, all_runs - own_runs)


def trend(runs: list[Run]) -> tuple[Literal["run", "day", "week"], list[Period]]:
    days = [run.started.date() for run in runs]
    span = (max(days) - min(days)).days + 1 if runs else 0
    if span < 7 and len(runs) <= MOST_PERIODS:
        return "run", [_period(run.time, [run]) for run in runs]
    step = 1 if span <= MOST_PERIODS else 7
    first = max(days) - timedelta(step * min(MOST_PERIODS, -(-span // step)) - 1)
    groups: list[list[Run]] = [[] for _ in range((max(days) - first).days // step + 1)]
    for day, run in zip(days, runs, strict=True):
        if day >= first:
            groups[(day - first).days // step].append(run)
    periods = [_period(str(first + timedelta(step * index)), group) for index, group in enumerate(groups)]
    return "day" if step == 1 else "week", periods


def _period(start: str, runs: list[Run]) -> Period:
    verdicts: Counter[Kind] = sum((run.verdicts for run in runs), Counter())
    return Period(start, len(runs), {kind: verdicts[kind] for kind in KINDS if verdicts[kind]})
