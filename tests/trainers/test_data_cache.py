"""One copy of the data for a node, and the batches that are made of it."""

import functools
import importlib
import json
import os
import random
import subprocess
import sys
import threading
import types

import numpy as np
import packed_nets
import pytest
import torch
from local import Local, cache
from torch.utils.data import Subset, TensorDataset

from rungway.trainers.common.errors import LoadError
from rungway.trainers.data import cache_folder
from rungway.trainers.data.cache import identity_of
from rungway.trainers.recipes.supervised.augmentation import augment, draw_augmentations
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.sources import source_of

CPU = torch.device("cpu")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), torch.rand(()), os.getpid()]), index % 2


class Decoded(Noisy):
    cacheable = True
    classes = "abc"


class Transforming(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(())


def loads(folder, load, *all_params, cap=None):
    """How many of these fetches, each by a worker of its own, ran the loader."""
    calls = []
    for params in all_params:
        cache(folder, cap).fetch(lambda own: (calls.append(1), load(own))[1], "load", params, 0)
    return len(calls)


def test_arrays_come_back_equal_and_a_change_stays_with_who_made_it(tmp_path):
    def load(params):
        whole = TensorDataset(torch.rand(6, 2).T, torch.ones(2, dtype=torch.bfloat16))
        arrays = [np.arange(6.0).reshape(2, 3).T, np.zeros(0), np.array(["ab"]), np.array(2)]
        return {
            "parts": (Subset(whole, [1]), whole),
            "arrays": arrays,
            "n": torch.full((1, 2), 3)[:, 1],
        }

    state, expected = torch.get_rng_state(), cache(tmp_path, cap=0).fetch(load, "load", {}, 7)
    first = cache(tmp_path).fetch(load, "load", {}, 7)
    assert torch.get_rng_state().equal(state)
    first["parts"][1].tensors[0].zero_(), first["arrays"][0].fill(0)
    second = cache(tmp_path).fetch(pytest.fail, "load", {}, 7)
    torch.testing.assert_close(second["parts"][0][0], expected["parts"][0][0], rtol=0, atol=0)
    np.testing.assert_equal(second["arrays"], expected["arrays"])
    assert second["parts"][0].dataset is second["parts"][1] and second["n"] == 3


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda params: None, 1),
        (lambda params: params["size"], 2),
        (lambda params: params.get("absent"), 2),
        (lambda params: "absent" in params, 2),
        (lambda params: params["size"] == 1 and params["lr"], 4),
        (lambda params: dict(**params), 5),
        (json.dumps, 5),
        (lambda params: f"{params}", 5),
    ],
)
def test_the_key_is_the_parameters_that_the_loader_read(tmp_path, read, count):
    all_params = [{"size": size, "lr": lr} for size, lr in ((1, 1), (1, 2), (2, 1), (2, 2), (1, 1))]
    assert loads(tmp_path, read, *all_params, {"size": 1, "lr": 3, "absent": 1}) == count


def test_other_code_or_another_seed_loads_afresh(tmp_path):
    assert cache(tmp_path).fetch(lambda _: 1, "load", {}, 0) == 1
    assert cache(tmp_path, experiment="edited").fetch(lambda _: 2, "load", {}, 0) == 2
    assert cache(tmp_path).fetch(lambda _: 3, "load", {}, 1) == 3


@pytest.mark.parametrize(
    "dataset", [Noisy(), Subset(Noisy(), [1]), Transforming(torch.ones(3)), np.array([{}])]
)
def test_what_may_transform_its_samples_is_never_kept(tmp_path, dataset):
    assert loads(tmp_path, lambda _: (torch.ones(1), dataset), {}, {}) == 2


def test_a_data_set_that_opts_in_is_decoded_once_if_it_fits(tmp_path):
    def fetch(cap):
        return cache(tmp_path / str(cap), cap).fetch(lambda _: Subset(Decoded(), [3]), "", {}, 0)

    first, second = fetch(10**6), fetch(10**6)
    assert first[0][0].equal(second[0][0]) and first[0][0][0] == 3
    assert first.dataset.classes == ["a", "b", "c"]
    assert type(fetch(200).dataset) is Decoded

    class Ragged(Decoded):
        def __getitem__(self, index):
            return torch.ones(index + 1), 0

    with pytest.raises(ValueError, match=r"Ragged is `cacheable`, so .* all of one shape"):
        cache(tmp_path).fetch(lambda _: Ragged(), "", {}, 0)


VOCABULARY = types.SimpleNamespace(size=None)


def test_a_variable_whose_type_names_no_module_is_no_obstacle(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "COMPILED", type("Odd", (), {"__module__": None})())
    assert loads(tmp_path, lambda params: None, {}, {}) == 1


