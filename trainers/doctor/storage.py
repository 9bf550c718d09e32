"""The checks that a node shares the checkpoints' storage with the service and the other nodes."""

import contextlib

from rungway.common.doctor import SERVICE, STORAGE, failed, passed, sample_content
from rungway.common.retry import Backoff
from rungway.common.storage import Storage, open_storage
from rungway.trial import Trial
from rungway.wire import Check

_LAG_SECONDS = 3  # A network file system may show a new file late.


def _sees(storage: Storage, folder: str, writer: str) -> bool:
    """Return whether a writer's file is there and intact, when read as a checkpoint is."""
    backoff = Backoff(_LAG_SECONDS, first_delay=0.1, longest_delay=1)
    while True:
        with contextlib.suppress(FileNotFoundError), storage.reading(f"{folder}/{writer}") as copy:
            return (copy / "sample").read_bytes() == sample_content(writer)
        if not backoff.wait():
            return False


def check_node(url: str, folder: str, node: str) -> Check | str:
    storage = open_storage(url)
    # This comes first, since the service could not delete a file from a disk that is not shared.
    if not _sees(storage, folder, SERVICE):
        return failed(STORAGE, f"this node does not see what the service wrote to {url}")
    with storage.writing(f"{folder}/{node}") as draft:
        (draft / "sample").write_bytes(sample_content(node))
    storage.sync()
    if not _sees(storage, folder, node):
        return failed(STORAGE, f"a file that this node wrote to {url} did not come back intact")
    return "this node and the service read each other's files"


def main(trial: Trial) -> None:
    """Read what the other nodes wrote."""
    params = trial.params
    storage = open_storage(params["storage"])
    for writer in params["writers"]:
        if not _sees(storage, params["folder"], writer):
            raise OSError(f"this node does not see what node {writer[:8]} wrote to {storage.url}")
    trial.note(check=passed(STORAGE, "this node reads the files of every other node"))
    trial.report(checks=1)
