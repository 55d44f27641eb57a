"""Where each process of a test is, taken from outside before anything is killed."""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pytest_gpuflaky.support.text import shorten

_SECONDS = 10.0
_MOST_PROCESSES = 256
_MOST_FRAMES = 30
_STACK_CHARACTERS = 3000
_ALL_CHARACTERS = 14_000
_RUNNER_FOLDERS = ("/_pytest/", "/pluggy/")
# py-spy's modes in the order tried, each with its share of the time that is left. Unwinding native frames
# pauses the process, and fails in some libraries.
_SPY_MODES = (("--native", 0.5), ("--nonblocking", 1))


def take_stacks(names: Mapping[int, str]) -> str:
    """The stacks of these processes, as text. `names` says what to call each pid.

    Equal stacks are folded, and the rarest comes first: the others usually wait for that process.
    """
    deadline = time.monotonic() + _SECONDS
    spy = _find_spy()
    pids = list(names)[:_MOST_PROCESSES]
    with ThreadPoolExecutor(8) as pool:
        stacks = list(pool.map(lambda pid: _stack_of(pid, spy, deadline), pids))
    alike: dict[str, list[str]] = {}
    for pid, stack in zip(pids, stacks, strict=True):
        if stack:
            alike.setdefault(stack, []).append(names[pid] or f"pid {pid}")
    # A shell says least, and the test process, which comes first in `names`, only waits for its children.
    first = None
    if len(set(names.values())) == 2 and "" in names.values():
        first = stacks[0]
    order = sorted(alike, key=lambda stack: ("\n" not in stack, stack == first, len(alike[stack])))
    parts = [f"{', '.join(alike[stack])}:\n{shorten(stack, _STACK_CHARACTERS)}" for stack in order]
    if spy is None and parts:
        parts.append("Python's stacks of other processes need py-spy: pip install py-spy")
    return "\n\n".join(parts)[:_ALL_CHARACTERS]


def _find_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def _stack_of(pid: int, spy: str | None, deadline: float) -> str:
    if not spy:
        return _state(pid)
    problem = ""
    for mode, share in _SPY_MODES:
        try:
            command = [spy, "dump", "--json", mode, "--pid", str(pid)]
            left = (deadline - time.monotonic()) * share
            done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=left)
            if b"ermission" in done.stderr:
                problem = " py-spy may not trace it: allow ptrace."
            threads = sorted(json.loads(done.stdout), key=_is_helper_thread)
            return "\n".join(map(_thread, threads)) or _state(pid)
        except (OSError, ValueError, subprocess.TimeoutExpired):
            continue
    state = _state(pid)
    if not state:
        return ""
    return state + problem


def _is_helper_thread(thread: dict[str, Any]) -> bool:
    return thread.get("thread_name") not in ("MainThread", None)


def _thread(thread: dict[str, Any]) -> str:
    lines = [f"  Thread {thread.get('thread_name') or ''}".rstrip() + " (most recent call first):"]
    for frame in thread["frames"][:_MOST_FRAMES]:
        if any(folder in frame["filename"] for folder in _RUNNER_FOLDERS):
            break
        if frame["line"]:
            lines.append(f'    File "{frame["filename"]}", line {frame["line"]} in {frame["name"]}')
        elif not frame["name"].startswith("0x"):  # An address differs from one process to the next.
            lines.append(f"    {frame['name']} in {os.path.basename(frame['filename'])}")
    return "\n".join(lines)


def _state(pid: int) -> str:
    """What the kernel says. Only the program's name: its arguments may hold secrets."""
    with contextlib.suppress(OSError):
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        waits_in = Path(f"/proc/{pid}/wchan").read_text(errors="replace").strip()
        if waits_in in ("", "0"):
            return f"  {name} is running."
        return f"  {name} waits in {waits_in}."
    return ""
