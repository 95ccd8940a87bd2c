"""Whatever a script keeps comes back, or is named. The generated scripts have the plainer kinds."""

import re

import pytest
import torch

from harness import BIN

pytestmark = pytest.mark.thorough

HEAD = """
import copy, random, numpy as np, torch
from torch import nn
random.seed(0), np.random.seed(0), torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
def update(inputs=None, scale=1):
    optimizer.zero_grad()
    (model(torch.randn(4, 4) if inputs is None else inputs) * scale).square().mean().backward()
    optimizer.step()
def strike(is_due=True, fault=os.path.abspath("fault")):
    if is_due and rank() == 0 and os.path.exists(fault):
        name = Path(fault).read_text()
        os.remove(fault)
        os.kill(os.getpid(), getattr(signal, name))
"""
TAIL = "\nprint('RESULT', rank(), [(p.dtype, p.tolist()) for p in model.parameters()])"


def write(work, text):
    work.script(HEAD + work.write("train.py", text).read_text() + TAIL)


def launch(work, *words, fault=None):
    if fault:
        work.write("fault", fault)
    return work.start(BIN / "resil", "launch", *words, "train.py", env={"OMP_NUM_THREADS": "1"})


def edit(work, old, new):
    work.write("train.py", (work / "train.py").read_text().replace(old, new))


def results(output):
    return sorted(re.findall(r"^RESULT.*", output, re.MULTILINE))


def stop(work, text):
    write(work, text)
    return launch(work, "--auto-resume", fault="SIGTERM").expect(75)


