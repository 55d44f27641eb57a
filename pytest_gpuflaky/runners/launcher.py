"""Start test processes, from a template where one fits. Watch each, and end what it leaves behind."""

import contextlib
import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from pytest_gpuflaky.core.ladder import Stop
from pytest_gpuflaky.core.model import Deadlines
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.link import Link, in_background
from pytest_gpuflaky.ipc.messages import JOB_VARIABLE, STACK_SIGNAL, Job, Plan, TemplateKind
from pytest_gpuflaky.ipc.workspace import ENDING_SECONDS, Phase, SharedStatus, Workspace

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


class Template(NamedTuple):
    """A sleeping copy of a test process, which forks a new one for each job that it is sent."""

    link: Link
    pid: int


class Process(NamedTuple):
    """A running test process, as the supervisor holds it."""

    pid: int
    wait: Callable[[], int]
    """Blocks, and returns the exit status: negative for a signal."""
    start: str
    """How it was started, and why, in words."""

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(self.pid, number)


class Launcher:
    """Runs in the supervisor, and knows every process below it: templates, test processes and their children.

    Call `start` for each job, `end_leftovers` between two jobs, and `end_everything` once.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.portable = plan.settings.start == "spawn" or not process_tree.AVAILABLE
        self._templates: dict[TemplateKind, Template] = {}
        self._spared: set[int] = set()
        self._started: list[int] = []
        self._parent: TemplateKind | None = None
        self._spawned: subprocess.Popen[bytes] | None = None
        self._why_dropped = ""
        self._original: TemplateKind | None = None
        self._lock = threading.Lock()

    @property
    def kinds(self) -> frozenset[TemplateKind]:
        with self._lock:
            return frozenset(self._templates)

    def spare(self, pid: int) -> None:
        self._spared.add(pid)

    def add_template(self, kind: TemplateKind, link: Link, pid: int) -> None:
        self.spare(pid)
        with self._lock:
            self._templates[kind] = Template(link, pid)

    def add_original(self, kind: TemplateKind, template: Template) -> None:
        """A copy of the process that the user started. No other has its hash seed, or a caller's memory."""
        self._original = kind
        self.add_template(kind, *template)

    def start(self, job: Job) -> Process:
        process = self._start(job)
        self._started.append(process.pid)
        return process

    def _start(self, job: Job) -> Process:
        """Fork the process from the template that has imported most, or else start it cold."""
        self._parent = None
        fitting = [kind for kind in self.kinds if kind.blocking in (None, job.blocking)]
        for kind in sorted(fitting, key=lambda kind: len(kind.imported), reverse=True):
            link = self._templates[kind].link
            try:
                self._parent = kind
                link.send(job)
                return Process(link.receive(), lambda: _status_from(link), self._describe(job, kind))  # noqa: B023
            except (OSError, EOFError):
                # The template has died. The next best will do.
                with self._lock:
                    del self._templates[kind]
                link.close()
        return self._spawn(job)

    def _spawn(self, job: Job) -> Process:
        plan = self._plan
        environ = {**plan.environ, **job.variables, JOB_VARIABLE: job.address}
        self._spawned = subprocess.Popen(plan.command, env=environ, cwd=plan.folder, close_fds=False)
        return Process(self._spawned.pid, self._spawned.wait, self._describe(job, None))

    def _describe(self, job: Job, kind: TemplateKind | None) -> str:
        if kind is not None and kind.imported:
            return f"warm, from a template with {', '.join(kind.imported)} imported"
        if self._plan.settings.start != "auto":
            return f"cold, because --gpuflaky-start is {self._plan.settings.start}"
        if self.portable:
            return "cold, because this system cannot show that a fork is safe"
        if self._why_dropped:
            return f"cold, because {self._why_dropped}"
        if job.blocking and any(kind.imported for kind in self.kinds):
            return "cold, because CUDA_LAUNCH_BLOCKING was changed before the template was made"
        return f"cold, because {job.state.why_no_template or 'no GPU framework was imported in collection'}"

    def dismiss_templates(self) -> None:
        """Their pages are then freed beside the last process's exit, which need not copy them either."""
        with self._lock:
            for kind in self._templates.keys() - {self._parent}:
                self._templates.pop(kind).link.close()

    def own_pids(self) -> list[int]:
        """NVML can still list a process that has just ended."""
        if self.portable:
            return list(self._started)
        return [*self._started, *process_tree.descendants(os.getpid())]

    def leftovers(self, but: int = 0) -> list[int]:
        """The processes that tests have started."""
        found = []
        if not self.portable:
            found = process_tree.descendants(os.getpid())
        return [pid for pid in found if pid != but and pid not in self._spared]

    def end_leftovers(self) -> None:
        """The next process must not find the card held by one that a test started."""
        shared = self._shared_servers()
        if leftovers := set(self.leftovers()) - shared:
            self._drop_templates_since(min(map(process_tree.start_tick, leftovers)))
            process_tree.end_descendants(self._spared | shared)

    def _shared_servers(self) -> set[int]:
        """Under xdist, the first worker that needs a server often starts it for all, detached from itself."""
        worker = self._plan.worker
        if self.portable or not (worker and worker.has_peers):
            return set()
        shared = set()
        for pid in set(process_tree.detached_children()) - self._spared:
            family = [pid, *process_tree.descendants(pid)]
            if not any(map(process_tree.uses_gpu, family)):
                shared.update(family)
        return shared

    def drop_templates(self) -> None:
        """Their copies would count on something that a hook has just given back."""
        with self._lock:
            for kind in self._templates.keys() - {self._original}:
                self._templates.pop(kind).link.close()
                if kind.imported:
                    self._why_dropped = "a session's last hooks may have released what its template held"

    def _drop_templates_since(self, tick: float) -> None:
        """Their copies would count on a daemon, started by a conftest, that is about to be killed."""
        with self._lock:
            for kind, template in list(self._templates.items()):
                if kind.imported and process_tree.start_tick(template.pid) >= tick:
                    self._templates.pop(kind).link.close()
                    self._why_dropped = "a daemon that was started before the template has been ended"

    def end_everything(self, ended_whole: bool) -> None:
        """After a whole run, what the tests have left running lives on, as under plain pytest."""
        if self.portable:
            return
        for pid in self._spared:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, KILL)
        process_tree.end_descendants(only=lambda pid: not ended_whole or pid in self._spared)
        self.reap_orphans()

    def reap_orphans(self) -> None:
        """Do what init would have: a test may be waiting for its daemon's pid to go."""
        if self.portable:
            return
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if self._spawned and ended.si_pid == self._spawned.pid and self._spawned.returncode is None:
                    return
                self._spared.discard(ended.si_pid)
                os.waitpid(ended.si_pid, 0)


