"""`EMA` against torch's `AveragedModel` in a plain loop."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from learnlite import EMA, Accumulate, Alternating, Checkpoint, SaveBest, Turn
from learnlite.base.fingerprint import fingerprint
from tests.support import On, close, items, learner, net, plain_loop, raising, weights

pytestmark = pytest.mark.any_device


def plain_average(batches, model=None, epochs=1, before_step=lambda model, step: None):
    """The trained model, and its average in eval mode."""
    model = net() if model is None else model
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)

    def between(model, _, step):
        if step:
            average.update_parameters(model)
        before_step(model, step)

    plain_loop(batches, model, epochs, before_step=between)
    average.update_parameters(model)
    return model, average.module.eval()


def averaged(ema):
    with ema.applied():
        return weights(ema.learn.model)


def valid_loss(model):
    x, y = items(7, 1).tensors
    return F.cross_entropy(model(x), y).item()


def test_ranks_validate_one_process_average_over_several_fits(everywhere):
    def job(spread):
        learn = spread(learner(model=net(nn.BatchNorm1d(5)), callbacks=[ema := EMA(0.8)]), sync_bn=True)
        learn.fit(1, 0.1)
        learn.fit(1, 0.1)
        return weights(learn.model), averaged(ema), learn.recorder.val_losses[-1], learn.validate()[0]

    model, average = plain_average(DataLoader(items(23), 8), net(nn.BatchNorm1d(5)), 2)
    for trained, kept, in_table, afterwards in everywhere(job):
        close(trained, model)
        close(kept, average)
        close([in_table, afterwards], [valid_loss(average)] * 2)


def test_the_best_file_scores_what_the_table_said_with_each_ranks_own_batchnorm():
    learn = learner(model=net(nn.BatchNorm1d(5)), callbacks=[EMA(0.8)]).to_distributed(nprocs=2)
    learn.fit(3, 0.5, callbacks=[SaveBest()])
    close(learner(model=net(nn.BatchNorm1d(5))).load("best").validate()[0], min(learn.recorder.val_losses))


@pytest.mark.parametrize("load_at_end", [False, True])
def test_loaded_weights_are_not_hidden_by_the_older_average(load_at_end):
    learn = learner(callbacks=[EMA(0.8)])
    learn.fit(4, 0.5, callbacks=[SaveBest(load_at_end=load_at_end)])
    scores = learn.recorder.val_losses
    close((learn if load_at_end else learn.load("best")).validate()[0], min(scores))
    assert min(scores) < scores[-1]


def test_only_real_updates_count():
    skip = On(backward_end=lambda _, state: {"skip_step": state.iteration == 3})
    learner(24, callbacks=[ema := EMA(0.8), Accumulate(2), skip]).fit(1, 0.1)
    first, _, third = DataLoader(items(24), 8)
    close(averaged(ema), plain_average([first, third])[1])


def test_each_turn_averages_its_own_weights_once():
    model, seen = net(), []
    turns = [Turn(layer, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])) for layer in model[::2]]
    watch = On(batch_end=lambda learn, _: seen.append(weights(learn.model)))
    learner(12, None, model=model, step=Alternating(*turns), callbacks=[ema := EMA(0.8), watch]).fit(1, 0.1)
    close(averaged(ema), 0.64 * seen[0] + 0.16 * seen[1] + 0.2 * seen[2])


def test_a_frozen_layer_is_copied_only_once_it_trains():
    learn = learner(callbacks=[ema := EMA(0.8)])
    learn.split(learn.model[2]).freeze().fit(1, 0.1)
    assert list(ema.state_dict()["averages"]) == ["2.weight", "2.bias"]
    learn.unfreeze().fit(1, 0.1)
    thaw = lambda model, step: model[0].requires_grad_(step >= 6)
    close(averaged(ema), plain_average(DataLoader(items(23), 4), epochs=2, before_step=thaw)[1])


def test_half_precision_weights_are_averaged_in_float32():
    x, y = items(8).tensors
    learn, seen = learner([(x.bfloat16(), y)] * 2, None, model=net().bfloat16()), []
    watch = On(step_end=lambda learn, _: seen.append(learn.model[2].bias.detach().float().cpu()))
    learn.fit(1, 0.1, callbacks=[ema := EMA(), watch])
    close(ema.state_dict()["averages"]["2.bias"], seen[0].lerp(seen[1], 0.001), 1e-7)


def test_the_finder_leaves_the_average_alone():
    learn = learner(callbacks=[EMA(0.8)])
    learn.fit(1, 0.1)
    scored = learn.recorder.val_losses[-1]
    learn.lr_find(num_it=8)
    close(learn.validate()[0], scored)


def test_an_error_in_validation_leaves_the_training_weights():
    learn = learner(callbacks=[EMA(0.8), On(batch_end=lambda _, state: state.train or raising(KeyError()))])
    with pytest.raises(KeyError):
        learn.fit(1, 0.1)
    close(learn.model, plain_loop(DataLoader(items(23), 4))[0])


def test_a_checkpoint_from_inside_validation_has_the_training_weights_and_resumes_the_average():
    signals = On(batch_begin=lambda _, state: state.train or os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        learner(callbacks=[EMA(0.8), Checkpoint(), signals]).fit(2, 0.1)
    (path,) = Path().rglob("*.pth")
    close(learner().load(path.absolute()).model, plain_loop(DataLoader(items(23), 4))[0])
    steps = []
    learner(callbacks=[ema := EMA(0.8), On(step_end=lambda *_: steps.append(1))]).fit(2, 0.1, resume="run-001")
    close(averaged(ema), plain_average(DataLoader(items(23), 4), epochs=2)[1])
    assert len(steps) == 6


def test_what_would_spoil_the_training_weights_is_refused():
    with pytest.raises(ValueError, match="two EMAs"):
        learner(callbacks=[EMA(), EMA(0.9)]).fit(1)
    learn = learner(callbacks=[ema := EMA()])
    with ema.applied(), pytest.raises(RuntimeError, match="cannot start inside"):
        learn.fit(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_fingerprint_notices_signs_order_and_one_value(dtype):
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed = [-x, x.flip(0), x.flip(1), x.view(128, 64), x.clone(), x.clone()]
    changed[-1][0, 0] += 1
    changed[-2][-1, -1] += 1
    assert len({fingerprint(each) for each in (x, *changed)}) == 7
    assert fingerprint(x.view(-1)[1:]) == fingerprint(x.view(-1)[1:].clone())
