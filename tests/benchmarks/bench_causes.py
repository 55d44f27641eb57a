"""How often `gpuflaky diagnose` finds the cause of a wrong value, in real PyTorch and NumPy on the CPU.

    python tests/benchmarks/bench_causes.py [--real N] [-v]

The command's own investigation, memory fills, comparison meter and settings tracker run on each planted case,
but without pytest: in this process, or in a fork of it where a run would leave something changed. With
`--real`, the last N cases of each kind also go through the command itself.
"""

import argparse
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import pytest
import torch
from planted_causes import planted_cases, seed_everything

from harness import Suite, build_simulated_driver
from pytest_gpuflaky.diagnose.investigation import Investigation
from pytest_gpuflaky.diagnose.verdicts import conclude
from pytest_gpuflaky.ipc.experiments import Observation
from pytest_gpuflaky.values.experiments import ComparisonMeter, MemoryFiller
from pytest_gpuflaky.values.framework_settings import SettingsTracker
from pytest_gpuflaky.values.mismatch import shows_nan

GOAL_RIGHT = 0.9
GOAL_STILL_FAILING = 0.01
FRESH_SEEDS = range(5000, 6000)


def load(case):
    scope = {}
    exec(compile(case.source, "test_it.py", "exec"), scope)
    return scope


def in_a_fork(work):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, pickle.dumps(work()))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(pid, 0)
    return result


def observe(tests, experiment, meter, seed):
    seed_everything(seed)
    changed = ()
    if experiment.before:
        settings = SettingsTracker()
        tests["test_before"]()
        settings.note("test_before")
        changed = settings.changed
        for name in experiment.restore:
            settings.put_back(name)
    allocations = []
    if experiment.fill:
        MemoryFiller(experiment.fill, experiment.fill_at, allocations.append).start()
    meter.begin_test(dict(experiment.widen))
    try:
        tests["test_it"]()
        seen = Observation("passed")
    except Exception as error:
        asserted = isinstance(error, AssertionError)
        seen = Observation("failed", "raised", asserted=asserted, shows_nan=shows_nan(error))
    # The innermost line is enough here. The others are this program's, and differ from run to run.
    comparisons = tuple(each._replace(lines=each.lines[:1]) for each in meter.comparisons)
    return replace(
        seen,
        fillable=True,
        allocations=tuple(allocations),
        changed=changed,
        comparisons=comparisons if experiment.measure else (),
    )


def diagnose_here(case, meter):
    """The cause as a dictionary, or None."""
    tests = load(case)
    entropy = random.Random(case.name)

    def run(experiment):
        seed = entropy.getrandbits(32) if experiment.seed is None else experiment.seed
        if experiment.fill or experiment.before:
            return in_a_fork(lambda: observe(tests, experiment, meter, seed))
        return observe(tests, experiment, meter, seed)

    investigation = Investigation(run)
    investigation.conduct([("test_before",)])
    conclusion = conclude(investigation)
    if conclusion.witness:
        investigation.find_cause(conclusion.verdict, conclusion.witness)
    return investigation.cause and vars(investigation.cause)


def diagnose_for_real(case, suite):
    suite.write("test_it.py", case.source)
    # With the command's own budget, and not the harness's deadline, which a busy machine can reach.
    command = [sys.executable, "-m", "pytest_gpuflaky", "diagnose", "test_it.py::test_it", "--format=json"]
    command.append("--no-sanitizer")
    done = subprocess.run(command, cwd=suite.root, env=suite.environment(), capture_output=True)
    return json.loads(done.stdout)["cause"]


def share_still_failing(case, factor):
    """With the test's own tolerance changed, as its owner would."""
    tests = load(case)
    tests["ATOL"] *= factor
    failures = 0
    for seed in FRESH_SEEDS:
        seed_everything(seed)
        try:
            tests["test_it"]()
        except AssertionError:
            failures += 1
    return failures / len(FRESH_SEEDS)


def is_right(case, cause):
    return (cause["kind"], cause["where"]) == (case.kind, case.where) if cause else case.kind is None


def show(title, results, verbose):
    print(f"\n{title}")
    for case, cause in results:
        if verbose or not is_right(case, cause):
            found = cause and f"{cause['kind']} at {cause['where']}, widen {cause['widen']}"
            print(f"  {'right' if is_right(case, cause) else 'WRONG'}: {case.kind}, {case.name}: {found}")
    for kind, count in Counter(case.kind for case, _ in results).items():
        right = sum(is_right(case, cause) for case, cause in results if case.kind == kind)
        print(f"{kind or 'none of them':<16}{right:>3} of {count}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--real", type=int, default=0, help="cases of each kind to give to the command")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every case")
    options = parser.parse_args()
    torch.set_num_threads(1)  # A fork would lose the others.
    warnings.simplefilter("ignore")
    cases = list(planted_cases())
    meter = ComparisonMeter()
    meter.start(type(pytest.approx(1.0)))
    results = [(case, diagnose_here(case, meter)) for case in cases]
    show("In this process", results, options.verbose)
    if options.real:
        kinds = dict.fromkeys(case.kind for case in cases)
        chosen = [case for kind in kinds for case in [c for c in cases if c.kind == kind][-options.real :]]
        with tempfile.TemporaryDirectory() as scratch:
            driver = build_simulated_driver(Path(scratch))
            suites = (Suite(Path(tempfile.mkdtemp(dir=scratch)), driver) for _ in chosen)
            real = [
                (case, diagnose_for_real(case, suite)) for case, suite in zip(chosen, suites, strict=True)
            ]
        show("Through the command", real, options.verbose)
        results += real

    right = sum(is_right(case, cause) for case, cause in results) / len(results)
    offers = [(case, cause["widen"]) for case, cause in results if cause and cause["widen"]]
    widened_bugs = sum(case.kind != "tolerance" for case, _ in offers)
    failing = max(share_still_failing(case, factor) for case, factor in offers if case.kind == "tolerance")
    print(f"\nright: {right:.0%} (goal: {GOAL_RIGHT:.0%} or more)")
    print(f"bugs that were offered a wider tolerance: {widened_bugs} (goal: none)")
    print(
        f"of {len(FRESH_SEEDS):,} fresh seeds, failing after the worst of {len(offers)} widenings: "
        f"{failing:.1%} (goal: {GOAL_STILL_FAILING:.0%} or less)"
    )
    print(f"processor time of this process: {time.process_time():.0f} s")
    return 0 if right >= GOAL_RIGHT and not widened_bugs and failing <= GOAL_STILL_FAILING else 1


if __name__ == "__main__":
    sys.exit(main())