EXACT = {
    "pruning": """
        import torch.nn.utils.prune as prune
        for epoch in range(4):
            if epoch in (1, 2):
                prune.l1_unstructured(model[0], "weight", 0.25)
            for step in range(4):
                update()
                strike((epoch, step) == (WHEN, 2))
        prune.remove(model[0], "weight")
    """,
    "quantization": """
        import warnings, torch.ao.quantization as quantization
        warnings.simplefilter("ignore")
        for epoch in range(4):
            if epoch == 1:
                model.qconfig = quantization.get_default_qat_qconfig("x86")
                quantization.prepare_qat(model, inplace=True)
            for step in range(4):
                update()
                strike((epoch, step) == (WHEN, 2))
    """,
    "a growing model": """
        for epoch in range(4):
            model.insert(2, layer := nn.Linear(8, 8))
            optimizer.add_param_group({"params": layer.parameters()})
            for step in range(4):
                update()
                strike((epoch, step) == (WHEN, 2))
    """,
    "another type and a hook": """
        for step in range(16):
            if step == 3:
                model.double(), torch.set_default_dtype(torch.double)
                optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
                schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n)
                handle = model[0].register_forward_hook(lambda *call: call[2] * 2)
                os.environ["PHASE"] = "second"
            update()
            step > 3 and schedule.step()
            step == 15 and handle.remove()
            strike(step == 4 * WHEN + 2)
        update(scale=len(os.environ["PHASE"]))
    """,
    "a lazy model": """
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(16):
            update()
            strike(step == 4 * WHEN + 2)
    """,
    "tables": """
        import datasets, pandas
        datasets.disable_progress_bars()
        data = datasets.Dataset.from_dict({"x": np.random.rand(8, 4).tolist()}).with_format("torch")
        log = pandas.DataFrame({"day": pandas.to_datetime(["2001-01-01"]), "kind": ["a"], "n": [0]})
        for epoch in range(4):
            data = data.shuffle(seed=epoch)
            log = pandas.concat([log, log.tail(1).assign(n=epoch)]).astype({"kind": "category"})
            log["part"], log.attrs["span"] = pandas.cut(log["n"], 2), pandas.Timedelta(days=epoch)
            for step, batch in enumerate(data.iter(2)):
                update(batch["x"], log["n"].sum() + 1)
                strike((epoch, step) == (WHEN, 2))
        print("RESULT", repr(log.to_csv()), log.attrs, list(map(str, log.dtypes)))
    """,
    "a module imported in the loop, and a file read in it": """
        Path("late.py").write_text("seen = []\\nclass Scale:\\n    value = 1")
        Path("scales").write_text("".join(f"{n}\\n" for n in range(1, 17)))
        scales = open("scales")
        for step in range(16):
            import late
            late.seen.append(int(scales.readline()))
            update(scale=sum(late.seen))
            strike(step == 4 * WHEN + 2)
    """,
    "optimizers with odd state": """
        class Basis:
            value = None
        class Projected(torch.optim.SGD):
            def step(self):
                basis = self.state[model[0].weight].setdefault("basis", Basis())
                basis.value = torch.rand(()) if basis.value is None else basis.value * 0.9
                model[0].weight.grad *= basis.value
                super().step()
        table = nn.Embedding(9, 4, sparse=True)
        optimizer = Projected(model.parameters(), 0.01)
        sparse = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9)
        for step in range(16):
            sparse.zero_grad()
            update(table(torch.randint(9, (3,))))
            sparse.step()
            strike(step == 4 * WHEN + 2)
    """,
    "steps by hand after an optimizer's": """
        for _ in range(2):
            update()
        for step in range(14):
            model.zero_grad()
            model(torch.randn(4, 4)).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
            strike(step == 4 * WHEN)
    """,
    "a temperature with a graph": """
        log_alpha = torch.zeros(1, requires_grad=True)
        alpha, of_alpha = 1.0, torch.optim.Adam([log_alpha], 0.1)
        for step in range(16):
            update(scale=alpha)
            of_alpha.zero_grad()
            (log_alpha * torch.randn(1)).backward()
            of_alpha.step()
            alpha = log_alpha.exp()
            strike(step == 4 * WHEN + 2)
    """,
    "a large buffer in short episodes": """
        buffer, unfilled = np.zeros((40, 250_000)), np.empty(99)
        for episode in range(60):
            for step in range(2):
                buffer[episode % 40] += episode
                update(scale=buffer[:, 7].sum() / 100)
                strike((episode, step) == (19 * WHEN, 1))
        print("RESULT", buffer.sum(), len(unfilled))
    """,
    "another loader for each task": """
        for task in range(4):
            rows, left = torch.randn(9 + task, 4), 0
            for step in range(4):
                if not left:
                    batches, left = iter(torch.utils.data.DataLoader(rows, 2, shuffle=True)), 5
                update(next(batches))
                left -= 1
                strike((task, step) == (WHEN, 2))
    """,
    "a buffer that joins the graph": """
        memory = nn.Module()
        memory.register_buffer("constants", torch.zeros(2))
        for step in range(16):
            if step == 1:
                memory.constants[0] = model(torch.ones(4)).mean()
            update(scale=memory.constants[0].item() + 1)
            strike(step == 4 * WHEN + 2)
    """,
    "a variable with the name of a module": """
        Path("source.py").write_text("def numbers():\\n    while True:\\n        yield 2")
        from source import numbers
        source = numbers()
        for step in range(16):
            update(scale=next(source))
            strike(step == 4 * WHEN + 2)
    """,
    "a variable that held a sample": """
        samples = [{"scale": number} for number in range(300)]
        for epoch in range(4):
            sample = samples[epoch]
            for step in range(4):
                update(scale=sample["scale"] + samples[epoch]["scale"])
                sample = {"scale": -step}
                strike((epoch, step) == (WHEN, 2))
    """,
    "state in links and wrappers": """
        import logging, queue, threading, tqdm
        class Counting(logging.Handler):
            def emit(self, record):
                self.count = getattr(self, "count", 0) + 1
        def add():
            globals()["hidden"] = globals().get("hidden", 0) + 1
            return globals()["hidden"]
        handler, event, items = Counting(), threading.Event(), queue.Queue()
        wrapper, bar = nn.DataParallel(nn.Identity()), tqdm.tqdm(total=16)
        mapped = np.lib.format.open_memmap("map.npy", "w+", shape=(2,))
        threading.Thread(target=lambda: time.sleep(99), daemon=True).start()
        while bar.n < bar.total:
            handler.emit(None), items.put(1), bar.n == 1 and event.set()
            wrapper.seen, mapped[0] = getattr(wrapper, "seen", 0) + 1, mapped[0] + 1
            parts = handler.count, event.is_set(), items.qsize(), wrapper.seen, mapped[0], add()
            update(scale=float(sum(parts)))
            bar.update()
            strike(bar.n == 4 * WHEN + 2)
        bar.close()
    """,
    "a class and a function that gain state": """
        class Counts:
            def add(self):
                Counts.total = getattr(Counts, "total", 0) + 1
        def noise():
            noise.calls = getattr(noise, "calls", 0) + 1
            return noise.calls
        for step in range(16):
            Counts().add()
            update(scale=Counts.total / noise() + noise())
            strike(step == 4 * WHEN + 2)
    """,
    "what the script assigns in a library": """
        import builtins, sys
        from torch.nn import functional
        def forget():
            from torch.nn import ReLU as Activation
            del Activation.unused
        flags = torch.backends.mkldnn
        nn.Linear.calls, nn.ReLU.unused, builtins.LOSSES = 0, 1, []
        for step in range(16):
            if step == 1:
                functional.relu = lambda inputs, inplace: inputs.tanh()
                flags.enabled = False
                torch.set_float32_matmul_precision("high"), np.seterr(all="ignore"), forget()
                os.makedirs("late", exist_ok=True), os.chdir("late")
            nn.Linear.calls += 1
            setattr(nn, "steps", getattr(nn, "steps", 0) + 1)
            LOSSES.append(step), sys.path.append(str(os.getpid()))
            update()
            strike(step == 4 * WHEN + 2)
        print("RESULT", os.getcwd(), nn.steps)
        print("RESULT", nn.Linear.calls, LOSSES, hasattr(nn.ReLU, "unused"), np.geterr())
        print("RESULT", torch.backends.mkldnn.enabled, torch.get_float32_matmul_precision())
    """,
    "values that C keeps out of sight": """
        import contextvars, mmap, multiprocessing, weakref
        phase, event = contextvars.ContextVar("phase", default=0), multiprocessing.Event()
        counts, visits, seen = mmap.mmap(-1, 4), weakref.WeakKeyDictionary(), weakref.WeakSet()
        graph = torch.eye(4).to_sparse_csr()
        for step in range(16):
            phase.set(phase.get() + 1), step == 1 and event.set()
            counts[step % 4] += 1
            visits[model[0]] = visits.get(model[0], 0) + 1
            seen.add(model[0]), graph.values().mul_(0.9)
            update(graph.to_dense())
            strike(step == 4 * WHEN + 2)
        print("RESULT", phase.get(), event.is_set(), counts[:], list(visits.values()), len(seen))
    """,
    "an image that is drawn on": """
        from PIL import Image, ImageDraw
        canvas = Image.new("P", (4, 4))
        pen = ImageDraw.Draw(canvas)
        for step in range(16):
            pen.point(divmod(step, 4), fill=step + 1)
            step == 1 and canvas.putpalette(range(60))
            update(torch.tensor(np.array(canvas.convert("L"))).float())
            strike(step == 4 * WHEN + 2)
    """,
    "what each epoch makes before its loop, deep inside": """
        def noise():
            while True:
                yield random.random()
        tables = dict(sources=[None])
        for epoch in range(4):
            tables["sources"][0] = noise()
            with torch.autocast("cpu", enabled=epoch % 2 == 1, cache_enabled=False):
                for step in range(4):
                    update(scale=next(tables["sources"][0]))
                    strike((epoch, step) == (WHEN, 2))
            tables["sources"][0] = None
    """,
    "what libraries keep for the script": """
        import builtins, logging, mimetypes
        from torch.optim.optimizer import register_optimizer_step_post_hook
        class Counting(logging.Handler):
            def emit(self, record):
                self.records = [*getattr(self, "records", ()), record]
        def shrink(optimizer, *_):
            model[0].weight.data *= 0.9
        logging.getLogger("steps").addHandler(Counting())
        for step in range(16):
            if step == 1:
                handle = nn.modules.module.register_module_forward_hook(lambda *call: call[2] * 2)
                register_optimizer_step_post_hook(shrink)
            step == 15 and handle.remove()
            vars(builtins)[f"step_{step}"] = step
            nn.__dict__["steps"] = vars(nn).get("steps", 0) + 1
            mimetypes.suffix_map["steps"] = mimetypes.suffix_map.get("steps", 0) + 1
            logging.getLogger("steps").error("a step")
            update()
            strike(step == 4 * WHEN + 2)
        print("RESULT", step_0, nn.steps, mimetypes.suffix_map["steps"])
        print("RESULT", len(logging.getLogger("steps").handlers[0].records))
    """,
    "a functional loop that is marked": """
        import resil.resume
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        def loss_of(weights, inputs):
            return torch.func.functional_call(model, weights, inputs).square().mean()
        for step in range(16):
            resil.resume.mark_loop()
            slopes = torch.func.grad(loss_of)(weights, torch.randn(4, 4))
            weights = {name: weight - 0.1 * slopes[name] for name, weight in weights.items()}
            strike(step == 4 * WHEN + 2)
        model.load_state_dict(weights)
    """,
    "a function of TorchScript": """
        import warnings
        warnings.simplefilter("ignore")
        @getattr(torch.jit, "script", lambda plain: plain)
        def swish(inputs):
            return inputs * torch.sigmoid(inputs) + torch.tanh(inputs) * inputs
        model[0].register_forward_hook(lambda *call: swish(call[2]))
        for step in range(16):
            update(torch.randn(64, 4))
            strike(step == 4 * WHEN + 2)
    """,
    "a state_dict with fewer weights, under other names": """
        model[0].requires_grad_(False)
        model.state_dict = lambda **_: model[2].state_dict(prefix="adapter.")
        for step in range(16):
            update()
            strike(step == 4 * WHEN + 2)
    """,
    "gradients that stay off between steps": """
        for step in range(16):
            was_on = torch.is_grad_enabled()
            torch.set_grad_enabled(True)
            update(scale=1 + was_on)
            torch.set_grad_enabled(False)
            strike(step == 4 * WHEN + 2)
    """,
    "a generator that is sent values": """
        def average():
            mean = 1.0
            while True:
                value = yield mean
                mean = 0.9 * mean + 0.1 * value
        means = average()
        next(means)
        for step in range(16):
            update(scale=means.send(step))
            strike(step == 4 * WHEN + 2)
    """,
    "an Arrow file that is read by index": """
        import pyarrow
        table = pyarrow.table({"x": np.random.rand(16)})
        with pyarrow.ipc.new_file("rows.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=1)
        reader = pyarrow.ipc.open_file("rows.arrow")
        for step in range(16):
            update(scale=reader.get_batch(step)["x"][0].as_py())
            strike(step == 4 * WHEN + 2)
    """,
    "a batch that a pool fetches ahead": """
        from concurrent.futures import ThreadPoolExecutor
        def fetch(step):
            time.sleep(0.02)
            return torch.full((4, 4), step / 9)
        pool = ThreadPoolExecutor(1)
        ahead = pool.submit(fetch, -1)
        for step in range(16):
            batch, ahead = ahead.result(), pool.submit(fetch, step)
            update(batch)
            strike(step == 4 * WHEN + 2)
    """,
}


