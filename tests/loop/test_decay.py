"""`wd_bn_bias=False` against an optimizer whose groups are written out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW
from torch.utils.data import DataLoader

from learnlite import Alternating, Checkpoint, Turn
from learnlite.loop.decay import biases_and_norms
from tests.support import SGD, On, close, items, learner, net, plain_loop, raising


def sparing(**options):
    return learner(**{"model": net(nn.LayerNorm(5)), "opt_func": AdamW, "wd_bn_bias": False, **options})


def by_hand(bs=4, rates=(0.1, 0.1), wd=0.3, opt_func=AdamW, **options):
    model = net(nn.LayerNorm(5))
    groups = [
        {"params": [model[0].weight], "lr": rates[0], "weight_decay": wd},
        {"params": [model[3].weight], "lr": rates[1], "weight_decay": wd},
        {"params": [model[0].bias, *model[1].parameters()], "lr": rates[0], "weight_decay": 0},
        {"params": [model[3].bias], "lr": rates[1], "weight_decay": 0},
    ]
    return plain_loop(DataLoader(items(23), bs), model, opt_func=lambda *_, lr: opt_func(groups), **options)[0]


@pytest.mark.parametrize("opt_func, lr", [(AdamW, slice(0.01, 0.1)), (SGD, [0.01, 0.1])])
def test_ranks_give_each_layer_group_its_rate_frozen_and_then_unfrozen(opt_func, lr):
    learn = sparing(opt_func=opt_func, wd=0.3).to_distributed(nprocs=2)
    learn.split(learn.model[3]).freeze().fit(1, lr)
    learn.unfreeze().fit(1, lr)
    thaw = lambda model, _, step: model[:3].requires_grad_(step >= 3)
    close(learn.model, by_hand(8, (0.01, 0.1), opt_func=opt_func, epochs=2, before_step=thaw))


def test_the_optimizers_own_decay_is_spared_too():
    learn = sparing()
    learn.fit(1, slice(0.1))
    close(learn.model, by_hand(wd=0.01))


def test_a_schedule_of_the_decay_leaves_them_spared():
    def schedule(groups, step):
        for group in groups:
            group["weight_decay"] = 0.1 * step

    learn = sparing(callbacks=[On(batch_begin=lambda learn, state: schedule(learn.opt.param_groups, state.iteration))])
    learn.fit(1, 0.1)
    close(learn.model, by_hand(before_step=lambda _, opt, step: schedule(opt.param_groups[:2], step)))


def test_each_turn_spares_its_own():
    learn = sparing(wd=0.3)
    loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
    learn.step = Alternating(Turn(learn.model[1], loss), Turn(learn.model[3], loss))
    learn.fit(1, 0.1)
    assert [[group["weight_decay"] for group in opt.param_groups] for opt in learn.opts] == [[0], [0.3, 0]]


def test_the_setting_can_change_between_fits():
    learn = sparing(wd_bn_bias=True, wd=0.0)
    learn.fit(1, 0.1)
    learn.wd_bn_bias = False
    learn.fit(1, wd=0.3)
    later = lambda _, opt, step: [group.update(weight_decay=0.3 * (step >= 6)) for group in opt.param_groups[:2]]
    close(learn.model, by_hand(epochs=2, before_step=later))


def test_a_fit_resumes():
    crash = On(batch_begin=lambda _, state: state.iteration == 3 and raising(KeyError()))
    with pytest.raises(KeyError):
        sparing().fit(1, 0.1, 0.3, [Checkpoint(1), crash])
    learn = sparing()
    learn.fit(1, 0.1, 0.3, resume="run-001")
    close(learn.model, by_hand())


def test_saved_state_is_not_taken_for_layer_groups_of_the_same_sizes():
    learn, other = learner(wd_bn_bias=False), learner()
    learn.fit(1, 0.1)
    learn.save("spared")
    with pytest.warns(UserWarning, match="another wd_bn_bias"):
        other.split(other.model[2]).load("spared")


def test_which_parameters_are_spared():
    class OwnRMSNormGated(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1, 3, 1))

    class WeightNormConv(nn.Conv1d):
        pass

    layers = [OwnRMSNormGated(), nn.LayerNorm((2, 2), bias=False), nn.LazyBatchNorm1d(), nn.GRUCell(2, 2)]
    model = nn.Sequential(*layers, WeightNormConv(2, 2, 2, bias=False), nn.PReLU(), nn.Embedding(2, 2))
    spared = biases_and_norms(model)
    names = [name for name, p in model.named_parameters() if p in spared]
    assert names == ["0.scale", "1.weight", "2.weight", "2.bias", "3.bias_ih", "3.bias_hh"]


@pytest.mark.parametrize("opt_func", [torch.optim.LBFGS, torch.optim.Rprop, lambda _: AdamW(net().parameters()), None])
def test_an_optimizer_that_cannot_spare_them_is_refused(opt_func):
    learn = sparing(opt_func=opt_func or AdamW)
    if opt_func is None:
        learn.opt = AdamW(learn.model.parameters())
    with pytest.raises(ValueError, match="eave wd_bn_bias out"):
        learn.fit(1)
