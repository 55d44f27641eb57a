"""What an experiment does to its test process, to find the cause of wrong values.

It measures how much of its tolerance each comparison uses, fixes the seeds, and fills unwritten memory. All
of that replaces the libraries' functions, so no ordinary run imports this.
"""

import contextlib
import ctypes
import functools
import inspect
import math
import os
import random
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, NamedTuple

from pytest_gpuflaky.gpu.ranks import current_rank
from pytest_gpuflaky.support.imports import after_import
from pytest_gpuflaky.values.mismatch import SMALLEST_MISS, tolerance_used

# Measure how much of its tolerance each numerical comparison uses, whether it passes or fails. This copies
# the operands to the host.

LARGEST_USE = 1e12
"""Stands for a NaN or an infinity too, which JSON could not hold."""

_NOT_THE_AUTHOR = sys.stdlib_module_names | {
    "__main__",
    "_pytest",
    "cupy",
    "jax",
    "numpy",
    "paddle",
    "pluggy",
    "pytest",
    "pytest_gpuflaky",
    "torch",
}
# The distance from 1 to the next number, by the name of the type.
_EPSILONS = {
    "bfloat16": 2.0**-7,
    "float16": 2.0**-10,
    "float32": 2.0**-23,
    "complex64": 2.0**-23,
    "float64": 2.0**-52,
    "complex128": 2.0**-52,
    "float": 2.0**-52,
}

Bound = tuple[tuple[str, float], ...]
"""A tolerance in the words of its function, as in (("rtol", 1e-5), ("atol", 0))."""


class Comparison(NamedTuple):
    """The worst that one comparison came to in one run."""

    lines: tuple[str, ...]
    """Its `FILE:LINE`, and then those of its callers, since one helper may make many comparisons."""
    dtype: str
    use: float
    """Its worst element's error, as a multiple of the tolerance. Above 1 it fails."""
    step: float = 0.0
    """How much of the tolerance an error in the last bit would use."""
    bound: Bound = ()

    @property
    def missed(self) -> bool:
        return self.use >= SMALLEST_MISS


class _Operands(NamedTuple):
    actual: Any
    expected: Any
    tolerance: Callable[[Any], Any]
    """The difference allowed, given the size of the expected value."""
    bound: Bound
    equal_nan: bool = True


