"""Which run a command resumes, what it refuses, and what a script can tell."""

import re
import shutil
import signal

import pytest
import torch

from cluster import free_port
from harness import BIN, RELEASE
from resil.core import signature
from resume.running import (
    CORPUS,
    SCRIPT,
    results,
    resumable,
    start,
    steps_made,
    stopped,
    take_steps,
)


def test_a_run_from_its_first_start_to_its_export(work):
    output = stopped(work)
    assert "found the loop at train.py:12, and saves model (332 B), optimizer (544 B) and" in output
    listing = work.start(BIN / "resil", "checkpoints").expect(0)
    for said in ("train.py:12", "model ", "total", "complete"):
        assert said in listing

    work.script("# Lines move, and the run is to be longer.\n" + SCRIPT.replace("e(3)", "e(4)"))
    (work / "config.json").write_bytes(b'{"scale": 1} \r\n\r\n')
    output = resumable(work, "train.py").expect(0)
    assert "resuming after step 8, from .resil/resume/" in output
    same = "the same set-up, state, inputs, learning rates, loss and weights"
    assert f"verified by replaying step 9: {same}" in output
    assert steps_made(work) == 16
    work.start(BIN / "resil", "checkpoints", "--export=model.pt").expect(0)
    exported = torch.load(work / "model.pt")
    assert (exported["step"], exported["optimizer"]["state"]["0.bias"]["step"]) == (24, 24)

    assert results(resumable(work, "train.py").expect(0)) == results(output)
    assert steps_made(work) == 24  # The run had finished.


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        pytest.param(
            "0.01", "0.02", "optimizer's lr was 0.01 and is 0.02", marks=pytest.mark.thorough
        ),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ('"scale": 1', '"scale": 2', "config.json has changed"),
                (
                    "network()",
                    "network(outputs=2)",
                    " was saved as [1",
                ),
                ("train", "fit", "the loop at train.py:12, which is gone or renamed"),
                ("model", "net", "it had model, which is gone"),
                (
                    "toy.seed()",
                    "toy.seed(); toy.points = lambda n: [torch.ones(n, 4)] * 2",
                    "the script has built loader.dataset.inputs, loader.dataset.targets with other",
                ),
                (
                    "Noisy(), 8",
                    "Noisy(), 8, collate_fn=lambda b: [torch.ones(8, 4)] * 2",
                    "the batch[0] has other",
                ),
                (
                    "0.01)",
                    "0.01); model[0].bias.register_hook(torch.ones_like)",
                    "the weights after it are others",
                ),
                (
                    "toy.seed()",
                    "toy.seed(); toy.error = lambda m, x, y: m(x).sum()",
                    "the loss was",
                ),
            ]
        ),
    ],
)
def test_a_change_is_named_and_the_state_is_kept(work, old, new, reason):
    stopped(work)
    files = {name: (work / name).read_text() for name in ("train.py", "config.json")}
    for name, text in files.items():
        work.write(name, text.replace(old, new))
    output = resumable(work, "train.py").expect(2)
    assert reason in output
    assert "--fresh" in output
    assert "Traceback" not in output
    assert "restart 1" not in output
    take_steps(work)
    if "--resume-anyway" in output and old != "0.01":
        assert "as --resume-anyway says" in resumable(work, "--resume-anyway", "train.py").expect(0)
    else:
        for name, text in files.items():
            work.write(name, text)
        resumable(work, "train.py").expect(0)
    assert steps_made(work) == 10


@pytest.mark.thorough
def test_other_arguments_and_fresh_start_anew(work):
    stopped(work)
    for words, steps in (["train.py", "other"], 18), (["--fresh", "train.py"], 18):
        resumable(work, *words).expect(0)
        assert steps_made(work) == steps


