"""Snapshots outlive a lost node, and a node keeps one copy of what all ranks have."""

import pytest

from cluster import Cluster, expect_all, free_port
from trainees import ONE_THREAD, TWO, install, restores, results, saved_steps, unbroken


@pytest.fixture(autouse=True)
def _trainee(work):
    install(work)


def test_each_kind_of_fault_goes_back_to_the_last_snapshot_and_changes_no_bit(work):
    faults = "kill:forward:3:0", "kill:update:5:1", "raise:update:7:0", "kill:snapshot:9:1"
    options = TWO, "--max-restarts=5", "--hang-timeout=3s"
    work.launch(*options, "train.py", *faults, "hang:forward:11:0", "--save-every=0").expect(0)
    assert restores(work)[1:] == [("memory", step) for step in (2, 4, 6, 8, 10)]
    assert results(work) == unbroken()


def test_four_ranks_hold_three_copies_of_their_replicas_between_them(work):
    work.script("""
        import psutil, torch, torch.distributed as dist
        from resil.checkpoint import Checkpointer
        dist.init_process_group("gloo")
        model = torch.nn.ParameterList(torch.full((250_000,), float(attempt())) for _ in range(20))
        with Checkpointer("ckpt", {"model": model}, overhead=1) as checkpoints:
            if checkpoints.restore():
                assert [one.unique().tolist() for one in model] == [[n] for n in range(3, 23)]
                sys.exit()
            for step in (1, 2, 3):
                for number, weight in enumerate(model):
                    weight.data.fill_(number + step)
                checkpoints.snapshot(step)
                if step == 2:
                    checkpoints.save(step)
                    checkpoints.wait()
            dist.barrier()
            fds = [fd for fd in Path("/proc/self/fd").iterdir() if fd.exists()]
            ours = {fd.stat() for fd in fds if "resil-snapshot" in os.readlink(fd)}
            mark(f"held-{rank()}", sum({file.st_ino: file.st_size for file in ours}.values()))
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    work.launch("--nproc-per-node=4", "--max-restarts=1", "train.py").expect(0)
    assert restores(work)[1] == ("memory", 3)
    held = sum(int(file.read_text()) for file in work.path.glob("held-*"))
    assert 3.0 <= held / 20e6 < 3.05


def test_replicas_that_differ_in_one_value_are_named_and_each_is_kept(work):
    work.script("""
        import torch, torch.distributed as dist
        from resil.checkpoint import Checkpointer
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 300))
        with Checkpointer("ckpt", {"model": model}, overhead=1) as checkpoints:
            if checkpoints.restore():
                assert model[1].weight[123, 45] == rank()
                mark(f"restored-{rank()}-{attempt()}")
            else:
                checkpoints.snapshot(1)
                model[1].weight.data[123, 45] = rank()
                checkpoints.snapshot(2)
            dist.barrier()
            if len(sys.argv) > 1:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    output = work.launch(TWO, "--max-restarts=1", "train.py", "crash").expect(137)
    assert output.count("the ranks differ in model.1.weight, so each rank's own is kept") == 1
    work.launch(TWO, "train.py").expect(0)
    assert restores(work)[1:] == [("memory", 2), ("disk", 2)]
    assert len(list(work.path.glob("restored-*"))) == 4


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
        ("node:update:8:1", [], 7),
        pytest.param("node:update:8:1", ["--sharded"], 7, marks=pytest.mark.thorough),
        pytest.param("node:forward:8:1", [], 7, marks=pytest.mark.thorough),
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
    _, nodes = two_nodes(work, fault, "--no-handler")
    assert [node.wait() for node in nodes] == statuses
    step = saved_steps(work)[-1]
    # The other node may end step 8 before it hears of the notice, and both then agree on the next.
    assert step in ((8, 9) if fault.startswith("notice") else (7,))
    assert f"saved the snapshot of step {step}" in nodes[1].output
    assert [path.name for path in (work / "ckpt").glob(".*")] == [".lock"]
    work.launch(TWO, "train.py").expect(0)
    assert results(work) == unbroken()
