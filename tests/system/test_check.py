"""`rungway check` finds what a pause would still change."""

import pytest

START = """
    import os, pathlib

    class Weights:
        value = 0.0
        def state_dict(self): return self.value
        def load_state_dict(self, value): self.value = value

    cache = {}

    def steps(trial, model):
        trial.track(model=model)
        for step in trial.steps():
            model.value += trial.params["x"]
            yield step
            trial.report(loss=trial.params["x"] / step)

    def main(trial):
        model, history = Weights(), []
        for step in steps(trial, model):
            history.append(step)
"""


@pytest.mark.parametrize(
    ("ending", "finding"),
    [
        ("        model.value = sum(history)", "The final state of model differs after a pause"),
        ("        trial.report(best=min(history))", "At step 9, best is 1.0 when trained straight"),
        (
            "        (trial.checkpoint_dir / 'log').write_text(str(history))",
            "These files differ after a pause: log",
        ),
        (
            "            if step == 1: pathlib.Path('best.pt').touch()\n        open('best.pt')",
            "If the trial wrote best.pt before its pause, list it under `outputs`",
        ),
        (
            "            if step == 1: cache['scale'] = 2\n        cache['scale']",
            "The resumed trial failed: KeyError: 'scale'",
        ),
    ],
    ids=["weights", "a late report", "files", "a lost file", "a module's variable"],
)
def test_it_finds_a_difference_in(live, ending, finding):
    assert finding in live.cli("check", live.project(START + ending), code=1).stderr


def test_it_takes_chosen_parameters(live):
    spec = live.project(START + "            assert trial.params['x'] != 0.25, 'unstable'")
    assert "same numbers after a pause" in live.cli("check", spec).stdout
    assert "unstable" in live.cli("check", spec, "--params", '{"x": 0.25}', code=1).stderr
    for params, cause in (("x=1", "takes JSON"), ('{"y": 1}', "y"), ('{"x": 7}', "x")):
        said = live.cli("check", spec, "--params", params, code=2).stderr
        assert "--params" in said and cause in said


def test_it_trains_a_stored_trial_again_with_its_seed_and_code(served):
    code = START + "            trial.report(noise=__import__('random').random())"
    pbt = {"name": "pbt", "population": 4, "interval": 3, "mutate": "x"}
    id = served.ended(served.submit(code, scheduler=pbt, limits={}))["id"]
    clone = max(served.leaders(id), key=lambda trial: (trial["step"], trial["number"]))
    assert len(served.get(f"/trials/{clone['trial_id']}/lineage")["items"]) > 1
    said = served.cli("check", "--trial", clone["trial_id"]).stdout
    assert f"noise={clone['metrics']['noise']}" in said and "in the search" not in said
