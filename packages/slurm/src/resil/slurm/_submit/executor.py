"""Run calls of functions as experiments, behind the interface of `concurrent.futures`."""

import concurrent.futures
import inspect
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, TypeVar

from resil.core import ResilError, UsageError
from resil.core.system.environment import EXPERIMENT_VARIABLE
from resil.core.text import is_library
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._state.results import NoResultError, read_result, to_literal
from resil.slurm._submit.grids import MOST_EXPERIMENTS
from resil.slurm._submit.outcomes import JobError, error_of, gaps_s
from resil.slurm._submit.shepherd import Sheep, Shepherd

Result = TypeVar("Result")

_LONGEST_ARGUMENT = 30_000  # It goes into a command line, where Linux allows 128 kB.


class JobFuture(concurrent.futures.Future[Result]):
    """The future of one call. Unlike other futures, it can be cancelled while it runs.

    Attributes:
        sheep: The call's experiment, which has its `sig`, `job_id`, `folder` and `log`.
    """

    def __init__(self, sheep: Sheep, shepherd: Shepherd, lock: "threading.RLock") -> None:
        super().__init__()
        self.sheep = sheep
        self._shepherd = shepherd
        self._shepherds_lock = lock

    def running(self) -> bool:
        """Return whether the job was running when Slurm was last asked."""
        return not self.done() and self.sheep.state("cache") == "RUNNING"

    def cancel(self) -> bool:
        """Cancel the job, and return False only if it is over already."""
        with self._shepherds_lock:
            if self.done() or self.sheep.is_done("force"):
                return self.cancelled()
            self._shepherd.cancel_lazy(self.sheep)
            self._shepherd.commit()
            super().cancel()
            self.set_running_or_notify_cancel()  # Without this, `wait` would not hear of it.
            return True

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Have `fn` called with this future, in a thread of its own, where it may wait."""
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(
                lambda _: threading.Thread(target=fn, args=[self], daemon=False).start()
            )


class Executor(concurrent.futures.Executor):
    """Runs each call as an experiment. The same call, from any process, has the same job.

    Args:
        config: What each job asks for. The rest comes from resil.toml.
        rules: When a call that has had a job gets another. By default only an edit does that.
        root: The folder for all experiments. The default is the project's `.resil`.
        profile: The profile of resil.toml to use.
        name: A name for the experiments, which also tells equal calls apart.
    """

    def __init__(
        self,
        config: SlurmConfig | None = None,
        rules: SubmitRules | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        profile: str | None = None,
        name: str | None = None,
    ) -> None:
        if not (isinstance(config, SlurmConfig | None) and isinstance(rules, SubmitRules | None)):
            example = "Executor(SlurmConfig(gpus=1), SubmitRules(retry=True))"
            raise UsageError(f"an Executor takes a config and then rules, as in {example}")
        self._config, self._rules, self._name = config or SlurmConfig(), rules, name
        self._shepherd = Shepherd(root, profile=profile)
        self._lock = threading.RLock()
        self._pending: dict[str, JobFuture[Any]] = {}
        self._poller: threading.Thread | None = None
        self._has_news = threading.Event()
        self._is_shut = False

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> JobFuture[Result]:
        """Submit one call. Raises UsageError if the job could not import `fn` or read a value."""
        return self._submit(fn, [(args, kwargs)])[0]

    def map(
        self,
        fn: Callable[..., Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[Result]:
        """Submit all calls as one array, and yield their results in order.

        A timeout or an exception leaves the other jobs running. `chunksize` has no effect.
        """
        rows = zip(range(MOST_EXPERIMENTS + 1), *iterables, strict=False) if iterables else ()
        calls = [(row[1:], dict[str, Any]()) for row in rows]
        if len(calls) > MOST_EXPERIMENTS:
            raise UsageError(f"map takes at most {MOST_EXPERIMENTS:,} calls; make fewer at once")
        futures = self._submit(fn, calls)
        if timeout is None:
            return (future.result() for future in futures)
        deadline = time.monotonic() + timeout
        return (future.result(deadline - time.monotonic()) for future in futures)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels the jobs that have not started."""
        with self._lock:
            self._is_shut, futures = True, list(self._pending.values())
            for future in futures:
                if cancel_futures and future.sheep.state("force") == "PENDING":
                    future.cancel()
        if wait:
            concurrent.futures.wait(futures)

    def __exit__(self, kind: object, error: object, traceback: object) -> Literal[False]:
        self.shutdown(wait=kind is None)  # After Ctrl-C the jobs go on, but nobody wants to wait.
        return False

    def _submit(
        self, fn: Callable[..., Any], calls: Sequence[tuple[Sequence[Any], Mapping[str, Any]]]
    ) -> list[JobFuture[Any]]:
        target, shepherd = _target_of(fn), self._shepherd
        commands = [["--call", target, *_words(*call)] for call in calls]
        _check_calls(fn, calls)
        with self._lock, _in_pythons_words():
            if self._is_shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            flock = []
            with shepherd.job_array(self._config):
                for argv in commands:
                    sheep = shepherd.get_sheep_from_argv(argv, name=self._name)
                    if sheep.sig == os.environ.get(EXPERIMENT_VARIABLE):
                        raise UsageError("this is the job's own call, so it would wait for itself")
                    shepherd.maybe_submit_lazy(sheep, self._config, self._rules)
                    flock.append(sheep)
            shepherd.commit()
            return list(map(self._follow, flock))

    def _follow(self, sheep: Sheep) -> JobFuture[Any]:
        if sheep.sig not in self._pending or self._pending[sheep.sig].done():
            self._pending[sheep.sig] = JobFuture(sheep, self._shepherd, self._lock)
        self._has_news.set()
        if not self._poller:
            self._poller = threading.Thread(target=self._poll, name="resil-executor", daemon=True)
            self._poller.start()
        return self._pending[sheep.sig]

    def _poll(self) -> None:
        gaps = gaps_s()
        while True:
            with self._lock:
                self._has_news.clear()
                self._settle_those_that_are_over()
                self._pending = {sig: f for sig, f in self._pending.items() if not f.done()}
                if not self._pending:
                    self._poller = None
                    return
            if self._has_news.wait(next(gaps)):
                gaps = gaps_s()
                time.sleep(next(gaps))  # More calls may be coming.

    def _settle_those_that_are_over(self) -> None:
        try:
            if not self._shepherd.tracker.update_while_waiting():
                return
            for future in list(self._pending.values()):
                if not future.done() and (future.sheep.is_done() or not future.sheep.state()):
                    _settle(future)
        except Exception as error:  # Otherwise, whoever waits for a result would wait for ever.
            for future in list(self._pending.values()):
                if not future.done():
                    future.set_exception(error)


