"""What a test inherits from the code that ran before it: settings, random numbers and wide fixtures."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpuflaky.compat import pytest_private
from pytest_gpuflaky.ipc.link import dumps, pickling
from pytest_gpuflaky.ipc.messages import NO_TEST, Role
from pytest_gpuflaky.ipc.workspace import Phase
from pytest_gpuflaky.plugin.evidence import KnownBrokenFixture
from pytest_gpuflaky.support.imports import watch_through
from pytest_gpuflaky.values.framework_settings import SettingsTracker
from pytest_gpuflaky.values.random_state import Draw, EntropyWatch, Generators, States, names_drawn_at_import

if TYPE_CHECKING:
    from pytest_gpuflaky.plugin.observing import ObservingProcess
    from pytest_gpuflaky.records.model import ChangedSetting

CHANGED = "gpuflaky_changed"
"""On a failed report: the fields of each `ChangedSetting` with which its test began."""
_IN_THE_TEST = "test"
_SETTINGS_PLUGIN = "gpuflaky-changedsettings"


class ChangedSettings:
    """Puts on each failure the settings that earlier tests had left changed.

    Call `begin_test` and `end_test` around each test, replayed ones too, since they change settings as well.
    It registers itself once a setting has changed, so that most runs never pay for its hook.
    """

    def __init__(self, process: ObservingProcess) -> None:
        self._process = process
        self._tracker: SettingsTracker | None = None
        self._began_with: tuple[ChangedSetting, ...] = ()

    def begin_test(self) -> None:
        if self._tracker is None:
            self._tracker = SettingsTracker(self._process.settings.variables)
        # A test that is only reported here began in the last process, which may have crashed in it.
        self._began_with = self._process.kept.get(CHANGED, ())
        if self._began_with:
            self._register()

    def begin_attempt(self) -> None:
        process = self._process
        if self._tracker is None or process.role is Role.RETRY:
            return
        self._began_with = self._tracker.changed
        if self._began_with != process.kept.get(CHANGED, ()):
            process.keep(CHANGED, self._began_with)
            self._register()

    def end_test(self, nodeid: str) -> None:
        self._began_with = ()
        if self._tracker is not None:
            self._tracker.note(nodeid)

    def _register(self) -> None:
        plugins = self._process.config.pluginmanager
        if not plugins.has_plugin(_SETTINGS_PLUGIN):
            plugins.register(self, _SETTINGS_PLUGIN)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """First, since xdist sends the report on in this hook."""
        if self._began_with and report.outcome not in ("passed", "skipped"):
            setattr(report, CHANGED, [astuple(setting) for setting in self._began_with])


class RandomNumbers:
    """Gives a retry the numbers that the failed attempt drew, or says why it could not.

    Three states of the generators are kept for later processes: as each library was imported, before each
    wide fixture that drew from them, and before the latest test. Where nothing restarts, it does nothing.
    """

    def __init__(self, process: ObservingProcess) -> None:
        self._process = process
        self._generators: Generators | None = None
        self._entropy = EntropyWatch(process.config.rootpath)
        self._saved: States = {}
        self._has_caught_up = True
        """Whether the generators stand where those of one unbroken process would."""

    def follow(self) -> None:
        """Call this as a supervised process takes up its job, before any conftest is imported."""
        process = self._process
        if self._generators is None:
            watch_through(getattr(process.config.pluginmanager, "rewrite_hook", None))
            self._generators = Generators(
                origins=lambda name: process.kept.get(f"origin of {name}"),
                on_origin=lambda name, state: process.keep(f"origin of {name}", state),
                is_test_process=lambda: process.restarts,
            )
            process.config.add_cleanup(self._entropy.stop)
        self._has_caught_up = process.role is Role.FIRST
        if not self._has_caught_up:
            self._entropy.start()

    def begin_attempt(self, retrying: bool) -> None:
        if self._generators is None:
            return
        retrying = retrying or self._process.role is Role.RETRY
        if not self._has_caught_up:
            self._catch_up(self._generators, retrying)
        if not retrying and (states := self._generators.states()) != self._saved:
            self._saved = states
            self._process.save_random_state(dumps((states, states)))

    def _catch_up(self, generators: Generators, retrying: bool) -> None:
        if saved := self._process.failed_random_state:
            before, after = pickling(pickle.loads, saved)
            if self._process.role is Role.RETRY:
                # A pass here clears nothing. It is to show what the test does alone, and with a seeded
                # generator, earlier tests decide its numbers: it may be their victim.
                generators.leave_seeded_alone(before)
            generators.restore_all(before if retrying else after)
        if retrying:
            self._entropy.owner = _IN_THE_TEST
            self._entropy.start()
        else:
            self._has_caught_up = True
            self._entropy.stop()

    def end_retry(self) -> None:
        """It has passed in place, and the run goes on from the numbers that it left."""
        self._has_caught_up = True
        self._entropy.stop()

    def hand_over(self) -> None:
        """The next test must not draw this one's numbers again, which may have named files or ports."""
        if self._generators is not None and self._saved:
            self._process.save_random_state(dumps((self._saved, self._generators.states())))

    @contextlib.contextmanager
    def setting_up(self, key: str, name: str) -> Iterator[None]:
        """Around the setup of a wide fixture, which a retry may meet at another point than the run did."""
        process = self._process
        generators = self._generators
        if generators is None:
            yield
            return
        key = f"numbers of {key}"
        before = generators.states()
        is_again = process.status.retrying or process.status.phase == Phase.REPLAYING
        if not is_again:
            try:
                yield
            finally:
                self._keep_draws(key, before, generators.states())
            return

        first_user, drawn_from = process.kept.get(key, (None, {}))
        generators.restore(drawn_from)
        owner = self._entropy.owner
        self._entropy.owner = f"fixture {name}"
        try:
            yield
        finally:
            self._entropy.owner = owner
        if owner == _IN_THE_TEST and first_user not in (None, process.status.index):
            # The failed attempt found this fixture ready, so its own numbers come next.
            generators.restore_all(before)

    def _keep_draws(self, key: str, before: States, after: States) -> None:
        drawn_from = {name: before.get(name) for name in after if after[name] != before.get(name)}
        if drawn_from or key in self._process.kept:
            self._process.keep(key, (self._process.status.index, drawn_from))

    def why_other_data(self, item: pytest.Item) -> str:
        """For a retry: a sentence, if its data cannot have been the failed attempt's."""
        for draw in dict.fromkeys(self._entropy.draws.values()):
            if _feeds(draw, item):
                return (
                    f"It ran on other data: {draw.line.path}:{draw.line.line} takes random numbers from the "
                    "system or the clock. Give a fixed seed, or use the unseeded generator of random, NumPy, "
                    "PyTorch or Paddle, whose numbers a retry draws again."
                )
        # A retry that runs alone clears nothing, so its numbers do not matter.
        is_in_place = self._process.role is not Role.RETRY
        if is_in_place and self._generators and (names := self._generators.drew_other_numbers()):
            return (
                f"It ran on other data: the random generator of {names[0]} could not be put back. "
                "Give the test a seed of its own."
            )
        return ""


