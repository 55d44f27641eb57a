"""A test process's output: quiet while it repeats the start-up, and readable if it dies."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from pytest_gpuflaky.plugin import internals
from pytest_gpuflaky.process.workspace import Workspace

_SEARCHED_DESCRIPTORS = 256


class Streams:
    def __init__(self, config: pytest.Config, workspace: Workspace) -> None:
        self._config, self._workspace = config, workspace
        self._hushed: list[tuple[int, int]] = []
        self._untee: int | None = None

    @property
    def descriptors(self) -> list[int]:
        return [number for pair in self._hushed for number in pair]

    @property
    def teeing(self) -> bool:
        return self._untee is not None

    @property
    def captured(self) -> bool:
        return 2 in internals.capture_files(self._config)

    def capture_where_known(self, keep: bool) -> None:
        """Make pytest capture into files that the supervisor knows. `keep` what it has captured so far."""
        for standard, (descriptor, _) in internals.capture_files(self._config).items():
            path = self._workspace.stdout if standard == 1 else self._workspace.stderr
            with contextlib.suppress(OSError), path.open("w+b", buffering=0) as known:
                if keep:
                    with open(descriptor, "rb", closefd=False) as captured:
                        captured.seek(0)
                        known.write(captured.read())
                active = os.path.sameopenfile(standard, descriptor)
                os.dup2(known.fileno(), descriptor, inheritable=False)
                if active:
                    os.dup2(descriptor, standard)

    def hush(self) -> None:
        """What plugins and conftests print as they start has been seen once already."""
        captured = internals.capture_files(self._config)
        for standard, path in () if self._hushed else enumerate(self._workspace.start_up, start=1):
            real = captured[standard][1] if standard in captured else standard
            # pytest chooses its colours and width from a terminal now.
            with contextlib.suppress(OSError):
                if standard == 2 or not os.isatty(real):
                    self._divert(standard, real, path)

    def _divert(self, standard: int, real: int, path: Path) -> None:
        quiet = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._hushed.append((quiet, os.dup(real)))
        for descriptor in {real, standard} if os.path.sameopenfile(real, standard) else {real}:
            os.dup2(quiet, descriptor, inheritable=descriptor == standard)

    def unhush(self) -> None:
        self.flush()
        while self._hushed:
            quiet, real = self._hushed.pop()
            # Capture and faulthandler have made copies meanwhile.
            for descriptor in range(_SEARCHED_DESCRIPTORS):
                with contextlib.suppress(OSError):
                    if descriptor != quiet and os.path.sameopenfile(descriptor, quiet):
                        os.dup2(real, descriptor, inheritable=os.get_inheritable(descriptor))
            os.ftruncate(quiet, 0)
            os.close(quiet)
            os.close(real)

    def start_teeing(self, path: str) -> None:
        self._untee = os.dup(2)
        descriptor = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        os.dup2(descriptor, 2)
        os.close(descriptor)

    def stop_teeing(self) -> None:
        if self._untee is not None:
            os.dup2(self._untee, 2)
            os.close(self._untee)
            self._untee = None

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, internals.log_file_stream(self._config)):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
