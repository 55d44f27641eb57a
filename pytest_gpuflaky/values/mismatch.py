"""How far a failed numerical comparison missed its tolerance.

A quarantine excuses a small miss, so every doubt gives None. The operands come from the frames in the
traceback, because the printed maxima can hide the worst element. Only the types of Python and of the array
libraries are touched, so that none of the project's code runs again.
"""

import contextlib
import dis
import linecache
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from types import FrameType, TracebackType
from typing import Any

_Tolerance = Callable[[Any], Any]
"""The difference allowed, given the size of the expected value."""

_ARRAY_LIBRARIES = ("numpy", "torch", "jax", "jaxlib", "cupy")
_NUMBERS = (int, float, complex)
_CHUNK_ELEMENTS = 1 << 20
# A comparison in half precision can fail just short of what double precision calls the tolerance.
SMALLEST_MISS = 0.98
_RECENT_MISSES = 30
_HEADROOM = 1.5
_LARGEST_BOUND = 100
_COMPARING_CALL = re.compile(
    r"\b(?:approx|allclose|isclose|assert_close|assert_allclose|assertAlmostEqual"
    r"|assert_(?:array_)?(?:almost|approx)_equal|assert_array_(?:equal|max_ulp|almost_equal_nulp))\("
)
_COMPARING_MESSAGE = re.compile(
    r"(?:Tensor-likes|Scalars) are not (?:close|equal)|Obtained: |Mismatched elements"
)


class _Unmeasurable(Exception):
    pass


@dataclass(frozen=True)
class Misses:
    count: int
    largest: float
    suggested_bound: float | None
    """For `max_miss`. None where the misses are too large to be noise."""
    growing: bool


def summarise_misses(misses: Sequence[float]) -> Misses | None:
    """Takes one miss a run, oldest first."""
    if not misses:
        return None
    largest = max(misses)
    recent = misses[-_RECENT_MISSES:]
    bound = None
    if _HEADROOM * largest <= _LARGEST_BOUND:
        bound = math.ceil(_HEADROOM * largest)
    # The Mann-Kendall test for a trend, at two standard deviations, and a rise that matters.
    count = len(recent)
    half = count // 2
    rises = sum((later > earlier) - (later < earlier) for earlier, later in combinations(recent, 2))
    trend = rises > 2 * math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
    growing = trend and sum(recent[-half:]) > 1.2 * sum(recent[:half])
    return Misses(len(misses), largest, bound, growing)


def is_mismatch(exception: BaseException) -> bool:
    """Whether a numerical comparison failed, measurable or not, also behind a wrapper's own assertion."""
    for candidate in (exception, exception.__cause__ or exception.__context__):
        if not isinstance(candidate, AssertionError):
            return False
        frames = list(traceback.walk_tb(candidate.__traceback__))
        texts = [f"{frame.f_code.co_name}(" for frame, _ in frames]
        texts += [linecache.getline(frame.f_code.co_filename, line or 0) for frame, line in frames]
        message = ""
        if candidate.args and type(candidate.args[0]) is str:
            message = candidate.args[0]
        if _COMPARING_CALL.search("\n".join(texts)) or _COMPARING_MESSAGE.search(message):
            return True
    return measure_miss(exception) is not None


def measure_miss(exception: BaseException) -> float | None:
    """The worst element, as a multiple of its tolerance. None unless that is known, and finite."""
    # Behind a chained exception stands another failure, which the miss must not speak for.
    if type(exception) is not AssertionError or exception.__context__ or exception.__cause__:
        return None
    try:
        misses = [float(miss) for miss in _misses(exception)]
    except Exception:  # Also a library laid out otherwise than we know, or a card that no longer answers.
        return None
    # Operands that would have passed have changed since the comparison.
    if not all(map(math.isfinite, misses)) or max(misses, default=0) < SMALLEST_MISS:
        return None
    return max(*misses, 1.0)


def shows_nan(exception: BaseException) -> bool:
    """Whether a NaN made the test fail. A long array's is seldom among the elements in the message."""
    if re.search(r"\bnan\b", str(exception), re.IGNORECASE):
        return True
    try:
        return any(map(math.isnan, _misses(exception)))
    except Exception:  # It is no comparison that can be read.
        return False


def tolerance_used(actual: Any, expected: Any, tolerance: _Tolerance, equal_nan: bool) -> tuple[float, float]:
    """The worst error as a multiple of its tolerance, and the size of the largest finite expected value.

    A NaN in one operand gives infinity. Operands that cannot be measured raise an exception.
    """
    if _library(actual) == "paddle":
        actual = actual.astype("float64").numpy()
    if _library(expected) == "paddle":
        expected = expected.astype("float64").numpy()
    if type(actual) in _NUMBERS and type(expected) in _NUMBERS:
        both_nan = actual != actual and expected != expected
        if equal_nan and both_nan:
            uses = []
        else:
            uses = _number(actual, expected, tolerance)
        sizes = [abs(expected)]
    else:
        uses = []
        sizes = []
        for actual_part, expected_part in _chunks(actual, expected):
            uses.append(_worst(actual_part, expected_part, tolerance, equal_nan))
            sizes.append(float(abs(expected_part).max()))
    if any(map(math.isnan, uses)):
        worst = math.inf
    else:
        worst = max(uses, default=0.0)
    return float(worst), max(filter(math.isfinite, sizes), default=0.0)


