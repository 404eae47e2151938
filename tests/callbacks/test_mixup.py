"""`MixUp` against a plain loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Checkpoint, Mean, MixUp, accuracy, launch
from learnlite.scores.merging import merger
from tests.support import DEVICE, On, close, items, learner, net, plain_loop, raising, weights

pytestmark = pytest.mark.any_device
X, Y = items(25).tensors
SPARSE = Y.masked_fill(torch.arange(25) % 8 < 4, -100).index_fill(0, torch.tensor(24), 1)  # a rank has no labels


def focal(output, target):
    losses = F.cross_entropy(output, target, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / (target >= 0).sum()


def counted(output, target):
    count = (target >= 0).sum()
    return Mean(F.cross_entropy(output, target, reduction="sum") / count.clamp(min=1), count)


CASES = {
    "labels": (Y, F.cross_entropy),
    "weighted, smoothed and ignored": (
        SPARSE,
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double(), label_smoothing=0.1),
    ),
    "summed": (Y, partial(F.cross_entropy, reduction="sum")),
    "focal": (SPARSE, focal),
    "counted": (SPARSE, counted),
    "soft": (X[:, :3].softmax(1), F.cross_entropy),
    "several labels": ((X[:, :3] > 0).double(), F.binary_cross_entropy_with_logits),
    "regression": (X[:, 1:], F.l1_loss),
}


def drawn_weights(epochs=1):
    """Read off batches whose inputs are 1, 0, 1, 0."""
    seen, batch = [], (torch.tensor([[1.0] * 4, [0.0] * 4] * 2).double(), Y[:4])
    watch = On(batch_begin=lambda _, state: seen.append(state.last_input[0, 0].item()))
    learner([batch] * 4, None, callbacks=[MixUp(1.0), watch]).fit(epochs, 0.0)
    return seen


def by_hand(target, loss_func):
    batches = []
    for w, (x, y) in zip(drawn_weights(), DataLoader(TensorDataset(X, target), 8), strict=True):
        batches.append((w * x + (1 - w) * x.roll(1, 0), (w, y, y.roll(1, 0))))

    def mixed(output, given):
        w, y, other = given
        if y.is_floating_point():
            return loss_func(output, w * y + (1 - w) * other)
        own, theirs = (getattr(loss := loss_func(output, each), "value", loss) for each in (y, other))
        return w * own + (1 - w) * theirs

    return plain_loop(batches, loss_func=mixed)


def trained(name, bs, spread=lambda learn: learn):
    target, loss_func = CASES[name]
    learn = spread(learner(TensorDataset(X, target), None, bs, loss_func=loss_func))
    learn.fit(1, 0.1, callbacks=[MixUp(1.0)])
    if isinstance(loss_func, nn.Module):
        loss_func.cpu()
    return weights(learn.model), learn.recorder.losses


@pytest.mark.parametrize("name", CASES)
def test_one_process_equals_a_plain_loop(name):
    for actual, expected in zip(trained(name, 8), by_hand(*CASES[name])):
        close(actual, expected)


@pytest.mark.parametrize("ranks, gathered_bytes", [(2, 0), (4, merger.GATHERED_BYTES)], ids=["traced", "gathered"])
def test_ranks_equal_a_plain_loop_also_with_idle_ones(ranks, gathered_bytes):
    def job():
        merger.GATHERED_BYTES = gathered_bytes
        return {name: trained(name, 8 // ranks, lambda learn: learn.to_distributed()) for name in CASES}

    for name, results in launch(job, ranks)[-1].items():
        for actual, expected in zip(results, by_hand(*CASES[name])):
            close(actual, expected)


def test_every_batch_of_every_epoch_has_a_weight_of_its_own():
    drawn = drawn_weights(2)
    assert len(set(drawn)) == 8 and all(0.5 <= w <= 1 for w in drawn)


def test_validation_is_not_mixed():
    learn = learner(callbacks=[MixUp()], metrics=[accuracy])
    learn.fit(1, 0.1)
    x, y = items(7, 1).tensors
    close(learn.recorder.val_losses, [F.cross_entropy(learn.model(x.to(DEVICE)).cpu(), y).item()])


def test_a_resumed_fit_mixes_as_an_unbroken_one():
    crash = On(batch_begin=lambda _, state: state.iteration == 8 and raising(KeyError()))
    with pytest.raises(KeyError):
        learner().fit(2, 0.1, callbacks=[MixUp(), Checkpoint(1), crash])
    resumed, whole = learner(), learner()
    resumed.fit(2, 0.1, callbacks=[MixUp()], resume="run-001")
    whole.fit(2, 0.1, callbacks=[MixUp()])
    close(resumed.model, whole.model, 0)


@pytest.mark.parametrize(
    "batch, options, message",
    [
        ((Y, Y), {}, "token ids"),
        ((X.T, Y), {}, "row per item"),
        ({"x": X}, {"compute_loss": print}, "pairs"),
        ((X, Y), {"compute_loss": print}, "inside a compute_loss"),
    ],
)
def test_what_cannot_be_mixed_is_refused(batch, options, message):
    with pytest.raises(ValueError, match=message):
        learner([batch], None, model=net(), **options).fit(1, callbacks=[MixUp()])
