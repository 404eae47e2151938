"""Jobs that differ in a way that is easy to miss, and tries of one job that look different."""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from learnlite import Callback, Checkpoint
from tests.checkpoint.test_checkpoint import failing_at
from tests.support import On, Seen, close, items, learner, net


def of_a_class(k):
    class Config:
        smoothing = k / 10

    return {"loss_func": lambda output, target: F.cross_entropy(output, target, label_smoothing=Config.smoothing)}


def of_the_environment(k):
    os.environ["SCALE"] = str(1 + k)
    return {"loss_func": lambda output, target: F.cross_entropy(output, target) * float(os.environ["SCALE"])}


def forward_hook(k):
    (model := net())[0].register_forward_hook(lambda layer, inputs, output: output * (1 + k))
    return {"model": model}


def gradient_hook(k):
    (model := net())[0].weight.register_hook(lambda grad: grad * (1 + k))
    return {"model": model}


class Transformed(Dataset):
    def __init__(self, transform):
        self.items, self.transform = items(23), transform

    def __len__(self):
        return 23

    def __getitem__(self, i):
        return self.transform(self.items[i][0]), self.items[i][1]


def rare_transform(k):
    return {"train": Transformed(lambda x: -x if torch.rand(()) < k / 1000 else x)}


def label_in_a_long_list(k):
    x = torch.ones(4).double()
    return {"train": DataLoader([(x, torch.tensor(k * (i == 1001))) for i in range(3000)], 1000)}


def label_in_a_closure(k):
    x, y = items(400).tensors
    y[201] = k

    class Closed(Dataset):
        def __len__(self):
            return 400

        def __getitem__(self, i):
            return x[i], y[i]

    return {"train": Closed(), "bs": 80}


def annealed_entry(k):
    config = {"scale": 1.0}
    callbacks = [On(epoch_end=lambda *_: config.update(scale=2.0))] * k
    return {"loss_func": lambda *pair: F.cross_entropy(*pair) * config["scale"], "callbacks": callbacks}


def annealed_attribute(k):
    config = SimpleNamespace(scale=1.0)

    class Anneal(Callback):
        def on_epoch_end(self, **_):
            config.scale *= 2

    return {"loss_func": lambda *pair: F.cross_entropy(*pair) * config.scale, "callbacks": [Anneal()] * k}


def annealed_variable(k):
    scale = 1.0

    class Anneal(Callback):
        def on_epoch_end(self, **_):
            nonlocal scale
            scale *= 2

    return {"loss_func": lambda *pair: F.cross_entropy(*pair) * scale, "callbacks": [Anneal()] * k}


def models_method(k):
    class Tempered(nn.Identity):
        heat = 1

        def warm(self):
            self.heat += 1

        def forward(self, x):
            return x / self.heat

    class Warm(Callback):
        def on_epoch_end(self, **_):
            self.learn.model[1].warm()

    return {"model": net(Tempered()), "callbacks": [Warm()] * k}


def updated_group(k):
    class Slow(Callback):
        def on_epoch_end(self, **_):
            for group in self.learn.opt.param_groups:
                group.update(lr=0.001)

    return {"callbacks": [Slow()] * k}


def replaced_loss(k):
    class Switch(Callback):
        def on_epoch_end(self, **_):
            self.learn.loss_func = nn.CrossEntropyLoss(label_smoothing=0.1)

    return {"callbacks": [Switch()] * k}


def stored_in_a_test(k):
    def loss_func(output, target):
        if (loss := F.cross_entropy(output, target) * (1 + k)).isnan():
            raise ValueError("diverged")
        return loss

    return {"loss_func": loss_func}


