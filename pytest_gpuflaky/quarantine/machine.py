"""The facts about this machine that conditions ask for. Each is looked up on first use; none starts CUDA."""

import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from pytest_gpuflaky.gpu.model import Card
from pytest_gpuflaky.quarantine.conditions import Conditions

_DIFFERS_BY_RANK = re.compile(r"(?:.*_)?(?:RANK|RANKID|PROCID|LOCALID|NODEID|VISIBLE_DEVICES)")


class ThisMachine:
    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self.variables: Mapping[str, str] = os.environ if variables is None else variables
        self.platform: str = sys.platform

    def meets(self, conditions: Conditions) -> bool:
        if conditions.env and self._is_a_rank:
            # A rank that skipped a test alone would leave the others waiting in a collective.
            shared = tuple(pair for pair in conditions.env if not _DIFFERS_BY_RANK.fullmatch(pair[0]))
            conditions = replace(conditions, env=shared)
        return conditions.hold_on(self)

    @cached_property
    def _is_a_rank(self) -> bool:
        from pytest_gpuflaky.gpu.ranks import current_rank

        return current_rank(self.variables) is not None

    @cached_property
    def _inventory(self) -> tuple[Sequence[Card], str | None, str | None]:
        from pytest_gpuflaky.gpu.cards import inventory

        # Ranks are often given one card each, and must still agree.
        found = inventory(self.variables, every_card=self._is_a_rank)
        return found.cards, found.driver, found.cuda

    @property
    def gpus(self) -> Sequence[Card]:
        return self._inventory[0]

    @property
    def driver(self) -> str | None:
        return self._inventory[1]

    @property
    def cuda(self) -> str | None:
        return self._inventory[2]

    @property
    def machine(self) -> str:
        return platform.machine()

    @cached_property
    def packages(self) -> Mapping[str, str]:
        from pytest_gpuflaky.gpu.environment import installed_packages

        return installed_packages()