def _feeds(draw: Draw, item: Any) -> bool:
    fixtures = getattr(item, "fixturenames", ())
    if draw.owner == _IN_THE_TEST or draw.owner.removeprefix("fixture ") in fixtures:
        return True
    if draw.owner or not draw.statements:
        return False
    conftests = [str(folder / "conftest.py") for folder in reversed(item.path.parents)]
    names = names_drawn_at_import(draw, [*conftests, str(item.path)])
    own_names = [node.name.partition("[")[0] for node in item.listchain()]
    return not names.isdisjoint([*own_names, *fixtures])


class WideFixtures:
    """Follows the setup and the end of each fixture whose scope is wider than a function.

    It is registered before any replay. The `Watcher` sets the callbacks and clears the findings for each
    attempt.
    """

    def __init__(self, process: ObservingProcess) -> None:
        self._process = process
        self.failed: str | None = None
        """The one whose setup raised during the current test."""
        self.widest: str | None = None
        """The node id of the widest scope in which one was finalised, since this was last cleared."""
        self.before_own_fixtures: Callable[[], None] | None = None
        self.before_finalising: Callable[[], None] | None = None
        self._finaliser = NO_TEST
        """The position of the last test that finalised one."""
        self._owners: list[int] = []
        """The other tests that had set up what that test finalised."""
        self._parameters: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            if self.before_own_fixtures is not None:
                self.before_own_fixtures()
            return (yield)
        key = self._identify(fixturedef, request)
        known = self._process.known_failures.broken_fixtures.get(key)
        replaced: AbstractContextManager[None] = nullcontext()
        if known:
            stand_in = _raising(KnownBrokenFixture(fixturedef.argname, *known))
            replaced = pytest_private.fixture_replaced(fixturedef, stand_in)
        try:
            with replaced, self._process.random_numbers.setting_up(key, fixturedef.argname):
                value = yield
        except pytest.skip.Exception:
            self._process.note_wide_fixture(key, skipped=True)
            raise
        except Exception:
            self.failed = self.failed or key
            raise
        self._process.note_wide_fixture(key, skipped=False)
        request.addfinalizer(self._process.probe.note_fixture(fixturedef))
        request.addfinalizer(self._process.meter.note_fixture())
        # Added last, so it runs before the fixture's own teardown can kill the process.
        request.addfinalizer(partial(self._finalising, self._process.status.index, request.node.nodeid))
        return value

    def _identify(self, fixturedef: Any, request: Any) -> str:
        """A fixture that fails for one parameter, its own or another fixture's, may work for the next."""
        known = self._parameters
        name = fixturedef.argname
        if not hasattr(request, "param"):
            known.pop(name, None)
        elif type(request.param) in (str, int, float, bool):
            known[name] = repr(request.param)
        elif any(request.param is declared for declared in fixturedef.params or ()):
            known[name] = f"parameter {request.param_index}"
        else:  # Each test numbers its own parameters from 0.
            known[name] = f"that of test {self._process.status.index}"
        parameters = {used: known[used] for used in sorted(known.keys() & request.fixturenames)}
        return (
            f"{pytest_private.fixture_place(fixturedef)}::{name} for {request.node.nodeid} with {parameters}"
        )

    def _finalising(self, owner: int, scope: str) -> None:
        """`owner` is the position of the test that set the fixture up."""
        if self.before_finalising is not None:
            self.before_finalising()
        if self.widest is None or len(scope) < len(self.widest):
            self.widest = scope
        current = self._process.status.index
        if self._finaliser != current:
            self._finaliser = current
            self._owners = []
        if owner not in (current, NO_TEST, *self._owners):
            self._owners.append(owner)
        self._process.save_fixture_owners(sorted(self._owners), scope)


def _raising(error: Exception) -> Callable[..., None]:
    def fixture(*_: object, **__: object) -> None:
        __tracebackhide__ = True
        raise error

    return fixture
