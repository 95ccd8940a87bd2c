"""Find the variables that may be read before they are next assigned. Only those are state."""

from __future__ import annotations

import ast
from collections import defaultdict
from typing import Literal, NamedTuple

from resil.resume._source.rewriting import own_nodes

Moment = Literal["during", "top", "after"]  # The last two are for loops.
Names = frozenset[str]

EVERYTHING = "*"
_REFLECTION = {"locals", "globals", "eval", "exec"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_NONE: Names = frozenset()


class _Jumps(NamedTuple):
    """What is live where control may go from a statement, other than to the next one."""

    on_break: Names = _NONE
    on_continue: Names = _NONE
    on_raise: Names = _NONE


class Liveness:
    def __init__(self, module: ast.Module) -> None:
        self._scopes: dict[str, list[ast.AST]] = defaultdict(list, {"<module>": [module]})
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._scopes[node.name].append(node)
        self._live: dict[tuple[str, int, Moment], Names] = {}

    def at(self, function: str, line: int, moment: Moment) -> Names:
        for scope in self._scopes.pop(function, ()):
            self._function, self._always = function, _captured(scope)
            self._block(vars(scope)["body"], _NONE, _Jumps())
        return self._live.get((function, line, moment), frozenset([EVERYTHING]))

    def _note(self, line: int, moment: Moment, names: Names) -> None:
        key = self._function, line, moment
        self._live[key] = self._live.get(key, self._always) | names

    def _block(self, body: list[ast.stmt], live: Names, jumps: _Jumps) -> Names:
        for statement in reversed(body):
            live = self._statement(statement, live, jumps) | jumps.on_raise
        return live

    def _statement(self, node: ast.stmt, after: Names, jumps: _Jumps) -> Names:
        """Return what is live before the statement."""
        match node:
            case ast.For() | ast.While():
                return self._loop(node, after, jumps)
            case ast.If():
                live = self._block(node.body, after, jumps) | self._block(node.orelse, after, jumps)
                return self._header(node, [node.test], live, jumps)
            case ast.With():
                swallows = "suppress" in "".join(map(ast.unparse, node.items))
                inner = jumps._replace(on_raise=jumps.on_raise | after) if swallows else jumps
                live = self._block(node.body, after, inner)
                live -= _assigned(*(item.optional_vars for item in node.items))
                return self._header(node, [*node.items], live, jumps)
            case ast.Break():
                return jumps.on_break
            case ast.Continue():
                return jumps.on_continue
            case ast.Return() | ast.Raise():
                after = _NONE
            case ast.Assign():
                after -= _assigned(*node.targets)
            case ast.AnnAssign() if node.value:
                after -= _assigned(node.target)
            case ast.FunctionDef() | ast.ClassDef():
                after -= {node.name}
            case _ if hasattr(node, "handlers"):
                return self._try(node, after, jumps)  # type: ignore[arg-type]
            case ast.Match():
                cases = (self._block(case.body, after, jumps) for case in node.cases)
                parts = [part for case in node.cases for part in (case.pattern, case.guard) if part]
                return self._header(node, [node.subject, *parts], after.union(*cases), jumps)
        return self._header(node, [node], after, jumps)

    def _header(self, node: ast.stmt, parts: list[ast.AST], live: Names, jumps: _Jumps) -> Names:
        live = live.union(*map(_read, parts))
        ends = [getattr(getattr(part, "context_expr", part), "end_lineno") for part in parts]  # noqa: B009
        for line in range(node.lineno, max(ends) + 1):
            self._note(line, "during", live | jumps.on_raise)
        return live

    def _loop(self, node: ast.For | ast.While, after: Names, jumps: _Jumps) -> Names:
        leaving = self._block(node.orelse, after, jumps)
        is_endless = isinstance(node, ast.While) and ast.unparse(node.test) in ("True", "1")
        top, earlier = (_NONE if is_endless else leaving) | jumps.on_raise, None
        while top != earlier:
            earlier = top
            live = self._block(node.body, top, _Jumps(after, top, jumps.on_raise))
            if isinstance(node, ast.For):
                top |= (live - _assigned(node.target)) | _read(node.target)
            else:
                top |= live | _read(node.test)
        self._note(node.lineno, "top", top)
        self._note(node.lineno, "after", after | leaving | jumps.on_raise)
        return self._header(
            node, [node.iter if isinstance(node, ast.For) else node.test], top, jumps
        )

    def _try(self, node: ast.Try, after: Names, jumps: _Jumps) -> Names:
        if node.finalbody:
            self._block(node.finalbody, after.union(*jumps), jumps)
            read = self._block(node.finalbody, _NONE, jumps)
            after, jumps = after | read, _Jumps(*(live | read for live in jumps))
        caught = jumps.on_raise
        for handler in node.handlers:
            caught |= self._block(handler.body, after, jumps)
            caught |= _read(handler.type) if handler.type else _NONE
        after = self._block(node.orelse, after, jumps)
        return self._block(node.body, after, jumps._replace(on_raise=caught))


def _assigned(*targets: ast.expr | None) -> Names:
    names = (child for target in targets if target for child in ast.walk(target))
    return frozenset(n.id for n in names if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)


def _read(node: ast.AST) -> Names:
    """`del x` and `x += 1` need the variable too."""
    names: set[str] = set()
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
        names.add(EVERYTHING if node.id in _REFLECTION else node.id)
    elif isinstance(node, ast.AugAssign):
        names |= _assigned(node.target)
    elif isinstance(node, ast.Call) and not node.args and getattr(node.func, "id", "") == "vars":
        names.add(EVERYTHING)
    if isinstance(node, _FUNCTIONS):  # What its body reads is always live.
        return _read(node.args).union(*map(_read, getattr(node, "decorator_list", ())))
    names = names.union(*map(_read, ast.iter_child_nodes(node)))
    if loops := getattr(node, "generators", None):
        names = names - _assigned(*(loop.target for loop in loops)) | _read(loops[0].iter)
    return frozenset(names)


def _captured(scope: ast.AST) -> Names:
    """Return the names that the functions and classes inside a scope take from it."""
    names: set[str] = set()
    for inner in own_nodes(scope):
        if isinstance(inner, ast.ClassDef):
            names |= _captured(inner)
        elif isinstance(inner, ast.GeneratorExp):
            names |= _read(inner)
        elif isinstance(inner, _FUNCTIONS):
            nodes = list(own_nodes(inner))
            own = {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
            own -= _assigned(*(n.target for n in nodes if isinstance(n, ast.comprehension)))
            own |= {n.arg for n in nodes if isinstance(n, ast.arg)}
            shared = (n.names for n in nodes if isinstance(n, ast.Global | ast.Nonlocal))
            body = inner.body if isinstance(inner.body, list) else [inner.body]
            used = _captured(inner).union(*map(_read, body))
            names |= (used - own - {EVERYTHING}).union(*shared)
            stores = (
                n.value for n in nodes if isinstance(n, ast.Subscript) and type(n.ctx) is ast.Store
            )
            if any(ast.unparse(owner) == "globals()" for owner in stores):
                names.add(EVERYTHING)
    return frozenset(names)
