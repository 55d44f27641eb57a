"""Tell a line that reports an error from one that only mentions it, by itself and by its neighbours.

That takes knowing where its prefix ends. All text here is in lower case, but for what `Prefixes` learns from.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, compress, count, takewhile

# What CI systems, launchers and loggers put before a line.
_PREFIX = re.compile(
    r"(?:[^\t]{1,80}\t[^\t]{1,80}\t(?=\d))?"
    r"(?: ?(?:(?:##)?\[[^\]]{0,60}\](?:<std\w+>)?:?|\([^()]{0,60}pid=[^()]{0,60}\)|#?\d[\d:.,tz/+-]*(?= |$)"
    r"|(?:error|warning|info)(?= \d)|[\w.-]+ +\|(?= ))(?:(?<!z) -(?= ))?){0,8}"
)
_EXCEPTION = re.compile(r"([\w.]{0,120}(?:error|exception)\w{0,40})(?:\(\w+\))?(?::(?!:)|$)")
_CODE = re.compile(
    r"(?:if|for|while(?! \w+ing )|with|case|else)\b.*[:{;)]$|return [^ ]+(?:$|[(,])|from \S+ import "
    r"|(?:[\w.\[\]]+, )*[\w.\[\]]+ +[+|]?= |\w+ \w+ = .*;$"
    r"|(?:else )?if \(|(?:\w+\.)*(?:assert\w*|printf?)\(|\w+\.[\w.]+\(f?[\"']"
    r"|[\"'].*(?:[\"'][,)\]]+$|[\"'] (?:[=!]=|in|not) )|[\w.]+(?<!error)(?<!exception)\((?!.*\)[ :]).*\);?$"
)
_CODE_STARTS = (
    "raise ", "assert ", "elif ", "def ", "class ", "import ", "except ", "throw ", "yield ", "lambda ",
    "#", "@", '"""', "'''", "+ ", "? ", "- ", "//", "/* ", "* cuda", "match=", "reason=", "<< ",
    "r'", 'r"', 'f"', "f'", 'or "', 'and "',
)  # fmt: skip
# A field of a server's answer, in JSON or as gRPC prints it.
_ANSWER_FIELD = r'"\w{0,20}(?:error|message|detail|exception)":|details = "'
# The margin of a listing by IPython, Rich or a compiler.
_LINE_NUMBER = r"(?:-*> ?|[│❱ ]+)?\d+[ |│]+"
_ADVICE_CUES = ("if you", "in case of ", "tip: ", "checking for ", "searching for ", "not raise ", "raises")
# A clause that tells of what may happen, or of what happened to its writer.
_PROSE = (
    r"\b(?:can|could|may|might|would) (?:also )?(?:cause|lead|result|trigger|raise|throw|return|hit|run)\b"
    r"|\b(?:if|when|whenever|unless) (?:the|an?|it|there|we|you)\b|^(?:if|when) (?!\w+ing )"
    r"|(?:^|[a-z,] )i(?:'[a-z]+)? [a-z]+ |\bwe (?:\w+ )?(?:get|see) |\b(?:check|test|verify)(?:s|ing)? that "
)
_CITED = r"\b(?:an?|the|means) [\"`][^\"`]*$"
# A log's line soon has a number, a colon or a word for trouble. A sentence may go on without any.
_PLAIN_WORDS = r"(?=.*\b(?:an?|the|that) )(?:[a-z'-]+,? ){6,}"
# After these, an error's words name a topic.
_TOPICS = (" errors", " handling", " issue", " occurs", " means")
_DENIALS = (":false", ":no", ":none", "=false")
_OPEN_QUOTE = r"(?:[(\[,=]|\bin|<<) ?[rfb]{0,2}(?:\"[^\"]*|'[^']*)$"
_TEST_NAME = r"\btest[\w:]*(?:\[.{0,200}?\](?=[\s)]|$))?"
_COMPILER = r"\(\d+\): (?:error|warning)[: ]|:\d+:\d+: (?:fatal error|error|warning|note)"

