"""What an error means and what to try, for someone who has just met it."""

from typing import NamedTuple

from pytest_gpuflaky.errors.kinds import NAMED, xid
from pytest_gpuflaky.errors.model import GpuError


class Advice(NamedTuple):
    meaning: str
    remedy: str


_BLOCKING = "Run with CUDA_LAUNCH_BLOCKING=1, so that the traceback points at the guilty launch"
_SANITIZER = f"{_BLOCKING}, then under compute-sanitizer to find the kernel's line."
_CARD = "Run `gpuflaky doctor` and look for Xid lines in `dmesg`. Reset the GPU, or take it out of the pool."
_REBUILD = "Install a build that supports this GPU's compute capability, or rebuild for it."
_NEWER_DRIVER = "Update the driver, or install packages built for the CUDA version that `nvidia-smi` shows."

BY_CATEGORY = {
    "fault": Advice("A kernel or its context failed.", f"{_BLOCKING}."),
    "memory": Advice(
        "The device has too little free memory.",
        "See in `nvidia-smi` who else uses the card, and free what earlier tests still hold.",
    ),
    "hardware": Advice("The card or its link failed. The test is not to blame.", _CARD),
    "setup": Advice(
        "The GPU could not be set up for this process.",
        "Run `gpuflaky doctor`, and compare the driver with the CUDA version of the installed packages.",
    ),
    "collective": Advice(
        "Communication between GPUs failed, often because another rank failed first.",
        "Read every rank's log for an earlier error, and run with NCCL_DEBUG=INFO.",
    ),
    "library": Advice(
        "A GPU library failed, often because of an earlier fault or too little free memory.",
        f"{_BLOCKING}, and check free memory and the call's shapes and types.",
    ),
    "usage": Advice(
        "The program made a call that the runtime refuses.",
        "Check the arguments of the failing call; a retry will not help.",
    ),
}

