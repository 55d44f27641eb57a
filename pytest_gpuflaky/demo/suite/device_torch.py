"""The demo's GPU work, through PyTorch."""

import torch


def sum_of_ones(size: int) -> int:
    return read(torch.ones(size, device="cuda").sum())


def index(row: int) -> torch.Tensor:
    return torch.full((1,), row, dtype=torch.int64, device="cuda")


def index_filled_on_side_stream() -> torch.Tensor:
    # CUDA loads a kernel at its first use, and that can wait for every stream, which would hide the race.
    read(gather(index(1).fill_(0)))
    torch.cuda._sleep(1)
    rows = index(10**12)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        rows.fill_(0)
    return rows


def gather(rows: torch.Tensor) -> torch.Tensor:
    return torch.ones(8, device="cuda")[rows]


def read(array: torch.Tensor) -> int:
    return int(array.item())


def meet_passing_fault() -> None:
    """Out of memory, as when another job holds the card for a moment."""
    torch.empty(1 << 45, dtype=torch.uint8, device="cuda")
