"""How often `gpuflaky diagnose` is right, and how many runs it needs.

    python tests/benchmarks/bench_diagnose.py [--cases N] [--real N]

Each case is a seeded suite with one planted fault. The investigation that the command uses runs on all of
them against a model of the suite. The first few of each kind are also written out as test files and diagnosed
by the command itself, in real processes on the simulated driver.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from diagnose.planted_cases import HARDER_KINDS, KINDS, diagnose_for_real, diagnose_model, make_case

from harness import Suite, build_simulated_driver

GOAL_RIGHT = 0.95
GOAL_FALSE_RACES = 0.05
GOAL_VICTIM_RUNS = 25


def measure(kind, cases, diagnose):
    """Print a row, and return (right, called a race, runs) for each case."""
    rows = []
    for seed in range(cases):
        case = make_case(kind, seed)
        verdict, culprits, runs = diagnose(case)
        rows.append(((verdict, culprits) == (case.verdict, case.culprits), verdict == "race", runs))
    right, races, runs = zip(*rows, strict=True)
    print(
        f"{kind:<22}{sum(right):>5} of {cases:<6}{sum(races):>6}{statistics.median(runs):>13g}{max(runs):>10}"
    )
    return rows


def share(rows, column):
    return statistics.fmean(row[column] for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=50, help="modelled cases of each kind")
    parser.add_argument("--real", type=int, default=1, help="cases of each kind to run in real processes")
    options = parser.parse_args()

    print(f"{'kind':<22}{'right':>9}{'races':>12}{'median runs':>13}{'most runs':>10}")
    results = {kind: measure(kind, options.cases, diagnose_model) for kind in KINDS}
    print("\nHarder kinds, with no goal")
    for kind in HARDER_KINDS:
        measure(kind, options.cases, diagnose_model)
    real = []
    if options.real:
        print("\nReal processes")
        with tempfile.TemporaryDirectory() as scratch:
            driver = build_simulated_driver(Path(scratch))

            def diagnose(case):
                return diagnose_for_real(case, Suite(Path(tempfile.mkdtemp(dir=scratch)), driver))

            real = [row for kind in KINDS for row in measure(kind, options.real, diagnose)]

    right = min(share(rows, 0) for rows in results.values())
    false_races = share(results["flake"], 1)
    runs = statistics.median(row[2] for row in results["victim"])
    print(f"\nright, in the worst kind: {right:.1%} (goal: {GOAL_RIGHT:.0%} or more)")
    print(f"flakes called races: {false_races:.1%} (goal: {GOAL_FALSE_RACES:.0%} or less)")
    print(f"runs for one culprit among 1,000: {runs:g} (goal: {GOAL_VICTIM_RUNS} or fewer)")
    met = right >= GOAL_RIGHT and false_races <= GOAL_FALSE_RACES and runs <= GOAL_VICTIM_RUNS
    return 0 if met and (not real or share(real, 0) >= GOAL_RIGHT) else 1


if __name__ == "__main__":
    sys.exit(main())