# Exceptions and compilers that quote a name which they could not find.
_ABOUT_NAMES = ("keyerror", "attributeerror", "nameerror", "syntaxerror", "filenotfounderror", "typeerror")
_MENTIONS = (
    "'} != {'",
    "cannot import name", "undefined symbol", "is undefined", "undeclared", "not declared", "is deprecated",
    "did not raise", "should have ", " raise runtimeerror(", " differ: ", "should raise",
    "not raised", "regex pattern", "' does not match", '" does not match', "' not found in",
    '" not found in', "unexpectedly found in", "returned non-zero exit status", "' died with <signals",
    "invalid literal for", "library was not found", "could not convert string", "cannot open shared object",
    "returned hiperrornotready", "gpu quarantine:",
    "' is not in list", ") is not none", ") is not an instance of",
)  # fmt: skip
_MENTION_STARTS = (
    "regex:", "input:", "expected", "actual", "obtained:", "pattern '", "skipped", "xfail", "xpass", "passed",
    "search for `", "___", "$ ", "gpuflaky ", "grep ", "echo ", "first has ", "surfaced: ", "blamed: ",
    "raised at: ",
)  # fmt: skip
_LEAD_INS = (
    "no", "not", "without", "avoid", "avoids", "prevent", "prevents", "fix", "fixes", "fixed", "expect",
    "expects", "expected", "expecting", "simulate", "simulated", "simulating", "if", "case",
    "see", "about", "workaround", "potential", "possible", "cause", "zero", "handle", "handles", "catch",
    "catches", "testing", "injecting",
)  # fmt: skip
_HANDLED = (
    "falling back", "fall back", "fallback to", "retrying", "will retry", "recovered", " handled", "ignoring",
    "harmless", "be ignored", "not a failure", "skipping", "as expected", "continuing", "trying again",
    "non-fatal", "nonfatal", "suppressed", "(ignored)", "not an error", "is expected", "will be skipped",
    ", reducing batch", ". reducing batch", "trying batch", "trying with", "trying a smaller", "cpu instead",
    "switching to cpu", "ignored error", "falls back", "fell back", "cpu fallback", "using cpu",
    "using the cpu", "running on cpu", "will not be used", "will be disabled", "for benchmark choice",
    "not be an issue", "is a warning", "will continue",
)  # fmt: skip
# What a program does instead, said right after the error.
_WAY_ROUND = (
    r"[,;.] (?:(?:switching|defaulting|reverting|offloading|disabling|proceeding|halving|reducing|splitting)"
    r"|trying(?! to)|running (?:in|with)\w*|will (?:try|use)|retry \d+|[\w ]{1,40} (?:is|are) disabled)\b"
    r"| and trying\b"
)
# What the reader is told to do, and the program has not done. A later sentence may be the program's again.
_SUGGESTION = r" recommend.*|consider .*|[.!] (?:please|try|you (?:can|may|could)) [^.]*"
# These also speak for the lines just before them, unless those ruin a context.
_FALLBACKS = (
    "falling back", "fallback to", "retrying", "cpu instead", "using cpu", "switching to cpu", "cpu mode",
    "using device: cpu", "ignoring this choice", "skipping tactic", "attempting to recover", "bytes_cpu.so",
    "used instead", "loc instead", "memory instead", "will not be available", "cpu-only", "using software",
    "should continue", "metrics disabled", "using batch", "using unpinned", "using pageable", "back to cpu",
    "ccl info using network", "hwaccel disabled", "skipping batch",
)  # fmt: skip
_IN_VAIN = r"could not find any implementation|terminate called|core dumped"
_WITHOUT_A_GPU = (
    r"\b(?:on|to|use|using|device:?) (?:the )?[\"']?cpu\b|cpu (?:will|mode|only)|available: false"
)
_REASON_FOLLOWS = ("allocate pinned memory", "functionality will not be available", "mode is unavailable")
# A word, as most loggers write it, or a letter, as glog, TensorRT and ONNX Runtime do.
_CALM_LEVEL = (
    r"(?<![\w./-])(?<!debug=)(?:(?<![a-z]{3} )(info|debug)|(warn(?:ing)?))\b(?![./=(-]| =)|ccl (info)"
    r"|[a-z](warning): |\b([iw])\d{3,4} \d|(?:^|[:\]] |\[)([iw])[ \]:]"
)
_LONGEST_HEAD = 300
_LONGEST_CLAUSE = 120
_ENDED = r"(?<!cudnn)(?<=[a-z])(?:error|exception): |(?<!non)(?<!non-)fatal|terminat|what\(\):|check failed"
# Errors that libraries log as warnings, and another program's error line inside a calm one.
_LOUDER = r"op_requires|\(rounded to|current allocation summary|ccl warn|cuda warning|\[e(?:rror)?[ \]\d]"
_TRIES = (
    "failed call to cuinit", "failed call to hipinit", "ggml_cuda_init: ", "init_cuda_driver,", "zink: ",
    "cuda_device_get_count,", "backend failed to initialize", "driver entry point", "autotuning failed with",
    "warning: deepep timeout",  # It goes on without the rank that is late.
    " bytes): resource_exhausted: : ",  # XLA's step down, where a logger has taken its prefix off.
    "[rmm] [", "pinned memory", "pinned host memory", "pinned system memory", "bytes on host", "hostregister",
)  # fmt: skip
# compute-sanitizer remarks on every call that does not succeed, though libraries probe with such calls.
_API_REMARK = r"program hit (?:cuda|error )"
# XLA logs each size that it cannot reserve and tries a smaller one, as its tuners do with an algorithm.
# To give up, it raises an error of its own.
_STEP_DOWN = (
    r"(?:executor|driver|allocator)\.cc:\d+\] (?:\[\d+\] )?failed to allocate (?:\w+ ){1,2}memory (?:of|for)"
    r"|algorithm_picker\.cc:\d+\] resource.exhausted"
)
# The calls by which a program finds out whether there is a GPU.
_STARTING = (
    "cuinit", "hipinit", "getdevicecount", "cuda initialization", "init failure", "initialize backend",
    "cuda_init", "initialize cuda driver", "clgetplatformids", "vkcreateinstance", "at driver init",
)  # fmt: skip
_TROUBLE = r"err|fail|exception|abort|exit|fatal|traceback|terminat|dump|signal|stack|cannot|unable|could not"
_LINES_BEFORE_A_FALLBACK = 4
_LINES_IN_A_REPORT = 30

