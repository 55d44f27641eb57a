"""End a process in the middle of a run: it gives back what it took, and its plugins have their say."""

import atexit
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pytest
from pluggy import HookImpl

from pytest_gpuflaky.compat import other_plugins, pytest_private
from pytest_gpuflaky.ipc.forking import FileId, flush_output
from pytest_gpuflaky.records.model import Notice
from pytest_gpuflaky.support.text import counted

if TYPE_CHECKING:
    from pytest_gpuflaky.testprocess.supervised import SupervisedProcess

_THREAD_SECONDS = 10.0
# Python's audit events for what can give a lock, a server or a container back.
_OUTSIDE_EFFECTS = frozenset(
    (
        *("os.exec", "os.fork", "os.kill", "os.killpg", "os.posix_spawn", "os.system", "subprocess.Popen"),
        *("os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate"),
        *("socket.connect", "socket.sendto", "sqlite3.connect"),
    )
)
_FILE_CLOCK_SECONDS = 0.02  # File times come from a coarse clock, which lags by a tick.


class OrderlyEnd:
    """The last steps of a test process that another will follow. Its results are already in the journal.

    Call `prepare_to_exit`, `run_hooks` and `exit`. The last two may abort or hang on a ruined context, and
    the supervisor then ends the process. Only the hooks of the project and of unknown plugins run: those that
    we know are reporters, which the last process serves.

    What was taken before a template was forked belongs to all its copies. So the exit handlers from before
    that moment run only once the template has been given up, which happens as soon as a hook changes anything
    outside the process.
    """

    def __init__(self, config: pytest.Config, give_up_templates: Callable[[], None]) -> None:
        self.session: pytest.Session | None = None
        """Set once every plugin has started it."""
        self._config = config
        self._give_up_templates = give_up_templates
        self._has_given_up = False
        self._is_watching = False
        self._watches_exit_handlers = False
        self.undeleted: set[FileId] = set()
        """The files from before the run that a hook wanted to delete."""
        self._staying: Sequence[object] = ()
        self._end: Callable[[], NoReturn] | None = None

    def mark_template(self, is_permanent: bool = False, serves_every_job: bool = True) -> None:
        """Call this where a template is forked. A permanent one holds the caller's state, and must stay."""
        if not serves_every_job:
            # Some process may start cold, and take everything again. So all the exit handlers must run.
            self._watches_exit_handlers = True
            return
        # Exit handlers run last in, first out, so this one stands between ours and the template's.
        atexit.register(self._stop_at_template, is_permanent, other_plugins.finaliser_mark())

    def prepare_to_exit(self) -> None:
        """None of this can be undone, so the caller of `pytest.main()` does without it."""
        pytest_private.spare_basetemp(self._config)
        other_plugins.stop_timers()
        sys.addaudithook(self._audit)
        self._is_watching = True

    def run_hooks(self, started_at: float, wants_judgement: bool, but: Sequence[object]) -> list[str]:
        """Returns the names of the plugins that would have failed the session.

        The hooks are told that it was interrupted, unless this process alone can show them some of its tests.
        """
        config = self._config
        self._staying = but
        objectors = []
        # A hook that prunes unused snapshots has seen a part of the tests, and would delete live ones.
        with sparing_older_files(started_at, self.undeleted):
            if self.session is not None:
                objectors = self._finish_session(self.session, wants_judgement)
            for hook in self._hooks("pytest_unconfigure"):
                if not self._call("pytest_unconfigure", hook, config=config):
                    objectors.append(_name_of(hook))
        return objectors

    def _hooks(self, name: str) -> list[HookImpl]:
        hooks = other_plugins.unknown_hooks(self._config, name)
        return [hook for hook in hooks if not any(hook.plugin is plugin for plugin in self._staying)]

    def _finish_session(self, session: pytest.Session, wants_judgement: bool) -> list[str]:
        config = self._config
        if wants_judgement:
            status = pytest.ExitCode.OK
        else:
            status = pytest.ExitCode.INTERRUPTED
        with contextlib.suppress(OSError):
            os.chdir(session.startpath)
        hooks = [("pytest_sessionfinish", hook) for hook in self._finishing_hooks(wants_judgement)]
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None:
            if not self._staying:
                reporter.stats.clear()
            if wants_judgement:  # Some gates raise from their summaries.
                name = "pytest_terminal_summary"
                hooks += [(name, hook) for hook in self._hooks(name)]

        objectors = []
        for name, hook in hooks:
            session.exitstatus = status
            has_returned = self._call(
                name, hook, session=session, exitstatus=status, terminalreporter=reporter, config=config
            )
            if not has_returned or session.exitstatus not in (status, pytest.ExitCode.OK):
                objectors.append(_name_of(hook))
        session.exitstatus = status
        return objectors

    def _finishing_hooks(self, wants_judgement: bool) -> Iterator[HookImpl]:
        """The last process tells every reporter of all tests, so none may pass these on from here."""
        listeners = self._hooks("pytest_runtest_logreport")
        for listener in listeners:
            other_plugins.forget_reports(listener)
        starts = [*self._hooks("pytest_configure"), *self._hooks("pytest_sessionstart")]
        pure_reporters = {id(hook.plugin) for hook in listeners} - {id(hook.plugin) for hook in starts}
        for hook in self._hooks("pytest_sessionfinish"):
            if wants_judgement or id(hook.plugin) not in pure_reporters:
                yield hook

    def _call(self, name: str, hook: HookImpl, **arguments: object) -> bool:
        """Returns whether it let the session pass. One that raises must not keep the next from running."""
        try:
            pytest_private.call_alone(self._config, name, hook, arguments)
        except SystemExit as leaving:
            return not leaving.code
        except BaseException:
            return False
        return True

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Give the templates up at the first sign that a hook has changed something outside this process."""
        if not self._is_watching or self._has_given_up:
            return
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (is_write or event in _OUTSIDE_EFFECTS):
            return
        path = ""
        if arguments:
            path = str(arguments[0])
        if path != os.devnull and "__pycache__" not in path:
            self._has_given_up = True
            self._give_up_templates()

    def exit(self, end: Callable[[], NoReturn]) -> NoReturn:
        """Run the configuration's cleanups, wait for threads, run the exit handlers, and call `end`."""
        for cleanup in filter(other_plugins.is_unknown, pytest_private.cleanups(self._config)):
            with contextlib.suppress(BaseException):
                cleanup()
        self._is_watching = self._watches_exit_handlers
        self._end = end
        _kill_workers()
        with contextlib.suppress(BaseException), _time_limit(_THREAD_SECONDS):
            other_plugins.join_threads()
        basetemp_lock = pytest_private.basetemp_lock(self._config)
        with _sparing(lambda path, file: path == basetemp_lock):
            other_plugins.run_exit_handlers()
        flush_output()
        end()

    def _stop_at_template(self, is_permanent: bool, finaliser_mark: int) -> None:
        """An exit handler. Those registered before it are the template's, whose next copies still need that
        state.
        """
        if self._end is None or (self._has_given_up and not is_permanent):
            return
        # These two register one handler for all their objects, which may well be the template's.
        with contextlib.suppress(BaseException):
            other_plugins.run_finalisers_since(finaliser_mark)
            logging.shutdown()
        flush_output()
        self._end()


