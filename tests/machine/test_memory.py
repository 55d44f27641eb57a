import random

import pytest

from pytest_gpuflaky.gpu.memory import (
    Reading,
    Shortage,
    find_culprits,
    largest_leaks,
    requested_bytes,
    split_holders,
    starved_skips,
)
from pytest_gpuflaky.gpu.monitor import CardMemory
from pytest_gpuflaky.gpu.nvml import Holder
from pytest_gpuflaky.gpu.probe import CardUsage, Pool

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
        pytest.param([1, (71, 0, 70)], {}, {"2": 70}, id="a cache starves another allocator"),
        pytest.param([(71, 0, 70)], {"request": 5}, {}, id="a cache, and there was room"),
        pytest.param([(71, 0, 70)], {"request": None}, {}, id="a cache, and no size given"),
        pytest.param(
            [(71, 0, 70)], {"retry_at_end": [usage(71, 0, 70)]}, {}, id="a pool that the retry fills too"
        ),
        pytest.param(
            [(61, 0, 60)], {"retry_at_end": [usage(11, 0, 10)]}, {"1": 50}, id="a cache beyond the test's own"
        ),
        pytest.param([77], {"request": 8, "retry_at_end": [usage(77)]}, {}, id="a pool with no counter"),
        pytest.param(
            [51], {"request": 50, "retry_at_end": [usage(51)]}, {"1": 50}, id="the victim leaks too"
        ),
        pytest.param([61], {"retry_at_end": [usage(21)]}, {"1": 60}, id="the victim leaks another amount"),
        pytest.param([21, 61], {"retry_at_end": [usage(21)]}, {"2": 40}, id="a leak beside such a pool"),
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
    assert shortage[:2] == (usage(70), 20 * GIB)
    assert find_culprits(steps, shortage, FREE_BEFORE) == []


@pytest.mark.parametrize(
    ("levels", "shared", "expected"),
    [
        ([1.5, 1.5], False, {}),
        ([3, 3, 8], False, {"3": 5, "1": 2}),
        ([21, 26, 6], False, {"2": 5}),
        ([1, None, 9], False, {}),
        ([(9, 2, 8), (39, 2, 8)], True, {"1": 2}),
        pytest.param([(2, 0, 1), (2, 1 / 32, 1), (2, 1 / 8, 1)], False, {}, id="workspaces"),
        pytest.param([1.5, 1.6, 2.2], False, {}, id="kernels that load at first use"),
        pytest.param([(2, 0, 1), (4, 0, 1)], False, {}, id="a library beside a framework"),
        pytest.param([(2, 0, 1), (2, 0.5, 1)], False, {"2": 0.5}, id="a tensor"),
        pytest.param([1, 77], False, {}, id="a pool takes the card"),
    ],
)
def test_ranks_what_the_tests_left_behind(levels, shared, expected):
    found = largest_leaks(series(*levels), FREE_BEFORE, shared)
    assert found == [(nodeid, amount * GIB) for nodeid, amount in expected.items()]


def changed(steps, position, **fields):
    nodeid, reading = steps[position]
    return [*steps[:position], (nodeid, reading._replace(**fields)), *steps[position + 1 :]]


