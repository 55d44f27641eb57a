import torch

synchronize = torch.cuda.synchronize


def work():
    assert torch.ones(4, device="cuda").sum().item() == 4


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def launch_illegal_write():
    # PyTorch's own kernels check their bounds, so the tensor itself must lie outside all memory.
    storage = torch._C._construct_storage_from_data_pointer(1 << 12, torch.device("cuda", 0), 1024)
    torch.empty(0, device="cuda").set_(storage).fill_(1)


def launch_failing_assert():
    torch.ones(4, device="cuda")[torch.full((1,), 99, device="cuda")]
