"""The commands that show experiments, trials and checkpoints."""

import os
import re
import sys
import tarfile
from pathlib import Path
from typing import Any

from rungway.cli.connect import connect
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.lookup import find_experiment, find_trial
from rungway.common import archive, checksums, frozen_tensors
from rungway.common.storage import open_storage
from rungway.common.terminal import (
    date,
    escape_controls,
    print_err,
    print_json,
    print_json_page,
    print_out,
    table,
)
from rungway.launch.formatting import (
    early_rungs_line,
    label_lines,
    leaderboard_text,
    problem_lines,
    progress_line,
    searched_names,
    uncertainty_lines,
    usage_text,
)
from rungway.wire import UNFINISHED

_WINNER_COLUMNS = ("rank", "name", "trial_id", "step", "value", "params")


def list_experiments(tags: list[str], as_json: bool) -> None:
    with connect() as client:
        experiments = [e for e in client.experiments() if set(tags) <= set(e.get("tags", ()))]
    if as_json:
        print_json_page(experiments)
        return
    rows = [
        [e["id"], e["name"], e["state"], e["trials"], e["steps"], date(e["created_at"]), e["owner"]]
        for e in experiments
    ]
    header = ["id", "name", "state", "trials", "steps", "created", "owner"]
    if any(e.get("tags") for e in experiments):
        header.append("tags")
        rows = [[*row, ",".join(e["tags"])] for row, e in zip(rows, experiments, strict=True)]
    print_out(table(header, rows))


def winners(metric: str | None, tags: list[str], limit: int, as_json: bool) -> None:
    with connect() as client:
        found = client.winners(metric=metric, tags=tags, limit=limit)
    if as_json:
        print_json_page(found)
    elif found:
        rows = ([each[key] for key in _WINNER_COLUMNS] for each in map(dict, found))
        print_out(
            table(["rank", "experiment", "trial", "step", found[0]["metric"], "params"], rows)
        )
    else:
        print_out("No such experiment has a result.")


def status(reference: str | None, as_json: bool) -> None:
    with connect() as client:
        experiment = find_experiment(client, reference)
        if as_json:
            print_json(experiment)
            return
        id, spec = experiment["id"], experiment["spec"]
        print_out(
            f"{experiment['name']} ({id}): {experiment['state']}\n{progress_line(experiment)}"
        )
        if experiment["state"] == "running" and not client.has_workers:
            print_out(no_service_hint(id))
        elif experiment["reason"]:
            print_out(f"Reason: {experiment['reason']}")
        board = client.leaderboard_page(id, limit=1)
        for best in board["items"]:
            value = f"{spec['metric']} {best['value']:.5g}"
            print_out(f"Best: {value} at step {best['step']}, by trial {best['trial_id']}")
        for line in uncertainty_lines(experiment, board):
            print_out(line)
        if rungs := experiment.get("early_rungs"):
            print_out(early_rungs_line(rungs))
        if experiment.get("usage"):
            print_out(f"Spent: {usage_text(experiment['usage'])}")
            for total in client.spending():
                if total["owner"] == experiment["owner"] and total["experiments"] > 1:
                    whose = f"{total['owner']}'s {total['experiments']} experiments"
                    print_out(f"Spent by {whose}: {usage_text(total['usage'])}")
        for line in label_lines(experiment):
            print_out(line)
        if packing := experiment.get("packing"):
            print_out(f"Packing: {packing}")
        for line in problem_lines(client, experiment):
            print_out(line)


def no_service_hint(id: str) -> str:
    return f"No service is running. To go on: `rungway resume {id} --wait`, or `rungway serve`"


def leaderboard(reference: str | None, limit: int, query: dict[str, Any], as_json: bool) -> None:
    with connect() as client:
        experiment = find_experiment(client, reference)
        page = client.leaderboard_page(experiment["id"], limit=limit, **query)
    if as_json:
        print_json(page)
        return
    extra_metrics = [re.split("[<>]", text)[0].strip() for text in query["where"] or ()]
    extra_metrics += [query["prefer"]] if query["prefer"] else []
    extra_metrics += ["cost"] if query["within"] and not query["prefer"] else []
    print_out(leaderboard_text(experiment, page, extra_metrics))
    for line in uncertainty_lines(experiment, page):
        print_err(line)


