"""The classic MNIST CNN as a SageMaker entry point. It runs under any other launcher too.

torchrun --standalone --nproc-per-node 2 examples/mnist_sagemaker.py --data FOLDER_OF_IDX_FILES
"""

import os
from functools import partial

import torch
import torch.nn.functional as F
from fastcore.script import call_parse
from idx import DEBIAN_FOLDER, read_sets
from torch import nn
from torch.optim.lr_scheduler import StepLR

from learnlite import DataBunch, Learner, Schedule, accuracy, setup_distrib


@call_parse
def main(
    data: str = os.environ.get("SM_CHANNEL_TRAINING", DEBIAN_FOLDER),
    model_dir: str = os.environ.get("SM_MODEL_DIR", "models"),
    backend: str = None,  # gloo or nccl
    epochs: int = 3,
    bs: int = 32,
    dropout: float = 0.25,
    limit: int = None,  # use only this many items
):
    setup_distrib(backend=backend)
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(dropout)]
    head = [nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(2 * dropout), nn.Linear(128, 10)]
    model = nn.Sequential(*features, *head, nn.LogSoftmax(1))
    bunch = DataBunch.create(*read_sets(data, limit), bs=bs, val_bs=250)
    learn = Learner(bunch, model, torch.optim.Adadelta, F.nll_loss, [accuracy], model_dir=model_dir)
    learn.to_distributed().fit(epochs, 1.0, callbacks=[Schedule(partial(StepLR, step_size=1, gamma=0.7))])
    learn.save("model", with_opt=False)
