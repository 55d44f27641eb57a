"""The registry as people type it."""

import json
import re
from datetime import date
from pathlib import Path

import jsonschema
import pytest
import tomli

from pytest_gpuflaky.quarantine.editing import Editor, edit_registry
from pytest_gpuflaky.quarantine.entry import KEYS, READERS, Entry, read_entry
from pytest_gpuflaky.quarantine.registry import MAX_BYTES, load_registry, parse_registry
from pytest_gpuflaky.support import InputError

DOCS = Path(__file__).parents[2] / "docs"
CLEAN = {
    "test": '"tests/test_a.py::TestB::test_c"',
    "issue": '"#4439"',
    "error": "709",
    "expires": "2027-03-01",
}
EXPECTED = Entry("tests/test_a.py::TestB::test_c", "#4439", error=("709",), expires=date(2027, 3, 1))
START = 'version = 1\n\n[[quarantine]]\ntest = "a.py"\n\n[[quarantine]]\n'


def registry_text(**keys):
    return "version = 1\n[[quarantine]]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())


def only_entry(text):
    registry = parse_registry(Path("gpuflaky.toml"), text)
    [entry] = registry.entries
    return entry


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("test", r"'tests\test_a.py::TestB::test_c'"),
        ("test", r'".\\tests\\test_a.py::TestB::test_c"'),
        ("test", r'"tests\test_a.py::TestB::test_c"'),
        ("test", '"./tests//test_a.py::TestB::test_c"'),
        ("test", '"  tests / test_a.py :: TestB :: test_c\t"'),
        ("test", '"tests/test_a.py::TestB::test_c["'),
        ("issue", "4439"),
        ("issue", '"4439"'),
        ("issue", '" # 4439 "'),
        ("error", '"709"'),
        ("error", '"cuda_error_context_is_destroyed"'),
        ("error", '["cudaErrorContextIsDestroyed", 709]'),
        ("expires", '"2027-03-01"'),
        ("expires", '" 2027/3/1"'),
        ("expires", "2027-03-01T10:00:00Z"),
    ],
)
def test_spellings_read_like_the_clean_value(key, typed):
    assert only_entry(registry_text(**CLEAN | {key: typed})) == EXPECTED


