import random

import pytest

from pytest_gpuflaky.gpu.health import CardMemory
from pytest_gpuflaky.gpu.memory import (
    Reading,
    Shortage,
    find_culprits,
    largest_leaks,
    requested_bytes,
    split_holders,
)
from pytest_gpuflaky.gpu.nvml import Holder
from pytest_gpuflaky.gpu.probe import CardUsage

GIB = 1 << 30
FREE_BEFORE = {"card": 79 * GIB}


def usage(used, live=0, pooled=0, uuid="card"):
    return CardUsage(uuid, int(used * GIB), 80 * GIB, int(live * GIB), int(pooled * GIB))


def series(*levels):
    """Test 1 is followed by the first level: GiB in use, (used, live, pooled), () for no context, or None."""

    def cards(level):
        return (usage(*level),) if level and isinstance(level, tuple) else level and (usage(level),)

    return [(str(number), Reading((number, 0), cards(level))) for number, level in enumerate(((), *levels))]


def culprits(*levels, failure=None, request=40, free_before=FREE_BEFORE, **facts):
    steps = series(*levels)
    shortage = Shortage(usage(failure) if failure else steps[-1][1].cards[0], request and request * GIB)
    found = find_culprits(steps, shortage, free_before, **facts)
    return {"+".join(kept.nodeids): round(kept.kept_bytes / GIB) for kept in found}


@pytest.mark.parametrize(
    ("levels", "facts", "expected"),
    [
        pytest.param([61, 61], {}, {"1": 60}, id="the first test"),
        pytest.param([1, 1.5, 61.5], {}, {"3": 60}, id="a trifle is not named"),
        pytest.param([1, 16, 31, 46], {}, {"2": 15, "3": 15, "4": 15}, id="a little each"),
        pytest.param([21, 71, 51], {}, {"2": 50}, id="an older piece is freed"),
        pytest.param([21, 66, 76, 46], {}, {"2": 45}, id="two pieces are freed at once"),
        pytest.param([9, 49, 53, 57, 49], {}, {"1": 8, "2": 40}, id="the latest pieces are freed"),
        pytest.param([61, 1], {}, {}, id="freed again"),
        pytest.param([21, 51], {"retry": [usage(21)]}, {"2": 30}, id="a session's model"),
        pytest.param([31, 51], {"retry": [usage(21)]}, {"1": 30}, id="a model after the leak"),
        pytest.param([61], {"retry": [usage(61)]}, {}, id="only a model"),
        pytest.param([61], {"retry": [usage(1)], "free_before": {}}, {"1": 60}, id="without NVML"),
        pytest.param([61], {"free_before": {"card": 19 * GIB}}, {}, id="a steady neighbour"),
        pytest.param([1, 61], {"ours": []}, {}, id="a neighbour arrives"),
        pytest.param([1, 31, 71], {"ours": [Holder(5, None, 30 * GIB)]}, {}, id="a leak too small to matter"),
        pytest.param([1, 61], {"ours": [Holder(5, None, None)]}, {"2": 60}, id="amounts refused"),
        pytest.param([(71, 0, 70), (71, 60, 70)], {}, {"2": 60}, id="a leak inside a pool"),
        pytest.param([(71, 0, 70)], {}, {}, id="an idle pool"),
        pytest.param([(11, 0, 10), (61, 0, 10)], {}, {"2": 50}, id="a leak beside a pool"),
        pytest.param([1, None, 61], {}, {"2+3": 60}, id="a reading left out"),
        pytest.param([1, 1], {"failure": 61}, {}, id="the test's own"),
        pytest.param([61], {"request": 100}, {}, id="too large anyway"),
        pytest.param([1, 1.5], {"failure": 80, "request": 0.1}, {}, id="the test filled the card"),
        pytest.param([1.9], {"failure": 80, "request": 0.1}, {}, id="a context is no leak"),
        pytest.param([11], {"request": 2}, {}, id="there was room"),
        pytest.param([61], {"request": None}, {"1": 60}, id="no size given"),
        pytest.param([(), (), 61], {"children": [(0.5, 9)]}, {"1": 60}, id="a child"),
        pytest.param([(), ()], {"children": [(1.5, 9)], "failure": 61}, {"2": 60}, id="only children"),
        pytest.param([()], {"children": [(1.5, 9)], "failure": 61}, {}, id="the test's own child"),
        pytest.param([(), 61], {"children": [(-1, 9)]}, {}, id="a child from before the tests"),
        pytest.param(
            [1, 1, 61],
            {"children": [(1.5, 9)], "ours": [Holder(9, None, 60 * GIB)]},
            {"2": 60},
            id="a child that allocates late",
        ),
    ],
)
def test_names_the_tests_that_explain_a_shortage(levels, facts, expected):
    assert culprits(*levels, **facts) == expected


