"""What goes to the workers, and what comes back."""

import collections
import importlib
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from learnlite import Callback, Learner, RankFailure, launch, rank_distrib
from learnlite.workers import template
from tests.support import On, close, finish, items, learner, net, plain_loop, raising, run, script, start

pytestmark = pytest.mark.any_device
UNGUARDED = """
import sys, torch, learnlite.workers.template as template
from tests.support import learner
template.FORKS = template.FORKS and sys.argv[1] == "fork"
print("top level")
class Mine(torch.nn.Linear): pass
learn = learner(model=Mine(4, 3).double()).to_distributed(nprocs=2)
learn.fit(2, 0.1)
print(len(learn.recorder.losses), len(learn.opt.state), "learned")
"""


def test_unguarded_scripts_run_once_and_two_at_a_time():
    Path("random.py").write_text("raise SystemExit('a file in the folder stood in for a module')")
    os.mkdir("program")
    path = script(UNGUARDED.replace("nprocs=2", "nprocs=2, cache_dir=sys.argv[1]"), "program/job.py")
    for process in [start(sys.executable, path, how) for how in ("fork", "fresh")]:
        assert finish(process) == "top level\n6 2 learned\n"


class Collect(Callback):
    def __init__(self, log):
        self.log, self.counts, self.mean, self.array = log, collections.Counter(), torch.zeros(()), np.zeros(1)

    def on_step_end(self, iteration, **_):
        self.log.append(iteration)
        self.counts["steps"] += 1
        self.mean += 1
        self.array += 1
        self.layer = self.learn.bare_model[0]


class CountingLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, output, target):
        self.calls += 1
        return super().forward(output, target)


