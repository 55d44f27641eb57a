"""Ask the CUDA driver whether this process's contexts still work, without starting it."""

import ctypes
import inspect
import os
import sys
import time
from collections.abc import Callable
from ctypes import CDLL, byref, c_int, c_uint, c_void_p
from functools import cache, partial
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

HIP = b"/libamdhip64"
ASCEND = b"/libascendcl"
_CUDA_RUNTIME = b"/libcudart"
_NOT_INITIALIZED = 3
_STUB_LIBRARY = 34
_NOT_READY = 600
_DESTROYED = 709
_RELAXED_CAPTURE = 2
_EVENT_WITHOUT_TIMING = 2
# Work that is still running may be meant to. The probe waits this long for it, and after giving up once,
# only for this share of the time since, so that a persistent kernel does not slow every test.
_LONGEST_WAIT_SECONDS = 2.0
_SHORTEST_WAIT_SECONDS = 0.002
_SHARE_OF_RUN = 0.02
# Answers about the probe's own call, not about the test's work: shutting down, a card or context that is
# not ours to use, and stream capture.
_NO_EVIDENCE = frozenset((0, _NOT_INITIALIZED, 4, _STUB_LIBRARY, 46, 101, 201, *range(900, 909)))
_REQUIRED = (
    "cuCtxGetCurrent",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuDeviceGetCount",
    "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuStreamQuery",
)
# These keep device pointers and handles, which a device reset leaves dangling.
_FRAMEWORKS = ("torch", "paddle", "jax", "tensorflow", "cupy")


class Ruin(NamedTuple):
    code: int
    """The driver's error code."""
    uuid: str | None
    """The card, where the driver can still say, and no other can have been at fault."""


class Pool(NamedTuple):
    """A framework's own count of its memory on one card."""

    live_bytes: int
    pooled_bytes: int
    """Live or not."""
    limit_bytes: int | None = None


class CardUsage(NamedTuple):
    """One card's memory, as a process that has a context on it sees it."""

    uuid: str
    used_bytes: int
    """By every process on the card."""
    total_bytes: int
    live_bytes: int = 0
    """By this process's tensors and arrays, as their frameworks count them."""
    pooled_bytes: int = 0
    """By those frameworks' pools, live or not."""
    xla_pool: Pool | None = None
    """JAX's, whose errors do not say that it has a limit."""
    has_uncounted_pool: bool = False
    """Whether a library is loaded whose pool cannot be read, so that its growth looks like a leak."""

    @property
    def cached_bytes(self) -> int:
        """Free for a framework itself, and for nobody else."""
        return self.pooled_bytes - self.live_bytes

    @property
    def outside_pools_bytes(self) -> int:
        return self.used_bytes - self.pooled_bytes

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes


class _LoadedObject(ctypes.Structure):
    """The start of `struct dl_phdr_info`."""

    _fields_ = (
        ("address", c_void_p),
        ("name", c_void_p),
        ("headers", c_void_p),
        ("header_count", ctypes.c_ushort),
        ("loads", ctypes.c_ulonglong),
    )


# Chosen now: a test may have `sys.platform` patched when the probe runs.
if sys.platform == "win32":
    from ctypes import WinDLL

    def loaded_cuda_driver() -> CDLL | None:
        find = WinDLL("kernel32").GetModuleHandleW
        find.restype = c_void_p
        handle = find("nvcuda.dll")
        if not handle:
            return None
        return WinDLL("nvcuda.dll", handle=handle)

else:

    def loaded_cuda_driver() -> CDLL | None:
        try:
            return CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        except OSError:
            return None


def mapped(*names: bytes) -> bool:
    """Whether a file whose path holds one of these names is mapped. Always false without /proc."""
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except OSError:
        return False
    return any(name in maps for name in names)


