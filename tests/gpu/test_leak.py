"""A leak through each framework's own allocator."""


def test_the_test_that_kept_the_memory_is_named(framework_suite):
    result = framework_suite.pytest("test_leak.py", "--gpuflaky-retries=1", "--gpuflaky-replay=none")
    assert (result.counts, framework_suite.verdicts) == (
        {"failed": 1, "passed": 4},
        {"test_large": "victim"},
    ), result
    assert framework_suite.recorded("test_large")["culprits"] == ["test_leak.py::test_leaks"]
