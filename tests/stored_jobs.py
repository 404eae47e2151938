"""The jobs whose files lie in `tests/data`. Each released format's samples were written by its own release."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader

from learnlite import Callback, Checkpoint, EarlyStopping, Schedule, accuracy, log
from tests.support import On, items, learner, net

draws_as_the_samples = pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch draws other dropout masks")


def scheduled_job(path, *more, ranks=2):
    """It holds every kind of state that a checkpoint has: schedules, decay, random draws and kept gradients."""
    loader = DataLoader(items(40), 3, shuffle=True, generator=torch.Generator().manual_seed(0))
    callbacks = [
        Checkpoint(2, keep=1),
        EarlyStopping(patience=9),
        Schedule(partial(StepLR, step_size=4, gamma=0.5), per="step"),
        On(step_end=lambda _, state: {"skip_zero": state.iteration % 2 == 1}),
    ]
    model = net(nn.BatchNorm1d(5), nn.Dropout(0.2))
    learn = learner(loader, model=model, opt_func=torch.optim.AdamW, metrics=[accuracy], path=path)
    learn.to_distributed(nprocs=ranks).fit(3, 0.05, wd=0.2, callbacks=[*callbacks, *more], resume=True)
    return learn


class Scores(Callback):
    scores = None

    def on_epoch_end(self, epoch, **_):
        self.scores = np.arange(6, dtype=np.float32).reshape(2, 3).T + epoch

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


def numpy_job(path, *more):
    """Its learning rate is a NumPy number, and a callback's state comes to hold an array."""
    schedule = Schedule(partial(LambdaLR, lr_lambda=lambda epoch: np.cos(epoch / 6)))
    learn = learner(path=path)
    learn.fit(3, 0.1, callbacks=[Checkpoint(2, keep=1), Scores(), schedule, *more], resume=True)
    return learn


def logging_job(*more, resume=False):
    """It goes by steps, and logs in training and in validation, with one name that comes late."""

    def note(_, state):
        log("inputs", state.last_input.mean())
        if state.train and state.iteration >= 3:
            log("late", state.iteration)

    learn = learner(metrics=[accuracy], callbacks=[On(batch_begin=note), *more], hparams={"net": {"width": 5}})
    learn.to_distributed(nprocs=2).fit(steps=5, validate_every=2, lr=0.1, resume=resume)
    return learn
