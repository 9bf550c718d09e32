import pytest
from specs import document, spec

from rungway.common.recipe_kinds import IMPALA, SUPERVISED
from rungway.spec.errors import SpecError
from rungway.submission.prepare import prepare
from rungway.trainers.common.spec import ResourcesView, WorkerSpec

DIGITS = {"model": "mlp", "data": "digits"}
CARTPOLE = {"env": "CartPole-v1"}


def recipe_spec(recipe, metric="val_loss"):
    return spec(trial={"recipe": recipe}, metric=metric, space={"lr": 0.1})


def test_the_view_has_the_defaults_of_the_spec():
    model = spec()
    view = WorkerSpec.of(model.as_json())
    assert (view.repeats, view.pack, view.parallel) == (model.repeats, model.pack, model.parallel)
    assert view.resources == ResourcesView()
    assert not (view.outputs or view.apply or view.is_population or view.trial.recipe_kind)


def test_the_view_ignores_the_keys_of_a_newer_service():
    document = spec().as_json()
    newer = document | {"new": 1, "resources": document["resources"] | {"new": 1}}
    assert WorkerSpec.of(newer) == WorkerSpec.of(document)


@pytest.mark.parametrize(
    ("kind", "recipe", "metric"), [(SUPERVISED, DIGITS, "val_loss"), (IMPALA, CARTPOLE, "return")]
)
def test_a_recipe_is_the_same_with_and_without_its_name(kind, recipe, metric):
    unnamed, named = (recipe_spec(recipe | name, metric) for name in ({}, {"name": kind.name}))
    assert named.as_json() == unnamed.as_json()
    assert named.trial.recipe_kind is WorkerSpec.of(named.as_json()).trial.recipe_kind is kind


def test_the_supervised_recipe_is_stored_without_a_name():
    stored = recipe_spec(DIGITS).as_json()["trial"]["recipe"]
    assert stored == DIGITS | {"loss": "cross_entropy", "precision": "float32"}


@pytest.mark.parametrize(
    ("recipe", "error"),
    [
        ({"name": "impalla"}, r"trial\.recipe\.name: 'impalla' is not known.*impala"),
        ({"name": ["impala"]}, r"trial\.recipe\.name: .* is not known"),
        ({"name": "supervised", "model": "mlp"}, r"trial\.recipe\.data: is required"),
        ({"model": "mlp"}, r"trial\.recipe\.data: is required"),
        ({"name": "impala"}, "exactly one of `env`"),
        ("impala", r"trial\.recipe: "),
    ],
)
def test_a_bad_recipe_is_explained(recipe, error):
    with pytest.raises(SpecError, match=error):
        recipe_spec(recipe)


def test_a_fine_tuning_finds_its_files_beside_the_spec_and_a_model_on_the_hub(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "rows.csv").touch()

    def located(**keys):
        block = {"name": "finetune", "data": "rows.csv"} | keys
        given = document(trial={"recipe": block}, metric="val_loss", space={"lora_targets": "q"})
        return prepare(given, folder=tmp_path).spec.trial.recipe

    assert located(model="owner/name").paths == {"data": f"{tmp_path}/rows.csv"}
    assert located(model="base").model == located(model="./base").model == f"{tmp_path}/base"
    for keys, said in [
        ({"model": "./other"}, r"trial\.recipe\.model: .*other does not exist"),
        ({"model": "base", "validation_data": "v.csv"}, r"validation_data: .* does not exist"),
        ({"model": "base", "lora_rank": 4}, "use `lora_rank` under `space`"),
        ({"model": "base", "columns": {"promt": "q"}}, "'promt' is not known.*prompt"),
    ]:
        with pytest.raises(SpecError, match=said):
            located(**keys)
