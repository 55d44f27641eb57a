"""How CUDA's errors are printed, by name, description or number, and what NVIDIA's driver and tools say."""

import re

from pytest_gpuflaky.errors.kinds import BY_CODE, BY_NAME, Kind, kind_of_printed_number, xid
from pytest_gpuflaky.errors.lines import FAILED_CHECK, Evidence, Rule

# HIP numbers its errors as CUDA does, and mostly takes its names from the driver's or the runtime's.
_BARE_NAMES = {name.replace("_", "").removeprefix("cudaerror"): kind for name, kind in BY_NAME.items()} | {
    "eccnotcorrectable": BY_CODE[214],
    "invalidkernelfile": BY_CODE[218],
}

_DRIVER_CALLS = "ctx|mem|init|device|module|launch|stream|event|link|func|graph|ipc|library|pointer|array"
# Text that announces a failed CUDA or HIP call.
_ANNOUNCED = (
    r"(?<![a-z])(?:(?:(?:th)?cuda|hip|rocm|gpu)"
    r"(?:[ _-]?(?:runtime|driver|api|rt|kernel|call|launch|check|last))*"
    r"[ _]?(?:err|fail|exception|assert|status|success|safe_?call|warning)"
    rf"|(?:cuda|hip(?=[dfghlms])|gpu(?=[lmsg])|cu(?:{_DRIVER_CALLS}))[a-z]\w*(?:\(|:| (?:fail|return|error))"
    r"|cuinit|cuerror|curesult|gpu api call|musa error"
    r"|\[(?:cuda|hip)\]|cuda(?: runtime| driver)? ?[(:](?!\d)|thrust::|pycuda\."
    r"|parallel_for failed|failed on \d\w\w step)|\.cuh?[(:] ?\d|checkcuda|cuda[\w :]{1,45} (?:failed|error)"
    r"|failed to synchronize: $|xgboosterror: std::bad_alloc: $"
    r"|error in \w*(?:im2col|col2im|_kernel)\w*: $|failed with error code $|after cudalaunch|tma descriptor"
    r"|gpu .{0,80} to copy (?:data|memory|buffer|tensor)s?: $"
    r"|(?:launch \w+ kernel|kvcache\w* failed with"
    r"|(?:allocate|copy|free) [\w ]{0,20}device [\w ]{1,20}) \(?error"
)
# What shows that the everyday words before it came from CUDA: a place in its source, or one of its calls.
_IN_A_FILE = (
    r"(?:[ .,'\")]{1,3}(?:at |in |\()?(?:line \d+ )?(?:in )?(?:file )?\S{1,200}\.cuh?(?:[:( ]+\d|$)"
    r"| at line \d+ in file \S{0,200}csrc/)"
)
_IN_A_CALL = rf" in (?:cu(?:da[a-z]|{_DRIVER_CALLS})\w*\(|cuda queue )"
_ON_A_GPU = r"cuda|gpu|triton|trt|thrust|failed to synchronize|(?<![a-z])(?:cu[a-z]+ failed|hip)|\.cuh?\b"
# Descriptions that no other software prints.
_UNMISTAKABLE = {
    9, 12, 13, 20, 21, 34, 35, 36, 46, 49, 52, 53, 65, 66, 67, 68, 69, 98, 100, 101, 102, 127, 200, 209, 214,
    216, 217, 218, 220, 221, 222, 223, 225, 226, 304, 700, 701, 702, 703, 704, 705, 708, 710, 711, 712, 713,
    717, 719, 720, 721, 803, 804, 805, 806, 807, 808, 809, 810, 811, 812, 900, 901, 902, 903, 904, 905, 906,
    907, 908, 910, 911, 912, 917, 919,
}  # fmt: skip
# Descriptions that count on any line about a GPU. The rest are everyday words, such as "out of memory",
# and count only right after an announcement.
_DISTINCTIVE = {4, 17, 201, 205, 206, 400, 401, 500, 709, 714, 716, 718, 802}
# Other wordings, from older releases, from the driver and from HIP, and shortened ones.
_VARIANTS = (
    ("all cuda-capable devices are busy", 46, True),
    ("no rocm-capable device is detected", 100, True),
    ("no cuda-capable device", 100, True),
    ("no kernel image is available", 209, True),
    ("no kernel image available", 209, True),
    ("driver version is insufficient for", 35, True),
    ("illegal memory access was encountered", 700, True),
    ("illegal instruction was encountered", 715, True),
    ("uncorrectable ecc error encountered", 214, True),
    ("uncorrectable nvlink error", 220, True),
    ("provided ptx was compiled with an unsupported", 222, True),
    ("ptx jit compilation failed", 218, True),
    ("context is already current", 202, False),
    ("illegal memory access", 700, False),
    ("illegal address", 700, False),
    ("illegal instruction", 715, False),
    ("device-side assert", 710, False),
    ("invalid configuration", 9, False),
    ("launch timed out", 702, False),
    ("launch timeout", 702, False),
    ("launch exceeded timeout", 702, False),
    ("launch failure", 719, False),
    ("launch failed", 719, False),
    ("launch out of resources", 701, False),
    ("invalid context", 201, False),
    ("invalid value", 1, False),
    ("invalid handle", 400, False),
    ("invalid kernel file", 218, False),
    ("no binary for gpu", 209, False),
    ("memory allocation", 2, False),
    ("deinitialized", 4, False),
    ("load or store instruction on an invalid memory address", 700, True),
    ("exception occurred on the device while executing a kernel", 719, True),
    ("unable to allocate enough memory to perform the requested operation", 2, True),
    ("unload of cuda runtime failed", 4, True),
    ("setting the device when a process is active", 708, True),
)
_PLACED_DESCRIPTIONS = {
    "invalid argument": 1,
    "invalid value": 1,
    "out of memory": 2,
    "initialization error": 3,
    "invalid context": 201,
    "invalid handle": 400,
    "illegal address": 700,
    "illegal instruction": 715,
    "misaligned address": 716,
    "launch failed": 719,
    "named symbol not found": 500,
    "unknown error": 999,
}
_NOT_BEFORE = {
    1: r"| (?:type|for|to|encountered)\b",
    719: r"|(?<=failed)(?: (?!in )|[:.!,])",  # As in "kernel launch failed: invalid argument".
    999: r"| \(\d+\)",  # TensorFlow prints "UNKNOWN ERROR (303)" when the driver cannot name a code.
}
_JUST_ANNOUNCED = (
    r"(?:(?:cuda|hip)[a-z ]{0,9}(?:error|failure)|\bcu(?:module|link|library)\w+ failed"
    r"|\[(?:cuda|hip)\]|cuda (?:runtime|driver))[^a-z]*$"
)
# A small number before a noun is a count, as in "returned 4 devices".
_NUMBER = (
    r"(\d\d\d|\d\d?(?! (?!at |in |on |wh|during|from|detected|occurred|\w+=)[a-z]))(?![\w%]|[.,:/-]\d| ms\b)"
)
_FILLER = (
    r"(?::?[ _]{0,2}(?:with|error|err|code|status|number|value|no\.|is|was|result|res|detected|returned))*"
    r"[ :=(#\['\"]{0,5}"
)
_FAILED = r"\w{0,40}(?:\([^\n]{0,120}?\))?:? (?:failed|returned|return value|error)"
# The statuses that bindings spell in their own way, as in ErrorIllegalAddress or Error::ILLEGAL_ADDRESS.
_OWN_NAMES = (
    "illegal_?(?:address|instruction)|misaligned_?address|launch_?(?:failure|timeout|out_?of_?resources)"
    "|no_?binary_?for_?gpu|invalid_?ptx|ecc_?uncorrectable|stream_?capture_?[a-z]+|context_?is_?destroyed"
)
_ANY_NAME = r"([a-z]{2}[a-z_]{4,40})\b(?![ .]?[a-z(])"
# Numbers that are seldom anything else on a line about a GPU. HTTP has taken many of the others.
_TELLING_NUMBERS = {209, 214, 218, 220, 222, *range(700, 722), *range(801, 805), *range(900, 909), 999}
_LABELS = (
    "code",
    "err",
    "error",
    "status",
    "result",
    "ret",
    "rc",
    "returned",
    "failed",
    "failed with",
    "kernel",
)
_LABELLED_NUMBER = r"[ :=(#!\[]{1,4}(\d\d\d)(?![\w%]|[.,:/-]\d| ms\b)"
_ABOUT_A_GPU = r"cuda|memcpy|\bgpu(?![\w-])|nvidia|\bcu[a-z_]{4,}\(|\.cuh?\b|launch\w* (?:\w+ )?(?:kernel|$)"


