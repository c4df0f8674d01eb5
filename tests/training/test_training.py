"""Stacks, the loop and threads all take the same steps."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedpareto import Experiment, Objective
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.training.engine import runtime, trainer
from fedpareto.training.engine.lanes import draw_batches
from fedpareto.training.engine.stack import Stack
from fedpareto.training.simulation import requests
from fedpareto.training.simulation.population import Population
from fedpareto.training.site import Permissions, Site
from tests.problems import clinic, flat, patients, train

UNEQUAL = {"clients": 12, "sizes": "lognormal", "assignment": 0.5}


def models(run):
    names = run.experiment.client_names if ClientJob.of(run.experiment).ditto_lambdas else []
    return torch.cat([flat(run.model), *(flat(run.personal_model(name)) for name in names)])


def assert_stack_equals_loop(experiment, stacks):
    stacked = models(train(experiment))
    assert stacks
    stacks.clear()
    looped = models(train(changed(experiment, local={"stack": False})))
    assert not stacks
    torch.testing.assert_close(stacked, looped, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy": {"name": "fmgda"}},
        {"strategy": {"name": "ditto"}, "personal": {"lambda": "auto"}},
        {"local": {"batch_size": 700, "weight_decay": 0.1}, "personal": {}},
        {"model": {"name": "linear"}},
        {"model": {"hidden": [9, 7]}, "attack": {"fraction": 0.3}},
    ],
)
def test_stacked_and_looped_training_agree_for_unequal_clients_and_any_a(settings, stacks):
    experiment = changed(Experiment(rounds=2, data=UNEQUAL, local={"steps": 3}), **settings)
    assert_stack_equals_loop(experiment, stacks)


def test_they_agree_where_labels_are_missing(stacks):
    gappy = [
        [*row[:4], "?" if n % 3 == 1 else row[4], row[5]] for n, row in enumerate(patients(90))
    ]
    assert_stack_equals_loop(clinic({"a": gappy, "b": patients(20, 1)}, personal={}), stacks)


class Own(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.second, self.middle = nn.Linear(4, 4), nn.Linear(4, 4), middle
        self.second.weight = self.first.weight
        self.frozen = nn.Linear(4, 2).requires_grad_(False)

    def forward(self, x):
        return self.frozen(self.second(self.middle(self.first(x)).tanh()))


def own_experiment(middle, loss=lambda out, batch: functional.mse_loss(out[:, 0], batch[1])):
    torch.manual_seed(0)
    data = {
        name: TensorDataset(torch.randn(n, 4), torch.randn(n))
        for name, n in zip("pqr", (40, 40, 9), strict=True)
    }
    objectives = {"a": loss, "b": lambda out, batch: out[:, 1].square().mean()}
    local = {"steps": 3, "batch_size": 16}
    return Experiment(
        rounds=2, model=Own(middle), data=data, objectives=objectives, local=local, personal={}
    )


def test_they_agree_for_an_own_model_with_tied_and_frozen_layers(stacks):
    experiment = own_experiment(nn.LayerNorm(4))
    assert_stack_equals_loop(experiment, stacks)
    run, before = train(experiment), experiment.model.factory()
    assert run.model.second.weight is run.model.first.weight
    assert run.model.frozen.weight.equal(before.frozen.weight)
    assert run.history[0]["upload_bytes"] < 3 * (2 * 4 * (16 + 4 + 4 + 8) + 150)


@pytest.mark.parametrize("lr", [1e-7, 1e-3, 0.1])
def test_a_dense_stacks_sum_of_gradients_stays_precise_at_any_local_rate(lr, stacks):
    local = {"steps": 4, "lr": lr}
    experiment = Experiment(rounds=1, data={"clients": 2}, local=local, strategy={"lr": 0.1})
    assert_stack_equals_loop(experiment, stacks)


def test_a_loss_that_vmap_refuses_takes_the_loop_while_the_others_stack(stacks):
    def picky(out, batch):
        return out[batch[1] > 0].square().mean()

    assert_stack_equals_loop(own_experiment(nn.Identity(), picky), stacks)


def test_a_model_that_mixes_rows_is_never_padded(stacks):
    class Centred(nn.Linear):
        def forward(self, x):
            return dict.fromkeys(["sick"], super().forward(x - x.mean(0)))

    files = {"a": patients(), "b": patients(seed=1), "c": patients(14)}
    experiment = clinic(files, model=Centred(4, 1), objectives={"sick": "binary"})
    assert_stack_equals_loop(experiment, stacks)


def test_a_convolutional_model_that_calls_view_still_trains():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = nn.Conv2d(1, 2, 3), nn.Linear(2 * 8 * 11, 10)

        def forward(self, x):
            return dict.fromkeys(["left", "right"], self.head(self.convolution(x).view(len(x), -1)))

    history = train(rounds=3, data={"clients": 2}, model=Viewing()).history
    assert history[-1]["losses"]["left"] < history[0]["losses"]["left"]


@pytest.mark.parametrize("model", ["mlp", "lenet"])
@pytest.mark.slow
def test_waves_chunks_pieces_and_threads_change_nothing(model, monkeypatch):
    data = {"source": "digit-grid", "clients": 20, "assignment": 0.05}
    settings = {"rounds": 1, "data": data, "model": {"name": model}, "local": {"steps": 1}}
    experiment = Experiment(**settings, strategy={"name": "fmgda"})
    whole = flat(train(experiment).model)
    monkeypatch.setattr(requests, "WAVE_BYTES", 300_000)
    monkeypatch.setattr(trainer, "STACK_BYTES", {"cpu": 1})
    monkeypatch.setattr(runtime, "PIECE_NUMBERS", 1)
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(flat(train(experiment).model), whole, rtol=0, atol=1e-6)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("model", ["mlp", "lenet"])
def test_local_steps_never_read_from_the_device(model, monkeypatch):
    """The meta device holds no values, so any read on the host, or any stray CPU tensor, fails."""
    shapes, run = [], trainer.Trainer.run

    def on_meta(self, lanes):
        with monkeypatch.context() as patch:
            patch.setattr(runtime, "choose_device", lambda _: torch.device("meta"))
            own = runtime.ModelRuntime(self.runtime.job, self.runtime.task, self.runtime._model, {})
        stack = Stack.of([lane for lane in lanes if lane.anchor is not None])
        for found in (
            trainer.run_stacked(own, stack).vectors(),
            trainer.run_alone(own, lanes[0])[0],
        ):
            shapes.append((found.device.type, len(found)))
        return run(self, lanes)

    monkeypatch.setattr(trainer.Trainer, "run", on_meta)
    monkeypatch.setattr(Population, "can_hold", lambda clients: False)
    data = {"source": "digit-grid", "clients": 2}
    train(
        rounds=1, data=data, model={"name": model}, local={"steps": 1}, strategy={"name": "ditto"}
    )
    assert shapes == [("meta", 2), ("meta", 1)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("model", ["mlp", "lenet"])
def test_a_gpu_gives_the_cpus_model(model):
    settings = {"rounds": 1, "data": {"source": "digit-grid"}, "model": {"name": model}}
    on_cpu, on_gpu = (flat(train(**settings, device=device).model) for device in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=1e-3)


@given(count=st.integers(1, 50), steps=st.integers(1, 12), size=st.integers(1, 20))
def test_batches_repeat_no_row_within_a_pass(count, steps, size):
    batches = draw_batches(count, steps, size, np.random.default_rng(0))
    assert batches.shape == ((steps, size) if count > size else (1, count))
    first_pass = batches[: max(count // size, 1)].flatten()
    assert len(set(first_pass)) == len(first_pass) and 0 <= batches.min() <= batches.max() < count


def test_a_tensor_that_a_loss_holds_follows_the_model_to_its_device():
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.ones(3))
    objective = Objective(
        lambda output, batch: criterion(output, batch) + torch.ones(3) @ output[0]
    )
    output = torch.zeros(2, 3, device="meta")
    with pytest.raises(RuntimeError, match="device"):
        objective.loss(output, output)
    assert runtime._on(torch.device("meta"), objective).loss(output, output).device.type == "meta"


def test_a_sites_own_device_goes_over_the_servers():
    job = ClientJob.of(Experiment(device="cuda:7"))
    assert Site(job, Permissions(device="cpu")).job.device == "cpu"
