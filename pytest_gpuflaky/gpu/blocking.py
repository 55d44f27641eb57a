"""Blocking launches: the variables that ask for them, and whether the driver really saw those."""

import os
import sys
from ctypes import CDLL, c_char_p
from typing import Any

from pytest_gpuflaky.gpu.probe import ASCEND, HIP, cards_with_context, cuda_started, mapped

BLOCKING_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "HIP_LAUNCH_BLOCKING": "1",
    "AMD_SERIALIZE_KERNEL": "3",
    "ASCEND_LAUNCH_BLOCKING": "1",
}
_NAMES = frozenset((*BLOCKING_VARIABLES, *map(os.fsencode, BLOCKING_VARIABLES)))


class BlockingWatch:
    """Whether launches block, although a conftest or test can change the variable at any time.

    The driver may read it when it starts, or when it makes a context, so it must have been set at each.
    Unless changes are watched, the value at the next question stands for the value at those moments.
    """

    def __init__(self, watch_changes: bool = True) -> None:
        self.touched = False
        """Whether Python code has changed one of the variables while changes were watched."""
        self._hooked = self._watching = False
        self._set_when_read: bool | None = None
        self._cards: set[int | None] = set()
        self._getenv: Any = None
        if sys.platform != "win32":
            # The driver reads the C environment, which native code can change behind `os.environ`.
            self._getenv = CDLL(None).getenv
            self._getenv.restype = c_char_p
        if watch_changes:
            self.watch_changes()

    def watch_changes(self) -> None:
        """Not for a healthy run: an audit hook stays, and slows the process a little, until it ends."""
        if not self._hooked:
            sys.addaudithook(self._before_event)
        self._hooked = self._watching = True

    def in_force(self) -> bool:
        """Whether launches block; before the first context, whether they would."""
        if self._set_when_read is False:
            return False
        asks = self._asks("CUDA_LAUNCH_BLOCKING")
        if not cuda_started():
            if (asks or self._others_ask()) and mapped(HIP, ASCEND):
                return self._others_ask()
            return asks
        cards = cards_with_context()
        if self._set_when_read is None or cards - self._cards - {None} or (cards and not self._cards):
            self._set_when_read = asks
        self._cards |= cards
        return self._set_when_read and (asks or bool(self._cards))

    def close(self) -> None:
        self._watching = False

    def _before_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.putenv", "os.unsetenv") and self._watching and arguments[0] in _NAMES:
            self.touched = True
            self.in_force()  # Notes what the driver has read of the old value.

    def _others_ask(self) -> bool:
        return (
            self._asks("HIP_LAUNCH_BLOCKING")
            or self._asks("ASCEND_LAUNCH_BLOCKING")
            or self._value("AMD_SERIALIZE_KERNEL") in ("2", "3")
        )

    def _asks(self, name: str) -> bool:
        return self._value(name) == "1"

    def _value(self, name: str) -> str:
        if self._getenv is None:
            return os.environ.get(name, "")
        return os.fsdecode(self._getenv(name.encode()) or b"")
