"""`rungway.run`, which runs a search from Python and returns its result."""

import os
from collections.abc import Callable

from rungway.client import Client
from rungway.common.terminal import print_err
from rungway.launch.formatting import summary_lines
from rungway.launch.start import start_or_resume
from rungway.launch.watcher import watching
from rungway.result import ExperimentFailed, Result
from rungway.submission.prepare import prepare
from rungway.submission.types import SpecSource


def run(
    spec: SpecSource,
    function: Callable[..., object] | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    new: bool = False,
    progress: bool = True,
) -> Result:
    """Run a spec, given as a dict or a file, to its end.

    `function` takes the place of the spec's `trial`, and may be defined in a script or a notebook.
    `folder` is uploaded whole, and relative paths start there. An interrupt pauses the search, and
    the same call resumes it unless `new` is set. Raises ExperimentFailed if the experiment failed
    or was cancelled.
    """
    submission = prepare(spec, function, folder)
    start = start_or_resume(submission, new, new_option="new=True")
    with watching(submission.warnings, is_quiet=not progress) as watcher:
        experiment = watcher.watch(start)
        id = experiment["id"]
        result = Result(id)
        notes = "\n".join(watcher.call(lambda client: summary_lines(client, experiment)))
        if experiment["state"] != "finished":
            raise ExperimentFailed(notes + watcher.call(lambda c: _first_error(c, id)), result)
    if progress:
        print_err(notes)
    return result


def _first_error(client: Client, id: str) -> str:
    for failed in client.trials(id, state="failed", limit=1):
        return f"\n\nTrial {failed['id']}:\n{client.trial(failed['id'])['error']}"
    return ""
