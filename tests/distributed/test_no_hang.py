"""What one rank decides or suffers, all follow, and replicas never drift in silence."""

import os
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Accumulate, Callback, RankFailure, rank_distrib
from tests.support import On, close, items, learner, net, plain_loop, raising, weights

pytestmark = pytest.mark.any_device
BATCHES = list(DataLoader(items(23), 8))


@pytest.mark.parametrize(
    ("event", "when", "flag", "updates"),
    [
        ("batch_end", lambda s: s.iteration == 1, "stop_training", BATCHES[:2]),
        ("batch_begin", lambda s: s.iteration == 1, "stop_training", BATCHES[:1]),
        ("backward_end", lambda s: s.iteration == 1, "stop_training", BATCHES[:1]),
        ("batch_end", lambda s: s.iteration == 0, "stop_epoch", BATCHES[:1] + BATCHES),
        ("batch_end", lambda s: not s.train, "stop_training", BATCHES),
        ("batch_begin", lambda s: not s.train, "stop_epoch", BATCHES * 2),
        ("epoch_end", lambda s: True, "stop_training", BATCHES),
        ("backward_end", lambda s: s.iteration == 1, "skip_step", BATCHES[::2] + BATCHES),
    ],
)
def test_a_flag_from_one_rank_is_followed_by_all(everywhere, event, when, flag, updates):
    def job(spread):
        learn = spread(learner(valid=20, callbacks=[On(rank=1, **{event: lambda _, state: {flag: when(state)}})]))
        learn.fit(2, 0.1)
        return weights(learn.model)

    for trained in everywhere(job):
        close(trained, plain_loop(updates)[0])


def test_skip_bwd_on_one_rank_drops_that_batch(everywhere):
    def job(spread):
        spoil = On(
            rank=1,
            backward_begin=lambda _, s: (
                {"skip_bwd": True, "last_loss": s.last_loss * torch.nan} if s.iteration == 1 else None
            ),
        )
        learn = spread(learner(callbacks=[spoil]))
        learn.fit(1, 0.1)
        return weights(learn.model)

    for trained in everywhere(job):
        close(trained, plain_loop([BATCHES[0], [part[:4] for part in BATCHES[1]], BATCHES[2]])[0])


def test_skip_zero_and_skip_validate_from_one_rank(everywhere):
    def job(spread):
        flags = On(
            rank=1, step_end=lambda *_: {"skip_zero": True}, epoch_begin=lambda _, s: {"skip_validate": s.epoch == 0}
        )
        learn = spread(learner(callbacks=[flags]))
        learn.fit(2, 0.01)
        return weights(learn.model), learn.recorder.val_losses

    model, _ = plain_loop(
        BATCHES, epochs=2, lr=0.01, before_step=lambda _, opt, __: setattr(opt, "zero_grad", lambda: None)
    )
    for trained, (skipped, validated) in everywhere(job):
        close(trained, model)
        assert skipped != skipped and validated > 0


def test_a_callback_on_rank_0_alone_changes_nothing(launched):
    def look(learn, state):
        assert not state.train or len(learn.recorder.losses) == state.iteration + 1
        assert len(learn.get_preds(local=True)[0]) == 7

    def job(spread):
        results = []
        for callbacks in [], [On(batch_end=look)] * (rank_distrib() == 0):
            learn = spread(learner(model=net(nn.BatchNorm1d(5), nn.Dropout()), callbacks=callbacks))
            learn.fit(2, 0.1)
            results.append((weights(learn.model).tolist(), learn.recorder.val_losses))
        return results

    for without, watched in launched(job):
        assert without == watched


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = net(), net(seed=1), net(seed=2)

    def forward(self, x):
        output, picked = self.common(x), x[:, :1] > 5
        return output + picked * self.rare(x) if picked.any() else output


