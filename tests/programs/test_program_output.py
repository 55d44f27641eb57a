"""What a program's output says of its failure, and of a retry's pass."""

import pytest
from programs.steps import FAULT

from pytest_gpuflaky.errors.classifier import read_failure, why_pass_is_hollow
from pytest_gpuflaky.runners.ctest import Arguments
from pytest_gpuflaky.support import InputError

LAUNCH_FAILED = "CUDA_ERROR_LAUNCH_FAILED"
TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 3, in {}\n    {}\n{}\n'
THROWN = f'unknown file: Failure\nC++ exception with description "{FAULT}" thrown in the test body.\n'
CHECK = "a.cc:4: Failure\nExpected equality of these values:\n  1\n  2\n"


def unittest_run(*exceptions, source="run()"):
    cases = [
        f"{'=' * 70}\nERROR: test_a (Ops.test_a)\n{'-' * 70}\n{TRACEBACK.format('test_a', source, each)}\n"
        for each in exceptions
    ]
    return f"{''.join(cases)}{'-' * 70}\nRan 2 tests in 0.1s\n\nFAILED (errors={len(cases)})\n"


def gtest_case(said, ending="[  FAILED  ] Rows.Tall (0 ms)\n"):
    return f"[ RUN      ] Rows.Tall\n{said}{ending}"


@pytest.mark.parametrize(
    ("output", "error", "has_other_failure"),
    [
        (f"{FAULT}\n", LAUNCH_FAILED, False),
        ("CUDA error: out of memory\n", "CUDA_ERROR_OUT_OF_MEMORY", False),
        (f"expected error was caught: {FAULT}\nwrong sum\n", None, False),
        ("CUDA error: out of memory\n" + TRACEBACK.format("<module>", "check()", "KeyError: 1"), None, False),
        (unittest_run(f"RuntimeError: {FAULT}", f"RuntimeError: {FAULT}"), LAUNCH_FAILED, False),
        (unittest_run(f"RuntimeError: {FAULT}", "AssertionError: 1 != 2"), LAUNCH_FAILED, True),
        (unittest_run("AssertionError: 1 != 2", source=f'check("{FAULT}")'), None, True),
        (unittest_run(f"AssertionError: '{FAULT}' != 'fine'"), None, True),
        (gtest_case(THROWN) + "[  FAILED  ] 1 test, listed below:\n", LAUNCH_FAILED, False),
        (gtest_case(CHECK) + gtest_case(THROWN), LAUNCH_FAILED, True),
        (gtest_case(CHECK + THROWN), LAUNCH_FAILED, True),
        (gtest_case(f"{FAULT}\n", ending=""), LAUNCH_FAILED, False),
        (gtest_case(f"{CHECK}{FAULT}\n", ending=""), LAUNCH_FAILED, True),
        (
            f"___ test_a ___\nE   RuntimeError: {FAULT}\n___ test_b ___\nE   assert 1 == 2\n",
            LAUNCH_FAILED,
            True,
        ),
    ],
)
def test_why_a_program_failed(output, error, has_other_failure):
    found = read_failure(output, output.encode(), (), str)
    assert (found.error and found.error.name, bool(found.other_failure)) == (error, has_other_failure)


@pytest.mark.parametrize(
    ("first", "retry", "is_hollow"),
    [
        (FAULT, "done", False),
        (FAULT, "No GPU found, skipping.", True),
        (FAULT, "warning: falling back to CPU", True),
        (f"no GPU for the second part\n{FAULT}", "no GPU for the second part", False),
        ("Ran 3 tests in 1s\nFAILED (errors=1, skipped=1)", "Ran 3 tests in 1s\nOK (skipped=1)", False),
        ("Ran 3 tests in 1s\nFAILED (errors=1, skipped=1)", "Ran 3 tests in 1s\nOK (skipped=2)", True),
        (FAULT, "Ran 3 tests in 1s\nOK (skipped=1)", False),
        (FAULT, "Ran 3 tests in 1s\nOK (skipped=3)", True),
        ("== 1 failed, 2 passed in 1s ==", "== 2 passed, 1 skipped in 1s ==", True),
        (gtest_case(FAULT, ""), gtest_case("", "[  SKIPPED ] Rows.Tall (0 ms)"), True),
        (gtest_case(FAULT, ""), "[  SKIPPED ] Rows.Later (0 ms)\n[  SKIPPED ] 1 test, listed below:", False),
    ],
)
def test_a_pass_that_left_the_work_out(first, retry, is_hollow):
    assert bool(why_pass_is_hollow(first, retry)) == is_hollow


@pytest.mark.parametrize("spelling", ["-R a", "-Ra", "-R=a", "--tests-regex a", "--tests-regex=a"])
def test_ctest_options_in_each_spelling(spelling):
    arguments = Arguments(["-j", "2", *spelling.split(), "-LE", "-R", "--", "-R", "b"])
    assert arguments.value("--tests-regex") == "a"
    assert arguments.without({"--tests-regex"}) == ["-j", "2", "-LE", "-R", "--", "-R", "b"]


@pytest.mark.parametrize("words", ["-T MemCheck", "-D Nightly", "-S run.cmake", "--build-and-test a b"])
def test_ctest_steps_that_a_retry_could_not_repeat_are_refused(words):
    with pytest.raises(InputError, match="ctest itself"):
        Arguments(words.split())
