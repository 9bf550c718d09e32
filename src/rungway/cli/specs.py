"""Reading a spec file for a command, and building the first job of its search."""

from pathlib import Path
from typing import Any

from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.common.archive import ArchiveError
from rungway.common.protocol import Job, WorkerResources
from rungway.spec.experiment import Spec, parse_spec
from rungway.submission.prepare import Submission, read_file
from rungway.submission.prepare import prepare as prepare_submission
from rungway.wire import Params


def read_spec(path: Path) -> Spec:
    return parse_spec(read_spec_document(path))


def read_spec_document(path: Path) -> dict[str, Any]:
    try:
        return read_file(path)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> CommandError:
    return CommandError(f"cannot read the spec {path}: {error.strerror}", BAD_INPUT)


def prepare(path: Path) -> Submission:
    """Prepare a spec file for submission, and report unreadable files as bad input."""
    try:
        return prepare_submission(path)
    except (ArchiveError, OSError) as error:
        if isinstance(error, OSError) and error.filename == str(path):
            raise _unreadable(path, error) from None
        raise CommandError(f"cannot upload the code: {error}", BAD_INPUT) from None


def first_trials(spec: Spec, count: int) -> list[Params]:
    """Return up to `count` configurations that a search of this spec begins with, at least one."""
    from rungway.search.events import Opened
    from rungway.search.factory import make_proposer

    proposer, found = make_proposer(spec), list[Params]()
    while len(found) < count and (proposal := proposer.task()()):
        proposer.observe(Opened(len(found), proposal.params, spec.max_steps, proposal.origin))
        found.append(proposal.params)
    return found


def job_for(spec: Spec, params: Params) -> tuple[dict[str, Any], Job]:
    """Return the spec as a worker at the largest world size gets it, and trial 0's job."""
    from rungway.search.seeds import derive_seed

    spec = spec.with_applied(spec.applied_params(params))
    return spec.on_ranks(spec.resources.world_sizes[-1]), Job(
        trial=0,
        attempt=1,
        params=params,
        seed=derive_seed(spec.seed, "trial", 0),
        data_seed=derive_seed(spec.seed, "data"),
        checkpoint=None,
        start_step=0,
        stop_step=spec.max_steps,
        best_value=None,
        lease_seconds=0,
        resources=WorkerResources(cpus=spec.resources.cpus, gpus=spec.resources.gpus),
    )
