"""A retry draws the numbers that the failed attempt drew, or else it clears nothing."""

import collections
import importlib.util

import pytest

QUICK = ("--gpuflaky-retries=1", "--gpuflaky-confirm=0")
NOTE = """
def note(name, *numbers): print(name, *numbers, file=open("drawn", "a"), flush=True)
def abort_once():
    if gpu.attempt("abort") == 1:
        os.write(2, b"what():  CUDA error: unspecified launch failure\\n")
        os.abort()
"""


def write(suite, text):
    path = suite.write_tests(text)
    path.write_text(path.read_text() + NOTE)


def draws(suite):
    """By name, what each attempt drew."""
    by_name = collections.defaultdict(list)
    for line in (suite.root / "drawn").read_text().splitlines():
        name, _, numbers = line.partition(" ")
        by_name[name].append(numbers)
    return by_name


def assert_repeated(suite, *names):
    drawn = draws(suite)
    for name in names:
        assert len(drawn[name]) > 1, drawn
        assert len(set(drawn[name])) == 1, drawn


@pytest.mark.parametrize("arguments", [(), ("--gpuflaky-replay=none", "--gpuflaky-start=spawn")], ids=str)
def test_data_from_an_import_a_wide_fixture_and_the_test_is_drawn_again(suite, arguments):
    suite.write("conftest.py", "import numpy\nEARLY = numpy.random.rand()")
    write(
        suite,
        """
        import numpy, random
        from conftest import EARLY
        def draw(): return random.random(), numpy.random.normal(), numpy.random.default_rng().random()
        AT_IMPORT = draw()

        @pytest.fixture(scope="module")
        def model(): return draw()

        def test_first(): draw()
        def test_sets_the_fixture_up(model): draw()
        def test_flaky(model): note("flaky", EARLY, AT_IMPORT, model, draw()); gpu.flake()
        def test_crashes(model): note("crashes", model, draw()); abort_once()
        """,
    )
    result = suite.pytest(*QUICK, *arguments)
    assert (result.status, result.counts) == (0, {"passed": 4}), result
    assert_repeated(suite, "flaky", "crashes")


@pytest.mark.parametrize(
    ("library", "draw"), [("numpy", "numpy.random.rand()"), ("torch", "torch.rand(1).item()")]
)
def test_a_library_that_the_crashing_test_imports_itself(suite, library, draw):
    pytest.importorskip(library)
    write(suite, f"def test_it():\n    import {library}\n    note('it', {draw})\n    abort_once()")
    assert suite.pytest(*QUICK).status == 0
    assert_repeated(suite, "it")


def test_torch_generator_under_an_open_mode(suite):
    pytest.importorskip("torch")
    write(
        suite,
        """
        import torch
        def test_first(): torch.rand(5); torch.set_default_device("meta")
        def test_flaky(): note("flaky", torch.rand(1, device="cpu").item()); gpu.flake()
        """,
    )
    assert suite.pytest(*QUICK, "--gpuflaky-replay=none").status == 0
    assert_repeated(suite, "flaky")


@pytest.mark.parametrize(
    ("drawn_before", "replay", "own_seed", "status"),
    [
        (1000, "none", False, 0),
        # Too far from the seed to be found again. A whole replay gets there by itself.
        (3_000_000, "auto", False, 0),
        (3_000_000, "none", False, 1),
        (3_000_000, "none", True, 0),
    ],
)
def test_paddle_draws_the_same_numbers_or_nothing_is_cleared(suite, drawn_before, replay, own_seed, status):
    if importlib.util.find_spec("paddle") is None:
        pytest.skip("needs paddle")
    write(
        suite,
        f"""
        import paddle
        def test_first(): paddle.rand([{drawn_before}])
        def test_flaky():
            if {own_seed}: paddle.seed(7)
            note("flaky", paddle.rand([1]).item())
            gpu.flake()
        """,
    )
    result = suite.pytest(*QUICK, f"--gpuflaky-replay={replay}")
    assert result.status == status, result
    drawn = draws(suite)["flaky"]
    assert (drawn[0] == drawn[-1]) == (status == 0)
    assert ("the random generator of paddle could not be put back" in result.output) == (status == 1)


def test_hypothesis_tries_the_same_examples(suite):
    pytest.importorskip("hypothesis")
    write(
        suite,
        """
        from hypothesis import given, settings, strategies
        SEEN = []

        @settings(max_examples=5, database=None, deadline=None, derandomize=False)
        @given(strategies.binary(min_size=16, max_size=16))
        def test_it(data):
            SEEN.append(data)
            if len(SEEN) == 5: note("it", SEEN); abort_once()
        """,
    )
    assert suite.pytest(*QUICK).status == 0
    assert_repeated(suite, "it")


def test_a_test_whose_seeded_numbers_depend_on_earlier_tests_is_their_victim(suite):
    suite.write("conftest.py", "import random\nrandom.seed(0)")
    suite.write_tests("""
        import random
        def test_draws(): random.random(); random.random()
        def test_gather(): gpu.run("fault_700" if random.random() < 0.5 else "ok")
    """)
    suite.pytest(*QUICK)
    assert suite.verdicts == {"test_gather": "victim"}


