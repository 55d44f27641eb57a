"""A leak through the framework's own allocator, after a test that only fills its pool."""

import ctypes

import device
import pytest

KEPT = []


@pytest.fixture(scope="module")
def most_of_the_card():
    """As the first process found it: a later one may still see what that one held."""
    device.work()
    free = ctypes.c_size_t()
    assert (
        ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t())) == 0
    )
    with open("sizes", "a+") as sizes:
        print(free.value * 6 // 10, file=sizes)
        sizes.seek(0)
        return int(sizes.readline())


def test_frees(most_of_the_card):
    device.allocate(most_of_the_card)


def test_leaks(most_of_the_card):
    KEPT.append(device.allocate(most_of_the_card))


def test_small():
    device.work()


def test_large(most_of_the_card):
    device.allocate(most_of_the_card)


def test_large_too(most_of_the_card):
    device.allocate(most_of_the_card)
