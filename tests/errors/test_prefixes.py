"""Logs behind prefixes that the classifier has never been told of."""

import pytest

from pytest_gpuflaky.errors.classifier import group_errors

PREFIXES = [
    "\x1b_ci;t={n}\a",
    "May {n:2} 07:08:09 box runner[{n}]: ",
    "#4 {n}.25 ",
    "pod/gpu-tests-x7k/main ",
    "07:08:{n:02} 01O ",
    "shard {n}> ",
    "<{n}>build|",
    "+{n}s INFO job.output ",
    "(Engine pid={n}) ERROR 05-06 07:08:09 [core.py:{n}] ",
]
MENTIONS = '''\
================ FAILURES ================
    def test_it():
        """It once gave
        RuntimeError: CUDA error: misaligned address
        """
        # and CUDA error: an illegal memory access was encountered
        with pytest.raises(RuntimeError, match="CUDA out of memory"):
>           assert text == wanted
E           assert 'a' == 'b'
E             CUDA error: device-side assert triggered

Traceback (most recent call last):
  File "a.py", line 3, in main
    report(CUDA_ERROR_LAUNCH_FAILED, 3) or stop
ValueError: bad shape
message    = 'CUDA error 999'
KeyError: 'CUDA_ERROR_ASSERT'
SKIPPED [1] test_a.py:9: CUDA error: misaligned address
XFAIL test_a.py::test_b - CUDA error: misaligned address
'''
ERROR = "OSError: (External) CUDA error(709), context is destroyed."


def behind(prefix, text):
    return [prefix.format(n=number) + line + "\n" for number, line in enumerate(text.splitlines(), 1)]


def messages(lines):
    return [group.error.message for group in group_errors(lines)]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_only_the_error_is_found_and_it_is_shown_without_the_prefix(prefix):
    assert messages(behind(prefix, MENTIONS)) == []
    assert messages(behind(prefix, MENTIONS + ERROR)) == [ERROR]


def test_each_job_in_one_log_may_have_its_own_prefix():
    assert messages([line for prefix in PREFIXES for line in behind(prefix, MENTIONS + ERROR)]) == [ERROR]


@pytest.mark.parametrize("prefix", [*PREFIXES[:3], "07:08:{n:02}Z stdout F "])
def test_a_prefix_is_found_where_the_lines_merely_share_it(prefix):
    assert messages(behind(prefix, "starting\nstarted\nwanted = CUDA_ERROR_ASSERT\ndone")) == []


@pytest.mark.parametrize(
    "start", ["SKIPPED [1] a.py:3: ", "KeyError: 3: ", "# 1. ", "step 3: expected ", "raise "]
)
def test_what_many_lines_say_alike_is_no_prefix(start):
    errors = ("CUDA error: misaligned address", "CUDA out of memory", "cudaErrorAssert", "hipErrorNoDevice")
    assert messages([f"{start}{error}\n" for error in errors[:2]]) == []
    assert messages([f"{start}{error}\n" for error in errors]) == []


@pytest.mark.parametrize(
    "prefix", ["May  6 07:08:{n:02} gpu-box run[7]: ", "cuda_tests  | ", "[Test GPU] ", "localhost {n}: "]
)
def test_the_name_of_a_host_or_a_job_says_nothing_about_a_line(prefix):
    ordinary = "starting\nMemoryError: Unable to allocate 2 GiB for an array\nError: exited with code 700\n"
    errors = ["RuntimeError: the GPU memory is exhausted", "RuntimeError: cuFFT plan creation failed"]
    assert messages(behind(prefix, ordinary)) == []
    assert messages(behind(prefix, ordinary + "\n".join(errors))) == errors
