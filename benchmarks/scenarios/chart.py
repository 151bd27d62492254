"""Render the output of `compare --json` as an SVG chart of throughput relative to the peers."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.harness.ratios import FEATURE_PEERS, Ratio

PEER_LABELS = {
    "mercurius": "Mercurius",
    "mercurius-cache": "Mercurius with a cache",
    "postgraphile": "PostGraphile",
    "postgraphile-secured": "secured PostGraphile",
    "strawberry": "Strawberry",
}
SERIES_COLORS = {
    "repeated": "#2f81f7",
    "first time": "#c9821a",
    "against a caching or secured peer": "#8957e5",
}
# Legible on light and dark backgrounds, because an <img> cannot detect the page's theme.
TEXT_COLOR = "#768390"
WIDTH = 720
LEFT_MARGIN = 90
RIGHT_MARGIN = 260
TOP_MARGIN = 84
BAR_HEIGHT = 18
BAR_GAP = 2
WORKLOAD_GAP = 12
# The origin of the logarithmic scale.
MIN_RATIO = 0.1


def render_chart(report: dict[str, Any]) -> str:
    ratios: list[Ratio] = [row for row in report.get("ratios", []) if row["peer"] in PEER_LABELS]
    if not ratios:
        sys.exit("The report has no `ratios`. Run `compare` with salesgraph and at least one peer.")
    max_ratio = max(1, *(row["ratio"] for row in ratios))
    pixels_per_unit = (WIDTH - LEFT_MARGIN - RIGHT_MARGIN) / scale_ratio(max_ratio)
    bars = []
    bottom = TOP_MARGIN
    for workload, rows in groupby(ratios, key=lambda row: row["workload"]):
        bars.append(render_text(8, bottom + 14, workload, 'font-size="15" font-weight="600"'))
        for row in rows:
            peer_rate = report["workloads"][workload][row["peer"]]["rate"]
            bars += render_bar(row, peer_rate, bottom, pixels_per_unit)
            bottom += BAR_HEIGHT + BAR_GAP
        bottom += WORKLOAD_GAP
    title = f"Requests per second, as a multiple of a peer's ({report['records']:,} records)"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" '
            f'width="{WIDTH}" role="img" '
            f'font-family="system-ui, sans-serif" font-size="13" fill="{TEXT_COLOR}">',
            f"<title>{title}</title>",
            render_text(8, 24, title, 'font-size="16" font-weight="600"'),
            *render_legend(ratios),
            *bars,
            *render_parity_line(LEFT_MARGIN + scale_ratio(1) * pixels_per_unit, bottom),
            "</svg>\n",
        ]
    )


def scale_ratio(ratio: float) -> float:
    return math.log(max(ratio, MIN_RATIO) / MIN_RATIO)


def get_series(row: Ratio) -> str:
    if row["peer"] in FEATURE_PEERS:
        return "against a caching or secured peer"
    is_first_time = row["server"] == "no-response-cache" or row["workload"] == "Update"
    return "first time" if is_first_time else "repeated"


def render_legend(ratios: list[Ratio]) -> Iterator[str]:
    used_series = {get_series(row) for row in ratios}
    for index, label in enumerate(label for label in SERIES_COLORS if label in used_series):
        yield render_rectangle(LEFT_MARGIN + 120 * index, 44, 12, 12, SERIES_COLORS[label])
        yield render_text(LEFT_MARGIN + 120 * index + 18, 55, label)


def render_bar(row: Ratio, peer_rate: float, top: int, pixels_per_unit: float) -> Iterator[str]:
    ratio = row["ratio"]
    color = SERIES_COLORS[get_series(row)]
    yield render_rectangle(
        LEFT_MARGIN, top, scale_ratio(ratio) * pixels_per_unit, BAR_HEIGHT, color
    )
    # Right of the parity line, so that the line never crosses the label.
    yield render_text(
        LEFT_MARGIN + scale_ratio(max(ratio, 1)) * pixels_per_unit + 6,
        top + 14,
        f'<tspan font-weight="600">{ratio:.2f}×</tspan> '
        f"{PEER_LABELS[row['peer']]}, {peer_rate:,.0f}/s",
    )


def render_parity_line(x: float, bottom: int) -> Iterator[str]:
    path = f"M{x:.1f} {TOP_MARGIN - 10}V{bottom}"
    yield f'<path d="{path}" stroke="{TEXT_COLOR}" stroke-dasharray="4 3"/>'
    yield render_text(x, bottom + 16, "the peer (logarithmic scale)", 'text-anchor="middle"')


def render_text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{content}</text>'


def render_rectangle(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{color}"/>'


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("report", type=Path, help="the file that `compare --json` wrote")
    parser.add_argument("svg", type=Path, help="the output file")


def run_scenario(options: Namespace) -> None:
    report = json.loads(options.report.read_text())
    options.svg.write_text(render_chart(report), encoding="utf-8")