def test_two_commands_at_once_do_not_share_a_run(work):
    work.script("ready()\nidle()")
    first = work.launch("--auto-resume", "--checkpoint-dir=state", "train.py")
    first.await_ready(ranks=1)
    second = work.launch("--auto-resume", "--checkpoint-dir=state", "--fresh", "train.py")
    assert "the same command is already running" in second.expect(2)
    first.signal(signal.SIGTERM)  # The loop has not begun.
    first.expect(75)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--auto-resume", "--no-python", "true"], "cannot see into a command"),
        (["--auto-resume", "--save-every=0", "kit.py"], "--save-every must be above 0"),
        (["--auto-resume", "--checkpoint-dir=kit.py", "kit.py"], "is a file; name a folder"),
        (["--auto-resume", "--checkpoint-dir=/proc/none", "kit.py"], "cannot write /proc/none"),
    ],
)
def test_a_wrong_command_is_refused(work, words, said):
    assert said in work.launch(*words).expect(2)


def test_a_script_with_no_training_loop_is_told_so(work):
    work.script("import resil.resume\nresil.resume.mark_loop()")
    assert "has found no training loop" in work.launch("--auto-resume", "train.py").expect(0)
    assert work.python("train.py").expect(0) == ""


@pytest.mark.thorough
def test_what_cannot_be_saved_is_named_at_the_start_and_not_resumed(work):
    work.script("""
        import hashlib, itertools, torch, toy
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters())
        def noise():
            for each in torch.randn(99).tolist():
                yield each
        batches, shifts, digest = itertools.cycle([toy.points()]), noise(), hashlib.sha256()
        lines = open("kit.py")
        for _ in range(9):
            x, y = next(batches)
            toy.update(model, optimizer, x + next(shifts), y)
            digest.update(next(lines).encode())
            model[0].weight.register_hook(torch.sign)
    """)
    before, _, after = resumable(work, "train.py", faults="kill:4").expect(2).partition("SIGKILL")
    named = set(re.findall(r"cannot save (\w+)", before))
    assert named == {"shifts", "digest", "lines", "model"}
    assert "will not resume: the state lacks" in after


@pytest.mark.thorough
def test_a_script_that_sets_no_seed_keeps_its_split_and_its_vocabulary(work):
    work.script("""
        import random, numpy, torch, toy
        words = list({str(number) for number in range(50)})
        print("split", words, random.random(), numpy.random.rand(), torch.rand(()).item())
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(12):
            toy.update(model, optimizer, *toy.points())
    """)
    faults = "kill:4 notice:4"
    outputs = [resumable(work, "train.py", faults=faults).expect(status) for status in (75, 0)]
    splits = re.findall(r"^split .*", "".join(outputs), re.MULTILINE)
    assert (len(splits), len(set(splits))) == (3, 1)


@pytest.mark.thorough
def test_without_a_fault_the_script_cannot_tell(work):
    work.write(
        "engine.py",
        """
        '''It trains.'''
        import torch, toy
        def twice(x: torch.Tensor) -> torch.Tensor:
            for _ in range(2):
                x = torch.tanh(x)
            return x
        class Broken(torch.utils.data.Dataset):
            def __len__(self):
                return 9
            def __getitem__(self, index):
                return torch.ones(4) * (1 / (6 - index))
        def fit(model, optimizer):
            for x in torch.utils.data.DataLoader(Broken(), 2):
                print(toy.update(model, optimizer, twice(x), x), sorted(locals()))
    """,
    )
    work.script("""
        import inspect, io, pdb, pickle, traceback, torch, toy, engine
        toy.seed()
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters())
        scripted = hasattr(torch.jit, "script") and torch.jit.script(engine.twice).code
        print(inspect.getsource(engine.fit), engine.__doc__, scripted)
        for epoch in range(2):
            try:
                engine.fit(model, optimizer)
            except ZeroDivisionError:
                for frame in traceback.extract_tb(sys.exc_info()[2]):
                    print(frame[:] if "/_probes/" not in frame.filename else "", end="")
            print(len(pickle.dumps([model, engine.fit])), torch.rand(()))
            typed = io.StringIO("p epoch\\ncontinue\\n")
            pdb.Pdb(stdin=typed, stdout=sys.stdout, nosigint=True).set_trace()
            epoch += 1
        for _ in range(1):
            model(torch.ones(2, 4)).backward()
    """)

    def own_words(command):
        lines = command.expect(1).partition("[resil] Root cause")[0].splitlines()
        return [line for line in lines if not line.startswith("[resil]")]

    marked = own_words(resumable(work, "--max-restarts=0", "train.py"))
    assert not any(b"__resil__" in each.read_bytes() for each in work.path.rglob("*.pyc"))
    assert marked == own_words(start(work, "train.py"))
    assert "grad can be implicitly created only for scalar outputs" in "".join(marked)


