"""The classifier's first call, and `gpuflaky explain` on large logs. Times are CPU time, in new processes."""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

FIRST_CALL_GOAL_MS = 15
LOG_GOAL_SECONDS = 10
MEMORY_GOAL_MB = 150
# The time for a whole log, over four times that for its first quarter.
GROWTH_GOAL = 1.25
FAULT = "RuntimeError: CUDA error: an illegal memory access was encountered"
FIRST_CALL = """
import sys, time, pytest, pytest_gpuflaky.errors.model
start = time.process_time()
from pytest_gpuflaky import classify
classify(RuntimeError(sys.argv[1]))
print(1000 * (time.process_time() - start))
"""
CASES = Path(__file__).parents[1] / "errors"
NEAR_MATCHES = (
    "CUDA error: almost cudaErrorNothing CUDA_ERROR_ cuda runtime error ( NCCL WARN Xid ( out of memory "
    "an illegal memory cudaMalloc( Assertion ` block: [ cudaSuccess aclrt CUBLAS_STATUS_ cuMemAlloc "
)


def stamped(lines):
    for number, line in enumerate(lines):
        yield f"2031-05-06T07:08:09.{number:07}Z [rank{number % 8}]: {line}\n"


def endless(make):
    chance = random.Random(1)
    while True:
        yield make(chance)


def word(chance):
    return "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=10))


def passing_test(chance):
    return FAULT if chance.random() < 0.001 else f"tests/test_ops.py::test_{word(chance)}_cuda_float32 PASSED"


def logs():
    """Name, size in MB, and the pieces of the text."""
    cases = [line for path in sorted(CASES.glob("*.txt")) for line in path.read_text("utf-8").splitlines()]
    yield "verbose test run, no two lines alike", 60, stamped(endless(passing_test))
    yield "every line a fault", 60, stamped(endless(lambda _: FAULT))
    yield (
        "every line a fault in another test",
        60,
        endless(lambda c: f"FAILED a.py::test_{word(c)} - {FAULT}\n"),
    )
    yield "every library's messages", 60, stamped(endless(lambda chance: chance.choice(cases)))
    yield "one line of near-matches", 20, endless(lambda chance: f"{word(chance)} {NEAR_MATCHES}")
    yield "one line of 'CUDA error '", 20, endless(lambda _: "CUDA error " * 100)
    yield "every line a fault, in other words each time", 60, endless(lambda c: f"{word(c)}: {FAULT}\n")
    yield (
        "every line a mention, in other words each time",
        60,
        endless(lambda c: f"    raise {word(c)}({FAULT!r})\n"),
    )
    yield "empty lines", 60, endless(lambda _: "\n" * 1000)


def explain(path):
    """CPU seconds and peak megabytes."""
    child = subprocess.Popen(
        [sys.executable, "-m", "pytest_gpuflaky", "explain", path], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert child.returncode in (0, 1)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def first_call_ms(message):
    runs = [float(subprocess.check_output([sys.executable, "-c", FIRST_CALL, message])) for _ in range(7)]
    return sorted(runs)[3]


def write_up_to(path, megabytes, pieces):
    with path.open("ab") as log:
        while log.tell() < megabytes * 1_000_000:
            log.write(next(pieces).encode())


def main():
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, so compiling is no part of these times.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        for message in ("shapes do not match", FAULT, "CUDA error: out of memory"):
            milliseconds = first_call_ms(message)
            missed |= milliseconds > FIRST_CALL_GOAL_MS
            print(f"first call, {message[:40]!r}: {milliseconds:.1f} ms (goal {FIRST_CALL_GOAL_MS})")
        path = Path(folder, "ci.log")
        path.touch()
        explain(path)
        for name, megabytes, pieces in logs():
            path.unlink()
            write_up_to(path, megabytes / 4, pieces)
            quarter, _ = explain(path)
            write_up_to(path, megabytes, pieces)
            seconds, peak = explain(path)
            growth = seconds / (4 * quarter)
            missed |= seconds > LOG_GOAL_SECONDS or peak > MEMORY_GOAL_MB or growth > GROWTH_GOAL
            print(
                f"{megabytes} MB, {name}: {seconds:.1f} s (goal {LOG_GOAL_SECONDS}), "
                f"growth {growth:.2f} (goal {GROWTH_GOAL}), {peak:.0f} MB at most"
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
