"""A function's pause, clone and resume on a device, and what its checkpoints hold."""

import collections
import contextlib
import io
import pickle
import types
import zipfile

import pretend_gpu
import pytest
import torch
from local import Local
from pausing import Run, assert_pauses_change_nothing
from torch import nn

from rungway.result import Result
from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.checkpoints.store import MANIFEST
from rungway.trainers.checkpoints.tracking import handle_for
from rungway.trainers.common import randomness
from rungway.trainers.common.metrics import MetricChecker
from rungway.trainers.gang.saving import own_states
from rungway.trainers.kinds.state import TrackedState

ONE_GPU = {"resources": {"gpus": 1}}
Pair = collections.namedtuple("Pair", "there here")


class Average:
    """Keeps whatever it is given, as most averages of weights do."""

    def __init__(self, device="cuda"):
        weights = torch.zeros(2, 4, device=device)
        self.state = {
            "box": types.SimpleNamespace(weights=weights, first_row=weights[0]),
            "pairs": [Pair(torch.zeros(0, device=device), torch.zeros(2))],
        }

    def update(self, weights):
        box, (pair,) = self.state["box"], self.state["pairs"]
        box.weights.lerp_(weights.detach()[:2, :4], 0.5)
        self.state["pairs"] = [Pair(pair.there, pair.here + torch.ones(2))]
        assert pair.there.device == weights.device
        return box.first_row.sum()

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Net(nn.Module):
    """It has tied weights, dropout, a total in an attribute, and an extra state that it assigns."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.frozen = nn.Parameter(torch.randn(300_000), requires_grad=False)
        self.total, self.inner = 0, Smoother()

    def forward(self, inputs):
        self.total = self.total + inputs.mean(0)
        return self.inner(self.second(nn.functional.dropout(self.first(inputs + self.total))))


class Smoother(nn.Module):
    def get_extra_state(self):
        return vars(self).get("last")

    def set_extra_state(self, state):
        self.last = state

    def forward(self, inputs):
        last, self.last = self.get_extra_state(), inputs.detach()
        return inputs if last is None else inputs + last / 10


def training(**options):
    def main(trial):
        model, average = Net().to(trial.device), Average()
        rate = trial.params["x"]
        rate = torch.tensor([rate], device="cuda") if options else rate
        optimizer = torch.optim.Adam(model.parameters(), rate, **options)
        noise, best = torch.Generator("cuda").manual_seed(1), {"loss": 1e9}
        trial.track(model=model, optimizer=optimizer, average=average, noise=noise, best=best)
        for _ in trial.steps():
            loss = model(torch.randn(8, 4, device="cuda", generator=noise)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            best["loss"] = loss.detach().clamp(max=best["loss"])
            trial.report(loss=loss, best=best["loss"], average=average.update(model.first.weight))
            trial.report(rate=optimizer.param_groups[0]["lr"])
            trial.note(bias=model.first.bias, half=loss.bfloat16())

    return main


def result_of(folder):
    result = Result.__new__(Result)
    result._leaders = [
        {"trial_id": "t", "number": 0, "params": {}, "step": 1, "value": 0, "metrics": {}}
    ]
    result._client = types.SimpleNamespace(download_checkpoint=lambda *_, **options: folder)
    return result


def whole_copy(run):
    with run.checkpoints.open(run.saved["checkpoint"]["name"]) as folder:
        run.checkpoints.copy_whole(folder, target := run.folder / "whole")
    return target


def names_a_gpu(path):
    is_archive = zipfile.is_zipfile(path) and path.name != MANIFEST
    pickled = zipfile.Path(path, "archive/data.pkl") if is_archive else path
    return b"cuda:" in pickled.read_bytes()


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["default", "fused"])
def test_pauses_change_nothing(gpu, tmp_path, options):
    paused = assert_pauses_change_nothing(tmp_path, training(**options), **ONE_GPU)
    assert len(paused.notes["bias"]) == 4 and isinstance(paused.notes["half"], float)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["default", "fused"])
def test_a_clone_goes_on_from_its_parent_with_its_own_rate(gpu, tmp_path, options):
    pbt = {
        "scheduler": {"name": "pbt", "population": 4, "interval": 2, "mutate": "x"},
        "limits": {},
    }
    straight = Run(tmp_path, training(**options), **ONE_GPU, **pbt).straight()
    run = Run(tmp_path, training(**options), **ONE_GPU, **pbt).train(2)
    assert not names_a_gpu(whole_copy(run) / MANIFEST)
    run.clone(x=0.01)
    run.straight()
    assert run.metrics[3]["loss"] == straight.metrics[3]["loss"]
    assert run.metrics[4]["loss"] != straight.metrics[4]["loss"]
    assert run.last["rate"] == pytest.approx(0.01)


def test_a_checkpoint_names_no_gpu_and_keeps_weights_tied(gpu, tmp_path):
    folder = whole_copy(Run(tmp_path, training(), **ONE_GPU).train(2))
    files = [folder / MANIFEST, *folder.glob("*.pt")]
    assert len(files) == 6 and not any(map(names_a_gpu, files))
    state = torch.load(folder / "model.pt")
    assert state["first.weight"].is_cpu
    assert state["first.weight"].data_ptr() == state["second.weight"].data_ptr()


def test_a_result_loads_each_object_where_it_is(gpu, tmp_path):
    result = result_of(whole_copy(Run(tmp_path, training(), **ONE_GPU).train(2)))
    for device in ("cpu", "cuda"):
        result.load(average=(average := Average(device)))
        assert average.state["box"].weights.device.type == device
        assert average.state["pairs"][0].here.is_cpu and average.state["box"].weights.any()
    assert result.state("average")["box"].weights.is_cpu


def test_a_trial_resumes_on_another_device(tmp_path):
    with pretend_gpu.pretend(devices=3):
        straight = Run(tmp_path, training(), **ONE_GPU).straight()
        moved = Run(tmp_path, training(), **ONE_GPU)
        for step, device in enumerate((1, 2, 0, 1), start=1):
            torch.cuda.set_device(device)
            moved.train(step)
    assert moved.completed().metrics == straight.metrics


def test_a_trial_on_two_devices_gets_each_tensor_back_on_its_own(tmp_path):
    def main(trial):
        model, averages = nn.Linear(4, 4).to("cuda:1"), [Average("cuda:0"), Average("cuda:1")]
        model.total = 0
        trial.track(model=model, first=averages[0], second=averages[1])
        for _ in trial.steps():
            model.total = model.total + torch.rand(4, 4, device="cuda:1")
            first = averages[0].update(model.total.to("cuda:0"))
            trial.report(loss=averages[1].update(model.total), first=first)

    with pretend_gpu.pretend(devices=2):
        assert_pauses_change_nothing(tmp_path, main, resources={"gpus": 2})


def test_the_generator_is_restored_if_the_set_up_did_not_start_cuda(tmp_path):
    def main(trial):
        trial.track(counts={})
        for _ in trial.steps():
            trial.report(loss=torch.rand((), device="cuda"))

    paused = Run(tmp_path, main, **ONE_GPU)
    for step in range(1, 5):
        with pretend_gpu.pretend():
            paused.train(step)
    with pretend_gpu.pretend():
        assert paused.completed().metrics == Run(tmp_path, main, **ONE_GPU).straight().metrics


def test_a_seeded_block_that_starts_cuda_leaves_the_trials_own_seed():
    draws = []
    for block in (contextlib.nullcontext(), randomness.seeded(1)):
        with pretend_gpu.pretend():
            torch.manual_seed(5)
            with block:
                torch.zeros(1, device="cuda")
            draws.append(torch.rand((), device="cuda").item())
    assert draws[0] == draws[1]


def test_a_draw_on_the_device_moves_the_generators_position(gpu):
    ones = torch.ones(2, device="cuda")
    before = randomness.positions()
    assert randomness.positions() == before
    ones.normal_()
    assert randomness.positions() != before


@pytest.mark.parametrize("keeps_extra_state", [False, True])
def test_a_model_that_fills_most_of_the_device_can_resume(tmp_path, keeps_extra_state):
    def main(trial):
        model = nn.Sequential(nn.Linear(100, 100), *[Smoother()] * keeps_extra_state).cuda()
        trial.track(model=model)
        for _ in trial.steps():
            trial.report(loss=model[0].bias.detach().add_(1).sum())

    run = Local(tmp_path, main, max_steps=2, **ONE_GPU)
    for step in (1, 2):
        with pretend_gpu.pretend(memory=60_000):
            run.train(step)
    assert run.outcomes == ["reached", "completed"], run.error


class TwoRanks:
    """Plays rank 1, and then rank 0, which receives what rank 1 sent."""

    size, rank, sent = 2, 1, None

    def gather(self, value):
        if self.rank:
            self.rank, self.sent = 0, value
            return []
        return [value, self.sent]


def test_another_ranks_state_loads_on_a_laptop_and_returns_to_that_ranks_device(tmp_path):
    run, group = Run(tmp_path), TwoRanks()
    with pretend_gpu.pretend(devices=3):
        for device in (1, 0):
            torch.cuda.set_device(device)
            (average := Average()).update(torch.full((2, 4), device + 1.0, device="cuda"))
            states = {"average": average.state}
            ranks = own_states(group, {"average": handle_for(average)}, states, None)
        run.saved = {
            "checkpoint": run.checkpoints.save_state(run.job(1), 1, states, {"ranks": ranks})
        }
        folder = whole_copy(run)
        torch.cuda.set_device(2)
        TrackedState([], False, False).add({"average": average}, SavedState(folder, rank=1), True)
        assert average.update(torch.zeros(2, 4, device="cuda")) == 2
    assert not names_a_gpu(folder / MANIFEST)
    with pretend_gpu.pretend(devices=0):
        assert result_of(folder).state("average")["box"].first_row.tolist() == [0.5] * 4


def test_an_older_checkpoint_that_names_gpus_resumes_and_loads_on_a_laptop(tmp_path):
    with pretend_gpu.pretend(devices=2):
        torch.save(Average("cuda:0").state, file := io.BytesIO())
        (tmp_path / "average.pt").write_bytes(file.getvalue())
        manifest = {"format": 1, "objects": {"average": "average.pt"}, "random": {}}
        manifest["ranks"] = [{"objects": {"average": Average("cuda:1").state}}]
        (tmp_path / MANIFEST).write_bytes(pickle.dumps(manifest))
        assert names_a_gpu(tmp_path / MANIFEST) and names_a_gpu(tmp_path / "average.pt")
        for rank in (0, 1):
            torch.cuda.set_device(rank)
            tracked = {"average": (average := Average("cpu"))}
            TrackedState([], False, False).add(tracked, SavedState(tmp_path, rank), True)
            assert average.state["box"].weights.device == torch.device("cuda", rank)
            assert average.state["pairs"][0].here.is_cpu
    with pretend_gpu.pretend(devices=0):
        result_of(tmp_path).load(average=average)
        assert average.state["box"].weights.is_cpu


def test_a_kernels_error_is_not_blamed_on_the_metric():
    class Failing(torch.Tensor):
        def item(self):
            raise RuntimeError("CUDA error: device-side assert triggered")

    with pretend_gpu.pretend(), pytest.raises(RuntimeError, match="device-side assert"):
        MetricChecker("loss").clean({"loss": torch.ones((), device="cuda").as_subclass(Failing)})


@pytest.mark.real_gpu
def test_pauses_do_not_change_cudnns_dropout(tmp_path):
    def main(trial):
        model = nn.LSTM(4, 4, num_layers=2, dropout=0.5).cuda()
        trial.track(model=model)
        for _ in trial.steps():
            trial.report(loss=model(torch.ones(3, 8, 4, device="cuda"))[0].sum())

    assert_pauses_change_nothing(tmp_path, main, **ONE_GPU)
