"""Keep secrets out of records, which CI systems publish as artifacts."""

import re
from collections.abc import Mapping
from dataclasses import replace

from pytest_gpuflaky.gpu.environment import looks_secret
from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.records.model import (
    Attempt,
    ProcessOrder,
    QuarantineNote,
    RunRecord,
    SourceLine,
    TestRecord,
)

MASK = "***"
# Shorter values, such as TOKEN_COUNT=1, would blank out ordinary text.
SHORTEST_SECRET = 6
LONG_SECRET = 12

_URL_LOGIN = r"(?<=://)[^\s/@'\"]{1,512}(?=@)"
_KNOWN_TOKENS = (
    r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|hf_[A-Za-z0-9]{30,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|xox[abprs]-[\w-]{20,}|sk-[\w-]{32,}|nvapi-[\w-]{32,}|pypi-[\w-]{50,})"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
)
_ASSIGNMENT = r"""(?<![\w-])([\w-]{1,80})(=|['"]?(?:: ?| {0,16}= ?)['"])(?=([^\s'"&,;)]{8,512}))"""


class Redactor:
    def __init__(self, *environs: Mapping[str, str]) -> None:
        values = {value for environ in environs for name, value in environ.items() if looks_secret(name)}
        # A traceback shows a value as its repr, and a key that spans lines one line at a time.
        forms = {form.strip() for value in values for form in (repr(value)[1:-1], *value.splitlines())}
        self._secrets = sorted(
            (form for form in forms if len(form) >= SHORTEST_SECRET), key=len, reverse=True
        )
        # MAX_TOKENS=131072 or AUTH=default must not rename a test, which would then lose its history.
        self._distinctive = [
            s for s in self._secrets if len(s) >= LONG_SECRET or not (s.isalpha() or s.isdigit())
        ]

    def text(self, text: str) -> str:
        return text and _mask_patterns(_mask(text, self._secrets))

    def record(self, record: RunRecord) -> RunRecord:
        return replace(
            record,
            tests=[self._test(test) for test in record.tests],
            environment=self._environment(record.environment),
            worker_environments={
                worker: self._environment(found) for worker, found in record.worker_environments.items()
            },
            processes=[self._process(process) for process in record.processes],
            notices=[replace(notice, text=self.text(notice.text)) for notice in record.notices],
        )

    def _nodeid(self, nodeid: str) -> str:
        name, bracket, parameters = nodeid.partition("[")
        return name + bracket + _mask(parameters, self._distinctive)

    def _process(self, process: ProcessOrder) -> ProcessOrder:
        joined = "\n".join(process.nodeids) if self._distinctive else ""
        if not any(secret in joined for secret in self._distinctive):
            return process
        return replace(process, nodeids=list(map(self._nodeid, process.nodeids)))

    def _environment(self, environment: Environment) -> Environment:
        variables = environment.variables.items()
        return replace(
            environment,
            variables={name: self.text(value) for name, value in variables if not looks_secret(name)},
        )

    def _test(self, test: TestRecord) -> TestRecord:
        return replace(
            test,
            nodeid=self._nodeid(test.nodeid),
            reproduce=test.reproduce and _mask_patterns(_mask(test.reproduce, self._distinctive)),
            attempts=tuple(map(self._attempt, test.attempts)),
            cause=self.text(test.cause),
            issue=test.issue and self.text(test.issue),
            quarantine=test.quarantine and self._note(test.quarantine),
            location=self._line(test.location),
        )

    def _note(self, note: QuarantineNote) -> QuarantineNote:
        return replace(
            note,
            test=self._nodeid(note.test),
            reason=self.text(note.reason),
            issue=note.issue and self.text(note.issue),
            when=_mask(note.when, self._secrets),
        )

    def _attempt(self, attempt: Attempt) -> Attempt:
        error = attempt.error
        return replace(
            attempt,
            error=error
            and replace(
                error, message=self.text(error.message), signature=_mask(error.signature, self._distinctive)
            ),
            message=self.text(attempt.message),
            traceback=self.text(attempt.traceback),
            blamed=self._line(attempt.blamed),
            health=tuple(map(self.text, attempt.health)),
        )

    def _line(self, line: SourceLine | None) -> SourceLine | None:
        return line and replace(line, text=self.text(line.text))


def redact(text: str, environ: Mapping[str, str]) -> str:
    """Mask the values of secret variables, logins in URLs, known kinds of token and `password="..."`."""
    return Redactor(environ).text(text)


def _mask(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def _mask_patterns(text: str) -> str:
    """Catch what this process's environment cannot: secrets of other machines, files and locals."""
    text = re.sub(f"{_URL_LOGIN}|{_KNOWN_TOKENS}", MASK, text)
    pieces, position = [], 0
    for found in re.finditer(_ASSIGNMENT, text):
        name, separator, _ = found.groups()
        # An unquoted `token=next_token` is source code, unless it is a variable, a flag or part of a URL.
        is_data = (
            separator != "="
            or name.isupper()
            or name[0] == "-"
            or text.endswith(("?", "&"), 0, found.start())
        )
        if is_data and found.start() >= position and _names_secret(name):
            pieces += [text[position : found.start(3)], MASK]
            position = found.end(3)
    return "".join([*pieces, text[position:]])


def _names_secret(name: str) -> bool:
    # `KeyError: 'mask'` names an exception, and `key="query_states"` a dictionary's key.
    return looks_secret(name) and not name.endswith("Error") and name not in ("key", "keys")