def _kill_workers() -> None:
    """They may wait for a test that is over, and Python's exit would wait for them."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()


def _name_of(hook: HookImpl) -> str:
    return str(hook.function.__module__)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Where there is no alarm signal, the supervisor's deadline is the only one."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def sparing_older_files(
    started_at: float, spared: set[FileId], unless: Collection[FileId] = ()
) -> contextlib.AbstractContextManager[None]:
    """Files from before the run are added to `spared` instead of being deleted, but for those in `unless`."""

    def is_spared(path: object, file: os.stat_result) -> bool:
        identity = (file.st_dev, file.st_ino)
        if file.st_ctime >= started_at - _FILE_CLOCK_SECONDS or identity in unless:
            return False
        spared.add(identity)
        return True

    return _sparing(is_spared)


@contextlib.contextmanager
def _sparing(is_spared: Callable[[object, os.stat_result], bool]) -> Iterator[None]:
    """Deleting a file does nothing, if this holds for its path and its status."""
    unlink = os.unlink
    rmdir = os.rmdir
    spared = []

    def unlink_unless_spared(path: Any, *, dir_fd: int | None = None) -> None:
        if is_spared(path, os.lstat(path, dir_fd=dir_fd)):
            spared.append(path)
        else:
            unlink(path, dir_fd=dir_fd)

    def rmdir_if_emptied(path: Any, *, dir_fd: int | None = None) -> None:
        try:
            rmdir(path, dir_fd=dir_fd)
        except OSError:
            if not spared:
                raise

    other_plugins.replace_deletion(unlink_unless_spared, rmdir_if_emptied)
    try:
        yield
    finally:
        other_plugins.replace_deletion(unlink, rmdir)


# Let plugins that judge the whole session do so, though no one process may have run all its tests.

_OBJECTIONS = "objections"
_UNUSED_FILES = "unused files"
_DEADLINE = "session deadline"
_UNCARRIED = (
    "The results that {} keeps could not be carried to the last process ({}), so it cannot judge the "
    "session, and the run fails. To get its judgement, run with --no-gpuflaky."
)
_SPARED = (
    "A pytest_sessionfinish hook was kept from deleting {}, since tests that only an earlier process ran may "
    "need them. To let it delete, run with --no-gpuflaky."
)
_OBJECTED = (
    "A hook of {} failed the session of an earlier process. The last process did not replay {} of that "
    "one, such as {}, so it could not judge again, and the run fails. To see the hook's own output, run "
    "with --no-gpuflaky."
)


class SessionJudges:
    """Runs in every process but a retry. The replay serves most judges, and this covers what it leaves out.

    For a plugin that we know, each test's data is carried to the last process. Any other plugin judges each
    process as that ends. If the last process lacks some of those tests, then that objection stands, and a
    file is deleted only if the plugin wanted that in both.
    """

    def __init__(self, process: "SupervisedProcess") -> None:
        self._process = process
        self._keepers: list[other_plugins.Keeper] = []
        self.has_state_of: set[int] = set()
        """The positions of the tests that have run here and were not red, replayed ones too."""
        self.alone_has_state = False
        """Whether no later process is going to replay one of them."""

    def begin(self) -> None:
        """Call this before the first test."""
        process = self._process
        self._keepers = other_plugins.keepers(process.config)
        if deadline := process.kept.get(_DEADLINE):
            other_plugins.set_session_deadline(process.config, deadline)
        elif deadline := other_plugins.session_deadline(process.config):
            process.keep(_DEADLINE, deadline)

    def note_state(self, position: int, is_replayable: bool) -> None:
        self.has_state_of.add(position)
        if not is_replayable or self._process.settings.replay not in ("auto", "all"):
            self.alone_has_state = True

    def save(self, position: int, is_leaving: bool = False) -> None:
        """Call this after the test at that position has run."""
        process = self._process
        for keeper in self._keepers:
            try:
                data = keeper.take(process.schedule.items[position])
                if is_leaving or self.alone_has_state:
                    keeper.flush()
            except Exception as error:  # A version that we do not know. Only a restart makes that matter.
                data = repr(error)
            if data is not None:
                process.keep(f"{keeper.name} {position}", data)

    def note_objections(self, plugins: Sequence[str]) -> None:
        earlier = self._process.kept.get(_OBJECTIONS, [])
        self._process.keep(_OBJECTIONS, [*earlier, *((name, self.has_state_of) for name in plugins)])

    def note_unused_files(self, files: set[FileId]) -> None:
        if self.alone_has_state and other_plugins.judges_the_session(self._process.config):
            earlier = self._process.kept.get(_UNUSED_FILES)
            self._process.keep(_UNUSED_FILES, files if earlier is None else files & earlier)

    def conclude(self) -> None:
        """In the last process, before any other plugin ends its session."""
        for keeper in self._keepers:
            for position in range(len(self._process.schedule.items)):
                self._restore(keeper, position)
        self._heed_objections()
        if _UNUSED_FILES in self._process.kept:
            for hook in other_plugins.unknown_hooks(self._process.config, "pytest_sessionfinish"):
                other_plugins.run_within(hook, self._deleting_only_unused_files)

    @contextlib.contextmanager
    def _deleting_only_unused_files(self) -> Iterator[None]:
        process = self._process
        spared: set[FileId] = set()
        with sparing_older_files(process.started_at, spared, unless=process.kept[_UNUSED_FILES]):
            yield
        if spared:
            process.notices.append(Notice(_SPARED.format(counted(len(spared), "file"))))

    def _restore(self, keeper: other_plugins.Keeper, position: int) -> None:
        process = self._process
        has_run_here = position in process.has_begun
        item = process.schedule.items[position]
        data = process.kept.get(f"{keeper.name} {position}")
        problem = ""
        try:
            if isinstance(data, str):
                problem = "" if has_run_here else data
            elif data is not None:
                keeper.restore(item, data, has_run_here)
            elif not has_run_here and process.worker is None:  # Or it may be another worker's.
                keeper.lacks(item)
        except Exception as error:
            problem = repr(error)
        if problem:
            keeper.delete_nothing()
            process.fail_run(_UNCARRIED.format(keeper.name, problem))

    def _heed_objections(self) -> None:
        process = self._process
        objections = [(name, tests - self.has_state_of) for name, tests in process.kept.get(_OBJECTIONS, [])]
        # A plugin that objects to tests which this process has too will either say so again, or objects to
        # any part of a session, as a gate on the number of tests does.
        wants_whole_session = {name for name, lacking in objections if not lacking}
        for name, lacking in objections:
            if name not in wants_whole_session:
                example = process.nodeid_at(min(lacking))
                process.fail_run(_OBJECTED.format(name, counted(len(lacking), "test"), example))
