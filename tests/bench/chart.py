"""Draws the ratios as an SVG."""

from __future__ import annotations

import math

LEFT, ROW, UNIT = 100, 34, 85
COLOURS = {"wall time": "#1f6fb2", "CPU time": "#e0922f"}


def draw(ratios: dict[str, tuple[float, float]]) -> str:
    def x(ratio: float) -> float:
        return LEFT + UNIT * math.log2(max(ratio, 1))

    height, width = 70 + ROW * len(ratios), LEFT + UNIT * 7 + 20
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    parts.append('<text x="10" y="18" font-weight="bold">Times as fast as the built-in subscriber</text>')
    for place, (name, colour) in enumerate(COLOURS.items()):
        parts.append(f'<text x="{width - 180 + 80 * place}" y="18" fill="{colour}">■ {name}</text>')
    for tick in (1, 2, 4, 8, 16, 32, 64):
        parts.append(f'<path d="M{x(tick)} 30V{height - 30}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{height - 14}" text-anchor="middle">{tick}×</text>')
    for row, (name, pair) in enumerate(ratios.items()):
        top = 36 + ROW * row
        parts.append(f'<text x="{LEFT - 8}" y="{top + 17}" text-anchor="end">{name}</text>')
        for place, (ratio, colour) in enumerate(zip(pair, COLOURS.values(), strict=True)):
            y = top + 13 * place
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{x(ratio) - LEFT:.0f}" height="12" fill="{colour}"/>')
            parts.append(f'<text x="{x(ratio) + 4:.0f}" y="{y + 10}">{ratio:.1f}</text>')
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">'
    return "\n".join([start, *parts, "</svg>\n"])
