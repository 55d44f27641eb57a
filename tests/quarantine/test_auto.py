from dataclasses import replace
from datetime import timedelta
from typing import get_args

import pytest

from pytest_gpuflaky.errors import classify
from pytest_gpuflaky.quarantine.editing import auto_quarantine
from pytest_gpuflaky.quarantine.entry import Matcher, utc_today
from pytest_gpuflaky.quarantine.registry import load_registry
from pytest_gpuflaky.records.model import Attempt, QuarantineNote, RunRecord, TestRecord, Verdict
from pytest_gpuflaky.settings import Settings

LOST_CONTEXT = classify("OSError: (External) CUDA error(709), context is destroyed.")
CUBLAS = classify("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`")


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "gpuflaky.toml").write_text('issue_url = "https://github.com/org/repo/issues/{id}"\n')
    return Settings(tmp_path, tmp_path / "gpuflaky.toml", None, auto_quarantine=True)


def flake(nodeid, error=LOST_CONTEXT, verdict="flaky", **more):
    attempts = (Attempt("failed", False, error), Attempt("passed", True))
    return TestRecord(nodeid, "passed", verdict, attempts=attempts, **more)


def finish(settings, *tests):
    notices = auto_quarantine(RunRecord(1, "run", "2026-01-01T00:00:00+00:00", list(tests)), settings)
    return "\n".join(notice.text for notice in notices)


def append(settings, text):
    settings.registry.write_text(f"{settings.registry.read_text()}[[quarantine]]\n{text}\n")


def test_only_flaky_tests_are_added_each_for_its_own_error(settings):
    others = [flake(f"a.py::{v}", verdict=v) for v in get_args(Verdict) if v != "flaky"]
    marked = flake("a.py::marked", quarantine=QuarantineNote("marker", "a.py::marked"))
    said = finish(
        settings, flake("a.py::test_op[*]@group"), flake("b.py::test_gemm", CUBLAS), marked, *others
    )
    star, gemm = load_registry(settings.registry).entries
    assert (star.error, star.expires - star.added, star.issue) == (("709",), timedelta(days=30), None)
    assert [bool(Matcher([star]).covering(f"a.py::test_op[{op}]")) for op in "*+"] == [True, False]
    assert [gemm.excuses(error) for error in (CUBLAS, LOST_CONTEXT, None)] == [True, False, False]
    assert "https://github.com/org/repo/issues/new?title=" in said


@pytest.mark.parametrize("doubt", [{"confirmed": False}, {"outcome": "failed"}])
def test_a_flake_in_doubt_is_neither_added_nor_renewed(settings, doubt):
    append(settings, "test = 'a.py::old'\nexpires = 2001-01-01")
    before = settings.registry.read_text()
    said = finish(settings, *(replace(flake(test), **doubt) for test in ("a.py::old", "a.py::new")))
    assert settings.registry.read_text() == before
    assert "a.py::new was not quarantined" in said


def test_an_entry_with_the_same_signature_lends_its_issue(settings):
    append(settings, f"test = 'a.py'\nissue = 7\nsignature = '{LOST_CONTEXT.signature}'")
    finish(settings, flake("b.py::test_same"), flake("c.py::test_other", CUBLAS))
    assert [entry.issue for entry in load_registry(settings.registry).entries] == ["#7", "#7", None]


def test_an_expired_entry_is_renewed_with_its_own_words(settings):
    append(settings, "test = 'a.py::test_b'\nissue = 7\nreason = 'mine'\nerror = 700\nexpires = 2001-01-01")
    finish(settings, flake("a.py::test_b"))
    [entry] = load_registry(settings.registry).entries
    assert (entry.issue, entry.reason, entry.error) == ("#7", "mine", ("700", "709"))
    assert not entry.expired(utc_today())


@pytest.mark.parametrize(("flakes", "added"), [(10, 10), (11, 0)])
def test_more_than_ten_flakes_add_nothing(settings, flakes, added):
    said = finish(settings, *(flake(f"a.py::test_{number}") for number in range(flakes)))
    assert len(load_registry(settings.registry).entries) == added
    assert ("11 tests flaked" in said) == (not added)


def test_a_registry_that_cannot_be_changed_gives_a_notice(settings):
    append(settings, "<<<<<<< HEAD")
    assert "merge conflict" in finish(settings, flake("a.py::test_b"))
