"""Every kind of GPU error: those of CUDA 13.5's driver and runtime, and those that have no CUDA number."""
# ruff: noqa: E501

import re
from collections.abc import Iterable
from typing import NamedTuple, cast, get_args

from pytest_gpuflaky.errors import xids
from pytest_gpuflaky.errors.model import Category, GpuError


class Kind(NamedTuple):
    """A sort of GPU error, whatever its wording. A `GpuError` is one occurrence of it."""

    name: str
    category: Category
    description: str = ""
    sticky: bool = False
    permanent: bool = False
    code: int | None = None
    aliases: tuple[str, ...] = ()

    def error(self, message: str = "", detail: str = "") -> GpuError:
        """One occurrence. `detail` tells apart causes that share this kind."""
        if detail:
            signature = f"{self.name}:{detail}"
        else:
            signature = self.name
        return GpuError(
            self.code,
            self.name,
            self.sticky,
            self.category,
            message or self.description,
            signature,
            self.permanent,
        )


# Number | category and traits | CUDA_ERROR_* (cuda.h) | cudaError* (driver_types.h) | cudaGetErrorString.
# "sticky" marks the errors for which NVIDIA documents that the process must be restarted.
_TABLE = """\
1 | usage | INVALID_VALUE | InvalidValue | invalid argument
2 | memory | OUT_OF_MEMORY | MemoryAllocation | out of memory
3 | setup | NOT_INITIALIZED | InitializationError | initialization error
4 | fault | DEINITIALIZED | CudartUnloading | driver shutting down
5 | usage | PROFILER_DISABLED | ProfilerDisabled | profiler disabled while using external profiling tool
6 | usage | PROFILER_NOT_INITIALIZED | ProfilerNotInitialized | profiler not initialized: call cudaProfilerInitialize()
7 | usage | PROFILER_ALREADY_STARTED | ProfilerAlreadyStarted | profiler already started
8 | usage | PROFILER_ALREADY_STOPPED | ProfilerAlreadyStopped | profiler already stopped
9 | usage | - | InvalidConfiguration | invalid configuration argument
10 | setup permanent | - | VersionTranslation | Driver is newer than runtime and returned parameters the runtime cannot process
12 | usage | - | InvalidPitchValue | invalid pitch argument
13 | usage | - | InvalidSymbol | invalid device symbol
16 | usage | - | InvalidHostPointer | invalid host pointer
17 | usage | - | InvalidDevicePointer | invalid device pointer
18 | usage | - | InvalidTexture | invalid texture reference
19 | usage | - | InvalidTextureBinding | texture is not bound to a pointer
20 | usage | - | InvalidChannelDescriptor | invalid channel descriptor
21 | usage | - | InvalidMemcpyDirection | invalid copy direction for memcpy
22 | usage | - | AddressOfConstant | invalid address of constant
23 | usage | - | TextureFetchFailed | fetch from texture failed
24 | usage | - | TextureNotBound | cannot fetch from a texture that is not bound
25 | usage | - | SynchronizationError | incorrect use of __syncthreads()
26 | usage | - | InvalidFilterSetting | linear filtering not supported for non-float type
27 | usage | - | InvalidNormSetting | read as normalized float not supported for data type
28 | usage | - | MixedDeviceExecution | device emulation mode and device execution mode cannot be mixed
31 | usage | - | NotYetImplemented | feature not yet implemented
32 | usage | - | MemoryValueTooLarge | memory size or pointer value too large to fit in 32 bit
34 | setup permanent | STUB_LIBRARY | StubLibrary | CUDA driver is a stub library
35 | setup permanent | - | InsufficientDriver | CUDA driver version is insufficient for CUDA runtime version
36 | setup permanent | CALL_REQUIRES_NEWER_DRIVER | CallRequiresNewerDriver | API call is not supported in the installed CUDA driver
37 | usage | - | InvalidSurface | invalid surface reference
43 | usage | - | DuplicateVariableName | duplicate global variable looked up by string name
44 | usage | - | DuplicateTextureName | duplicate texture looked up by string name
45 | usage | - | DuplicateSurfaceName | duplicate surface looked up by string name
46 | setup | DEVICE_UNAVAILABLE | DevicesUnavailable | CUDA-capable device(s) is/are busy or unavailable
47 | setup | MULTICAST_RESOURCE_FULL | - | -
49 | setup | - | IncompatibleDriverContext | incompatible driver context
52 | usage | - | MissingConfiguration | __global__ function call is not configured
53 | fault | - | PriorLaunchFailure | unspecified launch failure in prior launch
65 | usage | - | LaunchMaxDepthExceeded | launch would exceed maximum depth of nested launches
66 | usage | - | LaunchFileScopedTex | launch failed because kernel uses unsupported, file-scoped textures (texture objects are supported)
67 | usage | - | LaunchFileScopedSurf | launch failed because kernel uses unsupported, file-scoped surfaces (surface objects are supported)
68 | usage | - | SyncDepthExceeded | cudaDeviceSynchronize failed because caller's grid depth exceeds cudaLimitDevRuntimeSyncDepth
69 | usage | - | LaunchPendingCountExceeded | launch failed because launch would exceed cudaLimitDevRuntimePendingLaunchCount
98 | setup permanent | - | InvalidDeviceFunction | invalid device function
100 | setup | NO_DEVICE | NoDevice | no CUDA-capable device is detected
101 | usage | INVALID_DEVICE | InvalidDevice | invalid device ordinal
102 | setup | DEVICE_NOT_LICENSED | DeviceNotLicensed | device doesn't have valid Grid license
103 | setup | - | SoftwareValidityNotEstablished | integrity checks failed
127 | setup | - | StartupFailure | startup failure in cuda runtime
200 | setup permanent | INVALID_IMAGE | InvalidKernelImage | device kernel image is invalid
201 | fault | INVALID_CONTEXT | DeviceUninitialized | invalid device context
202 | usage | CONTEXT_ALREADY_CURRENT | - | context already current
205 | usage | MAP_FAILED | MapBufferObjectFailed | mapping of buffer object failed
206 | usage | UNMAP_FAILED | UnmapBufferObjectFailed | unmapping of buffer object failed
207 | usage | ARRAY_IS_MAPPED | ArrayIsMapped | array is mapped
208 | usage | ALREADY_MAPPED | AlreadyMapped | resource already mapped
209 | setup permanent | NO_BINARY_FOR_GPU | NoKernelImageForDevice | no kernel image is available for execution on the device
210 | usage | ALREADY_ACQUIRED | AlreadyAcquired | resource already acquired
211 | usage | NOT_MAPPED | NotMapped | resource not mapped
212 | usage | NOT_MAPPED_AS_ARRAY | NotMappedAsArray | resource not mapped as array
213 | usage | NOT_MAPPED_AS_POINTER | NotMappedAsPointer | resource not mapped as pointer
214 | hardware | ECC_UNCORRECTABLE | ECCUncorrectable | uncorrectable ECC error encountered
215 | usage | UNSUPPORTED_LIMIT | UnsupportedLimit | limit is not supported on this architecture
216 | setup | CONTEXT_ALREADY_IN_USE | DeviceAlreadyInUse | exclusive-thread device already in use by a different thread
217 | setup permanent | PEER_ACCESS_UNSUPPORTED | PeerAccessUnsupported | peer access is not supported between these two devices
218 | setup permanent | INVALID_PTX | InvalidPtx | a PTX JIT compilation failed
219 | usage | INVALID_GRAPHICS_CONTEXT | InvalidGraphicsContext | invalid OpenGL or DirectX context
220 | hardware | NVLINK_UNCORRECTABLE | NvlinkUncorrectable | uncorrectable NVLink error detected during the execution
221 | setup permanent | JIT_COMPILER_NOT_FOUND | JitCompilerNotFound | PTX JIT compiler library not found
222 | setup permanent | UNSUPPORTED_PTX_VERSION | UnsupportedPtxVersion | the provided PTX was compiled with an unsupported toolchain
223 | setup permanent | JIT_COMPILATION_DISABLED | JitCompilationDisabled | PTX JIT compilation was disabled
224 | usage | UNSUPPORTED_EXEC_AFFINITY | UnsupportedExecAffinity | the provided execution affinity is not supported
225 | setup permanent | UNSUPPORTED_DEVSIDE_SYNC | UnsupportedDevSideSync | the provided PTX contains unsupported call to cudaDeviceSynchronize
226 | hardware sticky | CONTAINED | Contained | Invalid access of peer GPU memory over nvlink or a hardware error
227 | setup permanent | INSUFFICIENT_LOADER_VERSION | InsufficientLoaderVersion | Loader version is insufficient for fatbin
300 | setup permanent | INVALID_SOURCE | InvalidSource | device kernel image is invalid
301 | setup | FILE_NOT_FOUND | FileNotFound | file not found
302 | setup | SHARED_OBJECT_SYMBOL_NOT_FOUND | SharedObjectSymbolNotFound | shared object symbol not found
303 | setup | SHARED_OBJECT_INIT_FAILED | SharedObjectInitFailed | shared object initialization failed
304 | setup | OPERATING_SYSTEM | OperatingSystem | OS call failed or operation not supported on this OS
400 | usage | INVALID_HANDLE | InvalidResourceHandle | invalid resource handle
401 | usage | ILLEGAL_STATE | IllegalState | the operation cannot be performed in the present state
402 | usage | LOSSY_QUERY | LossyQuery | attempted introspection would be semantically lossy
500 | setup | NOT_FOUND | SymbolNotFound | named symbol not found
600 | usage | NOT_READY | NotReady | device not ready
700 | fault sticky | ILLEGAL_ADDRESS | IllegalAddress | an illegal memory access was encountered
701 | usage | LAUNCH_OUT_OF_RESOURCES | LaunchOutOfResources | too many resources requested for launch
702 | fault sticky | LAUNCH_TIMEOUT | LaunchTimeout | the launch timed out and was terminated
703 | usage | LAUNCH_INCOMPATIBLE_TEXTURING | LaunchIncompatibleTexturing | launch uses incompatible texturing mode
704 | usage | PEER_ACCESS_ALREADY_ENABLED | PeerAccessAlreadyEnabled | peer access is already enabled
705 | usage | PEER_ACCESS_NOT_ENABLED | PeerAccessNotEnabled | peer access has not been enabled
708 | usage | PRIMARY_CONTEXT_ACTIVE | SetOnActiveProcess | cannot set while device is active in this process
709 | fault | CONTEXT_IS_DESTROYED | ContextIsDestroyed | context is destroyed
710 | fault sticky | ASSERT | Assert | device-side assert triggered
711 | usage | TOO_MANY_PEERS | TooManyPeers | peer mapping resources exhausted
712 | usage | HOST_MEMORY_ALREADY_REGISTERED | HostMemoryAlreadyRegistered | part or all of the requested memory range is already mapped
713 | usage | HOST_MEMORY_NOT_REGISTERED | HostMemoryNotRegistered | pointer does not correspond to a registered memory region
714 | fault sticky | HARDWARE_STACK_ERROR | HardwareStackError | hardware stack error
715 | fault sticky | ILLEGAL_INSTRUCTION | IllegalInstruction | an illegal instruction was encountered
716 | fault sticky | MISALIGNED_ADDRESS | MisalignedAddress | misaligned address
717 | fault sticky | INVALID_ADDRESS_SPACE | InvalidAddressSpace | operation not supported on global/shared address space
718 | fault sticky | INVALID_PC | InvalidPc | invalid program counter
719 | fault sticky | LAUNCH_FAILED | LaunchFailure | unspecified launch failure
720 | usage | COOPERATIVE_LAUNCH_TOO_LARGE | CooperativeLaunchTooLarge | too many blocks in cooperative launch
721 | fault sticky | TENSOR_MEMORY_LEAK | TensorMemoryLeak | tensor memory not completely freed
800 | usage | NOT_PERMITTED | NotPermitted | operation not permitted
801 | usage | NOT_SUPPORTED | NotSupported | operation not supported
802 | setup | SYSTEM_NOT_READY | SystemNotReady | system not yet initialized
803 | setup permanent | SYSTEM_DRIVER_MISMATCH | SystemDriverMismatch | system has unsupported display driver / cuda driver combination
804 | setup permanent | COMPAT_NOT_SUPPORTED_ON_DEVICE | CompatNotSupportedOnDevice | forward compatibility was attempted on non supported HW
805 | setup | MPS_CONNECTION_FAILED | MpsConnectionFailed | MPS client failed to connect to the MPS control daemon or the MPS server
806 | setup | MPS_RPC_FAILURE | MpsRpcFailure | the remote procedural call between the MPS server and the MPS client failed
807 | setup | MPS_SERVER_NOT_READY | MpsServerNotReady | MPS server is not ready to accept new MPS client requests
808 | setup | MPS_MAX_CLIENTS_REACHED | MpsMaxClientsReached | the hardware resources required to create MPS client have been exhausted
809 | setup | MPS_MAX_CONNECTIONS_REACHED | MpsMaxConnectionsReached | the hardware resources required to support device connections have been exhausted
810 | fault sticky | MPS_CLIENT_TERMINATED | MpsClientTerminated | the MPS client has been terminated by the server
811 | setup permanent | CDP_NOT_SUPPORTED | CdpNotSupported | is using CUDA Dynamic Parallelism, but the current configuration, like MPS, does not support it
812 | setup permanent | CDP_VERSION_MISMATCH | CdpVersionMismatch | unsupported interaction between different versions of CUDA Dynamic Parallelism
900 | usage | STREAM_CAPTURE_UNSUPPORTED | StreamCaptureUnsupported | operation not permitted when stream is capturing
901 | usage | STREAM_CAPTURE_INVALIDATED | StreamCaptureInvalidated | operation failed due to a previous error during capture
902 | usage | STREAM_CAPTURE_MERGE | StreamCaptureMerge | operation would result in a merge of separate capture sequences
903 | usage | STREAM_CAPTURE_UNMATCHED | StreamCaptureUnmatched | capture was not ended in the same stream as it began
904 | usage | STREAM_CAPTURE_UNJOINED | StreamCaptureUnjoined | capturing stream has unjoined work
905 | usage | STREAM_CAPTURE_ISOLATION | StreamCaptureIsolation | dependency created on uncaptured work in another stream
906 | usage | STREAM_CAPTURE_IMPLICIT | StreamCaptureImplicit | operation would make the legacy stream depend on a capturing blocking stream
907 | usage | CAPTURED_EVENT | CapturedEvent | operation not permitted on an event last recorded in a capturing stream
908 | usage | STREAM_CAPTURE_WRONG_THREAD | StreamCaptureWrongThread | attempt to terminate a thread-local capture sequence from another thread
909 | fault | TIMEOUT | Timeout | wait operation timed out
910 | usage | GRAPH_EXEC_UPDATE_FAILURE | GraphExecUpdateFailure | the graph update was not performed because it included changes which violated constraints specific to instantiated graph update
911 | fault sticky | EXTERNAL_DEVICE | ExternalDevice | an async error has occured in external entity outside of CUDA
912 | usage | INVALID_CLUSTER_SIZE | InvalidClusterSize | a kernel launch error has occurred due to cluster misconfiguration
913 | usage | FUNCTION_NOT_LOADED | FunctionNotLoaded | the function handle is not loaded when calling an API that requires a loaded function
914 | usage | INVALID_RESOURCE_TYPE | InvalidResourceType | one or more resources passed in are not valid resource types for the operation
915 | usage | INVALID_RESOURCE_CONFIGURATION | InvalidResourceConfiguration | one or more resources are insufficient or non-applicable for the operation
916 | fault | KEY_ROTATION | - | an error happened during the key rotation sequence
917 | usage | STREAM_DETACHED | StreamDetached | API call not permitted since the green context associated with the stream has been destroyed
918 | usage | GRAPH_RECAPTURE_FAILURE | GraphRecaptureFailure | recapturing to the source graph failed and had to be terminated
919 | setup | FABRIC_NOT_READY | FabricNotReady | GPU fabric is not ready within the probe wait budget; application may retry (see CUDA_FABRIC_INIT_TIMEOUT_MS)
999 | fault | UNKNOWN | Unknown | unknown error
"""