@pytest.mark.parametrize(
    "opt_func", [torch.optim.AdamW, lambda p, lr=0.1: torch.optim.SGD(p, lr, 0.9, weight_decay=0.1)]
)
def test_heads_used_by_one_rank_or_none(everywhere, opt_func):
    x, y = items(32).tensors
    x[13, 0] = x[24, 0] = 6

    def job(spread):
        learn = spread(learner(TensorDataset(x, y), model=Heads(), opt_func=opt_func))
        learn.fit(2, 0.1)
        return weights(learn.model)

    for trained in everywhere(job):
        close(trained, plain_loop(DataLoader(TensorDataset(x, y), 8), Heads(), 2, opt_func=opt_func)[0])


def test_layers_frozen_and_unfrozen_mid_fit_and_between_fits(everywhere):
    def toggle(model, step):
        next(model.parameters()).requires_grad_(step in (2, 4, 5))

    def job(spread):
        learn = spread(learner())
        toggle(learn.model, 0)
        learn.fit(1, 0.1, callbacks=[On(batch_begin=lambda learn, s: toggle(learn.model, s.iteration))])
        learn.fit(1, 0.1, callbacks=[On(batch_begin=lambda learn, s: toggle(learn.model, s.iteration + 3))])
        return weights(learn.model)

    for trained in everywhere(job):
        close(trained, plain_loop(BATCHES, epochs=2, before_step=lambda model, _, step: toggle(model, step))[0])


def test_freezing_inside_an_accumulation_window(everywhere):
    def job(spread, bs=2):
        freeze = On(batch_begin=lambda learn, s: learn.bare_model[0].requires_grad_(s.iteration < 1))
        spread(learn := learner(bs=bs, callbacks=[Accumulate(2), freeze])).fit(1, 0.1)
        return weights(learn.model)

    close(everywhere(job)[0], job(lambda learn: learn, 4))


def test_validate_in_mid_epoch_scores_rank_0s_model(launched):
    def compare(learn, state):
        if not state.train:
            return
        together = learn.validate()
        close(together, learn.world.broadcast(learn.validate(local=True)))
        learn.compared += 1

    def job(spread):
        learn = spread(learner(model=net(nn.BatchNorm1d(5)), callbacks=[On(batch_end=compare)]))
        learn.compared = 0
        learn.fit(1, 0.1)
        return learn.compared

    assert launched(job) == [3, 3]


def test_static_graph_allows_reentrant_checkpoints_of_a_shared_layer(launched):
    def twice(model, batch):
        x = batch[0].clone().requires_grad_()
        return F.cross_entropy(sum(checkpoint(model, sign * x, use_reentrant=True) for sign in (1, 2)), batch[1])

    def job(spread, bs=4):
        spread(learn := learner(bs=bs, valid=None, compute_loss=twice), static_graph=True).fit(1, 0.1)
        return weights(learn.model)

    close(launched(job)[0], job(lambda learn, **_: learn, 8))


def test_two_forwards_through_batchnorm(everywhere):
    def job(spread):
        twice = lambda model, batch: F.cross_entropy(model(batch[0]) + model(-batch[0]), batch[1])
        learn = spread(learner(model=net(nn.BatchNorm1d(5)), compute_loss=twice))
        learn.fit(3, 0.05)
        return learn.recorder.losses

    losses = everywhere(job)[0]
    assert sum(losses[-3:]) < sum(losses[:3])


@pytest.mark.cpu_only("simulated GPUs have no sparse tensors")
def test_sparse_gradients_and_parameters_outside_the_model(everywhere):
    data = TensorDataset(torch.arange(13) % 5, items(13).tensors[1])

    def build():
        torch.manual_seed(0)
        return nn.Embedding(5, 3, sparse=True).double(), nn.Parameter(torch.ones(()).double())

    def job(spread):
        model, scale = build()
        learn = learner(
            data, None, 2, model, opt_func=torch.optim.SGD, loss_func=lambda o, t: F.cross_entropy(o * scale, t)
        )
        learn.opt.add_param_group({"params": [scale]})
        spread(learn).fit(2, 0.1)
        return weights(model), scale.item()

    model, scale = build()
    both = lambda p, lr: torch.optim.SGD([*p, scale], lr)
    plain_loop(DataLoader(data, 6), model, 2, opt_func=both, loss_func=lambda o, t: F.cross_entropy(o * scale, t))
    for trained, trained_scale in everywhere(job, 3):
        close(trained, model)
        close(trained_scale, scale.item())