@pytest.mark.parametrize("when", [1, 3])
@pytest.mark.parametrize("name", EXACT)
def test_it_ends_as_the_plain_run(work, name, when):
    write(work, EXACT[name].replace("WHEN", str(when)))
    expected = results(launch(work).expect(0))
    output = launch(work, "--auto-resume", fault="SIGKILL").expect(0)
    assert results(output) == expected, output
    assert "; verified" in output
    assert "cannot save" not in output


def test_an_optimizer_that_only_wraps_another(work):
    write(
        work,
        """
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        from torch.distributed.optim import PostLocalSGDOptimizer
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(rank())
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(3, warmup_steps=2))
        for step in range(16):
            update()
            strike(step == 10)
        torch.distributed.destroy_process_group()
        """,
    )
    expected = results(launch(work, "--nproc-per-node=2").expect(0))
    output = launch(work, "--auto-resume", "--nproc-per-node=2", fault="SIGKILL").expect(0)
    assert results(output) == expected
    assert "; verified" in output


def test_generators_without_a_seed_draw_the_same_at_each_start_and_others_in_each_run(work):
    script = """
        torch.seed(), random.seed()
        dice = np.random.default_rng(), np.random.RandomState(), random.Random(), random
        print("drawn", [one.random() for one in dice], torch.rand(()))
        for step in range(9):
            print("drawn", step, np.random.default_rng().random())
            update()
            strike(step == 4)
    """
    output = stop(work, script) + launch(work, "--auto-resume").expect(0)
    drawn = re.findall(r"^drawn.*", output, re.MULTILINE)
    assert (len(drawn), len(set(drawn))) == (12, 10)
    again = launch(work, "--auto-resume").expect(0)
    assert not set(re.findall(r"^drawn.*", again, re.MULTILINE)) & set(drawn)


