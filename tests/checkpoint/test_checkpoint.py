"""Saving, loading and resuming."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from learnlite import (
    Accumulate,
    Callback,
    Checkpoint,
    EarlyStopping,
    RankFailure,
    Schedule,
    accuracy,
    launch,
    own_share,
    read_history,
)
from tests.loaders.test_shard import Continuing, Numbers, Rows, Stream
from tests.stored_jobs import draws_as_the_samples, scheduled_job
from tests.support import ROOT, On, Seen, close, items, learner, net, raising, script, torchrun, weights

pytestmark = pytest.mark.any_device


class Augmented(TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + torch.rand(()) + np.random.rand() + random.random(), y


def kill_at(iteration, number=signal.SIGKILL, train=True):
    def kill(_, state):
        if (state.iteration, state.train) == (iteration, train):
            os.kill(os.getpid(), number)

    return On(rank=1, batch_begin=kill)


def noisy_job(spread, path, *more, workers=0, epochs=3):
    loader = DataLoader(Augmented(*items(39).tensors), 3, shuffle=True, num_workers=workers)
    callbacks = [
        Checkpoint(2),
        EarlyStopping(patience=5),
        Schedule(partial(StepLR, step_size=2, gamma=0.9), "step"),
        *more,
    ]
    learn = spread(learner(loader, model=net(nn.BatchNorm1d(5), nn.Dropout()), opt_func=torch.optim.AdamW, path=path))
    learn.fit(epochs, 0.05, callbacks=callbacks, resume=True)
    history = read_history(Path(path, "tmp"))
    own = [rank.losses.tobytes() for rank in history.ranks]
    return weights(learn.model).tolist(), learn.recorder.losses, history.losses.tolist(), history.metrics.tolist(), own


@pytest.mark.parametrize("workers", [0, 1])
def test_resume_after_kill_is_bit_for_bit(everywhere, workers):
    with pytest.raises(RankFailure):
        everywhere(lambda spread: noisy_job(spread, "broken", kill_at(11), workers=workers))
    resumed = everywhere(lambda spread: noisy_job(spread, "broken", workers=workers))
    assert resumed == everywhere(lambda spread: noisy_job(spread, "whole", workers=workers))
    assert len(list(Path("broken").rglob("*.pth"))) == 3


@pytest.mark.cpu_only("it takes a hundred launches")
def test_kills_at_random_moments_always_resume_to_the_same_result():
    def job(path, delay=None, victim=None):
        # The timer starts with the fit, and fires wherever the rank then is: in a save, an exchange, ….
        timer = lambda *_: threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        bomb = type("Bomb", (On,), {"_order": -30})(rank=victim, train_begin=timer if delay else lambda *_: None)
        return noisy_job(lambda learn: learn.to_distributed(), path, bomb, epochs=6)

    draw, kills = random.Random(0), 0
    launch(partial(job, "warm-up"), 2)
    began = time.monotonic()
    expected = launch(partial(job, "whole"), 2)
    reach = time.monotonic() - began
    for run in range(100):
        try:
            result = launch(partial(job, f"run-{run // 4}", draw.uniform(0.001, reach / 2), draw.randint(0, 1)), 2)
            assert result == expected
        except RankFailure:
            kills += 1
        if run % 4 == 3:
            assert launch(partial(job, f"run-{run // 4}"), 2) == expected
            if kills >= 20:
                break
    assert kills >= 20


@pytest.mark.parametrize("train", [True, False])
def test_sigterm_saves_at_the_next_step(everywhere, train):
    with pytest.raises(SystemExit, match="143"):
        everywhere(lambda spread: noisy_job(spread, "broken", kill_at(8 if train else 7, signal.SIGTERM, train)))
    assert max(Path("broken").rglob("*.pth")).name == f"step-00000000{9 if train else 7}.pth"
    assert everywhere(lambda spread: noisy_job(spread, "broken")) == everywhere(
        lambda spread: noisy_job(spread, "whole")
    )


def test_torchrun_restarts_finish_by_themselves():
    program = script(f"""