def calling_lines(folder: str) -> Iterator[str]:
    """`FILE:LINE` of each caller outside pytest and the array libraries, the innermost first."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        file = frame.f_code.co_filename
        # The test suites of those libraries live inside their packages.
        if package not in _NOT_THE_AUTHOR or os.path.basename(file).startswith("test_"):
            yield f"{file.removeprefix(folder + os.sep)}:{line}"


# Each function below takes the arguments of a library's comparison, under the library's names for them.


def _close(actual: Any, expected: Any, rtol: Any, atol: Any, equal_nan: bool) -> _Operands:
    bound = (("rtol", float(rtol)), ("atol", float(atol)))
    return _Operands(actual, expected, lambda size: float(atol) + float(rtol) * size, bound, equal_nan)


def _allclose(
    a: Any = None, b: Any = None, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False, **named: Any
) -> _Operands:
    # PyTorch and Paddle have other names than NumPy for the operands.
    actual = named.get("input", named.get("x", a))
    expected = named.get("other", named.get("y", b))
    return _close(actual, expected, rtol, atol, equal_nan)


def _assert_allclose(
    actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, equal_nan: bool = True, *_: Any, **__: Any
) -> _Operands:
    return _close(actual, desired, rtol, atol, equal_nan)


def _assert_almost_equal(actual: Any, desired: Any, decimal: int = 7, *_: Any, **__: Any) -> _Operands:
    return _close(actual, desired, 0, 1.5 * 10.0**-decimal, True)


def _assert_array_almost_equal(actual: Any, desired: Any, decimal: int = 6, *_: Any, **__: Any) -> _Operands:
    return _assert_almost_equal(actual, desired, decimal)


def _assert_approx_equal(actual: Any, desired: Any, significant: int = 7, *_: Any, **__: Any) -> _Operands:
    magnitude = math.floor(math.log10((abs(actual) + abs(desired)) / 2))
    return _close(actual, desired, 0, 10.0 ** (magnitude - significant + 1), True)


def _torch_tensors(pair: Any, actual: Any, expected: Any, **given: Any) -> _Operands:
    return _close(actual, expected, given["rtol"], given["atol"], given["equal_nan"])


def _torch_numbers(pair: Any) -> _Operands:
    return _close(pair.actual, pair.expected, pair.rtol, pair.atol, pair.equal_nan)


def _approx(approx: Any, actual: Any) -> _Operands:
    bound = {"abs": 1e-12 if approx.abs is None else approx.abs}
    if approx.rel is not None or approx.abs is None:
        bound["rel"] = 1e-6 if approx.rel is None else approx.rel
    allowed = approx.tolerance
    return _Operands(actual, approx.expected, lambda _: allowed, tuple(bound.items()), approx.nan_ok)


def _math_isclose(a: float, b: float, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> _Operands:
    allowed = max(rel_tol * max(abs(a), abs(b)), abs_tol)
    return _Operands(a, b, lambda _: allowed, (("rel_tol", rel_tol), ("abs_tol", abs_tol)), False)


def _unittest(
    case: Any, first: Any, second: Any, places: int | None = None, msg: Any = None, delta: Any = None
) -> _Operands:
    if delta is None:
        delta = 0.5 * 10.0 ** -(7 if places is None else places)
    return _Operands(first, second, lambda _: delta, (("delta", delta),), False)


_ISCLOSE = {"allclose": _allclose, "isclose": _allclose}
_COMPARISONS: dict[str, dict[str, Callable[..., _Operands]]] = {
    "numpy": _ISCLOSE,
    "numpy.testing": {
        "assert_allclose": _assert_allclose,
        "assert_almost_equal": _assert_almost_equal,
        "assert_array_almost_equal": _assert_array_almost_equal,
        "assert_approx_equal": _assert_approx_equal,
    },
    "torch": {**_ISCLOSE, "Tensor.allclose": _allclose, "Tensor.isclose": _allclose},
    # Both `assert_close` and the `assertEqual` of PyTorch's own tests end here.
    "torch.testing._comparison": {
        "TensorLikePair._compare_regular_values_close": _torch_tensors,
        "NumberPair.compare": _torch_numbers,
    },
    "jax.numpy": _ISCLOSE,
    "cupy": _ISCLOSE,
    "paddle": _ISCLOSE,
    "math": {"isclose": _math_isclose},
    "unittest": {"TestCase.assertAlmostEqual": _unittest},
}


class ComparisonMeter:
    """Wraps the libraries' comparisons in an experiment's process, and keeps the worst of each."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._worst: dict[tuple[object, ...], Comparison] = {}
        self._wider: dict[str, float] = {}
        self._comparing = False

    def start(self, approx_type: type) -> None:
        """`approx_type` is that of `pytest.approx(1.0)`. Those of lists and arrays use it for each item."""
        self._wrap("__eq__", _approx, approx_type)
        for module, functions in _COMPARISONS.items():
            for path, read in functions.items():
                after_import(module, functools.partial(self._wrap, path, read))

    def begin_test(self, wider: dict[str, float]) -> None:
        """`wider` has, for a `FILE:LINE`, the factor by which its comparisons are to be more tolerant."""
        self._worst.clear()
        self._wider = wider

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        """Those of this test. The one that was made last comes last."""
        return tuple(self._worst.values())

    def _wrap(self, path: str, read: Callable[..., _Operands], owner: Any) -> None:
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, owner)
            compare = getattr(owner, name)
        except AttributeError:  # Another release, or a project's own module of the same name.
            return

        @functools.wraps(compare)
        def measured(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._comparing:  # One comparison is often built on another.
                return compare(*args, **kwargs)
            self._comparing = True
            excused = False
            try:
                # Whatever cannot be measured is only compared.
                with contextlib.suppress(Exception):
                    excused = self._measure(read(*args, **kwargs))
                result = compare(*args, **kwargs)
            except Exception:
                if not excused:
                    raise
                return None
            finally:
                self._comparing = False
            # This keeps the type and shape of the answer, be it a bool or an array of them.
            if excused and result is not None:
                return result | (result == 0)
            return result

        setattr(owner, name, measured)

    def _measure(self, operands: _Operands) -> bool:
        """Returns whether it misses its own tolerance, and not the wider one."""
        actual, expected, tolerance, bound, equal_nan = operands
        if not any(value for _, value in bound):  # An exact comparison has no tolerance to use.
            return False
        use, size = tolerance_used(actual, expected, tolerance, equal_nan)
        dtype = str(getattr(actual, "dtype", "float")).rpartition(".")[2]
        comparison = Comparison(
            lines=tuple(calling_lines(self._folder)),
            dtype=dtype,
            use=use if use < LARGEST_USE else LARGEST_USE,
            step=_EPSILONS.get(dtype, 0) * size / tolerance(size) if size else 0.0,
            bound=bound,
        )
        wider = self._wider.get(comparison.lines[0], 0)
        key = (comparison.lines, dtype)
        earlier = self._worst.pop(key, comparison)
        self._worst[key] = comparison if comparison.use > earlier.use else earlier
        return comparison.missed and comparison.use <= wider


# Fix an experiment's random numbers, and switch on deterministic modes, without importing a library. A seed
# only takes the place of the system's entropy, once, as each library is imported. So a project's own seeds
# still win, and over many seeds a test fails as often as it does with none.

WITH_DETERMINISTIC_MODE = ("torch", "tensorflow", "paddle", "jax")
_FRAMEWORKS = ("torch", "tensorflow", "paddle")
_DETERMINISTIC_VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "TF_DETERMINISTIC_OPS": "1",
    "FLAGS_cudnn_deterministic": "1",
}
# Plugins that draw a seed of their own while their option has this value.
_PLUGIN_SEEDS = {"randomly_seed": "default", "hypothesis_seed": None}
_SEEDS_PER_RANK = 1_000_000


