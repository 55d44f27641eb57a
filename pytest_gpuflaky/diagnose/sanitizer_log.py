"""Read compute-sanitizer's text log."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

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
    r"Invalid |Uninitialized |Barrier error|Race reported|Potential |Program hit|Leaked |Malloc/Free"
    r"|Host API|Use-(?:after|before)|Deadlock detected|Hardware exception|Out-of-range"
    r"|Misaligned|Illegal|Stack overflow"
)
OFFSET = r"0x[0-9a-f]+"
PLACES = (
    re.compile(rf"{OFFSET} in (?P<source>\S+?:\d+):(?P<kernel>.+)"),  # before CUDA 12.3
    re.compile(rf"{OFFSET} in (?P<kernel>.+)"),
    re.compile(rf"(?P<kernel>.+?)[+:]{OFFSET}(?: in (?P<source>.+:\d+))?"),
    re.compile(r"(?P<kernel>.+) in (?P<source>.+:\d+)"),
)
OLD_FRAME = re.compile(rf"(?:(?P<source>\S+?:\d+):)?(?P<kernel>.+?) \[{OFFSET}\]")


@dataclass(frozen=True)
class Finding:
    kind: str
    kernel: str | None = None
    source: str | None = None
    """`file:line`, if the kernel was built with -lineinfo."""
    count: int = 1


@dataclass
class SanitizerLog:
    findings: list[Finding] = field(default_factory=list)
    errors: int | None = None
    """The count in the summary; None if the tool never got to print one."""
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
            log.gap = heading if GAP.search(heading) else log.gap
        elif FINDING.match(text) or any(line.startswith(("at ", "by thread")) for line in details):
            log.findings.append(_finding(text, details))
        elif REFUSAL.search(text):
            log.refusal = log.refusal or text
        elif GAP.search(text):
            log.gap = log.gap or text
    log.findings = distinct(log.findings)
    return log


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """Each once, and failed API calls last: they are mostly the echo of a fault in a kernel."""
    counts: dict[Finding, int] = {}
    for finding in findings:
        key = replace(finding, count=1)
        counts[key] = counts.get(key, 0) + finding.count
    merged = [replace(finding, count=count) for finding, count in counts.items()]
    return sorted(merged, key=lambda finding: finding.kind.startswith("Program hit"))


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


def _finding(heading: str, details: list[str]) -> Finding:
    places = [re.sub(r" \[[\d,]+ hazards?\]$", "", line) for line in (heading, *details)]
    places = [match[1] for line in places if (match := re.search(r".*(?:^|\)|access) ?\bat (.+)", line))]
    kernel, source = next(filter(None, map(_place, places)), (None, None))
    frames = [line.partition(":")[2].strip() for line in details if line.startswith("Device Frame:")]
    # The place of the fault may be an inlined helper; the kernel is the outermost frame.
    for frame in filter(None, map(_place, frames)):
        kernel, source = frame[0], source or frame[1]
    return Finding(_kind(heading, details), kernel, source)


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
