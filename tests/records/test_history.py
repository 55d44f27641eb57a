import json
import os
import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ConfigDict, TypeAdapter
from report.histories import incident, quarantined, run

from pytest_gpuflaky.history.flakes import FlakeTally
from pytest_gpuflaky.records import files as history
from pytest_gpuflaky.records.files import (
    load_records,
    read_record,
    store_record,
    write_record,
)
from pytest_gpuflaky.records.model import FORMAT_VERSION, RunRecord
from pytest_gpuflaky.support import InputError

SCHEMA = Path(__file__).parents[2] / "docs/schemas/record.json"
RELEASED = sorted((Path(__file__).parent / "release_0_1_0").glob("*.json"))
"""From real runs of that release, with other names for the host and the folders."""
RECORD = run(1, [incident("t.py::a"), quarantined("t.py::b", 2, errors=("709",))], ["t.py::é"])
# Written by the first release. Every later release must read it, so never edit it.
FORMAT_1 = """{"version":1,"run_id":"r1",
"started_at":"2026-12-01T10:00:00+00:00","tests":[{"nodeid":"t.py::a",
"outcome":"passed","verdict":"flaky","issue":null,"reproduce":"pytest t.py::a",
"attempts":[{"outcome":"failed","launch_blocking":false,
"error":{"code":709,"name":"CUDA_ERROR_CONTEXT_IS_DESTROYED","sticky":true,
"category":"fault","message":"m","signature":"s","permanent":false},"rung":"first","ending":"finished",
"found_in":"probe",
"context_ruined":true,"ordinary_failure":false,"duration_seconds":0.5,"message":"m",
"traceback":"t","blamed":{"path":"t.py","line":3,"text":"x"},"gpu":"GPU-1","blames_card":false,
"health":["h"]}],
"cause":"","quarantine":{"source":"marker","test":"t.py","reason":"r","issue":"#1","errors":["709"],
"expires":"2027-01-01","when":""},"location":{"path":"t.py","line":1,"text":""},"worker":"gw0","host":"h"}],
"duration_seconds":1.0,"exit_status":0,"mode":"restart","quarantined":"ignore","rank":0,"launch_id":"l",
"collected":2,"environment":{"host":"h","platform":"linux","machine":"x86_64","python":"3.11.2","commit":"c",
"branch":"b","ci_job_url":null,"gpus":[{"uuid":"GPU-1","name":"A30","compute_capability":"8.0",
"memory_bytes":1}],"driver":"570.1","cuda":"12.8","packages":{"torch":"2.7"},"variables":{"NCCL_DEBUG":"1"}},
"worker_environments":{},"processes":[{"nodeids":["t.py::a","t.py::b"],"outcomes":".F","worker":"gw0"}],
"notices":[{"text":"n","level":"info"}]}"""


def load(*paths):
    problems = []
    return [(record.run_id, record.rank) for record in load_records(paths, problems.append)], problems


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_record_reads_back_as_it_was_written(tmp_path):
    assert read_record(store_record(RECORD, tmp_path)) == RECORD


def test_no_field_of_format_1_is_ever_lost(tmp_path):
    (tmp_path / "old.json").write_text(FORMAT_1)
    write_record(read_record(tmp_path / "old.json"), tmp_path / "new.json")
    assert holds(json.loads((tmp_path / "new.json").read_text()), json.loads(FORMAT_1))


def test_the_first_releases_records_open_whole_beside_new_ones(tmp_path):
    store_record(RECORD, tmp_path / "history")
    for path in RELEASED:
        write_record(read_record(Path(shutil.copy(path, tmp_path / "history"))), tmp_path / "again.json")
        assert holds(json.loads((tmp_path / "again.json").read_text()), json.loads(path.read_text()))
    tally = FlakeTally()
    records = list(load_records([tmp_path / "history"], pytest.fail))
    for record in records:
        tally.add(record)
    assert len(records) == 4
    assert {nodeid.partition("::")[2]: set(flake.proofs) for nodeid, flake in tally.flakes().items()} == {
        "test_flaky": {"retry"},
        "test_sometimes": {"commit"},
        "test_held": {"retry"},
        "a": {"retry"},
    }


def record_schema():
    # pydantic applies a configuration to plain dataclasses only through a wrapper type.
    wrapped = TypeAdapter(list[RunRecord], config=ConfigDict(use_attribute_docstrings=True)).json_schema()
    definitions = wrapped["$defs"]
    schema = definitions.pop("RunRecord")
    schema["properties"]["version"]["const"] = FORMAT_VERSION
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return head | schema | {"title": "pytest-gpuflaky run record", "$defs": definitions}


def test_the_published_schema_is_current(tmp_path):
    def fields(schema):
        models = {"RunRecord": schema, **schema["$defs"]}
        return {name: (list(model["properties"]), model.get("required")) for name, model in models.items()}

    current = tmp_path / "record.json"
    current.write_text(json.dumps(record_schema(), indent=2) + "\n")
    cure = f"cp {current} {SCHEMA}"
    assert fields(json.loads(SCHEMA.read_text())) == fields(record_schema()), cure