def _status_from(template: Link) -> int:
    try:
        status: int = template.receive()
    except EOFError:
        return -KILL  # A test process dies with its template.
    return status


# Wait for one test process, and enforce deadlines and stops from outside it.

_TICK_SECONDS = 0.1
_HEALTH_SECONDS = 0.5
# CI systems follow SIGTERM with SIGKILL after as little as ten seconds, and the summary must fit in those.
_STOP_GRACE_SECONDS = 3.0
_FINISHING_GRACE_SECONDS = 60.0
# Cleaning up after a failure may hang on the ruined context. Otherwise it may just be slow.
_FAILED_CLEANUP_SECONDS = 30.0
_CLEANUP_SECONDS = 300.0
# A process that ends this soon after a signal has ended because of it.
_SIGNAL_SECONDS = 5.0
_HINT_SECONDS = 1.5
_LEAST_ENDING_SECONDS = 5.0
_RUNNING = (Phase.SETUP, Phase.CALL, Phase.TEARDOWN)
# These stop the run in good order, unless the suite has a handler. A closed terminal sends the second.
STOPPING_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))


class End(NamedTuple):
    """How a test process ended."""

    status: int
    """Negative for a signal."""
    killed: bool
    """By the supervisor."""
    missed_deadline: float | None
    test_seconds: float
    start_seconds: float
    stacks: str = ""


class Abandoned(Exception):
    """The process that the user started is gone, so nobody is left to report to."""


