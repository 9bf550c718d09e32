"""`rungway check`: choosing the trial to check, and reporting the verdict."""

from pathlib import Path

from rungway import wire
from rungway.cli.connect import connect
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.lookup import find_trial, read_params
from rungway.cli.specs import first_trials, job_for, prepare
from rungway.common.terminal import print_out, print_warning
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


def _require_code(spec: Spec) -> None:
    if spec.trial.external:
        raise CommandError("external trials run elsewhere, so there is no code to check", BAD_INPUT)


def _of_spec(path: Path, chosen: str | None) -> tuple[CheckTarget, CheckRequest]:
    """Prepare the check of a spec's first configuration."""
    submission = prepare(path)
    spec = submission.spec
    _require_code(spec)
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
    params = read_params(chosen)
    try:
        return parse_spec(spec.as_json() | {"try_first": [params]})
    except SpecError as error:
        faults = (f"{field.removeprefix('try_first.0')}: {text}" for field, text in error.faults)
        raise CommandError("\n".join(f"--params{fault}" for fault in faults), BAD_INPUT) from None


def _as_trained(experiment: wire.Experiment, trial: wire.TrialDetail) -> tuple[Spec, int]:
    """Return the spec with the code and the length that last trained the trial, and its version."""
    stored, attempts = experiment["spec"], trial["attempts"]
    lengths = [*stored.get("extended_from", ()), stored["max_steps"]]
    trained = [each for each in attempts if each["end_step"] > each["start_step"]] or attempts
    used = [(each["version"], each["max_steps"] or lengths[0]) for each in trained]
    if len(set(used)) > 1:
        print_warning("the code or max_steps changed while it trained, so its numbers may differ")
    version, length = used[-1] if used else (len(experiment["versions"]), lengths[-1])
    code = experiment["versions"][version - 1]
    then = {"max_steps": length, "extended_from": lengths[: lengths.index(length)]}
    return load_spec(stored | then | {"code": code["code"], "trial": code["trial"]}), version


def _of_trial(reference: str) -> tuple[CheckTarget, CheckRequest]:
    """Prepare to train a stored trial again, with its code, its seed and its ancestors."""
    with connect() as client:
        trial = find_trial(client, reference, None)
        experiment = client.experiment(trial["experiment_id"])
        spec, version = _as_trained(experiment, trial)
        _require_code(spec)
        code = client.download_code(experiment["id"], version=version) if spec.code else None
        first, *_ = lineage = client.lineage(trial["id"])
        stored = {each["step"]: each["metrics"] for each in client.metrics(trial["id"])}
    worker_spec, job = job_for(spec, trial["params"])
    job["trial"], job["start_step"] = trial["number"], first["start_step"]
    job["seed"] = trial["seed"]
    ancestors: list[tuple[Params, int]] = [
        (each["params"], each["end_step"])
        for each in lineage[:-1]
        if each["end_step"] > each["start_step"]
    ]
    # Train one step further, so that a failed trial reaches the step in which it failed.
    request = CheckRequest(job, None, ancestors, trial["step"] + 1, stored)
    return CheckTarget(worker_spec, code, None), request
