"""Settings from flags, variables and the ini file, checked before anything runs."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from pytest_gpuflaky.options import OPTIONS, Option
from pytest_gpuflaky.records.model import Verdict
from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import DAY_SECONDS, parse_duration

Mode = Literal["auto", "restart", "observe"]
QuarantinedMode = Literal["skip", "run", "only", "ignore"]
ReplaySetting = Literal["auto", "all", "none"] | float
StartMethod = Literal["auto", "cold", "spawn"]

# Read by the commands, not by the plugin.
OTHER_VARIABLES = ("GPUFLAKY_TOKEN",)
DEFAULT_REGISTRY = "gpuflaky.toml"
DEFAULT_HISTORY = ".gpuflaky"
CONFIGURATION_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)

_ON = ("true", "yes", "on", "1")
_OFF = ("false", "no", "off", "0")
_NONE = ("none", *_OFF)
_COMMENT = r"(?m)(?:^|[ \t]+)[#;].*"
# In a pattern, "error # 3" may be meant. Cut short there, it would take ordinary failures for GPU errors.
_COMMENT_AFTER_PATTERN = r"(?m)(?:^[ \t]*|[ \t]{2,}|\t)[#;].*"


class Settings(NamedTuple):
    """The values of `options.OPTIONS` for one run or command, with pytest's rootdir as `root`."""

    root: Path
    registry: Path
    history: Path | None
    retries: int = 2
    retry_on: tuple[str, ...] | None = None
    fail_on: tuple[str, ...] = ()
    max_retried: int = 50
    timeout: float | None = None
    retry_timeout: float | None = None
    mode: Mode = "auto"
    quarantined: QuarantinedMode = "skip"
    repeat: int = 1
    auto_quarantine: bool = False
    devices: Literal["auto"] | tuple[int, ...] | None = None
    json: Path | None = None
    history_days: int = 90
    start: StartMethod = "auto"
    patterns: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    replay: ReplaySetting = "auto"
    wait: float = 120.0
    logs: tuple[str, ...] = ()
    """Absolute patterns."""
    allow_memory_faults: bool = False
    retry_known: bool = False
    confirm: float = 60.0


def resolve_settings(
    flags: Mapping[str, object], environ: Mapping[str, str], ini: Mapping[str, object], root: Path, cwd: Path
) -> Settings:
    """`flags` and `ini` are keyed by `Option.key`. Paths in the ini file count from the rootdir."""
    values: dict[str, Any] = {"registry": root / DEFAULT_REGISTRY, "history": root / DEFAULT_HISTORY}
    for option in OPTIONS:
        in_ini = _without_comments(option, _as_text(ini.get(option.key)))
        sources = (
            (_as_text(flags.get(option.key)), option.flag, cwd),
            (_as_text(environ.get(option.variable)), option.variable, cwd),
            (in_ini, f"{option.key} in the pytest configuration", root),
        )
        for text, origin, folder in sources:
            if not text:
                continue
            try:
                values[option.name] = _parse(option, text, folder, root)
            except ValueError as error:
                raise InputError(f"{origin}: {error}") from None
            break
    settings = Settings(root=root, **values)
    _check_record_path(settings)
    return settings


def _check_record_path(settings: Settings) -> None:
    """`--gpuflaky-json test_a.py`, with the path forgotten, would write the record over that test."""
    path = settings.json
    if path is None:
        return
    target = Path(os.path.realpath(path))
    is_source = target.suffix in (".py", ".toml", ".ini", ".cfg") and os.path.isfile(target)
    if is_source or target == Path(os.path.realpath(settings.registry)):
        raise InputError(
            f"--gpuflaky-json: the run record would replace {path}. Give it another name, such as run.json."
        )


