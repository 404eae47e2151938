"""Segment discs, and the spots that a few images have labels for, on one node or several.

python examples/segmentation.py --nprocs 2 --nnodes 2 --node-rank 0 --master HOST:29500    # and 1 on the other
"""

import time
from functools import partial

import torch
import torch.nn.functional as F
from fastcore.script import call_parse
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import StackDataset

from learnlite import Callback, DataBunch, Learner, Schedule, WholeSet, broadcast, launch


def pictures(n):
    grid = torch.cartesian_prod(*[torch.arange(16.0)] * 2)
    disc, spot = ((torch.cdist(torch.rand(n, 2) * 10 + 3, grid) < r).float().view(n, 1, 16, 16) for r in (4, 1.5))
    image = disc - 2 * spot + 0.3 * torch.randn_like(disc)
    return StackDataset(image=image, disc=disc, spot=spot, has_spot=torch.rand(n) < 0.1)


def flip(batch):
    """Augmentation, on the device."""
    chosen = torch.rand_like(batch["image"][:, :, :1, :1]) < 0.5
    return batch | {key: torch.where(chosen, batch[key].flip(-1), batch[key]) for key in ("image", "disc", "spot")}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
        self.disc, self.spot = nn.Conv2d(8, 1, 1), nn.Conv2d(8, 1, 1)
        self.register_buffer("balance", torch.ones(2))

    def loss(self, batch):
        features, labelled = self.body(batch["image"]), batch["has_spot"]
        discs = self.disc(features)
        loss = F.binary_cross_entropy_with_logits(discs, batch["disc"], pos_weight=self.balance[0])
        if labelled.any():  # on many steps, some ranks or all leave this head out
            spots, truth = self.spot(features[labelled]), batch["spot"][labelled]
            loss = (
                loss
                + F.binary_cross_entropy_with_logits(spots, truth, pos_weight=self.balance[1]) * labelled.float().mean()
            )
        return loss, discs, batch["disc"]


class Balance(Callback):
    """Weighs each head's rare class by how rare it is in all ranks' data."""

    def on_train_begin(self, **_):
        counts = torch.zeros(3)
        for batch in self.learn.data.train_dl:
            counts += torch.tensor([batch["disc"].numel(), batch["disc"].sum(), batch["spot"].sum()])
        counts = self.learn.world.sum(counts)
        self.learn.model.balance.copy_((counts[0] / counts[1:]).sqrt())


def dice(output, target):
    return 2 * ((output > 0) * target).sum() / ((output > 0).sum() + target.sum())


def train(epochs, bs, augment):
    torch.manual_seed(0)
    folder = broadcast(time.strftime("runs/%Y%m%d-%H%M%S"))
    data = DataBunch.create(pictures(256), pictures(50), bs=bs, dl_tfms={"train": [flip] * augment})
    callbacks = [Balance(), Schedule(partial(ExponentialLR, gamma=0.9))]
    learn = Learner(data, Net(), metrics=[WholeSet(dice)], compute_loss=Net.loss, path=folder, callbacks=callbacks)
    learn.to_bf16().to_distributed().fit(epochs, 1e-2)
    learn.save("segmentation")
    return folder


@call_parse
def main(
    nprocs: int = 2,
    nnodes: int = 1,
    node_rank: int = 0,
    master: str = None,
    epochs: int = 6,
    bs: int = 8,
    no_flips: bool = False,
):
    job = partial(train, epochs, bs, not no_flips)
    print("The run is in", launch(job, nprocs, nnodes=nnodes, node_rank=node_rank, master=master)[0])
