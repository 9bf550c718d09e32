"""Ray Tune's code under `from rungway import tune`, on real workers."""

import json
import random
import tempfile
from pathlib import Path

import pytest
from ray import tune as rays

from rungway import tune
from rungway.tune.schedulers import ASHAScheduler, PopulationBasedTraining, counterpart

LOWEST = {"metric": "loss", "mode": "min"}


def fit(trainable, space, stop=None, saving=None, **tuning):
    running = tune.RunConfig(stop=stop, checkpoint_config=saving, verbose=0)
    config = tune.TuneConfig(**LOWEST, **tuning)
    return tune.Tuner(trainable, param_space=space, tune_config=config, run_config=running).fit()


def pauses(service, results):
    return service.experiment(results.experiment_id)["spec"]["scheduler"]["pause"]


def records(results):
    return f"/experiments/{results.experiment_id}/records"


def test_a_nested_space_with_a_grid_reaches_the_function_as_the_results_show_it(service):
    def train(config, offset):
        tune.report({"loss": config["net"]["lr"] + offset, "seen": repr(config), "a": {"b": 1}})

    space = {
        "net": {"lr": tune.loguniform(0.01, 1), "layers": [tune.randint(1, 3), 7]},
        "shape": tune.grid_search([(1, 2), (3, 4)]),
        "act": {"grid_search": [abs, round]},
        "twice": tune.sample_from(lambda config: 2 * config["net"]["layers"][0]),
        "noise": tune.sample_from(lambda _: random.random()),
        "q": tune.qrandn(0, 5, 2),
    }
    trainable = tune.with_resources(tune.with_parameters(train, offset=10), {"cpu": 0.5})
    results = fit(trainable, space, num_samples=2)
    configs = [result.config for result in results]
    grid = [(config["shape"], config["act"].__name__) for config in configs]
    assert sorted(grid) == sorted([(s, a) for s in [(1, 2), (3, 4)] for a in ("abs", "round")] * 2)
    for result, config in zip(results, configs, strict=True):
        assert result.metrics["seen"] == repr(config) and result.metrics["a/b"] == 1
        assert config["twice"] == 2 * config["net"]["layers"][0] in (2, 4) and config["q"] % 2 == 0
    assert len({config["noise"] for config in configs}) == 8
    assert results.get_best_result().metrics["loss"] == 10 + min(c["net"]["lr"] for c in configs)
    assert list(results.get_dataframe()["config/net/lr"]) == [c["net"]["lr"] for c in configs]
    assert service.experiment(results.experiment_id)["spec"]["resources"]["cpus"] == 0.5


def saving_function(every):
    def train(config):
        state = {"epoch": 0, "weight": 0}
        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as folder:
                state = json.loads(Path(folder, "state").read_text())
        while True:
            state = {"epoch": state["epoch"] + 1, "weight": state["weight"] - config["x"]}
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state").write_text(json.dumps(state))
                is_due = state["epoch"] % every == 0
                saved = tune.Checkpoint.from_directory(folder) if is_due else None
                tune.report(
                    {"loss": state["weight"], "epoch": state["epoch"], "loaded": bool(checkpoint)},
                    checkpoint=saved,
                )

    return train


def saving_class():
    class Model(tune.Trainable):
        def setup(self, config):
            self.weight, self.loaded = 0, False

        def step(self):
            self.weight -= self.config["x"]
            return {"loss": self.weight, "epoch": self.iteration + 1, "loaded": self.loaded}

        def save_checkpoint(self, folder):
            Path(folder, "state").write_text(json.dumps({"weight": self.weight}))

        def load_checkpoint(self, folder):
            self.loaded = True
            self.weight = json.loads(Path(folder, "state").read_text())["weight"]

    return Model


@pytest.mark.parametrize("trainable", [saving_function(1), saving_function(2), saving_class()])
def test_a_trainable_that_saves_is_paused_and_trains_as_if_it_was_not(service, trainable):
    scheduler = ASHAScheduler(max_t=8, reduction_factor=2)
    results = fit(trainable, {"x": tune.randint(1, 1000)}, scheduler=scheduler, num_samples=12)
    assert pauses(service, results) and any(result.metrics["loaded"] for result in results)
    for result in results:
        curve = [(row["epoch"], row["loss"]) for row in result.history]
        assert curve == [(n, -n * result.config["x"]) for n in range(1, len(curve) + 1)]
    best = results.get_best_result()
    assert best.config["x"] == max(result.config["x"] for result in results)
    assert (
        json.loads(Path(best.checkpoint.path, "state").read_text())["weight"]
        == best.metrics["loss"]
    )


