"""A test process that is one rank under `gpuflaky run`: it keeps in step with the others."""

import contextlib
import dis
import faulthandler
import os
import platform
import random
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, cast

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.core.ladder import Judgement, Stop
from pytest_gpuflaky.core.model import AttemptResult, PendingTest, ReplayEnded
from pytest_gpuflaky.core.proof import RunFacts, exit_status
from pytest_gpuflaky.gpu.environment import gpu_variables
from pytest_gpuflaky.gpu.ranks import current_rank
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc import rank_channel as channel
from pytest_gpuflaky.ipc.messages import (
    GetOutputPaths,
    GetVerdict,
    Job,
    NewSecrets,
    OutOfMemory,
    Plan,
    ProcessSummary,
    Request,
    Role,
)
from pytest_gpuflaky.ipc.rank_channel import ASKING, END, FREE, LEAVE, LEAVING, LEFT, PASSED, SKIPPED, XFAILED
from pytest_gpuflaky.ipc.rank_folder import LaunchFolder, append, hold, is_held, read
from pytest_gpuflaky.ipc.workspace import Phase
from pytest_gpuflaky.options import RUN_VARIABLES
from pytest_gpuflaky.plugin import outcomes
from pytest_gpuflaky.plugin.evidence import AttemptEvidence, is_subtest
from pytest_gpuflaky.plugin.markers import Rules
from pytest_gpuflaky.plugin.observing import ObservingProcess, own_imports
from pytest_gpuflaky.plugin.packing import PackedWarning, any_failed, pack
from pytest_gpuflaky.plugin.quarantining import HOLD
from pytest_gpuflaky.plugin.session import SessionPlugin, environment_facts
from pytest_gpuflaky.plugin.watcher import Watcher
from pytest_gpuflaky.records.model import Attempt, Environment
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess

_SHORTEST_NAP = 2e-5
_LONGEST_NAP = 0.02
_NAP_SHARE = 0.05
_SPINS = 150
_TWICE = (
    "This command runs pytest more than once, and `gpuflaky run` can start only the whole command again. "
    "Give each pytest its own `gpuflaky run`."
)
# Taken now: a test may leave these patched.
_sleep = time.sleep
_time = time.time
_exit = os._exit
_getpid = os.getpid


class Peers:
    """This rank's end of the channel."""

    def __init__(self, folder: LaunchFolder, number: int, size: int) -> None:
        self.folder = folder
        self.number = number
        self.size = size
        self.own = folder.of(number)
        self.letters = ""
        """Those of the last step that this rank has read."""
        self._others = [str(folder.of(other).marks) for other in range(size) if other != number]
        self._orders = channel.Inbox(folder.orders)
        self.step = 0
        self._pid = _getpid()
        self._may_end = False
        self._sees_locks = is_held(folder.supervisor_lock)

    def tell(self, message: channel.Request | channel.News) -> None:
        if _getpid() == self._pid:
            channel.send(self.own.messages, message)

    def send_draft(self, number: int, reports: bytes) -> None:
        if _getpid() == self._pid:
            channel.send_draft(self.own.messages, number, reports)

    def mark(self, letter: str) -> None:
        if _getpid() == self._pid:
            append(self.own.marks, letter.encode())
            self.step += 1

    def ask(self, request: channel.Request) -> Any:
        self.tell(request)
        return self.meet(ASKING)

    def meet(self, letter: str) -> Any:
        """Returns the supervisor's order, or None if none was needed."""
        step = self.step
        late = list(self._others)
        self.letters = letter
        if _getpid() != self._pid:  # A test's forked child does not speak for the rank.
            return None
        self.mark(letter)
        for _ in self.naps():
            while late and (theirs := read(late[-1], step, 1)):
                self.letters += theirs.decode()
                late.pop()
            # Orders come first: it may have been another rank's cleanup that set this one free.
            for order in self._orders.messages():
                self._may_end |= order == END
                return LEAVE if order == END else order
            if not late and FREE.issuperset(self.letters):
                return None

    def wait_for_end(self) -> None:
        """Until the supervisor has every rank's result, and so lets them run their last hooks."""
        for _ in self.naps():
            if self._may_end or END in self._orders.messages():
                return

    def naps(self) -> Iterator[None]:
        """Ends this process if the supervisor has gone."""
        for _ in range(_SPINS):  # Waking from a sleep takes longer than most waits last.
            yield
        waited = 0.0
        while True:
            yield
            _sleep(nap := min(_SHORTEST_NAP + waited * _NAP_SHARE, _LONGEST_NAP))
            waited += nap
            if nap == _LONGEST_NAP:
                abandoned = self._sees_locks and not is_held(self.folder.supervisor_lock)
                if abandoned or not self.folder.orders.exists():
                    _exit(1)
                _let_mpi_progress()


