"""The statuses and wordings of the back ends other than CUDA."""

import re
from functools import lru_cache

from pytest_gpuflaky.errors.kinds import NAMED, Kind
from pytest_gpuflaky.errors.lines import FAILED_CHECK, Evidence, Rule
from pytest_gpuflaky.errors.model import Category

# The first word found in a status decides its category.
_RUNTIME_WORDS: tuple[tuple[Category, tuple[str, ...]], ...] = (
    ("hardware", ("device_lost", "requires_reset", "_ecc", "low_power")),
    ("memory", ("out_of_", "memory_allocation", "allocation_failure", "bad_alloc", "_oom", "fragment")),
    ("fault", ("exec_status_error", "terminated")),
    ("fault", ("_fault", "violation", "illegal", "exception", "timeout", "trap", "unknown", "fatal")),
    ("setup", ("initializ", "not_found", "not_available", "no_device", "_isa", "code_object", "build")),
    ("setup", ("binary", "version", "permissions", "not_present", "incompatible_driver")),
)

# CANN's rt_error_codes.h and acl_base.h. The first digit tells whose fault it is: 1 the caller's, 2 the
# environment's, 5 the device's or the runtime's.
_ASCEND_CODES = {
    "GPU_OUT_OF_MEMORY": (200000, 207001, 207018, 245000),
    "GPU_NOT_FOUND": (207004,),
    "GPU_INIT_FAILED": (500000, 500001, 507008, 507033),
    "GPU_LOST": (507010,),
    "GPU_MEMORY_CORRUPT": (507053, 507054, 507055),
    "HCCL_ERROR": (507056, 507904),
    "ASCEND_CORE_EXCEPTION": (507011, *range(507014, 507019), 507034, 507035, 507036, 507048, 507049, 507057),
    "GPU_KERNEL_FAILED": (107019, 107020),
}

_LEVEL_ZERO_CODES = {
    "70000001": "GPU_LOST",
    "70000002": "GPU_OUT_OF_MEMORY",
    "70000003": "GPU_OUT_OF_MEMORY",
    "70000004": "GPU_CODE_MISMATCH",
    "70000006": "GPU_RESET_REQUIRED",
    "78000001": "GPU_INIT_FAILED",
    "7ffffffe": "GPU_KERNEL_FAILED",
}

