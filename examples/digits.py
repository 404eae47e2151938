"""Train a small CNN on scikit-learn's handwritten digits with two ranks, then show and plot the history.

python examples/digits.py
torchrun --standalone --nproc-per-node 2 examples/digits.py
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

from learnlite import DataBunch, Learner, accuracy, plot_metrics, rank_distrib, read_history

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
train, valid = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


model = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10))
learn = Learner(DataBunch.create(train, valid, bs=32), model, loss_func=F.cross_entropy, metrics=[accuracy])
ranks = [0, 0] if torch.cuda.device_count() == 1 else None  # two ranks may share a lone GPU
learn.to_distributed(ranks, "tmp/digits", nprocs=2).fit_one_cycle(8, 1e-2)

if rank_distrib() == 0:
    print(f"\nMerged from the ranks' files:\n{read_history('tmp/digits')}")
    plot_metrics("tmp/digits").savefig("tmp/digits.png")
    print("The plot is in tmp/digits.png")
