"""Settings as people type them, and as the commands find them."""

import os
import sys
from pathlib import Path

import pytest

from pytest_gpuflaky.cli.project import project_settings
from pytest_gpuflaky.settings import misspelt_settings, resolve_settings
from pytest_gpuflaky.support import InputError

ROOT = Path("/project")


def read(name, typed, root=ROOT):
    return getattr(resolve_settings({}, {}, {f"gpuflaky_{name}": typed}, root, root), name)


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *((name, "10m", 600) for name in ("timeout", "retry_timeout", "replay", "wait", "confirm")),
        ("timeout", "600  # The slowest test takes 400.", 600),
        ("history_days", "365", 365),
        ("history_days", "8w", 56),
        *(("history", typed, None) for typed in (False, "false", "off", "No", "0", "none")),
        ("history", True, ROOT / ".gpuflaky"),
        ("history", "runs#1 ; on the shared disk", ROOT / "runs#1"),
        ("json", "false", None),
        ("variables", '["A", "B_*"]', ("A", "B_*")),
        ("variables", "[\n'A',  # Why.\n'B',\n]", ("A", "B")),
        ("variables", "[]", ()),
        ("retry_on", "[700, 709]", ("700", "709")),
        ("devices", "[0, 1]", (0, 1)),
        ("logs", '["a/*.log", "[bc].log"]', ("/project/a/*.log", "/project/[bc].log")),
        ("logs", "[ab]*.lo[gG]", ("/project/[ab]*.lo[gG]",)),
        ("patterns", "# Ours.\nfault: engine stalled  # On the A30s.", ("fault: engine stalled",)),
        ("patterns", r"fault: engine # \d+ stalled", (r"fault: engine # \d+ stalled",)),
    ],
)
def test_a_value_reads_as_it_was_meant(name, typed, value):
    assert read(name, typed) == value


@pytest.mark.parametrize(
    ("name", "typed", "cure"),
    [
        ("timeout", "0", "above 0, or none"),
        ("wait", "soon", "such as 90"),
        ("history_days", "6m", "whole number of days"),
        ("registry", "false", "path of a file"),
        ("json", "true", "path of a file"),
        ("patterns", '["fault: stalled"]', "no brackets"),
        ("json", "gpuflaky.toml", "would replace"),
        ("json", "test_a.py", "would replace"),
    ],
)
def test_a_value_that_cannot_be_obeyed_is_refused(tmp_path, name, typed, cure):
    (tmp_path / "test_a.py").touch()
    with pytest.raises(InputError, match=cure):
        read(name, typed, tmp_path)


@pytest.mark.parametrize(("pattern", "notices"), [("a # why", 1), ("a  # why", 0), (r"a \# b", 0)])
def test_what_may_be_a_comment_in_a_pattern_is_pointed_out(pattern, notices):
    assert len(misspelt_settings({}, {"gpuflaky_patterns": f"fault: {pattern}"})) == notices


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", "[tool.gpuflaky]\ntimeout = 600"),
        ("pyproject.toml", '[tool."pytest-gpuflaky"]  # Ours.\ngpuflaky_timeout = 600'),
        ("pyproject.toml", "[tool]\ngpuflaky.timeout = 600"),
        ("pyproject.toml", "[tool.ruff]\ngpuflaky_timeout = 600"),
        ("pytest.ini", "[gpuflaky]\ntimeuot = 600"),
        ("setup.cfg", "[tool:gpuflaky]\r\ntimeout: 600"),
    ],
)
def test_a_setting_in_the_wrong_table_is_pointed_out(tmp_path, file, text):
    (tmp_path / file).write_text(text)
    [notice] = misspelt_settings({}, {"timeout": "5"}, tmp_path)
    assert notice.startswith(f"{file}, line 2: ")
    assert "Write it as gpuflaky_timeout" in notice


def test_settings_in_their_places_get_no_notice(tmp_path):
    (tmp_path / "tox.ini").write_text(
        "[testenv]\nsetenv =\n  GPUFLAKY_WAIT=5\n[pytest]\ngpuflaky_timeout = 5"
    )
    (tmp_path / "pyproject.toml").write_text("[tool.gpuflaky.lint]\nstrict = true\n[tool.other]\ntimeout = 1")
    assert misspelt_settings({}, {"gpuflaky_timeout": "5"}, tmp_path) == []


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GPUFLAKY_", "PYTEST_ADDOPTS"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_command_reads_settings_as_the_plugin_does(suite, project, monkeypatch):
    suite.write("pytest.ini", "[pytest]\ngpuflaky_history = unread")
    suite.write("ci.ini", "[pytest]\naddopts = -o gpuflaky_history=overridden\ngpuflaky_history = plain")
    suite.write_tests("def test_it(): pass")
    suite.pytest(env={"PYTEST_ADDOPTS": "-c ci.ini"})
    monkeypatch.setenv("PYTEST_ADDOPTS", "-c ci.ini")
    monkeypatch.chdir(suite.root)
    assert len(list(project_settings().history.glob("*.json"))) == 1


def test_a_command_loads_none_of_the_projects_code(project):
    options = "-p absent --unknown=1 --gpuflaky-auto-quarantine --gpuflaky-wait 2m"
    (project / "pytest.ini").write_text(
        f"[pytest]\naddopts = {options}\npythonpath = src\nrequired_plugins = absent\nminversion = 99"
    )
    (project / "conftest.py").write_text("raise SystemExit")
    before = list(sys.path)
    settings = project_settings()
    assert (settings.auto_quarantine, settings.wait, sys.path) == (True, 120, before)