def _misses(exception: BaseException) -> Iterable[float]:
    *outer, last = _entries(exception)
    frame = last.tb_frame
    module = frame.f_globals["__name__"]
    function = frame.f_code.co_name
    local = frame.f_locals
    if module == "torch.testing._internal.common_utils" and function == "assertEqual":
        # It drops its list of errors before it raises, so only a single pair of tensors is certain.
        _require(str(exception).startswith(("Tensor-likes are not close", "Scalars are not close")))
        actual = local["x"]
        expected = local["y"]
        case = local["self"]
        _require(_library(actual) == _library(expected) == "torch")
        get_tolerances = sys.modules["torch.testing._comparison"].get_tolerances
        rtol, atol = get_tolerances(actual, expected, rtol=local["rtol"], atol=local["atol"])
        return _allclose(
            actual, expected, max(rtol, case.rel_tol), max(atol, case.precision), local["equal_nan"]
        )
    if module.startswith("torch.testing."):
        # It reports only the first of the items that differ.
        return [miss for error in local["error_metas"] for miss in _torch_item(error)]
    if module.startswith("numpy.testing.") and function == "assert_almost_equal":
        return _number(local["actual"], local["desired"], _decimals(local["decimal"]))
    if module.startswith("numpy.testing.") and "val" in local:  # Set once shapes, types and NaNs agree.
        # In older releases, a decorator stands between the two.
        callers = [entry.tb_frame for entry in outer if entry.tb_frame.f_globals["__name__"] != "contextlib"]
        caller = callers[-1]
        given = caller.f_locals
        if caller.f_code.co_name == "assert_array_almost_equal":
            return _arrays(local["ox"], local["oy"], _decimals(given["decimal"]), equal_nan=True)
        if caller.f_code.co_name == "assert_allclose":
            return _allclose(local["ox"], local["oy"], given["rtol"], given["atol"], given["equal_nan"])
    if module == "unittest.case" and function == "assertAlmostEqual":
        if local["delta"] is None:
            allowed = 0.5 * 10.0 ** -local["places"]
        else:
            allowed = _plain(local["delta"])
        return _number(local["first"], local["second"], lambda _: allowed)
    return _assert_statement(frame, last.tb_lasti)


def _entries(exception: BaseException) -> Iterator[TracebackType]:
    entry = exception.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _torch_item(error: BaseException) -> Iterable[float]:
    frame = list(_entries(error))[-2].tb_frame  # The last one only raises.
    local = frame.f_locals
    if frame.f_code.co_name == "_compare_regular_values_close":
        return _allclose(*(local[name] for name in ("actual", "expected", "rtol", "atol", "equal_nan")))
    pair = local["self"]
    _require(type(pair).__name__ == "NumberPair")
    _require(not pair.check_dtype or type(pair.actual) is type(pair.expected))
    return _number(pair.actual, pair.expected, lambda size: pair.atol + pair.rtol * size)


