"""Models and data to time. The last four have hand-written datasets."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


@dataclass
class Workload:
    model: Callable[[], nn.Module]
    data: Callable[[int], Dataset]
    bs: int
    steps: int
    collate: Callable | None = None


def mlp(*sizes):
    return nn.Sequential(*[layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())][:-1])


def noise(*shape):
    return lambda n: TensorDataset(torch.randn(n, *shape), torch.randint(10, (n,)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        self.embedding, self.layers, self.head = (
            nn.Embedding(4096, 128),
            nn.TransformerEncoder(layer, 2),
            nn.Linear(128, 10),
        )

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)).mean(1))


def cnn():
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, mlp(9216, 128, 10))


class Made(Dataset):
    """Makes item `i` in Python, as most datasets that people write do."""

    def __init__(self, n, make):
        self.n, self.make = n, make

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return self.make(i), i % 10


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn, self.head = (
            nn.Embedding(2000, 64),
            nn.LSTM(64, 96, batch_first=True),
            nn.Linear(96, 10),
        )

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0].mean(1))


def pad(rows):
    return nn.utils.rnn.pad_sequence([x for x, _ in rows], batch_first=True), torch.tensor([y for _, y in rows])


def recommender():
    return nn.Sequential(nn.Embedding(20_000, 32), nn.Flatten(), mlp(64, 64, 10))


def normed_cnn():
    blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise((3, 16, 32, 64))]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(1024, 10))


class Tabular(nn.Module):
    """A row has 4 categories, then 12 numbers."""

    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(100, 8) for _ in range(4))
        blocks = [(nn.Linear(a, b), nn.ReLU(), nn.BatchNorm1d(b)) for a, b in pairwise((44, 200, 100))]
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(100, 10))

    def forward(self, rows):
        categories = [embedding(column) for embedding, column in zip(self.embeddings, rows[:, :4].long().T)]
        return self.layers(torch.cat([*categories, rows[:, 4:]], 1))


def table(n):
    rows = np.random.default_rng(0).uniform(0, 100, (n, 16)).astype(np.float32)
    return Made(n, lambda i: torch.from_numpy(rows[i]))


PICTURE = np.random.default_rng(0).integers(256, size=(3, 40, 40), dtype=np.uint8)


def crop(_):
    top, left = np.random.randint(8, size=2)
    return torch.from_numpy(PICTURE[:, top : top + 32, left : left + 32] / np.float32(255))


WORKLOADS = {
    "small-mlp": Workload(lambda: mlp(784, 128, 10), noise(784), 64, 300),
    "large-mlp": Workload(lambda: mlp(1024, 2048, 2048, 10), noise(1024), 64, 30),
    "transformer": Workload(
        Encoder, lambda n: TensorDataset(torch.randint(4096, (n, 32)), torch.randint(10, (n,))), 16, 30
    ),
    "cnn": Workload(cnn, noise(1, 28, 28), 32, 30),
    "lstm": Workload(Reader, lambda n: Made(n, lambda i: torch.randint(2000, (8 + i % 24,))), 32, 60, pad),
    "recommender": Workload(
        recommender, lambda n: Made(n, lambda i: torch.tensor([i % 997, i * 7 % 20_000])), 128, 100
    ),
    "tabular": Workload(Tabular, table, 64, 200),
    "batchnorm-cnn": Workload(normed_cnn, lambda n: Made(n, crop), 32, 80),
}
