"""Live progress, on standard error."""

import importlib
import sys
import time
from typing import TYPE_CHECKING, Any

from rungway import wire
from rungway.common.terminal import escape_controls, print_err
from rungway.launch.formatting import progress_line, standings_table

if TYPE_CHECKING:
    from rich.live import Live

_LINE_SECONDS = 5


def _notebook_display() -> Any:
    """Return IPython's `display` module in a notebook, and None elsewhere."""
    ipython = sys.modules.get("IPython")
    is_notebook = ipython and hasattr(ipython.get_ipython(), "kernel")
    return importlib.import_module("IPython.display") if is_notebook else None


class ProgressDisplay:
    """Redraws a leaderboard on a terminal or in a notebook, and elsewhere prints single lines."""

    def __init__(self) -> None:
        self._live: Live | None = None
        self._notebook = _notebook_display()
        self._cell: Any = None
        self._last = ""
        self._printed_at = 0.0
        self._has_result = False

    def show(self, experiment: wire.Experiment, leaders: list[wire.Standing]) -> None:
        note = experiment["reason"] if experiment["state"] == "running" else experiment["state"]
        line = progress_line(experiment) + (f"; {note}" if note else "")
        if self._notebook or sys.stderr.isatty():
            draw = self._draw_in_notebook if self._notebook else self._draw
            draw(line + (f"\n{standings_table(experiment, leaders)}" if leaders else ""))
            return
        if leaders:
            best = leaders[0]
            line += (
                f"; best {experiment['spec']['metric']} {best['value']:.5g} at step {best['step']}"
            )
        is_first_result = bool(leaders) and not self._has_result
        is_due = time.monotonic() - self._printed_at >= (_LINE_SECONDS if leaders else 1)
        if line != self._last and (is_due or is_first_result):
            print_err(line)
            self._last, self._printed_at, self._has_result = line, time.monotonic(), bool(leaders)

    def _draw_in_notebook(self, text: str) -> None:
        shown = {"text/plain": escape_controls(text)}
        if self._cell is None:
            self._cell = self._notebook.display(shown, raw=True, display_id=True)
        elif text != self._last:
            self._cell.update(shown, raw=True)
        self._last = text

    def _draw(self, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(
            Text(escape_controls(text), no_wrap=True, overflow="ellipsis"), refresh=True
        )

    def close(self) -> None:
        if self._cell:
            self._draw_in_notebook("")
        if self._live:
            self._live.stop()
            self._live = None
