"""Validation's own events, and end hooks after an error."""

from functools import partial
from pathlib import Path

import pytest
from torch.optim.lr_scheduler import StepLR

from learnlite import Checkpoint, RankFailure, Schedule, accuracy, rank_distrib
from tests.support import On, close, learner, raising


def test_every_validation_and_prediction_pass_has_its_events(everywhere):
    def job(spread):
        note = On(
            validate_begin=lambda learn, state: learn.notes.append((state.train, learn.model.training)),
            validate_end=lambda learn, state: learn.notes.append(state.last_metrics),
        )
        learn = spread(learner(metrics=[accuracy], callbacks=[note]))
        learn.notes = []
        learn.fit(1, 0.1)
        scores = learn.validate()
        learn.get_preds()
        return learn.notes, scores

    for notes, scores in everywhere(job):
        assert notes == [(False, False), scores, (False, False), scores, (False, False), None]


def test_a_skipped_validation_has_no_events():
    skip = On(epoch_begin=lambda *_: {"skip_validate": True}, validate_begin=lambda *_: raising(KeyError()))
    learn = learner(callbacks=[skip])
    learn.fit(1)
    assert len(learn.recorder.losses) == 6


def test_validation_ends_after_an_error_inside_it():
    seen = []
    fault = On(loss_begin=lambda *_: raising(KeyError("mine")), validate_end=lambda _, s: seen.append(s.exception))
    with pytest.raises(KeyError, match="mine") as caught:
        learner(callbacks=[fault]).validate()
    assert seen == [caught.value]


@pytest.mark.parametrize("event", ["backward_end", "step_end", "batch_end", "validate_end", "epoch_end", "train_end"])
def test_every_end_hook_runs_and_the_first_error_is_raised(event):
    seen = []
    callbacks = [
        On(**{event: lambda *_: raising(KeyError("first"))}),
        On(**{event: lambda *_: raising(OSError("second"))}),
        On(**{event: lambda _, state: seen.append(state.exception)}),
    ]
    with pytest.raises(KeyError, match="first") as caught:
        learner(callbacks=callbacks).fit(1)
    assert seen == [caught.value] and "second" in caught.value.__notes__[0]


def test_an_error_at_train_end_does_not_leave_a_schedule_in_force():
    learn, upload = learner(), On(train_end=lambda *_: raising(OSError("upload")))
    with pytest.raises(OSError, match="upload"):
        learn.fit(1, 0.1, callbacks=[upload, Schedule(partial(StepLR, step_size=1))])
    learn.fit_one_cycle(2, 1e-3)
    assert max(learn.recorder.lrs) <= 1e-3


def test_end_hooks_that_wait_for_other_ranks_do_not_hang_after_an_error(launched):
    def job(spread):
        fault = On(rank=1, epoch_end=lambda *_: raising(KeyError("mine")))
        meet = On(epoch_end=lambda learn, _: learn.world.barrier())
        with pytest.raises(KeyError if rank_distrib() else RankFailure, match="mine"):
            spread(learner(callbacks=[fault, meet]), timeout=60).fit(1)

    launched(job)


def test_no_checkpoint_holds_the_half_done_work_of_a_hook_that_failed():
    with pytest.raises(KeyError):
        learner(callbacks=[On(epoch_end=lambda *_: raising(KeyError())), Checkpoint()]).fit(1)
    assert not list(Path().rglob("*.pth"))


def test_a_fit_goes_on_if_a_hook_catches_the_error_of_its_own_validate(launched):
    def try_validate(learn, _):
        with pytest.raises(ValueError, match="pair"):
            learn.validate([{"x": 1}] * 2)

    def job(spread, *callbacks):
        learn = spread(learner(callbacks=callbacks))
        learn.fit(2, 0.1)
        return learn.recorder.losses

    close(launched(lambda spread: job(spread, On(epoch_end=try_validate))), launched(job), 0)
