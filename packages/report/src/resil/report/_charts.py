"""Line charts as inline SVG."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

WIDTH, LEFT = 1000, 110
PLOT = WIDTH - LEFT - 10
# This is Okabe and Ito's palette, whose colours people with colour blindness can tell apart.
COLOURS = ("#009e73", "#b8b8b8", "#56b4e9", "#e69f00", "#0072b2", "#cc79a7", "#d55e00")
_HEIGHT, _TICKS = 130, 5
_MOST_MARKS = 300


class Axis(NamedTuple):
    start: float
    end: float
    is_clock: bool = True

    def x(self, value: float) -> float:
        return LEFT + PLOT * min(max((value - self.start) / (self.end - self.start or 1), 0), 1)

    def spell(self, value: float) -> str:
        if not self.is_clock:
            return f"step {round(value):,}"
        is_long = self.end - self.start > 12 * 3600
        return time.strftime("%m-%d %H:%M" if is_long else "%H:%M:%S", time.localtime(value))


class Line(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    colour: str
    dashes: int = 0


def styled(index: int) -> tuple[str, int]:
    """Return a colour, and the length of the dashes for when the colours have run out."""
    return COLOURS[(4, 6, 0, 5, 3, 2, 1)[index % len(COLOURS)]], 3 * (index // len(COLOURS))


def svg(axis: Axis, height: int, name: str, shapes: Iterable[str]) -> str:
    ticks = [
        f'<line x1="{x}" x2="{x}" y2="{height + 4}"/><text x="{x}" y="{height + 18}" '
        f'text-anchor="{"end" if n == _TICKS else "middle"}">'
        f"{axis.spell(axis.start + (axis.end - axis.start) * n / _TICKS)}</text>"
        for n in range(_TICKS + 1)
        for x in [LEFT + PLOT * n / _TICKS]
    ]
    box = f'viewBox="0 -8 {WIDTH} {height + 32}" role="img" aria-label="{escape(name)}"'
    return f"<svg {box}>{''.join([*ticks, *shapes])}</svg>"


def label(text: str, y: float) -> str:
    shown = text if len(text) <= 15 else f"{text[:6]}…{text[-8:]}"
    return f'<text x="{LEFT - 8}" y="{y:.1f}" text-anchor="end">{escape(shown)}</text>'


def chart(
    name: str,
    axis: Axis,
    lines: Sequence[Line],
    spell: Callable[[float], str],
    marks: Sequence[tuple[float, str]] = (),
    *,
    from_zero: bool = True,
) -> str:
    """`marks` are upright lines, each with the text to show when the pointer is on it."""
    heading = f"<h2>{escape(name)}</h2>"
    values = [y for line in lines for _, y in line.points]
    if not (finite := list(filter(math.isfinite, values))):
        return f"{heading}<p>There is no {'finite value' if values else 'sample yet'}.</p>"
    low, high = 0 if from_zero else min(finite), max(finite)
    shapes = [
        f"{label(spell(low * (1 - share) + high * share), y + 4)}"
        f'<line x1="{LEFT}" x2="{LEFT + PLOT}" y1="{y}" y2="{y}"/>'
        for share in ((0, 0.5, 1) if high > low else (0,))
        for y in [_HEIGHT * (1 - share)]
    ]
    shapes += [
        f'<rect class="mark" x="{axis.x(at) - 1:.1f}" y="-6" width="2" height="{_HEIGHT + 6}">'
        f"<title>{escape(text)}</title></rect>"
        for at, text in marks[-_MOST_MARKS:]
    ]
    for line in lines:
        # Halves, as the difference of two very large numbers need not be finite.
        heights = [
            (x, (y / 2 - low / 2) / (high / 2 - low / 2 or 1)) for x, y in _thinned(line, axis)
        ]
        if points := [f"{x},{_HEIGHT * (1 - share):.1f}" for x, share in heights]:
            width = ' style="stroke-width: 5"' if len(set(points)) == 1 else ""  # It is a dot.
            dashes = f' stroke-dasharray="{line.dashes}"' if line.dashes else ""
            shapes.append(
                f'<polyline stroke="{line.colour}"{width}{dashes} '
                f'points="{" ".join([*points, points[-1]])}"><title>{escape(line.name)}</title>'
                "</polyline>"
            )
    keys = {line.name: line.colour for line in lines}
    legend = [
        f'<span><i style="background: {c}"></i>{escape(key)}</span>' for key, c in keys.items()
    ]
    below = f"<p>{' '.join(legend)}</p>" if 1 < len(legend) <= 2 * len(COLOURS) else ""
    if hidden := len(values) - len(finite):
        below += f"<p>It was NaN or infinite {hidden:,} times, which is not drawn.</p>"
    return heading + svg(axis, _HEIGHT, name, shapes) + below


def _thinned(line: Line, axis: Axis) -> list[tuple[int, float]]:
    """Keep the lowest and the highest value of each column, so that no spike is lost."""
    kept = []
    finite = (point for point in line.points if math.isfinite(point[1]))
    for x, column in groupby(finite, lambda point: round(axis.x(point[0]))):
        values = [y for _, y in column]
        kept += [(x, y) for y in sorted({min(values), max(values)}, key=values.index)]
    return kept