def test_a_loader_that_tells_the_model_something_still_does(tmp_path):
    def by_variable(params):
        VOCABULARY.size = 9
        return params.get("case")

    def by_parameter(params):
        params["classes"] = 4

    for _ in range(2):
        VOCABULARY.size, params = None, {}
        cache(tmp_path).fetch(by_variable, "a", params, 0)
        cache(tmp_path).fetch(by_variable, "a", {"case": 2}, 0)
        cache(tmp_path).fetch(by_parameter, "b", params, 0)
        assert (VOCABULARY, params) == (types.SimpleNamespace(size=9), {"classes": 4})
    VOCABULARY.size = None
    assert cache(tmp_path).fetch(by_variable, "a", {"case": 2}, 0) == 2 and VOCABULARY.size == 9


def test_the_key_holds_the_global_settings_that_a_loader_names(monkeypatch):
    before = identity_of(packed_nets.smoothed), identity_of(packed_nets.pictures)
    monkeypatch.setattr(packed_nets.SETTINGS, "smoothing", 0.7)
    assert identity_of(packed_nets.smoothed) != before[0]
    assert identity_of(packed_nets.pictures) == before[1]


HELPER = """
import dataclasses, datetime, enum, functools, logging, random, threading
import numpy as np
import torch

@dataclasses.dataclass(slots=True)
class Settings:
    size: int = 1

class Mode(enum.Enum):
    A = 1

class Reader:
    def __init__(self):
        self.value = VALUE

VALUE = None
INERT = (logging.getLogger("x"), threading.Lock(), Mode.A, {"a", "b", "c"}, torch.ones(2))
GENERATORS = (random.Random(0), np.random.default_rng(0), torch.Generator())
TABLE = np.zeros(3)

@functools.lru_cache(0)
def read():
    return Reader().value

def draw():
    return INERT and GENERATORS[0].random() + GENERATORS[1].random()

def fill():
    TABLE[:] = 7
"""
LOADERS = """
import os
import helper

def reads(params):
    return helper.read()

def imports(params):
    from helper import VALUE
    return VALUE

def draws(params):
    return helper.draw()

def fills(params):
    helper.fill()

def from_environment(params):
    return os.environ["SPLIT"]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's loaders, and the module of theirs that they call."""
    for name, code in (("helper", HELPER), ("loaders", LOADERS)):
        (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("loaders"), importlib.import_module("helper")
    del sys.modules["loaders"], sys.modules["helper"]


def fetched(folder, load):
    return cache(folder).fetch(load, identity_of(load), {}, 0)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.full((2, 3), n, dtype=torch.bfloat16).T",
        "np.append(np.zeros(5000), n)",
        "[*range(1000), n]",
        "{n: 'a'}",
        "[[[[[n]]]]]",
        "bytes([n])",
        "Settings(n)",
        "datetime.date(2000, 1, n)",
        "torch.nn.Dropout(n / 10)",
    ],
)
def test_the_key_holds_all_of_a_variable_in_another_module(project, expression):
    loaders, helper = project
    for load in (loaders.reads, loaders.imports):
        identities = []
        for n in (1, 2, 1):
            helper.VALUE = eval(expression, vars(helper) | {"n": n})
            identities.append(identity_of(load))
        assert identities[0] == identities[2] != identities[1]


def test_a_changed_array_is_not_answered_with_stale_data(tmp_path, project):
    loaders, helper = project
    for n in (1, 2):
        helper.VALUE = np.full(3, n)
        assert fetched(tmp_path, loaders.reads).tolist() == [n] * 3


def test_a_variable_that_cannot_be_hashed_never_matches(project):
    loaders, helper = project
    helper.VALUE = functools.reduce(lambda inner, _: [inner], range(5000), [])
    assert identity_of(loaders.reads) != identity_of(loaders.reads)


def test_locks_loggers_and_generators_leave_the_key_the_same_in_every_process(tmp_path, project):
    loaders, _ = project
    assert fetched(tmp_path, loaders.draws) == fetched(tmp_path, loaders.draws)
    code = f"import loaders, {identity_of.__module__} as c; print(c.identity_of(loaders.draws))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == str(identity_of(loaders.draws))


def test_a_loader_that_fills_an_array_in_place_still_does(tmp_path, project):
    loaders, helper = project
    for _ in range(2):
        helper.TABLE[:] = 0
        cache(tmp_path).fetch(loaders.fills, "fills", {}, 0)
        assert helper.TABLE.tolist() == [7] * 3


