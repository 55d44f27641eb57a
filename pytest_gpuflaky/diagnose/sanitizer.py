"""Run the test under each of compute-sanitizer's tools."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pytest_gpuflaky.diagnose.commands import Changes
from pytest_gpuflaky.diagnose.model import Experiment, Observation, Status, Stopped
from pytest_gpuflaky.diagnose.runner import Instrument, Runner
from pytest_gpuflaky.diagnose.sanitizer_log import Finding, SanitizerLog, distinct, read_log

PROGRAM = "compute-sanitizer"
TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX")
TOOLKIT_FOLDERS = ("/usr/local/cuda", "/opt/cuda")
# Every thread reports its own error, so the default of 100 is often used up by the first kernel.
PRINT_LIMIT = 2000
# A pool is one big allocation, inside which an overrun or a stale value looks legal. CuPy has no variable.
POOLS_OFF: Changes = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "FLAGS_use_system_allocator": "1",
    "TF_GPU_ALLOCATOR": "cuda_malloc",
}
MISSING = (
    f"{PROGRAM} was not found on PATH, in a CUDA toolkit or in NVIDIA's wheel, so it was not run. "
    "The package nvidia-cuda-sanitizer-api provides it."
)


@dataclass(frozen=True)
class Check:
    tool: str
    status: Literal["clean", "findings", "inconclusive", "refused"]
    test: Status
    note: str = ""
    findings: list[Finding] = field(default_factory=list)
    log: str | None = None
    command: str = ""


def find_sanitizer(environ: Mapping[str, str], python_path: list[str] = sys.path) -> str | None:
    """Its bare name if it is on PATH."""
    if shutil.which(PROGRAM, path=environ.get("PATH", os.defpath)):
        return PROGRAM
    toolkits = [Path(environ[name]) for name in TOOLKIT_VARIABLES if environ.get(name)]
    if nvcc := shutil.which("nvcc", path=environ.get("PATH", os.defpath)):
        toolkits.append(Path(nvcc).resolve().parent.parent)
    toolkits += map(Path, TOOLKIT_FOLDERS)
    toolkits += [
        wheel for folder in python_path for wheel in sorted(Path(folder).glob("nvidia/*"), reverse=True)
    ]
    folders = [str(toolkit / inside) for toolkit in toolkits for inside in ("bin", PROGRAM)]
    return shutil.which(PROGRAM, path=os.pathsep.join(folders))


def sanitize(program: str, runner: Runner, experiment: Experiment) -> Iterator[Check]:
    """A tool that refuses the device speaks for all four."""
    for index, tool in enumerate(TOOLS):
        runner.budget.check()
        # A tool may take two shares of what is left, so one hang cannot starve the rest.
        share = runner.budget.left * min(0.9, 2 / (len(TOOLS) - index))
        check = _check(program, tool, runner, experiment, share)
        yield check
        if check.status == "refused":
            return


def _check(program: str, tool: str, runner: Runner, experiment: Experiment, seconds: float) -> Check:
    folder = runner.workspace.output.parent
    wrapper = [program, "--tool", tool, "--target-processes", "all"]
    log_file = str(folder).replace("%", "%%") + "/%p.sanitizer"
    logging = ["--print-limit", str(PRINT_LIMIT), "--log-file", log_file]
    variables = {name: value for name, value in POOLS_OFF.items() if name not in dict(experiment.mode)}
    try:
        seen = runner.run(experiment, Instrument([*wrapper, *logging], variables, seconds))
    except Stopped as reason:
        # What it has logged so far is still worth reading.
        seen = Observation("never_ran", message=str(reason))
    texts = [
        path.read_text(encoding="utf-8", errors="replace") for path in sorted(folder.glob("*.sanitizer"))
    ]
    output = runner.workspace.output_tail()
    # What the tool says before it has opened its log goes to its standard output.
    check = judge(tool, seen, [read_log(text.splitlines()) for text in texts or [output]])
    log = runner.workspace.keep(f"{tool}.log", "\n".join([*texts, output]))
    return replace(check, log=log, command=runner.pasteable(experiment, Instrument(wrapper, variables)))


def judge(tool: str, seen: Observation, logs: list[SanitizerLog]) -> Check:
    """Clean needs proof: the test ran to its end, and every process's log has a summary of no errors."""
    gap = next((log.gap for log in logs if log.gap), "")
    if findings := distinct(finding for log in logs for finding in log.findings):
        return Check(tool, "findings", seen.status, gap, findings)
    if refusal := next((log.refusal for log in logs if log.refusal), None):
        return Check(tool, "refused", seen.status, refusal)
    if seen.status not in ("passed", "failed") or seen.kind in ("crashed", "timed_out"):
        doubt = f"the test did not run to its end: {seen.message}"
    elif any(log.errors is None for log in logs):
        doubt = "the tool printed no summary"
    elif errors := sum(log.errors or 0 for log in logs):
        doubt = f"the tool counted {errors} errors of an unknown form; read its log"
    else:
        doubt = gap
    return Check(tool, "inconclusive" if doubt else "clean", seen.status, doubt)
