"""How programs print a CUDA or HIP error: by name, by description or by number."""

from pytest_gpuflaky.errors.cuda import BY_CODE
from pytest_gpuflaky.errors.rules import Evidence, Rule
from pytest_gpuflaky.errors.statuses import cuda_name, cuda_number, hip_name, modern_number

_DRIVER_CALL = (
    "cu(?:ctx|mem|init|device|module|launch|stream|event|link|func|graph|ipc|library|pointer|array)"
)

# Text that announces a failed CUDA or HIP call. Everyday words such as "out of memory" count only after it.
ANNOUNCEMENT = (
    r"(?<![a-z])(?:(?:cuda|hip|gpu)(?:[ _-]?(?:runtime|driver|api|rt|kernel|call|launch|malloc|check))*"
    r"[ _]?(?:err|fail|exception|assert|status|_?success|safecall|launchkernel)"
    rf"|(?:cuda|hip(?=[dfghlms])|{_DRIVER_CALL})[a-z]\w*(?:\(|:? (?:fail|return|error))|cuinit|cuerror"
    r"|\[(?:cuda|hip)\]|cuda(?: runtime| driver)? ?[(:](?!\d)|thrust::|pycuda\.)|\.cuh?[(:]\d"
)
# Descriptions that no other software prints.
_UNMISTAKABLE = {
    9, 12, 13, 20, 21, 34, 35, 36, 46, 49, 52, 53, 65, 66, 67, 68, 69, 98, 100, 101, 102, 127, 200, 209, 214,
    216, 217, 218, 220, 221, 222, 223, 225, 226, 304, 700, 701, 702, 703, 704, 705, 708, 710, 711, 712, 713,
    717, 719, 720, 721, 803, 804, 805, 806, 807, 808, 809, 810, 811, 812, 900, 901, 902, 903, 904, 905, 906,
    907, 908, 910, 911, 912, 917, 919,
}  # fmt: skip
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
    ("illegal memory access", 700, False),
    ("illegal address", 700, False),
    ("illegal instruction", 715, False),
    ("device-side assert", 710, False),
    ("launch timed out", 702, False),
    ("launch timeout", 702, False),
    ("launch failure", 719, False),
    ("launch out of resources", 701, False),
    ("invalid context", 201, False),
    ("invalid value", 1, False),
    ("invalid handle", 400, False),
    ("invalid kernel file", 218, False),
    ("no binary for gpu", 209, False),
    ("memory allocation", 2, False),
    ("deinitialized", 4, False),
    ("unload of cuda runtime failed", 4, True),
    ("setting the device when a process is active", 708, True),
)
_END_OF_NUMBER = r"(\d{1,3})(?![\w%]|[.,:/-]\d| (?:times|of|ms)\b)"
_BEFORE_NUMBER = r"(?:[ _]?(?:with|error|err|code|status|number|no\.|is|was|result))*[ :=(#\['\"]{0,4}"
_FAILED = r"\w{0,40}(?:\([^\n]{0,120}?\))?:? (?:failed|returned|error)"
_COMPARED = r"[^\n]{0,160}?\("


def _description(text: str, code: int, unmistakable: bool) -> Rule:
    pattern = text.lower()
    if not pattern.replace(" ", "").isalpha():
        pattern = "".join("\\d" if c.isdigit() else "\\" + c if c in "()." else c for c in pattern)
    # TensorFlow prints "UNKNOWN ERROR (303)" when the driver cannot name a code.
    pattern += r"(?! \(\d+\))" if code == 999 else ""
    return Rule(pattern, code, Evidence.DESCRIPTION, "" if unmistakable else ANNOUNCEMENT)


def _number(start: str, modern: bool = False, after: str = "") -> Rule:
    return Rule(start + _END_OF_NUMBER, modern_number if modern else cuda_number, Evidence.NUMBER, after)


CUDA_RULES = (
    Rule(r"cuda_error_\w{1,60}", cuda_name, Evidence.NAME),
    Rule(r"cudaerror[a-z]{1,60}", cuda_name, Evidence.NAME),
    Rule(r"hiperror([a-z]{1,60})", hip_name, Evidence.NAME),
    Rule(r"hip_error_?(\w{1,60})", hip_name, Evidence.NAME),
    # 300 shares its description with 200.
    *(
        _description(kind.description, code, code in _UNMISTAKABLE)
        for code, kind in BY_CODE.items()
        if kind.description and code != 300
    ),
    *(_description(*variant) for variant in _VARIANTS),
    _number(
        rf"cuda(?:(?:[ _]?(?:runtime|driver|api|rt|kernel|call|launch))*[ _]?(?:error(?:_t)?|err|failure|failed)"
        rf"(?: (?:in|at) \S{{1,120}}:(?= )| at \S{{1,120}})?|[a-z]{_FAILED}){_BEFORE_NUMBER}"
    ),
    _number(rf"hip(?: runtime| api)? ?(?:error(?:_t)?|failure){_BEFORE_NUMBER}", modern=True),
    *(
        _number(rf"cu{family}{_FAILED}{_BEFORE_NUMBER}", modern=True)
        for family in _DRIVER_CALL[5:-1].split("|")
    ),
    _number(rf"curesult{_BEFORE_NUMBER}", modern=True),
    _number(r"cuerror\((?:code=)?", modern=True),
    _number(r"unknown error \(", modern=True, after=ANNOUNCEMENT),
    _number(r"invalid error code \(", modern=True, after="cuda"),
    _number(r"error ", modern=True, after=r"myelin \($"),
    _number(r"cudagetdevicecount\(\)[^\n]{0,160}? error "),
    # Numba puts the number first.
    Rule(r"\] call to cu(?<=\[(\d\d\d)\] call to cu)", modern_number, Evidence.NUMBER),
    # glog's CHECK_EQ prints both sides.
    Rule(rf"cudasuccess{_COMPARED}(?:(\d{{1,3}}) vs\. \d\))", cuda_number, Evidence.NUMBER),
    Rule(rf"cudasuccess{_COMPARED}\d vs\. (\d{{1,3}})\)", cuda_number, Evidence.NUMBER),
    Rule(rf"cuda_success{_COMPARED}(?:(\d{{1,3}}) vs\. \d\))", modern_number, Evidence.NUMBER),
    Rule(rf"cuda_success{_COMPARED}\d vs\. (\d{{1,3}})\)", modern_number, Evidence.NUMBER),
)
