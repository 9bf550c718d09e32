import pytest
from specs import spec

RECIPE = {"trial": {"recipe": {"model": "mlp", "data": "digits"}}, "metric": "val_loss"}
LR = {"lr": {"type": "float", "low": 0.01, "high": 1}}


def choice(*values):
    return {"type": "choice", "values": list(values)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (RECIPE | {"resources": {"gpus": 8}}, "`resources: {ranks: 8, gpus: 1}`"),
        (RECIPE | {"resources": {"gpus": 2, "ranks": 2}}, "`resources: {ranks: 4, gpus: 1}`"),
        (RECIPE | {"space": LR | {"gpus": choice(1, 4)}}, "Search `ranks` instead"),
        (
            {
                "trial": {"recipe": {"env": "CartPole-v1"}},
                "metric": "return",
                "resources": {"gpus": 2},
            },
            "more `ranks` add actors",
        ),
        ({"resources": {"gpus": 1, "accelerator": "cpu"}}, "the accelerator is cpu"),
        ({"space": {"gpus": choice(1, 2)}}, "add `apply: [gpus]`"),
    ],
)
def test_a_gpu_that_would_go_unused_is_warned_of(changes, words):
    assert sum(words in each for each in spec(**{"space": LR} | changes).warnings()) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"resources": {"gpus": 8}},
        RECIPE | {"resources": {"gpus": 1, "ranks": 8}},
        RECIPE | {"resources": {"gpus": 4}, "space": LR | {"gpus": choice(0.5, 1)}},
    ],
)
def test_gpus_that_can_be_used_are_not(changes):
    assert spec(**{"space": LR} | changes).warnings() == []
