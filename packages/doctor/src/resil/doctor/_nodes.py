"""Have the other nodes of a Slurm job try the folder, its locks and the way to this node.

Each of them runs this module.
"""

import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from resil.core.storage.stores import names_in
from resil.core.system.files import take_lock
from resil.doctor._finding import Finding
from resil.slurm import SlurmError
from resil.slurm.internal import on_each_node

_CONNECT_S = 5.0
_FAILURES = {
    "sees": ("folder", "cannot see it", "All nodes must share the folder, or use a store's URL."),
    "reaches": ("network", "cannot reach this node", "Check the names and the firewall."),
}


def count() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if "SLURM_JOB_ID" in os.environ else 1


def try_them(locked: Path) -> Iterator[Finding]:
    """This process holds a lock on the file."""
    with socket.create_server(("", 0), backlog=count()) as server:
        address = socket.gethostname(), str(server.getsockname()[1])
        command = sys.executable, "-m", __name__, str(locked), *address
        try:
            lines = on_each_node(os.environ["SLURM_JOB_ID"], *command).splitlines()
        except SlurmError as error:
            advice = "resil must be installed in the same place on all of them."
            yield Finding("nodes", f"the other nodes cannot be tried: {error}", "problem", advice)
            return
    answers = [json.loads(line) for line in lines if line.startswith("{")]
    for test, (topic, failure, advice) in _FAILURES.items():
        if names := [answer["node"] for answer in answers if not answer[test]]:
            yield Finding(topic, f"{', '.join(names)} {failure}", "problem", advice)
    if names := [answer["node"] for answer in answers if answer["got_the_lock"]]:
        yield unshared_locks(f"a lock in it does not keep out {', '.join(names)}")
    elif all(answer[test] for answer in answers for test in _FAILURES):
        text = f"all {len(answers)} see the folder, are kept out by its locks, and reach this node"
        yield Finding("nodes", text)


def unshared_locks(text: str) -> Finding:
    advice = (
        "Use another folder for the --root of `resil submit`, or mount it with shared locks (flock "
        "on Lustre, and no nolock or local_lock on NFS)."
    )
    return Finding("folder", text, "warning", advice)


def _answer(locked: Path, host: str, port: int) -> dict[str, object]:
    names_in(locked.parent.parent)  # Listing makes an NFS client look again.
    sees, got_the_lock, reaches = locked.name in names_in(locked.parent), False, False
    with suppress(OSError), locked.open("r+b") as file:
        got_the_lock = take_lock(file.fileno())
    with suppress(OSError), socket.create_connection((host, port), _CONNECT_S):
        reaches = True
    node = socket.gethostname()
    return {"node": node, "sees": sees, "got_the_lock": got_the_lock, "reaches": reaches}


if __name__ == "__main__":
    print(json.dumps(_answer(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))))