_HANDLING = "during handling of the above exception"
_LONGEST_MESSAGE = 12
_UNCAUGHT = (
    r"(instance of '(?:thrust::[\w:]{1,60}|[\w:<]{0,60}(?i:(?:cuda|opencl)_?error)>?)')(\n.{0,200}?what\(\):)"
)

# How Python and pytest begin some of their lines. Whatever stands before is a prefix.
_LANDMARK = (
    r"traceback \(most recent call last\)|  file \"|(?:skipped|xfail) \[\d+\] |xfail \S+::|(?<!\w)[e>]   "
    r"|    (?:def|raise|with|assert|if|except|return|#) "
)
# One field of a prefix, such as a time or a host, with the words before it.
_FIELD = r".*?(?:\d[^ \t\a]*[ \t\a]|[\]):|>][ \t\a]|[\t\a])"
# A host or a job, such as gpu-box, "[Test GPU]" or "cuda_tests | ".
_NAME = (
    r"\b[a-z][\w.]*(?:(?:-[\w.]+)+(?<!\.cu)(?![\w.])| +\|)|\b[a-z]*host\b"
    r"|\[(?![^\]]*error)[a-z]+(?: [a-z]+)+\]"
)
_LONGEST_PREFIX = 160
_FEWEST_ALIKE = 4
_NEIGHBOURS = 6
_MOST_PREFIXES = 32
# Learning is slow, and a log seldom changes its prefixes.
_FIRST_LESSONS = 100
_LESSONS_PER_BLOCK = 2


