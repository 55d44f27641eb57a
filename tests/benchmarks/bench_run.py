"""What the plugin costs a green run, and what an incident costs, beside the alternatives.

Needs torch (the CPU build will do), pytest-xdist and pytest-isolated:

    python tests/benchmarks/bench_run.py [--tests 2000 20000] [--rounds 5]
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import Suite, build_simulated_driver

FILES, INCIDENTS, ISOLATED_TESTS = 40, 20, 3
PLUGIN = ("-p", "pytest_gpuflaky")
HEAD = """\
import pytest
import torch
import simframe as gpu
from work import work

pytestmark = pytest.mark.skipif(not gpu.is_available(), reason="needs a GPU")
"""
# Notes when a fault is launched, and when the test after it is running.
WORK = """\
import json, os, time
import simframe as gpu

FAULTS = set(json.loads(os.environ.get("FAULTS", "[]")))
OUTPUT = "x" * int(os.environ.get("OUTPUT_BYTES", 0))
NOTED = FAULTS | {number + 1 for number in FAULTS} | {int(os.environ.get("FIRST", 0))}

def work(number):
    if number in NOTED and gpu.attempt(f"test{number}") == 1:
        with open(os.path.join(os.environ["SIMGPU_DIR"], "times"), "a") as times:
            print(number, time.monotonic(), file=times)
        if number in FAULTS:
            os._exit(1) if "KILL_WORKER" in os.environ else gpu.run("fault_709")
    if OUTPUT:
        print(OUTPUT, number)
    gpu.run()
"""
# Runs in the last test process: the memory that only the front and the supervisor hold.
MEMORY = """\
import os, re

def pytest_sessionfinish():
    pid, private = os.getppid(), []
    while pid != int(os.environ["BENCHMARK_PID"]):
        pages = open(f"/proc/{pid}/smaps_rollup").read()
        private.append(sum(map(int, re.findall(r"Private_\\w+: +(\\d+)", pages))))
        pid = int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])
    open("memory", "w").write(str(sum(private[-2:]) / 1024))
"""
# Times the test loop alone, which start-up noise would drown.
LOOP = """\
import time, pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtestloop():
    began = time.process_time()
    result = yield
    open("loop", "w").write(str(time.process_time() - began))
    return result