# CUDA 10.1 renumbered the runtime's errors. Old 4 (now 719) is left out: the driver has always used 4.
# Old 6 to 8 and 10 are in: the errors that have those numbers today are hardly ever returned.
RENUMBERED = {
    6: 702, 7: 701, 8: 98, 10: 101, 11: 1, 14: 205, 15: 206, 29: 4, 30: 999, 33: 400, 38: 100, 39: 214,
    40: 302, 41: 303, 42: 215, 48: 209, 50: 704, 51: 705, 54: 216, 55: 5, 56: 6, 57: 7, 58: 8, 59: 710,
    60: 711, 61: 712, 62: 713, 63: 304, 64: 217, 70: 800, 71: 801, 72: 714, 73: 715, 74: 716, 75: 717,
    76: 718, 77: 700, 78: 218, 79: 219, 80: 220, 81: 221, 82: 720,
}  # fmt: skip


def _kind(row: str) -> Kind:
    number, traits, driver, runtime, description = row.split(" | ")
    names = [
        prefix + name for prefix, name in (("CUDA_ERROR_", driver), ("cudaError", runtime)) if name != "-"
    ]
    return Kind(
        name=names[0],
        category=cast(Category, traits.partition(" ")[0]),
        description="" if description == "-" else description,
        sticky="sticky" in traits,
        permanent="permanent" in traits,
        code=int(number),
        aliases=tuple(names[1:]),
    )


