"""Fits that count updates, and validate in the middle of an epoch."""

import signal
from functools import partial
from itertools import count, islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset

from learnlite import Accumulate, Checkpoint, EarlyStopping, SaveBest, Schedule, accuracy, launch
from tests.support import SGD, On, close, items, learner, net, plain_loop, raising, weights

pytestmark = pytest.mark.any_device


class Endless(IterableDataset):
    def __iter__(self):
        data = items(50)
        return (data[i % 50] for i in count())


def valid_loss(model):
    x, y = items(7, 1).tensors
    return F.cross_entropy(model(x), y).item()


def plain_steps(steps, every, bs=4, **options):
    """The model after so many steps of the endless stream, and its validation losses."""
    scores = []

    def validate(model, opt, step):
        if step and step % every == 0:
            scores.append(valid_loss(model))

    model, _ = plain_loop(list(islice(DataLoader(Endless(), bs), steps)), before_step=validate, **options)
    return model, [*scores, valid_loss(model)]


def test_an_endless_stream_with_accumulation_equals_one_process(everywhere):
    def job(spread):
        learn = spread(learner(Endless(), bs=2))
        learn.fit(lr=0.1, steps=7, validate_every=3, callbacks=Accumulate(2))
        return weights(learn.model), learn.recorder.val_losses, len(learn.recorder.losses)

    model, scores = plain_steps(7, 3, bs=8)
    for trained, val_losses, batches in everywhere(job):
        close(trained, model)
        close(val_losses, scores)
        assert batches == 14


@pytest.mark.parametrize(
    ("lengths", "rows", "epochs"),
    [
        ({"steps": 14}, [6, 12, 14], 3),
        ({"steps": 12}, [6, 12], 2),
        ({"steps": 14, "validate_every": 4}, [4, 8, 12, 14], 3),
        ({"steps": 8, "validate_every": 4}, [4, 8], 2),
        ({"steps": 99, "epochs": 1, "validate_every": 4}, [4, 6], 1),
        ({"epochs": 2, "validate_every": 3}, [3, 6, 9, 12], 2),
        ({"steps": 0}, [], 0),
    ],
)
def test_validations_and_epochs_come_once_each(lengths, rows, epochs):
    reports, ends = [], []
    watch = On(report=lambda _, state: reports.append(state.step), epoch_end=lambda _, state: ends.append(state.epoch))
    learn = learner(metrics=accuracy)
    learn.fit(**lengths, callbacks=watch)
    assert (reports, ends) == (rows, list(range(epochs)))
    assert len(learn.recorder.metrics) == len(rows)


def test_a_fit_that_a_hook_stops_at_an_epochs_end_is_validated():
    learn = learner()
    learn.fit(5, validate_every=4, callbacks=On(epoch_end=lambda *_: {"stop_training": True}))
    close(learn.recorder.val_losses[1], learn.validate()[0])


class Remembering(nn.Module):
    def reset(self):
        self.last = torch.zeros(())

    def forward(self, x):
        x, self.last = x + self.last, x.detach().mean()
        return x


def noisy(**options):
    loader = DataLoader(items(39), 3, shuffle=True)
    model = net(nn.BatchNorm1d(5), nn.Dropout(), Remembering())
    model.reset = model[3].reset
    return learner(loader, model=model, **options)


def test_validating_in_mid_epoch_changes_nothing_in_training():
    def trained(**options):
        learn = noisy()
        learn.fit(2, 0.1, callbacks=On(epoch_begin=lambda learn, _: learn.model[1].eval()), **options)
        return weights(learn.model)

    close(trained(validate_every=2), trained(), 0)


def test_schedules_span_the_steps():
    reference = OneCycleLR(SGD(net().parameters()), 0.1, total_steps=9)
    expected = []
    for _ in range(9):
        expected += reference.get_last_lr()
        reference.optimizer.step()
        reference.step()
    for train in Endless(), 23:
        learn = learner(train)
        learn.fit_one_cycle(max_lr=0.1, steps=9)
        close(learn.recorder.lrs, expected)
        learn.fit(steps=9, callbacks=Schedule(partial(OneCycleLR, max_lr=0.1), "step"))
        close(learn.recorder.lrs, expected)


def test_a_schedule_by_epochs_ignores_validations_and_a_plateau_follows_them():
    learn = learner()
    learn.fit(2, 1.0, validate_every=2, callbacks=Schedule(partial(StepLR, step_size=1, gamma=0.5)))
    assert learn.recorder.lrs == [1.0] * 6 + [0.5] * 6
    never_better = partial(ReduceLROnPlateau, patience=0, factor=0.5, threshold=1e9, threshold_mode="abs")
    learn.fit(lr=1.0, steps=6, validate_every=2, callbacks=Schedule(never_better))
    assert learn.recorder.lrs == [1.0] * 4 + [0.5] * 2


def test_a_fit_by_steps_does_not_guess_what_a_scheduler_counts():
    with pytest.raises(ValueError, match="pass per='step' or per='epoch'"):
        learner().fit(steps=20, callbacks=Schedule(partial(StepLR, step_size=10)))


