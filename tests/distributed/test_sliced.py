"""Ranks that update a slice of the weights each give the bits of the usual way, and nobody can tell."""

import os
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader

from learnlite import EMA, Accumulate, Checkpoint, ClipGrad, RankFailure, Schedule, launch
from tests.support import On, close, items, learner, plain_loop, weights


class Heads(nn.Module):
    """It has a head that some batches use, one that none does, and a layer of several blocks."""

    def __init__(self, width=70):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1001), nn.Tanh())
        self.head, self.rare, self.idle = nn.Linear(1001, 3), nn.Linear(1001, 3), nn.Linear(2, 2)
        self.double()
        self.calls, self.meddle = 0, None

    def forward(self, x):
        self.calls += self.training
        if self.training and self.meddle:
            self.meddle(self)
        hidden = self.body(x)
        chosen = x[:, :1] > 1.5
        return self.head(hidden) + self.rare(hidden) * chosen if chosen.any() else self.head(hidden)


def fitted(ranks, *callbacks, model=None, epochs=1, n=None, **options):
    """Returns the learner, and how many of its updates were sliced."""
    from learnlite.distributed.sliced import SlicedAdam

    model, counted, update = model or Heads(), [], SlicedAdam.update
    learn = learner(
        n or 33 * 2 * ranks + 1, 5, 2, model, opt_func=torch.optim.AdamW, wd_bn_bias=options.pop("bn", True)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SlicedAdam, "update", lambda self: counted.append(update(self)) or counted[-1])
        learn.to_distributed().fit(epochs, 0.01, callbacks=callbacks, **options)
    return learn, sum(counted)


def everything(learn):
    state = learn.opt.state_dict()["state"]
    return weights(learn.model).tolist(), {i: {k: v.tolist() for k, v in each.items()} for i, each in state.items()}


@pytest.mark.parametrize("ranks", [2, 3])
def test_it_equals_one_process_and_the_usual_way_to_the_bit(ranks):
    def job():
        def halving():
            return Schedule(partial(StepLR, step_size=20, gamma=0.5), "step")

        decay = On(epoch_begin=lambda learn, _: [group.update(weight_decay=0.3) for group in learn.opt.param_groups])
        plain, count = fitted(ranks, epochs=2)
        sliced, _ = fitted(ranks, halving(), EMA(), decay, bn=False)
        usual, none = fitted(ranks, halving(), EMA(), decay, On(rank=1, step_end=lambda *_: None), bn=False)
        assert (count, none) == (68, 0) and everything(sliced) == everything(usual)
        return weights(plain.model), len(plain.opt.state)

    batches = DataLoader(items(33 * 2 * ranks + 1), 2 * ranks)
    model, _ = plain_loop(batches, Heads(), 2, 0.01, torch.optim.AdamW)
    first, *others = launch(job, ranks)
    close(first[0], model)
    assert first[1] == 8 and all(torch.equal(first[0], other[0]) for other in others)


def test_accumulation_and_clipping_keep_their_results():
    def job():
        (accumulated, count), (clipped, none) = fitted(2, Accumulate(2), n=264), fitted(2, ClipGrad(1e9), n=132)
        return weights(accumulated.model), weights(clipped.model), count, none

    accumulated, clipped, *counts = launch(job, 2)[0]
    close(accumulated, plain_loop(DataLoader(items(264), 8), Heads(), 1, 0.01, torch.optim.AdamW)[0])
    close(clipped, plain_loop(DataLoader(items(132), 4), Heads(), 1, 0.01, torch.optim.AdamW)[0])
    assert counts == [33, 0]


def test_a_hook_between_epochs_has_moments_of_its_own():
    def halve(learn, _):
        for state in learn.opt.state.values():
            state["exp_avg"].mul_(0.5)

    def job():
        sliced, count = fitted(2, On(epoch_end=halve), epochs=2)
        usual, _ = fitted(2, On(epoch_end=halve, step_end=lambda *_: None), epochs=2)
        return count, everything(sliced) == everything(usual)

    assert launch(job, 2) == [(68, True)] * 2


def meddling(change):
    model = Heads()
    model.meddle = change
    return model


def test_a_model_that_changes_its_weights_alike_on_all_ranks_is_followed():
    def rebind(model):
        if model.calls == 9:
            model.head.weight.data = model.head.weight.data * 0.5

    trained, count = launch(lambda: (lambda r: (weights(r[0].model), r[1]))(fitted(2, model=meddling(rebind))), 2)[0]
    close(trained, plain_loop(DataLoader(items(133), 4), meddling(rebind), 1, 0.01, torch.optim.AdamW)[0])
    assert count == 8


def test_ranks_that_go_their_own_way_are_still_caught():
    rank = torch.distributed.get_rank

    @torch.no_grad()
    def once(model):
        if model.calls == 9:
            model.head.bias.add_(rank())

    def job():
        own_rate = Schedule(partial(LambdaLR, lr_lambda=lambda step: 1 + rank() * (step > 9)), "step")
        unseen = meddling(lambda model: model.head.bias.data.add_(rank()))
        for callbacks, model in ([], meddling(once)), ([], unseen), ([own_rate], None):
            with pytest.raises(RuntimeError, match="drifted"):
                fitted(2, *callbacks, model=model)

    launch(job, 2)


def test_a_killed_rank_leaves_whole_state_and_a_checkpoint_that_resumes_to_the_bit():
    def kill(model):
        if model.calls == 21 and torch.distributed.get_rank() == 1 and os.path.exists("armed"):
            os.kill(os.getpid(), signal.SIGKILL)

    def job(path):
        learn = learner(133, 5, 2, meddling(kill), opt_func=torch.optim.AdamW, path=path)
        return learn.to_distributed(nprocs=2), partial(learn.fit, 1, 0.01, callbacks=Checkpoint(8), resume=True)

    with open("armed", "w"), pytest.raises(RankFailure):
        (cut := job("cut"))[1]()
    os.remove("armed")
    short = learner(133, 5, 4, Heads(), opt_func=torch.optim.AdamW)
    short.fit(lr=0.01, steps=20)
    for name in "exp_avg", "exp_avg_sq":
        for found, expected in zip(cut[0].model.head.parameters(), short.model.head.parameters()):
            close(cut[0].opt.state[found][name], short.opt.state[expected][name])
    (resumed, resume), (whole, fit) = job("cut"), job("whole")
    resume(), fit()
    assert everything(resumed) == everything(whole)
