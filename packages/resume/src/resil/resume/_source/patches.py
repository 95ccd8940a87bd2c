"""Find the attributes that a module assigns in what it imports, as in `nn.Linear.calls = 0`."""

from __future__ import annotations

import ast
import builtins
from collections import defaultdict

_BUILTINS = {*vars(builtins), "_"}  # gettext and the interactive prompt assign `_`.


def added_builtins() -> list[str]:
    """Return their full names. Those that begin with two underscores belong to C extensions."""
    names = vars(builtins).keys() - _BUILTINS
    return [f"builtins.{name}" for name in names if not name.startswith("__")]


def patches_in(tree: ast.Module) -> set[str]:
    """Return their full names, as in `torch.nn.Linear.calls`."""
    imported: dict[str, set[str]] = defaultdict(set)
    shorthands: list[tuple[str, str]] = []  # Such as `cudnn = torch.backends.cudnn`.
    targets: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    full_name = alias.name if alias.asname else alias.name.partition(".")[0]
                    imported[alias.asname or full_name].add(full_name)
            case ast.ImportFrom(module=str(module), names=aliases, level=0):
                for alias in aliases:
                    imported[alias.asname or alias.name].add(f"{module}.{alias.name}")
            case ast.Assign(targets=[ast.Name(name)], value=ast.Attribute() as value):
                shorthands.append((name, ast.unparse(value)))
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                targets.append(ast.unparse(node))
            case ast.Subscript(
                value=ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]),
                slice=ast.Constant(str(name)),
                ctx=ast.Store() | ast.Del(),
            ):
                targets.append(f"{ast.unparse(owner)}.{name}")
            case ast.Subscript(value=ast.Attribute() as table, ctx=ast.Store() | ast.Del()):
                targets.append(ast.unparse(table))
            case ast.Call(func=ast.Name("setattr"), args=[owner, ast.Constant(str(name)), _]):
                targets.append(f"{ast.unparse(owner)}.{name}")

    def full_names(dotted: str) -> set[str]:
        first, _, rest = dotted.partition(".")
        return {f"{full_name}.{rest}" for full_name in imported[first]}

    for name, dotted in shorthands:
        imported[name] |= full_names(dotted)
    return {full_name for target in targets for full_name in full_names(target)}
