import shutil

import pytest

WATCH = """
    import os, ctypes
    from unittest import mock
    from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES, BlockingWatch

    NAME = "CUDA_LAUNCH_BLOCKING"
    watch = BlockingWatch()
"""
STEPS = {
    "load": "import simframe as gpu",
    "start": "import simframe as gpu; gpu.is_available()",
    "ask": "watch.in_force()",
    "on": "os.environ[NAME] = '1'",
    "off": "os.environ[NAME] = '0'",
    "delete": "del os.environ[NAME]",
    "putenv": "os.putenv(NAME, '0')",
    "native": "ctypes.CDLL(None).unsetenv(NAME.encode())",
    "other": "os.environ['OTHER'] = '1'",
    "patch": "patch = mock.patch.dict(os.environ, {NAME: '0'}); patch.start()",
    "unpatch": "patch.stop()",
}


@pytest.mark.parametrize(
    ("initial", "steps", "in_force", "touched"),
    [
        (None, "other start", False, False),
        ("1", "start", True, False),
        ("true", "start", False, False),
        ("1", "load ask off start", False, True),
        ("1", "start delete", True, True),
        ("1", "delete start on", False, True),
        ("1", "putenv start", False, True),
        ("1", "native start", False, False),
        ("1", "patch start unpatch", False, True),
        (None, "on start delete", True, True),
        (None, "start on", False, True),
        (None, "on", True, True),
    ],
)
def test_agrees_with_the_driver(script, initial, steps, in_force, touched):
    verdict = "seen = watch.in_force(); import simframe as gpu; print((seen, gpu.blocking(), watch.touched))"
    found = script(WATCH, *map(STEPS.get, steps.split()), verdict, CUDA_LAUNCH_BLOCKING=initial)
    assert found == (in_force, in_force, touched)


@pytest.mark.parametrize(
    ("library", "variable"),
    [("libamdhip64.so.6", "HIP_LAUNCH_BLOCKING"), ("libascendcl.so", "ASCEND_LAUNCH_BLOCKING")],
)
def test_other_stacks_have_their_own_variable(script, simulated_driver, tmp_path, library, variable):
    shutil.copy(simulated_driver / "libnvidia-ml.so.1", tmp_path / library)
    code = f"""
        from pytest_gpuflaky.gpu.probe import driver_loaded, driver_started
        ctypes.CDLL({str(tmp_path / library)!r})
        print((watch.in_force(), driver_loaded(), driver_started(), BLOCKING_VARIABLES[{variable!r}]))
    """
    assert script(WATCH, code, CUDA_LAUNCH_BLOCKING=1) == (False, True, True, "1")
    assert script(WATCH, code, **{variable: 1}) == (True, True, True, "1")


def test_closing_restores_the_os_module(script):
    code = "import posix; watch.close(); print((os.putenv is posix.putenv, os.unsetenv is posix.unsetenv))"
    assert script(WATCH, code) == (True, True)
