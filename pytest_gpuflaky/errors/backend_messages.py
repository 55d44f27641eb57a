"""The statuses and wordings of the back ends other than CUDA."""

import re

from pytest_gpuflaky.errors.kinds import NAMED, Kind
from pytest_gpuflaky.errors.lines import Evidence, Rule
from pytest_gpuflaky.errors.model import Category

# The first word found in a status decides its category.
_RUNTIME_WORDS: tuple[tuple[Category, tuple[str, ...]], ...] = (
    ("hardware", ("device_lost", "requires_reset", "_ecc", "low_power")),
    ("memory", ("out_of_", "memory_allocation", "allocation_failure", "bad_alloc", "_oom")),
    ("fault", ("_fault", "violation", "illegal", "exception", "timeout", "trap", "unknown", "fatal")),
    ("setup", ("initializ", "not_found", "not_available", "no_device", "_isa", "code_object", "build")),
    ("setup", ("binary", "version", "permissions")),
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


def _runtime_status(name: str) -> Kind | None:
    """A status of HSA, Level Zero, Unified Runtime, OpenCL or AscendCL."""
    default: Category = "fault" if name.startswith("hsa") else "usage"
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
    Rule("gpu reset begin", "GPU_HANG", after="amdgpu"),
)
ASCEND = (
    Rule("npu out of memory", "GPU_OUT_OF_MEMORY"),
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
    Rule("no xpu devices are available", "GPU_NOT_FOUND"),
    Rule("allocation is out of device memory", "GPU_OUT_OF_MEMORY"),
    Rule("xpu out of memory", "GPU_OUT_OF_MEMORY"),
    Rule(r"ur_result_error_\w{1,60}", _runtime_status, Evidence.NAME),
    Rule(r"ze_result_error_\w{1,60}", _runtime_status, Evidence.NAME),
    Rule("cl_out_of_resources", "GPU_OUT_OF_MEMORY", after="native api returns"),
    Rule(r"pi_error_\w{1,60}", _runtime_status, Evidence.NAME, after=r"\($"),
)

BACKEND_RULES = (*ROCM, *ASCEND, *INTEL_XPU)
