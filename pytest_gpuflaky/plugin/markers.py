"""The settings and markers that apply to one test."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_gpuflaky.core.ladder import Policy
from pytest_gpuflaky.plugin.quarantining import HOLD, NOTE

if TYPE_CHECKING:
    from pytest_gpuflaky.quarantine.decision import AppliedQuarantine
    from pytest_gpuflaky.settings import Settings

_USAGE = "Write it as gpu_flaky(retries=4, raises=AssertionError, launch_blocking=False); each is optional."


class Rules(NamedTuple):
    """How one test is treated, from the settings, its markers and its quarantine."""

    policy: Policy
    raises: tuple[type[BaseException], ...] = ()
    """The exceptions that `gpu_flaky` asks to have retried."""
    isolated: bool = False
    hold: AppliedQuarantine | None = None
    """Set for a quarantined test that runs."""
    listed: bool = False
    """Whether the record lists it even if nothing happens."""
    replayable: bool = True


class RuleBook:
    """Reads each test's `Rules`.

    Tests with no marker of ours and no quarantine share the one object `usual`. The `Watcher` compares by
    identity, to keep their way short.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.usual = Rules(Policy.of(settings))
        self._inherited: dict[object, dict[str, pytest.Mark]] = {None: {}}

    def rules_for(self, item: pytest.Item) -> Rules:
        """Raises ValueError for a bad marker."""
        marks = self._marks_of(item.parent)
        if item.own_markers:
            marks = marks | _ours(item.own_markers)
        if not marks and NOTE not in item.stash:
            return self.usual
        rules = self.usual
        if "gpu_flaky" in marks:
            rules = _read_flaky(marks["gpu_flaky"], self.usual)
        hold = item.stash.get(HOLD, None)
        if hold and not hold.lets_run(self._settings.quarantined):
            hold = None
        return rules._replace(
            policy=rules.policy._replace(quarantined=hold is not None),
            # A test that quarantine skips ruins nothing.
            isolated="gpu_isolated" in marks and (hold is not None or HOLD not in item.stash),
            hold=hold,
            listed=NOTE in item.stash,
            replayable="gpu_no_replay" not in marks,
        )

    def check(self, items: list[pytest.Item]) -> str | None:
        """What is wrong with the first bad marker."""
        for item in items:
            try:
                self.rules_for(item)
            except ValueError as error:
                return f"{item.nodeid}: bad gpu_flaky marker: {error}. {_USAGE}"
        return None

    def _marks_of(self, node: Any) -> dict[str, pytest.Mark]:
        marks = self._inherited.get(node)
        if marks is None:
            marks = self._inherited[node] = self._marks_of(node.parent) | _ours(node.own_markers)
        return marks


def _ours(marks: list[pytest.Mark]) -> dict[str, pytest.Mark]:
    return {mark.name: mark for mark in marks if mark.name in ("gpu_flaky", "gpu_isolated", "gpu_no_replay")}


def _read_flaky(mark: pytest.Mark, usual: Rules) -> Rules:
    given = dict(mark.kwargs)
    most_unnamed = 0 if "retries" in given else 1
    if len(mark.args) > most_unnamed:
        raise ValueError("only `retries` may be given without its name")
    retries = given.pop("retries", mark.args[0] if mark.args else None)
    blocking = given.pop("launch_blocking", True)
    raises = given.pop("raises", None) or ()
    if isinstance(raises, list | tuple):
        raises = tuple(raises)
    else:
        raises = (raises,)
    if given:
        raise ValueError(f"it has no argument {next(iter(given))!r}")
    if retries is not None and (type(retries) is not int or retries < 0):
        raise ValueError(f"retries must be a whole number of at least 0, not {retries!r}")
    if not isinstance(blocking, bool):
        raise ValueError(f"launch_blocking must be True or False, not {blocking!r}")
    for kind in raises:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise ValueError(f"raises must be exception classes, not {kind!r}")
    if retries is None:
        retries = usual.policy.retries
    return Rules(usual.policy._replace(retries=retries, launch_blocking=blocking, marked_flaky=True), raises)
