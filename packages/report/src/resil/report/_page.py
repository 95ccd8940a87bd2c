"""Draw an account as one HTML page, with inline SVG. It runs no script and fetches nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby, pairwise

from resil.core.text import format_duration, format_size
from resil.report import _words
from resil.report._account import PARTS, REDONE, SNAPSHOTS, TRAINING, Account, Leg, Span
from resil.report._charts import COLOURS, PLOT, Axis, Line, chart, label, styled, svg
from resil.report._reading import Launcher
from resil.report._run import ReportedRun

_ROW = 24
_MOST_SPANS = 2000
_MOST_NODES = 64
_MOST_ROWS = 1000
_MOST_STORIES = 50
_MOST_CHARTS = 40
# The timeline cannot place snapshots, and draws them as a part of training.
_COLOUR = dict(zip((part for part in PARTS if part != SNAPSHOTS), COLOURS, strict=True))
_COLOUR[SNAPSHOTS] = _COLOUR[TRAINING]
_CLASS = {part: f"p{index}" for index, part in enumerate(PARTS)}
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; margin-bottom: 0 } h2 { font-size: 1.1em; margin: 1.6em 0 .4em }
p, td, pre { overflow-wrap: anywhere }
table { border-collapse: collapse } th, td { padding: .2em 1.4em .2em 0; text-align: left }
tr + tr { border-top: 1px solid #8884 } td:not(:last-child) { white-space: nowrap }
svg { width: 100%; font-size: 12px } text { fill: currentColor } line { stroke: #8886 }
polyline { fill: none; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round }
pre { background: #8881; padding: .8em; white-space: pre-wrap; font-size: 13px }
details { margin: .4em 0 } div { overflow-x: auto }
span { margin-right: 1.2em; display: inline-block }
.mark { fill: #d55e00; opacity: .5 }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
""" + "".join(
    f".{_CLASS[part]} {{ fill: {colour}; background: {colour} }}\n"
    for part, colour in _COLOUR.items()
)


def page(run: ReportedRun) -> str:
    account = run.account
    assert account
    nodes, axis = _nodes(account), Axis(account.began, account.ended)
    rows = _words.interruption_rows(account)
    parts = [[f'<i class="{_CLASS[p]}"></i>{p}', *rest] for p, *rest in _words.time_rows(account)]
    shown = [map(escape, row) for row in rows[-_MOST_ROWS:]]
    marks = [
        (interruption.at, f"{_words.clock(interruption.at)}: {interruption.cause}")
        for interruption in account.interruptions
    ]
    earlier = [
        interruption
        for interruption in account.interruptions
        if interruption.failure and interruption is not account.fatal
    ]
    began = f"It began at {_words.clock(account.began)}."
    body = [
        f"<p>{escape(' '.join([f'{_words.headline(account)}.', began, *_words.facts(run)]))}</p>",
        f"<pre>{escape(_words.failure_story(account.fatal))}</pre>" if account.fatal else "",
        _table(["Part", "Time", "Share"], parts),
        *(f"<p>{escape(cost)}</p>" for cost in _words.costs(account)),
        *(f"<p>{escape(remark)}</p>" for remark in _words.remarks(account)),
        f"<h2>Timeline</h2>{_timeline(account, axis, nodes)}",
        "<p>Snapshots are drawn as a part of training.</p>" if account.snapshots else "",
        "<p>In the charts, an upright line marks an interruption.</p>" if marks else "",
        chart("Steps", axis, _step_lines(account.legs), "{:,.0f}".format, marks),
    ]
    for name in (names := _words.metric_names([run]))[:_MOST_CHARTS]:
        line = Line(name, [(point.time, point.value) for point in run.metrics[name]], *styled(0))
        body.append(chart(name, axis, [line], "{:.4g}".format, marks, from_zero=False))
    body += [
        _left_out(names),
        chart("Time for a step", axis, _node_lines(nodes, "step_times"), format_duration, marks),
        chart(
            "Memory of each node's workers", axis, _node_lines(nodes, "memory"), format_size, marks
        ),
        f"<h2>Interruptions: {len(rows):,}</h2>",
        f"<p>The last {_MOST_ROWS:,} are shown.</p>" if len(rows) > _MOST_ROWS else "",
        _table(["When", "After step", "Cost", "Steps redone", "Cause"], shown) if rows else "",
        *(
            _folded(
                f"{_words.clock(interruption.at)}: {interruption.cause}",
                _words.failure_story(interruption),
            )
            for interruption in earlier[-_MOST_STORIES:]
        ),
    ]
    if origin := run.provenance:
        versions = "\n".join(f"{name}=={version}" for name, version in origin.packages.items())
        body += ["<h2>Versions</h2>", _folded(f"Python {origin.python} and its packages", versions)]
    return _document(run.title, body)


