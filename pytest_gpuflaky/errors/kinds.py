"""A kind of GPU error, as opposed to one occurrence of it, and the kinds that have no CUDA number."""

from typing import NamedTuple

from pytest_gpuflaky.errors.model import Category, GpuError


class Kind(NamedTuple):
    name: str
    category: Category
    description: str = ""
    sticky: bool = False
    permanent: bool = False
    code: int | None = None
    aliases: tuple[str, ...] = ()

    def error(self, message: str = "", detail: str = "") -> GpuError:
        """One occurrence. `detail` tells apart causes that share this kind."""
        signature = f"{self.name}:{detail}" if detail else self.name
        return GpuError(
            self.code,
            self.name,
            self.sticky,
            self.category,
            message or self.description,
            signature,
            self.permanent,
        )


_NAMED = (
    Kind("GPU_KERNEL_FAILED", "fault", "a kernel failed, and the message does not say how"),
    Kind("GPU_HANG", "fault", "the GPU stopped making progress and was reset", sticky=True),
    Kind("GPU_BARRIER_ERROR", "fault", "threads of one block disagreed at a barrier"),
    Kind("GPU_OUT_OF_MEMORY", "memory", "the device is out of memory"),
    Kind("GPU_LOST", "hardware", "the driver can no longer reach the GPU", sticky=True),
    Kind("GPU_RESET_REQUIRED", "hardware", "the GPU must be reset before it can be used", sticky=True),
    Kind("GPU_MEMORY_CORRUPT", "hardware", "the GPU's memory has an uncorrectable error", sticky=True),
    Kind("GPU_NOT_FOUND", "setup", "no usable device or driver was found"),
    Kind("GPU_INIT_FAILED", "setup", "the GPU runtime could not be started"),
    Kind("GPU_USED_AFTER_FORK", "setup", "the GPU was used in a child forked after its runtime had started"),
    Kind("GPU_VERSION_MISMATCH", "setup", "the driver and its libraries do not match", permanent=True),
    Kind("GPU_CODE_MISMATCH", "setup", "the code was not built for this GPU", permanent=True),
    Kind("GPU_INVALID_USE", "usage", "the runtime refused an argument or a call"),
    Kind("GPU_CAPTURE_FAILED", "usage", "the capture of a CUDA graph failed, now or earlier in this process"),
    Kind("GPU_OUT_OF_RESOURCES", "usage", "the kernel needs more registers or shared memory than there are"),
    Kind("NCCL_ERROR", "collective", "an NCCL or RCCL call failed"),
    Kind("COLLECTIVE_TIMEOUT", "collective", "a collective operation did not finish in time"),
    Kind("HCCL_ERROR", "collective", "an HCCL call failed"),
    Kind("FLAGCX_ERROR", "collective", "a FlagCX call failed"),
    Kind("ONECCL_ERROR", "collective", "a oneCCL call failed"),
    Kind("NVSHMEM_ERROR", "collective", "an NVSHMEM call failed"),
    Kind("MPI_CUDA_ERROR", "collective", "MPI or UCX could not move or register GPU memory"),
    Kind("CUBLAS_ERROR", "library", "a cuBLAS call failed"),
    Kind("CUDNN_ERROR", "library", "a cuDNN call failed"),
    Kind("CUFFT_ERROR", "library", "a cuFFT call failed"),
    Kind("CURAND_ERROR", "library", "a cuRAND call failed"),
    Kind("CUSOLVER_ERROR", "library", "a cuSOLVER call failed"),
    Kind("CUSPARSE_ERROR", "library", "a cuSPARSE call failed"),
    Kind("CUTLASS_ERROR", "library", "a CUTLASS kernel could not be run"),
    Kind("MIOPEN_ERROR", "library", "a MIOpen call failed"),
    Kind("ROCBLAS_ERROR", "library", "a rocBLAS or hipBLAS call failed"),
    Kind("TENSORRT_ERROR", "library", "a TensorRT kernel library failed"),
    Kind("ROCM_QUEUE_ERROR", "fault", "a kernel faulted, and ROCm aborted its queue", sticky=True),
    Kind("ASCEND_CORE_EXCEPTION", "fault", "an AI Core, vector core or AI CPU task failed", sticky=True),
    Kind("ASCEND_OPERATOR_ERROR", "library", "a CANN operator failed"),
    Kind(
        "XPU_PAGE_FAULT", "fault", "a kernel on an Intel GPU touched memory that is not its own", sticky=True
    ),
)
NAMED = {kind.name: kind for kind in _NAMED}