def test_a_leak_on_another_card_explains_nothing():
    steps = [*series(), ("1", Reading((1, 0), (usage(1), usage(61, uuid="other"))))]
    shortage = Shortage.among([usage(61, uuid="other"), usage(70)], "Tried to allocate 20.00 GiB")
    assert shortage == (usage(70), 20 * GIB)
    assert find_culprits(steps, shortage, FREE_BEFORE) == []


@pytest.mark.parametrize(
    ("levels", "shared", "expected"),
    [
        ([1.5, 1.5], False, {}),
        ([3, 3, 8], False, {"3": 5, "1": 2}),
        ([21, 26, 6], False, {"2": 5}),
        ([1, None, 9], False, {}),
        ([(9, 2, 8), (39, 2, 8)], True, {"1": 2}),
    ],
)
def test_ranks_what_the_tests_left_behind(levels, shared, expected):
    found = largest_leaks(series(*levels), FREE_BEFORE, shared)
    assert found == [(nodeid, amount * GIB) for nodeid, amount in expected.items()]


@pytest.mark.parametrize("seed", range(30))
def test_finds_exactly_the_leaks_among_fixtures_that_come_and_go(seed):
    chance = random.Random(seed)
    level, levels, leaks = 1, [1], {}
    for _ in range(8):
        fixture = chance.choice([7, 11, 13])
        levels.append(level := level + fixture)
        if chance.random() < 0.5:
            leak = chance.choice([2, 3, 5])
            levels.append(level := level + leak)
            leaks[str(len(levels))] = leak * GIB
        levels.append(level := level - fixture)
    assert dict(largest_leaks(series(*levels), FREE_BEFORE)) == leaks


def card(holders):
    return CardMemory("card", "", None, None, tuple(Holder(pid, None, size) for pid, size in holders.items()))


@pytest.mark.parametrize(
    ("own", "before", "later", "ours"),
    [
        pytest.param([1], {}, [{}], [1], id="local pids"),
        pytest.param([], {}, [{1: 5, 2: 7}, {2: 7}], [1], id="the other stays"),
        pytest.param([], {}, [{1: 5, 2: 0}, {}], [1], id="the other frees and ends"),
        pytest.param([], {2: 1}, [{}], [1], id="the other came first"),
    ],
)
def test_tells_our_holders_from_others(own, before, later, ours):
    found = split_holders(card({1: 5, 2: 7}), card(before), map(card, later), own)
    assert [[holder.pid for holder in half] for half in found] == [ours, [2]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 8 GiB", 3 << 29),
        ("Out of memory allocating 8,388,608 bytes (allocated so far: 512 bytes).", 8 << 20),
        ("Out of memory error on GPU 1. Cannot allocate 64.000000MB memory on GPU 1", 64 << 20),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.", 4096),
        ("failed to allocate 2.00G (2147483648 bytes) from device", 2 << 30),
        ("Allocation of size 4 G failed", 4 << 30),
        ("CUDA error: out of memory", None),
        ("OOM when allocating tensor with shape[64,3] on GPU 0, which has 8 GiB", None),
    ],
)
def test_reads_the_size_that_was_asked_for(text, expected):
    assert requested_bytes(text) == expected


METER = """
    import os, pickle, subprocess, sys, time
    from types import SimpleNamespace as Fake
    from pytest_gpuflaky.gpu.health import HealthMonitor
    from pytest_gpuflaky.gpu.memory import *
    from pytest_gpuflaky.gpu.probe import ContextProbe
    import simframe as gpu

    probe = ContextProbe()
    meter = MemoryMeter(probe)

    def read():
        reading = pickle.loads(pickle.dumps(meter.read(True)))
        return [[size >> 30 for size in card[1:]] for card in reading.cards]
"""


def test_a_reading_starts_nothing(script, suite):
    code = (
        "loaded = read(), os.listdir(os.environ['SIMGPU_DIR']); gpu.is_available(); print((loaded, read()))"
    )
    assert script(METER, code) == (([], []), [])
    assert not list(suite.gpu_state.glob("context.*"))


def test_reads_each_card_that_has_a_working_context(script):
    code = """
        import ctypes
        kept = gpu.Buffer(60)
        gpu._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 2)
        both = read()
        gpu.launch("fault_700")
        probe.check()
        print((both, read()))
    """
    assert script(METER, code, SIMGPU_COUNT=3) == ([[61, 80, 0, 0], [1, 80, 0, 0]], [[1, 80, 0, 0]])


