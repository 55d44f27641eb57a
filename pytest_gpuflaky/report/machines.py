"""What the history shows of machines and of whole runs: sick cards, notices, and failures that cluster."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import reduce
from operator import or_
from typing import Literal, NamedTuple

from pytest_gpuflaky.history.flakes import numbers
from pytest_gpuflaky.report.digest import ABSENT, Digest, MachineHistory, Site
from pytest_gpuflaky.report.model import MARKS, Cluster, Dimension, RunNotice, Suspect, SuspectMachine
from pytest_gpuflaky.report.rates import (
    FEWEST_CLUSTERED_RUNS,
    FEWEST_PASSES,
    LAPSE_CHANCE,
    LAPSE_NOT_BEFORE,
    UNUSED_AFTER,
    Track,
    has_lapsed,
)
from pytest_gpuflaky.support.stats import excess_p_value

CLUSTER_FALSE_ALARM = 0.0501  # 5%, with room for rounding.
MOST_EVIDENCE = 4
FEWEST_RUNS_WITHOUT_CARD = 3

_TO_BITS = str.maketrans(dict.fromkeys(MARKS, "1") | {ABSENT: "0"})
_DIMENSIONS: dict[str, Dimension] = {"host": "host", "card": "card", "driver": "driver"}
_OF_A_MACHINE = ("host", "card")


class _Cause(NamedTuple):
    error: str
    exposed: int
    """The runs that could have met it."""
    runs_by_site: Mapping[Site, int]
    tests_by_site: Mapping[Site, set[str]]


class _Course(NamedTuple):
    """What has become of one card's or host's trouble."""

    site: Site
    history: MachineHistory
    ongoing: bool
    clean_runs: int
    runs_without_card: int


class Fleet:
    """Judges the machines of a whole history. Sets of runs are integers here, with a bit for each run."""

    def __init__(self, digest: Digest, now: datetime) -> None:
        self._digest = digest
        self._runs = digest.runs
        self._now = now
        self._used: dict[Site, int] = defaultdict(int)
        self._visible: dict[Site, int] = defaultdict(int)
        self._sound = 0
        """The runs that got to test their machine, and so can show that it has recovered."""
        for number, run in enumerate(digest.runs):
            for site in run.sites:
                self._used[site] |= 1 << number
            for site in run.sites | run.spare_sites:
                self._visible[site] |= 1 << number
            if run.test_hashes and not run.has_error and not run.verdicts["environment"]:
                self._sound |= 1 << number

    def machines(self) -> list[SuspectMachine]:
        """Those that an error or NVML has blamed. The bad cards of one host are one finding."""
        groups: dict[tuple[str | None, Literal["hardware", "environment"], bool], list[_Course]]
        groups = defaultdict(list)
        for (site, verdict), history in self._digest.machines.items():
            course = self._course(site, history)
            groups[self._name(site, history), verdict, course.ongoing].append(course)
        machines = [self._machine(name, verdict, courses) for (name, verdict, _), courses in groups.items()]
        return sorted(machines, key=lambda machine: (machine.ongoing, machine.last_seen), reverse=True)

    def _name(self, site: Site, history: MachineHistory) -> str | None:
        """None for a host name that came only once, as a container's does, and with no card to tell it by."""
        dimension, value = site
        if dimension == "host" and self._visible[site].bit_count() == 1:
            return None
        known = None
        if dimension == "card":
            known = self._digest.cards.get(value)
        hosts = history.hosts.keys() | (known.hosts if known else set())
        if len(hosts) > 1:
            return f"card {self._card(value)}"
        return f"host {hosts.pop() or 'unknown'}"

    def _course(self, site: Site, history: MachineHistory) -> _Course:
        bad = history.runs
        end = bad.bit_length()
        there = self._visible[site]
        clean_runs = ((there & self._sound) >> end).bit_count()
        runs_without_card = self._runs_without_card(site, there | bad)
        first_bad = bad & -bad
        clean_between = there & self._sound & ~bad & ((1 << end) - first_bad)
        # A card that was lost just once has no rate by which to expect the next time. A reboot has cured it.
        was_rebooted = history.lost == bad and not clean_between and clean_runs >= FEWEST_PASSES
        ongoing = not (was_rebooted or runs_without_card) and self._goes_on(bad, there)
        return _Course(site, history, ongoing, clean_runs, runs_without_card)

    def _runs_without_card(self, site: Site, with_card: int) -> int:
        """The runs since a card was last seen, if so many that it must have been taken out of service."""
        known = None
        if site[0] == "card":
            known = self._digest.cards.get(site[1])
        if known is None:
            return 0
        end = with_card.bit_length()
        if len(known.hosts) == 1:
            chances = self._visible["host", min(known.hosts)]
        elif self._now - self._runs[end - 1].started >= LAPSE_NOT_BEFORE:
            chances = (1 << len(self._runs)) - 1
        else:
            return 0  # Under ever new host names, a replaced card looks like a machine that is down.
        chances &= _union(runs for (dimension, _), runs in self._visible.items() if dimension == "card")
        since = ((chances & self._sound) >> end).bit_count()
        # A job may be given any of its host's cards, so a few runs without this one mean nothing.
        earlier = chances % (1 << end) | with_card
        share = with_card.bit_count() / (earlier.bit_count() + 1)
        is_gone = since >= FEWEST_RUNS_WITHOUT_CARD and (1 - share) ** since < LAPSE_CHANCE
        return since if is_gone else 0

    def _machine(
        self, name: str | None, verdict: Literal["hardware", "environment"], courses: list[_Course]
    ) -> SuspectMachine:
        courses = sorted(courses, key=lambda course: course.history.runs.bit_length())
        latest = courses[-1]
        histories = [course.history for course in courses]
        bad = numbers(_union(history.runs for history in histories))
        hosts = [host or "unknown" for host in _latest_last(history.hosts for history in histories)]
        tests = sum((history.tests for history in histories), Counter[str]())
        if name is None:
            if len(hosts) == 1:
                name = f"host {hosts[0]}"
            else:
                name = f"{len(hosts):,} hosts, each seen once"
        return SuspectMachine(
            host=hosts[-1],
            verdict=verdict,
            cards=[self._card(course.site[1]) for course in courses if course.site[0] == "card"],
            evidence=_latest_last(history.evidence for history in histories)[-MOST_EVIDENCE:],
            runs=len(bad),
            stopped_runs=_union(history.stopped for history in histories).bit_count(),
            first_seen=self._runs[bad[0]].time,
            last_seen=self._runs[bad[-1]].time,
            tests=[nodeid for nodeid, _ in tests.most_common()],
            ci_job_url=self._runs[bad[-1]].ci_job_url,
            ongoing=latest.ongoing,
            name=name,
            hosts=hosts,
            clean_runs=latest.clean_runs,
            runs_without_card=latest.runs_without_card,
            needs_reboot=latest.ongoing and not latest.clean_runs and bool(latest.history.lost >> bad[-1]),
        )

    def notices(self) -> list[RunNotice]:
        notices = []
        for notice, bad in self._digest.notices.values():
            runs = [self._runs[number] for number in numbers(bad)]
            hosts = sorted({run.machine.host for run in runs} - {""})
            # An error that came once has no rate, and would otherwise stand for months.
            is_past = len(runs) == 1 and runs[0] is not self._runs[-1]
            is_past &= self._now - runs[-1].started >= LAPSE_NOT_BEFORE
            ongoing = not is_past and self._goes_on(bad, (1 << len(self._runs)) - 1)
            seen = runs[0].time, runs[-1].time
            notices.append(
                RunNotice(notice.text, notice.level, len(runs), *seen, hosts, runs[-1].ci_job_url, ongoing)
            )
        return sorted(notices, key=lambda notice: (notice.level == "error", notice.last_seen), reverse=True)

    def clusters(self, tracks: Mapping[str, Track]) -> list[Cluster]:
        """Count runs, not incidents, since the incidents of one run are seldom independent."""
        causes = list(self._causes(tracks))
        by_dimension: dict[str, dict[Site, int]] = defaultdict(dict)
        for site, runs in self._used.items():
            by_dimension[site[0]][site] = runs
        strongest: dict[Site, Cluster] = {}
        for cause in causes:
            found: dict[Site, Cluster] = {}
            for dimension, used in by_dimension.items():
                rivals = {site: runs & cause.exposed for site, runs in used.items()}
                # Looking at many errors on many machines must not turn luck into a finding.
                candidates = sum(runs.bit_count() >= FEWEST_CLUSTERED_RUNS for runs in rivals.values())
                limit = CLUSTER_FALSE_ALARM / (len(causes) * max(1, candidates - 1))
                for site, counts in _contrasts(
                    dimension, cause.runs_by_site, rivals, self._visible, cause.exposed
                ):
                    if (p_value := excess_p_value(*counts)) < limit:
                        found[site] = self._cluster(site, cause, counts, p_value)
            for site in self._without_bystanders(found, cause, len(causes)):
                if site not in strongest or found[site].p_value < strongest[site].p_value:
                    strongest[site] = found[site]
        return sorted(strongest.values(), key=lambda cluster: (cluster.p_value, cluster.dimension != "host"))

    def _without_bystanders(self, found: dict[Site, Cluster], cause: _Cause, causes: int) -> list[Site]:
        """A sick host makes its driver look bad, and a bad driver all of its hosts. Keep the one at fault."""
        failed = _union(cause.runs_by_site.values())
        machines = [site for site in found if site[0] in _OF_A_MACHINE]
        set_ups = [site for site in found if site[0] not in _OF_A_MACHINE]

        def is_worse(runs: int, others: int, limit: float = CLUSTER_FALSE_ALARM) -> bool:
            counts = [((failed & group).bit_count(), group.bit_count()) for group in (runs, others)]
            return excess_p_value(*counts[0], *counts[1]) < limit

        def runs_at(site: Site) -> int:
            return self._used[site] & cause.exposed

        for site in list(set_ups):
            there = runs_at(site)
            worst = [*machines, *self._worst_machines(cause, cause.runs_by_site[site])]
            rest = there & ~_union(map(runs_at, worst))
            if rest and not is_worse(rest, cause.exposed & ~there):
                set_ups.remove(site)
        for site in list(machines):
            there = runs_at(site)
            siblings = _union(runs_at(set_up) for set_up in set_ups if runs_at(set_up) & there) & ~there
            # One of several hosts is always the worst, so it must be as far ahead as any cluster.
            if siblings and not is_worse(there, siblings, CLUSTER_FALSE_ALARM / (causes * len(found))):
                machines.remove(site)
        return machines + set_ups

    @staticmethod
    def _worst_machines(cause: _Cause, failed: int) -> Iterator[Site]:
        """The host and the card that had most of these failures."""
        for dimension in _OF_A_MACHINE:
            sites = [site for site in cause.runs_by_site if site[0] == dimension]
            if sites:
                yield max(sites, key=lambda site: (cause.runs_by_site[site] & failed).bit_count())

    def _cluster(
        self, site: Site, cause: _Cause, counts: tuple[int, int, int, int], p_value: float
    ) -> Cluster:
        name, value = site
        bad = cause.runs_by_site[site]
        dimension = _DIMENSIONS.get(name, "fact")
        value = {"card": self._card(value), "fact": name + value}.get(dimension, value)
        ongoing = self._goes_on(bad, self._visible[site] & cause.exposed)
        seen = self._runs[numbers(bad)[0]].time, self._runs[bad.bit_length() - 1].time
        return Cluster(
            dimension, value, cause.error, *counts, p_value, ongoing, *seen, sorted(cause.tests_by_site[site])
        )

    def _causes(self, tracks: Mapping[str, Track]) -> Iterator[_Cause]:
        """Each frequent error, and then the errors pooled."""
        runs_by_site: dict[Site, int] = defaultdict(int)
        tests_by_site: dict[Site, set[str]] = defaultdict(set)
        exposure = errors = 0
        for history in self._digest.signatures.values():
            kinds = {kind for verdicts in history.verdicts.values() for kind in verdicts}
            if kinds == {"environment"}:
                continue
            exposed = history.runs
            for nodeid in history.verdicts.keys() & tracks.keys():
                exposed |= int(tracks[nodeid].marks.translate(_TO_BITS)[::-1], 2)
            if history.runs.bit_count() >= FEWEST_CLUSTERED_RUNS:
                yield _Cause(history.example.label, exposed, history.runs_by_site, history.tests_by_site)
            # A broken test fails on every machine, which would hide the one that has all the other errors.
            if "broken" not in kinds:
                errors += 1
                exposure |= exposed
                for site, runs in history.runs_by_site.items():
                    runs_by_site[site] |= runs
                    tests_by_site[site] |= history.tests_by_site[site]
        if errors > 1:
            yield _Cause("GPU errors of several kinds", exposure, runs_by_site, tests_by_site)

    def _goes_on(self, bad: int, there: int) -> bool:
        """Given the runs that had some trouble, and those that could have had it."""
        end = bad.bit_length()
        if self._runs[-1].started - self._runs[(there | bad).bit_length() - 1].started > UNUSED_AFTER:
            return False
        before = (there % (1 << end)).bit_count()
        since = ((there & self._sound) >> end).bit_count()
        return not has_lapsed(bad.bit_count(), before, since, self._now - self._runs[end - 1].started)

    def _card(self, uuid: str) -> str:
        known = self._digest.cards.get(uuid)
        if known is None:
            return uuid
        host = ""
        if len(known.hosts) == 1:
            host = min(known.hosts)
        description = " in ".join(filter(None, (known.model, host)))
        if description:
            return f"{uuid} ({description})"
        return uuid

    def suspects(self, machines: list[SuspectMachine], clusters: list[Cluster]) -> list[Suspect]:
        """Each machine once, though its host, its card and a verdict may all point at it."""
        suspects: list[Suspect] = []
        # A bad card comes before a crowded one, and so names the finding that has both.
        by_verdict = sorted(machines, key=lambda machine: machine.verdict != "hardware")
        for new in (*map(_blamed_machine, by_verdict), *map(self._clustered, _alike(clusters))):
            position = next((at for at, old in enumerate(suspects) if _same_machine(old, new)), None)
            if position is None:
                suspects.append(new)
            else:
                suspects[position] = _joined(suspects[position], new)
        suspects.sort(key=lambda suspect: suspect.last_seen, reverse=True)
        return sorted(suspects, key=lambda suspect: (not suspect.ongoing, suspect.kind != "hardware"))

    def _clustered(self, clusters: list[Cluster]) -> Suspect:
        first, *others = sorted(clusters, key=lambda cluster: cluster.dimension not in _OF_A_MACHINE)
        detail = first.evidence + "".join(f" The same holds for {other.name}." for other in others)
        aliases = [cluster.value for cluster in clusters if cluster.dimension == "host"]
        for uuid in (cluster.value.split()[0] for cluster in clusters if cluster.dimension == "card"):
            known = self._digest.cards.get(uuid)
            aliases.append(uuid)
            if known and len(known.hosts) == 1:
                aliases += known.hosts
        kind: Literal["cluster", "set-up"] = "cluster" if first.dimension in _OF_A_MACHINE else "set-up"
        return Suspect(
            kind, first.name, detail, first.first_seen, first.last_seen, first.tests, first.ongoing, aliases
        )


