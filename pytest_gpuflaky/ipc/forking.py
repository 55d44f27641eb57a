"""A template: a sleeping copy of a test process, which forks a new one on request."""

import contextlib
import gc
import os
import random
import signal
import sys
import warnings

from pytest_gpuflaky.ipc import process_tree
from pytest_gpuflaky.ipc.fork_safety import has_native_threads
from pytest_gpuflaky.ipc.link import Link
from pytest_gpuflaky.ipc.messages import Job, TemplateKind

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


def fork() -> int:
    """A fork that duplicates no buffered output, and keeps the state that Python would reseed."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    process_tree.flush_c_streams()
    state = random.getstate()
    with warnings.catch_warnings():
        # Python warns about threads that the caller is about to look for.
        warnings.simplefilter("ignore")
        pid = os.fork()
    random.setstate(state)
    return pid


def fork_if_alone() -> int | None:
    """Like `fork`, but None if threads outlive it: the copy could wait for ever on a lock of theirs."""
    reader, writer = os.pipe()
    pid = fork()
    if pid == 0:
        os.close(writer)
        if not os.read(reader, 1):
            os._exit(0)
        os.close(reader)
        return 0
    alone = not has_native_threads()
    if alone:
        os.write(writer, b".")
    else:
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    os.close(reader)
    os.close(writer)
    return pid if alone else None


def leave_template(address: str, kind: TemplateKind) -> Job | str | None:
    """Returns None here, or why there is no template; and later a job, in each process forked from it."""
    middle = fork_if_alone()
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
            Link.connect(address, "spare", pid).receive()
            os._exit(0)
        link = Link.connect(address, "template", kind, os.getpid())
    except BaseException:
        os._exit(1)
    return serve(link)


def serve(link: Link) -> Job:
    """Returns only in a new test process."""
    # The terminal signals the whole group, and the run still needs a process to write its summary.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    # Ignoring it would discard the exit status of each test process.
    if ignored := signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        while True:
            job: Job = link.receive()
            process_tree.die_with_parent()
            if job.number:
                # Collecting garbage would copy every inherited page.
                gc.freeze()
            pid = fork()
            if pid == 0:
                break
            link.send(pid)
            link.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except BaseException:
        os._exit(0)
    link.close()
    if ignored:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return job
