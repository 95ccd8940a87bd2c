"""CUDA graphs, beside the scripts that capture one before their loop."""

import pytest

from gpu.running import SCRIPTS, launch, without_resil
from resume.running import results

pytestmark = pytest.mark.thorough

SET_UP = """
import rig, torch
rig.HAS_GPU or __import__("graph_on_cpu")
device = rig.begin()
weight = torch.ones(1 << 20, device=device, requires_grad=True)
weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight])
"""


def test_the_replays_of_a_graph_are_steps(work):
    work.script(f"""{SET_UP}
optimizer.step()
with torch.cuda.graph(with_step := torch.cuda.CUDAGraph()):
    optimizer.step()
with torch.cuda.graph(without := torch.cuda.CUDAGraph()):
    weight.grad.add_(1)
for _ in range(5):
    with_step.replay(), without.replay()
""")
    launch(work, "train.py").expect(0)
    assert work.events("exit")[0]["steps"] == 6


def test_a_capture_inside_the_loop_is_not_disturbed(work):
    work.script(f"""{SET_UP}
graph = None
for step in range(20):
    if step >= 3 and not graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for part in weight.grad.chunk(2):
                part.mul_(0.9)
            optimizer.step()
    graph.replay() if graph else optimizer.step()
    rig.end_step()
rig.report(weight)
""")
    plain = without_resil(work, 1, "train.py")
    words = "--auto-resume", "--overhead=1", "train.py"
    output = launch(work, *words, faults="kill:12").expect(0)
    assert results(output) == results(plain) != [], output


def test_a_warm_up_runs_at_each_start_and_keeps_no_checkpoint(work):
    work.script(
        (SCRIPTS / "graph.py").read_text().replace("range(3):", "range(3):\n        print('warm')")
    )
    output = launch(work, "--auto-resume", "train.py", "whole", faults="kill:9").expect(0)
    assert output.splitlines().count("warm") == 6
    (mark,) = work.path.rglob(".warm-up")
    assert not list(mark.parent.glob("step-*"))


def test_a_short_training_is_no_warm_up_for_a_graph_that_does_not_train(work):
    work.script(f"""{SET_UP}
for step in range(9):
    optimizer.step()
    print("trained")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    weight.grad.add_(1)
assert attempt()
""")
    output = launch(work, "--auto-resume", "train.py").expect(0)
    assert output.splitlines().count("trained") == 9


def test_a_checkpointer_that_is_made_after_the_capture_fills_what_the_graph_holds(work):
    work.script("""
        import rig, torch
        rig.HAS_GPU or __import__("graph_on_cpu")
        from resil.checkpoint import Checkpointer
        weight = torch.ones(4, device=rig.begin(), requires_grad=True)
        weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], momentum=0.9)
        optimizer.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        with Checkpointer(sys.argv[1], {"weight": weight, "optimizer": optimizer}) as checkpoints:
            for step in range(checkpoints.restore(), int(sys.argv[2])):
                graph.replay()
                checkpoints.save(step + 1)
        rig.report(weight)
    """)
    plain = without_resil(work, 1, "train.py", "plain", "6")
    without_resil(work, 1, "train.py", "stopped", "3")
    assert results(without_resil(work, 1, "train.py", "stopped", "6")) == results(plain) != []
