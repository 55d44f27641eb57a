"""All that the product assumes about the driver, as one table for the simulator and for a card.

A row's code runs in a new process, and its last line gives the answer. A set allows any of its answers, and
a range any number in it. The results file has each answer, so a run on a card can correct the simulator.
"""

import ast
import os
import sys
import textwrap

import pytest

from pytest_gpuflaky.gpu.cards import visible_device_ids

PRELUDE = """
import os, subprocess, sys, time, timeit
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p, create_string_buffer
import simframe as gpu
from rawcuda import *
from pytest_gpuflaky.gpu.monitor import HealthMonitor
from pytest_gpuflaky.gpu.memory import MemoryMeter
from pytest_gpuflaky.gpu.probe import ContextProbe

sync = cuda.cuCtxSynchronize
query = lambda: cuda.cuStreamQuery(None)
release = lambda: cuda.cuDevicePrimaryCtxRelease_v2(0)
current = lambda: made(cuda.cuCtxGetCurrent).value
ask_count = lambda: cuda.cuDeviceGetCount(byref(c_int()))
ask_current = lambda: cuda.cuCtxGetCurrent(byref(c_void_p()))
ask_state = lambda: cuda.cuDevicePrimaryCtxGetState(0, byref(c_uint()), byref(c_int()))
ask_uuid = lambda: cuda.cuDeviceGetUuid_v2(create_string_buffer(16), 0)
ask_device = lambda: cuda.cuCtxGetDevice(byref(c_int()))
ask_capture = lambda: cuda.cuStreamIsCapturing(None, byref(c_int()))
ask_memory = lambda: cuda.cuMemGetInfo_v2(byref(c_size_t()), byref(c_size_t()))
block = lambda value: os.putenv("CUDA_LAUNCH_BLOCKING", value)
blocks = lambda: launch("fault_700") == 700
gib = lambda size: round(size / 2**30)
microseconds = lambda work: round(min(timeit.repeat(work, number=100)) * 1e4)
probe, monitor = ContextProbe(), HealthMonitor(os.environ)
free = lambda: MemoryMeter(probe).read().cards[0].free_bytes

def in_fork(work):
    return os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else os._exit(work())

def capturing(work, non_blocking=0):
    use_primary(0)
    stream = made(cuda.cuStreamCreate, non_blocking)
    cuda.cuStreamBeginCapture_v2(stream, 0)
    return work(), cuda.cuStreamEndCapture(stream, byref(c_void_p()))

def holder():
    code = "import simframe, sys; kept = simframe.Buffer(2); print(flush=True); sys.stdin.read()"
    child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
    child.stdout.readline()
    return child
"""