def _assert_statement(frame: FrameType, raised_at: int) -> Iterable[float]:
    """`assert a == approx(b)` and `assert allclose(a, b)`, where that is the whole condition.

    pytest rewrites an assert so that each step is stored in a variable, `@py_assertN`, and it clears
    them only after a pass. The last step stored names the operands.
    """
    steps = list(_steps(frame, raised_at))
    _require(steps[-1][0] == "RAISE_VARARGS")
    stored = max(
        at for at, (kind, name) in enumerate(steps) if kind == "STORE" and name.startswith("@py_assert")
    )
    _require(steps[stored + 1] == ("LOAD", steps[stored][1]))  # Not so in `a == b == c`.
    *before, (operation, argument) = steps[:stored]
    if before[-1][0] == "CONST":
        keywords = before.pop()[1]
    else:
        keywords = ()
    if operation == "COMPARE_OP":
        loads = before[-2:]
    else:
        loads = before[-argument - 1 :]
    _require(all(kind == "LOAD" for kind, _ in loads))
    scope = frame.f_globals | dict(frame.f_locals)
    first, *rest = (scope[name] for _, name in loads)
    if operation == "COMPARE_OP":
        _require(argument == "==")
        return _nested(first, rest[0], None)
    _require(operation in ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW"))
    _require(first.__module__.partition(".")[0] in _ARRAY_LIBRARIES and first.__name__ == "allclose")
    unnamed = len(rest) - len(keywords)
    return _allclose(*rest[:unnamed], **dict(zip(keywords, rest[unnamed:], strict=True)))


def _steps(frame: FrameType, end: int) -> Iterator[tuple[str, Any]]:
    """The bytecode up to `end`, without what differs between versions of Python."""
    for step in dis.get_instructions(frame.f_code):
        if step.offset > end:
            return
        # From 3.13, one instruction can load or store two variables.
        accesses = re.findall(r"(LOAD|STORE)_(?:FAST|GLOBAL|DEREF|NAME)", step.opname)
        if accesses:
            if step.is_jump_target and accesses[0] == "STORE":
                yield "JOIN", None  # The value may come from another branch than the one just above.
            yield from zip(accesses, step.argval if len(accesses) > 1 else [step.argval], strict=True)
        elif step.opcode in dis.hasconst:
            yield "CONST", frame.f_code.co_consts[step.arg or 0]
        elif step.opname not in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP"):
            yield step.opname, step.argval


def _nested(actual: Any, expected: Any, approx: Any) -> Iterator[float]:
    """Operands of `==`, with an `approx` around or inside either. What is outside one must be equal."""
    if approx is None and _is_approx(actual):
        actual, expected = expected, actual
    if _is_approx(expected):
        _require(approx is None)
        approx = expected
        expected = approx.expected
    if approx is not None:
        spread = _library(actual) in _ARRAY_LIBRARIES and type(_plain(expected)) in _NUMBERS
        actual = _plain(actual.reshape(-1) if spread else actual)
        expected = _plain(expected)
        if spread:
            expected = [expected] * len(actual)
    kinds = {type(actual), type(expected)}
    if kinds == {dict}:
        _require(
            all(type(key) in (str, int) for key in (*actual, *expected)) and actual.keys() == expected.keys()
        )
        for key in expected:
            yield from _nested(actual[key], expected[key], approx)
    elif kinds <= {list, tuple} and (approx is not None or len(kinds) == 1):
        for pair in zip(actual, expected, strict=True):
            yield from _nested(pair[0], pair[1], approx)
    elif approx is not None and kinds <= {*_NUMBERS}:
        least = 1e-12 if approx.abs is None else approx.abs
        share = approx.rel
        if share is None:  # pytest drops its default where only `abs` is given.
            share = 1e-6 if approx.abs is None else 0
        if not (approx.nan_ok and actual != actual and expected != expected):
            yield from _number(actual, expected, lambda size: max(least, share * size))
    else:
        _require(kinds <= {*_NUMBERS, bool, str, bytes, type(None)} and actual == expected)


def _is_approx(value: object) -> bool:
    return _library(value) == "_pytest" and type(value).__name__.startswith("Approx")


def _number(actual: Any, expected: Any, tolerance: _Tolerance) -> list[float]:
    actual = _plain(actual)
    expected = _plain(expected)
    _require(type(actual) in _NUMBERS and type(expected) in _NUMBERS)
    if actual == expected:
        return []
    return [abs(actual - expected) / tolerance(abs(expected))]


def _allclose(
    actual: Any, expected: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Iterator[float]:
    return _arrays(actual, expected, lambda size: _plain(atol) + _plain(rtol) * size, equal_nan)


def _decimals(count: int) -> _Tolerance:
    return lambda _: 1.5 * 10.0**-count


def _arrays(actual: Any, expected: Any, tolerance: _Tolerance, equal_nan: bool) -> Iterator[float]:
    for actual_part, expected_part in _chunks(actual, expected):
        yield _worst(actual_part, expected_part, tolerance, equal_nan)


def _chunks(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """In double precision, on the host, and a part at a time, since the operands may fill the card."""
    if _library(actual) == _library(expected) == "torch":
        torch = sys.modules["torch"]
        whole = torch.broadcast_tensors(actual.detach().cpu(), expected.detach().cpu())
        wide = torch.promote_types(actual.dtype, torch.float64)
        for parts in zip(*(tensor.reshape(-1).split(_CHUNK_ELEMENTS) for tensor in whole), strict=True):
            yield parts[0].to(wide), parts[1].to(wide)
        return
    numpy = sys.modules["numpy"]
    _require(all(_library(operand) in (*_ARRAY_LIBRARIES, "builtins") for operand in (actual, expected)))
    _require(not any(hasattr(operand, "mask") for operand in (actual, expected)))
    whole = numpy.broadcast_arrays(actual, expected)
    _require(not any(array.dtype.hasobject for array in whole))
    wide = numpy.result_type(*whole, numpy.float64)
    for start in range(0, whole[0].size, _CHUNK_ELEMENTS):
        parts = tuple(array.flat[start : start + _CHUNK_ELEMENTS].astype(wide) for array in whole)
        yield parts[0], parts[1]


def _worst(actual: Any, expected: Any, tolerance: _Tolerance, equal_nan: bool) -> float:
    """NaN or infinite if any element that differs is, or has no tolerance."""
    numpy = sys.modules.get("numpy")
    with numpy.errstate(all="ignore") if numpy else contextlib.nullcontext():
        differs = actual != expected
        if equal_nan:
            differs &= (actual == actual) | (expected == expected)
        actual = actual[differs]
        expected = expected[differs]
        if not len(actual):
            return 0.0
        return float((abs(actual - expected) / tolerance(abs(expected))).max())


def _plain(value: Any) -> Any:
    if _library(value) in _ARRAY_LIBRARIES:
        return value.tolist()
    return value


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _require(certain: bool) -> None:
    if not certain:
        raise _Unmeasurable
