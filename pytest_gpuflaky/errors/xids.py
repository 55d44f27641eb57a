"""The Xid reports of NVIDIA's kernel driver, and whose fault each is, after NVIDIA's Xid catalogue."""

LOST = 79

_HARDWARE = {
    46: "the GPU stopped processing and needs a reset",
    48: "a double-bit ECC error",
    54: "the board's auxiliary power is not connected",
    62: "an internal microcontroller halted",
    64: "a damaged memory row could not be remapped",
    74: "an NVLink error",
    LOST: "the GPU has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "the GSP firmware timed out",
    120: "a GSP firmware error",
    136: "a link could not be trained",
    140: "an unrecovered ECC error",
    143: "the GPU failed to initialise",
    155: "an NVLink error",
    158: "a fatal time-out in the GPU",
    171: "an uncorrectable error in DRAM",
    172: "an uncorrectable error in SRAM",
}
# These concern the card too, but the number alone does not say that any program was harmed.
_ADVISORY = {
    63: "a memory row was marked for remapping",
    92: "frequent single-bit ECC errors, all corrected",
    154: "the GPU's recovery action has changed",
    156: "a faulty part of the GPU was retired",
    157: "a faulty part of the GPU could not be retired",
} | dict.fromkeys(range(144, 151), "an NVLink error, which may have been corrected")
_APPLICATION = {
    8: "the GPU stopped processing",
    11: "a corrupt command stream",
    13: "an exception in a kernel",
    25: "an illegal command stream",
    31: "a memory page fault",
    32: "a corrupt command stream",
    43: "the driver stopped a faulty program",
    45: "clean-up after an earlier error",
    68: "a video decoder exception",
    69: "a graphics engine class error",
    # The catalogue asks for a reset, but NVIDIA's Kubernetes device plugin holds the program to blame.
    109: "a context switch timed out",
}


def blames_card(xid: int) -> bool:
    return xid in _HARDWARE


def concerns_card(xid: int) -> bool:
    return xid in _HARDWARE or xid in _ADVISORY


def ruins_context(xid: int) -> bool:
    return xid in _HARDWARE or xid in _APPLICATION


def meaning_of(xid: int) -> str:
    return (_HARDWARE | _ADVISORY | _APPLICATION).get(xid, "an error that the NVIDIA kernel driver reported")


def describe_xid(xid: int) -> str:
    if xid in _HARDWARE:
        return f"Xid {xid} ({_HARDWARE[xid]}), a hardware fault"
    if xid in _APPLICATION:
        return f"Xid {xid} ({_APPLICATION[xid]}), which points at the program and not at the card"
    if xid in _ADVISORY:
        return f"Xid {xid} ({_ADVISORY[xid]}), which need not stop a program"
    return f"Xid {xid}; NVIDIA's Xid catalogue explains it"
