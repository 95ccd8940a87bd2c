"""What a state may hold, in one process."""

import collections
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from resil.checkpoint import Checkpointer, CheckpointError
from resil.core import UsageError
from resil.core.system.memory import tightest_memory


def round_trip(folder, saved, restored, **options):
    with Checkpointer(folder, saved, **options) as checkpoints:
        checkpoints.restore()
        checkpoints.save(7)
    with Checkpointer(folder, restored, **options) as checkpoints:
        assert checkpoints.restore() == 7


def gan(compiled=False):
    nets = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()) for _ in range(2)]
    first, second = (net.parameters() for net in nets)
    optimizers = [torch.optim.AdamW(first), torch.optim.SGD(second, 0.1, momentum=0.9)]
    return {
        "nets": [torch.compile(net, backend="eager") if compiled else net for net in nets],
        "optimizers": optimizers,
        "schedulers": {
            "a": lr_scheduler.MultiStepLR(optimizers[0], [2, 4]),
            "b": lr_scheduler.OneCycleLR(optimizers[1], 0.1, total_steps=9),
        },
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "average": torch.zeros(()),
        "noise": torch.Generator().manual_seed(1),
        "numpy": np.random.default_rng(1),
    }


def train(state, steps):
    for _ in range(steps):
        shift = random.random() + np.random.rand() + state["numpy"].random()
        batch = torch.randn(8, 4, generator=state["noise"]) + shift
        loss = state["nets"][1](state["nets"][0](batch)).square().mean()
        state["scaler"].scale(loss).backward()
        for optimizer, scheduler in zip(
            state["optimizers"], state["schedulers"].values(), strict=True
        ):
            state["scaler"].step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        state["scaler"].update()
        state["average"].lerp_(loss.detach(), 0.1)
    values = [value.tolist() for net in state["nets"] for value in net.state_dict().values()]
    return values, state["average"].item(), state["scaler"].get_scale()


@pytest.mark.parametrize("before", [0, 3])
def test_training_carries_on_with_the_same_bits(tmp_path, before):
    original = gan()
    train(original, before)
    with Checkpointer(tmp_path, original) as checkpoints:
        assert checkpoints.restore() == 0
        checkpoints.save(before)
        expected = train(original, 3)  # while the save is being written
    resumed = gan()
    with Checkpointer(tmp_path, resumed) as checkpoints:
        assert checkpoints.restore() == before
    assert all(bool(optimizer.state) == bool(before) for optimizer in resumed["optimizers"])
    assert train(resumed, 3) == expected


def test_compilation_can_come_and_go(tmp_path):
    plain, compiled = gan(), gan(compiled=True)
    train(plain, 2)
    round_trip(tmp_path, plain, compiled)
    assert train(compiled, 0) == train(plain, 0)


def test_plain_values_keep_their_types(tmp_path):
    values = {
        "numbers": [1, 2**80, -0.0, math.inf, True, None, "é\ud800"],
        "nested": {1: (2, {3}), (4, 5): collections.Counter("aab"), "empty": {}},
        "rare": [b"\0\xff", Path("a/b"), torch.bfloat16, torch.device("cpu"), torch.Size([2])],
        "numpy": [np.float32(0.1), np.int64(3), np.arange(6).reshape(2, 3)[:, ::-1]],
        "tensors": [
            torch.empty(0, 3),
            torch.eye(2, dtype=torch.bool),
            torch.arange(6).view(2, 3).T,
        ],
    }
    restored = {"added later": 5}
    round_trip(tmp_path, {"values": values}, {"values": restored})
    assert restored.pop("added later") == 5
    assert repr(restored) == repr(values)


def test_tied_lazy_and_mixed_precision_parameters(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Identity()).bfloat16()
        model[2] = nn.LazyLinear(1, dtype=torch.bfloat16)
        model[1].weight = model[0].weight
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    saved, restored = make(), make()
    batch = torch.ones(1, 2).bfloat16()
    expected = saved["model"](batch)
    saved["optimizer"].state[saved["model"][0].bias]["master"] = torch.full((2,), 1.001)
    round_trip(tmp_path, saved, restored)
    assert torch.equal(restored["model"](batch), expected)
    assert torch.equal(
        *(next(iter(s["optimizer"].state.values()))["master"] for s in (saved, restored))
    )