def use_deterministic_mode() -> None:
    os.environ.update(_DETERMINISTIC_VARIABLES)
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()

    def switch_on(torch: ModuleType) -> None:
        with contextlib.suppress(AttributeError):  # A project's own module of the same name.
            torch.use_deterministic_algorithms(True, warn_only=True)

    after_import("torch", switch_on)


class Seeder:
    """Seeds Python and each library in an experiment's process. A seed of None is drawn at random.

    A copy of a template inherits the template's generators, so it calls `reseed` before anything else.
    """

    def __init__(self, seed: int | None) -> None:
        self._owns_cupy_seed = "CUPY_SEED" not in os.environ
        self._libraries: dict[str, ModuleType] = {}
        self._options: dict[str, object] = {}
        self._plugin_options: list[str] = []
        self._entropy = random.Random()
        self._fresh_states: dict[str, object] = {}
        self.reseed(seed)
        for name in ("numpy.random", *_FRAMEWORKS):
            after_import(name, self._seed_library)

    def reseed(self, seed: int | None) -> None:
        self._given = seed
        if seed is None:
            seed = random.SystemRandom().getrandbits(32)
        # Unseeded ranks draw different numbers, so seeded ones do too. NumPy takes 32 bits.
        rank = current_rank(os.environ)
        self._seed = (seed + _SEEDS_PER_RANK * (rank.number if rank else 0)) % 2**32
        random.seed(self._seed)
        self._entropy.seed(f"entropy {self._seed}")
        self._fresh_states = {"random": random.getstate(), "entropy": self._entropy.getstate()}
        if self._owns_cupy_seed:  # CuPy's own seed() would start CUDA.
            os.environ.pop("CUPY_SEED", None)
            if self._given is not None:
                os.environ["CUPY_SEED"] = str(self._seed)
        for module in list(self._libraries.values()):
            self._seed_library(module)
        self._seed_plugins()

    def seed_plugins(self, options: dict[str, object]) -> None:
        """`options` are pytest's. Those that the user has given stay."""
        self._options = options
        self._plugin_options = [
            name for name, unset in _PLUGIN_SEEDS.items() if name in options and options[name] == unset
        ]
        self._seed_plugins()

    def can_reseed(self, just_imported: str) -> bool:
        """Whether nobody has drawn or seeded a number yet. A new seed would undo what they did."""
        # The frameworks' generators are not read here, so one that was loaded earlier may have been used.
        if self._libraries.keys() - {"numpy.random", just_imported}:
            return False
        states: dict[str, object] = {"random": random.getstate(), "entropy": self._entropy.getstate()}
        if module := self._libraries.get("numpy.random"):
            states["numpy"] = _numpy_state(module)
        return states == self._fresh_states

    def _seed_plugins(self) -> None:
        if "randomly_seed" in self._plugin_options:
            self._options["randomly_seed"] = self._seed if self._given is None else self._given
        if "hypothesis_seed" not in self._plugin_options:
            return
        self._options["hypothesis_seed"] = self._given
        # A template may have been made after Hypothesis had read that option.
        if self._given is not None or "hypothesis.core" in sys.modules:
            vars(import_module("hypothesis.core"))["global_force_seed"] = self._given

    def _seed_library(self, module: ModuleType) -> None:
        with contextlib.suppress(AttributeError):  # A project's own module of the same name.
            if module.__name__ == "numpy.random":
                module.seed(self._seed)
                # Where `default_rng()` gets its entropy.
                module.bit_generator.randbits = self._entropy.getrandbits
                self._fresh_states["numpy"] = _numpy_state(module)
            elif module.__name__ == "torch":
                module.manual_seed(self._seed)
            elif module.__name__ == "tensorflow":
                module.random.set_seed(self._seed)
            elif module.__name__ == "paddle":
                module.seed(self._seed)
            self._libraries[module.__name__] = module