def misspelt_settings(
    environ: Iterable[str], ini: Mapping[str, object], root: Path | None = None
) -> list[str]:
    """A notice for each thing that looks like a setting, and is not read as its writer will have meant."""
    variables = [*(option.variable for option in OPTIONS), *OTHER_VARIABLES]
    keys = [option.key for option in OPTIONS]
    notices = [*_unknown_names(environ, variables, str.upper), *_unknown_names(ini, keys, str.lower)]
    patterns = re.sub(_COMMENT_AFTER_PATTERN, "", _as_text(ini.get("gpuflaky_patterns")))
    if unclear := re.search(r" (?:#|; ).*", patterns):
        notices.append(
            f"gpuflaky_patterns: {unclear[0].strip()!r} is read as part of its pattern. If it is a comment, "
            "give it a line of its own. If it is not, put a backslash before it."
        )
    if root is not None:
        for name in CONFIGURATION_FILES:
            notices += _misplaced_settings(root / name, ini)
    return notices


def _unknown_names(
    names: Iterable[str], known: list[str], in_its_case: Callable[[str], str]
) -> Iterator[str]:
    for name in sorted(names):
        if name.lower().startswith(("gpuflaky_", "gpuflaky-")) and name not in known:
            [nearest] = difflib.get_close_matches(in_its_case(name), known, n=1, cutoff=0)
            yield f"{name} is not a setting and was ignored. Did you mean {nearest}?"