def test_a_function_that_never_loads_is_never_paused_and_keeps_its_best_checkpoint(service):
    def train(config):
        for epoch in range(1, 5):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                # Ray's own callbacks call these.
                saved = rays.Checkpoint.from_directory(folder)
                rays.report({"loss": config["x"] + abs(epoch - 2)}, checkpoint=saved)

    scheduler = rays.schedulers.ASHAScheduler(max_t=4, reduction_factor=2)
    results = fit(train, {"x": tune.uniform(0, 1)}, scheduler=scheduler, num_samples=8)
    assert not pauses(service, results)
    assert {len(result.history) for result in results} > {4}
    best = min(results, key=lambda result: result.config["x"])
    kept = best.get_best_checkpoint("loss", "min"), best.checkpoint
    assert [Path(each.path, "epoch").read_text() for each in kept] == ["2", "4"]


@pytest.mark.parametrize("trainable", [saving_function(1), saving_class()])
def test_a_population_inherits_weights_and_mutates(service, trainable):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"x": tune.uniform(1, 9)},
    )
    results = fit(
        trainable, {"x": 2.0}, {"training_iteration": 12}, scheduler=scheduler, num_samples=4
    )
    assert [result.config["x"] for result in results][:4] == [2] * 4 and len(results) > 4
    for clone, record in zip(results, service.get(records(results))["items"], strict=True):
        if record["parent"]:
            parent = results[int(record["parent"].rpartition("-")[2])]
            at = {row["epoch"]: row["loss"] for row in parent.history + clone.history}
            start = record["start_step"]
            assert at[start + 1] == pytest.approx(at[start] - clone.config["x"])
    assert results.get_best_result().metrics["training_iteration"] == 12


def test_errors_returned_values_and_stop_conditions(service):
    def train(config):
        if config["x"] == 0:
            raise KeyError("a bug")
        if config["x"] == 1:
            return {"loss": -1}
        for step in range(100):
            tune.report({"loss": step, "done": config["x"] == 2 and step == 2})
        return None

    results = fit(train, {"x": tune.grid_search([0, 1, 2, 3])}, {"loss": 5})
    assert [len(result.history) for result in results] == [0, 1, 3, 6]
    assert results.num_errors == 1 and "a bug" in str(results[0].error)
    assert results.get_best_result().config == {"x": 1}


def test_a_searcher_with_several_metrics(service):
    def train(config):
        return {"loss": config["x"], "gain": config["x"]}

    searcher = tune.search.OptunaSearch(metric=["loss", "gain"], mode=["min", "max"])
    tuning = tune.TuneConfig(search_alg=searcher, num_samples=4)
    results = tune.Tuner(train, param_space={"x": tune.uniform(0, 1)}, tune_config=tuning).fit()
    assert results.get_best_result("gain", "max").config["x"] == max(r.config["x"] for r in results)
    objectives = service.experiment(results.experiment_id)["spec"]["objectives"]
    assert objectives == {"loss": "min", "gain": "max"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ASHAScheduler", {"max_t": 50, "grace_period": 5, "reduction_factor": 3, "mode": "min"}),
        ("HyperBandScheduler", {"max_t": 27, "metric": "loss"}),
        (
            "PopulationBasedTraining",
            {"time_attr": "training_iteration", "hyperparam_mutations": {"x": [1, 2]}},
        ),
    ],
)
def test_rays_own_scheduler_gives_the_same_as_rungways(name, options):
    own, theirs = (getattr(each.schedulers, name)(**options) for each in (tune, rays))
    assert vars(counterpart(theirs)) == vars(own)


def scheduled(scheduler):
    return tune.Tuner(print, tune_config=tune.TuneConfig(scheduler=scheduler))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: tune.TuneConfig(trial_name_creator=str), "trial_name_creator"),
        (lambda: tune.RunConfig(callbacks=[print]), "callbacks"),
        (lambda: tune.RunConfig(storage_path="s3://bucket"), "storage_path"),
        (lambda: tune.with_resources(print, {"memory": 1}), "memory"),
        (lambda: ASHAScheduler(time_attr="time_total_s"), "time_attr"),
        (lambda: scheduled(rays.schedulers.ASHAScheduler(brackets=2)), "brackets"),
        (lambda: scheduled(rays.schedulers.MedianStoppingRule()), "MedianStoppingRule"),
        (lambda: tune.Tuner(print, param_space={"x": rays.uniform(0, 1)}).fit(), "make x with"),
        (lambda: tune.Tuner.restore("folder"), "restore"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(make, name):
    with pytest.raises(NotImplementedError, match=name):
        make()
