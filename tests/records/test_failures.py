"""Every failed test is in the record, with a signature that its next failure will share."""

import json
import re

import pytest

from harness import Suite
from pytest_gpuflaky.records.signatures import text_signature

FAILING = """
    import tempfile, unittest, uuid
    both = pytest.mark.parametrize("n", [3, 4000])

    @both
    def test_values(n): assert list(range(n)) == [str(uuid.uuid4())]

    @both
    def test_addresses(n): raise OSError(f"{object()} in {tempfile.mkdtemp()}: {[-n / 7] * n}")

    @both
    def test_close(n): assert 1 + n / 1000 == pytest.approx(1, abs=1e-3)

    @both
    def test_two_checks(n):
        assert n != 3
        assert n != 4000

    class TestOld(unittest.TestCase):
        def test_text(self): self.assertEqual("abc", uuid.uuid4().hex)

    def test_secret(monkeypatch):
        monkeypatch.setenv("DB_PASSWORD", "Hunter" + "OfTheFixture")
        raise ValueError("x" * 235 + " " + os.environ["DB_PASSWORD"] + " " + "y" * 900)

    def test_unprintable():
        class Odd(Exception):
            def __str__(self): raise TypeError
        raise Odd

    def test_aborts(): os.abort()

    def test_faults(): gpu.run("fault_700")

    @pytest.fixture
    def untidy():
        yield
        raise KeyError("left")

    def test_twice(untidy): assert False

    @pytest.mark.xfail
    def test_expected(): assert False

    def test_passes(): ...
"""


@pytest.fixture(scope="module", params=[(), ("-p", "xdist", "-n", "1")], ids=["plain", "xdist"])
def failures(request, tmp_path_factory, simulated_driver):
    if request.param:
        pytest.importorskip("xdist")
    suite = Suite(tmp_path_factory.mktemp("failing"), simulated_driver)
    suite.write_tests(FAILING)
    suite.pytest("--tb=no", "--gpuflaky-retries=0", *request.param)
    return {failure["nodeid"].split("::")[-1]: failure for failure in suite.record["failures"]}


def test_each_failed_test_is_listed_once_in_order(failures):
    assert [(name.partition("[")[0], failure["kind"]) for name, failure in failures.items()] == [
        *[("test_values", "other")] * 2,
        *[("test_addresses", "other")] * 2,
        *[("test_close", "mismatch")] * 2,
        *[("test_two_checks", "other")] * 2,
        ("test_text", "other"),
        ("test_secret", "other"),
        ("test_unprintable", "other"),
        ("test_aborts", "crash"),
        ("test_faults", "gpu"),
        ("test_twice", "other"),
    ]
    assert "in test_values" in failures["test_values[3]"]["traceback"]


def test_a_signature_follows_the_cause_and_not_the_values(failures):
    signatures = {name: failure["signature"] for name, failure in failures.items()}
    assert [text for text in signatures.values() if re.search(r"\d", text) or not text] == []
    for name in ("test_values", "test_addresses", "test_close"):
        assert signatures[f"{name}[3]"] == signatures[f"{name}[4000]"]
    assert len(set(signatures.values())) == len(signatures) - 3
    assert "KeyError" in signatures["test_twice"]
    assert "abc" not in signatures["test_text"].partition(" at ")[0]


def test_a_mismatch_has_its_size(failures):
    assert [failures[f"test_close[{n}]"]["miss"] for n in (3, 4000)] == pytest.approx([3, 4000])


def test_a_secret_is_masked_while_it_is_set_and_before_the_cut(failures):
    assert "Hunter" not in json.dumps(failures["test_secret"]).replace('\\"Hunter\\"', "")
    assert "***" in failures["test_secret"]["traceback"]


@pytest.mark.parametrize("how", [(), ("-p", "xdist", "-n", "1")], ids=["plain", "xdist"])
def test_another_plugins_rerun_is_recorded_if_it_rescued_the_test(suite, how):
    pytest.importorskip("pytest_rerunfailures")
    pytest.importorskip("xdist")
    suite.write_tests("""
        @pytest.fixture
        def untidy():
            yield
            assert gpu.attempt("teardown") > 1

        def test_port():
            if gpu.attempt("port") == 1: raise OSError(98, "Address already in use")
        def test_late(untidy): ...
        def test_bug(): assert False
    """)
    suite.pytest("-p", "rerunfailures", "--reruns=1", *how)
    record = suite.record
    assert [each["nodeid"][12:] for each in record["rescued"]] == ["test_port", "test_late"]
    assert record["rescued"][0]["signature"] == "OSError: [Errno N] Address already in use"
    assert [each["nodeid"][12:] for each in record["failures"]] == ["test_bug"]
    assert record["processes"][0]["outcomes"] == "..F"


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
def test_the_number_of_failed_subtests_is_no_part_of_a_signature(suite):
    suite.write_tests("""
        @pytest.mark.parametrize("count", [1, 2])
        def test_it(subtests, count):
            for n in range(count):
                with subtests.test(n=n): raise OSError("gone")
    """)
    suite.pytest()
    assert [each["signature"] for each in suite.record["failures"]] == ["OSError: gone"] * 2


def test_a_flood_of_failures_keeps_the_record_small(suite):
    suite.write_tests("""
        @pytest.mark.parametrize("n", range(150))
        def test_it(n): raise ValueError("no " * 9000)
    """)
    suite.pytest("--tb=no")
    assert len(suite.record["failures"]) == 150
    assert (suite.root / "record.json").stat().st_size < 160_000


@pytest.mark.parametrize(
    ("text", "signature"),
    [
        ("\n  timed out after 3.5e-2 s\nmore", "timed out after N s"),
        ("no file '/tmp/tmpabcdefgh/x'", "no file 'N'"),
        ("job 0f3a9c1e-abcd-4bef-beef-0a1b2c3d4e5f at 0x7ffe", "job N at N"),
        ("sizes (1, -2, 3) and (4)", "sizes (N) and (N)"),
    ],
)
def test_numbers_addresses_and_paths_leave_a_signature(text, signature):
    assert text_signature(text) == signature
