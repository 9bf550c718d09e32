"""Labelling and deleting experiments, and freeing the storage."""

from collections.abc import Iterator

from rungway import wire
from rungway.cli.connect import connect
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.lookup import find_experiment
from rungway.common.terminal import ask, byte_size, print_err, print_json, print_out, table


def tag(reference: str, names: list[str], removes: bool) -> None:
    with connect() as client:
        id = find_experiment(client, reference)["id"]
        tags = (client.tag(id, remove=names) if removes else client.tag(id, *names))["tags"]
    print_out(f"Tags of {id}: {', '.join(tags) or 'none'}")


def note(reference: str, text: str) -> None:
    with connect() as client:
        earlier = find_experiment(client, reference)
        client.note(earlier["id"], text)
    if earlier["note"] and earlier["note"] != text:
        print_err(f"The note was: {earlier['note']}")
    print_out(f"Note of {earlier['id']}: {text or 'none'}")


def rename(reference: str, name: str) -> None:
    with connect() as client:
        earlier = find_experiment(client, reference)
        client.rename(earlier["id"], name)
    print_out(f"Renamed {earlier['id']} from {earlier['name']} to {name}")


def delete(reference: str, is_confirmed: bool) -> None:
    with connect() as client:
        experiment = find_experiment(client, reference)
        id = experiment["id"]
        alike = [each["id"] for each in client.experiments() if each["name"] == reference]
        if len(alike) > 1 and id != reference:
            listed = ", ".join(alike[:10])
            raise CommandError(f"several are named {reference!r}; give one of {listed}", BAD_INPUT)
        if experiment["state"] == "running":
            raise CommandError(f"experiment {id} is running; cancel it first")
        (stored,) = client.storage(id)["experiments"]
        what = (
            f"{experiment['name']} ({id}), with {experiment['trials']} trials and "
            f"{byte_size(stored['checkpoint_bytes'])} of checkpoints"
        )
        if not is_confirmed and ask(f"Delete {what}?") is False:
            raise CommandError("nothing was deleted")
        client.delete(id)
    print_out(f"Deleted {what}.")


def _freeable(found: wire.StorageUse | wire.Freed) -> Iterator[str]:
    for each in found["experiments"]:
        if each["spare_checkpoints"]:
            yield (
                f"  {byte_size(each['spare_bytes'])}: the checkpoints of "
                f"{each['spare_checkpoints']} trials of {each['name']} ({each['experiment_id']}) "
                "that do not lead"
            )
    for id, size in found["unused_code"].items():
        yield f"  {byte_size(size)}: the uploaded code {id[:12]}, which no experiment uses"


def _usage_text(use: wire.StorageUse) -> str:
    largest_first = sorted(use["experiments"], key=lambda each: -each["checkpoint_bytes"])
    rows = (
        [
            *(each["experiment_id"], each["name"], each["state"]),
            *map(byte_size, (each["checkpoint_bytes"], each["spare_bytes"], each["code_bytes"])),
        ]
        for each in largest_first
    )
    listed = table(["id", "name", "state", "checkpoints", "spare", "code"], rows)
    database = byte_size(use["database_bytes"])
    return f"{listed}\nFiles are in {use['url']}. The database takes {database}."


def storage(reference: str | None, frees: bool, is_confirmed: bool, as_json: bool) -> None:
    with connect() as client:
        id = reference and find_experiment(client, reference)["id"]
        use = client.storage(id)
        listed = "\n".join(_freeable(use))
        if not frees:
            hint = f"\n`--free` would delete:\n{listed}" if listed else ""
            return print_json(use) if as_json else print_out(_usage_text(use) + hint)
        if listed and not is_confirmed and ask(f"{listed}\nDelete these?") is False:
            raise CommandError("nothing was deleted")
        freed = client.free_storage(id)
    listed = "\n".join(_freeable(freed))
    text = f"Deleted:\n{listed}" if listed else "There is nothing to free."
    return print_json(freed) if as_json else print_out(text)
