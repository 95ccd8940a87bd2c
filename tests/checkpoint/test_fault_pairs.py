"""Two faults at moments that a seed picks. The benchmark suite `pairs` runs 300 seeds."""

import pytest

from trainees import pair_of_faults, suffer_pair


@pytest.mark.thorough
@pytest.mark.parametrize(
    "seed", [*(pytest.param(seed, marks=pytest.mark.thorough) for seed in (0, 1)), 2]
)
def test_a_pair_of_faults_changes_no_bit(work, seed):
    assert suffer_pair(work, seed) == 2


@pytest.mark.thorough
@pytest.mark.slow
def test_a_save_that_hangs_during_a_stop_leaves_time_to_write_the_snapshot(work):
    assert pair_of_faults(39)[2] == ["hang:save:3:1", "ctrl-c:forward:4:0"]
    assert suffer_pair(work, 39) == 2