def _misplaced_settings(path: Path, ini: Mapping[str, object]) -> Iterator[str]:
    """Those under a table that pytest does not read. TOML and ini files look alike enough for one scan."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return
    names = [option.name for option in OPTIONS]
    table = ""
    for number, line in enumerate(text.splitlines(), 1):
        if header := re.match(r"""\s*\[+\s*([\w.:"' -]+?)\s*\]+\s*(?:[#;]|$)""", line):
            table = header[1]
            continue
        # Upper case is a variable, as under tox's `setenv`.
        typed = re.match(r"\s*([a-z][\w.-]*)\s*[=:]", line)
        if not typed or (typed[1].startswith("gpuflaky") and typed[1] in ini):
            continue
        ours = re.search(
            r"""gpuflaky["']?[._](?:gpuflaky_)?(\w+)$""", f"{table}.{typed[1]}".replace("-", "_")
        )
        if ours and (nearest := difflib.get_close_matches(ours[1], names, n=1, cutoff=0.8)):
            place = "outside any table"
            if table:
                place = f"under [{table}]"
            yield (
                f"{path.name}, line {number}: {typed[1]} {place} was ignored. "
                f"Write it as gpuflaky_{nearest[0]}, in the table that pytest reads its settings from."
            )


def _as_text(raw: object) -> str:
    if raw is None:
        return ""
    if isinstance(raw, list):
        return "\n".join(map(str, raw)).strip()
    return str(raw).strip()


def _without_comments(option: Option, text: str) -> str:
    """pytest leaves a comment that follows a value in that value."""
    if option.name == "patterns":
        comment = _COMMENT_AFTER_PATTERN
    else:
        comment = _COMMENT
    if not text:
        return ""
    return re.sub(comment, "", text).strip()


def _parse(option: Option, text: str, folder: Path, root: Path) -> object:
    if option.name == "patterns":
        return _patterns(text)
    if option.metavar == "LIST":
        text = _without_brackets(text)
    # An ini file keeps the quotes that people type around a value.
    text = re.sub(r"""(?<![^,\s])(["'])(.*?)\1(?![^,\s])""", r"\2", text)
    if option.metavar == "PATH":
        return _path(option, text, folder, root)
    if option.name == "logs":
        return _logs(text, folder)
    return _PARSERS[option.name](text)


def _without_brackets(text: str) -> str:
    """A list as TOML spells it. A pattern such as `[ab]*.lo[gG]` is none."""
    found = re.fullmatch(r"""\[\s*(["'].*|[^\]]*)\]""", text, re.DOTALL)
    if found is None:
        return text
    return found[1].strip() or "none"


def _path(option: Option, text: str, folder: Path, root: Path) -> Path | None:
    word = text.lower()
    if word in _NONE and option.name != "registry":
        return None
    if word in _ON and option.name == "history":
        return root / DEFAULT_HISTORY
    if word in (*_ON, *_OFF):
        raise ValueError(f"expected the path of a file, not {text!r}")
    return Path(os.path.abspath(folder / os.path.expanduser(os.path.expandvars(text))))


def _logs(text: str, folder: Path) -> tuple[str, ...]:
    if text.lower() in _NONE:
        return ()
    patterns = re.findall(r"[^,\s][^,\n]*", text)
    # A list may be typed with spaces, and a name may hold one. An idle pattern does no harm.
    words = dict.fromkeys(word for pattern in patterns for word in (pattern.strip(), *pattern.split()))
    return tuple(os.path.join(glob.escape(str(folder)), os.path.expanduser(word)) for word in words)


def _count(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,9}", text) or int(text) < minimum:
            raise ValueError(f"expected a whole number of at least {minimum}, not {text!r}")
        return int(text)

    return parse


def _deadline(text: str) -> float | None:
    seconds = _duration("none")(text)
    if isinstance(seconds, str):
        return None
    if seconds == 0:
        raise ValueError(f"expected a duration above 0, or none, not {text!r}")
    return seconds


def _duration(*words: str) -> Callable[[str], str | float]:
    def parse(text: str) -> str | float:
        if text.lower() in words:
            return text.lower()
        try:
            return parse_duration(text)
        except ValueError:
            choices = ", or ".join(("a duration such as 90 (seconds), 10m or 2h", *words))
            raise ValueError(f"expected {choices}, not {text!r}") from None

    return parse


def _days(text: str) -> int:
    days = parse_duration(text, bare_unit="d") / DAY_SECONDS
    # Whoever writes 6m here means months, and must not lose the history for it.
    if days < 1 or not days.is_integer():
        raise ValueError(f"expected a whole number of days, such as 90, 30d or 8w, not {text!r}")
    return int(days)


def _word(choices: tuple[str, ...]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, not {text!r}")
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    return _word(_ON + _OFF)(text) in _ON


def _items(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^,\s]+", text))


def _variables(text: str) -> tuple[str, ...]:
    if text.lower() in _NONE:
        return ()
    return _items(text)


def _selectors(verdicts: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    def parse(text: str) -> tuple[str, ...]:
        from pytest_gpuflaky.errors.kinds import normalise_selector

        words = () if text.lower() == "none" else _items(text)
        try:
            return tuple(
                word.lower() if word.lower() in verdicts else normalise_selector(word) for word in words
            )
        except ValueError as error:
            if not verdicts:
                raise
            raise ValueError(f"{error} The verdicts are {', '.join(verdicts)}.") from None

    return parse


def _devices(text: str) -> str | tuple[int, ...] | None:
    if text.lower() == "auto":
        return "auto"
    if text.lower() == "none":
        return None
    if not re.fullmatch(r"[0-9][0-9,\s]*", text):
        raise ValueError(f"expected auto, or GPU numbers such as 0,1, not {text!r}")
    return tuple(map(int, _items(text)))


def _patterns(text: str) -> tuple[str, ...]:
    from pytest_gpuflaky.errors.scanning import compile_patterns

    if text.startswith("["):
        raise ValueError("write one 'category: regular expression' a line, with no brackets or quotes around")
    lines = tuple(line.strip() for line in text.splitlines() if line.strip())
    compile_patterns(lines)
    return lines


_PARSERS: dict[str, Callable[[str], object]] = {
    "retries": _count(0),
    "retry_on": _selectors(()),
    "fail_on": _selectors(get_args(Verdict)),
    "max_retried": _count(0),
    "timeout": _deadline,
    "retry_timeout": _deadline,
    "replay": _duration("auto", "all", "none"),
    "wait": _duration(),
    "confirm": _duration(),
    "allow_memory_faults": _switch,
    "retry_known": _switch,
    "mode": _word(get_args(Mode)),
    "quarantined": _word(get_args(QuarantinedMode)),
    "repeat": _count(1),
    "auto_quarantine": _switch,
    "devices": _devices,
    "history_days": _days,
    "start": _word(get_args(StartMethod)),
    "variables": _variables,
}