class Watchdog:
    """Waits for each test process in turn, on the supervisor's main thread, and kills it if need be.

    Signal handlers and other threads only `post` to it, so every decision is made on that one thread.
    """

    def __init__(self, launcher: Launcher, status: SharedStatus, workspace: Workspace) -> None:
        self._launcher = launcher
        self.status = status
        self._workspace = workspace
        self._events: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
        self._received = Counter[int]()
        self._relayed = Counter[int]()
        self._interrupts = 0
        self._passed_on: dict[int, float] = {}
        self._undelivered: list[int] = []
        self._kill_at = self._hint_at = math.inf
        self._process: Process | None = None
        self.stop: Stop | None = None
        self.test_began_after = time.time()

    def post(self, event: str, value: int = 0) -> None:
        """Safe from any thread or signal handler."""
        self._events.put((event, value))

    def request_stop(self, stop: Stop, grace_seconds: float = _STOP_GRACE_SECONDS) -> None:
        if self.stop is None:
            self.stop = stop
        self.status.stop = 1
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def catch_up(self) -> None:
        """Act on the signals that came while no process ran."""
        while not self._events.empty():
            self._handle(*self._events.get())

    def pause(self, seconds: float) -> bool:
        """Sleep while no process runs. Returns whether the run goes on."""
        time.sleep(seconds)
        self.catch_up()
        return self.stop is None

    def watch(
        self,
        process: Process,
        deadlines: Deadlines,
        check_health: Callable[[], object],
        tick: Callable[[], object],
    ) -> End:
        """Wait until the process has ended, and kill it at a deadline or when a stop's grace is over."""
        self._process = process
        self._kill_at = self._hint_at = math.inf
        in_background(lambda: self.post("exit", process.wait()))
        clock = Clock(self.status, deadlines)
        # The test began at some time since the last look. Xids from before that are not its own.
        self.test_began_after = last_tick = time.time()
        next_check = 0.0
        killed = False
        missed = None
        stacks = ""
        while (status := self._next_status()) is None:
            if clock.advance():
                self.test_began_after = last_tick
            last_tick = time.time()
            now = time.monotonic()
            tick()
            # A signal that came between two processes waits until the suite's handlers are in place.
            while self._undelivered and self.status.phase > Phase.COLLECTING:
                self._pass_on(self._undelivered.pop(), send=True)
            if now >= next_check:
                next_check = now + _HEALTH_SECONDS
                check_health()
            if now >= self._hint_at and self.status.phase < Phase.FINISHING and not killed:
                self._hint_at = math.inf
                with contextlib.suppress(OSError):
                    os.write(2, b"\ngpuflaky: the test has not stopped. Press Ctrl-C again to kill it.\n")
            if not killed and ((missed := clock.missed()) or self._out_of_grace(now)):
                # The stacks show where it hangs, and are gone once it is killed.
                if missed and not self.status.ending:
                    stacks = self._stacks_of_all(process)
                self._ask_for_stacks(process)
                process.signal(KILL)
                killed = True
        self._process = None
        clock.advance()
        return End(status, killed, missed, clock.test_seconds, clock.start_seconds, stacks)

    def ended_by_signal(self, end: End) -> bool:
        """Whether a signal from outside has ended the process, as it would have ended plain pytest."""
        if end.killed or self.status.phase == Phase.LEAVING:
            return False
        recent = any(time.monotonic() - moment < _SIGNAL_SECONDS for moment in self._passed_on.values())
        if end.status < 0:
            return -end.status in self._passed_on
        return recent or signal.SIGTERM in self._passed_on

    def before_restart(self) -> None:
        """A suite's handler may have noted SIGTERM, to stop later. A new process would know nothing of it."""
        if signal.SIGTERM in self._passed_on:
            self.request_stop(_stop_for(signal.SIGTERM))

    def _next_status(self) -> int | None:
        with contextlib.suppress(queue.Empty):
            event, value = self._events.get(timeout=_TICK_SECONDS)
            if event == "exit":
                return value
            self._handle(event, value)
        return None

    def _out_of_grace(self, now: float) -> bool:
        """Whether a process that was asked to stop has had its time. Writing the summary gets longer."""
        finishing = self.status.phase >= Phase.FINISHING and self._interrupts < 2
        if finishing:
            return now >= self._kill_at + _FINISHING_GRACE_SECONDS
        return now >= self._kill_at

    def _handle(self, event: str, value: int) -> None:
        if event == "abandoned":
            self._signal(KILL)
            raise Abandoned
        if event == "unwanted":
            self.terminate()
        elif event == "child":
            self._launcher.reap_orphans()
        elif value != signal.SIGINT or not self.status.debugging:
            # A terminal signals every process of the run, but `kill` only the one that the user started.
            relayed = event == "relayed"
            if relayed:
                self._relayed[value] += 1
            if not relayed or self._relayed[value] > self._received[value]:
                self._received[value] += 1
                self._take_signal(value, send=relayed)

    def _take_signal(self, number: int, send: bool) -> None:
        if number == signal.SIGINT:
            self._interrupt(send)
        elif number not in STOPPING_SIGNALS or self._suite_handles(number):
            self._pass_on(number, send)
        else:
            self.terminate(number)

    def _suite_handles(self, number: int) -> bool:
        return self._process is not None and process_tree.handles(self._process.pid, number)

    def terminate(self, number: int = signal.SIGTERM) -> None:
        if self.stop is None and self.status.phase < Phase.FINISHING:
            self._signal(signal.SIGINT)
        self.request_stop(_stop_for(number))

    def _pass_on(self, number: int, send: bool) -> None:
        if number != getattr(signal, "SIGWINCH", None):  # That ends no process.
            self._passed_on[number] = time.monotonic()
        if send and self._process is None:
            self._undelivered.append(number)
        elif send:
            self._signal(number)

    def _interrupt(self, send: bool) -> None:
        """The first Ctrl-C lets pytest stop by itself, however long that takes. The second kills the test."""
        if send:
            self._signal(signal.SIGINT)
        self._interrupts += 1
        grace = math.inf if self._interrupts == 1 else 0
        self._hint_at = time.monotonic() + _HINT_SECONDS
        self.request_stop(Stop("The run was stopped by Ctrl-C.", interrupted=True), grace)

    def _stacks_of_all(self, process: Process) -> str:
        if not process_tree.AVAILABLE:
            return ""
        from pytest_gpuflaky.runners.stacks import take_stacks

        return take_stacks(
            {process.pid: "The test process"} | dict.fromkeys(self._launcher.leftovers(process.pid), "")
        )

    def _signal(self, number: int) -> None:
        if self._process is not None:
            self._process.signal(number)

    def _ask_for_stacks(self, process: Process) -> None:
        """Make the process write its Python stacks, and wait until the file has stopped growing."""
        if STACK_SIGNAL is None or self.status.phase not in (*_RUNNING, Phase.REPLAYING):
            return
        process.signal(STACK_SIGNAL)
        size = 0
        for _ in range(25):
            time.sleep(0.02)
            with contextlib.suppress(OSError):
                before = size
                size = self._workspace.stacks.stat().st_size
                if 0 < size == before:
                    return


