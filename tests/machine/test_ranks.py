import os
import shutil
import subprocess
import sys

import pytest

from pytest_gpuflaky.gpu.ranks import current_rank


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", None),
        ("RANK=1 WORLD_SIZE=4", (1, 4)),
        ("RANK=0 WORLD_SIZE=1", None),
        ("WORLD_SIZE=2", None),
        ("RANK=-1 WORLD_SIZE=2", None),
        ("RANK=gold WORLD_SIZE=²", None),
        ("RANK=2 WORLD_SIZE=2", None),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (1, 2)),
        ("PMI_RANK=2 PMI_SIZE=3", (2, 3)),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", (0, 2)),
        ("PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2", (1, 2)),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=8", (0, 2)),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 8)),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=8", None),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8", None),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=8", None),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", None),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", (3, 8)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1 RANK=0 WORLD_SIZE=2", (0, 2)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=5 WORLD_SIZE=16", (5, 16)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 RANK=0 WORLD_SIZE=1", (1, 2)),
    ],
)
def test_recognises_the_launcher(environment, expected):
    rank = current_rank(variables(environment))
    assert (rank and rank[:2]) == expected


@pytest.mark.parametrize(
    ("program", "on_terminal", "is_rank"), [("sh", True, False), ("sh", False, True), ("cat", True, True)]
)
def test_a_step_started_from_slurms_shell_has_ranks(program, on_terminal, is_rank):
    ends = os.openpty() if on_terminal else os.pipe()[::-1]
    with subprocess.Popen(program, stdin=ends[1], stderr=subprocess.DEVNULL) as task:
        environment = f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1 SLURM_TASK_PID={task.pid}"
        rank = current_rank(variables(environment))
        task.kill()
    for end in ends:
        os.close(end)
    assert (rank is not None) == is_rank


@pytest.mark.parametrize(
    "template",
    [
        "RANK={rank} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none "
        "TORCHELASTIC_ERROR_FILE=/tmp/torchelastic_{launch}/none_x/attempt_0/{rank}/error.json",
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID={launch}",
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE={launch}",
    ],
)
def test_only_the_ranks_of_one_launch_share_its_id(template):
    def launch_id(launch, rank):
        return current_rank(variables(template.format(launch=launch, rank=rank))).launch_id

    assert launch_id(1, 0) == launch_id(1, 1) != launch_id(2, 0)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_under_a_real_mpirun(suite):
    code = (
        "import os; from pytest_gpuflaky.gpu.ranks import current_rank;"
        "os.write(1, b'%d %d %a\\n' % current_rank(os.environ))"
    )
    permissive = {
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "OMPI_MCA_rmaps_base_oversubscribe": 1,
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        # Open MPI puts sockets there, whose paths must be short.
        "TMPDIR": None,
    }
    launches = [suite.run("mpirun", "-n", 2, sys.executable, "-c", code, env=permissive) for _ in range(2)]
    first, second = (sorted(map(str.split, launch.stdout.splitlines())) for launch in launches)
    assert [words[:2] for words in first] == [["0", "2"], ["1", "2"]], launches
    assert first[0][2] == first[1][2] != second[0][2]
