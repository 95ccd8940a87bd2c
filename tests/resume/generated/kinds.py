"""Kinds of state: how a script makes one, changes it and shows it. `X` stands for its place."""

from typing import NamedTuple


class Kind(NamedTuple):
    make: str
    change: str
    show: str = "X"
    # A resume may be refused if this is made by skipped code, or whenever it is made.
    unsaved: str = ""


DEFINITIONS = """
import array, collections, copy, ctypes, dataclasses, datetime, decimal, enum, fractions, functools
import hashlib, heapq, io, itertools, multiprocessing, queue, random, re, threading, types, weakref
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0
    seen: list = dataclasses.field(default_factory=list)

@dataclasses.dataclass(frozen=True)
class Frozen:
    count: int = 0

class Link:
    def __init__(self, before=None):
        self.before, self.lock, self.myself = before, threading.Lock(), self
    def depth(self):
        return 1 + (self.before.depth() if self.before else 0)

class Tally(dict):
    def __getattr__(self, name):
        return self[name]
    __setattr__ = dict.__setitem__

class Label(str):
    pass

class Phase(enum.Enum):
    A, B, C = 1, 2, 3

class Dice(np.random.Generator):
    def get_state(self):
        return self.bit_generator.state

Pair = collections.namedtuple("Pair", "left right")

def counter():
    count = 0
    def bump():
        nonlocal count
        count += 1
    return bump, lambda: count

def with_attribute():
    def function(seen=[]):
        function.calls = getattr(function, "calls", 0) + 1
        seen.append(function.calls)
    return function

def waves():
    phase = 0.0
    while True:
        for turn in range(3):
            phase += random.random()
            yield phase + turn

def over_a_list():
    while True:
        for number in [random.random() for _ in range(4)]:
            yield number

def with_views(base):
    return base, base[1], base[:, 0]

def shared_records():
    records = [{"n": n, "seen": []} for n in range(300)]
    return {"all": records, "some": records[:280], "current": records[0]}

def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.stride(), value.requires_grad, value.tolist()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.tolist()
    if isinstance(value, nn.Module):
        return type(value).__name__, plain(dict(value.state_dict()))
    if isinstance(value, dict):
        return type(value).__name__, [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value).__name__, list(map(plain, value))
    return repr(value)
"""

