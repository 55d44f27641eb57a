"""Keep secrets out of everything that is stored or published.

A record is masked when it is made, and again when it is read: an older release, or another machine, may
have known less. The patterns at the end recognise what no variable of this process gives away.
"""

import operator
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache, lru_cache
from itertools import chain, filterfalse, pairwise
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

from pytest_gpuflaky.support import nodeids
from pytest_gpuflaky.support.nodeids import MASK, TAG_PATTERN

# Shorter values, such as TOKEN_COUNT=1, would blank out ordinary text.
SHORTEST_SECRET = 6
LONG_SECRET = 12

Record = TypeVar("Record")

_MOST_REMEMBERED = 200_000
# Passwords that a service comes with. They are no secret, and are common words in test ids.
_DEFAULT_PASSWORDS = frozenset({"postgres", "password", "secret", "default", "example", "testing"})
# Neither prose nor the name of a variable or a key.
_VALUE = r"(?![A-Z_]+$|[a-z_]+$)\S{8,512}"
_CUT = r"( ?\[?(?:\.\.\.|…)\]? ?)"

# How a record's fields are masked, by their names. Any other is masked as text, so a new field is safe.
_OUR_WORDS = frozenset(
    {"outcome", "outcomes", "verdict", "standing", "kind", "rung", "ending", "found_in", "phase", "level"}
    | {"mode", "quarantined", "source", "category", "expires", "run_id", "started_at", "runner", "packages"}
)
_NUMBERS = (bool, int, float, int | None, float | None, bool | None)
_TEST_IDS = frozenset({"nodeid", "nodeids", "test", "culprits", "family", "gaps", "by"})
# These link runs together, so a variable that only one machine has must not change them.
_LINKS = frozenset(
    {"launch_id", "path", "host", "worker", "platform", "machine", "python", "commit", "branch"}
    | {"default_branch", "gpu", "uuid", "compute_capability", "driver", "cuda", "name"}
)


