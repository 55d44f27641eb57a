"""The registry file's pydantic models, from which its published JSON Schema is made."""

from collections.abc import Callable
from datetime import date
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from pytest_gpuflaky.quarantine import values
from pytest_gpuflaky.quarantine.conditions import ALWAYS, Conditions, read_conditions
from pytest_gpuflaky.quarantine.entry import READERS, Entry

_TEXT = {"type": "string"}
_DATE = {"type": "string", "format": "date"}


def _one_or_more(*types: str) -> dict[str, Any]:
    return {"type": [*types, "array"], "items": {"type": list(types)}, "minItems": 1}


_WORDS = _one_or_more("string", "number")
_WHEN = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "gpu": _WORDS | {"description": "Whole words of the GPU's name, such as A30"},
        "compute_capability": _WORDS | {"description": "A version or range, such as >=9.0"},
        "driver": _WORDS | {"description": "A version or range, such as <550"},
        "cuda": _WORDS | {"description": "The newest CUDA version that the driver supports"},
        "platform": _one_or_more("string") | {"description": "A system or processor, such as linux"},
        "packages": {"type": "object", "additionalProperties": _WORDS},
        "env": {"type": "object", "additionalProperties": _one_or_more("string", "number", "boolean")},
    },
}


def _read(reader: Callable[[object], Any]) -> PlainValidator:
    """Markers share these readers, which therefore do not depend on pydantic."""
    return PlainValidator(reader)


def _shown(schema: dict[str, Any], description: str) -> WithJsonSchema:
    return WithJsonSchema(schema | {"description": description})


def _without_defaults(schema: dict[str, Any]) -> None:
    """TOML has no null: a key is simply left out."""
    for key in schema["properties"].values():
        key.pop("default", None)
        key.pop("title", None)


class EntryTable(BaseModel):
    """One quarantined test, class, file, folder or pattern."""

    model_config = ConfigDict(extra="forbid", title="Entry", json_schema_extra=_without_defaults)

    test: Annotated[
        str, _read(values.read_test), _shown(_TEXT, "A node id, a prefix of one, or a pattern with *")
    ]
    issue: Annotated[
        str | None,
        _read(values.read_issue),
        _shown({"type": ["string", "integer"]}, "A URL, #12 or org/repo#12"),
    ] = None
    reason: Annotated[str, _read(values.read_text), _shown(_TEXT, "Why the test is in quarantine")] = ""
    error: Annotated[
        tuple[str, ...],
        _read(values.read_errors),
        _shown(_one_or_more("string", "integer"), "The codes, names or categories that are excused"),
    ] = ()
    expires: Annotated[date | None, _read(values.read_date), _shown(_DATE, "The last day, in UTC")] = None
    when: Annotated[Conditions, _read(read_conditions), _shown(_WHEN, "Where the entry applies")] = ALWAYS
    added: Annotated[date | None, _read(values.read_date), _shown(_DATE, "The day it was added")] = None
    signature: Annotated[str, _read(values.read_text), _shown(_TEXT, "Equal for failures with one cause")] = (
        ""
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: object) -> object:
        return values.read_table(table, READERS)

    def entry(self) -> Entry:
        return Entry(**vars(self))


class RegistryFile(BaseModel):
    """The tests that pytest-gpuflaky keeps in quarantine."""

    model_config = ConfigDict(extra="forbid", title="gpuflaky.toml", json_schema_extra=_without_defaults)

    version: Annotated[int, _shown({"const": 1}, "The version of this format")] = 1
    issue_url: Annotated[
        str | None, _read(values.read_issue_url), _shown(_TEXT, "A URL in which {id} is an issue's number")
    ] = None
    budget: Annotated[
        str | None,
        _read(values.read_budget),
        _shown({"type": ["integer", "string"]}, "The most tests in quarantine: a number, or a share like 2%"),
    ] = None
    quarantine: list[EntryTable] = Field(default_factory=list)