def _blamed_machine(machine: SuspectMachine) -> Suspect:
    bad_card = ""
    if machine.verdict == "hardware":
        bad_card = ", ".join(machine.cards) or f"a card of {machine.name}"
        if xids := dict.fromkeys(re.findall(r"Xid \d+", " ".join(machine.evidence))):
            bad_card += f", with {' and '.join(xids)}"
    return Suspect(
        kind=machine.verdict,
        name=machine.name,
        detail=machine.summary,
        first_seen=machine.first_seen,
        last_seen=machine.last_seen,
        tests=machine.tests,
        ongoing=machine.ongoing,
        aliases=[*machine.hosts, *(card.split()[0] for card in machine.cards)],
        ci_job_url=machine.ci_job_url,
        bad_card=bad_card,
    )


def _alike(clusters: list[Cluster]) -> list[list[Cluster]]:
    """Group those that rest on the same runs, as a host and its only card do."""
    groups = defaultdict(list)
    for cluster in clusters:
        groups[cluster.error, cluster.failures, cluster.first_seen, cluster.last_seen].append(cluster)
    return list(groups.values())


def _same_machine(old: Suspect, new: Suspect) -> bool:
    if set(old.aliases).isdisjoint(new.aliases):
        return False
    if new.kind == "cluster" and new.last_seen <= old.last_seen:
        return True  # The errors of a card that has been replaced no longer accuse its host.
    return old.ongoing == new.ongoing and (new.kind == "cluster" or old.name == new.name)


