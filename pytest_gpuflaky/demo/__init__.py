"""The demo: write its suite into a folder, and run pytest there."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.gpu.cards import inventory
from pytest_gpuflaky.support import InputError

FRAMEWORKS = {"torch": "PyTorch", "cupy": "CuPy"}
STAND_IN = "stand_in"

_SOURCES = Path(__file__).with_name("suite")
_SIGNATURE = "# Written by `gpuflaky demo`, which overwrites this folder's files.\n"
_FILES = {
    # The suite is not named test_*.py, so that a pytest run in a folder above never collects it.
    "pytest.ini": "[pytest]\npython_files = demo_*.py\n",
    ".gitignore": "*\n",
    "gpuflaky.toml": """version = 1

[[quarantine]]
test = "demo_model.py::TestExport"
issue = "https://example.com/issues/42"
reason = "compiling loses the context"
error = 709
""",
}
_TRIAL_SECONDS = 120


class Tally(NamedTuple):
    healthy: int
    healthy_passed: int
    failed: int


class DemoProject:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.history = folder / ".gpuflaky"
        # The user's own pytest settings, plugins and CI job are no part of the demo.
        self._environ = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_", "GPUFLAKY_", "GITHUB_")) and name not in BLOCKING_VARIABLES
        } | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GPUFLAKY_MODE": "restart"}

    def write(self) -> None:
        if self.folder.exists() and any(self.folder.iterdir()) and not self._is_ours():
            raise InputError(
                f"{self.folder} holds files that are not the demo's. Name a new folder: gpuflaky demo FOLDER"
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, text in _FILES.items():
            (self.folder / name).write_text(_SIGNATURE + text, encoding="utf-8")
        shutil.copyfile(_SOURCES / "demo_model.py", self.folder / "demo_model.py")
        shutil.rmtree(self.history, ignore_errors=True)

    def use(self, device: str) -> None:
        shutil.copyfile(_SOURCES / f"device_{device}.py", self.folder / "device.py")

    def find_real_device(self) -> tuple[str, str] | None:
        """A framework that can really run a kernel here, and the card's name."""
        installed = [name for name in FRAMEWORKS if find_spec(name)]
        if installed:
            cards = inventory(self._environ).cards
        else:
            cards = ()
        if not cards:
            return None
        return next(((name, cards[0].name) for name in installed if self._runs_a_kernel(name)), None)

    def run_pytest(self, *arguments: str) -> Tally | None:
        """pytest writes straight to the terminal. None if it did not get as far as a result."""
        results = self.folder / "results.xml"
        for stale in (results, self.folder / "failed-once"):
            stale.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", *arguments, "--junitxml", results.name]
        status = subprocess.run(command, cwd=self.folder, env=self._environ, check=False).returncode
        if status not in (0, 1) or not results.exists():
            return None
        cases = list(ElementTree.parse(results).iter("testcase"))
        healthy = [case for case in cases if case.get("name", "").startswith("test_sum")]
        return Tally(
            healthy=len(healthy),
            healthy_passed=sum(not _has(case, "failure", "error", "skipped") for case in healthy),
            failed=sum(_has(case, "failure", "error") for case in cases),
        )

    def write_report(self) -> Path:
        report = self.folder / "report.html"
        command = [sys.executable, "-m", "pytest_gpuflaky", "report", "--format", "html", "-o", report.name]
        done = subprocess.run(command, cwd=self.folder, env=self._environ, capture_output=True, check=False)
        if done.returncode:
            raise InputError(f"{report} was not written. {done.stderr.decode(errors='replace').strip()}")
        return report

    def _is_ours(self) -> bool:
        configuration = self.folder / "pytest.ini"
        return configuration.is_file() and configuration.read_bytes().startswith(_SIGNATURE.strip().encode())

    def _runs_a_kernel(self, framework: str) -> bool:
        self.use(framework)
        trial = "import device; assert device.read(device.gather(device.index(0))) == 1"
        try:
            subprocess.run(
                [sys.executable, "-c", trial],
                cwd=self.folder,
                env=self._environ,
                capture_output=True,
                timeout=_TRIAL_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError:
            return False
        return True


def _has(case: ElementTree.Element, *tags: str) -> bool:
    return any(child.tag in tags for child in case)
