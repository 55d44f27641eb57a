import pytest

pytest.register_assert_rewrite("drop_in.twins")

from drop_in.twins import Twins  # noqa: E402


@pytest.fixture
def twins(tmp_path, simulated_driver):
    return Twins(tmp_path, simulated_driver)


@pytest.fixture
def mixed(twins):
    """Every kind of outcome, before and after a fault and an abort."""
    twins.write_tests(
        """
        import warnings
        def test_passes(): print("first words")
        def test_fails(): print("before"); assert 1 == 2
        def test_warns(): warnings.warn(UserWarning("early"))
        def test_skips(): pytest.skip("early")
        def test_faults(): hiccups.fault()
        @pytest.mark.xfail(reason="known")
        def test_xfails(): assert 0
        """,
        "test_a.py",
    )
    twins.write_tests(
        """
        import warnings
        @pytest.fixture
        def broken(): raise ValueError("no data")
        def test_aborts(): hiccups.abort()
        def test_errors(broken): pass
        def test_warns(): warnings.warn(DeprecationWarning("late"))
        def test_fails(): print("after"); assert 3 == 4
        def test_passes(): print("last words")
        """,
        "test_b.py",
    )
    return twins