def body_of(line: str) -> str:
    """The line without its time stamps and rank prefixes, but with its own indentation."""
    prefix = _PREFIX.match(line)
    if prefix and prefix.end():
        return line[prefix.end() :].removeprefix(" ")
    return line


def statement_of(line: str) -> str:
    """The line without any prefix, indentation, or the margin that pytest or an exception group adds."""
    text = body_of(line).strip()
    if text.startswith(("e  ", "| ", "> ")):
        return text[2:].lstrip()
    return text


def exception_named(statement: str) -> str:
    """The exception's type, if this is the line of a traceback that names one."""
    found = _EXCEPTION.match(statement)
    if found and found[1] != "error":
        return found[1]
    return ""


def without_test_names(line: str) -> str:
    """With tests' names and parameters blanked out, and every other character in its place."""
    if "test_" not in line and "::test" not in line:
        return line
    return re.sub(_TEST_NAME, lambda name: "t" * len(name[0]), line)


def is_mention(statement: str) -> bool:
    """Whether the line is source code, a variable, a comparison, a compiler's message or a skip's reason."""
    if statement.startswith(_CODE_STARTS) and not _expects_success(statement):
        return True
    if ".py::" in statement and not exception_named(statement):
        # pytest's own lines: "FAILED a.py::test - message" and "a.py::test SKIPPED (reason)".
        if statement.startswith(_MENTION_STARTS):
            return True
        statement = statement.partition(".py::")[2].partition(" ")[2].removeprefix("- ")
    elif ": assertionerror: " in statement:  # Behind a file's name or a wrapping exception's.
        statement = statement[statement.index(": assertionerror: ") + 2 :]
    exception = exception_named(statement)
    if exception.endswith(_ABOUT_NAMES) or any(map(statement.__contains__, _MENTIONS)):
        return True
    if exception == "assertionerror":
        statement = statement.partition(":")[2].lstrip()
        if " != " in statement.partition(" : ")[0] or statement.startswith(("'", '"')):
            return True
    elif exception:
        return False
    if re.match(_ANSWER_FIELD, statement) or _expects_success(statement):
        return False
    if margin := re.match(_LINE_NUMBER, statement):
        statement = statement[margin.end() :]
    if statement.startswith(_MENTION_STARTS) or statement.startswith(_CODE_STARTS) or _CODE.match(statement):
        return True
    return (".cu" in statement or ".cpp" in statement) and bool(re.search(_COMPILER, statement))


def _expects_success(statement: str) -> bool:
    """With cuda-python, `assert status == CUDA_SUCCESS` is how an error is raised."""
    actual, _, expected = statement.partition(" == ")
    return actual.startswith("assert <") and (expected == "0" or expected.endswith("success: 0>"))


def is_quoted(before: str) -> bool:
    """Whether what follows `before` is in a string literal, other than one that a failure's report quotes."""
    quote = None
    if "'" in before or '"' in before:
        quote = re.search(_OPEN_QUOTE, before)
    if not quote:
        return False
    lead = statement_of(before[: quote.start()])
    if exception := exception_named(lead):
        lead = lead[len(exception) + 1 :] or "error"
    return not any(word in lead for word in ("error", "fail", "exception", "what():", "panicked", "details"))


def is_talked_about(before: str) -> bool:
    """Whether what follows `before` is the subject of a sentence, as in "to avoid a CUDA out of memory"."""
    sentence = before[-60:].rpartition(". ")[2]
    clause = re.split(r"[.:\]] ", before[-_LONGEST_CLAUSE:].removesuffix("cuda error: "))[-1]
    is_advice = any(cue in sentence for cue in _ADVICE_CUES)
    is_prose = is_advice or re.search(_PROSE, clause) or re.search(_CITED, before)
    if is_prose and not exception_named(statement_of(before)):
        return True
    if re.fullmatch(_PLAIN_WORDS, body_of(before)) and not re.search(_TROUBLE, before):
        return True
    if not before.endswith(" "):
        return False
    words = before[-60:].removesuffix("cuda error: ").split()
    while words and words[-1] in ("a", "an", "the", "any"):
        words.pop()
    return bool(words) and words[-1] in _LEAD_INS and words[-2:] != ["could", "not"]


