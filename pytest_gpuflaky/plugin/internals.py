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


def junit_path(config: pytest.Config) -> Path | None:
    """The file that `--junitxml` names, if this process writes it."""
    from _pytest.junitxml import xml_key

    writer = config.stash.get(xml_key, None)
    return Path(writer.logfile) if writer else None


def junit_identity(config: pytest.Config, nodeid: str) -> tuple[str, str]:
    """The `classname` and `name` of a test's JUnit case."""
    from _pytest.junitxml import bin_xml_escape, mangle_test_address

    *classes, name = mangle_test_address(nodeid)
    prefix = config.getoption("junitprefix", None)
    return ".".join([prefix, *classes] if prefix else classes), bin_xml_escape(name)
