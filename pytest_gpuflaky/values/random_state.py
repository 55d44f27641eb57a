"""Save and restore the global random generators, and notice the draws that no saved state would repeat.

A retry proves something only on the failed attempt's data. Nothing here imports a library.
"""

import ast
import contextlib
import ctypes
import functools
import linecache
import random
import re
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from pytest_gpuflaky.records.model import SourceLine, project_path
from pytest_gpuflaky.support.imports import after_import

_CLOCK_OR_PROCESS = r"\b(time|time_ns|perf_counter|monotonic|now|getpid|uuid4)\(\)"
_BLOCK_WORDS = 624
_MOST_BLOCKS = 2000
_MOST_PADDLE_DRAWS = 2_000_000
_HOUR = 3600
_CUPY_GENERATORS = "cupy.random._generator"
_NEVER_THE_AUTHOR = ("cupy.random", "cupy.testing", "pytest_gpuflaky.")
_now = time.time  # Taken now: a test may replace it.

States = dict[str, object]
"""By generator. The values are plain data, which can be compared and pickled."""


class Generator(NamedTuple):
    get_state: Callable[[], object]
    set_state: Callable[[Any], object]


class Generators:
    """The global generators of the libraries that this process has imported, or imports later.

    A library seeds itself from the system as it is imported. `origins` holds the state that this gave in
    the run's first process, and `on_origin` is told of each new one. Later processes start from the same,
    so they draw the same data at import and in a replay. `is_test_process` is false in a test's own fork.
    """

    def __init__(
        self,
        origins: Callable[[str], object | None],
        on_origin: Callable[[str, object], None],
        is_test_process: Callable[[], bool],
    ) -> None:
        self._origin_of = origins
        self._on_origin = on_origin
        self._is_test_process = is_test_process
        self._generators: dict[str, Generator] = {}
        self._on_arrival: States = {}
        """What to restore in a generator whose library is not imported yet."""
        self._left_alone: set[str] = set()
        self._unrestored: States = {}
        """Where each generator stood after it had failed to go back."""
        self._add("random", _python_generator(vars(random)["_inst"]))
        # NumPy imports this one only on first use.
        after_import("numpy.random", _guarded(self._add_numpy))
        after_import("torch", _guarded(self._add_torch))
        after_import("torch", _guarded(self._await_cuda))
        after_import("paddle", _guarded(self._add_paddle))
        after_import("paddle", _guarded(self._add_paddle_cards))
        after_import("hypothesis.core", _guarded(self._add_hypothesis))

    def states(self) -> States:
        states = {}
        for name, generator in tuple(self._generators.items()):
            try:
                states[name] = generator.get_state()
            except Exception:  # CUDA's, on a ruined context.
                continue
        return states

    def restore(self, states: Mapping[str, object | None]) -> None:
        """None stands for a generator's origin."""
        for name, state in states.items():
            if name in self._left_alone:
                continue
            if state is None:
                state = self._origin_of(name)
            if name not in self._generators:
                self._on_arrival[name] = state
            elif state is not None:
                self._set_state(name, state)

    def _set_state(self, name: str, state: object) -> None:
        self._unrestored.pop(name, None)
        try:
            self._generators[name].set_state(state)
        except Exception:
            if (now := self.states().get(name)) is not None:
                self._unrestored[name] = now

    def drew_other_numbers(self) -> list[str]:
        """The generators that could not be restored, and have been used since with no new seed."""
        now = self.states()
        used = [name for name, state in self._unrestored.items() if now.get(name, state) != state]
        return [name for name in used if not _was_seeded(name, now[name], self._unrestored[name])]

    def restore_all(self, states: States) -> None:
        """A generator that `states` lacks had not been imported yet, and so goes back to its origin."""
        self.restore({**dict.fromkeys([*self._generators, *self._on_arrival]), **states})

    def leave_seeded_alone(self, states: States) -> None:
        """From now on, restore none of the generators that the project had seeded in `states`."""
        for name, state in states.items():
            origin = self._origin_of(name)
            if origin is not None and _was_seeded(name, state, origin):
                self._left_alone.add(name)

    def _add(self, name: str, generator: Generator) -> None:
        first_state = generator.get_state()
        self._generators[name] = generator
        if not self._is_test_process():
            return
        wanted = self._on_arrival.pop(name, None) or self._origin_of(name)
        if self._origin_of(name) is None:
            self._on_origin(name, first_state)
        if wanted is not None and wanted != first_state:
            self._set_state(name, wanted)

    def _add_numpy(self, numpy_random: Any) -> None:
        global_state = numpy_random.mtrand._rand
        own_memory = _memory_of(global_state)

        def as_plain_data() -> object:
            state = global_state.get_state(legacy=False)
            # `numpy.random.seed` drops the sequence that the system had filled.
            seeded = global_state._bit_generator._seed_seq is None
            return _without_arrays(state) | {"state": _without_arrays(state["state"]), "seeded": seeded}

        def fingerprint() -> object:
            # `set_bit_generator` can replace the second.
            return own_memory(), _memory_of(global_state._bit_generator)()

        self._add("numpy", Generator(_cached(as_plain_data, fingerprint), numpy_random.set_state))

        # Each unseeded `default_rng()` asks the system for a seed. It gets as good a one from a generator
        # that the system has seeded, and that one can be saved.
        seeds = random.Random()
        from_system = numpy_random.bit_generator.randbits

        def randbits(count: int) -> int:
            return int(seeds.getrandbits(count) if self._is_test_process() else from_system(count))

        self._add("numpy seeds", _python_generator(seeds))
        numpy_random.bit_generator.randbits = randbits

    def _add_torch(self, torch: Any) -> None:
        generator = torch.default_generator
        # A mode that a test has left open must not see these calls.
        unseen = torch._C.DisableTorchFunction

        def get_state() -> bytes:
            with unseen():
                state = generator.get_state()
                return ctypes.string_at(state.data_ptr(), state.numel())

        def set_state(data: bytes) -> None:
            with unseen():
                state = generator.get_state()
                ctypes.memmove(state.data_ptr(), data, min(len(data), state.numel()))
                generator.set_state(state)

        self._add("torch", Generator(get_state, set_state))

    def _await_cuda(self, torch: Any) -> None:
        """PyTorch makes a generator for each card when it starts CUDA, and then runs its lazy calls."""

        def get_state() -> list[tuple[int, int]]:
            return [(card.initial_seed(), card.get_offset()) for card in torch.cuda.default_generators]

        def set_state(state: list[tuple[int, int]]) -> None:
            for card, (seed, offset) in zip(torch.cuda.default_generators, state, strict=False):
                card.manual_seed(seed)
                card.set_offset(offset)

        torch.cuda._lazy_call(_guarded(lambda: self._add("torch.cuda", Generator(get_state, set_state))))

    def _add_paddle(self, paddle: Any) -> None:
        """Paddle does not show this generator's state. Its seed and its next number stand for it."""
        generator = paddle.base.core.default_cpu_generator()
        copy = paddle.base.core.Generator()

        def get_state() -> tuple[int, int]:
            copy.set_state(generator.get_state())
            return generator.initial_seed(), copy.random()

        def set_state(state: tuple[int, int]) -> None:
            if get_state() == state:  # As after a whole replay.
                return
            seed, next_number = state
            copy.manual_seed(seed)
            # `next` raises if that number lies too far ahead, and the generator then counts as unrestored.
            draws = next(count for count in range(_MOST_PADDLE_DRAWS) if copy.random() == next_number)
            generator.manual_seed(seed)
            for _ in range(draws):
                generator.random()

        self._add("paddle", Generator(get_state, set_state))

    def _add_paddle_cards(self, paddle: Any) -> None:
        """Only a CUDA build has these. Each is a seed and an offset, which need no context."""
        core = paddle.base.core
        cards = [core.default_cuda_generator(index) for index in range(core.get_cuda_device_count())]

        # Its states can be read and made only as pickle would.
        def get_state() -> list[tuple[int, object]]:
            return [(card.initial_seed(), card.get_state().__getstate__()) for card in cards]

        def set_state(state: list[tuple[int, object]]) -> None:
            for card, (_, fields) in zip(cards, state, strict=False):
                wanted = core.GeneratorState.__new__(core.GeneratorState)
                wanted.__setstate__(fields)
                card.set_state(wanted)

        self._add("paddle.cuda", Generator(get_state, set_state))

    def _add_hypothesis(self, core: Any) -> None:
        """Each test's seed comes from one generator, which Hypothesis would make just so on first use."""
        holder = getattr(core, "threadlocal", core)
        if holder._hypothesis_global_random is None:
            holder._hypothesis_global_random = random.Random()
        self._add("hypothesis", _python_generator(holder._hypothesis_global_random))


