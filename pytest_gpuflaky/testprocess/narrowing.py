"""Collect quickly for a retry: import every module, for its side effects, but build only the needed tests."""

import contextlib
import inspect
from collections.abc import Sequence

import pytest

from pytest_gpuflaky.testprocess.selection import SelectedTest
from pytest_gpuflaky.testprocess.supervised import SupervisedProcess


class Narrowing:
    def __init__(self, process: SupervisedProcess, wanted: Sequence[SelectedTest]) -> None:
        self._process = process
        self._paths = {frozen.path for frozen in wanted}
        self._names = {
            name
            for frozen in wanted
            for name in frozen.nodeid.partition("::")[2].partition("[")[0].split("::")
        }

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.Module) or str(collector.path) in self._paths:
            return None
        self._note()
        with contextlib.suppress(Exception, pytest.skip.Exception, pytest.fail.Exception):
            if collector.path.suffix == ".py":
                collector.obj  # noqa: B018
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str, obj: object) -> list[pytest.Item] | None:
        if name in self._names or not inspect.isfunction(obj):
            return None
        self._note()
        return []

    def _note(self) -> None:
        self._process.collects_partly = True
        if not self._process.carried.get("narrowed"):
            self._process.carry(narrowed=True)
