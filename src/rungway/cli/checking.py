"""`rungway check`: choosing the trial to check, and reporting the verdict."""

import json
from pathlib import Path
from typing import Any

from rungway.cli.connect import connect
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.lookup import find_trial
from rungway.cli.specs import first_trials, job_for, prepare
from rungway.common.terminal import print_out, print_warning
from rungway.search.seeds import derive_seed
from rungway.spec.errors import SpecError
from rungway.spec.experiment import Spec, load_spec, parse_spec
from rungway.trainers.check.session import CheckFailed, CheckTarget
from rungway.trainers.check.verdict import CheckRequest, check
from rungway.wire import Params


def run(path: Path | None, params: str | None, trial: str | None, is_full: bool) -> None:
    if (path is None) == (trial is None):
        raise CommandError("name either a spec, or a stored trial with --trial", BAD_INPUT)
    if trial and params:
        raise CommandError("--trial has its own parameters; drop --params", BAD_INPUT)
    project, request = _of_spec(path, params) if path else _of_trial(str(trial))
    if is_full:
        request = CheckRequest(**vars(request) | {"least_steps": project.spec["max_steps"]})
    listed = ", ".join(f"{name}={value}" for name, value in request.job["params"].items())
    print_out(f"Trial {request.job['trial']}: {listed}")
    try:
        print_out(check(project, request, print_out))
    except CheckFailed as failure:
        raise CommandError(str(failure)) from None


def _of_spec(path: Path, chosen: str | None) -> tuple[CheckTarget, CheckRequest]:
    """Prepare the check of a spec's first configuration."""
    submission = prepare(path)
    spec = submission.spec
    for warning in (*spec.warnings(), *submission.warnings(is_local=True)):
        print_warning(warning)
    first, *others = first_trials(spec if chosen is None else _starting_with(spec, chosen), 2)
    worker_spec, job = job_for(spec, first)
    searched = [
        other for other in others if spec.applied_params(other) == spec.applied_params(first)
    ]
    project = CheckTarget(worker_spec, submission.code, path.parent.resolve())
    return project, CheckRequest(job, next(iter(searched), None) if chosen is None else None)


def _starting_with(spec: Spec, chosen: str) -> Spec:
    """Make the `--params` the spec's first configuration. The sampler fills in the others."""
    try:
        params: Any = json.loads(chosen)
        if not isinstance(params, dict):
            raise ValueError("it is not a mapping")
    except ValueError as error:
        raise CommandError(
            f"--params takes JSON in quotes, such as '{{\"lr\": 0.01}}': {error}", BAD_INPUT
        ) from None
    try:
        return parse_spec(spec.as_json() | {"try_first": [params]})
    except SpecError as error:
        faults = (f"{field.removeprefix('try_first.0')}: {text}" for field, text in error.faults)
        raise CommandError("\n".join(f"--params{fault}" for fault in faults), BAD_INPUT) from None


def _of_trial(reference: str) -> tuple[CheckTarget, CheckRequest]:
    """Prepare to train a stored trial again, with its code, its seed and its ancestors."""
    with connect() as client:
        trial = find_trial(client, reference, None)
        spec = load_spec(client.experiment(trial["experiment_id"])["spec"])
        code = client.download_code(trial["experiment_id"]) if spec.code else None
        first, *_ = lineage = client.lineage(trial["id"])
        stored = {each["step"]: each["metrics"] for each in client.metrics(trial["id"])}
    worker_spec, job = job_for(spec, trial["params"])
    job["trial"], job["start_step"] = trial["number"], first["start_step"]
    job["seed"] = derive_seed(spec.seed, "trial", first["number"])
    ancestors: list[tuple[Params, int]] = [
        (each["params"], each["end_step"])
        for each in lineage[:-1]
        if each["end_step"] > each["start_step"]
    ]
    # Train one step further, so that a failed trial reaches the step in which it failed.
    request = CheckRequest(job, None, ancestors, trial["step"] + 1, stored)
    return CheckTarget(worker_spec, code, None), request
