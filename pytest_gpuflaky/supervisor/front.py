"""The process that the user started. It keeps its pid, passes signals on, and exits with the run's status."""

import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from pytest_gpuflaky.ipc import forking, process_tree
from pytest_gpuflaky.ipc.link import Link, Listener
from pytest_gpuflaky.ipc.messages import JOB_VARIABLE, RELAYED_SIGNALS, Job, Plan, TemplateKind
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.settings import Settings


def entry_command(module: str) -> list[str]:
    """A command that calls `main()` in one of our modules, which no file in the user's folder can shadow."""
    home = str(Path(__file__).parents[2])
    code = f"import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]; import {module} as m; m.main()"
    return [sys.executable, "-c", code]


def occupy_standard_descriptors() -> None:
    """If one is closed, a file of ours would get its number, and pytest's capture would replace that file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def split(
    plan: Plan,
    workspace: Workspace,
    kind: TemplateKind,
    meanwhile: Callable[[], object],
    prepare: Callable[[], object] = lambda: None,
) -> Job | Callable[[], int] | None:
    """Fork the supervisor. Returns a job in each test process. Here, it returns a function that sees the
    run through, or None if a fork proves unsafe.

    The supervisor calls `prepare` first. The first template calls `meanwhile` while the supervisor starts up.
    """
    ours, theirs = Link.pair()
    # A signal that came before the supervisor has its handlers would kill it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)
    supervisor = forking.fork_if_alone()

    def wait_for_run() -> int:
        try:
            return wait_for_supervisor(
                ours, lambda: os.waitstatus_to_exitcode(os.waitpid(supervisor or 0, 0)[1]), workspace
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    if supervisor:
        theirs.close()
        return wait_for_run
    ours.close()
    if supervisor is None:
        theirs.close()
        job = None
    else:
        prepare()
        job = _become_supervisor(plan, workspace, theirs, kind, meanwhile)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return job


def _become_supervisor(
    plan: Plan, workspace: Workspace, front: Link, kind: TemplateKind, meanwhile: Callable[[], object]
) -> Job:
    """Fork the first template, and then supervise. Returns only in a test process, with its job."""
    # So that whatever a dead test process leaves running can still be found, and ended.
    process_tree.adopt_orphans()
    ours, theirs = Link.pair()
    pid = forking.fork()
    if pid == 0:
        ours.close()
        front.close()
        meanwhile()
        return forking.serve(theirs)
    theirs.close()
    # A tracer such as coverage's belongs to the tests.
    sys.settrace(None)
    threading.settrace(None)
    from pytest_gpuflaky.runners.launcher import Template
    from pytest_gpuflaky.supervisor.main import supervise

    supervise(plan, workspace, front, (kind, Template(ours, pid)))


def spawn_supervisor(
    plan: Plan, workspace: Workspace, stdout: int | None = None, stderr: int | None = None
) -> tuple[Link, "subprocess.Popen[bytes]"]:
    """Start a supervisor as a new program, where it cannot be forked."""
    listener = Listener(portable=plan.settings.start == "spawn")
    process = subprocess.Popen(
        entry_command("pytest_gpuflaky.supervisor.main"),
        env={**plan.environ, JOB_VARIABLE: listener.address},
        stdout=stdout,
        stderr=stderr,
        close_fds=False,
    )
    with contextlib.closing(listener):
        while (link := listener.accept_one(timeout_seconds=0.5)) is None:
            if process.poll() is not None:
                workspace.remove()
                raise ChildProcessError(f"gpuflaky's supervisor exited with status {process.returncode}")
    link.send((plan, str(workspace.folder)))
    return link, process


def wait_for_supervisor(supervisor: Link, wait: Callable[[], int], workspace: Workspace) -> int:
    """Wait for the supervisor, passing signals on to it, and return the run's exit status."""
    with _passing_signals_to(supervisor):
        status = wait()
    supervisor.close()
    if status < 0:
        workspace.remove()
        os.write(
            2, f"\ngpuflaky: the supervisor was killed by signal {-status}, so the run fails.\n".encode()
        )
    return process_tree.shell_status(status)


@contextlib.contextmanager
def _passing_signals_to(supervisor: Link) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in RELAYED_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, lambda got, _: supervisor.offer(("signal", got)))
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, before)
            if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # That discards the run's exit status.
                before[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def start_over(plan: Plan, workspace: Workspace) -> NoReturn:
    """Become a front that holds nothing of what this process has loaded, a CUDA context least of all."""
    sys.stdout.flush()
    sys.stderr.flush()
    if sys.platform == "win32":
        os._exit(_spawn_and_wait(plan, workspace))  # Its exec would end the pid that the user waits for.
    with tempfile.TemporaryFile() as file:
        pickle.dump((plan, str(workspace.folder)), file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        os.execve(sys.executable, [*entry_command(__name__), str(file.fileno())], plan.environ)


def _spawn_and_wait(plan: Plan, workspace: Workspace) -> int:
    link, process = spawn_supervisor(plan, workspace)
    return wait_for_supervisor(link, process.wait, workspace)


def main() -> NoReturn:
    with open(int(sys.argv[1]), "rb") as file:
        plan, folder = pickle.load(file)
    os._exit(_spawn_and_wait(plan, Workspace(folder)))


def make_plan(
    settings: Settings, command: list[str], environ: Mapping[str, str], folder: str, **details: Any
) -> Plan:
    """All that the supervisor needs to start a pytest like this one."""
    # A spawned process must load the plugin before any conftest, however the user switched it on.
    changes = {"PYTEST_ADDOPTS": f"-p pytest_gpuflaky {environ.get('PYTEST_ADDOPTS', '')}".strip()}
    if environ.get("PYTHONHASHSEED", "random") in ("", "random"):
        # Parameters taken from a set must come in the same order in every process.
        changes["PYTHONHASHSEED"] = str(1 + int.from_bytes(os.urandom(3), "big"))
    restore = {name: environ.get(name) for name in changes}
    return Plan(settings, command, {**environ, **changes}, folder, random.getstate(), restore, **details)