@cache
def _load_counter() -> Callable[[], int] | None:
    """A function that counts the shared libraries loaded so far, where the system keeps that count.

    Looking for a library that is absent searches the disk; this says when it is worth looking again.
    """
    if sys.platform != "linux":
        return None
    # The callback runs under the loader's lock. If it gave up the GIL, a thread that imports an extension
    # would deadlock with it: hence PyDLL, and a callback with no bytecode. Its result ends the iteration.
    callback = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_LoadedObject))(attrgetter("contents.loads"))
    return partial(ctypes.PyDLL(None).dl_iterate_phdr, callback, None)


def driver_started() -> bool:
    """HIP and Ascend cannot be asked without starting them, so once loaded they count as started."""
    return cuda_started() or mapped(HIP, ASCEND)


def cuda_started() -> bool:
    cuda = loaded_cuda_driver()
    if cuda is None:
        return False
    if not hasattr(cuda, "cuDeviceGetCount"):
        return True
    return cuda.cuDeviceGetCount(byref(c_int())) not in (_NOT_INITIALIZED, _STUB_LIBRARY)


def cards_with_context() -> set[int | None]:
    """CUDA's numbers for them. None stands for a current context that can no longer name its card."""
    cuda = loaded_cuda_driver()
    if cuda and _can_be_probed(cuda):
        return _Contexts(cuda, _Patience()).cards_with_context()
    return set()


class ContextProbe:
    """Waits for the work that a test left on the GPU, and reports its failure. It lives in the test process.

    It never synchronises: that would hang on a persistent kernel, and invalidate a stream capture, that a
    fixture was about to end. It asks whether the work is done, for a limited time. A fault shows in the
    answer, whichever stream it was on.
    """

    def __init__(self) -> None:
        self._count_loads = _load_counter()
        self._loads = 0
        self._contexts: _Contexts | None = None
        self._patience = _Patience()
        self._fixtures_with_teardown = 0
        self._fixtures_that_may_capture = 0
        self._was_left_busy = False

    def check(self, after_teardown: bool = False, has_deadline: bool = False) -> Ruin | None:
        """`after_teardown`: the test's own fixtures have ended.

        `has_deadline`: the user has asked that hung tests be ended. A kernel that the test leaves running,
        and that no fixture is left to end, is then waited for until that deadline.
        """
        contexts = self._contexts or self._find_driver()
        if contexts is None:
            return None
        patience = self._patience
        patience.ran_out = False
        patience.is_endless = (
            after_teardown and has_deadline and not (self._fixtures_with_teardown or self._was_left_busy)
        )
        contexts.covers_every_stream = after_teardown and not self._fixtures_that_may_capture
        ruin = contexts.check()
        if after_teardown:
            self._was_left_busy = patience.ran_out
        return ruin

    def check_before_tests(self) -> Ruin | None:
        """What is running now was started by an import or a hook, and is no test's hung kernel."""
        ruin = self.check()
        self._was_left_busy = self._patience.ran_out
        return ruin

    def note_fixture(self, fixturedef: Any) -> Callable[[], None]:
        """A fixture that outlives the test has been set up. Call the result when it ends."""
        has_teardown = _has_teardown(fixturedef)
        may_capture = has_teardown and bool(cards_with_context())
        self._fixtures_with_teardown += has_teardown
        self._fixtures_that_may_capture += may_capture

        def ended() -> None:
            self._fixtures_with_teardown -= has_teardown
            self._fixtures_that_may_capture -= may_capture

        return ended

    def cards_in_use(self) -> tuple[str, ...]:
        """The cards on which this process has, or at an earlier check had, a context."""
        contexts = self._contexts or self._find_driver()
        if not contexts:
            return ()
        return contexts.cards()

    def read_memory(self, add_pools: Callable[[CardUsage, int], CardUsage]) -> tuple[CardUsage, ...]:
        """For the cards with a working context. `add_pools` gets each one's number while that is current."""
        contexts = self._contexts or self._find_driver()
        if not contexts:
            return ()
        return contexts.read_memory(add_pools)

    def _find_driver(self) -> "_Contexts | None":
        if self._count_loads:
            loads = self._count_loads()
            if loads == self._loads:
                return None
            self._loads = loads
        cuda = loaded_cuda_driver()
        if cuda is not None and _can_be_probed(cuda):
            self._contexts = _Contexts(cuda, self._patience)
        return self._contexts


