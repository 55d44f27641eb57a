"""The workflows in docs/ci.md."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/ci.md").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
@pytest.mark.parametrize("name", ["gpu-tests.yml", "gpu-nightly.yml"])
def test_the_github_workflow_passes_actionlint(tmp_path, name):
    [workflow] = re.findall(rf"```yaml\n(# \.github/workflows/{name}\n.*?)```", PAGE, re.DOTALL)
    done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
