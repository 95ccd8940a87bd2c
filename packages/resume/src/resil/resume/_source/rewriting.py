"""Rewrite the loops that may be the training loop. See docs/design/auto-resume.md.

Each becomes the following, with every line number kept. The plain copy is what `torch.compile`,
other threads and hot loops run.

    if __resil__.loop_0 and __resil__.is_heard():
        with __resil__.enter(0):
            for x in __resil__.iterate(xs):
                ...
            else:
                __resil__.end(0, False)
                ...
            __resil__.end(0, True)
    else:
        for x in xs:
            ...

In the marked copy, an `except` block that may swallow a failure of training first tells resil.
"""

from __future__ import annotations

import ast
import builtins
import copy
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from resil.resume._source.nesting import loops_without_room, statements_in

RUNTIME = "__resil__"

_CHOICE = "if {R}.loop_{n} and {R}.is_heard():\n with {R}.enter({n}): {R}.end({n}, True)"
_Loop = ast.For | ast.While
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
# Numba and its kin read a function's bytecode. This matches the names of their decorators.
_COMPILER = re.compile(
    r"(\b|_)([np]?jit|autojit|jitable|(gu)?vectorize|cfunc)(\b|_)"
    r"|\b(script|script_method|script_if_tracing|kernel)$"
)
_TRAINING_WORDS = re.compile(r"backward|step|train|optim|learn|fit|mark_loop")
_TRAINS = re.compile(r"backward|train|learn|fit")
_ANY_FAILURE = re.compile(r"\b((Base)?Exception|RuntimeError|OutOfMemoryError)\b")
_HARMLESS_NAMES = {*vars(builtins)} - {"next", "exec", "eval"}
_HARMLESS_METHODS = {name for kind in (str, bytes, list, dict, set) for name in dir(kind)}
_HARMLESS_METHODS -= {"update"}  # Many an agent learns in a method of that name.
_HARMLESS_MODULES = {*sys.stdlib_module_names, "numpy", "regex"}


class Marked(NamedTuple):
    name: str  # It stays the same when lines move or the loop's limit is edited.
    line: int
    looks_like_training: bool


class Rewritten(NamedTuple):
    body: list[ast.stmt]  # It has one statement for each of the module's.
    marked: list[Marked]
    too_deep: list[int]  # The loops on these lines have no room for a mark.


def rewrite(module: ast.Module) -> Rewritten:
    """The module is not changed."""
    rewriter = _Rewriter(module)
    return Rewritten(rewriter.block(module.body, ""), rewriter.marked, rewriter.too_deep)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield what is below a node, but not the insides of functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from own_nodes(child)


