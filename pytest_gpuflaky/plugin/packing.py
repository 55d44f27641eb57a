"""Reports and warnings as bytes, for another process of the run."""

import copy
import io
import pickle
import sys
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.ipc.link import pickling
from pytest_gpuflaky.support.text import shorten

LONGEST_SECTION = 1 << 22
_PLAIN_MODULES = frozenset(
    ("_pytest.nodeid", "_pytest.subtests", "pytest_subtests.plugin", "builtins", "copyreg")
)


class PackedWarning(NamedTuple):
    """A warning as plain text, since another process may not have its class."""

    module: str
    category: str
    text: str
    filename: str
    line: int

    @classmethod
    def of(cls, warning: warnings.WarningMessage) -> "PackedWarning":
        kind = warning.category
        return cls(kind.__module__, kind.__name__, str(warning.message), warning.filename, warning.lineno)

    def restore(self) -> warnings.WarningMessage:
        kind = getattr(sys.modules.get(self.module), self.category, None)
        if not (isinstance(kind, type) and issubclass(kind, Warning) and kind.__str__ is Warning.__str__):
            # A stand-in with the same name: the real class is not loaded, or needs more than a text.
            kind = type(self.category, (Warning,), {"__module__": self.module})
        return warnings.WarningMessage(Warning.__new__(kind, self.text), kind, self.filename, self.line)

    def announce(self, hook: Any, when: str, nodeid: str) -> None:
        """Tell this process's plugins of it, as pytest told those of the process that met it."""
        details = {"warning_message": self.restore(), "when": when, "nodeid": nodeid, "location": None}
        hook.pytest_warning_recorded.call_historic(kwargs=details)


class _Pickler(pickle.Pickler):
    """What tests and plugins attach to a report travels as text: unpickling a tensor would start CUDA."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is pytest.TestReport or kind is type or kind is _FUNCTION or _is_report_part(value):
            return NotImplemented
        basic: Any
        try:
            for basic in (dict, list, tuple, int, float):
                if isinstance(value, basic):
                    return basic, (basic(value),)
            return str, (str(value),)
        except Exception:
            return str, (f"<{kind.__name__}>",)


_FUNCTION = type(_Pickler.reducer_override)


def _is_report_part(value: object) -> bool:
    module = type(value).__module__
    if module in _PLAIN_MODULES:
        return module != "builtins"
    is_traceback = module == "_pytest._code.code" and type(value).__name__.startswith(
        ("Repr", "ExceptionChain")
    )
    return is_traceback or isinstance(value, pytest.TestReport | pytest.CollectReport | PackedWarning)


def any_failed(reports: Iterable[pytest.TestReport]) -> bool:
    for report in reports:  # noqa: SIM110 (every test pays for this, and a generator is slow to start)
        if report.outcome == "failed":
            return True
    return False


def pack(reports: list[Any], recorded: list[PackedWarning], longest_section: int = LONGEST_SECTION) -> bytes:
    parts = []
    for report in reports:
        for _, text in report.sections:
            if len(text) > longest_section:
                return pack(_trimmed(reports, longest_section), recorded, sys.maxsize)
        # Every test pays for this, and pickle takes several times longer over objects than over plain values.
        if type(report) is pytest.TestReport:
            parts.append(pytest_private.report_fields(report))
        else:
            parts.append(report)
    buffer = io.BytesIO()
    try:
        pickling(_Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump, (parts, recorded))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return pack([_bare(report) for report in reports], recorded)
    return buffer.getvalue()


def _trimmed(reports: list[Any], longest: int) -> list[Any]:
    copies = [copy.copy(report) for report in reports]
    short: dict[int, str] = {}
    for report in copies:
        # A test's reports share their sections, which are then stored once.
        report.sections = [
            (title, short.setdefault(id(text), shorten(text, longest))) for title, text in report.sections
        ]
    return copies


def unpack(data: bytes) -> tuple[list[Any], list[PackedWarning]]:
    if not data:
        return [], []
    reports, recorded = pickling(pickle.loads, data)
    for number, part in enumerate(reports):
        if isinstance(part, dict):
            reports[number] = pytest_private.report_from_fields(part)
    return reports, recorded


def _bare(report: pytest.TestReport) -> pytest.TestReport:
    """A copy of plain values, for a report that cannot be pickled: it refers to a local class, say."""
    kept = {name: getattr(report, name) for name in vars(report) if name.startswith(("wasxfail", "gpuflaky"))}
    return pytest.TestReport(
        report.nodeid,
        report.location,
        dict.fromkeys(report.keywords, 1),
        report.outcome,
        report.longrepr if isinstance(report.longrepr, tuple) else report.longreprtext or None,
        report.when,
        report.sections,
        report.duration,
        user_properties=[(str(name), str(value)) for name, value in report.user_properties],
        **kept,
    )
