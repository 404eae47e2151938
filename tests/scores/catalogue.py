"""Losses as people write them, and the comparison of a fit on several ranks with a plain loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from learnlite import Accumulate
from learnlite.scores.merging import merger
from tests.support import close, items, learner, net, plain_loop, weights

ce = F.cross_entropy


def each(output, target):
    return ce(output, target, reduction="none")


def divided_in_place(output, target):
    loss = ce(output, target, reduction="sum")
    loss /= len(target)
    return loss


def added_in_place(output, target):
    loss = torch.zeros(1, dtype=output.dtype, device=output.device)
    loss += ce(output, target, ignore_index=1)
    loss += 0.3 * output.abs().mean()
    return loss


def masked_mean(output, target):
    kept = (target > 0).double()
    return (each(output, target) * kept).sum() / kept.sum().clamp(min=1)


def boxes_if_any(output, target):
    loss, positive = ce(output, target), target == 2
    if positive.any():
        loss = loss + F.l1_loss(output[positive], output.new_ones(()).expand_as(output[positive]))
    return loss


def boxes_times_their_share(output, target):
    loss, positive = ce(output, target, ignore_index=0), target == 2
    if positive.any():
        loss = loss + output[positive].square().mean() * positive.double().mean()
    return loss


def boxes_over_all_items(output, target):
    loss, positive = ce(output, target, ignore_index=0), target == 2
    if positive.any():
        loss = loss + output[positive].square().sum() / len(target)
    return loss


def boxes_or_zero(output, target):
    selected = output[target == 2]
    boxes = selected.square().mean() if len(selected) else output.sum() * 0
    return ce(output, target) + boxes


def one_head_per_class(output, target):
    loss = 0
    for head in range(3):
        own = target == head
        if own.any():
            loss = loss + (head + 1) * output[own, head].sin().mean()
    return loss


def loop_over_items(output, target):
    return sum(row[: label + 1].square().mean() for row, label in zip(output, target.tolist())) / len(target)


def loop_over_some_items(output, target):
    losses = [row.square().mean() for row, label in zip(output, target) if label > 0]
    return sum(losses) / len(losses) if losses else output.sum() * 0


def loop_that_adds_some_items(output, target):
    loss = output.sum() * 0
    for row, label in zip(output, target):
        if label > 0:
            loss = loss + row.square().mean()
    return loss


def loop_with_its_first_turn_apart(output, target):
    loss = output[0].square().mean()
    for row in output[1:]:
        loss = loss + row.square().mean()
    return loss / len(output)


def dice(output, target, axes=None):
    p, hot = output.softmax(1), F.one_hot(target, 3)
    return 1 - ((2 * (p * hot).sum(axes) + 1) / ((p**2 + hot).sum(axes) + 1)).mean()


def softened_above_a_level(output, target):
    loss = ce(output, target)
    return loss.sqrt() if loss > 1.1 else loss


class Squares(torch.autograd.Function):
    """A mean whose backward is its own, as fused losses have."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum() / x.numel()

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


