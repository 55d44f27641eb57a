"""Time `gpuflaky lint` on 2,000 files of ordinary size. The goal is under five seconds.

The files are the standard library's modules of 100 to 500 lines, so they hold real code. One in four also
gets a hard-wired device, which makes the command build and search its whole syntax tree.
"""

import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

FILES = 2000
GOAL_SECONDS = 5.0
ROUNDS = 3
HARD_WIRED = b"\n\ndef move(batch):\n    return batch.cuda()\n"


def ordinary_modules():
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing", "xml")
    paths = [*library.glob("*.py"), *(path for name in packages for path in (library / name).rglob("*.py"))]
    return [code for code in map(Path.read_bytes, sorted(paths)) if 100 <= code.count(b"\n") <= 500]


def write_project(root):
    lines = 0
    for number, code in zip(range(FILES), itertools.cycle(ordinary_modules())):
        path = root / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(code + (b"" if number % 4 else HARD_WIRED))
        lines += code.count(b"\n")
    return lines


def measure(root):
    """Seconds on the clock, and of CPU in all of the command's processes."""
    command = [sys.executable, "-m", "pytest_gpuflaky", "lint", "--format=json", str(root)]
    before, start = os.times(), time.perf_counter()
    result = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    wall, after = time.perf_counter() - start, os.times()
    if (result["files"], len(result["findings"])) != (FILES, FILES // 4):
        sys.exit(f"Wrong result: {len(result['findings'])} findings in {result['files']} files.")
    return wall, after.children_user + after.children_system - before.children_user - before.children_system


def main():
    with tempfile.TemporaryDirectory() as folder:
        lines = write_project(Path(folder))
        wall, cpu = min(measure(Path(folder)) for _ in range(ROUNDS))
    print(f"{FILES} files, {lines} lines, {os.cpu_count()} cores, best of {ROUNDS}:")
    print(f"{wall:.2f} s ({cpu:.2f} s of CPU), {wall / GOAL_SECONDS:.0%} of the {GOAL_SECONDS:g} s goal")
    return 0 if wall < GOAL_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