KINDS = {
    "float": Kind("0.0", "X += random.random()"),
    "huge int": Kind("1", "X *= 10**30"),
    "text": Kind("''", "X += str(step)"),
    "tuple": Kind("()", "X += (step, [step])"),
    "named tuple": Kind("Pair(0, [])", "X = Pair(X.left + 1, X.right); X.right.append(step)"),
    "list": Kind("[]", "X.append(np.float32(step) / 3)"),
    "long list": Kind("list(range(300))", "random.shuffle(X)"),
    "shuffled samples": Kind("[(f'file{n}', n) for n in range(300)]", "random.shuffle(X)"),
    "history": Kind("[{'n': n} for n in range(300)]", "X.append({'n': step}); X[step]['n'] = -1"),
    "shared records": Kind(
        "shared_records()",
        "X['current']['seen'].append(step); X['current'] = X['some'][step * 7 % 5]",
    ),
    "samples with tensors": Kind(
        "[{'y': row} for row in torch.arange(600.0).view(300, 2)]",
        "X[299 - step]['y'] = X[step]['y'].add_(1)",
    ),
    "dict order": Kind("dict.fromkeys('abc', 0)", "X['abc'[step % 2]] = X.pop('abc'[step % 2])"),
    "popped key": Kind("{'a': 0}", "X.pop('a') if 'a' in X else X.update(a=0)"),
    "passing key": Kind("{}", "X.clear(); X[step] = step"),
    "ordered dict": Kind(
        "collections.OrderedDict(a=0, b=0, c=0)", "X.move_to_end('abc'[step % 2])"
    ),
    "default dict": Kind(
        "collections.defaultdict(lambda: collections.defaultdict(float))",
        "X[step % 3][step % 2] += 1",
    ),
    "counter": Kind("collections.Counter()", "X[step % 3] += 1"),
    "dict with attributes": Kind("Tally(count=0)", "X.count += 1"),
    "by parameter": Kind(
        "{}", "X[weight] = X.get(weight, 0) + weight.detach().sum()", "X.get(weight)"
    ),
    "by id": Kind("{}", "X[id(inputs)] = X.get(id(inputs), 0) + 1", "X.get(id(inputs))"),
    "set": Kind("set(range(0, 900, 7))", "X.pop(); X.add(1000 + step)", "len(X), max(X)", ""),
    "deque": Kind("collections.deque(maxlen=5)", "X.append(torch.rand(2))", "X, X.maxlen"),
    "heap": Kind("[]", "heapq.heappush(X, (random.random(), step))"),
    "queue": Kind("queue.Queue()", "X.put(step)", "X.queue", "if skipped"),
    "bytes": Kind("bytearray(b'a')", "X.append(step % 256)"),
    "array module": Kind("array.array('d')", "X.append(step / 3)"),
    "string file": Kind("io.StringIO()", "print(step, file=X)", "X.getvalue(), X.tell()"),
    "slots": Kind("Slotted()", "X.count += 1; X.seen.append(step)"),
    "frozen": Kind("Frozen()", "X = Frozen(X.count + 1)"),
    "cycle of objects": Kind("Link()", "X = Link(X)", "X.depth(), X.myself is X, X.lock.locked()"),
    "namespace": Kind(
        "types.SimpleNamespace(a=0)", "vars(X).pop('a', None) or vars(X).update(a=step)"
    ),
    "subclass of str": Kind("Label('a')", "X = Label(X + 'a'); X.step = step", "X, vars(X)"),
    "enum": Kind("Phase.A", "X = Phase(X.value % 3 + 1)"),
    "numbers": Kind(
        "[fractions.Fraction(1), decimal.Decimal(1), 1j, datetime.date(1999, 1, 1)]",
        "X[:] = X[0] / 3, X[1] / 3, X[2] * 1j, X[3] + datetime.timedelta(1)",
    ),
    "types": Kind(
        "[]", "X.append([torch.half, np.dtype('f2'), np.int8, torch.relu, re.compile('a'), ...])"
    ),
    "closure": Kind("counter()", "X[0]()", "X[0](), X[1]()"),
    "function attribute": Kind("with_attribute()", "X()", "vars(X), X.__defaults__"),
    "partial": Kind("functools.partial(max, 0, 0)", "X = functools.partial(max, X(), step)", "X()"),
    "bound method": Kind("[].append", "X(step)", "X.__self__"),
    "cache": Kind("functools.cache(lambda n: random.random())", "X(step % 4)", "X(0), X(1)"),
    "thread local": Kind("threading.local()", "X.n = getattr(X, 'n', 0) + 1", "vars(X)"),
    "shared value": Kind("multiprocessing.Value('i', 0)", "X.value += 1", "X.value", "if skipped"),
    "tensor": Kind("torch.zeros(3)", "X += torch.rand(3)"),
    "replaced tensor": Kind("torch.ones(2, 3)", "X = (X * 0.9 + torch.rand(X.shape)).t()"),
    "tensor of another type": Kind(
        "torch.ones(2)", "X.data = X.data.to([torch.double, torch.bfloat16][step % 2]) / 3"
    ),
    "result": Kind("0", "X = X + weight.sum()", "float(torch.as_tensor(X).detach())"),
    "gradient": Kind("torch.ones(2, requires_grad=True)", "(X * step).sum().backward()", "X.grad"),
    "sparse": Kind("torch.eye(3).to_sparse()", "X = X + X * 0.5", "X.to_dense()"),
    "tensor views": Kind("with_views(torch.zeros(3, 3))", "X[1].add_(1); X[2].mul_(2)"),
    "array views": Kind("with_views(np.zeros((3, 3)))", "X[1][:] += 1; X[2][:] *= 2"),
    "array and tensor": Kind(
        "(lambda array: [array, torch.from_numpy(array)])(np.zeros(3))", "X[step % 2][0] += 1"
    ),
    "new view": Kind("[np.zeros((9, 2)), None]", "X[1] = X[0][step % 9]; X[1] += step"),
    "array of objects": Kind("np.array([None, 'a'])", "X[0] = [step, X[0]][: step % 2 + 1]"),
    "records": Kind("np.zeros(2, [('a', 'i4'), ('b', 'U3')])", "X[step % 2] = step, str(step)"),
    "masked": Kind("np.ma.array(np.zeros(4), mask=[0] * 4)", "X[step % 3] = np.ma.masked"),
    "state dict": Kind(
        "None", "X = model.state_dict() if step % 3 else copy.deepcopy(model.state_dict())"
    ),
    "copy of the model": Kind("None", "X = copy.deepcopy(model) if step % 2 else X"),
    "average": Kind(
        "torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))",
        "X.update_parameters(nn.Linear(2, 2))",
    ),
    "statistics": Kind("nn.BatchNorm1d(2)", "X(torch.rand(4, 2))"),
    "distribution": Kind(
        "torch.distributions.Normal(0.0, 1.0)",
        "X = torch.distributions.Normal(X.sample(), 0.5)",
        "X.loc, X.sample()",
    ),
    "sobol": Kind("torch.quasirandom.SobolEngine(2, True)", "X.draw(1)", "X.draw(1)"),
    "python generator": Kind("random.Random(1)", "X.gauss(0, 1)", "X.gauss(0, 1)"),
    "numpy generator": Kind("Dice(np.random.PCG64(1))", "X.random()", "X.random()"),
    "spawning": Kind(
        "np.random.default_rng(1)",
        "X = X.spawn(2)[1] if step % 5 == 0 else (X.spawn(1), X)[1]",
        "X.spawn(1)[0].random()",
    ),
    "random state": Kind("np.random.RandomState(1)", "X.randn()", "X.randn()"),
    "torch generator": Kind(
        "torch.Generator().manual_seed(1)",
        "torch.rand(1, generator=X)",
        "torch.rand(1, generator=X)",
    ),
    "count": Kind("itertools.count(0.5)", "next(X)", "next(X)"),
    "cycle": Kind("itertools.cycle([1, 2, 3])", "next(X)", "next(X)"),
    "zipped": Kind(
        "enumerate(zip(range(999), map(str, reversed(range(999)))))", "next(X)", "next(X)"
    ),
    "generator": Kind("waves()", "next(X)", "next(X)", "if skipped"),
    "generator over a list": Kind("over_a_list()", "next(X)", "next(X)", "always"),
    "cycled loader": Kind(
        "itertools.cycle(DataLoader(range(9), 2, shuffle=True))", "next(X)", "next(X)"
    ),
    "loader": Kind(
        "DataLoader(Subset(TensorDataset(inputs), [1, 2, 3]), 2, shuffle=True)",
        "list(X)",
        "list(X)",
    ),
    "hash": Kind("hashlib.sha256()", "X.update(b'a')", "X.hexdigest()", "always"),
}
