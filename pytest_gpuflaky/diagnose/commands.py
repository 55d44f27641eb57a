"""The command line of an experiment: the one that is run, and the one that a person can paste."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_gpuflaky.diagnose.model import Experiment
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.problems import InputError

PLUGIN_ARGUMENTS = ("-p", "pytest_gpuflaky.plugin.experiment", "--no-gpuflaky")
# These take a Python script, unless they are told that a whole command follows.
PYTHON_LAUNCHERS = ("torchrun", "torch.distributed.run")

Changes = dict[str, str | None]


def parse_launcher(text: str | None) -> list[str]:
    try:
        words = shlex.split(text or "")
    except ValueError as error:
        raise InputError(f"--launcher {text}: {error}.") from None
    if words and not shutil.which(words[0]):
        raise InputError(f"--launcher: {words[0]} is not a program on PATH.")
    if any(Path(word).name in PYTHON_LAUNCHERS for word in words) and not {"--no-python", "--no_python"} & {
        *words
    }:
        words.append("--no-python")
    return words


def variables_for(experiment: Experiment) -> Changes:
    """What to set and unset."""
    changes: Changes = {name: None for name in BLOCKING_VARIABLES if name in os.environ}
    changes.update(experiment.mode)
    if experiment.blocking:
        changes.update(BLOCKING_VARIABLES)
    return changes


def environment_with(changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


@dataclass(frozen=True)
class Commands:
    launcher: Sequence[str] = ()
    arguments: Sequence[str] = ()
    """The user's own, for pytest."""

    def words(
        self, selection: Sequence[str], wrapper: Sequence[str] = (), python: str = sys.executable
    ) -> list[str]:
        return [
            *self.launcher,
            *wrapper,
            python,
            "-m",
            "pytest",
            *PLUGIN_ARGUMENTS,
            *selection,
            *self.arguments,
        ]

    def pasteable(self, changes: Changes, selection: Sequence[str], wrapper: Sequence[str] = ()) -> str:
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        unset = [word for name, value in changes.items() if value is None for word in ("-u", name)]
        assignments = [f"{name}={shlex.quote(value)}" for name, value in changes.items() if value is not None]
        prefix = ["env", *unset] if unset else []
        return " ".join([*prefix, *assignments, shlex.join(self.words(selection, wrapper, python))])