def _let_mpi_progress() -> None:
    """MPI may keep a message that it has called sent until its next call, and another rank waits for it."""
    mpi = sys.modules.get("mpi4py.MPI")
    with contextlib.suppress(Exception):
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.Is_thread_main():
            mpi.COMM_WORLD.Iprobe()


def join(config: pytest.Config, settings: Settings) -> tuple[Peers, channel.RankSetup] | str:
    """Wait for the other ranks. Returns why this one only observes, if it does."""
    # A test's own pytest is no rank. One that follows this one is a second, and must be refused.
    found = {name: os.environ.pop(name) for name in RUN_VARIABLES if name in os.environ}
    folder = LaunchFolder(Path(next(iter(found.values()))))
    rank = current_rank(os.environ)
    if not folder.orders.exists():
        print(f"{channel.UNSEEN}, {folder.path.parent}", file=sys.stderr, flush=True)
        return "`gpuflaky run` has no disk in common with this machine"
    peers = Peers(folder, rank.number if rank else 0, rank.size if rank else 1)
    try:
        peers.own.path.mkdir()
    except FileExistsError:
        append(folder.twice, b".")
        raise pytest.UsageError(_TWICE) from None
    hold(peers.own.lock)
    on_node = ""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        on_node = os.environ.get("LOCAL_WORLD_SIZE", "")
    on_node_count = None
    if on_node.isdecimal():
        on_node_count = int(on_node)
    hello = channel.Hello(peers.size, platform.node(), _getpid(), pytest.__version__, settings, on_node_count)
    setup = peers.ask(hello)
    if setup == channel.OBSERVE:
        return "`gpuflaky run` cannot see every rank"
    if setup == LEAVE:
        _exit(1)
    for name, (ours, theirs) in setup.restore.items():
        if os.environ.get(name) == ours:
            found[name] = os.environ.pop(name)
            if theirs is not None:
                os.environ[name] = theirs
    os.environ.update(setup.variables | dict(os.environ))
    config.add_cleanup(lambda: os.environ.update(found))
    return peers, setup


class _MutedConsole(pytest_private.Console):
    """A rank prints nothing itself."""

    def unmute(self) -> None:
        """The supervisor has the terminal."""


