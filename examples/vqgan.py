"""A small 3D VQ-GAN on volumes of blobs. Run it again after a kill, and it goes on where it was.

mpirun -np 2 python examples/vqgan.py
"""

from functools import partial

import torch
import torch.nn.functional as F
from fastcore.script import call_parse
from torch import nn
from torch.utils.data import TensorDataset

from learnlite import Accumulate, Alternating, Checkpoint, DataBunch, Learner, Turn, num_distrib


def blobs(n):
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 8)] * 3)
    return torch.exp(-4 * torch.cdist(torch.rand(n, 3) * 1.2 - 0.6, grid) ** 2).view(n, 1, 8, 8, 8)


class Autoencoder(nn.Module):
    def __init__(self, codes=32, width=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv3d(1, 8, 4, 2, 1), nn.SiLU(), nn.Conv3d(8, width, 1))
        self.codebook = nn.Parameter(0.3 * torch.randn(codes, width))
        self.decoder = nn.Sequential(nn.Conv3d(width, 8, 1), nn.SiLU(), nn.ConvTranspose3d(8, 1, 4, 2, 1))

    def forward(self, volumes):
        z = self.encoder(volumes).movedim(1, -1)
        codes = self.codebook[(z[..., None, :] - self.codebook).square().sum(-1).argmin(-1)]
        commitment = F.mse_loss(codes, z.detach()) + 0.25 * F.mse_loss(z, codes.detach())
        return self.decoder((z + (codes - z).detach()).movedim(-1, 1)), commitment


def autoencoder_loss(model, batch):
    rebuilt, commitment = model.autoencoder(batch[0])
    return F.mse_loss(rebuilt, batch[0]) + commitment + 0.002 * F.softplus(-model.discriminator(rebuilt)).mean()


def discriminator_loss(model, batch):
    rebuilt, _ = model.autoencoder(batch[0])
    return F.softplus(model.discriminator(rebuilt)).mean() + F.softplus(-model.discriminator(batch[0])).mean()


@call_parse
def main(epochs: int = 10, bs: int = 8, accumulate: int = 2, base_lr: float = 3e-4):
    torch.manual_seed(0)
    discriminator = nn.Sequential(nn.Conv3d(1, 8, 4, 2, 1), nn.SiLU(), nn.Conv3d(8, 1, 4))
    model = nn.ModuleDict({"autoencoder": Autoencoder(), "discriminator": discriminator})
    learn = Learner(
        DataBunch.create(TensorDataset(blobs(320)), bs=bs),
        model,
        partial(torch.optim.Adam, betas=(0.5, 0.9)),
        step=Alternating(Turn(model.autoencoder, autoencoder_loss), Turn(discriminator, discriminator_loss)),
        callbacks=[Accumulate(accumulate), Checkpoint(every_steps=25)],
    )
    learn.to_distributed().fit(epochs, base_lr * (max(1, num_distrib()) * bs * accumulate), resume=True)
    learn.save("vqgan")