def test_a_windows_file_with_capitalised_keys_reads_like_a_clean_one(tmp_path):
    text = registry_text(**{key.title(): value for key, value in CLEAN.items()})
    (tmp_path / "r.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_registry(tmp_path / "r.toml").entries == (EXPECTED,)


@pytest.mark.parametrize("test", [r"a.py::test_b[x\n y/./z]", "a.py::test_b[ a :: b ]", "my tests/a.py"])
def test_parameters_and_inner_spaces_are_left_alone(test):
    assert only_entry(registry_text(test=f"'{test}'")).test == test


def test_a_windows_path_may_hold_what_newer_toml_takes_for_an_escape():
    assert read_entry({"test": "tests\x1b2e"}).test == "tests/e2e"


@pytest.mark.parametrize("typed", ["A30, L4", "L4|A30", "A30 or L4"])
def test_several_models_in_one_string_are_a_list(typed):
    assert read_entry({"test": "a.py", "when": {"gpu": typed}}).when.gpu == ("A30", "L4")


@pytest.mark.parametrize("typed", ["2.5", '"2.5"', '" 2.5x"', '"2.5 \N{MULTIPLICATION SIGN}"', "25e-1"])
def test_a_bound_may_be_typed_as_a_multiple(typed):
    assert only_entry(registry_text(test='"a.py"', **{"Max-Miss": typed})).max_miss == 2.5


@pytest.mark.parametrize("name", ["added", "automatic", "imported"])
def test_a_registry_that_release_0_1_0_wrote_opens_whole_and_can_be_edited(name):
    registry = load_registry(Path(__file__).parent / "registries_0_1_0" / f"{name}.toml")
    tables = json.loads(json.dumps(tomli.loads(registry.text)["quarantine"], default=str))
    without_placeholders = [
        {key: value for key, value in table.items() if value != "ISSUE"} for table in tables
    ]
    assert [entry.as_table() for entry in registry.entries] == without_placeholders
    editor = Editor(registry.path, registry.text)
    for entry in registry.entries:
        editor.update(entry, issue="#1", max_miss=2)
    assert list(parse_registry(registry.path, editor.text).entries) == editor.entries


def test_a_bare_version_keeps_its_trailing_zero():
    assert only_entry(registry_text(test='"a.py"', when="{ cuda = 12.10 }")).when.cuda == ("12.10",)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (START + 'test = "b.py"\nisue = 3\n', "line 8 (entry 2): unknown key 'isue'. Did you mean 'issue'?"),
        (
            START + 'test = "b.py"\nwhen = { gpus = "A30" }\n',
            "line 8 (entry 2): when: unknown key 'gpus'. Did",
        ),
        (START + 'test = "b.py"\nwhen = { driver = "new" }\n', "when: driver: expected a version or a range"),
        (START + 'test = "b.py"\nwhen = { platform = "linus" }\n', "Did you mean 'linux'?"),
        (START + 'test = "b.py"\nwhen = { gpu = [] }\n', "the list is empty"),
        (START + 'test = "b.py"\nwhen = { gpu = "!=A30" }\n', "when: gpu: expected a model"),
        (START + 'test = "b.py"\nwhen = { gpu = "RTX 40*" }\n', "when: gpu: expected a model"),
        (START + 'test = "b.py"\nwhen = { driver = "535-550" }\n', "expected a version or a range"),
        (START + 'test = "b.py"\ngpu = "A30"\n', "line 8 (entry 2): gpu is a condition"),
        (START + 'test = "b.py"\ntest = "c.py"\n', "The key is given twice"),
        (START + 'test = "b.py"\nexpires = 2027-3-1\n', "as year-month-day"),
        (
            START + 'test = "b.py"\nexpires = "01/02/2027"\n',
            "line 8 (entry 2): expires: expected a date as year",
        ),
        (START + 'test = "b.py"\nexpires = "2027-02-30"\n', "is not a date"),
        (START + 'test = "b.py"\nerror = "memroy"\n', "Did you mean memory?"),
        (START + 'test = "b.py"\nissue = true\n', "line 8 (entry 2): issue: expected a URL"),
        (START + 'test = "b.py"\nmax_miss = 0.002\n', "line 8 (entry 2): max_miss: expected a multiple"),
        (START + 'test = "b.py"\nmax_miss = inf\n', "max_miss: expected a multiple"),
        (START + 'test = "b.py"\nmax_miss = true\n', "max_miss: expected a multiple"),
        (START + 'test = "b.py"\nbudget = 3\n', "budget belongs at the top of the file"),
        (START + "issue = 3\n", "line 6 (entry 2): test: this key is required"),
        (START + 'test = " ./ "\n', "names no file or folder"),
        (START + 'test = "/home/me/b.py"\n', "is an absolute path"),
        (START + 'test = "b.py"\nissue = #12\n', "line 8"),
        (START + 'test = "tests\\pd\\a.py"\n', "'single quotes'"),
        (START + '<<<<<<< HEAD\ntest = "b"\n=======\ntest = "c"\n>>>>>>> x\n', "line 7: an unresolved merge"),
        (
            'version = 2\nnew_key = "x"\n',
            "line 1: this is format version 2, but this release reads version 1. Up",
        ),
        (
            'version = 1\n[[quarantined]]\ntest = "a"\n',
            "line 2: unknown key 'quarantined'. Did you mean 'quar",
        ),
        ('[quarantine]\ntest = "a"\n', "line 1: quarantine: start each entry with [[quarantine]]"),
        ('quarantine = ["a.py"]\n', "(entry 1): expected a table"),
        ('test = "a.py"\n', "below a line that says [[quarantine]]"),
        ('issue_url = "javascript:alert({id})"\n', "issue_url: expected a URL like"),
        ("version =\xa01\n", r"invisible character '\xa0'"),
        ('budget = "lots"\n', "budget: expected a number of tests"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="nesting"),
        pytest.param(b"version = 1\n# caf\xe9\n", "line 2: this is not UTF-8", id="latin-1"),
    ],
)
def test_a_bad_file_is_named_with_the_place_and_left_untouched(tmp_path, text, expected):
    path = tmp_path / "gpuflaky.toml"
    content = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(content)
    with pytest.raises(InputError) as raised, edit_registry(path) as editor:
        editor.put(Entry("c.py"))
    assert str(raised.value).startswith(str(path))
    assert expected in str(raised.value)
    assert path.read_bytes() == content
    with pytest.raises(InputError, match=re.escape(expected)):
        load_registry(path)


def test_an_oversized_file_and_a_folder_are_refused(tmp_path):
    with (tmp_path / "big.toml").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="16 MiB at most"):
        load_registry(tmp_path / "big.toml")
    with pytest.raises(InputError, match="is not a file"):
        load_registry(tmp_path)


@pytest.mark.parametrize("text", ["", "\ufeff", "# nothing yet\n", "version = '1'", "quarantine = []"])
def test_a_file_with_no_entries_is_an_empty_registry(text):
    assert parse_registry(Path("r.toml"), text).entries == ()


def documented_registry():
    return (DOCS / "quarantine.md").read_text(encoding="utf-8").split("```toml\n")[1].split("```")[0]


def test_the_published_schema_has_the_readers_keys_and_accepts_the_documented_file():
    schema = json.loads((DOCS / "schemas/registry.json").read_text(encoding="utf-8"))
    keys = schema["$defs"]["EntryTable"]["properties"]
    assert (list(keys), tuple(keys["when"]["properties"])) == (list(READERS), KEYS)
    document = json.loads(json.dumps(tomli.loads(documented_registry()), default=str))
    jsonschema.validate(document, schema)
    document["quarantine"][0]["isue"] = 1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)


def test_an_entry_survives_the_trip_to_another_process():
    entries = parse_registry(Path("r.toml"), documented_registry()).entries
    assert any(entry.when.packages for entry in entries)
    assert tuple(read_entry(json.loads(json.dumps(entry.as_table()))) for entry in entries) == entries