def _was_seeded(name: str, state: Any, origin: Any) -> bool:
    """Whether this state comes from a seed, and not from drawing on from the origin."""
    if name == "numpy":
        return bool(state["seeded"])
    if name == "torch":  # Its state begins with the seed.
        return bool(state[:8] != origin[:8])
    if name == "paddle":
        return bool(state[0] != origin[0])
    if name in ("torch.cuda", "paddle.cuda"):
        return [seed for seed, _ in state] != [seed for seed, _ in origin]
    if name != "random":
        return False
    # Python keeps no trace of a seed. Its 624 words change together, each time that all have been drawn.
    follower = random.Random(0)
    follower.setstate(origin)
    for _ in range(_MOST_BLOCKS):
        if follower.getstate()[1][:_BLOCK_WORDS] == state[1][:_BLOCK_WORDS]:
            return False
        follower.getrandbits(32 * _BLOCK_WORDS)
    return True


def _python_generator(generator: random.Random) -> Generator:
    memory = _memory_of(generator)
    attributes = vars(generator)

    def fingerprint() -> object:
        return memory(), attributes.get("gauss_next")

    return Generator(_cached(generator.getstate, fingerprint), generator.setstate)


def _cached(get_state: Callable[[], object], fingerprint: Callable[[], object]) -> Callable[[], object]:
    """A Mersenne Twister's state is 625 integers, which are slow to make, and most tests draw nothing."""
    known: object = None
    state: object = None

    def get_cached_state() -> object:
        nonlocal known, state
        if (now := fingerprint()) != known:
            state = get_state()
            known = now
        return state

    return get_cached_state


