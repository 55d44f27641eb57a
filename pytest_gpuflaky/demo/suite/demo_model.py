"""Four planted problems, one quarantined test, and healthy tests in between."""

from pathlib import Path

import device
import pytest

CACHE = {"row": 0}


class Healthy:
    @pytest.mark.parametrize("size", range(1, 11))
    def test_sum(self, size: int) -> None:
        assert device.sum_of_ones(size) == size


class TestLayers(Healthy): ...


class TestCheckpoint:
    def test_save(self) -> None:
        """Flaky: it fails once, and the file then keeps it from failing again."""
        seen = Path(__file__).with_name("failed-once")
        if not seen.exists():
            seen.touch()
            device.meet_passing_fault()
        assert device.sum_of_ones(3) == 3


class TestLosses(Healthy): ...


class TestEmbedding:
    def test_lookup(self) -> None:
        """A real bug, which surfaces one line after the launch that causes it."""
        rows = device.gather(device.index(10**12))
        assert device.read(rows) == 1


class TestOptimizers(Healthy): ...


class TestLoader:
    def test_prefetch(self) -> None:
        """A race: nothing waits for the stream that fills the index."""
        rows = device.gather(device.index_filled_on_side_stream())
        assert device.read(rows) == 1


class TestCache:
    def test_resize(self) -> None:
        """The culprit: it passes, and leaves a row in the cache that the table no longer has."""
        CACHE["row"] = 10**12


class TestSchedules(Healthy): ...


class TestDecoder:
    def test_step(self) -> None:
        """The victim: it passes alone, so a retry in a fresh process would take it for a flake."""
        assert device.read(device.gather(device.index(CACHE["row"]))) == 1


class TestExport:
    def test_compile(self) -> None:
        """Quarantined in gpuflaky.toml."""
        assert device.sum_of_ones(2) == 2
