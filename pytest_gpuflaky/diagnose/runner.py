"""Run experiments in real processes, and word the commands that repeat them."""

import contextlib
import difflib
import math
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

from pytest_gpuflaky.diagnose.finished_run import CutShort, FinishedRun, new_events, read_events
from pytest_gpuflaky.diagnose.model import Stopped
from pytest_gpuflaky.diagnose.templates import HASH_SEED, Templates
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.ipc.experiments import (
    CORE_DUMP_VARIABLES,
    Event,
    Experiment,
    ExperimentPlan,
    Observation,
    Survey,
    Variables,
)
from pytest_gpuflaky.records.reproduce import Invocation
from pytest_gpuflaky.runners.group import Group
from pytest_gpuflaky.settings import Settings
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.nodeids import EXEC_PREFIX, is_pytest_test, selectable
from pytest_gpuflaky.support.redaction import Redactor
from pytest_gpuflaky.support.text import plain_block

PLUGIN_ARGUMENTS = ("-p", "pytest_gpuflaky.plugin.experiment", "--no-gpuflaky")
# These take a Python script, unless they are told that a whole command follows.
PYTHON_LAUNCHERS = ("torchrun", "torch.distributed.run")

# What only a shell understands: operators, expansions, and a variable before the program.
SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\n]|^\s*(?:\w+=|cd\s)")

Changes = dict[str, str | None]
"""Variables to set. None unsets one."""

TAIL_BYTES = 1 << 20
DIAGNOSES_KEPT = 20

POLL_SECONDS = 0.05
# Once a rank has failed, its peers may wait for it for ever. They get this long, or as long again as it took.
STRAGGLER_SECONDS = 2.0
# A launcher needs a moment to end its ranks on other machines.
TERMINATE_SECONDS = 3.0

MIN_TIMEOUT_SECONDS = 30.0
TIMEOUT_FACTOR = 10
MAX_TESTS_IN_A_COMMAND = 10
LINES_SHOWN = 20


def parse_launcher(text: str | None) -> list[str]:
    words = _words_of("--launcher", text or "")
    takes_a_script = any(Path(word).name in PYTHON_LAUNCHERS for word in words)
    if takes_a_script and "--no-python" not in words and "--no_python" not in words:
        words.append("--no-python")
    return words


def parse_command(text: str) -> list[str]:
    if not text.strip():
        raise InputError("--command is empty. Give a command line, such as 'python solve.py'.")
    if SHELL_SYNTAX.search(re.sub(r"'[^']*'", "", text)):
        return ["sh", "-c", text]
    return _words_of("--command", text)


