"""Where progress appears: a terminal, a notebook cell or a log file."""

import html
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from ..base.output import on_terminal, say
from ..history.history import History
from ..history.table import html_table, text_row, text_table

LIVE_ROWS = 50
"""While a notebook's table is being updated, it shows only the latest rows."""


class Bar(NamedTuple):
    """A progress bar, which has come from `first` to `done` in `seconds`."""

    title: str
    done: int
    total: int | None
    unit: str
    first: int
    seconds: float
    note: str = ""

    def text(self, width: int) -> str:
        look: dict[str, Any] = {"prefix": self.title, "unit": self.unit, "postfix": self.note}
        return tqdm.format_meter(self.done, self.total or 0, self.seconds, width, initial=self.first, **look)


class TextScreen:
    """Prints a line per epoch, below which a terminal also gets a bar."""

    def __init__(self) -> None:
        self.rows = 0
        self.width = 0  # of the bar on show

    def bar(self, bar: Bar) -> None:
        if on_terminal():
            self.width = shutil.get_terminal_size().columns - 1
            say(bar.text(self.width).ljust(self.width), end="\r")

    def row(self, header: Sequence[str], cells: Sequence[str]) -> None:
        self.close()
        if not self.rows:
            say(text_row(header, header))
        say(text_row(header, cells))
        self.rows += 1

    def graph(self, history: History) -> None:
        """Text has no room for a picture."""

    def close(self) -> None:
        if self.width:
            say(" " * self.width, end="\r")
            self.width = 0


class NotebookScreen:
    """Keeps one output with the table and the bar up to date, with no widget extension."""

    def __init__(self) -> None:
        self.header: Sequence[str] = ()
        self.rows: list[Sequence[str]] = []
        self.outputs: dict[str, Any] = {}

    def bar(self, bar: Bar) -> None:
        text = bar.text(0)
        fill = f'value="{bar.done}" max="{bar.total}"' if bar.total else ""
        self._table(f"<div><progress {fill}></progress> {html.escape(text)}</div>", f"\n{text}")

    def row(self, header: Sequence[str], cells: Sequence[str]) -> None:
        self.header = header
        self.rows.append(cells)
        if len(self.rows) <= LIVE_ROWS:  # beyond that, the bar's next refresh shows it
            self._table("", "")

    def graph(self, history: History) -> None:
        from ..history import plots

        figure, axes = plots.panels(1)
        plots.draw_losses(axes[0], history)
        self._show("graph", figure)

    def close(self) -> None:
        if self.rows or self.outputs:
            self._table("", "", self.rows)

    def _table(self, bar_html: str, bar_text: str, rows: list[Sequence[str]] | None = None) -> None:
        rows = rows or self.rows[-LIVE_ROWS:]
        table, text = (html_table(self.header, rows), text_table(self.header, rows)) if rows else ("", "")
        self._show("table", {"text/html": table + bar_html, "text/plain": text + bar_text}, raw=True)

    def _show(self, name: str, content: Any, **options: Any) -> None:
        from IPython.display import display

        if name in self.outputs:
            self.outputs[name].update(content, **options)
        else:
            self.outputs[name] = display(content, display_id=True, **options)


relay: Callable[..., None] | None = None
"""Set in a worker, whose screen is that of the process that started it."""
_screen: TextScreen | NotebookScreen | None = None


def show(action: str, *args: Any) -> None:
    """Open the screen, or call one of the open screen's methods."""
    global _screen
    if relay:
        relay(action, *args)
    elif action == "open":
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        _screen = (NotebookScreen if hasattr(shell, "kernel") else TextScreen)()
    elif _screen:
        getattr(_screen, action)(*args)
        _screen = None if action == "close" else _screen
