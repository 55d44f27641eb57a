"""Visit only the parts of a tree that mention a word. Visiting every node costs more than parsing."""

import ast
import bisect
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_gpuflaky.quarantine.importers.python_source import PythonSource


class Mentions:
    """The nodes whose lines hold one of the words, outermost first, each with its ancestors."""

    def __init__(self, source: PythonSource, words: Iterable[str]) -> None:
        self._lines = sorted(
            {number for word in words for number, line in enumerate(source.lines, 1) if word in line}
        )
        self.parents: dict[ast.AST, ast.AST] = {}
        pending: list[ast.AST] = [source.tree] if self._lines else []
        for parent in pending:
            for child in filter(self._is_mentioned, ast.iter_child_nodes(parent)):
                self.parents[child] = parent
                pending.append(child)

    def __iter__(self) -> Iterator[ast.AST]:
        return iter(self.parents)

    def lineage(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """(child, parent) pairs, from the node up to its statement."""
        while not isinstance(node, ast.stmt):
            yield node, self.parents[node]
            node = self.parents[node]

    def _is_mentioned(self, node: Any) -> bool:
        last = getattr(node, "end_lineno", None)
        if last is None:
            return bool(node._fields)
        # A definition's own lines begin after its decorators.
        first = (getattr(node, "decorator_list", None) or [node])[0].lineno
        position = bisect.bisect_left(self._lines, first)
        return position < len(self._lines) and self._lines[position] <= last