# cl.h and cl_ext.h, from -1 down and from -30 down. A kernel that does not compile, "-", is no GPU error.
_OPENCL_FAILURES = """
DEVICE_NOT_FOUND DEVICE_NOT_AVAILABLE COMPILER_NOT_AVAILABLE MEM_OBJECT_ALLOCATION_FAILURE OUT_OF_RESOURCES
OUT_OF_HOST_MEMORY PROFILING_INFO_NOT_AVAILABLE MEM_COPY_OVERLAP IMAGE_FORMAT_MISMATCH
IMAGE_FORMAT_NOT_SUPPORTED - MAP_FAILURE MISALIGNED_SUB_BUFFER_OFFSET
EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST - LINKER_NOT_AVAILABLE - DEVICE_PARTITION_FAILED
KERNEL_ARG_INFO_NOT_AVAILABLE
"""
_OPENCL_INVALID = """
VALUE DEVICE_TYPE PLATFORM DEVICE CONTEXT QUEUE_PROPERTIES COMMAND_QUEUE HOST_PTR MEM_OBJECT
IMAGE_FORMAT_DESCRIPTOR IMAGE_SIZE SAMPLER BINARY BUILD_OPTIONS PROGRAM PROGRAM_EXECUTABLE KERNEL_NAME
KERNEL_DEFINITION KERNEL ARG_INDEX ARG_VALUE ARG_SIZE KERNEL_ARGS WORK_DIMENSION WORK_GROUP_SIZE
WORK_ITEM_SIZE GLOBAL_OFFSET EVENT_WAIT_LIST EVENT OPERATION GL_OBJECT BUFFER_SIZE MIP_LEVEL
GLOBAL_WORK_SIZE PROPERTY IMAGE_DESCRIPTOR COMPILER_OPTIONS LINKER_OPTIONS DEVICE_PARTITION_COUNT PIPE_SIZE
DEVICE_QUEUE SPEC_ID
"""
_OPENCL = {
    **dict(enumerate(_OPENCL_FAILURES.split(), 1)),
    **{number: f"INVALID_{name}" for number, name in enumerate(_OPENCL_INVALID.split(), 30)},
    72: "MAX_SIZE_RESTRICTION_EXCEEDED",
    1001: "PLATFORM_NOT_FOUND_KHR",
    1121: "CONTEXT_TERMINATED_KHR",
    9999: "UNKNOWN_ERROR",  # NVIDIA's own, after a kernel's fault.
}
# vulkan_core.h, from -1 down, without the statuses about windows, displays and video.
_VULKAN_FAILURES = """
OUT_OF_HOST_MEMORY OUT_OF_DEVICE_MEMORY INITIALIZATION_FAILED DEVICE_LOST MEMORY_MAP_FAILED
LAYER_NOT_PRESENT EXTENSION_NOT_PRESENT FEATURE_NOT_PRESENT INCOMPATIBLE_DRIVER TOO_MANY_OBJECTS
FORMAT_NOT_SUPPORTED FRAGMENTED_POOL UNKNOWN
"""
_VULKAN = {
    **dict(enumerate(_VULKAN_FAILURES.split(), 1)),
    1000069000: "OUT_OF_POOL_MEMORY",
    1000072003: "INVALID_EXTERNAL_HANDLE",
    1000161000: "FRAGMENTATION",
}
# Words in Metal's statuses, and the numbers of MTLCommandBuffer.h.
_METAL = {
    "GPU_HANG": ("timeout", "hang", "interactivity", "2"),
    "GPU_PAGE_FAULT": ("pagefault", "addressfault", "3"),
    "GPU_OUT_OF_MEMORY": ("outofmemory", "8"),
    "GPU_DEVICE_LOST": ("victim", "ignored", "revoked", "blacklisted", "4"),
    "GPU_LOST": ("removed", "11"),
    "GPU_INVALID_USE": ("notpermitted", "invalid", "memoryless", "7", "9", "10"),
}
# What comes between the name of a call and its negative status, and the status.
_NEGATIVE = r"(?:(?<![\w-])-|(?<=error)-)(\d{1,10})(?![\w%]|[.,:/-]\d)"
_FAILED_WITH = rf"(?=[^\n]{{0,100}}?(?:fail|err|return|status|result|code|[:(] ?-))[^\n]{{0,120}}?{_NEGATIVE}"
_OPENCL_CALLS = "create|enqueue|finish|flush|wait|get|set|release|retain|build"
_VULKAN_CALLS = "create|queue|wait|allocate|device|map|bind|get|enumerate|begin|end|reset"


def _status_in(table: dict[int, str], prefix: str, spelling: str) -> Kind | None:
    """The status with this number, less its sign, or with this name, however its words are joined."""
    letters = re.sub("[_ ]", "", spelling).upper()
    names = (name for name in table.values() if name.replace("_", "") in (letters, f"{letters}KHR"))
    if spelling.isdigit():
        name = table.get(int(spelling), "-")
    else:
        name = next(names, "-")
    if name == "-":
        return None
    return _runtime_status((prefix + name).lower())


@lru_cache
def _opencl(spelling: str) -> Kind | None:
    return _status_in(_OPENCL, "CL_", spelling)


@lru_cache
def _vulkan(spelling: str) -> Kind | None:
    kind = _status_in(_VULKAN, "VK_ERROR_", spelling)
    # Vulkan reports a lost device after a shader's fault or time-out too, so the card is not to blame.
    if kind and kind.category == "hardware":
        return kind._replace(category="fault")
    return kind


def _metal(status: str) -> Kind | None:
    for name, words in _METAL.items():
        if any(status == word or (word.isalpha() and word in status.replace(" ", "")) for word in words):
            return NAMED[name]
    if status in ("none", "domain", "0") or status.startswith("option"):
        return None
    return NAMED["GPU_KERNEL_FAILED"]


