"""The commands that keep a service with workers up: `run`, `dashboard`, and any with `--wait`."""

import contextlib
import signal
from collections.abc import Callable
from pathlib import Path

from rungway import wire
from rungway.cli.errors import FAILED, INTERRUPTED
from rungway.client import Client
from rungway.common import frozen_tensors
from rungway.common.terminal import print_err, print_json, print_out
from rungway.launch.embedded import ServiceLauncher
from rungway.launch.formatting import leaderboard_text, summary_lines
from rungway.launch.start import Start, start_or_resume
from rungway.launch.watcher import ExperimentWatcher, watching


def run(path: Path, as_json: bool, new: bool) -> None:
    from rungway.cli.specs import prepare

    submission = prepare(path)
    start = start_or_resume(submission, new, new_option="--new", may_ask=True)
    watch(start, as_json, submission.warnings)


def dashboard() -> None:
    interrupt_on_signals()
    with contextlib.closing(ServiceLauncher()) as service, contextlib.suppress(KeyboardInterrupt):
        print_out(ExperimentWatcher(service).call(Client.dashboard_link))
        if service.is_embedded:
            print_err("The service stays up until Ctrl-C.")
            while True:
                signal.pause()


def interrupt_on_signals() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, unless SIGHUP is ignored, as it is under nohup."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def watch(
    start: Start, as_json: bool, warnings: Callable[[bool], list[str]] = lambda _: []
) -> None:
    """Start an experiment, show its progress and its outcome, and exit non-zero if unfinished."""
    interrupt_on_signals()
    with watching(warnings) as watcher:
        try:
            experiment = watcher.watch(start)
        except KeyboardInterrupt:
            raise SystemExit(INTERRUPTED) from None
        watcher.call(lambda client: _print_outcome(client, experiment, as_json))
    if experiment["state"] != "finished":
        raise SystemExit(FAILED)


def _print_outcome(client: Client, experiment: wire.Experiment, as_json: bool) -> None:
    notes = "\n".join(summary_lines(client, experiment))
    leaders = client.leaderboard(experiment["id"], limit=None if as_json else 10)
    page = client.leaderboard_page(experiment["id"], limit=1) | {"items": leaders, "next": None}
    if as_json:
        print_err(notes)
        print_json(page)
        return
    location = client.trial(leaders[0]["trial_id"])["checkpoint_url"] if leaders else None
    print_err(notes)
    if leaders:
        print_out(leaderboard_text(experiment, page))
        print_out(f"Best checkpoint: {location or 'none, as the trial saved nothing'}")
        if location and not frozen_tensors.is_whole(Path(location)):
            print_err("It is stored in parts; `rungway checkpoint` makes a whole copy.")
        if not location and "command" in experiment["spec"]["trial"]:
            print_err("To keep its files, list them under `outputs`, or write to {checkpoint_dir}.")