@pytest.mark.parametrize(
    "job",
    [
        *(of_a_class, of_the_environment, forward_hook, gradient_hook, rare_transform, stored_in_a_test),
        *(label_in_a_long_list, label_in_a_closure),
        *(annealed_entry, annealed_attribute, annealed_variable, models_method, updated_group, replaced_loss),
    ],
)
def test_a_small_change_is_another_job(job, monkeypatch):
    monkeypatch.setenv("SCALE", "")
    with pytest.raises(OSError, match="crash"):
        learner(**job(0)).fit(2, 0.01, callbacks=[Checkpoint(1), failing_at(2)])
    with pytest.raises(ValueError, match="unfinished run"):
        learner(**job(1)).fit(2, 0.01, resume=True)
    trained = []
    for k in 0, 1, 1:
        (learn := learner(**job(k))).fit(2, 0.01, callbacks=[seen := Seen()], resume=True)
        trained.append(len(seen.steps))
    assert trained == [len(learn.recorder.losses) - 2, len(learn.recorder.losses), 0]


class Files(Dataset):
    def __len__(self):
        return 40

    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, i):
        return torch.ones(4).double(), int(Path(f"{self.folder}/{i}.txt").read_text())


def test_one_changed_file_trains_a_finished_run_anew():
    Path("data").mkdir()
    trained = []
    for number, changed in enumerate([0, 0, 1]):
        Path("data/log").write_text(str(number))
        for i in range(40):
            Path(f"data/{i}.txt").write_text(str(changed * (i == 1)))
        learner(Files("data"), bs=20).fit(1, callbacks=[seen := Seen()], resume=True)
        trained.append(len(seen.steps))
    assert trained == [2, 0, 2]


def test_another_torch_seed_leaves_an_unfinished_run_to_its_own():
    def job(seed, *more, **how):
        learn = learner(model=net(seed=seed), seed=None, **how)
        learn.fit(2, 0.1, callbacks=[Checkpoint(1), seen := Seen(), *more], resume=True)
        return learn.model, len(seen.steps)

    with pytest.raises(OSError, match="crash"):
        job(0, failing_at(8))
    for seed, steps in (1, 12), (0, 4):
        model, trained = job(seed)
        close(model, job(seed, path=f"alone {seed}")[0], 0)
        assert trained == steps


def counts_outside(at):
    config = SimpleNamespace(scale=1.0, calls=0)

    class Crash(Callback):
        def __init__(self):
            self.notes = SimpleNamespace(last=None)

        def on_batch_begin(self, train, **_):
            config.calls += train
            self.notes.last = self.learn.last_seen = time.time()
            if config.calls > at:
                raise OSError("crash")

    return {"loss_func": lambda *pair: F.cross_entropy(*pair) * config.scale, "callbacks": [Crash()] if at else []}


def fails_in_the_model(at):
    class Failing(nn.Identity):
        def __init__(self):
            super().__init__()
            self.at, self.calls, self.slow = at, 0, bool(at)

        def forward(self, x):
            self.calls += self.training
            if self.slow:
                time.sleep(at / 1e4)
            if self.at is not None and self.calls > self.at:
                raise OSError("crash")
            return x

    return {"model": net(Failing())}


def exits_in_an_acting_callback(at):
    class Shrink(Callback):
        def on_backward_end(self, iteration, **_):
            self.learn.model[0].weight.grad.mul_(0.5)
            if iteration == at:
                sys.exit("crash")

    return {"callbacks": [Shrink()]}


def watching_hook(at):
    def watch(layer, inputs, output):
        sizes.append(len(output))

    sizes, model = [], net()
    if not at:
        model[0].register_forward_hook(watch)
    return {"model": model, "callbacks": [failing_at(at)] if at else []}


@pytest.mark.parametrize("job", [counts_outside, fails_in_the_model, exits_in_an_acting_callback, watching_hook])
def test_how_a_try_crashed_does_not_stop_its_resume(job):
    with pytest.raises((OSError, SystemExit), match="crash"):
        learner(**job(8)).fit(2, 0.1, callbacks=[Checkpoint(1)])
    (got := learner(**job(None))).fit(2, 0.1, callbacks=[seen := Seen()], resume=True)
    (want := learner(**job(None))).fit(2, 0.1)
    close(got.model, want.model, 0)
    assert len(seen.steps) == 4
