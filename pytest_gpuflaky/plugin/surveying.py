"""Loaded with `-p` by the commands that need a project's tests and markers. See `quarantine.survey`."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_gpuflaky.plugin.quarantining import marker_entries
from pytest_gpuflaky.support import InputError


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpuflaky-survey", metavar="PATH", help="Write the collected tests and markers here")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # With these in `addopts`, a survey would overwrite the reports of the last real run.
    config.option.xmlpath = None
    config.option.htmlpath = None
    config.pluginmanager.register(Surveying(Path(config.option.gpuflaky_survey)))


class Surveying:
    """Writes what a pytest that only collects has found to a JSON file, for the command that started it."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._items: list[pytest.Item] = []
        self._skipped: list[str] = []
        self._broken: dict[str, str] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # Before `-m`, `-k` or sharding: a deselected test still exists.
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._skipped.append(report.nodeid)
        elif report.failed:
            last_line = report.longreprtext.strip().rpartition("\n")[2]
            self._broken[report.nodeid] = last_line.removeprefix("E ").strip()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None]:
        yield
        markers: dict[object, dict[str, Any]] = {}
        try:
            for item, entries in marker_entries(self._items):
                for entry in entries:
                    if entry not in markers:
                        markers[entry] = {
                            "table": entry.as_table(),
                            "place": _place(item, entry.test),
                            "tests": [],
                        }
                    markers[entry]["tests"].append(item.nodeid)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        survey = {
            "nodeids": [item.nodeid for item in self._items],
            "markers": list(markers.values()),
            "skipped": self._skipped,
            "broken": self._broken,
        }
        self._output.write_text(json.dumps(survey), encoding="utf-8")


def _place(item: pytest.Item, bearer: str) -> str:
    node = next((node for node in item.listchain() if node.nodeid == bearer), item)
    line = None
    if isinstance(node, pytest.Item | pytest.Class):
        line = node.reportinfo()[1]
    file = bearer.partition("::")[0]
    if line is None or line < 0:
        return file
    return f"{file}:{line + 1}"
