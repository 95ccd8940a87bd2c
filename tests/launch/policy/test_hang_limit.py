"""The limits of hang detection, on a clock that the test moves."""

import pytest

from resil.core.ipc.counters import Reading, Section
from resil.launch import LaunchOptions
from resil.launch._policy.hang_limit import HangLimit, Movement, SilenceClock


def attempt(options, limit, *gaps_s):
    """Beat after each gap, and return a function that looks after more silence."""
    clock, now = SilenceClock(options, limit), 0
    for beats, gap_s in enumerate(gaps_s, 1):
        now += gap_s
        clock.observe(now, {"rank-0": Reading(beats), "rank-1": Reading()}, ending=False)

    def after(silent_s, ending=False, **fields):
        readings = {"rank-0": Reading(len(gaps_s), **fields), "rank-1": Reading()}
        return clock.observe(now + silent_s, readings, ending)

    return after


def test_auto_is_generous_until_it_has_learnt_and_keeps_what_it_learnt():
    options = LaunchOptions(learn_hang_timeout=True)
    limit = HangLimit(options)
    assert attempt(options, limit)(10**6) is None
    assert attempt(options, limit, 5000, 1)(0).limit_s == 600  # start-up is no gap
    assert attempt(options, limit, *[1] * 20)(0).limit_s == 60
    assert attempt(options, limit, 1, 100, 1)(0).limit_s == 500
    stall = attempt(options, limit, 1)(500)
    assert (stall.limit_s, stall.overdue, stall.fatal, stall.look_first) == (500, True, True, True)


def test_with_no_flag_nothing_is_fatal():
    options = LaunchOptions()
    after = attempt(options, HangLimit(options), *[1] * 20)
    stalls = [after(100), after(100, ending=True), after(200, ending=True)]
    stalls.append(after(200, section=Section(1, "save", 0)))
    assert [stall.overdue for stall in stalls] == [True, False, True, True]
    assert not any(stall.fatal for stall in stalls)


def test_an_outer_section_keeps_its_own_deadline_and_its_time_is_not_learnt():
    options = LaunchOptions(learn_hang_timeout=True)
    limit = HangLimit(options)
    after = attempt(options, limit, *[1] * 20)
    outer, inner = Section(1, "validation", 1000), Section(2, "save", 5000)
    assert not after(0, section=outer).overdue
    assert not after(900, section=inner).overdue
    assert after(1001, section=outer).overdue
    assert (after(1002).silent_s, limit.seconds) == (0, 60)


def test_teardown_counts_from_its_own_beginning():
    options = LaunchOptions(teardown_timeout_s=3)
    after = attempt(options, HangLimit(options))
    assert after(100) is None
    assert [after(now, ending=True).overdue for now in (101, 103, 104)] == [False, False, True]


def test_a_section_during_start_up_is_not_charged_to_it():
    options = LaunchOptions(startup_timeout_s=3)
    after = attempt(options, HangLimit(options))
    load = Section(1, "load", 60)
    assert [after(now, section=load).fatal for now in (0, 50)] == [True, True]
    assert [after(now).overdue for now in (51, 54)] == [False, True]


def test_a_loop_that_polls_is_not_moving():
    def moving(places):
        movement = Movement()
        for place in places:
            movement.add({"rank-0": "barrier", "rank-1": place})
        return movement.moving

    assert not moving("ssssspssss")
    assert moving("aabbbcccdd")
    assert not moving("abcdef" + "z" * 10)


def killed(options, limit, beats):
    attempt(options, limit, *[1] * beats)
    limit.record_kill("train.py:7")


def test_doubling_is_bounded():
    options = LaunchOptions(hang_timeout_s=10)
    limit, limits_s = HangLimit(options), []
    for _ in range(10):
        killed(options, limit, 3)
        limits_s.append(limit.seconds)
    assert limits_s == [10, 20, 20, 40, 40, 80, 80, 80, 80, 80]


@pytest.mark.parametrize(("pause_s", "limit_s"), [(1, 10), (15, 20), (35, 40)])
def test_past_the_kills_the_limit_keeps_only_the_doubling_that_was_needed(pause_s, limit_s):
    options = LaunchOptions(hang_timeout_s=10)
    limit = HangLimit(options)
    for beats in (100, 2, 2, 2):
        killed(options, limit, beats)
    attempt(options, limit, *[1] * 150)  # It may not have reached the slow place yet.
    assert limit.seconds == 40
    attempt(options, limit, 1, pause_s, *[1] * 300)
    assert limit.seconds == limit_s


def test_rare_hangs_at_one_place_do_not_add_up():
    options = LaunchOptions(hang_timeout_s=10)
    limit = HangLimit(options)
    for beats in (10, 1000):
        killed(options, limit, beats)
    assert limit.seconds == 10
