"""Graphs, streams and data on the device. `make gpu` runs these."""

import pytest
import torch
from packing import assert_close, choice, recipe

from rungway.trainers.packs import graphs, packer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = {"resources": {"gpus": 1}, "max_steps": 5}


@pytest.mark.parametrize(
    ("options", "space"),
    [
        ({}, {"optimizer": choice("sgd", "adamw", "rmsprop"), "clip_norm": 1}),
        ({}, {"trait": choice("plain", "branches", "shifts"), "scale": choice(1, 2)}),
        ({"model": "lenet", "augment": "crop"}, {"width": choice(4, 8), "optimizer": "sgd"}),
        ({"model": "resnet"}, {"depth": 8, "width": 2, "optimizer": "sgd"}),
    ],
    ids=str,
)
def test_graphs_and_streams_change_no_number(searches, monkeypatch, options, space):
    streams, capture = set(), graphs.CudaGraphs._capture

    def noting(*arguments):
        streams.add(torch.cuda.current_stream())
        return capture(*arguments)

    monkeypatch.setattr(graphs.CudaGraphs, "_capture", noting)
    searches.assert_as_unpacked(
        space, trial=recipe(**options), pack=9, limits={"trials": 14}, **GPU
    )
    assert streams and torch.cuda.default_stream() not in streams


def test_dropout_and_checkpoints_at_every_step(searches):
    space = {"dropout": choice(0.2, 0.5)}
    ids = [searches.create(space, pack=size, **GPU) for size in (6, 2)]
    ended = [searches.worker(id, checkpoint_seconds=0).work() for id in ids]
    assert_close(*map(searches.numbers, ended))


def test_auto_stays_off_until_it_is_allowed(searches, monkeypatch):
    changes = GPU | {"pack": "auto", "limits": {"trials": 32}}
    assert "never been run on a GPU" in searches.run(**changes)["packing"]
    monkeypatch.setattr(packer, "AUTO_PACKS_ON_A_GPU", True)
    searches.assert_as_unpacked(**changes)
