"""Run a worker's imports, and leave a template behind at the last point where that is safe.

The first worker is therefore a plain cold start, and no import ever runs twice for it. Nobody
can tell beforehand whether an import will spoil the process for forking, so a candidate template
is taken along the way, and replaced for as long as all is well.
"""

import atexit
import gc
import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

from resil.core.ipc.channel import Message
from resil.core.ipc.link import Link
from resil.core.text import is_library
from resil.launch._warm import fork_safety
from resil.launch._warm.generators import Generators
from resil.launch._warm.inputs import PLACE_VARIABLES, Inputs
from resil.launch._warm.standby import Standby
from resil.launch._warm.template import Template, leave_template

# A fork costs some milliseconds, so imports that took less than this are cheaper to repeat.
_WORTH_A_FORK_S = 0.05
# Imports make little garbage and many objects, and the collector takes a fifth of their time.
_IMPORT_GC_THRESHOLD = 200_000
# This makes torch.cuda.is_available() ask NVML, which unlike CUDA survives a fork.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class TemplateBuilder:
    def __init__(
        self, link: Link, *, will_restart: bool, arguments_change: bool, is_spare: bool
    ) -> None:
        """A spare has no rank yet. It exits where it would need one, and leaves its template."""
        self._is_spare = is_spare
        self._link = link
        self._will_restart = will_restart
        self._arguments_change = arguments_change
        self._candidate: Template | None = None
        self._candidate_has_torch = False
        self._unsaved_s = 0.0
        self._thread_origins: dict[str, str] = {}
        self._fork_safety = fork_safety.ForkSafety()
        self._generators = Generators()
        self._undo = ExitStack()
        self._prepare_for_imports()
        self._inputs = Inputs(arguments_change, self._exit_if_spare)
        self._undo.callback(self._inputs.close)
        self.active = True

    @contextmanager
    def step(self, label: str) -> Iterator[None]:
        """Wrap one import in this. A later worker may begin its life on entering it."""
        if self.active and self._unsaved_s > _WORTH_A_FORK_S:
            self._renew_candidate()
        began = time.monotonic()
        yield
        if not self.active:
            return
        self._unsaved_s += time.monotonic() - began
        for tid in fork_safety.native_threads():
            self._thread_origins.setdefault(tid, label)
        unseeded_draws = self._generators.review()
        if found := self._fork_safety.find(self._our_fds()) or self._inputs.hazard(unseeded_draws):
            self._give_up(f"{label} {found}")

    def finish(self) -> None:
        """Call this after the last import. Most later workers begin their life here."""
        if self.active:
            self._renew_candidate()
        if self.active:
            self._offer_candidate(complete=True)

    def close(self) -> None:
        self.active = False
        self._undo.close()
        self._drop_candidate()

    def hurry_exit(self) -> None:
        """Skip taking torch's modules apart, which holds a restart or a stop up for seconds.

        They stay frozen instead. Python then empties the modules that something still refers to, so
        the user's modules are finalized all the same.
        """
        atexit.unregister(gc.unfreeze)
        modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
        files = ((module, vars(module).get("__file__")) for module in modules)
        vars(sys)["_resil_modules"] = [m for m, file in files if file and not is_library(file)]

    def users_modules(self) -> list[str]:
        return [path for path in self._inputs.files if path.endswith(".py")]

    def remark(self, text: str) -> None:
        if self._will_restart:
            self._link.send("remark", text=text)

    def _prepare_for_imports(self) -> None:
        if _NVML_CHECK not in os.environ:
            os.environ[_NVML_CHECK] = "1"

            @self._undo.callback
            def withdraw_unless_the_script_wants_it() -> None:
                if _NVML_CHECK not in self._inputs.variables_used:
                    os.environ.pop(_NVML_CHECK, None)

        usual = gc.get_threshold()
        gc.set_threshold(_IMPORT_GC_THRESHOLD)

        @self._undo.callback
        def restore_threshold() -> None:
            if gc.get_threshold()[0] == _IMPORT_GC_THRESHOLD:
                gc.set_threshold(*usual)

        # If the script's globals stayed frozen, its open files would never be flushed at exit.
        atexit.register(gc.unfreeze)

    def _our_fds(self) -> list[int]:
        return [self._candidate.channel.fileno()] if self._candidate else []

    def _renew_candidate(self) -> None:
        _flush_files(everywhere=self._fork_safety.has_logs_open(self._our_fds()))
        positions = self._fork_safety.read_positions(self._our_fds())
        self._inputs.record_open_files(self._fork_safety.open_files(self._our_fds()))
        generator_state = self._generators.capture()
        gc.freeze()  # Otherwise the collector would write to, and copy, every shared page.
        older, self._candidate = self._candidate, None
        try:
            outcome = leave_template(self._inputs.changed, older)
        except OSError as error:
            self._candidate = older
            self._give_up(f"the worker could not be copied ({error})")
            return
        if not isinstance(outcome, Template):
            self._begin_attempt(outcome)
            fork_safety.reopen(positions)
            self._generators.renew(generator_state)
            if outcome["fds"]:
                Standby(self._link, outcome["fds"], self._inputs.changed)
        elif threads := fork_safety.native_threads():
            outcome.channel.close()
            self._candidate = older
            tid, name = next(iter(threads.items()))
            origin = self._thread_origins.get(tid, "an import")
            self._give_up(f"{origin} starts a native thread ({name}), such as OpenMP's")
        else:
            if older:
                older.channel.close()
            self._candidate = outcome
            self._candidate_has_torch = "torch.distributed" in sys.modules
            self._unsaved_s = 0.0

    def _exit_if_spare(self) -> None:
        if self._is_spare:
            self._offer_candidate(complete=False)

    def _begin_attempt(self, request: Message) -> None:
        self._is_spare = False
        self.close()
        os.environ.update(request["env"])
        for folder in self._inputs.temporary_folders:
            with suppress(OSError):
                os.mkdir(folder, 0o700)
        if self._arguments_change:
            self._inputs.set_arguments(request["arguments"])

    def _give_up(self, reason: str) -> None:
        effect = "repeat the imports from there on" if self._candidate else "will be cold"
        self.remark(f"{reason}, so restarts {effect}; do that after the other imports")
        self._offer_candidate(complete=False)

    def _offer_candidate(self, complete: bool) -> None:
        if candidate := self._candidate:
            self._link.send(
                "template",
                [candidate.channel.fileno()],
                pid=candidate.pid,
                has_torch=self._candidate_has_torch,
                complete=complete,
                variables_used=sorted(self._inputs.variables_used & PLACE_VARIABLES),
            )
        if self._is_spare:
            os._exit(0)
        self.close()

    def _drop_candidate(self) -> None:
        if self._candidate:
            self._candidate.channel.close()
            self._candidate = None


def _flush_files(everywhere: bool) -> None:
    """Flush buffers before a fork, or every worker would write what an import left in them."""
    files: list[Any] = [sys.stdout, sys.stderr]
    if everywhere:
        gc.unfreeze()  # Frozen objects are not listed.
        writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        files += [tracked for tracked in gc.get_objects() if type(tracked) in writers]
    for file in files:
        with suppress(AttributeError, OSError, ValueError):
            file.flush()
