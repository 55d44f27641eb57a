"""Unconditional skip decorators whose reason names a GPU error."""

import os
from collections.abc import Iterator
from pathlib import Path

from pytest_gpuflaky.quarantine.importers.lists import Refused, Taken, take
from pytest_gpuflaky.source import reasons
from pytest_gpuflaky.source.python import PythonSource, UnreadableSource
from pytest_gpuflaky.source.skips import Skip, may_have_skips, unconditional_skips


def read_decorators(path: Path, root: Path) -> Iterator[Taken | Refused]:
    try:
        source = PythonSource(path)
        if not may_have_skips(source.text):
            source.check_syntax()
            return
        skips = unconditional_skips(source)
    except UnreadableSource as error:
        yield Refused(error.line, "", f"Python cannot read the file: {error}")
        return
    file = _from_root(path, root)
    for skip in skips:
        if not reasons.names_gpu_error(skip.reason):
            continue
        line, text = skip.node.lineno, source.lines[skip.node.lineno - 1].strip()
        if obstacle := _obstacle(skip) or (not file and f"the file is outside pytest's rootdir, {root}"):
            yield Refused(line, text, obstacle)
            continue
        table = {
            "test": "::".join((file, *skip.scope)),
            "issue": reasons.issue_in(skip.reason) or reasons.issue_in(skip.comments(source)),
            "reason": skip.reason,
            "error": reasons.error_code(skip.reason),
        }
        yield take(line, text, table)


def _from_root(path: Path, root: Path) -> str:
    for spelling in (Path(os.path.abspath(path)), path.resolve()):
        if spelling.is_relative_to(root):
            return spelling.relative_to(root).as_posix()
    return ""


def _obstacle(skip: Skip) -> str:
    if skip.kind == "xfail":
        return (
            "an xfail still runs its test, and quarantine would skip it; use `gpuflaky add` if you want that"
        )
    if skip.form == "parameter":
        return "a parameter's id is not known before collection; give it the gpu_quarantine marker"
    if skip.form == "call":
        return "it is a call, not a decorator; replace it with the gpu_quarantine marker"
    return ""