def _has_teardown(fixturedef: Any) -> bool:
    function = fixturedef.func
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return True
    # `request` can add a finalizer. pytest's own fixtures, such as tmp_path_factory, end no GPU work with it.
    is_built_in = str(getattr(function, "__module__", "")).startswith("_pytest.")
    return "request" in fixturedef.argnames and not is_built_in


class _Patience:
    """Polls running work until it ends, or until it seems meant to go on."""

    def __init__(self) -> None:
        # Taken before a test can replace them.
        self._clock = time.monotonic
        self._sleep = time.sleep
        self._gave_up_at = -inf
        self.is_endless = False
        self.ran_out = False

    def wait(self, query: Callable[[], int]) -> int:
        """The work's status, which is 0 if it is still running in the end."""
        began = self._clock()
        share = (began - self._gave_up_at) * _SHARE_OF_RUN
        limit = max(_SHORTEST_WAIT_SECONDS, min(share, _LONGEST_WAIT_SECONDS))
        while (code := query()) == _NOT_READY:
            waited = self._clock() - began
            if waited > limit and not self.is_endless:
                self._gave_up_at = self._clock()
                self.ran_out = True
                return 0
            self._sleep(min(waited / 10, 0.05))
        return code


class _Contexts:
    """The driver's contexts in this process, and what earlier checks have shown about their handles."""

    def __init__(self, cuda: CDLL, patience: _Patience) -> None:
        self._cuda = cuda
        self._patience = patience
        self.covers_every_stream = False
        """Whether no capture can be open, so that the next check may wait for non-blocking streams too."""
        self._get_current = cuda.cuCtxGetCurrent
        self._query_default_stream = partial(cuda.cuStreamQuery, None)
        self._is_capturing = getattr(cuda, "cuStreamIsCapturing", None)
        self._exchange_capture_mode = getattr(cuda, "cuThreadExchangeStreamCaptureMode", None)
        self._record_event = getattr(cuda, "cuCtxRecordEvent", None)  # Since CUDA 12.5.
        self._to_mode = byref(c_int(_RELAXED_CAPTURE))
        self._only_primary: int | None = None
        """That of the only card, once it is known."""
        self._devices = range(0)
        self._primaries: dict[int, int | None] = {}
        self._created: int | None = None
        """The latest context that was seen at work and is not a primary one."""
        self._used: set[int] = set()
        self._uuid = cache(self._read_uuid)
        self._destroyed: Ruin | None = None
        # Where the driver puts its answers. They are made once, since every test asks.
        self._free = ctypes.c_size_t()
        self._total = ctypes.c_size_t()
        self._to_free = byref(self._free)
        self._to_total = byref(self._total)
        self._number = c_int()
        self._context = c_void_p()
        self._to_number = byref(self._number)
        self._to_context = byref(self._context)
        self._to_flags = byref(c_uint())

    def check(self) -> Ruin | None:
        """Twice a test, so the usual case comes first: one card, whose primary context is current."""
        known = self._only_primary
        if not known or self._get_current(self._to_context) or self._context.value != known:
            return self._check_all()
        code = self._wait()
        if not code:
            return None
        if not self._is_active(0):
            return self._check_current(known)
        if code in _NO_EVIDENCE:
            return None
        return self._ruin(code, 0)

    def _check_all(self) -> Ruin | None:
        if not self._devices:
            if self._cuda.cuDeviceGetCount(self._to_number):
                return None
            self._devices = range(self._number.value)
        devices = self._devices
        current = None
        if not self._get_current(self._to_context):
            current = self._context.value
        current_is_primary = False
        for device in devices:
            if current and self._primaries.get(device) == current:
                code = self._wait()
                if code and not self._is_active(device):
                    continue
            elif self._is_active(device):
                self._used.add(device)
                code = self._in_primary(device, self._wait)
            else:
                continue
            if code not in _NO_EVIDENCE:
                # A sticky error may show on every context, and waiting on the next card could hang.
                later = [card for card in devices[device + 1 :] if self._is_active(card)]
                self._used.update(later)
                alone = code == _DESTROYED or not (later or (current and current == self._created))
                if alone:
                    return self._ruin(code, device)
                return Ruin(code, None)
            current_is_primary |= self._primaries.get(device) == current
        if current and not current_is_primary:
            return self._check_current(current)
        return None

    def cards(self) -> tuple[str, ...]:
        self.cards_with_context()
        return tuple(filter(None, map(self._uuid, sorted(self._used))))

    def cards_with_context(self) -> set[int | None]:
        active = set(filter(self._is_active, range(self._count_cards())))
        self._used |= active
        if self._get_current(self._to_context) or not self._context.value:
            return {*active}
        return {*active, self._current_device()}

    def read_memory(self, add_pools: Callable[[CardUsage, int], CardUsage]) -> tuple[CardUsage, ...]:
        found = []

        def read(device: int) -> int:
            if not self._cuda.cuMemGetInfo_v2(self._to_free, self._to_total):
                uuid = self._uuid(device) or str(device)
                total = self._total.value
                found.append(add_pools(CardUsage(uuid, total - self._free.value, total), device))
            return 0

        if (current := self._current_device()) is not None:
            read(current)
        for device in self._devices or range(self._count_cards()):
            if device != current and self._is_active(device):
                self._in_primary(device, partial(read, device))
        return tuple(found)

    def _count_cards(self) -> int:
        if self._cuda.cuDeviceGetCount(self._to_number):
            return 0
        return self._number.value

    def _is_active(self, device: int) -> bool:
        failed = self._cuda.cuDevicePrimaryCtxGetState(device, self._to_flags, self._to_number)
        return not failed and bool(self._number.value)

    def _in_primary(self, device: int, work: Callable[[], int]) -> int:
        """Only for an active context: retaining any other would create it."""
        cuda = self._cuda
        code: int = cuda.cuDevicePrimaryCtxRetain(self._to_context, device)
        if code:
            return code
        self._primaries[device] = self._context.value
        if len(self._devices) == 1:
            self._only_primary = self._context.value
        try:
            if code := cuda.cuCtxPushCurrent_v2(self._context):
                return int(code)
            try:
                return work()
            finally:
                cuda.cuCtxPopCurrent_v2(self._to_context)
        finally:
            cuda.cuDevicePrimaryCtxRelease_v2(device)

    def _wait(self) -> int:
        """The status of the current context's work."""
        if self._is_capturing:
            # The legacy stream answers 906 for a capture on any blocking stream, which using it would end.
            code: int = self._is_capturing(None, self._to_number)
            if code or self._number.value:
                return code
        if self.covers_every_stream and self._record_event and not self._framework_is_capturing():
            return self._wait_for_every_stream()
        if self._exchange_capture_mode is None:
            return self._wait_for_default_stream()
        # Unless this thread is exempt, any query invalidates a capture on a non-blocking stream.
        if code := self._exchange_capture_mode(self._to_mode):
            return int(code)
        try:
            return self._wait_for_default_stream()
        finally:
            self._exchange_capture_mode(self._to_mode)

    def _wait_for_default_stream(self) -> int:
        code: int = self._query_default_stream()
        if code == _NOT_READY:
            return self._patience.wait(self._query_default_stream)
        return code

    def _wait_for_every_stream(self) -> int:
        """Like synchronising, this invalidates any capture in the context. Unlike it, it can give up."""
        cuda = self._cuda
        event = c_void_p()
        code: int = cuda.cuEventCreate(byref(event), _EVENT_WITHOUT_TIMING)
        if code:
            return code
        try:
            self._get_current(self._to_context)
            if cuda.cuCtxRecordEvent(self._context, event):
                # A fault shows here too, but not a refusal of this kind of context.
                return self._wait_for_default_stream()
            return self._patience.wait(partial(cuda.cuEventQuery, event))
        finally:
            cuda.cuEventDestroy_v2(event)

    def _framework_is_capturing(self) -> bool:
        """The driver cannot list non-blocking streams, so ask the frameworks that are already imported."""
        torch = sys.modules.get("torch")
        cupy = sys.modules.get("cupy")
        try:
            if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing() is True:
                return True
            if cupy and (stream := cupy.cuda.get_current_stream().ptr):
                failed = self._cuda.cuStreamIsCapturing(c_void_p(stream), self._to_number)
                return not failed and bool(self._number.value)
        except Exception:  # A ruined context, or a test's stand-in for the framework.
            return False
        return False

    def _check_current(self, current: int) -> Ruin | None:
        """The current context was made with cuCtxCreate, or is gone."""
        device = self._current_device()
        code = self._wait()
        if code == _DESTROYED:
            return self._destroyed or self._judge_destroyed(current, device)
        self._created = current
        if code in _NO_EVIDENCE:
            return None
        return self._ruin(code, device)

    def _judge_destroyed(self, current: int, device: int | None) -> Ruin | None:
        """709 also follows a primary context's orderly release or reset, which harms nobody."""
        suspects = self._devices if device is None else [device]
        inactive = [card for card in suspects if not self._is_active(card)]
        known = [card for card in inactive if self._primaries.get(card) == current]
        if not known and (not inactive or current == self._created):
            return self._ruin(_DESTROYED, device)
        if not _runtime_revives_context():
            for card in known or inactive:
                if self._is_still_held(card):
                    return self._ruin(_DESTROYED, card)
        if (
            known
            or len(inactive) == len(suspects)
            or any(self._is_primary(card, current) for card in inactive)
        ):
            return None
        return self._ruin(_DESTROYED, None)

    def _is_primary(self, device: int, context: int) -> bool:
        """Only a retain tells its handle. That makes the context for a moment, so each card is asked once."""
        if device not in self._primaries:
            self._primaries[device] = None
            self._in_primary(device, int)
        return self._primaries[device] == context

    def _is_still_held(self, device: int) -> bool:
        """Whether some library still counts on this destroyed primary context."""
        cuda = self._cuda
        if not hasattr(cuda, "cuDevicePrimaryCtxReset_v2"):
            return True  # A driver with no reset has no orderly way to get here.
        # Only a release can tell: it fails, and changes nothing, when no reference is left. The reference
        # is not given back, since retaining would make a context, and this process runs no further test.
        return not cuda.cuDevicePrimaryCtxRelease_v2(device)

    def _current_device(self) -> int | None:
        if not hasattr(self._cuda, "cuCtxGetDevice") or self._cuda.cuCtxGetDevice(self._to_number):
            return None
        self._used.add(self._number.value)
        return self._number.value

    def _ruin(self, code: int, device: int | None) -> Ruin:
        if device is not None:
            self._used.add(device)
        ruin = Ruin(code, None if device is None else self._uuid(device))
        if code == _DESTROYED:
            self._destroyed = ruin
        return ruin

    def _read_uuid(self, device: int) -> str | None:
        read = getattr(self._cuda, "cuDeviceGetUuid_v2", None) or getattr(self._cuda, "cuDeviceGetUuid", None)
        buffer = ctypes.create_string_buffer(16)
        if read is None or read(buffer, device):
            return None
        digits = buffer.raw.hex()
        return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def _can_be_probed(cuda: CDLL) -> bool:
    return all(hasattr(cuda, name) for name in _REQUIRED)


def _runtime_revives_context() -> bool:
    """After cudaDeviceReset, the CUDA runtime makes the context again at its next call."""
    if any(name in sys.modules for name in _FRAMEWORKS):
        return False
    return "cuda.bindings.runtime" in sys.modules or mapped(_CUDA_RUNTIME)