def is_denied(after: str) -> bool:
    """Whether what precedes `after` is a topic, or a field of a report, as in "GPU is lost: False"."""
    return after.startswith(_TOPICS) or "".join(after.split()) in _DENIALS


def calm_level(start: str) -> str:
    """The initial of "debug", "info" or "warning", if a line that starts so has that level."""
    level = re.search(_CALM_LEVEL, start[:_LONGEST_HEAD])
    if not level:
        return ""
    return level[level.lastindex or 0][0]


def is_grave(line: str) -> bool:
    """Whether the line passes on a real error, whatever its own level."""
    return bool(re.search(_ENDED, line) or re.search(_LOUDER, line))


def is_failed_try(line: str) -> bool:
    """Whether the line tells of something that programs try, and do without."""
    return any(map(line.__contains__, _TRIES)) and not re.search(_ENDED, line)


def is_remark(line: str, ruinous: bool) -> bool:
    """Whether the line is of a sort that its program logs and survives, whatever stands around it."""
    if "program hit " in line and re.search(_API_REMARK, line):
        return not ruinous
    return ".cc:" in line and bool(re.search(_STEP_DOWN, line))


def is_about_starting(line: str) -> bool:
    return any(map(line.__contains__, _STARTING))


def says_it_went_on(line: str) -> bool:
    return _says(line, _HANDLED)


def names_a_way_round(rest: str) -> bool:
    """Whether the rest of an error's line says what the program does instead."""
    return bool(re.search(_WAY_ROUND, _without_suggestion(rest))) and not re.search(_ENDED, rest)


def _says(line: str, phrases: tuple[str, ...]) -> bool:
    return any(map(_without_suggestion(line).__contains__, phrases))


def _without_suggestion(line: str) -> str:
    return re.sub(_SUGGESTION, "", line)


def with_thrown_types(text: str) -> str:
    """With the type of a GPU library's uncaught C++ exception moved to the line that has its message."""
    if "what():" in text:
        return re.sub(_UNCAUGHT, r"\2 \1:", text)
    return text


