"""Check, inside the test process, that a mode's variables hold the values that were asked for."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import CDLL, c_char_p
from typing import Any

from pytest_gpuflaky.gpu.environment import looks_secret

NOT_THE_AUTHOR = (
    "os",
    "_collections_abc",
    "collections.abc",
    "_pytest.monkeypatch",
    "unittest.mock",
    "pytest_gpuflaky.gpu.blocking",
    __name__,
)


class VariableWatch:
    def __init__(self, wanted: Mapping[str, str | None], complain: Callable[[str], None]) -> None:
        """`complain` hears of each variable once."""
        self._wanted, self._complain = dict(wanted), complain
        self._authors: dict[str, str] = {}
        self._start = os.getcwd() + os.sep
        self._strict = False
        # os.environ is a copy, which misses what a C library or os.putenv sets.
        self._getenv = CDLL(None).getenv
        self._getenv.restype = c_char_p
        if wanted:
            sys.addaudithook(self._audit)

    def check(self, when: str) -> None:
        for name in list(self._wanted):
            self._compare(name, self._getenv(os.fsencode(name)), self._authors.get(name, when))

    @contextmanager
    def throughout(self) -> Iterator[None]:
        """Around the test itself, where even a change that is undone again counts."""
        self.check("before the test began")
        self._strict = True
        try:
            yield
        finally:
            self._strict = False
            self.check("while the test ran")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event not in ("os.putenv", "os.unsetenv")
            or (name := os.fsdecode(arguments[0])) not in self._wanted
        ):
            return
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_globals.get("__name__") not in NOT_THE_AUTHOR:
                self._authors[name] = f"at {frame.f_code.co_filename.removeprefix(self._start)}:{line}"
                break
        if self._strict:
            self._compare(name, arguments[1] if event == "os.putenv" else None, self._authors[name])

    def _compare(self, name: str, raw: bytes | None, where: str) -> None:
        wanted, found = self._wanted[name], None if raw is None else os.fsdecode(raw)
        if found != wanted:
            del self._wanted[name]
            self._complain(
                f"{name} should have been {_show(name, wanted)} but was {_show(name, found)}: "
                f"it was overwritten {where}."
            )


def _show(name: str, value: str | None) -> str:
    return "unset" if value is None else "***" if looks_secret(name) else repr(value)