def _memory_of(generator: object) -> Callable[[], object]:
    """Reads bytes that change whenever a generator that keeps its state in its own C struct does.

    The caller must keep the generator alive.
    """
    is_known = type(generator).__module__.partition(".")[0] in ("random", "numpy")
    if not is_known or sys.implementation.name != "cpython":
        return object  # Each is equal to no other.
    header = object.__basicsize__
    view = (ctypes.c_char * (type(generator).__basicsize__ - header)).from_address(id(generator) + header)
    return functools.partial(bytes, view)


def _guarded(action: Callable[..., None]) -> Callable[..., None]:
    """Another release of a library, or a project's own module of its name, must not fail an import."""

    def guarded(*arguments: object) -> None:
        with contextlib.suppress(Exception):
            action(*arguments)

    return guarded


def _without_arrays(state: dict[str, Any]) -> dict[str, object]:
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in state.items()}


class Draw(NamedTuple):
    """One use of the system's entropy by the project's code."""

    line: SourceLine
    owner: str
    """What `EntropyWatch.owner` was."""
    statements: tuple[tuple[str, int], ...]
    """The file and line of each module-level statement of the project that was running."""


class EntropyWatch:
    """Notes where a project takes numbers from the system or a seed from the clock. No retry repeats those.

    It wraps those functions, so it is on only while a process prepares for a retry or runs one. What
    libraries draw for themselves, such as temporary names, UUIDs and keys, is no test's data.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._is_on = False
        self._wrapped: list[tuple[object, str, object, object]] = []
        self.draws: dict[object, Draw] = {}
        """By the generator that each has seeded, or else by itself."""
        self.owner = ""
        """Who is drawing now, in the caller's terms."""

    def start(self) -> None:
        if self._is_on:
            return
        self._is_on = True
        self._wrap(random.Random, "seed", self._note_own_seed)
        for module, name, note in (
            ("os", "urandom", self._note_use),
            ("random", "_urandom", self._note_use),
            ("random", "seed", self._note_global_seed),
            ("numpy.random", "seed", self._note_clock_seed),
            ("numpy.random", "default_rng", self._note_clock_seed),
            ("torch", "seed", self._note_use),
            ("torch", "manual_seed", self._note_clock_seed),
            ("paddle", "seed", self._note_clock_seed),
            (_CUPY_GENERATORS, "RandomState.seed", self._note_cupy_seed),
            (_CUPY_GENERATORS, "get_random_state", self._note_cupy_use),
            ("cupy.random", "get_random_state", self._note_cupy_use),
            ("tensorflow.python.framework.random_seed", "get_seed", self._note_tensorflow_seeds),
            ("tensorflow.python.ops.stateful_random_ops", "non_deterministic_ints", self._note_library_use),
        ):
            after_import(module, functools.partial(self._wrap, name=name, note=note))

    def stop(self) -> None:
        self._is_on = False
        while self._wrapped:
            owner, name, original, wrapper = self._wrapped.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

    def _wrap(self, owner: object, name: str, note: Callable[..., None]) -> None:
        """`note` gets each call's frame and result, and then its arguments. `name` may be `Class.method`."""
        class_name, _, name = name.rpartition(".")
        if class_name:
            owner = getattr(owner, class_name, None)
        original = getattr(owner, name, None)
        if original is None or not self._is_on:
            return

        @functools.wraps(original)
        def wrapper(*arguments: object, **keywords: object) -> object:
            result = original(*arguments, **keywords)
            if self._is_on:  # A module may have kept the wrapper under a name of its own.
                with contextlib.suppress(TypeError):  # Another release may name its parameters otherwise.
                    note(sys._getframe(1), result, *arguments, **keywords)
            return result

        setattr(owner, name, wrapper)
        self._wrapped.append((owner, name, original, wrapper))

    def _note_use(self, caller: FrameType, *_: object) -> None:
        if draw := self._draw_by(caller):
            self.draws[draw] = draw

    def _note_clock_seed(self, caller: FrameType, result: object, seed: object = None, *_: object) -> None:
        if _is_from_the_clock(seed, caller):
            self._note_use(caller)

    # `a` and `version` are the names that `random.seed` gives its parameters.

    def _note_global_seed(self, caller: FrameType, result: None, a: object = None, version: int = 2) -> None:
        if a is None or _is_from_the_clock(a, caller):
            self._note_use(caller)

    def _note_own_seed(
        self, caller: FrameType, result: None, generator: object, a: object = None, version: int = 2
    ) -> None:
        if a is not None and not _is_from_the_clock(a, caller):
            # As in `generator = Random(); generator.seed(7)`.
            self.draws.pop(generator, None)
        elif draw := self._draw_by(caller):
            self.draws[generator] = draw

    # CuPy and TensorFlow have no state that can be saved. Whichever library asks them, the numbers are data.

    def _note_library_use(self, caller: FrameType, *_: object, **__: object) -> None:
        if frame := self._project_frame(caller):
            self._note_use(frame)

    def _note_tensorflow_seeds(self, caller: FrameType, seeds: object, *_: object, **__: object) -> None:
        if seeds == (None, None):  # The operation then seeds itself from the system.
            self._note_library_use(caller)

    def _note_cupy_seed(
        self, caller: FrameType, result: None, generator: object, seed: object = None
    ) -> None:
        if frame := self._project_frame(caller):
            self._note_own_seed(frame, result, generator, seed)

    def _note_cupy_use(self, caller: FrameType, generator: object) -> None:
        """The first use makes the global generator, so an earlier test or an import may have done that."""
        # `cupy.random.seed` asks for it too, and draws nothing.
        if generator in self.draws and caller.f_globals.get("__name__") != _CUPY_GENERATORS:
            self._note_library_use(caller)

    def _project_frame(self, caller: FrameType) -> FrameType | None:
        for frame, _ in traceback.walk_stack(caller):
            # CuPy's own suite has the library in its project.
            is_library = str(frame.f_globals.get("__name__")).startswith(_NEVER_THE_AUTHOR)
            if not is_library and project_path(frame.f_code.co_filename, self._root):
                return frame
        return None

    def _draw_by(self, caller: FrameType) -> Draw | None:
        frames = [frame for frame, _ in traceback.walk_stack(caller) if not _only_passes_on(frame)]
        # CuPy's own draw of a seed is left to `_note_cupy_seed`.
        if not frames or frames[0].f_globals.get("__name__") == _CUPY_GENERATORS:
            return None
        path = project_path(frames[0].f_code.co_filename, self._root)
        if path is None:
            return None
        statements = tuple(
            (frame.f_code.co_filename, frame.f_lineno)
            for frame in frames
            if frame.f_code.co_name == "<module>" and project_path(frame.f_code.co_filename, self._root)
        )
        return Draw(SourceLine(path, frames[0].f_lineno), self.owner, statements)


