"""Run experiments in real processes."""

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_gpuflaky.diagnose.commands import Changes, Commands, environment_with, variables_for
from pytest_gpuflaky.diagnose.journal import Journal, Plan, read_journals
from pytest_gpuflaky.diagnose.launching import Budget, Ending, Launch
from pytest_gpuflaky.diagnose.model import Experiment, Observation, Variables
from pytest_gpuflaky.diagnose.observing import Observer
from pytest_gpuflaky.diagnose.workspace import Workspace, short_path
from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.text import plain_block

MIN_TIMEOUT_SECONDS = 30.0
TIMEOUT_FACTOR = 10
MAX_TESTS_IN_A_COMMAND = 10
LINES_SHOWN = 20


@dataclass(frozen=True)
class Instrument:
    """A program to run the experiment under."""

    wrapper: Sequence[str]
    variables: Changes
    timeout_seconds: float = 0.0


@dataclass
class Runner:
    commands: Commands
    workspace: Workspace
    budget: Budget
    timeout_seconds: float | None = None
    patterns: Sequence[str] = ()
    tick: Callable[[], None] = lambda: None
    nodeid: str = ""
    runs: int = 0
    _root: Path = Path()
    _files: dict[str, str] = field(default_factory=dict)
    _slowest_seconds: float | None = None
    _logs: dict[tuple[object, ...], str] = field(default_factory=dict)

    def find(self, test: str, root: Path, modes: Sequence[Variables]) -> None:
        """Set `nodeid` from what the user typed, with its path counted from here or from the rootdir."""
        path, _, name = test.partition("::")
        places = (folder / typed for typed in (path, path.replace("\\", "/")) for folder in (Path(), root))
        file = next((Path(os.path.abspath(place)) for place in places if os.path.isfile(place)), None)
        if file is None:
            raise InputError(f"{path} is not a file. Give a node id, such as tests/test_a.py::test_save.")
        for mode in modes:  # The file may not import in some of them.
            if str(file) not in self._files.values():
                self._survey([str(file)], mode)
        names = {id_.partition("::")[2]: id_ for id_, where in self._files.items() if where == str(file)}
        if not names:
            output = "\n".join(self.workspace.output_tail().splitlines()[-LINES_SHOWN:])
            said = f"It said:\n{self._safe(output)}" if output.strip() else "It printed nothing."
            hint = "Check that --launcher starts the command that follows it. " * bool(self.commands.launcher)
            raise InputError(f"pytest collected no test from {path}. {hint}{said}")
        under = [other for other in names if not name or other.startswith((f"{name}[", f"{name}::"))]
        matches = [name] if name in names else under
        if len(matches) != 1:
            offers = matches[:LINES_SHOWN] or difflib.get_close_matches(name, names, cutoff=0)
            problem = f"names {len(matches)} tests. Choose one" if matches else "was not found. Did you mean"
            raise InputError(self._safe(f"{test} {problem}:" + "".join(f"\n  {path}::{o}" for o in offers)))
        self.nodeid = names[matches[0]]

    def collection_order(self, mode: Variables) -> tuple[str, ...]:
        """The tests that a plain run puts before this one, or failing that, those in its own file."""
        for selection in ([], [self._files[self.nodeid]]):
            order = self._survey(selection, mode)
            if self.nodeid in order:
                return tuple(dict.fromkeys(order[: order.index(self.nodeid)]))
        return ()

    def run(self, experiment: Experiment, instrument: Instrument | None = None) -> Observation:
        order = [*experiment.before, self.nodeid]
        changes = variables_for(experiment)
        blocking = changes.get("CUDA_LAUNCH_BLOCKING") == "1"
        plan = Plan(
            order,
            variables={name: changes[name] for name, _ in experiment.mode},
            patterns=list(self.patterns),
        )
        timeout = self._timeout(experiment)
        ending, journals = self._launch(plan, self._files_of(order), changes, timeout, instrument)
        self.runs += 1
        output = self.workspace.output_tail()
        seen = Observer(self.nodeid, blocking, ending, output, self.patterns).observe(journals)
        if seen.status == "passed" and not (experiment.before or instrument):
            self._slowest_seconds = max(self._slowest_seconds or 0, ending.seconds)
        if seen.status == "passed" or instrument:
            return seen
        return replace(seen, log=self._keep_log(experiment, seen, output, journals))

    def pasteable(self, experiment: Experiment, instrument: Instrument | None = None) -> str:
        order = [*experiment.before, self.nodeid]
        if len(order) <= MAX_TESTS_IN_A_COMMAND:
            present = [nodeid for nodeid in order if self._files_of([nodeid])]
            selection = [f"{self._files_of([id_])[0]}::{id_.partition('::')[2]}" for id_ in present]
        else:
            plan = Plan(order).write(self.workspace.new_file("order.plan"))
            selection = [f"--experiment-plan={short_path(plan)}", *self._files_of(order)]
        changes = variables_for(experiment) | (instrument.variables if instrument else {})
        return self.commands.pasteable(changes, selection, instrument.wrapper if instrument else ())

    @property
    def _default_timeout(self) -> float:
        return max(MIN_TIMEOUT_SECONDS, self.budget.seconds / 2)

    def _timeout(self, experiment: Experiment) -> float:
        if self.timeout_seconds or experiment.before or self._slowest_seconds is None:
            return self.timeout_seconds or self._default_timeout
        return max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * self._slowest_seconds)

    def _files_of(self, order: list[str]) -> list[str]:
        """A recorded test's file may since have gone, and naming it would be a usage error."""
        files = (self._files.get(id_) or str(self._root / id_.partition("::")[0]) for id_ in order)
        return [short_path(file) for file in dict.fromkeys(files) if os.path.isfile(file)]

    def _survey(self, selection: list[str], mode: Variables) -> list[str]:
        changes = variables_for(Experiment(mode=mode))
        _, journals = self._launch(Plan(survey=True), selection, changes, self._default_timeout)
        survey = next(filter(None, (journal.first("survey") for journal in journals)), None)
        if survey is None:
            return []
        self._root = Path(survey["root"])
        self._files.update(survey["files"])
        return list(survey["order"])

    def _launch(
        self, plan: Plan, files: list[str], changes: Changes, timeout: float, under: Instrument | None = None
    ) -> tuple[Ending, list[Journal]]:
        scratch = self.workspace.clean_scratch()
        path = replace(plan, results=str(scratch), pools_off=bool(under)).write(scratch / "plan")
        # pytest's usual capture of file descriptors would swallow a dying process's last words.
        selection = [f"--experiment-plan={path}", "--capture=sys", *files]
        launch = Launch(
            self.commands.words(selection, under.wrapper if under else ()),
            environment_with((under.variables if under else {}) | changes),
            scratch,
            self.workspace.output,
            under.timeout_seconds if under else timeout,
            startup_seconds=max(timeout, self._default_timeout),
            end_stragglers=bool(self.commands.launcher) and not under,
        )
        return launch.run(self.budget, self.tick), read_journals(scratch)

    def _keep_log(
        self, experiment: Experiment, seen: Observation, output: str, journals: list[Journal]
    ) -> str:
        """One for each way in which an experiment goes wrong."""
        key = (experiment, seen.status, seen.kind, seen.error and seen.error.name)
        if key not in self._logs:
            stacks = [journal.stacks for journal in journals]
            self._logs[key] = self.workspace.keep(f"{seen.status}.log", "\n".join([output, *stacks]))
        return self._logs[key]

    def _safe(self, text: str) -> str:
        return plain_block(self.workspace.redactor.text(text))
