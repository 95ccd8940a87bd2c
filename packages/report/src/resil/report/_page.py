"""Draw an account as one HTML page, with inline SVG. It runs no script and fetches nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import groupby

from resil.core.text import format_duration, format_size
from resil.report import _words
from resil.report._account import PARTS, Account, Span
from resil.report._reading import Launcher

_WIDTH, _LEFT, _ROW, _CHART = 1000, 110, 24, 130
_PLOT = _WIDTH - _LEFT - 10
_MOST_SPANS, _MOST_NODES, _MOST_ROWS = 2000, 64, 1000
# This is Okabe and Ito's palette, whose colours people with colour blindness can tell apart.
_COLOURS = ("#009e73", "#b8b8b8", "#56b4e9", "#e69f00", "#0072b2", "#cc79a7", "#d55e00")
_CLASS = {part: f"p{index}" for index, part in enumerate(PARTS)}
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; margin-bottom: 0 } h2 { font-size: 1.1em; margin: 1.6em 0 .4em }
p, td { overflow-wrap: anywhere }
table { border-collapse: collapse } th, td { padding: .2em 1.4em .2em 0; text-align: left }
tr + tr { border-top: 1px solid #8884 } td:not(:last-child) { white-space: nowrap }
svg { width: 100%; font-size: 12px } text { fill: currentColor } line { stroke: #8886 }
polyline { fill: none; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
""" + "".join(
    f".{name} {{ fill: {colour}; background: {colour} }}\n"
    for name, colour in zip(_CLASS.values(), _COLOURS, strict=True)
)

Series = dict[str, list[list[tuple[float, float]]]]  # Each node has a line for each launcher.


def page(account: Account, title: str) -> str:
    nodes = _nodes(account)
    rows = _words.interruption_rows(account)
    parts = [[f'<i class="{_CLASS[p]}"></i>{p}', *rest] for p, *rest in _words.time_rows(account)]
    shown = [map(escape, row) for row in rows[-_MOST_ROWS:]]
    body = [
        f"<h1>{escape(title)}</h1><p>{escape(_words.headline(account))}. ",
        f"From {_words.clock(account.began)}.</p>",
        _table(["Part", "Time", "Share"], parts),
        *(f"<p>{escape(remark)}</p>" for remark in _words.remarks(account)),
        f"<h2>Timeline</h2>{_timeline(account, nodes)}",
        "<h2>Time for a step</h2>",
        _chart(account, _series(nodes, "step_times"), format_duration),
        "<h2>Memory of each node's workers</h2>",
        _chart(account, _series(nodes, "memory"), format_size),
        f"<h2>Interruptions: {len(rows):,}</h2>",
        f"<p>The last {_MOST_ROWS:,} are shown.</p>" * (len(rows) > _MOST_ROWS),
        _table(["When", "Cost", "Steps redone", "Cause"], shown) if rows else "",
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n" + "\n".join(body) + "</html>\n"
    )


def _nodes(account: Account) -> dict[str, list[Launcher]]:
    """Group the launchers by host. Those that run on one host at the same time get a row each."""
    nodes: dict[str, list[Launcher]] = {}
    for launcher in account.launchers:
        name, count, began = launcher.host, 1, launcher.began + launcher.shift
        while name in nodes and (last := nodes[name][-1]).ended + last.shift > began:
            name = f"{launcher.host} ({(count := count + 1)})"
        nodes.setdefault(name, []).append(launcher)
    return nodes


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _x(account: Account, at: float) -> float:
    return _LEFT + _PLOT * min(max((at - account.began) / (account.wall_s or 1), 0), 1)


def _svg(account: Account, height: int, label: str, shapes: Iterable[str]) -> str:
    ticks = [
        f'<line x1="{x}" x2="{x}" y2="{height + 4}"/><text x="{x}" y="{height + 18}" '
        f'text-anchor="{"end" if n == 5 else "middle"}">'
        f"{format_duration(account.wall_s * n / 5)}</text>"
        for n in range(6)
        for x in [_LEFT + _PLOT * n / 5]
    ]
    box = f'viewBox="0 -8 {_WIDTH} {height + 32}" role="img" aria-label="{label}"'
    return f"<svg {box}>{''.join([*ticks, *shapes])}</svg>"