def comparison(runs: Sequence[ReportedRun]) -> str:
    """The runs have different clocks, so these charts go by the step."""
    header, rows = _words.comparison_rows(runs)
    header = [cell.capitalize() if cell.isupper() else cell for cell in header]
    body = [_table(list(map(escape, header[:-1])), (map(escape, row[:-1]) for row in rows))]
    for run, (*_, cause) in zip(runs, rows, strict=True):
        if run.account and run.account.fatal:
            body.append(_folded(f"{run.title}: {cause}", _words.failure_story(run.account.fatal)))
        elif cause:
            body.append(f"<p>{escape(f'{run.title}: {cause}')}</p>")
    for name in (names := _words.metric_names(runs))[:_MOST_CHARTS]:
        lines = [
            Line(
                run.title,
                [(point.step, point.value) for point in run.metrics[name]],
                *styled(index),
            )
            for index, run in enumerate(runs)
            if name in run.metrics
        ]
        first, last = (
            ends(line.points[at][0] for line in lines) for ends, at in ((min, 0), (max, -1))
        )
        axis = Axis(first, last, is_clock=False)
        body.append(chart(name, axis, lines, "{:.4g}".format, from_zero=False))
    return _document(
        f"{len(runs)} runs" if len(runs) > 1 else runs[0].title, [*body, _left_out(names)]
    )


def _document(title: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n<h1>{escape(title)}</h1>"
        + "\n".join(body)
        + "</html>\n"
    )


def _folded(summary: str, text: str) -> str:
    return f"<details><summary>{escape(summary)}</summary><pre>{escape(text)}</pre></details>"


def _left_out(names: Sequence[str]) -> str:
    more = len(names) - _MOST_CHARTS
    return f"<p>{more:,} more metrics are not drawn.</p>" if more > 0 else ""


def _step_lines(legs: Sequence[Leg]) -> list[Line]:
    lines = []
    for points, kept_until in legs[-_MOST_SPANS:]:
        turn = [
            (t0 + (t1 - t0) * (kept_until - s0) / (s1 - s0), kept_until)
            for (t0, s0), (t1, s1) in pairwise(points)
            if s0 <= kept_until < s1
        ][:1]
        kept = [point for point in points if point[1] <= kept_until]
        lines.append(Line("steps that stand", [*kept, *turn], _COLOUR[TRAINING]))
        if redone := [point for point in points if point[1] > kept_until]:
            lines.append(Line("steps that were redone", [*turn, *redone], _COLOUR[REDONE]))
    return lines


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
    return f"<div><table><tr>{head}</tr>{body}</table></div>"


def _timeline(account: Account, axis: Axis, nodes: dict[str, list[Launcher]]) -> str:
    spans = _coarse(account) if len(account.spans) > _MOST_SPANS else account.spans
    rows = [("whole job", [(account.began, account.ended)])]
    for name, launchers in list(nodes.items())[:_MOST_NODES]:
        rows.append((name, [_time_in_job(launcher) for launcher in launchers if launcher.attempts]))
    shapes = []
    for index, (name, stays) in enumerate(rows):
        shapes.append(label(name, index * _ROW + 14))
        shapes += [
            f'<rect class="{_CLASS[span.part]}" x="{axis.x(start):.1f}" y="{index * _ROW}" '
            f'width="{max(axis.x(end) - axis.x(start), 0.5):.1f}" height="{_ROW - 4}">'
            f"<title>{span.part}, {format_duration(span.end - span.start)}</title></rect>"
            for came, went in stays[-_MOST_SPANS:]
            for span in spans
            if (start := max(span.start, came)) < (end := min(span.end, went))
        ]
    drawn = svg(axis, len(rows) * _ROW, "timeline", shapes)
    more = len(nodes) - _MOST_NODES
    return f"{drawn}<p>And {more} more nodes.</p>" if more > 0 else drawn


def _time_in_job(launcher: Launcher) -> tuple[float, float]:
    """Return when a launcher joined the job and when it left. A spare's wait is not included."""
    first = min(launcher.attempts)
    came = launcher.attempts[first].began if first else launcher.began
    return came + launcher.shift, launcher.ended + launcher.shift


def _coarse(account: Account) -> list[Span]:
    """Merge the spans into columns one pixel wide, each showing the part that fills most of it."""
    width_s = account.wall_s / PLOT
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


def _node_lines(nodes: dict[str, list[Launcher]], name: str) -> list[Line]:
    return [
        Line(node, [(at + launcher.shift, y) for at, y in getattr(launcher, name)], *styled(index))
        for index, (node, launchers) in enumerate(list(nodes.items())[:_MOST_NODES])
        for launcher in launchers
    ]
