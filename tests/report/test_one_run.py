"""The terminal section, GitHub's outputs and JUnit, from made-up records."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report.histories import incident, quarantined, run
from report.hostile import assert_harmless_in_a_log, hostile_run

from pytest_gpuflaky.records.model import SourceLine
from pytest_gpuflaky.report import github
from pytest_gpuflaky.report.findings import findings_in
from pytest_gpuflaky.report.junit import amend_junit
from pytest_gpuflaky.report.terminal import section_lines


def section(record, **how):
    return "\n".join(line.text for line in section_lines(record, findings_in(record.tests), **how))


def annotations(record, root="/repo"):
    return github.annotations(record, findings_in(record.tests), Path(root), Path("/repo"))


def test_the_section_puts_bugs_first_and_gives_counts_and_a_next_step():
    assert section(
        run(0, [incident("t.py::a[x y]"), incident("t.py::b", "broken", 700), quarantined("t.py::c")])
    ) == (
        """\
broken: t.py::b (failed)
  It failed every retry in a fresh process, so this is a real bug.
  attempts:  failed 1 of 1 without blocking launches, 2 of 2 with them
  error:     CUDA error 700, CUDA_ERROR_ILLEGAL_ADDRESS
  blamed:    t.py:41: out = kernel(q, k, v)
  reproduce: CUDA_LAUNCH_BLOCKING=1 python -m pytest t.py::b
  next:      Fix the fault at the blamed line. To dig deeper: gpuflaky diagnose t.py::b

flaky: t.py::a[x y] (passed)
  It passed on retry in a fresh process.
  attempts:  failed 1 of 2 without blocking launches, 0 of 1 with them
  error:     CUDA error 709, CUDA_ERROR_CONTEXT_IS_DESTROYED
  surfaced:  t.py:42: out.cpu()
  reproduce: CUDA_LAUNCH_BLOCKING=1 python -m pytest 't.py::a[x y]'
  next:      File an issue. Then quarantine the test, with the issue's number or link for ISSUE:
             gpuflaky add 't.py::a[x y]' --error 709 --reason 'flaky: CUDA_ERROR_CONTEXT_IS_DESTROYED' \
--issue ISSUE

Retrying 2 tests took 16.0 s.
The quarantine kept 1 test from running. List them with: gpuflaky list"""
    )


def test_a_memory_fault_that_passes_on_retry_is_a_likely_bug():
    assert "likely a real bug" in section(run(0, [incident("t.py::a", code=700)]))


def test_a_flood_is_cut_short_but_names_every_test_that_passed():
    failures = [incident(f"t.py::red[{n}]", "inconclusive") for n in range(500)]
    record = run(0, failures + [incident(f"t.py::green[{n}]") for n in range(30)])
    text = section(record)
    assert (text.count("reproduce:"), text.count("flaky: t.py::green")) == (20, 30)
    assert text.count("\n") < 220
    assert section(record, verbose=True).count("reproduce:") == 530


def test_hostile_text_is_harmless_in_the_section_and_the_job_summary():
    record = hostile_run()
    assert_harmless_in_a_log(section(record))
    markdown_it = pytest.importorskip("markdown_it")
    html = (
        markdown_it.MarkdownIt()
        .enable("table")
        .render(github.job_summary(record, findings_in(record.tests), 10**6))
    )
    assert "**bold**" in html
    assert not any(markup in html for markup in ("<script", "<img", "<h1", "<strong", 'href="java'))


def test_hostile_text_cannot_start_an_annotation_of_its_own():
    commands = annotations(hostile_run())
    assert [command.split(" ")[0] for command in commands] == ["::error"] * 2 + ["::warning"] * 2
    for command in commands:
        assert command.isprintable()
        properties = command.split("::")[1].partition(" ")[2]
        assert {pair.partition("=")[0] for pair in properties.split(",")} <= {"file", "line", "title"}


def test_an_annotation_counts_its_path_from_the_top_of_the_repository():
    [command] = annotations(run(0, [incident("t.py::a", "broken")]), root="/repo/python")
    assert command.startswith("::error file=python/t.py,line=41,title=GPU broken%3A CUDA error 709%2C")


def test_a_line_outside_the_repository_gives_way_to_the_test():
    test = incident("t.py::a", location=SourceLine("t.py", 7))
    test = replace(test, attempts=(replace(test.attempts[0], blamed=SourceLine("/usr/lib/x.py", 1)),))
    assert annotations(run(0, [test]))[0].startswith("::warning file=t.py,line=7,")


def test_annotations_stay_within_the_limits():
    tests = [
        incident(f"t{n // 2}.py::a[{n}{'%' * 5000}]", verdict)
        for n in range(60)
        for verdict in ("broken", "flaky")
    ]
    commands = annotations(run(0, tests))
    assert [command.split(" ")[0] for command in commands] == ["::error"] * 10 + ["::warning"] * 10 + [
        "::notice"
    ]
    assert "40 more" in commands[-1]
    assert max(len(command.split("::", 2)[2].replace("%25", "%")) for command in commands) <= 4096


@pytest.mark.parametrize("taken", [0, github.SUMMARY_BYTES - 5000, github.SUMMARY_BYTES - 10])
def test_the_job_summary_stays_within_the_limit(tmp_path, taken):
    record = run(0, [incident(f"t.py::a[{n}{'漢' * 2000}]", "broken") for n in range(120)])
    (path := tmp_path / "summary").write_text("x" * taken)
    github.append_summary(path, record, findings_in(record.tests))
    assert taken <= path.stat().st_size <= github.SUMMARY_BYTES
    assert path.read_text().count("```") % 2 == 0
    assert ("did not fit" in path.read_text()) == (taken < github.SUMMARY_BYTES - 10)


def amended(tmp_path, cases, tests):
    (path := tmp_path / "junit.xml").write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    amend_junit(path, tests, lambda nodeid: ("t", nodeid.partition("::")[2][0]))
    return [[child.tag for child in case] for case in ElementTree.parse(path).iter("testcase")]


def test_junit_tells_duplicated_ids_apart_by_outcome(tmp_path):
    cases = '<testcase classname="t" name="a"/>'
    cases += '<testcase classname="t" name="a"><failure/><system-out/></testcase>'
    assert amended(tmp_path, cases, [incident("t.py::a", "race")]) == [
        [],
        ["properties", "failure", "rerunFailure", "rerunFailure", "system-out"],
    ]


def test_junit_stays_well_formed_with_hostile_text(tmp_path):
    cases = '<testcase classname="t" name="a"><failure/></testcase>'
    assert amended(tmp_path, cases, hostile_run().tests[:1]) == [["properties", "failure", "rerunFailure"]]