def test_a_small_amount_counts_where_case_after_case_keeps_it():
    steps = series(*((9, number / 16, 8) for number in range(1, 21)))
    assert largest_leaks(steps, FREE_BEFORE) == []
    cases = [(f"test_it[{nodeid}]", reading) for nodeid, reading in steps]
    assert largest_leaks(cases, FREE_BEFORE, most=1) == [("test_it[1]", GIB // 16)]


def test_the_growth_of_a_pool_that_cannot_be_read_is_no_leak():
    steps = changed(series(1, 61), 2, cards=(usage(61)._replace(has_uncounted_pool=True),))
    assert largest_leaks(steps, FREE_BEFORE) == []
    assert find_culprits(steps, Shortage(steps[2][1].cards[0], 40 * GIB), FREE_BEFORE) == []


def test_a_neighbour_that_arrives_is_no_leak():
    assert largest_leaks(series(1, 6, 46), FREE_BEFORE, ours={"card": 5 * GIB}) == [("2", 5 * GIB)]


@pytest.mark.parametrize(("amount", "is_pool"), [(76, True), (50, False)])
def test_two_workers_that_each_want_the_whole_card_have_a_pool(amount, is_pool):
    assert Shortage(usage(amount + 1), amount * GIB).is_pool_sized(amount * GIB) == is_pool


def test_what_an_unfinished_fixture_took_is_no_leak():
    steps = changed(changed(series(1, 21, 26), 2, fixtures=(7,)), 3, fixtures=(7,))
    assert largest_leaks(steps, FREE_BEFORE) == [("3", 5 * GIB)]


@pytest.mark.parametrize(
    ("levels", "reason", "expected"),
    [
        pytest.param([71, 71, 71], "Tried to allocate 20 GiB", ["1"], id="a leak"),
        pytest.param([71, 71, 71], "not enough GPU memory", ["1"], id="no size given"),
        pytest.param([71, 71, 71], "needs 100 GB of memory", None, id="too large anyway"),
        pytest.param([71, 71, 1], "Tried to allocate 20 GiB", None, id="freed later, as by a fixture"),
        pytest.param([1, 1, 71], "not enough GPU memory", None, id="a later leak"),
    ],
)
def test_names_the_leak_behind_a_skip(levels, reason, expected):
    found = dict(starved_skips(changed(series(*levels), 2, skipped_with=reason), FREE_BEFORE))
    assert (found.get("2") and [kept.nodeids[0] for kept in found["2"]]) == expected


TORCH = "Tried to allocate 4.00 GiB. {} GiB allowed; Of the allocated memory 6.00 GiB is allocated by PyTorch"
CUPY = "Out of memory allocating 4,000 bytes (allocated so far: 6,000 bytes, limit set to: {} bytes)."
XLA = f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {15 * GIB} bytes."


@pytest.mark.parametrize(
    ("text", "xla_pool", "room"),
    [
        (TORCH.format(8), None, 2 * GIB),
        (TORCH.format(50), None, None),
        (TORCH.format(11) + ", and 2.00 GiB is reserved by PyTorch but unallocated", None, 3 * GIB),
        (CUPY.format("9,000"), None, 3000),
        (CUPY.format("18,446,744,073,709,551,615"), None, None),
        pytest.param(XLA, (50, 50, 60), 10 * GIB, id="beyond the limit"),
        pytest.param(XLA, (5, 60, 60), 55 * GIB, id="all of it is reserved"),
        pytest.param(XLA, (30, 40, 60), None, id="the pool could not grow"),
        pytest.param("Tried to allocate 15.00 GiB", (50, 60, 60), None, id="another allocator"),
    ],
)
def test_tells_a_full_pool_from_a_full_card(text, xla_pool, room):
    card = usage(73)._replace(xla_pool=xla_pool and Pool(*(gib * GIB for gib in xla_pool)))
    assert Shortage.among([card], text).room_in_pool_bytes == room


def test_only_a_leak_inside_a_full_pool_explains_it():
    steps = series((9, 0, 8), (9, 6, 8), (39, 6, 8))
    shortage = Shortage.among(steps[-1][1].cards, TORCH.format(8))
    assert find_culprits(steps, shortage, FREE_BEFORE) == [(("2",), 6 * GIB)]


@pytest.mark.parametrize(("in_child", "blamed"), [(False, False), (True, True)])
def test_pytorch_does_not_lack_what_it_has_cached_itself(in_child, blamed):
    steps = series((71, 0, 70))
    text = "Tried to allocate 40.00 GiB, and 70.00 GiB is reserved by PyTorch but unallocated"
    shortage = Shortage.among(steps[-1][1].cards, text, in_child)
    assert bool(find_culprits(steps, shortage, FREE_BEFORE)) == blamed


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
    from pytest_gpuflaky.gpu.monitor import HealthMonitor
    from pytest_gpuflaky.gpu.memory import *
    from pytest_gpuflaky.gpu.probe import ContextProbe
    import simframe as gpu

    probe = ContextProbe()
    meter = MemoryMeter(probe)

    def read():
        reading = pickle.loads(pickle.dumps(meter.read(True)))
        return [[size >> 30 for size in card[1:5]] for card in reading.cards]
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
STATS = (
    "{kind + '_bytes': dict(all=dict(current=n << 30)) for kind, n in (('allocated', 2), ('reserved', 3))}"
)
TORCH_COUNTERS = f"memory_stats_as_nested_dict=lambda card: {STATS}"
JAX = "Fake(local_hardware_id=0, memory_stats=lambda: dict(bytes_in_use=2 << 30, pool_bytes=3 << 30))"


@pytest.mark.parametrize(
    ("name", "module", "expected"),
    [
        ("torch", f"Fake(cuda=Fake(is_initialized=lambda: True, {TORCH_COUNTERS}))", [2, 3]),
        ("torch", f"Fake(cuda=Fake(is_initialized=lambda: False, {TORCH_COUNTERS}))", [0, 0]),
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


def test_marks_the_skips_that_are_for_want_of_gpu_memory(script):
    wanted = ["Insufficient cuda memory", "not enough GPU memory", "needs 20 GB of free memory", "OOM"]
    others = ["Insufficient cpu memory", "needs more shared memory", "memory format is not supported", "slow"]
    code = f"""
        print([meter.note_skip(None, reason) or meter.read().skipped_with for reason in {wanted + others}])
    """
    assert script(METER, code) == wanted + [""] * len(others)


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
