"""Make a plan under which every process of a run starts alike."""

import os
import random
from collections.abc import Mapping
from typing import Any

from pytest_gpuflaky.ipc.messages import Plan
from pytest_gpuflaky.settings import Settings


def make_plan(
    settings: Settings, command: list[str], environ: Mapping[str, str], folder: str, **details: Any
) -> Plan:
    # A spawned process must load the plugin before any conftest, however the user switched it on.
    changes = {"PYTEST_ADDOPTS": f"-p pytest_gpuflaky {environ.get('PYTEST_ADDOPTS', '')}".strip()}
    if environ.get("PYTHONHASHSEED", "random") in ("", "random"):
        # Parameters taken from a set must come in the same order in every process.
        changes["PYTHONHASHSEED"] = str(1 + int.from_bytes(os.urandom(3), "big"))
    restore = {name: environ.get(name) for name in changes}
    return Plan(settings, command, {**environ, **changes}, folder, random.getstate(), restore, **details)
