"""The next attempt's workers, started ahead of time. See docs/design/warm-restart.md."""

import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from resil.core.ipc.channel import Channel
from resil.core.masking import mask_message
from resil.core.system import proc
from resil.core.system.files import anonymous_file
from resil.core.system.memory import tightest_memory
from resil.core.text import format_duration, format_size
from resil.launch._output.relay import Tail
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot
from resil.launch._process.spawners import Spawner, SpawnError, Template
from resil.launch._process.worker_store import WorkerStore
from resil.launch._spec.job import Container

_log = logging.getLogger("resil.launch")

_LOOK_GAP_S = 0.1
_LEAST_PATIENCE_S = 10.0
_LAST_WORDS_BYTES = 2000


class Launch(NamedTuple):
    container: Container
    env: Mapping[str, str]


class _Worker(Spawner):
    def __init__(self, template: Template, launch: Launch, loop: Loop) -> None:
        channel, theirs = Channel.pair()
        super().__init__(f"the standby of {launch.container.name}", channel, loop)
        self.launch, self.pid, self._template = launch, 0, template
        self._outputs = [anonymous_file(f"resil-standby-{name}") for name in ("out", "err")]
        arguments = launch.container.entrypoint.args
        template.request_fork(launch.env, arguments, [theirs, *self._outputs])
        os.close(theirs)

    def await_fork(self) -> None:
        self.pid = self._template.reply()["pid"]

    def last_words(self) -> str:
        stderr, tail = self._outputs[-1], Tail()
        start = max(os.fstat(stderr).st_size - _LAST_WORDS_BYTES, 0)
        tail.add(os.pread(stderr, _LAST_WORDS_BYTES, start))
        return mask_message("".join(f": {line[:200]}" for line in tail.lines()[-1:]))

    def let_go(self, *, to_train: bool) -> None:
        if to_train:
            self.send("go")
        elif self.pid and not self.gone:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.close()
        for fd in self._outputs:
            os.close(fd)


class Standby:
    """Whatever goes wrong with it costs only time, as the next start is then a warm one."""

    def __init__(self, loop: Loop, store: WorkerStore) -> None:
        self._loop = loop
        self.store = store  # The workers meet here, apart from the running ones.
        self.is_off = False
        self._workers: list[_Worker] = []
        self._logged: set[str] = set()

    def begin(self, slots: Sequence[Slot], launches: Sequence[Launch]) -> None:
        templates = [slot.template for slot in slots if slot.template]
        if obstacle := _obstacle(slots, templates):
            self._log_once(f"there are no standby workers, because {obstacle}")
            return
        pairs = zip(templates, launches, strict=True)
        self._workers = [_Worker(template, launch, self._loop) for template, launch in pairs]
        refusal = None
        for worker in self._workers:  # Each pid is needed, to end the others if one fails.
            try:
                worker.await_fork()
            except SpawnError as error:
                refusal = str(error)
        if refusal:
            self._dismiss_because(refusal)
        self._watch(self._workers, time.monotonic(), None)

    def pids_for(self, launches: Sequence[Launch]) -> list[int]:
        """Return the workers if they can stand for new ones, and otherwise dismiss them."""
        workers = self._workers
        if workers and [worker.launch for worker in workers] != launches:
            self._dismiss_because("the command has changed")
        elif not all(worker.last_reply or worker.gone for worker in workers):
            self._dismiss_because("they were still in the script's set-up")
        try:
            for worker in self._workers:
                worker.ask("check")
            for worker in self._workers:
                worker.reply()
        except SpawnError as error:
            self._dismiss_because(str(error))
        if any(worker.gone for worker in self._workers):
            self._dismiss_because("one of them has died")
        return [worker.pid for worker in self._workers]

    def let_go(self, *, to_train: bool) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.let_go(to_train=to_train)

    def _watch(self, workers: list[_Worker], began: float, deadline: float | None) -> None:
        """Once one waits its turn, the others may be waiting for it in a collective."""
        if workers is not self._workers or not workers:
            return
        waiting = [worker for worker in workers if worker.last_reply]
        now = time.monotonic()
        if dead := next((worker for worker in workers if worker.gone), None):
            name = dead.launch.container.name
            self.give_up(f"that of {name} ended in the script's set-up{dead.last_words()}")
        elif len(waiting) == len(workers):
            _log.info(
                "standby workers are ready, and wait where the script %s", _action(waiting[0])
            )
        elif deadline and now > deadline:
            name, waited = waiting[0].launch.container.name, format_duration(now - began)
            self.give_up(
                f"that of {name} has to wait where the script {_action(waiting[0])}. The other "
                f"ranks were not ready after {waited}, so move that line to where training begins"
            )
        else:
            if waiting and not deadline:
                deadline = now + max(now - began, _LEAST_PATIENCE_S)
            self._loop.after(_LOOK_GAP_S, lambda: self._watch(workers, began, deadline))

    def give_up(self, reason: str) -> None:
        self.is_off = True
        self.let_go(to_train=False)
        _log.warning("going on without standby workers, because %s", reason)

    def _dismiss_because(self, reason: str) -> None:
        self.let_go(to_train=False)
        self._log_once(f"the standby workers cannot be used: {reason}")

    def _log_once(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            _log.info("%s", text)


def _action(worker: _Worker) -> str:
    return str(worker.last_reply and worker.last_reply["action"])


def _obstacle(slots: Sequence[Slot], templates: Sequence[Template]) -> str | None:
    if len(templates) < len(slots):
        return "restarts are cold"
    if any("MASTER_PORT" not in template.open_variables for template in templates):
        return "the script's imports use MASTER_PORT"
    running = filter(None, (proc.process(slot.status.pid) for slot in slots))
    needed = sum(process.resident_bytes for process in running)
    free = tightest_memory().available
    if needed > free:
        return f"they may need {format_size(needed)} of memory, and {format_size(free)} is free"
    return None
