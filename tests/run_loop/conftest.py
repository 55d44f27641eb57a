import pytest


@pytest.fixture(params=["auto", "cold", "spawn"])
def each_start(request, suite):
    """Runs a scenario with warm starts, without, and on the path that needs no fork."""
    suite.env["GPUFLAKY_START"] = request.param
    return request.param


@pytest.fixture
def heavy_import(suite):
    """A stand-in for torch, which counts its imports and is imported by the suite's conftest."""
    suite.write("torch.py", "open('imports', 'a').write('.')\n")
    suite.write("conftest.py", "import torch\n")
    return lambda: (suite.root / "imports").stat().st_size
