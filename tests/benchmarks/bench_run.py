"""What the plugin costs a green run, and what an incident costs, beside the alternatives.

Needs torch (the CPU build will do), pytest-xdist and pytest-isolated:

    python tests/benchmarks/bench_run.py [--tests 2000 20000] [--pairs 15]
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
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))
from side_by_side import side_by_side

from harness import Suite, build_simulated_driver

FILES, INCIDENTS, ISOLATED_TESTS, SHARED_PAIRS = 40, 20, 3, 3
PYTEST, PLUGIN = (sys.executable, "-m", "pytest", "-q"), ("-p", "pytest_gpuflaky")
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
LAST = int(os.environ.get("LAST", -1))
NOTED = FAULTS | {number + 1 for number in FAULTS} | {0}
REPLACED = "KILL_WORKER" in os.environ and gpu.attempt("worker") > 1

def work(number):
    if REPLACED:  # xdist goes on with another test than the next.
        number = LAST
    if number in NOTED and gpu.attempt(f"test{number}") == 1:
        with open(os.path.join(os.environ["SIMGPU_DIR"], "times"), "a") as times:
            print(number, time.monotonic(), file=times)
        if number in FAULTS:
            os._exit(1) if "KILL_WORKER" in os.environ else gpu.run("fault_709")
    assert number != LAST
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
# Times the test loop alone, which start-up noise would drown, and the supervisor, which works beside it.
LOOP = """\
import os, time, pytest

def status(pid):
    return open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtestloop():
    began = time.process_time()
    result = yield
    seconds, name = time.process_time() - began, os.environ["LOOP_FILE"]
    ticks = sum(map(int, status(status(os.getppid())[1])[11:13])) if name == "ours" else 0
    open(name, "w").write(f"{seconds} {ticks / os.sysconf('SC_CLK_TCK')}")
    return result
"""
# With a hook that sees every test, a successor has to build them all before it runs one.
HOOK = "def pytest_collection_modifyitems(items):\n    pass\n"


class CpuSeconds(NamedTuple):
    whole: float
    awaited: float
    loop: float


class Bench:
    def __init__(self, folder, tests):
        self.tests, self.suite = tests, Suite(folder, build_simulated_driver(folder))
        self.suite.env["BENCHMARK_PID"] = os.getpid()
        modules = {"work": WORK, "memory_plugin": MEMORY, "loop_plugin": LOOP, "hook_plugin": HOOK}
        for name, text in modules.items():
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
        command = [*PYTEST, *arguments]
        done = subprocess.run(
            command, cwd=self.suite.root, env=self.suite.environment(env), capture_output=True
        )
        seconds = time.monotonic() - began
        assert done.returncode == status, (done.stdout + done.stderr).decode()[-3000:]
        times = self.suite.gpu_state / "times"
        lines = times.read_text().splitlines() if times.exists() else []
        return seconds, began, {int(number): float(moment) for number, moment in map(str.split, lines)}

    def green_pairs(self, count):
        """Wall times of plain pytest and of the plugin, taking turns to go first, and plain launch times."""
        plain, ours, launches = [], [], []
        for number in range(count):
            for arguments in ((), PLUGIN)[:: -1 if number % 2 else 1]:
                seconds, began, noted = self.run(*arguments)
                (ours if arguments else plain).append(seconds)
                launches += [] if arguments else [noted[0] - began]
        return plain, ours, launches

    def green_side_by_side(self, arguments, count):
        """Ratios by the clock to plain pytest. With no arguments, they show the method's own error."""
        for number in range(count):
            order = -1 if number % 2 else 1
            commands = [PYTEST, (*PYTEST, *arguments)][::order]
            plain, other = side_by_side(commands, cwd=self.suite.root, env=self.suite.environment({}))[
                ::order
            ]
            yield other / plain

    def green_on_one_core(self):
        """For plain pytest, then the plugin. Sharing a core, both meet the same noise."""
        core, runs = {max(os.sched_getaffinity(0))}, {}
        for name, arguments in (("plain", ()), ("ours", PLUGIN)):
            runs[name] = subprocess.Popen(
                [*PYTEST, "-p", "loop_plugin", *arguments],
                cwd=self.suite.root,
                env=self.suite.environment({"LOOP_FILE": name}),
                stdout=subprocess.DEVNULL,
                preexec_fn=lambda: os.sched_setaffinity(0, core),
            )
        for name, process in runs.items():
            _, process.returncode, usage = os.wait4(process.pid, 0)
            assert process.returncode == 0
            loop, supervisor = map(float, (self.suite.root / name).read_text().split())
            whole = usage.ru_utime + usage.ru_stime
            yield CpuSeconds(whole, whole - supervisor, loop)

    def incidents(self, *arguments, faults, status=1, **how):
        """From each fault to the start of the next test. A failure then ends the run."""
        noted = self.run(*arguments, status=status, FAULTS=json.dumps(faults), LAST=faults[-1] + 1, **how)[2]
        return [noted[number + 1] - noted[number] for number in faults]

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


