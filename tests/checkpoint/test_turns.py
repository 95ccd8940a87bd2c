"""Checkpointers that take turns in one loop come back at one step."""

import pytest

from trainees import TWO, saved_steps

NOTICE_AT_STEP_11 = """
    import torch.distributed as dist
    from resil.checkpoint import Checkpointer
    dist.init_process_group("gloo")
    heard = []
    if rank() in {with_handler}:
        signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    both = [Checkpointer(name, dict(values=dict())) for name in "ab"]
    for step in range(1, 10**9):
        dist.barrier()
        for checkpoints in both:
            if step == 11 and checkpoints is both[{between}]:
                os.kill(os.getpid(), signal.SIGTERM)
            checkpoints.snapshot(step)
        if heard and step == 12:
            break
"""


@pytest.mark.parametrize(("with_handler", "between"), [((), 0), ((), 1), ((0, 1), 0), ((0,), 0)])
def test_a_notice_keeps_one_step_of_two_checkpointers_with_any_handler(work, with_handler, between):
    work.script(NOTICE_AT_STEP_11.format(with_handler=with_handler, between=between))
    work.launch(TWO, "train.py").expect(75)
    assert saved_steps(work, "a") == saved_steps(work, "b") in ([11], [12])


def test_two_checkpointers_in_one_loop_resume_from_the_same_step(work):
    work.script("""
        from resil.checkpoint import Checkpointer
        a, b = Checkpointer("a", {"a": {}}), Checkpointer("b", {"b": {}}, overhead=1)
        print("restored", a.restore(), b.restore(), flush=True)
        if not attempt():
            for step in range(1, 51):
                a.snapshot(step)
                b.snapshot(step)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    output = work.launch("--max-restarts=1", "train.py").expect(0)
    assert "restored 50 50" in output
    assert output.count("Put all the state into one Checkpointer") == 1


def test_checkpointers_that_are_used_one_after_the_other_keep_their_pace(work):
    work.script("""
        from resil.checkpoint import Checkpointer
        for each in [Checkpointer(name, {"values": {}}) for name in "ab"]:
            each.restore()
            assert sum(each.snapshot(step) for step in range(1, 201)) < 50
    """)
    work.launch("train.py").expect(0)


CRASH_BETWEEN_THE_CALLS = """
    import torch.distributed as dist
    from resil.checkpoint import Checkpointer
    dist.init_process_group("gloo")
    states = {{name: {{"steps": 0}} for name in "abc"}}
    all_three = {{name: Checkpointer(name, {{"state": states[name]}}) for name in "abc"}}
    starts = [checkpoints.restore() for checkpoints in all_three.values()]
    mark(f"starts-{{attempt()}}", starts)
    for step in range(starts[0] + 1, 13):
        for name, checkpoints in all_three.items():
            states[name]["steps"] += 1
            if (attempt(), rank(), step, name) == (0, 1, {step}, "{before}"):
                os.kill(os.getpid(), signal.SIGKILL)
            checkpoints.snapshot(step)
    assert [state["steps"] for state in states.values()] == [12] * 3
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("step", "before"), [(1, "b"), (2, "c"), (7, "b")])
def test_a_crash_between_their_calls_takes_all_back_to_one_step(work, step, before):
    work.script(CRASH_BETWEEN_THE_CALLS.format(step=step, before=before))
    work.launch(TWO, "--max-restarts=1", "train.py").expect(0)
    assert (work / "starts-1").read_text() == str([step - 1] * 3)


def test_the_last_save_after_such_a_crash_has_one_step_too(work):
    work.script(CRASH_BETWEEN_THE_CALLS.format(step=7, before="c"))
    work.launch(TWO, "--max-restarts=0", "train.py").expect(137)
    assert [saved_steps(work, name) for name in "abc"] == [[6]] * 3