@pytest.mark.parametrize("change", [lambda p: p.add_(1e-9), torch.Tensor.neg_])
def test_drift_is_named(everywhere, change):
    def alter(learn, state):
        if state.iteration == 2 and state.train:
            change(learn.bare_model[0].weight.data)

    with pytest.raises(RuntimeError, match=r"drifted: 0.weight on rank\(s\) \[1\]"):
        everywhere(lambda spread: spread(learner(callbacks=[On(rank=1, batch_end=alter)])).fit(1, 0.1))


@pytest.mark.parametrize(
    "mistake", [lambda learn: learn.validate(), lambda learn: learn.bare_model[0].requires_grad_(False)]
)
def test_ranks_out_of_step_get_an_error(everywhere, mistake):
    lone = On(rank=0, batch_end=lambda learn, _: mistake(learn))
    with pytest.raises(RuntimeError, match="out of step.*local=True"):
        everywhere(lambda spread: spread(learner(callbacks=[lone])).fit(1))


class FailsOnRank1(TensorDataset):
    def __getitem__(self, i):
        return raising(KeyError("rank 1's fault")) if i == 17 else super().__getitem__(i)


@pytest.mark.parametrize(
    "where", ["dataset", "loader worker", "train_begin", "backward_begin", "step_end", "train_end"]
)
def test_an_error_on_one_rank_ends_all_and_restores_them(launched, where):
    def job(spread):
        callbacks = [On(train_end=lambda _, s: s.exception and raising(OSError("in clean-up")))]
        loader = DataLoader(items(23), 4)
        if where in ("dataset", "loader worker"):
            loader = DataLoader(FailsOnRank1(*items(23).tensors), 4, num_workers=where != "dataset")
        else:
            callbacks.append(On(rank=1, **{where: lambda *_: raising(KeyError("rank 1's fault"))}))
        learn = spread(learner(loader, model=(model := net())), timeout=60)
        began = time.monotonic()
        with pytest.raises(KeyError if rank_distrib() == 1 else RankFailure, match="rank 1's fault"):
            learn.fit(2, 0.1, callbacks=callbacks)
        took = time.monotonic() - began
        assert learn.model is model and learn.data.train_dl is loader and learn.world.size == 1
        torch.distributed.barrier()  # the rank that raised is still alive while the others end
        learn.data.train_dl = DataLoader(items(23), 4)
        learn.fit(1, 0.1)
        return took

    assert max(launched(job, 3)) < 5


def test_a_killed_rank_ends_all(everywhere):
    die = On(rank=1, batch_end=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RankFailure, match="Rank 1 was killed by SIGKILL"):
        everywhere(lambda spread: spread(learner(callbacks=[die]), timeout=600).fit(1))


def test_a_stuck_rank_times_out(everywhere):
    stuck = On(rank=1, backward_end=lambda *_: time.sleep(600))
    with pytest.raises(RankFailure, match="Rank 0 was waiting for on_backward_end.*timed out after 2 s"):
        everywhere(lambda spread: spread(learner(callbacks=[stuck]), timeout=2).fit(1))


def test_what_is_swapped_in_and_out(everywhere):
    class Look(Callback):
        def on_train_begin(self, **_):
            learn = self.learn
            self.during = isinstance(learn.model, DistributedDataParallel), len(learn.data.train_dl), learn.world.size
            self.sizes = learn.world.gather([len(y) for _, y in learn.data.train_dl])

        def on_backward_end(self, **_):
            self.views = all(p.grad.untyped_storage().nbytes() > p.nbytes for p in self.learn.model.parameters())
            self.threads = torch.get_num_threads()

        def on_train_end(self, **_):
            self.after = type(self.learn.model), type(self.learn.data.train_dl)

    def job(spread):
        spread(learner(callbacks=[look := Look()])).fit(1)
        return look.during, look.sizes, look.views, look.threads, look.after

    threads = max(1, torch.get_num_threads() // 2)
    assert everywhere(job)[0] == ((True, 3, 2), [[4, 4, 4], [4, 4, 3]], True, threads, (nn.Sequential, DataLoader))