def test_a_declared_key_replaces_the_global_variables(tmp_path, project, monkeypatch):
    loaders, helper = project
    loaders.from_environment.cache_key = lambda: os.environ["SPLIT"]
    for split in "ab":
        monkeypatch.setenv("SPLIT", split)
        assert fetched(tmp_path, loaders.from_environment) == split
    for key, helper.VALUE, expected in (([tmp_path], 1, 1), ([tmp_path], 2, 1), (0, 3, 3)):
        loaders.reads.cache_key = key
        assert fetched(tmp_path, loaders.reads) == expected
    loaders.reads.cache_key = object()
    with pytest.raises(TypeError, match="cache_key must be made of"):
        fetched(tmp_path, loaders.reads)


def test_what_cannot_be_pickled_is_loaded_by_each_worker(tmp_path):
    dataset = TensorDataset(torch.ones(1))
    dataset.vocabulary = lambda: 0
    assert loads(tmp_path, lambda _: dataset, {}, {}) == 2


def test_the_cap_evicts_only_what_nobody_uses(tmp_path, monkeypatch):
    def fetch(name):
        return cache(tmp_path, 25_000).fetch(lambda _: np.zeros(10_000, "uint8"), name, {}, 0)

    def sizes():
        return [f.stat().st_size for f in (tmp_path / "shelf").iterdir() if f.stat().st_size > 999]

    used, _ = fetch("a"), fetch("b")
    unshared = fetch("c")
    assert len(sizes()) == 2 and unshared.base is None and used.base is not None
    del _
    assert fetch("d").base is not None and len(sizes()) == 2
    monkeypatch.setattr(cache_folder, "_IDLE_SECONDS", -1)
    cache_folder.CacheFolder(tmp_path / "shelf").sweep()
    assert len(sizes()) == 1


def test_a_cache_that_others_can_write_to_is_refused(tmp_path):
    (tmp_path / "shelf").mkdir()
    (tmp_path / "shelf").chmod(0o777)
    with pytest.raises(LoadError, match="others may write"):
        cache(tmp_path).fetch(print, "", {}, 0)


def test_a_function_gets_it_by_one_call_that_knows_what_its_loader_captured(tmp_path):
    def main(trial):
        size = trial.params["size"]
        drawn = trial.data(lambda params: torch.rand(size))
        also = trial.data(functools.partial(lambda length, _: np.ones(length), size))
        trial.report(loss=drawn.sum(), size=len(drawn) * len(also), own=torch.rand(()))

    local, seen = Local(tmp_path, main), []
    for size in (2, 3, 2):
        local.params = {"size": size}
        seen.append(local.train(1)[1])
    assert [each["size"] for each in seen] == [4, 9, 4] and seen[0] == seen[2]
    assert local.endings[-1]["data_seconds"] > 0
    lock = threading.Lock()
    for given, advice in ((lambda _: lock, "cannot tell what its"), ([1], "not the data itself")):
        local = Local(tmp_path, lambda trial, given=given: trial.data(given))
        local.train(1)
        assert advice in local.error


def test_a_subset_counts_from_the_end_but_never_wraps_past_it():
    whole = TensorDataset(torch.arange(3), torch.arange(3))
    source = source_of(Subset(whole, [-1, 3]), None, 0)
    assert source.take(torch.tensor([0]))[0].tolist() == [2]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        source.take(torch.tensor([1]))


def test_processes_read_ahead_and_change_no_number():
    def epochs(processes):
        batches = Batches(source_of(Noisy(), None, processes), 4, torch.float32)
        torch.manual_seed(0)
        found = [x for epoch in (1, 2) for x, _ in batches.shuffled(5, epoch).on(CPU)]
        batches.source.close()
        return torch.cat(found), torch.rand(())

    (here, next_here), (ahead, next_ahead) = epochs(0), epochs(2)
    assert here[:, :3].equal(ahead[:, :3]) and next_here == next_ahead
    assert len(set(here[:, 1].tolist())) == 20, "every epoch draws anew"
    assert len(set(ahead[:, 3].tolist()) - {os.getpid()}) == 2


def test_augmentation_flips_and_moves_whole_images():
    image = torch.arange(1.0, 129).view(2, 8, 8)
    draws = draw_augmentations(500, torch.Generator().manual_seed(0))
    made = augment(image.expand(500, 2, 8, 8), draws, ["flip", "crop"])
    expected = [
        torch.nn.functional.pad(own, [1] * 4)[:, top : top + 8, left : left + 8]
        for own in (image, image.flip(2))
        for top in range(3)
        for left in range(3)
    ]
    assert made.unique(dim=0).equal(torch.stack(expected).unique(dim=0))
    with pytest.raises(ValueError, match="needs images"):
        augment(torch.ones(500, 3), draws, ["flip"])
