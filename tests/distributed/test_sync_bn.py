"""`sync_bn=True` gives one process's weights and running statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Sum, launch
from tests.support import On, close, items, learner, net, plain_loop, weights

pytestmark = pytest.mark.any_device


class NormAct(nn.BatchNorm1d):
    """As timm's: its own call of `batch_norm`, and more after it."""

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).sigmoid()


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def every_kind():
    torch.manual_seed(0)
    shared = nn.BatchNorm1d(5)
    layers = [
        [shared],
        [nn.BatchNorm1d(5, momentum=None)],
        [nn.BatchNorm1d(5, affine=False)],
        [nn.BatchNorm1d(5, track_running_stats=False)],
        [nn.Unflatten(1, (1, 5)), nn.BatchNorm1d(1), nn.Flatten()],
        [nn.Unflatten(1, (1, 5, 1)), nn.BatchNorm2d(1), nn.Flatten()],
        [nn.Unflatten(1, (5, 1, 1, 1)), nn.BatchNorm3d(5), nn.Flatten()],
        [NormAct(5)],
        [Recomputed(nn.BatchNorm1d(5))],
        [shared],
    ]
    return net(*(layer for some in layers for layer in (*some, nn.Tanh(), nn.Linear(5, 5))))


def same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("n", [23, 19], ids=["uneven", "idle rank"])
def test_every_kind_of_layer_equals_one_process(everywhere, n):
    def job(spread):
        learn = spread(learner(n, 11, model=every_kind()), sync_bn=True)
        learn.fit(2, 0.001)
        return learn.model, learn.recorder.val_losses[-1:], learn.validate()

    expected, _ = plain_loop(DataLoader(items(n), 8), every_kind(), 2, 0.001)
    outputs = torch.cat([expected.eval()(x) for x, _ in DataLoader(items(11, 1), 8)])
    loss = F.cross_entropy(outputs, items(11, 1).tensors[1]).item()
    for model, *losses in everywhere(job):
        same_state(model, expected)
        close(losses, [[loss]] * 2)


def test_a_sync_batch_norm_layer_needs_no_option():
    learn = learner(19, model=net(nn.SyncBatchNorm(5))).to_distributed(nprocs=2)
    learn.fit(1, 0.1)
    same_state(learn.model, plain_loop(DataLoader(items(19), 8), net(nn.BatchNorm1d(5)))[0])


def test_a_rank_without_counted_targets_passes_its_gradients_on():
    x, y = items(8).tensors
    y[4:] = -100
    learn = learner(TensorDataset(x, y), model=net(nn.BatchNorm1d(5))).to_distributed(nprocs=2, sync_bn=True)
    learn.fit(2, 0.1)
    same_state(learn.model, plain_loop([(x, y)], net(nn.BatchNorm1d(5)), 2)[0])


def test_half_precision_with_an_idle_rank_keeps_its_type_and_the_statistics():
    def fit(spread, bs):
        x, y = items(11).tensors
        learn = spread(learner(TensorDataset(x.float(), y), None, bs, net(nn.BatchNorm1d(5)).float()).to_bf16())
        learn.model[1].register_forward_hook(lambda norm, _, output: setattr(norm, "gave", output.dtype))
        learn.fit(1, 0.0)
        return learn.model[1]

    norm, expected = fit(lambda learn: learn.to_distributed(nprocs=2, sync_bn=True), 4), fit(lambda learn: learn, 8)
    assert norm.gave == expected.gave == torch.bfloat16
    close(norm.running_var, expected.running_var, 1e-6)


def test_one_rank_may_validate_or_call_a_copy_alone():
    def build():
        return net(nn.BatchNorm1d(5, track_running_stats=False))

    def alone(learn, _):
        learn.losses = learn.validate(DataLoader(items(4), 4), local=True)
        learn.losses.append(F.cross_entropy(copy.deepcopy(learn.model)(x.to(learn.device)).cpu(), y).item())

    x, y = items(4).tensors
    learn = learner(model=build(), callbacks=[On(rank=0, epoch_end=alone)]).to_distributed(nprocs=2, sync_bn=True)
    learn.fit(1, 0.0)
    close(learn.losses, [F.cross_entropy(build()(x), y).item()] * 2)


def test_the_models_own_layers_stay_in_place():
    def job():
        model = net(norm := nn.BatchNorm1d(5))
        look = On(batch_end=lambda learn, _: seen.add(learn.bare_model[1] is norm and type(norm) is nn.BatchNorm1d))
        seen = set()
        learner(8, model=model, callbacks=[look]).to_distributed(sync_bn=True).fit(1)
        assert model[1] is norm and norm.num_batches_tracked == 1 and norm.running_mean.any()
        return seen, "forward" in vars(norm)

    assert launch(job, 2) == [({True}, False)] * 2


def test_a_layer_that_one_rank_skips_is_named():
    def compute_loss(model, batch):
        return (model[0] if torch.distributed.get_rank() else model)(batch[0]).mean()

    learn = learner(model=net(nn.BatchNorm1d(5)), compute_loss=compute_loss).to_distributed(nprocs=2, sync_bn=True)
    with pytest.raises(RuntimeError, match=r"out of step.*sync_bn in model\.1"):
        learn.fit(1)


def test_a_layer_that_one_ranks_loss_leaves_out_is_named(everywhere):
    def compute_loss(model, batch):
        output, plain = model(batch[0]), model[0](batch[0])
        return (plain if torch.distributed.get_rank() else output).mean()

    def job(spread):
        spread(learner(model=net(nn.BatchNorm1d(5)), compute_loss=compute_loss), sync_bn=True, timeout=20).fit(1)

    with pytest.raises(RuntimeError, match=r"out of step.*gradient of sync_bn in model\.1"):
        everywhere(job)


class Centred(nn.Module):
    def forward(self, x):
        return x - self.learn.world.sum(x.sum(0)) / 8


@pytest.mark.parametrize("middle", [lambda: nn.BatchNorm1d(5), Centred], ids=["sync_bn", "world.sum"])
def test_a_head_that_one_rank_skips_does_not_disorder_the_exchanges(everywhere, middle):
    x, y = items(16).tensors
    y[4:8] = y[12:] = 0  # rank 1's items

    def compute_loss(model, batch):
        hidden, chosen = model["body"](batch[0]), batch[1] > 0
        extra = model["head"](hidden[chosen]).square().sum() if chosen.any() else 0
        return Sum(hidden.square().sum() + extra)

    def job(spread, bs=4):
        model = nn.ModuleDict({"body": net(layer := middle()), "head": nn.Linear(3, 2).double()})
        layer.learn = learn = learner(TensorDataset(x, y), None, bs, model, compute_loss=compute_loss)
        spread(learn, sync_bn=True, bucket_cap_mb=1e-5, timeout=20).fit(2, 0.01)
        return weights(model)

    close(everywhere(job)[0], job(lambda learn, **_: learn, 8))