def test_one_that_only_saves_holds_no_snapshot_back(work):
    work.script("""
        from resil.checkpoint import Checkpointer
        latest = Checkpointer("latest", {"values": {}}, overhead=1)
        best = Checkpointer("best", {"values": {}})
        print("restored", latest.restore(), best.restore(), flush=True)
        if not attempt():
            for step in range(1, 6):
                latest.snapshot(step)
                if step == 4:
                    best.save(step)
                    best.wait()
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert "restored 5 4" in work.launch("--max-restarts=1", "train.py").expect(0)


NEWEST = "a.restore(), b.restore()"
SAVED_APART = """
    from resil.checkpoint import Checkpointer
    a, b = (Checkpointer(name, dict(values=dict())) for name in "ab")
    start, _ = {restore}
    if not start:
        a.save(10), b.save(10), {later}
        sys.exit()
    for step in range(start + 1, 40):
        a.snapshot(step)
        if step % {b_every} == 0:
            b.snapshot(step)
"""


@pytest.mark.parametrize(
    ("later", "steps"),
    [("a.save(19)", "step 19, and b from step 10"), ("b.save(11)", "step 10, and b from step 11")],
)
def test_checkpoints_of_two_steps_are_refused_until_the_script_chooses_one(work, later, steps):
    work.script(SAVED_APART.format(restore=NEWEST, later=later, b_every=1))
    work.launch("train.py").expect(0)
    output = work.launch("--max-restarts=0", "train.py").expect(2)
    assert f"a went on from {steps}" in output
    output = work.launch("--max-restarts=5", "train.py").expect(2)
    assert "but they take turns" in output
    assert "not restarting: the state is kept as it was" in output
    chosen = "a.restore(step=10), b.restore(step=10)"
    work.script(SAVED_APART.format(restore=chosen, later=later, b_every=1))
    work.launch("train.py").expect(0)


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGTERM"])
def test_a_fault_in_the_first_step_does_not_hide_that_they_resumed_apart(work, signal):
    script = SAVED_APART.format(restore=NEWEST, later="a.save(19)", b_every=1)
    work.script(script)
    work.launch("train.py").expect(0)
    work.script(script + f"        os.kill(os.getpid(), signal.{signal})\n")
    work.launch("--max-restarts=0", "train.py").wait()
    work.script(script)
    assert "but they take turns" in work.launch("train.py").expect(2)


def test_one_that_is_called_less_often_may_resume_from_an_earlier_step(work):
    work.script(SAVED_APART.format(restore=NEWEST, later="a.save(19)", b_every=10))
    work.launch("train.py").expect(0)
    work.launch("train.py").expect(0)


@pytest.mark.parametrize("first", ["a.save(10), b.save(5)", "a.save(10)"])
def test_ones_that_only_save_are_warned_of_if_they_resume_apart(work, first):
    work.script(f"""
        from resil.checkpoint import Checkpointer
        a, b = (Checkpointer(name, dict(values=dict())) for name in "ab")
        start, _ = a.restore(), b.restore()
        (a.save(15), b.save(15)) if start else ({first})
    """)
    assert "not exact" not in work.python("train.py").expect(0)
    assert "a went on from step 10, and b from step" in work.python("train.py").expect(0)
    assert "not exact" not in work.python("train.py").expect(0)


def test_a_nan_in_one_holds_the_other_back(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(1, 1)
        a, b = Checkpointer("a", {"model": model}), Checkpointer("b", {"values": {}})
        print("restored", a.restore(), b.restore(), flush=True)
        if not attempt():
            for step in range(1, 12):
                model.bias.data += torch.nan if step == 8 else 0
                a.snapshot(step), b.snapshot(step)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert "restored 7 7" in work.launch("--max-restarts=1", "train.py").expect(0)


ONCE_AN_EPOCH = """
    from resil.checkpoint import Checkpointer
    from resil.signals import DistributedSignalHandler
    steps, epochs = (Checkpointer(name, dict(values=dict())) for name in ("steps", "epochs"))
    with DistributedSignalHandler() as handler, steps, epochs:
        steps.restore(), epochs.restore()
        taken = 0
        for step in range(1, 1000):
            if step == {step}:
                os.kill(os.getpid(), signal.{signal})
            taken += steps.snapshot(step)
            if step % 100 == 0:
                epochs.snapshot(step)
            assert taken < 50
            if handler.should_stop():
                sys.exit(75)
"""


@pytest.mark.parametrize(("step", "epochs"), [(1, []), (301, [300])])
def test_one_for_epochs_leaves_the_other_its_pace_and_its_last_step(work, step, epochs):
    work.script(ONCE_AN_EPOCH.format(step=step, signal="SIGTERM"))
    work.launch("train.py").expect(75)
    assert (saved_steps(work, "steps"), saved_steps(work, "epochs")) == ([step], epochs)


@pytest.mark.parametrize("step", [301, 302])
def test_one_for_epochs_never_comes_back_ahead_of_the_other(work, step):
    work.script(ONCE_AN_EPOCH.format(step=step, signal="SIGKILL"))
    work.launch("--max-restarts=0", "train.py").expect(137)
    (kept,) = saved_steps(work, "steps")
    assert saved_steps(work, "epochs") == [kept // 100 * 100]


@pytest.mark.parametrize(("with_optimizer", "status"), [("{}", 1), ("{'model': model}", 0)])
def test_an_optimizer_must_resume_at_the_step_of_its_weights(work, with_optimizer, status):
    work.script(f"""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        a = Checkpointer("a", dict(model=model))
        b = Checkpointer("b", dict(optimizer=optimizer, **{with_optimizer}))
        start, _ = a.restore(), b.restore()
        (a.save(15), b.save(15)) if start else (a.save(10), b.save(5))
    """)
    work.python("train.py").expect(0)
    output = work.python("train.py").expect(status)
    assert ("one has the other's optimizer" in output) == bool(status)


EPOCHS_APART = """
    from resil.checkpoint import Checkpointer
    counts = dict(epochs=0)
    steps = Checkpointer("steps", dict(values=dict()))
    epochs = Checkpointer("epochs", dict(counts=counts))

    def fault(place):
        if (place, step) == {fault} and not os.path.exists("struck"):
            mark("struck")
            os.kill(os.getpid(), signal.{signal})

    with steps, epochs:
        epochs.restore()
        for step in range(steps.restore() + 1, 301):
            fault("step")
            if ends_an_epoch := step % 100 == 0:
                counts["epochs"] += 1
                {before}
                fault("between")
            steps.snapshot(step)
            if ends_an_epoch:
                {after}
            fault("end")
    assert counts["epochs"] == 3
"""


@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        ("epochs.snapshot(step)", "pass", ("between", 200)),
        ("pass", "epochs.snapshot(step // 100)", ("end", 200)),
        ("pass", "epochs.save(step), epochs.wait()", ("step", 205)),
    ],
)
def test_one_for_epochs_fits_the_other_after_a_crash_however_it_is_called(
    work, before, after, fault
):
    work.script(EPOCHS_APART.format(before=before, after=after, fault=fault, signal="SIGKILL"))
    output = work.launch("--max-restarts=1", "train.py").expect(0)
    assert output.count("steps and epochs are not given the same steps") == 1
    assert "from a snapshot in memory, for steps" in output


@pytest.mark.parametrize(
    ("before", "after", "resumed_at", "fault"),
    [
        ("epochs.snapshot(step)", "pass", 198, ("between", 200)),
        ("epochs.snapshot(step)", "pass", 199, ("between", 200)),
        ("epochs.snapshot(step)", "pass", 199, ("step", 250)),
        ("pass", "epochs.snapshot(step)", 199, ("step", 250)),
        ("pass", "epochs.snapshot(step // 100)", 199, ("end", 200)),
    ],
)
def test_one_for_epochs_fits_the_other_if_its_call_comes_just_after_a_resume(
    work, before, after, resumed_at, fault
):
    env = {"RESIL_SNAPSHOT_AT": str(resumed_at)}
    for place in ("end", resumed_at), fault:
        work.script(EPOCHS_APART.format(before=before, after=after, fault=place, signal="SIGKILL"))
        (work / "struck").unlink(missing_ok=True)
        work.launch("--max-restarts=0", "train.py", env=env).expect(137)
    work.launch("train.py").expect(0)


@pytest.mark.parametrize("after", ["epochs.snapshot(step)", "epochs.save(step // 100)"])
@pytest.mark.parametrize("step", [100, 198, 199, 200])
def test_a_notice_leaves_one_for_epochs_its_call(work, after, step):
    fault = "step", step
    work.script(EPOCHS_APART.format(before="pass", after=after, fault=fault, signal="SIGTERM"))
    work.launch("train.py").expect(75)
    assert saved_steps(work, "steps")[-1] >= step
    work.launch("train.py").expect(0)


def test_one_for_the_best_model_is_not_warned_of(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(1, 1)
        latest = Checkpointer("latest", {"model": model, "values": {}})
        best = Checkpointer("best", {"model": model})
        best.restore(), latest.restore()
        for step in range(1, 9):
            latest.snapshot(step)
    """)
    assert "one Checkpointer" not in work.launch("train.py").expect(0)


def test_what_turns_cost_is_said_once_and_only_where_snapshots_are_taken(work):
    work.script("""
        from resil.checkpoint import Checkpointer
        a, b = (Checkpointer(name, {"values": {}}) for name in "ab")
        a.restore(), b.restore()
        for step in range(1, 20):
            a.snapshot(step), b.snapshot(step)
    """)
    assert "take turns" not in work.python("train.py").expect(0)
    output = work.launch("train.py").expect(0)
    assert output.count("take turns") == 1
    assert "will be taken every" not in output
