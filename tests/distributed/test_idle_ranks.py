"""Few ranks are left without items, and their stand-in batches leave no trace."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import On, close, items, learner, net, plain_loop

pytestmark = pytest.mark.any_device


class Counting(nn.Module):
    def __init__(self):
        from torchmetrics import CatMetric, SumMetric

        super().__init__()
        self.total, self.rows = SumMetric(sync_on_compute=False), CatMetric(sync_on_compute=False)
        self.register_buffer("buffer", torch.zeros(()), persistent=False)
        self.number, self.listed = 0, []

    def forward(self, x):
        self.total.update(len(x))
        self.rows.update(x[:, 0].detach())
        self.buffer += len(x)
        self.number += len(x)
        self.listed += x[:, 0].tolist()
        return x

    def counts(self):
        return [int(self.total.compute()), len(self.rows.compute()), int(self.buffer), self.number, len(self.listed)]


@pytest.mark.parametrize(("n", "valid", "bs"), [(35, 9, 4), (6, 4, 2)], ids=["short", "as long as the stand-in"])
def test_counters_in_the_model_count_each_item_once(launched, n, valid, bs):
    def job(spread):
        learn = spread(learner(n, valid, bs, net(Counting())))
        learn.fit(1)
        return learn.model[1].counts()

    assert [sum(ranks) for ranks in zip(*launched(job))] == [n + valid] * 5


def test_a_forward_hook_can_tell_a_stand_in(everywhere):
    def job(spread):
        def count(module, inputs, output):
            learn.seen += 0 if learn.world.standing_in else len(output)

        add_up = On(train_end=lambda learn, _: setattr(learn, "seen", learn.world.sum(learn.seen)))
        learn = spread(learner(35, None, callbacks=[add_up]))
        learn.seen = 0
        learn.model.register_forward_hook(count)
        learn.fit(1)
        return learn.seen

    assert set(everywhere(job)) == {35}


class WarmingUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.gain = 0, 1.0

    def forward(self, x):
        self.steps, self.gain = self.steps + 1, self.gain * 0.9
        return x * self.gain / self.steps


def test_an_idle_ranks_model_keeps_counting_steps(everywhere):
    def job(spread):
        learn = spread(learner(9, None, model=net(WarmingUp())))
        learn.fit(3, 0.1)
        return learn.model

    close(everywhere(job)[-1], plain_loop(DataLoader(items(9), 8), net(WarmingUp()), 3)[0])


def last_batch_sizes(model, n):
    def note(learn, state):
        learn.sizes[state.train] = learn.world.gather(state.n_items)

    learn = learner(n, n, model=model, callbacks=[On(batch_begin=note)]).to_distributed(nprocs=3)
    learn.sizes = {}
    learn.fit(1)
    return learn.sizes[True], learn.sizes[False]


def test_a_short_last_batch_is_spread_but_never_into_one_training_item():
    assert last_batch_sizes(net(), 16) == ([2, 2, 0], [2, 1, 1])


def test_rows_stay_on_their_rank_if_the_model_carries_state():
    model = net()
    model.reset = lambda: None
    assert last_batch_sizes(model, 18) == ([4, 2, 0], [4, 2, 0])
