"""Let a forked launcher's own children be forks too.

The launcher starts its helpers with `subprocess.Popen`, and one of those starts each worker with
`os.fork` and `os.execvpe`. Both calls have a stand-in here, which keeps the real tree of processes.

A helper must not inherit the launcher's threads and state. So spare children are forked before the
command begins, and `Popen` hands its work to one of them. With none left, it works as usual.
"""

import inspect
import os
import signal
import socket
import subprocess
import traceback

from warm import interpreter
from warm.requests import Request

_real_execvpe = os.execvpe
_real_execute_child = subprocess.Popen._execute_child
_SIGNATURE = inspect.signature(_real_execute_child)

_spares = []  # Each is a pid, and the socket on which that process awaits its request.


def become(request):
    """Turn this fork, which leads a session, into the process that was asked for."""
    try:
        request.apply()
        if not interpreter.can_imitate(request.argv, request.env):
            interpreter.execute_for_real(request.argv, request.env)
        for _ in range(_spares_needed(request.argv)):
            _fork_spare()
        _install_stand_ins(has_spares=bool(_spares), starts_workers=_is_reaper(request.argv))
        interpreter.imitate(request.argv, request.env, keep_fds=[s.fileno() for _, s in _spares])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(127)


def _spares_needed(argv):
    if "launch" not in argv[:4]:
        return 0
    has_rendezvous = any(word.startswith(("--rdzv", "--nnodes")) for word in argv)
    return 2 if has_rendezvous else 1  # One is the reaper, and one speaks to a c10d store.


def _is_reaper(argv):
    return "-S" in argv[:2]  # No other helper can do without the installed packages.


def _install_stand_ins(has_spares, starts_workers):
    subprocess.Popen._execute_child = _execute_child if has_spares else _real_execute_child
    os.execvpe = _execvpe if starts_workers else _real_execvpe


def _fork_spare():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        theirs.close()
        _spares.append((pid, ours))
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setsid()
        interpreter.set_environment({})  # Until it is used, it is no process of the test's.
        ours.close()
        while _spares:
            _spares.pop()[1].close()
        if request := Request.receive(theirs):
            theirs.detach()  # `become` closes it, which tells the parent that the child has begun.
            become(request)
    finally:
        os._exit(0)


def _execute_child(popen, *args, **kwargs):
    given = _SIGNATURE.bind(popen, *args, **kwargs).arguments
    is_plain = given["start_new_session"] and not (given["shell"] or given["preexec_fn"])
    if not (_spares and is_plain and interpreter.is_ours(given["args"][0])):
        _real_execute_child(popen, *args, **kwargs)
        return
    streams = enumerate([given["p2cread"], given["c2pwrite"], given["errwrite"]])
    fds = {number: number if fd == -1 else fd for number, fd in streams}
    request = Request(
        argv=[os.fspath(word) for word in given["args"]],
        env=dict(os.environ if given["env"] is None else given["env"]),
        cwd=os.path.abspath(given["cwd"] or "."),
        fds=fds | {fd: fd for fd in given["pass_fds"]},
    )
    popen.pid, connection = _spares.pop()
    popen._child_created = True
    with connection:
        request.send(connection)
        connection.recv(1)
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    popen._close_pipe_fds(*(given[name] for name in pipes))


def _execvpe(file, argv, env):
    if not interpreter.can_imitate(argv, env):
        _real_execvpe(file, argv, env)
    _install_stand_ins(has_spares=False, starts_workers=False)
    interpreter.imitate(argv, env)
