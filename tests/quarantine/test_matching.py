import random
import re

import pytest

from pytest_gpuflaky.quarantine.entry import (
    Entry,
    Matcher,
    ThisMachine,
    literal_test,
    read_conditions,
    read_entry,
)
from pytest_gpuflaky.records.model import Card, Environment


def covers(test, nodeid):
    return bool(Matcher([read_entry({"test": test})]).covering(nodeid))


@pytest.mark.parametrize(
    ("test", "nodeid", "expected"),
    [
        ("tests", "tests/pd/test_a.py::test_b", True),
        ("tests/pd/", "tests/pd/test_a.py::test_b", True),
        ("tests/pd", "tests/pd2/test_a.py::test_b", False),
        ("a.py::TestB", "a.py::TestB::test_c[1]", True),
        ("a.py::TestB::", "a.py::TestB::test_c", True),
        ("a.py::TestB", "a.py::TestBig::test_c", False),
        ("a.py::test_b", "a.py::test_b[x::y/z[0]]", True),
        ("a.py::test_b", "a.py::test_b2", False),
        ("a.py::test_b", "A.py::test_b", False),
        ("a.py::test_b[12]", "a.py::test_b[1]", False),
        ("a.py::test_b[1]", "a.py::test_b[12]", False),
        ("a.py::test_b[1*]", "a.py::test_b[12]", True),
        ("a.py::test_b[1*]", "a.py::test_b1", False),
        ("a.py::test_?", "a.py::test_b", False),
        ("*::TestB", "x/a.py::TestB::test_c", True),
        ("*::TestB", "x/a.py::TestBig::test_c", False),
        ("*", "a.py::test_b", True),
        ("[old]/a.py", "[old]/a.py::test_b[1]", True),
        ("a.py::test_b", "a.py::test_b@gpu0", True),
        ("a.py::test_b[1]", "a.py::test_b[1]@gpu0", True),
        ("a.py::test_b[me]", "a.py::test_b[me@host]", False),
        ("job@2/a.py::test_b", "job@2/a.py::test_b", True),
    ],
)
def test_what_an_entry_covers(test, nodeid, expected):
    assert covers(test, nodeid) is expected


@pytest.mark.parametrize("nodeid", ["a.py::test_op[*]", r"a.py::test_op[\\*-a**b]"])
def test_a_star_in_a_parameter_can_be_meant_literally(nodeid):
    assert covers(literal_test(nodeid + "@group"), nodeid)
    assert not covers(literal_test(nodeid), nodeid.replace("*", "+"))


def test_the_narrowest_entry_comes_first():
    tests = ["t/a.py::B::c[1]", "t/a.py::B::c", "t/a.py::B", "t/a.py", "t", "*::c"]
    found = Matcher(map(Entry, reversed(tests))).covering(tests[0])
    assert [entry.test for entry in found] == tests


def test_many_wildcards_do_not_backtrack():
    assert not covers("*a" * 40 + "*b", "t.py::" + "a" * 5000)


def test_the_index_finds_what_a_regular_expression_finds():
    dice = random.Random(5)

    def name():
        return dice.choice(["test_", "Test", ""]) + "".join(dice.choices("ab_", k=dice.randint(1, 6)))

    def pattern(text):
        for _ in range(dice.randint(1, 3)):
            start = dice.randrange(len(text))
            text = text[:start] + "*" + text[start + dice.randint(0, 12) :]
        return text

    ids = [f"{name()}/{name()}.py::{name()}::{name()}" + dice.choice(["", f"[{name()}]"]) for _ in range(300)]
    entries = [Entry(pattern(dice.choice(ids).rsplit("::", dice.randint(0, 1))[0])) for _ in range(200)]
    regexes = [re.compile(re.escape(entry.test).replace(r"\*", ".*") + r"($|/|::|\[)") for entry in entries]
    matcher = Matcher(entries)
    expected = [tuple(e for e, regex in zip(entries, regexes, strict=True) if regex.match(id)) for id in ids]
    assert sum(map(len, expected)) > len(entries)
    assert list(map(matcher.covering, ids)) == expected


MACHINE = Environment(
    platform="linux",
    machine="aarch64",
    gpus=(Card("GPU-0", "NVIDIA RTX A3000 Laptop GPU", "8.6"), Card("GPU-1", "NVIDIA H100-SXM5-80GB", "9.0")),
    driver="550.54.05",
    cuda="12.4",
    packages={"paddlepaddle-gpu": "3.0.0rc1", "torch": "2.5.1+cu124", "odd": "not-a-version"},
    variables={"UCX_TLS": "cuda", "USE_TF32": "TRUE"},
)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ({"gpu": "A30"}, False),
        ({"GPU": "a3000"}, True),
        ({"gpu": "H100 80gb"}, True),
        ({"gpu": ["A30", "H100"]}, True),
        ({"gpu": "A3000", "compute_capability": ">=9"}, False),
        ({"gpu": "H100", "compute-capability": "sm_90a"}, True),
        ({"compute_capability": 8.6}, True),
        ({"compute_capability": 86}, True),
        ({"compute_capability": "8"}, True),
        ({"compute_capability": ">=10"}, False),
        ({"compute_capability": "<sm_100"}, True),
        ({"driver": "<550"}, False),
        ({"driver": "<=550"}, True),
        ({"driver": ">550"}, False),
        ({"driver": 550}, True),
        ({"driver": "55"}, False),
        ({"driver": "550.54.05"}, True),
        ({"driver": "!=550"}, False),
        ({"cuda": ">= 12.1, < 12.10"}, True),
        ({"cuda": "12.x"}, True),
        ({"cuda": "~=12.5"}, False),
        ({"platform": "Linux"}, True),
        ({"platform": ["win", "macOS"]}, False),
        ({"platform": "ARM64"}, True),
        ({"packages": {"PaddlePaddle_GPU": "<3.1"}}, True),
        ({"packages": {"torch": "<2.5"}}, False),
        ({"packages": {"torch": "2.5"}}, True),
        ({"packages": {"torch": "==2.5.1"}}, True),
        ({"packages": {"odd": "*"}}, True),
        ({"packages": {"odd": "<3"}}, False),
        ({"packages": {"jax": "*"}}, False),
        ({"env": {"USE_TF32": "True", "UCX_TLS": ["rc", "CUDA"]}}, True),
        ({"env": {"USE_TF32": True}}, True),
        ({"env": {"USE_TF32": 0}}, False),
        ({"env": {"UNSET": ""}}, True),
        ({"env": {"UNSET": "*"}}, False),
        ({"gpu": "H100", "driver": "<550"}, False),
    ],
    ids=str,
)
def test_conditions(when, expected):
    assert read_conditions(when).hold_on(MACHINE) is expected


@pytest.mark.parametrize("when", [{"gpu": "A30"}, {"driver": "<550"}, {"cuda": "*"}], ids=str)
def test_a_condition_on_the_gpu_fails_where_there_is_none(when):
    assert not read_conditions(when).hold_on(Environment())


def test_ranks_agree_even_on_a_variable_that_tells_them_apart():
    first_only = read_conditions({"env": {"RANK": 0}})
    assert all(ThisMachine({"RANK": rank, "WORLD_SIZE": "2"}).meets(first_only) for rank in "01")
    assert not ThisMachine({"RANK": "1"}).meets(first_only)
