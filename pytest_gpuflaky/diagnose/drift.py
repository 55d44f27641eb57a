"""What changed in the environment between two runs."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pytest_gpuflaky.gpu.environment import looks_secret
from pytest_gpuflaky.gpu.model import Card, Environment

Kind = Literal["driver", "cuda", "card", "package", "variable", "commit", "python", "platform", "host"]

GPU_PACKAGE = re.compile(
    r"nvidia|cuda|gpu|rocm|nccl|cudnn|tensorrt|torch|triton|tensorflow|paddle|cupy|cutlass|flash-?(attn|infer)"
    r"|(^|-)(cu\d+|jax|jaxlib|xla|numba|rmm|ucx|ucxx|mpi4py|nvtx|nvshmem|pynvml|hip|amdsmi|npu|vllm|sglang"
    r"|xformers|deepspeed|apex|bitsandbytes|horovod|taichi|warp-lang|transformer-engine|pyopencl"
    r"|(py)?(lib)?(cudf|cuml|cugraph|cuvs|raft))(-|$)"
)
GPU_VARIABLE = re.compile(
    r"CUDA|GPU|NVIDIA|NCCL|CUBLAS|CUDNN|TORCH|TRITON|CUPY|NUMBA|ROC[MR]|ASCEND"
    r"|^(XLA|JAX|TF|FLAGS|HIP|HSA|AMD|UCX|OMPI|MPICH|RMM|KOKKOS|TPETRA|NVSHMEM|NVTE)_"
    r"|^(FLAGCX|HCCL|RCCL|UCC|MPIR?|I_MPI|MV2|PADDLE|RAPIDS|CUDF|LIBCUDF|MIOPEN|NVRTC|WARP|ZE|SYCL|ONEAPI)_"
    r"|^CU(FFT|SOLVER|SPARSE|TENSOR)"
)


@dataclass(frozen=True)
class Change:
    kind: Kind
    name: str
    good: str | None
    """None where a package was not installed, a variable not set, or a value not known."""
    bad: str | None
    gpu_related: bool


def compare(good: Environment, bad: Environment) -> list[Change]:
    """GPU-related changes come first."""
    changes = [
        Change("driver", "driver", good.driver, bad.driver, True),
        Change("cuda", "CUDA", good.cuda, bad.cuda, True),
        _cards(good.gpus, bad.gpus),
        *_entries("package", good.packages, bad.packages, GPU_PACKAGE),
        *_entries("variable", good.variables, bad.variables, GPU_VARIABLE),
        Change("commit", "commit", good.commit, bad.commit, False),
        Change("python", "Python", good.python or None, bad.python or None, False),
        Change("platform", "platform", _platform(good), _platform(bad), False),
        Change("host", "host", good.host or None, bad.host or None, False),
    ]
    return sorted((c for c in changes if c.good != c.bad), key=lambda change: not change.gpu_related)


def _entries(
    kind: Kind, good: Mapping[str, str], bad: Mapping[str, str], gpu_names: re.Pattern[str]
) -> Iterator[Change]:
    for name in sorted({*good, *bad}):
        if kind == "package" or not looks_secret(name):
            yield Change(kind, name, good.get(name), bad.get(name), bool(gpu_names.search(name)))


def _cards(good: tuple[Card, ...], bad: tuple[Card, ...]) -> Change:
    """The models; where those are the same, the individual cards, since one of a fleet may be failing."""
    if _models(good) != _models(bad):
        return Change("card", "card", _models(good), _models(bad), True)
    before, after = (", ".join(sorted(card.uuid for card in cards)) for cards in (good, bad))
    return Change("card", "card (same model)", before, after, True)


def _models(cards: tuple[Card, ...]) -> str | None:
    counts = sorted(Counter(card.name for card in cards).items())
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts) or None


def _platform(environment: Environment) -> str | None:
    return f"{environment.platform} {environment.machine}".strip() or None