def test_an_optimizer_may_list_its_parameters_in_another_order(tmp_path):
    def make(order):
        model = nn.Linear(3, 1)
        return {"model": model, "optimizer": torch.optim.Adam(list(model.parameters())[::order])}

    saved, restored = make(1), make(-1)
    saved["model"](torch.randn(3)).backward()
    saved["optimizer"].step()
    round_trip(tmp_path, saved, restored)
    assert torch.equal(
        *(s["optimizer"].state[s["model"].weight]["exp_avg"] for s in (saved, restored))
    )


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"model": nn.Linear(2, 3)}, r"in 'model', \w+ was saved as \[2.*\] and is \[3.*\] now"),
        ({"model": nn.Linear(2, 2, bias=False)}, "gone: bias"),
        ({"net": nn.Linear(2, 2)}, "it has no 'net', only model"),
        ({"model": torch.zeros(2)}, "saved as something else"),
    ],
)
def test_a_model_that_no_longer_fits_is_an_error(tmp_path, changed, words):
    with pytest.raises(CheckpointError, match=f"step-000007 does not fit.*{words}"):
        round_trip(tmp_path, {"model": nn.Linear(2, 2)}, changed)


@pytest.mark.parametrize(
    ("state", "options", "words"),
    [
        ({"epoch": 3}, {}, "put plain values in a dict"),
        ({}, {}, "maps names"),
        ({"resil": {}}, {}, "cannot be a name"),
        ({"a": {}}, {"per_rank": ["b"]}, "'b', which is not in state"),
        ({"a": {}}, {"keep": 0}, "keep must"),
        ({"a": {}}, {"overhead": 5}, "as in 0.05"),
    ],
)
def test_bad_arguments_name_the_fix(tmp_path, state, options, words):
    with pytest.raises(UsageError, match=words):
        Checkpointer(tmp_path / "ckpt", state, **options)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_saved_is_refused_before_training(tmp_path):
    with (
        Checkpointer(tmp_path, {"run": {"hooks": [print]}}) as checkpoints,
        pytest.raises(CheckpointError, match=r"cannot save run\.hooks\.0"),
    ):
        checkpoints.restore()


def test_free_memory_is_that_of_the_tightest_cgroup(tmp_path):
    files = {
        "proc/meminfo": "MemTotal:  9000 kB\nMemAvailable:  8000 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/job/memory.current": "4000\n",
        "sys/fs/cgroup/job/memory.stat": "inactive_file 300\nactive_file 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert tightest_memory(tmp_path) == (5000, 1500)


def test_tensors_and_containers_in_a_dict_are_filled_in_place(tmp_path):
    models = [nn.Linear(2, 2) for _ in range(2)]
    counts = [{"seen": collections.defaultdict(int, **seen)} for seen in ({"a": 1}, {})]
    pairs = zip(models, counts, strict=True)
    round_trip(tmp_path, *({"model": m.state_dict(), "counts": c} for m, c in pairs))
    assert torch.equal(models[0].weight, models[1].weight)
    assert (counts[1]["seen"]["a"], counts[1]["seen"]["b"]) == (1, 0)


def test_a_dict_that_starts_as_a_view_of_the_model_does_not_overwrite_it(tmp_path):
    saved, best, restored = (nn.Linear(2, 2) for _ in range(3))
    view = restored.state_dict()
    round_trip(
        tmp_path, {"model": saved, "best": best.state_dict()}, {"model": restored, "best": view}
    )
    assert torch.equal(restored.weight, saved.weight)
    assert torch.equal(view["weight"], best.weight)


def test_another_kind_of_optimizer_does_not_fit(tmp_path):
    adam, sgd = (kind([torch.ones(1)]) for kind in (torch.optim.Adam, torch.optim.SGD))
    with pytest.raises(CheckpointError, match="another kind of optimizer"):
        round_trip(tmp_path, {"optimizer": adam}, {"optimizer": sgd})


def test_a_save_after_the_block_is_still_the_same_runs(tmp_path):
    with Checkpointer(tmp_path, {"x": torch.ones(1)}) as checkpoints:
        checkpoints.save(1)
    checkpoints.save(2)
    checkpoints.close()
    assert (tmp_path / "step-000002").exists()


def test_keys_that_look_alike_all_come_back(tmp_path):
    def values(make):
        return {
            1: make(1),
            "1": make(2),
            "a.b": make(3),
            "a": {"b": make(4)},
            "x.y": 5,
            "x": {"y": 6},
        }

    restored = {}
    round_trip(tmp_path, {"values": values(torch.tensor)}, {"values": restored})
    assert restored == values(int)


def test_expanded_and_inference_tensors_come_back(tmp_path):
    def state(value):
        with torch.inference_mode():
            frozen = [torch.full((2,), value) for _ in range(3)]
        expanded = [torch.tensor([value, -value]).expand(3, 2) for _ in range(3)]
        module = nn.Linear(1, 1)
        module.register_buffer("frozen", frozen[0]), module.register_buffer("wide", expanded[0])
        values = {"frozen": frozen[2], "wide": expanded[2]}
        entries = {"module": module, "frozen": frozen[1], "wide": expanded[1], "values": values}
        return entries, [*frozen, *expanded]

    (saved, expected), (restored, tensors) = state(3.0), state(0.0)
    round_trip(tmp_path, saved, restored)
    assert all(map(torch.equal, tensors, expected))


def two_parts():
    parts = {name: nn.Sequential(nn.Linear(2, 2), nn.Dropout()) for name in ("backbone", "head")}
    parts["backbone"].requires_grad_(False)
    return {**parts, "optimizer": torch.optim.Adam(parts["head"].parameters())}


def step(state):
    state["head"](state["backbone"](torch.ones(2))).sum().backward()
    state["optimizer"].step()


def test_an_added_group_comes_back_and_is_not_added_twice(tmp_path):
    def unfreeze(state):
        parameters = state["backbone"].requires_grad_().parameters()
        state["optimizer"].add_param_group({"params": parameters, "lr": 0.5})

    saved, restored = two_parts(), two_parts()
    with Checkpointer(tmp_path, saved) as checkpoints:
        step(saved), unfreeze(saved), step(saved)
        checkpoints.save(2)
    with Checkpointer(tmp_path, restored) as checkpoints:
        checkpoints.restore()
    assert restored["backbone"][0].weight.requires_grad
    unfreeze(restored)
    torch.testing.assert_close(*(each["optimizer"].state_dict() for each in (saved, restored)))


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["plain", "as Fabric wraps it"])
def test_the_groups_that_a_script_holds_still_steer_the_optimizer(tmp_path, is_wrapped):
    class Wrapped(torch.optim.SGD):
        def __init__(self, inner):
            self.inner, self.load_state_dict = inner, inner.load_state_dict

        def __getattr__(self, name):
            return getattr(self.inner, name)

    saved, inner = (torch.optim.SGD([nn.Parameter(torch.ones(1))], lr) for lr in (0.1, 0.2))
    optimizer = Wrapped(inner) if is_wrapped else inner
    groups = optimizer.param_groups
    round_trip(tmp_path, {"optimizer": saved}, {"optimizer": optimizer})
    groups[0]["lr"] /= 2
    assert [each.param_groups[0]["lr"] for each in (inner, optimizer)] == [0.05, 0.05]
    assert optimizer.param_groups is inner.param_groups


