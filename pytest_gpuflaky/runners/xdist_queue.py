"""An xdist worker's queue, kept outside its test process so that a successor can take it over."""

import pickle
import threading
from typing import Any

from pytest_gpuflaky.compat import xdist_events
from pytest_gpuflaky.compat.xdist_events import Event
from pytest_gpuflaky.ipc.link import Link
from pytest_gpuflaky.records.model import Attempt

NOTICE_KEY = "gpuflaky_exit_notice"
_ONCE = (xdist_events.READY, xdist_events.COLLECTING, xdist_events.COLLECTED)
# xdist's worker has taken these from its queue: the test that it runs, and the next.
_TAKEN = 2
_DRAIN_SECONDS = 10


class WorkerQueue:
    """Stands between xdist's controller and a worker's test processes, in that worker's supervisor.

    The controller must hear one worker that never restarts. So this keeps the tests that the worker has been
    given, hands them to each new process, and drops the events that a new process would repeat.
    """

    def __init__(self, relay: Link) -> None:
        self._relay = relay
        self._lock = threading.Lock()
        self._pending: list[int] = []
        self._collected = 0
        self._shut_down = False
        self._steal: list[int] | None = None
        self._listener: Link | None = None
        self._said: set[str] = set()
        self._last_event: Event | None = None
        self._commits = 0
        self._connections: list[threading.Event] = []

    def command(self, command: Event) -> None:
        """Take a command from the controller. Between two processes, it waits here for the next."""
        name, arguments = command
        with self._lock:
            if name == xdist_events.RUN:
                self._pending += arguments["indices"]
            elif name == xdist_events.RUN_ALL:
                self._pending += range(self._collected)
            elif name == xdist_events.SHUTDOWN:
                self._shut_down = True
            elif name == xdist_events.STEAL:
                self._steal = list(arguments["indices"])
            if self._listener is not None:
                self._listener.offer(command)
            else:
                self._answer_steal()

    def serve(self, link: Link) -> None:
        """Pass one test process's events on, until that process ends."""
        closed = threading.Event()
        self._connections.append(closed)
        link.offer(None)

        def hear(events: Any) -> None:
            if events == "listen":
                self._attach(link)
            else:
                self._forward(events)

        link.each(hear)
        link.close()
        closed.set()

    def detach(self) -> int:
        """After a test process has ended. Returns how many tests it completed."""
        while self._connections:
            self._connections.pop().wait(_DRAIN_SECONDS)
        with self._lock:
            self._listener = None
            self._answer_steal()
            commits = self._commits
            self._commits = 0
        return commits

    def announce_failure(self, nodeid: str, attempt: Attempt) -> None:
        """An interrupted controller does not wait for the retries, and must still report this test."""
        self._relay.offer(("failure", pickle.dumps((nodeid, attempt), protocol=4)))

    def holds(self, position: int) -> bool:
        with self._lock:
            return position in self._pending

    def first_pending(self) -> tuple[int, ...]:
        with self._lock:
            return tuple(self._pending[:_TAKEN])

    def finish(self, notice: str | None) -> None:
        """The worker's last event is held until its process has exited, which can still go wrong."""
        self.detach()
        if self._last_event is not None:
            self._last_event[1]["workeroutput"][NOTICE_KEY] = notice
            self._relay.offer(("events", [self._last_event]))

    def _attach(self, link: Link) -> None:
        """A new process is ready for commands, and gets all those that are not done yet."""
        with self._lock:
            self._listener = link
            link.offer((xdist_events.RUN, {"indices": self._pending}))
            if self._shut_down:
                link.offer((xdist_events.SHUTDOWN, {}))

    def _forward(self, events: list[Event]) -> None:
        with self._lock:
            if news := [event for event in events if self._note(event)]:
                self._relay.offer(("events", news))

    def _note(self, event: Event) -> bool:
        """Returns whether it is news to the controller."""
        name, arguments = event
        # Each new process says again that it is ready, has collected, and begins the test that was handed
        # over.
        if name in _ONCE or name == xdist_events.TEST_BEGAN:
            if name in self._said:
                return False
            self._said.add(name)
        if name == xdist_events.COLLECTED:
            self._collected = len(arguments["ids"])
        elif name == xdist_events.TEST_ENDED:
            self._said.discard(xdist_events.TEST_BEGAN)
        elif name == xdist_events.TEST_COMPLETE:
            self._pending.remove(arguments["item_index"])
            self._commits += 1
        elif name == xdist_events.STOLEN:
            self._give_away(arguments["indices"])
        elif name == xdist_events.FINISHED:
            self._last_event = event
            return False
        return True

    def _answer_steal(self) -> None:
        """Under `worksteal`, answer for a worker with no process, or the controller would wait."""
        if self._steal is not None:
            stolen = []
            if set(self._steal) <= set(self._pending[_TAKEN:]):
                stolen = self._steal
            self._give_away(stolen)
            self._relay.offer(("events", [(xdist_events.STOLEN, {"indices": stolen})]))

    def _give_away(self, indices: list[int]) -> None:
        stolen = set(indices)
        self._steal = None
        self._pending = [index for index in self._pending if index not in stolen]
