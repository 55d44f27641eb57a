"""A template: a sleeping copy of a test process, which forks a new one on request.

`fork_hazard` says whether a copy would be safe, and `leave_template` makes it. The copy waits in `serve`.
Each new test process returns from there with its job, as if it had just made the imports itself.
"""

import contextlib
import gc
import os
import random
import re
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from types import ModuleType

from pytest_gpuflaky import errors
from pytest_gpuflaky.gpu.probe import driver_started
from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.link import Link
from pytest_gpuflaky.ipc.messages import RELAYED_SIGNALS, Job, TemplateKind
from pytest_gpuflaky.records.model import project_path

THREADS_HAZARD = "native threads are running"
HEAVY = frozenset(
    (
        "cudf",
        "cuml",
        "cupy",
        "jax",
        "keras",
        "numba",
        "onnxruntime",
        "paddle",
        "taichi",
        "tensorflow",
        "torch",
        "transformers",
        "triton",
        "warp",
    )
)
"""The modules whose import is worth a template."""
_PYTHONS_OWN_FROZEN = 1000
"""With fewer frozen objects than this, the suite is taken not to have called `gc.freeze()`."""
_FOR_INCIDENTS = ("values.mismatch", "quarantine.entry", "support.redaction", "records.signatures")
_witness: list[object] = []
"""Made anew just after each freeze of ours. Empty while no freeze is ours to undo."""


def heavy_modules() -> tuple[str, ...]:
    return tuple(sorted(HEAVY & sys.modules.keys()))


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    process_tree.flush_c_streams()


def fork() -> int:
    """A fork that duplicates no buffered output, and keeps the state that Python would reseed."""
    flush_output()
    state = random.getstate()
    with warnings.catch_warnings():
        # Python warns about threads that the caller is about to look for.
        warnings.simplefilter("ignore")
        pid = os.fork()
    random.setstate(state)
    return pid


def fork_if_alone(idle_threads: int = 0) -> int | None:
    """Like `fork`, but None if threads outlive it: the copy could wait for ever on a lock of theirs."""
    reader, writer = os.pipe()
    pid = fork()
    if pid == 0:
        os.close(writer)
        # Only the parent can count its threads, so wait for its word.
        if not os.read(reader, 1):
            os._exit(0)
        os.close(reader)
        return 0
    alone = not has_native_threads(idle_threads)
    if alone:
        os.write(writer, b".")
    else:
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    os.close(reader)
    os.close(writer)
    return pid if alone else None


def can_fork() -> bool:
    """Whether no native thread would outlive a fork, which only a trial shows."""
    if (pid := fork_if_alone()) == 0:
        os._exit(0)
    if pid:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    return pid is not None


def leave_template(address: str, kind: TemplateKind, idle_threads: int) -> Job | str | None:
    """Returns None here, or why there is no template; and later a job, in each process forked from it."""
    middle = fork_if_alone(idle_threads)
    if middle is None:
        return THREADS_HAZARD
    if middle:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(middle, 0)
        return None
    # Forked twice, so that the tests find no child that they did not start.
    try:
        if pid := fork():
            # The supervisor must know this one before it next ends the strays.
            link = Link.connect(address, "spare", pid)
            link.receive()
            os._exit(0)
        link = Link.connect(address, "template", kind, os.getpid())
    except BaseException:
        os._exit(1)
    return serve(link)


def _freeze() -> None:
    """Collecting garbage would copy every inherited page. What the suite has frozen itself must stay so."""
    global _witness
    if _witness and not _is_frozen_by_us():
        return
    if not _witness and gc.get_freeze_count() >= _PYTHONS_OWN_FROZEN:
        return
    gc.freeze()
    _witness = [[]]


def _is_frozen_by_us() -> bool:
    """A later freeze by the suite would have hidden the witness. Counting the frozen objects is slower."""
    return id(_witness) in map(id, gc.get_objects())


