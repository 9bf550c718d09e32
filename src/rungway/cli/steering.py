"""The commands that act on a search's trials, label it, and delete it."""

from typing import Annotated

import typer

from rungway.cli.admin import AsJson
from rungway.cli.arguments import ExperimentRef, Wait, Yes, complete

app = typer.Typer()


@app.command()
def retry(
    experiment: ExperimentRef,
    numbers: Annotated[
        list[int] | None, typer.Argument(min=0, help="The trials' numbers; all failed by default.")
    ] = None,
    wait: Wait = False,
) -> None:
    """Run failed trials again, under their own numbers."""
    from rungway.cli import trial_actions

    trial_actions.retry(experiment, numbers or None, wait)


@app.command()
def add(
    experiment: ExperimentRef,
    params: Annotated[str, typer.Option(metavar="JSON", help="The parameters' values.")],
    parent: Annotated[
        str | None,
        typer.Option("--from", metavar="TRIAL", help="Clone this trial, by its id or number."),
    ] = None,
    wait: Wait = False,
) -> None:
    """Add a trial, or a clone of one with changed parameters."""
    from rungway.cli import trial_actions

    trial_actions.add(experiment, params, parent, wait)


@app.command()
def stop(
    trial: Annotated[
        str, typer.Argument(help="A trial's id, or an experiment.", autocompletion=complete)
    ],
    number: Annotated[
        int | None, typer.Argument(min=0, help="After an experiment, the trial's number.")
    ] = None,
) -> None:
    """Stop one trial for good. Its results so far stay."""
    from rungway.cli import trial_actions

    trial_actions.stop(trial, number)


@app.command()
def tag(
    experiment: ExperimentRef,
    names: Annotated[list[str], typer.Argument(help="One or more tags.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take these tags away.")] = False,
) -> None:
    """Tag an experiment."""
    from rungway.cli import housekeeping

    housekeeping.tag(experiment, names, remove)


@app.command()
def note(
    experiment: ExperimentRef,
    text: Annotated[str, typer.Argument(help="The new note; empty text removes it.")],
) -> None:
    """Replace an experiment's note."""
    from rungway.cli import housekeeping

    housekeeping.note(experiment, text)


@app.command()
def rename(
    experiment: ExperimentRef, name: Annotated[str, typer.Argument(help="The new name.")]
) -> None:
    """Give an experiment another name."""
    from rungway.cli import housekeeping

    housekeeping.rename(experiment, name)


@app.command()
def importance(
    experiment: Annotated[
        str | None, typer.Argument(help="The newest by default.", autocompletion=complete)
    ] = None,
    step: Annotated[int | None, typer.Option(min=1, help="Use no result after this step.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how much each parameter matters, and which ranges may be too narrow."""
    from rungway.cli import results

    results.importance(experiment, step, as_json)


@app.command()
def winners(
    metric: Annotated[
        str | None, typer.Option(help="Only the experiments that optimise this metric.")
    ] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Only those with this tag.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="The number of rows.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show a leaderboard across experiments, with the winner of each."""
    from rungway.cli import results

    results.winners(metric, tag or [], limit, as_json)


@app.command()
def delete(experiment: ExperimentRef, yes: Yes = False) -> None:
    """Delete an experiment that is not running, with its trials and checkpoints."""
    from rungway.cli import housekeeping

    housekeeping.delete(experiment, yes)


@app.command()
def storage(
    experiment: Annotated[
        str | None, typer.Argument(help="One experiment; all by default.", autocompletion=complete)
    ] = None,
    free: Annotated[
        bool, typer.Option("--free", help="Delete the spare checkpoints and the unused code.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Show what takes the disk, and free it."""
    from rungway.cli import housekeeping

    housekeeping.storage(experiment, free, yes, as_json)