class _Rewriter:
    def __init__(self, module: ast.Module) -> None:
        self.marked: list[Marked] = []
        self.too_deep: list[int] = []
        self._wishes: dict[ast.stmt, bool] = {}
        self._names: Counter[str] = Counter()
        self._functions: dict[str, list[ast.AST]] = {}
        self._harmless_modules: set[str] = set()
        for node in statements_in(module.body):
            if isinstance(node, ast.FunctionDef):
                self._functions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Import):
                known = (alias for alias in node.names if alias.name in _HARMLESS_MODULES)
                self._harmless_modules |= {alias.asname or alias.name for alias in known}
        self._without_room = loops_without_room(module.body, self._wants_mark)

    def block(self, statements: list[ast.stmt], place: str) -> list[ast.stmt]:
        return [self._statement(statement, place) for statement in statements]

    def _statement(self, node: ast.stmt, place: str) -> ast.stmt:
        is_in_marked_loop = place.endswith("/")
        if not (is_in_marked_loop or any(map(self._wants_mark, statements_in([node])))):
            return node
        if isinstance(node, ast.AsyncFunctionDef) or _is_left_alone(node):
            return node
        if isinstance(node, ast.ClassDef):
            place = f"{place}{node.name}."
            return _with_blocks(node, lambda body: [self._member(member, place) for member in body])
        if isinstance(node, ast.FunctionDef):
            place = f"{place}{node.name}."
        elif node in self._without_room:
            self.too_deep.append(node.lineno)
        elif isinstance(node, _Loop):
            return self._loop(node, place) if self._wants_mark(node) else node
        rewritten = _with_blocks(node, lambda body: self.block(body, place))
        if is_in_marked_loop and isinstance(node, ast.Try) and isinstance(rewritten, ast.Try):
            for plain, handler in zip(node.handlers, rewritten.handlers, strict=True):
                if _may_swallow_a_failure(node, plain):
                    handler.body.insert(0, _call_at(handler.body[0], "note_caught"))
        return rewritten

    def _member(self, node: ast.stmt, place: str) -> ast.stmt:
        return self._statement(node, place) if isinstance(node, _SCOPES) else node

    def _wants_mark(self, node: ast.stmt) -> bool:
        if not isinstance(node, _Loop):
            return False
        if node not in self._wishes:
            self._wishes[node] = self._may_train(node, set())
        return self._wishes[node]

    def _may_train(self, node: ast.AST, seen: set[str]) -> bool:
        """Most loops call nothing that could, and so cost nothing."""
        for callee in (child.func for child in ast.walk(node) if isinstance(child, ast.Call)):
            name = getattr(callee, "id", None) or getattr(callee, "attr", "")
            owner = ast.unparse(callee).partition(".")[0]
            is_method = isinstance(callee, ast.Attribute)
            if is_method and owner in self._harmless_modules:
                continue
            is_local = not is_method or ast.unparse(callee) == f"self.{name}"
            if is_local and name in self._functions and not _TRAINING_WORDS.search(name):
                if name not in seen:
                    seen.add(name)
                    if any(self._may_train(function, seen) for function in self._functions[name]):
                        return True
            elif name not in (_HARMLESS_METHODS if is_method else _HARMLESS_NAMES):
                return True
        return False

    def _loop(self, plain: _Loop, place: str) -> ast.stmt:
        calls = (
            ast.unparse(child.func) for child in ast.walk(plain) if isinstance(child, ast.Call)
        )
        looks_like_training = any(map(_TRAINING_WORDS.search, calls))
        head = f"for {ast.unparse(plain.target)}" if isinstance(plain, ast.For) else "while"
        name = f"{place}{head}{'' if looks_like_training else '?'}"
        self._names[name] += 1
        if self._names[name] > 1:
            name += f"#{self._names[name]}"
        number = len(self.marked)
        self.marked.append(Marked(name, plain.lineno, looks_like_training))

        def parse(text: str) -> ast.stmt:
            (statement,) = ast.parse(text.format(R=RUNTIME, n=number)).body
            for child in ast.walk(statement):
                ast.copy_location(child, plain)
                if isinstance(child, ast.Attribute):  # Python gives a method call its last line.
                    child.end_lineno, child.end_col_offset = plain.lineno, plain.col_offset + 99
            return statement

        def expression(text: str) -> ast.expr:
            statement = parse(text)
            assert isinstance(statement, ast.Expr)
            return statement.value

        loop = _with_blocks(plain, lambda body: self.block(body, f"{name}/"))
        assert isinstance(loop, _Loop)
        if isinstance(loop, ast.For):
            call = ast.Call(expression("{R}.iterate"), [loop.iter], [])
            loop.iter = ast.copy_location(call, plain)
        else:
            both = ast.BoolOp(ast.And(), [expression("not {R}.loop_{n} or {R}.tick()"), loop.test])
            loop.test = ast.copy_location(both, loop.test)
        loop.orelse = [parse("{R}.end({n}, False)"), *loop.orelse]
        choice = parse(_CHOICE)
        assert isinstance(choice, ast.If)
        assert isinstance(choice.body[0], ast.With)
        choice.body[0].body.insert(0, loop)
        choice.orelse = [_without_declarations(plain)]
        return choice


def _is_left_alone(node: ast.stmt) -> bool:
    if not isinstance(node, ast.FunctionDef):
        return False
    is_generator = any(isinstance(child, ast.Yield | ast.YieldFrom) for child in own_nodes(node))
    is_compiled = any(map(_compiles, node.decorator_list))
    return is_generator or is_compiled or node.name == "forward"


def _compiles(decorator: ast.expr) -> bool:
    """Only its name counts. Its arguments may have any word in them, as in "--kernel-size"."""
    if not isinstance(decorator, ast.Call):
        return bool(_COMPILER.search(ast.unparse(decorator)))
    is_partial = ast.unparse(decorator.func).endswith("partial")
    return _compiles(decorator.args[0] if is_partial and decorator.args else decorator.func)


def _may_swallow_a_failure(block: ast.Try, handler: ast.ExceptHandler) -> bool:
    """One that names a particular exception, as `IndexError` for a queue, is only control flow."""
    if handler.type and not _ANY_FAILURE.search(ast.unparse(handler.type)):
        return False
    leaves = any(isinstance(node, ast.Break | ast.Return) for node in own_nodes(handler))
    tried = (node for statement in block.body for node in ast.walk(statement))
    calls = (ast.unparse(node.func) for node in tried if isinstance(node, ast.Call))
    return leaves or any(map(_TRAINS.search, calls))


def _call_at(place: ast.stmt, method: str) -> ast.stmt:
    (call,) = ast.parse(f"{RUNTIME}.{method}()").body
    for part in ast.walk(call):
        ast.copy_location(part, place)
        if isinstance(part, ast.Attribute):  # Python gives a method call its last line.
            part.end_lineno, part.end_col_offset = place.lineno, place.col_offset + 99
    return call


def _without_declarations(node: ast.stmt) -> ast.stmt:
    """`global` must come before every use of its name, and so cannot be in the second copy."""
    if isinstance(node, ast.Global | ast.Nonlocal):
        return ast.copy_location(ast.Pass(), node)
    if isinstance(node, _SCOPES):
        return node
    return _with_blocks(node, lambda body: list(map(_without_declarations, body)))


def _with_blocks(node: ast.stmt, change: Callable[[list[ast.stmt]], list[ast.stmt]]) -> ast.stmt:
    node = copy.copy(node)
    for field, value in ast.iter_fields(node):
        if field in ("body", "orelse", "finalbody"):
            setattr(node, field, change(value))
        elif field in ("handlers", "cases"):
            setattr(node, field, [_with_blocks(item, change) for item in value])
    return node
