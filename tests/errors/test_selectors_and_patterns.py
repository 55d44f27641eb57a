from itertools import count

import pytest

from pytest_gpuflaky import classify
from pytest_gpuflaky.errors import classify_output, error_from_code
from pytest_gpuflaky.errors.kinds import describe_selector, normalise_selector, selects
from pytest_gpuflaky.errors.scanning import compile_patterns


@pytest.mark.parametrize(
    "word",
    [700, " 700 ", "77", "cudaErrorIllegalAddress", "cuda_error_illegal_address", "ILLEGAL_ADDRESS", "Fault"],
)
def test_every_spelling_selects_its_error_and_no_other(word):
    selectors = [normalise_selector(word)]
    assert selects(selectors, error_from_code(700))
    assert not selects(selectors, error_from_code(2))
    assert not selects(selectors, None)


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "NCCL error: internal error",
        "NVRM: Xid (PCI:0000:01:00): 79",
        "miopenStatusUnknownError",
        "UR_RESULT_ERROR_DEVICE_LOST",
        "widget melted",
    ],
)
def test_a_name_that_is_shown_can_be_given_back(text):
    error = classify(text, ["hardware: widget melted"])
    assert selects([normalise_selector(error.name.lower())], error)


def test_a_modern_number_is_never_read_as_an_old_one():
    assert normalise_selector("6") == "6"


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("falt", "Did you mean fault"),
        ("cudaErrorIlegalAdress", "cudaErrorIllegalAddress"),
        ("0", "such as 700"),
    ],
)
def test_a_wrong_word_gets_a_suggestion(word, hint):
    with pytest.raises(ValueError, match=hint):
        normalise_selector(word)


def test_descriptions():
    assert describe_selector("709") == "CUDA error 709, CUDA_ERROR_CONTEXT_IS_DESTROYED"
    assert describe_selector("memory") == "any memory error"
    assert describe_selector("NCCL_ERROR") == "NCCL_ERROR"


PATTERNS = (r"Fault: engine \d+ stalled", "memory: (?i)pool: exhausted")


def test_own_patterns():
    error = classify(RuntimeError("engine 3 stalled"), PATTERNS)
    assert (error.code, error.category, error.sticky) == (None, "fault", True)
    assert classify("engine 41 stalled", PATTERNS).signature == error.signature
    assert classify("POOL: exhausted", PATTERNS).category == "memory"
    assert classify_output("engine 3 stalled", PATTERNS).category == "fault"
    assert classify("engine 3 stalled") is None


def test_own_patterns_do_not_match_source_or_comparisons():
    assert classify('raise RuntimeError("engine 3 stalled")', PATTERNS) is None
    assert classify(AssertionError("assert 'engine 3 stalled' == 'fine'"), PATTERNS) is None


def test_an_own_pattern_overrides_the_table():
    assert classify("CUDA error: unknown error", ["hardware: unknown error"]).category == "hardware"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("engine stalled", "category: regular expression"),
        ("falt: stalled", "The categories are"),
        ("fault:", "category: regular expression"),
        ("fault: (stalled", "not a regular expression"),
        ("fault: stalled|", "matches empty text"),
    ],
)
def test_bad_patterns(line, complaint):
    with pytest.raises(ValueError, match=complaint):
        compile_patterns([line])


def test_a_pattern_that_backtracks_is_given_up_with_one_notice(capsys):
    patterns = [r"fault: stuck (a|aa)+$", "memory: pool exhausted"]
    text = "stuck " + "a" * 80 + "!"
    assert classify(text, patterns) is None
    assert classify(f"{text}\npool exhausted", patterns).category == "memory"
    assert capsys.readouterr().err.count("gave up on the pattern 'stuck (a|aa)+$'") == 1


def test_a_pattern_that_is_only_slow_on_every_line_is_given_up_too(capsys, monkeypatch):
    monkeypatch.setattr("time.thread_time", count(step=0.25).__next__)
    patterns = ["fault: engine .* stalled"]
    assert classify("engine 1 stalled", patterns)
    assert classify("".join(f"step {number}\n" for number in range(40)), patterns) is None
    assert classify("engine 1 stalled", patterns) is None
    assert capsys.readouterr().err.count("gave up on the pattern") == 1


def test_that_notice_reaches_the_terminal_and_the_failure_stands(suite):
    suite.write("test_it.py", "def test_it(): raise ValueError('stuck ' + 'a' * 80 + '!')")
    result = suite.pytest("-q", "--gpuflaky-patterns=fault: stuck (a|aa)+$")
    assert result.status == 1
    assert "gave up on the pattern" in result.output


@pytest.mark.parametrize("expression", ["step{e}", "slot {id}", r"tile\{2\}x{2}"])
def test_braces_mean_what_they_do_in_re(expression):
    assert classify(r"step{e} slot {id} tile{2}xx", [f"fault: {expression}"])
    assert classify("an ordinary failure", [f"fault: {expression}"]) is None
