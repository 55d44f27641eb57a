import shutil

import pytest

WATCH = """
    import contextlib, ctypes, os
    from unittest import mock
    from pytest_gpuflaky.gpu.blocking import BLOCKING_VARIABLES, BlockingWatch

    NAME = "CUDA_LAUNCH_BLOCKING"
    watch = BlockingWatch()
"""
STEPS = {
    "load": "import simframe as gpu",
    "start": "import simframe as gpu; gpu.is_available()",
    "context": "import simframe as gpu; gpu.run()",
    "second": "ctypes.CDLL('libcuda.so.1').cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)",
    "fault": "with contextlib.suppress(OSError): gpu.run('fault_709')",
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
        ("1", "context delete", True, True),
        ("1", "delete start on", False, True),
        ("1", "putenv start", False, True),
        ("1", "native start", False, False),
        ("1", "patch start unpatch", False, True),
        (None, "on context delete", True, True),
        ("1", "context off fault", True, True),
        ("1", "start off on context", True, True),
        (None, "start on context", False, True),
        (None, "start on", False, True),
        (None, "on", True, True),
    ],
)
def test_agrees_with_the_driver(script, initial, steps, in_force, touched):
    verdict = "seen = watch.in_force(); import simframe as gpu; print((seen, gpu.blocking(), watch.touched))"
    found = script(WATCH, *map(STEPS.get, steps.split()), verdict, CUDA_LAUNCH_BLOCKING=initial)
    assert found == (in_force, in_force, touched)


@pytest.mark.parametrize(
    "steps", ["start delete", "start off context on", "start off fault on", "context off second on"]
)
def test_a_context_made_without_the_variable_may_not_block(script, steps):
    code = WATCH, *map(STEPS.get, steps.split()), "print(watch.in_force())"
    assert script(*code, CUDA_LAUNCH_BLOCKING=1, SIMGPU_COUNT=2) is False


@pytest.mark.parametrize(
    ("library", "variable"),
    [("libamdhip64.so.6", "HIP_LAUNCH_BLOCKING"), ("libascendcl.so", "ASCEND_LAUNCH_BLOCKING")],
)
def test_other_stacks_have_their_own_variable(script, simulated_driver, tmp_path, library, variable):
    shutil.copy(simulated_driver / "libnvidia-ml.so.1", tmp_path / library)
    code = f"""
        from pytest_gpuflaky.gpu.probe import driver_started
        ctypes.CDLL({str(tmp_path / library)!r})
        print((watch.in_force(), driver_started(), BLOCKING_VARIABLES[{variable!r}]))
    """
    assert script(WATCH, code, CUDA_LAUNCH_BLOCKING=1) == (False, True, "1")
    assert script(WATCH, code, **{variable: 1}) == (True, True, "1")


def test_installs_nothing_until_it_is_asked_to_watch(script):
    code = """
        import os, posix, sys
        from pytest_gpuflaky.gpu.blocking import BlockingWatch
        import simframe as gpu

        hooks = []
        sys.addaudithook(lambda event, _: event == "sys.addaudithook" and hooks.append(event))
        watch = BlockingWatch(watch_changes=False)
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        gpu.run()
        watch.in_force()
        del os.environ["CUDA_LAUNCH_BLOCKING"]
        unwatched = len(hooks), watch.touched, watch.in_force()
        watch.watch_changes()
        os.environ["CUDA_LAUNCH_BLOCKING"] = "0"
        print((unwatched, (len(hooks), watch.touched), os.putenv is posix.putenv))
    """
    assert script(code) == ((0, False, True), (1, True), True)
