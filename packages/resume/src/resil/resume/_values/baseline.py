"""The script's objects as they were when a loop began. Only what differs from that is saved.

So data sets stay out of the state, and a setting that the user edits before a resume holds.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import Dataset, Sampler

from resil.resume._clock import readings
from resil.resume._hints import HINTS
from resil.resume._source.modules import own_modules
from resil.resume._values import iterators, paths
from resil.resume._values.attributes import items_of, keys_of
from resil.resume._values.definitions import module_of
from resil.resume._values.inert import InertDefinitions, is_inert
from resil.resume._values.kinds import kind_of
from resil.resume._values.libraries import LIBRARIES
from resil.resume._values.links import is_machinery
from resil.resume._values.nodes import Node
from resil.resume._values.plain import SCALARS
from resil.resume._values.scopes import UNBOUND, Scope

_PRIME = "'"


class Baseline:
    """A loop that builds a new model in each pass adds a layer for what that pass has built."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.by_id: dict[int, Node] = {}
        self.variables: dict[str, Any] = {}  # Each has a Node, or its value if that is a scalar.
        self.changed_variables: set[str] = set()
        self.modules: set[str] = set()  # A resume will have imported these when its loop begins.
        # A restore needs the objects themselves. At other times the script may free them.
        self.pinned: dict[Node, Any] | None = None
        self.first_items: dict[Node, list[Any]] = {}
        self.times = {0: readings()}  # Each layer was added at this time.
        self._roots: dict[str, Any] = {}
        self._inert = InertDefinitions()
        self._layers: dict[int, tuple[list[Node], list[str]]] = {}

    def add(self, depth: int, variables: dict[str, Any], others: dict[str, Any]) -> None:
        """`others` are starting points that are no variables."""
        self.drop_from(depth)
        self._layers[depth], self.times[depth] = ([], list(variables)), readings()
        # A pass may give a name to a new object while the baseline still has the old one.
        roots = {f"{path}{_PRIME * depth}": value for path, value in (variables | others).items()}
        found = dict(zip(variables | others, self._walk(depth, roots).values(), strict=True))
        self.variables |= {path: found[path] for path in variables}
        self._roots |= found
        self.changed_variables -= variables.keys()
        if not depth:
            self.modules = set(sys.modules)

    def add_late_module(self, name: str) -> None:
        """Nobody knows what a module held when it was imported in a loop, so all of it is saved."""
        module = sys.modules[name]
        if self.node_of(module) is None:
            path = f"{paths.MODULE}{name}"
            self._roots[path] = self._register(0, path, module, None)
            definitions = {n: v for n, v in vars(module).items() if callable(v)}
            self._walk(0, {f"{path}.{n}": v for n, v in definitions.items()})

    def definitions_with_state(self) -> list[Any]:
        """Give a node to each class and function that has gained state since the loop began."""
        found = []
        for path, definition, first in self._inert.changed():
            if not self.node_of(definition):
                node = self._register(0, path, definition, None)
                node.attributes = {n: v for n, v in first.items() if not is_machinery(type, n)}
            found.append(definition)
        return found

    def pin(self) -> None:
        self.pinned = {}

    def unpin(self) -> None:
        self.pinned, self.first_items = None, {}

    def node_of(self, value: object) -> Node | None:
        node = self.by_id.get(id(value))
        return node if node and node.holds(value) else None

    def value_of(self, held: Any) -> Any:
        """Return the object behind what a Node or `variables` holds."""
        assert self.pinned is not None
        return self.pinned[held] if type(held) is Node else held

    def resolve(self, path: str) -> Node | None:
        """Any path that led to an object will do, as an edit may have added a shorter one."""
        if node := self.nodes.get(path):
            return node
        found = paths.find(path.replace(_PRIME, ""), self._roots, self._children_of)
        if found is UNBOUND or type(found) in SCALARS:
            return None
        if type(found) is not Node:  # It is inert, or lies inside plain data.
            found = self._walk(0, {path: found}, takes_all=True)[path]
        return found if type(found) is Node else None

    def depth_of(self, variable: str) -> int:
        return max(
            (depth for depth, (_, names) in self._layers.items() if variable in names), default=0
        )

    def predates_the_stack(self, value: object) -> bool:
        node = self.node_of(value)
        return bool(node and node.depth == 0)

    def drop_from(self, depth: int) -> None:
        for layer in [number for number in self._layers if number >= depth]:
            nodes, variables = self._layers.pop(layer)
            for node in nodes:
                del self.nodes[node.path]
                if self.by_id.get(node.id) is node:
                    del self.by_id[node.id]
            for path in variables:
                self.variables.pop(path, None)
                self._roots.pop(path, None)

    def _children_of(self, held: Any) -> Mapping[str, Any]:
        if type(held) is not Node:
            return paths.children_of(held)
        if held.is_plain_data:
            return paths.children_of(self.value_of(held))
        return held.children()

    def _walk(
        self, depth: int, roots: Mapping[str, Any], *, takes_all: bool = False
    ) -> dict[str, Any]:
        """Note each object that is not known, nearest first and under its shortest path.

        If it `takes_all`, even a root that is inert gets a node.
        """
        # The order of a set's items differs between starts, so any other path to them comes first.
        queue, sets = deque[tuple[Node, Any]](), deque[tuple[Node, Any]]()
        alive: list[Any] = []  # These keep their ids in use until the walk is over.
        parent: Node | None = None

        def note(path: str, value: Any) -> Any:
            if type(value) in SCALARS or paths.is_plain_value(value):
                return value
            node = self.by_id.get(id(value))
            if not (node and node.stands_for(value)):
                if is_inert(value) and not (takes_all and parent is None):
                    if module_of(value) in own_modules:
                        self._inert.add(path, value)
                    return value
                node = self._register(depth, path, value, parent)
                alive.append(value)
                (sets if isinstance(value, set | frozenset) else queue).append((node, value))
            return node

        found = {path: note(path, value) for path, value in roots.items()}
        while queue or sets:
            parent, value = (queue or sets).popleft()
            if value is not sys.modules["__main__"]:  # Its variables are those of a scope.
                parent.fill_in(value, note)
            if parent.kind == "iterator":
                iterators.note_first_pass(value)
            if self.pinned is not None and parent.is_plain_data and not keys_of(value):
                self.first_items[parent] = items_of(value)
        return found

    def _register(self, depth: int, path: str, value: Any, parent: Node | None) -> Node:
        while path in self.nodes:
            path += _PRIME
        node = self.nodes[path] = self.by_id[id(value)] = Node(path, value, kind_of(value), depth)
        if issubclass(type(value), Dataset | Sampler):
            node.owner = node
        elif parent:
            node.owner = parent.owner
        self._layers.setdefault(depth, ([], []))[0].append(node)
        if self.pinned is not None:
            self.pinned[node] = value
        return node


def variables_in(scopes: Iterable[Scope]) -> dict[str, Any]:
    return {s.path_of(name): value for s in scopes for name, value in s.variables().items()}


def live_variables_in(scopes: Iterable[Scope]) -> dict[str, Any]:
    return {s.path_of(name): value for s in scopes for name, value in s.live_variables().items()}


def other_roots(scopes: Iterable[Scope]) -> dict[str, Any]:
    """Return what the script has asked to track, its modules that do not run, and the libraries."""
    running = {"__main__", *(scope.name for scope in scopes)}
    names = (name for name in sorted(own_modules - running) if name in sys.modules)
    # Many a script has both a variable `model` and a file `model.py`.
    modules = {f"{paths.MODULE}{name}": sys.modules[name] for name in names}
    tracked = {f"{paths.TRACKED}{name}": value for name, value in HINTS.tracked.items()}
    return tracked | modules | {paths.LIBRARIES: LIBRARIES}
