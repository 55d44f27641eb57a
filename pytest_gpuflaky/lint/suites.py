"""The rules for test code: untracked skips, and blocking launches set from inside the suite."""

import ast
import json
import re
from collections.abc import Iterator

from pytest_gpuflaky.lint.rules import Hit, Rule
from pytest_gpuflaky.source import reasons
from pytest_gpuflaky.source.python import Mentions, PythonSource, last_name
from pytest_gpuflaky.source.skips import Skip, unconditional_skips

BLOCKING = "CUDA_LAUNCH_BLOCKING"
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_DEFINES_TESTS = re.compile(r"^(?:(?:async )?def test_|class \w+\(.*TestCase\))", re.MULTILINE)


def untracked_skips(source: PythonSource) -> Iterator[Hit]:
    for skip in unconditional_skips(source):
        is_gpu_error = reasons.names_gpu_error(skip.reason)
        if (is_gpu_error or reasons.names_flakiness(skip.reason)) and not _is_tracked(skip, source):
            subject = "a GPU error" if is_gpu_error else "flakiness"
            message = f"{skip.kind} for {subject} has no issue; write `{_marker_for(skip)}` instead"
            yield Hit(Rule.UNTRACKED_SKIP, skip.node, message)


def _is_tracked(skip: Skip, source: PythonSource) -> bool:
    # A reason such as f"flaky, see {ISSUE_URL}" takes its link from another file.
    imports_link = re.search(r"\{[^{}]*(?:issue|url|link|ticket)[^{}]*\}", skip.reason, re.IGNORECASE)
    return bool(imports_link) or reasons.is_tracked(f"{skip.reason}\n{skip.comments(source)}")


def _marker_for(skip: Skip) -> str:
    arguments = ['issue="#NUMBER"', f"reason={json.dumps(skip.reason, ensure_ascii=False)}"]
    if code := reasons.error_code(skip.reason):
        arguments.append(f"error={code}")
    prefix = "marks=" if skip.form == "parameter" else "@" if skip.scope else "pytestmark = "
    return f"{prefix}pytest.mark.gpu_quarantine({', '.join(arguments)})"


def launch_blocking(source: PythonSource) -> Iterator[Hit]:
    if not (_TEST_FILE.fullmatch(source.path.name) or _DEFINES_TESTS.search(source.text)):
        return
    mentions = Mentions(source, [BLOCKING])
    for node in mentions:
        match node:
            case ast.Constant(value=name) | ast.keyword(arg=name) if name == BLOCKING:
                if setter := _setter(node, mentions, source):
                    yield Hit(
                        Rule.LAUNCH_BLOCKING,
                        setter,
                        f"{BLOCKING} set here comes too late if CUDA has started, and hides races from the "
                        "whole suite if not; set it in the shell for one run, or leave it to the retries",
                    )


def _setter(name: ast.AST, mentions: Mentions, source: PythonSource) -> ast.expr | None:
    """The expression that puts the variable in this process's environment, as opposed to a child's."""

    def is_environ(node: ast.AST) -> bool:
        return source.dotted_name(node) == "os.environ" or getattr(node, "value", None) == "os.environ"

    for child, parent in mentions.lineage(name):
        match parent:
            case ast.Subscript(value=mapping, ctx=ast.Store()) if is_environ(mapping):
                return parent
            case ast.AugAssign(target=mapping) if is_environ(mapping):
                return mapping
            case ast.Call(func=ast.Attribute(attr="update" | "setdefault", value=mapping)):
                return parent if is_environ(mapping) else None
            case ast.Call(func=ast.Attribute(attr="dict" | "setitem"), args=[mapping, *_]):
                return parent if is_environ(mapping) else None
            case ast.Call(func=function, args=[first, *_]) if last_name(function) in ("putenv", "setenv"):
                return parent if first is child else None
            case ast.Call(func=function) if last_name(function) != "dict":
                return None
    return None
