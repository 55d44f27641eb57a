"""Build the shell commands that run a test again, whichever runner it belongs to."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_gpuflaky.records.model import Attempt, went_wrong
from pytest_gpuflaky.support.nodeids import (
    CTEST_PREFIX,
    EXEC_PREFIX,
    MASK,
    is_pytest_test,
    selectable,
    tag_in,
    without_tag,
)

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Invocation:
    """One start of some tests, as words to execute or as a line to paste.

    A pytest test is run by `python -m pytest`, `ctest::NAME` by ctest, and `exec::NAME` by its own command.
    None of these retries, so a flake is seen to fail.
    """

    tests: Sequence[str] = ()
    """Test ids of one runner, in the order in which to run them."""
    variables: Mapping[str, str | None] = field(default_factory=dict)
    """A value of None unsets the variable."""
    options: Sequence[str] = ()
    """For pytest or ctest. They follow the tests."""
    launcher: Sequence[str] = ()
    """The words before the program, such as `mpirun -n 2`."""
    program: Sequence[str] = ()
    """In place of the runner's usual one. An `exec::` test needs it where `--name` hides the command."""

    def words(self) -> list[str]:
        """The command without its variables."""
        first = self.tests[0] if self.tests else ""
        if first.startswith(EXEC_PREFIX):
            return [*self.launcher, *(self.program or _command_in(first))]
        if first.startswith(CTEST_PREFIX):
            program = self.program or ["ctest", "--output-on-failure"]
            selection = ["-R", "|".join(map(_ctest_pattern, self.tests))]
        else:
            program = self.program or ["python", "-m", "pytest"]
            selection = [selectable(test) for test in self.tests]
        return [*self.launcher, *program, *selection, *self.options]

    def shell(self) -> str:
        return shell_line(self.variables, self.words())


def _command_in(test: str) -> list[str]:
    name = without_tag(test.removeprefix(EXEC_PREFIX))
    try:
        return shlex.split(name)
    except ValueError:  # A quote that is never closed.
        return name.split()


def _ctest_pattern(test: str) -> str:
    name = test.removeprefix(CTEST_PREFIX)
    if tag_in(name):
        known_parts = without_tag(name).split(MASK)
    else:
        known_parts = [name]
    # CMake's expressions have no escapes for letters or spaces, which `re.escape` may write.
    escaped = [re.sub(r"[][\\^$.|?*+()]", r"\\\g<0>", part) for part in known_parts]
    return f"^{'.*'.join(escaped)}$"


def shell_line(variables: Mapping[str, str | None], words: Sequence[str]) -> str:
    unset = [f"-u {shlex.quote(name)}" for name, value in variables.items() if value is None]
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value is not None]
    parts = [*assignments, shlex.join(words)]
    if unset:
        parts = ["env", *unset, *parts]
    return " ".join(parts)


def split_shell_line(line: str) -> tuple[dict[str, str], list[str]]:
    """The variables that a line of `shell_line` sets, and its words."""
    words = shlex.split(line)
    variables = {}
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        variables[assignment[1]] = assignment[2]
        del words[0]
    return variables, words


def failing_variables(attempts: Sequence[Attempt]) -> dict[str, str]:
    """Blocking launches point at the exact line, but can hide a fault: ask for them only if it met it so."""
    failures = [attempt for attempt in attempts if went_wrong(attempt)]
    if any(attempt.error for attempt in failures):
        # A retry that hung or failed in another way would reproduce something else.
        failures = [attempt for attempt in failures if attempt.error]
    if any(attempt.launch_blocking for attempt in failures):
        return {"CUDA_LAUNCH_BLOCKING": "1"}
    return {}


def reproduce_line(tests: Sequence[str], recorded: str | None = None, in_quarantine: bool = False) -> str:
    """The line for a reader of records. `recorded` is the run's own, which knows its settings."""
    line = recorded or Invocation(tests).shell()
    # An entry that came after the failure would skip the test.
    would_be_skipped = in_quarantine and all(map(is_pytest_test, tests))
    if would_be_skipped and "--gpuflaky-quarantined" not in line:
        return f"GPUFLAKY_QUARANTINED=ignore {line}"
    return line


def diagnose_line(test: str, options: Sequence[str] = (), recorded: str | None = None) -> str:
    """The `gpuflaky diagnose` command for a test. Another runner's is given by the line that runs it."""
    if is_pytest_test(test):
        return shlex.join(["gpuflaky", "diagnose", selectable(test), *options])
    # Blocking launches are among its experiments, so the recorded variables are left out.
    if recorded:
        words = split_shell_line(recorded)[1]
    else:
        words = Invocation([test]).words()
    return shlex.join(["gpuflaky", "diagnose", "--command", shlex.join(words), *options])