def test_two_fits_equal_one_and_all_state_comes_back_in_place():
    def make(*callbacks):
        loader, model = DataLoader(items(24), 4, shuffle=True), net(nn.BatchNorm1d(5), nn.Dropout())
        learn = learner(
            loader, None, model=model, opt_func=torch.optim.AdamW, loss_func=CountingLoss(), callbacks=callbacks
        )
        return learn.to_distributed(nprocs=2)

    once, twice = make(), make(collect := Collect(log := []))
    weight, opt, mean, array = twice.model[0].weight, twice.opt, collect.mean, collect.array
    weight.tagged = True
    once.fit(2, 0.1)
    twice.fit(1, 0.1)
    twice.fit(1, 0.1)
    torch.testing.assert_close(twice.model.state_dict(), once.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(opt.state_dict()["state"], once.opt.state_dict()["state"], rtol=0, atol=0)
    assert twice.model[0].weight is weight and twice.opt is opt and weight in opt.state
    assert log == [0, 1, 2] * 2 and collect.counts["steps"] == mean == array == twice.loss_func.calls == 6
    assert (
        collect.layer is twice.model[0] and collect.learn is twice and twice.recorder.losses == once.recorder.losses[3:]
    )


class Picky(Callback):
    steps = 0

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def on_step_end(self, **_):
        self.steps, self.lock = self.learn.twice(self.steps) + 1, threading.Lock()
        self.learn.data.valid_dl = DataLoader(self.learn.data.train_ds, 5)


def test_hooks_parametrizations_patches_and_custom_pickling_travel(monkeypatch):
    def make():
        model = net()
        nn.utils.parametrizations.weight_norm(model[0])
        model[2].weight.register_hook(lambda gradient: 2 * gradient)
        return model

    monkeypatch.setattr(Learner, "twice", lambda _, x: 2 * x, raising=False)
    learn = learner(model=make(), callbacks=[picky := Picky()]).to_distributed(nprocs=2)
    learn.fit(1, 0.1)
    close(learn.model, plain_loop(DataLoader(items(23), 8), make())[0])
    assert picky.steps == 7 and learn.data.valid_dl.batch_size == 5 and learn.data.valid_ds is learn.data.train_ds


def test_each_call_sees_the_modules_folder_path_and_settings_of_its_moment(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for version in "one", "three":
        os.mkdir(version)
        monkeypatch.chdir(version)
        monkeypatch.setenv("FLAVOUR", version)
        Path("edited.py").write_text(f"import os\ndef look(): return {version!r}, os.getcwd(), os.environ['FLAVOUR']")
        monkeypatch.syspath_prepend(os.getcwd())
        module = importlib.reload(importlib.import_module("edited"))
        assert launch(module.look, 1) == [(version, os.getcwd(), version)]
    torch.set_default_dtype(torch.float64)
    try:
        assert launch(torch.get_default_dtype, 1) == [torch.float64]
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_cannot_be_sent_is_named_before_any_rank_starts(monkeypatch):
    monkeypatch.setattr("learnlite.workers.pool.start_rank", lambda *_: pytest.fail("a rank was started"))
    lock = threading.Lock()
    learn = learner(callbacks=[holder := On()]).to_distributed(nprocs=2)
    with open(__file__) as file:
        for owner, value, path in [
            (holder, lock, "On.stuck"),
            (learn.data.train_ds, file, "learn.data.train_dl.dataset.stuck"),
            (learn.model[0], lambda: lock, r"learn.model\['0'\].stuck \(its variable lock\)"),
        ]:
            owner.stuck = value
            with pytest.raises(TypeError, match=f"{path} cannot be sent"):
                learn.fit(1)
            del owner.stuck


def test_what_cannot_come_back_does_not_cost_the_weights():
    opener = On(train_begin=lambda learn, _: setattr(learn.callbacks[0], "lock", threading.Lock()))
    learn = learner(callbacks=[opener]).to_distributed(nprocs=2)
    with pytest.warns(UserWarning, match="On.lock cannot be sent back"):
        learn.fit(1, 0.1)
    close(learn.model, plain_loop(DataLoader(items(23), 8))[0])


class Fussy(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")


@pytest.mark.parametrize(
    ("rank", "fault", "kind", "message"),
    [
        (1, lambda: raising(ZeroDivisionError("mine")), ZeroDivisionError, r"mine \(on rank 1\)"),
        (0, lambda: raising(Fussy(3, reason="no")), Fussy, r"3: no \(on rank 0\)"),
        (1, lambda: open("absent"), FileNotFoundError, "absent'\nRaised on rank 1"),  # noqa: SIM115
        (0, lambda: os.kill(os.getpid(), signal.SIGKILL), RankFailure, "Rank 0 was killed by SIGKILL.*memory"),
    ],
)
def test_a_failure_arrives_as_itself_with_the_progress_so_far(rank, fault, kind, message):
    learn = learner().to_distributed(nprocs=2)
    with pytest.raises(kind, match=message) as caught:
        learn.fit(2, 0.1, callbacks=[On(rank, batch_begin=lambda _, state: fault() if state.epoch else None)])
    assert kind is RankFailure or "test_run.py" in str(caught.value.__cause__)
    learn.fit(1, 0.1)
    close(learn.model, plain_loop(DataLoader(items(23), 8), epochs=2)[0])


def test_ranks_share_one_copy_of_large_data_and_writes_stay_their_own():
    tensor, array = torch.ones(2**25), np.ones((2**12, 2**12)).T
    np.save("mapped.npy", np.arange(10))
    view, mapped = tensor[5:], np.load("mapped.npy", mmap_mode="r")[2::2]

    def job():
        tensor[5] = array[0, 0] = rank_distrib()
        total = tensor[6:].max().item() + array[1:].max()
        torch.distributed.barrier()
        private = psutil.Process().memory_full_info().uss
        torch.distributed.barrier()
        return view[0].item(), array[0, 0], total, mapped.tolist(), private < 2**26

    assert launch(job, 3) == [(rank, rank, 2, [2, 4, 6, 8], True) for rank in range(3)]
    assert tensor[5] == array[0, 0] == 1


def test_a_killed_template_is_replaced():
    killed = template.warm_up().process
    killed.kill()
    killed.wait()
    assert launch(rank_distrib, 2) == [0, 1]


def test_sigterm_to_the_script_lets_the_ranks_save():
    program = """
import os, signal, time
from learnlite import Checkpoint
from tests.support import On, learner
parent = os.getpid()
term = On(1, batch_begin=lambda _, s: (os.kill(parent, signal.SIGTERM), time.sleep(1))[1] if s.iteration == 1 else None)
learner(callbacks=[Checkpoint(), term]).to_distributed(nprocs=2).fit(9)
"""
    run(sys.executable, script(program), ok=False)
    assert [path.name for path in Path("models").rglob("*.pth")] == ["step-000000002.pth"]
