"""What a registry adds to collecting 50,000 tests: python tests/benchmarks/bench_registry.py

The goals: 2,000 entries add under 0.3 s, and ten times as many cost at most ten times as much.

Two whole collections differ by more than that from noise alone, so this times the plugin's own work inside a
real pytest process: importing, reading and checking the file, matching, and marking the tests. Garbage
collections that this work sets off are part of it. The figures are CPU time, the median of three runs.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FILES, FUNCTIONS, CASES = 200, 25, 10
TESTS = FILES * FUNCTIONS * CASES
RUNS = 3
GOAL_SECONDS = 0.3

CONFTEST = """
import os, time, pytest
from pytest_gpuflaky.plugin.quarantining import HOLD, Quarantining
from pytest_gpuflaky.settings import resolve_settings

def pytest_configure(config):
    global plugin, seconds
    settings = resolve_settings({}, os.environ, {}, config.rootpath, config.rootpath)
    started = time.process_time()
    plugin = Quarantining(config, settings)
    seconds = time.process_time() - started

def pytest_collection_modifyitems(config, items):
    # Recent versions of pytest make each id on first use, with or without a registry.
    assert all(item.nodeid for item in items)
    started = time.process_time()
    list(plugin.pytest_collection_modifyitems(config, items))
    total = seconds + time.process_time() - started
    print(total, len(items), sum(HOLD in item.stash for item in items), flush=True)
    os._exit(0)
"""


def write_suite(root):
    (root / "pytest.ini").write_text("[pytest]\n")
    (root / "conftest.py").write_text(CONFTEST)
    for file in range(FILES):
        functions = (
            f"@pytest.mark.parametrize('case', range({CASES}))\n"
            f"def test_op_{file}_{function}_cuda(case): pass\n"
            for function in range(FUNCTIONS)
        )
        (root / f"test_{file}.py").write_text("import pytest\n" + "".join(functions))


def write_registry(path, size):
    """Each entry covers one test. A tenth are patterns with no fixed start; a tenth have a condition."""
    lines = ["version = 1", 'issue_url = "https://example.org/issues/{id}"']
    for number in range(size):
        function, case = divmod(number * TESTS // size, CASES)
        file, function = divmod(function, FUNCTIONS)
        start = "*" if number % 10 == 3 else f"test_{file}.py::"
        lines += [
            "\n[[quarantine]]",
            f'test = "{start}test_op_{file}_{function}_cuda[{case}]"',
            f'issue = "#{number}"\nreason = "jit.save loses the context"\nerror = 709\nexpires = 2999-01-01',
        ]
        if number % 10 == 7:
            lines.append('when = { packages = { pytest = ">=8" } }')
    path.write_text("\n".join(lines))


def measure(root, size):
    registry = root / f"{size}.toml"
    if size:
        write_registry(registry, size)
    environ = os.environ | {"GPUFLAKY_REGISTRY": str(registry), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", "-s"]
    samples = []
    for _ in range(RUNS):
        output = subprocess.run(command, cwd=root, env=environ, capture_output=True, text=True, check=True)
        seconds, collected, held = output.stdout.split()
        assert (int(collected), int(held)) == (TESTS, size), output.stdout
        samples.append(float(seconds))
    print(f"{size:>6} entries: {statistics.median(samples):.3f} s ({min(samples):.3f} to {max(samples):.3f})")
    return statistics.median(samples)


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_suite(Path(folder))
        none, small, large = (measure(Path(folder), size) for size in (0, 2_000, 20_000))
    added, ratio = small - none, (large - none) / (small - none)
    print(f"2,000 entries add {added:.3f} s (goal: under {GOAL_SECONDS})")
    print(f"20,000 entries add {ratio:.1f} times as much (goal: at most 10)")
    return 0 if added < GOAL_SECONDS and ratio <= 10 else 1


if __name__ == "__main__":
    sys.exit(main())