def _telling_number(number: str) -> Kind | None:
    if int(number) not in _TELLING_NUMBERS:
        return None
    return BY_CODE.get(int(number))


def _cuda_name(name: str) -> Kind | None:
    return BY_NAME.get(name)


def _bare_name(suffix: str) -> Kind | None:
    return _BARE_NAMES.get(suffix.replace("_", ""))


def _cuda_number(number: str) -> Kind | None:
    return kind_of_printed_number(int(number))


def _modern_number(number: str) -> Kind | None:
    """For the driver API and HIP, whose numbers never changed."""
    return BY_CODE.get(int(number))


def _failed_runtime_check(rest: str) -> Kind | None:
    return kind_of_printed_number(_compared_with_zero(rest))


def _failed_driver_check(rest: str) -> Kind | None:
    return BY_CODE.get(_compared_with_zero(rest))


def _compared_with_zero(rest: str) -> int:
    """glog's CHECK_EQ prints both sides, as in "(700 vs. 0)"."""
    sides = re.search(r" vs\. (\d{1,3})\)", rest)
    left = ""
    if sides:
        left = rest[: sides.start()].rpartition("(")[2]
    if sides and left.isdecimal():
        return max(int(left), int(sides[1]))
    return 0


def _character_pattern(character: str) -> str:
    if character.isdigit():
        return "\\d"
    if character in "().":
        return "\\" + character
    return character


