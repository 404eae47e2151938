"""A callback uses `learn.model` as it would in one process."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import On, close, items, learner, net

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore:CUDA is not available")]


def look_at_model(spread):
    def look(learn, _):
        model = learn.model
        model.temperature = 0.5
        learn.seen = {
            "layers": [type(model[0]), type(model[1:]), len(model), [type(layer) for layer in model]],
            "children": [type(layer) for layer in model.children()],
            "copies": [type(copy.deepcopy(model)), type(pickle.loads(pickle.dumps(model)))],
            "names": [list(model.state_dict()), [name for name, _ in model.named_parameters()]],
        }

    learn = spread(learner(callbacks=[On(epoch_end=look)]))
    learn.fit(1)
    return learn.seen, learn.model.temperature


def test_the_distributed_wrapper_acts_as_the_model(everywhere):
    assert everywhere(look_at_model)[0] == look_at_model(lambda learn: learn)


def test_the_parallel_wrapper_acts_as_the_model():
    assert look_at_model(lambda learn: learn.to_parallel()) == look_at_model(lambda learn: learn)


def validate_another_model(spread):
    def compute_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def swap(learn, _):
        learn.model, learn.other = learn.other, learn.model

    def validate_locally(learn, state):
        learn.callbacks[0].rank = -1  # the swap sits this pass out
        swap(learn, state)
        learn.local = learn.validate(local=True)
        swap(learn, state)

    scores = []
    for options in {}, {"compute_loss": compute_loss}:
        callbacks = [On(validate_begin=swap, validate_end=swap), On(epoch_end=validate_locally)]
        learn = spread(learner(callbacks=callbacks, **options))
        learn.other = net(seed=1).to(learn.device)
        learn.fit(1, 0.1)
        assert type(learn.model) is nn.Sequential
        scores += learn.recorder.val_losses + learn.local
    return scores


@torch.no_grad()
def other_models_loss():
    x, y = items(7, 1).tensors
    return F.cross_entropy(net(seed=1)(x), y).item()


def test_ranks_validate_an_assigned_model(everywhere):
    close(everywhere(validate_another_model)[0], [other_models_loss()] * 4)


@pytest.mark.parametrize("spread", [lambda learn: learn, lambda learn: learn.to_parallel()], ids=["local", "parallel"])
def test_one_process_validates_an_assigned_model(spread):
    close(validate_another_model(spread), [other_models_loss()] * 4)