class Surroundings:
    """What only its neighbours tell about each line of a text. Lines are given by their indexes."""

    def __init__(self, text: str, shapes: list[bytes], distinct: set[bytes]) -> None:
        """A line's shape has its words, and is the same for lines that differ only in their numbers."""
        self._text = text
        self._shapes = shapes
        self._distinct = list(distinct)
        self._distinct_text = b"\n".join(self._distinct).decode()
        self.quoted = self._listed_source() | self._explained_comparisons()
        self.handled = self._handled_errors()
        """The lines of each exception during whose handling another was raised, with that other's type."""

    def went_on_after(self, index: int, raised: bool, in_setup: bool) -> bool:
        """Whether the program did without what failed on this line."""
        starting = index in self._starting
        if not (starting or in_setup):
            return not raised and index in self._survived
        if raised:
            return starting and (index + 1 in self._survived or index in self._reported_in_passing)
        if index in self._survived:
            return True
        following = " ".join(self._lines[index + 1 : index + 4])
        if not following.strip() or is_grave(self._lines[index]):
            return False
        return bool(re.search(_WITHOUT_A_GPU, following)) or (starting and not re.search(_TROUBLE, following))

    @cached_property
    def _starting(self) -> set[int]:
        return set(self._having(*_STARTING))

    @cached_property
    def _reported_in_passing(self) -> set[int]:
        """The tracebacks that a warning quotes, and JAX's of a back end that it does without."""
        reported: set[int] = set()
        for heading in self._having("plugin configuration error", "warning: "):
            if "warning: " not in self._lines[heading] or self._lines[heading].endswith(":"):
                following = self._lines[heading : heading + _LINES_IN_A_REPORT]
                length = sum(1 for _ in takewhile(lambda line: "warn(" not in line, following))
                reported.update(range(heading, heading + length))
        return reported

    @cached_property
    def _survived(self) -> set[int]:
        """The lines after which the program tried something else."""
        survived = {
            index - back
            for index in self._having(*_FALLBACKS)
            if _says(self._lines[index], _FALLBACKS)
            and not re.search(_IN_VAIN, " ".join(self._lines[index + 1 : index + 3]))
            for back in range(_LINES_BEFORE_A_FALLBACK + 1)
        }
        survived.update(index + 1 for index in self._having(*_REASON_FOLLOWS))
        # TensorFlow's allocator tries again with less, and has its own words for giving up.
        tries = self._having(" bytes) from device: ", " bytes unified memory")
        return survived.union(index for index in tries if any(self._lines[index + 1 : index + 2]))

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def _having(self, *words: str) -> list[int]:
        shapes: set[bytes] = set()
        for word in words:
            breaks = (part.count("\n") for part in self._distinct_text.split(word)[:-1])
            shapes.update(map(self._distinct.__getitem__, accumulate(breaks)))
        if not shapes:
            return []
        return list(compress(count(), map(shapes.__contains__, self._shapes)))

    def _listed_source(self) -> set[int]:
        """The source lines that Python and pytest show in a traceback."""
        listed: set[int] = set()
        for index in self._having("def ", 'file "'):
            lines = self._lines
            if index in listed or index + 1 == len(lines):
                continue
            body = body_of(lines[index])
            if body.startswith(("    def ", "    async def ")):
                listed.update(_indented_after(lines, index))
            elif 'file "' in body and _indentation(body_of(lines[index + 1])) > _indentation(body):
                listed.add(index + 1)
        return listed

    def _explained_comparisons(self) -> set[int]:
        """The lines in which pytest and unittest show how two values differ."""
        explained: set[int] = set()
        for start in self._having("assert ", " element "):
            statement = ""
            if start not in explained:
                statement = statement_of(self._lines[start])
            if statement.startswith(("first differing element ", "first extra element ")):
                explained.update((start + 1, start + 2))
            elif statement.startswith(("assert ", "assertionerror: assert ")) or " - assert" in statement:
                explained.update(_deeper_than(self._lines, start))
        return explained

    def _handled_errors(self) -> dict[int, str]:
        if not (markers := self._having(_HANDLING)):
            return {}
        lines = self._lines
        handled = {}
        for marker, end in zip(markers, [*markers[1:], len(lines)], strict=False):
            raised = next(filter(None, (_exception_on(lines[index]) for index in range(marker + 1, end))), "")
            for index in range(marker - 1, max(-1, marker - _LONGEST_MESSAGE), -1):
                handled[index] = raised
                if _exception_on(lines[index]) or _HANDLING in lines[index]:
                    break
        return handled


def _indented_after(lines: list[str], start: int) -> Iterator[int]:
    for index in range(start + 1, len(lines)):
        body = body_of(lines[index])
        if body.strip() and not body.startswith(("    ", ">   ")):
            return
        yield index


def _deeper_than(lines: list[str], start: int) -> Iterator[int]:
    margin = body_of(lines[start]).startswith("e ")
    # A source line explains nothing; what is indented below it belongs to a traceback.
    if not margin and body_of(lines[start]).startswith((" ", ">")):
        return
    depth = _indentation(body_of(lines[start])[margin:])
    for index in range(start + 1, len(lines)):
        body = body_of(lines[index])[margin:]
        if not body or (body.strip() and _indentation(body) <= depth):
            return
        yield index


def _indentation(body: str) -> int:
    return len(body) - len(body.lstrip(" |"))


def _exception_on(line: str) -> str:
    if "error" not in line and "exception" not in line and "assert " not in line:
        return ""
    statement = statement_of(line)
    failed_assert = statement.startswith("assert ") and body_of(line).startswith("e ")
    if failed_assert:
        return "assertionerror"
    return exception_named(statement)