@pytest.mark.parametrize("fault", ["strike(step == 5)", "pass"])
@pytest.mark.parametrize(
    "held_out",
    [
        "torch.arange(SEED, 20 + SEED)",
        "np.arange(SEED, 20 + SEED)",
        "list(range(SEED, 20 + SEED))",
        "[(f'/data/{os.getpid()}/{n + SEED}.png', 0) for n in range(300)]",
    ],
)
def test_other_data_is_refused_though_the_replay_would_not_see_it(work, held_out, fault):
    script = f"""
        SEED = 0
        held_out = {held_out}
        for step in range(9):
            update()
            {fault}
        strike()
        print(len(held_out))
    """
    write(work, script)
    launch(work, "--auto-resume", "--max-restarts=0", fault="SIGKILL").expect(137)
    edit(work, "SEED = 0", "SEED = 1")
    assert "has built held_out with other values" in launch(work, "--auto-resume").expect(2)
    edit(work, "SEED = 1", "SEED = 0")
    assert "the same set-up" in launch(work, "--auto-resume").expect(0)


def test_what_the_encoder_forgets_is_refused_by_name(work):
    stop(
        work,
        """
        from resil.resume._values import encoding
        plain = encoding.attributes_of
        encoding.attributes_of = lambda one: {n: v for n, v in plain(one).items() if n != "lost"}
        class Meter:
            pass
        for step in range(9):
            if step == 1:
                meter = Meter()
                meter.lost = meter.kept = 1
            update()
            strike(step == 5)
        print(vars(meter))
        """,
    )
    assert "meter did not come back as it was saved" in launch(work, "--auto-resume").expect(2)
    output = launch(work, "--auto-resume", "--resume-anyway").expect(0)
    assert "partly checked by replaying step 7: the same set-up, learning rates" in output


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        ("CosineAnnealingLR(optimizer, STEPS // 4)", "schedule.T_max was 4 and is 8 now"),
        ("LambdaLR(optimizer, lambda n: 1 - n / STEPS)", "the learning rate after it was"),
    ],
)
def test_a_schedule_that_an_edit_has_stretched_is_refused(work, schedule, said):
    script = f"""
        STEPS = 16
        schedule = torch.optim.lr_scheduler.{schedule}
        for step in range(STEPS):
            update()
            if step % 4 == 3 or "Lambda" in repr(schedule):
                schedule.step()
            strike(step == 5)
    """
    stop(work, script)
    edit(work, "STEPS = 16", "STEPS = 32")
    assert said in launch(work, "--auto-resume").expect(2)


