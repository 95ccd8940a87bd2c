"""Stand in for CUDA graphs: a capture changes nothing, and a replay uses the very same memory."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from resil.core.hooks import graphs


class Recorder(TorchDispatchMode):
    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a read in a capture"
        if operation.is_view or operation.namespace != "aten":
            return operation(*args, **kwargs or {})
        copies, options = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        with torch.random.fork_rng(devices=[]):
            result = operation(*copies, **options)
        result = args[0] if copies and result is copies[0] else result
        # Through `data`, a replay raises no version counter.
        memory = tree_map_only(torch.Tensor, lambda one: one.data, (args, kwargs or {}, result))
        self.operations.append((operation, *memory))
        return result


class CUDAGraph:
    __module__ = "torch.cuda.graphs"

    def __init__(self):
        self._operations = []

    def capture_begin(self, *args, **kwargs):
        self._recorder = Recorder(self._operations).__enter__()

    def capture_end(self, *args):
        self._recorder.__exit__(None, None, None)

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, targets in self._operations:
            results = tree_leaves(operation(*args, **kwargs))
            for target, result in zip(tree_leaves(targets), results, strict=True):
                if torch.is_tensor(target):
                    target.copy_(result)


@contextmanager
def capture(graph):
    graph.capture_begin()
    yield
    graph.capture_end()


torch.cuda.CUDAGraph = torch.cuda.graphs.CUDAGraph = CUDAGraph
torch.cuda.graph = capture
if graphs.follow_graphs.cache_info().currsize:  # resil has already wrapped torch's own class.
    graphs._wrap(torch.cuda.graphs)