def test_a_group_from_outside_the_state_is_an_error_that_says_so(tmp_path):
    saved = two_parts()
    saved["optimizer"].add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(CheckpointError, match="belong to a module in state"):
        round_trip(tmp_path, saved, two_parts())


def test_modes_come_back_only_where_training_changed_them(tmp_path):
    saved, trained, evaluated = two_parts(), two_parts(), two_parts()
    with Checkpointer(tmp_path, saved) as checkpoints:
        step(saved)
        saved["head"][1].eval()
        step(saved)
        saved["head"].eval()  # This is for a validation, and `train()` would follow the save.
        checkpoints.save(2)
    evaluated["head"].eval()
    for state in (trained, evaluated):
        with Checkpointer(tmp_path, state) as checkpoints:
            checkpoints.restore()
    assert [each.training for each in trained["head"].modules()] == [True, True, False]
    assert not any(each.training for each in evaluated["head"].modules())


@pytest.mark.parametrize("in_place", [True, False])
def test_a_rate_in_a_tensor_is_restored_as_the_script_has_changed_it(tmp_path, in_place):
    def run(steps):
        weights, rate = [torch.ones(3, requires_grad=True) for _ in range(2)], torch.tensor(0.5)
        optimizer = torch.optim.Adam([{"params": [weight]} for weight in weights], rate)
        with Checkpointer(tmp_path, {"optimizer": optimizer}) as checkpoints:
            for step in range(checkpoints.restore() + 1, steps + 1):
                for group in optimizer.param_groups:
                    group["lr"] = group["lr"].mul_(0.5) if in_place else rate / 4**step
                checkpoints.save(step)
        return [float(group["lr"]) for group in optimizer.param_groups], float(rate)

    run(1)
    assert run(2) == ([1 / 32, 1 / 32], 1 / 32 if in_place else 0.5)


def test_only_optimizer_state_that_a_restore_has_made_is_filled_in_place(tmp_path):
    weight, anchor = torch.zeros(2, requires_grad=True), torch.zeros(2)
    optimizer = torch.optim.SGD([weight])
    optimizer.state[weight] = {"slow": torch.ones(2)}
    with Checkpointer(tmp_path, {"optimizer": optimizer}) as checkpoints:
        checkpoints.save(1)
        optimizer.state[weight] = {"slow": anchor}
        checkpoints.restore()
        made = optimizer.state[weight]["slow"].add_(1)
        checkpoints.restore()
    assert optimizer.state[weight]["slow"] is made
    assert (made.tolist(), anchor.tolist()) == ([1, 1], [0, 0])
