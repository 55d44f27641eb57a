import json

import pytest

from pytest_gpuflaky.demo import DemoProject


def test_shows_the_difference_and_writes_a_report(suite):
    summary = suite.root / "summary.md"
    users_own = {"PYTEST_ADDOPTS": "-x", "CUDA_LAUNCH_BLOCKING": 1, "GITHUB_STEP_SUMMARY": summary}
    result = suite.gpuflaky("demo", env={"LD_LIBRARY_PATH": None, "CUDA_VISIBLE_DEVICES": "", **users_own})
    assert result.status == 0, result
    assert "Using a stand-in" in result.stdout
    assert "Without the plugin: 10 of 40 healthy tests passed; 35 failures" in result.stdout
    assert "With the plugin:    40 of 40 healthy tests passed; 3 failures" in result.stdout
    assert "https://example.com/issues/42" in result.stdout

    folder = suite.root / "gpuflaky-demo"
    [record] = folder.glob(".gpuflaky/**/*.json")
    tests = json.loads(record.read_text())["tests"]
    assert [test["verdict"] for test in tests] == ["flaky", "broken", "race", "victim", None]
    assert tests[3]["culprits"] == ["demo_model.py::TestCache::test_resize"]
    assert "TestEmbedding::test_lookup" in (folder / "report.html").read_text(encoding="utf-8")
    assert not summary.exists()
    assert suite.plain_pytest().status == pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.mark.parametrize(
    ("folder", "message"), [(".", "not the demo's"), ("pytest.ini/x", "cannot be written")]
)
def test_refuses_a_folder_that_it_cannot_have(suite, folder, message):
    result = suite.gpuflaky("demo", folder)
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr
    assert [path.read_text() for path in suite.root.iterdir()] == ["[pytest]\n"]


def test_a_second_demo_starts_afresh(tmp_path):
    project = DemoProject(tmp_path)
    project.write()
    project.history.mkdir()
    project.write()
    assert not project.history.exists()


CPU_ONLY = "raise RuntimeError('Torch not compiled with CUDA enabled')"
WORKING = """
    from unittest.mock import MagicMock
    Tensor, int64, full = object, object, MagicMock()
    ones = MagicMock()
    ones().__getitem__().item.return_value = 1
"""


@pytest.mark.parametrize(
    ("torch", "expected"), [(CPU_ONLY, None), (WORKING, ("torch", "Simulated H100 80GB"))]
)
def test_uses_a_framework_only_if_it_runs_a_kernel(suite, script, torch, expected):
    suite.write("site/torch.py", torch)
    suite.write("site/cupy.py", "raise ImportError")
    code = """
        from pathlib import Path
        from pytest_gpuflaky.demo import DemoProject
        project = DemoProject(Path("demo"))
        project.write()
        print(project.find_real_device())
    """
    assert script(code, PYTHONPATH=suite.root / "site") == expected
