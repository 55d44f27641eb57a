"""Run the test under each of compute-sanitizer's tools, and read their logs."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pytest_gpuflaky.diagnose.model import Stopped
from pytest_gpuflaky.diagnose.runner import Changes, ExperimentRunner, Instrument
from pytest_gpuflaky.ipc.experiments import Experiment, Observation, Status

# Nine signs and no more: pytest draws its own rules with them too.
PREFIX = re.compile(r"(?<!=)={9}(?!=) ?(.*)")
SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: ([\d,]+) (?:error|hazard)")
SEVERITY = re.compile(r"^(?:error|warning|info): *(?:\(Warp Level Programming\) *)?", re.IGNORECASE)
REFUSAL = re.compile(
    r"Device not supported|unsupported driver|driver version|before first instrumented API call"
    r"|No attachable process|Failed to initialize|Unable to find injection|Could not connect to target",
    re.IGNORECASE,
)
GAP = re.compile(
    r"Internal Sanitizer Error|Detected overflow of tracked|Maximum number of hazards"
    r"|have been dropped|errors? (?:were|was) not printed|didn't terminate successfully",
    re.IGNORECASE,
)
FINDING = re.compile(
    r"Invalid |Uninitialized |Barrier error|Race reported|Potential |Leaked |Malloc/Free"
    r"|Host API|Use-(?:after|before)|Deadlock detected|Hardware exception|Out-of-range"
    r"|Misaligned|Illegal|Stack overflow"
)
# Frameworks make calls that may fail, and handle the result. After a fault, these are only its echo.
API_ERROR = ("Program hit", "CUDA API Error")
OFFSET = r"0x[0-9a-f]+"
PLACES = (
    re.compile(rf"{OFFSET} in (?P<source>\S+?:\d+):(?P<kernel>.+)"),  # before CUDA 12.3
    re.compile(rf"{OFFSET} in (?P<kernel>.+)"),
    re.compile(rf"(?P<kernel>.+?)[+:]{OFFSET}(?: in (?P<source>.+:\d+))?"),
    re.compile(r"(?P<kernel>.+) in (?P<source>.+:\d+)"),
)
OLD_FRAME = re.compile(rf"(?:(?P<source>\S+?:\d+):)?(?P<kernel>.+?) \[{OFFSET}\]")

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
class SanitizerError:
    kind: str
    kernel: str | None = None
    source: str | None = None
    """`file:line`, if the kernel was built with -lineinfo."""
    count: int = 1


@dataclass
class SanitizerLog:
    findings: list[SanitizerError] = field(default_factory=list)
    errors: int | None = None
    """The count in the summary; None if the tool never got to print one."""
    api_errors: int = 0
    """Failed API calls, which the summary counts too."""
    refusal: str | None = None
    """The line in which the tool declined to check this process."""
    gap: str | None = None
    """The line in which it admitted that it may have missed something."""


def read_log(lines: Iterable[str]) -> SanitizerLog:
    log = SanitizerLog()
    for heading, *details in _reports(lines):
        text = SEVERITY.sub("", heading)
        if summary := SUMMARY.match(heading):
            log.errors = max(log.errors or 0, int(summary[1].replace(",", "")))
            if GAP.search(heading):
                log.gap = heading
        elif text.startswith(API_ERROR):
            log.api_errors += 1
        elif FINDING.match(text) or any(line.startswith(("at ", "by thread")) for line in details):
            log.findings.append(_finding(text, details))
        elif REFUSAL.search(text):
            log.refusal = log.refusal or text
        elif GAP.search(text):
            log.gap = log.gap or text
    log.findings = distinct(log.findings)
    return log


def distinct(findings: Iterable[SanitizerError]) -> list[SanitizerError]:
    """Each once, with its count."""
    counts: dict[SanitizerError, int] = {}
    for finding in findings:
        key = replace(finding, count=1)
        counts[key] = counts.get(key, 0) + finding.count
    return [replace(finding, count=count) for finding, count in counts.items()]


def _reports(lines: Iterable[str]) -> Iterator[list[str]]:
    """A heading and the indented lines under it."""
    report: list[str] = []
    for line in lines:
        match = PREFIX.search(line)
        if not match or not (text := match[1].rstrip()) or text.endswith("="):
            continue
        if report and not text.startswith("  "):
            yield report
            report = []
        if not text.lstrip().startswith("Host Frame"):
            report.append(text.strip())
    if report:
        yield report


def _finding(heading: str, details: list[str]) -> SanitizerError:
    places = [re.sub(r" \[[\d,]+ hazards?\]$", "", line) for line in (heading, *details)]
    places = [match[1] for line in places if (match := re.search(r".*(?:^|\)|access) ?\bat (.+)", line))]
    kernel, source = next(filter(None, map(_place, places)), (None, None))
    frames = [line.partition(":")[2].strip() for line in details if line.startswith("Device Frame:")]
    # The place of the fault may be an inlined helper; the kernel is the outermost frame.
    for frame in filter(None, map(_place, frames)):
        kernel = frame[0]
        source = source or frame[1]
    return SanitizerError(_kind(heading, details), kernel, source)


def _place(text: str) -> tuple[str, str | None] | None:
    for pattern in (*PLACES, OLD_FRAME):
        if (match := pattern.fullmatch(text)) and match["kernel"] != "NVIDIA Internal":
            return match["kernel"], match.groupdict().get("source")
    return None


def _kind(heading: str, details: list[str]) -> str:
    """The heading without what differs from thread to thread."""
    if race := re.match(r"Race reported between (\w+) access", heading):
        other = re.search(r"and (\w+) access", " ".join([heading, *details]))
        return f"Race between {race[1]} and {other[1] if other else 'another'} access"
    heading = re.sub(r"^Leaked [\d,]+ bytes", "Leaked memory", heading)
    return re.split(r" at | called by threads", heading)[0].rstrip(" .:")


@dataclass(frozen=True)
class Check:
    tool: str
    status: Literal["clean", "findings", "inconclusive", "refused"]
    test: Status
    note: str = ""
    findings: list[SanitizerError] = field(default_factory=list)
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


def sanitize(program: str, runner: ExperimentRunner, experiment: Experiment) -> Iterator[Check]:
    """A tool that refuses the device speaks for all four."""
    for index, tool in enumerate(TOOLS):
        runner.budget.check()
        # A tool may take two shares of what is left, so one hang cannot starve the rest.
        share = runner.budget.left * min(0.9, 2 / (len(TOOLS) - index))
        check = _check(program, tool, runner, experiment, share)
        yield check
        if check.status == "refused":
            return


def _check(
    program: str, tool: str, runner: ExperimentRunner, experiment: Experiment, seconds: float
) -> Check:
    folder = runner.folder.scratch
    # By default the tool gives up on a process that takes 10 s to reach CUDA, as a slow import does.
    wrapper = [program, "--tool", tool, "--target-processes", "all", "--launch-timeout", "0"]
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
    output = runner.folder.output_tail()
    # What the tool says before it has opened its log goes to its standard output.
    check = judge(tool, seen, [read_log(text.splitlines()) for text in texts or [output]])
    log = runner.folder.keep(f"{tool}.log", "\n".join([*texts, output]))
    return replace(check, log=log, command=runner.pasteable(experiment, Instrument(wrapper, variables)))


def judge(tool: str, seen: Observation, logs: list[SanitizerLog]) -> Check:
    """Clean needs proof: the test ran to its end, and no process's summary counts more than API errors."""
    gap = next((log.gap for log in logs if log.gap), "")
    if findings := distinct(finding for log in logs for finding in log.findings):
        return Check(tool, "findings", seen.status, gap, findings)
    if refusal := next((log.refusal for log in logs if log.refusal), None):
        return Check(tool, "refused", seen.status, refusal)
    if seen.status not in ("passed", "failed") or seen.kind in ("crashed", "timed_out"):
        doubt = f"the test did not run to its end: {seen.message}"
    elif any(log.errors is None for log in logs):
        doubt = "the tool printed no summary"
    elif errors := sum(max(0, (log.errors or 0) - log.api_errors) for log in logs):
        doubt = f"the tool counted {errors} errors of an unknown form; read its log"
    else:
        doubt = gap
    calls = sum(log.api_errors for log in logs)
    aside = ""
    if calls:
        aside = f"failed API calls are not findings; its log has {calls:,}"
    return Check(tool, "inconclusive" if doubt else "clean", seen.status, doubt or aside)
