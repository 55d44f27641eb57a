"""The journal gives back what was written, whatever the sizes and however many processes wrote."""

import random

import pytest

from pytest_gpuflaky.plugin.packing import pack_passed, unpack
from pytest_gpuflaky.process.journal import JournalWriter, Kind, Ledger, entries, payload_at


@pytest.mark.parametrize("seed", range(5))
def test_entries_survive_new_windows_and_new_writers(tmp_path, seed):
    chance, path, written = random.Random(seed), tmp_path / "journal", []
    path.touch()
    ledger = Ledger(path)
    for _ in range(4):
        writer = JournalWriter(path)
        for _ in range(chance.randrange(40)):
            written.append(chance.randbytes(chance.choice([0, 1, 400, 4096, 70_000, 300_000])))
            writer.append(Kind.DONE, len(written) - 1, written[-1])
        writer.append(0, len(written), b"killed before its kind was written")
        writer.close()
        ledger.catch_up()
    with path.open("rb") as file:
        assert [payload_at(file, entry.offset) for entry in entries(file)] == written
    assert bytes(ledger.done) == b"\1" * len(written)


def report(when, **times):
    return pytest.TestReport("a.py::t[1]", ("a.py", 3, "t"), {"t": 1}, "passed", None, when, [], 1.5, **times)


def phases(**of_the_call):
    return [report("setup", start=1.0), report("call", **of_the_call), report("teardown", stop=4.0)]


@pytest.mark.parametrize("sections", [[], [("Captured stdout call", "text \udc80")]])
def test_a_plain_pass_comes_back_equal(sections):
    reports = phases(start=2.0, stop=3.5)
    reports[1].sections = reports[2].sections = sections
    restored, warnings = unpack(pack_passed(reports))
    assert (list(map(vars, restored)), warnings) == (list(map(vars, reports)), [])


@pytest.mark.parametrize(
    "change",
    [
        {"outcome": "failed"},
        {"wasxfail": ""},
        {"user_properties": [("a", 1)]},
        {"keywords": {"added": 1}},
        {"nodeid": "a.py::renamed"},
        {"location": ("b.py", 1, "t")},
        {"when": "setup"},
    ],
)
@pytest.mark.parametrize("position", [1, 2])
def test_anything_more_is_left_to_the_full_packing(change, position):
    reports = phases()
    for name, value in change.items():
        setattr(reports[position], name, value)
    assert pack_passed(reports) is None
