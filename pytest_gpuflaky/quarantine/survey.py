"""The whole quarantine of a project: the registry's entries, the markers, and the tests that they cover."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.entry import Entry, read_fields
from pytest_gpuflaky.quarantine.matching import Matcher
from pytest_gpuflaky.quarantine.registry import Registry

_OUTPUT_LINES_SHOWN = 12


@dataclass(frozen=True)
class Listing:
    entry: Entry
    place: str
    """The file, and the line where it is known."""
    tests: Sequence[str] | None = None
    """The node ids that it covers; None if the tests were not collected."""


@dataclass(frozen=True)
class Survey:
    nodeids: list[str]
    markers: list[Listing]
    skipped: list[str] = field(default_factory=list)
    """Modules and folders that skipped themselves at collection, as `importorskip` does."""
    broken: dict[str, str] = field(default_factory=dict)
    """Those that could not be collected, each with its error."""


def survey_tests(root: Path, pytest_arguments: Sequence[str] = ()) -> Survey:
    """Collects in another process: markers can be computed, inherited or added by a hook."""
    with tempfile.TemporaryDirectory(prefix="gpuflaky-") as folder:
        output = Path(folder, "survey.json")
        plugins = ["-p", "pytest_gpuflaky", "--no-gpuflaky", "-p", "pytest_gpuflaky.plugin.surveying"]
        options = [f"--gpuflaky-survey={output}", "--collect-only", "-qq"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *plugins, *options, *pytest_arguments],
            cwd=None if pytest_arguments else root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        # 1 and 2: some modules are broken, and the survey names them. 5: there are no tests.
        if done.returncode not in (0, 1, 2, 5) or not output.exists():
            lines = (done.stderr.strip() or done.stdout.strip()).splitlines()[-_OUTPUT_LINES_SHOWN:]
            raise InputError("\n  ".join(["pytest could not collect the tests:", *lines]))
        found = json.loads(output.read_text(encoding="utf-8"))
    markers = [Listing(_marker(**each["table"]), each["place"], each["tests"]) for each in found["markers"]]
    return Survey(found["nodeids"], markers, found["skipped"], found["broken"])


def _marker(test: str, **table: object) -> Entry:
    return Entry(test, source="marker", **read_fields(table))


def list_quarantine(registry: Registry, survey: Survey | None, root: Path) -> list[Listing]:
    file = os.path.relpath(registry.path, root) if registry.path.is_relative_to(root) else str(registry.path)
    listings = [
        Listing(entry, f"{file}:{line}" if line else file)
        for entry, line in zip(registry.entries, registry.lines, strict=True)
    ]
    if survey is None:
        return listings
    matcher = Matcher(dict.fromkeys(registry.entries))
    covered = defaultdict(list)
    for nodeid in survey.nodeids:
        for entry in matcher.covering(nodeid):
            covered[entry].append(nodeid)
    return [replace(listing, tests=covered[listing.entry]) for listing in listings] + survey.markers
