"""Which rank stands for a test, and the command that reproduces it."""

import itertools
import shlex

import pytest

from pytest_gpuflaky.core.model import AttemptResult
from pytest_gpuflaky.core.ranks import RankResult, merge
from pytest_gpuflaky.errors import classify
from pytest_gpuflaky.plugin.outcomes import with_launcher
from pytest_gpuflaky.records.model import Attempt


def failed(message, at, state="own", ending="finished"):
    error = classify(RuntimeError(message))
    ordinary = error is None and ending == "finished"
    attempt = Attempt("failed", False, error, ending=ending, ordinary_failure=ordinary, message=message)
    return attempt, at, state


FAULT = "CUDA error: an illegal memory access was encountered"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"
NCCL = "NCCL error in: ProcessGroupNCCL.cpp:1970, remote process exited, ncclRemoteError"
PASSED, SKIPPED = ((Attempt(outcome, False), float("inf"), "own") for outcome in ("passed", "skipped"))


@pytest.mark.parametrize(
    ("cause", "other", "is_ordinary"),
    [
        (failed(FAULT, 10), failed(CLOSED, 11), False),
        (failed(FAULT, 10), failed(CLOSED, 9.9), False),
        (failed(FAULT, 10), failed("TimeoutError: timed out", 6), True),
        (failed(FAULT, 10), failed(NCCL, 9), False),
        (failed(FAULT, 10), failed("assert timeout == 3", 11), True),
        (failed(FAULT, 10), failed("KeyError: 1", 11), True),
        (failed("assert 1 == 2", 10), failed(FAULT, 11), True),
        (failed("died", 10, ending="crashed"), failed(CLOSED, 9.9), False),
        (failed("died", 10, ending="crashed"), failed("died", 9.9, "terminated", "crashed"), False),
        (failed(NCCL, 10), failed("ended", 9, "waiting", "crashed"), False),
        (failed("timed out", 10, "waiting", "timed_out"), SKIPPED, False),
        (PASSED, SKIPPED, False),
    ],
)
def test_the_cause_is_found_whichever_rank_has_it(cause, other, is_ordinary):
    for first, second in itertools.permutations([cause, other]):
        fates = [
            RankResult(n, "h", AttemptResult(each[0]), *each[1:]) for n, each in enumerate((first, second))
        ]
        found, result = merge(fates, 2)
        assert (found.attempt, result.attempt.ordinary_failure) == (cause[0], is_ordinary)


def test_a_retry_that_the_suspect_skips_is_no_pass():
    fates = [RankResult(rank, "h", AttemptResult(each[0])) for rank, each in enumerate((PASSED, SKIPPED))]
    assert [merge(fates, 2, suspect)[1].attempt.outcome for suspect in (0, 1)] == ["passed", "skipped"]


@pytest.mark.parametrize(
    ("alone", "command", "expected"),
    [
        (
            "CUDA_LAUNCH_BLOCKING=1 python -m pytest 'a.py::t[x y]'",
            "torchrun --standalone -m pytest tests -x",
            "CUDA_LAUNCH_BLOCKING=1 GPUFLAKY_RETRIES=0 gpuflaky run -- "
            "torchrun --standalone -m pytest 'a.py::t[x y]'",
        ),
        (
            "python -m pytest a.py::t",
            "srun -n 2 .venv/bin/pytest",
            "GPUFLAKY_RETRIES=0 gpuflaky run -- srun -n 2 .venv/bin/pytest a.py::t",
        ),
        (
            "python -m pytest a.py::C::s[1] 'a.py::t[$(x) y]'",
            "sh 'my tests.sh'",
            "PYTEST_ADDOPTS="
            + shlex.quote("-k 's[1] or t'")
            + " GPUFLAKY_RETRIES=0 gpuflaky run -- sh 'my tests.sh'",
        ),
        (
            "gpuflaky diagnose a.py::t",
            "mpirun -n 2 python3 -m pytest tests",
            "gpuflaky diagnose a.py::t --launcher 'mpirun -n 2'",
        ),
        ("gpuflaky diagnose a.py::t", "python main.py", "gpuflaky run -- python main.py"),
    ],
)
def test_the_command_to_reproduce_has_the_launcher(alone, command, expected):
    assert with_launcher(alone, shlex.split(command)) == expected
