"""Turn the journals of one run, one for each rank, into what that run showed."""

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_gpuflaky import errors
from pytest_gpuflaky.diagnose.journal import Event, Journal
from pytest_gpuflaky.diagnose.launching import Ending
from pytest_gpuflaky.diagnose.model import Observation
from pytest_gpuflaky.errors.model import GpuError


@dataclass(frozen=True)
class RankResult:
    number: int
    seen: Observation
    fate: str
    time: float = math.inf
    """When it failed of its own accord."""


@dataclass(frozen=True)
class Observer:
    nodeid: str
    blocking: bool
    ending: Ending
    output: str
    """The end of what the run printed."""
    patterns: Sequence[str] = ()

    def observe(self, journals: list[Journal]) -> Observation:
        if not journals:
            return self._never_began()
        ranks = [self._rank(index, journal) for index, journal in enumerate(journals)]
        size = max(journal.first("hello").get("size") or 0 for journal in journals)
        silent = Observation("never_ran", message="a rank never reported; is this folder on a shared disk?")
        if len(ranks) < size:
            heard = {rank.number for rank in ranks}
            ranks += [
                RankResult(number, silent, "never reported") for number in range(size) if number not in heard
            ]
        decisive = min(ranks, key=_precedence)
        blocking = [event["in_force"] for journal in journals for event in journal.every("blocking")[-1:]]
        overwritten = [event["text"] for journal in journals for event in journal.every("overwritten")]
        several = len(ranks) > 1
        return replace(
            decisive.seen,
            overwritten=tuple(dict.fromkeys(overwritten)),
            blocking_as_asked=all(in_force == self.blocking for in_force in blocking),
            ruined_by=next((j.first("ruined")["nodeid"] for j in journals if j.first("ruined")), None),
            first_rank=decisive.number if several and decisive.time < math.inf else None,
            ranks=tuple(sorted((rank.number, rank.fate) for rank in ranks)) if several else (),
        )

    def _rank(self, index: int, journal: Journal) -> RankResult:
        number = journal.first("hello").get("rank")
        number = index if number is None else number
        if failure := journal.first("failed"):
            error = failure["error"] and GpuError(**failure["error"])
            seen = Observation("failed", failure["kind"], failure["text"], error)
            return RankResult(number, seen, "failed", failure["time"])
        if journal.first("finish") and journal.first("passed"):
            return RankResult(number, Observation("passed"), "passed")
        if skip := journal.first("skipped") or self._about_its_file(journal, "collection_skip"):
            return RankResult(number, Observation("skipped", message=skip["text"]), "skipped")
        if broken := self._about_its_file(journal, "collection_error"):
            error = errors.classify(broken["text"], self.patterns)
            message = f"Its file could not be collected: {_last_line(broken['text'])}"
            return RankResult(
                number, Observation("failed", "raised", message, error), "failed", broken["time"]
            )
        return self._unfinished(number, journal)

    def _about_its_file(self, journal: Journal, name: str) -> Event | None:
        around = [
            e for e in journal.every(name) if self.nodeid.startswith((e["nodeid"] + "::", e["nodeid"] + "/"))
        ]
        return around[0] if around else None

    def _unfinished(self, number: int, journal: Journal) -> RankResult:
        running = next((event["nodeid"] for event in reversed(journal.every("start"))), None)
        if running is None:
            return RankResult(number, self._never_began(), "never ran")
        if running != self.nodeid:
            seen = Observation("never_ran", message=f"{running} ended the process", ended_by=running)
            return RankResult(number, seen, "never ran")
        if not journal.crash_stack and (journal.stop_stack or self.ending.cut_short):
            late = self.ending.cut_short == "deadline"
            message = f"Still running after {self.ending.seconds:.0f} s" if late else "Stopped by SIGTERM"
            seen = Observation("failed", "timed_out" if late else "crashed", message)
            return RankResult(number, seen, "timed out" if late else "stopped while still running")
        error = errors.classify_last_words(self.output, self.patterns)
        message = f"The process died ({self._status})" + (f": {error.message}" if error else "")
        seen = Observation("failed", "crashed", message, error)
        return RankResult(number, seen, "crashed", journal.last_sign_of_life)

    def _never_began(self) -> Observation:
        if self.ending.cut_short == "deadline":
            return Observation("never_ran", message=f"no test began within {self.ending.seconds:.0f} s")
        return Observation(
            "never_ran", message=f"pytest ended with {self._status}: {_last_line(self.output)}"
        )

    @property
    def _status(self) -> str:
        status = self.ending.status
        return str(signal.strsignal(-status)) if status and status < 0 else f"exit status {status}"


def _last_line(text: str) -> str:
    return next((line.removeprefix("E ").strip() for line in reversed(text.splitlines()) if line.strip()), "")


def _precedence(rank: RankResult) -> tuple[int, float]:
    """Any failure fails the group, and the earliest is the cause. A rank may skip while the others pass."""
    return ("failed", "never_ran", "passed", "skipped").index(rank.seen.status), rank.time
