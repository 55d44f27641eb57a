"""The driver's Xid reports, and which of them are the card's fault."""

LOST = 79

_HARDWARE = {
    48: "a double-bit ECC error",
    62: "an internal microcontroller halted",
    64: "a damaged memory row could not be remapped",
    74: "an NVLink error",
    LOST: "the card fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "the GSP firmware timed out",
    120: "a GSP firmware error",
    140: "an unrecovered ECC error",
    143: "the card failed to initialise",
}
_APPLICATION = {
    13: "an exception in a kernel",
    31: "a memory page fault",
    43: "the driver stopped a faulty program",
    45: "clean-up after an earlier error",
    68: "a video decoder exception",
    109: "a context switch timed out",
}
_ADVISORY = {
    63: "a memory row was marked for remapping",
    92: "frequent single-bit ECC errors, all corrected",
}


def blames_card(xid: int) -> bool:
    return xid in _HARDWARE


def describe_xid(xid: int) -> str:
    if xid in _HARDWARE:
        return f"Xid {xid} ({_HARDWARE[xid]}), a hardware fault"
    if xid in _APPLICATION:
        return f"Xid {xid} ({_APPLICATION[xid]}), which points at the program and not at the card"
    if xid in _ADVISORY:
        return f"Xid {xid} ({_ADVISORY[xid]}), which does not stop a program"
    return f"Xid {xid}; NVIDIA's Xid catalogue explains it"
