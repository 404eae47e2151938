"""Rows of figures as plain text or HTML."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence


def cells(row: Iterable[float]) -> list[str]:
    """A row's epoch or step, its scores and its seconds, as text."""
    epoch, *scores, seconds = row
    return [f"{epoch:.0f}", *map(score_text, scores), duration_text(seconds)]


def shortened(text: str, width: int = 28) -> str:
    """`text` without its middle, if it is longer than `width`."""
    return text if len(text) <= width else f"{text[: width // 2 - 3]}...{text[-width // 2 :]}"


def score_text(value: float) -> str:
    """A loss or metric, in a width that varies little."""
    if math.isnan(value):
        return "-"
    return f"{value:.6f}" if value == 0 or 1e-4 <= abs(value) < 1e4 else f"{value:.3e}"


def duration_text(seconds: float) -> str:
    """Seconds, or minutes and seconds."""
    if math.isnan(seconds):
        return "-"
    if seconds < 60:
        return f"{seconds:.2f}s"
    minutes, rest = divmod(seconds // 1, 60)
    return f"{minutes:.0f}:{rest:02.0f}"


def text_row(header: Sequence[str], row: Sequence[str]) -> str:
    """One line, in columns that depend on the header alone, so that lines can be printed as they come."""
    widths = [7 if header[0] == "step" else 5, *(max(len(name), 10) for name in header[1:-1]), 7]
    return "  ".join(cell.rjust(width) for cell, width in zip(row, widths))


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The header and all rows."""
    return "\n".join(text_row(header, row) for row in [header, *rows])


def aligned_table(columns: Mapping[str, Sequence[str]]) -> str:
    """Columns as wide as their content, the first aligned to the left."""
    padded = []
    for index, (name, texts) in enumerate(columns.items()):
        width = max(map(len, [name, *texts]))
        padded.append([text.rjust(width) if index else text.ljust(width) for text in (name, *texts)])
    return "\n".join("  ".join(line) for line in zip(*padded))


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The same for a notebook. The classes keep MathJax away from names with dollar signs."""

    def line(tag: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><thead>{line("th", header)}</thead><tbody>{body}</tbody></table>'
    )
