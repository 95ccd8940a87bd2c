"""The Session's decisions, and its pace under a clock that the test moves."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resil.checkpoint.internal import (
    CheckpointError,
    OutageError,
    PeerError,
    Peers,
    Source,
    StuckError,
)
from resil.core.ipc.headers import RestoreDirectives
from resil.training import _pacer
from resil.training._policy import Fresh, Refuse, Resume, choose_source, on_save_error


def simulate(seconds, step_s, cost_s, overhead=0.05, save_every_s=None, pass_length=0, **job):
    """Return the steps and the times of the snapshots, the times of the saves, and the plans."""
    run = SimpleNamespace(now=0.0, steps=[], times=[], saves=[], plans=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pacer, "time", SimpleNamespace(monotonic=lambda: run.now))
        pacer, peers = _pacer.Pacer(overhead, save_every_s, math.inf), Peers(1)
        pacer.start_again(RestoreDirectives(**job))
        if pass_length:
            pacer.pass_length = lambda: (-pacer.steps % pass_length, pass_length)
        while run.now < seconds:
            run.now += step_s(run.now) if callable(step_s) else step_s
            pacer.steps += 1
            if pacer.steps < pacer.next_plan:
                continue
            run.plans += 1
            actions = pacer.plan(peers, cost_s, has_failed_save=False)
            if actions.snapshot:
                began, run.now = run.now, run.now + cost_s
                pacer.record_snapshot(began)
                run.steps.append(pacer.steps)
                run.times.append(run.now)
            if actions.save:
                pacer.record_save()
                run.saves.append(run.now)
    return run


@given(st.floats(0.005, 2), st.floats(0.005, 2))
def test_snapshots_settle_at_youngs_interval(step_s, cost_s):
    interval_s = math.sqrt(2 * cost_s * 3600)
    *_, before_last, last = simulate(6 * interval_s, step_s, cost_s).times
    assert last - before_last - cost_s == pytest.approx(interval_s, abs=1.01 * step_s)


def test_early_snapshots_come_at_doubling_steps_and_most_steps_have_no_plan():
    run = simulate(600, 0.014, 0.015)
    assert run.steps[:10] == [2**power for power in range(10)]
    assert 57 <= len(run.steps) - 10 + 1 <= 58
    assert run.plans < 400


def test_frequent_faults_bring_snapshots_closer():
    times = simulate(5, 0.014, 0.01, faults=1000, running_s=10_000).times
    assert times[-1] - times[-2] == pytest.approx(math.sqrt(2 * 0.01 * 10), abs=0.03)


@pytest.mark.parametrize(("cost_s", "overhead"), [(0.001, 0.05), (3.0, 1)])
def test_a_cheap_state_and_an_overhead_of_1_have_a_snapshot_at_every_step(cost_s, overhead):
    steps = simulate(100, 1.0, cost_s, overhead).steps
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) >= 25


@pytest.mark.parametrize("overhead", [0.001, 0.01])
def test_the_overhead_is_a_ceiling(overhead):
    times = simulate(20_000, 0.5, 4.0, overhead).times
    assert 0.9 * overhead < (len(times) - 1) * 4.0 / times[-1] <= overhead


def test_steps_that_turn_slow_do_not_put_the_next_snapshot_far_off():
    times = simulate(400, lambda now: 0.01 if now < 100 else 0.2, 0.05).times
    assert max(later - earlier for earlier, later in pairwise(times)) < 60


def test_a_long_pass_ends_with_a_snapshot_and_a_short_one_adds_none():
    assert {1000, 2000, 3000} <= set(simulate(320, 0.1, 0.05, pass_length=1000).steps)
    assert simulate(320, 0.1, 0.05, pass_length=10).steps == simulate(320, 0.1, 0.05).steps


def test_saves_come_on_their_timer_with_or_without_snapshots():
    for cost_s in (0.05, None):
        saves = simulate(130, 0.1, cost_s, save_every_s=60).saves
        assert saves == pytest.approx([60, 120], abs=0.5)


MEMORY, DISK, NATIVE = (Source(kind, 5, kind) for kind in ("memory", "disk", "native"))
OLDER, DAMAGED = DISK._replace(step=3), DISK._replace(flaw="it is cut off")
SUSPECT = DISK._replace(is_suspect=True)


@pytest.mark.parametrize(
    ("sources", "chosen"),
    [
        ([DISK, MEMORY], MEMORY),
        ([DISK, MEMORY._replace(is_superseded=True)], DISK),
        ([MEMORY, NATIVE, DISK], NATIVE),
        ([NATIVE._replace(step=4), MEMORY], MEMORY),
        ([OLDER, DAMAGED], OLDER),
        ([OLDER, SUSPECT], OLDER),
    ],
)
def test_the_newest_usable_state_is_chosen(sources, chosen):
    assert choose_source(sources, "ckpt", saved_step=5, distrust=True) == Resume(chosen)


@pytest.mark.parametrize(
    ("sources", "saved_step", "kind"),
    [([], -1, Fresh), ([], 5, Refuse), ([DAMAGED], -1, Refuse), ([SUSPECT], 5, Fresh)],
)
def test_a_run_that_has_had_a_state_does_not_start_again_in_silence(sources, saved_step, kind):
    assert type(choose_source(sources, "ckpt", saved_step=saved_step, distrust=True)) is kind


@pytest.mark.parametrize(
    ("error", "on_the_timer"),
    [
        (CheckpointError, "retry"),
        (OutageError, "retry"),
        (PeerError, "raise"),
        (StuckError, "raise"),
    ],
)
def test_only_a_save_on_the_timer_may_fail_and_only_for_a_reason_that_may_pass(error, on_the_timer):
    assert on_save_error(error(), was_asked_for=False) == on_the_timer
    assert on_save_error(error(), was_asked_for=True) == "raise"
