"""Live progress, on standard error."""

import sys
import time
from typing import TYPE_CHECKING

from rungway import wire
from rungway.service.cli.text import inert, progress, standings, tell

if TYPE_CHECKING:
    from rich.live import Live

_LINE_SECONDS = 5


class Progress:
    """A redrawn leaderboard on a terminal; elsewhere, a line now and then."""

    def __init__(self) -> None:
        self._live: Live | None = None
        self._last = ""
        self._told_at = 0.0
        self._has_result = False

    def show(self, experiment: wire.Experiment, leaders: list[wire.Standing]) -> None:
        note = experiment["reason"] if experiment["state"] == "running" else experiment["state"]
        line = progress(experiment) + (f"; {note}" if note else "")
        if sys.stderr.isatty():
            self._draw(line + (f"\n{standings(experiment, leaders)}" if leaders else ""))
            return
        if leaders:
            best = leaders[0]
            line += (
                f"; best {experiment['spec']['metric']} {best['value']:.5g} at step {best['step']}"
            )
        is_first_result = bool(leaders) and not self._has_result
        is_due = time.monotonic() - self._told_at >= (_LINE_SECONDS if leaders else 1)
        if line != self._last and (is_due or is_first_result):
            tell(line)
            self._last, self._told_at, self._has_result = line, time.monotonic(), bool(leaders)

    def _draw(self, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(Text(inert(text), no_wrap=True, overflow="ellipsis"), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
