"""One start of the command: follow its ranks from step to step, enforce the deadlines, and end them."""

import contextlib
import math
import os
import platform
import re
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pytest_gpuflaky.core.model import AttemptResult
from pytest_gpuflaky.core.ranks import RankResult, name_ranks
from pytest_gpuflaky.gpu.ranks import current_rank
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc import rank_channel as channel
from pytest_gpuflaky.ipc.journal import JournalReader, Kind
from pytest_gpuflaky.ipc.messages import STACK_SIGNAL, NewSecrets, OutOfMemory
from pytest_gpuflaky.ipc.output import Mask, Source, read_logs, read_since
from pytest_gpuflaky.ipc.rank_channel import ASKING, END, FREE, LEAVE, LEAVING, LEFT, SKIPPED, XFAILED
from pytest_gpuflaky.ipc.rank_folder import LaunchFolder, is_held, read
from pytest_gpuflaky.ipc.workspace import ENDING_SECONDS, SharedStatus, Workspace, create_status
from pytest_gpuflaky.runners.crashes import Death, examine_death, result_of
from pytest_gpuflaky.runners.launcher import End
from pytest_gpuflaky.runners.rank_command import TERMINATE_SECONDS, Command
from pytest_gpuflaky.settings import Settings

_FATAL = re.compile(r"Fatal Python error: (Abort|Segm|Bus|Float|Illegal)")
_SIGNALS = {"Abort": "SIGABRT", "Segm": "SIGSEGV", "Bus": "SIGBUS", "Float": "SIGFPE", "Illegal": "SIGILL"}