def _description(text: str, code: int, unmistakable: bool) -> Rule:
    pattern = text.lower()
    if not pattern.replace(" ", "").isalpha():
        pattern = "".join(map(_character_pattern, pattern))
    head, shortened, tail = BY_CODE[code].description.lower().partition(text)
    if code in _UNMISTAKABLE and shortened and text != BY_CODE[code].description:
        # One rule is enough where the whole description is there.
        pattern += f"(?!(?<={re.escape(head + text)}){re.escape(tail)})"
    if unmistakable:
        return Rule(pattern, code, Evidence.DESCRIPTION)
    if code in _DISTINCTIVE:
        return Rule(pattern, code, Evidence.DESCRIPTION, f"{_ON_A_GPU}|{_ANNOUNCED}")
    # cuSPARSE describes its own statuses in CUDA's words.
    ending = rf"(?![a-z]| when calling `cusparse{_NOT_BEFORE.get(code, '')})"
    announced = _JUST_ANNOUNCED if code == 301 else _ANNOUNCED
    return Rule(pattern + ending, code, Evidence.DESCRIPTION, announced, starts_a_clause=True)


def _spelling(pattern: str, after: str = "") -> Rule:
    return Rule(pattern, _bare_name, Evidence.GIST, after)


def _number(start: str, modern: bool = False, after: str = "") -> Rule:
    return Rule(start + _NUMBER, _modern_number if modern else _cuda_number, Evidence.NUMBER, after)


# Words in the names of cudadebugger.h's exceptions, and the error that a call would have returned.
_DEVICE_EXCEPTIONS = {
    "illegal_instr": 715, "address_space": 717, "misaligned_address": 716, "_pc": 718, "stack": 714,
    "assert": 710, "tmem_leak": 721, "_addr": 700, "mmu_fault": 700,
}  # fmt: skip


def _device_exception(name: str) -> Kind | None:
    name = re.sub("[ -]", "_", name)
    return BY_CODE[next((code for word, code in _DEVICE_EXCEPTIONS.items() if word in name), 719)]


