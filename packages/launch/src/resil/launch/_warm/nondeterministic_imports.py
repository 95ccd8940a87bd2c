"""Find, in a module's source, import-time calls whose answer differs from start to start.

Python reports no event for reading the clock or the pid, and tracing every call would double
the time of the imports. So this reads the user's own modules instead.
"""

import ast
import os
import re
import warnings

from resil.core.source_cache import SourceCache
from resil.launch._warm.prelude import is_main_guard, run_at_import

_OF_THE_MOMENT = re.compile(
    r"""
    (.*\.)?(
        (time|time_ns|monotonic|perf_counter|now|utcnow|today|localtime|gmtime|ctime
         |default_rng|Random|RandomState|seed)\(\)
      | (getpid|urandom|uuid1|uuid4|token_hex|mkdtemp|mkstemp|TemporaryDirectory)\(.*
    )
    | time\.strftime\(.*
    """,
    re.VERBOSE,
)
# Libraries draw numbers at import too, for ids; only the user's own draws are a concern.
_DRAW = re.compile(r"(?!.*seed)(.*rand.*|.*(choice|shuffle|sample|uniform)|.*nn\.[A-Z]\w*)")
_cache = SourceCache(__file__)


def is_nondeterministic(path: str, unseeded_draws: bool) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            source = file.readall()
    except (OSError, ValueError):
        return None  # This is generated code with a made-up file name.
    kind = "draws" if unseeded_draws else "moments"
    if found := _cache.get(kind, source, lambda: _first_such_call(source, unseeded_draws)):
        name, line = found
        return f"calls {name}() at {os.path.relpath(path)}:{line}"
    return None


def _first_such_call(source: bytes, unseeded_draws: bool) -> tuple[str, int] | None:
    """Return its name and its line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None  # The code that ran was generated from this file.
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    for owner in (node for node in body if isinstance(node, ast.ClassDef)):
        for method in owner.body:
            if isinstance(method, ast.FunctionDef) and method.name.endswith("init__"):
                functions[owner.name] = method
    pending = [statement for statement in body if not is_main_guard(statement)]
    while pending:
        for call in run_at_import(pending.pop()):
            if not isinstance(call, ast.Call):
                continue
            name = ast.unparse(call.func)
            shape = f"{name}({'_' if call.args or call.keywords else ''})"
            if _OF_THE_MOMENT.fullmatch(shape) or (unseeded_draws and _DRAW.fullmatch(name)):
                return name, call.lineno
            if function := functions.pop(name, None):
                pending.extend(function.body)
    return None
