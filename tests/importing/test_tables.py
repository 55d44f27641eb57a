"""Skips that are kept in groups: under a comment, in Python's tables, and in YAML."""

import json

import pytest
from click.testing import CliRunner

from pytest_gpuflaky.cli import main

BUG = "https://bugs.example/org/repo/issues/12"
A, B, C = (f"t/test_a.py::test_{name}" for name in "abc")


@pytest.fixture
def imported(suite, monkeypatch):
    """The entries as (test, issue, reason), and the command's whole answer."""

    def run(name, text, *arguments):
        monkeypatch.chdir(suite.root)
        suite.write(name, text)
        result = CliRunner().invoke(
            main, ["import", "--format=json", *(arguments or [name])], catch_exceptions=False
        )
        answer = json.loads(result.output)
        assert result.exit_code == bool(answer["refused"])
        return [(e["test"], e.get("issue"), e.get("reason")) for e in answer["entries"]], answer

    return run


def test_a_link_above_a_group_serves_that_group_alone(imported):
    text = f"""
        # Aborts on start:
        # {BUG}
        {A}[1]
        # {A}[2] SKIP (#99)
          {A}[3]  # slow
        {A}[4] SKIP (#13)

        {B}[1]
        # See #14
        {B}[2]
        # Others
        {C}
    """
    assert imported("list.txt", text)[0] == [
        (f"{A}[1]", BUG, "Aborts on start"),
        (f"{A}[3]", BUG, "slow"),
        (f"{A}[4]", "#13", None),
        (f"{B}[1]", None, None),
        (f"{B}[2]", "#14", "See #14"),
        (C, None, None),
    ]


def test_an_expression_for_parameters_is_taken_if_a_star_can_say_it(imported):
    entries, answer = imported("list.txt", f'{A}[r".*-int8$"]@regexp  # slow\n{B}[r"[0-2]"]@regexp')
    assert entries == [(f"{A}[*-int8]", None, "slow")]
    assert "no regular expressions" in answer["refused"][0]["why"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.py", f"SKIPS = {{'{A}': 'hangs', '{B}': 'hangs'}}"),
        (
            "x.py",
            f"WHY = 'hangs'\nD = 't'\nFAIL: dict = {{f'{{D}}/test_a.py::test_a': WHY}}\nFAIL['{B}'] = WHY",
        ),
        ("x.py", f"flaky = frozenset({{\n    # hangs\n    '{A}',\n    '{B}',\n}})"),
        ("x.py", f"KNOWN = [('{A}', 'hangs')] + [\n    '{B}',  # hangs\n]"),
        (
            "x.py",
            f"SKIPS = [{{'test': '{A}', 'reason': 'hangs'}}]\nSKIPS.append({{'{B}': {{'reason': 'hangs'}}}})",
        ),
        ("x.py", "skip_dict = {\n 't/test_z.py': None,\n # hangs\n 't/test_a.py': ('test_a', 'test_b'),\n}"),
        ("skip_list.py", f"TESTS = {{'{A}': 'hangs', '{B}': 'hangs'}}"),
        ("x.yaml", "- reason: hangs\n  strict: false\n  tests:\n  - t.test_a::test_a\n  - t.test_a::test_b"),
        ("x.yml", f"version: 1\nskips:\n  - {{Test: '{A}', Reason: hangs}}\n  - id: {B}\n    reason: hangs"),
        ("x.yaml", f"{A}:\xa0hangs\n---\n- {B}  # hangs"),
        ("x.yaml", f"{A} SKIP (hangs)\n{B} SKIP (hangs)"),
    ],
)
def test_the_shapes_of_a_table(imported, name, text):
    entries, answer = imported(name, text)
    assert (entries, answer["refused"]) == ([(A, None, "hangs"), (B, None, "hangs")], [])


