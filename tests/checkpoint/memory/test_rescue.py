"""A state that is too large to copy at each step is taken at the moment of the fault."""

import pytest
import torch

from cluster import Cluster, expect_all, free_port
from resil.checkpoint._memory.choice import borrow
from resil.checkpoint._memory.stillness import versions
from trainees import ONE_THREAD, TWO, install, restores, results, saved_steps, unbroken


@pytest.fixture(autouse=True)
def _trainee(work):
    install(work)


def test_each_kind_of_fault_costs_one_step_at_most_and_changes_no_bit(work):
    faults = "kill:forward:3:0", "kill:update:5:1", "raise:update:7:0", "raise:forward:9:1"
    faults += ("hang:forward:10:0", "freeze:update:11:1")
    options, arguments = (TWO, "--max-restarts=6", "--hang-timeout=3s"), ("--large", "--steps=100")
    output = work.launch(*options, "train.py", *faults, *arguments, "--save-every=0").expect(0)
    *exact, after_freeze = restores(work)[1:]
    assert exact == [("memory", step) for step in (2, 5, 7, 8, 9)]
    # A stopped rank is woken to show its stack, and may get some steps further meanwhile.
    assert after_freeze[0] == "memory"
    assert after_freeze[1] >= 11
    assert "rank 1 takes its own state from that step's backward pass" in output
    assert results(work) == unbroken("--steps=100")


@pytest.mark.thorough
def test_state_that_changes_after_the_gradients_have_left_falls_back_to_the_same_bits(work):
    arguments = "train.py", "kill:update:4:1", "--large", "--draw-late", "--save-every=0"
    work.launch(TWO, "--max-restarts=1", *arguments).expect(0)
    assert restores(work)[1] == ("memory", 1)
    assert results(work) == unbroken("--draw-late")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "change",
    [
        "None",
        "step == 6 and weight.data.mul_(0.9)",
        "step == 6 and weight.detach()[0].zero_()",
        "weight.data[0].mul_(0.9)",
        "step == 6 and optimizer.state[weight]['momentum_buffer'].mul_(0.5)",
    ],
)
def test_a_lone_rank_rescues_itself_unless_its_weights_changed_outside_the_step(work, change):
    work.script(f"""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(2100, 2100)
        weight, optimizer = model.weight, torch.optim.SGD(model.parameters(), 0.1, 0.9)
        state = {{"model": model, "optimizer": optimizer}}
        with Checkpointer("ckpt", state, overhead=1e-9) as checkpoints:
            for step in range(checkpoints.restore() + 1, 7):
                {change}
                assert (step, attempt()) != (6, 0)
                model(torch.ones(2100)).sum().backward()
                optimizer.step()
                checkpoints.snapshot(step)
    """)
    work.launch("--max-restarts=1", "train.py").expect(0)
    assert restores(work)[1] == ("memory", 5 if change == "None" else 1)


def two_nodes(work, *arguments, nnodes="2"):
    cluster = Cluster(work, "c10d", free_port())

    def start(*options):
        options = f"--nnodes={nnodes}", "--max-restarts=2", *options
        conf, script = "keep_alive_interval=0.5", ("train.py", *arguments)
        return cluster.node(*options, script=script, env=ONE_THREAD, conf=conf)

    return start, [start(f"--node-rank={rank}") for rank in (0, 1)]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "arguments", "step"),
    [
        ("node:update:8:1", ["--large"], 8),
        ("node:update:8:1", ["--sharded"], 7),
        ("node:forward:8:1", [], 7),
    ],
)
def test_a_node_that_is_replaced_gets_its_state_from_the_other(work, fault, arguments, step):
    start, (first, second) = two_nodes(work, fault, *arguments)
    second.wait()
    expect_all([first, start()], 0)
    assert restores(work)[1] == ("memory", step)
    assert results(work) == unbroken(*{"--sharded"} & set(arguments))


@pytest.mark.thorough
def test_a_job_that_shrinks_goes_on_from_the_survivors_memory(work):
    _, (first, _) = two_nodes(work, "node:update:8:1", "--sharded", nnodes="1:2")
    assert "step 7 was saved by 2 ranks, and there are 1 now" in first.expect(0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "statuses"), [("notice:forward:8:1", [75, 75]), ("node:forward:8:0", [-9, 1])]
)
def test_the_nodes_write_their_snapshots_together_or_one_for_both(work, fault, statuses):
    _, nodes = two_nodes(work, fault, "--no-handler", "--large")
    assert [node.wait() for node in nodes] == statuses
    assert "saved the snapshot of step 7" in nodes[1].output
    assert saved_steps(work)[-1] == 7
    assert [path.name for path in (work / "ckpt").glob(".*")] == [".lock"]
    work.launch(TWO, "train.py").expect(0)
    assert results(work) == unbroken()


def marks(now, **others):
    blank = {"early": {}, "before": {}, "unsettled": [], "differing": []}
    return {**blank, "now": now, **others}


@pytest.mark.parametrize(
    ("lost", "survivor", "expected"),
    [
        (marks({"x": 1}), marks({"x": 2}, early={"x": 2}), []),
        (marks({"x": 1}, unsettled=["x"]), marks({"x": 2}, early={"x": 2}), None),
        (marks({"x": 1}), marks({"x": 3}, early={"x": 2}), None),
        (marks({"x": 1}), marks({"x": 3}, early={"x": 1}), ["x"]),
        (marks({"x": 1}, before={"x": 5}), marks({"x": 3}, early={"x": 1}), None),
        (marks({"x": 1}, differing=["x"]), marks({"x": 3}, early={"x": 1}), None),
        (marks({"x (tensors)": 1}), marks({"x (tensors)": 3}, early={"x (tensors)": 1}), None),
        (marks({}), marks({"scheduler": 3}), ["scheduler"]),
    ],
)
def test_what_a_lost_rank_may_take_from_a_survivor(lost, survivor, expected):
    assert borrow(lost, survivor) == expected


def test_torch_still_counts_changes_in_place():
    weight = torch.zeros(1, requires_grad=True)
    earlier = versions([weight])
    weight.detach().add_(1)
    assert versions([weight]) != earlier
