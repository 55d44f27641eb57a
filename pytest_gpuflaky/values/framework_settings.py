"""Process-wide settings that change what a test computes, and which test changed each last.

Nothing here imports a framework, starts CUDA or raises a warning. That rules out several public getters:
`torch.get_default_device()` makes a tensor, and PyTorch's old TF32 getters raise once the new ones are used.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from pytest_gpuflaky.records.model import ChangedSetting

_UNKNOWN = object()
_UNSET = "unset"
# Libraries set these for themselves as they are imported, and they change no result.
_HOUSEKEEPING = ("_CACHE_DIR", "_LOG_LEVEL")


class Setting(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    default: object = _UNKNOWN
    """For a framework that a test imports, and may change before it is first read."""


# Each function below gives one row of a framework's table. It raises where the release lacks that setting.


def _torch_flag(torch: Any, name: str, stem: str, default: object = _UNKNOWN) -> Setting:
    setter = getattr(torch._C, f"_set_{stem}")

    def write(value: Any) -> None:
        # Newer releases give a pair for some flags, and take it as two arguments.
        if isinstance(value, tuple):
            setter(*value)
        else:
            setter(value)

    return Setting(f"torch.{name}", getattr(torch._C, f"_get_{stem}"), write, default)


def _torch_attention(torch: Any, kernel: str, default: object = True) -> Setting:
    read = getattr(torch._C, f"_get_{kernel}_sdp_enabled")
    write = getattr(torch._C, f"_set_sdp_use_{kernel}")
    return Setting(f"torch.backends.cuda.{kernel}_sdp_enabled", read, write, default)


def _torch_precision(torch: Any, name: str, operations: dict[tuple[str, str], str]) -> Setting:
    """The float32 precision of several operations that users set with one call, each with its default."""
    getter = torch._C._get_fp32_precision_getter

    def read() -> tuple[str, ...]:
        # Switching TF32 on and back turns "none" into "ieee", and such a test has tidied up.
        return tuple([getter(*operation).replace("none", "ieee") for operation in operations])

    def write(precisions: tuple[str, ...]) -> None:
        # The old interface keeps its own copy, and its getters raise if the two disagree.
        if ("cuda", "matmul") in operations:
            torch.set_float32_matmul_precision("high" if precisions[0] == "tf32" else "highest")
        if ("cuda", "conv") in operations:
            torch._C._set_cudnn_allow_tf32(precisions[0] == "tf32")
        for operation, precision in zip(operations, precisions, strict=True):
            torch._C._set_fp32_precision_setter(*operation, precision)

    overridden = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE" in os.environ
    return Setting(f"torch.{name}", read, write, _UNKNOWN if overridden else tuple(operations.values()))


def _torch_determinism(torch: Any) -> Setting:
    is_on = torch._C._get_deterministic_algorithms
    only_warns = torch._C._get_deterministic_algorithms_warn_only

    def read() -> bool | str:
        return bool(is_on()) and ("warn_only" if only_warns() else True)

    def write(value: bool | str) -> None:
        # The bare switch: `use_deterministic_algorithms` imports the compiler.
        torch._C._set_deterministic_algorithms(bool(value), warn_only=value == "warn_only")

    return Setting("torch.deterministic_algorithms", read, write, False)


def _torch_default_device(torch: Any) -> Setting:
    held = torch._GLOBAL_DEVICE_CONTEXT

    def read() -> str:
        context = getattr(held, "device_context", None)
        if context is None:
            return "cpu"
        return str(context.device)

    def write(device: str) -> None:
        torch.set_default_device(None if device == "cpu" else device)

    return Setting("torch.default_device", read, write, "cpu")


def _torch_default_tensor_type(torch: Any) -> Setting:
    def write(device: str) -> None:
        dtype = torch.get_default_dtype()
        torch.set_default_tensor_type("torch.FloatTensor" if device == "cpu" else "torch.cuda.FloatTensor")
        torch.set_default_dtype(dtype)

    return Setting("torch.default_tensor_type.device", torch._C._get_default_device, write, "cpu")


def _torch_current_card(torch: Any) -> Setting:
    started, current = torch.cuda.is_initialized, torch.cuda.current_device
    return Setting(
        "torch.cuda.current_device", lambda: current() if started() else 0, torch.cuda.set_device, 0
    )


def _torch_autocast(torch: Any, device: str) -> Setting:
    is_on, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def write(value: object) -> None:
        torch.set_autocast_enabled(device, value is not False)
        if value is not False:
            torch.set_autocast_dtype(device, value)

    return Setting(f"torch.autocast.{device}", lambda: is_on(device) and dtype(device), write, False)


def _torch_inference_mode(torch: Any) -> Setting:
    entered = []

    def write(value: bool) -> None:
        # There is no setter. The mode lasts as long as its guard lives.
        entered.append(torch.inference_mode(value))
        entered[-1].__enter__()

    return Setting("torch.inference_mode", torch.is_inference_mode_enabled, write, False)


def _torch_dispatch_modes(torch: Any) -> Setting:
    count = torch._C._len_torch_dispatch_stack

    def write(wanted: int) -> None:
        for _ in range(count() - wanted):
            torch._C._pop_torch_dispatch_stack(None)

    return Setting("torch.open_dispatch_modes", count, write, 0)


def _pair(owner: Any, name: str, getter: str, setter: str, default: object = _UNKNOWN) -> Setting:
    return Setting(name, getattr(owner, getter), getattr(owner, setter), default)


def _jax_option(jax: Any, name: str, default: object = _UNKNOWN) -> Setting:
    # `jax.config.values` would read all 150 options.
    holder = jax.config._value_holders[name]
    overridden = name.upper() in os.environ
    write = partial(jax.config.update, name)
    return Setting(name, lambda: holder.value, write, _UNKNOWN if overridden else default)


def _paddle_flag(paddle: Any, name: str) -> Setting:
    flags = paddle.base.core.globals()
    if name in os.environ:
        default = _UNKNOWN
    else:
        default = flags.get_default(name)
    return Setting(
        f"paddle.{name}", lambda: flags[name], lambda value: paddle.set_flags({name: value}), default
    )


def _paddle_device(paddle: Any) -> Setting:
    framework = paddle.base.framework

    def read() -> str:
        # `get_device()` would count the cards. A place that is not chosen yet has no value to compare.
        place = framework._global_expected_place_
        if place is None:
            raise LookupError
        return str(place).removeprefix("Place(").removesuffix(")")

    return Setting("paddle.device", read, paddle.set_device)


def _paddle_dynamic_mode(paddle: Any) -> Setting:
    def write(dynamic: bool) -> None:
        if dynamic:
            paddle.disable_static()
        else:
            paddle.enable_static()

    return Setting("paddle.in_dynamic_mode", paddle.in_dynamic_mode, write, True)


def _numpy_errors(numpy: Any, kind: str, default: str) -> Setting:
    geterr = numpy.geterr
    return Setting(
        f"numpy.seterr.{kind}", lambda: geterr()[kind], lambda value: numpy.seterr(**{kind: value}), default
    )


_MATMUL = "backends.cuda.matmul"
_ROWS: dict[str, list[Callable[[Any], Setting]]] = {
    "torch": [
        lambda t: _pair(t, "torch.default_dtype", "get_default_dtype", "set_default_dtype", t.float32),
        _torch_default_device,
        _torch_default_tensor_type,
        _torch_current_card,
        lambda t: _torch_precision(
            t, "float32_matmul_precision", {("cuda", "matmul"): "ieee", ("mkldnn", "matmul"): "ieee"}
        ),
        lambda t: _torch_precision(
            t, "backends.cudnn.fp32_precision", {("cuda", "conv"): "tf32", ("cuda", "rnn"): "tf32"}
        ),
        lambda t: _torch_precision(
            t, "backends.mkldnn.fp32_precision", {("mkldnn", "conv"): "ieee", ("mkldnn", "rnn"): "ieee"}
        ),
        _torch_determinism,
        lambda t: _torch_flag(
            t, "fill_uninitialized_memory", "deterministic_fill_uninitialized_memory", True
        ),
        lambda t: _torch_flag(t, "backends.cudnn.enabled", "cudnn_enabled", True),
        lambda t: _torch_flag(t, "backends.cudnn.benchmark", "cudnn_benchmark", False),
        lambda t: _torch_flag(t, "backends.cudnn.deterministic", "cudnn_deterministic", False),
        lambda t: _torch_flag(t, "backends.mkldnn.enabled", "mkldnn_enabled", True),
        lambda t: _torch_flag(t, "backends.mkldnn.deterministic", "mkldnn_deterministic", False),
        *(
            partial(_torch_flag, name=f"{_MATMUL}.{flag}", stem=f"cublas_{flag}")
            for flag in (
                "allow_fp16_reduced_precision_reduction",
                "allow_bf16_reduced_precision_reduction",
                "allow_fp16_accumulation",
            )
        ),
        *(partial(_torch_attention, kernel=kernel) for kernel in ("flash", "mem_efficient", "math")),
        lambda t: _torch_attention(t, "cudnn", _UNKNOWN),
        lambda t: _torch_flag(
            t, "backends.cuda.fp16_bf16_reduction_math_sdp", "math_sdp_allow_fp16_bf16_reduction", False
        ),
        lambda t: _torch_flag(t, "backends.cuda.preferred_linalg_library", "linalg_preferred_backend"),
        lambda t: _pair(t._C, "torch.grad_enabled", "is_grad_enabled", "_set_grad_enabled", True),
        _torch_inference_mode,
        lambda t: _pair(t, "torch.anomaly_enabled", "is_anomaly_enabled", "set_anomaly_enabled", False),
        lambda t: _torch_autocast(t, "cuda"),
        lambda t: _torch_autocast(t, "cpu"),
        _torch_dispatch_modes,
        lambda t: _pair(t, "torch.num_threads", "get_num_threads", "set_num_threads"),
    ],
    "jax": [
        lambda jax: _jax_option(jax, "jax_enable_x64", False),
        lambda jax: _jax_option(jax, "jax_default_matmul_precision", None),
        lambda jax: _jax_option(jax, "jax_default_device", None),
        lambda jax: _jax_option(jax, "jax_platforms"),
        lambda jax: _jax_option(jax, "jax_disable_jit", False),
        lambda jax: _jax_option(jax, "jax_debug_nans", False),
        lambda jax: _jax_option(jax, "jax_debug_infs", False),
        lambda jax: _jax_option(jax, "jax_numpy_dtype_promotion", "standard"),
        lambda jax: _jax_option(jax, "jax_numpy_rank_promotion", "allow"),
        lambda jax: _jax_option(jax, "jax_default_prng_impl", "threefry2x32"),
        lambda jax: _jax_option(jax, "jax_threefry_partitionable"),
        lambda jax: _jax_option(jax, "jax_disable_most_optimizations", False),
    ],
    "paddle": [
        lambda p: _pair(p, "paddle.default_dtype", "get_default_dtype", "set_default_dtype", "float32"),
        lambda p: _pair(p, "paddle.grad_enabled", "is_grad_enabled", "set_grad_enabled", True),
        _paddle_dynamic_mode,
        _paddle_device,
        lambda p: _pair(p.base.core, "paddle.cublas_tf32", "get_cublas_switch", "set_cublas_switch"),
        lambda p: _pair(p.base.core, "paddle.cudnn_tf32", "get_cudnn_switch", "set_cudnn_switch"),
        lambda p: _paddle_flag(p, "FLAGS_cudnn_deterministic"),
        lambda p: _paddle_flag(p, "FLAGS_cudnn_exhaustive_search"),
        lambda p: _paddle_flag(p, "FLAGS_embedding_deterministic"),
        lambda p: _paddle_flag(p, "FLAGS_check_nan_inf"),
    ],
    "numpy": [
        lambda numpy: _numpy_errors(numpy, "divide", "warn"),
        lambda numpy: _numpy_errors(numpy, "over", "warn"),
        lambda numpy: _numpy_errors(numpy, "under", "ignore"),
        lambda numpy: _numpy_errors(numpy, "invalid", "warn"),
    ],
}
_OLD_TORCH_TF32: list[Callable[[Any], Setting]] = [
    lambda t: _torch_flag(t, "float32_matmul_precision", "float32_matmul_precision", "highest"),
    lambda t: _torch_flag(t, "backends.cudnn.allow_tf32", "cudnn_allow_tf32", True),
]


def _settings_of(module: ModuleType) -> list[Setting]:
    rows = _ROWS[module.__name__]
    if module.__name__ == "torch" and not hasattr(vars(module).get("_C"), "_get_fp32_precision_getter"):
        rows = [*rows, *_OLD_TORCH_TF32]
    settings = []
    for row in rows:
        with contextlib.suppress(Exception):
            settings.append(row(module))
    return settings


def imported_module(name: str) -> ModuleType | None:
    """The module, if it is whole. A mock or a lazy module in its place would notice being looked at."""
    module = sys.modules.get(name)
    if type(module) is not ModuleType or module.__name__ != name:
        return None
    if getattr(module.__spec__, "_initializing", False):
        return None
    return module


class SettingsTracker:
    """Knows which settings differ from when it was made, and who changed each last.

    Make it before the first test, and call `note` after each. `extra_variables` are the user's patterns.
    """

    def __init__(self, extra_variables: Iterable[str] = ()) -> None:
        self.changed: tuple[ChangedSetting, ...] = ()
        self._extra_variables = tuple(extra_variables)
        self._not_imported = list(_ROWS)
        self._settings: list[Setting] = []
        self._readers: list[Callable[[], object]] = []
        self._first: dict[str, object] = {}
        self._writers: dict[str, str] = {}
        self._adopt_frameworks(use_defaults=False)
        self._values = self._read()
        self._first.update(self._known_values())
        self._latest = dict(self._first)
        self._first_environ = dict(os.environ)
        self._first_variables = self._variables = self._gpu_variables()
        self._raw_environ = dict(_raw_environ())

    def note(self, nodeid: str) -> None:
        """This test has ended, and its own fixtures with it."""
        if not sys.modules.keys().isdisjoint(self._not_imported):
            self._adopt_frameworks(use_defaults=True)
        values = self._read()
        if values != self._values:
            self._values = values
            self._note_settings(nodeid)
        if _raw_environ() != self._raw_environ:
            self._raw_environ = dict(_raw_environ())
            self._note_variables(nodeid)

    def put_back(self, name: str) -> None:
        """Give the setting that `changed` lists under this name its first value again."""
        for setting in self._settings:
            if setting.name == name:
                setting.write(self._first[name])
                return
        if name in self._first_environ:
            os.environ[name] = self._first_environ[name]
        else:
            os.environ.pop(name, None)

    def _adopt_frameworks(self, use_defaults: bool) -> None:
        for module in filter(None, map(imported_module, tuple(self._not_imported))):
            self._not_imported.remove(module.__name__)
            for setting in _settings_of(module):
                self._settings.append(setting)
                self._readers.append(setting.read)
                if use_defaults and setting.default is not _UNKNOWN:
                    self._first[setting.name] = self._latest[setting.name] = setting.default

    def _read(self) -> list[object]:
        values = []
        for read in self._readers:
            try:
                values.append(read())
            except Exception:  # Getters change between releases, and some fail on a ruined context.
                values.append(_UNKNOWN)
        return values

    def _known_values(self) -> dict[str, object]:
        pairs = zip(self._settings, self._values, strict=True)
        return {setting.name: value for setting, value in pairs if value is not _UNKNOWN}

    def _note_settings(self, nodeid: str) -> None:
        for name, value in self._known_values().items():
            self._first.setdefault(name, value)
            if value != self._latest.get(name, value):
                self._writers[name] = nodeid
            self._latest[name] = value
        self._list_changes()

    def _note_variables(self, nodeid: str) -> None:
        variables = self._gpu_variables()
        for name, _ in variables.items() ^ self._variables.items():
            self._writers[name] = nodeid
        self._variables = variables
        self._list_changes()

    def _gpu_variables(self) -> dict[str, str]:
        from pytest_gpuflaky.gpu.environment import gpu_variables

        variables = gpu_variables(os.environ, self._extra_variables)
        return {name: value for name, value in variables.items() if not name.endswith(_HOUSEKEEPING)}

    def _list_changes(self) -> None:
        first = {**self._first, **self._first_variables}
        latest = {**self._latest, **self._variables}
        self.changed = tuple(
            ChangedSetting(name, _shown(first.get(name, _UNSET)), _shown(latest.get(name, _UNSET)), writer)
            for name, writer in self._writers.items()
            if first.get(name) != latest.get(name)
        )


def _raw_environ() -> Mapping[Any, Any]:
    """`os.environ` undecoded, which is a hundred times quicker to compare."""
    return getattr(os.environ, "_data", os.environ)


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(map(str, dict.fromkeys(value)))
    if isinstance(value, str):
        return str(getattr(value, "value", value))
    return str(value)
