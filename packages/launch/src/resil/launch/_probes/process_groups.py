"""Watch a worker's process groups: its collectives, and a teardown that never ends."""

import _thread
import functools
import inspect
import json
import os
import socket
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from resil.core.ipc.channel import Channel
from resil.core.ipc.link import Link, wait_for_turn
from resil.core.ipc.remarks import optional_work
from resil.launch._probes import failure

MODULE = "torch.distributed.distributed_c10d"

_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_ENTRIES_SENT = 4
_TEARDOWN_S = 3.0


def install(link: Link, module: Any) -> None:
    start, destroy = module.init_process_group, module.destroy_process_group
    listen_once = functools.cache(functools.partial(_listen, link))

    @functools.wraps(start)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if not any(name in os.environ for name in _BUFFER_VARIABLES):
            os.putenv(_BUFFER_VARIABLES[0], "2000")  # This is the default from torch 2.9 on.
        arguments = inspect.signature(start).bind(*args, **kwargs).arguments
        if not _meets_at_our_store(arguments):
            wait_for_turn("meets the other ranks in a way of its own")
        _let_rank_0_serve_a_free_port(arguments)
        with link.phase("process group"):
            group = start(*args, **kwargs)
        listen_once()
        return group

    @functools.wraps(destroy)
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        """NCCL waits here for the other ranks, so a `finally` would hide its exception for good."""
        if not isinstance(error := sys.exc_info()[1], Exception):
            return destroy(*args, **kwargs)
        timer = threading.Timer(
            _TEARDOWN_S, failure.report, [link, error], {"before_script": False}
        )
        timer.start()
        try:
            return destroy(*args, **kwargs)
        finally:
            timer.cancel()

    module.init_process_group = init_process_group
    module.destroy_process_group = destroy_process_group


def _meets_at_our_store(arguments: dict[str, Any]) -> bool:
    """Standby workers have a store of their own. At any other, they would meet the running ones."""
    return arguments.get("init_method") in (None, "env://") and arguments.get("store") is None


def _let_rank_0_serve_a_free_port(arguments: dict[str, Any]) -> None:
    """torch takes any port for the launcher's, and would wait for ever at one of the script's."""
    url, rank = urlsplit(arguments.get("init_method") or "env://"), arguments.get("rank", -1)
    is_rank_0 = rank == 0 or (rank == -1 and os.environ.get("RANK") == "0")
    if not is_rank_0 or url.scheme not in ("env", "tcp") or arguments.get("store") is not None:
        return
    # torch itself reports a port that is no number. One that is in use has a store, or gets none.
    with socket.socket() as probe, suppress(OSError, OverflowError, ValueError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("", url.port or int(os.environ.get("MASTER_PORT", ""))))
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)


def _listen(link: Link) -> None:
    """The main thread cannot answer from inside a collective. `threading` would list this one."""
    requests, theirs = Channel.pair()
    link.send("flight_recorder", [theirs])
    os.close(theirs)

    def serve() -> None:
        loss = "a hang's report will not list this rank's collectives"
        with optional_work(loss), suppress(EOFError, OSError):
            while requests.receive(None):
                requests.send("reply", collectives=_latest_collectives())

    _thread.start_new_thread(serve, ())


def _latest_collectives() -> list[tuple[str, int, str, str, bool]]:
    """Return the rows of `_policy.collectives.Collective`: for each group, the oldest entries that
    are still pending, and the newest. The dumps are private, and torch has no other way to them."""
    c10d = sys.modules["torch._C._distributed_c10d"]
    groups = defaultdict(list)
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):  # The second one is gloo's.
        if not hasattr(c10d, name):
            continue
        for entry in json.loads(getattr(c10d, name)()).get("entries", ()):
            if not entry["is_p2p"]:
                backend, _, operation = entry["profiling_name"].partition(":")
                group = f"{backend} group {entry['process_group'][0]}"
                number, shapes = entry["collective_seq_id"], str(entry["input_sizes"])[:80]
                groups[group].append((group, number, operation, shapes, not entry["retired"]))
    rows = []
    for entries in groups.values():
        pending = [row for row in entries if row[-1]]
        rows += sorted({*pending[:_ENTRIES_SENT], *entries[-_ENTRIES_SENT:]})
    return rows
