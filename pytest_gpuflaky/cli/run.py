"""`gpuflaky run`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pytest_gpuflaky.support import InputError

if TYPE_CHECKING:
    from pytest_gpuflaky.runners.ranks import RankRunner
    from pytest_gpuflaky.supervisor.loop import Supervisor


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--shared-folder",
    metavar="PATH",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that every rank's machine has at this path. Default: the current one.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run_command(shared_folder: Path | None, command: tuple[str, ...]) -> None:
    """Supervise a launcher or a script that starts pytest.

    All of its ranks are restarted together, and give one result. The exit status is pytest's.

    \b
      gpuflaky run -- torchrun --nproc-per-node=8 -m pytest tests/distributed
      gpuflaky run -- mpirun -n 2 python -m pytest --gpuflaky-timeout=300
      gpuflaky run -- python test/test_ops.py
    """
    if sys.platform != "linux":
        raise InputError("`gpuflaky run` needs Linux, to find and end every rank.")
    from pytest_gpuflaky.supervisor.rank_front import run_group

    sys.exit(run_group(command, shared_folder, _report))


def _report(supervisor: "Supervisor", runner: "RankRunner", started_at: float) -> int:
    from pytest_gpuflaky.cli.rank_reporting import report  # Only now: it imports pytest.

    return report(supervisor, runner, started_at)
