"""Import the libraries once, and fork for each request: `python -m warm.server KIND FD`."""

import ctypes
import gc
import importlib
import os
import select
import socket
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from warm import children, import_hooks, interpreter
from warm.requests import Request

_PIDFD_OPEN = 434  # conda-forge's Python is built without `os.pidfd_open`.
# What each kind of server imports. "NAME.*" is a package with all of its modules.
_PLAIN = [
    *("resil.core.*", "resil.timers.*", "resil.launch.*", "resil.slurm.*", "resil.report.*"),
    *("resil.drill._drill", "resil.doctor.internal", "resil.cli.*"),
    *("typer._adapters", "typer._click.decorators", "pydantic.plugin._loader"),
]
_TORCH = [
    *("torch", "numpy.random", "torch._dynamo", "torch.distributed.checkpoint"),
    *("torch.distributed.fsdp", "torch.distributed.tensor", "torch.profiler._cupti_monitor"),
    *("torch.utils.serialization", "torchdata.stateful_dataloader", "multiprocessing.popen_fork"),
    *_PLAIN,
    *("resil.checkpoint.*", "resil.training.*", "resil.signals", "resil.resume.*"),
]
IMPORTS = {
    "plain": _PLAIN,
    "torch": _TORCH,
    "lightning": [*_TORCH, "lightning.pytorch", "omegaconf", "s3fs"],
    "transformers": [
        *_TORCH,
        *("accelerate", "datasets", "peft", "s3fs", "transformers.trainer"),
        "transformers.models.gpt2.modeling_gpt2",
    ],
}


def main(kind, listening_fd):
    listener = socket.socket(fileno=int(listening_fd))
    # pytest holds the other end of stdin, so that it can be read once pytest has gone.
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        return  # No test has needed this kind.
    gc.disable()
    import_hooks.install()
    for name in IMPORTS[kind]:
        _import(name)
    assert kind != "plain" or "torch" not in sys.modules, "a module in _PLAIN has imported torch"
    # At exit torch would unregister each of its operators, in every fork.
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False
    gc.freeze()  # Otherwise each fork's collector would write to, and so copy, every page.
    gc.enable()
    _serve(listener)


def _import(name):
    with suppress(ImportError):  # It is an optional one. A test that needs it will say so.
        package = importlib.import_module(name.removesuffix(".*"))
        if name.endswith(".*"):
            folder = Path(package.__file__).parent
            for file in sorted(folder.rglob("*.py")):
                parts = file.relative_to(folder).with_suffix("").parts
                if not parts[-1].startswith("__"):
                    _import(".".join([package.__name__, *parts]))


def _serve(listener):
    running = {}  # From a descriptor that can be read once a child ends, to its pid and client.
    while sys.stdin not in (ready := select.select([listener, sys.stdin, *running], [], [])[0]):
        for pidfd in running.keys() & ready:
            pid, client = running.pop(pidfd)
            os.close(pidfd)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with client, suppress(OSError):
                client.send(b"%d" % status)
        if listener in ready:
            client, _ = listener.accept()
            if request := Request.receive(client):
                pid = _fork(request, client)
                running[ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)] = pid, client


def _fork(request, client):
    if pid := os.fork():
        for fd in request.fds.values():
            os.close(fd)
        return pid
    os.setsid()
    # The harness may look for the test's tag as soon as it has the pid.
    interpreter.set_environment(request.env)
    client.send(b"%d" % os.getpid())
    return children.become(request)


if __name__ == "__main__":
    main(*sys.argv[1:3])
    os._exit(0)  # Taking the libraries apart would only keep pytest waiting.
