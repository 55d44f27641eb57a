import errno
import os
import random
import re
import stat
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest

from harness import DEADLINE_SECONDS
from pytest_gpuflaky.quarantine.editing import Editor, edit_registry
from pytest_gpuflaky.quarantine.entry import Entry, read_entry
from pytest_gpuflaky.quarantine.registry import comments_in, load_registry, parse_registry
from pytest_gpuflaky.support import InputError

DAY = date(2026, 1, 2)
HANDMADE = '''\
# Ask the GPU team before adding to this.
version = 1

# About b.
[[quarantine]]
Test   = './b.py'   # aligned by hand
issue  = 1          # the first
reason = """
[[quarantine]]
# not a comment"""

# About d.
[[ quarantine ]]  # spaced
test = "d.py"
[quarantine.when]
gpu = "A30"  # only there

# The end.
'''
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def editor_of(text):
    return Editor(Path("gpuflaky.toml"), text)


def block(test):
    return f'[[quarantine]]\ntest = "{test}"\nadded = {DAY}\n\n'


def add(path, test, **how):
    with edit_registry(path, **how) as editor:
        editor.put(Entry(test, added=DAY))


def run_script(script, path):
    """In a fresh process, which may fork. Forking spares each child the imports."""
    start = """
        import os, signal, sys
        from pathlib import Path
        import tomli
        from pytest_gpuflaky.quarantine.editing import edit_registry
        from pytest_gpuflaky.quarantine.entry import Entry
        path = Path(sys.argv[1])
        def add(test):
            with edit_registry(path, timeout_seconds=200) as editor:
                editor.put(Entry(test))
    """
    command = [sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(script), path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_adding_sorts_the_entry_in_and_changes_no_other_byte(bom, newline):
    editor = editor_of(bom + HANDMADE.replace("\n", newline))
    for test in ("c.py", "e.py", "a.py"):
        editor.put(Entry(test, added=DAY))
    expected = HANDMADE
    for test, comment in (("a.py", "# About b."), ("c.py", "# About d."), ("e.py", "# The end.")):
        expected = expected.replace(comment, block(test) + comment)
    assert re.sub(r"  # tag \w+", "", editor.text) == bom + expected.replace("\n", newline)


def test_adding_twice_updates_one_entry_and_keeps_its_comments():
    editor = editor_of(HANDMADE)
    editor.put(read_entry({"test": "b.py", "issue": 2}))
    editor.put(read_entry({"test": "d.py", "issue": 3, "when": {"gpu": "a30"}}))
    assert [entry.issue for entry in parse_registry(Path("r"), editor.text).entries] == ["#2", "#3"]
    assert 'issue  = "#2"          # the first\n' in editor.text
    assert set(HANDMADE.splitlines()) - set(editor.text.splitlines()) == {"issue  = 1          # the first"}


def test_removing_keeps_every_comment():
    editor = editor_of(HANDMADE)
    editor.put(Entry("c.py"))
    for entry in list(editor.entries):
        editor.remove(entry)
    assert comments_in(editor.text) == comments_in(HANDMADE)
    assert parse_registry(Path("r"), editor.text).entries == ()


COMMENTED = """\
[[quarantine]]  # one
test = "m.py"
reason = "# text"  # two
error = [  # three
  700,  # four
  # five
  709,  # six
]
expires = 2020-01-01  # seven
"""


def test_renewing_leaves_each_error_its_comment():
    editor = editor_of(COMMENTED)
    editor.renew(editor.entries[0], date(2030, 1, 1), ["719"])
    assert editor.text == COMMENTED.replace("2020", "2030").replace("six\n", "six\n  719,\n")


def test_a_file_keeps_its_byte_order_mark(tmp_path):
    (tmp_path / "r.toml").write_text(HANDMADE, encoding="utf-8-sig")
    add(tmp_path / "r.toml", "c.py")
    assert (tmp_path / "r.toml").read_text(encoding="utf-8").startswith("\ufeff#")


@pytest.mark.parametrize(
    "start",
    ["", "# Only a comment", HANDMADE, 'quarantine = [\n{ test = "m.py" },  # one\n]  # two', COMMENTED],
    ids=["empty", "comment", "handmade", "inline", "commented"],
)
def test_any_series_of_edits_reads_back_as_it_was_made(start):
    dice = random.Random(3)
    reasons = ["", "a \"quote\" \\ and '''", "[[quarantine]] # é\x1b", '"""']
    whens = [{}, {"gpu": ["A30", "L4"]}, {"packages": {"torch": "<2"}, "env": {"A.B": ""}}]
    editor = editor_of(start)
    for step in range(80):
        table = {
            "test": f"{dice.choice('abcdxy')}.py",
            "reason": dice.choice(reasons),
            "when": dice.choice(whens),
        }
        entry = read_entry(table | {"error": dice.choice([None, 709, [700, "memory"]])})
        if not editor.entries or dice.random() < 0.4:
            editor.put(entry)
        elif dice.random() < 0.5:
            editor.remove(dice.choice(editor.entries))
        else:
            editor.update(
                dice.choice(editor.entries), reason=entry.reason, error=entry.error, when=entry.when
            )
        assert list(parse_registry(Path("r"), editor.text).entries) == editor.entries
        editor = editor_of(editor.text) if step % 5 == 0 else editor
        assert set(comments_in(start)) <= set(comments_in(editor.text))


def test_two_branches_that_add_different_tests_merge_cleanly(tmp_path):
    for name, added in (("base", ""), ("ours", "b"), ("theirs", "f")):
        for test in "aceg" + added:
            add(tmp_path / name, f"{test}.py")
    subprocess.run(["git", "merge-file", "ours", "base", "theirs"], cwd=tmp_path, check=True)
    assert "".join(entry.test[0] for entry in load_registry(tmp_path / "ours").entries) == "abcefg"


@pytest.mark.parametrize("style", ["--no-diff3", "--zdiff3", "--union"])
def test_keeping_both_sides_of_a_conflict_keeps_every_entry(tmp_path, style):
    dice = random.Random(style)
    keys = {"issue": 2, "reason": "flaky", "error": 719, "max_miss": 3, "expires": DAY, "signature": "x"}
    for _ in range(25):
        table = {key: value for key, value in keys.items() if dice.random() < 0.7} | {"added": DAY}
        base = editor_of(dice.choice(["", HANDMADE]))
        for test in dice.sample("acz", dice.randrange(3)):
            base.put(read_entry(table | {"test": f"{test}.py"}))
        sides = {"base": base, "ours": editor_of(base.text), "theirs": editor_of(base.text)}
        for name in ("ours", "theirs"):
            for test in dice.sample(["m.py", "m.py::a", f"m.py::{name}"], dice.randint(1, 2)):
                sides[name].put(read_entry(table | {"test": test, "when": {"gpu": name}}))
        for name, editor in sides.items():
            (tmp_path / name).write_text(editor.text)
        subprocess.run(["git", "merge-file", "-q", style, "ours", "base", "theirs"], cwd=tmp_path)
        merged = re.sub(r"(?m)^(<{7}|\|{7}|={7}|>{7}).*\n", "", (tmp_path / "ours").read_text())
        assert Counter(editor_of(merged).entries) == Counter(
            {*sides["ours"].entries, *sides["theirs"].entries}
        )


def test_a_write_keeps_the_mode_and_a_link_and_an_idle_edit_writes_nothing(tmp_path):
    shared, link = tmp_path / "shared.toml", tmp_path / "gpuflaky.toml"
    shared.write_text("version = 1\n")
    shared.chmod(0o640)
    link.symlink_to(shared)
    add(link, "a.py")
    written = shared.stat()
    add(link, "a.py")
    assert link.is_symlink()
    assert stat.S_IMODE(written.st_mode) == 0o640
    assert shared.stat().st_ino == written.st_ino
    assert len(load_registry(shared).entries) == 1


def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    add(tmp_path / "r.toml", "a.py")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(InputError, match="was not changed: No space left"):
        add(tmp_path / "r.toml", "b.py")
    assert [entry.test for entry in load_registry(tmp_path / "r.toml").entries] == ["a.py"]
    assert not list(tmp_path.glob("*.tmp"))


def test_an_entry_that_would_not_load_is_never_written(tmp_path):
    path = tmp_path / "r.toml"
    with pytest.raises(InputError, match="not a GPU error"), edit_registry(path) as editor:
        editor.put(replace(Entry("a.py"), error=("nonsense",)))
    assert not path.exists()


def test_a_time_out_names_the_lock(tmp_path):
    with (
        edit_registry(tmp_path / "r.toml"),
        pytest.raises(InputError, match=r"held the lock .*r\.toml\.lock"),
    ):
        add(tmp_path / "r.toml", "a.py", timeout_seconds=0.01)


@needs_fork
def test_32_processes_adding_at_once_lose_nothing(tmp_path):
    script = """
        gate, opener = os.pipe()
        for number in range(32):
            if os.fork() == 0:
                os.close(opener)
                os.read(gate, 1)
                add(f"test_{number}.py")
                add("test_shared.py")
                os._exit(0)
        os.close(opener)
        assert [os.wait()[1] for _ in range(32)] == [0] * 32
    """
    run_script(script, tmp_path / "r.toml")
    tests = [entry.test for entry in load_registry(tmp_path / "r.toml").entries]
    assert tests == sorted(f"test_{name}.py" for name in [*range(32), "shared"])


@needs_fork
def test_a_kill_at_any_step_of_a_write_leaves_a_whole_file(tmp_path):
    """Kills a writer after its first call to the operating system, the next after its second, and so on."""
    script = """
        def die_after(calls):
            def count(frame, event, function):
                nonlocal calls
                owner = type(getattr(function, "__self__", None)).__module__
                if event == "c_return" and {function.__module__, owner} & {"posix", "fcntl", "io", "_io"}:
                    calls -= function.__name__ not in ("fspath", "getpid")
                    if calls == 0:
                        os.kill(os.getpid(), signal.SIGKILL)
            sys.setprofile(count)

        add("a.py")
        old = path.read_bytes()
        add("b.py")
        new = path.read_bytes()
        for calls in range(1, 1000):
            path.write_bytes(old)
            if os.fork() == 0:
                die_after(calls)
                add("b.py")
                os._exit(0)
            status = os.wait()[1]
            drafts = len(list(path.parent.glob("*.tmp")))
            print({old: "old", new: "new"}.get(path.read_bytes(), "torn"), drafts, status, sep="-")
            if status == 0:
                break
    """
    states = run_script(script, tmp_path / "r.toml").split()
    assert set(states) == {"old-0-9", "old-1-9", "new-0-9", "new-0-0"}


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can be two users")
def test_two_users_take_turns_whatever_their_umask():
    script = """
        add("root.py")
        os.unlink(f"{path}.lock")
        for user in (60001, 60002):
            if os.fork() == 0:
                os.umask(0o077)
                os.setgid(user)
                os.setuid(user)
                add(f"{user}.py")
                os._exit(0)
            assert os.wait()[1] == 0
    """
    # pytest's own temporary folders admit only their owner.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = Path(folder, "r.toml")
        path.touch()
        path.chmod(0o644)
        run_script(script, path)
        assert [entry.test for entry in load_registry(path).entries] == ["60001.py", "60002.py", "root.py"]
