"""A learner holds settings and its documented methods, and leaves other names to its user."""

import pytest
import torch.nn.functional as F
from torch.utils.data import DataLoader

from learnlite import Alternating, DataBunch, Learner, Turn
from tests.support import SGD, On, close, items, learner, net, plain_loop

FREE_NAMES = ["update", "forward", "backward", "scores", "run", "events", "gradients", "batches", "place", "rate"]


def test_a_subclass_may_have_methods_of_the_loops_names(everywhere):
    mine = type("Mine", (Learner,), dict.fromkeys(FREE_NAMES, lambda *_: pytest.fail("the loop called it")))

    def job(spread):
        data = DataBunch(DataLoader(items(23), 4), DataLoader(items(7), 4))
        learn = mine(data, net(), SGD, F.cross_entropy, silent=True, device="cpu")
        spread(learn).fit(1, 0.1)
        return learn.model

    close(everywhere(job)[0], plain_loop(DataLoader(items(23), 8))[0])


def test_a_users_attributes_are_left_alone_during_a_fit():
    append = On(epoch_end=lambda learn, s: [getattr(learn, name).append(s.epoch) for name in FREE_NAMES])
    learn = learner(callbacks=[append])
    for name in FREE_NAMES:
        setattr(learn, name, [])
    learn.fit(2)
    assert [getattr(learn, name) for name in FREE_NAMES] == [[0, 1]] * len(FREE_NAMES)


def test_no_attribute_comes_and_goes_with_a_fit():
    during = []
    learn = learner(callbacks=[On(batch_end=lambda learn, _: during.append(set(vars(learn))))]).to_distributed()
    learn.fit(1)
    assert during[0] == set(vars(learn))


def test_torchs_optimizer_holds_nothing_of_learnlites():
    keys = []
    look = On(step_end=lambda learn, _: keys.append({*vars(learn.opt), *learn.opt.param_groups[0]}))
    learner(callbacks=[look]).fit_one_cycle(1, wd=0.1)
    plain = SGD(net().parameters(), fused=True)
    assert keys[0] <= {*vars(plain), *plain.param_groups[0]}


def test_the_step_may_change_between_fits():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    learn = learner()
    learn.fit(1, 0.1)
    learn.step = Alternating(Turn(learn.model[0], loss), Turn(learn.model[2], loss))
    learn.fit(1, 0.1)
    assert [len(opt.param_groups[0]["params"]) for opt in learn.opts] == [2, 2]
    learn.step = None
    learn.fit(1, 0.1)
    assert [len(opt.param_groups[0]["params"]) for opt in learn.opts] == [4]
