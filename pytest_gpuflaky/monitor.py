"""What a run needs to know about its machine. It lives in the supervisor, or in a run that has none."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace

from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.ladder import Stop
from pytest_gpuflaky.records.model import Attempt, Notice
from pytest_gpuflaky.settings import Settings

GPU_LOST = Stop("A GPU is lost: the machine is at fault, not the tests.")


class MachineMonitor:
    def __init__(self, settings: Settings, environ: Mapping[str, str], notices: list[Notice]) -> None:
        from pytest_gpuflaky.gpu.health import HealthMonitor

        self._settings, self._environ, self._notices = settings, environ, notices
        self._monitor = HealthMonitor(environ)
        self._examined_at = 0.0
        self._lost = False
        self._described: Environment | None = None

    def watch(self) -> None:
        self._monitor.start()

    def has_lost_a_gpu(self) -> bool:
        if not self._lost and (loss := self._monitor.lost()):
            self._lost = True
            self._notices.append(Notice(loss, "error"))
        return self._lost

    def examine(
        self, attempt: Attempt, cards: tuple[str, ...], since: float, own_pids: Collection[int]
    ) -> Attempt:
        """The attempt, with what NVML saw while it ran."""
        health = self._monitor.examine(cards, attempt.error, own_pids, max(since, self._examined_at))
        self._examined_at = time.time()
        return replace(attempt, blames_card=health.blames_card, health=health.notes)

    def describe(self, environ: Mapping[str, str]) -> Environment:
        """`environ` is what the tests saw, which a conftest may have changed."""
        from pytest_gpuflaky.gpu.environment import describe_environment, gpu_variables

        settings = self._settings
        if environ.get("CUDA_VISIBLE_DEVICES") != self._environ.get("CUDA_VISIBLE_DEVICES"):
            return describe_environment(settings.root, environ, settings.variables)
        self._described = self._described or describe_environment(settings.root, environ, settings.variables)
        return replace(self._described, variables=gpu_variables(environ, settings.variables))

    def close(self) -> None:
        self._monitor.close()
