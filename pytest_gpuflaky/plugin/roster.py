"""The run's selection, as the items of a process that has taken the run over."""

from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpuflaky.plugin.selection import Frozen, LostItem, Pool

if TYPE_CHECKING:
    from pytest_gpuflaky.plugin.deferral import Deferral


class Roster:
    def __init__(
        self,
        session: pytest.Session,
        selection: Sequence[Frozen],
        done: bytes,
        pool: Pool,
        deferral: "Deferral | None",
    ) -> None:
        self._deferral = deferral if deferral and deferral.modules else None
        late = deferral.modules if deferral else {}
        positions = [position for position, frozen in enumerate(selection) if frozen.path not in late]
        self.matches = pool.find(
            [selection[each] for each in positions], [not done[each] for each in positions]
        )
        self.built = {
            position: match.item if match else LostItem.of(session, selection[position])
            for position, match in zip(positions, self.matches, strict=True)
        }
        """By position, the tests that were not deferred."""

    def items_at(self, positions: Iterable[int]) -> Any:
        """A value for `session.items`."""
        built, deferral = self.built, self._deferral
        if deferral is None:
            return [built[position] for position in positions]
        return _LateItems(positions, lambda each: built[each] if each in built else deferral.item_at(each))


class _LateItems(UserList[pytest.Item]):
    """Whoever does more than index this gets every test built."""

    def __init__(self, items: Any = (), fetch: Callable[[int], pytest.Item] | None = None) -> None:
        """With `fetch`, `items` are positions in the run's selection."""
        self._given, self._fetch = list(items), fetch

    @cached_property
    def data(self) -> list[pytest.Item]:  # type: ignore[override]
        return list(map(self._fetch, self._given)) if self._fetch else self._given

    def __len__(self) -> int:
        return len(self.__dict__.get("data", self._given))

    def __getitem__(self, index: Any) -> Any:
        if self._fetch is None or "data" in self.__dict__ or isinstance(index, slice):
            return self.data[index]
        return self._fetch(self._given[index])

    def __copy__(self) -> Any:
        return list(self.data)
