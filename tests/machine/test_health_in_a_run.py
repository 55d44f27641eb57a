import json

import pytest

NVML = """
    def report(name, text):
        with open(os.path.join(os.environ["SIMGPU_DIR"], name), "a") as file:
            print(text, file=file)
"""


def write_flake(suite, first_attempt):
    suite.write_tests(f"""{NVML}
    def test_once():
        gpu.run()
        if gpu.attempt("once") == 1:
            {first_attempt}

    def test_healthy():
        gpu.run()
    """)


@pytest.mark.parametrize(
    ("first_attempt", "env", "verdict", "note"),
    [
        ('report("xid.0", 119); gpu.run("fault_719")', {}, "hardware", "Xid 119"),
        ('report("xid.0", "13 43"); gpu.run("fault_719")', {}, "flaky", "Xid 43"),
        ('report("ecc.0", 1); gpu.run("fault_700")', {}, "hardware", "1 new uncorrectable ECC error"),
        ('report("xid.1", 119); gpu.run("fault_719")', {"SIMGPU_COUNT": 2}, "flaky", "Xid 31"),
        (
            'report("xid.1", 119); gpu.run("fault_719")',
            {"SIMGPU_COUNT": 2, "SIMGPU_FASTEST": 1},
            "hardware",
            "GPU 1",
        ),
        ('report("xid.0", 119); gpu.run("fault_719")', {"SIMGPU_CONSUMER": 1}, "flaky", ""),
        ('report("stuck.0", ""); gpu.run("fault_719")', {}, "flaky", "health is unknown"),
    ],
    ids=["hardware Xid", "application Xid", "ECC", "other card", "renumbered", "consumer card", "stuck NVML"],
)
def test_the_cards_health_decides_the_verdict(suite, first_attempt, env, verdict, note):
    write_flake(suite, first_attempt)
    result = suite.pytest(env=env)
    assert (result.status, result.counts) == (0, {"passed": 2}), result
    assert suite.verdicts == {"test_once": verdict}
    assert note in json.dumps(suite.recorded("test_once"))


def test_an_error_that_spreads_from_a_bad_second_card_is_hardware(suite):
    fault = 'import rawcuda; rawcuda.use_primary(1); rawcuda.launch("fault_719"); report("xid.1", 95)'
    write_flake(suite, f"{fault}; gpu.synchronize()")
    result = suite.pytest(env={"SIMGPU_COUNT": 2, "SIMGPU_PROCESS_WIDE": 1})
    assert suite.verdicts == {"test_once": "hardware"}, result


def test_a_healthy_run_ends_although_nvml_never_starts(suite):
    (suite.gpu_state / "stuck.-1").touch()
    suite.write_tests("def test_it(): gpu.run()")
    result = suite.pytest()
    assert (result.status, result.counts, suite.record["notices"]) == (0, {"passed": 1}, []), result


def test_out_of_memory_names_the_neighbour(suite):
    write_flake(
        suite,
        'report("processes.0", f"4999999 {70 << 30}"); raise RuntimeError("CUDA error: out of memory")',
    )
    result = suite.pytest("--gpuflaky-wait=0")
    assert suite.verdicts == {"test_once": "environment"}, result
    assert "pid 4999999 with 70.0 GiB." in " ".join(result.stdout.split())


@pytest.mark.parametrize("consumer", [None, 1])
@pytest.mark.parametrize("symptom", ["gpu.run()", 'pytest.skip("no GPU")'])
def test_a_lost_card_stops_the_run_red(suite, symptom, consumer):
    suite.write_tests(f"""{NVML}
    def test_before():
        gpu.run()

    @pytest.mark.parametrize("case", range(20))
    def test_after(case):
        gpu.attempt("after")
        report("xid.0", 79)
        {symptom}
    """)
    result = suite.pytest(env={"SIMGPU_LOSS_BREAKS_CUDA": 1, "SIMGPU_CONSUMER": consumer})
    assert result.status != 0, result
    assert "the machine is at fault" in " ".join(result.stdout.split())
    assert suite.calls("after") == 1


def test_a_card_lost_before_the_run_does_not_let_it_pass_by_skipping(suite):
    (suite.gpu_state / "xid.0").write_text("79\n")
    suite.write_tests("""
        @pytest.mark.skipif(not gpu.is_available(), reason="needs a GPU")
        def test_it():
            gpu.run()
    """)
    result = suite.pytest(env={"SIMGPU_LOSS_BREAKS_CUDA": 1})
    assert result.status != 0, result
    assert "the machine is at fault" in " ".join(result.stdout.split())
