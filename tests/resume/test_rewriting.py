"""A rewritten program does what the original does, and a dead variable makes no difference."""

import ast
import textwrap

import cloudpickle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resil.resume._source import loops
from resil.resume._source.liveness import Liveness
from resil.resume._source.rewriting import RUNTIME, rewrite
from resil.resume._values.scopes import assign

NAMES = "abc"
PRELUDE = """
from contextlib import nullcontext, suppress
def program(note, a=0, b=1, c=2):
"""


@st.composite
def blocks(draw, depth=3, in_loop=False):
    name = lambda: draw(st.sampled_from(NAMES))  # noqa: E731

    def inner(head, in_loop=in_loop):
        return [head, *(f"    {line}" for line in draw(blocks(depth - 1, in_loop)))]

    def maybe(head):
        return inner(head) if draw(st.booleans()) else []

    lines = []
    for _ in range(draw(st.integers(1, 3))):
        simple = ["assign", "add", "note", "note", "raise", "return"] + [
            "break",
            "continue",
        ] * in_loop
        kind = draw(
            st.sampled_from(simple + ["for", "for", "while", "if", "try", "with"] * bool(depth))
        )
        test = f"note({name()}) % {draw(st.integers(2, 4))}"
        if kind == "assign":
            lines.append(f"{name()} = note({draw(st.integers(0, 9))})")
        elif kind == "add":
            lines.append(f"{name()} += {name()}")
        elif kind == "note":
            lines.append(f"note({name()})")
        elif kind == "for":
            head = f"for {name()} in map(note, range({draw(st.integers(0, 3))})):"
            lines += inner(head, True) + maybe("else:")
        elif kind == "while":
            lines += inner(f"while {test}:", True) + maybe("else:")
        elif kind == "if":
            lines += inner(f"if {test}:") + maybe("else:")
        elif kind == "try":
            lines += inner("try:") + inner("except KeyError:") + maybe("else:") + maybe("finally:")
        elif kind == "with":
            lines += inner(
                f"with {draw(st.sampled_from(['nullcontext()', 'suppress(KeyError)']))}:"
            )
        else:
            jump = {"raise": "raise KeyError", "return": f"return {name()}"}.get(kind, kind)
            lines += [f"if not {test}:", f"    {jump}"]
    return lines


class Spoiler:
    """It follows the loops, and overwrites each variable that is dead at a top or an end."""

    def __init__(self, liveness):
        self.liveness, self.open = liveness, []

    def entered(self, loop):
        self.open.append(loop)

    def at_top(self, loop):
        assert self.open[-1] is loop
        self.spoil(loop, "top")
        return True

    def fetch(self, loop):
        return next(loop.iterator)

    def ended(self, loop, broke):
        self.spoil(loop, "after")

    def left(self, loop, error):
        assert self.open.pop() is loop

    def spoil(self, loop, moment):
        live = self.liveness.at("program", loop.site.line, moment)
        assign(loop.frame, {name: None for name in NAMES if name not in live})


def loaded(source, *, is_marked):
    module, namespace = ast.parse(source), {"__name__": "__main__"}
    if is_marked:
        body, marked, _ = rewrite(module)
        module, namespace[RUNTIME] = ast.Module(body, []), loops.Sites("", "<program>", marked)
    exec(compile(module, "<program>", "exec"), namespace)
    return namespace


def outcome(source, *, is_marked):
    notes = []

    def note(value):
        notes.append(value)
        return len(notes) * (len(notes) < 200)

    try:
        ending = loaded(source, is_marked=is_marked)["program"](note)
    except KeyError as error:
        ending = "raised", error.__traceback__.tb_next.tb_lineno
    return notes, ending


@pytest.fixture(scope="module", autouse=True)
def _no_follower_is_left():
    before = loops.RUNNING.get_tracker
    yield
    loops.RUNNING.get_tracker = before


def follow(source):
    follower = Spoiler(Liveness(ast.parse(source)))
    loops.RUNNING.get_tracker = lambda: follower
    return follower


@settings(max_examples=300)
@given(blocks())
def test_a_nest_of_loops_does_the_same(lines):
    source = PRELUDE + "".join(f"    {line}\n" for line in [*lines, "return a"])
    follower = follow(source)
    assert outcome(source, is_marked=True) == outcome(source, is_marked=False)
    assert not follower.open


def test_a_hot_loop_is_let_go_and_loses_no_item():
    source = "def program(note):\n    for a in range(50_000):\n        note(a)\n"
    follow(source).spoil = lambda *_: None
    namespace, seen = loaded(source, is_marked=True), []
    namespace["program"](seen.append)
    assert seen == list(range(50_000))
    assert namespace[RUNTIME].by_number[0].passes < 50_000


def test_a_loop_that_cannot_train_is_left_alone():
    source = """
import re
def pairs(word):
    return set(zip(word, word[1:]))
def tokenize(text):
    for word in re.findall("[a-z]+", text):
        while pairs(word):
            word = word.removeprefix(word[0])
class Model:
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
def batches(loader):
    for batch in loader:
        yield batch.cuda()
"""
    assert rewrite(ast.parse(source))[1] == []


def test_a_function_that_is_pickled_by_value_needs_no_resil():
    source = "def program(note):\n    for a in range(2):\n        note(a)\n"
    pickled = cloudpickle.dumps(loaded(source, is_marked=True)["program"])
    cloudpickle.loads(pickled)((seen := []).append)
    assert seen == [0, 1]
    assert b"resil.resume" not in pickled


@pytest.mark.parametrize(
    ("decorator", "is_marked"),
    [
        ("numba.njit(cache=True)", False),
        ("torch.jit.script", False),
        ("partial(jax.jit, static_argnums=0)", False),
        ("eqx.filter_jit", False),
        ("wp.kernel", False),
        ("guvectorize(['void(f8[:])'], '(n)')", False),
        ("click.option('--jit', help='Training script')", True),
        ("script_app.command()", True),
        ("with_jitter", True),
        ("description(kernel)", True),
    ],
)
def test_a_function_that_is_compiled_is_left_alone(decorator, is_marked):
    source = f"@{decorator}\ndef run():\n    for x in xs:\n        step(x)"
    assert bool(rewrite(ast.parse(source))[1]) == is_marked


@settings(max_examples=100)
@given(
    st.lists(
        st.sampled_from(["for", "for", "for", "with", "try", "except"]), min_size=8, max_size=18
    )
)
def test_whatever_python_compiles_has_room_for_its_marks(kinds):
    source = "step()"
    for kind in kinds:
        inner = textwrap.indent(source, " ")
        source = {
            "for": f"for x in xs:\n{inner}",
            "with": f"with a, b:\n{inner}",
            "try": f"try:\n{inner}\nexcept E:\n pass\nfinally:\n pass",
            "except": f"try:\n pass\nexcept E:\n{inner}",
        }[kind]
    try:
        compile(source, "<plain>", "exec")
    except SyntaxError:  # It is too deep even without marks.
        return
    compile(ast.Module(rewrite(ast.parse(source))[0], []), "<marked>", "exec")
