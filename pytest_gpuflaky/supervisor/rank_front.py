"""The two processes of `gpuflaky run`, `exec` and `ctest`. Whichever is killed, the other ends the tests."""

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.runners.rank_command import Command
from pytest_gpuflaky.support import InputError

if TYPE_CHECKING:
    from pytest_gpuflaky.runners.ranks import RankRunner
    from pytest_gpuflaky.supervisor.loop import Supervisor

Report = Callable[["Supervisor", "RankRunner", float], int]
_INTERNAL_ERROR = 3
_STOPPING = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}


def run_group(command: Sequence[str], shared: Path | None, report: Report) -> int:
    """Returns the run's exit status. `report` runs the loop inside a pytest session."""
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} is not a program on PATH.")
    folder = _new_folder(shared)
    front = os.getpid()
    signals: list[int] = []

    def supervise() -> int:
        launcher = Command(command, folder)

        def stopped_by() -> str | None:
            if os.getppid() != front:  # Nobody is left to report to.
                launcher.end()
                _leave(_INTERNAL_ERROR, folder)
            if not signals:
                return None
            return _STOPPING[signal.Signals(signals[0])]

        try:
            launcher.start({})
            return _supervise(launcher, stopped_by, report)
        finally:
            launcher.end()

    return run_behind_front(supervise, signals.append, _STOPPING, folder)


def run_behind_front(
    supervise: Callable[[], int], take_signal: Callable[[int], None], signals: Iterable[int], folder: Path
) -> int:
    """Call `supervise` in a child, to which this process relays the signals. Returns the child's status.

    The child must notice by itself that its parent has gone. `folder` is removed in the end.
    """
    # One that is ignored, as under nohup, must stay so. The others wait until each process has its handlers.
    heeded = [number for number in signals if signal.getsignal(number) != signal.SIG_IGN]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
    process_tree.adopt_orphans()
    spared = process_tree.descendants(os.getpid())  # Such as a shell's `>(tee log)`.
    if not (supervisor := os.fork()):
        _become_supervisor(supervise, take_signal, heeded, folder)
    for number in heeded:
        signal.signal(number, lambda number, _: os.kill(supervisor, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, heeded)
    os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOWAIT)
    signal.pthread_sigmask(signal.SIG_BLOCK, heeded)  # Its pid is about to be free.
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    if status < 0:
        process_tree.end_descendants(spared)
        print(
            f"\ngpuflaky: the supervisor was killed by signal {-status}, so the run fails.", file=sys.stderr
        )
    shutil.rmtree(folder, ignore_errors=True)
    return process_tree.shell_status(status)


def _new_folder(shared: Path | None) -> Path:
    """By default in the project, since machines seldom share their temporary folders."""
    try:
        parent = shared
        if parent is None and os.access(".", os.W_OK):
            parent = Path.cwd()
        folder = Path(tempfile.mkdtemp(prefix=".gpuflaky-run-", dir=parent)).absolute()
        (folder / ".gitignore").write_text("*\n", encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"No folder can be made in {parent}: {error.strerror}. Name another with --shared-folder."
        ) from None
    return folder


def _become_supervisor(
    supervise: Callable[[], int], take_signal: Callable[[int], None], heeded: Sequence[int], folder: Path
) -> NoReturn:
    status = _INTERNAL_ERROR
    try:
        os.setsid()  # So that a SIGKILL to the user's process group leaves this one to clear up.
        for number in heeded:
            signal.signal(number, lambda number, _: take_signal(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, heeded)
        status = supervise()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 2
    except BaseException:
        traceback.print_exc()
    finally:
        _leave(status, folder)


def _leave(status: int, folder: Path) -> NoReturn:
    try:
        shutil.rmtree(folder, ignore_errors=True)
        sys.stdout.flush()
    finally:
        os._exit(status)


def _supervise(command: Command, stopped_by: Callable[[], str | None], report: Report) -> int:
    # These are imported while the launcher starts, and pytest beside the first tests.
    from pytest_gpuflaky.runners.ranks import RankRunner
    from pytest_gpuflaky.settings import Settings
    from pytest_gpuflaky.supervisor.loop import Supervisor
    from pytest_gpuflaky.supervisor.machine import MachineWatch

    started_at = time.time()
    runner = RankRunner(command, stopped_by)
    machines: list[MachineWatch] = []

    def watch_machine(settings: Settings) -> None:
        machines.append(MachineWatch(settings, runner))
        machines[0].start()

    if (status := runner.collect(watch_machine)) is not None:
        return status
    machine = machines[0]
    machine.settings = runner.settings
    machine.shares_cards = len(runner.journals) > 1
    supervisor = Supervisor(runner.settings, runner, machine)
    runner.start_tests()
    status = report(supervisor, runner, started_at)
    if command.is_released and command.group is not None:
        machine.mention_holders(command.group.members())
    return status
