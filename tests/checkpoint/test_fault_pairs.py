"""Two faults at moments that a seed picks. The benchmark suite `pairs` runs 300 seeds."""

import pytest

from trainees import suffer_pair


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_a_pair_of_faults_changes_no_bit_and_costs_two_steps_each_at_most(work, seed):
    assert suffer_pair(work, seed) == 2