def importance(reference: str | None, step: int | None, as_json: bool) -> None:
    with connect() as client:
        found = client.importance(find_experiment(client, reference)["id"], step=step)
    if as_json:
        print_json(found)
        return
    if found["note"]:
        print_out(f"Too little to tell: {found['note']}.")
        return
    rows = [
        [name, f"{share:.0%}", "{:.0%} to {:.0%}".format(*found["ranges"][name])]
        for name, share in found["shares"].items()
    ]
    print_out(table(["parameter", "share", "range"], rows))
    print_out(
        f"From {found['trials']} configurations, up to step {found['step']}. "
        f"The parameters explain {found['explained']:.0%} of the variation."
    )
    for edge in found["edges"]:
        fix = f" Try `{edge['side']}: {edge['wider']}`, with `rungway extend --space`."
        print_out(
            f"{edge['trials']} of the best {edge['of']} lie at the {edge['side']} end of "
            f"{edge['parameter']}, {edge['bound']}.{fix * (edge['wider'] is not None)}"
        )


def logs(reference: str | None, number: int | None) -> None:
    with connect() as client:
        trial = find_trial(client, reference, number)
        output = client.logs(trial["id"])
    sys.stdout.write(escape_controls(output.replace("\r", "\n")) if sys.stdout.isatty() else output)
    sys.stdout.flush()
    if trial["error"] and trial["error"] not in output:
        print_err(f"Trial {trial['id']} failed:\n{trial['error']}")


def lineage(reference: str | None, number: int | None, as_json: bool) -> None:
    with connect() as client:
        trial = find_trial(client, reference, number)
        spec = client.experiment(trial["experiment_id"])["spec"]
        line = client.lineage(trial["id"])
    if as_json:
        print_json_page(line)
        return
    searched = searched_names(spec)
    rows = [
        [
            f"{each['start_step'] + 1}-{each['end_step']}" if each["value"] is not None else "-",
            *(each["trial_id"], each["origin"], "-" if each["value"] is None else each["value"]),
            *(each["params"].get(name, "-") for name in searched),
        ]
        for each in line
    ]
    print_out(table(["steps", "trial", "origin", spec["metric"], *searched], rows))
    print_out(
        f"Trial {trial['id']}: {trial['state']}"
        + (f"; {trial['reason']}" if trial["reason"] else "")
    )


def checkpoint(
    reference: str | None,
    number: int | None,
    output: Path | None,
    best: bool,
    step: int | None,
    merged: bool,
) -> None:
    with connect() as client:
        trial = find_trial(client, reference, number, "best" if best else "last")
        stored = trial["best_checkpoint_url"] if best else trial["checkpoint_url"]
        # A trial that may train on will delete this checkpoint, so the user gets a copy.
        is_final = trial["state"] not in UNFINISHED
        saved = trial["checkpoint_step"]
        if not (best or step) and saved and saved < trial["step"]:
            print_err(
                f"This checkpoint is of step {saved}; the trial's value is of step {trial['step']}."
            )
        is_usable = stored and os.path.isdir(stored) and frozen_tensors.is_whole(Path(stored))
        if not (output or step or merged) and stored and is_final and is_usable:
            try:
                size = trial["best_checkpoint_bytes" if best else "checkpoint_bytes"]
                checksums.verify(open_storage(stored), ".", size)
            except checksums.DamagedCheckpoint as damage:
                raise CommandError(checksums.explain(trial["id"], damage)) from None
            print_out(stored)
            return
        folder = output or Path(trial["id"])
        try:
            client.download_checkpoint(trial["id"], folder, best=best, step=step, merged=merged)
        except (LookupError, ModuleNotFoundError) as error:
            raise CommandError(str(error), BAD_INPUT) from None
        except FileExistsError as error:
            raise CommandError(f"{error} with -o", BAD_INPUT) from None
        except (OSError, tarfile.TarError, archive.ArchiveError) as error:
            raise CommandError(f"cannot write the checkpoint to {folder}: {error}") from None
    print_out(str(folder.absolute()))