class RankState:
    """The supervisor's view of one rank, which it brings up to date from that rank's files."""

    def __init__(self, folder: LaunchFolder, number: int) -> None:
        self.number = number
        self.files = folder.of(number)
        self.workspace = Workspace(folder.workspace(number))
        self.hello = channel.Hello(0, "", 0, "", None, None)
        self.step = 0
        self.marks = ""
        self.request: channel.Request | None = None
        self.stage: channel.Stage = "start"
        self.commits: deque[tuple[int, bytes]] = deque()
        self.troubles: dict[int, float] = {}
        """By step, when it first failed."""
        self.shortage: OutOfMemory | None = None
        """The cards on which it has just run out of memory."""
        self.died_at: float | None = None
        self.was_cut = self.was_terminated = False
        self.exit_status: int | None = None
        self.missed: float | None = None
        """The deadline for which it was cut."""
        self.stacks = ""
        self.status = SharedStatus()
        self._has_lock = False
        self._messages = channel.Inbox(self.files.messages)
        self.workspace.folder.mkdir(exist_ok=True)
        self.workspace.journal.touch()
        create_status(self.workspace.status)
        for path in (*self.workspace.captures, *self.workspace.streams, self.workspace.stacks):
            path.write_bytes(b"")
        self._journal = channel.Inbox(self.workspace.journal, self.workspace.journal.stat().st_size)

    @property
    def letter(self) -> str:
        """Empty until it has ended the current step."""
        return self.marks[self.step : self.step + 1]

    @property
    def failed_at(self) -> float | None:
        return self.troubles.get(self.step)

    @property
    def exit(self) -> channel.RankExit | None:
        if not isinstance(self.request, channel.RankExit):
            return None
        return self.request

    @property
    def has_left(self) -> bool:
        return self.marks.endswith(channel.LEFT)

    def has_ended(self) -> bool:
        """After the order to end: whether it has run its hooks and exit handlers, or has died in them."""
        return bool(read(self.files.marks, len(self.marks), 1)) or (
            self._has_lock and not is_held(self.files.lock)
        )

    def catch_up(self, launcher_is_gone: bool) -> None:
        """A death is looked for first, so that all that the rank wrote before it is read."""
        # A rank on another machine has no pid here, but its lock is released when it dies.
        if self._has_lock:
            is_dead = not is_held(self.files.lock)
        else:
            is_dead = launcher_is_gone
        self.marks += read(self.files.marks, len(self.marks)).decode()
        self.read_commits()
        for message in self._messages.messages():
            self._take(message)
        if isinstance(self.request, channel.Hello) and not self.hello.size:
            self.hello = self.request
            self._has_lock = is_held(self.files.lock)
        if is_dead and self.died_at is None:
            self.was_terminated = not _is_empty(self.files.terminated)
            # A fatal signal's trace dates it better than a poll does.
            if self.was_terminated:
                trace = self.files.terminated
            else:
                trace = self.workspace.stacks
            if _is_empty(trace):
                self.died_at = time.time()
            else:
                self.died_at = trace.stat().st_mtime

    def _take(self, message: channel.Request | channel.News) -> None:
        match message:
            case channel.EnteredStage():
                self.stage = message.stage
            case OutOfMemory():
                self.shortage = message
            case NewSecrets():
                from pytest_gpuflaky.support.redaction import redactor

                redactor(message.variables)
            case channel.Trouble():
                if not self.was_cut:  # What it meets after that may be our own doing.
                    self.troubles.setdefault(message.step, message.time)
            case _:
                self.request = message

    def read_commits(self) -> None:
        # Asking a rank for its stacks can end the wait in which it hung. That makes it no pass.
        if not (self.was_cut and self.missed):
            self.commits += self._journal.entries(Kind.DONE, Kind.FAILED)

    def read_status(self) -> None:
        """Another machine's is sure to be up to date only once the rank has ended."""
        status = SharedStatus.from_buffer_copy(self.workspace.status.read_bytes())
        if not (self.was_cut and self.status.runs == status.runs > 0):  # It stays where it stood.
            self.status = status

    def has_written_stacks(self) -> bool:
        return not _is_empty(self.workspace.stacks)

    @property
    def _end(self) -> End:
        """Only the launcher learns a rank's exit status, but most signals leave a trace."""
        fatal = _FATAL.search(read_since(self.workspace.stacks))
        if self.exit_status is not None:
            status = self.exit_status
        elif fatal:
            status = -signal.Signals[_SIGNALS[fatal[1]]]
        elif self.was_terminated:
            status = -signal.SIGTERM
        else:
            status = 0
        killed = self.was_terminated or not self.died_at
        return End(status, killed, self.missed, self.missed or 0, 0, self.stacks)

    @property
    def seems_killed(self) -> bool:
        """From outside: it had collected its tests, and died without a trace."""
        return self.died_at is not None and len(self.marks) > 1 and self._end.status in (0, -signal.SIGKILL)

    def death(self, journal: JournalReader, settings: Settings | None, mask: Mask) -> Death:
        workspace = self.workspace
        end = self._end
        patterns = settings.patterns if settings else ()
        if settings and self.status.runs:
            logs = settings.logs
        else:
            logs = ()
        captures = (read_since(path, 0, patterns) for path in workspace.captures)
        sources = [
            Source("\n".join(filter(None, captures))),
            *workspace.read_streams(self.status, None, patterns),
            *read_logs(logs, journal.log_marks, None, patterns),
        ]
        stacks = read_since(workspace.stacks)
        if self.missed and not stacks:
            # A rank on another machine cannot be asked, but writes its stack when its launcher ends it.
            stacks = read_since(self.files.terminated)
        death = examine_death(end, sources, stacks, patterns, mask)
        if self.missed:
            return death
        if self.was_cut or not self.died_at:
            return death._replace(how="was ended with the other ranks", error=None, quoted=None)
        if end.status == 0 and self.exit_status is None:
            return death._replace(how="ended abruptly (it was killed, or called exit)")
        return death

    def result(self, journal: JournalReader, death: Callable[[], Death], root: Path) -> RankResult:
        """In the test that it had begun. Call this once its journal has caught up."""
        is_stuck = self.was_cut and not self.failed_at
        if is_stuck:  # It may have been set free as the others cleaned up, which makes it no pass.
            journal = JournalReader(self.workspace.journal)
        if self.failed_at and (self.was_cut or self.was_terminated) and journal.so_far and not self.missed:
            result: AttemptResult = journal.so_far
        else:
            result = result_of(journal, self.status, self._end, death, root)
        own = RankResult(self.number, self.hello.host, result, self.failed_at or self.died_at or math.inf)
        if is_stuck:
            return own._replace(state="waiting")
        if result.attempt.ending == "crashed" and self._end.killed and not self.failed_at:
            return own._replace(state="terminated")
        if self.letter == channel.XFAILED:
            return own._replace(state="xfailed")
        return own


