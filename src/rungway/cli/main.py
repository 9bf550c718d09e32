"""The commands and their options. Each imports what it needs when it runs, so `--help` is quick."""

import contextlib
import io
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

import rungway
from rungway.cli import admin, steering
from rungway.cli.admin import AsJson
from rungway.cli.arguments import (
    ExperimentOrNewest,
    ExperimentRef,
    SpecFile,
    TrialNumber,
    TrialRef,
    Wait,
    Yes,
)
from rungway.cli.errors import BAD_INPUT, FAILED, CommandError
from rungway.common.errors import StartupError
from rungway.service.errors import Unavailable
from rungway.spec.errors import SpecError

app = typer.Typer(
    help="Hyperparameter search: run a spec, read the leaderboard, load the best checkpoint.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(rungway.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    spec: SpecFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print the leaderboard as JSON.")] = False,
    new: Annotated[bool, typer.Option("--new", help="Do not resume an earlier run.")] = False,
) -> None:
    """Run a spec to its end, with live progress."""
    from rungway.cli import foreground

    foreground.run(spec, as_json, new)


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port; 0 picks a free one.")
    ] = 8642,
    no_ray: Annotated[
        bool, typer.Option("--no-ray", help="Start no workers: only external trials can run.")
    ] = False,
) -> None:
    """Run the service, and resume the experiments that were running."""
    from rungway.client import Client
    from rungway.common.http import Unreachable
    from rungway.common.settings import read_settings
    from rungway.launch.formatting import dashboard_line
    from rungway.service import daemon

    settings = read_settings()
    token = "RUNGWAY_TOKEN" if settings.token else settings.home / "token"

    def announce(url: str) -> None:
        print(f"Rungway is serving at {url}\nIts token is in {token}", flush=True)
        with contextlib.suppress(Unreachable), Client(url, patience=0) as client:
            is_exposed = host not in ("127.0.0.1", "localhost", "::1") and not sys.stdout.isatty()
            print(dashboard_line(client.dashboard_link(), is_exposed), flush=True)

    daemon.serve(settings, host, port, on_ready=announce, has_ray=not no_ray)


@app.command()
def dashboard() -> None:
    """Print a link that signs in to the dashboard.

    If no service is running, start one and keep it up until Ctrl-C.
    """
    from rungway.cli import foreground

    foreground.dashboard()


@app.command()
def check(
    spec: Annotated[
        Path | None, typer.Argument(metavar="SPEC", help="A YAML or JSON file.")
    ] = None,
    params: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Parameter values; the sampler picks the rest."),
    ] = None,
    trial: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A stored trial to train again, with its seed and code."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Train all the way to max_steps.")] = False,
) -> None:
    """Train one trial with and without pauses, and compare the results."""
    from rungway.cli import checking

    checking.run(spec, params, trial, full)


@app.command()
def submit(spec: SpecFile) -> None:
    """Upload a spec with its code, and print the experiment's id."""
    from rungway.cli import lifecycle

    lifecycle.submit(spec)


@app.command()
def plan(spec: SpecFile, as_json: AsJson = False) -> None:
    """Show how many trials a spec would train, and to which steps."""
    from rungway.cli import planning

    planning.plan(spec, as_json)


@app.command()
def simulate(
    spec: SpecFile,
    curve: Annotated[
        str,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="A function of the parameters that gives (value, seconds) for each step.",
        ),
    ],
    workers: Annotated[int, typer.Option(help="The number of simulated workers.")] = 4,
    seconds: Annotated[
        str | None, typer.Option(help="Stop after this simulated time, such as 3600 or 1h.")
    ] = None,
    stragglers: Annotated[float, typer.Option(help="The spread of each job's slowdown.")] = 0,
    losses: Annotated[float, typer.Option(help="The chance that a worker fails in a step.")] = 0,
    speedup: Annotated[
        float, typer.Option(help="The speed-up from doubling a trial's ranks.")
    ] = 1.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print every report as JSON.")] = False,
) -> None:
    """Run a spec's search on synthetic learning curves, in simulated time."""
    from rungway.cli import simulation

    given = {"workers": workers, "stragglers": stragglers, "losses": losses, "speedup": speedup}
    simulation.simulate(spec, curve, as_json, seconds, **given)