def _words_of(option: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{option} {text}: {error}.") from None
    if words and not shutil.which(words[0]):
        raise InputError(f"{option}: {words[0]} is not a program on PATH.")
    return words


def variables_for(experiment: Experiment) -> Changes:
    changes: Changes = {name: None for name in BLOCKING_VARIABLES if name in os.environ}
    if experiment.core_dumps:
        changes.update(CORE_DUMP_VARIABLES)
    changes.update(experiment.mode)
    if experiment.blocking:
        changes.update(BLOCKING_VARIABLES)
    return changes


def options_for(experiment: Experiment) -> list[str]:
    """Options reach every rank, whichever variables the launcher passes on."""
    options = []
    if experiment.seed is not None:
        options.append(f"--experiment-seed={experiment.seed}")
    if experiment.deterministic:
        options.append("--experiment-deterministic")
    if experiment.fill:
        options.append(f"--experiment-fill={experiment.fill}")
    if experiment.measure:
        options.append("--experiment-measure")
    options += [f"--experiment-fill-at={line}" for line in experiment.fill_at]
    options += [f"--experiment-widen={line}={factor:g}" for line, factor in experiment.widen]
    options += [f"--experiment-restore={name}" for name in experiment.restore]
    return options


@dataclass(frozen=True)
class Subject:
    """What the user asked to have diagnosed."""

    test: str
    """A node id as it was typed, or the line of `--command`."""
    command: Sequence[str] = ()
    """The words of that line; none for a pytest test."""
    launcher: Sequence[str] = ()
    arguments: Sequence[str] = ()
    """The user's own, for pytest."""


class DiagnosisFolder:
    """Scratch files and kept logs. Inside the project where possible, since ranks seldom share /tmp."""

    def __init__(self, history: Path | None, redactor: Redactor) -> None:
        self.redactor = redactor
        self.path = _new_folder(history)
        self.scratch = self.path / "scratch"
        self.output = self.scratch / "output"

    def clean_scratch(self) -> Path:
        """The output file stays, since the templates' copies inherit it."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        for path in self.scratch.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path != self.output:
                path.unlink()
        return self.scratch

    def new_file(self, name: str) -> Path:
        """A path that outlives the diagnosis."""
        return self.path / f"{len(list(self.path.iterdir())):02}-{name}"

    def keep(self, name: str, text: str) -> str:
        path = self.new_file(name)
        path.write_text(self.redactor.text(text), encoding="utf-8")
        return short_path(path)

    def output_tail(self) -> str:
        with self.output.open("rb") as file:
            file.seek(max(0, self.output.stat().st_size - TAIL_BYTES))
            return file.read().decode(errors="replace")

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        if not any(self.path.iterdir()):
            self.path.rmdir()


def short_path(path: Path | str) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


def _new_folder(history: Path | None) -> Path:
    if history is None:
        return Path(tempfile.mkdtemp(prefix="gpuflaky-"))
    parent = history / "diagnoses"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        (parent / ".gitignore").write_text("*\n", encoding="utf-8")
        ours = [path for path in parent.iterdir() if re.fullmatch(r"\d{8}-\d{6}-\w+", path.name)]
        for old in sorted(ours, reverse=True)[DIAGNOSES_KEPT - 1 :]:
            if not (old / "scratch").exists():
                shutil.rmtree(old, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-", time.gmtime()), dir=parent))
    except OSError:
        return _new_folder(None)


class Budget:
    """The time that a diagnosis may take. A signal ends it at once."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.reserved_seconds = 0.0
        """The last part of the budget, kept for a later experiment."""
        self.interrupted = False
        self._start = time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.reserved_seconds - self.spent

    def check(self) -> None:
        if self.interrupted:
            raise Stopped("interrupted")
        if self.left <= 0:
            raise Stopped(f"the time budget of {self.seconds:g} s ran out")

    @contextlib.contextmanager
    def ending_on_signals(self) -> Iterator[None]:
        """A signal only sets a flag, so that no Ctrl-C can land in the middle of cleaning up."""

        def interrupt(number: int, frame: FrameType | None) -> None:
            self.interrupted = True

        heeded = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            heeded.append(signal.SIGHUP)
        previous = {number: signal.signal(number, interrupt) for number in heeded}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


@dataclass(frozen=True)
class Instrument:
    """A program to run the experiment under."""

    wrapper: Sequence[str]
    variables: Changes
    timeout_seconds: float = 0.0


class ExperimentRunner:
    """What all runs of a diagnosis share: one at a time, each with a deadline, and a log for what goes wrong.

    Call `find` first and `close` last. A subclass knows the command, and how to read its result.
    """

    def __init__(self, subject: Subject, settings: Settings, folder: DiagnosisFolder, budget: Budget) -> None:
        self.folder = folder
        self.budget = budget
        self.tick: Callable[[], None] = lambda: None
        self.nodeid = ""
        self.runs = 0
        self._subject = subject
        self._settings = settings
        self._slowest_seconds: float | None = None
        self._logs: dict[tuple[object, ...], str] = {}

    def find(self, modes: Sequence[Variables]) -> None:
        raise NotImplementedError

    def pasteable(self, experiment: Experiment, instrument: Instrument | None = None) -> str:
        raise NotImplementedError

    def _run(self, experiment: Experiment, instrument: Instrument | None) -> tuple[FinishedRun, Observation]:
        raise NotImplementedError

    def close(self) -> None:
        """End what outlives a run."""

    def run(self, experiment: Experiment, instrument: Instrument | None = None) -> Observation:
        run, seen = self._run(experiment, instrument)
        self.runs += 1
        if instrument:
            return seen
        if seen.status == "passed" and not experiment.before:
            self._slowest_seconds = max(self._slowest_seconds or 0, run.seconds)
        if seen.status == "passed" and not seen.bad_exit:
            return seen
        return replace(seen, log=self._keep_log(experiment, seen, run))

    @property
    def _default_timeout(self) -> float:
        return max(MIN_TIMEOUT_SECONDS, self.budget.seconds / 2)

    def _timeout(self, experiment: Experiment, instrument: Instrument | None) -> float:
        if instrument:
            return instrument.timeout_seconds
        if self._settings.timeout:
            return self._settings.timeout
        if experiment.before or self._slowest_seconds is None:
            return self._default_timeout
        return max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * self._slowest_seconds)

    def _prepare(self) -> None:
        self.budget.check()
        self.folder.clean_scratch()
        self.folder.output.write_bytes(b"")

    def _spawn(self, invocation: Invocation) -> Group:
        environ = {**os.environ, **invocation.variables}
        environment = {name: value for name, value in environ.items() if value is not None}
        with self.folder.output.open("ab") as output:
            return Group(invocation.words(), environment, stdout=output, stderr=output)

    def _has_ended(self, group: Group) -> bool:
        """Waits a moment. Raises `Stopped` once the budget is spent."""
        if group.wait(POLL_SECONDS) is not None:
            return True
        self.budget.check()
        self.tick()
        return False

    def _keep_log(self, experiment: Experiment, seen: Observation, run: FinishedRun) -> str:
        """One for each way in which an experiment goes wrong."""
        # Of the dozens of seeds with which comparisons are measured, one log is enough.
        if experiment.measure:
            alike = replace(experiment, seed=None)
        else:
            alike = experiment
        key = (alike, seen.status, seen.kind, seen.error and seen.error.name)
        if key not in self._logs:
            stacks = [events.stacks for events in run.processes]
            self._logs[key] = self.folder.keep(f"{seen.status}.log", "\n".join([run.output, *stacks]))
        return self._logs[key]


