"""Apply the rules to files and folders. Those for test code are here, and those for devices in `devices`."""

import ast
import gc
import json
import multiprocessing
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pytest_gpuflaky.lint.devices import WORDS, hard_wired_devices
from pytest_gpuflaky.lint.rules import DEVICE_RULES, Configurations, Flags, Hit, LintViolation, Rule
from pytest_gpuflaky.quarantine import reasons
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.source import (
    Mentions,
    PythonSource,
    Skip,
    UnreadableSource,
    last_name,
    may_have_skips,
    python_files,
    unconditional_skips,
)

# Fewer files than this take less time than starting a process for them.
FILES_PER_PROCESS = 150
MAX_PROCESSES = 8
_EXEMPTION = re.compile(r"#\s*gpuflaky\s*:\s*ignore(?![\w-])\s*(?:\[(?P<codes>[^]]*)\]?)?", re.IGNORECASE)

BLOCKING = "CUDA_LAUNCH_BLOCKING"
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_DEFINES_TESTS = re.compile(r"^(?:(?:async )?def test_|class \w+\(.*TestCase\))", re.MULTILINE)


@dataclass(frozen=True)
class Task:
    """One file to lint, with the rules that apply to it."""

    path: Path
    rules: frozenset[Rule]
    device_module: str | None = None


def plan(typed_paths: Sequence[str], flags: Flags) -> list[Task]:
    """One task for each file that some rule applies to, however often it is named."""
    files: dict[Path, Path] = {}
    for typed in typed_paths:
        path = Path(typed if os.path.exists(typed) else typed.replace("\\", "/"))
        if not typed or not os.path.exists(path):
            raise InputError(f"{typed!r} does not exist. Name Python files, or folders that hold them.")
        for file in python_files(path) if path.is_dir() else [path]:
            files.setdefault(Path(os.path.abspath(file)), file)
    configurations = Configurations()
    tasks = []
    for absolute, file in files.items():
        configuration = configurations.in_folder(absolute.parent)
        if rules := configuration.rules_for(absolute, flags):
            tasks.append(Task(file, rules, configuration.device_module))
    return tasks


def check_files(tasks: Sequence[Task]) -> list[LintViolation]:
    processes = min(len(tasks) // FILES_PER_PROCESS, os.cpu_count() or 1, MAX_PROCESSES)
    if processes < 2:
        return sorted(finding for task in tasks for finding in check_file(task))
    # Python's default since 3.14 needs a socket in TMPDIR, whose path may be too long for one.
    context = multiprocessing.get_context("spawn")
    # The collector would scan each tree many times over while it is built, and trees hold no cycles.
    with ProcessPoolExecutor(processes, context, initializer=gc.set_threshold, initargs=(200_000,)) as pool:
        return sorted(finding for found in pool.map(check_file, tasks, chunksize=25) for finding in found)


def check_file(task: Task) -> list[LintViolation]:
    shown = task.path.as_posix()
    try:
        source = PythonSource(task.path)
        hits = [hit for hit in _hits(source, task) if hit.rule in task.rules and not _is_exempt(hit, source)]
    except (UnreadableSource, RecursionError) as error:
        if Rule.UNREADABLE not in task.rules:
            return []
        line = getattr(error, "line", 1)
        column = getattr(error, "column", 1)
        message = f"the file was not checked, since Python cannot read it: {error}"
        return [LintViolation(shown, line, column, Rule.UNREADABLE.value, message)]
    return [LintViolation(shown, *_place(hit, source), hit.rule.value, hit.message) for hit in hits]


def _hits(source: PythonSource, task: Task) -> Iterator[Hit]:
    devices = bool(task.rules & DEVICE_RULES) and any(word in source.text for word in WORDS)
    skips = may_have_skips(source.text)
    blocking = BLOCKING in source.text
    if not (devices or skips or blocking):
        source.check_syntax()
    if devices:
        yield from hard_wired_devices(source, task.device_module)
    if skips:
        yield from untracked_skips(source)
    if blocking:
        yield from launch_blocking(source)


def _place(hit: Hit, source: PythonSource) -> tuple[int, int]:
    node = hit.node
    line = node.lineno
    offset = node.col_offset
    # A method chain can start many lines above its `.cuda()`.
    if isinstance(node, ast.Attribute) and node.end_lineno and node.end_lineno > line:
        line = node.end_lineno
        offset = (node.end_col_offset or 0) - len(node.attr)
    return line, source.column(line, offset)


def _is_exempt(hit: Hit, source: PythonSource) -> bool:
    for line in range(_place(hit, source)[0], (hit.node.end_lineno or 0) + 1):
        # The line is tried first: telling a comment from a string takes the whole file's tokens.
        if _EXEMPTION.search(source.lines[line - 1]) and (
            comment := _EXEMPTION.search(source.comments.get(line, ""))
        ):
            codes = (comment["codes"] or "GPU").upper().replace(",", " ").split()
            if hit.rule.value.startswith(tuple(codes)):
                return True
    return False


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
    if skip.form == "parameter":
        prefix = "marks="
    elif skip.scope:
        prefix = "@"
    else:
        prefix = "pytestmark = "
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
                if not is_environ(mapping):
                    return None
                return parent
            case ast.Call(func=ast.Attribute(attr="dict" | "setitem"), args=[mapping, *_]):
                if not is_environ(mapping):
                    return None
                return parent
            case ast.Call(func=function, args=[first, *_]) if last_name(function) in ("putenv", "setenv"):
                return parent if first is child else None
            case ast.Call(func=function) if last_name(function) != "dict":
                return None
    return None
