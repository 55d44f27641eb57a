"""Keep secrets out of records, which CI systems publish as artifacts."""

import re
from collections.abc import Mapping
from dataclasses import replace

from pytest_gpuflaky.gpu.environment import looks_secret
from pytest_gpuflaky.gpu.model import Environment
from pytest_gpuflaky.records.model import ProcessOrder, RunRecord, TestRecord
from pytest_gpuflaky.retry.attempt import Attempt, SourceLine

MASK = "***"
# Shorter values, such as TOKEN_COUNT=1, would blank out ordinary text.
SHORTEST_SECRET = 6

_URL_LOGIN = r"(?<=://)[^\s/@'\"]{1,512}(?=@)"
_KNOWN_TOKENS = (
    r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|hf_[A-Za-z0-9]{30,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|xox[abprs]-[\w-]{20,}|sk-[\w-]{32,}|nvapi-[\w-]{32,}|pypi-[\w-]{50,})"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
)
_ASSIGNMENT = r"""(?<![\w-])([\w-]{1,80})(=|['"]?(?:: ?| ?= ?)['"])(?=([^\s'"&,;)]{8,512}))"""


class Redactor:
    def __init__(self, *environs: Mapping[str, str]) -> None:
        values = {value for environ in environs for name, value in environ.items() if looks_secret(name)}
        # A traceback shows a value as its repr, and a key that spans lines one line at a time.
        forms = {form.strip() for value in values for form in (repr(value)[1:-1], *value.splitlines())}
        self._secrets = sorted(
            (form for form in forms if len(form) >= SHORTEST_SECRET), key=len, reverse=True
        )

    def text(self, text: str) -> str:
        if not text:
            return text
        return _mask_assignments(re.sub(f"{_URL_LOGIN}|{_KNOWN_TOKENS}", MASK, self._values(text)))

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

    def nodeid(self, nodeid: str) -> str:
        """Only parameters can hold a secret. PASSWORD=postgres must not rename test_postgres.py."""
        name, bracket, parameters = nodeid.partition("[")
        return name + bracket + self._values(parameters)

    def _values(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def _process(self, process: ProcessOrder) -> ProcessOrder:
        joined = "\n".join(process.nodeids) if self._secrets else ""
        if not any(secret in joined for secret in self._secrets):
            return process
        return replace(process, nodeids=[self.nodeid(nodeid) for nodeid in process.nodeids])

    def _environment(self, environment: Environment) -> Environment:
        variables = environment.variables.items()
        return replace(
            environment,
            variables={name: self.text(value) for name, value in variables if not looks_secret(name)},
        )

    def _test(self, test: TestRecord) -> TestRecord:
        name, note = test.nodeid.partition("[")[0] or " ", test.quarantine
        return replace(
            test,
            nodeid=self.nodeid(test.nodeid),
            reproduce=test.reproduce and name.join(map(self.text, test.reproduce.split(name))),
            attempts=tuple(map(self._attempt, test.attempts)),
            cause=self.text(test.cause),
            quarantine=note and replace(note, test=self.nodeid(note.test), reason=self.text(note.reason)),
            location=self._line(test.location),
        )

    def _attempt(self, attempt: Attempt) -> Attempt:
        error = attempt.error
        return replace(
            attempt,
            error=error
            and replace(error, message=self.text(error.message), signature=self._values(error.signature)),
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


def _mask_assignments(text: str) -> str:
    """Catch what this process's environment cannot: secrets of other machines, files and locals."""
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
        if is_data and found.start() >= position and looks_secret(name.replace("-", "_")):
            pieces += [text[position : found.start(3)], MASK]
            position = found.end(3)
    return "".join([*pieces, text[position:]])
