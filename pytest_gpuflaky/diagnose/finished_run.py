"""Read the journals of an experiment's processes, and tell from them how the run went."""

import math
import pickle
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_gpuflaky import errors
from pytest_gpuflaky.gpu.ranks import Rank
from pytest_gpuflaky.ipc.experiments import Event, Observation, last_line
from pytest_gpuflaky.ipc.journal import entries, payload_at

# A shell's statuses for a program that cannot be run, and for one that it cannot find.
_COULD_NOT_START = (126, 127)


def new_events(results: Path, offsets: dict[Path, int]) -> Iterator[int]:
    """The kinds of those written since the last call with these `offsets`."""
    for path in results.glob("*/*.events"):
        with path.open("rb") as file:
            for entry in entries(file, offsets.get(path, 0)):
                offsets[path] = entry.end
                yield entry.kind


class ProcessEvents:
    """What one pytest wrote."""

    def __init__(self, folder: Path) -> None:
        self._events: list[tuple[int, float, Any]] = []
        for path in folder.glob("*.events"):
            with path.open("rb") as file:
                for entry in entries(file):
                    when, value = pickle.loads(payload_at(file, entry.offset))
                    self._events.append((entry.kind, when, value))
        self.rank: Rank | None = self.first(Event.HELLO)
        self._crash = folder / "crash"
        self.crash_stack = _read_stack(self._crash)
        self.stop_stack = _read_stack(folder / "stop")

    def every(self, event: Event) -> list[Any]:
        return [value for kind, _, value in self._events if kind == event]

    def first(self, event: Event) -> Any:
        return next(iter(self.every(event)), None)

    @property
    def stacks(self) -> str:
        """What pytest's own output lacks if the process did not live to print it."""
        if not (stack := self.crash_stack or self.stop_stack):
            return ""
        who = "The process"
        if self.rank:
            who = f"Rank {self.rank.number}"
        what = "crashed" if self.crash_stack else "was stopped"
        return f"{who} {what} here:\n{stack}\n{self.first(Event.TRACEBACK) or ''}"

    @property
    def failed_at(self) -> float:
        """When it failed, or else gave its last sign of life."""
        if self.crash_stack:
            last = self._crash.stat().st_mtime
        else:
            last = self._events[-1][1]
        return next((when for kind, when, _ in self._events if kind == Event.FAILED), last)


def _read_stack(file: Path) -> str:
    if not file.exists():
        return ""
    return file.read_text(encoding="utf-8", errors="replace")


class _RankResult(NamedTuple):
    seen: Observation
    fate: str
    time: float = math.inf
    """When it failed of its own accord."""

    @property
    def precedence(self) -> tuple[int, float]:
        """Any failure fails the group, and the earliest is the cause. A rank may skip while others pass."""
        return ("failed", "never_ran", "passed", "skipped").index(self.seen.status), self.time


CutShort = Literal["deadline", "stragglers"] | None


