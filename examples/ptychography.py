"""Recover a complex object and probe from simulated diffraction patterns: Adam first, then L-BFGS.

torchrun --standalone --nproc-per-node 2 examples/ptychography.py
"""

from functools import partial

import torch
from fastcore.script import call_parse
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnlite import ClosureStep, DataBunch, Learner, Mean, num_distrib, rank0_first

SIZE, WINDOW = 48, 16


def gaussian(size, width, x=0.0, y=0.0):
    axis = torch.linspace(-1, 1, size)
    return torch.exp(-((axis[:, None] - y) ** 2 + (axis - x) ** 2) / width**2)


class Scan(nn.Module):
    def __init__(self, sample, probe):
        super().__init__()
        self.sample, self.probe = nn.Parameter(sample), nn.Parameter(probe)
        mask = torch.ones(WINDOW, WINDOW)
        mask[5] = 0  # a dead row of the detector
        self.register_buffer("mask", mask)

    def forward(self, corners):
        rows, columns = (corners[..., None] + torch.arange(WINDOW, device=corners.device)).unbind(1)
        return torch.fft.fft2(self.probe * self.sample[rows[:, :, None], columns[:, None]], norm="ortho").abs()

    def loss(self, batch):
        """The misfit relative to the measured intensity. `Mean` makes that the intensity over all ranks."""
        corners, measured = batch
        intensity = (self.mask * measured**2).sum()
        return Mean((self.mask * (self(corners) - measured) ** 2).sum() / intensity, intensity)


def draw(truth, found, path):
    """The patterns fix the phase only up to a linear ramp, which the probe can take up."""
    figure = Figure((7, 3.6), layout="constrained")
    for ax, sample, title in zip(figure.subplots(1, 2), (truth, found), ("true phase", "recovered phase")):
        inner = sample.detach().cpu()[6:-6, 6:-6]
        ax.imshow((inner / inner.mean()).angle(), vmin=-1, vmax=1)
        ax.set_title(title)
    figure.savefig(path)


@call_parse
def main(epochs: int = 60, picture: str = "object.png"):
    phase = gaussian(SIZE, 0.3, -0.3, -0.2) - gaussian(SIZE, 0.2, 0.3, 0.3) + 0.6 * gaussian(SIZE, 0.12, 0.35, -0.4)
    truth = Scan(
        torch.polar(torch.ones(SIZE, SIZE), phase), torch.polar(gaussian(WINDOW, 0.6), 3 * gaussian(WINDOW, 1))
    )
    corners = torch.cartesian_prod(*[torch.tensor([0, 3, 5, 9, 12, 14, 18, 21, 23, 27, 30, 32])] * 2)
    patterns = TensorDataset(corners, truth(corners).detach())

    model = Scan(torch.ones_like(truth.sample), torch.polar(gaussian(WINDOW, 0.55), 2.8 * gaussian(WINDOW, 1)))
    # Each step fits all patterns at once, as L-BFGS needs.
    data = DataBunch(DataLoader(patterns, -(-len(patterns) // max(1, num_distrib()))))
    learn = Learner(data, model, torch.optim.Adam, compute_loss=Scan.loss, step=ClosureStep()).to_distributed()
    learn.fit(epochs, 0.02)
    learn.opt_func, learn.opt = partial(torch.optim.LBFGS, max_iter=10, line_search_fn="strong_wolfe"), None
    learn.fit(epochs // 10, 1.0)
    learn.save("ptychography")
    rank0_first(draw, truth.sample, model.sample, picture)  # in turn, as all ranks write the same file