def _label(text: str, y: float) -> str:
    shown = text if len(text) <= 15 else f"{text[:6]}…{text[-8:]}"
    return f'<text x="{_LEFT - 8}" y="{y:.1f}" text-anchor="end">{escape(shown)}</text>'


def _timeline(account: Account, nodes: dict[str, list[Launcher]]) -> str:
    spans = _coarse(account) if len(account.spans) > _MOST_SPANS else account.spans
    rows = [("whole job", [(account.began, account.ended)])]
    for name, launchers in list(nodes.items())[:_MOST_NODES]:
        rows.append((name, [_time_in_job(each) for each in launchers if each.attempts]))
    shapes = []
    for index, (name, stays) in enumerate(rows):
        shapes.append(_label(name, index * _ROW + 14))
        shapes += [
            f'<rect class="{_CLASS[span.part]}" x="{_x(account, start):.1f}" y="{index * _ROW}" '
            f'width="{max(_x(account, end) - _x(account, start), 0.5):.1f}" height="{_ROW - 4}">'
            f"<title>{span.part}, {format_duration(span.end - span.start)}</title></rect>"
            for came, went in stays[-_MOST_SPANS:]
            for span in spans
            if (start := max(span.start, came)) < (end := min(span.end, went))
        ]
    svg, more = _svg(account, len(rows) * _ROW, "timeline", shapes), len(nodes) - _MOST_NODES
    return f"{svg}<p>And {more} more nodes.</p>" if more > 0 else svg


def _time_in_job(launcher: Launcher) -> tuple[float, float]:
    """Return when a launcher joined the job and when it left. A spare's wait is not included."""
    first = min(launcher.attempts)
    came = launcher.attempts[first].began if first else launcher.began
    return came + launcher.shift, launcher.ended + launcher.shift


def _coarse(account: Account) -> list[Span]:
    """Merge the spans into columns one pixel wide, each showing the part that fills most of it."""
    width_s = account.wall_s / _PLOT
    columns: dict[int, Counter[str]] = defaultdict(Counter)
    for start, end, part in account.spans:
        start, end = (start - account.began) / width_s, (end - account.began) / width_s
        for column in range(int(start), int(end) + 1):
            columns[column][part] += min(end, column + 1) - max(start, column)  # type: ignore[assignment]
    spans = []
    for part, run in groupby(sorted(columns), key=lambda n: columns[n].most_common(1)[0][0]):
        numbers = list(run)
        start, end = (account.began + n * width_s for n in (numbers[0], numbers[0] + len(numbers)))
        spans.append(Span(start, end, part))
    return spans


def _series(nodes: dict[str, list[Launcher]], name: str) -> Series:
    return {
        node: [[(at + each.shift, y) for at, y in getattr(each, name)] for each in launchers]
        for node, launchers in list(nodes.items())[:_MOST_NODES]
    }


def _chart(account: Account, series: Series, spell: Callable[[float], str]) -> str:
    top = max((y for lines in series.values() for line in lines for _, y in line), default=0)
    if top <= 0:
        return "<p>The run has no sample yet.</p>"
    shapes = [
        f"{_label(spell(top * share), y + 4)}"
        f'<line x1="{_LEFT}" x2="{_LEFT + _PLOT}" y1="{y}" y2="{y}"/>'
        for share in (0, 0.5, 1)
        for y in [_CHART * (1 - share)]
    ]
    legend = []
    for index, (node, lines) in enumerate(series.items()):
        colour = _COLOURS[(4 + 2 * index) % len(_COLOURS)]
        legend.append(f'<i style="background: {colour}"></i>{escape(node)}')
        for line in filter(None, lines):
            peaks: dict[int, float] = {}
            for at, value in line:
                x = round(_x(account, at))
                peaks[x] = max(peaks.get(x, 0), value)
            points = [f"{x},{_CHART * (1 - value / top):.1f}" for x, value in peaks.items()]
            width = ' style="stroke-width: 5"' * (len(points) == 1)  # One point is drawn as a dot.
            path = " ".join([*points, points[-1]])
            shapes.append(f'<polyline stroke="{colour}"{width} points="{path}"/>')
    named = f"<p>{' &nbsp; '.join(legend)}</p>" if 1 < len(legend) <= len(_COLOURS) else ""
    return _svg(account, _CHART, "chart", shapes) + named
