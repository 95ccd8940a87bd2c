"""Python allows only 20 blocks inside each other, and the mark of a loop is one more."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

_MOST_BLOCKS = 20
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

WantsMark = Callable[[ast.stmt], bool]


def loops_without_room(
    body: list[ast.stmt], wants_mark: WantsMark, depth: int = 0
) -> set[ast.stmt]:
    """Return the loops that must stay plain, so that the others fit.

    They are the outermost ones. The inner loops make the steps, and each time that they are
    entered counts as a training of its own.
    """
    found: set[ast.stmt] = set()
    for node in body:
        is_marked = wants_mark(node)
        if is_marked and depth + _blocks_needed(node, wants_mark) > _MOST_BLOCKS:
            found.add(node)
            is_marked = False
        for blocks, inner in _bodies(node):
            inner_depth = 0 if isinstance(node, _SCOPES) else depth + is_marked + blocks
            found |= loops_without_room(inner, wants_mark, inner_depth)
    return found


def statements_in(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield them at any depth. This is much quicker than `ast.walk`, which visits expressions."""
    for node in body:
        yield node
        for _, inner in _bodies(node):
            yield from statements_in(inner)


def _blocks_needed(node: ast.stmt, wants_mark: WantsMark) -> int:
    if isinstance(node, _SCOPES):  # Each has its own count.
        return 0
    needs = (
        blocks + _blocks_needed(statement, wants_mark)
        for blocks, inner in _bodies(node)
        for statement in inner
    )
    return wants_mark(node) + max(needs, default=0)


def _bodies(node: ast.stmt) -> list[tuple[int, list[ast.stmt]]]:
    """Return each body of a statement, after the number of blocks that Python opens for it."""
    if isinstance(node, ast.Match):
        return [(0, case.body) for case in node.cases]
    if not hasattr(node, "body"):
        return []
    if isinstance(node, ast.For | ast.AsyncFor | ast.While):
        return [(1, node.body), (0, node.orelse)]
    if isinstance(node, ast.With | ast.AsyncWith):
        return [(len(node.items), node.body)]
    parts = vars(node)
    if "handlers" in parts:  # Python 3.10 has no name for the class of `try` with `except*`.
        for_finally = int(bool(parts["finalbody"]))
        return [
            (for_finally + bool(parts["handlers"]), node.body),
            *((for_finally + 2, handler.body) for handler in parts["handlers"]),
            (for_finally, parts["orelse"]),
            (1, parts["finalbody"]),
        ]
    return [(0, node.body), (0, parts.get("orelse", []))]