class Redactor:
    """Masks the secrets of the environments that it has been shown, and those that patterns recognise.

    Each kind of string has its method, since each must stay usable: an id names the same test, a command
    can be pasted, and a signature groups the same failures.
    """

    def __init__(self, *environs: Mapping[str, str]) -> None:
        self._variables: set[tuple[str, str]] = set()
        self._secrets: list[str] = []
        """Longest first, as one may hold another."""
        self._distinctive: list[str] = []
        """Those that are too odd to stand in a name by chance, as `MAX_AUTH_TRIES=131072` could."""
        self._masked: dict[tuple[str, str], str] = {}
        """By field and text. A history repeats itself, run after run."""
        self._clean_ids: set[str] = set()
        self._real_ids: dict[str, str] = {}
        self.add(*environs)

    def add(self, *environs: Mapping[str, str]) -> None:
        news = {variable for environ in environs for variable in environ.items()} - self._variables
        self._variables |= news
        secrets = set(self._secrets)
        distinctive = set(self._distinctive)
        for name, value in news:
            for secret in _secrets_of(name, value):
                forms = _forms(secret)
                secrets |= forms
                distinctive |= {form for form in forms if _is_distinctive(name, form)}
        if (len(secrets), len(distinctive)) != (len(self._secrets), len(self._distinctive)):
            self._secrets = _longest_first(secrets)
            self._distinctive = _longest_first(distinctive)
            self._masked.clear()
            self._clean_ids.clear()

    def text(self, text: str) -> str:
        return text and mask_patterns(_mask_with_cuts(text, self._secrets))

    def test_id(self, nodeid: str) -> str:
        """An id that holds no secret, and whose `nodeids.identity` is the same."""
        function, case = nodeids.split_case(nodeid)
        if not case:
            return nodeid
        closing = ""
        if case.startswith("[") and "]" in case:
            closing = case[case.rfind("]") :]
        untagged = nodeids.without_tag(case.removesuffix(closing))
        masked = self._name(untagged)
        if masked == untagged:
            return nodeid
        _, tag = nodeids.identity(nodeid)
        masked_id = function + masked.replace(MASK, f"{MASK}~{tag}", 1) + closing
        self._real_ids.setdefault(masked_id, nodeid)
        return masked_id

    def real_id(self, nodeid: str) -> str:
        """Undo `test_id`, to find a test in its runner's own files. Never publish the result."""
        return self._real_ids.get(nodeid, nodeid)

    def command(self, line: str) -> str:
        """A shell command, which is still one afterwards."""
        try:
            words = shlex.split(line)
        except ValueError:
            return self._name(line)
        masked = [self._word(previous, word) for previous, word in pairwise(["", *words])]
        if masked != words:
            line = " ".join(map(_quote, masked))
        # Some secrets are known only by the words around them, as in `sshpass -p x`.
        return mask_patterns(line)

    def test_ids(self, ids: Iterable[str]) -> set[str]:
        return {self._field("nodeids", nodeid) for nodeid in ids}

    def record(self, record: Record, order_is_clean: bool = False) -> Record:
        """A run record, or any other dataclass whose fields are named as a record's are.

        `order_is_clean` says that its processes' `nodeids`, which are most of it, are known to need no mask.
        """
        is_clean = (lambda ids: True) if order_is_clean else self._clean_ids.issuperset
        masked: Record = _rewrite("record", record, self._field, is_clean)
        return masked

    def _field(self, name: str, text: str) -> str:
        masked = self._masked.get((name, text))
        if masked is None:
            if len(self._masked) > _MOST_REMEMBERED:
                self._masked.clear()
            masked = self._masked[name, text] = self._method_for(name)(text)
            if name == "nodeids" and masked == text:
                self._clean_ids.add(text)
        return masked

    def _method_for(self, field: str) -> Callable[[str], str]:
        if field in _TEST_IDS:
            return self.test_id
        if field in _LINKS:
            return mask_patterns
        if field == "reproduce":
            return self.command
        if field == "signature":
            return self._signature
        if field in ("when", "ci_job_url"):
            return self._name
        return self.text

    def _name(self, text: str) -> str:
        """For what must stay recognisable: only whole secrets, and none that is an everyday word."""
        for secret in self._distinctive:
            text = text.replace(secret, MASK)
        return text and mask_patterns(text)

    def _signature(self, signature: str) -> str:
        # Before 0.3.0 a login could survive in one, with N for the `//user` that would give it away.
        return self._name(re.sub(r"(?<=[a-z]:N):\S{1,1024}@", f"{MASK}@", signature))

    def _word(self, previous: str, word: str) -> str:
        name, equals, value = word.partition("=")
        if "=" not in previous and is_secret_option(previous, word):
            return MASK
        if equals and (is_secret_option(name, value) or (name.isidentifier() and is_surely_secret(name))):
            return f"{name}={MASK}"
        if re.match(r"[^\s=]+::\w+(?:::\w+)*\[", word):
            return nodeids.selectable(self.test_id(word))
        return self._name(word)


_OF_THIS_PROCESS = Redactor()


def redactor(*environs: Mapping[str, str]) -> Redactor:
    """This process's one. It keeps every secret that it has been shown, with those of its own start."""
    _OF_THIS_PROCESS.add(os.environ, _as_variables(tuple(sys.argv)), *environs)
    return _OF_THIS_PROCESS


