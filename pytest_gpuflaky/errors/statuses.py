"""Turn the status names and numbers that libraries print into kinds. Each reader takes lower-case text."""

import re

from pytest_gpuflaky.errors import xids
from pytest_gpuflaky.errors.cuda import BY_CODE, BY_NAME, kind_of_printed_number
from pytest_gpuflaky.errors.kinds import NAMED, Kind
from pytest_gpuflaky.errors.model import Category

# HIP numbers its errors as CUDA does, and mostly takes its names from the driver's or the runtime's.
_HIP_NAMES = {name.replace("_", "").removeprefix("cudaerror"): kind for name, kind in BY_NAME.items()} | {
    "eccnotcorrectable": BY_CODE[214],
    "invalidkernelfile": BY_CODE[218],
}
_NOT_FAILURES = ("success", "continue", "perf_degraded", "size_unchanged", "size_increased", "string", "name")

# The first word found in a status decides its category; the rest get the library's default.
_STATUS_WORDS: tuple[tuple[Category, tuple[str, ...]], ...] = (
    ("memory", ("alloc_failed", "allocfailed", "allocation_failed", "device_memory", "memory_error")),
)
_RUNTIME_WORDS: tuple[tuple[Category, tuple[str, ...]], ...] = (
    ("hardware", ("device_lost", "requires_reset", "_ecc", "low_power")),
    ("memory", ("out_of_", "memory_allocation", "allocation_failure", "bad_alloc", "_oom")),
    ("fault", ("_fault", "violation", "illegal", "exception", "timeout", "trap", "unknown", "fatal")),
    ("setup", ("initializ", "not_found", "not_available", "no_device", "_isa", "code_object", "build")),
    ("setup", ("binary", "version", "permissions")),
)

_NCCL_TROUBLE = (
    "fail", "error", "closed", "refused", "timed out", "duplicate gpu", "truncated", "no socket", "invalid",
    "got completion", "could not", "unreachable", "mismatch", "reset by peer", "no route", "broken pipe",
)  # fmt: skip
_NCCL_OPTIONAL = ("libibverbs", "plugin", "libnvidia-ml", "non-fatal", "using default", "disabling")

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
# Words in the names of cudadebugger.h's exceptions, and the error that a call would have returned.
_DEVICE_EXCEPTIONS = {
    "illegal_instr": 715, "address_space": 717, "misaligned_address": 716, "_pc": 718, "stack": 714,
    "assert": 710, "tmem_leak": 721, "_addr": 700, "mmu_fault": 700,
}  # fmt: skip


def device_exception(name: str) -> Kind | None:
    name = re.sub("[ -]", "_", name)
    return BY_CODE[next((code for word, code in _DEVICE_EXCEPTIONS.items() if word in name), 719)]


def cuda_name(name: str) -> Kind | None:
    return BY_NAME.get(name)


def hip_name(suffix: str) -> Kind | None:
    return _HIP_NAMES.get(suffix.replace("_", ""))


def cuda_number(number: str) -> Kind | None:
    return kind_of_printed_number(int(number))


def modern_number(number: str) -> Kind | None:
    """For the driver API and HIP, whose numbers never changed."""
    return BY_CODE.get(int(number))


def failed_runtime_check(rest: str) -> Kind | None:
    return kind_of_printed_number(_compared_with_zero(rest))


def failed_driver_check(rest: str) -> Kind | None:
    return BY_CODE.get(_compared_with_zero(rest))


def _compared_with_zero(rest: str) -> int:
    """glog's CHECK_EQ prints both sides, as in "(700 vs. 0)"."""
    sides = re.search(r" vs\. (\d{1,3})\)", rest)
    left = rest[: sides.start()].rpartition("(")[2] if sides else ""
    return max(int(left), int(sides[1])) if sides and left.isdecimal() else 0


def nccl_warning(rest: str) -> Kind | None:
    """NCCL logs its errors as warnings, among others about optional libraries that it does without."""
    if any(word in rest for word in _NCCL_OPTIONAL) or not any(word in rest for word in _NCCL_TROUBLE):
        return None
    return NAMED["NCCL_ERROR"]


def flagcx_warning(rest: str) -> Kind | None:
    return nccl_warning(rest) and NAMED["FLAGCX_ERROR"]


def library_status(name: str) -> Kind | None:
    """A status of cuBLAS or one of its kin."""
    if name.endswith(_NOT_FAILURES):
        return None
    category = "library" if "host" in name else _category(name, _STATUS_WORDS, "library")
    return Kind(name.upper(), category, "a GPU library's own status")


def runtime_status(name: str) -> Kind | None:
    """A status of HSA, Level Zero, Unified Runtime, OpenCL or AscendCL."""
    category = _category(name, _RUNTIME_WORDS, "fault" if name.startswith("hsa") else "usage")
    sticky = category in ("fault", "hardware")
    return Kind(name.upper(), category, "a GPU runtime's own status", sticky=sticky)


def level_zero_number(digits: str) -> Kind | None:
    return NAMED[_LEVEL_ZERO_CODES.get(digits, "GPU_INVALID_USE")]


def xid(number: str) -> Kind | None:
    value = int(number)
    category: Category = "hardware" if xids.concerns_card(value) else "fault"
    kind = Kind(f"XID_{value}", category, xids.meaning_of(value), sticky=xids.ruins_context(value))
    return kind if value else None


def ascend_call(rest: str) -> Kind | None:
    """What follows the name of an AscendCL call."""
    for number in re.finditer(r"\b\d{6}\b", rest, re.ASCII):
        if re.search(r"(?:failed|code|ret|result|error)[a-z ,.:=\[]{0,24}$", rest[: number.start()][-32:]):
            return ascend_number(number[0])
    return None


def ascend_number(number: str) -> Kind | None:
    for name, codes in _ASCEND_CODES.items():
        if int(number) in codes:
            return NAMED[name]
    if number[1:3] == "61" and number[0] != "1":
        return NAMED["ASCEND_OPERATOR_ERROR"]
    general = {"1": "GPU_INVALID_USE", "2": "GPU_INIT_FAILED", "5": "GPU_KERNEL_FAILED"}.get(number[0])
    return NAMED[general] if general else None


def _category(name: str, table: tuple[tuple[Category, tuple[str, ...]], ...], default: Category) -> Category:
    return next((category for category, words in table if any(word in name for word in words)), default)
