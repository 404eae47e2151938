"""A net of two convolutions on all of Fashion-MNIST, on two ranks. Run it again after a kill, and it goes on.

python examples/fashion_mnist.py --data FOLDER_OF_IDX_FILES
"""

import torch
import torch.nn.functional as F
from fastcore.script import call_parse
from idx import DEBIAN_FOLDER, read_sets
from torch import nn

from learnlite import Checkpoint, DataBunch, Learner, accuracy


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


@call_parse
def main(data: str = DEBIAN_FOLDER, epochs: int = 4, limit: int = None):
    torch.manual_seed(0)
    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(block(1, 32), block(32, 64), *head).to(memory_format=torch.channels_last)
    learn = Learner(
        DataBunch.create(*read_sets(data, limit), bs=64), model, loss_func=F.cross_entropy, metrics=[accuracy]
    )
    learn.to_distributed(nprocs=2).fit_one_cycle(epochs, 3e-3, callbacks=[Checkpoint(every_steps=200)], resume=True)
    learn.save("fashion")
