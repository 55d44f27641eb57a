"""The plumbing that every command shares: bytes to text, durations, output files and git."""

import bz2
import gzip
import lzma
import os
import random

import pytest

from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.files import write_output
from pytest_gpuflaky.support.git import GitError, run_git
from pytest_gpuflaky.support.text import decode_blocks, decode_text, parse_duration

TEXT = "étape 1\r\nRuntimeError: CUDA error: misaligned address 显存\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("size", [1, 7, 4096])
def test_a_byte_order_mark_names_the_encoding_wherever_the_chunks_end(encoding, size):
    content = f"\ufeff{TEXT}".encode(encoding)
    chunks = [content[start : start + size] for start in range(0, len(content), size)]
    assert "".join(decode_blocks(chunks, "ci.log")) == decode_text(content, "ci.log") == TEXT


@pytest.mark.parametrize(
    "pack",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        lambda log: log.decode().encode("utf-16-le"),
        lambda log: log.decode().encode("utf-32"),
    ],
    ids=["gzip", "bzip2", "xz", "utf-16 with no mark", "utf-32"],
)
@pytest.mark.parametrize("lines", [1, 30, 3000])
def test_what_is_not_text_is_refused(pack, lines):
    numbers = random.Random(lines)
    content = pack("".join(f"step {numbers.random()}\n" for _ in range(lines)).encode())
    with pytest.raises(InputError, match=r"ci\.log is not text"):
        list(decode_blocks([content], "ci.log"))
    with pytest.raises(InputError, match="as UTF-8"):
        decode_text(content, "list.txt")


@pytest.mark.parametrize("noise", [b"\0\0\xff", b"\0" * 9000, "显存不足".encode("gbk") * 50])
def test_a_log_may_hold_stray_bytes(noise):
    assert "".join(decode_blocks([noise + b"\n" + TEXT.encode()], "ci.log")).endswith(TEXT)


def test_a_typed_file_may_not():
    with pytest.raises(InputError, match=r"list\.txt, line 2: this is not UTF-8"):
        decode_text("a\ncafé\n".encode("cp1252"), "list.txt")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0", 0), (".5", 0.5), ("1e3", 1000), ("10m", 600), (" 10 MIN ", 600), ("1h30m", 5400)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_a_bare_number_counts_in_the_given_unit():
    assert parse_duration("30", "d") == parse_duration("+30d") == parse_duration("30 days") == 30 * 86400


@pytest.mark.parametrize("text", ["", "m", "-1", "nan", "inf", "1e999", "1,5", "10ms", "1h30", "1" * 999])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="such as 90, 10m"):
        parse_duration(text)


def test_an_output_never_replaces_an_input_under_any_name(tmp_path):
    (tmp_path / "run.json").write_text("record")
    (tmp_path / "link").symlink_to("run.json")
    with pytest.raises(InputError, match="another name"):
        write_output(tmp_path / "link", b"report", [tmp_path / "gone", tmp_path / "run.json"])
    assert (tmp_path / "run.json").read_text() == "record"


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "report").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot be written"):
            write_output(tmp_path / "report", bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"report": "old"}


def test_an_output_keeps_its_link_and_its_mode(tmp_path):
    (tmp_path / "report").touch(0o640)
    (tmp_path / "link").symlink_to("report")
    write_output(tmp_path / "link", b"new")
    assert (tmp_path / "report").read_text() == "new"
    assert (tmp_path / "report").stat().st_mode & 0o777 == 0o640


def test_git_passes_on_its_cure_for_a_checkout_that_it_distrusts(tmp_path):
    environ = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    run_git("init", folder=tmp_path, timeout=60, environ=environ)
    with pytest.raises(GitError, match=r"git config --global --add safe\.directory") as refusal:
        run_git(
            "status", folder=tmp_path, timeout=60, environ={**environ, "GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}
        )
    assert refusal.value.distrusts_checkout
