"""Jobs that share a folder keep their own files, and a checkpoint's size does not follow the fit's length."""

import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnlite import Checkpoint, ClipGrad, RankFailure, SaveBest, launch, rank_distrib, read_history
from learnlite.checkpoint import journal
from learnlite.loop.events import EVENTS
from tests.checkpoint.test_checkpoint import failing_at
from tests.stored_jobs import draws_as_the_samples, scheduled_job
from tests.support import ROOT, On, Seen, close, items, learner, net, weights


def saved_weights():
    return [weights(learner().load(path.absolute()).model).tolist() for path in Path("models").glob("*.pth")]


def test_an_earlier_best_model_and_the_users_own_are_kept():
    (mine := learner(model=net(seed=5))).save("best")
    (first := learner()).fit(3, 0.1, callbacks=[SaveBest("train_loss", load_at_end=True)])
    (second := learner(model=net(seed=1))).fit(1, 1e-5, callbacks=[SaveBest()])
    assert sorted(saved_weights()) == sorted(weights(each.model).tolist() for each in (mine, first, second))
    close(learner().load("best").model, second.model, 0)


def test_a_resumed_fit_keeps_one_best_file():
    with pytest.raises(OSError, match="crash"):
        learner().fit(3, 0.1, callbacks=[SaveBest("train_loss"), failing_at(8)], resume=True)
    learner().fit(3, 0.1, callbacks=[SaveBest("train_loss")], resume=True)
    assert [path.name for path in Path("models").glob("*.pth")] == ["best.pth"]


def test_a_restored_fit_has_its_best_model_under_the_name_again():
    def job(seed):
        learn = learner(model=net(seed=seed))
        learn.fit(2, 0.1, callbacks=[SaveBest()], resume=True)
        return weights(learn.load("best").model).tolist()

    first = [job(0), job(1)]
    assert [job(0), job(1)] == first and first[0] != first[1]


def in_step(learn, _):
    torch.distributed.barrier()


def test_two_live_jobs_each_end_on_their_own_best_and_checkpoints():
    def job(seed, *more, **how):
        learn = learner(model=net(seed=seed), **how)
        learn.fit(4, 0.3, callbacks=[SaveBest(load_at_end=True), Checkpoint(1), *more], resume=True)
        return weights(learn.model).tolist()

    together = launch(lambda: job(rank_distrib(), On(batch_end=in_step)), 2)
    assert together == [job(seed, path=f"alone {seed}") for seed in range(2)]
    assert [len(list(run.rglob("*.pth"))) for run in Path("models/checkpoints").glob("run-*")] == [3, 3]


def test_the_same_job_a_second_time_at_once_is_refused(monkeypatch):
    def again(*_):
        with pytest.raises(ValueError, match="Another process is running this same job"):
            learner().fit(2, 0.1, resume=True)
        refusals.append(1)

    refusals = []
    monkeypatch.setattr("learnlite.checkpoint.choice.PATIENCE", 0.1)
    second = On(epoch_begin=lambda _, state: again() if state.epoch else None)
    second.changes_training = False
    learner().fit(2, 0.1, callbacks=[second], resume=True)
    assert refusals == [1]


def test_the_users_files_among_the_checkpoints_are_left_alone():
    with pytest.raises(OSError, match="crash"):
        learner().fit(3, 0.1, callbacks=[Checkpoint(1), failing_at(3)])
    mine = [Path("models/checkpoints/run-001/fit-1", name) for name in ("step-16-keep.pth", "step-000000001-a.pth")]
    for path in mine:
        path.write_text("mine")
    learner().fit(3, 0.1, resume=True)
    assert [path.read_text() for path in mine] == ["mine"] * 2


def test_a_damaged_label_is_read_from_a_checkpoint():
    with pytest.raises(OSError, match="crash"):
        learner().fit(2, 0.1, callbacks=[Checkpoint(1), failing_at(8)])
    (label,) = Path("models").rglob("job.json")
    label.write_text(label.read_text().replace("0.1", "0.3"))
    learner().fit(2, 0.1, callbacks=[seen := Seen()], resume=True)
    assert len(seen.steps) == 4


JOBS = [
    lambda: {},
    lambda: {"model": net(nn.Dropout(0.2))},
    lambda: {"train": items(23, 9)},
    lambda: {"loss_func": partial(F.cross_entropy, label_smoothing=0.2)},
    lambda: {"seed": 2, "callbacks": [ClipGrad(0.1)]},
]


