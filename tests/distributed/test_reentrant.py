"""Reentrant checkpointing gives a layer that is used twice two gradients in one backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support import SGD, close, items, learner, net

pytestmark = pytest.mark.any_device


class Recompute(torch.autograd.Function):
    """Checkpointing as other libraries write it."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(gradient)
        return None, ctx.x.grad


@pytest.mark.parametrize(
    "recomputed",
    [lambda layer, x: checkpoint(layer, x, use_reentrant=True), lambda layer, x: Recompute.apply(layer, x)],
    ids=["torch", "own"],
)
def test_a_layer_checkpointed_twice_from_mid_fit_on_needs_no_option(everywhere, recomputed):
    def twice(model, batch, run):
        x = batch[0].clone().requires_grad_()
        return F.cross_entropy(run(model, x) - run(model, x.flip(1)), batch[1])

    def job(spread):
        def compute_loss(model, batch):
            return twice(model, batch, recomputed if learn.state.iteration > 1 else lambda layer, x: layer(x))

        spread(learn := learner(32, None, compute_loss=compute_loss)).fit(1, 0.1)
        return learn.model

    opt = SGD((expected := net()).parameters(), 0.1)
    for batch in DataLoader(items(32), 8):
        opt.zero_grad()
        twice(expected, batch, lambda layer, x: layer(x)).backward()
        opt.step()
    close(everywhere(job)[0], expected)
