"""What the history knows about one test: what ran before it, and when it began to fail."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_gpuflaky.diagnose.drift import Change, compare
from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.records.model import RunRecord

# A test that fails only sometimes was not cured by fewer good runs than this.
GOOD_RUNS_THAT_END_A_SPELL = 20


@dataclass(frozen=True)
class RunLabel:
    run_id: str
    started_at: str


@dataclass(frozen=True)
class Drift:
    good: RunLabel
    bad: RunLabel
    changes: list[Change]


@dataclass(frozen=True)
class Sighting:
    run: RunLabel
    bad: bool
    environment: Environment


class Past:
    def __init__(self, records: Iterable[RunRecord], nodeid: str) -> None:
        """`records` come oldest first."""
        self.predecessors: tuple[str, ...] = ()
        """From the latest run in which the test failed after others, else the latest that had others."""
        self.failed_after_predecessors = False
        self._sightings: dict[str, Sighting] = {}
        for record in records:
            self._read(record, nodeid)

    def drift(self, intermittent: bool) -> Drift | None:
        """From the last good run to the first bad one of the latest spell of failures."""
        runs = list(self._sightings.values())
        bad = [index for index, sighting in enumerate(runs) if sighting.bad]
        cure = GOOD_RUNS_THAT_END_A_SPELL if intermittent else 1
        first = None
        for index, earlier in zip(reversed(bad), [*reversed(bad[:-1]), -1], strict=False):
            good_between = index - earlier - 1
            if good_between:
                first = index
            if good_between >= cure:
                break
        if first is None:
            return None
        before, after = runs[first - 1], runs[first]
        return Drift(before.run, after.run, compare(before.environment, after.environment))

    def _read(self, record: RunRecord, nodeid: str) -> None:
        # A test that passed on a retry, or whose failure quarantine excused, has still failed.
        troubled = any(
            attempt.outcome == "failed" or attempt.context_ruined
            for test in record.tests
            if _without_group(test.nodeid) == nodeid
            for attempt in test.attempts
        )
        for process in record.processes:
            pairs = zip(process.nodeids, process.outcomes, strict=True)
            ran = {_without_group(other): letter for other, letter in pairs if letter != "s"}
            if nodeid in ran:
                environment = record.worker_environments.get(process.worker or "", record.environment)
                label = RunLabel(record.run_id, record.started_at)
                sighting = Sighting(label, troubled or ran[nodeid] in "Fx", environment)
                order = list(ran)
                self._note(record.launch_id or record.run_id, sighting, order[: order.index(nodeid)])

    def _note(self, launch: str, sighting: Sighting, predecessors: list[str]) -> None:
        if sighting.bad or launch not in self._sightings:
            self._sightings[launch] = sighting
        if predecessors and (sighting.bad or not self.failed_after_predecessors):
            self.predecessors = tuple(predecessors)
            self.failed_after_predecessors = sighting.bad


def _without_group(nodeid: str) -> str:
    """xdist's `--dist loadgroup` appends `@group` to a node id."""
    name, at, group = nodeid.rpartition("@")
    return name if at and "::" in name and "]" not in group else nodeid
