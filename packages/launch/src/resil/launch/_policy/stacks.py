"""Read the ranks' stacks: group them, find the odd one out, and put that into words."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from resil.core.text import Place, describe_place, is_library, users_frame
from resil.launch._policy.collectives import Collective
from resil.launch._policy.names import name_list

_DEBUGGER = re.compile(r"/(bdb|pdb)\.py$|/(ipdb|pudb|debugpy|_pydevd_bundle)/")
# autograd is listed because DDP waits for its all-reduce inside the backward pass.
_WAITS_FOR_PEERS = re.compile(r"/torch/(distributed/|nn/parallel/|autograd/|cuda/)")
# These calls are C code, so they show only in the source line of the caller's frame.
_WAITING_CALL = re.compile(r"\.(wait|item|tolist|cpu|synchronize)\(\)")
_SHOWN_FRAMES = 10
_SHOWN_GROUPS = 20


class Stack(NamedTuple):
    frames: tuple[Place, ...]  # The outermost is first. It is empty if none could be taken.
    stopped: bool = False
    traced: bool = False  # The process is held by gdb or a similar tool.
    line: str = ""  # This is the source line of the innermost frame.
    collectives: tuple[Collective, ...] | None = None  # It is None if the recorder did not answer.

    @property
    def place(self) -> Place | None:
        return users_frame(self.frames)

    @property
    def in_debugger(self) -> bool:
        return self.traced or any(_DEBUGGER.search(file) for file, _, _ in self.frames)

    @property
    def in_collective(self) -> bool:
        innermost = self.frames[-1][0] if self.frames else ""
        in_torch = _WAITS_FOR_PEERS.search(innermost) and "/checkpoint/" not in innermost
        is_pending = any(collective.is_pending for collective in self.collectives or ())
        return bool(is_pending or in_torch or _WAITING_CALL.search(self.line)) and not self.stopped


def groups(stacks: Mapping[str, Stack]) -> list[tuple[Stack, list[str]]]:
    """Group equal stacks with their containers, and put the likeliest culprits first.

    On a GPU a rank can wait at any line that needs a result, so a small group is suspect too.
    """
    alike: dict[object, tuple[Stack, list[str]]] = {}
    for name, stack in stacks.items():
        looks = stack._replace(collectives=None), stack.in_collective
        alike.setdefault(looks, (stack, []))[1].append(name)
    return sorted(alike.values(), key=lambda g: (not g[0].stopped, g[0].in_collective, len(g[1])))


def odd_one_out(stacks: Mapping[str, Stack]) -> str:
    return groups(stacks)[0][1][0]


def describe(stacks: Mapping[str, Stack], culprit: str | None = None) -> str:
    lines = []
    blameless = culprit is None or (culprit in stacks and stacks[culprit].in_collective)
    for stack, names in groups(stacks)[:_SHOWN_GROUPS]:
        if stack.stopped:
            state = ", stopped by a signal"
        elif stack.in_debugger:
            state = ", in the debugger"
        elif stack.in_collective:
            waits_for_all = blameless or culprit in names
            awaited = name_list([str(culprit)])
            state = ", in a collective" if waits_for_all else f", waiting for {awaited}"
        else:
            state = ""
        lines.append(f"{name_list(names)}{state}:")
        lines += [f"  {line}" for line in _frame_lines(stack)]
    return "\n".join(lines)


def _frame_lines(stack: Stack) -> list[str]:
    """Show the user's own frames, and the library call that the innermost of them is in."""
    frames = stack.frames
    if not frames:
        return ["(no Python stack)"]
    own = [index for index, frame in enumerate(frames) if not is_library(frame[0])]
    inner = range(own[-1] + 1 if own else 0, len(frames))
    shown = sorted({*own, *inner[:1], *inner[-2:]})[-_SHOWN_FRAMES:]
    return [describe_place(frames[index]) for index in shown]
