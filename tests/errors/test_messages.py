"""What `classify` makes of each library's messages, and of text that only looks like one."""

import random
import re
from pathlib import Path

import pytest

from pytest_gpuflaky import classify
from pytest_gpuflaky.errors import classify_last_words, classify_output, error_from_code, root_cause
from pytest_gpuflaky.errors.kinds import BY_CODE, NAMED, RENUMBERED
from pytest_gpuflaky.errors.scanning import BLOCK_SIZE, RULES, scan

FAULT = "RuntimeError: CUDA error: an illegal memory access was encountered"


def cases(name):
    answer = None
    for line in Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines():
        if line.startswith("= "):
            code, category = line.split()[1:]
            answer = (None if code == "-" else int(code), category)
        elif line and not line.startswith("%"):
            yield line.replace("<nl>", "\n"), answer


CASES = [*cases("reports.txt"), *cases("mentions.txt")]
DECORATIONS = {
    "plain": lambda line: line,
    "github": lambda line: f"gpu tests\tRun pytest\t2031-05-06T07:08:09.1234567Z {line}",
    "colour and CRLF": lambda line: f"\x1b[1m\x1b[31m{line}\x1b[0m\r",
    "no-break spaces": lambda line: line.replace(" ", "\xa0"),
    "rank": lambda line: f"[rank3]: {line}",
    "ray": lambda line: f"(Worker pid=41, ip=10.0.0.1) {line}",
    "compose": lambda line: f"worker-1  | {line}",
}


def answer_for(text):
    error = classify(text)
    return error and (error.code, error.category)


@pytest.mark.parametrize("decoration", DECORATIONS)
def test_every_case_whatever_the_log_adds_to_its_lines(decoration):
    decorate = DECORATIONS[decoration]
    found = {text: answer_for("\n".join(map(decorate, text.split("\n")))) for text, _ in CASES}
    assert [(text, found[text]) for text, answer in CASES if found[text] != answer] == []


def test_every_cuda_error_by_name_description_and_number():
    for code, kind in BY_CODE.items():
        texts = [f"RuntimeError: {name}" for name in (kind.name, *kind.aliases)]
        if kind.description:
            texts.append(f"OSError: (External) CUDA error({code}), {kind.description}.")
        if kind.description and code != 300:
            texts.append(f"RuntimeError: CUDA error: {kind.description}")
        if code not in RENUMBERED:
            texts.append(f"RuntimeError: CUDA error {code}")
        assert {text: answer_for(text) for text in texts} == dict.fromkeys(texts, (code, kind.category))


@pytest.mark.parametrize("code", [35, 100, 209, 214, 700, 702, 710, 715, 719])
def test_a_description_that_only_cuda_prints_needs_no_announcement(code):
    assert classify(f"step 3: {BY_CODE[code].description}").code == code


@pytest.mark.parametrize(("old", "new"), [(77, 700), (59, 710), (30, 999), (11, 1), (74, 716), (6, 702)])
def test_numbers_from_before_cuda_10_1(old, new):
    assert classify(f"cuda runtime error ({old})").code == new


def test_sticky_errors_are_those_that_need_a_restart():
    sticky = {code for code in BY_CODE if error_from_code(code).sticky}
    assert sticky == {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}


def test_a_busy_card_may_clear_but_a_missing_kernel_image_never_does():
    assert [error_from_code(code).permanent for code in (46, 209)] == [False, True]


def test_a_code_newer_than_the_table_is_still_an_error():
    assert error_from_code(987).label == "CUDA error 987, CUDA_ERROR_987"


def test_root_cause_prefers_the_card_then_a_fault_then_the_first():
    ecc, address, misaligned, memory = map(error_from_code, (214, 700, 716, 2))
    assert root_cause([None, memory, misaligned, address]) is misaligned
    assert root_cause([address, ecc]) is ecc
    assert root_cause([None]) is None