def test_a_reading_of_the_clock_keeps_its_age(work):
    """The script makes its readings 500 s older, which stands for that much training."""
    script = """
        import datetime
        began = {"wall": time.time(), "counter": time.perf_counter()}
        day = datetime.datetime.now()
        for step in range(9):
            update()
            if step == 2:
                began["wall"] -= 500
                began["counter"] -= 500
                day -= datetime.timedelta(seconds=500)
            strike(step == 5)
        ages = time.time() - began["wall"], time.perf_counter() - began["counter"]
        print("ages", *ages, (datetime.datetime.now() - day).total_seconds())
    """
    stop(work, script)
    ages = re.search(r"^ages (.*)", launch(work, "--auto-resume").expect(0), re.MULTILINE)[1]
    assert [float(age) for age in ages.split()] == pytest.approx([500] * 3, abs=100)


def test_what_the_loop_lets_go_of_is_freed(work):
    write(
        work,
        """
        import weakref
        teacher, batches = copy.deepcopy(model), [torch.zeros(9), np.zeros(9)]
        watched = list(map(weakref.ref, [teacher[0].weight, *batches]))
        for step in range(6):
            update()
            if step == 3:
                del teacher, batches
                print("alive", [one() is not None for one in watched])
        """,
    )
    assert "alive [False, False, False]" in launch(work, "--auto-resume").expect(0)


