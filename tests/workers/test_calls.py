import os

import pytest
import torch

from learnlite import Callback, in_caller, launch
from tests.support import On, close, learner, net, raising, weights


def test_rank_0_calls_the_callers_own_method_and_function_with_copies():
    seen = []

    def note(*values, **more):
        seen.append((os.getpid(), *values, more))

    class Reporting(Callback):
        def __init__(self):
            self.epochs = []

        def on_epoch_end(self, epoch, **_):
            self.epochs.append(epoch)
            in_caller(self.report, self.epochs, bias=self.learn.bare_model[0].bias)

        def report(self, epochs, bias):
            note(self is callback, epochs, bias=bias)

    learn = learner(callbacks=[callback := Reporting()]).to_distributed(nprocs=2)
    learn.fit(2, 0.1)
    assert [each[:3] for each in seen] == [(os.getpid(), True, [0]), (os.getpid(), True, [0, 1])]
    close(seen[-1][-1]["bias"], learn.model[0].bias.detach(), 0)


def test_under_a_launcher_it_is_a_plain_call_on_rank_0():
    def job():
        seen = []
        learner(callbacks=[On(epoch_end=lambda *_: in_caller(seen.append, 1))]).to_distributed().fit(1)
        return seen

    assert launch(job, 2) == [[1], []]


def test_an_error_in_the_call_stops_the_fit_and_keeps_its_progress():
    failing = On(epoch_end=lambda *_: in_caller(raising, ConnectionError("down")))
    learn = learner(callbacks=[failing]).to_distributed(nprocs=2)
    with pytest.raises(ConnectionError, match="down"):
        learn.fit(10**6, 0.1)
    assert not torch.equal(weights(learn.model), weights(net()))
