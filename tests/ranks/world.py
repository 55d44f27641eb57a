"""What the sample suites import: this rank's number, and one collective, over whatever launched it."""

import os
import time
from pathlib import Path

RANK = int(os.getenv("RANK") or os.getenv("OMPI_COMM_WORLD_RANK") or 0)
SIZE = int(os.getenv("WORLD_SIZE") or os.getenv("OMPI_COMM_WORLD_SIZE") or 1)

if "OMPI_COMM_WORLD_RANK" in os.environ:
    from mpi4py import MPI

    total = MPI.COMM_WORLD.allreduce
elif "TORCHELASTIC_RUN_ID" in os.environ:
    import atexit

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)

    def total(value):
        values = torch.tensor([value])
        dist.all_reduce(values)
        return int(values)

else:
    _calls = []

    def total(value):
        """Like a real collective, it pairs calls by their order alone, and waits for ever."""
        _calls.append(value)
        paths = [Path(os.environ["WORLD_FOLDER"], f"{len(_calls)}.{rank}") for rank in range(SIZE)]
        paths[RANK].symlink_to(str(value))
        while not all(path.is_symlink() for path in paths):
            time.sleep(0.002)
        return sum(int(os.readlink(path)) for path in paths)