class RankProcess(SupervisedProcess):
    """A test is committed only once every rank has ended it, so one rank's commit shows it done."""

    def __init__(
        self, config: pytest.Config, settings: Settings, peers: Peers, setup: channel.RankSetup
    ) -> None:
        self.peers = peers
        self.is_remote = setup.host != platform.node()
        self.made_every_call = True
        """Whether the current test has skipped no call by failing, and so no collective."""
        self._evidence: AttemptEvidence | None = None
        self._stage: channel.Stage = "start"
        self._stop: Stop | None = None
        self._has_met = self._is_leaving = False
        self._commits = 0
        # Parameters that are drawn at random must be the same in each launch. A script seeds for itself.
        is_command = pytest_private.entry_point() == "command"
        if is_command:
            random.seed(setup.seed + peers.number)
        plan = Plan(settings, [], dict(os.environ), "", random.getstate() if is_command else None)
        workspace = peers.folder.workspace(peers.number)
        tracer = 0 if self.is_remote else setup.pid
        task, progress, state = setup.jobs[peers.number]
        job = Job(plan, setup.number, workspace, "", tracer, task, progress, setup.known_failures, state)
        super().__init__(config, job)
        self.console = _MutedConsole(config)
        unknown = {pair for pair in self._secrets if channel.digest(pair[1]) not in setup.known}
        self.ask(NewSecrets(dict(unknown)))

    def _attach(self) -> None:
        self.journal.writer = channel.AppendingJournal(self.workspace.journal)
        # A launcher ends the survivors, and their deaths must not be taken for the cause.
        self._terminated = os.open(self.peers.own.terminated, os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.register(signal.SIGTERM, self._terminated, all_threads=False, chain=True)
        if self.peers.size > 1:
            process_tree.after_each_fork(self._hide_termination)

    def _hide_termination(self) -> None:
        """A test may terminate its own forked child, which says nothing about the rank."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._terminated)

    @cached_property
    def _watcher(self) -> Watcher:
        watcher = self.config.pluginmanager.get_plugin("gpuflaky-watcher")
        assert isinstance(watcher, Watcher)
        return watcher

    def ask(self, request: Request) -> Any:
        """A rank cannot wait for an answer by itself, since the ranks go in steps. Few requests need one."""
        if isinstance(request, NewSecrets | OutOfMemory):
            self.peers.tell(request)
        if not isinstance(request, GetOutputPaths):
            return None
        if request.for_replay or request.descriptors != [1, 2]:  # Where pytest captures, that is enough.
            return {}
        return dict(enumerate(map(str, self.workspace.streams), start=1))

    def mark_output(self) -> None:
        if self._uncaptured:
            self.streams.flush()
            sizes = [path.stat().st_size for path in self.workspace.streams]
            self.status.stdout_offset, self.status.stderr_offset = sizes
        self._awaits_logstart = False

    # The supervisor watches its own machine. A rank on another does that itself.

    def watch_machine(self) -> Stop | None:
        if not self.is_remote:
            return None
        return ObservingProcess.watch_machine(self)

    def stop(self) -> Stop | None:
        return self._stop or ObservingProcess.stop(self)

    def examine(self, attempt: Attempt, cards: tuple[str, ...]) -> Attempt:
        if self._machine:
            return ObservingProcess.examine(self, attempt, cards)
        return attempt

    def conclusion(self) -> ProcessSummary:
        self.why_gpu_is_gone()
        if self.is_remote:
            ours = ObservingProcess.conclusion(self)
        else:
            ours = ProcessSummary(Environment(), [], [])
        return ours._replace(notices=[*self.state.notices, *self.notices])

    def enter(self, stage: channel.Stage) -> None:
        """Each stage has its own deadline."""
        if stage != self._stage:
            self._stage = stage
            self.peers.tell(channel.EnteredStage(stage))

    def note_trouble(self) -> None:
        """The others may now wait for this rank in vain, so their grace begins."""
        self.peers.tell(channel.Trouble(self.peers.step, _time()))

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        self.enter("replay")
        with super().replaying():
            yield

    def note_replayed(self) -> None:
        if self.peers.meet(PASSED) == LEAVE:  # It failed on another rank.
            self.leave_replay(AttemptResult(Attempt("passed", False)), self.status.replay_milliseconds / 1000)

    def end_replay(self, ended: ReplayEnded) -> None:
        if self.peers.ask(ended) == LEAVE:
            self.leave()

    def begin(self, item: pytest.Item, rules: Rules) -> PendingTest | None:
        self.enter("test")
        self._evidence = None
        self._has_met = False
        self.status.stop = self._stop is not None
        if self._machine:
            ObservingProcess.begin(self, item, rules)
        return super().begin(item, rules)

    def begin_run(self) -> None:
        self.enter("retry" if self.status.retrying else "test")
        self._evidence = self._watcher.evidence
        self.made_every_call = True
        super().begin_run()

    def exit_between_tests(self, item: pytest.Item, wants_proof: bool = False) -> NoReturn:
        self.note_leaving()
        super().exit_between_tests(item, wants_proof)

    def note(self, result: AttemptResult, whole: bool) -> None:
        attempt = result.attempt
        # The other ranks may now be stuck in a collective that this one will never join.
        if attempt.outcome == "failed":
            self.note_trouble()
        if whole and attempt.error and self._is_leaving:
            result = result._replace(attempt=self.examine(attempt, result.cards))
        elif whole and self._evidence and not self._is_leaving:  # One repeat of a quarantined test.
            # A skip on any rank is the last repeat on all.
            self.status.stop |= self._meet_after(self._evidence.reports).skipped
        unexcused = self._evidence is not None and self._evidence.unexcused
        super().note(result._replace(attempt=self._with_card(result.attempt), unexcused=unexcused), whole)

    def _with_card(self, attempt: Attempt) -> Attempt:
        cards = () if attempt.error or attempt.outcome != "failed" else self.probe.cards_in_use()
        if len(cards) == 1 and self.peers.size > 1:
            return replace(attempt, gpu=cards[0])
        return attempt

    def judge(self, result: AttemptResult | None) -> PendingTest:
        if result and result.attempt.outcome == "failed":
            self.note_trouble()
        answer = self.peers.ask(GetVerdict(result))
        if answer == LEAVE:
            self._leave_test([])
        self._has_met = True
        return cast(PendingTest, answer)

    def commit(self, reports: list[pytest.TestReport], recorded: list[PackedWarning], failures: int) -> None:
        session = self.schedule.items[self.status.index].session
        stop = None
        if why := session.shouldfail or session.shouldstop:
            stop = Stop(str(why), not session.shouldfail)
        elif self.status.stop:
            stop = self.stop()
        # Once they have met, another rank may commit a pass, and this one may not live to commit.
        if self.peers.size > 1 and any(report.failed or hasattr(report, "wasxfail") for report in reports):
            self.peers.send_draft(self._commits, pack(reports, recorded))
        self._commits += 1
        answer = self._meet_after([] if self._has_met else reports, stop)
        if answer.failure and answer.cause == self.peers.number and self._evidence:
            with own_imports():
                _complete_record(reports[-1], self._evidence.item, answer.failure)
        elif answer.failure and not any_failed(reports):
            session.testsfailed += not (self._evidence and self._evidence.rules.hold)  # For --maxfail.
        super().commit(reports, recorded, session.testsfailed)

    def _meet_after(self, reports: list[pytest.TestReport], stop: Stop | None = None) -> channel.GoOn:
        """Returns only if every rank goes on."""
        attempt = None
        if reports:
            attempt = self._failure_in(reports)
        if attempt or stop:
            answer = self.peers.ask(channel.Ended(attempt, self.made_every_call, stop))
        else:
            answer = self.peers.meet(_letter_for(reports))
        if answer == LEAVE:
            self._leave_test(reports)
        go_on: channel.GoOn = answer or channel.GoOn(skipped=SKIPPED in self.peers.letters)
        self._has_met = True
        self._stop = self._stop or go_on.stop
        self.status.stop |= self._stop is not None
        return go_on

    def _failure_in(self, reports: list[pytest.TestReport]) -> Attempt | None:
        if self._evidence and self._evidence.failed:
            with own_imports():
                return self._with_card(self._watcher.result(self._evidence).attempt)
        for report in reports:
            if report.outcome == "failed":  # By another plugin's word, or the test never ran here.
                self.made_every_call = False
                return Attempt("failed", False, ordinary_failure=True, message=report.longreprtext[:1000])
        return None

    def _leave_test(self, reports: list[pytest.TestReport]) -> NoReturn:
        """Another rank has ended the launch. Leave with what this one has shown about the current test."""
        attempt = self._failure_in(reports)
        if self._evidence and (self._evidence.failed or attempt is None):
            self._watcher.leave(self._evidence)
        self.note_leaving()
        if attempt:
            self.note(AttemptResult(attempt, pack(reports, [])), whole=True)
        self.leave()

    def note_leaving(self) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            if self.status.replaying:
                self.note_trouble()
            self.peers.mark(LEAVING)

    def leave(self) -> NoReturn:
        self.note_leaving()
        super().leave()

    def _end(self) -> NoReturn:
        self.peers.mark(LEFT)
        with contextlib.suppress(KeyboardInterrupt):
            self.peers.wait_for_end()
        self.end_in_order(1)

    def _exit_now(self, exit_status: int) -> NoReturn:
        """An exit would make the launcher kill the others as they clean up, and let a script go on."""
        if not self._is_leaving:
            _exit(exit_status)
        self.peers.mark(LEFT)
        with contextlib.suppress(KeyboardInterrupt):
            for _ in self.peers.naps():
                pass
        _exit(1)


def _letter_for(reports: list[pytest.TestReport]) -> str:
    for report in reports:
        if report.outcome == "skipped" and not is_subtest(report):
            if hasattr(report, "wasxfail"):
                return XFAILED
            return SKIPPED
    return PASSED


def _complete_record(report: pytest.TestReport, item: pytest.Item, failure: Attempt) -> None:
    """With what only the supervisor knows: the other ranks' results, and the card's health."""
    if known := outcomes.attached_record(report):
        verdict = "hardware" if known.verdict and failure.blames_card else known.verdict
        outcomes.attach_record(report, item, [failure], Judgement(verdict, cause=known.cause))
    elif failure.rank is not None:
        outcomes.attach_record(report, item, [failure], Judgement(None))


# What decides the look of the terminal and of JUnit.
_OPTIONS = (
    "code_highlight color disable_warnings durations durations_min fold_skipped force_short_summary "
    "gpuflaky_registry junitprefix no_header no_summary reportchars showcapture tbstyle verbose xfail_tb"
)
_INI_KEYS = (
    "cache_dir console_output_style junit_duration_report junit_family junit_log_passing_tests "
    "junit_logging junit_suite_name verbosity_subtests verbosity_test_cases"
)
_MAY_CALL = ("CALL", "BACKWARD", "JUMP_ABSOLUTE", "YIELD")


class RankSession:
    """The plugin of each rank. Its wrappers are outermost, so the ranks agree before the handover acts."""

    def __init__(self, process: RankProcess) -> None:
        self._process = process
        self._config = process.config
        self._session: pytest.Session | None = None
        self._items: list[pytest.Item] = []
        self._unhealthy: list[pytest.CollectReport] = []
        self._warnings: list[PackedWarning] = []
        self._header: list[str] = []
        self._deselected = 0
        self._has_agreed = False
        self._reason = self._summary = ""
        self._conclusion: ProcessSummary | None = None
        self._config.add_cleanup(self._announce_exit)

    def take_part_in(self, run: SessionPlugin) -> None:
        """Call this last, so that these wrappers are outermost."""
        self._run = run
        run.conclude = self._conclude
        size = self._process.peers.size
        if size > 1:
            run.detail = f"{size} ranks"
        else:
            run.detail = ""
        self._config.pluginmanager.register(self, "gpuflaky-rank")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._session = session
        self._junit = pytest_private.junit_path(self._config)
        pytest_private.discard_junit(self._config)
        self._process.console.mute()
        if not self._process.streams.captured and hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(line_buffering=True)  # It is about to become a file.
        yield

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, list[Any], list[Any]]:
        self._header = yield
        return self._header

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._unhealthy.append(report)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += len(items)

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if when != "runtest":
            self._warnings.append(PackedWarning.of(warning_message))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        self._items += items
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._agree(session)
        try:
            return (yield)
        except BaseException as error:
            if self._process.status.phase != Phase.REPORTING:  # In the middle of a test.
                self._process.note_trouble()
            self._reason = str(error) or type(error).__name__
            raise
        finally:
            self._process.enter("finish")

    def _agree(self, session: pytest.Session) -> None:
        """Rank 0 decides the order. A test that is in quarantine on any rank's machine is so on all."""
        process = self._process
        is_first = process.role is Role.FIRST
        ours = channel.Collection(
            process.settings,
            [item.nodeid for item in session.items if is_first],
            {item.nodeid: item.stash[HOLD] for item in session.items if is_first and HOLD in item.stash},
            pack(self._unhealthy, []),
            self._presentation() if is_first and process.peers.number == 0 else None,
        )
        agreed = process.peers.ask(ours)
        if agreed == channel.LEAVE:
            process.leave()
        by_id = defaultdict(list)
        for item in (*reversed(self._items), *reversed(session.items)):
            by_id[item.nodeid].append(item)
        own_ids = agreed.nodeids
        if process.settings.quarantined != "only":
            own_ids = channel.counterparts(own_ids, [item.nodeid for item in session.items]) or own_ids
        own_id_of = dict(zip(agreed.nodeids, own_ids, strict=True))
        for nodeid, applied in agreed.holds.items():
            for item in by_id[own_id_of.get(nodeid, nodeid)]:
                if item.stash.get(HOLD, None) != applied:
                    self._run.quarantining.apply(item, applied)
        # Collectives pair up only if every rank runs the same tests in the same order.
        if is_first and own_ids != ours.nodeids:
            if lacking := next((nodeid for nodeid in own_ids if not by_id[nodeid]), None):
                raise pytest.UsageError(f"Rank {process.peers.number} did not collect {lacking}.")
            session.items[:] = [by_id[nodeid].pop() for nodeid in own_ids]
            session.testscollected = len(session.items)
        self._items = []
        self._has_agreed = True

    def _presentation(self) -> channel.Presentation:
        """What the supervisor's own session needs, to report the run as this pytest would have."""
        config = self._config
        process = self._process
        arguments = [f"--rootdir={config.rootpath}", f"--capture={'sys' if self._shows_progress else 'no'}"]
        if self._junit:
            arguments.append(f"--junitxml={self._junit}")
        if not hasattr(config, "cache"):
            arguments += ["-p", "no:cacheprovider"]
        for key in _INI_KEYS.split():
            with contextlib.suppress(ValueError):
                arguments += ["-o", f"{key}={config.getini(key)}"]
        options = {name: value for name, value in vars(config.option).items() if name in _OPTIONS.split()}
        return channel.Presentation(
            arguments,
            options,
            [lines if isinstance(lines, str) else "\n".join(lines) for lines in self._header if lines],
            pack([], self._warnings),
            self._deselected,
            self._run.quarantining.collected,
            environment_facts(config, process.notices),
            gpu_variables(os.environ, process.settings.variables),
        )

    @property
    def _shows_progress(self) -> bool:
        return getattr(self._config.option, "capture", "no") != "no"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """A rank that fails half-way has skipped collectives that the others have called."""
        if call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception):
            return
        process = self._process
        asserted = call.when == "call" and call.excinfo.errisinstance(AssertionError)
        process.made_every_call &= asserted and _had_no_call_left(call.excinfo.tb, item)
        if process.status.phase == Phase.REPLAYING and not item.get_closest_marker("xfail"):
            process.note_trouble()

    def pytest_internalerror(self, excrepr: object) -> None:
        self._reason = f"an internal error:\n{excrepr}"

    def _conclude(self, session: pytest.Session, ours: ProcessSummary) -> None:
        self._conclusion = ours
        if self._process.peers.number == 0 and self._config.hook.pytest_gpuflaky_verdict.get_hookimpls():
            self._run.announce_verdicts(self._run.record(session, ours))
        if exit_status(session.exitstatus, RunFacts(self._process.failed_earlier)) != session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self) -> Generator[None]:
        """Inside the reporter's own summary, so this hears only what other plugins add."""
        self._config.option.durations = None
        with self._process.console.recorded() as written:
            yield
        self._summary = "".join(
            line for line in written.getvalue().splitlines(True) if os.devnull not in line
        )

    def _announce_exit(self) -> None:
        """No rank exits before all have reported, since a launcher kills the rest when one fails."""
        if self._session:
            status = int(self._session.exitstatus)
        else:
            status = int(pytest.ExitCode.USAGE_ERROR)
        if not self._has_agreed:
            self._process.note_trouble()
        self._process.enter("finish")
        self._process.peers.ask(channel.RankExit(status, self._reason, self._summary, self._conclusion))


def _had_no_call_left(traceback: TracebackType | None, item: pytest.Item) -> bool:
    """Whether the test failed at its very end, as an `assert` on its last line does."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    inside = False
    while traceback is not None:
        frame = traceback.tb_frame
        inside |= frame.f_code is code
        is_assertion_helper = frame.f_locals.get("__tracebackhide__") or "__unittest" in frame.f_globals
        later = (step for step in dis.get_instructions(frame.f_code) if step.offset > traceback.tb_lasti)
        if inside and not is_assertion_helper and any(word in e.opname for e in later for word in _MAY_CALL):
            return False
        traceback = traceback.tb_next
    return inside
