"""The journal gives back what was written, whatever the sizes and however many processes wrote."""

import random

import pytest

from pytest_gpuflaky.ipc.journal import JournalReader, JournalWriter, Kind, entries, payload_at


@pytest.mark.parametrize("seed", range(5))
def test_entries_survive_new_windows_and_new_writers(tmp_path, seed):
    chance, path, written = random.Random(seed), tmp_path / "journal", []
    path.touch()
    ledger = JournalReader(path)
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
