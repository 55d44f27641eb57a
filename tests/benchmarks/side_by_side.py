"""Time two commands by the clock on a machine whose speed keeps changing. Needs Linux and two cores.

They run at once, each with all its processes confined to one core, and keep trading cores. So both meet
the same noise, and neither can hide work on a spare core.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

TURN_SECONDS, POLL_SECONDS = 0.25, 0.01


def threads_under(pid):
    with contextlib.suppress(OSError):  # It may just have ended.
        for task in Path(f"/proc/{pid}/task").iterdir():
            yield int(task.name)
            for child in (task / "children").read_text().split():
                yield from threads_under(child)


def side_by_side(commands, **how):
    """The seconds that each of the two took."""
    cores = sorted(os.sched_getaffinity(0))[-2:]

    def start(command, core):
        return subprocess.Popen(
            command, stdout=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, {core}), **how
        )

    began = traded = time.monotonic()
    running, seconds = [start(*each) for each in zip(commands, cores, strict=True)], {}
    try:
        while len(seconds) < 2:
            time.sleep(POLL_SECONDS)
            for side, process in enumerate(running):
                if side not in seconds and process.poll() is not None:
                    seconds[side] = time.monotonic() - began
                    assert process.returncode == 0, process.args
                    # Cores can share hardware, and the slower command must not get that to itself.
                    running[side] = start([sys.executable, "-c", "while True: pass"], cores[side])
            if time.monotonic() - traded >= TURN_SECONDS:
                traded = time.monotonic()
                cores.reverse()
                for process, core in zip(running, cores, strict=True):
                    for thread in threads_under(process.pid):
                        with contextlib.suppress(ProcessLookupError):
                            os.sched_setaffinity(thread, {core})
    finally:
        for process in running:
            process.kill()
            process.wait()
    return seconds[0], seconds[1]
