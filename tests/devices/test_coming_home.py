"""GPU tensors that are made on started ranks serve the next call, as they would in one process."""

import pytest
import torch
from torch import nn

from learnlite import Callback, launch
from tests.gpus import require_gpus
from tests.support import close, learner, net

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def two_gpus():
    require_gpus(2)


class Average(Callback):
    """Keeps one flat tensor, and views of it."""

    flat = None

    def on_step_end(self, **_):
        weights = [p.detach().flatten() for p in self.learn.model.parameters()]
        if self.flat is None:
            self.flat = torch.cat(weights)
            self.views = self.flat.split([len(each) for each in weights])
        for view, weight in zip(self.views, weights):
            view.lerp_(weight, 0.1)


class Teacher(Callback):
    """Moves a module of its own to the GPU, once."""

    def __init__(self):
        self.net, self.placed = net(nn.BatchNorm1d(5)).eval(), False

    def on_batch_begin(self, last_input, **_):
        if not self.placed:
            self.net, self.placed = self.net.to(last_input.device), True
        self.net(last_input)


class Remembering(nn.Module):
    """Caches a table, and reassigns a buffer."""

    table = None

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(5.0, device=x.device)
        self.calls = self.calls + self.training
        return x + self.table


@pytest.mark.parametrize("then", ["ranks", "local"])
@pytest.mark.parametrize("home", ["cpu", "cuda:1"])
def test_a_second_fit_equals_one_process(home, then):
    def make(bs):
        callbacks = [Average(), Teacher()]
        return learner(24, bs=bs, model=net(Remembering()).to(home), device=None, callbacks=callbacks)

    alone, spread = make(8), make(4).to_distributed([0, 1])
    for learn in alone, spread:
        learn.fit(1, 0.1)
        if then == "local":
            learn.to_local().data = alone.data
        learn.fit(1, 0.1)
    close(spread.model, alone.model)
    close(spread.callbacks[0].flat, alone.callbacks[0].flat)


@pytest.mark.parametrize("home", ["cpu", "cuda:1"])
def test_the_model_comes_home_whole_on_its_device(home):
    learn = learner(model=net(Remembering(), nn.BatchNorm1d(5)).to(home), device=None).to_distributed([0, 1])
    learn.fit(1, 0.1)
    state = [*learn.model.state_dict().values(), learn.model[1].table, *learn.opt.state[learn.model[0].bias].values()]
    assert {tensor.device for tensor in state} == {torch.device(home)}


def test_launch_sends_a_trained_model_from_the_cpu_as_it_is():
    (learn := learner().to_distributed([0, 1])).fit(1)
    assert launch(lambda: learn.model[0].weight.device.type, 1) == ["cpu"]


def test_a_model_that_comes_home_takes_no_more_gpu_memory_than_its_own():
    model = net(nn.Linear(5, 2**15), nn.Linear(2**15, 5)).cuda()
    learn = learner(model=model, opt_func=torch.optim.SGD).to_distributed([0, 1])
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    learn.fit(1)
    assert torch.cuda.max_memory_allocated() - held < model[1].weight.nbytes
