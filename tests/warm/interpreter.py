"""Make a fork of the server behave as a new `python ARGS` would."""

import atexit
import builtins
import ctypes
import faulthandler
import gc
import io
import os
import runpy
import signal
import sys
import tempfile
import threading
import types
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

from warm.requests import open_fds
from warm.variables import can_follow

RESIL = str(Path(sys.executable).with_name("resil"))

_LIBRARY_PATH = sys.path[1:]  # The first is the folder of the tests, for this package.
_OUR_MODULES = {"__main__", "warm"}
_PR_SET_NAME = 15
_CMDLINE_FIELD, _ENVIRON_FIELD = 48, 50  # See proc_pid_stat(5).

_libc = ctypes.CDLL(None)


def is_ours(program):
    return program in (sys.executable, RESIL)


def execute_for_real(argv, env):
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(signum, signal.SIG_DFL)
    os.execve(argv[0], argv, env)


def imitate(argv, env, keep_fds=()):
    """Stand in for an exec of Python or of `resil`. Like an exec, this does not return."""
    flags, words = _split_flags(argv)
    set_environment(env)
    _reset_process(os.path.basename(argv[0]), keep_fds)
    _reset_python(flags, words)
    _show_in_proc(_CMDLINE_FIELD, map(os.fsencode, sys.orig_argv))
    _reset_libraries()
    _exit(_run(words))


def _split_flags(argv):
    """The launcher passes -S and -E only to save time, so they can be overlooked."""
    arguments = list(argv) if argv[0] == RESIL else list(argv[1:])
    count = 0
    while count < len(arguments) and arguments[count] in ("-u", "-S", "-E"):
        count += 1
    return arguments[:count], arguments[count:]


def can_imitate(argv, env):
    _, words = _split_flags(argv)
    if not is_ours(argv[0]) or not words or not can_follow(env):
        return False
    is_script = os.path.isfile(words[0]) and (words[0].endswith(".py") or words[0] == RESIL)
    if not is_script and words[0] not in ("-m", "-c"):
        return False
    # A test may put a stand-in for a library on the path, and the server has the real one.
    for folder in [os.getcwd(), *_python_path(env)]:
        for file in [*Path(folder).glob("*.py"), *Path(folder).glob("*/__init__.py")]:
            name = file.parent.name if file.stem == "__init__" else file.stem
            if name == "sitecustomize" or (name in sys.modules and name not in _OUR_MODULES):
                return False
    return True


def _python_path(env):
    return [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]


def _reset_process(name, keep_fds):
    """Do what the kernel does in an exec, and then what Python does to signals as it starts."""
    signal.set_wakeup_fd(-1)
    for signum in signal.valid_signals():
        if callable(signal.getsignal(signum)):
            signal.signal(signum, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_IGN)
    _libc.prctl(_PR_SET_NAME, name.encode())
    for fd in open_fds():
        if not os.get_inheritable(fd) and fd not in keep_fds:
            os.close(fd)


def set_environment(env):
    env = dict(env)  # It may be os.environ itself.
    os.environ.clear()
    os.environ.update(env)
    _show_in_proc(_ENVIRON_FIELD, [b"%s=%s" % pair for pair in os.environb.items()])


def _show_in_proc(field, words):
    """Overwrite the memory in which the server's arguments or variables arrived.

    /proc/PID/cmdline and /proc/PID/environ show that memory, and tests find processes by them.
    """
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()  # From the third.
    start, end = int(fields[field - 3]), int(fields[field - 2])
    size = end - start
    ctypes.memmove(start, b"\0".join(words)[: size - 1].ljust(size, b"\0"), size)


def _reset_python(flags, words):
    sys.orig_argv = [sys.executable, *flags, *words]
    if words[0] == "-c":
        sys.argv, first_folder = ["-c", *words[2:]], ""
    elif words[0] == "-m":
        sys.argv, first_folder = ["-m", *words[2:]], os.getcwd()
    else:
        sys.argv, first_folder = list(words), os.path.dirname(os.path.realpath(words[0]))
    sys.path[:] = [first_folder, *_python_path(os.environ), *_LIBRARY_PATH]
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    if os.environ.get("PYTHONFAULTHANDLER"):
        faulthandler.enable()

    # stderr stays the same unbuffered object, because the libraries' log handlers hold it.
    is_unbuffered = "-u" in flags or bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = io.TextIOWrapper(
        open(1, "wb", buffering=0 if is_unbuffered else -1, closefd=False),  # noqa: SIM115
        encoding=sys.stdout.encoding,
        errors=sys.stdout.errors,
        line_buffering=os.isatty(1) and not is_unbuffered,
        write_through=is_unbuffered,
    )
    sys.stderr.__init__(
        open(2, "wb", buffering=0, closefd=False),  # noqa: SIM115
        encoding=sys.stderr.encoding,
        errors=sys.stderr.errors,
        write_through=True,
    )

    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    # Thawing would make the next collection visit, and so copy, all of the server's objects.
    gc.unfreeze = lambda: None


def _reset_libraries():
    """Renew what they took from the process or its environment when they were imported."""
    tempfile.tempdir = None
    if process := sys.modules.get("multiprocessing.process"):
        process.ORIGINAL_DIR = os.getcwd()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        threads = os.environ.get("OMP_NUM_THREADS", "")
        if threads.isdigit() and int(threads) > 1:
            torch.set_num_threads(int(threads))
    if rank_zero := sys.modules.get("lightning.fabric.utilities.rank_zero"):
        rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0


def _run(words):
    """Return the exit status, or minus the signal that is to end the process."""
    namespace = vars(sys.modules["__main__"])
    try:
        if words[0] == "-m":
            runpy._run_module_as_main(words[1])  # This is what Python itself calls.
        elif words[0] == "-c":
            exec(compile(words[1], "<string>", "exec"), namespace)
        else:
            path = os.path.join(os.getcwd(), words[0])
            loader = SourceFileLoader("__main__", path)
            namespace.update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec"), namespace)
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return (end.code or 0) & 0xFF
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        error.__traceback__ = error.__traceback__.tb_next
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        except SystemExit as end:  # Python lets a hook choose the status in this way.
            return end.code
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _exit(status):
    """End as Python does, but leave the modules whole, as taking torch apart takes a second."""
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        files = [thing for thing in gc.get_objects() if type(thing) in writers]
        for file in [*files, sys.stdout, sys.stderr]:
            with suppress(AttributeError, OSError, ValueError):
                file.flush()
        _libc.fflush(None)
        if status < 0:
            signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
    finally:
        os._exit(status)
