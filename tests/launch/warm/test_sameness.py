"""A script must not be able to tell a warm start from `python script.py`."""

import json
import py_compile
import sys
import zipapp

import pytest

pytestmark = pytest.mark.cold

# Attempt 0 leaves its template and dies, so that the rest of the script runs in a fork.
DIE_ONCE = """
def die_once():
    import os
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        os._exit(9)
"""


def compare(work, *argv, status=0):
    """Run plainly and warm. Returns the output, which must be the same."""
    work.write("once.py", DIE_ONCE)
    plain = work.python("-u", *argv).expect(status)
    work.launch("--max-restarts=1", *argv).expect(status if status >= 0 else 128 - status)
    assert work.warm_starts() == [False, True]
    warm = (work / "run/rank-0.log").read_text()
    assert warm == plain
    return warm


INTROSPECT = """
    '''The docstring.'''
    from __future__ import annotations
    import gc, os, pickle, signal, sys, threading
    "not the docstring"
    from once import die_once
    die_once()

    class Mine:
        hint: Undefined

    main = sys.modules["__main__"]
    print(sys.argv, sys.orig_argv[1:], sys.path, __doc__, __name__, __file__, __package__)
    print(sorted(globals()), vars(main) is globals(), type(__builtins__), type(__loader__))
    print(__spec__ and __spec__.name, __cached__, Mine.__annotations__)
    print(pickle.loads(pickle.dumps(Mine)), type(sys.argv))
    print(type(os.environ), os.path.exists.__code__.co_filename)
    print(gc.isenabled(), gc.get_threshold(), threading.active_count(), sys.gettrace())
    deliberate = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG)
    print([signal.getsignal(s) for s in sorted(signal.valid_signals()) if s not in deliberate])
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []), open("/proc/self/comm").read(6))
    print([name for name in os.environ if "NVML" in name or name == "RESIL_BOOT"])
"""


@pytest.mark.parametrize(
    "target", ["sub/train.py", "./sub/../sub/train.py", "-m sub.train", "-m sub"]
)
def test_argv_main_and_interpreter_state(work, target):
    for name in ("sub/train.py", "sub/__main__.py"):
        work.write(name, INTROSPECT)
    work.write("sub/once.py", DIE_ONCE)
    assert "The docstring." in compare(work, *target.split(), "--lr", "a b", "$HOME", "-m", "")


def test_folders_archives_and_bytecode_run_as_python_runs_them(work):
    source = work.write("app/__main__.py", "import sys; print(__name__, sys.argv)")
    zipapp.create_archive(work / "app", work / "app.pyz")
    py_compile.compile(source, work / "app.pyc")
    for target in ("app", "app.pyz", "app.pyc"):
        assert work.python(target, "x").expect(0) in work.launch(target, "x").expect(0)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (
            "def f():\n    {}['key']\ntry: f()\nexcept KeyError as e: raise ValueError('x') from e",
            1,
        ),
        ("sys.exit(7)", 7),
        ("sys.exit('a message')", 1),
        ("sys.exit()", 0),
        ("sys.exit(256)", 0),
        ("raise KeyboardInterrupt", -2),
        ("os.kill(os.getpid(), 15)", -15),
        ("sys.excepthook = lambda *e: print('hook', e[2].tb_lineno, e[2].tb_next)\n1 / 0", 1),
        ("import warnings; warnings.warn('careful')", 0),
    ],
)
def test_tracebacks_and_exit_status(work, ending, status):
    work.write("train.py", f"import os, sys\nfrom once import die_once\ndie_once()\n{ending}\n")
    compare(work, "train.py", status=status)


def test_traceback_of_a_failing_import(work):
    work.write("broken.py", "raise OSError('at import')")
    work.write("train.py", "import json\nimport broken\n")
    plain = work.python("train.py").expect(1)
    work.launch("train.py").expect(1)
    assert (work / "run/rank-0.log").read_text() == plain


def test_exit_handlers_threads_and_finalizers_run_in_order(work):
    work.write("early.py", "import atexit; atexit.register(print, 'registered at import')")
    work.write(
        "train.py",
        """
        import atexit, threading, early
        from once import die_once
        die_once()
        class Noisy:
            def __del__(self):
                print("finalized with", GLOBAL)
        GLOBAL, noisy = "globals intact", Noisy()
        atexit.register(print, "registered by the script")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        unclosed = open("unclosed.txt", "a")
        unclosed.write("flushed at exit;")
        """,
    )
    assert "globals intact" in compare(work, "train.py")
    assert (work / "unclosed.txt").read_text() == "flushed at exit;" * 2


def test_signal_handlers_set_at_import_work(work):
    work.write("early.py", "import signal; signal.signal(signal.SIGALRM, lambda *_: print('rang'))")
    work.write(
        "train.py",
        "import early, signal\nfrom once import die_once\ndie_once()\n"
        "signal.raise_signal(signal.SIGALRM)",
    )
    assert compare(work, "train.py") == "rang\n"


def test_files_opened_at_import_keep_their_position_and_are_not_written_twice(work):
    work.write("lines.txt", "one\ntwo\nthree\n")
    work.write(
        "early.py",
        """
        reader = open("lines.txt", "rb", buffering=0)
        reader.readline()
        log = open("log.txt", "a")
        log.write("imported;")
        """,
    )
    work.script(
        """
        import early
        print(early.reader.readline())
        sys.exit(attempt() < 2)
        """
    )
    assert work.launch("--max-restarts=2", "train.py").expect(0).count("\nb'two\\n'") == 3
    assert work.warm_starts() == [False, True, True]
    assert (work / "log.txt").read_text() == "imported;"


