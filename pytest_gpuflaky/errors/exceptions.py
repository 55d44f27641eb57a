"""Walk an exception's chain and groups. They are the tests' own, so nothing about them is trusted."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar, cast

_MOST_EXCEPTIONS = 10_000
# How the messages of pytest.raises and of unittest's comparisons of text begin.
_COMPARISONS = ("Regex ", "Pattern ", "'", '"', "b'", "{'", "['")

_Value = TypeVar("_Value")


class Link(NamedTuple):
    text: str
    handled: bool
    """Whether it was caught, and what was raised meanwhile does not name it as its cause."""
    from_child: bool = False
    """Whether the text is the output of a child process that failed."""


def links_of(exception: object) -> Iterator[Link]:
    """The texts in which a GPU error may be named, the latest first."""
    seen: dict[int, object] = {}
    waiting = deque([(exception, False)])
    while waiting and len(seen) < _MOST_EXCEPTIONS:
        current, handled = waiting.pop()
        if id(current) in seen or not _is_a(current, "BaseException"):
            continue
        seen[id(current)] = current
        is_outcome = _is_a(current, "Skipped", "XFailed", "SkipTest")
        if _is_a(current, "CalledProcessError", "TimeoutExpired"):
            # Its own message quotes the command line, which is not evidence.
            for stream in ("output", "stderr"):
                yield Link(_text(_attribute(current, stream)), handled, from_child=True)
        elif not is_outcome:
            yield Link(_report(current), handled)
        waiting.extend((inner, handled) for inner in _causes(current))
        if _follows_from_context(current):
            # Last in line, so that an exception which is also someone's cause is reached as that first.
            waiting.appendleft((_attribute(current, "__context__"), handled or not is_outcome))


def _causes(exception: object) -> list[object]:
    # Ray keeps the task's exception in `cause`, and torch.compile in `inner_exception`.
    inner = [_attribute(exception, name) for name in ("__cause__", "cause", "inner_exception")]
    arguments = [] if _is_a(exception, "AssertionError") else _items(exception, "args")
    return [*inner, *_items(exception, "exceptions"), *arguments]


def _follows_from_context(exception: object) -> bool:
    """An assertion in an `except` block, like a `pytest.raises` mismatch, is the test's own judgement."""
    return not _is_a(exception, "AssertionError") and _attribute(exception, "__suppress_context__") is False


def _report(exception: object) -> str:
    """The exception as the last lines of a traceback show it."""
    message = _text(exception)
    if _is_a(exception, "AssertionError"):
        message = _without_comparison(message)
    kind = type(exception)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    return "\n".join([f"{name}: {message}", *map(_text, _items(exception, "__notes__"))])


def _without_comparison(message: str) -> str:
    """Keep an assertion's own message, as in `assert child.returncode == 0, child.stderr`."""
    if message.startswith(_COMPARISONS) or " differ: " in message[:20]:
        return ""
    own, found, comparison = f"\n{message}".partition("\nassert ")
    if not found:
        return message
    comparison = comparison.partition("\n")[0]
    if not own:
        return f"assert {comparison}"
    compares_text = comparison.startswith(("'", '"')) or comparison.endswith(("'", '"'))
    return "" if compares_text else own[1:]


def _is_a(value: object, *names: str) -> bool:
    """By name, which needs no import of pytest or subprocess, and runs none of the value's own code."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _items(exception: object, name: str) -> list[object]:
    value = _attribute(exception, name)
    return list(cast("list[object]", value)) if type(value) in (tuple, list) else []


def _attribute(exception: object, name: str) -> object:
    return _attempt(lambda: getattr(exception, name, None))


def _text(value: object) -> str:
    if type(value) is bytes:
        return value.decode(errors="replace")
    return _attempt(lambda: str(value)) or ""


def _attempt(read: Callable[[], _Value]) -> _Value | None:
    try:
        return read()
    except KeyboardInterrupt:
        raise
    except BaseException:  # Such as pytest.fail, which is not an Exception.
        return None
