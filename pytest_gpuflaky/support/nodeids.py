"""The parts of a test id, and how an id still names its test once a secret in it is masked.

    tests/test_db.py::test_connect[postgresql://ci:hunter2@db/t]
    tests/test_db.py::test_connect[postgresql://***~1f0c77aa@db/t]

The tag after the mask is a checksum of the whole case, here the text in brackets. So two cases stay two,
and any machine can tell that these two ids are one test, without knowing which part was the secret.
"""

import re

EXEC_PREFIX = "exec::"
CTEST_PREFIX = "ctest::"
MASK = "***"
TAG_PATTERN = r"(?<=\*\*\*)~([0-9a-f]{8})"

_PYTHON_NAME = re.compile(r".*?::(?:\w+::)*\w+(?=\[|$)")


def is_pytest_test(nodeid: str) -> bool:
    return not nodeid.startswith((EXEC_PREFIX, CTEST_PREFIX))


def without_group(nodeid: str) -> str:
    """Drop the `@group` that some versions of xdist append under `--dist loadgroup`."""
    at = nodeid.rfind("@")
    if at > nodeid.rfind("]") and at > nodeid.find("::") > 0 and is_pytest_test(nodeid):
        return nodeid[:at]
    return nodeid


def split_case(nodeid: str) -> tuple[str, str]:
    """The part that is spelt in source code, and the rest, which is made from data: the case."""
    if is_pytest_test(nodeid) and (name := _PYTHON_NAME.match(nodeid)):
        return name[0], nodeid[name.end() :]
    owner, separator, case = nodeid.partition("::")
    return owner + separator, case


def tag_in(nodeid: str) -> str | None:
    """None for an id in which nothing is masked."""
    found = None
    if MASK in nodeid:
        found = re.search(TAG_PATTERN, nodeid)
    return found[1] if found else None


def without_tag(nodeid: str) -> str:
    if MASK in nodeid:
        return re.sub(TAG_PATTERN, "", nodeid)
    return nodeid


def identity(nodeid: str) -> tuple[str, str]:
    """Equal for a test's id as its runner spells it, and for each way of masking that."""
    import hashlib

    function, case = split_case(nodeid)
    if case.startswith("["):
        case = case[: case.rfind("]") + 1]  # xdist's group may follow.
    return function, tag_in(case) or hashlib.sha256(case.encode(errors="replace")).hexdigest()[:8]


def selectable(nodeid: str) -> str:
    """What to give pytest to run this test. It knows no masked id, so that takes all of the function."""
    if MASK in nodeid and tag_in(nodeid):
        return split_case(nodeid)[0].removesuffix("::")
    return without_group(nodeid)
