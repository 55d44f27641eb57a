"""Tell a line that reports an error from one that only mentions it. All text here is in lower case."""

import re

# What CI systems, launchers and loggers put before a line.
_PREFIX = re.compile(
    r"(?:[^\t]{1,80}\t[^\t]{1,80}\t(?=\d))?"
    r"(?: ?(?:\[[^\]]{0,60}\](?:<std\w+>)?:?|\([^()]{0,60}pid=[^()]{0,60}\)|#?\d[\d:.,tz/+-]*(?= |$)"
    r"|(?:error|warning|info)(?= \d)|[\w.-]{1,40} +\|(?= ))){0,8}"
)
_EXCEPTION = re.compile(r"([\w.]*(?:error|exception|failed)\w*)(?:\(\w+\))?(?::(?!:)|$)")
_CODE = re.compile(
    r"(?:raise|assert|elif|def|class|import|except|throw|yield|lambda) |[#@\"'+?]|//|/?\* |- "
    r"|(?:if|for|while|with|case|else)\b.*[:{;)]$|return [^ ]+(?:$|[(,])|from \S+ import "
    r"|(?:[\w.*\[\]]+,? +){1,3}[+|]?= |(?:match|reason|msg)=|(?:\w+\.)*(?:assert\w+|print|printf)\("
)
_OPEN_QUOTE = re.compile(r"(?:[(\[,=]|\bin) ?[rfb]{0,2}(?:\"[^\"]*|'[^']*)$")

# Exceptions and compilers that quote a name which they could not find.
_ABOUT_NAMES = ("keyerror", "attributeerror", "nameerror", "syntaxerror", "filenotfounderror", "typeerror")
_MENTIONS = (
    "cannot import name", "undefined symbol", "is undefined", "undeclared", "not declared", "is deprecated",
    "did not raise", "not raised", "regex pattern", "' does not match", '" does not match', "' not found in",
    '" not found in', "unexpectedly found in", "returned non-zero exit status", "' died with <signals",
    "invalid literal for", "could not convert string", "gpu quarantine:",
)  # fmt: skip
_MENTION_STARTS = (
    "regex:", "input:", "expected", "actual", "obtained:", "pattern '", "skipped", "xfail", "xpass", "passed",
    "search for `", "$ ", "gpuflaky ", "grep ", "echo ",
)  # fmt: skip
_LEAD_INS = (
    "no", "not", "without", "avoid", "avoids", "prevent", "prevents", "fix", "fixes", "fixed", "expect",
    "expects", "expected", "expecting", "simulate", "simulated", "simulating", "if", "case", "==", "!=",
    "see", "about", "workaround", "potential", "possible", "cause", "zero",
)  # fmt: skip
_HANDLED = (
    "falling back", "fall back", "fallback to", "retrying", "will retry", "recovered", " handled", "ignoring",
    "harmless", "be ignored", "not a failure", "skipping", "as expected", "continuing", "trying again",
)  # fmt: skip


def body_of(line: str) -> str:
    """The line without its time stamps and rank prefixes, but with its own indentation."""
    prefix = _PREFIX.match(line)
    return line[prefix.end() :].removeprefix(" ") if prefix and prefix.end() else line


def statement_of(line: str) -> str:
    """The line without any prefix, indentation, or the margin that pytest or an exception group adds."""
    text = body_of(line).strip()
    return text[2:].lstrip() if text.startswith(("e  ", "| ", "> ")) else text


def exception_named(statement: str) -> str:
    """The exception's type, if this is the line of a traceback that names one."""
    found = _EXCEPTION.match(statement)
    return found[1] if found and found[1] not in ("error", "failed") else ""


def is_mention(statement: str) -> bool:
    """Whether the line is source code, a variable, a comparison or a test's name."""
    if statement.startswith("failed ") and " - " in statement:  # pytest's short summary
        statement = statement.partition(" - ")[2]
    elif "::test" in statement and not exception_named(statement):
        return True
    exception = exception_named(statement)
    if exception.endswith(_ABOUT_NAMES) or any(words in statement for words in _MENTIONS):
        return True
    if exception == "assertionerror":
        statement = statement.partition(":")[2].lstrip()
        if " != " in statement.partition(" : ")[0]:
            return True
    elif exception:
        return False
    if statement.startswith("assert ") and _expects_success(statement):
        return False
    return statement.startswith(_MENTION_STARTS) or bool(_CODE.match(statement))


def _expects_success(statement: str) -> bool:
    """With cuda-python, `assert status == CUDA_SUCCESS` is how an error is raised."""
    actual, _, expected = statement.partition(" == ")
    return actual.startswith("assert <") and (expected == "0" or expected.endswith("success: 0>"))


def is_quoted(before: str) -> bool:
    """Whether the text that follows `before` is a string literal, or the subject of a sentence."""
    words = before.split()[-3:]
    while words and words[-1] in ("a", "an", "the", "any"):
        words.pop()
    if words and words[-1] in _LEAD_INS and before.endswith(" "):
        return True
    quote = _OPEN_QUOTE.search(before) if "'" in before or '"' in before else None
    return bool(quote) and not before[: quote.start() if quote else 0].rstrip(": ").endswith(
        ("error", "exception")
    )


def is_handled(statement: str) -> bool:
    """Whether the line says that the program dealt with the error and went on."""
    if exception_named(statement):
        return False
    if "warning: " in statement and re.search(r"[a-z]warning: (?!cuda initialization)", statement):
        return True
    return says_it_went_on(statement)


def says_it_went_on(line: str) -> bool:
    return any(words in line for words in _HANDLED)
