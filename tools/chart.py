"""Draws docs/speed.svg from the README's first table, whose rows are `| what | ratio | peer |`."""

import re
from html import escape
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "docs/speed.svg"

TOP, ROW, LONGEST_BAR, LETTER = 30, 20, 340, 7
# A page does not tell an image its theme, so these have to stand out from both white and black.
INK, BAR = "#747c86", "#3b82d6"


def figures(readme: str) -> tuple[str, list[list[str]]]:
    """The table's first heading, and its rows."""
    table = re.findall(r"(?:^\|.*\n)+", readme, re.MULTILINE)[0].replace("`", "")
    heading, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    return heading[0], rows


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(content, False)}</text>'


def draw(readme: str) -> str:
    title, rows = figures(readme)
    labels = [f"{ratio} of {peer}" for _, ratio, peer in rows]
    ratios = [float(ratio) for _, ratio, _ in rows]
    left = 24 + LETTER * max(len(what) for what, _, _ in rows)
    unit, bottom = LONGEST_BAR / max(1, *ratios), TOP + ROW * len(rows)
    parts, width = [text(left - 8, TOP - 12, title, "end")], 0
    for number, ((what, _, _), ratio, label) in enumerate(zip(rows, ratios, labels, strict=True)):
        y, end = TOP + ROW * number, left + unit * max(ratio, 1) + 8
        width = max(width, round(end + LETTER * len(label)) + 16)
        parts += [
            text(left - 8, y + 12, what, "end"),
            f'<rect x="{left}" y="{y}" width="{unit * ratio:.0f}" height="14" fill="{BAR}"/>',
            text(end, y + 12, label),
        ]
    parts += [
        f'<path d="M{left + unit:.0f} {TOP - 7}V{bottom}" stroke="#e8830c" stroke-width="2"/>',
        text(left + unit, TOP - 12, "1: as fast as the peer", "middle"),
    ]
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom}" '
        f'viewBox="0 0 {width} {bottom}" font-family="sans-serif" font-size="13" fill="{INK}">'
    )
    return "\n".join([start, *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw((ROOT / "README.md").read_text()))
