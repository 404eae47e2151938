"""Losses put together at random equal one process, or are refused if they compare the items of a batch."""

import operator
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from learnlite import launch
from tests.scores.catalogue import COMPARING, each, fit_with, is_refusal
from tests.support import close, items, plain_loop

CASES_PER_TEST = 8
VALUES = [each, lambda o, t: o.square(), lambda o, t: F.softplus(o[:, 0] - t), lambda o, t: o.softmax(1)[:, :2]]
MASKS = [lambda t: t >= 0, lambda t: t > 0, lambda t: t == 2]


def random_term(draw):
    values, mask, ignored = draw.choice(VALUES), draw.choice(MASKS), draw.choice([-100, 0])

    def masked(o, t):
        return (values(o, t).movedim(0, -1) * mask(t)).sum()

    return draw.choice(
        [
            lambda o, t: values(o, t).mean(),
            lambda o, t: values(o, t).sum(),
            lambda o, t: masked(o, t),
            lambda o, t: masked(o, t) / len(t),
            lambda o, t: masked(o, t) / mask(t).sum().clamp(min=1),
            lambda o, t: masked(o, t) / max(1, int(mask(t).sum())),
            lambda o, t: values(o, t)[mask(t)].mean() if mask(t).any() else o.sum() * 0,
            lambda o, t: F.cross_entropy(o, t, ignore_index=ignored, reduction="sum") / o.shape[0],
            lambda o, t: F.mse_loss(o[:, 1], t.double()),
        ]
    )


def random_loss(draw, bs):
    """A loss, and whether it is made of sums and means alone."""
    terms = [random_term(draw) for _ in range(draw.randint(1, 3))]
    merges = draw.random() < 0.7
    if not merges:
        terms.insert(draw.randint(0, len(terms)), draw.choice(list(COMPARING.values())))
    scales = [draw.choice([1, 0.1, bs, 1 / bs]) for _ in terms]
    finishes = [draw.choice([operator.pos] * 3 + [torch.tanh, lambda x: (1 + x * x).sqrt()]) for _ in terms]

    def loss(output, target):
        return sum(scale * finish(term(output, target)) for term, scale, finish in zip(terms, scales, finishes)) / 10

    return loss, merges


@pytest.mark.parametrize("seed", range(int(os.environ.get("LEARNLITE_RANDOM_LOSSES", 4))))
def test_equal_to_one_process_or_refused(seed):
    draw = random.Random(seed)
    ranks, shared, cases = draw.choice([2, 2, 3]), draw.random() < 0.5, []
    for _ in range(CASES_PER_TEST):
        bs = draw.randint(2, 6)
        form, n = draw.choice(["loss_func", "large", "compute_loss", "compute_loss"]), draw.randint(bs * ranks, 25)
        cases.append((*random_loss(draw, bs), form, n, bs, draw.choice([1, 1, 2])))

    def job():
        spread = lambda learn: learn.to_distributed(shared_memory=shared)
        return [fit_with(spread, loss, *settings) for loss, _, *settings in cases]

    for index, ((loss, merges, form, n, bs, every), outcome) in enumerate(zip(cases, launch(job, ranks)[0])):
        print(f"case {index}: {form}, {n} items, {ranks} ranks of {bs}, accumulating {every}")
        if is_refusal(outcome):
            assert form == "compute_loss" and not merges, outcome[0]
            continue
        for found, expected in zip(outcome, fit_with(lambda learn: learn, loss, form, n, bs * ranks, every)):
            close(found, expected)
        if every == 1:
            close(outcome[0], plain_loop(DataLoader(items(n), bs * ranks), None, 2, 0.02, torch.optim.SGD, loss)[0])