CUDA_RULES = (
    Rule(r"cuda_error_\w{1,60}", _cuda_name, Evidence.NAME),
    Rule(r"cudaerror[a-z]{1,60}", _cuda_name, Evidence.NAME),
    Rule(r"hiperror([a-z]{1,60})", _bare_name, Evidence.NAME),
    Rule(r"hip_error_?(\w{1,60})", _bare_name, Evidence.NAME),
    # 300 shares its description with 200.
    *(
        _description(kind.description, code, code in _UNMISTAKABLE)
        for code, kind in BY_CODE.items()
        if kind.description and code != 300
    ),
    *(_description(*variant) for variant in _VARIANTS),
    *(
        Rule(text + _IN_A_FILE, code, Evidence.DESCRIPTION, starts_a_clause=True)
        for text, code in _PLACED_DESCRIPTIONS.items()
    ),
    *(Rule(text + _IN_A_CALL, code, Evidence.DESCRIPTION) for text, code in _PLACED_DESCRIPTIONS.items()),
    _number(
        r"cuda(?:(?:[ _]?(?:runtime|driver|api|rt|kernel|call|launch|initialization|execution|init))*"
        r"[ _]?(?:error(?:_t)?|err|failure|failed)(?: (?:in|at) (?:line )?\S{1,120}:(?= )| at \S{1,120})?"
        rf"|[a-z]{_FAILED}){_FILLER}"
    ),
    _number(rf"hip(?: runtime| api)? ?(?:error(?:_t)?|failure){_FILLER}", modern=True),
    *(_number(rf"cu{family}{_FAILED}{_FILLER}", modern=True) for family in _DRIVER_CALLS.split("|")),
    _number(rf"curesult{_FILLER}", modern=True),
    _number(r"cuerror\((?:code=)?", modern=True),
    _number(r"cu error \(", modern=True),
    _number(r"unknown error \(", modern=True, after=_ANNOUNCED),
    Rule(rf"invalid error code \({_NUMBER}", _modern_number, Evidence.NUMBER, near=("cuda|kernel|array",)),
    _number(r"myelin \([^\n(]{0,120}?(?:error |failed \()", modern=True),
    _number(r"cudagetdevicecount\(\)\. error "),
    _number(r"cudagetdevicecount\(\)\. did you run [^\n]{0,120}? error "),
    _number(r"error in cumemcpy\w*: res=", modern=True),
    _number(r"error code[ :=#(]{1,3}(?=\d\d)", after=_ANNOUNCED),
    _number("initialize the tma descriptor ", modern=True),
    Rule(r"out of memory[^\n]{1,200}\(error[ _-]?code[ :=]{1,2}(\d)\)", _modern_number, Evidence.NUMBER),
    _number("launch with error ", modern=True, after="gpu|cuda"),
    _number(r"\)returned ", modern=True, after="cuda failure"),
    _number(r"but received [^\n]{1,80}?:(?=\d+ != cudasuccess)"),
    _number(r"fail to [^\n]{1,80}? result = ", modern=True, after="cuda|gpu"),
    # Numba puts the number first.
    Rule(r"\] call to cu(?<=\[(\d\d\d)\] call to cu)", _modern_number, Evidence.NUMBER),
    Rule(r"cudasuccess([^\n]{0,200})", _failed_runtime_check, Evidence.NUMBER),
    Rule(r"cuda_success([^\n]{0,200})", _failed_driver_check, Evidence.NUMBER),
    Rule(r"hipsuccess([^\n]{0,200})", _failed_driver_check, Evidence.NUMBER),
    Rule("cuda_?success", "GPU_KERNEL_FAILED", near=(FAILED_CHECK,)),
    Rule("hipsuccess", "GPU_KERNEL_FAILED", near=(FAILED_CHECK,)),
    # An exception that names no error in the table. Far into a line, its words may merely have been cut off.
    Rule(
        r"runtimeerror: (?:cuda|hip) (?:runtime |driver )?(?:error|failure)"
        r"(?:[.!]?$| (?:at|in|when|during|encountered)\b|: (?!no error|success)[a-z])",
        "GPU_KERNEL_FAILED",
        after="^.{0,250}$",
    ),
)
OTHER_SPELLINGS = (
    _spelling(rf"error(?:_|::|\.|\(|: )?({_OWN_NAMES})\b"),
    _spelling(rf"error(?:_|::|\.|\(|: )?{_ANY_NAME}", after=r"cuda\w*[^a-z]*$|\(code #?\d+, $"),
    _spelling(rf"cuda(?:error|exception|result)(?:_|::|\.|\(|: ){_ANY_NAME}"),
    _spelling(rf"cuda(?:_|::|\()({_OWN_NAMES}|out_?of_?memory)\b", after="err|fail|exception|panic"),
    _spelling(rf"value: (?:\w+\()?({_OWN_NAMES})\b"),
    _spelling(r"error([a-z]{8,40}): this (?:indicates|error)"),  # The name, then its entry in CUDA's manual.
    *(
        Rule(label + _LABELLED_NUMBER, _telling_number, Evidence.GIST, _ABOUT_A_GPU, near=("err|fail|fatal",))
        for label in _LABELS
    ),
)
NVIDIA_DRIVER = (
    Rule(r"xid \((?:pci:)?[\w:.]{1,20}\): (\d{1,3})\b", xid),
    Rule(r"xid(?: error)?[ =:]{1,2}(\d{1,3})\b", xid, after="nvrm|gpu|nvidia|xidcriticalerror"),
    Rule("fallen off the bus", "GPU_LOST", after="gpu|nvrm"),
    Rule("gpu_reset_required", "GPU_RESET_REQUIRED"),
    Rule("nvmlerror_resetrequired", "GPU_RESET_REQUIRED"),
    Rule("rminitadapter failed", "GPU_LOST"),
    Rule("gsp timeout", "GPU_RESET_REQUIRED", after="nvrm"),
    Rule(r"sxid \(pci:[\w:.]{1,20}\): \d+, fatal", "GPU_RESET_REQUIRED"),
    Rule("nvidia-container-cli: (?:initialization|device|detection) error", "GPU_INIT_FAILED"),
    Rule(
        r"uncorrectable (?:double bit |ecc )error (?:\(dbe\) )?(?:has been )?detected",
        214,
        after="gpu|nvrm|cuda",
    ),
    Rule(r"uncorrectable ecc errors?\b", 214, Evidence.GIST, after=r"[a-z]error: .*(?:gpu|cuda)"),
    Rule("nvrm: api mismatch", "GPU_VERSION_MISMATCH"),
    Rule("driver not loaded", "GPU_NOT_FOUND", after="nvml"),
    Rule("nvmlerror_drivernotloaded", "GPU_NOT_FOUND"),
    Rule("gpu is lost", "GPU_LOST"),
    Rule("gpu_is_lost", "GPU_LOST"),
    Rule("nvmlerror_gpuislost", "GPU_LOST"),
    Rule("unable to determine the device handle for gpu", "GPU_LOST"),
    Rule("gpu requires (?:reset|restart)", "GPU_RESET_REQUIRED"),
    Rule("driver/library version mismatch", "GPU_VERSION_MISMATCH"),
    Rule("failed to initialize nvml", "GPU_INIT_FAILED"),
    Rule(r"nvml error \(\d", "GPU_LIBRARY_ERROR"),
    Rule("nvidia-smi has failed because it couldn't communicate", "GPU_NOT_FOUND"),
    Rule(r"invalid __(?:global|shared|local)__ \S+ of size", 700),
    Rule("gpu core ?dump (?:created|failed)", "GPU_KERNEL_FAILED"),
    Rule(r"received signal cuda_exception_\d([^\n]{0,60})", _device_exception),
    Rule("cuda exception: ((?:warp|lane|device|cluster) [a-z -]{1,40})", _device_exception),
    Rule(r"exception of type cudbg_exception_(\w{1,60})", _device_exception, Evidence.DESCRIPTION),
    Rule("barrier error detected", "GPU_BARRIER_ERROR", after="========="),
)
