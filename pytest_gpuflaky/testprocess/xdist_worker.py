"""The entry point of a test process under xdist: xdist's own worker, on a channel to the supervisor."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pytest_gpuflaky.compat import xdist_events
from pytest_gpuflaky.compat.xdist_events import Event
from pytest_gpuflaky.ipc.link import Link, in_background
from pytest_gpuflaky.ipc.messages import Role, fetch_job

# A test's events travel together, so the controller hears of all of a test or none of it.
_HELD = (xdist_events.REPORT, xdist_events.TEST_ENDED)
_RELEASING = (xdist_events.TEST_COMPLETE, xdist_events.FINISHED, xdist_events.INTERNAL_ERROR)


class Channel:
    """As much of an execnet channel as xdist's worker uses."""

    def __init__(self, arguments: object) -> None:
        from execnet.gateway_base import get_execmodel

        self.gateway = SimpleNamespace(execmodel=get_execmodel("thread"))
        self._arguments = arguments
        self._callback: Callable[[object], None] | None = None
        self._held: list[Event] = []
        self._links: dict[int, Link] = {}

    def receive(self) -> object:
        return self._arguments

    def send(self, event: Event) -> None:
        name, details = event
        process = _process()
        if process.role is Role.RETRY or not process.supervisor.links:
            return
        if name == xdist_events.WARNING and process.job.number and details["when"] != "runtest":
            return
        if name in _HELD or (name == xdist_events.WARNING and self._held):
            self._held.append(event)
        elif name in _RELEASING:
            events, self._held = [*self._held, event], []
            self._link().send(events)
            process.sent()
        else:
            self._link().send([event])

    def setcallback(self, callback: Callable[[object], None], endmarker: object) -> None:
        def listen(link: Link) -> None:
            link.each(self._deliver)
            self._deliver(endmarker)

        self._callback = callback
        link = self._link()
        link.send("listen")
        in_background(listen, link)

    def _deliver(self, command: object) -> None:
        if callback := self._callback:
            callback(command)

    def close(self) -> None:
        """The listening thread lasts as long as Python, and must not keep the session alive at the exit."""
        self._callback = None

    def _link(self) -> Link:
        """A process that is forked from a template needs its own."""
        process = _process()
        if process.job.number not in self._links:
            link = self._links[process.job.number] = process.supervisor.connect("channel")
            link.receive()
        return self._links[process.job.number]


def _process() -> Any:
    """With no import, which a test may have blocked."""
    return sys.modules["pytest_gpuflaky.testprocess.supervised"].SupervisedProcess.current


def main() -> None:
    source, arguments = fetch_job().plan.arguments
    with contextlib.closing(Channel(arguments)) as channel:
        exec(compile(source, "xdist/remote.py", "exec"), {"__name__": "__channelexec__", "channel": channel})