def test_multiprocessing_spawn(work):
    work.write(
        "train.py",
        """
        import multiprocessing
        from once import die_once
        def square(x):
            return __name__, x * x
        if __name__ == "__main__":
            die_once()
            for method in ("spawn", "fork"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, [2, 3]))
        """,
    )
    assert "('__mp_main__', 9)" in compare(work, "train.py")


@pytest.mark.thorough
def test_seeded_generators_and_loader_workers(work):
    work.write(
        "seeds.py",
        """
        import random, numpy, torch
        random.seed(1), numpy.random.seed(2), torch.manual_seed(3)
        FIRST = random.random(), numpy.random.rand(), torch.rand(1)
        """,
    )
    work.write(
        "train.py",
        """
        import random, numpy, torch, seeds
        from once import die_once
        die_once()
        print(seeds.FIRST, random.random(), numpy.random.rand(), torch.rand(1))
        class Noise(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitem__ = lambda self, i: torch.tensor([i, random.random(), torch.rand(1).item()])
        workers = {"num_workers": 2, "multiprocessing_context": "fork"}
        print(list(torch.utils.data.DataLoader(Noise(), shuffle=True, **workers)))
        for square in (torch.ones(500, 500), numpy.ones((500, 500))):  # uses their thread pools
            print((square @ square).sum())
        """,
    )
    compare(work, "train.py")


def test_unseeded_generators_differ_in_every_attempt(work):
    work.script(
        """
        import json, random, numpy.random, torch
        draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
        mark(f"draws-{attempt()}", json.dumps(draws))
        os._exit(attempt() < 2)
        """
    )
    work.launch("--max-restarts=2", "train.py").expect(0)
    assert work.warm_starts() == [False, True, True]
    attempts = [json.loads((work / f"draws-{n}").read_text()) for n in range(3)]
    assert [len(set(draws)) for draws in zip(*attempts, strict=True)] == [3, 3, 3]


@pytest.mark.parametrize("edited", ["train.py", "settings.py", "settings.txt"])
def test_an_edit_between_attempts_takes_effect(work, edited):
    work.write("settings.txt", "old")
    work.write(
        "settings.py", "from pathlib import Path\nA, B = 'old', Path('settings.txt').read_text()"
    )
    work.script(
        """
        import settings
        print("attempt", attempt(), "sees", sorted([settings.A, settings.B, 'old']))
        if attempt() == 0:
            file = Path(sys.argv[1])
            file.write_text(file.read_text().replace("old", "newer", 1))
        sys.exit(attempt() < 2)
        """
    )
    output = work.launch("--max-restarts=2", "train.py", edited).expect(0)
    assert "attempt 1 sees ['newer', 'old', 'old']" in output
    assert f"{edited} has changed" in output
    assert work.warm_starts() == [False, False, True]


@pytest.mark.parametrize(
    "look",
    [
        "import os\nFOUND = os.path.exists('extra.py')",
        "import pathlib\nFOUND = pathlib.Path('extra.py').is_file()",
        "import os\ntry: FOUND = os.path.getsize('extra.py') == 0\nexcept OSError: FOUND = False",
        "try:\n    import extra\n    FOUND = True\nexcept ImportError:\n    FOUND = False",
    ],
)
def test_a_file_that_an_import_looked_for_has_appeared(work, look):
    work.write("settings.py", look)
    work.script("import settings\nprint(settings.FOUND)\nmark('extra.py')\nsys.exit(not attempt())")
    work.launch("--max-restarts=1", "train.py").expect(0)
    assert (work / "run/rank-0.log").read_text() == "False\nTrue\n"


def test_a_log_that_was_rotated_is_opened_again(work):
    work.write("logs.py", "log = open('train.log', 'a', buffering=1)")
    work.script(
        """
        import logs
        print(attempt(), file=logs.log)
        if attempt() == 0:
            os.rename("train.log", "train.log.1")
            sys.exit(1)
        """
    )
    work.launch("--max-restarts=1", "train.py").expect(0)
    assert (work / "train.log").read_text() == "1\n"


def test_what_the_imports_bind_and_set_is_not_resils(work):
    work.write(
        "train.py",
        """
        import os, pickle
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        from os.path import isfile
        from once import die_once
        die_once()
        print(pickle.dumps(isfile), os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"])
        """,
    )
    compare(work, "train.py")


def test_python_exec_may_be_an_interpreter_without_resil(work):
    wrapper = work.write("python.sh", f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} -S "$@"')
    wrapper.chmod(0o755)
    work.script("print(os.environ['WRAPPED'], sys.flags.no_site)\nsys.exit(not attempt())")
    job = work.launch("--max-restarts=1", "train.py", env={"PYTHON_EXEC": str(wrapper)})
    assert job.expect(0).count("\nyes 1\n") == 2
    assert work.warm_starts() == [False, True]


def test_files_are_flushed_after_an_exception(work):
    work.write("early.py", "def cycle(): pass\nlog = open('early.txt', 'a')")
    work.script("""
        import early
        def fail():
            local = open("local.txt", "a")
            for file in (early.log, late, local):
                file.write("x")
            raise ValueError
        late = open("late.txt", "a")
        fail()
    """)
    work.launch("--max-restarts=1", "train.py").expect(1)
    assert work.warm_starts() == [False, True]
    assert [(work / f"{name}.txt").read_text() for name in ("early", "late", "local")] == ["xx"] * 3


def test_bytecode_under_a_prefix_is_no_input_of_the_imports(work):
    work.write("once.py", DIE_ONCE)
    work.write("train.py", "from once import die_once\ndie_once()")
    env = {"PYTHONPYCACHEPREFIX": str(work / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    work.launch("--max-restarts=1", "train.py", env=env).expect(0)
    assert work.warm_starts() == [False, True]