class Spellings:
    """Gives a test one id in all the records that pass through it, the one that it had first.

    A machine masks what its own variables hold, so two may spell one test differently.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._seen_selections: set[int] = set()
        """For each run that had no new test, the sum of its ids' hashes."""
        self._first: dict[tuple[str, str], str] = {}
        """By identity, for those functions of which some case is masked."""
        self._masked_functions: set[str] = set()
        self._aliases: dict[str, str] = {}

    def unseen(self, orders: Sequence[Sequence[str]]) -> set[str]:
        """Those ids in the processes' lists that `unify` has not been given yet."""
        # Most runs have the tests of an earlier one, and a sum is far quicker than looking each up.
        selection = sum(sum(map(hash, order)) for order in orders)
        if selection in self._seen_selections:
            return set()
        news = set(filterfalse(self._seen.__contains__, chain.from_iterable(orders)))
        if not news:
            self._seen_selections.add(selection)
        return news

    def unify(self, record: Record, ids: Iterable[str]) -> Record:
        """`ids` are those of the tests that the record's run executed. Any seen before may be left out."""
        news = set(filterfalse(self._seen.__contains__, ids))
        masked = {nodeids.split_case(nodeid)[0] for nodeid in news if nodeids.tag_in(nodeid)}
        if functions := tuple(masked - self._masked_functions):
            self._masked_functions |= masked
            self._register(nodeid for nodeid in self._seen if nodeid.startswith(functions))
        if self._masked_functions:
            self._register(news)
        self._seen |= news
        if not self._aliases:
            return record
        unified: Record = _rewrite("record", record, self._field, self._aliases.keys().isdisjoint)
        return unified

    def _register(self, ids: Iterable[str]) -> None:
        for nodeid in sorted(ids):
            if nodeids.split_case(nodeid)[0] in self._masked_functions:
                first = self._first.setdefault(nodeids.identity(nodeid), nodeid)
                if first != nodeid:
                    self._aliases[nodeid] = first

    def _field(self, name: str, text: str) -> str:
        if name in _TEST_IDS:
            return self._aliases.get(text, text)
        return text


def _rewrite(
    name: str, value: Any, change: Callable[[str, str], str], is_clean: Callable[[Iterable[str]], bool]
) -> Any:
    """Apply `change` to each string, with the name of its field. What it leaves alone is not copied.

    `is_clean` tells at once that a list of `nodeids` needs no change.
    """
    kind: type = type(value)
    if kind is list or kind is tuple:
        if name == "nodeids" and is_clean(value):  # They are most of a record.
            return value
        parts = [_rewrite(name, part, change, is_clean) for part in value]
        if all(map(operator.is_, parts, value)):
            return value
        return kind(parts)
    if isinstance(value, str):
        text = change(name, value)
        return value if text == value else text
    if kind is dict:
        table = {
            change(name, key): _rewrite(name, part, change, is_clean)
            for key, part in value.items()
            if not looks_secret(key)
        }
        return value if table == value else table
    changes = {}
    for field in _fields_with_text(kind):
        old = getattr(value, field)
        if not old:
            continue
        if not isinstance(old, str):
            new = _rewrite(field, old, change, is_clean)
            if new is not old:
                changes[field] = new
        elif field in ("was", "now") and old != MASK and is_secret(value.name, old):
            # A setting's values have their name in the field beside them.
            changes[field] = MASK
        elif (text := change(field, old)) != old:
            changes[field] = text
    if changes:
        return replace(value, **changes)
    return value


@cache
def _fields_with_text(kind: type) -> tuple[str, ...]:
    if is_dataclass(kind):
        own = fields(kind)
    else:
        own = ()
    return tuple(field.name for field in own if field.name not in _OUR_WORDS and field.type not in _NUMBERS)


def _secrets_of(name: str, value: str) -> Iterator[str]:
    """A variable's value if its name says so, and what it holds, such as the password in DATABASE_URL."""
    if is_secret(name, value):
        yield value
    for start, end in find_secrets(value):
        found = value[start:end]
        if value.endswith("://", 0, start):
            password = found.partition(":")[2] or found
            yield from {text for text in (password, unquote(password)) if _is_distinctive("", text)}
        elif not reads_as_words(found):
            yield found


def _forms(secret: str) -> set[str]:
    """A traceback shows a value as its repr, a test id and a URL escaped, and a log one line at a time."""
    if len(secret) < SHORTEST_SECRET:
        return set()
    encoded = secret.encode(errors="replace")
    forms = [repr(secret)[1:-1], secret.encode("unicode_escape").decode(), quote(encoded, safe="")]
    forms += [quote_plus(encoded), *secret.splitlines()]
    return {form.strip() for form in forms if len(form.strip()) >= SHORTEST_SECRET}


