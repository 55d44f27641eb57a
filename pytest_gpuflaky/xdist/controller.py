"""xdist's controller: it gives each worker a relay, the settings and the quarantine, and keeps the budget."""

import inspect
import itertools
import pickle
import signal
import sys
import threading
from collections.abc import Generator
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import pytest

from pytest_gpuflaky.compat.xdist_events import unknown_dialect
from pytest_gpuflaky.plugin.observing import ObservingProcess
from pytest_gpuflaky.plugin.outcomes import reports_of_interrupted
from pytest_gpuflaky.plugin.session import OUTPUT_KEY, SessionPlugin
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.runners.launcher import STOPPING_SIGNALS
from pytest_gpuflaky.runners.xdist_queue import NOTICE_KEY
from pytest_gpuflaky.support.nodeids import without_group
from pytest_gpuflaky.xdist import relay_entry
from pytest_gpuflaky.xdist.relay import INPUT_KEY, pinned_device


class Controller:
    """The plugin of the process that hands the tests out. It runs none, and is never restarted."""

    def __init__(self, process: ObservingProcess, run: SessionPlugin, restart: bool) -> None:
        self._process = process
        self._run = run
        self._restart = restart
        self._settings = process.settings
        self._retried = itertools.count()
        self._workers = itertools.count()
        self._free_numbers: list[int] = []
        self._given: dict[str, Any] = {}
        self._unreported: dict[tuple[Any, str], Attempt] = {}
        """By worker and node id, the failures whose retries have not ended."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        # A wrong --gpuflaky-devices is refused here, since xdist would show a worker's error as a crash.
        try:
            for number, spec in enumerate(specs):
                if spec.popen and not spec.env:
                    pinned_device(self._settings, number, self._note_silence)
        except LookupError as error:
            raise pytest.UsageError(str(error)) from None
        if threading.current_thread() is not threading.main_thread():
            return
        # A CI system's SIGTERM then ends the run as Ctrl-C does, with its summary and its files.
        for number in STOPPING_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _interrupt)
                self._process.config.add_cleanup(partial(_restore, number))

    def _note_silence(self, why: str) -> None:
        self._process.notices.append(Notice(f"Workers may not be pinned to GPUs: {why}."))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # xdist's own channel takes only the events that xdist knows.
        side_channel = node.gateway.newchannel()
        side_channel.setcallback(partial(self._hear, node, side_channel))
        self._given = node.workerinput[INPUT_KEY] = {
            "settings": pickle.dumps(self._settings, protocol=4),
            "quarantine": dict(self._run.quarantining.snapshot),
            # A worker that replaces a dead one takes its GPU.
            "number": self._free_numbers.pop() if self._free_numbers else next(self._workers),
            "restart": self._restart,
            "why_no_restart": self._run.detail,
            "shares_files": bool(node.gateway.spec.popen and not node.gateway.spec.chdir),
            "verbose": getattr(node.config.option, "verbose", 0) > 0,
            "side_channel": side_channel,
        }

    def _hear(self, node: Any, side_channel: Any, failure: bytes | None) -> None:
        """In execnet's thread: a worker's supervisor asks whether it may retry, or tells of a failure."""
        if failure is None:
            side_channel.send(next(self._retried) < self._settings.max_retried)
        else:
            nodeid, attempt = pickle.loads(failure)
            self._unreported[node, without_group(nodeid)] = attempt

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._unreported:
            self._unreported.pop((getattr(report, "node", None), without_group(report.nodeid)), None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        """xdist hears no more from its workers after Ctrl-C, so their failures under retry would be lost."""
        if exitstatus != pytest.ExitCode.INTERRUPTED:
            return
        for (node, nodeid), attempt in list(self._unreported.items()):
            for report in reports_of_interrupted(nodeid, attempt):
                report.node = node  # type: ignore[attr-defined]
                self._process.config.hook.pytest_runtest_logreport(report=report)

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_xdist_getremotemodule(self) -> Generator[None, ModuleType, ModuleType]:
        """Send each worker the relay in place of xdist's code, which the relay's test processes then run."""
        source = self._given["source"] = inspect.getsource(worker := (yield))
        if why := unknown_dialect(sys.modules["xdist"].__version__, source):
            self._given.update(restart=False, why_no_restart=why)
            self._run.observe_only(why)
            return worker
        return relay_entry

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._free_numbers.append(node.workerinput[INPUT_KEY]["number"])
        output = getattr(node, "workeroutput", {})
        if OUTPUT_KEY in output:
            self._run.from_workers[node.gateway.id] = pickle.loads(output[OUTPUT_KEY])
        if output.get(NOTICE_KEY):
            self._process.notices.append(Notice(f"{node.gateway.id}: {output[NOTICE_KEY]}"))


def _interrupt(number: int, frame: FrameType | None) -> None:
    _restore(number)
    raise KeyboardInterrupt(f"The run was stopped by {signal.Signals(number).name}.")


def _restore(number: int) -> None:
    if signal.getsignal(number) is _interrupt:
        signal.signal(number, signal.SIG_DFL)