def _runtime_status(name: str) -> Kind | None:
    """A status of HSA, Level Zero, Unified Runtime, OpenCL, Vulkan or AscendCL."""
    default: Category = "usage"
    if name.startswith("hsa"):
        default = "fault"
    category = next((each for each, words in _RUNTIME_WORDS if any(map(name.count, words))), default)
    sticky = category in ("fault", "hardware")
    return Kind(name.upper(), category, "a GPU runtime's own status", sticky=sticky)


def _level_zero_number(digits: str) -> Kind | None:
    return NAMED[_LEVEL_ZERO_CODES.get(digits, "GPU_INVALID_USE")]


def _ascend_call(rest: str) -> Kind | None:
    """What follows the name of an AscendCL call."""
    for number in re.finditer(r"\b\d{6}\b", rest, re.ASCII):
        if re.search(r"(?:failed|code|ret|result|error)[a-z ,.:=\[]{0,24}$", rest[: number.start()][-32:]):
            return _ascend_number(number[0])
    return None


def _ascend_number(number: str) -> Kind | None:
    for name, codes in _ASCEND_CODES.items():
        if int(number) in codes:
            return NAMED[name]
    if number[1:3] == "61" and number[0] != "1":
        return NAMED["ASCEND_OPERATOR_ERROR"]
    general = {"1": "GPU_INVALID_USE", "2": "GPU_INIT_FAILED", "5": "GPU_KERNEL_FAILED"}.get(number[0])
    return NAMED[general] if general else None


