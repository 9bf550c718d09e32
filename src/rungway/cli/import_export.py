"""`rungway import` and `rungway export`."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

from rungway import wire
from rungway.cli.connect import connect
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.lookup import find_experiment
from rungway.client import Client
from rungway.common.terminal import print_err, print_out
from rungway.interop.exporting import csv_json
from rungway.spec.errors import SpecError

Format = Literal["csv", "json", "tensorboard", "optuna"]

_BY_SUFFIX: dict[str, Format] = {
    ".csv": "csv",
    ".json": "json",
    **dict.fromkeys((".db", ".sqlite", ".sqlite3"), "optuna"),
}


def import_file(source: str, study: str | None) -> None:
    try:
        if study or "://" in source or _is_storage(Path(source)):
            _import_study(source, study)
        else:
            _import_sweep(Path(source))
    except OSError as error:
        raise CommandError(f"cannot read {error.filename}: {error.strerror}", BAD_INPUT) from None
    except SpecError as error:
        causes = (f"{'it' if field == 'spec' else field} {cause}" for field, cause in error.faults)
        shown = source.rpartition("@")[2]  # A URL may hold a password.
        raise CommandError(f"cannot import {shown}: {'; '.join(causes)}", BAD_INPUT) from None


def _is_storage(path: Path) -> bool:
    """Return whether a file starts as an SQLite database does, or as Optuna's journal."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16).startswith((b"SQLite format 3", b'{"op_code"'))


def _import_study(source: str, name: str | None) -> None:
    from rungway.interop.importing.study import import_study, open_study

    study = open_study(source, name)
    with connect() as client:
        experiment = import_study(client, study)
    print_out(experiment["id"])
    print_err(
        f"Imported {experiment['trials']} trials of {experiment['name']}. `rungway leaderboard` "
        "shows them, and a spec's `warm_start` can name this experiment."
    )


def _import_sweep(path: Path) -> None:
    from rungway.interop.importing.formats import convert
    from rungway.submission.prepare import read_file

    builder = convert(read_file(path), lambda name: read_file(path.parent / name))
    print_out(builder.as_yaml().rstrip("\n"))
    if not sys.stdout.isatty():
        print_err("\n".join(builder.notes()))


def export(
    reference: str | None, format: Format | None, output: Path | None, history: bool
) -> None:
    if output and output.parts[:1] == ("sqlite:",):
        raise CommandError("-o takes a file's name, such as study.db, not a URL", BAD_INPUT)
    format = format or (_BY_SUFFIX.get(output.suffix.lower()) if output else "csv")
    if format is None:
        raise CommandError(
            f"cannot tell the format from the name {output}; add --format", BAD_INPUT
        )
    if output is None and format not in ("csv", "json"):
        raise CommandError(f"name a new file or folder for {format} with -o", BAD_INPUT)
    if format == "tensorboard" and importlib.util.find_spec("tensorboard") is None:
        raise CommandError("this format needs TensorBoard: pip install tensorboard")
    with connect() as client:
        experiment = find_experiment(client, reference)
        if output is None:
            _write_text(client, experiment, format, history, sys.stdout)
            return
        with _atomic_output(output) as draft:
            if format == "tensorboard":
                from rungway.interop.exporting import tensorboard_logs

                draft.mkdir()
                tensorboard_logs.write(client, experiment, draft)
            elif format == "optuna":
                from rungway.interop.exporting import study

                study.write(client, experiment, draft)
            else:
                # Without a byte order mark, Excel reads UTF-8 as the system's code page.
                encoding = "utf-8-sig" if format == "csv" else "utf-8"
                with draft.open("w", encoding=encoding, newline="") as file:
                    _write_text(client, experiment, format, history, file)
    print_err(f"Wrote {experiment['trials']} trials of {experiment['id']} to {output}")


def _write_text(
    client: Client, experiment: wire.Experiment, format: Format, history: bool, file: IO[str]
) -> None:
    if format == "csv":
        csv_json.write_csv(client, experiment, file, history)
    else:
        csv_json.write_json(client, experiment, file)


@contextlib.contextmanager
def _atomic_output(output: Path) -> Iterator[Path]:
    """Yield a temporary path, and move it to `output` on success. Nothing is overwritten."""
    if output.is_file() or (output.exists() and (not output.is_dir() or any(output.iterdir()))):
        raise CommandError(f"{output} is in the way; name a new one with -o", BAD_INPUT)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".rungway-") as scratch:
            yield Path(scratch, "draft").absolute()
            os.rename(Path(scratch, "draft"), output)
    except OSError as error:
        raise CommandError(f"cannot write {output}: {error.strerror}") from None