class CommandRunner(ExperimentRunner):
    """Runs a script, a binary or a launcher as the test."""

    def find(self, modes: Sequence[Variables]) -> None:
        # Nothing can check a variable inside the command, so a mode would be reported and never tested.
        for name, _ in modes[0]:
            if re.search(rf"(?<![\w.]){re.escape(name)}=", self._subject.test):
                raise InputError(f"--command sets {name} itself, which would undo --env. Leave it out there.")
        self.nodeid = EXEC_PREFIX + shlex.join(self._subject.command)

    def pasteable(self, experiment: Experiment, instrument: Instrument | None = None) -> str:
        return self._invocation(experiment, instrument).shell()

    def _invocation(self, experiment: Experiment, instrument: Instrument | None) -> Invocation:
        instrument = instrument or Instrument((), {})
        return Invocation(
            tests=[self.nodeid],
            variables=instrument.variables | variables_for(experiment),
            launcher=[*self._subject.launcher, *instrument.wrapper],
            program=self._subject.command,
        )

    def _run(self, experiment: Experiment, instrument: Instrument | None) -> tuple[FinishedRun, Observation]:
        self._prepare()
        timeout = self._timeout(experiment, instrument)
        cut_short: CutShort = None
        started = time.monotonic()
        group = self._spawn(self._invocation(experiment, instrument))
        try:
            while not cut_short and not self._has_ended(group):
                if time.monotonic() - started > timeout:
                    cut_short = "deadline"
            seconds = time.monotonic() - started
        finally:
            status = group.end(TERMINATE_SECONDS)
        run = FinishedRun(status, seconds, cut_short, self.folder.output_tail(), [])
        return run, run.observe_command(self._settings.patterns)