ROCM = (
    Rule("memory access fault by gpu", 700),
    Rule("memory critical error by agent", "ROCM_QUEUE_ERROR"),
    Rule("gpu fault detected: ", "ROCM_QUEUE_ERROR", after="amdgpu"),
    Rule("uncorrectable hardware errors? detected", "GPU_MEMORY_CORRUPT", after=r"amdgpu.*(?<! 0 )$"),
    Rule("hip out of memory", 2),
    Rule("no hip gpus are available", 100),
    Rule(r"hsa_status_error\w{0,60}", _runtime_status, Evidence.NAME),
    Rule(
        "aborting with (?:status|error(?! : hsa_status_error_out_of))",
        "ROCM_QUEUE_ERROR",
        after="callbackqueue|rocdevice",
    ),
    Rule("hw exception by gpu node", "GPU_HANG"),
    Rule(r"device-side assertion (?P<detail>`[^\n]{1,200}?') failed", 710),
    Rule(r"page fault \(src_id", "ROCM_QUEUE_ERROR", after="amdgpu"),
    Rule(r"ring \w+(?:\.\d)* timeout, signaled", "GPU_HANG", after="amdgpu"),
    Rule("mes failed to respon", "GPU_HANG", after="amdgpu"),
    Rule("device lost from bus", "GPU_LOST", after="amdgpu"),
    Rule("the cs has been (?:cancelled|rejected)", "GPU_DEVICE_LOST", after="amdgpu"),
    Rule("gpu reset begin", "GPU_HANG", after="amdgpu"),
)
ASCEND = (
    Rule(r"acl_error_(?:rt_|ge_|bad_alloc|invalid_param)\w{0,60}", _runtime_status, Evidence.NAME),
    Rule(
        r"acl(?:rt|nn|op|init|mdl| stream| api| error(?=[,:]))([^\n]{0,240})",
        _ascend_call,
        Evidence.NUMBER,
    ),
    Rule(r"rt(?:kernel|stream|mem|malloc|device|event|setdevice)\w* failed: (\d{6})\b", _ascend_number),
    Rule(r"runtime result = (\d{6})\b", _ascend_number),
    Rule(r"failed to allocate memory", "GPU_OUT_OF_MEMORY", after=r"\bel\d{4}"),
    Rule(": inner error", "GPU_KERNEL_FAILED", after=r"\be[a-z\d]\d{4}$"),
    Rule("pta call acl api failed", "GPU_KERNEL_FAILED"),
    Rule("the inner error is reported as above", "GPU_KERNEL_FAILED"),
    Rule(r"call aclnn\w+ failed", "ASCEND_OPERATOR_ERROR"),
    Rule("vector core (?:exception|execution is abnormal)", "ASCEND_CORE_EXCEPTION"),
    Rule("aivec (?:error|exception)", "ASCEND_CORE_EXCEPTION", after="there is|fftsplus"),
    Rule("aicpu (?:exception|execution is abnormal|kernel execute failed)", "ASCEND_CORE_EXCEPTION"),
    Rule("address of the mte instruction is out of range", "ASCEND_CORE_EXCEPTION"),
    Rule(r"npu (?:function )?error[^\n]{0,200}?error code is:? ?(\d{6})\b", _ascend_number),
    Rule(
        "aicore (?:error|exception|timeout|execution (?:is abnormal|times out)|kernel execute failed)",
        "ASCEND_CORE_EXCEPTION",
    ),
)
INTEL_XPU = (
    Rule("segmentation fault from gpu at", "XPU_PAGE_FAULT"),
    Rule("unexpected page fault from gpu at", "XPU_PAGE_FAULT"),
    Rule(r"triton error \[ze\]: \dx(\w+)", _level_zero_number),
    Rule(r"ze error: [^\n]{0,120}?\dx(\w+)", _level_zero_number),
    Rule("native api failed\\. native api returns", "GPU_KERNEL_FAILED"),
    Rule("device acquire failed", "GPU_INIT_FAILED", after="synstatus"),
    Rule(r"gpu hang: ecode \d", "GPU_HANG"),
    Rule(r"ur_result_error_\w{1,60}", _runtime_status, Evidence.NAME),
    Rule(r"ze_result_error_\w{1,60}", _runtime_status, Evidence.NAME),
    Rule(r"pi_error_\w{1,60}", _runtime_status, Evidence.NAME, after=r"\($"),
)
OPENCL = (
    Rule(r"cl_(\w{9,45})", _opencl, Evidence.NAME),
    # PyOpenCL leaves out the prefix.
    Rule(r"failed: ([a-z_]{9,45})\b", _opencl, after=rf"\bcl(?:{_OPENCL_CALLS})\w* $"),
    Rule(
        r"failed: (invalid [a-z ]{5,24}|out of [a-z ]{9,11}|mem object [a-z ]{18})\b",
        _opencl,
        after=rf"\bcl(?:{_OPENCL_CALLS})\w* $",
    ),
    *(Rule(rf"cl{call}{_FAILED_WITH}", _opencl, Evidence.NUMBER) for call in _OPENCL_CALLS.split("|")),
    Rule(rf"enqueue{_FAILED_WITH}", _opencl, Evidence.NUMBER, near=("ndrange|(?:read|write) ?buffer",)),
    Rule(
        r"out ?of ?resources\b",
        "GPU_OUT_OF_MEMORY",
        Evidence.GIST,
        after=r"opencl|enqueue|\bcl[a-z]{6}|lightgbm",
    ),
    Rule("instance of '(?:cl|sycl::_v\\d)::(?:error|exception)'", "GPU_KERNEL_FAILED"),
    Rule("memory object allocation failure", "GPU_OUT_OF_MEMORY"),
    Rule(rf"cl\] failed: {_NEGATIVE}", _opencl, Evidence.NUMBER),
    Rule(rf"opencl[^\n]{{0,60}}?(?:err|fail)[^\n]{{0,80}}?{_NEGATIVE}", _opencl, Evidence.NUMBER),
    Rule(rf"cl_success[^\n]{{0,40}}?{_NEGATIVE}", _opencl, Evidence.NUMBER, after=FAILED_CHECK),
)
VULKAN_AND_WEBGPU = (
    Rule(r"vk_?error_?(\w{7,40})", _vulkan, Evidence.NAME),
    # vulkan.hpp, ash and others leave out the prefix.
    Rule(
        r"error_?((?:out_?of_?(?:device|pool)_?memory|device_?lost|incompatible_?driver))\b",
        _vulkan,
        Evidence.GIST,
    ),
    Rule(r"error_?([a-z_]{7,30})\b", _vulkan, Evidence.GIST, after=r"\bvk(?:::|[a-z]{5})"),
    Rule(r"vk::([a-z]{7,30})error\b", _vulkan),
    *(Rule(rf"vk{call}{_FAILED_WITH}", _vulkan, Evidence.NUMBER) for call in _VULKAN_CALLS.split("|")),
    Rule(rf"vkresult[ :=(]{{1,4}}{_NEGATIVE}", _vulkan, Evidence.NUMBER, after="fail|err"),
    # A negative status, printed as unsigned.
    Rule(r"vkresult[ :=(]{1,4}(\d{10})\b", lambda digits: _vulkan(str(2**32 - int(digits))), Evidence.NUMBER),
    Rule(rf"vulkan[^\n]{{0,60}}?(?:err|fail)[^\n]{{0,80}}?{_NEGATIVE}", _vulkan, Evidence.NUMBER),
    Rule(r"rhiresult\(-\d", "GPU_KERNEL_FAILED", Evidence.GIST, after="error|fail"),
    Rule("parent device is lost", "GPU_DEVICE_LOST"),
    Rule("logical device has been lost", "GPU_DEVICE_LOST"),
    Rule(
        r"device[\]_(]? ?(?:is |was |has been )?lost(?:error)?\b(?! from bus)",
        "GPU_DEVICE_LOST",
        after=r"gpu|vulkan|\bvk|d\dd|\[$|value: |error in (?:device|queue)::|deviceerror",
    ),
    Rule("not enough memory left(?:\\.?$|[\"')])", "GPU_OUT_OF_MEMORY"),
    Rule("wgpu error: out of memory", "GPU_OUT_OF_MEMORY"),
    Rule("no suitable (?:graphics |gpu )?adapters? found", "GPU_NOT_FOUND"),
)
METAL = (
    Rule("mps backend out of memory", "GPU_OUT_OF_MEMORY"),
    Rule(r"invalid buffer size: [\d.]+ [gm]i?b", "GPU_OUT_OF_MEMORY"),
    Rule(
        r"malloc(?:_or_wait)?\] (?:attempting to allocate|unable to allocate|resource limit)",
        "GPU_OUT_OF_MEMORY",
    ),
    Rule("kiogpucommandbuffercallbackerror([a-z]{4,30})", _metal),
    Rule("kioaccelcommandbuffercallbackerror([a-z]{4,30})", _metal),
    Rule(r"mtlcommandbuffererror(?:domain,? (?:code[=: ]|error ) ?)?(\d{1,2}|[a-z]{4,30})", _metal),
    Rule("caused gpu (timeout|hang|address fault) error", _metal),
    Rule(
        r"command buffer (?:execution failed|exited with error|(?:\d+ )?failed with|error:)",
        "GPU_KERNEL_FAILED",
    ),
    Rule(r"internal error \(\d+e:internal error\)", "GPU_KERNEL_FAILED"),
    Rule("execution of the command buffer was aborted", "GPU_KERNEL_FAILED"),
    Rule("insufficient memory", "GPU_OUT_OF_MEMORY", after="command buffer|metal"),
    Rule("failed to allocate", "GPU_OUT_OF_MEMORY", after=r"failed assertion .\[mps"),
    Rule("failed assertion [`']", "GPU_INVALID_USE", after=r"metal|\bmps|commandbuffer|commandencoder"),
)
DIRECT3D = (
    Rule("dxgi_error_(?:device_(?:removed|hung|reset)|driver_internal_error)", "GPU_DEVICE_LOST"),
    Rule("e_outofmemory", "GPU_OUT_OF_MEMORY", after=r"d\dd|dxgi|dml|directml"),
    Rule(r"device (?:was |has been )?removed\b", "GPU_DEVICE_LOST", after=r"\bd\dd|dxgi|directx"),
    Rule("gpu device instance has been suspended", "GPU_DEVICE_LOST"),
    Rule("gpu will not respond to more commands", "GPU_DEVICE_LOST"),
)

BACKEND_RULES = (*ROCM, *ASCEND, *INTEL_XPU, *OPENCL, *VULKAN_AND_WEBGPU, *METAL, *DIRECT3D)
