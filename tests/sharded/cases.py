"""A small model with repeated blocks, and ways to train it that must not depend on sharding."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import learner

ADAMW = partial(torch.optim.AdamW, weight_decay=0.1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Tower(nn.Module):
    """`run(model, block, x)` calls one block, and `finish(model, x, hidden)` gives the output."""

    def __init__(self, run=None, finish=None, **more):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Linear(4, 5), nn.ModuleList(Block() for _ in range(4))
        self.head, self.run, self.finish = nn.Linear(5, 3), run, finish
        for name, make in more.items():
            setattr(self, name, make())
        self.double()

    def forward(self, x):
        hidden = self.stem(x)
        for block in self.blocks:
            hidden = self.run(self, block, hidden) if self.run else block(hidden)
        return self.finish(self, x, hidden) if self.finish else self.head(hidden)


def tower(bs, model=None, n=14, **options):
    """With batches of 2 on 3 ranks, the last step of an epoch has an idle rank."""
    return learner(n, 7, bs, Tower() if model is None else model, **{"opt_func": ADAMW, **options})


def recomputed(reentrant):
    return lambda model, block, x: checkpoint(block, x, use_reentrant=reentrant)


def by_row(module, x, chosen):
    """A rank none of whose rows are chosen does not call the module."""
    return x.index_put((chosen,), module(x[chosen])) if chosen.any() else x


def penalty(model):
    return 0.01 * sum(p.square().sum() for p in model.parameters())


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return F.cross_entropy(output, batch[1]) + slope.square().mean()