def test_numbers_from_the_system_clear_nothing_but_names_do_no_harm(suite):
    suite.write("data.py", "import os\nPAYLOAD = os.urandom(4)\n")
    write(
        suite,
        """
        import numpy, random, secrets, tempfile, time, uuid
        from data import PAYLOAD as RAW
        DERIVED = RAW * 2

        @pytest.fixture(scope="module")
        def drawn(): return random.Random().random()

        def test_in_the_test(): random.SystemRandom().random(); gpu.flake("a")
        def test_clock(): seed = int(time.time()); numpy.random.seed(seed); gpu.flake('e')
        def test_at_import(): len(DERIVED); gpu.flake("b")
        def test_in_a_fixture(drawn): gpu.flake("c")
        def test_names():
            uuid.uuid4(), secrets.token_hex(), tempfile.mktemp(), random.Random(1)
            generator = random.Random(); generator.seed(7)
            gpu.flake("d")
        def test_finds_the_real_functions(): assert type(os.urandom) is type(len)
        """,
    )
    result = suite.pytest(*QUICK, "--gpuflaky-replay=none")
    held = dict.fromkeys(
        ("test_in_the_test", "test_clock", "test_at_import", "test_in_a_fixture"), "inconclusive"
    )
    assert suite.verdicts == held | {"test_names": "flaky"}, result
    assert result.counts == {"failed": 4, "passed": 2}
    assert "data.py:2 takes random numbers from the system" in suite.recorded("test_at_import")["cause"]


# As much of CuPy as shows when it takes a seed from the system: at the first use of its global generator.
CUPY_GENERATOR = """
    import os
    class RandomState:
        def __init__(self, seed=None): self.seed(seed)
        def seed(self, seed=None): self.number = os.urandom(8) if seed is None else seed
    MADE = []
    def get_random_state():
        MADE[:] = MADE or [RandomState()]
        return MADE[0]
    def seed(seed=None): get_random_state().seed(seed)
"""
CUPY_RANDOM = """
    from cupy.random import _generator
    from cupy.random._generator import RandomState, get_random_state, seed
    def rand(): return _generator.get_random_state().number
"""


@pytest.mark.parametrize(
    ("at_import", "in_the_test", "verdict"),
    [
        ("", "rand()", "inconclusive"),
        ("rand()", "rand()", "inconclusive"),
        ("rand()", "get_random_state().number", "inconclusive"),
        ("", "rand(); seed(7)", "inconclusive"),
        ("seed(7)", "seed(); rand()", "inconclusive"),
        ("", "RandomState()", "inconclusive"),
        ("", "seed(7); rand()", "flaky"),
        ("seed(7)", "rand()", "flaky"),
        ("rand()", "seed(7); rand()", "flaky"),
        ("rand()", "RandomState(7)", "flaky"),
    ],
)
def test_cupy_clears_a_flake_only_with_a_seed(suite, at_import, in_the_test, verdict):
    suite.write("cupy/__init__.py", "")
    suite.write("cupy/random/__init__.py", CUPY_RANDOM)
    suite.write("cupy/random/_generator.py", CUPY_GENERATOR)
    suite.write_tests(f"from cupy.random import *\n{at_import}\ndef test_it(): {in_the_test}; gpu.flake()")
    result = suite.pytest(*QUICK)
    assert suite.verdicts == {"test_it": verdict}, result


def test_tensorflow_clears_a_flake_only_with_a_seed(suite):
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("needs tensorflow")
    suite.write_tests("""
        import tensorflow as tf
        def test_unseeded(): tf.random.normal([2]); gpu.flake("a")
        def test_traced(): tf.function(lambda: tf.random.uniform([2]))(); gpu.flake("b")
        def test_own_generator(): tf.random.Generator.from_non_deterministic_state(); gpu.flake("c")
        def test_draws_nothing(): tf.ones([2]) * 2; gpu.flake("d")
        def test_seeded(): tf.random.set_seed(7); tf.random.normal([2]); gpu.flake("e")
    """)
    result = suite.pytest(*QUICK)
    held = dict.fromkeys(("test_unseeded", "test_traced", "test_own_generator"), "inconclusive")
    assert suite.verdicts == held | {"test_draws_nothing": "flaky", "test_seeded": "flaky"}, result


def test_later_tests_draw_what_they_would_without_the_plugin(suite):
    suite.write("conftest.py", "import numpy, random\nrandom.seed(1)\nnumpy.random.seed(1)")
    write(
        suite,
        """
        import numpy, random
        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            note(n, random.random(), numpy.random.rand())
            if n == 1 and "FAULT" in os.environ: gpu.run("fault_700")
        """,
    )
    suite.plain_pytest()
    suite.pytest("--gpuflaky-retries=0", env={"FAULT": "1"})
    assert_repeated(suite, "0", "1", "2")


def test_unseeded_numbers_still_differ_between_runs_and_between_forks(suite):
    write(
        suite,
        """
        import numpy.random
        def test_it():
            for _ in range(2):
                if not (pid := os.fork()):
                    note("it", numpy.random.default_rng().random()); os._exit(0)
                os.waitpid(pid, 0)
            note("it", numpy.random.default_rng().random()); note("it", numpy.random.rand())
        """,
    )
    suite.pytest()
    suite.pytest()
    assert len(set(draws(suite)["it"])) == 8


def test_a_failure_stands_under_the_id_with_which_it_ran(suite):
    suite.write_tests("""
        SEED = 100 + gpu.attempt("import")

        @pytest.mark.parametrize("size", [8], ids=[str(SEED)])
        def test_other_id(size): gpu.run("fault_700")
    """)
    suite.pytest(*QUICK)
    assert suite.verdicts == {"test_other_id[101]": "broken"}


def test_a_retry_on_a_redrawn_parameter_clears_nothing(suite):
    suite.write_tests("""
        @pytest.mark.parametrize("seed", [100 + gpu.attempt("import")])
        def test_it(seed): gpu.flake()
    """)
    result = suite.pytest(*QUICK)
    assert (result.counts, suite.verdicts) == ({"failed": 1}, {"test_it[101]": "inconclusive"})
