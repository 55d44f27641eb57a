"""What a healthy run pays for the probe and for its provenance, on the simulated driver.

Run with `python tests/benchmarks/bench_machine.py`. Figures are CPU time, the least of five rounds.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from pytest_gpuflaky.gpu.environment import describe_environment, installed_packages
from pytest_gpuflaky.gpu.memory import MemoryMeter
from pytest_gpuflaky.gpu.monitor import HealthMonitor
from pytest_gpuflaky.gpu.probe import ContextProbe

SIMGPU = Path(__file__).parents[1] / "simgpu"


def microseconds(work, number):
    return min(timeit.repeat(work, timer=time.process_time, number=number, repeat=5)) / number * 1e6


def look_for_driver():
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)


def read_all_metadata():
    return {found.name: found.version for found in distributions()}


def measure():
    """Yields a name, its cost and its goal in microseconds, and the cost of the obvious way."""
    probe = ContextProbe()
    yield "probe, no driver loaded", microseconds(probe.check, 5000), 5, microseconds(look_for_driver, 500)
    yield "memory reading, no driver loaded", microseconds(MemoryMeter(probe).read, 500), 20, None
    import simframe

    yield "probe, driver not started", microseconds(probe.check, 5000), 5, None
    simframe.run()
    yield "probe, one context among 8 cards", microseconds(probe.check, 5000), 25, None
    after_teardown = partial(probe.check, True)
    yield "probe after the teardown, one context among 8 cards", microseconds(after_teardown, 5000), 30, None
    meter = MemoryMeter(probe)
    yield "memory reading, one context among 8 cards", microseconds(partial(meter.read, True), 500), 100, None
    yield "package versions", microseconds(installed_packages, 20), 5000, microseconds(read_all_metadata, 1)
    yield (
        "environment, 8 cards",
        microseconds(lambda: describe_environment(SIMGPU, os.environ), 20),
        10_000,
        None,
    )
    monitor = HealthMonitor(os.environ)
    monitor.start()
    yield "look for a lost card, 8 cards", microseconds(monitor.lost, 200), 2000, None


def main():
    if "SIMGPU_DIR" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([SIMGPU / "build", folder], check=True)
            env = {
                "LD_LIBRARY_PATH": folder,
                "SIMGPU_DIR": folder,
                "SIMGPU_COUNT": "8",
                "PYTHONPATH": str(SIMGPU),
            }
            return subprocess.run([sys.executable, __file__], env=os.environ | env, check=False).returncode
    missed = False
    for name, cost, goal, obvious in measure():
        ratio = (
            f", {obvious / cost:.0f} times less than the obvious way ({obvious:.0f} µs)" if obvious else ""
        )
        print(f"{name}: {cost:.1f} µs (goal {goal}){ratio}")
        missed |= cost > goal
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