def _settle(future: JobFuture[Any]) -> None:
    sheep = future.sheep
    try:
        if sheep.state() != "COMPLETED":
            raise error_of(sheep)
        future.set_result(read_result(sheep.folder))
    except NoResultError as error:
        fix = "Once that is mended, SubmitRules(replace_done=True) runs it again"
        future.set_exception(JobError(f"job {sheep.job_id} has completed, but {error}. {fix}"))
    except ResilError as error:
        future.set_exception(error)


def _check_calls(
    fn: Callable[..., Any], calls: Sequence[tuple[Sequence[Any], Mapping[str, Any]]]
) -> None:
    frames = (
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"
    )
    is_being_imported = fn.__module__ in {frame.f_globals.get("__name__") for frame in frames}
    if is_being_imported and "resil.slurm._call" in sys.orig_argv:
        fix = 'put what submits them under `if __name__ == "__main__":`'
        raise UsageError(f"each job would submit more as it imports {fn.__module__}; {fix}")
    try:
        signature = inspect.signature(fn)
    except ValueError:  # Some built-in functions have none.
        return
    for args, kwargs in calls:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{fn.__qualname__} cannot take these arguments: {error}") from None


@contextmanager
def _in_pythons_words() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        text = re.sub(r"--(fresh|accept-changes|replace)\b", r"SubmitRules(\1=True)", str(error))
        text = text.replace("accept-changes", "accept_changes").replace("--name", "name=")
        raise UsageError(text) from None


def _words(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    words = [to_literal(v, f"argument {n}", _LONGEST_ARGUMENT) for n, v in enumerate(args, 1)]
    for name, value in sorted(kwargs.items()):
        if not name.isidentifier():
            raise UsageError(f"{name!r} cannot name an argument; pass it in a dict")
        words.append(f"{name}={to_literal(value, f'the argument {name}', _LONGEST_ARGUMENT)}")
    return words


def _target_of(fn: Callable[..., Any]) -> str:
    """Return `FOLDER/module:function`, where FOLDER is the one to import the module from."""
    module = sys.modules.get(getattr(fn, "__module__", ""))
    name = getattr(fn, "__qualname__", "")
    found = None
    with suppress(AttributeError):
        found = attrgetter(name)(module) if name else None
    spec = getattr(module, "__spec__", None)
    file = getattr(module, "__file__", None)
    if found != fn or not (spec or (file and os.path.isfile(file))):
        raise UsageError(
            f"a job cannot import {name or type(fn).__name__}, and nothing is pickled; use a "
            "function that is defined at the top level of a file, and pass it all its arguments"
        )
    dotted = spec.name if spec else Path(str(file)).stem
    if not file or is_library(file):
        return f"{dotted}:{name}"
    depth = dotted.count(".") + (Path(file).stem == "__init__")
    return f"{Path(file).absolute().parents[depth]}/{dotted}:{name}"
