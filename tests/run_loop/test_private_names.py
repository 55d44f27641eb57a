"""With a pytest or an xdist that lacks what a restart needs, the run observes, and says why."""

import shutil
from pathlib import Path

import _pytest
import pytest
import xdist

FLAKY = """
    def test_before(): pass
    def test_flaky(): gpu.flake()
"""


def rename(suite, package, old):
    """Puts a copy of the package, with one name changed, in front of the real one."""
    source = Path(package.__file__).parent
    copy = shutil.copytree(source, suite.root.parent / "changed" / source.name)
    for path in copy.rglob("*.py"):
        if old in (text := path.read_text(encoding="utf-8")):
            path.write_text(text.replace(old, old[:-1] + "_x" + old[-1]), encoding="utf-8")
    suite.env["PYTHONPATH"] += f":{copy.parent}"


@pytest.mark.parametrize("name", ["_excinfo", "xml_key", "_current_line", "call_and_report", "targetfd_save"])
def test_a_needed_name_of_pytest(suite, name):
    rename(suite, _pytest, name)
    suite.write_tests(FLAKY)
    result = suite.pytest("-q", "--junitxml=junit.xml")
    assert (result.status, result.counts, suite.calls("flake")) == (1, {"passed": 1, "failed": 1}, 1), result
    assert f"could not restart or retry: pytest {pytest.__version__} has no _pytest." in result.stdout
    assert name in result.stdout


@pytest.mark.parametrize("name", ["_anonymous", "determine_setup"])
def test_a_name_that_only_enriches_a_report(suite, name):
    rename(suite, _pytest, name)
    suite.write_tests(FLAKY)
    assert suite.pytest().counts == {"passed": 2}
    assert suite.gpuflaky("list").status == 0


def test_an_event_of_xdist(suite):
    rename(suite, xdist, "runtest_protocol_complete")
    suite.write_tests(FLAKY)
    result = suite.pytest("-p", "xdist", "-n1")
    assert (result.status, result.counts, suite.calls("flake")) == (1, {"passed": 1, "failed": 1}, 1), result
    assert "no longer says runtest_protocol_complete" in result.stdout
