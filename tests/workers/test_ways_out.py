"""However the caller, the template or a rank fails, no wait outlasts `timeout`, and the progress comes back."""

import os
import signal
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack

import pytest
from torch.utils.data import DataLoader

from learnlite import Callback, RankFailure, launch, rank_distrib
from learnlite.workers import template
from learnlite.workers.pool import Pool
from tests.support import On, close, finish, items, learner, plain_loop, script, start

UNREAD = """
import os, sys, torch
from tests.support import learner
learn = learner(silent=False)
reading, writing = os.pipe()
os.dup2(writing, 1), os.close(reading)
for name, spoil in ("pipe", lambda: None), ("closed", sys.stdout.close), ("none", lambda: setattr(sys, "stdout", None)):
    spoil()
    for ranks in 2, None:
        learn.to_distributed(nprocs=ranks).fit(2, resume=True)
        print(name, len(learn.recorder.val_losses), file=sys.stderr)
"""


def test_a_closed_stdout_does_not_stop_a_fit():
    assert finish(start(sys.executable, script(UNREAD))) == "pipe 2\n" * 2 + "closed 2\n" * 2 + "none 2\n" * 2


def at_second_epoch(action, rank=0):
    return On(rank, epoch_begin=lambda _, state: action() if state.epoch == 1 else None)


def test_a_warning_that_the_caller_makes_an_error_keeps_the_progress():
    learn = learner().to_distributed(nprocs=2)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="careful"):
        warnings.filterwarnings("error", "careful")
        learn.fit(10**6, 0.1, callbacks=[at_second_epoch(lambda: warnings.warn("careful", stacklevel=1))])
    assert len(learn.recorder.losses) >= 3 and learn.opt.state


def test_an_error_from_the_callers_signal_handler_keeps_the_progress():
    learn, caller = learner().to_distributed(nprocs=2), os.getpid()
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit("time is up"))
    try:
        with pytest.raises(SystemExit, match="time is up"):
            learn.fit(10**6, 0.1, callbacks=[at_second_epoch(lambda: os.kill(caller, signal.SIGUSR1))])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(learn.recorder.losses) >= 3 and learn.opt.state


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fit_outlives_its_template(number):
    learn = learner().to_distributed(nprocs=2)
    learn.fit(2, 0.1, callbacks=[at_second_epoch(lambda: (os.kill(os.getppid(), number), time.sleep(0.3)))])
    close(learn.model, plain_loop(DataLoader(items(23), 8), epochs=2)[0])


def test_a_stopped_template_times_out_and_is_replaced():
    learn = learner().to_distributed(nprocs=2, timeout=1)
    template.warm_up().process.send_signal(signal.SIGSTOP)
    with pytest.raises(RankFailure, match="starts ranks timed out after 1 s"):
        learn.fit(1)
    assert launch(rank_distrib, 2) == [0, 1]


class Stuck(Callback):
    """Holds one rank up while the learner arrives, or while it is sent back."""

    def __init__(self, rank, method, how):
        self.rank, self.method, self.how, self.caller = rank, method, how, os.getpid()

    def __getstate__(self):
        self.hold("__getstate__")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.hold("__setstate__")

    def hold(self, method):
        if method == self.method and os.getpid() != self.caller and os.environ["RANK"] == str(self.rank):
            os.kill(os.getpid(), signal.SIGSTOP) if self.how == "was stopped" else time.sleep(1000)


@pytest.mark.parametrize("how", ["was stopped", "got stuck"])
def test_a_rank_that_never_starts_times_out(how, monkeypatch):
    monkeypatch.setattr("learnlite.workers.pool.GRACE_SECONDS", 0.2)
    learn = learner(callbacks=[Stuck(1, "__setstate__", how)]).to_distributed(nprocs=2, timeout=1)
    with pytest.raises(RankFailure, match=f"Rank 1 {how} while starting, and timed out after 1 s"):
        learn.fit(1)


def test_state_that_a_stopped_rank_cannot_send_comes_from_another():
    learn = learner(callbacks=[Stuck(0, "__getstate__", "was stopped")]).to_distributed(nprocs=2, timeout=3)
    with pytest.raises(RankFailure, match="Rank 0 was stopped while sending its state back"):
        learn.fit(1, 0.1)
    close(learn.model, plain_loop(DataLoader(items(23), 8))[0])


def test_a_lone_rank_that_is_stopped_times_out(monkeypatch):
    monkeypatch.setattr("learnlite.workers.pool.GRACE_SECONDS", 0.2)
    stop = at_second_epoch(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    with pytest.raises(RankFailure, match="Rank 0 was stopped while working"):
        learner(callbacks=[stop]).to_distributed(nprocs=1, timeout=1).fit(2)


def test_the_next_call_removes_the_folder_of_a_killed_one(monkeypatch):
    def killed():
        tempfile.tempdir = folder
        Pool(ExitStack(), 1.0), os.kill(os.getpid(), signal.SIGKILL)

    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(RankFailure):
            launch(killed, 1)
        assert len(os.listdir(folder)) == 1
        monkeypatch.setattr(tempfile, "tempdir", folder)
        launch(rank_distrib, 1)
        assert os.listdir(folder) == []
