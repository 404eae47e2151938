"""Every GPU in use is seeded, saved and put back."""

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from learnlite import Checkpoint
from tests.gpus import require_gpus
from tests.support import On, Seen, close, items, learner, net, raising, weights

pytestmark = pytest.mark.gpu
WAYS = {
    "second GPU": lambda **options: learner(device="cuda:1", **options),
    "to_parallel": lambda **options: learner(**options).to_parallel([0, 1]),
    "two ranks": lambda **options: learner(**options).to_distributed([0, 1]),
}


@pytest.fixture(params=WAYS)
def noisy(request):
    """Makes a learner with dropout, while the global generators are somewhere else each time."""
    require_gpus(2)

    def make(**options):
        learn = WAYS[request.param](model=net(nn.Dropout()), **options)
        torch.seed()
        return learn

    return make


def test_the_seed_fixes_dropout(noisy):
    def trained(seed):
        (learn := noisy(seed=seed)).fit(1, 0.1)
        return weights(learn.model).tolist()

    assert trained(1) == trained(1) != trained(2)


def test_a_resumed_fit_draws_the_same_numbers(noisy):
    crash = On(batch_begin=lambda _, state: state.iteration == 2 and raising(OSError("crash")))
    (whole := noisy()).fit(1, 0.1)
    with pytest.raises(OSError, match="crash"):
        noisy().fit(1, 0.1, callbacks=[Checkpoint(1), crash])
    (resumed := noisy()).fit(1, 0.1, resume=True)
    close(resumed.model, whole.model, 0)


def test_a_fit_leaves_the_callers_generators_and_current_gpu(noisy):
    learn = noisy()
    before = torch.cuda.get_rng_state_all(), torch.cuda.current_device()
    learn.fit(1, 0.1)
    torch.testing.assert_close((torch.cuda.get_rng_state_all(), torch.cuda.current_device()), before)


def test_replicas_draw_different_numbers():
    require_gpus(2)

    class Noise(nn.Linear):
        def forward(self, x):
            return torch.rand(len(x), device=x.device)

    first, second = learner(valid=4, model=Noise(1, 1)).to_parallel([0, 1]).get_preds()[0].split(2)
    assert not torch.equal(first, second)


class Stream(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return (items(24)[i] for i in self.order())


def test_a_stream_resets_no_gpu_generator_for_each_batch(monkeypatch):
    def resets(bs):
        calls, set_state = [], torch.cuda.set_rng_state
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "set_rng_state", lambda *arguments: calls.append(set_state(*arguments)))
            learner(Stream(lambda: range(24)), None, bs).fit(1)
        return len(calls)

    assert resets(2) == resets(12) > 0


def test_a_stream_that_draws_on_the_gpu_is_the_same_on_all_ranks():
    require_gpus(2)

    def seen_by(spread, bs):
        stream = Stream(lambda: (int(torch.randint(24, (), device="cuda")) for _ in range(24)))
        spread(learner(stream, None, bs, net(nn.Dropout()), callbacks=[seen := Seen()])).fit(1)
        return torch.cat([x for x, _ in seen.global_batches()])

    close(seen_by(lambda learn: learn.to_distributed([0, 1]), 2), seen_by(lambda learn: learn, 4), 0)