def test_interleaved_jobs_with_kills_at_random_hooks_each_end_on_their_own_weights():
    def job(number, path, resume=True, event="train_begin", calls=0):
        def count_down(*_):
            passed.append(1)
            if len(passed) == calls:
                os.kill(os.getpid(), signal.SIGKILL)

        passed, learn = [], learner(**JOBS[number](), path=path)
        learn.callbacks += [Checkpoint(2, keep=2), SaveBest(load_at_end=True), On(**{event: count_down})]
        learn.fit(3, 0.1, resume=resume)
        return weights(learn.model).tolist(), learn.recorder.losses

    draw, kills = random.Random(0), 0
    expected = [job(number, f"alone {number}") for number in range(len(JOBS))]
    for _ in range(40):
        number, event = draw.randrange(len(JOBS)), draw.choice(EVENTS).removeprefix("on_")
        calls = 1 if "train" in event else draw.randint(1, 2 if "epoch" in event or "valid" in event else 7)
        try:
            try:
                result = launch(partial(job, number, "shared", True, event, calls), 1)
            except ValueError as refusal:  # a job that has no run yet, while another's is unfinished
                assert "unfinished run" in str(refusal)
                result = launch(partial(job, number, "shared", False, event, calls), 1)
            assert result == [expected[number]]
        except RankFailure:
            kills += 1
    assert [job(number, "shared") for number in range(len(JOBS))] == expected and kills >= 20


def long_job(spread, path, *more):
    learn = spread(learner(48, bs=2, path=path, callbacks=[Checkpoint(5), *more]))
    learn.fit(6, 0.01, resume=True)
    history = read_history(Path(path, "tmp"))
    ranks = [rank.losses.tolist() for rank in history.ranks]
    return weights(learn.model).tolist(), learn.recorder.losses, history["train_loss"].tolist(), ranks


def with_short_journal(job, *arguments):
    journal.MAX_INLINE = 50
    return job(lambda learn: learn.to_distributed(), *arguments)


def test_a_checkpoints_size_does_not_follow_the_steps(monkeypatch):
    monkeypatch.setattr(journal, "MAX_INLINE", 200)
    sizes = []
    note = On(epoch_begin=lambda *_: sizes.extend(path.stat().st_size for path in Path().rglob("*.pth")))
    learner(100, None, 1, callbacks=[Checkpoint(keep=1), note]).fit(4, 0.0)
    assert len(sizes) == 3 and max(sizes) - min(sizes) < 1000


def test_a_record_in_the_journal_resumes_bit_for_bit():
    for iteration in 27, 53:
        with pytest.raises(OSError, match="crash"):
            launch(partial(with_short_journal, long_job, "broken", failing_at(iteration)), 2)
    resumed = launch(partial(with_short_journal, long_job, "broken"), 2)
    assert resumed == launch(lambda: long_job(lambda learn: learn.to_distributed(), "whole"), 2)
    assert Path("broken/models/checkpoints/run-001/fit-1/record.bin").exists()


def test_a_record_in_the_journal_follows_to_other_ranks():
    for ranks, iteration in (2, 27), (3, 45):
        with pytest.raises(OSError, match="crash"):
            launch(partial(with_short_journal, long_job, ".", failing_at(iteration)), ranks)
    losses = launch(partial(with_short_journal, long_job, "."), 3)[0][1]
    assert np.isfinite(losses).all() and len(losses) > 45
    close(read_history("tmp").losses, losses)


def test_a_damaged_journal_costs_only_the_earlier_losses():
    with pytest.raises(OSError, match="crash"):
        launch(partial(with_short_journal, long_job, "broken", failing_at(27)), 2)
    next(Path("broken").rglob("record.bin")).write_bytes(b"oops")
    with pytest.warns(UserWarning, match="record.bin is damaged"):
        resumed = launch(partial(with_short_journal, long_job, "broken"), 2)[0]
    whole = launch(partial(with_short_journal, long_job, "whole"), 2)[0]
    assert resumed[0] == whole[0] and resumed[1][25:] == whole[1][25:] and np.isnan(resumed[1][0])


@draws_as_the_samples
def test_a_checkpoint_of_format_2_still_resumes():
    shutil.copytree(ROOT / "tests/data/format-2/scheduled", "old")
    resumed, whole = scheduled_job("old", seen := Seen()), scheduled_job("new")
    close(resumed.model, whole.model)
    close(resumed.recorder.losses, whole.recorder.losses)
    assert len(seen.steps) == 11


def test_a_finished_run_of_format_1_is_not_taken_for_this_jobs(capsys):
    shutil.copytree(ROOT / "tests/data/format-1/scheduled", "old")
    (path,) = Path("old").rglob("*.pth")
    content = torch.load(path)
    content["fit"]["after"] = "fit"
    torch.save(content, path)
    scheduled_job("old", seen := Seen())
    assert len(seen.steps) == 21 and "older learnlite" in capsys.readouterr().out
