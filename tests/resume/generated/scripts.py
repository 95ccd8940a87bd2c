"""Write a script from a nest of loops, some kinds of state and some faults, all from one seed."""

import random
import re
import textwrap
from typing import NamedTuple

from resume.generated.kinds import DEFINITIONS, KINDS

# Each has 18 steps. `TOP` and `END` are an epoch's, and `STEP` has a batch in `rows`.
NESTS = {
    "steps": """
        for _ in range(18):
            rows = torch.randint(24, (4,))
            STEP
    """,
    "while": """
        batches = iter(loader)
        while step < 18:
            try:
                rows = next(batches)
            except StopIteration:
                END
                batches = iter(loader)
                TOP
                rows = next(batches)
            STEP
    """,
    "loader": """
        for epoch in range(3):
            TOP
            for index, rows in enumerate(loader):
                STEP
            END
    """,
    "new loaders": """
        for epoch in range(3):
            TOP
            for rows in DataLoader(torch.randperm(24), 4, shuffle=True):
                STEP
            END
    """,
    "slices": """
        order = list(range(24))
        for epoch in range(3):
            TOP
            random.shuffle(order)
            for start in range(0, 24, 4):
                rows = order[start : start + 4]
                STEP
            END
    """,
    "split": """
        order = torch.arange(24)
        for epoch in range(3):
            TOP
            order = order[torch.randperm(24)]
            for rows in order.split(4):
                STEP
            END
    """,
    "generator": """
        def shuffled():
            yield from np.random.permutation(24).reshape(6, 4)
        for epoch in range(3):
            TOP
            for rows in shuffled():
                STEP
            END
    """,
    "episodes": """
        for episode in range(6):
            TOP
            for turn in itertools.count():
                rows = [turn, episode]
                STEP
                if step % 3 == 0:
                    break
            END
    """,
    "phases": """
        for rows in itertools.islice(loader, 6):
            STEP
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for epoch in range(2):
            TOP
            for rows in loader:
                STEP
            END
    """,
    "folds": """
        for fold in range(2):
            model = network()
            optimizer = torch.optim.AdamW(model.parameters())
            for epoch in range(3):
                TOP
                for rows in torch.randperm(24).split(8):
                    STEP
                END
    """,
    "function": """
        def train_one_epoch():
            SHARED
            for rows in loader:
                STEP
        for epoch in range(3):
            TOP
            train_one_epoch()
            END
    """,
}
UPDATES = [
    "optimizer.zero_grad(); loss.backward(); optimizer.step()",
    "loss.backward(); optimizer.step(); optimizer.zero_grad(set_to_none=False)",
    "loss.backward(); optimizer.step()",
    "model.zero_grad(); loss.backward(); optimizer.step(); optimizer.param_groups[0]['lr'] *= 0.9",
]
PLACES = ["state{n}", "holder.state{n}", "table['state{n}']", "Holder.state{n}", "model.kept[{n}]"]
SET_UP = """
def network():
    made = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    made.kept = kept
    return made
class Holder:
    pass
random.seed(0); np.random.seed(0); torch.manual_seed(0)
inputs, holder, table, kept, step = torch.randn(24, 2), Holder(), {}, Kept(), 0
weight = nn.Parameter(torch.ones(2))
model = network()
optimizer = torch.optim.Adam([*model.parameters(), weight], 0.01)
loader = DataLoader(range(24), 4, shuffle=True)
"""
FAULTS = """
class Kept(dict):
    def __deepcopy__(self, memo):
        return None
def strike(place):
    for fault in os.environ["FAULTS"].split():
        kind, at = fault.split("@")
        if at == place and not os.path.exists(fault):
            mark(fault)
            if kind == "raise":
                raise RuntimeError("injected")
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)
"""


class Script(NamedTuple):
    text: str
    faults: str
    options: list[str]
    may_be_named: bool


def script_for(seed):
    dice = random.Random(seed)
    nest = textwrap.dedent(NESTS[list(NESTS)[seed % len(NESTS)]])
    # Each kind comes in turn, so that a few hundred seeds have them all in many roles.
    names = [
        list(KINDS)[seed % len(KINDS)],
        *dice.sample([n for n in KINDS if not KINDS[n].unsaved], 4),
    ]
    blocks = {"BEFORE": [], "TOP": [], "STEP": [], "END": [], "AFTER": []}
    may_be_named = False
    for number, name in enumerate(names):
        kind, place = KINDS[name], dice.choice(PLACES).format(n=number)
        make, change, show = (re.sub(r"\bX\b", place, text) for text in kind[:3])
        birth = dice.choice(["before", "before", "late", "each epoch"])
        blocks["BEFORE"].append(f"{place} = {make}  # {name}")
        if birth == "late":
            blocks["STEP"].append(f"if step == {dice.randint(1, 5)}: {place} = {make}")
        elif birth == "each epoch":
            blocks["TOP"].append(f"{place} = {make}")
        blocks[dice.choice(["STEP", "STEP", "STEP", "TOP", "END"])].append(change)
        blocks["AFTER"].append(f"print('RESULT', {name!r}, plain(({show})))")
        may_be_named |= kind.unsaved == "always" or (bool(kind.unsaved) and birth != "before")
    blocks["STEP"] = [
        "loss = (model(inputs[rows] * weight) - 1).square().mean()",
        "strike(f'forward{step}')",
        dice.choice(UPDATES),
        "step += 1",
        *blocks["STEP"],
        "strike(f'step{step}')",
    ]
    blocks["END"] += ["model.eval(); scores.append(model(inputs).sum().item()); model.train()"]
    blocks["END"] += ["strike(f'validation{step}')"]
    is_in_main = dice.random() < 0.5
    variables = [
        f"state{n}"
        for n in range(len(names))
        if f"\nstate{n} =" in "\n" + "\n".join(blocks["BEFORE"])
    ]
    blocks["SHARED"] = [
        f"{'nonlocal' if is_in_main else 'global'} {', '.join(['step', *variables])}"
    ]
    body = "\n".join([SET_UP, "scores = []", "BEFORE", nest, "strike('end')", "AFTER"])
    body += "\nprint('RESULT', scores, plain([model, weight]), random.random(), torch.rand(1))"
    body = re.sub(
        r"^( *)(BEFORE|TOP|STEP|END|AFTER|SHARED)$",
        lambda found: textwrap.indent("\n".join(blocks[found[2]] or ["pass"]), found[1]),
        body,
        flags=re.MULTILINE,
    )
    if is_in_main:
        body = f"def main():\n{textwrap.indent(body, '    ')}\nmain()"
    options = dice.choice([[], ["--overhead=1"], ["--save-every=0.001s"]])
    return Script(DEFINITIONS + FAULTS + body + "\n", _faults(dice), options, may_be_named)


def _faults(dice):
    first, second = dice.randint(7, 11), dice.randint(15, 17)
    places = [
        dice.choice([f"step{first}", f"forward{first}", "validation6", "validation12"]),
        dice.choice([f"step{second}", f"forward{second}", "end"]),
    ]
    kinds = [dice.choice(["kill", "raise", "notice"]), dice.choice(["kill", "raise"])]
    return " ".join(f"{kind}@{place}" for kind, place in zip(kinds, places, strict=True))
