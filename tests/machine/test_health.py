import pytest

GPU_0 = "GPU-00000000-0000-0000-0000-000000000000"
GPU_1 = "GPU-00000001-0000-0000-0000-000000000001"

MONITOR = """
    import os, threading, time
    from pathlib import Path
    from pytest_gpuflaky.errors.model import GpuError
    from pytest_gpuflaky.gpu.monitor import HealthMonitor

    OUT_OF_MEMORY = GpuError(2, "CUDA_ERROR_OUT_OF_MEMORY", False, "memory")
    monitor = HealthMonitor(os.environ)
    since = time.time()

    def state(name, text=""):
        with Path(os.environ["SIMGPU_DIR"], name).open("a") as file:
            print(text, file=file)

    def examine(*uuids, error=None):
        health = monitor.examine(uuids, error, {1000}, since)
        return health.blames_card, health.lost, "\\n".join(health.notes)
"""


@pytest.mark.parametrize(
    ("name", "text", "blames_card", "note"),
    [
        (
            "xid.0",
            "13 31 43",
            False,
            "Xid 43 (the driver stopped a faulty program), which points at the program",
        ),
        ("xid.0", "31 119", True, "Xid 119"),
        ("xid.0", "48", True, "1 new uncorrectable ECC error."),
        ("xid.0", "63", False, "Xid 63"),
        ("xid.0", "999", False, "Xid 999"),
        ("ecc.0", "2", True, "2 new uncorrectable ECC errors"),
        ("rows.0", "0 1 1 0", True, "remapped a memory row"),
        ("rows.0", "0 0 0 1", True, "failed to remap"),
        ("rows.0", "3 0 1 0", False, ""),
    ],
)
def test_blames_the_card_only_for_its_own_faults(script, name, text, blames_card, note):
    found = script(MONITOR, f"monitor.start(); state({name!r}, {text!r}); print(examine())")
    assert found[:2] == (blames_card, False)
    assert note in found[2]


def test_earlier_damage_is_not_this_attempts(script):
    code = """
        state("xid.0", 48), state("rows.0", "0 2 0 0")
        monitor.start()
        before_the_run = examine()
        state("xid.0", 48)
        monitor.lost()
        since = time.time()
        print((before_the_run, examine()))
    """
    assert script(MONITOR, code) == ((False, False, ""), (False, False, ""))


def test_another_cards_fault_is_not_this_ones(script):
    code = f"""
        monitor.start()
        state("xid.1", 74)
        print([health[0] for health in (examine(), examine({GPU_0!r}), examine({GPU_1!r}))])
    """
    assert script(MONITOR, code, SIMGPU_COUNT=2, CUDA_VISIBLE_DEVICES=0) == [False, False, True]


def test_a_mig_instance_shares_its_cards_fate(script):
    code = """
        monitor.start()
        state("xid.0", 95)
        print(examine("GPU-aaaaaaa1-0000-0000-0000-000000000000")[0])
    """
    assert script(MONITOR, code, SIMGPU_COUNT=2, SIMGPU_MIG=1, CUDA_VISIBLE_DEVICES=1) is True


@pytest.mark.parametrize("consumer", [None, 1])
@pytest.mark.parametrize("visible", ["1", GPU_1])
@pytest.mark.parametrize(
    "steps", ["monitor.start(); state('xid.1', 79)", "state('xid.1', 79); monitor.start()"]
)
def test_notices_a_lost_card(script, steps, visible, consumer):
    env = {"SIMGPU_COUNT": 2, "CUDA_VISIBLE_DEVICES": visible, "SIMGPU_CONSUMER": consumer}
    sentence, health = script(MONITOR, steps, "print((monitor.lost(), examine()[:2]))", **env)
    assert sentence.startswith("GPU 1")
    assert "the machine is at fault" in sentence
    assert health == (True, True)


def test_ignores_the_loss_of_a_hidden_card(script):
    code = "monitor.start(); state('xid.1', 79); print((monitor.lost(), examine()))"
    assert script(MONITOR, code, SIMGPU_COUNT=2, CUDA_VISIBLE_DEVICES=0) == (None, (False, False, ""))


def test_names_who_else_held_memory_but_not_their_arguments(script):
    code = """
        monitor.start()
        state("processes.0", f"1000 {1 << 30}")
        alone = examine(error=OUT_OF_MEMORY)[2]
        state("processes.0", f"7 {2 << 30} 4242 {70 << 30}")
        state("title.4242", "/opt/bin/trainer --api-key hunter2")
        print((alone, examine(error=OUT_OF_MEMORY), examine()))
    """
    alone, (blames_card, _, shared), other_error = script(MONITOR, code)
    assert alone.endswith("had 2.0 GiB of 80.0 GiB in use, and listed no other process.")
    assert shared.endswith("shared with pid 4242 (trainer) with 70.0 GiB, pid 7 with 2.0 GiB.")
    assert not blames_card
    assert other_error == (False, False, "")


@pytest.mark.parametrize("env", [{"SIMGPU_CONSUMER": 1}, {"SIMGPU_NVML_ERROR": 18}, {"SIMGPU_COUNT": 0}])
def test_says_nothing_where_nvml_knows_nothing(script, env):
    code = """
        monitor.start()
        state("xid.0", 48)
        print((examine(), monitor.lost(), monitor.close(), threading.active_count()))
    """
    assert script(MONITOR, code, **env) == ((False, False, ""), None, None, 1)


def test_waits_for_a_stuck_nvml_once_and_resumes_when_it_answers(script):
    code = """
        monitor.start()
        state("stuck.0")
        notes = examine()[2], examine()[2], monitor.lost()
        [stuck] = set(threading.enumerate()) - {threading.current_thread()}
        state("xid.0", 119)
        Path(os.environ["SIMGPU_DIR"], "stuck.0").unlink()
        stuck.join()
        print((notes, examine()[0]))
    """
    (first, second, lost), recovered = script(MONITOR, code)
    assert first == "The card's health is unknown: NVML did not answer within 3 seconds."
    assert second == "The card's health is unknown: NVML is not answering."
    assert (lost, recovered) == (None, True)


def test_the_tests_go_ahead_of_a_slow_nvml_and_an_error_waits_for_it(script):
    code = """
        state("stuck.-1"), state("xid.0", 79)
        monitor.start()
        early = monitor.lost()
        Path(os.environ["SIMGPU_DIR"], "stuck.-1").unlink()
        print((early, examine()[:2], monitor.memory_at_start()))
    """
    assert script(MONITOR, code) == (None, (True, True), ())
