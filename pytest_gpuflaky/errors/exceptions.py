"""Walk an exception's chain and groups. They are the tests' own, so nothing about them is trusted."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_MOST_EXCEPTIONS = 10_000
_OUTCOMES = ("Skipped", "XFailed", "SkipTest")
_CHILD_FAILURES = ("CalledProcessError", "TimeoutExpired")


class Link(NamedTuple):
    text: str
    handled: bool
    """Whether it was caught, and what was raised meanwhile does not name it as its cause."""
    from_child: bool = False
    """Whether the text is the output of a child process that failed."""


def links_of(exception: BaseException) -> Iterator[Link]:
    """The texts in which a GPU error may be named, the latest first."""
    seen: dict[int, BaseException] = {}
    waiting = [(exception, False)]
    while waiting and len(seen) < _MOST_EXCEPTIONS:
        current, handled = waiting.pop()
        if id(current) in seen:
            continue
        seen[id(current)] = current
        if _is_a(current, _CHILD_FAILURES):
            # Its own message quotes the command line, which is not evidence.
            for stream in ("stderr", "output"):
                yield Link(_text(_attribute(current, stream)), handled, from_child=True)
        elif not _is_a(current, _OUTCOMES):
            yield Link(_report(current), handled)
        waiting += [(inner, handled) for inner in _causes(current)]
        context = _attribute(current, "__context__")
        if isinstance(context, BaseException) and _follows_from_context(current):
            waiting.insert(0, (context, handled or not _is_a(current, _OUTCOMES)))


def _causes(exception: BaseException) -> list[BaseException]:
    members = _attribute(exception, "exceptions")
    arguments = _attribute(exception, "args")
    # Ray keeps the task's exception in `cause`, and torch.compile in `inner_exception`.
    inner = [_attribute(exception, name) for name in ("__cause__", "cause", "inner_exception")]
    for group in (members, () if isinstance(exception, AssertionError) else arguments):
        inner += group if type(group) in (tuple, list) and isinstance(group, tuple | list) else ()
    return [
        each for each in inner if issubclass(type(each), BaseException) and isinstance(each, BaseException)
    ]


def _follows_from_context(exception: BaseException) -> bool:
    """An assertion in an `except` block, like a `pytest.raises` mismatch, is the test's own judgement."""
    return (
        not isinstance(exception, AssertionError) and _attribute(exception, "__suppress_context__") is False
    )


def _report(exception: BaseException) -> str:
    """The exception as the last lines of a traceback show it."""
    message = _text(exception)
    if isinstance(exception, AssertionError):
        message = _without_comparison(message)
    notes = _attribute(exception, "__notes__")
    kind = type(exception)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    return "\n".join([f"{name}: {message}", *(map(_text, notes) if isinstance(notes, list) else ())])


def _without_comparison(message: str) -> str:
    """Keep an assertion's own message, as in `assert child.returncode == 0, child.stderr`."""
    if message.startswith("Regex pattern did not match"):
        return ""
    own, found, comparison = f"\n{message}".partition("\nassert ")
    if found:
        comparison = comparison.partition("\n")[0]
        if not own:
            return f"assert {comparison}"
        return "" if re.search("CUDA|cuda|[Ee]rror", comparison) and "'" in comparison else own[1:]
    if re.match(
        r"[\"'].{0,2000}?[\"'] (?:!=|==|not found in|does not match|unexpectedly)|\w+ differ: ", message
    ):
        return ""
    return message


def _is_a(exception: BaseException, names: tuple[str, ...]) -> bool:
    return any(kind.__name__ in names for kind in type(exception).__mro__)


def _attribute(exception: BaseException, name: str) -> object:
    try:
        return getattr(exception, name, None)
    except Exception:
        return None


def _text(value: object) -> str:
    try:
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    except Exception:
        return ""
