"""Every private pytest API that this package uses."""

from pathlib import Path
from typing import Any

import pytest
from _pytest.config import findpaths

PYTEST_9 = pytest.version_tuple >= (9,)


def find_configuration(folder: Path) -> tuple[Path, dict[str, object]]:
    """The rootdir and ini values that a bare `pytest` would use in this folder."""
    extra: dict[str, Any] = {"override_ini": None} if PYTEST_9 else {}
    if pytest.version_tuple >= (8, 1):
        extra["invocation_dir"] = folder
    root, _, ini, *_ = findpaths.determine_setup(inifile=None, args=[], rootdir_cmd_arg=None, **extra)
    return root, {key: value.value if PYTEST_9 else value for key, value in ini.items()}
