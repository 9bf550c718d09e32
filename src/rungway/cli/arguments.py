"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer


def complete(incomplete: str) -> list[str]:
    from rungway.cli.lookup import completions

    return completions(incomplete)


SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file.")]
ExperimentRef = Annotated[
    str,
    typer.Argument(
        help="An experiment's id, a prefix of its id, or its name.", autocompletion=complete
    ),
]
ExperimentOrNewest = Annotated[
    str | None,
    typer.Argument(
        help="An experiment's id or name; the newest if left out.", autocompletion=complete
    ),
]
TrialRef = Annotated[
    str | None,
    typer.Argument(
        help="A trial's id, or an experiment's id or name; the newest if left out.",
        autocompletion=complete,
    ),
]
TrialNumber = Annotated[
    int | None, typer.Argument(min=0, help="A trial's number; the best trial if left out.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Show its progress until it ends.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")]
