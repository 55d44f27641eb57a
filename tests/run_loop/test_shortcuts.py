"""The stand-ins for pytest's private helpers give pytest's own answers."""

import re

import pytest

SEES = """
def pytest_runtest_logstart(location):
    print("at", location)

def pytest_unconfigure(config):
    writer = config.get_terminal_writer()
    for text in ("plain", "\\t", "\\x7f", "\\x1b[1m", "宽", "e\\u0301", ""):
        writer.write("\\n" + text)
        writer.write(f" {writer.width_of_current_line}")
"""
ELSEWHERE = """
import functools

def original(): pass

@functools.wraps(original)
def test_wrapped(): pass

def test_placed(): pass
test_placed.place_as = original
test_partial = functools.partial(original)

@pytest.mark.parametrize("number", [1])
def test_marked(number): pass

class TestMethods:
    def test_method(self): pass

    @functools.wraps(original)
    def test_wrapped(self): pass

    @staticmethod
    def test_static(): pass
"""


def test_locations_and_widths_are_those_of_plain_pytest(suite):
    suite.write("conftest.py", SEES)
    suite.write("base.py", "class Base:\n    def test_inherited(self): assert False")
    suite.write_tests("def test_moves(): os.chdir('deep')", "test_a.py")
    suite.write_tests("from base import Base\nclass TestIt(Base): pass", "test_b.py")
    suite.write_tests("def test_宽(): pass", "deep/test_宽.py")
    suite.write_tests("exec(compile('def test_made(): pass', 'elsewhere/../made.py', 'exec'))", "test_c.py")
    suite.write_tests(ELSEWHERE, "test_d.py")

    def seen(run):
        return re.sub(r"in \d+\.\d+s|0x\w+", "", run("-vs", "--no-header").output)

    plain = seen(suite.plain_pytest)
    assert "1 failed, 10 passed" in plain
    assert "宽 2" in plain
    assert seen(suite.pytest) == plain


def test_a_test_keeps_its_location_once_its_file_is_gone(suite):
    suite.write("conftest.py", SEES)

    def locations(run):
        suite.write_tests("def test_removes(): os.remove(__file__)\ndef test_after(): pass")
        return re.findall(r"at \(.*\)", run("-s").output)

    plain = locations(suite.plain_pytest)
    assert len(plain) == 2
    assert locations(suite.pytest) == plain


@pytest.mark.parametrize("kept", [slice(None), slice(-20), slice(16)], ids=["whole", "cut short", "header"])
def test_cached_bytecode_is_used_if_whole_and_made_anew_if_not(suite, kept):
    suite.write_tests("def test_it(): assert 'cached' == 1")
    suite.plain_pytest()
    [cached] = suite.root.glob("__pycache__/test_it.*.pyc")
    cached.write_bytes(cached.read_bytes().replace(b"cached", b"edited")[kept])
    word = "edited" if kept == slice(None) else "cached"
    assert f"AssertionError: assert '{word}' == 1" in suite.pytest().stdout