# By CUDA number, or by name where there is none.
SPECIFIC: dict[int | str, Advice] = {
    1: Advice(
        "An argument is out of range: often a size, a pointer or an amount of shared memory.",
        "Check the failing call's arguments, with empty and very large inputs in mind.",
    ),
    2: BY_CATEGORY["memory"],
    3: Advice(
        "CUDA could not start, most often in a child that was forked after its parent had used CUDA.",
        "Start workers with the `spawn` method, or keep CUDA out of the parent.",
    ),
    4: Advice(
        "CUDA was called while the process was exiting. Before CUDA 10.1, the runtime's 4 was today's 719.",
        "Free GPU objects, and join the threads that use them, before the interpreter exits.",
    ),
    9: Advice(
        "A launch's grid or block is empty, or larger than the device allows.",
        "Check the launch dimensions for empty and very large inputs.",
    ),
    34: Advice(
        "The toolkit's link-time stub was loaded in place of the driver.",
        "Take the `stubs` folder out of LD_LIBRARY_PATH.",
    ),
    35: Advice("The driver is missing, or older than the CUDA runtime needs.", _NEWER_DRIVER),
    36: Advice("This call needs a newer driver.", _NEWER_DRIVER),
    46: Advice(
        "The GPU takes no further process: it is in exclusive mode and in use, or it awaits a reset.",
        "Look in `nvidia-smi` for a leftover process and for the compute mode.",
    ),
    98: Advice("The kernel was not built for this GPU.", _REBUILD),
    100: Advice(
        "The driver sees no GPU.",
        "Check CUDA_VISIBLE_DEVICES, that the container was given a GPU, and that `nvidia-smi` lists one.",
    ),
    101: Advice(
        "The program asked for a GPU number that does not exist.",
        "Count devices from 0 within CUDA_VISIBLE_DEVICES, and skip tests that need more than there are.",
    ),
    200: Advice("The compiled kernel is damaged, or made for another GPU or driver.", _REBUILD),
    201: Advice(
        "This thread has no valid current context.",
        "Make the context current on each thread that calls CUDA, and look for a pop or destroy too many.",
    ),
    209: Advice("The package holds no kernel for this GPU's architecture.", _REBUILD),
    214: Advice("The GPU's memory had an error that ECC could not correct. The test is not to blame.", _CARD),
    218: Advice("The driver could not compile the PTX, which is often newer than it is.", _NEWER_DRIVER),
    220: Advice("A link between GPUs had an uncorrectable error. The test is not to blame.", _CARD),
    222: Advice("The PTX comes from a toolkit that is newer than the driver.", _NEWER_DRIVER),
    226: Advice(
        "The GPU contained a hardware error, or a bad access to a peer's memory over NVLink.",
        "Look for Xid lines in `dmesg`. If there are none, check that peers' buffers outlive their use.",
    ),
    304: Advice(
        "A system call failed inside the driver, often because of a sandbox or a limit on locked memory.",
        "Check access to /dev/nvidia*, `ulimit -l` and the container's security profile.",
    ),
    400: Advice(
        "A stream, event or kernel was used after its end, or with another device or context.",
        "Check which device is current, and that every library shares the primary context.",
    ),
    700: Advice(
        "A kernel read or wrote memory that is not its own: an index out of bounds, or a freed buffer.",
        _SANITIZER,
    ),
    701: Advice(
        "The block needs more registers or other resources than the GPU has.",
        "Launch fewer threads in each block, or limit the kernel's registers.",
    ),
    702: Advice(
        "A kernel ran past the watchdog's limit, which applies to GPUs that drive a display.",
        "Look for an endless loop, split the work, or use a GPU with no display.",
    ),
    709: Advice(
        "The thread's context was destroyed or reset while something still used it.",
        "Find what resets the device or makes its own context (cudaDeviceReset, numba.cuda.close, "
        "pycuda.autoinit), and the objects that outlive it.",
    ),
    710: Advice(
        "An assertion in a kernel failed, most often on an index or a class label out of range.",
        f"Read the assertion on standard error. {_BLOCKING}, or run the same input on the CPU.",
    ),
    714: Advice("A kernel overflowed or corrupted its stack.", _SANITIZER),
    715: Advice("A kernel ran an instruction that is corrupt or not valid on this GPU.", _SANITIZER),
    716: Advice(
        "A kernel used an address that is not aligned for its type, often through a slice.", _SANITIZER
    ),
    717: Advice("A kernel used an instruction on a kind of memory that does not support it.", _SANITIZER),
    718: Advice("A kernel jumped to an invalid address, often through a bad function pointer.", _SANITIZER),
    719: Advice(
        "A kernel stopped on an exception: a bad access, a trap, or now and then a failing card.",
        f"{_SANITIZER} If it happens on one machine only, run `gpuflaky doctor` there.",
    ),
    721: Advice("A kernel ended without freeing its tensor memory.", f"{_BLOCKING}."),
    802: Advice(
        "The machine's NVSwitch fabric is not ready.",
        "Start nvidia-fabricmanager, in the same version as the driver.",
    ),
    803: Advice(
        "The kernel driver and libcuda have different versions.",
        "Reboot after a driver update, and take any stale `compat` folder out of LD_LIBRARY_PATH.",
    ),
    804: Advice(
        "A forward-compatibility libcuda was loaded on a GPU that does not support it.",
        "Remove the cuda-compat package from the image, or update the host's driver.",
    ),
    807: Advice(
        "The MPS server takes no new client, as happens after one of its clients has faulted.",
        "Wait until its other clients have exited, or restart it.",
    ),
    810: Advice("The MPS server ended this client.", "Read the MPS server's log for the cause."),
    900: Advice(
        "A call that waits or allocates was made while a CUDA graph was being captured.",
        "Move synchronisation, copies to the host and first-use set-up out of the capture.",
    ),
    901: Advice(
        "An earlier error spoiled the capture of a CUDA graph.",
        "Find the first error inside the capture; it is often 900.",
    ),
    911: Advice("A device outside CUDA, with which the GPU shares work, failed.", "Read that device's log."),
    999: Advice(
        "The driver failed without saying why: often after a suspend, a driver update or a GPU failure.",
        "Run `gpuflaky doctor` and look for Xid lines in `dmesg`. Reload nvidia_uvm, or reboot.",
    ),
    "GPU_USED_AFTER_FORK": Advice(
        "A child that was forked after its parent had used the GPU cannot use it.",
        "Start workers with the `spawn` method, or keep the GPU out of the parent.",
    ),
    "GPU_CODE_MISMATCH": Advice("The code was not built for this GPU.", _REBUILD),
    "GPU_OUT_OF_RESOURCES": Advice(
        "The kernel needs more registers or shared memory than this GPU has.",
        "Use smaller blocks or fewer pipeline stages.",
    ),
    "COLLECTIVE_TIMEOUT": Advice(
        "Some rank never joined a collective operation: it died, hung or took another path.",
        "Read every rank's log for an earlier error, and check that all ranks make the same calls.",
    ),
    "HCCL_ERROR": Advice(BY_CATEGORY["collective"].meaning, "Read every rank's log for an earlier error."),
    "ROCM_QUEUE_ERROR": Advice(
        "A kernel faulted, and ROCm aborted its queue.",
        "Run with AMD_SERIALIZE_KERNEL=3, so that the traceback points at the guilty launch.",
    ),
    "ASCEND_CORE_EXCEPTION": Advice(
        "A task failed on the NPU, often on an address out of range.",
        "Run with ASCEND_LAUNCH_BLOCKING=1, so that the traceback points at the guilty operator.",
    ),
}


def explain(error: GpuError) -> Advice:
    if specific := SPECIFIC.get(error.code or error.name):
        return specific
    general = BY_CATEGORY[error.category]
    if error.name.startswith("XID_"):
        kind = xid(error.name[4:])
    else:
        kind = NAMED.get(error.name)
    if kind is None:
        return general
    return general._replace(meaning=f"{kind.description[0].upper()}{kind.description[1:]}.")


def advice_for(error: GpuError) -> str:
    """What to try, in a sentence or two."""
    return explain(error).remedy


def effect_on_context(error: GpuError) -> str:
    if error.sticky:
        return "Ruins the context: every later GPU call fails until the process ends."
    if error.category in ("fault", "hardware"):
        return "May ruin the context: it is not documented as sticky, but later calls often fail too."
    return "Does not ruin the context."