MERGING = {
    "two sums": lambda o, t: ce(o, t, reduction="sum") + 0.5 * o.square().sum(),
    "mean times length": lambda o, t: ce(o, t) * len(t),
    "ignored targets plus a term": lambda o, t: ce(o, t, ignore_index=0) + 0.1 * o.square().mean(),
    "constant equal to the batch size": lambda o, t: 4 * ce(o, t) + o.abs().sum() / 4,
    "divided in place": divided_in_place,
    "added in place": added_in_place,
    "divided by a shape": lambda o, t: o.square().sum() / o.shape[0] / 3,
    "times one over the length": lambda o, t: o.square().sum() * (1 / o.size(0)),
    "divided before the sum": lambda o, t: (each(o, t) / len(t)).sum(),
    "masked mean": masked_mean,
    "masked mean with an epsilon": lambda o, t: (each(o, t) * (t > 0)).sum() / ((t > 0).double().sum() + 1e-3),
    "count read with an epsilon": lambda o, t: (each(o, t) * (t > 1)).sum() / ((t > 1).sum().item() + 1e-3),
    "count read and held at one": lambda o, t: each(o, t).sum() / max(1, (t == 2).sum().item()),
    "count compared and held at one": lambda o, t: each(o, t).sum() / max(1, (t == 2).sum()),
    "rows counted and held at one": lambda o, t: (rows := o[t == 2]).square().sum() / max(rows.shape[0], 1),
    "normalised weights": lambda o, t: (each(o, t) * (t + 1.0).double() / (t + 1.0).double().sum()).sum(),
    "mean over selected rows": lambda o, t: each(o, t)[t > 0].mean() + o.mean(),
    "mean of the columns' means": lambda o, t: o.square().mean(0).sum(),
    "stacked terms": lambda o, t: torch.stack([ce(o, t, ignore_index=2), o.square().mean()]).mean(),
    "a term only if there are positives": boxes_if_any,
    "such a term times its share": boxes_times_their_share,
    "such a term over all items": boxes_over_all_items,
    "a term or a zero": boxes_or_zero,
    "a loop over heads": one_head_per_class,
    "a loop over items": loop_over_items,
    "a loop with its first turn apart": loop_with_its_first_turn_apart,
    "a loop over some items": loop_over_some_items,
    "a loop that adds some items": loop_that_adds_some_items,
    "root of a mean": lambda o, t: F.mse_loss(o[:, 0], t.double()).sqrt(),
    "norm": lambda o, t: torch.linalg.vector_norm(o - t[:, None]),
    "dice": dice,
    "a branch on the loss": softened_above_a_level,
    "scaled by its own value": lambda o, t: (loss := ce(o, t)) / loss.item() + o.mean() / o.abs().mean().detach(),
    "a function with its own backward": lambda o, t: Squares.apply(o) + ce(o, t, ignore_index=0),
    "divergence": lambda o, t: F.kl_div(o.log_softmax(1), F.one_hot(t, 3).double(), reduction="batchmean"),
}
"""These are made of sums and means, so they are exact in any form."""

COMPARING = {
    "dice per class": lambda o, t: dice(o, t, 0),
    "in-batch negatives": lambda o, t: ce(o @ o.flip(1).T, torch.arange(len(o), device=o.device)),
    "ranking": lambda o, t: (F.softplus(o[:, 0, None] - o[:, 0]) * (t[:, None] < t)).mean(),
    "expert balancing": lambda o, t: ce(o, t) + 0.01 * (o.softmax(1).mean(0) * F.one_hot(t, 3).double().mean(0)).sum(),
    "hardest half": lambda o, t: each(o, t).topk(math.ceil(len(t) / 2)).values.mean(),
    "class weights from the batch": lambda o, t: ce(o, t, 1 / (t.bincount(minlength=3) + 1).double()),
    "centred": lambda o, t: (o - o.mean()).abs().mean(),
    "worst item": lambda o, t: each(o, t).max(),
}
"""These compare the items of a batch."""


def fit_with(spread, loss, form, n=35, bs=4, accumulate=1, valid=19, **options):
    """Weights, losses and validation losses, or the error. `form` "large" is a `loss_func` too large to gather."""
    if form == "compute_loss":
        options["compute_loss"] = lambda model, batch: loss(model(batch[0]), batch[1])
    learn = learner(
        n, valid, bs, loss_func=loss, opt_func=torch.optim.SGD, callbacks=[Accumulate(accumulate)], **options
    )
    with pytest.MonkeyPatch.context() as patch:
        if form == "large":
            patch.setattr(merger, "GATHERED_BYTES", 1)
        try:
            spread(learn).fit(2, 0.02)
        except ValueError as error:
            return str(error), weights(learn.model)
    return weights(learn.model), learn.recorder.losses, learn.recorder.val_losses, learn.recorder.history["train_loss"]


def is_refusal(outcome):
    """Whether the fit stopped before its first update, and named the remedies."""
    if not isinstance(outcome[0], str):
        return False
    assert "gather_batch" in outcome[0] and "Mean" in outcome[0], outcome[0]
    close(outcome[1], net(), 0)
    return True


def require_one_process(outcome, loss, n=35, bs=8):
    """`outcome` is that of a plain loop, and has the validation and epoch losses of a learner in one process."""
    assert not isinstance(outcome[0], str), outcome[0]
    model, losses = plain_loop(DataLoader(items(n), bs), epochs=2, lr=0.02, opt_func=torch.optim.SGD, loss_func=loss)
    close(outcome[0], model)
    close(outcome[1], losses)
    alone = fit_with(lambda learn: learn, loss, "loss_func", n, bs)
    close(outcome[2], alone[2])
    close(outcome[3], alone[3])
