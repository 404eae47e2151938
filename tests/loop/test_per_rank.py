"""What would act on one rank's batch, outside the loss, is refused; what equals one process is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnlite import Mean, gather_batch
from tests.support import On, close, learner, net


class Centre(nn.Module):
    def __init__(self, gather=lambda x: x):
        super().__init__()
        self.gather = gather

    def forward(self, x):
        return x - self.gather(x).mean(0)


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale.lerp_(x.detach().abs().mean(), 0.1)
        return x / self.scale


def accepted(output, target):
    return Mean(F.cross_entropy(output, target))


def logarithm():
    return On(backward_begin=lambda _, state: {"last_loss": state.last_loss.log()})


def fitted(*middle, bs=6, nprocs=2, callbacks=(), **options):
    learn = learner(train=24, bs=bs, model=net(*middle), **options)
    if nprocs:
        learn.to_distributed(nprocs=nprocs)
    learn.fit(1, 0.1, callbacks=list(callbacks))
    return learn


@pytest.mark.parametrize("loss_func", [F.cross_entropy, lambda output, target: F.cross_entropy(output, target) * 2])
def test_a_model_that_compares_items_is_refused(loss_func):
    with pytest.raises(Exception, match=r"depends on the other items.*gather_batch"):
        fitted(Centre(), loss_func=loss_func)


def test_a_model_that_gathers_what_it_compares_equals_one_process():
    close(fitted(Centre(gather_batch)).model, fitted(Centre(), bs=12, nprocs=0).model)


def test_mean_accepts_a_model_and_a_callback_that_act_per_rank():
    assert len(fitted(Centre(), loss_func=accepted, callbacks=[logarithm()]).recorder.losses) == 2


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(5), nn.Dropout(), nn.RReLU(), RunningScale()])
def test_statistics_noise_and_buffers_may_be_per_rank(layer):
    assert len(fitted(layer).recorder.losses) == 2


def test_a_callback_that_bends_the_loss_is_refused():
    with pytest.raises(Exception, match="other than by scaling and adding"):
        fitted(callbacks=[logarithm()])
