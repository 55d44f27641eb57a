"""Remake docs/report.png. Run `python -m report.screenshot` in tests/."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from report.histories import write_example


def main():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        write_example(Path(folder))
        subprocess.run(
            [sys.executable, "-m", "pytest_gpuflaky", "report", "-o", "report.html"], cwd=folder, check=True
        )
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(Path(folder, "report.html").as_uri())
        above_the_machines = {
            "x": 0,
            "y": 0,
            "width": 1280,
            "height": page.locator("#machines").bounding_box()["y"],
        }
        page.screenshot(
            path=Path(__file__).parents[2] / "docs/report.png", full_page=True, clip=above_the_machines
        )


if __name__ == "__main__":
    main()
