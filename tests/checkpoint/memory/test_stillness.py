"""Weights that a loop changes through `.data` must not be taken for those of the last step."""

import pytest
import torch

from resil.checkpoint._memory.stillness import Stillness
from resil.checkpoint._state.state import State


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("row", [None, 0, 7, 99])
def test_a_habit_of_changing_any_row_shows_in_the_first_step(row, dtype):
    torch.manual_seed(0)
    model = torch.nn.Embedding(100, 50, dtype=dtype)
    stillness = Stillness(State({"model": model}, ()))
    stillness.review()
    if row is not None:
        model.weight.data[row].zero_()
    stillness.before_update()
    stillness.mark()
    assert stillness.holds() == (row is None)