class Prefixes:
    """What a log puts before its lines, learned from the log itself.

    A prefix is kept as its shape: in lower case, with a 0 for each number.
    """

    def __init__(self) -> None:
        self._shapes: list[str] = []
        self._regex: re.Pattern[str] | None = None
        self._lessons_left = _FIRST_LESSONS
        self._seen: set[int] = set()

    def begin_block(self) -> None:
        self._lessons_left += _LESSONS_PER_BLOCK
        self._seen.clear()

    def learn(self, lines: list[str], index: int) -> None:
        """Look at one line and its neighbours."""
        if not self._lessons_left or index in self._seen:
            return
        self._lessons_left -= 1
        self._seen.update(range(index, index + _NEIGHBOURS // 2))
        near = [_shape(line) for line in lines[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS]]
        found = dict.fromkeys([*map(_before_landmark, near), *_shared(near), _before_all(near)])
        # The usual prefixes are known without any lesson.
        new = [shape for shape in found if shape not in self._shapes and body_of(shape).strip()]
        if new:
            self._shapes = [*self._shapes, *new][-_MOST_PREFIXES:]
            longest_first = sorted(self._shapes, key=len, reverse=True)
            self._regex = re.compile(f"\n(?:{'|'.join(map(_pattern, longest_first))})", re.MULTILINE)

    def remove(self, text: str) -> str:
        """From each line of a text in lower case."""
        if self._regex:
            return self._regex.sub("\n", f"\n{text}")[1:]
        return text


def without_names(prefix: str) -> str:
    """With names blanked out, since a job's "GPU" or "test" says nothing about its lines."""
    return re.sub(_NAME, lambda name: " " * len(name[0]), prefix)


def _shape(line: str) -> str:
    return re.sub(r"(?:(?<=[\[( ]) (?=\d))?\d+", "0", line[:_LONGEST_PREFIX].lower())


def _pattern(shape: str) -> str:
    # Numbers are padded to a width, and an empty line may have lost its last space.
    pattern = re.escape(shape.removesuffix(" ")).replace("0", r" *\d+")
    if shape.endswith(" "):
        return f"{pattern}(?: |$)"
    return pattern


def _before_landmark(line: str) -> str:
    landmark = re.search(_LANDMARK, line)
    return _as_prefix(line[: landmark.start()] if landmark else "")


def _before_all(lines: list[str]) -> str:
    """The words with which every line begins, if there are enough lines to tell."""
    distinct = list(set(filter(None, lines)))
    common = ""
    if len(distinct) >= _FEWEST_ALIKE:
        common = _shared_start(distinct)
    head = re.split(_LANDMARK, common[: common.rfind(" ") + 1])[0]
    if re.search("^ |error|fail", head) or _says_something(f"{head}x") or is_talked_about(head):
        return ""
    return _as_prefix(head)


def _as_prefix(head: str) -> str:
    # Indentation comes in pairs of spaces, so an odd space is the prefix's.
    prefix = head.rstrip(" ") + " " * ((len(head) - len(head.rstrip(" "))) % 2)
    if _says_something(prefix):
        return ""
    return prefix


def _shared(lines: list[str]) -> Iterator[str]:
    """The fields with which at least half of the lines begin: the first, the first two, and so on."""
    ordered = sorted(set(filter(None, lines)))
    quarter = len(ordered) // 4
    if len(ordered) < 2:
        return
    common = _shared_start([ordered[quarter], ordered[-1 - quarter]])
    end = len(common) - len(body_of(common))
    while (field := re.match(_FIELD, common[end:])) and not field[0].startswith(("  ", "e  ")):
        if _says_something(field[0]) or re.search("error|fail", field[0]):
            return
        end += field.end()
        if common.count("(", 0, end) + common.count("[", 0, end) == sum(map(common[:end].count, ")]")):
            yield common[:end]


def _says_something(text: str) -> bool:
    statement = statement_of(text)
    return bool(exception_named(statement)) or is_mention(statement) or "\\n" in text


def _shared_start(texts: list[str]) -> str:
    """As `os.path.commonprefix`, which Python 3.15 deprecates."""
    first = min(texts, default="")
    last = max(texts, default="")
    return first[: next((at for at, letter in enumerate(first) if letter != last[at]), len(first))]
