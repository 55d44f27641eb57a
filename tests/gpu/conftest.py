import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import Suite
from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES
from pytest_gpuflaky.gpu.cards import inventory

FAULTS = Path(__file__).with_name("faults")
collect_ignore = ["faults"]


@pytest.fixture(scope="session")
def make_real_suite(tmp_path_factory):
    """Makes scratch projects that run on this machine's own driver."""

    def make():
        if not inventory(os.environ).cards:
            pytest.skip("needs an NVIDIA GPU")
        suite = Suite(tmp_path_factory.mktemp("card"), libraries="")
        suite.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_", "GPUFLAKY_", "GITHUB_")) and name not in BLOCKING_VARIABLES
        } | {"COLUMNS": "160", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return suite

    return make


@pytest.fixture(scope="module", params=["torch", "cupy", "numba", "simulated"])
def framework_suite(request, tmp_path_factory, make_real_suite):
    """A project whose `device` module makes faults. The simulated one checks the scenarios themselves."""
    framework = request.param
    if framework == "simulated":
        suite = Suite(tmp_path_factory.mktemp("simulated"), request.getfixturevalue("simulated_driver"))
    else:
        suite = make_real_suite()
        if not find_spec(framework):
            pytest.skip(f"needs {framework}")
    shutil.copy(FAULTS / f"with_{framework}.py", suite.root / "device.py")
    shutil.copy(FAULTS / "scenarios.py", suite.root / "test_scenarios.py")
    trial = suite.run(sys.executable, "-c", "import device; device.work()")
    if trial.status and framework != "simulated":
        pytest.skip(f"{framework} cannot use the GPU: {trial.stderr.strip().splitlines()[-1:]}")
    return suite