@dataclass(frozen=True)
class FinishedRun:
    """One run of an experiment, on all its ranks, after its last process has ended."""

    status: int | None
    """None if the process could not be killed."""
    seconds: float
    cut_short: CutShort
    output: str
    """The end of what it printed."""
    processes: list[ProcessEvents]

    def observe(self, nodeid: str, blocking: bool, patterns: Sequence[str]) -> Observation:
        if not self.processes:
            return self._never_began()
        ranks = [
            (events.rank.number if events.rank else index, self._result(events, nodeid, patterns))
            for index, events in enumerate(self.processes)
        ]
        size = max(events.rank.size if events.rank else 0 for events in self.processes)
        if len(ranks) < size:
            seen = Observation("never_ran", message="a rank never reported; is this folder on a shared disk?")
            silent = set(range(size)).difference(dict(ranks))
            ranks += [(number, _RankResult(seen, "never reported")) for number in silent]
        first, decisive = min(ranks, key=lambda rank: (rank[1].precedence, rank[0]))
        several = len(ranks) > 1
        if decisive.seen.status == "passed":
            # A failure is the worst rank's, so a pass must be too, or ranks that differ would show a gap.
            worst_last = sorted((c for _, rank in ranks for c in rank.seen.comparisons), key=lambda c: c.use)
            worst = {(comparison.lines, comparison.dtype): comparison for comparison in worst_last}
            decisive = decisive._replace(seen=replace(decisive.seen, comparisons=tuple(worst.values())))
        return replace(
            self._with_printed_error(decisive.seen, patterns),
            overwritten=tuple(dict.fromkeys(s for p in self.processes for s in p.every(Event.OVERWRITTEN))),
            blocking_as_asked=all(
                b == blocking for p in self.processes for b in p.every(Event.BLOCKING)[-1:]
            ),
            allocations=tuple(dict.fromkeys(s for p in self.processes for s in p.every(Event.ALLOCATED))),
            ruined_by=next((test for p in self.processes for test in p.every(Event.RUINED)), None),
            bad_exit=self._bad_exit if decisive.seen.status == "passed" else None,
            first_rank=first if several and decisive.time < math.inf else None,
            ranks=tuple(sorted((number, result.fate) for number, result in ranks)) if several else (),
        )

    def observe_command(self, patterns: Sequence[str]) -> Observation:
        """For a command that is not pytest, of which only the status and the output are known."""
        if self.cut_short:
            return Observation("failed", "timed_out", f"Still running after {self.seconds:.0f} s")
        error = errors.classify_output(self.output, patterns)
        if self.status == 0:
            # A program may print an error and handle it, unless that error has ruined its context.
            if error is None or not error.sticky:
                return Observation("passed")
            return Observation("failed", "raised", f"Exit status 0, after it printed: {error.message}", error)
        if self.status in _COULD_NOT_START:
            return Observation("never_ran", message=f"{self._how_it_ended}: {last_line(self.output)}")
        died = self.status is None or self.status < 0
        if died:
            error = errors.classify_last_words(self.output, patterns) or error
        if error:
            said = error.message
        else:
            said = last_line(self.output)
        message = f"It ended with {self._how_it_ended}" + (f": {said}" if said else "")
        return Observation("failed", "crashed" if died else "raised", message, error)

    def _result(self, events: ProcessEvents, nodeid: str, patterns: Sequence[str]) -> _RankResult:
        if seen := events.first(Event.FAILED):
            return _RankResult(seen, "failed", events.failed_at)
        if seen := (events.every(Event.FINISH) and events.first(Event.PASSED)) or events.first(Event.SKIPPED):
            return _RankResult(seen, seen.status)
        if not (started := events.every(Event.START)):
            return _RankResult(self._never_began(), "never ran")
        if started[-1] != nodeid:
            seen = Observation("never_ran", message=f"{started[-1]} ended the process", ended_by=started[-1])
            return _RankResult(seen, "never ran")
        if not events.crash_stack and (events.stop_stack or self.cut_short):
            late = self.cut_short == "deadline"
            message = "Stopped by SIGTERM"
            if late:
                message = f"Still running after {self.seconds:.0f} s"
            seen = Observation("failed", "timed_out" if late else "crashed", message)
            return _RankResult(seen, "timed out" if late else "stopped while still running")
        error = errors.classify_last_words(self.output, patterns)
        message = f"The process died ({self._how_it_ended})" + (f": {error.message}" if error else "")
        return _RankResult(Observation("failed", "crashed", message, error), "crashed", events.failed_at)

    def _with_printed_error(self, seen: Observation, patterns: Sequence[str]) -> Observation:
        """A child process's error, and the driver's word on a kernel, are only in the output."""
        printed = None
        if seen.failed or seen.ended_by:
            printed = errors.classify_output(self.output, patterns)
        alone = all(len(events.every(Event.START)) == 1 for events in self.processes)
        if printed and (printed.kernel or (alone and not seen.error)):
            return replace(seen, error=printed)
        return seen

    def _never_began(self) -> Observation:
        if self.cut_short == "deadline":
            return Observation("never_ran", message=f"no test began within {self.seconds:.0f} s")
        message = f"pytest ended with {self._how_it_ended}: {last_line(self.output)}"
        return Observation("never_ran", message=message)

    @property
    def _bad_exit(self) -> str | None:
        if self.cut_short:
            return "did not exit"
        # An earlier test's failure gives 1.
        if self.status in (0, 1):
            return None
        return f"died ({self._how_it_ended})"

    @property
    def _how_it_ended(self) -> str:
        status = self.status
        if status and status < 0:
            return str(signal.strsignal(-status))
        return f"exit status {status}"


def read_events(results: Path) -> list[ProcessEvents]:
    everyone = (ProcessEvents(path) for path in sorted(results.iterdir()) if path.is_dir())
    return [events for events in everyone if events.every(Event.HELLO)]
