"""What a person's reason for a skip says: a GPU error, flakiness, an issue."""

import re

from pytest_gpuflaky import errors
from pytest_gpuflaky.errors.kinds import normalise_selector
from pytest_gpuflaky.errors.model import GpuError

_GPU = r"(?:cuda|gpus?|nccl|cublas(?:lt)?|cudnn|cufft|cusolver|cusparse|hip|rocm|triton)"
_TROUBLE = (
    r"(?:errors?|(?:seg)?faults?|crash(?:es|ed|ing)?|hang(?:s|ing)?|deadlocks?|time[- ]?outs?|times out"
    r"|failures?|assert(?:ion)?s?)"
)
# People paraphrase, so this is looser than the classifier, which reads what the libraries print.
_GPU_ERROR = re.compile(
    rf"\b{_GPU}[ _:-]*(?:\w+ )?{_TROUBLE}\b"
    rf"|\b{_TROUBLE} (?:on|in|from|with|under) (?:the |a |multi-|multiple )?{_GPU}\b"
    r"|\billegal (?:memory access|address)|\bmisaligned address|\bdevice[- ]side assert"
    r"|\bunspecified launch failure|\bxid \d|\becc error|\bcuda_?error|\bcu[a-z]+_status_|\bOutOfMemoryError",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(r"\booms?\b|\bout[- ]of[- ](?:\w+ )?memory", re.IGNORECASE)
_CARD = re.compile(rf"\b(?:{_GPU}|vram|g?[abhlv]\d00|a[134]0|l40?s?|t4|mi\d{{3}}x?)\b", re.IGNORECASE)
_FLAKINESS = re.compile(
    r"\bflak(?:e?y|es?|ing|iness|ily)\b|\bintermittent|\bsporadic"
    r"|\b(?:random(?:ly)?|sometimes|occasional(?:ly)?|non-?deterministic(?:ally)?) (?:fail|crash|hang|time)"
    r"|\b(?:fail|crash|hang)\w* (?:at random|randomly|sometimes|occasionally|non-?deterministically)",
    re.IGNORECASE,
)

_NO_DEVICE = ("CUDA_ERROR_NO_DEVICE", "GPU_NOT_FOUND")

_LINK = re.compile(r"https?://[^\s<>\"'`()\[\]]+")
# A link to a manual is no issue; those of every tracker end in a number, or nearly.
_NUMBERED = re.compile(r"://[^/]+/(?:.*[/=+_-])?[A-Za-z]?\d+(?:[/?#&]|$)")
_NUMBER = re.compile(
    r"(?:(?<![\w./-])(?P<project>[\w.-]+(?:/[\w.-]+)+)#|(?P<word>\b\w+ ?)?#|\bgh-|\b(?:issue|bug|pr):? )"
    r"(?P<number>\d+)\b",
    re.IGNORECASE,
)
_COUNTED_THINGS = frozenset({"code", "cuda", "device", "error", "gpu", "rank", "xid"})
_TICKET = re.compile(
    r"\b(?!(?:CUDA|CUDNN|GPT|GPU|MI|NCCL|ROCM|RTX|SHA|SM|UTF)-)[A-Z][A-Z0-9]+-\d{2,}\b"
    r"|\b(?:b|(?i:nvbugs?))[/: ]\d{4,}\b"
)


def _tidy(text: str) -> str:
    """Text that was pasted from a web page has no-break spaces, and a long one is wrapped."""
    return " ".join(text.split())


def names_gpu_error(reason: str) -> bool:
    reason = _tidy(reason)
    return bool(
        _GPU_ERROR.search(reason)
        or (_OUT_OF_MEMORY.search(reason) and _CARD.search(reason))
        or _named_error(reason)
    )


def _named_error(reason: str) -> GpuError | None:
    """The very error, where the reason names one. "Needs a CUDA device" is a capability, not an error."""
    error = errors.classify(_tidy(reason))
    if error is None or error.name in _NO_DEVICE:
        return None
    return error


def error_code(reason: str) -> int | None:
    """A code that the registry accepts as `error`."""
    error = _named_error(reason)
    if error is None or error.code is None:
        return None
    try:
        normalise_selector(str(error.code))
    except ValueError:
        return None
    return error.code


def names_flakiness(reason: str) -> bool:
    return bool(_FLAKINESS.search(_tidy(reason)))


def issue_in(text: str) -> str | None:
    """The first reference that the registry can hold: a link, `#12` or `org/repo#12`."""
    for found in _LINK.findall(text):
        if _NUMBERED.search(link := str(found).rstrip(".,;:!?")):
            return link
    for match in _NUMBER.finditer(re.sub(r"[^\S\n]+", " ", _LINK.sub("", text))):
        if (match["word"] or "").strip().lower() not in _COUNTED_THINGS:
            return f"{match['project'] or ''}#{match['number']}"
    return None


def without_link(text: str) -> str:
    issue = issue_in(text) or ""
    if "://" in issue:
        return text.replace(issue, "").replace("()", "").strip(" :,-")
    return text


def fields(reason: str, issue: str | None) -> dict[str, object]:
    """An entry's keys. A link that stands in place of a reason is the issue, whatever it looks like."""
    issue = issue or (reason if _LINK.fullmatch(reason) else None)
    return {"issue": issue, "reason": "" if reason == issue else reason, "error": error_code(reason)}


def is_tracked(text: str) -> bool:
    """Also by a ticket in a tracker that the registry has no link for, such as `PROJ-123`."""
    return bool(issue_in(text) or _TICKET.search(_tidy(text)))
