"""Warm starts: keep pytest processes that have imported their framework, and run experiments in copies."""

import contextlib
import os
import select
import signal
from collections import Counter
from collections.abc import Hashable
from typing import Any, cast

from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.experiments import (
    Experiment,
    ExperimentPlan,
    Status,
    WarmJob,
)
from pytest_gpuflaky.ipc.link import Link, Listener
from pytest_gpuflaky.runners.group import Group

HASH_SEED = 1
"""The `PYTHONHASHSEED` of every template. With one each, a difference between two would pass for a cause."""
# Each holds a framework in the host's memory.
MAX_TEMPLATES = 6


class Templates:
    """The diagnosis's side of `plugin.experiment.TemplateMaker`.

    A `kind` stands for all that a template has already acted on, such as its files and variables.
    """

    def __init__(self) -> None:
        self._listener = Listener()
        self.address = self._listener.address
        self._links: dict[Hashable, Link] = {}
        self._strangers = set(process_tree.descendants(os.getpid()))
        self._jobs = 0
        self._results: set[Status] = set()
        self._turns: Counter[Experiment] = Counter()

    @property
    def results_vary(self) -> bool:
        """Whether copies have both passed and failed, so that what they share does not decide the result."""
        return {"passed", "failed"} <= self._results

    def note_result(self, status: Status) -> None:
        self._results.add(status)

    def takes_turn(self, experiment: Experiment) -> bool:
        """Whether this run may start warm.

        Copies share their addresses and the order of their sets. A test that depends on those would seem
        broken or healthy, so every second run alone starts cold until the copies' results vary.
        """
        if self.results_vary or experiment.before or experiment.fill:
            return True
        self._turns[experiment] += 1
        return self._turns[experiment] % 2 == 1

    def accept(self, kind: Hashable) -> bool:
        """Whether the running process has just become a template. It replaces one that has imported less."""
        link = self._listener.accept_one(0)
        if link is None:
            return False
        self._drop(kind)
        if len(self._links) >= MAX_TEMPLATES:
            self._drop(next(iter(self._links)))
        self._links[kind] = link
        return True

    def copy(self, kind: Hashable, plan: ExperimentPlan, experiment: Experiment) -> Group | None:
        """None if there is no such template, or it has died."""
        link = self._links.pop(kind, None)
        if link is None:
            return None
        self._jobs += 1
        try:
            group = _CopyGroup(link, WarmJob(self._jobs, plan, experiment))
        except (OSError, EOFError):
            link.close()
            return None
        self._links[kind] = link  # The last in the dictionary is the last to be dropped.
        return group

    def close(self) -> None:
        self._listener.close()
        for kind in list(self._links):
            self._drop(kind)
        process_tree.end_descendants(self._strangers)

    def _drop(self, kind: Hashable) -> None:
        if link := self._links.pop(kind, None):
            link.close()  # The template then exits.


class _Copy:
    """Stands in for `subprocess.Popen`. The process is the template's child, so its status comes by link."""

    def __init__(self, link: Link, job: WarmJob) -> None:
        self._link = link
        link.send(job)
        self.pid: int = link.receive()
        self.returncode: int | None = None

    def wait(self, timeout_seconds: float | None = None) -> int | None:
        if self.returncode is None and select.select([self._link], [], [], timeout_seconds)[0]:
            self.returncode = -signal.SIGKILL  # It dies with its template.
            with contextlib.suppress(EOFError):
                self.returncode = self._link.receive()
        return self.returncode

    def poll(self) -> int | None:
        return self.wait(0)


class _CopyGroup(Group):
    """A copy and all that it starts. The templates were there before it, so ending it spares them."""

    def __init__(self, link: Link, job: WarmJob) -> None:
        self._link = link
        self._spared = set(process_tree.descendants(os.getpid()))
        self._leader = cast(Any, _Copy(link, job))
        self.pid = self._leader.pid

    def end(self, grace_seconds: float) -> int | None:
        super().end(grace_seconds)
        status = self.wait(grace_seconds)
        if status is None:
            self._link.close()  # A late status would be taken for the next copy's pid.
        return status