"""


class Bench:
    def __init__(self, folder, tests):
        self.tests, self.suite = tests, Suite(folder, build_simulated_driver(folder))
        self.suite.env["BENCHMARK_PID"] = os.getpid()
        for name, text in (("work", WORK), ("memory_plugin", MEMORY), ("loop_plugin", LOOP)):
            self.suite.write(f"{name}.py", text)
        each = tests // FILES
        for file in range(FILES):
            numbers = range(file * each, (file + 1) * each)
            self.suite.write(
                f"test_{file:02}.py", HEAD + "".join(f"\ndef test_{n}():\n    work({n})\n" for n in numbers)
            )
        self.faults = [tests * (2 * step + 1) // (2 * INCIDENTS) for step in range(INCIDENTS)]

    def run(self, *arguments, status=0, **env):
        """Returns the wall time, the moment of the launch, and the moments that the tests noted."""
        for path in self.suite.gpu_state.iterdir():
            path.unlink()
        began = time.monotonic()
        command = [sys.executable, "-m", "pytest", "-q", *arguments]
        done = subprocess.run(
            command, cwd=self.suite.root, env=self.suite.environment(env), capture_output=True
        )
        seconds = time.monotonic() - began
        assert done.returncode == status, (done.stdout + done.stderr).decode()[-3000:]
        times = self.suite.gpu_state / "times"
        lines = times.read_text().splitlines() if times.exists() else []
        return seconds, began, {int(number): float(moment) for number, moment in map(str.split, lines)}

    def green(self, *arguments):
        seconds, began, noted = self.run("-p", "loop_plugin", *arguments)
        return seconds, float((self.suite.root / "loop").read_text()), noted[0] - began

    def incidents(self, *arguments, count=INCIDENTS, **how):
        faults = self.faults[:count]
        noted = self.run(*arguments, FAULTS=json.dumps(faults), **how)[2]
        return [noted[number + 1] - noted[number] for number in faults]

    def one_round(self, figures, flip):
        for name, arguments in (("plain", ()), ("plugin", PLUGIN))[:: -1 if flip else 1]:
            wall, loop, launch = self.green(*arguments)
            figures[name].append(wall)
            figures[f"{name} loop"].append(loop)
            figures[f"{name} launch"].append(launch)
        warm = self.incidents(*PLUGIN)
        figures["incident"].append(statistics.median(warm))
        figures["first"].append(warm[0])
        figures["twentieth"].append(warm[-1])
        figures["cold"] += self.incidents(*PLUGIN, "--gpuflaky-start=cold", count=1)
        figures["xdist"] += self.incidents(
            "-p", "xdist", "-n1", "-x", "--maxfail=2", count=1, status=1, KILL_WORKER=1
        )

    def isolated(self):
        """Seconds for each test, from a few: the whole suite would take hours."""

        def seconds(count):
            tests = [f"test_00.py::test_{number}" for number in range(count)]
            return self.run("--isolated", *tests, PYTEST_PLUGINS="pytest_isolated.plugin")[0]

        return (seconds(1 + ISOLATED_TESTS) - seconds(1)) / ISOLATED_TESTS

    def memory(self):
        self.run(*PLUGIN, "-p", "memory_plugin", FAULTS=json.dumps(self.faults[-2:]), OUTPUT_BYTES=10_000)
        return float((self.suite.root / "memory").read_text())


def milliseconds_when_off(rounds=15):
    """Importing the entry point and running its hooks, in a process that has pytest loaded."""
    code = (
        "import time, pytest, _pytest.config as c\n"
        "config = c.get_config(); began = time.perf_counter()\n"
        "import pytest_gpuflaky.plugin as plugin; config.pluginmanager.register(plugin)\n"
        "plugin.pytest_cmdline_main(config); print(time.perf_counter() - began)"
    )
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(rounds)
    )


def measure(tests, rounds):
    """Prints the figures, and returns whether every goal was met."""
    with tempfile.TemporaryDirectory() as folder:
        bench, figures = Bench(Path(folder), tests), defaultdict(list)
        bench.run(*PLUGIN)  # Fills the bytecode caches.
        for number in range(rounds):
            bench.one_round(figures, flip=number % 2)
        isolated, megabytes = bench.isolated(), bench.memory()
    median = {name: statistics.median(values) for name, values in figures.items()}
    green = statistics.median(
        ours / plain for ours, plain in zip(figures["plugin"], figures["plain"], strict=True)
    )
    launch = median["plain launch"]
    print(f"\n{tests:,} tests, medians of {rounds} rounds")
    print(f"  green run: {median['plugin']:.2f} s against {median['plain']:.2f} s, {green:.3f}x (goal 1.05x)")
    print(
        f"  added to each test: {(median['plugin loop'] - median['plain loop']) / tests * 1e6:.0f} us of CPU"
    )
    print(f"  a cold launch, up to its first test: {launch:.2f} s")
    for name, seconds in (
        ("an incident with both rungs (goal 0.33x)", median["incident"]),
        ("the same with --gpuflaky-start=cold", median["cold"]),
        ("xdist's worker restart, with no retry", median["xdist"]),
        ("pytest-isolated, for every test", isolated),
    ):
        print(f"  {name}: {seconds:.2f} s, {seconds / launch:.2f}x")
    growth = median["twentieth"] / median["first"]
    print(f"  the first incident: {median['first']:.2f} s; the twentieth: {growth:.2f}x of it (goal 1.5x)")
    print(f"  private memory of the front and the supervisor: {megabytes:.0f} MB (goal 50 MB)")
    return green <= 1.05 and median["incident"] <= launch / 3 and growth <= 1.5 and megabytes <= 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not all(map(importlib.util.find_spec, ("torch", "xdist", "pytest_isolated"))):
        sys.exit("This needs: pip install torch pytest-xdist pytest-isolated")
    off = milliseconds_when_off()
    print(f"installed but off: {off:.1f} ms (goal 10 ms)")
    met = [measure(tests, options.rounds) for tests in options.tests]
    sys.exit(0 if off < 10 and all(met) else 1)


if __name__ == "__main__":
    main()
