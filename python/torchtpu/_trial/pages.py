"""Self-contained HTML. Each function escapes the text that it is given."""

import bisect
import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torchtpu._trial import words

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #8882; --good: #1a8a4a; --bad: #d1403a;
  --open: #b97a00; --first: #3474d4; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
.verdict { border-left: .35rem solid; background: var(--faint); padding: .6rem 1rem; }
.good { border-color: var(--good); } .bad { border-color: var(--bad); }
.open { border-color: var(--open); }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0; min-width: 4.5rem;
  border-bottom: 1px solid var(--line); }
.wide { overflow-x: auto; } td:first-child { white-space: pre-wrap; }
table.figures { font-size: 13px; overflow-wrap: normal; }
table.figures td { white-space: nowrap; min-width: 0; }
.bars { display: grid; grid-template-columns: minmax(0, 2fr) 3fr auto; gap: .3rem .8rem;
  align-items: center; }
.track { background: var(--faint); height: .9rem; }
.bar { background: var(--first); height: 100%; min-width: 1px; }
.bar.over { background: var(--bad); }
svg { width: 100%; font-size: 12px; } svg text { fill: currentColor; }
polyline { fill: none; stroke-width: 2; } .axis { stroke: var(--line); }
"""
_COLOURS = ("#3474d4", "#d9730d", "#1a8a4a", "#a04fc9", "#c2417a")
_DASHES = ("none", "8 4", "2 4", "10 3 2 3", "4 2")


def document(title: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>\n"
        f"<body>{tag('h1', title)}\n{''.join(parts)}</body></html>\n"
    )


def tag(name: str, text: str, classes: str = "") -> str:
    return f'<{name} class="{classes}">{html.escape(text)}</{name}>'


def section(title: str, content: str) -> str:
    return f"{tag('h2', title)}{content}\n" if content else ""


def items(texts: Sequence[str]) -> str:
    return f"<ul>{''.join(tag('li', text) for text in texts)}</ul>" if texts else ""


def table(rows: Sequence[Sequence[str]], classes: str = "") -> str:
    """The first row is the header. Gives nothing if there is no other."""
    cells = (("".join(tag("td" if i else "th", x) for x in row)) for i, row in enumerate(rows))
    content = "".join(f"<tr>{row}</tr>" for row in cells)
    return f'<div class="wide"><table class="{classes}">{content}</table></div>' if rows[1:] else ""


def bars(rows: Sequence[tuple[str, float, str]]) -> str:
    """Each row has a label, the fraction of the track that it fills, and a caption."""
    drawn = (
        f'{tag("span", label)}<div class="track"><div class="bar{" over" * (part > 1)}" '
        f'style="width:{min(part, 1):.1%}"></div></div>{tag("span", caption)}'
        for label, part, caption in rows
    )
    return f'<div class="bars">{"".join(drawn)}</div>' if rows else ""


def curves(series: Mapping[str, Sequence[float | None]]) -> str:
    """Values by step. None leaves a step out."""
    points = {
        name: [(i, y) for i, y in enumerate(ys) if y is not None] for name, ys in series.items()
    }
    values = [y for each in points.values() for _, y in each]
    last = max(map(len, series.values()), default=0) - 1
    if not values or last < 1:
        return ""
    low, high = min(values), max(values)
    parts = ['<path class="axis" fill="none" d="M70 10V190H690"/>']
    for x, y, anchor, label in (
        (62, 14, "end", f"{high:.4g}"),
        (62, 194, "end", f"{low:.4g}"),
        (70, 208, "start", "step 1"),
        (690, 208, "end", f"step {last + 1}"),
    ):
        parts.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{label}</text>')
    for row, (name, each) in enumerate(points.items()):
        path = " ".join(
            f"{70 + 620 * i / last:.1f},{190 - 180 * (y - low) / (high - low or 1):.1f}"
            for i, y in each
        )
        pen, height = f'stroke="{_COLOURS[row]}" stroke-dasharray="{_DASHES[row]}"', 20 + 20 * row
        parts.append(
            f'<polyline {pen} points="{path}"/><polyline {pen} points="705,{height} 735,{height}"/>'
            f'<text x="742" y="{height + 4}">{html.escape(name)}</text>'
        )
    return f'<svg viewBox="0 0 880 215" role="img">{"".join(parts)}</svg>'


class Point(NamedTuple):
    x: float
    y: float
    lowest: float  # the range of y
    highest: float
    label: str


class _LogAxis:
    """Has a few marks at round numbers, or at powers of two."""

    def __init__(self, values: Sequence[float], start: float, end: float, base: int) -> None:
        powers = range(
            math.floor(math.log(min(values), base)), math.ceil(math.log(max(values), base)) + 2
        )
        leads = (1, 2, 5) if base == 10 and len(powers) <= 4 else (1,)
        marks = [lead * float(base) ** power for power in powers for lead in leads]
        first = max(0, bisect.bisect(marks, min(values)) - 1)
        marks = marks[first : max(first + 1, bisect.bisect_left(marks, max(values))) + 1]
        self.marks = marks[:: math.ceil(len(marks) / 13)]
        self._low, self._span = math.log2(marks[0]), math.log2(marks[-1] / marks[0])
        self._start, self._length = start, end - start

    def __call__(self, value: float) -> float:
        return round(self._start + self._length * (math.log2(value) - self._low) / self._span, 1)


def logarithmic_plot(series: Mapping[str, Sequence[Point]], x_title: str, title: str) -> str:
    points = [point for each in series.values() for point in each]
    if not points:
        return ""
    across = _LogAxis([point.x for point in points], 100, 740, base=2)
    up = _LogAxis([y for point in points for y in (point.lowest, point.highest)], 250, 10, base=10)
    parts = [f'<text x="420" y="288" text-anchor="middle">{html.escape(x_title)}</text>']
    for x in across.marks:
        parts.append(f'<text x="{across(x)}" y="270" text-anchor="middle">{words.number(x)}</text>')
    for y in up.marks:
        parts.append(
            f'<path class="axis" d="M100 {up(y)}H740"/>'
            f'<text x="88" y="{up(y) + 4}" text-anchor="end">{words.number(y)}</text>'
        )
    for row, (name, each) in enumerate(series.items()):
        colour, height = _COLOURS[row], 20 + 20 * row
        pen = f'stroke="{colour}" stroke-dasharray="{_DASHES[row]}"'
        path = " ".join(f"{across(point.x)},{up(point.y)}" for point in each)
        parts.append(
            f'<polyline {pen} points="{path}"/><polyline {pen} points="765,{height} 795,{height}"/>'
            f'<text x="802" y="{height + 4}">{html.escape(name)}</text>'
        )
        parts.extend(
            f'<path stroke="{colour}" d="M{across(x)} {up(lowest)}V{up(highest)}"/>'
            f'<circle cx="{across(x)}" cy="{up(y)}" r="4" fill="{colour}">'
            f"<title>{html.escape(label)}</title></circle>"
            for x, y, lowest, highest, label in each
        )
    label = html.escape(title)
    return f'<svg viewBox="0 0 880 295" role="img" aria-label="{label}">{"".join(parts)}</svg>'
