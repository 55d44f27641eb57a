"""`gpuflaky diagnose` under the real compute-sanitizer, on planted bugs that no plain run notices."""

import os
from importlib.util import find_spec

import pytest

from pytest_gpuflaky.diagnose.sanitizer import find_sanitizer

PLANTED = '''
    import cupy

    KERNELS = cupy.RawModule(
        code="""
        extern "C" __global__ void overrun(int *values) { values[threadIdx.x + 1] = 1; }
        extern "C" __global__ void stale(const int *values, int *sum) { *sum = values[0] + values[1]; }
        """,
        options=("-lineinfo",),
    )

    def test_overrun():
        KERNELS.get_function("overrun")((1,), (8,), (cupy.zeros(8, dtype=cupy.int32),))

    def test_stale():
        never_written = cupy.empty(8, dtype=cupy.int32)
        KERNELS.get_function("stale")((1,), (1,), (never_written, cupy.zeros(1, dtype=cupy.int32)))
'''


@pytest.mark.parametrize(
    ("kernel", "tool", "kind"),
    [("overrun", "memcheck", "Invalid __global__ write"), ("stale", "initcheck", "Uninitialized __global__")],
)
def test_a_planted_bug_is_reported_once_with_its_kernel_and_line(card, kernel, tool, kind):
    if not (find_spec("cupy") and find_sanitizer(os.environ)):
        pytest.skip("needs CuPy and compute-sanitizer")
    card.write("test_planted.py", PLANTED)
    result = card.gpuflaky(
        "diagnose", f"test_planted.py::test_{kernel}", "--runs=5", "--budget=200", "--format=json"
    )

    checks = {check["tool"]: check for check in result.json["sanitizer"]}
    if checks["memcheck"]["status"] == "refused":
        pytest.skip(checks["memcheck"]["note"])
    [finding] = [finding for finding in checks[tool]["findings"] if finding["kind"].startswith(kind)]
    assert finding["kernel"].startswith(kernel)
    assert finding["source"].rpartition(":")[2].isdigit()
    assert checks["synccheck"]["status"] == "clean", result
    assert result.status == 1
