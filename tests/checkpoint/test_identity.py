"""A run is resumed by the same job, and by no other."""

import argparse
import copy
import logging
import os
import random
import shutil
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler, random_split

from learnlite import (
    Accumulate,
    Callback,
    Checkpoint,
    ClipGrad,
    EarlyStopping,
    SaveBest,
    Schedule,
    launch,
    read_history,
)
from learnlite.checkpoint.identity.callbacks import changes_training
from tests.checkpoint.test_checkpoint import Augmented, failing_at
from tests.loaders.test_shard import Stream
from tests.support import SGD, On, Seen, close, finish, items, learner, net, script, start, torchrun


class Lazy(Dataset):
    """Its items lie in files."""

    def __init__(self, folder, seed=0):
        self.folder = Path(folder).absolute()
        if not self.folder.exists():
            self.folder.mkdir(parents=True)
            torch.save(items(23, seed).tensors, self.folder / "items")

    def __len__(self):
        return 23

    def __getitem__(self, i):
        return tuple(column[i] for column in torch.load(self.folder / "items"))


class Shrink(Callback):
    def __init__(self, by):
        self.factor, self.calls, self.began = by, 0, time.time()

    def on_backward_end(self, **_):
        self.calls += time.time() > self.began
        for p in self.learn.model.parameters():
            p.grad *= self.factor


