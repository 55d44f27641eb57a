"""Each library's own wordings for GPU errors. To add a library, add rows; `Rule` explains the columns.

A library that prints CUDA's name, description or number needs no row here.
"""

from pytest_gpuflaky.errors.rules import Evidence, Rule
from pytest_gpuflaky.errors.statuses import ascend_number, library_status, runtime_status, xid

# What follows a library's name when it reports a failure of its own, with a status that is not zero.
_FAILED = r"(?: (?:api|runtime|call|function))? (?:error|failure|failed)(?:[:(,]| (?:in|at|with|code)\b| ?\d)"
_FFT = (
    "(?:invalid_(?:plan|type|value|size|device)|(?:alloc|exec|setup)_failed|(?:internal|parse|license)_error"
    "|unaligned_data|incomplete_parameter_list|no_workspace|not_(?:implemented|supported)|missing_dependency"
    "|nv[a-z]+_failure)"
)
_STATUS_LIBRARIES = (
    "cublas cudnn cusolver cusparse curand cutensor cutensornet custatevec cudss nvjpeg "
    "hipblas hipsolver hipsparse hiprand rocblas rocsparse rocfft rocrand"
)


def _status(pattern: str) -> Rule:
    return Rule(pattern, library_status, Evidence.NAME)


PYTORCH = (
    Rule("cuda out of memory", 2),
    Rule("outofmemoryerror: allocation on device", 2),
    Rule(r"allocation on device \d+ would exceed allowed memory", 2),
    Rule("no cuda gpus are available", 100),
    Rule("found no nvidia driver on your system", "GPU_NOT_FOUND"),
    Rule("nvidia driver on your system is too old", 35),
    Rule("cuda unknown error", 999),
    Rule("cuda driver initialization failed", "GPU_INIT_FAILED"),
    Rule("cannot re-initialize (?:cuda|xpu|npu) in forked subprocess", "GPU_USED_AFTER_FORK"),
    Rule(r"thread: \[\d+, ?\d+, ?\d+\],? assertion (?P<detail>[^\n]{0,200})", 710, after="block: "),
    Rule("unable to find a valid cudnn algorithm", "CUDNN_ERROR"),
    Rule("unable to find an engine to execute this computation", "CUDNN_ERROR"),
    Rule("cudnn frontend error", "CUDNN_ERROR"),
    Rule("cudnn version incompatibility", "GPU_VERSION_MISMATCH"),
    Rule(r"nvml_success == [^\n]{0,80}internal assert failed", "GPU_INIT_FAILED"),
)
PADDLE = (
    Rule("out of memory error on gpu", 2),
    Rule(r"assertion (?P<detail>`[^\n]{1,200}?`) failed", 710, after=r"error: \S+\.(?:cuh?|cu\.h|h):\d+ $"),
)
XLA_AND_TENSORFLOW = (
    Rule(r"out of memory while trying to allocate \d", 2),
    Rule(r"failed to allocate request for [^\n]{1,60} on device ordinal", 2),
    Rule(r"oom when allocating tensor(?![^\n]{0,200}(?:device:cpu|allocator (?:mkl)?cpu))", 2),
    Rule(r"failed to allocate memory", 2, after="resourceexhaustederror"),
    Rule("dst tensor is not initialized", "GPU_OUT_OF_MEMORY"),
    Rule("no visible gpu devices", 100),
    Rule("unable to initialize backend '(?:cuda|rocm|gpu)'", "GPU_INIT_FAILED", after="runtimeerror: "),
    Rule("no supported devices found for platform (?:cuda|rocm)", "GPU_NOT_FOUND"),
    Rule(r"unexpected event status: \d", "GPU_KERNEL_FAILED"),
    Rule("gpu sync failed", "GPU_KERNEL_FAILED"),
    Rule(r"blas \w{1,30} launch failed", "CUBLAS_ERROR"),
    Rule("attempting to perform blas operation using streamexecutor without blas", "CUBLAS_ERROR"),
    Rule("failed to (?:create|initialize) (?:cublas|blas support)", "CUBLAS_ERROR"),
    Rule("failed to get convolution algorithm", "CUDNN_ERROR"),
    Rule("failed to determine best cudnn convolution algorithm", "CUDNN_ERROR"),
    Rule("dnn library (?:initialization failed|is not found)", "CUDNN_ERROR"),
    Rule(r"cudnn (?:\w+ ){0,3}launch failure", "CUDNN_ERROR"),
    Rule("fail to find the dnn implementation", "CUDNN_ERROR"),
    Rule("no algorithm worked!", "CUDNN_ERROR"),
    Rule("loaded runtime cudnn library: ", "GPU_VERSION_MISMATCH"),
    Rule("failed to (?:create|make) cufft", "CUFFT_ERROR"),
    Rule("cusolver (?:has not been initialized|internal error|execution failed)", "CUSOLVER_ERROR"),
    Rule("cublas (?:has not been initialized|internal error|execution failed)", "CUBLAS_ERROR"),
)
PYTHON_KERNEL_LIBRARIES = (
    Rule(r"out of memory (?:to allocate|allocating) [\d,]+ bytes \((?:total|allocated so far)", 2),
    Rule("cuda initialized before forking", "GPU_USED_AFTER_FORK"),
    Rule("cudasupporterror: error at driver init", "GPU_INIT_FAILED"),
    Rule("cuda driver library cannot be found", "GPU_NOT_FOUND"),
    Rule(r"out of resource: (?:shared memory|threads|registers|tensor memory), req", "GPU_OUT_OF_RESOURCES"),
    Rule(r"active drivers \(\[\]\)\. there should only be one", "GPU_NOT_FOUND"),
    Rule(r"failed to allocate \d+ bytes on device 'cuda", 2),
)
RAPIDS_AND_INFERENCE = (
    Rule("std::bad_alloc: out_of_memory", 2),
    Rule("maximum pool size exceeded", 2, after="rmm"),
    Rule(r"memory allocation error on worker", 2),
    Rule(r"failed to allocate memory for requested buffer of size", "GPU_OUT_OF_MEMORY"),
    Rule(r"error code \d+: outofmemory", 2),
    Rule(r"error code \d+: cudnn \(", "CUDNN_ERROR"),
    Rule(r"error code \d+: cublas \(", "CUBLAS_ERROR"),
    Rule(r"error code \d+: cask \(", "GPU_KERNEL_FAILED"),
    Rule(r"ggml-cuda\.cu:\d+: (?:cuda|rocm) error", "GPU_KERNEL_FAILED"),
)
MATH_LIBRARIES = (
    *(_status(rf"{library}_status_\w{{3,60}}") for library in _STATUS_LIBRARIES.split()),
    _status(rf"cufft_{_FFT}\b"),
    _status(rf"hipfft_{_FFT}\b"),
    _status(r"miopenstatus[a-z]{3,40}"),
    *(
        Rule(library + _FAILED, f"{library.upper()}_ERROR")
        for library in ("cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "cutlass", "miopen")
    ),
    Rule("rocblas" + _FAILED, "ROCBLAS_ERROR"),
)
COLLECTIVES = (
    Rule("nccl" + _FAILED, "NCCL_ERROR"),
    Rule("rccl" + _FAILED, "NCCL_ERROR"),
    Rule(r"nccl failure \S+:\d+ '", "NCCL_ERROR"),
    Rule(r"nccl(?:unhandledcuda|system|internal|remote)error\b", "NCCL_ERROR"),
    Rule(r"ncclinvalid(?:argument|usage)\b", "NCCL_ERROR"),
    Rule(r"nccl_error_(?:unhandled|system|internal|invalid|remote)", "NCCL_ERROR"),
    Rule(
        r"nccl warn [^\n]{0,200}?(?:fail|error|closed|refused|timed out|duplicate gpu|truncated)",
        "NCCL_ERROR",
    ),
    Rule("nccl communicator was aborted", "NCCL_ERROR"),
    Rule("watchdog caught collective operation timeout", "COLLECTIVE_TIMEOUT"),
    Rule("some (?:nccl|hccl) operations have failed or timed out", "COLLECTIVE_TIMEOUT"),
    Rule("processgroupnccl's watchdog got stuck", "COLLECTIVE_TIMEOUT"),
    Rule("hccl" + _FAILED, "HCCL_ERROR"),
    Rule(r"hccl_e_[a-z]", "HCCL_ERROR"),
    Rule("flagcx" + _FAILED, "FLAGCX_ERROR"),
    Rule(r"flagcx(?:unhandled(?:device|ccl)|system|internal|remote)error\b", "FLAGCX_ERROR"),
    Rule(r"help-mpi-common-cuda\.txt / \w+ failed", "MPI_CUDA_ERROR"),
    Rule(r"the call to cu\w+ failed", "MPI_CUDA_ERROR"),
)
NVIDIA_DRIVER = (
    Rule(r"xid \((?:pci:)?[\w:.]{1,20}\): (\d{1,3})\b", xid),
    Rule("fallen off the bus", "GPU_LOST", after="gpu|nvrm"),
    Rule("gpu is lost", "GPU_LOST"),
    Rule("gpu_is_lost", "GPU_LOST"),
    Rule("nvmlerror_gpuislost", "GPU_LOST"),
    Rule("unable to determine the device handle for gpu", "GPU_LOST"),
    Rule("gpu requires (?:reset|restart)", "GPU_RESET_REQUIRED"),
    Rule("driver/library version mismatch", "GPU_VERSION_MISMATCH"),
    Rule("failed to initialize nvml", "GPU_INIT_FAILED"),
    Rule("nvidia-smi has failed because it couldn't communicate", "GPU_NOT_FOUND"),
    Rule(r"invalid __(?:global|shared|local)__ (?:read|write|atomic) of size", 700),
    Rule("barrier error detected", "GPU_BARRIER_ERROR", after="========="),
)
ROCM = (
    Rule("memory access fault by gpu", 700),
    Rule("hip out of memory", 2),
    Rule("no hip gpus are available", 100),
    Rule(r"hsa_status_error\w{0,60}", runtime_status, Evidence.NAME),
    Rule("aborting with (?:status|error)", "ROCM_QUEUE_ERROR", after="callbackqueue|rocdevice"),
    Rule("hw exception by gpu node", "GPU_HANG"),
)
ASCEND = (
    Rule("npu out of memory", "GPU_OUT_OF_MEMORY"),
    Rule(r"acl_error_\w{1,60}", runtime_status, Evidence.NAME),
    Rule(r"acl[^\n]{0,160}?(?:failed|error)[a-z ,:=]{0,24}(\d{6})\b", ascend_number),
    Rule(r"npu (?:function )?error[^\n]{0,200}?error code is:? ?(\d{6})\b", ascend_number),
    Rule(
        "aicore (?:error|exception|timeout|execution is abnormal|kernel execute failed)",
        "ASCEND_CORE_EXCEPTION",
    ),
)
INTEL_XPU = (
    Rule("xpu out of memory", "GPU_OUT_OF_MEMORY"),
    Rule(r"ur_result_error_\w{1,60}", runtime_status, Evidence.NAME),
    Rule(r"ze_result_error_\w{1,60}", runtime_status, Evidence.NAME),
    Rule(r"pi_error_\w{1,60}", runtime_status, Evidence.NAME, after=r"\($"),
)

LIBRARY_RULES = (
    *PYTORCH,
    *PADDLE,
    *XLA_AND_TENSORFLOW,
    *PYTHON_KERNEL_LIBRARIES,
    *RAPIDS_AND_INFERENCE,
    *MATH_LIBRARIES,
    *COLLECTIVES,
    *NVIDIA_DRIVER,
    *ROCM,
    *ASCEND,
    *INTEL_XPU,
)
