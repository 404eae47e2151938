import cProfile
import pstats

import torch
from torch import nn

from tests.support import learner


def calls_to_load(layers):
    learn = learner(model=nn.Sequential(*[nn.Linear(1, 1) for _ in range(layers)]))
    learn.save("wide")
    (profile := cProfile.Profile()).runcall(learn.load, "wide")
    return pstats.Stats(profile).total_calls


def test_four_times_the_tensors_take_four_times_the_calls():
    calls_to_load(1)  # which imports what loading needs
    assert calls_to_load(800) < 4.1 * calls_to_load(200)


def test_a_models_own_ways_of_loading_are_used():
    class Own(nn.Sequential):
        def load_state_dict(self, weights):
            seen.append("method")

    seen, before, after = [], nn.Sequential(nn.Linear(1, 1)), nn.Sequential(nn.Linear(1, 1))
    before[0].register_load_state_dict_pre_hook(lambda _, weights, prefix, *rest: weights[f"{prefix}bias"].fill_(7))
    after[0].register_load_state_dict_post_hook(lambda *_: seen.append("hook"))
    for model in before, after, Own(nn.Linear(1, 1)):
        learn = learner(model=model)
        learn.save("own")
        learn.load("own")
    assert torch.equal(before[0].bias.cpu(), torch.tensor([7.0])) and seen == ["hook", "method"]


def test_an_optimizers_state_is_matched_to_its_parameters_without_a_search():
    class Number(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return int(self) == other

    comparisons = []
    learn = learner(model=nn.Sequential(*[nn.Linear(4, 4) for _ in range(100)]).double())
    learn.fit(1, 0.01)
    state = learn.optimizers.state_dict()
    state["opt"]["param_groups"][0]["params"] = list(map(Number, range(200)))
    learn.opt.state.clear()
    learn.optimizers.load_state_dict(state)
    assert len(learn.opt.state) == 200 and 0 < len(comparisons) < 5 * 200
