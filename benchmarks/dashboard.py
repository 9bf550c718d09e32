"""How soon the dashboard draws 10,000 trials, beside optuna-dashboard on the same trials.

Usage: python benchmarks/dashboard.py [alone]
`alone` leaves out the peer, which takes ten minutes.
"""

import contextlib
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from contenders import scratch
from figures import print_table

import rungway
from rungway.interop.exporting import study

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from chromium import chromium
from live import eventually
from postgres import free_port
from rehearsal import TOKEN, Rehearsal

TRIALS, RUNS, PEER_RUNS = 10_000, 7, 3
SPACE = {
    "lr": {"type": "float", "low": 1e-5, "high": 1, "log": True},
    "decay": {"type": "float", "low": 1e-6, "high": 1e-2, "log": True},
    "dropout": {"type": "float", "low": 0, "high": 0.5},
    "width": {"type": "int", "low": 32, "high": 512},
    "depth": {"type": "int", "low": 1, "high": 6},
    "optimizer": {"type": "choice", "values": ["sgd", "adam", "adamw"]},
}
# The page's own clock, from the start of the navigation until a frame with the element is painted.
_PAINTED = """
window.painted = {};
new MutationObserver(() => {
  for (const selector of SELECTORS) {
    if (selector in painted || !document.querySelector(selector)) continue;
    painted[selector] = null;
    requestAnimationFrame(() => setTimeout(() => (painted[selector] = performance.now())));
  }
}).observe(document, { childList: true, subtree: true });
"""
TABLE, PLOTLY = "tbody tr", ".js-plotly-plot .trace, .js-plotly-plot canvas"
CHART = f".progress path, {PLOTLY}"


def loss(params: dict[str, Any], step: int) -> float:
    return (math.log10(params["lr"]) + 2.5) ** 2 / 9 + params["dropout"] / 4 + 1 / step


@contextlib.contextmanager
def peer_on(database: Path) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    program = Path(sys.executable).with_name("optuna-dashboard")
    process = subprocess.Popen(
        [program, f"sqlite:///{database}", f"--port={port}", "--quiet"], stderr=subprocess.DEVNULL
    )

    def answers() -> bool:
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/api/studies", trust_env=False).is_success
        return False

    try:
        eventually(answers)
        yield f"{url}/dashboard/studies/1"
    finally:
        process.terminate()


def seconds_to(browser: Any, url: str, selectors: list[str]) -> list[float]:
    """In a new profile, so with nothing cached."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.add_init_script(_PAINTED.replace("SELECTORS", json.dumps(selectors)))
        time.sleep(1)  # The browser is still starting the page's process.
        page.goto(url, wait_until="commit")
        done = "wanted => wanted.every(selector => window.painted?.[selector])"
        page.wait_for_function(done, arg=selectors, polling=250, timeout=300_000)
        painted = page.evaluate("painted")
    return [painted[selector] / 1000 for selector in selectors]


def spread(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    with scratch() as folder, contextlib.closing(Rehearsal(folder)) as service:
        id = service.finished(loss, space=SPACE, max_steps=27, limits={"trials": TRIALS})
        client = rungway.Client(service.url, TOKEN)
        link = client.dashboard_link(id)
        tab = {name: link.replace("?", f"/{name}?") for name in ("curves", "parameters")}
        with chromium() as browser, contextlib.ExitStack() as cleanup:
            views = {
                "Rungway's first view": (link, [TABLE, CHART]),
                "Rungway's curves": (tab["curves"], [TABLE, CHART, PLOTLY]),
                "Rungway's parameters": (tab["parameters"], [TABLE, CHART]),
            }
            peer = None
            if "alone" not in sys.argv:
                study.write(client, client.experiment(id), folder / "study.db")
                peer = cleanup.enter_context(peer_on(folder / "study.db"))
                views["optuna-dashboard's first view"] = (peer, [CHART])
            rows = []
            for name, (url, selectors) in views.items():
                count = PEER_RUNS if url == peer else RUNS
                runs = [seconds_to(browser, url, selectors) for _ in range(count)]
                cells = dict(zip(selectors, map(spread, zip(*runs, strict=True)), strict=True))
                rows.append([name, *(cells.get(each, "") for each in (TABLE, CHART, PLOTLY))])
    header = ["View", "Its table", "Its chart", "That chart can be zoomed"]
    print_table(f"Seconds to draw {TRIALS:,} trials", header, rows)


if __name__ == "__main__":
    main()
