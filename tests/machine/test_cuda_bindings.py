from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("cuda"), reason="needs cuda-bindings")

SUITE = """
    import os
    from concurrent.futures import ThreadPoolExecutor

    import pytest
    from cuda.bindings import driver

    def checked(answer):
        status, *values = answer
        if status:
            raise RuntimeError(f"CUDA error code={int(status)}({checked(driver.cuGetErrorName(status))})")
        return values[0] if values else None

    def launch(number, kernel, synchronize):
        checked(driver.cuInit(0))
        device = checked(driver.cuDeviceGet(number))
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
        function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(b" ")), kernel))
        checked(driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))
        if synchronize:
            checked(driver.cuCtxSynchronize())

    def on_second_card(kernel, synchronize=True):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(launch, 1, kernel, synchronize).result()

    class Healthy:
        def test_healthy(self):
            launch(0, b"ok", True)
            on_second_card(b"ok")

    class TestBefore(Healthy): ...

    def test_never_synchronised():
        on_second_card(b"fault_700", synchronize=False)

    class TestBetween(Healthy): ...

    def test_once():
        first = not os.path.exists("seen")
        open("seen", "w").close()
        on_second_card(b"fault_719" if first else b"ok")

    class TestAfter(Healthy): ...
"""


def test_a_fault_on_another_thread_and_a_second_card(suite):
    suite.write("test_it.py", SUITE)
    result = suite.pytest("--gpuflaky-retries=1", env={"SIMGPU_COUNT": 2, "SIMGPU_EXCLUSIVE": 1})
    assert result.counts == {"passed": 4, "failed": 1}, result
    assert suite.verdicts == {"test_never_synchronised": "broken", "test_once": "flaky"}
    assert [test["attempts"][0]["error"]["code"] for test in suite.record["tests"]] == [700, 719]
    assert not (suite.gpu_state / "xid.0").exists()