def test_trackers_follow_each_validation():
    learn = learner(Endless())
    learn.fit(lr=2.0, steps=10**9, validate_every=2, callbacks=[EarlyStopping(patience=1), SaveBest(load_at_end=True)])
    losses = learn.recorder.val_losses
    assert losses.index(min(losses)) == len(losses) - 3
    close(learn.validate()[0], min(losses))


@pytest.mark.parametrize(("step", "train"), [(4, True), (4, False), (5, True), (10, False)])
def test_a_fit_ended_around_a_validation_resumes_bit_for_bit(step, train):
    def job(path, *more):
        learn = noisy(path=path).to_distributed()
        learn.fit(lr=0.1, steps=10, validate_every=4, callbacks=[Checkpoint(), *more], resume=True)
        return weights(learn.model).tolist(), learn.recorder.losses, learn.recorder.val_losses

    def terminate(_, state):
        if (state.step + state.train, state.train) == (step, train):
            signal.raise_signal(signal.SIGTERM)

    def both():
        stop = On(rank=1, batch_begin=terminate)
        stop.changes_training = False
        with pytest.raises(SystemExit):
            job("cut", stop)
        return job("cut"), job("whole")

    for resumed, whole in launch(both, 2):
        assert resumed == whole


def test_more_steps_go_on_from_the_last_update():
    def job(path, steps):
        learn, batches = noisy(path=path), []
        watch = On(batch_end=lambda _, state: batches.append(state.train))
        watch.changes_training = False
        schedule = Schedule(partial(StepLR, step_size=1, gamma=0.5), "epoch")
        learn.fit(lr=0.1, steps=steps, validate_every=4, callbacks=[schedule, watch], resume=True)
        return weights(learn.model).tolist(), learn.recorder.val_losses, sum(batches)

    first = job("twice", 15)
    assert job("twice", 15) == (*first[:2], 0)
    assert job("twice", 30) == (*job("once", 30)[:2], 15)


def test_a_stream_goes_on_with_more_ranks_at_the_same_global_batch():
    fail = On(batch_end=lambda _, state: state.step == 3 and raising(KeyError()))
    fail.changes_training = False
    with pytest.raises(KeyError):
        learner(Endless()).fit(steps=6, callbacks=[Checkpoint(1), fail])
    resumed, whole = learner(Endless(), bs=2).to_distributed(nprocs=2), learner(Endless())
    resumed.fit(steps=6, callbacks=Checkpoint(1), resume=True)
    whole.fit(steps=6)
    close(resumed.model, whole.model)


def test_an_unfinished_cycle_does_not_go_on_with_more_steps():
    fail = On(batch_end=lambda _, state: state.step == 3 and raising(KeyError()))
    fail.changes_training = False
    with pytest.raises(KeyError):
        learner().fit_one_cycle(steps=5, callbacks=[Checkpoint(1), fail], resume=True)
    with pytest.raises(ValueError, match="steps was 5, is 9"):
        learner().fit_one_cycle(steps=9, resume=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Say how long"),
        ({"steps": 1e3}, "steps must be a whole number"),
        ({"steps": 5, "validate_every": 0}, "validate_every must be"),
        ({"steps": 5, "callbacks": Schedule(partial(CosineAnnealingLR, T_max=5))}, "per='step'"),
        ({"steps": 5, "callbacks": On(epoch_begin=lambda *_: {"stop_epoch": True})}, "never reach steps=5"),
    ],
)
def test_a_fit_that_cannot_work_is_refused(arguments, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        learner().fit(**arguments)


def test_cutting_a_validation_short_leaves_the_epoch_and_the_next_set_alone():
    learn = learner(valid={name: DataLoader(items(8), 4) for name in "ab"})
    learn.fit(1, validate_every=2, callbacks=On(batch_end=lambda _, state: {"stop_epoch": not state.train}))
    assert len(learn.recorder.losses) == 6
    close(learn.recorder.metrics, [[loss] for loss in learn.recorder.val_losses])


def test_a_resumed_fit_has_the_latest_scores_and_another_ranks_stop():
    def job():
        seen = []
        stop = On(rank=1, batch_end=lambda _, state: {"stop_training": state.step == 3})
        fail = On(validate_begin=lambda _, state: state.step == 3 and raising(KeyError()))
        watch = On(epoch_begin=lambda _, state: seen.append(state.last_metrics[0]))
        stop.changes_training = fail.changes_training = watch.changes_training = False
        fits = [learner(40).to_distributed() for _ in range(2)]
        with pytest.raises(KeyError):
            fits[0].fit(1, validate_every=2, callbacks=[Checkpoint(3), stop, fail], resume=True)
        fits[1].fit(1, validate_every=2, callbacks=[Checkpoint(3), watch], resume=True)
        return seen == fits[0].recorder.val_losses[:1], len(fits[1].recorder.losses)

    assert launch(job, 2) == [(True, 3)] * 2