BY_CODE = {kind.code: kind for kind in map(_kind, _TABLE.splitlines()) if kind.code}
BY_NAME = {name.lower(): kind for kind in BY_CODE.values() for name in (kind.name, *kind.aliases)}


_NAMED = (
    Kind("GPU_KERNEL_FAILED", "fault", "a kernel failed, and the message does not say how"),
    Kind("GPU_HANG", "fault", "the GPU stopped making progress and was reset", sticky=True),
    Kind(
        "GPU_DEVICE_LOST",
        "fault",
        "the driver gave up on this process's work, and took the device away",
        sticky=True,
    ),
    Kind("GPU_PAGE_FAULT", "fault", "a kernel touched memory that is not its own"),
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
    Kind("GPU_LIBRARY_ERROR", "library", "a call to OptiX, nvJPEG or another of the GPU's libraries failed"),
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
_CATEGORY_ORDER = ("hardware", "fault", "memory", "setup", "usage", "library", "collective")
# Errors that mostly follow another one, or that say only that something failed.
_CONSEQUENCES = ("CUDA_ERROR_DEINITIALIZED", "GPU_KERNEL_FAILED", "GPU_INIT_FAILED")


def kind_of_printed_number(number: int) -> Kind | None:
    """What a program most likely meant by this number, given that it may predate CUDA 10.1."""
    return BY_CODE.get(RENUMBERED.get(number, number))


def kind_of_code(code: int) -> Kind:
    """The error with this modern number. A newer driver may return one that the table lacks."""
    unknown = Kind(f"CUDA_ERROR_{code}", "fault", "an error newer than this release's table", code=code)
    return BY_CODE.get(code, unknown)


def xid(number: str) -> Kind | None:
    value = int(number)
    category: Category = "fault"
    if xids.concerns_card(value):
        category = "hardware"
    kind = Kind(f"XID_{value}", category, xids.meaning_of(value), sticky=xids.ruins_context(value))
    return kind if value else None


def distance_from_cause(error: GpuError | Kind) -> tuple[int, bool]:
    """Sorts the likeliest root cause first: a fault explains the library error that follows it."""
    if error.name in _CONSEQUENCES:
        return len(_CATEGORY_ORDER), False
    return _CATEGORY_ORDER.index(error.category), not (error.sticky or spoils_process(error))


def spoils_process(error: GpuError | Kind) -> bool:
    """Whether a stream capture failed. The context survives, but the framework believes it still captures."""
    return error.code in range(900, 909) or error.code == 918 or error.name == "GPU_CAPTURE_FAILED"


def outlasts_handling(error: GpuError | Kind) -> bool:
    """No `except` block can mend a ruined context or a bad card."""
    return error.category in ("fault", "hardware") and error.name != "GPU_KERNEL_FAILED"


# The words by which settings, markers and the registry pick errors: codes, names and categories.

CATEGORIES: tuple[str, ...] = get_args(Category)


def normalise_selector(word: str | int) -> str:
    """One spelling for each meaning: a category, a modern CUDA number, or a name in capitals.

    Raises ValueError, with a suggestion, for a word that can select nothing.
    """
    text = str(word).strip()
    if text.lower() in CATEGORIES:
        return text.lower()
    if re.fullmatch("custom_[a-z]+_[0-9a-f]{8}", text.lower()):
        return text.upper()
    if kind := find_kind(text):
        return str(kind.code or kind.name)
    raise ValueError(f"{text!r} is not a GPU error's code, name or category. {suggest_selector(text)}")


def find_kind(word: str) -> Kind | None:
    """The error with this number, old or new, or with this name, in any letter case."""
    lower = word.lower()
    if re.fullmatch("[0-9]{1,6}", lower):
        return BY_CODE.get(int(lower)) or BY_CODE.get(RENUMBERED.get(int(lower), 0))
    if re.fullmatch("xid_[0-9]{1,3}", lower):
        return xid(lower[4:])
    known = BY_NAME.get(lower) or BY_NAME.get(f"cuda_error_{lower}") or NAMED.get(word.upper())
    return known or _status_named(lower)


def _status_named(name: str) -> Kind | None:
    # Loaded here because most selectors are numbers and categories, and are read in healthy runs too.
    from pytest_gpuflaky.errors.lines import Evidence
    from pytest_gpuflaky.errors.scanning import RULES

    for rule in RULES:
        if (
            rule.evidence is Evidence.NAME
            and name.startswith(rule.key)
            and (match := rule.regex.fullmatch(name))
        ):
            return rule.read(match)
    return None


def selects(selectors: Iterable[str], error: GpuError | None) -> bool:
    """Whether any of these normalised selectors picks the error."""
    return error is not None and not {str(error.code), error.name, error.category}.isdisjoint(selectors)


def describe_selector(selector: str) -> str:
    """As in "CUDA error 709, CUDA_ERROR_CONTEXT_IS_DESTROYED" or "any memory error"."""
    if selector in CATEGORIES:
        if selector == "fault":
            return "any fault"
        return f"any {selector} error"
    kind = find_kind(selector)
    if kind:
        return kind.error().label
    return selector


def suggest_selector(word: str, categories: bool = True) -> str:
    import difflib

    names = [*NAMED, *(name for kind in BY_CODE.values() for name in (kind.name, *kind.aliases))]
    spellings = {name.lower(): name for name in (*names, *(CATEGORIES if categories else ()))}
    if close := difflib.get_close_matches(word.lower()[:80], spellings, n=1, cutoff=0.7):
        return f"Did you mean {spellings[close[0]]}?"
    others = ""
    if categories:
        others = f", or a category: {', '.join(CATEGORIES)}"
    return f"Give a number such as 700 or a name such as cudaErrorAssert{others}."
