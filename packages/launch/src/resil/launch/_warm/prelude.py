"""Split a script into its prelude, which one template can run for all attempts, and the rest.

The prelude is the leading imports and what real scripts put among them. It is an allow-list:
any other statement could be the training itself.
"""

import __future__

import ast
import re
import warnings
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

from resil.launch._warm.script import Script

_HARMLESS_CALL = re.compile(
    r"""
      (.*\.)?(environ|sys\.path|os\.path|osp|site|warnings)\.\w+
    | (.*\.)?(getenv|putenv|getcwd|chdir|Path|getLogger|basicConfig|setLevel|load_dotenv)
    | (.*\.)?(dirname|abspath|realpath|join|resolve|absolute|as_posix|joinpath|expanduser)
    | .*\.(split|lower|upper|strip|format|startswith|endswith|get)
    | (.*\.)?(is_available|find_spec|import_module|version|parse|TypeVar|namedtuple)
    | (.*\.)?(check_min_version|require_version|set_verbosity\w*|setup_root|setrecursionlimit)
    | (matplotlib|mpl)\.use | (.*\.)?cuda\.device_count | (.*\.)?(dataclass|field)
    | str|int|float|bool|len|list|tuple|dict|set|print|hasattr|getattr|isinstance|\w*Error
    """,
    re.VERBOSE,
)
_IMPORTS = (ast.Import, ast.ImportFrom)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_NEVER_IN_PRELUDE = (ast.While, ast.With)
_FUTURE_FLAGS = __future__.annotations.compiler_flag

Rewrite = Callable[[ast.Module, str], list[ast.stmt]]


class Statement(NamedTuple):
    line: int
    code: CodeType


class Split(NamedTuple):
    prelude: list[Statement]
    rest: CodeType
    # This line ended the prelude. It is set only if imports follow it.
    blocking_line: int | None


def split(script: Script, rewrite: Rewrite | None = None) -> Split:
    """`rewrite` gets the module and its file, and returns one statement for each."""
    if script.source is None:
        return Split([], script.code, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Compiling the script has shown them already.
        body = (module := ast.parse(script.source)).body
        harmless = next((i for i, node in enumerate(body) if not _is_harmless(node)), len(body))
        end = max((i + 1 for i in range(harmless) if _is_worth_keeping(body[i])), default=0)
        blocked = any(isinstance(node, _IMPORTS) for node in body[harmless:])
        if rewrite:
            body = rewrite(module, script.code.co_filename)
        prelude = [Statement(body[i].lineno, _compile(script, body, i, i + 1)) for i in range(end)]
        rest = _compile(script, body, end, len(body))
        return Split(prelude, rest, body[harmless].lineno if blocked else None)


def run_at_import(node: ast.AST) -> list[ast.AST]:
    """List `node` and all below it that runs at import, which leaves out functions' bodies."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _FUNCTIONS):
        skipped = node.body if isinstance(node.body, list) else [node.body]
        children = [child for child in children if child not in skipped]
    return [node, *(below for child in children for below in run_at_import(child))]


def is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(
        re.fullmatch(r"__name__ == '__main__'|'__main__' == __name__", ast.unparse(node.test))
    )


def _is_harmless(statement: ast.stmt) -> bool:
    return not any(
        isinstance(node, _NEVER_IN_PRELUDE)
        or is_main_guard(node)
        or (isinstance(node, ast.Call) and not _HARMLESS_CALL.fullmatch(ast.unparse(node.func)))
        for node in run_at_import(statement)
    )


def _is_worth_keeping(statement: ast.stmt) -> bool:
    """Imports are worth it, and so are edits of the environment that must precede a preload."""
    nodes = run_at_import(statement)
    stores = (n for n in nodes if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store))
    edits_environment = any(ast.unparse(store.value).endswith("environ") for store in stores)
    return edits_environment or any(isinstance(node, _IMPORTS) for node in nodes)


def _compile(script: Script, body: list[ast.stmt], start: int, end: int) -> CodeType:
    part = body[start:end]
    if start and part and isinstance(part[0], ast.Expr):
        part.insert(0, ast.copy_location(ast.Pass(), part[0]))  # A string would be __doc__.
    module = ast.Module(part, type_ignores=[])
    flags = script.code.co_flags & _FUTURE_FLAGS
    code: CodeType = compile(module, script.code.co_filename, "exec", flags, dont_inherit=True)
    return code
