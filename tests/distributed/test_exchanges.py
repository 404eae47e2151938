"""How often the hosts meet in a step, on the path of GPUs and clusters."""

import pytest
import torch
from torch import nn

from learnlite import Callback, ClipGrad, launch
from learnlite.distributed.comm.world import GroupWorld
from tests.support import On, learner, net

pytestmark = pytest.mark.any_device


class Watching(Callback):
    def on_batch_end(self, **_):
        pass


def test_a_step_has_one_exchange_and_one_for_each_event_that_may_raise_a_flag():
    def exchanges(*callbacks):
        waits, before_each_step, reduce = [], [], GroupWorld._reduce
        model = net(nn.BatchNorm1d(5))
        model.register_forward_pre_hook(lambda *_: before_each_step.append(len(waits)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GroupWorld, "_reduce", lambda *arguments: waits.append(None) or reduce(*arguments))
            learn = learner(64, None, model=model, opt_func=torch.optim.AdamW)
            learn.to_distributed(shared_memory=False).fit_one_cycle(1, callbacks=callbacks)
        return (before_each_step[7] - before_each_step[3]) / 4

    assert launch(lambda: (exchanges(), exchanges(ClipGrad()), exchanges(Watching())), 2) == [(1, 1, 2)] * 2


def test_a_rank_that_freezes_a_layer_alone_gets_an_error():
    def freeze(learn, state):
        if state.iteration == 3:
            learn.bare_model[0].requires_grad_(False)

    with pytest.raises(RuntimeError, match="out of step.*train the same layers"):
        learner(64).to_distributed(nprocs=2, shared_memory=False).fit(1, callbacks=On(rank=1, batch_end=freeze))