def _is_from_the_clock(seed: object, caller: FrameType) -> bool:
    """By its value, in seconds or their fractions, or by the line that passes it."""
    if not isinstance(seed, int | float):
        return False
    now = _now()
    if any((now - _HOUR) * scale < seed < (now + _HOUR) * scale for scale in (1, 1e3, 1e6, 1e9)):
        return True
    return bool(re.search(_CLOCK_OR_PROCESS, linecache.getline(caller.f_code.co_filename, caller.f_lineno)))


def _only_passes_on(frame: FrameType) -> bool:
    """Whether this frame hands the numbers to its caller, to be used as data."""
    module = str(frame.f_globals.get("__name__"))
    if module == "secrets":
        return frame.f_code.co_name not in ("token_hex", "token_urlsafe")
    return module == "random"


def names_drawn_at_import(draw: Draw, readers: Iterable[str]) -> set[str]:
    """The module-level names that are made from what was drawn, in its files and then in `readers`."""
    names: set[str] = set()
    for path in dict.fromkeys([*(path for path, _ in draw.statements), *readers]):
        lines = [line for file, line in draw.statements if file == path]
        for statement in _statements_in(path):
            draws = any(statement.lineno <= line <= (statement.end_lineno or 0) for line in lines)
            if isinstance(statement, ast.ImportFrom):
                names |= {alias.asname for alias in statement.names if alias.asname and alias.name in names}
            elif draws or _mentions(statement, names):
                names |= _defined_by(statement)
    return names


def _statements_in(path: str) -> list[ast.stmt]:
    try:
        return ast.parse(Path(path).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []


def _mentions(statement: ast.stmt, names: Collection[str]) -> bool:
    used = (getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(statement))
    return any(name in names for name in used)


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    nodes = ast.walk(statement)
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