def _joined(old: Suspect, new: Suspect) -> Suspect:
    # That errors cluster on a card is no news once NVML has blamed it.
    is_news = new.kind != "cluster" or (old.kind == "environment" and new.ongoing == old.ongoing)
    return replace(
        old,
        detail=f"{old.detail} {new.detail}" if is_news else old.detail,
        first_seen=min(old.first_seen, new.first_seen),
        last_seen=max(old.last_seen, new.last_seen),
        tests=list(dict.fromkeys(old.tests + new.tests)),
        aliases=list(dict.fromkeys(old.aliases + new.aliases)),
    )


def _latest_last(tables: Iterable[dict[str, int]]) -> list[str]:
    """The keys of several tables, each of which gives a key's latest run."""
    latest: dict[str, int] = {}
    for table in tables:
        for key, number in table.items():
            latest[key] = max(number, latest.get(key, 0))
    return sorted(latest, key=latest.__getitem__)


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def _contrasts(
    dimension: str, hits: Mapping[Site, int], rivals: dict[Site, int], visible: dict[Site, int], exposed: int
) -> Iterator[tuple[Site, tuple[int, int, int, int]]]:
    """Failures and runs at each site that had several, then the same at all other sites in use."""
    counts = {
        site: ((hits.get(site, 0) & runs).bit_count(), runs.bit_count()) for site, runs in rivals.items()
    }
    all_failures = sum(failures for failures, _ in counts.values())
    all_runs = sum(runs for _, runs in counts.values())
    for site, failed in hits.items():
        if site[0] == dimension and failed.bit_count() >= FEWEST_CLUSTERED_RUNS:
            own_failures, own_runs = counts.get(site, (0, 0))
            here = failed.bit_count(), (visible[site] & exposed).bit_count()
            yield site, (*here, all_failures - own_failures, all_runs - own_runs)