@pytest.mark.thorough
def test_a_script_that_would_break_on_a_notice_is_stopped_and_resumed(work):
    handling = "heard = []\nsignal.signal(signal.SIGTERM, lambda *_: heard.append(1))\n"
    stopped(
        work,
        handling + SCRIPT.replace("        for x, y", "        if heard: break\n        for x, y"),
    )
    resumable(work, "train.py").expect(0)
    assert steps_made(work) == 10


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("set_up", "update"),
    [
        ("pass", "for each in model.parameters(): each.data -= 0.1 * each.grad"),
        (
            "optimizer = torch.optim.Adam(model.parameters()); "
            "update = torch.compile(lambda: optimizer.step(), backend='aot_eager')",
            "update()",
        ),
    ],
    ids=["by hand", "compiled"],
)
def test_a_step_that_no_hook_hears_is_found_too(work, set_up, update):
    work.script(f"""
        import torch, toy
        toy.seed()
        model = toy.network()
        {set_up}
        for step in range(12):
            if step == 7 and attempt() == 0 and "kill" in sys.argv:
                os.kill(os.getpid(), signal.SIGKILL)
            model.zero_grad()
            toy.error(model, *toy.points()).backward()
            {update}
        toy.report(model)
    """)
    env = {"PYTHONPATH": str(CORPUS)}
    output = work.launch("--auto-resume", "train.py", "kill", env=env).expect(0)
    assert re.search(r"resuming after step [456], from a snapshot in memory; verified", output)
    assert results(output) == results(work.launch("train.py", env=env).expect(0))


@pytest.mark.thorough
def test_a_gradient_through_a_graph_from_before_the_resume_is_refused(work):
    work.script("""
        import torch
        weight, head = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight, head], 0.01)
        for _ in range(3):
            shared = weight + 1
            for _ in range(4):
                optimizer.zero_grad()
                (shared * head).sum().backward()
                optimizer.step()
    """)
    output = resumable(work, "train.py", faults="kill:7").expect(2)
    assert "sends gradients through a tensor of an earlier step" in output


ANY_RANKS = """
import torch, toy
from torch.utils.data import DataLoader, DistributedSampler
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(toy.network())
optimizer = torch.optim.SGD(model.parameters())
sampler = DistributedSampler(range(48))
loader = DataLoader(range(48), 8 // sampler.num_replicas, sampler=sampler)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for indices in loader:
        toy.update(model, optimizer, toy.points()[0][indices], 1)
        with open(f"seen-{rank()}", "a") as file:
            print(*(f"{epoch}-{each}" for each in indices.tolist()), file=file)
torch.distributed.destroy_process_group()
"""


def check_the_samples(work):
    seen = [word for file in work.path.glob("seen-*") for word in file.read_text().split()]
    assert len(set(seen)) == 3 * 48
    assert len(seen) <= 3 * 48 + 4 * 8


@pytest.mark.thorough
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_another_number_of_ranks_goes_on_only_if_asked_to(work, before, after):
    work.script(ANY_RANKS)
    resumable(work, f"--nproc-per-node={before}", "train.py", faults="notice:8").expect(75)
    words = f"--nproc-per-node={after}", "train.py"
    assert f"the run had {before} rank" in resumable(work, *words).expect(2)
    resumable(work, "--resume-anyway", *words).expect(0)
    check_the_samples(work)


@pytest.mark.thorough
def test_an_elastic_job_goes_on_without_a_lost_node(work):
    work.script(ANY_RANKS)
    meeting = "--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"

    def node(rank):
        own = f"--node-rank={rank}", f"--rdzv-conf=is_host={not rank}"
        return resumable(work, *meeting, *own, "train.py", faults="hang:8")

    first, second = node(0), node(1)
    second.await_mark("fired-0")
    second.signal(signal.SIGKILL)
    assert "not verified, as the run had 2 ranks" in first.expect(0)
    check_the_samples(work)