def _numpy_state(module: ModuleType) -> object:
    _, key, *position = module.get_state()
    return key.tobytes(), position


# Fill the memory that array libraries hand out unwritten, so that a read of it shows in the result.

Fill = Literal["nan", "large", "zero"]

FILLABLE = ("numpy", "torch", "cupy", "paddle")
# One byte, repeated, serves every type. 0xFF is NaN in each float and -1 in an integer. 0x7F is about the
# largest number, for code that NaN passes through unseen, such as `x > 0`.
FILL_BYTES: dict[Fill, int] = {"nan": 0xFF, "large": 0x7F, "zero": 0}

_TORCH_ALLOCATORS = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_TORCH_RESIZERS = frozenset(("resize_", "resize_as_"))
# Places in the table of NumPy's C functions. They are part of its binary interface, since release 1.22.
_SET_HANDLER = 304
_GET_HANDLER = 305
_HANDLER_NAME = b"mem_handler"
_Malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _NumpyHandler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("malloc", ctypes.c_void_p),
        ("calloc", ctypes.c_void_p),
        ("realloc", ctypes.c_void_p),
        ("free", ctypes.c_void_p),
    )


class MemoryFiller:
    """Fills new memory for the rest of an experiment's process.

    With `lines`, only what those lines allocate gets the fill, and everything else gets zeros.
    `on_new_line` hears once of each `FILE:LINE` that allocates.
    """

    def __init__(self, fill: Fill, lines: Collection[str], on_new_line: Callable[[str], None]) -> None:
        self._byte = FILL_BYTES[fill]
        self._lines = frozenset(lines)
        self._on_new_line = on_new_line
        self._seen: set[str] = set()
        self._folder = os.getcwd()

    def start(self) -> None:
        installers = {"numpy": self._numpy, "torch": self._torch, "cupy": self._cupy, "paddle": self._paddle}
        for name, install in installers.items():
            after_import(name, functools.partial(_try_to_install, install))

    def _choose_byte(self) -> int:
        line = next(calling_lines(self._folder), None)
        if line is None:  # The library's own, such as a table that it makes as it is imported.
            return 0
        if line not in self._seen:
            self._seen.add(line)
            self._on_new_line(line)
        if self._lines and line not in self._lines:
            return 0
        return self._byte

    def _numpy(self, numpy: Any) -> None:
        """Replace NumPy's malloc. Wrapping `empty` would miss `ndarray(n)` and a ufunc's `where=`."""
        core = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
        if tuple(map(int, numpy.__version__.split(".")[:2])) < (1, 22):
            return
        pointer = ctypes.c_void_p
        an_object = ctypes.py_object
        text = ctypes.c_char_p
        open_capsule = ctypes.PYFUNCTYPE(pointer, an_object, text)(("PyCapsule_GetPointer", ctypes.pythonapi))
        new_capsule = ctypes.PYFUNCTYPE(an_object, pointer, text, pointer)(
            ("PyCapsule_New", ctypes.pythonapi)
        )
        functions = ctypes.cast(open_capsule(core._ARRAY_API, None), ctypes.POINTER(pointer))
        get_handler = ctypes.PYFUNCTYPE(an_object)(functions[_GET_HANDLER])
        set_handler = ctypes.PYFUNCTYPE(an_object, an_object)(functions[_SET_HANDLER])

        original = _NumpyHandler.from_address(open_capsule(get_handler(), _HANDLER_NAME))
        # PYFUNCTYPE keeps the GIL, on which NumPy's cache of small blocks relies.
        malloc = ctypes.PYFUNCTYPE(pointer, pointer, ctypes.c_size_t)(original.malloc)

        def filled_malloc(context: int | None, size: int) -> int | None:
            address: int | None = malloc(context, size)
            if address:
                ctypes.memset(address, self._choose_byte(), size)
            return address

        callback = _Malloc(filled_malloc)
        handler = _NumpyHandler.from_buffer_copy(original)
        handler.malloc = ctypes.cast(callback, pointer)
        # Never released: arrays are still freed through the handler while Python shuts down.
        ctypes.pythonapi.Py_IncRef(an_object((handler, callback, _HANDLER_NAME)))
        set_handler(new_capsule(ctypes.addressof(handler), _HANDLER_NAME, None))

    def _torch(self, torch: Any) -> None:
        """A dispatch mode also sees `Tensor(n)`, and `at::empty` in an extension's C++.

        PyTorch's own fill has no zeros and knows no line, and it needs a mode that swaps kernels too.
        """
        choose_byte = self._choose_byte

        class FillingMode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
            supports_higher_order_operators = True

            @classmethod
            def _should_skip_dynamo(cls) -> bool:
                return False  # Or the first operator would import the compiler, which takes seconds.

            def __torch_dispatch__(
                self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                name = operator.__name__.partition(".")[0]
                written = 0
                if name in _TORCH_RESIZERS:
                    written = args[0].untyped_storage().nbytes()
                result = operator(*args, **(kwargs or {}))
                if name in _TORCH_ALLOCATORS or name in _TORCH_RESIZERS:
                    with contextlib.suppress(RuntimeError):  # A sparse or meta tensor has no such storage.
                        result.untyped_storage()[written:].fill_(choose_byte())
                return result

        FillingMode().__enter__()

    def _cupy(self, cupy: Any) -> None:
        allocate = cupy.cuda.get_allocator()

        def filled(size: int) -> Any:
            memory = allocate(size)
            memory.memset_async(self._choose_byte(), size)
            return memory

        cupy.cuda.set_allocator(filled)

    def _paddle(self, paddle: Any) -> None:
        """`FLAGS_alloc_fill_value` knows no line, and only CUDA builds heed it."""
        numbers = {FILL_BYTES["nan"]: math.nan, FILL_BYTES["large"]: 60_000.0, FILL_BYTES["zero"]: 0.0}

        def filling(allocate: Any) -> Any:
            @functools.wraps(allocate)
            def filled(*args: Any, **kwargs: Any) -> Any:
                tensor = allocate(*args, **kwargs)
                if paddle.in_dynamic_mode() and tensor.is_floating_point():
                    # `fill_` refuses NaN. An error of ours must not pass for the fill's effect on the test.
                    with contextlib.suppress(Exception), paddle.no_grad():
                        paddle.assign(paddle.full_like(tensor, numbers[self._choose_byte()]), tensor)
                return tensor

            return filled

        paddle.empty = filling(paddle.empty)
        paddle.empty_like = filling(paddle.empty_like)


def _try_to_install(install: Callable[[Any], None], module: Any) -> None:
    # A project's own module of the same name, or a release that is laid out otherwise, is left unfilled.
    with contextlib.suppress(AttributeError, KeyError):
        install(module)
