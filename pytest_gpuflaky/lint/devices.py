"""Hard-wired devices and backends."""

import ast
import re
from collections.abc import Iterator

from pytest_gpuflaky.lint.destinations import BACKEND, DEVICE, WORDS, Destinations, last_name
from pytest_gpuflaky.lint.mentions import Mentions
from pytest_gpuflaky.lint.rules import Hit, Rule
from pytest_gpuflaky.quarantine.importers.python_source import PythonSource

_TORCH_CUDA = re.compile(r"(?:^|\.)torch\.cuda(?:\.(?P<member>[\w.]+))?$")
# A computed part of a string is written {}.
_DEVICE = re.compile(r"cuda(?::(?:\d*|\{[^{}]*\}|%[dis]))?|cuda\{\}")
_BACKEND = re.compile(r"(?:[\w{}]+:[\w{}]+, ?)*(?:[\w{}]+:)?(?:nccl|NCCL)(?:, ?[\w{}]+:[\w{}]+)*")
_DOTTED_PATH = re.compile(r"[\w.]+\.cuda(?:\.[\w.]+)?")

_AVAILABILITY = frozenset(
    {
        "device_count",
        "get_arch_list",
        "get_device_capability",
        "is_available",
        "is_bf16_supported",
        "is_initialized",
        "is_tf32_supported",
        "nccl.is_available",
    }
)
_DESCRIPTIONS = ("get_device_name", "get_device_properties", "nccl.version")
_INSPECTORS = frozenset({"hasattr", "getattr", "setattr", "object", "isinstance"})

_ADVICE = {
    Rule.CUDA_METHOD: "use `.to(device)`",
    Rule.TORCH_CUDA: "use `torch.accelerator` or `torch.get_device_module()`",
    Rule.DEVICE_STRING: "choose the device in one place and pass it in",
    Rule.NCCL_BACKEND: "choose the backend from the device",
    Rule.STRICT: "keep such code in one device module",
}


def hard_wired_devices(source: PythonSource, device_module: str | None) -> Iterator[Hit]:
    aliases = [name for name, target in source.aliases.items() if _TORCH_CUDA.search(target)]
    mentions = Mentions(source, [*WORDS, *aliases])
    judge = _Judge(source, mentions)
    for node in mentions:
        if isinstance(node, ast.expr | ast.Import | ast.ImportFrom) and (verdict := judge.judge(node)):
            rule, subject = verdict
            advice = f"use {device_module} instead" if device_module else _ADVICE[rule]
            kind = "backend" if _BACKEND.search(subject) else "device"
            yield Hit(rule, node, f"`{subject}` hard-wires the {kind}; {advice}")


class _Judge:
    def __init__(self, source: PythonSource, mentions: Mentions) -> None:
        self.source, self.mentions, self.parents = source, mentions, mentions.parents
        self.destinations = Destinations(source, mentions)

    def judge(self, node: ast.AST) -> tuple[Rule, str] | None:
        """The rule that the node breaks, and how to name it. What only strict mode minds is `STRICT`."""
        if isinstance(node, ast.Constant | ast.JoinedStr):
            return self.judge_string(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            return _judge_import(node)
        return self.judge_name(node) if isinstance(node, ast.Attribute | ast.Name) else None

    def judge_name(self, node: ast.Attribute | ast.Name) -> tuple[Rule, str] | None:
        parent = self.parents[node]
        # A dotted name is judged once, as a whole.
        if isinstance(parent, ast.Attribute) and last_name(node) not in ("cuda", "NCCL"):
            return None
        name = self.source.dotted_name(node)
        if found := _TORCH_CUDA.search(name):
            if isinstance(parent, ast.Attribute) or (isinstance(node, ast.Name) and self.is_shadowed(node)):
                return None
            harmless = self.only_asks(node, found["member"]) or self.destinations.is_in_gate(node)
            return Rule.STRICT if harmless else Rule.TORCH_CUDA, found[0].lstrip(".")
        if isinstance(node, ast.Name):
            return None
        if node.attr == "cuda":
            called = isinstance(parent, ast.Call) and parent.func is node
            return (Rule.CUDA_METHOD, ".cuda()") if called else (Rule.STRICT, name.lstrip("?"))
        if name.endswith("Backend.NCCL"):
            return Rule.NCCL_BACKEND if self.destinations.is_used_as(
                node, BACKEND
            ) else Rule.STRICT, "Backend.NCCL"
        return None

    def judge_string(self, node: ast.Constant | ast.JoinedStr) -> tuple[Rule, str] | None:
        is_text = isinstance(node, ast.JoinedStr) or isinstance(node.value, str)
        if not is_text or isinstance(self.parents[node], ast.JoinedStr | ast.Expr):
            return None
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        text = "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in parts)
        if _DEVICE.fullmatch(text):
            used = self.destinations.is_used_as(node, DEVICE, certain=":" in text)
            return Rule.DEVICE_STRING if used else Rule.STRICT, ast.unparse(node)
        if _BACKEND.fullmatch(text):
            if self.destinations.is_used_as(node, BACKEND, certain=":" in text):
                return Rule.NCCL_BACKEND, ast.unparse(node)
            return None if text == "NCCL" else (Rule.STRICT, ast.unparse(node))
        return (Rule.STRICT, ast.unparse(node)) if _DOTTED_PATH.fullmatch(text) else None

    def is_shadowed(self, name: ast.Name) -> bool:
        node: ast.AST = name
        while node in self.parents:
            node = self.parents[node]
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and any(
                isinstance(argument, ast.arg) and argument.arg == name.id for argument in ast.walk(node.args)
            ):
                return True
        return not isinstance(name.ctx, ast.Load)

    def only_asks(self, node: ast.expr, member: str | None) -> bool:
        if member is None:
            parent = self.parents[node]
            return isinstance(parent, ast.Call) and last_name(parent.func) in _INSPECTORS
        if member.startswith(_DESCRIPTIONS):
            return any(isinstance(parent, ast.Compare) for _, parent in self.mentions.lineage(node))
        return member in _AVAILABILITY or member.endswith(("Error", "Exception"))


def _judge_import(node: ast.Import | ast.ImportFrom) -> tuple[Rule, str] | None:
    prefix = f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
    for name in (prefix + alias.name for alias in node.names):
        if name == "torch.cuda.*":
            # What it brings in cannot be traced from here.
            return Rule.TORCH_CUDA, name
        if "cuda" in name.split("."):
            return Rule.STRICT, name
    return None
