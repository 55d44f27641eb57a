"""What the driver prints about a faulting kernel when CUDA core dumps are on."""

import re
from dataclasses import replace

from pytest_gpuflaky.errors.model import GpuError

_FRAME = r"coredump:\s+#(\d+)\s+0x\w+\s+(\S.*)"
_LONGEST_NAME = 120


def with_kernel(error: GpuError, following: list[str]) -> GpuError:
    """The outermost frame of the stack is the kernel; the others are functions that it called."""
    symbol = ""
    for line in following:
        frame = re.search(_FRAME, line)
        if frame and symbol and frame[1] == "0":
            break
        symbol = frame[2] if frame else symbol
    name = _readable(symbol.strip())[:_LONGEST_NAME]
    return replace(error, kernel=name, signature=f"{error.name}:{name}") if name else error


def _readable(symbol: str) -> str:
    """The qualified name in a C++ symbol, without template arguments or parameters (Itanium C++ ABI, 5.1)."""
    start = re.match(r"_Z(N?)", symbol)
    if not start:
        plain = re.match(r"(?:void )?([\w:$.]*)", symbol.replace("(anonymous namespace)::", ""))
        return plain[1] if plain else ""
    parts, rest = list[str](), symbol[start.end() :]
    while (length := re.match(r"L?(\d{1,4})", rest)) and (start[1] or not parts):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    # An anonymous namespace's name differs from one build to the next.
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol
