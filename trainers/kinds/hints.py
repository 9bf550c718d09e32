"""Hints for a user whose function follows another tool's conventions."""

from rungway.trial import Trial

OWN_LOOP = (
    "the function reports again and again outside trial.steps(), so it has one step and cannot be "
    "stopped early. Write its loop as `for epoch in trial.steps():`"
)
NO_TRAINER = (
    "the spec gives `parallel`, but the function did not call trial.parallelize before "
    "trial.steps(). Call it, or remove `parallel` if the function splits its own model"
)
TRACKED_BY_TRAINER = (
    "trial.parallelize tracks its model and optimizer as `model` and `optimizer`, so do not track "
    "{name} yourself. Give any other object another name"
)
BASE_MODEL_LOADER = (
    "trial.base_model takes the function that loads the model, and then its arguments, as in "
    "trial.base_model(AutoModelForCausalLM.from_pretrained, name)"
)
NO_MODEL = (
    "the function tracks an optimizer but no model, so the weights start afresh after a pause. Add "
    "model=... to trial.track"
)
NO_PARAMS = (
    "the function never reads trial.params, so the parameters change nothing, and trials differ "
    "only by chance"
)
STALE_AT_INTERVAL = (
    "members are compared by an older {name}, as none is reported at the end of an interval. Make "
    "scheduler.interval a multiple of the steps between two validations"
)
UNSAVED = (
    "a pause loses {names}, which training has made and which cannot be pickled. Make it in the "
    "set-up, and if it has a state, give it to trial.track"
)
USED_PROCESS = (
    "a worker was replaced, as a set-up failed in a process that had run a trial before "
    "({reason}). Do that once, where the module is imported, or set resources.fresh_process"
)
_INSTEAD = {
    ("suggest", "config", "hparams"): "put the range in the spec's `space`, and read trial.params",
    ("should_prune", "should_stop"): "trial.steps() ends by itself when the trial is stopped",
    ("log",): "use trial.report(name=number)",
    ("set_user_attr",): "use trial.note(name=value)",
}


def explain(error: BaseException) -> None:
    """Add advice to the error, if the function used an attribute that a trial does not have."""
    if isinstance(error, AttributeError) and isinstance(error.obj, Trial):
        fixes = (fix for starts, fix in _INSTEAD.items() if str(error.name).startswith(starts))
        members = (
            "it has params, steps(), report(), note(), track(), checkpoint_dir, device and seed"
        )
        error.args = (f"a Rungway trial has no {error.name}; {next(fixes, members)}",)