import os, sys; sys.path.insert(0, {str(ROOT)!r})
import torch
from tests.checkpoint.test_checkpoint import kill_at, noisy_job
first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
result = noisy_job(lambda learn: learn.to_distributed(), "broken", *[kill_at(11)] * first)
torch.save(result[:4], "result" + os.environ["RANK"])
""")
    torchrun("--max-restarts=1", program)
    assert torch.load("result1") == noisy_job(lambda learn: learn.to_distributed(nprocs=2), "whole")[:4]


class Counting(Numbers):
    loaded = 0

    def __getitem__(self, i):
        self.loaded += 1
        return super().__getitem__(i)


def failing_at(iteration):
    return On(batch_begin=lambda _, s: raising(OSError("crash")) if s.iteration == iteration and s.train else None)


def test_resume_on_other_ranks_sees_the_remaining_items_once(capsys):
    def fit(ranks, *more):
        learn = learner(DataLoader(Numbers(29), 2, shuffle=True), None, callbacks=[Checkpoint(1), seen, *more])
        learn.to_distributed(nprocs=ranks).fit_one_cycle(1, 0.01, resume=True)
        return learn

    seen = Seen()
    with pytest.raises(OSError, match="crash"):
        fit(2, failing_at(3))
    del seen.steps[3:]
    learn = fit(3)
    assert sorted(torch.cat([x[:, 0] for x, _ in seen.global_batches()]).tolist()) == list(range(29))
    assert "on 3 rank(s) from a checkpoint of 2" in capsys.readouterr().out
    close(read_history("tmp").losses, learn.recorder.losses)
    assert learn.recorder.lrs[-1] == pytest.approx(0.01 / 25e4)


def test_resume_does_not_load_what_it_skips():
    with pytest.raises(OSError, match="crash"):
        learner(Counting(20), None, 2, callbacks=[Checkpoint(1), failing_at(7)]).fit(1, 0.01)
    learner(data := Counting(20), None, 2).fit(1, 0.01, resume=True)
    assert data.loaded == 6


class Epochs(Callback):
    count = 0

    def on_epoch_begin(self, **_):
        self.count += 1
        self.learn.opt.param_groups[0]["lr"] *= 0.5

    def state_dict(self):
        return {"count": np.int64(self.count)}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: learner(Stream(lambda: random.sample(range(16), 16)), None, 2),
        lambda: learner(DataLoader(items(16), 2, shuffle=True, generator=torch.Generator().manual_seed(0))),
        lambda: learner(32, bs=2, callbacks=[Accumulate(3)]),
        lambda: learner(16, bs=2, callbacks=[On(step_end=lambda *_: {"skip_zero": True})]),
        lambda: learner(Rows(), None, 4, (torch.manual_seed(0), Continuing())[1]),
    ],
    ids=["stream", "own generator", "accumulation", "kept gradients", "carried state"],
)
def test_whatever_holds_state_resumes_exactly(make):
    whole, resumed = make(), make()
    whole.fit(3, 0.01, callbacks=[Epochs()])
    with pytest.raises(OSError, match="crash"):
        make().fit(3, 0.01, callbacks=[Checkpoint(1), Epochs(), failing_at(21)])
    resumed.fit(3, 0.01, callbacks=[epochs := Epochs()], resume=True)
    close(resumed.model, whole.model, 0)
    assert resumed.recorder.losses == whole.recorder.losses and epochs.count == 3


def test_the_interrupted_learner_itself_resumes_exactly():
    whole, learn = (learner(DataLoader(items(16), 2, True, generator=torch.Generator().manual_seed(0))) for _ in "ab")
    whole.fit(3, 0.1)
    with pytest.raises(OSError, match="crash"):
        learn.fit(3, 0.1, callbacks=[Checkpoint(3), failing_at(13)])
    learn.fit(3, 0.1, resume=True)
    close(learn.model, whole.model, 0)


def test_a_file_saved_in_mid_schedule_loads_without_the_schedule():
    learn = learner(callbacks=[On(epoch_end=lambda learn, _: learn.save("mid"))])
    learn.fit_one_cycle(1, 0.1)
    learn.fit(1, 0.1, callbacks=[Schedule(partial(StepLR, step_size=1))])
    group = learner().load("mid").opt.param_groups[0]
    assert (group["lr"], group["momentum"]) == (0.1, 0.9) and "initial_lr" not in group


def test_a_script_of_several_fits(everywhere):
    def job(spread, path, *more, lr=0.05):
        learn = spread(
            learner(DataLoader(items(23), 4, shuffle=True), path=path, callbacks=[Checkpoint(1), seen := Seen()])
        )
        learn.split(learn.model[2]).freeze().fit(2, 0.1, resume=True)
        learn.unfreeze().fit_one_cycle(2, lr, callbacks=more, resume=True)
        return weights(learn.model).tolist(), len(seen.steps)

    with pytest.raises(RankFailure):
        everywhere(lambda spread: job(spread, "broken", kill_at(4)))
    with pytest.raises(ValueError, match="other settings: lr was 0.05, is 0.5"):
        everywhere(lambda spread: job(spread, "broken", lr=0.5))
    trained, steps = everywhere(lambda spread: job(spread, "broken"))[0]
    assert trained == everywhere(lambda spread: job(spread, "whole"))[0][0] and steps in (2, 3)


def test_a_new_run_keeps_old_checkpoints_and_a_damaged_one_is_passed_over():
    for _ in range(2):
        learner(callbacks=[Checkpoint()]).fit(2, 0.1)
    files = sorted(Path("models").rglob("*.pth"))
    assert [path.parts[2] for path in files] == ["run-001"] * 2 + ["run-002"] * 2
    files[-1].write_bytes(files[-1].read_bytes()[:100])
    with pytest.warns(UserWarning, match="damaged"):
        (learn := learner()).fit(2, 0.1, resume=True)
    close(learn.model, learner().load(files[1].absolute()).model, 0)


def test_a_full_disk_leaves_the_previous_file():
    def job():
        learn = learner(model=nn.Linear(300, 300))
        saved, before = learn.save("model"), weights(learn.model)
        learn.model.weight.data.zero_()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        with pytest.raises(OSError, match="Could not save.*too large"):
            learn.save("model")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return torch.equal(weights(learn.load("model").model), before), list(saved.parent.iterdir()) == [saved]

    assert launch(job, 1) == [(True, True)]


def test_save_with_or_without_a_rank_check(launched):
    def job(spread):
        learn = spread(learner(callbacks=[On(epoch_end=lambda learn, _: learn.save("wrapped"))]))
        learn.fit(1, 0.1)
        if torch.distributed.get_rank() == 0:
            learn.save("all")
        learn.fit(1, 0.1)
        time.sleep(0.3 * (torch.distributed.get_rank() == 0))
        learn.save("all")
        net().load_state_dict(torch.load("models/wrapped.pth", weights_only=True)["model"])
        return torch.equal(weights(learner().load("all").model), weights(learn.model))

    assert launched(job) == [True, True]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_load_takes_other_peoples_files_and_runs_no_code():
    state, learn = net(seed=3).state_dict(), learner(model_dir=".")
    for content in state, {f"module.{k}": v for k, v in state.items()}, {"model": state, "opt": {"state": {}}}:
        torch.save(content, "other.v1.pth")
        close(learner(model_dir=".").load("other.v1").model, net(seed=3), 0)
    torch.save({**state, "0.weight": torch.zeros(1), "extra": torch.zeros(1)}, "wrong.pth")
    with pytest.raises(ValueError, match="unexpected: extra; of another shape: 0.weight"):
        learn.load("wrong")
    torch.save({"model": Trap()}, "trap.pth")
    with pytest.raises(ValueError, match="could run code"):
        learn.load("trap")
    close(learn.model, net(), 0)
    assert not Path("ran").exists()


def stored_job(path):
    learn = learner(DataLoader(items(23), 4), path=path, metrics=[accuracy], callbacks=[Checkpoint(2, keep=1)])
    return learn.to_distributed(nprocs=2)


def test_a_checkpoint_of_format_1_still_resumes():
    shutil.copytree(ROOT / "tests/data/format-1/models", "old/models")
    resumed, whole = stored_job("old"), stored_job("new")
    resumed.fit(3, 0.1, callbacks=[seen := Seen()], resume=True)
    whole.fit(3, 0.1)
    close(resumed.model, whole.model)
    assert len(seen.steps) == 1


@pytest.mark.cpu_only("its dropout was drawn on the CPU")
@draws_as_the_samples
def test_a_checkpoint_of_format_1_resumes_its_schedule_random_draws_and_kept_gradients():
    shutil.copytree(ROOT / "tests/data/format-1/scheduled", "old")
    resumed, whole = scheduled_job("old", seen := Seen()), scheduled_job("new")
    close(resumed.model, whole.model)
    close(resumed.recorder.losses, whole.recorder.losses)
    close(resumed.recorder.metrics, whole.recorder.metrics)
    close(read_history("old/tmp").ranks[1].losses, read_history("new/tmp").ranks[1].losses)
    assert resumed.recorder.lrs == whole.recorder.lrs and len(seen.steps) == 11


def test_a_model_of_format_1_from_mid_schedule_loads_with_the_optimizers_own_settings():
    (path,) = (ROOT / "tests/data/format-1/scheduled").rglob("*.pth")
    learn = learner(model=net(nn.BatchNorm1d(5), nn.Dropout()), opt_func=torch.optim.AdamW).load(path)
    assert learn.opt.param_groups[0]["lr"] == 0.05 and len(learn.opt.state) == 6
    learn.fit(1)
    assert learn.opt.param_groups[0]["weight_decay"] == 0.01


class Unhurried(Numbers):
    def __getitem__(self, i):
        time.sleep(0.002)
        return super().__getitem__(i)


@pytest.mark.parametrize("stream", [False, True])
def test_sigterm_to_the_whole_process_group_saves_despite_loader_workers(stream):
    def job():
        data = Stream(lambda: range(400)) if stream else Unhurried(400)
        term = On(
            batch_begin=lambda _, s: (os.killpg(0, signal.SIGTERM), time.sleep(0.3)) if s.iteration == 2 else None
        )
        learner(DataLoader(data, 2, num_workers=1), None, callbacks=[Checkpoint(), term]).fit(1, 0.0)

    with pytest.raises(SystemExit, match="143"):
        launch(job, 1)
    assert [path.name for path in Path("models").rglob("*.pth")] == ["step-000000003.pth"]


def test_spawned_loader_workers_that_persist_still_end_when_told():
    loader = DataLoader(items(8), 4, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    before = set(multiprocessing.active_children())
    learner(marked := own_share(loader), None, callbacks=[Checkpoint()]).fit(1)
    (worker,) = set(multiprocessing.active_children()) - before
    worker.terminate()  # as the interpreter does at exit
    worker.join(30)
    assert worker.exitcode == 0 and marked.worker_init_fn is None
