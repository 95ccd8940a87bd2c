"""A Python worker: runs the user's script, and reports to the launcher on its behalf."""

import importlib
import os
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any

from resil.core import ExitStatus, NonFiniteError
from resil.core.hooks.after_import import after_import
from resil.core.ipc.link import Link, launcher_link
from resil.core.storage.resumable import PLAN_VARIABLE
from resil.launch._probes import failure, stack_dump
from resil.launch._probes.install import install_probes
from resil.launch._warm import dynamo, prelude, script
from resil.launch._warm.builder import TemplateBuilder


def main(
    *,
    is_module: bool,
    preload: list[str],
    warm: bool,
    will_restart: bool,
    arguments_change: bool,
    coverage: bool,
    is_spare: bool,
) -> None:
    link = launcher_link()
    if link is None:
        sys.exit("resil: PYTHON_EXEC must pass its open descriptors and environment on to Python")
    target, *arguments = sys.argv[1:]
    namespace = script.enter(target, is_module, arguments)
    install_probes(link)
    stack_dump.install()
    if coverage:
        importlib.import_module("coverage").Coverage(data_suffix=True, auto_data=True).start()
    auto_resume = builder = None
    if plan := os.environ.pop(PLAN_VARIABLE, None):
        package = target.partition(".")[0] if is_module else None
        auto_resume = _import_ours("resil.resume._start").AutoResume(plan, package)
    if warm:
        builder = TemplateBuilder(
            link, will_restart=will_restart, arguments_change=arguments_change, is_spare=is_spare
        )
    elif is_spare:
        return
    if auto_resume:
        auto_resume.seed_generators()  # The builder must take these for the script's own seeds.
    _Worker(link, namespace, builder, auto_resume, will_restart).run(target, is_module, preload)


def _import_ours(name: str) -> Any:
    """The launcher's package does not depend on it, and PYTHON_EXEC may not have resil at all."""
    try:
        return importlib.import_module(name)
    except ImportError:
        sys.exit(f"resil: --auto-resume needs resil installed for {sys.executable}")


class _Worker:
    def __init__(
        self,
        link: Link,
        namespace: dict[str, Any],
        builder: TemplateBuilder | None,
        auto_resume: Any,
        will_restart: bool,
    ) -> None:
        self._link = link
        self._namespace = namespace
        self._builder = builder
        self._auto_resume = auto_resume
        self._will_restart = will_restart
        self._before_script = False

    def run(self, target: str, is_module: bool, preload: list[str]) -> None:
        pid = os.getpid()
        try:
            try:
                rest = self._run_imports(target, is_module, preload)
            finally:
                if self._builder:
                    self._builder.close()
                pid = os.getpid()  # We may be a fork by now.
            self._link.script_began_at = time.monotonic()
            with self._auto_resume.running() if self._auto_resume else nullcontext():
                exec(rest, self._namespace)
        except BaseException as error:
            if os.getpid() == pid:  # A child that the script forked must not report.
                failure.report(self._link, error, before_script=self._before_script)
            if isinstance(error, script.NotFoundError):
                print(f"{sys.executable}: {error}", file=sys.stderr)
                raise SystemExit(error.status) from None
            if self._builder and self._will_restart and isinstance(error, Exception):
                self._builder.hurry_exit()
            if isinstance(error, NonFiniteError):  # The launcher says it once, for all ranks.
                raise SystemExit(1) from None
            if failure.is_a_refusal(error):  # It says this once, too.
                raise SystemExit(ExitStatus.USAGE.value) from None
            failure.hide_our_frames_when_printed()
            raise
        finally:
            if os.getpid() == pid:
                self._link.counters.mark_exiting()
                if self._builder and self._link.has_agreed_to_stop:
                    self._builder.hurry_exit()

    def _run_imports(self, target: str, is_module: bool, preload: list[str]) -> CodeType:
        try:
            with self._step(f"loading {target}"):  # -m imports the module's packages.
                program = script.load(target, is_module, self._namespace)
        except (script.NotFoundError, SyntaxError):
            self._before_script = True
            raise
        if not (self._builder or preload or self._auto_resume):
            return program.code
        parts = prelude.split(program, self._auto_resume and self._auto_resume.mark_script)
        name = os.path.basename(program.code.co_filename)
        try:
            for statement in parts.prelude:
                with self._step(f"{name}:{statement.line}"):
                    exec(statement.code, self._namespace)
        except (ModuleNotFoundError, SyntaxError):
            self._before_script = True
            raise
        self._before_script = True
        for module in preload:
            with self._step(f"--preload {module}"):
                importlib.import_module(module)
        self._before_script = False
        if self._builder and self._builder.active:
            if self._will_restart:
                self._widen_template(self._builder, name, parts)
            self._builder.finish()
        return parts.rest

    def _widen_template(self, builder: TemplateBuilder, name: str, parts: prelude.Split) -> None:
        """Add what every training script imports later, and say what else would help."""
        if parts.blocking_line:
            builder.remark(
                f"{name}:{parts.blocking_line} is not an import, so restarts repeat the imports "
                "below it; move them up, or name them with --preload"
            )
        if "torch" not in sys.modules:
            advice = "torch is imported late, so restarts repeat that; add --preload torch"
            after_import("torch", lambda _: builder.remark(advice))
        elif late := dynamo.setting_still_to_come(builder.users_modules()):
            builder.remark(
                f"the script may set {late} after its imports, so restarts repeat the import of "
                f"{dynamo.MODULE}; set it above them"
            )
        else:
            with builder.step(dynamo.MODULE):
                importlib.import_module(dynamo.MODULE)
                if self._auto_resume:
                    self._auto_resume.import_the_rest()

    def _step(self, label: str) -> AbstractContextManager[None]:
        return self._builder.step(label) if self._builder else nullcontext()
