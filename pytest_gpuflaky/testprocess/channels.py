"""A test process's ways out: a link for questions, the journal for results, and its output streams."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.ipc.forking import FileId, file_id
from pytest_gpuflaky.ipc.journal import JournalWriter, Kind
from pytest_gpuflaky.ipc.link import Link, dumps
from pytest_gpuflaky.ipc.messages import Request
from pytest_gpuflaky.ipc.workspace import Workspace
from pytest_gpuflaky.plugin.packing import LONGEST_SECTION, PackedWarning, pack

# Of the space that was free when the tests began.
_SECTION_SHARE = 1 / 32
_TRIMMING_SHARE = 1 / 16
_LARGEST_SHARE = 1 / 4
_TRIMMED_SECTION = 2000
_DONE = int(Kind.DONE)


class BoundedJournal:
    """Keeps the journal to its share of the temporary folder, which the tests need too.

    With no `writer`, it writes nothing. `on_failure` is told why it has lost its own.
    """

    def __init__(self, workspace: Workspace, on_failure: Callable[[str | None], None]) -> None:
        self.writer: JournalWriter | None = None
        self._workspace = workspace
        self._on_failure = on_failure
        self._free_bytes = sys.maxsize

    @property
    def size(self) -> int:
        return self.writer.size if self.writer else 0

    def measure_space(self) -> None:
        with contextlib.suppress(OSError):
            self._free_bytes = shutil.disk_usage(self._workspace.folder).free + self.size or sys.maxsize

    def write(self, kind: int, position: int, payload: bytes) -> None:
        if self.writer is not None:
            try:
                self.writer.append(kind, position, payload)
            except OSError as error:
                self._give_up(error.strerror)

    def write_reports(
        self, position: int, reports: list[pytest.TestReport], recorded: list[PackedWarning], failed: bool
    ) -> None:
        size = self.size
        free = self._free_bytes
        if size > _LARGEST_SHARE * free:
            self._give_up("the tests need the space that is left")
        roomy = failed or size < _TRIMMING_SHARE * free
        if roomy:
            longest = min(LONGEST_SECTION, int(_SECTION_SHARE * free))
        else:
            longest = _TRIMMED_SECTION
        self.write(Kind.FAILED if failed else _DONE, position, pack(reports, recorded, longest))

    def write_selection(self, selected: object) -> None:
        try:
            self._workspace.selection.write_bytes(dumps(selected))
        except OSError as error:
            self._give_up(error.strerror)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
        self.writer = None

    def _give_up(self, why: str | None) -> None:
        self.writer = None
        self._on_failure(why)


class SupervisorLink:
    """Takes requests to the supervisor. Before `open` and after `close`, every answer is None."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self._address = ""
        self._link: Link | None = None

    def open(self, address: str) -> None:
        self._address = address
        self._link = self.connect("test")

    def connect(self, role: str) -> Link:
        self.links.append(Link.connect(self._address, role))
        return self.links[-1]

    def ask(self, request: Request) -> Any:
        if self._link is None:
            return None
        try:
            self._link.send(request)
            return self._link.receive()
        except KeyboardInterrupt:
            self._link = self.connect("test")  # The answer may still come, and would be taken for the next.
            raise
        except (OSError, EOFError):
            # A test has closed every descriptor. Or the supervisor is gone, and connecting fails.
            self._link = self.connect("test")
            self._link.send(request)
            return self._link.receive()

    def close(self) -> None:
        while self.links:
            self.links.pop().close()
        self._link = None

    def leave_open(self) -> None:
        while self.links:
            self.links.pop().leave_open()
        self._link = None


_SEARCHED_DESCRIPTORS = 256


class Streams:
    """Redirects the test process's real streams, which lie behind pytest's capture.

    A later process is hushed until it has collected. While tests run, uncaptured output goes through a tee.
    """

    def __init__(self, config: pytest.Config, workspace: Workspace) -> None:
        self._config = config
        self._workspace = workspace
        self._hushed: list[tuple[int, int]] = []
        self._teed: dict[int, tuple[int, FileId]] = {}

    @property
    def descriptors(self) -> list[int]:
        return [number for pair in self._hushed for number in pair]

    @property
    def captured(self) -> bool:
        return 2 in pytest_private.capture_files(self._config)

    def capture_where_known(self, keep: bool) -> None:
        """Make pytest capture into files that the supervisor knows. `keep` what it has captured so far."""
        for standard, (descriptor, _) in pytest_private.capture_files(self._config).items():
            if standard == 1:
                path = self._workspace.stdout
            else:
                path = self._workspace.stderr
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
        if self._hushed:
            return
        for standard, path in enumerate(self._workspace.start_up, start=1):
            with contextlib.suppress(OSError):
                # pytest is about to choose its colours and width from a terminal.
                if standard == 2 or not os.isatty(self._real(standard)):
                    quiet = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                    self._hushed.append((quiet, self._replace_real(standard, quiet)))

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

    def start_teeing(self, output_paths: dict[int, str]) -> None:
        self.flush()
        for standard, path in output_paths.items():
            tee = os.open(path, os.O_WRONLY | os.O_NOCTTY)
            real = self._replace_real(standard, tee)
            self._teed[standard] = real, file_id(real)
            os.close(tee)

    def stop_teeing(self) -> None:
        self.flush()
        while self._teed:
            standard, (real, identity) = self._teed.popitem()
            with contextlib.suppress(OSError):
                if file_id(real) == identity:  # A test may have closed it, and the tee then stays.
                    os.close(self._replace_real(standard, real))
                    os.close(real)

    @contextlib.contextmanager
    def silenced(self, output_paths: dict[int, str]) -> Iterator[None]:
        """What a replayed test prints has been seen once already.

        A server that it starts keeps these streams, so uncaptured ones lead to tees, which reopen later.
        """
        self.flush()
        log = pytest_private.log_file_stream(self._config)
        reals = {}
        descriptors = [1, 2]
        if log:
            descriptors.append(log.fileno())
        for descriptor in descriptors:
            quiet = os.open(
                output_paths.get(descriptor, os.devnull), os.O_WRONLY | getattr(os, "O_NOCTTY", 0)
            )
            reals[descriptor] = self._replace_real(descriptor, quiet)
            os.close(quiet)
        try:
            yield
        finally:
            self.flush()
            for descriptor, real in reals.items():
                os.close(self._replace_real(descriptor, real))
                os.close(real)

    def silence_for_good(self) -> None:
        """What hooks and exit handlers print is shown once, by the last process."""
        self.flush()
        quiet = os.open(os.devnull, os.O_WRONLY)
        for standard in (1, 2):
            os.dup2(quiet, self._real(standard))
            os.dup2(quiet, standard)
        for capture, _ in pytest_private.capture_files(self._config).values():
            os.dup2(quiet, capture)

    def _real(self, standard: int) -> int:
        captured = pytest_private.capture_files(self._config)
        return captured[standard][1] if standard in captured else standard

    def _replace_real(self, standard: int, replacement: int) -> int:
        """Returns a copy of what was there."""
        real = self._real(standard)
        before = os.dup(real)
        descriptors = {real}
        if os.path.sameopenfile(real, standard):  # Capture is suspended, or off.
            descriptors.add(standard)
        for descriptor in descriptors:
            os.dup2(replacement, descriptor, inheritable=descriptor == standard <= 2)
        return before

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, pytest_private.log_file_stream(self._config)):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