CONTRACT = {
    # What the probe's calls answer in each state.
    "loading starts no thread": ("len(os.listdir('/proc/self/task'))", 1),
    "before cuInit": ("ask_count(), ask_current(), ask_state(), ask_device(), sync()", (3,) * 5),
    "with every card hidden": (
        "os.putenv('CUDA_VISIBLE_DEVICES', ''); cuda.cuInit(0), ask_count() != 0",
        (100, True),
    ),
    "with no context": (
        "cuda.cuInit(0); current(), ask_uuid(), ask_device(), ask_memory(), sync(), is_active(0)",
        (None, 0, 201, 201, 201, False),
    ),
    "with a context": ("use_primary(0); ask_device(), ask_capture(), ask_memory(), sync()", (0,) * 4),
    "a retain activates and does not push": (
        "cuda.cuInit(0); made(cuda.cuDevicePrimaryCtxRetain, 0); is_active(0), current()",
        (True, None),
    ),
    "only the last release destroys": (
        "use_primary(0); use_primary(0); release(), is_active(0), release(), is_active(0), sync()",
        (0, True, 0, False, 709),
    ),
    "a release too many fails": ("use_primary(0); release(); release() != 0", True),
    "a primary context keeps its handle": (
        "use_primary(0); first = current(); release(); use_primary(0); current() == first",
        True,
    ),
    "a released context's card": ("use_primary(0); release(); ask_device()", {0, 201, 709}),
    "a reset keeps the references": (
        "use_primary(0); cuda.cuDevicePrimaryCtxReset_v2(0); is_active(0), sync(), release()",
        (False, 709, 0),
    ),
    "a context destroyed by another thread": (
        """
        cuda.cuInit(0); context = made(cuda.cuCtxCreate_v2, 0, 0)
        on_thread(lambda: cuda.cuCtxDestroy_v2(context)); current() == context.value, sync()
        """,
        (True, 709),
    ),
    # Faults.
    **{
        f"{code} is sticky": (f"use_primary(0); launch('fault_{code}'), sync(), sync()", (0, code, code))
        for code in (700, 710, 716, 719)
    },
    "a ruined context can still be named": (
        "use_primary(0); launch('fault_700'); sync(); ask_count(), ask_current(), ask_uuid(), is_active(0)",
        (0, 0, 0, True),
    ),
    "a query shows a fault": (
        "use_primary(0); launch('fault_700'); time.sleep(1); query(), query()",
        (700, 700),
    ),
    "a query shows a destroyed context": ("use_primary(0); release(); query()", 709),
    "a query does not wait": (
        "use_primary(0); launch('hang'); query(), probe.check(), probe.check(after_teardown=True)",
        (600, None, None),
    ),
    "the legacy stream is busy while a blocking one is": (
        "use_primary(0); launch('hang', made(cuda.cuStreamCreate, 0)); query()",
        600,
    ),
    "the probe waits for a non-blocking stream, since CUDA 12.5": (
        """
        use_primary(0); launch("fault_700", made(cuda.cuStreamCreate, 1))
        probe.check(after_teardown=True).code if hasattr(cuda, "cuCtxRecordEvent") else 700
        """,
        700,
    ),
    "a fault on another thread": (
        "on_thread(lambda: (use_primary(0), launch('fault_700'))); current(), probe.check().code",
        (None, 700),
    ),
    "a program's fault does not blame the card": (
        """
        monitor.start(); monitor.memory(); use_primary(0); launch("fault_700"); sync()
        monitor.examine(probe.cards_in_use(), None, (), 0).blames_card
        """,
        False,
    ),
    "two cards: a fault's effect on the other": (
        """
        use_primary(0); first = made(cuda.cuCtxGetCurrent)
        use_primary(1); launch("fault_700"); sync(); cuda.cuCtxSetCurrent(first); sync()
        """,
        {0, 700},
    ),
    "two cards: the probe leaves the unused one alone": (
        "use_primary(0); probe.check(); free(); is_active(1)",
        False,
    ),
    # Stream capture: the call's answer, and then the capture's.
    "asking keeps a capture": ("capturing(ask_capture)", (906, 0)),
    "reading memory keeps a capture": ("capturing(ask_memory)", (0, 0)),
    "the probe keeps a capture that it cannot see": ("capturing(probe.check, non_blocking=1)", (None, 0)),
    "synchronising ends a capture": ("capturing(sync)", (900, 901)),
    # When CUDA_LAUNCH_BLOCKING is read.
    "blocking, set after the load": ("block('1'); use_primary(0); blocks()", True),
    "blocking, set after cuInit": ("cuda.cuInit(0); block('1'); use_primary(0); blocks()", {False, True}),
    "blocking, unset after cuInit": (
        "block('1'); cuda.cuInit(0); block('0'); use_primary(0); blocks()",
        {False, True},
    ),
    "blocking, set after the context": ("use_primary(0); block('1'); blocks()", False),
    "blocking, unset after the context": ("block('1'); use_primary(0); block('0'); blocks()", True),
    # Forking.
    "a fork after the load and a probe can block": (
        "probe.check(); in_fork(lambda: (block('1'), use_primary(0), blocks())[-1])",
        1,
    ),
    "a fork after cuInit has no driver": ("cuda.cuInit(0); in_fork(ask_count)", 3),
    "NVML does not start CUDA": ("monitor.start(); bool(monitor.memory()), ask_count()", (True, 3)),
    # Memory.
    "the free memory follows allocations": (
        "gpu.run(); before = free(); kept = gpu.Buffer(2); during = free(); del kept\n"
        "gib(before - during), gib(before - free())",
        (2, 0),
    ),
    "it follows other processes": (
        "gpu.run(); before = free(); child = holder(); gib(before - free())",
        {2, 3},
    ),
    "out of memory is not sticky": (
        "use_primary(0); cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t(1 << 45)), sync()",
        (2, 0),
    ),
    "NVML agrees on the card and its free memory": (
        """
        monitor.start(); kept = gpu.Buffer(2); [card] = monitor.memory(probe.cards_in_use())
        assert (card.uuid,) == probe.cards_in_use()
        card.free_bytes and gib(card.free_bytes - free())
        """,
        {0, None},
    ),
    "NVML lists a holder, by our pid or the host's": (
        """
        monitor.start(); kept = gpu.Buffer(2); [card] = monitor.memory(probe.cards_in_use())
        card.holders and ("ours" if card.holders[0].pid == os.getpid() else "the host's")
        """,
        {"ours", "the host's", (), None},
    ),
    "milliseconds until a killed process's memory is free": (
        """
        gpu.run(); before = free(); child = holder(); child.kill(); child.wait(); began = time.monotonic()
        while gib(before - free()) and time.monotonic() - began < 31: time.sleep(0.005)
        round((time.monotonic() - began) * 1000)
        """,
        range(30_000),
    ),
    # Costs. The bounds are where the design would have to change.
    "microseconds for a probe": ("gpu.run(); microseconds(probe.check)", range(1000)),
    "microseconds for a memory reading": ("gpu.run(); microseconds(free)", range(20_000)),
    "milliseconds for a context": (
        "round(timeit.timeit(lambda: use_primary(0), number=1) * 1000)",
        range(30_000),
    ),
}


@pytest.mark.parametrize("driver", ["simulated", "card"])
@pytest.mark.parametrize("row", CONTRACT)
def test_the_driver_keeps_its_contract(make_suite, record_testsuite_property, driver, row):
    suite = make_suite(driver)
    if row.startswith("two cards") and driver == "card" and len(visible_device_ids(os.environ)) < 2:
        pytest.skip("needs two cards")
    code, expected = CONTRACT[row]
    *steps, last = map(ast.unparse, ast.parse(textwrap.dedent(code)).body)
    program = "\n".join((PRELUDE, *steps, f"print(repr({last}))"))
    result = suite.run(
        sys.executable, "-c", program, env={"SIMGPU_COUNT": 2} if driver == "simulated" else {}
    )

    assert result.status == 0, result
    answer = ast.literal_eval(result.stdout.splitlines()[-1])
    record_testsuite_property(f"{driver}: {row}", repr(answer))
    assert answer in expected if isinstance(expected, set | range) else answer == expected
