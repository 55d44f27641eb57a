"""Reports and warnings as bytes, for another process of the run."""

import io
import marshal
import pickle
import sys
import warnings
from typing import Any, NamedTuple

import pytest

_PLAIN_MODULES = frozenset(
    ("_pytest.nodeid", "_pytest.subtests", "pytest_subtests.plugin", "builtins", "copyreg")
)

_PLAIN = b"M"
_PHASES: tuple[Any, ...] = ("setup", "call", "teardown")
# Later versions look every object up so as to store it once, which pays only for captured output.
_QUICKEST_MARSHAL = 2
_FIELDS_OF_A_PLAIN_REPORT = len(vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call")))


class PackedWarning(NamedTuple):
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


def pack_passed(reports: list[pytest.TestReport]) -> bytes | None:
    """Several times quicker than `pack`. None unless all passed, and no test or plugin added to them."""
    if len(reports) != len(_PHASES):
        return None
    for each in reports:
        if (
            type(each) is not pytest.TestReport
            or each.outcome != "passed"
            or each.longrepr
            or each.user_properties
            or len(each.__dict__) != _FIELDS_OF_A_PLAIN_REPORT
        ):
            return None
    setup, call, last = reports
    alike = (
        setup.location == call.location == last.location and setup.keywords == call.keywords == last.keywords
    )
    nodeid = last.nodeid
    keywords: Any = last.keywords
    if not alike or (setup.when, call.when, last.when) != _PHASES or call.nodeid != nodeid:
        return None
    phases: Any = (
        (setup.sections, setup.duration, setup.start, setup.stop),
        (call.sections, call.duration, call.start, call.stop),
        (last.sections, last.duration, last.start, last.stop),
    )
    try:
        version = marshal.version if last.sections else _QUICKEST_MARSHAL
        return _PLAIN + marshal.dumps((nodeid, last.location, keywords, phases), version)
    except ValueError:
        return None


def pack(reports: list[Any], recorded: list[PackedWarning]) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump((reports, recorded))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return pack([_bare(report) for report in reports], recorded)
    return buffer.getvalue()


def unpack(data: bytes) -> tuple[list[Any], list[PackedWarning]]:
    if data.startswith(_PLAIN):
        nodeid, location, keywords, phases = marshal.loads(data[1:])
        return [
            pytest.TestReport(nodeid, location, dict(keywords), "passed", None, when, *phase)
            for when, phase in zip(_PHASES, phases, strict=True)
        ], []
    return pickle.loads(data) if data else ([], [])


def _bare(report: pytest.TestReport) -> pytest.TestReport:
    """For a report that refers to a local function or class."""
    kept = {name: getattr(report, name) for name in ("wasxfail", "gpuflaky") if hasattr(report, name)}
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