def _stop_for(number: int) -> Stop:
    return Stop(f"The run was stopped by {signal.Signals(number).name}.", interrupted=True)


class Clock:
    """Counts the time of the current test. It stands still in a debugger, and while the job is suspended."""

    def __init__(self, status: SharedStatus, deadlines: Deadlines) -> None:
        self._status = status
        self._deadlines = deadlines
        self._last = time.monotonic()
        self._stage = (0, False, False, 0)
        self._stage_seconds = self.test_seconds = self.start_seconds = 0.0

    def advance(self) -> bool:
        """Returns whether a new test has begun."""
        now = time.monotonic()
        status = self._status
        step = min(now - self._last, 5.0)  # A longer step means that the job was suspended.
        self._last = now
        stage = (status.runs, status.phase == Phase.LEAVING, status.phase == Phase.FINISHED, status.ending)
        new_test = stage[0] != self._stage[0]
        if stage != self._stage:
            self._stage = stage
            self._stage_seconds = 0.0
        elif not status.debugging:
            self._stage_seconds += step
        if status.phase in _RUNNING:
            self.test_seconds = self._stage_seconds
        elif status.phase < Phase.REPLAYING:
            self.start_seconds += step
        return new_test

    def missed(self) -> float | None:
        phase = self._status.phase
        deadlines = self._deadlines
        limit: float | None
        if self._status.ending:
            limit = min(ENDING_SECONDS, max(deadlines.test_seconds or math.inf, _LEAST_ENDING_SECONDS))
        elif phase in _RUNNING:
            if self._status.retrying:
                limit = deadlines.retry_seconds
            else:
                limit = deadlines.test_seconds
        elif phase == Phase.REPLAYING:
            limit = deadlines.replay_seconds
        elif phase == Phase.FINISHED:  # Exit handlers can hang too, but may well outlast a short test.
            limit = deadlines.test_seconds and max(deadlines.test_seconds, _FINISHING_GRACE_SECONDS)
        elif phase == Phase.LEAVING:
            cleanup_seconds = _FAILED_CLEANUP_SECONDS if self._status.failing else _CLEANUP_SECONDS
            limit = min(cleanup_seconds, deadlines.test_seconds or math.inf)
        else:
            limit = deadlines.start_seconds if phase < Phase.REPORTING else None
        if limit is not None and self._stage_seconds > limit:
            return limit
        return None
