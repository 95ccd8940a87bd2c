"""Tell whether the function of an `Executor`'s call has been edited.

The job imports the function from its file, so this reads that file and runs nothing. An edit counts
if the function can reach it. One to a comment, or to the code that submits the calls, does not.
"""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from resil.core.text import is_library

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def fingerprint_of_function(target: str) -> str | None:
    """`target` is `FOLDER/module:function`. A library's function has no folder, and gets None."""
    folder, name = os.path.split(target)
    module, _, function = name.partition(":")
    folders = [Path(path) for path in (folder, *sys.path) if not is_library(f"{path}/")]
    file = _file_of(module, folders) if folder else None
    if file is None:
        return None
    code = {file: _reached_from(function.partition(".")[0], _statements_of(file))}
    unread = [file]
    while unread:  # The user's other modules count whole.
        importer = unread.pop()
        for imported in _files_imported(code[importer], importer, folders):
            if imported not in code:
                code[imported] = _statements_of(imported)
                unread.append(imported)
    texts = sorted("\n".join(map(ast.unparse, statements)) for statements in code.values())
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:32]


def _statements_of(file: Path) -> list[ast.stmt]:
    """Return what an import of the file runs, less its docstrings."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # The job's import will report what is wrong.
        return []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return [statement for statement in tree.body if not _is_main_guard(statement)]


def _is_main_guard(statement: ast.stmt) -> bool:
    is_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_plain_if and ast.unparse(statement).startswith("if __name__ == '__main__':")


def _reached_from(function: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """Leave out the definitions and constants to which nothing that is kept refers."""
    used, reached = {function}, set[ast.stmt]()
    while True:
        found = [
            statement
            for statement in statements
            if statement not in reached and _is_needed(statement, used)
        ]
        if not found:
            return [statement for statement in statements if statement in reached]
        reached.update(found)
        nodes = (node for statement in found for node in ast.walk(statement))
        used.update(node.id for node in nodes if isinstance(node, ast.Name))


def _is_needed(statement: ast.stmt, used: set[str]) -> bool:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            # A decorator may put it into a registry, from which the function takes it.
            return statement.name in used or bool(statement.decorator_list)
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name in used
    return True  # Anything else, such as a call that seeds a generator, may have an effect.


def _files_imported(
    statements: list[ast.stmt], importer: Path, folders: Sequence[Path]
) -> Iterator[Path]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            modules, where = [alias.name for alias in node.names], folders
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            where = importer.parents[node.level - 1 : node.level] if node.level else folders
        else:
            continue
        for parts in (module.split(".") for module in modules):
            packages = (".".join(parts[: count + 1]) for count in range(len(parts)))
            yield from filter(None, (_file_of(package, where) for package in packages))


def _file_of(module: str, folders: Sequence[Path]) -> Path | None:
    for path in (folder.joinpath(*module.split(".")) for folder in folders):
        for file in (path / "__init__.py", Path(f"{path}.py")):
            if os.path.isfile(file) and not is_library(str(file)):
                return file
    return None
