"""One project run twice: by plain pytest on a healthy GPU, and with the plugin on a GPU that faults."""

import re

from harness import Suite

HICCUPS = """
    import os

    import simframe as gpu


    def fault(name="fault"):
        gpu.run("fault_709" if "FAULTY" in os.environ and gpu.attempt(name) == 1 else "ok")


    def abort(name="abort"):
        if "FAULTY" in os.environ and gpu.attempt(name) == 1:
            os.write(2, b"terminate called after throwing an instance of 'c10::Error'\\n")
            os.write(2, b"  what():  CUDA error: unspecified launch failure\\n")
            os.abort()
"""
_COLOUR = r"(?:\x1b\[[\d;]*m)*"
_OURS = (
    r"^gpuflaky: .*\n",
    r"^plugins: .*\n",
    r"^terminate called .*\n.*\n",
    rf"^{_COLOUR}=+ GPU.*\n(?:(?!{_COLOUR}(?:=====|!!!!!|\d+ (?:passed|failed))).*\n)*",
)


class Twins:
    """Tests can call `hiccups.fault()` and `hiccups.abort()`, which fail once, and only in `faulty`."""

    def __init__(self, folder, libraries):
        self.healthy, self.faulty = Suite(folder / "a", libraries), Suite(folder / "b", libraries)
        self.faulty.env |= {
            "FAULTY": "1",
            "PYTEST_ADDOPTS": "-p pytest_gpuflaky",
            "GPUFLAKY_JSON": "record.json",
        }
        self.write("hiccups.py", HICCUPS)

    def __iter__(self):
        return iter((self.healthy, self.faulty))

    def write(self, name, text):
        for suite in self:
            suite.write(name, text)

    def write_tests(self, text, name="test_it.py"):
        for suite in self:
            path = suite.write_tests(text, name)
            path.write_text("import hiccups; " + path.read_text())

    def pytest(self, *arguments, **how):
        """Returns the faulty run, which has ended as the healthy one did."""
        expected, result = (suite.plain_pytest(*arguments, **how) for suite in self)
        assert (result.status, result.counts) == (expected.status, expected.counts), result
        self.expected = expected
        return result

    def assert_same_output(self, *arguments, **how):
        result = self.pytest(*arguments, **how)
        assert self.comparable(result.stdout) == self.comparable(self.expected.stdout)
        assert self.comparable(result.stderr) == self.comparable(self.expected.stderr)
        return result

    def comparable(self, output):
        """Without the plugin's own lines, and without what differs between any two runs."""
        for pattern in _OURS:
            output = re.sub(pattern, "", output, flags=re.MULTILINE)
        output = output.replace(str(self.faulty.root.parent), str(self.healthy.root.parent))
        output = re.sub(r"={3,}", "===", re.sub(r"\d+\.\d+s\b|0x[0-9a-f]+", "N", output))
        return [line for line in output.splitlines() if line]

    @property
    def flaky(self):
        return sorted(name for name, verdict in self.faulty.verdicts.items() if verdict == "flaky")
