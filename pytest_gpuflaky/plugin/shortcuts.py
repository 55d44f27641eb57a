"""Quicker stand-ins for private helpers of pytest, which pay for part of what the plugin costs.

Each gives the answer that pytest's own would, and does nothing where a release has dropped that helper.
"""

import marshal
import os
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# A program may call `pytest.main()` many times, and the stand-ins must not pile up.
_originals: dict[tuple[str, str], object] = {}


def read_bytecode_whole() -> None:
    """Each process imports every test module, whose cached bytecode pytest reads a few bytes at a time."""
    quicker = {**vars(marshal), "load": lambda file: marshal.loads(file.read())}
    _replace("_pytest.assertion.rewrite", "marshal", lambda _: types.SimpleNamespace(**quicker))


def remember_paths(paths: Iterable[Path]) -> None:
    """To say where a test is, pytest parses its file's path anew, twice, and looks for it on disk."""
    known = {str(path): Path(os.path.abspath(path)) for path in paths if path.is_absolute()}

    def remembering(parse: Callable[[Any], Path]) -> Callable[[Any], Path]:
        return lambda path: known.get(os.fspath(path)) or parse(path)

    def locating(search: Callable[[Any], object]) -> Callable[[Any], object]:
        def locate(test: Any) -> object:
            function = test.__func__ if type(test) is types.MethodType else test
            # Any other attribute, such as `__wrapped__`, may send pytest to another place.
            plain = type(function) is types.FunctionType and function.__dict__.keys() <= {"pytestmark"}
            if plain and (path := known.get(function.__code__.co_filename)):
                return path, function.__code__.co_firstlineno - 1
            return search(test)

        return locate

    for module in ("_pytest._code.code", "_pytest.nodes"):
        _replace(module, "absolutepath", remembering)
    _replace("_pytest.python", "getfslineno", locating)


def measure_plain_text_by_length() -> None:
    """After each test, pytest looks up the width of every character on the progress line."""
    _replace(
        "_pytest._io.terminalwriter",
        "wcswidth",
        lambda measure: lambda text: len(text) if text.isascii() and text.isprintable() else measure(text),
    )


def _replace(module: str, name: str, improve: Callable[[Any], object]) -> None:
    if original := getattr(sys.modules.get(module), name, None):
        setattr(sys.modules[module], name, improve(_originals.setdefault((module, name), original)))