@pytest.mark.parametrize(
    "template",
    [
        "[rank{n}]: RuntimeError: CUDA error: misaligned address at /build/{path}/op.cu:{n}",
        "Memory access fault by GPU node-{n} (Agent handle: 0x{n}f) on address 0x7f{n}.",
        "/{path}/a.cu:{n}: f: block: [{n},0,0], thread: [{n},0,0] Assertion `i < {n}` failed.",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {n} MiB. Process {n} has the rest.",
        "{path}:{n}:{n} [0] NCCL WARN Call to recv from 10.0.0.{n} failed : Broken pipe",
    ],
)
def test_a_signature_ignores_addresses_pids_ranks_and_paths(template):
    first, second = (classify(template.format(n=n, path=path)) for n, path in ((1, "a"), (2345, "other")))
    assert first.signature == second.signature


def test_different_causes_have_different_signatures():
    texts = [
        "block: [0,0,0], thread: [0,0,0] Assertion `index < size` failed.",
        "block: [0,0,0], thread: [0,0,0] Assertion `label >= 0` failed.",
        "cuMemcpyHtoD failed: invalid argument",
        "cuLaunchKernel failed: invalid argument",
        FAULT,
    ]
    assert len({classify(text).signature for text in texts}) == len(texts)


def test_the_message_is_the_line_without_its_prefix_and_is_short():
    assert classify(f"noise\n[rank1]: E   {FAULT}\nnoise").message == FAULT
    message = classify("x " * 1500 + FAULT + " y" * 400).message
    assert "illegal memory access" in message
    assert len(message) <= 240


def test_rules_keep_to_what_the_scanner_assumes():
    for rule in RULES:
        assert not re.search("[0-9A-Z]", re.sub(r"\{[\d,]+\}|\\[SW]|\?P", "", rule.pattern)), rule.pattern
        assert len(rule.key) >= 2, rule.pattern
        assert rule.regex.groups <= 1, rule.pattern
        assert callable(rule.meaning) or rule.meaning in BY_CODE or rule.meaning in NAMED, rule.pattern
        re.compile(rule.after)


def test_lines_that_differ_only_in_digits_keep_their_own_codes():
    found = scan(["CUDA error 700\nCUDA error 000\nCUDA error 709\nCUDA error 700"])
    assert [(number, finding.error.code) for number, finding in found] == [(1, 700), (3, 709), (4, 700)]


def test_skimming_keeps_counts_and_still_finds_each_new_error(monkeypatch):
    monkeypatch.setattr("pytest_gpuflaky.errors.scanning.CLOSE_READINGS", 5)
    lines = [f"{letter * 3}: {FAULT}" for letter in "abcdefghijkl"]
    lines += ['    raise Bad("CUDA out of memory")', "a: CUDA error 709", "b: CUDA error 716"]
    lines += ["c: cudaErrorAssert", "d: cudaErrorInvalidPc"]
    found = [finding.error.code for _, finding in scan(["\n".join(lines)], may_skim=True)]
    assert found == [700] * 12 + [709, 716, 710, 718]


@pytest.mark.parametrize("filler", ["word ", "a line\n"])
@pytest.mark.parametrize("offset", [-40, -10, 0, 3500 - BLOCK_SIZE - 30])
def test_an_error_is_found_once_wherever_the_input_is_cut(filler, offset):
    before = (filler * BLOCK_SIZE)[: BLOCK_SIZE + offset]
    text = f"{before} {FAULT} {filler * 2000}\nCUDA error 709"
    blocks = [text[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE)]
    found = [(number, finding.error.code) for number, finding in scan(blocks)]
    assert found == [(before.count("\n") + 1, 700), (text.count("\n") + 1, 709)]


def test_no_text_makes_it_raise():
    chance = random.Random(4)
    words = [word for text, _ in CASES for word in text.split(" ")]
    oddities = [
        "\n",
        "\r",
        "\x00",
        "\x1b[",
        "İ",
        "\ud800",
        "\u0667\u0660\u0660",
        "'",
        '"',
        "(",
        "[",
        "9" * 5000,
        "\u2028",
        "",
    ]
    for _ in range(1500):
        parts = chance.choice(CASES)[0].split(" ")
        for _ in range(chance.randrange(4)):
            parts.insert(chance.randrange(len(parts) + 1), chance.choice(chance.choice([words, oddities])))
        text = chance.choice([" ", " ", ""]).join(parts)[: chance.choice([None, chance.randrange(200)])]
        for read in (classify, classify_output, classify_last_words):
            error = read(text)
            assert error is None or (error.signature and len(error.message) <= 240)