@app.command("list")
def list_experiments(
    tag: Annotated[list[str] | None, typer.Option(help="Only those with this tag.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the experiments, newest first."""
    from rungway.cli import results

    results.list_experiments(tag or [], as_json)


@app.command()
def status(experiment: ExperimentOrNewest = None, as_json: AsJson = False) -> None:
    """Show an experiment's progress, failures and warnings."""
    from rungway.cli import results

    results.status(experiment, as_json)


@app.command()
def leaderboard(
    experiment: ExperimentOrNewest = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="The number of trials to show.")] = 10,
    by: Annotated[
        Literal["last", "best"], typer.Option(help="Rank by each trial's last or best value.")
    ] = "last",
    step: Annotated[
        int | None, typer.Option(min=1, help="Compare the trials at this step.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(help="Filter by a metric, such as 'latency_ms<5'.")
    ] = None,
    within: Annotated[
        str | None,
        typer.Option(
            help="Show the trials within this much of the best, such as 1%, cheapest first."
        ),
    ] = None,
    prefer: Annotated[str | None, typer.Option(help="Order by this metric.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the best trials."""
    from rungway.cli import results

    query = {"by": by, "step": step, "where": where, "within": within, "prefer": prefer}
    results.leaderboard(experiment, limit, query, as_json)


@app.command()
def logs(target: TrialRef = None, number: TrialNumber = None) -> None:
    """Print a trial's output."""
    from rungway.cli import results

    results.logs(target, number)


@app.command()
def lineage(target: TrialRef = None, number: TrialNumber = None, as_json: AsJson = False) -> None:
    """Show a trial's ancestors, its parameters by step, and why it ended."""
    from rungway.cli import results

    results.lineage(target, number, as_json)


@app.command()
def checkpoint(
    target: TrialRef = None,
    number: TrialNumber = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Copy it into this new folder.")
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Take the best step's; needs `keep_best`.")
    ] = False,
    step: Annotated[
        int | None, typer.Option(min=1, help="Take a league's snapshot of this step.")
    ] = None,
    merged: Annotated[
        bool, typer.Option("--merged", help="Merge a LoRA adapter into a copy of its base.")
    ] = False,
) -> None:
    """Print the folder of a trial's checkpoint."""
    from rungway.cli import results

    results.checkpoint(target, number, output, best, step, merged)


@app.command()
def export(
    experiment: ExperimentOrNewest = None,
    format: Annotated[
        Literal["csv", "json", "tensorboard", "optuna"] | None,
        typer.Option(help="By default, it follows the output's suffix, or is CSV."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file, or a folder for TensorBoard.")
    ] = None,
    history: Annotated[
        bool, typer.Option("--history", help="In CSV, write a row for each step.")
    ] = False,
) -> None:
    """Write an experiment's trials for a spreadsheet, TensorBoard or Optuna."""
    from rungway.cli import import_export

    import_export.export(experiment, format, output, history)


@app.command("import")
def import_file(
    file: Annotated[str, typer.Argument(help="A YAML or JSON file, or Optuna's storage.")],
    study: Annotated[str | None, typer.Option(help="The study, if there are several.")] = None,
) -> None:
    """Convert a W&B, Katib, Determined or NNI file to a spec, or import an Optuna study."""
    from rungway.cli import import_export

    import_export.import_file(file, study)


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    from rungway.common.terminal import print_json
    from rungway.spec.schema import spec_schema

    print_json(spec_schema())


@app.command()
def pause(experiment: ExperimentRef) -> None:
    """Pause an experiment; its trials save at the end of their step."""
    from rungway.cli import lifecycle

    lifecycle.change_state(experiment, "pause")


@app.command()
def resume(experiment: ExperimentRef, wait: Wait = False) -> None:
    """Resume a paused or interrupted experiment."""
    from rungway.cli import lifecycle

    lifecycle.change_state(experiment, "resume", wait)


@app.command()
def cancel(experiment: ExperimentRef) -> None:
    """End an experiment, and keep its results."""
    from rungway.cli import lifecycle

    lifecycle.change_state(experiment, "cancel")


@app.command()
def extend(
    experiment: ExperimentRef,
    trials: Annotated[int | None, typer.Option(help="The new total of trials.")] = None,
    steps: Annotated[int | None, typer.Option(help="The new total of steps.")] = None,
    time: Annotated[str | None, typer.Option(help="The new total time, such as 2h.")] = None,
    cost: Annotated[float | None, typer.Option(help="The new total cost.")] = None,
    concurrent: Annotated[
        int | None, typer.Option(help="The most trials that run at once.")
    ] = None,
    failures: Annotated[
        int | None, typer.Option(help="End it after this many failed trials in a row.")
    ] = None,
    checkpoint_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most that checkpoints take, as in 50GB.")
    ] = None,
    space: Annotated[
        Path | None, typer.Option(metavar="SPEC", help="Take this file's `space` and `forbid`.")
    ] = None,
    layout: Annotated[
        Path | None,
        typer.Option(metavar="SPEC", help="Take this file's `resources` and `parallel`."),
    ] = None,
    max_steps: Annotated[
        int | None, typer.Option(help="Train the best trials on, up to this step.")
    ] = None,
    code: Annotated[
        Path | None, typer.Option(metavar="SPEC", help="Run the code that is beside this file.")
    ] = None,
    priority: Annotated[
        int | None, typer.Option(help="The new priority; a higher one preempts lower ones.")
    ] = None,
    weight: Annotated[
        float | None, typer.Option(help="Its share of the workers among equal priorities.")
    ] = None,
    wait: Wait = False,
    yes: Yes = False,
) -> None:
    """Change an experiment's limits, length, code, space, layout or priority.

    An experiment that has ended continues if the change leaves it work to do.
    """
    from rungway.cli import extending

    limits = {
        "trials": trials,
        "steps": steps,
        "time": time,
        "cost": cost,
        "concurrent": concurrent,
        "failures": failures,
        "checkpoint_bytes": checkpoint_bytes,
    }
    change = _given({"priority": priority, "weight": weight, "max_steps": max_steps})
    files = extending.Files(space, layout, code)
    extending.extend(experiment, {"limits": _given(limits)} | change, files, wait, yes)


def _given(options: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


app.add_typer(steering.app)
app.add_typer(admin.app)


def main() -> None:
    """Run the command line, and turn each expected error into a message and an exit code."""
    from rungway.common.http import Refused, Unreachable
    from rungway.common.terminal import print_err

    if isinstance(sys.stdout, io.TextIOWrapper):  # A spec or a CSV is UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        app(prog_name="rungway")
    except SpecError as error:
        print_err("The spec has errors:\n" + "\n".join(f"  {f}: {m}" for f, m in error.faults))
        sys.exit(BAD_INPUT)
    except (CommandError, Refused, StartupError, Unavailable, Unreachable) as error:
        print_err(f"Error: {error}")
        if isinstance(error, CommandError):
            sys.exit(error.exit_code)
        sys.exit(BAD_INPUT if isinstance(error, Refused) and error.status in (413, 422) else FAILED)
