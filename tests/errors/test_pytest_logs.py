"""Real pytest output, from a suite whose failures only talk about GPU errors, but for one."""

import pytest

from pytest_gpuflaky.errors.classifier import group_errors

SUITE = r'''
import pytest, unittest
F="CUDA error: an illegal memory access was encountered"
def boom(): raise RuntimeError(F)
def test_eq(): assert F == "CUDA error: device-side assert triggered"
def test_multi(): assert "a\nRuntimeError: "+F+"\nb" == "a\nc"
def test_in(): assert "xyz" in F
def test_notin(): assert "illegal" not in F
def test_list(): assert [F, 1] == [F, 2]
def test_dict(): assert {"error": F} == {"error": "CUDA out of memory"}
def test_raises():
    with pytest.raises(RuntimeError, match="shape"): boom()
def test_raises2():
    with pytest.raises(ValueError, match=F): raise ValueError("x")
@pytest.mark.parametrize("m",[F,"CUDA_ERROR_ASSERT"])
def test_param(m):
    """Saw
    CUDA error: misaligned address
    once."""
    msg = F
    err = RuntimeError(F)
    errs = [F]*4
    assert 1 == 2
def test_handled():
    try: raise RuntimeError("CUDA out of memory. Tried")
    except RuntimeError: 1/0
def test_starts(): assert F.startswith("x")
@pytest.mark.skip(reason=F)
def test_skip(): pass
@pytest.mark.xfail(reason=F)
def test_xf(): assert 0
class T(unittest.TestCase):
    def test_a(self): self.assertEqual(F, "b")
    def test_b(self): self.assertEqual([F,F], ["b"])
    def test_c(self):
        with self.assertRaisesRegex(RuntimeError,"x"): boom()
    def test_d(self): self.assertRegex(F,"zzz")
def test_real():
    assert 1 == 1
    raise OSError("(External) CUDA error(709), context is destroyed.")
'''


@pytest.mark.parametrize(
    "options", ["-vv --showlocals -rA --color=yes", "--tb=short", "--tb=native", "--tb=line"]
)
def test_only_the_real_error_is_found(suite, options):
    suite.write("test_it.py", SUITE)
    result = suite.plain_pytest(*options.split())
    assert result.status == 1
    groups = group_errors([result.output])
    assert [group.error.code for group in groups] == [709], groups
