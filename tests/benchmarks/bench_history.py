"""`gpuflaky history pull` of 1,000 runs of 10,000 tests: it grows no faster than the history.

The runs are those of bench_report.py, and the remote is a bare repository on this disk, whose share of the
work is counted too. It takes about 2 GB of temporary disk.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_report import RUNS, add_runs

GOAL_GROWTH = 4.4


def processor_seconds(verb, folder, remote):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    folder.mkdir(exist_ok=True)
    before = used()
    command = [sys.executable, "-m", "pytest_gpuflaky", "history", verb, "--remote", remote]
    subprocess.run(command, cwd=folder, check=True)
    return used() - before


def main():
    with tempfile.TemporaryDirectory() as scratch:
        writer, reader, job, remote = (Path(scratch, name) for name in ("writer", "reader", "job", "remote"))
        subprocess.run(["git", "init", "--quiet", "--bare", remote], check=True)
        subprocess.run(["git", "-C", remote, "config", "uploadpack.allowFilter", "true"], check=True)
        pulls = []
        for numbers in (range(RUNS // 4), range(RUNS // 4, RUNS)):
            shutil.rmtree(reader, ignore_errors=True)
            add_runs(writer, numbers)
            processor_seconds("push", writer, remote)
            pulls.append(processor_seconds("pull", reader, remote))
            print(f"pull of {numbers.stop} runs: {pulls[-1]:.1f} s CPU")
        add_runs(job, [RUNS])
        print(f"push of one more from a new job: {processor_seconds('push', job, remote):.1f} s CPU")
        print(f"pull of that one: {processor_seconds('pull', reader, remote):.1f} s CPU")
        print(f"remote: {sum(file.stat().st_size for file in remote.rglob('*')) / 1e6:.0f} MB")
    print(f"4 times the runs cost {pulls[1] / pulls[0]:.1f} times the CPU (goal: at most {GOAL_GROWTH})")
    return 0 if pulls[1] / pulls[0] <= GOAL_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