class PytestRunner(ExperimentRunner):
    """Runs a pytest test under `plugin/experiment.py`, in a copy of a template where it can."""

    def __init__(self, subject: Subject, settings: Settings, folder: DiagnosisFolder, budget: Budget) -> None:
        super().__init__(subject, settings, folder, budget)
        self._root = Path()
        self._files: dict[str, str] = {}
        self._templates = Templates()
        self._may_start_warm = settings.start == "auto" and not subject.launcher
        self._hash_seeds: dict[int, int] = {}

    def close(self) -> None:
        self._templates.close()

    def find(self, modes: Sequence[Variables]) -> None:
        """Set `nodeid` from what the user typed, with its path counted from here or from the rootdir."""
        test = self._subject.test
        root = self._settings.root
        if not is_pytest_test(test):
            raise InputError(f"pytest does not run {test}. Give the line that does, with --command.")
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
            output = "\n".join(self.folder.output_tail().splitlines()[-LINES_SHOWN:])
            if output.strip():
                said = f"It said:\n{self._safe(output)}"
            else:
                said = "It printed nothing."
            if self._subject.launcher:
                said = f"Check that --launcher starts the command that follows it. {said}"
            raise InputError(f"pytest collected no test from {path}. {said}")
        under = [other for other in names if not name or other.startswith((f"{name}[", f"{name}::"))]
        matches = [name] if name in names else under
        if len(matches) != 1:
            offers = matches[:LINES_SHOWN] or difflib.get_close_matches(name, names, cutoff=0)
            problem = "was not found. Did you mean"
            if matches:
                problem = f"names {len(matches)} tests. Choose one"
            raise InputError(self._safe(f"{test} {problem}:" + "".join(f"\n  {path}::{o}" for o in offers)))
        self.nodeid = names[matches[0]]

    def collection_order(self, mode: Variables) -> tuple[str, ...]:
        """The tests that a plain run puts before this one, or failing that, those in its own file."""
        for selection in ([], [self._files[self.nodeid]]):
            order = self._survey(selection, mode)
            if self.nodeid in order:
                return tuple(dict.fromkeys(order[: order.index(self.nodeid)]))
        return ()

    def pasteable(self, experiment: Experiment, instrument: Instrument | None = None) -> str:
        order = [*experiment.before, self.nodeid]
        if len(order) <= MAX_TESTS_IN_A_COMMAND:
            present = [selectable(nodeid) for nodeid in order if self._files_of([nodeid])]
            selection = [f"{self._files_of([id_])[0]}::{id_.partition('::')[2]}" for id_ in present]
        else:
            masked = list(map(self.folder.redactor.test_id, order))
            plan = ExperimentPlan(masked).write(self.folder.new_file("order.plan"))
            selection = [f"--experiment-plan={short_path(plan)}", *self._files_of(order)]
        if shutil.which("python") == sys.executable:
            python = "python"
        else:
            python = sys.executable
        return self._invocation(experiment, selection, instrument, python).shell()

    def _invocation(
        self, experiment: Experiment, selection: list[str], instrument: Instrument | None, python: str
    ) -> Invocation:
        instrument = instrument or Instrument((), {})
        variables = dict(instrument.variables)
        if experiment.seed is not None and not _has_hash_seed(experiment):
            variables["PYTHONHASHSEED"] = str(self._hash_seeds.get(experiment.seed, experiment.seed))
        return Invocation(
            variables=variables | variables_for(experiment),
            options=[*PLUGIN_ARGUMENTS, *options_for(experiment), *selection, *self._subject.arguments],
            launcher=[*self._subject.launcher, *instrument.wrapper],
            program=[python, "-m", "pytest"],
        )

    def _run(self, experiment: Experiment, instrument: Instrument | None) -> tuple[FinishedRun, Observation]:
        order = [*experiment.before, self.nodeid]
        warm = instrument is None and self._starts_warm(experiment)
        run = self._launch(ExperimentPlan(order), self._files_of(order), experiment, warm, instrument)
        blocking = variables_for(experiment).get("CUDA_LAUNCH_BLOCKING") == "1"
        seen = run.observe(self.nodeid, blocking, self._settings.patterns)
        if warm and not experiment.fill:
            self._templates.note_result(seen.status)
        return run, seen

    def _starts_warm(self, experiment: Experiment) -> bool:
        if not self._may_start_warm or experiment.core_dumps:
            return False
        if experiment.seed is None or _has_hash_seed(experiment):
            return self._templates.takes_turn(experiment)
        # A seed keeps its hash seed, since its runs and its printed command must all be the same experiment.
        if experiment.seed not in self._hash_seeds:
            warm = self._templates.takes_turn(replace(experiment, seed=0))
            self._hash_seeds[experiment.seed] = HASH_SEED if warm else experiment.seed
        return self._hash_seeds[experiment.seed] == HASH_SEED

    def _files_of(self, order: list[str]) -> list[str]:
        """A recorded test's file may since have gone, and naming it would be a usage error."""
        files = (self._files.get(id_) or str(self._root / id_.partition("::")[0]) for id_ in order)
        return [short_path(file) for file in dict.fromkeys(files) if os.path.isfile(file)]

    def _survey(self, files: list[str], mode: Variables) -> list[str]:
        # The template that the survey of the test's own file leaves serves its first runs.
        warm = self._may_start_warm and bool(files)
        selection = [short_path(file) for file in files]
        run = self._launch(ExperimentPlan(survey=True), selection, Experiment(mode=mode), warm)
        surveys: list[Survey] = [survey for events in run.processes for survey in events.every(Event.SURVEY)]
        if not surveys:
            return []
        self._root = surveys[0].root
        self._files.update(surveys[0].files)
        return surveys[0].order

    def _launch(
        self,
        plan: ExperimentPlan,
        files: list[str],
        experiment: Experiment,
        warm: bool,
        instrument: Instrument | None = None,
    ) -> FinishedRun:
        self._prepare()
        scratch = self.folder.scratch
        changes = variables_for(experiment)
        # A survey gets all of these too, since the template that it leaves serves other runs.
        plan = replace(
            plan,
            variables={name: changes[name] for name, _ in experiment.mode},
            patterns=list(self._settings.patterns),
            settings_variables=list(self._settings.variables),
            results=str(scratch),
            pools_off=instrument is not None,
            remote=bool(self._subject.launcher),
            template_address=self._templates.address if warm else None,
        )
        # Everything that a process has acted on by the time that it becomes a template.
        kind = (*files, *changes.items(), experiment.deterministic, experiment.measure)
        if plan.survey:
            timeout = self._default_timeout
        else:
            timeout = self._timeout(experiment, instrument)
        started = time.monotonic()
        group = None
        if warm:
            group = self._templates.copy(kind, plan, experiment)
        if group is None:
            group = self._start_cold(plan, files, experiment, instrument)
        deadline = Deadline(timeout, self._default_timeout, plan.remote and instrument is None)
        offsets: dict[Path, int] = {}
        cut_short: CutShort = None
        try:
            while not cut_short and not self._has_ended(group):
                if warm and self._templates.accept(kind):
                    # The process has become a template, so the run goes on in its first copy.
                    self.folder.clean_scratch()
                    offsets.clear()
                    group = self._templates.copy(kind, plan, experiment) or group
                cut_short = deadline.check(new_events(scratch, offsets))
            seconds = time.monotonic() - started
        finally:
            status = group.end(TERMINATE_SECONDS)
        return FinishedRun(status, seconds, cut_short, self.folder.output_tail(), read_events(scratch))

    def _start_cold(
        self, plan: ExperimentPlan, files: list[str], experiment: Experiment, instrument: Instrument | None
    ) -> Group:
        # pytest's usual capture of file descriptors would swallow a dying process's last words.
        selection = [f"--experiment-plan={plan.write(self.folder.scratch / 'plan')}", "--capture=sys", *files]
        invocation = self._invocation(experiment, selection, instrument, sys.executable)
        if plan.template_address and not _has_hash_seed(experiment):
            variables = {**invocation.variables, "PYTHONHASHSEED": str(HASH_SEED)}
            invocation = replace(invocation, variables=variables)
        return self._spawn(invocation)

    def _safe(self, text: str) -> str:
        return plain_block(self.folder.redactor.text(text))


def _has_hash_seed(experiment: Experiment) -> bool:
    """Whether the user has chosen one."""
    return os.environ.get("PYTHONHASHSEED", "").isdigit() or "PYTHONHASHSEED" in dict(experiment.mode)


class Deadline:
    """When to give up on a run of pytest. It counts from the last event, so each test has its own."""

    def __init__(self, test_seconds: float, start_up_seconds: float, ends_stragglers: bool) -> None:
        self._test_seconds = test_seconds
        self._allowed = max(test_seconds, start_up_seconds)
        self._ends_stragglers = ends_stragglers
        self._started = time.monotonic()
        self._progressed = self._started
        self._give_up = math.inf

    def check(self, new: Iterator[int]) -> CutShort:
        now = time.monotonic()
        for event in new:
            self._progressed = now
            if event == Event.START:
                self._allowed = self._test_seconds
            elif event == Event.FAILED and self._ends_stragglers:
                self._give_up = min(self._give_up, now + max(STRAGGLER_SECONDS, now - self._started))
        if now > self._give_up:
            return "stragglers"
        if now - self._progressed > self._allowed:
            return "deadline"
        return None