def _is_empty(path: Path) -> bool:
    return not read(path, 0, 1)


GRACE_SECONDS = 5.0
"""For the others to end a test in which one rank has failed."""
PATIENCE_SECONDS = 60.0
"""For the others to start, or to follow a rank that has left its session. Other waits are then announced."""
_POLL_SECONDS = 0.005
_SLOW_POLL_SECONDS = 0.03
_SHORT_CLEANUP_SECONDS = 2.0
_FAILED_CLEANUP_SECONDS = 30.0
_CLEANUP_SECONDS = 300.0
_SHOWN_BYTES = 1 << 22
_LAST_CHARACTERS = 2000
_TWICE = (
    "The command runs pytest more than once, and only a whole command can be started again. "
    "Give each pytest its own `gpuflaky run`."
)


class Launch:
    """Follows one start of the command, in the supervisor.

    The ranks go in steps, of which a test is one. `requests` waits until they need an order, `answer` gives
    it, and `shut_down` or `wait_for_exit` ends the launch.
    """

    def __init__(self, command: Command, say: Callable[[str], None]) -> None:
        assert command.group is not None
        self._command = command
        self._group = command.group
        self._say = say
        self.folder = command.folder
        self.ranks: list[RankState] = []
        """By rank."""
        self.limits: dict[channel.Stage, float | None] = {}
        self.problem = ""
        self.cannot_see_all = False
        self.shown: tuple[int, ...] = ()
        """Which of the command's standard streams are passed on."""
        self.is_held_back = False
        """Whether they wait for `show_the_rest`."""
        self.began = self._step_began = time.monotonic()
        self.step_began_at = self._polled_at = time.time()
        self._step = 0
        self._stages: list[str] = []
        self._announced_step: int | None = None
        self._clocks: dict[str, float] = {}
        self._offsets: dict[Path, int] = {}

    @property
    def is_whole(self) -> bool:
        """Whether every rank has greeted us. Each says how many there are."""
        return {rank.hello.size for rank in self.ranks} == {len(self.ranks)}

    @property
    def last_output(self) -> str:
        return "\n".join(read_since(path).strip()[-_LAST_CHARACTERS:] for path in self.folder.output).strip()

    def requests(self, goes_on: Callable[[], bool]) -> dict[int, channel.Request | None] | None:
        """Wait until the ranks need an answer. Returns what they ask, or None if the launch cannot go on."""
        while True:
            self._catch_up()
            ranks = self.ranks
            has_death = any(rank.died_at for rank in ranks)
            if not goes_on() or self.problem or self.cannot_see_all or (has_death and not self.is_whole):
                return None
            # Every rank has ended this step, one way or another.
            if self.is_whole and all(rank.died_at or rank.letter for rank in ranks):
                if has_death or any(rank.letter in (LEAVING, LEFT) for rank in ranks):
                    return None
                return {rank.number: rank.request for rank in ranks if rank.letter == ASKING}
            if self.is_whole:
                if self._cut_late_ranks():
                    return None
            elif self._lacks_ranks():
                return None
            # At the start and the end, the ranks wait for us. In between, a quick poll would only take their
            # cores.
            if ranks and ranks[0].stage in ("start", "finish"):
                time.sleep(_POLL_SECONDS)
            else:
                time.sleep(_SLOW_POLL_SECONDS)

    def answer(self, order: object) -> None:
        channel.send(self.folder.orders, order)
        self._advance()

    def _advance(self) -> None:
        self._step += 1
        self._step_began = time.monotonic()
        self._clocks = {}
        self.step_began_at = self._polled_at
        for rank in self.ranks:
            rank.step = self._step

    @property
    def _is_gone(self) -> bool:
        return self._group.poll() is not None and not self._group.members()

    def _catch_up(self, advance: bool = True) -> None:
        # Read before a death is looked for, since a launcher has much to say about one.
        output = [b"" if self.is_held_back else self._news_in(path) for path in self.folder.output]
        is_gone = self._is_gone
        if self._step == 0:
            self._look_for_ranks()
        for rank in self.ranks:
            rank.catch_up(is_gone)
            for standard, path in enumerate(rank.workspace.streams, start=1):
                _show(standard, self._news_in(path))
        # Healthy ranks go from test to test without asking, so they may be many steps ahead.
        while advance and self.ranks and all(rank.letter in FREE for rank in self.ranks):
            self._advance()
        self._polled_at = time.time()
        if (stages := [str(rank.stage) for rank in self.ranks]) != self._stages:
            self._stages = stages
            self._step_began = time.monotonic()
        has_crash = any(rank.died_at and not rank.exit for rank in self.ranks)
        # After a crash, the launcher's long complaint would bury the test's own failure.
        if not (has_crash and self._step > 1):
            for standard in self.shown:
                _show(standard, output[standard - 1])
        if self.folder.twice.exists() and not has_crash:  # After one, torchrun may start its ranks again.
            self.problem = _TWICE

    def _look_for_ranks(self) -> None:
        found = set(map(int, filter(str.isdecimal, os.listdir(self.folder.path))))
        for number in found - {rank.number for rank in self.ranks}:
            self.ranks.append(RankState(self.folder, number))
            self.ranks.sort(key=lambda rank: rank.number)
        self.cannot_see_all |= channel.UNSEEN in read_since(self.folder.output[1])

    def show_the_rest(self) -> None:
        if not self.is_held_back:
            return
        for standard in self.shown:
            while data := self._news_in(self.folder.output[standard - 1]):
                _show(standard, data)

    def _news_in(self, path: Path) -> bytes:
        offset = self._offsets.get(path, 0)
        data = read(path, offset, 1) and read(path, offset, _SHOWN_BYTES)
        self._offsets[path] = offset + len(data)
        return data

    def _lacks_ranks(self) -> bool:
        """Whether to give up waiting for the ranks that have not greeted us."""
        ranks = self.ranks
        own = current_rank(os.environ)
        # The launcher has started a `run` for each rank.
        is_own = own is not None and [(rank.number, rank.hello.size) for rank in ranks] == [own[:2]]
        limit = self.limits.get("start") or math.inf
        if ranks:
            limit = PATIENCE_SECONDS
        is_over = self._is_gone or time.monotonic() - self._step_began > limit
        if not (is_over or (is_own and ranks[0].hello.pid == self._group.pid)):
            return False
        # Or one for each machine: torchrun starts no rank before every machine has joined.
        self.cannot_see_all = is_own or (bool(ranks) and len(ranks) == ranks[0].hello.ranks_on_node)
        return True

    def why_not_whole(self) -> str:
        if not self.ranks:
            return f"The command started no pytest that runs tests. Its exit status was {self._group.poll()}."
        size = max(rank.hello.size for rank in self.ranks)
        if missing := set(range(size)) - {rank.number for rank in self.ranks if rank.hello.size == size}:
            return f"Of {size} ranks, {name_ranks(missing)} never started pytest."
        return "A rank ended as it started pytest."

    def _since(self, event: str) -> float:
        """The seconds since this was first asked about `event`, in the current step."""
        return time.monotonic() - self._clocks.setdefault(event, time.monotonic())

    def _cut_late_ranks(self) -> bool:
        """Whether those that have not ended the step have had their time."""
        ranks = self.ranks
        late = [rank for rank in ranks if not (rank.died_at or rank.letter)]
        limit = max(self.limits.get(rank.stage) or math.inf for rank in late)
        if len(ranks) > 1 and any(rank.died_at or rank.failed_at for rank in ranks):
            # The others are probably waiting for the failed rank in a collective, which would never end.
            grace = GRACE_SECONDS
            # The late ones have failed themselves, and are only cleaning up.
            if all(rank.failed_at for rank in late) and not any(rank.died_at for rank in ranks):
                if len(late) < len(ranks):
                    grace = _FAILED_CLEANUP_SECONDS
                else:
                    grace = _CLEANUP_SECONDS
            if self._since("failure") > grace:
                return self._cut(late, None)
        elif limit == math.inf and late[0].stage != "finish":
            if any(rank.stage == "finish" for rank in ranks):  # They can no longer get back in step.
                if self._since("finish") > PATIENCE_SECONDS:
                    return self._cut(late, PATIENCE_SECONDS)
            elif skipping := [rank for rank in ranks if rank.letter in (SKIPPED, XFAILED)]:
                self._announce_wait(skipping, late)
        return time.monotonic() - self._step_began > limit and self._cut(late, limit)

    def _announce_wait(self, skipping: Sequence[RankState], late: Sequence[RankState]) -> None:
        """The late ranks may be at work, or may wait in a collective. Only a deadline can decide that."""
        if self._announced_step == self._step or self._since("skip") <= PATIENCE_SECONDS:
            return
        self._announced_step = self._step
        late[0].read_status()
        selection = late[0].workspace.read_selection()
        position = late[0].status.index
        name = "a test"
        if 0 <= position < len(selection):
            name = selection[position].nodeid
        self._say(
            f"Still waiting for {name_ranks(rank.number for rank in late)} in {name}, which "
            f"{name_ranks(rank.number for rank in skipping)} skipped or xfailed {PATIENCE_SECONDS:g} s ago. "
            "A collective in it would never end. --gpuflaky-timeout sets a deadline."
        )

    def _cut(self, late: Sequence[RankState], missed: float | None) -> bool:
        """Take the stacks of these ranks and give them up. `missed` is the deadline that they have missed, if
        any.
        """
        stacks = ""
        everyone = self._local_pids(self.ranks)
        if missed:
            from pytest_gpuflaky.runners.stacks import take_stacks

            names = {pid: f"Rank {rank.number}" for rank, pid in everyone.items() if rank in late}
            children = (child for pid in everyone.values() for child in process_tree.descendants(pid))
            stacks = take_stacks(names | dict.fromkeys(children, ""))
            if done := [rank.number for rank in self.ranks if rank.letter]:
                stacks += f"\n\nDone with the test, and waiting for the others: {name_ranks(done)}."
        asked = self._signal([rank for rank in late if rank.stage != "start"], STACK_SIGNAL or 0)
        _wait(lambda: all(rank.has_written_stacks() for rank in asked), 0.5)
        for rank in late:
            rank.was_cut = True
            rank.missed = missed
            rank.stacks = stacks
            rank.read_status()
        return True

    def _local_pids(self, ranks: Iterable[RankState]) -> dict[RankState, int]:
        """A rank's word is not enough: in a container, its pid may be a stranger's here."""
        ours = set(self._group.members())
        host = platform.node()
        claimed = {rank: rank.hello.pid for rank in ranks if rank.hello.host == host}
        # Under srun a daemon starts the ranks, so they are known only by the lock that each holds.
        return {
            rank: pid
            for rank, pid in claimed.items()
            if pid in ours or process_tree.has_open(pid, rank.files.lock)
        }

    def _signal(self, ranks: Iterable[RankState], number: int) -> list[RankState]:
        pids = self._local_pids(ranks)
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return list(pids)

    def shut_down(self, is_stopped: Callable[[], bool]) -> None:
        """Let the ranks that can finalise their fixtures, and then end them all."""
        ranks = self.ranks
        was_stopped = is_stopped()
        channel.send(self.folder.orders, LEAVE)
        # Once the tests have begun, what the launcher says about its ranks' deaths is only noise.
        if was_stopped or self._step >= 2:
            self.shown = ()
        # As Ctrl-C would, so that pytest finalises their fixtures.
        if was_stopped:
            self._signal([rank for rank in ranks if not rank.letter], signal.SIGINT)
        has_failure = any(rank.failed_at for rank in ranks)
        if was_stopped or self._step < 2 or any(rank.was_cut or rank.died_at for rank in ranks):
            seconds = _SHORT_CLEANUP_SECONDS  # A teardown that needs every rank never ends.
            has_failure = True
        elif has_failure:
            if len(ranks) > 1:
                seconds = GRACE_SECONDS
            else:
                seconds = _FAILED_CLEANUP_SECONDS
        else:
            seconds = min(_CLEANUP_SECONDS, self.limits.get("test") or math.inf)

        def unfinished() -> list[RankState]:
            self._catch_up(advance=False)
            return [rank for rank in ranks if not (rank.was_cut or rank.died_at or rank.has_left)]

        if not (_wait(lambda: not unfinished() or is_stopped() != was_stopped, seconds) or has_failure):
            for rank in unfinished():
                rank.missed = seconds
        for rank in ranks:
            if rank.died_at and rank.hello.pid == self._group.pid:
                rank.exit_status = self._group.wait(TERMINATE_SECONDS)
        self._let_end_in_order(was_stopped, is_stopped)
        self.end()

    def _let_end_in_order(self, was_stopped: bool, is_stopped: Callable[[], bool]) -> None:
        """The ranks' results are final. Nothing is read meanwhile, so a death in a hook changes none."""
        leavers = [rank for rank in self.ranks if rank.has_left and not rank.died_at]
        if was_stopped or len(leavers) < len(self.ranks):
            seconds = _SHORT_CLEANUP_SECONDS  # A hook that needs every rank never ends.
        else:
            seconds = min(ENDING_SECONDS, max(self.limits.get("test") or math.inf, GRACE_SECONDS))
        channel.send(self.folder.orders, END)
        _wait(lambda: all(rank.has_ended() for rank in leavers) or is_stopped() != was_stopped, seconds)

    def wait_for_exit(
        self, seconds: float, is_stopped: Callable[[], bool], is_whole: bool = False
    ) -> int | None:
        """Wait for the command to end by itself. Returns its status, or None if it had to be ended.

        `is_whole`: every rank has reached the end of its session.
        """

        def has_ended() -> bool:
            self._catch_up(advance=False)
            return self._group.poll() is not None or is_stopped() or bool(self.problem)

        _wait(has_ended, seconds)
        status = self._group.poll()
        self._catch_up(advance=False)
        if is_whole and status is not None and all(rank.died_at for rank in self.ranks):
            self._command.is_released = not (is_stopped() or self.problem)
        self.end()
        return status

    def end(self) -> None:
        self._command.end()
        _wait(lambda: not any(is_held(rank.files.lock) for rank in self.ranks), TERMINATE_SECONDS)
        for rank in self.ranks:
            rank.read_commits()
            rank.read_status()


def _wait(is_over: Callable[[], object], seconds: float) -> bool:
    began = time.monotonic()
    while not is_over():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(_POLL_SECONDS if waited < 1 else _SLOW_POLL_SECONDS)
    return True


def _show(standard: int, data: bytes) -> None:
    stream = sys.__stdout__ if standard == 1 else sys.__stderr__
    if data and stream is not None:
        with contextlib.suppress(OSError):
            stream.flush()
            stream.buffer.write(data)
            stream.buffer.flush()