@pytest.mark.thorough
def test_a_hang_goes_back_to_the_last_snapshot(work):
    work.write("config.json", '{"scale": 1}')
    work.script(SCRIPT)
    output = resumable(work, "--hang-timeout=5s", "train.py", faults="hang:8").expect(0)
    assert "rank 0 hung at" in output
    assert "; verified by replaying" in output
    assert steps_made(work) <= 18 + 4
    assert results(output) == results(start(work, "train.py").expect(0))


@pytest.mark.thorough
def test_a_notice_cuts_a_long_validation_short(work):
    work.script("""
        import torch, toy
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(2):
            for _ in range(5):
                toy.update(model, optimizer, *toy.points())
            with torch.no_grad():
                while not os.path.exists("done"):
                    ready()
                    model(toy.points()[0])
    """)
    job = resumable(work, "--grace=1h", "train.py")
    job.await_ready(ranks=1)
    job.signal(signal.SIGTERM)
    assert "saved the snapshot of step 5" in job.expect(75)
    work.write("done", "")
    assert "resuming after step 5" in resumable(work, "train.py").expect(0)


@pytest.mark.thorough
def test_a_reboot_goes_back_to_the_last_timed_save(work):
    work.write("config.json", '{"scale": 1}')
    # It pauses after an update, so that the step which follows the newest save is on record.
    pause = "            if epoch == 2 and not os.path.exists('rebooted'): ready(); idle()\n"
    work.script(SCRIPT.replace("\ntrain()\n", f"\n{pause}train()\n"))
    job = resumable(work, "--save-every=0.001", "train.py")
    job.await_ready(ranks=1)
    job.signal(signal.SIGKILL)
    work.await_no_process()
    work.write("rebooted", "")
    output = resumable(work, "train.py").expect(0)
    assert re.search(r"resuming after step \d+, from .resil.*; verified", output)
    assert results(output) == results(start(work, "train.py").expect(0))


@pytest.mark.thorough
def test_a_script_with_a_checkpointer_is_not_resumed_twice(work):
    script = CORPUS.parents[2] / "docs/examples/gpt.py"
    output = resumable(work, script, "--steps=9", faults="kill:5").expect(0)
    assert "has a Checkpointer of its own" in output
    assert (output.count("resuming after"), steps_made(work)) == (1, 10)


@pytest.mark.thorough
def test_two_nodes_share_one_run_and_one_is_replaced(work):
    expected = results(start(work, "--nproc-per-node=2", CORPUS / "ddp.py").expect(0))
    meeting = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--fresh"

    def node(rank, faults):
        return resumable(work, *meeting, f"--node-rank={rank}", CORPUS / "ddp.py", faults=faults)

    first, second = node(0, "hang:14"), node(1, "hang:14")
    second.await_mark("fired-0")
    second.signal(signal.SIGKILL)
    output = node(1, "").expect(0) + first.expect(0)
    assert "from a snapshot in memory; verified" in output
    assert results(output) == expected


@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["kill:9", "raise:9"])
def test_a_large_model_resumes_exactly(work, fault):
    work.script("""
        import torch, toy
        torch.distributed.init_process_group("gloo")
        toy.seed(rank())
        large = torch.nn.Linear(1, 3_000_000).requires_grad_(False)
        layers = torch.nn.Sequential(toy.network(), large)
        model = torch.nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.Adam(layers[0].parameters())
        total = 0.0
        for _ in range(14):
            total += toy.update(model, optimizer, torch.randn(2, 4), 1)
        toy.report(layers[0], total)
        torch.distributed.destroy_process_group()
    """)
    expected = results(start(work, "--nproc-per-node=2", "train.py").expect(0))
    output = resumable(work, "--nproc-per-node=2", "train.py", faults=fault).expect(0)
    assert "; verified" in output
    assert results(output) == expected


@pytest.mark.thorough
def test_the_stored_sample_of_version_1_resumes(work):
    """It is what `stopped` leaves."""
    work.write("config.json", '{"scale": 1}')
    folder = work / ".resil/resume" / signature(work.script(SCRIPT), [])
    shutil.copytree(RELEASE.parent / "auto-resume-v1", folder)
    assert "verified by replaying step 9" in resumable(work, "train.py").expect(0)
    assert steps_made(work) == 10
