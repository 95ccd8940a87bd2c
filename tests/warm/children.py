"""Let a forked launcher's own children be forks too.

The launcher starts its helpers with `subprocess.Popen`, and one of those starts each worker with
`os.fork` and `os.execvpe`. Both calls have a stand-in here, which keeps the real tree of processes.

A helper must not inherit the launcher's threads and state. So spare children are forked before the
command begins, and `Popen` hands its work to one of them. With none left, it works as usual.
`resil drill` and `resil doctor` have no such state, so they simply fork when they start a launcher.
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
    """Turn this fork into the process that was asked for."""
    try:
        request.apply()
        if not interpreter.can_imitate(request.argv, request.env):
            interpreter.execute_for_real(request.argv, request.env)
        _install_stand_ins(request.argv)
        interpreter.imitate(request.argv, request.env, keep_fds=[s.fileno() for _, s in _spares])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(127)


def _install_stand_ins(argv):
    subprocess.Popen._execute_child, os.execvpe = _real_execute_child, _real_execvpe
    command = argv[:4]  # It is `resil COMMAND` or `python -m resil.cli COMMAND`.
    if {"drill", "doctor", "drill.py"} & set(command):  # The last is a script that drills.
        subprocess.Popen._execute_child = _popen_stand_in(_start_a_copy)
    elif "launch" in command:
        _fork_spare()  # For the reaper.
        if any(word.startswith(("--rdzv", "--nnodes")) for word in argv):
            _fork_spare()  # For the process that speaks to a c10d store.
        subprocess.Popen._execute_child = _popen_stand_in(_start_a_spare)
    elif "-S" in command:  # This is the reaper. No other helper can do without site-packages.
        os.execvpe = _execvpe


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


def _popen_stand_in(start):
    """Make a stand-in for `Popen._execute_child`. `start` returns a pid, or None to decline."""

    def execute_child(popen, *args, **kwargs):
        given = _SIGNATURE.bind(popen, *args, **kwargs).arguments
        is_ours = not given["shell"] and interpreter.is_ours(given["args"][0])
        pid = start(_request_from(given), given) if is_ours else None
        if pid is None:
            _real_execute_child(popen, *args, **kwargs)
            return
        popen.pid, popen._child_created = pid, True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        popen._close_pipe_fds(*(given[name] for name in pipes))

    return execute_child


def _request_from(given):
    streams = enumerate([given["p2cread"], given["c2pwrite"], given["errwrite"]])
    fds = {number: number if fd == -1 else fd for number, fd in streams}
    return Request(
        argv=[os.fspath(word) for word in given["args"]],
        env=dict(os.environ if given["env"] is None else given["env"]),
        cwd=os.path.abspath(given["cwd"] or "."),
        fds=fds | {fd: fd for fd in given["pass_fds"]},
    )


def _start_a_spare(request, given):
    if not _spares or not given["start_new_session"] or given["preexec_fn"]:
        return None
    pid, connection = _spares.pop()
    with connection:
        request.send(connection)
        connection.recv(1)
    return pid


def _start_a_copy(request, given):
    ours, theirs = socket.socketpair()
    if pid := os.fork():
        theirs.close()
        with ours:
            ours.recv(1)  # `become` closes the other end.
        return pid
    try:
        if given["start_new_session"]:
            os.setsid()
        if given["preexec_fn"]:
            given["preexec_fn"]()
        become(request)
    finally:
        os._exit(127)


def _execvpe(file, argv, env):
    if not interpreter.can_imitate(argv, env):
        _real_execvpe(file, argv, env)
    os.execvpe = _real_execvpe
    interpreter.imitate(argv, env)
