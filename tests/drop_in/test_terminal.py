"""Colour, progress and debuggers, on a real pseudo-terminal."""

import sys

import pytest

from harness import DEADLINE_SECONDS

pexpect = pytest.importorskip("pexpect")
PROMPT = r"\(Pdb\)"


@pytest.fixture
def terminal():
    children = []

    def start(suite, *arguments):
        environ = suite.environment({"TERM": "xterm", "COLUMNS": None})
        command = ["-m", "pytest", *arguments]
        how = {"dimensions": (24, 100), "encoding": "utf-8", "timeout": DEADLINE_SECONDS}
        children.append(pexpect.spawn(sys.executable, command, cwd=suite.root, env=environ, **how))
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def finish(child):
    output = child.read()
    return child.wait(), output.replace("\r\n", "\n")


def on_screen(output):
    """What is left once each carriage return has had its line overwritten."""
    return "\n".join(line.rpartition("\r")[2] for line in output.split("\n"))


def test_colour_and_progress_are_those_of_a_healthy_run(mixed, terminal):
    expected, output = (on_screen(finish(terminal(suite))[1]) for suite in mixed)
    assert "\x1b[32m.\x1b[0m" in expected
    assert mixed.comparable(output) == mixed.comparable(expected)


def test_without_capture_tests_still_have_the_terminal(twins, terminal):
    twins.write_tests("""
        def test_faults(): hiccups.fault()
        def test_asks():
            assert all(map(os.isatty, (0, 1, 2)))
            assert os.get_terminal_size(2).columns == 100
            assert input("Name? ") == "Ada"
    """)
    child = terminal(twins.faulty, "-s", "--gpuflaky-start=spawn")
    child.expect_exact("Name? ")
    child.sendline("Ada")
    status, output = finish(child)
    assert status == 0, output


def test_breakpoint_before_and_after_a_restart(twins, terminal):
    twins.write_tests("""
        def look_at(answer):
            breakpoint()
            assert answer == 1
        def test_before(): look_at(6 * 7)
        def test_faults(): hiccups.fault()
        def test_after(): look_at(7 * 8)
    """)
    child = terminal(twins.faulty)
    for answer in ("42", "56"):
        child.expect(PROMPT)
        child.sendline("p answer")
        child.expect_exact(answer)
        child.sendline("continue")
    status, output = finish(child)
    assert status == 1
    assert "assert 42 == 1" in output
    assert twins.flaky == ["test_faults"]


def test_quitting_the_debugger_after_a_restart_ends_the_run(twins, terminal):
    twins.write_tests("""
        def test_faults(): hiccups.fault()
        def test_stops(): breakpoint()
        def test_never(): gpu.attempt("never")
    """)
    child = terminal(twins.faulty)
    child.expect(PROMPT)
    child.sendline("quit")
    if child.expect([r"Quit anyway", "Quitting debugger"]) == 0:
        child.sendline("y")
    status, output = finish(child)
    assert (status, twins.faulty.calls("never")) == (pytest.ExitCode.INTERRUPTED, 0)
    assert "1 passed" in child.before + output


def test_a_breakpoint_in_a_retry_shows_its_prompt(twins, terminal):
    twins.write_tests("""
        def test_faults():
            hiccups.fault()
            if gpu.blocking():
                answer = 6 * 7
                breakpoint()
    """)
    child = terminal(twins.faulty)
    child.expect(PROMPT)
    child.sendline("p answer")
    child.expect_exact("42")
    child.sendline("continue")
    assert finish(child)[0] == 0


def test_pdb_opens_on_the_gpu_error_itself(twins, terminal):
    twins.write_tests("def test_faults(): hiccups.fault()\ndef test_never(): gpu.attempt('never')")
    child = terminal(twins.faulty, "--pdb")
    child.expect_exact("observe mode (a debugger is in use)")
    child.expect(PROMPT)
    child.sendline("p code + 1")
    child.expect_exact("710")
    child.sendline("continue")
    status, output = finish(child)
    assert (status, twins.faulty.calls("never")) == (1, 0)
    assert "ruined the CUDA context" in output


def test_pdb_in_restart_mode_opens_on_a_later_ordinary_failure(twins, terminal):
    twins.write_tests("def test_aborts(): hiccups.abort()\ndef test_fails(): answer = 6 * 7; assert 0")
    child = terminal(twins.faulty, "--pdb", "--gpuflaky-mode=restart")
    child.expect(PROMPT)
    child.sendline("p answer")
    child.expect_exact("42")
    child.sendline("continue")
    assert finish(child)[0] == 1
    assert twins.flaky == ["test_aborts"]
