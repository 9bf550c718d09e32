"""What to tell someone whose function follows another tool's habits."""

from rungway.trial import Trial

OWN_LOOP = (
    "the function reports again and again outside trial.steps(), so it has one step and cannot be "
    "stopped early. Write its loop as `for epoch in trial.steps():`"
)
NO_MODEL = (
    "the function tracks an optimizer but no model, so the weights start afresh after a pause. Add "
    "model=... to trial.track"
)
_INSTEAD = {
    ("suggest", "config", "hparams"): "put the range in the spec's `space`, and read trial.params",
    ("should_prune", "should_stop"): "trial.steps() ends by itself when the trial is stopped",
    ("log", "set_user_attr"): "use trial.report(name=number)",
}


def explain(error: BaseException) -> None:
    """Adds what to do, if the function asked its trial for something that it lacks."""
    if isinstance(error, AttributeError) and isinstance(error.obj, Trial):
        mends = (mend for starts, mend in _INSTEAD.items() if str(error.name).startswith(starts))
        members = "it has params, steps(), report(), track(), checkpoint_dir, device and seed"
        error.args = (f"a Rungway trial has no {error.name}; {next(mends, members)}",)
