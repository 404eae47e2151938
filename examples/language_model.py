"""A character-level language model in the manner of fastai v1, on the documentation that Python ships.

torchrun --standalone --nproc-per-node 2 examples/language_model.py
python examples/language_model.py --parallel
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from fastcore.script import call_parse
from torch import nn
from torch.utils.data import TensorDataset

from learnlite import DataBunch, Learner, num_distrib, perplexity, read_metrics, setup_distrib


def as_rows(tokens, rows, length):
    """Cut a text into `rows` streams. Item `i` continues item `i - rows`, so a rank's rows stay its own."""
    used = (len(tokens) - 1) // (rows * length) * rows * length
    x, y = (tokens[start : start + used].view(rows, -1, length).transpose(0, 1).flatten(0, 1) for start in (0, 1))
    return TensorDataset(x, y)


class Model(nn.Module):
    def __init__(self, carry):
        super().__init__()
        self.embedding, self.rnn, self.head = (
            nn.Embedding(128, 24),
            nn.GRU(24, 96, batch_first=True),
            nn.Linear(96, 128),
        )
        self.carry, self.hidden = carry, None

    def reset(self):
        self.hidden = None

    def forward(self, tokens):
        output, hidden = self.rnn(self.embedding(tokens), self.hidden)
        if self.carry:
            self.hidden = hidden.detach()
        return self.head(output)


def loss_func(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


@call_parse
def main(gpu: int = None, parallel: bool = False, epochs: int = 3, bs: int = 16, characters: int = 300_000):
    gpu = setup_distrib(gpu)
    torch.manual_seed(0)
    tokens = torch.tensor(list(" ".join("".join(topics.values()).split()).encode("ascii", "ignore")[:characters]))
    sets = [as_rows(part, bs * max(1, num_distrib()), 32) for part in tokens.tensor_split([len(tokens) * 9 // 10])]
    learn = Learner(
        DataBunch.create(*sets, bs=bs, shuffle=False), Model(not parallel), loss_func=loss_func, metrics=[perplexity]
    )
    (learn.to_parallel() if parallel else learn.to_distributed(gpu)).fit_one_cycle(epochs, 2e-2)
    if not parallel and not learn.recorder.silent:
        losses, metrics = read_metrics("tmp")
        print(f"From the ranks' files: {len(losses)} batches, perplexity {metrics[-1, 1]:.2f}")