@pytest.mark.parametrize(
    ("made", "named"),
    [
        ("__import__('multiprocessing').Pipe()", r"thing\S* \(a Connection\)"),
        ("[class_with_no_module()]", r"thing.0 \(a Handle\)"),
        ("(n for n in [1, 2])", r"thing \(an open generator\)"),
        ("running_total()", r"thing \(an open generator\)"),
    ],
)
def test_what_cannot_be_saved_is_named_by_its_path(work, made, named):
    script = f"""
        def class_with_no_module():  # SWIG's are like that.
            import _random
            made = "type('Handle', (base,), dict(__reduce_ex__=None))()"
            return eval(made, dict(base=_random.Random))
        def running_total(total=0):
            while True:
                total = total + (yield total)
        thing = {made}
        next(iter(thing))
        for step in range(9):
            update()
            strike(step == 5)
        print(thing)
    """
    assert re.search(f"cannot save {named}", stop(work, script))
    assert "the state lacks thing" in launch(work, "--auto-resume").expect(2)


def test_what_c_hides_and_cannot_take_back_is_named_once_the_loop_changes_it(work):
    script = """
        import functools, sqlite3
        @functools.lru_cache(maxsize=64)
        def noise(step):
            return random.random()
        @functools.lru_cache(maxsize=64)
        def square(step):
            return step**2
        seen, on_disk, unused = map(sqlite3.connect, [":memory:", "log.db", ":memory:"])
        for base in seen, on_disk, unused:
            base.execute("create table if not exists steps(n)")
        for step in range(9):
            seen.execute("insert into steps values(1)")
            on_disk.execute("insert into steps values(1)")
            update(scale=noise(step % 7) + square(step))
            strike(step == 5)
        unused.close()
    """
    named = re.findall(r"cannot save (\w+) .* will not resume", stop(work, script))
    assert sorted(named) == ["noise", "seen"]
    lacking = re.search(r"the state lacks (.*)\. Add", launch(work, "--auto-resume").expect(2))[1]
    assert sorted(lacking.split(", ")) == ["noise (a _lru_cache_wrapper)", "seen (a Connection)"]


def test_an_hdf5_file_in_memory_is_named_once_the_loop_changes_it(work):
    pytest.importorskip("h5py")
    script = """
        import h5py
        def one(name, **how):
            return h5py.File(name, "w", **how).create_dataset("n", data=[1.0])
        seen, unused = (one(name, driver="core", backing_store=False) for name in "ab")
        on_disk = one("c")
        for step in range(9):
            seen[0] += 1
            on_disk[0] += 1
            update(scale=seen[0] * unused[0])
            strike(step == 5)
    """
    assert set(re.findall(r"cannot save (\w+)", stop(work, script))) == {"seen"}


