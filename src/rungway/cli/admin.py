"""The commands for operating a shared service: its cluster, its tokens and its backups."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rungway.cli.errors import CommandError
from rungway.common import size_limits

if TYPE_CHECKING:
    from rungway.client import Client

app = typer.Typer()
_tokens = typer.Typer(
    help="Create, list and revoke named tokens.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(_tokens, name="token")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Name = Annotated[
    str, typer.Argument(help="The token's name, recorded as the owner of its experiments.")
]


def _client() -> "Client":
    from rungway.client import Client

    return Client(patience=0)


@app.command()
def cluster(as_json: AsJson = False) -> None:
    """Show the nodes, who holds their CPUs and GPUs, and who is waiting."""
    from rungway.cli.occupancy import occupancy
    from rungway.common.terminal import print_json, print_out

    found = _client().cluster()
    print_json(found) if as_json else print_out(occupancy(found))


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Test every node's devices, storage and network, and name the fix for each failure."""
    from rungway.cli import diagnosis

    diagnosis.run(as_json)


@app.command()
def tune_collectives(
    ranks: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=size_limits.RANKS,
            help="The most ranks to measure; by default one for each CPU, up to 8.",
        ),
    ] = None,
    cpus: Annotated[float | None, typer.Option(min=0.01, help="The CPUs of each rank.")] = None,
    largest: Annotated[str, typer.Option(help="The size of the largest message.")] = "16MiB",
    as_json: AsJson = False,
) -> None:
    """Find the fastest all-reduce and broadcast on the workers, and use them."""
    from rungway.cli import tuning

    tuning.tune(ranks, cpus, largest, as_json)


@_tokens.command()
def create(
    name: _Name,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow only reading.")] = False,
) -> None:
    """Create a token, and print it once.

    Unless it is read-only, it can run code on the workers.
    """
    print(_client().create_token(name, read_only=read_only)["token"])


@_tokens.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the named tokens."""
    from rungway.common.terminal import date, print_json_page, print_out, table

    tokens = _client().tokens()
    rows = [
        [t["name"], "read" if t["read_only"] else "write", date(t["created_at"])] for t in tokens
    ]
    print_json_page(tokens) if as_json else print_out(table(["name", "access", "created"], rows))


@_tokens.command()
def revoke(name: _Name) -> None:
    """Revoke a token at once. Its experiments keep running."""
    if not name:
        raise CommandError("name a token; see `rungway token list`")
    _client().revoke_token(name)


@contextlib.contextmanager
def _direct_access(operation: str) -> Iterator[None]:
    """Refuse to run against RUNGWAY_URL, and report an error of the database or the storage."""
    from sqlalchemy.exc import DBAPIError

    from rungway.common.settings import read_settings

    if read_settings().url:
        raise CommandError(
            f"a {operation} reads the database itself: use the service's settings, not RUNGWAY_URL"
        )
    try:
        yield
    except (OSError, ValueError, DBAPIError) as error:
        raise CommandError(f"the {operation} failed: {getattr(error, 'orig', error)}") from None


@app.command()
def backup(folder: Annotated[Path, typer.Argument(help="A new folder.")]) -> None:
    """Copy the database, code and checkpoints. The service may be running."""
    from rungway.common.home import Home
    from rungway.common.settings import read_settings
    from rungway.common.terminal import print_err, print_out
    from rungway.service.backup import back_up

    with _direct_access("backup"):
        settings = read_settings()
        is_in_home = settings.database_url.startswith("sqlite") and settings.home.is_dir()
        if is_in_home and (host := Home(settings.home).other_host()):
            raise CommandError(f"{host} has this SQLite database open; make the backup there")
        missing = back_up(settings, folder)
    print_out(f"Backed up to {folder}")
    if missing:
        print_err(f"{len(missing)} files were not in the storage, such as {missing[0]}")
        raise CommandError("the backup lacks them; check RUNGWAY_STORAGE_URL")


@app.command()
def restore(
    folder: Annotated[Path, typer.Argument(help="A folder that `backup` wrote.")],
    replace_files: Annotated[
        bool,
        typer.Option(
            "--replace-files", help="Delete these experiments' checkpoints from the storage first."
        ),
    ] = False,
) -> None:
    """Fill a new database and the storage from a backup. No service may be running."""
    from rungway.common.home import Home
    from rungway.common.settings import read_settings
    from rungway.common.terminal import print_out
    from rungway.service import backup

    with _direct_access("restore"):
        settings = read_settings()
        Home(settings.home)
        print_out(f"Restored {backup.restore(settings, folder, replace_files)} experiments")
