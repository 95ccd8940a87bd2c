"""Decide when a job has been silent for too long, from its workers' counters and a clock.

The job is silent only when all ranks are. One that evaluates or saves alone keeps the others
waiting, and that is no hang.
"""

from collections import Counter, deque
from collections.abc import Mapping
from itertools import pairwise
from typing import Literal, NamedTuple

from resil.core.ipc.counters import Reading
from resil.core.text import format_duration
from resil.launch._spec.options import LaunchOptions

_LEAST_LEARNT_S = 60.0
_MARGIN = 5  # A learnt limit is this many times the longest gap seen.
_BEATS_TO_LEARN = 10  # The first steps can compile, each for a different length of time.
_WHILE_LEARNING = 10  # Until then, the limit is this many times its least value.
_KILLS_TO_DOUBLE = 2
_LARGEST_FACTOR = 8
SAMPLES = 10
_CHANGES_IF_MOVING = 3


class Stall(NamedTuple):
    kind: Literal["startup", "step", "section", "teardown"]
    silent_s: float
    limit_s: float
    fatal: bool  # A stall that is not fatal earns only a warning.
    look_first: bool = False
    container: str | None = None  # The section belongs to this container.
    section: str = ""

    @property
    def overdue(self) -> bool:
        return self.silent_s >= self.limit_s

    def describe(self) -> str:
        what = {
            "startup": "no first heartbeat (--startup-timeout)",
            "step": "no heartbeat",
            "section": f"the section {self.section!r} has not ended",
            "teardown": "the teardown has not ended",
        }[self.kind]
        silent, limit = format_duration(self.silent_s), format_duration(self.limit_s)
        return f"{what} after {silent}; the limit is {limit}"


class HangLimit:
    """The limit between heartbeats. It lasts across attempts, with all that it has learnt."""

    def __init__(self, options: LaunchOptions) -> None:
        self.kills = options.hang_timeout_s is not None or options.learn_hang_timeout
        self.learns = options.learn_hang_timeout or not self.kills
        self._least_s = options.hang_timeout_s or _LEAST_LEARNT_S
        self._longest_gap_s = 0.0
        self._beats = self.beats_in_attempt = self._beats_to_pass = 0
        self.factor = 1
        self._kills_at: Counter[object] = Counter()

    @property
    def seconds(self) -> float:
        if not self.learns:
            return self._least_s * self.factor
        least_s = self._least_s * (_WHILE_LEARNING if self._beats < _BEATS_TO_LEARN else 1)
        return max(least_s, _MARGIN * self._longest_gap_s) * self.factor

    def learn(self, gap_s: float, beats: int) -> None:
        self._longest_gap_s = max(self._longest_gap_s, gap_s)
        self._beats += beats
        self.beats_in_attempt += beats
        if self._kills_at and self.beats_in_attempt > self._beats_to_pass:
            # The job is past the place of the kills, so keep only the doubling that it needed.
            self._kills_at.clear()
            self._beats_to_pass = 0
            while self.factor > 1 and self.seconds / 2 > self._longest_gap_s:
                self.factor //= 2

    def record_kill(self, place: object) -> None:
        """A place that always "hangs" is probably just slow, so two kills double the limit."""
        self._kills_at[place] += 1
        # The next attempt may resume from further back, so passing the place gets a wide margin.
        self._beats_to_pass = max(self._beats_to_pass, 2 * self.beats_in_attempt + _BEATS_TO_LEARN)
        if self._kills_at[place] % _KILLS_TO_DOUBLE == 0:
            self.factor = min(2 * self.factor, _LARGEST_FACTOR)


class SilenceClock:
    """Measures the silences of one attempt. Its time starts at 0, and leaves out suspensions."""

    def __init__(self, options: LaunchOptions, limit: HangLimit) -> None:
        self._options = options
        self._limit = limit
        limit.beats_in_attempt = 0
        self._seen: dict[str, Reading] = {}
        self._beating = False
        self._was_beating = False
        self._ending = False
        self._active_at = self._observed_at = 0.0
        self._sections_began: dict[tuple[str, int], float] = {}

    def excuse(self, now: float) -> None:
        """Do not hold the time so far against the job, for instance after a debugger."""
        self._active_at = now
        self._sections_began = dict.fromkeys(self._sections_began, now)

    def await_new_heartbeat(self, readings: Mapping[str, Reading]) -> None:
        """Steps have become invisible, so silence means nothing until the script itself beats."""
        self._seen, self._beating, self._was_beating = dict(readings), False, True

    def observe(self, now: float, readings: Mapping[str, Reading], ending: bool) -> Stall | None:
        """Return the limit that the job is closest to. It is `ending` once a rank is done."""
        before, self._seen = self._seen, dict(readings)
        beats = max(r.beats - before.get(name, Reading()).beats for name, r in readings.items())
        if beats and self._beating:
            self._limit.learn(now - self._active_at, beats)
        self._beating |= beats > 0
        in_sections = {name: r.section for name, r in readings.items() if r.section}
        elapsed_s, self._observed_at = now - self._observed_at, now
        began_ending, self._ending = ending and not self._ending, ending
        if began_ending or ((self._beating or ending) and (readings != before or in_sections)):
            self._active_at = now
        elif in_sections:  # Start-up has one limit in all, which sections do not use up.
            self._active_at += elapsed_s
        phase = self._phase_stall(now - self._active_at, ending)
        if in_sections:
            stalls = []
            for name, section in in_sections.items():
                began = self._sections_began.setdefault((name, section.number), now)
                fatal = self._limit.kills or bool(phase and phase.fatal)
                stalls.append(
                    Stall("section", now - began, section.limit_s, fatal, False, name, section.name)
                )
            return max(stalls, key=lambda stall: stall.silent_s - stall.limit_s)
        self._sections_began.clear()
        return phase

    def _phase_stall(self, silent_s: float, ending: bool) -> Stall | None:
        options, limit = self._options, self._limit
        if ending and options.teardown_timeout_s:
            return Stall("teardown", silent_s, options.teardown_timeout_s, fatal=True)
        if ending and self._beating:
            limit_s = max(limit.seconds, options.grace_s)
            return Stall("teardown", silent_s, limit_s, limit.kills, limit.learns)
        if self._beating:
            return Stall("step", silent_s, limit.seconds, limit.kills, limit.learns)
        if options.startup_timeout_s and not (ending or self._was_beating):
            return Stall("startup", silent_s, options.startup_timeout_s, fatal=True)
        return None


class Movement:
    """Tells from its last few samples whether a silent job is still going somewhere."""

    def __init__(self) -> None:
        self._samples: deque[Mapping[str, object]] = deque(maxlen=SAMPLES)

    def add(self, sample: Mapping[str, object]) -> None:
        self._samples.append(sample)

    @property
    def known(self) -> bool:
        return len(self._samples) == SAMPLES

    @property
    def moving(self) -> bool:
        """A loop that polls and sleeps is seen at another line now and then, but not this often."""
        steps = list(pairwise(self._samples))
        changes = Counter(name for old, new in steps for name in new if new[name] != old.get(name))
        return max(changes.values(), default=0) >= _CHANGES_IF_MOVING