def test_a_comment_does_not_lend_its_link_past_its_tests(imported):
    text = f"""
        SKIPS = {{
            # {BUG}
            "{A}[1]": "CUDA error 700",
            "{A}[2]": "CUDA error 700",
            "{B}": "slow",
            "t/test_b.py": (
                # Wrong sums, #13
                "test_d",
            ),
            "t/test_c.py": ("test_e"),
        }}
    """
    entries, answer = imported("x.py", text)
    assert [issue for _, issue, _ in entries] == [BUG, BUG, None, "#13", None]
    assert entries[-1][0] == "t/test_c.py::test_e"
    assert answer["entries"][0]["error"] == 700
    assert [note["line"] for note in answer["notes"]] == [1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.py", f"SMOKE = ['{A}', '{B}']"),
        ("skips.py", f"TESTS_TO_RUN = ['{A}']"),
        ("skips.py", f"NEVER_SKIP = ['{A}']"),
        ("x.py", f"if on_rocm:\n    SKIPS = ['{A}', '{B}']"),
        ("x.py", f"SKIPS = {{'rocm': ['{A}', '{B}']}}"),
        ("x.py", f"SKIPS = {{'{A}': ('hangs', OLD), '{B}': ON_ROCM, '{C}': False}}"),
        ("x.py", f"SKIPS = [('rocm', '{A}'), ('{B}', 'hangs', OLD)]"),
        ("x.py", f"SKIPS = [f'{A}[{{n}}]' for n in sizes]"),
        ("x.py", "SKIPS = ['test_a', 'test_b']"),
        ("x.py", "SKIPS = {'test_a.py': ('_float16'), 'test_b.py': OTHERS}"),
        ("x.yaml", f"- platforms: [arm]\n  tests: ['{A}', '{B}']"),
        ("x.yaml", f"- condition: on a30\n  tests: ['{A}', '{B}']"),
        ("x.yaml", f"H100:\n- {A}\n- {B}"),
    ],
)
def test_what_may_not_be_a_skip_everywhere_is_named_once_and_not_taken(imported, name, text):
    entries, answer = imported(name, text)
    assert (entries, len(answer["refused"])) == ([], 1)


def test_in_a_folder_only_tables_that_are_named_as_skips_count(imported):
    text = f"""
        collect_ignore = ["test_old.py"]
        SMOKE = ["{A}"]
        FLAKY = ["{B}"]
    """
    imported("t/test_a.py", f"def test_a():\n    failed = ['{C}']", "t")
    entries, answer = imported("t/conftest.py", text, "t")
    assert (entries, answer["refused"]) == ([(B, None, None)], [])


def test_a_named_file_with_no_skips_says_so(imported):
    assert "no table" in imported("x.py", "LIMIT = 3")[1]["notes"][0]["text"]


def test_imported_tables_skip_exactly_their_tests(suite):
    suite.write(
        "t/test_a.py",
        """
        def test_a(): 1/0
        def test_old(): pass
        class TestK:
            def test_b(self): 1/0
            def test_bb(self): pass
            def test_c(self): 1/0
        """,
    )
    suite.write("t/skip_list.py", "skip_dict = {'test_a.py': ('test_a', 'test_b')}")
    suite.write(
        "xfails.yaml",
        """
        - reason: wrong
          condition: pytest>=8 and pytest<99
          tests: ["t.test_a::test_c"]
        - reason: wrong
          condition: pytest<8
          tests: ["t.test_a::test_old"]
        """,
    )
    result = suite.gpuflaky("import", "t/skip_list.py", "xfails.yaml")
    assert (result.status, "ran as xfails" in result.stdout) == (0, True)
    assert suite.pytest().counts == {"passed": 2, "skipped": 3}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "test,reason\n" + f"{A},it hangs\n" * 50),
        ("a.toml", "[skips]\n" + f"tests = ['{A}']\n" * 50),
        ("a.md", "README.md\n" + "Some words about it.\n" * 50),
        ("a.xml", "<testsuite/>"),
        ("a.json", json.dumps({f"{A}[{n}]": 1.5 for n in range(50)})),
        ("a.yaml", "jobs:\n" + "".join(f"  j{n}: {{steps: [a, b]}}\n" for n in range(50))),
        ("a.yaml", "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(99))),
    ],
    ids=["csv", "toml", "prose", "xml", "json", "yaml", "aliases"],
)
def test_another_format_is_refused_once_with_those_that_are_read(imported, name, text):
    entries, answer = imported(name, text)
    [refused] = answer["refused"]
    assert (entries, "waives.txt" in refused["why"]) == ([], True)


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "  "])
def test_any_space_in_a_reason_is_a_space(imported, space):
    reason = "CUDA error 709, issue 12".replace(" ", space)
    for name, text in {
        "test_a.py": f"import unittest\n@unittest.skip('{reason}')\ndef test_a(): pass",
        "list.txt": f"{A} SKIP ({reason})",
    }.items():
        [entry] = imported(name, text)[1]["entries"]
        assert (entry["error"], entry["reason"], entry["issue"]) == (709, "CUDA error 709, issue 12", "#12")
