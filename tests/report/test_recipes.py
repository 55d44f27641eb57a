"""The workflows in docs/ci.md."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pytest
import yaml

from pytest_gpuflaky.cli import main

PAGE = (Path(__file__).parents[2] / "docs/ci.md").read_text(encoding="utf-8")
RECIPES = {name: text for text, name in re.findall(r"```yaml\n(# (?:\S+/)?(\S+)\n.*?)```", PAGE, re.DOTALL)}


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
@pytest.mark.parametrize("name", ["gpu-tests.yml", "gpu-nightly.yml"])
def test_the_github_workflow_passes_actionlint(tmp_path, name):
    done = subprocess.run(
        ["actionlint", "-"], input=RECIPES[name], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(
    "line", sorted(set(re.findall(r"(?<= )gpuflaky ([a-z][^|>\n]*)", "".join(RECIPES.values()))))
)
def test_each_command_and_its_options_exist(line):
    command, words = main, shlex.split(line)
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), words.pop(0))
    assert command.make_context(command.name, words).args == []


def test_an_expired_entry_stops_no_shard_and_no_unrelated_pull_request():
    github, gitlab = (
        yaml.safe_load(RECIPES["gpu-tests.yml"])["jobs"],
        yaml.safe_load(RECIPES[".gitlab-ci.yml"]),
    )
    assert "needs" not in github["test"]
    assert "gpuflaky check" not in f"{github['test']} {gitlab['gpu-tests']}"
    assert all("gpuflaky check --base" in str(job) for job in (github["check"], gitlab["gpu-check"]))