def test_what_the_loop_takes_from_a_thread_or_a_process_is_named_and_left_to_the_replay(work):
    script = """
        import multiprocessing, queue, threading
        def produce(items):
            while True:
                items.put(random.Random(0).random())
        def consume():
            while True:
                losses.get()
        class Ahead(threading.Thread):
            def __init__(self):
                super().__init__(daemon=True)
                self.items = queue.Queue(2)
            def run(self):
                produce(self.items)
        forking = multiprocessing.get_context("fork")
        scales, losses, pool, ahead = forking.Queue(2), forking.Queue(), forking.Pool(1), Ahead()
        forking.Process(target=produce, args=[scales], daemon=True).start()
        forking.Process(target=consume, daemon=True).start()
        ahead.start(), ahead.items.get()
        ones, one = pool.imap(abs, [1] * 9), pool.apply_async(abs, [1])
        for step in range(9):
            update(scale=scales.get() * ahead.items.get() * next(ones) * one.get())
            one = pool.apply_async(abs, [1])
            losses.put(step)
            strike(step == 5)
        pool.terminate()
    """
    named = re.findall(r"cannot save how far (\S+) has come", stop(work, script))
    assert sorted(named) == ["ahead.items", "one", "ones", "scales"]
    assert "; verified" in launch(work, "--auto-resume").expect(0)


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("place", ["source", "Sources.noise", "tables['sources'][0]"])
def test_what_only_an_inner_loop_has_made_is_named_at_once(work, place, epoch):
    script = f"""
        def noise():
            while True:
                yield random.random()
        class Sources:
            noise = None
        source, tables = None, dict(sources=[None])
        for epoch in range(2):
            for step in range(9):
                if (epoch, step) == ({epoch}, 0):
                    {place} = noise()
                update(scale=next({place} or iter([1])))
                strike((epoch, step) == ({epoch}, 5))
    """
    assert re.search(r"cannot save \S+ \(a generator\)", stop(work, script))


def test_autocast_that_a_loop_turns_on_and_leaves_on_is_named(work):
    script = """
        import contextlib
        with contextlib.ExitStack() as stack:
            for step in range(9):
                if step == 1:
                    stack.enter_context(torch.autocast("cpu", cache_enabled=False))
                update()
                strike(step == 5)
    """
    assert "cannot save autocast" in stop(work, script)
    assert "the state lacks autocast" in launch(work, "--auto-resume").expect(2)


def test_the_weights_that_autocast_keeps_around_a_whole_loop_are_named(work):
    write(work, "with torch.autocast('cpu'):\n    for step in range(6):\n        update()")
    assert "cannot save the old weights that autocast" in launch(work, "--auto-resume").expect(0)


def test_a_loop_of_torch_func_is_said_to_be_unprotected_before_its_end(work):
    script = """
        import torch
        weight = torch.ones(3)
        for step in range(300):
            weight = weight - 0.01 * torch.func.grad(lambda one: one.square().sum())(weight)
        time.sleep(1)
        print("the loop has ended")
    """
    work.script(script)
    output = launch(work, "--auto-resume").expect(0)
    assert "has found no training loop" in output.partition("the loop has ended")[0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_is_said_to_round_otherwise_after_a_resume(work):
    write(work, "model = torch.jit.script(model)\nfor step in range(6):\n    update()")
    assert "may differ in their last bits" in launch(work, "--auto-resume").expect(0)


def test_the_axes_and_lines_that_an_epoch_has_drawn_are_no_state(work):
    pytest.importorskip("matplotlib")
    script = """
        from matplotlib.figure import Figure
        def clear():
            return axes[0, 1].clear(), lines[0].remove()
        for epoch in range(3):
            for step in range(4):
                update()
                strike((epoch, step) == (1, 2))
            axes = Figure().subplots(2, 2)
            lines = axes[0, 0].plot([1, 2])
            clear()
    """
    assert "cannot save" not in stop(work, script)
    assert "; verified" in launch(work, "--auto-resume").expect(0)


def test_an_object_at_the_address_of_a_freed_one_has_not_existed_before():
    from resil.resume._values.reach import Existing

    table = {"inner": [(n for n in ()), iter([])]}
    existing = Existing([table])
    generator, iterator = ((id(one), type(one)) for one in table["inner"])
    assert generator in existing
    assert iterator in existing
    table.clear()
    assert generator not in existing
    assert (iterator[0], generator[1]) not in existing
