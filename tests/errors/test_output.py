"""Which messages count in a failed test's output, and in that of a process that died."""

import pytest

from pytest_gpuflaky.errors import classify_last_words, classify_output

FAULT = "CUDA error: an illegal memory access was encountered"
MEMORY = "torch.OutOfMemoryError: CUDA out of memory."
STACK_DUMP = "Fatal Python error: Aborted\n\n" + '  File "a.py", line 1 in f\n' * 40
CHATTER = "step done\n" * 20


def traceback(frame, last_line, prefix=""):
    lines = [
        "Traceback (most recent call last):",
        f'  File "a.py", line 1, in {frame}',
        "    go()",
        last_line,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "in_output", "in_last_words"),
    [
        (
            f"terminate called after throwing an instance of 'c10::Error'\n  what():  {FAULT}\n{CHATTER}",
            700,
            700,
        ),
        (f"{FAULT}\n{CHATTER}", 700, 700),
        ("OSError: (External) CUDA error(709), context is destroyed.\n" + STACK_DUMP, 709, 709),
        ("F0102 10:00:00 1 a.cc:5] Check failed: e == cudaSuccess (2 vs. 0)\n" + CHATTER, 2, 2),
        ("E a.cc:1] failed: CUDA_ERROR_LAUNCH_FAILED\nF a.cc:2] Unexpected Event status: 1\n", 719, 719),
        (traceback("<module>", MEMORY) + CHATTER, 2, 2),
        ("Process Process-1:\n" + traceback("_bootstrap", MEMORY), 2, 2),
        (traceback("step", f"RuntimeError: {FAULT}", prefix="[rank1]: "), 700, 700),
        # Caught, printed and survived.
        (traceback("test_it", MEMORY), None, None),
        (traceback("test_it", f"RuntimeError: {FAULT}"), None, 700),
        (f"{MEMORY}\nRetrying with a smaller batch\n", None, None),
        (f"{MEMORY}\n{CHATTER}", None, None),
        (f"INFO the last run ended with {FAULT}\n", None, 700),
        (f"DEBUG abort handler installed for {FAULT}\n", None, 700),
        ("E a.cc:1] failed call to cuInit: CUDA_ERROR_UNKNOWN: unknown error\n", None, None),
        ("E a.cc:1] failed to allocate 8G from device: CUDA_ERROR_OUT_OF_MEMORY\n", None, None),
        # Not fatal in itself, but nothing followed.
        (f"{CHATTER}cudaMalloc failed: out of memory\n{STACK_DUMP}", None, 2),
        (f"cudaMalloc failed: out of memory\n{CHATTER}{STACK_DUMP}", None, None),
        ("", None, None),
    ],
)
def test_output(text, in_output, in_last_words):
    found = classify_output(text), classify_last_words(text)
    assert [error and error.code for error in found] == [in_output, in_last_words]


def test_a_fault_long_before_the_end_still_counts():
    assert classify_output(f"RuntimeError: {FAULT}\n" + CHATTER * 10_000).code == 700