COUNTERS = "memory_allocated=lambda card: 2 << 30, memory_reserved=lambda card: 3 << 30"
JAX = "Fake(local_hardware_id=0, memory_stats=lambda: dict(bytes_in_use=2 << 30, pool_bytes=3 << 30))"


@pytest.mark.parametrize(
    ("name", "module", "expected"),
    [
        ("torch", f"Fake(cuda=Fake(is_initialized=lambda: True, {COUNTERS}))", [2, 3]),
        ("torch", f"Fake(cuda=Fake(is_initialized=lambda: False, {COUNTERS}))", [0, 0]),
        ("torch", "__import__('unittest.mock').mock.MagicMock()", [0, 0]),
        ("paddle", f"Fake(device=Fake(cuda=Fake({COUNTERS})))", [2, 3]),
        ("paddle", "Fake()", [0, 0]),
        ("cupy", "Fake(get_default_memory_pool=lambda: pool)", [2, 3]),
        ("jax", f"Fake(local_devices=lambda: [{JAX}], started=True)", [2, 3]),
        ("jax", "Fake(local_devices=sys.exit, started=False)", [0, 0]),
    ],
)
def test_asks_a_framework_that_has_started(script, name, module, expected):
    code = f"""
        gpu.run()
        pool = Fake(used_bytes=lambda: 2 << 30, total_bytes=lambda: 3 << 30)
        sys.modules[{name!r}] = module = {module}
        sys.modules["jax._src.xla_bridge"] = Fake(backends_are_initialized=lambda: module.started)
        print(read()[0][2:])
    """
    assert script(METER, code) == expected


@pytest.mark.parametrize(("cost", "fewest", "most"), [(0.00002, 5000, 5000), (0.01, 100, 125)])
def test_takes_fewer_readings_when_they_are_slow(script, cost, fewest, most):
    code = f"""
        now = 1000.0
        def read_memory(_):
            global now
            now += {cost}
            return ()
        time.perf_counter = lambda: now
        meter, taken = MemoryMeter(Fake(read_memory=read_memory)), 0
        for _ in range(5000):
            now += 0.02
            taken += meter.read().cards is not None
        print((taken, meter.read(always=True).cards))
    """
    taken, forced = script(METER, code)
    assert fewest <= taken <= most
    assert forced == ()


@pytest.mark.parametrize(
    "env",
    [{}, {"SIMGPU_HOST_PIDS": 1}, {"SIMGPU_NVML_REFUSES": "memory"}, {"SIMGPU_NVML_REFUSES": "processes"}],
)
def test_names_the_test_that_left_a_server(script, env):
    code = """
        monitor = HealthMonitor(os.environ)
        monitor.start()
        series = [("", meter.read()), ("before", meter.read())]
        serve = "import simframe; kept = simframe.Buffer(60); print(flush=True); input()"
        server = subprocess.Popen([sys.executable, "-c", serve], stdin=-1, stdout=-1)
        series.append(("server", meter.read()))
        server.stdout.readline()
        gpu.run()
        series.append(("innocent", meter.read(True)))

        shortage = Shortage.among(meter.read(True).cards, "Tried to allocate 40.00 GiB")
        with open(f"/proc/{server.pid}/stat") as stat:
            child = int(stat.read().split()[21]), server.pid
        [before], [during] = monitor.memory_at_start(), monitor.memory()
        server.communicate(b"\\n")
        ours, others = split_holders(during, before, monitor.memory(), [os.getpid(), server.pid])
        free = {before.uuid: before.free_bytes} if before.free_bytes else {}
        retry = meter.read(True).cards
        [kept] = find_culprits(series, shortage, free, retry=retry, children=[child], ours=ours)
        print((kept.nodeids, kept.kept_bytes >> 30, others))
    """
    assert script(METER, code, **env) == (("server",), 60, ())


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, (74, [5], False)),
        ({"SIMGPU_EXCLUSIVE": 1}, (74, [5], True)),
        ({"SIMGPU_NVML_REFUSES": "memory"}, (None, [None], False)),
        ({"SIMGPU_NVML_REFUSES": "processes"}, (74, None, False)),
    ],
)
def test_the_monitor_says_who_holds_the_card(script, env, expected):
    code = """
        monitor = HealthMonitor(os.environ)
        monitor.start()
        kept = gpu.Buffer(5)
        [card] = monitor.memory(probe.cards_in_use())
        gib = lambda size: size and size >> 30
        amounts = card.holders and [gib(each.memory_bytes) for each in card.holders]
        print((gib(card.free_bytes), amounts, card.taken))
    """
    assert script(METER, code, SIMGPU_COUNT=2, **env) == expected