def freeze_collected() -> None:
    """Freeze the tests built so far, which each full collection would visit again. Only after an incident."""
    if not (_witness and gc.isenabled()):
        return
    if not _is_frozen_by_us():
        _witness.clear()  # The suite has taken over, so there is no need to look again.
        return
    gc.collect(1)  # Young garbage may hold a file or GPU memory, and must not be frozen too.
    _freeze()


def thaw() -> None:
    """Undo our freeze before the tests, which must find the collector as the suite left it."""
    if _witness and _is_frozen_by_us():
        gc.unfreeze()
    _witness.clear()  # Or a later `freeze_collected` would freeze for good.


def _prepare_for_incidents() -> None:
    """Once there has been one, the next process need not load what a failure takes."""
    with contextlib.suppress(Exception):
        for name in _FOR_INCIDENTS:
            import_module(f"pytest_gpuflaky.{name}")
        errors.classify(RuntimeError("CUDA error: unspecified launch failure"))


def serve(link: Link) -> Job:
    """Fork a test process for each job, and send its pid and exit status. Returns only in such a process."""
    # The terminal signals the whole group, and the run still needs a process to write its summary.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)
    # Ignoring it would discard the exit status of each test process.
    ignored = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    if ignored:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        while True:
            job: Job = link.receive()
            process_tree.die_with_parent()
            if job.number:
                _freeze()
            pid = fork()
            if pid == 0:
                break
            link.send(pid)
            if job.number:
                _prepare_for_incidents()
            link.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except BaseException:
        os._exit(0)
    link.close()
    if ignored:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return job


FileId = tuple[int, int]
_TRUSTED = sys.stdlib_module_names | {"execnet", "pytest_gpuflaky"}
_ASKS_FOR_ITS_PROCESS = re.compile(
    rb"getpp?id|current_process|\bProcess\(\)|/proc/self|get_native_id|register_at_fork"
)
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


def file_id(descriptor: int) -> FileId:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def open_files() -> dict[FileId, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            if not stat.S_ISDIR(os.fstat(int(name)).st_mode):
                found[file_id(int(name))] = os.readlink(f"/proc/self/fd/{name}")
        except OSError:
            continue  # The descriptor of the listing itself.
    return found


def inherited_files() -> set[FileId]:
    """The files that a new process would share with this one as well."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        try:
            if os.get_inheritable(int(name)):
                found.add(file_id(int(name)))
        except OSError:
            continue
    return found


def has_native_threads(idle_threads: int) -> bool:
    """Meaningful just after a fork: libraries that are safe to fork, such as OpenBLAS, end theirs for it."""
    return len(os.listdir("/proc/self/task")) > 1 + idle_threads


def fork_hazard(shared_files: Collection[FileId], idle_threads: int = 0) -> str | None:
    """What makes a fork unsafe now, native threads aside. `shared_files` are the open files that do not."""
    if not process_tree.AVAILABLE or not os.path.isdir("/proc/self/task"):
        return "this system cannot show that a fork is safe"
    if driver_started():
        return "CUDA has started"
    if max(threading.active_count(), len(sys._current_frames())) > 1 + idle_threads:
        return "other threads are running"
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        pass
    else:
        return "the process has children"
    for identity, name in open_files().items():
        if identity not in shared_files and name not in _HARMLESS_DEVICES:
            return f"{name} is open"
    return None


def module_that_knows_the_pid(root: Path) -> str | None:
    """The name of a module, or of a variable, that has this pid or asks for it.

    Such code would find itself in another process after a fork, and may take that for a worker.
    """
    pid = os.getpid()
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or name.partition(".")[0] in _TRUSTED:
            continue
        contents = vars(module)
        if any(
            type(value) is int and value == pid and "pid" in key.lower() for key, value in contents.items()
        ):
            return name
        file = contents.get("__file__")
        if isinstance(file, str) and file.endswith(".py") and project_path(file, root):
            with contextlib.suppress(OSError):
                if _ASKS_FOR_ITS_PROCESS.search(Path(file).read_bytes()):
                    return name
    return next((name for name, value in os.environ.items() if value == str(pid)), None)