def activated(relu):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    class Other(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    torch.manual_seed(0)
    return type("Net", (Other if relu else Net,), {})(4, 3).double()


def relabelled(changed):
    data = items(400)
    data.tensors[1][201] = changed
    return Augmented(*data.tensors)


def smoothed(amount):
    args = argparse.Namespace(smoothing=amount, out=f"run at {time.time()}")
    return lambda output, target: F.cross_entropy(output, target, label_smoothing=args.smoothing)


def split(seed):
    return random_split(items(30), [23, 7], torch.Generator().manual_seed(seed))[0]


CHANGES = {
    "model > 1 > p was 0.0, is 0.1": lambda k: {"model": net(nn.Dropout(k / 10))},
    "model > Net > its code": lambda k: {"model": activated(k)},
    "frozen layers": lambda k: {"model": nn.Sequential(net(), nn.PReLU().double().requires_grad_(bool(k)))},
    "split": lambda k: {"train": split(k)},
    "training data > tensors": lambda k: {"train": relabelled(k), "bs": 80},
    "training data > items": lambda k: {"train": Lazy(f"fold {k}", k)},
    "validation data": lambda k: {"valid": items(7, k)},
    "stream": lambda k: {"train": Stream(lambda: range(k, 23 + k)), "valid": None},
    "sampler": lambda k: {"train": DataLoader(items(23), 4, sampler=WeightedRandomSampler([1 + k] + [1] * 22, 23))},
    "batch size": lambda k: {"bs": 3 + k},
    "loss_func > label_smoothing": lambda k: {"loss_func": partial(F.cross_entropy, label_smoothing=k / 10)},
    "args > smoothing": lambda k: {"loss_func": smoothed(k / 10)},
    "weight differs": lambda k: {"loss_func": nn.CrossEntropyLoss(torch.tensor([1, 1, 1 + k]).double())},
    "momentum was 0.0, is 0.5": lambda k: {"opt_func": lambda weights: SGD(weights, momentum=k / 2)},
    "gamma": lambda k: {"callbacks": [Schedule(partial(StepLR, step_size=1, gamma=0.5 + k / 10))]},
    "schedule": lambda k: {"callbacks": [Schedule(lambda opt: LambdaLR(opt, lambda epoch: (1 + k) ** -epoch))]},
    "is [ClipGrad]": lambda k: {"callbacks": [ClipGrad(0.01)] * k},
    "n was 1, is 2": lambda k: {"callbacks": [Accumulate(1 + k)]},
    "factor was 0.5, is 1.5": lambda k: {"callbacks": [Shrink(0.5 + k)]},
    "seed was 0, is 1": lambda k: {"seed": k},
}


@pytest.mark.parametrize("named", CHANGES)
def test_after_a_finished_run_another_job_trains_its_own_and_says_why(named, capsys):
    learner(**CHANGES[named](0)).fit(2, 0.01, resume=True)
    (got := learner(**CHANGES[named](1))).fit(2, 0.01, callbacks=[seen := Seen()], resume=True)
    (want := learner(**CHANGES[named](1))).fit(2, 0.01)
    close(got.model, want.model, 0)
    assert named in capsys.readouterr().out and len(seen.steps) == len(want.recorder.losses)


@pytest.mark.parametrize("named", CHANGES)
def test_an_unfinished_run_refuses_another_job_and_waits_for_its_own(named):
    with pytest.raises(OSError, match="crash"):
        learner(**CHANGES[named](0)).fit(2, 0.01, callbacks=[Checkpoint(1), failing_at(3)])
    with pytest.raises(ValueError, match="unfinished run") as refusal:
        learner(**CHANGES[named](1)).fit(2, 0.01, resume=True)
    (got := learner(**CHANGES[named](0))).fit(2, 0.01, callbacks=[seen := Seen()], resume=True)
    assert named in str(refusal.value) and len(seen.steps) == len(got.recorder.losses) - 3


def test_a_finished_run_on_data_that_cannot_be_looked_into_is_trained_anew():
    def job(first):
        rows = deque(range(first, first + 23))
        (learn := learner(Stream(lambda: rows), None)).fit(1, 0.001, resume=True)
        return learn.recorder.losses

    assert job(0) != job(1)


def test_folds_and_seeds_restore_the_finished_and_go_on_with_the_killed():
    def study(*more, **how):
        results = []
        for fold, seed in (0, 0), (0, 1), (1, 0):
            data = Subset(items(24), [i for i in range(24) if i % 3 != fold])
            learn = learner(data, model=net(seed=seed), seed=None, **how).to_distributed()
            learn.fit(2, 0.1, callbacks=[seen := Seen(), *more * fold], resume=True)
            results.append((learn.recorder.losses, read_history(learn.path / "tmp").losses.tolist(), len(seen.steps)))
        return results

    with pytest.raises(OSError, match="crash"):
        launch(partial(study, failing_at(3)), 2)
    rerun, whole = launch(study, 2)[0], launch(partial(study, path="whole"), 2)[0]
    assert [each[:2] for each in rerun] == [each[:2] for each in whole] and len({str(each) for each in whole}) == 3
    assert [each[2] for each in rerun] == [0, 0, 2]


def broken_then_rerun(make, between=lambda: None, rerun=None):
    """The number of batches that the rerun of a crashed fit of 12 trains."""
    with pytest.raises(OSError, match="crash"):
        make().fit(2, 0.1, callbacks=[Checkpoint(1), failing_at(8)])
    between()
    (rerun or make)().fit(2, 0.1, callbacks=[seen := Seen()], resume=True)
    return len(seen.steps)


class OwnNoise(TensorDataset):
    def __init__(self, seed=None):
        super().__init__(*items(23).tensors)
        self.generator, self.cache = np.random.default_rng(seed), [None] * 23

    def __getitem__(self, i):
        self.cache[i] = self.cache[i] or super().__getitem__(i)
        return self.cache[i][0] + self.generator.normal(), self.cache[i][1]


class SystemNoise(TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + (random.SystemRandom().random() < 0.3), y


class Teacherly(Callback):
    def __init__(self, model):
        self.average = copy.deepcopy(model)

    def on_step_end(self, **_):
        for mean, p in zip(self.average.parameters(), self.learn.model.parameters()):
            mean.data.lerp_(p.data, 0.1)


def unseeded():
    model = net(seed=int.from_bytes(os.urandom(8)))
    return learner(model=model, seed=None, callbacks=[Teacherly(model)])


def counted_loss(output, target, calls=[]):  # noqa: B006
    calls.append(1)
    return F.cross_entropy(output, target)


@pytest.mark.parametrize(
    "make",
    [
        lambda: learner(OwnNoise()),
        lambda: learner(SystemNoise(*items(23).tensors)),
        unseeded,
        lambda: learner(loss_func=counted_loss),
        lambda shrink=Shrink(0.5): learner(callbacks=[shrink]),  # noqa: B008
        lambda: learner(TensorDataset(items(23).tensors[0] * (1 + 1e-7 * random.random()), items(23).tensors[1])),
    ],
    ids=["own generator", "system's noise", "unseeded", "counting loss", "used callback", "rounding"],
)
def test_what_differs_between_two_tries_does_not_stop_a_resume(make):
    assert broken_then_rerun(make) == 4


def test_a_moved_folder_resumes():
    def job(folder):
        return learner(Lazy(f"{folder}/data"), path=folder)

    assert broken_then_rerun(partial(job, "here"), partial(shutil.move, "here", "there"), partial(job, "there")) == 4


def test_a_print_added_to_the_loss_does_not_stop_a_resume():
    def before(output, target):
        return F.cross_entropy(output, target)

    def after(scores, labels):
        """Now with a docstring."""
        print("shape", scores.shape, time.time())
        return F.cross_entropy(scores, labels)

    assert broken_then_rerun(lambda: learner(loss_func=before), rerun=lambda: learner(loss_func=after)) == 4


def test_an_upgrade_that_adds_an_attribute_does_not_stop_a_resume(monkeypatch):
    def upgraded():
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("99.0.0"))
        (model := net())[0].new_option = True
        return learner(model=model)

    assert broken_then_rerun(learner, rerun=upgraded) == 4


def test_describing_leaves_a_datasets_own_generator_alone():
    (saved := learner(OwnNoise(0))).fit(2, 0.1, resume=True)
    (plain := learner(OwnNoise(0))).fit(2, 0.1)
    close(saved.model, plain.model, 0)


def test_an_interrupted_learner_resumes_though_its_fit_has_changed_its_settings():
    def anneal(learn, _):
        learn.model[1].p /= 2

    learn = learner(model=net(nn.Dropout(0.5)), callbacks=[On(epoch_end=anneal)])
    assert broken_then_rerun(lambda: learn) == 4


def test_an_unseeded_script_of_two_fits_goes_on_in_the_second():
    def job(*more):
        (learn := unseeded()).fit(1, 0.1, callbacks=[seen := Seen()], resume=True)
        learn.fit(2, 0.1, callbacks=[seen, *more], resume=True)
        return len(seen.steps)

    with pytest.raises(OSError, match="crash"):
        job(failing_at(8))
    assert job() == 6


def test_a_second_fit_does_not_take_over_one_that_followed_another_first():
    def job(lr, *more):
        (learn := learner(callbacks=[Checkpoint()])).fit(1, lr)
        learn.fit(2, 0.1, callbacks=more, resume=True)
        return learn.model

    with pytest.raises(OSError, match="crash"):
        job(0.1, failing_at(8))
    (want := learner()).fit(1, 0.2)
    want.fit(2, 0.1)
    close(job(0.2), want.model, 0)


def test_a_resumed_fit_after_a_plain_one_goes_on():
    def make():
        (learn := learner(callbacks=[Checkpoint(1)])).fit(1, 0.1)
        return learn

    with pytest.raises(OSError, match="crash"):
        make().fit(2, 0.1, callbacks=[failing_at(8)], resume=True)
    make().fit(2, 0.1, callbacks=[seen := Seen()], resume=True)
    assert len(seen.steps) == 4


def test_a_named_run_goes_on_though_the_job_has_changed():
    with pytest.raises(OSError, match="crash"):
        learner().fit(2, 0.1, callbacks=[Checkpoint(1), failing_at(8)])
    with pytest.raises(ValueError, match="resume='run-001'"):
        learner(loss_func=smoothed(0.1)).fit(2, 0.1, resume=True)
    with pytest.raises(ValueError, match="lr was 0.1, is 0.2.*learn.load"):
        learner().fit(2, 0.2, resume="run-001")
    with pytest.raises(ValueError, match="not 'yes'.*run-001"):
        learner().fit(2, 0.1, resume="yes")
    learner(loss_func=smoothed(0.1)).fit(2, 0.1, callbacks=[seen := Seen()], resume="run-001")
    assert len(seen.steps) == 4


@pytest.mark.parametrize(
    "callbacks",
    [
        list,
        lambda: [Schedule(partial(StepLR, step_size=1, gamma=3))],
        lambda: [SaveBest("train_loss", "max", "b", True)],
    ],
    ids=["plain", "schedule", "best loaded at the end"],
)
def test_more_epochs_go_on_and_the_shorter_run_stays(callbacks):
    trained = []
    for epochs in 2, 4, 2:
        learn, want = learner(callbacks=[Checkpoint(keep=1), *callbacks()]), learner(callbacks=callbacks(), path="w")
        learn.fit(epochs, 0.01, callbacks=[seen := Seen()], resume=True)
        want.fit(epochs, 0.01)
        close(learn.model, want.model, 0)
        assert learn.recorder.losses == want.recorder.losses
        trained.append(len(seen.steps))
    assert trained == [12, 12, 0]


def test_an_unfinished_run_goes_on_for_more_epochs():
    with pytest.raises(OSError, match="crash"):
        learner().fit(2, 0.1, callbacks=[failing_at(8)], resume=True)
    (learn := learner()).fit(3, 0.1, callbacks=[seen := Seen()], resume=True)
    assert (len(seen.steps), len(learn.recorder.losses)) == (12, 18)


class Ramp(Callback):
    def on_epoch_begin(self, epoch, n_epochs, **_):
        self.learn.opt.param_groups[0]["lr"] = 0.1 * (1 - epoch / n_epochs)


@pytest.mark.parametrize(
    "fit",
    [
        lambda learn, epochs, **how: learn.fit_one_cycle(epochs, 0.1, **how),
        lambda learn, epochs, **how: learn.fit(
            epochs, 0.1, None, [Schedule(partial(OneCycleLR, max_lr=1), "step")], **how
        ),
        lambda learn, epochs, **how: learn.fit(epochs, 0.1, None, [Ramp()], **how),
    ],
    ids=["one cycle", "total_steps", "own callback"],
)
def test_more_epochs_start_anew_if_the_schedule_depends_on_them(fit):
    fit(learner(), 2, resume=True)
    fit(got := learner(), 4, resume=True)
    fit(want := learner(), 4)
    close(got.model, want.model, 0)


def test_a_per_step_schedule_resumes_on_other_ranks_only_with_the_same_global_batch():
    def job(ranks, bs, *more):
        learn = learner(24, bs=bs, callbacks=[Checkpoint(1), Schedule(partial(OneCycleLR, max_lr=0.1), "step"), *more])
        learn.to_distributed(nprocs=ranks).fit(2, resume=True)
        return learn.recorder.lrs

    with pytest.raises(OSError, match="crash"):
        job(1, 4, failing_at(4))
    with pytest.raises(ValueError, match="global batch of a per-step Schedule was 4, is 8"):
        job(2, 4)
    assert job(2, 2)[-1] == pytest.approx(0.1 / 25e4)


class Logs(Callback):
    seen = 0

    def __init__(self):
        self.rows, self.by_epoch, self.total = [], {}, torch.zeros(())

    def on_batch_end(self, **state):
        row = {"loss": state["last_loss"].item(), "last_metrics": state.get("last_metrics")}
        row["lr"] = self.learn.opt.param_groups[0]["lr"]
        self.rows.append(row)
        self.total.add_(row["loss"])
        Logs.seen += 1

    def on_epoch_end(self, epoch, **_):
        norm = 0.0
        for p in self.learn.model.parameters():
            norm += p.norm()
        self.learn.model.eval()
        self.by_epoch[epoch] = norm, self.learn.validate()
        self.learn.model.train()
        logging.getLogger("mine").info("epoch %s", epoch)


def decay(learn, _):
    with torch.no_grad():
        for p in learn.model.parameters():
            p -= 0.1 * p


def slow_down(learn, _):
    for group in learn.opt.param_groups:
        group["lr"] /= 2


@pytest.mark.parametrize(
    ("callback", "acts"),
    [
        (Logs(), False),
        (Seen(), False),
        (On(batch_end=lambda _, state: state.last_output.detach().cpu().clamp_(0, 1)), False),
        (On(epoch_end=lambda learn, _: setattr(learn.model[1], "p", 0.1)), True),
        (failing_at(1), False),
        (On(epoch_end=lambda learn, state: learn.save(f"epoch {state.epoch}")), False),
        (EarlyStopping(), True),
        (On(step_end=decay), True),
        (On(epoch_end=slow_down), True),
        (On(epoch_end=lambda learn, _: learn.unfreeze()), True),
        (On(epoch_begin=lambda learn, _: learn.model[1].eval()), True),
        (On(backward_end=lambda learn, _: nn.utils.clip_grad_value_(learn.model.parameters(), 1)), True),
        (On(batch_begin=lambda _, state: {"last_input": 2 * state.last_input}), True),
        (On(batch_begin=lambda _, state: dict(skip_step=state.iteration % 2)), True),  # noqa: C408
        (type("Declared", (Shrink,), {"changes_training": False})(1), False),
    ],
)
def test_a_callback_is_part_of_the_job_only_if_it_can_change_the_training(callback, acts):
    assert changes_training(callback) == acts


PROGRAM = """
import os, sys, torch
from functools import partial
from torch.utils.data import TensorDataset
from learnlite import *
from tests.support import On, items, learner, raising
SMOOTHING, NAMES = 0.1, {"a", "b", "c", "d"}
class Noisy(TensorDataset):
    def __getitem__(self, i): return self.tensors[0][i] + torch.rand(()), self.tensors[1][i]
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * len(NAMES) * ("a" in {"a", "b", "c"})
loss = lambda o, t: torch.nn.functional.cross_entropy(o, t, label_smoothing=SMOOTHING)
first = []
def crash(_, state):
    first.append(state.iteration)
    if len(first) == 2: sys.exit(f"started at {first[0]}.")
schedule = Schedule(partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.9**epoch))
learn = learner(Noisy(*items(64).tensors), model=Net(4, 3).double(), loss_func=loss, seed=None)
learn.to_distributed(nprocs=2).fit(1, callbacks=[Checkpoint(1), schedule, On(batch_begin=crash)], resume=True)
"""


def test_a_cell_with_nprocs_is_the_same_job_as_a_script_under_torchrun():
    assert "started at 0." in finish(start(sys.executable, "-c", PROGRAM, PYTHONHASHSEED=1), ok=False)
    assert "started at 1." in torchrun(script(PROGRAM), ok=False, PYTHONHASHSEED=2)