def test_the_published_schema_takes_good_records_only():
    jsonschema = pytest.importorskip("jsonschema")
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    validator.validate(json.loads(FORMAT_1) | {"added_later": 1})
    assert not validator.is_valid(json.loads(FORMAT_1.replace('"flaky"', '"odd"')))
    assert not validator.is_valid(json.loads(FORMAT_1) | {"version": 2})


def test_copies_merge_oldest_first_and_count_once(tmp_path):
    write_record(run(1), tmp_path / "a.json")
    write_record(run(3), tmp_path / "shard/.gpuflaky/z.json")
    for rank in (0, 1):
        store_record(run(2, rank=rank), tmp_path / "ranks")
    shutil.copy(tmp_path / "a.json", tmp_path / "copy.json")
    expected = [("run-3", None), ("run-2", 0), ("run-2", 1), ("run-1", None)]
    assert load(tmp_path, tmp_path / "a.json", tmp_path / "missing") == (expected, [])


def test_a_record_that_another_tool_rewrote_keeps_its_place(tmp_path):
    write_record(run(1), tmp_path / "a.json")
    data = json.loads(FORMAT_1) | {"added_later": True, "started_at": "2001-01-01T00:00:00Z"}
    text = json.dumps(data, indent=2, sort_keys=True)
    (tmp_path / "b.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load(tmp_path) == ([("r1", 0), ("run-1", None)], [])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (FORMAT_1[:300], "torn"),
        ("", "torn"),
        ("\0\xff" * 9, "not text"),
        ("[" * 100_000, "torn"),
        ("[]", "not a run record"),
        ('{"version": 2}', "Upgrade"),
        (FORMAT_1.replace('"version":1', '"version":2'), "Upgrade"),
        (FORMAT_1.replace('"flaky"', "7"), "tests.0.verdict"),
        (FORMAT_1.replace("2026-12-01T10", "noon"), "started_at"),
        (FORMAT_1.replace('".F"', '"."'), "processes"),
        (FORMAT_1.replace('".F"', '".?"'), "processes"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_and_passed_over(tmp_path, content, words):
    store_record(RECORD, tmp_path)
    (tmp_path / "bad.json").write_text(content, encoding="latin-1")
    found, [problem] = load(tmp_path)
    assert found == [("run-1", None)]
    assert str(tmp_path / "bad.json") in problem
    assert words in problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_large_record_that_another_tool_saved_is_read(tmp_path, encoding):
    record = run(1, order=[f"t.py::é{number}" for number in range(9000)])
    text = json.dumps(record, default=vars, indent=1, sort_keys=True, ensure_ascii=False)
    (tmp_path / "r.json").write_text("\ufeff" + text, encoding=encoding)
    assert read_record(tmp_path / "r.json") == record


def test_a_large_file_that_is_no_record_is_passed_over_unparsed(tmp_path, monkeypatch):
    events = [{"ph": "X", "args": {"run_id": 1}}] * 9000
    (tmp_path / "trace.json").write_text(json.dumps({"version": 1, "traceEvents": events}))
    monkeypatch.setattr(history, "_adapter", pytest.fail)
    found, [problem] = load(tmp_path)
    assert (found, "trace.json is not a run record" in problem) == ([], True)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(history.MAX_RECORD_BYTES + 1)
    with pytest.raises(InputError, match="256 MiB"):
        read_record(tmp_path / "huge.json")


def test_a_node_id_that_is_not_unicode_does_not_tear_the_record(tmp_path):
    assert read_record(store_record(run(1, order=["t\udcff.py::a"]), tmp_path)).processes[0].nodeids == [
        "t?.py::a"
    ]


def test_a_write_that_fails_half_way_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def fill_the_disk(*arguments):
        raise OSError("disk full")

    write_record(RECORD, tmp_path / "r.json")
    monkeypatch.setattr(os, "replace", fill_the_disk)
    with pytest.raises(OSError, match="disk full"):
        write_record(replace(RECORD, run_id="other"), tmp_path / "r.json")
    assert os.listdir(tmp_path) == ["r.json"]
    assert read_record(tmp_path / "r.json") == RECORD


def test_a_pipe_is_written_and_read_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_record, args=(RECORD, pipe), daemon=True)
    writer.start()
    assert load(pipe) == ([("run-1", None)], [])
    writer.join()
    assert pipe.is_fifo()


def test_the_history_ignores_itself_in_git_but_never_hides_other_files(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/mine.py").touch()
    store_record(RECORD, tmp_path / ".gpuflaky")
    store_record(RECORD, tmp_path / "shared")
    status = subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path, text=True)
    assert status == "?? shared/\n"
