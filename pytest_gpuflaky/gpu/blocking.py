"""Blocking launches: the variables that ask for them, and whether the driver really saw those."""

import os
import sys
from collections.abc import Callable
from ctypes import CDLL, c_char_p
from functools import wraps
from typing import Any

from pytest_gpuflaky.gpu.libraries import ASCEND, HIP, mapped
from pytest_gpuflaky.gpu.probe import cuda_started

BLOCKING_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "HIP_LAUNCH_BLOCKING": "1",
    "AMD_SERIALIZE_KERNEL": "3",
    "ASCEND_LAUNCH_BLOCKING": "1",
}
_NAMES = frozenset((*BLOCKING_VARIABLES, *map(os.fsencode, BLOCKING_VARIABLES)))


class BlockingWatch:
    """The driver reads its variable once, when it starts; a conftest or test can change it before or after.

    So just before each change, this notes whether the driver has already read the old value. It wraps
    `os.putenv` and `os.unsetenv`, which `os.environ` calls: an audit hook would slow the whole process.
    """

    def __init__(self) -> None:
        self.touched = False
        """Whether Python code has changed one of the variables."""
        self._read_by_driver: bool | None = None
        self._originals = {name: getattr(os, name) for name in ("putenv", "unsetenv")}
        self._wrappers = {name: self._watching(original) for name, original in self._originals.items()}
        for name, wrapper in self._wrappers.items():
            setattr(os, name, wrapper)
        self._getenv: Any = None
        if sys.platform != "win32":
            # The driver reads the C environment, which native code can change behind `os.environ`.
            self._getenv = CDLL(None).getenv
            self._getenv.restype = c_char_p

    def in_force(self) -> bool:
        """Whether launches block; before any driver has started, whether they would."""
        if self._read_by_driver is None and cuda_started():
            self._read_by_driver = self._asks("CUDA_LAUNCH_BLOCKING")
            self.close()  # No later change counts, and pytest changes the environment in every test.
        if self._read_by_driver is not None:
            return self._read_by_driver
        if self._others_ask() and mapped(HIP, ASCEND):
            return True
        return self._asks("CUDA_LAUNCH_BLOCKING") and not mapped(HIP, ASCEND)

    def close(self) -> None:
        for name, wrapper in self._wrappers.items():
            if getattr(os, name) is wrapper:
                setattr(os, name, self._originals[name])

    def _watching(self, change: Callable[..., None]) -> Callable[..., None]:
        @wraps(change)
        def watched(name: Any, /, *value: Any) -> None:
            if name in _NAMES:
                self.touched = True
                self.in_force()
            change(name, *value)

        return watched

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
