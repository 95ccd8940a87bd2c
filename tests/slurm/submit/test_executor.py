"""`resil.slurm.Executor`, as scripts use it."""

import functools
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resil.core import UsageError
from resil.slurm import Executor, SlurmConfig
from resil.slurm._state.results import from_literal, read_result, to_literal

PROGRAM = """
    import concurrent.futures as futures
    from resil.slurm import Executor, JobError, SlurmConfig

    def fit(lr, *, tag="a=b"):
        open("calls", "a").write(f"{lr}\\n")
        if lr < 0:
            raise ValueError(f"a rate of {lr}")
        if lr == 9:
            mark("started")
            idle()
        return {"loss": (lr * 2, float("inf")), 1: tag} if lr else open

    if __name__ == "__main__":
        config = SlurmConfig(array_parallelism=4, launch_options=["--max-restarts=0"])
        with Executor(config) as executor:
"""


def test_results_errors_and_the_same_calls_from_a_later_process(work, anywhere):
    work.script(
        PROGRAM
        + """
            results = executor.map(fit, [1, 2.5, -1])
            chained = futures.Future()
            executor.submit(fit, 1).add_done_callback(
                lambda _: chained.set_result(executor.submit(fit, 2.5).result(300))
            )
            chained.result(300)
            odd = executor.submit(fit, 0, tag="it's {x} $HOME\\n")
            print(next(results), next(results))
            try:
                next(results)
            except JobError as error:
                print(error)
            print(next(futures.as_completed([odd], 300)).exception(), odd.cancel())
        """
    )
    for _ in range(2):
        output = anywhere.python("train.py").expect(0)
        assert "{'loss': (2, inf), 1: 'a=b'} {'loss': (5.0, inf), 1: 'a=b'}" in output
        assert "is FAILED: rank 0 raised ValueError at train.py:8 in fit: a rate of -1" in output
        assert 'raise ValueError(f"a rate of {lr}")' in output
        assert "its result holds a builtin_function_or_method" in output
        assert output.endswith("False\n")
        assert sorted((work / "calls").read_text().split()) == ["-1", "0", "1", "2.5"]
    assert [row["arguments"] for row in anywhere.status()][:3] == ["1", "2.5", "-1"]


def test_a_running_call_is_cancelled(work, anywhere):
    work.script(
        PROGRAM
        + """
            future = executor.submit(fit, 9)
            await_mark("started")
            assert future.cancel() and future.cancelled()
            assert futures.wait([future], 300).done
        """
    )
    anywhere.python("train.py").expect(0)
    assert "CANCELLED" in anywhere.resil("status", "--watch").expect(0)
    work.await_no_process()


def test_a_script_with_no_main_guard_does_not_submit_without_end(work, local):
    work.script("""
        from resil.slurm import Executor
        def fit(seed): pass
        depth = len(list(Path().glob(".resil/experiments/*")))
        depth < 3 and Executor().submit(fit, depth).result()
    """)
    assert 'under `if __name__ == "__main__":`' in local.python("train.py").expect(1)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda _: 0, 1, "cannot import <lambda>"),
        (functools.partial(print, 1), 1, "cannot import partial"),
        (json.JSONEncoder().encode, 1, "cannot import JSONEncoder.encode"),
        (json.dumps, [{"a": Path()}], "argument 1 holds a PosixPath"),
        (json.dump, 1, "missing a required argument"),
        (json.dumps, np.zeros(3), "holds a ndarray"),
        (json.dumps, "x" * 40_000, "the limit is 30,000"),
    ],
    ids=range(7),
)
def test_what_cannot_be_stored_is_refused_and_nothing_is_submitted(
    tmp_path, function, argument, message
):
    executor = Executor(SlurmConfig(cluster="local"), root=tmp_path / "root")
    with pytest.raises(UsageError, match=message):
        executor.map(function, [1, argument])
    assert not (tmp_path / "root").exists()


SINGLE = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@given(
    st.recursive(
        SINGLE,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_a_plain_value_comes_back_as_it_was(value):
    assert repr(from_literal(to_literal(value, "it", 10**6))) == repr(value)


def test_a_stored_result_of_format_1():
    accuracy, more = read_result(Path(__file__).parents[2] / "samples/results-v1")
    assert (accuracy, more["tag"], math.isnan(more["loss"])) == (0.5, "a", True)
    assert to_literal([np.float32(0.5)], "it", 100) == "[0.5]"
