"""A fixture that outlives a test: whose failure is excused, and which tests share its verdict."""

import pytest


def test_no_marker_excuses_a_failure_that_a_restart_brings_forward(suite):
    suite.write_tests("""
        @pytest.fixture(scope="session")
        def leak_check():
            yield
            assert not "leaked"

        @pytest.fixture
        def faults_at_the_end():
            yield
            gpu.run("fault_700")

        @pytest.fixture(scope="session")
        def crashes():
            yield
            os.abort()

        @pytest.mark.gpu_isolated
        def test_isolated(crashes): pass

        @pytest.mark.xfail
        def test_xfail(leak_check): gpu.run("fault_700")

        @pytest.mark.xfail
        def test_xfail_in_teardown(leak_check, faults_at_the_end): pass

        @pytest.mark.gpu_quarantine("#1")
        def test_quarantined(leak_check): gpu.run("fault_700")

        def test_last(): pass
    """)
    result = suite.pytest("--gpuflaky-quarantined=run")
    assert (result.counts["error"], result.counts["failed"]) == (3, 1), result
    assert "SIGABRT" in suite.recorded("test_isolated")["attempts"][0]["message"]


def test_a_fixture_that_is_broken_for_one_parameter_is_still_tried_for_another(suite):
    suite.write_tests("""
        @pytest.fixture(scope="module", params=["fault_700", "ok"])
        def kernel(request): return request.param

        @pytest.fixture(scope="module")
        def model(kernel): gpu.run(kernel)

        @pytest.fixture(scope="module")
        def engine(request): gpu.run(*request.param)

        def test_model(model): pass

        @pytest.mark.parametrize("engine", [["fault_700"]], indirect=True)
        def test_bad_engine(engine): pass

        @pytest.mark.parametrize("engine", [["ok"]], indirect=True)
        def test_good_engine(engine): pass
    """)
    assert suite.pytest("--gpuflaky-retries=1").counts == {"passed": 2, "error": 2}


@pytest.mark.parametrize("last", ["(): trip()", "(tripped): pass"], ids=["call", "setup"])
def test_the_last_test_is_a_victim_of_a_fixture_that_it_only_finalises(suite, last):
    suite.write_tests(f"""
        STALE = []
        @pytest.fixture(scope="session")
        def model(): STALE.append(1)

        def trip(): gpu.run("fault_700" if STALE else "ok")
        @pytest.fixture
        def tripped(): trip()

        def test_uses_it(model): pass
        def test_last{last}
    """)
    assert (suite.pytest().status, suite.verdicts) == (1, {"test_last": "victim"})
    assert suite.recorded("test_last")["culprits"] == ["test_it.py::test_uses_it"]
