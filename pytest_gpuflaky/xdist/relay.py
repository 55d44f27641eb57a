"""The relay: what runs in place of xdist's worker. It keeps the channel while test processes come and go."""

import contextlib
import os
import pickle
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_gpuflaky.ipc.link import Link, in_background
from pytest_gpuflaky.ipc.messages import Worker
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.supervisor.front import entry_command, make_plan, spawn_supervisor

INPUT_KEY = "gpuflaky"


def run_worker(channel: Any, arguments: tuple[Any, ...]) -> None:
    """`arguments` are what the controller sends xdist's own worker, whose source is among them."""
    given = arguments[0][INPUT_KEY]
    side_channel = given.pop("side_channel")
    source = given.pop("source")
    settings: Settings = pickle.loads(given["settings"])
    pinned = pinned_device(settings, given["number"])
    try:
        workspace = None
        if given["restart"]:
            workspace = Workspace.create()
    except OSError as error:
        workspace = None
        given["why_no_restart"] = f"no temporary folder could be made: {error.strerror}"
    # This worker only observes, so xdist's own code runs right here.
    if workspace is None:
        os.environ.update(pinned)
        exec(
            compile(source, "xdist/remote.py", "exec"),
            {"__name__": "__channelexec__", "channel": _Again(channel, arguments)},
        )
        return
    # A remote worker has its own copy of the project.
    if not given["shares_files"]:
        settings = settings._replace(root=Path.cwd())
    plan = make_plan(
        settings,
        entry_command("pytest_gpuflaky.testprocess.xdist_worker"),
        {**os.environ, **pinned},
        os.getcwd(),
        arguments=(source, arguments),
        verbose=given["verbose"],
        worker=Worker(arguments[0]["workerid"], arguments[0]["workercount"] > 1, arguments[0]["testrunuid"]),
    )
    _relay(channel, side_channel, *spawn_supervisor(plan, workspace))
    workspace.remove()


def pinned_device(
    settings: Settings, worker_number: int, unanswered: Callable[[str], object] = str
) -> dict[str, str]:
    """GPUs are counted on the worker's own machine. Raises LookupError for one that is not there."""
    if settings.devices is None:
        return {}
    from pytest_gpuflaky.gpu.cards import visible_device_ids

    visible = visible_device_ids(os.environ, unanswered)
    if settings.devices == "auto":
        if not visible:
            return {}
        return {"CUDA_VISIBLE_DEVICES": visible[worker_number % len(visible)]}
    position = settings.devices[worker_number % len(settings.devices)]
    if position < len(visible):
        return {"CUDA_VISIBLE_DEVICES": visible[position]}
    if visible or "CUDA_VISIBLE_DEVICES" in os.environ:
        raise LookupError(f"--gpuflaky-devices names GPU {position}, but this worker sees {len(visible)}.")
    return {"CUDA_VISIBLE_DEVICES": str(position)}


def _relay(channel: Any, side_channel: Any, supervisor: Link, process: "subprocess.Popen[bytes]") -> None:
    """Pass messages between the controller and this worker's supervisor, until that has ended."""
    problems: list[Exception] = []

    def to_controller(message: tuple[str, Any]) -> None:
        subject, value = message
        try:
            if subject == "events":
                for event in value:
                    channel.send(event)
            else:  # Not for xdist: a failure that awaits its retries, or None to ask for the budget.
                side_channel.send(value)
        except OSError:
            supervisor.offer(("closed", None))
        except Exception as error:  # Something that execnet cannot send, which ends xdist's own worker too.
            problems.append(error)
            supervisor.offer(("closed", None))

    channel.setcallback(lambda got: supervisor.offer(("command" if got else "closed", got)), endmarker=None)
    side_channel.setcallback(lambda granted: supervisor.offer(("grant", granted)))
    pump = in_background(supervisor.each, to_controller)
    while process.returncode is None:
        # Ctrl-C reaches the supervisor too, and the worker still has its last events to send.
        with contextlib.suppress(KeyboardInterrupt):
            process.wait()
    pump.join()
    supervisor.close()
    if problems:
        raise problems[0]


class _Again:
    """The channel, with the first message put back."""

    def __init__(self, channel: Any, first: object) -> None:
        self._channel = channel
        self._first = first

    def receive(self) -> object:
        return self._first

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)
