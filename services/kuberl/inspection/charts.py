"""Charts as SVG text, so that the report needs no library to show them."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]

COLOURS = (
    "#2563eb",
    "#ea580c",
    "#16a34a",
    "#9333ea",
    "#dc2626",
    "#0891b2",
    "#ca8a04",
    "#db2777",
    "#6b7280",
    "#84cc16",
    "#92400e",
    "#93c5fd",
    "#fdba74",
    "#6ee7b7",
    "#d8b4fe",
    "#fda4af",
    "#1e3a8a",
    "#fde047",
    "#115e59",
    "#d1d5db",
)
_WIDTH = 460
_HEIGHT = 230
_LEFT = 52
_TOP = 10
_RIGHT = 14
_BOTTOM = 22
_MOST_POINTS = 400
# Several noisy lines hide one another unless they are smoother.
_MOST_OVERLAID_POINTS = 100
_LEGEND_ROW = 16


def ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round numbers that span the range."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        low, high = min(low, 0), max(high, 0) or float(low == 0)
    scale = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(next(scale * each for each in (1, 2, 5, 10) if scale * each * 6 >= high - low), whole)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def thinned(points: Points, most: int = _MOST_POINTS) -> Points:
    """Means over runs of steps, for a long run."""
    size = math.ceil(len(points) / most) or 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], statistics.fmean(value for _, value in run)) for run in runs]


def chart(title: str, series: Mapping[str, Points], *, stacked: bool = False, overlaid: bool = False) -> str:
    """By step. Stacked series all have the same steps. Overlaid ones are runs, whose legend is the page's."""
    most = _MOST_OVERLAID_POINTS if overlaid else _MOST_POINTS
    drawn = {name: thinned(points, most) for name, points in list(series.items())[: len(COLOURS)]}
    if stacked:
        totals = [0.0] * len(next(iter(drawn.values())))
        for name, points in drawn.items():
            totals = [total + value for total, (_, value) in zip(totals, points, strict=True)]
            drawn[name] = [(step, total) for (step, _), total in zip(points, totals, strict=True)]
    steps, values = zip(*(point for points in drawn.values() for point in points), strict=True)
    across = ticks(min(steps), max(steps), whole=True)
    up = ticks(0 if stacked else min(values), max(values))

    def x(step: float) -> float:
        return round(_LEFT + (step - across[0]) / (across[-1] - across[0]) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [f'<path d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}" stroke="#8884"/>' for value in up]
    parts += [f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.6g}</text>' for value in up]
    parts += [f'<text x="{x(step)}" y="{_HEIGHT - 6}" text-anchor="middle">{step:.0f}</text>' for step in across]
    for index, (name, points) in reversed(list(enumerate(drawn.items()))):
        colour = COLOURS[index]
        line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        if stacked and len(points) > 1:
            parts.append(
                f'<polygon points="{x(points[0][0])},{y(0)} {line} {x(points[-1][0])},{y(0)}" fill="{colour}"/>'
            )
            continue
        is_sparse = not overlaid and len(points) < len(set(steps)) / 2  # most steps were not measured
        dashes = ' stroke-dasharray="4"' if is_sparse else ""
        parts.append(f'<g data-series="{index}"><title>{escape(name)}</title>')
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.6"{dashes}/>')
        for step, value in points if len(points) <= (12 if overlaid else 60) else ():
            tip = f"<title>{escape(name)}, step {step:.0f}: {value:.4g}</title>"
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="2.6" fill="{colour}">{tip}</circle>')
        parts.append("</g>")
    legend = [] if overlaid else list(_legend(list(drawn)))
    height = legend[-1][0] + 6 if legend else _HEIGHT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="11" fill="#777">'
        f"{''.join(parts)}{''.join(entry for _, entry in legend)}</svg>"
    )


def _legend(names: Sequence[str]) -> Iterator[tuple[int, str]]:
    left, top = _LEFT, _HEIGHT + 12
    for colour, name in zip(COLOURS, (name[:50] for name in names), strict=False):
        if left + (width := 26 + 6 * len(name)) > _WIDTH:
            left, top = _LEFT, top + _LEGEND_ROW
        swatch = f'<rect x="{left}" y="{top - 9}" width="10" height="10" rx="2" fill="{colour}"/>'
        yield top, f'{swatch}<text x="{left + 14}" y="{top}">{escape(name)}</text>'
        left += width
