import ast
import sys
import textwrap

import pytest


@pytest.fixture
def script(suite):
    """Run code in a fresh process on the simulated driver, and return the value that it prints."""

    def run(*parts, **env):
        code = "\n".join(map(textwrap.dedent, parts))
        result = suite.run(sys.executable, "-W", "error", "-c", code, env=env)
        assert (result.status, result.stderr) == (0, ""), result
        return ast.literal_eval(result.stdout)

    return run
