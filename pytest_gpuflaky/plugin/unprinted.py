"""Text of a test's that reaches no stream, and is read as if it had been printed."""

import contextlib
import inspect
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from pytest_gpuflaky.ipc.output import Source, read_since

_MOST_THREADS = 100
# The results of subprocess.run, of capfd.readouterr and of pytester keep a child's text under these names.
_STREAMS = ("stdout", "stderr", "output", "out", "err")


class UnprintedText:
    """Collects two sorts of text during one attempt.

    The traceback of a thread that dies: Python would print it, but pytest makes a warning of it.

    What the test reads for itself, such as a child's `stderr`. It quotes that only when it fails, so a
    passing retry would seem to be free of an error that the child writes in every run.
    """

    def __init__(self) -> None:
        self._deaths: list[str] = []
        self._texts: list[str] = []

    @property
    def sources(self) -> list[Source]:
        return [Source(text) for text in (*self._deaths, *self._texts)]

    def forget(self) -> None:
        """Call this before each attempt."""
        self._deaths.clear()
        self._texts.clear()

    def watch_threads(self, config: pytest.Config) -> None:
        """Call this once. `config` is not kept: a daemon thread would keep it alive through the hook."""
        if pytest.version_tuple[:2] >= (8, 4):
            config.add_cleanup(self.chain_thread_hook())
        else:
            config.pluginmanager.register(_HookEachPhase(self))

    def chain_thread_hook(self) -> Callable[[], None]:
        """Returns what undoes it."""
        earlier = threading.excepthook

        def note_death(death: threading.ExceptHookArgs) -> None:
            if len(self._deaths) < _MOST_THREADS:
                lines = traceback.format_exception(death.exc_type, death.exc_value, death.exc_traceback)
                name = death.thread.name if death.thread else "unknown"
                self._deaths.append(f"Exception in thread {name}:\n{''.join(lines)}")
            earlier(death)

        def undo() -> None:
            if threading.excepthook is note_death:
                threading.excepthook = earlier

        threading.excepthook = note_death
        return undo

    @contextlib.contextmanager
    def overhearing(self, item: pytest.Item, patterns: Sequence[str]) -> Iterator[None]:
        """Around a retry's call: keep what `communicate` returns, and the text in the test's variables."""
        communicate = subprocess.Popen.communicate
        code = getattr(inspect.unwrap(getattr(item, "function", id)), "__code__", None)
        frames: list[FrameType] = []

        def overhear(child: "subprocess.Popen[Any]", *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
            streams = communicate(child, *arguments, **keywords)
            self._keep(streams)
            return streams

        def catch_frame(frame: FrameType, event: str, value: object) -> None:
            if frame.f_code is code:
                # A frame that is still referred to keeps its variables when it returns.
                frames.append(frame)
                sys.setprofile(None)

        subprocess.Popen.communicate = overhear  # type: ignore[method-assign,assignment]
        if code and sys.getprofile() is None:
            sys.setprofile(catch_frame)
        try:
            yield
        finally:
            if sys.getprofile() is catch_frame:
                sys.setprofile(None)
            if subprocess.Popen.communicate is overhear:
                subprocess.Popen.communicate = communicate  # type: ignore[method-assign]
            if frames:
                self._keep_variables(frames.pop(), patterns)

    def _keep_variables(self, frame: FrameType, patterns: Sequence[str]) -> None:
        variables = dict(frame.f_locals)
        folder = variables.get("tmp_path")
        # A parameter or a literal may spell an error, but no child has written it.
        parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        for name, value in variables.items():
            if name in parameters or any(value is literal for literal in frame.f_code.co_consts):
                continue
            self._keep([value, *(inspect.getattr_static(value, stream, None) for stream in _STREAMS)])
            if isinstance(value, tuple):
                self._keep(value)
            # Only there is a file sure to be this attempt's.
            if isinstance(value, Path) and folder in value.parents and value.is_file():
                self._texts.append(read_since(value, 0, patterns))

    def _keep(self, values: Sequence[object]) -> None:
        for value in values:
            if isinstance(value, bytes):
                self._texts.append(value.decode(errors="replace"))
            elif isinstance(value, str):
                self._texts.append(value)


class _HookEachPhase:
    """Before 8.4, pytest puts its own hook in place for each phase of a test, and calls no earlier one."""

    def __init__(self, unprinted: UnprintedText) -> None:
        self._unprinted = unprinted

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        undo = self._unprinted.chain_thread_hook()
        try:
            return (yield)
        finally:
            undo()

    pytest_runtest_setup = pytest_runtest_call