def measure(tests, pairs):
    """Prints the figures, and returns whether every goal was met."""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), tests)
        bench.run(*PLUGIN, "--collect-only")  # Fills the bytecode caches.
        plain, ours, launches = bench.green_pairs(max(3, 30_000 // tests))
        beside = list(bench.green_side_by_side(PLUGIN, pairs))
        control = list(bench.green_side_by_side((), max(1, pairs // 3)))
        shared = [list(bench.green_on_one_core()) for _ in range(SHARED_PAIRS)]
        warm = bench.incidents(*PLUGIN, "-x", faults=bench.faults)
        [hooked] = bench.incidents(*PLUGIN, "-x", "-p", "hook_plugin", faults=bench.faults[:1])
        [cold] = bench.incidents(*PLUGIN, "-x", "--gpuflaky-start=cold", faults=bench.faults[:1])
        [xdist] = bench.incidents(
            "-p", "xdist", "-n1", "--maxfail=2", faults=bench.faults[:1], status=2, KILL_WORKER=1
        )
        isolated, megabytes = bench.isolated(), bench.memory()
    green, launch, incident = map(statistics.median, (beside, launches, warm))
    print(f"\n{tests:,} tests; plain pytest takes {statistics.median(plain):.1f} s")
    for name, ratios in (
        ("green run, side by side (goal 1.05x)", beside),
        ("plain pytest against itself, side by side", control),
        ("green run, one after the other", [one / other for one, other in zip(ours, plain, strict=True)]),
    ):
        spread = f"{len(ratios)} pairs, {min(ratios):.3f}x to {max(ratios):.3f}x"
        print(f"  {name}: {statistics.median(ratios):.3f}x; {spread}")
    for name, part in (("all its processes", "whole"), ("all but the supervisor", "awaited")):
        low, middle, high = sorted(getattr(one, part) / getattr(other, part) for other, one in shared)
        print(f"  CPU time of {name}: {middle:.3f}x; {low:.3f}x to {high:.3f}x")
    each = statistics.median(other.loop for other, _ in shared) / tests * 1e6
    added = statistics.median(one.loop - other.loop for other, one in shared) / tests * 1e6
    print(f"  added to each test: {added:.0f} us, to pytest's own {each:.0f} us")
    print(f"  a cold launch, up to its first test: {launch:.2f} s")
    for name, seconds in (
        ("an incident with both rungs (goal 0.33x)", incident),
        ("the same with a collection hook", hooked),
        ("the same with --gpuflaky-start=cold", cold),
        ("xdist's worker restart, with no retry", xdist),
        ("pytest-isolated, for every test", isolated),
    ):
        print(f"  {name}: {seconds:.2f} s, {seconds / launch:.2f}x")
    growth = warm[-1] / warm[0]
    print(f"  the twentieth incident against the first: {growth:.2f}x (goal 1.5x)")
    print(f"  private memory of the front and the supervisor: {megabytes:.0f} MB (goal 50 MB)", flush=True)
    return green <= 1.05 and incident <= launch / 3 and growth <= 1.5 and megabytes <= 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--pairs", type=int, default=15, help="green runs beside plain pytest")
    options = parser.parse_args()
    if not all(map(importlib.util.find_spec, ("torch", "xdist", "pytest_isolated"))):
        sys.exit("This needs: pip install torch pytest-xdist pytest-isolated")
    off = milliseconds_when_off()
    print(f"installed but off: {off:.1f} ms (goal 10 ms)")
    met = [measure(tests, options.pairs) for tests in options.tests]
    sys.exit(0 if off < 10 and all(met) else 1)


if __name__ == "__main__":
    main()
