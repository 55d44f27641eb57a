"""Recognise a process that is one rank of several, from its launcher's variables."""

import os
from collections.abc import Mapping
from typing import NamedTuple


class Rank(NamedTuple):
    number: int
    size: int
    launch_id: str
    """Equal for the ranks of one launch, and different for the next launch."""


class _Launcher(NamedTuple):
    rank: str
    size: str
    job: tuple[str, ...] = ()
    """Variables that together name one launch."""


_PMIX_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports")
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
# Innermost first: torchrun is often started by mpirun or srun, and mpirun inside a Slurm job.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE"),
    _Launcher("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", _PMIX_JOB),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ("MPIRUN_ID",)),
    _Launcher("PMI_RANK", "PMI_SIZE", ("PMI_KVSNAME", "PMI_JOBID")),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", _SLURM_STEP),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", _SLURM_STEP),
)
RANK_VARIABLES = tuple(dict.fromkeys(launcher.rank for launcher in _LAUNCHERS))
# Slurm numbers its batch, extern and interactive steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def current_rank(environ: Mapping[str, str]) -> Rank | None:
    for launcher in _LAUNCHERS:
        number = _number(environ, launcher.rank)
        size = _number(environ, launcher.size)
        if number is None or size is None or size < 2 or number >= size:
            continue
        if launcher.size == "SLURM_NTASKS" and number == 0 and _is_alone_in_slurm_job(environ):
            continue
        if launcher.rank == "SLURM_PROCID" and number == 0 and _is_in_slurm_shell(environ):
            continue
        return Rank(number, size, _launch_id(launcher, environ))
    return None


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    if text.isdecimal() and len(text) <= 10:
        return int(text)
    return None


def _is_alone_in_slurm_job(environ: Mapping[str, str]) -> bool:
    """A batch script, or `srun -n 1` inside one, inherits the task count of the whole allocation."""
    if "SLURM_STEP_NUM_TASKS" in environ:
        return True
    step = _number(environ, "SLURM_STEP_ID")
    return "SLURM_JOB_ID" in environ and (step is None or step >= _FIRST_SPECIAL_STEP)


def _is_in_slurm_shell(environ: Mapping[str, str]) -> bool:
    """`srun --pty bash` gives its first task a shell. A step started from there inherits the variable too."""
    if "SLURM_PTY_PORT" not in environ:
        return False
    task = f"/proc/{_number(environ, 'SLURM_TASK_PID')}"
    try:
        return os.readlink(f"{task}/exe").endswith("sh") and os.readlink(f"{task}/fd/0").startswith(
            "/dev/pts"
        )
    except OSError:
        return True


def _launch_id(launcher: _Launcher, environ: Mapping[str, str]) -> str:
    from hashlib import sha256

    parts = [environ[name] for name in launcher.job if name in environ]
    if launcher.rank == "RANK" and (error_file := environ.get("TORCHELASTIC_ERROR_FILE")):
        # <a temporary folder>/attempt_0/<rank>/error.json. TORCHELASTIC_RUN_ID is often the same every time.
        parts = [os.path.dirname(os.path.dirname(error_file))]
    # Hashed, because Open MPI's value is a key.
    return sha256(os.fsencode("\0".join(parts or _parent_identity()))).hexdigest()[:16]


def _parent_identity() -> list[str]:
    """With no name for the launch, the ranks on one machine at least share their launcher."""
    from platform import node

    parent = os.getppid()
    try:
        with open(f"/proc/{parent}/stat", "rb") as stat:
            started = stat.read().rpartition(b")")[2].split()[19].decode()
    except OSError:
        started = ""
    return [node(), str(parent), started]
