"""Which of the run's tests this process has still to run, and which of them a marker will skip."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from pytest_gpuflaky.core.model import SelectedTest
from pytest_gpuflaky.ipc.messages import NO_TEST, RunState


class Schedule:
    """Keeps a test process's tests by position: their place in the run's selection.

    pytest loops over `session.items`, and suites read that list too, or add to it. So in a successor it is
    the remaining tests while pytest's loop looks at it, and all tests while one runs. Added tests get the
    positions after the selected ones.

    The order is `plan`, `follow`, and then `begin` and `end` around each test.
    """

    def __init__(self, carry: Callable[[RunState], None]) -> None:
        self._carry = carry
        self.items: list[pytest.Item] = []
        """By position."""
        self._waiting: dict[int, Sequence[int]] = {}
        """The positions, by item: a hook can select one more than once."""
        self._session: pytest.Session | None = None
        self._listed: list[pytest.Item] = []
        """A copy of `session.items`, against which additions show."""
        self._whole: list[pytest.Item] = []
        self._looped: list[pytest.Item] | None = None
        """What pytest's loop goes through in a successor."""
        self._begun = 0
        self._due = 0
        self._added_before: list[tuple[str, int]] = []
        """The id and position of each test that was added in an earlier process, and has a stand-in here."""

    def plan(self, items: Sequence[pytest.Item], to_run: Sequence[int]) -> None:
        self.items = list(items)
        for position in to_run:
            self.place(items[position], position)

    def waiting(self) -> list[int]:
        """The positions of the tests that have not begun."""
        return sorted(position for positions in self._waiting.values() for position in positions)

    def place(self, item: pytest.Item, position: int) -> None:
        if earlier := self._waiting.get(id(item)):
            self._waiting[id(item)] = (*earlier, position)
        else:  # Unlike a tuple, a range does not count towards the next garbage collection.
            self._waiting[id(item)] = range(position, position + 1)

    def follow(
        self, session: pytest.Session, to_run: Sequence[int] | None = None, added: Sequence[SelectedTest] = ()
    ) -> None:
        """Watch `session.items` for additions. `added` are those of earlier processes, at its end."""
        self._session = session
        self._whole = session.items
        self._listed = list(session.items)
        first = len(self.items) - len(added)
        self._added_before = [(test.nodeid, first + offset) for offset, test in enumerate(added)]
        if to_run is not None:
            self._looped = [self.items[position] for position in to_run]
            self._due = len(to_run)

    def show_remaining(self) -> None:
        if self._session is not None and self._looped is not None:
            self._whole = self._session.items
            self._session.items = self._looped

    def show_all(self) -> None:
        if self._session is not None and self._session.items is self._looped:
            self._session.items = self._whole

    @property
    def left_out(self) -> int:
        """By a hook that changed the list of a successor's loop."""
        return self._due - self._begun

    def begin(self, item: pytest.Item) -> int:
        """Returns its position, or `NO_TEST` for a test that nobody has listed."""
        if self._looped is None:
            self.absorb()
        self.show_all()
        self._begun += 1
        positions = self._waiting.pop(id(item), None)
        if not positions:
            return NO_TEST
        if len(positions) > 1:
            self._waiting[id(item)] = positions[1:]
        return positions[0]

    def end(self, repeated: bool) -> None:
        self.absorb(repeated)
        self.show_remaining()

    def absorb(self, repeated: bool = False) -> None:
        """Give a position to each test that the suite has added to `session.items`.

        `repeated`: the test that has just run had run before, and may have added the same tests then.
        """
        session = self._session
        if session is None or len(session.items) == len(self._listed) or session.items is self._looped:
            return
        known = Counter(map(id, self._listed))
        for item in list(session.items):
            known[id(item)] -= 1
            if known[id(item)] < 0 and not (repeated and self._replace_stand_in(item, session.items)):
                self.place(item, len(self.items))
                self.items.append(item)
                self._carry(RunState(added=[SelectedTest(item.nodeid, 0, "", str(item.path))]))
        self._listed = list(session.items)
        if self._looped is not None:
            self._refill_loop(self._looped, session.items)

    def _refill_loop(self, looped: list[pytest.Item], listed: list[pytest.Item]) -> None:
        """In place, since pytest is half-way through this list."""
        # Nothing may overtake the test that the last process handed over.
        del looped[max(self._begun, 1) :]
        left = Counter({key: len(positions) for key, positions in self._waiting.items()})
        left.subtract(map(id, looped[self._begun :]))
        for item in listed:
            if left[id(item)] > 0:
                left[id(item)] -= 1
                looped.append(item)
        self._due = len(looped)

    def _replace_stand_in(self, item: pytest.Item, listed: list[pytest.Item]) -> bool:
        """Returns whether an earlier process had added this test, so that it had a stand-in."""
        pair = next((pair for pair in self._added_before if pair[0] == item.nodeid), None)
        if pair is None:
            return False
        self._added_before.remove(pair)
        _, position = pair
        stand_in = self.items[position]
        self.items[position] = item
        if places := [place for place, other in enumerate(listed) if other is stand_in]:
            del listed[places[-1]]
        if position in (waiting := self._waiting.get(id(stand_in), ())):
            self._waiting[id(stand_in)] = tuple(other for other in waiting if other != position)
            self.place(item, position)
            if self._looped and not self._begun and self._looped[0] is stand_in:
                self._looped[0] = item
        return True


# Find the tests that a marker will skip, so that a restart cannot turn one into a skip unnoticed. A `skipif`
# condition is worked out anew by each process that imports it. After a crash it may see a stale lock file, or
# a card that is still busy.

_NAMES = ("skip", "skipif", "xfail")
_UNITTEST_NAMES = ("__unittest_skip__", "__unittest_expecting_failure__")


def marked_to_skip(items: Sequence[pytest.Item]) -> list[int]:
    """Their positions. An xfail counts too, since it hides a failure just as well."""
    inherited: dict[Any, bool] = {None: False}

    def is_marked(node: Any) -> bool:
        if node.parent not in inherited:
            inherited[node.parent] = is_marked(node.parent)
        return inherited[node.parent] or any(map(_applies, node.own_markers))

    return [position for position, item in enumerate(items) if is_marked(item) or _unittest_skips(item)]


def _unittest_skips(item: pytest.Item) -> bool:
    """unittest's decorators leave an attribute on the method or its class, and no marker."""
    if not isinstance(item, pytest.Function):
        return False
    if isinstance(item.parent, pytest.Class):
        # Not through the item, which would make an instance of the class.
        owners = [item.parent.obj, getattr(item.parent.obj, item.originalname, None)]
    else:
        owners = [item.obj]
    return any(getattr(owner, name, None) is True for owner in owners for name in _UNITTEST_NAMES)


def _applies(mark: pytest.Mark) -> bool:
    if mark.name not in _NAMES:
        return False
    if "condition" in mark.kwargs:
        conditions = (mark.kwargs["condition"],)
    else:
        conditions = mark.args
    if mark.name == "skip" or not conditions:
        return True
    # Asking any other object for its truth could run the project's code, and start CUDA.
    return any(
        type(condition).__name__ in ("bool", "bool_", "int", "list") and bool(condition)
        for condition in conditions
    )
