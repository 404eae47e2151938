"""Schedules, trackers, the finder and the displays."""

import math
import os
import pty
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Checkpoint, ClipGrad, EarlyStopping, SaveBest, Schedule, StopOnNaN, accuracy
from tests.support import ROOT, On, close, items, learner, net, plain_loop, weights


def test_schedulers_per_epoch_per_step_and_on_plateau(everywhere):
    def job(spread):
        learn, rates = spread(learner(16)), []
        for schedule in (
            Schedule(partial(lr_scheduler.ExponentialLR, gamma=0.5)),
            Schedule(lambda opt, total_steps: lr_scheduler.PolynomialLR(opt, total_steps), per="step"),
            Schedule(partial(lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.5, threshold=0.9)),
        ):
            learn.fit(3, 0.06, callbacks=[schedule])
            rates.append(learn.recorder.lrs)
        return rates

    close(
        everywhere(job)[-1],
        torch.tensor([[6, 6, 3, 3, 1.5, 1.5], [6, 5, 4, 3, 2, 1], [6, 6, 6, 6, 3, 3]]).double() / 100,
    )


def test_clipping_acts_on_the_global_gradient(everywhere):
    def clip_then_step(params, lr):
        opt = torch.optim.SGD(params, lr)
        opt.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(opt.param_groups[0]["params"], 0.1) and None)
        return opt

    def job(spread):
        spread(learn := learner(opt_func=torch.optim.SGD, callbacks=[ClipGrad(0.1)])).fit(1, 0.1)
        return weights(learn.model)

    close(everywhere(job)[0], plain_loop(DataLoader(items(23), 8), opt_func=clip_then_step)[0])


def test_the_best_epoch_is_chosen_by_the_global_score(everywhere):
    # Rank 0's shard prefers epoch 0 and rank 1's epoch 3; over both, epoch 1 is best.
    table = [[0, 8], [2, 2], [math.nan, 0], [9, 0], [5, 5], [0, 0]]

    def job(spread):
        def error(output, target):
            return table[learn.state.epoch][learn.world.rank]

        keep = On(epoch_end=lambda learn, _: learn.trail.append(weights(learn.model)))
        callbacks = [SaveBest("error", load_at_end=True), EarlyStopping("error", patience=2), keep]
        learn = spread(learner(valid=8, metrics=[error], callbacks=callbacks))
        learn.trail = []
        learn.fit(6, 0.1)
        return learn.trail, weights(learn.model), weights(learner().load("best").model)

    for trail, final, saved in everywhere(job):
        assert len(trail) == 5 and torch.equal(final, trail[1]) and torch.equal(saved, trail[1])


def test_a_nan_on_one_rank_stops_all_before_the_update(everywhere):
    x, y = items(24).tensors
    x[13] = math.nan

    def job(spread):
        spread(learn := learner(TensorDataset(x, y), callbacks=[StopOnNaN()])).fit(2, 0.1)
        return weights(learn.model)

    for trained in everywhere(job):
        close(trained, plain_loop([(x[:8], y[:8])])[0])


def test_the_finder_gives_one_curve_and_leaves_no_trace(everywhere):
    x = items(64).tensors[0] * torch.tensor([1.0] * 4 + [3.0] * 4).repeat(8)[:, None]

    def make(bs):
        torch.manual_seed(0)
        data, options = TensorDataset(x, x[:, :1] * 2), {"loss_func": nn.MSELoss(), "callbacks": [Checkpoint()]}
        return learner(data, None, bs, nn.Linear(4, 1).double(), path="/proc/read-only", **options)

    def job(spread):
        learn = spread(make(4))
        before, state = weights(learn.model), torch.get_rng_state()
        rate = learn.lr_find()
        assert torch.equal(weights(learn.model), before) and torch.equal(torch.get_rng_state(), state)
        assert not learn.opt.state and learn.opt.param_groups[0]["lr"] == 1e-3 and learn.epochs_seen == 0
        return rate, learn.recorder.losses

    alone = make(8)
    expected = alone.lr_find()
    assert 1e-4 < expected < 0.01 and len(alone.recorder.losses) < 100
    assert alone.recorder.plot().axes[0].get_xscale() == "log"
    for rate, losses in everywhere(job):
        assert rate == expected
        close(losses, alone.recorder.losses, 1e-7)


def test_a_log_gets_one_plain_table_from_rank_0(everywhere, capsys):
    everywhere(lambda spread: spread(learner(metrics=[accuracy], silent=False)).fit(2))
    header, *rows = (out := capsys.readouterr().out).splitlines()
    assert header.split() == ["epoch", "train_loss", "valid_loss", "accuracy", "time"]
    assert [row.split()[0] for row in rows] == ["0", "1"] and "\r" not in out


def test_a_terminal_gets_a_bar_that_is_cleared():
    ours, theirs = pty.openpty()
    program = "from tests.support import learner; learner(silent=False).fit(1)"
    subprocess.run([sys.executable, "-c", program], stdout=theirs, cwd=ROOT, check=True, timeout=100)
    text = os.read(ours, 10_000).decode()
    assert "1/6" in text and text.split("\r\n")[0].split("\r")[-1].split()[0] == "epoch"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [EarlyStopping("acuracy")], "metrics": accuracy}, "Did you mean 'accuracy'"),
        ({"callbacks": [SaveBest()], "valid": None}, "validation set"),
    ],
)
def test_a_score_that_will_never_exist_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        learner(model=(model := net()), **options).fit(1)
    close(model, net(), 0)
