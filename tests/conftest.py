import pytest

from harness import Suite, build_simulated_driver


@pytest.fixture(scope="session")
def simulated_driver(tmp_path_factory):
    """The folder that holds the simulated libcuda and libnvidia-ml."""
    return build_simulated_driver(tmp_path_factory.mktemp("simgpu"))


@pytest.fixture
def suite(tmp_path, simulated_driver):
    return Suite(tmp_path, simulated_driver)