def _is_distinctive(name: str, secret: str) -> bool:
    if is_surely_secret(name):
        return secret.lower() not in _DEFAULT_PASSWORDS
    return len(secret) >= LONG_SECRET or not (secret.isalpha() or secret.isdigit())


def _longest_first(secrets: Iterable[str]) -> list[str]:
    return sorted(secrets, key=lambda secret: (-len(secret), secret))


@lru_cache(maxsize=1)
def _as_variables(arguments: tuple[str, ...]) -> dict[str, str]:
    """What a command line was given may come up bare in a message, as a variable's value may."""
    variables = {}
    for position, (previous, word) in enumerate(pairwise(arguments)):
        if word.startswith("--") and "=" in word:
            flag, value = word.split("=", 1)
        else:
            flag, value = (previous, word)
        if "=" not in flag and is_secret_option(flag, value):
            variables[f"{position}{flag}"] = value
        elif find_secrets(value):
            variables[str(position)] = value
    return variables


def _quote(word: str) -> str:
    """With its name in quotes too, an assignment would be taken for the program."""
    if assignment := re.fullmatch(r"(\w+=)(.*)", word, re.DOTALL | re.ASCII):
        return assignment[1] + shlex.quote(assignment[2])
    return shlex.quote(word)


def _mask_with_cuts(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
        if secret[:SHORTEST_SECRET] in text or secret[-SHORTEST_SECRET:] in text:
            text = "".join(_mask_ends(piece, secret) for piece in re.split(_CUT, text))
    return text


def _mask_ends(piece: str, secret: str) -> str:
    """What a cut has left of a secret, as in pytest's `'start...end'`."""
    for length in range(min(len(secret), len(piece)), SHORTEST_SECRET - 1, -1):
        if piece.endswith(secret[:length]):
            piece = piece[:-length] + MASK
        if piece.startswith(secret[-length:]):
            piece = MASK + piece[length:]
    return piece


def passing_secrets(exception: BaseException | None) -> dict[str, str]:
    """A variable that a `with` block or a decorator has set is gone by the time that its test has failed.

    So where the failing code names a secret variable, any word that it holds may have been the value.
    These are guesses: give them to a `Redactor` of their own, so that they mask nothing but this failure.
    """
    if exception is None:
        return {}
    found: list[tuple[str, str]] = []
    for frame, _ in traceback.walk_tb(exception.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "<module>" or module.startswith(("_pytest.", "pluggy.")):
            continue
        constants = _strings(frame.f_code.co_consts)
        held = dict(frame.f_locals)
        if type(held.get("self")).__name__ == "_patch_dict":  # mock.patch.dict, as a decorator.
            found += [pair for pair in held["self"].values.items() if len(_strings(pair)) == 2]
        elif name := next((text for text in constants if text.isupper() and looks_secret(text)), None):
            words = [*constants, *_strings(held.values())]
            found += [(name, word) for word in words if re.fullmatch(_VALUE, word)]
    return {f"{position}_{name}": value for position, (name, value) in enumerate(found)}


def _strings(values: Iterable[object]) -> list[str]:
    parts = (part for value in values for part in (value if type(value) is tuple else [value]))
    return [part for part in parts if type(part) is str]


# Recognise a secret by its name or by its spelling. Pure: the answer is the same on every machine. The tests
# of a language model are full of tokens and keys that are no secret. So names come in two grades. What
# follows `password` or `api_key` is always taken, and what follows `token` or `key` only if it looks like
# data.

# Names are compared in upper case, with `_` between their words.
_MAYBE_SECRET = (
    r"TOKEN(?!IZER)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|PRIVATE|COOKIE|WEBHOOK|BEARER|AUTH(?!OR(?!I[SZ]))"
    r"|ACCESS_?SIGNATURE|SESS(?:ION)?ID"
    r"|(?:KEYS?|(?<![A-Z])(?:PASS|PAT|PW|JWT|DSN|CREDS?|SIGNATURE)|_PWD)(?![A-Z])"
)
_SURELY_SECRET = (
    r"(?:PASSW(?:OR)?D|PASSPHRASE|_PWD|SECRET|AUTHORI[SZ]ATION|COOKIE"
    r"|(?:API|ACCESS|PRIVATE|SECRET|ACCOUNT|SUBSCRIPTION)_?KEY"
    r"|(?:ACCESS|AUTH|API|REFRESH|SESSION|SECURITY|PRIVATE|BEARER|JOB|BOT|HF|HUB|GH|LAB)_?TOKEN)$"
)
# A model's own tokens, and keys under which something is looked up.
_EVERYDAY = (
    r"(?:^|_)(?:(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK|NEXT|STOP|PER)_TOKEN|TOKEN_IDS?|(?:MAX|MIN|NUM|NEW)_TOKENS"
    r"|(?:MODEL|CACHE|CONFIG|DATASET|MATRIX|JOB|TASK|SUITE|SHARD|SORT|PARTITION|PROJECT)_KEY)$"
)
# One piece of a name such as Qwen2.5-7B-Instruct, bfloat16 or mixtral-8x7b.
_PLAIN_PIECE = r"(?:[A-Z]?[a-z]{1,12}|[A-Z]{1,8})?(?:\d{1,6}(?:x\d{1,4})?[A-Za-z]?)?"
_CODE = r"[a-z_][\w.]*[(\[]|(?:self|cls|args|config|settings)\.|\{\w+\}|\$\{?[A-Z_]+\b|(?:None|True|False)\b"
_PROSE = frozenset({"is", "was", "must", "and", "or", "not", "to", "for", "the", "a", "str", "required"})

_NAME_AND_SEPARATOR = (
    r"(?<![\w-])(?P<name>[\w-]{1,80})"
    r"""(?P<separator>(?:\\?['"]\]?)?[ \t]{0,16}(?:==|=>|=|:(?!:))[ \t]{0,16}|['"], *|>|%3D| )"""
)
_QUOTED_VALUE = r"""b?(\\?['"])((?:(?!\1)(?:\\.|[^\n])){1,4096})"""
# `&`, `;` and `,` end a value only if another name follows: a password may hold them.
_BARE_VALUE = r"""(?:(?![&;,](?:amp;)?[\w.-]{1,80}[=:]|</|\\+[n'"])[^\s'"]){1,4096}"""
_HEADER_VALUE = r"""[^\n'"]{1,4096}"""
_SCHEME = r"(?i:basic|bearer|token|digest|negotiate|apikey) +"

# In each of these, the last group is the secret. A pattern is tried only on text that holds its cue.
_SPELLINGS = (
    # A password is often pasted into a URL with its `/` and `@` unescaped, so the last `@` ends the login.
    # A dotted host and a port before the `/` are no login, and nor is a container image's tag.
    (
        "://",
        r"""://(?!(?:localhost|[\w-]+\.[\w.-]+):\d+[/'",])"""
        r"""([^/\s:"\[]{0,256}:(?!//)(?:(?!://)[^\s"]){0,1024}|[^/\s'"]{1,512})@(?!sha256:)""",
    ),
    # pytest cuts the middle out of a long value, and with it either the `@` or the `://`.
    ("...", r"""://[\w.-]{0,256}:(?!\d*[/.])([^\s'"@]{1,1024}?)\.\.\."""),
    ("...", r"""(?<=\S)\.\.\.(?!\.)([^\s'"@]{1,256})@\w"""),
    ("=", r"(?i)[?&](?:amp;)?(?:sig|key|hmac|[\w-]{0,40}(?:signature|credential))=([^\s'\"&]{1,4096})"),
    ("@", r"""(?<![\w:/.-])[\w.-]{1,80}:([^\s'":/@]{4,256})@(?!sha256:)(?:tcp\(|[\w.-]{1,256}[:/])"""),
    ("API key", r"\bAPI key(?: provided)?: ((?![a-z]+\b)[\w.*-]{8,})"),
    ("SecretStr", r"""SecretStr\(['"]([^'"\n]+)"""),
    ("redis-cli", r"""redis-cli\b[^\n]{0,200}?[ '"]-a(?:['"], | )['"]?([^\s'"]+)"""),
    ("hooks", r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{16,512})"),
    ("earer ", r"\b[Bb]earer ([\w.~+/=-]{16,}|(?=[a-zA-Z]*\d)[\w.~+/=-]{8,})"),
    ("Basic ", r"\bBasic ((?![A-Z]?[a-z]+\b)[A-Za-z0-9+/]{8,}={0,2})"),
    ("-u", r"""(?<![\w-])(?:-u|-U|--user|--proxy-user)(?:['"], |[ =])['"]?[\w.@-]{1,80}:(?!:)([^\s'"]+)"""),
    ("-p", r"""\b(?:sshpass|login|mysql\w*)\b[^\n]{0,200}?[ '"]-p(?:['"], ['"]| ['"]?)?([^\s'"]+)"""),
    ("uth", r"""(?:\bauth ?= ?|Auth)\(['"][^'"\n]{0,80}['"], ?['"]([^'"\n]+)"""),
    ("PRIVATE KEY", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([\w\s+/=\\]+)"),
)
_KNOWN_TOKEN = re.compile(
    r"\b(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|hf_[A-Za-z0-9]{30,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|xox[abprs]-[\w-]{20,}|sk-[\w-]{32,}|nvapi-[\w-]{32,}|pypi-[\w-]{50,}"
    r"|AIza[\w-]{35}|(?<!-)eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
)
_SEPARATOR = re.compile(r"""[\s%=:/@'">]""")
_NAME_CUES = (
    *("token", "secret", "pass", "cred", "private", "cookie", "webhook", "bearer", "auth", "key"),
    *("pat", "pw", "jwt", "dsn", "signature", "sessid", "sessionid"),
)


def _spelt_alike(name: str) -> str:
    return name.strip("-").upper().replace("-", "_")


@lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    """Whether a variable, an option or a key of this name may hold a secret."""
    return re.search(_MAYBE_SECRET, _spelt_alike(name)) is not None


def is_surely_secret(name: str) -> bool:
    return re.search(_SURELY_SECRET, _spelt_alike(name)) is not None


def is_secret(name: str, value: str) -> bool:
    """`MODEL_KEY=llama-3-8b` is none, but a `MODEL_KEY` of random letters may be an account's."""
    if not looks_secret(name):
        return False
    return not (re.search(_EVERYDAY, _spelt_alike(name)) and reads_as_words(value))


def is_secret_option(flag: str, value: str) -> bool:
    """Stricter than `is_secret`, since the word after `--no-auth` may be the next argument."""
    if not flag.startswith("-") or value.startswith("-") or not is_secret(flag, value):
        return False
    if is_surely_secret(flag) or flag in ("--token", "--pass"):
        return True
    is_login = ":" in value and "::" not in value
    names_its_value = flag.endswith(("key", "token", "credentials"))
    return len(value) >= 8 and (names_its_value or is_login or not reads_as_words(value))


def reads_as_words(value: str) -> bool:
    return all(re.fullmatch(_PLAIN_PIECE, piece) for piece in re.split(r"[\W_]+", value))


def find_secrets(text: str) -> list[tuple[int, int]]:
    """Where each one starts and ends, in order. They may overlap."""
    spans = [found.span() for found in _KNOWN_TOKEN.finditer(text)]
    if not _SEPARATOR.search(text):  # As in most test ids, all of which a healthy run must pay for.
        return spans
    spans += _named_values(text)
    for cue, pattern in _SPELLINGS:
        if cue in text:
            spans += [found.span(found.re.groups) for found in re.finditer(pattern, text)]
    masked = re.compile(f"{re.escape(MASK)}(?:{TAG_PATTERN})?")
    return sorted(span for span in spans if not masked.fullmatch(text, *span))


def mask_patterns(text: str) -> str:
    spans = find_secrets(text)
    if not spans:
        return text
    pieces = []
    position = 0
    for start, end in spans:
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    masked = "".join([*pieces, text[position:]])
    # An error often repeats what it was given, with nothing beside it to say what that is.
    for secret in dict.fromkeys(text[start:end] for start, end in spans[:100]):
        if len(secret) >= 8 and not reads_as_words(secret):
            masked = masked.replace(secret, MASK)
    return masked


def _named_values(text: str) -> Iterator[tuple[int, int]]:
    """As in `password=x`, `'api_key': 'x'`, `X-Api-Key: x`, `--token x` and `['--token', 'x']`."""
    lowered = text.lower()
    if not any(cue in lowered for cue in _NAME_CUES):
        return
    position = 0
    for found in re.finditer(_NAME_AND_SEPARATOR, text):
        name = found["name"]
        # `KeyError: 'mask'` names an exception. ODBC's `Pwd=` is not the shell's `PWD=/folder`.
        if name.lower() == "pwd" and not text.startswith("/", found.end()):
            name = "password"
        if found.start() < position or not looks_secret(name) or name.endswith("Error"):
            continue
        start, end, is_quoted = _value_at(text, found.end(), name, found["separator"])
        in_link = text.endswith(("?", "&"), 0, found.start())
        if start < end and _is_named_secret(name, found["separator"], text[start:end], is_quoted, in_link):
            position = end
            yield start, end


def _value_at(text: str, position: int, name: str, separator: str) -> tuple[int, int, bool]:
    """Where the value starts and ends, and whether it stands in quotes."""
    is_header = separator != " " and name.lower().endswith(("authorization", "cookie"))
    if quoted := re.compile(_QUOTED_VALUE).match(text, position):
        start, end = quoted.span(2)
    else:
        bare = re.compile(_HEADER_VALUE if is_header else _BARE_VALUE).match(text, position)
        start = position
        if bare:
            end = position + len(bare[0].rstrip(" ,;:.)]}\\"))
        else:
            end = position
    if is_header and (scheme := re.compile(_SCHEME).match(text, start, end)):
        start = scheme.end()
    return start, end, quoted is not None


def _is_code(value: str) -> bool:
    is_call_with_string = re.fullmatch(r"[A-Za-z_.]+[(\[]", value) is not None
    return is_call_with_string or (re.match(_CODE, value) is not None and reads_as_words(value))


def _is_named_secret(name: str, separator: str, value: str, is_quoted: bool, in_link: bool) -> bool:
    if not is_secret(name, value):
        return False
    if not is_quoted and (value == name or value in _PROSE or _is_code(value)):
        return False
    is_sure = is_surely_secret(name)
    is_random = len(value) >= 8 and not reads_as_words(value)
    if name.startswith("--") or (name.startswith("-") and is_sure):
        is_usage_error = separator.startswith(":")
        return not is_usage_error and is_secret_option(name, value)
    if name.lower() in ("key", "keys"):  # A dictionary's, or attention's.
        return False
    if separator == " ":
        is_token = name.lower() == "token"
        return (is_sure and is_quoted) or (is_random and (is_sure or is_token))
    if "," in separator:
        # A list of fields has `'password', 'email'`, and one of headers or variables has their values.
        return is_sure and (is_random or not name.islower() or "-" in name or name == "authorization")
    if is_sure:
        return is_quoted or "==" not in separator
    if is_quoted or in_link or name.isupper():
        return len(value) >= 8
    # An unquoted `token=next_token` is source code, and `key_dtype=bfloat16` a setting.
    if name.lower().endswith(("token", "auth", "pass", "sessid", "sessionid")):
        is_long_word = separator == "=" and len(value) >= 8 and value.isalnum()
        has_digits = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^\s_]{6,}", value) is not None
        return is_random or is_long_word or has_digits
    return is_random
